//! Entry points for `fuzz/run`. Each panics if the code under test misbehaves.

use ferrolane_uct::Ticket;

use crate::key::Key;

/// Parses `data` as a key's ticket. One that passes names GPU memory, whatever follows it.
pub fn key(data: &[u8]) {
    let read = |bytes: &[u8]| Key::read(&Ticket { bytes: bytes.into(), fds: Vec::new() });
    if let Ok(key) = read(data) {
        assert!(!key.memory_type.is_host());
        assert!(read(&[data, &[0]].concat()).is_ok());
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4000,
            rng_seed: RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn any_ticket_is_read_or_refused(data in vec(prop_oneof![9 => 0..2u8, 1 => any::<u8>()], 20..32)) {
            super::key(&data);
        }
    }
}

//! The wire format: the header's length and the payload's as little-endian `u32`s, then both.

use ferrolane_uct::{Envelope, Error, ErrorKind, MAX_HEADER, Result};

/// Names it in an offer's ticket.
pub(crate) const FORMAT: &[u8] = b"frames/2";
pub(crate) const MAX_PAYLOAD: usize = 4 << 20;
/// A payload up to this long is copied, so its send is complete at once. The receiver acknowledges
/// a longer one without delay.
pub(crate) const COPY_LIMIT: usize = 16 << 10;
pub(crate) const PREFIX_LEN: usize = 8;

pub(crate) fn encode(envelope: Envelope) -> [u8; PREFIX_LEN] {
    ((envelope.payload_len as u64) << 32 | envelope.header_len as u64).to_le_bytes()
}

pub(crate) fn decode(prefix: [u8; PREFIX_LEN]) -> Result<Envelope> {
    let word = u64::from_le_bytes(prefix);
    let (header_len, payload_len) = (word as u32 as usize, (word >> 32) as usize);
    if (1..=MAX_HEADER).contains(&header_len) && payload_len <= MAX_PAYLOAD {
        return Ok(Envelope { header_len, payload_len });
    }
    let message = format!(
        "the peer sent a frame with {header_len} bytes of header and {payload_len} of payload; \
         the limits are 1 to {MAX_HEADER} and {MAX_PAYLOAD}"
    );
    Err(Error::new(ErrorKind::Protocol, message))
}

#[cfg(test)]
mod wire_format {
    use super::*;

    #[test]
    fn frames() {
        let envelope = Envelope { header_len: 2, payload_len: 0x1_0003 };
        let record = *b"\x02\0\0\0\x03\0\x01\0";
        assert_eq!((encode(envelope), decode(record)), (record, Ok(envelope)));
        assert_eq!((FORMAT, MAX_HEADER, MAX_PAYLOAD), (&b"frames/2"[..], 16 << 10, 4 << 20));
    }
}

//! Entry points for `fuzz/run`: one for each parser. Each panics if that parser misbehaves.

use std::{ffi::OsString, os::unix::ffi::OsStringExt};

use zerocopy::{FromBytes, IntoBytes};

use crate::{
    Address, ErrorKind, Key, MAX_HEADER,
    base::{FRAGMENT, LONG_FRAGMENT, MIN_MESSAGE_WINDOW},
    builtin_transports,
    config::{Config, Named, Typed, tls},
    wire::{Decoder, Greeting, MAX_PIECES, Packet, Policy, Proof, SocketUse, Welcome},
};

/// Parses the header of a message on a channel. The first four bytes are its payload's length.
pub fn packet(data: &[u8]) {
    let Ok((payload_len, bytes)) = u32::read_from_prefix(data) else { return };
    let packet = match Packet::parse(bytes, payload_len as usize) {
        Ok(packet) => packet,
        Err(error) => return assert_eq!(error.kind(), ErrorKind::Protocol),
    };
    let may_have_payload = match packet {
        Packet::Eager { label, header, inline } => {
            assert!(header.len() <= MAX_HEADER);
            assert_eq!([label.as_bytes(), header, inline].concat(), bytes);
            inline.is_empty()
        }
        Packet::Rts { label, header, rts } => {
            assert!(header.len() <= MAX_HEADER);
            assert_eq!([label.as_bytes(), header, rts.as_bytes()].concat(), bytes);
            false
        }
        Packet::Put(request, pieces) | Packet::Get(request, pieces) => {
            let pieces = Vec::from_iter(pieces.iter());
            assert!((1..=MAX_PIECES).contains(&pieces.len()));
            assert_eq!([request.as_bytes(), pieces.as_bytes()].concat(), bytes);
            matches!(packet, Packet::Put(..))
        }
        Packet::Copy(_, _, pairs) | Packet::Pairs(pairs) => {
            let count = pairs.iter().count();
            assert!((1..=MAX_PIECES).contains(&(count / 2)) && count % 2 == 0);
            false
        }
        Packet::Indices(it) => {
            assert_eq!([it.stride.as_bytes(), it.list.as_bytes()].concat(), bytes[1..]);
            false
        }
        _ => matches!(packet, Packet::Reply { .. }),
    };
    let most = if matches!(packet, Packet::Eager { .. }) { FRAGMENT } else { LONG_FRAGMENT };
    assert!(payload_len as usize <= if may_have_payload { most } else { 0 });
}

/// Parses a control socket's stream whole, and again cut up as its first byte says.
pub fn control_frames(data: &[u8]) {
    let Some((&cut, stream)) = data.split_first() else { return };
    let decode = |step: usize| {
        let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
        for part in stream.chunks(step) {
            decoder.push(part, None).expect("it has no descriptors");
            while let Some(delivery) = decoder.next().transpose() {
                match delivery {
                    Ok((frame, _)) => frames.push(format!("{frame:?}")),
                    Err(error) => return (frames, Some(error.kind())),
                }
            }
        }
        (frames, None)
    };
    let whole = decode(usize::MAX);
    assert!(matches!(whole.1, None | Some(ErrorKind::Protocol)));
    assert_eq!(decode(usize::from(cut) + 1), whole);
}

/// Plays the bytes as each record of the handshake. None may pass for proof of the secret.
pub fn handshake(data: &[u8]) {
    const SECRET: &[u8] = b"secret";
    let policy = Policy { host: crate::uct::Uuid([0; 16]), encrypt: crate::config::Encrypt::Auto };
    let ours = Greeting::new(policy).expect("the kernel has random bytes");
    if let Ok((theirs, rest)) = Greeting::read_from_prefix(data)
        && let Ok(proof) = theirs.answer(SECRET, policy, SocketUse::Network)
    {
        assert!(Greeting::may_start_with(data));
        assert!(theirs.welcome(SECRET, &proof).is_ok() && ours.welcome(SECRET, &proof).is_err());
        if let Ok((welcome, _)) = Welcome::read_from_prefix(rest) {
            assert!(theirs.confirm(SECRET, &proof, &welcome).is_err());
        }
    }
    if let Ok((proof, _)) = Proof::read_from_prefix(data) {
        assert!(ours.welcome(SECRET, &proof).is_err());
    }
}

/// Parses an address and a key: as bytes, as text, and with a right checksum behind the bytes.
pub fn names(data: &[u8]) {
    let sealed = [data, &crc32fast::hash(data).to_le_bytes()].concat();
    let text = String::from_utf8_lossy(data);
    macro_rules! check {
        ($name:ident) => {
            for parsed in [$name::from_bytes(data), $name::from_bytes(&sealed), text.parse()] {
                match parsed {
                    Ok(name) => assert_eq!(name.to_string().parse(), Ok(name)),
                    Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidArgument),
                }
            }
        };
    }
    check!(Address);
    check!(Key);
}

/// Parses a value of the `tls` setting. Whatever it accepts leaves enough to connect with.
pub fn transport_list(data: &[u8]) {
    let named = |name, aliases, channels, moves_host_memory| Named {
        name,
        aliases,
        channels,
        moves_host_memory,
        refusal: None,
    };
    let transports = [
        named("ring", &["local"], Some(false), true),
        named("copy", &["local"], None, true),
        named("net", &[], Some(true), true),
        named("gpu", &[], None, false),
    ];
    let text = String::from_utf8_lossy(data);
    let usages = tls::parse(&text, &transports);
    assert_eq!(tls::parse(&format!(" {}\r\n", text.to_ascii_uppercase()), &transports), usages);
    let Ok(usages) = usages else { return };
    let mut all = transports.iter().zip(usages);
    assert!(all.clone().any(|(named, usage)| usage.payload && named.moves_host_memory));
    assert!(all.any(|(named, usage)| usage.control && named.channels.is_some()));
}

/// Gives the bytes as the value of each setting in turn.
pub fn setting(data: &[u8]) {
    let transports = builtin_transports();
    let load = |variable: Option<(OsString, OsString)>| {
        let typed = Typed::gather(variable.into_iter(), &[])?;
        Config::load(transports.iter().flat_map(|it| it.settings()), typed)
    };
    for setting in load(None).expect("the defaults are right").listed {
        let name = format!("FERROLANE_{}", setting.name.to_uppercase());
        match load(Some((name.clone().into(), OsString::from_vec(data.into())))) {
            Ok(config) => {
                assert!(!config.timeout.is_zero() && config.message_window >= MIN_MESSAGE_WINDOW);
            }
            Err(error) => {
                assert!(error.kind() == ErrorKind::Config && error.to_string().contains(&name));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    /// Mostly small numbers, which lengths and variants must be for a parser to read on.
    fn bytes(len: impl Into<prop::collection::SizeRange>) -> impl Strategy<Value = Vec<u8>> {
        vec(prop_oneof![6 => Just(0), 6 => 0..12u8, 1 => any::<u8>()], len)
    }

    fn packets() -> impl Strategy<Value = Vec<u8>> {
        let limit = FRAGMENT as u32;
        let payload_len = select(vec![0, 0, 0, 1, limit, limit + 1, 4 * limit + 1]);
        let len = prop_oneof![0..80usize, (0..6usize).prop_map(|words| 15 + 8 * words)];
        let padding = select(vec![0, 0, 0, 0, 16 * (MAX_PIECES - 1), 32 * (MAX_PIECES - 1)]);
        (payload_len, 0..16u8, len.prop_flat_map(bytes), padding).prop_map(
            |(payload_len, kind, rest, padding)| {
                [&payload_len.to_le_bytes()[..], &[kind], &rest, &vec![0; padding]].concat()
            },
        )
    }

    fn streams() -> impl Strategy<Value = Vec<u8>> {
        let record =
            bytes(1..120).prop_map(|body| [&(body.len() as u64).to_le_bytes()[..], &body].concat());
        let parts = vec(prop_oneof![8 => record, 1 => bytes(0..12)], 0..5);
        (any::<u8>(), parts).prop_map(|(cut, parts)| [vec![cut], parts.concat()].concat())
    }

    fn prefixed(prefixes: &'static [&'static [u8]]) -> impl Strategy<Value = Vec<u8>> {
        (select(prefixes), bytes(0..90)).prop_map(|(prefix, rest)| [prefix, &rest].concat())
    }

    fn sentences(words: &'static str) -> impl Strategy<Value = Vec<u8>> {
        let word = select(Vec::from_iter(words.split('|').map(|word| word.as_bytes().to_vec())));
        vec(prop_oneof![12 => word, 1 => vec(any::<u8>(), 1..3)], 0..6).prop_map(|it| it.concat())
    }

    const LIST_WORDS: &str = r"ring|copy|net|gpu|local|all|,|,|,| |^|\|:aux|İ";
    const VALUE_WORDS: &str =
        "0|1|64|.|5|-|e|18446744073709551615|999999999| |k|MiB|E|s|ms|ns|y|µs";

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4000,
            rng_seed: RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn packets_stay_within_their_limits(data in packets()) {
            packet(&data);
        }

        #[test]
        fn control_frames_parse_alike_however_they_arrive(data in streams()) {
            control_frames(&data);
        }

        #[test]
        fn no_record_passes_for_a_proof(data in prefixed(&[b"", b"FERROLAN", b"FERROLAN\x01\0\xff\0"])) {
            handshake(&data);
        }

        #[test]
        fn names_are_refused_or_round_trip(data in prefixed(&[b"", b"A\x01", b"K\x01", b"QQE"])) {
            names(&data);
        }

        #[test]
        fn transport_lists_leave_enough_to_connect(data in sentences(LIST_WORDS)) {
            transport_list(&data);
        }

        #[test]
        fn a_wrong_value_names_its_setting(data in sentences(VALUE_WORDS)) {
            setting(&data);
        }
    }
}

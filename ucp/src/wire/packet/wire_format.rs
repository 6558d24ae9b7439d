//! Version 2 of the packets, and of the numbers that both sides must agree on.

use ferrolane_recorded::{assert_recorded, each_variant};

use super::*;
use crate::{
    Access, MemoryType,
    base::{CREDITS, DEPTH, MAX_HANDED_PIECES, MIN_MESSAGE_WINDOW, Origin, charge_for},
    uct::SHARED_WORDS,
    wire::frames::RegionInfo,
};

/// Each field has a value of its own.
const LABEL: Label = Label { kind: 0, space: 1, header_len: 2, send: 3, tag: 4 };
const LABEL_RECORD: &[u8] = b"\x01\x02\0\x03\0\0\0\x04\0\0\0\0\0\0\0";
const ASK: RequestHeader =
    RequestHeader { kind: 0, operation: 1, variant: 4, transport: 2, id: 3, region: 5, send_id: 6 };
const ASK_RECORD: &[u8] = b"\x01\x04\x02\x03\0\0\0\x05\0\0\0\0\0\0\0\x06\0\0\0\0\0\0\0";
const PIECE: Piece = Piece { offset: 7, len: 8 };
const PIECE_RECORD: &[u8] = b"\x07\0\0\0\0\0\0\0\x08\0\0\0\0\0\0\0";

/// A header from its parts, as the protocols put them together.
fn compose(packet: &Packet<'_>) -> Vec<u8> {
    let answer = |answer: Answer, error: Option<&Error>| {
        let mut header = Vec::new();
        answer.compose(error, &mut header);
        header
    };
    match packet {
        Packet::Eager { label, header, inline } => [label.as_bytes(), header, inline].concat(),
        Packet::Rts { label, header, rts } => [label.as_bytes(), header, rts.as_bytes()].concat(),
        &Packet::Finished { send: id, path, ref error } => {
            let (transport, protocol) =
                path.map_or((0, 0), |(transport, it)| (transport, it as u8 + 1));
            answer(
                Answer { kind: kind::FINISHED, protocol, transport, id, value: 0 },
                error.as_ref(),
            )
        }
        Packet::Confirm => vec![kind::CONFIRM],
        &Packet::Resume { window } => vec![kind::RESUME, window as u8],
        &Packet::Credit { window, bytes } => {
            let (transport, value) = (window as u16, bytes as u64);
            answer(Answer { kind: kind::CREDIT, transport, value, ..Answer::default() }, None)
        }
        &Packet::Reply { id, ref result } => {
            let value = result.clone().unwrap_or(0);
            let reply = Answer { kind: kind::REPLY, id, value, ..Answer::default() };
            answer(reply, result.as_ref().err())
        }
        Packet::Put(ask, pieces) | Packet::Get(ask, pieces) => {
            [ask.as_bytes(), pieces.0.as_bytes()].concat()
        }
        Packet::Copy(ask, terms, pairs) => {
            [ask.as_bytes(), terms.as_bytes(), pairs.0.as_bytes()].concat()
        }
        Packet::Pairs(pairs) => [&[kind::PAIRS], pairs.0.as_bytes()].concat(),
        Packet::Indices(Indices { stride, list }) => {
            [&[kind::INDICES], stride.as_bytes(), list.as_bytes()].concat()
        }
        &Packet::Atomic(ask, Atomic { offset, operand, expected, .. }) => {
            [ask.as_bytes(), Operands { offset, operand, expected }.as_bytes()].concat()
        }
        Packet::Export(grant) => postcard::to_extend(grant, vec![kind::EXPORT]).unwrap(),
        Packet::Bye => vec![kind::BYE],
    }
}

#[track_caller]
fn pin(packet: &Packet<'_>, record: &[&[u8]]) {
    assert_recorded(&compose(packet), record);
    let bytes = record.concat();
    assert_eq!(format!("{:?}", Packet::parse(&bytes, 0).unwrap()), format!("{packet:?}"));
}

#[test]
fn packets() {
    let (label, ask) = (|kind| Label { kind, ..LABEL }, |kind| RequestHeader { kind, ..ASK });
    const PAIR: &[Piece] = &[PIECE; 2];
    let pieces = |count: usize| Pieces(PAIR.as_bytes()[..16 * count].as_chunks().0);
    let terms = CopyTerms { export: 9, claim: zerocopy::transmute!(10u64) };
    let atomic =
        Atomic { op: AtomicOp::And, width: Width::U32, offset: 7, operand: 8, expected: 9 };
    let (memory_type, access) = (MemoryType::Host, Access::ReadWrite);
    let origin = Origin { process: 3, address: 7 };
    let region = RegionInfo { id: 5, len: 6, memory_type, device: None, access, origin };
    let error = || Error::new(ErrorKind::Rejected, "no");
    let (nine, zero) = (b"\x09\0\0\0\0\0\0\0", b"\0\0\0\0\0\0\0\0");
    let rts = Rts { export: 9, piece: PIECE };
    let prepaid = Packet::Rts { label: label(kind::PREPAID_RTS), header: b"hi", rts };
    pin(&prepaid, &[b"\x18", LABEL_RECORD, b"hi", nine, PIECE_RECORD]);
    each_variant!(pin, Packet {
        Eager { label: label(kind::EAGER), header: b"hi", inline: b"data" }
            => &[b"\x01", LABEL_RECORD, b"hi", b"data"],
        Rts { label: label(kind::RTS), header: b"hi", rts: Rts { export: 9, piece: PIECE } }
            => &[b"\x02", LABEL_RECORD, b"hi", nine, PIECE_RECORD],
        Finished { send: 3, path: Some((2, Protocol::RndvGet)), error: None }
            => &[b"\x03\x08\x02\0\x03\0\0\0", zero],
        Finished { send: 3, path: None, error: Some(error()) }
            => &[b"\x03\0\0\0\x03\0\0\0", zero, b"\x08Rejected\x02no\0"],
        Credit { window: 2, bytes: 9 } => &[b"\x04\0\x02\0\0\0\0\0", nine],
        Confirm => &[b"\x0d"],
        Resume { window: 1 } => &[b"\x0e\x01"],
        Put(ask(kind::PUT), pieces(1)) => &[b"\x05", ASK_RECORD, PIECE_RECORD],
        Get(ask(kind::GET), pieces(1)) => &[b"\x06", ASK_RECORD, PIECE_RECORD],
        Copy(ask(kind::COPY), terms, pieces(2))
            => &[b"\x07", ASK_RECORD, nine, b"\x0a\0\0\0\0\0\0\0", PIECE_RECORD, PIECE_RECORD],
        Atomic(ask(kind::ATOMIC), atomic) => &[b"\x08", ASK_RECORD, PIECE_RECORD, nine],
        Reply { id: 3, result: Ok(9) } => &[b"\x09\0\0\0\x03\0\0\0", nine],
        Reply { id: 3, result: Err(error()) }
            => &[b"\x09\0\0\0\x03\0\0\0", zero, b"\x08Rejected\x02no\0"],
        Export(Box::new(Grant { region, placement: None, tickets: Vec::new() }))
            => &[b"\x0a\x05\x06\0\0\x01\x03\x07\0\0"],
        Bye => &[b"\x0b"],
        Pairs(pieces(2)) => &[b"\x0c", PIECE_RECORD, PIECE_RECORD],
        Indices(super::Indices { stride: 9, list: &[[5, 0, 0, 0]] }) => &[b"\x0f", nine, b"\x05\0\0\0"],
    });
}

#[test]
fn numbers_of_variants() {
    let is_numbered = |&protocol: &Protocol, number: u8| {
        assert_eq!((protocol as u8 + 1, Protocol::ALL[number as usize - 1]), (number, protocol));
    };
    each_variant!(is_numbered, Protocol {
        Direct => 1,
        Mapped => 2,
        PeerCopy => 3,
        Message => 4,
        Staged => 5,
        Inline => 6,
        Copied => 7,
        RndvGet => 8,
        RndvPut => 9,
        RndvMap => 10,
        RndvStaged => 11,
    });
    let is_numbered = |&named: &Space, (space, tag)| {
        assert!(Label { space, tag, ..LABEL }.space() == named);
    };
    each_variant!(is_numbered, Space {
        Tagged => (0, 4),
        Active(4) => (1, 4),
        Notifications => (2, 0),
    });
    assert_eq!(format!("{ATOMIC_OPS:?}"), "[Add, And, Or, Xor, Swap, CompareSwap]");
}

/// Each side holds the other to these, and neither announces them.
#[test]
fn limits() {
    assert_eq!((FRAGMENT, MAX_HEADER, NO_ID), (1 << 20, 8 << 10, u32::MAX));
    assert_eq!((MAX_PIECES, MAX_HANDED_PIECES, CREDITS, DEPTH), (500, 1 << 15, 256, 8));
    assert_eq!((super::MAX_SCATTERED, super::MAX_PACKED), (1024, 2048));
    assert_eq!((LONG_FRAGMENT, MAX_BLOCKS, INDICES_PER_PACKET), (4 << 20, 16 << 10, 4000));
    assert_eq!((charge_for(0), MIN_MESSAGE_WINDOW, SHARED_WORDS), (192, 64 << 10, 64));
}

#[test]
fn a_later_releases_protocol_is_only_not_counted() {
    let finished = Answer { kind: kind::FINISHED, protocol: 200, ..Answer::default() };
    let parsed = Packet::parse(finished.as_bytes(), 0);
    assert!(matches!(parsed, Ok(Packet::Finished { path: None, error: None, .. })));
}

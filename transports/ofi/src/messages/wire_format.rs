//! Version 2 of the address, the tickets and the packets.

use ferrolane_uct::{Access, MemoryType, Ticket};
use zerocopy::IntoBytes;

use super::packet::{Capacity, Label, MAX_PAYLOAD, SHORT, WINDOW};
use crate::{
    iface::Offer,
    keys::Import,
    routes::{IfaceAddress, Rail, RemoteByte, Route, decode, encode},
};

#[test]
fn addresses() {
    let (name, beacon) = (b"at".into(), RemoteByte { address: 5, key: 6 });
    let rail = Rail { name, format: 2, network: "lo".into(), is_local: true, gb_s: 2.0, beacon };
    let address =
        IfaceAddress { secret: 300, provider: "tcp".into(), namespace: 3, rails: vec![rail] };
    let record = b"ofi/2\xac\x02\x03tcp\x03\x01\x02at\x02\x02lo\x01\0\0\0\0\0\0\0\x40\x05\x06";
    assert_eq!(encode(&address), record);
    assert_eq!(IfaceAddress::read(&[record, &b"later"[..]].concat()), Ok(address));
}

#[test]
fn tickets_of_keys() {
    let record = b"ofi/2\x80\x20\x01\0\x02\0\x01\x03\x04\0\0\0\0\0\0\0\x40\x01";
    let import: Import = decode(record).unwrap();
    assert_eq!(encode(&import), record);
    let [None, Some(rkey)] = import.rkeys[..] else { panic!("{:?}", import.rkeys) };
    assert_eq!((rkey.key, rkey.base, rkey.gb_s), (3, 4, 2.0));
    assert!(import.needs_flush);
    let attached = Import::attach(&Ticket { bytes: record.into(), fds: Vec::new() }).unwrap();
    let memory = attached.memory();
    assert_eq!(
        (memory.len, memory.memory_type, memory.access),
        (4096, MemoryType::Cuda, Access::ReadOnly)
    );
}

#[test]
fn channels() {
    let offer = Offer { route: Route { ours: 1, theirs: 2 }, key: 3 };
    assert_eq!(encode(&offer), b"ofi/2\x01\x02\x03");
    let label = Label { secret: 1, key: 2, read: 3, number: 4, header_len: 5, payload_len: 6 };
    let record = b"\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x04\0\0\0\0\0\0\0\
        \x05\0\0\0\x06\0\0\0";
    assert_eq!(label.as_bytes(), record);
    assert_eq!((MAX_PAYLOAD, SHORT, WINDOW), (64 << 10, 8 << 10, 2 << 20));
    assert_eq!([SHORT, SHORT + 1].map(|len| Capacity(20_000).charge(len)), [8320, 20_128]);
}

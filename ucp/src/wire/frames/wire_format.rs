//! Version 2 of addresses, keys, control frames and signals. `auth` has the handshake's.

use std::{io::Read, mem::offset_of, os::fd::OwnedFd, sync::Arc};

use ferrolane_recorded::{assert_recorded, each_variant, pin};
use socket2::{Domain, Socket, Type};

use super::{Description, Frame, Grant, Hello, RegionInfo, TransportOffer, WireTicket};
use crate::{
    Access, Address, Error, ErrorKind, Key, MemoryType, PeerId, Reason, Refusal,
    base::{Origin, Placement},
    config::Usage,
    select::{Copier, Copiers},
    stream::SignalSlot,
    sys::Place,
    uct::{Axis, Cost, Identity, MemoryTypes, SignalWords, Ticket, Uuid, View},
    wire::{
        control::ControlSocket,
        names::{AddressFields, KeyFields},
    },
};

const WORKER: PeerId = PeerId(300);
const SECRET: Uuid = Uuid(*b"a secret of 16 B");
const KEY: Key = Key(KeyFields { worker: WORKER, secret: SECRET });

#[test]
fn addresses() {
    let network = ["10.0.0.7:80", "[::1]:4096"].map(|it| it.parse().unwrap()).into();
    let address = Address(AddressFields { worker: WORKER, secret: SECRET, network });
    let record: &[&[u8]] = &[
        b"A\x01\xac\x02a secret of 16 B\x02",
        b"\0\x0a\0\0\x07\x50",
        b"\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\x80\x20",
        b"\xca\x23\x5d\x3d",
    ];
    assert_recorded(&address.to_bytes(), record);
    let text = "QQGsAmEgc2VjcmV0IG9mIDE2IEICAAoAAAdQAQAAAAAAAAAAAAAAAAAAAAGAIMojXT0";
    assert_eq!((address.to_string(), text.parse()), (text.into(), Ok(address)));

    let name = PeerId::random().unwrap().0 >> 4;
    let bound = Place::Abstract(name).listen().unwrap().0.local_addr().unwrap();
    assert_eq!(bound.as_abstract_namespace(), Some(format!("ferrolane-{name:016x}").as_bytes()));
}

/// A signal's key is a region's.
#[test]
fn keys() {
    assert_recorded(&KEY.to_bytes(), &[b"K\x01\xac\x02a secret of 16 B", b"\x5a\xdd\xab\xe3"]);
    let text = "SwGsAmEgc2VjcmV0IG9mIDE2IEJa3avj";
    assert_eq!((KEY.to_string(), text.parse()), (text.into(), Ok(KEY)));
}

#[test]
fn a_later_releases_key_is_read_or_its_format_is_named() {
    let read =
        |bytes: &[u8]| Key::from_bytes(&[bytes, &crc32fast::hash(bytes).to_le_bytes()].concat());
    assert_eq!(read(b"K\x01\xac\x02a secret of 16 B and more"), Ok(KEY));
    assert!(read(b"K\x02 anything").unwrap_err().to_string().contains("format 2"));
}

fn refusal() -> Refusal {
    Refusal::new(Reason::Failed, "no")
}
const REFUSAL: &[u8] = b"\x06failed\x02no\0";

fn ticket() -> WireTicket {
    WireTicket::split(&Ticket { bytes: b"ticket".into(), fds: vec![descriptor()] }, &mut Vec::new())
}
const TICKET: &[u8] = b"\x06ticket\x01";

fn descriptor() -> Arc<OwnedFd> {
    Arc::new(std::fs::File::open("/dev/null").unwrap().into())
}

fn description() -> Description {
    let usage = Usage { payload: false, control: true };
    let (to_device, to_host) = (Cost::new(2.0, 0.0, 0.0), Cost::new(0.0, 2.0, 0.0));
    let atomic = Some(Cost::new(0.0, 0.0, 2.0));
    let copier = Copier { transport: 3, to_device, to_host, atomic, max_len: 4096 };
    Description {
        transports: vec![TransportOffer { name: "one".into(), usage, address: b"at".into() }],
        copiers: Copiers(vec![
            (MemoryType::Cuda, Ok(copier)),
            (MemoryType::CudaManaged, Err(refusal().into())),
        ]),
    }
}

fn description_record() -> Vec<u8> {
    let (zero, two) = (b"\0\0\0\0\0\0\0\0", b"\0\0\0\0\0\0\0\x40");
    let record: [&[&[u8]]; 6] = [
        &[b"\x01", b"\x03one\0\x01\x02at"],
        &[b"\x02", b"\x01\0\x03"],
        &[two, zero, zero],
        &[zero, two, zero],
        &[b"\x01", zero, zero, two, b"\x80\x20"],
        &[b"\x02\x01", REFUSAL],
    ];
    record.concat().concat()
}

fn hello() -> Box<Hello> {
    Box::new(Hello {
        identity: Identity {
            host: Uuid(*b"the host's  uuid"),
            process: Uuid(*b"the process uuid"),
        },
        worker: WORKER,
        pid: 7,
        message_window: 4096,
        is_congested: [true, false, true],
        description: description(),
        cookie: SECRET,
        local_name: Some(9),
        salt: Uuid(*b"a  grain of salt"),
        places: vec!["10.0.0.7:80".parse().unwrap()],
    })
}

fn grant() -> Grant {
    let (memory_type, access) = (MemoryType::Cuda, Access::ReadOnly);
    let device = Some(Uuid(*b"the GPU's   uuid"));
    let origin = Origin { process: 3, address: 0x88 };
    let view = View::new(6, 2, [Axis { len: 4, stride: -2 }]).unwrap();
    Grant {
        placement: Some(Box::new(Placement { view, skip: 1 })),
        region: RegionInfo { id: 5, len: 4096, memory_type, device, access, origin },
        tickets: vec![("one".into(), Ok(ticket())), ("two".into(), Err(refusal()))],
    }
}

#[test]
fn frames() {
    let region = b"\x05\x80\x20\x01\x01the GPU's   uuid\0\x03\x88\x01";
    let placement = &b"\x01\x06\x02\x01\x04\x03\x01"[..];
    let granted = [region, placement, b"\x02\x03one\0", TICKET, b"\x03two\x01", REFUSAL].concat();
    let stale = Error::new(ErrorKind::StaleKey, "old");
    each_variant!(pin, Frame {
        Hello(hello()) => &[
            b"\0the host's  uuidthe process uuid\xac\x02\x07\x80\x20\x01\0\x01",
            &description_record(),
            b"a secret of 16 B\x01\x09a  grain of salt\x01\0\x0a\0\0\x07\x50",
        ],
        Moved => &[b"\x01"],
        Join(SECRET) => &[b"\x02a secret of 16 B"],
        Joined => &[b"\x03"],
        Open { transport: "one".into(), ticket: ticket() } => &[b"\x04\x03one", TICKET],
        Opened(Ok(())) => &[b"\x05\0"],
        Opened(Err(refusal())) => &[b"\x05\x01", REFUSAL],
        Describe(MemoryTypes::CUDA) => &[b"\x06\x02"],
        Described(description()) => &[b"\x07", &description_record()],
        Import { lease: 3, key: SECRET } => &[b"\x08\x03a secret of 16 B"],
        Granted { lease: 3, grant: Ok(grant()) } => &[b"\x09\x03\0", &granted],
        Granted { lease: 3, grant: Err(stale) } => &[b"\x09\x03\x01\x08StaleKey\x03old\0"],
        Export(grant()) => &[b"\x0a", &granted],
        Revoke(5) => &[b"\x0b\x05"],
        Release(5) => &[b"\x0c\x05"],
        Closed => &[b"\x0d"],
        Confirmed => &[b"\x0e"],
        Broken => &[b"\x0f"],
        Lane => &[b"\x10"],
    });
}

#[test]
fn records() {
    let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
    let (mut sender, mut sent) = (ControlSocket::new(ours.try_clone().unwrap()), Vec::new());
    sender.queue(&Frame::Revoke(5), &vec![descriptor(); 254]);
    assert_eq!(sender.flush(), Ok(true));
    ours.shutdown(std::net::Shutdown::Write).unwrap();
    (&theirs).read_to_end(&mut sent).unwrap();
    assert_recorded(&sent, &[b"\0\0\0\0\x01\0\0\0", b"\x02\0\0\0\xfd\0\0\0\x0b\x05"]);

    theirs.send(b"\x07\0\0\0\0\0\0\0\x0b\x05later").unwrap();
    assert!(matches!(sender.receive(), Ok(Some((Frame::Revoke(5), _)))));
}

#[test]
fn the_memory_of_signals() {
    assert_eq!((SignalSlot::MEMORY, SignalSlot::MAGIC_AT), (65536, 65472));
    assert_eq!((&SignalSlot::MAGIC.to_le_bytes(), SignalSlot::RAISE), (b"fl-sig-1", 0x1_0000_0001));
    let words = [offset_of!(SignalWords, consumed), offset_of!(SignalWords, broken)];
    assert_eq!(
        (words, [offset_of!(SignalSlot, peer), offset_of!(SignalSlot, spoiled)]),
        ([8, 12], [16, 24])
    );
    // A peer takes the first free slot from its id on, modulo their count.
    let second_last_is_taken = |offset, _| Ok(u64::from(offset == 1021 * 64 + 16));
    assert_eq!(SignalSlot::find(PeerId(1023 + 1021), second_last_is_taken), Ok(1022 * 64));
}

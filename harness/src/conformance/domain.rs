//! `Transport`, `Md`, `Allocator` and `DeviceAccess`.

use std::{collections::HashSet, fs};

use ferrolane_uct::{
    Access, Cost, ErrorKind, MemoryType, MemoryTypes, Operation, Readiness, Reason,
};

use super::{
    Subject,
    memory::{Origin, inside},
    side::{self, Side},
};
use crate::{GUARD, Outcome, Shadow, assert_error, check_bytes, driver_is_loaded, fail, pattern};

fn is_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
}

fn is_plausible(cost: Cost) -> bool {
    let Cost { latency_ns, piece_ns, gb_s } = cost;
    latency_ns >= 0.0 && piece_ns >= 0.0 && gb_s > 0.0 && cost.time_ns(1, 1).is_finite()
}

pub(super) fn describes_itself(subject: &Subject) -> Outcome {
    let transport = side::transport(&subject.name);
    let settings = transport.settings();
    let names = transport.aliases().iter().copied().chain(settings.iter().map(|row| row.name));
    for name in names.chain([transport.name()]) {
        assert!(is_name(name), "`{name}` is not made of lower-case letters, digits and `_`");
    }
    assert!(settings.iter().all(|setting| !setting.help.is_empty()));

    let environment = side::environment(&*transport)?;
    let threads = || fs::read_dir("/proc/self/task").map(Iterator::count);
    let before = threads()?;
    let md = transport.open(&environment)?;
    assert!(threads()? <= before, "opening the domain started a thread");
    let mut iface = md.open_iface()?;
    iface.address();
    let mut events = Vec::new();
    iface.progress(&mut events);
    assert_eq!(events, []);
    assert_eq!([iface.arm(), iface.arm()], [Readiness::Idle; 2]);
    if let Some(devices) = md.device_access() {
        assert_eq!(devices.detect(&raw const before as usize, 1)?, None);
    }
    assert!(!driver_is_loaded()?, "nobody has asked about a device yet");

    let caps = md.caps();
    assert_eq!(md.allocator().is_some(), !caps.allocate.is_empty());
    assert_eq!(md.registrar().is_some(), !caps.register.is_empty());
    assert_eq!(md.keys().is_some(), !caps.export.is_empty());
    assert_eq!(iface.channels().is_some(), caps.messages.is_some());
    assert!(caps.access.contains(caps.allocate | caps.register | caps.export));
    assert!(caps.export.contains(caps.map));
    let mut seen = HashSet::new();
    for link in &caps.links {
        assert!(seen.insert((link.operation, link.local, link.remote)), "twice: {link:?}");
        assert!(is_plausible(link.cost) && is_plausible(link.cross_device_cost), "{link:?}");
        assert!(link.max_len > 0 && caps.access.has(link.remote), "{link:?}");
        let local =
            if link.operation == Operation::Atomic { MemoryTypes::HOST } else { caps.access };
        assert!(local.has(link.local), "{link:?}");
    }
    if let Some(messages) = caps.messages {
        assert!(messages.max_payload >= 8 << 10 && is_plausible(messages.cost), "{messages:?}");
    }
    Ok(())
}

pub(super) fn says_that_there_is_no_driver(subject: &Subject) -> Outcome {
    let md = side::open_md(&*side::transport(&subject.name))?;
    match md.probe() {
        Err(refusal) => assert_eq!(refusal.reason, Reason::NoDevice, "{refusal}"),
        // Only a transport that is still good for host memory may carry on.
        Ok(_) => assert!(md.caps().access.has(MemoryType::Host)),
    }
    for memory_type in (md.caps().allocate - MemoryTypes::HOST).types() {
        assert!(md.allocator().is_some_and(|it| it.allocate(memory_type, 8, None).is_err()));
    }
    Ok(())
}

pub(super) fn allocates(subject: &Subject) -> Outcome {
    let side = Side::open(subject.name.clone())?;
    let Some(allocator) = side.md.allocator() else { return fail("it has no allocator") };
    for memory_type in side.md.caps().allocate.types() {
        for len in [1 << 50, usize::MAX - 4096, usize::MAX] {
            println!("{len} bytes of {memory_type}");
            assert_error(
                allocator.allocate(memory_type, len, None),
                ErrorKind::OutOfResources,
                &[],
            );
        }
        // Each size comes twice, so that the second may get the first one's dirty pages.
        for len in [0, 1, 255, 4096, 4097, (2 << 20) + 1].into_iter().flat_map(|len| [len, len]) {
            println!("{len} bytes of {memory_type}");
            let allocation = allocator.allocate(memory_type, len, None)?;
            let memory = allocation.memory();
            assert_eq!((memory.len, memory.memory_type), (len, memory_type));
            assert_eq!((memory.address % 256, memory.access), (0, Access::ReadWrite));
            assert_eq!(memory.device.is_none(), memory_type.is_host());
            // SAFETY: the allocation is live, and ours alone.
            unsafe {
                check_bytes("new memory", &side.memories.read(memory)?, &vec![0; len])?;
                side.memories.write(memory, &pattern(len))?;
            }
        }
        if !memory_type.is_host() {
            assert!(allocator.allocate(memory_type, 8, Some(u32::MAX)).is_err());
        }
    }
    Ok(())
}

pub(super) fn accesses_its_devices(subject: &Subject) -> Outcome {
    const LEN: usize = 1 << 20;
    let side = Side::open(subject.name.clone())?;
    let listed = side.md.probe()?;
    for memory_type in (side.md.caps().allocate - MemoryTypes::HOST).types() {
        let access = side.memories.device_access(memory_type);
        let allocation = side.memories.allocate(memory_type, Origin::Library, LEN)?;
        let range = inside(allocation.with_guards());
        assert!(listed.iter().any(|info| range.device.is_some_and(|it| it.uuid == info.uuid)));

        let Some(found) = access.detect(range.address + 5, 100)? else { return fail("unknown") };
        assert_eq!((found.address, found.len), (range.address + 5, 100));
        assert_eq!((found.memory_type, found.device), (memory_type, range.device));
        for len in [LEN + GUARD + (1 << 30), usize::MAX] {
            assert!(access.detect(range.address, len).is_err(), "{len} bytes do not fit");
        }
        let mut shadow = Shadow::new(LEN);
        assert_eq!(access.detect(shadow.bytes().as_ptr() as usize, LEN)?, None);

        side.memories.fill(&allocation, shadow.with_guards())?;
        for (offset, len) in [(0, 1), (7, 9), (4095, 70_001), (LEN - 3, 3)] {
            let (part, bytes) = (range.part(offset, len), pattern(len));
            shadow.write(offset, &bytes);
            // SAFETY: the part lies inside a live allocation that is ours alone.
            unsafe {
                side.memories.write(&part, &bytes)?;
                check_bytes("a part", &side.memories.read(&part)?, &bytes)?;
            }
        }
        shadow.check("the range", &side.memories.contents(&allocation)?)?;
    }
    Ok(())
}

//! A mistake that is easy to make in C is an error that names it, and never misplaced bytes.

use std::sync::Arc;

use ferrolane::uct::{plugin::Plugin, *};
use ferrolane_harness::{Outcome, Suite, assert_error, cases, warnings};

use crate::support::{odd, through_table};

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [memory_that_is_described_wrongly, a_header_that_is_left_pending]);
    cases!(suite, [unknown_answers_cause_no_hang, an_unknown_memory_type_is_not_reached]);
}

fn open(oddity: &str) -> Outcome<Arc<dyn Md>> {
    // SAFETY: it touches no memory, and one thread uses it.
    let plugin = unsafe { Plugin::load(odd(oddity)?) }?;
    Ok(plugin.open(&Environment::new(Identity::current()?, Settings::default()))?)
}

fn memory_that_is_described_wrongly() -> Outcome {
    let md = open("careless")?;
    let allocator = md.allocator().expect("it claims one");
    for len in [100, 4096] {
        let allocated = allocator.allocate(MemoryType::Host, len, None).map(drop);
        assert_error(allocated, ErrorKind::NoPath, &["`allocate` must describe writable memory"]);
    }

    let registrar = md.registrar().expect("it claims one");
    // SAFETY: it touches no memory.
    let register =
        |at, len| unsafe { registrar.register(&Memory::host(at, len, Backing::Foreign), None) };
    register(4096, 4096)?;
    let rounded = register(4100, 8).map(drop).map_err(Error::from);
    assert_error(rounded, ErrorKind::NoPath, &["`register_memory` must describe exactly"]);

    let access = md.device_access().expect("it claims that");
    assert_eq!(access.detect(4096, 4096)?.map(|memory| memory.len), Some(4096));
    assert_error(access.detect(4096, 8), ErrorKind::NoPath, &["`detect` must describe exactly"]);
    assert_error(access.detect(4096 + 9, 8), ErrorKind::NoPath, &["the unknown type 9"]);
    Ok(())
}

fn a_header_that_is_left_pending() -> Outcome {
    let mut iface = open("careless")?.open_iface()?;
    let peer = Peer::new(Identity::current()?, Vec::new());
    let channels = iface.channels().expect("it claims messages");
    let (mut channel, _) = channels.offer(&peer, ChannelId(0), None)?;
    // SAFETY: it touches no memory.
    let mut send = |len| unsafe { channel.send(&[1], &[HostSpan { address: 8, len }], Token(1)) };
    assert_eq!(send(1)?, Posted::Pending);
    assert_error(send(0), ErrorKind::Protocol, &["no payload pending"]);
    Ok(())
}

fn unknown_answers_cause_no_hang() -> Outcome {
    let mut iface = open("new_answers")?.open_iface()?;
    assert!(matches!(iface.arm(), Readiness::PollAfter(_)));
    iface.progress(&mut Vec::new());
    warnings::expect("new_answers is out of order").map(drop)
}

/// As a later host would ask a plugin that is built today.
fn an_unknown_memory_type_is_not_reached() -> Outcome {
    let environment = Environment::new(Identity::current()?, Settings::default());
    let iface = through_table(fixture::Fixture).open(&environment)?.open_iface()?;
    let peer = &Peer::new(environment.identity, iface.address()).over_unix_socket(None);
    let reach = |needs| iface.reach(&Query::new(peer, Scope::Network, needs));
    reach(MemoryTypes::HOST)?;
    let refusal = reach(MemoryTypes::from_bits_retain(1 | 1 << 9)).expect_err("it is unknown");
    assert_eq!(refusal.reason, Reason::Unsupported);
    Ok(())
}

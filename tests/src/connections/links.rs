//! Several links between two hosts: sharing the work, failing, and coming back.

use std::{
    process::Command,
    thread,
    time::{Duration, Instant},
};

use ferrolane::{
    Access, AtomicOp, ErrorKind, LinkCount, MemoryType, Slice,
    uct::Direction::{Get, Put},
};
use ferrolane_harness::{
    Kind, Launch, Outcome, Pair, Puppet, Shape, Suite, TIMEOUT, assert_error, cases, check_bytes,
    eventually, skip, warnings,
};

use super::{
    hosts::{Hosts, ip, restart},
    listen,
};
use crate::{
    messages::talk::{contents, filled},
    support::{Finish, MIB},
};

const LEN: usize = 8 * MIB;
const FAILED: &str = "a link to peer";

pub(super) fn add(suite: &mut Suite) {
    cases!(
        suite,
        [
            long_transfers_take_every_link,
            a_slow_link_gets_little,
            net_devices_limits_what_is_dialled,
            work_leaves_a_failed_link_and_returns,
            the_listener_reaches_a_dialer_whose_link_has_failed,
            the_only_link_may_pause,
            a_link_that_drops_large_packets_is_left,
            with_only_such_a_link_the_error_names_it,
        ]
    );
    for (name, kind) in [("host", Kind::Heap), ("gpu", Kind::Cuda)] {
        for encrypt in ["never", "always"] {
            let name = format!("several_sockets_within_a_host::{name}::{encrypt}");
            let case = suite.case(&name, move || several_sockets_within_a_host(kind));
            case.set("tls", "tcp,cuda_copy").set("tcp_sockets", "4").set("encrypt", encrypt);
            if kind.needs_gpu() {
                case.gpu();
            }
        }
    }
    for (name, ours, theirs) in [("gpu", Kind::Cuda, Kind::Cuda), ("host", Kind::Heap, Kind::Cuda)]
    {
        let case =
            suite.case(format!("long_fragments::{name}"), move || long_fragments(ours, theirs));
        case.set("tls", "tcp,cuda_copy").set("tcp_sockets", "2").gpu();
    }
}

/// Connects the hosts, and has the client import a region of the server.
fn connected(networks: u8, client: &[(&str, &str)]) -> Outcome<Hosts> {
    let mut hosts = Hosts::new(networks)?;
    restart(&mut hosts.server, &[("net_devices", "all")])?;
    restart(&mut hosts.client, client)?;
    hosts.connect()??;
    let key = hosts.server.expose_new(Kind::Heap, LEN, Access::ReadWrite)?.key;
    hosts.client.call(key, |node, key| {
        node.imports.push(node.endpoints[0].import(&key)?);
        Ok(())
    })?;
    Ok(hosts)
}

/// Puts new bytes, and gets them back.
fn round_trip(hosts: &mut Hosts, seed: u64, len: usize) -> Outcome {
    hosts.client.call((seed, len), |node, (seed, len)| {
        let (endpoint, region) = (&node.endpoints[0], &node.imports[0]);
        let into = node.context.adopt(vec![0; len]);
        endpoint.put(&filled(&node.context, Kind::Heap, seed, len)?, region).finish()?;
        endpoint.get(&into, region).finish()?;
        check_bytes("what came back", &into.to_vec()?, &contents(seed, len))
    })
}

/// One count of each of the client's links.
fn counts(hosts: &mut Hosts, which: fn([u64; 4]) -> u64) -> Outcome<Vec<u64>> {
    let all = hosts.client.call((), |node, ()| {
        let numbers = |it: &LinkCount| [it.sockets, it.sent, it.received, it.failures];
        Ok(Vec::from_iter(node.endpoints[0].counters().links.iter().map(numbers)))
    })?;
    Ok(all.into_iter().map(which).collect())
}

fn sent(hosts: &mut Hosts) -> Outcome<Vec<u64>> {
    counts(hosts, |[_, sent, ..]| sent)
}

fn sockets(hosts: &mut Hosts) -> Outcome<Vec<u64>> {
    counts(hosts, |[sockets, ..]| sockets)
}

fn link_names(hosts: &mut Hosts) -> Outcome<Vec<String>> {
    hosts.client.call((), |node, ()| {
        let explanation = node.endpoints[0].explain(MemoryType::Host, MemoryType::Host)?;
        Ok(explanation.links.iter().map(ToString::to_string).collect())
    })
}

fn long_transfers_take_every_link() -> Outcome {
    let mut hosts = connected(2, &[("net_devices", "all"), ("tcp_sockets", "1")])?;
    assert_eq!(link_names(&mut hosts)?, ["c1 to 10.0.1.1", "c2 to 10.0.2.1"]);
    round_trip(&mut hosts, 0, 100_000)?;
    assert_eq!(sockets(&mut hosts)?, [1, 0], "a light peer has a further socket");
    eventually("both links carry puts and gets", || {
        round_trip(&mut hosts, 1, LEN)?;
        let least = counts(&mut hosts, |[_, sent, received, _]| sent.min(received))?;
        Ok(least.iter().all(|&bytes| bytes > LEN as u64))
    })?;
    eventually("the idle peer has one socket", || {
        Ok(sockets(&mut hosts)?.iter().sum::<u64>() == 1)
    })?;
    round_trip(&mut hosts, 2, LEN)
}

fn a_slow_link_gets_little() -> Outcome {
    let mut hosts = connected(2, &[])?;
    let is_shaped = hosts.client.call((), |_, ()| {
        let shape = "qdisc add dev c1 root tbf rate 40mbit burst 128k latency 50ms";
        Ok(Command::new("tc").args(shape.split(' ')).status().is_ok_and(|it| it.success()))
    })?;
    if !is_shaped {
        return skip("`tc` cannot shape a link");
    }
    (0..8).try_for_each(|seed| round_trip(&mut hosts, seed, LEN))?;
    let sent = sent(&mut hosts)?;
    assert!(sent[0] < sent[1] / 2, "{sent:?}");
    warnings::allow(FAILED);
    Ok(())
}

fn net_devices_limits_what_is_dialled() -> Outcome {
    let mut hosts = connected(3, &[("net_devices", "c2,c3"), ("token", "secret")])?;
    assert_eq!(link_names(&mut hosts)?, ["c2 to 10.0.2.1", "c3 to 10.0.3.1"]);

    restart(&mut hosts.server, &[("token", "secret")])?;
    listen(&mut hosts.server, "*:7001")?;
    assert_error(
        hosts.dial("10.0.1.1:7001")?,
        ErrorKind::Unreachable,
        &["c1", "FERROLANE_NET_DEVICES"],
    );
    hosts.dial("10.0.3.1:7001")??;
    assert_eq!(link_names(&mut hosts)?, ["c3 to 10.0.3.1", "c2 to 10.0.2.1"]);

    // An interface that the setting allows may come later.
    ip(&mut hosts.client, "link set dev c1 down")?;
    restart(&mut hosts.client, &[("net_devices", "^c2"), ("token", "secret")])?;
    ip(&mut hosts.client, "link set dev c1 up")?;
    hosts.dial("10.0.1.1:7001")??;

    // The order of the list is that of the address.
    restart(&mut hosts.server, &[("net_devices", "s3,s2")])?;
    hosts.connect()??;
    assert_eq!(link_names(&mut hosts)?[0], "c3 to 10.0.3.1");
    Ok(())
}

fn work_leaves_a_failed_link_and_returns() -> Outcome {
    const ADDS: u64 = 3000;
    let mut hosts = connected(2, &[("net_devices", "all")])?;
    let key = hosts.server.expose_new(Kind::Heap, 8, Access::ReadWrite)?.key;
    let adding = hosts.client.start(key, |node, key| {
        let (endpoint, mut longest) = (&node.endpoints[0], Duration::ZERO);
        let (region, mut left) = (endpoint.import(&key)?, ADDS);
        let mut expected = endpoint.atomic(&region, AtomicOp::Or(0u64)).finish()?;
        while left > 0 {
            let started = Instant::now();
            assert_eq!(endpoint.atomic(&region, AtomicOp::Add(1u64)).finish()?, expected);
            (expected, longest) = (expected.wrapping_add(1), longest.max(started.elapsed()));
            left -= u64::from(endpoint.counters().links[1].sockets > 0);
        }
        Ok(longest)
    })?;
    thread::sleep(Duration::from_millis(100));
    ip(&mut hosts.server, "link set dev s1 down")?;
    println!("the longest atomic took {:.0?}", adding.wait()?);
    warnings::expect("c1 to 10.0.1.1")?;
    round_trip(&mut hosts, 1, LEN)?;
    // An import needs the control frames to have moved too.
    hosts.exercise(Kind::Heap)?;
    assert_eq!(counts(&mut hosts, |[.., failures]| failures)?, [1, 0]);

    ip(&mut hosts.server, "link set dev s1 up")?;
    let before = sent(&mut hosts)?[0];
    eventually("the link carries transfers again", || {
        round_trip(&mut hosts, 2, LEN)?;
        Ok(sent(&mut hosts)?[0] > before + MIB as u64)
    })?;
    warnings::allow(FAILED);
    Ok(())
}

/// A dialer with no `net_devices` cannot be dialled, and does not notice a failure while it is idle.
fn the_listener_reaches_a_dialer_whose_link_has_failed() -> Outcome {
    for client in [&[][..], &[("net_devices", "all")]] {
        let mut hosts = connected(2, client)?;
        if client.is_empty() {
            eventually("it has a standby", || Ok(sockets(&mut hosts)? == [1, 1]))?;
        }
        thread::sleep(Duration::from_millis(300));
        ip(&mut hosts.client, "link set dev c1 down")?;
        let sending = hosts.server.start((), |node, ()| {
            Ok(node.worker.accept().finish()?.send_sync(1, Slice::EMPTY).finish()?)
        })?;
        hosts
            .client
            .call((), |node, ()| Ok(node.worker.recv(1, Slice::EMPTY).finish().map(drop)?))?;
        sending.wait()?;
        warnings::expect("s1 to 10.0.1.2")?;
        warnings::allow(FAILED);
    }
    Ok(())
}

fn the_only_link_may_pause() -> Outcome {
    let mut hosts = connected(1, &[])?;
    let Hosts { client, server } = &mut hosts;
    ip(server, "link set dev s1 down")?;
    let key = server.expose_new(Kind::Heap, LEN, Access::ReadWrite)?.key;
    let putting = client.start(key, |node, key| {
        let (endpoint, data) = (&node.endpoints[0], filled(&node.context, Kind::Heap, 1, LEN)?);
        let put = endpoint.put(&data, &node.imports[0]);
        endpoint.import(&key)?;
        put.finish()?;
        let into = node.context.adopt(vec![0; LEN]);
        endpoint.get(&into, &node.imports[0]).finish()?;
        check_bytes("what came back", &into.to_vec()?, &contents(1, LEN))
    })?;
    thread::sleep(Duration::from_secs(2));
    ip(server, "link set dev s1 up")?;
    putting.wait()
}

/// The server's end then drops, with no word, what the client takes for a packet of the right size.
fn narrow_the_first_link(hosts: &mut Hosts) -> Outcome {
    ip(&mut hosts.client, "link set dev c1 gso_max_segs 1")?;
    ip(&mut hosts.server, "link set dev s1 mtu 1280")
}

fn a_link_that_drops_large_packets_is_left() -> Outcome {
    let mut hosts = connected(2, &[("net_devices", "all")])?;
    ip(&mut hosts.server, "route replace 10.0.1.0/24 dev s1 advmss 1460")?;
    narrow_the_first_link(&mut hosts)?;
    round_trip(&mut hosts, 1, 8)?;
    round_trip(&mut hosts, 2, MIB)?;
    warnings::expect("c1 to 10.0.1.1")?;
    warnings::allow(FAILED);
    Ok(())
}

fn with_only_such_a_link_the_error_names_it() -> Outcome {
    let mut hosts = connected(1, &[("timeout", "2s")])?;
    ip(&mut hosts.server, "route replace 10.0.1.0/24 dev s1 advmss 1460")?;
    narrow_the_first_link(&mut hosts)?;
    round_trip(&mut hosts, 1, 8)?;
    hosts.client.call((), |node, ()| {
        let put = node.endpoints[0].put(&node.context.adopt(vec![0; MIB]), &node.imports[0]);
        assert_error(put.finish(), ErrorKind::PeerFailed, &["c1 to 10.0.1.1", "MTU"]);
        Ok(())
    })
}

fn several_sockets_within_a_host(kind: Kind) -> Outcome {
    let mut pair = Pair::of(ferrolane::Context::new()?, Puppet::spawn(&Launch::new())?)?;
    let (mut local, mut window) = (pair.local(kind, LEN + 1)?, pair.window(kind, LEN + 1)?);
    eventually("it has four sockets", || {
        pair.put_and_get(&mut local, &mut window)?;
        Ok(pair.endpoint.counters().links[0].sockets == 4)
    })?;
    (0..3).try_for_each(|_| pair.put_and_get(&mut local, &mut window))
}

/// With several sockets open, a transfer of 16 MiB is staged in long fragments.
fn long_fragments(ours: Kind, theirs: Kind) -> Outcome {
    const LEN: usize = 35 * MIB;
    let mut pair = Pair::new(&Launch::new())?;
    let (mut local, mut window) = (pair.local(ours, LEN)?, pair.window(theirs, LEN)?);
    let served = |pair: &mut Pair| {
        pair.puppet.call((), |node, ()| {
            Ok(node.worker.metrics()?.traffic.inbound.iter().map(|it| it.operations).sum::<u64>())
        })
    };
    // The last fragment of each has a single byte or block.
    let blocks = ours.needs_gpu().then(|| Shape::blocks(512, (32 << 10) + 1, 6));
    for shape in blocks.into_iter().chain([Shape::whole(16 * MIB + 1)]) {
        for direction in [Put, Get] {
            local.refill()?;
            eventually("it takes five fragments", || {
                let before = served(&mut pair)?;
                pair.post(direction, &mut local, &mut window, &shape)?.wait_timeout(TIMEOUT)?;
                Ok(served(&mut pair)? == before + 5)
            })?;
            pair.check(&local, &window)?;
        }
    }
    Ok(())
}

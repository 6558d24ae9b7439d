//! What workers make of the transport: its ports, its rank, and its refusals.

use std::{collections::BTreeSet, fs, net::Ipv4Addr};

use ferrolane::{Context, ErrorKind, Protocol, Reason, Refusal};
use ferrolane_harness::{
    AREA, INTERFACE, Kind, Launch, Outcome, Pair, Puppet, Suite, TIMEOUT, assert_error, cases,
    rounds, skip, warnings,
};
use ferrolane_uct::Direction;

pub(crate) fn add(suite: &mut Suite) {
    suite.all_with(
        |case| case.set("ofi_devices", "lo"),
        |suite| {
            cases!(suite, [a_missing_libfabric_stops_nothing, loading_leaves_signals_alone]);
            cases!(
                suite,
                [wrong_names_are_refused_with_the_right_ones, it_loses_to_shm].between_hosts()
            );
        },
    );
    cases!(suite, [by_name_alone_only_loopback_opens].between_hosts().set("tls", "ofi,tcp"));
    cases!(
        suite,
        [it_loses_to_tcp].between_hosts().set("ofi_devices", INTERFACE).set("tls", "ofi,tcp")
    );
    for (name, provider) in [("tcp", "tcp"), ("udp_rxd", "udp;ofi_rxd")] {
        let case = suite.case(format!("transfers_are_direct_on_{name}"), || {
            transfers(Kind::Heap, Protocol::Direct)
        });
        case.between_hosts()
            .set("ofi_devices", "all")
            .set("tls", "ofi")
            .set("proto", "direct")
            .set("ofi_provider", provider);
    }
}

/// For a `libfabric.so.1` that takes GPU memory.
pub(crate) fn add_gpu_direct(suite: &mut Suite) {
    suite.all_with(
        |case| case.simulated(1).set("tls", "ofi,cuda_copy"),
        |suite| {
            suite
                .case("gpu_memory_moves_directly", || transfers(Kind::Cuda, Protocol::Direct))
                .set("ofi_gpu_direct", "always")
                .set("proto", "direct")
                .set("strict", "y");
            suite.case("software_providers_stage_gpu_memory", || {
                transfers(Kind::Cuda, Protocol::Staged)
            });
            cases!(
                suite,
                [refused_gpu_memory_is_staged_with_a_warning]
                    .set("ofi_gpu_direct", "always")
                    .env("STRICT_REFUSES_GPU", "y")
            );
        },
    );
}

pub(crate) fn refusal(context: &Context) -> Option<Refusal> {
    let ofi = context.transports().into_iter().find(|transport| &*transport.name == "ofi");
    ofi.expect("it is listed").refusal
}

pub(crate) fn require_libfabric() -> Outcome {
    refusal(&Context::builder().set("tls", "all").set("ofi_devices", "lo").build()?)
        .filter(|it| it.message.contains("cannot be loaded"))
        .map_or(Ok(()), skip)
}

/// The transports and protocols that have carried something.
pub(crate) fn used(pair: &Pair) -> BTreeSet<(String, Protocol)> {
    let paths = pair.endpoint.counters().paths.into_iter().filter(|path| path.operations > 0);
    paths.map(|path| (path.transport, path.protocol)).collect()
}

fn exercise(kind: Kind) -> Outcome<Pair> {
    require_libfabric()?;
    let mut pair = Pair::new(&Launch::new())?;
    every_shape(&mut pair, kind).map(|()| pair)
}

/// Puts or gets each one.
pub(crate) fn every_shape(pair: &mut Pair, kind: Kind) -> Outcome {
    let (mut local, mut window) = (pair.local(kind, AREA)?, pair.window(kind, AREA)?);
    for (round, direction) in
        rounds().into_iter().zip([Direction::Put, Direction::Get].into_iter().cycle())
    {
        println!("{direction:?}: {}", round.name);
        pair.transfer(direction, &mut local, &mut window, &round.shapes)?;
    }
    Ok(pair.endpoint.flush().wait_timeout(TIMEOUT)?)
}

fn transfers(kind: Kind, protocol: Protocol) -> Outcome {
    assert_eq!(used(&exercise(kind)?), [("ofi".into(), protocol)].into());
    Ok(())
}

fn refused_gpu_memory_is_staged_with_a_warning() -> Outcome {
    transfers(Kind::Cuda, Protocol::Staged)?;
    let warning = warnings::expect("falls back to staged over ofi")?;
    assert!(warning.text.contains("nvidia-peermem"), "{}", warning.text);
    Ok(())
}

fn it_loses_to_tcp() -> Outcome {
    let pair = exercise(Kind::Heap)?;
    assert_eq!(used(&pair), [("tcp".into(), Protocol::Message)].into());
    assert_never_chosen(&pair)
}

fn it_loses_to_shm() -> Outcome {
    require_libfabric()?;
    // With no `cma`, the heap is reached only by messages, which is `shm` at its slowest.
    let context = || Context::builder().set("tls", r"\shm,ofi").build();
    let mut puppet = Puppet::spawn(&Launch::in_this_process())?;
    puppet.call((), |node, ()| {
        *node = ferrolane_harness::Node::of(Context::builder().set("tls", r"\shm,ofi").build()?)?;
        Ok(())
    })?;
    let mut pair = Pair::of(context()?, puppet)?;
    let (mut local, mut window) = (pair.local(Kind::Heap, AREA)?, pair.window(Kind::Heap, AREA)?);
    pair.put_and_get(&mut local, &mut window)?;
    assert!(used(&pair).iter().all(|(transport, _)| transport == "shm"), "{:?}", used(&pair));
    assert_never_chosen(&pair)
}

fn assert_never_chosen(pair: &Pair) -> Outcome {
    let host = ferrolane::MemoryType::Host;
    let explanation = pair.endpoint.explain(host, host)?;
    assert!(explanation.paths.iter().all(|path| path.transport != "ofi"), "{explanation:#?}");
    let is_slower =
        |it: &ferrolane::Rejection| it.transport == "ofi" && it.reason == Reason::Slower;
    assert!(explanation.rejected.iter().any(is_slower), "{explanation:#?}");
    Ok(())
}

fn by_name_alone_only_loopback_opens() -> Outcome {
    require_libfabric()?;
    let worker = Context::builder().set("net_devices", "").build()?.worker()?;
    let tables =
        ["tcp", "tcp6", "udp", "udp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")));
    let tables = tables.into_iter().flatten().collect::<String>();
    let bound = tables.lines().filter_map(|line| line.split_whitespace().nth(1)?.split_once(':'));
    let loopback = format!("{:08X}", u32::from_ne_bytes(Ipv4Addr::LOCALHOST.octets()));
    assert_eq!(BTreeSet::from_iter(bound.map(|(address, _)| address)), [&*loopback].into());
    drop(worker);

    let mut puppet = Puppet::spawn(&Launch::new())?;
    let worker = Context::builder().set("tls", "ofi").build()?.worker()?;
    assert_error(
        worker.connect(&puppet.address()?),
        ErrorKind::NoPath,
        &["other_host", "FERROLANE_OFI_DEVICES"],
    );
    Ok(())
}

fn wrong_names_are_refused_with_the_right_ones() -> Outcome {
    require_libfabric()?;
    let with = |name: &str, value: &str| {
        Context::builder().set(name, value).build().map(|it| refusal(&it))
    };
    assert_eq!(with("ofi_devices", " NET0 , Lo ")?, None);
    assert_eq!(with("ofi_provider", " TCP ")?, None);
    for (name, value, words) in [
        ("ofi_devices", "lo,net1", ["no device `net1`", "lo, net0"]),
        ("ofi_provider", "carrier_pigeon", ["`carrier_pigeon` offers no", "fi_info"]),
    ] {
        let text = with(name, value)?.expect("it is refused").to_string();
        assert!(words.iter().all(|word| text.contains(word)), "{text}");
    }
    Ok(())
}

fn a_missing_libfabric_stops_nothing() -> Outcome {
    // The loader stops at the first file of the right name.
    let folder = ferrolane_harness::scratch();
    fs::write(folder.join("libfabric.so.1"), [])?;
    let mut pair = Pair::new(&Launch::new().env("LD_LIBRARY_PATH", folder))?;
    let refusal =
        pair.puppet.call((), |node, ()| Ok(refusal(&node.context)))?.expect("it is refused");
    assert!(
        refusal.reason == Reason::NoDevice && refusal.to_string().contains("install libfabric"),
        "{refusal}"
    );
    pair.puppet.call((), |_, ()| {
        let only_ofi = Context::builder().set("tls", "ofi").build();
        assert_error(only_ofi, ErrorKind::Config, &["`ofi` cannot be used", "install libfabric"]);
        Ok(())
    })?;
    let (mut local, mut window) = (pair.local(Kind::Host, 4096)?, pair.window(Kind::Host, 4096)?);
    pair.put_and_get(&mut local, &mut window)
}

/// Debian's libfabric takes these over when it is loaded.
fn loading_leaves_signals_alone() -> Outcome {
    require_libfabric()?;
    let _worker = Context::new()?.worker()?;
    let status = fs::read_to_string("/proc/self/status")?;
    let caught =
        status.lines().find_map(|line| line.strip_prefix("SigCgt:")).expect("Linux lists them");
    let caught = u64::from_str_radix(caught.trim(), 16)?;
    for signal in [libc::SIGINT, libc::SIGILL, libc::SIGABRT, libc::SIGTERM] {
        assert_eq!(caught >> (signal - 1) & 1, 0, "signal {signal} is caught");
    }
    Ok(())
}

//! Hosts with two adapters and no setting for them, as `posing.c` presents them.

use std::{
    collections::BTreeSet,
    env, fs,
    net::Ipv4Addr,
    process::{self, Command},
    ptr::null_mut,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};

use ferrolane::{Access, Context, LinkCount, MemoryType, Protocol, Reason};
use ferrolane_harness::{
    AREA, Case, INTERFACE, Kind, Launch, Node, Outcome, Pair, Shape, Suite, TIMEOUT, cases,
    eventually, warnings,
};
use ferrolane_uct::{
    Direction::{Get, Put},
    Operation,
};

use crate::{
    registrations::counter,
    unasked::{elsewhere, libfabric_is_not_loaded_without_a_use, make_adapter},
    workers::{every_shape, refusal, used},
};

const MIB: usize = 1 << 20;

fn posing<'a>(case: &'a mut Case, provider: &str) -> &'a mut Case {
    case.between_hosts().env("POSING_AS", provider)
}

pub(crate) fn add(suite: &mut Suite) {
    for provider in ["verbs", "efa", "cxi"] {
        let add = |suite: &mut Suite| {
            cases!(suite, [payload_takes_the_adapters_with_no_setting]);
            cases!(suite, [an_adapter_that_leads_nowhere_leaves_it_to_tcp].set("timeout", "1s"));
        };
        suite.group(provider, |suite| suite.all_with(|case| posing(case, provider), add));
    }
    suite.all_with(
        |case| posing(case, "verbs"),
        |suite| {
            cases!(
                suite,
                [
                    a_light_peer_has_one_lane_and_a_heavy_one_both,
                    explain_and_the_counters_name_each_lane,
                    a_slow_lane_gets_less,
                    a_lane_that_never_connects_holds_nothing_up,
                    work_leaves_a_failed_lane_and_returns,
                    work_leaves_a_silent_lane_before_the_adapter_gives_up,
                    a_transfer_outlasts_the_failure_of_every_lane,
                    unasked_atomics_stay_on_tcp,
                    a_peer_of_this_host_pins_nothing,
                    a_cache_that_is_running_is_refused,
                    libfabric_is_not_loaded_without_a_use,
                ]
            );
            cases!(suite, [messages_take_adapters_that_are_named].set("ofi_devices", "all"));
            cases!(suite, [gpu_memory_costs_no_descriptor].simulated(1).set("strict", "y"));
            cases!(suite, [gpu_memory_moves].simulated(1).env("POSING_REFUSES_DMA_BUFS", "y"));
            cases!(
                suite,
                [a_gpu_that_cannot_flush_is_staged].simulated(1).env("SIM_CUDA_LACKS", "117,118")
            );
        },
    );
    suite.all_with(
        |case| posing(case, "efa").simulated(1).env("SIM_CUDA_LACKS", "118"),
        |suite| cases!(suite, [a_gpu_that_keeps_no_order_is_flushed].env("POSING_HOLDS_PUTS", "y")),
    );
}

/// Gives this host a second subnet, and so a second adapter.
fn node() -> Outcome<Node> {
    let address = format!("{}/8", Ipv4Addr::from_bits(11 << 24 | process::id()));
    let added = Command::new("ip").args(["address", "add", &address, "dev", INTERFACE]).status()?;
    assert!(added.success());
    Node::of(elsewhere()?)
}

/// The peer's first adapter is on the subnet of our second.
fn pair() -> Outcome<Pair> {
    make_adapter()?;
    let puppet = Launch::new().env("POSING_BACKWARDS", "y").spawn((), |()| node())?;
    Pair::of(node()?.context, puppet.into())
}

/// What each adapter has taken since the last call.
fn bytes_by_adapter() -> [usize; 2] {
    let first: *const AtomicU32 = counter(c"posing_bytes");
    // SAFETY: it is an array of more than two.
    [0, 1].map(|at| unsafe { &*first.add(at) }.swap(0, SeqCst) as usize)
}

fn of_adapters(pair: &Pair) -> Vec<LinkCount> {
    let links = pair.endpoint.counters().links.into_iter();
    links.filter(|it| it.link.interface.starts_with("mlx5_")).collect()
}

fn is_direct(pair: &Pair) -> bool {
    used(pair) == [("ofi".into(), Protocol::Direct)].into()
}

fn put_and_get(pair: &mut Pair, kind: Kind, len: usize) -> Outcome {
    let (mut local, mut window) = (pair.local(kind, len)?, pair.window(kind, len)?);
    pair.put_and_get(&mut local, &mut window)
}

fn carrier(pair: &Pair) -> Outcome<String> {
    let explanation = pair.endpoint.explain(MemoryType::Host, MemoryType::Host)?;
    let inline = explanation.paths.into_iter().find(|path| path.protocol == Protocol::Inline);
    Ok(inline.expect("short messages have a path").transport)
}

fn payload_takes_the_adapters_with_no_setting() -> Outcome {
    let mut pair = pair()?;
    put_and_get(&mut pair, Kind::Heap, MIB)?;
    assert!(is_direct(&pair), "{:?}", used(&pair));
    every_shape(&mut pair, Kind::Heap)?;
    assert_eq!(carrier(&pair)?, "tcp");
    assert_eq!(env::var_os("FI_MR_CACHE_MAX_COUNT"), None, "a child would inherit it");

    let transports = pair.context.transports();
    let nics = transports.iter().flat_map(|it| &it.caps.nics);
    let subnets = nics.filter_map(|nic| Some(nic.details.split_once(" on ")?.1));
    assert_eq!(subnets.collect::<BTreeSet<_>>(), ["10.0.0.0/8", "11.0.0.0/8"].into());
    Ok(())
}

fn messages_take_adapters_that_are_named() -> Outcome {
    let mut pair = pair()?;
    assert_eq!(carrier(&pair)?, "ofi");
    every_shape(&mut pair, Kind::Heap)
}

fn an_adapter_that_leads_nowhere_leaves_it_to_tcp() -> Outcome {
    let mut pair = pair()?;
    fn cut() -> Outcome {
        // Only `verbs` makes connections. The others find out when an operation fails.
        let is_verbs = env::var("POSING_AS")? == "verbs";
        counter(if is_verbs { c"posing_silent" } else { c"posing_down" }).store(0b11, SeqCst);
        Ok(())
    }
    cut()?;
    pair.puppet.call((), |_, ()| cut())?;
    put_and_get(&mut pair, Kind::Heap, MIB)?;
    warnings::expect("libfabric did not reach the peer")?;
    warnings::allow("libfabric did not reach the peer");

    let mut send = pair.endpoint.send(1, &pair.context.adopt(vec![7; MIB]))?;
    pair.puppet.call((), |node, ()| {
        let buffer = node.context.adopt(vec![0; MIB]);
        node.worker.recv(1, &buffer)?.wait_timeout(TIMEOUT)?;
        assert_eq!(buffer.to_vec()?, vec![7; MIB]);
        Ok(())
    })?;
    send.wait_timeout(TIMEOUT)?;
    assert!(used(&pair).iter().all(|(transport, _)| transport == "tcp"), "{:?}", used(&pair));
    Ok(())
}

/// Moves 8 MiB at a time until both adapters take a fair share.
fn assert_spreads(pair: &mut Pair) -> Outcome {
    let (mut local, mut window) =
        (pair.local(Kind::Heap, 8 * MIB)?, pair.window(Kind::Heap, 8 * MIB)?);
    eventually("each adapter takes a quarter", || {
        bytes_by_adapter();
        pair.put_and_get(&mut local, &mut window)?;
        Ok(bytes_by_adapter().iter().all(|&bytes| bytes >= 4 * MIB))
    })
}

fn a_light_peer_has_one_lane_and_a_heavy_one_both() -> Outcome {
    let mut pair = pair()?;
    // This has the first lane connected, however long that takes.
    put_and_get(&mut pair, Kind::Heap, 64 << 10)?;
    bytes_by_adapter();
    for _ in 0..4 {
        put_and_get(&mut pair, Kind::Heap, 64 << 10)?;
    }
    let mut bytes = bytes_by_adapter();
    bytes.sort();
    assert!(bytes[0] < 64 << 10 && bytes[1] >= 512 << 10, "{bytes:?}");
    assert_spreads(&mut pair)?;

    let (mut local, mut window) =
        (pair.local(Kind::Heap, 4 * MIB)?, pair.window(Kind::Heap, 4 * MIB)?);
    let pieces = |first: usize| {
        Vec::from_iter((0..2048usize).map(|n| ferrolane::Piece::new(first + n * 2048, 1000)))
    };
    let list = [Shape::Pieces(pieces(0), pieces(7))];
    eventually("a list takes both adapters", || {
        pair.transfer(Put, &mut local, &mut window, &list)?;
        Ok(bytes_by_adapter().iter().all(|&bytes| bytes >= 256 << 10))
    })
}

fn explain_and_the_counters_name_each_lane() -> Outcome {
    let mut pair = pair()?;
    let mut links = pair.endpoint.explain(MemoryType::Host, MemoryType::Host)?.links;
    links.retain(|link| link.interface != INTERFACE);
    let peers = BTreeSet::from_iter(links.iter().map(|link| link.peer));
    let pid = pair.puppet.pid();
    assert_eq!(peers, [10, 11].map(|net| Ipv4Addr::from_bits(net << 24 | pid).into()).into());

    assert_spreads(&mut pair)?;
    let counts = of_adapters(&pair);
    assert!(counts.len() == 2 && counts.iter().all(|it| links.contains(&it.link)), "{counts:?}");
    assert!(counts.iter().all(|it| (it.sockets, it.failures) == (1, 0)), "{counts:?}");
    let moved: u64 = pair.endpoint.counters().paths.iter().map(|path| path.bytes).sum();
    assert_eq!(counts.iter().map(|it| it.sent).sum::<u64>(), moved / 2);
    assert_eq!(counts.iter().map(|it| it.received).sum::<u64>(), moved / 2);

    pair.endpoint.clone().close().wait_timeout(TIMEOUT)?;
    assert_eq!(of_adapters(&pair).iter().map(|it| it.sent + it.received).sum::<u64>(), moved);
    Ok(())
}

fn a_slow_lane_gets_less() -> Outcome {
    let mut pair = pair()?;
    assert_spreads(&mut pair)?;
    counter(c"posing_slow").store(0b01, SeqCst);
    let (mut local, mut window) =
        (pair.local(Kind::Heap, 2 * MIB)?, pair.window(Kind::Heap, 2 * MIB)?);
    let mut in_a_row = 0;
    eventually("the slow adapter takes under a quarter, three times in a row", || {
        pair.transfer(Put, &mut local, &mut window, &[Shape::whole(2 * MIB)])?;
        in_a_row = if bytes_by_adapter()[0] < MIB / 2 { in_a_row + 1 } else { 0 };
        Ok(in_a_row == 3)
    })
}

fn a_lane_that_never_connects_holds_nothing_up() -> Outcome {
    let mut pair = pair()?;
    for silent in [0, 1] {
        counter(c"posing_silent").store(1 << silent, SeqCst);
        pair.endpoint = pair.worker.connect(&pair.puppet.address()?)?;
        put_and_get(&mut pair, Kind::Heap, 4096)?;
        put_and_get(&mut pair, Kind::Heap, 4 * MIB)?;
        assert!(is_direct(&pair) && bytes_by_adapter()[silent] == 0);
    }
    Ok(())
}

fn work_leaves_a_failed_lane_and_returns() -> Outcome {
    let mut pair = pair()?;
    let (mut local, mut window) =
        (pair.local(Kind::Heap, 8 * MIB)?, pair.window(Kind::Heap, 8 * MIB)?);
    for (down, direction) in [(0, Put), (1, Get), (1, Put), (0, Get)] {
        assert_spreads(&mut pair)?;
        local.refill()?;
        let mut request = pair.post(direction, &mut local, &mut window, &Shape::whole(8 * MIB))?;
        counter(c"posing_down").store(1 << down, SeqCst);
        request.wait_timeout(TIMEOUT)?;
        pair.check(&local, &window)?;
        pair.put_and_get(&mut local, &mut window)?;
        put_and_get(&mut pair, Kind::Heap, 4096)?;
        counter(c"posing_down").store(0, SeqCst);
    }
    assert!(is_direct(&pair), "{:?}", used(&pair));
    assert!(of_adapters(&pair).iter().all(|link| link.failures > 0), "{:?}", of_adapters(&pair));
    warnings::expect("to other adapters").map(drop)
}

fn work_leaves_a_silent_lane_before_the_adapter_gives_up() -> Outcome {
    let mut pair = pair()?;
    for silent in [0, 1] {
        assert_spreads(&mut pair)?;
        counter(c"posing_stuck").store(1 << silent, SeqCst);
        // A short one takes the first lane, and leaves the other idle.
        put_and_get(&mut pair, Kind::Heap, 4096)?;
        eventually("the lane has failed", || {
            put_and_get(&mut pair, Kind::Heap, 8 * MIB)?;
            Ok(of_adapters(&pair).iter().filter(|link| link.failures > 0).count() > silent)
        })?;
        counter(c"posing_stuck").store(0, SeqCst);
    }
    assert!(is_direct(&pair), "{:?}", used(&pair));
    warnings::expect("it has stopped answering").map(drop)
}

fn a_transfer_outlasts_the_failure_of_every_lane() -> Outcome {
    let mut pair = pair()?;
    assert_spreads(&mut pair)?;
    let (mut local, mut window) = (pair.local(Kind::Heap, MIB)?, pair.window(Kind::Heap, MIB)?);
    counter(c"posing_down").store(0b11, SeqCst);
    let mut request = pair.post(Put, &mut local, &mut window, &Shape::whole(MIB))?;
    eventually("both lanes have failed", || {
        Ok(of_adapters(&pair).iter().all(|link| link.failures > 0))
    })?;
    counter(c"posing_down").store(0, SeqCst);
    request.wait_timeout(TIMEOUT)?;
    pair.check(&local, &window)?;
    assert!(is_direct(&pair), "{:?}", used(&pair));
    warnings::expect("to other adapters").map(drop)
}

/// There they survive the failure of a link.
fn unasked_atomics_stay_on_tcp() -> Outcome {
    make_adapter()?;
    let transports = node()?.context.transports();
    let ofi = transports.iter().find(|it| !it.caps.nics.is_empty()).expect("it has adapters");
    assert!(ofi.caps.links.iter().all(|link| link.operation != Operation::Atomic));
    Ok(())
}

fn a_peer_of_this_host_pins_nothing() -> Outcome {
    make_adapter()?;
    let context = Context::new()?;
    let (one, other) = (context.worker()?, context.worker()?);
    let endpoint = one.connect(&other.address())?;
    let explanation = endpoint.explain(MemoryType::Host, MemoryType::Host)?;
    let ofi = explanation.rejected.iter().find(|it| it.transport == "ofi").expect("it is not used");
    assert!(ofi.message.contains("only between hosts"), "{ofi}");

    let registered = counter(c"posing_registered").load(SeqCst);
    let mut receive = other.recv(1, &context.adopt(vec![0; AREA]))?;
    endpoint.send(1, &context.adopt(vec![1; AREA]))?.wait_timeout(TIMEOUT)?;
    receive.wait_timeout(TIMEOUT)?;
    assert_eq!(counter(c"posing_registered").load(SeqCst), registered);
    Ok(())
}

/// As when MPI has started libfabric first.
fn a_cache_that_is_running_is_refused() -> Outcome {
    make_adapter()?;
    // SAFETY: that is the function's type, and the library stays loaded.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new("libfabric.so.1")?));
        let list =
            library.get::<unsafe extern "C" fn(*mut *mut u8, *mut i32) -> i32>("fi_getparams")?;
        assert_eq!(list(&mut null_mut(), &mut 0), 0);
    }
    let refusal = refusal(&Context::new()?).expect("it is refused");
    assert_eq!(refusal.reason, Reason::Disabled);
    assert!(refusal.to_string().contains("set FI_MR_CACHE_MAX_COUNT=0"), "{refusal}");
    Ok(())
}

fn gpu_memory_moves() -> Outcome {
    let mut pair = pair()?;
    put_and_get(&mut pair, Kind::Cuda, MIB)?;
    assert!(is_direct(&pair), "{:?}", used(&pair));
    Ok(())
}

fn gpu_memory_costs_no_descriptor() -> Outcome {
    let mut pair = pair()?;
    every_shape(&mut pair, Kind::Cuda)?;
    let buffer = pair.context.alloc(MemoryType::Cuda, MIB)?;
    let before = counter(c"posing_dma_bufs").load(SeqCst);
    let expose = |n: usize| pair.worker.expose(buffer.slice(n * 5000, 5000), Access::ReadWrite);
    let _regions = (0..20).map(expose).collect::<Result<Vec<_>, _>>()?;
    assert!(counter(c"posing_dma_bufs").load(SeqCst) >= before + 40);
    for entry in fs::read_dir("/proc/self/fd")? {
        let target = fs::read_link(entry?.path()).unwrap_or_default();
        assert!(!target.to_string_lossy().contains("dmabuf"), "{target:?}");
    }
    Ok(())
}

fn a_gpu_that_keeps_no_order_is_flushed() -> Outcome {
    let mut pair = pair()?;
    for len in [1, 100 << 10, MIB, 4 * MIB] {
        put_and_get(&mut pair, Kind::Cuda, len)?;
        assert_eq!(counter(c"posing_unflushed").load(SeqCst), 0);
    }
    assert!(is_direct(&pair), "{:?}", used(&pair));
    Ok(())
}

fn a_gpu_that_cannot_flush_is_staged() -> Outcome {
    let mut pair = pair()?;
    put_and_get(&mut pair, Kind::Cuda, MIB)?;
    assert_eq!(counter(c"posing_dma_bufs").load(SeqCst), 0);
    warnings::expect("neither orders nor flushes")?;
    warnings::allow("neither orders nor flushes");
    Ok(())
}

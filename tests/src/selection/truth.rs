//! The path that `explain` gives, and that a warning names, is the path that the counters record.

use std::env;

use fastrand::Rng;
use ferrolane::{
    Access, Address, AtomicOp, Buffer, Context, ErrorKind, Key, MemoryType, Protocol, Reason,
    uct::{Identity, Uuid},
};
use ferrolane_harness::{
    Kind, Launch, Node, Outcome, Pair, Puppet, Suite, assert_error, cases, fail, rng, scratch,
    warnings,
};
use serde::{Deserialize, Serialize};

use super::machines::{self, ADAPTER};
use crate::{
    allocators::program::Allocator,
    support::{Finish, MIB, assert_rejected, assert_used, path, put_path},
};

/// How many machines a run tries, unless `FERROLANE_TEST_MACHINES` says otherwise.
const MACHINES: usize = 8;
const BUFFERS_PER_MACHINE: usize = 4;
const LEN: usize = MIB + 4096;
const PEER_ACCESS: &str = "SIM_CUDA_PEER_ACCESS";

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [on_random_machines].simulated(1));
    cases!(
        suite,
        [a_warning_names_the_path_that_the_peer_accepts].simulated(2).env(PEER_ACCESS, "0")
    );
    cases!(
        suite,
        [a_transport_that_would_carry_staged_bytes_is_only_slower, a_prediction_follows_the_size]
            .gpu()
    );
    cases!(suite, [a_stopped_peer_is_a_time_out].set("timeout", "1s"));
    cases!(suite, [a_view_is_ranked_by_its_runs]);
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
enum Memory {
    Host(Kind),
    Gpu(Allocator, u32),
}

impl Memory {
    fn draw(rng: &mut Rng, gpus: u32) -> Self {
        use Allocator::{DefaultPool, Malloc, Managed, Pool, PrivateVmm, Vmm};
        let allocators = [Malloc, Malloc, Vmm, Pool, PrivateVmm, DefaultPool, Managed];
        match rng.u8(..5) {
            0 | 1 => Self::Host(one_of(rng, &[Kind::Host, Kind::Heap, Kind::Pinned])),
            _ => Self::Gpu(one_of(rng, &allocators), rng.u32(..gpus)),
        }
    }

    fn allocate(self, context: &Context) -> Outcome<Buffer> {
        match self {
            Self::Host(kind) => kind.allocate(context, LEN),
            Self::Gpu(allocator, ordinal) => allocator.buffer(context, ordinal, LEN),
        }
    }
}

fn one_of<T: Copy>(rng: &mut Rng, all: &[T]) -> T {
    all[rng.usize(..all.len())]
}

/// Draws one side's settings. Who copies within a shared GPU depends on timing, so that is fixed.
fn draw_settings(rng: &mut Rng) -> [(&'static str, &'static str); 4] {
    let protocols = [
        "direct",
        "mapped",
        "peer_copy",
        "message",
        "staged",
        "copied",
        "rndv_get",
        "rndv_put",
        "rndv_map",
        "rndv_staged",
    ];
    let proto = if rng.u8(..3) == 0 { one_of(rng, &protocols) } else { "auto" };
    let (wake_gpu, mode) = (one_of(rng, &["n", "y"]), one_of(rng, &["kernel", "calls"]));
    [("proto", proto), ("wake_gpu", wake_gpu), ("cuda_copy_mode", mode), ("shared_gpu", "own")]
}

fn on_random_machines() -> Outcome {
    const TRANSPORTS: [&str; 8] = [
        "all",
        "all",
        "^cma",
        "^cuda_ipc",
        r"\shm,cuda",
        "tcp,cuda",
        "tcp,cuda_copy",
        "cma,shm:aux,cuda_copy",
    ];
    let machines = env::var("FERROLANE_TEST_MACHINES").map_or(Ok(MACHINES), |it| it.parse())?;
    let mut rng = rng();
    warnings::allow("falls back to");
    for number in 0..machines {
        let (mut gpus, peer_access) = (rng.u32(1..=3), one_of(&mut rng, &["0", "1"]));
        let mut launch = Launch::new().env("SIM_CUDA_GPUS", gpus.to_string());
        let described = rng.bool().then(|| one_of(&mut rng, &machines::MACHINES));
        if let Some((_, xml)) = described {
            let (machine, variables) = machines::present(xml, &scratch().join(number.to_string()))?;
            launch = variables.into_iter().fold(launch, |it, (name, value)| it.env(name, value));
            gpus = machine.gpus.len() as u32;
        }
        let (has_adapter, is_elsewhere) = (rng.u8(..3) == 0, rng.u8(..5) == 0);
        let tls = if is_elsewhere { "all" } else { one_of(&mut rng, &TRANSPORTS) };
        let settings = [draw_settings(&mut rng), draw_settings(&mut rng)];
        println!(
            "{:?}, {gpus} GPUs, peer access {peer_access}, adapter {has_adapter}, \
             two hosts {is_elsewhere}, tls {tls}, {settings:?}",
            described.map(|it| it.0)
        );
        let launch = launch.env(PEER_ACCESS, peer_access).set("tls", tls);
        let [ours, theirs] = [(settings[0], false), (settings[1], is_elsewhere)].map(|side| {
            let launch =
                side.0.iter().fold(launch.clone(), |it, (name, value)| it.set(name, value));
            launch.spawn((has_adapter, side.1), start_side).map(Puppet::from)
        });
        let mut sides = Sides { ours: ours?, theirs: theirs? };
        let address = sides.theirs.address()?;
        sides.ours.call(address, |node, address: Address| {
            node.endpoints.push(node.worker.connect(&address)?);
            Ok(())
        })?;
        for _ in 0..BUFFERS_PER_MACHINE {
            let memory = [Memory::draw(&mut rng, gpus), Memory::draw(&mut rng, gpus)];
            println!("  {memory:?}");
            sides.compare(memory, &mut rng)?;
        }
    }
    Ok(())
}

fn start_side((has_adapter, is_elsewhere): (bool, bool)) -> Outcome<Node> {
    let builder = if has_adapter { machines::with_rival(ADAPTER) } else { Context::builder() };
    let own = Identity::current()?;
    let host = if is_elsewhere { Uuid::random()? } else { own.host };
    Node::of(builder.identity(Identity { host, ..own }).build()?)
}

/// A process reads its machine once, so both sides are peers of the case.
struct Sides {
    ours: Puppet,
    theirs: Puppet,
}

/// An operation, the sizes of a path, and its transport and protocol.
type Row = (String, usize, usize, (String, String));

impl Sides {
    /// Runs each operation at both ends of each explained range, and at a size between them.
    fn compare(&mut self, [local, remote]: [Memory; 2], rng: &mut Rng) -> Outcome {
        let key = self.theirs.call(remote, |node, memory| {
            let buffer = memory.allocate(&node.context)?;
            let region = node.worker.expose(&buffer, Access::ReadWrite)?;
            node.buffers.insert(0, buffer);
            Ok(node.regions.entry(0).insert_entry(region).get().key())
        })?;
        let rows = self.ours.call((local, key), explain_afresh)?;
        for op in ["put", "get", "send"] {
            assert!(rows.iter().any(|row| row.0 == op), "no path for a {op}: {rows:?}");
        }
        for (op, from, to, explained) in rows.into_iter().filter(|row| row.1 <= LEN) {
            let (from, to) = (from.max(1), to.min(LEN));
            for size in [from, rng.usize(from..=to.max(from)), to]
                .into_iter()
                .filter(|it| (from..=to).contains(it))
            {
                let receive = (op == "send").then(|| {
                    self.theirs.start(size, |node, size| {
                        Ok(node.worker.recv(1, node.buffers[&0].slice(0, size)).finish()?.len)
                    })
                });
                let recorded = self.ours.call((op.clone(), size), run)?;
                receive.map(|it| it?.wait()).transpose()?;
                if recorded != explained {
                    return fail(format!(
                        "a {op} of {size} bytes took {recorded:?}, not {explained:?}"
                    ));
                }
            }
        }
        Ok(())
    }
}

fn explain_afresh(node: &mut Node, (memory, key): (Memory, Key)) -> Outcome<Vec<Row>> {
    let (buffer, region) = (memory.allocate(&node.context)?, node.endpoints[0].import(&key)?);
    // A link counts the trials' packets too.
    let counted = || {
        let mut counters = node.endpoints[0].counters();
        counters.links.clear();
        counters
    };
    let before = counted();
    let explanation = region.explain(&buffer)?;
    assert_eq!(counted(), before, "explaining was counted");
    // A new lease has learned nothing from `explain`, and must come to the same path by itself.
    node.imports = vec![region, node.endpoints[0].import(&key)?];
    node.buffers.insert(0, buffer);
    let paths = explanation.paths.into_iter();
    Ok(paths
        .map(|it| (it.op.into(), it.from, it.to, (it.transport, it.protocol.to_string())))
        .collect())
}

/// Runs one operation, and gives the transport and the protocol that it was counted for.
fn run(node: &mut Node, (op, size): (String, usize)) -> Outcome<(String, String)> {
    let (endpoint, local) = (&node.endpoints[0], node.buffers[&0].slice(0, size));
    let region = &node.imports[size % 2];
    let before = endpoint.counters().paths;
    match &*op {
        "put" => endpoint.put(local, region).finish()?,
        "get" => endpoint.get(local, region).finish()?,
        "send" => endpoint.send(1, local).finish()?,
        _ => _ = endpoint.atomic(region, AtomicOp::Add(1u64)).finish()?,
    }
    let mut counted = endpoint.counters().paths;
    counted.retain(|path| !before.contains(path));
    assert_eq!(counted.len(), 1, "{counted:?}");
    Ok((counted[0].transport.clone(), counted[0].protocol.to_string()))
}

/// The peer cannot reach our GPU either, but only it can find that out.
fn a_warning_names_the_path_that_the_peer_accepts() -> Outcome {
    let mut pair = Pair::new(&Launch::new())?;
    let local = pair.context.alloc_on(MemoryType::Cuda, MIB, 1)?;
    let window = pair.window(Kind::Cuda, MIB)?;
    pair.endpoint.put(&local, &window.region).finish()?;
    assert_used(&pair.endpoint, &[("shm", Protocol::Staged)]);
    let warning = warnings::expect("no_peer_access")?.text;
    assert!(warning.contains("falls back to staged over shm"), "{warning}");

    let window = pair.window(Kind::Cuda, MIB)?;
    let explanation = window.region.explain(&local)?;
    for path in explanation.paths.iter().filter(|path| path.op != "atomic") {
        assert!(matches!(path.protocol, Protocol::Staged | Protocol::RndvStaged), "{path:?}");
        assert_eq!(path.fallback.as_ref().map(|it| it.reason), Some(Reason::NoPeerAccess));
    }
    Ok(())
}

fn a_transport_that_would_carry_staged_bytes_is_only_slower() -> Outcome {
    let mut pair = Pair::new(&Launch::new())?;
    let (local, window) = (pair.local(Kind::Cuda, MIB)?, pair.window(Kind::Cuda, MIB)?);
    let explanation = window.region.explain(&local.buffer)?;
    for transport in ["tcp", "cma"] {
        assert_rejected(&explanation.rejected, transport, Reason::Slower);
    }
    Ok(())
}

fn a_stopped_peer_is_a_time_out() -> Outcome {
    let mut pair = Pair::new(&Launch::new())?;
    let (local, window) = (pair.local(Kind::Host, MIB)?, pair.window(Kind::Host, MIB)?);
    pair.puppet.stop()?;
    assert_error(window.region.explain(&local.buffer), ErrorKind::Timeout, &["did not answer"]);
    pair.puppet.resume()?;
    assert_eq!(put_path(&window.region.explain(&local.buffer)?), ("shm", Protocol::Direct));
    pair.check(&local, &window)
}

/// `cma` takes each run of a view as a piece, which makes it dearer than it is for the array.
fn a_view_is_ranked_by_its_runs() -> Outcome {
    let mut pair = Pair::new(&Launch::new())?;
    let (array, window) = (pair.local(Kind::Heap, 2 * MIB)?.buffer, pair.window(Kind::Heap, MIB)?);
    let view = array.view(0, 8, &[MIB / 8], &[16])?;
    let (of_array, of_view) = (window.region.explain(&array)?, window.region.explain(&view)?);
    assert_ne!(put_path(&of_view), put_path(&of_array));
    pair.endpoint.put(&view, &window.region).finish()?;
    assert_used(&pair.endpoint, &[put_path(&of_view)]);
    Ok(())
}

/// The price of a path that needs the peer allows for one that is asleep, and its prediction does not.
fn a_prediction_follows_the_size() -> Outcome {
    let mut pair = Pair::new(&Launch::new())?;
    let (local, window) = (pair.local(Kind::Heap, MIB)?, pair.window(Kind::Cuda, MIB)?);
    let explanation = window.region.explain(&local.buffer)?;
    for path in &explanation.paths {
        let starts = Vec::from_iter(path.predicted.iter().map(|it| it.from));
        assert!(starts[0] == path.from && starts.is_sorted(), "{path:?}");
        assert!(starts[starts.len() - 1] <= path.to, "{path:?}");
        assert!(path.time_ns(path.from) < path.time_ns(path.to), "{path:?}");
    }
    let put = path(&explanation, "put", 4096);
    assert!(put.time_ns(4096) < put.cost.time_ns(4096, 1) / 2.0, "{put:?}");
    let send = path(&explanation, "send", 8);
    assert!(send.time_ns(8) > 10.0 * send.cost.time_ns(8, 1), "it is copied to the GPU: {send:?}");
    Ok(())
}

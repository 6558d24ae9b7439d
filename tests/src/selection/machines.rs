//! Selection on a table of simulated machines. It must do what `Machine::explain` predicts.

use std::{env, ffi::OsString, fs, path::Path as FilePath};

use ferrolane::{
    Context, ContextBuilder, Protocol,
    topology::{Machine, Path},
    uct::{CopyPool, Cost, MemoryTypes, Nic},
};
use ferrolane_harness::{
    Kind, Launch, Mock, Node, Outcome, Pair, Suite, cases, eventually, scratch, skip, warnings,
};
use ferrolane_sim_cuda::Simulator;
use nix::{sched::sched_getaffinity, unistd::Pid};

use crate::streams::side::UserStream;
use crate::support::{Finish, MIB, assert_used, builtin, path};

pub(super) const NVSWITCH: &str = include_str!("../../../topology/tests/machines/nvswitch.xml");
const PCIE_ONLY: &str = include_str!("../../../topology/tests/machines/pcie_only.xml");
pub(super) const MACHINES: [(&str, &str); 5] = [
    ("one_gpu", include_str!("../../../topology/tests/machines/one_gpu.xml")),
    ("pcie_only", PCIE_ONLY),
    ("nvlink_pairs", include_str!("../../../topology/tests/machines/nvlink_pairs.xml")),
    ("nvswitch", NVSWITCH),
    ("four_adapters", include_str!("../../../topology/tests/machines/four_adapters.xml")),
];
pub(super) const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
const HUGE: usize = 1 << 30;

pub(super) fn add(suite: &mut Suite) {
    for (name, xml) in MACHINES {
        suite.group(name, |suite| {
            suite.case("is_read_as_described", || is_read_as_described(xml)).simulated(1);
            let case = suite.case("takes_the_predicted_paths", || takes_the_predicted_paths(xml));
            case.simulated(1).env(VISIBLE, "0");
        });
    }
    cases!(
        suite,
        [the_driver_alone_tells_of_nvlink].simulated(2).env("SIM_CUDA_PEER_ATOMICS", "1")
    );
    cases!(
        suite,
        [
            a_graph_takes_the_path_that_needs_no_host,
            the_machine_is_read_outside_the_workers_lock,
            host_copies_follow_the_gpus_link,
            nvml_lists_the_gpus_where_sysfs_does_not,
        ]
        .simulated(1)
        .env(VISIBLE, "0")
    );
    cases!(suite, [copy_threads_stay_on_the_gpus_node].simulated(1).env(VISIBLE, "2"));
}

/// The machine, and the variables with which a process finds it in `root`.
pub(super) fn present(
    xml: &str,
    root: &FilePath,
) -> Outcome<(Machine, Vec<(&'static str, OsString)>)> {
    let machine = Machine::from_lstopo(xml)?;
    let variables = ferrolane_sim_cuda::present(&machine, root)?;
    Ok((machine, variables))
}

/// Gives the variables to this process, before it loads the driver, and to its later peers.
pub(super) fn adopt(variables: impl IntoIterator<Item = (&'static str, OsString)>) {
    // SAFETY: a case starts with one thread.
    variables.into_iter().for_each(|(name, value)| unsafe { env::set_var(name, value) });
}

fn move_to(xml: &str) -> Outcome<Machine> {
    let (machine, variables) = present(xml, &scratch().join("root"))?;
    adopt(variables);
    Ok(machine)
}

/// The price of the transport `rival`, and whether it says that it uses an adapter.
pub(super) type Rival = (Cost, bool);
/// What `ofi` says of an adapter with 800 Gb/s.
pub(super) const ADAPTER: Rival = (Cost::new(4000.0, 150.0, 90.0), true);

fn context(rival: Rival) -> Outcome<Context> {
    Ok(with_rival(rival).build()?)
}

pub(super) fn with_rival((cost, is_adapter): Rival) -> ContextBuilder {
    let rival = Mock::over("rival", builtin("cuda_ipc")).caps(move |caps| {
        caps.links.iter_mut().for_each(|link| (link.cost, link.cross_device_cost) = (cost, cost));
        caps.nics.extend(is_adapter.then(|| Nic::new("mlx5_0", "", cost)));
    });
    Context::builder().transport(rival)
}

fn pair_with(gpu: usize, rival: Rival) -> Outcome<Pair> {
    let launch = Launch::new().env(VISIBLE, gpu.to_string());
    Pair::of(context(rival)?, launch.spawn(rival, |rival| Node::of(context(rival)?))?.into())
}

/// The transports of a tiny put and of a huge one.
fn winners(pair: &mut Pair) -> Outcome<[String; 2]> {
    let (local, window) = (pair.local(Kind::Cuda, 64)?, pair.window(Kind::Cuda, 64)?);
    let explanation = window.region.explain(&local.buffer)?;
    let paths = [8, HUGE].map(|size| path(&explanation, "put", size));
    assert_eq!(paths.map(|path| path.protocol), [Protocol::Direct; 2]);
    Ok(paths.map(|path| path.transport.clone()))
}

fn gpus_asked_of_nvml() -> u64 {
    Simulator::get().expect("it is simulated").call_count("nvmlDeviceGetHandleByPciBusId_v2")
}

fn is_read_as_described(xml: &str) -> Outcome {
    // The file has six decimals of each rate.
    let rounded = |machine: Machine| format!("{:#.3?}", machine.explain());
    let described = rounded(move_to(xml)?);
    assert_eq!(rounded(Machine::live()), described);
    Ok(())
}

fn takes_the_predicted_paths(xml: &str) -> Outcome {
    let machine = move_to(xml)?;
    assert_eq!(winners(&mut pair_with(0, ADAPTER)?)?, ["cuda_ipc"; 2]);
    assert_eq!(gpus_asked_of_nvml(), 0, "one GPU needs no description");

    let explanation = machine.explain();
    for (gpu, predicted) in (1..machine.gpus.len()).zip(&explanation.pairs) {
        println!("{predicted:?}");
        let is_direct = predicted.path != Path::Network;
        let huge = if is_direct { "cuda_ipc" } else { "rival" };
        let asked = gpus_asked_of_nvml();
        assert_eq!(winners(&mut pair_with(gpu, ADAPTER)?)?, ["cuda_ipc", huge]);
        assert!(gpus_asked_of_nvml() <= asked + 1, "NVML is asked only about our GPU");

        // Rivals just slower and just faster than the prediction measure the price.
        for (share, winner) in [(0.98, "cuda_ipc"), (1.02, "rival")].iter().filter(|_| is_direct) {
            let rival = (Cost::new(10_000.0, 1.0, predicted.gb_s * share), false);
            assert_eq!(winners(&mut pair_with(gpu, rival)?)?[1], *winner);
        }
    }
    Ok(())
}

fn the_driver_alone_tells_of_nvlink() -> Outcome {
    move_to(r#"<topology version="2.0"><object type="Machine"/></topology>"#)?;
    adopt([("SIM_CUDA_GPUS", "2".into())]);
    for rival in [ADAPTER, (Cost::new(10_000.0, 1.0, 60.0), false)] {
        assert_eq!(winners(&mut pair_with(1, rival)?)?, ["cuda_ipc"; 2]);
    }
    Ok(())
}

/// The first GPU and the third are on different NUMA nodes, so adapters are the faster path.
fn a_graph_takes_the_path_that_needs_no_host() -> Outcome {
    move_to(PCIE_ONLY)?;
    // Like an adapter, it reaches memory that it cannot map.
    let context = || -> Outcome<Context> {
        let adapter = Mock::over("rival", builtin("cuda_ipc")).caps(|caps| {
            caps.links.iter_mut().for_each(|link| link.cross_device_cost = ADAPTER.0);
            caps.nics.push(Nic::new("mlx5_0", "", ADAPTER.0));
            caps.map = MemoryTypes::empty();
        });
        Ok(Context::builder().transport(adapter).build()?)
    };
    let peer = Launch::new().env(VISIBLE, "2").spawn(ADAPTER, |it| Node::of(self::context(it)?))?;
    let mut pair = Pair::of(context()?, peer.into())?;
    let source = Kind::Cuda.allocate(&pair.context, MIB)?;
    let (back, window) = (Kind::Cuda.allocate(&pair.context, MIB)?, pair.window(Kind::Cuda, MIB)?);
    assert_eq!(path(&window.region.explain(&source)?, "put", MIB).transport, "rival");

    let user = UserStream::new(&pair.context)?;
    let endpoint = pair.endpoint.on(user.stream);
    let graph = user.capture(|| Ok(endpoint.put(&source, &window.region)?.finish()?))?;
    source.write(0, &vec![7; MIB])?;
    user.replay(&graph, 1)?;
    user.drain()?;
    pair.endpoint.get(&back, &window.region).finish()?;
    assert!(back.to_elements::<u8>()? == vec![7; MIB], "the replay has not arrived");
    Ok(())
}

fn the_machine_is_read_outside_the_workers_lock() -> Outcome {
    move_to(NVSWITCH)?;
    let mut pair = pair_with(1, ADAPTER)?;
    let (local, window) = (pair.local(Kind::Cuda, 64)?, pair.window(Kind::Cuda, 64)?);
    Simulator::get().expect("it is simulated").delay("nvmlInitWithFlags", 2000);
    let put = pair.endpoint.put(local.buffer.slice(0, 64), &window.region)?;
    assert_eq!(gpus_asked_of_nvml(), 0, "the call has waited for NVML");
    put.finish()?;
    assert_eq!(gpus_asked_of_nvml(), 1);
    Ok(())
}

fn nvml_lists_the_gpus_where_sysfs_does_not() -> Outcome {
    let described = move_to(NVSWITCH)?;
    fs::remove_dir_all(scratch().join("root/sys"))?;
    let gpus =
        |it: Machine| Vec::from_iter(it.gpus.into_iter().map(|it| (it.place.pci, it.nvlinks)));
    assert_eq!(gpus(Machine::live()), gpus(described));
    Ok(())
}

fn host_copies_follow_the_gpus_link() -> Outcome {
    let predicted = move_to(PCIE_ONLY)?.explain().gpus[0].host_gb_s;
    let mut pair = pair_with(0, ADAPTER)?;
    let (local, window) = (pair.local(Kind::Cuda, 64)?, pair.window(Kind::Host, 64)?);
    let explanation = window.region.explain(&local.buffer)?;
    assert_eq!([predicted, path(&explanation, "put", HUGE).cost.gb_s].map(f64::round), [25.0; 2]);
    Ok(())
}

fn copy_threads_stay_on_the_gpus_node() -> Outcome {
    let own = sched_getaffinity(Pid::this())?;
    if !(own.is_set(0)? && own.is_set(1)?) {
        return skip("the nodes' CPUs, 0 and 1, are not both ours");
    }
    move_to(PCIE_ONLY)?;
    CopyPool::assume_cpus(3);
    let mut pair = Pair::new(&Launch::new())?;
    // The peer's memory is mapped through the GPU that we use.
    let _in_use = pair.local(Kind::Cuda, 64)?;
    let (mut local, mut window) =
        (pair.local(Kind::Heap, 4 * MIB)?, pair.window(Kind::Cuda, 4 * MIB)?);
    warnings::allow("not_pinned");
    pair.put_and_get(&mut local, &mut window)?;
    assert_used(&pair.endpoint, &[("cuda_ipc", Protocol::Staged)]);
    let is_moved = |status: String| {
        status.contains("ferrolane-copy") && status.contains("Cpus_allowed_list:\t1\n")
    };
    eventually("a copy thread is on node 1", || {
        let mut threads = fs::read_dir("/proc/self/task")?.flatten();
        Ok(threads.any(|it| fs::read_to_string(it.path().join("status")).is_ok_and(is_moved)))
    })?;
    assert_eq!(sched_getaffinity(Pid::this())?, own, "the program's thread is left alone");
    Ok(())
}

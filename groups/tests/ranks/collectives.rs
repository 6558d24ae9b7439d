//! Random collectives against the plain reference, on every path.

use fastrand::Rng;
use ferrolane::{MemoryType, Slice};
use ferrolane_groups::{DataType, ReduceOp};
use ferrolane_harness::{Kind, Launch, Outcome, Suite, check_bytes, rng, warnings};
use serde::{Deserialize, Serialize};

use crate::{
    arithmetic,
    ranks::{Rank, Ranks, socket},
};

/// An input repeats after this many elements, so a long one needs no more arithmetic.
const PERIOD: usize = 251;
const UNTOUCHED: u8 = 0xa5;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Call {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
}

use Call::*;

const CALLS: [Call; 7] = [AllReduce, Reduce, ReduceScatter, Broadcast, AllGather, Gather, Scatter];

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Scenario {
    call: Call,
    reduction: (DataType, ReduceOp),
    /// The elements of a block.
    count: usize,
    root: usize,
    memory: MemoryType,
    seed: u64,
}

pub(crate) fn add(suite: &mut Suite) {
    let (plain, tcp) = (Launch::new, || Launch::new().set("tls", "tcp,cuda_copy"));
    for memory in [MemoryType::Host, MemoryType::Cuda] {
        let mut add = |name: &str, launches: Vec<Launch>| {
            let body = move || compare_on(&mut Ranks::launched(&launches, &socket())?, memory, 3);
            let case = suite.case(format!("{memory}_{name}"), body);
            case.set("net_devices", "lo").gpu_if(!memory.is_host());
        };
        for size in [1, 2, 3, 5] {
            add(&format!("on_{size}"), vec![plain(); size]);
        }
        add("over_tcp", vec![tcp(); 2]);
        add("with_one_rank_on_tcp", vec![plain(), tcp(), plain()]);
        add("in_one_process", vec![Launch::in_this_process(); 2]);
        suite
            .case(format!("{memory}_with_every_type_and_operation"), move || {
                every_reduction(memory)
            })
            .gpu_if(!memory.is_host());
        let many_rounds = move || {
            let count = if memory.is_host() { 2_200_003 } else { 4_200_003 };
            let scenario =
                Scenario { count, ..draw(AllReduce, (DataType::U64, ReduceOp::Xor), memory) };
            Ranks::launched(&[tcp(), tcp()], &socket())?.all(scenario, run)
        };
        suite
            .case(format!("{memory}_in_several_rounds_of_messages"), many_rounds)
            .set("net_devices", "lo")
            .gpu_if(!memory.is_host());
    }
    suite.case("host_in_several_lanes_and_rounds", || {
        let mut ranks = Ranks::new(2)?;
        CALLS.into_iter().try_for_each(|call| {
            let scenario = draw(call, (DataType::F32, ReduceOp::Sum), MemoryType::Host);
            ranks.all(Scenario { count: 420_003, root: 1, ..scenario }, run)
        })
    });
    for access in ["0", "1"] {
        let on = |gpu: &str| Launch::new().env("CUDA_VISIBLE_DEVICES", gpu);
        let body = move || {
            warnings::allow("no_peer_access");
            let mut ranks = Ranks::launched(&[on("0"), on("1"), on("1"), on("0")], &socket())?;
            compare_on(&mut ranks, MemoryType::Cuda, 2)
        };
        let name = format!("two_gpus_with_peer_access_{access}");
        suite.case(name, body).simulated(2).env("SIM_CUDA_PEER_ACCESS", access);
    }
    let managed = || {
        warnings::allow("not_exportable");
        compare_on(&mut Ranks::new(2)?, MemoryType::CudaManaged, 1)
    };
    suite.case("managed_memory", managed).gpu();
}

fn reductions() -> impl Iterator<Item = (DataType, ReduceOp)> {
    let pairs = DataType::ALL.iter().flat_map(|&it| ReduceOp::ALL.iter().map(move |&op| (it, op)));
    pairs.filter(|&(data_type, op)| arithmetic::is_defined(data_type, op))
}

fn draw(call: Call, reduction: (DataType, ReduceOp), memory: MemoryType) -> Scenario {
    Scenario { call, reduction, count: PERIOD, root: 0, memory, seed: rng().u64(..) }
}

/// Runs each call this many times: first on a long block, and then on ever shorter ones.
pub(crate) fn compare_on(ranks: &mut Ranks, memory: MemoryType, times: usize) -> Outcome {
    let (mut rng, reductions) = (rng(), Vec::from_iter(reductions()));
    let lengths =
        [if memory.is_host() { 300_000..700_000 } else { 20_000..70_000 }, 0..12_000, 0..24];
    for (lengths, call) in lengths.iter().take(times).flat_map(|it| CALLS.map(|call| (it, call))) {
        let reduction = reductions[rng.usize(..reductions.len())];
        let count = rng.usize(lengths.clone()) / reduction.0.size();
        let (root, seed) = (rng.usize(..ranks.0.len()), rng.u64(..));
        ranks.all(Scenario { call, reduction, count, root, memory, seed }, run)?;
    }
    Ok(())
}

fn every_reduction(memory: MemoryType) -> Outcome {
    let mut ranks = Ranks::new(3)?;
    reductions().try_for_each(|reduction| ranks.all(draw(AllReduce, reduction, memory), run))
}

impl Scenario {
    /// This rank's input, and the output that it must get.
    fn data(&self, own: usize, size: usize) -> (Vec<u8>, Vec<u8>) {
        let Self { call, reduction: (data_type, op), count, root, .. } = *self;
        let mut rng = Rng::with_seed(self.seed);
        let mut period =
            |_| Vec::from_iter((0..PERIOD).map(|_| arithmetic::draw(data_type, &mut rng)));
        let inputs = Vec::from_iter((0..size).map(&mut period));
        let column = |at: usize| Vec::from_iter(inputs.iter().map(|input| input[at]));
        let reduced =
            Vec::from_iter((0..PERIOD).map(|at| arithmetic::reduce(data_type, op, &column(at))));
        let blocks = |period: &[u64], first: usize, blocks: usize| {
            let elements = period.iter().cycle().skip(first * count % PERIOD).take(PERIOD);
            let bytes = elements.flat_map(|it| it.to_le_bytes().into_iter().take(data_type.size()));
            let mut bytes = Vec::from_iter(bytes).repeat(blocks * count / PERIOD + 1);
            bytes.truncate(blocks * count * data_type.size());
            bytes
        };
        let input =
            blocks(&inputs[own], 0, if matches!(call, ReduceScatter | Scatter) { size } else { 1 });
        let output = match call {
            Reduce | Gather if own != root => Vec::new(),
            AllReduce | Reduce => blocks(&reduced, 0, 1),
            ReduceScatter => blocks(&reduced, own, 1),
            Broadcast => blocks(&inputs[root], 0, 1),
            Scatter => blocks(&inputs[root], own, 1),
            AllGather | Gather => Vec::from_iter(inputs.iter().map(|it| blocks(it, 0, 1))).concat(),
        };
        (input, output)
    }
}

/// Each rank chooses for itself its kind of memory, its alignment, and whether it works in place.
fn run(rank: &mut Rank, scenario: Scenario) -> Outcome {
    let Scenario { call, reduction, count, root, memory, seed } = scenario;
    let (group, own, unit) = (rank.group(), rank.number(), reduction.0.size());
    let (input, output) = scenario.data(own, group.size());
    let mut rng = Rng::with_seed(seed ^ (own as u64 + 1));
    let first = unit * rng.usize(..20);
    let (from, to) = match call {
        _ if call != Broadcast && rng.bool() => {
            (first, first + input.len() + unit * rng.usize(..3))
        }
        ReduceScatter | Scatter => (first, first + own * count * unit),
        AllGather | Gather => (first + own * count * unit, first),
        _ => (first, first),
    };
    let mut expected = vec![UNTOUCHED; (from + input.len()).max(to + output.len()) + 16];
    expected[from..][..input.len()].copy_from_slice(&input);
    let buffer = rank.filled(Kind::all_of(memory)[rng.usize(..2)], &expected)?;
    expected[to..][..output.len()].copy_from_slice(&output);

    let (input, output) = (buffer.slice(from, input.len()), buffer.slice(to, output.len()));
    let of_root = |slice| if own == root { slice } else { Slice::EMPTY };
    match call {
        AllReduce => group.all_reduce(input, output, reduction, None),
        Reduce => group.reduce(input, of_root(output), reduction, root, None),
        ReduceScatter => group.reduce_scatter(input, output, reduction, None),
        Broadcast => group.broadcast(input, root, None),
        AllGather => group.all_gather(input, output, None),
        Gather => group.gather(input, of_root(output), root, None),
        Scatter => group.scatter(of_root(input), output, root, None),
    }?;
    let mut found = buffer.to_vec()?;
    if found != expected && matches!(call, AllReduce | Reduce | ReduceScatter) {
        arithmetic::unify_nans(reduction.0, &mut found);
        arithmetic::unify_nans(reduction.0, &mut expected);
    }
    check_bytes(&format!("rank {own}'s memory after {scenario:?}"), &found, &expected)
}

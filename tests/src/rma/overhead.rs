//! What the library does not do: allocate, launch, or load a driver without need.

use ferrolane::{
    Piece, Stride,
    uct::Direction::{Get, Put},
};
use ferrolane_harness::{
    CountingAllocator, Kind, Launch, Outcome, Pair, Shape, Suite, TransportSet, cases,
    driver_is_loaded,
};
use ferrolane_sim_cuda::Simulator;

use crate::support::{Finish, MIB};

pub(super) fn add(suite: &mut Suite) {
    for set in TransportSet::EACH {
        let on_host = move || allocates_nothing(set, &[(Kind::Host, Kind::Host)]);
        suite.case_on(set, "a_steady_transfer_allocates_nothing_on_the_host", on_host);
    }
    for set in [TransportSet::ALL, TransportSet::SHM, TransportSet::TCP] {
        let kinds = &[(Kind::Cuda, Kind::Cuda), (Kind::Host, Kind::Cuda), (Kind::Cuda, Kind::Host)];
        let on_gpu = move || allocates_nothing(set, kinds);
        suite
            .case_on(set, "a_steady_transfer_allocates_nothing_on_the_gpu", on_gpu)
            .gpu()
            .own_copies();
    }
    cases!(suite, [a_host_only_context_never_loads_the_driver].gpu());
    cases!(
        suite,
        [a_list_takes_one_launch, waiting_transfers_share_a_launch].simulated(1).own_copies()
    );
}

fn allocates_nothing(set: TransportSet, kinds: &[(Kind, Kind)]) -> Outcome {
    const ROUNDS: u64 = 4;
    const ATTEMPTS: usize = 100;
    let mut pair = set.pair()?;
    for &(local, remote) in kinds {
        let (local, window) = (pair.local(local, MIB)?, pair.window(remote, MIB)?);
        let (endpoint, buffer, region) = (pair.endpoint.clone(), &local.buffer, &window.region);
        let pieces: Vec<_> = (0..100).map(|n| Piece::new(n * 1000, n + 1)).collect();
        let (indices, stride) =
            (Vec::from_iter((0..100).rev()), Stride::new(512, 100).stride(1024));
        let (ours, theirs) = (buffer.blocks(stride)?, region.blocks(stride)?);
        let round = || {
            for len in [8, 100_000] {
                endpoint.put(buffer.slice(0, len), region).finish()?;
                endpoint.get(buffer.slice(0, len), region).finish()?;
            }
            endpoint.put_list(buffer, &pieces, region, &pieces).finish()?;
            endpoint.get_list(buffer, &pieces, region, &pieces).finish()?;
            endpoint.put_blocks(&ours, &indices, &theirs, &indices).finish()?;
            endpoint.get_blocks(&ours, &indices, &theirs, &indices).finish()?;
            endpoint.flush().finish()
        };

        let ask = |pair: &mut Pair| pair.puppet.call((), |_, ()| Ok(CountingAllocator::count()));
        // Queues grow at first, and timers allocate however few rounds a busy machine gets through.
        // But any one operation that allocates would show in every round of every attempt.
        let mut seen = Vec::new();
        while seen.last().is_none_or(|&(here, there)| here > 0 || there >= ROUNDS) {
            let kinds = format!("{buffer:?} to {}", region.memory_type());
            assert!(seen.len() < ATTEMPTS, "allocations here and there, {kinds}: {seen:?}");
            let [earlier, target_before] = [ask(&mut pair)?, ask(&mut pair)?];
            let before = CountingAllocator::count();
            (0..ROUNDS).try_for_each(|_| round())?;
            let (here, for_asking) = (CountingAllocator::count() - before, target_before - earlier);
            seen.push((here, (ask(&mut pair)? - target_before).saturating_sub(for_asking)));
        }
    }
    Ok(())
}

fn a_host_only_context_never_loads_the_driver() -> Outcome {
    let mut pair = Pair::new(&Launch::new())?;
    let mut local = pair.local(Kind::Host, MIB)?;
    for kind in [Kind::Host, Kind::Heap] {
        let mut window = pair.window(kind, MIB)?;
        pair.put_and_get(&mut local, &mut window)?;
        window.region.explain(&local.buffer)?;
    }
    let mut heap = vec![0u8; 64];
    // SAFETY: the range is the vector's, which is passed as its owner.
    unsafe { pair.context.register(heap.as_mut_ptr(), 64, heap) }?;
    pair.endpoint.explain(local.buffer.memory_type(), local.buffer.memory_type())?;
    assert!(!pair.puppet.call((), |_, ()| Ok(driver_is_loaded()?))?);

    // Not even to reach a peer's GPU.
    let mut window = pair.window(Kind::Cuda, MIB)?;
    pair.put_and_get(&mut local, &mut window)?;
    assert!(pair.puppet.call((), |_, ()| Ok(driver_is_loaded()?))?);
    assert!(!driver_is_loaded()?);
    Ok(())
}

fn launches() -> u64 {
    Simulator::get().expect("this case runs on the simulator").call_count("cuLaunchKernel")
}

fn a_list_takes_one_launch() -> Outcome {
    const LEN: usize = 8 * MIB;
    let mut pair = Pair::new(&Launch::new())?;
    let (mut local, mut window) = (pair.local(Kind::Cuda, LEN)?, pair.window(Kind::Cuda, LEN)?);
    let sizes: Vec<_> = (0..3000).map(|n| 1 + n * n % 2000).collect();
    for shape in
        [Shape::blocks(1024, 4096, 0), Shape::blocks(37, 30_000, 22), Shape::pieces(&sizes)]
    {
        for direction in [Put, Get] {
            let before = launches();
            pair.post(direction, &mut local, &mut window, &shape).finish()?;
            assert_eq!(launches() - before, 1, "{} spans", shape.layout().count());
            pair.check(&local, &window)?;
        }
    }
    Ok(())
}

fn waiting_transfers_share_a_launch() -> Outcome {
    const COUNT: u64 = 1000;
    const LEN: usize = 64 * MIB;
    let mut pair = Pair::new(&Launch::new())?;
    let (local, window) = (pair.local(Kind::Cuda, LEN)?, pair.window(Kind::Cuda, LEN)?);
    pair.endpoint.put(local.slice(0, 8), &window.region).finish()?;
    let before = launches();
    // An odd range keeps the simulated GPU busy for far longer than the rest takes to post.
    drop(pair.endpoint.put(local.slice(MIB + 1, LEN - MIB - 1), window.region.at(MIB))?);
    for n in 0..COUNT as usize {
        drop(pair.endpoint.put(local.slice(n * 8, 8), window.region.at(n * 16))?);
    }
    pair.endpoint.flush().finish()?;
    let launches = launches() - before;
    assert!(launches <= COUNT / 10, "{launches} launches for {COUNT} puts");
    Ok(())
}

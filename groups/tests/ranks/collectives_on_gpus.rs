//! Who launches a collective's kernel, its order with streams, its graphs, and what stays mapped.

use std::time::Duration;

use ferrolane::{Buffer, ErrorKind, Result};
use ferrolane_cuda::{CaptureMode, DeviceMemory};
use ferrolane_groups::{DataType, ReduceOp, Workspace};
use ferrolane_harness::{Kind, Launch, Outcome, Suite, assert_error, cases, eventually};
use ferrolane_sim_cuda::Simulator;

use crate::{
    ranks::{Job, Rank, Ranks, assert_all_fail, socket},
    streams::GatedStream,
};

const LEN: usize = 1000;

pub(crate) fn add(suite: &mut Suite) {
    cases!(
        suite,
        [
            a_collective_lies_between_the_work_before_and_after_it,
            collectives_on_two_streams_keep_their_order,
            a_graph_replays_collectives_after_the_group_has_been_idle,
            collectives_and_transposes_share_their_flags,
            new_memory_at_an_old_address_is_mapped_anew,
            the_death_of_any_rank_releases_the_streams,
            ranks_of_one_process_may_free_as_soon_as_they_have_called,
        ]
        .gpu()
    );
    cases!(suite, [messages_are_ordered_but_cannot_be_captured].gpu().set("net_devices", "lo"));
    cases!(suite, [strict_mode_refuses_memory_that_cannot_be_mapped].gpu().set("strict", "y"));
    cases!(suite, [one_rank_launches_for_all_and_maps_once].simulated(1));
    cases!(suite, [an_idle_group_keeps_no_freed_memory].simulated(1).env("SIM_CUDA_MEMORY", "3M"));
}

fn filled(rank: &Rank, value: usize) -> Outcome<Buffer> {
    rank.filled(Kind::UserCuda, &[value as u8; LEN])
}

fn sum(rank: &Rank, data: &Buffer, stream: Option<&GatedStream>) -> Result<()> {
    let stream = stream.and_then(GatedStream::handle);
    rank.group().all_reduce(data, data, (DataType::U8, ReduceOp::Sum), stream)
}

#[track_caller]
fn check(data: &Buffer, value: u8) -> Outcome {
    assert_eq!(data.to_vec()?, [value; LEN]);
    Ok(())
}

fn a_collective_lies_between_the_work_before_and_after_it() -> Outcome {
    Ranks::new(3)?.all((), |rank, ()| {
        let (data, result, gated) = (filled(rank, 0)?, filled(rank, 0)?, GatedStream::new()?);
        for late in 0..3 {
            let fresh = filled(rank, rank.number() + late)?;
            // A first call maps memory, which may wait for the GPU.
            sum(rank, &data, None)?;
            gated.hold()?;
            gated.copy(&data, &fresh)?;
            sum(rank, &data, Some(&gated))?;
            gated.copy(&result, &data)?;
            gated.set_gate((rank.number() != late).into());
            rank.group().barrier()?;
            assert!(!gated.stream.is_idle()?);
            rank.group().barrier()?;
            gated.go()?;
            check(&result, 3 + 3 * late as u8)?;
        }
        Ok(rank.group().synchronize()?)
    })
}

fn collectives_on_two_streams_keep_their_order() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        let (data, streams) = (filled(rank, 1)?, [GatedStream::new()?, GatedStream::new()?]);
        sum(rank, &data, None)?;
        streams[rank.number()].hold()?;
        (0..4).try_for_each(|turn| sum(rank, &data, Some(&streams[turn % 2])))?;
        streams.iter().for_each(|it| it.set_gate(1));
        rank.group().synchronize()?;
        check(&data, 32)
    })
}

fn a_graph_replays_collectives_after_the_group_has_been_idle() -> Outcome {
    Ranks::new(3)?.all((), |rank, ()| {
        let (group, data, gated) = (rank.group(), filled(rank, 9)?, GatedStream::new()?);
        let all = Kind::Cuda.allocate(&rank.context, 3 * LEN)?;
        // Nothing has run before, so the ranks are set up inside the capture.
        gated.stream.begin_capture(CaptureMode::Global)?;
        sum(rank, &data, Some(&gated))?;
        group.all_gather(&data, &all, gated.handle())?;
        group.broadcast(&data, 2, gated.handle())?;
        let graph = gated.stream.end_capture()?.instantiate()?;
        check(&data, 9)?;
        for round in 1..4 {
            data.write(0, &[round; LEN])?;
            // SAFETY: the group keeps what the graph uses.
            unsafe { graph.launch(&gated.stream) }?;
            gated.go()?;
            assert_eq!(all.to_vec()?, [3 * round; 3 * LEN]);
            sum(rank, &data, None)?;
            check(&data, 9 * round)?;
            if round == 2 {
                std::thread::sleep(Duration::from_millis(1700));
            }
        }
        Ok(())
    })
}

fn collectives_and_transposes_share_their_flags() -> Outcome {
    Ranks::new(3)?.all((), |rank, ()| {
        let (job, data) = (Job::new(rank, Kind::Cuda, [9, 9, 9])?, filled(rank, 1)?);
        let gated = GatedStream::new()?;
        for _ in 0..3 {
            sum(rank, &data, Some(&gated))?;
            job.run_on(&job.output, Workspace::Auto, gated.handle())?;
        }
        rank.group().synchronize()?;
        job.check(&job.output, 0)?;
        check(&data, 27)
    })
}

fn new_memory_at_an_old_address_is_mapped_anew() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        // This one has the same leader, which so maps each allocation twice.
        let twin = rank.group().split(Some(0), 0)?.expect("it has a color");
        for round in 1..20 {
            let data = filled(rank, round)?;
            sum(rank, &data, None)?;
            twin.all_reduce(&data, &data, (DataType::U8, ReduceOp::Sum), None)?;
            check(&data, 4 * round as u8)?;
        }
        Ok(())
    })
}

fn ranks_of_one_process_may_free_as_soon_as_they_have_called() -> Outcome {
    Ranks::launched(&vec![Launch::in_this_process(); 2], &socket())?.all((), |rank, ()| {
        let (job, data) = (Job::new(rank, Kind::Cuda, [9, 9, 9])?, filled(rank, 1)?);
        let gated = GatedStream::new()?;
        let free = || DeviceMemory::new(gated.stream.context(), 8).map(drop);
        for _ in 0..7 {
            sum(rank, &data, Some(&gated))?;
            free()?;
            rank.group().barrier()?;
            job.run_on(&job.output, Workspace::Auto, gated.handle())?;
            free()?;
            rank.group().barrier()?;
        }
        job.check(&job.output, 0)?;
        check(&data, 128)
    })
}

fn the_death_of_any_rank_releases_the_streams() -> Outcome {
    for victim in [0, 1] {
        let mut ranks = Ranks::new(3)?;
        ranks.all(victim, |rank, victim| {
            let (data, gated) = (filled(rank, 1)?, GatedStream::new()?);
            sum(rank, &data, None)?;
            if rank.number() == victim {
                gated.hold()?;
            }
            sum(rank, &data, Some(&gated))?;
            rank.kept.extend([Box::new(gated) as _, Box::new(data) as _]);
            Ok(())
        })?;
        ranks.0.remove(victim).kill()?;
        let results = ranks.each((), |rank, ()| {
            let gated: &GatedStream = rank.kept[0].downcast_ref().expect("it was kept");
            eventually("the stream has been released", || Ok(gated.stream.is_idle()?))?;
            let has_failed = || Ok(rank.group().synchronize().is_err());
            eventually("the death is known", has_failed)?;
            Ok(rank.group().synchronize())
        })?;
        assert_all_fail(results, ErrorKind::PeerFailed, &[&format!("rank {victim} has died")]);
    }
    Ok(())
}

fn messages_are_ordered_but_cannot_be_captured() -> Outcome {
    let launches = [Launch::new(), Launch::new().set("tls", "tcp,cuda_copy")];
    Ranks::launched(&launches, &socket())?.all((), |rank, ()| {
        let (data, fresh, gated) = (filled(rank, 0)?, filled(rank, 3)?, GatedStream::new()?);
        gated.copy(&data, &fresh)?;
        sum(rank, &data, Some(&gated))?;
        gated.stream.begin_capture(CaptureMode::Global)?;
        assert_error(sum(rank, &data, Some(&gated)), ErrorKind::NoPath, &["only direct paths"]);
        gated.stream.end_capture()?;
        sum(rank, &data, None)?;
        check(&data, 12)
    })
}

fn strict_mode_refuses_memory_that_cannot_be_mapped() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        let managed = rank.filled([Kind::Cuda, Kind::Managed][rank.number()], &[1; LEN])?;
        for _ in 0..2 {
            assert_error(sum(rank, &managed, None), ErrorKind::NoPath, &["FERROLANE_STRICT"]);
        }
        let data = filled(rank, 4)?;
        sum(rank, &data, None)?;
        check(&data, 8)
    })
}

fn one_rank_launches_for_all_and_maps_once() -> Outcome {
    let calls = Ranks::new(3)?.each((), |rank, ()| {
        let (driver, data) = (Simulator::get().expect("the case is simulated"), filled(rank, 1)?);
        let count = || ["cuLaunchKernel", "cuIpcOpenMemHandle_v2"].map(|it| driver.call_count(it));
        sum(rank, &data, None)?;
        let before = count();
        // Another part of the same allocation.
        rank.group().broadcast(data.slice(100, 50), 1, None)?;
        Ok([count()[0] - before[0], count()[1] - before[1]])
    })?;
    assert_eq!(calls, [[1, 0], [0, 0], [0, 0]]);
    Ok(())
}

fn an_idle_group_keeps_no_freed_memory() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        let allocate = || Kind::UserCuda.allocate(&rank.context, 2 << 20);
        rank.group().broadcast(allocate()?.slice(0, LEN), 0, None)?;
        eventually("the memory is free", || Ok(allocate().is_ok()))
    })
}

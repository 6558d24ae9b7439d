//! Calls on a stream that return before the other ranks have made theirs.

use std::time::Duration;

use ferrolane::{Buffer, ErrorKind, Result};
use ferrolane_cuda::{Allocation, DeviceMemory, Driver};
use ferrolane_groups::{DataType, Order, ReduceOp};
use ferrolane_harness::{
    Kind, Launch, Outcome, Suite, assert_error, cases, eventually, rng, warnings,
};

use crate::{
    ranks::{Rank, Ranks, assert_all_fail, socket, wait_for_all},
    streams::GatedStream,
};

const LEN: usize = 1000;

pub(crate) fn add(suite: &mut Suite) {
    let on = |gpu: &str| Launch::new().env("CUDA_VISIBLE_DEVICES", gpu);
    for kind in [Kind::UserCuda, Kind::Managed] {
        let name = format!("the_last_rank_finishes_for_those_that_block_the_driver_on_{kind}");
        suite.case(name, move || last_rank_finishes(kind)).gpu();
    }
    suite.case("at_random_paces", || at_random_paces(&vec![Launch::new(); 3])).gpu();
    suite
        .case("at_random_paces_on_two_gpus", move || {
            at_random_paces(&["0", "1", "1", "0", "1"].map(on))
        })
        .simulated(2);
    cases!(
        suite,
        [
            a_rank_that_is_too_far_ahead_waits,
            the_librarys_frees_wait_until_the_others_have_caught_up,
            a_late_disagreement_breaks_the_group,
            a_rank_that_dies_before_its_call_is_named,
            a_rank_that_leaves_before_its_call_is_named,
            a_rank_that_stays_away_holds_no_stream_for_good,
            nothing_is_written_once_the_streams_are_released,
            a_stream_waits_for_a_transfer,
            a_failed_transfer_that_a_stream_waits_for_breaks_the_group,
            a_stream_waits_for_a_transfer_no_longer_than_the_time_out,
            a_pending_receive_ends_beside_a_collective,
        ]
        .gpu()
    );
}

struct Kept {
    gated: GatedStream,
    /// It starts as twos.
    data: Buffer,
}

impl Rank {
    fn kept(&self) -> &Kept {
        self.kept[0].downcast_ref().expect("it was kept")
    }

    fn sum(&self, data: &Buffer) -> Result<()> {
        let stream = self.kept().gated.handle();
        self.group().all_reduce(data, data, (DataType::U8, ReduceOp::Sum), stream)
    }

    fn await_stream(&self) -> Outcome {
        eventually("the stream is idle", || Ok(self.kept().gated.stream.is_idle()?))
    }

    /// A free waits for the stream, and keeps this process's other threads out of the driver.
    fn block_the_driver(&self) -> Outcome {
        drop(DeviceMemory::new(self.kept().gated.stream.context(), 8)?);
        self.await_stream()
    }

    fn stream(&self) -> ferrolane::Stream {
        self.kept().gated.handle().expect("it has one")
    }
}

/// Ranks that have made their first collective, which waits for all.
fn warmed_up(launches: &[Launch]) -> Outcome<Ranks> {
    let mut ranks = Ranks::launched(launches, &socket())?;
    ranks.all((), |rank, ()| {
        let (gated, data) = (GatedStream::new()?, rank.filled(Kind::UserCuda, &[2; LEN])?);
        rank.group().all_reduce(&data, &data, (DataType::U8, ReduceOp::Max), None)?;
        rank.kept.push(Box::new(Kept { gated, data }));
        Ok(())
    })?;
    Ok(ranks)
}

fn plain(size: usize) -> Outcome<Ranks> {
    warmed_up(&vec![Launch::new(); size])
}

fn sum(rank: &mut Rank, (): ()) -> Outcome {
    Ok(rank.sum(&rank.kept().data)?)
}

/// It makes no call of the library until the stream has been released.
fn verdict(rank: &mut Rank, (): ()) -> Outcome<Result<()>> {
    rank.await_stream()?;
    Ok(rank.group().synchronize())
}

fn last_rank_finishes(kind: Kind) -> Outcome {
    warnings::allow("not_exportable");
    let mut ranks = plain(3)?;
    for last in [2, 0, 1] {
        // The memory is new, so the last rank has to map it.
        ranks.all(kind, |rank, kind| {
            let data = rank.filled(kind, &[1; LEN])?;
            rank.kept.insert(1, Box::new(data));
            Ok(())
        })?;
        let enqueue = |rank: &mut Rank, (): ()| {
            let data = rank.kept[1].downcast_ref().expect("it was kept");
            Ok((0..3).try_for_each(|_| rank.sum(data))?)
        };
        let check = |rank: &mut Rank, (): ()| {
            rank.block_the_driver()?;
            let data: &Buffer = rank.kept[1].downcast_ref().expect("it was kept");
            assert_eq!(data.to_vec()?, [27; LEN]);
            Ok(rank.group().synchronize()?)
        };
        let mut checks = Vec::new();
        for rank in (1..=3).map(|step| (last + step) % 3) {
            ranks.0[rank].call((), enqueue)?;
            checks.push(ranks.0[rank].start((), check)?);
        }
        wait_for_all(checks)?;
    }
    Ok(())
}

/// Any rank may be the one that launches, and old allocations make way for new ones.
fn at_random_paces(launches: &[Launch]) -> Outcome {
    warmed_up(launches)?.all(rng().u64(..), |rank, seed| {
        let (group, size) = (rank.group(), rank.group().size());
        let mut rng = fastrand::Rng::with_seed(seed ^ rank.number() as u64);
        for _ in 0..4 {
            // Each step reads what the last has written.
            let data = rank.filled(Kind::UserCuda, &[rank.number() as u8; 24])?;
            let mut expected = (0..size as u8).sum::<u8>();
            for at in 0..20 {
                std::thread::sleep(Duration::from_micros(rng.u64(..3) * 400));
                let (input, output) = (data.slice(at, 1), data.slice(at + 1, 1));
                group.all_reduce(
                    input,
                    output,
                    (DataType::U8, ReduceOp::Sum),
                    Some(rank.stream()),
                )?;
            }
            group.synchronize()?;
            for found in &data.to_vec()?[1..=20] {
                assert_eq!(*found, expected);
                expected = expected.wrapping_mul(size as u8);
            }
        }
        Ok(())
    })
}

fn a_rank_that_is_too_far_ahead_waits() -> Outcome {
    let mut ranks = plain(2)?;
    let calls = |rank: &mut Rank, (from, to): (u8, u8)| {
        for at in from..to {
            let data = rank.kept().data.slice(at.into(), 1);
            rank.group().all_reduce(
                data,
                data,
                (DataType::U8, ReduceOp::Sum),
                Some(rank.stream()),
            )?;
        }
        Ok(())
    };
    ranks.0[1].call((0, 120), calls)?;
    let rest = ranks.0[1].start((120, 250), calls)?;
    ranks.0[0].call((0, 250), calls)?;
    rest.wait()?;
    ranks.all((), |rank, ()| {
        rank.group().synchronize()?;
        assert_eq!(rank.kept().data.to_vec()?, [&[4; 250][..], &[2; LEN - 250]].concat());
        Ok(())
    })
}

fn the_librarys_frees_wait_until_the_others_have_caught_up() -> Outcome {
    let mut ranks = plain(2)?;
    let freed = ranks.0[1].call((), |rank, ()| {
        let spare = rank.filled(Kind::Cuda, &[0])?;
        let address = spare.as_ptr() as usize;
        sum(rank, ())?;
        drop(spare);
        sum(rank, ()).map(|()| address)
    })?;
    (0..2).try_for_each(|_| ranks.0[0].call((), sum))?;
    ranks.0[1].call(freed, |rank, freed| {
        eventually("it is freed", || Ok(Allocation::at(Driver::init()?, freed)?.is_none()))?;
        rank.group().synchronize()?;
        assert_eq!(rank.kept().data.to_vec()?, [8; LEN]);
        Ok(())
    })
}

fn a_late_disagreement_breaks_the_group() -> Outcome {
    let mut ranks = plain(3)?;
    (0..2).try_for_each(|rank| ranks.0[rank].call((), sum))?;
    let mut results = vec![ranks.0[2].call((), |rank, ()| Ok(rank.group().barrier()))?];
    results.extend(ranks.each((), verdict)?);
    let words = ["the ranks disagree", "rank 2 asks for a barrier", "rank 0 for an all-reduce"];
    assert_all_fail(results, ErrorKind::InvalidArgument, &words);
    Ok(())
}

fn a_rank_that_dies_before_its_call_is_named() -> Outcome {
    let mut ranks = plain(3)?;
    (1..3).try_for_each(|rank| ranks.0[rank].call((), sum))?;
    ranks.0.remove(0).kill()?;
    let next_call = ranks.0[0].call((), |rank, ()| {
        rank.await_stream()?;
        Ok(rank.sum(&rank.kept().data))
    })?;
    let results = [vec![next_call], ranks.each((), verdict)?].concat();
    assert_all_fail(results, ErrorKind::PeerFailed, &["rank 0 has died"]);
    Ok(())
}

fn a_rank_that_leaves_before_its_call_is_named() -> Outcome {
    let mut ranks = plain(2)?;
    ranks.0[0].call((), sum)?;
    drop(ranks.0.remove(1));
    assert_all_fail(ranks.each((), verdict)?, ErrorKind::Closed, &["rank 1 has left"]);
    Ok(())
}

fn a_rank_that_stays_away_holds_no_stream_for_good() -> Outcome {
    let result = plain(2)?.0[0].call((), |rank, ()| {
        sum(rank, ())?;
        rank.group().set_timeout(Duration::from_millis(200));
        rank.block_the_driver()?;
        Ok(rank.group().synchronize())
    })?;
    assert_error(result, ErrorKind::Timeout, &["rank 1 did not take part"]);
    Ok(())
}

/// Rank 1's stream has gone on, and its memory may have a new use, when rank 0's gets to the kernel.
fn nothing_is_written_once_the_streams_are_released() -> Outcome {
    let mut ranks = plain(3)?;
    (1..3).try_for_each(|rank| ranks.0[rank].call((), sum))?;
    ranks.0[0].call((), |rank, ()| rank.kept().gated.hold().and_then(|()| sum(rank, ())))?;
    ranks.0.remove(2).kill()?;
    ranks.0[1].call((), |rank, ()| rank.await_stream())?;
    ranks.0[0].call((), |rank, ()| rank.kept().gated.go())?;
    ranks.all((), |rank, ()| {
        assert_eq!(rank.kept().data.to_vec()?, [2; LEN]);
        Ok(())
    })?;
    assert_all_fail(ranks.each((), verdict)?, ErrorKind::PeerFailed, &["rank 2 has died"]);
    Ok(())
}

/// Starts a receive of `len` bytes from rank 1, for which only the stream waits.
fn receive(rank: &mut Rank, len: usize) -> Outcome {
    let (Kept { gated, data }, stream) = (rank.kept(), rank.stream());
    rank.group().recv(data.slice(0, len), 1, 0, Order::After(stream))?.wait_on(stream)?;
    assert!(!gated.stream.is_idle()?);
    Ok(())
}

fn a_stream_waits_for_a_transfer() -> Outcome {
    warnings::allow("driver_blocked");
    let mut ranks = plain(2)?;
    ranks.0[0].call(LEN, receive)?;
    let received = ranks.0[0].start((), |rank, ()| {
        rank.block_the_driver()?;
        assert_eq!(rank.kept().data.to_vec()?, [7; LEN]);
        Ok(rank.group().synchronize()?)
    })?;
    ranks.0[1].call((), |rank, ()| {
        let (Kept { gated, data }, stream) = (rank.kept(), rank.stream());
        let (before, after) =
            (rank.filled(Kind::Cuda, &[7; LEN])?, rank.filled(Kind::Cuda, &[9; LEN])?);
        gated.copy(data, &before)?;
        rank.group().send(data, 0, 0, Order::After(stream))?.wait_on(stream)?;
        gated.copy(data, &after)?;
        rank.block_the_driver()?;
        Ok(rank.group().synchronize()?)
    })?;
    received.wait()
}

fn a_failed_transfer_that_a_stream_waits_for_breaks_the_group() -> Outcome {
    let mut ranks = plain(2)?;
    ranks.0[0].call(10, receive)?;
    ranks.0[1].call((), |it, ()| Ok(it.group().send(&it.kept().data, 0, 0, None).map(drop)?))?;
    let results =
        [ranks.0[0].call((), verdict)?, ranks.0[1].call((), |it, ()| Ok(it.group().barrier()))?];
    assert_all_fail(results.into(), ErrorKind::Truncated, &["rank 0"]);
    Ok(())
}

fn a_stream_waits_for_a_transfer_no_longer_than_the_time_out() -> Outcome {
    let result = plain(2)?.0[0].call((), |rank, ()| {
        receive(rank, LEN)?;
        rank.group().set_timeout(Duration::from_millis(200));
        rank.block_the_driver()?;
        Ok(rank.group().synchronize())
    })?;
    assert_error(result, ErrorKind::Timeout, &["rank 1 did not take part"]);
    Ok(())
}

/// Rank 1's stream gets to the collective only when rank 0, which has to copy, has the message.
fn a_pending_receive_ends_beside_a_collective() -> Outcome {
    warnings::allow("driver_blocked");
    let mut ranks = warmed_up(&vec![Launch::new().set("shared_gpu", "own"); 2])?;
    ranks.all((), |rank, ()| {
        let (message, stream) =
            (rank.filled(Kind::Cuda, &[rank.number() as u8; LEN])?, rank.stream());
        let mut transfer = match rank.number() {
            0 => rank.group().recv(&message, 1, 0, Order::After(stream))?,
            _ => {
                std::thread::sleep(Duration::from_millis(200));
                rank.group().send(&message, 0, 0, Order::After(stream))?
            }
        };
        if rank.number() == 1 {
            transfer.wait_on(stream)?;
        }
        sum(rank, ())?;
        rank.block_the_driver()?;
        transfer.wait()?;
        assert_eq!((message.to_vec()?, rank.kept().data.to_vec()?), (vec![1; LEN], vec![4; LEN]));
        Ok(rank.group().synchronize()?)
    })
}

//! Collectives that one rank gets wrong, and ranks that die in them.

use std::time::Duration;

use ferrolane::{Buffer, Error, ErrorKind, Result, Slice};
use ferrolane_groups::{
    DataType::{F32, I32},
    Group,
    ReduceOp::{Max, Sum, Xor},
};
use ferrolane_harness::{Kind, Launch, Outcome, Suite, assert_error, cases};
use nix::{
    sys::wait::{WaitStatus, waitpid},
    unistd::{ForkResult, fork},
};

use crate::ranks::{Ranks, assert_all_fail, socket, wait_for_all};

pub(crate) fn add(suite: &mut Suite) {
    for kind in [Kind::Heap, Kind::Cuda] {
        suite
            .case(format!("fail_on_all_ranks_on_{kind}"), move || mistakes(kind))
            .gpu_if(kind.needs_gpu());
        for tls in ["all", "tcp,cuda_copy"] {
            let name = format!("a_death_ends_a_loop_on_{kind}_over_{}", &tls[..3]);
            let case = suite.case(name, move || death_in_a_loop(kind, tls));
            case.set("net_devices", "lo").gpu_if(kind.needs_gpu());
        }
    }
    cases!(suite, [host_and_gpu_memory_do_not_mix].gpu());
    cases!(suite, [every_rank_may_take_itself_for_the_root, a_busy_rank_hides_no_death]);
    cases!(suite, [an_abort_ends_the_call_of_another_thread, a_forked_child_has_no_part]);
}

fn mistakes(kind: Kind) -> Outcome {
    type Call = fn(&Group, &Buffer) -> Result<()>;
    const RIGHT: Call = |group, data| group.all_reduce(data, data, (I32, Sum), None);
    const WRONG: &[(Call, &str)] = &[
        (|group, it| group.all_reduce(it, it, (I32, Max), None), "`max` of int32"),
        (|group, it| group.all_reduce(it, it, (F32, Sum), None), "`sum` of float32"),
        (|group, it| group.all_reduce(it, it, (F32, Xor), None), "`xor` takes integers"),
        (
            |group, it| group.all_reduce(it.slice(0, 8), it.slice(0, 8), (I32, Sum), None),
            "of 8 bytes",
        ),
        (
            |group, it| group.all_reduce(it.slice(0, 6), it.slice(0, 6), (I32, Sum), None),
            "whole number",
        ),
        (|group, it| group.all_reduce(it.slice(0, 8), it.slice(4, 8), (I32, Sum), None), "overlap"),
        (|group, it| group.all_reduce(it.slice(0, 8), it, (I32, Sum), None), "must have 8"),
        (|group, it| group.all_gather(it, it, None), "output is too small"),
        (|group, it| group.gather(it, Slice::EMPTY, 1, None), "output is no buffer"),
        (|group, it| group.broadcast(it, 3, None), "the root is 3, but there are 3 ranks"),
        (|group, it| group.broadcast(it, 0, None), "a broadcast"),
        (|group, _| group.barrier(), "a barrier"),
        (|group, _| group.split(None, 0).map(drop), "a split"),
    ];
    Ranks::new(3)?.all(kind, |rank, kind| {
        for count in [16, 40_000] {
            let data = rank.filled(kind, &1i32.to_ne_bytes().repeat(count))?;
            for (wrong, words) in WRONG {
                let call = if rank.number() == 1 { wrong } else { &RIGHT };
                let error = call(rank.group(), &data).expect_err(words).to_string();
                assert!(error.contains(words) && error.contains("rank 1"), "{error}");
            }
            RIGHT(rank.group(), &data)?;
            assert!(data.to_vec()? == 3i32.to_ne_bytes().repeat(count));
        }
        Ok(())
    })
}

fn host_and_gpu_memory_do_not_mix() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        let [host, gpu] = [rank.filled(Kind::Heap, &[1])?, rank.filled(Kind::Cuda, &[1])?];
        for _ in 0..2 {
            let mixed = rank.group().broadcast([&host, &gpu][rank.number()], 0, None);
            assert_error(mixed, ErrorKind::InvalidArgument, &["rank 0 has host", "rank 1 has GPU"]);
            rank.group().broadcast(&gpu, 0, None)?;
        }
        Ok(())
    })
}

/// Each input fits the vote's message, and all together do not.
fn every_rank_may_take_itself_for_the_root() -> Outcome {
    Ranks::new(5)?.all((), |rank, ()| {
        let data = rank.filled(Kind::Heap, &[0; 30_000])?;
        let result = rank.group().broadcast(&data, rank.number(), None);
        assert_error(result, ErrorKind::InvalidArgument, &["from rank 0", "from rank 4"]);
        Ok(rank.group().barrier()?)
    })
}

fn death_in_a_loop(kind: Kind, transports: &str) -> Outcome {
    let mut ranks = Ranks::launched(&vec![Launch::new().set("tls", transports); 4], &socket())?;
    ranks.all(kind, |rank, kind| {
        let data = rank.filled(kind, &[0; 60_000])?;
        rank.group().all_reduce(&data, &data, (I32, Sum), None)?;
        rank.kept.push(Box::new(data));
        Ok(())
    })?;
    let mut loops = ranks.start((), |rank, ()| {
        let data: &Buffer = rank.kept[0].downcast_ref().expect("it was kept");
        Ok((0..).try_for_each(|_: u64| rank.group().all_reduce(data, data, (I32, Sum), None)))
    })?;
    std::thread::sleep(Duration::from_millis(50));
    ranks.0.remove(2).kill()?;
    drop(loops.remove(2));
    assert_all_fail(wait_for_all(loops)?, ErrorKind::PeerFailed, &["rank 2 has died"]);
    Ok(())
}

/// Rank 0 waits for rank 3, which makes no call.
fn a_busy_rank_hides_no_death() -> Outcome {
    for is_collective in [true, false] {
        let mut ranks = Ranks::new(4)?;
        ranks.0.remove(2).kill()?;
        let result = ranks.0[0].call(is_collective, |rank, is_collective| {
            let receive = || rank.group().recv(Slice::EMPTY, 3, 0, None)?.wait().map(drop);
            Ok(if is_collective { rank.group().barrier() } else { receive() })
        })?;
        let error = assert_error(result, ErrorKind::PeerFailed, &["rank 2 has died"]);
        assert!(!error.to_string().contains("rank 3"), "{error}");
    }
    Ok(())
}

fn a_forked_child_has_no_part() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        let (group, data) = (rank.group(), rank.filled(Kind::Heap, &1i32.to_ne_bytes())?);
        let sum = || group.all_reduce(&data, &data, (I32, Sum), None);
        sum()?;
        // SAFETY: the child makes only calls that fail before they take a lock.
        let ForkResult::Parent { child } = (unsafe { fork() })? else {
            let is_refused = sum().is_err_and(|it| group.abort(it).to_string().contains("forked"));
            // SAFETY: it ends the process.
            unsafe { nix::libc::_exit((!is_refused).into()) }
        };
        assert_eq!(waitpid(child, None)?, WaitStatus::Exited(child, 0));
        sum()?;
        assert_eq!(data.to_elements::<i32>()?, [4]);
        Ok(())
    })
}

fn an_abort_ends_the_call_of_another_thread() -> Outcome {
    let mut ranks = Ranks::new(2)?;
    let first = ranks.0[0].call((), |rank, ()| {
        let group = rank.group();
        Ok(std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(50));
                group.abort(Error::new(ErrorKind::Cancelled, "no more data"))
            });
            group.barrier()
        }))
    })?;
    let second =
        ranks.0[1].call((), |rank, ()| Ok((0..2).try_for_each(|_| rank.group().barrier())))?;
    assert_all_fail(vec![first, second], ErrorKind::Cancelled, &["rank 0: no more data"]);
    Ok(())
}

//! Sends and receives by rank, and splitting a group.

use std::time::Duration;

use ferrolane::{ErrorKind, Slice};
use ferrolane_groups::Order;
use ferrolane_harness::{Kind, Outcome, Suite, assert_error, cases};

use crate::{ranks::Ranks, streams::GatedStream};

pub(crate) fn add(suite: &mut Suite) {
    suite.case("a_ring_on_host_memory", || ring(Kind::Heap));
    suite.case("a_ring_on_gpu_memory", || ring(Kind::Cuda)).gpu();
    cases!(suite, [a_transfer_follows_its_stream].gpu());
    cases!(
        suite,
        [
            a_receive_from_any_rank_names_the_sender,
            a_rank_that_has_left_in_order_fails_only_its_own_transfers,
            a_receive_that_nobody_answers_times_out,
            a_split_orders_by_key_and_outlives_its_parent,
        ]
    );
}

fn ring(kind: Kind) -> Outcome {
    Ranks::new(3)?.all(kind, |rank, kind| {
        let (group, own) = (rank.group(), rank.number());
        let (next, last) = ((own + 1) % 3, (own + 2) % 3);
        for len in [1, 300_000] {
            let send = |tag: u8| {
                let data = rank.filled(kind, &vec![10 * tag + own as u8; len])?;
                Outcome::Ok(group.send(&data, next, tag.into(), None)?)
            };
            let sends = [send(0)?, send(1)?];
            // A collective passes the messages that wait.
            group.barrier()?;
            for tag in [1, 0] {
                let buffer = kind.allocate(&rank.context, len + 3)?;
                let received = group.recv(&buffer, last, tag.into(), None)?.wait()?;
                assert_eq!((received.rank, received.len), (last, len));
                assert!(buffer.to_vec()?[..len] == vec![10 * tag + last as u8; len]);
            }
            sends.into_iter().try_for_each(|send| send.wait().map(drop))?;
        }
        for (len, from) in [(1, Some(own)), (300_000, Some(own)), (5, None)] {
            let (data, buffer) =
                (rank.filled(kind, &vec![9; len])?, rank.filled(kind, &vec![0; len])?);
            let send = group.send(&data, own, 2, None)?;
            assert_eq!(group.recv(&buffer, from, 2, None)?.wait()?.rank, own);
            assert!(send.wait()?.len == len && buffer.to_vec()? == vec![9; len]);
        }
        let refused = group.send(Slice::EMPTY, 3, 0, None);
        assert_error(refused, ErrorKind::InvalidArgument, &["no other rank"]);
        Ok(())
    })
}

fn a_transfer_follows_its_stream() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        let (group, gated) = (rank.group(), GatedStream::new()?);
        let (data, other) =
            (rank.filled(Kind::Cuda, &[0; 64])?, rank.filled(Kind::Cuda, &[7; 64])?);
        let stream = gated.handle().expect("it has one");
        if rank.number() == 0 {
            // The first mark loads kernels, which would wait for the held stream.
            group.send(&data, 1, 0, Order::On(stream))?.wait()?;
            gated.hold()?;
            gated.copy(&data, &other)?;
            let mut send = group.send(&data, 1, 0, Order::After(stream))?;
            assert_error(send.wait_timeout(Duration::from_millis(50)), ErrorKind::Timeout, &[]);
            gated.go()?;
            send.wait()?;
        } else {
            group.recv(&other, 0, 0, None)?.wait()?;
            let receive = group.recv(&data, 0, 0, Order::On(stream))?;
            gated.copy(&other, &data)?;
            receive.wait()?;
            gated.go()?;
        }
        assert_eq!(other.to_vec()?, [7; 64]);
        Ok(())
    })
}

fn a_receive_from_any_rank_names_the_sender() -> Outcome {
    Ranks::new(3)?.all((), |rank, ()| {
        let (group, data) = (rank.group(), rank.filled(Kind::Heap, &[rank.number() as u8])?);
        if rank.number() > 0 {
            return Ok(group.send(&data, 0, 5, None)?.wait().map(drop)?);
        }
        for _ in 0..2 {
            let sender = group.recv(&data, None, 5, None)?.wait()?.rank;
            assert_eq!(data.to_vec()?, [sender as u8]);
        }
        Ok(())
    })
}

fn a_rank_that_has_left_in_order_fails_only_its_own_transfers() -> Outcome {
    let mut ranks = Ranks::new(3)?;
    assert!(ranks.0.remove(2).call((), |_, ()| -> Outcome { std::process::exit(0) }).is_err());
    ranks.all((), |rank, ()| {
        if rank.number() == 0 {
            rank.group().recv(Slice::EMPTY, 1, 0, None)?.wait()?;
        } else {
            std::thread::sleep(Duration::from_millis(800));
            rank.group().send(Slice::EMPTY, 0, 0, None)?.wait()?;
        }
        Ok(())
    })?;
    let receive = ranks.0[0].call((), |rank, ()| {
        Ok(rank.group().recv(Slice::EMPTY, 2, 0, None).and_then(|it| it.wait()).map(drop))
    })?;
    assert_error(receive, ErrorKind::PeerFailed, &["rank 2"]);
    Ok(())
}

fn a_receive_that_nobody_answers_times_out() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        rank.group().set_timeout(Duration::from_millis(200));
        let receive = rank.group().recv(Slice::EMPTY, 1 - rank.number(), 0, None);
        assert_error(
            receive.and_then(|it| it.wait()),
            ErrorKind::Timeout,
            &["time-out, which is 200ms"],
        );
        Ok(())
    })
}

fn a_split_orders_by_key_and_outlives_its_parent() -> Outcome {
    let members = Ranks::new(6)?.each((), |rank, ()| {
        let own = rank.number();
        let (color, key) = [(7, 0), (0, 2), (7, -1), (0, 2), (9, 0), (7, 0)][own];
        let part = rank.group().split(Some(color).filter(|&it| it != 9), key)?;
        rank.group().barrier()?;
        rank.group = None;
        let Some(part) = part else { return Ok(Vec::new()) };
        let all = rank.filled(Kind::Heap, &vec![own as u8; part.size()])?;
        part.all_gather(all.slice(part.rank(), 1), &all, None)?;
        Ok(all.to_vec()?)
    })?;
    assert_eq!(members, [&[2, 0, 5][..], &[1, 3], &[2, 0, 5], &[1, 3], &[], &[2, 0, 5]]);
    Ok(())
}

//! Transfers over TCP, and the checks that their target makes.

use std::{net::TcpListener, process, time::Duration};

use ferrolane::{
    Access, AtomicOp, ErrorKind, Piece, Protocol, Slice,
    uct::Direction::{Get, Put},
};
use ferrolane_harness::{
    Kind, Launch, Outcome, Pair, Puppet, Shape, Suite, assert_error, cases, eventually, skip,
};

use super::{descriptors, dialled, elsewhere, listen, tap::Tap};
use crate::support::{Finish, MIB, assert_used, paths_used};

// Where the fields of a put's, a get's and an atomic's header start.
const KIND: usize = 0;
const REGION: usize = 8;
const OFFSET: usize = 24;
const LEN: usize = 32;
/// The kind of a packet that brings pieces ahead of their request.
const PAIRS: u8 = 12;

pub(super) fn add(suite: &mut Suite) {
    suite.case("a_passive_target_over_ipv4", || passive_target("127.0.0.1:0", Kind::Heap));
    suite.case("a_passive_target_over_ipv6", || passive_target("[::1]:0", Kind::Heap));
    suite.case("a_passive_target_on_the_gpu", || passive_target("127.0.0.1:0", Kind::Cuda)).gpu();
    suite.case("the_target_checks_each_access", || the_target_checks(Kind::Heap));
    suite.case("the_target_checks_each_access_to_the_gpu", || the_target_checks(Kind::Cuda)).gpu();
    cases!(
        suite,
        [
            a_flush_waits_for_the_targets_memory,
            a_list_needs_no_round_trip_per_piece,
            a_light_peer_takes_two_sockets,
            a_malformed_message_ends_only_its_connection,
        ]
    );
}

fn passive_target(place: &str, kind: Kind) -> Outcome {
    const LEN: usize = 9 * MIB + 1;
    if let Err(error) = TcpListener::bind(place) {
        return skip(format!("nothing can listen on {place}: {error}"));
    }
    let mut pair = dialled(elsewhere()?.build()?, place)?;
    let (mut local, mut window) = (pair.local(kind, LEN)?, pair.window(kind, LEN)?);
    pair.put_and_get(&mut local, &mut window)?;
    let protocol = if kind.needs_gpu() { Protocol::Staged } else { Protocol::Message };
    assert_used(&pair.endpoint, &[("tcp", protocol)]);
    Ok(())
}

fn a_flush_waits_for_the_targets_memory() -> Outcome {
    let mut pair = dialled(elsewhere()?.build()?, "127.0.0.1:0")?;
    let (mut local, mut window) = (pair.local(Kind::Heap, 8)?, pair.window(Kind::Heap, 8)?);
    pair.puppet.stop()?;
    drop(pair.post(Put, &mut local, &mut window, &Shape::whole(8))?);
    let mut flush = pair.endpoint.flush();
    assert_error(flush.wait_timeout(Duration::from_millis(100)), ErrorKind::Timeout, &[]);
    pair.puppet.resume()?;
    flush.finish()?;
    pair.check(&local, &window)
}

fn tapped() -> Outcome<(Tap, Pair)> {
    let tap = Tap::default();
    let pair = Pair::of(tap.context()?, Puppet::spawn(&Launch::new())?)?;
    Ok((tap, pair))
}

/// The target is stopped, so all that leaves does so without an answer.
fn a_list_needs_no_round_trip_per_piece() -> Outcome {
    const PIECES: usize = 2000;
    let (tap, mut pair) = tapped()?;
    let len = 16 * PIECES;
    let (mut local, mut window) = (pair.local(Kind::Heap, len)?, pair.window(Kind::Heap, len)?);
    for (direction, start) in [(Put, 0), (Get, 8)] {
        let pieces = Vec::from_iter((0..PIECES).map(|at| Piece::new(start + 16 * at, 7)));
        let shape = Shape::Pieces(pieces.clone(), pieces.into_iter().rev().collect());
        pair.puppet.stop()?;
        let request = pair.post(direction, &mut local, &mut window, &shape)?;
        let mut sent = Vec::new();
        eventually("every piece has been asked for", || {
            sent.extend(tap.take_sent());
            let start = |header: &[u8]| if header[KIND] == PAIRS { 1 } else { OFFSET };
            let described = sent.iter().map(|it| (it.len() - start(it)) / size_of::<Piece>());
            Ok(described.sum::<usize>() == PIECES)
        })?;
        assert!(sent.len() <= PIECES / 100, "the list took {} messages", sent.len());
        pair.puppet.resume()?;
        request.finish()?;
        pair.check(&local, &window)?;
    }
    Ok(())
}

fn a_light_peer_takes_two_sockets() -> Outcome {
    let sockets = || -> Outcome<_> {
        Ok(descriptors(process::id())?.iter().filter(|it| it.starts_with("socket:")).count())
    };
    let (context, mut puppet) = (elsewhere()?.build()?, Puppet::spawn(&Launch::new())?);
    let (worker, address) = (context.worker()?, listen(&mut puppet, "127.0.0.1:0")?);
    let before = sockets()?;
    let mut pair = Pair { endpoint: worker.dial(&address)?, worker, context, puppet };
    assert_eq!(sockets()?, before + 2);

    const LEN: usize = MIB / 4;
    let (mut local, mut in_flight) = (pair.local(Kind::Heap, LEN)?, Vec::new());
    for _ in 0..16 {
        let mut window = pair.window(Kind::Heap, LEN)?;
        let put = pair.post(Put, &mut local, &mut window, &Shape::whole(LEN))?;
        in_flight.push((put, pair.endpoint.send_sync(1, local.range())?, window));
    }
    assert_eq!(sockets()?, before + 2);
    in_flight.into_iter().try_for_each(|(put, ..)| put.finish())?;
    assert!(paths_used(&pair.endpoint).iter().all(|(transport, _)| transport == "tcp"));
    pair.puppet.kill()
}

fn set_word(at: usize, value: u64) -> impl Fn(&mut [u8]) + Send {
    move |header| header[at..at + 8].copy_from_slice(&value.to_le_bytes())
}

/// Each request is right when the library checks it here, and wrong when it arrives.
fn the_target_checks(kind: Kind) -> Outcome {
    const SIZE: u64 = 64;
    let (tap, mut pair) = tapped()?;
    let (mut local, mut window) = (pair.local(Kind::Heap, 64)?, pair.window(kind, 64)?);
    let (read_only, revoked) =
        (pair.puppet.expose_new(kind, 64, Access::ReadOnly)?, pair.window(kind, 64)?);
    let endpoint = pair.endpoint.clone();
    let scrap = pair.context.adopt(vec![0; 8]);
    let id_of = |region| -> Outcome<u64> {
        endpoint.get(&scrap, region).finish()?;
        let header = tap.take_sent().pop().expect("the get was sent");
        Ok(u64::from_le_bytes(header[REGION..][..8].try_into()?))
    };
    let readable = endpoint.import(&read_only.key)?;
    let (read_only_id, revoked_id) = (id_of(&readable)?, id_of(&revoked.region)?);
    pair.puppet.revoke(&revoked.exposed)?;
    // It is exposed, but we have not shown its key.
    let foreign = pair.puppet.expose_new(kind, 64, Access::ReadWrite)?;
    let foreign_id = revoked_id + 1;

    let put = || endpoint.put(local.slice(0, 8), &window.region).finish();
    let get = || endpoint.get(local.slice(0, 8), &window.region).finish();
    let add = || endpoint.atomic(&window.region, AtomicOp::Add(1u64)).finish().map(drop);
    let refused = |operations: &[&dyn Fn() -> ferrolane::Result<()>], field, value, kind| {
        for operation in operations {
            println!("{value} in the field at {field}");
            tap.alter_next(set_word(field, value));
            assert_error(operation(), kind, &[&endpoint.peer().to_string()]);
        }
    };
    for offset in [SIZE - 7, SIZE, u64::MAX - 7, u64::MAX] {
        refused(&[&put, &get, &add], OFFSET, offset, ErrorKind::OutOfRange);
    }
    for len in [SIZE + 1, u64::MAX] {
        refused(&[&get], LEN, len, ErrorKind::OutOfRange);
    }
    for id in [revoked_id, foreign_id, u64::MAX] {
        refused(&[&put, &get, &add], REGION, id, ErrorKind::StaleKey);
    }
    refused(&[&put, &add], REGION, read_only_id, ErrorKind::PermissionDenied);
    refused(&[&add], OFFSET, 4, ErrorKind::InvalidArgument);

    pair.check(&local, &window)?;
    [read_only, revoked.exposed, foreign]
        .iter()
        .try_for_each(|exposed| pair.puppet.check(exposed))?;
    pair.put_and_get(&mut local, &mut window)
}

fn a_malformed_message_ends_only_its_connection() -> Outcome {
    let mut good = Pair::new(&Launch::new())?;
    let (mut local, mut window) = (good.local(Kind::Heap, 64)?, good.window(Kind::Heap, 64)?);
    let tap = Tap::default();
    let (context, address) = (tap.context()?, good.puppet.address()?);
    let worker = context.worker()?;
    // Every other kind of message is malformed with a put's header and payload.
    let kinds = (0..=12).filter(|&kind| kind != 5).map(|kind| (KIND, kind));
    let faults = kinds.chain([(LEN, 7), (LEN, u64::MAX)]);
    for ((field, value), count) in faults.zip(1..) {
        println!("{value} in the field at {field}");
        let endpoint = worker.connect(&address)?;
        let region = endpoint.import(&window.exposed.key)?;
        tap.alter_next(set_word(field, value));
        let put = endpoint.put(&context.adopt(vec![0; 8]), &region);
        assert_error(put.finish(), ErrorKind::PeerFailed, &[]);
        assert_error(endpoint.send(1, Slice::EMPTY), ErrorKind::PeerFailed, &[]);
        let dropped =
            good.puppet.call((), |node, ()| Ok(node.worker.counters().dropped_connections));
        assert_eq!(dropped?, count);
        good.check(&local, &window)?;
        good.put_and_get(&mut local, &mut window)?;
    }
    Ok(())
}

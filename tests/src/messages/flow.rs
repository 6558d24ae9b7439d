//! A fast sender takes a bounded amount of a slow receiver's memory.

use std::{fs, time::Duration};

use ferrolane::{Endpoint, ErrorKind, MAX_HEADER, Match, Request, Result, Slice, Worker};
use ferrolane_harness::{Kind, Outcome, Suite, TransportSet, assert_error, check_bytes};

use super::talk::{MEDIUM, Talk, contents, filled};
use crate::support::{Finish, MIB};

const WINDOW: usize = 64 << 10;
/// What each message takes of the window besides its data.
const OVERHEAD: usize = 192;

pub(super) fn add(suite: &mut Suite) {
    for set in [TransportSet::SHM, TransportSet::TCP, TransportSet::SELF, TransportSet::OFI] {
        let mut add = |name, body: fn(TransportSet) -> Outcome| {
            suite.case_on(set, name, move || body(set)).set("message_window", WINDOW.to_string());
        };
        add("a_sender_waits_for_a_slow_receiver", a_sender_waits);
        add("a_later_message_is_not_shut_out", a_later_message_is_not_shut_out);
        add("one_kind_does_not_block_another", one_kind_does_not_block_another);
        if set != TransportSet::SELF {
            add("the_receivers_memory_is_bounded", the_receivers_memory_is_bounded);
        }
    }
    let name = "a_backlog_that_nobody_waits_for_is_bounded";
    suite.case_on(TransportSet::SHM, name, a_backlog_that_nobody_waits_for_is_bounded);
}

/// Nobody reads the notifications, the tagged messages or the active messages of one id, in turn.
fn one_kind_does_not_block_another(set: TransportSet) -> Outcome {
    const COUNT: usize = 2 * WINDOW / OVERHEAD;
    type Traffic = (fn(&Endpoint) -> Result<Request>, fn(&Worker) -> Result<()>);
    const KINDS: [Traffic; 4] = [
        (|it| it.notify(b"done"), |it| it.notification().finish().map(drop)),
        (|it| it.send(1, Slice::EMPTY), |it| it.recv(1, Slice::EMPTY).finish().map(drop)),
        (|it| it.am_send(1, b"one", Slice::EMPTY), |it| it.am_recv(1).finish().map(drop)),
        (|it| it.am_send(2, b"two", Slice::EMPTY), |it| it.am_recv(2).finish().map(drop)),
    ];
    let mut pair = set.pair()?;
    for unread in 0..KINDS.len() {
        let post = |kind: usize| (0..COUNT).map(|_| KINDS[kind].0(&pair.endpoint)).collect();
        let others = (0..KINDS.len()).filter(|&kind| kind != unread);
        let sends = [unread].into_iter().chain(others.clone()).map(post);
        let sends = sends.collect::<Result<Vec<Vec<_>>>>()?;
        pair.puppet.call(Vec::from_iter(others.chain([unread])), |node, kinds| {
            let mut all = kinds.into_iter().flat_map(|kind| [kind; COUNT]);
            Ok(all.try_for_each(|kind| KINDS[kind].1(&node.worker))?)
        })?;
        Request::all(sends.into_iter().flatten()).finish()?;
    }
    Ok(())
}

fn a_backlog_that_nobody_waits_for_is_bounded() -> Outcome {
    let (pair, header) = (TransportSet::SHM.pair()?, [0; MAX_HEADER]);
    let mut sends = (0..192 * MIB / MAX_HEADER).map(|_| pair.endpoint.notify(&header));
    let refused = sends.find(Result::is_err).expect("one is refused");
    assert_error(refused, ErrorKind::OutOfResources, &["not reading"]);
    Ok(pair.endpoint.send(1, Slice::EMPTY).finish()?)
}

fn a_sender_waits(set: TransportSet) -> Outcome {
    const COUNT: u64 = 5000;
    let Talk { mut pair, .. } = Talk::new(set, Kind::Heap)?;
    let mut sends = Vec::new();
    for tag in 0..COUNT {
        sends.push(pair.endpoint.send(tag, &filled(&pair.context, Kind::Heap, tag, MEDIUM)?)?);
    }
    let last = sends.last_mut().expect("there are many");
    assert_error(last.wait_timeout(Duration::from_millis(100)), ErrorKind::Timeout, &[]);
    let taken = sends.iter().filter(|send| send.is_done()).count() * (MEDIUM + OVERHEAD);
    assert!((1..=WINDOW).contains(&taken), "the receiver holds {taken} bytes");

    let received = pair.puppet.start((), |node, ()| {
        let into = node.context.adopt(vec![0; MEDIUM]);
        (0..COUNT).try_for_each(|tag| {
            assert_eq!(node.worker.recv(Match::any(), &into).finish()?.tag, tag);
            check_bytes("a message", &into.to_vec()?, &contents(tag, MEDIUM))
        })
    })?;
    sends.into_iter().try_for_each(Finish::finish)?;
    received.wait()
}

/// The earlier messages are thrice the window, and the receiver wants the last one first.
fn a_later_message_is_not_shut_out(set: TransportSet) -> Outcome {
    const LEN: usize = 2000;
    let mut talk = Talk::new(set, Kind::Heap)?;
    let sends = talk.send(&Vec::from_iter((0..100).map(|tag| (tag, LEN))))?;
    (0..100).rev().try_for_each(|tag| talk.recv(tag, LEN)?.gets(tag, LEN))?;
    sends.succeed()
}

fn the_receivers_memory_is_bounded(set: TransportSet) -> Outcome {
    const COUNT: usize = 64 * MIB / MAX_HEADER;
    let Talk { mut pair, .. } = Talk::new(set, Kind::Heap)?;
    let (pid, header) = (pair.puppet.pid(), contents(0, MAX_HEADER));
    let before = private_memory(pid)?;
    let mut sends =
        Vec::from_iter((0..COUNT).map(|_| pair.endpoint.am_send(1, &header, Slice::EMPTY)));
    let mut last = sends.pop().expect("there are many")?;
    assert_error(last.wait_timeout(Duration::from_millis(300)), ErrorKind::Timeout, &[]);
    let grown = private_memory(pid)?.saturating_sub(before);
    assert!(grown < 8 * MIB, "the receiver has grown by {grown} bytes");

    pair.puppet.call(header, |node, header| {
        (0..COUNT).try_for_each(|_| {
            check_bytes("a header", node.worker.am_recv(1).finish()?.header(), &header)
        })
    })?;
    Ok(last.finish()?)
}

fn private_memory(pid: u32) -> Outcome<usize> {
    let statm = fs::read_to_string(format!("/proc/{pid}/statm"))?;
    let pages = statm.split_whitespace().map(str::parse).collect::<Result<Vec<usize>, _>>()?;
    Ok((pages[1] - pages[2]) * 4096)
}

//! A fast sender takes a bounded amount of a slow receiver's memory.

use std::{fs, time::Duration};

use ferrolane::{ErrorKind, MAX_HEADER, Match, Slice};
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
        if set != TransportSet::SELF {
            add("the_receivers_memory_is_bounded", the_receivers_memory_is_bounded);
        }
    }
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

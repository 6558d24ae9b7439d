//! Waiting where CPUs are short. `benchmarks/crowded.py` has the times.

use std::{
    future::Future,
    pin::Pin,
    sync::{Arc, Barrier},
    task::{self, Wake},
    thread,
    time::{Duration, Instant},
};

use ferrolane::{ErrorKind, Slice};
use ferrolane_harness::{
    Launch, Outcome, Pair, Puppet, Suite, TIMEOUT, TransportSet, assert_error, cases,
};
use nix::{
    sched::{CpuSet, sched_getcpu, sched_setaffinity},
    time::ClockId,
    unistd::Pid,
};

use super::woken;
use crate::{messages::talk::accepted, support::Finish};

/// Long enough for a wait to fall asleep.
const LATE: Duration = Duration::from_millis(10);

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [spins_that_never_help_stop, a_caller_that_never_polls_is_relieved]);
    for set in [TransportSet::SHM, TransportSet::TCP] {
        suite.case_on(set, "a_packet_wakes_the_waiter_itself", move || wakes_the_waiter(set));
        suite.case_on(set, "waiters_come_and_go", move || waiters_come_and_go(set));
        suite.case_on(set, "peers_take_turns_on_one_cpu", move || take_turns(set));
    }
}

fn cpu_time() -> Outcome<Duration> {
    Ok(ClockId::CLOCK_THREAD_CPUTIME_ID.now()?.into())
}

fn spins_that_never_help_stop() -> Outcome {
    const WAITS: u32 = 60;
    const SPIN: Duration = Duration::from_millis(3);
    let context = ferrolane::Context::builder().set("spin", "3ms").build()?;
    let mut receive = context.worker()?.recv(1, Slice::EMPTY)?;
    let before = cpu_time()?;
    for _ in 0..WAITS {
        assert_error(receive.wait_timeout(2 * SPIN), ErrorKind::Timeout, &[]);
    }
    let used = cpu_time()? - before;
    assert!(used < WAITS * SPIN / 3, "{WAITS} waits took {used:?} of CPU time");
    Ok(())
}

/// The caller is nearly always inside the worker's lock, as one that has lost its CPU would be.
fn a_caller_that_never_polls_is_relieved() -> Outcome {
    let mut pair = accepted(Pair::new(&Launch::new())?)?;
    for _ in 0..10 {
        let receive = pair.worker.recv(1, Slice::EMPTY)?;
        let sent = pair.puppet.start((), |node, ()| {
            thread::sleep(LATE);
            Ok(node.endpoints[0].send(1, Slice::EMPTY).finish()?)
        })?;
        let started = Instant::now();
        while started.elapsed() < LATE / 2 {
            pair.worker.progress();
        }
        while !(0..1000).any(|_| receive.is_done()) {
            assert!(started.elapsed() < TIMEOUT, "the service thread has not taken over");
        }
        sent.wait()?;
    }
    Ok(())
}

/// Holds the thread that wakes it between two meetings.
struct Trap(Barrier);

impl Wake for Trap {
    fn wake(self: Arc<Self>) {
        self.0.wait();
        self.0.wait();
    }
}

/// The service thread is held up, so no second thread can be part of the wake-up.
fn wakes_the_waiter(set: TransportSet) -> Outcome {
    let Pair { worker, mut puppet, endpoint: _endpoint, .. } = accepted(set.pair()?)?;
    let mut send_late = || {
        puppet.start((), |node, ()| {
            thread::sleep(LATE);
            Ok(node.endpoints[0].send(1, Slice::EMPTY).finish()?)
        })
    };
    let (trap, mut bait) = (Arc::new(Trap(Barrier::new(2))), worker.recv(1, Slice::EMPTY)?);
    let waker = trap.clone().into();
    assert!(Pin::new(&mut bait).poll(&mut task::Context::from_waker(&waker)).is_pending());
    send_late()?.wait()?;
    trap.0.wait();
    let outcome = (0..5).try_for_each(|_| {
        let sent = send_late()?;
        woken(worker.recv(1, Slice::EMPTY))?;
        sent.wait()
    });
    trap.0.wait();
    outcome
}

/// The first of three threads sleeps on the transports. Whichever leaves, the others still wake.
fn waiters_come_and_go(set: TransportSet) -> Outcome {
    let Pair { worker, mut puppet, endpoint: _endpoint, .. } = accepted(set.pair()?)?;
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0u64]] {
        let mut waiters = [0, 1, 2].map(|tag| {
            let receive = worker.recv(tag, Slice::EMPTY);
            let waiter = thread::spawn(|| woken(receive));
            thread::sleep(LATE / 2);
            Some(waiter)
        });
        for tag in order {
            puppet
                .call(tag, |node, tag| Ok(node.endpoints[0].send(tag, Slice::EMPTY).finish()?))?;
            let waiter = waiters[tag as usize].take().expect("each tag comes once");
            assert_eq!(waiter.join().expect("it does not panic")?.tag, tag);
        }
    }
    Ok(())
}

fn bind_to(cpu: usize) -> Outcome {
    let mut only = CpuSet::new();
    only.set(cpu)?;
    Ok(sched_setaffinity(Pid::from_raw(0), &only)?)
}

/// This thread's CPU time for a round trip to a peer on the same CPU.
fn cost_of_a_turn(
    Pair { worker, endpoint, puppet, .. }: &mut Pair,
    cpu: usize,
) -> Outcome<Duration> {
    const ROUNDS: u32 = 200;
    let echoed = puppet.start(cpu, |node, cpu| {
        bind_to(cpu)?;
        (0..ROUNDS).try_for_each(|_| {
            woken(node.worker.recv(1, Slice::EMPTY))?;
            woken(node.endpoints[0].send(1, Slice::EMPTY))
        })
    })?;
    let before = cpu_time()?;
    for _ in 0..ROUNDS {
        woken(endpoint.send(1, Slice::EMPTY))?;
        woken(worker.recv(1, Slice::EMPTY))?;
    }
    let used = (cpu_time()? - before) / ROUNDS;
    echoed.wait().map(|()| used)
}

/// A side that held the CPU for its whole spin would take a millisecond more of it in every round
/// than one that never spins. The round's own work takes up to half that in a busy debug build.
fn take_turns(set: TransportSet) -> Outcome {
    let mut pair = accepted(set.pair()?)?;
    let sleeper = ferrolane::Context::builder().set("spin", "0").build()?;
    let mut sleeper = accepted(Pair::of(sleeper, Puppet::spawn(&Launch::new())?)?)?;
    let (cpu, mut seen) = (sched_getcpu()?, Vec::new());
    bind_to(cpu)?;
    while seen.last().is_none_or(|&(used, work)| used > work + Duration::from_micros(400)) {
        assert!(seen.len() < 10, "a round's CPU time with and without spinning: {seen:?}");
        seen.push((cost_of_a_turn(&mut pair, cpu)?, cost_of_a_turn(&mut sleeper, cpu)?));
    }
    Ok(())
}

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
use ferrolane_harness::{Launch, Outcome, Pair, Suite, TIMEOUT, TransportSet, assert_error, cases};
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

/// A side that held the CPU for its whole spin would take a millisecond of it in each round.
fn take_turns(set: TransportSet) -> Outcome {
    const ROUNDS: u32 = 1000;
    let Pair { worker, endpoint, mut puppet, .. } = accepted(set.pair()?)?;
    let cpu = sched_getcpu()?;
    let echoed = puppet.start(cpu, |node, cpu| {
        bind_to(cpu)?;
        (0..ROUNDS).try_for_each(|_| {
            woken(node.worker.recv(1, Slice::EMPTY))?;
            woken(node.endpoints[0].send(1, Slice::EMPTY))
        })
    })?;
    bind_to(cpu)?;
    let (before, started) = (cpu_time()?, Instant::now());
    for _ in 0..ROUNDS {
        woken(endpoint.send(1, Slice::EMPTY))?;
        woken(worker.recv(1, Slice::EMPTY))?;
    }
    let used = (cpu_time()? - before) / ROUNDS;
    // A thread may spin for a sixteenth of its waits, which other programs can make any length.
    let lasted = started.elapsed() / ROUNDS;
    let most = Duration::from_micros(500) + lasted / 8;
    assert!(used < most, "a round of {lasted:?} took {used:?} of CPU time");
    echoed.wait()
}

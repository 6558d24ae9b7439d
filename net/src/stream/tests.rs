//! Two streams that are joined by a simulated network.

use std::{collections::VecDeque, mem::take, net::Ipv4Addr, sync::LazyLock};

use fastrand::Rng;
use ferrolane_uct::Uuid;

use super::{
    simulated::{End, Network, State, now},
    *,
};
use crate::{span_of, spans::source_of};

const MIB: usize = 1 << 20;
const STEP: Duration = Duration::from_millis(10);
const SECOND: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);
/// The bytes that a link carries in a step.
const RATE: usize = 200_000;
/// What memory is filled with once the stream must leave it alone.
const POISON: u8 = 0xee;
const PERIOD: usize = 1_000_003;

/// The bytes that belong at this place in a stream.
fn contents(offset: usize, len: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut period = vec![0; PERIOD];
        Rng::with_seed(1).fill(&mut period);
        period.repeat(3)
    });
    &BYTES[offset % PERIOD..][..len]
}

fn link(number: usize) -> NetworkLink {
    NetworkLink::new(format!("eth{number}"), Ipv4Addr::new(10, 0, number as u8, 1).into())
}

struct Side {
    stream: Stream<End>,
    written: usize,
    lent: VecDeque<(u64, Vec<u8>)>,
    /// The memory that is being filled, and how far that has got.
    target: (Vec<u8>, usize),
    /// The bytes before the target's.
    read: usize,
    /// Memory that the stream has given back.
    poisoned: VecDeque<Vec<u8>>,
    next_tick: Option<Instant>,
    is_stopped: bool,
    news: Vec<LaneEvent>,
}

impl Side {
    /// Appends about this many bytes, in short and long messages.
    fn write(&mut self, len: usize, rng: &mut Rng) {
        let end = self.written + len;
        while self.written < end {
            let short = rng.usize(1..2000);
            self.stream.write(contents(self.written, short));
            let long = rng.usize(..MIB).min(end.saturating_sub(self.written + short));
            let long = contents(self.written + short, long).to_vec();
            let spans = Vec::from_iter(long.chunks(rng.usize(100..200_000)).map(source_of));
            self.written += short + long.len();
            // SAFETY: `lent` keeps the memory until it is released.
            self.lent.push_back((unsafe { self.stream.lend(&spans) }, long));
        }
    }

    fn poison(&mut self, mut memory: Vec<u8>) {
        memory.fill(POISON);
        self.poisoned.push_back(memory);
        if self.poisoned.len() > 8 {
            let old = self.poisoned.pop_front().unwrap();
            assert!(old == vec![POISON; old.len()], "a byte has landed late");
        }
    }

    /// Reads what has come of the peer's `total` bytes, and checks it.
    fn read(&mut self, total: usize, rng: &mut Rng) {
        loop {
            let (memory, filled) = &mut self.target;
            if memory.is_empty() {
                let len = if rng.bool() { rng.usize(1..100) } else { rng.usize(1..MIB) };
                *memory = vec![0; len.min(total - self.read)];
            }
            let mut spare = [0];
            let rest = &mut memory[*filled..];
            let (any_order, rest) = (rest.len(), if rest.is_empty() { &mut spare } else { rest });
            // SAFETY: the span is ours, and the next call goes on in the same memory.
            let Ok(got @ 1..) = (unsafe { self.stream.pull(&[span_of(rest)], any_order) }) else {
                return;
            };
            assert!(got <= any_order, "more has come than was sent");
            *filled += got;
            if *filled == memory.len() {
                let (memory, len) = take(&mut self.target);
                assert!(memory == contents(self.read, len), "wrong bytes after {}", self.read);
                self.read += len;
                self.poison(memory);
                self.stream.acknowledge();
            }
        }
    }

    fn run(&mut self, total: usize, rng: &mut Rng) {
        if self.next_tick.take_if(|due| now() >= *due).is_some() {
            self.stream.tick();
        }
        self.stream.poll();
        self.read(total, rng);
        self.stream.flush();
        let released = self.stream.released();
        while let Some((_, memory)) = self.lent.pop_front_if(|it| it.0 <= released) {
            self.poison(memory);
        }
        if self.stream.needs_tick() {
            self.next_tick.get_or_insert(now() + TICK);
        }
    }
}

struct Pair {
    network: Network,
    /// The dialer and the listener.
    sides: [Side; 2],
    rng: Rng,
}

impl Pair {
    fn new(rates: &[usize], is_encrypted: bool) -> Self {
        Self::with(rates, |session| session.is_encrypted = is_encrypted)
    }

    fn with(rates: &[usize], change: impl Fn(&mut Session)) -> Self {
        let mut network = Network::default();
        network.links = rates.iter().map(|&rate| (State::Up, rate)).collect();
        let mut is_dialer = false;
        let sides = network.connect(0).map(|socket| {
            is_dialer = !is_dialer;
            let (first, dialable) = (link(0), (0..rates.len()).map(link).collect());
            let mut session =
                Session { is_dialer, timeout: TIMEOUT, first, dialable, ..Session::single() };
            change(&mut session);
            let spread = Spread { pool: Arc::default(), sockets: None, cpus: 2 };
            let (written, lent, target, read, poisoned, next_tick, is_stopped, news) =
                Default::default();
            let stream = Stream::new(socket, session, Some(spread));
            Side { stream, written, lent, target, read, poisoned, next_tick, is_stopped, news }
        });
        Self { network, sides, rng: Rng::with_seed(7) }
    }

    fn set(&mut self, link: usize, state: State) {
        self.network.links[link].0 = state;
    }

    fn write(&mut self, side: usize, len: usize) {
        self.sides[side].write(len, &mut self.rng);
    }

    fn step(&mut self) {
        for (ours, theirs) in [(0, 1), (1, 0)] {
            if !self.sides[ours].is_stopped {
                let total = self.sides[theirs].written;
                self.sides[ours].run(total, &mut self.rng);
            }
            for event in take(self.sides[ours].stream.events()) {
                let LaneEvent::Dial { link: at, .. } = event else {
                    self.sides[ours].news.push(event);
                    continue;
                };
                let [dialed, accepted] = self.network.connect(at);
                let origin = NewLane::Dialed { link: at, preamble: Vec::new(), greeting_len: 0 };
                self.sides[ours].stream.add_lane(dialed, origin);
                if self.network.links[at].0 == State::Down {
                    // The peer never hears of it, so it does not hang up either.
                    std::mem::forget(accepted);
                } else {
                    self.sides[theirs].stream.add_lane(accepted, NewLane::Accepted(link(at)));
                }
            }
        }
        self.network.step(STEP);
    }

    fn run_for(&mut self, time: Duration) {
        (0..time.div_duration_f64(STEP) as u32).for_each(|_| self.step());
    }

    /// Runs until both have read all and may reuse their memory, and returns how long that took.
    #[track_caller]
    fn finish(&mut self) -> Duration {
        let started = now();
        let is_done = |[a, b]: &[Side; 2]| {
            (a.read, b.read) == (b.written, a.written) && a.lent.is_empty() && b.lent.is_empty()
        };
        while !is_done(&self.sides) {
            assert_eq!(self.failures(), [None, None]);
            assert!(now() - started < 3 * TIMEOUT, "it is stuck");
            self.step();
        }
        now() - started
    }

    fn failures(&self) -> [Option<&Error>; 2] {
        self.sides.each_ref().map(|side| side.stream.failure())
    }

    fn sent(&self) -> Vec<u64> {
        self.sides[0].stream.counts().iter().map(|count| count.sent).collect()
    }

    fn sockets(&self, side: usize) -> Vec<u64> {
        self.sides[side].stream.counts().iter().map(|count| count.sockets).collect()
    }
}

/// Runs the same transfers once for each of their steps, with `fault` at that step.
fn at_every_step(rates: &[usize], fault: impl Fn(&mut Pair)) {
    for is_encrypted in [false, true] {
        let start = || {
            let mut pair = Pair::new(rates, is_encrypted);
            pair.write(0, 4 * MIB);
            pair.write(1, MIB);
            pair
        };
        let steps = start().finish().div_duration_f64(STEP) as u32;
        assert!(steps > 10);
        for step in 0..=steps {
            println!("at step {step}; encrypted: {is_encrypted}");
            let mut pair = start();
            pair.run_for(step * STEP);
            fault(&mut pair);
            pair.finish();
        }
    }
}

#[test]
fn a_link_may_fail_at_any_step() {
    for link in 0..2 {
        for state in [State::Down, State::Narrow] {
            at_every_step(&[RATE; 2], |pair| pair.set(link, state));
        }
    }
}

#[test]
fn the_only_link_may_pause_at_any_step() {
    at_every_step(&[RATE], |pair| {
        pair.set(0, State::Down);
        pair.run_for(TIMEOUT - 2 * SECOND);
        pair.set(0, State::Up);
    });
}

#[test]
fn a_thousand_cuts_lose_and_repeat_nothing() {
    for seed in 0..10 {
        let mut pair = Pair::with(&[RATE, RATE / 3, RATE], |session| {
            session.is_encrypted = seed % 2 == 1;
            // Only the side that has dialled can dial again.
            if seed % 3 == 0 {
                session.needs_standby = session.is_dialer;
                session.dialable.retain(|_| session.is_dialer);
            }
        });
        pair.rng = Rng::with_seed(seed);
        for cut in 0..100 {
            println!("seed {seed}, cut {cut}");
            let (side, len) = (pair.rng.usize(..2), [100, 100_000, 3 * MIB][pair.rng.usize(..3)]);
            pair.write(side, len);
            let (before, after) = (pair.rng.u32(..10) * STEP, pair.rng.u32(..150) * STEP);
            pair.run_for(before);
            let (link, state) =
                (pair.rng.usize(..3), [State::Down, State::Narrow][pair.rng.usize(..2)]);
            pair.set(link, state);
            pair.run_for(after);
            if cut % 4 == 3 {
                (0..3).for_each(|link| pair.set(link, State::Up));
                pair.finish();
            }
        }
    }
}

#[test]
fn work_moves_within_a_second_and_returns() {
    for sender in 0..2 {
        let mut pair = Pair::new(&[RATE; 2], true);
        pair.write(sender, 100);
        pair.finish();
        pair.set(0, State::Down);
        pair.write(sender, 100);
        assert!(pair.finish() < SECOND);
        assert_eq!(pair.sides[sender].news, [LaneEvent::Down(link(0))]);

        pair.set(0, State::Up);
        for _ in 0..30 {
            pair.write(sender, 100);
            pair.run_for(TICK);
        }
        assert_eq!([pair.sockets(0), pair.sockets(1)], [[1, 0]; 2]);
        assert_eq!(pair.sides[sender].news.last(), Some(&LaneEvent::Up(link(0))));
    }
}

#[test]
fn with_no_link_it_ends_at_the_timeout() {
    for state in [State::Down, State::Narrow] {
        let mut pair = Pair::new(&[RATE; 2], true);
        pair.run_for(SECOND);
        (0..2).for_each(|link| pair.set(link, state));
        pair.write(0, MIB);
        pair.run_for(TIMEOUT);
        assert_eq!(pair.failures()[0], None);
        pair.run_for(SECOND);
        let error = pair.failures()[0].unwrap().to_string();
        assert!(error.contains("eth0 to 10.0.0.1") && error.contains("MTU"), "{error}");
    }
}

#[test]
fn links_are_used_by_their_rates() {
    for rates in [[RATE, RATE], [RATE / 4, RATE], [RATE, RATE / 4]] {
        let mut pair = Pair::new(&rates, false);
        pair.write(0, 60 * MIB);
        let (steps, sent) = (pair.finish().div_duration_f64(STEP), pair.sent());
        let share = (60 * MIB) as f64 / steps / (rates[0] + rates[1]) as f64;
        assert!(share > 0.9, "{rates:?} carried {sent:?}, at {share:.2} of their rate");
    }
}

#[test]
fn a_receiver_that_pauses_spoils_no_rate() {
    let mut pair = Pair::new(&[RATE / 2; 2], false);
    pair.write(0, 80 * MIB);
    for pause in 1..12 {
        pair.run_for(10 * STEP);
        pair.sides[1].is_stopped = true;
        pair.run_for(3 * pause * STEP);
        pair.sides[1].is_stopped = false;
    }
    let before = pair.sides[1].read;
    pair.run_for(SECOND);
    let share = (pair.sides[1].read - before) as f64 / SECOND.div_duration_f64(STEP) / RATE as f64;
    assert!(share > 0.85, "{share:.2} of their rate, by {:?}", pair.sent());
}

#[test]
fn a_light_or_idle_stream_has_one_socket_and_no_timer() {
    let mut pair = Pair::new(&[RATE; 2], true);
    pair.write(0, MIB);
    pair.finish();
    assert_eq!(pair.sent()[1], 0);
    pair.write(0, 5 * MIB);
    pair.finish();
    assert_eq!(pair.sockets(0), [1, 1]);
    pair.run_for(5 * SECOND);
    assert_eq!(pair.sockets(0).iter().sum::<u64>(), 1);
    assert_eq!(pair.sockets(0), pair.sockets(1));
    assert!(pair.sides.iter().all(|side| side.next_tick.is_none() && side.news.is_empty()));
}

#[test]
fn a_stopped_peer_is_no_failure_and_holds_no_memory() {
    let mut pair = Pair::new(&[RATE; 2], true);
    pair.run_for(SECOND);
    pair.sides[1].is_stopped = true;
    pair.write(0, 100_000);
    pair.run_for(SECOND);
    assert!(pair.sides[0].lent.is_empty() && pair.sides[0].stream.has_delivered());
    pair.write(0, 5 * MIB);
    pair.run_for(2 * TIMEOUT);
    assert!(!pair.sides[0].stream.has_delivered());
    pair.sides[1].is_stopped = false;
    pair.finish();
    assert_eq!(pair.sides[0].news, []);
}

#[test]
fn what_was_delivered_is_read_before_the_hang_up() {
    let mut pair = Pair::new(&[RATE; 2], true);
    pair.write(0, 5 * MIB);
    while !pair.sides[0].stream.has_delivered() {
        pair.step();
    }
    pair.sides[0].stream.fail(Error::new(ErrorKind::Closed, "it is dropped"));
    pair.run_for(TICK);
    assert_eq!(pair.sides[1].read, pair.sides[0].written);
    assert_eq!(pair.failures()[1].map(Error::kind), Some(ErrorKind::PeerFailed));
}

#[test]
fn a_stopped_peer_reads_what_was_delivered_before_it_closes_idle_sockets() {
    let mut pair = Pair::new(&[RATE; 2], true);
    pair.write(1, 5 * MIB);
    pair.finish();
    pair.sides[0].is_stopped = true;
    pair.run_for(2 * upkeep::IDLE);
    let before = pair.sides[1].stream.counts();
    pair.write(1, 400_000);
    pair.run_for(SECOND);
    let (listener, dialer) = (1, 0);
    let counts = pair.sides[listener].stream.counts();
    assert!(counts.iter().zip(before).all(|(now, before)| now.sent > before.sent));
    assert!(pair.sides[listener].stream.has_delivered());
    pair.sides[listener].stream.fail(Error::new(ErrorKind::Closed, "it exits"));
    pair.sides[dialer].is_stopped = false;
    pair.run_for(SECOND);
    assert_eq!(pair.sides[dialer].read, pair.sides[listener].written);
}

#[test]
fn each_socket_gets_an_equal_share_of_each_payload_however_many_wait() {
    const SOCKETS: usize = 6;
    let mut pair = Pair::new(&[RATE], false);
    pair.sides[0].stream.spread.iter_mut().for_each(|it| it.sockets = Some(SOCKETS));
    pair.write(0, 5 * MIB);
    pair.finish();
    assert_eq!(pair.sockets(0), [SOCKETS as u64]);
    let (payload, stream) = (contents(0, MIB), &mut pair.sides[0].stream);
    let start = stream.log.end;
    for _ in 0..3 {
        stream.write(b"header");
        // SAFETY: the payload is static.
        unsafe { stream.lend(&[source_of(payload)]) };
    }
    stream.flush();
    let len = 6 + MIB as u64;
    let mut ends = Vec::from_iter(stream.lanes.iter().map(|lane| lane.carried - start - 2 * len));
    ends.sort_unstable();
    let stripe = len.div_ceil(SOCKETS as u64);
    assert_eq!(ends, [stripe, 2 * stripe, 3 * stripe, 4 * stripe, 5 * stripe, len]);
}

#[test]
fn strangers_that_name_the_stream_leave_no_trace_and_keep_no_lane_out() {
    let mut pair = Pair::new(&[RATE; 2], true);
    pair.run_for(SECOND);
    let _silent = Vec::from_iter((2..200).map(|number| {
        let [theirs, ours] = pair.network.connect(0);
        pair.sides[1].stream.add_lane(ours, NewLane::Accepted(link(number)));
        theirs
    }));
    pair.set(0, State::Down);
    pair.write(0, 100);
    assert!(pair.finish() < SECOND);
    assert_eq!(pair.sides[1].stream.counts().len(), 2);
}

#[test]
fn a_peer_that_goes_without_acknowledging_fails_no_send_that_had_left() {
    let mut pair = Pair::new(&[RATE], false);
    pair.sides[1].is_stopped = true;
    pair.write(0, 100_000);
    let left = pair.sides[0].written as u64;
    pair.write(0, 2 * MIB);
    pair.step();
    pair.sides[1].stream.fail(Error::new(ErrorKind::Closed, "it exits"));
    pair.run_for(2 * STEP);
    assert_eq!(pair.failures()[0].map(Error::kind), Some(ErrorKind::PeerFailed));
    assert!((left..MIB as u64).contains(&pair.sides[0].stream.released()));
}

#[test]
fn only_a_plain_stream_shows_its_bytes() {
    for is_encrypted in [false, true] {
        let mut pair = Pair::new(&[RATE; 2], is_encrypted);
        pair.network.recording = Some(Vec::new());
        pair.write(0, 4 * MIB);
        pair.finish();
        assert!(pair.sent()[1] > 0);
        let recording = pair.network.recording.unwrap();
        assert_eq!(recording.windows(16).any(|it| it == contents(5000, 16)), !is_encrypted);
    }
}

#[test]
fn no_byte_passes_without_the_secret() {
    let mut pair = Pair::with(&[RATE], |session| {
        (session.is_encrypted, session.secret) = (true, Uuid([session.is_dialer.into(); 16]))
    });
    (0..2).for_each(|side| pair.write(side, 100));
    pair.run_for(SECOND);
    assert!(pair.failures()[1].unwrap().to_string().contains("lacks the connection's secret"));
    assert!(pair.sides.iter().all(|side| side.stream.counts()[0].received == 0));
}

#[test]
fn a_further_socket_with_another_secret_is_dropped_and_harms_nothing() {
    for is_encrypted in [false, true] {
        let mut pair = Pair::new(&[RATE; 2], is_encrypted);
        pair.run_for(SECOND);
        pair.sides[0].stream.session.secret = Uuid([9; 16]);
        pair.write(0, 5 * MIB);
        pair.finish();
        assert_eq!((pair.sockets(1), pair.sent()[1]), (vec![1, 0], 0));
    }
}

#[test]
fn damaged_bytes_end_the_stream() {
    // In the clear this is a flag of a segment's header, and otherwise a byte of a record.
    for is_encrypted in [false, true] {
        let mut pair = Pair::new(&[RATE], is_encrypted);
        pair.run_for(SECOND);
        pair.write(0, 100);
        pair.sides[0].stream.flush();
        pair.sides[0].stream.lanes[0].wire.socket.pipe.lock().unsent[15] ^= 0x80;
        pair.run_for(TICK);
        assert_eq!(pair.failures()[1].map(Error::kind), Some(ErrorKind::Protocol));
    }
}

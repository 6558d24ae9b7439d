//! A dialer and a listener that are joined by a simulated network, on a fake clock.

use std::{
    collections::{BTreeMap, VecDeque},
    net::Ipv4Addr,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    acceptor::{Acceptor, CROWDED_TIMEOUT, Listener, Step},
    dialer::{Action, ChannelSocket, Dialer, SocketId},
    race::{BACKLOG_RETRY, STAGGER},
    *,
};
use crate::{
    Error, ErrorKind, PeerId, Reason,
    base::MIN_MESSAGE_WINDOW,
    config::Encrypt,
    sys::{Place, hung_up_early},
    uct::Uuid,
    wire::{Description, Policy, WireTicket},
};

const TIMEOUT: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_nanos(1);
const POLICY: Policy = Policy { host: Uuid([0; 16]), encrypt: Encrypt::Auto };
const LOCAL: Place = Place::Abstract(7);

fn tcp(port: u16) -> Place {
    Place::Tcp((Ipv4Addr::LOCALHOST, port).into())
}

/// It has two transports, of which the second needs a socket.
struct FakeWorker {
    host: u8,
    id: u8,
    first_transport: TransportId,
}

impl LocalWorker for FakeWorker {
    type Channel = ();

    fn identity(&self) -> Identity {
        Identity { host: Uuid([self.host; 16]), process: Uuid([self.id; 16]) }
    }

    fn hello(&self) -> Box<Hello> {
        Box::new(Hello {
            identity: self.identity(),
            worker: PeerId(self.id.into()),
            pid: 1,
            message_window: MIN_MESSAGE_WINDOW,
            is_congested: Default::default(),
            description: Description { transports: Vec::new(), copiers: Default::default() },
            cookie: Uuid([0; 16]),
            local_name: None,
            salt: Uuid([0; 16]),
            places: Vec::new(),
        })
    }

    fn choose_transport(
        &self,
        _: &Introduction,
        refused: &[(TransportId, Refusal)],
    ) -> Result<(TransportId, bool)> {
        let next = (self.first_transport..2).find(|&it| refused.iter().all(|(no, _)| *no != it));
        next.map(|it| (it, it == 1)).ok_or_else(|| Error::new(ErrorKind::NoPath, "none is left"))
    }

    fn offer_channel(
        &mut self,
        _: &Introduction,
        _: TransportId,
        _: Option<OwnedFd>,
    ) -> Result<((), String, Ticket), Refusal> {
        unreachable!("only the driver opens channels")
    }

    fn accept_channel(
        &mut self,
        _: &Introduction,
        _: &str,
        _: Ticket,
        _: Option<OwnedFd>,
    ) -> Result<(), Refusal> {
        unreachable!("only the driver opens channels")
    }

    fn adopt(&mut self, _: Control, _: Introduction, (): ()) -> Result<ConnId> {
        unreachable!("only the driver has sockets")
    }

    fn join_stream(&mut self, _: &StreamName, _: Socket) {
        unreachable!("only the driver has sockets")
    }
}

/// What happens in place of a delivery.
#[derive(Debug, Clone, Copy)]
enum Fault {
    /// That socket breaks.
    Cut,
    /// Nothing arrives any more.
    Silence,
}

enum Side {
    Dialer,
    Listener,
}

struct Pair {
    start: Instant,
    now: Instant,
    dialer: Dialer,
    dialing: FakeWorker,
    listening: FakeWorker,
    listener: Arc<Listener>,
    acceptors: BTreeMap<SocketId, Acceptor>,
    remotes: BTreeMap<SocketId, Remote>,
    /// With the side that each is for.
    in_flight: VecDeque<(SocketId, Side, Output)>,

    /// The number of the delivery that fails, and how.
    fault: Option<(usize, Fault)>,
    /// Changes each plain record on its way.
    alter: fn(&Side, &mut [u8]),
    silent_places: Vec<Place>,
    closed_places: Vec<Place>,
    backlog_full_for: Duration,
    refusals_left: usize,
    user: Result<()>,

    deliveries: usize,
    connects: Vec<(Duration, Place)>,
    offers: Vec<(TransportId, ChannelSocket)>,
    /// The frames that have ended a handshake at the listener.
    endings: Vec<&'static str>,
}

impl Pair {
    /// Both are on one host, and the listener's secret is `right`.
    fn new(places: &[Place], secret: &[u8]) -> Self {
        let (start, worker) = (Instant::now(), |id| FakeWorker { host: 0, id, first_transport: 0 });
        let listener = Listener {
            id: 0,
            secret: b"right".into(),
            local_name: Some(7),
            places: Vec::new(),
            policy: POLICY,
            timeout: TIMEOUT,
        };
        Self {
            start,
            now: start,
            dialer: Dialer::new(places.into(), (secret, POLICY), start, start + TIMEOUT),
            dialing: worker(1),
            listening: worker(2),
            listener: Arc::new(listener),
            acceptors: BTreeMap::new(),
            remotes: BTreeMap::new(),
            in_flight: VecDeque::new(),
            fault: None,
            alter: |_, _| (),
            silent_places: Vec::new(),
            closed_places: Vec::new(),
            backlog_full_for: Duration::ZERO,
            refusals_left: 0,
            user: Ok(()),
            deliveries: 0,
            connects: Vec::new(),
            offers: Vec::new(),
            endings: Vec::new(),
        }
    }

    fn on_one_host() -> Self {
        Self::new(&[tcp(1)], b"right")
    }

    fn on_two_hosts() -> Self {
        Self { dialing: FakeWorker { host: 1, id: 1, first_transport: 1 }, ..Self::on_one_host() }
    }

    /// Runs the dial to its end. Time passes only while nothing is in flight.
    fn run(&mut self) -> Result<()> {
        loop {
            match self.dialer.next_action() {
                Some(Action::End(result)) => return result,
                Some(Action::Connect(socket, place)) => self.connect(socket, place),
                Some(Action::Send(_, Output::LastBytes(..))) => {}
                Some(Action::Send(socket, output)) => {
                    self.in_flight.push_back((socket, Side::Listener, output))
                }
                Some(Action::Offer(on, transport, socket)) => {
                    assert_eq!((on.peer.hello.worker, on.peer.terms.version), (PeerId(2), 2));
                    self.offers.push((transport, socket));
                    let ticket = Ticket { bytes: Vec::new(), fds: Vec::new() };
                    let ticket = WireTicket::split(&ticket, &mut Vec::new());
                    let open = Frame::Open { transport: transport.to_string(), ticket };
                    self.in_flight.push_back((on.socket, Side::Listener, Output::Frame(open)));
                }
                None if self.in_flight.is_empty() => {
                    self.now = self.dialer.next_timeout();
                    self.dialer.on_time(self.now - TICK);
                    assert!(self.dialer.next_action().is_none(), "it acts before its time");
                    self.dialer.on_time(self.now);
                }
                None => self.deliver(),
            }
        }
    }

    fn connect(&mut self, socket: SocketId, place: Place) {
        self.connects.push((self.now - self.start, place.clone()));
        if self.closed_places.contains(&place) {
            self.tell_dialer(socket, Err(Error::new(ErrorKind::Unreachable, "refused")));
        } else if self.now < self.start + self.backlog_full_for {
            self.tell_dialer(socket, Ok(Input::BacklogFull));
        } else if !self.silent_places.contains(&place) {
            let remote = if let Place::Tcp(at) = place {
                Remote::Tcp(at, at.ip())
            } else {
                Remote::Unix { pid: None }
            };
            let (acceptor, greeting) = Acceptor::new(self.listener.clone(), self.now).unwrap();
            self.remotes.insert(socket, remote);
            self.acceptors.insert(socket, acceptor);
            self.in_flight.push_back((socket, Side::Dialer, greeting));
        }
    }

    fn deliver(&mut self) {
        let (socket, to, output) = self.in_flight.pop_front().unwrap();
        self.deliveries += 1;
        let inputs = match (self.fault, output) {
            (Some((at, Fault::Silence)), _) if self.deliveries >= at => return,
            (Some((at, Fault::Cut)), output) if self.deliveries == at => {
                self.acceptors.remove(&socket);
                return match output {
                    // The worker has the socket by then.
                    Output::Frame(Frame::Open { .. } | Frame::Opened(_)) => {
                        self.dialer.on_answer(Err(hung_up_early()), self.now)
                    }
                    _ => self.tell_dialer(socket, Err(hung_up_early())),
                };
            }
            (_, Output::Frame(Frame::Opened(answer))) => {
                return self.dialer.on_answer(answer.map_err(Error::from), self.now);
            }
            (_, Output::Frame(frame)) => {
                vec![Input::Frame((frame, Vec::new()), self.remotes[&socket])]
            }
            (_, Output::Bytes(mut bytes) | Output::LastBytes(mut bytes, _)) => {
                (self.alter)(&to, &mut bytes);
                let user = if matches!(to, Side::Listener) { self.user.clone() } else { Ok(()) };
                bytes.iter().map(|&byte| Input::Bytes(vec![byte], user.clone())).collect()
            }
        };
        for input in inputs {
            match to {
                Side::Dialer => self.tell_dialer(socket, Ok(input)),
                Side::Listener => self.tell_listener(socket, input),
            }
        }
    }

    fn tell_dialer(&mut self, socket: SocketId, input: Result<Input>) {
        self.dialer.handle(socket, input, &self.dialing, self.now);
    }

    fn tell_listener(&mut self, socket: SocketId, input: Input) {
        let acceptor = self.acceptors.get_mut(&socket).unwrap();
        let (ending, answer) = match acceptor.handle(input, &self.listening).unwrap() {
            Step::Wait => return,
            Step::Send(output) => return self.in_flight.push_back((socket, Side::Dialer, output)),
            Step::Refuse(output) => ("proof", Some(output)),
            Step::Lane(_) => unreachable!("no dial is for a lane"),
            Step::Moved => ("Moved", None),
            Step::Join(cookie) => {
                assert!(self.acceptors.iter().any(|(&id, it)| id != socket && it.cookie == cookie));
                ("Join", Some(Output::Frame(Frame::Joined)))
            }
            Step::Open { peer, .. } => {
                assert_eq!((peer.hello.worker, peer.terms.version), (PeerId(1), 2));
                let left = self.refusals_left.checked_sub(1);
                self.refusals_left = left.unwrap_or(0);
                let answer = left.map_or(Ok(()), |_| Err(Refusal::new(Reason::Failed, "no")));
                ("Open", Some(Output::Frame(Frame::Opened(answer))))
            }
        };
        self.acceptors.remove(&socket);
        self.endings.push(ending);
        self.in_flight.extend(answer.map(|output| (socket, Side::Dialer, output)));
    }

    #[track_caller]
    fn fails(&mut self, kind: ErrorKind, words: &str) {
        let error = self.run().unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
}

#[test]
fn a_dialer_on_the_same_host_moves_to_the_unix_socket() {
    let mut pair = Pair::on_one_host();
    pair.run().unwrap();
    assert_eq!(pair.connects, [(Duration::ZERO, tcp(1)), (Duration::ZERO, LOCAL)]);
    assert_eq!(pair.endings, ["Moved", "Open"]);
    assert_eq!(pair.offers, [(0, ChannelSocket::NotNeeded)]);
}

#[test]
fn a_dialer_stays_on_tcp_if_the_unix_socket_is_out_of_reach() {
    let mut pair = Pair { closed_places: vec![LOCAL], ..Pair::on_one_host() };
    pair.run().unwrap();
    assert_eq!(pair.endings, ["Open"]);
}

#[test]
fn a_dialer_on_another_host_joins_a_second_socket_at_the_same_port() {
    let mut pair = Pair::on_two_hosts();
    pair.run().unwrap();
    assert_eq!(pair.connects, [(Duration::ZERO, tcp(1)), (Duration::ZERO, tcp(1))]);
    assert_eq!(pair.endings, ["Join", "Open"]);
    assert_eq!(pair.offers, [(1, ChannelSocket::Joined(1))]);
}

#[test]
fn a_wrong_secret_and_another_user_are_refused() {
    let mut pair = Pair::new(&[LOCAL], b"wrong");
    pair.fails(ErrorKind::PermissionDenied, "does not share our secret");
    assert_eq!(pair.endings, ["proof"]);

    let mut pair = Pair { user: Err(hung_up_early()), ..Pair::on_one_host() };
    pair.fails(ErrorKind::PermissionDenied, "does not take us for its own user");
    assert_eq!(pair.endings, ["proof"]);
}

#[test]
fn each_side_refuses_a_version_that_it_does_not_speak() {
    let mut pair = Pair::on_one_host();
    pair.alter = |_, bytes| bytes[8..12].copy_from_slice(&[8, 0, 9, 0]);
    pair.fails(ErrorKind::Protocol, "versions 8 to 9");

    let mut pair = Pair::on_one_host();
    pair.alter = |to, bytes| {
        if matches!(to, Side::Listener) {
            bytes[8..12].copy_from_slice(&[1, 0, 1, 0]);
        }
    };
    assert!(pair.run().is_err());
    assert_eq!(pair.endings, ["proof"]);
}

#[test]
fn a_refused_channel_leaves_the_next_transport_to_try() {
    let mut pair = Pair { refusals_left: 1, ..Pair::new(&[LOCAL], b"right") };
    pair.run().unwrap();
    assert_eq!(pair.offers, [(0, ChannelSocket::NotNeeded), (1, ChannelSocket::Loopback)]);

    Pair { refusals_left: 2, ..Pair::on_one_host() }.fails(ErrorKind::NoPath, "none is left");
}

#[test]
fn a_cut_at_any_step_ends_the_dial_at_once() {
    // On one host, steps 6 to 11 are on the Unix socket or are `Moved`, and it can do without them.
    for (new, steps, spared) in
        [(Pair::on_two_hosts as fn() -> _, 12, 0..0), (Pair::on_one_host, 13, 6..12)]
    {
        for step in 1..=steps + 1 {
            let mut pair = Pair { fault: Some((step, Fault::Cut)), ..new() };
            if step > steps || spared.contains(&step) {
                pair.run().unwrap();
            } else {
                pair.fails(ErrorKind::Unreachable, "hung up");
            }
            assert_eq!(pair.now, pair.start, "step {step}");
        }
    }
}

#[test]
fn silence_from_any_step_on_ends_both_sides_exactly_at_the_timeout() {
    for (new, steps) in [(Pair::on_two_hosts as fn() -> _, 12), (Pair::on_one_host, 13)] {
        for step in 1..=steps {
            let mut pair = Pair { fault: Some((step, Fault::Silence)), ..new() };
            pair.fails(ErrorKind::Unreachable, "within FERROLANE_TIMEOUT");
            assert_eq!(pair.now - pair.start, TIMEOUT, "step {step}");
            for (&socket, acceptor) in &pair.acceptors {
                // Each socket takes five steps, and its second one is the proof.
                let crowded = if step > 5 * socket + 2 { TIMEOUT } else { CROWDED_TIMEOUT };
                assert_eq!(acceptor.deadline(false) - pair.start, TIMEOUT);
                assert_eq!(acceptor.deadline(true) - pair.start, crowded, "step {step}");
            }
        }
    }
}

#[test]
fn a_place_starts_after_the_head_start_or_the_failure_of_the_one_before() {
    let mut pair = Pair::new(&[tcp(1), tcp(2), LOCAL], b"right");
    (pair.silent_places, pair.closed_places) = (vec![tcp(1)], vec![tcp(2)]);
    pair.run().unwrap();
    assert_eq!(pair.connects, [(Duration::ZERO, tcp(1)), (STAGGER, tcp(2)), (STAGGER, LOCAL)]);
    assert_eq!(pair.dialer.missing(0), None, "the loser is still open");

    let mut pair = Pair::new(&[tcp(1), tcp(2)], b"right");
    (pair.silent_places, pair.closed_places) = (vec![tcp(1)], vec![tcp(2)]);
    pair.fails(ErrorKind::Unreachable, "127.0.0.1:2: refused; 127.0.0.1:1: no answer");
}

#[test]
fn a_full_backlog_is_tried_again_until_the_timeout() {
    let mut pair = Pair { backlog_full_for: 2 * BACKLOG_RETRY, ..Pair::new(&[LOCAL], b"right") };
    pair.run().unwrap();
    assert_eq!(pair.connects, [0, 1, 2].map(|tries| (tries * BACKLOG_RETRY, LOCAL)));

    let mut pair = Pair { backlog_full_for: TIMEOUT, ..Pair::new(&[LOCAL], b"right") };
    pair.fails(ErrorKind::Unreachable, "no answer");
    assert_eq!(pair.now - pair.start, TIMEOUT);
}

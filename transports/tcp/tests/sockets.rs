//! What is particular to real sockets: full buffers, ends of streams, and the two ways to poll.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    time::{Duration, Instant},
};

use ferrolane_tl_tcp::Tcp;
use ferrolane_uct::{
    Channel, ChannelId, Environment, ErrorKind, Event, HostSpan, Identity, Iface, MAX_HEADER, Peer,
    Posted, Readiness, Result, Settings, Token, Transport,
};
use nix::poll::{PollFd, PollFlags, poll};

static MEBIBYTE: [u8; 1 << 20] = [7; 1 << 20];

struct Side(Box<dyn Iface>);

impl Side {
    fn new() -> Self {
        let environment = Environment::new(Identity::current().unwrap(), Settings::default());
        Self(Tcp.open(&environment).unwrap().open_iface().unwrap())
    }

    /// A channel, and the plain socket at its other end.
    fn connect(&mut self, id: u32) -> (Box<dyn Channel>, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let ours = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let peer = Peer::new(Identity::current().unwrap(), Vec::new());
        let offer = self.0.channels().unwrap().offer(&peer, ChannelId(id), Some(ours.into()));
        (offer.unwrap().0, listener.accept().unwrap().0)
    }

    fn progress(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        self.0.progress(&mut events);
        events
    }

    fn progress_until(&mut self, mut done: impl FnMut(Event) -> bool) {
        let start = Instant::now();
        while !self.progress().into_iter().any(&mut done) {
            assert!(start.elapsed() < Duration::from_secs(30), "the event never came");
        }
    }

    fn wakes_within(&self, milliseconds: u16) -> bool {
        let fd = PollFd::new(self.0.wake_fd().unwrap(), PollFlags::POLLIN);
        poll(&mut [fd], milliseconds).unwrap() == 1
    }

    /// Sends until the kernel's buffers stay full, and returns the token that is left pending.
    fn clog(&mut self, channel: &mut dyn Channel) -> Token {
        for token in (0..).map(Token) {
            let mut pending = send(channel, &MEBIBYTE, token).unwrap() == Posted::Pending;
            let started = Instant::now();
            while pending {
                // Ticks wake it too, but complete nothing that the socket has not taken.
                let is_idle = self.0.arm() == Readiness::Idle;
                if is_idle && started.elapsed() > Duration::from_secs(1) {
                    return token;
                }
                self.wakes_within(if is_idle { 300 } else { 0 });
                pending = self.progress().is_empty();
            }
        }
        unreachable!("the tokens never run out")
    }
}

fn send(channel: &mut dyn Channel, payload: &'static [u8], token: Token) -> Result<Posted> {
    let span = HostSpan { address: payload.as_ptr() as usize, len: payload.len() };
    // SAFETY: the payload is static.
    unsafe { channel.send(b"head", &[span], token) }
}

/// A segment that has these bytes from this offset of the stream on, and acknowledges nothing.
fn segment(offset: usize, bytes: &[u8]) -> Vec<u8> {
    let header = [offset as u64, bytes.len() as u64, 0].map(u64::to_le_bytes);
    [header.as_flattened(), bytes].concat()
}

/// The `n`th of a series of messages with a header of one byte.
fn short_message(n: usize, header: u8) -> Vec<u8> {
    segment(9 * n, &[prefix(1, 0), vec![header]].concat())
}

/// Reads segments until they have brought this many bytes.
fn read_stream(socket: &mut TcpStream, len: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while bytes.len() < len {
        let mut header = [0; 24];
        socket.read_exact(&mut header).unwrap();
        let len = u32::from_le_bytes(header[8..12].try_into().unwrap());
        assert_eq!((&*socket).take(len.into()).read_to_end(&mut bytes).unwrap(), len as usize);
    }
    bytes
}

fn prefix(header_len: u32, payload_len: u32) -> Vec<u8> {
    [header_len.to_le_bytes(), payload_len.to_le_bytes()].concat()
}

/// The next header, or the error that comes in its place.
fn next_header(side: &mut Side, channel: &mut dyn Channel) -> Result<Vec<u8>, ErrorKind> {
    let mut header = [0; MAX_HEADER];
    loop {
        side.progress_until(|event| matches!(event, Event::Readable(_)));
        if let Some(envelope) = channel.receive(&mut header).map_err(|error| error.kind())? {
            return Ok(header[..envelope.header_len].to_vec());
        }
    }
}

#[test]
fn what_arrived_is_delivered_before_the_end_of_the_stream() {
    let mut side = Side::new();
    let (mut channel, mut socket) = side.connect(0);
    let bytes = [&prefix(3, 0)[..], b"one", &prefix(3, 10), b"twohalf"].concat();
    socket.write_all(&segment(0, &bytes)).unwrap();
    drop(socket);
    assert_eq!(next_header(&mut side, &mut *channel), Ok(b"one".into()));
    assert_eq!(next_header(&mut side, &mut *channel), Ok(b"two".into()));
    let mut payload = [0; 10];
    let span = HostSpan { address: payload.as_mut_ptr() as usize, len: payload.len() };
    // SAFETY: the span is `payload`.
    assert_eq!(unsafe { channel.read(&[span]) }, Ok(4));
    assert_eq!(&payload[..4], b"half");
    assert_eq!(next_header(&mut side, &mut *channel), Err(ErrorKind::PeerFailed));
    assert_eq!(send(&mut *channel, &[], Token(0)).unwrap_err().kind(), ErrorKind::PeerFailed);
}

#[test]
fn a_frame_past_the_limits_is_refused_from_its_prefix_alone() {
    for (header_len, payload_len) in [(0, 0), (16_385, 0), (1, (4 << 20) + 1), (!0, !0)] {
        let mut side = Side::new();
        let (mut channel, mut socket) = side.connect(0);
        socket.write_all(&segment(0, &prefix(header_len, payload_len))).unwrap();
        assert_eq!(next_header(&mut side, &mut *channel), Err(ErrorKind::Protocol));
        assert_eq!(side.0.arm(), Readiness::Busy);
    }
}

#[test]
fn room_wakes_a_sleeper_only_while_output_is_queued() {
    let mut side = Side::new();
    let (mut channel, mut socket) = side.connect(0);
    let token = side.clog(&mut *channel);
    let total = (token.0 as usize + 1) * (12 + MEBIBYTE.len());
    let reader = std::thread::spawn(move || (read_stream(&mut socket, total), socket));
    assert!(side.wakes_within(30_000));
    side.progress_until(|event| event == Event::Completed(token, Ok(0)));
    let _socket = reader.join().unwrap();
    // Only the last few ticks are left.
    assert!((0..20).any(|_| {
        side.progress();
        side.0.arm() == Readiness::Idle && !side.wakes_within(300)
    }));
}

#[test]
fn a_pending_send_fails_when_either_end_goes() {
    for kind in [ErrorKind::Closed, ErrorKind::PeerFailed] {
        let mut side = Side::new();
        let (mut channel, socket) = side.connect(0);
        side.clog(&mut *channel);
        // More than the last write of a closing channel can get rid of.
        (100..132).for_each(|id| {
            assert_eq!(send(&mut *channel, &MEBIBYTE, Token(id)), Ok(Posted::Pending))
        });
        if kind == ErrorKind::Closed {
            drop(channel)
        } else {
            drop(socket)
        }
        assert!(side.wakes_within(30_000));
        side.progress_until(
            |event| matches!(event, Event::Completed(Token(131), Err(error)) if error.kind() == kind),
        );
        assert!(side.progress().iter().all(|event| matches!(event, Event::Readable(_))));
    }
}

#[test]
fn closing_with_unread_input_loses_no_output() {
    let mut side = Side::new();
    let (mut channel, mut socket) = side.connect(0);
    socket.write_all(b"unread").unwrap();
    assert!(side.wakes_within(30_000));
    for _ in 0..100 {
        assert_eq!(send(&mut *channel, &MEBIBYTE[..100], Token(0)), Ok(Posted::Done(())));
    }
    drop(channel);
    assert_eq!(read_stream(&mut socket, 100 * 112).len(), 100 * 112);
    assert_eq!(socket.read(&mut [0]).unwrap(), 0);
}

#[test]
fn any_number_of_busy_channels_is_served_among_idle_ones() {
    let mut side = Side::new();
    let mut pairs: Vec<_> = (0..100).map(|id| side.connect(id)).collect();
    let mut counts = [0; 100];
    for busy in [1, 2, 3, 100] {
        (0..3000).for_each(|_| assert_eq!(side.progress(), []));
        for round in 0..3 {
            for ((_, socket), count) in pairs[..busy].iter_mut().zip(&mut counts) {
                socket.write_all(&short_message(*count, round)).unwrap();
                *count += 1;
            }
            let (mut header, mut left) = ([0; MAX_HEADER], busy);
            side.progress_until(|event| {
                let Event::Readable(ChannelId(id)) = event else { panic!("{event:?}") };
                assert!(pairs[id as usize].0.receive(&mut header).unwrap().is_some());
                assert_eq!(header[0], round);
                left -= 1;
                left == 0
            });
        }
    }
}

#[test]
fn input_wakes_a_sleeper_however_long_it_polled_before() {
    let mut side = Side::new();
    let (mut channel, mut socket) = side.connect(0);
    for (n, polls) in [0, 1000, 5000, 1000].into_iter().enumerate() {
        (0..polls).for_each(|_| assert_eq!(side.progress(), []));
        while side.0.arm() != Readiness::Idle || side.wakes_within(150) {
            assert_eq!(side.progress(), []);
        }
        socket.write_all(&short_message(n, 9)).unwrap();
        assert!(side.wakes_within(30_000), "after {polls} polls");
        side.0.disarm();
        assert_eq!(next_header(&mut side, &mut *channel), Ok(vec![9]));
    }
}

#[test]
fn held_messages_share_a_segment() {
    let mut side = Side::new();
    let (mut channel, mut socket) = side.connect(0);
    for _ in 0..17 {
        channel.expect_more();
        assert_eq!(send(&mut *channel, &[], Token(0)), Ok(Posted::Done(())));
    }
    assert_eq!(read_stream(&mut socket, 1).len(), 16 * 12);
}

#[test]
fn the_queue_is_bounded_and_loses_nothing() {
    let mut side = Side::new();
    let (mut channel, mut socket) = side.connect(0);
    let is_full = |_: &usize| send(&mut *channel, &MEBIBYTE[..1000], Token(0)) == Ok(Posted::Full);
    let total = (0..30_000).find(is_full).unwrap() * 1012;
    let reader = std::thread::spawn(move || (read_stream(&mut socket, total), socket));
    while !reader.is_finished() {
        side.progress();
    }
    let (bytes, _socket) = reader.join().unwrap();
    assert!(
        bytes == [&prefix(4, 1000)[..], b"head", &MEBIBYTE[..1000]].concat().repeat(total / 1012)
    );
    assert_eq!(send(&mut *channel, &[], Token(0)), Ok(Posted::Done(())));
}

#[test]
fn a_long_send_is_complete_when_the_peer_has_read_it() {
    let mut side = Side::new();
    let (mut channel, socket) = side.connect(0);
    let (peer, mut other) = (Peer::new(Identity::current().unwrap(), Vec::new()), Side::new());
    let offer = other.0.channels().unwrap().offer(&peer, ChannelId(0), Some(socket.into()));
    let (mut receiver, mut payload) = (offer.unwrap().0, vec![0u8; 20_000]);
    assert_eq!(send(&mut *channel, &MEBIBYTE[..20_000], Token(5)), Ok(Posted::Pending));
    assert_eq!(next_header(&mut other, &mut *receiver), Ok(b"head".into()));
    let mut rest = HostSpan { address: payload.as_mut_ptr() as usize, len: payload.len() };
    while rest.len > 0 {
        // SAFETY: the span is the end of `payload`.
        let read = unsafe { receiver.read(&[rest]) }.unwrap();
        rest = HostSpan { address: rest.address + read, len: rest.len - read };
    }
    other.progress();
    side.progress_until(|event| event == Event::Completed(Token(5), Ok(0)));
    assert!(channel.has_delivered() && payload == MEBIBYTE[..20_000]);
}

#[test]
fn a_message_that_expects_more_leaves_at_the_next_progress_or_arming() {
    let mut side = Side::new();
    // With more than two active sockets, epoll decides which are served.
    let mut ends = [0, 1, 2].map(|id| side.connect(id));
    let (channel, socket) = &mut ends[0];
    socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    let releases: [fn(&mut Side); 3] = [|it| drop(it.progress()), |it| _ = it.0.arm(), |_| ()];
    // The last round finds the iface armed, when nothing may be held.
    for release in releases {
        channel.expect_more();
        assert_eq!(send(&mut **channel, &[], Token(0)), Ok(Posted::Done(())));
        release(&mut side);
        assert_eq!(read_stream(socket, 12), [&prefix(4, 0)[..], b"head"].concat());
    }
}

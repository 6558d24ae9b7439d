//! What is particular to ring channels: wrapping, polling in turn, doorbells and damage.

use std::{fs::File, os::unix::fs::FileExt, sync::Arc};

use ferrolane_tl_host::Shm;
use ferrolane_uct::{
    Channel, ChannelId, Environment, ErrorKind, Event, HostSpan, Identity, Iface, MAX_HEADER, Peer,
    Posted, Readiness, Reason, Refusal, Settings, Ticket, Token, Transport,
};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

struct Side {
    iface: Box<dyn Iface>,
    peer: Peer,
}

impl Side {
    fn new() -> Self {
        let identity = Identity::current().unwrap();
        let md = Shm.open(&Environment::new(identity, Settings::default())).unwrap();
        let peer = Peer::new(identity, Vec::new()).over_unix_socket(None);
        Self { iface: md.open_iface().unwrap(), peer }
    }

    fn offer(&mut self, id: u32) -> (Box<dyn Channel>, Ticket) {
        self.iface.channels().unwrap().offer(&self.peer, ChannelId(id), None).unwrap()
    }

    fn accept(&mut self, id: u32, ticket: Ticket) -> Result<Box<dyn Channel>, Refusal> {
        self.iface.channels().unwrap().accept(&self.peer, ChannelId(id), None, ticket)
    }

    fn connect(&mut self, other: &mut Self, id: u32) -> (Box<dyn Channel>, Box<dyn Channel>) {
        let (ours, ticket) = self.offer(id);
        (ours, other.accept(id, ticket).unwrap())
    }

    fn progress(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        self.iface.progress(&mut events);
        events
    }

    fn is_woken(&self) -> bool {
        let fd = PollFd::new(self.iface.wake_fd().unwrap(), PollFlags::POLLIN);
        poll(&mut [fd], PollTimeout::ZERO).unwrap() == 1
    }
}

fn try_send(
    channel: &mut dyn Channel,
    header: &[u8],
    payload: &[u8],
) -> ferrolane_uct::Result<Posted> {
    let (front, back) = payload.split_at(payload.len() / 3);
    let spans = [front, &[], back]
        .map(|part| HostSpan { address: part.as_ptr() as usize, len: part.len() });
    // SAFETY: the spans are `payload`, and a ring is done with them when the call returns.
    unsafe { channel.send(header, &spans, Token(0)) }
}

fn send(channel: &mut dyn Channel, header: &[u8], payload: &[u8]) -> bool {
    try_send(channel, header, payload).unwrap() == Posted::Done(())
}

fn receive(channel: &mut dyn Channel) -> Option<(Vec<u8>, Vec<u8>)> {
    let mut header = [0; MAX_HEADER];
    let envelope = channel.receive(&mut header).unwrap()?;
    let mut payload = vec![0; envelope.payload_len];
    for part in payload.chunks_mut(envelope.payload_len / 2 + 1) {
        let span = HostSpan { address: part.as_mut_ptr() as usize, len: part.len() };
        // SAFETY: the span is `part`.
        assert_eq!(unsafe { channel.read(&[span]) }.unwrap(), part.len());
    }
    Some((header[..envelope.header_len].to_vec(), payload))
}

fn message(number: usize) -> (Vec<u8>, Vec<u8>) {
    let (header_len, payload_len) = match number % 997 {
        0 => (MAX_HEADER, 64 << 10),
        1..20 => (24, number * 7919 % (64 << 10)),
        _ => (1 + number % 67, number % 131),
    };
    let bytes = |len: usize| (0..len).map(|at| ((at + number) % 251) as u8).collect();
    (bytes(header_len), bytes(payload_len))
}

#[test]
fn messages_of_every_size_survive_many_laps() {
    let (mut a, mut b) = (Side::new(), Side::new());
    let (mut sender, mut receiver) = a.connect(&mut b, 0);
    let mut received = 0;
    for number in 0..20_000 {
        let (header, payload) = message(number);
        while !send(&mut *sender, &header, &payload) {
            assert_eq!(receive(&mut *receiver), Some(message(received)));
            received += 1;
        }
    }
    for number in received..20_000 {
        assert_eq!(receive(&mut *receiver), Some(message(number)));
    }
    assert_eq!(receive(&mut *receiver), None);
}

#[test]
fn a_ring_is_readable_until_its_payload_is_read_or_skipped() {
    let (mut a, mut b) = (Side::new(), Side::new());
    let (mut sender, mut receiver) = a.connect(&mut b, 7);
    assert!(send(&mut *sender, b"head", &[1; 500]));
    let mut header = [0; MAX_HEADER];
    assert!(receiver.receive(&mut header).unwrap().is_some());
    assert_eq!(b.progress(), [Event::Readable(ChannelId(7))]);
    assert_eq!(receiver.receive(&mut header), Ok(None));
    assert_eq!(b.progress(), []);
}

#[test]
fn idle_rings_are_polled_in_turn_and_at_once_after_a_sleep() {
    let (mut a, mut b) = (Side::new(), Side::new());
    let mut pairs: Vec<_> = (0..64).map(|id| a.connect(&mut b, id)).collect();
    for (id, (sender, receiver)) in (0..).zip(&mut pairs) {
        (0..5000).for_each(|_| assert_eq!(b.progress(), []));
        let polls = if id % 2 == 0 { 64 } else { 1 };
        if polls == 1 {
            assert_eq!(b.iface.arm(), Readiness::Idle);
        }
        assert!(send(&mut **sender, b"x", &[]));
        b.iface.disarm();
        assert!((0..polls).any(|_| b.progress() == [Event::Readable(ChannelId(id))]), "{id}");
        assert!(receive(&mut **receiver).is_some());
    }
}

#[test]
fn a_sleep_touches_no_ring_that_has_idled_since_the_last_one() {
    let (mut a, mut b) = (Side::new(), Side::new());
    let mut pairs: Vec<_> = (0..64).map(|id| a.connect(&mut b, id)).collect();
    (0..5000).for_each(|_| assert_eq!(b.progress(), []));
    for (sender, receiver) in &mut pairs[..32] {
        assert_eq!(b.iface.arm(), Readiness::Idle);
        b.iface.disarm();
        // It is still armed, so its sender rings, and the next sleep learns of it from that.
        assert!(send(&mut **sender, b"unpolled", &[]) && b.is_woken());
        assert_eq!(b.iface.arm(), Readiness::Busy);
        assert!(receive(&mut **receiver).is_some());
        assert_eq!(b.iface.arm(), Readiness::Idle);
        assert!(!b.is_woken());
        assert!(send(&mut **sender, b"again", &[]) && b.is_woken());
        assert!(receive(&mut **receiver).is_some());
    }
}

#[test]
fn polling_disarms_the_rings_that_a_sleep_left_armed() {
    let (mut a, mut b) = (Side::new(), Side::new());
    let mut pairs: Vec<_> = (0..64).map(|id| a.connect(&mut b, id)).collect();
    (0..5000).for_each(|_| assert_eq!(b.progress(), []));
    assert_eq!(b.iface.arm(), Readiness::Idle);
    b.iface.disarm();
    (0..64).for_each(|_| assert_eq!(b.progress(), []));
    pairs.iter_mut().for_each(|(sender, _)| assert!(send(&mut **sender, b"x", &[])));
    assert!(!b.is_woken());
    // Polls that find more look further.
    assert!((0..32).any(|_| b.progress().len() == 64));
}

#[test]
fn room_in_a_ring_that_a_sleep_left_armed_ends_the_next_sleep() {
    for frees_first in [false, true] {
        let (mut a, mut b) = (Side::new(), Side::new());
        let mut pairs: Vec<_> = (0..64).map(|id| a.connect(&mut b, id)).collect();
        (0..5000).for_each(|_| assert_eq!(a.progress(), []));
        assert_eq!(a.iface.arm(), Readiness::Idle);
        a.iface.disarm();
        let (sender, receiver) = &mut pairs[40];
        while send(&mut **sender, b"x", &[]) {}
        if !frees_first {
            assert_eq!(a.iface.arm(), Readiness::Idle);
        }
        while receive(&mut **receiver).is_some() {}
        assert!(a.is_woken());
        assert_eq!([a.iface.arm(), a.iface.arm()], [Readiness::Busy, Readiness::Idle]);
    }
}

#[test]
fn a_sender_rings_only_an_armed_receiver() {
    let (mut a, mut b) = (Side::new(), Side::new());
    let (mut sender, mut receiver) = a.connect(&mut b, 0);
    for _ in 0..3 {
        assert!(send(&mut *sender, b"polled", &[]));
        assert!(!b.is_woken());
        assert_eq!(b.iface.arm(), Readiness::Busy);
        receive(&mut *receiver).unwrap();
        assert_eq!(b.iface.arm(), Readiness::Idle);
        assert!(send(&mut *sender, b"rung", &[]));
        assert!(b.is_woken());
        receive(&mut *receiver).unwrap();
        assert_eq!(b.iface.arm(), Readiness::Idle);
        b.iface.disarm();
    }
}

#[test]
fn room_wakes_a_writer_that_armed_before_or_after_it_was_refused() {
    for (arm_first, payload) in [(false, 0), (true, 0), (false, 60_000), (true, 60_000)] {
        let (mut a, mut b) = (Side::new(), Side::new());
        let (mut sender, mut receiver) = a.connect(&mut b, 0);
        if arm_first {
            assert_eq!(a.iface.arm(), Readiness::Idle);
        }
        while send(&mut *sender, b"x", &vec![0; payload]) {}
        if !arm_first {
            assert_eq!(a.iface.arm(), Readiness::Idle);
        }
        assert!(!a.is_woken());
        while receive(&mut *receiver).is_some() {}
        assert!(a.is_woken());
        assert_eq!([a.iface.arm(), a.iface.arm()], [Readiness::Busy, Readiness::Idle]);
    }
}

#[test]
fn a_channel_accepted_during_a_sleep_ends_it() {
    let (mut a, mut b) = (Side::new(), Side::new());
    assert_eq!(b.iface.arm(), Readiness::Idle);
    let (mut sender, ticket) = a.offer(0);
    assert!(send(&mut *sender, b"early", &[]));
    let _receiver = b.accept(0, ticket).unwrap();
    assert!(b.is_woken());
}

#[test]
fn a_dropped_channel_wakes_nobody() {
    let (mut a, mut b) = (Side::new(), Side::new());
    let (mut sender, receiver) = a.connect(&mut b, 0);
    assert_eq!(b.iface.arm(), Readiness::Idle);
    drop(receiver);
    assert!(send(&mut *sender, b"late", &[]));
    assert!(!b.is_woken());
    assert_eq!(b.progress(), []);
}

#[test]
fn a_scribbled_ring_is_a_protocol_error_for_both_ends() {
    let (mut a, mut b) = (Side::new(), Side::new());
    let (mut sender, ticket) = a.offer(0);
    let file = File::from(ticket.fds[0].try_clone().unwrap());
    let mut receiver = b.accept(0, ticket).unwrap();
    while send(&mut *sender, b"x", &[]) {}
    file.write_all_at(&vec![0xa5; file.metadata().unwrap().len() as usize], 0).unwrap();
    assert_eq!(b.progress(), [Event::Readable(ChannelId(0))]);
    assert_eq!(receiver.receive(&mut [0; MAX_HEADER]).unwrap_err().kind(), ErrorKind::Protocol);
    assert_eq!(try_send(&mut *sender, b"x", &[]).unwrap_err().kind(), ErrorKind::Protocol);
}

#[test]
fn an_offer_with_wrong_descriptors_is_refused() {
    let (mut a, mut b) = (Side::new(), Side::new());
    let (_channel, good) = a.offer(0);
    let pipe = Arc::new(nix::unistd::pipe().unwrap().1);
    for index in 0..3 {
        let mut ticket = good.clone();
        ticket.fds[index] = pipe.clone();
        assert_eq!(b.accept(0, ticket.clone()).err().unwrap().reason, Reason::Failed);
        ticket.fds.remove(index);
        assert_eq!(b.accept(0, ticket).err().unwrap().reason, Reason::Failed);
    }
    assert!(b.accept(0, good).is_ok());
}

#[test]
fn an_unused_connection_takes_few_pages() {
    use std::os::unix::fs::MetadataExt;
    let (mut a, mut b) = (Side::new(), Side::new());
    let (_sender, ticket) = a.offer(0);
    let _receiver = b.accept(0, ticket.clone()).unwrap();
    assert_eq!((a.progress(), b.progress()), (vec![], vec![]));
    let status = File::from(ticket.fds[0].try_clone().unwrap()).metadata().unwrap();
    assert!(status.blocks() * 512 < status.len() / 2, "{} blocks", status.blocks());
}

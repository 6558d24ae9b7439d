//! The entry point for `fuzz/run`. It panics if the code under test misbehaves.

use std::{sync::Arc, time::Duration};

use ferrolane_uct::Session;
use zerocopy::IntoBytes;

use super::{
    Spread, Stream,
    simulated::{End, Network, State},
};
use crate::{
    Socket,
    lane::Lane,
    segment::Header,
    spans::{source_of, span_of},
};

const LANES: usize = 3;
static LENT: [u8; 1 << 18] = [7; _];

/// The byte that belongs at this place in the peer's stream.
fn byte_at(offset: u64) -> u8 {
    (offset % 251) as u8
}

/// A stream, and the bare sockets of a peer that may send it anything.
struct Rig {
    network: Network,
    stream: Stream<End>,
    /// Each with the bytes that it has yet to take.
    peer: [Option<(End, Vec<u8>)>; LANES],
    /// Whether every segment so far has had the right bytes for its offset.
    is_truthful: bool,
    /// The memory that is being filled, how far that has got, and whether in any order.
    target: (Vec<u8>, usize, bool),
    read: u64,
}

impl Rig {
    fn new(is_wide: bool) -> Self {
        let mut network = Network::default();
        network.links = vec![(State::Up, usize::MAX)];
        let [first, theirs] = network.connect(0);
        let spread = Spread { pool: Arc::default(), sockets: is_wide.then_some(LANES), cpus: 2 };
        let mut stream = Stream::new(first, Session::single(), Some(spread));
        let mut peer = [Some((theirs, Vec::new())), None, None];
        for end in &mut peer[1..] {
            let [ours, theirs] = network.connect(0);
            stream.lanes.push(Lane::new(ours, 0, None));
            *end = Some((theirs, Vec::new()));
        }
        Self { network, stream, peer, is_truthful: true, target: Default::default(), read: 0 }
    }

    fn send(&mut self, lane: usize, bytes: impl IntoIterator<Item = u8>) {
        if let Some((_, unsent)) = &mut self.peer[lane] {
            unsent.extend(bytes);
        }
    }

    /// Moves up to this many bytes on each socket.
    fn carry(&mut self, most: usize) {
        for (end, unsent) in self.peer.iter_mut().flatten() {
            // SAFETY: both spans are our own bytes.
            unsafe {
                let taken = end.push(&[source_of(&unsent[..most.min(unsent.len())])]);
                unsent.drain(..taken.unwrap_or(0));
                let _ = end.pull(&[span_of(&mut vec![0; most])]);
            }
        }
        self.network.step(Duration::from_millis(1));
    }

    /// Goes on with the last target, or starts one of this size.
    fn read(&mut self, len: usize, is_any_order: bool) {
        if self.target.1 == self.target.0.len() {
            self.target = (vec![0xff; len], 0, is_any_order);
        }
        let (memory, filled, is_any_order) = &mut self.target;
        let rest = &mut memory[*filled..];
        let any_order = if *is_any_order { rest.len() } else { 0 };
        let (front, back) = rest.split_at_mut(rest.len() / 3);
        // SAFETY: the spans are ours, and the next call goes on in the same memory.
        let got = unsafe { self.stream.pull(&[span_of(front), span_of(back)], any_order) };
        for &byte in &rest[..got.unwrap_or(0)] {
            assert!(!self.is_truthful || byte == byte_at(self.read), "at offset {}", self.read);
            (*filled, self.read) = (*filled + 1, self.read + 1);
        }
    }
}

/// Takes `data` for steps of six bytes, in which a peer sends segments that overlap, leave gaps or
/// break the rules, while the stream reads and writes. What it reads must be the peer's stream.
pub fn segments(data: &[u8]) {
    let Some((&first, steps)) = data.split_first() else { return };
    let mut rig = Rig::new(first % 2 == 0);
    for &[kind, lane, a, b, c, d] in steps.as_chunks().0.iter().take(200) {
        let (lane, size) = (usize::from(lane) % LANES, 1 + (usize::from(a) << (b % 11)));
        match kind % 32 {
            0..10 => {
                let distance = i64::from(c as i8) << (b >> 4);
                let offset = rig.read.saturating_add_signed(if d < 128 { 0 } else { distance });
                let header = Header {
                    offset: offset.into(),
                    len: (size as u32 - 1).into(),
                    flags: u32::from(d % 8 * u8::from(d % 64 > 55)).into(),
                    acknowledged: (rig.stream.highest * u64::from(c) / 254).into(),
                };
                let bytes = (offset..offset + size as u64 - 1).map(byte_at);
                rig.send(lane, header.as_bytes().iter().copied().chain(bytes));
            }
            10..16 => rig.carry(size),
            16..25 => rig.read(size, c % 2 == 0),
            25..28 => {
                rig.stream.write(&LENT[..c.into()]);
                // SAFETY: the bytes are static.
                unsafe { rig.stream.lend(&[source_of(&LENT[..size - 1])]) };
                rig.stream.flush();
            }
            28 | 29 => rig.stream.tick(),
            30 if d < 64 => rig.peer[lane] = None,
            31 if d < 64 => {
                rig.is_truthful = false;
                rig.send(lane, data.iter().copied().skip(c.into()).take(size));
            }
            _ => rig.stream.acknowledge(),
        }
        assert!(rig.stream.released() <= rig.stream.log.end);
    }
}

#[test]
fn random_segments_are_put_in_order_or_refused() {
    for seed in 0..300 {
        let mut data = [0; 1000];
        fastrand::Rng::with_seed(seed).fill(&mut data);
        segments(&data);
    }
}

//! One socket of a stream, with the segments on their way into it and out of it.

use std::{
    collections::VecDeque,
    io,
    mem::take,
    ops::Range,
    time::{Duration, Instant},
};

use ferrolane_uct::HostSpan;
use smallvec::SmallVec;
use zerocopy::{FromBytes, IntoBytes};

use crate::{
    Socket,
    join::Join,
    log::Log,
    reorder::Target,
    segment::{ALL_FLAGS, HEADER_LEN, Header, WINDOW},
    spans::{MAX_SPANS, cut, scatter, source_of, span_of, total},
    wire::Wire,
};

/// The sizes of the read-ahead buffer, which grows when a call has filled it. Copying this much
/// still costs less than a system call.
const READ_AHEAD: Range<usize> = 512..17 << 10;
/// After a segment this long the next is probably long too, and is better read in place.
pub(crate) const LONG_SEGMENT: u64 = 64 << 10;
/// A lane has stalled if the kernel is retrying, and nothing has been delivered for this long and
/// two round trips.
const STALL: Duration = Duration::from_millis(150);

struct Outgoing {
    header: Header,
    header_written: usize,
    /// The bytes that are left.
    bytes: Range<u64>,
}

/// What a lane has read, for the stream to collect.
#[derive(Default)]
pub(crate) struct Arrivals {
    /// The bytes that it has put into the caller's memory.
    pub landed: SmallVec<[Range<u64>; 2]>,
    pub acknowledged: u64,
    pub flags: u32,
    pub bytes: u64,
}

pub(crate) struct Lane<S> {
    pub wire: Wire<S>,
    /// Its index among the stream's links.
    pub link: usize,
    /// Until it has joined, it carries no segments.
    pub join: Option<Box<Join>>,
    /// The peer is known to have it as a lane too.
    pub is_confirmed: bool,
    /// It has delivered something since there was last a reason to doubt it.
    pub is_proven: bool,
    pub is_stalled: bool,
    /// Why it takes no more bytes. What it has received can still be read.
    pub fault: Option<io::Error>,
    /// It gives no more bytes either.
    pub has_ended: bool,
    /// While it has a backlog: what it had delivered when that last grew, and the time.
    pub progress: Option<(u64, Instant)>,
    /// What it had written when it was last found with no backlog.
    settled: u64,
    /// The offset past the last byte that it has been given.
    pub carried: u64,
    outgoing: VecDeque<Outgoing>,
    /// Room for the list of one system call.
    spans: Vec<HostSpan>,

    /// What is left of the segment that is arriving.
    pub incoming: Range<u64>,
    pub arrivals: Arrivals,
    /// Another call would most likely find the socket empty.
    pub is_drained: bool,
    /// Since when its bytes have been waiting for their turn.
    pub waiting_since: Option<Instant>,
    buffer: Vec<u8>,
    buffered: Range<usize>,
    was_long: bool,
}

impl<S: Socket> Lane<S> {
    pub(crate) fn new(socket: S, link: usize, join: Option<Box<Join>>) -> Self {
        Self {
            wire: Wire::new(socket),
            link,
            is_confirmed: join.as_ref().is_none_or(|join| join.started.is_none()),
            join,
            is_proven: true,
            is_stalled: false,
            fault: None,
            has_ended: false,
            progress: None,
            settled: 0,
            carried: 0,
            outgoing: VecDeque::new(),
            spans: Vec::new(),
            incoming: 0..0,
            arrivals: Arrivals::default(),
            is_drained: false,
            waiting_since: None,
            buffer: vec![0; READ_AHEAD.start],
            buffered: 0..0,
            was_long: false,
        }
    }

    #[inline]
    pub(crate) fn is_usable(&self) -> bool {
        self.join.is_none() && !self.is_stalled && self.fault.is_none()
    }

    pub(crate) fn end(&mut self, cause: io::Error) {
        self.fault.get_or_insert(cause);
        self.has_ended = true;
    }

    /// It ends once what the kernel has acknowledged is read, since the peer may count on that.
    pub(crate) fn close(&mut self) {
        self.wire.socket.abort();
        self.fault.get_or_insert(io::ErrorKind::BrokenPipe.into());
    }

    /// Whether it has been accepted, and has not proved the secret yet.
    pub(crate) fn is_stranger(&self) -> bool {
        self.join.as_ref().is_some_and(|join| join.accepted_on.is_some())
    }

    /// Whether the kernel may still be delivering something, so that it must be checked.
    #[inline]
    pub(crate) fn is_unsettled(&self) -> bool {
        self.wire.written != self.settled
    }

    /// Looks at what the kernel has delivered, and returns the shortest round trip.
    pub(crate) fn check(&mut self, now: Instant) -> Duration {
        let health = self.wire.socket.health().unwrap_or_default();
        let delivered = self.wire.written.saturating_sub(health.backlog as u64);
        match self.progress {
            _ if health.backlog == 0 => {
                (self.settled, self.progress) = (self.wire.written, None);
                (self.is_stalled, self.is_proven) = (false, true);
            }
            Some((before, since)) if delivered <= before => {
                // Any packet from the peer resets the kernel's count of tries, so a stall lasts.
                let is_stuck = health.is_retrying || (self.is_stalled && !health.is_window_shut);
                self.is_stalled = is_stuck && now - since >= STALL + 2 * health.round_trip;
            }
            before => {
                (self.is_stalled, self.progress) = (false, Some((delivered, now)));
                self.is_proven |= before.is_some();
            }
        }
        health.round_trip
    }
}

/// Sending.
impl<S: Socket> Lane<S> {
    #[inline]
    pub(crate) fn has_output(&self) -> bool {
        self.fault.is_none()
            && (!self.outgoing.is_empty()
                || self.wire.has_output()
                || self.join.as_ref().is_some_and(|join| join.has_output()))
    }

    /// The bytes of the stream that the socket has yet to take.
    pub(crate) fn queued(&self) -> u64 {
        self.outgoing.iter().map(|it| it.bytes.end - it.bytes.start).sum()
    }

    /// The offset of the first of those.
    #[inline]
    pub(crate) fn first_queued(&self) -> Option<u64> {
        self.outgoing.iter().find(|it| !it.bytes.is_empty()).map(|it| it.bytes.start)
    }

    #[inline]
    pub(crate) fn queue(&mut self, bytes: Range<u64>, flags: u32, acknowledged: u64) {
        let (offset, len) = (bytes.start.into(), ((bytes.end - bytes.start) as u32).into());
        let header = Header { offset, len, flags: flags.into(), acknowledged: acknowledged.into() };
        // Acknowledgements must not pile up behind a socket that is full.
        let is_outdated = |it: &mut Outgoing| {
            it.header_written == 0 && it.bytes.is_empty() && it.header.flags.get() & !flags == 0
        };
        self.outgoing.pop_back_if(is_outdated);
        self.carried = self.carried.max(bytes.end);
        self.outgoing.push_back(Outgoing { header, header_written: 0, bytes });
    }

    /// Drops the bytes that it has not begun to write.
    pub(crate) fn unqueue(&mut self) {
        self.outgoing
            .retain(|it| it.header_written > 0 || it.bytes.is_empty() || it.header.flags != 0);
        self.carried = self.outgoing.iter().map(|it| it.bytes.end).max().unwrap_or(0);
    }

    /// Writes as much as the socket takes, and returns how much that was.
    #[inline]
    pub(crate) fn write(&mut self, log: &Log) -> usize {
        let before = self.wire.written;
        self.fault = self.try_write(log).err();
        (self.wire.written - before) as usize
    }

    #[inline]
    fn try_write(&mut self, log: &Log) -> io::Result<()> {
        while !self.outgoing.is_empty() {
            self.spans.clear();
            for Outgoing { header, header_written, bytes } in &self.outgoing {
                self.spans.push(source_of(&header.as_bytes()[*header_written..]));
                if !log.list(bytes.clone(), &mut self.spans) || self.spans.len() == MAX_SPANS {
                    break;
                }
            }
            // SAFETY: the spans are our headers, and memory that the log keeps or has not released.
            let taken = unsafe { self.wire.push(&self.spans) }?;
            let mut left = taken;
            while let Some(Outgoing { header_written, bytes, .. }) = self.outgoing.front_mut() {
                let of_header = left.min(HEADER_LEN - *header_written);
                let of_bytes = (left - of_header).min((bytes.end - bytes.start) as usize);
                *header_written += of_header;
                (bytes.start, left) = (bytes.start + of_bytes as u64, left - of_header - of_bytes);
                if *header_written < HEADER_LEN || !bytes.is_empty() {
                    break;
                }
                self.outgoing.pop_front();
            }
            if !self.outgoing.is_empty() && taken < total(&self.spans) {
                return Ok(());
            }
        }
        self.wire.flush().map(drop)
    }
}

/// Receiving.
impl<S: Socket> Lane<S> {
    /// Whether it holds bytes that no event of the socket will announce.
    #[inline]
    pub(crate) fn has_input(&self) -> bool {
        let least = if self.incoming.is_empty() { HEADER_LEN } else { 1 };
        self.buffered.len() >= least || self.wire.has_input()
    }

    #[inline]
    pub(crate) fn may_receive(&self) -> bool {
        self.join.is_none() && !self.has_ended && (!self.is_drained || self.has_input())
    }

    /// Reads segments for as long as they belong into the target, or below `next`.
    ///
    /// # Safety
    /// The target's spans are writable.
    pub(crate) unsafe fn receive(&mut self, target: Target<'_>, mut next: u64) {
        while next < target.end && self.has_segment(next) {
            let Range { start, end } = self.incoming;
            if start < next {
                if self.read_away(end.min(next) - start).is_empty() {
                    return;
                }
                continue;
            }
            let end = end.min(if start == next { target.end } else { target.any_order_below });
            if start >= end {
                return;
            }
            let part = (start - target.start) as usize..(end - target.start) as usize;
            // SAFETY: the caller vouches for the spans.
            let landed = start..start + unsafe { self.read(target.spans, part) } as u64;
            if landed.is_empty() {
                return;
            }
            next = if start == next { landed.end } else { next };
            self.waiting_since = None;
            match self.arrivals.landed.last_mut() {
                Some(last) if last.end == start => last.end = landed.end,
                _ => self.arrivals.landed.push(landed),
            }
        }
    }

    /// Reads up to `most` bytes of the current segment into memory of their own.
    pub(crate) fn read_away(&mut self, most: u64) -> Vec<u8> {
        let mut bytes = Vec::<u8>::with_capacity(most.min(4 * LONG_SEGMENT) as usize);
        let len = bytes.capacity().min(most as usize);
        // SAFETY: the span is the vector's room, of which `read` fills as much as it says.
        unsafe {
            let got = self.read(&[HostSpan { address: bytes.as_mut_ptr() as usize, len }], 0..len);
            bytes.set_len(got);
        }
        bytes
    }

    /// Reads headers until a segment has bytes. Says whether one has.
    #[inline]
    pub(crate) fn has_segment(&mut self, next: u64) -> bool {
        while self.incoming.is_empty() && !self.has_ended {
            let Ok((header, _)) = Header::read_from_prefix(&self.buffer[self.buffered.clone()])
            else {
                if self.is_drained && !self.wire.has_input() {
                    return false;
                }
                self.spans.clear();
                // SAFETY: the list is empty.
                unsafe { self.pull(0) };
                continue;
            };
            self.buffered.start += HEADER_LEN;
            let (offset, len) = (header.offset.get(), u64::from(header.len.get()));
            if header.flags.get() & !ALL_FLAGS != 0 || offset.saturating_add(len) > next + WINDOW {
                self.end(io::Error::new(io::ErrorKind::InvalidData, "it sent a malformed segment"));
                break;
            }
            (self.incoming, self.is_confirmed) = (offset..offset + len, true);
            self.was_long = len >= LONG_SEGMENT;
            self.arrivals.flags |= header.flags.get();
            self.arrivals.acknowledged = self.arrivals.acknowledged.max(header.acknowledged.get());
        }
        !self.has_ended
    }

    /// Reads bytes of the current segment into this part of the list, and returns how many.
    ///
    /// # Safety
    /// The spans are writable, and the part is no longer than what is left of the segment.
    #[inline]
    unsafe fn read(&mut self, into: &[HostSpan], part: Range<usize>) -> usize {
        let buffered = &self.buffer[self.buffered.clone()];
        // SAFETY: the caller vouches for the spans.
        let mut got =
            unsafe { scatter(&buffered[..buffered.len().min(part.len())], into, part.start) };
        self.buffered.start += got;
        if got < part.len() && (!self.is_drained || self.wire.has_input()) {
            self.spans.clear();
            self.spans.extend(cut(into, part.start + got..part.end).take(MAX_SPANS - 1));
            let wanted = total(&self.spans);
            // SAFETY: these are parts of the caller's spans.
            got += unsafe { self.pull(wanted) };
        }
        self.incoming.start += got as u64;
        self.arrivals.bytes += got as u64;
        got
    }

    /// Reads up to `wanted` bytes into `spans`, and whatever follows into the buffer.
    ///
    /// # Safety
    /// The spans are writable, fewer than [`MAX_SPANS`], and `wanted` bytes in all. Unless there are
    /// none, the buffer is empty.
    #[inline]
    unsafe fn pull(&mut self, wanted: usize) -> usize {
        if self.buffered.end == self.buffer.len() && !self.was_long {
            self.buffer.resize(READ_AHEAD.end, 0);
        }
        let kept = self.buffered.len();
        self.buffer.copy_within(take(&mut self.buffered), 0);
        let end = if self.was_long { READ_AHEAD.start } else { self.buffer.len() };
        self.spans.push(span_of(&mut self.buffer[kept..end]));
        // SAFETY: the caller vouches for its spans, and the last is our buffer.
        let got = unsafe { self.wire.pull(&self.spans) }.map_err(|cause| self.end(cause));
        let got = got.unwrap_or(0);
        self.buffered = 0..kept + got.saturating_sub(wanted);
        self.is_drained = self.buffered.end < end;
        got.min(wanted)
    }
}

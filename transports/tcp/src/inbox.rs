//! Turns a stream of bytes into messages.
//!
//! Headers and short payloads pass through a small read-ahead buffer. The rest of a long payload
//! goes from the socket to its destination, in a call that also reads ahead to the next header.

use std::mem;

use ferrolane_net::{MAX_SPANS, Stream, span_of};
use ferrolane_uct::{Envelope, Error, HostSpan, MAX_HEADER, Result, copy_bytes};

use crate::frame::{self, COPY_LIMIT, PREFIX_LEN};

/// Where frames come from.
pub(crate) trait Source {
    /// See [`Stream::pull`].
    ///
    /// # Safety
    /// There are at most [`MAX_SPANS`], all writable, with at least one byte in all.
    unsafe fn pull(&mut self, into: &[HostSpan], any_order: usize) -> Result<usize>;

    /// Whether bytes come over several sockets.
    fn is_striped(&self) -> bool {
        false
    }
}

impl Source for Stream {
    #[inline]
    unsafe fn pull(&mut self, into: &[HostSpan], any_order: usize) -> Result<usize> {
        // SAFETY: the caller vouches for the spans.
        unsafe { Self::pull(self, into, any_order) }
    }

    fn is_striped(&self) -> bool {
        Self::is_striped(self)
    }
}

/// The buffer's size at first. It grows once the peer has sent more than that at a time.
const READ_AHEAD: usize = 4096;
/// Any header fits, and copying this much still costs less than a system call.
const GROWN: usize = PREFIX_LEN + MAX_HEADER;

pub(crate) struct Inbox {
    buffer: Vec<u8>,
    /// The buffered bytes are `start..end`.
    start: usize,
    end: usize,
    /// The bytes of the current payload that the caller has not had.
    payload_left: usize,
    /// Whether the last call emptied the source, so that another would most likely find nothing.
    drained: bool,
    /// Whether the last call got all that it asked for, and no poll has relied on that yet.
    flowing: bool,
    /// The sender of the current payload, or of an earlier one, waits to hear that it is here.
    has_long_payload: bool,
    /// Why nothing will follow the buffered bytes.
    failure: Option<Error>,
}

impl Inbox {
    pub(crate) fn new() -> Self {
        let buffer = vec![0; READ_AHEAD];
        Self {
            buffer,
            start: 0,
            end: 0,
            payload_left: 0,
            drained: false,
            flowing: false,
            has_long_payload: false,
            failure: None,
        }
    }

    pub(crate) fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Says once that a payload has come whose memory its sender has lent.
    #[inline]
    pub(crate) fn take_long_payload(&mut self) -> bool {
        self.payload_left <= self.end - self.start && mem::take(&mut self.has_long_payload)
    }

    /// Whether `receive` or `read` has something to give without asking the source.
    pub(crate) fn is_ready(&self) -> bool {
        self.failure.is_some()
            || match self.payload_left {
                0 => !self.next_frame().is_ok_and(|frame| frame.is_none()),
                _ => self.start < self.end,
            }
    }

    /// Asks the source if need be, and returns whether `receive` or `read` is worth a call.
    pub(crate) fn poll(&mut self, source: &mut impl Source) -> bool {
        // More of a long payload is probably waiting, and `read` takes it without a copy. With several
        // sockets only `read` may take any of it, since a part may have landed already.
        if self.is_ready()
            || (self.payload_left > self.buffer.len() && mem::take(&mut self.flowing))
            || (self.payload_left > 0 && source.is_striped())
        {
            return true;
        }
        self.fill(source);
        self.is_ready()
    }

    /// See [`Channel::receive`](ferrolane_uct::Channel::receive).
    pub(crate) fn receive(
        &mut self,
        source: &mut impl Source,
        header: &mut [u8; MAX_HEADER],
    ) -> Result<Option<Envelope>> {
        loop {
            let skipped = self.payload_left.min(self.end - self.start);
            self.start += skipped;
            self.payload_left -= skipped;
            let frame = self.next_frame();
            if let Some(envelope) = frame.inspect_err(|error| self.failure = Some(error.clone()))? {
                let len = envelope.header_len;
                header[..len].copy_from_slice(&self.buffer[self.start + PREFIX_LEN..][..len]);
                self.start += PREFIX_LEN + len;
                self.payload_left = envelope.payload_len;
                self.has_long_payload |= envelope.payload_len > COPY_LIMIT;
                return Ok(Some(envelope));
            }
            if let Some(failure) = &self.failure {
                return Err(failure.clone());
            }
            // The caller can answer what it has received before we spend a call on finding nothing.
            if mem::take(&mut self.drained) {
                return Ok(None);
            }
            self.fill(source);
        }
    }

    /// See [`Channel::read`](ferrolane_uct::Channel::read).
    ///
    /// # Safety
    /// `into` has at most [`MAX_SPANS`] spans, all writable.
    pub(crate) unsafe fn read(
        &mut self,
        source: &mut impl Source,
        into: &[HostSpan],
        unfilled: &mut Vec<HostSpan>,
    ) -> Result<usize> {
        unfilled.clear();
        let (mut copied, mut wanted) = (0, 0);
        for span in into {
            let len = span.len.min(self.payload_left - copied - wanted);
            let buffered = len.min(self.end - self.start);
            if buffered > 0 {
                let from = self.buffer[self.start..].as_ptr();
                // SAFETY: that many bytes are buffered, and they fit the caller's span.
                unsafe { copy_bytes(from, span.address as *mut u8, buffered) };
                self.start += buffered;
                copied += buffered;
            }
            if len > buffered {
                unfilled.push(HostSpan { address: span.address + buffered, len: len - buffered });
                wanted += len - buffered;
            }
        }
        let mut total = copied;
        if wanted > 0 {
            let any_order = if copied + wanted == self.payload_left { wanted } else { 0 };
            // SAFETY: these are parts of the caller's spans.
            total += unsafe { self.pull(source, unfilled, (wanted, any_order)) };
        }
        self.payload_left -= total;
        match &self.failure {
            Some(failure) if total == 0 && wanted > 0 => Err(failure.clone()),
            _ => Ok(total),
        }
    }

    /// The sizes of the frame at the front, once its whole header is buffered.
    fn next_frame(&self) -> Result<Option<Envelope>> {
        let Some((prefix, rest)) = self.buffer[self.start..self.end].split_first_chunk() else {
            return Ok(None);
        };
        Ok(Some(frame::decode(*prefix)?).filter(|envelope| envelope.header_len <= rest.len()))
    }

    /// Reads ahead. What is buffered is at most the start of one valid header.
    fn fill(&mut self, source: &mut impl Source) {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        let room = span_of(&mut self.buffer[self.end..]);
        // SAFETY: the span is the free end of the buffer, and a whole header would have fitted.
        self.end += unsafe { self.ask(source, &[room], (room.len, 0)) };
    }

    /// Reads up to `wanted` bytes into `spans`, and whatever follows into the empty buffer.
    ///
    /// # Safety
    /// There are at most [`MAX_SPANS`], writable and `wanted` bytes in all.
    unsafe fn pull(
        &mut self,
        source: &mut impl Source,
        spans: &mut Vec<HostSpan>,
        (wanted, any_order): (usize, usize),
    ) -> usize {
        let mut room = wanted;
        if spans.len() < MAX_SPANS {
            spans.push(span_of(&mut self.buffer[..READ_AHEAD]));
            room += READ_AHEAD;
        }
        // SAFETY: the caller vouches for its spans, and the last is our buffer.
        let got = unsafe { self.ask(source, spans, (room, any_order)) };
        (self.start, self.end) = (0, got.saturating_sub(wanted));
        got.min(wanted)
    }

    /// # Safety
    /// As for [`Source::pull`]. The spans hold `room` bytes.
    unsafe fn ask(
        &mut self,
        source: &mut impl Source,
        spans: &[HostSpan],
        (room, any_order): (usize, usize),
    ) -> usize {
        if self.failure.is_some() {
            return 0;
        }
        // SAFETY: the caller vouches for the spans.
        let result = unsafe { source.pull(spans, any_order) };
        let got = result.map_err(|error| self.failure = Some(error)).unwrap_or(0);
        (self.drained, self.flowing) = (got < room, got == room);
        // So a buffer that is full of one unfinished header has room for its rest.
        if self.flowing {
            self.buffer.resize(GROWN, 0);
        }
        got
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Has its bytes ready, and counts its calls.
    struct Counted(Vec<u8>, usize);

    impl Source for Counted {
        unsafe fn pull(&mut self, into: &[HostSpan], _: usize) -> Result<usize> {
            assert!(into.len() <= MAX_SPANS && into.iter().any(|span| span.len > 0));
            self.1 += 1;
            let before = self.0.len();
            for span in into {
                let len = span.len.min(self.0.len());
                // SAFETY: `len` fits our bytes and the span, for which the caller vouches.
                unsafe { copy_bytes(self.0.as_ptr(), span.address as *mut u8, len) };
                self.0.drain(..len);
            }
            Ok(before - self.0.len())
        }
    }

    #[test]
    fn after_one_message_of_a_few_pages_the_next_takes_one_call() {
        let envelope = Envelope { header_len: 24, payload_len: 8192 };
        let (mut inbox, mut header, mut payload) = (Inbox::new(), [0; MAX_HEADER], [0; 8192]);
        for calls in [2, 1] {
            let mut source = Counted([&frame::encode(envelope)[..], &[5; 24 + 8192]].concat(), 0);
            assert!(inbox.poll(&mut source));
            assert_eq!(inbox.receive(&mut source, &mut header), Ok(Some(envelope)));
            // SAFETY: the span is `payload`.
            let read =
                unsafe { inbox.read(&mut source, &[span_of(&mut payload)], &mut Vec::new()) };
            assert_eq!((read, source.1), (Ok(8192), calls));
        }
    }

    /// Puts the last byte of a payload in place before the others.
    struct Striped(Counted);

    impl Source for Striped {
        unsafe fn pull(&mut self, into: &[HostSpan], any_order: usize) -> Result<usize> {
            if any_order > 0 && self.0.0.is_empty() {
                // SAFETY: the caller vouches for the span, which is the rest of the payload.
                unsafe { *((into[0].address + any_order - 1) as *mut u8) = 5 };
            }
            assert!(
                self.0.1 == 0 || any_order > 0,
                "the byte that has landed would be overwritten"
            );
            // SAFETY: the caller vouches for the spans.
            unsafe { self.0.pull(into, any_order) }
        }

        fn is_striped(&self) -> bool {
            true
        }
    }

    #[test]
    fn a_payload_that_has_landed_in_part_is_not_read_ahead() {
        let envelope = Envelope { header_len: 1, payload_len: 100 };
        let mut source = Striped(Counted([&frame::encode(envelope)[..], &[1]].concat(), 0));
        let (mut inbox, mut header, mut payload) = (Inbox::new(), [0; MAX_HEADER], [0; 100]);
        assert_eq!(inbox.receive(&mut source, &mut header), Ok(Some(envelope)));
        // SAFETY: the span is `payload`.
        let read = unsafe { inbox.read(&mut source, &[span_of(&mut payload)], &mut Vec::new()) };
        assert_eq!((read, payload[99]), (Ok(0), 5));
        assert!(inbox.poll(&mut source));
    }

    #[test]
    fn a_long_header_may_follow_a_payload_that_came_in_parts() {
        let first = Envelope { header_len: 24, payload_len: 3000 };
        let second = Envelope { header_len: 5000, payload_len: 0 };
        let mut stream =
            [&frame::encode(first)[..], &[5; 3024], &frame::encode(second), &[6; 5000]].concat();
        let rest = stream.split_off(1448);
        let (mut source, mut inbox) = (Counted(stream, 0), Inbox::new());
        let (mut header, mut payload) = ([0; MAX_HEADER], [0; 3000]);
        assert!(inbox.poll(&mut source));
        assert_eq!(inbox.receive(&mut source, &mut header), Ok(Some(first)));
        source.0 = rest;
        // SAFETY: the span is `payload`.
        let read = unsafe { inbox.read(&mut source, &[span_of(&mut payload)], &mut Vec::new()) };
        assert_eq!(read, Ok(3000));
        assert_eq!(inbox.receive(&mut source, &mut header), Ok(Some(second)));
        assert_eq!(header[..5000], [6; 5000]);
    }

    #[test]
    fn a_short_message_takes_one_call_and_a_long_one_two() {
        for (payload_len, span_len, calls) in [(8, 8, 1), (1 << 20, 1 << 20, 2), (1 << 20, 1024, 2)]
        {
            let envelope = Envelope { header_len: 24, payload_len };
            let stream = [&frame::encode(envelope)[..], &vec![5; 24 + payload_len]].concat();
            let (mut source, mut inbox) = (Counted(stream, 0), Inbox::new());
            let (mut header, mut payload) = ([0; MAX_HEADER], vec![0; payload_len]);
            assert!(inbox.poll(&mut source));
            assert_eq!(inbox.receive(&mut source, &mut header), Ok(Some(envelope)));
            let spans: Vec<_> = payload.chunks_mut(span_len).map(span_of).collect();
            // SAFETY: the spans are `payload`.
            let read = unsafe { inbox.read(&mut source, &spans, &mut Vec::new()) };
            assert_eq!(read, Ok(payload_len));
            assert_eq!(inbox.receive(&mut source, &mut header), Ok(None));
            assert_eq!((source.1, payload), (calls, vec![5; payload_len]));
        }
    }
}

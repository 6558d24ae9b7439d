//! Messages on their way into a stream.
//!
//! Headers and short payloads are copied. A long payload is written from where it lies, and its send
//! is complete when the peer has it, since a failed link may have to be made up for. A message goes
//! out at once, unless the sockets are full or more are expected. Those that waited go out together.

use std::{collections::VecDeque, mem};

use ferrolane_net::{MAX_SPANS, Socket, Stream};
use ferrolane_uct::{Envelope, Error, Event, HostSpan, Posted, Result, Token};

use crate::frame::{self, COPY_LIMIT};

/// The queue is full once this many copied bytes, spans or bytes in all wait for the sockets.
const MAX_COPIED: usize = 256 << 10;
const MAX_WAITING_SPANS: usize = 16 * MAX_SPANS;
const MAX_WAITING: u64 = 256 << 20;

/// Held messages leave once there are this many, or this many bytes: a system call then costs each
/// little, and the peer can start on them.
const HELD_MESSAGES: usize = 16;
const HELD_BYTES: usize = 32 << 10;

#[derive(Default)]
pub(crate) struct Outbox {
    /// The sends whose memory is lent, each with the offset past its payload.
    pending: VecDeque<(u64, Token)>,
    /// The copied bytes and the lent spans since the sockets last had everything.
    waiting: (usize, usize),
    /// The next message may be held.
    pub(crate) expects_more: bool,
    /// The messages and bytes that the sockets have not been offered.
    held: (usize, usize),
}

/// What the connections of one iface share.
#[derive(Default)]
pub(crate) struct IfaceBuffers {
    /// Room for the list of one system call.
    pub(crate) spans: Vec<HostSpan>,
    /// What `progress` has yet to report.
    pub(crate) events: Vec<Event>,
}

impl Outbox {
    pub(crate) fn is_holding(&self) -> bool {
        self.held.0 > 0
    }

    /// See [`Channel::send`](ferrolane_uct::Channel::send).
    ///
    /// # Safety
    /// `payload` stays readable until the send is complete.
    pub(crate) unsafe fn send(
        &mut self,
        stream: &mut Stream<impl Socket>,
        header: &[u8],
        payload: &[HostSpan],
        token: Token,
    ) -> Result<Posted> {
        let expects_more = mem::take(&mut self.expects_more);
        stream.failure().cloned().map_or(Ok(()), Err)?;
        let is_behind = stream.has_unassigned();
        if !is_behind {
            self.waiting = (0, 0);
        } else if self.waiting.0 >= MAX_COPIED
            || self.waiting.1 >= MAX_WAITING_SPANS
            || stream.unacknowledged() >= MAX_WAITING
        {
            return Ok(Posted::Full);
        }
        let is_blocked = is_behind && !self.is_holding();
        let payload_len = payload.iter().map(|span| span.len).sum();
        let is_lent = payload_len > COPY_LIMIT;
        stream.write(&frame::encode(Envelope { header_len: header.len(), payload_len }));
        stream.write(header);
        self.waiting.0 += header.len();
        if is_lent {
            // SAFETY: the caller keeps the spans until `complete` or `fail` reports the token.
            self.pending.push_back((unsafe { stream.lend(payload) }, token));
            self.waiting.1 += payload.len();
        } else {
            // SAFETY: the caller vouches for the spans.
            payload.iter().for_each(|&span| unsafe { stream.copy(span) });
            self.waiting.0 += payload_len;
        }
        if !is_blocked {
            self.held = (self.held.0 + 1, self.held.1 + header.len() + payload_len);
            if !expects_more || self.held.0 >= HELD_MESSAGES || self.held.1 >= HELD_BYTES {
                self.flush(stream);
            }
        }
        Ok(if is_lent { Posted::Pending } else { Posted::Done(()) })
    }

    /// Writes as much as the sockets take, and returns whether that was anything.
    pub(crate) fn flush(&mut self, stream: &mut Stream<impl Socket>) -> bool {
        self.held = (0, 0);
        stream.flush()
    }

    /// Completes the sends that end at or below this offset.
    #[inline]
    pub(crate) fn complete(&mut self, released: u64, events: &mut Vec<Event>) {
        while let Some((_, token)) = self.pending.pop_front_if(|(end, _)| *end <= released) {
            events.push(Event::Completed(token, Ok(0)));
        }
    }

    /// Ends every pending send with `error`. The stream must have failed.
    pub(crate) fn fail(&mut self, error: &Error, events: &mut Vec<Event>) {
        let failed = |(_, token)| Event::Completed(token, Err(error.clone()));
        events.extend(self.pending.drain(..).map(failed));
    }
}

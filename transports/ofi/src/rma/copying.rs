//! Posts a put or a get on one path, and whatever it takes to make its bytes visible.

use ferrolane_uct::{Direction, Memory, Result, Span};

use super::{
    Destination, Initiator, Operation, Owner,
    spans::{Bases, Cursor},
};
use crate::{
    fabric::{Port, Segments},
    keys::Import,
    registration::Registration,
    routes::RemoteByte,
};

/// The two sides of a transfer.
#[derive(Clone, Copy)]
pub(super) struct Ends {
    pub direction: Direction,
    pub local: Memory,
    pub is_registered: bool,
    pub remote: Memory,
}

impl Ends {
    /// # Safety
    /// They are those of a transfer that has not been reported as ended.
    #[inline]
    pub(super) unsafe fn attachments(&self) -> (Option<&Registration>, &Import) {
        // SAFETY: whoever posts a transfer keeps its registration and its import until then.
        unsafe {
            (self.is_registered.then(|| Registration::of(&self.local)), Import::of(&self.remote))
        }
    }
}

/// A put or a get, but for its spans.
#[derive(Clone, Copy)]
pub(super) struct Copying {
    direction: Direction,
    bases: Bases,
    descriptor: usize,
    cursor: Cursor,
    /// The last byte of a put, while that is still to be read back. The peer's adapter answers a
    /// read only when its earlier writes are in that memory, which also makes a GPU see them.
    read_back: Option<RemoteByte>,
}

/// What there was no room for of an operation.
pub(super) struct Rest {
    pub operation: usize,
    copying: Copying,
    spans: Vec<Span>,
    /// Its path takes no other operation meanwhile.
    backs_up: bool,
}

impl Rest {
    /// A read for a provider that keeps no order, to post when the writes have completed.
    pub(super) fn reading(operation: usize, byte: RemoteByte) -> Self {
        let (bases, cursor) = Default::default();
        let copying = Copying {
            direction: Direction::Get,
            bases,
            descriptor: 0,
            cursor,
            read_back: Some(byte),
        };
        Self { operation, copying, spans: Vec::new(), backs_up: false }
    }
}

impl Copying {
    #[inline]
    fn is_posted(&self, spans: usize) -> bool {
        self.cursor.span == spans && self.read_back.is_none()
    }
}

impl Initiator {
    /// Starts an operation, and says whether there was room for any of it.
    ///
    /// # Safety
    /// The spans lie in `ends`, which stay until the operation has ended.
    #[inline]
    pub(super) unsafe fn start(
        &mut self,
        owner: Owner,
        to: Destination,
        ends: &Ends,
        (count, span): (usize, impl Fn(usize) -> Span + Copy),
    ) -> Result<bool> {
        // SAFETY: the caller vouches for the ends.
        let (registration, import) = unsafe { ends.attachments() };
        let (route, direction) = (self.path(to).route, ends.direction);
        let (rkey, port) = (import.rkey(route.theirs)?, &mut self.senders[to.sender].port);
        let descriptor = registration.map_or(Ok(0), |it| it.descriptor(route.ours, port))?;
        let remote = rkey.base.wrapping_add(ends.remote.address as u64);
        let bases = Bases { local: ends.local.address, remote, key: rkey.key };

        let last_byte = || {
            let last = (0..count).rev().map(span).find(|span| span.len > 0)?;
            let address = remote.wrapping_add((last.remote + last.len - 1) as u64);
            Some(RemoteByte { address, key: rkey.key })
        };
        let (read_back, read_after) = match direction {
            Direction::Put if self.shared.nics[route.ours].acknowledges_early => {
                (last_byte(), None)
            }
            Direction::Put if import.needs_flush => (None, last_byte()),
            _ => (None, None),
        };
        let mut copying =
            Copying { direction, bases, descriptor, cursor: Cursor::default(), read_back };

        let (operation, mut parts) = (self.operations.vacant_key(), 0);
        // SAFETY: the caller vouches for the spans.
        let posted =
            unsafe { self.post_spans((operation, to), &mut copying, (count, span), &mut parts) };
        if parts == 0 {
            return posted.map(|()| false);
        }
        if posted.is_ok() && !copying.is_posted(count) {
            let spans = (std::mem::take(&mut copying.cursor.span)..count).map(span).collect();
            self.rests.push(Rest { operation, copying, spans, backs_up: true });
            (self.path(to).is_backed_up, parts) = (true, parts + 1);
        }
        self.admit(Operation {
            parts,
            read_after,
            result: posted.map(|()| 0),
            ..Operation::new(owner, to)
        });
        Ok(true)
    }

    /// Posts as much of a transfer as there is room for, and counts the parts into `parts`.
    ///
    /// # Safety
    /// The spans lie in memory that has the descriptor, and that stays until the operation ends.
    #[inline]
    unsafe fn post_spans(
        &mut self,
        (operation, to): (usize, Destination),
        copying: &mut Copying,
        spans: (usize, impl Fn(usize) -> Span + Copy),
        parts: &mut usize,
    ) -> Result<()> {
        let limits = self.senders[to.sender].port.domain.limits;
        let limits = (limits.vector.min(Segments::MAX), limits.len);
        while copying.cursor.span < spans.0 {
            let (segments, next) = copying.cursor.gather(spans, copying.bases, limits);
            // SAFETY: the caller vouches for the memory, and `offer` notes the slot as lent.
            let post = |port: &Port, slot| unsafe {
                port.transfer(copying.direction, to.peer, (&segments, copying.descriptor), slot)
            };
            if !self.offer((operation, to), post)? {
                return Ok(());
            }
            (copying.cursor, *parts) = (next, *parts + 1);
            let len: usize = segments.local[..segments.count].iter().map(|it| it.iov_len).sum();
            self.path(to).bytes[copying.direction as usize] += len as u64;
        }
        if let Some(byte) = copying.read_back {
            // SAFETY: `offer` notes the slot as lent.
            let read = |port: &Port, slot| unsafe { port.read_byte(to.word(byte), slot) };
            if self.offer((operation, to), read)? {
                (copying.read_back, *parts) = (None, *parts + 1);
            }
        }
        Ok(())
    }

    /// Posts more of each rest.
    pub(super) fn resume_all(&mut self) {
        for mut rest in std::mem::take(&mut self.rests) {
            let Rest { operation: id, copying, spans, .. } = &mut rest;
            let Operation { to, mut parts, ref result, .. } = self.operations[*id];
            let posted = result.clone().and_then(|_| {
                // SAFETY: whoever posted the operation has vouched for its memory.
                unsafe {
                    self.post_spans((*id, to), copying, (spans.len(), |n| spans[n]), &mut parts)
                }
            });
            self.operations[*id].parts = parts;
            match posted {
                Ok(()) if !copying.is_posted(spans.len()) => self.rests.push(rest),
                posted => self.end_rest(&rest, posted),
            }
        }
    }

    pub(super) fn end_rest(&mut self, rest: &Rest, result: Result<()>) {
        if rest.backs_up {
            self.path(self.operations[rest.operation].to).is_backed_up = false;
        }
        self.end_part(rest.operation, result.map(|()| 0));
    }
}

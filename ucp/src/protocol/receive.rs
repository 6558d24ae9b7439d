//! Receiving tagged messages, active messages and notifications.

use std::sync::Arc;

use super::{
    Arrival, Carried, Space, Then,
    credit::charge_for,
    inbox::Landing,
    matcher::Pattern,
    packet::{Label, NO_ID, Offer},
    task::{Errand, Operand, Target},
};
use crate::{
    Error, ErrorKind, PeerId, Piece, Received, Result,
    api::buffer::Checked,
    engine::{ConnId, Engine, Link, Outcome, RequestId, Subject},
    select::Purpose,
    storage::{Held, Storage},
    uct::{HostSpan, Layout, Span, copy_short},
};

/// A receive that waits for a message.
pub(crate) struct Posted {
    pub request: RequestId,
    pub(super) buffer: Option<(Held, Piece)>,
}

impl Posted {
    #[inline]
    pub(crate) fn new(request: RequestId, buffer: Option<Checked<'_>>) -> Self {
        Self { request, buffer: buffer.map(|it| (Held::new(it.storage), it.piece)) }
    }
}

/// A matched message whose data is on its way to the buffer.
pub(crate) struct Receipt {
    request: RequestId,
    received: Received,
    conn: ConnId,
    pub(super) send: u32,
}

impl Engine {
    /// `from` is the connection whose end fails the receive, if it names a peer.
    #[inline(always)]
    pub(crate) fn post_receive(
        &mut self,
        space: Space,
        pattern: Pattern,
        from: Option<&Link>,
        buffer: Option<Checked<'_>>,
    ) -> RequestId {
        let request = self.open_request(Subject::Other);
        if let Some(arrival) = self.mailboxes.of(space).take_message(&pattern) {
            self.hand_to(Posted::new(request, buffer), arrival);
        } else if let Some(link) = from
            && let Some(end) = link.end.get().filter(|_| !self.connections.reach(link.peer))
        {
            self.complete(request, Err(end.clone()));
        } else {
            let buffer = buffer.map(|Checked { storage, piece }| {
                let reused = self.mailboxes.last_buffer.take_if(|last| Arc::ptr_eq(last, storage));
                (reused.unwrap_or_else(|| Held::new(storage)), piece)
            });
            let posted = self.mailboxes.of(space).post(pattern, Posted { request, buffer });
            self.set_subject(request, Subject::Posted(space, posted));
        }
        request
    }

    #[inline(always)]
    pub(super) fn keep_last_buffer(&mut self, storage: Held) {
        self.mailboxes.last_buffer = Some(storage);
        self.schedule_housekeeping();
    }

    pub(super) fn fail_receives_from(&mut self, peer: PeerId, error: &Error) {
        for space in [Space::Tagged, Space::Notifications] {
            for posted in self.mailboxes.of(space).withdraw_naming(peer) {
                self.complete(posted.request, Err(error.clone()));
            }
        }
    }

    /// From here on the receive can no longer be cancelled.
    #[inline(always)]
    fn match_receive(&mut self, space: Space, tag: u64, peer: PeerId) -> Option<Posted> {
        let posted = self.mailboxes.of(space).take_receive(tag, peer)?;
        self.set_subject(posted.request, Subject::Other);
        self.inbox.outrun = self.mailboxes.of(space).has_no_receives();
        Some(posted)
    }

    #[inline(always)]
    pub(super) fn on_eager(
        &mut self,
        id: ConnId,
        label: Label,
        header: &[u8],
        inline: &[u8],
        payload_len: usize,
    ) -> Result<()> {
        let len = inline.len() + payload_len;
        let charge = charge_for(header.len() + len);
        self.charge(id, charge)?;
        let peer = self.connections[id].link.peer;
        let posted = if label.space() == Space::Tagged {
            self.match_receive(Space::Tagged, label.tag, peer)
        } else {
            None
        };
        let posted = match posted {
            Some(Posted { request, buffer: Some((storage, piece)) })
                if storage.is_host() && len <= piece.len =>
            {
                self.refund(id, charge);
                let received = Received { peer, tag: label.tag, len };
                let receipt = Receipt { request, received, conn: id, send: label.send };
                if payload_len == 0 {
                    store(inline, &storage, piece);
                    self.keep_last_buffer(storage);
                    self.end_receive(receipt, Ok(None));
                    return Ok(());
                }
                let spans = self.spares.spans.copy_of(&[storage.host_span(piece.offset, len)]);
                return self.expect_payload(
                    id,
                    spans,
                    Landing::Receive { receipt, _buffer: storage },
                );
            }
            posted => posted,
        };

        let mut arrival = self.arrival(id, label, header, charge);
        if payload_len == 0 {
            arrival.append(inline);
            match posted {
                Some(posted) => self.consume(arrival, posted),
                None => self.deliver(arrival, false),
            }
            return Ok(());
        }
        arrival.bytes.resize(header.len() + len, 0);
        let span = HostSpan { address: arrival.bytes.as_mut_ptr() as usize + header.len(), len };
        let spans = self.spares.spans.copy_of(&[span]);
        self.expect_payload(id, spans, Landing::Arrival(arrival, posted))
    }

    pub(super) fn on_offer(
        &mut self,
        id: ConnId,
        label: Label,
        header: &[u8],
        offer: Offer,
    ) -> Result<()> {
        let charge = charge_for(header.len());
        self.charge(id, charge)?;
        let mut arrival = self.arrival(id, label, header, charge);
        arrival.offer = Some(offer);
        self.deliver(arrival, false);
        Ok(())
    }

    /// Gives a message to its handler or its receive, or else keeps it. `again` is for one that a
    /// dropped request had taken; it keeps its place.
    #[inline]
    pub(crate) fn deliver(&mut self, arrival: Box<Arrival>, again: bool) {
        let (space, tag, peer) = (arrival.space, arrival.tag, arrival.link.peer);
        if self.mailboxes.handlers.has(space) {
            self.mailboxes.handlers.queue(arrival);
        } else if let Some(posted) = self.match_receive(space, tag, peer) {
            self.hand_to(posted, arrival);
        } else if arrival.sender_waits() && self.is_declining(arrival.link.id) {
            self.decline(arrival, Err(closed_unreceived()));
        } else {
            self.mailboxes.of(space).keep(tag, peer, arrival, again);
            self.inbox.outrun = true;
            self.announce();
        }
    }

    #[inline(always)]
    fn hand_to(&mut self, posted: Posted, arrival: Box<Arrival>) {
        if arrival.space == Space::Tagged {
            return self.consume(arrival, posted);
        }
        self.complete(posted.request, Ok(Outcome::Message(arrival)));
    }

    /// A message leaves the engine's keeping, and so its sender's account.
    #[inline]
    pub(crate) fn hand_out(&mut self, arrival: &mut Arrival) {
        if arrival.charge > 0 {
            self.refund(arrival.link.id, std::mem::take(&mut arrival.charge) as usize);
        }
    }

    pub(crate) fn claim(&mut self, pattern: &Pattern) -> Option<Box<Arrival>> {
        let mut arrival = self.mailboxes.tagged.take_message(pattern)?;
        self.hand_out(&mut arrival);
        Some(arrival)
    }

    /// Ends a message without receiving it. Its sender gets `verdict`, if it waits.
    #[inline(always)]
    pub(crate) fn decline(&mut self, mut arrival: Box<Arrival>, verdict: Result<()>) {
        self.hand_out(&mut arrival);
        if arrival.sender_waits() {
            self.send_finished(arrival.link.id, arrival.send, &verdict.map(|()| None));
        }
        self.recycle(arrival);
    }

    /// We are closing, and the peer cannot finish while its sends wait for us.
    pub(crate) fn decline_unmatched(&mut self, id: ConnId) {
        let active =
            self.mailboxes.active.iter().zip(0..=u16::MAX).filter(|(mailbox, _)| mailbox.is_some());
        let spaces: Vec<_> =
            active.map(|(_, id)| Space::Active(id)).chain([Space::Tagged]).collect();
        let peer = self.connections[id].link.peer;
        for space in spaces {
            let waits = |arrival: &Arrival| arrival.link.id == id && arrival.sender_waits();
            for arrival in self.mailboxes.of(space).extract_messages(peer, |it| waits(it)) {
                self.decline(arrival, Err(closed_unreceived()));
            }
        }
    }

    /// Moves a message's data into a receive's buffer.
    pub(crate) fn consume(&mut self, arrival: Box<Arrival>, posted: Posted) {
        let Some((mut arrival, posted)) = self.consume_in_turn(arrival, posted) else { return };
        let (received, request) = (arrival.summary(), posted.request);
        let (conn, len) = (arrival.link.id, received.len);
        let room = posted.buffer.as_ref().map_or(0, |(_, piece)| piece.len);
        if len > room {
            self.decline(arrival, Ok(()));
            let message =
                format!("a message of {len} bytes does not fit its receive buffer of {room}");
            return self.complete(request, Err(Error::new(ErrorKind::Truncated, message)));
        }
        self.hand_out(&mut arrival);
        let receipt = Receipt { request, received, conn, send: arrival.send };
        match posted.buffer.filter(|_| len > 0) {
            Some(buffer) => self.fill(buffer, &mut arrival, receipt),
            None => self.end_receive(receipt, Ok(None)),
        }
        self.recycle(arrival);
    }

    fn fill(&mut self, (storage, piece): (Held, Piece), arrival: &mut Arrival, receipt: Receipt) {
        let Receipt { request, conn, received: Received { len, .. }, .. } = receipt;
        match (arrival.offer, arrival.link.end.get()) {
            (None, _) if storage.is_host() => {
                store(&arrival.bytes[arrival.header_len.into()..], &storage, piece);
                self.end_receive(receipt, Ok(None));
            }
            (None, _) => {
                let local =
                    Held::from(Storage::adopt(&self.domains, std::mem::take(&mut arrival.bytes)));
                let layout = Layout::Range(Span {
                    local: arrival.header_len.into(),
                    remote: piece.offset,
                    len,
                });
                let errand = Errand::new(Target::Device(storage), Purpose::Put);
                self.spawn(
                    errand,
                    Operand::Move { local: &local, layout, bytes: len },
                    Then::Receipt(receipt),
                );
            }
            (Some(_), Some(end)) => self.complete(request, Err(end.clone())),
            (Some(offer), None) => {
                let span = Span { local: piece.offset, remote: offer.piece.offset, len };
                let lease = self.borrow(conn, offer.loan);
                self.fetch(lease, (&storage, span), receipt);
            }
        }
    }

    #[inline(always)]
    pub(super) fn end_receive(&mut self, receipt: Receipt, result: Result<Option<Carried>>) {
        if receipt.send != NO_ID {
            self.send_finished(receipt.conn, receipt.send, &result);
        }
        self.complete(receipt.request, result.map(|_| Outcome::Received(receipt.received)));
    }
}

fn closed_unreceived() -> Error {
    Error::new(ErrorKind::Closed, "the endpoint was closed before the message was received")
}

/// Copies eager data into a receive buffer of host memory.
#[inline(always)]
pub(super) fn store(data: &[u8], storage: &Storage, piece: Piece) {
    assert!(storage.is_host() && data.len() <= piece.len);
    let into = storage.host_span(piece.offset, data.len()).address as *mut u8;
    // SAFETY: the piece was checked to be writable memory of this live storage, and the data,
    // which is the engine's own, fits.
    unsafe { copy_short(data.as_ptr(), into, data.len()) };
}

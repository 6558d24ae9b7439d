//! Posts receives, takes messages in, and matches the two.

use std::sync::Arc;

use slab::Slab;

use super::{
    guards::BufferGuards,
    handlers::Handler,
    mailboxes::{Mailboxes, PostedReceive, closed_unreceived, is_lost},
    matched::Matched,
    matcher::Pattern,
};
use crate::{
    Operation, PeerId, Received, Result,
    base::{ConnId, FRAGMENT, PerConnection, RequestId, Space, charge_for},
    lane::PayloadOwner,
    memory::{BufferRef, Checked, append_short},
    request::{Arrival, Link, Outcome, Requests, StreamPosition, StreamRequest, Subject, Waited},
    transfer::Io,
    uct::HostSpan,
    wire::{Label, NO_ID, Rts, kind},
};

/// Where the payload of an eager message is landing.
pub(super) enum Landing {
    /// Straight in the buffer of its receive.
    Buffer { posted: PostedReceive, pattern: Pattern, received: Received, send: u32 },
    /// In memory of its own. A receive may be waiting for it.
    Arrival(Box<Arrival>, Option<(Pattern, PostedReceive)>),
}

/// How far [`Receiver::land_in_lone`] has got.
pub(crate) enum Landed {
    /// The caller must free the receive's request.
    Wholly(Received),
    /// The rest goes the ordinary way, unless the channel has failed.
    Partly(Result<()>),
}

#[derive(Default)]
pub(crate) struct Receiver {
    pub mailboxes: Mailboxes,
    pub guards: BufferGuards,
    /// The last message found no receive, took the last one, or had a long payload.
    pub has_run_out: bool,
    /// One that may be buffered has been kept since they last were.
    pub(super) has_bufferable: bool,
    pub(super) matched: Slab<Matched>,
    pub(super) landings: PerConnection<Option<Landing>>,
    /// The copies out of the buffers of receives that were given up. Each has two positions that
    /// are reached at its end: that of the message's data, and that of the buffer.
    pub(super) read_backs: Slab<[StreamPosition; 2]>,
    /// The host buffer of the last receive. The next one often has the same, and then needs no
    /// counting of references.
    last_buffer: Option<BufferRef>,
}

impl Receiver {
    pub(crate) fn add_connection(&mut self, io: &mut Io, id: ConnId) {
        self.landings.insert(id, None);
        self.mailboxes.orphans.announce_relief(&mut io.peers, id);
    }

    pub(crate) fn forget_connection(&mut self, id: ConnId) {
        self.landings.remove(id);
    }

    /// One round of housekeeping.
    pub(crate) fn expire(&mut self) {
        self.last_buffer = None;
    }

    #[inline(always)]
    fn keep_last_buffer(&mut self, io: &Io, storage: BufferRef) {
        self.last_buffer = Some(storage);
        io.housekeeping.schedule();
    }

    #[inline(always)]
    pub(crate) fn open_request(&self, requests: &mut Requests) -> RequestId {
        let request = requests.open_bare(Operation::Receive, || Subject::Other);
        if self.guards.is_careful() {
            requests.set_waited(request, Waited::Recorded);
        }
        request
    }

    /// Posts a receive. `from` is the connection whose end fails it, if it names a peer.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        io: &mut Io,
        space: Space,
        (pattern, from): (Pattern, Option<&Link>),
        buffer: Option<Checked<'_>>,
    ) -> RequestId {
        let request = self.open_request(&mut io.requests);
        if let Some(arrival) = self.mailboxes.take_message(io, space, &pattern) {
            self.hand_to(
                io,
                pattern,
                PostedReceive { request, buffer: buffer.map(Checked::to_owned) },
                arrival,
            );
        } else if let Some(link) = from
            && let Some(end) = link.end.get().filter(|_| !io.peers.connections.reach(link.peer))
        {
            io.requests.complete(request, Err(end.clone()));
        } else {
            let mut posted = PostedReceive { request, buffer: None };
            if let Some(Checked { storage, piece }) = buffer {
                let reused = self.last_buffer.take_if(|last| Arc::ptr_eq(last, storage));
                posted.buffer = Some((reused.unwrap_or_else(|| BufferRef::new(storage)), piece));
            }
            let posted = self.mailboxes.of(space).post(pattern, posted);
            io.requests.set_plain_subject(request, Subject::Posted(space, posted));
        }
        request
    }

    /// Posts a tagged receive whose data lands only when the stream has come to `position`.
    pub(crate) fn post_at(
        &mut self,
        io: &mut Io,
        position: &StreamPosition,
        which: (Pattern, Option<&Link>),
        buffer: Option<Checked<'_>>,
    ) -> RequestId {
        let (buffer, from) = (buffer.map(Checked::to_owned), which.1.map(|link| link.id));
        io.requests.put_on_stream(
            io.requests.next_id(),
            StreamRequest { position: position.clone(), buffer, from },
        );
        let request = self.post(io, Space::Tagged, which, None);
        from.into_iter().for_each(|from| self.release_stream(io, request, from));
        request
    }

    /// Fails the unmatched receives from a closing connection that keep a stream waiting.
    pub(crate) fn release_streams(&mut self, io: &mut Io, id: ConnId) {
        let naming = io.requests.on_streams().iter().filter(|(_, it)| it.from == Some(id));
        for request in Vec::from_iter(naming.map(|(&request, _)| request)) {
            self.release_stream(io, request, id);
        }
    }

    fn release_stream(&mut self, io: &mut Io, request: RequestId, from: ConnId) {
        if let Some(why) = io.peers.connections.get(from).and_then(|conn| conn.closing.refusal())
            && io.requests.holds_stream(request)
            && let &Subject::Posted(space, posted) = io.requests.subject(request)
        {
            self.mailboxes.withdraw(space, posted);
            io.requests.complete(request, Err(why.clone()));
        }
    }

    /// Posts a receive again whose message went with its sender. `sequence` was that message's.
    pub(super) fn post_again(
        &mut self,
        io: &mut Io,
        pattern: Pattern,
        posted: PostedReceive,
        sequence: i64,
    ) {
        if let Some(arrival) = self.mailboxes.take_message(io, Space::Tagged, &pattern) {
            return self.consume(io, arrival, posted, Some(pattern));
        }
        let (first, second) =
            self.mailboxes.of(Space::Tagged).post_again((pattern, posted), sequence);
        for id in [first].into_iter().chain(second) {
            io.requests.set_subject(
                self.mailboxes.tagged_receive(id).request,
                Subject::Posted(Space::Tagged, id),
            );
        }
    }

    /// From here on the receive can no longer be cancelled, but only given up.
    #[inline(always)]
    fn match_receive(
        &mut self,
        io: &mut Io,
        space: Space,
        tag: u64,
        peer: PeerId,
    ) -> Option<(Pattern, PostedReceive)> {
        let mailbox = self.mailboxes.of(space);
        let (pattern, posted) = mailbox.take_receive(tag, peer)?;
        self.has_run_out = mailbox.has_no_receives();
        io.requests.set_plain_subject(posted.request, Subject::Other);
        Some((pattern, posted))
    }

    /// An eager message has come. Its data is `inline`, or else a payload that is still to be read.
    #[inline(always)]
    pub(crate) fn on_eager(
        &mut self,
        io: &mut Io,
        id: ConnId,
        (label, header, inline): (Label, &[u8], &[u8]),
        payload_len: usize,
    ) -> Result<()> {
        let (len, space) = (inline.len() + payload_len, label.space());
        let charge = charge_for(header.len() + len);
        let peer = io.peers.connections[id].link.peer;
        io.peers.charge(id, space, charge)?;
        let matched = if space == Space::Tagged {
            self.match_receive(io, Space::Tagged, label.tag, peer)
        } else {
            None
        };
        let matched = match matched {
            Some((pattern, PostedReceive { request, buffer: Some((storage, piece)) }))
                if storage.is_plain_host
                    && len <= piece.len
                    && (!io.requests.is_recorded(request)
                        || payload_len > 0 && !self.guards.guards(&storage, piece)) =>
            {
                io.peers.refund(id, Space::Tagged, charge);
                let (received, send) = (Received { peer, tag: label.tag, len }, label.send);
                if payload_len == 0 {
                    storage.write_host(piece.offset, inline);
                } else {
                    // Most payloads are here already, and need no landing.
                    let mut rest = storage.host_span(piece.offset, len);
                    let lane = &mut io.peers.connections[id].lane;
                    let is_plain = !io.requests.is_recorded(request) && lane.is_shared_memory;
                    let read = if is_plain { lane.read_into(&mut rest) } else { Ok(()) };
                    if rest.len > 0 {
                        let posted = PostedReceive { request, buffer: Some((storage, piece)) };
                        let landing = Landing::Buffer { posted, pattern, received, send };
                        self.expect_payload(io, id, rest, landing);
                        return read;
                    }
                }
                self.keep_last_buffer(io, storage);
                complete_eager(io, request, received, (id, send));
                return Ok(());
            }
            matched => matched,
        };
        let mut arrival =
            self.mailboxes.new_arrival(&io.peers.connections[id].link, label, header, charge);
        if payload_len == 0 {
            append_short(&mut arrival.bytes, inline);
            self.on_whole(io, arrival, matched);
        } else {
            arrival.bytes.resize(header.len() + len, 0);
            let span =
                HostSpan { address: arrival.bytes.as_mut_ptr() as usize + header.len(), len };
            self.expect_payload(io, id, span, Landing::Arrival(arrival, matched));
        }
        Ok(())
    }

    #[inline(always)]
    fn on_whole(
        &mut self,
        io: &mut Io,
        arrival: Box<Arrival>,
        matched: Option<(Pattern, PostedReceive)>,
    ) {
        match matched {
            Some((pattern, posted)) => self.consume(io, arrival, posted, Some(pattern)),
            None => self.deliver(io, arrival),
        }
    }

    fn expect_payload(&mut self, io: &mut Io, id: ConnId, span: HostSpan, landing: Landing) {
        if let Some(posted) = landing.receive() {
            io.requests.set_subject(posted.request, Subject::Arriving(id));
        }
        self.landings[id] = Some(landing);
        io.peers.connections[id]
            .lane
            .expect_payload(io.spares.spans.copy_of(&[span]), PayloadOwner::Message);
    }

    /// An eager message's payload is all here, or never will be.
    pub(crate) fn on_payload(&mut self, io: &mut Io, id: ConnId, result: Result<()>) {
        match (self.landings[id].take(), result) {
            (Some(Landing::Buffer { posted, pattern, received, send }), result) => {
                let request = posted.request;
                io.requests.set_subject(request, Subject::Other);
                if result.is_err() || io.requests.is_recorded(request) {
                    let (link, sequence) =
                        (io.peers.connections[id].link.clone(), self.mailboxes.next_sequence());
                    let arrival =
                        Box::new(Arrival::new(link, (Space::Tagged, received.tag), &[], sequence));
                    match result {
                        Ok(()) => self.record_landed(io, (pattern, posted), arrival, received.len),
                        Err(error) => {
                            return self.fail_moving(io, (Some(pattern), posted), &arrival, error);
                        }
                    }
                }
                complete_eager(io, request, received, (id, send));
            }
            (Some(Landing::Arrival(mut arrival, matched)), Ok(())) => {
                arrival.sequence = self.mailboxes.next_sequence();
                self.on_whole(io, arrival, matched);
            }
            (Some(Landing::Arrival(arrival, Some((pattern, posted)))), Err(error)) => {
                self.fail_moving(io, (Some(pattern), posted), &arrival, error);
            }
            _ => {}
        }
    }

    /// The sender of a rendezvous is ready to send.
    pub(crate) fn on_rts(
        &mut self,
        io: &mut Io,
        id: ConnId,
        label: Label,
        header: &[u8],
        rts: Rts,
    ) -> Result<()> {
        let prepaid = if label.kind == kind::PREPAID_RTS { rts.piece.len } else { 0 };
        let charge = charge_for(header.len() + prepaid);
        io.peers.charge(id, label.space(), charge)?;
        // Its charge has counted the rest.
        let data = (0, (rts.piece.len - prepaid) as u64);
        io.peers.connections[id].counters.count_inbound(Operation::sending(label.space()), data);
        let mut arrival =
            self.mailboxes.new_arrival(&io.peers.connections[id].link, label, header, charge);
        arrival.rts = Some(rts);
        self.deliver(io, arrival);
        Ok(())
    }

    /// Gives a message to its handler or its receive, or else keeps it for a later one.
    #[inline]
    pub(crate) fn deliver(&mut self, io: &mut Io, arrival: Box<Arrival>) {
        let Arrival { space, tag, sequence, .. } = *arrival;
        let Link { id, peer, .. } = *arrival.link;
        if self.mailboxes.handlers.has(space) {
            self.mailboxes.handlers.queue(arrival);
        } else if space != Space::Tagged && is_lost(io, &arrival) {
            self.mailboxes.decline(io, arrival, Ok(()));
        } else if let Some((pattern, posted)) = self.match_receive(io, space, tag, peer) {
            self.hand_to(io, pattern, posted, arrival);
        } else if arrival.sender_waits()
            && io.peers.connections.get(id).is_some_and(|it| it.closing.is_asked_by_us())
        {
            self.mailboxes.decline(io, arrival, Err(closed_unreceived()));
        } else {
            if arrival.may_be_buffered() {
                self.has_bufferable = true;
                io.housekeeping.schedule();
            }
            self.mailboxes.of(space).keep(tag, peer, arrival, sequence);
            self.has_run_out = true;
            io.requests.wakeups.announce();
        }
    }

    #[inline(always)]
    fn hand_to(
        &mut self,
        io: &mut Io,
        pattern: Pattern,
        posted: PostedReceive,
        arrival: Box<Arrival>,
    ) {
        match arrival.space {
            Space::Tagged => self.consume(io, arrival, posted, Some(pattern)),
            _ => io.requests.complete(posted.request, Ok(Outcome::Message(arrival))),
        }
    }

    /// Removes the handler of one id, or all, and returns them to be dropped outside the lock.
    pub(crate) fn clear_handlers(&mut self, io: &mut Io, id: Option<u16>) -> Vec<Handler> {
        let (cleared, unhandled) = self.mailboxes.handlers.clear(id);
        unhandled.into_iter().for_each(|arrival| self.deliver(io, arrival));
        cleared
    }
}

/// The fast path, on which a receive takes the next packet of a channel for itself. It is open while
/// the receive is the only one of its space, so that the packet is either its own or no receive's.
impl Receiver {
    /// Whether it is open to a receive that has not been posted.
    #[inline(always)]
    pub(crate) fn is_empty(&mut self, space: Space) -> bool {
        self.mailboxes.of(space).is_empty()
    }

    /// Whether it is open to the posted receive of this space.
    #[inline(always)]
    pub(crate) fn has_lone_receive(&mut self, space: Space) -> bool {
        !self.guards.guards_any() && self.mailboxes.of(space).has_only_lone()
    }

    /// The request of the posted tagged receive, if it is open to that.
    #[inline(always)]
    pub(crate) fn lone_receive(&mut self) -> Option<RequestId> {
        let is_open = self.has_lone_receive(Space::Tagged);
        self.mailboxes.of(Space::Tagged).lone.as_ref().filter(|_| is_open).map(|it| it.1.request)
    }

    /// Lands an eager message that asks for no answer in the buffer of the lone tagged receive. Returns
    /// `None`, and has done nothing, for any other packet.
    #[inline(always)]
    pub(crate) fn land_in_lone(
        &mut self,
        io: &mut Io,
        id: ConnId,
        (packet, payload_len): (&[u8], usize),
    ) -> Option<Landed> {
        let lone = &mut self.mailboxes.of(Space::Tagged).lone;
        let (pattern, PostedReceive { buffer, .. }) = lone.as_ref()?;
        let ((label, inline), (storage, piece)) =
            (Label::of_plain_eager(packet)?, buffer.as_ref()?);
        let (conn, len) = (io.peers.connections.get_mut(id)?, inline.len() + payload_len);
        let received = Received { peer: conn.link.peer, tag: label.tag, len };
        if !(pattern.matches(label.tag, received.peer) && storage.is_plain_host && len <= piece.len)
        {
            return None;
        }
        let (mut rest, mut read) = (storage.host_span(piece.offset, payload_len), Ok(()));
        match (inline, payload_len) {
            (_, 0) => storage.write_host(piece.offset, inline),
            ([], ..=FRAGMENT) => read = conn.lane.read_into(&mut rest),
            _ => return None,
        }
        io.peers.charge_and_refund(id, Space::Tagged, charge_for(len));
        let (pattern, posted) = lone.take()?;
        io.requests.set_plain_subject(posted.request, Subject::Other);
        if rest.len > 0 {
            self.expect_payload(
                io,
                id,
                rest,
                Landing::Buffer { posted, pattern, received, send: NO_ID },
            );
            return Some(Landed::Partly(read));
        }
        self.keep_last_buffer(io, posted.buffer?.0);
        Some(Landed::Wholly(received))
    }

    /// Like [`Self::take_packet`], for the lone posted receive. The caller must free its request.
    #[inline(always)]
    pub(crate) fn take_packet_for_lone(
        &mut self,
        io: &mut Io,
        packet: (ConnId, &[u8]),
        space: Space,
    ) -> Option<Outcome> {
        let (pattern, posted) = self.mailboxes.of(space).lone.take()?;
        let buffer =
            posted.buffer.as_ref().map(|(storage, piece)| Checked { storage, piece: *piece });
        let outcome = self.take_packet(io, packet, (space, &pattern), buffer);
        if outcome.is_none() {
            self.mailboxes.of(space).lone = Some((pattern, posted));
        } else if let Some((storage, _)) = posted.buffer {
            self.keep_last_buffer(io, storage);
        }
        outcome
    }

    /// The outcome of a receive, if this header is a short message for it that asks for no answer.
    #[inline(always)]
    pub(crate) fn take_packet(
        &mut self,
        io: &mut Io,
        (id, packet): (ConnId, &[u8]),
        (space, pattern): (Space, &Pattern),
        buffer: Option<Checked<'_>>,
    ) -> Option<Outcome> {
        let (label, header, data) = Label::split(packet)?;
        let link = &io.peers.connections[id].link;
        let is_short = label.kind == kind::EAGER && label.send == NO_ID;
        if !(is_short && label.space() == space && pattern.matches(label.tag, link.peer)) {
            return None;
        }
        let outcome = match buffer {
            Some(Checked { storage, piece })
                if storage.is_plain_host && data.len() <= piece.len =>
            {
                storage.write_host(piece.offset, data);
                Outcome::Received(Received { peer: link.peer, tag: label.tag, len: data.len() })
            }
            None if space != Space::Tagged && !self.mailboxes.handlers.has(space) => {
                let mut arrival = self.mailboxes.new_arrival(link, label, header, 0);
                append_short(&mut arrival.bytes, data);
                Outcome::Message(arrival)
            }
            _ => return None,
        };
        io.peers.charge_and_refund(id, space, charge_for(header.len() + data.len()));
        Some(outcome)
    }
}

impl Landing {
    /// The receive that waits for this payload.
    pub(super) fn receive(&self) -> Option<&PostedReceive> {
        match self {
            Self::Buffer { posted, .. } => Some(posted),
            Self::Arrival(_, matched) => matched.as_ref().map(|(_, posted)| posted),
        }
    }
}

#[inline(always)]
fn complete_eager(
    io: &mut Io,
    request: RequestId,
    received: Received,
    (conn, send): (ConnId, u32),
) {
    if send != NO_ID {
        io.peers.send_finished(conn, send, &Ok(None));
    }
    io.requests.complete(request, Ok(Outcome::Received(received)));
}

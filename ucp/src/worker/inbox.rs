//! Reads a connection's channel, and routes each packet to its protocol and each payload to its owner.

use std::ops::ControlFlow;

use super::{
    driver::{FAST_PATHS_PER_POLL, Mode},
    engine::Engine,
};
use crate::{
    Error, Received, Result,
    base::{ConnId, FRAGMENT, RequestId, Space},
    keys::stale_key,
    lane::{HeaderBuffer, PayloadOwner, PayloadProgress},
    memory::Checked,
    message::{Landed, Pattern},
    peer::Connection,
    request::{Outcome, QueueId, Subject},
    transfer::Io,
    uct::{ChannelId, Envelope},
    wire::{Frame, Label, Packet, kind},
};

/// How many packets of one peer are handled before the other peers are served.
const PACKETS_PER_ROUND: usize = 64;
/// More than a channel holds, so that only a peer that goes on sending is cut short.
const PACKETS_AT_THE_END: usize = 1 << 20;
/// A wait that takes the fast path polls everything else once in this many tries.
const TRIES_PER_POLL: u64 = 16;

#[derive(Default)]
pub(super) struct Inbox {
    /// Taken while a header is being handled.
    header: Option<Box<HeaderBuffer>>,
    /// The connection that brought the last short message, if its channel is cheap to poll.
    hot: Option<ConnId>,
}

/// A packet that the fast path has taken out of its channel, and that must be dealt with.
struct Taken {
    conn: ConnId,
    envelope: Envelope,
    header: Box<HeaderBuffer>,
}

impl Taken {
    /// Its connection and its header, unless it has a payload.
    #[inline(always)]
    fn if_short(&self) -> Option<(ConnId, &[u8])> {
        (self.envelope.payload_len == 0)
            .then(|| (self.conn, &self.header[..self.envelope.header_len]))
    }
}

impl Engine {
    /// Says whether anything came.
    pub(super) fn on_readable(&mut self, channel: ChannelId) -> bool {
        let id = self.io.peers.connections.at(channel.0 as usize);
        id.is_some_and(|id| self.read_channel(id, PACKETS_PER_ROUND, true))
    }

    /// Takes in what a peer sent before it went.
    pub(super) fn drain_channel(&mut self, id: ConnId) {
        // A channel may report nothing once, to save a system call after a short read.
        for _ in 0..2 {
            self.read_channel(id, PACKETS_AT_THE_END, false);
        }
    }

    /// With `pace`, it stops when the receives run out. The other messages then wait in the channel,
    /// which slows the sender and spares them a copy if their receives are about to be posted. It
    /// also stops after a long payload.
    #[inline(always)]
    fn read_channel(&mut self, id: ConnId, most: usize, pace: bool) -> bool {
        let mut header = self.inbox.header.take().unwrap_or_else(|| Box::new([0; _]));
        let mut worked = false;
        for _ in 0..most {
            (self.receiver.has_run_out, self.server.is_in_burst) = (false, worked);
            match self.read_next(id, &mut header) {
                Ok(true) => worked = true,
                Ok(false) => break,
                Err(error) => {
                    self.fail_channel(id, error);
                    worked = true;
                    break;
                }
            }
            if pace && self.receiver.has_run_out {
                break;
            }
        }
        self.inbox.header = Some(header);
        worked
    }

    #[cold]
    fn fail_channel(&mut self, id: ConnId, error: Error) {
        self.io.peers.break_channel(id, error);
        // Whatever else it holds cannot be trusted, or read.
        self.io.peers.connections[id].lane.close();
    }

    /// Says whether it got any further.
    #[inline(always)]
    fn read_next(&mut self, id: ConnId, header: &mut HeaderBuffer) -> Result<bool> {
        let conn = &mut self.io.peers.connections[id];
        if let Some(owner) = conn.lane.payload_owner() {
            return self.read_payload(id, owner);
        }
        let Some(envelope) = conn.lane.receive(header)? else { return Ok(false) };
        if conn.has_ended() {
            return Ok(true);
        }
        let header = &header[..envelope.header_len];
        match Label::split(header) {
            // Short messages come by the million, and skip the general parser.
            Some(message @ (Label { kind: kind::EAGER, .. }, ..)) if envelope.payload_len == 0 => {
                let is_slow =
                    conn.topology.messages.needs_socket | self.io.requests.observer.is_on();
                self.inbox.hot = (!is_slow).then_some(id);
                self.receiver.on_eager(&mut self.io, id, message, 0)?;
            }
            Some((label @ Label { kind: kind::EAGER, .. }, header, []))
                if envelope.payload_len <= FRAGMENT =>
            {
                self.on_eager_with_payload(id, (label, header), envelope.payload_len)?
            }
            _ => self.on_packet(id, header, envelope.payload_len)?,
        }
        Ok(true)
    }

    #[inline(never)]
    fn on_eager_with_payload(
        &mut self,
        id: ConnId,
        (label, header): (Label, &[u8]),
        len: usize,
    ) -> Result<()> {
        self.receiver.on_eager(&mut self.io, id, (label, header, &[]), len)?;
        self.read_any_payload(id)
    }

    #[inline(always)]
    fn read_any_payload(&mut self, id: ConnId) -> Result<()> {
        let owner = self.io.peers.connections[id].lane.payload_owner();
        owner.map_or(Ok(()), |owner| self.read_payload(id, owner).map(drop))
    }

    #[inline(never)]
    fn on_packet(&mut self, id: ConnId, header: &[u8], payload_len: usize) -> Result<()> {
        let Self { io, sender, receiver, server, transfers, .. } = self;
        match Packet::parse(header, payload_len)? {
            Packet::Eager { label, header, inline } => {
                receiver.on_eager(io, id, (label, header, inline), payload_len)?
            }
            Packet::Rts { label, header, rts } => receiver.on_rts(io, id, label, header, rts)?,
            Packet::Finished { send, path, error } => {
                sender.on_finished(io, id, send, path, error)?
            }
            Packet::Credit { window, bytes } => {
                io.peers.connections[id].send_credit.on_returned(window, bytes)?;
                sender.send_backlog(io, id);
            }
            Packet::Resume { window } => {
                io.peers.connections[id].send_credit.end_congestion(window)
            }
            Packet::Put(ask, pieces) => server.on_put(io, id, &ask, pieces, payload_len)?,
            Packet::Get(ask, pieces) => server.on_get(io, id, &ask, pieces)?,
            Packet::Copy(ask, terms, pairs) => server.on_copy(io, id, &ask, terms, pairs)?,
            Packet::Pairs(pairs) => server.on_pairs(io, id, pairs)?,
            Packet::Indices(indices) => server.on_indices(io, id, indices)?,
            Packet::Atomic(ask, atomic) => server.on_atomic(io, id, &ask, atomic)?,
            Packet::Reply { id: request, result } => {
                transfers.on_reply(io, id, request, result, payload_len)?
            }
            Packet::Export(grant) => io.keys.leases.on_exported(id, *grant, Vec::new())?,
            Packet::Confirm => io.peers.send_control(id, &Frame::Confirmed, &[]),
            Packet::Bye => {
                let conn = &mut io.peers.connections[id];
                conn.closing.on_bye(&conn.link.name);
                self.on_refusing(id);
            }
        }
        if payload_len > 0 { self.read_any_payload(id) } else { Ok(()) }
    }

    /// Says whether it got any further.
    fn read_payload(&mut self, id: ConnId, owner: PayloadOwner) -> Result<bool> {
        // No byte may land after a revocation.
        if matches!(owner, PayloadOwner::Put(put) if !self.server.may_land(&self.io.keys.regions, put))
        {
            self.end_payload(id, Err(stale_key()));
            return Ok(true);
        }
        match self.io.peers.connections[id].lane.read_payload()? {
            PayloadProgress::None => return Ok(false),
            PayloadProgress::Some => {}
            PayloadProgress::Complete { is_long } => {
                self.end_payload(id, Ok(()));
                // Its copy to the GPU, and the replies that free the sender's slots, must not wait
                // until the rest of the pipeline has been read.
                self.receiver.has_run_out |= is_long;
            }
        }
        Ok(true)
    }

    /// Tells the owner of the arriving payload, if there is one, that no more of it will land.
    pub(super) fn end_payload(&mut self, id: ConnId, result: Result<()>) {
        let io = &mut self.io;
        match io.peers.connections[id].lane.end_payload(&mut io.spares) {
            Some(PayloadOwner::Put(put)) => self.server.on_put_landed(io, put, result),
            Some(PayloadOwner::Reply(request)) => {
                self.transfers.end_request(io, id, request, result.map(|()| 0))
            }
            Some(PayloadOwner::Message) => self.receiver.on_payload(io, id, result),
            None => {}
        }
    }
}

/// The fast path of receiving, straight from the channel that brought the last short message.
/// Whatever else comes out of that channel goes the ordinary way.
impl Engine {
    /// Ends a receive that has not been posted, if its message is there.
    #[inline(always)]
    pub(crate) fn receive_at_once(
        &mut self,
        space: Space,
        pattern: &Pattern,
        buffer: Option<Checked<'_>>,
    ) -> Option<Outcome> {
        if !self.receiver.is_empty(space) {
            return None;
        }
        let taken = self.take_next()?;
        let outcome = match taken.if_short() {
            Some(packet) => {
                self.receiver.take_packet(&mut self.io, packet, (space, pattern), buffer)
            }
            None => None,
        };
        self.end_taken(taken, outcome.is_some());
        self.count_fast_paths(1);
        outcome
    }

    /// Polls once on behalf of a request. If this returns its outcome, the id is free.
    #[inline(always)]
    pub(crate) fn poll_for(&mut self, request: RequestId) -> Option<Outcome> {
        let is_hot = || self.inbox.hot.is_some() && self.driver.mode() == Mode::Caller;
        let space = self.io.requests.unwatched_receive(request).filter(|_| is_hot());
        let Some(space) = space.filter(|&space| self.receiver.has_lone_receive(space)) else {
            self.poll();
            return None;
        };
        let Some(taken) = self.take_next() else {
            self.count_fast_paths(FAST_PATHS_PER_POLL / TRIES_PER_POLL);
            return None;
        };
        let outcome = match taken.if_short() {
            Some(packet) => self.receiver.take_packet_for_lone(&mut self.io, packet, space),
            None => None,
        };
        if outcome.is_some() {
            self.io.requests.set_plain_subject(request, Subject::Other);
            self.free_request(request);
        }
        self.end_taken(taken, outcome.is_some());
        outcome
    }

    /// Takes a packet for the lone tagged receive, if `queue` owns that. If the packet ends it, this
    /// breaks with its token and its result, which the queue does not get. Otherwise it says whether
    /// it has taken one. The only event must be that this channel is readable.
    #[inline(always)]
    pub(super) fn receive_for_queue(
        &mut self,
        queue: QueueId,
        channel: ChannelId,
    ) -> ControlFlow<(u64, Received), bool> {
        let Self { io, receiver, inbox, events, .. } = self;
        let Io { requests, peers, .. } = io;
        if let Some(request) = receiver.lone_receive()
            && let Some((_, token)) = requests.owner(request).filter(|it| it.0 == queue)
            && !(requests.is_recorded(request) || requests.observer.is_on())
            && let Some(id) = peers.connections.at(channel.0 as usize)
            && let Some(Connection { lane, closing, .. }) = peers.connections.get_mut(id)
            && lane.is_shared_memory
            && lane.payload_owner().is_none()
            && closing.refusal().is_none()
            && let Some(header) = &mut inbox.header
        {
            let result = match lane.receive(header) {
                Ok(None) => return ControlFlow::Continue(false),
                Ok(Some(envelope @ Envelope { header_len, payload_len })) => {
                    match receiver.land_in_lone(io, id, (&header[..header_len], payload_len)) {
                        Some(Landed::Wholly(received)) => {
                            inbox.hot = (payload_len == 0).then_some(id);
                            io.requests.disown(request);
                            io.requests.free(request);
                            // The event needs no drop.
                            std::mem::forget(events.pop());
                            return ControlFlow::Break((token, received));
                        }
                        Some(Landed::Partly(read)) => read,
                        None => self.pass_on(id, envelope),
                    }
                }
                Err(error) => Err(error),
            };
            result.unwrap_or_else(|error| self.fail_channel(id, error));
            return ControlFlow::Continue(true);
        }
        ControlFlow::Continue(false)
    }

    /// Sends a packet the ordinary way. If it takes the last receive, the next ones wait in the channel.
    #[inline(never)]
    fn pass_on(&mut self, id: ConnId, envelope: Envelope) -> Result<()> {
        let header = self.inbox.header.take().expect("the packet's header is in it");
        (self.receiver.has_run_out, self.server.is_in_burst) = (false, false);
        let result = self.on_packet(id, &header[..envelope.header_len], envelope.payload_len);
        self.inbox.header = Some(header);
        if self.receiver.has_run_out {
            self.events.clear();
        }
        result
    }

    #[inline(always)]
    fn take_next(&mut self) -> Option<Taken> {
        let id = self.inbox.hot?;
        let is_clear = |conn: &&mut Connection| {
            conn.lane.payload_owner().is_none() && conn.closing.refusal().is_none()
        };
        match self
            .io
            .peers
            .connections
            .get_mut(id)
            .filter(is_clear)?
            .lane
            .receive(self.inbox.header.as_mut()?)
        {
            Ok(envelope) => {
                Some(Taken { conn: id, envelope: envelope?, header: self.inbox.header.take()? })
            }
            Err(error) => {
                self.fail_channel(id, error);
                None
            }
        }
    }

    #[inline(always)]
    fn end_taken(&mut self, Taken { conn, envelope, header }: Taken, is_used: bool) {
        if !is_used {
            self.inbox.hot = None;
            if let Err(error) =
                self.on_packet(conn, &header[..envelope.header_len], envelope.payload_len)
            {
                self.fail_channel(conn, error);
            }
            self.settle();
        }
        self.inbox.header = Some(header);
    }
}

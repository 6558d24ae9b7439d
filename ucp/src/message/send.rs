//! Sends tagged messages, active messages and notifications, as far as the receiver's credit allows.
//!
//! An eager send ends when its packet has left. A rendezvous, and any synchronous send, ends when the
//! receiver answers that it has finished with the message.

use std::{ops::Range, sync::Arc};

use slab::Slab;
use zerocopy::IntoBytes;

use super::backlog::{Backlog, Deferred};
use crate::{
    Error, ErrorKind, MemoryType, Operation, PeerId, Piece, Protocol, Result, WaitsFor,
    base::{ConnId, MAX_INLINE, PROMPT_REQUESTS, PerConnection, RequestId, Space},
    keys::Offer,
    lane::Sent,
    memory::{BufferRef, Checked, Domains, Storage},
    peer::{Connection, Peers, rank_paths},
    request::{About, Continuation, Done, Link, Outcome, Requests, StreamPosition, Subject},
    select::{Job, Purpose, Table, Topology, UsedPath, Way, plans},
    transfer::Io,
    uct::{Backing, Posted},
    wire::{Label, MAX_PREPAID, NO_ID, Rts, kind, violation},
};

/// The most that the notifications, or the active messages of one id, take while they wait to be
/// sent. Their headers are copies, so nothing else bounds a program that never waits for them.
const MAX_BACKLOG: usize = 128 << 20;

/// With `buffered_send`, heap memory up to this size is eager even where a rendezvous is cheaper.
/// Programs that were written for UCX free such a buffer as soon as a later send has ended.
const BUFFERED_AT_ONCE: usize = 8 << 10;

/// A message as the user gives it.
#[derive(Clone, Copy)]
pub(crate) struct Outgoing<'a> {
    pub space: Space,
    pub tag: u64,
    pub header: &'a [u8],
    pub data: Option<Checked<'a>>,
    /// It ends only when a receive has matched it.
    pub synchronous: bool,
}

impl<'a> Outgoing<'a> {
    #[inline(always)]
    fn label(&self, kind: u8) -> Label {
        let space = self.space.window() as u8;
        Label { kind, space, header_len: self.header.len() as u16, send: NO_ID, tag: self.tag }
    }

    fn open_request(
        &self,
        requests: &mut Requests,
        peer: PeerId,
        waits_for: WaitsFor,
    ) -> RequestId {
        requests.open(self.about(peer, waits_for), Subject::Other)
    }

    fn about(&self, peer: PeerId, waits_for: WaitsFor) -> About {
        let bytes = self.header.len() + self.data.map_or(0, |data| data.piece.len);
        About { bytes, ..About::new(Operation::sending(self.space), waits_for, Some(peer)) }
    }

    pub(crate) fn notification(bytes: &'a [u8]) -> Self {
        Self { space: Space::Notifications, tag: 0, header: bytes, data: None, synchronous: false }
    }
}

/// A send that waits for the receiver's answer. Its index is the send id in the packets.
struct Unfinished {
    request: RequestId,
    /// Its id, if it is an active message that has overdrawn the window.
    overdraft: Option<u16>,
}

/// One connection's messages on their way out.
struct Sends {
    /// The protocols for host memory. Device memory always goes by rendezvous.
    table: Table,
    /// Data below this length takes the fast path.
    inline_below: usize,
    /// A rendezvous costs more for memory that the peer cannot map, so that is eager below this.
    unmappable_below: usize,
    /// The lengths that take the fast path for a payload: of other memory, and of the library's.
    copied: [Range<usize>; 2],
    backlog: Backlog,
    unfinished: Slab<Unfinished>,
    /// The notifications that wait for another request.
    promised: usize,
}

impl Sends {
    fn new(domains: &Domains, topology: &Topology) -> Self {
        let table = rank_paths(
            domains,
            topology,
            Job::new(Purpose::Send, MemoryType::Host, MemoryType::Host),
        );
        let way = |plan: usize| table.plans()[plan].route.way;
        let unmappable = plans::without_mapping(topology, table.clone());
        let eager = unmappable.ranges().take_while(|&(.., plan)| way(plan).is_eager());
        let least = domains.config.buffered_send.min(BUFFERED_AT_ONCE);
        let unmappable_below = eager.last().map_or(0, |(_, to, _)| to.max(least) + 1);
        let first = table.ranges().next().filter(|&(.., plan)| way(plan) == Way::Inline);
        let inline_below = first.map_or(0, |(_, to, _)| to.min(MAX_INLINE) + 1);
        let copied = table.ranges().find(|&(.., plan)| way(plan) == Way::Copied);
        let copied = copied.map_or(0..0, |(from, to, _)| from.max(1)..to.saturating_add(1));
        // Other memory is also copied from where the table turns to a rendezvous.
        let eager = table.ranges().take_while(|&(.., plan)| way(plan) == Way::Inline);
        let from = eager.last().map_or(1, |(_, to, _)| to.saturating_add(1));
        let copied = [from..unmappable_below, copied];
        let (backlog, unfinished, promised) = Default::default();
        Self { table, inline_below, unmappable_below, copied, backlog, unfinished, promised }
    }

    /// `Inline` or `Copied`, unless the data is better sent by rendezvous.
    #[inline]
    fn eager_way(&self, Checked { storage, piece }: Checked<'_>) -> Option<Way> {
        let plan = storage.is_host().then(|| self.table.pick(piece.len, 1))??;
        let is_unmappable = || storage.memory.backing != Backing::Owned;
        match self.table.plans()[plan].route.way {
            way if way.is_eager() => Some(way),
            _ => (piece.len < self.unmappable_below && is_unmappable()).then_some(Way::Copied),
        }
    }
}

#[derive(Default)]
pub(crate) struct Sender(PerConnection<Sends>);

impl Sender {
    pub(crate) fn add_connection(&mut self, io: &Io, id: ConnId) {
        let mut sends = Sends::new(&io.domains, &io.peers.connections[id].topology);
        if io.requests.observer.is_on() {
            (sends.inline_below, sends.copied) = Default::default();
        }
        self.0.insert(id, sends);
    }

    pub(crate) fn forget_connection(&mut self, id: ConnId) {
        self.0.remove(id);
    }

    pub(crate) fn is_idle(&self, id: ConnId) -> bool {
        let Sends { backlog, unfinished, promised, .. } = &self.0[id];
        backlog.is_empty() && unfinished.is_empty() && *promised == 0
    }

    /// The fast path, for short data with nothing queued before it. Says whether it has been sent.
    #[inline(always)]
    pub(crate) fn send_inline(
        &self,
        peers: &mut Peers,
        id: ConnId,
        message: &Outgoing<'_>,
    ) -> bool {
        let (Some(data), Some(conn)) = (message.data, peers.connections.get_mut(id)) else {
            return false;
        };
        let (sends, len) = (&self.0[id], data.piece.len);
        let is_plain =
            message.header.is_empty() && !message.synchronous && data.storage.is_plain_host;
        let is_clear = conn.closing.refusal().is_none()
            & conn.lane.queue.is_empty()
            & sends.backlog.is_empty();
        if !(is_plain
            && is_clear
            && len < sends.inline_below
            && conn.send_credit.affords_eager(message.space, len))
        {
            return false;
        }
        match conn.lane.post_inline(message.label(kind::EAGER), data) {
            Ok(Posted::Done(())) => {
                conn.send_credit.spend_eager(message.space, len);
                let path =
                    UsedPath { transport: conn.topology.carrier as u8, protocol: Protocol::Inline };
                conn.counters.count(Some(path), len);
                return true;
            }
            Ok(_) => {}
            Err(error) => peers.break_channel(id, error),
        }
        false
    }

    /// Like [`Self::send_inline`], for data that is copied as a payload. Returns `None` if it has
    /// done nothing, and otherwise the send's request, unless that has ended.
    #[inline(always)]
    pub(crate) fn send_copied(
        &self,
        io: &mut Io,
        id: ConnId,
        message: &Outgoing<'_>,
    ) -> Option<Option<RequestId>> {
        let (data, conn) = (message.data?, io.peers.connections.get_mut(id)?);
        let (Checked { storage, piece }, sends) = (data, &self.0[id]);
        let is_plain = message.header.is_empty() && !message.synchronous && storage.is_plain_host;
        let is_clear = conn.closing.refusal().is_none() & sends.backlog.is_empty();
        let copied = &sends.copied[usize::from(storage.memory.backing == Backing::Owned)];
        if !(is_plain
            && is_clear
            && conn.lane.is_shared_memory
            && copied.contains(&piece.len)
            && conn.send_credit.affords_eager(message.space, piece.len))
        {
            return None;
        }
        conn.send_credit.spend_eager(message.space, piece.len);
        let path = UsedPath { transport: conn.topology.carrier as u8, protocol: Protocol::Copied };
        conn.counters.count(Some(path), piece.len);
        let (peer, mut request) = (conn.link.peer, None);
        let (label, payload) =
            (message.label(kind::EAGER), storage.host_span(piece.offset, piece.len));
        io.peers.send_packet(id, label.as_bytes(), &[payload], || {
            let opened = message.open_request(&mut io.requests, peer, WaitsFor::Transport);
            Sent {
                _keep: Some(BufferRef::new(storage)),
                then: Continuation::Request(*request.insert(opened)),
            }
        });
        Some(request)
    }

    /// Refuses a message if the connection is closing, or has too many like it waiting.
    #[inline]
    pub(crate) fn require_room(&self, peers: &mut Peers, link: &Link, space: Space) -> Result<()> {
        peers.connections.open(link)?;
        if space == Space::Tagged || self.0[link.id].backlog.bytes_of(space) < MAX_BACKLOG {
            return Ok(());
        }
        let message = format!(
            "the peer is not reading these messages, and {} MiB of them wait to be sent; wait for \
             an earlier one first",
            MAX_BACKLOG >> 20
        );
        Err(Error::new(ErrorKind::OutOfResources, message))
    }

    /// Sends on an open connection. If `request` is empty it is filled in, unless the send is
    /// complete at once.
    pub(crate) fn send(
        &mut self,
        io: &mut Io,
        id: ConnId,
        message: Outgoing<'_>,
        request: &mut Option<RequestId>,
    ) {
        if io.requests.observer.is_on() {
            let link = &io.peers.connections[id].link;
            require_request(&mut io.requests, request, (&message, link.peer), WaitsFor::Transport);
        }
        let is_next = self.0[id].backlog.bytes_of(message.space) == 0;
        if !(is_next && self.emit(io, id, message, request)) {
            let send = (&message, io.peers.connections[id].link.peer);
            let request = require_request(&mut io.requests, request, send, WaitsFor::Credit);
            self.defer(id, message, request, false);
        }
    }

    fn defer(
        &mut self,
        id: ConnId,
        message: Outgoing<'_>,
        request: RequestId,
        awaits_stream: bool,
    ) {
        let Outgoing { space, tag, header, data, synchronous } = message;
        let (header, data) = (header.into(), data.map(Checked::to_owned));
        self.0[id].backlog.push(
            Deferred { space, tag, header, data, synchronous, request, awaits_stream },
            false,
        );
    }

    /// Gives a message its place on an open connection now, and sends it when the stream has come to
    /// `position`.
    pub(crate) fn send_at(
        &mut self,
        requests: &mut Requests,
        position: &StreamPosition,
        &Link { id: conn, peer, .. }: &Link,
        message: Outgoing<'_>,
    ) -> RequestId {
        let request = message.open_request(requests, peer, WaitsFor::Stream);
        requests.hold_stream(request, position);
        self.defer(conn, message, request, true);
        position.then(requests, Continuation::Send { conn, space: message.space, request });
        request
    }

    /// The stream of a message from [`Self::send_at`] has come to it, or never will.
    pub(crate) fn on_stream_reached(
        &mut self,
        io: &mut Io,
        (id, space, request): (ConnId, Space, RequestId),
        outcome: Result<()>,
    ) {
        if self
            .0
            .get_mut(id)
            .is_some_and(|sends| sends.backlog.release(space, request, outcome.is_ok()))
        {
            io.requests.set_waits_for(request, WaitsFor::Credit);
            outcome.unwrap_or_else(|error| io.requests.complete(request, Err(error)));
            self.send_backlog(io, id);
        }
    }

    /// Opens the request of a notification that is sent when the request `earlier` has ended well.
    /// The caller must make that one tell it.
    pub(crate) fn promise(
        &mut self,
        io: &mut Io,
        id: ConnId,
        earlier: RequestId,
        bytes: &[u8],
    ) -> RequestId {
        self.0[id].promised += 1;
        let peer = io.peers.connections[id].link.peer;
        let about = Outgoing::notification(bytes).about(peer, WaitsFor::Earlier);
        io.requests.open(about, Subject::After(earlier, io.spares.bytes.copy_of(bytes)))
    }

    /// The request that a notification was to follow has ended.
    pub(crate) fn keep_promise(
        &mut self,
        io: &mut Io,
        id: ConnId,
        request: RequestId,
        earlier: Result<()>,
    ) {
        let Subject::After(_, bytes) = io.requests.set_subject(request, Subject::Other) else {
            unreachable!("a notification keeps its bytes until it is sent")
        };
        let end = match self.0.get_mut(id) {
            Some(sends) => {
                sends.promised -= 1;
                io.peers.connections[id].link.end.get().cloned()
            }
            None => Some(Error::new(ErrorKind::PeerFailed, "its connection has failed")),
        };
        match earlier.err().or(end) {
            None => self.send(io, id, Outgoing::notification(&bytes), &mut Some(request)),
            Some(error) => {
                io.requests.complete(request, Err(error.context("the notification was not sent")))
            }
        }
        io.spares.bytes.give(bytes);
    }

    /// Sends a message's packet, and says whether there was credit for it.
    fn emit(
        &mut self,
        io: &mut Io,
        id: ConnId,
        message: Outgoing<'_>,
        request: &mut Option<RequestId>,
    ) -> bool {
        let Io { requests, peers, keys, spares, domains, .. } = io;
        let (sends, conn, space) = (&mut self.0[id], &mut peers.connections[id], message.space);
        let data = message.data.filter(|data| data.piece.len > 0);
        let way = data.map_or(Some(Way::Inline), |data| {
            let is_affordable =
                conn.send_credit.affords_eager(space, message.header.len() + data.piece.len);
            sends.eager_way(data).filter(|_| is_affordable)
        });
        let eager_len = data.filter(|_| way.is_some()).map_or(0, |data| data.piece.len);
        let may_buffer = way.is_none() && space == Space::Tagged && !message.synchronous;
        let prepaid = data.filter(|_| may_buffer).map(|data| data.piece.len).filter(|&len| {
            len <= domains.config.buffered_send.min(MAX_PREPAID)
                && conn.send_credit.affords_eager(space, len)
        });
        let paid = message.header.len() + prepaid.unwrap_or(eager_len);
        let Some(overdraft) = conn.send_credit.spend(space, paid) else {
            return false;
        };
        if let Some(way) = way.filter(|_| space != Space::Notifications) {
            let protocol = if way == Way::Inline { Protocol::Inline } else { Protocol::Copied };
            conn.counters.count(
                Some(UsedPath { transport: conn.topology.carrier as u8, protocol }),
                eager_len,
            );
        }
        let stand_in = data.and_then(|data| stand_in(domains, conn, data, way));
        let data = stand_in.as_ref().map_or(data, |storage| {
            Some(Checked { storage, piece: Piece::new(0, storage.memory.len) })
        });

        let send = (&message, conn.link.peer);
        let mut label = message.label(match (way, prepaid) {
            (Some(_), _) => kind::EAGER,
            (None, None) => kind::RTS,
            (None, Some(_)) => kind::PREPAID_RTS,
        });
        if way.is_none()
            || message.synchronous
            || overdraft.is_some()
            || conn.send_credit.is_congested(space)
        {
            let request = require_request(requests, request, send, WaitsFor::Receiver);
            label.send = sends.unfinished.insert(Unfinished { request, overdraft }) as u32;
        }
        let (mut header, mut payload) = (spares.bytes.take(), None);
        header.extend_from_slice(label.as_bytes());
        header.extend_from_slice(message.header);
        match (data, way) {
            (None, _) => {}
            (Some(data @ Checked { storage, piece }), None) => {
                let export = keys.exports.acquire(&mut keys.regions, peers, id, storage);
                let request = sends.unfinished[label.send as usize].request;
                keys.exports.offer(id, (label.send, request), data);
                header.extend_from_slice(Rts { export, piece }.as_bytes());
                if sends.unfinished.len() > PROMPT_REQUESTS {
                    peers.expect_more(id);
                }
            }
            (Some(Checked { storage, piece }), Some(Way::Inline)) => {
                storage.append_to(piece, &mut header)
            }
            (Some(Checked { storage, piece }), Some(_)) => {
                payload = Some(storage.host_span(piece.offset, piece.len))
            }
        }
        let ends_on_leaving = label.send == NO_ID;
        let has_left = peers.send_packet(id, &header, payload.as_slice(), || Sent {
            _keep: data.filter(|_| payload.is_some()).map(|data| BufferRef::new(data.storage)),
            then: match ends_on_leaving {
                true => Continuation::Request(require_request(
                    requests,
                    request,
                    send,
                    WaitsFor::Transport,
                )),
                false if payload.is_some() && data.is_some_and(|it| it.storage.is_borrowed) => {
                    requests.hold(sends.unfinished[label.send as usize].request)
                }
                false => Continuation::None,
            },
        });
        spares.bytes.give(header);
        if let Some(request) = request.filter(|_| has_left && ends_on_leaving) {
            requests.complete(request, Ok(Outcome::NONE));
        }
        true
    }

    /// The receiver has finished with a message. `path` is how it got the data of a rendezvous.
    pub(crate) fn on_finished(
        &mut self,
        io: &mut Io,
        id: ConnId,
        send: u32,
        path: Option<(u16, Protocol)>,
        error: Option<Error>,
    ) -> Result<()> {
        let unfinished = self.0[id].unfinished.try_remove(send as usize);
        let Unfinished { request, overdraft } =
            unfinished.ok_or_else(|| violation("the end of no send"))?;
        let conn = &mut io.peers.connections[id];
        if let Some(offer) = io.keys.exports.end_offer(id, send) {
            let path = path.and_then(|(theirs, protocol)| {
                Some(UsedPath { transport: conn.transport_from_peer(theirs.into())?, protocol })
            });
            conn.counters.count(path, offer.piece.len);
        }
        let error = error
            .inspect(|_| conn.count_error(None))
            .map(|it| it.context(format_args!("at {}", conn.link.name)));
        io.requests.complete_unless_held(request, error.map_or(Ok(Outcome::NONE), Err));
        if let Some(overdrawn) = overdraft {
            conn.send_credit.end_overdraft(overdrawn);
            self.send_backlog(io, id);
        }
        Ok(())
    }

    /// Sends the waiting messages for which there is credit now.
    pub(crate) fn send_backlog(&mut self, io: &mut Io, id: ConnId) {
        for space in self.0[id].backlog.spaces() {
            while let Some(deferred) = self.0[id].backlog.pop_ready(space) {
                let Deferred { tag, ref header, ref data, synchronous, request, .. } = deferred;
                let data = data.as_ref().map(|(storage, piece)| Checked { storage, piece: *piece });
                if !self.emit(
                    io,
                    id,
                    Outgoing { space, tag, header, data, synchronous },
                    &mut Some(request),
                ) {
                    self.0[id].backlog.push(deferred, true);
                    break;
                }
            }
        }
    }

    /// Fails the sends of a connection that has ended.
    pub(crate) fn end_connection(&mut self, io: &mut Io, id: ConnId, end: &Error) {
        let Sends { backlog, unfinished, .. } = &mut self.0[id];
        for (send, _) in &*unfinished {
            if let Some(Offer { export, borrower: Some(request), .. }) =
                io.keys.exports.offer_of(id, send as u64)
            {
                io.keys.regions.once_released(
                    &io.peers,
                    (id, export),
                    io.requests.hold(request),
                    Ok(Done::default()),
                );
            }
        }
        for request in
            backlog.drain().map(|it| it.request).chain(unfinished.drain().map(|it| it.request))
        {
            io.peers.connections[id].count_error(None);
            io.requests.complete_unless_held(request, Err(end.clone()));
        }
    }
}

/// Opens a send's request unless it has one, and notes what it waits for from now on.
fn require_request(
    requests: &mut Requests,
    request: &mut Option<RequestId>,
    (message, peer): (&Outgoing<'_>, PeerId),
    waits_for: WaitsFor,
) -> RequestId {
    request.inspect(|&request| requests.set_waits_for(request, waits_for));
    *request.get_or_insert_with(|| message.open_request(requests, peer, waits_for))
}

/// A storage of just the message's data, where the program's own would not do.
#[inline]
fn stand_in(
    domains: &Arc<Domains>,
    conn: &Connection,
    data: Checked<'_>,
    way: Option<Way>,
) -> Option<BufferRef> {
    let Checked { storage, piece } = data;
    match way {
        // The receive's buffer may overlap the data, and the channel may deliver the start before it
        // has read the end. A channel in shared memory takes a message whole. A view must be packed.
        Some(Way::Copied)
            if storage.is_view()
                || conn.identity.process == domains.identity.process
                    && conn.lane.shared_words().is_none() =>
        {
            let mut bytes = Vec::new();
            storage.append_to(piece, &mut bytes);
            Some(Storage::adopt(domains, bytes).into())
        }
        // An offset in borrowed host memory is an address, which a peer on another host must not learn.
        None if storage.is_borrowed && storage.is_host() && !conn.remote.is_unix() => {
            Some(storage.borrowed_part(piece).into())
        }
        _ => None,
    }
}

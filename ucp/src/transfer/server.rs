//! The peer's half of the two-sided protocol. It does the puts, gets, copies and atomics that a peer
//! asks for, and checks each against that peer's lease.

use slab::Slab;

use super::{
    Io,
    delegation::{Delegate, Delegates, WorkOp},
    layout::{pack, pack_blocks},
    task::{OpSpec, RouteChoice, Target, Tasks},
    trial,
};
use crate::{
    Access, Error, ErrorKind, MemoryType, Operation, Piece, Reason, Refusal, Result,
    base::{
        CREDITS, ConnId, DEPTH, FRAGMENT, IncomingId, LONG_FRAGMENT, MAX_HANDED_PIECES,
        PerConnection, RegionId, check_alignment, check_range, check_total,
    },
    keys::{Regions, stale_key},
    lane::{Operand, PayloadOwner, Sent},
    memory::{BufferRef, StagingPool, StagingSlot, Storage, driver_blocked},
    request::{Continuation, Done},
    select::{Purpose, Route, Way},
    uct::{Atomic, HostSpan, Indexed, Layout, gate},
    wire::{
        Answer, Claim, CopyTerms, Indices, MAX_BLOCKS, MAX_PACKED, MAX_SCATTERED, Pieces,
        RequestHeader, kind, violation,
    },
};

/// A request of a peer's, from its arrival until our reply has left.
struct IncomingRequest {
    conn: ConnId,
    /// The peer's own number for it.
    id: u32,
    region: RegionId,
    /// The region's revocation waits for it.
    is_pinned: bool,
    /// It was under way when the latest delegate was added.
    is_before_delegate: bool,
    /// Lets a send of borrowed memory end, which waits for this.
    then: Continuation,
    /// What it is and its bytes, if it is for a region and not for a message.
    access: Option<(Operation, usize)>,
    /// For device memory or a view: the slot that the payload passes through.
    slot: Option<StagingSlot>,
    /// For a get of those: how much of the slot goes into the reply.
    reply_len: usize,
    /// For a put into those: where the bytes go from the slot.
    device: Option<Admitted>,
}

/// What one peer has asked for and has not been answered.
#[derive(Default)]
struct Load {
    requests: usize,
    slots: usize,
    /// The pairs of pieces of the request that is arriving.
    pairs: Vec<Piece>,
    /// Or its stride and indices.
    indices: Option<(usize, Vec<u32>)>,
}

/// The blocks that a put or a get names by their indices.
struct Blocks {
    size: usize,
    stride: usize,
    indices: Vec<u32>,
}

impl Load {
    /// The blocks of a request whose own header has these pieces, and the range that they lie in.
    fn take_blocks(&mut self, pieces: Pieces<'_>) -> Result<Option<(Blocks, Piece)>> {
        let Some((stride, indices)) = self.indices.take() else { return Ok(None) };
        let is_alone = self.pairs.is_empty() && pieces.iter().len() == 1;
        let first =
            pieces.iter().next().filter(|it| is_alone && (1..=LONG_FRAGMENT).contains(&it.len));
        let first = first.ok_or_else(|| violation("indices with no block"))?;
        let last = indices.iter().fold(0, |last, &index| last.max(index));
        let len = (last as usize).saturating_mul(stride).saturating_add(first.len);
        Ok(Some((Blocks { size: first.len, stride, indices }, Piece::new(first.offset, len))))
    }
}

/// A request's ranges, checked and made relative to the storage.
struct Admitted {
    storage: BufferRef,
    /// With `blocks`, the one range from block 0 to the end of the last.
    pieces: Vec<Piece>,
    blocks: Option<Blocks>,
    bytes: usize,
    is_device_region: bool,
}

impl Admitted {
    /// Turns its blocks into pieces.
    fn list_pieces(&mut self) {
        if let Some(Blocks { size, stride, indices }) = self.blocks.take() {
            let base = self.pieces.remove(0).offset;
            self.pieces
                .extend(indices.iter().map(|&at| Piece::new(base + at as usize * stride, size)));
        }
    }
}

pub(crate) struct Server {
    incoming: Slab<IncomingRequest>,
    loads: PerConnection<Load>,
    pub staging: StagingPool,
    pub long_staging: StagingPool,
    pub delegates: Delegates,
    /// The last request came right behind another packet, so more replies are likely to follow.
    pub is_in_burst: bool,
}

fn admit(
    io: &mut Io,
    request: &mut IncomingRequest,
    ask: &RequestHeader,
    operation: Operation,
    asked: impl Iterator<Item = Piece> + Clone,
) -> Result<Admitted> {
    let (conn, writes) = (request.conn, operation != Operation::Get);
    let exposed = io.keys.regions.held_by(conn, ask.region).ok_or_else(stale_key)?;
    // A cached export covers a whole buffer, but each send opens only its own bytes, and to reading.
    let (open, access) = match exposed.key {
        Some(_) => (Piece::new(0, exposed.piece.len), exposed.access),
        None => {
            let offer = io
                .keys
                .exports
                .offer_of(conn, ask.send_id)
                .filter(|it| it.export == exposed.storage.id());
            (offer.ok_or_else(stale_key)?.piece, Access::ReadOnly)
        }
    };
    if writes && access == Access::ReadOnly {
        return Err(Error::new(ErrorKind::PermissionDenied, "the key is read-only"));
    }
    let mut bytes = 0usize;
    for piece in asked.clone() {
        check_range(
            "region",
            Piece::new(piece.offset.wrapping_sub(open.offset), piece.len),
            open.len,
        )?;
        bytes = check_total(bytes.saturating_add(piece.len))?;
    }
    if bytes == 0 {
        return Err(Error::new(ErrorKind::InvalidArgument, "the request names no bytes"));
    }
    request.access = exposed.key.map(|_| (operation, bytes));
    let mut pieces = io.spares.pieces.take();
    let is_device_region = exposed.key.is_some() && !exposed.storage.is_host();
    pieces.extend(asked.map(|piece| Piece::new(exposed.piece.offset + piece.offset, piece.len)));
    Ok(Admitted { storage: exposed.storage.clone(), pieces, blocks: None, bytes, is_device_region })
}

impl Default for Server {
    fn default() -> Self {
        let (incoming, loads, staging, delegates, is_in_burst) = Default::default();
        Self { incoming, loads, staging, long_staging: StagingPool::long(), delegates, is_in_burst }
    }
}

impl Server {
    pub(crate) fn add_connection(&mut self, id: ConnId) {
        self.loads.insert(id, Load::default());
    }

    pub(crate) fn forget_connection(&mut self, id: ConnId) {
        self.loads.remove(id);
    }

    /// Has `serve` start on a request, and replies with its error if it cannot.
    fn open(
        &mut self,
        io: &mut Io,
        conn: ConnId,
        ask: &RequestHeader,
        serve: impl FnOnce(&mut Self, &mut Io, IncomingId) -> Result<()>,
    ) -> Result<()> {
        let load = &mut self.loads[conn];
        // A reply can reach the peer before we learn that it has left, so the limits have slack.
        if load.requests > 4 * CREDITS || load.slots > 4 * DEPTH {
            return Err(violation("more requests than it has credit for"));
        }
        load.requests += 1;
        let borrower = io.keys.exports.offer_of(conn, ask.send_id).and_then(|offer| offer.borrower);
        let then = borrower.map_or(Continuation::None, |send| io.requests.hold(send));
        let (is_pinned, slot, reply_len, device) = Default::default();
        let id = self.incoming.insert(IncomingRequest {
            conn,
            id: ask.id,
            region: ask.region,
            is_pinned,
            is_before_delegate: false,
            then,
            access: None,
            slot,
            reply_len,
            device,
        });
        if let Err(error) = serve(self, io, id) {
            self.reply(io, id, Err(error));
        }
        Ok(())
    }

    fn pin(&mut self, io: &mut Io, id: IncomingId) {
        let request = &mut self.incoming[id];
        io.keys.regions.pin(request.region, request.conn);
        request.is_pinned = true;
    }

    /// Who makes this access in our place. The data of a message is not left to a delegate.
    fn delegate(
        &self,
        io: &Io,
        id: IncomingId,
        (storage, pieces): (&Storage, &[Piece]),
    ) -> Option<&Delegate> {
        let (delegate, request) = (self.delegates.of(storage, pieces)?, &self.incoming[id]);
        io.keys.regions.held_by(request.conn, request.region)?.key.map(|_| delegate)
    }

    /// Notes the requests for device memory that a new delegate comes too late for.
    pub(crate) fn note_own_work(&mut self, regions: &Regions) {
        for (_, request) in self.incoming.iter_mut().filter(|(_, it)| it.is_pinned) {
            let exposed = self
                .loads
                .get_mut(request.conn)
                .and_then(|_| regions.held_by(request.conn, request.region));
            request.is_before_delegate = exposed.is_some_and(|it| !it.storage.is_host());
        }
    }

    pub(crate) fn has_noted_work(&self) -> bool {
        self.incoming.iter().any(|(_, request)| request.is_pinned && request.is_before_delegate)
    }

    /// Checks a put or a get that has `blocks` in that range, or else `pieces`.
    fn admit_payload(
        &mut self,
        io: &mut Io,
        (id, ask, operation): (IncomingId, &RequestHeader, Operation),
        blocks: Option<(Blocks, Piece)>,
        pieces: impl Iterator<Item = Piece> + Clone,
    ) -> Result<Admitted> {
        let request = &mut self.incoming[id];
        let Some((blocks, range)) = blocks else {
            return admit(io, request, ask, operation, pieces);
        };
        let mut admitted = admit(io, request, ask, operation, std::iter::once(range))?;
        (admitted.bytes, admitted.blocks) = (blocks.size * blocks.indices.len(), Some(blocks));
        request.access = request.access.map(|_| (operation, admitted.bytes));
        if admitted.storage.is_plain_host {
            admitted.list_pieces();
        }
        Ok(admitted)
    }

    /// The host memory that a payload fills or comes from: the region's own, or a slot's.
    fn payload_spans(
        &mut self,
        io: &mut Io,
        id: IncomingId,
        admitted: &Admitted,
    ) -> Result<Vec<HostSpan>> {
        let (request, Admitted { storage, pieces, bytes, .. }) = (&mut self.incoming[id], admitted);
        io.peers.connections[request.conn].has_needed_our_device |= admitted.is_device_region;
        let most =
            io.peers.connections[request.conn].topology.messages.max_payload.min(LONG_FRAGMENT);
        let most_pieces = if storage.is_plain_host { MAX_SCATTERED } else { MAX_PACKED };
        if *bytes > most || pieces.len() > most_pieces {
            let message = format!("one request moves at most {most} bytes in {most_pieces} pieces");
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        let mut spans = io.spares.spans.take();
        if storage.is_plain_host {
            spans.extend(pieces.iter().map(|piece| storage.host_span(piece.offset, piece.len)));
        } else {
            let pool = if *bytes > FRAGMENT { &mut self.long_staging } else { &mut self.staging };
            let slot = request.slot.insert(pool.take_growing(&io.domains)?);
            spans.push(slot.chunk.host_span(slot.offset, *bytes));
            self.loads[request.conn].slots += 1;
            io.housekeeping.schedule();
        }
        Ok(spans)
    }

    pub(crate) fn on_put(
        &mut self,
        io: &mut Io,
        conn: ConnId,
        ask: &RequestHeader,
        pieces: Pieces<'_>,
        payload_len: usize,
    ) -> Result<()> {
        let blocks = self.loads[conn].take_blocks(pieces)?;
        let earlier = std::mem::take(&mut self.loads[conn].pairs);
        let pieces = earlier.iter().copied().chain(pieces.iter());
        let len = match &blocks {
            Some((blocks, _)) => Some(blocks.size * blocks.indices.len()),
            None => pieces.clone().try_fold(0usize, |sum, piece| sum.checked_add(piece.len)),
        };
        if len != Some(payload_len) {
            return Err(violation("a put whose payload is not as long as its pieces"));
        }
        self.open(io, conn, ask, |server, io, id| {
            let admitted = server.admit_payload(io, (id, ask, Operation::Put), blocks, pieces)?;
            let spans = server.payload_spans(io, id, &admitted)?;
            match admitted.storage.is_plain_host {
                true => io.spares.pieces.give(admitted.pieces),
                false => server.incoming[id].device = Some(admitted),
            }
            io.peers.connections[conn].lane.expect_payload(spans, PayloadOwner::Put(id));
            Ok(())
        })?;
        io.spares.pieces.give(earlier);
        Ok(())
    }

    /// Whether more of a put's payload may land. The lease is what keeps its memory alive.
    pub(crate) fn may_land(&self, regions: &Regions, id: IncomingId) -> bool {
        regions.held_by(self.incoming[id].conn, self.incoming[id].region).is_some()
    }

    /// A put's payload is all here, or never will be.
    pub(crate) fn on_put_landed(&mut self, io: &mut Io, id: IncomingId, result: Result<()>) {
        match (result, self.incoming[id].device.take()) {
            (Ok(()), Some(admitted)) => self.copy_with_slot(io, id, Purpose::Put, admitted),
            (result, _) => {
                // The program may have been waiting for these bytes, and answer at once.
                io.peers.expect_more(self.incoming[id].conn);
                self.reply(io, id, result.map(|()| 0));
            }
        }
    }

    pub(crate) fn on_get(
        &mut self,
        io: &mut Io,
        conn: ConnId,
        ask: &RequestHeader,
        pieces: Pieces<'_>,
    ) -> Result<()> {
        let blocks = self.loads[conn].take_blocks(pieces)?;
        let earlier = std::mem::take(&mut self.loads[conn].pairs);
        let pieces = earlier.iter().copied().chain(pieces.iter());
        self.open(io, conn, ask, |server, io, id| {
            let admitted = server.admit_payload(io, (id, ask, Operation::Get), blocks, pieces)?;
            let spans = server.payload_spans(io, id, &admitted)?;
            if admitted.storage.is_plain_host {
                server.pin(io, id);
                io.spares.pieces.give(admitted.pieces);
                server.send_reply(io, id, Ok(0), &spans, Some(admitted.storage));
            } else {
                server.incoming[id].reply_len = admitted.bytes;
                server.copy_with_slot(io, id, Purpose::Get, admitted);
            }
            io.spares.spans.give(spans);
            Ok(())
        })?;
        io.spares.pieces.give(earlier);
        Ok(())
    }

    /// Copies between the request's slot and device memory or a view, and then replies.
    fn copy_with_slot(
        &mut self,
        io: &mut Io,
        id: IncomingId,
        purpose: Purpose,
        mut admitted: Admitted,
    ) {
        self.pin(io, id);
        if self.delegates.of(&admitted.storage, &admitted.pieces).is_some() {
            admitted.list_pieces();
        }
        let Admitted { storage: device, pieces, blocks, bytes, .. } = admitted;
        let slot = self.incoming[id].slot.as_ref().expect("a payload for device memory has a slot");
        if let Some(delegate) = self.delegate(io, id, (&device, &pieces)) {
            let op = if purpose == Purpose::Put { WorkOp::Put } else { WorkOp::Get };
            let op = op(slot.chunk.host_span(slot.offset, bytes));
            delegate.send((id, op), (device, &pieces), Some(slot.chunk.clone()));
            return io.spares.pieces.give(pieces);
        }
        let mut packed = io.spares.pieces.take();
        let layout = match &blocks {
            &Some(Blocks { size, stride, ref indices }) => {
                pack_blocks(size, Indexed { base: pieces[0].offset, stride, indices }, slot.offset)
            }
            None => {
                pack(&pieces, slot.offset, &mut packed);
                Layout::Pieces { local: &packed, remote: &pieces }
            }
        };
        let operand = Operand::Move { local: &slot.chunk, layout, bytes };
        io.spawn(OpSpec::new(Target::Local(device), purpose), operand, Continuation::Reply(id));
        [packed, pieces].into_iter().for_each(|pieces| io.spares.pieces.give(pieces));
        blocks.into_iter().for_each(|blocks| io.spares.indices.give(blocks.indices));
    }

    /// Keeps pairs of pieces for the request that follows them.
    pub(crate) fn on_pairs(&mut self, io: &mut Io, conn: ConnId, pairs: Pieces<'_>) -> Result<()> {
        let gathered = &mut self.loads[conn].pairs;
        if gathered.len() + pairs.iter().len() > 2 * MAX_HANDED_PIECES {
            return Err(violation("a copy of too many pieces"));
        } else if gathered.capacity() == 0 {
            *gathered = io.spares.pieces.take();
        }
        gathered.extend(pairs.iter());
        Ok(())
    }

    /// Keeps the indices of blocks for the put or the get that follows them.
    pub(crate) fn on_indices(
        &mut self,
        io: &mut Io,
        conn: ConnId,
        more: Indices<'_>,
    ) -> Result<()> {
        let new = || (more.stride, io.spares.indices.take());
        let (stride, indices) = self.loads[conn].indices.get_or_insert_with(new);
        if *stride != more.stride || indices.len() + more.list.len() > MAX_BLOCKS {
            return Err(violation("too many indices, or two strides"));
        }
        indices.extend(more.list.iter().map(|&bytes| u32::from_le_bytes(bytes)));
        Ok(())
    }

    pub(crate) fn on_copy(
        &mut self,
        io: &mut Io,
        conn: ConnId,
        ask: &RequestHeader,
        terms: CopyTerms,
        pairs: Pieces<'_>,
    ) -> Result<()> {
        self.on_pairs(io, conn, pairs)?;
        let pairs = std::mem::take(&mut self.loads[conn].pairs);
        let [ours, theirs] = [0, 1].map(|side| pairs.iter().copied().skip(side).step_by(2));
        if ours.clone().zip(theirs.clone()).any(|(ours, theirs)| ours.len != theirs.len) {
            return Err(violation("a copy between pieces of unequal length"));
        }
        self.open(io, conn, ask, |server, io, id| {
            let transport = io.peers.connections[conn].transport_from_peer(ask.transport.into());
            let transport = transport
                .ok_or_else(|| Refusal::new(Reason::NotOnPeer, "the other side lacks it"))?;
            if let [Piece { len: 0, .. }, _] = pairs[..] {
                return server.start_trial(io, id, (ask, transport), terms.export);
            }
            let writes = ask.operation != 0;
            let operation = if writes { Operation::Put } else { Operation::Get };
            let Admitted { storage, pieces, bytes, is_device_region, .. } =
                admit(io, &mut server.incoming[id], ask, operation, ours)?;
            if terms.claim == Claim::NONE {
                io.peers.connections[conn].has_needed_our_device |= is_device_region;
            } else if !storage.is_host() && gate::is_closed() {
                // The peer can make this copy itself, and our stream may be waiting for it.
                return Err(driver_blocked().into());
            }
            server.require_own_copy(io, id, (&storage, &pieces))?;
            server.pin(io, id);
            let mut remote = io.spares.pieces.take();
            remote.extend(theirs);
            let way = if ask.variant == 1 { Way::Mapped } else { Way::Direct };
            let route = RouteChoice::Given(Route { staged: ask.variant == 2, way, transport });
            let target = Target::Lease(io.keys.leases.of_export(conn, terms.export));
            let spec = OpSpec::new(target, if writes { Purpose::Get } else { Purpose::Put });
            let operand = Operand::Move {
                local: &storage,
                layout: Layout::Pieces { local: &pieces, remote: &remote },
                bytes,
            };
            io.spawn(
                OpSpec { route, claim: terms.claim, ..spec },
                operand,
                Continuation::Reply(id),
            );
            [remote, pieces].into_iter().for_each(|pieces| io.spares.pieces.give(pieces));
            Ok(())
        })?;
        io.spares.pieces.give(pairs);
        Ok(())
    }

    /// Refuses a copy that a delegate must make, if it can get the bytes in another way.
    fn require_own_copy(&self, io: &Io, id: IncomingId, bytes: (&Storage, &[Piece])) -> Result<()> {
        let topology = &io.peers.connections[self.incoming[id].conn].topology;
        if self.delegate(io, id, bytes).is_some()
            && topology.transports[topology.carrier].reaches(MemoryType::Host).is_ok()
        {
            let why = "the owner's kernels use the memory, so it takes the bytes as messages";
            return Err(Refusal::new(Reason::Unsupported, why).into());
        }
        Ok(())
    }

    /// Tries a route between a region and the peer's export. That needs no right to the bytes.
    #[cold]
    fn start_trial(
        &mut self,
        io: &mut Io,
        id: IncomingId,
        (ask, transport): (&RequestHeader, u8),
        export: RegionId,
    ) -> Result<()> {
        let conn = self.incoming[id].conn;
        let (purpose, route) = trial::asked(ask, transport)
            .ok_or_else(|| Refusal::new(Reason::NotOnPeer, "the other side has no such path"))?;
        let exposed = io.keys.regions.held_by(conn, ask.region).ok_or_else(stale_key)?;
        let (storage, piece) = (exposed.storage.clone(), exposed.piece);
        if purpose != Purpose::Fetch {
            self.require_own_copy(io, id, (&storage, &[piece]))?;
        }
        self.pin(io, id);
        let lease = io.keys.leases.of_export(conn, export);
        trial::spawn_trial(io, (lease, purpose, route), &storage, Continuation::Reply(id));
        Ok(())
    }

    pub(crate) fn on_atomic(
        &mut self,
        io: &mut Io,
        conn: ConnId,
        ask: &RequestHeader,
        atomic: Atomic,
    ) -> Result<()> {
        self.open(io, conn, ask, |server, io, id| {
            let word = Piece::new(atomic.offset, atomic.width.bytes());
            let Admitted { storage, pieces, .. } =
                admit(io, &mut server.incoming[id], ask, Operation::Atomic, std::iter::once(word))?;
            let atomic = Atomic { offset: pieces[0].offset, ..atomic };
            io.spares.pieces.give(pieces);
            let (storage, atomic) = match storage.placement().zip(storage.under()) {
                Some((view, under)) => {
                    (BufferRef::new(under), view.place_atomic(&atomic, under.memory.address)?)
                }
                None => (storage, atomic),
            };
            check_alignment(storage.memory.address + atomic.offset, word)?;
            let word = [Piece::new(atomic.offset, word.len)];
            if storage.is_host() {
                server.reply(io, id, Ok(storage.apply_atomic(&atomic)));
            } else if let Some(delegate) = server.delegate(io, id, (&storage, &word)) {
                delegate.send((id, WorkOp::Atomic(atomic)), (storage, &word), None);
                server.pin(io, id);
            } else {
                server.pin(io, id);
                let spec = OpSpec::new(Target::Local(storage), Purpose::Atomic);
                io.spawn(spec, Operand::Atomic(&atomic), Continuation::Reply(id));
            }
            Ok(())
        })
    }

    /// Replies to a request whose work is done.
    pub(crate) fn reply(&mut self, io: &mut Io, id: IncomingId, result: Result<u64>) {
        let request = &mut self.incoming[id];
        // The region has done its part, so a peer that reads no replies holds up no revocation.
        if std::mem::take(&mut request.is_pinned) {
            io.keys.regions.unpin(request.region, request.conn);
        }
        let slot = request.slot.as_ref().filter(|_| request.reply_len > 0 && result.is_ok());
        let payload = slot.map(|slot| slot.chunk.host_span(slot.offset, request.reply_len));
        self.send_reply(io, id, result, payload.as_slice(), None);
    }

    /// The payload lies in `keep`, or in the request's slot.
    fn send_reply(
        &mut self,
        io: &mut Io,
        id: IncomingId,
        result: Result<u64>,
        payload: &[HostSpan],
        keep: Option<BufferRef>,
    ) {
        let (request, mut header) = (&self.incoming[id], io.spares.bytes.take());
        if let (Ok(_), Some((operation, bytes))) = (&result, request.access)
            && let Some(conn) = io.peers.connections.get_mut(request.conn)
        {
            conn.counters.count_inbound(operation, (1, bytes as u64));
        }
        let answer = Answer {
            kind: kind::REPLY,
            id: request.id,
            value: *result.as_ref().unwrap_or(&0),
            ..Answer::default()
        };
        answer.compose(result.as_ref().err(), &mut header);
        if self.is_in_burst {
            io.peers.expect_more(request.conn);
        }
        let sent = || Sent { _keep: keep, then: Continuation::ReplySent(id) };
        if io.peers.send_packet(request.conn, &header, payload, sent) {
            self.on_reply_sent(io, id);
        }
        io.spares.bytes.give(header);
    }

    pub(crate) fn on_reply_sent(&mut self, io: &mut Io, id: IncomingId) {
        let IncomingRequest { conn, region, is_pinned, slot, then, .. } = self.incoming.remove(id);
        io.requests.resume(then, Ok(Done::default()));
        if let Some(load) = self.loads.get_mut(conn) {
            load.requests -= 1;
            load.slots -= usize::from(slot.is_some());
        }
        match slot {
            Some(slot) if slot.is_long() => self.long_staging.put_back(slot),
            Some(slot) => self.staging.put_back(slot),
            None => {}
        }
        if is_pinned {
            io.keys.regions.unpin(region, conn);
        }
    }

    /// Stops what has not been started of the copies that use a recalled region.
    pub(crate) fn stop_serving(&self, tasks: &mut Tasks, region: RegionId) {
        tasks.stop_where(&stale_key(), |task| {
            matches!(task.then, Continuation::Reply(id) if self.incoming[id].region == region)
        });
    }
}

//! The two-sided protocol: packets ask the peer to do the work. Either they carry the bytes, or the
//! peer reaches our buffer.
//!
//! Each request ends with the peer's reply. Credits bound the unanswered ones, so the peer never has
//! to stop reading.

use std::collections::VecDeque;

use slab::Slab;
use zerocopy::IntoBytes;

use super::{Io, layout::Cursor, task::Queue};
use crate::{
    Piece, Result,
    base::{CREDITS, ConnId, DEPTH, ExportId, FRAGMENT, PROMPT_REQUESTS, TaskId},
    lane::{Operand, Sent},
    memory::BufferRef,
    peer::Peers,
    request::Continuation,
    select::{Route, Way},
    uct::{Atomic, Direction, HostSpan, Indexed, Layout, Span},
    wire::{
        ATOMIC_OPS, Claim, CopyTerms, INDICES_PER_PACKET, MAX_PACKED, MAX_PIECES, MAX_SCATTERED,
        Operands, RegionInfo, RequestHeader, kind, violation,
    },
};

/// The most that the peer copies for one request, which it may do without a pause.
const MAX_PEER_COPY: usize = 16 << 20;

struct OutgoingRequest {
    /// `None` once its copy has been taken back.
    task: Option<TaskId>,
    credits: usize,
    /// Where a get's reply goes.
    into: Vec<HostSpan>,
    export: Option<ExportId>,
}

/// The requests that one peer has not replied to.
#[derive(Default)]
pub(super) struct OutgoingRequests {
    all: Slab<OutgoingRequest>,
    credits_taken: usize,
    waiting: VecDeque<TaskId>,
    /// How many are of copies that have been taken back.
    disowned: usize,
}

impl OutgoingRequests {
    pub(super) fn disowned(&self) -> usize {
        self.disowned
    }

    /// The replies to this task's requests no longer concern it.
    pub(super) fn disown(&mut self, task: TaskId) {
        for (_, request) in &mut self.all {
            self.disowned += usize::from(request.task.take_if(|owner| *owner == task).is_some());
        }
    }

    /// The next task that waits for credit, while there is any.
    pub(super) fn next_waiting(&mut self) -> Option<TaskId> {
        self.waiting.pop_front_if(|_| self.credits_taken < CREDITS)
    }

    /// Checks a reply's length, and gives the spans that its payload must fill.
    pub(super) fn on_reply(
        &mut self,
        id: u32,
        is_ok: bool,
        payload_len: usize,
    ) -> Result<Option<Vec<HostSpan>>> {
        let request = self
            .all
            .get_mut(id as usize)
            .ok_or_else(|| violation("a reply that nobody asked for"))?;
        let expected = if is_ok { request.into.iter().map(|span| span.len).sum() } else { 0 };
        if payload_len != expected {
            return Err(violation("a reply of the wrong length"));
        }
        Ok((payload_len > 0).then(|| std::mem::take(&mut request.into)))
    }

    /// Frees what a request has used, and gives the task that it was a part of.
    pub(super) fn end(&mut self, io: &mut Io, conn: ConnId, id: u32) -> Option<TaskId> {
        let OutgoingRequest { task, credits, into, export } = self.all.remove(id as usize);
        self.credits_taken -= credits;
        self.disowned -= usize::from(task.is_none());
        io.peers.connections[conn].unanswered = self.all.len();
        io.spares.spans.give(into);
        export.inspect(|&export| io.keys.exports.release(conn, export));
        task
    }

    /// Asks the peer for its half of a trial, or queues the task for credit. Says whether it asked.
    pub(super) fn ask_for_trial(
        &mut self,
        io: &mut Io,
        (conn, id): (ConnId, TaskId),
        ask: RequestHeader,
        buffer: &BufferRef,
    ) -> bool {
        let Io { tasks, peers, keys, .. } = io;
        if self.credits_taken >= CREDITS {
            self.waiting.extend(tasks[id].enters(Queue::Credits).then_some(id));
            return false;
        }
        let export = keys.exports.acquire(&mut keys.regions, peers, conn, buffer);
        let request = OutgoingRequest {
            task: Some(id),
            credits: 1,
            into: Vec::new(),
            export: Some(buffer.id()),
        };
        let ask = RequestHeader { id: self.all.insert(request) as u32, ..ask };
        tasks[id].in_flight += 1;
        self.credits_taken += 1;
        peers.connections[conn].unanswered = self.all.len();
        let terms = CopyTerms { export, claim: Claim::NONE };
        let empty_pair = [Piece::new(0, 0); 2];
        peers
            .send_header(conn, &[ask.as_bytes(), terms.as_bytes(), empty_pair.as_bytes()].concat());
        true
    }

    /// Gives the task of each request, for a connection that has ended.
    pub(super) fn into_tasks(self) -> impl Iterator<Item = TaskId> {
        self.all.into_iter().filter_map(|(_, request)| request.task)
    }
}

pub(super) struct TwoSided {
    pub conn: ConnId,
    pub region: RegionInfo,
    /// The region is device memory or a view, so the peer stages the payloads.
    pub is_staged_by_peer: bool,
    /// The most payload in one request or reply.
    pub fragment: usize,
    pub route: Route,
    /// What the peer must claim first, if we may take the copy back.
    pub claim: Claim,
}

/// Whether this is one fragment whose pieces lie end to end on our side, as in a staging buffer.
fn is_packed_here(layout: Layout<'_>) -> bool {
    matches!(layout, Layout::Pieces { local, .. } if local.len() <= MAX_PACKED
        && local.windows(2).all(|it| it[0].offset + it[0].len == it[1].offset))
}

/// Cuts the next blocks if they lie end to end on our side. The span has their bytes, with the
/// peer's block 0 as its remote end. Their size and the peer's indices follow.
fn cut_packed_blocks<'a>(
    cursor: &mut Cursor,
    layout: Layout<'a>,
    most: usize,
) -> Option<(Span, usize, Indexed<'a>)> {
    let follow = |it: &[u32]| it[0].checked_add(1) == Some(it[1]);
    let mut next = *cursor;
    match next.slice_blocks(layout, most)? {
        (Layout::Blocks { size, local, remote }, len)
            if local.stride == size && local.indices.windows(2).all(follow) =>
        {
            *cursor = next;
            Some((Span { local: local.offset(0), remote: remote.base, len }, size, remote))
        }
        _ => None,
    }
}

/// `header` is empty, and is left so.
fn send_indices(peers: &mut Peers, conn: ConnId, blocks: Indexed<'_>, header: &mut Vec<u8>) {
    for indices in blocks.indices.chunks(INDICES_PER_PACKET) {
        header.push(kind::INDICES);
        header.extend_from_slice(blocks.stride.as_bytes());
        header.extend_from_slice(indices.as_bytes());
        peers.expect_more(conn);
        peers.send_header(conn, header);
        header.clear();
    }
}

/// Sends ahead the first pieces of a put's or a get's header, until the rest fit.
fn send_surplus_pieces(peers: &mut Peers, conn: ConnId, header: &mut Vec<u8>) {
    const START: usize = size_of::<RequestHeader>();
    while let count = (header.len() - START) / size_of::<Piece>()
        && count > MAX_PIECES
    {
        let end = START + ((count - 1) / 2).min(MAX_PIECES) * 2 * size_of::<Piece>();
        let last = std::mem::replace(&mut header[START - 1], kind::PAIRS);
        peers.expect_more(conn);
        peers.send_header(conn, &header[START - 1..end]);
        header[START - 1] = last;
        header.drain(START..end);
    }
}

impl TwoSided {
    pub(super) fn step(
        &self,
        io: &mut Io,
        outgoing: &mut OutgoingRequests,
        id: TaskId,
        operand: Operand<'_>,
    ) {
        while !io.tasks[id].is_all_started() {
            if outgoing.credits_taken >= CREDITS {
                return outgoing.waiting.extend(io.tasks[id].enters(Queue::Credits).then_some(id));
            }
            self.send_request(io, outgoing, id, operand);
        }
    }

    /// Asks for the next part of a task.
    fn send_request(
        &self,
        io: &mut Io,
        outgoing: &mut OutgoingRequests,
        id: TaskId,
        operand: Operand<'_>,
    ) {
        let &Self { conn, region, is_staged_by_peer, fragment, route, claim } = self;
        let Io { tasks, peers, keys, spares, .. } = io;
        let task = &mut tasks[id];
        let is_put = task.spec.purpose.direction() == Direction::Put;
        let (number, send_id) = (outgoing.all.vacant_key() as u32, task.spec.send_id.into());
        let mut ask =
            RequestHeader { id: number, region: region.id, send_id, ..RequestHeader::default() };
        let mut request =
            OutgoingRequest { task: Some(id), credits: 1, into: Vec::new(), export: None };
        let (mut header, mut payload) = (spares.bytes.take(), Vec::new());
        match operand {
            Operand::Atomic(&Atomic { op, width, offset, operand, expected }) => {
                let number = ATOMIC_OPS.iter().position(|&known| known == op).unwrap_or_default();
                (ask.kind, ask.operation, ask.variant) =
                    (kind::ATOMIC, number as u8, width.bytes() as u8);
                header.extend_from_slice(ask.as_bytes());
                header.extend_from_slice(Operands { offset, operand, expected }.as_bytes());
                task.cursor.bytes = width.bytes();
            }
            Operand::Move { local, layout, .. } if route.way == Way::Message => {
                ask.kind = if is_put { kind::PUT } else { kind::GET };
                let spans = if is_put { &mut payload } else { &mut request.into };
                *spans = spares.spans.take();
                let start = task.cursor.bytes;
                if is_staged_by_peer
                    && let Some((all, size, blocks)) =
                        cut_packed_blocks(&mut task.cursor, layout, fragment)
                {
                    send_indices(peers, conn, blocks, &mut header);
                    header.extend_from_slice(ask.as_bytes());
                    header.extend_from_slice(Piece::new(all.remote, size).as_bytes());
                    spans.push(local.host_span(all.local, all.len));
                } else {
                    header.extend_from_slice(ask.as_bytes());
                    let is_packed = is_staged_by_peer && is_packed_here(layout);
                    let limits = (fragment, if is_packed { MAX_PACKED } else { MAX_SCATTERED });
                    task.cursor.cut(layout, limits, |span| {
                        let ours = local.host_span(span.local, span.len);
                        match spans.last_mut() {
                            Some(last) if last.address + last.len == ours.address => {
                                last.len += ours.len
                            }
                            _ => spans.push(ours),
                        }
                        header.extend_from_slice(Piece::new(span.remote, span.len).as_bytes());
                    });
                    send_surplus_pieces(peers, conn, &mut header);
                }
                request.credits = match is_staged_by_peer {
                    // Each of these takes one of the peer's staging buffers.
                    true => CREDITS / DEPTH,
                    // What is in flight can no longer be cancelled, and later messages wait behind it.
                    false => (task.cursor.bytes - start).div_ceil(FRAGMENT).max(1),
                };
            }
            Operand::Move { local, layout, .. } => {
                (ask.kind, ask.operation, ask.transport) =
                    (kind::COPY, is_put.into(), route.transport);
                ask.variant = match route.way {
                    Way::PeerMapped => 1,
                    Way::PeerStaged => 2,
                    _ => 0,
                };
                let terms = CopyTerms {
                    export: keys.exports.acquire(&mut keys.regions, peers, conn, local),
                    claim,
                };
                request.export = Some(local.id());
                // A copy that may be taken back travels as one request, behind packets of pairs.
                let is_whole = claim != Claim::NONE;
                let limits = (if is_whole { usize::MAX } else { MAX_PEER_COPY }, MAX_PIECES);
                loop {
                    header.push(kind::PAIRS);
                    task.cursor.cut(layout, limits, |span| {
                        let pair =
                            [Piece::new(span.remote, span.len), Piece::new(span.local, span.len)];
                        header.extend_from_slice(pair.as_bytes());
                    });
                    if !is_whole || task.is_all_started() {
                        break;
                    }
                    peers.send_header(conn, &header);
                    header.clear();
                }
                header.splice(..1, ask.as_bytes().iter().chain(terms.as_bytes()).copied());
            }
        }
        task.in_flight += 1;
        outgoing.credits_taken += request.credits;
        outgoing.all.insert(request);
        peers.connections[conn].unanswered = outgoing.all.len();
        if outgoing.all.len() > PROMPT_REQUESTS {
            peers.expect_more(conn);
        }
        let sent = || {
            // The request can end while the channel still reads a borrowed payload.
            let is_part = !payload.is_empty() && operand.local().is_some_and(|it| it.is_borrowed);
            task.in_flight += u32::from(is_part);
            let then =
                if is_part { Continuation::Part { task: id, part: 0 } } else { Continuation::None };
            Sent { _keep: operand.local().map(BufferRef::new), then }
        };
        peers.send_packet(conn, &header, &payload, sent);
        spares.bytes.give(header);
        spares.spans.give(payload);
    }
}

//! The state machine of a tagged receive that has its message: it moves the data into the buffer and
//! ends. For a rendezvous that move is a get from the sender's buffer.

use std::sync::Arc;

use super::{
    give_up::Rescue,
    mailboxes::{PostedReceive, answer_sender, is_lost},
    matcher::Pattern,
    receive::Receiver,
};
use crate::{
    Error, ErrorKind, Piece, Received, Result, WaitsFor,
    base::{LeaseId, RequestId, fits},
    keys::ReadyPlan,
    lane::{Issuer, Operand, post},
    memory::{BufferRef, OwnedRange, Storage, check_apart, copy_on_cpu},
    request::{About, Arrival, Continuation, Outcome, OwnCopy, StreamPosition, Subject},
    select::{Purpose, UsedPath},
    transfer::{Io, LEAST_SPLIT, OpSpec, Target},
    uct::{Direction, Layout, Posted, Span},
    wire::Rts,
};

/// A copy on the host of this much would hold the worker's lock for too long.
pub(super) const LONG_COPY: usize = 8 << 20;

pub(super) enum Stage {
    /// Nothing has touched the buffer.
    Waiting,
    /// If another receive waits for the buffer, this has the position that is reached at the end.
    Moving(Option<StreamPosition>),
    /// It may still be given up. The message lacks that many bytes, which are in the buffer.
    Ended { only_in_buffer: usize },
    /// Its message was taken from it while the data was moving.
    Rescuing(Box<Rescue>),
}

/// Kept while the data cannot be copied at once, and afterwards if the receive may be given up.
pub(super) struct Matched {
    pub request: RequestId,
    pub arrival: Box<Arrival>,
    pub buffer: Option<OwnedRange>,
    /// `None` for a message that the program has picked itself.
    pub pattern: Option<Pattern>,
    pub position: StreamPosition,
    pub stage: Stage,
    /// The lease and the path of a get that a transport has taken, with no task.
    pub in_transport: Option<(LeaseId, UsedPath)>,
}

pub(super) fn sender_gone() -> Error {
    Error::new(ErrorKind::PeerFailed, "the message's sender has gone")
}

impl Receiver {
    /// Moves a message's data into a receive's buffer.
    #[inline]
    pub(crate) fn consume(
        &mut self,
        io: &mut Io,
        mut arrival: Box<Arrival>,
        posted: PostedReceive,
        pattern: Option<Pattern>,
    ) {
        let is_stored = !io.requests.is_recorded(posted.request)
            && match (arrival.eager_data(), &posted.buffer) {
                (Some(data), Some((storage, piece))) => {
                    let fits = storage.is_plain_host && data.len() <= piece.len;
                    fits.then(|| storage.write_host(piece.offset, data)).is_some()
                }
                (data, None) => data == Some(&[]) && io.requests.on_streams().is_empty(),
                (None, _) => false,
            };
        if !is_stored {
            let key = self.add_matched(io, (pattern, posted), arrival);
            return self.advance(io, key);
        }
        self.mailboxes.hand_out(io, &mut arrival);
        answer_sender(io, &mut arrival, &Ok(None));
        io.requests.complete(posted.request, Ok(Outcome::Received(arrival.summary())));
        self.mailboxes.recycle(arrival);
    }

    fn add_matched(
        &mut self,
        io: &mut Io,
        (pattern, posted): (Option<Pattern>, PostedReceive),
        arrival: Box<Arrival>,
    ) -> usize {
        let (request, (position, buffer)) =
            (posted.request, io.requests.take_stream_buffer(posted.request));
        let (buffer, stage) = (buffer.or(posted.buffer), Stage::Waiting);
        let key = self.matched.insert(Matched {
            request,
            arrival,
            buffer,
            pattern,
            position,
            stage,
            in_transport: None,
        });
        io.requests.set_subject(request, Subject::Matched(key));
        key
    }

    #[inline(always)]
    pub(super) fn remove_matched(&mut self, io: &mut Io, key: usize) -> Matched {
        let matched = self.matched.remove(key);
        io.requests.set_subject(matched.request, Subject::Other);
        matched
    }

    /// Waits for the stream, for the data of a message that was put back, and for earlier receives
    /// to leave the buffer. Then it starts the move.
    fn advance(&mut self, io: &mut Io, key: usize) {
        let Matched { request, ref arrival, ref position, .. } = self.matched[key];
        let (copied, sequence) = (arrival.copy.as_ref().map(|copy| &copy.ready), arrival.sequence);
        let awaited = [position].into_iter().chain(copied).find(|it| !it.has_come()).cloned();
        match awaited.or_else(|| self.guards.guards_any().then(|| self.clear_buffer(io, key))?) {
            Some(awaited) => {
                awaited.then(&mut io.requests, Continuation::StartReceive { request, sequence })
            }
            None => self.start_moving(io, key),
        }
    }

    /// What a receive was waiting for has happened, or never will. It may have another message by now.
    pub(crate) fn on_wait_over(
        &mut self,
        io: &mut Io,
        (request, sequence): (RequestId, i64),
        outcome: Result<()>,
    ) {
        if let &Subject::Matched(key) = io.requests.subject(request)
            && let Some(matched @ Matched { stage: Stage::Waiting, .. }) = self.matched.get(key)
            && (matched.request, matched.arrival.sequence) == (request, sequence)
        {
            match outcome {
                Ok(()) => self.advance(io, key),
                Err(error) => self.fail_unmoved(io, key, error),
            }
        }
    }

    /// Brings `about` up to date for a receive that has its message, and says what it waits for.
    pub(crate) fn describe_matched(&self, key: usize, about: &mut About) -> &'static str {
        let Matched { arrival, position, stage, .. } = &self.matched[key];
        let (waits_for, why) = match stage {
            Stage::Waiting if !position.has_come() => {
                (WaitsFor::Stream, "its message has come, and its stream has not got that far")
            }
            Stage::Waiting => (
                WaitsFor::Earlier,
                "its message has come, and an earlier receive's copy has not ended",
            ),
            _ if arrival.rts.is_some() => (
                WaitsFor::Transport,
                "its message has matched, and the data is being fetched from the sender",
            ),
            _ => (WaitsFor::Transport, "its message is being copied into the buffer"),
        };
        let Received { peer, len, .. } = arrival.summary();
        (about.waits_for, about.peer, about.bytes) = (waits_for, Some(peer), len);
        why
    }

    /// Ends a receive before any data has moved.
    fn fail_unmoved(&mut self, io: &mut Io, key: usize, error: Error) {
        let Matched { request, arrival, buffer, pattern, position, .. } =
            self.remove_matched(io, key);
        let (is_lost, sequence) = (is_lost(io, &arrival) && position.has_come(), arrival.sequence);
        self.mailboxes.decline(io, arrival, Err(error.clone()));
        match pattern.filter(|pattern| is_lost && outlives_sender(io, request, pattern)) {
            Some(pattern) => {
                self.post_again(io, pattern, PostedReceive { request, buffer }, sequence)
            }
            None => io.requests.complete(request, Err(error)),
        }
    }

    fn start_moving(&mut self, io: &mut Io, key: usize) {
        let Matched { request, ref mut arrival, ref buffer, pattern, ref mut stage, .. } =
            self.matched[key];
        if is_lost(io, arrival)
            && (pattern.is_some_and(|it| it.peer.is_none()) || arrival.link.end.get().is_some())
        {
            let why = arrival.link.end.get().cloned().unwrap_or_else(sender_gone);
            return self.fail_unmoved(io, key, why);
        }
        self.mailboxes.hand_out(io, arrival);
        let (len, room) = (arrival.summary().len, buffer.as_ref().map_or(0, |it| it.1.len));
        if len > room {
            return self.truncate(io, key, room);
        }
        *stage = Stage::Moving(None);
        let Some((storage, piece)) = buffer.as_ref().filter(|_| len > 0) else {
            return self.on_moved(io, request, Ok(None));
        };
        if arrival.rts.is_some() {
            self.occupy(io, key);
            return self.fetch(io, key);
        }
        let is_slow = !storage.is_host() || len >= LONG_COPY;
        if is_slow && arrival.copy.is_none() {
            let header = arrival.header().to_vec();
            let storage =
                Storage::adopt(&io.domains, std::mem::replace(&mut arrival.bytes, header)).into();
            let (piece, ready) =
                (Piece::new(arrival.header_len.into(), len), StreamPosition::default());
            arrival.copy = Some(Box::new(OwnCopy { storage, piece, ready, was_cut_short: false }));
        }
        match &arrival.copy {
            Some(copy) if is_slow => {
                return spawn_copy(
                    io,
                    copy,
                    (storage, *piece),
                    Purpose::Put,
                    Continuation::Receive(request),
                );
            }
            Some(copy) => {
                let layout =
                    Layout::Range(Span { local: copy.piece.offset, remote: piece.offset, len });
                copy_on_cpu([&copy.storage, storage], Direction::Put, layout, false);
            }
            None => storage.write_host(piece.offset, &arrival.bytes[arrival.header_len.into()..]),
        }
        self.on_moved(io, request, Ok(None));
    }

    fn truncate(&mut self, io: &mut Io, key: usize, room: usize) {
        let Matched { request, ref mut arrival, .. } = self.matched[key];
        let Received { peer, tag, len } = arrival.summary();
        let error = Error::too_long(peer.into(), tag, len, room);
        answer_sender(io, arrival, &Ok(None));
        if arrival.rts.take().is_some() {
            // Its data was never fetched. If it is put back, the next receive gets this error.
            let storage = Storage::adopt(&io.domains, Vec::new()).into();
            let (piece, ready) = (Piece::new(0, len), StreamPosition::failed(error.clone()));
            arrival.copy = Some(Box::new(OwnCopy { storage, piece, ready, was_cut_short: false }));
        }
        self.retire(io, key, 0);
        io.requests.complete(request, Err(error));
    }

    /// Gets the data of a rendezvous into the receive's buffer. On a route that has worked before this
    /// needs no task, which would take longer than a few KiB do.
    fn fetch(&mut self, io: &mut Io, key: usize) {
        let Matched { request, ref arrival, ref buffer, ref mut in_transport, .. } =
            self.matched[key];
        let (Some(rts), Some((local, piece))) = (arrival.rts, buffer) else { return };
        let id = io.keys.leases.of_export(arrival.link.id, rts.export);
        let (lease, conn) = (&mut io.keys.leases[id], &mut io.peers.connections[arrival.link.id]);
        let layout = Layout::Range(Span {
            local: piece.offset,
            remote: rts.piece.offset,
            len: rts.piece.len,
        });
        let operand = Operand::Move { local, layout, bytes: rts.piece.len };
        if let Some(&ReadyPlan { ref direct, path, shared_cost: None, .. }) = lease.routes.proven(Purpose::Fetch, Some(local), (rts.piece.len, 1))
            && rts.piece.len < LEAST_SPLIT
            // A sender that has given up may have reused its buffer.
            && lease.require_live().is_ok()
            && !conn.closing.is_broken()
            // The range comes from the peer, and nobody has checked it.
            && lease.region.is_some_and(|it| fits(rts.piece, it.len) && check_apart(local, (&it, &None), layout).is_ok())
        {
            let endpoint = conn.endpoint(&mut io.peers.ifaces, direct);
            match post(endpoint, direct, Purpose::Fetch, operand, Issuer::Receive(request).into()) {
                Ok(Posted::Done(_)) => return self.on_moved(io, request, Ok(Some(path))),
                Ok(Posted::Pending) => {
                    lease.start_using();
                    *in_transport = Some((id, path));
                    return io.peers.ifaces.mark_needs_progress();
                }
                // The task meets the same answer, and knows what to do with it.
                Ok(Posted::Full) | Err(_) => {}
            }
        }
        spawn_fetch(io, request, arrival, local, piece.offset);
    }

    /// A transport has completed a get that [`Self::fetch`] left pending.
    pub(crate) fn on_fetched(&mut self, io: &mut Io, request: RequestId, result: Result<u64>) {
        let matched = &mut self.matched[matched_key(io, request)];
        let (lease, path) = matched.in_transport.take().expect("the transport had this get");
        let result = result.map_err(|error| io.name_owner(lease, error));
        io.keys.leases.stop_using(lease);
        // A copy out of a dead peer's mapping succeeds.
        match (matched.arrival.link.end.get().cloned().map_or(result, Err), &matched.buffer) {
            (Err(error), Some((local, piece)))
                if error.refusal().is_some() && !is_lost(io, &matched.arrival) =>
            {
                spawn_fetch(io, request, &matched.arrival, local, piece.offset);
            }
            (result, _) => self.on_moved(io, request, result.map(|_| Some(path))),
        }
    }

    /// A receive's data has stopped moving.
    pub(crate) fn on_moved(
        &mut self,
        io: &mut Io,
        request: RequestId,
        result: Result<Option<UsedPath>>,
    ) {
        let key = matched_key(io, request);
        let Matched { arrival, stage: Stage::Moving(end), .. } = &mut self.matched[key] else {
            return self.advance_rescue(io, key, result);
        };
        end.take().inspect(|end| end.reach(&mut io.requests, Ok(())));
        answer_sender(io, arrival, &result);
        if let Err(error) = result {
            let Matched { arrival, buffer, pattern, .. } = self.remove_matched(io, key);
            self.guards.vacate(request);
            return self.fail_moving(
                io,
                (pattern, PostedReceive { request, buffer }),
                &arrival,
                error,
            );
        }
        let (received, only_in_buffer) =
            (arrival.summary(), arrival.rts.map_or(0, |rts| rts.piece.len));
        self.retire(io, key, only_in_buffer);
        io.requests.complete(request, Ok(Outcome::Received(received)));
    }

    /// Keeps what it takes to put the message back, if that may be asked for. Says whether it did.
    #[inline(always)]
    fn retire(&mut self, io: &mut Io, key: usize, only_in_buffer: usize) -> bool {
        let matched = &mut self.matched[key];
        let is_kept = io.requests.is_recorded(matched.request) && !matched.position.holds_stream()
            // A borrowed buffer may be freed now, so it can neither be read back nor filled again.
            && !matched.buffer.as_ref().is_some_and(|it| it.0.is_borrowed);
        if is_kept {
            matched.stage = Stage::Ended { only_in_buffer };
        } else {
            let arrival = self.remove_matched(io, key).arrival;
            self.mailboxes.recycle(arrival);
        }
        is_kept
    }

    /// Keeps what it takes to give up a receive whose payload went straight into its buffer.
    pub(super) fn record_landed(
        &mut self,
        io: &mut Io,
        (pattern, posted): (Pattern, PostedReceive),
        arrival: Box<Arrival>,
        len: usize,
    ) {
        let key = self.add_matched(io, (Some(pattern), posted), arrival);
        if self.retire(io, key, len) {
            self.occupy(io, key);
        }
    }

    /// A receive from any peer outlives the sender of its message, unless no other peer is there.
    pub(super) fn fail_moving(
        &mut self,
        io: &mut Io,
        (pattern, posted): (Option<Pattern>, PostedReceive),
        arrival: &Arrival,
        error: Error,
    ) {
        let goes_on = error.kind() == ErrorKind::PeerFailed
            && io.peers.connections.reach_other_than(arrival.link.peer);
        io.requests.set_subject(posted.request, Subject::Other);
        match pattern.filter(|pattern| goes_on && outlives_sender(io, posted.request, pattern)) {
            Some(pattern) => self.post_again(io, pattern, posted, arrival.sequence),
            None => io.requests.complete(posted.request, Err(error)),
        }
    }
}

/// Whether a receive takes another message if its own is lost. A queue's does not, since the program
/// may have tried to withdraw it while it was matched.
fn outlives_sender(io: &Io, request: RequestId, pattern: &Pattern) -> bool {
    pattern.peer.is_none() && io.requests.owner(request).is_none()
}

fn matched_key(io: &Io, request: RequestId) -> usize {
    let &Subject::Matched(key) = io.requests.subject(request) else {
        unreachable!("a receive stays matched while its data moves")
    };
    key
}

/// Starts a task that gets the data of a rendezvous to `offset` in `local`.
pub(super) fn spawn_fetch(
    io: &mut Io,
    request: RequestId,
    arrival: &Arrival,
    local: &Arc<Storage>,
    offset: usize,
) {
    let Arrival { ref link, rts: Some(Rts { export, piece }), send, .. } = *arrival else {
        return;
    };
    let spec =
        OpSpec::new(Target::Lease(io.keys.leases.of_export(link.id, export)), Purpose::Fetch);
    let layout = Layout::Range(Span { local: offset, remote: piece.offset, len: piece.len });
    let operand = Operand::Move { local, layout, bytes: piece.len };
    io.spawn(OpSpec { send_id: send, ..spec }, operand, Continuation::Receive(request));
}

/// Starts a task that puts a message's own copy into a receive's buffer, or gets it from there.
pub(super) fn spawn_copy(
    io: &mut Io,
    copy: &OwnCopy,
    (buffer, piece): (&BufferRef, Piece),
    purpose: Purpose,
    then: Continuation,
) {
    let Piece { offset: local, len } = copy.piece;
    let layout = Layout::Range(Span { local, remote: piece.offset, len });
    let operand = Operand::Move { local: &copy.storage, layout, bytes: len };
    io.spawn(OpSpec::new(Target::Local(buffer.clone()), purpose), operand, then);
}

//! Gives up a receive: its message goes back to its place, however far it had come.
//!
//! | Where the data is | What goes back |
//! |---|---|
//! | with the worker, or untouched at the sender | the message as it is |
//! | coming out of a channel | the message, once the rest has come into memory of its own |
//! | being fetched | the message, whose data is fetched again into memory of its own |
//! | only in the buffer | the message, with a copy of the buffer |

use super::{
    guards::range_of,
    mailboxes::{PostedReceive, answer_sender, is_lost},
    matched::{LONG_COPY, Matched, Stage, sender_gone, spawn_copy, spawn_fetch},
    receive::{Landing, Receiver},
};
use crate::{
    Operation, Piece, Result,
    base::{ConnId, RequestId, Space},
    memory::{Checked, Footprint, OwnedRange, Storage},
    peer::Connection,
    request::{
        Arrival, Continuation, Follower, OwnCopy, Requests, StreamPosition, StreamRequest, Subject,
        Waited, cancelled,
    },
    select::{Purpose, UsedPath},
    transfer::Io,
    wire::NO_ID,
};

/// What is left to do for a receive whose message was taken from it while the data was moving.
pub(super) struct Rescue {
    /// They are reached when nothing more lands in the buffer, and are gone by then.
    drained: Vec<StreamPosition>,
    /// Where the data must go, if only its sender has it.
    copy: Option<OwnCopy>,
    /// The message that the receive gets instead. With none it has been given up.
    next: Option<Box<Arrival>>,
}

fn empty_copy(io: &Io, len: usize) -> OwnCopy {
    let storage = Storage::adopt(&io.domains, vec![0; len]).into();
    OwnCopy {
        storage,
        piece: Piece::new(0, len),
        ready: StreamPosition::later(),
        was_cut_short: false,
    }
}

impl Receiver {
    /// Ends a receive as cancelled, and puts back the message that it had. If that takes a copy out of
    /// its buffer, this gives the position that is reached at the end of the copy.
    pub(crate) fn give_up(&mut self, io: &mut Io, request: RequestId) -> Option<StreamPosition> {
        let has_ended = io.requests.is_complete(request);
        match *io.requests.subject(request) {
            _ if io.requests.holds_stream(request) => return None,
            Subject::Matched(key) => {
                let arrival = self.exchange(io, key, None)?;
                let read = arrival.copy.as_ref().filter(|_| has_ended).map(|it| it.ready.clone());
                self.put_back_in_order(io, arrival);
                return read;
            }
            _ if has_ended => return None,
            Subject::Posted(space, posted) => self.mailboxes.withdraw(space, posted),
            Subject::Arriving(conn) => self.divert_payload(io, conn),
            _ => return None,
        }
        io.requests.set_subject(request, Subject::Other);
        io.requests.complete(request, Err(cancelled()));
        None
    }

    /// Has the arriving message land in memory of its own, with what has come of it so far.
    fn divert_payload(&mut self, io: &mut Io, id: ConnId) {
        let Connection { link, lane, .. } = &mut io.peers.connections[id];
        match (&mut self.landings[id], lane.rest_of_payload()) {
            (Some(Landing::Arrival(_, matched)), _) => *matched = None,
            (
                Some(Landing::Buffer {
                    posted: PostedReceive { buffer: Some((storage, piece)), .. },
                    received,
                    send,
                    ..
                }),
                Some(rest),
            ) => {
                let mut arrival = Arrival {
                    send: *send,
                    ..Arrival::new(link.clone(), (Space::Tagged, received.tag), &[], 0)
                };
                let landed = received.len - rest.len;
                // Later bytes may have landed too, by other sockets.
                storage.append_to(Piece::new(piece.offset, received.len), &mut arrival.bytes);
                rest.address = arrival.bytes.as_mut_ptr() as usize + landed;
                self.landings[id] = Some(Landing::Arrival(Box::new(arrival), None));
            }
            _ => {}
        }
    }

    /// The next receive may have been posted already, and have a later message. If nobody has waited
    /// for it yet, it gets this one instead, and passes its own on.
    fn put_back_in_order(&mut self, io: &mut Io, mut arrival: Box<Arrival>) {
        let unseen = self.matched.iter().filter_map(|(_, it)| {
            let is_unseen =
                io.requests.waited(it.request) == Waited::Recorded && !it.position.holds_stream();
            let message = match &it.stage {
                Stage::Rescuing(rescue) => rescue.next.as_ref()?,
                _ => &it.arrival,
            };
            (is_unseen && message.sequence > arrival.sequence).then_some((
                message.sequence,
                it.request,
                it.pattern?,
            ))
        });
        let mut unseen = Vec::from_iter(unseen);
        unseen.sort_unstable_by_key(|it| it.0);
        for (_, request, pattern) in unseen {
            if arrival.space == Space::Tagged
                && pattern.matches(arrival.tag, arrival.link.peer)
                && let &Subject::Matched(key) = io.requests.subject(request)
            {
                let Some(later) = self.exchange(io, key, Some(arrival)) else { return };
                arrival = later;
            }
        }
        self.deliver(io, arrival);
    }

    /// Takes a receive's message from it. The receive gets `next` instead, or else ends as cancelled.
    fn exchange(
        &mut self,
        io: &mut Io,
        key: usize,
        next: Option<Box<Arrival>>,
    ) -> Option<Box<Arrival>> {
        let request = self.matched[key].request;
        match &mut self.matched[key].stage {
            Stage::Rescuing(rescue) => return std::mem::replace(&mut rescue.next, next),
            Stage::Moving(end) => {
                let end = end.take();
                return Some(self.rescue(io, key, end, next));
            }
            Stage::Waiting => {}
            Stage::Ended { .. } => {
                self.read_back(io, key);
                io.requests.take_result(request);
            }
        }
        Some(self.go_on_with(io, key, next))
    }

    /// Has a receive whose buffer is free take `next`, or else end. Gives the message that it had.
    fn go_on_with(&mut self, io: &mut Io, key: usize, next: Option<Box<Arrival>>) -> Box<Arrival> {
        let Matched { request, arrival, buffer, pattern, .. } = self.remove_matched(io, key);
        match next {
            Some(next) => self.consume(io, next, PostedReceive { request, buffer }, pattern),
            None => io.requests.complete(request, Err(cancelled())),
        }
        arrival
    }

    /// Gives a message the data that only its receive's buffer has.
    fn read_back(&mut self, io: &mut Io, key: usize) {
        let Matched { request, arrival, buffer, stage, .. } = &mut self.matched[key];
        self.guards.vacate(*request);
        let (Stage::Ended { only_in_buffer }, Some((storage, piece))) = (stage, &*buffer) else {
            return;
        };
        let len @ 1.. = std::mem::take(only_in_buffer) else { return };
        arrival.rts = None;
        if storage.is_host() && len < LONG_COPY {
            return storage.append_to(Piece::new(piece.offset, len), &mut arrival.bytes);
        }
        let copy = arrival.copy.insert(Box::new(empty_copy(io, len)));
        let ends = [copy.ready.clone(), self.guards.start_draining(storage, *piece)];
        let then = Continuation::ReadBack(self.read_backs.insert(ends));
        spawn_copy(io, copy, (storage, *piece), Purpose::Get, then);
    }

    pub(crate) fn on_read_back(&mut self, io: &mut Io, id: usize, result: Result<()>) {
        let [ready, drained] = self.read_backs.remove(id);
        self.guards.stop_draining(&drained);
        ready.reach(&mut io.requests, result);
        drained.reach(&mut io.requests, Ok(()));
    }

    /// Gives the message that takes the place of one whose data is moving. The program may write to
    /// the buffer from now on, so what lands there is not used.
    fn rescue(
        &mut self,
        io: &Io,
        key: usize,
        end: Option<StreamPosition>,
        next: Option<Box<Arrival>>,
    ) -> Box<Arrival> {
        let Matched { request, arrival: old, buffer, stage, .. } = &mut self.matched[key];
        let mut arrival =
            Arrival::new(old.link.clone(), (old.space, old.tag), old.header(), old.sequence);
        let copy = old.rts.map(|rts| empty_copy(io, rts.piece.len));
        let kept = old.copy.clone().map(|copy| OwnCopy { was_cut_short: true, ..*copy });
        if kept.is_some() {
            // The program tries again and again, and only the careful path ends such a loop.
            self.guards.record_all();
        }
        arrival.copy = copy.clone().or(kept).map(Box::new);
        self.guards.vacate(*request);
        let drained =
            buffer.iter().map(|(storage, piece)| self.guards.start_draining(storage, *piece));
        *stage =
            Stage::Rescuing(Box::new(Rescue { drained: drained.chain(end).collect(), copy, next }));
        Box::new(arrival)
    }

    /// Fetches the unmatched messages that may be buffered, as if a receive had given each of them up.
    pub(crate) fn buffer_unmatched(&mut self, io: &mut Io) {
        if !std::mem::take(&mut self.has_bufferable) {
            return;
        }
        for kept in self.mailboxes.of(Space::Tagged).messages_mut() {
            if !kept.may_be_buffered() || is_lost(io, kept) {
                continue;
            }
            let copy = empty_copy(io, kept.summary().len);
            let arrival = Box::new(Arrival {
                rts: kept.rts.take(),
                send: std::mem::replace(&mut kept.send, NO_ID),
                ..Arrival::new(kept.link.clone(), (kept.space, kept.tag), &[], kept.sequence)
            });
            let subject = || Subject::Matched(self.matched.vacant_key());
            let request = io.requests.open_bare(Operation::Receive, subject);
            io.requests.set_follower(request, Follower::Nobody);
            spawn_fetch(io, request, &arrival, &copy.storage, 0);
            kept.copy = Some(Box::new(copy.clone()));
            let rescue = Rescue { drained: Vec::new(), copy: Some(copy), next: None };
            self.matched.insert(Matched {
                request,
                arrival,
                buffer: None,
                pattern: None,
                position: StreamPosition::default(),
                stage: Stage::Rescuing(Box::new(rescue)),
                in_transport: None,
            });
        }
    }

    /// The transfer into the buffer has ended, or else the one into the message's own copy.
    pub(super) fn advance_rescue(
        &mut self,
        io: &mut Io,
        key: usize,
        result: Result<Option<UsedPath>>,
    ) {
        let Matched { request, arrival, stage: Stage::Rescuing(rescue), .. } =
            &mut self.matched[key]
        else {
            return;
        };
        let (drained, copy) = (std::mem::take(&mut rescue.drained), rescue.copy.clone());
        drained.iter().for_each(|end| self.guards.stop_draining(end));
        let is_unfetched = !drained.is_empty() && copy.is_some();
        match copy {
            Some(copy) if is_unfetched && result.is_ok() && !is_lost(io, arrival) => {
                spawn_fetch(io, *request, arrival, &copy.storage, 0);
            }
            copy => {
                let result = if is_unfetched { result.and(Err(sender_gone())) } else { result };
                answer_sender(io, arrival, &result);
                let next = rescue.next.take();
                self.go_on_with(io, key, next);
                copy.inspect(|copy| copy.ready.reach(&mut io.requests, result.map(drop)));
            }
        }
        drained.iter().for_each(|end| end.reach(&mut io.requests, Ok(())));
    }

    /// Whether the receive has a message that is all here, and whose copy was given up before.
    pub(crate) fn is_refilling(&self, requests: &Requests, request: RequestId) -> bool {
        let &Subject::Matched(key) = requests.subject(request) else { return false };
        let Matched { arrival, position, .. } = &self.matched[key];
        let is_retried = arrival.copy.as_ref().is_some_and(|copy| copy.was_cut_short);
        is_retried && position.has_come() && !requests.is_complete(request)
    }

    /// The request can no longer be given up.
    pub(crate) fn forget_record(&mut self, io: &mut Io, request: RequestId) {
        self.guards.set_waited(&mut io.requests, request, Waited::Never, None);
        if let &Subject::Matched(key) = io.requests.subject(request)
            && matches!(self.matched[key].stage, Stage::Ended { .. })
        {
            let arrival = self.remove_matched(io, key).arrival;
            self.mailboxes.recycle(arrival);
        }
    }

    /// The buffer of a tagged receive that holds no stream.
    fn buffer_of<'a>(
        &'a self,
        requests: &'a Requests,
        request: RequestId,
    ) -> Option<&'a OwnedRange> {
        match (requests.on_streams().get(&request), requests.subject(request)) {
            (Some(on_stream), _) if on_stream.position.holds_stream() => None,
            (_, &Subject::Matched(key)) => self.matched[key].buffer.as_ref(),
            (Some(StreamRequest { buffer: Some(buffer), .. }), _) => Some(buffer),
            (_, &Subject::Posted(Space::Tagged, id)) => {
                self.mailboxes.tagged_receive(id).buffer.as_ref()
            }
            (_, &Subject::Arriving(conn)) => {
                self.landings[conn].as_ref()?.receive()?.buffer.as_ref()
            }
            _ => None,
        }
    }

    /// A wait has left this request pending, so dropping it now gives it up.
    pub(crate) fn note_wait(&mut self, io: &mut Io, request: RequestId, has_timed_out: bool) {
        let buffer = self.buffer_of(&io.requests, request);
        let Some(range) = buffer.map(|(it, piece)| (range_of(it, *piece), it.is_view())) else {
            return self.guards.set_waited(&mut io.requests, request, Waited::Awaited, None);
        };
        let is_first = !matches!(io.requests.waited(request), Waited::Receive(_));
        let waited = Waited::Receive(has_timed_out.then_some(range.0.start));
        self.guards.set_waited(&mut io.requests, request, waited, has_timed_out.then_some(range));
        if is_first && let &Subject::Matched(key) = io.requests.subject(request) {
            self.occupy(io, key);
        }
    }

    /// Guards the buffer of a receive that may be given up, if the data has no other copy here.
    #[inline]
    pub(super) fn occupy(&mut self, io: &Io, key: usize) {
        let Matched { request, arrival, buffer, stage, .. } = &self.matched[key];
        if let (Waited::Receive(_), Some((storage, piece))) = (io.requests.waited(*request), buffer)
            && matches!(
                (stage, arrival.rts),
                (Stage::Moving(_), Some(_)) | (Stage::Ended { only_in_buffer: 1.. }, _)
            )
        {
            self.guards.occupy(range_of(storage, *piece), *request);
        }
    }

    /// Saves what other receives have in this one's buffer. Gives the position that it must wait for.
    pub(super) fn clear_buffer(&mut self, io: &mut Io, key: usize) -> Option<StreamPosition> {
        let (storage, piece) = self.matched[key].buffer.as_ref()?;
        let ours = range_of(storage, *piece);
        loop {
            if let Some(end) = self.guards.draining_in(&ours) {
                return Some(end.clone());
            }
            let other = self.guards.occupant_of(&ours)?;
            match *io.requests.subject(other) {
                Subject::Matched(key) => match &mut self.matched[key].stage {
                    Stage::Moving(end) => {
                        return Some(end.get_or_insert_with(StreamPosition::later).clone());
                    }
                    _ => self.read_back(io, key),
                },
                _ => self.guards.vacate(other),
            }
        }
    }

    /// Gives up the receives into this buffer whose last wait has timed out.
    pub(crate) fn supersede(&mut self, io: &mut Io, buffer: Checked<'_>) {
        let Checked { storage, piece } = buffer;
        let superseded = |this: &Self, requests: &Requests| {
            this.guards.timed_out_in(range_of(storage, piece)).find(|&request| {
                this.buffer_of(requests, request).is_none_or(|(other, theirs)| {
                    !(storage.is_view() || other.is_view())
                        || Footprint::of(storage, piece).may_overlap(Footprint::of(other, *theirs))
                })
            })
        };
        while let Some(request) = superseded(self, &io.requests) {
            self.guards.set_waited(&mut io.requests, request, Waited::Awaited, None);
            self.give_up(io, request);
        }
    }
}

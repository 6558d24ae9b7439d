//! Giving up a receive: its message goes back to its place, however far it had come.
//!
//! | Where the data is | What goes back |
//! |---|---|
//! | with the engine, or untouched at the sender | the message as it is |
//! | coming out of a channel | the message, once the rest has come into memory of its own |
//! | being fetched | the message, whose data is fetched again into memory of its own |
//! | only in the buffer | the message, with a copy of the buffer |

use std::{collections::BTreeMap, ops::Range};

use super::{
    Arrival, Carried, Space, Then,
    arrival::OwnCopy,
    matched::{Matched, Receipt, Stage, sender_gone},
    packet::Offer,
};
use crate::{
    Piece, Result,
    api::buffer::Checked,
    engine::{Engine, Outcome, RequestId, Subject, Waited, cancelled},
    select::Purpose,
    storage::{Held, Storage},
    stream::Turn,
    uct::Span,
};

/// What is left to do for a receive that was given up while its data was moving.
pub(super) struct Rescue {
    /// Comes when nothing more lands in the buffer.
    drained: Option<Turn>,
    /// Where the data must go, if only its sender has it.
    fetch: Option<(Offer, OwnCopy)>,
}

/// The buffers that a program is likely to try again with.
#[derive(Default)]
pub(crate) struct Retries {
    /// Whether any of the following holds anything, for the fast paths to look at.
    is_careful: bool,
    /// Every receive may be given up, whether or not it was waited for.
    records_all: bool,
    /// The receives whose last wait timed out, by their buffers' addresses, with those buffers' ends.
    timed_out: BTreeMap<usize, (usize, RequestId)>,
    /// The buffers in which the bytes of a receive that was given up may still land.
    draining: Vec<(Range<usize>, Turn)>,
}

fn range_of(storage: &Storage, piece: Piece) -> Range<usize> {
    let start = storage.memory.address + piece.offset;
    start..start + piece.len
}

impl Retries {
    #[inline(always)]
    pub(crate) fn is_careful(&self) -> bool {
        self.is_careful
    }

    #[inline(always)]
    pub(super) fn any_draining(&self) -> bool {
        !self.draining.is_empty()
    }

    fn update(&mut self) {
        self.is_careful = self.records_all || !self.timed_out.is_empty() || self.any_draining();
    }

    pub(crate) fn record_all(&mut self) {
        self.records_all = true;
        self.update();
    }

    /// When this buffer may be written, if that is not now.
    #[inline]
    pub(super) fn draining(&self, buffer: Option<&(Held, Piece)>) -> Option<&Turn> {
        let ours = buffer.map(|(storage, piece)| range_of(storage, *piece))?;
        let overlaps = |other: &Range<usize>| other.start < ours.end && ours.start < other.end;
        self.draining.iter().find(|(range, _)| overlaps(range)).map(|(_, turn)| turn)
    }

    /// Gives the turn that later receives into this buffer wait for.
    fn start_draining(&mut self, storage: &Storage, piece: Piece) -> Turn {
        let turn = Turn::later();
        self.draining.push((range_of(storage, piece), turn.clone()));
        self.update();
        turn
    }

    fn stop_draining(&mut self, turn: &Turn) {
        self.draining.retain(|(_, other)| !other.is(turn));
        self.update();
    }

    pub(crate) fn forget_time_out(&mut self, address: usize, request: RequestId) {
        if self.timed_out.get(&address).is_some_and(|&(_, known)| known == request) {
            self.timed_out.remove(&address);
            self.update();
        }
    }
}

impl Engine {
    #[inline(always)]
    pub(crate) fn open_receive(&mut self) -> RequestId {
        let request = self.open_request(Subject::Other);
        if self.mailboxes.retries.is_careful() {
            self.set_waited(request, Waited::Recorded);
        }
        request
    }

    /// That of a tagged receive which holds no stream.
    fn buffer_of(&self, request: RequestId) -> Option<&(Held, Piece)> {
        match (self.watches.bookings.get(&request), self.subject(request)) {
            (Some(booking), _) if booking.turn.stall.is_some() => None,
            (_, &Subject::Matched(key)) => self.mailboxes.matched[key].buffer.as_ref(),
            (Some(booking), _) if booking.receive.is_some() => {
                booking.receive.as_ref()?.buffer.as_ref()
            }
            (_, &Subject::Posted(Space::Tagged, id)) => {
                self.mailboxes.tagged.receive(id).buffer.as_ref()
            }
            (_, &Subject::Arriving(conn)) => self.connections[conn].inbound.as_ref()?.buffer(),
            _ => None,
        }
    }

    /// A wait for this request has timed out.
    pub(crate) fn note_time_out(&mut self, request: RequestId) {
        self.set_waited(request, Waited::Awaited);
        let range = self.buffer_of(request).map(|(storage, piece)| range_of(storage, *piece));
        if let Some(range) = range.filter(|range| !range.is_empty()) {
            self.set_waited(request, Waited::TimedOut(range.start));
            let retries = &mut self.mailboxes.retries;
            retries.timed_out.insert(range.start, (range.end, request));
            retries.update();
        }
    }

    /// A program that tries again with the same buffer may drop the old request only afterwards.
    /// That would be too late: the new receive could write over the message of the old one.
    #[cold]
    pub(crate) fn supersede(&mut self, Checked { storage, piece }: Checked<'_>) {
        let ours = range_of(storage, piece);
        while let Some((_, &(end, request))) =
            self.mailboxes.retries.timed_out.range(..ours.end).next_back()
            && end > ours.start
        {
            self.set_waited(request, Waited::Awaited);
            self.give_up(request);
        }
    }

    /// Ends a wait for a message or a connection as cancelled, and puts back what it had taken.
    /// Gives the turn that comes when a buffer on a device has been read for that.
    pub(crate) fn give_up(&mut self, request: RequestId) -> Option<Turn> {
        if self.watches.bookings.get(&request).is_some_and(|it| it.turn.stall.is_some()) {
            return None;
        }
        match *self.subject(request) {
            Subject::Matched(key) => return self.give_up_matched(key),
            _ if self.is_complete(request) => self.put_back_outcome(request),
            Subject::Posted(..) | Subject::Accept(_) => self.cancel(request),
            Subject::Arriving(conn) => {
                self.divert_payload(conn);
                self.set_subject(request, Subject::Other);
                self.complete(request, Err(cancelled()));
            }
            _ => {}
        }
        None
    }

    fn give_up_matched(&mut self, key: usize) -> Option<Turn> {
        let mut matched = self.unmatch(key);
        let (request, mut read) = (matched.request, None);
        let arrival = match matched.stage {
            Stage::GivenUp(_) => {
                self.rematch(matched);
                return None;
            }
            Stage::Waiting => {
                self.complete(request, Err(cancelled()));
                matched.arrival
            }
            Stage::Moving => self.rescue(matched),
            Stage::Ended => {
                if let Some(Ok(Outcome::Received(received))) = self.cancel_result(request)
                    && matched.arrival.eager_data().is_none_or(|data| data.len() < received.len)
                    && matched.arrival.copy.is_none()
                {
                    read = self.read_back(&mut matched, received.len);
                }
                matched.arrival
            }
        };
        self.deliver(arrival);
        read
    }

    fn own_copy(&self, len: usize) -> OwnCopy {
        let storage = Storage::adopt(&self.domains, vec![0; len]).into();
        OwnCopy { storage, piece: Piece::new(0, len), ready: Turn::later() }
    }

    /// Gives a message the data that only its receive's buffer has.
    fn read_back(&mut self, matched: &mut Matched, len: usize) -> Option<Turn> {
        matched.arrival.offer = None;
        let (storage, piece) = matched.buffer.take()?;
        if storage.is_host() {
            // SAFETY: the receive has checked the buffer, and has put that many bytes into it.
            unsafe { storage.host_span(piece.offset, len).append_to(&mut matched.arrival.bytes) };
            return None;
        }
        let copy = self.own_copy(len);
        let (ready, drained) =
            (copy.ready.clone(), self.mailboxes.retries.start_draining(&storage, piece));
        let then = Then::Call(Box::new(move |engine, result| {
            engine.mailboxes.retries.stop_draining(&drained);
            ready.reach(engine, result.map(drop));
            drained.reach(engine, Ok(()));
        }));
        self.copy_own(&copy, (storage, piece), Purpose::Get, then);
        Some(matched.arrival.copy.insert(Box::new(copy)).ready.clone())
    }

    /// Gives the message that takes the place of one whose data is moving. The program may write to
    /// the buffer from now on, so what lands there is not used.
    fn rescue(&mut self, mut matched: Matched) -> Box<Arrival> {
        let old = &matched.arrival;
        let mut arrival =
            Arrival::new(old.link.clone(), (old.space, old.tag), old.header(), old.turn);
        let fetch = old.offer.map(|offer| (offer, self.own_copy(offer.piece.len)));
        arrival.copy = fetch.clone().map(|(_, copy)| copy.into()).or(old.copy.clone());
        let retries = &mut self.mailboxes.retries;
        let drained = matched.buffer.as_ref().map(|it| retries.start_draining(&it.0, it.1));
        matched.stage = Stage::GivenUp(Rescue { drained, fetch });
        self.rematch(matched);
        Box::new(arrival)
    }

    /// The transfer into the buffer has ended, or else the one into our own copy.
    pub(super) fn end_given_up(
        &mut self,
        mut matched: Matched,
        receipt: Receipt,
        result: Result<Option<Carried>>,
    ) {
        let Stage::GivenUp(Rescue { drained, fetch }) = &mut matched.stage else { return };
        let (drained, fetch) = (drained.take(), fetch.clone());
        drained.iter().for_each(|drained| self.mailboxes.retries.stop_draining(drained));
        match fetch {
            Some((offer, copy))
                if drained.is_some() && result.is_ok() && !self.is_lost(&matched.arrival) =>
            {
                self.rematch(matched);
                let span = Span { local: 0, remote: offer.piece.offset, len: offer.piece.len };
                let lease = self.borrow(receipt.conn, offer.loan);
                self.fetch(lease, (&copy.storage, span), receipt);
            }
            fetch => {
                let is_unfetched = drained.is_some() && fetch.is_some();
                let result =
                    result.and_then(|it| if is_unfetched { Err(sender_gone()) } else { Ok(it) });
                self.answer_sender(receipt, &result);
                self.complete(receipt.request, Err(cancelled()));
                fetch.inspect(|(_, copy)| copy.ready.reach(self, result.map(drop)));
            }
        }
        drained.inspect(|drained| drained.reach(self, Ok(())));
    }

    /// Whether the receive has a message that was put back, and needs only our own device for it.
    pub(crate) fn is_refilling(&self, request: RequestId) -> bool {
        let &Subject::Matched(key) = self.subject(request) else { return false };
        let Matched { arrival, turn, .. } = &self.mailboxes.matched[key];
        let is_here = |copy: &OwnCopy| copy.ready.point.is_some() && copy.ready.has_come();
        !self.is_complete(request)
            && turn.has_come()
            && arrival.copy.as_deref().is_some_and(is_here)
    }

    /// The result of a receive has been taken, or never will be.
    pub(crate) fn forget_match(&mut self, key: usize) {
        if matches!(self.mailboxes.matched[key].stage, Stage::Ended) {
            let arrival = self.unmatch(key).arrival;
            self.recycle(arrival);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::{Context, engine::Subject};

    /// The sender fills the sockets and goes no further, which cuts a message in two.
    #[test]
    fn a_receive_is_given_up_in_the_middle_of_its_payload() {
        const LEN: usize = 60_007;
        const COUNT: u64 = 250;
        let context = || Context::builder().ignore_environment().set("tls", "tcp").build().unwrap();
        let [sender, receiver] = [(); 2].map(|()| context().worker().unwrap());
        let endpoint = sender.connect(&receiver.address()).unwrap();
        let bytes = |tag: u64| Vec::from_iter((0..LEN as u64).map(|at| (at % 251 + tag) as u8));
        let into = || receiver.context().adopt(vec![0; LEN]);
        let buffers = Vec::from_iter((0..COUNT).map(|_| into()));
        let post = |(tag, buffer)| receiver.recv(tag, buffer).unwrap();
        let mut receives = Vec::from_iter((0..).zip(&buffers).map(post));

        let deaf = receiver.shared.lock().unwrap();
        let send = |tag| endpoint.send(tag, &sender.context().adopt(bytes(tag))).unwrap();
        let _sends = Vec::from_iter((0..COUNT).map(send));
        let stalled = sender.shared.lock().unwrap();
        drop(deaf);
        std::thread::sleep(Duration::from_millis(100));
        while receiver.progress() {}
        let cut = receives.iter().position(|it| !it.is_done()).unwrap();
        let is_cut = matches!(receiver.shared.lock().unwrap().subject(cut), Subject::Arriving(_));
        assert!(is_cut && receives[cut].wait_timeout(Duration::ZERO).is_err());
        drop(receives.remove(cut));
        buffers[cut].write(0, &[0; LEN]).unwrap();
        drop(stalled);

        let again = into();
        receiver.recv(cut as u64, &again).unwrap().wait().unwrap();
        assert!(again.to_vec().unwrap() == bytes(cut as u64));
        assert!(buffers[cut].to_vec().unwrap() == [0; LEN]);
    }
}

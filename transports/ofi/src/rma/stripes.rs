//! Spreads a transfer over a peer's lanes, and moves what a failed lane had to the others.
//!
//! Each stripe goes to the lane that would end it first, by what that lane has queued and its rate.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use ferrolane_uct::{Error, ErrorKind, Reason, Refusal, Result, Span, Token, plugin::warn_later};
use slab::Slab;

use super::{
    Destination, Ends, Initiator, Owner,
    meter::MIN_STRIPE,
    path::{Health, health},
};
use crate::lanes::Lane;

/// While the first lane has no more bytes than this to move, no other is opened.
pub(super) const LIGHT: usize = 256 << 10;
const MAX_STRIPE: usize = 2 << 20;
/// A transfer has this many stripes for each lane, so that unequal lanes can end together.
const STRIPES_PER_LANE: usize = 4;

/// A transfer that more than one lane could carry, or that could be repeated.
pub(super) struct Striped {
    token: Token,
    link: usize,
    ends: Ends,
    lanes: Arc<[Lane]>,
    /// What no lane has, and its bytes.
    spans: VecDeque<Span>,
    left: usize,
    total: usize,
    stripe_len: usize,
    in_flight: usize,
    /// The first of our adapters that has failed it, and how.
    lost: Option<(usize, Error)>,
    /// The outages that it has met since a stripe last got through.
    outages: Vec<Outage>,
    result: Result<u64>,
}

/// A path, and how often that had failed before.
type Outage = (usize, u64);

pub(super) type EndedStripe = (Stripe, Result<u64>);

/// A part of one, on one lane.
pub(super) struct Stripe {
    of: usize,
    /// What it will have met if it fails.
    outage: Outage,
    spans: Arc<[Span]>,
    pub len: usize,
}

impl Striped {
    pub(super) fn new(
        (token, link): (Token, usize),
        ends: Ends,
        lanes: Arc<[Lane]>,
        spans: VecDeque<Span>,
    ) -> Self {
        let left = spans.iter().map(|span| span.len).sum();
        let stripes = STRIPES_PER_LANE * lanes.iter().filter(|lane| !lane.is_spare).count();
        let stripe_len = match left {
            ..=LIGHT => LIGHT,
            _ => (left / stripes).next_multiple_of(MIN_STRIPE).clamp(MIN_STRIPE, MAX_STRIPE),
        };
        Self {
            token,
            link,
            ends,
            lanes,
            spans,
            left,
            total: left,
            stripe_len,
            in_flight: 0,
            lost: None,
            outages: Vec::new(),
            result: Ok(0),
        }
    }

    /// Takes the spans of the next `len` bytes.
    fn take(&mut self, mut len: usize) -> Arc<[Span]> {
        self.left -= len;
        let next = || {
            let first = self.spans.front_mut().filter(|_| len > 0)?;
            let taken = Span { len: first.len.min(len), ..*first };
            (first.local, first.remote) = (first.local + taken.len, first.remote + taken.len);
            (first.len, len) = (first.len - taken.len, len - taken.len);
            self.spans.pop_front_if(|rest| rest.len == 0);
            Some(taken)
        };
        std::iter::from_fn(next).collect()
    }

    fn give_back(&mut self, spans: &[Span], len: usize) {
        spans.iter().rev().for_each(|&span| self.spans.push_front(span));
        self.left += len;
    }

    /// Gives the lanes what they have room for. `id` is its number.
    fn deal(&mut self, initiator: &mut Initiator, id: usize) -> Result<()> {
        while self.left > 0 {
            let len = self.left.min(self.stripe_len);
            let Some(to) = pick(initiator, self.link, &self.lanes, (len, self.total))? else {
                break;
            };
            let spans = self.take(len);
            let outage = (to.path, initiator.path(to).failures);
            let owner = Owner::Stripe(Stripe { of: id, outage, spans: spans.clone(), len });
            // SAFETY: whoever started the transfer has vouched for its memory.
            let started =
                unsafe { initiator.start(owner, to, &self.ends, (spans.len(), |n| spans[n])) };
            if started != Ok(true) {
                self.give_back(&spans, len);
                return started.map(drop);
            }
            initiator.path(to).meter.start(len, Instant::now());
            self.in_flight += 1;
        }
        Ok(())
    }

    /// A failed stripe waits for a lane that works, which [`pick`] does for the time-out. If every
    /// lane passes its proof and fails the transfer again, the fault is the transfer's.
    fn on_ended(&mut self, initiator: &mut Initiator, stripe: Stripe, result: Result<u64>) {
        self.in_flight -= 1;
        let Err(error) = result else { return self.outages.clear() };
        if !self.outages.contains(&stripe.outage) {
            self.outages.push(stripe.outage);
        }
        let may_repeat =
            error.kind() == ErrorKind::PeerFailed && initiator.shared.nics[0].may_repeat;
        if !may_repeat || self.result.is_err() || self.outages.len() >= 2 * self.lanes.len() {
            return self.fail(error);
        }
        let path = &mut initiator.links[self.link].paths[stripe.outage.0];
        path.hold_off(&error, initiator.shared.config.timeout);
        self.give_back(&stripe.spans, stripe.len);
        self.lost.get_or_insert((path.route.ours, error));
    }

    /// It gives out no more stripes.
    fn fail(&mut self, error: Error) {
        // The layer above has no copy of it left to send another way.
        let error = match error.refusal() {
            Some(refusal) => Error::new(ErrorKind::PeerFailed, refusal.to_string()),
            None => error,
        };
        (self.left, self.result) = (0, self.result.clone().and(Err(error)));
    }
}

/// The lane for the next `len` bytes of a transfer of `total`, or none if they must wait.
#[inline]
pub(super) fn pick(
    initiator: &mut Initiator,
    link: usize,
    lanes: &[Lane],
    (len, total): (usize, usize),
) -> Result<Option<Destination>> {
    let (mut best, mut failure) = (None::<(f64, Destination, bool)>, None);
    let (mut is_served, mut spreads, mut waits) = (false, false, false);
    let now = (lanes.len() > 1).then(Instant::now);
    for lane in lanes {
        if is_served && (lane.is_spare || !spreads) {
            break;
        }
        match health(initiator, link, lane.path) {
            Health::Up(to) => {
                let Some(now) = now else {
                    return Ok((!initiator.path(to).is_backed_up).then_some(to));
                };
                let meter = &mut initiator.path(to).meter;
                let rate = meter.rate(lane.gb_s, now);
                let end = (meter.queued + len) as f64 / rate;
                if best.is_none_or(|(soonest, ..)| end < soonest) {
                    best = Some((end, to, meter.has_room(rate) || total <= LIGHT));
                }
                (is_served, spreads) = (true, spreads || meter.queued + total > LIGHT);
            }
            Health::Connecting => {
                (is_served, spreads, waits) = (true, spreads || total > LIGHT, true)
            }
            Health::Late => waits = true,
            Health::Down(error) => failure = failure.or(Some(error)),
        }
    }
    // A provider connects, and a proof times out, with no completion to wake anybody.
    initiator.must_retry |= waits && best.is_none();
    match best {
        Some((_, to, has_room)) => Ok((has_room && !initiator.path(to).is_backed_up).then_some(to)),
        None if waits => Ok(None),
        None => Err(failure.unwrap_or_else(|| {
            let message = "no network joins the adapters that reach these two buffers";
            Refusal::new(Reason::NoPeerAccess, message).into()
        })),
    }
}

/// A worker's striped transfers.
#[derive(Default)]
pub(super) struct Stripes {
    striped: Slab<Striped>,
    /// Those with bytes that no lane has, the oldest first.
    undealt: Vec<usize>,
}

impl Stripes {
    /// Whether an earlier transfer to this peer still waits for room.
    pub(super) fn is_waiting(&self, link: usize) -> bool {
        self.undealt.iter().any(|&id| self.striped[id].link == link)
    }

    /// Starts a transfer, and says whether there was room for any of it.
    ///
    /// # Safety
    /// Its spans lie in its ends, which stay until it has ended.
    pub(super) unsafe fn start(
        &mut self,
        initiator: &mut Initiator,
        mut striped: Striped,
    ) -> Result<bool> {
        let entry = self.striped.vacant_entry();
        let dealt = striped.deal(initiator, entry.key());
        if striped.in_flight == 0 {
            return dealt.map(|()| false);
        }
        dealt.unwrap_or_else(|error| striped.fail(error));
        self.undealt.extend((striped.left > 0).then_some(entry.key()));
        entry.insert(striped);
        Ok(true)
    }

    /// Takes the stripes that have ended, and gives the lanes what they have room for.
    #[inline]
    pub(super) fn progress(&mut self, initiator: &mut Initiator) {
        while let Some((stripe, result)) = initiator.ended_stripes.pop() {
            let (id, striped) = (stripe.of, &mut self.striped[stripe.of]);
            let was_dealt = striped.left == 0;
            striped.on_ended(initiator, stripe, result);
            self.undealt.extend((was_dealt && striped.left > 0).then_some(id));
            self.end_if_over(initiator, id);
        }
        let mut at = 0;
        while let Some(&id) = self.undealt.get(at) {
            let striped = &mut self.striped[id];
            striped.deal(initiator, id).unwrap_or_else(|error| striped.fail(error));
            if striped.left > 0 {
                at += 1;
            } else {
                self.undealt.remove(at);
                self.end_if_over(initiator, id);
            }
        }
    }

    pub(super) fn fail_all(&mut self, initiator: &mut Initiator, link: usize, error: &Error) {
        let of_link = self.striped.iter().filter(|(_, striped)| striped.link == link);
        for id in Vec::from_iter(of_link.map(|(id, _)| id)) {
            self.striped[id].fail(error.clone());
            self.end_if_over(initiator, id);
        }
    }

    fn end_if_over(&mut self, initiator: &mut Initiator, id: usize) {
        let Striped { left: 0, in_flight: 0, .. } = self.striped[id] else { return };
        self.undealt.retain(|&other| other != id);
        let Striped { token, link, ends, lanes, result, lost, .. } = self.striped.remove(id);
        // If the others have failed too, the peer is gone and no adapter is to blame.
        if let Some((nic, error)) = lost.filter(|_| result.is_ok() && lanes.len() > 1)
            && !std::mem::replace(&mut initiator.links[link].has_warned, true)
        {
            let name = initiator.shared.nics[nic].info.device();
            warn_later(format!("transfers to a peer move from {name} to other adapters: {error}"));
        }
        initiator.finish(token, Some(&ends), result);
    }
}

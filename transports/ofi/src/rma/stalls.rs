//! Takes the stripes off a lane that has fallen silent, seconds before `verbs` would give up.
//!
//! A lane counts as stalled only while another to the same peer answers, so a peer that is stopped
//! has none. Closing its port then destroys the queue pair, which sends nothing more.

use std::time::{Duration, Instant};

use ferrolane_uct::{Error, ErrorKind};

use super::{
    EndedStripe, Initiator, Link, Owner,
    path::{Health, health, probe},
};

pub(super) const LOOK_EVERY: Duration = Duration::from_millis(10);
/// After this many looks with no answer from a lane, the others are asked for one.
const QUIET_LOOKS: u32 = 5;
/// It has stalled once they have answered at this many more. A lane that is only slow, as on
/// crowded CPUs, gets somewhere in as many round trips.
const SILENT_LOOKS: u32 = 25;
/// The last packets of a closed port have landed or are lost after this long. Until then its
/// stripes are not repeated, so that none lands after its transfer's completion.
const ON_THE_WIRE: Duration = Duration::from_millis(250);

pub(super) struct Stalls {
    /// Whether any peer has had several lanes of `verbs`.
    is_enabled: bool,
    looked_at: Instant,
    /// The stripes of closed ports, each with the time from which it may be repeated.
    cut: Vec<(Instant, EndedStripe)>,
}

impl Stalls {
    pub(super) fn new() -> Self {
        Self { is_enabled: false, looked_at: Instant::now(), cut: Vec::new() }
    }
}

fn silent() -> Error {
    Error::new(ErrorKind::PeerFailed, "it has stopped answering")
}

pub(super) fn add_link(initiator: &mut Initiator, link: Link) -> usize {
    // Other providers may keep a put in the peer's process, where closing our port does not end it.
    initiator.stalls.is_enabled |=
        link.paths.len() > 1 && initiator.shared.nics[0].acknowledges_early;
    initiator.links.insert(link)
}

#[inline]
pub(super) fn watches_for_stalls(initiator: &Initiator) -> bool {
    initiator.stalls.is_enabled
        && !(initiator.operations.is_empty() && initiator.stalls.cut.is_empty())
}

/// Follows a poll of every port.
#[cold]
pub(super) fn look_for_stalls(initiator: &mut Initiator) {
    let now = Instant::now();
    let due = initiator.stalls.cut.extract_if(.., |(due, _)| *due <= now);
    initiator.ended_stripes.extend(due.map(|(_, stripe)| stripe));
    if now - initiator.stalls.looked_at >= LOOK_EVERY {
        initiator.stalls.looked_at = now;
        // A dropped endpoint's stripes are cut off anyway.
        let links = initiator.links.iter().filter(|(_, link)| link.operations > 0).map(|it| it.0);
        let links = links.filter(|id| initiator.dropped.iter().all(|(dropped, _)| dropped != id));
        Vec::from_iter(links).into_iter().for_each(|link| look_at(initiator, link));
    }
}

fn look_at(initiator: &mut Initiator, link: usize) {
    let paths = &mut initiator.links[link].paths;
    let (is_heard, mut quiet) = (paths.iter().any(|path| path.has_answered), Vec::new());
    for (at, path) in paths.iter_mut().enumerate() {
        let is_quiet = !std::mem::take(&mut path.has_answered) && path.meter.queued > 0;
        let counts = is_heard || path.silent_looks < QUIET_LOOKS;
        path.silent_looks = if is_quiet { path.silent_looks + u32::from(counts) } else { 0 };
        quiet.extend((path.silent_looks >= QUIET_LOOKS).then_some(at));
    }
    for at in (0..paths.len()).filter(|_| !quiet.is_empty()) {
        if !quiet.contains(&at) {
            ask_for_an_answer(initiator, link, at);
        } else if initiator.links[link].paths[at].silent_looks == QUIET_LOOKS + SILENT_LOOKS {
            give_up(initiator, link, at);
        }
    }
}

fn ask_for_an_answer(initiator: &mut Initiator, link: usize, path: usize) {
    if let Health::Up(to) = health(initiator, link, path)
        && initiator.path(to).in_flight == 0
    {
        // The next look asks again.
        let _ = probe(initiator, to);
    }
}

/// An atomic is left to the adapter, since it cannot be repeated.
fn give_up(initiator: &mut Initiator, link: usize, path: usize) {
    let mut senders = Vec::new();
    for (_, operation) in &mut initiator.operations {
        if (operation.to.link, operation.to.path) == (link, path)
            && matches!(operation.owner, Owner::Stripe(_))
        {
            operation.is_stalled = true;
            senders.push(operation.to.sender);
        }
    }
    senders.into_iter().for_each(|sender| initiator.retire(sender));
    let path = &mut initiator.links[link].paths[path];
    path.on_failure();
    path.hold_off(&silent(), initiator.shared.config.timeout);
}

/// Closes a sender that has stalled stripes.
pub(super) fn close_stalled(initiator: &mut Initiator, sender: usize) {
    let earlier = initiator.ended_stripes.len();
    initiator.close(sender, &silent());
    let due = Instant::now() + ON_THE_WIRE;
    let stripes = initiator.ended_stripes.drain(earlier..);
    initiator.stalls.cut.extend(stripes.map(|stripe| (due, stripe)));
}

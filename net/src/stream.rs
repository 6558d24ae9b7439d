//! A stream's state, and what its owner asks of it.

#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod receiving;
mod sending;
#[cfg(any(test, feature = "fuzzing"))]
mod simulated;
#[cfg(test)]
mod tests;
mod upkeep;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use ferrolane_uct::{
    CopyPool, Error, ErrorKind, LaneEvent, LinkCount, NetworkLink, NewLane, Session,
};
use nix::sys::epoll::EpollFlags;

use self::sending::Stripes;
use crate::{Socket, Tcp, Watch, join::Join, lane::Lane, link::Link, log::Log, reorder::Reorder};

/// How often [`Stream::tick`] must be called, for as long as [`Stream::needs_tick`] holds.
pub const TICK: Duration = Duration::from_millis(100);

const MAX_LANES: usize = 64;
const MAX_LINKS: usize = 64;
/// Whoever has seen the traffic can name a stream, so the sockets that have proved nothing get only
/// this many places.
const MAX_STRANGERS: usize = 24;

/// How a stream spreads long transfers. Without this it keeps to one lane at a time.
#[derive(Debug, Clone)]
pub struct Spread {
    /// The threads that read and write several lanes at once.
    pub pool: Arc<CopyPool>,
    /// How many sockets they get. By default that is one for each link, or for each thread once
    /// they are fast.
    pub sockets: Option<usize>,
    /// The CPUs that this process may use.
    pub cpus: usize,
}

/// The long transfers that a stream has carried since it was last idle.
#[derive(Clone, Copy)]
struct Bulk {
    bytes: u64,
    latest: Instant,
    /// When the current measurement of their rate began, and the bytes by then.
    since: (Instant, u64),
    /// They have been so fast that one core may not be enough.
    is_fast: bool,
}

/// One end of a stream.
pub struct Stream<S = Tcp> {
    session: Session,
    spread: Option<Spread>,
    /// The first is the primary one, which carries the short segments.
    lanes: Vec<Lane<S>>,
    /// Those of [`Session::dialable`] come first.
    links: Vec<Link>,
    /// The link to which short segments return after an outage.
    home: usize,

    log: Log,
    /// The offset of the next byte for a lane. It goes back when bytes must be sent again.
    assigned: u64,
    /// The furthest that it has been, and the furthest when it last went back.
    highest: u64,
    resent: u64,
    /// Sockets have taken every byte below this offset.
    written: u64,
    stripes: Stripes,
    measured_at: Instant,
    bulk: Option<Bulk>,

    reorder: Reorder,
    /// The offset that the peer has been told of, unless that may have been lost.
    told: u64,
    /// The flags of the next segment on the primary lane, if one is due even with no bytes.
    due: Option<u32>,

    /// The acknowledged and the assigned offset at the last tick.
    ticked: Option<(u64, u64)>,
    /// Whether bytes must be sent again as soon as there is a lane for them.
    must_resend: bool,
    /// While no lane works: when the stream gives up.
    deadline: Option<Instant>,
    /// The peer has closed the last lane. Only one that is joining can still save the stream.
    has_hung_up: bool,
    failure: Option<Error>,
    events: Vec<LaneEvent>,
}

impl<S: Socket> Stream<S> {
    /// Starts a stream on a socket whose other end has proved itself, in the clear.
    pub fn new(socket: S, session: Session, spread: Option<Spread>) -> Self {
        let join = Join::new(&session, session.is_dialer, None, Default::default());
        let mut this = Self {
            spread,
            lanes: Vec::new(),
            links: Vec::new(),
            home: 0,
            log: Log::default(),
            assigned: 0,
            highest: 0,
            resent: 0,
            written: 0,
            stripes: Stripes::default(),
            measured_at: S::now(),
            bulk: None,
            reorder: Reorder::default(),
            told: 0,
            due: None,
            ticked: None,
            must_resend: false,
            deadline: None,
            has_hung_up: false,
            failure: None,
            events: Vec::new(),
            session: session.clone(),
        };
        this.lanes.push(Lane::new(socket, 0, session.is_encrypted.then_some(join)));
        this.renew(session);
        this.poll();
        this
    }

    /// Takes the terms that were agreed over the first lane, for all further ones.
    pub fn renew(&mut self, session: Session) {
        self.links = session.dialable.iter().cloned().map(Link::new).collect();
        self.home = self.link_named(&session.first);
        self.lanes.iter_mut().for_each(|lane| lane.link = self.home);
        self.links[self.home].on_joined();
        self.session = session;
    }

    /// Links beyond the limit count as the last one.
    fn link_named(&mut self, name: &NetworkLink) -> usize {
        self.links.iter().position(|link| link.count.link == *name).unwrap_or_else(|| {
            self.links.extend((self.links.len() < MAX_LINKS).then(|| Link::new(name.clone())));
            self.links.len() - 1
        })
    }

    /// Makes a further socket a lane, once its other end has proved the secret.
    pub fn add_lane(&mut self, socket: S, origin: NewLane) {
        let mut strangers = self.lanes.iter().enumerate().filter(|(_, lane)| lane.is_stranger());
        if strangers.clone().count() >= MAX_STRANGERS
            && let Some((oldest, _)) = strangers.next()
        {
            self.lanes.remove(oldest);
        }
        if self.lanes.len() >= MAX_LANES || self.has_hung_up || self.failure.is_some() {
            return;
        }
        let (link, accepted_on, opening) = match origin {
            NewLane::Dialed { link, preamble, greeting_len } => {
                (link, None, (preamble, greeting_len))
            }
            NewLane::Accepted(name) => (self.home, Some(name), Default::default()),
        };
        let mut join = Join::new(&self.session, accepted_on.is_none(), Some(S::now()), opening);
        join.accepted_on = accepted_on;
        self.lanes.push(Lane::new(socket, link, Some(join)));
        self.poll();
    }

    /// The terms in force.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// Why it has ended, if it has. Bytes that came before that can still be read.
    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// The news that the owner must act on.
    #[inline]
    pub fn events(&mut self) -> &mut Vec<LaneEvent> {
        &mut self.events
    }

    /// The links that it has used or could dial.
    pub fn counts(&self) -> Vec<LinkCount> {
        let count = |(at, link): (usize, &Link)| {
            let mut count = link.count.clone();
            count.sockets = self.usable_on(at) as u64;
            count
        };
        self.links.iter().enumerate().map(count).collect()
    }

    fn usable_on(&self, link: usize) -> usize {
        self.lanes.iter().filter(|lane| lane.link == link && lane.is_usable()).count()
    }

    /// Has `epoll` report the sockets that it waits for, or none. This must follow every other
    /// call. With `again`, an event also comes for input that has left the sockets already.
    #[inline]
    pub fn watch(&mut self, watch: &Watch, is_wanted: bool, again: bool) {
        let again = again && self.has_input();
        for lane in &mut self.lanes {
            let mut events = EpollFlags::empty();
            if is_wanted {
                events = EpollFlags::EPOLLIN;
                events.set(EpollFlags::EPOLLOUT, again || lane.has_output());
            }
            if let Err(cause) = lane.wire.socket.watch(watch, events) {
                return self.fail(Error::os("watch the TCP socket", cause));
            }
        }
    }

    /// Ends the stream, and closes its sockets. It reads no lent memory from then on.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        // A peer may read its last message and go, before it has acknowledged that.
        if matches!(
            self.failure.get_or_insert(error).kind(),
            ErrorKind::PeerFailed | ErrorKind::Closed
        ) {
            self.log.released = self.log.released.max(self.written);
        }
        self.lanes.clear();
        (self.deadline, self.bulk) = (None, None);
    }
}

//! Active messages through shared rings: opening them, polling them, and sleeping on them.

mod cells;
mod connection;
mod doorbell;
pub(crate) mod ring;

use std::{
    collections::{BTreeMap, HashMap},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

pub(crate) use cells::MAX_PAYLOAD;
use connection::{Connection, RingChannel};
use ferrolane_uct::{
    Channel, ChannelId, Channels, Error, Event, Peer, Readiness, Refusal, Result, Ticket, Uuid,
};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout};
use ring::Turns;

/// A ring counts as idle after this many polls that found nothing.
const POLLS_UNTIL_IDLE: u32 = 4096;
/// For each this many active rings, an empty poll counts once more towards that limit, and looks at
/// one more idle ring. So a round with all peers takes linear time, and slows few later polls.
const RINGS_PER_WEIGHT: usize = 8;
/// Up to this many idle rings are quicker to look at after a sleep than `epoll` is to ask.
const FEW: usize = 16;

/// What an iface shares with all its channels.
struct Shared {
    /// Watches our doorbell of every connection.
    epoll: Epoll,
    /// Whether a channel was dropped since the last sweep.
    has_closed: AtomicBool,
}

struct Entry {
    connection: Arc<Connection>,
    id: ChannelId,
    empty_polls: u32,
}

/// All the channels of one iface. Each poll looks at every active ring and at one idle ring, so
/// idle peers cost nothing to busy ones. Nor do they delay the end of a sleep.
pub(crate) struct Rings {
    shared: Arc<Shared>,
    active: Vec<Entry>,
    idle: Vec<Entry>,
    /// Idle rings that are still armed from a sleep, by id. Their doorbells say which are readable,
    /// and each poll disarms one.
    dormant: BTreeMap<u32, Entry>,
    /// The idle ring that was polled last.
    last_polled: usize,
    armed: bool,
    /// By the peer's process.
    turns: HashMap<Uuid, Arc<Turns>>,
}

impl Rings {
    pub(crate) fn new() -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
            .map_err(|cause| Error::os("make an epoll set", cause))?;
        let shared = Arc::new(Shared { epoll, has_closed: false.into() });
        let (active, idle, dormant, turns) = Default::default();
        Ok(Self { shared, active, idle, dormant, last_polled: 0, armed: false, turns })
    }

    #[inline]
    pub(crate) fn progress(&mut self, events: &mut Vec<Event>) {
        self.sweep();
        let weight = 1 + self.active.len() / RINGS_PER_WEIGHT;
        if self.armed {
            self.poll_while_armed();
        } else if !self.idle.is_empty() || !self.dormant.is_empty() {
            (0..weight).for_each(|_| self.poll_one_idle());
        }
        let mut index = 0;
        while let Some(entry) = self.active.get_mut(index) {
            if entry.connection.readable() {
                entry.empty_polls = 0;
                events.push(Event::Readable(entry.id));
            } else if entry.empty_polls < POLLS_UNTIL_IDLE {
                entry.empty_polls += weight as u32;
            } else {
                self.idle.push(self.active.swap_remove(index));
                continue;
            }
            index += 1;
        }
    }

    #[inline]
    fn poll_one_idle(&mut self) {
        if !self.dormant.is_empty() {
            return self.disarm_one_dormant();
        }
        self.last_polled =
            if self.last_polled + 1 < self.idle.len() { self.last_polled + 1 } else { 0 };
        if self.idle.get(self.last_polled).is_some_and(|entry| entry.connection.readable()) {
            self.active.push(self.idle.swap_remove(self.last_polled));
        }
    }

    #[cold]
    fn disarm_one_dormant(&mut self) {
        let Some((_, entry)) = self.dormant.pop_first() else { return };
        entry.connection.disarm();
        if entry.connection.readable() { &mut self.active } else { &mut self.idle }.push(entry);
    }

    /// It leaves the doorbells to whoever is asleep on them.
    #[cold]
    fn poll_while_armed(&mut self) {
        self.idle.extend(std::mem::take(&mut self.dormant).into_values());
        self.activate_readable();
    }

    pub(crate) fn wake_fd(&self) -> BorrowedFd<'_> {
        self.shared.epoll.0.as_fd()
    }

    pub(crate) fn arm(&mut self) -> Readiness {
        self.sweep();
        self.armed = true;
        if !(self.active.is_empty() && self.idle.is_empty() && self.dormant.is_empty()) {
            self.answer_doorbells();
        }
        if self.awake().fold(false, |busy, connection| connection.arm() | busy) {
            return Readiness::Busy;
        }
        if self.idle.len() + self.dormant.len() > FEW {
            self.dormant.extend(self.idle.drain(..).map(|entry| (entry.id.0, entry)));
        }
        Readiness::Idle
    }

    pub(crate) fn disarm(&mut self) {
        if std::mem::take(&mut self.armed) {
            if !self.dormant.is_empty() {
                self.answer_doorbells();
            }
            self.awake().for_each(Connection::disarm);
            self.activate_readable();
        }
    }

    /// Clears them all. A peer that rings has lowered our flag, so its ring cannot stay dormant.
    fn answer_doorbells(&mut self) {
        let mut rung = [EpollEvent::empty(); 64];
        let mut count = rung.len();
        while count == rung.len() {
            count = self.shared.epoll.wait(&mut rung, EpollTimeout::ZERO).unwrap_or(0);
            let ids = rung[..count].iter().map(|event| event.data() as u32);
            self.active.extend(ids.filter_map(|id| self.dormant.remove(&id)));
        }
    }

    fn awake(&self) -> impl Iterator<Item = &Connection> {
        self.active.iter().chain(&self.idle).map(|entry| &*entry.connection)
    }

    /// After a sleep, the ring that ended it must not wait for its turn.
    #[cold]
    fn activate_readable(&mut self) {
        self.active.extend(self.idle.extract_if(.., |entry| entry.connection.readable()));
    }

    /// Forgets dropped channels, which unmaps their rings.
    #[inline]
    fn sweep(&mut self) {
        if self.shared.has_closed.load(Relaxed) {
            self.forget_closed();
        }
    }

    #[cold]
    fn forget_closed(&mut self) {
        self.shared.has_closed.store(false, Relaxed);
        self.active.retain(|entry| !entry.connection.is_closed());
        self.idle.retain(|entry| !entry.connection.is_closed());
        self.dormant.retain(|_, entry| !entry.connection.is_closed());
        self.turns.retain(|_, turns| Arc::strong_count(turns) > 1);
    }

    fn open(
        &mut self,
        peer: &Peer,
        id: ChannelId,
        ticket: &Ticket,
        side: usize,
    ) -> Result<Box<dyn Channel>, Refusal> {
        self.sweep();
        let turns = self.turns.entry(peer.identity.process).or_default().clone();
        let channel = RingChannel::open(ticket, id, side, &self.shared, turns)?;
        // Another thread may be asleep on the iface already, and will not arm it again.
        if self.armed && channel.connection.arm() {
            channel.own_bell.ring();
        }
        self.active.push(Entry { connection: channel.connection.clone(), id, empty_polls: 0 });
        Ok(Box::new(channel))
    }
}

impl Channels for Rings {
    fn offer(
        &mut self,
        peer: &Peer,
        id: ChannelId,
        _: Option<OwnedFd>,
    ) -> Result<(Box<dyn Channel>, Ticket), Refusal> {
        let ticket = connection::new_ticket()?;
        Ok((self.open(peer, id, &ticket, 0)?, ticket))
    }

    fn accept(
        &mut self,
        peer: &Peer,
        id: ChannelId,
        _: Option<OwnedFd>,
        ticket: Ticket,
    ) -> Result<Box<dyn Channel>, Refusal> {
        self.open(peer, id, &ticket, 1)
    }
}

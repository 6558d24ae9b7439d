//! A worker's connections, and the ends of their lives.

use std::{
    collections::{VecDeque, hash_map::Entry},
    ops::{Index, IndexMut},
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use foldhash::HashMap;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use slab::Slab;

use super::{connection::Connection, introduction::Probed, lanes::Lanes};
use crate::{
    Counters, Error, ErrorKind, Operation, PeerId, Result, WaitsFor,
    base::{ConnId, RequestId, Spares, StepCounter, WINDOWS},
    lane::{Ifaces, Sent},
    memory::{Domains, StagingPool},
    request::{
        About, ConnectionCounters, Continuation, Link, Outcome, Requests, Subject, UserOperation,
    },
    sys::{EventSender, Topic, Watched, Watcher},
};

/// News for the layers above, which the worker routes before it is unlocked.
pub(crate) enum PeerEvent {
    Opened(ConnId),
    /// The connection, or its control socket, has failed.
    Broken(ConnId),
    /// A packet has left, or never will.
    Sent(Continuation, Result<()>),
}

/// The connections by id. Those that have been forgotten give `None`.
#[derive(Default)]
pub(crate) struct Connections {
    /// With their serial numbers, so that a look-up touches nothing else.
    all: Slab<(u32, Connection)>,
    last_serial: u32,
    /// How many that have not ended lead to each peer.
    live: HashMap<PeerId, usize>,
    pub steps: StepCounter,
}

impl Connections {
    /// The id that the next connection must be inserted with.
    pub(super) fn next_id(&mut self) -> ConnId {
        self.last_serial = self.last_serial.wrapping_add(1);
        ConnId { index: self.all.vacant_key() as u32, serial: self.last_serial }
    }

    pub(super) fn insert(&mut self, connection: Connection) {
        let id = connection.link.id;
        *self.live.entry(connection.link.peer).or_default() += 1;
        let index = self.all.insert((id.serial, connection));
        debug_assert_eq!(index, id.index as usize);
    }

    /// Says whether it had not ended before.
    fn end(&mut self, id: ConnId, why: Error) -> bool {
        let (peer, is_news) = (self[id].link.peer, self[id].link.end.set(why).is_ok());
        if is_news && let Entry::Occupied(mut live) = self.live.entry(peer) {
            *live.get_mut() -= 1;
            if *live.get() == 0 {
                live.remove();
            }
        }
        is_news
    }

    /// Whether one that has not ended leads to this peer.
    pub(crate) fn reach(&self, peer: PeerId) -> bool {
        self.live.contains_key(&peer)
    }

    /// One that leads to this peer.
    pub(crate) fn to(&self, peer: PeerId) -> Option<&Connection> {
        self.all.iter().map(|(_, (_, conn))| conn).find(|conn| conn.link.peer == peer)
    }

    /// Whether one that has not ended leads to another peer.
    pub(crate) fn reach_other_than(&self, peer: PeerId) -> bool {
        self.live.len() > usize::from(self.reach(peer))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    fn remove(&mut self, id: ConnId) -> Connection {
        self.all.remove(id.index as usize).1
    }

    /// The connection that has this index now.
    #[inline]
    pub(crate) fn at(&self, index: usize) -> Option<ConnId> {
        self.all.get(index).map(|&(serial, _)| ConnId { index: index as u32, serial })
    }

    #[inline]
    pub(crate) fn get(&self, id: ConnId) -> Option<&Connection> {
        self.all.get(id.index as usize).filter(|(serial, _)| *serial == id.serial).map(|it| &it.1)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, id: ConnId) -> Option<&mut Connection> {
        let found = self.all.get_mut(id.index as usize);
        found.filter(|(serial, _)| *serial == id.serial).map(|it| &mut it.1)
    }

    /// The connection, if it takes new operations.
    #[inline]
    pub(crate) fn open(&mut self, link: &Link) -> Result<&mut Connection> {
        let conn = self.get_mut(link.id).ok_or_else(|| link.gone())?;
        conn.require_open()?;
        Ok(conn)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.all.iter().inspect(|_| self.steps.step()).map(|(_, (_, connection))| connection)
    }

    /// Says whether any staging pool still has memory.
    pub(crate) fn expire_staging(&mut self) -> bool {
        self.all.iter_mut().fold(false, |any, (_, (_, conn))| {
            any | conn.staging.expire() | conn.long_staging.expire()
        })
    }

    pub(crate) fn ids(&self) -> Vec<ConnId> {
        self.iter().map(|connection| connection.link.id).collect()
    }
}

/// For an id that is known to be live.
impl Index<ConnId> for Connections {
    type Output = Connection;

    #[inline]
    fn index(&self, id: ConnId) -> &Connection {
        let (serial, connection) = &self.all[id.index as usize];
        debug_assert_eq!(*serial, id.serial);
        connection
    }
}

impl IndexMut<ConnId> for Connections {
    #[inline]
    fn index_mut(&mut self, id: ConnId) -> &mut Connection {
        let (serial, connection) = &mut self.all[id.index as usize];
        debug_assert_eq!(*serial, id.serial);
        connection
    }
}

pub(crate) struct Peers {
    pub connections: Connections,
    /// Connections are made of these, and use their endpoints.
    pub ifaces: Ifaces,
    pub lanes: Lanes,
    /// The kinds of message that new peers are told to hold back.
    pub is_congested: [bool; WINDOWS],
    pub(super) domains: Arc<Domains>,
    pub(super) id: PeerId,
    pub(super) watcher: Watcher,
    pub(super) events: VecDeque<PeerEvent>,
    pub(super) probes: EventSender<Probed>,
    /// The packets whose payload a channel is still reading.
    pub(super) pending_sends: Slab<(Arc<Link>, Sent)>,
    pub(super) spares: Spares,
    /// The connections that have packets to send or a close to carry on.
    polled: Vec<ConnId>,
    /// An error that nobody will read, of a connection that was forgotten before a flush.
    unflushed: Option<Error>,
    /// The sums over the connections that have been forgotten.
    forgotten: ConnectionCounters,
}

/// A clean close is a success for those who wait for the end.
fn ending(end: &Error) -> Result<Outcome> {
    if end.kind() == ErrorKind::Closed { Ok(Outcome::NONE) } else { Err(end.clone()) }
}

impl Peers {
    pub(crate) fn new(
        (domains, id): (&Arc<Domains>, PeerId),
        watcher: Watcher,
        (ifaces, lanes): (Ifaces, Lanes),
        probes: EventSender<Probed>,
    ) -> Self {
        let (connections, events, pending_sends, spares, polled) = Default::default();
        let (domains, is_congested, unflushed) = (domains.clone(), [false; WINDOWS], None);
        Self {
            forgotten: ConnectionCounters::new(domains.transports.len()),
            connections,
            ifaces,
            lanes,
            is_congested,
            domains,
            id,
            watcher,
            events,
            probes,
            pending_sends,
            spares,
            polled,
            unflushed,
        }
    }

    /// What the peers know this worker by.
    pub(crate) fn own_id(&self) -> PeerId {
        self.id
    }

    #[inline(always)]
    pub(crate) fn is_settled(&self) -> bool {
        self.events.is_empty()
    }

    pub(crate) fn next_event(&mut self) -> Option<PeerEvent> {
        self.events.pop_front()
    }

    /// Has each poll look at this connection, until [`Self::stop_polling_if_idle`] finds it idle.
    pub(crate) fn keep_polling(&mut self, id: ConnId) {
        if let Some(conn) = self.connections.get_mut(id)
            && !std::mem::replace(&mut conn.is_polled, true)
        {
            self.polled.push(id);
        }
        self.ifaces.mark_needs_progress();
    }

    #[inline(always)]
    pub(crate) fn polled(&self) -> &[ConnId] {
        &self.polled
    }

    /// Says whether it removed the connection at this place in [`Self::polled`].
    pub(crate) fn stop_polling_if_idle(&mut self, at: usize) -> bool {
        let is_idle = self.connections.get_mut(self.polled[at]).is_none_or(|conn| {
            let is_closing = conn.closing.needs_polling(!conn.order.is_idle());
            conn.is_polled = is_closing || !conn.lane.queue.is_empty();
            !conn.is_polled
        });
        if is_idle {
            self.polled.swap_remove(at);
        }
        is_idle
    }

    /// Marks a connection as failed. It is safe to call at any point, since an event tears it down.
    pub(crate) fn break_connection(&mut self, id: ConnId, cause: Error) {
        if self.connections.get_mut(id).is_some_and(|conn| conn.closing.on_failure(cause)) {
            self.events.push_back(PeerEvent::Broken(id));
        }
    }

    /// Like [`Self::break_connection`], for a failure of the control socket.
    pub(crate) fn break_control(&mut self, id: ConnId, cause: Error) {
        if self.connections[id].closing.on_control_failure(cause) {
            self.events.push_back(PeerEvent::Broken(id));
        }
    }

    /// Like [`Self::break_connection`], for a failure of the channel. Once the connection has ended,
    /// that is only the peer letting go of it.
    #[cold]
    pub(crate) fn break_channel(&mut self, id: ConnId, cause: Error) {
        match self.connections[id].has_ended() {
            true => self.connections[id].lane.close(),
            false => self.break_connection(id, cause),
        }
    }

    /// Breaks the connection if its peer's process has exited, and says whether it has.
    pub(crate) fn check_exit(&mut self, id: ConnId) -> bool {
        let has_exited = |pidfd: &mut Watched<OwnedFd>| {
            poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
        };
        let has_exited = self.connections[id].exit.take_if(has_exited).is_some();
        if has_exited {
            self.break_control(id, Error::new(ErrorKind::PeerFailed, "its process has ended"));
        }
        has_exited
    }

    /// Records why a connection has ended, and says whether that is news.
    pub(crate) fn end(&mut self, requests: &mut Requests, id: ConnId, end: &Error) -> bool {
        if !self.connections.end(id, end.clone()) {
            return false;
        }
        let conn = &mut self.connections[id];
        let text = || format!("the connection with {} has ended: {end}", conn.link.name);
        requests.wakeups.log(Topic::Connection, Some(conn.link.peer), text);
        conn.drop_endpoints();
        (conn.staging, conn.long_staging) = (StagingPool::default(), StagingPool::long());
        conn.waiting.drain().for_each(|request| requests.complete(request, ending(end)));
        let unsent = conn.lane.queue.drain(..);
        self.events
            .extend(unsent.map(|packet| PeerEvent::Sent(packet.sent.then, Err(end.clone()))));
        true
    }

    pub(crate) fn forget(&mut self, id: ConnId) {
        let mut conn = self.connections.remove(id);
        self.lanes.remove(id, &conn.network);
        conn.order.note_replays();
        self.unflushed = self.unflushed.take().or_else(|| conn.order.first_orphan());
        conn.lane.close();
        let counters = conn.all_counters();
        self.forgotten.merge(&counters);
        let _ = conn.link.final_counters.set(counters.read(&self.domains));
    }

    /// The sums over all connections that there have been.
    pub(crate) fn total_counters(&self) -> Counters {
        let mut total = self.forgotten.clone();
        self.connections.iter().for_each(|conn| total.merge(&conn.all_counters()));
        total.read(&self.domains)
    }

    /// Drops what the transports were still using. They have been closed.
    pub(crate) fn release_memory(&mut self) {
        self.polled.clear();
        self.pending_sends.clear();
    }

    /// Opens a request that ends when the connection does.
    pub(crate) fn when_ended(&mut self, requests: &mut Requests, link: &Link) -> RequestId {
        let about = About::new(Operation::Close, WaitsFor::Close, Some(link.peer));
        let request = requests.open(about, Subject::End(link.id));
        match link.end.get() {
            Some(end) => requests.complete(request, ending(end)),
            None => _ = self.connections[link.id].waiting.insert(request),
        }
        request
    }

    pub(crate) fn withdraw_wait_for_end(&mut self, id: ConnId, request: RequestId) {
        self.connections[id].waiting.remove(&request);
    }

    pub(crate) fn flush(&mut self, requests: &mut Requests, link: &Link) -> RequestId {
        match self.connections.get_mut(link.id) {
            Some(conn) => conn.flush(requests),
            None if link.gone().kind() == ErrorKind::Closed => self.flush_forgotten(requests),
            None => self.when_ended(requests, link),
        }
    }

    fn flush_forgotten(&mut self, requests: &mut Requests) -> RequestId {
        requests.open_ended(self.unflushed.take().map_or(Ok(Outcome::NONE), Err))
    }

    /// Starts the flushes that make up one of the whole worker.
    pub(crate) fn flush_all(&mut self, requests: &mut Requests) -> Vec<RequestId> {
        let mut flushes = vec![self.flush_forgotten(requests)];
        self.connections.all.iter_mut().for_each(|(_, (_, conn))| conn.order.note_replays());
        // A peer that died with nothing of ours in flight is no failure of the whole worker.
        let busy =
            self.connections.all.iter_mut().filter(|(_, (_, conn))| conn.order.needs_flush());
        flushes.extend(busy.map(|(_, (_, conn))| conn.flush(requests)));
        flushes
    }

    /// The user has read this operation's error, so no flush must report it.
    pub(crate) fn forget_error(&mut self, UserOperation { conn, epoch, request }: UserOperation) {
        if let Some(conn) = self.connections.get_mut(conn) {
            conn.order.forget_error(epoch, request);
        }
    }

    /// Nobody can read this operation's error any more, so the next flush must report it.
    pub(crate) fn orphan_error(&mut self, operation: UserOperation, error: Option<&Error>) {
        match self.connections.get_mut(operation.conn) {
            Some(conn) => conn.order.orphan_error(operation.epoch, operation.request),
            None => self.unflushed = self.unflushed.take().or(error.cloned()),
        }
    }
}

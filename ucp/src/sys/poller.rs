//! The `epoll` set in which a context's service thread sleeps, and the descriptors in it.

use std::{
    ops::{Deref, DerefMut},
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use ferrolane_net::Watch;
use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
    eventfd::{EfdFlags, EventFd},
};

use crate::{Error, Result, uct::fork::Withheld};

/// The epoll data of the order to stop. No worker has number 0.
const STOP: u64 = 0;

/// A descriptor that has become ready.
#[derive(Clone, Copy)]
pub(crate) struct ReadyFd {
    pub worker: u32,
    pub source: FdKind,
    pub index: usize,
}

pub(crate) struct Poller {
    epoll: Arc<Epoll>,
    stop: EventFd,
    last_worker: AtomicU32,
}

impl Poller {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let failed = |cause| Error::os("start the service thread", cause);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed)?;
        let stop = EventFd::from_flags(EfdFlags::EFD_CLOEXEC).map_err(failed)?;
        epoll.add(&stop, EpollEvent::new(EpollFlags::EPOLLIN, STOP)).map_err(failed)?;
        Ok(Arc::new(Self { epoll: Arc::new(epoll), stop, last_worker: AtomicU32::new(0) }))
    }

    /// Makes the watcher of a new worker, with a number of its own.
    pub(crate) fn watcher(self: &Arc<Self>) -> Watcher {
        Watcher { poller: self.clone(), worker: self.last_worker.fetch_add(1, Relaxed) + 1 }
    }

    /// Makes [`Self::poll`] return `false`, and says whether that worked.
    pub(crate) fn stop(&self) -> bool {
        self.stop.write(1).is_ok()
    }

    /// Passes each ready descriptor to `handle`, and says whether to go on.
    pub(crate) fn poll(&self, may_sleep: bool, mut handle: impl FnMut(ReadyFd)) -> bool {
        let mut events = [EpollEvent::empty(); 64];
        let timeout = if may_sleep { EpollTimeout::NONE } else { EpollTimeout::ZERO };
        // With a valid descriptor and buffer, the one possible error is a signal.
        let count = self.epoll.wait(&mut events, timeout).unwrap_or(0);
        for data in events[..count].iter().map(EpollEvent::data) {
            if data == STOP {
                return false;
            }
            let kind = (data as u32 >> INDEX_BITS) as u8;
            let source = zerocopy::try_transmute!(kind).expect("`Watcher::event` made the data");
            let index = data as usize & ((1 << INDEX_BITS) - 1);
            handle(ReadyFd { worker: (data >> 32) as u32, source, index });
        }
        true
    }
}

/// The role of a descriptor in its worker. An event may be stale, so handlers take it only as a
/// hint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, zerocopy::TryFromBytes)]
#[repr(u8)]
pub(crate) enum FdKind {
    Takeover,
    Housekeeping,
    Iface,
    Listener,
    /// A socket in mid-handshake that a listener has accepted.
    Incoming,
    /// Any socket of a dial.
    Outgoing,
    HandshakeTimer,
    Control,
    /// The control streams are due for a tick.
    LaneTimer,
    Exit,
}

/// The low bits of the epoll data hold the index. The kind and then the worker's number lie above.
const INDEX_BITS: u32 = 28;

/// Adds one worker's descriptors to the [`Poller`].
#[derive(Clone)]
pub(crate) struct Watcher {
    poller: Arc<Poller>,
    worker: u32,
}

impl Watcher {
    pub(crate) fn worker(&self) -> u32 {
        self.worker
    }

    fn event(&self, kind: FdKind, index: usize, flags: EpollFlags) -> EpollEvent {
        let data = (u64::from(self.worker) << 32) | ((kind as u64) << INDEX_BITS);
        EpollEvent::new(flags, data | index as u64)
    }

    /// With this a stream adds its sockets by itself.
    pub(crate) fn for_stream(&self, kind: FdKind, index: usize) -> Watch {
        Watch(self.poller.epoll.clone(), self.event(kind, index, EpollFlags::empty()).data())
    }

    /// Asks for one event from a descriptor that somebody else owns.
    pub(crate) fn watch_once(&self, fd: impl AsFd, kind: FdKind) -> nix::Result<()> {
        let mut event = self.event(kind, 0, EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT);
        let epoll = &self.poller.epoll;
        epoll.modify(&fd, &mut event).or_else(|_| epoll.add(&fd, event))
    }

    /// Reports `inner` for as long as it is readable.
    pub(crate) fn watch<T: AsFd>(
        &self,
        inner: T,
        kind: FdKind,
        index: usize,
    ) -> Result<Watched<T>> {
        let flags = EpollFlags::EPOLLIN;
        self.poller
            .epoll
            .add(&inner, self.event(kind, index, flags))
            .map_err(|cause| Error::os("watch a descriptor", cause))?;
        let _withheld = Withheld::new(inner.as_fd());
        Ok(Watched { _withheld, inner, watcher: self.clone(), state: (kind, index, flags) })
    }
}

/// A descriptor that the service thread watches.
///
/// Dropping it removes the descriptor from the `epoll` set. Closing alone would not do that while
/// another process holds a copy.
pub(crate) struct Watched<T: AsFd> {
    _withheld: Withheld,
    inner: T,
    watcher: Watcher,
    state: (FdKind, usize, EpollFlags),
}

impl<T: AsFd> Watched<T> {
    pub(crate) fn relabel(&mut self, kind: FdKind, index: usize) {
        self.update((kind, index, self.state.2));
    }

    pub(crate) fn set_interest(&mut self, flags: EpollFlags) {
        self.update((self.state.0, self.state.1, flags));
    }

    fn update(&mut self, state: (FdKind, usize, EpollFlags)) {
        if std::mem::replace(&mut self.state, state) != state {
            let mut event = self.watcher.event(state.0, state.1, state.2);
            // Changing a registration that exists allocates nothing, so it cannot fail.
            let _ = self.watcher.poller.epoll.modify(&self.inner, &mut event);
        }
    }
}

impl<T: AsFd> Deref for Watched<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsFd> DerefMut for Watched<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

impl<T: AsFd> Drop for Watched<T> {
    fn drop(&mut self) {
        let _ = self.watcher.poller.epoll.delete(&self.inner);
    }
}

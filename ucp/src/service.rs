//! A context's service thread. It sleeps in `epoll`, handles control sockets, and drives the
//! engines that no caller is polling.

use std::{
    ops::{Deref, DerefMut},
    os::fd::AsFd,
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
    eventfd::{EfdFlags, EventFd},
};
use parking_lot::Mutex;

use crate::{
    Error, Result,
    engine::Core,
    fork::{Generation, Withheld},
    uct::start_thread,
};

/// How long it goes on polling after the last sign of work, since more tends to follow.
const LINGER: Duration = Duration::from_micros(100);
/// The epoll data of the order to stop. No worker has number 0.
const STOP: u64 = 0;

/// What a descriptor is to its engine. An event may be stale, so handlers take it as a hint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Takeover,
    Housekeeping,
    Iface,
    Listener,
    Handshake,
    Control,
    Exit,
}

impl Source {
    const ALL: [Self; 7] = [
        Self::Takeover,
        Self::Housekeeping,
        Self::Iface,
        Self::Listener,
        Self::Handshake,
        Self::Control,
        Self::Exit,
    ];
    /// The low bits of the epoll data hold the index; the source and the worker lie above.
    const INDEX_BITS: u32 = 28;
}

struct Poller {
    epoll: Epoll,
    stop: EventFd,
    engines: Mutex<HashMap<u32, Weak<Core>>>,
    last_worker: AtomicU32,
}

pub(crate) struct Service {
    poller: Arc<Poller>,
    thread: Option<JoinHandle<()>>,
    generation: Generation,
}

impl Service {
    pub(crate) fn start() -> Result<Self> {
        let failed = |cause| Error::os("start the service thread", cause);
        let poller = Arc::new(Poller {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed)?,
            stop: EventFd::from_flags(EfdFlags::EFD_CLOEXEC).map_err(failed)?,
            engines: Mutex::default(),
            last_worker: AtomicU32::new(0),
        });
        poller
            .epoll
            .add(&poller.stop, EpollEvent::new(EpollFlags::EPOLLIN, STOP))
            .map_err(failed)?;
        let served = poller.clone();
        let thread = start_thread("ferrolane-service", move || served.serve())
            .map_err(|cause| Error::os("start the service thread", cause))?;
        Ok(Self { poller, thread: Some(thread), generation: Generation::current() })
    }

    /// Makes room for one more engine.
    pub(crate) fn watcher(&self) -> Watcher {
        let worker = self.poller.last_worker.fetch_add(1, Ordering::Relaxed) + 1;
        Watcher { poller: self.poller.clone(), worker }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if !self.generation.is_current() {
            // The thread is the parent's, and so is the descriptor that would stop it.
            return std::mem::forget(self.thread.take());
        }
        let elsewhere = |thread: &JoinHandle<()>| thread.thread().id() != thread::current().id();
        if self.poller.stop.write(1).is_ok()
            && let Some(thread) = self.thread.take().filter(elsewhere)
        {
            let _ = thread.join();
        }
    }
}

impl Poller {
    fn serve(&self) {
        let mut events = [EpollEvent::empty(); 64];
        // The engines being driven, each with the time of its last sign of work.
        let mut driven: Vec<(Arc<Core>, Instant)> = Vec::new();
        loop {
            let timeout = if driven.is_empty() { EpollTimeout::NONE } else { EpollTimeout::ZERO };
            // With a valid descriptor and buffer, the one possible error is a signal.
            let count = self.epoll.wait(&mut events, timeout).unwrap_or(0);
            for data in events[..count].iter().map(EpollEvent::data) {
                if data == STOP {
                    return;
                }
                let core = self.engines.lock().get(&((data >> 32) as u32)).and_then(Weak::upgrade);
                let source = Source::ALL[(data as u32 >> Source::INDEX_BITS) as usize];
                let index = data as usize & ((1 << Source::INDEX_BITS) - 1);
                if let Some(core) = core
                    && core.lock_as_visitor().on_event(source, index)
                    && !driven.iter().any(|(other, _)| Arc::ptr_eq(other, &core))
                {
                    driven.push((core, Instant::now()));
                }
            }
            let mut idle = true;
            driven.retain_mut(|(core, last_work)| {
                let Some(worked) = core.lock_as_visitor().drive(last_work.elapsed() >= LINGER)
                else {
                    return false;
                };
                if worked {
                    (*last_work, idle) = (Instant::now(), false);
                }
                true
            });
            if idle && !driven.is_empty() {
                thread::yield_now();
            }
        }
    }
}

/// One engine's door to the service thread.
#[derive(Clone)]
pub(crate) struct Watcher {
    poller: Arc<Poller>,
    worker: u32,
}

impl Watcher {
    /// Sends events to this engine from now on, or to none.
    pub(crate) fn deliver_to(&self, core: Option<Weak<Core>>) {
        let mut engines = self.poller.engines.lock();
        match core {
            Some(core) => engines.insert(self.worker, core),
            None => engines.remove(&self.worker),
        };
    }

    fn event(&self, source: Source, index: usize, flags: EpollFlags) -> EpollEvent {
        let data = (u64::from(self.worker) << 32) | ((source as u64) << Source::INDEX_BITS);
        EpollEvent::new(flags, data | index as u64)
    }

    /// Asks for one event from a descriptor that somebody else owns.
    pub(crate) fn watch_once(&self, fd: impl AsFd, source: Source) -> nix::Result<()> {
        let mut event = self.event(source, 0, EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT);
        let epoll = &self.poller.epoll;
        epoll.modify(&fd, &mut event).or_else(|_| epoll.add(&fd, event))
    }

    /// Reports `inner` for as long as it is readable.
    pub(crate) fn watch<T: AsFd>(
        &self,
        inner: T,
        source: Source,
        index: usize,
    ) -> Result<Watched<T>> {
        let flags = EpollFlags::EPOLLIN;
        self.poller
            .epoll
            .add(&inner, self.event(source, index, flags))
            .map_err(|cause| Error::os("watch a descriptor", cause))?;
        let _withheld = Withheld::new(inner.as_fd());
        Ok(Watched { _withheld, inner, watcher: self.clone(), state: (source, index, flags) })
    }
}

/// A descriptor that the service thread watches.
///
/// Closing alone would not end the watch while another process holds a copy.
pub(crate) struct Watched<T: AsFd> {
    _withheld: Withheld,
    inner: T,
    watcher: Watcher,
    state: (Source, usize, EpollFlags),
}

impl<T: AsFd> Watched<T> {
    pub(crate) fn relabel(&mut self, source: Source, index: usize) {
        self.update((source, index, self.state.2));
    }

    pub(crate) fn set_interest(&mut self, flags: EpollFlags) {
        self.update((self.state.0, self.state.1, flags));
    }

    fn update(&mut self, state: (Source, usize, EpollFlags)) {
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

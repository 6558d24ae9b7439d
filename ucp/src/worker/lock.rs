//! The engine's lock, and what happens when it is given up.

use std::{
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Instant,
};

use parking_lot::{Condvar, Mutex};

use super::{
    driver::Takeover,
    engine::{Descriptors, Engine},
    service::Service,
};
use crate::{
    PeerId, Result,
    keys::KeyEvent,
    lane::IfaceEvent,
    memory::{Domains, Exposer, Storage},
    peer::{Probed, Resolved},
    sys::{BiasedMutex, EventHandler, FdKind, Guard, Interfaces},
    transfer::{FileChunk, FileJobsEnded},
};

/// An engine behind its lock.
pub(crate) struct Core {
    engine: BiasedMutex<Engine>,
    takeover: Arc<Takeover>,
}

/// `parking_lot` allocates its wait queues when a thread first parks. Without this, that would be in
/// whichever operation first finds the service thread inside the lock.
fn prepare_for_contention() {
    Condvar::new().wait_until(&mut Mutex::new(()).lock(), Instant::now());
}

impl Core {
    pub(crate) fn start(
        domains: &Arc<Domains>,
        interfaces: Arc<Interfaces>,
        service: &Service,
        id: PeerId,
    ) -> Result<Arc<Self>> {
        prepare_for_contention();
        let watcher = service.watcher();
        let descriptors = Descriptors::open(&watcher, domains, interfaces)?;
        let core = Arc::new_cyclic(|core| Self {
            takeover: descriptors.takeover(),
            engine: BiasedMutex::new(Engine::new(core, domains, id, descriptors)),
        });
        service.add(&watcher, &core);
        Ok(core)
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Locked<'_> {
        Locked(ManuallyDrop::new(self.engine.lock()))
    }

    /// For the library's own threads.
    pub(crate) fn lock_in_background(&self) -> Locked<'_> {
        Locked(ManuallyDrop::new(self.engine.lock_in_background()))
    }

    /// Handles a ready descriptor, and says whether the service thread should now drive the engine.
    pub(super) fn on_event(&self, kind: FdKind, index: usize) -> bool {
        let can_wait =
            kind == FdKind::Takeover && self.takeover.put_off(self.engine.look_at_owner());
        !can_wait && self.lock_in_background().on_event(kind, index)
    }

    /// Brings the result of background work to the engine, unless that has been shut down.
    fn visit<T: Default>(&self, apply: impl FnOnce(&mut Engine) -> T) -> T {
        let mut engine = self.lock_in_background();
        let engine = &mut *engine;
        if engine.is_shut_down() {
            return T::default();
        }
        let value = apply(engine);
        engine.io.requests.wakeups.wake_waiters();
        engine.settle();
        if engine.driver.is_armed() {
            engine.driver.wake_service(&mut engine.io.peers.ifaces);
        }
        value
    }
}

impl EventHandler<IfaceEvent> for Core {
    fn handle(&self, event: IfaceEvent) {
        self.visit(|Engine { io, .. }| io.tasks.unpark(io.peers.ifaces.on_event(event)));
    }
}

impl EventHandler<Probed> for Core {
    fn handle(&self, event: Probed) {
        self.visit(|engine| engine.io.peers.on_probed(event));
    }
}

impl EventHandler<Resolved> for Core {
    fn handle(&self, event: Resolved) {
        self.visit(|Engine { io, connector, .. }| {
            connector.on_resolved(&mut io.peers, &mut io.requests, event, Instant::now())
        });
    }
}

impl EventHandler<KeyEvent> for Core {
    fn handle(&self, event: KeyEvent) {
        self.visit(|Engine { io, .. }| io.keys.on_event(&mut io.peers, event));
    }
}

impl EventHandler<FileChunk> for Core {
    fn handle(&self, chunk: FileChunk) {
        self.visit(|Engine { io, transfers, .. }| transfers.on_file_chunk(io, chunk));
    }
}

impl EventHandler<FileJobsEnded> for Core {
    fn handle(&self, _: FileJobsEnded) {
        self.visit(Engine::on_file_jobs_ended);
    }
}

impl Exposer for Core {
    fn recall_freed(&self, storage: &Storage) -> usize {
        self.visit(|Engine { io, .. }| io.keys.recall_freed(&mut io.peers, storage))
    }
}

/// Wakers and warnings run the user's code, so they wait here until the lock is free.
pub(crate) struct Locked<'a>(ManuallyDrop<Guard<'a, Engine>>);

impl Locked<'_> {
    /// The same as dropping it, but the compiler cannot choose to make that a call.
    #[inline(always)]
    pub(crate) fn unlock(self) {
        // SAFETY: nothing uses the field after this, since the value is not dropped.
        unlock(unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) });
    }

    /// Unlocks without looking for queued work, for a caller that cannot have queued any.
    #[inline(always)]
    pub(crate) fn unlock_settled(self) {
        debug_assert!(self.is_settled() && self.io.requests.wakeups.is_empty());
        // SAFETY: nothing uses the field after this, since the value is not dropped.
        unsafe { ManuallyDrop::drop(&mut ManuallyDrop::new(self).0) };
    }
}

impl Deref for Locked<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.0
    }
}

impl DerefMut for Locked<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.0
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: nothing uses the field after this.
        unlock(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

#[inline(always)]
fn unlock(engine: Guard<'_, Engine>) {
    let clean = engine.is_settled()
        & !engine.io.peers.ifaces.needs_progress()
        & engine.io.requests.wakeups.is_empty();
    if !clean || engine.receiver.mailboxes.handlers.needs_dispatch() {
        leave(engine);
    }
}

#[inline(never)]
fn leave(mut engine: Guard<'_, Engine>) {
    engine.settle();
    engine.keep_driven();
    engine.receiver.mailboxes.handlers.dispatch_in_background();
    let wake = engine.io.requests.wakeups.take();
    drop(engine);
    wake();
}

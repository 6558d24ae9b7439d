//! The engine's lock, and what happens when it is given up.

use std::{
    mem::take,
    ops::{Deref, DerefMut},
    sync::{Arc, Weak},
    task::Waker,
};

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use super::Engine;
use crate::{Context, PeerId, Result, warn::warn};

/// An engine behind its lock.
pub(crate) struct Core(Mutex<Engine>);

impl Core {
    pub(crate) fn start(context: &Context, id: PeerId) -> Result<Arc<Self>> {
        let watcher = context.service.watcher();
        let (domains, interfaces) = (context.domains.clone(), context.interfaces.clone());
        let engine = Engine::new(domains, interfaces, id, watcher.clone())?;
        let core =
            Arc::new_cyclic(|this| Self(Mutex::new(Engine { this: this.clone(), ..engine })));
        watcher.deliver_to(Some(Arc::downgrade(&core)));
        Ok(core)
    }

    #[inline]
    pub(crate) fn lock(&self) -> Locked<'_> {
        Locked(Some(self.0.lock()))
    }

    /// Brings the result of a chore to an engine, if it still runs.
    pub(super) fn visit(core: &Weak<Self>, apply: impl FnOnce(&mut Engine)) {
        let Some(core) = core.upgrade() else { return };
        let mut engine = core.lock();
        if !engine.shut_down {
            apply(&mut engine);
            engine.reconsider();
            engine.settle();
            engine.rouse();
        }
    }
}

/// Wakers and warnings run the user's code, so they wait here until the lock is free.
pub(crate) struct Locked<'a>(Option<MutexGuard<'a, Engine>>);

impl Deref for Locked<'_> {
    type Target = Engine;

    #[inline]
    fn deref(&self) -> &Engine {
        self.0.as_ref().expect("it is emptied only when dropped")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Engine {
        self.0.as_mut().expect("it is emptied only when dropped")
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        let clean = self.is_settled()
            && !self.driver.stirred
            && self.wakers.is_empty()
            && self.warnings.is_empty()
            && !self.mailboxes.needs_dispatcher();
        if !clean {
            self.leave();
        }
    }
}

impl Locked<'_> {
    fn leave(&mut self) {
        self.settle();
        self.keep_driven();
        self.dispatch_in_background();
        let wakers: SmallVec<[Waker; 8]> = self.wakers.drain(..).collect();
        let warnings = take(&mut self.warnings);
        self.0 = None;
        warnings.iter().for_each(|message| warn(message));
        wakers.into_iter().for_each(Waker::wake);
    }
}

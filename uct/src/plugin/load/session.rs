//! What an iface of a plugin shares with its endpoints and channels, and how they end together.
//!
//! When the plugin reports that the iface is broken, as it does after a panic, its completions may
//! never come. Closing the iface proves that it touches no more memory, and only then do the
//! pending operations fail.

use std::{cell::UnsafeCell, ffi::c_void, sync::Arc, thread::JoinHandle};

use slab::Slab;

use super::{
    log,
    md::{Domain, Handle},
    progress::Progress,
    reply::Reply,
};
use crate::{ChannelId, Error, ErrorKind, Event, Posted, Result, Token, plugin::abi::*};

/// An endpoint, or a channel and its id.
type Member = (Handle, Option<ChannelId>);

pub(super) struct Session {
    /// For operations.
    pub reply: Reply,
    pub progress: Progress,
    /// From then on the plugin's objects are closed, or about to be.
    pub ended: Option<Error>,
    pub domain: Arc<Domain>,
    iface: Option<Handle>,
    members: Slab<Member>,
    /// The thread that is closing a broken iface, which may block.
    closer: Option<JoinHandle<()>>,
    /// What was pending at the end has been failed. Looking again would slow every later poll.
    is_drained: bool,
}

#[derive(Clone)]
pub(super) struct Shared(Arc<SessionCell>);

struct SessionCell(UnsafeCell<Session>);

// SAFETY: `Plugin::load` demands one thread at a time, and the reply's pointer lasts for one call.
unsafe impl Send for SessionCell {}
// SAFETY: as above.
unsafe impl Sync for SessionCell {}

impl Shared {
    pub(super) fn new(domain: Arc<Domain>, iface: Handle) -> Self {
        let (reply, ended, members, closer) = Default::default();
        let (progress, iface) = (Progress::new(), Some(iface));
        let session =
            Session { reply, progress, ended, domain, iface, members, closer, is_drained: false };
        Self(Arc::new(SessionCell(UnsafeCell::new(session))))
    }

    /// Each call of the contract takes this once.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the worker's lock is what excludes others")]
    pub(super) fn get(&self) -> &mut Session {
        // SAFETY: `Plugin::load` demands that calls on an iface and its members never overlap.
        unsafe { &mut *self.0.0.get() }
    }

    #[inline(always)]
    pub(super) fn live(&self) -> Result<&mut Session> {
        let session = self.get();
        match &session.ended {
            None => Ok(session),
            Some(cause) => Err(clone_cause(cause)),
        }
    }

    pub(super) fn join(&self, handle: *mut c_void, channel: Option<ChannelId>) -> Membership {
        let key = self.get().members.insert((Handle(handle), channel));
        Membership { session: self.clone(), handle: Handle(handle), key }
    }
}

#[cold]
#[inline(never)]
fn clone_cause(cause: &Error) -> Error {
    cause.clone()
}

/// An endpoint or a channel of the plugin, which is open for as long as the session is live.
pub(super) struct Membership {
    pub session: Shared,
    pub handle: Handle,
    key: usize,
}

impl Drop for Membership {
    fn drop(&mut self) {
        let session = self.session.get();
        if let Some(member) = session.members.try_remove(self.key)
            && session.ended.is_none()
        {
            session.close_member(member);
        }
    }
}

impl Session {
    /// Makes a call that is no operation, and returns its answers.
    pub(super) fn ask(&mut self, call: impl FnOnce(flp_reply) -> flp_status) -> Result<Reply> {
        let mut reply = Reply::default();
        match call(reply.lend()) {
            FLP_DONE => Ok(reply),
            status => Err(self.note_failure(status, reply.take_error())),
        }
    }

    /// Takes note of what became of an operation.
    #[inline(always)]
    pub(super) fn posted<T>(
        &mut self,
        status: flp_status,
        token: Token,
        value: T,
    ) -> Result<Posted<T>> {
        if status == FLP_DONE {
            return Ok(Posted::Done(value));
        }
        if status != FLP_PENDING && !self.may_have_started(status)? {
            return Ok(Posted::Full);
        }
        self.progress.pending.insert(token);
        Ok(Posted::Pending)
    }

    #[cold]
    #[inline(never)]
    fn may_have_started(&mut self, status: flp_status) -> Result<bool> {
        if status == FLP_AGAIN {
            return Ok(false);
        }
        let error = self.failure(status);
        if status == FLP_BROKEN { Ok(true) } else { Err(error) }
    }

    /// The error of a call that was lent the session's own reply.
    #[cold]
    #[inline(never)]
    pub(super) fn failure(&mut self, status: flp_status) -> Error {
        let error = self.reply.take_error();
        self.note_failure(status, error)
    }

    #[cold]
    #[inline(never)]
    pub(super) fn fail_progress(&mut self) {
        let error = self.progress.reply.take_error();
        self.note_failure(FLP_BROKEN, error);
    }

    fn note_failure(&mut self, status: flp_status, error: Error) -> Error {
        if status != FLP_BROKEN {
            return error;
        }
        let text = format!("{} is out of order in this worker: {error}", self.domain.name);
        log::submit(FLP_LOG_ERROR, text.clone());
        let error = Error::new(ErrorKind::Io, text);
        self.end(error.clone());
        error
    }

    fn end(&mut self, cause: Error) {
        if self.ended.is_none() {
            self.ended = Some(cause);
            self.members.iter().for_each(|(_, &member)| self.close_member(member));
        }
    }

    fn close_member(&self, (handle, channel): Member) {
        let table = &self.domain.table;
        if let Some(close) =
            if channel.is_some() { table.close_channel } else { table.close_endpoint }
        {
            // SAFETY: a member is closed when it leaves a live session, or when the session ends.
            unsafe { close(handle.0) }
        }
    }

    /// The progress of a session that has ended.
    #[cold]
    pub(super) fn wind_down(&mut self, events: &mut Vec<Event>) {
        events.extend(self.members.iter().filter_map(|(_, member)| member.1.map(Event::Readable)));
        if let Some(iface) = self.iface {
            // If no thread starts, the next progress tries again.
            let domain = self.domain.clone();
            let closing = move || close_iface(&domain, iface);
            self.closer = crate::start_thread("ferrolane-close", closing).ok();
            self.iface = self.iface.filter(|_| self.closer.is_none());
        } else if self.closer.as_ref().is_none_or(JoinHandle::is_finished)
            && let Some(cause) = &self.ended
            && !std::mem::replace(&mut self.is_drained, true)
        {
            let pending = self.progress.pending.drain();
            events.extend(pending.map(|token| Event::Completed(token, Err(cause.clone()))));
        }
    }

    /// Whether [`Self::wind_down`] has more to report.
    pub(super) fn is_winding_down(&self) -> bool {
        self.iface.is_some()
            || !(self.is_drained || self.progress.pending.is_empty())
            || self.members.iter().any(|(_, member)| member.1.is_some())
    }

    /// Returns once the plugin has closed everything.
    pub(super) fn close(&mut self) {
        self.end(Error::new(ErrorKind::Closed, "the plugin's iface was closed"));
        self.iface.take().into_iter().for_each(|iface| close_iface(&self.domain, iface));
        if let Some(closer) = self.closer.take() {
            // Nothing in that thread can panic.
            let _ = closer.join();
        }
    }
}

fn close_iface(domain: &Domain, iface: Handle) {
    if let Some(close) = domain.table.close_iface {
        // SAFETY: the session gives up the handle once, after its members are closed.
        unsafe { close(iface.0) }
    }
}

//! The reply that `progress` is lent: the only one that takes completions.

use std::ptr::{self, NonNull};

use super::{log, pending::Pending, reply::Reply};
use crate::{ChannelId, Event, Token, plugin::abi::*};

/// The reply comes first, so that its functions find the rest.
#[repr(C)]
pub(super) struct Progress {
    pub reply: Reply,
    /// It dangles between calls.
    events: NonNull<Vec<Event>>,
    pub pending: Pending,
}

impl Progress {
    pub(super) fn new() -> Self {
        let mut reply = Reply::default();
        reply.is_in_progress = true;
        Self { reply, events: NonNull::dangling(), pending: Pending::new() }
    }

    /// For one call, during which `events` is left alone.
    #[inline(always)]
    pub(super) fn lend(&mut self, events: &mut Vec<Event>) -> flp_reply {
        self.events = events.into();
        flp_reply(ptr::from_mut(self).cast())
    }
}

/// `None` for the reply of another call than `progress`.
///
/// # Safety
/// `reply` was lent for the call that is running on this thread.
#[inline(always)]
unsafe fn parts<'a>(reply: flp_reply) -> Option<(&'a mut Progress, &'a mut Vec<Event>)> {
    // SAFETY: the caller vouches for it, and only `Progress::new` sets the flag.
    unsafe {
        if !(*reply.0.cast::<Reply>()).is_in_progress {
            return None;
        }
        let progress = &mut *reply.0.cast::<Progress>();
        let events = progress.events.as_mut();
        Some((progress, events))
    }
}

pub(super) unsafe extern "C" fn completed(
    reply: flp_reply,
    token: u64,
    status: flp_status,
    value: u64,
) {
    // With no call on this path, it saves no registers and builds the event in its place.
    // SAFETY: the plugin passes the reply that it was lent.
    if let Some((progress, events)) = unsafe { parts(reply) }
        && let len = events.len()
        && status == FLP_DONE
        && let Some(place) = events.spare_capacity_mut().first_mut()
        && progress.pending.remove_quickly(Token(token))
    {
        place.write(Event::Completed(Token(token), Ok(value)));
        // SAFETY: that element has just been written.
        return unsafe { events.set_len(len + 1) };
    }
    // SAFETY: as above.
    unsafe { complete_slowly(reply, token, status, value) }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn complete_slowly(reply: flp_reply, token: u64, status: flp_status, value: u64) {
    // SAFETY: it is the reply that `completed` was given.
    if let Some((progress, events)) = unsafe { parts(reply) }
        && progress.pending.remove(Token(token))
    {
        let result = if status == FLP_DONE { Ok(value) } else { Err(progress.reply.take_error()) };
        return events.push(Event::Completed(Token(token), result));
    }
    let text = "a plugin completed an operation that was not pending, or outside `progress`";
    log::submit(FLP_LOG_ERROR, text.into());
}

/// Outside `progress` it is ignored: the next one says it again.
pub(super) unsafe extern "C" fn readable(reply: flp_reply, channel_id: u32) {
    // SAFETY: the plugin passes the reply that it was lent.
    if let Some((_, events)) = unsafe { parts(reply) } {
        events.push(Event::Readable(ChannelId(channel_id)));
    }
}

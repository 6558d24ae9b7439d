//! The reply that `progress` is lent: the only one that takes completions.

use std::ptr::{self, NonNull};

use super::{
    pending::Pending,
    reply::{HOST, Reply, stray_completion},
};
use crate::{ChannelId, Event, Token, plugin::abi::*};

static PROGRESSING: flp_host = flp_host { completed, readable, ..HOST };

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
        let reply = Reply::with(&PROGRESSING);
        Self { reply, events: NonNull::dangling(), pending: Pending::new() }
    }

    /// For one call, during which `events` is left alone.
    #[inline(always)]
    pub(super) fn lend(&mut self, events: &mut Vec<Event>) -> flp_reply {
        self.events = events.into();
        flp_reply(ptr::from_mut(self).cast())
    }
}

/// # Safety
/// `reply` is from [`Progress::lend`], for the call that is running on this thread.
#[inline(always)]
unsafe fn parts<'a>(reply: flp_reply) -> (&'a mut Progress, &'a mut Vec<Event>) {
    // SAFETY: the caller vouches for it.
    unsafe {
        let progress = &mut *reply.0.cast::<Progress>();
        let events = progress.events.as_mut();
        (progress, events)
    }
}

unsafe extern "C" fn completed(reply: flp_reply, token: u64, status: flp_status, value: u64) {
    // SAFETY: the plugin passes the reply through which it found this function.
    let (progress, events) = unsafe { parts(reply) };
    // With no call on this path, it saves no registers and builds the event in its place.
    let len = events.len();
    if status == FLP_DONE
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
    let (progress, events) = unsafe { parts(reply) };
    if !progress.pending.remove(Token(token)) {
        return stray_completion(reply, token, status, value);
    }
    let result = if status == FLP_DONE { Ok(value) } else { Err(progress.reply.take_error()) };
    events.push(Event::Completed(Token(token), result));
}

unsafe extern "C" fn readable(reply: flp_reply, channel_id: u32) {
    // SAFETY: the plugin passes the reply through which it found this function.
    unsafe { parts(reply) }.1.push(Event::Readable(ChannelId(channel_id)));
}

//! The functions of an iface.

use std::{
    ffi::{c_int, c_void},
    ops::Range,
    os::fd::AsRawFd,
    ptr,
};

use super::{
    hand_over,
    md::{attach, domain},
    quietly,
};
use crate::{
    Access, Device, Event, Iface, Memory, MemoryTypes, Peer, Query, Readiness, Scope, Setup,
    plugin::{abi::*, convert::lacking, panics::contain},
};

/// How soon an iface that panicked while arming is polled.
const RETRY_NS: i64 = 1_000_000;

pub(super) struct Held {
    iface: Box<dyn Iface>,
    /// Empty between calls.
    events: Vec<Event>,
}

/// # Safety
/// `iface` came from [`open`], is not closed, and is in no other call.
pub(super) unsafe fn borrow<'a>(iface: *mut c_void) -> &'a mut dyn Iface {
    // SAFETY: the caller vouches for it.
    unsafe { &mut *(*iface.cast::<Held>()).iface }
}

pub(super) unsafe extern "C" fn open(
    md: *mut c_void,
    iface: &mut *mut c_void,
    abilities: &mut flp_abilities,
    reply: flp_reply,
) -> flp_status {
    reply.answer(|| {
        // SAFETY: the host passes an open domain.
        let mut opened = unsafe { domain(md) }.open_iface()?;
        *abilities = opened.exporter().map_or(0, |_| FLP_EXPORTS);
        *iface = hand_over(Held { iface: opened, events: Vec::new() });
        Ok(FLP_DONE)
    })
}

pub(super) unsafe extern "C" fn address(iface: *mut c_void, reply: flp_reply) {
    // SAFETY: the host passes an open iface, under its lock.
    quietly(|| reply.add_bytes(&unsafe { borrow(iface) }.address()));
}

pub(super) unsafe extern "C" fn reach(
    iface: *mut c_void,
    peer: &flp_peer,
    scope: flp_scope,
    needs: flp_memory_types,
    reply: flp_reply,
) -> flp_status {
    let scope = Scope::from_c(scope);
    // SAFETY: the host passes an open iface, under its lock, and a peer that it holds.
    reply.answer(|| unsafe {
        let needs = MemoryTypes::from_bits(needs).ok_or_else(|| lacking("such memory type"))?;
        borrow(iface).reach(&Query { peer: &Peer::from_c(peer), scope, needs })?;
        Ok(FLP_DONE)
    })
}

pub(super) unsafe extern "C" fn export_through(
    iface: *mut c_void,
    memory: &flp_memory,
    access: flp_access,
    attachment: &mut *mut c_void,
    reply: flp_reply,
) -> flp_status {
    // SAFETY: the host passes an open iface, under its lock, and memory that outlives the key.
    reply.answer(|| unsafe {
        let exporter = borrow(iface).exporter().ok_or_else(|| lacking("exporter"))?;
        let (ticket, key) = exporter.export(&Memory::from_c(memory), Access::from_c(access))?;
        reply.add_ticket(&ticket);
        attach(key, attachment, reply)
    })
}

pub(super) unsafe extern "C" fn prepare(iface: *mut c_void, device: &flp_device) -> *mut c_void {
    // SAFETY: the host passes an open iface, under its lock.
    contain(|| unsafe { borrow(iface) }.prepare(Device::from_c(device)))
        .unwrap_or_else(|panic| Some(Box::new(|| Err(panic.into()))))
        .map_or(ptr::null_mut(), hand_over::<Setup>)
}

pub(super) unsafe extern "C" fn finish_setup(
    setup: *mut c_void,
    run: bool,
    reply: flp_reply,
) -> flp_status {
    reply.answer(|| {
        // SAFETY: the host finishes once what `prepare` gave it.
        let setup = unsafe { Box::from_raw(setup.cast::<Setup>()) };
        if run {
            setup()?;
        }
        Ok(FLP_DONE)
    })
}

pub(super) unsafe extern "C" fn progress(iface: *mut c_void, reply: flp_reply) -> flp_status {
    // SAFETY: the host passes an open iface, under its lock.
    let Held { iface, events } = unsafe { &mut *iface.cast::<Held>() };
    reply.answer(|| {
        iface.progress(events);
        let Range { start: mut next, end } = events.as_ptr_range();
        // SAFETY: the list forgets its events, and each is then moved out once. `drain` would go
        // over them a second time.
        unsafe {
            events.set_len(0);
            while next != end {
                match *next {
                    Event::Completed(token, Ok(value)) => reply.completed(token.0, FLP_DONE, value),
                    Event::Completed(token, Err(ref error)) => {
                        reply.failed(token.0, ptr::read(error))
                    }
                    Event::Readable(id) => reply.readable(id.0),
                    // The C table gives a channel no further sockets.
                    Event::Lanes(_, ref news) => drop(ptr::read(news)),
                }
                next = next.add(1);
            }
        }
        Ok(FLP_DONE)
    })
}

pub(super) unsafe extern "C" fn wake_fd(iface: *mut c_void) -> c_int {
    // SAFETY: the host passes an open iface, under its lock.
    quietly(|| unsafe { borrow(iface) }.wake_fd().map(|fd| fd.as_raw_fd())).flatten().unwrap_or(-1)
}

pub(super) unsafe extern "C" fn arm(iface: *mut c_void) -> i64 {
    // SAFETY: the host passes an open iface, under its lock.
    match quietly(|| unsafe { borrow(iface) }.arm()) {
        Some(Readiness::Busy) => FLP_BUSY,
        Some(Readiness::Idle) => FLP_IDLE,
        Some(Readiness::PollAfter(time)) => time.as_nanos().clamp(1, i64::MAX as u128) as i64,
        None => RETRY_NS,
    }
}

pub(super) unsafe extern "C" fn disarm(iface: *mut c_void) {
    // SAFETY: the host passes an open iface, under its lock.
    quietly(|| unsafe { borrow(iface) }.disarm());
}

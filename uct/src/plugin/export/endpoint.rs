//! The functions of an endpoint.

use std::{ffi::c_void, ptr::NonNull};

use super::{hand_over, iface, reply::status_of};
use crate::{
    Atomic, Atomics, Endpoint, Memory, Peer, Posted, Result, Rma, Token, Transfer,
    plugin::{abi::*, convert::lacking},
};

/// It keeps borrowing the ability that was used last, which saves each post a call.
pub(super) struct Held {
    endpoint: Box<dyn Endpoint>,
    rma: Option<NonNull<dyn Rma>>,
    atomics: Option<NonNull<dyn Atomics>>,
}

impl Held {
    /// Ends the last borrow, and starts one that lasts until the next call of this.
    fn endpoint(&mut self) -> &'static mut dyn Endpoint {
        (self.rma, self.atomics) = (None, None);
        // SAFETY: the box keeps it in place, and what is borrowed from it lives only in `self`.
        unsafe { NonNull::from(&mut *self.endpoint).as_mut() }
    }

    fn borrow_rma(&mut self) -> Result<()> {
        let rma = self.endpoint().rma().ok_or_else(|| lacking("put and get"))?;
        self.rma = Some(rma.into());
        Ok(())
    }

    #[cold]
    fn borrow_atomics(&mut self) -> Result<NonNull<dyn Atomics>> {
        let atomics = self.endpoint().atomics().ok_or_else(|| lacking("atomics"))?;
        Ok(*self.atomics.insert(atomics.into()))
    }
}

pub(super) unsafe extern "C" fn connect(
    iface: *mut c_void,
    peer: &flp_peer,
    endpoint: &mut *mut c_void,
    reply: flp_reply,
) -> flp_status {
    reply.answer(|| {
        // SAFETY: the host passes an open iface, under its lock, and a peer that it holds.
        let connected = unsafe { iface::borrow(iface).connect(&Peer::from_c(peer)) }?;
        *endpoint = hand_over(Held { endpoint: connected, rma: None, atomics: None });
        Ok(FLP_DONE)
    })
}

pub(super) unsafe extern "C" fn transfer(
    endpoint: *mut c_void,
    transfer: *const flp_transfer,
    reply: flp_reply,
) -> flp_status {
    // SAFETY: the host passes an open endpoint, and keeps the contract of `Rma::post`.
    unsafe {
        let Some(mut rma) = (*endpoint.cast::<Held>()).rma else {
            return borrow_and_transfer(endpoint, transfer, reply);
        };
        reply.answer(move || rma.as_mut().post(&*transfer.cast::<Transfer<'_>>()).map(status_of))
    }
}

/// Apart, so that the usual path saves fewer registers.
#[cold]
#[inline(never)]
unsafe extern "C" fn borrow_and_transfer(
    endpoint: *mut c_void,
    posted: *const flp_transfer,
    reply: flp_reply,
) -> flp_status {
    // SAFETY: these are the arguments of `transfer`.
    reply.answer(move || unsafe {
        (*endpoint.cast::<Held>()).borrow_rma()?;
        Ok(transfer(endpoint, posted, reply))
    })
}

pub(super) unsafe extern "C" fn atomic(
    endpoint: *mut c_void,
    atomic: *const flp_atomic,
    remote: *const flp_memory,
    token: u64,
    old: &mut u64,
    reply: flp_reply,
) -> flp_status {
    // SAFETY: the host passes an open endpoint, and keeps the contract of `Atomics::post`.
    reply.answer(move || unsafe {
        let held = &mut *endpoint.cast::<Held>();
        let mut atomics = held.atomics.map_or_else(|| held.borrow_atomics(), Ok)?;
        let (atomic, remote) = (&*atomic.cast::<Atomic>(), &*remote.cast::<Memory>());
        let posted = atomics.as_mut().post(atomic, remote, Token(token))?;
        if let Posted::Done(value) = posted {
            *old = value;
        }
        Ok(status_of(posted))
    })
}

//! A plugin's endpoint.

use std::{ffi::c_void, ptr};

use super::session::Membership;
use crate::{
    Atomic, Atomics, Endpoint, Memory, Posted, Result, Rma, Token, Transfer, plugin::abi::*,
};

type PostTransfer = unsafe extern "C" fn(*mut c_void, *const flp_transfer, flp_reply) -> flp_status;
type PostAtomic = unsafe extern "C" fn(
    *mut c_void,
    *const flp_atomic,
    *const flp_memory,
    u64,
    &mut u64,
    flp_reply,
) -> flp_status;

pub(super) struct LoadedEndpoint {
    member: Membership,
    transfer: Option<PostTransfer>,
    atomic: Option<PostAtomic>,
}

impl LoadedEndpoint {
    pub(super) fn new(member: Membership, table: &flp_plugin) -> Self {
        Self { member, transfer: table.transfer, atomic: table.atomic }
    }
}

impl Endpoint for LoadedEndpoint {
    fn rma(&mut self) -> Option<&mut dyn Rma> {
        self.transfer.is_some().then_some(self)
    }

    fn atomics(&mut self) -> Option<&mut dyn Atomics> {
        self.atomic.is_some().then_some(self)
    }
}

impl Rma for LoadedEndpoint {
    unsafe fn post(&mut self, transfer: &Transfer<'_>) -> Result<Posted> {
        // SAFETY: only `rma` gives this out as an `Rma`, having found the function.
        let post = unsafe { self.transfer.unwrap_unchecked() };
        let (session, endpoint) = (self.member.session.live()?, self.member.handle.0);
        // SAFETY: the endpoint is open, and our caller keeps the same contract.
        let status =
            unsafe { post(endpoint, ptr::from_ref(transfer).cast(), session.reply.lend()) };
        session.posted(status, transfer.token, ())
    }
}

impl Atomics for LoadedEndpoint {
    unsafe fn post(
        &mut self,
        atomic: &Atomic,
        remote: &Memory,
        token: Token,
    ) -> Result<Posted<u64>> {
        // SAFETY: only `atomics` gives this out as an `Atomics`, having found the function.
        let post = unsafe { self.atomic.unwrap_unchecked() };
        let (session, endpoint) = (self.member.session.live()?, self.member.handle.0);
        let (atomic, remote, mut old) =
            (ptr::from_ref(atomic).cast(), ptr::from_ref(remote).cast(), 0);
        // SAFETY: the endpoint is open, and our caller keeps the same contract.
        let status =
            unsafe { post(endpoint, atomic, remote, token.0, &mut old, session.reply.lend()) };
        session.posted(status, token, old)
    }
}

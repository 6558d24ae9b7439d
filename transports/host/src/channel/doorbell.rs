//! The eventfd that wakes one side of a connection.
//!
//! It is watched edge-triggered and never read, so a wake-up costs the sleeper no extra call.

use std::{os::fd::OwnedFd, sync::Arc};

use ferrolane_uct::{Error, Refusal, Result};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    libc::S_IFMT,
    sys::{
        eventfd::{EfdFlags, EventFd},
        stat::fstat,
    },
    unistd::write,
};

use crate::ticket::damaged;

pub(super) struct Doorbell(pub(super) Arc<OwnedFd>);

impl Doorbell {
    pub(super) fn new() -> Result<Self> {
        let fd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(|cause| Error::os("make a doorbell", cause))?;
        Ok(Self(Arc::new(fd.into())))
    }

    /// Takes a descriptor from the peer, if a write to it can neither block nor raise `SIGPIPE`.
    pub(super) fn adopt(fd: &Arc<OwnedFd>) -> Result<Self, Refusal> {
        // Unlike a pipe, a socket, a file or a device, an eventfd has no file type.
        let typeless = fstat(fd).is_ok_and(|status| status.st_mode & S_IFMT == 0);
        if !typeless || fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).is_err() {
            return Err(damaged("a doorbell is no eventfd"));
        }
        Ok(Self(fd.clone()))
    }

    #[cold]
    pub(super) fn ring(&self) {
        // This fails only on a counter that the peer has filled, and then the loss is the peer's.
        let _ = write(&self.0, &1u64.to_ne_bytes());
    }
}

//! What the handshake has learned about a peer.

use std::os::fd::OwnedFd;

use crate::{
    Error, ErrorKind, Result,
    base::MIN_MESSAGE_WINDOW,
    sys::Remote,
    uct::{Identity, Uuid},
    wire::{Hello, Terms},
};

/// A peer's hello, and what the kernel says of it.
pub(crate) struct Introduction {
    pub hello: Box<Hello>,
    pub remote: Remote,
    /// The peer's pidfd, if it has sent one.
    pub exit: Option<OwnedFd>,
    pub terms: Terms,
}

impl Introduction {
    pub(super) fn new(
        own: Identity,
        (mut hello, mut fds): (Box<Hello>, Vec<OwnedFd>),
        remote: Remote,
        terms: Terms,
    ) -> Result<Self> {
        let longest_list = hello.description.transports.len().max(hello.places.len());
        if hello.message_window < MIN_MESSAGE_WINDOW || longest_list > 256 {
            return Err(Error::new(ErrorKind::Protocol, "its hello is outside the limits"));
        }
        // Transports trust pointers that come from their own process. So a peer counts as this
        // process only if the kernel confirms that.
        let is_us = matches!(remote, Remote::Unix { pid } if pid == Some(std::process::id()));
        if hello.identity == own && !is_us {
            hello.identity.process = Uuid::random()?;
        }
        Ok(Self { hello, remote, exit: fds.pop(), terms })
    }

    /// The peer's name in errors and warnings.
    pub(crate) fn name(&self) -> String {
        let Hello { worker, pid, .. } = *self.hello;
        match self.remote {
            Remote::Unix { pid: ours } => format!("peer {worker} (pid {})", ours.unwrap_or(pid)),
            Remote::Tcp(address, _) => format!("peer {worker} (pid {pid} at {})", address.ip()),
        }
    }
}

//! Keeps one descriptor for each of a peer's memory files, however many regions lie in it.
//!
//! Each grant brings a descriptor of its own, and a process may often have only 1,024.

use std::{
    os::fd::OwnedFd,
    sync::{Arc, Weak},
};

use foldhash::HashMap;
use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::stat::fstat,
};

use super::prune::prune;
use crate::{connect::frames::RegionInfo, uct::Ticket};

/// A device, an inode, a size, and the flags that the file was opened with.
type Identity = (u64, u64, i64, i32);

#[derive(Default)]
pub(super) struct SharedFiles(HashMap<Identity, Weak<OwnedFd>>);

impl SharedFiles {
    pub(super) fn share(&mut self, mut ticket: Ticket, region: &RegionInfo) -> Ticket {
        for fd in ticket.fds.iter_mut().filter(|_| region.memory_type.is_host()) {
            let Some(identity) = identify(fd) else { continue };
            prune(&mut self.0, |known| known.strong_count() > 0);
            let known = self.0.entry(identity).or_default();
            match known.upgrade() {
                Some(known) => *fd = known,
                None => *known = Arc::downgrade(fd),
            }
        }
        ticket
    }
}

/// Only a memory file has seals. Two descriptors of a driver's may share an inode and yet differ.
fn identify(fd: &OwnedFd) -> Option<Identity> {
    fcntl(fd, FcntlArg::F_GET_SEALS).ok()?;
    let (status, flags) = (fstat(fd).ok()?, fcntl(fd, FcntlArg::F_GETFL).ok()?);
    Some((status.st_dev, status.st_ino, status.st_size, flags))
}

//! The `cma` transport: the kernel copies between two processes (cross-memory attach).
//!
//! A copy names the peer's [`Anchor`] thread, and not its pid. A peer is reached only after a probe
//! has read its random cookie through that thread.

mod anchor;

use std::{
    mem::MaybeUninit,
    sync::{Arc, Weak},
};

use anchor::Anchor;
use ferrolane_uct::{
    Access, Attachment, Caps, CopyPool, Cost, Device, Direction, Endpoint, Environment, Error,
    ErrorKind, HostSpan, Identity, Iface, Keys, Layout, Md, Memory, MemoryType::Host, MemoryTypes,
    Peer, Posted, Query, Reason, Refusal, Result, Rma, Ticket, Transfer, Transport, Uuid,
};
use nix::{errno::Errno, libc};
use parking_lot::Mutex;

use crate::ticket;

/// Fitted to `benchmarks/selection.py` on a Xeon. The kernel pins the pages of each piece separately.
const COPY: Cost = Cost::new(400.0, 700.0, 12.0);

/// The most pieces that the kernel takes in one call.
const BATCH: usize = libc::UIO_MAXIOV as usize;
/// What a copy thread takes at a time: of a range, and at most of a list, whose calls are kept full.
/// One slice of a long list must have parts for every thread.
const PART: usize = 128 << 10;
const LIST_PART: usize = 512 << 10;
/// A shorter range lies in one page table or two, whose locks make threads slower than one alone.
const LEAST_SHARED: usize = 2 << 20;

/// Put and get on any host memory of a process that this one may trace.
#[derive(Debug, Clone, Copy, Default)]
pub struct Cma;

// SAFETY: it claims no mappings, and the kernel copies just the given spans, within the call.
unsafe impl Transport for Cma {
    fn name(&self) -> &str {
        "cma"
    }

    fn aliases(&self) -> &[&str] {
        &["shm", "sm"]
    }

    fn open(&self, environment: &Environment) -> Result<Arc<dyn Md>, Refusal> {
        let mut caps = Caps::default();
        caps.access = MemoryTypes::HOST;
        caps.export = MemoryTypes::HOST;
        caps.add_put_and_get(Host, Host, COPY);
        Ok(Arc::new(CmaMd {
            identity: environment.identity,
            caps,
            copy_pool: environment.copy_pool.clone(),
            anchor: Mutex::default(),
        }))
    }
}

struct CmaMd {
    identity: Identity,
    caps: Caps,
    copy_pool: Arc<CopyPool>,
    /// The ifaces share one, which ends with the last of them.
    anchor: Mutex<Weak<Anchor>>,
}

impl Md for CmaMd {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn open_iface(&self) -> Result<Box<dyn Iface>, Refusal> {
        let cookie = Box::new(Uuid::random()?.0);
        let mut shared = self.anchor.lock();
        let anchor = shared.upgrade().map_or_else(|| Anchor::start().map(Arc::new), Ok)?;
        *shared = Arc::downgrade(&anchor);
        Ok(Box::new(CmaIface {
            identity: self.identity,
            cookie,
            anchor,
            copy_pool: self.copy_pool.clone(),
        }))
    }

    fn keys(&self) -> Option<&dyn Keys> {
        Some(self)
    }
}

impl Keys for CmaMd {
    fn export(&self, memory: &Memory, access: Access) -> Result<Ticket, Refusal> {
        ticket::export_address(memory, access)
    }

    // The kernel lets a peer reach all of this process, or none of it.
    fn has_coarse_tickets(&self) -> bool {
        true
    }

    fn import(
        &self,
        owner: &Peer,
        ticket: &Ticket,
        _: Option<Device>,
    ) -> Result<Attachment, Refusal> {
        owner.require_host(&self.identity)?;
        Ok(Attachment::new(ticket::import_address(ticket)?, ()))
    }
}

type Cookie = [u8; 16];

/// An iface's address. The ids are those of the iface's own pid namespace.
#[derive(Debug, PartialEq)]
pub(crate) struct Address {
    /// Where the cookie is.
    pub(crate) place: usize,
    pub(crate) cookie: Cookie,
    pub(crate) pid: libc::pid_t,
    pub(crate) anchor: libc::pid_t,
}

pub(crate) fn parse_address(address: &[u8]) -> Option<Address> {
    let (&place, rest) = address.split_first_chunk()?;
    let (&cookie, rest) = rest.split_first_chunk()?;
    let (&pid, rest) = rest.split_first_chunk()?;
    let [pid, anchor] = [pid, *rest.first_chunk()?].map(libc::pid_t::from_le_bytes);
    Some(Address { place: usize::from_le_bytes(place), cookie, pid, anchor })
}

struct CmaIface {
    identity: Identity,
    cookie: Box<Cookie>,
    anchor: Arc<Anchor>,
    copy_pool: Arc<CopyPool>,
}

/// The ids of a peer and of its anchor thread, in our pid namespace.
#[derive(Clone, Copy)]
struct Target {
    pid: libc::pid_t,
    anchor: libc::pid_t,
}

impl Target {
    fn holds_cookie(self, address: &Address) -> nix::Result<bool> {
        let mut found = Cookie::default();
        let mut local = [HostSpan { address: found.as_mut_ptr() as usize, len: found.len() }];
        let mut remote = [HostSpan { address: address.place, len: found.len() }];
        // SAFETY: `local` is `found`, and the kernel checks the remote range.
        let result = copy_all(&mut local, &mut remote, |local, remote| unsafe {
            system_call(self.anchor, Direction::Get, local, remote)
        });
        match result {
            Err(Errno::EFAULT) => Ok(false),
            result => result.map(|()| found == address.cookie),
        }
    }
}

impl CmaIface {
    /// The peer's process, once the probe has proved it.
    fn probe(&self, peer: &Peer) -> Result<Target, Refusal> {
        peer.require_host(&self.identity)?;
        let pid = peer.pid.ok_or_else(|| unknown_pid(peer))? as libc::pid_t;
        let address = parse_address(&peer.address)
            .ok_or_else(|| Refusal::new(Reason::Failed, "the peer's address is damaged"))?;
        let target = Target { pid, anchor: anchor::find(pid, &address)? };
        match target.holds_cookie(&address) {
            Ok(true) => Ok(target),
            Ok(false) => Err(not_the_peer(pid)),
            Err(cause) => Err(failure(pid, cause).into()),
        }
    }
}

fn not_the_peer(pid: libc::pid_t) -> Refusal {
    Refusal::new(Reason::Failed, format!("process {pid} is not the peer"))
}

fn unknown_pid(peer: &Peer) -> Refusal {
    if peer.shares_descriptors {
        Refusal::new(Reason::PermissionDenied, "the peer has no pid in this pid namespace")
            .with_remedy("share the pid namespace, or allocate the memory with Ferrolane's `alloc`")
    } else {
        Refusal::new(Reason::NoUnixSocket, "no Unix socket tells the peer's pid")
            .with_remedy("connect through a unix:PATH that both processes can see")
    }
}

impl Iface for CmaIface {
    fn address(&self) -> Vec<u8> {
        let place = (self.cookie.as_ptr() as usize).to_le_bytes();
        let (pid, anchor) = (std::process::id().to_le_bytes(), self.anchor.id.to_le_bytes());
        [&place[..], &self.cookie[..], &pid, &anchor].concat()
    }

    fn reach(&self, query: &Query<'_>) -> Result<(), Refusal> {
        query.require_access(MemoryTypes::HOST)?;
        self.probe(query.peer).map(drop)
    }

    fn connect(&mut self, peer: &Peer) -> Result<Box<dyn Endpoint>, Refusal> {
        Ok(Box::new(CmaEndpoint {
            target: self.probe(peer)?,
            exited: false,
            copy_pool: self.copy_pool.clone(),
        }))
    }
}

struct CmaEndpoint {
    target: Target,
    /// From then on the anchor's id may name a stranger.
    exited: bool,
    copy_pool: Arc<CopyPool>,
}

impl Endpoint for CmaEndpoint {
    fn rma(&mut self) -> Option<&mut dyn Rma> {
        Some(self)
    }
}

impl Rma for CmaEndpoint {
    unsafe fn post(&mut self, transfer: &Transfer<'_>) -> Result<Posted> {
        let Target { pid, anchor } = self.target;
        if self.exited {
            return Err(failure(pid, Errno::ESRCH));
        }
        let part_bytes = match transfer.layout {
            Layout::Range(span) if span.len < LEAST_SHARED => span.len,
            Layout::Range(_) => PART,
            list => list.bytes().div_ceil(list.count()).saturating_mul(BATCH).min(LIST_PART),
        };
        let result = self.copy_pool.share(transfer.layout, part_bytes, |layout| {
            // SAFETY: the caller keeps every span inside the local range.
            copy_batches(&Transfer { layout, ..*transfer }, |local, remote| unsafe {
                system_call(anchor, transfer.direction, local, remote)
            })
        });
        self.exited = result == Err(Errno::ESRCH);
        result.map(Posted::Done).map_err(|cause| failure(pid, cause))
    }
}

/// # Safety
/// `local` is readable for a put, and writable for a get.
unsafe fn system_call(
    thread: libc::pid_t,
    direction: Direction,
    local: &[HostSpan],
    remote: &[HostSpan],
) -> nix::Result<usize> {
    let call = match direction {
        Direction::Put => libc::process_vm_writev,
        Direction::Get => libc::process_vm_readv,
    };
    let (ours, theirs) = (local.as_ptr().cast(), remote.as_ptr().cast());
    // SAFETY: a `HostSpan` is laid out like an `iovec`, and the caller vouches for the memory.
    let moved = unsafe { call(thread, ours, local.len() as _, theirs, remote.len() as _, 0) };
    Errno::result(moved).map(|moved| moved as usize)
}

/// Hands a transfer to `call` in lists of at most [`BATCH`] pieces.
fn copy_batches(
    transfer: &Transfer<'_>,
    mut call: impl FnMut(&[HostSpan], &[HostSpan]) -> nix::Result<usize>,
) -> nix::Result<()> {
    let mut local = [const { MaybeUninit::<HostSpan>::uninit() }; BATCH];
    let mut remote = [const { MaybeUninit::<HostSpan>::uninit() }; BATCH];
    let mut spans = transfer.layout.spans().filter(|span| span.len > 0);
    loop {
        let mut count = 0;
        for span in spans.by_ref().take(BATCH) {
            let len = span.len;
            local[count].write(HostSpan { address: transfer.local.address + span.local, len });
            remote[count].write(HostSpan { address: transfer.remote.address + span.remote, len });
            count += 1;
        }
        if count == 0 {
            return Ok(());
        }
        // SAFETY: the loop above wrote the first `count` of each.
        let (local, remote) =
            unsafe { (local[..count].assume_init_mut(), remote[..count].assume_init_mut()) };
        copy_all(local, remote, &mut call)?;
    }
}

/// Repeats `call` on what is left of two lists of paired pieces. The kernel stops short at
/// 2 GiB, and before a page that it cannot reach; the next call then names the cause.
fn copy_all(
    local: &mut [HostSpan],
    remote: &mut [HostSpan],
    mut call: impl FnMut(&[HostSpan], &[HostSpan]) -> nix::Result<usize>,
) -> nix::Result<()> {
    let mut first = 0;
    while first < local.len() {
        let mut moved = match call(&local[first..], &remote[first..]) {
            Ok(0) => return Err(Errno::EFAULT),
            Err(Errno::EINTR) => continue,
            result => result?,
        };
        while first < local.len() && moved >= local[first].len {
            moved -= local[first].len;
            first += 1;
        }
        for piece in local.get_mut(first).into_iter().chain(remote.get_mut(first)) {
            *piece = HostSpan { address: piece.address + moved, len: piece.len - moved };
        }
    }
    Ok(())
}

#[cold]
fn failure(pid: libc::pid_t, cause: Errno) -> Error {
    match cause {
        Errno::EPERM | Errno::EACCES | Errno::ENOSYS => {
            let message = format!("the kernel denies access to process {pid}: {}", cause.desc());
            Refusal::new(Reason::PermissionDenied, message)
                .with_remedy(
                    "allocate the memory with Ferrolane's `alloc`, or allow ptrace between the \
                     processes (one user and kernel.yama.ptrace_scope=0, or CAP_SYS_PTRACE)",
                )
                .into()
        }
        Errno::ESRCH => Error::new(
            ErrorKind::PeerFailed,
            format!("process {pid} has exited, called exec or dropped its workers"),
        ),
        _ => Error::os(format!("copy to or from the memory of process {pid}"), cause),
    }
}

#[cfg(test)]
mod tests;

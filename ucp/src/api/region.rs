//! Memory that this worker exposes to its peers.

use std::{fmt, sync::Arc};

use super::{request::UNIT, shared::Shared};
use crate::{
    Access, Error, ErrorKind, Key, Operation, PeerId, Request, Result, Slice, WaitsFor, Worker,
    base::RegionId,
    memory::{DeviceTickets, protection},
    request::{About, Subject},
    sys::Topic,
    uct::Uuid,
    wire::KeyFields,
    worker::Engine,
};

impl Key {
    /// The key of the region that `worker` has [exposed under](Worker::expose_under) this secret.
    pub fn new(worker: PeerId, secret: [u8; 16]) -> Self {
        Self(KeyFields { worker, secret: Uuid(secret) })
    }
}

/// Local memory that peers with its key can reach. Dropping it revokes it in the background.
pub struct Region {
    shared: Arc<Shared>,
    /// `None` once it has been revoked.
    id: Option<RegionId>,
    key: Key,
}

impl Region {
    pub(super) fn new(
        worker: &Worker,
        memory: Slice<'_>,
        access: Access,
        secret: Uuid,
    ) -> Result<Self> {
        let (shared, worker) = (&worker.shared, worker.id());
        let memory = memory.require_kept("exposed")?;
        let memory = memory.check(shared.domains(), access == Access::ReadWrite)?;
        let no_buffer = || Error::new(ErrorKind::InvalidArgument, "a region needs a buffer");
        let memory = memory.ok_or_else(no_buffer)?.without_view();
        protection::check(memory.storage, memory.piece, access)?;
        shared.domains().generation.require_current()?;
        let tickets = DeviceTickets::new(memory.storage, memory.piece, access);
        let io = &mut shared.lock()?.io;
        if io.keys.regions.has_key(&secret) {
            let message = "another region of this worker has the same secret";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        if tickets.is_some() {
            io.keys.exports.end_freed(&mut io.keys.regions, &mut io.peers);
        }
        let id =
            io.keys.regions.expose(&mut io.peers, (memory, tickets), access, (Some(secret), None));
        io.requests.wakeups.log(Topic::Key, None, || {
            let (len, memory_type) = (memory.piece.len, memory.storage.memory.memory_type);
            format!("region {id} is exposed: {len} bytes of {memory_type} memory, {access:?}")
        });
        Ok(Self { shared: shared.clone(), id: Some(id), key: Key(KeyFields { worker, secret }) })
    }

    /// The key with which a connected peer imports the region.
    pub fn key(&self) -> Key {
        self.key
    }

    /// Makes the key stale, and ends when every importer has drained its transfers and unmapped.
    /// From then on no peer changes a byte of it, and the memory can really be freed.
    ///
    /// The request stays pending while an importer is stopped or holds a mapping. The error of a
    /// wait that times out names that importer.
    pub fn revoke(mut self) -> Request {
        let region = self.id.take().expect("only revoking takes the id");
        Request::start(&self.shared, UNIT, |Engine { io, .. }| {
            io.requests.wakeups.log(Topic::Key, None, || format!("region {region} is revoked"));
            let about = About::new(Operation::Revoke, WaitsFor::Release, None);
            let request = io.requests.open(about, Subject::Revocation(region));
            io.keys.regions.revoke(&mut io.peers, region, Some(request));
            request
        })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.shared.with_engine(|Engine { io, .. }| {
                io.requests.wakeups.log(Topic::Key, None, || format!("region {id} is dropped"));
                io.keys.regions.revoke(&mut io.peers, id, None)
            });
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("key", &self.key).finish_non_exhaustive()
    }
}

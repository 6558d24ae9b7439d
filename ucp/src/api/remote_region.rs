//! Importing a peer's region, and the handle that results.

use std::{borrow::Cow, fmt, sync::Arc};

use super::{request::Convert, shared::Shared};
use crate::{
    Access, Buffer, Endpoint, Error, ErrorKind, Key, MemoryType, Operation, RemoteBlocks, Request,
    Result, Stride, WaitsFor,
    base::{LeaseId, Placement},
    request::{About, Link, Outcome, Subject},
    uct::Device,
    wire::{KeyFields, RegionInfo},
    worker::Engine,
};

/// What the clones of a [`RemoteRegion`] share. Dropping it releases the lease.
struct ImportedRegion {
    shared: Arc<Shared>,
    lease: LeaseId,
    link: Arc<Link>,
    info: RegionInfo,
    placement: Option<Arc<Placement>>,
    is_released: bool,
}

impl Drop for ImportedRegion {
    fn drop(&mut self) {
        if !self.is_released {
            self.shared.with_engine(|engine| engine.io.keys.leases.drop_handle(self.lease));
        }
    }
}

/// A peer's region, from [`Endpoint::import`]. Clones share it. It does not keep the connection open.
#[derive(Clone)]
pub struct RemoteRegion(Arc<ImportedRegion>);

/// The most keys that one call imports, so that its frames fit the control socket's queue.
const MAX_IMPORTS: usize = 1 << 16;

impl Endpoint {
    /// Asks the peer for the region that has this key. It blocks for one round trip.
    pub fn import(&self, key: &Key) -> Result<RemoteRegion> {
        let timeout = self.shared.domains().config.timeout;
        self.import_async(key)?.sleep_for(timeout).unwrap_or_else(|| Err(self.silent()))
    }

    /// Like [`import`](Self::import), but returns at once. The request has no time-out of its own.
    /// Cancelling or dropping it releases the region.
    pub fn import_async(&self, key: &Key) -> Result<Request<RemoteRegion>> {
        self.start_import(std::slice::from_ref(key), false, |outcome, shared| {
            let only = RemoteRegion::imported(outcome, shared).pop();
            only.and_then(Result::ok).expect("its one key was granted")
        })
    }

    /// Asks for up to 65,536 regions in one round trip, and returns at once. The request ends with a
    /// result for each key, in their order.
    pub fn import_all(&self, keys: &[Key]) -> Result<Request<Vec<Result<RemoteRegion>>>> {
        self.start_import(keys, true, RemoteRegion::imported)
    }

    fn start_import<T>(
        &self,
        keys: &[Key],
        may_lack_some: bool,
        convert: Convert<T>,
    ) -> Result<Request<T>> {
        if keys.len() > MAX_IMPORTS {
            let message =
                format!("{} keys are over the limit of {MAX_IMPORTS} for one call", keys.len());
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        } else if let Some(Key(KeyFields { worker, .. })) =
            keys.iter().find(|key| key.0.worker != self.peer())
        {
            let name = &self.link.name;
            let message = format!(
                "the key is of worker {worker}, not of {name}; has the peer been restarted?"
            );
            return Err(Error::new(ErrorKind::StaleKey, message));
        }
        let mut engine = self.shared.lock()?;
        let io = &mut engine.io;
        io.peers.connections.open(&self.link)?;
        io.keys.leases.require_room(self.link.id, keys.len())?;
        let about = About::new(Operation::Import, WaitsFor::Peer, Some(self.peer()));
        let request = io.requests.open(about, Subject::Import(self.link.id));
        io.keys.leases.import(&mut io.peers, self.link.id, keys, (request, may_lack_some));
        io.keys.leases.finish_imports(&mut io.requests, &self.link);
        Ok(Request::new(&self.shared, &mut engine, request, convert))
    }

    /// The error for a peer that has not answered in time.
    pub(super) fn silent(&self) -> Error {
        silent(&self.link)
    }
}

pub(super) fn silent(link: &Link) -> Error {
    let message = format!("{} did not answer within FERROLANE_TIMEOUT", link.name);
    Error::new(ErrorKind::Timeout, message)
}

impl RemoteRegion {
    fn imported(outcome: Outcome, shared: Cow<'_, Arc<Shared>>) -> Vec<Result<Self>> {
        let Outcome::Imported(imported) = outcome else {
            unreachable!("an import ends with leases")
        };
        let region = |(lease, info, placement)| {
            let (shared, link) = (Arc::clone(&shared), imported.link.clone());
            Self(Arc::new(ImportedRegion {
                shared,
                lease,
                link,
                info,
                placement,
                is_released: false,
            }))
        };
        imported.leases.iter().map(|granted| granted.clone().map(region)).collect()
    }

    /// Drops many, and takes their worker's lock only once.
    #[doc(hidden)]
    pub fn drop_all(regions: impl IntoIterator<Item = Self>) {
        let mut last = Vec::from_iter(regions.into_iter().filter_map(|it| Arc::into_inner(it.0)));
        for of_one in last.chunk_by_mut(|a, b| Arc::ptr_eq(&a.shared, &b.shared)) {
            of_one[0].shared.with_engine(|Engine { io, .. }| {
                of_one.iter().for_each(|it| io.keys.leases.drop_handle(it.lease));
            });
            of_one.iter_mut().for_each(|it| it.is_released = true);
        }
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.info.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The type of its memory.
    #[inline]
    pub fn memory_type(&self) -> MemoryType {
        self.0.info.memory_type
    }

    /// What its key allows.
    #[inline]
    pub fn access(&self) -> Access {
        self.0.info.access
    }

    /// The place `offset` bytes into it. The operation that takes it checks the range.
    #[inline]
    pub fn at(&self, offset: usize) -> RemoteSlice<'_> {
        RemoteSlice { region: self, offset }
    }

    /// Describes blocks in it, for transfers that name them by index.
    pub fn blocks(&self, stride: Stride) -> Result<RemoteBlocks> {
        stride.check("region", self.len())?;
        Ok(RemoteBlocks { region: self.clone(), stride })
    }

    /// Maps it into this process, as a buffer that is the peer's memory itself.
    ///
    /// The owner's revocation waits until that buffer is dropped. A [view](Buffer::view) that is not
    /// contiguous cannot be mapped.
    pub fn map(&self) -> Result<Buffer> {
        self.map_on(None)
    }

    /// Like [`map`](Self::map), but GPU memory is mapped for the kernels that reach `local`, which
    /// matters in a process that uses several GPUs or CUDA contexts.
    pub fn map_near(&self, local: &Buffer) -> Result<Buffer> {
        self.map_on(local.0.memory.device)
    }

    fn map_on(&self, near: Option<Device>) -> Result<Buffer> {
        let mut afresh = true;
        let mapping = self.shared().block_on(|Engine { io, .. }| {
            io.keys.map(&io.peers, self.lease(), near, std::mem::take(&mut afresh))
        })?;
        Ok(Buffer::new(mapping).mapped_by(self.shared()))
    }

    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    #[inline]
    pub(super) fn lease(&self) -> LeaseId {
        self.0.lease
    }

    #[inline]
    pub(super) fn link(&self) -> &Arc<Link> {
        &self.0.link
    }

    #[inline(always)]
    pub(super) fn info(&self) -> &RegionInfo {
        &self.0.info
    }

    /// Where its bytes lie, if it is a view.
    #[inline(always)]
    pub(super) fn placement(&self) -> &Option<Arc<Placement>> {
        &self.0.placement
    }
}

impl fmt::Debug for RemoteRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (len, memory, owner) = (self.len(), self.memory_type(), &self.link().name);
        write!(f, "RemoteRegion({len} bytes of {memory} memory of {owner})")
    }
}

/// A place in a [`RemoteRegion`]. A `&RemoteRegion` converts to its start.
#[derive(Debug, Clone, Copy)]
pub struct RemoteSlice<'a> {
    pub(super) region: &'a RemoteRegion,
    pub(super) offset: usize,
}

impl<'a> From<&'a RemoteRegion> for RemoteSlice<'a> {
    #[inline]
    fn from(region: &'a RemoteRegion) -> Self {
        region.at(0)
    }
}

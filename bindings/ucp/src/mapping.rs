//! Memory that a client has mapped. It belongs to the context, so once its key has been packed it
//! is exposed on every worker, also on those that are made later.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use ferrolane::{Access, Buffer, Error, MemoryType, PeerId, Region, Slice, Worker};
use parking_lot::Mutex;

use crate::{
    context::Context,
    rkey::{PackedKey, Secret},
    status::{Failure, Result},
};

pub(crate) struct Mapping {
    context: Arc<Context>,
    buffer: Buffer,
    /// Where the client finds the buffer.
    pub address: usize,
    most_access: Access,
    secret: Secret,
    /// A second view of the buffer, at the address that the client has demanded.
    _alias: Option<Pages>,
}

/// Pages that we have mapped.
struct Pages(Range<usize>);

impl Pages {
    fn mapped(at: *mut libc::c_void, len: usize) -> Result<Self, Error> {
        if at == libc::MAP_FAILED {
            return Err(Error::os(
                "map memory at a fixed address",
                std::io::Error::last_os_error(),
            ));
        }
        Ok(Self(at.addr()..at.addr() + len))
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the pages are ours, and nothing uses them any more.
        unsafe { libc::munmap(self.0.start as _, self.0.len()) };
    }
}

impl Mapping {
    /// # Safety
    /// The bytes stay until the mapping is dropped.
    pub(crate) unsafe fn register(
        context: Arc<Context>,
        (start, len): (*mut u8, usize),
        most_access: Access,
    ) -> Result<Box<Self>> {
        // SAFETY: our caller's promise. Like UCX, we trust peers to have finished by the unmapping.
        let buffer = unsafe { context.core.register(start, len, ()) }?;
        Self::new(context, buffer, (start.addr(), None), most_access)
    }

    /// # Safety
    /// Whatever is mapped at a `fixed` address may be replaced.
    pub(crate) unsafe fn allocate(
        context: Arc<Context>,
        (memory_type, len): (MemoryType, usize),
        fixed: Option<*mut u8>,
        most_access: Access,
    ) -> Result<Box<Self>> {
        let mut buffer = context.core.alloc(memory_type, len)?;
        let (mut address, mut alias) = (buffer.as_ptr().addr(), None);
        if let Some(fixed) = fixed {
            // SAFETY: with an old length of 0, this maps shared pages once more, where we may.
            let again = unsafe {
                let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
                libc::mremap(buffer.as_ptr().cast(), 0, len, flags, fixed)
            };
            (address, alias) = (fixed.addr(), Pages::mapped(again, len).ok());
            if alias.is_none() {
                // The allocation is private, as when the settings leave `shm` out.
                let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
                let rights = libc::PROT_READ | libc::PROT_WRITE;
                // SAFETY: we may map there, and the buffer owns the pages.
                buffer = unsafe {
                    let pages =
                        Pages::mapped(libc::mmap(fixed.cast(), len, rights, flags, -1, 0), len)?;
                    context.core.register(fixed, len, pages)
                }?;
            }
        }
        let this = Self::new(context, buffer, (address, alias), most_access)?;
        let registry = &this.context.registry;
        registry.change_allocations(|all| _ = all.insert(address, Allocation::of(&this)));
        Ok(this)
    }

    fn new(
        context: Arc<Context>,
        buffer: Buffer,
        (address, _alias): (usize, Option<Pages>),
        most_access: Access,
    ) -> Result<Box<Self>> {
        let mut secret = Secret::default();
        getrandom::fill(&mut secret).map_err(|_| Failure(crate::abi::UCS_ERR_IO_ERROR))?;
        Ok(Box::new(Self { context, buffer, address, most_access, secret, _alias }))
    }

    pub(crate) fn len(&self) -> usize {
        self.buffer.len()
    }

    pub(crate) fn memory_type(&self) -> MemoryType {
        self.buffer.memory_type()
    }

    /// These bytes as a part of its buffer, if they are one.
    #[inline]
    pub(crate) fn slice(&self, address: usize, len: usize) -> Option<Slice<'_>> {
        let offset = address.checked_sub(self.address)?;
        (len > 0 && offset.checked_add(len)? <= self.len()).then(|| self.buffer.slice(offset, len))
    }

    /// Lets peers reach it, and returns its key.
    pub(crate) fn expose(&self) -> Result<PackedKey> {
        let Exposures { workers, by_secret } = &mut *self.context.registry.exposures.lock();
        if self.len() > 0 && !by_secret.contains_key(&self.secret) {
            let access = match self.most_access {
                Access::ReadOnly => Access::ReadOnly,
                _ => self.buffer.access()?,
            };
            let mut exposure =
                Exposure { buffer: self.buffer.clone(), access, regions: Vec::new() };
            workers.iter().try_for_each(|worker| exposure.add(self.secret, worker))?;
            by_secret.insert(self.secret, exposure);
        }
        Ok(PackedKey::new(self.secret, self.address, self.len()))
    }
}

impl Drop for Mapping {
    /// Revokes the key, and waits for no peer.
    fn drop(&mut self) {
        let registry = &self.context.registry;
        registry.exposures.lock().by_secret.remove(&self.secret);
        let is_ours = |it: &Allocation| it.mapping == (&raw const *self).addr();
        if registry.allocations.lock().get(&self.address).is_some_and(is_ours) {
            registry.change_allocations(|all| _ = all.remove(&self.address));
        }
    }
}

struct Exposure {
    buffer: Buffer,
    access: Access,
    regions: Vec<(PeerId, Region)>,
}

impl Exposure {
    fn add(&mut self, secret: Secret, worker: &Worker) -> Result {
        self.regions.push((worker.id(), worker.expose_under(secret, &self.buffer, self.access)?));
        Ok(())
    }
}

#[derive(Default)]
struct Exposures {
    workers: Vec<Worker>,
    by_secret: BTreeMap<Secret, Exposure>,
}

#[derive(Clone)]
struct Allocation {
    range: Range<usize>,
    /// The address of its [`Mapping`].
    mapping: usize,
}

impl Allocation {
    fn of(mapping: &Mapping) -> Self {
        let range = mapping.address..mapping.address + mapping.len();
        Self { range, mapping: (&raw const *mapping).expose_provenance() }
    }
}

/// A context's workers and mappings.
#[derive(Default)]
pub(crate) struct Registry {
    exposures: Mutex<Exposures>,
    /// The mappings that we have allocated, by address.
    allocations: Mutex<BTreeMap<usize, Allocation>>,
    /// Counts the changes to them.
    version: AtomicU64,
}

impl Registry {
    pub(crate) fn add_worker(&self, worker: &Worker) -> Result {
        let Exposures { workers, by_secret } = &mut *self.exposures.lock();
        workers.push(worker.clone());
        by_secret.iter_mut().try_for_each(|(secret, exposure)| exposure.add(*secret, worker))
    }

    pub(crate) fn remove_worker(&self, id: PeerId) {
        let Exposures { workers, by_secret } = &mut *self.exposures.lock();
        workers.retain(|it| it.id() != id);
        by_secret.values_mut().for_each(|it| it.regions.retain(|(worker, _)| *worker != id));
    }

    fn change_allocations(&self, change: impl FnOnce(&mut BTreeMap<usize, Allocation>)) {
        change(&mut self.allocations.lock());
        self.version.fetch_add(1, Ordering::Release);
    }
}

/// A worker's copy of its context's allocations. As parts of those, and not as bare pointers, a
/// client's bytes take the paths that need the library's own memory.
#[derive(Default)]
pub(crate) struct Allocations {
    sorted: RefCell<Vec<Allocation>>,
    version: Cell<u64>,
}

impl Allocations {
    #[inline(always)]
    pub(crate) fn around(&self, registry: &Registry, address: usize) -> Option<*const Mapping> {
        match registry.version.load(Ordering::Acquire) {
            0 => None,
            version => self.search(registry, version, address),
        }
    }

    fn search(&self, registry: &Registry, version: u64, address: usize) -> Option<*const Mapping> {
        if version != self.version.replace(version) {
            self.sorted.replace(registry.allocations.lock().values().cloned().collect());
        }
        let sorted = self.sorted.borrow();
        let found = sorted.get(sorted.partition_point(|it| it.range.end <= address))?;
        found.range.contains(&address).then(|| std::ptr::with_exposed_provenance(found.mapping))
    }
}

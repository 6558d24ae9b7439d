//! A UCP worker, and its address.

use std::{
    cell::{Cell, RefCell},
    ffi::c_uint,
    ops::Deref,
    rc::Rc,
    sync::{Arc, atomic},
    time::{Duration, Instant},
};

use ferrolane::{Address, uct::give_way};
use foldhash::HashMap;
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    abi::*,
    am::Handlers,
    context::Context,
    endpoint::Ep,
    idle,
    inbox::Router,
    mapping::Allocations,
    report,
    request::{Call, Pool},
    status::{Failure, Result},
    watches::Watches,
};

/// After this many polls in which nothing happens, the client may be waiting for a peer that needs
/// our CPU, or that waits in a send. They outlast a round trip between GPUs.
const PATIENCE: u32 = 2048;
/// From then on it sees to both once in this many polls.
const IMPATIENCE: u32 = 256;
/// How long a worker that is destroyed waits for the operations that use its client's memory.
const LAST_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Worker {
    pub watches: Watches,
    pub router: Router,
    pub handlers: Handlers,
    /// By their handles, until their closes have ended.
    pub eps: RefCell<HashMap<Pointer, Rc<Ep>>>,
    /// Those whose puts, gets or atomics may be unfinished since the last fence.
    pub unfenced: RefCell<Vec<Rc<Ep>>>,
    /// How many are connecting.
    pub connecting: Cell<usize>,
    /// The bytes that a client has taken from streams and not released, by their addresses.
    pub lent_chunks: RefCell<HashMap<Pointer, Vec<u8>>>,
    /// How many more polls may find nothing.
    patience: Cell<u32>,
    pub allocations: Allocations,
    pub pool: Pool,
    pub name: String,
    pub thread_mode: c_uint,
    /// As in UCX, it is held during callbacks, which may take it again.
    lock: ReentrantMutex<()>,
    pub core: ferrolane::Worker,
    pub context: Arc<Context>,
}

/// A worker that this thread may use.
pub(crate) struct Entered<'a> {
    worker: &'a Worker,
    _guard: Option<ReentrantMutexGuard<'a, ()>>,
}

impl Deref for Entered<'_> {
    type Target = Worker;

    #[inline]
    fn deref(&self) -> &Worker {
        self.worker
    }
}

impl Worker {
    pub(crate) fn new(
        context: Arc<Context>,
        thread_mode: c_uint,
        name: Option<String>,
        am_alignment: usize,
    ) -> Result<Box<Self>> {
        let core = context.core.worker()?;
        let this = Box::new(Self {
            watches: Watches::new(core.completion_queue()?),
            router: Router::default(),
            handlers: Handlers::new(am_alignment),
            eps: RefCell::default(),
            unfenced: RefCell::default(),
            connecting: Cell::new(0),
            lent_chunks: RefCell::default(),
            patience: Cell::new(PATIENCE),
            allocations: Allocations::default(),
            pool: Pool::new(context.requests),
            name: name.unwrap_or_else(|| core.id().to_string()),
            thread_mode,
            lock: ReentrantMutex::new(()),
            core,
            context,
        });
        report::begin(&this.core);
        this.context.registry.add_worker(&this.core)?;
        if this.context.features & (UCP_FEATURE_AM | UCP_FEATURE_STREAM) != 0 {
            this.router.receive(&this);
        }
        Ok(this)
    }

    /// # Safety
    /// `worker` is alive, and unless its mode is for many threads, no other thread is using it.
    #[inline]
    pub(crate) unsafe fn enter<'a>(worker: *const Self) -> Entered<'a> {
        // SAFETY: our caller's promise.
        let worker = unsafe { &*worker };
        let is_shared = worker.thread_mode == UCS_THREAD_MODE_MULTI;
        Entered { worker, _guard: is_shared.then(|| worker.lock.lock()) }
    }

    /// Says whether anything happened.
    ///
    /// # Safety
    /// That of [`Self::enter`].
    #[inline(always)]
    pub(crate) unsafe fn progress(worker: *const Self) -> bool {
        // SAFETY: our caller's promise.
        let worker = unsafe { Self::enter(worker) };
        let worked = worker.watches.poll(&worker);
        worker.patience.update(|polls| if worked { PATIENCE } else { polls - 1 });
        if worker.patience.get() == 0 {
            Self::idle(worker);
        }
        worked
    }

    #[cold]
    fn idle(worker: Entered<'_>) {
        worker.patience.set(IMPATIENCE);
        worker.core.buffer_unmatched();
        drop(worker);
        idle::rest();
    }

    pub(crate) fn fence(&self) {
        atomic::fence(atomic::Ordering::SeqCst);
        self.unfenced.borrow_mut().drain(..).for_each(|ep| ep.fence());
    }

    pub(crate) fn flush(&self, call: Call) -> ucs_status_ptr_t {
        if self.connecting.get() > 0 {
            let waiting =
                Vec::from_iter(self.eps.borrow().values().filter(|it| it.has_backlog()).cloned());
            waiting.iter().for_each(|ep| _ = ep.connect_now());
        }
        // A copy by the CPU may still be in its store buffer.
        atomic::fence(atomic::Ordering::SeqCst);
        call.follow(self, self.core.flush(), |_, result| result.map_err(Failure::from).into())
    }

    /// Says whether all the core's operations have ended within [`LAST_WAIT`].
    fn await_quiet(&self) -> bool {
        let deadline = Instant::now() + LAST_WAIT;
        while self.core.pending().is_ok_and(|all| !all.is_empty()) {
            if Instant::now() > deadline {
                return false;
            }
            self.core.progress();
            give_way();
        }
        true
    }

    /// Its address as it travels.
    pub(crate) fn address(&self) -> Vec<u8> {
        let address = self.core.address().to_bytes();
        let (worker, len) = (self.core.id().into(), address.len() as u64);
        [AddressHeader { magic: AddressHeader::MAGIC, worker, len }.as_bytes(), &address].concat()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let eps = self.eps.take();
        // What waits for a connection holds its own endpoint.
        eps.values().for_each(|ep| ep.discard_backlog());
        let continuations = self.watches.abandon_all();
        // The client may free its buffers now. But a key or a listener that it has not destroyed
        // keeps the core's worker running, so dropping that is not enough.
        if !self.await_quiet() {
            let busy = eps.values().filter(|ep| ep.may_be_busy());
            busy.for_each(|ep| ep.abort(Failure(UCS_ERR_CANCELED)));
            if !self.await_quiet() {
                std::mem::forget(continuations);
            }
        }
        self.context.registry.remove_worker(self.core.id());
        report::end(&self.core);
    }
}

/// An address comes back without its length, so this precedes the core's.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AddressHeader {
    magic: [u8; 8],
    worker: u64,
    len: u64,
}

impl AddressHeader {
    const MAGIC: [u8; 8] = *b"FLUCPA01";
}

/// MPICH copies this many bytes, whatever the length of an address.
pub(crate) const ADDRESS_ROOM: usize = 4096;

/// Returns the worker's id and its address.
///
/// # Safety
/// `bytes` is a worker's address, of ours or of UCX's.
pub(crate) unsafe fn read_address(bytes: *const u8) -> Result<(u64, Address)> {
    // SAFETY: every address has 8 bytes, and one that starts with these is as long as it says.
    unsafe {
        if bytes.is_null() || *bytes.cast::<[u8; 8]>() != AddressHeader::MAGIC {
            return Err(Failure::invalid(
                "a peer's address is damaged, or is not Ferrolane's; does every process of the \
                 job run under `ferrolane run`?",
            ));
        }
        let AddressHeader { worker, len, .. } = bytes.cast::<AddressHeader>().read_unaligned();
        let len = (len as usize).min(ADDRESS_ROOM - size_of::<AddressHeader>());
        let address = std::slice::from_raw_parts(bytes.add(size_of::<AddressHeader>()), len);
        Ok((worker, Address::from_bytes(address)?))
    }
}

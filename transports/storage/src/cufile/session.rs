//! cuFile's driver while it is open, and all that must be undone before it is closed.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::{Arc, Weak},
};

use ferrolane_cuda::{self as cuda, Allocation, Context, Driver};
use ferrolane_uct::{Memory, Refusal, Result};
use parking_lot::{Mutex, MutexGuard};

use super::{
    api::{Api, PARAM_FORCE_COMPAT_MODE, Properties},
    batch::Batch,
    log,
    status::device_error,
    stream::OwnStream,
};

/// cuFile's default, and its greatest.
const MAX_IO: usize = 16 << 20;
/// cuFile has 64 host buffers of a size for the whole process, and waits for ever when they have
/// run out. An entry of a batch may keep one until its batch is asked for results, and a registered
/// stream keeps one for good.
const MAX_BATCH: usize = 32;
const MAX_STREAMS: usize = 16;

/// A registered allocation, and the number of buffers in it.
struct Registered {
    end: usize,
    buffers: usize,
}

pub(super) struct Session {
    pub api: &'static Api,
    pub properties: Properties,
    pub compat_is_forced: bool,
    /// One batch runs at a time, and holds the lock.
    pub batch: Mutex<Option<Batch>>,
    streams: [Mutex<Option<OwnStream>>; MAX_STREAMS],
    /// Closing unpins cuFile's host buffers, which needs a current context.
    last_context: Mutex<Option<Context>>,
    pub driver: Driver,
    /// By base address.
    registered: Mutex<BTreeMap<usize, Registered>>,
}

impl Session {
    /// The process's one session, since cuFile knows a buffer by its address alone.
    pub(super) fn shared(api: &'static Api, driver: Driver) -> Result<Arc<Self>, Refusal> {
        static SHARED: Mutex<Weak<Session>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock();
        let session = shared.upgrade().map_or_else(|| Self::open(api, driver).map(Arc::new), Ok)?;
        *shared = Arc::downgrade(&session);
        Ok(session)
    }

    fn open(api: &'static Api, driver: Driver) -> Result<Self, Refusal> {
        log::redirect();
        let _relaxed = driver.beside_captures();
        let (mut properties, mut forced) = (Properties::default(), 0u8);
        // SAFETY: each output has room for what the header says is written to it.
        unsafe {
            (api.calls.driver_open)().check("cuFileDriverOpen").map_err(|error| {
                Refusal::from(error).with_remedy("set CUFILE_LOGFILE_PATH to get cuFile's log")
            })?;
            // A failure leaves the zeroes, which stand for compatibility mode and the defaults.
            if let Some(call) = &api.properties {
                let _ = (call.get)(&mut properties);
            }
            if let Some(call) = &api.parameters {
                let _ = (call.get_bool)(PARAM_FORCE_COMPAT_MODE, (&raw mut forced).cast());
            }
        }
        Ok(Self {
            api,
            properties,
            compat_is_forced: forced != 0,
            batch: Mutex::default(),
            streams: Default::default(),
            last_context: Mutex::default(),
            driver,
            registered: Mutex::default(),
        })
    }

    /// The longest entry that a batch is sure to take.
    pub(super) fn max_io(&self) -> usize {
        match self.properties.max_direct_io_size {
            0 => MAX_IO,
            kib => kib.saturating_mul(1024).min(MAX_IO),
        }
    }

    /// The most entries in a batch.
    pub(super) fn max_batch(&self) -> usize {
        match self.properties.max_batch_io_size {
            0 => MAX_BATCH,
            entries => MAX_BATCH.min(entries as usize),
        }
    }

    /// The allocation that holds the start of device memory, and the context to call cuFile in.
    ///
    /// # Safety
    /// The memory has not been freed.
    pub(super) unsafe fn locate(&self, memory: &Memory) -> Result<(Allocation, Context)> {
        let locate = || {
            let gone = || cuda::Error::ContextGone;
            let allocation = Allocation::at(self.driver, memory.address)?.ok_or_else(gone)?;
            // SAFETY: the caller vouches for the allocation.
            let context = match unsafe { allocation.context() }? {
                Some(context) => context,
                None => allocation.device.ok_or_else(gone)?.primary_context()?,
            };
            *self.last_context.lock() = Some(context.clone());
            Ok((allocation, context))
        };
        locate().map_err(device_error)
    }

    /// The base of the registered allocation that holds this memory.
    pub(super) fn registered_base(&self, memory: &Memory) -> Option<usize> {
        let registered = self.registered.lock();
        let before = registered.range(..=memory.address).next_back();
        let around = before.filter(|(_, it)| memory.address + memory.len <= it.end);
        around.map(|(&base, _)| base)
    }

    /// The place of a stream to use alone. A registered allocation always gets the same one: stream
    /// calls that overlap on one share its host buffer, and then fail or fault the GPU.
    pub(super) fn stream_for(
        &self,
        registered_base: Option<usize>,
    ) -> MutexGuard<'_, Option<OwnStream>> {
        let free = || self.streams.iter().find_map(Mutex::try_lock);
        // Large allocations start at multiples of 2 MiB.
        let own = &self.streams[(registered_base.unwrap_or(0) >> 21) % MAX_STREAMS];
        registered_base.is_none().then(free).flatten().unwrap_or_else(|| own.lock())
    }

    /// Registers the whole allocation, so that buffers in one, such as tensors, never conflict.
    ///
    /// # Safety
    /// `memory` outlives the registration.
    pub(super) unsafe fn register(
        self: &Arc<Self>,
        memory: &Memory,
    ) -> Result<Option<Registration>> {
        // SAFETY: the caller vouches for the memory.
        let (allocation, context) = unsafe { self.locate(memory) }?;
        // Buffers in virtual memory cross its chunks, so their registrations would overlap.
        if allocation.kind == ferrolane_cuda::AllocationKind::Virtual {
            return Ok(None);
        }
        let (base, end) = (allocation.range.start, allocation.range.end);
        match self.registered.lock().entry(base) {
            Entry::Occupied(known) if end <= known.get().end => known.into_mut().buffers += 1,
            entry => {
                let _entered = context.enter().map_err(device_error)?;
                let _relaxed = self.driver.beside_captures();
                // SAFETY: the range is device memory, which lives while a buffer in it does.
                unsafe { (self.api.calls.buf_register)(base, end - base, 0) }
                    .check("cuFileBufRegister")?;
                entry.insert_entry(Registered { end, buffers: 1 });
            }
        }
        Ok(Some(Registration { session: self.clone(), context, base }))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let spares = (self.batch.get_mut().take(), std::mem::take(&mut self.streams));
        // cuFile's state does not survive a fork.
        if Driver::is_forked() {
            return std::mem::forget(spares);
        }
        let _relaxed = self.driver.beside_captures();
        drop(spares);
        let _entered = self.last_context.get_mut().as_ref().map(Context::enter);
        // SAFETY: this undoes our one open, which cuFile counts. Files and buffers kept us alive.
        let _ = unsafe { (self.api.calls.driver_close)() };
    }
}

/// One buffer's share in a registered allocation.
pub(super) struct Registration {
    session: Arc<Session>,
    context: Context,
    base: usize,
}

impl Drop for Registration {
    fn drop(&mut self) {
        if Driver::is_forked() {
            return;
        }
        let mut registered = self.session.registered.lock();
        let Entry::Occupied(mut entry) = registered.entry(self.base) else { return };
        entry.get_mut().buffers -= 1;
        if entry.get().buffers == 0 {
            entry.remove();
            let _entered = self.context.enter();
            let _relaxed = self.session.driver.beside_captures();
            // SAFETY: we registered it, and the last buffer in it is in no transfer.
            let _ = unsafe { (self.session.api.calls.buf_deregister)(self.base) };
        }
    }
}

//! The GPU that some memory is on, and what an adapter must do to share that memory with it.

use std::{os::fd::AsFd, sync::OnceLock};

use ferrolane_cuda::{Allocation, Context, Device, Driver};
use ferrolane_topology::{Distance, PciAddress, Place, live};
use ferrolane_uct::{Error, ErrorKind, Memory, Reason, Refusal, Result, gate::Pass};

use crate::{
    fabric::{Domain, Mr, Range},
    md::Shared,
    nearness,
    settings::GpuDirect,
};

pub(crate) struct Gpu {
    device: Device,
    /// The one that the memory belongs to, or else the primary one if the program uses that.
    context: Option<Context>,
    /// Its running work may miss an adapter's writes for a while after the host has heard of them.
    pub needs_flush: bool,
    can_flush: bool,
}

impl Gpu {
    /// # Safety
    /// The memory has not been freed.
    pub(crate) unsafe fn of(memory: &Memory) -> Result<Self, Refusal> {
        let hidden = || Refusal::new(Reason::NoDevice, "the memory's GPU is not visible");
        let driver = Driver::if_initialised().ok_or_else(hidden)?;
        let wanted = memory.device.map(|device| device.uuid.0);
        let mut devices = driver.devices().into_iter().flatten();
        let device = devices.find(|it| it.uuid().ok() == wanted).ok_or_else(hidden)?;
        let allocation = Allocation::at(driver, memory.address).ok().flatten();
        // SAFETY: the caller vouches for the allocation.
        let owner = allocation.and_then(|it| unsafe { it.context() }.ok()?);
        let context = owner.or_else(|| device.active_context().ok()?);

        let is_ordered = device.orders_rdma_writes() == Ok(true);
        let can_flush = context.is_some() && device.can_flush_rdma_writes() == Ok(true);
        if !is_ordered && !can_flush {
            let message = "the GPU neither orders nor flushes an adapter's writes";
            return Err(Refusal::new(Reason::NoPeerAccess, message)
                .with_remedy("set FERROLANE_OFI_GPU_DIRECT=never to stage with no warning"));
        }
        // On Grace, the bytes and the host's word that they are there may take different links.
        let needs_flush = !is_ordered || device.has_native_host_atomics() == Ok(true);
        Ok(Self { device, context, needs_flush, can_flush })
    }

    pub(crate) fn ordinal(&self) -> u32 {
        self.device.ordinal()
    }

    /// By adapter, its rate for this GPU's memory. One that must not be used has none.
    pub(crate) fn rates(&self, shared: &Shared) -> Vec<Option<f64>> {
        let nowhere = Place::new(PciAddress { domain: 0, bus: 0, device: 0, function: 0 });
        let nics =
            shared.nics.iter().map(|it| (it.place.as_ref().unwrap_or(&nowhere), it.put.gb_s));
        let own = self.device.pci_address().ok();
        let own = own.and_then(|address| live::place_of(PciAddress::parse(&address)?));
        let rates =
            nearness::rates(own.as_ref().unwrap_or(&nowhere), shared.gpus(), &Vec::from_iter(nics));
        let is_forced = shared.config.gpu_direct == GpuDirect::Always;
        let worth = |(distance, gb_s)| (is_forced || distance != Distance::Sockets).then_some(gb_s);
        rates.into_iter().map(worth).collect()
    }

    /// The context to [`flush`] after a get into its memory, if that is needed.
    pub(crate) fn to_flush(&self) -> Option<Context> {
        self.context.as_ref().filter(|_| self.needs_flush && self.can_flush).cloned()
    }

    /// Registers some of its memory with `domain`, through `register`.
    pub(crate) fn register(
        &self,
        domain: &Domain,
        range: Range<'_>,
        mut register: impl FnMut(Range<'_>) -> Result<Mr>,
    ) -> Result<Mr> {
        /// Whether registering by address works where a dma-buf is refused. Each try that fails
        /// costs libfabric a descriptor, so only the first one is left to find that out.
        static HAS_PEER_MEMORY: OnceLock<bool> = OnceLock::new();

        // Providers ask the driver about GPU memory, and this may be a thread with no context.
        let _entered = self.context.as_ref().and_then(|context| context.enter().ok());
        // SAFETY: it takes no pointer.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let pages = range.address / page * page..(range.address + range.len).next_multiple_of(page);
        let context = self.context.as_ref().filter(|_| domain.wants_dma_bufs());
        let Some(fd) = context.and_then(|context| context.dma_buf(pages.clone()).ok()) else {
            return register(range);
        };
        // The adapter's driver keeps the dma-buf, so the descriptor can go.
        register(Range { dma_buf: Some((fd.as_fd(), pages.start)), ..range }).or_else(|error| {
            if HAS_PEER_MEMORY.get() == Some(&false) {
                return Err(error);
            }
            let by_address = register(range);
            HAS_PEER_MEMORY.get_or_init(|| by_address.is_ok());
            by_address
        })
    }
}

/// Returns once the context's work sees what adapters have written.
pub(crate) fn flush(context: &Context) -> Result<()> {
    let _pass = Pass::regardless();
    context.flush_rdma_writes().map_err(|cause| {
        Error::new(ErrorKind::Device, format!("cannot flush the adapter's writes: {cause}"))
    })
}

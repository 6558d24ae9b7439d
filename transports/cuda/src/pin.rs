//! Making host memory reachable by the GPU.

use ferrolane_cuda::{Allocation, Driver, HostRegistration};
use ferrolane_uct::{Access, Attachment, Backing, Device, Memory, Reason, Refusal, Registrar};

use crate::{
    cache::Cache,
    error::{Cannot, no_device},
    gpus::Gpus,
    memory::Extent,
};

/// The driver pins a range only once, but several contexts of ours may ask for it. The key is the
/// first pinned address; the value is `None` where the program did the pinning.
pub(crate) type Pins = Cache<usize, Option<HostRegistration>>;

fn not_pinned(message: impl Into<String>) -> Refusal {
    Refusal::new(Reason::NotPinned, message).with_remedy(
        "allocate it with `Context::alloc`, or pin it (`cudaHostAlloc`, `cudaHostRegister`) first",
    )
}

impl Registrar for Gpus {
    unsafe fn register(
        &self,
        memory: &Memory,
        device: Option<Device>,
    ) -> Result<Attachment, Refusal> {
        let Memory { address, len, .. } = *memory;
        if !memory.memory_type.is_host() || len == 0 {
            return Ok(Attachment::new(*memory, ()));
        }
        if !matches!(memory.backing, Backing::Owned | Backing::Pinned) {
            return Err(not_pinned("the host memory is pageable, so the GPU cannot reach it"));
        }
        let gpu = match device {
            Some(device) => self.get(device).map(Some),
            None => self.any_in_use(None),
        };
        let gpu = gpu.cannot("find a CUDA context")?.ok_or_else(|| {
            Refusal::new(Reason::DeviceNotInUse, "this process uses no GPU to pin memory for")
        })?;
        let driver = Driver::init().map_err(no_device)?;
        let pinned = || Allocation::at(driver, address).cannot("look an address up");

        // Memory that looks pinned by the program may be pinned by us, so it takes a lease too.
        let start = pinned()?.map_or(address, |allocation| allocation.range.start);
        let lease = self.pins.lease(start, || {
            if memory.backing == Backing::Pinned || pinned()?.is_some() {
                return Ok(None);
            }
            let read_only = memory.access == Access::ReadOnly;
            // SAFETY: the caller keeps the memory mapped for longer than the attachment.
            unsafe { HostRegistration::new(&gpu.context, address, len, read_only) }
                .map(Some)
                .cannot(format_args!("pin {len} bytes"))
        })?;
        if !matches!(Extent::find(driver, address, len), Ok(Some(_))) {
            return Err(not_pinned(format!("not all of the {len} bytes are pinned")));
        }

        let mut registered = *memory;
        registered.address = gpu.context.mapped_address(address).map_err(|cause| {
            not_pinned(format!("the pinned memory is not mapped for this GPU: {cause}"))
        })?;
        Ok(Attachment::new(registered, lease))
    }
}

//! Allocating GPU memory, recognising the program's own, and blocking copies.

use std::{any::Any, ops::Range, sync::Arc};

use ferrolane_cuda::{
    self as cuda, Allocation, AllocationKind, DeviceMemory, Driver, VirtualMemory,
};
use ferrolane_topology::live;
use ferrolane_uct::{
    Access, Allocator, Attachment, Backing, Device, DeviceAccess, DeviceRates, Error, ErrorKind,
    Memory, MemoryType, Result, Uuid,
};

use crate::{
    error::{Cannot, no_device},
    gpus::{Gpu, Gpus},
    settings::Alloc,
};

/// The allocations under a range, of which there are several only for virtual memory.
pub(crate) struct Extent {
    pub(crate) first: Allocation,
    further: Vec<Allocation>,
}

impl Extent {
    /// `None` if the driver does not know `address`.
    pub(crate) fn find(driver: Driver, address: usize, len: usize) -> Result<Option<Self>> {
        let at = |address| Allocation::at(driver, address).cannot("look an address up");
        let Some(first) = at(address)? else { return Ok(None) };
        let (mut end, mut further) = (first.range.end, Vec::new());
        while end.saturating_sub(address) < len {
            let next = if first.kind == AllocationKind::Virtual { at(end)? } else { None };
            let Some(next) = next.filter(|next| next.kind == first.kind && next.range.end > end)
            else {
                let left = end.saturating_sub(address);
                let message = format!(
                    "{len} bytes at {address:#x} leave their CUDA allocation, which ends after {left}"
                );
                return Err(Error::new(ErrorKind::OutOfRange, message));
            };
            end = next.range.end;
            further.push(next);
        }
        Ok(Some(Self { first, further }))
    }

    pub(crate) fn allocations(&self) -> impl Iterator<Item = &Allocation> {
        std::iter::once(&self.first).chain(&self.further)
    }

    pub(crate) fn memory_type(&self) -> MemoryType {
        match self.first.kind {
            AllocationKind::Pinned => MemoryType::Host,
            AllocationKind::Managed => MemoryType::CudaManaged,
            _ => MemoryType::Cuda,
        }
    }
}

/// The driver copies up to a quarter slower in a large allocation that ends inside a page.
fn whole_pages(len: usize) -> usize {
    const PAGE: usize = 2 << 20;
    if len > PAGE { len.checked_next_multiple_of(PAGE).unwrap_or(len) } else { len }
}

impl Gpus {
    fn for_allocation(&self, driver: Driver, ordinal: Option<u32>) -> cuda::Result<Arc<Gpu>> {
        if ordinal.is_none()
            && let Some(gpu) = self.any_in_use(None)?
        {
            return Ok(gpu);
        }
        self.wake(driver, driver.device(ordinal.unwrap_or(0))?)
    }

    /// # Safety
    /// Both ranges are valid, and one of them is `on`.
    unsafe fn copy_now(&self, on: &Memory, to: usize, from: usize, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let device = on.device.ok_or_else(|| {
            Error::new(ErrorKind::InvalidArgument, "the memory to copy is on no GPU")
        })?;
        // SAFETY: the caller vouches for the ranges, and `run` waits for the copy.
        let copy = |gpu: Arc<Gpu>| gpu.run(|stream| unsafe { stream.copy(to, from, len) });
        self.get(device).and_then(copy).cannot("copy between host and GPU memory")
    }
}

pub(crate) struct GpuAllocator {
    pub(crate) gpus: Arc<Gpus>,
    pub(crate) alloc: Alloc,
}

impl Allocator for GpuAllocator {
    fn allocate(
        &self,
        memory_type: MemoryType,
        len: usize,
        ordinal: Option<u32>,
    ) -> Result<Attachment> {
        let action = format!("allocate {len} bytes of {memory_type} memory");
        let driver = Driver::init()
            .map_err(|cause| Error::from(no_device(cause)).context(format!("cannot {action}")))?;
        let gpu = self.gpus.for_allocation(driver, ordinal).cannot(&action)?;
        let is_virtual = match self.alloc {
            Alloc::PreferVirtual => gpu.context.device().shares_virtual_memory().cannot(&action)?,
            chosen => chosen == Alloc::Virtual,
        };
        type Owner = Box<dyn Any + Send + Sync>;
        let plain = |memory: DeviceMemory| (memory.address(), Box::new(memory) as Owner);
        let mapped = |memory: VirtualMemory| (memory.address(), Box::new(memory) as Owner);
        let allocation = match memory_type {
            MemoryType::Cuda if self.alloc == Alloc::Fabric && len > 0 => {
                if !live::has_imex_channel() {
                    let message = format!(
                        "cannot {action}: FERROLANE_CUDA_ALLOC=fabric needs an IMEX channel, and \
                         /dev/nvidia-caps-imex-channels has none"
                    );
                    return Err(Error::new(ErrorKind::InvalidArgument, message));
                }
                VirtualMemory::with_fabric_handles(&gpu.context, len, len, true).map(mapped)
            }
            MemoryType::Cuda if is_virtual && len > 0 => {
                VirtualMemory::new(&gpu.context, len, len, true).map(mapped)
            }
            MemoryType::Cuda => DeviceMemory::new(&gpu.context, whole_pages(len)).map(plain),
            MemoryType::CudaManaged => {
                // The driver would promise more, and zeroing that would thrash the GPU.
                let free = gpu.context.free_memory().cannot(&action)?;
                if len > free {
                    let message = format!("cannot {action}: the GPU has {free} bytes free");
                    return Err(Error::new(ErrorKind::OutOfResources, message));
                }
                DeviceMemory::managed(&gpu.context, len).map(plain)
            }
            _ => {
                let message = format!("cannot {action}: cuda_copy allocates only GPU memory");
                return Err(Error::new(ErrorKind::InvalidArgument, message));
            }
        };
        let (address, owner) = allocation.cannot(&action)?;
        if len > 0 {
            // SAFETY: the allocation is ours, and `run` waits for the fill.
            gpu.run(|stream| unsafe { stream.fill(address, 0, len) }).cannot(&action)?;
        }
        let mut memory = Memory::on_device(address, len, memory_type, gpu.device);
        memory.backing = Backing::Owned;
        Ok(Attachment::new(memory, owner))
    }
}

impl DeviceAccess for Gpus {
    fn detect(&self, address: usize, len: usize) -> Result<Option<Memory>> {
        let Some(driver) = Driver::if_initialised() else { return Ok(None) };
        let Some(extent) = Extent::find(driver, address, len)? else { return Ok(None) };
        let memory_type = extent.memory_type();
        if memory_type.is_host() {
            return Ok(Some(Memory::host(address, len, Backing::Pinned)));
        }
        // SAFETY: we have just found the allocation, and the caller is asking about live memory.
        let gpu =
            unsafe { self.owning(driver, &extent.first) }.cannot("find a buffer's context")?;
        Ok(Some(Memory::on_device(address, len, memory_type, gpu.device)))
    }

    fn allocation(&self, address: usize) -> Option<(u64, Range<usize>)> {
        let allocation = Allocation::at(Driver::if_initialised()?, address).ok()??;
        Some((allocation.buffer_id, allocation.range))
    }

    fn check_access(&self, memory: &Memory, access: Access) -> Result<()> {
        let (Some(driver), Some(device)) = (Driver::if_initialised(), memory.device) else {
            return Ok(());
        };
        // Memory that has gone, as with its context, is refused by each operation on it.
        let (Ok(Some(extent)), Ok(gpu)) =
            (Extent::find(driver, memory.address, memory.len), self.get(device))
        else {
            return Ok(());
        };
        // Of other memory, a GPU may always read and write its own.
        for chunk in extent.allocations().filter(|it| it.kind == AllocationKind::Virtual) {
            let (device, address) = (gpu.context.device(), chunk.range.start);
            // SAFETY: the rights of virtual memory are looked up by its address alone.
            let (writable, readable) =
                unsafe { (chunk.is_granted_to(device), || chunk.is_readable_by(device)) };
            let (kind, rights) = match writable {
                Ok(false) if readable() == Ok(false) => (ErrorKind::InvalidArgument, "unreadable"),
                Ok(false) if access == Access::ReadWrite => {
                    (ErrorKind::PermissionDenied, "read-only")
                }
                _ => continue,
            };
            return Err(Error::new(kind, format!("the GPU memory at {address:#x} is {rights}")));
        }
        Ok(())
    }

    fn rates(&self, ours: Device, theirs: Uuid) -> Option<DeviceRates> {
        self.met().iter().find(|gpu| gpu.device == ours)?.surroundings.rates_to(theirs)
    }

    fn is_surveyed(&self, ours: Device) -> bool {
        self.met().iter().all(|gpu| gpu.device != ours || gpu.surroundings.is_surveyed())
    }

    fn host_link_percent(&self, ours: Option<Device>) -> Option<u16> {
        let gpu = self.met().into_iter().find(|gpu| ours.is_none_or(|it| it == gpu.device))?;
        gpu.surroundings.host_link_percent()
    }

    fn numa_node(&self) -> Option<(u32, Vec<usize>)> {
        let gpus = self.met();
        let mut of_gpus = gpus.iter().map(|gpu| gpu.surroundings.numa_node());
        let id = of_gpus.next()?.filter(|&id| of_gpus.all(|other| other == Some(id)))?;
        let nodes = Some(live::numa_nodes()).filter(|nodes| nodes.len() > 1)?;
        nodes.into_iter().find(|node| node.id == id).map(|node| (id, node.cpus))
    }

    unsafe fn read(&self, from: &Memory, into: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the device memory, and the slice is borrowed.
        unsafe { self.copy_now(from, into.as_mut_ptr() as usize, from.address, into.len()) }
    }

    unsafe fn write(&self, from: &[u8], into: &Memory) -> Result<()> {
        // SAFETY: the caller vouches for the device memory, and the slice is borrowed.
        unsafe { self.copy_now(into, into.address, from.as_ptr() as usize, from.len()) }
    }
}

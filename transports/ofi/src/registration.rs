//! Local memory as the adapters know it. The layer above keeps one of these for a buffer's life.

use std::sync::Arc;

use ferrolane_uct::{Access, Attachment, Memory, Reason, Refusal, Result};
use parking_lot::Mutex;

use crate::{
    fabric::{
        Domain, Mr, Port, Range,
        sys::{FI_MR_ENDPOINT, FI_READ, FI_SEND, FI_WRITE},
    },
    gpu::Gpu,
    lanes::Rates,
    md::Shared,
    nic::Nic,
};

/// Some memory, and how well each adapter reaches it.
pub(crate) struct Located {
    range: Range<'static>,
    pub rates: Rates,
    pub gpu: Option<Gpu>,
}

impl Located {
    /// # Safety
    /// The memory has not been freed.
    pub(crate) unsafe fn new(
        shared: &Shared,
        memory: &Memory,
        rights: u64,
    ) -> Result<Self, Refusal> {
        // SAFETY: the caller vouches for the memory.
        let gpu =
            (!memory.memory_type.is_host()).then(|| unsafe { Gpu::of(memory) }).transpose()?;
        let rates = gpu
            .as_ref()
            .map_or_else(|| shared.host_rates.clone(), |it| Rates::new(it.rates(shared), true));
        if (0..shared.nics.len()).all(|nic| rates.of(nic).is_none()) {
            return Err(Refusal::new(Reason::NoPeerAccess, "no adapter is on the GPU's NUMA node")
                .with_remedy(
                    "add one to FERROLANE_OFI_DEVICES, or set FERROLANE_OFI_GPU_DIRECT=always",
                ));
        }
        let range = Range::host(memory.address, memory.len.max(1), rights);
        Ok(Self { range: Range { gpu: gpu.as_ref().map(Gpu::ordinal), ..range }, rates, gpu })
    }

    /// Registers it with `domain`, through `register`.
    pub(crate) fn register(
        &self,
        domain: &Domain,
        mut register: impl FnMut(Range<'_>) -> Result<Mr>,
    ) -> Result<Mr, Refusal> {
        let registered = match &self.gpu {
            Some(gpu) => gpu.register(domain, self.range, register),
            None => register(self.range),
        };
        registered.map_err(|error| self.refusal(error))
    }

    /// Says what the user can do about a registration that failed.
    fn refusal(&self, error: ferrolane_uct::Error) -> Refusal {
        Refusal::from(error).with_remedy(match self.range.gpu {
            Some(_) => {
                "use a libfabric that is built for CUDA and load nvidia-peermem, or set \
                        FERROLANE_OFI_GPU_DIRECT=never"
            }
            None => "check the limit on locked memory, `ulimit -l`",
        })
    }
}

pub(crate) struct Registration {
    pub located: Located,
    /// By adapter, where registrations serve every port.
    unbound: Vec<Option<Mr>>,
    /// With their ports' ids, where they do not.
    bound: Mutex<Vec<(u64, Mr)>>,
}

impl Registration {
    /// # Safety
    /// `memory` outlives the attachment.
    pub(crate) unsafe fn attach(shared: &Shared, memory: &Memory) -> Result<Attachment, Refusal> {
        // The adapter writes to the local side of a get, which libfabric calls a read.
        let rights = if memory.access == Access::ReadOnly { FI_WRITE } else { FI_WRITE | FI_READ };
        // Soft-RoCE gives key 0 to all that has no remote right, and RxM takes no key twice.
        let rights =
            if shared.nics.iter().any(Nic::is_soft_roce) { rights | FI_SEND } else { rights };
        // SAFETY: the caller vouches for the memory.
        let located = unsafe { Located::new(shared, memory, rights) }?;
        let unbound = shared.nics.iter().enumerate().map(|(at, nic)| {
            let domain = nic.domain()?;
            let is_due = located.rates.of(at).is_some() && !domain.limits.needs(FI_MR_ENDPOINT);
            // SAFETY: the caller vouches for the memory.
            let register = |range: Range<'_>| unsafe { domain.register(range) };
            is_due.then(|| located.register(domain, register)).transpose()
        });
        let unbound = unbound.collect::<Result<_, Refusal>>()?;
        let registration = Arc::new(Self { located, unbound, bound: Mutex::default() });
        let mut memory = *memory;
        memory.cookie = Arc::as_ptr(&registration) as u64;
        Ok(Attachment::new(memory, registration))
    }

    /// # Safety
    /// `memory` is that of a live attachment from [`Self::attach`], or a part of it.
    #[inline]
    pub(crate) unsafe fn of(memory: &Memory) -> &Self {
        // SAFETY: the attachment keeps what its cookie points to.
        unsafe { &*(memory.cookie as *const Self) }
    }

    /// What an operation through this port of adapter `nic` must pass with the memory.
    #[inline]
    pub(crate) fn descriptor(&self, nic: usize, port: &mut Port) -> Result<usize, Refusal> {
        if let Some(mr) = &self.unbound[nic] {
            return Ok(mr.descriptor);
        }
        let mut bound = self.bound.lock();
        if let Some((_, mr)) = bound.iter().find(|(id, _)| *id == port.id) {
            return Ok(mr.descriptor);
        }
        bound.retain(|(_, mr)| mr.is_open());
        let domain = port.domain.clone();
        // SAFETY: the memory outlives this, as the caller of `attach` has vouched.
        let mr = self.located.register(&domain, |range| unsafe { port.register(range) })?;
        Ok(bound.push_mut((port.id, mr)).1.descriptor)
    }
}

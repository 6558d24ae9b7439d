//! GPUs, and the ways to get a context on one.

use std::{ffi::CStr, fmt};

use cudarc::driver::sys::{
    CUdevice, CUdevice_P2PAttribute, CUdevice_attribute, CUmemAccess_flags, CUmemAccessDesc,
    CUmemLocation, CUmemLocationType,
};

use crate::{
    Context, Result,
    api::{Api, output},
};

/// A visible GPU. Asking about it wakes nothing.
#[derive(Clone, Copy)]
pub struct Device {
    pub(crate) api: &'static Api,
    pub(crate) raw: CUdevice,
    pub(crate) ordinal: u32,
}

impl Device {
    /// Its number in this process.
    pub fn ordinal(self) -> u32 {
        self.ordinal
    }

    /// Its name in every process.
    pub fn uuid(self) -> Result<[u8; 16]> {
        // SAFETY: the output is an array of bytes.
        let uuid = unsafe { output(|uuid| self.api.cuDeviceGetUuid_v2(uuid, self.raw)) }?;
        Ok(uuid.bytes.map(|byte| u8::from_ne_bytes(byte.to_ne_bytes())))
    }

    /// The product's name.
    pub fn name(self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the buffer is longer than the length given.
        unsafe { self.api.cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.raw) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// The size of its memory in bytes.
    pub fn total_memory(self) -> Result<usize> {
        // SAFETY: the output is an integer.
        unsafe { output(|bytes| self.api.cuDeviceTotalMem_v2(bytes, self.raw)) }
    }

    /// The number of its streaming multiprocessors.
    pub fn multiprocessors(self) -> Result<u32> {
        Ok(self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32)
    }

    /// Whether its link to the host's memory carries atomics, as NVLink does and PCIe does not.
    pub fn has_native_host_atomics(self) -> Result<bool> {
        let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED;
        Ok(self.attribute(attribute)? != 0)
    }

    /// The same of its link to any other visible GPU. `None` if the driver tells of no such link.
    pub fn has_native_peer_atomics(self) -> Option<bool> {
        let attribute = CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
        // SAFETY: each output is an integer.
        unsafe {
            let count = output(|count| self.api.cuDeviceGetCount(count)).ok()?;
            let answers = (0..count).filter_map(|ordinal| {
                let peer = output(|peer| self.api.cuDeviceGet(peer, ordinal)).ok();
                let peer = peer.filter(|&peer| peer != self.raw)?;
                output(|has| self.api.cuDeviceGetP2PAttribute(has, attribute, self.raw, peer)).ok()
            });
            answers.max().map(|has| has != 0)
        }
    }

    /// Whether its running work sees what a network adapter has written, with no flush.
    pub fn orders_rdma_writes(self) -> Result<bool> {
        const WRITES_ORDERING: u32 = 118;
        const FOR_THE_OWNER: i32 = 100;
        Ok(self.numbered_attribute(WRITES_ORDERING)? >= FOR_THE_OWNER)
    }

    /// Whether [`Context::flush_rdma_writes`] works on it.
    pub fn can_flush_rdma_writes(self) -> Result<bool> {
        const FLUSH_WRITES_OPTIONS: u32 = 117;
        const BY_THE_HOST: i32 = 1;
        Ok(self.numbered_attribute(FLUSH_WRITES_OPTIONS)? & BY_THE_HOST != 0)
    }

    pub(crate) fn attribute(self, attribute: CUdevice_attribute) -> Result<i32> {
        self.numbered_attribute(attribute as u32)
    }

    /// For an attribute that not every version of the bindings has.
    pub(crate) fn numbered_attribute(self, attribute: u32) -> Result<i32> {
        // SAFETY: the output is an integer.
        unsafe { output(|value| self.api.cuDeviceGetAttribute(value, attribute, self.raw)) }
    }

    /// Whether its atomics on another GPU's memory are atomic there, as over NVLink.
    pub fn has_atomics_to(self, peer: Self) -> Result<bool> {
        self.has_to(peer, CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED)
    }

    /// Whether its kernels can reach another GPU's memory.
    pub fn has_access_to(self, peer: Self) -> Result<bool> {
        self.has_to(peer, CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED)
    }

    fn has_to(self, peer: Self, ability: CUdevice_P2PAttribute) -> Result<bool> {
        // SAFETY: the output is an integer.
        let has = unsafe {
            output(|value| self.api.cuDeviceGetP2PAttribute(value, ability, self.raw, peer.raw))
        };
        Ok(has? != 0)
    }

    /// Its name under `/sys/bus/pci/devices`, such as `0000:3b:00.0`.
    pub fn pci_address(self) -> Result<String> {
        use CUdevice_attribute::*;
        let get = |part| self.attribute(part);
        let (domain, bus) =
            (get(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?, get(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?);
        Ok(format!("{domain:04x}:{bus:02x}:{:02x}.0", get(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?))
    }

    /// Whether its primary context exists.
    pub fn is_active(self) -> Result<bool> {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: both outputs are integers.
        unsafe { self.api.cuDevicePrimaryCtxGetState(self.raw, &mut flags, &mut active) }?;
        Ok(active != 0)
    }

    /// Its primary context, which the CUDA runtime uses. This wakes the GPU if need be.
    pub fn primary_context(self) -> Result<Context> {
        Context::primary(self)
    }

    /// Its primary context, if that exists already.
    pub fn active_context(self) -> Result<Option<Context>> {
        self.is_active()?.then(|| self.primary_context()).transpose()
    }

    /// Destroys all that this process holds in the primary context, as `cudaDeviceReset` does.
    ///
    /// # Safety
    /// No other thread is using the context, and its pinned memory is not touched again.
    pub unsafe fn reset(self) -> Result<()> {
        // SAFETY: the caller vouches for the context's users.
        unsafe { self.api.cuDevicePrimaryCtxReset_v2(self.raw) }
    }

    pub(crate) fn location(self) -> CUmemLocation {
        let fields = [CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, self.raw];
        // SAFETY: it is a type and an id. Since CUDA 13.2 the id is in a union, so it has no one name.
        unsafe { std::mem::transmute(fields) }
    }

    pub(crate) fn read_write_access(self) -> CUmemAccessDesc {
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        CUmemAccessDesc { location: self.location(), flags }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.ordinal == other.ordinal
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {}", self.ordinal)
    }
}

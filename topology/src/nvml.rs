//! Asks NVML, which is loaded at run time, which GPUs there are and where their links lead.

use std::{
    ffi::{CString, c_char, c_int, c_uint, c_void},
    path::Path,
    ptr,
    sync::OnceLock,
};

use libloading::{Library, Symbol};

use crate::{LinkEnd, NvLink, PciAddress};

type Status = c_uint;
type Handle = *mut c_void;
/// The calls that fill in one answer about one link.
type LinkQuery<T> = unsafe extern "C" fn(Handle, c_uint, *mut T) -> Status;

const SUCCESS: Status = 0;
const ERROR_INVALID_ARGUMENT: Status = 2;
const ERROR_NOT_SUPPORTED: Status = 3;
const INIT_FLAG_NO_ATTACH: c_uint = 2;
const FEATURE_ENABLED: c_uint = 1;
const DEVICE_TYPE_GPU: c_uint = 0;
const DEVICE_TYPE_IBMNPU: c_uint = 1;
const DEVICE_TYPE_SWITCH: c_uint = 2;
const FI_DEV_NVLINK_SPEED_MBPS_COMMON: c_uint = 90;
const FI_DEV_NVLINK_GET_SPEED: c_uint = 164;
const FI_DEV_C2C_LINK_COUNT: c_uint = 170;
const FI_DEV_C2C_LINK_GET_MAX_BW: c_uint = 172;

/// Twice what a Blackwell has. NVML refuses the number of a link that does not exist.
const MAX_LINKS: c_uint = 36;
/// The rate of one link from Volta to Hopper, for a driver that does not tell.
const USUAL_LINK_MB_S: u64 = 25_000;

/// `nvmlPciInfo_t`.
#[repr(C)]
#[derive(Default)]
struct PciInfo {
    legacy_bus_id: [u8; 16],
    domain: c_uint,
    bus: c_uint,
    device: c_uint,
    ids: [c_uint; 2],
    bus_id: [u8; 32],
}

/// `nvmlFieldValue_t`. The value is a union.
#[repr(C)]
#[derive(Default)]
struct FieldValue {
    field: c_uint,
    scope: c_uint,
    times: [i64; 2],
    value_type: c_uint,
    status: Status,
    value: u64,
}

/// A GPU of an NVML that is initialised.
struct Device(&'static Library, Handle);

/// Runs `ask` while NVML is initialised. Only the GPUs whose handles it takes are attached.
fn with_nvml<T>(library: &Path, ask: impl FnOnce(&'static Library) -> Option<T>) -> Option<T> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: NVML's initialisers ask nothing of their caller, and it is never unloaded.
    let nvml = LIBRARY.get_or_init(|| unsafe { Library::new(library) }.ok()).as_ref()?;
    // SAFETY: these are the signatures in `nvml.h`. NVML counts its users, so shutting it down
    // takes nothing from the program.
    unsafe {
        let init: Symbol<'_, unsafe extern "C" fn(c_uint) -> Status> =
            nvml.get("nvmlInitWithFlags").ok()?;
        let shutdown: Symbol<'_, unsafe extern "C" fn() -> Status> =
            nvml.get("nvmlShutdown").ok()?;
        (init(INIT_FLAG_NO_ATTACH) == SUCCESS).then_some(())?;
        let answer = ask(nvml);
        shutdown();
        answer
    }
}

/// The active links of the GPU at `pci`, or `None` if NVML does not tell. `gpus` are all GPUs.
pub(crate) fn links(library: &Path, pci: PciAddress, gpus: &[PciAddress]) -> Option<Vec<NvLink>> {
    type Find = unsafe extern "C" fn(*const c_char, *mut Handle) -> Status;
    // A search by UUID may attach other GPUs.
    let (name, mut handle) = (CString::new(pci.to_string()).ok()?, ptr::null_mut());
    with_nvml(library, |nvml| {
        // SAFETY: this is the signature in `nvml.h`, and the name outlives the call.
        let status = unsafe {
            nvml.get::<Find>("nvmlDeviceGetHandleByPciBusId_v2").ok()?(name.as_ptr(), &mut handle)
        };
        (status == SUCCESS).then(|| Device(nvml, handle).links(gpus))?
    })
}

/// The address and the PCI device id of each GPU.
pub(crate) fn gpus(library: &Path) -> Option<Vec<(PciAddress, u16)>> {
    type Count = unsafe extern "C" fn(*mut c_uint) -> Status;
    type Find = unsafe extern "C" fn(c_uint, *mut Handle) -> Status;
    type Describe = unsafe extern "C" fn(Handle, *mut PciInfo) -> Status;
    // SAFETY: these are the signatures in `nvml.h`, and a handle is used only once it is found.
    with_nvml(library, |nvml| unsafe {
        let find = nvml.get::<Find>("nvmlDeviceGetHandleByIndex_v2").ok()?;
        let describe = nvml.get::<Describe>("nvmlDeviceGetPciInfo_v3").ok()?;
        let mut count = 0;
        nvml.get::<Count>("nvmlDeviceGetCount_v2").ok()?(&mut count);
        Some(Vec::from_iter((0..count).filter_map(|index| {
            let (mut handle, mut info) = (ptr::null_mut(), PciInfo::default());
            (find(index, &mut handle) == SUCCESS && describe(handle, &mut info) == SUCCESS)
                .then(|| (info.address(), (info.ids[0] >> 16) as u16))
        })))
    })
}

impl PciInfo {
    fn address(&self) -> PciAddress {
        let (bus, device) = (self.bus as u8, self.device as u8);
        PciAddress { domain: self.domain, bus, device, function: 0 }
    }
}

impl Device {
    fn links(&self, gpus: &[PciAddress]) -> Option<Vec<NvLink>> {
        let mut links = Vec::new();
        let common = self.field(FI_DEV_NVLINK_SPEED_MBPS_COMMON, 0);
        for link in 0..MAX_LINKS {
            // SAFETY: the answer is an `nvmlEnableState_t`.
            match unsafe { self.ask("nvmlDeviceGetNvLinkState", link) } {
                Ok(FEATURE_ENABLED) => {}
                Ok(_) | Err(ERROR_INVALID_ARGUMENT | ERROR_NOT_SUPPORTED) => continue,
                Err(_) => return None,
            }
            let mb_s = common.or_else(|| self.field(FI_DEV_NVLINK_GET_SPEED, link));
            let gb_s = mb_s.unwrap_or(USUAL_LINK_MB_S) as f64 / 1000.0;
            links.push(NvLink { to: self.far_end(link, gpus)?, gb_s });
        }
        let c2c = self.field(FI_DEV_C2C_LINK_COUNT, 0).and_then(|count| {
            Some(count as f64 * self.field(FI_DEV_C2C_LINK_GET_MAX_BW, 0)? as f64 / 1000.0)
        });
        links.extend(c2c.map(|gb_s| NvLink { to: LinkEnd::Cpu, gb_s }));
        Some(links)
    }

    fn far_end(&self, link: c_uint, gpus: &[PciAddress]) -> Option<LinkEnd> {
        // SAFETY: the answer is an `nvmlIntNvLinkDeviceType_t`.
        let kind = unsafe { self.ask("nvmlDeviceGetNvLinkRemoteDeviceType", link) };
        match kind {
            Ok(DEVICE_TYPE_SWITCH) => return Some(LinkEnd::Switch),
            Ok(DEVICE_TYPE_IBMNPU) => return Some(LinkEnd::Cpu),
            _ => {}
        }
        // SAFETY: the answer is an `nvmlPciInfo_t`.
        let far: PciInfo = unsafe { self.ask("nvmlDeviceGetNvLinkRemotePciInfo_v2", link) }.ok()?;
        let pci = far.address();
        let is_gpu = kind == Ok(DEVICE_TYPE_GPU) || gpus.contains(&pci);
        Some(if is_gpu { LinkEnd::Gpu(pci) } else { LinkEnd::Switch })
    }

    /// # Safety
    /// The function is a `LinkQuery<T>`, and any bytes are a valid `T`.
    unsafe fn ask<T: Default>(&self, function: &str, link: c_uint) -> Result<T, Status> {
        const ERROR_FUNCTION_NOT_FOUND: Status = 13;
        let mut answer = T::default();
        // SAFETY: the caller vouches for the signature, and the handle is valid.
        let status = unsafe {
            let call = self.0.get::<LinkQuery<T>>(function);
            call.map_or(ERROR_FUNCTION_NOT_FOUND, |call| call(self.1, link, &mut answer))
        };
        if status == SUCCESS { Ok(answer) } else { Err(status) }
    }

    /// A field whose value is an integer above 0.
    fn field(&self, field: c_uint, scope: c_uint) -> Option<u64> {
        type Query = unsafe extern "C" fn(Handle, c_int, *mut FieldValue) -> Status;
        const { assert!(cfg!(target_endian = "little")) };
        let mut it = FieldValue { field, scope, ..FieldValue::default() };
        // SAFETY: this is the signature in `nvml.h`, and there is room for the one value.
        let status =
            unsafe { self.0.get::<Query>("nvmlDeviceGetFieldValues").ok()?(self.1, 1, &mut it) };
        let value = match it.value_type {
            // `unsigned int` and `int`, and then the types of 64 bits.
            1 | 5 => it.value & u64::from(u32::MAX),
            2..=4 => it.value,
            _ => 0,
        };
        (status == SUCCESS && it.status == SUCCESS && value > 0).then_some(value)
    }
}

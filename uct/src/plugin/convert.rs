//! The contract's types to the ABI's and back. A C value borrows from the Rust one that gave it.

use std::{
    collections::BTreeSet,
    ffi::{CStr, CString, c_char},
    slice,
    sync::{Mutex, PoisonError},
};

use super::abi::*;
use crate::{
    Access, Backing, Cost, Device, Error, ErrorKind, Identity, Memory, MemoryType, Operation, Peer,
    Reason, Refusal, Scope, Uuid,
};

/// Numbers an enum. A number that it does not know stands for the variant after `else`.
macro_rules! numbers {
    ($rust:ident as $c:ty { $($variant:ident = $number:ident),+ } else $last:ident = $other:ident) => {
        impl $rust {
            pub(super) fn to_c(self) -> $c {
                match self {
                    $(Self::$variant => $number,)*
                    Self::$last => $other,
                }
            }

            pub(super) fn from_c(number: $c) -> Self {
                match number {
                    $($number => Self::$variant,)*
                    _ => Self::$last,
                }
            }
        }
    };
}

numbers!(MemoryType as flp_memory_type {
    Host = FLP_HOST,
    Cuda = FLP_CUDA
} else CudaManaged = FLP_CUDA_MANAGED);
numbers!(Backing as flp_backing { Owned = FLP_OWNED, Pinned = FLP_PINNED } else Foreign = FLP_FOREIGN);
numbers!(Access as flp_access { ReadWrite = FLP_READ_WRITE } else ReadOnly = FLP_READ_ONLY);
numbers!(Operation as flp_operation { Put = FLP_PUT, Get = FLP_GET } else Atomic = FLP_ATOMIC);
numbers!(Scope as flp_scope { Network = FLP_SCOPE_NETWORK } else Device = FLP_SCOPE_DEVICE);
numbers!(ErrorKind as flp_error {
    Config = FLP_ERROR_CONFIG,
    InvalidArgument = FLP_ERROR_INVALID_ARGUMENT,
    OutOfRange = FLP_ERROR_OUT_OF_RANGE,
    PermissionDenied = FLP_ERROR_PERMISSION_DENIED,
    StaleKey = FLP_ERROR_STALE_KEY,
    OutOfResources = FLP_ERROR_OUT_OF_RESOURCES,
    NoPath = FLP_ERROR_NO_PATH,
    Unreachable = FLP_ERROR_UNREACHABLE,
    PeerFailed = FLP_ERROR_PEER_FAILED,
    Closed = FLP_ERROR_CLOSED,
    Timeout = FLP_ERROR_TIMEOUT,
    Cancelled = FLP_ERROR_CANCELLED,
    Truncated = FLP_ERROR_TRUNCATED,
    Rejected = FLP_ERROR_REJECTED,
    Protocol = FLP_ERROR_PROTOCOL,
    Device = FLP_ERROR_DEVICE
} else Io = FLP_ERROR_IO);

pub(super) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// # Safety
/// `text` is a C string, or null, which is taken as empty.
pub(super) unsafe fn string(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// The name of a setting lives for good, so each one is leaked once.
pub(super) fn intern(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    names.get(name).copied().unwrap_or_else(|| {
        let name = name.to_owned().leak();
        names.insert(name);
        name
    })
}

#[cold]
#[inline(never)]
pub(super) fn lacking(ability: &str) -> Error {
    Refusal::new(Reason::Unsupported, format!("the plugin has no {ability}")).into()
}

impl Cost {
    pub(super) fn to_c(self) -> flp_cost {
        flp_cost { latency_ns: self.latency_ns, piece_ns: self.piece_ns, gb_s: self.gb_s }
    }

    pub(super) fn from_c(cost: flp_cost) -> Self {
        Self::new(cost.latency_ns, cost.piece_ns, cost.gb_s)
    }
}

impl Identity {
    pub(super) fn to_c(self) -> flp_identity {
        flp_identity { host: self.host.0, process: self.process.0 }
    }

    pub(super) fn from_c(identity: flp_identity) -> Self {
        Self { host: Uuid(identity.host), process: Uuid(identity.process) }
    }
}

impl Device {
    pub(super) fn to_c(self) -> flp_device {
        flp_device { uuid: self.uuid.0, context: self.context }
    }

    pub(super) fn from_c(device: &flp_device) -> Self {
        Self { uuid: Uuid(device.uuid), context: device.context }
    }
}

impl Peer {
    pub(super) fn to_c(&self) -> flp_peer {
        flp_peer {
            identity: self.identity.to_c(),
            address: self.address.as_ptr(),
            address_len: self.address.len(),
            pid: self.pid.unwrap_or(0),
            shares_descriptors: self.shares_descriptors,
        }
    }

    /// # Safety
    /// Its address is readable.
    pub(super) unsafe fn from_c(peer: &flp_peer) -> Self {
        Self {
            session: None,
            identity: Identity::from_c(peer.identity),
            // SAFETY: the caller vouches for it.
            address: unsafe { slice::from_raw_parts(peer.address, peer.address_len) }.to_vec(),
            pid: Some(peer.pid).filter(|&pid| pid != 0),
            shares_descriptors: peer.shares_descriptors,
        }
    }
}

impl Memory {
    pub(super) fn to_c(self) -> flp_memory {
        flp_memory {
            address: self.address,
            len: self.len,
            cookie: self.cookie,
            has_device: self.device.is_some().into(),
            device: self.device.map(Device::to_c).unwrap_or_default(),
            memory_type: self.memory_type.to_c(),
            backing: self.backing.to_c(),
            access: self.access.to_c(),
        }
    }

    pub(super) fn from_c(memory: &flp_memory) -> Self {
        Self {
            address: memory.address,
            len: memory.len,
            cookie: memory.cookie,
            device: (memory.has_device != 0).then(|| Device::from_c(&memory.device)),
            memory_type: MemoryType::from_c(memory.memory_type),
            backing: Backing::from_c(memory.backing),
            access: Access::from_c(memory.access),
        }
    }
}

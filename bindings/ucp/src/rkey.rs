//! Remote keys. Unpacking one needs nothing of the peer, so it is imported at its first use.

use std::sync::OnceLock;

use ferrolane::{Buffer, Endpoint, RemoteRegion, RemoteSlice};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    abi::*,
    endpoint::Ep,
    status::{Failure, Result, warn_once},
    worker::Worker,
};

pub(crate) type Secret = [u8; 16];

/// A key as it travels. Remote addresses are virtual, so it holds the region's own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct PackedKey {
    magic: [u8; 8],
    secret: Secret,
    address: u64,
    len: u64,
}

impl PackedKey {
    const MAGIC: [u8; 8] = *b"FLUCPK01";

    pub(crate) fn new(secret: Secret, address: usize, len: usize) -> Self {
        Self { magic: Self::MAGIC, secret, address: address as u64, len: len as u64 }
    }

    /// # Safety
    /// `bytes` is a packed key, of ours or of UCX's, whose shortest has 9 bytes.
    pub(crate) unsafe fn read(bytes: *const u8) -> Result<Self> {
        // SAFETY: every key has these bytes, and one that starts with them is ours.
        unsafe {
            if bytes.is_null() || *bytes.cast::<[u8; 8]>() != Self::MAGIC {
                return Err(Failure::invalid("a remote key is damaged, or is not Ferrolane's"));
            }
            Ok(bytes.cast::<Self>().read_unaligned())
        }
    }
}

/// Any thread may destroy it, at any time, so it holds nothing that needs the worker's lock.
pub(crate) struct Rkey {
    pub packed: PackedKey,
    /// Where it was unpacked.
    pub worker: *const Worker,
    pub ep: Pointer,
    /// Its region on the first connection that has used it.
    imported: OnceLock<(Endpoint, RemoteRegion)>,
    mapped: OnceLock<Option<Buffer>>,
}

impl Rkey {
    pub(crate) fn new(packed: PackedKey, worker: &Worker, ep: Pointer) -> Self {
        Self { packed, worker, ep, imported: OnceLock::new(), mapped: OnceLock::new() }
    }

    #[inline]
    fn offset_of(&self, address: u64) -> Result<usize> {
        let PackedKey { address: start, len, .. } = self.packed;
        match address.wrapping_sub(start) {
            offset if offset < len => Ok(offset as usize),
            _ => Err(self.outside(address)),
        }
    }

    #[cold]
    fn outside(&self, address: u64) -> Failure {
        let PackedKey { address: start, len, .. } = self.packed;
        warn_once(format_args!("{address:#x} is outside its key's {len} bytes at {start:#x}"));
        Failure(UCS_ERR_INVALID_ADDR)
    }

    /// Has `start` begin an operation on a remote address. This blocks while it connects and imports.
    #[inline(always)]
    pub(crate) fn access<T>(
        &self,
        ep: &Ep,
        address: u64,
        start: impl FnOnce(&Endpoint, RemoteSlice<'_>) -> ferrolane::Result<T>,
    ) -> Result<T> {
        let offset = self.offset_of(address)?;
        let other;
        let (endpoint, region) = match self.imported.get() {
            Some(imported) if ep.is_open_on(&imported.0) => imported,
            _ => {
                other = self.import(ep)?;
                &other
            }
        };
        start(endpoint, region.at(offset)).map_err(|error| ep.blame(error))
    }

    #[cold]
    fn import(&self, ep: &Ep) -> Result<(Endpoint, RemoteRegion)> {
        let imported = ep.import(self.packed.secret)?;
        self.imported.get_or_init(|| imported.clone());
        Ok(imported)
    }

    /// Where a remote address is in this process, if its memory can be mapped.
    pub(crate) fn pointer(&self, ep: &Ep, address: u64) -> Result<*mut u8> {
        let offset = self.offset_of(address)?;
        let mapped = self.mapped.get_or_init(|| self.import(ep).ok()?.1.map().ok());
        let mapped = mapped.as_ref().ok_or(Failure(UCS_ERR_UNREACHABLE))?;
        Ok(mapped.as_ptr().wrapping_add(offset))
    }
}

//! Keys. Each export is a registration of its own, so that it has its own range, rights and end.

use std::sync::Arc;

use ferrolane_uct::{Access, Attachment, Backing, Memory, MemoryType, Refusal, Ticket};
use serde::{Deserialize, Serialize};

use crate::{
    fabric::{
        Port,
        sys::{FI_REMOTE_READ, FI_REMOTE_WRITE},
    },
    lanes::Rates,
    md::Shared,
    registration::Located,
    routes::{damaged, decode, encode},
};

/// The key and address under which one of the owner's adapters has registered a region.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct RemoteKey {
    pub key: u64,
    /// The address of the region's first byte.
    pub base: u64,
    /// How fast this adapter reaches the region.
    pub gb_s: f64,
}

/// What a ticket says, and all that an importer keeps.
#[derive(Serialize, Deserialize)]
pub(crate) struct Import {
    len: usize,
    memory_type: MemoryType,
    access: Access,
    /// By the owner's adapter.
    pub rkeys: Vec<Option<RemoteKey>>,
    /// It is on a GPU that sees a put only once the adapter has read from it.
    pub needs_flush: bool,
    #[serde(skip)]
    pub rates: Rates,
}

/// `ports` are those that peers address, by adapter.
///
/// # Safety
/// `memory` outlives the attachment.
pub(crate) unsafe fn export<'a>(
    shared: &Shared,
    ports: impl Iterator<Item = &'a mut Port>,
    memory: &Memory,
    access: Access,
) -> Result<(Ticket, Attachment), Refusal> {
    let write = if access == Access::ReadWrite { FI_REMOTE_WRITE } else { 0 };
    // SAFETY: the caller vouches for the memory.
    let located = unsafe { Located::new(shared, memory, FI_REMOTE_READ | write) }?;
    let (mut rkeys, mut mrs) = (Vec::new(), Vec::new());
    for (nic, port) in ports.enumerate() {
        let Some(gb_s) = located.rates.of(nic) else {
            rkeys.push(None);
            continue;
        };
        let domain = port.domain.clone();
        // SAFETY: the caller vouches for the memory.
        let mr = located.register(&domain, |range| unsafe { port.register(range) })?;
        rkeys.push(Some(RemoteKey { key: mr.key, base: mr.base, gb_s }));
        mrs.push(mr);
    }
    let (Memory { len, memory_type, .. }, Located { gpu, rates, .. }) = (*memory, located);
    let needs_flush = gpu.is_some_and(|gpu| gpu.needs_flush);
    let import = Import { len, memory_type, access, rkeys, needs_flush, rates };
    Ok((Ticket { bytes: encode(&import), fds: Vec::new() }, Attachment::new(*memory, mrs)))
}

impl Import {
    /// The attachment's addresses are offsets into the region.
    pub(crate) fn attach(ticket: &Ticket) -> Result<Attachment, Refusal> {
        let mut import: Self = decode(&ticket.bytes).ok_or_else(|| damaged("ticket"))?;
        let rates = import.rkeys.iter().map(|rkey| rkey.map(|rkey| rkey.gb_s));
        import.rates = Rates::new(rates.collect(), !import.memory_type.is_host());
        let import = Arc::new(import);
        let mut memory = Memory::host(0, import.len, Backing::Foreign);
        (memory.memory_type, memory.access) = (import.memory_type, import.access);
        memory.cookie = Arc::as_ptr(&import) as u64;
        Ok(Attachment::new(memory, import))
    }

    #[inline]
    pub(crate) fn rkey(&self, adapter: usize) -> Result<RemoteKey, Refusal> {
        self.rkeys.get(adapter).copied().flatten().ok_or_else(|| damaged("ticket"))
    }

    /// # Safety
    /// `memory` is that of a live attachment from [`Self::attach`], or a part of it.
    #[inline]
    pub(crate) unsafe fn of(memory: &Memory) -> &Self {
        // SAFETY: the attachment keeps what its cookie points to.
        unsafe { &*(memory.cookie as *const Self) }
    }
}

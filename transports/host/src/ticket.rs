//! The bytes of a key's ticket, and keys that are plain addresses.

use ferrolane_uct::{Access, Backing, Memory, Reason, Refusal, Ticket};
use zerocopy::{FromBytes, IntoBytes, little_endian::U64};

pub(crate) fn damaged(how: &str) -> Refusal {
    Refusal::new(Reason::Failed, format!("the ticket is damaged: {how}"))
}

pub(crate) fn require_host_memory(memory: &Memory) -> Result<(), Refusal> {
    if memory.memory_type.is_host() {
        return Ok(());
    }
    Err(Refusal::new(
        Reason::Unsupported,
        format!("it cannot export {} memory", memory.memory_type),
    ))
}

/// An exported range. It starts at an address of its owner, or at an offset in a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) start: usize,
    pub(crate) len: usize,
    pub(crate) access: Access,
}

impl Extent {
    pub(crate) fn encode(self) -> Vec<u8> {
        let (start, len) = (self.start as u64, self.len as u64);
        let writable = u64::from(self.access == Access::ReadWrite);
        [start, len, writable, check(start, len, writable)].map(U64::new).as_bytes().to_vec()
    }

    /// The end of the range that this returns does not overflow.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        // What follows is a later release's.
        let (words, _) =
            <[U64; 4]>::read_from_prefix(bytes).map_err(|_| damaged("it is cut short"))?;
        let [start, len, writable, sum] = words.map(U64::get);
        if sum != check(start, len, writable) || writable > 1 {
            return Err(damaged("its fields do not agree"));
        }
        if start.saturating_add(len) > isize::MAX as u64 {
            return Err(damaged("its range leaves the address space"));
        }
        let access = if writable == 1 { Access::ReadWrite } else { Access::ReadOnly };
        Ok(Self { start: start as usize, len: len as usize, access })
    }
}

/// Nothing else could tell a damaged address from a good one.
fn check(start: u64, len: u64, writable: u64) -> u64 {
    !(start ^ len.rotate_left(21) ^ writable.rotate_left(42))
}

/// Names memory by its owner's address.
pub(crate) fn export_address(memory: &Memory, access: Access) -> Result<Ticket, Refusal> {
    require_host_memory(memory)?;
    let bytes = Extent { start: memory.address, len: memory.len, access }.encode();
    Ok(Ticket { bytes, fds: Vec::new() })
}

/// The range that [`export_address`] named, at its owner's address.
pub(crate) fn import_address(ticket: &Ticket) -> Result<Memory, Refusal> {
    let Extent { start, len, access } = Extent::decode(&ticket.bytes)?;
    let mut memory = Memory::host(start, len, Backing::Foreign);
    memory.access = access;
    Ok(memory)
}

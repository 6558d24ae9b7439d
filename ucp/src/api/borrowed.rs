//! Operations on the program's own pointers, with no registration.

use std::{borrow::Cow, fmt, sync::Arc};

use super::context::check_addresses;
use crate::{
    Buffer, Context, Error, ErrorKind, MemoryType, Piece, Result, Slice,
    memory::{BorrowedAllocations, Domains, Storage},
    sys::{is_in_heap, is_in_image, is_on_stack},
    uct::{Backing, Memory},
};

/// A range of the program's memory, from [`Context::borrow`]. It keeps nothing alive.
///
/// A `&Borrowed` converts to a [`Slice`], for sends, receives, puts, gets, and reads and writes of
/// files. It may be dropped as soon as the call that starts the operation has returned.
#[derive(Clone)]
pub struct Borrowed<'a> {
    /// This buffer covers more than the range, so it must never be handed to the program.
    buffer: Cow<'a, Buffer>,
    piece: Piece,
}

/// The wide storages that a context's borrowed ranges are parts of.
pub(super) struct Borrowing {
    address_space: Buffer,
    allocations: BorrowedAllocations,
}

impl Borrowing {
    pub(super) fn new(domains: &Arc<Domains>) -> Self {
        let address_space = Buffer::new(Storage::address_space(domains));
        Self { address_space, allocations: BorrowedAllocations::default() }
    }
}

impl Context {
    /// Borrows the `len` bytes at `ptr` for operations, until each of them has ended. The type of
    /// the memory is detected.
    ///
    /// Unlike [`register`](Self::register), this is cheap enough to call for each operation. The
    /// range cannot be exposed, nor used with a stream, a mark or a signal. A transport that must
    /// register memory, as one for a NIC does, moves it through its own buffers. Host memory
    /// counts as pageable even if it is pinned, so it is staged on its way to or from a GPU. A peer on
    /// this host keeps borrowed GPU memory mapped for about a second after its last use.
    ///
    /// An operation has *ended* once its request [is done](crate::Request::is_done), with a value
    /// or an error. From then on neither Ferrolane nor a peer writes the bytes, and they may be
    /// freed. So a receive that has ended keeps its message even if it is given up afterwards. And if
    /// the connection to a living peer on this host breaks, an operation may end only when that peer
    /// has let go of the memory, or has exited.
    ///
    /// # Safety
    /// The `len` bytes at `ptr` are host or GPU memory. They stay allocated from this call until
    /// every operation that is given the result has ended. Until then they are readable, and
    /// writable if an operation writes them, in which case no Rust reference to them is alive.
    ///
    /// A time-out, `cancel`, `give_up` and dropping the request do not end an operation. To get the
    /// bytes back early, cancel the request or give it up, and then wait for it. If a request is
    /// dropped before it is done, the bytes must stay for as long as the process runs; those of a
    /// put or a get only until a later [flush](crate::Endpoint::flush) has succeeded.
    #[inline(always)]
    pub unsafe fn borrow(&self, ptr: *mut u8, len: usize) -> Result<Borrowed<'_>> {
        self.domains.generation.require_current()?;
        if !(len == 0 || is_in_heap(ptr.addr()) || is_static_or_local(ptr.addr()))
            && let Some(borrowed) = self.borrow_if_on_device(ptr, len)?
        {
            return Ok(borrowed);
        }
        // SAFETY: our caller makes the same promise, and the bytes are host memory.
        unsafe { self.borrow_host(ptr, len) }
    }

    #[inline(never)]
    fn borrow_if_on_device(&self, ptr: *mut u8, len: usize) -> Result<Option<Borrowed<'_>>> {
        check_addresses(ptr, len)?;
        let memory = self.domains.detect(ptr as usize, len)?;
        Ok((!memory.memory_type.is_host()).then(|| self.borrow_from_device(memory)))
    }

    /// Like [`borrow`](Self::borrow), but does not ask the GPU's driver what memory it is.
    ///
    /// # Safety
    /// As for [`borrow`](Self::borrow), and the bytes are host memory.
    #[inline(always)]
    pub unsafe fn borrow_host(&self, ptr: *mut u8, len: usize) -> Result<Borrowed<'_>> {
        let buffer = Cow::Borrowed(&self.borrowing.address_space);
        if len == 0 {
            // Even a copy of no bytes needs a pointer that is not null.
            return Ok(Borrowed { buffer, piece: Piece::new(1, 0) });
        }
        check_addresses(ptr, len)?;
        if self.domains.origins.has_had_mappings()
            && let Some(mapped) = self.borrow_from_mapping(ptr as usize, len)?
        {
            return Ok(mapped);
        }
        Ok(Borrowed { buffer, piece: Piece::new(ptr as usize, len) })
    }

    /// Borrows a range that lies in a mapping of a region, or returns `None` for other host memory.
    /// The range gets the mapping's rights, and its origin, by which overlaps with the region are
    /// found.
    #[inline(never)]
    fn borrow_from_mapping(&self, address: usize, len: usize) -> Result<Option<Borrowed<'_>>> {
        self.domains.generation.require_current()?;
        let mut memory = Memory::host(address, len, Backing::Foreign);
        let origin = self.domains.origins.trace_to_mapping(&mut memory);
        Ok(origin.map(|it| self.range_in(Storage::borrowed(&self.domains, memory, it), &memory)))
    }

    fn borrow_from_device(&self, mut memory: Memory) -> Borrowed<'_> {
        let domains = &self.domains;
        let storage = match domains.origins.trace_to_mapping(&mut memory) {
            Some(origin) => Storage::borrowed(domains, memory, origin),
            None => self.borrowing.allocations.around(domains, &memory).unwrap_or_else(|| {
                Storage::borrowed(domains, memory, domains.origins.own(memory.address))
            }),
        };
        self.range_in(storage, &memory)
    }

    fn range_in(&self, storage: Arc<Storage>, range: &Memory) -> Borrowed<'_> {
        let piece = Piece::new(range.address - storage.memory.address, range.len);
        Borrowed { buffer: Cow::Owned(self.borrowing.address_space.with_storage(storage)), piece }
    }
}

#[inline(never)]
fn is_static_or_local(address: usize) -> bool {
    is_on_stack(address) || is_in_image(address)
}

impl Borrowed<'_> {
    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.piece.len
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The type of its memory.
    #[inline]
    pub fn memory_type(&self) -> MemoryType {
        self.buffer.memory_type()
    }
}

impl fmt::Debug for Borrowed<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Borrowed({} bytes of {} memory)", self.len(), self.memory_type())
    }
}

impl<'a> From<&'a Borrowed<'_>> for Slice<'a> {
    #[inline]
    fn from(borrowed: &'a Borrowed<'_>) -> Self {
        borrowed.buffer.slice(borrowed.piece.offset, borrowed.piece.len)
    }
}

impl Slice<'_> {
    /// Refuses a borrowed range for a use that may outlast a request. `usage` completes "cannot be".
    #[inline]
    pub(super) fn require_kept(self, usage: &str) -> Result<Self> {
        if !self.is_borrowed() {
            return Ok(self);
        }
        let message = format!("a borrowed range cannot be {usage}; register the memory");
        Err(Error::new(ErrorKind::InvalidArgument, message))
    }

    /// Refuses a borrowed range, since a stream or a captured graph may use the memory after the
    /// request has failed.
    #[inline]
    pub(super) fn for_stream(self) -> Result<Self> {
        self.require_kept("used with a stream, a mark or a signal")
    }
}

//! Local memory that transfers can use.

use std::{
    fmt,
    sync::{Arc, Weak, atomic::Ordering::Acquire},
};

use super::shared::Shared;
use crate::{
    Access, Blocks, Error, ErrorKind, MemoryType, Piece, Result, Stride,
    base::check_range,
    memory::protection,
    memory::{Checked, DeviceTickets, Domains, KnownMapping, Storage},
    uct::copy_bytes,
};

/// Host or GPU memory of this process. Clones share it.
///
/// Operations in flight and exposed regions keep it alive, so it may be dropped at any time. Since
/// a peer or a device may be writing it, it gives out no `&[u8]`: copy with [`read`](Self::read)
/// and [`write`](Self::write), or use [`as_ptr`](Self::as_ptr). Bytes that are read and written at
/// once have unspecified values. GPU work on it must have finished before a transfer is posted,
/// unless the transfer is ordered with that work's [stream](crate::Endpoint::on).
#[derive(Clone)]
pub struct Buffer(
    pub(crate) Arc<Storage>,
    /// Only the buffer's clones hold this, so its count tells [`BufferWatch`] when they are gone.
    Arc<Option<Mapped>>,
);

/// What a buffer holds if it maps a peer's region. The worker must outlive the mapping, to tell the
/// region's owner that it is gone.
struct Mapped {
    _known: KnownMapping,
    _worker: Arc<Shared>,
}

/// From [`Buffer::watch`]. It keeps no memory alive.
#[derive(Debug, Clone)]
#[doc(hidden)]
pub struct BufferWatch(Weak<Option<Mapped>>);

impl BufferWatch {
    /// Whether the buffer and all its clones are gone.
    pub fn is_dropped(&self) -> bool {
        self.0.strong_count() == 0
    }
}

impl Buffer {
    pub(super) fn new(storage: Arc<Storage>) -> Self {
        storage.domains.hook.iter().for_each(|hook| hook.watch(&storage));
        Self(storage, Arc::new(None))
    }

    /// A buffer that the call hook does not watch, made with no allocation.
    pub(super) fn with_storage(&self, storage: Arc<Storage>) -> Self {
        Self(storage, self.1.clone())
    }

    /// Like [`Self::with_storage`], but the call hook watches it.
    pub(super) fn with_watched_storage(&self, storage: Arc<Storage>) -> Self {
        storage.domains.hook.iter().for_each(|hook| hook.watch(&storage));
        self.with_storage(storage)
    }

    pub(super) fn mapped_by(self, worker: &Arc<Shared>) -> Self {
        let mapped = Mapped { _known: KnownMapping::new(self.0.clone()), _worker: worker.clone() };
        Self(self.0, Arc::new(Some(mapped)))
    }

    /// Its length in bytes. A [view](Self::view)'s gaps do not count.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The type of its memory.
    #[inline]
    pub fn memory_type(&self) -> MemoryType {
        self.0.memory.memory_type
    }

    /// What the protection of its pages allows, which is the most that it can be exposed for. It
    /// fails if a page cannot be read. The answer is kept, so do not take rights away afterwards.
    pub fn access(&self) -> Result<Access> {
        protection::most_access(self.usable(&self.0.domains, false)?)
    }

    /// Its first byte: a device pointer unless it is host memory. The others follow it if the buffer
    /// [is contiguous](Self::is_contiguous).
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        (self.0.memory.address + self.0.placement().map_or(0, |it| it.view.first())) as *mut u8
    }

    /// `len` bytes from `offset` on. The operation that takes it checks the range.
    #[inline]
    pub fn slice(&self, offset: usize, len: usize) -> Slice<'_> {
        Slice { buffer: Some(self), piece: Piece::new(offset, len) }
    }

    /// Returns a watch that tells when the program has dropped the buffer, even if a region or an
    /// operation still holds the memory. A cache of regions uses it to learn which ones to revoke.
    #[doc(hidden)]
    pub fn watch(&self) -> BufferWatch {
        BufferWatch(Arc::downgrade(&self.1))
    }

    /// Makes now what a peer needs to map its GPU memory, and keeps that until the result is dropped.
    /// An operation that starts later then needs no call of the driver for it.
    #[doc(hidden)]
    pub fn keep_tickets(&self) -> Box<dyn Send + Sync> {
        Box::new(DeviceTickets::unless_blocked(&self.0))
    }

    /// Describes blocks in it, for transfers that name them by index.
    pub fn blocks(&self, stride: Stride) -> Result<Blocks> {
        stride.check("buffer", self.len())?;
        Ok(Blocks { buffer: self.clone(), stride })
    }

    /// Copies `bytes` to `offset`, and returns when they are there.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        check_range("buffer", Piece::new(offset, bytes.len()), self.len())?;
        self.0.require_writable()?;
        self.require_inherited()?;
        self.0.admit("write")?;
        if self.0.is_plain_host {
            let into = self.0.memory.part(offset, bytes.len());
            // SAFETY: the range was checked to be writable memory of this live buffer.
            unsafe { copy_bytes(bytes.as_ptr(), into.address as *mut u8, bytes.len()) };
        } else if self.0.is_host() {
            self.0.write_view(offset, bytes);
        } else if !bytes.is_empty() {
            let access = self.0.domains.device_access(self.memory_type())?;
            for run in self.0.layout_of(Piece::new(offset, bytes.len())).spans() {
                let into = self.0.memory.part(run.local, run.len);
                // SAFETY: as above, and `access` was chosen for this memory type.
                unsafe { access.write(&bytes[run.remote..][..run.len], &into)? };
            }
        }
        Ok(())
    }

    /// Fills `bytes` from `offset` on.
    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        check_range("buffer", Piece::new(offset, bytes.len()), self.len())?;
        self.require_inherited()?;
        self.0.admit("read")?;
        // A reader that has seen the last byte of a put must also see the bytes before it.
        std::sync::atomic::fence(Acquire);
        if self.0.is_plain_host {
            let from = self.0.memory.part(offset, bytes.len());
            // SAFETY: the range was checked to be memory of this live buffer.
            unsafe { copy_bytes(from.address as *const u8, bytes.as_mut_ptr(), bytes.len()) };
        } else if self.0.is_host() {
            self.0.read_view(offset, bytes);
        } else if !bytes.is_empty() {
            let access = self.0.domains.device_access(self.memory_type())?;
            for run in self.0.layout_of(Piece::new(offset, bytes.len())).spans() {
                let from = self.0.memory.part(run.local, run.len);
                // SAFETY: as above, and `access` was chosen for this memory type.
                unsafe { access.read(&from, &mut bytes[run.remote..][..run.len])? };
            }
        }
        Ok(())
    }

    /// Fails for a mapping in a forked child, which has only zeros in place of the peer's memory.
    #[inline]
    fn require_inherited(&self) -> Result<()> {
        if self.1.is_some() { self.0.domains.generation.require_current() } else { Ok(()) }
    }

    /// A copy of all its bytes.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        self.to_elements()
    }

    /// Returns the storage, if an operation of this context may read it and, with `written`, write
    /// it.
    #[inline(always)]
    pub(crate) fn usable(&self, domains: &Arc<Domains>, written: bool) -> Result<&Arc<Storage>> {
        if self.0.usable_by.load(Acquire) != Arc::as_ptr(domains).addr() {
            self.0.require_allocated()?;
            let message = "the buffer belongs to another context";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        if written {
            self.0.require_writable()?;
        }
        Ok(&self.0)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes of {} memory)", self.len(), self.memory_type())
    }
}

/// A range of a [`Buffer`], or a [`Borrowed`](crate::Borrowed) one. A `&Buffer` converts to the
/// whole of it.
#[derive(Debug, Clone, Copy)]
pub struct Slice<'a> {
    buffer: Option<&'a Buffer>,
    piece: Piece,
}

impl<'a> Slice<'a> {
    /// No bytes, for a message that needs no data.
    pub const EMPTY: Self = Self { buffer: None, piece: Piece::new(0, 0) };

    /// The buffer that it is a range of; `None` for [`Self::EMPTY`] and for a borrowed range.
    pub fn buffer(self) -> Option<&'a Buffer> {
        self.buffer.filter(|_| !self.is_borrowed())
    }

    #[inline]
    pub(super) fn is_borrowed(self) -> bool {
        self.buffer.is_some_and(|buffer| buffer.0.is_borrowed)
    }

    /// Its range, which has not been checked against the buffer.
    pub fn piece(self) -> Piece {
        self.piece
    }

    /// Checks the buffer and the range. Returns `None` for [`Self::EMPTY`].
    #[inline(always)]
    pub(crate) fn check(
        self,
        domains: &Arc<Domains>,
        written: bool,
    ) -> Result<Option<Checked<'a>>> {
        let Some(buffer) = self.buffer else { return Ok(None) };
        let storage = buffer.usable(domains, written)?;
        check_range("buffer", self.piece, buffer.len())?;
        Ok(Some(Checked { storage, piece: self.piece }))
    }

    /// [`Self::check`] for an operation that takes no stream.
    #[inline(always)]
    pub(crate) fn check_for(
        self,
        operation: &'static str,
        domains: &Arc<Domains>,
        written: bool,
    ) -> Result<Option<Checked<'a>>> {
        let checked = self.check(domains, written)?;
        checked.map_or(Ok(()), |checked| checked.storage.admit(operation)).map(|()| checked)
    }
}

impl<'a> From<&'a Buffer> for Slice<'a> {
    #[inline]
    fn from(buffer: &'a Buffer) -> Self {
        buffer.slice(0, buffer.len())
    }
}

//! Buffers that never move, each with the context that a provider may use while it has the buffer.

use std::ptr::null_mut;

use ferrolane_uct::{Error, Result};
use memmap2::MmapRaw;

use super::{Mr, Port, Range, sys::*};

/// The size of `fi_context2`.
const CONTEXT: usize = 64;
/// A pool grows by about this many bytes.
const CHUNK: usize = 1 << 20;

/// One buffer, as a provider is given it.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub data: *mut u8,
    pub(super) descriptor: Ptr,
    pub(super) context: Ptr,
}

struct Chunk {
    mr: Option<Mr>,
    pages: MmapRaw,
}

/// The buffers of one port, which must be closed before this is dropped. A buffer that the
/// provider has is noted with a `T`.
pub(crate) struct Pool<T> {
    stride: usize,
    per_chunk: usize,
    chunks: Vec<Chunk>,
    free: Vec<usize>,
    lent: Vec<Option<T>>,
}

impl<T> Pool<T> {
    pub(crate) fn new(len: usize) -> Self {
        let stride = CONTEXT + len.next_multiple_of(CONTEXT);
        let per_chunk = (CHUNK / stride).clamp(1, 1024);
        Self { stride, per_chunk, chunks: Vec::new(), free: Vec::new(), lent: Vec::new() }
    }

    #[inline]
    pub(crate) fn take(&mut self, port: &mut Port) -> Result<usize> {
        self.free.pop().map_or_else(|| self.grow(port), Ok)
    }

    #[cold]
    fn grow(&mut self, port: &mut Port) -> Result<usize> {
        let len = self.stride * self.per_chunk;
        let pages = memmap2::MmapMut::map_anon(len);
        let pages = MmapRaw::from(pages.map_err(|cause| Error::os("allocate buffers", cause))?);
        let rights = FI_SEND | FI_RECV | FI_READ | FI_WRITE;
        let range = Range::host(pages.as_ptr() as usize, len, rights);
        // SAFETY: a chunk drops its registration before its pages.
        let mr = port.domain.limits.needs(FI_MR_LOCAL).then(|| unsafe { port.register(range) });
        self.chunks.push(Chunk { mr: mr.transpose()?, pages });
        let first = self.lent.len();
        self.lent.resize_with(first + self.per_chunk, || None);
        self.free.extend((first + 1..self.lent.len()).rev());
        Ok(first)
    }

    #[inline]
    pub(crate) fn put_back(&mut self, index: usize) {
        self.free.push(index);
    }

    #[inline]
    pub(crate) fn slot(&self, index: usize) -> Slot {
        let Chunk { mr, pages } = &self.chunks[index / self.per_chunk];
        let context = pages.as_mut_ptr().wrapping_add(index % self.per_chunk * self.stride);
        Slot {
            data: context.wrapping_add(CONTEXT),
            descriptor: mr.as_ref().map_or(null_mut(), |mr| mr.descriptor as Ptr),
            context: context.cast(),
        }
    }

    /// Notes that the provider has taken this buffer.
    #[inline]
    pub(crate) fn lend(&mut self, index: usize, note: T) {
        self.lent[index] = Some(note);
    }

    /// The buffer that has this context, and its note, if the provider had it.
    #[inline]
    pub(crate) fn reclaim(&mut self, context: usize) -> Option<(usize, T)> {
        let index = self.chunks.iter().enumerate().find_map(|(number, chunk)| {
            let offset = context.wrapping_sub(chunk.pages.as_ptr() as usize);
            (offset < chunk.pages.len()).then(|| number * self.per_chunk + offset / self.stride)
        })?;
        Some((index, self.lent[index].take()?))
    }

    /// The notes of the buffers that the provider has.
    pub(crate) fn notes(&self) -> impl Iterator<Item = &T> {
        self.lent.iter().flatten()
    }
}

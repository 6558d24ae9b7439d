//! Contiguous memory of any type, which a client has lent to an operation.

use std::ptr;

use ferrolane::{Buffer, Result, Slice};

use crate::{context::Context, mapping::Mapping, worker::Worker};

/// What is known of a span without asking the GPU's driver.
#[derive(Clone, Copy)]
pub(crate) enum Hint {
    None,
    Host,
    Mapping(*const Mapping),
}

#[derive(Clone, Copy)]
pub(crate) struct Span {
    start: *mut u8,
    len: usize,
    hint: Hint,
}

impl Span {
    pub(crate) const EMPTY: Self = Self { start: ptr::null_mut(), len: 0, hint: Hint::Host };

    /// # Safety
    /// The bytes, and a mapping that `hint` names, stay until the span's last use has ended.
    #[inline]
    pub(crate) unsafe fn new(start: *mut u8, len: usize, hint: Hint) -> Self {
        Self { start, len, hint }
    }

    #[inline]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// At most `len` of its bytes, from `offset` on.
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        Self { start: self.start.wrapping_add(offset), len: len.min(self.len - offset), ..self }
    }

    /// Both as one, if `next` begins where this ends.
    pub(crate) fn join(self, next: Self) -> Option<Self> {
        let is_adjacent = self.start.wrapping_add(self.len) == next.start;
        is_adjacent.then(|| Self { len: self.len + next.len, ..self })
    }

    /// Has `start` begin an operation on it.
    #[inline(always)]
    pub(crate) fn lend<T>(
        self,
        worker: &Worker,
        start: impl FnOnce(Slice<'_>) -> Result<T>,
    ) -> Result<T> {
        let Context { core, registry, .. } = &*worker.context;
        let mapping = match self.hint {
            Hint::Mapping(mapping) => Some(mapping),
            _ => worker.allocations.around(registry, self.start.addr()),
        };
        // SAFETY: a client unmaps no memory that it is lending.
        let mapped = mapping.and_then(|it| unsafe { &*it }.slice(self.start.addr(), self.len));
        let borrowed;
        start(match mapped {
            Some(slice) => slice,
            None => {
                // SAFETY: the bytes stay, as `new` demands.
                borrowed = unsafe {
                    match self.hint {
                        Hint::Host => core.borrow_host(self.start, self.len),
                        _ => core.borrow(self.start, self.len),
                    }
                }?;
                (&borrowed).into()
            }
        })
    }

    /// Copies its first bytes out, and returns when that is done.
    pub(crate) fn read(self, worker: &Worker, bytes: &mut [u8]) -> Result<()> {
        let this = self.part(0, bytes.len());
        if let Some(buffer) = this.on_device(worker)? {
            return buffer.read(0, bytes);
        } else if this.len > 0 {
            // SAFETY: both are host memory of this length.
            unsafe { ptr::copy(this.start, bytes.as_mut_ptr(), this.len) };
        }
        Ok(())
    }

    /// Fills its first bytes, and returns when that is done.
    pub(crate) fn write(self, worker: &Worker, bytes: &[u8]) -> Result<()> {
        let this = self.part(0, bytes.len());
        if let Some(buffer) = this.on_device(worker)? {
            return buffer.write(0, bytes);
        } else if this.len > 0 {
            // SAFETY: both are host memory of this length.
            unsafe { ptr::copy(bytes.as_ptr(), this.start, this.len) };
        }
        Ok(())
    }

    /// Whether the CPU can reach it.
    pub(crate) fn is_host(self, worker: &Worker) -> Result<bool> {
        // SAFETY: no operation is given the result.
        let detect = || unsafe { worker.core.context().borrow(self.start, self.len) };
        Ok(matches!(self.hint, Hint::Host) || detect()?.memory_type().is_host())
    }

    fn on_device(self, worker: &Worker) -> Result<Option<Buffer>> {
        // SAFETY: the caller drops the buffer while the bytes are still lent.
        let register = || unsafe { worker.core.context().register(self.start, self.len, ()) };
        (!self.is_host(worker)?).then(register).transpose()
    }
}

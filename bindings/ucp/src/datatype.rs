//! A client's buffer with its datatype. One that is not contiguous is packed into host memory.

use crate::{
    abi::*,
    span::{Hint, Span},
    status::{Failure, Result, result_of},
    worker::Worker,
};

/// A datatype that the client packs. Its handle is a pointer to this, with the class in the low bits.
#[derive(Clone, Copy)]
pub(crate) struct Generic {
    pub ops: ucp_generic_dt_ops_t,
    pub context: Pointer,
}

/// A packing or an unpacking that the client has begun.
struct State {
    ops: ucp_generic_dt_ops_t,
    state: Pointer,
}

fn callback<T>(callback: Option<T>) -> Result<T> {
    callback.ok_or_else(|| Failure::invalid("a generic datatype lacks a callback"))
}

impl State {
    fn len(&self) -> Result<usize> {
        // SAFETY: the state has not been finished.
        Ok(unsafe { callback(self.ops.packed_size)?(self.state) })
    }

    fn pack(&self, bytes: &mut [u8]) -> Result {
        let mut packed = 0;
        while let Some(room @ [_, ..]) = bytes.get_mut(packed..) {
            // SAFETY: the state has not been finished, and the room is as long as we say.
            match unsafe {
                callback(self.ops.pack)?(self.state, packed, room.as_mut_ptr(), room.len())
            } {
                0 => return Err(Failure::invalid("a generic datatype packs less than its size")),
                len => packed += len,
            }
        }
        Ok(())
    }

    fn unpack(&self, bytes: &[u8]) -> Result {
        // SAFETY: the state has not been finished, and the bytes are as many as we say.
        result_of(unsafe { callback(self.ops.unpack)?(self.state, 0, bytes.as_ptr(), bytes.len()) })
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // SAFETY: this is the state's last use.
        self.ops.finish.inspect(|finish| unsafe { finish(self.state) });
    }
}

enum Scattered {
    Pieces(Vec<Span>),
    Generic(State),
}

/// The arguments that describe a buffer.
#[derive(Clone, Copy)]
pub(crate) struct Typed {
    buffer: Pointer,
    count: usize,
    datatype: u64,
    hint: Hint,
}

impl Typed {
    /// # Safety
    /// They describe a buffer as UCP demands, which stays until the operation has ended.
    #[inline]
    pub(crate) unsafe fn new(buffer: Pointer, count: usize, datatype: u64, hint: Hint) -> Self {
        Self { buffer, count, datatype, hint }
    }

    /// The size of an element, of which a stream's receive takes a whole number.
    pub(crate) fn element_size(self) -> usize {
        match self.datatype & UCP_DATATYPE_CLASS_MASK {
            UCP_DATATYPE_CONTIG => ((self.datatype >> UCP_DATATYPE_SHIFT) as usize).max(1),
            _ => 1,
        }
    }

    #[inline]
    pub(crate) fn contiguous(self) -> Option<Span> {
        // A length that overflows becomes one that no memory has.
        let len = self.count.saturating_mul((self.datatype >> UCP_DATATYPE_SHIFT) as usize);
        let is_contiguous = self.datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG;
        // SAFETY: as `new` demands.
        is_contiguous.then(|| unsafe { Span::new(self.buffer.cast(), len, self.hint) })
    }

    /// The pieces of an iov that are not empty.
    pub(crate) fn pieces(self) -> Option<Vec<Span>> {
        let piece = |index| {
            // SAFETY: the buffer is an array of `count` pieces, as `new` demands.
            unsafe {
                let ucp_dt_iov_t { buffer, length } =
                    *self.buffer.cast::<ucp_dt_iov_t>().add(index);
                Span::new(buffer, length, self.hint)
            }
        };
        let is_iov = self.datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_IOV;
        is_iov.then(|| (0..self.count).map(piece).filter(|it| it.len() > 0).collect())
    }

    fn scattered(self, is_source: bool) -> Result<(Scattered, usize)> {
        if let Some(pieces) = self.pieces() {
            let len = pieces.iter().fold(0usize, |sum, it| sum.saturating_add(it.len()));
            return Ok((Scattered::Pieces(pieces), len));
        } else if self.datatype & UCP_DATATYPE_CLASS_MASK != UCP_DATATYPE_GENERIC {
            return Err(Failure::unsupported("datatypes other than contiguous, iov and generic"));
        }
        // SAFETY: the handle comes from `ucp_dt_create_generic`, and the buffer is of that type.
        let state = unsafe {
            let Generic { ops, context } = *Generic::of_handle(self.datatype);
            let start = callback(if is_source { ops.start_pack } else { ops.start_unpack })?;
            State { ops, state: start(context, self.buffer, self.count) }
        };
        state.len().map(|len| (Scattered::Generic(state), len))
    }

    pub(crate) fn packed_len(self) -> Result<usize> {
        self.contiguous().map_or_else(|| Ok(self.scattered(true)?.1), |span| Ok(span.len()))
    }

    /// The bytes to send.
    #[inline]
    pub(crate) fn source(self, worker: &Worker) -> Result<Data> {
        self.contiguous().map_or_else(|| self.stage(worker, true), |span| Ok(span.into()))
    }

    /// The place to receive into.
    #[inline]
    pub(crate) fn target(self, worker: &Worker) -> Result<Data> {
        self.contiguous().map_or_else(|| self.stage(worker, false), |span| Ok(span.into()))
    }

    #[inline(never)]
    fn stage(self, worker: &Worker, is_source: bool) -> Result<Data> {
        let (scattered, len) = self.scattered(is_source)?;
        if let Scattered::Pieces(pieces) = &scattered {
            let Some((first, others)) = pieces.split_first() else { return Ok(Span::EMPTY.into()) };
            // Neighbours on a GPU may be of different allocations.
            if let Some(whole) = others.iter().try_fold(*first, |whole, next| whole.join(*next))
                && (others.is_empty() || first.is_host(worker)?)
            {
                return Ok(whole.into());
            }
        }
        let mut bytes = zeros(len)?;
        let scattered = match scattered {
            Scattered::Pieces(pieces) if is_source => {
                let mut room = &mut bytes[..];
                for piece in pieces {
                    let part = room.split_off_mut(..piece.len()).expect("it has room for them all");
                    piece.read(worker, part)?;
                }
                None
            }
            Scattered::Generic(state) if is_source => state.pack(&mut bytes).map(|()| None)?,
            target => Some(target),
        };
        // SAFETY: the data owns the bytes, and is kept until its operation has ended.
        let span = unsafe { Span::new(bytes.as_mut_ptr(), len, Hint::Host) };
        Ok(Data { span, staging: Some(Box::new(Staging { bytes, target: scattered })) })
    }
}

impl Generic {
    pub(crate) fn into_handle(self) -> u64 {
        Box::into_raw(Box::new(self)).expose_provenance() as u64 | UCP_DATATYPE_GENERIC
    }

    pub(crate) fn of_handle(datatype: u64) -> *mut Self {
        std::ptr::with_exposed_provenance_mut((datatype & !UCP_DATATYPE_CLASS_MASK) as usize)
    }
}

/// Host memory for a length that a client or a peer has chosen.
pub(crate) fn zeros(len: usize) -> Result<Vec<u8>> {
    <u8 as zerocopy::FromZeros>::new_vec_zeroed(len).map_err(|_| Failure(UCS_ERR_NO_MEMORY))
}

/// The contiguous bytes that an operation moves.
pub(crate) struct Data {
    pub span: Span,
    pub staging: Option<Box<Staging>>,
}

/// The packed bytes of a buffer that is not contiguous.
pub(crate) struct Staging {
    bytes: Vec<u8>,
    /// The client's buffer, if they are still to be unpacked.
    target: Option<Scattered>,
}

impl From<Span> for Data {
    #[inline]
    fn from(span: Span) -> Self {
        Self { span, staging: None }
    }
}

impl Data {
    /// Brings the first `len` bytes, which have landed, to the client's buffer.
    #[inline]
    pub(crate) fn unpack(self, worker: &Worker, len: usize) -> Result {
        self.staging.map_or(Ok(()), |staging| staging.unpack(worker, len))
    }
}

impl Staging {
    #[inline(never)]
    #[expect(clippy::boxed_local, reason = "its callers stay short if it frees the box")]
    pub(crate) fn unpack(self: Box<Self>, worker: &Worker, len: usize) -> Result {
        let mut bytes = &self.bytes[..len];
        match self.target.as_ref().filter(|_| len > 0) {
            None => Ok(()),
            Some(Scattered::Generic(state)) => state.unpack(bytes),
            Some(Scattered::Pieces(pieces)) => pieces.iter().try_for_each(|piece| {
                let part;
                (part, bytes) = bytes.split_at(piece.len().min(bytes.len()));
                Ok(piece.write(worker, part)?)
            }),
        }
    }
}

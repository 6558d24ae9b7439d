//! Put, get, lists, atomics, signals, flush and fence.

pub(crate) use ferrolane::uct::Direction;
use ferrolane::{AtomicOp, ErrorKind, MAX_HEADER, Piece, Stride, Word};
use pyo3::{prelude::*, pybacked::PyBackedBytes};

use crate::{
    buffer::Memory,
    endpoint::Endpoint,
    error::{Error, Result},
    indices::{IndexList, Lists},
    integers,
    interpreter::{Detached, interruptible},
    names::Key,
    region::RemoteRegion,
    request::Request,
    signal::{RemoteSignal, Signal},
    stream::{Order, Stream, in_order},
};

/// Blocks of a local buffer, from `Buffer.blocks`.
#[pyclass(frozen, module = "ferrolane")]
pub(crate) struct Blocks {
    pub blocks: ferrolane::Blocks,
    /// It is dropped after the blocks, and so may be the last to hold the buffer.
    pub memory: Detached<Memory>,
    pub block_size: usize,
}

/// Blocks of a peer's region, from `RemoteRegion.blocks`.
#[pyclass(frozen, module = "ferrolane")]
pub(crate) struct RemoteBlocks(pub Detached<ferrolane::RemoteBlocks>);

/// The arguments of `blocks` on `len` bytes, and how many bytes from `base` on the blocks span.
pub(crate) fn stride(
    len: usize,
    block_size: usize,
    count: Option<usize>,
    base: usize,
    stride: Option<usize>,
) -> Result<(Stride, usize)> {
    if block_size == 0 {
        return Err(Error::invalid("a block has at least one byte"));
    }
    let stride = stride.unwrap_or(block_size);
    let after_first = len.saturating_sub(base).checked_sub(block_size);
    // With no room for one block, one is described all the same, for the sake of the error.
    let count = count.unwrap_or(after_first.map_or(1, |left| left / stride.max(1) + 1));
    let extent = |last: usize| last.saturating_mul(stride).saturating_add(block_size);
    let layout = Stride::new(block_size, count).base(base).stride(stride);
    Ok((layout, count.checked_sub(1).map_or(0, extent)))
}

/// A notification to send after a transfer. It is checked before the transfer starts.
pub(crate) struct Notice(PyBackedBytes);

impl<'py> FromPyObject<'_, 'py> for Notice {
    type Error = Error;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> Result<Self> {
        let bytes: PyBackedBytes = object.extract().map_err(PyErr::from)?;
        if bytes.len() > MAX_HEADER {
            let len = bytes.len();
            let message =
                format!("a notification of {len} bytes is over the limit of {MAX_HEADER}");
            return Err(Error::invalid(message));
        }
        Ok(Self(bytes))
    }
}

/// What a transfer moves, beside its local memory.
enum Shape<'a> {
    Range(ferrolane::RemoteSlice<'a>),
    Pieces(Vec<Piece>, &'a ferrolane::RemoteRegion, Vec<Piece>),
    Blocks(&'a ferrolane::Blocks, &'a [u32], &'a ferrolane::RemoteBlocks, &'a [u32]),
}

type Argument<'a, 'py> = &'a Bound<'py, PyAny>;

impl Endpoint {
    pub(crate) fn then_notify(
        &self,
        request: ferrolane::Request,
        notice: Option<&Notice>,
    ) -> ferrolane::Result<ferrolane::Request> {
        match notice {
            Some(Notice(bytes)) => self.inner.notify_after(request, bytes),
            None => Ok(request),
        }
    }

    fn transfer(
        &self,
        py: Python<'_>,
        direction: Direction,
        (memory, shape, bytes): (Memory, Shape<'_>, usize),
        notice: Option<Notice>,
        stream: Option<Stream>,
    ) -> Result<Request> {
        use Direction::{Get, Put};
        if direction == Get {
            memory.require_writable()?;
        }
        let buffer = &memory.buffer;
        let request = in_order!(py, memory.order(py, stream)?, bytes, *self.inner, |via| {
            match (direction, &shape) {
                (Put, Shape::Range(remote)) => via.put(memory.slice(), *remote),
                (Get, Shape::Range(remote)) => via.get(memory.slice(), *remote),
                (Put, Shape::Pieces(from, remote, to)) => via.put_list(buffer, from, remote, to),
                (Get, Shape::Pieces(to, remote, from)) => via.get_list(buffer, to, remote, from),
                (Put, Shape::Blocks(ours, from, theirs, to)) => {
                    via.put_blocks(ours, from, theirs, to)
                }
                (Get, Shape::Blocks(ours, to, theirs, from)) => {
                    via.get_blocks(ours, to, theirs, from)
                }
            }
        });
        Ok(Request::holding(self.then_notify(request?, notice.as_ref())?, memory))
    }

    fn transfer_range(
        &self,
        direction: Direction,
        arguments @ (array, remote, offset): (Argument, Argument, usize),
        notice: Option<Notice>,
        stream: Option<Stream>,
    ) -> Result<Request> {
        let Ok(region) = remote.cast_exact::<RemoteRegion>() else {
            return self.transfer_named(direction, arguments, notice, stream);
        };
        let memory = Memory::of(&self.context, array)?;
        let (shape, bytes) = (Shape::Range(region.get().inner.at(offset)), memory.len());
        self.transfer(array.py(), direction, (memory, shape, bytes), notice, stream)
    }

    fn pieces<'a>(
        &self,
        (array, ours): (Argument, Argument),
        (remote, theirs): (&'a RemoteRegion, Argument),
    ) -> Result<(Memory, Shape<'a>, usize)> {
        let memory = Memory::of(&self.context, array)?;
        let read = |what, pieces| {
            let rows = integers::rows(&self.context, what, pieces)?.into_iter();
            Result::<_>::Ok(rows.map(|[offset, len]| Piece::new(offset, len)))
        };
        let ours = read("the local pieces", ours)?.map(|piece| memory.place(piece));
        let ours = ours.collect::<Result<Vec<_>>>()?;
        let bytes = ours.iter().fold(0usize, |bytes, piece| bytes.saturating_add(piece.len));
        let theirs = read("the remote pieces", theirs)?.collect();
        Ok((memory, Shape::Pieces(ours, &remote.inner, theirs), bytes))
    }

    fn transfer_blocks(
        &self,
        direction: Direction,
        (local, ours): (&Blocks, Argument),
        (remote, theirs): (&RemoteBlocks, Argument),
        notice: Option<Notice>,
        stream: Option<Stream>,
    ) -> Result<Request> {
        let (py, mut reader) = (ours.py(), Lists::new(&self.context, stream));
        let lists =
            [reader.read("the local indices", ours)?, reader.read("the remote indices", theirs)?];
        let memory = local.memory.clone();
        if let [IndexList::Host(ours), IndexList::Host(theirs)] = lists {
            let bytes = local.block_size.saturating_mul(ours.len());
            let shape = Shape::Blocks(&local.blocks, &ours, &remote.0, &theirs);
            let request = self.transfer(py, direction, (memory, shape, bytes), notice, stream);
            crate::integers::recycle([ours, theirs]);
            return request;
        } else if direction == Direction::Get {
            memory.require_writable()?;
        }
        let blocks = (&memory, &local.blocks, &*remote.0);
        let request = reader.start(py, (&self.inner, direction), blocks, &lists)?;
        let held = (memory, lists.map(IndexList::into_memory));
        Ok(Request::holding(self.then_notify(request, notice.as_ref())?, held))
    }

    fn atomic_on<W: Word + TryFrom<i128> + Send + 'static>(
        &self,
        remote: ferrolane::RemoteSlice<'_>,
        (op, operand, expected): (&str, i128, Option<i128>),
    ) -> Result<Request> {
        let bits = 8 * size_of::<W>();
        let word = |number: i128| {
            // A negative number stands for its two's complement, so that adding it subtracts.
            let wraps = (-1 << (bits - 1)..0).contains(&number);
            W::try_from(if wraps { number + (1 << bits) } else { number }).map_err(|_| {
                Error::new(ErrorKind::OutOfRange, format!("{number} does not fit in {bits} bits"))
            })
        };
        let new = word(operand)?;
        let op = match (op, expected) {
            ("add", None) => AtomicOp::Add(new),
            ("and", None) => AtomicOp::And(new),
            ("or", None) => AtomicOp::Or(new),
            ("xor", None) => AtomicOp::Xor(new),
            ("swap", None) => AtomicOp::Swap(new),
            ("compare_swap", Some(old)) => AtomicOp::CompareSwap { expected: word(old)?, new },
            _ => {
                return Err(Error::invalid(format!(
                    "`{op}` is no atomic with these arguments; there are add, and, or, xor and \
                     swap without `expected`, and compare_swap with it"
                )));
            }
        };
        Ok(Request::map(self.inner.atomic(remote, op)?, |old: W| -> u64 { old.into() }))
    }
}

#[pymethods]
impl Endpoint {
    /// Copies an array to the peer's region, `offset` bytes in. The peer need not do anything.
    /// `remote` may also be a `RemoteArray`, to which the array is copied as by `put_all`.
    ///
    /// Like every transfer it is checked in full before a byte moves, and ends when its bytes are
    /// in their destination. The peer then gets the notification `notify`, if one is given.
    ///
    /// With a GPU array it starts after the work on the framework's current stream. With `stream`
    /// it starts after that stream's work instead, and the stream's later work waits for it.
    #[pyo3(signature = (array, remote, offset = 0, *, notify = None, stream = None))]
    fn put(
        &self,
        array: Argument,
        remote: Argument,
        offset: usize,
        notify: Option<Notice>,
        stream: Option<Stream>,
    ) -> Result<Request> {
        self.transfer_range(Direction::Put, (array, remote, offset), notify, stream)
    }

    /// Fills an array from the peer's region, `offset` bytes in, or from a `RemoteArray`.
    #[pyo3(signature = (array, remote, offset = 0, *, notify = None, stream = None))]
    fn get(
        &self,
        array: Argument,
        remote: Argument,
        offset: usize,
        notify: Option<Notice>,
        stream: Option<Stream>,
    ) -> Result<Request> {
        self.transfer_range(Direction::Get, (array, remote, offset), notify, stream)
    }

    /// Copies each local piece to the remote piece in the same row. Pieces are integer arrays of
    /// shape `(n, 2)`, whose rows are an offset and a length in bytes.
    #[pyo3(signature = (array, pieces, remote, remote_pieces, *, notify = None, stream = None))]
    fn put_list(
        &self,
        array: Argument,
        pieces: Argument,
        remote: &RemoteRegion,
        remote_pieces: Argument,
        notify: Option<Notice>,
        stream: Option<Stream>,
    ) -> Result<Request> {
        let list = self.pieces((array, pieces), (remote, remote_pieces))?;
        self.transfer(array.py(), Direction::Put, list, notify, stream)
    }

    /// Fills each local piece from the remote piece in the same row.
    #[pyo3(signature = (array, pieces, remote, remote_pieces, *, notify = None, stream = None))]
    fn get_list(
        &self,
        array: Argument,
        pieces: Argument,
        remote: &RemoteRegion,
        remote_pieces: Argument,
        notify: Option<Notice>,
        stream: Option<Stream>,
    ) -> Result<Request> {
        let list = self.pieces((array, pieces), (remote, remote_pieces))?;
        self.transfer(array.py(), Direction::Get, list, notify, stream)
    }

    /// Copies local block `indices[n]` to remote block `remote_indices[n]`, for each `n`. This is
    /// the fastest form of list. Indices are integer arrays of any width, or sequences.
    ///
    /// Indices of 32 or 64 bits on a GPU are read there, in the order of the stream, and in a graph
    /// at each replay. One that is out of range fails the request, or after a replay the next flush.
    /// Without `stream`, a writable array that names no stream is copied to the host in the call.
    #[pyo3(signature = (blocks, indices, remote, remote_indices, *, notify = None, stream = None))]
    fn put_blocks(
        &self,
        blocks: &Blocks,
        indices: Argument,
        remote: &RemoteBlocks,
        remote_indices: Argument,
        notify: Option<Notice>,
        stream: Option<Stream>,
    ) -> Result<Request> {
        self.transfer_blocks(
            Direction::Put,
            (blocks, indices),
            (remote, remote_indices),
            notify,
            stream,
        )
    }

    /// Fills local block `indices[n]` from remote block `remote_indices[n]`, for each `n`.
    #[pyo3(signature = (blocks, indices, remote, remote_indices, *, notify = None, stream = None))]
    fn get_blocks(
        &self,
        blocks: &Blocks,
        indices: Argument,
        remote: &RemoteBlocks,
        remote_indices: Argument,
        notify: Option<Notice>,
        stream: Option<Stream>,
    ) -> Result<Request> {
        self.transfer_blocks(
            Direction::Get,
            (blocks, indices),
            (remote, remote_indices),
            notify,
            stream,
        )
    }

    /// Changes one aligned word of 32 or 64 `bits` in the peer's region, and ends with its old
    /// value, unsigned.
    ///
    /// `op` is `"add"`, `"and"`, `"or"`, `"xor"`, `"swap"`, or `"compare_swap"`, which stores
    /// `operand` if the word is `expected`.
    #[pyo3(signature = (op, remote, offset, operand, *, expected = None, bits = 64))]
    fn atomic(
        &self,
        op: &str,
        remote: &RemoteRegion,
        offset: usize,
        operand: i128,
        expected: Option<i128>,
        bits: u32,
    ) -> Result<Request> {
        let (place, change) = (remote.inner.at(offset), (op, operand, expected));
        match bits {
            32 => self.atomic_on::<u32>(place, change),
            64 => self.atomic_on::<u64>(place, change),
            _ => Err(Error::invalid(format!("atomics work on 32 or 64 bits, not on {bits}"))),
        }
    }

    /// Ends when all earlier puts, gets and atomics have, and then sends `notify`.
    ///
    /// It fails if the peer has failed, or with an error since the last flush that nobody has read.
    #[pyo3(signature = (*, notify = None))]
    fn flush(&self, notify: Option<Notice>) -> Result<Request> {
        Ok(Request::new(self.then_notify(self.inner.flush(), notify.as_ref())?))
    }

    /// Makes later puts, gets and atomics start only when all earlier ones have ended. It does not
    /// block. Without it, those in flight together land in any order.
    fn fence(&self) {
        self.inner.fence();
    }

    /// Asks the peer for the signal that has this key. It blocks for a few round trips.
    fn import_signal(&self, py: Python<'_>, key: &Bound<'_, PyAny>) -> Result<RemoteSignal> {
        let (endpoint, key) = (self.inner.clone(), Key::of(key)?);
        Ok(RemoteSignal(interruptible(py, move || endpoint.import_signal(&key))?.into()))
    }

    /// Raises the peer's signal once: now, or when `stream` has finished its earlier work.
    #[pyo3(signature = (signal, *, stream = None))]
    fn raise_signal(
        &self,
        py: Python<'_>,
        signal: &RemoteSignal,
        stream: Option<Stream>,
    ) -> Result<Request> {
        let order = Order::new(py, stream, &[])?;
        Ok(Request::new(in_order!(py, order, 0, *self.inner, |via| via.raise_signal(&signal.0))?))
    }

    /// A `put`, and a signal when its bytes are there.
    #[pyo3(signature = (array, remote, signal, offset = 0, *, stream = None))]
    fn put_signal(
        &self,
        array: &Bound<'_, PyAny>,
        remote: &RemoteRegion,
        signal: &RemoteSignal,
        offset: usize,
        stream: Option<Stream>,
    ) -> Result<Request> {
        let (py, memory) = (array.py(), Memory::of(&self.context, array)?);
        let request = in_order!(py, memory.order(py, stream)?, memory.len(), *self.inner, |via| {
            via.put_signal(memory.slice(), remote.inner.at(offset), &signal.0)
        });
        Ok(Request::holding(request?, memory))
    }

    /// Consumes one signal of this endpoint's peer, and ends when that has come. The later work of
    /// `stream` waits for it too. If the peer dies, the request fails and the stream goes on.
    #[pyo3(signature = (signal, *, stream = None))]
    fn wait_signal(
        &self,
        py: Python<'_>,
        signal: &Signal,
        stream: Option<Stream>,
    ) -> Result<Request> {
        let order = Order::new(py, stream, &[])?;
        Ok(Request::new(in_order!(py, order, 0, *self.inner, |via| via.wait_signal(&signal.0))?))
    }
}

//! Files that arrays are read from and written to.

use std::path::PathBuf;

use ferrolane::{FileOptions, Piece, Stride, uct::Direction};
use parking_lot::Mutex;
use pyo3::{prelude::*, types::PyTuple};

use crate::{
    buffer::Memory,
    error::{Error, Result, report},
    integers,
    interpreter::Detached,
    request::Request,
    rma::Blocks,
    stream::{Stream, in_order},
    worker::Worker,
};

/// An open file, from `Worker.open`. Any offset and length work, with host and GPU arrays.
///
/// A read or a write moves all its bytes, or fails with an error that names the file and the range.
/// With a GPU array it starts after the work on the framework's current stream. With `stream` it
/// starts after that stream's work instead, and the stream's later work waits for it.
#[pyclass(frozen, module = "ferrolane")]
pub(crate) struct File {
    /// `None` once it is closed.
    inner: Mutex<Option<Detached<ferrolane::File>>>,
    /// The path that it was opened by.
    #[pyo3(get)]
    path: PathBuf,
    context: ferrolane::Context,
}

/// What a transfer moves: its places in the local memory, and those in the file.
enum Shape<'a> {
    Range(usize),
    Pieces(Vec<Piece>, Vec<Piece>),
    Blocks(&'a ferrolane::Blocks, Vec<u32>, Stride, Vec<u32>),
}

type Argument<'a, 'py> = &'a Bound<'py, PyAny>;

#[pymethods]
impl Worker {
    /// Opens a file, by default one that exists and only for reading. Nothing truncates it.
    ///
    /// `write` allows writing. So do `create`, which makes the file if it is missing, and
    /// `create_new`, which fails if it exists. `direct` bypasses the page cache.
    #[pyo3(signature = (path, *, write = false, create = false, create_new = false, direct = false))]
    fn open(
        &self,
        py: Python<'_>,
        path: PathBuf,
        write: bool,
        create: bool,
        create_new: bool,
        direct: bool,
    ) -> Result<File> {
        let options =
            FileOptions::new().write(write).create(create).create_new(create_new).direct(direct);
        let file = py.detach(|| self.inner.open_with(&path, options))?;
        Ok(File { inner: Mutex::new(Some(file.into())), path, context: self.context.clone() })
    }
}

impl File {
    fn open(&self) -> Result<Detached<ferrolane::File>> {
        let file = self.inner.lock().as_deref().cloned();
        let closed = || Error::invalid(format!("{} is closed", self.path.display()));
        file.map(Detached::from).ok_or_else(closed)
    }

    fn transfer(
        &self,
        py: Python<'_>,
        direction: Direction,
        (memory, shape): (Memory, Shape<'_>),
        stream: Option<Stream>,
    ) -> Result<Request> {
        use Direction::{Get, Put};
        if direction == Get {
            memory.require_writable()?;
        }
        let (file, buffer) = (self.open()?, &memory.buffer);
        // However small it is, the call may ask the file system or load cuFile.
        let request = in_order!(py, memory.order(py, stream)?, usize::MAX, *file, |via| {
            match (direction, &shape) {
                (Get, Shape::Range(offset)) => via.read(memory.slice(), *offset),
                (Put, Shape::Range(offset)) => via.write(memory.slice(), *offset),
                (Get, Shape::Pieces(to, from)) => via.read_list(buffer, to, from),
                (Put, Shape::Pieces(from, to)) => via.write_list(buffer, from, to),
                (Get, Shape::Blocks(ours, to, stride, from)) => {
                    via.read_blocks(ours, to, *stride, from)
                }
                (Put, Shape::Blocks(ours, from, stride, to)) => {
                    via.write_blocks(ours, from, *stride, to)
                }
            }
        });
        Ok(Request::holding(request?, memory))
    }

    fn pieces(
        &self,
        array: Argument,
        ours: Argument,
        theirs: Argument,
    ) -> Result<(Memory, Shape<'_>)> {
        let memory = Memory::of(&self.context, array)?;
        let ours = integers::rows(&self.context, "the array's pieces", ours)?.into_iter();
        let ours = ours.map(|[offset, len]| memory.place(Piece::new(offset, len)));
        let theirs = integers::rows(&self.context, "the file's pieces", theirs)?.into_iter();
        let theirs = theirs.map(|[offset, len]| Piece::new(offset, len)).collect();
        let shape = Shape::Pieces(ours.collect::<Result<_>>()?, theirs);
        Ok((memory, shape))
    }

    fn blocks<'a>(
        &self,
        (local, ours): (&'a Blocks, Argument),
        theirs: Argument,
        (base, stride): (usize, Option<usize>),
    ) -> Result<(Memory, Shape<'a>)> {
        let ours = integers::list(&self.context, "the local indices", ours)?;
        let theirs: Vec<u32> = integers::list(&self.context, "the file's indices", theirs)?;
        let count = theirs.iter().max().map_or(0, |&last| last as usize + 1);
        let stride = stride.unwrap_or(local.block_size);
        let stride = Stride::new(local.block_size, count).base(base).stride(stride);
        Ok((local.memory.clone(), Shape::Blocks(&local.blocks, ours, stride, theirs)))
    }
}

#[pymethods]
impl File {
    /// Its length in bytes, now.
    #[getter]
    fn size(&self, py: Python<'_>) -> Result<usize> {
        let file = self.open()?;
        Ok(py.detach(|| file.size())?)
    }

    /// Fills an array from `offset` on. A range past the file's end is an error.
    #[pyo3(signature = (array, offset = 0, *, stream = None))]
    fn read(&self, array: Argument, offset: usize, stream: Option<Stream>) -> Result<Request> {
        let range = (Memory::of(&self.context, array)?, Shape::Range(offset));
        self.transfer(array.py(), Direction::Get, range, stream)
    }

    /// Copies an array to `offset`, and extends the file if need be. Only `sync` makes it durable.
    #[pyo3(signature = (array, offset = 0, *, stream = None))]
    fn write(&self, array: Argument, offset: usize, stream: Option<Stream>) -> Result<Request> {
        let range = (Memory::of(&self.context, array)?, Shape::Range(offset));
        self.transfer(array.py(), Direction::Put, range, stream)
    }

    /// Fills each piece of an array from the file's piece in the same row. Pieces are integer
    /// arrays of shape `(n, 2)`, whose rows are an offset and a length in bytes.
    #[pyo3(signature = (array, pieces, file_pieces, *, stream = None))]
    fn read_list(
        &self,
        array: Argument,
        pieces: Argument,
        file_pieces: Argument,
        stream: Option<Stream>,
    ) -> Result<Request> {
        self.transfer(array.py(), Direction::Get, self.pieces(array, pieces, file_pieces)?, stream)
    }

    /// Copies each piece of an array to the file's piece in the same row.
    #[pyo3(signature = (array, pieces, file_pieces, *, stream = None))]
    fn write_list(
        &self,
        array: Argument,
        pieces: Argument,
        file_pieces: Argument,
        stream: Option<Stream>,
    ) -> Result<Request> {
        self.transfer(array.py(), Direction::Put, self.pieces(array, pieces, file_pieces)?, stream)
    }

    /// Fills local block `indices[n]` from the file's block `file_indices[n]`, for each `n`.
    ///
    /// The file's block `i` starts at `base + i * stride`. By default they lie side by side.
    #[pyo3(signature = (blocks, indices, file_indices, *, base = 0, stride = None, stream = None))]
    fn read_blocks(
        &self,
        blocks: &Blocks,
        indices: Argument,
        file_indices: Argument,
        base: usize,
        stride: Option<usize>,
        stream: Option<Stream>,
    ) -> Result<Request> {
        let list = self.blocks((blocks, indices), file_indices, (base, stride))?;
        self.transfer(indices.py(), Direction::Get, list, stream)
    }

    /// Copies local block `indices[n]` to the file's block `file_indices[n]`, for each `n`.
    #[pyo3(signature = (blocks, indices, file_indices, *, base = 0, stride = None, stream = None))]
    fn write_blocks(
        &self,
        blocks: &Blocks,
        indices: Argument,
        file_indices: Argument,
        base: usize,
        stride: Option<usize>,
        stream: Option<Stream>,
    ) -> Result<Request> {
        let list = self.blocks((blocks, indices), file_indices, (base, stride))?;
        self.transfer(indices.py(), Direction::Put, list, stream)
    }

    /// Ends when all earlier writes have, and they and a new file's name are on the disk. It fails
    /// if a write since the last sync has.
    fn sync(&self) -> Result<Request> {
        Ok(Request::new(self.open()?.sync()))
    }

    /// The backend and mode that a transfer with this type of memory takes, and why not the others.
    #[pyo3(signature = (memory_type = "host"))]
    fn explain<'py>(&self, py: Python<'py>, memory_type: &str) -> Result<Bound<'py, PyAny>> {
        let (file, memory_type) = (self.open()?, memory_type.parse()?);
        report(py, &py.detach(|| file.explain(memory_type))?)
    }

    /// Takes no more operations, waits for the writes and syncs, and raises the first of their
    /// errors that nobody has read. Reads go on. The end of a `with` block does the same.
    ///
    /// After Ctrl-C the writes go on, and it can be called again.
    fn close(&self, py: Python<'_>) -> Result<()> {
        let Some(file) = self.inner.lock().as_deref().cloned() else { return Ok(()) };
        let closed = Request::new(file.close()).wait(py, None);
        if !matches!(closed, Err(Error::Python(_))) {
            // It is dropped without the GIL, and so outside the lock.
            let file = self.inner.lock().take();
            drop(file);
        }
        closed.map(drop)
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> Result<()> {
        self.close(py)
    }

    fn __repr__(&self) -> String {
        format!("File({:?})", self.path)
    }
}

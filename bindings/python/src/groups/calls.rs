//! What every collective call does with its Python arguments.

use std::{cell::Cell, sync::atomic::AtomicBool};

use ferrolane::{ErrorKind, Slice};
use ferrolane_groups::{Routes, Workspace};
use parking_lot::Mutex;
use pyo3::{ffi, prelude::*};

use crate::{
    array::Array,
    buffer::{Buffer, Memory},
    error::{Error, Result, report},
    interpreter::{Detached, check_signals},
    stream::Order,
};

/// An array that no call has used for this many is let go, whoever seems to hold it.
const CALLS_REMEMBERED: u64 = 64;

thread_local!(static INTERRUPTION: Cell<Option<PyErr>> = const { Cell::new(None) });

/// Waits for other ranks without the GIL, and lets Ctrl-C through.
pub(super) fn blocking<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> ferrolane::Result<T> + Send,
) -> Result<T> {
    fn is_interrupted() -> bool {
        Python::attach(check_signals).map_err(|error| INTERRUPTION.set(Some(error))).is_err()
    }
    let result = py.detach(|| ferrolane_groups::interruptible(is_interrupted, call));
    INTERRUPTION.take().map_or_else(|| Ok(result?), |error| Err(error.into()))
}

/// Peers keep a buffer mapped until it is dropped, so an array keeps its buffer between calls.
struct Known {
    array: Py<PyAny>,
    memory: Detached<Memory>,
    /// How many of the array's references are ours.
    references: isize,
    last_call: u64,
}

fn references(object: &Py<PyAny>) -> isize {
    // SAFETY: the object is alive, and our callers hold the GIL.
    unsafe { ffi::Py_REFCNT(object.as_ptr()) }
}

#[derive(Default)]
struct Arrays {
    known: Vec<Known>,
    calls: u64,
}

pub(super) struct Member {
    pub group: Detached<ferrolane_groups::Group>,
    pub context: Detached<ferrolane::Context>,
    /// No Python code runs while this is locked.
    arrays: Mutex<Arrays>,
    pub borrows_arrays: AtomicBool,
}

impl Member {
    pub(super) fn new(group: ferrolane_groups::Group) -> Self {
        let (context, borrows_arrays) = (group.context().into(), false.into());
        Self { group: group.into(), context, arrays: Mutex::default(), borrows_arrays }
    }

    /// Makes an argument that this rank cannot use fail the call on the others too.
    pub(super) fn or_refuse<T>(&self, py: Python<'_>, own: Result<T>) -> Result<T> {
        own.or_else(|error| {
            let cause = match &error {
                Error::Ours(error) => error.clone(),
                Error::Python(error) => {
                    ferrolane::Error::new(ErrorKind::InvalidArgument, error.to_string())
                }
            };
            blocking(py, || Ok(self.group.refuse(cause)))?;
            Err(error)
        })
    }

    /// Lets go of the arrays that nobody else holds.
    pub(super) fn forget_dropped(&self, _: Python<'_>) {
        let mut arrays = self.arrays.lock();
        arrays.calls += 1;
        let oldest = arrays.calls.saturating_sub(CALLS_REMEMBERED);
        let is_gone =
            |it: &mut Known| references(&it.array) <= it.references || it.last_call < oldest;
        let gone: Vec<_> = arrays.known.extract_if(.., is_gone).collect();
        drop(arrays);
        drop(gone);
    }

    fn memory(&self, object: &Bound<'_, PyAny>) -> Result<Memory> {
        if object.is_instance_of::<Buffer>() {
            return Memory::of(&self.context, object);
        }
        let array = object.clone().unbind();
        let others = references(&array) - 1;
        let found = Array::of(object)?;
        let mut arrays = self.arrays.lock();
        let last_call = arrays.calls;
        let is_it = |it: &&mut Known| {
            it.array.is(object)
                && found.gaps.is_none() == it.memory.buffer.is_contiguous()
                && (it.memory.address(), it.memory.len()) == (found.address, found.len)
        };
        if let Some(known) = arrays.known.iter_mut().find(is_it) {
            known.last_call = last_call;
            return Ok(Memory {
                writable: found.writable,
                producer: found.producer,
                ..known.memory.clone()
            });
        }
        drop(arrays);
        let memory = Memory::register(&self.context, found)?;
        let references = references(&array) - others;
        self.arrays.lock().known.push(Known {
            array,
            memory: memory.clone().into(),
            references,
            last_call,
        });
        Ok(memory)
    }

    /// Runs an operation on an input, an output, a workspace and a stream, and reports its routes.
    pub(super) fn exchange<'py>(
        &self,
        (input, output): (&Bound<'py, PyAny>, &Bound<'py, PyAny>),
        workspace: Option<&Bound<'py, PyAny>>,
        stream: Option<&Bound<'py, PyAny>>,
        run: impl for<'a> FnOnce(
            Slice<'a>,
            Slice<'a>,
            Workspace<'a>,
            Option<ferrolane::Stream>,
        ) -> ferrolane::Result<Routes>
        + Send,
    ) -> Result<Bound<'py, PyAny>> {
        let py = input.py();
        self.forget_dropped(py);
        let convert = || {
            let target =
                |object| self.memory(object).and_then(|it| it.require_writable().map(|()| it));
            let (input, output, workspace) =
                (self.memory(input)?, target(output)?, workspace.map(target).transpose()?);
            let order = Self::order(py, [&input, &output].into_iter().chain(&workspace), stream)?;
            Ok((input, output, workspace, order))
        };
        let (input, output, workspace, order) = self.or_refuse(py, convert())?;
        let routes = blocking(py, move || {
            let workspace = workspace.as_ref().map_or(Workspace::Auto, |it| it.slice().into());
            let run = |stream| run(input.slice(), output.slice(), workspace, stream);
            match order {
                Order::Now => run(None),
                Order::On(place) => run(Some(place.0)),
                Order::After(place) => {
                    run(Some(place.0)).and_then(|routes| self.group.synchronize().map(|()| routes))
                }
            }
        })?;
        report(py, &routes)
    }

    /// When a call on this memory starts. Its input comes first.
    pub(super) fn order<'a>(
        py: Python<'_>,
        memories: impl Iterator<Item = &'a Memory>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Order> {
        let producers =
            Vec::from_iter(memories.filter_map(|it| Some((it.producer?, it.address()))));
        let order = Order::new(py, stream.map(|it| it.extract()).transpose()?, &producers)?;
        producers.first().map_or(Ok(()), |&(_, address)| order.require_gpu_of(address))?;
        Ok(order)
    }
}

impl From<&Order> for ferrolane_groups::Order {
    fn from(order: &Order) -> Self {
        match order {
            Order::Now => Self::Now,
            Order::After(place) => Self::After(place.0),
            Order::On(place) => Self::On(place.0),
        }
    }
}

//! Index lists and tables, from integer arrays of any width, stride and memory, or from sequences.
//!
//! They are copied, so another thread cannot change them between the check and the transfer.

use std::{any::type_name, borrow::Cow, cell::RefCell, ops::BitOr, slice};

use ferrolane::ErrorKind;
use pyo3::{exceptions::PyTypeError, ffi, prelude::*, types::PyList};

use crate::{
    array::{Array, Kind, Strided},
    buffer::Memory,
    error::{Error, Result},
    interpreter::Owner,
};

/// What the integers become. Each is unsigned.
pub(crate) trait Integer: Copy + TryFrom<i128> {
    fn truncate(number: i128) -> Self;

    /// An empty list, with the memory of an earlier one if there is any.
    fn spare() -> Vec<Self>;
}

/// Two lists of a call, of up to this many items each, leave their memory to the next call.
const MOST_KEPT: usize = 1 << 20;

thread_local!(static SPARE: RefCell<Vec<Vec<u32>>> = const { RefCell::new(Vec::new()) });

/// The allocator would return a long list's pages to the kernel. Faulting them in again takes
/// several times as long as a GPU takes to move the blocks.
pub(crate) fn recycle(lists: [Vec<u32>; 2]) {
    SPARE.set(lists.into_iter().filter(|list| list.capacity() <= MOST_KEPT).collect());
}

macro_rules! integers {
    ($($type:ty: $spare:expr),*) => {$(
        impl Integer for $type {
            #[inline]
            fn truncate(number: i128) -> Self {
                number as Self
            }

            fn spare() -> Vec<Self> {
                let mut list: Vec<Self> = $spare;
                list.clear();
                list
            }
        }
    )*};
}

integers!(u32: SPARE.with_borrow_mut(Vec::pop).unwrap_or_default(), u64: Vec::new(), usize: Vec::new());

/// A list of one dimension. Errors call it `what`, and `context` reads it if it is on a GPU.
pub(crate) fn list<T: Integer>(
    context: &ferrolane::Context,
    what: &str,
    object: &Bound<'_, PyAny>,
) -> Result<Vec<T>> {
    match plain_list(object) {
        Some(numbers) => Ok(numbers),
        None => list_of(context, what, object, Strided::of(object)?),
    }
}

/// [`list`], for an object whose protocols have been asked already.
pub(crate) fn list_of<T: Integer>(
    context: &ferrolane::Context,
    what: &str,
    object: &Bound<'_, PyAny>,
    array: Option<Strided>,
) -> Result<Vec<T>> {
    match array {
        Some(array) if array.shape.len() == 1 => items(object.py(), context, what, array),
        Some(array) => Err(misshapen(what, &array, "(n,)")),
        None => object.try_iter()?.map(|item| narrow(what, item?.extract()?)).collect(),
    }
}

/// A table with `N` columns, as [`list`] reads a list.
pub(crate) fn rows<T: Integer, const N: usize>(
    context: &ferrolane::Context,
    what: &str,
    object: &Bound<'_, PyAny>,
) -> Result<Vec<[T; N]>> {
    let Some(array) = Strided::of(object)? else {
        let row = |row: PyResult<Bound<'_, PyAny>>| {
            let row = list(context, what, &row?)?;
            <[T; N]>::try_from(row).map_err(|row| {
                Error::invalid(format!("{what} need rows of {N} numbers, not of {}", row.len()))
            })
        };
        return object.try_iter()?.map(row).collect();
    };
    if array.shape != [0] && !matches!(array.shape[..], [_, columns] if columns == N) {
        return Err(misshapen(what, &array, &format!("(n, {N})")));
    }
    Ok(items(object.py(), context, what, array)?.as_chunks().0.to_vec())
}

/// A `list` of `int`s that all fit, which is read several times faster than any other sequence.
pub(crate) fn plain_list<T: Integer>(object: &Bound<'_, PyAny>) -> Option<Vec<T>> {
    let list = object.cast_exact::<PyList>().ok()?;
    let mut numbers = T::spare();
    numbers.resize(list.len(), T::truncate(0));
    for (at, number) in numbers.iter_mut().enumerate() {
        let mut overflow = 0;
        // SAFETY: the GIL is held and reading an exact `int` runs no Python code, so the list
        // keeps its length and its items.
        let value: i64 = unsafe {
            let item = ffi::PyList_GetItem(list.as_ptr(), at as isize);
            (ffi::PyLong_CheckExact(item) != 0)
                .then(|| ffi::PyLong_AsLongLongAndOverflow(item, &mut overflow))?
        };
        *number = T::try_from(value.into()).ok().filter(|_| overflow == 0)?;
    }
    Some(numbers)
}

fn misshapen(what: &str, array: &Strided, shape: &str) -> Error {
    Error::invalid(format!("{what} need an array of shape {shape}, not {:?}", array.shape))
}

fn narrow<T: Integer>(what: &str, number: i128) -> Result<T> {
    T::try_from(number).map_err(|_| {
        let message = format!("{what} hold {number}, which is no {}", type_name::<T>());
        Error::new(ErrorKind::OutOfRange, message)
    })
}

fn items<T: Integer>(
    py: Python<'_>,
    context: &ferrolane::Context,
    what: &str,
    array: Strided,
) -> Result<Vec<T>> {
    if array.count()? == 0 {
        return Ok(Vec::new());
    }
    let bytes = || packed(py, context, &array);
    match (array.kind, array.item_size) {
        (Kind::Signed, 1) => all(what, &bytes()?, i8::from_ne_bytes),
        (Kind::Signed, 2) => all(what, &bytes()?, i16::from_ne_bytes),
        (Kind::Signed, 4) => all(what, &bytes()?, i32::from_ne_bytes),
        (Kind::Signed, 8) => all(what, &bytes()?, i64::from_ne_bytes),
        (Kind::Unsigned, 1) => all(what, &bytes()?, u8::from_ne_bytes),
        (Kind::Unsigned, 2) => all(what, &bytes()?, u16::from_ne_bytes),
        (Kind::Unsigned, 4) => all(what, &bytes()?, u32::from_ne_bytes),
        (Kind::Unsigned, 8) => all(what, &bytes()?, u64::from_ne_bytes),
        _ => Err(PyTypeError::new_err(format!("{what} need an array of integers")).into()),
    }
}

/// The numbers all fit if the union of their bits does. So one pass checks and converts them, with
/// no branch or 64-bit comparison, and is vectorised on any x86-64.
fn all<const N: usize, S: Copy + Default + BitOr<Output = S> + Into<i128>, T: Integer>(
    what: &str,
    bytes: &[u8],
    decode: impl Fn([u8; N]) -> S + Copy,
) -> Result<Vec<T>> {
    let numbers = bytes.as_chunks().0.iter().copied().map(decode);
    let mut union = S::default();
    let mut truncated = T::spare();
    truncated.extend(numbers.clone().map(|number| {
        union = union | number;
        T::truncate(number.into())
    }));
    if T::try_from(union.into()).is_ok() {
        Ok(truncated)
    } else {
        numbers.map(|number| narrow(what, number.into())).collect()
    }
}

/// The items of an array that has some, side by side in host memory.
fn packed<'a>(
    py: Python<'_>,
    context: &ferrolane::Context,
    array: &'a Strided,
) -> Result<Cow<'a, [u8]>> {
    let (size, count) = (array.item_size, array.count()?);
    let Some(strides) = array.strides.as_ref().filter(|_| !array.is_contiguous()) else {
        return span(py, context, array, array.address, count * size);
    };
    let axes = || array.shape.iter().zip(strides).map(|(&len, &stride)| (len as isize, stride));
    let reaches = || axes().map(|(len, stride)| (len - 1).saturating_mul(stride));
    let before: isize = reaches().map(|reach| reach.min(0)).sum();
    let after: isize = reaches().map(|reach| reach.max(0)).sum();
    let start = array.address.wrapping_add_signed(before);
    let span = span(py, context, array, start, after.abs_diff(before) + size)?;
    let mut bytes = Vec::new();
    // A broadcast array can have more items than there is memory.
    bytes.try_reserve_exact(count * size).map_err(|cause| {
        Error::new(ErrorKind::OutOfResources, format!("cannot copy {count} integers: {cause}"))
    })?;
    for n in 0..count as isize {
        let place = |(n, at), (len, stride)| (n / len, at + n % len * stride);
        let (_, at) = axes().rev().fold((n, -before), place);
        bytes.extend_from_slice(&span[at as usize..][..size]);
    }
    Ok(bytes.into())
}

fn span<'a>(
    py: Python<'_>,
    context: &ferrolane::Context,
    array: &'a Strided,
    address: usize,
    len: usize,
) -> Result<Cow<'a, [u8]>> {
    if array.producer.is_none() {
        // SAFETY: the range lies in the array's host memory, which its owner keeps allocated.
        return Ok(unsafe { slice::from_raw_parts(address as *const u8, len) }.into());
    }
    // The buffer is gone before the array is, so it needs no owner.
    let owner = Owner::default();
    let part = Array { address, len, gaps: None, writable: false, producer: array.producer, owner };
    let memory = Memory::register(context, part)?;
    memory.wait_until_ready(py)?;
    Ok(py.detach(|| memory.buffer.to_vec())?.into())
}

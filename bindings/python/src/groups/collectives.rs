//! Reductions, broadcasts, gathers and scatters.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use ferrolane::Slice;
use ferrolane_groups::{DataType, Order, ReduceOp};
use pyo3::prelude::*;

use super::{
    Group,
    calls::{Member, blocking},
};
use crate::{
    array::{Array, dtype::Typed},
    buffer::{Buffer, Memory},
    error::{Error, Result},
    interpreter::Owner,
};

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// A rank's input and output, as far as it has them.
struct Operands([Option<Memory>; 2]);

/// Booleans and complex numbers are reduced as what they are made of.
fn reduction(dtype: &str, op: &str) -> Result<(DataType, ReduceOp)> {
    use ReduceOp::*;
    Ok(match (dtype, op.parse()?) {
        ("bool", Sum | Max | Or) => (DataType::U8, Max),
        ("bool", Product | Min | And) => (DataType::U8, Min),
        ("bool", Xor) => (DataType::U8, Xor),
        ("complex64", op @ (Sum | Average)) => (DataType::F32, op),
        ("complex128", op @ (Sum | Average)) => (DataType::F64, op),
        ("bool" | "complex64" | "complex128", op) => {
            return Err(Error::invalid(format!("there is no `{op}` of {dtype}")));
        }
        (_, op) => (dtype.parse()?, op),
    })
}

impl Member {
    /// With `typed`, it also gives the name of an array's type.
    fn operand<'py>(
        &self,
        object: Object<'_, 'py>,
        typed: Option<&mut Typed<'py>>,
        may_borrow: bool,
    ) -> Result<(Memory, Option<Arc<str>>)> {
        if object.is_instance_of::<Buffer>() {
            return Ok((Memory::of(&self.context, object)?, None));
        }
        let (mut array, dtype) = match typed {
            Some(typed) => typed.read(object).map(|(array, dtype, _)| (array, Some(dtype)))?,
            None => (Array::of(object)?, None),
        };
        if array.producer.is_some() && may_borrow && self.borrows_arrays.load(Relaxed) {
            array.owner = Owner::default();
        }
        Ok((Memory::register(&self.context, array)?, dtype))
    }

    /// With `typed`, it also gives the type that the arrays have in common.
    fn typed_operands<'py>(
        &self,
        [input, output]: [Option<Object<'_, 'py>>; 2],
        mut typed: Option<Typed<'py>>,
    ) -> Result<(Operands, Option<Arc<str>>)> {
        let mut read =
            |it: Option<_>| it.map(|it| self.operand(it, typed.as_mut(), true)).transpose();
        let in_place = input.zip(output).is_some_and(|(input, output)| input.is(output));
        let input = read(input)?;
        let output = if in_place { input.clone() } else { read(output)? };
        let ((input, of_input), (output, of_output)) = (input.unzip(), output.unzip());
        output.iter().try_for_each(Memory::require_writable)?;
        match (of_input.flatten(), of_output.flatten()) {
            (Some(one), Some(other)) if one != other => {
                Err(Error::invalid(format!("the input is of {one}, but the output of {other}")))
            }
            (one, other) => Ok((Operands([input, output]), one.or(other))),
        }
    }

    fn operands(&self, arrays: [Option<Object<'_, '_>>; 2]) -> Result<Operands> {
        self.typed_operands(arrays, None).map(|(operands, _)| operands)
    }

    fn to_reduce(
        &self,
        arrays: [Option<Object<'_, '_>>; 2],
        dtype: Option<Object<'_, '_>>,
        op: Option<Object<'_, '_>>,
    ) -> Result<(Operands, (DataType, ReduceOp))> {
        let [dtype, op] = [dtype, op].map(|it| it.map(|it| it.extract::<&str>()).transpose());
        let (dtype, op) = (dtype?, op?.unwrap_or("sum"));
        let (operands, found) =
            self.typed_operands(arrays, dtype.is_none().then(Typed::default))?;
        let untyped = || Error::invalid("a buffer has no type; give `dtype`, such as \"float32\"");
        Ok((operands, reduction(dtype.or(found.as_deref()).ok_or_else(untyped)?, op)?))
    }

    /// The root's number, and whether this rank is it.
    fn root(&self, root: Object<'_, '_>) -> Result<(usize, bool)> {
        let root = self.or_refuse(root.py(), root.extract().map_err(Error::from))?;
        Ok((root, root == self.group.rank()))
    }

    fn collective<T: Send>(
        &self,
        py: Python<'_>,
        operands: Result<(Operands, T)>,
        stream: Option<Object<'_, '_>>,
        run: impl for<'a> FnOnce(Slice<'a>, Slice<'a>, T, Order) -> ferrolane::Result<()> + Send,
    ) -> Result<()> {
        self.forget_dropped(py);
        let ordered = operands.and_then(|(Operands(memories), more)| {
            Ok((Self::order(py, memories.iter().flatten(), stream)?, memories, more))
        });
        let (order, memories, more) = self.or_refuse(py, ordered)?;
        let [input, output] =
            memories.each_ref().map(|it| it.as_ref().map_or(Slice::EMPTY, Memory::slice));
        blocking(py, || run(input, output, more, (&order).into()))
    }

    fn copy(
        &self,
        py: Python<'_>,
        arrays: [Option<Object<'_, '_>>; 2],
        stream: Option<Object<'_, '_>>,
        run: impl for<'a> FnOnce(Slice<'a>, Slice<'a>, Order) -> ferrolane::Result<()> + Send,
    ) -> Result<()> {
        let operands = self.operands(arrays).map(|operands| (operands, ()));
        self.collective(py, operands, stream, |input, output, (), order| run(input, output, order))
    }
}

#[pymethods]
impl Group {
    /// Combines the arrays of all ranks element by element, in place or into `output`.
    ///
    /// `op` is `"sum"`, which is the default, or
    /// `"product"`, `"min"`, `"max"`, `"average"`, `"and"`, `"or"` or `"xor"`.
    /// `dtype` names the elements' type in place of the array's own, as `"bfloat16"` does.
    #[pyo3(signature = (array, op = None, *, output = None, dtype = None, stream = None))]
    fn all_reduce<'py>(
        &self,
        array: &Bound<'py, PyAny>,
        op: Option<&Bound<'py, PyAny>>,
        output: Option<&Bound<'py, PyAny>>,
        dtype: Option<&Bound<'py, PyAny>>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> Result<()> {
        let operands = self.0.to_reduce([Some(array), output.or(Some(array))], dtype, op);
        self.0.collective(array.py(), operands, stream, |input, output, reduction, order| {
            self.0.group.all_reduce(input, output, reduction, order)
        })
    }

    /// `all_reduce`, but only the root gets the result.
    #[pyo3(signature = (array, root, op = None, *, output = None, dtype = None, stream = None))]
    fn reduce<'py>(
        &self,
        array: &Bound<'py, PyAny>,
        root: &Bound<'py, PyAny>,
        op: Option<&Bound<'py, PyAny>>,
        output: Option<&Bound<'py, PyAny>>,
        dtype: Option<&Bound<'py, PyAny>>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> Result<()> {
        let (root, is_root) = self.0.root(root)?;
        let output = is_root.then(|| output.unwrap_or(array));
        let operands = self.0.to_reduce([Some(array), output], dtype, op);
        self.0.collective(array.py(), operands, stream, |input, output, reduction, order| {
            self.0.group.reduce(input, output, reduction, root, order)
        })
    }

    /// Combines inputs that have a block for each rank, and gives each rank its block of the result.
    #[pyo3(signature = (input, output, op = None, *, dtype = None, stream = None))]
    fn reduce_scatter<'py>(
        &self,
        input: &Bound<'py, PyAny>,
        output: &Bound<'py, PyAny>,
        op: Option<&Bound<'py, PyAny>>,
        dtype: Option<&Bound<'py, PyAny>>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> Result<()> {
        let operands = self.0.to_reduce([Some(input), Some(output)], dtype, op);
        self.0.collective(input.py(), operands, stream, |input, output, reduction, order| {
            self.0.group.reduce_scatter(input, output, reduction, order)
        })
    }

    /// Copies the root's array over those of all other ranks.
    #[pyo3(signature = (array, root, *, stream = None))]
    fn broadcast<'py>(
        &self,
        array: &Bound<'py, PyAny>,
        root: &Bound<'py, PyAny>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> Result<()> {
        let (root, is_root) = self.0.root(root)?;
        let arrays = [Some(array), Some(array).filter(|_| !is_root)];
        self.0.copy(array.py(), arrays, stream, |data, _, order| {
            self.0.group.broadcast(data, root, order)
        })
    }

    /// Stores the inputs of all ranks, one after another, in every output.
    #[pyo3(signature = (input, output, *, stream = None))]
    fn all_gather<'py>(
        &self,
        input: &Bound<'py, PyAny>,
        output: &Bound<'py, PyAny>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> Result<()> {
        self.0.copy(input.py(), [Some(input), Some(output)], stream, |input, output, order| {
            self.0.group.all_gather(input, output, order)
        })
    }

    /// `all_gather`, but only the root gets the result. The other ranks' `output` may be `None`.
    #[pyo3(signature = (input, output, root, *, stream = None))]
    fn gather<'py>(
        &self,
        input: &Bound<'py, PyAny>,
        output: Option<&Bound<'py, PyAny>>,
        root: &Bound<'py, PyAny>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> Result<()> {
        let (root, is_root) = self.0.root(root)?;
        let arrays = [Some(input), output.filter(|_| is_root)];
        self.0.copy(input.py(), arrays, stream, |input, output, order| {
            self.0.group.gather(input, output, root, order)
        })
    }

    /// Gives each rank its block of the root's input. The other ranks' `input` may be `None`.
    #[pyo3(signature = (input, output, root, *, stream = None))]
    fn scatter<'py>(
        &self,
        input: Option<&Bound<'py, PyAny>>,
        output: &Bound<'py, PyAny>,
        root: &Bound<'py, PyAny>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> Result<()> {
        let (root, is_root) = self.0.root(root)?;
        let arrays = [input.filter(|_| is_root), Some(output)];
        self.0.copy(output.py(), arrays, stream, |input, output, order| {
            self.0.group.scatter(input, output, root, order)
        })
    }

    /// Sends `send_counts[r]` items to each rank `r`, and receives `receive_counts[r]` from it. The
    /// blocks lie side by side. Unlike `all_to_all` it makes no plan on a GPU, so it suits arrays
    /// that change. There, one of the arrays must have an item.
    #[pyo3(signature = (input, send_counts, output, receive_counts, *, stream = None))]
    fn all_to_all_v<'py>(
        &self,
        input: &Bound<'py, PyAny>,
        send_counts: &Bound<'py, PyAny>,
        output: &Bound<'py, PyAny>,
        receive_counts: &Bound<'py, PyAny>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> Result<()> {
        // Otherwise it makes a plan, whose peers keep the output mapped after the call.
        let may_borrow = self._only_enqueues(input.py());
        let side = |array, counts| {
            let lens = Vec::from_iter(self.pieces(array, counts, None)?.iter().map(|it| it.len));
            Result::<_>::Ok((self.0.operand(array, None, may_borrow)?.0, lens))
        };
        let operands = side(input, send_counts).and_then(|(input, sends)| {
            let (output, receives) = side(output, receive_counts)?;
            output.require_writable()?;
            Ok((Operands([Some(input), Some(output)]), (sends, receives)))
        });
        self.0.collective(input.py(), operands, stream, |input, output, lens, order| {
            self.0.group.all_to_all_v((input, &lens.0), (output, &lens.1), order)
        })
    }

    /// For the PyTorch backend: whether a collective on a stream is known to wait for no rank.
    fn _only_enqueues(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.group.only_enqueues())
    }

    /// For the PyTorch backend, whose allocator keeps memory for the streams that use it: from now
    /// on, these calls keep no GPU array alive after they have returned.
    fn _borrow_arrays(&self) {
        self.0.borrows_arrays.store(true, Relaxed);
    }
}

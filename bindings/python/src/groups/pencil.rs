//! One rank's share of a grid.

use ferrolane_groups::{Axis, Decomposition, Field};
use pyo3::{
    prelude::*,
    types::{PySlice, PyTuple},
};

use crate::error::{Error, Result};

/// How a rank stores its share of a grid, from `Grid.pencil`. Every triple is in the order x, y, z.
#[pyclass(frozen, module = "ferrolane.groups")]
pub(crate) struct Pencil {
    pub(super) decomposition: Decomposition,
    pub(super) field: Field,
    pub(super) inner: ferrolane_groups::Pencil,
}

fn slices(py: Python<'_>, start: [usize; 3], len: [usize; 3]) -> PyResult<Bound<'_, PyTuple>> {
    let along =
        |axis| PySlice::new(py, start[axis] as isize, (start[axis] + len[axis]) as isize, 1);
    PyTuple::new(py, [0, 1, 2].map(along))
}

#[pymethods]
impl Pencil {
    /// The global coordinates of its first interior cell.
    #[getter]
    fn start<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.inner.start)
    }

    /// The lengths of its interior.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.inner.shape)
    }

    /// The lengths with halos and padding.
    #[getter]
    fn stored_shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.inner.stored_shape)
    }

    /// Its interior in an array of the whole grid.
    #[getter]
    fn slices<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        slices(py, self.inner.start, self.inner.shape)
    }

    /// The axes from the fastest in memory to the slowest, as in `"yzx"`.
    #[getter]
    fn memory_order(&self) -> String {
        self.inner.memory_order.map(|axis| axis.to_string().to_lowercase()).concat()
    }

    /// The elements that its array needs.
    #[getter]
    fn size(&self) -> usize {
        self.inner.stored_shape.iter().product()
    }

    /// The bytes that its array needs.
    #[getter]
    fn nbytes(&self) -> usize {
        self.inner.buffer_len()
    }

    /// The bytes of a workspace that serves its halo updates.
    #[getter]
    fn halo_workspace_nbytes(&self) -> Result<usize> {
        Ok(self.decomposition.halo_workspace_len(self.field)?)
    }

    /// Its cells in an array of NumPy, CuPy or PyTorch, as a view that is indexed `[x, y, z]`: the
    /// interior, or that with its halos.
    #[pyo3(signature = (array, *, halos = false))]
    fn view<'py>(&self, array: &Bound<'py, PyAny>, halos: bool) -> Result<Bound<'py, PyAny>> {
        let ferrolane_groups::Pencil { shape, halo, stored_shape, memory_order, .. } = self.inner;
        let (py, flat) = (array.py(), array.call_method1("reshape", (-1,))?);
        let (len, size) = (flat.len()?, self.size());
        if len < size {
            return Err(Error::invalid(format!(
                "the array has {len} elements, and the pencil {size}"
            )));
        }
        let [fastest, middle, slowest] = memory_order.map(|axis| stored_shape[axis]);
        let stored = flat.get_item(PySlice::new(py, 0, size as isize, 1))?;
        let stored = stored.call_method1("reshape", ((slowest, middle, fastest),))?;
        let places = Axis::ALL.map(|axis| memory_order.iter().rev().position(|&it| it == axis));
        let reorder = if stored.hasattr("permute")? { "permute" } else { "transpose" };
        let cells = match halos {
            true => slices(py, [0; 3], Axis::ALL.map(|axis| shape[axis] + 2 * halo[axis])),
            false => slices(py, halo, shape),
        };
        Ok(stored.call_method1(reorder, PyTuple::new(py, places)?)?.get_item(cells?)?)
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.inner)
    }
}

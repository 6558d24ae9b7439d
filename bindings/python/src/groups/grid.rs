//! A grid that a group has split.

use std::collections::BTreeMap;

use ferrolane::MemoryType;
use ferrolane_groups::{Axis, Decomposition, Field, RankOrder, Workload};
use pyo3::{
    intern,
    prelude::*,
    types::{PyBool, PyInt, PyTuple},
};

use super::{Group, calls::blocking, pencil::Pencil};
use crate::{
    error::{Error, Result},
    interpreter::Detached,
};

pub(super) struct Options<'a, 'py> {
    pub size: &'a Bound<'py, PyAny>,
    pub process_grid: Option<&'a Bound<'py, PyAny>>,
    pub axis_contiguous: Option<&'a Bound<'py, PyAny>>,
    pub memory_order: Option<&'a Bound<'py, PyAny>>,
    pub column_major: Option<&'a Bound<'py, PyAny>>,
    pub split_size: Option<&'a Bound<'py, PyAny>>,
}

/// The axes that a text such as `"yz"` names.
fn axes(text: &str) -> Result<Vec<Axis>> {
    let letters = text.chars().filter(|it| !it.is_whitespace() && *it != ',');
    Ok(letters.map(|letter| letter.to_string().parse()).collect::<Result<_, ferrolane::Error>>()?)
}

impl Options<'_, '_> {
    fn timed(&self) -> Option<Timed> {
        Some(*self.process_grid?.cast::<Timed>().ok()?.get())
    }

    fn decomposition(&self, ranks: usize) -> Result<Decomposition> {
        let given = self.process_grid.filter(|_| self.timed().is_none());
        let process_grid = given.map_or(Ok([ranks, 1]), |it| it.extract())?;
        let mut all = Decomposition::new(self.size.extract()?, process_grid);
        all = all.split_size(self.split_size.unwrap_or(self.size).extract()?);
        if self.column_major.map_or(Ok(false), |it| it.extract())? {
            all = all.rank_order(RankOrder::ColumnMajor);
        }
        if let Some(pencils) = self.axis_contiguous {
            all = all.axis_contiguous(match pencils.cast::<PyBool>() {
                Ok(every) => Axis::ALL.into_iter().filter(|_| every.is_true()).collect(),
                Err(_) => axes(&pencils.extract::<String>()?)?,
            });
        }
        let orders: Option<BTreeMap<String, String>> =
            self.memory_order.map(|it| it.extract()).transpose()?;
        for (pencil, order) in orders.into_iter().flatten() {
            let wrong =
                |_| Error::invalid(format!("the memory order `{order}` does not name three axes"));
            all = all.memory_order(pencil.parse()?, axes(&order)?.try_into().map_err(wrong)?);
        }
        Ok(all)
    }
}

/// A number of bytes, or a type of NumPy, CuPy or PyTorch.
fn itemsize(dtype: &Bound<'_, PyAny>) -> PyResult<usize> {
    let name = intern!(dtype.py(), "itemsize");
    match dtype.getattr_opt(name)?.filter(|size| size.is_instance_of::<PyInt>()) {
        Some(size) => size.extract(),
        None if dtype.is_instance_of::<PyInt>() => dtype.extract(),
        None => {
            dtype.py().import("numpy")?.call_method1("dtype", (dtype,))?.getattr(name)?.extract()
        }
    }
}

/// One value for all axes, or one for each.
#[derive(FromPyObject)]
enum PerAxis<T> {
    All(T),
    Each([T; 3]),
}

impl<T: Copy> PerAxis<T> {
    fn each(self) -> [T; 3] {
        match self {
            Self::All(value) => [value; 3],
            Self::Each(values) => values,
        }
    }
}

/// Asks `Group.grid` for the process grid on which a workload is fastest, in this kind of memory.
#[pyclass(frozen, module = "ferrolane.groups")]
#[derive(Clone, Copy)]
pub(crate) struct Timed(Workload, MemoryType);

#[pymethods]
impl Timed {
    /// The transposes from x to y to z and back.
    #[staticmethod]
    #[pyo3(signature = (dtype, *, memory_type = "host"))]
    fn transposes(dtype: &Bound<'_, PyAny>, memory_type: &str) -> Result<Self> {
        Ok(Self(Workload::Transposes(itemsize(dtype)?), memory_type.parse()?))
    }

    /// An update of the halos of the pencils along `axis`.
    #[staticmethod]
    #[pyo3(signature = (axis, dtype, halo, *, memory_type = "host"))]
    fn halos(
        axis: &str,
        dtype: &Bound<'_, PyAny>,
        halo: PerAxis<usize>,
        memory_type: &str,
    ) -> Result<Self> {
        let field = Field::new(axis.parse()?, itemsize(dtype)?).halo(halo.each());
        Ok(Self(Workload::Halos(field), memory_type.parse()?))
    }
}

/// A 3-D grid that is split into pencils, from `Group.grid`. Its operations are collective, and
/// return the route of each part that this rank sent.
#[pyclass(frozen, module = "ferrolane.groups")]
pub(crate) struct Grid {
    grid: Detached<ferrolane_groups::Grid>,
    group: Py<Group>,
}

impl Grid {
    pub(super) fn new(group: Bound<'_, Group>, options: &Options<'_, '_>) -> Result<Self> {
        let (py, member) = (group.py(), &group.get().0);
        let decomposition = member.or_refuse(py, options.decomposition(member.group.size()))?;
        let timed = options.timed();
        let grid = blocking(py, || match timed {
            Some(Timed(workload, memory)) => {
                member.group.fastest_grid(decomposition, workload, memory)
            }
            None => member.group.grid(decomposition),
        })?;
        Ok(Self { grid: grid.into(), group: group.unbind() })
    }

    fn field(&self, pencil: &Bound<'_, PyAny>) -> Result<Field> {
        let own = || {
            let pencil = pencil.cast::<Pencil>().map_err(PyErr::from)?.get();
            let is_ours = pencil.decomposition == *self.grid.decomposition()
                && self.grid.pencil(pencil.field)? == pencil.inner;
            is_ours
                .then_some(pencil.field)
                .ok_or_else(|| Error::invalid("the pencil is of another grid or another rank"))
        };
        self.group.get().0.or_refuse(pencil.py(), own())
    }
}

#[pymethods]
impl Grid {
    /// Its ranks.
    #[getter]
    fn group(&self, py: Python<'_>) -> Py<Group> {
        self.group.clone_ref(py)
    }

    /// The cells along x, y and z.
    #[getter]
    fn size<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.grid.decomposition().size())
    }

    /// `P0` and `P1`.
    #[getter]
    fn process_grid(&self) -> (usize, usize) {
        self.grid.decomposition().process_grid().into()
    }

    /// What this rank, or another, stores of the pencils along `"x"`, `"y"` or `"z"`.
    ///
    /// `dtype` is a type or a number of 4, 8 or 16 bytes. `halo` is the width on both sides of each
    /// axis, and `padding` comes after it.
    #[pyo3(signature = (axis, dtype, *, halo = None, padding = None, rank = None))]
    fn pencil(
        &self,
        axis: &str,
        dtype: &Bound<'_, PyAny>,
        halo: Option<PerAxis<usize>>,
        padding: Option<PerAxis<usize>>,
        rank: Option<usize>,
    ) -> Result<Pencil> {
        let [halo, padding] = [halo, padding].map(|it| it.map_or([0; 3], PerAxis::each));
        let field = Field::new(axis.parse()?, itemsize(dtype)?).halo(halo).padding(padding);
        let decomposition = *self.grid.decomposition();
        let inner = decomposition.pencil(rank.unwrap_or(self.grid.group().rank()), field)?;
        Ok(Pencil { decomposition, field, inner })
    }

    /// The bytes of a workspace that serves all four transposes of this type.
    fn transpose_workspace_nbytes(&self, dtype: &Bound<'_, PyAny>) -> Result<usize> {
        Ok(self.grid.decomposition().transpose_workspace_len(itemsize(dtype)?)?)
    }

    /// Moves the interior cells from one pencil to the next: x to y, y to z, or back. With one
    /// array for both, it works in place.
    #[pyo3(signature = (source, input, target, output, *, workspace = None, stream = None))]
    fn transpose<'py>(
        &self,
        source: &Bound<'py, PyAny>,
        input: &Bound<'py, PyAny>,
        target: &Bound<'py, PyAny>,
        output: &Bound<'py, PyAny>,
        workspace: Option<&Bound<'py, PyAny>>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> Result<Bound<'py, PyAny>> {
        let (from, to) = (self.field(source)?, self.field(target)?);
        self.group.get().0.exchange(
            (input, output),
            workspace,
            stream,
            |input, output, workspace, stream| {
                self.grid.transpose((from, input), (to, output), workspace, stream)
            },
        )
    }

    /// Fills the halos from the neighbours, along one axis or along all three in turn, which fills
    /// edges and corners too. At the ends of an axis that is not periodic the halo stays as it is.
    #[pyo3(signature = (pencil, data, periodic, *, along = None, workspace = None, stream = None))]
    fn update_halos<'py>(
        &self,
        pencil: &Bound<'py, PyAny>,
        data: &Bound<'py, PyAny>,
        periodic: &Bound<'py, PyAny>,
        along: Option<&Bound<'py, PyAny>>,
        workspace: Option<&Bound<'py, PyAny>>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> Result<Bound<'py, PyAny>> {
        let (member, field) = (&self.group.get().0, self.field(pencil)?);
        let convert = || {
            Ok((
                periodic.extract::<PerAxis<bool>>()?.each(),
                along
                    .map(|it| it.extract::<String>())
                    .transpose()?
                    .map(|it| it.parse::<Axis>())
                    .transpose()?,
            ))
        };
        let (periodic, along) = member.or_refuse(data.py(), convert())?;
        member.exchange((data, data), workspace, stream, |_, data, workspace, stream| match along {
            Some(axis) => {
                self.grid.update_halo((field, data), axis, periodic[axis], workspace, stream)
            }
            None => self.grid.update_halos((field, data), periodic, workspace, stream),
        })
    }

    fn __repr__(&self) -> String {
        format!("Grid({})", self.grid.decomposition())
    }
}

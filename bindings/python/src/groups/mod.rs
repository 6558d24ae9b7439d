//! `ferrolane.groups`: the ranks of a job, and their grids.

mod calls;
mod collectives;
mod grid;
mod pencil;
mod transfer;

use ferrolane::{ErrorKind, Piece};
use ferrolane_groups::{Launcher, all_to_all_workspace_len};
use pyo3::{intern, prelude::*, types::PyBytes};

use self::calls::{Member, blocking};
use crate::{
    context::{self, Context},
    error::{Error, Result, report},
    exit::survive_finalization,
    integers,
};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Group>()?;
    module.add_class::<grid::Grid>()?;
    module.add_class::<grid::Timed>()?;
    module.add_class::<pencil::Pencil>()?;
    module.add_class::<transfer::Transfer>()?;
    module.add_function(wrap_pyfunction!(local_rank, module)?)?;
    module.add_function(wrap_pyfunction!(all_to_all_workspace_nbytes, module)?)
}

/// This process's number on its host, as `mpirun`, `torchrun` or `srun` tells it, or else 0.
/// Programs choose their GPU by it.
#[pyfunction]
fn local_rank() -> Result<usize> {
    Ok(Launcher::detect()?.and_then(|launcher| launcher.local_rank).unwrap_or(0))
}

/// The bytes of a workspace for an all-to-all that receives these counts of items.
#[pyfunction]
#[pyo3(signature = (counts, itemsize = 1))]
fn all_to_all_workspace_nbytes(counts: Vec<usize>, itemsize: usize) -> usize {
    let piece = |count: usize| Piece::new(0, count.saturating_mul(itemsize));
    all_to_all_workspace_len(&Vec::from_iter(counts.into_iter().map(piece)))
}

/// The ranks that `mpirun`, `torchrun` or `srun` has started, or else this process alone.
///
/// All ranks make the same collective calls in the same order. Bad input or a disagreement raises
/// on every rank, and the group goes on. A rank that dies or stays away breaks it.
///
/// A call returns when it has finished, unless it is given a `stream` or the current one is
/// capturing. `workspace=None` is the group's automatic workspace.
#[pyclass(frozen, module = "ferrolane.groups")]
pub(crate) struct Group(Member);

impl Group {
    fn form(
        py: Python<'_>,
        context: Option<&Context>,
        join: impl FnOnce(&ferrolane::Context) -> ferrolane::Result<ferrolane_groups::Group> + Send,
    ) -> Result<Self> {
        let context = match context {
            Some(context) => context.0.clone(),
            None => context::build(py, ferrolane::Context::builder())?,
        };
        let group = blocking(py, || join(&context))?;
        Ok(Self(Member::new(group)))
    }

    /// Counts and offsets are of the array's items, and the pieces lie side by side by default.
    fn pieces(
        &self,
        array: &Bound<'_, PyAny>,
        counts: &Bound<'_, PyAny>,
        offsets: Option<&Bound<'_, PyAny>>,
    ) -> Result<Vec<Piece>> {
        let itemsize = array.getattr_opt(intern!(array.py(), "itemsize"))?;
        let itemsize = itemsize.map_or(Ok(1), |size| size.extract::<usize>())?;
        let bytes = |what, list| {
            let items = integers::list::<usize>(&self.0.context, what, list)?;
            Result::<_>::Ok(Vec::from_iter(items.into_iter().map(|it| it.saturating_mul(itemsize))))
        };
        let lens = bytes("the counts", counts)?;
        let next =
            |end: &mut usize, len: &usize| Some(std::mem::replace(end, end.saturating_add(*len)));
        let offsets = match offsets {
            Some(offsets) => bytes("the offsets", offsets)?,
            None => lens.iter().scan(0, next).collect(),
        };
        if offsets.len() != lens.len() {
            return Err(Error::invalid(format!(
                "there are {} offsets for {} counts",
                offsets.len(),
                lens.len()
            )));
        }
        Ok(offsets.into_iter().zip(lens).map(|(offset, len)| Piece::new(offset, len)).collect())
    }
}

#[pymethods]
impl Group {
    #[new]
    #[pyo3(signature = (context = None))]
    fn new(py: Python<'_>, context: Option<&Context>) -> Result<Self> {
        Self::form(py, context, ferrolane_groups::Group::from_launcher)
    }

    /// Joins the ranks that meet at rank 0's listener, at `HOST:PORT` or `unix:PATH`.
    #[staticmethod]
    #[pyo3(signature = (rank, size, root, context = None))]
    fn at_root(
        py: Python<'_>,
        rank: usize,
        size: usize,
        root: &str,
        context: Option<&Context>,
    ) -> Result<Self> {
        Self::form(py, context, |context| {
            ferrolane_groups::Group::at_root(context, rank, size, root)
        })
    }

    /// Joins the ranks that an all-gather reaches, such as mpi4py's `comm.allgather`. It takes this
    /// rank's bytes, and returns a list of every rank's.
    #[staticmethod]
    #[pyo3(signature = (all_gather, context = None))]
    fn with_all_gather(
        py: Python<'_>,
        all_gather: Py<PyAny>,
        context: Option<&Context>,
    ) -> Result<Self> {
        survive_finalization();
        let mut raised = None;
        let gather = |own: &[u8]| {
            let all = Python::attach(|py| {
                let parts = all_gather.bind(py).call1((PyBytes::new(py, own),))?;
                PyBytes::new(py, b"").call_method1("join", (parts,))?.extract()
            });
            all.map_err(|error| {
                raised = Some(error);
                ferrolane::Error::new(ErrorKind::Io, "the all-gather has raised")
            })
        };
        let formed = Self::form(py, context, |context| {
            ferrolane_groups::Group::with_all_gather(context, gather)
        });
        raised.map_or(formed, |error| Err(error.into()))
    }

    /// This process's number, from 0.
    #[getter]
    fn rank(&self) -> usize {
        self.0.group.rank()
    }

    /// The number of ranks.
    #[getter]
    fn size(&self) -> usize {
        self.0.group.size()
    }

    /// Its context, whose `alloc` gives host memory that peers can write straight into.
    #[getter]
    fn context(&self) -> Context {
        Context(self.0.context.clone().into())
    }

    /// Sets the seconds for which this rank's calls wait for another rank, in place of
    /// `FERROLANE_GROUP_TIMEOUT`.
    fn set_timeout(&self, py: Python<'_>, timeout: f64) -> Result<()> {
        transfer::seconds(timeout).map(|timeout| py.detach(|| self.0.group.set_timeout(timeout)))
    }

    /// Forms a new group of the ranks that give the same `color`, numbered in the order of their
    /// keys, and then of their ranks here. A rank that gives `None` gets `None`.
    #[pyo3(signature = (color, key = None))]
    fn split(
        &self,
        color: &Bound<'_, PyAny>,
        key: Option<&Bound<'_, PyAny>>,
    ) -> Result<Option<Self>> {
        let convert = || Ok((color.extract()?, key.map_or(Ok(0), |key| key.extract())?));
        let (py, (color, key)) = (color.py(), self.0.or_refuse(color.py(), convert())?);
        Ok(blocking(py, || self.0.group.split(color, key))?.map(|it| Self(Member::new(it))))
    }

    /// Returns when every rank has called it. It waits for no stream.
    fn barrier(&self, py: Python<'_>) -> Result<()> {
        self.0.forget_dropped(py);
        blocking(py, || self.0.group.barrier())
    }

    /// Waits for this rank's operations on streams, and raises if a rank has died under them.
    fn synchronize(&self, py: Python<'_>) -> Result<()> {
        blocking(py, || self.0.group.synchronize())
    }

    /// Takes the place of a collective call that this rank cannot make. It raises with this cause,
    /// and so does that call on the other ranks.
    fn refuse(&self, py: Python<'_>, cause: &str) -> Result<()> {
        let cause = ferrolane::Error::new(ErrorKind::InvalidArgument, cause);
        blocking(py, || Err(self.0.group.refuse(cause)))
    }

    /// Breaks the group on all ranks, whose calls then raise with this cause. It is not collective,
    /// and ends the calls that other threads are in.
    fn abort(&self, py: Python<'_>, cause: &str) {
        py.detach(|| self.0.group.abort(ferrolane::Error::new(ErrorKind::Cancelled, cause)));
    }

    /// The transports between this rank and another, for memory of this type.
    #[pyo3(signature = (rank, memory_type = "host"))]
    fn explain<'py>(
        &self,
        py: Python<'py>,
        rank: usize,
        memory_type: &str,
    ) -> Result<Bound<'py, PyAny>> {
        let memory_type = memory_type.parse()?;
        report(py, &blocking(py, || self.0.group.explain(rank, memory_type))?)
    }

    /// The bytes of the automatic workspace in this kind of memory.
    #[pyo3(signature = (memory_type = "host"))]
    fn workspace_nbytes(&self, py: Python<'_>, memory_type: &str) -> Result<usize> {
        let memory_type = memory_type.parse()?;
        Ok(py.detach(|| self.0.group.workspace_len(memory_type)))
    }

    /// Sends `send_counts[r]` items to each rank `r`, and receives `receive_counts[r]` from it. The
    /// arrays may be the same. It returns the route of each part that was sent.
    #[pyo3(signature = (
        input, send_counts, output, receive_counts, *,
        send_offsets = None, receive_offsets = None, workspace = None, stream = None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "half of them are keywords")]
    fn all_to_all<'py>(
        &self,
        input: &Bound<'py, PyAny>,
        send_counts: &Bound<'py, PyAny>,
        output: &Bound<'py, PyAny>,
        receive_counts: &Bound<'py, PyAny>,
        send_offsets: Option<&Bound<'py, PyAny>>,
        receive_offsets: Option<&Bound<'py, PyAny>>,
        workspace: Option<&Bound<'py, PyAny>>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> Result<Bound<'py, PyAny>> {
        let sends = self.0.or_refuse(input.py(), self.pieces(input, send_counts, send_offsets))?;
        let receives =
            self.0.or_refuse(input.py(), self.pieces(output, receive_counts, receive_offsets))?;
        self.0.exchange((input, output), workspace, stream, |input, output, workspace, stream| {
            self.0.group.all_to_all((input, &sends), (output, &receives), workspace, stream)
        })
    }

    /// Splits a grid of `size` cells along x, y and z among `P0 x P1` ranks, by default `size x 1`.
    ///
    /// Pencils are stored with x fastest. `axis_contiguous` is `True`, or names pencils as in
    /// `"yz"`, to store them with their own axis fastest; `memory_order` gives any other order,
    /// fastest first, as in `{"y": "zxy"}`. `column_major=True` numbers the ranks along `P0` first.
    /// `split_size` splits a smaller size instead, and gives the rest of each axis to its last part.
    ///
    /// A `Timed` in place of the process grid takes the one on which its workload is fastest.
    #[pyo3(signature = (
        size, process_grid = None, *,
        axis_contiguous = None, memory_order = None, column_major = None, split_size = None,
    ))]
    fn grid(
        this: Bound<'_, Self>,
        size: &Bound<'_, PyAny>,
        process_grid: Option<&Bound<'_, PyAny>>,
        axis_contiguous: Option<&Bound<'_, PyAny>>,
        memory_order: Option<&Bound<'_, PyAny>>,
        column_major: Option<&Bound<'_, PyAny>>,
        split_size: Option<&Bound<'_, PyAny>>,
    ) -> Result<grid::Grid> {
        let options = grid::Options {
            size,
            process_grid,
            axis_contiguous,
            memory_order,
            column_major,
            split_size,
        };
        grid::Grid::new(this, &options)
    }

    fn __repr__(&self) -> String {
        format!("{:?}", *self.0.group)
    }
}

//! Chooses a process grid by timing the candidates.

use std::time::Instant;

use ferrolane::{Buffer, MemoryType, Result};

use crate::{
    Axis::{self, X, Y, Z},
    DataType, Decomposition, Field, Grid, Group, ReduceOp, Workspace,
    agreement::Call,
    error::invalid,
};

/// How often each candidate is timed, after a run that maps its buffers.
const RUNS: usize = 4;

/// What a grid is timed with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Workload {
    /// The transposes from X to Y to Z and back, of elements of this many bytes.
    Transposes(usize),
    /// An update of this field's halos, periodic along every axis.
    Halos(Field),
}

impl Workload {
    fn fields(self) -> Vec<Field> {
        match self {
            Self::Transposes(size) => [X, Y, Z, Y, X].map(|axis| Field::new(axis, size)).into(),
            Self::Halos(field) => vec![field],
        }
    }

    /// Says why a decomposition cannot run it, if it cannot.
    fn check(self, candidate: &Decomposition) -> Result<()> {
        self.fields().into_iter().try_for_each(|field| {
            candidate.pencil(0, field)?;
            Axis::ALL.into_iter().try_for_each(|along| candidate.check_halo(field, along))
        })
    }

    fn run(self, grid: &Grid, buffers: &[Buffer]) -> Result<()> {
        if let Self::Halos(field) = self {
            grid.update_halos((field, &buffers[0]), [true; 3], Workspace::Auto, None)?;
        }
        for (step, &[from, to]) in self.fields().array_windows().enumerate() {
            let (input, output) = (&buffers[step % 2], &buffers[1 - step % 2]);
            grid.transpose((from, input), (to, output), Workspace::Auto, None)?;
        }
        Ok(())
    }
}

pub(crate) fn fastest_grid(
    group: &Group,
    decomposition: Decomposition,
    workload: Workload,
    memory_type: MemoryType,
) -> Result<Grid> {
    let size = group.size();
    let factors = (1..=size).rev().filter(|p0| size.is_multiple_of(*p0));
    let mut candidates =
        Vec::from_iter(factors.map(|p0| decomposition.with_process_grid([p0, size / p0])));
    let first = candidates[0];
    candidates.retain(|candidate| workload.check(candidate).is_ok());
    group.agree_on(match candidates.first() {
        Some(&candidate) => Ok(Call::Grid(candidate)),
        None => Err(workload.check(&first).err().map_or_else(
            || invalid("no process grid fits"),
            |why| why.context(format_args!("no process grid fits; on {size} x 1 ranks")),
        )),
    })?;
    let mut fastest = (u64::MAX, candidates[0]);
    for &candidate in candidates.iter().filter(|_| candidates.len() > 1) {
        let nanos = time(group, &group.grid(candidate)?, workload, memory_type)?;
        fastest = fastest.min((nanos, candidate));
    }
    // This call also frees the buffers that the peers have mapped.
    group.grid(fastest.1)
}

/// The nanoseconds that the slowest rank takes in the fastest run.
fn time(group: &Group, grid: &Grid, workload: Workload, memory_type: MemoryType) -> Result<u64> {
    let (context, fields) = (group.context(), workload.fields());
    let allocate = || {
        let lens = fields.iter().map(|&field| Ok(grid.pencil(field)?.buffer_len()));
        let len = lens.collect::<Result<Vec<_>>>()?.into_iter().fold(0, usize::max);
        fields.iter().take(2).map(|_| context.alloc(memory_type, len)).collect()
    };
    let buffers: Result<Vec<_>> = allocate();
    let buffers = buffers.map_err(|error| group.refuse(error))?;
    workload.run(grid, &buffers)?;
    let mut times = [0; RUNS];
    for time in &mut times {
        group.barrier()?;
        let started = Instant::now();
        workload.run(grid, &buffers)?;
        *time = started.elapsed().as_nanos() as u64;
    }
    let all = context.adopt(times.map(u64::to_ne_bytes).concat());
    group.all_reduce(&all, &all, (DataType::U64, ReduceOp::Max), None)?;
    Ok(all.to_elements()?.into_iter().fold(u64::MAX, u64::min))
}

//! The subcommands. Each one has its own arguments.

pub(crate) mod explain;
mod file_args;
pub(crate) mod info;
mod mpi;
pub(crate) mod perf;
mod refusals;
pub(crate) mod run;
mod topology;

const MEMORY_HELP: &str = "Local and remote memory: host, cuda or cuda-managed, or cuda:N for GPU N \
    [default: cuda if both sides have a GPU, else host]";

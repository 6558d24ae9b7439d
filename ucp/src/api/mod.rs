//! The public handles. They check what users pass, and leave the work to the engine.

pub(crate) mod atomic;
pub(crate) mod blocks;
pub(crate) mod buffer;
pub(crate) mod context;
pub(crate) mod counters;
pub(crate) mod departure;
pub(crate) mod endpoint;
pub(crate) mod explain;
pub(crate) mod file;
mod file_stream;
pub(crate) mod listener;
pub(crate) mod message;
pub(crate) mod names;
mod opened;
pub(crate) mod region;
pub(crate) mod request;
mod rma;
pub(crate) mod scope;
pub(crate) mod shared;
pub(crate) mod signal;
pub(crate) mod stream;
mod stream_rma;
pub(crate) mod worker;

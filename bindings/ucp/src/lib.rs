//! A `libucp.so.0` on which unmodified UCX programs run. `docs/ucx.md` is the guide.
//!
//! [`api`] has the C functions, which read their arguments and call the other modules.
//!
//! Everything that belongs to a worker is used by one thread at a time, so it lives in cells. A
//! client's callback may call any function again, so no cell is borrowed while one runs.

mod abi;
mod am;
mod api;
mod config;
mod context;
mod datatype;
mod endpoint;
mod idle;
mod inbox;
mod listener;
mod mapping;
mod report;
mod request;
mod rkey;
mod settings;
mod span;
mod status;
mod stream;
mod watches;
mod worker;

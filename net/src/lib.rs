//! A reliable stream of bytes between two peers, over any number of TCP sockets.
//!
//! Each socket is a lane, and may be encrypted. The stream is cut into segments that carry their
//! offsets, and the sender keeps every byte until the receiver has acknowledged it. So a segment can
//! take any lane, and what a failed lane has swallowed is sent again on another. The receiver drops
//! what it has had already. The layers above see one stream, which never loses or repeats a byte.
//!
//! A stream has no thread of its own. Its owner polls it, and opens the sockets that it asks for.
//!
//! This crate is internal to `ferrolane`, and may change in any release.

mod join;
mod lane;
mod link;
mod log;
mod reorder;
mod segment;
mod socket;
mod spans;
mod stream;
mod tls;
mod wire;

pub use socket::{Health, Silence, Socket, Tcp, Watch};
pub use spans::{MAX_SPANS, span_of};
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub use stream::fuzz;
pub use stream::{Spread, Stream, TICK};

//! Plain types and helpers that every layer shares.

mod bounds;
mod ids;
mod limits;
mod origin;
mod per_connection;
mod placement;
mod prune;
mod spares;
mod steps;
mod warn;
pub(crate) use bounds::{
    check_alignment, check_counts, check_indices, check_pairs, check_pieces, check_range,
    check_total, fits, index_out_of_range,
};
pub use ids::PeerId;
pub(crate) use ids::{
    ConnId, DeferredTask, ExportId, IncomingId, LeaseId, ListenerId, PostedId, RegionId, RequestId,
    Space, TaskId, TransportId, WaitFor,
};
pub use limits::MAX_HEADER;
pub(crate) use limits::{
    CREDITS, DEPTH, FRAGMENT, IDLE_ROUNDS, LONG_FRAGMENT, MAX_HANDED_PIECES, MAX_INLINE,
    MIN_MESSAGE_WINDOW, OVERDRAFT, PROMPT_REQUESTS, WINDOWS, charge_for,
};
pub(crate) use origin::Origin;
pub(crate) use per_connection::PerConnection;
pub(crate) use placement::{Placement, place_span};
pub(crate) use prune::prune;
pub(crate) use spares::{Spare, Spares};
pub(crate) use steps::StepCounter;
pub use warn::warn;

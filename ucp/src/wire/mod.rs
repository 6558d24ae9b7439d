//! The formats of everything that travels between processes.

mod auth;
mod control;
mod control_stream;
mod frames;
mod names;
mod packet;
mod terms;
pub(crate) use auth::{Greeting, Proof, Welcome};
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) use control::Decoder;
pub(crate) use control::{ControlSocket, Delivery};
pub(crate) use control_stream::Control;
pub(crate) use frames::{
    Description, Frame, Grant, Hello, RegionInfo, TransportOffer, WireTicket, out_of_turn,
};
pub use names::{Address, Key};
pub(crate) use names::{AddressFields, KeyFields};
pub(crate) use packet::{
    ATOMIC_OPS, Answer, Claim, CopyTerms, INDICES_PER_PACKET, Indices, Label, MAX_BLOCKS,
    MAX_PACKED, MAX_PIECES, MAX_PREPAID, MAX_SCATTERED, NO_ID, Operands, Packet, Pieces,
    RequestHeader, Rts, kind, violation,
};
pub(crate) use terms::{Policy, SocketUse, StreamKind, StreamName, Terms};

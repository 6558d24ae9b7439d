//! The handshake, which turns a socket into a connection between two workers.
//!
//! 1. Both sides prove that they hold the secret. With none, they check each other's user.
//!    Between hosts the socket then becomes a stream, which is encrypted and can move to other sockets.
//! 2. Each sends a [`Hello`]. A dialer that finds its peer on this host moves to a Unix socket.
//! 3. The dialer picks the transport for messages. If that needs a TCP socket of its own, the dialer
//!    opens a second one to the same port, and sends `Join` on it.
//! 4. The dialer sends `Open`, and the listener answers `Opened`. After a refusal the dialer starts
//!    again, with the next transport.
//!
//! A further socket of a stream sends that stream's name in place of a proof, and is handed to it.
//!
//! [`dialer`], [`race`] and [`acceptor`] are state machines: they take input and the time, and do no
//! I/O. [`Handshakes`] owns the sockets and a timer, and runs the machines on the service thread.

mod acceptor;
mod dialer;
mod driver;
mod incoming;
mod introduction;
mod listening;
mod outgoing;
mod race;
mod socket;
#[cfg(test)]
mod tests;

use std::os::fd::OwnedFd;

use socket2::Socket;

pub(crate) use driver::Handshakes;
pub(crate) use introduction::Introduction;

use crate::{
    Refusal, Result,
    base::{ConnId, ListenerId, TransportId},
    sys::Remote,
    uct::{Identity, Ticket},
    wire::{Control, Delivery, Frame, Hello, StreamName, Terms},
};

/// Names a dial until it ends. The worker picks it, and keeps it small enough for an `epoll` label.
pub(crate) type DialId = usize;

/// What a handshake needs of the worker that it belongs to.
pub(crate) trait LocalWorker {
    /// Our end of a channel for messages.
    type Channel;

    fn identity(&self) -> Identity;

    /// Our hello, with the fields that only a listener fills left empty.
    fn hello(&self) -> Box<Hello>;

    /// The best transport for messages that has not been refused, and whether it needs a socket.
    fn choose_transport(
        &self,
        peer: &Introduction,
        refused: &[(TransportId, Refusal)],
    ) -> Result<(TransportId, bool)>;

    /// Opens the dialer's end. Also returns the transport's name and the ticket for the listener.
    fn offer_channel(
        &mut self,
        peer: &Introduction,
        transport: TransportId,
        socket: Option<OwnedFd>,
    ) -> Result<(Self::Channel, String, Ticket), Refusal>;

    /// Opens the listener's end.
    fn accept_channel(
        &mut self,
        peer: &Introduction,
        transport: &str,
        ticket: Ticket,
        socket: Option<OwnedFd>,
    ) -> Result<Self::Channel, Refusal>;

    /// Takes the control socket over, with the frames that are still queued in both directions.
    fn adopt(
        &mut self,
        control: Control,
        peer: Introduction,
        channel: Self::Channel,
    ) -> Result<ConnId>;

    /// Gives a socket to the stream of this name, if there is one.
    fn join_stream(&mut self, name: &StreamName, socket: Socket);
}

/// An event for the worker, which must collect them after each call of [`Handshakes`].
pub(crate) enum Event {
    Accepted(ListenerId, ConnId),
    /// The dial has sent `Open`. The worker reads the answer, for [`Handshakes::on_answer`].
    Offered(DialId, ConnId),
    /// The dial has ended. A success refers to its last offer.
    Dialed(DialId, Result<()>),
    /// A socket that a listener had accepted has failed or timed out.
    Dropped,
}

/// What a state machine receives from a socket.
enum Input {
    /// Part of a greeting, a proof or a welcome, and the verdict on the sender's user.
    Bytes(Vec<u8>, Result<()>),
    Frame(Delivery, Remote),
    /// The socket has not connected, since the Unix listener's backlog is full.
    BacklogFull,
}

/// What a state machine sends.
enum Output {
    Bytes(Vec<u8>),
    Frame(Frame),
    /// These bytes end the proofs, and the frames travel on these terms.
    LastBytes(Vec<u8>, Terms),
}

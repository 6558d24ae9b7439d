//! What travels on a control socket after the handshake's proofs.

use std::{net::SocketAddr, os::fd::OwnedFd, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    Access, Error, ErrorKind, MemoryType, PeerId, Reason, Refusal, Result,
    base::{Origin, Placement, RegionId, WINDOWS},
    config::Usage,
    select::Copiers,
    uct::{Identity, MemoryTypes, Ticket, Uuid},
};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Frame {
    /// Comes with a pidfd where one can travel.
    Hello(Box<Hello>),
    /// The dialer has found a better socket to this worker, and leaves this one.
    Moved,
    /// This socket is for the channel of the handshake whose hello had this cookie.
    Join(Uuid),
    Joined,
    /// Comes with the ticket's descriptors, and then the channel's socket if it travels too.
    Open {
        transport: String,
        ticket: WireTicket,
    },
    Opened(Result<(), Refusal>),
    /// Asks the peer to probe its drivers for these types and to describe itself again.
    Describe(MemoryTypes),
    Described(Description),
    /// `lease` is the importer's own number, which comes back in the answer.
    Import {
        lease: u32,
        key: Uuid,
    },
    Granted {
        lease: u32,
        grant: Result<Grant, Error>,
    },
    /// A grant that nobody asked for, of a buffer that a protocol is about to name.
    Export(Grant),
    Revoke(RegionId),
    /// One lease on the region has been drained and unmapped.
    Release(RegionId),
    /// The sender has released everything and needs nothing more.
    Closed,
    /// Answers a `CONFIRM` packet: the sender has received all that preceded it on the channel.
    Confirmed,
    /// The sender has aborted the connection, but keeps this socket open until shared memory has
    /// been released.
    Broken,
    /// Comes with a further loopback socket for the channel.
    Lane,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub identity: Identity,
    pub worker: PeerId,
    /// Used only in errors and warnings, since it may belong to another pid namespace.
    pub pid: u32,
    pub message_window: usize,
    /// Which windows are congested. Until the worker sends `RESUME` for one, a send in it succeeds
    /// only when it has been received.
    pub is_congested: [bool; WINDOWS],
    pub description: Description,
    /// Set by the listener: the cookie that a second socket sends in its `Join`.
    pub cookie: Uuid,
    /// Set by the listener: the name of an abstract Unix socket on which it also listens.
    pub local_name: Option<u64>,
    /// Set by the listener: what the secrets of further sockets depend on.
    pub salt: Uuid,
    /// Where the sender takes further sockets.
    pub places: Vec<SocketAddr>,
}

/// A worker's transports.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Description {
    pub transports: Vec<TransportOffer>,
    pub copiers: Copiers,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct TransportOffer {
    pub name: String,
    pub usage: Usage,
    pub address: Vec<u8>,
}

/// What an importer knows of a region.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct RegionInfo {
    pub id: RegionId,
    pub len: usize,
    pub memory_type: MemoryType,
    pub device: Option<Uuid>,
    pub access: Access,
    /// The origin of the first byte, or of a view's lowest. It also tells whether a word in the region is aligned.
    pub origin: Origin,
}

/// Comes with the descriptors of its tickets, in order.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub region: RegionInfo,
    /// Where a view's bytes lie in the memory of the tickets, which is its extent.
    pub placement: Option<Box<Placement>>,
    pub tickets: Vec<(String, Result<WireTicket, Refusal>)>,
}

/// A ticket whose descriptors travel beside it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct WireTicket {
    bytes: Vec<u8>,
    fd_count: u32,
}

impl WireTicket {
    pub(crate) fn split(ticket: &Ticket, fds: &mut Vec<Arc<OwnedFd>>) -> Self {
        fds.extend_from_slice(&ticket.fds);
        Self { bytes: ticket.bytes.clone(), fd_count: ticket.fds.len() as u32 }
    }

    pub(crate) fn join(self, fds: &mut impl Iterator<Item = OwnedFd>) -> Result<Ticket, Refusal> {
        let fds: Vec<_> = fds.take(self.fd_count as usize).map(Arc::new).collect();
        if fds.len() < self.fd_count as usize {
            let message = "its descriptors did not arrive: one side has too many open files";
            return Err(Refusal::new(Reason::Failed, message).with_remedy("raise `ulimit -n`"));
        }
        Ok(Ticket { bytes: self.bytes, fds })
    }
}

pub(crate) fn out_of_turn() -> Error {
    Error::new(ErrorKind::Protocol, "it sent a control frame out of turn")
}

#[cfg(test)]
mod wire_format;

//! A transport's presence in one worker.

use std::{os::fd::BorrowedFd, time::Duration};

use crate::{
    Access, Attachment, ChannelId, Channels, Device, Endpoint, LaneEvent, Memory, NetworkLink,
    Peer, Query, Refusal, Result, Ticket, Token,
};

/// Something that [`Iface::progress`] found.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// A pending operation ended. The value is an atomic's old word, and otherwise 0.
    Completed(Token, Result<u64>),
    /// A channel has something to receive or read, or has broken. This is repeated for as long
    /// as that holds, and may be spurious.
    Readable(ChannelId),
    /// News of a channel's lanes.
    #[doc(hidden)]
    Lanes(ChannelId, Box<LaneEvent>),
}

/// Whether the worker may sleep.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    /// No: there is work to progress now.
    Busy,
    /// Only for this long: work is in flight whose end wakes nobody.
    PollAfter(Duration),
    /// Yes: [`Iface::wake_fd`] becomes readable when there is work.
    Idle,
}

/// Blocking work that the layer above runs outside the worker's lock.
pub type Setup = Box<dyn FnOnce() -> Result<(), Refusal> + Send>;

/// A transport's presence in one worker. Opening one is cheap and touches no device.
///
/// It is dropped after its endpoints and channels, on a thread that may block. Once that returns
/// it touches no memory of an operation, completed or not.
pub trait Iface: Send {
    /// What peers pass to [`Self::reach`] and [`Self::connect`]. It may say more after
    /// [`Md::probe`](crate::Md::probe), but an older address stays good.
    fn address(&self) -> Vec<u8>;

    /// Whether it reaches the peer, by what is known without initialising a driver.
    fn reach(&self, query: &Query<'_>) -> Result<(), Refusal>;

    /// Makes the endpoint for one-sided operations towards a reachable peer, without its help.
    fn connect(&mut self, peer: &Peer) -> Result<Box<dyn Endpoint>, Refusal>;

    /// The pairs of network adapters that would carry host memory to a reachable peer.
    #[doc(hidden)]
    fn links(&self, _peer: &Peer) -> Vec<NetworkLink> {
        Vec::new()
    }

    /// Active messages.
    fn channels(&mut self) -> Option<&mut dyn Channels> {
        None
    }

    /// Keys that belong to this iface. With it, [`Keys::export`](crate::Keys::export) is not called.
    fn exporter(&mut self) -> Option<&mut dyn Exporter> {
        None
    }

    /// What must be done before the first operation through `device`, such as loading a kernel.
    /// It is asked once per device.
    fn prepare(&mut self, _device: Device) -> Option<Setup> {
        None
    }

    /// Starts queued work, and appends what has arrived or finished. It is called in a tight
    /// loop, so with nothing to do it should cost a few nanoseconds.
    fn progress(&mut self, _events: &mut Vec<Event>) {}

    /// The descriptor to sleep on. It is the same for the iface's whole life.
    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Clears old wake-ups and asks for new ones. It may be called twice in a row.
    fn arm(&mut self) -> Readiness {
        Readiness::Idle
    }

    /// Says that polling has resumed, so that peers need not pay for wake-ups.
    fn disarm(&mut self) {}
}

/// Lends memory through a network adapter, whose keys stay good until they are taken back.
///
/// An iface that has given out a key is progressed and armed from then on, since peers' operations
/// may need that. After a holder's death its memory is kept for a while, for what is on the wire.
pub trait Exporter {
    /// Makes a key for exactly this range, which [`Keys::import`](crate::Keys::import) opens.
    /// It may pin the memory. Once the attachment is dropped, the key admits no new access.
    ///
    /// # Safety
    /// `memory` outlives the attachment.
    unsafe fn export(
        &mut self,
        memory: &Memory,
        access: Access,
    ) -> Result<(Ticket, Attachment), Refusal>;
}

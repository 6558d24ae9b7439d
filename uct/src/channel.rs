//! Active messages: reliable, ordered, and pulled by the receiver.
//!
//! A message is a short header and a payload. The receiver sees the header first and then says
//! where the payload goes, so a stream transport can read it straight into its destination.

use std::{os::fd::OwnedFd, sync::atomic::AtomicU64};

use crate::{LinkCount, NewLane, Peer, Posted, Refusal, Result, Ticket, Token};

/// The longest header. Every channel carries one of this size.
pub const MAX_HEADER: usize = 16 << 10;

/// How many [`SharedWords`] each end has.
pub const SHARED_WORDS: usize = 64;

/// Words that both ends of a channel can change atomically, whether or not the other is running.
/// They start as 0. One end's `ours` are the other's `theirs`.
#[derive(Debug, Clone, Copy)]
pub struct SharedWords<'a> {
    /// Those that this end gives a meaning.
    pub ours: &'a [AtomicU64; SHARED_WORDS],
    /// Those that the other end does.
    pub theirs: &'a [AtomicU64; SHARED_WORDS],
}

/// Names a channel in [`Event::Readable`](crate::Event::Readable).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ChannelId(pub u32);

/// A range of host memory, laid out like `struct iovec`. It may be empty.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct HostSpan {
    /// The first byte.
    pub address: usize,
    /// The length in bytes.
    pub len: usize,
}

/// The sizes of a message that has begun to arrive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Envelope {
    /// The bytes of header, all of which are here.
    pub header_len: usize,
    /// The bytes of payload, at most [`MessageCaps::max_payload`](crate::MessageCaps).
    pub payload_len: usize,
}

/// Opens channels. One side offers, and the other accepts the offer's ticket.
///
/// `socket` is given exactly if [`MessageCaps::needs_socket`](crate::MessageCaps) asks for it.
pub trait Channels {
    /// Opens our end. Messages may be sent at once; they arrive when the peer has accepted.
    fn offer(
        &mut self,
        peer: &Peer,
        id: ChannelId,
        socket: Option<OwnedFd>,
    ) -> Result<(Box<dyn Channel>, Ticket), Refusal>;

    /// Opens the other end of the peer's offer. The ticket may be damaged.
    fn accept(
        &mut self,
        peer: &Peer,
        id: ChannelId,
        socket: Option<OwnedFd>,
        ticket: Ticket,
    ) -> Result<Box<dyn Channel>, Refusal>;
}

/// Messages to and from one peer. An error from any call means that the channel is broken.
pub trait Channel: Send {
    /// Sends a message. The header and the list of spans are copied before this returns.
    ///
    /// It is complete once the payload's memory may be reused, so a message with no payload is
    /// never pending. After [`Posted::Full`], an armed iface wakes when there is room. An iface that
    /// is not armed may need its next progress or arming to get the message all the way there.
    ///
    /// # Safety
    /// `header` holds 1 to [`MAX_HEADER`] bytes. `payload` has at most 1,024 spans, is within the
    /// size limit, and stays readable until the send is complete.
    unsafe fn send(&mut self, header: &[u8], payload: &[HostSpan], token: Token) -> Result<Posted>;

    /// Hints that more will soon follow the next message. That one may then wait for them, at most
    /// until the iface's next progress or arming.
    fn expect_more(&mut self) {}

    /// Moves on to the next message, if its whole header is here, and copies that header out.
    /// What was left unread of the last payload is discarded.
    fn receive(&mut self, header: &mut [u8; MAX_HEADER]) -> Result<Option<Envelope>>;

    /// Moves the next bytes of the current payload into `into`, as many as have arrived and fit,
    /// and returns their number. It keeps no pointer.
    ///
    /// If `into` has room for all the rest of the payload, later bytes may land in it too, and are
    /// then only counted by a later call. So that call must go on in the same memory, or in a copy.
    ///
    /// # Safety
    /// `into` has at most 1,024 spans, all writable.
    unsafe fn read(&mut self, into: &[HostSpan]) -> Result<usize>;

    /// Whether every complete send would still reach the peer if this process ended now. Where a
    /// channel cannot tell, a worker that leaves waits for the peer's own word.
    fn has_delivered(&mut self) -> bool {
        false
    }

    /// Takes a further socket, if the channel has [`MessageCaps::has_lanes`](crate::MessageCaps).
    #[doc(hidden)]
    fn add_lane(&mut self, socket: OwnedFd, origin: NewLane) {
        let _ = (socket, origin);
    }

    /// The links of such a channel.
    #[doc(hidden)]
    fn links(&self) -> Vec<LinkCount> {
        Vec::new()
    }

    /// A channel in shared memory has these. They let a copy be handed to the peer and taken back.
    fn shared_words(&self) -> Option<SharedWords<'_>> {
        None
    }
}

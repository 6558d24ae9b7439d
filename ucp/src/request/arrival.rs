//! A message that has arrived and has not been received.

use std::sync::Arc;

use super::{link::Link, position::StreamPosition};
use crate::{
    PeerId, Piece,
    base::{Space, charge_for},
    memory::BufferRef,
    wire::{NO_ID, Rts},
};

/// What a receive got, or a probe found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// Who sent it.
    pub peer: PeerId,
    /// Its tag, or an active message's id.
    pub tag: u64,
    /// The length of its data.
    pub len: usize,
}

/// A message that has come and has not been received.
pub(crate) struct Arrival {
    pub link: Arc<Link>,
    pub tag: u64,
    /// The user's header, and then the data of an eager message.
    pub bytes: Vec<u8>,
    pub header_len: u16,
    pub space: Space,
    /// The id of the send that waits for our answer, or [`NO_ID`].
    pub send: u32,
    /// What it has taken of its sender's credit.
    pub charge: u32,
    /// Its connection has ended, so the charge counts against the bound on orphaned messages.
    pub is_orphan: bool,
    /// Its place among the worker's messages, which it keeps if it is put back.
    pub sequence: i64,
    pub rts: Option<Rts>,
    pub copy: Option<Box<OwnCopy>>,
}

/// A message's data in host memory of the engine's, which a long copy or one to a device can use.
#[derive(Clone)]
pub(crate) struct OwnCopy {
    pub storage: BufferRef,
    pub piece: Piece,
    /// When the data is there, or why it never will be.
    pub ready: StreamPosition,
    /// A receive was given up while this was being copied to its buffer.
    pub was_cut_short: bool,
}

impl Arrival {
    /// One with no data, whose sender waits for nothing.
    pub(crate) fn new(
        link: Arc<Link>,
        (space, tag): (Space, u64),
        header: &[u8],
        sequence: i64,
    ) -> Self {
        Self {
            link,
            tag,
            bytes: header.into(),
            header_len: header.len() as u16,
            space,
            send: NO_ID,
            charge: 0,
            is_orphan: false,
            sequence,
            rts: None,
            copy: None,
        }
    }

    pub(crate) fn header(&self) -> &[u8] {
        &self.bytes[..self.header_len.into()]
    }

    #[inline]
    pub(crate) fn eager_data(&self) -> Option<&[u8]> {
        (self.rts.is_none() & self.copy.is_none()).then(|| &self.bytes[self.header_len.into()..])
    }

    #[inline]
    pub(crate) fn summary(&self) -> Received {
        let elsewhere = self.rts.map(|it| it.piece).or(self.copy.as_ref().map(|it| it.piece));
        let len = elsewhere.map_or(self.bytes.len() - usize::from(self.header_len), |it| it.len);
        Received { peer: self.link.peer, tag: self.tag, len }
    }

    /// Whether its data is still with a sender that has paid for it to be kept here.
    #[inline]
    pub(crate) fn may_be_buffered(&self) -> bool {
        self.rts.is_some() && self.charge as usize > charge_for(self.header_len.into())
    }

    pub(crate) fn sender_waits(&self) -> bool {
        self.send != NO_ID
    }
}

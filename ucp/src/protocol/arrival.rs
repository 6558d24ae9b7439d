//! A message that the engine keeps until it is received, and the reuse of its memory.

use std::sync::Arc;

use super::{
    Space,
    packet::{Label, NO_ID, Offer},
};
use crate::{
    Received,
    engine::{ConnId, Engine, Link},
    uct::HostSpan,
};

/// How many arrivals are kept for reuse, and the most bytes that one of them may hold on to.
const SPARE_ARRIVALS: usize = 64;
const SPARE_BYTES: usize = 16 << 10;

/// A message that has come and has not been received.
pub(crate) struct Arrival {
    pub link: Arc<Link>,
    pub tag: u64,
    /// The user's header, and then the data of an eager message.
    pub(super) bytes: Vec<u8>,
    pub(super) header_len: u16,
    pub(super) space: Space,
    /// The send that waits for our word, or [`NO_ID`].
    pub(super) send: u32,
    /// What it has taken of its sender's credit.
    pub(super) charge: u32,
    pub(super) offer: Option<Offer>,
}

impl Arrival {
    pub(crate) fn header(&self) -> &[u8] {
        &self.bytes[..self.header_len.into()]
    }

    #[inline]
    pub(crate) fn eager_data(&self) -> Option<&[u8]> {
        self.offer.is_none().then(|| &self.bytes[self.header_len.into()..])
    }

    pub(crate) fn summary(&self) -> Received {
        let len =
            self.offer.map_or(self.bytes.len() - usize::from(self.header_len), |it| it.piece.len);
        Received { peer: self.link.peer, tag: self.tag, len }
    }

    #[inline(always)]
    pub(super) fn append(&mut self, data: &[u8]) {
        // SAFETY: it is a live slice.
        unsafe {
            HostSpan { address: data.as_ptr() as usize, len: data.len() }.append_to(&mut self.bytes)
        };
    }

    pub(super) fn sender_waits(&self) -> bool {
        self.send != NO_ID
    }
}

impl Engine {
    #[inline(always)]
    pub(super) fn arrival(
        &mut self,
        id: ConnId,
        label: Label,
        header: &[u8],
        charge: usize,
    ) -> Box<Arrival> {
        let link = &self.connections[id].link;
        let Label { tag, header_len, send, .. } = label;
        let (space, charge) = (label.space(), charge as u32);
        let Some(mut arrival) = self.mailboxes.spare.pop() else {
            let (link, bytes) = (link.clone(), header.into());
            return Box::new(Arrival {
                link,
                tag,
                bytes,
                header_len,
                space,
                send,
                charge,
                offer: None,
            });
        };
        if !Arc::ptr_eq(&arrival.link, link) {
            arrival.link = link.clone();
        }
        arrival.bytes.clear();
        if !header.is_empty() {
            arrival.bytes.extend_from_slice(header);
        }
        (arrival.tag, arrival.header_len, arrival.space) = (tag, header_len, space);
        (arrival.send, arrival.charge, arrival.offer) = (send, charge, None);
        arrival
    }

    #[inline]
    pub(super) fn recycle(&mut self, arrival: Box<Arrival>) {
        if self.mailboxes.spare.len() < SPARE_ARRIVALS && arrival.bytes.capacity() <= SPARE_BYTES {
            self.mailboxes.spare.push(arrival);
        }
    }
}

//! The bound on the unread messages of peers that have gone.
//!
//! Their sends have succeeded, so the messages must stay. Once there are too many, the worker is
//! congested: on the connections that are made from then on, a send succeeds only when it has been
//! received. Such a peer leaves nothing behind that must be kept.

use super::{Arrival, packet::kind};
use crate::engine::{ConnId, Engine};

/// Congestion starts at this many windows of leftovers, and ends at half as many.
const WINDOWS_KEPT: usize = 3;

#[derive(Default)]
pub(crate) struct Leftovers {
    /// As they were charged.
    bytes: usize,
    /// `None` if it never was.
    is_congested: Option<bool>,
}

impl Leftovers {
    pub(crate) fn is_congested(&self) -> bool {
        self.is_congested == Some(true)
    }
}

impl Engine {
    fn leftover_limit(&self) -> usize {
        self.domains.config.message_window.saturating_mul(WINDOWS_KEPT)
    }

    /// The connection has ended.
    pub(crate) fn book_leftovers(&mut self, id: ConnId) {
        let (peer, limit) = (self.connections[id].link.peer, self.leftover_limit());
        let is_congested = self.mailboxes.leftovers.is_congested();
        let mut bytes = 0;
        for space in self.mailboxes.spaces() {
            self.mailboxes.of(space).extract_messages(peer, |arrival| {
                let is_ours = arrival.link.id == id;
                let is_discarded = is_ours && is_congested && arrival.sender_waits();
                if is_ours && !is_discarded {
                    arrival.is_leftover = true;
                    bytes += arrival.charge as usize;
                }
                is_discarded
            });
        }
        let leftovers = &mut self.mailboxes.leftovers;
        leftovers.bytes += bytes;
        if leftovers.bytes > limit && !is_congested {
            leftovers.is_congested = Some(true);
            self.warn(format!(
                "peers that have gone have left over {limit} bytes of unread messages; until \
                 those are received, the sends of new peers wait for their receives"
            ));
        }
    }

    #[cold]
    pub(super) fn free_leftover(&mut self, arrival: &Arrival) {
        let limit = self.leftover_limit();
        let leftovers = &mut self.mailboxes.leftovers;
        leftovers.bytes -= arrival.charge as usize;
        if leftovers.is_congested() && leftovers.bytes <= limit / 2 {
            leftovers.is_congested = Some(false);
            self.connections.ids().into_iter().for_each(|id| self.resume_if_relieved(id));
        }
    }

    /// Also for a new connection, whose hello may be from before the relief.
    pub(crate) fn resume_if_relieved(&mut self, id: ConnId) {
        if self.mailboxes.leftovers.is_congested == Some(false) {
            self.send_header(id, &[kind::RESUME]);
        }
    }
}

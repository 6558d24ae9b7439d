//! The notifications for one peer that have not left, and that the program no longer waits for.

use std::collections::VecDeque;

use super::{
    error::{Result, Status},
    notes::Sending,
};

/// Past this many bytes, new notifications for the peer are refused.
const LIMIT: usize = 16 << 20;
/// About what the library spends on a transfer and its notification, beside the bytes.
const OVERHEAD: usize = 256;

#[derive(Default)]
pub(super) struct Unsent {
    queue: VecDeque<(Sending, usize)>,
    bytes: usize,
}

impl Unsent {
    /// That of a transfer which was collected in flight.
    pub(super) fn add(&mut self, sending: Sending, len: usize) {
        while let Some((_, cost)) = self.queue.pop_front_if(|(it, _)| it.request.is_done()) {
            self.bytes -= cost;
        }
        self.bytes += OVERHEAD + len;
        self.queue.push_back((sending, OVERHEAD + len));
    }

    /// One that `send_notif` has given up on. No other is taken until it has left.
    pub(super) fn add_stuck(&mut self, sending: Sending) {
        self.add(sending, LIMIT);
    }

    pub(super) fn require_room(&mut self, peer: &str) -> Result<()> {
        if self.bytes >= LIMIT {
            self.queue.retain(|(it, _)| !it.request.is_done());
            self.bytes = self.queue.iter().map(|(_, cost)| cost).sum();
        }
        if self.bytes < LIMIT {
            return Ok(());
        }
        Err(Status::Backend.because(format!(
            "nothing was sent: agent {peer:?} has yet to read the earlier notifications"
        )))
    }
}

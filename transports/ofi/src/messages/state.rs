//! One end of a channel, and its sending half: it cuts messages into packets, within the window.

use std::time::Duration;

use ferrolane_uct::{ChannelId, Error, HostSpan};

use super::{
    adapter::AdapterPort,
    inbound::Inbound,
    packet::{Label, MAX_PACKET, Message, WINDOW},
};
use crate::{connecting::ConnectState, fabric::Address};

/// A message starts only while the channel's sends hold fewer buffers than this, so that a stopped
/// peer fills no shared queue.
const MAX_SENDS: usize = 48;

/// A message of which the provider took only the start.
struct Unsent {
    bytes: Vec<u8>,
    header_len: usize,
    sent: usize,
}

pub(super) struct ChannelState {
    pub id: ChannelId,
    pub adapter: usize,
    pub inbound: Inbound,
    pub error: Option<Error>,
    /// It is in the list of those that progress looks at.
    pub is_listed: bool,
    /// A send was told that there is no room.
    pub is_blocked: bool,
    /// The peer waits for a report.
    pub owes_ack: bool,
    /// The peer is to be asked for a report. A provider that is connecting anew says to try again.
    pub owes_question: bool,
    /// The buffers that the provider has.
    pub sends: usize,

    /// The peer's port, and our key.
    to: (Address, u64),
    connect_state: ConnectState,
    timeout: Duration,
    /// That of the last packet, with the next one's number.
    label: Label,
    /// What our packets count for, and those of them that the peer has read.
    sent: u64,
    credited: u64,
    unsent: Option<Unsent>,
}

impl ChannelState {
    /// `label` has the peer's secret and key.
    pub(super) fn new(
        id: ChannelId,
        (at, adapter): (usize, &AdapterPort),
        to: (Address, u64),
        label: Label,
        timeout: Duration,
    ) -> Self {
        Self {
            id,
            adapter: at,
            inbound: Inbound::new(adapter.capacity),
            error: None,
            is_listed: false,
            is_blocked: false,
            owes_ack: false,
            owes_question: false,
            sends: 0,
            to,
            connect_state: ConnectState::default(),
            timeout,
            label,
            sent: 0,
            credited: 0,
            unsent: None,
        }
    }

    /// Whether there is room for any message. Its packets count for less than twice their bytes.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        let in_window = self.sent - self.credited + 2 * MAX_PACKET as u64 <= WINDOW;
        in_window && self.sends < MAX_SENDS && self.unsent.is_none() && self.error.is_none()
    }

    #[inline]
    pub(super) fn credit(&mut self, read: u64) {
        self.credited = self.credited.max(read.min(self.sent));
    }

    #[inline]
    pub(super) fn is_readable(&self) -> bool {
        self.inbound.is_readable() || self.error.is_some()
    }

    /// Whether [`Self::catch_up`] has something to send.
    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        let owes_report = self.owes_ack || self.inbound.read - self.label.read >= WINDOW / 4;
        (owes_report || self.may_ask() || self.unsent.is_some()) && self.error.is_none()
    }

    #[inline]
    fn may_ask(&self) -> bool {
        self.owes_question && self.sends < MAX_SENDS
    }

    /// Says whether the message is on its way. A failure breaks the channel.
    ///
    /// # Safety
    /// The payload is readable.
    #[inline]
    pub(super) unsafe fn send(&mut self, adapter: &mut AdapterPort, message: &Message<'_>) -> bool {
        // SAFETY: the caller vouches for the payload.
        let sent = unsafe { self.send_from(adapter, message, 0) };
        if 0 < sent && sent < message.len {
            let mut bytes = vec![0; message.len];
            // SAFETY: as above, and there is room for all of it.
            unsafe { message.copy(0, message.len, bytes.as_mut_ptr()) };
            self.unsent = Some(Unsent { bytes, header_len: message.header.len(), sent });
        }
        sent > 0
    }

    /// Sends the rest of a message, or else a report, which may ask for one in return.
    #[cold]
    pub(super) fn catch_up(&mut self, adapter: &mut AdapterPort) {
        let Some(mut unsent) = self.unsent.take() else {
            let report = if self.may_ask() { Message::QUESTION } else { Message::NONE };
            // SAFETY: it has no payload.
            if unsafe { self.send_packet(adapter, &report, 0, 0) } {
                (self.owes_ack, self.owes_question) = (false, false);
            }
            return;
        };
        let (header, payload) = unsent.bytes.split_at(unsent.header_len);
        let payload = &[HostSpan { address: payload.as_ptr() as usize, len: payload.len() }];
        let message = Message { header, payload, len: unsent.bytes.len() };
        // SAFETY: the payload is our copy.
        unsent.sent = unsafe { self.send_from(adapter, &message, unsent.sent) };
        self.unsent = Some(unsent).filter(|it| it.sent < it.bytes.len());
    }

    /// Whether something that it has sent may not have arrived.
    pub(super) fn has_unacknowledged(&self) -> bool {
        self.credited < self.sent && self.error.is_none()
    }

    /// Returns how far it got.
    #[inline]
    unsafe fn send_from(
        &mut self,
        adapter: &mut AdapterPort,
        message: &Message<'_>,
        mut sent: usize,
    ) -> usize {
        while sent < message.len {
            let len = adapter.capacity.0.min(message.len - sent);
            // SAFETY: the caller vouches for the payload.
            if !unsafe { self.send_packet(adapter, message, sent, len) } {
                break;
            }
            (self.sent, self.label.number) =
                (self.sent + adapter.capacity.charge(len), self.label.number + 1);
            sent += len;
        }
        sent
    }

    #[inline]
    unsafe fn send_packet(
        &mut self,
        adapter: &mut AdapterPort,
        message: &Message<'_>,
        skip: usize,
        len: usize,
    ) -> bool {
        let header_len = message.header.len() as u32;
        let payload_len = message.len as u32 - header_len;
        let label = Label { read: self.inbound.read, header_len, payload_len, ..self.label };
        // SAFETY: the caller vouches for the payload and the length.
        let answer = unsafe { adapter.send(self.to, label, (message, skip, len)) };
        match answer.and_then(|answer| self.connect_state.record_attempt(answer, self.timeout)) {
            Ok(true) => {
                (self.label, self.sends) = (label, self.sends + usize::from(adapter.buffers(len)));
                return true;
            }
            Ok(false) => {}
            Err(error) => self.error = Some(error),
        }
        false
    }
}

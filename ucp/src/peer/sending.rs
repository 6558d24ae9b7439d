//! Sends packets down a connection's channel, and frames down its control socket. Both leave in
//! order, and wait here while there is no room.

use std::{os::fd::OwnedFd, sync::Arc};

use zerocopy::IntoBytes;

use super::peers::{PeerEvent, Peers};
use crate::{
    Error, ErrorKind, Result,
    base::{ConnId, Space, WINDOWS},
    lane::{Issuer, QueuedPacket, Sent},
    select::UsedPath,
    uct,
    uct::{HostSpan, Posted},
    wire::{Answer, Control, Frame, Grant, kind},
};

impl Peers {
    /// Sends a packet, and says whether it has left already. If it has not, `sent` is asked for what
    /// must wait for that, which includes whatever keeps the payload alive.
    #[inline]
    pub(crate) fn send_packet(
        &mut self,
        id: ConnId,
        header: &[u8],
        payload: &[HostSpan],
        sent: impl FnOnce() -> Sent,
    ) -> bool {
        let Some(conn) = self.connections.get(id).filter(|conn| !conn.has_ended()) else {
            let ended = Error::new(ErrorKind::Closed, "the connection has ended");
            self.events.push_back(PeerEvent::Sent(sent().then, Err(ended)));
            return false;
        };
        match if conn.lane.queue.is_empty() { self.post(id, header, payload) } else { Posted::Full }
        {
            Posted::Done(()) => return true,
            Posted::Pending => {
                self.keep_pending(id, sent());
                self.ifaces.mark_needs_progress();
            }
            Posted::Full => {
                let (header, payload) =
                    (self.spares.bytes.copy_of(header), self.spares.spans.copy_of(payload));
                self.connections[id].lane.queue.push_back(QueuedPacket {
                    header,
                    payload,
                    sent: sent(),
                });
                self.keep_polling(id);
            }
        }
        false
    }

    /// Sends a packet that has no payload, and that nothing waits for.
    pub(crate) fn send_header(&mut self, id: ConnId, header: &[u8]) {
        self.send_packet(id, header, &[], || Sent::NOTHING);
    }

    /// If the packet is pending, the caller must make it the next of `pending_sends`.
    #[inline(always)]
    fn post(&mut self, id: ConnId, header: &[u8], payload: &[HostSpan]) -> Posted {
        let token = Issuer::Send(self.pending_sends.vacant_key()).into();
        self.connections[id].lane.post(header, payload, token).unwrap_or_else(|error| {
            self.break_channel(id, error);
            Posted::Full
        })
    }

    fn keep_pending(&mut self, id: ConnId, sent: Sent) {
        self.pending_sends.insert((self.connections[id].link.clone(), sent));
    }

    /// Lets the next packet wait for others until the next poll, where that saves a system call.
    #[inline]
    pub(crate) fn expect_more(&mut self, id: ConnId) {
        if let Some(conn) = self.connections.get_mut(id)
            && conn.topology.messages.needs_socket
            && conn.lane.queue.is_empty()
        {
            conn.lane.expect_more();
            self.ifaces.mark_needs_progress();
        }
    }

    /// Sends as many queued packets as the channel takes, and says whether it took any.
    pub(crate) fn send_queued(&mut self, id: ConnId) -> bool {
        let mut has_sent = false;
        while let Some(packet) =
            self.connections.get_mut(id).and_then(|conn| conn.lane.queue.pop_front())
        {
            match self.post(id, &packet.header, &packet.payload) {
                Posted::Done(()) => {
                    self.events.push_back(PeerEvent::Sent(packet.sent.then, Ok(())))
                }
                Posted::Pending => self.keep_pending(id, packet.sent),
                Posted::Full => {
                    self.connections[id].lane.queue.push_front(packet);
                    break;
                }
            }
            self.spares.bytes.give(packet.header);
            self.spares.spans.give(packet.payload);
            has_sent = true;
        }
        has_sent
    }

    /// A channel has finished with a packet's payload.
    #[inline(never)]
    pub(crate) fn on_sent(&mut self, send: usize, result: Result<u64>) {
        if let Some((link, sent)) = self.pending_sends.try_remove(send) {
            // The channel knows only that it was closed, and not why.
            let result = result.map(drop).map_err(|error| link.end.get().cloned().unwrap_or(error));
            self.events.push_back(PeerEvent::Sent(sent.then, result));
        }
    }

    /// Tells a sender that waits for it how its message ended.
    pub(crate) fn send_finished(
        &mut self,
        id: ConnId,
        send: u32,
        result: &Result<Option<UsedPath>>,
    ) {
        let mut answer = Answer { kind: kind::FINISHED, id: send, ..Answer::default() };
        if let Ok(Some(UsedPath { transport, protocol })) = *result {
            (answer.transport, answer.protocol) = (transport.into(), protocol as u8 + 1);
        }
        if self.connections.get(id).is_some_and(|conn| conn.unanswered > 0) {
            self.expect_more(id);
        }
        let Err(error) = result else { return self.send_header(id, answer.as_bytes()) };
        let mut header = Vec::new();
        answer.compose(Some(error), &mut header);
        self.send_header(id, &header);
    }

    /// Books a message that has come against the peer's credit.
    #[inline(always)]
    pub(crate) fn charge(&mut self, id: ConnId, space: Space, charge: usize) -> Result<()> {
        if self.connections[id].receive_credit.charge(space, charge)? {
            self.waive_credit(id);
        }
        Ok(())
    }

    /// A message takes no more memory here.
    #[inline(always)]
    pub(crate) fn refund(&mut self, id: ConnId, space: Space, charge: usize) {
        if self
            .connections
            .get_mut(id)
            .is_some_and(|conn| conn.receive_credit.refund(space, charge))
        {
            self.return_credit(id, space.window());
        }
    }

    /// Does both for a message that is received as it comes, on a connection that is not closing.
    #[inline(always)]
    pub(crate) fn charge_and_refund(&mut self, id: ConnId, space: Space, charge: usize) {
        if self.connections[id].receive_credit.charge_and_refund(space, charge) {
            self.return_credit(id, space.window());
        }
    }

    /// Returns credit for unreceived messages too, since a peer that waits for it cannot close.
    #[cold]
    pub(crate) fn waive_credit(&mut self, id: ConnId) {
        self.connections[id].receive_credit.waive();
        for window in 0..WINDOWS {
            if self.connections[id].receive_credit.is_return_due(window) {
                self.return_credit(id, window);
            }
        }
    }

    #[inline(never)]
    fn return_credit(&mut self, id: ConnId, window: usize) {
        let value = self.connections[id].receive_credit.take_freed(window) as u64;
        let answer =
            Answer { kind: kind::CREDIT, transport: window as u16, value, ..Answer::default() };
        self.send_header(id, answer.as_bytes());
    }

    /// Asks the peer to confirm that it has all our packets so far, unless the channel knows that.
    ///
    /// A send succeeds when its channel has taken it, and may then still sit in our own queue or
    /// socket. The `CONFIRM` follows it down the channel, and is answered on the control socket.
    pub(crate) fn ask_confirmation(&mut self, id: ConnId) {
        let conn = &mut self.connections[id];
        if !(conn.lane.queue.is_empty() && conn.lane.has_delivered()) {
            conn.unconfirmed += 1;
            self.send_header(id, &[kind::CONFIRM]);
        }
    }

    pub(crate) fn ask_confirmations(&mut self) {
        for id in self.connections.ids() {
            // No message follows a `BYE`, and a confirmation was asked for before it.
            if !self.connections[id].has_ended() && !self.connections[id].closing.has_sent_bye() {
                self.ask_confirmation(id);
            }
        }
    }

    /// Sends a grant that the peer has not asked for.
    pub(crate) fn send_grant(&mut self, id: ConnId, grant: Grant, fds: &[Arc<OwnedFd>]) {
        let header =
            postcard::to_extend(&grant, vec![kind::EXPORT]).expect("grants always serialize");
        // The channel is quicker than the control socket, but takes no descriptors.
        match fds.is_empty() && header.len() <= uct::MAX_HEADER {
            true => self.send_header(id, &header),
            false => self.send_control(id, &Frame::Export(grant), fds),
        }
    }

    /// Does nothing on a connection that has failed.
    pub(crate) fn send_control(&mut self, id: ConnId, frame: &Frame, fds: &[Arc<OwnedFd>]) {
        if !fds.is_empty() {
            // Descriptors that wait behind other frames are costly to keep.
            self.flush_control(id);
        }
        self.queue_control(id, frame, fds);
        self.flush_control(id);
    }

    /// For one of many frames, which [`Self::flush_control`] then sends in few system calls.
    pub(crate) fn queue_control(&mut self, id: ConnId, frame: &Frame, fds: &[Arc<OwnedFd>]) {
        if let Some(control) = self.control(id) {
            control.queue(frame, fds);
        }
    }

    pub(super) fn control(&mut self, id: ConnId) -> Option<&mut Control> {
        self.connections.get_mut(id)?.control.as_mut()
    }

    pub(crate) fn flush_control(&mut self, id: ConnId) {
        match self.control(id).map(Control::flush) {
            Some(Err(error)) => self.break_control(id, error),
            _ => self.tend_control(id),
        }
    }
}

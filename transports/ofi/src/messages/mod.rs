//! Channels. All of a worker's share one port on each adapter, and its posted receives.
//!
//! Each channel has a window, so its unread messages take bounded memory
//! and hold up no other channel.
//!
//! A provider whose connection breaks makes another, and need not say what was lost. So a sender
//! tells once in each time-out how much it has sent, until the peer has read it all.

mod adapter;
mod channel;
mod inbound;
mod packet;
mod state;
#[cfg(test)]
mod wire_format;

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use adapter::{AdapterPort, BufferUse, Buffers};
pub(crate) use channel::OfiChannel;
use ferrolane_uct::{Error, Event, Readiness, Result};
use foldhash::HashMap;
use nix::sys::eventfd::{EfdFlags, EventFd};
use packet::{Body, Capacity, Label, Packet, SHORT, WINDOW};
pub(crate) use packet::{MAX_PACKET, MAX_PAYLOAD};
use state::ChannelState;
use zerocopy::FromBytes;

use crate::{
    connecting::RETRY,
    fabric::{Code, Port},
    md::Shared,
    routes::RemoteByte,
};

/// What the packets of channels that are not open may count for. The oldest are dropped.
const MAX_STRAY: u64 = 8 * WINDOW;

pub(crate) struct Messaging {
    buffers: Buffers,
    channels: HashMap<u64, ChannelState>,
    /// The keys of the channels that have something to read, to report or to wait for.
    listed: Vec<u64>,
    /// Packets of channels that are not accepted yet, or dropped, and what they count for.
    strays: (VecDeque<Packet>, u64),
    ended: Vec<(usize, Result<usize, Code>)>,
    secret: u64,
    timeout: Duration,
    /// When to ask the peers how much they have read, if anything may be unread.
    next_ack_request: Option<Instant>,

    /// The completions since a poll last found none.
    completions_in_a_row: usize,
    /// The last poll found no stream of packets, so the look for another can be spared.
    was_lone: bool,
    /// Since the last progress, the provider had no room for something.
    must_retry: bool,
    /// Since the last progress, a blocked sender may have got room.
    may_unblock: bool,
    is_armed: bool,
    /// Rung when a channel finds work while the iface is armed.
    doorbell: EventFd,
}

impl Messaging {
    pub(crate) fn open(shared: &Shared, secret: u64) -> Result<Self> {
        let doorbell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let open = |nic| AdapterPort::open(nic, shared.config.carries_messages);
        Ok(Self {
            buffers: Buffers {
                adapters: shared.nics.iter().map(open).collect::<Result<_>>()?,
                spares: Vec::new(),
            },
            channels: HashMap::default(),
            listed: Vec::new(),
            strays: Default::default(),
            ended: Vec::new(),
            secret,
            timeout: shared.config.timeout,
            next_ack_request: None,
            completions_in_a_row: 0,
            was_lone: false,
            must_retry: false,
            may_unblock: false,
            is_armed: false,
            doorbell: doorbell.map_err(|cause| Error::os("make an event descriptor", cause))?,
        })
    }

    pub(crate) fn ports(&mut self) -> impl Iterator<Item = &mut Port> {
        self.buffers.adapters.iter_mut().map(|adapter| &mut adapter.port)
    }

    /// By adapter, the port that peers address and its beacon.
    pub(crate) fn faces(&self) -> impl Iterator<Item = (&Port, RemoteByte)> {
        self.buffers.adapters.iter().map(|adapter| (&adapter.port, adapter.beacon()))
    }

    pub(crate) fn doorbell(&self) -> &EventFd {
        &self.doorbell
    }

    /// With no channel, the ports are polled only if `everything` is asked for.
    #[inline]
    pub(crate) fn progress(&mut self, everything: bool, may_poll: bool, events: &mut Vec<Event>) {
        (self.must_retry, self.may_unblock) = (false, false);
        if everything || !self.channels.is_empty() {
            if may_poll {
                self.poll();
            }
            if everything {
                self.sweep();
            }
            self.progress_listed(|channel| events.push(Event::Readable(channel.id)));
        }
    }

    pub(crate) fn arm(&mut self) -> Readiness {
        // It fails when it has not been rung.
        let _ = self.doorbell.read();
        self.is_armed = true;
        self.post_receives();
        let mut is_readable = false;
        self.progress_listed(|_| is_readable = true);
        self.next_ack_request = self
            .next_ack_request
            .filter(|_| self.channels.values().any(ChannelState::has_unacknowledged));
        match (is_readable || self.may_unblock, self.must_retry, self.next_ack_request) {
            (true, ..) => Readiness::Busy,
            (_, true, _) => Readiness::PollAfter(RETRY),
            (.., Some(due)) => Readiness::PollAfter(due.saturating_duration_since(Instant::now())),
            _ if self.listed.is_empty() => Readiness::Idle,
            _ => Readiness::PollAfter(self.timeout / 4),
        }
    }

    /// Looks for the failures that no completion reports.
    fn sweep(&mut self) {
        self.ports().for_each(|port| port.sweep());
        if self.next_ack_request.take_if(|due| *due <= Instant::now()).is_none() {
            return;
        }
        for (&key, channel) in
            self.channels.iter_mut().filter(|(_, channel)| channel.has_unacknowledged())
        {
            channel.owes_question = true;
            list(&mut self.listed, key, channel);
            self.next_ack_request.get_or_insert_with(|| Instant::now() + self.timeout);
        }
    }

    /// Any of their packets may have been lost.
    #[cold]
    fn fail_channels(&mut self, adapter: usize, code: Code) {
        for (&key, channel) in
            self.channels.iter_mut().filter(|(_, channel)| channel.adapter == adapter)
        {
            channel.error.get_or_insert_with(|| code.cannot("read its completions"));
            list(&mut self.listed, key, channel);
        }
    }

    pub(crate) fn disarm(&mut self) {
        self.is_armed = false;
    }

    /// Wakes the worker if it is asleep, so that it calls progress again.
    #[inline]
    fn mark_needs_progress(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            // It fails only when it has been rung 2^64 times.
            let _ = self.doorbell.write(1);
        }
    }

    /// Sends what the listed channels have left to send, and reports those that are readable.
    #[inline]
    fn progress_listed(&mut self, mut readable: impl FnMut(&ChannelState)) {
        self.listed.retain(|&key| {
            let Some(channel) = self.channels.get_mut(&key) else { return false };
            if channel.is_behind() {
                channel.catch_up(&mut self.buffers.adapters[channel.adapter]);
                self.must_retry |= channel.is_behind();
                self.may_unblock |= !channel.is_behind() && std::mem::take(&mut channel.is_blocked);
            }
            let waits = channel.inbound.misses_one(self.timeout);
            channel.is_listed = channel.is_behind() || waits == Ok(true);
            channel.error = channel.error.take().or(waits.err());
            if channel.is_readable() {
                channel.is_listed = true;
                readable(channel);
            }
            channel.is_listed
        });
    }

    /// Those that ended are replaced at the next poll, which is after any answer has been sent.
    #[inline]
    fn post_receives(&mut self) {
        for adapter in &mut self.buffers.adapters {
            // Memory may be found later, and until then the senders wait.
            self.must_retry |= adapter.post_receives().is_err();
        }
    }

    #[inline]
    fn poll(&mut self) {
        self.post_receives();
        let mut found = 0;
        for adapter in 0..self.buffers.adapters.len() {
            if let Err(code) = self.buffers.adapters[adapter].port.queue.poll(&mut self.ended) {
                self.fail_channels(adapter, code);
            }
            if !self.ended.is_empty() {
                let mut ended = std::mem::take(&mut self.ended);
                found += ended.len();
                ended
                    .drain(..)
                    .for_each(|(context, result)| self.on_ended(adapter, context, result));
                self.ended = ended;
            }
        }
        self.completions_in_a_row = if found == 0 { 0 } else { self.completions_in_a_row + found };
        // The end of one rendezvous and the RTS of the next come as two.
        self.was_lone = matches!(self.completions_in_a_row, 1 | 2);
    }

    #[inline]
    fn on_ended(&mut self, at: usize, context: usize, result: Result<usize, Code>) {
        let adapter = &mut self.buffers.adapters[at];
        match adapter.pool.reclaim(context) {
            Some((index, BufferUse::Receive)) => {
                adapter.missing_receives += 1;
                // Who sent a packet that failed is not known. Its channel will miss it.
                self.on_received(at, index, result.unwrap_or(0));
            }
            Some((index, BufferUse::Send(key))) => {
                adapter.pool.put_back(index);
                let Some(channel) = self.channels.get_mut(&key) else { return };
                channel.sends = channel.sends.saturating_sub(1);
                self.may_unblock |= std::mem::take(&mut channel.is_blocked);
                if let Err(code) = result {
                    channel.error.get_or_insert_with(|| code.in_transit());
                    list(&mut self.listed, key, channel);
                }
            }
            None => {}
        }
    }

    #[inline]
    fn on_received(&mut self, at: usize, index: usize, len: usize) {
        let adapter = &mut self.buffers.adapters[at];
        let parsed = Label::read_from_prefix(adapter.bytes(index, len)).ok();
        let Some((label, bytes)) = parsed.filter(|(label, _)| label.secret == self.secret) else {
            return adapter.pool.put_back(index);
        };
        let len = bytes.len();
        let body = if len <= SHORT {
            let mut copy = self.buffers.spares.pop().unwrap_or_default();
            copy.extend_from_slice(bytes);
            adapter.pool.put_back(index);
            Body::Copied(copy)
        } else {
            Body::InBuffer { adapter: at, index }
        };
        self.deliver(Packet { label, len, body });
    }

    #[inline]
    fn deliver(&mut self, packet: Packet) {
        let key = packet.label.key;
        let Some(channel) = self.channels.get_mut(&key) else { return self.keep_stray(packet) };
        self.may_unblock |= std::mem::take(&mut channel.is_blocked);
        list(&mut self.listed, key, channel);
        channel.credit(packet.label.read);
        if packet.len == 0 {
            channel.owes_ack |= packet.label.header_len > 0;
            channel.inbound.expect(packet.label.number);
        }
        if packet.len == 0 || channel.error.is_some() {
            return self.buffers.recycle(packet);
        }
        channel.error = channel.inbound.admit(packet).err();
    }

    #[cold]
    fn keep_stray(&mut self, packet: Packet) {
        let charge = |len| Capacity(MAX_PACKET).charge(len);
        self.strays.1 += charge(packet.len);
        self.strays.0.push_back(packet);
        while self.strays.1 > MAX_STRAY
            && let Some(oldest) = self.strays.0.pop_front()
        {
            self.strays.1 -= charge(oldest.len);
            self.buffers.recycle(oldest);
        }
    }
}

#[inline]
fn list(listed: &mut Vec<u64>, key: u64, channel: &mut ChannelState) {
    if !std::mem::replace(&mut channel.is_listed, true) {
        listed.push(key);
    }
}

//! Channels. All of a worker's share one port on each adapter, and its posted receives.
//!
//! Each channel has a window, so its unread messages take bounded memory
//! and hold up no other channel.
//!
//! A provider whose connection breaks makes another, and need not say what was lost. So a sender
//! tells once in each time-out how much it has sent, until the peer has read it all.

mod channel;
mod inbound;
mod line;
mod packet;
mod station;
#[cfg(test)]
mod wire_format;

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

pub(crate) use channel::OfiChannel;
use ferrolane_uct::{Error, Event, Readiness, Result};
use foldhash::HashMap;
use line::Line;
use nix::sys::eventfd::{EfdFlags, EventFd};
use packet::{Body, Capacity, Label, Packet, SHORT, WINDOW};
pub(crate) use packet::{MAX_PACKET, MAX_PAYLOAD};
use station::{Buffers, Errand, Station};
use zerocopy::FromBytes;

use crate::{
    fabric::{Code, Port},
    md::Shared,
    patience::RETRY,
};

/// What the packets of channels that are not open may count for. The oldest are dropped.
const MAX_STRAY: u64 = 8 * WINDOW;

pub(crate) struct Mail {
    buffers: Buffers,
    lines: HashMap<u64, Line>,
    /// The keys of the lines that have something to read, to report or to wait for.
    listed: Vec<u64>,
    /// Packets of channels that are not accepted yet, or dropped, and what they count for.
    strays: (VecDeque<Packet>, u64),
    ended: Vec<(usize, Result<usize, Code>)>,
    secret: u64,
    timeout: Duration,
    /// When to ask about what has been sent, if anything may be unread.
    audit: Option<Instant>,

    /// The completions since a poll last found none.
    streak: usize,
    /// The last poll found no stream of packets, so the look for another can be spared.
    was_lone: bool,
    /// Since the last progress, the provider had no room for something.
    must_retry: bool,
    /// Since the last progress, a blocked sender may have got room.
    has_news: bool,
    is_armed: bool,
    /// Rung when a channel finds work while the iface is armed.
    bell: EventFd,
}

impl Mail {
    pub(crate) fn open(shared: &Shared, secret: u64) -> Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        Ok(Self {
            buffers: Buffers {
                stations: shared.nics.iter().map(Station::open).collect::<Result<_>>()?,
                spares: Vec::new(),
            },
            lines: HashMap::default(),
            listed: Vec::new(),
            strays: Default::default(),
            ended: Vec::new(),
            secret,
            timeout: shared.config.timeout,
            audit: None,
            streak: 0,
            was_lone: false,
            must_retry: false,
            has_news: false,
            is_armed: false,
            bell: bell.map_err(|cause| Error::os("make an event descriptor", cause))?,
        })
    }

    pub(crate) fn ports(&mut self) -> impl Iterator<Item = &mut Port> {
        self.buffers.stations.iter_mut().map(|station| &mut station.port)
    }

    pub(crate) fn bell(&self) -> &EventFd {
        &self.bell
    }

    /// With no channel, the ports are polled only if `everything` is asked for.
    #[inline]
    pub(crate) fn progress(&mut self, everything: bool, may_poll: bool, events: &mut Vec<Event>) {
        (self.must_retry, self.has_news) = (false, false);
        if everything || !self.lines.is_empty() {
            if may_poll {
                self.poll();
            }
            if everything {
                self.sweep();
            }
            self.attend(|line| events.push(Event::Readable(line.id)));
        }
    }

    pub(crate) fn arm(&mut self) -> Readiness {
        // It fails when it has not been rung.
        let _ = self.bell.read();
        self.is_armed = true;
        self.post_receives();
        let mut is_readable = false;
        self.attend(|_| is_readable = true);
        self.audit = self.audit.filter(|_| self.lines.values().any(Line::is_in_doubt));
        match (is_readable || self.has_news, self.must_retry, self.audit) {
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
        if self.audit.take_if(|due| *due <= Instant::now()).is_none() {
            return;
        }
        for (&key, line) in self.lines.iter_mut().filter(|(_, line)| line.is_in_doubt()) {
            line.ask(&mut self.buffers.stations[line.station]);
            list(&mut self.listed, key, line);
            self.audit.get_or_insert_with(|| Instant::now() + self.timeout);
        }
    }

    /// Any of their packets may have been lost.
    #[cold]
    fn break_lines(&mut self, station: usize, code: Code) {
        for (&key, line) in self.lines.iter_mut().filter(|(_, line)| line.station == station) {
            line.error.get_or_insert_with(|| code.cannot("read its completions"));
            list(&mut self.listed, key, line);
        }
    }

    pub(crate) fn disarm(&mut self) {
        self.is_armed = false;
    }

    /// Has progress called again, should the worker be asleep.
    #[inline]
    fn stir(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            // It fails only when it has been rung 2^64 times.
            let _ = self.bell.write(1);
        }
    }

    /// Sends what is overdue, and names the lines that are readable.
    #[inline]
    fn attend(&mut self, mut readable: impl FnMut(&Line)) {
        self.listed.retain(|&key| {
            let Some(line) = self.lines.get_mut(&key) else { return false };
            if line.is_behind() {
                line.catch_up(&mut self.buffers.stations[line.station]);
                self.must_retry |= line.is_behind();
                self.has_news |= !line.is_behind() && std::mem::take(&mut line.is_blocked);
            }
            let waits = line.inbound.misses_one(self.timeout);
            line.is_listed = line.is_behind() || waits == Ok(true);
            line.error = line.error.take().or(waits.err());
            if line.is_readable() {
                line.is_listed = true;
                readable(line);
            }
            line.is_listed
        });
    }

    /// Those that ended are replaced at the next poll, which is after any answer has been sent.
    #[inline]
    fn post_receives(&mut self) {
        for station in &mut self.buffers.stations {
            // Memory may be found later, and until then the senders wait.
            self.must_retry |= station.post_receives().is_err();
        }
    }

    #[inline]
    fn poll(&mut self) {
        self.post_receives();
        let mut found = 0;
        for station in 0..self.buffers.stations.len() {
            if let Err(code) = self.buffers.stations[station].port.queue.poll(&mut self.ended) {
                self.break_lines(station, code);
            }
            if !self.ended.is_empty() {
                let mut ended = std::mem::take(&mut self.ended);
                found += ended.len();
                ended
                    .drain(..)
                    .for_each(|(context, result)| self.on_ended(station, context, result));
                self.ended = ended;
            }
        }
        self.streak = if found == 0 { 0 } else { self.streak + found };
        // The end of one rendezvous and the offer of the next come as two.
        self.was_lone = matches!(self.streak, 1 | 2);
    }

    #[inline]
    fn on_ended(&mut self, at: usize, context: usize, result: Result<usize, Code>) {
        let station = &mut self.buffers.stations[at];
        match station.pool.reclaim(context) {
            Some((index, Errand::Receive)) => {
                station.missing_receives += 1;
                // Who sent a packet that failed is not known. Its channel will miss it.
                self.on_received(at, index, result.unwrap_or(0));
            }
            Some((index, Errand::Send(key))) => {
                station.pool.put_back(index);
                let Some(line) = self.lines.get_mut(&key) else { return };
                line.sends = line.sends.saturating_sub(1);
                self.has_news |= std::mem::take(&mut line.is_blocked);
                if let Err(code) = result {
                    line.error.get_or_insert_with(|| code.in_transit());
                    list(&mut self.listed, key, line);
                }
            }
            None => {}
        }
    }

    #[inline]
    fn on_received(&mut self, at: usize, index: usize, len: usize) {
        let station = &mut self.buffers.stations[at];
        let parsed = Label::read_from_prefix(station.bytes(index, len)).ok();
        let Some((label, bytes)) = parsed.filter(|(label, _)| label.secret == self.secret) else {
            return station.pool.put_back(index);
        };
        let len = bytes.len();
        let body = if len <= SHORT {
            let mut copy = self.buffers.spares.pop().unwrap_or_default();
            copy.extend_from_slice(bytes);
            station.pool.put_back(index);
            Body::Copied(copy)
        } else {
            Body::InBuffer { station: at, index }
        };
        self.deliver(Packet { label, len, body });
    }

    #[inline]
    fn deliver(&mut self, packet: Packet) {
        let key = packet.label.key;
        let Some(line) = self.lines.get_mut(&key) else { return self.keep_stray(packet) };
        self.has_news |= std::mem::take(&mut line.is_blocked);
        list(&mut self.listed, key, line);
        line.credit(packet.label.read);
        if packet.len == 0 {
            line.is_asked |= packet.label.header_len > 0;
            line.inbound.expect(packet.label.number);
        }
        if packet.len == 0 || line.error.is_some() {
            return self.buffers.recycle(packet);
        }
        line.error = line.inbound.admit(packet).err();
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
fn list(listed: &mut Vec<u64>, key: u64, line: &mut Line) {
    if !std::mem::replace(&mut line.is_listed, true) {
        listed.push(key);
    }
}

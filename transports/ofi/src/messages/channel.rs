//! The handle to one [`Line`].

use std::{sync::Arc, time::Instant};

use ferrolane_uct::{
    Channel, ChannelId, Envelope, Error, ErrorKind, HostSpan, MAX_HEADER, Posted, Refusal, Result,
    Token,
};
use parking_lot::Mutex;

use super::{
    Mail,
    line::Line,
    list,
    packet::{Label, Message},
};
use crate::routes::{Card, Route, damaged};

pub(crate) struct OfiChannel {
    mail: Arc<Mutex<Mail>>,
    key: u64,
}

impl OfiChannel {
    /// The two ends have different keys, since they may belong to one iface.
    pub(crate) fn other_end(key: u64) -> u64 {
        key ^ 1
    }

    pub(crate) fn open(
        shared: &Arc<Mutex<Mail>>,
        id: ChannelId,
        key: u64,
        peer: &Card,
        route: Route,
    ) -> Result<Self, Refusal> {
        let mail = &mut *shared.lock();
        if mail.lines.contains_key(&key) {
            return Err(damaged("ticket"));
        }
        let station = &mut mail.buffers.stations[route.ours];
        let address = station.port.resolve(&peer.rails[route.theirs].name)?;
        let label = Label { secret: peer.secret, key: Self::other_end(key), ..Label::default() };
        mail.lines
            .insert(key, Line::new(id, (route.ours, station), (address, key), label, mail.timeout));
        std::mem::take(&mut mail.strays).0.into_iter().for_each(|packet| mail.deliver(packet));
        Ok(Self { mail: shared.clone(), key })
    }
}

#[cold]
fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the channel is closed")
}

impl Mail {
    /// Sees to a line that a call of its channel has left with something to send.
    #[cold]
    fn catch_up(&mut self, key: u64) {
        self.lines.entry(key).and_modify(|line| list(&mut self.listed, key, line));
        self.attend(|_| {});
        self.stir();
    }
}

impl Channel for OfiChannel {
    unsafe fn send(&mut self, header: &[u8], payload: &[HostSpan], _: Token) -> Result<Posted> {
        let mail = &mut *self.mail.lock();
        let line = mail.lines.get_mut(&self.key).ok_or_else(closed)?;
        if line.has_room() {
            let len = header.len() + payload.iter().map(|span| span.len).sum::<usize>();
            let station = &mut mail.buffers.stations[line.station];
            // SAFETY: the caller vouches for the payload.
            if unsafe { line.send(station, &Message { header, payload, len }) } {
                if line.is_behind() || line.error.is_some() || mail.audit.is_none() {
                    mail.audit.get_or_insert_with(|| Instant::now() + mail.timeout);
                    mail.catch_up(self.key);
                }
                return Ok(Posted::Done(()));
            }
            mail.must_retry = true;
        }
        line.is_blocked = true;
        line.error.clone().map_or(Ok(Posted::Full), Err)
    }

    fn receive(&mut self, header: &mut [u8; MAX_HEADER]) -> Result<Option<Envelope>> {
        let mail = &mut *self.mail.lock();
        let is_empty = mail.lines.get(&self.key).is_some_and(|line| !line.inbound.has_message());
        // A caller that waits on this channel calls nothing else, nor does one that drains it.
        if is_empty && !std::mem::take(&mut mail.was_lone) {
            mail.poll();
            if mail.streak > 0 {
                mail.stir();
            }
        }
        let line = mail.lines.get_mut(&self.key).ok_or_else(closed)?;
        line.inbound.discard(&mut mail.buffers);
        let envelope = line.inbound.begin(&mut mail.buffers, header);
        if let (None, Some(error)) = (envelope, &line.error) {
            return Err(error.clone());
        }
        if line.is_behind() {
            mail.catch_up(self.key);
        }
        Ok(envelope)
    }

    unsafe fn read(&mut self, into: &[HostSpan]) -> Result<usize> {
        let mail = &mut *self.mail.lock();
        let line = mail.lines.get_mut(&self.key).ok_or_else(closed)?;
        // SAFETY: the caller vouches for the spans.
        let copy = |span: &HostSpan| unsafe {
            line.inbound.copy(&mut mail.buffers, span.address as *mut u8, span.len)
        };
        let len = into.iter().map(copy).sum();
        if line.is_behind() {
            mail.catch_up(self.key);
        }
        Ok(len)
    }
}

impl Drop for OfiChannel {
    fn drop(&mut self) {
        let mail = &mut *self.mail.lock();
        let packets =
            mail.lines.remove(&self.key).into_iter().flat_map(|line| line.inbound.into_packets());
        packets.for_each(|packet| mail.buffers.recycle(packet));
        mail.listed.retain(|&key| key != self.key);
    }
}

//! One path for a connection's packets: a transport's channel, the packets that wait for room in
//! it, and the payload that is coming out of it.

use std::{collections::VecDeque, mem::MaybeUninit, os::fd::OwnedFd};

use crate::{
    Result,
    base::{IncomingId, MAX_INLINE, Spares},
    memory::{BufferRef, Checked},
    request::Continuation,
    uct,
    uct::{
        Channel, Envelope, HostSpan, LinkCount, NewLane, Posted, SharedWords, Token, copy_short,
    },
    wire::Label,
};

/// A buffer for the header of any packet.
pub(crate) type HeaderBuffer = [u8; uct::MAX_HEADER];

/// Reading a payload of this size takes far longer than a poll of everything else.
const LONG_PAYLOAD: usize = 256 << 10;

/// What waits for a packet to have left.
pub(crate) struct Sent {
    /// The payload's memory.
    pub _keep: Option<BufferRef>,
    pub then: Continuation,
}

impl Sent {
    pub(crate) const NOTHING: Self = Self { _keep: None, then: Continuation::None };
}

/// A packet that waits for room in its channel.
pub(crate) struct QueuedPacket {
    pub header: Vec<u8>,
    pub payload: Vec<HostSpan>,
    pub sent: Sent,
}

/// Whose payload is arriving. That owner keeps its memory alive.
#[derive(Clone, Copy)]
pub(crate) enum PayloadOwner {
    Put(IncomingId),
    /// The reply to our get with this id.
    Reply(u32),
    Message,
}

struct Payload {
    spans: Vec<HostSpan>,
    /// The first span that is not full. Its start moves as it fills.
    next: usize,
    is_long: bool,
    owner: PayloadOwner,
}

/// How far one read has brought a payload.
pub(crate) enum PayloadProgress {
    None,
    Some,
    Complete { is_long: bool },
}

pub(crate) struct Lane {
    /// `None` once it has failed, or both sides have finished with it.
    channel: Option<Box<dyn Channel>>,
    /// Such a channel takes and gives each packet whole.
    pub is_shared_memory: bool,
    /// Packets leave in order, so new ones wait behind these.
    pub queue: VecDeque<QueuedPacket>,
    payload: Option<Payload>,
    /// What the channel had counted when it was closed.
    last_links: Vec<LinkCount>,
}

impl Lane {
    pub(crate) fn new(channel: Box<dyn Channel>) -> Self {
        Self {
            is_shared_memory: channel.shared_words().is_some(),
            channel: Some(channel),
            queue: VecDeque::new(),
            payload: None,
            last_links: Vec::new(),
        }
    }

    pub(crate) fn close(&mut self) {
        self.last_links = self.links();
        self.last_links.iter_mut().for_each(|link| link.sockets = 0);
        self.channel = None;
    }

    /// The network links of a channel on sockets.
    pub(crate) fn links(&self) -> Vec<LinkCount> {
        self.channel.as_ref().map_or_else(|| self.last_links.clone(), |channel| channel.links())
    }

    pub(crate) fn add_lane(&mut self, socket: OwnedFd, origin: NewLane) {
        if let Some(channel) = &mut self.channel {
            channel.add_lane(socket, origin);
        }
    }

    /// Whether the peer's side of the channel has all that the channel took.
    pub(crate) fn has_delivered(&mut self) -> bool {
        self.channel.as_mut().is_none_or(|channel| channel.has_delivered())
    }

    /// The words that both sides can change atomically, if the channel is in shared memory.
    #[inline]
    pub(crate) fn shared_words(&self) -> Option<SharedWords<'_>> {
        self.channel.as_ref()?.shared_words()
    }

    /// Lets the channel hold the next packet back until the next poll.
    pub(crate) fn expect_more(&mut self) {
        self.channel.iter_mut().for_each(|channel| channel.expect_more());
    }

    /// Gives a packet to the channel. A closed channel counts as full, since tearing the connection
    /// down fails what is queued.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        header: &[u8],
        payload: &[HostSpan],
        token: Token,
    ) -> Result<Posted> {
        let Some(channel) = &mut self.channel else { return Ok(Posted::Full) };
        debug_assert!((1..=uct::MAX_HEADER).contains(&header.len()));
        // SAFETY: every protocol cuts its packets to the channel's limits, and its `Sent` keeps the
        // payload alive until the send is complete.
        unsafe { channel.send(header, payload, token) }
    }

    /// Like [`Self::post`], for a short message in host memory whose data goes into the header.
    #[inline(always)]
    pub(crate) fn post_inline(&mut self, label: Label, data: Checked<'_>) -> Result<Posted> {
        let Checked { storage, piece } = data;
        assert!(storage.is_host() && piece.len <= MAX_INLINE);
        let mut packet = MaybeUninit::<(Label, [u8; MAX_INLINE])>::uninit();
        let start = packet.as_mut_ptr().cast::<Label>();
        // SAFETY: the label and then the data, which is checked host memory, fit into the packet's
        // bytes. The slice covers just what was written.
        let header = unsafe {
            start.write(label);
            let from = storage.host_span(piece.offset, piece.len).address as *const u8;
            copy_short(from, start.add(1).cast(), piece.len);
            std::slice::from_raw_parts(start.cast(), size_of::<Label>() + piece.len)
        };
        // A packet with no payload is never pending, so its token is not used.
        self.post(header, &[], Token(0))
    }

    /// The next packet's header, if one has come.
    #[inline(always)]
    pub(crate) fn receive(&mut self, header: &mut HeaderBuffer) -> Result<Option<Envelope>> {
        let Some(channel) = &mut self.channel else { return Ok(None) };
        channel.receive(header)
    }

    /// Reads what has come of the current packet's payload, and moves `span` past it.
    #[inline(always)]
    pub(crate) fn read_into(&mut self, span: &mut HostSpan) -> Result<()> {
        let Some(channel) = &mut self.channel else { return Ok(()) };
        // SAFETY: the caller has checked that the span is writable memory, which it keeps alive.
        let read = unsafe { channel.read(&[*span]) }?.min(span.len);
        (span.address, span.len) = (span.address + read, span.len - read);
        Ok(())
    }

    /// Has the payload of the current packet land in `spans`, which are exactly as long.
    pub(crate) fn expect_payload(&mut self, spans: Vec<HostSpan>, owner: PayloadOwner) {
        let is_long = spans.first().is_some_and(|span| span.len >= LONG_PAYLOAD);
        self.payload = Some(Payload { spans, next: 0, is_long, owner });
    }

    #[inline(always)]
    pub(crate) fn payload_owner(&self) -> Option<PayloadOwner> {
        self.payload.as_ref().map(|payload| payload.owner)
    }

    /// Where the rest of a payload of one span will land. The owner may change its address.
    pub(crate) fn rest_of_payload(&mut self) -> Option<&mut HostSpan> {
        self.payload.as_mut()?.spans.first_mut()
    }

    pub(crate) fn read_payload(&mut self) -> Result<PayloadProgress> {
        let (Some(channel), Some(payload)) = (&mut self.channel, &mut self.payload) else {
            return Ok(PayloadProgress::None);
        };
        // SAFETY: the owner has checked that the spans are writable memory, which it keeps alive.
        // A request has few enough pieces for the channel.
        let read = unsafe { channel.read(&payload.spans[payload.next..]) }?;
        let mut left = read;
        while let Some(span) = payload.spans.get_mut(payload.next) {
            if left < span.len {
                (span.address, span.len) = (span.address + left, span.len - left);
                return Ok(if read > 0 { PayloadProgress::Some } else { PayloadProgress::None });
            }
            (left, payload.next) = (left - span.len, payload.next + 1);
        }
        Ok(PayloadProgress::Complete { is_long: payload.is_long })
    }

    /// Stops reading the payload. The channel discards whatever is left of it.
    pub(crate) fn end_payload(&mut self, spares: &mut Spares) -> Option<PayloadOwner> {
        let Payload { spans, owner, .. } = self.payload.take()?;
        spares.spans.give(spans);
        Some(owner)
    }
}

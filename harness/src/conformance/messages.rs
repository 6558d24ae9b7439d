//! Sending and receiving messages whose bytes both sides can work out.

use fastrand::Rng;
use ferrolane_uct::{Channel, ChannelId, Envelope, HostSpan, MAX_HEADER, Posted};
use serde::{Deserialize, Serialize};

use super::side::{Side, scribble};
use crate::{GUARD, Outcome, Shadow, check_bytes, rng};

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Message {
    seed: u64,
    header: usize,
    payload: usize,
    /// The number of spans that the payload is gathered from and scattered to.
    pub(super) spans: usize,
    /// The most bytes that one read asks for.
    pub(super) sip: usize,
    /// The bytes of payload that the receiver reads before it moves on.
    pub(super) wanted: usize,
}

impl Message {
    pub(super) fn new(header: usize, payload: usize) -> Self {
        Self { seed: rng().u64(..), header, payload, spans: 1, sip: usize::MAX, wanted: payload }
    }

    fn bytes(&self) -> (Vec<u8>, Vec<u8>) {
        let mut rng = Rng::with_seed(self.seed);
        let (mut header, mut payload) = (vec![0; self.header], vec![0; self.payload]);
        rng.fill(&mut header);
        rng.fill(&mut payload);
        (header, payload)
    }

    /// Cuts a range at random places, so that some spans may be empty.
    fn cut(&self, address: usize, len: usize) -> Vec<HostSpan> {
        let mut rng = Rng::with_seed(self.seed);
        let mut cuts: Vec<_> = (1..self.spans).map(|_| rng.usize(..=len)).chain([0, len]).collect();
        cuts.sort_unstable();
        cuts.windows(2)
            .map(|at| HostSpan { address: address + at[0], len: at[1] - at[0] })
            .collect()
    }
}

impl Side {
    pub(super) fn channel(&mut self, id: u32) -> &mut dyn Channel {
        &mut **self.channels.get_mut(&id).expect("the channel is open")
    }

    pub(super) fn try_send(&mut self, id: u32, message: &Message) -> ferrolane_uct::Result<Posted> {
        let (token, (mut header, mut payload)) = (self.token(), message.bytes());
        let mut spans = message.cut(payload.as_ptr() as usize, payload.len());
        if payload.is_empty() && message.spans == 1 {
            spans.clear();
        }
        // SAFETY: the sizes are within the limits, and the payload is kept until it is complete.
        let posted = unsafe { self.channel(id).send(&header, &spans, token) }?;
        scribble(&mut header);
        if posted == Posted::Pending {
            assert!(!payload.is_empty(), "a message with no payload is never pending");
            self.expect_completion(token, payload);
        } else {
            scribble(&mut payload);
        }
        Ok(posted)
    }

    pub(super) fn send(&mut self, id: u32, message: &Message) -> Outcome {
        let attempt =
            |side: &mut Self| Ok((side.try_send(id, message)? != Posted::Full).then_some(()));
        attempt(self)?.map_or_else(|| self.until("room for a message", attempt), Ok)
    }

    /// Takes the next message, as the worker would: only when the channel is called readable.
    pub(super) fn receive(&mut self, id: u32, message: &Message) -> Outcome {
        let (header, payload) = message.bytes();
        let is_readable = |side: &Self| side.readable.contains(&ChannelId(id));
        let mut seen = [0; MAX_HEADER];
        let envelope = self.until("a message", |side| {
            Ok(if is_readable(side) { side.channel(id).receive(&mut seen)? } else { None })
        })?;
        assert_eq!(envelope, Envelope { header_len: header.len(), payload_len: payload.len() });
        check_bytes("the header", &seen[..header.len()], &header)?;

        // Where the payload is read to its end, there is room for more than it has.
        let room = message.wanted + if message.wanted == payload.len() { 64 } else { 0 };
        let mut shadow = Shadow::new(room);
        let mut memory = shadow.with_guards().to_vec();
        let (base, mut done) = (memory.as_mut_ptr() as usize + GUARD, 0);
        while done < message.wanted {
            let spans = message.cut(base + done, message.sip.min(room - done));
            done += self.until("a payload", |side| {
                if !is_readable(side) {
                    return Ok(None);
                }
                // SAFETY: the spans lie inside `memory`.
                let read = unsafe { side.channel(id).read(&spans) }?;
                Ok((read > 0).then_some(read))
            })?;
        }
        assert_eq!(done, message.wanted, "a read went past the payload");
        shadow.write(0, &payload[..done]);
        shadow.check("the payload", &memory)
    }

    /// Sends them all, and keeps progressing until [`Self::receive_all`] has answered.
    pub(super) fn send_all(&mut self, id: u32, messages: &[Message]) -> Outcome {
        messages.iter().try_for_each(|message| self.send(id, message))?;
        self.receive(id, &ANSWER)?;
        self.complete_all()
    }

    pub(super) fn receive_all(&mut self, id: u32, messages: &[Message]) -> Outcome {
        messages.iter().try_for_each(|message| self.receive(id, message))?;
        self.send(id, &ANSWER)?;
        self.progress()
    }
}

const ANSWER: Message = Message { seed: 0, header: 8, payload: 0, spans: 1, sip: 0, wanted: 0 };

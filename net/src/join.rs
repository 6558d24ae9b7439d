//! The exchange by which a socket becomes a lane: both sides prove the stream's secret.
//!
//! 1. The dialer sends its preamble and skips the listener's greeting, if it was given those.
//! 2. They start TLS, if the stream is encrypted.
//! 3. On every lane but the first, each sends a nonce that is padded to more than a jumbo frame. So
//!    a path that drops large packets never becomes a lane.
//! 4. The dialer and then the listener send an HMAC of the nonces and of TLS's exporter.

use std::{io, mem::take, time::Instant};

use ferrolane_uct::{NetworkLink, Session, Uuid};
use ring::hmac;

use crate::{
    Socket,
    spans::{source_of, span_of},
    wire::Wire,
};

const NONCE_LEN: usize = 16;
const PADDED_LEN: usize = 10 << 10;
const PROOF_LEN: usize = 32;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Greeting,
    Nonce,
    Proof,
    /// Only our own last bytes are left.
    Ending,
}

pub(crate) struct Join {
    /// When it began. The first lane has no time limit, since its peer may just be stopped.
    pub started: Option<Instant>,
    /// Whether anything has come from the other end.
    pub is_answered: bool,
    /// The link of an accepted socket. The stream keeps a record of it only after the proof.
    pub accepted_on: Option<NetworkLink>,
    is_dialer: bool,
    is_encrypted: bool,
    key: hmac::Key,
    /// The listener's and the dialer's.
    nonces: [[u8; NONCE_LEN]; 2],
    stage: Stage,
    unsent: Vec<u8>,
    received: Vec<u8>,
    expected: usize,
}

impl Join {
    pub(crate) fn new(
        session: &Session,
        is_dialer: bool,
        started: Option<Instant>,
        (preamble, greeting_len): (Vec<u8>, usize),
    ) -> Box<Self> {
        Box::new(Self {
            started,
            is_answered: false,
            accepted_on: None,
            is_dialer,
            is_encrypted: session.is_encrypted,
            key: hmac::Key::new(hmac::HMAC_SHA256, &session.secret.0),
            nonces: Default::default(),
            stage: Stage::Greeting,
            unsent: preamble,
            received: Vec::new(),
            expected: greeting_len,
        })
    }

    pub(crate) fn has_output(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Gets as far as the socket allows, and says whether that was the end.
    pub(crate) fn advance<S: Socket>(&mut self, wire: &mut Wire<S>) -> io::Result<bool> {
        loop {
            if self.has_output() {
                // SAFETY: the span is our own bytes.
                let taken = unsafe { wire.push(&[source_of(&self.unsent)]) }?;
                self.unsent.drain(..taken);
            }
            wire.flush()?;
            // Reading is what carries TLS's handshake on, and no byte may come before its end.
            let is_handshaking = wire.binding().is_none();
            let (had, wanted) = (self.received.len(), self.expected.max(is_handshaking.into()));
            if had < wanted {
                self.received.resize(wanted, 0);
                // SAFETY: the span is our own bytes.
                let got = unsafe { wire.pull(&[span_of(&mut self.received[had..])]) }?;
                self.received.truncate(had + got);
                self.is_answered |= got > 0 || wire.has_output();
                wire.flush()?;
            }
            let is_waiting = self.has_output() || self.received.len() < self.expected;
            match wire.binding() {
                Some(_) if self.stage == Stage::Ending => return Ok(!self.has_output()),
                Some(binding) if !is_waiting => self.step(wire, binding)?,
                _ => return Ok(false),
            }
        }
    }

    fn step<S: Socket>(&mut self, wire: &mut Wire<S>, binding: [u8; 32]) -> io::Result<()> {
        let (ours, theirs) = (usize::from(self.is_dialer), usize::from(!self.is_dialer));
        let signed = |side: usize, nonces: &[[u8; NONCE_LEN]; 2]| {
            [&[b"hear", b"dial"][side][..], nonces.as_flattened(), &binding].concat()
        };
        let (received, mut proves) = (take(&mut self.received), false);
        (self.stage, self.expected) = match self.stage {
            Stage::Greeting => {
                if self.is_encrypted {
                    wire.encrypt(self.is_dialer)?;
                }
                if self.started.is_some() {
                    self.nonces[ours] = Uuid::random().map_err(io::Error::other)?.0;
                    self.unsent.extend(self.nonces[ours]);
                    self.unsent.resize(PADDED_LEN, 0);
                }
                (Stage::Nonce, self.unsent.len())
            }
            Stage::Nonce => {
                match received.first_chunk().filter(|_| self.started.is_some()) {
                    Some(&nonce) => self.nonces[theirs] = nonce,
                    // The dialer's proof may have come together with the end of the handshake.
                    None => self.received = received,
                }
                proves = self.is_dialer;
                (Stage::Proof, PROOF_LEN)
            }
            Stage::Proof | Stage::Ending => {
                hmac::verify(&self.key, &signed(theirs, &self.nonces), &received).map_err(
                    |_| {
                        let why = "the other end of the socket lacks the connection's secret";
                        io::Error::new(io::ErrorKind::InvalidData, why)
                    },
                )?;
                proves = !self.is_dialer;
                (Stage::Ending, 0)
            }
        };
        if proves {
            self.unsent.extend(hmac::sign(&self.key, &signed(ours, &self.nonces)).as_ref());
        }
        Ok(())
    }
}

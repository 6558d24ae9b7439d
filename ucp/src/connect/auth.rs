//! Challenge and response with HMAC-SHA-256, in three records of fixed size.
//!
//! The dialer proves first, so a stranger gets nothing from a listener to guess the token against.

use hmac::{Hmac, Mac};
use sha2::Sha256;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, little_endian::U32};

use crate::{Error, ErrorKind, Result, uct::Uuid};

const MAGIC: [u8; 8] = *b"FERROLAN";
const PROTOCOL_VERSION: u32 = 1;

/// What each side opens with.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Greeting {
    magic: [u8; 8],
    version: U32,
    nonce: [u8; 16],
}

/// The dialer's answer to the listener's greeting.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Proof {
    greeting: Greeting,
    mac: [u8; 32],
}

/// The listener's last word: its own proof, or zeros for a refusal.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Welcome {
    mac: [u8; 32],
}

impl Welcome {
    pub(crate) const REFUSED: Self = Self { mac: [0; 32] };
}

fn mac(secret: &[u8], role: &[u8; 4], listener: &Greeting, dialer: &Greeting) -> Hmac<Sha256> {
    Hmac::new_from_slice(secret)
        .map(|mac: Hmac<Sha256>| mac.chain_update(role))
        .expect("HMAC takes a key of any length")
        .chain_update(listener.as_bytes())
        .chain_update(dialer.as_bytes())
}

impl Greeting {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self { magic: MAGIC, version: PROTOCOL_VERSION.into(), nonce: Uuid::random()?.0 })
    }

    /// Whether bytes that have begun to arrive can still become a greeting.
    pub(crate) fn may_start_with(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(&byte, magic)| byte == magic)
    }

    fn check(&self) -> Result<()> {
        let wrong = |message| Err(Error::new(ErrorKind::Protocol, message));
        match self.version.get() {
            _ if self.magic != MAGIC => wrong("the other end is not Ferrolane".into()),
            PROTOCOL_VERSION => Ok(()),
            theirs => wrong(format!(
                "the other end speaks protocol version {theirs}, and we speak {PROTOCOL_VERSION}"
            )),
        }
    }

    /// The dialer's proof, for the listener that sent this greeting.
    pub(crate) fn answer(&self, secret: &[u8]) -> Result<Proof> {
        self.check()?;
        let greeting = Self::new()?;
        Ok(Proof {
            greeting,
            mac: mac(secret, b"dial", self, &greeting).finalize().into_bytes().into(),
        })
    }

    /// The listener's check of a proof against the greeting that it sent.
    pub(crate) fn welcome(&self, secret: &[u8], proof: &Proof) -> Result<Welcome> {
        proof.greeting.check()?;
        mac(secret, b"dial", self, &proof.greeting)
            .verify_slice(&proof.mac)
            .map_err(|_| Error::new(ErrorKind::PermissionDenied, "it lacks the secret"))?;
        Ok(Welcome {
            mac: mac(secret, b"hear", self, &proof.greeting).finalize().into_bytes().into(),
        })
    }

    /// The dialer's check that the listener which sent this greeting holds the secret too.
    pub(crate) fn confirm(&self, secret: &[u8], proof: &Proof, welcome: &Welcome) -> Result<()> {
        mac(secret, b"hear", self, &proof.greeting).verify_slice(&welcome.mac).map_err(|_| {
            let message = "the other end does not share our secret: FERROLANE_TOKEN differs, or \
                           the address leads to another worker";
            Error::new(ErrorKind::PermissionDenied, message)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_sides_must_hold_the_secret() {
        let greeting = Greeting::new().unwrap();
        let proof = greeting.answer(b"right").unwrap();
        let welcome = greeting.welcome(b"right", &proof).unwrap();
        greeting.confirm(b"right", &proof, &welcome).unwrap();
        assert!(greeting.welcome(b"wrong", &proof).is_err());
        assert!(greeting.confirm(b"right", &proof, &Welcome::REFUSED).is_err());
        assert!(greeting.confirm(b"right", &proof, &Welcome { mac: proof.mac }).is_err());
    }

    #[test]
    fn a_proof_is_good_for_one_challenge() {
        let proof = Greeting::new().unwrap().answer(b"right").unwrap();
        assert!(Greeting::new().unwrap().welcome(b"right", &proof).is_err());
    }

    #[test]
    fn another_version_is_named() {
        let greeting = Greeting { version: 7.into(), ..Greeting::new().unwrap() };
        let error = greeting.answer(b"").err().unwrap();
        assert!(error.to_string().contains("version 7"), "{error}");
    }
}

//! Challenge and response with HMAC-SHA-256, in three records of fixed size.
//!
//! The dialer proves the secret first, so a listener gives a stranger nothing to test guesses of
//! the token against. The proofs cover both greetings, so nobody in between can change the terms.

use std::array::from_fn;

use hmac::{Hmac, Mac};
use sha2::Sha256;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, little_endian::U16};

use super::terms::{Policy, SocketUse, StreamName, Terms, hmac};
use crate::{Error, ErrorKind, Result, config::Encrypt, sys::users, uct::Uuid};

const MAGIC: [u8; 8] = *b"FERROLAN";
const VERSION: u16 = 2;

/// The first record that each side sends. Its size, its first two fields and the proofs are the
/// same in every version.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Greeting {
    magic: [u8; 8],
    /// The oldest and the newest version that the sender speaks. The newest common one is used.
    versions: [U16; 2],
    nonce: [u8; 11],
    /// The start of the sender's host id. A forwarded port can lead from loopback to another host.
    host: [u8; 3],
    /// The sender's [`Encrypt`].
    encrypt: u8,
    /// A dialer's [`SocketUse`].
    socket: u8,
}

/// The dialer's answer to the listener's greeting.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Proof {
    greeting: Greeting,
    mac: [u8; 32],
}

/// The listener's answer to a proof: its own proof, or one of the refusals.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Welcome {
    mac: [u8; 32],
}

impl Welcome {
    pub(crate) const REFUSED: Self = Self { mac: [0; 32] };
    pub(crate) const OTHER_USER: Self = Self { mac: [0xff; 32] };
}

fn mac(secret: &[u8], role: &[u8; 4], listener: &Greeting, dialer: &Greeting) -> Hmac<Sha256> {
    hmac(secret)
        .chain_update(role)
        .chain_update(listener.as_bytes())
        .chain_update(dialer.as_bytes())
}

impl Greeting {
    const BLANK: Self = Self {
        magic: MAGIC,
        versions: [U16::new(VERSION); 2],
        nonce: [0; _],
        host: [0; _],
        encrypt: 0,
        socket: 0,
    };

    pub(crate) fn new(Policy { host, encrypt }: Policy) -> Result<Self> {
        let random = Uuid::random()?;
        let (nonce, host) = (from_fn(|at| random.0[at]), from_fn(|at| host.0[at]));
        Ok(Self { nonce, host, encrypt: encrypt as u8, ..Self::BLANK })
    }

    /// What follows from this listener's greeting and the dialer's.
    fn terms(&self, secret: &[u8], dialer: &Self, version: u16) -> Terms {
        let is_network = dialer.socket == SocketUse::Network as u8;
        let is_tcp = is_network || dialer.socket == SocketUse::Loopback as u8;
        let is_remote = is_network || (is_tcp && dialer.host != self.host);
        let wish = self.encrypt.max(dialer.encrypt);
        let refuses_plain = wish >= Encrypt::Always as u8;
        let is_encrypted = refuses_plain || (is_remote && wish == Encrypt::Auto as u8);
        let has_stream = is_tcp && (is_remote || is_encrypted);
        let secret = mac(secret, b"keys", self, dialer).finalize().into_bytes().into();
        Terms { version, has_stream, is_encrypted, refuses_plain, secret }
    }

    /// Whether bytes that have begun to arrive can still become a greeting.
    pub(crate) fn may_start_with(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(&byte, magic)| byte == magic)
    }

    /// The newest version that both the sender and we speak.
    fn agree(&self) -> Result<u16> {
        let wrong = |message| Err(Error::new(ErrorKind::Protocol, message));
        match self.versions.map(U16::get) {
            _ if self.magic != MAGIC => wrong("the other end is not Ferrolane".into()),
            [oldest, newest] if (oldest..=newest).contains(&VERSION) => Ok(VERSION),
            [oldest, newest] => wrong(format!(
                "the other end speaks protocol versions {oldest} to {newest}, and we speak only \
                 {VERSION}; use one release of Ferrolane on both sides"
            )),
        }
    }

    /// The dialer's proof, for the listener that sent this greeting.
    pub(crate) fn answer(&self, secret: &[u8], policy: Policy, socket: SocketUse) -> Result<Proof> {
        self.agree()?;
        let greeting = Self { socket: socket as u8, ..Self::new(policy)? };
        Ok(Proof {
            greeting,
            mac: mac(secret, b"dial", self, &greeting).finalize().into_bytes().into(),
        })
    }

    /// The listener's check of a proof against the greeting that it sent. Returns the answer and
    /// the terms.
    pub(crate) fn welcome(&self, secret: &[u8], proof: &Proof) -> Result<(Welcome, Terms)> {
        let version = proof.greeting.agree()?;
        mac(secret, b"dial", self, &proof.greeting)
            .verify_slice(&proof.mac)
            .map_err(|_| Error::new(ErrorKind::PermissionDenied, "it lacks the secret"))?;
        let mac = mac(secret, b"hear", self, &proof.greeting).finalize().into_bytes().into();
        Ok((Welcome { mac }, self.terms(secret, &proof.greeting, version)))
    }

    /// The dialer's check that the listener which sent this greeting holds the secret too. Returns
    /// the terms.
    pub(crate) fn confirm(&self, secret: &[u8], proof: &Proof, welcome: &Welcome) -> Result<Terms> {
        if welcome.mac == Welcome::OTHER_USER.mac {
            return Err(users::refused("the listener does not take us for its own user"));
        }
        mac(secret, b"hear", self, &proof.greeting).verify_slice(&welcome.mac).map_err(|_| {
            let message = "the other end does not share our secret: FERROLANE_TOKEN differs, or \
                           the address leads to another worker";
            Error::new(ErrorKind::PermissionDenied, message)
        })?;
        Ok(self.terms(secret, &proof.greeting, self.agree()?))
    }
}

impl Proof {
    /// What a further socket of a stream sends in place of a proof. The stream then asks for its own.
    pub(crate) fn of_lane(name: StreamName) -> Vec<u8> {
        let greeting = Greeting { socket: SocketUse::Lane as u8, ..Greeting::BLANK };
        Self { greeting, mac: name }.as_bytes().into()
    }

    pub(crate) fn lane(&self) -> Option<StreamName> {
        let is_lane =
            self.greeting.socket == SocketUse::Lane as u8 && self.greeting.agree().is_ok();
        is_lane.then_some(self.mac)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLICY: Policy = Policy { host: Uuid([1; 16]), encrypt: Encrypt::Auto };

    #[test]
    fn either_side_can_ask_for_encryption() {
        use {Encrypt::*, SocketUse::*};
        // The wishes, the socket, the dialer's host, and whether there is a stream and TLS.
        for (wishes, socket, host, expected) in [
            ([Auto, Never], Network, 1, (true, true)),
            ([Auto, Never], Loopback, 2, (true, true)),
            ([Auto, Auto], Loopback, 1, (false, false)),
            ([Auto, Auto], Unix, 2, (false, false)),
            ([Never, Never], Network, 2, (true, false)),
            ([Always, Never], Loopback, 1, (true, true)),
            ([Always, Never], Unix, 1, (false, true)),
        ] {
            for [ours, theirs] in [wishes, [wishes[1], wishes[0]]] {
                let greeting = Greeting::new(Policy { encrypt: ours, ..POLICY }).unwrap();
                let policy = Policy { host: Uuid([host; 16]), encrypt: theirs };
                let proof = greeting.answer(b"right", policy, socket).unwrap();
                let (welcome, listeners) = greeting.welcome(b"right", &proof).unwrap();
                for terms in [listeners, greeting.confirm(b"right", &proof, &welcome).unwrap()] {
                    assert_eq!((terms.has_stream, terms.is_encrypted), expected);
                    assert_eq!(terms.refuses_plain, wishes[0] == Always);
                    assert_eq!(terms.secret, listeners.secret);
                }
            }
        }
    }

    #[test]
    fn a_changed_wish_fails_the_proof() {
        let greeting = Greeting::new(POLICY).unwrap();
        let seen = Greeting { encrypt: Encrypt::Never as u8, ..greeting };
        let proof = seen.answer(b"right", POLICY, SocketUse::Network).unwrap();
        assert!(greeting.welcome(b"right", &proof).is_err());
        let mut proof = greeting.answer(b"right", POLICY, SocketUse::Network).unwrap();
        proof.greeting.socket = SocketUse::Loopback as u8;
        assert!(greeting.welcome(b"right", &proof).is_err());
    }

    #[test]
    fn both_sides_must_hold_the_secret() {
        let greeting = Greeting::new(POLICY).unwrap();
        let proof = greeting.answer(b"right", POLICY, SocketUse::Unix).unwrap();
        let (welcome, _) = greeting.welcome(b"right", &proof).unwrap();
        greeting.confirm(b"right", &proof, &welcome).unwrap();
        assert!(greeting.welcome(b"wrong", &proof).is_err());
        assert!(greeting.confirm(b"right", &proof, &Welcome::REFUSED).is_err());
        assert!(greeting.confirm(b"right", &proof, &Welcome { mac: proof.mac }).is_err());
    }

    #[test]
    fn a_proof_is_good_for_one_challenge() {
        let proof =
            Greeting::new(POLICY).unwrap().answer(b"right", POLICY, SocketUse::Unix).unwrap();
        assert!(Greeting::new(POLICY).unwrap().welcome(b"right", &proof).is_err());
    }

    #[test]
    fn a_later_release_is_welcome_for_as_long_as_it_speaks_our_version() {
        let later = |oldest| Greeting {
            versions: [oldest, 7].map(U16::new),
            ..Greeting::new(POLICY).unwrap()
        };
        let (ours, theirs) = (Greeting::new(POLICY).unwrap(), later(1));
        assert!(theirs.answer(b"", POLICY, SocketUse::Unix).is_ok());
        let mut proof = Proof { greeting: theirs, mac: [0; 32] };
        proof.mac = mac(b"", b"dial", &ours, &theirs).finalize().into_bytes().into();
        assert!(ours.welcome(b"", &proof).is_ok());
        // Nobody in between can talk the two sides down to an older one.
        proof.greeting.versions[1] = 2.into();
        assert!(ours.welcome(b"", &proof).is_err());

        let error = later(3).answer(b"", POLICY, SocketUse::Unix).err().unwrap();
        assert!(error.to_string().contains("versions 3 to 7"), "{error}");
    }

    /// The proofs were computed with Python's `hmac`.
    #[test]
    fn the_handshakes_wire_format() {
        let greeting = |rest: [u8; 16]| {
            let (nonce, host) = (from_fn(|at| rest[at]), from_fn(|at| rest[11 + at]));
            Greeting { nonce, host, encrypt: rest[14], socket: rest[15], ..Greeting::BLANK }
        };
        let (listener, dialer) = (greeting(*b"listener's nonce"), greeting(*b"a dialer's nonce"));
        assert_eq!(listener.as_bytes(), b"FERROLAN\x02\0\x02\0listener's nonce");
        let proof = b"FERROLAN\x02\0\x02\0a dialer's nonce\
            \x25\x56\x2d\x05\x93\x4e\xa8\x2c\xc8\xa2\xe8\x30\x88\xcc\xf6\x64\
            \x41\xd4\xa2\xb3\x59\x18\x32\x96\xae\x4d\x1d\xc5\xe3\x85\x58\xfb";
        let proof = Proof::read_from_bytes(proof).unwrap();
        assert_eq!(proof.greeting.as_bytes(), dialer.as_bytes());
        let (welcome, _) = listener.welcome(b"secret", &proof).unwrap();
        let recorded = b"\xc7\xe7\xa2\x95\xb5\xe6\xb4\xc6\x20\x9a\x5e\x35\xc5\x10\xd8\x6a\
            \x61\xe3\xbb\x19\x28\x09\x9e\x34\xc7\xb1\x0d\x28\xe6\x9a\x77\x31";
        assert_eq!(welcome.as_bytes(), recorded);
        let lane = [&b"FERROLAN\x02\0\x02\0"[..], &[0; 15], &[4], &[7; 32]].concat();
        assert_eq!(Proof::of_lane([7; 32]), lane);
        assert_eq!(Welcome::REFUSED.as_bytes(), [0; 32]);
        assert_eq!(Welcome::OTHER_USER.as_bytes(), [0xff; 32]);
    }
}

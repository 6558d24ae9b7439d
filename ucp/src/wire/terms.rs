//! What the two greetings of a handshake settle: whether to encrypt, and the secrets of the streams.

use std::time::Duration;

use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::{
    config::Encrypt,
    uct::{Session, Uuid},
};

/// What a side brings to each handshake.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Policy {
    pub host: Uuid,
    pub encrypt: Encrypt,
}

/// What a dialer says that a socket is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SocketUse {
    Unix = 0,
    Loopback = 1,
    Network = 2,
    /// The first socket of a channel.
    Channel = 3,
    /// A further socket of a stream.
    Lane = 4,
}

/// The two streams of a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StreamKind {
    Control = 0,
    Channel = 1,
}

/// Tells a listener which stream a further socket is for. It proves nothing.
pub(crate) type StreamName = [u8; 32];

#[derive(Clone, Copy)]
pub(crate) struct Terms {
    /// The version of the wire format.
    #[cfg_attr(not(test), allow(dead_code, reason = "this release speaks only one version"))]
    pub version: u16,
    /// The control frames travel on a stream, and not on the socket itself.
    pub has_stream: bool,
    /// The connection's TCP sockets use TLS.
    pub is_encrypted: bool,
    /// One side has `FERROLANE_ENCRYPT=always`.
    pub refuses_plain: bool,
    pub(super) secret: [u8; 32],
}

pub(super) fn hmac(key: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).expect("HMAC takes a key of any length")
}

impl Terms {
    fn derive(&self, label: &[u8; 4], input: &[u8]) -> [u8; 32] {
        hmac(&self.secret).chain_update(label).chain_update(input).finalize().into_bytes().into()
    }

    /// Mixes in the listener's salt, which TLS has hidden. With no token, whoever has seen the
    /// greetings could otherwise add a lane.
    pub(crate) fn salted(self, salt: Uuid) -> Self {
        Self { secret: self.derive(b"salt", &salt.0), ..self }
    }

    pub(crate) fn name(&self, kind: StreamKind) -> StreamName {
        self.derive(b"name", &[kind as u8])
    }

    /// The terms of a stream that has only its first socket.
    pub(crate) fn session(&self, kind: StreamKind, is_dialer: bool, timeout: Duration) -> Session {
        let secret = self.derive(b"lane", &[kind as u8]);
        let secret = Uuid(*secret.first_chunk().expect("a digest is longer"));
        Session { secret, is_dialer, is_encrypted: self.is_encrypted, timeout, ..Session::single() }
    }
}

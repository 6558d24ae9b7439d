//! TLS 1.3 between peers that share a secret and have no certificates.
//!
//! The handshake here authenticates nobody. Afterwards [`crate::join`] has both sides prove the
//! secret over the session's exporter, which somebody in between cannot make equal on both sides.

use std::{
    io,
    sync::{Arc, OnceLock},
};

use ring::{rand::SystemRandom, signature::Ed25519KeyPair};
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, Error, ServerConfig,
    ServerConnection, SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, ring as provider},
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime},
    sign::{CertifiedKey, SingleCertAndKey},
    version::TLS13,
};

/// Accepts the throwaway key that TLS makes a server show.
#[derive(Debug)]
struct AnyKey;

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(Error::General("only TLS 1.3 is spoken".into()))
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }
}

type Configs = (Arc<ClientConfig>, Arc<ServerConfig>);

fn configure() -> Result<Configs, Error> {
    #[allow(deprecated, reason = "the provider with post-quantum keys takes minutes to compile")]
    let provider = Arc::new(CryptoProvider {
        cipher_suites: vec![provider::cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![provider::kx_group::X25519],
        ..provider::default_provider()
    });
    let mut client = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyKey))
        .with_no_client_auth();
    (client.resumption, client.enable_sni) = (Resumption::disabled(), false);

    let key = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new());
    let key = key.map_err(|_| Error::FailedToGetRandomBytes)?;
    let key = provider::sign::any_eddsa_type(&PrivatePkcs8KeyDer::from(key.as_ref()))?;
    let public = key.public_key().map_or_else(Vec::new, |public| public.to_vec());
    let shown = SingleCertAndKey::from(CertifiedKey::new(vec![public.into()], key));
    let mut server = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(shown));
    server.send_tls13_tickets = 0;
    Ok((client.into(), server.into()))
}

pub(crate) fn failed(cause: Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("TLS has failed: {cause}"))
}

/// Starts one end of a session. The side that has dialled the socket is the client.
pub(crate) fn start(is_client: bool) -> io::Result<Connection> {
    static CONFIGS: OnceLock<Result<Configs, Error>> = OnceLock::new();
    let (client, server) = CONFIGS.get_or_init(configure).clone().map_err(failed)?;
    let name = ServerName::IpAddress(std::net::Ipv4Addr::UNSPECIFIED.into());
    let started = match is_client {
        true => ClientConnection::new(client, name).map(Connection::from),
        false => ServerConnection::new(server).map(Connection::from),
    };
    let mut connection = started.map_err(failed)?;
    // The caller bounds what it writes.
    connection.set_buffer_limit(None);
    Ok(connection)
}

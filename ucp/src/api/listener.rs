//! Waiting for peers at a socket address.

use std::{fmt, net::SocketAddr, sync::Arc};

use socket2::Socket;

use super::shared::Shared;
use crate::{
    Endpoint, Error, ErrorKind, PeerId, Request, Result,
    base::ListenerId,
    sys::{Place, every_interface, own_name_on_loopback},
};

/// Takes connections until it is dropped. Dropping it does not close the connections that it took.
pub struct Listener {
    shared: Arc<Shared>,
    listener: ListenerId,
    address: String,
}

pub(super) fn bind(place: &Place) -> Result<(Socket, Place)> {
    place.listen().map_err(|cause| Error::os(format!("listen on {place}"), cause))
}

/// Returns the sockets, and the address by which peers reach them.
fn bind_tcp(
    shared: &Shared,
    typed: &str,
    places: &[Place],
) -> Result<(Vec<(Socket, Place)>, String)> {
    let (config, interfaces) = (&shared.domains().config, &shared.context.interfaces);
    let may_be_public = !config.text("token").is_empty() || config.allow_unauthenticated;
    let mut addresses = Vec::from_iter(places.iter().filter_map(Place::tcp));
    if !may_be_public && addresses.iter().any(|at| !at.ip().to_canonical().is_loopback()) {
        let message = format!(
            "refusing to listen on {typed} with no token, since anybody could connect: set \
             FERROLANE_TOKEN, or else FERROLANE_ALLOW_UNAUTHENTICATED=y"
        );
        return Err(Error::new(ErrorKind::Config, message));
    }
    let own_name = own_name_on_loopback(typed, &addresses).filter(|_| may_be_public);
    if own_name.is_some() {
        addresses = every_interface(addresses[0].port());
    }
    let mut sockets = interfaces.ports.listen(&addresses)?;
    let is_admitted = |at: SocketAddr| at.ip().is_unspecified() || interfaces.admit(at.ip());
    let Some(first) = sockets.iter().filter_map(|(_, it)| it.tcp()).find(|&it| is_admitted(it))
    else {
        let why = format!("it leaves out the interface of {typed}, so nobody could connect there");
        return Err(config.wrong("net_devices", why));
    };
    sockets.push(bind(&Place::Abstract(PeerId::random()?.0))?);
    let by_name = own_name.map(|name| format!("{name}:{}", first.port()));
    Ok((sockets, by_name.unwrap_or_else(|| Place::Tcp(first).to_string())))
}

pub(super) fn accept(shared: &Arc<Shared>, listener: ListenerId) -> Request<Endpoint> {
    Request::start(shared, Endpoint::connected, |engine| {
        engine.connector.accept(&mut engine.io.requests, listener)
    })
}

impl Listener {
    pub(super) fn new(shared: &Arc<Shared>, address: &str) -> Result<Self> {
        shared.generation.require_current()?;
        let (sockets, address) = match &Place::resolve(address)?[..] {
            [path @ Place::Path(_)] => (vec![bind(path)?], path.to_string()),
            places => bind_tcp(shared, address.trim(), places)?,
        };
        let token = shared.domains().config.text("token");
        let listener = shared.lock()?.connector.listen(token.as_bytes(), sockets)?;
        Ok(Self { shared: shared.clone(), listener, address })
    }

    /// Where it listens, with port 0 resolved.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Waits for the next connection. A connection works even if the program never accepts it.
    pub fn accept(&self) -> Request<Endpoint> {
        accept(&self.shared, self.listener)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.shared.with_engine(|engine| {
            engine.connector.close_listener(&mut engine.io.requests, self.listener)
        });
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.address)
    }
}

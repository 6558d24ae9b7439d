//! Listening on one port at several addresses, within the `ports` setting.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr, TcpStream},
    ops::RangeInclusive,
    os::fd::OwnedFd,
    time::Duration,
};

use nix::libc::{EADDRINUSE, EADDRNOTAVAIL, EAFNOSUPPORT};
use socket2::Socket;

use super::Place;
use crate::{Error, ErrorKind, Result, config::Config};

const SETTING: &str = "ports";
/// The kernel picks a port that is free at the first address, but another may have it taken.
const KERNEL_TRIES: usize = 64;
/// Loopback connects at once, unless a firewall drops its packets.
const LOOPBACK_TIMEOUT: Duration = Duration::from_millis(500);

/// The ports that we may choose. With none, the kernel chooses.
#[derive(Debug, Clone, Default)]
pub(crate) struct Ports(pub Option<RangeInclusive<u16>>);

impl Ports {
    pub(crate) fn pick(config: &Config) -> Result<Self> {
        let text = config.text(SETTING);
        if text.is_empty() {
            return Ok(Self(None));
        }
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first @ 1..), Ok(last)) if first <= last => Ok(Self(Some(first..=last))),
            _ => Err(config.wrong(SETTING, "it must be a range within 1-65535, as in 20000-20100")),
        }
    }

    /// Listens at those of the addresses that this host has, all on the first one's port. If that
    /// is 0, it chooses one.
    pub(crate) fn listen(&self, addresses: &[SocketAddr]) -> Result<Vec<(Socket, Place)>> {
        let port = addresses.first().map_or(0, SocketAddr::port);
        let is_taken =
            |it: &Result<_>| it.as_ref().is_err_and(|it| it.raw_os_error() == Some(EADDRINUSE));
        let free = |port| Some(listen_on(addresses, port)).filter(|it| !is_taken(it));
        match &self.0 {
            _ if port != 0 => listen_on(addresses, port),
            None => {
                (0..KERNEL_TRIES).find_map(|_| free(0)).unwrap_or_else(|| listen_on(addresses, 0))
            }
            // From the top down, which leaves the low ports to listeners whose port is agreed.
            Some(range) => range.clone().rev().find_map(free).unwrap_or_else(|| Err(full(range))),
        }
    }

    /// Two ends of a TCP connection, for peers on one host that are told to use the network.
    pub(crate) fn loopback_pair(&self) -> Result<(OwnedFd, OwnedFd)> {
        let listening = self.listen(&[(Ipv4Addr::LOCALHOST, 0).into()])?;
        connect_to(&listening[0].0).map_err(|cause| Error::os("connect over loopback", cause))
    }
}

fn full(range: &RangeInclusive<u16>) -> Error {
    let message = format!(
        "every port of FERROLANE_PORTS={}-{} is in use; each worker and each listener of this host \
         takes one, so widen the range",
        range.start(),
        range.end()
    );
    Error::new(ErrorKind::OutOfResources, message)
}

fn listen_on(addresses: &[SocketAddr], mut port: u16) -> Result<Vec<(Socket, Place)>> {
    let (mut bound, mut absent) = (Vec::new(), None);
    for mut address in addresses.iter().copied() {
        address.set_port(port);
        // On its own, `[::]` takes IPv4 too.
        let listening = Place::Tcp(address).listen_with(addresses.len() > 1);
        match listening.map_err(|cause| Error::os(format!("listen on {address}"), cause)) {
            Ok(listening) => {
                if let Place::Tcp(chosen) = listening.1 {
                    port = chosen.port();
                }
                bound.push(listening);
            }
            // A name may have addresses of other hosts, or of a family that this host lacks, and
            // an IPv6 address cannot be bound while it is checked for duplicates.
            Err(error) if matches!(error.raw_os_error(), Some(EADDRNOTAVAIL | EAFNOSUPPORT)) => {
                absent.get_or_insert(error);
            }
            Err(error) => return Err(error),
        }
    }
    absent.filter(|_| bound.is_empty()).map_or(Ok(bound), Err)
}

fn connect_to(listener: &Socket) -> io::Result<(OwnedFd, OwnedFd)> {
    let address = listener.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
    let ours = TcpStream::connect_timeout(&address, LOOPBACK_TIMEOUT)?;
    listener.set_nonblocking(false)?;
    loop {
        // Somebody else may have found the port first.
        let (theirs, from) = listener.accept()?;
        if from.as_socket() == Some(ours.local_addr()?) {
            return Ok((ours.into(), theirs.into()));
        }
    }
}

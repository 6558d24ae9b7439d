//! Which of this host's interfaces leads to which of a peer's addresses.

use std::{
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
    sync::Arc,
    time::{Duration, Instant},
};

use nix::sys::socket::{setsockopt, sockopt::BindToDevice};
use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};

use super::{
    Interfaces, Place,
    interfaces::{ip_in, ip_of, list},
    sockets::start_connecting,
};
use crate::{Error, ErrorKind, Result, uct::NetworkLink};

/// Listing the interfaces takes milliseconds on a host with many containers.
const LIST_IS_FRESH: Duration = Duration::from_secs(1);

/// An address of this host.
#[derive(Debug, Clone)]
struct Own {
    interface: String,
    ip: IpAddr,
    mask: Option<IpAddr>,
}

impl Own {
    fn shares_subnet_with(&self, other: IpAddr) -> bool {
        match (self.ip, self.mask, other) {
            (IpAddr::V4(ip), Some(IpAddr::V4(mask)), IpAddr::V4(other)) => {
                ip & mask == other & mask
            }
            (IpAddr::V6(ip), Some(IpAddr::V6(mask)), IpAddr::V6(other)) => {
                ip & mask == other & mask
            }
            _ => false,
        }
    }

    /// Starts connecting through this interface, whatever the routing table prefers.
    fn dial(&self, to: SocketAddr) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
        socket.set_nonblocking(true)?;
        // Before Linux 5.7 this needs a privilege, and the address alone picks the route.
        let _ = setsockopt(&socket, BindToDevice, &self.interface.as_str().into());
        socket.bind(&SocketAddr::new(self.ip, 0).into())?;
        start_connecting(&socket, to).map(|()| socket)
    }
}

/// The address from which the routing table would reach this one. It sends nothing.
fn routed_source(to: SocketAddr) -> Option<IpAddr> {
    let socket = Socket::new(Domain::for_address(to), Type::DGRAM, None).ok()?;
    socket.connect(&to.into()).ok()?;
    Some(UdpSocket::from(socket).local_addr().ok()?.ip().to_canonical())
}

/// A link to a peer, and how to open a socket on it.
#[derive(Debug, Clone)]
pub(crate) struct NetworkRoute {
    pub link: NetworkLink,
    /// Set if the routing table may prefer another interface.
    source: Option<Own>,
    /// Where the peer listens on this link.
    targets: Vec<SocketAddr>,
}

impl NetworkRoute {
    pub(crate) fn is_dialable(&self) -> bool {
        !self.targets.is_empty()
    }

    /// Starts connecting. Later turns try the peer's other ports, since a listener may have gone.
    pub(crate) fn dial(&self, turn: usize) -> io::Result<Socket> {
        let to = self.targets[turn % self.targets.len()];
        self.source.as_ref().map_or_else(|| Place::Tcp(to).dial(), |source| source.dial(to))
    }
}

/// This host's addresses, as of a moment ago.
#[derive(Default)]
pub(super) struct OwnAddresses(Mutex<Option<(Instant, Arc<[Own]>)>>);

impl OwnAddresses {
    fn get(&self) -> Arc<[Own]> {
        let mut listed = self.0.lock();
        listed.take_if(|(at, _)| at.elapsed() > LIST_IS_FRESH);
        let list_now = || {
            let all = list().into_iter().flatten().filter_map(|it| {
                let (ip, mask) = (ip_of(&it)?, it.netmask.and_then(ip_in));
                Some(Own { interface: it.interface_name, ip, mask })
            });
            (Instant::now(), all.collect())
        };
        listed.get_or_insert_with(list_now).1.clone()
    }
}

impl Interfaces {
    /// Refuses an address that only an interface outside `net_devices` leads to. Otherwise it gives
    /// the result of [`Place::dial`].
    pub(crate) fn dial(&self, place: &Place) -> Result<io::Result<Socket>> {
        let Some(to) = place.tcp().filter(|_| self.is_limited()) else { return Ok(place.dial()) };
        let ip = to.ip().to_canonical();
        // Loopback and our own addresses need no interface.
        let routed = routed_source(to).filter(|&from| from != ip && !from.is_loopback());
        let Some(routed) = routed else { return Ok(place.dial()) };
        let (own, name) = (self.own.get(), self.link(routed, ip).interface);
        if self.allows(&name) {
            return Ok(place.dial());
        }
        let is_other_way = |it: &&Own| self.allows(&it.interface) && it.shares_subnet_with(ip);
        if let Some(source) = own.iter().find(is_other_way) {
            return Ok(source.dial(SocketAddr::new(ip, to.port())));
        }
        let message =
            format!("the way there is interface {name}, which FERROLANE_NET_DEVICES leaves out");
        Err(Error::new(ErrorKind::Unreachable, message))
    }

    /// The links to a peer that listens at `places`, at most one for each of our interfaces. The first
    /// is that of a socket from `ours` to `theirs`, which is where the peer listens if we have dialled.
    pub(crate) fn routes(
        &self,
        (ours, theirs): (IpAddr, SocketAddr),
        is_dialer: bool,
        places: &[SocketAddr],
    ) -> Vec<NetworkRoute> {
        let known =
            Vec::from_iter(is_dialer.then_some(theirs).into_iter().chain(places.iter().copied()));
        let own = self.own.get();
        let route = |source: Option<&Own>, to: SocketAddr| {
            let ip = to.ip().to_canonical();
            NetworkRoute {
                link: source
                    .map_or_else(|| self.link(ours, ip), |it| NetworkLink::new(&it.interface, ip)),
                source: source.filter(|it| routed_source(to) != Some(it.ip)).cloned(),
                targets: known.iter().filter(|it| it.ip().to_canonical() == ip).copied().collect(),
            }
        };
        let mut routes = vec![route(own.iter().find(|it| it.ip == ours.to_canonical()), theirs)];
        for &to in places {
            let ip = to.ip().to_canonical();
            // Hosts share addresses such as `docker0`'s, which would lead back to us.
            let is_ours = ip.is_loopback() || own.iter().any(|it| it.ip == ip);
            if is_ours || routes.iter().any(|it| it.link.peer == ip) {
                continue;
            }
            let routed = routed_source(to);
            let is_free = |own: &&Own| {
                self.allows(&own.interface)
                    && routes.iter().all(|it| it.link.interface != own.interface)
            };
            let on_subnet = own.iter().filter(|it| it.shares_subnet_with(ip));
            let source =
                own.iter().filter(|it| Some(it.ip) == routed).chain(on_subnet).find(is_free);
            routes.extend(source.map(|source| route(Some(source), to)));
        }
        routes
    }

    /// The link of a socket from this address of ours.
    pub(crate) fn link(&self, ours: IpAddr, theirs: IpAddr) -> NetworkLink {
        let (own, ours) = (self.own.get(), ours.to_canonical());
        let found =
            own.iter().find(|it| it.ip == ours || ours.is_loopback() && it.ip.is_loopback());
        NetworkLink::new(found.map_or_else(|| ours.to_string(), |it| it.interface.clone()), theirs)
    }

    /// The interfaces that `net_devices` picks, with the best first, and their addresses.
    pub(crate) fn picked(&self) -> Vec<(String, IpAddr)> {
        let name = |ip| (self.link(ip, ip).interface, ip);
        self.for_addresses().map(name).collect()
    }
}

//! Socket addresses as users write them, and the options that our sockets need.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    time::Duration,
};

use nix::{
    errno::Errno,
    net::if_::if_indextoname,
    sys::socket::{getsockopt, sockopt::PeerCredentials},
};
use socket2::{SockAddr, Socket, TcpKeepalive, Type};

use super::host_port::HostPort;
use crate::{Error, ErrorKind, Result};

const BACKLOG: i32 = 4096;

/// Somewhere to listen or to dial.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Place {
    /// A Unix socket with no file, which goes away with its process.
    Abstract(u64),
    Path(PathBuf),
    Tcp(SocketAddr),
}

impl Place {
    /// Reads `unix:PATH` or `HOST:PORT`; a host may have several addresses, and has at least one.
    pub(crate) fn resolve(text: &str) -> Result<Vec<Self>> {
        let places = match unix_path(text) {
            Some("") => Ok(Vec::new()),
            Some(path) => SockAddr::unix(path)
                .map(|_| vec![Self::Path(path.into())])
                .map_err(|cause| cause.to_string()),
            None => HostPort::parse(text)
                .and_then(|parsed| parsed.resolve())
                .map(|found| found.into_iter().map(Self::Tcp).collect()),
        };
        let named =
            |it: Vec<_>| if it.is_empty() { Err("it names nothing".into()) } else { Ok(it) };
        places.and_then(named).map_err(|why| {
            let message = format!("`{}` is no usable HOST:PORT or unix:PATH: {why}", text.trim());
            Error::new(ErrorKind::InvalidArgument, message)
        })
    }

    /// Whether [`Self::resolve`] may have to ask a name server, and so block.
    pub(crate) fn needs_lookup(text: &str) -> bool {
        unix_path(text).is_none() && HostPort::parse(text).is_ok_and(|it| it.needs_lookup())
    }

    pub(crate) fn tcp(&self) -> Option<SocketAddr> {
        if let Self::Tcp(address) = self { Some(*address) } else { None }
    }

    fn open(&self) -> io::Result<(Socket, SockAddr)> {
        let address = match self {
            Self::Abstract(name) => SockAddr::unix(format!("\0ferrolane-{name:016x}"))?,
            Self::Path(path) => SockAddr::unix(path)?,
            Self::Tcp(address) => (*address).into(),
        };
        Ok((Socket::new(address.domain(), Type::STREAM, None)?, address))
    }

    /// Starts connecting. The socket turns readable when the listener greets, or on failure.
    ///
    /// It fails with `WouldBlock` if a Unix listener's backlog is full.
    pub(crate) fn dial(&self) -> io::Result<Socket> {
        let (socket, address) = self.open()?;
        socket.set_nonblocking(true)?;
        match self {
            Self::Tcp(to) => start_connecting(&socket, *to)?,
            _ => socket.connect(&address)?,
        }
        Ok(socket)
    }

    /// Listens, and returns the place with port 0 resolved.
    pub(crate) fn listen(&self) -> io::Result<(Socket, Self)> {
        self.listen_with(false)
    }

    /// With `only_v6`, a socket at `[::]` leaves IPv4 to another.
    pub(super) fn listen_with(&self, only_v6: bool) -> io::Result<(Socket, Self)> {
        let (socket, address) = self.open()?;
        if address.is_ipv6() {
            socket.set_only_v6(only_v6)?;
        }
        match self {
            Self::Tcp(_) => socket.set_reuse_address(true)?,
            Self::Path(path) if self.is_abandoned(path) => std::fs::remove_file(path)?,
            _ => {}
        }
        socket.bind(&address)?;
        socket.listen(BACKLOG)?;
        socket.set_nonblocking(true)?;
        let bound = socket.local_addr()?.as_socket().map_or_else(|| self.clone(), Self::Tcp);
        Ok((socket, bound))
    }

    /// Whether the path is a socket that a killed listener left behind.
    fn is_abandoned(&self, path: &Path) -> bool {
        path.symlink_metadata().is_ok_and(|metadata| metadata.file_type().is_socket())
            && self.dial().is_err_and(|cause| cause.kind() == io::ErrorKind::ConnectionRefused)
    }
}

fn unix_path(text: &str) -> Option<&str> {
    let (scheme, path) = text.trim().split_once(':')?;
    scheme.eq_ignore_ascii_case("unix").then_some(path)
}

pub(super) fn start_connecting(socket: &Socket, to: SocketAddr) -> io::Result<()> {
    match socket.connect(&to.into()) {
        Err(cause) if cause.raw_os_error() != Some(nix::libc::EINPROGRESS) => return Err(cause),
        _ => {}
    }
    // A process that keeps dialling a free port of its own host is eventually given that port as
    // its source port. TCP then connects the socket to itself, and the awaited listener cannot
    // bind.
    let is_target = |own: SocketAddr| {
        own.port() == to.port() && (own.ip() == to.ip() || to.ip().is_unspecified())
    };
    if socket.local_addr()?.as_socket().is_some_and(is_target) {
        socket.set_linger(Some(Duration::ZERO))?;
        return Err(Errno::ECONNREFUSED.into());
    }
    Ok(())
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Abstract(_) => f.write_str("its Unix socket"),
            Self::Path(path) => write!(f, "unix:{}", path.display()),
            // Hosts agree on an interface's name more often than on its number.
            Self::Tcp(SocketAddr::V6(at)) if at.scope_id() != 0 => {
                match if_indextoname(at.scope_id()).map(|name| name.into_string()) {
                    Ok(Ok(name)) if !name.is_empty() => {
                        write!(f, "[{}%{name}]:{}", at.ip(), at.port())
                    }
                    _ => at.fmt(f),
                }
            }
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

/// What the kernel says of a connected socket's other end.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Remote {
    /// `pid` is the peer's pid in our pid namespace, if it is visible there.
    Unix { pid: Option<u32> },
    /// Its address, and ours.
    Tcp(SocketAddr, IpAddr),
}

impl Remote {
    pub(crate) fn of(socket: &Socket) -> Result<Self> {
        let ends = socket.peer_addr().and_then(|theirs| Ok((theirs, socket.local_addr()?)));
        let (theirs, ours) = ends.map_err(|cause| Error::os("identify the peer", cause))?;
        Ok(match theirs.as_socket().zip(ours.as_socket()) {
            Some((theirs, ours)) => Self::Tcp(theirs, ours.ip()),
            None => {
                let pid = getsockopt(socket, PeerCredentials).ok().map(|peer| peer.pid() as u32);
                Self::Unix { pid: pid.filter(|&pid| pid != 0) }
            }
        })
    }

    pub(crate) fn is_unix(self) -> bool {
        matches!(self, Self::Unix { .. })
    }
}

/// Makes a TCP control socket fail when the other host has been silent for `timeout`.
pub(crate) fn watch_for_silence(socket: &Socket, timeout: Duration) -> io::Result<()> {
    // The kernel counts these in whole seconds, and gives up at the first probe past the time-out.
    let probe = Duration::from_secs((timeout.as_secs() / 10).clamp(1, 3600));
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(probe).with_interval(probe))?;
    let longest = Duration::from_millis(i32::MAX as u64);
    socket.set_tcp_user_timeout(Some(timeout.saturating_sub(probe).clamp(probe, longest)))
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::PeerId;

    #[test]
    fn a_socket_that_meets_itself_is_refused_and_frees_the_port() {
        let (socket, any_port) = Place::Tcp((Ipv4Addr::LOCALHOST, 0).into()).open().unwrap();
        socket.bind(&any_port).unwrap();
        let own = socket.local_addr().unwrap().as_socket().unwrap();
        let refusal = start_connecting(&socket, own).unwrap_err();
        assert_eq!(refusal.kind(), io::ErrorKind::ConnectionRefused);
        drop(socket);
        Place::Tcp(own).listen().unwrap();
    }

    #[test]
    fn a_full_backlog_is_not_waited_for() {
        let place = Place::Abstract(PeerId::random().unwrap().0);
        let (listener, _) = place.listen().unwrap();
        listener.listen(0).unwrap();
        let _first = place.dial().unwrap();
        assert_eq!(place.dial().unwrap_err().kind(), io::ErrorKind::WouldBlock);
        listener.accept().unwrap();
        place.dial().unwrap();
    }

    #[test]
    fn only_a_host_name_needs_a_lookup() {
        let texts = ["node1:1", " 127.0.0.1:1\n", "[::1]:1", "UNIX:a:1", "no port"];
        assert_eq!(texts.map(Place::needs_lookup), [true, false, false, false, false]);
    }
}

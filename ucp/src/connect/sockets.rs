//! Socket addresses as users write them, and the options that our sockets need.

use std::{
    fmt, io,
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    os::{fd::OwnedFd, unix::fs::FileTypeExt},
    path::{Path, PathBuf},
    time::Duration,
};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use socket2::{SockAddr, Socket, TcpKeepalive, Type};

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
        let text = text.trim();
        let wrong = |why: &dyn fmt::Display| {
            let message = format!("`{text}` is no usable HOST:PORT or unix:PATH: {why}");
            Error::new(ErrorKind::InvalidArgument, message)
        };
        let places = match text.split_once(':') {
            Some((scheme, "")) if scheme.eq_ignore_ascii_case("unix") => Vec::new(),
            Some((scheme, path)) if scheme.eq_ignore_ascii_case("unix") => {
                SockAddr::unix(path).map_err(|cause| wrong(&cause))?;
                vec![Self::Path(path.into())]
            }
            _ => text.to_socket_addrs().map_err(|cause| wrong(&cause))?.map(Self::Tcp).collect(),
        };
        if places.is_empty() { Err(wrong(&"it names nothing")) } else { Ok(places) }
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
    pub(crate) fn dial(&self, timeout: Duration) -> io::Result<Socket> {
        let (socket, address) = self.open()?;
        if let Self::Tcp(_) = self {
            socket.set_nonblocking(true)?;
            match socket.connect(&address) {
                Err(cause) if cause.raw_os_error() != Some(nix::libc::EINPROGRESS) => {
                    return Err(cause);
                }
                _ => {}
            }
        } else {
            // This waits only while the backlog is full, which cannot be polled for.
            socket.set_write_timeout(Some(timeout))?;
            socket.connect(&address)?;
            socket.set_nonblocking(true)?;
        }
        Ok(socket)
    }

    /// Listens, and returns the place with port 0 resolved.
    pub(crate) fn listen(&self) -> io::Result<(Socket, Self)> {
        let (socket, address) = self.open()?;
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
            && self
                .dial(Duration::from_millis(1))
                .is_err_and(|cause| cause.kind() == io::ErrorKind::ConnectionRefused)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Abstract(_) => f.write_str("its Unix socket"),
            Self::Path(path) => write!(f, "unix:{}", path.display()),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

/// What the kernel says of a connected socket's other end.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Remote {
    /// The pid is ours for it, if our pid namespace sees it.
    Unix {
        pid: Option<u32>,
    },
    Tcp(SocketAddr),
}

impl Remote {
    pub(crate) fn of(socket: &Socket) -> Result<Self> {
        let address = socket.peer_addr().map_err(|cause| Error::os("identify the peer", cause))?;
        Ok(match address.as_socket() {
            Some(address) => Self::Tcp(address),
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

/// Two ends of a TCP connection, for peers on one host that are told to use the network.
pub(crate) fn loopback_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let ours = TcpStream::connect(listener.local_addr()?)?;
    loop {
        // Somebody else may have found the port first.
        let (theirs, from) = listener.accept()?;
        if from == ours.local_addr()? {
            return Ok((ours.into(), theirs.into()));
        }
    }
}

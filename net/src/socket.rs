//! Vectored calls on a socket that never block and never raise a signal.

use std::{
    io, mem,
    net::{Shutdown, TcpStream},
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use ferrolane_uct::{HostSpan, fork::Withheld};
use nix::{
    errno::Errno,
    libc,
    sys::{
        epoll::{Epoll, EpollEvent, EpollFlags},
        socket::{setsockopt, sockopt},
    },
};
use smallvec::SmallVec;

/// Linux 6.15 has it.
const TCP_RTO_MAX_MS: libc::c_int = 44;

/// What the kernel knows of the bytes that it has been given.
#[derive(Debug, Clone, Copy, Default)]
pub struct Health {
    /// How many the peer's kernel has not acknowledged.
    pub backlog: usize,
    /// They are being sent again, and not because the peer's process has stopped reading.
    pub is_retrying: bool,
    /// The peer has no room for them.
    pub is_window_shut: bool,
    /// The shortest round trip so far.
    pub round_trip: Duration,
}

/// An `epoll` set, and the data of a stream's events in it.
#[derive(Clone)]
pub struct Watch(pub Arc<Epoll>, pub u64);

/// What a stream needs of a socket and of the clock. The tests simulate both.
pub trait Socket: Send + Sized {
    /// The time.
    fn now() -> Instant;

    /// Sets a bit for each of at most 64 sockets that is worth a call of [`Self::pull`].
    fn readable<'a>(sockets: impl Iterator<Item = &'a Self>) -> u64
    where
        Self: 'a;

    /// Fills the spans with what has arrived, which may be nothing. The socket's end is an error.
    ///
    /// # Safety
    /// There are at most [`MAX_SPANS`](crate::MAX_SPANS), all writable, with at least one byte in all.
    unsafe fn pull(&mut self, into: &[HostSpan]) -> io::Result<usize>;

    /// Takes as many bytes as there is room for, which may be none.
    ///
    /// # Safety
    /// There are at most [`MAX_SPANS`](crate::MAX_SPANS), all readable.
    unsafe fn push(&mut self, from: &[HostSpan]) -> io::Result<usize>;

    /// `None` if the kernel does not tell.
    fn health(&self) -> Option<Health>;

    /// Asks for these events, or for none.
    fn watch(&mut self, watch: &Watch, events: EpollFlags) -> io::Result<()>;

    /// Has the socket acknowledge no more bytes, and discard its unsent ones when it is dropped. Its
    /// end follows those that have arrived.
    fn abort(&mut self);
}

/// What the kernel does about a host that falls silent while a socket is idle.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Silence {
    /// It ends the socket within the time-out.
    Ends,
    /// Nothing, since another socket watches that host.
    Ignored,
}

/// A TCP socket, which a forked child does not inherit.
pub struct Tcp {
    _withheld: Withheld,
    stream: TcpStream,
    watched: Option<(Watch, EpollFlags)>,
    is_aborted: bool,
}

impl Tcp {
    /// The socket may still be connecting.
    pub fn new(fd: OwnedFd, timeout: Duration, silence: Silence) -> io::Result<Self> {
        let stream = TcpStream::from(fd);
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        // The kernel counts these in whole seconds, and gives up at the first probe past the limit.
        let probe = Duration::from_secs((timeout.as_secs() / 10).clamp(1, 120));
        let (interval, limit) = match silence {
            Silence::Ends => (probe, timeout.saturating_sub(probe).max(probe)),
            // Firewalls forget a connection that is idle for a few minutes.
            Silence::Ignored => (Duration::from_secs(60), Duration::MAX),
        };
        setsockopt(&stream, sockopt::TcpKeepIdle, &(interval.as_secs() as u32))?;
        setsockopt(&stream, sockopt::TcpKeepInterval, &(interval.as_secs() as u32))?;
        setsockopt(&stream, sockopt::KeepAlive, &true)?;
        let limit = limit.as_millis().min(i32::MAX as u128) as u32;
        setsockopt(&stream, sockopt::TcpUserTimeout, &limit)?;
        // The socket then notices soon that its link is back. Without it, a new lane does.
        let longest_pause = probe.as_millis() as libc::c_int;
        let (fd, value) = (stream.as_raw_fd(), (&raw const longest_pause).cast());
        // SAFETY: the option is one `int`.
        unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, value, 4) };
        if stays_on_this_host(&stream) {
            // BBR and CUBIC hold bytes back for a wire that is not there, until they have left
            // the cache. Every kernel has Reno, but a route may lock in another.
            let _ = setsockopt(&stream, sockopt::TcpCongestion, &"reno".into());
        }
        let _withheld = Withheld::new(stream.as_fd());
        Ok(Self { _withheld, stream, watched: None, is_aborted: false })
    }

    fn queued(&self, request: libc::Ioctl) -> Option<usize> {
        let mut bytes: libc::c_int = 0;
        // SAFETY: the requests for a queue's length write one `int`.
        let result = unsafe { libc::ioctl(self.stream.as_raw_fd(), request, &raw mut bytes) };
        (result == 0).then_some(bytes as usize)
    }
}

/// A socket that is connecting or has broken has no peer.
fn stays_on_this_host(stream: &TcpStream) -> bool {
    let (Ok(ours), Ok(theirs)) = (stream.local_addr(), stream.peer_addr()) else { return false };
    ours.ip() == theirs.ip() || theirs.ip().to_canonical().is_loopback()
}

fn message_of(spans: &[HostSpan]) -> libc::msghdr {
    // SAFETY: all zeros is a message with no address, no data and no control part.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    // A `HostSpan` is laid out like an `iovec`, and the kernel does not write to the list.
    message.msg_iov = spans.as_ptr().cast_mut().cast();
    message.msg_iovlen = spans.len() as _;
    message
}

fn bytes_moved(result: isize) -> io::Result<usize> {
    match Errno::result(result) {
        Ok(moved) => Ok(moved as usize),
        Err(Errno::EAGAIN | Errno::EINTR) => Ok(0),
        Err(cause) => Err(cause.into()),
    }
}

/// The kernel's `struct tcp_info`, which the C library declares only in part.
struct TcpInfo([u8; 232], usize);

impl TcpInfo {
    const RETRANSMITS: usize = 2;
    const PROBES: usize = 3;
    const SND_MSS: usize = 16;
    const UNACKED: usize = 24;
    const MIN_RTT: usize = 148;
    const SND_WND: usize = 228;

    fn of(socket: &TcpStream) -> Option<Self> {
        let mut bytes = [0; _];
        let (fd, mut len) = (socket.as_raw_fd(), bytes.len() as libc::socklen_t);
        let into = bytes.as_mut_ptr();
        // SAFETY: the kernel writes at most `len` bytes.
        let result = unsafe {
            libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, into as _, &raw mut len)
        };
        (result == 0).then_some(Self(bytes, len as usize))
    }

    /// `None` if this kernel is too old to have the field.
    fn word(&self, at: usize) -> Option<u32> {
        self.0[..self.1].get(at..)?.first_chunk().map(|&bytes| u32::from_ne_bytes(bytes))
    }

    fn is_window_shut(&self) -> bool {
        match self.word(Self::SND_WND) {
            Some(window) => Some(window) < self.word(Self::SND_MSS),
            None => self.word(Self::UNACKED) == Some(0),
        }
    }

    fn is_retrying(&self) -> bool {
        let tries = self.0[Self::RETRANSMITS].max(self.0[Self::PROBES]);
        // A kernel answers probes of a shut window at most twice a second, so it may skip one.
        tries > u8::from(self.is_window_shut())
    }
}

impl Socket for Tcp {
    fn now() -> Instant {
        Instant::now()
    }

    fn readable<'a>(sockets: impl Iterator<Item = &'a Self>) -> u64 {
        let ask = |it: &Self| libc::pollfd {
            fd: it.stream.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        let mut fds: SmallVec<[_; 16]> = sockets.map(ask).collect();
        // SAFETY: the list has that many entries.
        if unsafe { libc::poll(fds.as_mut_ptr(), fds.len() as _, 0) } < 0 {
            return u64::MAX;
        }
        fds.iter().rev().fold(0, |bits, fd| bits << 1 | u64::from(fd.revents != 0))
    }

    unsafe fn pull(&mut self, into: &[HostSpan]) -> io::Result<usize> {
        let (fd, flags) = (self.stream.as_raw_fd(), libc::MSG_DONTWAIT);
        // SAFETY: the caller vouches for the spans.
        let result = unsafe {
            match into {
                [span] => libc::recv(fd, span.address as _, span.len, flags),
                _ => libc::recvmsg(fd, &mut message_of(into), flags),
            }
        };
        if result == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { bytes_moved(result) }
    }

    unsafe fn push(&mut self, from: &[HostSpan]) -> io::Result<usize> {
        let (fd, flags) = (self.stream.as_raw_fd(), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        // SAFETY: the caller vouches for the spans.
        bytes_moved(unsafe {
            match from {
                [span] => libc::send(fd, span.address as _, span.len, flags),
                _ => libc::sendmsg(fd, &message_of(from), flags),
            }
        })
    }

    fn health(&self) -> Option<Health> {
        // gVisor always answers the second with 0, but refuses the first.
        self.queued(libc::SIOCOUTQNSD as libc::Ioctl)?;
        let (backlog, info) = (self.queued(libc::TIOCOUTQ)?, TcpInfo::of(&self.stream)?);
        let round_trip = info.word(TcpInfo::MIN_RTT).filter(|&us| us != u32::MAX).unwrap_or(0);
        let round_trip = Duration::from_micros(round_trip.into());
        Some(Health {
            backlog,
            is_retrying: info.is_retrying(),
            is_window_shut: info.is_window_shut(),
            round_trip,
        })
    }

    #[inline]
    fn watch(&mut self, watch: &Watch, events: EpollFlags) -> io::Result<()> {
        let (Watch(epoll, data), mut event) = (watch, EpollEvent::new(events, watch.1));
        match &self.watched {
            None if events.is_empty() => return Ok(()),
            Some((before, asked)) if (before.1, *asked) == (*data, events) => return Ok(()),
            None => epoll.add(&self.stream, event)?,
            Some(_) if events.is_empty() => epoll.delete(&self.stream)?,
            Some(_) => epoll.modify(&self.stream, &mut event)?,
        }
        self.watched = (!events.is_empty()).then(|| (watch.clone(), events));
        Ok(())
    }

    fn abort(&mut self) {
        let at_once = libc::linger { l_onoff: 1, l_linger: 0 };
        self.is_aborted = setsockopt(&self.stream, sockopt::Linger, &at_once).is_ok();
        // It fails only if the socket has ended already.
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        // Another process may hold the socket, and then closing ours would leave it in the set.
        if let Some((Watch(epoll, _), _)) = &self.watched {
            let _ = epoll.delete(&self.stream);
        }
        if !self.is_aborted {
            // An orphan that its peer never answers must not stay for as long as the limit above.
            let _ = setsockopt(&self.stream, sockopt::TcpUserTimeout, &0);
            let _ = self.stream.shutdown(Shutdown::Write);
            // Closing with unread input resets the connection, which discards unsent output. The
            // bound is above any receive buffer, and stops a peer that keeps sending.
            let _ = io::copy(&mut io::Read::take(&self.stream, 32 << 20), &mut io::sink());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use nix::sys::socket::getsockopt;

    use super::*;

    fn set_up(stream: TcpStream) -> Tcp {
        Tcp::new(stream.into(), Duration::from_secs(10), Silence::Ignored).unwrap()
    }

    #[test]
    fn both_ends_of_a_socket_within_this_host_use_reno() {
        let listener = TcpListener::bind("127.0.0.2:0").unwrap();
        let dialed = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        for socket in [dialed, listener.accept().unwrap().0].map(set_up) {
            assert_eq!(getsockopt(&socket.stream, sockopt::TcpCongestion), Ok("reno".into()));
        }
    }

    #[test]
    fn an_idle_socket_is_probed_before_firewalls_forget_it() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = set_up(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        assert_eq!(getsockopt(&socket.stream, sockopt::KeepAlive), Ok(true));
        assert!(getsockopt(&socket.stream, sockopt::TcpKeepIdle).unwrap() < 120);
    }
}

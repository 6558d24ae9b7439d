//! Vectored calls on a socket that never block and never raise a signal.

use std::{
    mem,
    net::{Shutdown, TcpStream},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use ferrolane_uct::{Error, ErrorKind, HostSpan, Result};
use nix::{
    errno::Errno,
    libc,
    sys::socket::{setsockopt, sockopt},
};

/// The most spans that the kernel takes in one call.
pub(crate) const MAX_SPANS: usize = libc::UIO_MAXIOV as usize;

/// Where frames come from.
pub(crate) trait Source {
    /// Fills the spans with what has arrived, which may be nothing. The stream's end is an error.
    ///
    /// # Safety
    /// There are at most [`MAX_SPANS`], all writable, with at least one byte in all.
    unsafe fn pull(&mut self, into: &[HostSpan]) -> Result<usize>;
}

/// Where frames go.
pub(crate) trait Sink {
    /// Takes as many bytes as there is room for, which may be none.
    ///
    /// # Safety
    /// There are at most [`MAX_SPANS`], all readable.
    unsafe fn push(&mut self, from: &[HostSpan]) -> Result<usize>;
}

pub(crate) struct Socket(TcpStream);

impl Socket {
    pub(crate) fn new(fd: OwnedFd) -> Result<Self> {
        let stream = TcpStream::from(fd);
        let set_up = || -> std::io::Result<()> {
            stream.set_nodelay(true)?;
            // Firewalls forget a connection that is idle for a few minutes. Whether the peer has
            // gone is for the layer above to say, so as many probes may fail as the kernel allows.
            setsockopt(&stream, sockopt::TcpKeepIdle, &60)?;
            setsockopt(&stream, sockopt::TcpKeepCount, &127)?;
            setsockopt(&stream, sockopt::KeepAlive, &true)?;
            if stays_on_this_host(&stream) {
                // BBR and CUBIC hold bytes back for a wire that is not there, until they have left
                // the cache. Every kernel has Reno, but a route may lock in another.
                let _ = setsockopt(&stream, sockopt::TcpCongestion, &"reno".into());
            }
            stream.set_nonblocking(true)
        };
        set_up().map_err(|cause| Error::os("set up the TCP socket", cause))?;
        Ok(Self(stream))
    }

    /// Whether the peer's kernel has all that was written. A reset then takes none of it back.
    pub(crate) fn is_acknowledged(&self) -> bool {
        // gVisor always answers the second with 0, but refuses the first.
        [libc::SIOCOUTQNSD as libc::Ioctl, libc::TIOCOUTQ].into_iter().all(|queue| {
            let mut bytes: libc::c_int = 0;
            // SAFETY: both requests write one `int`.
            unsafe { libc::ioctl(self.0.as_raw_fd(), queue, &raw mut bytes) == 0 && bytes == 0 }
        })
    }

    /// Ends the stream after what was written, even if a forked child holds the socket too.
    pub(crate) fn finish(&mut self) {
        let _ = self.0.shutdown(Shutdown::Write);
        // Closing with unread input resets the connection, which discards unsent output. The
        // bound is above any receive buffer, and stops a peer that keeps sending.
        let mut input = std::io::Read::take(&self.0, 32 << 20);
        let _ = std::io::copy(&mut input, &mut std::io::sink());
    }
}

/// A socket that has broken already has no peer, and its first use says so.
fn stays_on_this_host(stream: &TcpStream) -> bool {
    let (Ok(ours), Ok(theirs)) = (stream.local_addr(), stream.peer_addr()) else { return false };
    ours.ip() == theirs.ip() || theirs.ip().to_canonical().is_loopback()
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn message_of(spans: &[HostSpan]) -> libc::msghdr {
    // SAFETY: all zeros is a message with no address, no data and no control part.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    // A `HostSpan` is laid out like an `iovec`, and the kernel does not write to the list.
    message.msg_iov = spans.as_ptr().cast_mut().cast();
    message.msg_iovlen = spans.len() as _;
    message
}

fn bytes_moved(result: isize) -> Result<usize> {
    match Errno::result(result) {
        Ok(moved) => Ok(moved as usize),
        Err(Errno::EAGAIN | Errno::EINTR) => Ok(0),
        Err(cause @ (Errno::EFAULT | Errno::ENOMEM | Errno::ENOBUFS)) => {
            Err(Error::os("use the TCP socket", cause))
        }
        Err(cause) => {
            let message = format!("the TCP connection broke: {}", cause.desc());
            Err(Error::new(ErrorKind::PeerFailed, message))
        }
    }
}

impl Source for Socket {
    unsafe fn pull(&mut self, into: &[HostSpan]) -> Result<usize> {
        let (fd, flags) = (self.0.as_raw_fd(), libc::MSG_DONTWAIT);
        // SAFETY: the caller vouches for the spans.
        let result = unsafe {
            match into {
                [span] => libc::recv(fd, span.address as _, span.len, flags),
                _ => libc::recvmsg(fd, &mut message_of(into), flags),
            }
        };
        if result == 0 {
            return Err(Error::new(ErrorKind::PeerFailed, "the peer closed the TCP connection"));
        }
        bytes_moved(result)
    }
}

impl Sink for Socket {
    unsafe fn push(&mut self, from: &[HostSpan]) -> Result<usize> {
        let (fd, flags) = (self.0.as_raw_fd(), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        // SAFETY: the caller vouches for the spans.
        bytes_moved(unsafe {
            match from {
                [span] => libc::send(fd, span.address as _, span.len, flags),
                _ => libc::sendmsg(fd, &message_of(from), flags),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use nix::sys::socket::getsockopt;

    use super::*;

    #[test]
    fn both_ends_of_a_socket_within_this_host_use_reno() {
        let listener = TcpListener::bind("127.0.0.2:0").unwrap();
        let dialed = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        for stream in [dialed, listener.accept().unwrap().0] {
            assert!(stays_on_this_host(&stream));
            let socket = Socket::new(stream.into()).unwrap();
            assert_eq!(getsockopt(&socket, sockopt::TcpCongestion), Ok("reno".into()));
        }
    }

    #[test]
    fn an_idle_socket_is_probed_before_firewalls_forget_it() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let socket = Socket::new(stream.into()).unwrap();
        assert_eq!(getsockopt(&socket, sockopt::KeepAlive), Ok(true));
        assert!(getsockopt(&socket, sockopt::TcpKeepIdle).unwrap() < 120);
    }
}

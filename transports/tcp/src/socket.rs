//! Vectored calls on a socket that never block and never raise a signal.

use std::{
    mem,
    net::{Shutdown, TcpStream},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use ferrolane_uct::{Error, ErrorKind, HostSpan, Result};
use nix::{errno::Errno, libc};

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
        (stream.set_nodelay(true).and_then(|()| stream.set_nonblocking(true)))
            .map_err(|cause| Error::os("set up the TCP socket", cause))?;
        Ok(Self(stream))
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

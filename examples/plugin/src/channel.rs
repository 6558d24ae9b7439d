//! One end of a channel. A packet holds the header's length, the header and the payload.
//!
//! A packet is only peeked at until its payload has been read. So the socket is readable for
//! exactly as long as the channel must be reported.

use std::{
    ops::Range,
    os::fd::{AsRawFd, OwnedFd},
    sync::Arc,
};

use ferrolane_uct::{
    Channel, ChannelId, Envelope, Error, ErrorKind, HostSpan, MAX_HEADER, Posted, Result, Token,
    copy_bytes,
};
use nix::{
    errno::Errno,
    sys::{
        epoll::{Epoll, EpollEvent, EpollFlags},
        socket::{MsgFlags, recv, send},
    },
};

pub(crate) const MAX_PAYLOAD: usize = 32 << 10;
const PREFIX: usize = size_of::<u16>();

pub(crate) struct Socket {
    fd: Arc<OwnedFd>,
    id: ChannelId,
    epoll: Arc<Epoll>,
    awaits_room: bool,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    /// The part of `incoming` that is payload, and has not been read.
    unread: Range<usize>,
}

fn broken(cause: Errno) -> Error {
    Error::new(ErrorKind::PeerFailed, format!("the socket broke: {cause}"))
}

impl Socket {
    pub(crate) fn open(fd: Arc<OwnedFd>, id: ChannelId, epoll: &Arc<Epoll>) -> Result<Box<Self>> {
        epoll
            .add(&fd, EpollEvent::new(EpollFlags::EPOLLIN, id.0.into()))
            .map_err(|cause| Error::os("watch a socket", cause))?;
        let (outgoing, incoming) = (Vec::new(), vec![0; PREFIX + MAX_HEADER + MAX_PAYLOAD]);
        let epoll = epoll.clone();
        Ok(Box::new(Self { fd, id, epoll, awaits_room: false, outgoing, incoming, unread: 0..0 }))
    }

    fn await_room(&mut self, wanted: bool) -> Result<()> {
        if std::mem::replace(&mut self.awaits_room, wanted) == wanted {
            return Ok(());
        }
        let mut flags = EpollFlags::EPOLLIN;
        flags.set(EpollFlags::EPOLLOUT, wanted);
        self.epoll.modify(&self.fd, &mut EpollEvent::new(flags, self.id.0.into())).map_err(broken)
    }

    fn discard_packet(&mut self) -> Result<()> {
        self.unread = 0..0;
        recv(self.fd.as_raw_fd(), &mut [0], MsgFlags::empty()).map(drop).map_err(broken)
    }
}

impl Channel for Socket {
    unsafe fn send(&mut self, header: &[u8], payload: &[HostSpan], _: Token) -> Result<Posted> {
        self.outgoing.clear();
        self.outgoing.extend((header.len() as u16).to_ne_bytes());
        self.outgoing.extend(header);
        for span in payload.iter().filter(|span| span.len > 0) {
            // SAFETY: the caller keeps the payload readable.
            unsafe { span.append_to(&mut self.outgoing) };
        }
        let posted = match send(self.fd.as_raw_fd(), &self.outgoing, MsgFlags::MSG_NOSIGNAL) {
            Ok(_) => Posted::Done(()),
            Err(Errno::EAGAIN) => Posted::Full,
            Err(cause) => return Err(broken(cause)),
        };
        self.await_room(posted == Posted::Full)?;
        Ok(posted)
    }

    fn receive(&mut self, header: &mut [u8; MAX_HEADER]) -> Result<Option<Envelope>> {
        if !self.unread.is_empty() {
            self.discard_packet()?;
        }
        let len = match recv(self.fd.as_raw_fd(), &mut self.incoming, MsgFlags::MSG_PEEK) {
            Ok(0) => return Err(broken(Errno::EPIPE)),
            Err(Errno::EAGAIN) => return Ok(None),
            result => result.map_err(broken)?,
        };
        let header_len = usize::from(u16::from_ne_bytes([self.incoming[0], self.incoming[1]]));
        let start = PREFIX + header_len;
        if header_len > MAX_HEADER || start > len || len - start > MAX_PAYLOAD {
            return Err(Error::new(ErrorKind::Protocol, "a packet is malformed"));
        }
        header[..header_len].copy_from_slice(&self.incoming[PREFIX..start]);
        self.unread = start..len;
        if self.unread.is_empty() {
            self.discard_packet()?;
        }
        Ok(Some(Envelope { header_len, payload_len: len - start }))
    }

    unsafe fn read(&mut self, into: &[HostSpan]) -> Result<usize> {
        let before = self.unread.len();
        for span in into {
            let part = &self.incoming[self.unread.clone()][..span.len.min(self.unread.len())];
            // SAFETY: the caller vouches for the span, which is at least this long.
            unsafe { copy_bytes(part.as_ptr(), span.address as *mut u8, part.len()) };
            self.unread.start += part.len();
        }
        if before > 0 && self.unread.is_empty() {
            self.discard_packet()?;
        }
        Ok(before - self.unread.len())
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // A copy of the descriptor may live on in a ticket, and would keep it watched.
        let _ = self.epoll.delete(&self.fd);
    }
}

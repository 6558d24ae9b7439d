//! A connection's control frames, on one socket or on a stream that is encrypted and outlives sockets.

use std::{os::fd::OwnedFd, sync::Arc};

use ferrolane_net::{Silence, Stream, Tcp, Watch};
use nix::sys::epoll::EpollFlags;
use socket2::Socket;

use super::{
    control::{ControlSocket, Decoder, Delivery, encode},
    frames::Frame,
};
use crate::{
    Error, ErrorKind, Result,
    sys::{FdKind, Watched, Watcher},
    uct::Session,
};

/// The connection fails if the peer leaves this many bytes unread.
const MAX_UNREAD: u64 = 64 << 20;

pub(crate) struct ControlStream {
    stream: Stream,
    watch: Watch,
    decoder: Decoder,
}

/// The service thread gets an event whenever [`Self::receive`] or [`Self::flush`] can get further.
pub(crate) enum Control {
    Socket(Watched<ControlSocket>),
    /// It carries no descriptors.
    Stream(Box<ControlStream>),
}

impl Control {
    /// Starts a stream on a second descriptor of this TCP socket.
    pub(crate) fn start_stream(socket: &Socket, session: Session, watch: Watch) -> Result<Self> {
        let socket = socket.try_clone();
        let socket = socket.and_then(|it| Tcp::new(it.into(), session.timeout, Silence::Ends));
        let socket = socket.map_err(|cause| Error::os("set up the TCP socket", cause))?;
        let (stream, decoder) = (Stream::new(socket, session, None), Decoder::default());
        let mut this = Self::Stream(Box::new(ControlStream { stream, watch, decoder }));
        this.flush().map(|()| this)
    }

    pub(crate) fn socket(&self) -> Option<&Socket> {
        if let Self::Socket(control) = self { Some(control.socket()) } else { None }
    }

    /// [`Self::flush`] must follow any change of it.
    pub(crate) fn stream(&mut self) -> Option<&mut Stream> {
        if let Self::Stream(control) = self { Some(&mut control.stream) } else { None }
    }

    /// It takes effect by the next [`Self::flush`].
    pub(crate) fn relabel(&mut self, watcher: &Watcher, kind: FdKind, index: usize) {
        match self {
            Self::Socket(control) => control.relabel(kind, index),
            Self::Stream(control) => control.watch = watcher.for_stream(kind, index),
        }
    }

    /// Queues a frame for [`Self::flush`].
    pub(crate) fn queue(&mut self, frame: &Frame, fds: &[Arc<OwnedFd>]) {
        match self {
            Self::Socket(control) => control.queue(frame, fds),
            Self::Stream(control) => control.stream.write(&encode(frame)),
        }
    }

    /// Sends what the sockets take, and asks for an event when they will take the rest.
    pub(crate) fn flush(&mut self) -> Result<()> {
        match self {
            Self::Socket(control) => {
                let mut interest = EpollFlags::EPOLLIN;
                interest.set(EpollFlags::EPOLLOUT, !control.flush()?);
                control.set_interest(interest);
                Ok(())
            }
            Self::Stream(control) => {
                let ControlStream { stream, watch, .. } = &mut **control;
                if stream.unacknowledged() > MAX_UNREAD {
                    stream.fail(Error::new(
                        ErrorKind::Io,
                        "it has stopped reading its control frames",
                    ));
                }
                stream.flush();
                stream.watch(watch, true, true);
                stream.failure().cloned().map_or(Ok(()), Err)
            }
        }
    }

    pub(crate) fn is_flushed(&self) -> bool {
        match self {
            Self::Socket(control) => control.is_flushed(),
            Self::Stream(control) => control.stream.is_flushed(),
        }
    }

    /// The next frame among what has been read already.
    pub(crate) fn buffered(&mut self) -> Result<Option<Delivery>> {
        match self {
            Self::Socket(control) => control.buffered(),
            Self::Stream(control) => control.decoder.next(),
        }
    }

    /// The next frame, if all of it has arrived. The end of the stream is an error.
    pub(crate) fn receive(&mut self) -> Result<Option<Delivery>> {
        let ControlStream { stream, watch, decoder } = match self {
            Self::Socket(control) => return control.receive(),
            Self::Stream(control) => &mut **control,
        };
        loop {
            if let Some(delivery) = decoder.next()? {
                return Ok(Some(delivery));
            }
            let mut bytes = [0; 4096];
            stream.poll();
            let len = stream.read(&mut bytes)?;
            if len == 0 {
                stream.watch(watch, true, true);
                return Ok(None);
            }
            decoder.push(&bytes[..len], None)?;
        }
    }
}

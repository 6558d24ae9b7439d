//! Values and descriptors over a Unix socket.

use std::{
    cell::RefCell,
    io::{self, IoSlice, IoSliceMut, Read, Write},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::net::UnixStream,
    },
    sync::Arc,
};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, de::DeserializeOwned};

/// The kernel's `SCM_MAX_FD`.
const MAX_FDS: usize = 253;

thread_local! {
    /// The descriptors of the value that is being encoded or decoded.
    static IN_TRANSIT: RefCell<Vec<Arc<OwnedFd>>> = const { RefCell::new(Vec::new()) };
}

/// A descriptor that can be part of the arguments or the result of a [`Peer`](crate::Peer) call.
#[derive(Debug, Clone)]
pub struct Fd(pub Arc<OwnedFd>);

impl Serialize for Fd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let index = IN_TRANSIT.with_borrow_mut(|fds| {
            fds.push(self.0.clone());
            fds.len() - 1
        });
        index.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Fd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let index = usize::deserialize(deserializer)?;
        let fd = IN_TRANSIT.with_borrow(|fds| fds.get(index).cloned());
        fd.map(Self).ok_or_else(|| de::Error::custom("a descriptor did not arrive"))
    }
}

pub(crate) fn send(mut socket: &UnixStream, value: &impl Serialize) -> io::Result<()> {
    let encoded = postcard::to_stdvec(value);
    let fds = IN_TRANSIT.take();
    let bytes = encoded.map_err(io::Error::other)?;
    let raw: Vec<_> = fds.iter().map(AsRawFd::as_raw_fd).collect();
    let (len, rights) = (bytes.len().to_ne_bytes(), [ControlMessage::ScmRights(&raw)]);
    let flags = MsgFlags::MSG_NOSIGNAL;
    let sent = sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(&len)], &rights, flags, None)?;
    socket.write_all(&len[sent..])?;
    socket.write_all(&bytes)
}

/// Fails with [`io::ErrorKind::UnexpectedEof`] once the other end has closed.
pub(crate) fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<T> {
    let mut len = [0; size_of::<usize>()];
    let mut control = nix::cmsg_space!([RawFd; MAX_FDS]);
    let mut parts = [IoSliceMut::new(&mut len)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut control), flags)?;
    let mut fds = Vec::new();
    for control in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(raw) = control {
            // SAFETY: the kernel has just opened these for us, and nothing else knows them.
            fds.extend(raw.into_iter().map(|fd| Arc::new(unsafe { OwnedFd::from_raw_fd(fd) })));
        }
    }
    let received = message.bytes;
    socket.read_exact(&mut len[received..])?;
    let mut bytes = vec![0; usize::from_ne_bytes(len)];
    socket.read_exact(&mut bytes)?;

    IN_TRANSIT.set(fds);
    let value = postcard::from_bytes(&bytes);
    IN_TRANSIT.take();
    value.map_err(io::Error::other)
}

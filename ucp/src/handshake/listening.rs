//! The sockets on which a worker listens.

use std::{io, os::unix::fs::MetadataExt, path::PathBuf, sync::Arc, time::Duration};

use nix::sys::epoll::EpollFlags;
use slab::Slab;
use socket2::Socket;

use super::acceptor::Listener;
use crate::{
    Result,
    base::ListenerId,
    sys::{FdKind, Interfaces, Place, Watched, Watcher},
    wire::Policy,
};

/// Removes a Unix socket's file when dropped, unless another file has replaced it.
struct SocketFile {
    path: PathBuf,
    inode: u64,
}

impl SocketFile {
    fn of(place: &Place) -> Option<Self> {
        let Place::Path(path) = place else { return None };
        let path = std::path::absolute(path).ok()?;
        Some(Self { inode: path.symlink_metadata().ok()?.ino(), path })
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.path.symlink_metadata().is_ok_and(|metadata| metadata.ino() == self.inode) {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

struct Bound {
    socket: Watched<Socket>,
    listener: Arc<Listener>,
    _file: Option<SocketFile>,
}

#[derive(Default)]
pub(super) struct Listening {
    sockets: Slab<Bound>,
    paused: bool,
}

impl Listening {
    pub(super) fn open(
        &mut self,
        id: ListenerId,
        (secret, policy, timeout): (&[u8], Policy, Duration),
        sockets: Vec<(Socket, Place)>,
        (watcher, interfaces): (&Watcher, &Interfaces),
    ) -> Result<()> {
        let local_name = sockets.iter().find_map(|(_, place)| match place {
            Place::Abstract(name) => Some(*name),
            _ => None,
        });
        let places =
            interfaces.reaching(&Vec::from_iter(sockets.iter().filter_map(|it| it.1.tcp())));
        let listener =
            Arc::new(Listener { id, secret: secret.into(), local_name, places, policy, timeout });
        for (socket, place) in sockets {
            let file = SocketFile::of(&place);
            let socket = watcher.watch(socket, FdKind::Listener, self.sockets.vacant_key());
            let socket = socket.inspect_err(|_| self.close(id))?;
            self.sockets.insert(Bound { socket, listener: listener.clone(), _file: file });
        }
        Ok(())
    }

    pub(super) fn close(&mut self, id: ListenerId) {
        self.sockets.retain(|_, bound| bound.listener.id != id);
    }

    /// Accepts one connection on the socket with this index. If `accept` fails, accepting pauses.
    pub(super) fn accept(&mut self, index: usize) -> Option<(Socket, Arc<Listener>)> {
        let bound = self.sockets.get(index)?;
        match bound.socket.accept().map_err(|cause| cause.kind()) {
            Ok((socket, _)) => return Some((socket, bound.listener.clone())),
            Err(io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionAborted) => {}
            // Out of descriptors, most likely. The socket stays readable, and we must not spin.
            Err(_) => self.set_paused(true),
        }
        None
    }

    pub(super) fn is_paused(&self) -> bool {
        self.paused
    }

    /// While accepting is paused, newcomers wait in the kernel's backlog.
    pub(super) fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        let flags = if paused { EpollFlags::empty() } else { EpollFlags::EPOLLIN };
        self.sockets.iter_mut().for_each(|(_, bound)| bound.socket.set_interest(flags));
    }
}

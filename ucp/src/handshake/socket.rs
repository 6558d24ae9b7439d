//! A socket in mid-handshake, which carries a state machine's input and output and never blocks.

use std::{io, io::Read, os::fd::OwnedFd, sync::Arc, time::Duration};

use ferrolane_net::Watch;
use nix::libc::MSG_NOSIGNAL;
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use socket2::Socket;

use super::{Input, Output};
use crate::{
    Error, ErrorKind, Result,
    sys::{FdKind, Remote, UserCheck, Watcher, hung_up_early},
    wire::{Control, ControlSocket, Frame, StreamKind, out_of_turn},
};

pub(super) struct HandshakeSocket {
    control: Control,
    /// What a stream is started with.
    watch: Watch,
    timeout: Duration,
    user: UserCheck,
    /// Unknown while TCP is still connecting.
    remote: Option<Remote>,
}

/// Converts a socket's error. A network error becomes `Unreachable`, which tells the caller that
/// dialling again may work.
pub(super) fn failed(cause: io::Error) -> Error {
    match Error::os("connect", cause) {
        error if error.kind() == ErrorKind::Io => {
            Error::new(ErrorKind::Unreachable, error.to_string())
        }
        error => error,
    }
}

impl HandshakeSocket {
    pub(super) fn new(
        socket: Socket,
        (secret, timeout): (&[u8], Duration),
        watcher: &Watcher,
        (kind, index): (FdKind, usize),
    ) -> Result<Self> {
        let (user, remote) = (UserCheck::new(&socket, secret), Remote::of(&socket).ok());
        let control = Control::Socket(watcher.watch(ControlSocket::new(socket), kind, index)?);
        Ok(Self { control, watch: watcher.for_stream(kind, index), timeout, user, remote })
    }

    /// It is gone once a stream has started.
    fn socket(&self) -> Result<&Socket> {
        self.control.socket().ok_or_else(out_of_turn)
    }

    fn remote(&mut self) -> Result<Remote> {
        let remote = self.remote.map_or_else(|| Remote::of(self.socket()?), Ok)?;
        Ok(*self.remote.insert(remote))
    }

    /// Reads at most `missing` plain bytes, or a frame if that is 0. A hang-up is an error.
    pub(super) fn receive(&mut self, missing: usize) -> Result<Option<Input>> {
        if missing == 0 {
            self.control.flush()?;
            let Some(delivery) = self.control.receive()? else { return Ok(None) };
            return Ok(Some(Input::Frame(delivery, self.remote()?)));
        }
        let (mut socket, mut bytes) =
            (self.control.socket().ok_or_else(out_of_turn)?, vec![0; missing]);
        let Some(user) = self.user.verdict(socket).map_err(failed)? else { return Ok(None) };
        match socket.read(&mut bytes) {
            Ok(0) => Err(hung_up_early()),
            Ok(len) => Ok(Some(Input::Bytes(bytes[..len].into(), user))),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(cause) => Err(failed(cause)),
        }
    }

    pub(super) fn send(&mut self, output: Output) -> Result<()> {
        match output {
            // A fresh socket has room for the few bytes of the proofs.
            Output::Bytes(bytes) => {
                let sent = self.socket()?.send_with_flags(&bytes, MSG_NOSIGNAL);
                sent.map(drop).map_err(failed)
            }
            Output::LastBytes(bytes, terms) => {
                // Only the listener has any.
                let is_dialer = bytes.is_empty();
                if !is_dialer {
                    self.send(Output::Bytes(bytes))?;
                }
                if terms.has_stream {
                    self.remote()?;
                    let session = terms.session(StreamKind::Control, is_dialer, self.timeout);
                    self.control =
                        Control::start_stream(self.socket()?, session, self.watch.clone())?;
                }
                Ok(())
            }
            Output::Frame(frame) => {
                let has_pidfd = matches!(frame, Frame::Hello(_)) && self.remote()?.is_unix();
                // Linux before 5.3 has no pidfd. The peer then notices our exit when the socket
                // closes.
                let exit = has_pidfd.then(|| pidfd_open(getpid(), PidfdFlags::empty()).ok());
                self.control.queue(&frame, exit.flatten().map(Arc::new).as_slice());
                self.control.flush()
            }
        }
    }

    /// A second descriptor of the socket, for a channel.
    pub(super) fn duplicate(&self) -> Result<OwnedFd> {
        let socket = self.socket()?.try_clone();
        socket.map(OwnedFd::from).map_err(|cause| Error::os("keep a socket", cause))
    }

    /// Queues the handshake's last frame, and gives the socket up.
    pub(super) fn finish(mut self, frame: &Frame, fds: &[Arc<OwnedFd>]) -> Control {
        self.control.queue(frame, fds);
        self.control
    }
}

//! One socket with its two queues.

use ferrolane_uct::{ChannelId, Error, ErrorKind};
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};

use crate::{
    inbox::Inbox,
    outbox::{Desk, Outbox},
    socket::Socket,
};

pub(crate) struct Connection {
    pub(crate) id: ChannelId,
    pub(crate) socket: Socket,
    pub(crate) inbox: Inbox,
    pub(crate) outbox: Outbox,
    /// What epoll has reported since the last poll.
    pub(crate) reported: EpollFlags,
    /// The polls that found nothing, for as long as it counts as active.
    pub(crate) empty_polls: Option<u32>,
    watches_output: bool,
}

impl Connection {
    pub(crate) fn new(id: ChannelId, socket: Socket) -> Self {
        Self {
            id,
            socket,
            inbox: Inbox::new(),
            outbox: Outbox::default(),
            reported: EpollFlags::empty(),
            empty_polls: None,
            watches_output: false,
        }
    }

    /// Follows every use: a broken input ends the output too, and epoll watches for room exactly
    /// while output is queued.
    pub(crate) fn settle(&mut self, epoll: &Epoll, key: usize, desk: &mut Desk) {
        if let Some(failure) = self.inbox.failure() {
            self.outbox.fail(failure, desk);
        }
        if self.watches_output == self.outbox.is_empty() {
            self.watches_output = !self.watches_output;
            let mut flags = EpollFlags::EPOLLIN;
            flags.set(EpollFlags::EPOLLOUT, self.watches_output);
            if let Err(cause) = epoll.modify(&self.socket, &mut EpollEvent::new(flags, key as u64))
            {
                self.outbox.fail(&Error::os("watch the TCP socket", cause), desk);
            }
        }
    }

    /// Writes what the socket takes without waiting, and fails the sends that are left.
    pub(crate) fn close(mut self, epoll: &Epoll, desk: &mut Desk) {
        self.outbox.flush(&mut self.socket, desk);
        self.outbox.fail(&Error::new(ErrorKind::Closed, "the channel was closed"), desk);
        // A forked child may hold the socket, and then closing ours would leave it in the set.
        let _ = epoll.delete(&self.socket);
        self.socket.finish();
    }
}

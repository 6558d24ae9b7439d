//! One stream with its two queues.

use std::mem;

use ferrolane_net::{Stream, Watch};
use ferrolane_uct::{ChannelId, Error, ErrorKind, Event};
use nix::sys::epoll::EpollFlags;

use crate::{inbox::Inbox, outbox::Outbox};

/// A socket in an epoll set costs each arriving packet a callback. So it leaves the set after this
/// many direct polls, which a caller that sleeps between messages does not reach.
const UNWATCH_AFTER: u32 = 256;

pub(crate) struct Connection {
    pub(crate) id: ChannelId,
    pub(crate) stream: Stream,
    pub(crate) inbox: Inbox,
    pub(crate) outbox: Outbox,
    /// What epoll has reported since the last poll.
    pub(crate) reported: EpollFlags,
    /// The polls that found nothing, for as long as it counts as active.
    pub(crate) empty_polls: Option<u32>,
    /// The polls in a row that asked the sockets directly, with no sleep between them.
    pub(crate) direct_polls: u32,
    /// It is among those that the next tick concerns.
    pub(crate) is_ticking: bool,
    watch: Watch,
}

impl Connection {
    pub(crate) fn new(id: ChannelId, stream: Stream, watch: Watch) -> Self {
        Self {
            id,
            stream,
            inbox: Inbox::new(),
            outbox: Outbox::default(),
            reported: EpollFlags::empty(),
            empty_polls: None,
            direct_polls: 0,
            is_ticking: false,
            watch,
        }
    }

    /// Whether there is something to read that no socket will announce.
    #[inline]
    pub(crate) fn has_input(&self) -> bool {
        self.inbox.is_ready() || self.stream.has_input() || self.stream.failure().is_some()
    }

    /// Sends what has been waiting for company: held messages, and the word that a payload is here.
    #[inline]
    pub(crate) fn release_held(&mut self) -> bool {
        let wrote = self.outbox.is_holding() && self.outbox.flush(&mut self.stream);
        if self.inbox.take_long_payload() {
            self.stream.acknowledge();
        }
        wrote
    }

    /// Follows every use: it reports what has ended, and has epoll watch what it should.
    #[inline]
    pub(crate) fn settle(&mut self, events: &mut Vec<Event>) {
        if let Some(failure) = self.inbox.failure() {
            self.stream.fail(failure.clone());
        }
        self.stream.watch(&self.watch, self.direct_polls < UNWATCH_AFTER, false);
        self.outbox.complete(self.stream.released(), events);
        if let Some(failure) = self.stream.failure() {
            self.outbox.fail(failure, events);
        }
        if !self.stream.events().is_empty() {
            let news = mem::take(self.stream.events()).into_iter();
            events.extend(news.map(|event| Event::Lanes(self.id, Box::new(event))));
        }
    }

    /// Writes what the sockets take without waiting, and fails the sends that are left.
    pub(crate) fn close(mut self, events: &mut Vec<Event>) {
        self.stream.acknowledge();
        self.outbox.flush(&mut self.stream);
        self.stream.fail(Error::new(ErrorKind::Closed, "the channel was closed"));
        self.stream.events().clear();
        self.settle(events);
    }
}

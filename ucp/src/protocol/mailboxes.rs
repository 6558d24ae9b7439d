//! Where messages and receives wait for each other: one matcher for each [`Space`].

use super::{
    Arrival, Posted, Space,
    handlers::Handlers,
    matcher::{Matcher, Pattern, PostedId},
};
use crate::{Received, storage::Held};

type Mailbox = Matcher<Posted, Box<Arrival>>;

#[derive(Default)]
pub(crate) struct Mailboxes {
    pub(super) tagged: Mailbox,
    /// The receives of these two have no buffer: they end with the message itself.
    notifications: Mailbox,
    /// By id.
    pub(super) active: Vec<Option<Box<Mailbox>>>,
    /// Those that have been received, for the next ones to reuse.
    #[expect(clippy::vec_box, reason = "the boxes are what is reused")]
    pub(super) spare: Vec<Box<Arrival>>,
    /// The host buffer of the last receive. The next one often has the same, and then needs no
    /// counting of references. Housekeeping lets go of it.
    pub last_buffer: Option<Held>,
    pub(super) handlers: Handlers,
}

impl Mailboxes {
    #[inline(always)]
    pub(super) fn of(&mut self, space: Space) -> &mut Mailbox {
        match space {
            Space::Tagged => &mut self.tagged,
            Space::Notifications => &mut self.notifications,
            Space::Active(id) => {
                let id = usize::from(id);
                if id >= self.active.len() {
                    self.active.resize_with(id + 1, || None);
                }
                self.active[id].get_or_insert_default()
            }
        }
    }

    pub(crate) fn withdraw(&mut self, space: Space, posted: PostedId) {
        self.of(space).withdraw(posted);
    }

    pub(crate) fn probe(&mut self, pattern: &Pattern) -> Option<Received> {
        self.tagged.peek_message(pattern).map(|arrival| arrival.summary())
    }

    #[inline]
    pub(crate) fn needs_dispatcher(&self) -> bool {
        self.handlers.needs_dispatcher()
    }
}

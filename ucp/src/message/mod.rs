//! The protocols of tagged messages, active messages and notifications.
//!
//! An eager message carries its data. In a rendezvous the sender only says that it is ready to send
//! (RTS), and the receiver gets the data from the sender's buffer once a receive has matched.
//!
//! | File | Its part |
//! |---|---|
//! | `send`, `backlog` | The sender's side, and the messages that wait for credit or a stream. |
//! | `receive` | The receiver's side, up to the match. |
//! | `matched` | The state machine of a receive that has its message, which includes the rendezvous. |
//! | `give_up`, `guards` | Putting that message back, and protecting it until then. |
//! | `mailboxes`, `matcher` | The receives and messages that wait for each other. |
//! | `handlers` | The messages that wait for a handler. |
//! | `orphans` | The bound on the unread messages of peers that have gone. |

mod backlog;
mod give_up;
mod guards;
mod handlers;
mod mailboxes;
mod matched;
mod matcher;
mod orphans;
mod receive;
mod send;
pub(crate) use handlers::{Dispatcher, Handler};
pub(crate) use mailboxes::PostedReceive;
pub(crate) use matcher::Pattern;
pub(crate) use receive::{Landed, Receiver};
pub(crate) use send::{Outgoing, Sender};

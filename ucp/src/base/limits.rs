//! The sizes on which several layers, or both ends of a connection, must agree.

/// The size of a staging buffer, and the most payload in one message.
pub(crate) const FRAGMENT: usize = 1 << 20;

/// The same for a long transfer over a channel with lanes. Its threads all meet at the end of each
/// payload, and would spend a third of their time on that with shorter ones.
pub(crate) const LONG_FRAGMENT: usize = 4 << 20;

/// How many fragments a pipeline has in flight.
pub(crate) const DEPTH: usize = 8;

/// The most data that travels in a message's header.
pub(crate) const MAX_INLINE: usize = 256;

/// The smallest window of credit. It has room for the longest header, beside the credit that the
/// receiver has not returned yet.
pub(crate) const MIN_MESSAGE_WINDOW: usize = 64 << 10;

/// The longest notification, and the longest header of an active message.
pub const MAX_HEADER: usize = 8 << 10;

/// Tagged messages, active messages and notifications have a window of credit each.
pub(crate) const WINDOWS: usize = 3;

/// The most requests that a connection may have unanswered.
pub(crate) const CREDITS: usize = 256;

/// The most pieces in a copy that is handed to the peer. The copy travels as one request so that it
/// is one launch, since on a busy device each launch waits for a kernel to end. Describing more
/// pieces would take longer than a time slice.
pub(crate) const MAX_HANDED_PIECES: usize = 1 << 15;

/// About what the receiver spends on keeping a message, beside its bytes.
const OVERHEAD: usize = 192;

/// How far active messages may exceed their window, for all ids together. It is enough for 256 ids
/// with the longest header, or 11,000 with no header.
pub(crate) const OVERDRAFT: usize = 256 * (OVERHEAD + MAX_HEADER);

/// The credit that a message of this many bytes takes.
#[inline]
pub(crate) fn charge_for(bytes: usize) -> usize {
    OVERHEAD + bytes
}

/// Cache entries and pools are released after this many rounds of housekeeping without a use, which
/// is within a second.
pub(crate) const IDLE_ROUNDS: u8 = 4;

/// With more unanswered requests than this, the caller is posting a window and will poll soon.
pub(crate) const PROMPT_REQUESTS: usize = 2;

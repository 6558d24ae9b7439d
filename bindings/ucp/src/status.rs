//! UCX's statuses for our errors. A status has no room for the cause, so that is printed.

use std::{collections::BTreeSet, fmt::Display};

use ferrolane::{Error, ErrorKind};
use parking_lot::Mutex;

use crate::abi::*;

/// A status that is an error.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Failure(pub ucs_status_t);

pub(crate) type Result<T = (), E = Failure> = std::result::Result<T, E>;

/// A program that fails in ever new words falls silent after this many.
const MOST_WARNINGS: usize = 256;

pub(crate) fn warn_once(text: impl Display) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let (text, mut said) = (text.to_string(), SAID.lock());
    if said.len() < MOST_WARNINGS && said.insert(text.clone()) {
        ferrolane::warn(&text);
    }
}

impl Failure {
    #[cold]
    pub(crate) fn invalid(why: impl Display) -> Self {
        warn_once(why);
        Self(UCS_ERR_INVALID_PARAM)
    }

    #[cold]
    pub(crate) fn unsupported(what: impl Display) -> Self {
        warn_once(format_args!("Ferrolane's libucp does not support {what}"));
        Self(UCS_ERR_UNSUPPORTED)
    }

    pub(crate) fn pointer(self) -> ucs_status_ptr_t {
        std::ptr::without_provenance_mut(self.0 as usize)
    }
}

impl From<Error> for Failure {
    /// Prints the cause, unless clients handle this kind of error in the normal course of things.
    #[cold]
    fn from(error: Error) -> Self {
        let (status, is_routine) = match error.kind() {
            ErrorKind::Truncated => (UCS_ERR_MESSAGE_TRUNCATED, true),
            ErrorKind::Cancelled => (UCS_ERR_CANCELED, true),
            ErrorKind::Rejected => (UCS_ERR_REJECTED, true),
            ErrorKind::Closed | ErrorKind::PeerFailed => (UCS_ERR_CONNECTION_RESET, true),
            ErrorKind::Unreachable => (UCS_ERR_UNREACHABLE, true),
            _ if error.raw_os_error() == Some(libc::EADDRINUSE) => (UCS_ERR_BUSY, true),
            ErrorKind::Config | ErrorKind::InvalidArgument => (UCS_ERR_INVALID_PARAM, false),
            ErrorKind::StaleKey => (UCS_ERR_INVALID_ADDR, false),
            ErrorKind::OutOfRange => (UCS_ERR_OUT_OF_RANGE, false),
            ErrorKind::PermissionDenied => (UCS_ERR_REJECTED, false),
            ErrorKind::OutOfResources => (UCS_ERR_NO_MEMORY, false),
            ErrorKind::NoPath => (UCS_ERR_UNREACHABLE, false),
            ErrorKind::Timeout => (UCS_ERR_TIMED_OUT, false),
            _ => (UCS_ERR_IO_ERROR, false),
        };
        if !is_routine {
            warn_once(error);
        }
        Self(status)
    }
}

pub(crate) fn status_of(result: Result) -> ucs_status_t {
    result.map_or_else(|failure| failure.0, |()| UCS_OK)
}

pub(crate) fn result_of(status: ucs_status_t) -> Result {
    if status < UCS_OK { Err(Failure(status)) } else { Ok(()) }
}

/// The status that a call's pointer stands for. A request is in progress.
pub(crate) fn status_in(pointer: ucs_status_ptr_t) -> ucs_status_t {
    let is_status = (UCS_ERR_LAST.into()..=0).contains(&(pointer.addr() as isize));
    if is_status { pointer.addr() as ucs_status_t } else { UCS_INPROGRESS }
}

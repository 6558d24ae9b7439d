//! The one error type of every layer.

use std::{fmt, io, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Refusal, by_name::Named};

/// The result of a Ferrolane call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs to match on. The [`Error`]'s text has the details.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting has a wrong name or value.
    Config,
    /// An argument is malformed, or does not go with the others.
    InvalidArgument,
    /// A range or an index lies outside its memory.
    OutOfRange,
    /// The key or the mapping does not allow this access, or the peer refused our secret.
    PermissionDenied,
    /// The key was revoked, or its owner never issued it.
    StaleKey,
    /// Memory, pinned memory or descriptors ran out.
    OutOfResources,
    /// No transport can do this, or strict mode forbids the ones that can.
    NoPath,
    /// Nobody answered at the address.
    Unreachable,
    /// The peer died, or the connection to it broke.
    PeerFailed,
    /// The endpoint or the worker was closed.
    Closed,
    /// The time ran out. The operation itself goes on.
    Timeout,
    /// The operation was cancelled.
    Cancelled,
    /// A message was longer than the buffer that was to receive it.
    Truncated,
    /// The receiver declined the message.
    Rejected,
    /// The peer sent something that the protocol does not allow.
    Protocol,
    /// The GPU or its driver reported an error.
    Device,
    /// The operating system reported an error.
    Io,
}

impl Named for ErrorKind {
    const OTHER: Self = Self::Io;

    fn name(&self) -> impl fmt::Display {
        format!("{self:?}")
    }
}

/// An error that names its cause. It is one pointer wide and cheap to clone.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Error(Arc<Details>);

#[derive(PartialEq, Serialize, Deserialize)]
struct Details {
    #[serde(with = "crate::by_name")]
    kind: ErrorKind,
    message: String,
    refusal: Option<Refusal>,
    /// It stays in this process.
    #[serde(skip)]
    errno: Option<i32>,
}

impl Error {
    /// An error of this kind with this text.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), refusal: None, errno: None }))
    }

    /// A failed system call. `action` completes "cannot ...".
    #[cold]
    pub fn os(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        const ENFILE: i32 = 23;
        const EMFILE: i32 = 24;
        let cause = cause.into();
        let kind = match (cause.kind(), cause.raw_os_error()) {
            (io::ErrorKind::OutOfMemory | io::ErrorKind::StorageFull, _)
            | (_, Some(ENFILE | EMFILE)) => ErrorKind::OutOfResources,
            _ => ErrorKind::Io,
        };
        let message = format!("cannot {action}: {cause}");
        Self(Arc::new(Details { kind, message, refusal: None, errno: cause.raw_os_error() }))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Why a path was refused, if that is what this error reports.
    pub fn refusal(&self) -> Option<&Refusal> {
        self.0.refusal.as_ref()
    }

    /// The `errno`, if this reports a failed system call of this process.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.errno
    }

    /// The same error, with `context` in front of its text.
    #[cold]
    #[must_use]
    pub fn context(&self, context: impl fmt::Display) -> Self {
        let message = format!("{context}: {}", self.0.message);
        Self(Arc::new(Details { message, refusal: self.0.refusal.clone(), ..*self.0 }))
    }
}

/// An operation that fails with a refusal is tried again on the next path.
impl From<Refusal> for Error {
    #[cold]
    fn from(refusal: Refusal) -> Self {
        let (kind, message) = (ErrorKind::NoPath, refusal.to_string());
        Self(Arc::new(Details { kind, message, refusal: Some(refusal), errno: None }))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {}

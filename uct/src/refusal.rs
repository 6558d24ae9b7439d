//! Why a transport is not used.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, by_name::Named};

/// The stable cause of a [`Refusal`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// The settings exclude it.
    Disabled,
    /// It does not offer this operation for these memory types.
    Unsupported,
    /// The job needs host memory, which it cannot access.
    NoHostMemory,
    /// One side has no driver or no device.
    NoDevice,
    /// The peer is on another host.
    OtherHost,
    /// The peer is another process.
    OtherProcess,
    /// The peer does not offer it.
    NotOnPeer,
    /// It passes descriptors, and the peers share no Unix socket.
    NoUnixSocket,
    /// The kernel forbids it.
    PermissionDenied,
    /// This GPU cannot map the memory of that one.
    NoPeerAccess,
    /// The memory cannot be shared with another process.
    NotExportable,
    /// The host memory is pageable, so a device cannot reach it.
    NotPinned,
    /// It would wake a GPU that this process has not used.
    DeviceNotInUse,
    /// Nothing can copy between this memory type and host memory.
    NoCopier,
    /// A call that it depends on failed.
    Failed,
    /// Another path is cheaper at every size.
    Slower,
    /// The file is no plugin.
    NotAPlugin,
    /// The plugin was built for another version of the ABI.
    WrongVersion,
    /// Another transport has the plugin's name.
    DuplicateName,
    /// A library that it needs is missing or too old.
    NoLibrary,
    /// It would only imitate its direct path, through host memory.
    CompatMode,
    /// It does not accept this file.
    FileRefused,
    /// It needs a call of the GPU's driver, which is blocked until a waiting stream goes on.
    DriverBlocked,
    /// It crosses a network in the clear, and the settings demand encryption.
    Unencrypted,
}

impl Reason {
    /// The code that `explain` prints and scripts match on.
    pub fn code(self) -> &'static str {
        match self {
            Self::Disabled => "disabled",
            Self::Unsupported => "unsupported",
            Self::NoHostMemory => "no_host_memory",
            Self::NoDevice => "no_device",
            Self::OtherHost => "other_host",
            Self::OtherProcess => "other_process",
            Self::NotOnPeer => "not_on_peer",
            Self::NoUnixSocket => "no_unix_socket",
            Self::PermissionDenied => "permission_denied",
            Self::NoPeerAccess => "no_peer_access",
            Self::NotExportable => "not_exportable",
            Self::NotPinned => "not_pinned",
            Self::DeviceNotInUse => "device_not_in_use",
            Self::NoCopier => "no_copier",
            Self::Failed => "failed",
            Self::Slower => "slower",
            Self::NotAPlugin => "not_a_plugin",
            Self::WrongVersion => "wrong_version",
            Self::DuplicateName => "duplicate_name",
            Self::NoLibrary => "no_library",
            Self::CompatMode => "compat_mode",
            Self::FileRefused => "file_refused",
            Self::DriverBlocked => "driver_blocked",
            Self::Unencrypted => "unencrypted",
        }
    }
}

impl Named for Reason {
    const OTHER: Self = Self::Failed;

    fn name(&self) -> impl fmt::Display {
        self.code()
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.code())
    }
}

/// A "no" with its reason. Unlike an [`Error`] it fails nothing: the next candidate takes over.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Refusal {
    /// The stable cause. One that only a peer's later release knows is [`Reason::Failed`].
    #[serde(with = "crate::by_name")]
    pub reason: Reason,
    /// What is the matter, in words.
    pub message: String,
    /// What the user can change, if anything.
    pub remedy: Option<String>,
}

impl Refusal {
    /// A refusal with no remedy.
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), remedy: None }
    }

    /// Adds what the user can change.
    #[must_use]
    pub fn with_remedy(mut self, remedy: impl Into<String>) -> Self {
        self.remedy = Some(remedy.into());
        self
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        error.refusal().cloned().unwrap_or_else(|| Self::new(Reason::Failed, error.to_string()))
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}]", self.message, self.reason)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "; {remedy}"))
    }
}

impl std::error::Error for Refusal {}

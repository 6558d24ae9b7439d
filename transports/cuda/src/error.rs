//! The driver's errors in the contract's terms.

use std::fmt::Display;

use ferrolane_cuda as cuda;
use ferrolane_uct::{Error, ErrorKind, Reason, Refusal, Result};

/// Says what a failed call was for. `action` completes "cannot ...".
pub(crate) trait Cannot<T> {
    fn cannot(self, action: impl Display) -> Result<T>;
}

impl<T> Cannot<T> for cuda::Result<T> {
    fn cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| device_error(action, &cause))
    }
}

#[cold]
pub(crate) fn device_error(action: impl Display, cause: &cuda::Error) -> Error {
    let kind = match cause {
        cuda::Error::NoSuchDevice { .. } => ErrorKind::InvalidArgument,
        _ if cause.is_out_of_memory() => ErrorKind::OutOfResources,
        _ => ErrorKind::Device,
    };
    Error::new(kind, format!("cannot {action}: {cause}"))
}

pub(crate) fn no_device(cause: cuda::Error) -> Refusal {
    Refusal::new(Reason::NoDevice, cause.to_string())
}

pub(crate) fn damaged(what: &str) -> Refusal {
    Refusal::new(Reason::Failed, format!("the {what} is damaged, or from a later release"))
}

//! Tells a peer that cannot be reached from one that is busy.
//!
//! Providers connect at the first operation, and until that succeeds they say to try again, for
//! ever if a firewall is in the way.

use std::{
    fmt::Display,
    time::{Duration, Instant},
};

use ferrolane_uct::{Reason, Refusal, Result};

use crate::fabric::Code;

/// How soon an operation that the provider had no room for is tried again. Room wakes nobody.
pub(crate) const RETRY: Duration = Duration::from_micros(200);

/// How long a lack of descriptors or memory for a connection is waited out.
const SHORTAGE: Duration = Duration::from_secs(1);

/// How far the connection from one of our ports to one of a peer's has come.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) enum ConnectState {
    #[default]
    Untried,
    TryingSince(Instant),
    Made,
}

impl ConnectState {
    /// Takes the provider's answer to an operation, and returns whether the provider accepted it.
    #[inline]
    pub(crate) fn record_attempt(
        &mut self,
        answer: Result<(), Code>,
        timeout: Duration,
    ) -> Result<bool> {
        match (answer, *self) {
            (Ok(()), _) => *self = Self::Made,
            (Err(Code::AGAIN), Self::Made) => {}
            (Err(code), Self::Made) => return Err(code.in_transit()),
            (Err(_), Self::Untried) => *self = Self::TryingSince(Instant::now()),
            (Err(code), Self::TryingSince(start))
                if code.is_exhaustion() && start.elapsed() > SHORTAGE =>
            {
                return Err(code.cannot("connect"));
            }
            (Err(code), Self::TryingSince(start)) if start.elapsed() > timeout => {
                return Err(unreachable(code, timeout).into());
            }
            (Err(_), Self::TryingSince(_)) => {}
        }
        Ok(answer.is_ok())
    }
}

#[cold]
pub(crate) fn unreachable(cause: impl Display, timeout: Duration) -> Refusal {
    Refusal::new(
        Reason::Failed,
        format!("libfabric did not reach the peer within {timeout:?}: {cause}"),
    )
    .with_remedy("check FERROLANE_OFI_DEVICES on both sides, and any firewall between them")
}

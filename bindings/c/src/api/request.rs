//! Operations in flight.

use std::time::{Duration, Instant};

use ferrolane::Result;

use super::*;
use crate::{
    arguments::array_mut,
    boundary::{free, guard, named, required},
    pending::AnyPending,
};

/// An operation that has not ended yet. Null stands for one that has.
pub struct fl_request(pub(crate) AnyPending);

/// A time-out that never comes.
pub const FL_FOREVER: i64 = -1;

pub(super) fn duration(timeout_ns: i64) -> Duration {
    u64::try_from(timeout_ns).map_or(Duration::MAX, Duration::from_nanos)
}

#[inline]
fn advance(slot: &mut Option<Box<fl_request>>, timeout: Option<Duration>) -> Result<()> {
    let Some(request) = slot else { return Ok(()) };
    let (has_ended, result) = request.0.get().advance(timeout);
    if has_ended {
        *slot = None;
    }
    result
}

/// Polls the worker once. If the operation has ended, this stores its result, frees the request,
/// sets `*request` to null and gives the operation's status. Otherwise it gives `FL_OK`.
#[no_mangle]
pub extern "C" fn fl_request_test(request: Option<&mut Option<Box<fl_request>>>) -> fl_status {
    guard(|| advance(required!(request), None))
}

/// Like `fl_request_test`, but waits: polling at first, and then asleep. If the time runs out it
/// gives `FL_ERROR_TIMEOUT`, `*request` stays, and the operation goes on. A negative time is for
/// ever.
#[no_mangle]
pub extern "C" fn fl_request_wait(
    request: Option<&mut Option<Box<fl_request>>>,
    timeout_ns: i64,
) -> fl_status {
    guard(|| advance(required!(request), Some(duration(timeout_ns))))
}

/// Waits for each of them, within one time-out. It stops at the first that fails, and leaves those
/// that have not ended for another call.
#[no_mangle]
pub unsafe extern "C" fn fl_request_wait_all(
    requests: *mut Option<Box<fl_request>>,
    count: usize,
    timeout_ns: i64,
) -> fl_status {
    guard(|| {
        let started = (timeout_ns > 0).then(Instant::now);
        // SAFETY: the caller lends the array, whose items are null or its own requests.
        let requests = unsafe { array_mut(named!(requests), count) }?;
        let mut late = Ok(());
        for request in requests.iter_mut().filter(|request| request.is_some()) {
            let spent = started.map_or(Duration::ZERO, |started| started.elapsed());
            match advance(request, Some(duration(timeout_ns).saturating_sub(spent))) {
                // The wait times out on each of the rest too, so that freeing them loses nothing.
                timed_out if request.is_some() => late = late.and(timed_out),
                ended => ended?,
            }
        }
        late
    })
}

/// Asks it to end early, with `FL_ERROR_CANCELLED`. Wait for it still: once it has ended, no more
/// of its bytes land. This withdraws an unmatched receive, and what has not been started of a put,
/// a get or an atomic.
#[no_mangle]
pub extern "C" fn fl_request_cancel(request: Option<&mut Option<Box<fl_request>>>) -> fl_status {
    guard(|| {
        required!(request).iter_mut().for_each(|request| request.0.get().cancel());
        Ok(())
    })
}

/// The operation goes on, but stores no result. A notification, an active message or a connection
/// that it waited for is kept for the next call. So is a tagged message or a signal, if a wait for
/// this request has timed out and it holds no stream.
#[no_mangle]
pub extern "C" fn fl_request_free(request: Option<Box<fl_request>>) {
    free(request);
}

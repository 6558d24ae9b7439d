//! Finds the context and the stream of an operation, and checks that its buffers suit them.

use ferrolane::Result;
use ferrolane_cuda::{Allocation, Context, Driver, Event, Stream};

use super::{Gpu, wait_for};
use crate::{
    error::{OnGpu, invalid},
    job::{Buffers, Span},
    mesh::Mesh,
};

/// Where an operation's arguments are. Finding this out changes nothing.
pub(crate) struct GpuLocation {
    pub(super) context: Context,
    pub(super) stream: Option<Stream>,
    pub capturing: bool,
}

impl GpuLocation {
    pub(crate) fn of(
        buffers: Buffers<'_>,
        stream: Option<ferrolane::Stream>,
        in_use: Option<&Gpu>,
    ) -> Result<Self> {
        let driver = Driver::init().on_gpu()?;
        let locate =
            |(name, span): (_, Span<'_>)| match Allocation::at(driver, span.address()).on_gpu()? {
                Some(allocation) => Ok((name, allocation)),
                None => Err(invalid(format!("the {name} has been freed, or its GPU was reset"))),
            };
        let allocations = buffers.in_use().map(locate).collect::<Result<Vec<_>>>()?;
        let handle = stream.map(ferrolane::Stream::as_raw);
        // SAFETY: whoever made the `ferrolane::Stream` vouches for the handle.
        let borrow = |handle| unsafe { Stream::borrow(driver, handle) };
        let named =
            handle.filter(|&it| it > Stream::PER_THREAD).map(borrow).transpose().on_gpu()?;
        let context = match (in_use, &named) {
            (Some(gpu), _) => gpu.stream.context().clone(),
            (None, Some(stream)) => stream.context().clone(),
            (None, None) => context_of(&allocations[0].1)?,
        };
        for (name, allocation) in allocations {
            if let Some(device) = allocation.device.filter(|&device| device != context.device()) {
                let (found, ours) = (device.ordinal(), context.device().ordinal());
                return Err(invalid(format!(
                    "the {name} is on GPU {found}, but the group works on GPU {ours}"
                )));
            }
        }
        if named.is_some_and(|stream| *stream.context() != context) {
            return Err(invalid("the stream is not of the CUDA context that the group works in"));
        }
        // SAFETY: as above, and the stream is of this context or is a default one.
        let stream = handle.map(|handle| unsafe { Stream::borrow_in(&context, handle) });
        let capturing =
            stream.as_ref().map(Stream::capture).transpose().on_gpu()?.flatten().is_some();
        Ok(Self { context, stream, capturing })
    }

    /// Waits for the work that its stream has been given so far.
    pub(crate) fn catch_up(&self, mesh: &Mesh) -> Result<()> {
        let Some(stream) = &self.stream else { return Ok(()) };
        let event = Event::new(&self.context).on_gpu()?;
        event.record(stream).on_gpu().and_then(|()| wait_for(mesh, &event))
    }
}

fn context_of(allocation: &Allocation) -> Result<Context> {
    // SAFETY: the caller's buffer keeps the allocation alive.
    match (unsafe { allocation.context() }.on_gpu()?, allocation.device) {
        (Some(context), _) => Ok(context),
        (None, Some(device)) => device.primary_context().on_gpu(),
        (None, None) => Err(invalid("the memory is on a GPU that this process does not see")),
    }
}

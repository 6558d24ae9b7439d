//! A plan as the calls that are enqueued for it.

use std::{collections::BTreeMap, sync::Arc};

use ferrolane::Result;
use ferrolane_cuda::{Context, Event, MemOps, Stream};

use super::{
    flags::{Flag, FlagValue, Reservation},
    kernels::{Kernels, Launch},
};
use crate::{error::OnGpu, plan::Step};

/// The flags that a plan could use, by peer.
#[derive(Default)]
pub(crate) struct Handshakes {
    pub(super) reservation: Option<Reservation>,
    pub(super) senders: BTreeMap<usize, Flag>,
    pub(super) receivers: BTreeMap<usize, Flag>,
}

pub(crate) struct Program {
    before_writing: MemOps,
    writes: Vec<Launch>,
    after_writing: MemOps,
    before_unpacking: MemOps,
    unpacking: Vec<Launch>,
    /// Marks the end of its last run outside a graph.
    pub(super) end: Arc<Event>,
    _reservation: Option<Reservation>,
}

impl Program {
    pub(super) fn new(
        context: &Context,
        Handshakes { reservation, senders, receivers }: Handshakes,
        sends: &[Step],
        receives: &[Step],
    ) -> Result<Self> {
        let in_use = |flags: BTreeMap<usize, Flag>, steps: &[Step]| {
            let is_mapped = |peer| steps.iter().any(|it| it.peer == peer && it.message.is_none());
            Vec::from_iter(flags.into_iter().filter(|it| is_mapped(it.0)).map(|it| it.1))
        };
        let launches = |steps: &[Step]| Launch::all(steps.iter().flat_map(|step| &step.movement));
        let [mut before_writing, mut after_writing, mut before_unpacking] =
            <[MemOps; 3]>::default();
        for sender in in_use(senders, receives) {
            sender.set(FlagValue::Ready, &mut before_writing);
            sender.wait_for(FlagValue::Done, &mut before_unpacking);
        }
        for receiver in in_use(receivers, sends) {
            receiver.wait_for(FlagValue::Ready, &mut before_writing);
            receiver.set(FlagValue::Done, &mut after_writing);
        }
        before_writing.check(context.device()).on_gpu()?;
        before_unpacking.check(context.device()).on_gpu()?;
        Ok(Self {
            before_writing,
            writes: launches(sends)?,
            after_writing,
            before_unpacking,
            unpacking: launches(receives)?,
            end: Event::new(context).on_gpu()?.into(),
            _reservation: reservation,
        })
    }

    /// # Safety
    /// Its boxes and flags stay valid until `stream`, which is of their context, has passed this.
    pub(super) unsafe fn send(&self, kernels: &Kernels, stream: &Stream) -> Result<()> {
        // SAFETY: the caller vouches for all three.
        unsafe {
            stream.submit(&self.before_writing).on_gpu()?;
            kernels.launch(stream, &self.writes)?;
            stream.submit(&self.after_writing).on_gpu()
        }
    }

    /// # Safety
    /// As for [`Self::send`].
    pub(super) unsafe fn receive(&self, kernels: &Kernels, stream: &Stream) -> Result<()> {
        // SAFETY: the caller vouches for both.
        unsafe {
            stream.submit(&self.before_unpacking).on_gpu()?;
            kernels.launch(stream, &self.unpacking)
        }
    }
}

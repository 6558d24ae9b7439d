//! Takes one test at one size from allocation to verification.

use anyhow::{Context as _, Result};
use ferrolane::{Counters, PathCount};
use ferrolane_cuda::{DeviceMemory, Stream};
use indicatif::ProgressBar;

use super::{
    Role, Side, Spec, Wire,
    meter::{self, Length, Meter, Timing},
};
use crate::{cli::PerfArgs, control::Order, link::Link, memory};

pub(super) struct Outcome {
    pub(super) iterations: u64,
    pub(super) timing: Timing,
    /// The path that carried the most bytes of the timed part.
    pub(super) path: PathCount,
    /// What is wrong with the bytes that arrived, if anything.
    pub(super) fault: Option<String>,
}

pub(super) fn measure(
    link: &Link,
    spec: Spec,
    args: &PerfArgs,
    bar: &ProgressBar,
) -> Result<Outcome> {
    // The peer goes first, so that a test past its limit is refused before anything is allocated.
    link.send(&Order::Prepare(spec))?;
    let key = link.exposed()?;
    let wire = Wire { worker: &link.worker, endpoint: &link.endpoint, channel: link.channel };
    let mut side = Side::new(&link.context, wire, spec, Role::Initiator)?;
    key.iter().try_for_each(|key| side.import(key))?;
    side.key().into_iter().try_for_each(|key| link.call(&Order::Import(key)))?;
    let claim = (!spec.memory.local.is_host()).then(GpuClaim::new).transpose()?;

    if args.busy_peer {
        link.call(&Order::Compute)?;
    }

    let meter = meter::warm_up(spec.window, Length::of(args), |meter| {
        if spec.test.reads_buffers() {
            reset(link, &mut side)?;
        }
        run(link, &side, meter)
    })?;
    let iterations = meter.iterations();
    reset(link, &mut side)?;
    claim.iter().try_for_each(GpuClaim::renew)?;

    let before = link.endpoint.counters();
    let timing = run(link, &side, meter.showing(bar.clone()))?;
    let path = busiest_path(&before, link.endpoint.counters())?;

    link.send(&Order::Verify { iterations })?;
    let fault = side.find_fault(iterations)?.or(link.verdict()?);
    drop(side);
    link.call(&Order::Release)?;
    Ok(Outcome { iterations, timing, path, fault })
}

fn reset(link: &Link, side: &mut Side<'_>) -> Result<()> {
    let seed = fastrand::u64(..);
    link.send(&Order::Reset { seed })?;
    side.reset(seed)?;
    link.done()
}

fn run(link: &Link, side: &Side<'_>, meter: Meter) -> Result<Timing> {
    let test = side.spec.test;
    if test.is_two_sided() {
        link.call(&Order::Run { iterations: meter.iterations() })?;
    }
    let timing = side.initiate(meter, &|| link.done())?;
    if test.is_ping_pong() {
        link.done()?;
    }
    Ok(timing)
}

fn busiest_path(before: &Counters, after: Counters) -> Result<PathCount> {
    let during = after.paths.into_iter().map(|mut path| {
        let same =
            |old: &&PathCount| old.transport == path.transport && old.protocol == path.protocol;
        if let Some(old) = before.paths.iter().find(same) {
            path.operations -= old.operations;
            path.bytes -= old.bytes;
        }
        path
    });
    during
        .filter(|path| path.operations > 0)
        .max_by_key(|path| (path.bytes, path.operations))
        .context("the endpoint counted none of the timed operations")
}

/// Takes a shared GPU back after the peer has filled its buffers. Otherwise the first timed
/// operation would pay for a context switch that the test itself does not cause.
struct GpuClaim {
    stream: Stream,
    scratch: DeviceMemory,
}

impl GpuClaim {
    fn new() -> Result<Self> {
        let gpu = memory::gpu()?;
        Ok(Self { stream: Stream::new(&gpu)?, scratch: DeviceMemory::new(&gpu, 16)? })
    }

    fn renew(&self) -> Result<()> {
        let address = self.scratch.address();
        // SAFETY: both halves lie inside the scratch memory, and we wait for the copy.
        unsafe { self.stream.copy(address, address + 8, 8) }?;
        Ok(self.stream.synchronize()?)
    }
}

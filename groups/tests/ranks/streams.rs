//! Order with the caller's streams, and graphs.

use std::{
    sync::atomic::{AtomicU32, Ordering},
    thread,
    time::Duration,
};

use ferrolane::{Buffer, ErrorKind, MemoryType};
use ferrolane_cuda::{CaptureMode, Condition, DeviceMemory, Driver, MemOps, PinnedMemory, Stream};
use ferrolane_groups::{Axis, Field, Workspace};
use ferrolane_harness::{
    Kind, Launch, Outcome, Suite, assert_error, cases, check_bytes, eventually,
};

use crate::{
    ranks::{Job, Ranks, socket},
    reference::Split,
};

const SIZE: [usize; 3] = [10, 9, 4];

pub(crate) fn add(suite: &mut Suite) {
    cases!(
        suite,
        [
            an_operation_lies_between_the_work_before_and_after_it,
            an_operation_ends_while_the_ranks_block_the_driver,
            automatic_operations_run_one_after_another,
            operations_with_their_own_workspaces_run_side_by_side,
            a_graph_replays_transposes_and_halos,
            auto_is_refused_while_capturing,
            all_ranks_capture_or_none,
        ]
        .gpu()
    );
    cases!(suite, [messages_are_ordered_but_cannot_be_captured].gpu().set("net_devices", "lo"));
}

/// A stream that can be held up from the CPU.
pub(crate) struct GatedStream {
    pub stream: Stream,
    gate: PinnedMemory,
}

impl GatedStream {
    pub(crate) fn new() -> Outcome<Self> {
        let context = Driver::init()?.device(0)?.primary_context()?;
        Ok(Self { stream: Stream::new(&context)?, gate: PinnedMemory::new(&context, 4)? })
    }

    pub(crate) fn handle(&self) -> Option<ferrolane::Stream> {
        // SAFETY: the stream outlives the calls that it is given to.
        Some(unsafe { ferrolane::Stream::from_raw(self.stream.handle()) })
    }

    fn gate(&self) -> &AtomicU32 {
        // SAFETY: the word is ours, and aligned.
        unsafe { AtomicU32::from_ptr(self.gate.address() as _) }
    }

    pub(crate) fn set_gate(&self, value: u32) {
        self.gate().store(value, Ordering::SeqCst);
    }

    pub(crate) fn hold(&self) -> Outcome {
        self.set_gate(0);
        // SAFETY: freeing the word waits for the stream.
        Ok(unsafe {
            self.stream.submit(MemOps::new().wait_u32(self.gate.address(), Condition::Equal, 1))
        }?)
    }

    pub(crate) fn go(&self) -> Outcome {
        self.set_gate(1);
        eventually("the stream is idle", || Ok(self.stream.is_idle()?))
    }

    pub(crate) fn copy(&self, to: &Buffer, from: &Buffer) -> Outcome {
        // SAFETY: the cases wait for the stream before they drop the buffers.
        Ok(unsafe {
            self.stream.copy(to.as_ptr() as _, from.as_ptr() as _, from.len().min(to.len()))
        }?)
    }
}

fn an_operation_lies_between_the_work_before_and_after_it() -> Outcome {
    Ranks::new(3)?.all((), |rank, ()| {
        let (job, gated) = (Job::new(rank, Kind::Cuda, SIZE)?, GatedStream::new()?);
        let workspaces = [Workspace::Auto, (&job.workspace).into()];
        let variants = workspaces.into_iter().flat_map(|it| [(it, &job.output), (it, &job.input)]);
        for ((workspace, output), round) in variants.zip(1..) {
            let (fresh, result) = (
                rank.filled(Kind::Cuda, &job.input_of(round))?,
                rank.context.alloc(MemoryType::Cuda, output.len())?,
            );
            // A first call maps memory, which may wait for the GPU.
            job.run_on(output, workspace, None)?;
            job.run_on(output, workspace, None)?;
            gated.hold()?;
            gated.copy(&job.input, &fresh)?;
            job.run_on(output, workspace, gated.handle())?;
            gated.copy(&result, output)?;
            // One rank's stream holds up the others'.
            if rank.number() > 0 {
                gated.set_gate(1);
            }
            rank.group().barrier()?;
            assert!(!gated.stream.is_idle()?);
            rank.group().barrier()?;
            gated.go()?;
            job.check(&result, round)?;
        }
        Ok(rank.group().synchronize()?)
    })
}

/// A free waits for the stream, and keeps the rank's other threads out of the driver meanwhile.
fn an_operation_ends_while_the_ranks_block_the_driver() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        let (job, gated) = (Job::new(rank, Kind::Cuda, SIZE)?, GatedStream::new()?);
        let spare = DeviceMemory::new(gated.stream.context(), 8)?;
        job.run_on(&job.output, Workspace::Auto, None)?;
        job.input.write(0, &job.input_of(1))?;
        gated.hold()?;
        job.run_on(&job.output, Workspace::Auto, gated.handle())?;
        let (gate, late) = (gated.gate(), Duration::from_millis(50) * (1 + rank.number() as u32));
        thread::scope(|scope| {
            scope.spawn(|| (thread::sleep(late), gate.store(1, Ordering::SeqCst)));
            drop(spare);
        });
        gated.go()?;
        job.check(&job.output, 1)?;
        Ok(rank.group().synchronize()?)
    })
}

/// Holds one stream up, and says whether an operation on another could finish meanwhile.
fn overtake(automatic: bool) -> Outcome<Vec<bool>> {
    Ranks::new(2)?.each(automatic, |rank, automatic| {
        let jobs = [Job::new(rank, Kind::Cuda, SIZE)?, Job::new(rank, Kind::Cuda, SIZE)?];
        let gated_streams = [GatedStream::new()?, GatedStream::new()?];
        let run = |at: usize, stream| {
            let workspace = if automatic { Workspace::Auto } else { (&jobs[at].workspace).into() };
            jobs[at].run_on(&jobs[at].input, workspace, stream)
        };
        for (at, round) in [(0, 1), (1, 2)] {
            run(at, None)?;
            jobs[at].input.write(0, &jobs[at].input_of(round))?;
        }
        gated_streams[0].hold()?;
        run(0, gated_streams[0].handle())?;
        run(1, gated_streams[1].handle())?;
        match automatic {
            true => std::thread::sleep(std::time::Duration::from_millis(100)),
            false => gated_streams[1].go()?,
        }
        let overtook = gated_streams[1].stream.is_idle()?;
        rank.group().barrier()?;
        gated_streams.iter().try_for_each(GatedStream::go)?;
        jobs.iter().zip(1..).try_for_each(|(job, round)| job.check(&job.input, round))?;
        Ok(overtook)
    })
}

fn automatic_operations_run_one_after_another() -> Outcome {
    assert_eq!(overtake(true)?, [false; 2]);
    Ok(())
}

fn operations_with_their_own_workspaces_run_side_by_side() -> Outcome {
    assert_eq!(overtake(false)?, [true; 2]);
    Ok(())
}

fn a_graph_replays_transposes_and_halos() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        let (job, gated) = (Job::new(rank, Kind::Cuda, SIZE)?, GatedStream::new()?);
        let field = Field::new(Axis::Y, 8).halo([2, 1, 0]);
        let layout = Split::plain(SIZE, [2, 1]).layout(rank.number(), 1, 8, [2, 1, 0], [0; 3]);
        let (padded, scratch) = (
            rank.filled(Kind::Cuda, &layout.interior(0))?,
            Kind::Cuda.allocate(&rank.context, 8192)?,
        );

        // Nothing has run before, so the kernels are loaded and the memory mapped inside the
        // capture.
        gated.stream.begin_capture(CaptureMode::Global)?;
        job.grid.transpose((job.x, &job.input), (field, &padded), &scratch, gated.handle())?;
        job.grid.update_halos((field, &padded), [true; 3], &scratch, gated.handle())?;
        job.run_on(&job.input, &scratch, gated.handle())?;
        let graph = gated.stream.end_capture()?.instantiate()?;
        assert!(job.input.to_vec()?.starts_with(&job.input_of(0)), "capturing runs nothing");

        // The graph keeps the workspace.
        drop(scratch);
        for round in 1..4 {
            job.input.write(0, &job.input_of(round))?;
            // SAFETY: the group keeps what the graph uses.
            unsafe { graph.launch(&gated.stream) }?;
            gated.go()?;
            job.check(&job.input, round)?;
            check_bytes(
                "the halos",
                &padded.to_vec()?,
                &layout.with_halos(round, [Some(true); 3]),
            )?;
            job.run_and_check()?;
        }
        Ok(())
    })
}

fn auto_is_refused_while_capturing() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        let (job, gated) = (Job::new(rank, Kind::Cuda, SIZE)?, GatedStream::new()?);
        let captures = rank.number() == 1;
        if captures {
            gated.stream.begin_capture(CaptureMode::Global)?;
        }
        let refused = job.run_on(&job.input, Workspace::Auto, gated.handle());
        assert_error(refused, ErrorKind::InvalidArgument, &["rank 1", "capturing"]);
        if captures {
            // SAFETY: the graph is empty.
            unsafe { gated.stream.end_capture()?.instantiate()?.launch(&gated.stream) }?;
        }
        gated.go()?;
        assert_eq!(rank.group().workspace_len(MemoryType::Cuda), 0);
        assert!(job.input.to_vec()?.starts_with(&job.input_of(0)));
        job.run_and_check()
    })
}

fn all_ranks_capture_or_none() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        let (job, gated) = (Job::new(rank, Kind::Cuda, SIZE)?, GatedStream::new()?);
        let captures = rank.number() == 1;
        if captures {
            gated.stream.begin_capture(CaptureMode::Global)?;
        }
        let refused = job.run_on(&job.output, &job.workspace, gated.handle());
        assert_error(refused, ErrorKind::InvalidArgument, &["capturing", "rank 0 is not"]);
        if captures {
            gated.stream.end_capture()?;
        }
        job.run_and_check()
    })
}

fn messages_are_ordered_but_cannot_be_captured() -> Outcome {
    let launches = [Launch::new(), Launch::new(), Launch::new().set("tls", "tcp,cuda_copy")];
    Ranks::launched(&launches, &socket())?.all((), |rank, ()| {
        let (job, gated) = (Job::new(rank, Kind::Cuda, SIZE)?, GatedStream::new()?);
        let fresh = rank.filled(Kind::Cuda, &job.input_of(5))?;
        gated.copy(&job.input, &fresh)?;
        job.run_on(&job.output, &job.workspace, gated.handle())?;
        gated.go()?;
        job.check(&job.output, 5)?;

        gated.stream.begin_capture(CaptureMode::Global)?;
        let refused = job.run_on(&job.output, &job.workspace, gated.handle());
        assert_error(refused, ErrorKind::NoPath, &["only direct paths", "rank 0", "rank 2"]);
        gated.stream.end_capture()?;
        job.run_and_check()
    })
}

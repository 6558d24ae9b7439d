//! The automatic workspace, and how long a group holds its callers' memory.

use std::sync::Arc;

use ferrolane::{ErrorKind, MemoryType, Piece};
use ferrolane_groups::Workspace;
use ferrolane_harness::{
    Kind, Outcome, Suite, assert_error, cases, check_bytes, eventually, pattern, warnings,
};
use ferrolane_sim_cuda::Simulator;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::ranks::{Job, Rank, Ranks};

pub(crate) fn add(suite: &mut Suite) {
    for kind in [Kind::Host, Kind::Cuda] {
        suite
            .case(format!("{kind}_grows_only_when_needed"), move || grows(kind))
            .gpu_if(kind.needs_gpu());
        suite
            .case(format!("{kind}_is_let_go_once_dropped"), move || is_let_go(kind))
            .gpu_if(kind.needs_gpu());
    }
    cases!(suite, [a_host_growth_that_fails_on_one_rank_fails_on_all]);
    cases!(
        suite,
        [a_gpu_growth_that_fails_on_one_rank_fails_on_all, a_repeated_call_only_enqueues]
            .simulated(1)
    );
    cases!(
        suite,
        [the_old_workspace_makes_room_for_the_new].simulated(1).env("SIM_CUDA_MEMORY", "1100K")
    );
    cases!(
        suite,
        [the_workspace_follows_a_rank_to_its_gpu].simulated(2).env("SIM_CUDA_PEER_ACCESS", "0")
    );
    cases!(suite, [strict_mode_refuses_memory_that_cannot_be_mapped].gpu().set("strict", "y"));
}

fn grows(kind: Kind) -> Outcome {
    Ranks::new(2)?.all(kind, |rank, kind| {
        let (small, large) = (Job::new(rank, kind, [6, 6, 4])?, Job::new(rank, kind, [20, 9, 7])?);
        let len = || rank.group().workspace_len(kind.memory_type());
        large.run(Workspace::Auto)?;
        large.run_on(&large.input, &large.workspace, None)?;
        assert_eq!(len(), 0, "neither a direct transpose nor an explicit workspace needs it");
        for (job, expected) in
            [(&small, &small), (&large, &large), (&small, &large), (&large, &large)]
        {
            job.run_and_check()?;
            assert_eq!(len(), expected.workspace.len());
        }
        Ok(())
    })
}

fn is_let_go(kind: Kind) -> Outcome {
    Ranks::new(2)?.all(kind, |rank, kind| {
        let (job, owner) = (Job::new(rank, kind, [8, 8, 8])?, Arc::new(()));
        // Each new output may get the address of the one before it.
        for round in 0..4 {
            let memory = kind.allocate(&rank.context, job.output.len())?;
            // SAFETY: the owner holds the memory.
            let output = unsafe {
                rank.context.register(memory.as_ptr(), memory.len(), (memory, owner.clone()))
            }?;
            job.input.write(0, &job.input_of(round))?;
            job.run_on(&output, Workspace::Auto, None)?;
            job.check(&output, round)?;
            drop(output);
            rank.group().barrier()?;
            eventually("the output has been freed", || Ok(Arc::strong_count(&owner) == 1))?;
        }
        Ok(())
    })
}

/// `starve` makes allocations fail on rank 1, or lets them work again.
fn fail_growth(rank: &Rank, kind: Kind, starve: impl Fn(bool) -> Outcome) -> Outcome {
    let (small, large) = (Job::new(rank, kind, [6, 6, 4])?, Job::new(rank, kind, [20, 9, 7])?);
    small.run_and_check()?;
    starve(rank.number() == 1)?;
    let refused = large.run_on(&large.input, Workspace::Auto, None);
    starve(false)?;
    assert_error(refused, ErrorKind::OutOfResources, &["rank 1", "workspace cannot grow"]);
    assert!(large.input.to_vec()?.starts_with(&large.input_of(0)));
    assert_eq!(rank.group().workspace_len(small.memory_type()), 0);
    small.run_and_check()?;
    large.run_and_check()
}

fn a_host_growth_that_fails_on_one_rank_fails_on_all() -> Outcome {
    Ranks::new(3)?.all((), |rank, ()| {
        // A host allocation takes a descriptor.
        let (usual, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        fail_growth(rank, Kind::Host, |starved| {
            Ok(setrlimit(Resource::RLIMIT_NOFILE, if starved { 0 } else { usual }, most)?)
        })
    })
}

fn a_gpu_growth_that_fails_on_one_rank_fails_on_all() -> Outcome {
    Ranks::new(3)?.all((), |rank, ()| {
        let driver = Simulator::get().expect("the case is simulated");
        fail_growth(rank, Kind::Cuda, |starved| {
            driver.fail_always("cuMemAlloc_v2", if starved { 2 } else { 0 });
            Ok(())
        })
    })
}

fn the_old_workspace_makes_room_for_the_new() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        // A job takes four times a pencil's 144 or 152 KiB, and the automatic workspace two more.
        for depth in [36, 38] {
            Job::new(rank, Kind::Cuda, [32, 32, depth])?.run_and_check()?;
        }
        assert_eq!(rank.group().workspace_len(MemoryType::Cuda), 304 << 10);
        Ok(())
    })
}

fn the_workspace_follows_a_rank_to_its_gpu() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        let own = rank.number();
        // Rank 1 is idle at first, so its workspace is made before its GPU is known.
        for len in [if own == 0 { 512 } else { 0 }, 256] {
            let buffer = match len {
                0 => rank.context.alloc(MemoryType::Host, 0)?,
                _ => rank.context.alloc_on(MemoryType::Cuda, 2 * len, own as u32)?,
            };
            let (mut sends, mut receives) = ([Piece::default(); 2], [Piece::default(); 2]);
            (sends[own], receives[own]) = (Piece::new(0, len), Piece::new(len / 2, len));
            let bytes = pattern(len);
            buffer.write(0, &bytes)?;
            let group = rank.group();
            group.all_to_all((&buffer, &sends), (&buffer, &receives), Workspace::Auto, None)?;
            assert!(group.workspace_len(MemoryType::Cuda) >= 512);
            check_bytes("the output", &buffer.to_vec()?[len / 2..][..len], &bytes)?;
        }
        Ok(())
    })
}

fn a_repeated_call_only_enqueues() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        let (job, driver) = (
            Job::new(rank, Kind::Cuda, [8, 8, 8])?,
            Simulator::get().expect("the case is simulated"),
        );
        let calls = ["cuLaunchKernel", "cuIpcOpenMemHandle_v2", "cuMemAlloc_v2", "cuEventCreate"];
        let count = || calls.map(|call| driver.call_count(call));
        job.run(Workspace::Auto)?;
        let mut expected = count();
        job.run(Workspace::Auto)?;
        expected[0] += 1;
        assert_eq!(count(), expected);
        Ok(())
    })
}

fn strict_mode_refuses_memory_that_cannot_be_mapped() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        let job =
            Job::new(rank, if rank.number() == 0 { Kind::Managed } else { Kind::Cuda }, [8, 8, 8])?;
        assert_error(job.run(Workspace::Auto), ErrorKind::NoPath, &["rank 1", "FERROLANE_STRICT"]);
        job.run_and_check()
    })?;
    assert!(warnings::take()?.is_empty());
    Ok(())
}

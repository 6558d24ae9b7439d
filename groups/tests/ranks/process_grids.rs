//! Flat grids in blocks, and process grids that are chosen by timing.

use ferrolane::{ErrorKind, MemoryType};
use ferrolane_groups::{Axis, Decomposition, Field, Workload, Workspace};
use ferrolane_harness::{Kind, Outcome, Suite, assert_error, cases, check_bytes};

use crate::{ranks::Ranks, reference::Split};

pub(crate) fn add(suite: &mut Suite) {
    for kind in [Kind::Host, Kind::Cuda] {
        let flat = move || flat_grids(kind);
        suite
            .case(format!("a_flat_grid_splits_into_blocks_on_{kind}"), flat)
            .gpu_if(kind.needs_gpu());
        let timed = move || timing(kind.memory_type());
        suite.case(format!("all_ranks_choose_the_same_on_{kind}"), timed).gpu_if(kind.needs_gpu());
    }
    cases!(suite, [the_slowest_rank_counts].simulated(1));
}

fn flat_grids(kind: Kind) -> Outcome {
    Ranks::new(4)?.all(kind, |rank, kind| {
        for (flat, size) in [[1, 9, 6], [9, 1, 6], [9, 6, 1]].into_iter().enumerate() {
            let halo = size.map(|cells| 2 * usize::from(cells > 1));
            let grid = rank.group().grid(Decomposition::new(size, [2, 2]))?;
            let layout = Split::plain(size, [2, 2]).layout(rank.number(), flat, 8, halo, [0; 3]);
            let (field, data) =
                (Field::new(Axis::ALL[flat], 8), rank.filled(kind, &layout.interior(0))?);
            grid.update_halos((field.halo(halo), &data), [true; 3], Workspace::Auto, None)?;
            check_bytes("the block", &data.to_vec()?, &layout.with_halos(0, [Some(true); 3]))?;

            let other = Field::new(Axis::ALL[1 - flat % 2], 8);
            let refused = grid.transpose((field, &data), (other, &data), Workspace::Auto, None);
            assert_error(refused, ErrorKind::InvalidArgument, &["would be empty"]);
        }
        Ok(())
    })
}

fn timing(memory: MemoryType) -> Outcome {
    let chosen = Ranks::new(4)?.each(memory, |rank, memory| {
        let choose = |size, workload| {
            let grid =
                rank.group().fastest_grid(Decomposition::new(size, [0, 0]), workload, memory);
            grid.map(|it| it.decomposition().process_grid())
        };
        let halos = Workload::Halos(Field::new(Axis::Z, 8).halo([2, 2, 0]));
        assert_eq!(choose([5, 5, 1], halos)?, [2, 2], "the parts of the others are too narrow");
        let refused = choose([5, 5, 1], Workload::Transposes(8)).and(choose([3, 3, 1], halos));
        assert_error(refused, ErrorKind::InvalidArgument, &["no process grid fits"]);
        Ok([choose([8, 8, 8], Workload::Transposes(8))?, choose([9, 9, 1], halos)?])
    })?;
    assert!(chosen.iter().all(|it| *it == chosen[0]), "{chosen:?}");
    Ok(())
}

/// Only a halo that a peer fills takes a wait in a stream, and rank 1's waits are slow.
fn the_slowest_rank_counts() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        if rank.number() == 1 {
            let driver = ferrolane_sim_cuda::Simulator::get().expect("the case is simulated");
            driver.delay("cuStreamBatchMemOp_v2", 50);
        }
        for (halo, fastest) in [([1, 0, 0], [1, 2]), ([0, 1, 0], [2, 1])] {
            let workload = Workload::Halos(Field::new(Axis::Z, 8).halo(halo));
            let flat = Decomposition::new([8, 8, 1], [0, 0]);
            let grid = rank.group().fastest_grid(flat, workload, MemoryType::Cuda)?;
            assert_eq!(grid.decomposition().process_grid(), fastest);
        }
        Ok(())
    })
}

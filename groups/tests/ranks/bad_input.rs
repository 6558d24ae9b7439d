//! Bad input on one rank is an error on all, changes no byte, and leaves the group usable.

use ferrolane::{
    Error,
    ErrorKind::{self, InvalidArgument, OutOfRange},
    MemoryType, Piece, Result,
};
use ferrolane_groups::{Axis, Decomposition, Field, Workspace};
use ferrolane_harness::{Kind, Outcome, Suite, assert_error, cases};

use crate::ranks::{Job, Rank, Ranks};

const SIZE: [usize; 3] = [9, 7, 5];

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [bad_grids, bad_transposes, bad_halos, bad_all_to_alls, different_calls]);
    cases!(suite, [mixed_memory].gpu());
}

/// Rank 1 of 3 is the odd one.
struct Check {
    job: Job,
    is_odd: bool,
}

impl Check {
    fn new(rank: &Rank, kind: Kind) -> Outcome<Self> {
        Ok(Self { job: Job::new(rank, kind, SIZE)?, is_odd: rank.number() == 1 })
    }

    fn pick<T>(&self, good: T, bad: T) -> T {
        if self.is_odd { bad } else { good }
    }

    #[track_caller]
    fn refused<T>(&self, result: Result<T>, kind: ErrorKind, words: &[&str]) -> Outcome {
        assert_error(result, kind, words);
        assert!(self.job.input.to_vec()?.starts_with(&self.job.input_of(0)));
        assert!(self.job.output.to_vec()?.iter().all(|&byte| byte == 0));
        self.job.run_and_check()?;
        Ok(self.job.input.write(0, &self.job.input_of(0))?)
    }
}

fn bad_grids() -> Outcome {
    Ranks::new(3)?.all((), |rank, ()| {
        let (check, good) = (Check::new(rank, Kind::Host)?, Decomposition::new(SIZE, [3, 1]));
        for (bad, words) in [
            (
                Decomposition::new(SIZE, [2, 2]),
                "rank 1: a process grid of 2 x 2 does not fit 3 ranks",
            ),
            (Decomposition::new(SIZE, [usize::MAX, 2]), "does not fit 3 ranks"),
            (
                Decomposition::new([2, 2, 5], [3, 1]),
                "would be empty: 2 cells along Y are split among 3",
            ),
            (Decomposition::new([9, 7, 0], [3, 1]), "would be empty: 0 cells along Z"),
            (Decomposition::new([1 << 40; 3], [3, 1]), "too many cells"),
            (good.split_size([10, 7, 5]), "split size along X is 10"),
            (good.memory_order(Axis::Y, [Axis::X; 3]), "repeats an axis"),
            (
                Decomposition::new([9, 7, 6], [3, 1]),
                "but rank 1 for a grid of 9 x 7 x 6 cells on 3 x 1",
            ),
            (Decomposition::new(SIZE, [1, 3]), "the ranks disagree"),
            (good.axis_contiguous([Axis::Z]), "stored as"),
        ] {
            check.refused(rank.group().grid(check.pick(good, bad)), InvalidArgument, &[words])?;
        }
        Ok(())
    })
}

fn bad_transposes() -> Outcome {
    Ranks::new(3)?.all((), |rank, ()| {
        let check = Check::new(rank, Kind::Host)?;
        let Job { grid, x, y, input, output, workspace, .. } = &check.job;
        let good = ((*x, input.into()), (*y, output.into()), Workspace::from(workspace));
        let (from, to, scratch) = good;
        let short = workspace.slice(0, workspace.len() - 1).into();
        for (bad, kind, words) in [
            (
                ((*x, input.slice(0, 719)), to, scratch),
                OutOfRange,
                "the input is too small: it has 719 bytes, and needs 720",
            ),
            ((from, (*y, output.slice(0, 8)), scratch), OutOfRange, "the output is too small"),
            ((from, (*y, output.slice(8, usize::MAX)), scratch), OutOfRange, "leaves its Buffer"),
            ((from, to, short), OutOfRange, "the workspace is too small"),
            ((from, (*y, workspace.into()), scratch), InvalidArgument, "the workspace overlaps"),
            (
                (from, (Field::new(Axis::Z, 8), to.1), scratch),
                InvalidArgument,
                "no transpose from X to Z",
            ),
            (
                (from, (Field::new(Axis::Y, 4), to.1), scratch),
                InvalidArgument,
                "and the output of 4",
            ),
            (
                (from, (Field::new(Axis::Y, 3), to.1), scratch),
                InvalidArgument,
                "4, 8 or 16 bytes, not 3",
            ),
            (
                (from, (y.padding([usize::MAX; 3]), to.1), scratch),
                InvalidArgument,
                "too many cells",
            ),
            ((from, to, Workspace::Auto), InvalidArgument, "with the automatic workspace"),
            (((*y, from.1), (*x, to.1), scratch), InvalidArgument, "from Y to X"),
        ] {
            let (from, to, scratch) = check.pick(good, bad);
            check.refused(grid.transpose(from, to, scratch, None), kind, &["rank 1", words])?;
        }
        // SAFETY: it is the default stream.
        let stream = check.pick(None, Some(unsafe { ferrolane::Stream::from_raw(0) }));
        check.refused(
            grid.transpose(from, to, scratch, stream),
            InvalidArgument,
            &["a stream was given"],
        )
    })
}

fn bad_halos() -> Outcome {
    Ranks::new(3)?.all((), |rank, ()| {
        let check = Check::new(rank, Kind::Host)?;
        let (grid, x, buffer) =
            (&check.job.grid, check.job.x, rank.context.alloc(MemoryType::Host, 1 << 16)?);
        let update = |halo, periodic| {
            grid.update_halos((x.halo(halo), &buffer), [periodic; 3], Workspace::Auto, None)
        };
        // Rank 0's own part has 3 cells.
        let words = ["halo of 3 cells along Y is wider than the smallest part, which has 2"];
        check.refused(update([1, 3, 1], false), InvalidArgument, &words)?;
        check.refused(update([10, 0, 0], true), InvalidArgument, &["along X", "which has 9"])?;
        check.refused(
            update(check.pick([0; 3], [0, 1, 0]), true),
            InvalidArgument,
            &["disagree", "halo [0, 1, 0]"],
        )?;
        check.refused(
            update([1; 3], check.is_odd),
            InvalidArgument,
            &["disagree", "not periodic along Y"],
        )?;
        let short = buffer.slice(0, 8);
        let small = grid.update_halo((x.halo([1; 3]), &buffer), Axis::Y, true, short, None);
        check.refused(small, OutOfRange, &["the workspace is too small"])
    })
}

fn bad_all_to_alls() -> Outcome {
    Ranks::new(3)?.all((), |rank, ()| {
        let check = Check::new(rank, Kind::Host)?;
        let good = [0, 8, 16].map(|offset| Piece::new(offset, 8));
        let with_last = |offset, len| vec![good[0], good[1], Piece::new(offset, len)];
        for (bad, kind, words) in [
            (
                good[..2].to_vec(),
                InvalidArgument,
                "rank 1: there are 2 pieces to receive for 3 ranks",
            ),
            (
                with_last(16, 9),
                InvalidArgument,
                "rank 2: it sends 8 bytes to rank 1, which expects 9",
            ),
            (with_last(16, 0), InvalidArgument, "which expects 0"),
            (with_last(15, 8), InvalidArgument, "from ranks 1 and 2 overlap"),
            (with_last(usize::MAX, 8), OutOfRange, "the output is too small"),
        ] {
            let (input, output) =
                ((&check.job.input, &good[..]), (&check.job.output, check.pick(&good[..], &bad)));
            check.refused(
                rank.group().all_to_all(input, output, Workspace::Auto, None),
                kind,
                &[words],
            )?;
        }
        Ok(())
    })
}

fn different_calls() -> Outcome {
    Ranks::new(3)?.all((), |rank, ()| {
        let (check, group) = (Check::new(rank, Kind::Host)?, rank.group());
        let transpose = || check.job.run(Workspace::Auto).map(drop);
        let mixed = if check.is_odd { group.barrier() } else { transpose() };
        check.refused(
            mixed,
            InvalidArgument,
            &["rank 1 asks for a barrier, but rank 0 for a transpose"],
        )?;
        let cause = Error::new(ErrorKind::Io, "its file is missing");
        let refused = if check.is_odd { Err(group.refuse(cause)) } else { transpose() };
        check.refused(refused, ErrorKind::Io, &["rank 1: its file is missing"])
    })
}

fn mixed_memory() -> Outcome {
    Ranks::new(3)?.all((), |rank, ()| {
        let (check, on_host) = (Check::new(rank, Kind::Cuda)?, Job::new(rank, Kind::Host, SIZE)?);
        let job = &check.job;
        let across = check.pick(job, &on_host).run(Workspace::Auto);
        check.refused(
            across,
            InvalidArgument,
            &["rank 1 has host memory, but rank 0 has GPU memory"],
        )?;
        let within = job.run_on(&job.output, check.pick(&job.workspace, &on_host.workspace), None);
        check.refused(
            within,
            InvalidArgument,
            &["the input is cuda memory, but the workspace is host"],
        )?;
        let odd = job.workspace.slice(check.pick(0, 4), job.output.len());
        let misaligned =
            job.grid.transpose((job.x, &job.input), (job.y, odd), Workspace::Auto, None);
        check.refused(misaligned, InvalidArgument, &["the output is not aligned"])
    })
}

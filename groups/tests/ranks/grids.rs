//! Random grids, process grids, layouts, halos and padding, against the plain reference.

use std::time::{Duration, Instant};

use fastrand::Rng;
use ferrolane::{Buffer, MemoryType};
use ferrolane_groups::{Axis, Decomposition, Field, Grid, RankOrder, Way, Workspace};
use ferrolane_harness::{Kind, Launch, Outcome, Suite, check_bytes, rng, warnings};
use serde::{Deserialize, Serialize};

use crate::{
    ranks::{Job, Rank, Ranks, socket},
    reference::{Layout, SENTINEL, Split},
};

/// Every buffer is a slice of a larger one, which starts this far in.
const MARGIN: usize = 48;
/// On a crowded machine a case draws fewer scenarios, so that it ends long before its watchdog.
const DRAW_FOR: Duration = Duration::from_secs(15);

pub(crate) fn add(suite: &mut Suite) {
    for (size, rounds) in [(1, 30), (2, 60), (3, 40), (4, 40), (6, 30)] {
        suite.case(format!("host_on_{size}"), move || {
            compare(&vec![Launch::new(); size], MemoryType::Host, rounds)
        });
        let gpu = move || compare(&vec![Launch::new(); size], MemoryType::Cuda, rounds / 3);
        let case = suite.case(format!("cuda_on_{size}"), gpu);
        if size <= 4 {
            case.gpu()
        } else {
            case.simulated(1)
        };
    }
    for (memory, rounds) in [(MemoryType::Host, 30), (MemoryType::Cuda, 8)] {
        let tcp = || Launch::new().set("tls", "tcp,cuda_copy");
        let mixed =
            move || compare(&[Launch::new(), Launch::new(), tcp(), Launch::new()], memory, rounds);
        suite
            .case(format!("{memory}_with_one_rank_on_tcp"), mixed)
            .set("net_devices", "lo")
            .gpu_if(!memory.is_host());
        let threads = move || compare(&vec![Launch::in_this_process(); 2], memory, rounds);
        suite.case(format!("{memory}_in_one_process"), threads).gpu_if(!memory.is_host());
    }
    for access in ["0", "1"] {
        let on = |gpu: &str| Launch::new().env("CUDA_VISIBLE_DEVICES", gpu);
        let name = format!("two_gpus_with_peer_access_{access}");
        let body = move || {
            warnings::allow("no_peer_access");
            compare(&[on("0"), on("1")], MemoryType::Cuda, 8)
        };
        suite.case(name, body).simulated(2).env("SIM_CUDA_PEER_ACCESS", access);
    }
    suite.case("each_kind_of_host_memory_takes_its_way", || {
        ways(&[(Kind::Host, Way::Direct), (Kind::Heap, Way::Workspace)])
    });
    suite
        .case("each_kind_of_gpu_memory_takes_its_way", || {
            ways(&[
                (Kind::Cuda, Way::Direct),
                (Kind::UserCuda, Way::Direct),
                (Kind::Managed, Way::Workspace),
            ])?;
            // Each of the two ranks warns once.
            (0..2).try_for_each(|_| warnings::expect("not_exportable").map(drop))
        })
        .gpu();
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Scenario {
    split: Split,
    element_size: usize,
    /// Of each pencil.
    halos: [[usize; 3]; 3],
    periodic: [bool; 3],
    explicit: bool,
    memory: MemoryType,
    /// Each rank draws its padding and its kinds of memory from this, and whether it works in
    /// place.
    seed: u64,
}

impl Scenario {
    fn random(rng: &mut Rng, ranks: usize, memory: MemoryType) -> Self {
        let divisors: Vec<_> =
            (1..=ranks.min(4)).filter(|p0| ranks.is_multiple_of(*p0) && ranks / p0 <= 4).collect();
        let p0 = divisors[rng.usize(..divisors.len())];
        let most = p0.max(ranks / p0);
        // Now and then two axes span several tiles.
        let mut limits = if rng.u8(..6) == 0 { [140, 140, most + 1] } else { [14; 3] };
        rng.shuffle(&mut limits);
        let split_size = limits.map(|limit| rng.usize(most..=limit));
        let size =
            split_size.map(|split| split + if rng.u8(..8) == 0 { rng.usize(1..4) } else { 0 });
        let orders = [0, 1, 2].map(|pencil| match rng.u8(..3) {
            0 => [0, 1, 2],
            1 => [0, 1, 2].map(|at| (pencil + at) % 3),
            _ => {
                let mut order = [0, 1, 2];
                rng.shuffle(&mut order);
                order
            }
        });
        let widest = split_size.map(|split| (split / most).min(3));
        let halos = [(); 3].map(|()| {
            if rng.u8(..4) == 0 { [0; 3] } else { widest.map(|most| rng.usize(..=most)) }
        });
        Self {
            split: Split {
                size,
                split_size,
                process_grid: [p0, ranks / p0],
                column_major: rng.bool(),
                orders,
            },
            element_size: [4, 8, 16][rng.usize(..3)],
            halos,
            periodic: [(); 3].map(|()| rng.bool()),
            explicit: rng.bool(),
            memory,
            seed: rng.u64(..),
        }
    }

    fn decomposition(&self) -> Decomposition {
        let Split { size, split_size, process_grid, column_major, orders } = self.split;
        let numbering = if column_major { RankOrder::ColumnMajor } else { RankOrder::RowMajor };
        let plain =
            Decomposition::new(size, process_grid).split_size(split_size).rank_order(numbering);
        Axis::ALL.into_iter().fold(plain, |all, pencil| {
            all.memory_order(pencil, orders[pencil].map(|at| Axis::ALL[at]))
        })
    }
}

pub(crate) fn compare_on(ranks: &mut Ranks, memory: MemoryType, rounds: usize) -> Outcome {
    warnings::allow("not_exportable");
    warnings::allow("permission_denied");
    let (mut rng, started) = (rng(), Instant::now());
    (0..rounds).take_while(|&round| round == 0 || started.elapsed() < DRAW_FOR).try_for_each(|_| {
        let scenario = Scenario::random(&mut rng, ranks.0.len(), memory);
        println!("{scenario:?}");
        ranks.all(scenario, |rank, scenario| Trial::new(rank, scenario)?.run())
    })
}

fn compare(launches: &[Launch], memory: MemoryType, rounds: usize) -> Outcome {
    compare_on(&mut Ranks::launched(launches, &socket())?, memory, rounds)
}

struct Trial<'a> {
    rank: &'a Rank,
    grid: Grid,
    scenario: Scenario,
    rng: Rng,
}

impl<'a> Trial<'a> {
    fn new(rank: &'a Rank, scenario: Scenario) -> Outcome<Self> {
        let (grid, rng) = (
            rank.group().grid(scenario.decomposition())?,
            Rng::with_seed(scenario.seed ^ rank.number() as u64),
        );
        Ok(Self { rank, grid, scenario, rng })
    }

    fn run(mut self) -> Outcome {
        [(0, 1), (1, 2), (2, 1), (1, 0)]
            .into_iter()
            .try_for_each(|(from, to)| self.transpose(from, to))?;
        (0..3).try_for_each(|pencil| self.update_halos(pencil))
    }

    fn field(&mut self, pencil: usize) -> (Field, Layout) {
        let Scenario { split, element_size, halos, .. } = self.scenario;
        let padding = [(); 3].map(|()| self.rng.usize(..5).saturating_sub(2));
        let field =
            Field::new(Axis::ALL[pencil], element_size).halo(halos[pencil]).padding(padding);
        (field, split.layout(self.rank.number(), pencil, element_size, halos[pencil], padding))
    }

    /// `len` bytes between two margins, which start with `bytes`.
    fn buffer(&mut self, bytes: &[u8], len: usize) -> Outcome<Buffer> {
        let kinds = match self.scenario.memory {
            MemoryType::Host => [Kind::Host, Kind::Host, Kind::Host, Kind::Heap],
            _ => [Kind::Cuda, Kind::Cuda, Kind::UserCuda, Kind::Managed],
        };
        self.rank.filled(kinds[self.rng.usize(..4)], &framed(bytes, len))
    }

    fn transpose(&mut self, from: usize, to: usize) -> Outcome {
        let ((from, source), (to, target)) = (self.field(from), self.field(to));
        assert_eq!(self.grid.pencil(to)?.buffer_len(), target.len());
        let (len, in_place) = (source.len().max(target.len()), self.rng.u8(..3) == 0);
        let input = self.buffer(&[], len)?;
        let output = if in_place { input.clone() } else { self.buffer(&[], len)? };
        let needed =
            self.grid.decomposition().transpose_workspace_len(self.scenario.element_size)?;
        let scratch = self.buffer(&[], needed)?;
        // The second round finds the first one's plan.
        for round in 1..=2 {
            let before = framed(&source.interior(round), len);
            input.write(0, &before)?;
            let workspace = self.workspace(&scratch);
            self.grid.transpose(
                (from, input.slice(MARGIN, len)),
                (to, output.slice(MARGIN, len)),
                workspace,
                None,
            )?;
            let mut expected = framed(&target.interior(round), len);
            if in_place {
                let size = self.scenario.element_size;
                let cells = expected.chunks_mut(size).zip(before.chunks(size));
                cells
                    .filter(|(new, _)| new.iter().all(|&byte| byte == SENTINEL))
                    .for_each(|(new, old)| new.copy_from_slice(old));
            } else {
                check_bytes("the input", &input.to_vec()?, &before)?;
            }
            check_bytes(&format!("{from:?} to {to:?}"), &output.to_vec()?, &expected)?;
        }
        check_margins(&scratch)
    }

    fn update_halos(&mut self, pencil: usize) -> Outcome {
        let ((field, layout), periodic) = (self.field(pencil), self.scenario.periodic);
        let (buffer, len) = (self.buffer(&layout.interior(1), layout.len())?, layout.len());
        let scratch = self.buffer(&[], self.grid.decomposition().halo_workspace_len(field)?)?;
        let (data, along) =
            ((field, buffer.slice(MARGIN, len)), Axis::ALL[(self.scenario.seed % 3) as usize]);

        self.grid.update_halo(data, along, periodic[along], self.workspace(&scratch), None)?;
        let one =
            layout.with_halos(1, Axis::ALL.map(|axis| (axis == along).then_some(periodic[axis])));
        check_bytes(&format!("{field:?} along {along}"), &buffer.to_vec()?, &framed(&one, len))?;

        buffer.write(MARGIN, &layout.interior(2))?;
        self.grid.update_halos(data, periodic, self.workspace(&scratch), None)?;
        let all = layout.with_halos(2, periodic.map(Some));
        check_bytes(&format!("{field:?}"), &buffer.to_vec()?, &framed(&all, len))?;
        check_margins(&scratch)
    }

    fn workspace<'b>(&self, scratch: &'b Buffer) -> Workspace<'b> {
        match self.scenario.explicit {
            true => scratch.slice(MARGIN, scratch.len() - 2 * MARGIN).into(),
            false => Workspace::Auto,
        }
    }
}

fn framed(bytes: &[u8], len: usize) -> Vec<u8> {
    let mut all = vec![SENTINEL; len + 2 * MARGIN];
    all[MARGIN..][..bytes.len()].copy_from_slice(bytes);
    all
}

fn check_margins(buffer: &Buffer) -> Outcome {
    let bytes = buffer.to_vec()?;
    let margins = [&bytes[..MARGIN], &bytes[bytes.len() - MARGIN..]].concat();
    check_bytes("the workspace's margins", &margins, &[SENTINEL; 2 * MARGIN])
}

fn ways(expected: &[(Kind, Way)]) -> Outcome {
    Ranks::new(2)?.all(expected.to_vec(), |rank, expected| {
        for (kind, way) in expected {
            let job = Job::new(rank, kind, [8, 6, 4])?;
            let routes = job.run(Workspace::Auto)?;
            let [other, own] = &routes[..] else { panic!("{routes:?}") };
            assert_eq!(
                (other.way, other.bytes, other.reason.is_some()),
                (way, 4 * 3 * 4 * 8, way != Way::Direct)
            );
            assert_eq!((own.rank, own.way), (rank.number(), Way::Direct));
            job.check(&job.output, 0)?;
        }
        Ok(())
    })
}

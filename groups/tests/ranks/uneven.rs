//! All-to-alls of blocks of any lengths.

use fastrand::Rng;
use ferrolane::ErrorKind;
use ferrolane_harness::{Kind, Launch, Outcome, Suite, assert_error, cases, check_bytes, rng};
use ferrolane_sim_cuda::Simulator;

use crate::ranks::{Rank, Ranks, socket};

pub(crate) fn add(suite: &mut Suite) {
    let tcp = Launch::new().set("tls", "tcp,cuda_copy");
    let cases = [
        ("on_the_host", Kind::Heap, vec![Launch::new(); 3]),
        // They have more blocks than one launch takes.
        ("on_a_gpu", Kind::UserCuda, vec![Launch::new(); 6]),
        ("on_a_gpu_over_tcp", Kind::UserCuda, vec![tcp; 2]),
    ];
    for (name, kind, launches) in cases {
        let body =
            move || Ranks::launched(&launches, &socket())?.all((kind, rng().u64(..)), compare);
        suite.case(name, body).set("net_devices", "lo").gpu_if(kind.needs_gpu());
    }
    cases!(suite, [new_outputs_in_one_allocation_are_not_mapped_again].simulated(1));
}

fn compare(rank: &mut Rank, (kind, seed): (Kind, u64)) -> Outcome {
    let (group, own, mut rng) = (rank.group(), rank.number(), Rng::with_seed(seed));
    let size = group.size();
    for round in 0..6 {
        // In each round, one rank moves nothing.
        let mut len = |at: usize| match [at / size, at % size].contains(&(round % size)) {
            true => 0,
            false => rng.usize(..3000),
        };
        let lens = Vec::from_iter((0..size * size).map(&mut len));
        let block = |from: usize, to: usize| vec![(16 * from + to) as u8; lens[from * size + to]];
        let sends = Vec::from_iter((0..size).map(|peer| block(own, peer)));
        let receives = Vec::from_iter((0..size).map(|peer| block(peer, own)));
        let lens_of = |blocks: &[Vec<u8>]| Vec::from_iter(blocks.iter().map(Vec::len));

        let mut expected = sends.concat();
        expected.resize(6000 * size, 0xa5);
        let buffer = rank.filled(kind, &expected)?;
        let at = [3000 * size, 0, 3][(round + own) % 3];
        let (output, result) = (buffer.slice(at, 3000 * size), receives.concat());
        expected[at..][..result.len()].copy_from_slice(&result);
        let (sends, mut receives) = (lens_of(&sends), lens_of(&receives));
        group.all_to_all_v((&buffer, &sends), (output, &receives), None)?;
        check_bytes(&format!("round {round}"), &buffer.to_vec()?, &expected)?;

        receives[0] += usize::from(own == 1);
        let refused = group.all_to_all_v((&buffer, &sends), (output, &receives), None);
        assert_error(refused, ErrorKind::InvalidArgument, &["rank 0: it sends", "rank 1, which"]);
    }
    Ok(())
}

fn new_outputs_in_one_allocation_are_not_mapped_again() -> Outcome {
    Ranks::new(2)?.all((), |rank, ()| {
        let (driver, data) = (Simulator::get().expect("it is simulated"), Kind::UserCuda);
        let data = rank.filled(data, &[rank.number() as u8; 100])?;
        for at in (2..100).step_by(2) {
            let output = data.slice(at, 2);
            rank.group().all_to_all_v((data.slice(0, 2), &[1; 2]), (output, &[1; 2]), None)?;
        }
        assert_eq!(data.to_vec()?[2..], [0, 1].repeat(49));
        // A group that has been idle for a second maps again.
        assert!(driver.call_count("cuIpcOpenMemHandle_v2") < 10);
        Ok(())
    })
}

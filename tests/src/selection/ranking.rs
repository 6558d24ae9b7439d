//! Properties of the ranking, over random sets of mock transports.

use ferrolane::{
    Access, Context, Explanation,
    MemoryType::Host,
    Protocol, Reason, Refusal,
    uct::{Cost, Link, Operation},
};
use ferrolane_harness::{Mock, Outcome, Suite, cases, fail, seed};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed, TestRunner},
};

use crate::support::{Finish, assert_rejected, builtin, path};

pub(super) fn add(suite: &mut Suite) {
    cases!(
        suite,
        [
            the_cheapest_capable_candidate_wins_at_every_size,
            the_order_of_registration_does_not_matter,
            the_switch_is_where_the_costs_cross,
            a_list_is_priced_by_its_pieces,
        ]
    );
}

/// A transport that offers put at one price, if it reaches the peer at all.
#[derive(Debug, Clone)]
struct Candidate {
    name: String,
    cost: Cost,
    max_len: usize,
    operation: Operation,
    reaches: bool,
}

impl Candidate {
    fn new(name: &str, cost: Cost) -> Self {
        let (max_len, operation) = (usize::MAX, Operation::Put);
        Self { name: name.to_owned(), cost, max_len, operation, reaches: true }
    }

    fn can_put(&self, size: usize) -> bool {
        self.reaches && self.operation == Operation::Put && size <= self.max_len
    }

    fn mock(&self) -> Mock {
        let mut link = Link::new(self.operation, Host, Host, self.cost);
        link.max_len = self.max_len;
        let mock = Mock::new(&self.name).caps(move |caps| caps.links.push(link));
        match self.reaches {
            true => mock,
            false => mock.reach(|_| Err(Refusal::new(Reason::OtherHost, "it is far away"))),
        }
    }
}

/// Few distinct figures, so that ties are common.
fn candidates() -> impl Strategy<Value = Vec<Candidate>> {
    let latency = prop_oneof![Just(100.0), 0.0..20_000.0];
    let gb_s = prop_oneof![Just(2.0), 0.01..5.0];
    let max_len = prop_oneof![Just(usize::MAX), 1..1usize << 16];
    let one = (latency, gb_s, max_len, prop::bool::weighted(0.85), prop::bool::weighted(0.85));
    prop::collection::vec(one, 1..7).prop_map(|figures| {
        let drawn =
            figures.into_iter().enumerate().map(|(n, (latency, gb_s, max_len, puts, reaches))| {
                let operation = if puts { Operation::Put } else { Operation::Atomic };
                let cost = Cost::new(latency, 0.0, gb_s);
                Candidate { name: format!("mock_{n}"), cost, max_len, operation, reaches }
            });
        drawn.chain([Candidate::new("last_resort", Cost::new(30_000.0, 0.0, 0.01))]).collect()
    })
}

/// A context whose payload can only take these transports.
fn context(mocks: impl IntoIterator<Item = Mock>) -> Outcome<Context> {
    let (mut builder, mut tls) = (Context::builder().without_builtin_transports(), String::new());
    for mock in mocks {
        tls += &format!("{},", ferrolane::uct::Transport::name(&mock));
        builder = builder.transport(mock);
    }
    Ok(builder.shared_transport(builtin("self")).set("tls", tls + "self:aux").build()?)
}

fn explain(ours: &[Candidate], theirs: &[Candidate]) -> Outcome<Explanation> {
    let [ours, theirs] = [ours, theirs].map(|all| context(all.iter().map(Candidate::mock)));
    let (ours, theirs) = (ours?.worker()?, theirs?.worker()?);
    Ok(ours.connect(&theirs.address())?.explain(Host, Host)?)
}

fn for_all<S: Strategy>(strategy: S, property: impl Fn(S::Value) -> Outcome) -> Outcome {
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(seed()), None);
    let config = Config { cases: 150, rng_seed, failure_persistence, ..Config::default() };
    let run = |value| property(value).map_err(|stop| TestCaseError::fail(format!("{stop:?}")));
    TestRunner::new(config).run(&strategy, run).or_else(fail)
}

fn the_cheapest_capable_candidate_wins_at_every_size() -> Outcome {
    for_all((candidates(), prop::collection::vec(0..1usize << 20, 8)), |(candidates, sizes)| {
        let explanation = explain(&candidates, &candidates)?;
        let puts: Vec<_> = explanation.paths.iter().filter(|path| path.op == "put").collect();
        assert_eq!((puts[0].from, puts[puts.len() - 1].to), (0, isize::MAX as usize));
        assert!(puts.windows(2).all(|two| two[0].to + 1 == two[1].from), "{puts:#?}");

        for size in puts.iter().flat_map(|path| [path.from, path.to]).chain(sizes) {
            let path = path(&explanation, "put", size);
            let winner = candidates.iter().find(|it| it.name == path.transport).expect("a mock");
            assert!(winner.can_put(size) && path.protocol == Protocol::Direct, "{size}: {path:?}");
            for rival in candidates.iter().filter(|it| it.can_put(size)) {
                let (won, lost) = (winner.cost.time_ns(size, 1), rival.cost.time_ns(size, 1));
                assert!(won <= lost, "{rival:?} is cheaper than {winner:?} at {size} bytes");
            }
        }
        // Every candidate that is on no path says why.
        for candidate in &candidates {
            let name = &candidate.name;
            let used = explanation.paths.iter().any(|path| path.transport == *name);
            assert!(used || explanation.rejected.iter().any(|it| it.transport == *name), "{name}");
        }
        Ok(())
    })
}

fn the_order_of_registration_does_not_matter() -> Outcome {
    let in_two_orders =
        candidates().prop_flat_map(|all| (Just(all.clone()), Just(all).prop_shuffle()));
    for_all(in_two_orders, |(first, second)| {
        let expected = format!("{:#?}", explain(&first, &first)?);
        for (ours, theirs) in [(&first, &second), (&second, &first)] {
            assert_eq!(format!("{:#?}", explain(ours, theirs)?), expected);
        }
        Ok(())
    })
}

fn the_switch_is_where_the_costs_cross() -> Outcome {
    // 100 + n = 1100 + n / 2 at 2000 bytes, where the earlier name wins the tie.
    let candidates = [
        Candidate::new("quick", Cost::new(100.0, 0.0, 1.0)),
        Candidate::new("wide", Cost::new(1100.0, 0.0, 2.0)),
        Candidate::new("worse", Cost::new(1100.0, 0.0, 1.0)),
    ];
    let mocks = candidates.each_ref().map(Candidate::mock);
    let context = context(mocks.clone())?;
    let (worker, buffer) = (context.worker()?, context.alloc(Host, 8192)?);
    let region = worker.expose(buffer.slice(4096, 4096), Access::ReadWrite)?;
    let endpoint = context.worker()?.connect(&worker.address())?;
    let remote = endpoint.import(&region.key())?;

    let explanation = remote.explain(&buffer)?;
    assert_eq!(path(&explanation, "put", 0).to, 2000);
    assert!(explanation.paths.iter().all(|path| path.transport != "worse"));
    assert_rejected(&explanation.rejected, "worse", Reason::Slower);
    for (len, transfers) in [(2000, [1, 0, 0]), (2001, [1, 1, 0]), (1, [2, 1, 0])] {
        endpoint.put(buffer.slice(0, len), &remote).finish()?;
        assert_eq!(mocks.each_ref().map(Mock::transfers), transfers, "after {len} bytes");
    }
    Ok(())
}

fn a_list_is_priced_by_its_pieces() -> Outcome {
    let per_piece = Candidate::new("per_piece", Cost::new(100.0, 500.0, 1.0)).mock();
    let gather = Candidate::new("gather", Cost::new(5000.0, 1.0, 1.0)).mock();
    let context = context([per_piece.clone(), gather.clone()])?;
    let (worker, buffer) = (context.worker()?, context.alloc(Host, 8192)?);
    let region = worker.expose(buffer.slice(4096, 4096), Access::ReadWrite)?;
    let endpoint = context.worker()?.connect(&worker.address())?;
    let remote = endpoint.import(&region.key())?;
    for (count, transfers) in [(2, (1, 0)), (64, (1, 1))] {
        let pieces: Vec<_> = (0..count).map(|n| ferrolane::Piece::new(n * 64, 8)).collect();
        endpoint.put_list(&buffer, &pieces, &remote, &pieces).finish()?;
        assert_eq!((per_piece.transfers(), gather.transfers()), transfers, "{count} pieces");
    }
    Ok(())
}

//! Four processes do random operations on each other, and give up waits, revoke, fork, stop, exit,
//! `exec` and are killed meanwhile. A plain reference says what must come of it.
//!
//! The seed fixes what is done, but not how the processes' work interleaves.

mod access;
mod actor;
mod checker;
mod child;
mod cluster;
mod reference;
mod script;
mod talk;
mod world;

use std::{
    env, iter,
    time::{Duration, Instant},
};

use cluster::Setup;
use ferrolane_harness::{
    Kind::{self, Cuda, Heap, Host, Managed, Pinned, UserCuda, UserManaged},
    Outcome, Suite, fail, rng, seed,
};
use world::{Ending, World};

const SECONDS: &str = "FERROLANE_TEST_MODEL_SECONDS";
const KILLS: &str = "FERROLANE_TEST_MODEL_KILLS";
const CUTS: &str = "FERROLANE_TEST_MODEL_CUTS";

const HOST: &[Kind] = &[Host, Heap];
const ALL: &[Kind] = &[Host, Heap, Pinned, Cuda, Cuda, UserCuda, UserCuda, Managed, UserManaged];

pub(crate) fn add(suite: &mut Suite) {
    let (duration, kills, cuts) = goals().unwrap_or_default();
    let watchdog = duration + Duration::from_secs(180 + u64::from(kills) + 2 * u64::from(cuts));
    let all = Setup { kinds: ALL, faulty: false, default_settings: false, cuts_links: false };
    for (group, faulty) in [("sound", false), ("faulty", true)] {
        let all = Setup { faulty, ..all };
        suite.group(group, |suite| {
            suite.case("host", move || run(Setup { kinds: HOST, ..all })).timeout(watchdog);
            for (name, mover) in [("all_memory", "auto"), ("all_memory_handed_over", "peer")] {
                suite.case(name, move || run(all)).timeout(watchdog).gpu().set("shared_gpu", mover);
            }
        });
    }
    let defaults = Setup { default_settings: true, ..all };
    suite.case("default_settings", move || run(defaults)).timeout(watchdog).gpu();
    let between_hosts = Setup { kinds: HOST, cuts_links: true, ..defaults };
    suite.case("cut_links", move || run(between_hosts)).timeout(watchdog).with_two_links();
    // Long transfers take further sockets at once, and not only when they are fast.
    let defaults = Setup { kinds: HOST, ..defaults };
    let case = suite.case("several_sockets", move || run(defaults)).timeout(watchdog);
    case.set("tls", "tcp").set("tcp_sockets", "3");
}

/// A case runs for at least this long, and to at least this many kills and cuts.
fn goals() -> Outcome<(Duration, u32, u32)> {
    let number = |name: &str, default: u32| match env::var(name) {
        Err(_) => Ok(default),
        Ok(text) => match text.trim().parse() {
            Ok(number) => Ok(number),
            Err(_) => fail(format!("{name} is `{text}`, but must be a whole number")),
        },
    };
    Ok((Duration::from_secs(number(SECONDS, 2)?.into()), number(KILLS, 0)?, number(CUTS, 0)?))
}

/// The endings of some rounds. However slow the machine is, a case runs all of them once.
fn schedule(kills: usize, calm: usize) -> Vec<Option<Ending>> {
    let endings = iter::repeat_n(Ending::Kill, kills).chain([
        Ending::Exec,
        Ending::Exit,
        Ending::DropAndExit,
    ]);
    let mut schedule = Vec::from_iter(endings.map(Some).chain(iter::repeat_n(None, calm)));
    rng().shuffle(&mut schedule);
    // The actor that replaces the last victim gets a round too.
    schedule.push(None);
    schedule
}

fn run(setup: Setup) -> Outcome {
    let (duration, least_kills, least_cuts) = goals()?;
    let least_cuts = if setup.cuts_links { least_cuts.into() } else { 0 };
    let (mut world, start, mut rounds, mut kills) = (World::new(setup)?, Instant::now(), 0, 0);
    while rounds == 0
        || kills < least_kills
        || world.cuts() < least_cuts
        || start.elapsed() < duration
    {
        let calm = if world.cuts() < least_cuts { 40 } else { 6 };
        for ending in if kills < least_kills { schedule(20, 1) } else { schedule(2, calm) } {
            rounds += 1;
            println!("round {rounds}");
            world.run_round(ending)?;
            kills += u32::from(ending == Some(Ending::Kill));
        }
    }
    eprintln!("seed {}: {rounds} rounds in {:.0?}: {:#?}", seed(), start.elapsed(), world.counts.0);
    Ok(())
}

//! How time and memory grow with the pieces of a list, the regions, and the peers.
//!
//! Arguments choose the cases whose names hold one of them, such as `peers` or `"regions tcp"`.
//! Each case runs in a process of its own, so that it reuses no other's memory.

mod peer;
mod peers;
mod pieces;
mod regions;
mod route;
mod table;
mod usage;

use std::{env, error::Error, process::Command};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use route::Route;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// One thing that grows.
struct Dimension {
    name: &'static str,
    sizes: &'static [usize],
    routes: &'static [Route],
    measure: fn(Route) -> Outcome,
    /// What its peer processes do.
    serve: fn(Route) -> Outcome,
}

const DIMENSIONS: [Dimension; 3] = [pieces::DIMENSION, regions::DIMENSION, peers::DIMENSION];

fn main() -> Outcome {
    let arguments: Vec<_> = env::args().skip(1).filter(|it| it != "--bench").collect();
    let [role, dimension, route] = &arguments[..] else { return run_cases(&arguments) };
    let dimension = DIMENSIONS.iter().find(|it| it.name == dimension);
    match (role.as_str(), dimension, Route::named(route)) {
        ("--measure", Some(dimension), Some(route)) => (dimension.measure)(route),
        ("--serve", Some(dimension), Some(route)) => (dimension.serve)(route),
        _ => run_cases(&arguments),
    }
}

fn run_cases(filters: &[String]) -> Outcome {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let (mut ran, mut failed) = (0, Vec::new());
    for Dimension { name, sizes, routes, .. } in DIMENSIONS {
        let case = |route: &Route| format!("{name} {}", route.name);
        let is_chosen = |route: &&Route| {
            filters.is_empty() || filters.iter().any(|filter| case(route).contains(filter))
        };
        for (nth, route) in routes.iter().filter(is_chosen).enumerate() {
            if nth == 0 {
                table::print_head(name, sizes);
            }
            let mut command = Command::new(env::current_exe()?);
            ran += 1;
            if !command.args(["--measure", name, route.name]).status()?.success() {
                failed.push(case(route));
            }
        }
    }
    match (ran, &failed[..]) {
        (0, _) => Err("no case matches; try `pieces`, `regions` or `peers`".into()),
        (_, []) => Ok(()),
        _ => Err(format!("these cases failed: {}", failed.join(", ")).into()),
    }
}

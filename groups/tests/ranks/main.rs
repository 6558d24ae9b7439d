//! Groups of real processes.

mod all_to_all;
mod arithmetic;
mod bad_input;
mod collectives;
mod collectives_on_gpus;
mod failures;
mod forming;
mod grids;
mod mistakes;
mod process_grids;
mod ranks;
mod reference;
mod running_ahead;
mod streams;
mod transfers;
mod uneven;
mod workspaces;

fn main() -> std::process::ExitCode {
    ferrolane_harness::main(|suite| {
        suite.group("grids", grids::add);
        suite.group("all_to_all", all_to_all::add);
        suite.group("process_grids", process_grids::add);
        suite.group("collectives", collectives::add);
        suite.group("collectives_on_gpus", collectives_on_gpus::add);
        suite.group("running_ahead", running_ahead::add);
        suite.group("uneven", uneven::add);
        suite.group("mistakes", mistakes::add);
        suite.group("transfers", transfers::add);
        suite.group("workspaces", workspaces::add);
        suite.group("streams", streams::add);
        suite.group("bad_input", bad_input::add);
        suite.group("forming", forming::add);
        suite.group("failures", failures::add);
    })
}

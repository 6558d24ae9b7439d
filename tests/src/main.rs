//! Ferrolane's test suites. They share one binary, since each further one would cost a link and
//! its size in the pack. `ferrolane-harness` says how to write and run a case.

mod allocators;
mod atomics;
mod borrowed;
mod conformance;
mod connections;
mod cudarc_programs;
mod embedding;
mod faults;
mod files;
mod hook;
mod indices;
mod kernels;
mod memops;
mod messages;
mod model;
mod rma;
mod selection;
mod sharing;
mod streams;
mod support;
mod views;
mod waiting;
mod watching;

use std::process::ExitCode;

use ferrolane_harness::{Case, CountingAllocator};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn main() -> ExitCode {
    ferrolane_harness::main(|suite| {
        suite.group("conformance", conformance::add);
        suite.group("selection", selection::add);
        suite.group("rma", rma::add);
        suite.group("messages", messages::add);
        suite.group("borrowed", borrowed::add);
        suite.group("atomics", atomics::add);
        suite.group("connections", connections::add);
        suite.group("embedding", embedding::add);
        suite.group("waiting", waiting::add);
        suite.group("watching", watching::add);
        suite.group("faults", faults::add);
        suite.group("files", files::add);
        suite.group("model", model::add);
        // Nearly all of these assert that a kind of GPU memory takes the direct path.
        suite.all_with(Case::own_copies, |suite| suite.group("allocators", allocators::add));
        suite.group("cudarc", cudarc_programs::add);
        suite.group("sharing", sharing::add);
        suite.group("memops", memops::add);
        suite.group("hook", hook::add);
        suite.group("streams", streams::add);
        suite.group("kernels", kernels::add);
        suite.group("views", views::add);
        suite.group("indices", indices::add);
    })
}

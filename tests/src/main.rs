//! Ferrolane's test suites. They share one binary, since each further one would cost a link and
//! its size in the pack. `ferrolane-harness` says how to write and run a case.

mod conformance;
mod rma;
mod selection;
mod support;

use std::process::ExitCode;

use ferrolane_harness::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn main() -> ExitCode {
    ferrolane_harness::main(|suite| {
        suite.group("conformance", conformance::add);
        suite.group("selection", selection::add);
        suite.group("rma", rma::add);
    })
}

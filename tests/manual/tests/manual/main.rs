//! The manual says what is true: its Rust examples run, and its tables are complete.
//!
//! `bindings/python/tests/test_manual.py` runs the Python examples, and `.ci/parts/c` the C one.

/// The file that `build.rs` has made of a block.
macro_rules! block {
    ($name:literal) => {
        concat!(env!("OUT_DIR"), "/", $name)
    };
}

mod examples;
mod tables;

use std::process::ExitCode;

fn main() -> ExitCode {
    if std::env::var_os(examples::AS_README).is_some() {
        examples::readme::run().expect("the README's program has failed");
        return ExitCode::SUCCESS;
    }
    ferrolane_harness::main(|suite| {
        suite.group("examples", examples::add);
        suite.group("tables", tables::add);
    })
}

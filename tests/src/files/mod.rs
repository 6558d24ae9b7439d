//! Reading and writing files.

mod bad_input;
mod closing;
mod cufile;
mod lifetime;
mod selection;
mod streams;
mod support;
mod transfers;

use ferrolane_harness::Suite;

pub(crate) fn add(suite: &mut Suite) {
    support::add_on_each_backend(suite, "transfers", transfers::BEHAVIOURS);
    support::add_on_each_backend(suite, "bad_input", bad_input::BEHAVIOURS);
    support::add_on_each_backend(suite, "closing", closing::BEHAVIOURS);
    support::add_on_each_backend(suite, "lifetime", lifetime::BEHAVIOURS);
    support::add_on_each_backend(suite, "streams", streams::BEHAVIOURS);
    suite.group("streams", streams::add);
    suite.group("bad_input", bad_input::add);
    suite.group("closing", closing::add);
    suite.group("lifetime", lifetime::add);
    suite.group("selection", selection::add);
    suite.group("cufile", cufile::add);
}

//! Put and get, and all that they rest on, through the public API and between processes.

mod bad_input;
mod connections;
mod corners;
mod economy;
mod leases;
mod mapping;
mod ordering;
mod settings;
mod transfers;

use ferrolane_harness::Suite;

pub(crate) fn add(suite: &mut Suite) {
    suite.group("transfers", transfers::add);
    suite.group("ordering", ordering::add);
    suite.group("leases", leases::add);
    suite.group("mapping", mapping::add);
    suite.group("connections", connections::add);
    suite.group("bad_input", bad_input::add);
    suite.group("settings", settings::add);
    suite.group("economy", economy::add);
    suite.group("corners", corners::add);
}

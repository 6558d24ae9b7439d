//! Memory is given back when an importer can no longer reach it, and not before.

use std::{os::unix::process::CommandExt, process::Command, time::Duration};

use ferrolane::{Access, Buffer, Context, ErrorKind, Region, Worker};
use ferrolane_harness::{
    Kind, Launch, Node, Outcome, Peer, Suite, TransportSet, assert_error, cases, eventually,
};

use super::BETWEEN_PROCESSES;
use crate::support::Finish;

const LEN: usize = 1 << 20;

pub(super) fn add(suite: &mut Suite) {
    for set in BETWEEN_PROCESSES {
        suite.case_on(set, "revoking_ends_after_an_exec", move || after_an_exec(set, Kind::Host));
    }
    let on_the_gpu = || after_an_exec(TransportSet::ALL, Kind::Cuda);
    suite.case("revoking_ends_after_an_exec_on_the_gpu", on_the_gpu).gpu();
    cases!(
        suite,
        [
            a_mapping_that_outlives_its_worker_holds_a_revocation,
            a_dropped_worker_frees_its_memory_when_the_importer_lets_go,
        ]
    );
}

fn after_an_exec(set: TransportSet, kind: Kind) -> Outcome {
    let owner = Node::new()?;
    let region = owner.worker.expose(&kind.allocate(&owner.context, LEN)?, Access::ReadWrite)?;
    let mut importer = set.launch().spawn((), |()| Node::new())?;
    importer.call((owner.worker.address(), region.key(), kind), |node, (address, key, kind)| {
        node.endpoints.push(node.worker.connect(&address)?);
        node.imports.push(node.endpoints[0].import(&key)?);
        let source = kind.allocate(&node.context, LEN)?;
        Ok(node.endpoints[0].put(&source, &node.imports[0]).finish()?)
    })?;
    let replaced = importer
        .call((), |_, ()| -> Outcome { Err(Command::new("sleep").arg("600").exec().into()) });
    assert!(replaced.is_err_and(|stop| format!("{stop:?}").contains("gave no answer")));
    let revoked = region.revoke().finish();
    importer.kill()?;
    Ok(revoked?)
}

/// A process that has the region mapped, with the worker that imported it.
fn mapper(owner: &Worker, region: &Region) -> Outcome<Peer<(Option<Node>, Option<Buffer>)>> {
    Launch::new().spawn((owner.address(), region.key()), |(address, key)| {
        let mut node = Node::new()?;
        node.endpoints.push(node.worker.connect(&address)?);
        let mapped = node.endpoints[0].import(&key)?.map()?;
        Ok((Some(node), Some(mapped)))
    })
}

fn a_mapping_that_outlives_its_worker_holds_a_revocation() -> Outcome {
    let owner = Node::new()?;
    let buffer = Kind::Host.allocate(&owner.context, LEN)?;
    let region = owner.worker.expose(&buffer, Access::ReadWrite)?;
    let mut importer = mapper(&owner.worker, &region)?;
    importer.call((), |(node, _), ()| Ok(node.take().is_some()))?;
    let mut revocation = region.revoke();
    assert_error(revocation.wait_timeout(Duration::from_secs(2)), ErrorKind::Timeout, &["held"]);
    importer.call((), |(_, mapped), ()| Ok(mapped.take().is_some()))?;
    Ok(revocation.finish()?)
}

/// The line of `/proc/self/maps` for the mapping that starts here. It names the memory's file.
fn mapping_at(address: usize) -> Outcome<Option<String>> {
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    Ok(maps.lines().find(|line| line.starts_with(&format!("{address:x}-"))).map(String::from))
}

fn a_dropped_worker_frees_its_memory_when_the_importer_lets_go() -> Outcome {
    let context = Context::new()?;
    for is_killed in [true, false] {
        let worker = context.worker()?;
        let buffer = Kind::Host.allocate(&context, LEN)?;
        let (region, address) =
            (worker.expose(&buffer, Access::ReadWrite)?, buffer.as_ptr().addr());
        let mapping = Some(mapping_at(address)?.expect("it is a mapping of its own"));
        let mut importer = mapper(&worker, &region)?;
        importer.stop()?;
        drop((buffer, region, worker));
        importer.resume()?;
        std::thread::sleep(Duration::from_millis(1500));
        assert_eq!(mapping_at(address)?, mapping);
        match is_killed {
            true => importer.kill()?,
            false => _ = importer.call((), |(_, mapped), ()| Ok(mapped.take().is_some()))?,
        }
        eventually("it is freed", || Ok(mapping_at(address)? != mapping))?;
    }
    Ok(())
}

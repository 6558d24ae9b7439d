//! Running out of descriptors or memory is an error that says so, and the context works afterwards.

use std::{
    fs::{self, File},
    io, iter,
    os::fd::{AsFd, OwnedFd},
    thread,
    time::Duration,
};

use ferrolane::{Access, Address, Context, ErrorKind, Key, MemoryType, Result, Slice};
use ferrolane_harness::{
    Kind, Launch, Outcome, Pair, Puppet, Suite, TransportSet, assert_error, cases, check_bytes,
    pattern, warnings,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::{expose, filled};
use crate::support::{Finish, MIB};

/// More than a worker, a connection and a transfer need without RDMA.
const PLENTY: usize = 32;

pub(super) fn add(suite: &mut Suite) {
    for set in [TransportSet::ALL, TransportSet::SHM, TransportSet::TCP, TransportSet::OFI] {
        suite.case_on(set, "a_dialer_runs_out_of_descriptors", dialer_without_descriptors);
        suite.case_on(set, "a_listener_runs_out_of_descriptors", listener_without_descriptors);
    }
    cases!(suite, [a_context_cannot_start_without_descriptors]);
    suite.group("address_space", |suite| {
        cases!(suite, [allocating_and_mapping_fail_and_recover]);
        cases!(suite, [staging_fails_and_recovers].set("proto", "staged"));
    });
}

/// Lowers a soft limit until it is dropped.
pub(super) struct Limit(Resource, (u64, u64));

impl Limit {
    pub(super) fn new(resource: Resource, soft: u64) -> Outcome<Self> {
        let old = getrlimit(resource)?;
        setrlimit(resource, soft, old.1)?;
        Ok(Self(resource, old))
    }

    /// Leaves room for small allocations, whose failure would abort any Rust program.
    fn of_address_space() -> Outcome<Self> {
        let status = fs::read_to_string("/proc/self/status")?;
        let size = status.lines().find_map(|line| line.strip_prefix("VmSize:"));
        let kib: u64 = size.expect("Linux reports it").trim_end_matches("kB").trim().parse()?;
        Self::new(Resource::RLIMIT_AS, (kib << 10) + 3 * MIB as u64)
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        // A soft limit may always return to what it was.
        let _ = setrlimit(self.0, self.1.0, self.1.1);
    }
}

/// Takes all but `spare` of the descriptors that this process may still open.
fn hoard(spare: usize) -> Outcome<(Vec<OwnedFd>, Limit)> {
    let (limit, file) = (Limit::new(Resource::RLIMIT_NOFILE, 256)?, File::open("/dev/null")?);
    let copies = iter::repeat_with(|| file.as_fd().try_clone_to_owned());
    let mut taken = Vec::from_iter(copies.map_while(io::Result::ok));
    taken.push(file.into());
    taken.truncate(taken.len() - spare);
    Ok((taken, limit))
}

/// Everything that takes descriptors, from a new worker to a transfer.
fn visit(context: &Context, address: &Address, key: &Key) -> Result<()> {
    let endpoint = context.worker()?.connect(address)?;
    let (region, buffer) = (endpoint.import(key)?, context.alloc(MemoryType::Host, MIB)?);
    let bytes = pattern(MIB);
    endpoint.put(&context.adopt(bytes.clone()), &region).finish()?;
    endpoint.get(&buffer, &region).finish()?;
    assert!(buffer.to_vec()? == bytes, "the bytes came back changed");
    endpoint.close().finish()
}

#[track_caller]
fn assert_lacks_descriptors(result: Result<()>) {
    println!("{result:?}");
    let Err(error) = result else { return };
    // Where it is the transports that find none, each gives that as its reason.
    let is_at_once = matches!(error.kind(), ErrorKind::OutOfResources | ErrorKind::NoPath);
    // A provider connects at the first message, and so it is the channel that breaks.
    let text = error.to_string();
    assert!(is_at_once || text.contains("libfabric cannot connect"), "{error:?}");
    assert!(text.contains("Too many open files") || text.contains("descriptors"), "{text}");
    assert!(!text.contains("FERROLANE_NET_DEVICES"), "a misleading hint: {text}");
}

fn a_context_cannot_start_without_descriptors() -> Outcome {
    let results = (0..PLENTY).map(|spare| hoard(spare).map(|_hoard| Context::new().map(drop)));
    let results = results.collect::<Outcome<Vec<_>>>()?;
    assert!(results[0].is_err() && results[PLENTY - 1].is_ok(), "{results:?}");
    results.into_iter().for_each(assert_lacks_descriptors);
    Ok(())
}

fn dialer_without_descriptors() -> Outcome {
    warnings::allow("falls back to");
    let (context, mut puppet) = (Context::new()?, Puppet::spawn(&Launch::new())?);
    let (address, key) = (puppet.address()?, expose(&mut puppet, Kind::Host, MIB)?);
    let mut has_sufficed = false;
    // Each RDMA adapter needs some more.
    for spare in 0..16 * PLENTY {
        let result = hoard(spare).map(|_hoard| visit(&context, &address, &key))?;
        print!("with {spare} to spare: ");
        assert!(spare > 0 || result.is_err());
        has_sufficed |= result.is_ok();
        assert_lacks_descriptors(result);
        visit(&context, &address, &key)?;
        if has_sufficed && spare >= PLENTY {
            break;
        }
    }
    assert!(has_sufficed);
    Ok(())
}

fn listener_without_descriptors() -> Outcome {
    warnings::allow("falls back to");
    let mut pair = Pair::new(&Launch::new())?;
    let (mut local, mut window) = (pair.local(Kind::Host, MIB)?, pair.window(Kind::Host, MIB)?);
    pair.put_and_get(&mut local, &mut window)?;
    let region =
        pair.worker.expose(&filled(&pair.context, Kind::Host, 0, MIB)?, Access::ReadWrite)?;
    let arguments = (pair.worker.address(), region.key());
    // By its first message a channel has all of its descriptors.
    pair.endpoint.send(0, Slice::EMPTY).finish()?;
    for spare in 0..8 {
        let visiting = pair.puppet.start(arguments.clone(), |node, (address, key)| {
            node.worker.notification().finish()?;
            Ok(visit(&node.context, &address, &key))
        })?;
        let hoard = hoard(spare)?;
        // The connection that we have needs no more descriptors.
        pair.endpoint.notify(b"now").finish()?;
        thread::sleep(Duration::from_millis(30));
        drop(hoard);
        // The client was kept waiting or turned away, but was not left to time out.
        let result = visiting.wait()?;
        println!("with {spare} to spare: {result:?}");
        assert!(result.err().is_none_or(|error| error.kind() != ErrorKind::Timeout));
        pair.puppet.call(arguments.clone(), |node, (address, key)| {
            Ok(visit(&node.context, &address, &key)?)
        })?;
    }
    pair.put_and_get(&mut local, &mut window)
}

fn allocating_and_mapping_fail_and_recover() -> Outcome {
    const LEN: usize = 32 * MIB;
    warnings::allow("falls back to");
    let mut pair = Pair::new(&Launch::new())?;
    let (mut local, mut window) = (pair.local(Kind::Host, MIB)?, pair.window(Kind::Host, MIB)?);
    pair.put_and_get(&mut local, &mut window)?;
    let region = pair.endpoint.import(&expose(&mut pair.puppet, Kind::Host, LEN)?)?;

    let limit = Limit::of_address_space()?;
    assert_error(pair.context.alloc(MemoryType::Host, LEN), ErrorKind::OutOfResources, &[]);
    assert_error(region.map(), ErrorKind::NoPath, &["memory", "vm.max_map_count", "ulimit -v"]);
    // Another path does without the mapping.
    pair.endpoint.put(local.slice(0, 4096), &region).finish()?;
    drop(limit);

    pair.context.alloc(MemoryType::Host, LEN)?;
    check_bytes("the put", &region.map()?.to_vec()?[..4096], &local.shadow.bytes()[..4096])
}

fn staging_fails_and_recovers() -> Outcome {
    let mut pair = Pair::new(&Launch::new())?;
    let (mut local, mut window) = (pair.local(Kind::Host, MIB)?, pair.window(Kind::Host, MIB)?);
    // By now every thread has started, and has a heap.
    window.region.map()?;

    let limit = Limit::of_address_space()?;
    let result = pair.endpoint.put(local.range(), &window.region).finish();
    drop(limit);
    println!("{result:?}");
    if result.is_err() {
        assert_error(result, ErrorKind::OutOfResources, &[]);
    }
    pair.put_and_get(&mut local, &mut window)
}

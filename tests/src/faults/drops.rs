//! Handles may be dropped in any order with work in flight.

use std::{any::Any, time::Duration};

use ferrolane::{Access, Buffer, Context, Match};
use ferrolane_harness::{Faulty, Kind, Outcome, Puppet, Suite, TransportSet, eventually, warnings};

use super::{TARGET, expose, filled, slow};
use crate::support::Finish;

const LEN: usize = 128 << 10;
const HANDLES: [&str; 5] = ["requests", "buffers", "endpoint", "worker", "context"];
/// The factorial of their number.
const ORDERS: usize = 120;
const SOUND: u8 = 1;
const FREED: u8 = 0xdd;

pub(super) fn add(suite: &mut Suite) {
    for set in TransportSet::EACH {
        suite.case_on(set, "in_every_order", move || in_order(set, Kind::Heap, 1)).set("spin", "0");
    }
    // Each context loads its kernels, so this takes a sample of the orders.
    for set in [TransportSet::ALL, TransportSet::TCP] {
        suite
            .case_on(set, "on_the_gpu", move || in_order(set, Kind::Cuda, 11))
            .set("spin", "0")
            .gpu();
    }
}

/// Overwrites memory when the library lets go of it, so that a later read shows at the peer.
struct Poisoned(Buffer);

impl Drop for Poisoned {
    fn drop(&mut self) {
        self.0.write(0, &vec![FREED; LEN]).expect("the memory is still there");
    }
}

fn in_order(set: TransportSet, kind: Kind, step: usize) -> Outcome {
    warnings::allow("falls back to");
    let (allocator, mut puppet) = (Context::new()?, Puppet::spawn(&set.launch())?);
    let address = puppet.address()?;
    let key = expose(&mut puppet, if kind == Kind::Heap { Kind::Host } else { kind }, LEN)?;
    for mut order in (0..ORDERS).step_by(step) {
        let context = Faulty::new(slow(Duration::from_micros(300))).builder().build()?;
        let worker = context.worker()?;
        let endpoint = worker.connect(&address)?;
        let remote = endpoint.import(&key)?;
        let buffer = || -> Outcome<_> {
            let memory = filled(&allocator, kind, SOUND, LEN)?;
            // SAFETY: the range is the buffer's, which is passed as its owner.
            Ok(unsafe { context.register(memory.as_ptr(), LEN, Poisoned(memory)) }?)
        };
        let (source, sink) = (buffer()?, buffer()?);
        let region = worker.expose(&sink, Access::ReadWrite)?;
        endpoint.put(&source, &remote).finish()?;
        let (put, get) = (endpoint.put(&source, &remote)?, endpoint.get(&sink, &remote)?);
        endpoint.fence();
        let fenced = endpoint.put(&source, &remote)?;
        let receive = worker.recv(Match::any(), &sink)?;

        let handles: [Box<dyn Any>; 5] = [
            Box::new((put, get, fenced, receive, endpoint.flush())),
            Box::new((source, sink, region)),
            Box::new((endpoint, remote)),
            Box::new(worker),
            Box::new(context),
        ];
        let mut left = Vec::from_iter(HANDLES.into_iter().zip(handles));
        while !left.is_empty() {
            let (name, handle) = left.remove(order % left.len());
            order /= left.len() + 1;
            print!("{name} ");
            drop(handle);
        }
        println!();
        puppet.call((), |node, ()| {
            eventually("the connection ends", || Ok(node.worker.counters().connections == 0))?;
            let bytes = node.buffers[&TARGET].to_vec()?;
            assert!(bytes == [SOUND; LEN], "memory was read after it had been let go");
            Ok(())
        })?;
    }
    Ok(())
}

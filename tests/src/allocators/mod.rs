//! GPU memory as programs really have it: their allocators, contexts, threads and GPUs.

mod abilities;
mod contexts;
mod devices;
mod failures;
mod kinds;
pub(crate) mod program;
mod reuse;
mod slices;
mod threads;

use ferrolane::{MemoryType, Protocol};
use ferrolane_harness::{ByteBuf, Guarded, Launch, Outcome, Pair, Suite, Window, check_bytes};

use crate::support::{Finish, put_path};

pub(crate) fn add(suite: &mut Suite) {
    suite.group("kinds", kinds::add);
    suite.group("abilities", abilities::add);
    suite.group("slices", slices::add);
    suite.group("reuse", reuse::add);
    suite.group("threads", threads::add);
    suite.group("contexts", contexts::add);
    suite.group("devices", devices::add);
    suite.group("failures", failures::add);
}

const DIRECT: (&str, Protocol) = ("cuda_ipc", Protocol::Direct);

fn pair() -> Outcome<Pair> {
    Pair::new(&Launch::new())
}

/// Moves all of `local` both ways, and asserts the path of a put.
#[track_caller]
fn exchange_by(
    path: (&str, Protocol),
    pair: &mut Pair,
    local: &mut Guarded,
    window: &mut Window,
) -> Outcome {
    pair.put_and_get(local, window)?;
    assert_eq!(put_path(&window.region.explain(&local.buffer)?), path);
    Ok(())
}

/// Sends `local` to a new GPU buffer of the puppet, and compares what arrived.
#[track_caller]
fn send_to_puppet(pair: &mut Pair, local: &Guarded) -> Outcome {
    let sending = pair.endpoint.send(1, local.range())?;
    let arrived = pair.puppet.call(local.shadow.bytes().len(), |node, len| {
        let buffer = node.context.alloc(MemoryType::Cuda, len)?;
        node.worker.recv(1, &buffer).finish()?;
        Ok(ByteBuf::from(buffer.to_vec()?))
    })?;
    sending.finish()?;
    check_bytes("the message", &arrived, local.shadow.bytes())
}

//! An actor's puts, gets and atomics.

use ferrolane::{
    Buffer, Endpoint, ErrorKind, RemoteRegion, Request, Result, Stride, uct::Direction,
};
use ferrolane_harness::{BlockList, Shape};

use super::script::{Barrier, Batch, Operation};
use crate::support::Finish;

enum Pending {
    Unit(Request),
    Word32(Request<u32>),
    Word64(Request<u64>),
}

/// Does the same with a [`Pending`] of any type.
macro_rules! with_request {
    ($pending:expr, $request:ident => $body:expr) => {
        match $pending {
            Pending::Unit($request) => $body,
            Pending::Word32($request) => $body,
            Pending::Word64($request) => $body,
        }
    };
}

impl Pending {
    fn finish(self) -> Result<u64> {
        match self {
            Self::Unit(request) => request.finish().map(|()| 0),
            Self::Word32(request) => request.finish().map(u64::from),
            Self::Word64(request) => request.finish(),
        }
    }
}

/// Gives each operation's result.
pub(super) fn run(
    endpoint: &Endpoint,
    buffer: &Buffer,
    region: &Result<RemoteRegion>,
    batches: Vec<Batch>,
) -> Vec<Result<u64>> {
    let mut posted = Vec::new();
    for batch in batches {
        let first = posted.len();
        for (operation, _) in &batch.operations {
            posted.push(region.clone().and_then(|it| post(endpoint, buffer, &it, operation)));
        }
        for (pending, (_, cancelled)) in posted[first..].iter().zip(&batch.operations) {
            if let (Ok(pending), true) = (pending, cancelled) {
                with_request!(pending, request => request.cancel());
            }
        }
        match batch.barrier {
            Barrier::Fence => endpoint.fence(),
            Barrier::Flush => {
                // Its other errors repeat those of operations, ours or another thread's.
                let error = endpoint.flush().finish().err();
                assert!(
                    error.as_ref().is_none_or(|it| it.kind() != ErrorKind::Timeout),
                    "{error:?}"
                );
                let done = |it: &Pending| with_request!(it, request => request.is_done());
                assert!(posted.iter().flatten().all(done), "a flush left something in flight");
            }
        }
    }
    posted.into_iter().map(|pending| pending?.finish()).collect()
}

fn post(
    endpoint: &Endpoint,
    buffer: &Buffer,
    region: &RemoteRegion,
    operation: &Operation,
) -> Result<Pending> {
    let (put, shape) = match *operation {
        Operation::Atomic32(at, op) => {
            return endpoint.atomic(region.at(at), op).map(Pending::Word32);
        }
        Operation::Atomic64(at, op) => {
            return endpoint.atomic(region.at(at), op).map(Pending::Word64);
        }
        Operation::Transfer(direction, ref shape) => (direction == Direction::Put, shape),
    };
    let request = match shape {
        Shape::Range(span) => {
            let (here, there) = (buffer.slice(span.local, span.len), region.at(span.remote));
            if put { endpoint.put(here, there) } else { endpoint.get(here, there) }
        }
        Shape::Pieces(here, there) => {
            let post = if put { Endpoint::put_list } else { Endpoint::get_list };
            post(endpoint, buffer, here, region, there)
        }
        Shape::Blocks(size, here, there) => {
            let stride =
                |it: &BlockList| Stride::new(*size, it.count).base(it.base).stride(it.stride);
            let (ours, theirs) = (buffer.blocks(stride(here))?, region.blocks(stride(there))?);
            let post = if put { Endpoint::put_blocks } else { Endpoint::get_blocks };
            post(endpoint, &ours, &here.indices, &theirs, &there.indices)
        }
    };
    request.map(Pending::Unit)
}

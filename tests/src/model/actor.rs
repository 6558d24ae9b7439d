//! One of the model's processes. It runs each task of a round on a thread of its own.

use std::{collections::HashMap, thread, time::Duration};

use fastrand::Rng;
use ferrolane::{
    Access, Address, AtomicOp, Buffer, Context, Endpoint, ErrorKind, Key, Match, Region,
    RemoteRegion, Request, Result, Stride, Worker, uct::Direction,
};
use ferrolane_harness::{BlockList, ByteBuf, Faults, Faulty, Kind, Outcome, Shape, pattern};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::script::{self, Barrier, Operation};
use crate::support::Finish;

const FAULTS: Faults = Faults {
    errors: 0.01,
    refusals: 0.01,
    late_refusals: 0.0,
    full: 0.2,
    delays: 0.3,
    delay: Duration::from_micros(500),
    breaks: 0.0,
};

/// One side of a job, between our buffer `slot` and one of the actor `peer`.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Task {
    pub role: Role,
    pub slot: usize,
    pub peer: usize,
    pub seed: u64,
    pub lens: (usize, usize),
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) enum Role {
    /// Runs [`script::batches`] on the peer's buffer with this slot and key.
    Access(usize, Key),
    Send,
    Receive,
    /// Revokes the buffer while the peer is accessing it.
    Revoke,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Report {
    /// One for each operation: an atomic's old value, a received length, or 0.
    pub results: Vec<Result<u64>>,
    /// What the buffer held when its revocation had ended.
    pub revoked: Option<ByteBuf>,
}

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

pub(super) struct Actor {
    context: Context,
    pub worker: Worker,
    pub buffers: HashMap<usize, Buffer>,
    regions: Mutex<HashMap<usize, Region>>,
    pub endpoints: HashMap<usize, Endpoint>,
    /// By actor and slot.
    imports: HashMap<(usize, usize), (Key, Result<RemoteRegion>)>,
}

impl Actor {
    pub(super) fn new(faulty: bool) -> Outcome<Self> {
        let builder = if faulty { Faulty::new(FAULTS).builder() } else { Context::builder() };
        let context = builder.build()?;
        let (buffers, regions, endpoints, imports) = Default::default();
        Ok(Self { worker: context.worker()?, context, buffers, regions, endpoints, imports })
    }

    pub(super) fn connect(&mut self, (peer, address): (usize, Address)) -> Outcome {
        self.endpoints.insert(peer, self.worker.connect(&address)?);
        Ok(())
    }

    /// Takes the connection of `peer`, which may be a successor of the one that we knew.
    pub(super) fn accept(&mut self, peer: usize) -> Outcome {
        let id = self.worker.id();
        let accepted = std::iter::repeat_with(|| self.worker.accept().finish());
        // Our connection to ourselves must stay open.
        for endpoint in accepted {
            let endpoint = endpoint?;
            let own = endpoint.peer() == id;
            self.endpoints.insert(if own { usize::MAX } else { peer }, endpoint);
            if !own {
                break;
            }
        }
        self.imports.retain(|(owner, _), _| *owner != peer);
        Ok(())
    }

    /// Revokes a buffer, so that whatever a dead peer began on it is over, and exposes it again.
    pub(super) fn expose(&mut self, slot: usize) -> Outcome<Key> {
        let region = self.worker.expose(&self.buffers[&slot], Access::ReadWrite)?;
        let key = region.key();
        if let Some(old) = self.regions.get_mut().insert(slot, region) {
            old.revoke().finish()?;
        }
        Ok(key)
    }

    /// Replaces a buffer, and returns the new one's key and bytes.
    pub(super) fn allocate(
        &mut self,
        (slot, kind, len): (usize, Kind, usize),
    ) -> Outcome<(Key, ByteBuf)> {
        self.buffers.remove(&slot);
        let (buffer, bytes) = (kind.allocate(&self.context, len)?, pattern(len));
        buffer.write(0, &bytes)?;
        self.buffers.insert(slot, buffer);
        Ok((self.expose(slot)?, bytes.into()))
    }

    pub(super) fn play(&mut self, tasks: Vec<Task>) -> Outcome<Vec<Report>> {
        for task in &tasks {
            if let Role::Access(slot, key) = task.role {
                self.import(task.peer, slot, key);
            }
        }
        let actor = &*self;
        thread::scope(|scope| {
            let threads =
                Vec::from_iter(tasks.iter().map(|&it| scope.spawn(move || actor.run(it))));
            threads.into_iter().map(|thread| thread.join().expect("a task panicked")).collect()
        })
    }

    fn import(&mut self, peer: usize, slot: usize, key: Key) {
        let endpoint = &self.endpoints[&peer];
        match self.imports.get(&(peer, slot)) {
            Some((known, _)) if *known == key => return,
            Some((_, Ok(stale))) => {
                let result = endpoint.atomic(stale, AtomicOp::Or(0u32)).finish();
                assert!(result.is_err(), "a revoked key still works");
            }
            _ => {}
        }
        self.imports.insert((peer, slot), (key, endpoint.import(&key)));
    }

    fn run(&self, task: Task) -> Outcome<Report> {
        let (buffer, endpoint) = (&self.buffers[&task.slot], &self.endpoints[&task.peer]);
        let mut rng = Rng::with_seed(task.seed ^ task.slot as u64);
        thread::sleep(Duration::from_micros(script::size(&mut rng, 2000) as u64));
        let messages = || script::messages(task.seed, task.lens).into_iter();
        let results = match task.role {
            Role::Access(slot, _) => self.access(task, &self.imports[&(task.peer, slot)].1),
            Role::Send => {
                let sends = Vec::from_iter(messages().map(|span| {
                    let send = if rng.u8(..4) == 0 { Endpoint::send_sync } else { Endpoint::send };
                    send(endpoint, task.seed, buffer.slice(span.local, span.len))
                }));
                sends.into_iter().map(|send| send.finish().map(|()| 0)).collect()
            }
            Role::Receive => {
                let which = Match::tag(task.seed).source(endpoint);
                let receives = Vec::from_iter(
                    messages()
                        .map(|span| self.worker.recv(which, buffer.slice(span.remote, span.len))),
                );
                receives.into_iter().map(|it| it.finish().map(|got| got.len as u64)).collect()
            }
            Role::Revoke => {
                let region = self.regions.lock().remove(&task.slot).expect("it is exposed");
                region.revoke().finish()?;
                return Ok(Report { revoked: Some(buffer.to_vec()?.into()), ..Report::default() });
            }
        };
        Ok(Report { results, revoked: None })
    }

    fn access(&self, task: Task, region: &Result<RemoteRegion>) -> Vec<Result<u64>> {
        let (buffer, endpoint) = (&self.buffers[&task.slot], &self.endpoints[&task.peer]);
        let mut posted = Vec::new();
        for batch in script::batches(task.seed, task.lens) {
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

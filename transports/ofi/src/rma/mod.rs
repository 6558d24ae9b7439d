//! Put, get and atomics.
//!
//! libfabric cannot cancel them, and one that is stuck on a silent host would hold the user's
//! memory for many minutes. Only closing its port ends it. So they start from ports that no peer
//! addresses, and a port on which a dropped endpoint's operations are stuck is replaced. So is one
//! on which an operation has failed, since a provider may then disable it for every peer.

mod copying;
mod endpoint;
mod meter;
mod path;
mod recovery;
mod spans;
mod stalls;
mod stripes;

use std::{sync::Arc, time::Instant};

use copying::{Ends, Rest};
pub(crate) use endpoint::OfiEndpoint;
use ferrolane_cuda::Context;
use ferrolane_uct::{Direction, Event, Readiness, Result, Token};
use meter::MIN_STRIPE;
use path::Path;
use recovery::{GRACE, abandoned};
use slab::Slab;
use stalls::{LOOK_EVERY, Stalls, look_for_stalls, watches_for_stalls};
use stripes::{EndedStripe, Stripe, Stripes};

use crate::{
    connecting::RETRY,
    fabric::{Address, Code, Pool, Port, Word},
    gpu,
    md::Shared,
    routes::RemoteByte,
};

/// The most that one peer has in a port's queue, where that is long enough for four of them.
const MAX_IN_FLIGHT: usize = 256;

/// A port that operations start from. Its slots are noted with their operation.
struct Sender {
    port: Port,
    pool: Pool<usize>,
    /// Its operations that have not ended.
    operations: usize,
}

/// An endpoint's state, which outlives it until its operations have ended.
struct Link {
    paths: Vec<Path>,
    operations: usize,
    /// The user has been told of a failed lane.
    has_warned: bool,
}

/// All that posting a part of an operation takes.
#[derive(Clone, Copy)]
struct Destination {
    link: usize,
    path: usize,
    sender: usize,
    peer: Address,
}

impl Destination {
    fn word(self, RemoteByte { address, key }: RemoteByte) -> Word {
        Word { peer: self.peer, address, key }
    }
}

/// Who waits for an operation.
enum Owner {
    Caller(Token, Ends),
    Atomic(Token),
    Stripe(Stripe),
    /// Its path, which is not used before.
    Proof,
}

/// Work on one path.
struct Operation {
    owner: Owner,
    to: Destination,
    /// Its parts that the provider has, and one more while it has a [`Rest`].
    parts: usize,
    /// What to read once they have ended.
    read_after: Option<RemoteByte>,
    /// Its path has stalled, so it is to end with its port.
    is_stalled: bool,
    result: Result<u64>,
}

impl Operation {
    #[inline]
    fn new(owner: Owner, to: Destination) -> Self {
        Self { owner, to, parts: 1, read_after: None, is_stalled: false, result: Ok(0) }
    }
}

/// All of a worker's one-sided work.
pub(crate) struct Transfers {
    initiator: Initiator,
    stripes: Stripes,
}

impl Transfers {
    pub(crate) fn new(shared: &Arc<Shared>) -> Self {
        Self { initiator: Initiator::new(shared), stripes: Stripes::default() }
    }

    pub(crate) fn ports(&self) -> impl Iterator<Item = &Port> {
        self.initiator.senders.iter().map(|(_, sender)| &sender.port)
    }

    /// Ports with nothing in flight are polled only if `everything` is asked for.
    #[inline]
    pub(crate) fn progress(&mut self, everything: bool, events: &mut Vec<Event>) {
        let Self { initiator, stripes } = self;
        initiator.poll(everything);
        stripes.progress(initiator);
        if !initiator.unflushed.is_empty() {
            initiator.flush_gpus();
        }
        events.append(&mut initiator.events);
    }

    pub(crate) fn readiness(&self) -> Readiness {
        let Initiator { events, ended_stripes, must_retry, dropped, .. } = &self.initiator;
        match (events.is_empty() && ended_stripes.is_empty(), must_retry, dropped.is_empty()) {
            (false, ..) => Readiness::Busy,
            (_, true, _) => Readiness::PollAfter(RETRY),
            _ if watches_for_stalls(&self.initiator) => Readiness::PollAfter(LOOK_EVERY),
            (.., false) => Readiness::PollAfter(GRACE / 4),
            _ => Readiness::Idle,
        }
    }

    fn drop_link(&mut self, link: usize) {
        self.stripes.fail_all(&mut self.initiator, link, &abandoned());
        self.initiator.drop_link(link);
    }
}

/// Runs operations, each on one path.
struct Initiator {
    shared: Arc<Shared>,
    senders: Slab<Sender>,
    /// By adapter, the sender that takes new operations.
    current: Vec<Option<usize>>,
    links: Slab<Link>,
    operations: Slab<Operation>,
    rests: Vec<Rest>,
    ended_stripes: Vec<EndedStripe>,
    stalls: Stalls,
    /// The gets that have ended, and that their GPU may not see yet.
    unflushed: Vec<(Context, Token)>,
    /// The links of dropped endpoints, each with its last sign of progress.
    dropped: Vec<(usize, Instant)>,
    ended: Vec<(usize, Result<usize, Code>)>,
    events: Vec<Event>,
    /// Since the last progress, the provider had no room for something, or a sender was retired.
    must_retry: bool,
}

impl Initiator {
    fn new(shared: &Arc<Shared>) -> Self {
        Self {
            shared: shared.clone(),
            senders: Slab::new(),
            current: vec![None; shared.nics.len()],
            links: Slab::new(),
            operations: Slab::new(),
            rests: Vec::new(),
            ended_stripes: Vec::new(),
            stalls: Stalls::new(),
            unflushed: Vec::new(),
            dropped: Vec::new(),
            ended: Vec::new(),
            events: Vec::new(),
            must_retry: false,
        }
    }

    #[inline]
    fn poll(&mut self, everything: bool) {
        let everything = everything | std::mem::take(&mut self.must_retry);
        for at in 0..self.senders.capacity() {
            let Some(sender) = self.senders.get(at).filter(|it| everything || it.operations > 0)
            else {
                continue;
            };
            if everything {
                sender.port.sweep();
            }
            let polled = sender.port.queue.poll(&mut self.ended);
            while let Some((context, result)) = self.ended.pop() {
                self.on_ended(at, context, result);
            }
            if let Err(code) = polled {
                self.close(at, &code.cannot("read its completions"));
            }
        }
        if !self.rests.is_empty() {
            self.resume_all();
        }
        if everything && watches_for_stalls(self) {
            look_for_stalls(self);
        }
        let has_retired = || self.senders.len() > self.current.iter().flatten().count();
        if everything && (!self.dropped.is_empty() || has_retired()) {
            self.cut_off();
        }
    }

    #[inline]
    fn path(&mut self, to: Destination) -> &mut Path {
        &mut self.links[to.link].paths[to.path]
    }

    /// Opens the path's port and resolves its peer, the first time.
    #[inline]
    fn destination(&mut self, link: usize, at: usize) -> Result<Destination> {
        let path = &mut self.links[link].paths[at];
        let sender = match &mut self.current[path.route.ours] {
            Some(sender) => *sender,
            none => {
                let port = Port::open(self.shared.nics[path.route.ours].domain()?)?;
                *none.insert(self.senders.insert(Sender {
                    port,
                    pool: Pool::new(Port::OPERANDS),
                    operations: 0,
                }))
            }
        };
        let port = &mut self.senders[sender].port;
        let peer = match path.known {
            Some((id, peer)) if id == port.id => peer,
            _ => {
                path.restart();
                path.known.insert((port.id, port.resolve(&path.name)?)).1
            }
        };
        Ok(Destination { link, path: at, sender, peer })
    }

    /// Offers the provider one part of an operation, and says whether there was room.
    #[inline]
    fn offer(
        &mut self,
        (operation, to): (usize, Destination),
        post: impl FnOnce(&Port, crate::fabric::Slot) -> Result<(), Code>,
    ) -> Result<bool> {
        let (Sender { port, pool, .. }, path) =
            (&mut self.senders[to.sender], &mut self.links[to.link].paths[to.path]);
        if path.in_flight >= (port.domain.limits.queue / 4).clamp(1, MAX_IN_FLIGHT) {
            return Ok(false);
        }
        let index = pool.take(port)?;
        let answer = post(port, pool.slot(index));
        if answer.is_ok() {
            pool.lend(index, operation);
            path.in_flight += 1;
        } else {
            pool.put_back(index);
            self.must_retry = true;
        }
        path.connect_state.record_attempt(answer, self.shared.config.timeout)
    }

    /// Notes an operation of which the provider has something, under the next vacant number.
    #[inline]
    fn admit(&mut self, operation: Operation) {
        self.senders[operation.to.sender].operations += 1;
        self.links[operation.to.link].operations += 1;
        self.operations.insert(operation);
    }

    #[inline]
    fn on_ended(&mut self, sender: usize, context: usize, result: Result<usize, Code>) {
        let pool = &mut self.senders[sender].pool;
        let Some((index, id)) = pool.reclaim(context) else { return };
        let Operation { to, ref owner, .. } = self.operations[id];
        // SAFETY: the slot is aligned, and the provider has given it back.
        let old = matches!(owner, Owner::Atomic(_))
            .then(|| unsafe { pool.slot(index).data.cast::<u64>().read() });
        pool.put_back(index);
        self.path(to).in_flight -= 1;
        self.path(to).has_answered |= result.is_ok();
        if let Some((_, since)) = self.dropped.iter_mut().find(|(link, _)| *link == to.link) {
            *since = Instant::now();
        }
        if result.is_err() {
            self.path(to).on_failure();
            self.retire(sender);
            self.must_retry = true;
        }
        self.end_part(id, result.map(|_| old.unwrap_or(0)).map_err(Code::in_transit));
    }

    #[inline]
    fn end_part(&mut self, id: usize, result: Result<u64>) {
        let operation = &mut self.operations[id];
        if operation.result.is_ok() {
            operation.result = result;
        }
        if operation.parts > 1 {
            operation.parts -= 1;
        } else if let Some(byte) = operation.read_after.take().filter(|_| operation.result.is_ok())
        {
            self.rests.push(Rest::reading(id, byte));
            self.must_retry = true;
        } else {
            let Operation { owner, to, result, .. } = self.operations.remove(id);
            self.senders[to.sender].operations -= 1;
            self.links[to.link].operations -= 1;
            match owner {
                Owner::Caller(token, ends) => self.finish(token, Some(&ends), result),
                Owner::Atomic(token) => self.finish(token, None, result),
                Owner::Stripe(stripe) => {
                    let Path { meter, is_suspect, .. } = self.path(to);
                    *is_suspect &= result.is_err() || stripe.len < MIN_STRIPE;
                    meter.end(stripe.len, result.is_ok(), Instant::now());
                    self.ended_stripes.push((stripe, result));
                }
                Owner::Proof => self.path(to).on_proof(result),
            }
        }
    }

    /// Queues the report of what the caller has posted.
    #[inline]
    fn finish(&mut self, token: Token, ends: Option<&Ends>, result: Result<u64>) {
        let get = ends.filter(|ends| ends.direction == Direction::Get && result.is_ok());
        // SAFETY: it has not been reported yet.
        let registration = get.and_then(|ends| unsafe { ends.attachments() }.0);
        match registration.and_then(|it| it.located.gpu.as_ref()?.to_flush()) {
            Some(context) => self.unflushed.push((context, token)),
            None => self.events.push(Event::Completed(token, result)),
        }
    }

    /// One flush serves all the gets into a context's memory that have ended in this poll.
    #[cold]
    fn flush_gpus(&mut self) {
        while let Some((context, _)) = self.unflushed.first().cloned() {
            let result = gpu::flush(&context).map(|()| 0);
            let flushed = self.unflushed.extract_if(.., |(other, _)| *other == context);
            self.events.extend(flushed.map(|(_, token)| Event::Completed(token, result.clone())));
        }
    }
}

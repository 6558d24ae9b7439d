//! Signals: counters in a worker's memory, which its peers raise and it waits for.

use std::{
    fmt,
    mem::offset_of,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::{
    endpoint::of_another_worker, opened_stream::OpenedStream, request::UNIT, shared::Shared,
    stream::When,
};
use crate::{
    Access, AtomicOp, Endpoint, Error, ErrorKind, Key, MemoryType, OnStream, Operation, PeerId,
    Piece, RemoteRegion, RemoteSlice, Request, Result, Slice, WaitsFor, Worker,
    base::RequestId,
    keys::RegionGuard,
    memory::{BufferRef, Checked, Storage},
    request::{About, Continuation, Done, StreamPosition, Subject},
    select::SurveyedTransport,
    stream::{
        Awaited, Numbering, SignalSlot, SignalSlotRef, SignalWait, Watch, WatchQueue,
        pin_for_streams, stream_transport,
    },
    transfer::Io,
    uct::{KeepAlive, Step, Uuid},
    wire::KeyFields,
    worker::Engine,
};

/// A counter that peers raise to tell this worker, or one of its streams, to go on.
///
/// It counts each peer's signals apart, for up to 1,023 peers. A wait consumes one signal, whether
/// that comes before it or after. Dropping it makes its key stale once no wait or graph uses it.
pub struct Signal {
    shared: Arc<Shared>,
    key: Key,
    storage: BufferRef,
    exposure: Arc<RegionGuard>,
    peers: Mutex<HashMap<PeerId, Arc<Awaited>>>,
}

/// A peer's signal, from [`Endpoint::import_signal`]. Clones share it.
#[derive(Clone)]
pub struct RemoteSignal {
    pub(super) region: RemoteRegion,
    /// The offset of this worker's slot in the region.
    pub(super) offset: usize,
    pub(super) numbering: Arc<Mutex<Numbering>>,
}

impl Worker {
    /// Makes a signal. It needs no GPU, and holds a file descriptor.
    pub fn signal(&self) -> Result<Signal> {
        let shared = self.shared.clone();
        let storage =
            Storage::allocate(shared.domains(), MemoryType::Host, SignalSlot::MEMORY, None)?;
        word_at(&storage, SignalSlot::MAGIC_AT).store(SignalSlot::MAGIC, SeqCst);
        let (piece, secret) = (Piece::new(0, SignalSlot::MEMORY), Uuid::random()?);
        let mut engine = shared.lock()?;
        let Io { keys, peers, .. } = &mut engine.io;
        let all = Checked { storage: &storage, piece };
        let region =
            keys.regions.expose(peers, (all, None), Access::ReadWrite, (Some(secret), None));
        let exposure = Arc::new(keys.regions.guard(region));
        drop(engine);
        let key = Key(KeyFields { worker: self.id(), secret });
        Ok(Signal { shared, key, storage: storage.into(), exposure, peers: Mutex::default() })
    }
}

fn word_at(storage: &Storage, offset: usize) -> &AtomicU64 {
    let word = storage.host_span(offset, size_of::<u64>());
    // SAFETY: this is an aligned word of a signal's memory, which only atomics access.
    unsafe { AtomicU64::from_ptr(word.address as *mut u64) }
}

/// Signals as the host uses them. [`Endpoint::on`] has the same for a stream.
impl Endpoint {
    /// Asks the peer for the signal that has this key. It blocks for a few round trips.
    pub fn import_signal(&self, key: &Key) -> Result<RemoteSignal> {
        let region = self.import(key)?;
        let timeout = self.shared.domains().config.timeout;
        let atomic = |offset, op| self.atomic(region.at(offset), op)?.wait_timeout(timeout);
        let shape = (region.len(), region.memory_type(), region.access());
        if shape != (SignalSlot::MEMORY, MemoryType::Host, Access::ReadWrite)
            || atomic(SignalSlot::MAGIC_AT, AtomicOp::Or(0))? != SignalSlot::MAGIC
        {
            return Err(Error::new(ErrorKind::InvalidArgument, "the key is not a signal's"));
        }
        let own_id = self.shared.lock()?.io.peers.own_id();
        let claim = |offset, new| atomic(offset, AtomicOp::CompareSwap { expected: 0, new });
        let offset = SignalSlot::find(own_id, claim)?;
        if stream_transport(self.shared.domains()).is_ok_and(|(_, streams)| streams.is_in_use()) {
            atomic(offset + offset_of!(SignalSlot, peer_maps_device), AtomicOp::Swap(1))?;
        }
        // Only a stream needs the mapping, so it may be refused.
        let _ = self
            .shared
            .block_on(|Engine { io, .. }| io.keys.map_signal(&io.peers, region.lease()))?;
        let numbering = self.shared.lock()?.stream_words.numbering(key.0.secret);
        Ok(RemoteSignal { region, offset, numbering })
    }

    /// Raises the peer's signal once. It is ordered with puts as an atomic is.
    pub fn raise_signal(&self, signal: &RemoteSignal) -> Result<Request> {
        OnStream { of: self, when: When::Now }.raise_signal(signal)
    }

    /// Starts a put, and raises the signal once its bytes have arrived.
    ///
    /// If the put fails after it has started, the signal is raised with an error mark. From then on
    /// the peer's waits for our signals end with an error.
    pub fn put_signal<'a>(
        &self,
        local: impl Into<Slice<'a>>,
        remote: impl Into<RemoteSlice<'a>>,
        signal: &RemoteSignal,
    ) -> Result<Request> {
        OnStream { of: self, when: When::Now }.put_signal(local, remote, signal)
    }

    /// Consumes one signal of this endpoint's peer, and ends when that has come.
    ///
    /// A wait that is [given up](Request::give_up) leaves its signal to the next one.
    /// If the peer dies or either side closes first, this and every later wait for that peer fails.
    pub fn wait_signal(&self, signal: &Signal) -> Result<Request> {
        signal.wait(self, When::Now)
    }
}

impl Signal {
    /// The key with which a connected peer imports the signal.
    pub fn key(&self) -> Key {
        self.key
    }

    fn awaited(&self, peer: PeerId) -> Result<Arc<Awaited>> {
        let mut peers = self.peers.lock();
        if let Some(known) = peers.get(&peer) {
            return Ok(known.clone());
        }
        let offset = SignalSlot::find(peer, |offset, name| {
            let claimed = word_at(&self.storage, offset).compare_exchange(0, name, SeqCst, SeqCst);
            Ok(claimed.unwrap_or_else(|found| found))
        })?;
        let slot = SignalSlotRef { storage: self.storage.clone(), offset };
        let awaited = Arc::new(Awaited::new(slot, self.exposure.clone()));
        Ok(peers.entry(peer).or_insert(awaited).clone())
    }

    pub(super) fn wait(&self, endpoint: &Endpoint, when: When<'_>) -> Result<Request> {
        if !Arc::ptr_eq(&self.shared, &endpoint.shared) {
            return Err(of_another_worker("signal"));
        }
        self.shared.domains().generation.require_current()?;
        let awaited = self.awaited(endpoint.peer())?;
        match when {
            When::On(stream) => {
                let opened = OpenedStream::new(&self.shared, stream)?;
                if opened.can_hold_at_once() && may_need_our_copies(endpoint, &awaited)? {
                    return wait_on_host(endpoint, &opened.position(true)?, &awaited);
                }
                wait_on_stream(endpoint, &opened, &awaited)
            }
            _ => wait_on_host(endpoint, &when.position(&self.shared)?, &awaited),
        }
    }
}

/// Whether the peer's puts before a signal may need us to copy them into device memory. Only a held
/// stream makes such copies while the driver is blocked. While a graph has the signal, the device
/// must count its waits.
fn may_need_our_copies(endpoint: &Endpoint, awaited: &Awaited) -> Result<bool> {
    if awaited.numbering.lock().on_device {
        return Ok(false);
    }
    let io = &mut endpoint.shared.lock()?.io;
    let (Some(are_mappable), Ok(conn)) =
        (io.keys.regions.are_device_regions_mappable, io.peers.connections.open(&endpoint.link))
    else {
        return Ok(false);
    };
    let maps = |it: &SurveyedTransport| {
        it.caps.map.has(MemoryType::Cuda) && it.reaches(MemoryType::Cuda).is_ok()
    };
    Ok(!(are_mappable
        && awaited.slot.get().peer_maps_device.load(SeqCst) != 0
        && conn.topology.transports.iter().any(maps))
        || conn.has_needed_our_device)
}

/// Undoes a wait, so that the next wait gets the signal which this one had consumed or was waiting
/// for.
pub(super) fn give_back(shared: &Shared, wait: &SignalWait) {
    let mut numbering = wait.awaited.numbering.lock();
    numbering.give_back(wait.awaited.slot.get());
    shared.with_engine(|engine| engine.watches.withdraw(&mut engine.io, wait));
}

fn open_wait(io: &mut Io, endpoint: &Endpoint) -> RequestId {
    let about = About::new(Operation::WaitSignal, WaitsFor::Signal, Some(endpoint.peer()));
    io.requests.open(about, Subject::Signal)
}

fn wait_on_host(
    endpoint: &Endpoint,
    position: &StreamPosition,
    awaited: &Arc<Awaited>,
) -> Result<Request> {
    let (shared, count) = (&endpoint.shared, awaited.slot.address());
    let mut numbering = awaited.numbering.lock();
    let mut engine = shared.lock()?;
    let Engine { io, watches, .. } = &mut *engine;
    let (ticket, mut request) =
        (numbering.wait_on_host(awaited.slot.get()), open_wait(io, endpoint));
    let watch = Watch::new((count, ticket), vec![numbering.user()], Continuation::Request(request));
    let queue = WatchQueue::Counter(count, None);
    let wait = watches.add_signal_wait(io, (&endpoint.link, awaited), queue, watch);
    drop(numbering);
    if !position.holds_stream() {
        watches.set_returnable(&mut io.requests, request, vec![wait]);
    }
    if !position.has_come() {
        // The wait is queued now, but must not end before the stream has reached `position`.
        let reached = io.requests.when_reached(position);
        request = engine.group(vec![request, reached]);
    }
    engine.io.requests.hold_stream(request, position);
    Ok(Request::new(shared, &mut engine, request, UNIT))
}

fn wait_on_stream(
    endpoint: &Endpoint,
    opened: &OpenedStream<'_>,
    awaited: &Arc<Awaited>,
) -> Result<Request> {
    let (shared, slot) = (&endpoint.shared, &awaited.slot);
    let (pinned, cell) = shared.block_on(|engine| {
        let pinned = pin_for_streams(&mut engine.io, &slot.storage, opened.device)?;
        let cell = (!opened.queue.is_capturing())
            .then(|| engine.stream_words.take_cell(&mut engine.io, opened.device));
        Ok((pinned, cell.transpose()?))
    })?;
    let (words, mut numbering) = (slot.within(&pinned), awaited.numbering.lock());
    numbering.before_waiting(slot.get(), cell.is_none());
    let Some(cell) = cell else {
        let mut engine = shared.lock()?;
        let Engine { io, watches, .. } = &mut *engine;
        let keep = vec![numbering.user(), watches.add_graph_wait(io, &endpoint.link, awaited)];
        drop(engine);
        // SAFETY: the graph keeps the slot, which is pinned.
        let recorded = unsafe { opened.queue.enqueue(&[Step::ConsumeSignal(words, None)]) };
        return opened.end_captured(recorded, keep);
    };
    let (cell, waiting) = (Arc::new(cell), opened.waiting());
    let known = (!numbering.on_device).then(|| numbering.next());
    let wait = match known {
        Some(ticket) => Step::Await(words, ticket),
        None => Step::ConsumeSignal(words, Some(cell.ticket_word())),
    };
    // SAFETY: the watch keeps the slot and the cell, which are pinned, until the report.
    if let Err(refusal) = unsafe { opened.queue.enqueue(&[wait, cell.report()]) } {
        // The kernel that consumes the signal may have been launched, so its memory must stay.
        return opened.abandon(cell, vec![Box::new(awaited.clone())], None).and(Err(refusal));
    }
    numbering.issued = numbering.next();
    let keep: Vec<KeepAlive> = vec![Box::new((cell.clone(), waiting, numbering.user()))];
    let mut engine = shared.lock()?;
    drop(numbering);
    let Engine { io, watches, .. } = &mut *engine;
    let (request, judge) = (open_wait(io, endpoint), awaited.clone());
    let watch = Watch::new(cell.reported(), keep, Continuation::Request(request));
    let watch = watch.judged_by(move |passed| {
        passed?;
        judge.verdict(known.unwrap_or_else(|| cell.ticket())).map(|()| Done::default())
    });
    watches.add_signal_wait(io, (&endpoint.link, awaited), WatchQueue::Stream(opened.key), watch);
    Ok(Request::new(shared, &mut engine, request, UNIT))
}

impl RemoteSignal {
    pub(super) fn check_endpoint(&self, endpoint: &Endpoint) -> Result<()> {
        if !Arc::ptr_eq(self.region.link(), &endpoint.link) {
            let message = "the signal was imported through another endpoint";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        endpoint.shared.domains().generation.require_current()
    }
}

impl fmt::Debug for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Signal").field("key", &self.key).finish_non_exhaustive()
    }
}

impl fmt::Debug for RemoteSignal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteSignal(of {})", self.region.link().name)
    }
}

//! Enqueues work on the program's stream. That happens outside the worker's lock.

use std::{borrow::Borrow, sync::Arc, thread, time::Instant};

use parking_lot::Mutex;

use super::{request::UNIT, shared::Shared};
use crate::{
    Error, ErrorKind, Request, Result, Stream,
    memory::{Cell, Domains, IndexCheck, StreamKey, StreamWait, deferred_free},
    request::{Continuation, Done, Stall, StreamPosition, UserOperation},
    select::UsedPath,
    stream::{SignalSlotRef, Watch, WatchQueue, stream_transport},
    sys::Background,
    uct::{Device, KeepAlive, OpenStream, Step, give_way},
    worker::Engine,
};

/// The program's stream, opened for the duration of one call.
pub(crate) struct OpenedStream<'a> {
    shared: &'a Arc<Shared>,
    pub queue: Box<dyn OpenStream + 'a>,
    pub device: Device,
    pub key: StreamKey,
}

/// Memory and files that a stream or a graph uses. They are released on the background thread,
/// since this is dropped on the driver's thread or under the worker's lock, where nothing may block.
struct InUse(Vec<KeepAlive>, Background);

impl Drop for InUse {
    fn drop(&mut self) {
        let keep = std::mem::take(&mut self.0);
        self.1.run(move || drop(keep));
    }
}

pub(super) fn not_capturable(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::NoPath, format!("this cannot be captured in a graph: {why}"))
}

impl<'a> OpenedStream<'a> {
    pub(super) fn new(shared: &'a Arc<Shared>, stream: Stream) -> Result<Self> {
        let queue = stream_transport(shared.domains())?.1.open(stream)?;
        let device = queue.device();
        let key = StreamKey { stream, device, thread: Some(thread::current().id()) };
        Ok(Self { shared, queue, device, key })
    }

    /// Its device, and whether it is capturing a graph.
    pub(super) fn target(&self) -> (Device, bool) {
        (self.device, self.queue.is_capturing())
    }

    /// The present end of the stream, as a position at which the host's work can start. With `hold`,
    /// the stream waits there until the position and the requests that were started at it are gone.
    pub(super) fn position(&self, hold: bool) -> Result<StreamPosition> {
        if self.queue.is_capturing() {
            return Err(not_capturable("messages and marks need the host"));
        }
        let is_idle = self.queue.is_idle()?;
        if is_idle && !hold {
            return Ok(StreamPosition::default());
        }
        let cell = Arc::new(self.take_cell()?);
        let stall = hold.then(|| self.stall(&cell)).transpose()?;
        if !hold {
            // SAFETY: the watch keeps the cell until the report.
            unsafe { self.queue.enqueue(&[cell.report()]) }?;
        }
        let position = if is_idle { StreamPosition::default() } else { StreamPosition::later() };
        let watch = Watch::new(cell.reported(), vec![Box::new(cell)], Continuation::None);
        self.watch(&mut *self.shared.lock()?, watch.reaching(position.clone()));
        Ok(position.holding(stall))
    }

    /// Whether a hold would find a free hardware queue.
    pub(super) fn can_hold_at_once(&self) -> bool {
        !self.queue.is_capturing()
            && deferred_free::other_waiting_streams(self.key) + 1 < self.queue.queues()
    }

    pub(super) fn take_cell(&self) -> Result<Cell> {
        self.shared.block_on(|engine| engine.stream_words.take_cell(&mut engine.io, self.device))
    }

    pub(super) fn in_use(&self, keep: Vec<KeepAlive>) -> KeepAlive {
        Box::new(InUse(keep, self.shared.domains().background.clone()))
    }

    pub(super) fn watch(&self, engine: &mut Engine, watch: Watch) {
        engine.watches.add(&mut engine.io, WatchQueue::Stream(self.key), watch);
    }

    /// Has the stream report and wait for the host. Fails if waiting streams would then block
    /// all the GPU's hardware queues, since the host's copies need one.
    fn stall(&self, cell: &Arc<Cell>) -> Result<Arc<Stall>> {
        let Domains { config, background, generation, .. } = &**self.shared.domains();
        self.shared.block_on(|it| it.transfers.staging.reserve(&mut it.io, self.device))?;
        let queues = self.queue.queues();
        let waiting =
            StreamWait::begin_among(queues.saturating_sub(1), config.timeout, self.key, background);
        let waiting = waiting.ok_or_else(|| {
            let message = format!(
                "the stream cannot wait for the host: waiting streams would block all {queues} of \
                 the GPU's queues, and with them the host's copies; use fewer streams or a mark, \
                 or raise CUDA_DEVICE_MAX_CONNECTIONS"
            );
            Error::new(ErrorKind::OutOfResources, message)
        })?;
        let (standing, tickets, _waiting) = (None, Mutex::default(), self.once_clear(waiting));
        let mut stall =
            Stall { cell: cell.clone(), generation: *generation, standing, tickets, _waiting };
        // SAFETY: the stall keeps the cell, and the caller's watch does until the report. Its page
        // stays pinned while the stream looks at it, since unpinning waits for the stream.
        stall.standing = Some(unsafe { self.queue.hold(cell.hold()) }?);
        Ok(Arc::new(stall))
    }

    /// Registers that the stream will wait, which defers frees until the result is dropped.
    pub(super) fn waiting(&self) -> StreamWait {
        self.once_clear(StreamWait::begin(self.key, &self.shared.domains().background))
    }

    /// Lets the engines make the driver calls that their earlier operations still need. Ours is polled
    /// here, and the others by their callers or by the service thread.
    fn once_clear(&self, waiting: StreamWait) -> StreamWait {
        let started = Instant::now();
        while !waiting.gate.is_clear() && started.elapsed() < self.shared.domains().config.timeout {
            self.shared.with_engine(Engine::poll);
            if !waiting.gate.is_clear() {
                give_way();
            }
        }
        // Tasks that were waiting for background work must now notice if that is blocked.
        self.shared.with_engine(|engine| engine.io.tasks.unpark_all());
        waiting
    }

    /// Ends an operation that was captured. The graph keeps `keep` alive even after an error, since
    /// part of the work may have been recorded.
    pub(super) fn end_captured(
        &self,
        recorded: Result<()>,
        keep: Vec<KeepAlive>,
    ) -> Result<Request> {
        recorded.and(self.queue.keep_in_graph(self.in_use(keep)))?;
        Ok(Request::ready(Ok(())))
    }

    /// Gives up `keep`, as after the stream has refused a step. Earlier steps may still use it, so
    /// this enqueues a report and keeps it until then. If the stream refuses the report too and may
    /// still be running, `keep` is leaked.
    #[cold]
    pub(super) fn abandon(
        &self,
        cell: impl Borrow<Cell> + Send + 'static,
        mut keep: Vec<KeepAlive>,
        waiting: Option<StreamWait>,
    ) -> Result<()> {
        let (until, report) = (cell.borrow().reported(), cell.borrow().report());
        keep.push(Box::new(cell));
        // SAFETY: the watch keeps the cell until the report.
        if unsafe { self.queue.enqueue(&[report]) }.is_ok() {
            // `waiting` joins `keep` only here: leaking it would defer every free of the process
            // for ever.
            keep.push(Box::new(waiting));
            self.watch(&mut *self.shared.lock()?, Watch::new(until, keep, Continuation::None));
        } else if !self.queue.is_idle().unwrap_or(false)
            && stream_transport(self.shared.domains())?.1.check(self.device).is_ok()
        {
            std::mem::forget(keep);
        }
        Ok(())
    }

    /// Ends an operation that was not captured. It enqueues `steps` and a report behind the copy,
    /// and the report completes the request. The report is needed even if the copy failed, since
    /// the stream may still be doing part of it. `raised` is the signal that the steps raise, and
    /// `waiting` is set if one of them waits. `check` is where the copy reports a bad index.
    ///
    /// # Safety
    /// `keep` keeps alive all memory that the steps use.
    pub(super) unsafe fn end_eager(
        &self,
        (operation, path, cell): (UserOperation, Option<UsedPath>, Cell),
        (copied, check): (Result<Done>, Option<Arc<IndexCheck>>),
        (steps, raised, waiting): (&[Step], Option<SignalSlotRef>, Option<StreamWait>),
        mut keep: Vec<KeepAlive>,
    ) -> Result<Request> {
        let (steps, raised) = if copied.is_ok() { (steps, raised) } else { (&[][..], None) };
        let steps: smallvec::SmallVec<[Step; 3]> =
            steps.iter().copied().chain([cell.report()]).collect();
        // SAFETY: the watch keeps the cell and the rest until the report.
        let enqueued = unsafe { self.queue.enqueue(&steps) };
        let refused = copied.clone().and(enqueued.clone());
        let then = Continuation::StreamOperation(operation, path);
        let mut engine;
        match enqueued {
            Ok(()) => {
                engine = self.shared.lock()?;
                // A failed copy is returned to the caller below, so a flush must not report it
                // again.
                let (until, done) = (cell.reported(), copied.unwrap_or_default());
                keep.push(Box::new((cell, waiting)));
                let judge = move |outcome: Result<()>| {
                    let has_faulted =
                        outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::Device);
                    raised.filter(|_| has_faulted).inspect(|slot| slot.get().raise_spoiled());
                    outcome
                        .and_then(|()| check.map_or(Ok(()), |it| it.take_result()))
                        .map(|()| done)
                };
                self.watch(&mut engine, Watch::new(until, keep, then).judged_by(judge));
            }
            Err(error) => {
                self.abandon(cell, keep, None)?;
                engine = self.shared.lock()?;
                engine.io.requests.resume(then, Err(error));
            }
        }
        let mut request = Request::new(self.shared, &mut engine, operation.request, UNIT);
        drop(engine);
        refused.inspect_err(|_| drop(request.test())).map(|()| request)
    }
}

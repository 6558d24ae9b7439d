//! Runs plans on a GPU.
//!
//! Among ranks that map each other an operation is only enqueued: flags, the kernels that write the
//! peers' memory, flags again, and the kernels that unpack. Flags need no time slice, so ranks that
//! share a GPU switch context once for each of those two rounds of kernels.

mod direct;
mod flags;
mod kernels;
mod loans;
mod location;
mod program;
mod reduce;

use std::{
    any::Any,
    collections::{BTreeMap, btree_map::Entry},
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use ferrolane::{Buffer, ErrorKind, MemoryType, Result};
use ferrolane_cuda::{Event, Stream};

#[cfg(test)]
pub(crate) use self::direct::Offer;
pub(crate) use self::{
    direct::{Direct, Left},
    location::GpuLocation,
    program::{Handshakes, Program},
};
use self::{
    flags::{FlagTable, Reservations, TABLE_LEN},
    kernels::Kernels,
    reduce::{Job, Reductions},
};
use crate::{
    collective::Task,
    deadline::{Deadline, POLL_FOR},
    error::{OnGpu, invalid},
    job::Buffers,
    mesh::{DATA, Mesh, Posted, blame},
    plan::{Plan, Step},
    reduction::Reduction,
};

/// An operation in a stream or a graph. It keeps alive what the GPU may still use.
struct Enqueued {
    /// `None` for a collective with no plan. Those end in the order of their calls.
    plan: Option<u64>,
    end: Arc<Event>,
    /// For a captured operation, which lives as long as its graph.
    graph: Option<Weak<()>>,
    _kept: Box<dyn Any + Send>,
}

/// The group's share of one GPU.
pub(crate) struct Gpu {
    stream: Stream,
    /// Marks the point in the caller's stream that ours waits for.
    entry: Event,
    kernels: Kernels,
    /// Only a rank that runs them loads them.
    reductions: Option<Reductions>,
    enqueued: Vec<Enqueued>,
    reservations: Reservations,
    /// By peer: ours for what it sends, and its own for what we send.
    own_tables: BTreeMap<usize, FlagTable>,
    peer_tables: BTreeMap<usize, FlagTable>,
    /// That of the collectives.
    shared_table: Option<FlagTable>,
}

impl Gpu {
    pub(crate) fn new(GpuLocation { context, .. }: &GpuLocation) -> Result<Self> {
        Ok(Self {
            stream: Stream::new(context).on_gpu()?,
            entry: Event::new(context).on_gpu()?,
            kernels: Kernels::load(context)?,
            reductions: None,
            enqueued: Vec::new(),
            reservations: Reservations::default(),
            own_tables: BTreeMap::new(),
            peer_tables: BTreeMap::new(),
            shared_table: None,
        })
    }

    pub(crate) fn ordinal(&self) -> u32 {
        self.stream.context().device().ordinal()
    }

    fn own_table(&mut self, mesh: &Mesh, peer: usize) -> Result<&FlagTable> {
        Ok(match self.own_tables.entry(peer) {
            Entry::Occupied(table) => table.into_mut(),
            Entry::Vacant(entry) => {
                let words = mesh.context.alloc(MemoryType::Host, TABLE_LEN)?;
                entry.insert(table_with(mesh, peer, &self.stream, words)?)
            }
        })
    }

    fn peer_table(&mut self, mesh: &Mesh, peer: usize, words: Buffer) -> Result<&FlagTable> {
        Ok(match self.peer_tables.entry(peer) {
            Entry::Occupied(table) => table.into_mut(),
            Entry::Vacant(entry) => entry.insert(table_with(mesh, peer, &self.stream, words)?),
        })
    }

    fn shared_table(&self) -> &FlagTable {
        self.shared_table.as_ref().expect("the collectives have been set up")
    }

    /// The flag table and the word that a sender is to use.
    pub(crate) fn offer_flag(
        &mut self,
        mesh: &Mesh,
        peer: usize,
        handshakes: &mut Handshakes,
    ) -> Result<(Buffer, usize)> {
        let word = match &handshakes.reservation {
            Some(word) => **word,
            None => **handshakes.reservation.insert(self.reservations.take()?),
        };
        let table = self.own_table(mesh, peer)?;
        handshakes.senders.insert(peer, table.flag(word));
        Ok((table.buffer().clone(), word))
    }

    /// Makes the word that a receiver has offered usable by our streams.
    pub(crate) fn reach_flag(
        &mut self,
        mesh: &Mesh,
        (peer, words, word): (usize, Buffer, usize),
        handshakes: &mut Handshakes,
    ) -> Result<()> {
        handshakes.receivers.insert(peer, self.peer_table(mesh, peer, words)?.flag(word));
        Ok(())
    }

    pub(crate) fn load_reductions(&mut self) -> Result<()> {
        if self.reductions.is_none() {
            self.reductions = Some(Reductions::load(self.stream.context())?);
        }
        Ok(())
    }

    fn reductions(&self) -> &Reductions {
        self.reductions.as_ref().expect("a rank that runs them has loaded them")
    }

    /// Combines a task's sources into the target, and waits for that. This rank's source is
    /// at `input`, and each other rank's in its slot.
    ///
    /// # Safety
    /// The reductions are loaded, and each of these is as much of this GPU's memory as the task has.
    pub(crate) unsafe fn combine(
        &self,
        rank: usize,
        (reduction, task): (Option<Reduction>, &Task),
        (input, (slots, slot_len)): (usize, (usize, usize)),
        target: usize,
    ) -> Result<()> {
        let mut job = Job::default();
        (job.inputs[0], job.slots, job.slot_len, job.rank) = (input, slots, slot_len, rank as u32);
        job.outputs[0] = target;
        let task = Task { from: 0, targets: 0..1, to: 0, ..task.clone() };
        // SAFETY: the caller vouches for the memory.
        unsafe { self.reductions().launch(&self.stream, job, reduction, &[task]) }?;
        // A wait that gave up would leave the kernel with memory that may be freed.
        self.stream.synchronize().on_gpu()
    }

    pub(crate) fn program(
        &self,
        handshakes: Handshakes,
        sends: &[Step],
        receives: &[Step],
    ) -> Result<Program> {
        Program::new(self.stream.context(), handshakes, sends, receives)
    }

    /// With no stream of the caller's, this returns when the operation has finished.
    ///
    /// # Safety
    /// The plan was made by this GPU for these buffers.
    pub(crate) unsafe fn run(
        &mut self,
        mesh: &Mesh,
        plan: Arc<Plan>,
        (buffers, location): (Buffers<'_>, &GpuLocation),
        automatic: bool,
        deferred_frees: Option<Box<dyn Send>>,
    ) -> Result<()> {
        let caller = location.stream.as_ref();
        let stream = caller.filter(|_| !automatic).unwrap_or(&self.stream);
        let stream_to_join = caller.filter(|_| automatic);
        let graph = location.capturing.then(|| keep_for_graph(stream)).transpose()?;
        let id = Some(plan.id);
        self.enqueued.retain(|it| it.graph.is_some() || graph.is_some() || it.plan != id);
        let program = plan.gpu.as_ref().expect("only a plan with a program is run here");
        let in_use = Vec::from_iter(buffers.in_use().map(|(_, span)| span.buffer.clone()));
        let _kept = Box::new((plan.clone(), in_use));
        self.enqueued.push(Enqueued { plan: id, end: program.end.clone(), graph, _kept });

        if let Some(caller) = stream_to_join {
            self.entry.record(caller).and_then(|()| stream.wait(&self.entry)).on_gpu()?;
        }
        if !location.capturing {
            // Two runs of one plan on different streams would confuse its flags.
            stream.wait(&program.end).on_gpu()?;
        }
        // SAFETY: `self` keeps the plan's memory and the flag tables.
        unsafe { program.send(&self.kernels, stream) }?;
        drop(deferred_frees);
        if plan.sends.iter().chain(&plan.receives).any(|step| step.message.is_some()) {
            program.end.record(stream).on_gpu()?;
            wait_for(mesh, &program.end)?;
            exchange_messages(mesh, &plan, buffers)?;
        }
        // SAFETY: as above.
        unsafe { program.receive(&self.kernels, stream) }?;
        if location.capturing {
            return Ok(());
        }
        program.end.record(stream).on_gpu()?;
        match caller {
            None => {
                wait_for(mesh, &program.end)?;
                self.drop_finished()?;
                // A peer that has gone after doing its part has done no harm.
                let unanswered = self.own_tables.iter().filter(|(_, table)| table.is_unanswered());
                check_peers(mesh, unanswered.map(|(&peer, _)| peer), |_, _| true)?;
                self.check_answered()
            }
            Some(_) => stream_to_join.map_or(Ok(()), |caller| caller.wait(&program.end).on_gpu()),
        }
    }

    /// Lets go of what has finished, or has failed, and gives the GPU's fault if there is one.
    pub(crate) fn drop_finished(&mut self) -> Result<()> {
        let (mut fault, mut is_collective_pending) = (Ok(()), false);
        self.enqueued.retain(|operation| match &operation.graph {
            Some(graph) => graph.strong_count() > 0,
            None if is_collective_pending && operation.plan.is_none() => true,
            None => {
                let is_pending =
                    operation.end.is_finished().map_err(|it| fault = Err(it)) == Ok(false);
                is_collective_pending |= is_pending && operation.plan.is_none();
                is_pending
            }
        });
        fault.on_gpu()
    }

    /// Whether all that it has enqueued outside graphs is known to have finished.
    pub(crate) fn is_idle(&self) -> bool {
        self.enqueued.iter().all(|operation| operation.graph.is_some())
    }

    /// Waits for all that is enqueued, and fails if a peer may have left its part undone.
    pub(crate) fn finish(&mut self, mesh: &Mesh) -> Result<()> {
        let mut pending = self.enqueued.iter().filter(|operation| operation.graph.is_none());
        pending.try_for_each(|operation| wait_for(mesh, &operation.end))?;
        self.check_finished(mesh)
    }

    /// Fails if a peer may have left its part of a finished operation undone.
    fn check_finished(&mut self, mesh: &Mesh) -> Result<()> {
        self.drop_finished()?;
        // Any death may have spoiled what a peer has passed on, but a rank that leaves in good
        // order finishes its work first.
        check_peers(mesh, mesh.links().map(|(peer, _)| peer), |peer, end| {
            !mesh.peers.has_left_in_order(&mesh.link(peer).endpoint, end)
        })?;
        if let Some(board) = &mesh.board {
            board.check_none_has_failed(&mesh.peers)?;
            board.check_none_is_missing(&mesh.peers)?;
        }
        self.check_answered()
    }

    /// A peer releases our streams before its connection ends, and may end that in good order.
    fn check_answered(&self) -> Result<()> {
        let unanswered = self.own_tables.iter().find(|(_, table)| table.is_unanswered());
        let undone = || ferrolane::Error::new(ErrorKind::Closed, "it left with its part undone");
        unanswered.map_or(Ok(()), |(&peer, _)| Err(blame(peer, undone())))
    }

    /// Lets no stream wait for a peer any more.
    pub(crate) fn release(&self) {
        let tables = self.own_tables.values().chain(self.peer_tables.values());
        tables.chain(&self.shared_table).for_each(|table| table.words().release());
    }

    /// Frees what it has, once the GPU cannot use it any more.
    pub(crate) fn shut_down(mut self, mesh: &Mesh) {
        if !mesh.peers.generation.is_current() {
            return std::mem::forget(self);
        }
        let board = mesh.board.as_ref();
        if mesh.check_not_broken().and_then(|()| self.finish(mesh)).is_ok() {
            board.inspect(|board| board.note_finished());
        } else {
            board.inspect(|board| board.note_end_of(mesh.rank));
            self.release();
            // The caller's own work may hold a stream up for any time, and then all is kept.
            let deadline = Deadline::new(Duration::from_secs(1));
            while self.enqueued.iter().any(|it| it.graph.is_none()) && deadline.check().is_ok() {
                thread::sleep(POLL_FOR);
                let _ = self.drop_finished();
            }
        }
        board.inspect(|board| board.defer_frees_while_ahead(&mesh.context));
        if !self.enqueued.is_empty() {
            // A graph that is launched later must find its memory, and wait for nobody.
            self.release();
            std::mem::forget(self);
        }
    }
}

fn table_with(mesh: &Mesh, peer: usize, stream: &Stream, words: Buffer) -> Result<FlagTable> {
    let mut table = FlagTable::new(stream.context(), words, 1)?;
    table.release_when_closed(&mesh.link(peer).endpoint, || {});
    Ok(table)
}

/// Fails if one of these ranks has gone in a way that `matters`, or any rank has aborted the group.
fn check_peers(
    mesh: &Mesh,
    peers: impl Iterator<Item = usize>,
    matters: impl Fn(usize, &ferrolane::Error) -> bool,
) -> Result<()> {
    let mut gone = peers.filter_map(|peer| Some((peer, mesh.link(peer).endpoint.status().err()?)));
    let at_fault = gone.find(|(peer, end)| matters(*peer, end));
    at_fault.map_or_else(|| mesh.peers.check_not_aborted(), |(peer, end)| Err(blame(peer, end)))
}

/// A token that lives as long as the graph that `stream` is capturing.
fn keep_for_graph(stream: &Stream) -> Result<Weak<()>> {
    let token = Arc::new(());
    let weak = Arc::downgrade(&token);
    let capture = stream.capture().on_gpu()?.ok_or_else(|| invalid("the capture has ended"))?;
    // SAFETY: the caller does not end the capture during its own call.
    unsafe { capture.keep(token) }.on_gpu().map(|()| weak)
}

fn wait_for(mesh: &Mesh, event: &Event) -> Result<()> {
    wait_while(mesh, event, || true)
}

fn wait_while(mesh: &Mesh, event: &Event, has_cause: impl Fn() -> bool) -> Result<()> {
    let deadline = Deadline::new(mesh.peers.timeout());
    while has_cause() && !event.is_finished().on_gpu()? {
        if deadline.waited() >= POLL_FOR {
            mesh.peers.check_not_aborted().and_then(|()| deadline.check())?;
        }
        deadline.pause();
    }
    Ok(())
}

fn exchange_messages(mesh: &Mesh, plan: &Plan, buffers: Buffers<'_>) -> Result<()> {
    let has_message = |step: &&Step| step.message.is_some();
    let receive =
        |step: &Step| (step.peer, mesh.receive(step.peer, DATA, buffers.slice(step.message)));
    let receives = plan.receives.iter().filter(has_message).map(receive);
    let receives = Posted::new(receives)?;
    let send = |step: &Step| (step.peer, mesh.send(step.peer, DATA, buffers.slice(step.message)));
    mesh.wait_for_all(Posted::new(plan.sends.iter().filter(has_message).map(send))?, receives)
}

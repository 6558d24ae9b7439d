//! Runs plans on a GPU.
//!
//! Among ranks that map each other an operation is only enqueued: flags, the kernels that write the
//! peers' memory, flags again, and the kernels that unpack. Flags need no time slice, so ranks that
//! share a GPU switch context once for each of those two rounds of kernels.

mod flags;
mod kernels;
mod program;
mod site;

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use ferrolane::{Buffer, ErrorKind, MemoryType, Result};
use ferrolane_cuda::{Driver, Event, Stream};

use self::{
    flags::{BOARD_LEN, Board, Reservations},
    kernels::Kernels,
};
pub(crate) use self::{
    program::{Handshakes, Program},
    site::Site,
};
use crate::{
    error::{OnGpu, invalid},
    job::Buffers,
    mesh::{Mesh, blame},
    patience::Patience,
    plan::{Plan, Step},
};

/// A wait for the GPU polls for this long, and then naps for a small part of what it has waited.
const POLL_FOR: Duration = Duration::from_millis(5);
const LONGEST_NAP: Duration = Duration::from_millis(20);

/// Keeps what the GPU may still use.
struct Flight {
    plan: Arc<Plan>,
    _buffers: Vec<Buffer>,
    /// For a captured operation, which lives as long as its graph.
    graph: Option<Weak<()>>,
}

impl Flight {
    fn program(&self) -> &Program {
        self.plan.gpu.as_ref().expect("only a plan with a program is enqueued")
    }
}

/// The group's share of one GPU.
pub(crate) struct Gpu {
    stream: Stream,
    /// Marks the point in the caller's stream that ours waits for.
    entry: Event,
    kernels: Kernels,
    flights: Vec<Flight>,
    reservations: Reservations,
    /// By peer: ours for what it sends, and its own for what we send.
    own_boards: BTreeMap<usize, Board>,
    peer_boards: BTreeMap<usize, Board>,
}

impl Gpu {
    pub(crate) fn new(Site { context, .. }: &Site) -> Result<Self> {
        Ok(Self {
            stream: Stream::new(context).on_gpu()?,
            entry: Event::new(context).on_gpu()?,
            kernels: Kernels::load(context)?,
            flights: Vec::new(),
            reservations: Reservations::default(),
            own_boards: BTreeMap::new(),
            peer_boards: BTreeMap::new(),
        })
    }

    pub(crate) fn ordinal(&self) -> u32 {
        self.stream.context().device().ordinal()
    }

    /// The board and the word that a sender is to use.
    pub(crate) fn offer_flag(
        &mut self,
        mesh: &Mesh,
        peer: usize,
        handshakes: &mut Handshakes,
    ) -> Result<(Buffer, usize)> {
        let board = match self.own_boards.entry(peer) {
            Entry::Occupied(board) => board.into_mut(),
            Entry::Vacant(entry) => {
                let words = mesh.context.alloc(MemoryType::Host, BOARD_LEN)?;
                entry.insert(Board::new(self.stream.context(), words, &mesh.link(peer).endpoint)?)
            }
        };
        let word = match &handshakes.reservation {
            Some(word) => **word,
            None => **handshakes.reservation.insert(self.reservations.take()?),
        };
        handshakes.senders.insert(peer, board.flag(word));
        Ok((board.buffer().clone(), word))
    }

    /// Makes the word that a receiver has offered usable by our streams.
    pub(crate) fn reach_flag(
        &mut self,
        mesh: &Mesh,
        (peer, words, word): (usize, Buffer, usize),
        handshakes: &mut Handshakes,
    ) -> Result<()> {
        let board = match self.peer_boards.entry(peer) {
            Entry::Occupied(board) => board.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Board::new(self.stream.context(), words, &mesh.link(peer).endpoint)?)
            }
        };
        handshakes.receivers.insert(peer, board.flag(word));
        Ok(())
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
        (buffers, site): (Buffers<'_>, &Site),
        automatic: bool,
    ) -> Result<()> {
        let caller = site.stream.as_ref();
        let stream = caller.filter(|_| !automatic).unwrap_or(&self.stream);
        let detour = caller.filter(|_| automatic);
        let graph = site.capturing.then(|| keep_for_graph(stream)).transpose()?;
        self.flights.retain(|it| it.graph.is_some() || graph.is_some() || it.plan.id != plan.id);
        let _buffers = buffers.in_use().map(|(_, span)| span.buffer.clone()).collect();
        let flight = &*self.flights.push_mut(Flight { plan, _buffers, graph });
        let (plan, program) = (&flight.plan, flight.program());

        if let Some(caller) = detour {
            self.entry.record(caller).and_then(|()| stream.wait(&self.entry)).on_gpu()?;
        }
        if !site.capturing {
            // Two runs of one plan on different streams would confuse its flags.
            stream.wait(&program.end).on_gpu()?;
        }
        // SAFETY: the flight keeps the plan's memory, and `self` the boards.
        unsafe { program.send(&self.kernels, stream) }?;
        if plan.sends.iter().chain(&plan.receives).any(|step| step.message.is_some()) {
            program.end.record(stream).on_gpu()?;
            wait_for(mesh, &program.end)?;
            exchange_messages(mesh, plan, buffers)?;
        }
        // SAFETY: as above.
        unsafe { program.receive(&self.kernels, stream) }?;
        if site.capturing {
            return Ok(());
        }
        program.end.record(stream).on_gpu()?;
        match caller {
            None => {
                wait_for(mesh, &program.end)?;
                self.tidy()?;
                // A peer that has gone after doing its part has done no harm.
                let unanswered = self.own_boards.iter().filter(|(_, board)| board.is_unanswered());
                check_peers(mesh, unanswered.map(|(&peer, _)| peer), |_, _| true)?;
                self.check_answered()
            }
            Some(_) => detour.map_or(Ok(()), |caller| caller.wait(&program.end).on_gpu()),
        }
    }

    /// Lets go of what has finished, or has failed, and gives the GPU's fault if there is one.
    pub(crate) fn tidy(&mut self) -> Result<()> {
        let mut fault = Ok(());
        self.flights.retain(|flight| match &flight.graph {
            Some(graph) => graph.strong_count() > 0,
            None => flight.program().end.is_finished().map_err(|it| fault = Err(it)) == Ok(false),
        });
        fault.on_gpu()
    }

    /// Whether all that it has enqueued outside graphs is known to have finished.
    pub(crate) fn is_idle(&self) -> bool {
        self.flights.iter().all(|flight| flight.graph.is_some())
    }

    /// Waits for all that is enqueued, and fails if a peer may have left its part undone.
    pub(crate) fn finish(&mut self, mesh: &Mesh) -> Result<()> {
        let mut enqueued = self.flights.iter().filter(|flight| flight.graph.is_none());
        enqueued.try_for_each(|flight| wait_for(mesh, &flight.program().end))?;
        self.tidy()?;
        // Any death may have spoiled what a peer has passed on, but a rank that leaves in good
        // order finishes its work first.
        check_peers(mesh, mesh.links().map(|(peer, _)| peer), |peer, end| {
            !mesh.has_left_in_order(peer, end)
        })?;
        self.check_answered()
    }

    /// A peer releases our streams before its connection ends, and may end that in good order.
    fn check_answered(&self) -> Result<()> {
        let unanswered = self.own_boards.iter().find(|(_, board)| board.is_unanswered());
        let undone = || ferrolane::Error::new(ErrorKind::Closed, "it left with its part undone");
        unanswered.map_or(Ok(()), |(&peer, _)| Err(blame(peer, undone())))
    }

    /// Lets no stream wait for a peer any more. A forked child leaves its parent's boards alone.
    pub(crate) fn release(&self) {
        if !Driver::is_forked() {
            self.own_boards.values().chain(self.peer_boards.values()).for_each(Board::release);
        }
    }

    /// Frees what it has, once the GPU cannot use it any more.
    pub(crate) fn shut_down(mut self, mesh: &Mesh) {
        if mesh.check_whole().and_then(|()| self.finish(mesh)).is_err() {
            self.release();
            // The caller's own work may hold a stream up for any time, and then all is kept.
            let patience = Patience::new(Duration::from_secs(1));
            while self.flights.iter().any(|it| it.graph.is_none()) && patience.check().is_ok() {
                thread::sleep(POLL_FOR);
                let _ = self.tidy();
            }
        }
        if !self.flights.is_empty() {
            // A graph that is launched later must find its memory, and wait for nobody.
            self.release();
            std::mem::forget(self);
        }
    }
}

/// Fails if one of these ranks has gone in a way that `matters`, or any has raised the alarm.
fn check_peers(
    mesh: &Mesh,
    peers: impl Iterator<Item = usize>,
    matters: impl Fn(usize, &ferrolane::Error) -> bool,
) -> Result<()> {
    let mut gone = peers.filter_map(|peer| Some((peer, mesh.link(peer).endpoint.status().err()?)));
    let at_fault = gone.find(|(peer, end)| matters(*peer, end));
    at_fault.map_or_else(|| mesh.check_quiet(), |(peer, end)| Err(blame(peer, end)))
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
    let patience = Patience::new(mesh.timeout);
    while !event.is_finished().on_gpu()? {
        match patience.waited() {
            waited if waited < POLL_FOR => thread::yield_now(),
            waited => {
                mesh.check_quiet().and_then(|()| patience.check())?;
                thread::sleep((waited / 64).min(LONGEST_NAP));
            }
        }
    }
    Ok(())
}

fn exchange_messages(mesh: &Mesh, plan: &Plan, buffers: Buffers<'_>) -> Result<()> {
    let has_message = |step: &&Step| step.message.is_some();
    let receive = |step: &Step| (step.peer, mesh.receive(step.peer, buffers.slice(step.message)));
    let receives = plan.receives.iter().filter(has_message).map(receive).collect();
    let send = |step: &Step| (step.peer, mesh.send(step.peer, buffers.slice(step.message)));
    mesh.wait_for_all(plan.sends.iter().filter(has_message).map(send).collect(), receives)
}

//! Collectives among the GPUs of one host, with one kernel for each GPU.
//!
//! A rank lends its buffers in its vote, and need not wait for the others' votes. Its stream then
//! only says that it is ready, and waits until the work is done, which takes no time slice. Among
//! the ranks that stay, the first of each GPU maps all buffers and launches. The last rank to vote
//! always stays. So every CUDA call is made within some rank's own call, and a program may block
//! the driver as soon as that has returned.

use std::{
    collections::BTreeSet,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use ferrolane::{Buffer, Mark, Reason, Result};
use ferrolane_cuda::{Event, MemOps, Stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{
    Enqueued, Gpu, GpuLocation,
    flags::{Flag, FlagTable, FlagValue::*, Reservation, TABLE_LEN, WORDS, Words},
    keep_for_graph,
    loans::{Loans, is_exportable},
    reduce::Job,
    wait_for, wait_while,
};
use crate::{
    Group, Order,
    agreement::{Call, Notes, Vote, agree},
    board::Board,
    collective::{Blocks, Prepared, Task, Work, total},
    deadline::Deadline,
    engine::Engine,
    error::{OnGpu, malformed},
    job::{Buffers, Span, address},
    mesh::{Mesh, Stop, encode},
    sharing::{IfMapped, Share},
    transfer,
};

/// The first rank of a GPU waits this long for the others. A launch by another rank would make the
/// GPU switch context, which takes as long.
const LEADERS_PATIENCE: Duration = Duration::from_micros(150);
/// All ranks wait this long in a call that they have never agreed on. If it is a mistake, it then
/// fails in that call, and leaves the group usable.
const PATIENCE_WITH_NEW_CALLS: Duration = Duration::from_millis(50);
/// A program that has made this many different calls may never repeat one.
const MOST_CALLS_KNOWN: usize = 256;

/// What each rank tells the launchers with its vote.
#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    /// Its word in its row of the flag table.
    pub word: usize,
    /// Its input and its output.
    pub shares: [Option<Share>; 2],
    pub blocks: Option<Blocks>,
}

/// The collectives of one graph, which run one after another and so can share a word.
struct Captured {
    id: u64,
    word: Weak<usize>,
    end: Arc<Event>,
}

pub(crate) struct Direct {
    board: Arc<Board>,
    /// By rank: the first rank of its GPU.
    leader_of: Vec<usize>,
    /// The collectives outside graphs take these in turn. With one word, a launcher could take a
    /// rank's `Ready` for the last collective, which another has launched, for that of its own.
    words: [Reservation; 2],
    captured: Option<Captured>,
    known: BTreeSet<Call>,
    loans: Arc<Mutex<Loans>>,
}

/// A collective's place among this rank's others.
struct Turn {
    word: Reservation,
    after: Option<Arc<Event>>,
    capture: Option<u64>,
}

/// Takes the place of an input or an output that peers cannot map, or cannot write yet.
struct Staging {
    buffer: Buffer,
    offsets: [Option<usize>; 2],
}

/// What a rank that launches has to know.
struct Launch {
    /// The first one waits for all ranks, and tells them when the work is done.
    launchers: Vec<usize>,
    /// By rank.
    words: Vec<usize>,
    job: Job,
    tasks: Vec<Task>,
    mappings: Vec<Buffer>,
}

impl Direct {
    /// Finds out which ranks share a GPU, and whether each can map every other's memory.
    #[cold]
    pub(crate) fn set_up(
        engine: &mut Engine,
        board: Arc<Board>,
        prepared: &Prepared<'_>,
    ) -> Result<IfMapped<Self>, Stop> {
        let (Engine { mesh, gpu, .. }, near) = (&mut *engine, prepared.near());
        let (gpu, rank) = (gpu.as_mut().expect("it has been started"), mesh.rank);
        let own = gpu.load_reductions().and_then(|()| {
            let (shared, uuid) = (Loans::new(&board, rank)?, gpu.stream.context().device().uuid());
            let mut loans = shared.lock();
            let sample = match is_exportable(near)? {
                true => loans.lend(mesh, near)?,
                false => {
                    let staging = loans.staging(mesh, gpu.ordinal(), 1)?;
                    loans.lend(mesh, Span::whole(&staging))?
                }
            };
            let words = [gpu.reservations.take()?, gpu.reservations.take()?];
            Ok((Notes::of(rank, &encode(&(uuid.on_gpu()?, sample))), shared.clone(), words))
        });
        let (vote, own) = match own {
            Ok((note, loans, words)) => (Ok(Vote::default().notes(note)), Ok((loans, words))),
            Err(error) => (Err(error.clone()), Err(error)),
        };
        let ranks: Vec<([u8; 16], Share)> = agree(mesh, vote)?.notes.decode(mesh.size())?;
        let (loans, words) = own?;

        let (mut vote, mut fallbacks) = (Vote::default(), Vec::new());
        for peer in mesh.neighbours() {
            if let Err(unmapped) = loans.lock().map(mesh, (peer, ranks[peer].1), near.buffer)? {
                vote.by_messages = vote.by_messages.or(Some((rank, peer)));
                fallbacks.extend(unmapped.fallback);
            }
        }
        let vote = engine.report(fallbacks).map(|()| vote);
        let Engine { mesh, sharing, gpu, .. } = engine;
        if let Some(pair) = agree(mesh, vote)?.by_messages {
            return Ok(Err(pair));
        }
        let flags = match sharing.among_all(mesh, mesh.size() * TABLE_LEN)? {
            Ok(flags) => flags,
            Err(pair) => return Ok(Err(pair)),
        };
        let gpu = gpu.as_mut().expect("it has been started");
        let flags = FlagTable::new(gpu.stream.context(), flags, mesh.size());
        agree(mesh, flags.as_ref().map(|_| Vote::default()).map_err(Clone::clone))?;
        let flags = gpu.shared_table.insert(flags?);
        for (peer, link) in mesh.links() {
            let board = board.clone();
            flags.release_when_closed(&link.endpoint, move || board.note_end_of(peer));
        }
        let first_on = |(uuid, _): &(_, _)| ranks.iter().take_while(|it| it.0 != *uuid).count();
        let (leader_of, known) = (ranks.iter().map(first_on).collect(), BTreeSet::new());
        Ok(Ok(Self { board, leader_of, words, captured: None, known, loans }))
    }

    pub(crate) fn run(
        &mut self,
        engine: &mut Engine,
        prepared: &Prepared<'_>,
        location: &GpuLocation,
    ) -> Result<Option<Left>, Stop> {
        self.board.check_none_has_failed(&engine.mesh.peers)?;
        let shared = self.loans.clone();
        let loans = &mut *shared.lock();
        self.board.defer_frees_while_ahead(&engine.mesh.context);
        loans.tidy();
        let offered = self.take_turn(engine, loans, location).and_then(|turn| {
            let staging = Staging::of(engine, loans, prepared, location)?;
            let vote = offer(&engine.mesh, loans, prepared, (*turn.word, staging.as_ref()))?;
            Ok((vote, turn, staging))
        });
        let (vote, turn, staging) = engine.or_refuse(offered)?;
        let patience = self.patience(engine, prepared, location);
        let vote = engine.open_within(Ok(vote), patience)?;
        let spans = Staging::spans(staging.as_ref(), prepared.buffers);
        let plan = |vote| self.plan(&engine.mesh, loans, (prepared, spans), vote);
        let launch = vote.as_ref().map(plan).transpose()?.flatten();
        if self.known.len() < MOST_CALLS_KNOWN {
            self.known.insert(prepared.call);
        }

        let (Engine { mesh, gpu, .. }, buffers) = (engine, prepared.buffers);
        let gpu = gpu.as_mut().expect("it has been started");
        let kept = Vec::from_iter(buffers.in_use().map(|(_, span)| span.buffer.clone()));
        let borrowed = (launch.as_ref(), staging.as_ref());
        let end = self.note_enqueued(gpu, loans, (&turn, location), (kept, borrowed))?;
        let stream = location.stream.as_ref().unwrap_or(&gpu.stream);
        let holds = if location.capturing { None } else { hold_for_transfers(location)? };
        let deferred_frees = mesh.before_enqueuing()?;
        turn.after.iter().try_for_each(|earlier| stream.wait(earlier)).on_gpu()?;
        // SAFETY: `gpu` and `loans` keep the flags, the buffers and the mappings until the stream has
        // passed `end`. Each peer keeps its own buffers until then, and `plan` has checked them.
        unsafe {
            copy_if_staged(stream, spans[0], buffers.input)?;
            enqueue(gpu, stream, (mesh.rank, *turn.word), launch, prepared.work)?;
            copy_if_staged(stream, buffers.output, spans[1])?;
        }
        end.record(stream).on_gpu()?;
        drop(deferred_frees);
        mesh.meet_housemates()?;
        if !matches!(prepared.order, Order::On(_)) {
            wait_for(mesh, &end)?;
            gpu.check_finished(mesh)?;
        } else if holds.is_some() {
            wait_while(mesh, &end, || !transfer::unattended().is_empty())?;
        }
        loans.last_use = Instant::now();
        Ok(vote.is_none().then(|| Left {
            board: self.board.clone(),
            posts: self.board.posts(),
            at: Deadline::new(Duration::MAX),
            flags: gpu.shared_table().words(),
        }))
    }

    fn take_turn(&self, engine: &mut Engine, loans: &Loans, at: &GpuLocation) -> Result<Turn> {
        let capture = at.stream.as_ref().filter(|_| at.capturing).map(Stream::capture);
        let Some(id) = capture.transpose().on_gpu()?.flatten().map(|capture| capture.id()) else {
            let (word, after) = (self.words[0].clone(), loans.last_end.clone());
            return Ok(Turn { word, after, capture: None });
        };
        let earlier = self.captured.as_ref().filter(|earlier| earlier.id == id);
        let word = match earlier.and_then(|earlier| earlier.word.upgrade()) {
            Some(word) => word,
            None => engine.gpu.as_mut().expect("it has been started").reservations.take()?,
        };
        Ok(Turn { word, after: earlier.map(|earlier| earlier.end.clone()), capture: Some(id) })
    }

    /// How long this rank waits for the others' votes.
    fn patience(&self, engine: &Engine, prepared: &Prepared<'_>, at: &GpuLocation) -> Duration {
        // A stream waits for nobody once a rank has gone.
        let has_lost_a_rank = engine.gpu.iter().any(|gpu| gpu.shared_table().is_released());
        let must_stay = at.capturing || has_lost_a_rank || !engine.mesh.housemates().is_empty();
        if must_stay || !matches!(prepared.order, Order::On(_)) {
            Duration::MAX
        } else if self.known.len() < MOST_CALLS_KNOWN && !self.known.contains(&prepared.call) {
            PATIENCE_WITH_NEW_CALLS
        } else if self.leader_of[engine.mesh.rank] == engine.mesh.rank {
            LEADERS_PATIENCE
        } else {
            Duration::ZERO
        }
    }

    /// For a rank that has stayed: what it launches, if anything. `own` is its input and its output.
    fn plan(
        &self,
        mesh: &Mesh,
        loans: &mut Loans,
        (prepared, own): (&Prepared<'_>, [Span<'_>; 2]),
        vote: &Vote,
    ) -> Result<Option<Launch>, Stop> {
        let (size, gpu_of) = (mesh.size(), |rank: usize| self.leader_of[rank]);
        let stayers = (0..size).filter(|&rank| !vote.left.has(rank));
        let first_on = |gpu| stayers.clone().find(|&rank| gpu_of(rank) == gpu);
        let launchers = Vec::from_iter((0..size).filter_map(first_on));
        let launches = launchers.contains(&mesh.rank);
        if !launches && matches!(prepared.work, Work::Even(_)) {
            return Ok(None);
        }
        let offers: Vec<Offer> = vote.notes.decode(size)?;
        let (tasks, lens): (_, Vec<_>) = match prepared.work {
            Work::Even(pattern) => (
                Vec::from_iter((0..size).map(|owner| (owner, pattern.task(owner)))),
                (0..size).map(|rank| [pattern.input_len(rank), pattern.output_len(rank)]).collect(),
            ),
            Work::Uneven(_) => {
                let of_rank = |rank: usize| {
                    let blocks = offers[rank].blocks.as_ref().filter(|it| it.check(size).is_ok());
                    blocks.ok_or_else(|| malformed(rank, "no blocks"))
                };
                let all = (0..size).map(of_rank).collect::<Result<Vec<_>>>()?;
                let lens = all.iter().map(|it| [total(&it.sends), total(&it.receives)]).collect();
                (Blocks::tasks(&all).map_err(|error| vote.stop(error))?, lens)
            }
        };
        if !launches {
            return Ok(None);
        }
        let maker = |owner| first_on(gpu_of(owner)).unwrap_or(launchers[owner % launchers.len()]);
        let tasks = tasks.into_iter().filter(|(owner, _)| maker(*owner) == mesh.rank);
        let tasks = tasks.map(|(_, task)| task).collect();

        let (mut job, mut mappings) = (Job::default(), Vec::new());
        loans.unmap_ended(mesh)?;
        for (rank, (offer, lens)) in offers.iter().zip(lens).enumerate() {
            let mut find = |side: usize| {
                if lens[side] == 0 || rank == mesh.rank {
                    return Ok(if lens[side] == 0 { 0 } else { own[side].address() });
                }
                let unlent = || malformed(rank, "a range that it has not lent");
                let share = offer.shares[side].ok_or_else(unlent)?;
                let mapping = loans.require(mesh, (rank, share), prepared.near().buffer)?;
                let fits = lens[side] <= mapping.len().saturating_sub(share.offset);
                fits.then(|| address(mappings.push_mut(mapping)) + share.offset).ok_or_else(unlent)
            };
            (job.inputs[rank], job.outputs[rank]) = (find(0)?, find(1)?);
        }
        let words = offers.iter().map(|offer| offer.word).collect();
        Ok(Some(Launch { launchers, words, job, tasks, mappings }))
    }

    /// Has all that the collective uses kept until the event that this gives, or by its graph.
    fn note_enqueued(
        &mut self,
        gpu: &mut Gpu,
        loans: &mut Loans,
        (turn, location): (&Turn, &GpuLocation),
        (mut kept, (launch, staging)): (Vec<Buffer>, (Option<&Launch>, Option<&Staging>)),
    ) -> Result<Arc<Event>> {
        let stream = location.stream.as_ref().unwrap_or(&gpu.stream);
        let end = Arc::new(Event::new(stream.context()).on_gpu()?);
        let graph = turn.capture.map(|_| keep_for_graph(stream)).transpose()?;
        if let Some(id) = turn.capture {
            kept.extend(launch.iter().flat_map(|it| it.mappings.iter().cloned()));
            kept.extend(staging.map(|it| it.buffer.clone()));
            let word = Arc::downgrade(&turn.word);
            self.captured = Some(Captured { id, word, end: end.clone() });
        } else {
            self.words.reverse();
            loans.last_end = Some(end.clone());
            loans.last_launch = launch.map(|_| end.clone()).or(loans.last_launch.take());
        }
        let _kept = Box::new((kept, turn.word.clone(), self.loans.clone()));
        gpu.enqueued.push(Enqueued { plan: None, end: end.clone(), graph, _kept });
        Ok(end)
    }
}

fn offer(
    mesh: &Mesh,
    loans: &mut Loans,
    prepared: &Prepared<'_>,
    (word, staging): (usize, Option<&Staging>),
) -> Result<Vote> {
    let mut lend = |span: Span<'_>| (span.len > 0).then(|| loans.lend(mesh, span)).transpose();
    let [input, output] = Staging::spans(staging, prepared.buffers);
    let shares = if mesh.size() > 1 { [lend(input)?, lend(output)?] } else { [None; 2] };
    let blocks = if let Work::Uneven(blocks) = prepared.work { Some(blocks.clone()) } else { None };
    let note = Notes::of(mesh.rank, &encode(&Offer { word, shares, blocks }));
    Ok(prepared.vote(mesh.rank).notes(note))
}

/// A peer's stream may get to the collective only after a transfer that is pending here, and that
/// may need the driver. So the call lasts until one of the two has ended. Meanwhile these hold a
/// stream of their own, which makes the workers avoid the driver's calls that wait for streams.
fn hold_for_transfers(location: &GpuLocation) -> Result<Option<(Vec<Mark>, Stream)>> {
    let workers = transfer::unattended();
    if workers.is_empty() {
        return Ok(None);
    }
    let stream = Stream::new(&location.context).on_gpu()?;
    // SAFETY: the stream outlives these calls.
    let handle = unsafe { ferrolane::Stream::from_raw(stream.handle()) };
    // With no hardware queue to spare, the transfers go on as well as they can.
    Ok(Some((workers.iter().filter_map(|it| it.hold(handle).ok()).collect(), stream)))
}

/// # Safety
/// The flags and the launch's ranges stay valid until the stream has passed this.
unsafe fn enqueue(
    gpu: &Gpu,
    stream: &Stream,
    (rank, word): (usize, usize),
    launch: Option<Launch>,
    work: Work<'_>,
) -> Result<()> {
    let flag = |rank: usize, word: usize| gpu.shared_table().flag(rank * WORDS + word % WORDS);
    let (own, mut before, mut behind) = (flag(rank, word), MemOps::new(), MemOps::new());
    let Some(Launch { launchers, words, mut job, tasks, .. }) = launch else {
        own.set(Ready, &mut before);
        own.wait_for(Done, &mut before);
        // SAFETY: the caller vouches for the flag.
        return unsafe { stream.submit(&before) }.on_gpu();
    };
    if launchers[0] == rank {
        let of = |peer: usize| flag(peer, words[peer]);
        let peers: Vec<Flag> = (0..words.len()).filter(|&peer| peer != rank).map(of).collect();
        peers.iter().for_each(|peer| peer.wait_for(Ready, &mut before));
        for other in launchers[1..].iter().copied().map(of) {
            other.set(Go, &mut before);
            other.wait_for(Launched, &mut behind);
        }
        peers.iter().for_each(|peer| peer.set(Done, &mut behind));
    } else {
        own.set(Ready, &mut before);
        own.wait_for(Go, &mut before);
        own.set(Launched, &mut behind);
        own.wait_for(Done, &mut behind);
    }
    job.cancelled = gpu.shared_table().released();
    // SAFETY: the caller vouches for the flags and the ranges.
    unsafe {
        stream.submit(&before).on_gpu()?;
        gpu.reductions().launch(stream, job, work.reduction(), &tasks)?;
        stream.submit(&behind).on_gpu()
    }
}

/// # Safety
/// Both are equally long, and stay valid until the stream has passed this.
unsafe fn copy_if_staged(stream: &Stream, to: Span<'_>, from: Span<'_>) -> Result<()> {
    if to.address() == from.address() {
        return Ok(());
    }
    // SAFETY: the caller vouches for both.
    unsafe { stream.copy(to.address(), from.address(), from.len) }.on_gpu()
}

impl Staging {
    fn of(
        engine: &mut Engine,
        loans: &mut Loans,
        prepared: &Prepared<'_>,
        location: &GpuLocation,
    ) -> Result<Option<Self>> {
        let Buffers { input, output, .. } = prepared.buffers;
        let is_private = |span: Span<'_>| {
            Result::<_>::Ok(span.len > 0 && engine.mesh.size() > 1 && !is_exportable(span)?)
        };
        let private = [is_private(input)?, is_private(output)?];
        if private.contains(&true) {
            engine.report_one(Reason::NotExportable, NOT_EXPORTABLE)?;
        }
        let overwrites_input = matches!(prepared.work, Work::Uneven(_)) && input.overlaps(output);
        let is_staged = [private[0], private[1] || overwrites_input];
        let output_at = if is_staged[0] { input.len.next_multiple_of(256) } else { 0 };
        let offsets = [is_staged[0].then_some(0), is_staged[1].then_some(output_at)];
        let len = output_at + if is_staged[1] { output.len } else { 0 };
        if len == 0 {
            return Ok(None);
        }
        let (mesh, ordinal) = (&engine.mesh, location.context.device().ordinal());
        let buffer = match location.capturing {
            // A replay may run beside this rank's other collectives.
            true => mesh.context.alloc_on(ferrolane::MemoryType::Cuda, len, ordinal)?,
            false => loans.staging(mesh, ordinal, len)?,
        };
        Ok(Some(Self { buffer, offsets }))
    }

    /// The input and the output that the kernel uses.
    fn spans<'a>(staging: Option<&'a Self>, buffers: Buffers<'a>) -> [Span<'a>; 2] {
        let span = |side: usize, own: Span<'a>| {
            let staged = staging.and_then(|it| Some((&it.buffer, it.offsets[side]?)));
            staged.map_or(own, |(buffer, offset)| Span { buffer, offset, len: own.len })
        };
        [span(0, buffers.input), span(1, buffers.output)]
    }
}

const NOT_EXPORTABLE: &str = "a collective copies this rank's buffer, which no other process can map \
    [not_exportable]; allocate it with Ferrolane's `alloc` or `cudaMalloc`";

/// A call that this rank has returned from before all others had made it.
pub(crate) struct Left {
    board: Arc<Board>,
    posts: u32,
    at: Deadline,
    flags: Arc<Words>,
}

impl Left {
    /// The [watchdog's](crate::watchdog) check.
    pub(crate) fn is_pending(&mut self, group: &Group) -> bool {
        let (board, peers) = (&self.board, &group.peers);
        if !board.have_all_made(self.posts) {
            self.at.limit = peers.timeout();
            let verdict =
                peers.check_not_aborted().and_then(|()| board.check_none_is_missing(peers));
            let Err(cause) = verdict.and_then(|()| self.at.check()) else { return true };
            if !board.have_all_made(self.posts) {
                group.abort(cause);
                // A thread that the stream keeps in the driver may have kept `abort` from this.
                board.note_end_of(group.rank());
                self.flags.release();
            }
        }
        board.defer_frees_while_ahead(peers.worker.context());
        false
    }
}

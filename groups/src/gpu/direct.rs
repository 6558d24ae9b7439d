//! Collectives among the GPUs of one host, with one kernel for each GPU.
//!
//! The first rank of each GPU is its leader. It maps the buffers of all ranks, and runs the tasks
//! of those on its GPU. The other ranks' streams only tell the leaders that they are ready, and
//! wait until those are done. That takes no time slice, so a shared GPU switches context once at
//! most.

use std::{
    sync::{Arc, Weak},
    time::Instant,
};

use ferrolane::{Buffer, Result};
use ferrolane_cuda::{Event, MemOps, Stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{
    Enqueued, Gpu, GpuLocation,
    flags::{FlagValue, Reservation},
    keep_for_graph,
    loans::{Loans, State},
    reduce::{Job, MAX_RANKS},
    wait_for,
};
use crate::{
    agreement::{Notes, Vote, agree},
    collective::Pattern,
    engine::Engine,
    error::{OnGpu, malformed},
    job::{Buffers, Span, address},
    mesh::{Mesh, Stop, encode},
    sharing::{Share, Unmapped},
};

/// The error has a rank that cannot map another's memory, and that other. All ranks have the same.
pub(crate) type IfMapped<T> = Result<T, (usize, usize)>;

/// What each rank tells the leaders with its vote.
#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    /// Its word in its flag tables.
    pub word: usize,
    /// Its input and its output.
    pub shares: [Option<Share>; 2],
    /// The leaders may not have mapped them yet.
    pub is_new: bool,
    pub must_start_afresh: bool,
}

/// The collectives of one graph, which run one after another and so can share a word.
struct Captured {
    id: u64,
    word: Weak<usize>,
    end: Arc<Event>,
}

pub(crate) struct Direct {
    /// By rank.
    leader_of: Vec<usize>,
    /// The leaders, but for this rank.
    other_leaders: Vec<usize>,
    /// Of the collectives outside graphs, which run one after another too.
    word: Reservation,
    captured: Option<Captured>,
    loans: Arc<Mutex<Loans>>,
}

/// A collective's place among this rank's others.
struct Turn {
    word: Reservation,
    after: Option<Arc<Event>>,
    capture: Option<u64>,
}

impl Direct {
    /// Finds the leaders, and lends each a table of flags. `near` is a buffer on this rank's GPU.
    #[cold]
    pub(crate) fn set_up(engine: &mut Engine, near: &Buffer) -> Result<IfMapped<Self>, Stop> {
        let Engine { mesh, sharing, gpu, .. } = engine;
        let gpu = gpu.as_mut().expect("it has been started");
        let mut vote = Vote::default();
        let is_apart = |peer: usize| !mesh.link(peer).same_host || peer >= MAX_RANKS;
        vote.by_messages = mesh.links().find(|it| is_apart(it.0)).map(|it| (mesh.rank, it.0));
        if let Some(pair) = agree(mesh, Ok(vote))?.by_messages {
            return Ok(Err(pair));
        }
        let uuid = gpu.stream.context().device().uuid().on_gpu();
        let vote = agree(mesh, uuid.map(|it| Vote::default().notes(Notes::of(mesh.rank, &it))))?;
        let uuids = vote.notes.by_rank(mesh.size());
        let first_on = |uuid| uuids.iter().take_while(|&other| other != uuid).count();
        let leader_of = Vec::from_iter(uuids.iter().map(first_on));
        let leads = |rank: usize| leader_of[rank] == rank;

        let peers = Vec::from_iter(mesh.neighbours());
        let mut tables = vec![None; mesh.size()];
        for &leader in peers.iter().filter(|&&peer| leads(peer)) {
            let table = gpu.own_table(mesh, leader)?.buffer();
            tables[leader] = Some(sharing.share(mesh, Span::whole(table))?);
        }
        let mut vote = Vote::default();
        for (&peer, table) in peers.iter().zip(mesh.swap_control(&peers, |peer| tables[peer])?) {
            match table.map(|table| sharing.map(mesh, (peer, table), near)).transpose()? {
                Some(Ok(words)) => _ = gpu.peer_table(mesh, peer, words)?,
                Some(Err(_)) => vote.by_messages = vote.by_messages.or(Some((mesh.rank, peer))),
                None if leads(mesh.rank) => return Err(malformed(peer, "no flags").into()),
                None => {}
            }
        }
        let loaded = if leads(mesh.rank) { gpu.load_reductions() } else { Ok(()) };
        let own = loaded.and_then(|()| Ok((gpu.reservations.take()?, Loans::new()?)));
        if let Some(pair) = agree(mesh, own.clone().map(|_| vote))?.by_messages {
            return Ok(Err(pair));
        }
        let ((word, loans), mut other_leaders) = (own?, peers);
        other_leaders.retain(|&peer| leads(peer));
        Ok(Ok(Self { leader_of, other_leaders, word, captured: None, loans }))
    }

    /// Opens the call with `vote`, and runs it if the leaders can map all buffers.
    pub(crate) fn run(
        &mut self,
        engine: &mut Engine,
        vote: Vote,
        pattern: &Pattern,
        (buffers, location): (Buffers<'_>, &GpuLocation),
    ) -> Result<IfMapped<()>, Stop> {
        let shared = self.loans.clone();
        let loans = &mut *shared.lock();
        loans.tidy();
        let offered = self.take_turn(engine, loans, location).and_then(|turn| {
            Ok((self.offer(&engine.mesh, loans, vote, (buffers, *turn.word))?, turn))
        });
        let (vote, turn) = match offered {
            Ok((vote, turn)) => (engine.open(Ok(vote))?, turn),
            Err(error) => return engine.open(Err(error)).map(|_| Ok(())),
        };
        let read = |(peer, note)| postcard::from_bytes(note).map_err(|it| malformed(peer, it));
        let notes = vote.notes.by_rank(pattern.size).into_iter().enumerate();
        let offers: Vec<Offer> = notes.map(read).collect::<Result<_>>()?;

        let starts_afresh = offers.iter().any(|offer| offer.must_start_afresh);
        if starts_afresh {
            loans.start_afresh(&engine.mesh)?;
        }
        let mut refused = vote.by_messages;
        if refused.is_none() && (starts_afresh || offers.iter().any(|offer| offer.is_new)) {
            refused = self.map(engine, loans, &offers, buffers.input.buffer)?;
        }
        loans.last_use = Instant::now();
        if let Some(pair) = refused {
            return Ok(Err(pair));
        }
        let gpu = engine.gpu.as_mut().expect("it has been started");
        let launch = Launch { mesh: &engine.mesh, pattern, buffers, offers: &offers };
        Ok(Ok(self.enqueue(gpu, loans, launch, (turn, location))?))
    }

    fn take_turn(&self, engine: &mut Engine, loans: &Loans, at: &GpuLocation) -> Result<Turn> {
        let capture = at.stream.as_ref().filter(|_| at.capturing).map(Stream::capture);
        let Some(id) = capture.transpose().on_gpu()?.flatten().map(|capture| capture.id()) else {
            let after = loans.last_end.clone();
            return Ok(Turn { word: self.word.clone(), after, capture: None });
        };
        let earlier = self.captured.as_ref().filter(|earlier| earlier.id == id);
        let word = match earlier.and_then(|earlier| earlier.word.upgrade()) {
            Some(word) => word,
            None => engine.gpu.as_mut().expect("it has been started").reservations.take()?,
        };
        Ok(Turn { word, after: earlier.map(|earlier| earlier.end.clone()), capture: Some(id) })
    }

    fn offer(
        &self,
        mesh: &Mesh,
        loans: &mut Loans,
        mut vote: Vote,
        (buffers, word): (Buffers<'_>, usize),
    ) -> Result<Vote> {
        let mut offer = Offer { word, shares: [None; 2], is_new: false, must_start_afresh: false };
        for (span, offered) in [buffers.input, buffers.output].into_iter().zip(&mut offer.shares) {
            if span.len == 0 || self.other_leaders.is_empty() {
                continue;
            }
            let (share, state) = loans.lend(mesh, span)?;
            *offered = Some(share);
            match state {
                State::Offered => offer.is_new = true,
                State::Refused { leader, .. } => vote.by_messages = Some((leader, mesh.rank)),
                State::Mapped => {}
            }
        }
        offer.must_start_afresh = loans.must_start_afresh;
        Ok(vote.notes(Notes::of(mesh.rank, &encode(&offer))))
    }

    /// Has the leaders map what they lack, and returns a pair of ranks for which that has failed.
    #[cold]
    fn map(
        &self,
        engine: &mut Engine,
        loans: &mut Loans,
        offers: &[Offer],
        near: &Buffer,
    ) -> Result<Option<(usize, usize)>, Stop> {
        let (rank, mut vote, mut fallbacks) = (engine.mesh.rank, Vote::default(), Vec::new());
        let lenders =
            (0..offers.len()).filter(|&peer| peer != rank && self.leader_of[rank] == rank);
        let shares = |peer: usize| offers[peer].shares.into_iter().flatten();
        for loan in lenders.flat_map(|peer| shares(peer).map(move |share| (peer, share))) {
            if let Err(Unmapped { fallback, .. }) = loans.map(&engine.mesh, loan, near)? {
                vote.by_messages = Some((rank, loan.0));
                fallbacks.extend(fallback);
                break;
            }
        }
        let vote = engine.report(fallbacks).map(|()| vote);
        let refused = agree(&engine.mesh, vote)?.by_messages;
        let state = match refused {
            None => State::Mapped,
            Some((leader, lender)) if lender == rank => {
                State::Refused { leader, at: Instant::now() }
            }
            Some(_) => return Ok(refused),
        };
        shares(rank).for_each(|share| loans.set_state(share, state));
        Ok(refused)
    }

    fn enqueue(
        &mut self,
        gpu: &mut Gpu,
        loans: &mut Loans,
        launch: Launch<'_>,
        (Turn { word, after, capture }, location): (Turn, &GpuLocation),
    ) -> Result<()> {
        let Launch { mesh, pattern, buffers, offers } = launch;
        let leads = self.leader_of[mesh.rank] == mesh.rank;
        let (mut before, mut behind) = (MemOps::new(), MemOps::new());
        let own_flags = || self.other_leaders.iter().map(|it| gpu.own_tables[it].flag(*word));
        own_flags().for_each(|flag| flag.set(FlagValue::Ready, &mut before));
        for peer in mesh.neighbours().filter(|_| leads) {
            let flag = gpu.peer_tables[&peer].flag(offers[peer].word);
            flag.wait_for(FlagValue::Ready, &mut before);
            flag.set(FlagValue::Done, &mut behind);
        }
        // A rank that launches nothing needs just one batch.
        let last_batch = if leads { &mut behind } else { &mut before };
        own_flags().for_each(|flag| flag.wait_for(FlagValue::Done, last_batch));
        let mut kept = Vec::from_iter(buffers.in_use().map(|(_, span)| span.buffer.clone()));
        let mut mappings = Vec::new();
        let job = leads.then(|| launch.job(loans, &mut mappings)).transpose()?;

        let stream = location.stream.as_ref().unwrap_or(&gpu.stream);
        let end = Arc::new(Event::new(stream.context()).on_gpu()?);
        let graph = capture.map(|_| keep_for_graph(stream)).transpose()?;
        if let Some(id) = capture {
            kept.extend(mappings.into_iter().cloned());
            self.captured = Some(Captured { id, word: Arc::downgrade(&word), end: end.clone() });
        } else {
            loans.last_end = Some(end.clone());
        }
        let _kept = Box::new((kept, word, self.loans.clone()));
        gpu.enqueued.push(Enqueued { plan: None, end: end.clone(), graph, _kept });

        after.iter().try_for_each(|earlier| stream.wait(earlier)).on_gpu()?;
        let owners = (0..pattern.size).filter(|&owner| self.leader_of[owner] == mesh.rank);
        // SAFETY: `gpu` keeps the flags, the buffers and the mappings until the stream has passed
        // `end`. Each peer keeps its own buffers until then, and `job` has checked their lengths.
        unsafe {
            stream.submit(&before).on_gpu()?;
            if let Some(job) = job {
                let tasks = owners.map(|owner| pattern.task(owner));
                gpu.reductions().launch(stream, job, pattern.reduction(), tasks)?;
                stream.submit(&behind).on_gpu()?;
            }
        }
        end.record(stream).on_gpu()?;
        if location.stream.is_none() {
            wait_for(mesh, &end)?;
            gpu.check_finished(mesh)?;
        }
        Ok(())
    }
}

/// A call that all ranks have agreed on.
#[derive(Clone, Copy)]
struct Launch<'a> {
    mesh: &'a Mesh,
    pattern: &'a Pattern,
    buffers: Buffers<'a>,
    offers: &'a [Offer],
}

impl Launch<'_> {
    /// Where a leader finds every rank's buffers. It adds the mappings that they lie in.
    fn job<'a>(&self, loans: &'a Loans, mappings: &mut Vec<&'a Buffer>) -> Result<Job> {
        let mut job = Job::default();
        for (rank, offer) in self.offers.iter().enumerate() {
            let mut find = |own: Span<'_>, share: Option<Share>, len: usize| {
                if len == 0 || rank == self.mesh.rank {
                    return Ok(if len == 0 { 0 } else { own.address() });
                }
                let mapped = share.and_then(|it| Some((loans.mapping(rank, it)?, it.offset)));
                let fits =
                    |&(it, offset): &(&Buffer, usize)| len <= it.len().saturating_sub(offset);
                let (mapping, offset) = mapped
                    .filter(fits)
                    .ok_or_else(|| malformed(rank, "a range that it has not lent"))?;
                mappings.push(mapping);
                Result::<_>::Ok(address(mapping) + offset)
            };
            let (Self { pattern, buffers, .. }, [input, output]) = (self, offer.shares);
            job.inputs[rank] = find(buffers.input, input, pattern.input_len(rank))?;
            job.outputs[rank] = find(buffers.output, output, pattern.output_len(rank))?;
        }
        Ok(job)
    }
}

//! The course of a collective call: agree, find or make a plan, and run it.

use std::{collections::HashSet, sync::Arc, time::Duration};

use ferrolane::{Buffer, Error, ErrorKind, MemoryType, Reason, Rejection, Result};

use crate::{
    Routes, Workspace,
    agreement::{Call, Operation, Vote, agree},
    collective::{Collectives, cannot_capture},
    error::invalid,
    exchange::Exchange,
    gpu::{Gpu, GpuLocation},
    host,
    job::{Arguments, Buffers, Job, Span},
    mesh::{Mesh, Stop},
    plan::{Plan, Plans},
    planning::{Draft, Planner},
    sharing::Sharing,
};

pub(crate) struct Engine {
    pub gpu: Option<Gpu>,
    plans: Plans,
    plans_made: u64,
    /// The automatic workspaces of host and of GPU memory, each as long as on all other ranks.
    workspaces: [Option<Buffer>; 2],
    pub collectives: Collectives,
    pub sharing: Sharing,
    warned: HashSet<Reason>,
    pub mesh: Mesh,
}

/// A job that this rank can take on.
struct Prepared<'a> {
    job: Job<'a>,
    location: Option<GpuLocation>,
}

impl Engine {
    pub(crate) fn new(mesh: Mesh) -> Self {
        Self {
            gpu: None,
            plans: Plans::default(),
            plans_made: 0,
            workspaces: [None, None],
            collectives: Collectives::default(),
            sharing: Sharing::default(),
            warned: HashSet::new(),
            mesh,
        }
    }

    /// Runs a step that every rank runs. If this one falls out of step, it breaks the group.
    pub(crate) fn in_step<T>(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<T, Stop>,
    ) -> Result<T> {
        self.mesh.check_not_broken()?;
        let may_start = self.mesh.peers.check_not_given_up().map_err(Stop::Broken);
        may_start.and_then(|()| step(self)).map_err(|stop| match stop {
            Stop::Agreed(error) => error,
            Stop::Broken(error) => {
                let cause = self.mesh.abort(error);
                self.gpu.iter().for_each(Gpu::release);
                // No later call will retire what the ranks have mapped of each other.
                (self.plans, self.collectives, self.sharing, self.workspaces) = Default::default();
                cause
            }
        })
    }

    /// The vote that starts every call. Buffers that were dropped are retired whatever its verdict.
    pub(crate) fn open(&mut self, vote: Result<Vote>) -> Result<Vote, Stop> {
        self.open_within(vote, Duration::MAX).map(|it| it.expect("its patience has no end"))
    }

    /// Gives `None` if this rank goes on before all others have voted.
    pub(crate) fn open_within(
        &mut self,
        vote: Result<Vote>,
        patience: Duration,
    ) -> Result<Option<Vote>, Stop> {
        self.gpu.iter_mut().try_for_each(Gpu::drop_finished)?;
        let mut vote = Vote::of(self.mesh.rank, vote);
        vote.retiring = self.sharing.has_abandoned();
        let vote = vote.tally(&self.mesh, patience)?;
        self.mesh.board.iter().for_each(|board| board.defer_frees_while_ahead(&self.mesh.context));
        let Some(vote) = vote else { return Ok(None) };
        if vote.retiring && vote.left.is_empty() {
            self.plans.forget_users_of(&self.sharing.retire_abandoned(&self.mesh)?);
        }
        vote.verdict().map(Some)
    }

    pub(crate) fn exchange(
        &mut self,
        operation: Operation,
        exchange: Result<Exchange>,
        arguments: Arguments<'_>,
    ) -> Result<Routes, Stop> {
        let automatic = matches!(arguments.workspace, Workspace::Auto);
        let prepared = exchange.and_then(|exchange| self.prepare(exchange, arguments));
        let known = prepared.as_ref().ok().and_then(|it| self.plans.find(&it.job));
        let call = Call::Exchange { operation, automatic };
        let vote = prepared.as_ref().map(|it| it.vote(self.mesh.rank, call, known.as_deref()));
        let vote = self.open(vote.map_err(Error::clone))?;
        let Prepared { job, location } = prepared?;

        // A retirement may have taken the plan from some ranks, and only they would know.
        let plan = match known.filter(|_| vote.plan.is_some() && !vote.retiring) {
            Some(plan) => plan,
            None => self.make_plan(&job, location.as_ref(), &vote)?,
        };
        if let (true, Some((from, to))) = (vote.capturing, plan.by_messages) {
            return Err(Stop::Agreed(cannot_capture(from, to)));
        }
        let (buffers, routes) = (buffers(&self.workspaces, &job, &vote), plan.routes.clone());
        let deferred = vote.on_gpu.map(|_| self.mesh.before_enqueuing()).transpose()?.flatten();
        // SAFETY: the plan is this job's. It would have been forgotten with any buffer that it
        // uses.
        unsafe {
            match location.as_ref().zip(self.gpu.as_mut()) {
                Some((location, gpu)) => {
                    gpu.run(&self.mesh, plan, (buffers, location), automatic, deferred)?
                }
                None => host::run(&self.mesh, &plan, buffers)?,
            }
        }
        vote.on_gpu.map(|_| self.mesh.meet_housemates()).transpose()?;
        Ok(routes)
    }

    fn prepare<'a>(
        &mut self,
        exchange: Exchange,
        arguments: Arguments<'a>,
    ) -> Result<Prepared<'a>> {
        let job = Job::new(exchange, arguments)?;
        let location = (job.on_gpu == Some(true))
            .then(|| GpuLocation::of(job.buffers, arguments.stream, self.gpu.as_ref()));
        job.buffers.in_use().for_each(|(_, span)| _ = self.sharing.renew(span));
        let location = location.transpose()?;
        if location.as_ref().is_some_and(|it| it.capturing) && job.buffers.workspace.is_none() {
            return Err(invalid(
                "the automatic workspace cannot be used while the stream is capturing a graph: \
                 pass a workspace of your own",
            ));
        }
        Ok(Prepared { job, location })
    }

    /// Readies the GPU of each rank that has work on one. All ranks call this together.
    pub(crate) fn start_gpu(&mut self, location: Option<&GpuLocation>) -> Result<(), Stop> {
        let mut vote = Vote::default();
        // A rank that has had no GPU work may have got its workspace on another GPU.
        vote.lacks_workspace =
            location.is_some() && self.gpu.is_none() && self.workspaces[1].is_some();
        let gpu = location.filter(|_| self.gpu.is_none()).map(Gpu::new).transpose();
        let started = gpu.map(|gpu| self.gpu = self.gpu.take().or(gpu));
        if agree(&self.mesh, started.map(|()| vote))?.lacks_workspace {
            self.grow(true, self.workspace_len(MemoryType::Cuda))?;
        }
        Ok(())
    }

    #[cold]
    fn make_plan(
        &mut self,
        job: &Job<'_>,
        location: Option<&GpuLocation>,
        call: &Vote,
    ) -> Result<Arc<Plan>, Stop> {
        if call.on_gpu.is_some() {
            self.start_gpu(location)?;
        }
        loop {
            self.plans_made += 1;
            let gpu = self.gpu.as_mut().filter(|_| location.is_some());
            let buffers = buffers(&self.workspaces, job, call);
            let planner = Planner::new(&self.mesh, &mut self.sharing, gpu, (job, buffers));
            let Draft { mut plan, vote, fallbacks } = planner.draft(self.plans_made)?;
            let vote = vote.and_then(|vote| self.report(fallbacks).map(|()| vote));
            let vote = agree(&self.mesh, vote)?;
            if !vote.lacks_workspace {
                plan.by_messages = vote.by_messages;
                let plan = Arc::new(plan);
                self.plans.keep(job, plan.clone());
                return Ok(plan);
            }
            drop(plan);
            self.grow(call.on_gpu.is_some(), call.workspace_len)?;
        }
    }

    pub(crate) fn report(&mut self, fallbacks: Vec<Rejection>) -> Result<()> {
        fallbacks.into_iter().try_for_each(|it| {
            let why = format!("a group cannot write straight into a peer's GPU memory: {it}");
            self.report_one(it.reason, &why)
        })
    }

    /// Warns of each kind of fallback once, or refuses it in strict mode.
    pub(crate) fn report_one(&mut self, reason: Reason, why: &str) -> Result<()> {
        if self.mesh.context.setting_values().flag("strict") == Some(true) {
            let message = format!("{why}; FERROLANE_STRICT forbids a slower way");
            return Err(Error::new(ErrorKind::NoPath, message));
        } else if self.warned.insert(reason) {
            ferrolane::warn(why);
        }
        Ok(())
    }

    /// Replaces the automatic workspace on all ranks, or leaves all with none. The old one is freed
    /// first, since the two may not fit side by side.
    fn grow(&mut self, on_gpu: bool, len: usize) -> Result<(), Stop> {
        if let Some(gpu) = self.gpu.as_mut().filter(|_| on_gpu) {
            gpu.finish(&self.mesh)?;
        }
        self.plans.forget_automatic();
        if let Some(old) = self.workspaces[usize::from(on_gpu)].take() {
            self.sharing.retire(&self.mesh, &old)?;
        }
        let context = &self.mesh.context;
        let new = match (on_gpu, &self.gpu) {
            (true, Some(gpu)) => context.alloc_on(MemoryType::Cuda, len, gpu.ordinal()),
            (true, None) => context.alloc(MemoryType::Cuda, len),
            (false, _) => context.alloc(MemoryType::Host, len),
        };
        let failed = |error: &Error| {
            error.context(format!("the automatic workspace cannot grow to {len} bytes"))
        };
        agree(&self.mesh, new.as_ref().map(|_| Vote::default()).map_err(failed))?;
        self.workspaces[usize::from(on_gpu)] = new.ok();
        Ok(())
    }

    pub(crate) fn workspace_len(&self, memory: MemoryType) -> usize {
        self.workspaces[usize::from(!memory.is_host())].as_ref().map_or(0, Buffer::len)
    }

    /// Tells the others that this rank has done its part of every call. It makes no CUDA call.
    pub(crate) fn announce_exit(&self) {
        if self.mesh.check_not_broken().is_ok() && self.gpu.iter().all(Gpu::is_idle) {
            self.mesh.announce_exit();
        }
    }

    pub(crate) fn finish(&mut self) -> Result<(), Stop> {
        Ok(self.gpu.iter_mut().try_for_each(|gpu| gpu.finish(&self.mesh))?)
    }
}

fn buffers<'a>(workspaces: &'a [Option<Buffer>; 2], job: &Job<'a>, call: &Vote) -> Buffers<'a> {
    let automatic = workspaces[usize::from(call.on_gpu.is_some())].as_ref();
    let automatic = automatic.filter(|buffer| buffer.len() >= call.workspace_len);
    Buffers { workspace: job.buffers.workspace.or(automatic.map(Span::whole)), ..job.buffers }
}

impl Prepared<'_> {
    fn vote(&self, rank: usize, call: Call, known: Option<&Plan>) -> Vote {
        let mut vote = Vote::default().call(rank, call);
        vote.plan = known.map(|plan| plan.id);
        vote.workspace_len = self.job.exchange.workspace_len;
        vote.memory(rank, self.job.on_gpu, self.location.as_ref())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Some(gpu) = self.gpu.take() {
            gpu.shut_down(&self.mesh);
        }
    }
}

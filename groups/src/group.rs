//! The ranks of a job.

use std::{
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use ferrolane::{Context, Error, Explanation, MemoryType, Piece, Result, Slice, Stream};
use parking_lot::Mutex;

use crate::{
    Decomposition, Grid, Launcher, Routes, Workload, Workspace,
    agreement::{Call, Operation, Vote},
    bootstrap,
    deadline::{CHECK_INTERVAL, Deadline},
    engine::Engine,
    exchange::Exchange,
    exit,
    job::Arguments,
    mesh::{Mesh, Stop},
    peers::Peers,
    split, tuning,
};

/// The ranks of a job, each connected to all the others. Clones share it, and it lives until they
/// and its grids are gone.
///
/// All ranks make the same collective calls in the same order. On host memory, and on GPU memory
/// with no stream, a call returns when it has finished. With a stream it is ordered after that
/// stream's earlier work and before its later work.
///
/// Bad input or a disagreement is an error on every rank, and the group goes on. If a rank dies,
/// leaves, or stays away for `FERROLANE_GROUP_TIMEOUT`, the group is broken: that call and all
/// later ones fail, and the buffers that were being written hold unspecified bytes.
///
/// An output or a workspace that a peer has mapped is freed by the first call after it was dropped.
#[derive(Clone)]
pub struct Group {
    engine: Arc<Mutex<Engine>>,
    pub(crate) peers: Arc<Peers>,
    rank: usize,
    size: usize,
}

pub(crate) struct WeakGroup(Weak<Mutex<Engine>>, Weak<Peers>, usize);

impl WeakGroup {
    pub(crate) fn upgrade(&self) -> Option<Group> {
        let (engine, peers) = (self.0.upgrade()?, self.1.upgrade()?);
        Some(Group { engine, rank: self.2, size: peers.endpoints.len(), peers })
    }
}

impl Group {
    /// Joins the ranks that [the launcher](Launcher) started. With no launcher, this process is the
    /// only rank.
    ///
    /// They meet at `FERROLANE_GROUP_ROOT`, or else at an address that follows from the launcher's
    /// variables: on one host, a Unix socket in a folder that only this user can enter.
    pub fn from_launcher(context: &Context) -> Result<Self> {
        let Some(launcher) = Launcher::detect()?.filter(|launcher| launcher.size > 1) else {
            return Self::with_all_gather(context, |own| Ok(own.to_vec()));
        };
        let root = match context.setting_values().text("group_root").filter(|root| !root.is_empty())
        {
            Some(root) => root.to_owned(),
            None => launcher.root(context.ports())?,
        };
        Self::at_root(context, launcher.rank, launcher.size, &root)
    }

    /// Joins the ranks that meet at rank 0's listener, whose address is `HOST:PORT` or `unix:PATH`.
    /// They may start in any order, within `FERROLANE_GROUP_JOIN_TIMEOUT`.
    pub fn at_root(context: &Context, rank: usize, size: usize, root: &str) -> Result<Self> {
        bootstrap::at_root(context, (rank, size), root).map(Self::new)
    }

    /// Joins the ranks that an all-gather of the caller's reaches, such as `MPI_Allgather`.
    ///
    /// `all_gather` is called twice. It takes bytes, as many on every rank, and returns those of
    /// all ranks one after another. That order numbers the ranks.
    pub fn with_all_gather(
        context: &Context,
        mut all_gather: impl FnMut(&[u8]) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        bootstrap::form(context, &mut all_gather).map(Self::new)
    }

    pub(crate) fn new(mesh: Mesh) -> Self {
        let (rank, size, peers) = (mesh.rank, mesh.size(), mesh.peers.clone());
        let engine = Arc::new(Mutex::new(Engine::new(mesh)));
        exit::announce_at_exit(&engine);
        Self { engine, peers, rank, size }
    }

    pub(crate) fn downgrade(&self) -> WeakGroup {
        WeakGroup(Arc::downgrade(&self.engine), Arc::downgrade(&self.peers), self.rank)
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The context that it was formed in.
    pub fn context(&self) -> Context {
        self.peers.worker.context().clone()
    }

    /// Sets how long this rank's calls wait for another rank, in place of `FERROLANE_GROUP_TIMEOUT`.
    pub fn set_timeout(&self, timeout: Duration) {
        *self.peers.own_timeout.lock() = Some(timeout);
    }

    /// Returns when every rank has called it. It waits for no stream.
    pub fn barrier(&self) -> Result<()> {
        self.agree_on(Ok(Call::Barrier))
    }

    /// Splits a grid among the ranks. This is collective, and allocates nothing.
    pub fn grid(&self, decomposition: Decomposition) -> Result<Grid> {
        self.agree_on(decomposition.check(self.size).map(|()| Call::Grid(decomposition)))?;
        Ok(Grid::new(self.clone(), decomposition))
    }

    /// Like [`grid`](Self::grid), but the decomposition's process grid is replaced by the one on
    /// which the workload is fastest.
    ///
    /// Every `P0 x P1` that fits the ranks and the workload is timed, on buffers of this memory that
    /// the call allocates. The slowest rank counts, and all ranks choose the same.
    pub fn fastest_grid(
        &self,
        decomposition: Decomposition,
        workload: Workload,
        memory_type: MemoryType,
    ) -> Result<Grid> {
        tuning::fastest_grid(self, decomposition, workload, memory_type)
    }

    /// Forms a new group of the ranks that give the same color, numbered in the order of their
    /// keys, and then of their ranks here. A rank that gives no color joins none.
    ///
    /// This is collective. The new group has connections of its own, and does not need this one.
    pub fn split(&self, color: Option<u64>, key: i64) -> Result<Option<Self>> {
        split::split(self, color, key)
    }

    /// Sends each rank its piece of the input, and receives each rank's in its piece of the output.
    ///
    /// Both lists have one piece for each rank, of any length that the two ranks agree on. Input
    /// and output may overlap. [`all_to_all_workspace_len`](crate::all_to_all_workspace_len) sizes
    /// a workspace.
    pub fn all_to_all<'a>(
        &self,
        (input, sends): (impl Into<Slice<'a>>, &[Piece]),
        (output, receives): (impl Into<Slice<'a>>, &[Piece]),
        workspace: impl Into<Workspace<'a>>,
        stream: Option<Stream>,
    ) -> Result<Routes> {
        let exchange = Exchange::all_to_all((self.rank, self.size), sends, receives);
        let arguments = Arguments::new(input, output, workspace, stream);
        self.in_step(|engine| engine.exchange(Operation::AllToAll, exchange, arguments))
    }

    /// Takes the place of a collective call that this rank cannot make, so that the call fails on
    /// the other ranks too. It returns the error that they get.
    pub fn refuse(&self, cause: Error) -> Error {
        self.agree_on(Err(cause.clone())).err().unwrap_or(cause)
    }

    /// Waits for this rank's operations on streams, but for those in graphs. It is not collective.
    ///
    /// No stream waits for an operation that has failed, so call this to learn whether their results
    /// count.
    pub fn synchronize(&self) -> Result<()> {
        self.in_step(Engine::finish)?;
        let waited = Deadline::new(Duration::MAX);
        while self.peers.watchdog.check(self) {
            waited.check().map_err(|interruption| self.abort(interruption))?;
            waited.pause();
        }
        self.in_step(|_| Ok(()))
    }

    /// The bytes of the automatic workspace in this kind of memory.
    pub fn workspace_len(&self, memory_type: MemoryType) -> usize {
        self.engine.lock().workspace_len(memory_type)
    }

    /// The transports between this rank and another, for memory of this type.
    pub fn explain(&self, rank: usize, memory_type: MemoryType) -> Result<Explanation> {
        self.endpoint(rank)?.explain(memory_type, memory_type)
    }

    /// Breaks the group on all ranks, and returns the root cause. It is not collective, and ends the
    /// calls that other threads are in.
    pub fn abort(&self, cause: Error) -> Error {
        if let Err(forked) = self.peers.generation.require_current() {
            return forked;
        }
        let cause = self.peers.given_up.get_or_init(|| cause).clone();
        // A thread that keeps the engine for longer finds the cause itself.
        let Some(mut engine) = self.engine.try_lock_for(4 * CHECK_INTERVAL) else { return cause };
        engine.in_step(|_| Ok(())).err().unwrap_or(cause)
    }

    pub(crate) fn agree_on(&self, call: Result<Call>) -> Result<()> {
        let vote = call.map(|call| Vote::default().call(self.rank, call));
        self.in_step(|engine| engine.open(vote).map(drop))
    }

    pub(crate) fn in_step<T>(
        &self,
        step: impl FnOnce(&mut Engine) -> Result<T, Stop>,
    ) -> Result<T> {
        self.peers.generation.require_current()?;
        self.engine.lock().in_step(step)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group(rank {} of {})", self.rank, self.size)
    }
}

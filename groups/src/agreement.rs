//! How all ranks reach one verdict on a call.
//!
//! Votes merge in any order and any number of times, so they spread by dissemination: in round `k`
//! each rank tells the one `2^k` after it all that it knows. That is also a barrier, and an
//! all-gather of the short notes that ranks attach to their votes. Ranks that have a [`Board`] post
//! their votes there instead.

use std::{cmp::Reverse, fmt, time::Duration};

use ferrolane::{Error, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Axis, Decomposition,
    board::{Board, RankSet},
    collective::Collective,
    error::{invalid, malformed},
    gpu::GpuLocation,
    mesh::{Mesh, Stop, encode},
};

/// What must be the same on all ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Call {
    Barrier,
    Grid(Decomposition),
    Exchange { operation: Operation, automatic: bool },
    Collective(Collective),
    Split,
    AllToAllV,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Operation {
    AllToAll,
    Transpose {
        grid: Decomposition,
        from: Axis,
        to: Axis,
        element_size: usize,
    },
    Halo {
        grid: Decomposition,
        pencil: Axis,
        element_size: usize,
        halo: [usize; 3],
        /// `None` for an axis that the call leaves alone.
        periodic: [Option<bool>; 3],
    },
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Barrier => f.write_str("a barrier"),
            Self::Grid(grid) => write!(f, "a grid of {grid}"),
            Self::Exchange { operation, automatic: true } => {
                write!(f, "{operation} with the automatic workspace")
            }
            Self::Exchange { operation, .. } => write!(f, "{operation} with its own workspace"),
            Self::Collective(collective) => collective.fmt(f),
            Self::Split => f.write_str("a split"),
            Self::AllToAllV => f.write_str("an all-to-all of blocks"),
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllToAll => f.write_str("an all-to-all"),
            Self::Transpose { grid, from, to, element_size } => {
                write!(f, "a transpose from {from} to {to} ({grid}; {element_size}-byte elements)")
            }
            Self::Halo { grid, pencil, element_size, halo, periodic } => {
                write!(f, "a halo update of the {pencil} pencil ({grid}; ")?;
                write!(f, "{element_size}-byte elements; halo {halo:?}")?;
                for axis in Axis::ALL {
                    if let Some(periodic) = periodic[axis] {
                        write!(f, "; {}periodic along {axis}", if periodic { "" } else { "not " })?;
                    }
                }
                f.write_str(")")
            }
        }
    }
}

/// Bytes from some ranks, each after its rank and its length.
#[derive(Default)]
pub(crate) struct Notes(pub Vec<u8>);

impl Notes {
    const HEADER: usize = 2 * size_of::<u32>();
    /// The most that all ranks' notes take together. Longer ones cost more than another round.
    const ROOM: usize = 33 << 10;

    pub(crate) fn have_room(lens: impl Iterator<Item = usize>) -> bool {
        let taken = lens.filter(|&len| len > 0).map(|len| len.saturating_add(Self::HEADER));
        taken.fold(0, usize::saturating_add) <= Self::ROOM
    }

    pub(crate) fn of(rank: usize, note: &[u8]) -> Self {
        let header = [rank, note.len()].map(|it| (it as u32).to_le_bytes());
        Self(if note.is_empty() { Vec::new() } else { [header.as_flattened(), note].concat() })
    }

    /// Each rank's note, which is empty if it has none.
    pub(crate) fn by_rank(&self, size: usize) -> Vec<&[u8]> {
        let (mut notes, mut rest) = (vec![&[][..]; size], &self.0[..]);
        while let Some((rank, note)) = Self::take(&mut rest) {
            notes.get_mut(rank).into_iter().for_each(|place| *place = note);
        }
        notes
    }

    pub(crate) fn decode<T: DeserializeOwned>(&self, size: usize) -> Result<Vec<T>> {
        let read = |(rank, note)| postcard::from_bytes(note).map_err(|it| malformed(rank, it));
        self.by_rank(size).into_iter().enumerate().map(read).collect()
    }

    fn take<'a>(rest: &mut &'a [u8]) -> Option<(usize, &'a [u8])> {
        let mut number = || Some(u32::from_le_bytes(*rest.split_off(..4)?.as_array()?) as usize);
        let (rank, len) = (number()?, number()?);
        Some((rank, rest.split_off(..len)?))
    }
}

/// What some ranks say. Where a field names a rank, it is the lowest to which it applies.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Vote {
    /// The least and the greatest call, which differ if any two do.
    least: Option<(Call, usize)>,
    greatest: Option<(Call, Reverse<usize>)>,
    error: Option<(usize, Error)>,
    /// The plan that all have at hand for this call.
    pub plan: Option<u64>,
    /// The longest that any needs.
    pub workspace_len: usize,
    pub on_host: Option<usize>,
    pub on_gpu: Option<usize>,
    pub capturing: bool,
    /// It has GPU work that it is not capturing.
    pub eager: Option<usize>,
    /// Some rank has stopped sharing a buffer.
    pub retiring: bool,
    /// Some route needs a longer automatic workspace.
    pub lacks_workspace: bool,
    /// A sender and a receiver that need messages.
    pub by_messages: Option<(usize, usize)>,
    /// They follow the rest of the vote in its message.
    #[serde(skip)]
    pub notes: Notes,
    /// The ranks that have gone on without hearing the verdict.
    #[serde(skip)]
    pub left: RankSet,
}

fn lowest<T: Ord>(first: Option<T>, second: Option<T>) -> Option<T> {
    first.into_iter().chain(second).min()
}

impl Vote {
    pub(crate) fn call(self, rank: usize, call: Call) -> Self {
        Self { least: Some((call, rank)), greatest: Some((call, Reverse(rank))), ..self }
    }

    pub(crate) fn notes(self, notes: Notes) -> Self {
        Self { notes, ..self }
    }

    /// Says where this rank's buffers are. `on_gpu` is `None` if it uses none.
    pub(crate) fn memory(
        self,
        rank: usize,
        on_gpu: Option<bool>,
        at: Option<&GpuLocation>,
    ) -> Self {
        Self {
            on_host: (on_gpu == Some(false)).then_some(rank),
            on_gpu: (on_gpu == Some(true)).then_some(rank),
            capturing: at.is_some_and(|at| at.capturing),
            eager: at.is_some_and(|at| !at.capturing).then_some(rank),
            ..self
        }
    }

    /// The vote, or one that carries the error in its place.
    pub(crate) fn of(rank: usize, vote: Result<Self>) -> Self {
        vote.unwrap_or_else(|error| Self { error: Some((rank, error)), ..Self::default() })
    }

    fn merge(self, other: Self) -> Self {
        Self {
            notes: self.notes,
            left: self.left,
            least: lowest(self.least, other.least),
            greatest: self.greatest.max(other.greatest),
            error: self.error.into_iter().chain(other.error).min_by_key(|(rank, _)| *rank),
            plan: self.plan.filter(|_| self.plan == other.plan),
            workspace_len: self.workspace_len.max(other.workspace_len),
            on_host: lowest(self.on_host, other.on_host),
            on_gpu: lowest(self.on_gpu, other.on_gpu),
            capturing: self.capturing || other.capturing,
            eager: lowest(self.eager, other.eager),
            retiring: self.retiring || other.retiring,
            lacks_workspace: self.lacks_workspace || other.lacks_workspace,
            by_messages: lowest(self.by_messages, other.by_messages),
        }
    }

    /// The votes of all ranks in one. Only with a board can `patience` run out, which gives `None`.
    pub(crate) fn tally(self, mesh: &Mesh, patience: Duration) -> Result<Option<Self>> {
        match &mesh.board {
            Some(board) => self.tally_on(board, mesh, patience),
            None => self.tally_by_messages(mesh).map(Some),
        }
    }

    fn tally_on(mut self, board: &Board, mesh: &Mesh, patience: Duration) -> Result<Option<Self>> {
        let mut bytes = encode(&self);
        bytes.extend_from_slice(&self.notes.0);
        let Some(left) = board.post(&mesh.peers, &bytes, patience)? else { return Ok(None) };
        for (peer, _) in mesh.links() {
            board.read(peer, &mut bytes);
            let (heard, notes) =
                postcard::take_from_bytes(&bytes).map_err(|it| malformed(peer, it))?;
            self.notes.0.extend_from_slice(notes);
            self = self.merge(heard);
        }
        Ok(Some(Self { left, ..self }))
    }

    fn tally_by_messages(mut self, mesh: &Mesh) -> Result<Self> {
        let (rank, size) = (mesh.rank, mesh.size());
        for distance in (0..size.next_power_of_two().ilog2()).map(|round| 1 << round) {
            let next = (rank + distance) % size;
            let told = mesh.send_control_with(next, &self, &self.notes.0)?;
            let heard =
                mesh.receive_control_with((rank + size - distance) % size, &mut self.notes.0)?;
            self = self.merge(heard);
            if self.least.map(|it| it.0) != self.greatest.map(|it| it.0) {
                // The notes of different calls might not fit a message together.
                self.notes.0.clear();
            }
            mesh.wait(next, Ok(told))?;
        }
        Ok(self)
    }

    /// For an error that all who have this vote find in it.
    pub(crate) fn stop(&self, error: Error) -> Stop {
        if self.left.is_empty() { Stop::Agreed(error) } else { Stop::Broken(error) }
    }

    /// Fails if the call must not go on.
    pub(crate) fn verdict(self) -> Result<Self, Stop> {
        let disagree = |what| invalid(format!("the ranks disagree: {what}"));
        Err(self.stop(match &self {
            Self { error: Some((rank, error)), .. } => error.context(format_args!("rank {rank}")),
            Self { least: Some((one, a)), greatest: Some((other, Reverse(b))), .. }
                if one != other =>
            {
                disagree(format!("rank {a} asks for {one}, but rank {b} for {other}"))
            }
            Self { on_host: Some(a), on_gpu: Some(b), .. } => {
                disagree(format!("rank {a} has host memory, but rank {b} has GPU memory"))
            }
            Self { capturing: true, eager: Some(rank), .. } => {
                disagree(format!("a rank is capturing a graph, but rank {rank} is not"))
            }
            _ => return Ok(self),
        }))
    }
}

/// Ends well if every rank's step has.
pub(crate) fn agree(mesh: &Mesh, vote: Result<Vote>) -> Result<Vote, Stop> {
    let vote = Vote::of(mesh.rank, vote).tally(mesh, Duration::MAX)?;
    vote.expect("its patience has no end").verdict()
}

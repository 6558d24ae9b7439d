//! Turns pairs of indices into one operation for each pair of registrations.

use std::sync::Arc;

use ferrolane::{Buffer, Endpoint, File, Piece, RemoteRegion, Request};
use foldhash::HashMap;
use parking_lot::RwLock;

use super::{
    desc::Memory,
    dlist::{Dlist, Run},
    error::{Failure, Result, Status},
    registration::Registration,
    table::{Entry, Table},
};

/// Neighbouring blocks are joined if that leaves this many times fewer. The CPU pays for each
/// piece, but a GPU moves blocks by index faster than the CPU can join them.
const JOIN_GAIN: usize = 2;
const JOIN_GAIN_ON_GPU: usize = 32;
/// Indices are tested this many at a time, with no branch, which the compiler vectorises.
const LANES: usize = 32;

/// One side of a [`Shape::Blocks`].
struct Picked {
    run: Run,
    /// They count from the start of the run.
    blocks: Vec<u32>,
}

impl Picked {
    fn extend(&mut self, indices: &[u32]) {
        let first = self.run.first;
        self.blocks.extend(indices.iter().map(|index| index - first));
    }

    fn pieces(&self) -> impl Iterator<Item = Piece> {
        self.blocks.iter().map(|&block| self.run.piece(block))
    }
}

#[derive(Default)]
struct Pieces {
    local: Vec<Piece>,
    remote: Vec<Piece>,
}

impl Pieces {
    fn of(local: &Picked, remote: &Picked) -> Self {
        let mut pieces = Self::default();
        local.pieces().zip(remote.pieces()).for_each(|(ours, theirs)| pieces.push(ours, theirs));
        pieces
    }

    /// Joins them to the last pair if they follow it on both sides.
    #[inline]
    fn push(&mut self, ours: Piece, theirs: Piece) {
        if let (Some(local), Some(remote)) = (self.local.last_mut(), self.remote.last_mut())
            && local.offset + local.len == ours.offset
            && remote.offset + remote.len == theirs.offset
        {
            local.len += ours.len;
            remote.len += ours.len;
        } else {
            self.local.push(ours);
            self.remote.push(theirs);
        }
    }
}

enum Shape {
    /// While all its descriptors are of one run on each side.
    Blocks(Picked, Picked),
    Pieces(Pieces),
}

impl Shape {
    fn extend(&mut self, (ours, from): (&Run, &[u32]), (theirs, to): (&Run, &[u32])) {
        if let Self::Blocks(local, remote) = self {
            if (local.run.first, remote.run.first) == (ours.first, theirs.first) {
                local.extend(from);
                return remote.extend(to);
            }
            *self = Self::Pieces(Pieces::of(local, remote));
        }
        if let Self::Pieces(pieces) = self {
            for (from, to) in from.iter().zip(to) {
                pieces.push(ours.piece(from - ours.first), theirs.piece(to - theirs.first));
            }
        }
    }

    fn join_neighbours(&mut self, gain: usize) {
        let Self::Blocks(local, remote) = self else { return };
        let are_dense = local.run.is_dense() && remote.run.is_dense();
        let most = local.blocks.len() / gain;
        if local.blocks.len() == 1
            || (are_dense && has_fewer_breaks(&local.blocks, &remote.blocks, most))
        {
            *self = Self::Pieces(Pieces::of(local, remote));
        }
    }
}

/// What moves between one local registration and one of a peer or a file.
pub(super) struct Part<R> {
    pub local: Arc<Entry<Registration>>,
    pub remote: Arc<Entry<R>>,
    shape: Shape,
}

impl<R> Part<R> {
    /// Its bytes, and its pieces after joining.
    pub(super) fn size(&self) -> (usize, usize) {
        match &self.shape {
            Shape::Blocks(it, _) => (it.run.len * it.blocks.len(), it.blocks.len()),
            Shape::Pieces(it) => (it.local.iter().map(|piece| piece.len).sum(), it.local.len()),
        }
    }

    pub(super) fn is_aligned_remotely(&self, unit: usize) -> bool {
        let is_aligned = |piece: Piece| (piece.offset | piece.len).is_multiple_of(unit);
        match &self.shape {
            Shape::Blocks(_, remote) => remote.pieces().all(is_aligned),
            Shape::Pieces(it) => it.remote.iter().copied().all(is_aligned),
        }
    }

    pub(super) fn post_to_peer(
        &self,
        buffer: &Buffer,
        (endpoint, region): (&Endpoint, &RemoteRegion),
        (is_write, is_long): (bool, bool),
    ) -> ferrolane::Result<Request> {
        match &self.shape {
            Shape::Blocks(local, remote) => {
                let post = if is_write { Endpoint::put_blocks } else { Endpoint::get_blocks };
                let ours = buffer.blocks(local.run.blocks())?;
                let theirs = region.blocks(remote.run.blocks())?;
                post(endpoint, &ours, &local.blocks, &theirs, &remote.blocks)
            }
            Shape::Pieces(Pieces { local, remote }) => match (&local[..], &remote[..]) {
                // Only a list leaves its copy to later polls.
                ([ours], [theirs]) if !is_long => {
                    let post = if is_write { Endpoint::put } else { Endpoint::get };
                    post(endpoint, buffer.slice(ours.offset, ours.len), region.at(theirs.offset))
                }
                _ => {
                    let post = if is_write { Endpoint::put_list } else { Endpoint::get_list };
                    post(endpoint, buffer, local, region, remote)
                }
            },
        }
    }

    pub(super) fn post_to_file(
        &self,
        buffer: &Buffer,
        file: &File,
        is_write: bool,
    ) -> ferrolane::Result<Request> {
        match &self.shape {
            Shape::Blocks(local, remote) => {
                let post = if is_write { File::write_blocks } else { File::read_blocks };
                let ours = buffer.blocks(local.run.blocks())?;
                post(file, &ours, &local.blocks, remote.run.blocks(), &remote.blocks)
            }
            Shape::Pieces(Pieces { local, remote }) => {
                let post = if is_write { File::write_list } else { File::read_list };
                post(file, buffer, local, remote)
            }
        }
    }
}

/// The descriptors of one side of a transfer.
pub(super) struct Selection<T> {
    list: Arc<Dlist<T>>,
    indices: Vec<u32>,
}

impl<T> Selection<T> {
    /// Without indices it is all of the list.
    pub(super) fn new(list: Arc<Dlist<T>>, indices: Option<Vec<u32>>) -> Self {
        Self { indices: indices.unwrap_or_else(|| (0..list.len).collect()), list }
    }

    /// `ended` is a registration of it that is over.
    fn rebind(&self, table: &RwLock<Table<T>>, ended: &Entry<T>) -> Result<Self> {
        let gone =
            || Status::NotFound.because(format!("{} have been deregistered", ended.name.desc));
        Ok(Self::new(self.list.rebind(&self.indices, &table.read()).ok_or_else(gone)?.into(), None))
    }
}

pub(super) struct Plan<R> {
    pub parts: Vec<Part<R>>,
    local: Selection<Registration>,
    remote: Selection<R>,
}

impl<R> Plan<R> {
    pub(super) fn new(local: Selection<Registration>, remote: Selection<R>) -> Result<Self> {
        Ok(Self { parts: parts_of(&local, &remote)?, local, remote })
    }

    /// Its bytes, and its descriptors as they were given.
    pub(super) fn size(&self) -> (usize, usize) {
        (self.parts.iter().map(|part| part.size().0).sum(), self.local.indices.len())
    }

    /// If a local registration has ended, moves to others that cover the same descriptors.
    #[inline]
    pub(super) fn rebind_local(&mut self, table: &RwLock<Table<Registration>>) -> Result<()> {
        if let Some(part) = self.parts.iter().find(|part| !part.local.is_listed()) {
            let local = self.local.rebind(table, &part.local)?;
            (self.parts, self.local) = (parts_of(&local, &self.remote)?, local);
        }
        Ok(())
    }

    /// The same for the other side. Says whether it has moved.
    #[inline]
    pub(super) fn rebind_remote(&mut self, table: &RwLock<Table<R>>) -> Result<bool> {
        let Some(part) = self.parts.iter().find(|part| !part.remote.is_listed()) else {
            return Ok(false);
        };
        let remote = self.remote.rebind(table, &part.remote)?;
        (self.parts, self.remote) = (parts_of(&self.local, &remote)?, remote);
        Ok(true)
    }

    /// Posts the parts, until one is refused. That refusal must fail the transfer only when the
    /// request has ended, since the program may reuse the memory as soon as it hears of it.
    pub(super) fn post(
        &self,
        mut post: impl FnMut(&Part<R>) -> Result<Request>,
    ) -> Result<(Request, Option<Failure>)> {
        if let [only] = &self.parts[..] {
            return Ok((post(only)?, None));
        }
        let mut refusal = None;
        let posted =
            self.parts.iter().map_while(|part| post(part).map_err(|why| refusal = Some(why)).ok());
        Ok((Request::all(posted)?, refusal))
    }
}

/// Finds the part for a pair of registrations. Nearly always a local one has a single partner.
struct Partners {
    /// By local registration: its first partner, and their part.
    first: Vec<Option<(usize, usize)>>,
    others: HashMap<(usize, usize), usize>,
}

impl Partners {
    /// A new pair gets `next`.
    #[inline]
    fn part(&mut self, local: usize, remote: usize, next: usize) -> usize {
        match *self.first[local].get_or_insert((remote, next)) {
            (partner, part) if partner == remote => part,
            _ => *self.others.entry((local, remote)).or_insert(next),
        }
    }
}

/// Pairs the descriptors of two sides in order.
fn parts_of<R>(
    Selection { list: local, indices: ours }: &Selection<Registration>,
    Selection { list: remote, indices: theirs }: &Selection<R>,
) -> Result<Vec<Part<R>>> {
    if ours.len() != theirs.len() || ours.is_empty() {
        let (ours, theirs) = (ours.len(), theirs.len());
        return Err(Status::InvalidParam.because(format!(
            "both sides need the same number of descriptors, and one at least: \
                 {ours} are local and {theirs} remote"
        )));
    }
    let mut parts = Vec::new();
    let mut partners =
        Partners { first: vec![None; local.memory.len()], others: HashMap::default() };
    let (mut at, mut near) = (0, (0, 0));
    while at < ours.len() {
        let outside = |side, index, count| {
            Status::InvalidParam.because(format!(
                "{side} index {index}, at position {at}, is outside the list of {count}"
            ))
        };
        let from = local.run_of(ours[at], &mut near.0);
        let from = from.ok_or_else(|| outside("local", ours[at], local.len))?;
        let to = remote.run_of(theirs[at], &mut near.1);
        let to = to.ok_or_else(|| outside("remote", theirs[at], remote.len))?;
        if from.len != to.len {
            return Err(Status::InvalidParam.because(format!(
                "at position {at}, the local descriptor has {} bytes and the remote one {}",
                from.len, to.len
            )));
        }
        let part = partners.part(from.memory, to.memory, parts.len());
        if part == parts.len() {
            let none_of = |run: &Run| Picked { run: *run, blocks: Vec::new() };
            parts.push(Part {
                local: local.memory[from.memory].clone(),
                remote: remote.memory[to.memory].clone(),
                shape: Shape::Blocks(none_of(from), none_of(to)),
            });
        }
        let end = at + count_within((from, &ours[at..]), (to, &theirs[at..]));
        parts[part].shape.extend((from, &ours[at..end]), (to, &theirs[at..end]));
        at = end;
    }
    for Part { local, remote, shape } in &mut parts {
        let on_gpu = [local.name, remote.name].iter().all(|it| it.desc.memory == Memory::Vram);
        shape.join_neighbours(if on_gpu { JOIN_GAIN_ON_GPU } else { JOIN_GAIN });
    }
    Ok(parts)
}

/// How many pairs of indices, from the first on, stay within their runs.
#[inline]
fn count_within((from, ours): (&Run, &[u32]), (to, theirs): (&Run, &[u32])) -> usize {
    let singly = |start: usize| {
        let pairs = ours[start..].iter().zip(&theirs[start..]).take(LANES);
        start + pairs.take_while(|(a, b)| from.has(**a) && to.has(**b)).count()
    };
    let short = singly(0);
    if short < LANES {
        return short;
    }
    let all_in =
        |run: &Run, chunk: &[u32; LANES]| chunk.iter().fold(true, |all, &it| all & run.has(it));
    let chunks = ours.as_chunks().0.iter().zip(theirs.as_chunks().0);
    singly(LANES * chunks.take_while(|(a, b)| all_in(from, a) && all_in(to, b)).count())
}

/// Whether fewer than `limit` pairs fail to follow the pair before them.
fn has_fewer_breaks(ours: &[u32], theirs: &[u32], limit: usize) -> bool {
    let mut breaks = 0;
    (0..ours.len()).step_by(LANES).all(|start| {
        let span = start..ours.len().min(start + LANES + 1);
        let (ours, theirs) = (&ours[span.clone()], &theirs[span]);
        let steps = ours.iter().zip(&ours[1..]).zip(theirs.iter().zip(&theirs[1..]));
        let found = steps.map(|((a, b), (c, d))| u32::from((a + 1 != *b) | (c + 1 != *d)));
        breaks += found.sum::<u32>() as usize;
        breaks < limit
    })
}

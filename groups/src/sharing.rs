//! The buffers that the ranks of one host have mapped of each other.
//!
//! A buffer is shared from the first operation that writes it until the first call after its user
//! has dropped it. So a loop pays for no mapping, and no memory is held for long.

use std::collections::{HashMap, hash_map::Entry};

use ferrolane::{
    Access, Buffer, BufferWatch, Error, Key, MemoryType, Region, Rejection, RemoteRegion, Result,
};
use serde::{Deserialize, Serialize};

use crate::{
    agreement::{Notes, Vote, agree},
    board::MAX_RANKS,
    job::{Span, address},
    mesh::{Mesh, Stop, blame, encode},
};

/// The most retirements that one message announces.
const RETIREMENTS_AT_ONCE: usize = 1024;

/// A rank, and its number for a buffer.
pub(crate) type ShareId = (usize, u64);

/// The error has a rank that cannot map another's memory, and that other. All ranks have the same.
pub(crate) type IfMapped<T> = Result<T, (usize, usize)>;

/// What a peer needs to map a buffer.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Share {
    pub number: u64,
    pub key: Key,
    /// Where the operation's part of it starts.
    pub offset: usize,
}

struct Own {
    number: u64,
    /// The region keeps the memory allocated, so these name it.
    extent: (usize, usize),
    watch: BufferWatch,
    region: Region,
}

/// Why a peer's buffer is not mapped.
#[derive(Clone)]
pub(crate) struct Unmapped {
    pub reason: String,
    /// Set where a transfer to this GPU memory would count as a fallback.
    pub fallback: Option<Rejection>,
}

impl Unmapped {
    pub(crate) fn new(error: &Error, region: &RemoteRegion, near: &Buffer) -> Self {
        Self { reason: error.to_string(), fallback: fallback(region, near) }
    }
}

#[derive(Default)]
pub(crate) struct Sharing {
    own: Vec<Own>,
    last_number: u64,
    mapped: HashMap<ShareId, (Result<Buffer, Unmapped>, RemoteRegion)>,
}

impl Sharing {
    /// Lets a new handle of shared memory keep it shared.
    pub(crate) fn renew(&mut self, Span { buffer, offset, .. }: Span<'_>) -> Option<Share> {
        let own = self.own.iter_mut().find(|own| own.extent == (address(buffer), buffer.len()))?;
        if own.watch.is_dropped() {
            own.watch = buffer.watch();
        }
        Some(Share { number: own.number, key: own.region.key(), offset })
    }

    pub(crate) fn share(&mut self, mesh: &Mesh, span: Span<'_>) -> Result<Share> {
        if let Some(share) = self.renew(span) {
            return Ok(share);
        }
        let Span { buffer, offset, .. } = span;
        let region = mesh.worker.expose(buffer, Access::ReadWrite)?;
        self.last_number += 1;
        let (number, key, watch) = (self.last_number, region.key(), buffer.watch());
        self.own.push(Own { number, extent: (address(buffer), buffer.len()), watch, region });
        Ok(Share { number, key, offset })
    }

    /// Maps a peer's buffer for the processor that reaches `near`. It fails if the peer has.
    pub(crate) fn map(
        &mut self,
        mesh: &Mesh,
        (peer, share): (usize, Share),
        near: &Buffer,
    ) -> Result<Result<Buffer, Unmapped>> {
        let entry = match self.mapped.entry((peer, share.number)) {
            Entry::Occupied(known) => return Ok(known.get().0.clone()),
            Entry::Vacant(entry) => entry,
        };
        let region =
            mesh.link(peer).endpoint.import(&share.key).map_err(|error| blame(peer, error))?;
        let mapping = region.map_near(near).map_err(|error| Unmapped::new(&error, &region, near));
        Ok(entry.insert((mapping, region)).0.clone())
    }

    /// New host memory of rank 0's that all ranks have mapped. It holds zeroes, and is aligned to a
    /// cache line.
    #[cold]
    pub(crate) fn among_all(&mut self, mesh: &Mesh, len: usize) -> Result<IfMapped<Buffer>, Stop> {
        let (mut vote, rank) = (Vote::default(), mesh.rank);
        let is_apart = |peer: usize| !mesh.link(peer).same_host || peer >= MAX_RANKS;
        vote.by_messages = mesh.links().find(|it| is_apart(it.0)).map(|it| (rank, it.0));
        let (mut memory, allocates) = (None, rank == 0 && vote.by_messages.is_none());
        let share = allocates.then(|| {
            let memory = memory.insert(mesh.context.alloc(MemoryType::Host, len)?);
            self.share(mesh, Span::whole(memory))
        });
        let note = |share: Option<Share>| Notes::of(rank, &encode(&share));
        let vote = agree(mesh, share.transpose().map(|share| vote.notes(note(share))))?;
        if let Some(pair) = vote.by_messages {
            return Ok(Err(pair));
        } else if let (1.., Some(share)) = (rank, vote.notes.decode(mesh.size())?[0]) {
            memory = self.map(mesh, (0, share), &mesh.context.adopt(Vec::new()))?.ok();
        }
        let memory = memory.filter(|it| {
            it.memory_type().is_host() && it.len() == len && address(it).is_multiple_of(64)
        });
        let mut vote = Vote::default();
        vote.by_messages = memory.is_none().then_some((rank, 0));
        let unmapped = agree(mesh, Ok(vote))?.by_messages;
        Ok(unmapped.map_or_else(|| memory.ok_or((rank, 0)), Err))
    }

    pub(crate) fn has_abandoned(&self) -> bool {
        self.own.iter().any(|own| own.watch.is_dropped())
    }

    /// Stops sharing the buffers that have been dropped, on all ranks together, and says which.
    pub(crate) fn retire_abandoned(&mut self, mesh: &Mesh) -> Result<Vec<ShareId>> {
        let abandoned = self.own.extract_if(.., |own| own.watch.is_dropped());
        let abandoned: Vec<_> = abandoned.take(RETIREMENTS_AT_ONCE).collect();
        self.announce(mesh, &abandoned)
    }

    /// Stops sharing one buffer of each rank, whose plans are gone. When this returns, no peer
    /// holds this rank's any more.
    pub(crate) fn retire(&mut self, mesh: &Mesh, buffer: &Buffer) -> Result<()> {
        let extent = (address(buffer), buffer.len());
        let shared: Vec<_> = self.own.extract_if(.., |own| own.extent == extent).collect();
        self.announce(mesh, &shared)?;
        shared.into_iter().try_for_each(|own| mesh.wait(mesh.rank, Ok(own.region.revoke())))
    }

    fn announce(&mut self, mesh: &Mesh, ours: &[Own]) -> Result<Vec<ShareId>> {
        let numbers: Vec<_> = ours.iter().map(|own| own.number).collect();
        let neighbours = Vec::from_iter(mesh.neighbours());
        let theirs = mesh.swap_control(&neighbours, |_| numbers.clone())?;
        let all = neighbours.into_iter().zip(theirs).chain([(mesh.rank, numbers)]);
        let retired =
            Vec::from_iter(all.flat_map(|(rank, them)| them.into_iter().map(move |it| (rank, it))));
        self.mapped.retain(|id, _| !retired.contains(id));
        Ok(retired)
    }
}

/// Heap memory cannot be mapped and that is no surprise, but GPU memory usually can.
fn fallback(region: &RemoteRegion, near: &Buffer) -> Option<Rejection> {
    if region.memory_type().is_host() {
        return None;
    }
    let explanation = region.prepare(near).ok()?;
    let mut puts = explanation.paths.into_iter().filter(|path| path.op == "put").peekable();
    // Strict mode leaves no path to fall back on.
    if puts.peek().is_none() {
        return explanation.rejected.into_iter().next();
    }
    puts.find_map(|path| path.fallback)
}

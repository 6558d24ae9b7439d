//! Shared memory in which the ranks of one host post their votes.
//!
//! Posts are numbered, and each rank has a ring of them. A rank may *leave* a post that not all have
//! made yet, and go on without reading the others'. The last one to make it cannot, so somebody
//! always reads every post. Those who stay all know who has left.

use std::{
    sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use ferrolane::{Buffer, Context, Error, ErrorKind, Result, uct::copy_bytes};
use parking_lot::Mutex;

use crate::{counter::Counter, error::invalid, mesh::blame, peers::Peers};

pub(crate) const MAX_RANKS: usize = 32;
/// A rank can be two posts less than this ahead of the slowest. It is a power of two.
const DEPTH: usize = 128;
/// The room for a post in a ring. It starts with the length, and then with 0 or a long room's number.
const SHORT_ROOM: usize = 1024;
const PREFIX: usize = 2 * size_of::<u32>();
/// Each rank takes turns between two of these for longer posts, which it never leaves. So when it
/// comes back to one, all ranks have made a later post, and have finished reading that one.
const LONG_ROOM: usize = 64 << 10;
const RANK_LEN: usize = DEPTH * SHORT_ROOM + 2 * LONG_ROOM;

/// A set of ranks.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct RankSet(u32);

impl RankSet {
    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn has(self, rank: usize) -> bool {
        self.0 >> rank & 1 != 0
    }
}

/// The low half has the ranks that have made a post, and the high half those that have left it.
#[repr(align(64))]
struct Attendance(AtomicU64);

#[repr(C)]
struct Header {
    /// The posts that all ranks have made.
    complete: Counter,
    attendance: [Attendance; DEPTH],
    /// One more than the first rank that has failed, or 0.
    culprit: AtomicU32,
    /// The ranks that have finished all their work, and may go.
    finished: AtomicU32,
    /// By rank: how often it has ended loans of GPU memory.
    epochs: [AtomicU32; MAX_RANKS],
}

pub(crate) struct Board {
    memory: Buffer,
    rank: usize,
    size: usize,
    /// This rank's posts, and the long ones among them.
    posts: AtomicU32,
    long_posts: AtomicU32,
    deferred_frees: Mutex<Option<Box<dyn Send>>>,
}

impl Board {
    pub(crate) fn len(size: usize) -> usize {
        size_of::<Header>() + size * RANK_LEN
    }

    /// # Safety
    /// `memory` is host memory of [`Self::len`] bytes that is aligned to a cache line and starts as
    /// zeroes. Only the boards of these ranks use it.
    pub(crate) unsafe fn new(memory: Buffer, rank: usize, size: usize) -> Self {
        Self {
            memory,
            rank,
            size,
            posts: 0.into(),
            long_posts: 0.into(),
            deferred_frees: None.into(),
        }
    }

    fn header(&self) -> &Header {
        // SAFETY: the maker vouches for the memory, and all fields are atomic.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    fn attendance(&self, post: u32) -> &AtomicU64 {
        &self.header().attendance[post as usize % DEPTH].0
    }

    fn has_all(&self, attendance: u64) -> bool {
        (attendance as u32).count_ones() as usize == self.size
    }

    fn short_room(&self, rank: usize, post: u32) -> *mut u8 {
        let at = Self::len(rank) + post as usize % DEPTH * SHORT_ROOM;
        self.memory.as_ptr().wrapping_add(at)
    }

    /// `number` is 1 or 2.
    fn long_room(&self, rank: usize, number: u32) -> *mut u8 {
        let at = Self::len(rank) + DEPTH * SHORT_ROOM + number as usize % 2 * LONG_ROOM;
        self.memory.as_ptr().wrapping_add(at)
    }

    /// Makes this rank's next post, and waits for the others' for as long as its patience lasts.
    /// It gives the ranks that have left, unless this one has.
    pub(crate) fn post(
        &self,
        peers: &Peers,
        bytes: &[u8],
        mut patience: Duration,
    ) -> Result<Option<RankSet>> {
        if bytes.len() > LONG_ROOM {
            return Err(invalid(format!("a vote of {} bytes is too long", bytes.len())));
        }
        let (post, complete) = (self.posts.load(SeqCst), &self.header().complete);
        let wait = |posts: u32, patience| {
            complete.wait(peers, (posts, patience), || self.check_none_is_missing(peers))
        };
        // By then the post after the one in this place is complete, which has cleared the place.
        wait(post.wrapping_sub(DEPTH as u32 - 2), Duration::MAX)?;
        let room = self.short_room(self.rank, post);
        let (mut long_room, mut to) = (0, room.wrapping_add(PREFIX));
        if bytes.len() > SHORT_ROOM - PREFIX {
            long_room = 1 + self.long_posts.fetch_add(1, SeqCst) % 2;
            (to, patience) = (self.long_room(self.rank, long_room), Duration::MAX);
        }
        // SAFETY: both fit their rooms.
        unsafe {
            copy_bytes([bytes.len() as u32, long_room].as_ptr().cast(), room, PREFIX);
            copy_bytes(bytes.as_ptr(), to, bytes.len());
        }
        let (next, own, attendance) = (post.wrapping_add(1), 1 << self.rank, self.attendance(post));
        self.posts.store(next, SeqCst);
        if self.has_all(attendance.fetch_or(own, SeqCst) | own) {
            self.attendance(post.wrapping_sub(1)).store(0, SeqCst);
            complete.add_towards(next);
        } else if !wait(next, patience)? {
            let leave = |it| (!self.has_all(it)).then_some(it | own << 32);
            if attendance.fetch_update(SeqCst, SeqCst, leave).is_ok() {
                return Ok(None);
            }
            wait(next, Duration::MAX)?;
        }
        Ok(Some(RankSet((attendance.load(SeqCst) >> 32) as u32)))
    }

    /// Replaces `bytes` by what a rank has said in the post that this one has just stayed for.
    pub(crate) fn read(&self, rank: usize, bytes: &mut Vec<u8>) {
        assert!(rank < self.size);
        let room = self.short_room(rank, self.posts().wrapping_sub(1));
        let mut prefix = [0u32; 2];
        // SAFETY: no more is read than a room has, and `bytes` has been made as long.
        unsafe {
            copy_bytes(room, prefix.as_mut_ptr().cast(), PREFIX);
            let (from, most) = match prefix[1] {
                0 => (room.add(PREFIX), SHORT_ROOM - PREFIX),
                number => (self.long_room(rank, number), LONG_ROOM),
            };
            bytes.resize(most.min(prefix[0] as usize), 0);
            copy_bytes(from, bytes.as_mut_ptr(), bytes.len());
        }
    }

    /// How many posts this rank has made.
    pub(crate) fn posts(&self) -> u32 {
        self.posts.load(SeqCst)
    }

    /// Whether all ranks have made this many.
    pub(crate) fn have_all_made(&self, posts: u32) -> bool {
        self.header().complete.has_reached(posts)
    }

    /// Whether this rank has left a post that others may still make.
    pub(crate) fn is_ahead(&self) -> bool {
        let last = self.attendance(self.posts().wrapping_sub(1)).load(SeqCst);
        let has_left = RankSet((last >> 32) as u32).has(self.rank);
        has_left && !self.has_all(last) && self.header().culprit.load(SeqCst) == 0
    }

    /// Defers the library's frees if this rank is ahead, and lets them run if not. A free waits for
    /// the streams, and would keep this process out of the driver until the others had caught up.
    pub(crate) fn defer_frees_while_ahead(&self, context: &Context) {
        let mut deferred = self.deferred_frees.lock();
        *deferred =
            self.is_ahead().then(|| deferred.take().unwrap_or_else(|| context.defer_frees()));
    }

    /// Fails if a rank has gone without making a post that this one has made.
    pub(crate) fn check_none_is_missing(&self, peers: &Peers) -> Result<()> {
        let posts = self.posts();
        for (rank, peer) in peers.all() {
            let Err(end) = peer.status() else { continue };
            let made = RankSet(self.attendance(posts.wrapping_sub(1)).load(SeqCst) as u32);
            if !made.has(rank) && !self.have_all_made(posts) {
                return Err(blame(rank, end));
            }
        }
        Ok(())
    }

    /// Notes that this rank has done its part of every call.
    pub(crate) fn note_finished(&self) {
        self.header().finished.fetch_or(1 << self.rank, SeqCst);
    }

    /// Notes that a rank does nothing more. That is a failure unless it has finished.
    pub(crate) fn note_end_of(&self, rank: usize) {
        let Header { finished, culprit, .. } = self.header();
        if !RankSet(finished.load(SeqCst)).has(rank) {
            let _ = culprit.compare_exchange(0, rank as u32 + 1, SeqCst, SeqCst);
        }
    }

    /// Fails if any rank has noted a failure.
    pub(crate) fn check_none_has_failed(&self, peers: &Peers) -> Result<()> {
        /// The note may be ahead of this rank's own connection.
        const NEWS_TIMEOUT: Duration = Duration::from_secs(5);
        let Some(rank) = (self.header().culprit.load(SeqCst) as usize).checked_sub(1) else {
            return Ok(());
        };
        let peer = peers.endpoints.get(rank).and_then(Option::as_ref);
        let end = peer.and_then(|peer| {
            let _ = peer.closed().wait_timeout(NEWS_TIMEOUT);
            peer.status().err()
        });
        peers.check_not_aborted()?;
        Err(blame(rank, end.unwrap_or_else(|| Error::new(ErrorKind::Closed, "its part is undone"))))
    }

    pub(crate) fn epoch(&self, rank: usize) -> &AtomicU32 {
        &self.header().epochs[rank]
    }
}

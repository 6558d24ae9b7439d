//! Threads that join in large copies by the CPU, since one core cannot fill the memory bus.
//!
//! The caller copies too, and parts go to whoever asks next. So nobody waits for a helper to wake,
//! only for the parts that helpers have taken. On crowded CPUs a helper can lose its CPU in the
//! middle of a part. If that has made a copy slower than the caller's alone, helpers rest for a while.

use std::{
    fmt, hint, iter, ptr,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};

use crate::{Layout, Span, start_thread};

/// Threads work in this many separate stretches of a range. The kernel locks a page table, which
/// covers 2 MiB, for each page that it copies between processes.
const STRIPES: usize = 8;
/// How long a helper looks for the next copy, and a caller for the end of one, before it sleeps.
const LINGER: Duration = Duration::from_micros(100);
/// The same for [`CopyPool::for_each`], whose items end at different times.
const LINGER_FOR_ITEMS: Duration = Duration::from_micros(400);
/// The CPUs that are left to the caller and to its peer.
const SPARED_CPUS: usize = 2;
/// Helpers rest once they have delayed a copy by this much, for this many times the delay.
const COSTLY_DELAY: Duration = Duration::from_micros(500);
const REST_PER_DELAY: u32 = 16;
const LONGEST_REST: Duration = Duration::from_millis(500);

const THIS_THREAD: Pid = Pid::from_raw(0);

/// See [`CopyPool::assume_cpus`].
static LEAST_CPUS: AtomicUsize = AtomicUsize::new(0);

/// Takes parts of a copy until none is left.
type Job<'a> = &'a (dyn Fn() + Sync);

#[derive(Default)]
struct Shared {
    /// Null, or a [`Job`] that lives for as long as anybody who read it is `inside`.
    job: AtomicPtr<()>,
    jobs_posted: AtomicUsize,
    /// How many helpers the latest job has work for. The others sleep, and leave their CPUs free.
    wanted: AtomicUsize,
    /// Whether that job is one of [`CopyPool::for_each`].
    has_items: AtomicBool,
    inside: AtomicUsize,
    /// The caller, while it sleeps until nobody is inside.
    sleeper: Mutex<Option<Thread>>,
    is_stopped: AtomicBool,
    helpers: OnceLock<Vec<Thread>>,
    /// See [`CopyPool::keep_on`], whose changes are counted.
    cpus: Mutex<Vec<usize>>,
    moves: AtomicUsize,
}

impl Shared {
    /// Each helper wakes two more, which keeps those system calls off the caller's path.
    fn wake(&self, helper: usize) {
        let is_wanted = helper < self.wanted.load(SeqCst);
        if let Some(helper) = self.helpers.get().filter(|_| is_wanted).and_then(|it| it.get(helper))
        {
            helper.unpark();
        }
    }

    fn linger(&self) -> Duration {
        if self.has_items.load(SeqCst) { LINGER_FOR_ITEMS } else { LINGER }
    }

    fn sleeper(&self) -> MutexGuard<'_, Option<Thread>> {
        self.sleeper.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps this helper on those of the wanted CPUs that it is `allowed`, if each helper up to it
    /// has one there.
    fn move_helper(&self, number: usize, allowed: &CpuSet) {
        let wanted = self.cpus.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let mut near = CpuSet::new();
        let is_taken = |&cpu: &usize| allowed.is_set(cpu) == Ok(true) && near.set(cpu).is_ok();
        let has_room = wanted.into_iter().filter(is_taken).count() > number;
        // Where it may not move, it only copies more slowly.
        let _ = sched_setaffinity(THIS_THREAD, if has_room { &near } else { allowed });
    }

    fn help(&self, number: usize) {
        let (mut moves, mut allowed) = (0, None);
        let (mut seen, mut idle_since) = (0, Instant::now());
        while !self.is_stopped.load(SeqCst) {
            let (posted, due) = (self.jobs_posted.load(SeqCst), self.moves.load(SeqCst));
            if std::mem::replace(&mut moves, due) != due
                && let Ok(allowed) = allowed.get_or_insert_with(|| sched_getaffinity(THIS_THREAD))
            {
                self.move_helper(number, allowed);
            }
            if std::mem::replace(&mut seen, posted) != posted && number < self.wanted.load(SeqCst) {
                self.wake(2 * number + 1);
                self.wake(2 * number + 2);
                self.inside.fetch_add(1, SeqCst);
                // SAFETY: the caller clears the pointer, and then waits until nobody is inside.
                if let Some(job) = unsafe { self.job.load(SeqCst).cast::<Job<'_>>().as_ref() } {
                    job();
                }
                if self.inside.fetch_sub(1, SeqCst) == 1 {
                    self.sleeper().iter().for_each(Thread::unpark);
                }
                idle_since = Instant::now();
            } else if idle_since.elapsed() < self.linger() {
                hint::spin_loop();
            } else {
                thread::park();
            }
        }
    }
}

/// Withdraws a job when it is dropped, also when the caller's own share of it panics.
struct PostedJob<'a>(&'a Shared);

impl Drop for PostedJob<'_> {
    fn drop(&mut self) {
        self.0.job.store(ptr::null_mut(), SeqCst);
        let (is_helped, started) = (|| self.0.inside.load(SeqCst) > 0, Instant::now());
        while is_helped() && started.elapsed() < self.0.linger() {
            hint::spin_loop();
        }
        if is_helped() {
            // This also frees a CPU for a helper that has lost its own.
            *self.0.sleeper() = Some(thread::current());
            while is_helped() {
                thread::park();
            }
            *self.0.sleeper() = None;
        }
    }
}

/// A context's copy threads. They start with the first large copy, and sleep between copies.
#[derive(Default)]
pub struct CopyPool {
    most_helpers: usize,
    shared: Arc<Shared>,
    /// Held by the one caller that is being helped. It has the time until which helpers rest.
    caller_lock: Mutex<Option<Instant>>,
}

impl CopyPool {
    /// A shorter copy is over before a sleeping helper has woken.
    #[doc(hidden)]
    pub const LEAST_BYTES: usize = 512 << 10;

    /// At most this many threads, and fewer where the first caller may use few CPUs.
    pub fn new(most_helpers: usize) -> Self {
        Self { most_helpers, shared: Arc::default(), caller_lock: Mutex::default() }
    }

    /// Makes every pool of this process start its threads as if it had at least this many CPUs.
    /// The test harness calls it, so that a small machine tests what a large one runs.
    #[doc(hidden)]
    pub fn assume_cpus(least: usize) {
        LEAST_CPUS.store(least, SeqCst);
    }

    /// Keeps the threads on these CPUs, as far as the program allows. An empty list frees them.
    pub fn keep_on(&self, cpus: Vec<usize>) {
        let mut wanted = self.shared.cpus.lock().unwrap_or_else(PoisonError::into_inner);
        if *wanted != cpus {
            *wanted = cpus;
            self.shared.moves.fetch_add(1, SeqCst);
        }
    }

    /// Whether [`Self::share`] could be of use for this many bytes.
    #[inline]
    pub fn would_help(&self, bytes: usize) -> bool {
        bytes >= Self::LEAST_BYTES && self.most_helpers > 0
    }

    /// Calls `copy` on parts of about `part_bytes` that together are `layout`, from several threads
    /// if that pays. A list is cut only between its pieces. Returns the first error, once every
    /// call has returned. `copy` must not panic.
    pub fn share<E: Send + Sync>(
        &self,
        layout: Layout<'_>,
        part_bytes: usize,
        copy: impl Fn(Layout<'_>) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let bytes = layout.bytes();
        let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
        let copy_parts = || {
            let mut copied = 0;
            while failure.get().is_none()
                && let Some(part) = part(layout, (bytes, part_bytes), next.fetch_add(1, SeqCst))
            {
                let _ = copy(part).map_err(|error| failure.set(error));
                copied += part.bytes();
            }
            copied
        };
        let speedup = |own: usize| bytes as f64 / own.max(part_bytes) as f64;
        if self.would_help(bytes)
            && self.run((bytes.div_ceil(part_bytes), false), &copy_parts, &speedup)
        {
            return failure.into_inner().map_or(Ok(()), Err);
        }
        copy(layout)
    }

    /// Calls `work` on each item, from several threads if that pays. It returns the bytes that it has
    /// moved, and must not panic.
    pub fn for_each<T: Send>(
        &self,
        items: impl Iterator<Item = T>,
        work: impl Fn(T) -> usize + Sync,
    ) {
        let items = Vec::from_iter(items.map(|item| Mutex::new(Some(item))));
        let (next, all) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let take_items = || {
            let take = || items.get(next.fetch_add(1, SeqCst))?.lock().ok()?.take();
            let moved = iter::from_fn(take).map(&work).sum();
            all.fetch_add(moved, SeqCst);
            moved
        };
        // The caller's own items may have been nearly empty, and then say nothing of the others.
        let speedup = |own: usize| (all.load(SeqCst) as f64 / own.max(1) as f64).max(1.0);
        if !self.run((items.len(), true), &take_items, &speedup) {
            take_items();
        }
    }

    /// Has the caller and the helpers each call `work` once, unless it returns `false`. From the
    /// bytes that the caller has moved, `speedup` says how much longer it would have taken alone.
    fn run(
        &self,
        (parts, has_items): (usize, bool),
        work: &(dyn Fn() -> usize + Sync),
        speedup: &dyn Fn(usize) -> f64,
    ) -> bool {
        let is_helped = parts > 1 && !self.helpers().is_empty();
        let Some(Ok(mut rest_until)) = is_helped.then(|| self.caller_lock.try_lock()) else {
            return false;
        };
        let started = Instant::now();
        if rest_until.is_some_and(|time| started < time) {
            return false;
        }
        let job: Job<'_> = &|| _ = work();
        let posted = PostedJob(&self.shared);
        self.shared.job.store(ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        self.shared.wanted.store(parts - 1, SeqCst);
        self.shared.has_items.store(has_items, SeqCst);
        self.shared.jobs_posted.fetch_add(1, SeqCst);
        self.shared.wake(0);
        let (own_bytes, own_time) = (work(), started.elapsed());
        drop(posted);
        let delay = started.elapsed().saturating_sub(own_time.mul_f64(speedup(own_bytes)));
        if delay > COSTLY_DELAY {
            *rest_until = Some(Instant::now() + (delay * REST_PER_DELAY).min(LONGEST_REST));
        }
        true
    }

    /// How many threads can work at once, with the caller. This starts the helpers.
    pub fn width(&self) -> usize {
        1 + self.helpers().len()
    }

    /// How many threads it has, or would start for this caller.
    #[doc(hidden)]
    pub fn threads(&self) -> usize {
        if let Some(helpers) = self.shared.helpers.get() {
            return helpers.len();
        }
        let cpus = thread::available_parallelism().map_or(1, usize::from);
        self.most_helpers.min(cpus.max(LEAST_CPUS.load(SeqCst)).saturating_sub(SPARED_CPUS))
    }

    /// A thread that cannot be started is only a helper less.
    fn helpers(&self) -> &[Thread] {
        self.shared.helpers.get_or_init(|| {
            let start = |number| {
                let shared = self.shared.clone();
                let started = start_thread("ferrolane-copy", move || shared.help(number));
                Some(started.ok()?.thread().clone())
            };
            (0..self.threads()).map_while(start).collect()
        })
    }
}

/// The `n`th part of a layout of this many bytes.
fn part(layout: Layout<'_>, (bytes, part_bytes): (usize, usize), n: usize) -> Option<Layout<'_>> {
    if layout.count() == 1 {
        let per_stripe = bytes / part_bytes / STRIPES;
        let n = if n < per_stripe * STRIPES { n % STRIPES * per_stripe + n / STRIPES } else { n };
        let (Span { local, remote, len }, at) = (layout.span(0), n * part_bytes);
        let len = len.checked_sub(at).filter(|&left| left > 0)?.min(part_bytes);
        return Some(Layout::Range(Span { local: local + at, remote: remote + at, len }));
    }
    let pieces = part_bytes.div_ceil(bytes.div_ceil(layout.count()));
    let spans = n * pieces..layout.count().min((n + 1) * pieces);
    (!spans.is_empty()).then(|| layout.part(spans))
}

impl Drop for CopyPool {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, SeqCst);
        self.shared.helpers.get().into_iter().flatten().for_each(Thread::unpark);
    }
}

impl fmt::Debug for CopyPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CopyPool(at most {} helpers)", self.most_helpers)
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::HashSet, convert::Infallible};

    use super::*;
    use crate::{Indexed, Piece};

    /// However few CPUs there are.
    fn pool_of(helpers: usize) -> CopyPool {
        let pool = CopyPool::new(helpers);
        let start = |number| {
            let shared = pool.shared.clone();
            thread::spawn(move || shared.help(number)).thread().clone()
        };
        pool.shared.helpers.set((0..helpers).map(start).collect()).unwrap();
        pool
    }

    fn merged(mut spans: Vec<Span>) -> Vec<Span> {
        spans.retain(|span| span.len > 0);
        spans.sort_by_key(|span| span.local);
        spans.dedup_by(|next, last| {
            let follows =
                (last.local + last.len, last.remote + last.len) == (next.local, next.remote);
            last.len += if follows { next.len } else { 0 };
            follows
        });
        spans
    }

    #[test]
    fn the_parts_are_the_whole_exactly_once() {
        let indices: Vec<u32> = (0..1001).map(|n| 2 * n).collect();
        let side = |base| Indexed { base, stride: 1000, indices: &indices };
        let pieces = [0, 1 << 20, 3, 0, 70_000].map(|len| Piece::new(4 * len, len));
        let pool = pool_of(3);
        for layout in [
            Layout::Range(Span { local: 3, remote: 9, len: (1 << 20) + 1 }),
            Layout::Range(Span { local: 0, remote: 0, len: 8 }),
            Layout::Blocks { size: 999, local: side(0), remote: side(5) },
            Layout::Pieces { local: &pieces, remote: &pieces },
        ] {
            for _ in 0..200 {
                let seen = Mutex::new(Vec::new());
                let note = |part: Layout<'_>| {
                    seen.lock().map(|mut it| it.extend(part.spans())).map_err(drop)
                };
                assert_eq!(pool.share(layout, 64 << 10, note), Ok(()));
                assert_eq!(merged(seen.into_inner().unwrap()), merged(layout.spans().collect()));
            }
        }
    }

    #[test]
    fn helpers_rest_after_one_has_held_a_copy_up() {
        let (pool, caller) = (pool_of(1), thread::current().id());
        let layout = Layout::Range(Span { local: 0, remote: 0, len: 2 << 20 });
        // The caller may lose its CPU too, and that is not held against the helper.
        let rest_until = (0..100).find_map(|_| {
            let (is_taken, is_done) = (AtomicBool::new(false), AtomicBool::new(false));
            let Ok(()) = pool.share(layout, 1 << 20, |_| {
                if thread::current().id() == caller {
                    while !is_taken.load(SeqCst) {
                        thread::yield_now();
                    }
                } else {
                    is_taken.store(true, SeqCst);
                    thread::sleep(LONGEST_REST / REST_PER_DELAY);
                    is_done.store(true, SeqCst);
                }
                Ok::<_, Infallible>(())
            });
            assert!(is_done.into_inner(), "the caller has not waited for the helper");
            *pool.caller_lock.lock().unwrap()
        });
        let parts = AtomicUsize::new(0);
        let count = |_: Layout<'_>| Ok::<_, Infallible>(_ = parts.fetch_add(1, SeqCst));
        let Ok(()) = pool.share(layout, 1 << 20, count);
        assert!(parts.swap(0, SeqCst) == 1 || Instant::now() >= rest_until.unwrap());
        thread::sleep(rest_until.unwrap().saturating_duration_since(Instant::now()));
        let Ok(()) = pool.share(layout, 1 << 20, count);
        assert_eq!(parts.into_inner(), 2);
    }

    #[test]
    fn a_helper_whose_item_was_the_long_one_does_not_rest() {
        let (pool, caller) = (pool_of(1), thread::current().id());
        let is_taken = AtomicBool::new(false);
        pool.for_each(0..2, |_| {
            if thread::current().id() != caller {
                is_taken.store(true, SeqCst);
                thread::sleep(10 * COSTLY_DELAY);
                return 1 << 40;
            }
            while !is_taken.load(SeqCst) {
                thread::yield_now();
            }
            24
        });
        assert_eq!(*pool.caller_lock.lock().unwrap(), None);
    }

    #[test]
    fn every_helper_wakes_and_a_helpers_error_is_the_callers() {
        let (pool, caller) = (pool_of(3), thread::current().id());
        thread::sleep(100 * LINGER);
        let threads = Mutex::new(HashSet::new());
        let layout = Layout::Range(Span { local: 0, remote: 0, len: 4 << 20 });
        let result = pool.share(layout, 1 << 20, |_| {
            threads.lock().unwrap().insert(thread::current().id());
            while threads.lock().unwrap().len() < 4 {
                thread::yield_now();
            }
            if thread::current().id() == caller { Ok(()) } else { Err("a helper's") }
        });
        assert_eq!(result, Err("a helper's"));
    }
}

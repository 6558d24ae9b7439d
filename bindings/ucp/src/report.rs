//! With `FERROLANE_LOG=info`, tells at a process's end how many bytes it has moved by which
//! transport.

use std::{collections::BTreeMap, env, io::Write, process, sync::Once};

use ferrolane::Worker;
use parking_lot::Mutex;

const RANK_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"];

struct Tally {
    workers: Vec<Worker>,
    /// What the workers that have ended have moved.
    bytes: BTreeMap<String, u64>,
}

static TALLY: Mutex<Tally> = Mutex::new(Tally { workers: Vec::new(), bytes: BTreeMap::new() });

impl Tally {
    /// Counts these workers out, and reports if they were the last.
    fn end(&mut self, is_ending: impl Fn(&Worker) -> bool) {
        let ending = self.workers.extract_if(.., |it| is_ending(it));
        // A forked child gets no metrics of its parent's workers.
        let metrics = Vec::from_iter(ending.filter_map(|it| it.metrics().ok()));
        for path in metrics.iter().flat_map(|it| &it.traffic.paths) {
            *self.bytes.entry(path.transport.clone()).or_default() += path.bytes;
        }
        if metrics.is_empty() || !self.workers.is_empty() {
            return;
        }
        let counts = std::mem::take(&mut self.bytes).into_iter();
        let counts = Vec::from_iter(counts.map(|(name, bytes)| format!("{bytes} bytes by {name}")));
        let moved = if counts.is_empty() { "no bytes".into() } else { counts.join(", ") };
        let rank = RANK_VARIABLES.iter().find_map(|name| env::var(name).ok());
        let rank = rank.map(|rank| format!("rank {rank}, ")).unwrap_or_default();
        let line = format!("ferrolane: {rank}pid {}: libucp moved {moved}\n", process::id());
        // One write keeps the lines of several ranks apart. If it fails, nobody can be told.
        _ = std::io::stderr().write_all(line.as_bytes());
    }
}

extern "C" fn at_exit() {
    if let Some(mut tally) = TALLY.try_lock() {
        // The client still holds these workers, so this ends none of them.
        tally.end(|_| true);
    }
}

pub(crate) fn begin(worker: &Worker) {
    static REGISTERED: Once = Once::new();
    let log = worker.context().settings().iter().find(|it| it.name == "log");
    if log.is_some_and(|it| ["info", "debug", "trace"].contains(&&*it.value.to_lowercase())) {
        // SAFETY: the library is never unloaded.
        REGISTERED.call_once(|| _ = unsafe { libc::atexit(at_exit) });
        TALLY.lock().workers.push(worker.clone());
    }
}

pub(crate) fn end(worker: &Worker) {
    TALLY.lock().end(|it| it.id() == worker.id());
}

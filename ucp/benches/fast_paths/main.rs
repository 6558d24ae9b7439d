//! Runs one of the engine's fast paths, so that `.ci/parts/fast-paths` can count its instructions.
//!
//! With no argument it lists the paths. With a path's name it runs that path, and prints how many
//! operations it made inside [`counted`]. Both workers run on one thread, so no call waits.

mod pending;
mod steady;

use std::{env, error::Error, hint::black_box};

use ferrolane::{Access, AtomicOp, Buffer, Context, Endpoint, MemoryType, RemoteRegion, Worker};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;
/// Makes [`BATCH`] operations.
type Batch = fn(&Pair) -> Outcome;

const PATHS: [(&str, Batch); 10] = [
    ("lock", lock),
    ("put", put),
    ("get", get),
    ("atomic", atomic),
    ("pending_put", pending_put),
    ("inline_send", inline_send),
    ("direct_receive", direct_receive),
    ("lone_receive_by_wait", lone_receive::<false>),
    ("lone_receive_by_progress", lone_receive::<true>),
    ("lone_receive_by_queue", lone_receive_by_queue),
];

/// A batch of messages fits into a ring.
const BATCH: usize = 64;
const BATCHES: usize = 256;
const LEN: usize = 8;
const TAG: u64 = 7;

/// Two connected workers. The `origin` starts operations, and the `target` receives.
struct Pair {
    origin: Worker,
    target: Worker,
    endpoint: Endpoint,
    local: Buffer,
    exposed: Buffer,
    remote: RemoteRegion,
}

fn main() -> Outcome {
    let Some(name) = env::args().skip(1).find(|argument| argument != "--bench") else {
        PATHS.iter().for_each(|(name, _)| println!("{name}"));
        return Ok(());
    };
    let (_, batch) =
        PATHS.iter().find(|path| path.0 == name).ok_or(format!("no path is called {name}"))?;

    let builder = || Context::builder().ignore_environment();
    let context = || match &*name {
        "pending_put" => builder().transport(pending::Pending).set("tls", r"pending,\shm").build(),
        _ => builder().set("tls", r"\shm").build(),
    };
    let (origin, target) = (context()?.worker()?, context()?.worker()?);
    let endpoint = origin.connect(&target.address())?;
    let local = origin.context().alloc(MemoryType::Host, LEN)?;
    let exposed = target.context().alloc(MemoryType::Host, LEN)?;
    let region = target.expose(&exposed, Access::ReadWrite)?;
    let remote = endpoint.import(&region.key())?;
    let pair = Pair { origin, target, endpoint, local, exposed, remote };

    // The first operation of each kind finds its route, with the help of the service threads.
    let Pair { endpoint, local, exposed, remote, .. } = &pair;
    endpoint.put(local, remote)?.wait()?;
    endpoint.get(local, remote)?.wait()?;
    endpoint.atomic(remote, AtomicOp::Add(1u64))?.wait()?;
    endpoint.send(TAG, local)?.wait()?;
    pair.target.recv(TAG, exposed)?.wait()?;

    let batches = || (0..BATCHES).try_for_each(|_| batch(&pair));
    steady::run(&[&pair.origin, &pair.target], || {
        batches()?;
        steady::await_setup_thread()?;
        batches()?;
        start_counting();
        batches()
    })?;

    let transport = if name == "pending_put" { "pending" } else { "shm" };
    let paths = endpoint.counters().paths;
    let busiest = paths.iter().max_by_key(|path| path.operations).ok_or("nothing was carried")?;
    if busiest.operations > BATCH as u64 && busiest.transport != transport {
        return Err(format!("{name} ran on {}, not on {transport}", busiest.transport).into());
    }
    println!("{}", BATCH * BATCHES);
    Ok(())
}

/// Callgrind counts only inside this function.
#[inline(never)]
fn counted<T>(work: impl FnOnce() -> T) -> T {
    black_box(work())
}

/// Callgrind forgets what it has counted when this function is called.
#[inline(never)]
fn start_counting() {
    black_box("start");
}

fn counted_batch(mut operation: impl FnMut() -> ferrolane::Result<()>) -> Outcome {
    Ok(counted(|| (0..BATCH).try_for_each(|_| operation()))?)
}

/// Asking whether a request has ended does little but take the worker's lock.
fn lock(Pair { target, endpoint, local, exposed, .. }: &Pair) -> Outcome {
    let receive = target.recv(TAG, exposed)?;
    counted_batch(|| {
        assert!(!black_box(&receive).is_done());
        Ok(())
    })?;
    endpoint.send(TAG, local)?.wait()?;
    receive.wait()?;
    Ok(())
}

fn put(Pair { endpoint, local, remote, .. }: &Pair) -> Outcome {
    counted_batch(|| endpoint.put(local, remote)?.wait())
}

fn get(Pair { endpoint, local, remote, .. }: &Pair) -> Outcome {
    counted_batch(|| endpoint.get(local, remote)?.wait())
}

fn atomic(Pair { endpoint, remote, .. }: &Pair) -> Outcome {
    counted_batch(|| endpoint.atomic(remote, AtomicOp::Add(1u64))?.wait().map(drop))
}

/// Posts a window of puts that the transport completes later, and then waits for each.
fn pending_put(Pair { endpoint, local, remote, .. }: &Pair) -> Outcome {
    let mut window = Vec::with_capacity(BATCH);
    counted_batch(|| endpoint.put(local, remote).map(|put| window.push(put)))?;
    Ok(counted(|| window.drain(..).try_for_each(|put| put.wait()))?)
}

fn inline_send(Pair { target, endpoint, local, exposed, .. }: &Pair) -> Outcome {
    counted_batch(|| endpoint.send(TAG, local)?.wait())?;
    Ok((0..BATCH).try_for_each(|_| target.recv(TAG, exposed)?.wait().map(drop))?)
}

/// Each message is in the channel before its receive is posted.
fn direct_receive(pair: &Pair) -> Outcome {
    // A message that ends a posted receive makes its channel the active one.
    let Pair { target, endpoint, local, exposed, .. } = pair;
    let first = target.recv(TAG, exposed)?;
    endpoint.send(TAG, local)?.wait()?;
    first.wait()?;
    // One at a time, since a poll would move the others from the channel to the unexpected queue.
    for _ in 0..BATCH {
        endpoint.send(TAG, local)?.wait()?;
        counted(|| target.recv(TAG, exposed)?.wait())?;
    }
    Ok(())
}

/// The worker's only receive is posted before its message is sent.
fn lone_receive<const BY_PROGRESS: bool>(pair: &Pair) -> Outcome {
    let Pair { target, endpoint, local, exposed, .. } = pair;
    for _ in 0..BATCH {
        let receive = counted(|| target.recv(TAG, exposed))?;
        endpoint.send(TAG, local)?.wait()?;
        counted(|| {
            if BY_PROGRESS {
                target.progress();
            }
            receive.wait()
        })?;
    }
    Ok(())
}

/// As `libucp` receives.
fn lone_receive_by_queue(Pair { target, endpoint, local, exposed, .. }: &Pair) -> Outcome {
    let (queue, mut received) = (target.completion_queue()?, 0);
    for _ in 0..BATCH {
        counted(|| queue.recv(TAG, exposed, 0))?;
        endpoint.send(TAG, local)?.wait()?;
        counted(|| queue.poll(|_, result| received += usize::from(matches!(result, Some(Ok(_))))));
    }
    if received == BATCH { Ok(()) } else { Err("a poll has missed its message".into()) }
}

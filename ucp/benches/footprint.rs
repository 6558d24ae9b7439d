//! What the library costs when it has little to do: start-up time, memory, and waiting threads.

use std::{
    env,
    error::Error,
    fs,
    io::{self, BufRead, BufReader},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use ferrolane::{Access, Address, Context, Key, MemoryType, Slice};
use nix::time::ClockId;

const WAITERS: u64 = 8;
const WAIT: Duration = Duration::from_secs(10);

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

fn main() -> Outcome {
    if env::args().any(|argument| argument == "--peer") {
        return serve();
    }
    let mut command = Command::new(env::current_exe()?);
    let mut peer = command.arg("--peer").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(peer.stdout.take().ok_or("no pipe")?).lines();
    let mut line = || -> Outcome<String> { Ok(lines.next().ok_or("the peer has gone")??) };
    let (address, key): (Address, Key) = (line()?.parse()?, line()?.parse()?);

    let started = Instant::now();
    let context = Context::new()?;
    let worker = context.worker()?;
    let endpoint = worker.connect(&address)?;
    endpoint.put(&context.alloc(MemoryType::Host, 4096)?, &endpoint.import(&key)?)?.wait()?;
    println!("from no context to the end of the first put: {:.2?}", started.elapsed());
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("no VmHWM")?;
    println!("the whole process's peak resident memory: {}", peak.trim());

    let before = cpu_time()?;
    let receives = (0..WAITERS).map(|tag| worker.recv(tag, Slice::EMPTY));
    let receives = receives.collect::<Result<Vec<_>, _>>()?;
    thread::scope(|scope| {
        for mut receive in receives {
            scope.spawn(move || receive.wait_timeout(WAIT).expect_err("nothing is sent"));
        }
    });
    let percent = 100.0 * (cpu_time()? - before).div_duration_f64(WAIT);
    println!("{WAITERS} threads that wait {WAIT:?} for a message: {percent:.3}% of a core");
    peer.wait()?;
    Ok(())
}

fn cpu_time() -> Outcome<Duration> {
    Ok(ClockId::CLOCK_PROCESS_CPUTIME_ID.now()?.into())
}

/// Exposes a buffer until standard input ends.
fn serve() -> Outcome {
    let context = Context::new()?;
    let worker = context.worker()?;
    let region = worker.expose(&context.alloc(MemoryType::Host, 4096)?, Access::ReadWrite)?;
    println!("{}\n{}", worker.address(), region.key());
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}

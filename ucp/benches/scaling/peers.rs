//! One worker with ever more peers, each of which is a process.

use std::{io, process, thread};

use ferrolane::{Access, Address, Buffer, Endpoint, Key, Match, Request, Result, Worker};

use crate::{
    Dimension, Outcome,
    peer::Peer,
    route::{Route, pattern, require_equal},
    table::{Table, Unit},
    usage::Usage,
};

pub(crate) const DIMENSION: Dimension = Dimension {
    name: "peers",
    sizes: &[25, MOST],
    routes: &[Route::SHM, Route::TCP],
    measure,
    serve,
};

const MOST: usize = 256;
const ROUNDS: usize = 3;
const WORD: usize = 8;
/// Heavy traffic is this many messages of this size each way, which passes over the whole of a ring.
const HEAVY: (usize, usize) = (288, 1024);

/// The worker that has all the connections.
struct Hub {
    worker: Worker,
    sent: Buffer,
    echoed: Buffer,
}

impl Hub {
    /// Sends each peer its own `len` bytes, and receives their echoes.
    fn exchange(&self, endpoints: &[Endpoint], len: usize) -> Result<()> {
        let mut echoes = Vec::with_capacity(endpoints.len());
        for (at, endpoint) in endpoints.iter().enumerate() {
            echoes.push(self.worker.recv(at as u64, self.echoed.slice(at * len, len))?);
            endpoint.send(at as u64, self.sent.slice(at * len, len))?.wait()?;
        }
        echoes.into_iter().try_for_each(|echo| echo.wait().map(drop))
    }

    /// One peer at a time, so that the messages which wait are not counted as the peers' cost.
    fn flood(&self, endpoint: &Endpoint) -> Outcome {
        let (count, len) = HEAVY;
        let echoes = (0..count).map(|at| self.worker.recv(0, self.echoed.slice(at * len, len)));
        let echoes = echoes.collect::<Result<Vec<_>>>()?;
        for at in 0..count {
            endpoint.send(0, self.sent.slice(at * len, len))?.wait()?;
        }
        echoes.into_iter().try_for_each(|echo| echo.wait().map(drop))?;
        self.require_echoed(count * len)
    }

    /// Also clears the echoes for the next check.
    fn require_echoed(&self, len: usize) -> Outcome {
        let (mut echoed, mut sent) = ([0; 4096], [0; 4096]);
        for at in (0..len).step_by(sent.len()) {
            let part = sent.len().min(len - at);
            self.echoed.read(at, &mut echoed[..part])?;
            self.sent.read(at, &mut sent[..part])?;
            require_equal(&echoed[..part], &sent[..part])?;
            self.echoed.write(at, &[0; 4096][..part])?;
        }
        Ok(())
    }

    fn connect(&self, peers: &[(Address, Key)]) -> Result<Vec<Endpoint>> {
        peers.iter().map(|(address, _)| self.worker.connect(address)).collect()
    }

    fn take_memory(&self, table: &mut Table, peers: &[(Address, Key)], before: Usage) -> Outcome {
        let endpoints = self.connect(peers)?;
        self.exchange(&endpoints, WORD)?;
        let grown = before.growth()?;
        table.add("memory after one message each way", Unit::KiB, grown.resident);
        endpoints.iter().try_for_each(|endpoint| self.flood(endpoint))?;
        table.add("memory after heavy traffic", Unit::KiB, before.growth()?.resident);
        table.add("address space", Unit::KiB, grown.address_space);
        table.add("mappings", Unit::Count, grown.mappings);
        table.add("descriptors", Unit::Count, grown.descriptors);
        Ok(close(endpoints)?)
    }

    fn take_times(&self, table: &mut Table, peers: &[(Address, Key)], route: Route) -> Outcome {
        let endpoints = table.time("connect", || self.connect(peers))?;
        let remotes = endpoints.iter().zip(peers).map(|(endpoint, (_, key))| endpoint.import(key));
        let remotes = remotes.collect::<Result<Vec<_>>>()?;
        let words = || endpoints.iter().zip(&remotes).zip((0..).step_by(WORD));
        for _ in 0..5 {
            table.time("a message to each, and back", || self.exchange(&endpoints, WORD))?;
            self.require_echoed(peers.len() * WORD)?;
            table.time("a put to each, and a flush of all", || {
                for ((endpoint, remote), at) in words() {
                    drop(endpoint.put(self.sent.slice(at, WORD), remote)?);
                }
                self.worker.flush().wait()
            })?;
        }
        for ((endpoint, remote), at) in words() {
            endpoint.get(self.echoed.slice(at, WORD), remote)?.wait()?;
        }
        self.require_echoed(peers.len() * WORD)?;
        for _ in 0..5 {
            table.time_each("a round trip with one, while the others idle", 1000, || {
                self.exchange(&endpoints[..1], WORD)
            })?;
        }
        self.require_echoed(WORD)?;
        for _ in 0..5 {
            table.time_each("going to sleep and waking", 200, || {
                self.worker.arm();
                self.worker.progress();
                Ok(())
            })?;
        }
        endpoints.iter().try_for_each(|endpoint| route.require_carried(endpoint))?;
        drop(remotes);
        table.time("close", || close(endpoints))
    }
}

fn close(endpoints: Vec<Endpoint>) -> Result<()> {
    Vec::from_iter(endpoints.into_iter().map(Endpoint::close))
        .into_iter()
        .try_for_each(Request::wait)
}

fn measure(route: Route) -> Outcome {
    // There are more peers than cores, so only the one whose latency is measured may spin.
    let settings = |at| if at == 0 { &[][..] } else { &[("FERROLANE_SPIN", "0s")] };
    let processes = (0..=MOST).map(|at| Peer::start(DIMENSION.name, route, settings(at)));
    let mut processes = processes.collect::<Outcome<Vec<_>>>()?;
    let peers = processes.iter_mut().map(|peer| Ok((peer.hear()?, peer.hear()?)));
    let peers = peers.collect::<Outcome<Vec<_>>>()?;

    let context = route.context().build()?;
    let buffer = |seed| route.buffer(&context, pattern(HEAVY.0 * HEAVY.1, seed));
    let hub = Hub { worker: context.worker()?, sent: buffer(1)?, echoed: buffer(2)? };
    // One more peer bears what only the first connection costs, which would flatter the ratios.
    let first = hub.connect(&peers[MOST..])?;
    hub.flood(&first[0])?;
    first[0].put(hub.sent.slice(0, WORD), &first[0].import(&peers[MOST].1)?)?.wait()?;
    let (mut table, before) = (Table::default(), Usage::now()?);
    for &count in DIMENSION.sizes {
        table.size = count;
        hub.take_memory(&mut table, &peers[..count], before)?;
    }
    close(first)?;
    for &count in DIMENSION.sizes.iter().cycle().take(ROUNDS * DIMENSION.sizes.len()) {
        table.size = count;
        hub.take_times(&mut table, &peers[..count], route)?;
    }
    table.print(route, DIMENSION.sizes);
    Ok(())
}

/// Echoes the messages of one connection after another, until standard input ends.
fn serve(route: Route) -> Outcome {
    let context = route.context().build()?;
    let (worker, buffer) = (context.worker()?, route.buffer(&context, vec![0; HEAVY.1])?);
    let region = worker.expose(&route.buffer(&context, vec![0; WORD])?, Access::ReadWrite)?;
    println!("{}\n{}", worker.address(), region.key());
    thread::spawn(|| process::exit(io::stdin().lines().count() as i32));
    loop {
        let endpoint = worker.accept().wait()?;
        while let Ok(message) = worker.recv(Match::any().source(&endpoint), &buffer)?.wait() {
            endpoint.send(message.tag, buffer.slice(0, message.len))?.wait()?;
        }
    }
}

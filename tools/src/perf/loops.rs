//! What each test does in one iteration, on either side.

use anyhow::{Result, bail};
use ferrolane::{Blocks, Match, RemoteBlocks, Request, Stride};

use super::{
    Side, Spec, Test, Wire,
    atomics::Atomics,
    indices::Indices,
    meter::{Loop, Meter, Timing},
    rally::{AmRally, Inbox, Ping, PutRally, TAG, TagRally, pong},
    signals::SignalRally,
    wire::Window,
};

impl Side<'_> {
    /// Runs the client's loop. `peer_finished` waits until the peer has received every message.
    pub(super) fn initiate(
        &self,
        meter: Meter,
        peer_finished: &dyn Fn() -> Result<()>,
    ) -> Result<Timing> {
        let Self { wire, spec: Spec { test, size, .. }, .. } = *self;
        let endpoint = wire.endpoint;
        let flush = &|| Ok(wire.complete(endpoint.flush())?);
        match test {
            Test::Transpose | Test::Halo => unreachable!("`Spec::check` refuses a group's tests"),
            Test::PutBw => {
                let (source, remote) = (self.source()?, self.remote()?);
                let put = |at| endpoint.put(source.slice(at, size), remote.at(at));
                meter.run(self.stream(put, flush))
            }
            Test::GetBw | Test::GetLat => {
                let (target, remote) = (self.target()?, self.remote()?);
                let get = |at| endpoint.get(target.slice(at, size), remote.at(at));
                meter.run(self.stream(get, flush))
            }
            Test::TagBw => {
                let source = self.source()?;
                let send = |at| endpoint.send(TAG, source.slice(at, size));
                meter.run(self.stream(send, peer_finished))
            }
            Test::AmBw => {
                let source = self.source()?;
                let send = |at| endpoint.am_send(wire.channel, &[], source.slice(at, size));
                meter.run(self.stream(send, peer_finished))
            }
            Test::Launch => bail!("{test} needs no peer"),
            Test::ListPut | Test::ListGet => meter.run(List::new(self)?),
            Test::Fadd | Test::Cswap if size == 4 => meter.run(Atomics::<u32>::new(self)?),
            Test::Fadd | Test::Cswap => meter.run(Atomics::<u64>::new(self)?),
            Test::PutLat => meter.run(Ping(PutRally::new(self)?)),
            Test::TagLat => meter.run(Ping(TagRally::new(self)?)),
            Test::SignalLat => SignalRally::ping(self, meter),
            Test::AmLat => {
                let rally = AmRally::new(self, meter.iterations())?;
                meter.run(Ping(rally))
            }
            Test::FileRead | Test::FileWrite => anyhow::bail!("{test} has no peer"),
        }
    }

    /// Runs the peer's loop of a two-sided test. `ready` tells the client to start.
    pub(crate) fn respond(
        &self,
        iterations: u64,
        ready: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Self { wire, spec: Spec { test, size, .. }, .. } = *self;
        let (target, mut window) = (self.target()?, Window::of(wire, &self.spec));
        ready()?;
        match test {
            Test::TagBw => {
                let from_client = Match::tag(TAG).source(wire.endpoint);
                for _ in 0..iterations {
                    window.post(
                        wire.worker.recv(from_client, target.slice(window.offset(), size))?,
                    )?;
                }
            }
            Test::AmBw => {
                let mut inbox = Inbox::new(self, iterations)?;
                for _ in 0..iterations {
                    match inbox.receive(window.offset())? {
                        Some(request) => window.post(request)?,
                        None => window.advance(drop)?,
                    }
                }
            }
            Test::PutLat => pong(PutRally::new(self)?, iterations)?,
            Test::TagLat => pong(TagRally::new(self)?, iterations)?,
            Test::AmLat => pong(AmRally::new(self, iterations)?, iterations)?,
            Test::SignalLat => SignalRally::pong(self, iterations)?,
            _ => bail!("the peer has no part in {test}"),
        }
        Ok(window.drain(drop)?)
    }

    fn stream<'a, P>(&'a self, post: P, end: &'a dyn Fn() -> Result<()>) -> Stream<'a, P> {
        Stream { window: Window::of(self.wire, &self.spec), post, end }
    }
}

/// Keeps a window of operations in flight. `post` starts one at an offset.
struct Stream<'a, P> {
    window: Window<'a, ()>,
    post: P,
    end: &'a dyn Fn() -> Result<()>,
}

impl<P: FnMut(usize) -> ferrolane::Result<Request>> Loop for Stream<'_, P> {
    #[inline]
    fn iterate(&mut self) -> Result<()> {
        let request = (self.post)(self.window.offset())?;
        Ok(self.window.post(request)?)
    }

    fn finish(&mut self) -> Result<()> {
        self.window.drain(drop)?;
        (self.end)()
    }
}

struct List<'a> {
    wire: Wire<'a>,
    is_get: bool,
    local: Blocks,
    remote: RemoteBlocks,
    indices: Indices,
}

impl<'a> List<'a> {
    fn new(side: &Side<'a>) -> Result<Self> {
        let Side { wire, spec, seed, .. } = *side;
        let (is_get, stride) = (spec.test.is_get(), Stride::new(spec.size, spec.target_slots()));
        let local = if is_get { side.target()? } else { side.source()? }.blocks(stride)?;
        let remote = side.remote()?.blocks(stride)?;
        Ok(Self { wire, is_get, local, remote, indices: Indices::new(&spec, seed) })
    }
}

impl Loop for List<'_> {
    const PREPARES: bool = true;

    fn prepare(&mut self) {
        self.indices.draw();
        // Drawing a long list takes so long that the service thread has taken over.
        self.wire.worker.progress();
    }

    fn iterate(&mut self) -> Result<()> {
        let Self { wire, local, remote, indices: Indices { sources, targets, .. }, .. } = &*self;
        let request = if self.is_get {
            wire.endpoint.get_blocks(local, targets, remote, sources)
        } else {
            wire.endpoint.put_blocks(local, sources, remote, targets)
        };
        Ok(wire.complete(request?)?)
    }
}

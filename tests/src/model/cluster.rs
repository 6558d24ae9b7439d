//! The actors and their buffers, as the case knows them.

use std::{
    collections::BTreeMap,
    io::{self, PipeWriter},
    process::Command,
    sync::Arc,
};

use fastrand::Rng;
use ferrolane::Key;
use ferrolane_harness::{ByteBuf, Fd, Kind, Launch, Outcome, Peer, pattern_of, rng};
use nix::sys::{
    prctl,
    wait::{Id, WaitPidFlag, waitid, waitpid},
};

use super::{actor::Actor, reference::Image};
use crate::support::MIB;

pub(super) const ACTORS: usize = 4;
const SLOTS: usize = 4;

/// Each has `tcp`, so any two can connect.
const TRANSPORTS: [&str; 6] =
    ["all", "all", "^cma", "^cuda_ipc", r"cma,\shm:aux,tcp,cuda", "tcp,cuda_copy"];
const PROTOCOLS: [&str; 8] =
    ["auto", "auto", "auto", "auto", "peer_copy", "staged", "rndv_put", "rndv_staged"];
/// The most that a buffer may hold, in 64ths of a MiB. Each round reads them all, so few are large.
const SIZES: [usize; 12] = [1, 1, 2, 4, 4, 4, 4, 8, 16, 32, 64, 192];

/// An actor and one of its slots.
pub(super) type Place = (usize, usize);

/// What the actors of a case are like.
#[derive(Clone, Copy)]
pub(super) struct Setup {
    pub kinds: &'static [Kind],
    /// Every transport fails now and then.
    pub faulty: bool,
    /// Otherwise each actor draws its settings.
    pub default_settings: bool,
    /// The actors are on hosts of their own, whose two links are cut now and then.
    pub cuts_links: bool,
}

pub(super) struct Cluster {
    rng: Rng,
    pub setup: Setup,
    pub actors: BTreeMap<usize, Peer<Actor>>,
    /// An actor's children live until theirs is closed.
    keepalive_pipes: BTreeMap<usize, PipeWriter>,
    pub keys: BTreeMap<Place, Key>,
    pub images: BTreeMap<Place, Image>,
}

pub(super) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Cluster {
    pub(super) fn new(setup: Setup) -> Outcome<Self> {
        // A container's first process may leave orphans unreaped, and a long run makes thousands.
        prctl::set_child_subreaper(true)?;
        let (actors, keepalive_pipes, keys, images) = Default::default();
        let mut cluster = Self { rng: rng(), setup, actors, keepalive_pipes, keys, images };
        (0..ACTORS).try_for_each(|actor| cluster.start(actor))?;
        Ok(cluster)
    }

    pub(super) fn actor(&mut self, actor: usize) -> &mut Peer<Actor> {
        self.actors.get_mut(&actor).expect("it has been started")
    }

    fn launch(&mut self) -> Launch {
        if self.setup.default_settings {
            return Launch::new();
        }
        Launch::new()
            .set("tls", pick(&mut self.rng, &TRANSPORTS))
            .set("proto", pick(&mut self.rng, &PROTOCOLS))
            .set("spin", pick(&mut self.rng, &["0", "20us", "200us"]))
            .set("message_window", pick(&mut self.rng, &["64k", "32M"]))
            .set("cuda_copy_mode", pick(&mut self.rng, &["kernel", "kernel", "calls"]))
    }

    /// Starts an actor in the place of one that has gone, and connects it to all.
    pub(super) fn start(&mut self, new: usize) -> Outcome {
        let (launch, (reader, writer)) = (self.launch(), io::pipe()?);
        println!("actor {new} starts with {launch:?}");
        let arguments = (self.setup.faulty, Fd(Arc::new(reader.into())));
        self.actors.insert(new, launch.spawn(arguments, Actor::new)?);
        self.keepalive_pipes.insert(new, writer);
        self.reap_orphans()?;
        for other in Vec::from_iter(self.actors.keys().copied()) {
            let address = self.actor(other).call((), |actor, ()| Ok(actor.worker.address()))?;
            self.actor(new).call((other, address), Actor::connect)?;
            if other != new {
                self.actor(other).call(new, Actor::accept)?;
            }
        }
        (0..SLOTS).try_for_each(|slot| self.allocate((new, slot)))
    }

    /// Sets one of an actor's interfaces `up` or `down`.
    pub(super) fn set_link(&mut self, actor: usize, interface: &str, state: &str) -> Outcome {
        println!("{interface} of actor {actor} goes {state}");
        let pid = self.actor(actor).pid().to_string();
        let arguments = ["-t", &pid, "-n", "ip", "link", "set", "dev", interface, state];
        assert!(Command::new("nsenter").args(arguments).status()?.success());
        Ok(())
    }

    fn reap_orphans(&self) -> Outcome {
        let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        while let Some(pid) = waitid(Id::All, peek)?.pid()
            && self.actors.values().all(|it| it.pid().cast_signed() != pid.as_raw())
        {
            waitpid(pid, None)?;
        }
        Ok(())
    }

    /// Gives a place a new buffer.
    pub(super) fn allocate(&mut self, place: Place) -> Outcome {
        let (kind, most) = (pick(&mut self.rng, self.setup.kinds), pick(&mut self.rng, &SIZES));
        let (len, seed) = (self.rng.usize(4096..most * MIB / 64), self.rng.u64(..));
        println!("{place:?} is {len} bytes of {kind} memory");
        let key = self.actor(place.0).call((place.1, kind, len, seed), Actor::allocate)?;
        self.keys.insert(place, key);
        self.images.insert(place, Image::new(pattern_of(seed, len)));
        Ok(())
    }

    /// Revokes a place's key, and gives it a new one.
    pub(super) fn expose_again(&mut self, place: Place) -> Outcome {
        let key = self.actor(place.0).call(place.1, Actor::expose)?;
        self.keys.insert(place, key);
        Ok(())
    }

    pub(super) fn read(&mut self, (actor, slot): Place) -> Outcome<ByteBuf> {
        self.actor(actor).call(slot, |actor, slot| Ok(actor.buffers[&slot].to_vec()?.into()))
    }
}

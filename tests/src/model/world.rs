//! Deals each round's jobs to the actors, and judges what they report.
//!
//! A buffer takes part in one job of a round, so the jobs run at once and yet have one right result.

use std::{collections::BTreeMap, mem::take, thread, time::Duration};

use fastrand::Rng;
use ferrolane::{Error, ErrorKind, Key, Result};
use ferrolane_harness::{
    ByteBuf, Faulty, Kind, Launch, Outcome, Peer, check_bytes, fail, rng, warnings,
};

use super::{
    actor::{Actor, Report, Role, Task},
    reference::{self, Image},
    script,
};
use crate::support::MIB;

const ACTORS: usize = 4;
const SLOTS: usize = 4;

/// Each has `tcp`, so any two can connect.
const TRANSPORTS: [&str; 6] =
    ["all", "all", "^cma", "^cuda_ipc", r"cma,\shm:aux,tcp,cuda", "tcp,cuda_copy"];
const PROTOCOLS: [&str; 8] =
    ["auto", "auto", "auto", "auto", "peer_copy", "staged", "rndv_put", "rndv_staged"];

/// An actor and one of its slots.
type Place = (usize, usize);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Plot {
    Access,
    AccessWhileRevoked,
    Messages,
}

#[derive(Debug)]
struct Job {
    plot: Plot,
    from: Place,
    to: Place,
    seed: u64,
    lens: (usize, usize),
}

pub(super) struct World {
    rng: Rng,
    kinds: &'static [Kind],
    faulty: bool,
    actors: BTreeMap<usize, Peer<Actor>>,
    keys: BTreeMap<Place, Key>,
    images: BTreeMap<Place, Image>,
    /// How often each thing has happened.
    pub tally: BTreeMap<String, u64>,
}

impl World {
    pub(super) fn new(kinds: &'static [Kind], faulty: bool) -> Outcome<Self> {
        warnings::allow("falls back to");
        let (actors, keys, images, tally) = Default::default();
        let mut world = Self { rng: rng(), kinds, faulty, actors, keys, images, tally };
        (0..ACTORS).try_for_each(|actor| world.start(actor))?;
        Ok(world)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn actor(&mut self, actor: usize) -> &mut Peer<Actor> {
        self.actors.get_mut(&actor).expect("it has been started")
    }

    fn count(&mut self, what: impl Into<String>) {
        *self.tally.entry(what.into()).or_default() += 1;
    }

    fn start(&mut self, new: usize) -> Outcome {
        let settings = [
            ("tls", self.pick(&TRANSPORTS)),
            ("proto", self.pick(&PROTOCOLS)),
            ("spin", self.pick(&["0", "20us", "200us"])),
            ("message_window", self.pick(&["64k", "32M"])),
            ("cuda_copy_mode", self.pick(&["kernel", "kernel", "calls"])),
        ];
        println!("actor {new} starts with {settings:?}");
        let launch = settings.iter().fold(Launch::new(), |it, (name, value)| it.set(name, value));
        self.actors.insert(new, launch.spawn(self.faulty, Actor::new)?);
        for other in Vec::from_iter(self.actors.keys().copied()) {
            let address = self.actor(other).call((), |actor, ()| Ok(actor.worker.address()))?;
            self.actor(new).call((other, address), Actor::connect)?;
            if other != new {
                self.actor(other).call(new, Actor::accept)?;
            }
        }
        (0..SLOTS).try_for_each(|slot| self.allocate((new, slot)))
    }

    fn allocate(&mut self, place: Place) -> Outcome {
        let (kind, most) = (self.pick(self.kinds), self.pick(&[MIB / 16, MIB / 2, 3 * MIB]));
        let len = self.rng.usize(4096..most);
        println!("{place:?} is {len} bytes of {kind} memory");
        let (key, bytes) = self.actor(place.0).call((place.1, kind, len), Actor::allocate)?;
        self.keys.insert(place, key);
        self.images.insert(place, Image::new(bytes.into_vec()));
        Ok(())
    }

    fn deal(&mut self) -> Vec<Job> {
        let mut places = Vec::from_iter(self.keys.keys().copied());
        self.rng.shuffle(&mut places);
        let job = |&[from, to]: &[Place; 2]| {
            let plot = match self.rng.u8(..10) {
                0 => Plot::AccessWhileRevoked,
                1..4 => Plot::Messages,
                _ => Plot::Access,
            };
            let lens = (self.images[&from].len(), self.images[&to].len());
            Job { plot, from, to, seed: self.rng.u64(..), lens }
        };
        places.as_chunks().0.iter().map(job).collect()
    }

    /// With `kill`, one actor dies in the middle of the round, and is replaced afterwards.
    pub(super) fn play_round(&mut self, kill: bool) -> Outcome {
        let (jobs, victim) = (self.deal(), kill.then(|| self.rng.usize(..ACTORS)));
        println!("the victim is {victim:?}");
        let mut tasks: [Vec<Task>; ACTORS] = Default::default();
        for job @ &Job { plot, from, to, seed, lens } in &jobs {
            println!("{job:?}");
            let mut add = |(actor, slot): Place, peer: Place, role| {
                tasks[actor].push(Task { role, slot, peer: peer.0, seed, lens });
            };
            if plot == Plot::Messages {
                add(from, to, Role::Send);
                add(to, from, Role::Receive);
            } else {
                add(from, to, Role::Access(to.1, self.keys[&to]));
            }
            if plot == Plot::AccessWhileRevoked {
                add(to, from, Role::Revoke);
            }
        }

        let starts = self.actors.values_mut().zip(&tasks);
        let replies = starts.map(|(actor, tasks)| actor.start(tasks.clone(), Actor::play));
        let replies = replies.collect::<Outcome<Vec<_>>>()?;
        if let Some(victim) = victim {
            thread::sleep(Duration::from_micros(self.rng.u64(..10_000)));
            self.actor(victim).kill()?;
            self.count("kills");
        }
        let mut reports = BTreeMap::new();
        for (actor, reply) in replies.into_iter().enumerate().filter(|it| Some(it.0) != victim) {
            let places = tasks[actor].iter().map(|task| (actor, task.slot));
            reports.extend(places.zip(reply.wait()?));
        }

        for job in &jobs {
            let [from, to] = [job.from, job.to].map(|place| reports.remove(&place));
            self.judge(job, victim, from, to.unwrap_or_default())?;
        }
        victim.map_or(Ok(()), |victim| self.start(victim))
    }

    /// `from` is missing if its actor died.
    fn judge(
        &mut self,
        job: &Job,
        victim: Option<usize>,
        from: Option<Report>,
        to: Report,
    ) -> Outcome {
        let bereaved = [job.from.0, job.to.0].map(Some).contains(&victim);
        let [mut here, mut there] = [job.from, job.to]
            .map(|place| self.images.get_mut(&place).map(take).unwrap_or_default());
        let lost = || std::iter::repeat(Err(Error::new(ErrorKind::PeerFailed, "it was killed")));
        let results = from.unwrap_or_default().results.into_iter().chain(lost());
        if job.plot == Plot::Messages {
            let results = results.zip(to.results.into_iter().chain(lost()));
            for (span, (sent, received)) in
                script::messages(job.seed, job.lens).into_iter().zip(results)
            {
                self.admit(job, &sent, bereaved, false)?;
                self.admit(job, &received, bereaved, false)?;
                assert!(
                    received.iter().all(|&len| len == span.len as u64),
                    "{job:?} is out of order"
                );
                there.copy(&here, span, received.is_ok());
            }
        } else {
            let batches = script::batches(job.seed, job.lens).into_iter();
            for ((operation, cancelled), result) in
                batches.flat_map(|it| it.operations).zip(results)
            {
                self.admit(job, &result, bereaved, cancelled)?;
                reference::apply(&operation, &result, (&mut here, &mut there));
            }
        }

        for (place, mut image, revoked) in [(job.from, here, None), (job.to, there, to.revoked)] {
            if Some(place.0) == victim {
                continue;
            }
            if bereaved {
                let key = self.actor(place.0).call(place.1, Actor::expose)?;
                self.keys.insert(place, key);
            }
            let actual = self
                .actor(place.0)
                .call(place.1, |actor, slot| Ok(ByteBuf::from(actor.buffers[&slot].to_vec()?)))?;
            image.check(&format!("after {job:?}, {place:?}"), &actual)?;
            self.images.insert(place, image);
            if let Some(revoked) = revoked {
                check_bytes(&format!("since its revocation, {place:?}"), &actual, &revoked)?;
                self.count("revocations");
                self.allocate(place)?;
            }
        }
        Ok(())
    }

    /// Counts a result, which may be an error only for a cause that the model gave.
    fn admit(
        &mut self,
        job: &Job,
        result: &Result<u64>,
        bereaved: bool,
        cancelled: bool,
    ) -> Outcome {
        self.count("operations");
        let Err(error) = result else { return Ok(()) };
        let caused = match error.kind() {
            _ if self.faulty && error.to_string().contains(Faulty::MARK) => true,
            ErrorKind::PeerFailed => bereaved,
            ErrorKind::Cancelled => cancelled,
            ErrorKind::StaleKey => job.plot == Plot::AccessWhileRevoked,
            _ => false,
        };
        self.count(format!("{:?} errors", error.kind()));
        if caused { Ok(()) } else { fail(format!("{job:?} met {error:?}")) }
    }
}

//! Deals each round's jobs to the actors, and stops or ends one of them meanwhile.
//!
//! A buffer takes part in one job of a round, so the jobs run at once and yet have one right result.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, process, thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use ferrolane_harness::{Outcome, Reply, eventually, rng, warnings};

use super::{
    actor::{Actor, Report, Role, SUCCESSOR, Task},
    cast::{ACTORS, Cast, Place, Setup, pick},
    child::Child,
    judge::{Judge, Tally},
    talk::Habit,
};

/// The first two actors are seldom the victim, so that some connections grow old.
const VICTIMS: [usize; 16] = [0, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3];
/// How long receivers stay stopped unless their sender has exited by then, as it may refuse to.
const STOP: Duration = Duration::from_millis(100);
/// Once in a while they stay so past a worker's grace for its peers.
const LONG_STOP: Duration = Duration::from_millis(1500);

/// How a round's victim ends.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Fate {
    Kill,
    Exec,
    /// It calls `exit` with its worker alive.
    Exit,
    DropAndExit,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Plot {
    Access,
    AccessWhileRevoked,
    Messages(Habit),
    Signals,
    Fork(Child),
    /// The sender exits, and only then does the receiver look for its messages.
    LastMessages,
}

#[derive(Debug)]
pub(super) struct Job {
    pub plot: Plot,
    pub from: Place,
    pub to: Place,
    pub seed: u64,
    pub lens: (usize, usize),
}

type Tasks = [Vec<Task>; ACTORS];
type Reports = BTreeMap<Place, Report>;

/// The tasks that one actor is at.
struct Playing {
    places: Vec<Place>,
    reply: Reply<Vec<Report>>,
}

fn collect(playing: impl IntoIterator<Item = Playing>, reports: &mut Reports) -> Outcome {
    for Playing { places, reply } in playing {
        reports.extend(places.into_iter().zip(reply.wait()?));
    }
    Ok(())
}

pub(super) struct World {
    rng: Rng,
    cast: Cast,
    /// About how long the tasks of a round take, so that a victim ends amid them on any machine.
    pace: Duration,
    pub tally: Tally,
}

impl World {
    pub(super) fn new(setup: Setup) -> Outcome<Self> {
        warnings::allow("falls back to");
        let (cast, pace) = (Cast::new(setup)?, Duration::from_millis(10));
        Ok(Self { rng: rng(), cast, pace, tally: Tally::default() })
    }

    /// With a fate, one actor meets it during the round, and is replaced afterwards.
    pub(super) fn play_round(&mut self, fate: Option<Fate>) -> Outcome {
        let victim = fate.map(|fate| (pick(&mut self.rng, &VICTIMS), fate));
        println!("the victim is {victim:?}");
        let (jobs, mut reports) = match victim {
            Some((leaver, fate @ (Fate::Exit | Fate::DropAndExit))) => {
                self.see_off(leaver, fate)?
            }
            _ => self.play(victim)?,
        };
        let mut judge = Judge { cast: &mut self.cast, tally: &mut self.tally, victim };
        judge.round(&jobs, &mut reports)?;
        let Some((actor, fate)) = victim else { return Ok(()) };
        if fate == Fate::Exec {
            // Not before, since the revocations must end while its process lives.
            self.cast.actor(actor).kill()?;
        }
        self.cast.start(actor)
    }

    fn plot(&mut self, within_one_actor: bool) -> Plot {
        // An injected error in a request that nobody reads would leave the outcome open.
        let sound = !self.cast.setup.faulty;
        match self.rng.u8(..32) {
            0..3 => Plot::AccessWhileRevoked,
            3..8 => Plot::Messages(Habit::Patient),
            8..11 if sound => Plot::Messages(Habit::Impatient),
            11 if sound => Plot::Messages(Habit::Forgetful),
            12..14 if sound => Plot::Signals,
            14..16 if !within_one_actor => Plot::Fork(pick(
                &mut self.rng,
                &[Child::LivesOn, Child::Writes, Child::Writes, Child::Exits],
            )),
            _ => Plot::Access,
        }
    }

    /// A `leaver` gets no task that waits for a peer.
    fn deal(&mut self, leaver: Option<usize>) -> Vec<Job> {
        let mut places = Vec::from_iter(self.cast.keys.keys().copied());
        self.rng.shuffle(&mut places);
        let job = |&[mut from, mut to]: &[Place; 2]| {
            if Some(to.0) == leaver && self.rng.bool() {
                (from, to) = (to, from);
            }
            let plot = match [from.0, to.0].map(|actor| Some(actor) == leaver) {
                [true, true] => return None,
                [true, false] => Plot::LastMessages,
                [false, true] => Plot::Access,
                [false, false] => self.plot(from.0 == to.0),
            };
            let lens = (self.cast.images[&from].len(), self.cast.images[&to].len());
            Some(Job { plot, from, to, seed: self.rng.u64(..), lens })
        };
        places.as_chunks().0.iter().filter_map(job).inspect(|job| println!("{job:?}")).collect()
    }

    fn assign(&self, tasks: &mut Tasks, job: &Job, (own, peer): (Place, Place), role: Role) {
        let (key, &Job { seed, lens, .. }) = (self.cast.keys[&peer], job);
        tasks[own.0].push(Task { role, slot: own.1, peer, key, seed, lens });
    }

    fn tasks(&mut self, jobs: &[Job]) -> Outcome<Tasks> {
        let mut tasks = Tasks::default();
        for job @ &Job { plot, from, to, .. } in jobs {
            let (first, second) = match plot {
                Plot::Access => (Role::Access, None),
                Plot::AccessWhileRevoked => (Role::Access, Some(Role::Revoke)),
                Plot::Messages(habit) => (Role::Send(habit), Some(Role::Receive(habit))),
                Plot::Signals => {
                    let key = self.cast.actor(to.0).call(to.1, Actor::new_signal)?;
                    (Role::Raise(key), Some(Role::AwaitSignals))
                }
                Plot::Fork(child) => (Role::Fork(child), Some(Role::RevokeAfterFork)),
                Plot::LastMessages => (Role::SendLast, None),
            };
            self.assign(&mut tasks, job, (from, to), first);
            second.into_iter().for_each(|role| self.assign(&mut tasks, job, (to, from), role));
        }
        Ok(tasks)
    }

    /// `exec` names an actor that is to call that, and when.
    fn start(
        &mut self,
        mut tasks: Tasks,
        exec: Option<(usize, Duration)>,
    ) -> Outcome<BTreeMap<usize, Playing>> {
        let mut playing = BTreeMap::new();
        for (&actor, peer) in &mut self.cast.actors {
            let tasks = std::mem::take(&mut tasks[actor]);
            let places = tasks.iter().map(|task| (actor, task.slot)).collect();
            let exec = exec.filter(|it| it.0 == actor).map(|it| it.1);
            playing
                .insert(actor, Playing { places, reply: peer.start((tasks, exec), Actor::play)? });
        }
        Ok(playing)
    }

    /// A random part of the time that tasks take.
    fn a_while(&mut self) -> Duration {
        self.pace.mul_f64(self.rng.f64().powi(2))
    }

    fn stop(&mut self, actor: usize) -> Outcome {
        println!("actor {actor} is stopped");
        self.tally.add("stops", 1);
        self.cast.actor(actor).stop()
    }

    fn play(&mut self, victim: Option<(usize, Fate)>) -> Outcome<(Vec<Job>, Reports)> {
        let (jobs, delay) = (self.deal(None), self.a_while());
        let (tasks, started) = (self.tasks(&jobs)?, Instant::now());
        let exec = victim.filter(|it| it.1 == Fate::Exec).map(|it| (it.0, delay));
        let playing = self.start(tasks, exec)?;

        let spared = |actor: &usize| victim.is_none_or(|it| it.0 != *actor);
        let sleeper = Some(self.rng.usize(..5 * ACTORS)).filter(|it| *it < ACTORS).filter(spared);
        if let Some(sleeper) = sleeper {
            thread::sleep(delay / 2);
            self.stop(sleeper)?;
        }
        if let Some((actor, Fate::Kill)) = victim {
            thread::sleep(delay.saturating_sub(started.elapsed()));
            self.cast.actor(actor).kill()?;
        }
        if let Some(sleeper) = sleeper {
            thread::sleep(self.a_while());
            self.cast.actor(sleeper).resume()?;
        }
        if let Some((actor, _)) = exec {
            let name = format!("/proc/{}/comm", self.cast.actor(actor).pid());
            eventually(
                "it has called exec",
                || Ok(fs::read_to_string(&name)?.trim() == SUCCESSOR),
            )?;
        }

        let mut reports = Reports::new();
        collect(playing.into_iter().filter(|it| spared(&it.0)).map(|it| it.1), &mut reports)?;
        if victim.is_none() && sleeper.is_none() {
            self.pace = (3 * self.pace + started.elapsed()) / 4;
        }
        Ok((jobs, reports))
    }

    /// A round in which one actor sends its last messages and ends normally, while the others use
    /// its memory. Its receivers may be stopped until it has gone.
    fn see_off(&mut self, leaver: usize, fate: Fate) -> Outcome<(Vec<Job>, Reports)> {
        let jobs = self.deal(Some(leaver));
        let farewells = || jobs.iter().filter(|job| job.plot == Plot::LastMessages);
        let tasks = self.tasks(&jobs)?;
        let stops = self.rng.u8(..4) > 0;
        let sleepers = BTreeSet::from_iter(farewells().map(|job| job.to.0).filter(|_| stops));
        sleepers.iter().try_for_each(|&sleeper| self.stop(sleeper))?;
        let mut playing = self.start(tasks, None)?;
        let mut reports = Reports::new();
        collect(playing.remove(&leaver), &mut reports)?;

        let (mut receives, mut all_sent) = (Tasks::default(), true);
        for job in farewells() {
            let sends = &reports[&job.from].results;
            self.assign(&mut receives, job, (job.to, job.from), Role::ReceiveLast(sends.len()));
            all_sent &= sends.iter().all(Result::is_ok);
        }
        let mut peer = self.cast.actors.remove(&leaver).expect("it has been started");
        if fate == Fate::Exit {
            let _unanswered: Reply<()> = peer.start((), |_, ()| process::exit(0))?;
        }
        thread::scope(|scope| {
            // This lets it drop its state if it still runs, and waits for a clean exit.
            let leaving = scope.spawn(|| drop(peer));
            let until = Instant::now() + if self.rng.u8(..32) == 0 { LONG_STOP } else { STOP };
            while stops && !leaving.is_finished() && Instant::now() < until {
                thread::sleep(Duration::from_millis(1));
            }
            sleepers.iter().try_for_each(|&sleeper| self.cast.actor(sleeper).resume())?;
            // A send that is still open may keep it until that is received.
            if self.rng.bool() && all_sent {
                leaving.join().expect("dropping a peer does not panic");
            }
            collect(playing.into_values(), &mut reports)?;
            collect(self.start(receives, None)?.into_values(), &mut reports)
        })?;
        Ok((jobs, reports))
    }
}

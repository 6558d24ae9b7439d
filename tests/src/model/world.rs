//! Gives each round's jobs to the actors, and stops or ends one of them meanwhile.
//!
//! A buffer takes part in one job of a round, so the jobs run at once and yet have one right
//! result.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, process, thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use ferrolane_harness::{INTERFACE, Outcome, Reply, SECOND_INTERFACE, eventually, rng, warnings};

use super::{
    actor::{Actor, Report, Role, SUCCESSOR, Task},
    checker::{Checker, Counts},
    child::Child,
    cluster::{ACTORS, Cluster, Place, Setup, pick},
    talk::ReceiveMode,
};

/// The first two actors are seldom the victim, so that some connections grow old.
const VICTIMS: [usize; 16] = [0, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3];
/// How long receivers stay stopped unless their sender has exited by then, as it may refuse to.
const STOP: Duration = Duration::from_millis(100);
/// Once in a while they stay so for longer than an exiting worker waits for its peers.
const LONG_STOP: Duration = Duration::from_millis(1500);

const CUTS: &str = "links cut";
/// The longest that an actor has no link at all.
const LONGEST_OUTAGE: Duration = Duration::from_millis(600);

/// How a round's victim ends.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Ending {
    Kill,
    Exec,
    /// It calls `exit` with its worker alive.
    Exit,
    DropAndExit,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Scenario {
    Access,
    AccessWhileRevoked,
    Messages(ReceiveMode),
    Signals,
    Fork(Child),
    /// The sender exits, and only then does the receiver look for its messages.
    LastMessages,
}

#[derive(Debug)]
pub(super) struct Job {
    pub scenario: Scenario,
    pub from: Place,
    pub to: Place,
    pub seed: u64,
    pub lens: (usize, usize),
}

type Tasks = [Vec<Task>; ACTORS];
type Reports = BTreeMap<Place, Report>;

/// The tasks that one actor is running.
struct Running {
    places: Vec<Place>,
    reply: Reply<Vec<Report>>,
}

fn collect(running: impl IntoIterator<Item = Running>, reports: &mut Reports) -> Outcome {
    for Running { places, reply } in running {
        reports.extend(places.into_iter().zip(reply.wait()?));
    }
    Ok(())
}

pub(super) struct World {
    rng: Rng,
    cluster: Cluster,
    /// About how long the tasks of a round take, so that a victim ends amid them on any machine.
    pace: Duration,
    pub counts: Counts,
}

impl World {
    pub(super) fn new(setup: Setup) -> Outcome<Self> {
        warnings::allow("falls back to");
        if setup.cuts_links {
            warnings::allow("its work moves to the others");
        }
        let (cluster, pace) = (Cluster::new(setup)?, Duration::from_millis(10));
        Ok(Self { rng: rng(), cluster, pace, counts: Counts::default() })
    }

    /// With an ending, one actor ends that way during the round, and is replaced afterwards.
    pub(super) fn run_round(&mut self, ending: Option<Ending>) -> Outcome {
        let victim = ending.map(|ending| (pick(&mut self.rng, &VICTIMS), ending));
        println!("the victim is {victim:?}");
        let (jobs, mut reports) = match victim {
            Some((exiting, ending @ (Ending::Exit | Ending::DropAndExit))) => {
                self.run_exit_round(exiting, ending)?
            }
            _ => self.run_tasks(victim)?,
        };
        let mut checker = Checker { cluster: &mut self.cluster, counts: &mut self.counts, victim };
        checker.round(&jobs, &mut reports)?;
        let Some((actor, ending)) = victim else { return Ok(()) };
        if ending == Ending::Exec {
            // Not before, since the revocations must end while its process lives.
            self.cluster.actor(actor).kill()?;
        }
        self.cluster.start(actor)
    }

    fn scenario(&mut self, within_one_actor: bool) -> Scenario {
        // An injected error in a request that nobody reads would leave the outcome open.
        let sound = !self.cluster.setup.faulty;
        match self.rng.u8(..32) {
            0..3 => Scenario::AccessWhileRevoked,
            3..8 => Scenario::Messages(ReceiveMode::Wait),
            8..11 if sound => Scenario::Messages(ReceiveMode::TimeOut),
            11 if sound => Scenario::Messages(ReceiveMode::Detach),
            12..14 if sound => Scenario::Signals,
            14..16 if !within_one_actor => Scenario::Fork(pick(
                &mut self.rng,
                &[Child::LivesOn, Child::Writes, Child::Writes, Child::Exits],
            )),
            _ => Scenario::Access,
        }
    }

    /// An actor that is `exiting` gets no task that waits for a peer.
    fn make_jobs(&mut self, exiting: Option<usize>) -> Vec<Job> {
        let mut places = Vec::from_iter(self.cluster.keys.keys().copied());
        self.rng.shuffle(&mut places);
        let job = |&[mut from, mut to]: &[Place; 2]| {
            if Some(to.0) == exiting && self.rng.bool() {
                (from, to) = (to, from);
            }
            let scenario = match [from.0, to.0].map(|actor| Some(actor) == exiting) {
                [true, true] => return None,
                [true, false] => Scenario::LastMessages,
                [false, true] => Scenario::Access,
                [false, false] => self.scenario(from.0 == to.0),
            };
            let lens = (self.cluster.images[&from].len(), self.cluster.images[&to].len());
            Some(Job { scenario, from, to, seed: self.rng.u64(..), lens })
        };
        places.as_chunks().0.iter().filter_map(job).inspect(|job| println!("{job:?}")).collect()
    }

    fn assign(&self, tasks: &mut Tasks, job: &Job, (own, peer): (Place, Place), role: Role) {
        let (key, &Job { seed, lens, .. }) = (self.cluster.keys[&peer], job);
        tasks[own.0].push(Task { role, slot: own.1, peer, key, seed, lens });
    }

    fn tasks(&mut self, jobs: &[Job]) -> Outcome<Tasks> {
        let mut tasks = Tasks::default();
        for job @ &Job { scenario, from, to, .. } in jobs {
            let (first, second) = match scenario {
                Scenario::Access => (Role::Access, None),
                Scenario::AccessWhileRevoked => (Role::Access, Some(Role::Revoke)),
                Scenario::Messages(mode) => (Role::Send(mode), Some(Role::Receive(mode))),
                Scenario::Signals => {
                    let key = self.cluster.actor(to.0).call(to.1, Actor::new_signal)?;
                    (Role::Raise(key), Some(Role::AwaitSignals))
                }
                Scenario::Fork(child) => (Role::Fork(child), Some(Role::RevokeAfterFork)),
                Scenario::LastMessages => (Role::SendLast, None),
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
    ) -> Outcome<BTreeMap<usize, Running>> {
        let mut running = BTreeMap::new();
        for (&actor, peer) in &mut self.cluster.actors {
            let tasks = std::mem::take(&mut tasks[actor]);
            let places = tasks.iter().map(|task| (actor, task.slot)).collect();
            let exec = exec.filter(|it| it.0 == actor).map(|it| it.1);
            running.insert(
                actor,
                Running { places, reply: peer.start((tasks, exec), Actor::run_tasks)? },
            );
        }
        Ok(running)
    }

    /// A random part of the time that tasks take.
    fn a_while(&mut self) -> Duration {
        self.pace.mul_f64(self.rng.f64().powi(2))
    }

    fn stop(&mut self, actor: usize) -> Outcome {
        println!("actor {actor} is stopped");
        self.counts.add("stops", 1);
        self.cluster.actor(actor).stop()
    }

    /// Cuts one network at some actors, and returns those cuts. So the tasks can end only by moving to
    /// the other network, which one actor may lose for a while too.
    fn cut_links(&mut self, delay: Duration) -> Outcome<Vec<(usize, &'static str)>> {
        let (mut links, mut actors) = ([INTERFACE, SECOND_INTERFACE], Vec::from_iter(0..ACTORS));
        self.rng.shuffle(&mut links);
        self.rng.shuffle(&mut actors);
        actors.truncate(self.rng.usize(1..ACTORS));
        thread::sleep(delay);
        actors.iter().try_for_each(|&actor| self.cluster.set_link(actor, links[0], "down"))?;
        self.counts.add(CUTS, actors.len() as u64);
        if self.rng.u8(..4) == 0 {
            self.cluster.set_link(actors[0], links[1], "down")?;
            thread::sleep(LONGEST_OUTAGE.mul_f64(self.rng.f64()));
            self.cluster.set_link(actors[0], links[1], "up")?;
            self.counts.add("times with no link", 1);
        }
        Ok(actors.into_iter().map(|actor| (actor, links[0])).collect())
    }

    pub(super) fn cuts(&self) -> u64 {
        self.counts.0.get(CUTS).copied().unwrap_or(0)
    }

    fn run_tasks(&mut self, victim: Option<(usize, Ending)>) -> Outcome<(Vec<Job>, Reports)> {
        let (jobs, delay) = (self.make_jobs(None), self.a_while());
        let (tasks, started) = (self.tasks(&jobs)?, Instant::now());
        let exec = victim.filter(|it| it.1 == Ending::Exec).map(|it| (it.0, delay));
        let running = self.start(tasks, exec)?;
        let cuts = match victim.is_none() && self.cluster.setup.cuts_links {
            true => self.cut_links(delay)?,
            false => Vec::new(),
        };

        let spared = |actor: &usize| victim.is_none_or(|it| it.0 != *actor);
        let stopped = Some(self.rng.usize(..5 * ACTORS)).filter(|it| *it < ACTORS).filter(spared);
        if let Some(stopped) = stopped {
            thread::sleep(delay / 2);
            self.stop(stopped)?;
        }
        if let Some((actor, Ending::Kill)) = victim {
            thread::sleep(delay.saturating_sub(started.elapsed()));
            self.cluster.actor(actor).kill()?;
        }
        if let Some(stopped) = stopped {
            thread::sleep(self.a_while());
            self.cluster.actor(stopped).resume()?;
        }
        if let Some((actor, _)) = exec {
            let name = format!("/proc/{}/comm", self.cluster.actor(actor).pid());
            eventually(
                "it has called exec",
                || Ok(fs::read_to_string(&name)?.trim() == SUCCESSOR),
            )?;
        }

        let mut reports = Reports::new();
        collect(running.into_iter().filter(|it| spared(&it.0)).map(|it| it.1), &mut reports)?;
        cuts.iter().try_for_each(|&(actor, link)| self.cluster.set_link(actor, link, "up"))?;
        if victim.is_none() && stopped.is_none() && cuts.is_empty() {
            self.pace = (3 * self.pace + started.elapsed()) / 4;
        }
        Ok((jobs, reports))
    }

    /// A round in which one actor sends its last messages and ends normally, while the others use
    /// its memory. Its receivers may be stopped until it has gone.
    fn run_exit_round(&mut self, exiting: usize, ending: Ending) -> Outcome<(Vec<Job>, Reports)> {
        let jobs = self.make_jobs(Some(exiting));
        let last_messages = || jobs.iter().filter(|job| job.scenario == Scenario::LastMessages);
        let tasks = self.tasks(&jobs)?;
        let stops = self.rng.u8(..4) > 0;
        let stopped_actors =
            BTreeSet::from_iter(last_messages().map(|job| job.to.0).filter(|_| stops));
        stopped_actors.iter().try_for_each(|&stopped| self.stop(stopped))?;
        let mut running = self.start(tasks, None)?;
        let mut reports = Reports::new();
        collect(running.remove(&exiting), &mut reports)?;

        let (mut receives, mut all_sent) = (Tasks::default(), true);
        for job in last_messages() {
            let sends = &reports[&job.from].results;
            self.assign(&mut receives, job, (job.to, job.from), Role::ReceiveLast(sends.len()));
            all_sent &= sends.iter().all(Result::is_ok);
        }
        let mut peer = self.cluster.actors.remove(&exiting).expect("it has been started");
        if ending == Ending::Exit {
            let _unanswered: Reply<()> = peer.start((), |_, ()| process::exit(0))?;
        }
        thread::scope(|scope| {
            // This lets it drop its state if it still runs, and waits for a clean exit.
            let leaving = scope.spawn(|| drop(peer));
            let until = Instant::now() + if self.rng.u8(..32) == 0 { LONG_STOP } else { STOP };
            while stops && !leaving.is_finished() && Instant::now() < until {
                thread::sleep(Duration::from_millis(1));
            }
            stopped_actors.iter().try_for_each(|&stopped| self.cluster.actor(stopped).resume())?;
            // A send that is still open may keep it until that is received.
            if self.rng.bool() && all_sent {
                leaving.join().expect("dropping a peer does not panic");
            }
            collect(running.into_values(), &mut reports)?;
            collect(self.start(receives, None)?.into_values(), &mut reports)
        })?;
        Ok((jobs, reports))
    }
}

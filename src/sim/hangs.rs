//! Jobs of blocking collectives under the production rules, with slow steps, late heartbeats and one fault.
//! The model runs the collectives itself, so it knows who is to blame, and when the job may be ended.
//!
//! `SIMULATION_SEEDS=7..8 cargo test --lib hangs_are` replays one run exactly.

use std::collections::BTreeSet;
use std::time::Duration;

use rand::{RngExt, SeedableRng};

use super::workload::{one_in, pick};
use super::{Promise, Random, chosen_seeds, config, ensure, hello, layout, ms, run_seeds};
use crate::budget::Payload;
use crate::cluster::task::TaskId;
use crate::error::{Code, Error};
use crate::protocol::progress::{Position, Progress, Unfinished};
use crate::protocol::{Heartbeat, Request};
use crate::state::{CallId, Config, Event, Input, State, Time};

const TURN: Duration = Duration::from_millis(250);
const STEPS: usize = 12;
/// The script's own timeout, which is longer than all slow steps together.
const TIMEOUT: Duration = Duration::from_secs(90);
/// A hang is reported within this time, unless the job has had such waits before.
const PROMPTLY: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    None,
    /// The sick task never enters the step.
    Stuck,
    /// It enters another kind of collective.
    Mismatch,
    /// All enter, and it never finishes.
    Network,
}

/// What the library tells of its collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Library {
    Entries,
    Unfinished,
    Both,
}

#[derive(Clone, Default)]
struct Task {
    /// The next step, or the one that it is inside.
    step: usize,
    is_inside: bool,
    busy_until: Time,
    entered: Time,
    next_heartbeat: Time,
}

struct World {
    random: Random,
    state: State,
    now: Time,
    /// The first has every task.
    groups: Vec<Vec<usize>>,
    /// The group of each step.
    steps: Vec<usize>,
    tasks: Vec<Task>,
    library: Library,
    fault: Fault,
    sick: usize,
    sick_step: usize,
    /// The tasks that have had a slow step.
    slow: BTreeSet<usize>,
    reports: Vec<(Time, String)>,
    failure: Option<Error>,
}

impl World {
    fn new(seed: u64) -> World {
        let mut random = Random::seed_from_u64(seed);
        let size = random.random_range(3..7);
        let mut groups = vec![Vec::from_iter(0..size)];
        groups.extend((0..size).map(|first| vec![first, (first + 1) % size]));
        let mut steps = Vec::from_iter((0..STEPS).map(|_| random.random_range(0..groups.len())));
        steps.push(0);
        let fault = pick(
            &mut random,
            &[Fault::None, Fault::Stuck, Fault::Mismatch, Fault::Network],
        );
        let sick_step = random.random_range(0..STEPS);
        // Of two tasks in different collectives, nothing says which is wrong.
        if fault == Fault::Mismatch {
            steps[sick_step] = 0;
        }
        let config = Config {
            heartbeat_timeout: Duration::from_secs(10),
            ..config(layout(&[("worker", size)]))
        };
        World {
            state: State::new(config),
            now: Time::ZERO,
            sick: pick(&mut random, &groups[steps[sick_step]]),
            library: pick(
                &mut random,
                &[Library::Entries, Library::Unfinished, Library::Both],
            ),
            tasks: vec![Task::default(); size],
            slow: BTreeSet::new(),
            reports: Vec::new(),
            failure: None,
            random,
            groups,
            steps,
            fault,
            sick_step,
        }
    }

    fn apply(&mut self, input: Input) {
        for event in self.state.apply(self.now, input).events {
            match event {
                Event::Hang(words) => self.reports.push((self.now, words)),
                Event::Ended(Err(cause)) => self.failure = Some(cause),
                _ => {}
            }
        }
    }

    fn join(&mut self, rank: usize) {
        let client = rank as u64 + 1;
        let hello = hello(client, Some(TaskId::new("worker", rank)));
        self.apply(Input::Attach {
            hello,
            reached_at: None,
        });
        self.apply(Input::Request {
            call: CallId { client, slot: 0 },
            sequence: 1,
            request: Request::Join {
                host: "h".into(),
                pid: 1,
                stated: None,
                timeout: TIMEOUT,
            },
            payload: Ok(Payload::new(Vec::new(), self.state.budget())),
        });
    }

    fn has_entered(&self, rank: usize, step: usize) -> bool {
        self.tasks[rank].step + usize::from(self.tasks[rank].is_inside) > step
    }

    fn act(&mut self, rank: usize) {
        let Task {
            step,
            is_inside,
            busy_until,
            ..
        } = self.tasks[rank];
        let Some(members) = self.steps.get(step).map(|group| &self.groups[*group]) else {
            return;
        };
        let is_faulty = self.fault != Fault::None && step == self.sick_step;
        if !members.contains(&rank) {
            self.tasks[rank].step += 1;
        } else if !is_inside {
            let is_stuck = is_faulty && self.fault == Fault::Stuck && rank == self.sick;
            if self.now >= busy_until && !is_stuck {
                (self.tasks[rank].is_inside, self.tasks[rank].entered) = (true, self.now);
            }
        } else if !is_faulty && members.iter().all(|it| self.has_entered(*it, step)) {
            let is_slow =
                self.slow.len() < 2 && one_in(&mut self.random, 30) && self.slow.insert(rank);
            let task = &mut self.tasks[rank];
            (task.step, task.is_inside) = (step + 1, false);
            task.busy_until = self.now + ms(if is_slow { 20_000 } else { 100 });
        }
    }

    fn heartbeat(&self, rank: usize) -> Heartbeat {
        let (task, mut heartbeat) = (&self.tasks[rank], Heartbeat::default());
        let (mut positions, age) = (Vec::new(), self.now - task.entered);
        for group in (0..self.groups.len()).filter(|it| self.groups[*it].contains(&rank)) {
            let is_own = |step: &usize| self.steps[*step] == group && self.has_entered(rank, *step);
            let entered = Vec::from_iter((0..self.steps.len()).filter(is_own));
            let is_wrong = self.fault == Fault::Mismatch
                && rank == self.sick
                && entered.last() == Some(&self.sick_step);
            let operation = if is_wrong { "broadcast" } else { "all-reduce" }.to_owned();
            let is_unfinished = entered.last() == Some(&task.step) && age > ms(2000);
            let (group, number) = (group as u64, entered.len() as u64);
            if is_unfinished && self.library != Library::Entries {
                let operation = operation.clone();
                heartbeat.unfinished.push(Unfinished {
                    group,
                    number,
                    operation,
                });
            }
            let (count, operation) = match self.library == Library::Unfinished || number == 0 {
                true => (0, String::new()),
                false => (number, operation),
            };
            positions.push(Position {
                group,
                count,
                operation,
                source: None,
            });
        }
        heartbeat.progress = Some(Progress { positions, age });
        if task.is_inside && age >= TIMEOUT {
            heartbeat.report = Some((Code::Unknown, "collective operation timeout".into()));
        }
        heartbeat
    }

    fn run(&mut self) {
        (0..self.tasks.len()).for_each(|rank| self.join(rank));
        while self.failure.is_none() && self.tasks.iter().any(|it| it.step < self.steps.len()) {
            ensure!(Promise::Liveness, self.now < TIMEOUT * 3, "the job hangs");
            self.now += TURN;
            for rank in 0..self.tasks.len() {
                self.act(rank);
                if self.now >= self.tasks[rank].next_heartbeat {
                    self.tasks[rank].next_heartbeat =
                        self.now + ms(self.random.random_range(1500..2500));
                    let (client, heartbeat) = (rank as u64 + 1, self.heartbeat(rank));
                    self.apply(Input::Heartbeat {
                        client,
                        attempt: 0,
                        heartbeat,
                    });
                }
            }
            self.apply(Input::Tick);
        }
    }

    fn check(&self) {
        let World {
            fault,
            library,
            sick,
            ..
        } = *self;
        let names = |words: &str, rank: usize| words.starts_with(&format!("worker:{rank} "));
        let is_unfinished =
            |words: &str| fault == Fault::Network && words.contains("none has finished");
        // Entries alone cannot tell a network's fault from a hang just after the collective.
        if (fault, library) == (Fault::Network, Library::Entries) {
            return;
        }
        let is_about_fault = |words: &str| match fault {
            Fault::None => false,
            Fault::Stuck | Fault::Mismatch => names(words, sick),
            Fault::Network => is_unfinished(words),
        };
        for (_, words) in &self.reports {
            let is_true = is_about_fault(words) || self.slow.iter().any(|it| names(words, *it));
            ensure!(
                Promise::RootCause,
                is_true,
                "with {fault:?} of {sick} and {library:?}: {words}"
            );
        }
        let Some(cause) = &self.failure else {
            return ensure!(
                Promise::RootCause,
                fault == Fault::None,
                "{fault:?} was not noticed"
            );
        };
        ensure!(
            Promise::RootCause,
            is_about_fault(cause.message()),
            "with {fault:?} of {sick} and {library:?}: {cause}"
        );
        let waiting = self
            .tasks
            .iter()
            .filter(|it| it.is_inside)
            .map(|it| it.entered);
        let (first, last) = (waiting.clone().min().unwrap(), waiting.max().unwrap());
        if fault == Fault::Mismatch && library != Library::Entries {
            return ensure!(
                Promise::Liveness,
                self.now <= last + PROMPTLY,
                "the deadlock went on"
            );
        }
        ensure!(
            Promise::RootCause,
            self.now >= first + TIMEOUT,
            "it was ended early: {cause}"
        );
        let is_told = self.reports.iter().any(|(at, _)| *at <= last + PROMPTLY);
        ensure!(
            Promise::Liveness,
            is_told,
            "{fault:?} was not reported in time"
        );
    }
}

#[test]
fn hangs_are_laid_to_their_cause_and_end_no_healthy_job() {
    let (seeds, mut reached) = (chosen_seeds(), BTreeSet::new());
    run_seeds(&seeds, |seed| {
        let mut world = World::new(seed);
        world.run();
        world.check();
        reached.insert((world.fault, world.library, world.slow.is_empty()));
    });
    assert!(seeds.len() < 200 || reached.len() >= 22, "{reached:?}");
}

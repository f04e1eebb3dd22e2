//! One task's process. An agent joins, takes a lock and a number, passes a barrier in each step, and shuts down.

use std::time::Duration;

use rand::RngExt;

use super::Surroundings;
use super::client::Client;
use crate::cluster::ranks::RankSet;
use crate::cluster::task::TaskId;
use crate::protocol::hosts::Placement;
use crate::protocol::{ClosingStage, Operation, Reply, Request, Scope};
use crate::sim::ms;
use crate::sim::workload::{one_in, pick};
use crate::state::Time;

const TIMEOUT: Duration = Duration::from_secs(60);
/// How long a program that is no agent takes to notice that a peer has died.
const NOTICE_DELAY: Duration = Duration::from_millis(200);

/// What the job's program does about a preemption notice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Habit {
    Stops,
    SavesAndGoesOn,
    Ignores,
    IsNoAgent,
}

#[derive(Clone, Copy, Debug)]
pub struct Program {
    pub habit: Habit,
    /// Its tasks are recoverable. They count their steps in the store, and wait for nobody.
    pub is_recoverable: bool,
}

/// How a process has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Finished,
    Checkpointed,
    HandedOver,
    Failed,
    Terminated,
}

pub struct Task {
    pub rank: usize,
    /// How many processes the task has had before this one in its generation.
    replacements: u64,
    placement: Placement,
    pub client: Option<Client>,
    step: u64,
    busy_until: Time,
    is_stopping: bool,
    dies_at: Option<Time>,
    /// It sends nothing, until it is ended.
    pub is_hung: bool,
    pub is_at_work: bool,
    /// Set once it is only to exit.
    outcome: Option<Exit>,
}

impl Task {
    pub fn start(
        around: &mut Surroundings,
        machine: usize,
        (rank, replacements): (usize, u64),
        placement: &Placement,
    ) -> Task {
        let client = (around.program.habit != Habit::IsNoAgent).then(|| {
            let mut client = Client::connect(around, machine, Some(TaskId::new("worker", rank)));
            let join = Request::Join {
                host: format!("n{machine}"),
                pid: 1,
                stated: None,
                timeout: TIMEOUT,
            };
            client.call(around, 0, join);
            client
        });
        let step = around
            .checker
            .first_step(placement.generation, around.saved_steps);
        Task {
            rank,
            replacements,
            placement: placement.clone(),
            client,
            step,
            busy_until: around.now,
            is_stopping: false,
            dies_at: None,
            is_hung: false,
            is_at_work: false,
            outcome: None,
        }
    }

    /// Ends the process from outside.
    pub fn kill(&mut self, around: &mut Surroundings, exit: Exit) {
        if let Some(client) = self.client.take() {
            client.close(around);
        }
        around
            .checker
            .task_died(around.now, self.placement.generation);
        self.outcome = Some(exit);
        self.busy_until = around.now;
    }

    /// Sends it a fatal signal. A process with much memory, or one in a driver, takes a while to go.
    pub fn terminate(&mut self, around: &mut Surroundings) {
        let delay = ms(pick(&mut around.random, &[0, 40, 300, 1200]));
        self.dies_at.get_or_insert(around.now + delay);
    }

    /// Returns how it has ended, once it has.
    pub fn act(&mut self, around: &mut Surroundings) -> Option<Exit> {
        if self.outcome.is_none() && self.dies_at.is_some_and(|at| at <= around.now) {
            self.kill(around, Exit::Terminated);
        }
        if self.outcome.is_some() {
            return self.outcome.filter(|_| around.now >= self.busy_until);
        }
        around
            .checker
            .task_runs(self.placement.generation, self.rank, self.replacements);
        if self.dies_at.is_some() || self.is_hung {
            return None;
        }
        self.outcome = match self.client {
            Some(_) => self.act_as_agent(around),
            None => self.act_alone(around),
        };
        if self.outcome.is_some() {
            self.busy_until = around.now + ms(around.random.random_range(0..200));
            if let Some(client) = self.client.take() {
                client.say_goodbye(around);
            }
        }
        None
    }

    fn act_alone(&mut self, around: &mut Surroundings) -> Option<Exit> {
        let death = around.checker.first_death(self.placement.generation);
        if death.is_some_and(|at| at + NOTICE_DELAY <= around.now) {
            return Some(Exit::Failed);
        }
        if around.now >= self.busy_until {
            self.step += 1;
            self.busy_until = around.now + ms(200);
        }
        (self.step > around.steps).then_some(Exit::Finished)
    }

    fn act_as_agent(&mut self, around: &mut Surroundings) -> Option<Exit> {
        let client = self.client.as_mut()?;
        match client.poll(around) {
            Some((_, Err(_))) => return Some(Exit::Failed),
            Some((Request::Shutdown, _)) if self.step == around.steps => {
                return Some(Exit::Finished);
            }
            Some((Request::Shutdown, _)) => return Some(Exit::Checkpointed),
            Some((Request::Closing { .. }, _)) => {
                client.call(around, 0, Request::Shutdown);
            }
            Some((Request::HandOver, _)) => return Some(Exit::HandedOver),
            Some((Request::Join { .. }, Ok(answer))) => {
                if let Reply::Joined(joined) = answer.reply() {
                    around.checker.task_joined(&self.placement, joined);
                }
                self.is_at_work = true;
                let ticket = client.lease.take_ticket()?;
                let (name, host, pid, timeout) = ("start".into(), "any".into(), 1, TIMEOUT);
                client.call(
                    around,
                    0,
                    Request::Lock {
                        name,
                        ticket,
                        host,
                        pid,
                        timeout,
                    },
                );
            }
            Some((Request::Lock { .. }, Ok(answer))) => {
                around.checker.lock_granted(answer.reply());
                let (key, amount) = ("started".into(), 1);
                client.call(around, 0, Request::Increment { key, amount });
            }
            Some((Request::Increment { .. }, Ok(answer))) => {
                around
                    .checker
                    .start_counted(&self.placement, answer.reply());
                client.lease.give_up_all();
                client.send_heartbeat(around);
            }
            Some((_, Ok(_))) => {
                self.step += 1;
                self.busy_until = around.now + ms(around.random.random_range(50..200));
            }
            None if client.failure.is_some() => return Some(Exit::Failed),
            None => {}
        }
        if !client.is_free(0) || around.now < self.busy_until {
            return None;
        }
        let habit = around.program.habit;
        if self.step < around.steps
            && habit != Habit::Ignores
            && client.sync_points.pass(self.step)?
        {
            client.send_heartbeat(around);
            around.saved_steps = self.step;
            around
                .checker
                .task_saved(self.placement.generation, self.step + 1 == around.steps);
            self.is_stopping = habit == Habit::Stops;
        }
        let request = match self.is_stopping || self.step == around.steps {
            true => Request::Closing {
                stage: pick(
                    &mut around.random,
                    &[ClosingStage::Exiting, ClosingStage::Failing],
                ),
                why: String::new(),
            },
            false if around.program.is_recoverable && one_in(&mut around.random, 40) => {
                Request::HandOver
            }
            false if around.program.is_recoverable => Request::TryGet {
                key: "started".into(),
            },
            false => Request::Round {
                scope: Scope::Reusable,
                name: "step".into(),
                members: RankSet::default(),
                operation: Operation::Barrier,
                timeout: TIMEOUT,
            },
        };
        self.is_at_work = !matches!(request, Request::Closing { .. } | Request::HandOver);
        client.call(around, 0, request);
        None
    }
}

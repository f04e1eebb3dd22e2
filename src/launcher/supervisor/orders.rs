//! Carrying out the coordinator's orders.

use std::time::Duration;

use rustix::process::Signal;

use super::{Asked, End, Lease, Supervisor};
use crate::cluster::layout::show_jobs;
use crate::hosts::{Demand, Failure, Order, Placement, Report, TaskOrder};
use crate::launcher::guard::Message;
use crate::launcher::ready_check::ReadyCheck;
use crate::launcher::summary::{self, restart_count};
use crate::launcher::tasks::Tasks;
use crate::launcher::torch::Torch;
use crate::output::console::{Progress, say};
use crate::protocol::backoff::describe_pause;

/// A wait that is over sooner is not worth its note.
const NOTE_DELAY: Duration = Duration::from_millis(500);
/// The root cause is said when the tasks have stopped, unless that takes longer than this.
const STOP_NOTE_DELAY: Duration = Duration::from_secs(3);

impl Supervisor {
    pub(super) fn handle_order(&mut self, order: Order) -> Option<End> {
        let now = self.clock.read();
        self.note = None;
        self.held_order = None;
        self.warming.note_order(now, &order);
        match order {
            // The job may have gone on without this host since it was given.
            Order::RunTasks { .. } if self.renew_lease().is_err() || self.lease != Lease::Valid => {
                self.held_order = Some(order);
            }
            Order::Wait {
                roll_call,
                failure,
                note,
            } => {
                self.note = note.map(|note| (note, now + NOTE_DELAY));
                // This is another wait, so a line about the last must not hold back its own.
                self.progress = Progress::default();
                let pause = failure.map_or(Duration::ZERO, |it| self.note_restart(now, &it));
                self.answer_roll_call(roll_call, now + pause);
            }
            Order::RunTasks {
                placement,
                jobs,
                tasks,
                has_notice,
            } => {
                if self.tasks_of(placement.generation).is_none() {
                    self.begin_generation(placement, &jobs, &tasks);
                }
                self.run_tasks(tasks);
                if let Some(tasks) = self.tasks.as_mut().filter(|_| has_notice) {
                    tasks.start_grace(self.clock.read());
                }
            }
            Order::Stop {
                generation,
                cause,
                restarts,
                interrupts,
            } => {
                self.failed_at.get_or_insert(now);
                for local_rank in 0..self.setup.enlister.offer.tasks {
                    self.distrust_warm_start(now, local_rank);
                }
                self.note = Some((
                    format!("the tasks are stopping, after {cause}"),
                    now + STOP_NOTE_DELAY,
                ));
                let signal = match self.asked {
                    Asked::Interruption(signal) => signal,
                    _ => Signal::INT,
                };
                let own_program = self.setup.spawner.own_program().to_owned();
                if let Some(tasks) = self.tasks_of(generation) {
                    tasks.interrupt(now, interrupts, signal);
                    tasks.stop(now, &cause, restarts, &own_program);
                } else {
                    let output = Vec::new();
                    self.connection
                        .report(Report::Stopped { generation, output });
                }
            }
            Order::Exit {
                status,
                failure,
                note,
            } => {
                return Some(End {
                    status,
                    failure,
                    note,
                });
            }
            // That is for a host which offers only a number of tasks.
            Order::Run { .. } => {}
        }
        None
    }

    fn tasks_of(&mut self, generation: u64) -> Option<&mut Tasks> {
        self.tasks
            .as_mut()
            .filter(|tasks| tasks.generation() == generation)
    }

    /// Says why the job restarts, and returns how long it should wait first.
    fn note_restart(&mut self, now: Duration, failure: &Failure) -> Duration {
        self.log_failure(failure);
        let cause = summary::introduce(failure, self.has_shown_culprit(failure));
        let count = restart_count(failure.restarts, self.policy().max_restarts);
        say(&format!("{count}, after {cause}"));
        let failed_at = self.failed_at.take().unwrap_or(now);
        let pause = self.backoff.pause(failed_at);
        if !pause.is_zero() {
            say(&describe_pause(pause));
            self.connection.report(Report::BacksOff { pause });
        }
        pause
    }

    fn answer_roll_call(&mut self, roll_call: u64, not_before: Duration) {
        if self
            .ready_check
            .as_ref()
            .is_none_or(|it| it.roll_call() != roll_call)
        {
            self.cancel_ready_check();
            let (check, limit) = (self.setup.check.clone(), self.policy().connect_timeout);
            self.ready_check = Some(ReadyCheck::new(roll_call, not_before, check, limit));
        }
    }

    fn begin_generation(
        &mut self,
        placement: Placement,
        jobs: &[(String, usize)],
        tasks: &[TaskOrder],
    ) {
        // It knows what it has warned of.
        let earlier_torch = self.tasks.as_mut().and_then(|tasks| tasks.torch.take());
        self.kill_processes();
        self.tell_reaper_of_host();
        self.last_note = None;
        self.failed_at = None;
        if !self.setup.is_standalone {
            let (generation, size) = (placement.generation, placement.world_size);
            let ranks = describe_ranks(tasks);
            log::info!("generation {generation}: this host runs {ranks} of {size}");
        }
        self.tasks = Some(self.new_tasks(placement, jobs, tasks.len(), earlier_torch));
        self.backoff.note_start(self.clock.read());
    }

    /// None has been started yet.
    pub(super) fn new_tasks(
        &self,
        placement: Placement,
        jobs: &[(String, usize)],
        count: usize,
        earlier_torch: Option<Torch>,
    ) -> Tasks {
        let policy = self.policy().clone();
        let mut variables = match &self.relay {
            Some(relay) => relay.variables.clone(),
            None => vec![(
                "COORDINATOR_ADDRESS",
                self.connection.host.coordinator_address().to_string(),
            )],
        };
        variables.push(("COORDINATOR_TASKS", show_jobs(jobs)));
        if let Some(status) = policy.preempt_status {
            variables.push(("COORDINATOR_PREEMPT_STATUS", status.to_string()));
        }
        let stop_grace = self.setup.stop_grace;
        variables.push(("COORDINATOR_STOP_GRACE", stop_grace.as_secs().to_string()));
        let (run_id, torchrun) = (self.setup.torch_run_id.clone(), self.setup.torchrun.clone());
        let new_torch = || Torch::new(policy.max_restarts, run_id, torchrun);
        let torch = self
            .runs_torch()
            .then(|| earlier_torch.unwrap_or_else(new_torch));
        Tasks::new(placement, policy, stop_grace, torch, variables, count)
    }

    /// The holder's coordinator would die with it, so its reaper would have nobody to tell.
    fn tell_reaper_of_host(&mut self) {
        if self.is_holder() {
            return;
        }
        let host = &self.connection.host;
        let address = match self.setup.relay_token {
            Some(_) => host.given_address(),
            None => host.coordinator_address().to_string(),
        };
        let host = host.id();
        self.setup
            .spawner
            .reaper
            .send(Message::Enlisted { host, address });
    }

    fn run_tasks(&mut self, orders: Vec<TaskOrder>) {
        for (local_rank, order) in orders.into_iter().enumerate() {
            // Many tasks take a while to start.
            if self.renew_lease().is_err() {
                return;
            }
            let now = self.clock.read();
            self.note_replacement(now, local_rank, &order);
            if let Some(tasks) = &mut self.tasks {
                tasks.obey(
                    now,
                    local_rank,
                    order,
                    &mut self.setup.spawner,
                    self.setup.standbys.as_mut(),
                );
            }
        }
    }

    /// Says why a task is replaced.
    fn note_replacement(&mut self, now: Duration, local_rank: usize, order: &TaskOrder) {
        let worker = self.tasks.as_ref().and_then(|it| it.worker(local_rank));
        let is_new = order.replacements > worker.map_or(0, |it| it.order.replacements);
        let task = &order.task;
        match &order.replaced_after {
            Some(cause) if is_new && order.demand != Demand::Nothing => {
                let count = restart_count(order.restarts, self.policy().max_restarts);
                say(&format!("{count}, of {task} alone, after {cause}"));
                self.distrust_warm_start(now, local_rank);
            }
            None if is_new && order.demand != Demand::Nothing => {
                say(&format!("{task} has handed over; starting its replacement"));
            }
            _ => {}
        }
    }
}

/// Such as `ranks 4 to 7`.
fn describe_ranks(tasks: &[TaskOrder]) -> String {
    let runs = tasks
        .chunk_by(|one, next| one.rank + 1 == next.rank)
        .map(|run| match run {
            [first, .., last] => format!("{} to {}", first.rank, last.rank),
            _ => run[0].rank.to_string(),
        });
    let noun = if tasks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", Vec::from_iter(runs).join(", "))
}

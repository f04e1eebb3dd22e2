//! This host's tasks in one generation. Times are by the supervisor's clock.

use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::process::Signal;

use super::Setup;
use super::link::Link;
use super::relay::HostRelay;
use crate::cli::commands::run::place::Place;
use crate::cli::commands::run::process::{
    Launcher, OUTPUT_LINGER, Output, Process, Variables, describe_exit, is_answer_to_sigterm,
};
use crate::cli::commands::run::torch::Torch;
use crate::cli::commands::run::worker::{KILL_GRACE, Start, TIME_TO_EXIT, Worker};
use crate::hosts::{ExitKind, Notice, Placement, Policy, Report};
use crate::output::console::say;
use crate::text::show_duration;
use crate::{Error, TaskId};

/// An order to stop that has yet to be answered.
struct Stop {
    /// The task that it blames, if that is one of these.
    culprit: Option<usize>,
    /// Until when that one's last lines are waited for, once no process is left.
    linger_end: Option<Duration>,
}

pub struct Tasks {
    place: Place,
    policy: Policy,
    torch: Option<Torch>,
    variables: Variables,
    workers: Vec<Worker>,
    /// When the grace after a notice ends.
    grace_end: Option<Duration>,
    has_overrun: bool,
    is_idle: bool,
    stop: Option<Stop>,
    interrupts: u8,
    reports: Vec<Report>,
}

impl Tasks {
    pub fn new(
        placement: &Placement,
        setup: &Setup,
        link: &Link,
        relay: Option<&HostRelay>,
    ) -> Tasks {
        let policy = link.policy().clone();
        let place = Place {
            generation: placement.generation,
            restarts: placement.restarts,
            host_rank: placement.host_rank,
            hosts: placement.hosts,
            first_rank: placement.first_rank,
            local_size: setup.door.offer.tasks,
            world_size: placement.world_size,
            master: SocketAddr::new(placement.first_ip, placement.first_port),
        };
        let mut variables = match relay {
            Some(relay) => relay.variables.clone(),
            None => vec![("COORDINATOR_ADDRESS", link.address().to_string())],
        };
        variables.push(("COORDINATOR_TASKS", place.world_size.to_string()));
        if let Some(status) = policy.preempt_status {
            variables.push(("COORDINATOR_PREEMPT_STATUS", status.to_string()));
        }
        // This is torchrun's own word for a job without an id.
        let run_id = if setup.run_id.is_empty() {
            "none"
        } else {
            &setup.run_id
        };
        let is_torch = setup.torch || policy.torch;
        let ranks = place.first_rank..place.first_rank + place.local_size;
        Tasks {
            torch: is_torch.then(|| Torch::new(policy.max_restarts, run_id.to_owned())),
            workers: ranks
                .map(|rank| Worker::new(TaskId::new("worker", rank), false))
                .collect(),
            place,
            policy,
            variables,
            grace_end: None,
            has_overrun: false,
            is_idle: false,
            stop: None,
            interrupts: 0,
            reports: Vec::new(),
        }
    }

    pub fn generation(&self) -> u64 {
        self.place.generation
    }

    pub fn has_processes(&self) -> bool {
        self.workers.iter().any(|worker| worker.group().is_some())
    }

    /// Whether only the culprit's last lines are missing, which take a moment and which no signal announces.
    pub fn is_about_to_report(&self) -> bool {
        self.stop.is_some() && self.is_idle
    }

    pub fn unkillable(&self) -> Option<&TaskId> {
        let mut workers = self.workers.iter();
        workers
            .find(|worker| worker.outlives_sigkill())
            .map(|worker| &worker.task)
    }

    /// Returns false if it could not, which fails the generation.
    pub fn start(&mut self, local_rank: usize, launcher: &mut Launcher) -> bool {
        let mut variables = self.variables.clone();
        if let Some(torch) = &self.torch {
            variables.extend(torch.variables(&self.place, local_rank));
        }
        let worker = &mut self.workers[local_rank];
        match launcher.start(&worker.task, &self.place, local_rank, variables) {
            Ok(process) => {
                worker.adopt(process, Start::WithTheOthers);
                true
            }
            Err(cause) => {
                self.report_exit(
                    local_rank,
                    format!("could not be started: {cause}"),
                    ExitKind::Failed,
                );
                false
            }
        }
    }

    fn report_exit(&mut self, local_rank: usize, how: String, kind: ExitKind) {
        self.reports.push(Report::Exited {
            generation: self.place.generation,
            rank: self.place.first_rank + local_rank,
            how,
            kind,
        });
    }

    /// Takes the end of any child. A scheduler that has sent this host SIGTERM may have sent the tasks one too.
    pub fn take_exit(
        &mut self,
        pid: u32,
        exit: ExitStatus,
        got_sigterm: bool,
        launcher: &mut Launcher,
    ) {
        let Some(local_rank) = self.workers.iter().position(|worker| worker.has_pid(pid)) else {
            return;
        };
        let worker = &mut self.workers[local_rank];
        if exit.stopped_signal().is_some() {
            return worker.note_stop(exit);
        }
        worker.let_go(launcher);
        let preempt_status = self.policy.preempt_status.map(i32::from);
        let kind = match exit.code() {
            Some(0) if worker.was_preempted_by_signal => ExitKind::Preempted,
            Some(0) => ExitKind::Clean,
            Some(code) if Some(code) == preempt_status => ExitKind::Preempted,
            _ if (worker.was_preempted_by_signal || got_sigterm) && is_answer_to_sigterm(exit) => {
                ExitKind::CutShort
            }
            _ => ExitKind::Failed,
        };
        self.report_exit(local_rank, describe_exit(exit), kind);
    }

    /// Call it while the tasks have not joined.
    pub fn look_for_tcp_store(&mut self, now: Duration) {
        if let Some(torch) = self.torch.as_mut().filter(|_| self.place.host_rank == 0) {
            torch.look_for_tcp_store(now, &self.place);
        }
    }

    pub fn signal_all(&self, signal: Signal) {
        for worker in &self.workers {
            worker.signal(signal);
        }
    }

    pub fn start_grace(&mut self, now: Duration, notice: Notice) {
        if self.grace_end.is_some() {
            return;
        }
        let grace = self.policy.preempt_grace;
        let end = now.saturating_add(grace);
        self.grace_end = Some(end);
        say(&format!(
            "the tasks have {} to checkpoint and exit",
            show_duration(grace)
        ));
        for worker in &mut self.workers {
            if self.torch.is_some() {
                // A script that was written for torchrun listens for the signal, and for no notice.
                worker.preempt_by_signal(now, end);
            } else if notice == Notice::BySignal {
                worker.preempt_by_signal(now + TIME_TO_EXIT.min(grace / 4), end);
            } else {
                worker.terminate_at(end);
            }
        }
    }

    /// `restarts` says that another generation waits for these tasks to end.
    pub fn stop(&mut self, now: Duration, cause: &Error, restarts: bool, interrupts: u8) {
        let is_blamed = |worker: &Worker| cause.origin() == Some(&worker.task);
        self.stop = Some(Stop {
            culprit: self.workers.iter().position(is_blamed),
            linger_end: None,
        });
        let is_new_interrupt = interrupts > std::mem::replace(&mut self.interrupts, interrupts);
        let is_torch = self.torch.is_some();
        for worker in &mut self.workers {
            match interrupts {
                1 if is_new_interrupt => {
                    worker.ask_to_end(Signal::INT);
                    // Under torchrun, a script has time to save after Ctrl-C.
                    let grace = if is_torch {
                        self.policy.preempt_grace
                    } else {
                        KILL_GRACE
                    };
                    worker.signal_at(now.saturating_add(grace), Signal::KILL);
                }
                _ if is_new_interrupt => worker.signal_at(now, Signal::KILL),
                // Such a script handles no error of ours, and torchrun too would end it at once.
                _ if is_torch && restarts && !(is_blamed(worker) && cause.is_reported()) => {
                    worker.terminate_at(now);
                }
                _ => worker.terminate_at(now + KILL_GRACE),
            }
        }
    }

    /// Keeps the deadlines, and returns what there is to report.
    pub fn poll(&mut self, now: Duration, launcher: &mut Launcher) -> Vec<Report> {
        let is_over = self.grace_end.is_some_and(|end| end <= now);
        if is_over
            && !self.has_overrun
            && let Some(late) = self
                .workers
                .iter()
                .position(|worker| worker.process.is_some())
        {
            self.has_overrun = true;
            let how = "did not exit within --preempt-grace of SIGTERM";
            self.report_exit(late, how.to_owned(), ExitKind::Failed);
        }
        let is_hurried = is_over || self.interrupts > 0;
        for worker in &mut self.workers {
            worker.enforce_deadline(now);
            let has_ended = |remains: &mut Process| is_hurried || remains.group_is_empty();
            if let Some(remains) = worker.remains.take_if(has_ended) {
                launcher.clear_up(remains);
            }
        }
        if !self.has_processes() {
            self.report_the_end(now);
        }
        std::mem::take(&mut self.reports)
    }

    fn report_the_end(&mut self, now: Duration) {
        let generation = self.place.generation;
        if !std::mem::replace(&mut self.is_idle, true) {
            self.reports.push(Report::Idle { generation });
        }
        let Some(stop) = &mut self.stop else { return };
        let output = stop
            .culprit
            .and_then(|culprit| self.workers[culprit].output.as_ref());
        let linger_end = *stop.linger_end.get_or_insert(now + OUTPUT_LINGER);
        if output.is_none_or(Output::has_ended) || linger_end <= now {
            let output = output.map(|output| output.tail.lines()).unwrap_or_default();
            self.reports.push(Report::Stopped { generation, output });
            self.stop = None;
        }
    }

    /// Returns their output, which may not have ended.
    pub fn kill(self, launcher: &mut Launcher) -> Vec<Output> {
        let mut outputs = Vec::new();
        for worker in self.workers {
            if let Some(group) = worker.process.or(worker.remains) {
                launcher.clear_up(group);
            }
            outputs.extend(worker.output);
        }
        outputs
    }
}

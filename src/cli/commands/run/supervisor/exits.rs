//! What `run` does when a task's process ends.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use super::Supervisor;
use crate::cli::commands::run::process::{describe_exit, is_answer_to_sigterm, reap};
use crate::cli::commands::run::worker::Worker;
use crate::cli::exit::Outcome;
use crate::output::console::say;
use crate::status::{ClusterPhase, Condition, Status};
use crate::{Code, Error};

impl Supervisor<'_> {
    pub(super) fn reap_children(&mut self) -> Outcome {
        while let Some((pid, exit)) = reap() {
            match self.workers.iter().position(|worker| worker.has_pid(pid)) {
                Some(rank) if exit.stopped_signal().is_some() => self.workers[rank].note_stop(exit),
                Some(rank) => self.handle_exit(rank, exit)?,
                None => {}
            }
        }
        Ok(())
    }

    fn handle_exit(&mut self, rank: usize, exit: ExitStatus) -> Outcome {
        let worker = &mut self.workers[rank];
        self.coordinator.report_process(&worker.task, None)?;
        worker.let_go(&mut self.launcher);
        let preempt_status = self.policy.preempt_status.map(i32::from);
        if exit.success() || exit.code().is_some_and(|code| Some(code) == preempt_status) {
            worker.clean_exit = Some(exit);
            return Ok(());
        }
        // What the coordinator has found by now came before this exit, and may be its cause.
        self.review_tasks()?;
        self.handle_death(rank, exit, &describe_exit(exit))
    }

    /// Reports a process's end as a failure, and replaces it or ends the attempt if need be.
    fn handle_death(&mut self, rank: usize, exit: ExitStatus, how: &str) -> Outcome {
        let worker = &self.workers[rank];
        let task = worker.task.clone();
        let is_recoverable = worker.is_recoverable;
        let has_obeyed = worker.was_preempted_by_signal && is_answer_to_sigterm(exit);
        let has_failed_to_save = worker.was_preempted_by_signal && !has_obeyed;
        let replaces_failure = self.failure_is_preemption && has_failed_to_save;
        if worker.is_surplus || (self.failure.is_some() && !replaces_failure) {
            return Ok(());
        }
        if has_obeyed && !is_recoverable && self.has_formed() {
            // Its agent had gone, so the others can checkpoint without it.
            let cause = Error::new(Code::Aborted, format!("{task} {how}"));
            self.cut_short.get_or_insert(cause);
            return Ok(());
        }

        let before = self.outcome();
        let cause = self
            .coordinator
            .report_exit(&task, self.since_generation, how)?;
        if replaces_failure {
            self.replace_failure(cause);
            return Ok(());
        }
        let now = self.clock.read();
        match self.outcome() {
            Some(Err(root_cause)) => self.fail(root_cause),
            _ if !is_recoverable => self.fail(cause),
            Some(Ok(())) if self.workers[rank].loss.is_some() => {}
            Some(Ok(())) if before.is_none() => {
                say(&format!(
                    "{task} {how}; no other task was at work, so the job has finished"
                ));
                self.workers[rank].lose(cause, now);
            }
            // The job survives the loss of a process, but not a program's word that its last step failed.
            Some(Ok(())) if matches!(exit.code(), Some(1..128)) => self.fail(cause),
            Some(Ok(())) => say(&format!("{task} {how}, after the job had finished")),
            None if self.take_restart(&cause, Some(rank)) => {
                let count = self.restart_count();
                say(&format!("{count}, of {task} alone, after {cause}"));
                if self.has_formed() {
                    self.workers[rank].lose(cause.clone(), now);
                }
                self.replace_after_pause(rank, cause, now)?;
            }
            None if self.has_formed() => self.workers[rank].lose(cause, now),
            None => self.fail(cause),
        }
        let had_failed = matches!(before, Some(Err(_)));
        self.failure_is_preemption = self.failure.is_some() && has_obeyed && !had_failed;
        Ok(())
    }

    /// Compares the processes with what the coordinator knows of their tasks.
    pub(super) fn review_tasks(&mut self) -> Outcome {
        let is_forming = !self.has_formed();
        let needs_review =
            |worker: &Worker| worker.is_recoverable || (is_forming && worker.clean_exit.is_some());
        if self.failure.is_some() || !self.workers.iter().any(needs_review) {
            return Ok(());
        }
        let status = self.coordinator.status();
        if status.generation > self.since_generation {
            self.review_recoverable(&status)
        } else {
            self.review_forming(&status)
        }
    }

    /// A job may have no agents at all. But once one waits to join, it needs every task.
    fn review_forming(&mut self, status: &Status) -> Outcome {
        let is_waiting = |rank: usize| status.tasks[rank].activity.condition == Condition::Waiting;
        let ranks = 0..self.workers.len();
        let is_joining = |rank: usize| self.workers[rank].process.is_some() && is_waiting(rank);
        if !ranks.clone().any(is_joining) {
            return Ok(());
        }
        for rank in ranks.filter(|rank| !is_waiting(*rank)) {
            self.reject_clean_exit(rank, " before joining")?;
        }
        Ok(())
    }

    fn review_recoverable(&mut self, status: &Status) -> Outcome {
        let now = self.clock.read();
        let has_finished = status.phase == ClusterPhase::Finished;
        for (rank, report) in status.tasks.iter().enumerate() {
            let worker = &mut self.workers[rank];
            if !worker.is_recoverable {
                continue;
            }
            worker.observe(&report.status, has_finished, now);
            if worker.clean_exit.is_none() || status.phase != ClusterPhase::Running {
                continue;
            }
            if !worker.has_joined(&report.status) {
                self.reject_clean_exit(rank, " before joining")?;
            } else if worker.loss.is_some() {
                self.reject_clean_exit(rank, "")?;
            } else if report.activity.condition == Condition::Absent && !self.is_stopping() {
                let task = &report.status.task;
                say(&format!("{task} has handed over; starting its replacement"));
                self.replace(rank)?;
            }
        }
        Ok(())
    }

    /// Treats a clean exit as a failure after all, if there was one.
    fn reject_clean_exit(&mut self, rank: usize, when: &str) -> Outcome {
        match self.workers[rank].clean_exit.take() {
            Some(exit) => self.handle_death(rank, exit, &(describe_exit(exit) + when)),
            None => Ok(()),
        }
    }
}

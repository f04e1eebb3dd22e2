//! What `run` does after SIGTERM: it tells each task in a way that it can hear, and keeps the grace.

use std::time::Duration;

use rustix::process::Signal;

use super::Supervisor;
use crate::cli::commands::run::process::Process;
use crate::cli::commands::run::worker::TIME_TO_EXIT;
use crate::output::console::say;
use crate::status::Condition;
use crate::text::show_duration;
use crate::{Code, Error, TaskState};

const OVERRUN: &str = "the tasks did not exit within --preempt-grace of SIGTERM";

impl Supervisor<'_> {
    pub(super) fn handle_sigterm(&mut self) {
        let blames_a_task = self.failure.as_ref().and_then(Error::origin).is_some();
        let can_go_on = self.has_formed() && self.has_processes();
        let needs_replacement = !self.replacements.is_empty() && !can_go_on;
        if (blames_a_task && self.may_restart()) || needs_replacement {
            self.restart_was_preempted = true;
            say("SIGTERM came after a failure, so the job is not restarted");
        }
        if !self.has_processes() {
            self.is_hurried = true;
            return;
        }
        if self.preempt_deadline.is_none() {
            self.start_grace();
        }
        // This comes last, so that an agent that shuts down on the notice has counted as one.
        self.coordinator.preempt();
    }

    /// Has the next poll send SIGTERM to the tasks that will not hear the notice.
    fn start_grace(&mut self) {
        let grace = self.policy.preempt_grace;
        let shown = show_duration(grace);
        say(&format!(
            "SIGTERM: the tasks have {shown} to checkpoint and exit"
        ));
        let now = self.clock.read();
        let end = now.saturating_add(grace);
        self.preempt_deadline = Some(end);

        let status = self.coordinator.status();
        let has_formed = status.generation > self.since_generation;
        for (worker, report) in self.workers.iter_mut().zip(&status.tasks) {
            let has_joined = has_formed && worker.has_joined(&report.status);
            let is_agent = (has_joined && report.status.state == TaskState::Connected)
                || report.activity.condition == Condition::Waiting;
            // A script that was written for torchrun listens for the signal, and for no notice.
            let is_torch = self.torch.is_some();
            if is_agent && !is_torch {
                continue;
            }
            let mut at = now;
            if has_joined && !is_torch {
                at += TIME_TO_EXIT.min(grace / 4);
            }
            worker.preempt_by_signal(at, end);
        }
    }

    /// Lets go of the groups that have emptied, and ends the rest when the grace does.
    pub(super) fn enforce_grace(&mut self, now: Duration) {
        let Some(end) = self.preempt_deadline else {
            return;
        };
        let is_over = end <= now;
        let mut is_overrun = false;
        for worker in &mut self.workers {
            is_overrun |= is_over && worker.process.is_some();
            let is_empty = worker.remains.as_ref().is_none_or(Process::group_is_empty);
            if is_over && !is_empty {
                say(&format!(
                    "the grace is over, so what is left of {} is killed",
                    worker.task
                ));
                // What a task leaves behind after a clean exit need not be saving anything.
                is_overrun |= worker.clean_exit.is_none();
            }
            if (is_empty || is_over || self.is_interrupted)
                && let Some(remains) = worker.remains.take()
            {
                self.launcher.clear_up(remains);
            }
        }
        if is_overrun && (self.failure.is_none() || self.failure_is_preemption) {
            if self.failure_is_preemption {
                self.replace_failure(Error::new(Code::Aborted, OVERRUN));
            }
            self.abort(OVERRUN, Signal::TERM);
        }
    }

    /// Puts a real failure in the place of a task's end on SIGTERM.
    pub(super) fn replace_failure(&mut self, cause: Error) {
        self.failure = Some(cause);
        self.failure_is_preemption = false;
    }
}

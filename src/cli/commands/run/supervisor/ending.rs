//! What `run` does when no task is left: it waits for their output, and chooses its exit status.

use std::time::Duration;

use super::Supervisor;
use crate::cli::commands::run::clock::POLL_INTERVAL;
use crate::cli::commands::run::process::Output;
use crate::cli::commands::run::summary;
use crate::cli::exit::{Failure, Outcome};
use crate::output::console::{self, PATIENCE, say};

impl Supervisor<'_> {
    /// Passes on the rest of the output, however slowly it is read, and then says the last lines.
    pub(super) fn finish(mut self) -> Outcome {
        self.coordinator
            .stop_with(self.failure.clone().map_or(Ok(()), Err));
        self.launcher.end_output();
        let is_whole = self.wait_until(Self::output_has_ended, Self::patience)?;
        if let Some(file) = &mut self.history {
            file.close(self.coordinator);
        }
        self.account.say();
        summary::say_straggler(self.coordinator);
        let mut status = self.say_last_lines();
        if !is_whole {
            say("the rest of the tasks' output was dropped, as nobody read it");
            status = status.max(1);
        }
        self.wait_until(|_| console::is_flushed(), Self::patience)?;
        Err(Failure::Said(status))
    }

    /// Returns the exit status.
    fn say_last_lines(&self) -> u8 {
        let preempt_status = self.policy.preempt_status.filter(|_| self.was_preempted());
        if let Some(cause) = &self.failure
            && !(self.failure_is_preemption && preempt_status.is_some())
        {
            let are_used_up = self.restarts == self.policy.max_restarts && cause.origin().is_some();
            let latest = self.latest_restart_cause.as_ref().filter(|_| are_used_up);
            let restarts = latest.map(|latest| (latest, self.restarts));
            let advice = self.advice_on_limits(cause.message());
            let exception = self.unreported_exception(cause);
            summary::say_failed(&self.workers, cause, &exception, restarts, &advice);
            if !self.restart_was_preempted || preempt_status.is_none() {
                return 1;
            }
        } else {
            if let Some(torch) = &self.torch
                && !self.has_formed()
                && !self.was_preempted()
            {
                torch.warn_that_none_joined();
            }
            summary::say_losses(&self.workers);
        }
        let Some(status) = preempt_status else {
            return 0;
        };
        say(&format!(
            "the job was preempted, so the exit status is {status}"
        ));
        status
    }

    fn was_preempted(&self) -> bool {
        let mut exits = self.workers.iter().filter_map(|worker| worker.clean_exit);
        self.preempt_deadline.is_some()
            || self.restart_was_preempted
            || exits.any(|exit| !exit.success())
    }

    /// Handles signals until `is_done`. Returns false if that takes longer than `patience` allows,
    /// which a signal may shorten meanwhile.
    pub(super) fn wait_until(
        &mut self,
        is_done: impl Fn(&Self) -> bool,
        patience: impl Fn(&Self) -> Option<Duration>,
    ) -> Outcome<bool> {
        let mut deadline = None;
        let mut pause = Duration::from_millis(1);
        while !is_done(self) {
            if let Some(patience) = patience(self) {
                let limit = self.clock.after(patience);
                deadline = Some(limit.min(deadline.unwrap_or(limit)));
            }
            if deadline.is_some_and(|deadline| deadline <= self.clock.read()) {
                return Ok(false);
            }
            if let Ok(signal) = self.signals.recv_timeout(pause) {
                self.handle_signal(signal)?;
            }
            pause = POLL_INTERVAL.min(2 * pause);
        }
        Ok(true)
    }

    /// How long the reader of the output is waited for, if a signal has set a limit.
    fn patience(&self) -> Option<Duration> {
        if self.is_interrupted || self.is_hurried {
            return Some(PATIENCE);
        }
        let left = self.preempt_deadline?.saturating_sub(self.clock.last());
        Some(left.max(PATIENCE))
    }

    pub(super) fn output_has_ended(&self) -> bool {
        let latest = self.workers.iter().flat_map(|worker| &worker.output);
        latest.chain(&self.draining).all(Output::has_ended)
    }
}

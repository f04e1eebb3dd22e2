//! What a host does when the job has no more use for it.

use std::time::Duration;

use rustix::process::Signal;

use super::{Asked, End, Supervisor};
use crate::launcher::enlister::asks_to_end;
use crate::launcher::process::{OUTPUT_LINGER, Output};
use crate::launcher::role::Role;
use crate::launcher::summary;
use crate::output::console::{self, PATIENCE, say};

impl Supervisor {
    /// Passes on the rest of the output, however slowly it is read, and says the last lines. Returns the exit status.
    pub(super) fn finish(mut self, mut end: End) -> u8 {
        let now = self.clock.read();
        let mut patience = (self.asked != Asked::Nothing).then_some(PATIENCE);
        if let Some(tasks) = &self.tasks {
            if self.asked == Asked::Preemption {
                patience = Some(tasks.grace_left(now).max(PATIENCE));
            }
            if end.status == 0 {
                tasks.warn_if_none_joined();
            }
        } else if end.status == 0 {
            end.note.get_or_insert_with(|| {
                "the job has finished on other hosts, while this one was a spare".to_owned()
            });
        }
        let is_shown = end
            .failure
            .as_ref()
            .is_some_and(|it| self.has_shown_culprit(it));
        self.kill_processes();
        self.end_standbys();
        end.failure
            .iter()
            .for_each(|failure| self.log_failure(failure));
        // A finished job may leave a daemon on purpose. Any other is likely to be run here again.
        if end.status != 0 {
            self.setup.spawner.kill_strays(Duration::from_millis(100));
        }
        let account = match self.setup.role.holder() {
            Some(holder) => Some(holder.coordinator.status().account),
            None => self.connection.account(),
        };
        self.connection.host.leave();
        self.progress = Default::default();
        if let Role::Holder(holder) = &mut self.setup.role {
            let cause = end.failure.as_ref().map(|failure| failure.cause.clone());
            holder.coordinator.stop_with(cause.map_or(Ok(()), Err));
            for file in holder.history.iter_mut().chain(&mut self.logged_history) {
                file.close(&holder.coordinator);
            }
        }
        self.wait_until(Self::output_has_ended, OUTPUT_LINGER, &mut patience);
        self.setup.spawner.end_output();
        let is_whole = self.wait_until(Self::output_has_ended, Duration::MAX, &mut patience);

        account.iter().for_each(summary::say_account);
        self.say_last_lines(&end, is_shown);
        if !is_whole {
            say("the rest of the tasks' output was dropped, as nobody read it");
            patience = Some(PATIENCE);
        }
        self.wait_until(|_| console::is_flushed(), Duration::MAX, &mut patience);
        if let Some(logs) = &mut self.setup.spawner.log_dir {
            logs.close();
        }
        end.status.max(u8::from(!is_whole))
    }

    fn output_has_ended(&self) -> bool {
        self.draining.iter().all(Output::has_ended)
    }

    /// Returns false if it has taken longer than `limit`, or than the `patience` that a signal has left.
    fn wait_until(
        &mut self,
        is_done: impl Fn(&Self) -> bool,
        limit: Duration,
        patience: &mut Option<Duration>,
    ) -> bool {
        let now = self.clock.read();
        let mut deadline = now.saturating_add(limit.min(patience.unwrap_or(limit)));
        while !is_done(self) {
            let now = self.clock.read();
            if now >= deadline {
                return false;
            }
            match self.setup.signals.recv_timeout(Duration::from_millis(2)) {
                Ok(Signal::TSTP) => self.suspend(),
                Ok(signal) if asks_to_end(signal) => {
                    *patience = Some(PATIENCE);
                    deadline = deadline.min(now + PATIENCE);
                }
                _ => {}
            }
        }
        true
    }

    fn say_last_lines(&self, end: &End, has_shown_culprit: bool) {
        if let Some(holder) = self.setup.role.holder()
            && let Some(straggler) = holder.coordinator.status().stragglers.first()
        {
            say(&straggler.to_string());
        }
        match (&end.failure, &end.note) {
            (Some(failure), note) if end.status == 1 => {
                let cause = summary::introduce(failure, has_shown_culprit);
                let note = note.as_ref().map_or(String::new(), |it| format!("; {it}"));
                say(&format!("the job failed: {cause}{note}"));
            }
            (_, Some(note)) => say(note),
            (_, None) => {}
        }
    }
}

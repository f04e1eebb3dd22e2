//! What a host does when the job has no more use for it.

use std::time::{Duration, Instant};

use super::signals::asks_to_end;
use super::{End, HostSupervisor};
use crate::cli::commands::run::process::{OUTPUT_LINGER, Output};
use crate::cli::commands::run::summary;
use crate::cli::exit::{Failure, Outcome};
use crate::output::console::{self, PATIENCE, say};

impl HostSupervisor {
    /// Passes on the rest of the output, however slowly it is read, and then says the last lines.
    pub(super) fn finish(mut self, end: End) -> Outcome {
        self.cancel_preparation();
        self.kill_tasks();
        self.link.leave();
        self.progress = Default::default();
        if let Some(coordinator) = &self.setup.coordinator {
            let cause = end.failure.as_ref().map(|failure| failure.cause.clone());
            coordinator.stop_with(cause.map_or(Ok(()), Err));
            if let Some(file) = &mut self.setup.history {
                file.close(coordinator);
            }
        }
        self.wait_until(Self::output_has_ended, Some(OUTPUT_LINGER));
        self.setup.launcher.end_output();
        let is_whole = self.wait_until(Self::output_has_ended, None);

        self.account.say();
        if let Some(coordinator) = &self.setup.coordinator {
            summary::say_straggler(coordinator);
        }
        say_last_lines(&end);
        let mut status = end.status;
        if !is_whole {
            say("the rest of the tasks' output was dropped, as nobody read it");
            status = status.max(1);
        }
        self.wait_until(|_| console::is_flushed(), None);
        Err(Failure::Said(status))
    }

    fn output_has_ended(&self) -> bool {
        self.draining.iter().all(Output::has_ended)
    }

    /// Returns false if it has taken longer than `limit`. A signal sets one, if there was none.
    fn wait_until(&mut self, is_done: impl Fn(&Self) -> bool, mut limit: Option<Duration>) -> bool {
        let mut began = Instant::now();
        while !is_done(self) {
            if limit.is_none() && (self.got_sigterm || self.is_interrupted) {
                began = Instant::now();
                limit = Some(PATIENCE);
            }
            if limit.is_some_and(|limit| began.elapsed() >= limit) {
                return false;
            }
            let signal = self.setup.signals.recv_timeout(Duration::from_millis(5));
            self.is_interrupted |= signal.is_ok_and(asks_to_end);
        }
        true
    }
}

fn say_last_lines(end: &End) {
    let Some(failure) = end.failure.as_ref().filter(|_| end.status == 1) else {
        if let Some(note) = &end.note {
            say(note);
        }
        return;
    };
    let cause = &failure.cause;
    summary::say_output(cause, &failure.output);
    let mut line = format!(
        "the job failed: {cause}{}",
        summary::exception_in(&failure.output, cause)
    );
    if let Some(note) = &end.note {
        line += &format!("; {note}");
    }
    say(&line);
}

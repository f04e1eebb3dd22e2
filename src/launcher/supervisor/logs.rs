//! What a host puts into the log directory, beside its tasks' output.

use std::fs;

use super::Supervisor;
use crate::hosts::Failure;
use crate::output::console::say;
use crate::output::history_file::{self, HistoryFile};
use crate::text::Printable;
use crate::traceback;

impl Supervisor {
    pub(super) fn open_logs(&mut self) {
        if let Some(logs) = &mut self.setup.spawner.log_dir {
            logs.open(self.connection.host.job(), &self.setup.enlister.offer.name);
        }
        self.open_history();
    }

    /// Call it also when this host has taken the coordinator over.
    pub(super) fn open_history(&mut self) {
        let Some((logs, holder)) = self
            .setup
            .spawner
            .log_dir
            .as_ref()
            .zip(self.setup.role.holder())
        else {
            return;
        };
        let directory = logs.own_directory();
        // If this fails, so does the next.
        let _ = fs::create_dir_all(&directory);
        match HistoryFile::open(&directory.join(history_file::IN_LOG_DIR)) {
            Ok(file) => self
                .logged_history
                .insert(file)
                .skip_restored(&holder.coordinator),
            Err(cause) => say(cause.message()),
        }
    }

    /// One host does it for all: the holder, which has every task's stack. Each launcher's log has the root cause too.
    pub(super) fn log_failure(&self, failure: &Failure) {
        let Some((logs, holder)) = self
            .setup
            .spawner
            .log_dir
            .as_ref()
            .zip(self.setup.role.holder())
        else {
            return;
        };
        let status = holder.coordinator.status();
        let (time, cause) = (
            humantime::format_rfc3339_seconds(status.time),
            traceback::with_exception(&failure.cause, &failure.output),
        );
        let mut text = format!("{time}: {}\n", Printable(&cause));
        for line in &failure.output {
            text += &format!("  {}\n", Printable(line));
        }
        if let Some(stacks) = status.stacks {
            text += &format!("\nthe latest stacks:\n{stacks}\n");
        }
        let generation = status
            .history
            .last()
            .map_or(status.generation, |it| it.generation);
        logs.write_failure(generation, text);
    }
}

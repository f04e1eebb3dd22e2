//! What a host puts into the log directory, beside its tasks' output.

use std::fs;

use super::Supervisor;
use crate::hosts::Failure;
use crate::output::console::say;
use crate::output::history_file::{self, HistoryFile};
use crate::status::HistoryKind;
use crate::text::Printable;
use crate::traceback;

/// How far the failures have been written.
#[derive(Default)]
pub(super) struct Logged {
    /// The id of the last entry of the history that was looked at.
    entry: u64,
    generation: Option<u64>,
}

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
        self.logged.entry = holder.coordinator.last_inherited_entry();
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
    pub(super) fn log_failure(&mut self, failure: &Failure) {
        let cause = traceback::with_exception(&failure.cause, &failure.output);
        self.write_failure(None, &cause, &failure.output);
    }

    /// A holder that runs no tasks is told of no restart, and so reads of it in the history.
    pub(super) fn log_others_failures(&mut self) {
        let (Some(_), Some(holder)) = (&self.logged_history, self.setup.role.holder()) else {
            return;
        };
        for entry in holder.coordinator.history_after(self.logged.entry) {
            self.logged.entry = entry.id;
            let has_part =
                (self.tasks.as_ref()).is_some_and(|it| it.generation() == entry.generation);
            if entry.kind == HistoryKind::Failed && !has_part {
                self.write_failure(Some(entry.generation), &entry.message, &[]);
            }
        }
    }

    /// With no generation, it is the latest.
    fn write_failure(&mut self, generation: Option<u64>, cause: &str, output: &[String]) {
        let (Some(logs), Some(holder)) = (&self.setup.spawner.log_dir, self.setup.role.holder())
        else {
            return;
        };
        let status = holder.coordinator.status();
        let latest = status
            .history
            .last()
            .map_or(status.generation, |it| it.generation);
        let generation = generation.unwrap_or(latest);
        if self.logged.generation.replace(generation) == Some(generation) {
            return;
        }
        let time = humantime::format_rfc3339_seconds(status.time);
        let mut text = format!("{time}: {}\n", Printable(cause));
        for line in output {
            text += &format!("  {}\n", Printable(line));
        }
        if let Some(stacks) = status.stacks {
            text += &format!("\nthe latest stacks:\n{stacks}\n");
        }
        logs.write_failure(generation, text);
    }
}

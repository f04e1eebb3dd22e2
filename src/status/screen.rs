//! The status as one screen of text.

use std::cmp::Reverse;
use std::fmt;

use super::groups::TaskGroup;
use super::{BRIEF_WAIT, ClusterPhase, Status};
use crate::cluster::task::TaskState;
use crate::text::{Printable, counted, show_duration, show_size};

const SHOWN_GROUPS: usize = 10;
const SHOWN_WAITS: usize = 6;
const SHOWN_STORE_WAITS: usize = 3;
const SHOWN_ERRORS: usize = 3;

impl Status {
    pub(super) fn headline(&self) -> String {
        if self.tasks.is_empty() && self.hosts_summary.is_some() {
            return format!("{}: no generation has started", self.phase.name());
        }
        if self.tasks.is_empty() {
            return "running: a store, with no cluster".to_owned();
        }
        // The tasks are still those of the last generation, and the next may have another number.
        let is_placed = self.hosts.iter().any(|host| !host.ranks.is_empty());
        if self.phase == ClusterPhase::Forming && self.hosts_summary.is_some() && !is_placed {
            return format!("forming: generation {} has ended", self.generation);
        }
        let states = self.tasks.iter().map(|task| task.status.state);
        let connected = states
            .filter(|state| *state == TaskState::Connected)
            .count();
        let all = counted(self.tasks.len(), "task");
        let phase = if self.is_preempted {
            "preempted"
        } else {
            self.phase.name()
        };
        let line = format!("{phase}: {connected} of {all} connected");
        match self.generation {
            0 => line,
            generation => format!("generation {generation}, {line}"),
        }
    }

    pub(super) fn store_line(&self) -> String {
        let keys = counted(self.keys, "key");
        let used = show_size(self.store_bytes);
        format!("{keys}, {used} of {}", show_size(self.store_limit))
    }

    fn write_tasks(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut groups = self.groups();
        let has_stragglers = !(self.stragglers.is_empty() && self.straggling_hosts.is_empty());
        match &groups[..] {
            [] => return Ok(()),
            [all] if all.is_routine && has_stragglers => writeln!(f, "tasks:")?,
            [all] if all.is_routine => writeln!(f, "tasks, of which none stands out:")?,
            _ => writeln!(f, "tasks, the odd ones out first:")?,
        }
        let mut hidden = Vec::new();
        if groups.len() > SHOWN_GROUPS {
            // The last is what most tasks are doing, so it stays in view.
            hidden.extend(groups.drain(SHOWN_GROUPS - 1..groups.len() - 1));
        }
        for group in &groups {
            writeln!(f, "{:>6}  {}: {}", group.size(), group.doing(), group.who())?;
            self.write_errors(f, group)?;
        }
        if !hidden.is_empty() {
            let tasks: usize = hidden.iter().map(|group| group.size()).sum();
            let things = counted(hidden.len(), "other thing");
            writeln!(f, "{tasks:>6}  doing {things}; --json lists all")?;
        }
        Ok(())
    }

    /// Those that are not the root cause, such as recoverable tasks'.
    fn write_errors(&self, f: &mut fmt::Formatter<'_>, group: &TaskGroup<'_>) -> fmt::Result {
        let errors = group
            .tasks
            .iter()
            .filter_map(|task| task.status.error.as_ref());
        let mut errors = errors.filter(|cause| self.failure.as_ref() != Some(cause));
        for cause in errors.by_ref().take(SHOWN_ERRORS) {
            writeln!(f, "        {cause}")?;
        }
        match errors.count() {
            0 => Ok(()),
            more => writeln!(f, "        and {more} more; see --json"),
        }
    }

    fn write_waits(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total = self.waits.len() + self.store_waits.len();
        if total == 0 {
            return writeln!(f, "open waits: none");
        }
        let mut shown = Vec::new();
        for wait in self.waits.iter().take(SHOWN_WAITS) {
            shown.push((wait.age, &wait.summary));
        }
        for wait in self.store_waits.iter().take(SHOWN_STORE_WAITS) {
            shown.push((wait.age, &wait.summary));
        }
        shown.retain(|(age, _)| !self.is_steady || *age >= BRIEF_WAIT);
        if shown.is_empty() {
            let brief = show_duration(BRIEF_WAIT);
            return writeln!(f, "open waits: {total}, none as old as {brief}");
        }
        shown.sort_by_key(|(age, _)| Reverse(*age));
        writeln!(f, "open waits, the oldest first:")?;
        for (age, summary) in &shown {
            writeln!(f, "{:>6}  {}", show_duration(*age), Printable(summary))?;
        }
        if shown.len() < total {
            writeln!(f, "        and more; see --json")?;
        }
        Ok(())
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.headline())?;
        if let Some(cause) = &self.failure {
            writeln!(f, "root cause: {cause}")?;
        }
        if let Some(preemption) = &self.preemption {
            writeln!(f, "preemption: {}", Printable(preemption))?;
        }
        if let Some(holder) = &self.holder {
            writeln!(f, "coordinator: {holder}")?;
        }
        self.write_hosts(f)?;
        self.write_warm_hosts(f)?;
        self.write_tasks(f)?;
        self.write_waits(f)?;
        self.write_stragglers(f)?;
        self.write_earlier_failures(f)?;
        if self.account.count > 0 && !self.account.lost.total().is_zero() {
            writeln!(f, "lost time: {} ({})", self.account, self.account.lost)?;
        }
        write!(f, "store: {}", self.store_line())
    }
}

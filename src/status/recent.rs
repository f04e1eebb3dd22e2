//! The lines of the text status about what has happened, and who is slow.

use std::fmt;

use super::{HistoryKind, Status};
use crate::text::{Printable, counted, show_duration};

const SHOWN_FAILURES: usize = 3;

impl Status {
    pub(super) fn write_stragglers(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (label, listed) in [
            ("slowest task", &self.stragglers),
            ("slowest host", &self.straggling_hosts),
        ] {
            let [worst, others @ ..] = &listed[..] else {
                continue;
            };
            write!(f, "{label}: {worst}")?;
            if !others.is_empty() {
                write!(f, "; --json lists {}", counted(others.len(), "other"))?;
            }
            writeln!(f)?;
        }
        Ok(())
    }

    pub(super) fn write_earlier_failures(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut failures = Vec::new();
        for entry in self.history.iter().rev() {
            let is_shown_above = self.failure.is_some() && entry.generation == self.generation;
            if entry.kind == HistoryKind::Lost
                || (entry.kind == HistoryKind::Failed && !is_shown_above)
            {
                failures.push(entry);
            }
        }
        if failures.is_empty() {
            return Ok(());
        }
        writeln!(f, "earlier failures, the latest first:")?;
        for entry in failures.iter().take(SHOWN_FAILURES) {
            let age = self.time.duration_since(entry.time);
            let age = show_duration(age.unwrap_or_default());
            writeln!(
                f,
                "{age:>6}  ago, in generation {}: {}",
                entry.generation,
                Printable(&entry.message)
            )?;
        }
        if failures.len() > SHOWN_FAILURES {
            writeln!(f, "        and more; see `coordinator history`")?;
        }
        Ok(())
    }
}

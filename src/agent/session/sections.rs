//! The open sections of one task, timed by its awake clock.

use std::time::Duration;

use super::samples::Samples;
use crate::protocol::{OpenSection, Span};
use crate::text::clip;

/// How many a heartbeat carries, besides one that has overrun.
const CARRIED: usize = 15;

struct Entry {
    id: u64,
    name: String,
    /// By the awake clock.
    opened: Duration,
    limit: Duration,
}

impl Entry {
    fn view(&self, awake: Duration) -> OpenSection {
        OpenSection {
            name: self.name.clone(),
            age: awake.saturating_sub(self.opened),
            limit: self.limit,
        }
    }
}

#[derive(Default)]
pub struct Sections {
    /// Innermost last.
    open: Vec<Entry>,
    last_id: u64,
    /// The first to outlive its limit. It is reported even if it has closed since.
    overrun: Option<OpenSection>,
    samples: Samples,
    /// No section overruns, since its task may be waiting for a coordinator that is away.
    is_paused: bool,
}

/// How long the heartbeat thread may sleep while such a section is open. A pause of the process counts
/// against the section only until the sleep would have ended.
pub fn look_interval(limit: Duration) -> Duration {
    (limit / 4).max(Duration::from_millis(1))
}

impl Sections {
    pub fn open(&mut self, name: &str, limit: Duration, awake: Duration) -> u64 {
        self.last_id += 1;
        self.open.push(Entry {
            id: self.last_id,
            name: clip(name.to_owned(), Span::NAME_BYTES),
            opened: awake,
            limit,
        });
        self.last_id
    }

    /// Returns whether there is a new overrun to report.
    pub fn close(&mut self, id: u64, awake: Duration) -> bool {
        let has_overrun = self.find_overrun(awake);
        for entry in self.open.extract_if(.., |entry| entry.id == id) {
            self.samples.add(&entry.name, entry.opened, awake);
        }
        has_overrun
    }

    /// Returns whether there is a new overrun to report.
    pub fn find_overrun(&mut self, awake: Duration) -> bool {
        if self.overrun.is_some() || self.is_paused {
            return false;
        }
        let late = self
            .open
            .iter()
            .find(|entry| awake.saturating_sub(entry.opened) >= entry.limit);
        self.overrun = late.map(|entry| entry.view(awake));
        self.overrun.is_some()
    }

    /// How long the heartbeat thread may sleep before it must look for an overrun again.
    pub fn until_next_look(&self, awake: Duration) -> Duration {
        let mut sleep = Duration::MAX;
        if self.overrun.is_some() || self.is_paused {
            return sleep;
        }
        for entry in &self.open {
            let time_left = entry
                .opened
                .saturating_add(entry.limit)
                .saturating_sub(awake);
            sleep = sleep.min(time_left).min(look_interval(entry.limit));
        }
        sleep
    }

    pub fn pause(&mut self) {
        self.is_paused = true;
    }

    /// Takes the time from `since` until `awake` off every section.
    pub fn resume(&mut self, since: Duration, awake: Duration) {
        self.is_paused = false;
        self.overrun = None;
        for entry in &mut self.open {
            entry.opened += awake.saturating_sub(since.max(entry.opened));
        }
    }

    /// An entry into a collective is a pass of no length.
    pub fn sample_arrival(&mut self, awake: Duration) {
        self.samples.add("collectives", awake, awake);
    }

    pub fn take_spans(&mut self, awake: Duration, interval: Duration) -> Vec<Span> {
        self.samples.take(awake, interval)
    }

    pub fn for_heartbeat(&self, awake: Duration) -> Vec<OpenSection> {
        if self.is_paused {
            return Vec::new();
        }
        let mut carried = Vec::from_iter(self.overrun.clone());
        for entry in &self.open[self.open.len().saturating_sub(CARRIED)..] {
            carried.push(entry.view(awake));
        }
        carried
    }
}

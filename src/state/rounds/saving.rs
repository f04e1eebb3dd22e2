//! Saving what outlasts a round. An open round is the calls that wait in it, which their slots save.

use std::sync::Arc;
use std::time::Duration;

use super::Rounds;
use super::live::LiveSets;
use crate::error::Result;
use crate::state::call::{CallId, Time};
use crate::state::records::{Kind, Marks, Records, Writes};

impl Rounds {
    #[cfg(test)]
    pub fn mark_all(&mut self) {
        self.history.mark_all();
    }

    pub fn start_saving(&mut self, marks: &Arc<Marks>) {
        self.history.start_saving(marks);
    }

    pub fn save(&mut self, writes: &mut Writes) {
        self.history.save(writes);
    }

    pub fn save_live_sets(&self, writes: &mut Writes) {
        writes.set(Kind::LiveSets, &(), Some(self.live_sets.clone()));
    }

    /// When the round in which a call waits opened, and with what timeout.
    pub fn opening(&self, call: CallId) -> Option<(Time, Duration)> {
        let round = self.open.get(self.open.series_of(call)?)?;
        Some((round.since, round.timeout))
    }

    pub fn set_opening(&mut self, call: CallId, (since, timeout): (Time, Duration)) {
        self.open.set_opening(call, since, timeout);
    }

    pub fn restore(&mut self, records: &mut Records) -> Result<()> {
        self.live_sets = records.take_only::<LiveSets>(Kind::LiveSets)?;
        self.history.restore(records)
    }
}

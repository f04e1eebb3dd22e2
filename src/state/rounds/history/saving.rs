//! Saving what is remembered of rounds that are over.

use std::sync::Arc;

use super::{Failure, History, Missed, OneShot};
use crate::cluster::ranks::RankSet;
use crate::error::{Error, Result};
use crate::protocol::{Reply, choice, record};
use crate::state::answer::Answer;
use crate::state::records::{Kind, Marks, Records, Writes};
use crate::state::rounds::series::Series;

enum SavedOneShot {
    Passed(RankSet),
    Failed(Error),
}
choice!(SavedOneShot, "outcome": 0 => Passed(members), 1 => Failed(error));

struct SavedMissed {
    /// Each error, with the number of the round after the last that had it.
    failures: Vec<(Error, u64)>,
    behind: Vec<(u32, u64)>,
}
record!(SavedMissed: failures, behind);

impl SavedMissed {
    fn of(missed: &Missed) -> SavedMissed {
        let failures = missed.failures.iter();
        SavedMissed {
            failures: failures.map(|it| (it.error.clone(), it.end)).collect(),
            behind: missed.behind.clone().into_iter().collect(),
        }
    }
}

impl History {
    #[cfg(test)]
    pub fn mark_all(&mut self) {
        self.unsaved
            .mark_all(self.one_shots.keys().chain(self.missed.keys()).cloned());
        self.unsaved_devices.mark_all([()]);
    }

    pub fn start_saving(&mut self, marks: &Arc<Marks>) {
        self.unsaved.start(marks);
        self.unsaved_devices.start(marks);
    }

    pub fn save(&mut self, writes: &mut Writes) {
        let saved = |one_shot: &OneShot| match one_shot.outcome.clone() {
            Ok(members) => SavedOneShot::Passed(members),
            Err(error) => SavedOneShot::Failed(error),
        };
        for series in self.unsaved.take() {
            if series.is_one_shot() {
                writes.set(
                    Kind::OneShot,
                    &*series,
                    self.one_shots.get(&series).map(saved),
                );
            } else {
                let missed = self.missed.get(&series).map(SavedMissed::of);
                writes.set(Kind::MissedRounds, &*series, missed);
            }
        }
        if !self.unsaved_devices.take().is_empty() {
            let saved = |answer: &Answer| (answer.reply().clone(), answer.blobs().to_vec());
            writes.set_with(Kind::Devices, &(), self.devices.as_ref().map(saved));
        }
    }

    pub fn restore(&mut self, records: &mut Records) -> Result<()> {
        records.each(Kind::OneShot, |series: Series, saved, _| {
            let (members, failure) = match saved {
                SavedOneShot::Passed(members) => (members, None),
                SavedOneShot::Failed(error) => (RankSet::default(), Some(error)),
            };
            self.record_one_shot(&Arc::new(series), members, failure);
            Ok(())
        })?;
        records.each(
            Kind::MissedRounds,
            |series: Series, saved: SavedMissed, _| {
                let cost = series.history_cost(&RankSet::default());
                let failure = |(error, end): (Error, u64)| Failure {
                    _charge: self.budget.overdraw(cost + error.message().len()).ok(),
                    error,
                    end,
                };
                let missed = Missed {
                    failures: saved.failures.into_iter().map(failure).collect(),
                    behind: saved.behind.into_iter().collect(),
                };
                self.missed.insert(Arc::new(series), missed);
                Ok(())
            },
        )?;
        for ((), reply, payload) in records.take::<(), Reply>(Kind::Devices)? {
            self.devices = Some(Answer::new(reply, vec![records.blob(payload, 0)?]));
        }
        Ok(())
    }
}

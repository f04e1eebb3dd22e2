//! What must be remembered of rounds that are over, for the members that come to them late.
//!
//! A task's k-th arrival belongs to round k, but no count is kept. A round passes only with all
//! its members, so they can fall out of step only by missing a round that failed. It is enough
//! to record those rounds, and a series whose members are in step takes no memory.

mod saving;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::series::Series;
use crate::budget::{Budget, Charge};
use crate::cluster::ranks::RankSet;
use crate::error::{Error, Reason, Result, error};
use crate::protocol::Scope;
use crate::state::answer::Answer;
use crate::state::records::Dirty;
use crate::text::quoted;

/// How a one-shot barrier ended. It is kept until the generation ends.
struct OneShot {
    /// The members among which it passed, or its error.
    outcome: Result<RankSet>,
    _charge: Option<Charge>,
}

/// Up to this many failures in a row are kept word for word. Later ones that differ only in their
/// wording are merged, or a task that polls for one that never comes would fill the memory.
const DISTINCT_FAILURES: usize = 64;

/// Consecutive rounds that failed in the same way.
struct Failure {
    error: Error,
    /// The number of the round after the last of them.
    end: u64,
    _charge: Option<Charge>,
}

/// The failed rounds of a reusable series that some members have yet to arrive for.
#[derive(Default)]
struct Missed {
    /// Oldest first. A member that is behind misses every later round too, until it catches up.
    failures: VecDeque<Failure>,
    /// The number of the next round of each member that is behind. It is never empty.
    behind: BTreeMap<u32, u64>,
}

impl Missed {
    fn end(&self) -> u64 {
        self.failures.back().map_or(0, |last| last.end)
    }

    fn record(&mut self, error: &Error, absent: &[u32], charge: impl FnOnce() -> Option<Charge>) {
        let round = self.end();
        for rank in absent {
            self.behind.entry(*rank).or_insert(round);
        }
        let is_long = self.failures.len() >= DISTINCT_FAILURES;
        match self.failures.back_mut() {
            Some(last)
                if last.error == *error
                    || (is_long && last.error.differs_only_in_wording(error)) =>
            {
                last.end += 1
            }
            _ => self.failures.push_back(Failure {
                error: error.clone(),
                end: round + 1,
                _charge: charge(),
            }),
        }
        let slowest = self.behind.values().copied().min().unwrap_or(round);
        while self
            .failures
            .pop_front_if(|first| first.end <= slowest)
            .is_some()
        {}
    }

    /// The failure of the member's next round, if it is behind.
    fn catch_up(&mut self, rank: u32) -> Option<Error> {
        let round = self.behind.remove(&rank)?;
        if round + 1 < self.end() {
            self.behind.insert(rank, round + 1);
        }
        let place = self
            .failures
            .partition_point(|failure| failure.end <= round);
        Some(self.failures.get(place)?.error.clone())
    }
}

pub struct History {
    budget: Arc<Budget>,
    one_shots: BTreeMap<Arc<Series>, OneShot>,
    missed: BTreeMap<Arc<Series>, Missed>,
    /// The result of the device exchange, which happens once in a generation.
    devices: Option<Answer>,
    unsaved: Dirty<Arc<Series>>,
    unsaved_devices: Dirty<()>,
}

impl History {
    pub fn new(budget: Arc<Budget>) -> History {
        History {
            budget,
            one_shots: BTreeMap::new(),
            missed: BTreeMap::new(),
            devices: None,
            unsaved: Dirty::default(),
            unsaved_devices: Dirty::default(),
        }
    }

    pub fn clear(&mut self) {
        let one_shots = std::mem::take(&mut self.one_shots).into_keys();
        for series in one_shots.chain(std::mem::take(&mut self.missed).into_keys()) {
            self.unsaved.mark(|| series);
        }
        self.unsaved_devices.mark(|| ());
        self.devices = None;
    }

    pub fn has_ended(&self, one_shot: &Arc<Series>) -> bool {
        self.one_shots.contains_key(one_shot)
    }

    pub fn record_one_shot(
        &mut self,
        series: &Arc<Series>,
        members: RankSet,
        failure: Option<Error>,
    ) {
        let message = failure.as_ref().map_or(0, |error| error.message().len());
        let one_shot = OneShot {
            _charge: self
                .budget
                .overdraw(series.history_cost(&members) + message)
                .ok(),
            outcome: failure.map_or(Ok(members), Err),
        };
        self.unsaved.mark(|| series.clone());
        self.one_shots.insert(series.clone(), one_shot);
    }

    /// Records that a reusable round failed before the members in `absent` had arrived.
    pub fn record_missed(
        &mut self,
        series: &Arc<Series>,
        members: &RankSet,
        failure: &Error,
        absent: &[u32],
    ) {
        if absent.is_empty() {
            return;
        }
        let cost = series.history_cost(members) + 32 * absent.len() + failure.message().len();
        self.unsaved.mark(|| series.clone());
        let missed = self.missed.entry(series.clone()).or_default();
        missed.record(failure, absent, || self.budget.overdraw(cost).ok());
    }

    pub fn record_devices(&mut self, answer: Answer) {
        self.unsaved_devices.mark(|| ());
        self.devices = Some(answer);
    }

    pub fn devices(&self) -> Option<&Answer> {
        self.devices.as_ref()
    }

    /// The outcome of a round that was over before this task arrived for it.
    pub fn late_outcome(
        &mut self,
        series: &Arc<Series>,
        rank: u32,
        members: &RankSet,
    ) -> Option<Result<Answer>> {
        if series.is_one_shot() {
            return Some(match &self.one_shots.get(series)?.outcome {
                Err(failure) => Err(failure.clone().with_reason(Reason::Late)),
                Ok(passed) if passed == members && members.contains(rank) => Ok(Answer::done()),
                Ok(_) => Err(error!(
                    InvalidArgument,
                    "the barrier {} has passed among other tasks",
                    quoted(series.name())
                )),
            });
        }
        self.missed_failure(series, rank).map(Err)
    }

    /// The failure of a reusable round that was over before this task arrived for it.
    pub fn missed_failure(&mut self, series: &Arc<Series>, rank: u32) -> Option<Error> {
        let missed = self.missed.get_mut(series)?;
        let failure = missed.catch_up(rank)?;
        self.unsaved.mark(|| series.clone());
        if missed.behind.is_empty() {
            self.missed.remove(series);
        }
        Some(failure.with_reason(Reason::Late))
    }

    /// A replacement owes nothing for the rounds that its predecessor missed.
    pub fn forgive(&mut self, rank: u32) {
        self.missed.retain(|series, missed| {
            if missed.behind.remove(&rank).is_some() {
                self.unsaved.mark(|| series.clone());
            }
            !missed.behind.is_empty()
        });
    }

    /// Puts the members of the live sets that `chosen` picks back in step.
    pub fn forget_live_sets(&mut self, chosen: impl Fn(u64) -> bool) {
        let is_chosen = |series: &Series| matches!(series.scope(), Scope::Live { live_set } if chosen(live_set));
        for (series, _) in self.missed.extract_if(.., |series, _| is_chosen(series)) {
            self.unsaved.mark(|| series);
        }
    }

    #[cfg(test)]
    pub fn assert_invariants(&self) {
        for missed in self.missed.values() {
            assert!(
                missed
                    .behind
                    .values()
                    .max()
                    .is_some_and(|round| *round < missed.end())
            );
        }
    }
}

//! The rounds that are open, with the calls that wait in them and their deadlines.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::combine::{Contribution, kind};
use super::series::Series;
use crate::cluster::ranks::RankSet;
use crate::state::call::{CallId, Time};
use crate::state::deadlines::Deadlines;

pub struct Round {
    /// The first arrival's, which the others share.
    series: Arc<Series>,
    pub members: RankSet,
    pub since: Time,
    pub timeout: Duration,
    /// By rank. It is never empty while the round is open.
    pub arrivals: BTreeMap<u32, Contribution>,
    /// Each arrival with its time, in order. It is `None` once one has been withdrawn.
    pub order: Option<Vec<(u32, Time)>>,
}

impl Round {
    /// The name of the operation, on which all arrivals agree.
    pub fn kind(&self) -> &'static str {
        let first = self.arrivals.values().next();
        first.map_or("barrier", |first| kind(&first.operation))
    }
}

#[derive(Default)]
pub struct OpenRounds {
    rounds: BTreeMap<Arc<Series>, Round>,
    /// Where each waiting call has arrived, and as which rank.
    calls: HashMap<CallId, (Arc<Series>, u32)>,
    deadlines: Deadlines<Arc<Series>>,
}

impl OpenRounds {
    pub fn get(&self, series: &Arc<Series>) -> Option<&Round> {
        self.rounds.get(series)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Arc<Series>, &Round)> {
        self.rounds.iter()
    }

    /// The series of the rounds that `chosen` picks.
    pub fn select(&self, chosen: impl Fn(&Series, &Round) -> bool) -> Vec<Arc<Series>> {
        let picked = self.iter().filter(|(series, round)| chosen(series, round));
        picked.map(|(series, _)| series.clone()).collect()
    }

    pub fn series_of(&self, call: CallId) -> Option<&Arc<Series>> {
        self.calls.get(&call).map(|(series, _)| series)
    }

    /// The first arrival sets the only deadline, so that all members get the same outcome.
    pub fn open(&mut self, series: &Arc<Series>, members: RankSet, now: Time, timeout: Duration) {
        let round = Round {
            series: series.clone(),
            members,
            since: now,
            timeout,
            arrivals: BTreeMap::new(),
            order: Some(Vec::new()),
        };
        self.rounds.insert(series.clone(), round);
        self.deadlines.set(series.clone(), now, timeout);
    }

    /// Gives a call's round the deadline that it had before it was saved.
    pub fn set_opening(&mut self, call: CallId, since: Time, timeout: Duration) {
        if let Some((series, _)) = self.calls.get(&call)
            && let Some(round) = self.rounds.get_mut(series)
        {
            (round.since, round.timeout) = (since, timeout);
            self.deadlines.set(series.clone(), since, timeout);
        }
    }

    /// Adds an arrival to an open round. Returns whether all its members are there now.
    pub fn add(
        &mut self,
        now: Time,
        series: &Arc<Series>,
        rank: u32,
        contribution: Contribution,
    ) -> bool {
        let Some(round) = self.rounds.get_mut(series) else {
            return false;
        };
        debug_assert!(round.members.contains(rank) && !round.arrivals.contains_key(&rank));
        self.calls
            .insert(contribution.call, (round.series.clone(), rank));
        round.arrivals.insert(rank, contribution);
        if let Some(order) = &mut round.order {
            order.push((rank, now));
        }
        round.arrivals.len() == round.members.len()
    }

    /// A call that stops waiting has not arrived, and its task may come again.
    pub fn withdraw(&mut self, call: CallId) {
        if let Some((series, rank)) = self.calls.remove(&call)
            && let Some(round) = self.rounds.get_mut(&series)
        {
            round.arrivals.remove(&rank);
            round.order = None;
            if round.arrivals.is_empty() {
                self.close(&series);
            }
        }
    }

    pub fn close(&mut self, series: &Arc<Series>) -> Option<Round> {
        let round = self.rounds.remove(series)?;
        self.deadlines.clear(series);
        for arrival in round.arrivals.values() {
            self.calls.remove(&arrival.call);
        }
        Some(round)
    }

    pub fn next_deadline(&self) -> Time {
        self.deadlines.next()
    }

    /// The series whose deadline is the earliest, with its timeout. Its round stays open.
    pub fn pop_deadline(&mut self) -> Option<(Arc<Series>, Duration)> {
        self.deadlines.pop()
    }

    #[cfg(test)]
    pub fn assert_invariants(&self) {
        let mut arrivals = 0;
        for (series, round) in &self.rounds {
            // An empty round would have closed, and a full one would have passed.
            assert!((1..round.members.len()).contains(&round.arrivals.len()));
            for (rank, arrival) in &round.arrivals {
                assert_eq!(self.calls[&arrival.call], (series.clone(), *rank));
            }
            arrivals += round.arrivals.len();
        }
        assert_eq!(arrivals, self.calls.len());
        assert!(
            self.deadlines
                .keys()
                .all(|series| self.rounds.contains_key(series))
        );
    }

    #[cfg(test)]
    pub fn waiting_count(&self) -> usize {
        self.calls.len()
    }
}

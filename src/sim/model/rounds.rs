//! Rounds and live groups. A round is open while some call waits in it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::calls::{Wait, Waiter};
use super::collectives::{agree, is_well_formed, results};
use super::joining::TaskPhase;
use super::{MayWait, Model, Result};
use crate::cluster::ranks::RankSet;
use crate::error::Code::*;
use crate::error::Reason;
use crate::protocol::{Operation, Scope};
use crate::sim::outcome::{Failure, Outcome, Value};
use crate::state::{CallId, ClientId};

/// What makes two arrivals meet.
#[derive(Clone, PartialEq)]
pub enum Series {
    OneShot(String),
    Reusable(String, Vec<u32>),
    Live(u64, String),
    Devices,
    /// The call that forms a live group.
    LiveGroup,
}

#[derive(Clone)]
pub struct Arrival {
    pub client: ClientId,
    pub rank: u32,
    pub series: Series,
    pub members: Vec<u32>,
    pub operation: Operation,
    pub payload: Value,
}

/// A failed round that a member has yet to arrive for.
#[derive(Clone)]
struct Missed {
    series: Series,
    rank: u32,
    failure: Failure,
}

/// What this generation's rounds have left behind.
#[derive(Clone, Default)]
pub struct PastRounds {
    /// The members among which each one-shot barrier passed, or how it failed.
    one_shots: BTreeMap<String, Result<Vec<u32>>>,
    /// Oldest first.
    missed: Vec<Missed>,
    devices: Option<Outcome>,
    /// Each live group's members, or why it is broken.
    live_sets: BTreeMap<u64, Result<Vec<u32>>>,
}

impl PastRounds {
    /// A replacement does not arrive for the rounds that its predecessor missed.
    pub fn forgive(&mut self, rank: u32) {
        self.missed.retain(|missed| missed.rank != rank);
    }

    /// The outcome of a round that was over before this arrival.
    fn late_outcome(&mut self, arrival: &Arrival) -> MayWait {
        match &arrival.series {
            Series::OneShot(name) => match self.one_shots.get(name) {
                None => Ok(None),
                Some(Err(failure)) => Err(failure.clone().reason(Reason::Late)),
                Some(Ok(members)) if *members != arrival.members => Err(InvalidArgument.into()),
                Some(Ok(members)) if !members.contains(&arrival.rank) => {
                    Err(InvalidArgument.into())
                }
                Some(Ok(_)) => Ok(Some(Outcome::done())),
            },
            series => self.catch_up(series, arrival.rank).map(|()| None),
        }
    }

    /// Fails as the oldest round did that this task has missed, if it has missed one.
    fn catch_up(&mut self, series: &Series, rank: u32) -> Result<()> {
        let is_own = |missed: &Missed| missed.series == *series && missed.rank == rank;
        match self.missed.iter().position(is_own) {
            Some(place) => Err(self.missed.remove(place).failure.reason(Reason::Late)),
            None => Ok(()),
        }
    }
}

fn is_in_live_set(series: &Series, id: u64) -> bool {
    matches!(series, Series::Live(own, _) if *own == id)
}

fn arrival_of(waiter: &Waiter) -> Option<&Arrival> {
    match &waiter.wait {
        Wait::Round(arrival) => Some(arrival),
        _ => None,
    }
}

fn waits_in(waiter: &Waiter, series: &Series) -> bool {
    arrival_of(waiter).is_some_and(|arrival| arrival.series == *series)
}

impl Model {
    /// Those who wait in a series' open round, by rank.
    fn arrivals(&self, series: &Series) -> Vec<Arrival> {
        let all = self.waiters.iter().filter_map(arrival_of);
        let mut arrivals: Vec<_> = all.filter(|one| one.series == *series).cloned().collect();
        arrivals.sort_by_key(|arrival| arrival.rank);
        arrivals
    }

    fn not_arrived(&self, series: &Series, mut ranks: Vec<u32>) -> Vec<u32> {
        let arrivals = self.arrivals(series);
        ranks.retain(|rank| arrivals.iter().all(|arrival| arrival.rank != *rank));
        ranks
    }

    fn round_name(&self, name: &str) -> Result<String> {
        if name.len() as u64 > self.config.limits.key_bytes {
            return Err(ResourceExhausted.into());
        }
        if name.is_empty() {
            return Err(InvalidArgument.into());
        }
        Ok(name.to_owned())
    }

    /// Finds the series that a request means. An error here takes no turn, and spoils nothing.
    pub(super) fn arrival(
        &mut self,
        client: ClientId,
        scope: Scope,
        name: &str,
        listed: &RankSet,
        operation: &Operation,
    ) -> Result<Arrival> {
        let rank = self.active_member(client)?;
        let mut members = self.listed(listed);
        let series = match scope {
            Scope::OneShot => Series::OneShot(self.round_name(name)?),
            Scope::Reusable => Series::Reusable(self.round_name(name)?, members.clone()),
            Scope::Live { live_set } => {
                // A round that failed before its group broke keeps that outcome.
                if matches!(self.past.live_sets.get(&live_set), Some(Err(_))) {
                    self.past
                        .catch_up(&Series::Live(live_set, name.to_owned()), rank)?;
                }
                members = self
                    .past
                    .live_sets
                    .get(&live_set)
                    .ok_or(Internal)?
                    .clone()?;
                Series::Live(live_set, self.round_name(name)?)
            }
            Scope::Devices => {
                members = self.everyone();
                Series::Devices
            }
        };
        let arrival = Arrival {
            client,
            rank,
            series,
            members,
            operation: operation.clone(),
            payload: Value::default(),
        };
        if scope != Scope::OneShot && !self.has_valid_list(&arrival) {
            return Err(InvalidArgument.into());
        }
        Ok(arrival)
    }

    fn has_valid_list(&self, arrival: &Arrival) -> bool {
        let exists = |rank: &u32| (*rank as usize) < self.tasks.len();
        arrival.members.contains(&arrival.rank) && arrival.members.iter().all(exists)
    }

    pub(super) fn arrive(
        &mut self,
        call: CallId,
        mut arrival: Arrival,
        payload: Result<&[u8]>,
        mut timeout: Duration,
    ) -> MayWait {
        let series = arrival.series.clone();
        let others = self.arrivals(&series);
        if others.iter().any(|other| other.rank == arrival.rank) {
            return Err(FailedPrecondition.into());
        }
        if let (Series::Devices, Some(Outcome::Parts(parts))) = (&series, &self.past.devices) {
            if *parts[arrival.rank as usize] != *payload? {
                return Err(Internal.into());
            }
            return Ok(self.past.devices.clone());
        }
        if let Some(outcome) = self.past.late_outcome(&arrival)? {
            return Ok(Some(outcome));
        }
        let members = arrival.members.clone();
        let mut absent = members.clone();
        absent.retain(|rank| *rank != arrival.rank);
        if let Err(failure) = self.contribute(&mut arrival, payload, others.first()) {
            // A wrong call does not use up the name of a one-shot barrier at which nobody waits.
            if !others.is_empty() || !matches!(series, Series::OneShot(_)) {
                self.fail_round(&series, absent, &failure);
            }
            return Err(failure);
        }
        if others.is_empty()
            && let Some(failure) = members
                .iter()
                .find_map(|rank| self.will_never_arrive(*rank))
        {
            self.fail_round(&series, absent, &failure);
            return Err(failure);
        }
        if series == Series::Devices {
            timeout = self.config.devices_timeout.unwrap_or(timeout);
        }
        self.wait_in_round(call, arrival, timeout);
        if others.len() + 1 == members.len() {
            self.complete_round(&series);
        }
        Ok(None)
    }

    /// How a round fails for needing this task, if the task has stopped working.
    fn will_never_arrive(&self, rank: u32) -> Option<Failure> {
        match self.task(rank).phase {
            TaskPhase::Left => Some(Internal.into()),
            TaskPhase::ShuttingDown => Some(Failure::from(Internal).missing(vec![rank])),
            _ => None,
        }
    }

    /// Gives the arrival its payload, or says why it fails the round.
    fn contribute(
        &mut self,
        arrival: &mut Arrival,
        payload: Result<&[u8]>,
        other: Option<&Arrival>,
    ) -> Result<()> {
        if let Operation::Spoil { code, .. } = arrival.operation {
            return Err(code.into());
        }
        if !self.has_valid_list(arrival) || other.is_some_and(|one| one.members != arrival.members)
        {
            return Err(InvalidArgument.into());
        }
        let payload = payload?;
        if !is_well_formed(arrival, payload) {
            return Err(InvalidArgument.into());
        }
        if !payload.is_empty() {
            arrival.payload = self.hold(payload, None)?;
        }
        if other.is_some_and(|other| !agree(other, arrival)) {
            return Err(InvalidArgument.into());
        }
        Ok(())
    }

    /// The arrival that opens a round sets the deadline for all.
    fn wait_in_round(&mut self, call: CallId, arrival: Arrival, timeout: Duration) {
        let mut waiters = self.waiters.iter();
        let deadline = match waiters.find(|waiter| waits_in(waiter, &arrival.series)) {
            Some(earlier) => earlier.deadline,
            None => self.deadline_after(timeout),
        };
        self.wait(call, Wait::Round(arrival), deadline);
    }

    fn complete_round(&mut self, series: &Series) {
        let arrivals = self.arrivals(series);
        let mut newcomers = self.arrivals(&Series::LiveGroup);
        newcomers.retain(|newcomer| !arrivals[0].members.contains(&newcomer.rank));
        let outcomes = results(&arrivals, newcomers.len());
        if let Series::OneShot(name) = series {
            let members = arrivals[0].members.clone();
            self.past.one_shots.insert(name.clone(), Ok(members));
        }
        if *series == Series::Devices {
            self.past.devices = Some(outcomes[0].clone());
        }
        for (arrival, outcome) in arrivals.iter().zip(&outcomes) {
            self.answer_waiters(outcome, |waiter| {
                waiter.call.client == arrival.client && waits_in(waiter, series)
            });
        }
    }

    /// Fails those who wait now, and the rest of `members` when they come.
    fn fail_round(&mut self, series: &Series, members: Vec<u32>, failure: &Failure) {
        match series {
            Series::LiveGroup => {}
            Series::OneShot(name) => {
                self.past
                    .one_shots
                    .insert(name.clone(), Err(failure.clone()));
            }
            _ => {
                for rank in self.not_arrived(series, members) {
                    if self.will_never_arrive(rank).is_none() {
                        self.note_missed(series, rank, failure);
                    }
                }
            }
        }
        self.fail_waiters(failure, |waiter| waits_in(waiter, series));
    }

    fn note_missed(&mut self, series: &Series, rank: u32, failure: &Failure) {
        self.past.missed.push(Missed {
            series: series.clone(),
            rank,
            failure: failure.clone(),
        });
    }

    fn fail_open_rounds(&mut self, failure: &Failure, chosen: impl Fn(&Arrival) -> bool) {
        loop {
            let mut arrivals = self.waiters.iter().filter_map(arrival_of);
            let Some(arrival) = arrivals.find(|arrival| chosen(arrival)).cloned() else {
                return;
            };
            self.fail_round(&arrival.series, arrival.members, failure);
        }
    }

    pub(super) fn fail_rounds_that_need(&mut self, rank: u32) {
        let failure = self.will_never_arrive(rank).unwrap();
        self.fail_open_rounds(&failure, |arrival| arrival.members.contains(&rank));
    }

    pub(super) fn time_out_round(&mut self, series: &Series) {
        let members = match series {
            Series::LiveGroup => self.ranks(|task| task.phase == TaskPhase::Active),
            _ => self.arrivals(series).remove(0).members,
        };
        let missing = self.not_arrived(series, members.clone());
        let failure = Failure::from(DeadlineExceeded).missing(missing);
        self.fail_round(series, members, &failure);
    }

    pub(super) fn cancel_barrier(&mut self, client: ClientId, name: &str) -> Result<Outcome> {
        self.active_member(client)?;
        let name = self.round_name(name)?;
        if self.past.one_shots.contains_key(&name) {
            return Err(FailedPrecondition.into());
        }
        self.fail_round(&Series::OneShot(name), Vec::new(), &Cancelled.into());
        Ok(Outcome::done())
    }

    pub(super) fn ask_for_live_group(&mut self, call: CallId, timeout: Duration) -> MayWait {
        let rank = self.active_member(call.client)?;
        if self.not_arrived(&Series::LiveGroup, vec![rank]).is_empty() {
            return Err(FailedPrecondition.into());
        }
        let arrival = Arrival {
            client: call.client,
            rank,
            series: Series::LiveGroup,
            // It needs nobody in particular.
            members: Vec::new(),
            operation: Operation::Barrier,
            payload: Value::default(),
        };
        self.wait_in_round(call, arrival, timeout);
        self.try_to_form_live_group();
        Ok(None)
    }

    pub(super) fn try_to_form_live_group(&mut self) {
        let members = self.ranks(|task| task.phase == TaskPhase::Active);
        let arrivals = self.arrivals(&Series::LiveGroup);
        let has_everyone = arrivals.iter().map(|one| &one.rank).eq(&members);
        if arrivals.is_empty() || !has_everyone {
            return;
        }
        // The same members keep their id, and owe each other no earlier rounds.
        let mut known = self.past.live_sets.iter();
        let id = match known.find(|(_, known)| known.as_ref() == Ok(&members)) {
            Some((id, _)) => *id,
            None => {
                self.last_live_set += 1;
                self.last_live_set
            }
        };
        self.past.live_sets.insert(id, Ok(members.clone()));
        let live_sets = &self.past.live_sets;
        self.past.missed.retain(|missed| match missed.series {
            Series::Live(other, _) => other != id && live_sets[&other].is_ok(),
            _ => true,
        });
        let live_set = Outcome::LiveSet {
            id,
            members,
            incarnations: arrivals.iter().map(|arrival| arrival.client).collect(),
        };
        self.answer_waiters(&live_set, |waiter| waits_in(waiter, &Series::LiveGroup));
    }

    pub(super) fn break_live_groups(&mut self, rank: u32, failure: &Failure) {
        for (id, members) in self.past.live_sets.clone() {
            if members.is_ok_and(|members| members.contains(&rank)) {
                self.past.live_sets.insert(id, Err(failure.clone()));
                self.fail_open_rounds(failure, |arrival| is_in_live_set(&arrival.series, id));
            }
        }
    }
}

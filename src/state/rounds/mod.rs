//! Rounds: the one mechanism behind barriers, collectives, the device exchange and the live group.
//!
//! A round passes when its last member arrives, and in no other way. However it ends, it ends in
//! one step for all who wait, and `history` keeps the outcome for those who come later.

mod arrival;
mod combine;
mod history;
mod live;
mod open;
mod progress;
mod saving;
mod series;

use std::sync::Arc;
use std::time::Duration;

use self::combine::{Contribution, combine, kind};
use self::history::History;
use self::live::LiveSets;
use self::open::{OpenRounds, Round};
use self::series::Series;
use super::answer::Answer;
use super::call::{CallId, Caller, Completed, Outcome, Step, Time, Wait};
use super::config::Config;
use super::membership::{Membership, TaskPhase};
use crate::budget::{Budget, Payload};
use crate::cluster::ranks::RankSet;
use crate::cluster::topology::Topology;
use crate::error::{Error, Result, error};
use crate::protocol::{LiveSet, Operation, Reply, Scope, decode_topology, split_payload};

/// A task's request to take part in a round.
pub struct Arrival {
    pub scope: Scope,
    pub name: String,
    /// Empty for every task.
    pub members: RankSet,
    pub operation: Operation,
    pub timeout: Duration,
    pub payload: Result<Payload>,
}

/// The round that an arrival is for.
struct Target {
    series: Arc<Series>,
    members: RankSet,
    timeout: Duration,
}

/// A round that has passed, for the stragglers' tallies.
pub struct Passed {
    pub since: Time,
    /// Each rank with its time, in order. It is empty if an arrival was withdrawn.
    pub arrivals: Vec<(u32, Time)>,
}

pub struct Rounds {
    config: Arc<Config>,
    budget: Arc<Budget>,
    open: OpenRounds,
    history: History,
    live_sets: LiveSets,
    passed: u64,
    failed: u64,
    completed: Completed,
    just_passed: Vec<Passed>,
}

impl Rounds {
    pub fn new(config: Arc<Config>, budget: Arc<Budget>) -> Rounds {
        Rounds {
            config,
            history: History::new(budget.clone()),
            budget,
            open: OpenRounds::default(),
            live_sets: LiveSets::default(),
            passed: 0,
            failed: 0,
            completed: Completed::new(),
            just_passed: Vec::new(),
        }
    }

    /// The cluster has changed its size, so the last generation's results mean nothing any more.
    pub fn reconfigure(&mut self, config: Arc<Config>) {
        self.config = config;
        self.begin_generation();
    }

    /// The calls that have been answered since this was last called.
    pub fn take_completed(&mut self) -> Completed {
        std::mem::take(&mut self.completed)
    }

    /// The rounds that have passed since this was last called.
    pub fn take_passed(&mut self) -> Vec<Passed> {
        std::mem::take(&mut self.just_passed)
    }

    /// Takes a task's part in a barrier or a collective.
    pub fn arrive(
        &mut self,
        now: Time,
        membership: &Membership,
        caller: &Caller,
        arrival: Arrival,
    ) -> Outcome {
        let rank = caller.active_rank()?;
        let Arrival {
            scope,
            name,
            members,
            operation,
            timeout,
            payload,
        } = arrival;
        // This comes first, so that a round keeps its outcome even if its live group has broken since.
        if let Scope::Live { live_set } = scope
            && !self.live_sets.is_whole(live_set)
            && let Some(failure) = self
                .history
                .missed_failure(&Series::new(scope, name.clone(), &members), rank)
        {
            return Err(failure);
        }
        let target = self.target(scope, name, members, timeout)?;
        let Target {
            series, members, ..
        } = &target;
        if !series.is_one_shot() {
            // An outsider has no turn to take in this series, so it spoils nothing.
            self.check_is_listed(rank, members)?;
        }
        let asked = kind(&operation);
        let open = self.open.get(series);
        if open.is_some_and(|round| round.arrivals.contains_key(&rank)) {
            let task = self.config.layout.task(rank);
            return Err(error!(
                FailedPrecondition,
                "{task} is already waiting at {}",
                series.title(asked)
            ));
        }
        if scope == Scope::Devices
            && let Some(exchanged) = self.history.devices()
        {
            self.check_same_devices(exchanged, rank, &payload?.bytes)?;
            return Ok(Step::Done(exchanged.clone()));
        }
        if let Some(outcome) = self.history.late_outcome(series, rank, members) {
            return outcome.map(Step::Done);
        }
        match self.check_arrival(&target, rank, caller.call, operation, payload) {
            Ok(contribution) => self.enter(now, membership, target, rank, contribution),
            // A wrong arrival still takes its turn and fails the round, or the others would wait
            // for it in vain. A one-shot barrier that nobody waits at is left for a second try.
            Err(fault) => {
                let title = series.title(open.map_or(asked, Round::kind));
                let error =
                    Error::new(fault.code(), format!("{title} failed: {}", fault.message()));
                if open.is_some() || !series.is_one_shot() {
                    self.fail(membership, series, members, Some(rank), &error);
                }
                Err(error)
            }
        }
    }

    fn enter(
        &mut self,
        now: Time,
        membership: &Membership,
        target: Target,
        rank: u32,
        contribution: Contribution,
    ) -> Outcome {
        let Target {
            series,
            members,
            timeout,
        } = target;
        if self.open.get(&series).is_none() {
            // The history that this round may leave must fit too.
            self.budget.overdraw(series.history_cost(&members))?;
            // A task that stops working fails the rounds that are open, so only a new one needs a look.
            if membership.done_count() > 0
                && let Some((gone, departure)) = members
                    .iter()
                    .find_map(|rank| Some((rank, Departure::of(membership, rank)?)))
            {
                let title = series.title(kind(&contribution.operation));
                let round = format!("{title}, with 1/{} tasks,", members.len());
                let error = self.needs(&round, gone, &membership.holder_name(gone), departure);
                self.fail(membership, &series, &members, Some(rank), &error);
                return Err(error);
            }
            self.open.open(&series, members, now, timeout);
        }
        if self.open.add(now, &series, rank, contribution) {
            self.pass(&series);
        }
        Ok(Step::Wait(Wait::Round))
    }

    /// Answers a round whose members have all arrived.
    fn pass(&mut self, series: &Arc<Series>) {
        let Some(round) = self.open.close(series) else {
            return;
        };
        let answers = match combine(&round.arrivals, &self.budget, || {
            self.count_newcomers(&round.members)
        }) {
            Ok(answers) => answers,
            Err(error) => {
                self.failed += 1;
                return self.answer_all(&round, &error.into());
            }
        };
        self.passed += 1;
        for (place, arrival) in round.arrivals.values().enumerate() {
            self.completed
                .push((arrival.call, answers.for_place(place)));
        }
        self.just_passed.push(Passed {
            since: round.since,
            arrivals: round.order.unwrap_or_default(),
        });
        match series.scope() {
            Scope::OneShot => self.history.record_one_shot(series, round.members, None),
            Scope::Devices => self.history.record_devices(answers.for_place(0)),
            Scope::Reusable | Scope::Live { .. } => {}
        }
    }

    /// How many tasks that are not among `members` wait for the live group.
    fn count_newcomers(&self, members: &RankSet) -> usize {
        let Some(round) = self.open.get(&Series::of_live_group()) else {
            return 0;
        };
        round
            .arrivals
            .keys()
            .filter(|rank| !members.contains(**rank))
            .count()
    }

    fn answer_all(&mut self, round: &Round, answer: &Answer) {
        for arrival in round.arrivals.values() {
            self.completed.push((arrival.call, answer.clone()));
        }
    }

    /// Gives `error` to the round's waiters now, and to its other members when they come.
    /// `caller` is a member that has arrived with this very request.
    fn fail(
        &mut self,
        membership: &Membership,
        series: &Arc<Series>,
        members: &RankSet,
        caller: Option<u32>,
        error: &Error,
    ) {
        self.failed += 1;
        let round = self.open.close(series);
        if let Some(round) = &round {
            self.answer_all(round, &error.clone().into());
        }
        if series.is_one_shot() {
            self.history
                .record_one_shot(series, members.clone(), Some(error.clone()));
        } else if !series.forms_live_group() {
            let has_arrived = |rank| {
                Some(rank) == caller
                    || round
                        .as_ref()
                        .is_some_and(|round| round.arrivals.contains_key(&rank))
            };
            // A replacement starts afresh, so only a task's present or first process can be behind.
            let is_absent = |rank: &u32| {
                let phase = &membership.task(*rank).phase;
                matches!(phase, TaskPhase::Active | TaskPhase::Vacant) && !has_arrived(*rank)
            };
            let absent: Vec<u32> = members.iter().filter(is_absent).collect();
            self.history.record_missed(series, members, error, &absent);
        }
    }

    fn fail_open(&mut self, membership: &Membership, series: &Arc<Series>, error: &Error) {
        if let Some(round) = self.open.get(series) {
            self.fail(membership, series, &round.members.clone(), None, error);
        }
    }

    /// Fails a one-shot barrier, whether or not anyone has come to it yet.
    pub fn cancel_barrier(
        &mut self,
        membership: &Membership,
        caller: &Caller,
        name: String,
    ) -> Outcome {
        let rank = caller.active_rank()?;
        self.check_round_name(&name)?;
        let nobody = RankSet::default();
        let series = Series::new(Scope::OneShot, name, &nobody);
        let title = series.title("barrier");
        if self.history.has_ended(&series) {
            return Err(error!(FailedPrecondition, "{title} has already ended"));
        }
        self.budget.overdraw(series.history_cost(&nobody))?;
        let error = error!(
            Cancelled,
            "{title} was cancelled by {}",
            membership.holder_name(rank)
        );
        self.fail(membership, &series, &nobody, None, &error);
        Ok(Step::Done(Answer::done()))
    }

    /// Joins the round whose members are whoever is active when it ends.
    pub fn ask_for_live_group(
        &mut self,
        now: Time,
        membership: &Membership,
        caller: &Caller,
        timeout: Duration,
    ) -> Outcome {
        let rank = caller.active_rank()?;
        let series = Series::of_live_group();
        match self.open.get(&series) {
            Some(round) if round.arrivals.contains_key(&rank) => {
                return Err(error!(
                    FailedPrecondition,
                    "this task is already waiting for the live group"
                ));
            }
            Some(_) => {}
            None => self
                .open
                .open(&series, self.config.layout.everyone(), now, timeout),
        }
        self.open
            .add(now, &series, rank, Contribution::empty(caller.call));
        self.try_to_form_live_group(membership);
        Ok(Step::Wait(Wait::Round))
    }

    /// A task that stops being active has its arrival withdrawn, so to compare counts is enough.
    pub fn try_to_form_live_group(&mut self, membership: &Membership) {
        let series = Series::of_live_group();
        let is_complete = |round: &Round| round.arrivals.len() >= membership.active_count();
        if self.open.get(&series).is_some_and(is_complete)
            && let Some(round) = self.open.close(&series)
        {
            let members: RankSet = round.arrivals.keys().copied().collect();
            let id = self.live_sets.id_of(&members);
            // All are here at once, so any rounds that some of them missed are behind them.
            self.history
                .forget_live_sets(|other| other == id || !self.live_sets.is_whole(other));
            self.passed += 1;
            let incarnations = round
                .arrivals
                .values()
                .map(|arrival| arrival.call.client)
                .collect();
            let live_set = LiveSet {
                id,
                members,
                incarnations,
            };
            self.answer_all(&round, &Reply::LiveSet(live_set).into());
        }
    }

    /// Fails the present and future rounds of every live group that this task was in.
    pub fn break_live_groups(&mut self, membership: &Membership, rank: u32, error: &Error) {
        for live_set in self.live_sets.break_those_with(rank, error) {
            let scope = Scope::Live { live_set };
            for series in self.open.select(|series, _| series.scope() == scope) {
                self.fail_open(membership, &series, error);
            }
        }
    }

    /// Fails every open round that needs a task which has stopped working, since it will not come.
    pub fn task_done(
        &mut self,
        membership: &Membership,
        rank: u32,
        name: &str,
        departure: Departure,
    ) {
        let error = error!(Internal, "{name} has left the live group");
        self.break_live_groups(membership, rank, &error);
        let needs_it = |series: &Series, round: &Round| {
            !series.forms_live_group() && round.members.contains(rank)
        };
        for series in self.open.select(needs_it) {
            let Some(open) = self.open.get(&series) else {
                continue;
            };
            let title = series.title(open.kind());
            let round = format!(
                "{title}, with {}/{} tasks,",
                open.arrivals.len(),
                open.members.len()
            );
            let error = self.needs(&round, rank, name, departure);
            self.fail_open(membership, &series, &error);
        }
    }

    /// Only the error for a task that is shutting down lists it as missing. The node-id front tells
    /// the two apart by that, since it has always answered that case as a timeout.
    fn needs(&self, round: &str, rank: u32, name: &str, departure: Departure) -> Error {
        match departure {
            Departure::Left => error!(Internal, "{round} needs {name}, which has left the cluster"),
            Departure::ShuttingDown => {
                error!(Internal, "{round} needs {name}, which is shutting down")
                    .with_missing(self.config.layout.names([rank]))
            }
        }
    }

    pub fn task_replaced(&mut self, rank: u32) {
        self.history.forgive(rank);
    }

    /// Ends every open round, with the answer that its title gives.
    pub fn interrupt(&mut self, answer_for: impl Fn(&str) -> Answer) {
        for series in self.open.select(|_, _| true) {
            if let Some(round) = self.open.close(&series) {
                self.answer_all(&round, &answer_for(&series.title(round.kind())));
            }
        }
    }

    /// The last generation's members have all gone, and their arrivals with them.
    pub fn begin_generation(&mut self) {
        debug_assert!(self.open.iter().next().is_none());
        self.history.clear();
        self.live_sets.clear();
    }

    /// Forgets a call that has stopped waiting.
    pub fn withdraw(&mut self, call: CallId) {
        self.open.withdraw(call);
    }

    /// The result of this generation's device exchange.
    pub fn topology(&self) -> Option<Topology> {
        let answer = self.history.devices()?;
        let Reply::Parts { lengths } = answer.reply() else {
            return None;
        };
        let payload = answer.payload().collect::<Vec<_>>().concat();
        let parts = split_payload(&payload, lengths.iter().copied()).ok()?;
        decode_topology(&self.config.layout, parts.into_iter()).ok()
    }

    pub fn passed(&self) -> u64 {
        self.passed
    }

    pub fn failed(&self) -> u64 {
        self.failed
    }

    #[cfg(test)]
    pub fn assert_invariants(&self, membership: &Membership) {
        self.open.assert_invariants();
        self.history.assert_invariants();
        assert!(self.completed.is_empty());
        for (_, round) in self.open.iter() {
            for (rank, arrival) in &round.arrivals {
                let task = membership.task(*rank);
                assert_eq!(task.phase, TaskPhase::Active);
                assert_eq!(task.member(), Some(arrival.call.client));
            }
        }
    }

    #[cfg(test)]
    pub fn waiting_count(&self) -> usize {
        self.open.waiting_count()
    }
}

/// How a task has stopped working, such that no round can count on it.
#[derive(Clone, Copy)]
pub enum Departure {
    ShuttingDown,
    Left,
}

impl Departure {
    fn of(membership: &Membership, rank: u32) -> Option<Departure> {
        match membership.task(rank).phase {
            TaskPhase::ShuttingDown => Some(Departure::ShuttingDown),
            TaskPhase::Left => Some(Departure::Left),
            _ => None,
        }
    }
}

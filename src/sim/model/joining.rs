//! Tasks, the processes that ask for their places, and the opening of a generation.

use std::time::Duration;

use super::calls::Wait;
use super::rounds::PastRounds;
use super::sessions::Role;
use super::{MayWait, Model, Phase, Result};
use crate::cluster::layout::Layout;
use crate::cluster::ranks::RankSet;
use crate::cluster::task::{TaskId, TaskState};
use crate::error::Code::*;
use crate::error::Reason;
use crate::protocol::LateJoin;
use crate::sim::outcome::{Change, Event, Failure, Outcome, Process, Status};
use crate::state::{CallId, ClientId, Config, Time};

#[derive(Clone, PartialEq)]
pub enum TaskPhase {
    Vacant,
    Active,
    ShuttingDown,
    Left,
    HandedOver,
    Dead(Failure),
}

#[derive(Clone)]
pub struct Task {
    pub name: TaskId,
    pub is_recoverable: bool,
    pub phase: TaskPhase,
    /// The present holder, or this generation's last.
    pub process: Option<Process>,
    local_rank: u32,
    neighbours: Vec<u32>,
    pub join_timed_out: Option<Time>,
}

impl Task {
    pub fn all(config: &Config) -> Vec<Task> {
        let mut tasks = Vec::new();
        for (job, count) in config.layout.counts() {
            for index in 0..count {
                tasks.push(Task {
                    name: TaskId::new(&job, index),
                    is_recoverable: config.recoverable.contains(&job),
                    phase: TaskPhase::Vacant,
                    process: None,
                    local_rank: 0,
                    neighbours: Vec::new(),
                    join_timed_out: None,
                });
            }
        }
        tasks
    }

    /// The member that holds this place.
    pub fn holder(&self) -> Option<ClientId> {
        let is_held = matches!(self.phase, TaskPhase::Active | TaskPhase::ShuttingDown);
        Some(self.process.as_ref().filter(|_| is_held)?.client)
    }
}

/// A process that waits to join.
#[derive(Clone)]
pub struct Candidate {
    call: CallId,
    pub rank: u32,
    process: Process,
    /// The probe by which the holder can show that it is alive.
    pub probe: Option<u64>,
}

impl Model {
    pub(super) fn task(&self, rank: u32) -> &Task {
        &self.tasks[rank as usize]
    }

    pub(super) fn everyone(&self) -> Vec<u32> {
        (0..self.tasks.len() as u32).collect()
    }

    pub(super) fn ranks(&self, chosen: impl Fn(&Task) -> bool) -> Vec<u32> {
        let mut ranks = self.everyone();
        ranks.retain(|rank| chosen(self.task(*rank)));
        ranks
    }

    /// An empty list means every task.
    pub(super) fn listed(&self, ranks: &RankSet) -> Vec<u32> {
        if ranks.is_empty() {
            return self.everyone();
        }
        ranks.iter().collect()
    }

    pub(super) fn candidate(&self, rank: u32) -> Option<&Candidate> {
        self.waiters.iter().find_map(|waiter| match &waiter.wait {
            Wait::Join(candidate) if candidate.rank == rank => Some(candidate),
            _ => None,
        })
    }

    pub(super) fn has_candidates(&self) -> bool {
        let mut waiters = self.waiters.iter();
        waiters.any(|waiter| matches!(waiter.wait, Wait::Join(_)))
    }

    pub(super) fn refuse_candidates(&mut self, refusal: &Failure) {
        self.fail_waiters(refusal, |waiter| matches!(waiter.wait, Wait::Join(_)));
    }

    /// The rank of a member of a cluster that has not failed.
    pub(super) fn running_member(&self, client: ClientId) -> Result<u32> {
        let rank = self.member_rank(client).ok_or(FailedPrecondition)?;
        if let Phase::Failed(cause) = &self.phase {
            let refusal = Failure::from(FailedPrecondition).after(cause);
            return Err(refusal.reason(Reason::Fatal));
        }
        Ok(rank)
    }

    /// The rank of a running member that is not shutting down.
    pub(super) fn active_member(&self, client: ClientId) -> Result<u32> {
        let rank = self.running_member(client)?;
        if self.task(rank).phase != TaskPhase::Active {
            return Err(Cancelled.into());
        }
        Ok(rank)
    }

    pub(super) fn set_phase(&mut self, rank: u32, phase: TaskPhase) {
        let is_news = phase != TaskPhase::ShuttingDown;
        self.tasks[rank as usize].phase = phase;
        if is_news {
            self.publish(Change::Task(self.status_with(rank, None)));
        }
    }

    /// The member at this rank has ended. If it died, that stays on record.
    pub(super) fn vacate(&mut self, rank: u32) {
        if self.task(rank).holder().is_some() {
            self.set_phase(rank, TaskPhase::Left);
        }
    }

    pub(super) fn status(&self, rank: u32) -> Status {
        self.status_with(rank, self.candidate(rank))
    }

    fn status_with(&self, rank: u32, candidate: Option<&Candidate>) -> Status {
        let task = self.task(rank);
        let mut process = task.process.clone();
        let mut failure = None;
        let state = if task.holder().is_some() {
            TaskState::Connected
        } else if let Some(candidate) = candidate {
            process = Some(candidate.process.clone());
            TaskState::Connected
        } else if let TaskPhase::Dead(cause) = &task.phase {
            failure = Some(cause.clone());
            TaskState::Error
        } else {
            TaskState::Disconnected
        };
        let client = process.as_ref().map(|process| process.client);
        let session = client.and_then(|client| self.sessions.get(&client));
        Status {
            rank,
            state,
            process,
            since_heartbeat: session.map(|session| self.awake() - session.heard),
            failure,
        }
    }

    pub(super) fn task_states(&self, ranks: &RankSet) -> Result<Outcome> {
        let mut statuses = Vec::new();
        for rank in self.listed(ranks) {
            if rank as usize >= self.tasks.len() {
                return Err(InvalidArgument.into());
            }
            statuses.push(self.status(rank));
        }
        Ok(Outcome::Tasks(statuses))
    }

    pub(super) fn join(
        &mut self,
        call: CallId,
        process: Process,
        stated: Option<&Layout>,
        timeout: Duration,
    ) -> MayWait {
        let rank = self.sessions[&call.client].rank.ok_or(InvalidArgument)?;
        let jobs = self.config.layout.counts();
        if stated.is_some_and(|stated| stated.counts().iter().any(|job| !jobs.contains(job))) {
            return Err(InvalidArgument.into());
        }
        if self.member_rank(call.client).is_some() {
            return Ok(Some(self.joined(rank, None)));
        }
        if self.config.single_generation && self.task(rank).phase == TaskPhase::Left {
            return Err(Failure::from(Aborted).reason(Reason::Late));
        }
        if let Some(older) = self.candidate(rank).map(|older| older.call) {
            if older.client == call.client {
                self.reply(older, Outcome::Failed(Cancelled.into()));
            } else {
                self.end_session(older.client, Aborted.into());
            }
        }
        let probe = match self.task(rank).holder() {
            Some(holder) if self.phase == Phase::Running => Some(self.probe(holder)),
            _ => None,
        };
        let candidate = Candidate {
            call,
            rank,
            process,
            probe,
        };
        self.wait(call, Wait::Join(candidate), self.deadline_after(timeout));
        self.try_to_admit(rank);
        self.try_to_form();
        Ok(None)
    }

    fn on_host(&self, host: &str) -> Vec<u32> {
        self.ranks(|task| {
            task.process
                .as_ref()
                .is_some_and(|process| process.host == host)
        })
    }

    /// The predecessor's if it was on this host and no member there has taken it, or the lowest free.
    fn late_local_rank(&self, rank: u32, host: &str) -> u32 {
        let neighbours = self.on_host(host);
        let is_free = |local_rank: &u32| {
            let mut tasks = neighbours.iter().map(|rank| self.task(*rank));
            tasks.all(|task| task.holder().is_none() || task.local_rank != *local_rank)
        };
        let own = neighbours
            .contains(&rank)
            .then_some(self.task(rank).local_rank);
        own.into_iter().chain(0..).find(is_free).unwrap()
    }

    fn joined(&self, rank: u32, late: Option<LateJoin>) -> Outcome {
        Outcome::Joined {
            generation: self.generation,
            layout: self.config.layout.clone(),
            neighbours: self.task(rank).neighbours.clone(),
            late,
            coordinator_ip: self.coordinator_ip,
            agreement: self.preemption.agreement,
        }
    }

    pub(super) fn refuse_duplicate(&mut self, rank: u32) {
        if self.phase == Phase::Running
            && let Some(holder) = self.task(rank).holder()
            && let Some(candidate) = self.candidate(rank)
            && let Some(probe) = candidate.probe
            && self.sessions[&holder].probe_answered >= probe
        {
            self.reply(candidate.call, Outcome::Failed(Aborted.into()));
        }
    }

    /// Lets a latecomer or a replacement into the running generation.
    pub(super) fn try_to_admit(&mut self, rank: u32) {
        let task = self.task(rank);
        let is_replacement = task.phase != TaskPhase::Vacant;
        let is_open = !is_replacement || (task.is_recoverable && task.holder().is_none());
        if self.phase != Phase::Running || !is_open {
            return;
        }
        let Some(candidate) = self.candidate(rank).cloned() else {
            return;
        };
        let local_rank = self.late_local_rank(rank, &candidate.process.host);
        self.admit(&candidate);
        self.tasks[rank as usize].local_rank = local_rank;
        if is_replacement {
            self.past.forgive(rank);
            self.step.events.push(Event::Replaced(rank));
        } else {
            self.tasks[rank as usize].neighbours = self.on_host(&candidate.process.host);
        }
        self.await_proposal(rank);
        let sync_points = self.preemption.ahead();
        let late = LateJoin {
            local_rank,
            sync_points,
        };
        self.reply(candidate.call, self.joined(rank, Some(late)));
    }

    fn admit(&mut self, candidate: &Candidate) {
        self.session(candidate.call.client).role = Role::Member;
        self.tasks[candidate.rank as usize].process = Some(candidate.process.clone());
        self.set_phase(candidate.rank, TaskPhase::Active);
    }

    pub(super) fn try_to_form(&mut self) {
        if self.phase == Phase::Running || self.stopped.is_some() || !self.has_candidates() {
            return;
        }
        if self.config.single_generation && self.generation > 0 {
            return self.refuse_candidates(&Failure::from(Aborted).reason(Reason::Late));
        }
        if self.config.wait_for_all && !self.absent().is_empty() {
            return;
        }
        for member in self.members() {
            self.end_session(member, Aborted.into());
        }
        self.generation += 1;
        self.phase = Phase::Running;
        self.past = PastRounds::default();
        self.drop_earlier_generations();
        let mut candidates = Vec::new();
        for rank in self.everyone() {
            if let Some(candidate) = self.candidate(rank) {
                candidates.push(candidate.clone());
            } else if self.task(rank).phase != TaskPhase::Vacant {
                self.tasks[rank as usize].process = None;
                self.set_phase(rank, TaskPhase::Vacant);
            }
        }
        for candidate in &candidates {
            self.admit(candidate);
        }
        self.restart_preemption();
        for candidate in &candidates {
            let neighbours = self.on_host(&candidate.process.host);
            let task = &mut self.tasks[candidate.rank as usize];
            task.local_rank = neighbours.binary_search(&candidate.rank).unwrap() as u32;
            task.neighbours = neighbours;
            self.reply(candidate.call, self.joined(candidate.rank, None));
        }
        self.step.events.push(Event::Formed(self.generation));
    }

    /// The tasks with no candidate, or with one whose control connection has ended.
    fn absent(&self) -> Vec<u32> {
        let mut ranks = self.everyone();
        ranks.retain(|rank| match self.candidate(*rank) {
            Some(candidate) => self.sessions[&candidate.call.client].is_cut,
            None => true,
        });
        ranks
    }

    /// The absent tasks, without those that have just timed out but for the first if there are no others.
    pub(super) fn missing_from_join(&self) -> Vec<u32> {
        let mut never_came = self.absent();
        never_came.retain(|rank| match self.task(*rank).join_timed_out {
            Some(at) => self.awake() - at >= self.config.heartbeat_timeout,
            None => true,
        });
        if never_came.is_empty() {
            let mut first = self.absent();
            let earliest = first
                .iter()
                .map(|rank| self.task(*rank).join_timed_out)
                .min();
            first.retain(|rank| Some(self.task(*rank).join_timed_out) == earliest);
            return first;
        }
        never_came
    }

    pub(super) fn time_out_join(&mut self, call: CallId, rank: u32) {
        let mut failure = Failure::from(DeadlineExceeded);
        if self.phase != Phase::Running {
            failure.missing = self.missing_from_join();
        }
        self.tasks[rank as usize].join_timed_out = Some(self.awake());
        self.reply(call, Outcome::Failed(failure));
    }
}

//! Joining: candidates, duplicates, replacements, and the opening of a generation.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::change::Change;
use super::preemption::Preemption;
use super::tasks::{Candidate, Process, TaskEntry, TaskPhase};
use super::{Context, Membership, Phase};
use crate::budget::Payload;
use crate::cluster::layout::Layout;
use crate::cluster::ranks::RankSet;
use crate::error::{Error, Reason, Result, error};
use crate::protocol::{Joined, LateJoin, Reply, encode};
use crate::state::answer::Answer;
use crate::state::call::{CallId, Caller, ClientId, Outcome, Step, Time, Wait};
use crate::state::sessions::Sessions;
use crate::text::show_duration;

impl Membership {
    /// Makes the caller its task's candidate. `stated` is the cluster as it believes it to be.
    pub fn join(
        &mut self,
        context: Context<'_>,
        caller: &Caller,
        process: Process,
        stated: Option<Layout>,
        timeout: Duration,
    ) -> Outcome {
        let Some(rank) = caller.rank else {
            return Err(error!(
                InvalidArgument,
                "the hello named no task, so the caller cannot join"
            ));
        };
        if let Some(stated) = stated {
            self.check_stated_cluster(&stated)?;
        }
        let entry = &self.tasks[rank];
        if entry.member() == Some(process.client) {
            return Ok(Step::Done(self.joined(rank).into()));
        }
        if self.config.single_generation && entry.phase == TaskPhase::Left {
            let holder = self.holder_name(rank);
            return Err(
                error!(Aborted, "{holder} has shut down, and cannot join again")
                    .with_reason(Reason::Late),
            );
        }
        self.displace_candidate(rank, &process);
        let earlier_probes = self.challenge_holder(context.sessions, rank);
        let call = caller.call;
        let candidate = Candidate {
            process,
            call,
            since: context.now,
            earlier_probes,
        };
        self.tasks.set_candidate(rank, candidate);
        self.never_came = None;
        self.join_deadlines.set((call, rank), context.now, timeout);
        self.try_to_admit(context, rank);
        self.try_to_form(context);
        Ok(Step::Wait(Wait::Join))
    }

    /// A task may know of only some jobs, but it must be right about those.
    fn check_stated_cluster(&self, stated: &Layout) -> Result<()> {
        let layout = &self.config.layout;
        for job in stated.jobs() {
            if !layout
                .job(&job.name)
                .is_ok_and(|ours| ours.tasks == job.tasks)
            {
                return Err(error!(
                    InvalidArgument,
                    "the task expects the cluster {stated}, but the coordinator has {layout}"
                ));
            }
        }
        Ok(())
    }

    /// Of two candidates the newer wins: a launcher starts a process when it has lost the older.
    fn displace_candidate(&mut self, rank: u32, newer: &Process) {
        let Some(older) = self.take_candidate(rank) else {
            return;
        };
        let change = if older.process.client == newer.client {
            let answer = error!(Cancelled, "the same process has registered again").into();
            Change::JoinEnded {
                call: older.call,
                answer,
            }
        } else {
            let task = self.config.layout.task(rank);
            Change::Dismissed {
                client: older.process.client,
                refusal: error!(
                    Aborted,
                    "duplicate {task}: a newer process ({newer}) took its place"
                ),
            }
        };
        self.changes.push(change);
    }

    /// A newcomer does not prove that a running holder is dead, so the holder is probed. Returns
    /// how many probes it had been sent before.
    fn challenge_holder(&mut self, sessions: &Sessions, rank: u32) -> Option<u64> {
        let entry = &self.tasks[rank];
        if self.phase != Phase::Running || !entry.is_held() {
            return None;
        }
        let client = entry.member()?;
        self.changes.push(Change::Challenged { client });
        Some(sessions.get(client)?.probes_sent())
    }

    /// Turns a newcomer away once the holder has answered a probe that followed it. An earlier
    /// answer would not do, since the holder could have died just after giving it.
    pub(super) fn refuse_duplicate(&mut self, sessions: &Sessions, rank: u32) {
        let entry = &self.tasks[rank];
        if self.phase == Phase::Running
            && let Some(candidate) = &entry.candidate
            && let Some(earlier_probes) = candidate.earlier_probes
            && let Some(holder) = entry.member().and_then(|client| sessions.get(client))
            && holder.probes_answered() > earlier_probes
        {
            let holder = self.holder_name(rank);
            let refusal = error!(
                Aborted,
                "duplicate task: {holder} is alive and holds this place"
            );
            self.refuse_candidate(rank, refusal.into());
        }
    }

    fn take_candidate(&mut self, rank: u32) -> Option<Candidate> {
        let candidate = self.tasks.take_candidate(rank)?;
        self.join_deadlines.clear(&(candidate.call, rank));
        self.never_came = None;
        Some(candidate)
    }

    /// Forgets a join that has stopped waiting.
    pub fn withdraw_join(&mut self, call: CallId, rank: u32) {
        let candidate = self.tasks[rank].candidate.as_ref();
        if candidate.is_some_and(|candidate| candidate.call == call) {
            self.take_candidate(rank);
        }
    }

    fn refuse_candidate(&mut self, rank: u32, answer: Answer) {
        if let Some(Candidate { call, .. }) = self.take_candidate(rank) {
            self.changes.push(Change::JoinEnded { call, answer });
        }
    }

    pub(super) fn refuse_candidates(&mut self, refusal: Error) {
        let answer = Answer::from(refusal);
        for rank in self.tasks.ranks(|entry| entry.candidate.is_some()) {
            self.refuse_candidate(rank, answer.clone());
        }
    }

    /// Makes the candidate a member, and returns the call that waits for that.
    fn promote_candidate(&mut self, context: Context<'_>, rank: u32) -> Option<CallId> {
        let candidate = self.take_candidate(rank)?;
        self.tasks.set_process(rank, Some(candidate.process));
        self.set_task_phase(context, rank, TaskPhase::Active);
        Some(candidate.call)
    }

    fn joined(&self, rank: u32) -> Reply {
        Reply::Joined(Joined {
            generation: self.generation,
            layout: self.config.layout.clone(),
            neighbours: RankSet::clone(&self.tasks[rank].neighbours),
            coordinator_ip: self.coordinator_ip,
            agreement: self.agreement(),
        })
    }

    /// Lets a candidate into the running generation, if its place is free. Only a recoverable job
    /// takes a second process for a task, since the others' state assumes the first.
    pub(super) fn try_to_admit(&mut self, context: Context<'_>, rank: u32) {
        let entry = &self.tasks[rank];
        let is_replacement = entry.phase != TaskPhase::Vacant;
        if self.phase != Phase::Running || entry.is_held() || (is_replacement && !entry.recoverable)
        {
            return;
        }
        let Some(host) = entry
            .candidate
            .as_ref()
            .map(|candidate| candidate.process.host.clone())
        else {
            return;
        };
        let local_rank = self.tasks.free_local_rank(rank, &host);
        let Some(call) = self.promote_candidate(context, rank) else {
            return;
        };
        // The survivors' host groups cannot change under them, so a replacement takes over its
        // predecessor's wherever it runs.
        let mut neighbours = self.tasks[rank].neighbours.clone();
        if is_replacement {
            self.changes.push(Change::Replaced { rank });
        } else {
            self.changes.push(Change::JoinedLate { rank });
            neighbours = Arc::new(self.tasks.on_host(&host).collect());
        }
        self.tasks.set_place(rank, local_rank, neighbours);
        self.preemption.expect(rank, context.now);
        let late = LateJoin {
            local_rank,
            sync_points: self.preemption.points_ahead(),
        };
        let payload = Payload::new(encode(&late), context.budget).keep_anyway();
        let answer = Answer::new(self.joined(rank), vec![payload]);
        self.changes.push(Change::JoinEnded { call, answer });
    }

    /// A client has a new control connection. It may be the last candidate, back from a cut.
    pub fn reconnected(&mut self, context: Context<'_>, client: ClientId) {
        self.connection_changed(context.sessions, client);
        self.try_to_form(context);
    }

    /// Opens the next generation, if everyone that it needs is waiting.
    pub(super) fn try_to_form(&mut self, context: Context<'_>) {
        let candidates = self.tasks.counts().candidates;
        if self.phase == Phase::Running || candidates == 0 {
            return;
        }
        if self.config.single_generation && self.generation > 0 {
            let refusal = error!(Aborted, "the service has closed, and does not form again");
            return self.refuse_candidates(refusal.with_reason(Reason::Late));
        }
        // After a failure, only the hosts start the next generation.
        if let (Some(_), Phase::Failed(cause)) = (&self.config.hosts, &self.phase) {
            let refusal = error!(Aborted, "the cluster cannot form").caused_by(cause);
            return self.refuse_candidates(refusal);
        }
        // The count comes first, so that only the last join looks at every task.
        let is_complete =
            candidates == self.tasks.len() && self.absent_ranks(context.sessions).is_empty();
        if is_complete || !self.config.wait_for_all {
            self.open_generation(context);
        }
    }

    fn open_generation(&mut self, context: Context<'_>) {
        // The old members go first, so that nothing of theirs can reach the new generation.
        let refusal = error!(Aborted, "generation {} has ended", self.generation);
        for (client, rank) in self.ranked_members() {
            let refusal = refusal.clone();
            self.changes.push(Change::Dismissed { client, refusal });
            self.release(context, rank);
        }
        self.generation += 1;
        self.phase = Phase::Running;
        let candidates = self
            .tasks
            .iter()
            .filter_map(|entry| entry.candidate.as_ref());
        let hosts: HashSet<_> = candidates
            .map(|candidate| &candidate.process.host)
            .collect();
        self.changes.push(Change::Formed {
            generation: self.generation,
            tasks: self.tasks.counts().candidates,
            hosts: hosts.len(),
        });

        let is_stale = |entry: &TaskEntry| entry.candidate.is_none() && entry.process.is_some();
        for rank in self.tasks.ranks(is_stale) {
            self.tasks.set_process(rank, None);
            self.set_task_phase(context, rank, TaskPhase::Vacant);
        }
        let mut calls = Vec::new();
        for rank in 0..self.config.layout.size() {
            if let Some(call) = self.promote_candidate(context, rank) {
                calls.push((rank, call));
            }
        }
        self.preemption = Preemption::default();
        if std::mem::take(&mut self.has_deferred_notice) {
            self.preempt(context);
        }
        // Tasks on one host get the same answer, so each is built once.
        let mut by_host = HashMap::new();
        for (rank, call) in calls {
            let Some(host) = self.tasks[rank]
                .process
                .as_ref()
                .map(|process| process.host.clone())
            else {
                continue;
            };
            let answer = by_host.entry(host).or_insert_with_key(|host| {
                self.place_tasks_of(host);
                Answer::from(self.joined(rank))
            });
            let answer = answer.clone();
            self.changes.push(Change::JoinEnded { call, answer });
        }
    }

    /// The tasks of a host that open a generation together have their local ranks in rank order.
    fn place_tasks_of(&mut self, host: &str) {
        let neighbours: Arc<RankSet> = Arc::new(self.tasks.on_host(host).collect());
        for (local_rank, rank) in (0..).zip(neighbours.iter()) {
            self.tasks.set_place(rank, local_rank, neighbours.clone());
        }
    }

    pub fn next_join_deadline(&self) -> Time {
        self.join_deadlines.next()
    }

    /// Ends the join whose deadline is the earliest.
    pub fn time_out_join(&mut self, context: Context<'_>) {
        let Some(((_, rank), timeout)) = self.join_deadlines.pop() else {
            return;
        };
        let waited = show_duration(timeout);
        let error = if self.phase == Phase::Running {
            let fate = if self.tasks[rank].is_held() {
                "holds this place"
            } else {
                "has left it"
            };
            error!(
                DeadlineExceeded,
                "connect timed out after {waited}: generation {} is running, and {} {fate}",
                self.generation,
                self.holder_name(rank)
            )
        } else {
            let missing = self.never_came(context);
            let total = self.tasks.len();
            error!(
                DeadlineExceeded,
                "connect timed out after {waited}: {} of {total} tasks have joined; missing {missing}",
                total - missing.len()
            )
            .with_missing(missing)
        };
        // The list of those who never came still holds, unless this task was on it.
        let candidate = self.tasks[rank].candidate.as_ref();
        let was_present = candidate
            .is_some_and(|candidate| context.sessions.is_connected(candidate.process.client));
        let never_came = self.never_came.take().filter(|_| was_present);
        self.tasks.note_gave_up(rank, context.now);
        self.refuse_candidate(rank, error.into());
        self.never_came = never_came;
    }
}

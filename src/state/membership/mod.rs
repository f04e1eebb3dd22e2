//! Membership: which process is each task, and how generations form, fail and finish.
//!
//! This part decides, and lists its decisions as [`Change`]s. It reads the sessions, and touches
//! no other part. `join` opens a generation, `shutdown` finishes one, and `failure` fails one.

mod change;
mod failure;
mod join;
mod missing;
mod preemption;
mod saving;
mod shutdown;
mod tasks;

use std::net::IpAddr;
use std::sync::Arc;

pub use self::change::Change;
use self::preemption::Preemption;
use self::tasks::TaskTable;
pub use self::tasks::{Process, TaskEntry, TaskPhase};
use super::call::{Access, CallId, Caller, ClientId, Role, Time};
use super::config::Config;
use super::deadlines::Deadlines;
use super::sessions::Sessions;
use crate::budget::Budget;
use crate::cluster::task::{TaskList, TaskState, TaskStatus};
use crate::error::Error;
use crate::protocol::sync_point::Agreement;

/// Where the cluster is.
#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    /// No generation has opened yet.
    Forming,
    Running,
    Failed(Error),
    Finished,
}

/// What the membership may read while it decides.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub now: Time,

    pub sessions: &'a Sessions,
    pub budget: &'a Arc<Budget>,
}

/// The tasks that have not come to join, and until when that list holds by itself.
struct NeverCame {
    tasks: TaskList,
    until: Time,
}

pub struct Membership {
    config: Arc<Config>,
    phase: Phase,
    /// How many times the cluster has formed.
    generation: u64,
    tasks: TaskTable,
    /// Of the candidates' calls, each with its rank.
    join_deadlines: Deadlines<(CallId, u32)>,
    /// What the last join to time out was told was missing, for as long as that holds.
    never_came: Option<NeverCame>,
    /// When the first of the members that are shutting down began to.
    shutdown_began: Option<Time>,
    preemption: Preemption,
    /// A notice came while no generation was running, and is meant for the next.
    has_deferred_notice: bool,
    /// An address at which another host has reached this one.
    coordinator_ip: Option<IpAddr>,
    task_failures: u64,
    changes: Vec<Change>,
}

impl Membership {
    pub fn new(config: Arc<Config>) -> Membership {
        Membership {
            tasks: TaskTable::new(&config),
            config,
            phase: Phase::Forming,
            generation: 0,
            join_deadlines: Deadlines::default(),
            never_came: None,
            shutdown_began: None,
            preemption: Preemption::default(),
            has_deferred_notice: false,
            coordinator_ip: None,
            task_failures: 0,
            changes: Vec::new(),
        }
    }

    /// Makes room for the generation that the hosts are about to start. No task may have a session.
    pub fn prepare(&mut self, config: Arc<Config>, generation: u64) {
        let mut unsaved = std::mem::take(&mut self.tasks.unsaved);
        for rank in 0..self.config.layout.size() {
            unsaved.mark(|| rank);
        }
        *self = Membership {
            generation: generation - 1,
            has_deferred_notice: self.has_deferred_notice,
            coordinator_ip: self.coordinator_ip,
            task_failures: self.task_failures,
            ..Membership::new(config)
        };
        self.tasks.unsaved = unsaved;
    }

    /// The hosts say that the generation's processes have all ended. No task may have a session.
    pub fn conclude(&mut self) {
        self.has_deferred_notice = false;
        self.shutdown_began = None;
        if matches!(self.phase, Phase::Forming | Phase::Running) {
            self.phase = Phase::Finished;
            self.changes.push(Change::Finished);
        }
    }

    /// What has been decided since this was last called.
    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    pub fn layout(&self) -> &crate::cluster::layout::Layout {
        &self.config.layout
    }

    pub fn phase(&self) -> &Phase {
        &self.phase
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn task_failures(&self) -> u64 {
        self.task_failures
    }

    pub fn agreement(&self) -> Agreement {
        self.preemption.agreement()
    }

    pub fn has_deferred_notice(&self) -> bool {
        self.has_deferred_notice
    }

    /// The ranks that have not answered the open preemption notice.
    pub fn yet_to_propose(&self) -> Vec<u32> {
        let ranks = 0..self.config.layout.size();
        ranks
            .filter(|rank| self.preemption.awaited_since(*rank).is_some())
            .collect()
    }

    pub fn is_sync_point(&self, step: u64) -> bool {
        self.preemption.is_sync_point(step)
    }

    pub fn task(&self, rank: u32) -> &TaskEntry {
        &self.tasks[rank]
    }

    /// How many members have not begun to shut down.
    pub fn active_count(&self) -> usize {
        self.tasks.counts().active
    }

    pub fn note_reachable_at(&mut self, ip: IpAddr) {
        self.coordinator_ip = Some(ip);
    }

    /// The rank of a client that is a member. A process that was replaced has none, although it
    /// names the same task, which is what keeps it from acting in its replacement's name.
    pub fn member_rank(&self, sessions: &Sessions, client: ClientId) -> Option<u32> {
        let rank = sessions.get(client)?.rank()?;
        (self.tasks[rank].member() == Some(client)).then_some(rank)
    }

    /// Every member with its rank, in the order of their incarnations.
    fn ranked_members(&self) -> Vec<(ClientId, u32)> {
        let mut members = Vec::new();
        for (rank, entry) in (0..).zip(self.tasks.iter()) {
            if let Some(client) = entry.member() {
                members.push((client, rank));
            }
        }
        members.sort_unstable();
        members
    }

    pub fn members(&self) -> Vec<ClientId> {
        self.ranked_members()
            .into_iter()
            .map(|(client, _)| client)
            .collect()
    }

    /// How the sender of a request stands. `rank` is the task that its session names.
    pub fn caller(&self, call: CallId, rank: Option<u32>) -> Caller {
        let entry = rank.map(|rank| &self.tasks[rank]);
        let entry = entry.filter(|entry| entry.member() == Some(call.client));
        let role = match (entry, &self.phase) {
            (None, _) => Role::NonMember,
            (_, Phase::Failed(cause)) => Role::Failed(cause.clone()),
            (Some(entry), _) if entry.phase == TaskPhase::Active => Role::Active,
            (Some(_), _) => Role::ShuttingDown,
        };
        // A task that has yet to join writes for the generation that it will join.
        let is_early = entry.is_none() && self.phase != Phase::Running;
        let generation = rank.map(|_| self.generation + u64::from(is_early));
        let access = match (&role, generation) {
            (Role::Failed(_), _) => Access::until(self.generation),
            (_, Some(next)) if is_early && next > 1 => Access::since(next),
            _ => Access::ALL,
        };
        Caller {
            call,
            rank,
            role,
            generation,
            access,
            is_resumed: false,
        }
    }

    /// A task's name with its holder's host and pid, for messages.
    pub fn holder_name(&self, rank: u32) -> String {
        let task = self.config.layout.task(rank);
        match &self.tasks[rank].process {
            Some(process) => format!("{task} ({process})"),
            None => task.to_string(),
        }
    }

    /// A process that waits to join counts as connected.
    pub fn task_status(&self, context: Context<'_>, rank: u32) -> TaskStatus {
        let entry = &self.tasks[rank];
        match &entry.candidate {
            Some(candidate) if !entry.is_held() => {
                self.status_of(context, rank, Some(&candidate.process), &TaskPhase::Active)
            }
            _ => self.status_of(context, rank, entry.process.as_ref(), &entry.phase),
        }
    }

    fn status_of(
        &self,
        context: Context<'_>,
        rank: u32,
        process: Option<&Process>,
        phase: &TaskPhase,
    ) -> TaskStatus {
        let (state, error) = match phase {
            TaskPhase::Active | TaskPhase::ShuttingDown => (TaskState::Connected, None),
            TaskPhase::Dead(cause) => (TaskState::Error, Some(cause.clone())),
            TaskPhase::Vacant | TaskPhase::Left | TaskPhase::HandedOver => {
                (TaskState::Disconnected, None)
            }
        };
        let session = process.and_then(|process| context.sessions.get(process.client));
        TaskStatus {
            task: self.config.layout.task(rank),
            state,
            incarnation: process.map(|process| process.client),
            host: process.map(|process| process.host.to_string()),
            pid: process.map(|process| process.pid),
            since_heartbeat: session
                .map(|session| context.now.saturating_sub(session.last_heard())),
            error,
        }
    }

    /// Moves a task to another phase, and announces that.
    fn set_task_phase(&mut self, context: Context<'_>, rank: u32, phase: TaskPhase) {
        // It is the holder's own status, so that a waiting replacement does not hide a death.
        let status = self.status_of(context, rank, self.tasks[rank].process.as_ref(), &phase);
        self.tasks.set_phase(rank, phase);
        self.changes.push(Change::Task(status));
    }

    /// Ends a membership. A task that was not found dead has then left.
    pub fn release(&mut self, context: Context<'_>, rank: u32) {
        self.tasks.end_membership(rank);
        if self.tasks[rank].is_held() {
            self.set_task_phase(context, rank, TaskPhase::Left);
        }
    }

    /// Gives a preemption notice. One that comes while another is open merges with it, and one
    /// that comes between generations is for the next.
    pub fn preempt(&mut self, context: Context<'_>) {
        if self.phase != Phase::Running {
            self.has_deferred_notice = true;
        } else if !self.preemption.is_open() {
            let ranks = self.tasks.ranks(TaskEntry::is_held);
            self.preemption.open(&ranks, context.now);
            let members = self.members();
            self.changes.push(Change::Notice { members });
        }
    }

    /// Stops waiting for a task's proposal, because it has made one or has gone.
    fn excuse_from_proposing(&mut self, rank: u32) {
        if let Some(step) = self.preemption.excuse(rank) {
            let members = self.members();
            self.changes.push(Change::SyncPoint { step, members });
        }
    }

    /// Whether no task still needs this coordinator to learn how the generation ended.
    pub fn tasks_know_the_end(&self, sessions: &Sessions) -> bool {
        self.tasks.iter().all(|entry| {
            let process = entry.process.as_ref();
            let Some(session) = process.and_then(|process| sessions.get(process.client)) else {
                return true;
            };
            let has_answered = session.probes_answered() == session.probes_sent();
            let has_heard = session.failure().is_some() && has_answered;
            let has_exited = matches!(entry.phase, TaskPhase::Dead(_)) && session.is_closed();
            has_heard || has_exited || session.has_expired()
        })
    }

    #[cfg(test)]
    pub fn assert_invariants(&self, sessions: &Sessions) {
        self.tasks.assert_invariants();
        self.preemption.assert_invariants();
        assert!(self.changes.is_empty());
        assert!(self.shutdown_began.is_none() || self.phase == Phase::Running);
        assert!(self.phase != Phase::Finished || self.members().is_empty());
        // Only a client that is still served can be a member, or can become one.
        for entry in self.tasks.iter() {
            let candidate = entry
                .candidate
                .as_ref()
                .map(|candidate| candidate.call.client);
            for client in [entry.member(), candidate].into_iter().flatten() {
                assert!(
                    sessions
                        .get(client)
                        .is_some_and(|session| session.refusal().is_none())
                );
            }
        }
        for (call, rank) in self.join_deadlines.keys() {
            let candidate = self.tasks[*rank].candidate.as_ref();
            assert!(candidate.is_some_and(|candidate| candidate.call == *call));
        }
    }

    /// How many joins are waiting.
    #[cfg(test)]
    pub fn candidate_count(&self) -> usize {
        self.tasks.counts().candidates
    }
}

//! One entry for each task: which process holds its place, and which is waiting for it.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use crate::cluster::ranks::RankSet;
use crate::error::Error;
use crate::state::call::{CallId, ClientId, Time};
use crate::state::config::Config;
use crate::state::records::Dirty;
use crate::text::Printable;

/// Where a task is within the present generation.
#[derive(Clone, Debug, PartialEq)]
pub enum TaskPhase {
    /// No process has joined as this task.
    Vacant,
    Active,
    /// It waits in `shutdown`.
    ShuttingDown,
    Left,
    /// Its process has gone on purpose, and a replacement is expected.
    HandedOver,
    Dead(Error),
}

#[derive(Clone)]
pub struct Process {
    pub client: ClientId,
    pub host: Arc<str>,
    pub pid: u32,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host {}, pid {}", Printable(&self.host), self.pid)
    }
}

/// A process whose `connect` is waiting.
pub struct Candidate {
    pub process: Process,
    pub call: CallId,
    pub since: Time,
    /// If the place was held: how many probes its holder had been sent before this process came.
    pub earlier_probes: Option<u64>,
}

pub struct TaskEntry {
    pub phase: TaskPhase,
    /// The present holder of the place, or the last.
    pub process: Option<Process>,
    /// Whether that process is still a member. The one that failed the cluster is, although dead.
    pub is_member: bool,
    pub candidate: Option<Box<Candidate>>,
    pub recoverable: bool,
    /// Its place among the tasks of its host.
    pub local_rank: u32,
    /// The tasks that shared its host when it first joined this generation.
    pub neighbours: Arc<RankSet>,
    /// When a `connect` for this task last timed out.
    pub gave_up: Option<Time>,
}

impl TaskEntry {
    pub fn is_held(&self) -> bool {
        matches!(self.phase, TaskPhase::Active | TaskPhase::ShuttingDown)
    }

    pub fn member(&self) -> Option<ClientId> {
        let process = self.process.as_ref()?;
        self.is_member.then_some(process.client)
    }

    /// The process that an operator should hear about.
    pub fn latest(&self) -> Option<&Process> {
        match &self.candidate {
            Some(candidate) if !self.is_held() => Some(&candidate.process),
            _ => self.process.as_ref(),
        }
    }
}

/// How many tasks there are of each kind, so that no request has to look at them all.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub vacant: usize,
    pub active: usize,
    pub shutting_down: usize,
    pub left: usize,
    /// Dead or handed over.
    pub lost: usize,
    pub candidates: usize,
}

impl Counts {
    fn of(&mut self, phase: &TaskPhase) -> &mut usize {
        match phase {
            TaskPhase::Vacant => &mut self.vacant,
            TaskPhase::Active => &mut self.active,
            TaskPhase::ShuttingDown => &mut self.shutting_down,
            TaskPhase::Left => &mut self.left,
            TaskPhase::HandedOver | TaskPhase::Dead(_) => &mut self.lost,
        }
    }
}

/// The entries by rank. It lends them out only for reading, so the counts stay true.
pub struct TaskTable {
    entries: Vec<TaskEntry>,
    counts: Counts,
    /// The ranks whose processes gave each host name.
    hosts: HashMap<Arc<str>, BTreeSet<u32>>,
    pub unsaved: Dirty<u32>,
}

impl TaskTable {
    pub fn new(config: &Config) -> TaskTable {
        let nobody = Arc::<RankSet>::default();
        let mut entries = Vec::with_capacity(config.layout.size() as usize);
        for job in config.layout.jobs() {
            let recoverable = config.recoverable.iter().any(|name| **name == *job.name);
            entries.extend((0..job.tasks).map(|_| TaskEntry {
                phase: TaskPhase::Vacant,
                process: None,
                is_member: false,
                candidate: None,
                recoverable,
                local_rank: 0,
                neighbours: nobody.clone(),
                gave_up: None,
            }));
        }
        let counts = Counts {
            vacant: entries.len(),
            ..Counts::default()
        };
        TaskTable {
            entries,
            counts,
            hosts: HashMap::new(),
            unsaved: Dirty::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn iter(&self) -> impl Iterator<Item = &TaskEntry> {
        self.entries.iter()
    }

    /// The ranks of the entries that `chosen` picks.
    pub fn ranks(&self, chosen: impl Fn(&TaskEntry) -> bool) -> Vec<u32> {
        (0..self.len() as u32)
            .filter(|rank| chosen(&self[*rank]))
            .collect()
    }

    pub fn on_host(&self, host: &str) -> impl Iterator<Item = u32> {
        self.hosts.get(host).into_iter().flatten().copied()
    }

    pub fn set_phase(&mut self, rank: u32, phase: TaskPhase) {
        self.unsaved.mark(|| rank);
        let entry = &mut self.entries[rank as usize];
        *self.counts.of(&entry.phase) -= 1;
        *self.counts.of(&phase) += 1;
        entry.phase = phase;
    }

    /// Makes a process the task's member, or leaves the task with no process at all.
    pub fn set_process(&mut self, rank: u32, mut process: Option<Process>) {
        self.unsaved.mark(|| rank);
        let entry = &mut self.entries[rank as usize];
        debug_assert!(!entry.is_member, "a task would have two members");
        if let Some(old) = &entry.process
            && let Some(ranks) = self.hosts.get_mut(&old.host)
        {
            ranks.remove(&rank);
            if ranks.is_empty() {
                self.hosts.remove(&old.host);
            }
        }
        if let Some(new) = &mut process {
            let host = self.hosts.entry(new.host.clone());
            // The tasks of a host share one copy of its name.
            new.host = host.key().clone();
            host.or_default().insert(rank);
        }
        entry.is_member = process.is_some();
        entry.process = process;
    }

    pub fn set_place(&mut self, rank: u32, local_rank: u32, neighbours: Arc<RankSet>) {
        self.unsaved.mark(|| rank);
        let entry = &mut self.entries[rank as usize];
        entry.local_rank = local_rank;
        entry.neighbours = neighbours;
    }

    /// The lowest local rank that no member on the host has. A process on its predecessor's host
    /// takes that one's if it is free, so that the tasks of a host keep their devices.
    pub fn free_local_rank(&self, rank: u32, host: &str) -> u32 {
        let members = self.on_host(host).filter(|other| self[*other].is_held());
        let taken: BTreeSet<u32> = members.map(|other| self[other].local_rank).collect();
        let entry = &self[rank];
        let is_same_host = entry.process.as_ref().is_some_and(|old| &*old.host == host);
        if is_same_host && !taken.contains(&entry.local_rank) {
            return entry.local_rank;
        }
        (0..)
            .find(|local_rank| !taken.contains(local_rank))
            .unwrap_or(0)
    }

    pub fn end_membership(&mut self, rank: u32) {
        self.unsaved.mark(|| rank);
        self.entries[rank as usize].is_member = false;
    }

    pub fn set_candidate(&mut self, rank: u32, candidate: Candidate) {
        let older = self.entries[rank as usize]
            .candidate
            .replace(Box::new(candidate));
        debug_assert!(older.is_none(), "a candidate was dropped without an answer");
        self.counts.candidates += 1;
    }

    pub fn take_candidate(&mut self, rank: u32) -> Option<Candidate> {
        let candidate = self.entries[rank as usize].candidate.take()?;
        self.counts.candidates -= 1;
        Some(*candidate)
    }

    pub fn note_gave_up(&mut self, rank: u32, now: Time) {
        self.entries[rank as usize].gave_up = Some(now);
    }

    #[cfg(test)]
    pub fn assert_invariants(&self) {
        let mut counts = Counts::default();
        for (rank, entry) in (0..).zip(&self.entries) {
            *counts.of(&entry.phase) += 1;
            counts.candidates += usize::from(entry.candidate.is_some());
            assert!(entry.is_member || !entry.is_held());
            assert_eq!(entry.process.is_none(), entry.phase == TaskPhase::Vacant);
            if let Some(process) = &entry.process {
                assert!(self.hosts[&process.host].contains(&rank));
            }
        }
        assert_eq!(counts, self.counts);
        let placed: usize = self.hosts.values().map(BTreeSet::len).sum();
        assert_eq!(placed, self.len() - counts.vacant);
    }
}

impl Index<u32> for TaskTable {
    type Output = TaskEntry;

    fn index(&self, rank: u32) -> &TaskEntry {
        &self.entries[rank as usize]
    }
}

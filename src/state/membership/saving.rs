//! Saving the generation and its tasks. Candidates are not saved here: each is a call that waits.

use std::net::IpAddr;
use std::sync::Arc;

use super::preemption::Preemption;
use super::tasks::{Process, TaskEntry, TaskPhase};
use super::{Membership, Phase};
use crate::cluster::ranks::RankSet;
use crate::error::{Result, error};
use crate::protocol::sync_point::Agreement;
use crate::protocol::{choice, record};
use crate::state::call::Time;
use crate::state::records::{Kind, Marks, Records, Writes};

choice!(Phase, "phase": 0 => Forming, 1 => Running, 2 => Failed(cause), 3 => Finished);
choice!(TaskPhase, "task phase":
    0 => Vacant, 1 => Active, 2 => ShuttingDown, 3 => Left, 4 => HandedOver, 5 => Dead(cause));
record!(Process: client, host, pid);

struct SavedGeneration {
    generation: u64,
    phase: Phase,
    shutdown_began: Option<Time>,
    agreement: Agreement,
    sync_points: Vec<(u64, Option<u64>)>,
    has_deferred_notice: bool,
    coordinator_ip: Option<IpAddr>,
}
record!(SavedGeneration: generation, phase, shutdown_began, agreement, sync_points, has_deferred_notice, coordinator_ip);

/// A task with no process has no record.
struct SavedTask {
    phase: TaskPhase,
    process: Process,
    is_member: bool,
    local_rank: u32,
    neighbours: RankSet,
}
record!(SavedTask: phase, process, is_member, local_rank, neighbours);

impl SavedTask {
    fn of(entry: &TaskEntry) -> Option<SavedTask> {
        Some(SavedTask {
            phase: entry.phase.clone(),
            process: entry.process.clone()?,
            is_member: entry.is_member,
            local_rank: entry.local_rank,
            neighbours: RankSet::clone(&entry.neighbours),
        })
    }
}

impl Membership {
    #[cfg(test)]
    pub fn mark_all(&mut self) {
        self.tasks.unsaved.mark_all(0..self.config.layout.size());
    }

    pub fn start_saving(&mut self, marks: &Arc<Marks>) {
        self.tasks.unsaved.start(marks);
    }

    pub fn save_generation(&self, writes: &mut Writes) {
        let saved = SavedGeneration {
            generation: self.generation,
            phase: self.phase.clone(),
            shutdown_began: self.shutdown_began,
            agreement: self.preemption.agreement(),
            sync_points: self.preemption.points(),
            has_deferred_notice: self.has_deferred_notice,
            coordinator_ip: self.coordinator_ip,
        };
        writes.set(Kind::Generation, &(), Some(saved));
    }

    pub fn save_tasks(&mut self, writes: &mut Writes) {
        for rank in self.tasks.unsaved.take() {
            let is_in_cluster = (rank as usize) < self.tasks.len();
            let saved = is_in_cluster.then(|| SavedTask::of(&self.tasks[rank]));
            writes.set(Kind::Task, &rank, saved.flatten());
        }
    }

    pub fn restore(&mut self, records: &mut Records, now: Time) -> Result<()> {
        for (rank, saved, _) in records.take::<u32, SavedTask>(Kind::Task)? {
            if rank as usize >= self.tasks.len() {
                return Err(error!(
                    DataLoss,
                    "it has a rank {rank}, outside its cluster"
                ));
            }
            self.tasks.set_process(rank, Some(saved.process));
            self.tasks.set_phase(rank, saved.phase);
            self.tasks
                .set_place(rank, saved.local_rank, Arc::new(saved.neighbours));
            if !saved.is_member {
                self.tasks.end_membership(rank);
            }
        }
        let saved: SavedGeneration = records.take_only(Kind::Generation)?;
        self.generation = saved.generation;
        self.phase = saved.phase;
        self.shutdown_began = saved.shutdown_began;
        self.has_deferred_notice = saved.has_deferred_notice;
        self.coordinator_ip = saved.coordinator_ip;
        let held = self.tasks.ranks(TaskEntry::is_held);
        self.preemption = Preemption::restored(saved.agreement, saved.sync_points, &held, now);
        Ok(())
    }
}

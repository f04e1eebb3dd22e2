//! Saving the hosts, all in one record. The policy is not saved, so a later coordinator may have another.

use super::Hosts;
use super::jobs::Jobs;
use super::placement::Slot;
use super::stage::Stage;
use super::table::SavedTable;
use crate::error::Result;
use crate::protocol::hosts::Failure;
use crate::protocol::record;
use crate::state::call::Time;
use crate::state::records::{Kind, Records, Writes};

struct SavedHosts {
    table: SavedTable,
    stage: Stage,
    generation: u64,
    slots: Vec<Slot>,
    roll_call: u64,
    restarts: u64,
    failure: Option<Failure>,
    latest_arrival: Option<Time>,
    fenced_until: Time,
    jobs: Jobs,
    is_checkpointed: bool,
}
record!(SavedHosts: table, stage, generation, slots, roll_call, restarts, failure, latest_arrival, fenced_until,
    jobs, is_checkpointed);

impl Hosts {
    pub fn save(&self, writes: &mut Writes) {
        let saved = SavedHosts {
            table: self.table.to_saved(),
            stage: self.stage.clone(),
            generation: self.generation,
            slots: self.slots.clone(),
            roll_call: self.roll_call,
            restarts: self.restarts,
            failure: self.failure.clone(),
            latest_arrival: self.latest_arrival,
            fenced_until: self.fenced_until,
            jobs: self.jobs.clone(),
            is_checkpointed: self.is_checkpointed,
        };
        writes.set(Kind::Hosts, &(), Some(saved));
    }

    pub fn restore(&mut self, records: &mut Records) -> Result<()> {
        let saved: SavedHosts = records.take_only(Kind::Hosts)?;
        self.table.restore(saved.table);
        self.stage = saved.stage;
        self.generation = saved.generation;
        self.slots = saved.slots;
        self.roll_call = saved.roll_call;
        self.restarts = saved.restarts;
        self.failure = saved.failure;
        self.latest_arrival = saved.latest_arrival;
        self.fenced_until = saved.fenced_until;
        self.jobs = saved.jobs;
        self.is_checkpointed = saved.is_checkpointed;
        self.is_held = self.table.iter().any(|(_, host)| host.holds_coordinator);
        self.needs_review = true;
        Ok(())
    }
}

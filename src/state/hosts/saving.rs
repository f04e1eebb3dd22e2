//! Saving the hosts. The policy is not saved, so a later coordinator may have another.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Hosts;
use super::fences::Fences;
use super::format1;
use super::placement::Slots;
use super::saved::{Saved, SavedJob};
use super::stage::Stage;
use crate::error::Result;
use crate::protocol::Wire;
use crate::protocol::hosts::Order;
use crate::state::records::{Kind, Marks, Records, Writes};

/// The records of one kind, by their keys.
fn by_key<K: Wire + Ord, F: Wire>(records: &mut Records, kind: Kind) -> Result<BTreeMap<K, F>> {
    let records = records.take(kind)?.into_iter();
    Ok(records.map(|(key, fields, _)| (key, fields)).collect())
}

impl Hosts {
    pub fn start_saving(&mut self, marks: &Arc<Marks>) {
        self.table.start_saving(marks);
        self.processes.start_saving(marks);
    }

    pub fn mark_all(&mut self) {
        (self.unsaved.job, self.unsaved.slots) = (true, true);
        self.table.mark_all();
        self.processes.mark_all();
    }

    pub fn save(&mut self, writes: &mut Writes) {
        let unsaved = std::mem::take(&mut self.unsaved);
        if unsaved.migration {
            writes.set(Kind::AllHosts, &(), None::<()>);
        }
        if unsaved.job {
            let job = SavedJob {
                stage: self.stage.clone(),
                generation: self.generation,
                roll_call: self.roll_call,
                restarts: self.restarts,
                restarted_after: self.restarted_after.clone(),
                failure: self.failure.clone(),
                arrivals: self.table.arrivals,
                latest_arrival: self.latest_arrival,
                fenced_until: self.fences.end(),
                jobs: self.jobs.clone(),
                is_checkpointed: self.is_checkpointed,
                command: self.command,
                may_resume: self.may_resume,
            };
            writes.set(Kind::HostedJob, &(), Some(job));
        }
        if unsaved.slots {
            writes.set(Kind::HostSlots, &(), Some(self.slots.all().to_vec()));
        }
        self.table.save(writes);
        self.processes.save(writes);
    }

    /// What its hosts exit with, once the job has ended.
    pub fn exit_status(&self) -> Option<u8> {
        match self.stage {
            Stage::Ended(Order::Exit { status, .. }) => Some(status),
            _ => None,
        }
    }

    /// Whether the job was preempted, and so goes on when its hosts come back.
    pub fn awaits_requeue(&self) -> bool {
        // Format 1 has only the status to tell by.
        let preempt_status = self.policy.preempt_status;
        self.may_resume && preempt_status.is_some() && self.exit_status() == preempt_status
    }

    pub fn restore(&mut self, records: &mut Records) -> Result<()> {
        let migrated = format1::take(records)?;
        let is_migrated = migrated.is_some();
        let Saved {
            job,
            hosts,
            names,
            slots,
        } = match migrated {
            Some(saved) => saved,
            None => Saved {
                job: records.take_only(Kind::HostedJob)?,
                hosts: by_key(records, Kind::Host)?,
                names: by_key(records, Kind::HostName)?,
                slots: records.take_only(Kind::HostSlots)?,
            },
        };
        self.table.restore(hosts, names);
        self.table.arrivals = job.arrivals;
        self.slots = Slots::new(slots)?;
        self.processes.restore(by_key(records, Kind::TaskProcess)?);
        self.stage = job.stage;
        self.generation = job.generation;
        self.roll_call = job.roll_call;
        self.restarts = job.restarts;
        self.restarted_after = job.restarted_after;
        self.failure = job.failure;
        self.latest_arrival = job.latest_arrival;
        self.fences = Fences::restored(job.fenced_until);
        self.jobs = job.jobs;
        self.command = job.command;
        self.may_resume = job.may_resume;
        self.is_checkpointed = job.is_checkpointed;
        self.is_held = self.table.iter().any(|(_, host)| host.holds_coordinator);
        self.needs_review = true;
        if is_migrated {
            self.mark_all();
            self.unsaved.migration = true;
        }
        Ok(())
    }
}

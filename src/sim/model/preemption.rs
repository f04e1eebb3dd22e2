//! Preemption notices, each of which settles on the highest step that a member proposes.

use std::collections::BTreeMap;
use std::mem::take;

use super::{Model, Phase};
use crate::error::Code::DeadlineExceeded;
use crate::protocol::sync_point::{Agreement, Proposal};
use crate::sim::outcome::{Event, Failure};
use crate::state::{ClientId, Time};

#[derive(Clone, Default)]
pub struct Preemption {
    pub agreement: Agreement,
    /// The ranks that have yet to propose, and since when by the awake clock.
    awaited: BTreeMap<u32, Time>,
    /// Every step that was proposed in this generation, so that no point comes before an earlier one.
    proposed: Vec<u64>,
    is_for_next_generation: bool,
    /// Each sync point, with every last step that a member has reported at or beyond it.
    points: BTreeMap<u64, Vec<u64>>,
}

impl Preemption {
    pub fn ahead(&self) -> Vec<u64> {
        let unreported = self.points.iter().filter(|(_, reports)| reports.is_empty());
        unreported.map(|(point, _)| *point).collect()
    }

    pub fn is_sync_point(&self, step: u64) -> bool {
        let mut points = self.points.iter();
        points.any(|(point, reports)| *point <= step && reports.iter().all(|last| *last >= step))
    }

    fn is_open(&self) -> bool {
        self.agreement.notices > self.agreement.settled
    }
}

impl Model {
    pub(super) fn preempt(&mut self) {
        if self.phase != Phase::Running {
            self.preemption.is_for_next_generation = true;
        } else if !self.preemption.is_open() {
            self.preemption.agreement.notices += 1;
            for rank in self.ranks(|task| task.holder().is_some()) {
                self.await_proposal(rank);
            }
            self.notified.extend(self.members());
        }
    }

    pub(super) fn restart_preemption(&mut self) {
        if take(&mut self.preemption).is_for_next_generation {
            self.preempt();
        }
    }

    /// A crash loses the proposals for an open notice.
    pub(super) fn reopen_notice(&mut self) {
        self.preemption.proposed = vec![self.preemption.agreement.step];
        self.preemption.awaited.clear();
        for rank in self.ranks(|task| task.holder().is_some()) {
            self.await_proposal(rank);
        }
    }

    pub(super) fn await_proposal(&mut self, rank: u32) {
        if self.preemption.is_open() {
            self.preemption.awaited.insert(rank, self.awake());
        }
    }

    /// Returns the task's failure, if it has ignored a notice for too long.
    pub(super) fn take_proposal(
        &mut self,
        client: ClientId,
        proposal: Option<Proposal>,
    ) -> Option<Failure> {
        let rank = self.running_member(client).ok()?;
        if let Some(proposal) = proposal {
            for (point, reports) in &mut self.preemption.points {
                if *point < proposal.step {
                    reports.push(proposal.step - 1);
                }
            }
        }
        let next = self.preemption.agreement.settled + 1;
        let proposal = proposal.filter(|proposal| proposal.notice == next);
        if proposal.is_some() {
            self.preempt();
        }
        let since = *self.preemption.awaited.get(&rank)?;
        if let Some(proposal) = proposal {
            self.preemption.proposed.push(proposal.step);
            self.stop_awaiting_proposal(rank);
        } else if self.awake() - since > 3 * self.config.heartbeat_timeout {
            return Some(Failure::root(DeadlineExceeded, Some(rank)));
        }
        None
    }

    pub(super) fn stop_awaiting_proposal(&mut self, rank: u32) {
        let preemption = &mut self.preemption;
        if preemption.awaited.remove(&rank).is_none() || !preemption.awaited.is_empty() {
            return;
        }
        let step = preemption.proposed.iter().copied().max().unwrap_or(0);
        preemption.agreement.settled += 1;
        preemption.agreement.step = step;
        preemption.points.insert(step, Vec::new());
        self.step.events.push(Event::SyncPoint(step));
        self.notified.extend(self.members());
    }
}

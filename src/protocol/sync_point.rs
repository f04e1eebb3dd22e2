//! A task's half of agreeing on one step after a preemption notice.
//!
//! On hearing of a notice, a task proposes the first step that it has not passed, and does not pass
//! that step until the coordinator has settled on the highest proposal.

use std::collections::BTreeSet;

/// A task's answer to notice number `notice`. To propose for the next number is to give notice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Proposal {
    pub notice: u64,
    pub step: u64,
}

/// Where the coordinator stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Agreement {
    /// How many notices there have been in this generation.
    pub notices: u64,
    /// How many of them have a step: all, or all but the last.
    pub settled: u64,
    /// The step of the latest that has one.
    pub step: u64,
}

#[derive(Debug, Default)]
pub struct SyncPoints {
    /// The first step that the task has not passed.
    next_step: u64,
    /// The latest proposal, or at least the number of the latest notice that is settled.
    proposal: Proposal,
    /// The proposal is open: its notice has no step yet.
    awaiting_step: bool,
    /// Settled steps that the task has yet to reach.
    points: BTreeSet<u64>,
    /// The most notices that the coordinator has said there are.
    confirmed_notices: u64,
    /// The task is shutting down, and takes no more steps.
    has_finished: bool,
}

impl SyncPoints {
    pub fn proposal(&self) -> Option<Proposal> {
        self.awaiting_step.then_some(self.proposal)
    }

    /// What a heartbeat carries: the open proposal, or else how far the task has come since the last.
    pub fn for_heartbeat(&self) -> Option<Proposal> {
        let progress = Proposal {
            step: self.next_step,
            ..self.proposal
        };
        self.proposal()
            .or((progress.notice > 0).then_some(progress))
    }

    /// Whether this task has given a notice that the coordinator has yet to confirm.
    pub fn has_unconfirmed_notice(&self) -> bool {
        self.proposal.notice > self.confirmed_notices
    }

    pub fn finish(&mut self) {
        self.has_finished = true;
    }

    /// Takes on the points that were agreed before this task joined.
    pub fn inherit(&mut self, points: Vec<u64>) {
        self.points.extend(points);
    }

    /// Takes in the coordinator's view, which may be stale. Returns whether there is a new proposal.
    pub fn hear(&mut self, agreement: Agreement) -> bool {
        self.confirmed_notices = self.confirmed_notices.max(agreement.notices);
        if agreement.settled >= self.proposal.notice {
            // A step that was settled without this task, before it joined, counts only if inherited.
            if std::mem::take(&mut self.awaiting_step) {
                self.points.insert(agreement.step);
            }
            self.proposal.notice = agreement.settled;
        }
        agreement.notices > self.proposal.notice && self.give_notice()
    }

    /// Returns whether there is a new proposal. A notice that comes while one is open merges with it.
    pub fn give_notice(&mut self) -> bool {
        if self.awaiting_step {
            return false;
        }
        // How far it had come must not keep those that are still at work from stopping sooner.
        if self.has_finished {
            self.next_step = 0;
        }
        self.proposal = Proposal {
            notice: self.proposal.notice.saturating_add(1),
            step: self.next_step,
        };
        self.awaiting_step = true;
        true
    }

    /// Whether `step` is a sync point, or `None` while the task must wait to know.
    pub fn pass(&mut self, step: u64) -> Option<bool> {
        if self.awaiting_step && step >= self.proposal.step {
            return None;
        }

        self.next_step = self.next_step.max(step.saturating_add(1));
        let before = self.points.len();
        self.points.retain(|point| *point > step);
        Some(self.points.len() < before)
    }
}

//! How a task or a generation ends: failure, shutdown, leaving, abort and stop.

use super::calls::{Wait, Waiter};
use super::joining::TaskPhase::{Active, Dead, HandedOver, Left, ShuttingDown, Vacant};
use super::sessions::Role;
use super::{MayWait, Model, Phase, Result};
use crate::error::Code::*;
use crate::error::Reason;
use crate::sim::outcome::{Event, Failure, Outcome};
use crate::state::{CallId, ClientId};

fn is_in_shutdown(waiter: &Waiter) -> bool {
    matches!(waiter.wait, Wait::Shutdown)
}

impl Model {
    pub(super) fn fail_task(&mut self, rank: u32, cause: Failure) {
        let Some(holder) = self.task(rank).holder() else {
            return;
        };
        if self.phase != Phase::Running {
            return;
        }
        self.set_phase(rank, Dead(cause.clone()));
        if !self.task(rank).is_recoverable {
            return self.fail_cluster(cause);
        }
        self.session(holder).failure = Some(cause.clone());
        self.notified.push(holder);
        self.step.events.push(Event::Lost(cause.clone()));
        self.break_live_groups(rank, &Failure::from(Internal).after(&cause));
        self.end_session(holder, Aborted.into());
        if self.ranks(|task| task.phase == ShuttingDown).is_empty() {
            self.shutdown_deadline = None;
        }
        self.try_to_admit(rank);
        self.go_on_without(rank);
    }

    /// Completes what waited only for a task that has died, left or begun to shut down.
    fn go_on_without(&mut self, rank: u32) {
        self.try_to_form_live_group();
        if self.task(rank).holder().is_none() {
            self.stop_awaiting_proposal(rank);
        }
        // A loss ends the generation only for the sake of those who wait in shutdown.
        let is_awaited = !self.ranks(|task| task.phase == ShuttingDown).is_empty();
        if self.task(rank).phase == Left || (is_awaited && self.task(rank).phase != HandedOver) {
            self.try_to_finish();
        }
    }

    fn fail_cluster(&mut self, cause: Failure) {
        self.phase = Phase::Failed(cause.clone());
        self.shutdown_deadline = None;
        let interrupted = Failure::from(Internal).after(&cause).reason(Reason::Fatal);
        for member in self.members() {
            self.session(member).failure = Some(cause.clone());
            self.stop_renewing(member);
            self.notified.push(member);
            self.fail_waiters(&interrupted, |waiter| {
                waiter.call.client == member && !matches!(waiter.wait, Wait::Changes)
            });
        }
        self.carry_over_unjoined_writes();
        self.step.events.push(Event::Failed(cause));
        self.try_to_form();
    }

    /// Returns the root cause that the launcher is told.
    pub(super) fn process_exited(&mut self, rank: u32, since_generation: u64) -> Failure {
        let own = Failure::root(Aborted, Some(rank));
        let is_recoverable = self.task(rank).is_recoverable;
        if self.phase != Phase::Running && self.generation == since_generation {
            if !is_recoverable {
                self.refuse_candidates(&Failure::from(Aborted).after(&own));
            }
            return own;
        }
        let generation = self.generation;
        self.fail_task(rank, own.clone());
        if self.generation != generation {
            // The next generation opened at once, and this exit is no fault of its own.
            return own;
        }
        if let Phase::Failed(cause) = &self.phase {
            return cause.clone();
        }
        if let Dead(cause) = &self.task(rank).phase {
            return cause.clone();
        }
        if self.phase == Phase::Running && !is_recoverable {
            self.fail_cluster(own.clone());
        }
        own
    }

    pub(super) fn abort(&mut self) {
        let cause = Failure::root(Aborted, None);
        self.refuse_candidates(&cause);
        if matches!(self.phase, Phase::Forming | Phase::Running) {
            self.fail_cluster(cause);
        }
    }

    pub(super) fn evict(&mut self, rank: u32) -> Result<()> {
        if self.phase != Phase::Running || self.task(rank).holder().is_none() {
            return Err(FailedPrecondition.into());
        }
        self.fail_task(rank, Failure::root(Aborted, Some(rank)));
        Ok(())
    }

    pub(super) fn stop(&mut self) -> Failure {
        let mut cause = Failure::root(Unavailable, None);
        if self.phase != Phase::Running && self.has_candidates() {
            cause.missing = self.missing_from_join();
        }
        self.stopped = Some(cause.clone());
        while let Some(call) = self.waiters.first().map(|waiter| waiter.call) {
            let failure = self.stop_as_seen_by(call.client).reason(Reason::Fatal);
            self.reply(call, Outcome::Failed(failure));
        }
        self.notified.extend(self.sessions.keys());
        cause
    }

    /// A client that has already failed keeps its root cause.
    pub(super) fn stop_as_seen_by(&self, client: ClientId) -> Failure {
        let stop = self.stopped.clone().unwrap();
        match &self.sessions[&client].failure {
            Some(cause) => stop.after(cause),
            None => stop,
        }
    }

    pub(super) fn shut_down(&mut self, call: CallId) -> MayWait {
        let rank = self.running_member(call.client)?;
        if self.config.shutdown_timeout.is_zero() {
            return self.leave(call.client).map(Some);
        }
        self.fail_waiters(&Cancelled.into(), |waiter| {
            waiter.call.client == call.client && !is_in_shutdown(waiter)
        });
        self.set_phase(rank, ShuttingDown);
        self.release_claims(call.client);
        self.break_live_groups(rank, &Internal.into());
        self.fail_rounds_that_need(rank);
        self.wait(call, Wait::Shutdown, None);
        if self.shutdown_deadline.is_none() {
            self.shutdown_deadline = self.deadline_after(self.config.shutdown_timeout);
        }
        self.go_on_without(rank);
        Ok(None)
    }

    pub(super) fn leave(&mut self, client: ClientId) -> Result<Outcome> {
        let rank = self.running_member(client)?;
        self.fail_waiters(&Cancelled.into(), |waiter| waiter.call.client == client);
        self.end_session(client, Aborted.into());
        self.break_live_groups(rank, &Internal.into());
        self.fail_rounds_that_need(rank);
        self.try_to_admit(rank);
        self.go_on_without(rank);
        Ok(Outcome::done())
    }

    pub(super) fn hand_over(&mut self, client: ClientId) -> Result<Outcome> {
        let rank = self.active_member(client)?;
        if !self.task(rank).is_recoverable {
            return Err(FailedPrecondition.into());
        }
        self.fail_waiters(&Cancelled.into(), |waiter| waiter.call.client == client);
        self.session(client).role = Role::NonMember;
        self.end_session(client, Aborted.into());
        self.set_phase(rank, HandedOver);
        self.break_live_groups(rank, &Internal.into());
        self.try_to_admit(rank);
        self.go_on_without(rank);
        Ok(Outcome::done())
    }

    fn missing_from_shutdown(&self) -> Vec<u32> {
        self.ranks(|task| matches!(task.phase, Active | Vacant))
    }

    fn try_to_finish(&mut self) {
        let is_awaiting = !self.missing_from_shutdown().is_empty();
        if self.phase != Phase::Running || is_awaiting {
            return;
        }
        self.phase = Phase::Finished;
        self.shutdown_deadline = None;
        self.answer_waiters(&Outcome::done(), is_in_shutdown);
        for member in self.members() {
            self.end_session(member, Aborted.into());
        }
        self.carry_over_unjoined_writes();
        self.step.events.push(Event::Finished);
        self.try_to_form();
    }

    pub(super) fn time_out_shutdown(&mut self) {
        let mut missing = self.missing_from_shutdown();
        if missing.is_empty() {
            missing = self.ranks(|task| task.phase == HandedOver);
        }
        let cause = Failure::root(DeadlineExceeded, missing.first().copied()).missing(missing);
        self.fail_waiters(&cause.clone().reason(Reason::Fatal), is_in_shutdown);
        self.fail_cluster(cause);
    }
}

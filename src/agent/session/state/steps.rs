//! What a session does for its task's steps: sections, operations, preemption notices and sync points.

use std::sync::Arc;
use std::time::Duration;

use super::Session;
use crate::agent::session::sections::look_interval;
use crate::error::{Result, error};
use crate::limits::linger;

impl Session {
    /// Returns the id with which to close it.
    pub fn open_section(&self, name: &str, limit: Duration) -> u64 {
        let mut state = self.state.lock();
        let elapsed = self.started.elapsed();
        let now = state.clock.read(elapsed);
        let id = state.sections.open(name, limit, now);
        // The heartbeat thread sleeps in a read, and the response to a heartbeat is what wakes it.
        let sleep_left = state.clock.promised().saturating_sub(elapsed);
        if sleep_left > look_interval(limit) && !state.is_replanning {
            state.is_replanning = true;
            drop(state);
            self.send_heartbeat();
        }
        id
    }

    pub fn open_group(&self, group: u64) {
        self.state.lock().positions.find(group, group);
    }

    pub fn close_group(&self, group: u64) {
        self.state.lock().positions.remove(group);
    }

    pub fn forget_receives(&self, group: u64) {
        self.state.lock().positions.remove_receives(group);
    }

    /// `group` is `owner`, or one of its transfers.
    pub fn enter_operation(
        self: &Arc<Self>,
        owner: u64,
        group: u64,
        operation: &str,
        source: Option<u32>,
    ) {
        let mut state = self.state.lock();
        let now = state.clock.read(self.started.elapsed());
        let is_first_ever = state.positions.is_unused();
        state.positions.enter(owner, group, operation, source, now);
        if state.positions.is_first(group) {
            state.sections.sample_arrival(now);
        }
        drop(state);
        // The account of lost time ends here.
        if is_first_ever {
            self.send_heartbeat_behind_sentinel();
        }
    }

    pub fn note_unfinished(&self, group: u64, number: u64, operation: &str) {
        let mut state = self.state.lock();
        let now = state.clock.read(self.started.elapsed());
        state
            .positions
            .note_unfinished(group, number, operation, now);
    }

    /// The latest look that a host was asked for, or 0. From the first call on, its heartbeats offer to take them.
    #[cfg(feature = "cli")]
    pub fn wanted_look(&self) -> u64 {
        *self.state.lock().look.get_or_insert(0)
    }

    pub fn close_section(&self, id: u64) {
        let now = self.awake();
        let has_overrun = self.state.lock().sections.close(id, now);
        if has_overrun {
            self.send_heartbeat();
        }
    }

    pub fn give_preemption_notice(&self) {
        let has_proposal = self.state.lock().sync_points.give_notice();
        if has_proposal {
            self.send_heartbeat();
        }
        self.deliver_notice(2 * linger(self.params.reconnect_grace));
    }

    /// Waits until the coordinator has confirmed any notice of this task's, so that the task can go.
    pub fn deliver_notice(&self, timeout: Duration) {
        self.notice_preemption_flag();
        // An interrupt only shortens the wait.
        drop(self.wait_while(timeout, |state| {
            state.sync_points.has_unconfirmed_notice() && state.is_healthy()
        }));
    }

    /// The task takes no more steps, and says how far it has come if there has been a notice.
    pub fn finish_steps(&self) {
        let mut state = self.state.lock();
        state.sync_points.finish();
        let has_progress = state.sync_points.for_heartbeat().is_some();
        drop(state);
        if has_progress {
            self.send_heartbeat();
        }
    }

    pub(super) fn notice_preemption_flag(&self) {
        let has_proposal = self.state.lock().take_preemption_flag();
        if has_proposal {
            self.send_heartbeat();
        }
    }

    /// Whether `step` is a sync point. It waits while the tasks have yet to agree on one.
    pub fn pass_step(&self, step: u64) -> Result<bool> {
        self.notice_preemption_flag();
        let is_sync_point = self.await_step(step)?;
        if is_sync_point {
            // A task that joins from now on must not stop here alone.
            self.send_heartbeat();
        }
        Ok(is_sync_point)
    }

    fn await_step(&self, step: u64) -> Result<bool> {
        let mut reached = self.state.lock().sync_points.pass(step);
        if let Some(reached) = reached {
            return Ok(reached);
        }
        let state = self.wait_while(Duration::MAX, |state| {
            reached = state.sync_points.pass(step);
            reached.is_none() && state.is_healthy()
        })?;
        if let Some(reached) = reached {
            return Ok(reached);
        }
        if let Some(cause) = &state.ended {
            return Err(cause.clone());
        }
        let mut error = error!(Internal, "the wait for a sync point was interrupted");
        if let Some(failure) = &state.failure {
            error = error.caused_by(&failure.cause);
        }
        Err(error)
    }
}

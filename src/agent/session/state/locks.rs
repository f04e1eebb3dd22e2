//! A session's locks: their tickets, and the lease under which they are trusted.

use std::time::Duration;

use super::{Session, SessionState};
use crate::clock::since_boot;
use crate::error::{Result, error};
use crate::limits::linger;
use crate::protocol::lease::LOCKS_PER_CLIENT;
use crate::text::show_duration;

impl Session {
    /// A ticket for one request. It must be given up, whatever becomes of the request.
    pub fn take_ticket(&self) -> Result<u64> {
        self.state.lock().lease.take_ticket().ok_or_else(|| {
            error!(
                ResourceExhausted,
                "one client may hold or wait for at most {LOCKS_PER_CLIENT} locks and reserved items"
            )
        })
    }

    /// How much longer a granted ticket may be trusted, or why it may not.
    pub fn trust(&self, ticket: u64) -> Result<Duration> {
        let time_left = self.lease_left(&self.state.lock(), ticket)?;
        if time_left.is_zero() {
            return Err(error!(
                Unavailable,
                "the coordinator has confirmed no heartbeat of the last {}, so this process was \
                 paused or cut off, or the coordinator was",
                show_duration(self.params.heartbeat_timeout / 4 * 3)
            ));
        }
        Ok(time_left)
    }

    /// How much longer the coordinator is sure to count this client as alive, unless the session has ended.
    pub fn life_left(&self) -> Result<Duration> {
        let state = self.state.lock();
        match &state.ended {
            Some(cause) => Err(cause.clone()),
            None => Ok((state.lease).rest_of(self.params.heartbeat_timeout, since_boot())),
        }
    }

    /// Whether the coordinator has confirmed no heartbeat for so long that it may have given this client up.
    pub fn is_out_of_touch(&self) -> bool {
        let lease = &self.state.lock().lease;
        (lease.rest_of(self.params.heartbeat_timeout, since_boot())).is_zero()
    }

    /// It fails if no heartbeat could bring the trust back.
    fn lease_left(&self, state: &SessionState, ticket: u64) -> Result<Duration> {
        if let Some(failure) = &state.failure {
            return Err(failure.cause.clone());
        }
        if state.goodbye.is_some() || state.ended.is_some() || !state.lease.has(ticket) {
            return Err(error!(Cancelled, "its agent has shut down or was reset"));
        }
        let timeout = self.params.heartbeat_timeout;
        Ok(state.lease.time_left(since_boot(), timeout))
    }

    /// Waits until the lease will last to the next heartbeat. A client's first lock has none yet.
    pub fn await_lease(&self, ticket: u64) -> Result<()> {
        let is_short = |state: &mut SessionState| {
            self.lease_left(state, ticket)
                .is_ok_and(|time_left| time_left <= self.interval)
        };
        while is_short(&mut self.state.lock()) {
            self.send_heartbeat();
            drop(self.wait_while(self.params.heartbeat_timeout, |state| {
                is_short(state) && !state.is_in_outage
            })?);
            if !self.sit_out_outage(None)? {
                break;
            }
        }
        Ok(())
    }

    /// Tells the coordinator, and gives it a moment to confirm, so that the lock is free for whoever
    /// asks next. If it does not, every later heartbeat says the same.
    pub fn give_up_ticket(&self, ticket: u64) {
        let mut state = self.state.lock();
        if !state.lease.give_up(ticket) {
            return;
        }
        let stamp = state.lease.last_stamp();
        drop(state);
        self.send_heartbeat();
        // An interrupt only shortens the moment.
        drop(
            self.wait_while(linger(self.params.reconnect_grace), |state| {
                state.is_healthy() && !state.lease.was_heard_after(stamp)
            }),
        );
    }

    /// For a ticket under which the coordinator is known to keep nothing.
    pub fn forget_ticket(&self, ticket: u64) {
        self.state.lock().lease.give_up(ticket);
    }

    pub fn give_up_locks(&self) {
        if self.state.lock().lease.give_up_all() {
            self.send_heartbeat();
        }
    }
}

//! A session whose coordinator has a state directory, while that coordinator is away.

use std::net::SocketAddr;
use std::time::Duration;

use super::Session;
use crate::error::Result;
use crate::text::show_duration;

impl Session {
    /// Whether a coordinator that goes may come back.
    pub fn is_recoverable(&self) -> bool {
        !self.params.recovery_timeout.is_zero()
    }

    /// Waits while the coordinator is away, and returns whether it was. Only the heartbeat thread
    /// dials meanwhile, or thousands of calls would crowd out the coordinator that is starting.
    /// A call's wait also ends once its `slot` is dismissed.
    pub fn sit_out_outage(&self, slot: Option<u32>) -> Result<bool> {
        let mut was_away = false;
        drop(self.wait_while(Duration::MAX, |state| {
            was_away |= state.is_in_outage;
            let is_dismissed = slot.is_some_and(|slot| state.slots.is_dismissed(slot));
            state.is_in_outage && state.ended.is_none() && !is_dismissed
        })?);
        Ok(was_away)
    }

    /// All connections go to this address from now on.
    pub fn move_to(&self, peer: SocketAddr) {
        *self.peer.lock() = peer;
    }

    /// An attempt to reconnect has failed.
    pub fn begin_outage(&self) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.is_in_outage, true) {
            return;
        }
        state.sections.pause();
        drop(state);
        self.changed.notify_all();
        crate::logging::warn!(
            "the {} at {} is away; waiting up to {} for it to come back",
            self.params.peer_noun(),
            self.target.address,
            show_duration(self.params.recovery_timeout)
        );
    }

    /// The coordinator has answered. It was last heard at `since`, by the awake clock.
    pub fn end_outage(&self, since: Duration) {
        let now = self.awake();
        let mut state = self.state.lock();
        if !std::mem::take(&mut state.is_in_outage) {
            return;
        }
        state.sections.resume(since, now);
        drop(state);
        self.changed.notify_all();
        let length = show_duration(now.saturating_sub(since));
        crate::logging::info!(
            "the {} is back at {}, after at most {length}",
            self.params.peer_noun(),
            self.peer()
        );
    }
}

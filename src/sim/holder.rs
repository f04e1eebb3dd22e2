//! A simulated client's locks, which it trusts by the agent's own rule.

use super::HEARTBEAT_TIMEOUT;
use crate::protocol::lease::Lease;
use crate::state::Time;

#[derive(Default)]
pub struct Holder {
    pub lease: Lease,
    /// The ticket and the name of each lock that it was granted.
    granted: Vec<(u64, String)>,
    /// The tickets of the items that it has reserved.
    pub reserved: Vec<u64>,
}

impl Holder {
    pub fn note_grant(&mut self, ticket: u64, name: &str) {
        self.granted
            .push((ticket, name.trim_matches('/').to_owned()));
    }

    /// Returns false if it holds nothing.
    pub fn release_oldest(&mut self) -> bool {
        if self.granted.is_empty() {
            return false;
        }
        let (ticket, _) = self.granted.remove(0);
        self.lease.give_up(ticket)
    }

    /// Whether a guard of this lock would pass its check now. A paused process could wake and ask.
    pub fn trusts(&self, name: &str, now: Time) -> bool {
        let mut granted = self.granted.iter();
        granted.any(|(ticket, held)| held == name.trim_matches('/') && self.lease.has(*ticket))
            && !self.lease.time_left(now, HEARTBEAT_TIMEOUT).is_zero()
    }
}

//! When sessions expire. Only those that would soon are kept in order, and a sweep finds them.

use super::{Session, Sessions};
use crate::limits::heartbeat_interval;
use crate::state::call::{ClientId, Time};
use crate::state::config::Config;

impl Session {
    /// When it expires, if it has yet to and will by `horizon`.
    fn expiry_by(&self, horizon: Time, config: &Config) -> Option<Time> {
        let mut due = self.heard.saturating_add(config.heartbeat_timeout);
        if let Some(closed) = self.closed {
            due = due.min(closed.saturating_add(config.reconnect_grace));
        }
        (!self.has_expired && due <= horizon).then_some(due)
    }
}

impl Sessions {
    /// Call it when a session's expiry has changed.
    pub(super) fn schedule_expiry(&mut self, client: ClientId) {
        let Some(session) = self.known.get_mut(&client) else {
            return;
        };
        if let Some(former) = session.due {
            self.expiries.remove(&(former, client));
        }
        session.due = session.expiry_by(self.horizon, &self.config);
        self.expiries.extend(session.due.map(|due| (due, client)));
    }

    /// Makes sure that every session which expires by this time is in order.
    pub fn review_expiries(&mut self, until: Time) {
        if until <= self.horizon {
            return;
        }
        // A sweep reads every session, so one serves for a heartbeat interval.
        self.horizon = until.saturating_add(heartbeat_interval(self.config.heartbeat_timeout));
        for (client, session) in &mut self.known {
            session.due = session.expiry_by(self.horizon, &self.config);
            self.expiries.extend(session.due.map(|due| (due, *client)));
        }
    }

    /// It knows only of those by the time of the latest review.
    pub fn next_expiry(&self) -> Time {
        self.expiries.first().map_or(Time::MAX, |(due, _)| *due)
    }

    /// The next client that has been silent or closed for too long.
    pub fn pop_expired(&mut self, now: Time) -> Option<ClientId> {
        if self.next_expiry() > now {
            return None;
        }
        let (_, client) = self.expiries.pop_first()?;
        self.known.get_mut(&client)?.due = None;
        Some(client)
    }

    #[cfg(test)]
    pub(super) fn assert_expiries_are_exact(&self) {
        let mut expected = std::collections::BTreeSet::new();
        for (client, session) in &self.known {
            assert_eq!(session.due, session.expiry_by(self.horizon, &self.config));
            expected.extend(session.due.map(|due| (due, *client)));
        }
        assert_eq!(self.expiries, expected);
    }
}

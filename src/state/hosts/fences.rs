//! Until when the tasks of lost hosts may still be running, so that no other host may start theirs.
//!
//! A closed connection is no proof that they have ended, since a proxy may have closed it.

use std::collections::BTreeMap;

use crate::state::call::{ClientId, Time};

#[derive(Default)]
pub struct Fences {
    /// By host. A host whose tasks are known to have ended has zero.
    ends: BTreeMap<ClientId, Time>,
    /// The fence that was saved, which no host's word can lift.
    restored: Time,
}

impl Fences {
    pub fn restored(until: Time) -> Fences {
        Fences {
            restored: until,
            ..Fences::default()
        }
    }

    /// When the last ends.
    pub fn end(&self) -> Time {
        self.ends.values().copied().fold(self.restored, Time::max)
    }

    /// Returns false if the host's tasks are known to have ended.
    pub fn raise(&mut self, host: ClientId, until: Time) -> bool {
        *self.ends.entry(host).or_insert(until) == until
    }

    /// It may come before the host is lost.
    pub fn lift(&mut self, host: ClientId) {
        self.ends.insert(host, Time::ZERO);
    }

    /// Forgets those that are over, unless their hosts have yet to be lost.
    pub fn prune(&mut self, now: Time, is_enlisted: impl Fn(ClientId) -> bool) {
        self.ends
            .retain(|host, end| *end > now || is_enlisted(*host));
    }
}

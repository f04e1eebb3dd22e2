//! What only the status shows of the hosts: since when each is in its state, and which are warm. It is not saved.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use crate::state::call::{ClientId, Time};
use crate::status::{HostState, HostStatus};

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct States {
    /// By name. The first look cannot tell since when.
    seen: BTreeMap<String, (HostState, Option<SystemTime>)>,
    next_look: Option<Time>,
    warm: BTreeSet<ClientId>,
}

impl States {
    pub fn is_due(&self, now: Time) -> bool {
        self.next_look.is_none_or(|due| due <= now)
    }

    pub fn look(&mut self, now: Time, date: SystemTime, hosts: Vec<HostStatus>) {
        let date = self.next_look.replace(now + INTERVAL).map(|_| date);
        let with_date = |host: HostStatus| {
            let unchanged = self
                .seen
                .get(&host.name)
                .filter(|(state, _)| *state == host.state);
            (host.name, unchanged.copied().unwrap_or((host.state, date)))
        };
        self.seen = hosts.into_iter().map(with_date).collect();
    }

    pub fn since(&self, name: &str, state: HostState) -> Option<SystemTime> {
        self.seen.get(name).filter(|(seen, _)| *seen == state)?.1
    }

    pub fn set_warm(&mut self, host: ClientId, is_warm: bool) {
        match is_warm {
            true => self.warm.insert(host),
            false => self.warm.remove(&host),
        };
    }

    pub fn warm(&self) -> impl Iterator<Item = ClientId> {
        self.warm.iter().copied()
    }
}

//! Which requests can be coalesced: those of one round, or for the same keys, go up as one message.
//!
//! This only decides whether a request is held back for a moment, so a wrong count costs no more than that.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::cluster::ranks::RankSet;
use crate::protocol::link::Caller;
use crate::protocol::{Request, Scope};
use crate::state::ClientId;

/// The hash of what the requests have in common.
type Subject = u64;

#[derive(Default)]
pub struct Coalescer {
    /// The tasks that come through this relay, both ways round.
    ranks: HashMap<ClientId, u32>,
    holders: HashMap<u32, ClientId>,
    /// The requests with a subject that have had no reply, by client and slot.
    calls: BTreeMap<(ClientId, u32), (u64, Subject)>,
    subjects: HashMap<Subject, Gathering>,
}

struct Gathering {
    waiting: usize,
    /// For a round, how many of its members come through this relay.
    members: Option<usize>,
}

fn hash(what: impl Hash) -> Subject {
    let mut hasher = DefaultHasher::new();
    what.hash(&mut hasher);
    hasher.finish()
}

impl Coalescer {
    pub fn add_task(&mut self, client: ClientId, rank: u32) {
        self.ranks.insert(client, rank);
        self.holders.insert(rank, client);
    }

    pub fn remove_client(&mut self, client: ClientId) {
        if let Some(rank) = self.ranks.remove(&client)
            && self.holders.get(&rank) == Some(&client)
        {
            self.holders.remove(&rank);
        }
        while let Some((&call, _)) = self.calls.range((client, 0)..=(client, u32::MAX)).next() {
            self.remove_call(call);
        }
    }

    /// Notes a request that is going up. Returns whether it may wait for its equals.
    ///
    /// An arrival may until the relay's last member has come, since the round cannot pass before. A get may
    /// while another of the same keys is on its way.
    pub fn add_request(&mut self, callers: &[Caller], request: &Request) -> bool {
        for caller in callers {
            self.remove_call((caller.client, caller.slot));
        }
        let (subject, members) = match request {
            // Only the coordinator knows the members of a live group.
            Request::Round {
                scope: Scope::Live { .. },
                ..
            } => return false,
            Request::Round {
                scope,
                name,
                members,
                ..
            } => (hash((scope, name, members)), Some(members)),
            Request::Get { key, .. } | Request::TryGet { key } => (hash(key), None),
            _ => match request.keys() {
                Some(keys) => (hash(keys), None),
                None => return false,
            },
        };
        let gathering = self.subjects.entry(subject).or_insert_with(|| Gathering {
            waiting: 0,
            members: members.map(|members| count_among(&self.holders, members)),
        });
        let has_forerunner = gathering.waiting > 0;
        for caller in callers {
            let call = (caller.client, caller.slot);
            if self
                .calls
                .insert(call, (caller.sequence, subject))
                .is_none()
            {
                gathering.waiting += 1;
            }
        }
        match gathering.members {
            Some(members) => gathering.waiting < members,
            None => has_forerunner,
        }
    }

    /// Notes a reply. Returns whether other requests may have been held back for it.
    pub fn remove_request(&mut self, caller: Caller) -> bool {
        let call = (caller.client, caller.slot);
        let is_known =
            matches!(self.calls.get(&call), Some((sequence, _)) if *sequence == caller.sequence);
        is_known && self.remove_call(call)
    }

    /// Returns whether it was a get that others still follow.
    fn remove_call(&mut self, call: (ClientId, u32)) -> bool {
        let Some((_, subject)) = self.calls.remove(&call) else {
            return false;
        };
        let Some(gathering) = self.subjects.get_mut(&subject) else {
            return false;
        };
        gathering.waiting -= 1;
        if gathering.waiting > 0 {
            return gathering.members.is_none();
        }
        self.subjects.remove(&subject);
        false
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.ranks.is_empty() && self.holders.is_empty() && self.subjects.is_empty()
    }
}

/// No members means every task.
fn count_among(holders: &HashMap<u32, ClientId>, members: &RankSet) -> usize {
    if members.is_empty() {
        holders.len()
    } else if members.len() < holders.len() {
        members
            .iter()
            .filter(|rank| holders.contains_key(rank))
            .count()
    } else {
        holders
            .keys()
            .filter(|rank| members.contains(**rank))
            .count()
    }
}

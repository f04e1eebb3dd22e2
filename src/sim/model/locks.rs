//! Locks, and the leases of holders that have failed or ended.

use std::collections::BTreeSet;
use std::time::Duration;

use super::calls::Wait;
use super::{MayWait, Model};
use crate::cluster::task::TaskId;
use crate::error::Code::InvalidArgument;
use crate::protocol::LockHolder;
use crate::sim::outcome::Outcome;
use crate::state::{CallId, ClientId, Time};

/// A request for a lock.
#[derive(Clone)]
pub struct Bid {
    pub name: String,
    pub ticket: u64,
    pub host: String,
    pub pid: u32,
}

/// A lock that is held.
#[derive(Clone)]
pub struct Hold {
    bid: Bid,
    client: ClientId,
    task: Option<TaskId>,
    /// When it is taken away, by the awake clock.
    lapse: Option<Time>,
}

impl Model {
    pub(super) fn lock(&mut self, call: CallId, bid: Bid, timeout: Duration) -> MayWait {
        if self.member_rank(call.client).is_some() {
            self.active_member(call.client)?;
        }
        if self
            .bids_of(call.client)
            .iter()
            .any(|(used, _)| *used == bid.ticket)
        {
            return Err(InvalidArgument.into());
        }
        if self.is_free(&bid.name) {
            return Ok(Some(self.give_lock(call.client, bid)));
        }
        self.wait(call, Wait::Lock(bid), self.deadline_after(timeout));
        Ok(None)
    }

    /// The tickets that a client holds or waits with, in order, and the names of their locks.
    fn bids_of(&self, client: ClientId) -> Vec<(u64, String)> {
        let held = self.holds.iter().filter(|hold| hold.client == client);
        let mut bids = Vec::from_iter(held.map(|hold| (hold.bid.ticket, hold.bid.name.clone())));
        for waiter in &self.waiters {
            if let Wait::Lock(bid) = &waiter.wait
                && waiter.call.client == client
            {
                bids.push((bid.ticket, bid.name.clone()));
            }
        }
        bids.sort();
        bids
    }

    fn is_free(&self, name: &str) -> bool {
        self.first_grant.is_none() && self.holds.iter().all(|hold| hold.bid.name != name)
    }

    pub(super) fn begin_to_grant_if_due(&mut self) {
        let now = self.awake();
        if self.first_grant.take_if(|due| *due <= now).is_none() {
            return;
        }
        let names = self.waiters.iter().filter_map(|waiter| match &waiter.wait {
            Wait::Lock(bid) => Some(bid.name.clone()),
            _ => None,
        });
        for name in BTreeSet::from_iter(names) {
            self.offer_lock(name);
        }
    }

    pub(super) fn lock_holder(&self, name: &str) -> Outcome {
        let hold = self.holds.iter().find(|hold| hold.bid.name == name);
        Outcome::Holder(hold.map(|hold| LockHolder {
            task: hold.task.clone(),
            host: hold.bid.host.clone(),
            pid: Some(hold.bid.pid),
            is_lapsing: hold.lapse.is_some(),
        }))
    }

    fn give_lock(&mut self, client: ClientId, bid: Bid) -> Outcome {
        let rank = self.sessions[&client].rank;
        self.holds.push(Hold {
            bid,
            client,
            task: rank.map(|rank| self.tasks[rank as usize].name.clone()),
            lapse: None,
        });
        self.grants += 1;
        Outcome::Number(self.grants)
    }

    /// The longest waiter goes first. One whose control connection has ended gets nothing.
    fn offer_lock(&mut self, name: String) {
        let first = self.waiters.iter().find_map(|waiter| match &waiter.wait {
            Wait::Lock(bid) if bid.name == name && !self.sessions[&waiter.call.client].is_cut => {
                Some((waiter.call, bid.clone()))
            }
            _ => None,
        });
        if let Some((call, bid)) = first
            && self.is_free(&name)
        {
            let fence = self.give_lock(call.client, bid);
            self.reply(call, fence);
        }
    }

    pub(super) fn offer_locks_to(&mut self, client: ClientId) {
        for (_, name) in self.bids_of(client) {
            self.offer_lock(name);
        }
    }

    /// Frees those of a client's locks whose tickets `chosen` picks.
    pub(super) fn unlock(&mut self, client: ClientId, chosen: impl Fn(u64) -> bool) {
        let is_freed = |hold: &mut Hold| hold.client == client && chosen(hold.bid.ticket);
        let mut freed = Vec::from_iter(self.holds.extract_if(.., is_freed));
        freed.sort_by_key(|hold| hold.bid.ticket);
        for hold in freed {
            self.offer_lock(hold.bid.name);
        }
    }

    pub(super) fn stop_renewing(&mut self, client: ClientId) {
        let end = self.sessions[&client].heard + self.config.heartbeat_timeout;
        for hold in &mut self.holds {
            if hold.client == client {
                hold.lapse.get_or_insert(end);
            }
        }
    }

    /// A crash loses when a holder was last heard, so its lease is waited out from now.
    pub(super) fn renew_lapses(&mut self) {
        let end = self.awake() + self.config.heartbeat_timeout;
        for hold in &mut self.holds {
            hold.lapse = hold.lapse.map(|_| end);
        }
    }

    /// Whose locks are taken away next, and when by the awake clock.
    pub(super) fn next_lapse(&self) -> Option<(Time, ClientId)> {
        let holds = self.holds.iter();
        holds
            .filter_map(|hold| Some((hold.lapse?, hold.client)))
            .min()
    }
}

//! Locks: who holds each, who waits for it, and when a holder that has gone can no longer trust it.
//!
//! A lock is freed when its holder says that it has given it up, or else when the holder's lease has
//! run out. A closed connection or a declared death frees nothing by itself, since the holder may be
//! paused or cut off and know of neither. `protocol/lease.rs` is the holder's half.
//!
//! A coordinator that may have had a predecessor grants nothing until that one's leases have run out.

mod saving;

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use super::answer::Answer;
use super::call::{CallId, Caller, ClientId, Completed, Outcome, Step, Time, Wait};
use super::config::Config;
use super::deadlines::Deadlines;
use super::history::Subject;
use super::records::Dirty;
use super::sessions::Sessions;
use crate::budget::{Budget, Charge};
use crate::error::{Result, error};
use crate::limits::check_name;
use crate::protocol::LockHolder;
use crate::protocol::key::normalise_key;
use crate::text::{quoted, show_duration};

/// About what the maps take for one bid, beside its texts.
const BID_OVERHEAD: usize = 768;

/// Names one request for a lock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Ticket {
    client: ClientId,
    number: u64,
}

fn tickets_of(client: ClientId) -> RangeInclusive<Ticket> {
    let ticket = |number| Ticket { client, number };
    ticket(0)..=ticket(u64::MAX)
}

/// A request that waits for a lock, or holds it.
struct Bid {
    name: Arc<str>,
    /// Its client, as others are told of it.
    bidder: String,
    subject: Subject,
    pid: Option<u32>,
    /// Its place among all bids.
    arrival: u64,
    _charge: Charge,
}

impl Bid {
    fn cost(name: &str, bidder: &str) -> usize {
        2 * (name.len() + bidder.len()) + BID_OVERHEAD
    }
}

/// A lock that nobody holds or waits for is not kept.
#[derive(Default)]
struct Lock {
    holder: Option<Ticket>,
    /// By arrival.
    line: BTreeMap<u64, CallId>,
}

pub struct Locks {
    config: Arc<Config>,
    budget: Arc<Budget>,
    locks: HashMap<Arc<str>, Lock>,
    bids: BTreeMap<Ticket, Bid>,
    waiting: BTreeMap<CallId, Ticket>,
    deadlines: Deadlines<CallId>,
    /// When the leases end of those holders whose leases are no longer renewed.
    lapses: Deadlines<ClientId>,
    /// A predecessor's clients may still trust any lock.
    are_held_back: bool,
    arrivals: u64,
    last_fence: u64,
    completed: Completed,
    /// The holders whose leases have run out, with words for the history.
    lapsed: Vec<(Subject, String)>,
    /// The names of the locks whose holders have changed.
    unsaved: Dirty<Arc<str>>,
}

impl Locks {
    pub fn new(config: Arc<Config>, budget: Arc<Budget>) -> Locks {
        // Grants are fewer than microseconds, so a later coordinator begins above this one's last.
        let date = config.started_at.duration_since(UNIX_EPOCH);
        Locks {
            last_fence: date.unwrap_or_default().as_micros() as u64,
            are_held_back: config.may_have_predecessor,
            config,
            budget,
            locks: HashMap::new(),
            bids: BTreeMap::new(),
            waiting: BTreeMap::new(),
            deadlines: Deadlines::default(),
            lapses: Deadlines::default(),
            arrivals: 0,
            completed: Completed::new(),
            lapsed: Vec::new(),
            unsaved: Dirty::default(),
        }
    }

    /// The cluster has changed its size.
    pub fn reconfigure(&mut self, config: Arc<Config>) {
        self.config = config;
    }

    /// The calls that have been answered since this was last called.
    pub fn take_completed(&mut self) -> Completed {
        std::mem::take(&mut self.completed)
    }

    /// The locks that have been taken from their holders since this was last called.
    pub fn take_lapsed(&mut self) -> Vec<(Subject, String)> {
        std::mem::take(&mut self.lapsed)
    }

    /// Grants a lock that is free, or puts the caller in line.
    pub fn ask(
        &mut self,
        now: Time,
        caller: &Caller,
        name: &str,
        number: u64,
        (host, pid): &(String, u32),
        timeout: Duration,
    ) -> Outcome {
        check_name(name, self.config.limits.key_bytes)?;
        let name: Arc<str> = normalise_key(name)?.into();
        caller.check_may_wait()?;
        let call = caller.call;
        let ticket = Ticket {
            client: call.client,
            number,
        };
        if self.bids.contains_key(&ticket) {
            return Err(error!(InvalidArgument, "the ticket {number} is in use"));
        }
        let task = caller.rank.map(|rank| self.config.layout.task(rank));
        let bidder = match &task {
            Some(task) => format!("{task} on host {host}, pid {pid}"),
            None => format!("a client on host {host}, pid {pid}"),
        };
        let host = Some(host.clone());
        self.arrivals += 1;
        let bid = Bid {
            _charge: self.budget.overdraw(Bid::cost(&name, &bidder))?,
            name: name.clone(),
            bidder,
            subject: Subject { task, host },
            pid: Some(*pid),
            arrival: self.arrivals,
        };
        self.bids.insert(ticket, bid);

        let lock = self.locks.entry(name.clone()).or_default();
        if lock.holder.is_none() && !caller.is_resumed && !self.are_held_back {
            self.unsaved.mark(|| name);
            lock.holder = Some(ticket);
            return Ok(Step::Done(self.next_fence()));
        }
        lock.line.insert(self.arrivals, call);
        self.waiting.insert(call, ticket);
        self.deadlines.set(call, now, timeout);
        Ok(Step::Wait(Wait::Lock))
    }

    /// Who holds a lock, if anybody does.
    pub fn holder(&self, name: &str) -> Result<Option<LockHolder>> {
        check_name(name, self.config.limits.key_bytes)?;
        let held = self.holding_bid(&normalise_key(name)?);
        Ok(held.map(|(ticket, bid)| LockHolder {
            task: bid.subject.task.clone(),
            host: bid.subject.host.clone().unwrap_or_default(),
            pid: bid.pid,
            is_lapsing: self.lapses.contains(&ticket.client),
        }))
    }

    fn holding_bid(&self, name: &str) -> Option<(Ticket, &Bid)> {
        let ticket = self.locks.get(name)?.holder?;
        Some((ticket, self.bids.get(&ticket)?))
    }

    fn next_fence(&mut self) -> Answer {
        self.last_fence += 1;
        Answer::number(self.last_fence)
    }

    /// Gives a free lock to the first in line.
    ///
    /// One whose client has lost its control connection keeps its place, but is passed over. It has
    /// probably died, and would keep the lock from the others for a heartbeat timeout.
    fn grant(&mut self, sessions: &Sessions, name: &str) {
        let Some(lock) = self.locks.get_mut(name) else {
            return;
        };
        if lock.holder.is_some() {
            return;
        }
        let mut line = lock.line.iter().filter(|_| !self.are_held_back);
        let Some((&arrival, &call)) = line.find(|(_, call)| sessions.is_connected(call.client))
        else {
            return self.drop_if_unused(name);
        };
        lock.line.remove(&arrival);
        lock.holder = self.waiting.remove(&call);
        self.unsaved.mark(|| name.into());
        self.deadlines.clear(&call);
        let fence = self.next_fence();
        self.completed.push((call, fence));
    }

    fn drop_if_unused(&mut self, name: &str) {
        let is_unused = |lock: &Lock| lock.holder.is_none() && lock.line.is_empty();
        if self.locks.get(name).is_some_and(is_unused) {
            self.locks.remove(name);
        }
    }

    /// A client's tickets that hold their locks.
    fn held_by(&self, client: ClientId) -> impl Iterator<Item = Ticket> {
        let bids = self.bids.range(tickets_of(client));
        bids.filter(|(ticket, bid)| self.locks[&bid.name].holder == Some(**ticket))
            .map(|(ticket, _)| *ticket)
    }

    fn holds_any(&self, client: ClientId) -> bool {
        self.held_by(client).next().is_some()
    }

    fn release(&mut self, sessions: &Sessions, tickets: Vec<Ticket>) {
        for ticket in tickets {
            if let Some(bid) = self.bids.remove(&ticket)
                && let Some(lock) = self.locks.get_mut(&bid.name)
            {
                lock.holder = None;
                self.unsaved.mark(|| bid.name.clone());
                self.grant(sessions, &bid.name);
            }
            if !self.holds_any(ticket.client) {
                self.lapses.clear(&ticket.client);
            }
        }
    }

    /// Frees the locks that a client holds under the `chosen` tickets, and no longer trusts.
    pub fn release_chosen(
        &mut self,
        sessions: &Sessions,
        client: ClientId,
        chosen: impl Fn(u64) -> bool,
    ) {
        let given_up = self.held_by(client).filter(|ticket| chosen(ticket.number));
        self.release(sessions, given_up.collect());
    }

    /// A client has failed or ended, so its lease is renewed no more.
    pub fn let_lapse(&mut self, sessions: &Sessions, client: ClientId) {
        if let Some(session) = sessions.get(client)
            && self.holds_any(client)
            && !self.lapses.contains(&client)
        {
            let lease = self.config.heartbeat_timeout;
            self.lapses.set(client, session.last_heard(), lease);
        }
    }

    pub fn next_lapse(&self) -> Time {
        match self.are_held_back {
            true => self.config.predecessors_lease(),
            false => self.lapses.next(),
        }
    }

    /// Frees the locks of every client whose lease has run out.
    pub fn release_lapsed(&mut self, now: Time, sessions: &Sessions) {
        if self.are_held_back && self.config.predecessors_lease() <= now {
            self.are_held_back = false;
            let mut names = Vec::from_iter(self.locks.keys().cloned());
            names.sort_unstable();
            names.iter().for_each(|name| self.grant(sessions, name));
        }
        while self.lapses.next() <= now
            && let Some((client, _)) = self.lapses.pop()
        {
            for ticket in Vec::from_iter(self.held_by(client)) {
                let bid = &self.bids[&ticket];
                let (name, holder) = (quoted(&bid.name), &bid.bidder);
                let message =
                    format!("the lock {name} was taken from {holder}, whose lease had run out");
                self.lapsed.push((bid.subject.clone(), message));
            }
            self.release_chosen(sessions, client, |_| true);
        }
    }

    /// A client has a control connection again, so it can have the locks that were freed meanwhile.
    pub fn reconnected(&mut self, sessions: &Sessions, client: ClientId) {
        let bids = self.bids.range(tickets_of(client));
        for name in Vec::from_iter(bids.map(|(_, bid)| bid.name.clone())) {
            self.grant(sessions, &name);
        }
    }

    /// Forgets a call that has stopped waiting.
    pub fn withdraw(&mut self, call: CallId) {
        self.deadlines.clear(&call);
        if let Some(ticket) = self.waiting.remove(&call)
            && let Some(bid) = self.bids.remove(&ticket)
            && let Some(lock) = self.locks.get_mut(&bid.name)
        {
            lock.line.remove(&bid.arrival);
            self.drop_if_unused(&bid.name);
        }
    }

    pub fn next_deadline(&self) -> Time {
        self.deadlines.next()
    }

    /// Ends the wait whose deadline is the earliest.
    pub fn time_out(&mut self) {
        let Some((call, timeout)) = self.deadlines.pop() else {
            return;
        };
        let what = self.describe(call).unwrap_or_default();
        let waited = show_duration(timeout);
        let error = error!(DeadlineExceeded, "the wait {what} timed out after {waited}");
        self.withdraw(call);
        self.completed.push((call, error.into()));
    }

    /// Such as `for the lock "log" (held by worker:1 on host n02, pid 811)`.
    pub fn describe(&self, call: CallId) -> Option<String> {
        let name = &self.bids.get(self.waiting.get(&call)?)?.name;
        let mut text = format!("for the lock {}", quoted(name));
        if self.are_held_back {
            let lease = show_duration(self.config.predecessors_lease());
            text += &format!(
                " (a new coordinator grants none for {lease}, in case an earlier one's clients still hold it)"
            );
        }
        if let Some(holder) = self.locks.get(name)?.holder {
            text += &format!(" (held by {}", self.bids.get(&holder)?.bidder);
            if self.lapses.contains(&holder.client) {
                text += ", until its lease runs out";
            }
            text += ")";
        }
        Some(text)
    }

    #[cfg(test)]
    pub fn assert_invariants(&self, sessions: &Sessions) {
        assert!(self.completed.is_empty());
        let mut holders = 0;
        for lock in self.locks.values() {
            if let Some(Ticket { client, .. }) = lock.holder {
                holders += 1;
                // So no lock is held for ever by a client that has gone.
                assert_ne!(sessions.has_lease(client), self.lapses.contains(&client));
            } else {
                assert!(!lock.line.is_empty());
                let mut line = lock.line.values();
                assert!(self.are_held_back || line.all(|call| !sessions.is_connected(call.client)));
            }
        }
        let in_line: usize = self.locks.values().map(|lock| lock.line.len()).sum();
        assert_eq!(in_line, self.waiting.len());
        assert_eq!(holders + in_line, self.bids.len());
        assert!(self.lapses.keys().all(|client| self.holds_any(*client)));
        let mut timed = self.deadlines.keys();
        assert!(timed.all(|call| self.waiting.contains_key(call)));
    }

    #[cfg(test)]
    pub fn waiting_count(&self) -> usize {
        self.waiting.len()
    }

    pub fn is_empty(&self) -> bool {
        self.locks.is_empty()
    }
}

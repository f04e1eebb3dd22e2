//! A client's half of the locks: which it still wants, and how long it may trust those that it has.
//!
//! The coordinator takes a lock away no sooner than a heartbeat timeout after the last heartbeat whose
//! stamp it echoed. That heartbeat was sent before it was heard, so trust that is counted from the
//! stamp ends first, whatever was delayed or paused.

use std::collections::BTreeSet;
use std::time::Duration;

use super::codec::record;

/// How many locks one client may hold or wait for. Each takes 8 bytes of every heartbeat.
pub const LOCKS_PER_CLIENT: usize = 1024;

/// What a heartbeat says of its sender's locks. A ticket is a number that the client gives to one
/// request for a lock, or to reserve an item of a queue.
#[derive(Clone, Debug, PartialEq)]
pub struct LockReport {
    /// When it was sent, by the client's own clock.
    pub stamp: u64,
    /// Every ticket up to this one has been given up for good, unless it is in `tickets`.
    pub last_ticket: u64,
    pub tickets: Vec<u64>,
}
record!(LockReport: stamp, last_ticket, tickets);

impl LockReport {
    /// Tells whether a ticket has been given up.
    pub fn given_up(&self) -> impl Fn(u64) -> bool {
        let wanted = BTreeSet::from_iter(&self.tickets);
        move |ticket| ticket <= self.last_ticket && !wanted.contains(&ticket)
    }
}

/// Its times are by a clock that never stops, not even while the process or its host does.
#[derive(Default)]
pub struct Lease {
    last_ticket: u64,
    tickets: BTreeSet<u64>,
    /// In nanoseconds, as `echoed` is. Zero is no stamp.
    last_stamp: u64,
    echoed: u64,
}

impl Lease {
    /// A new ticket, unless the client has too many.
    pub fn take_ticket(&mut self) -> Option<u64> {
        if self.tickets.len() >= LOCKS_PER_CLIENT {
            return None;
        }
        self.last_ticket += 1;
        self.tickets.insert(self.last_ticket);
        Some(self.last_ticket)
    }

    pub fn has(&self, ticket: u64) -> bool {
        self.tickets.contains(&ticket)
    }

    /// Returns whether that is news.
    pub fn give_up(&mut self, ticket: u64) -> bool {
        self.tickets.remove(&ticket)
    }

    /// Returns whether that is news.
    pub fn give_up_all(&mut self) -> bool {
        !std::mem::take(&mut self.tickets).is_empty()
    }

    /// A client that has never asked for a lock has nothing to say.
    pub fn for_heartbeat(&mut self, now: Duration) -> Option<LockReport> {
        if self.last_ticket == 0 {
            return None;
        }
        self.last_stamp = (now.as_nanos() as u64).max(self.last_stamp + 1);
        Some(LockReport {
            stamp: self.last_stamp,
            last_ticket: self.last_ticket,
            tickets: self.tickets.iter().copied().collect(),
        })
    }

    /// Takes the stamp of a heartbeat response.
    pub fn hear(&mut self, stamp: u64) {
        self.echoed = self.echoed.max(stamp.min(self.last_stamp));
    }

    pub fn last_stamp(&self) -> u64 {
        self.last_stamp
    }

    /// Whether the coordinator has heard a heartbeat that came after the one with this stamp.
    pub fn was_heard_after(&self, stamp: u64) -> bool {
        self.echoed > stamp
    }

    /// How much longer the locks may be trusted. The last quarter of the timeout is left for the
    /// holder to stop in, and for clocks that run at different rates.
    pub fn time_left(&self, now: Duration, heartbeat_timeout: Duration) -> Duration {
        self.rest_of(heartbeat_timeout / 4 * 3, now)
    }

    /// What is left of a term that began with the latest heartbeat that the coordinator has confirmed.
    pub fn rest_of(&self, term: Duration, now: Duration) -> Duration {
        if self.echoed == 0 {
            return Duration::ZERO;
        }
        let end = Duration::from_nanos(self.echoed).saturating_add(term);
        end.saturating_sub(now)
    }
}

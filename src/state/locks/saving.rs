//! Saving who holds each lock. Those in line are calls that wait, and are saved in their slots.

use std::sync::Arc;

use super::{Bid, Lock, Locks, Ticket};
use crate::cluster::task::TaskId;
use crate::error::Result;
use crate::protocol::record;
use crate::state::call::Time;
use crate::state::history::Subject;
use crate::state::records::{Kind, Marks, Records, Writes};
use crate::state::sessions::Sessions;

record!(Ticket: client, number);

#[derive(Default)]
struct Holder {
    ticket: Ticket,
    bidder: String,
    task: Option<TaskId>,
    host: Option<String>,
    /// Format 1 has none.
    pid: Option<u32>,
}
record!(Holder: ticket, bidder, task, host; optional: pid);

impl Locks {
    #[cfg(test)]
    pub fn mark_all(&mut self) {
        self.unsaved.mark_all(self.locks.keys().cloned());
    }

    pub fn start_saving(&mut self, marks: &Arc<Marks>) {
        self.unsaved.start(marks);
    }

    pub fn are_held_back(&self) -> bool {
        self.are_held_back
    }

    pub fn last_fence(&self) -> u64 {
        self.last_fence
    }

    pub fn save(&mut self, writes: &mut Writes) {
        for name in self.unsaved.take() {
            writes.set(Kind::Lock, &name, self.holder_of(&name));
        }
    }

    fn holder_of(&self, name: &str) -> Option<Holder> {
        let (ticket, bid) = self.holding_bid(name)?;
        Some(Holder {
            ticket,
            bidder: bid.bidder.clone(),
            task: bid.subject.task.clone(),
            host: bid.subject.host.clone(),
            pid: bid.pid,
        })
    }

    /// A holder that has gone gets a whole lease from now, since its last heartbeat was not saved.
    pub fn restore(
        &mut self,
        records: &mut Records,
        sessions: &Sessions,
        now: Time,
        (last_fence, are_held_back): (u64, bool),
    ) -> Result<()> {
        self.are_held_back = are_held_back;
        self.last_fence = self.last_fence.max(last_fence);
        for (name, holder, _) in records.take::<Arc<str>, Holder>(Kind::Lock)? {
            let Holder {
                ticket,
                bidder,
                task,
                host,
                pid,
            } = holder;
            self.arrivals += 1;
            let bid = Bid {
                _charge: self
                    .budget
                    .overdraw(Bid::cost(&name, &bidder))
                    .unwrap_or(self.budget.open()),
                name: name.clone(),
                bidder,
                subject: Subject { task, host },
                pid,
                arrival: self.arrivals,
            };
            self.bids.insert(ticket, bid);
            let lock = Lock {
                holder: Some(ticket),
                ..Lock::default()
            };
            self.locks.insert(name, lock);
            if !sessions.has_lease(ticket.client) {
                self.lapses
                    .set(ticket.client, now, self.config.heartbeat_timeout);
            }
        }
        Ok(())
    }
}

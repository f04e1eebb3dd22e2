//! A session's slots, each of which holds one call in flight, and what heartbeats must say of them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Shutdown;
use std::sync::{Arc, Weak};

use super::dial::Connection;
use crate::protocol::RequestId;
use crate::transport::stream::Stream;

/// A spare call connection is closed after this many heartbeats without use.
const SPARE_HEARTBEATS: u32 = 4;

/// One place for a call in flight. Its sequence number outlives its connections.
pub struct Slot {
    /// The id of its next request.
    pub next_request: RequestId,
    pub connection: Option<Connection>,
}

impl Slot {
    pub fn new(number: u32) -> Slot {
        Slot {
            next_request: RequestId {
                slot: number,
                sequence: 1,
            },
            connection: None,
        }
    }
}

struct IdleSlot {
    slot: Slot,
    /// How many heartbeats have passed since it was given back.
    heartbeats: u32,
}

#[derive(Default)]
pub struct Slots {
    /// The last is taken first, and those without a connection are at the front.
    idle: Vec<IdleSlot>,
    /// How many have been made.
    count: u32,
    /// The id of the next request in the one slot beyond the limit, once that has been used.
    beyond_limit: Option<RequestId>,
    /// By slot, the sequence number to cancel. It is repeated until the slot gets a reply.
    cancels: BTreeMap<u32, u64>,
    /// By slot, the sequence number whose kept reply the coordinator may drop.
    acks: BTreeMap<u32, u64>,
    /// By slot, its latest connection.
    streams: BTreeMap<u32, Weak<Stream>>,
    /// The slots that are learning the outcome of a request that was given up.
    settling: BTreeSet<u32>,
    /// The slot of the task's departure.
    departing: Option<u32>,
    /// The agent has ended, and the session lasts only to tell the coordinator.
    are_dismissed: bool,
}

impl Slots {
    /// Lends a slot, unless `limit` of them are on loan.
    pub fn take(&mut self, limit: usize) -> Option<Slot> {
        if let Some(idle) = self.idle.pop() {
            return Some(idle.slot);
        }
        if self.count as usize >= limit {
            return None;
        }
        let slot = Slot::new(self.count);
        self.count += 1;
        Some(slot)
    }

    /// Lends the slot that is kept for a departure.
    pub fn take_beyond(&self, limit: usize) -> Slot {
        let mut slot = Slot::new(limit as u32);
        slot.next_request = self.beyond_limit.unwrap_or(slot.next_request);
        slot
    }

    pub fn give_back(&mut self, slot: Slot) {
        if slot.next_request.slot >= self.count {
            self.beyond_limit = Some(slot.next_request);
            return;
        }
        let idle = IdleSlot {
            slot,
            heartbeats: 0,
        };
        if idle.slot.connection.is_some() {
            self.idle.push(idle);
        } else {
            self.idle.insert(0, idle);
        }
    }

    /// Counts a heartbeat against each idle connection but the next to be used, and closes old ones.
    pub fn age_spares(&mut self) {
        for idle in self.idle.iter_mut().rev().skip(1) {
            idle.heartbeats = idle.heartbeats.saturating_add(1);
            if idle.heartbeats > SPARE_HEARTBEATS {
                idle.slot.connection = None;
            }
        }
    }

    pub fn track(&mut self, slot: u32, stream: &Arc<Stream>) {
        self.streams.insert(slot, Arc::downgrade(stream));
    }

    pub fn set_settling(&mut self, slot: u32, is_settling: bool) {
        if is_settling {
            self.settling.insert(slot);
        } else {
            self.settling.remove(&slot);
        }
    }

    pub fn are_settled(&self) -> bool {
        self.settling.is_empty()
    }

    pub fn set_departing(&mut self, slot: u32) {
        self.departing = Some(slot);
    }

    /// Ends the program's own calls, and wakes those that are blocked on a connection.
    pub fn dismiss(&mut self) {
        self.are_dismissed = true;
        for (&slot, stream) in &self.streams {
            if self.is_dismissed(slot)
                && let Some(stream) = stream.upgrade()
            {
                stream.shut_down(Shutdown::Both);
            }
        }
    }

    pub fn is_dismissed(&self, slot: u32) -> bool {
        self.are_dismissed && self.departing != Some(slot) && !self.settling.contains(&slot)
    }

    pub fn close_idle(&mut self) {
        self.idle.clear();
    }

    pub fn cancel(&mut self, request: RequestId) {
        let sequence = self.cancels.entry(request.slot).or_default();
        *sequence = request.sequence.max(*sequence);
    }

    pub fn note_reply(&mut self, request: RequestId, needs_ack: bool) {
        if let Some(cancelled) = self.cancels.get(&request.slot)
            && *cancelled <= request.sequence
        {
            self.cancels.remove(&request.slot);
        }
        if needs_ack {
            self.acks.insert(request.slot, request.sequence);
        }
    }

    pub fn cancels(&self) -> Vec<RequestId> {
        request_ids(&self.cancels)
    }

    /// An ack is sent once, since losing it only costs the coordinator some memory.
    pub fn take_acks(&mut self) -> Vec<RequestId> {
        request_ids(&std::mem::take(&mut self.acks))
    }
}

fn request_ids(by_slot: &BTreeMap<u32, u64>) -> Vec<RequestId> {
    by_slot
        .iter()
        .map(|(&slot, &sequence)| RequestId { slot, sequence })
        .collect()
}

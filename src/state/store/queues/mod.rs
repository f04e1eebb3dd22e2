//! First-in, first-out queues. Their names are paths, apart from the keys.

mod reserved;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;

pub use self::reserved::Reserved;
use super::keys::{Entry, range_within};
use crate::budget::Blob;
use crate::state::answer::Answer;
use crate::state::call::{Access, CallId, ClientId, Completed};
use crate::state::records::Dirty;

/// Who takes an item, and with which ticket if it is only reserved.
pub type Taker = (ClientId, Option<u64>);

/// A pop that waits.
struct Pop {
    queue: Arc<str>,
    access: Access,
    /// Set if it only reserves its item.
    ticket: Option<u64>,
}

struct Item {
    /// Rises along the queue, and names the item when it is saved.
    number: u64,
    entry: Entry,
}

/// No map here holds an empty list.
#[derive(Default)]
pub struct Queues {
    items: BTreeMap<Arc<str>, VecDeque<Item>>,
    /// The pops that wait on each queue, oldest first.
    waiting: HashMap<Arc<str>, VecDeque<CallId>>,
    pops: BTreeMap<CallId, Pop>,
    last_number: u64,
    pub reserved: Reserved,
    pub unsaved: Dirty<(Arc<str>, u64)>,
}

fn retain(
    items: &mut VecDeque<Item>,
    stays: impl Fn(&Entry) -> bool,
    queue: &Arc<str>,
    unsaved: &mut Dirty<(Arc<str>, u64)>,
) {
    items.retain(|item| {
        let is_kept = stays(&item.entry);
        if !is_kept {
            unsaved.mark(|| (queue.clone(), item.number));
        }
        is_kept
    });
}

fn slots_of(client: ClientId) -> RangeInclusive<CallId> {
    let call = |slot| CallId { client, slot };
    call(0)..=call(u32::MAX)
}

impl Queues {
    pub fn length(&self, queue: &str, access: Access) -> usize {
        match self.items.get(queue) {
            None => 0,
            Some(items) if access == Access::ALL => items.len(),
            Some(items) => items
                .iter()
                .filter(|item| access.may_take(item.entry.generation))
                .count(),
        }
    }

    pub fn has_item(&self, queue: &str, access: Access) -> bool {
        let mut items = self.items.get(queue).into_iter().flatten();
        items.any(|item| access.may_take(item.entry.generation))
    }

    /// Those that have items.
    pub fn names(&self) -> Vec<Arc<str>> {
        self.items.keys().cloned().collect()
    }

    /// Gives an item to the oldest pop that can have it, or else keeps it.
    ///
    /// A pop whose client has lost its control connection is passed over. That client has probably
    /// died, and the item would be lost with it. If it comes back, it gets its turn then.
    pub fn push(
        &mut self,
        queue: &str,
        item: Entry,
        is_connected: impl Fn(ClientId) -> bool,
        completed: &mut Completed,
    ) {
        let can_have = |call: &&CallId| {
            is_connected(call.client)
                && self
                    .pops
                    .get(call)
                    .is_some_and(|pop| pop.access.may_take(item.generation))
        };
        match self
            .waiting
            .get(queue)
            .and_then(|calls| calls.iter().find(can_have))
        {
            Some(&call) => {
                let taker = (call.client, self.pops[&call].ticket);
                self.stop_waiting(call);
                completed.push((call, Answer::value(self.hand_out(queue, item, taker))));
            }
            None => {
                let number = self.last_number + 1;
                self.unsaved.mark(|| (queue.into(), number));
                self.restore_item(queue.into(), number, item);
            }
        }
    }

    /// Adds an item to the back, whoever waits.
    pub fn restore_item(&mut self, queue: Arc<str>, number: u64, entry: Entry) {
        self.last_number = self.last_number.max(number);
        let items = self.items.entry(queue).or_default();
        items.push_back(Item { number, entry });
    }

    pub fn item(&self, queue: &str, number: u64) -> Option<&Entry> {
        let items = self.items.get(queue)?;
        let place = items.binary_search_by_key(&number, |item| item.number);
        Some(&items[place.ok()?].entry)
    }

    pub fn pop(&mut self, queue: &str, access: Access, taker: Taker) -> Option<Blob> {
        let items = self.items.get_mut(queue)?;
        let place = items
            .iter()
            .position(|item| access.may_take(item.entry.generation))?;
        let item = items.remove(place)?;
        if items.is_empty() {
            self.items.remove(queue);
        } else if items.len() < items.capacity() / 4 {
            items.shrink_to(2 * items.len());
        }
        self.unsaved.mark(|| (queue.into(), item.number));
        Some(self.hand_out(queue, item.entry, taker))
    }

    fn hand_out(&mut self, queue: &str, item: Entry, (client, ticket): Taker) -> Blob {
        let value = item.value.clone();
        if let Some(ticket) = ticket {
            self.reserved.insert((client, ticket), queue.into(), item);
        }
        value
    }

    /// Whether a client has reserved an item under this ticket, or waits to.
    pub fn uses_ticket(&self, client: ClientId, ticket: u64) -> bool {
        let mut pops = self.pops.range(slots_of(client));
        self.reserved.get((client, ticket)).is_some()
            || pops.any(|(_, pop)| pop.ticket == Some(ticket))
    }

    pub fn wait(&mut self, call: CallId, queue: &str, access: Access, ticket: Option<u64>) {
        let queue: Arc<str> = queue.into();
        self.waiting
            .entry(queue.clone())
            .or_default()
            .push_back(call);
        let pop = Pop {
            queue,
            access,
            ticket,
        };
        self.pops.insert(call, pop);
    }

    /// Gives a client that has come back the items that were pushed while it was away.
    pub fn serve(&mut self, client: ClientId, completed: &mut Completed) {
        let pops = self.pops.range(slots_of(client));
        let pops: Vec<_> = pops
            .map(|(call, pop)| (*call, pop.queue.clone(), pop.access, pop.ticket))
            .collect();
        for (call, queue, access, ticket) in pops {
            if let Some(item) = self.pop(&queue, access, (client, ticket)) {
                self.stop_waiting(call);
                completed.push((call, Answer::value(item)));
            }
        }
    }

    pub fn awaited_by(&self, call: CallId) -> Option<&str> {
        self.pops.get(&call).map(|pop| &*pop.queue)
    }

    /// Forgets a waiting pop, and returns its queue.
    pub fn stop_waiting(&mut self, call: CallId) -> Option<Arc<str>> {
        let Pop { queue, .. } = self.pops.remove(&call)?;
        let calls = self.waiting.get_mut(&queue)?;
        let place = calls.iter().position(|waiting| *waiting == call)?;
        calls.remove(place);
        if calls.is_empty() {
            self.waiting.remove(&queue);
        }
        Some(queue)
    }

    /// Empties the queues at and below a path, and returns how many had items that were not reserved.
    pub fn delete(&mut self, path: &str, access: Access) -> usize {
        self.reserved
            .drop_within(path, |entry| access.may_take(entry.generation));
        let queues: Vec<_> = range_within(&self.items, path)
            .map(|(queue, _)| queue.clone())
            .collect();
        let mut emptied = 0;
        for queue in queues {
            let Some(mut items) = self.items.remove(&queue) else {
                continue;
            };
            let before = items.len();
            let stays = |entry: &Entry| !access.may_take(entry.generation);
            retain(&mut items, stays, &queue, &mut self.unsaved);
            emptied += usize::from(items.len() < before);
            if !items.is_empty() {
                self.items.insert(queue, items);
            }
        }
        emptied
    }

    /// Moves to `generation` what was pushed by the unjoined tasks that `chosen` picks.
    pub fn carry_over(&mut self, generation: u64, chosen: impl Fn(ClientId) -> bool) {
        self.reserved.carry_over(generation, &chosen);
        for (queue, items) in &mut self.items {
            for item in items {
                if item.entry.carry_over(generation, &chosen) {
                    self.unsaved.mark(|| (queue.clone(), item.number));
                }
            }
        }
    }

    pub fn drop_older_than(&mut self, generation: u64) {
        self.reserved.drop_older_than(generation);
        self.items.retain(|queue, items| {
            let stays = |entry: &Entry| entry.generation >= generation;
            retain(items, stays, queue, &mut self.unsaved);
            !items.is_empty()
        });
    }

    #[cfg(test)]
    pub fn mark_all(&mut self) {
        self.reserved.mark_all();
        for (queue, items) in &self.items {
            self.unsaved
                .mark_all(items.iter().map(|item| (queue.clone(), item.number)));
        }
    }

    #[cfg(test)]
    pub fn assert_invariants(&self, is_connected: impl Fn(ClientId) -> bool) {
        assert!(self.items.values().all(|items| !items.is_empty()));
        assert!(self.waiting.values().all(|calls| !calls.is_empty()));
        assert_eq!(
            self.waiting.values().map(VecDeque::len).sum::<usize>(),
            self.pops.len()
        );
        // Nobody who is there waits while there is an item to take.
        for (call, pop) in &self.pops {
            assert!(!is_connected(call.client) || self.length(&pop.queue, pop.access) == 0);
        }
    }

    #[cfg(test)]
    pub fn waiting_count(&self) -> usize {
        self.pops.len()
    }
}

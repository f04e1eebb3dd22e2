//! The items that clients are working on. Each goes back to its queue unless its client finishes it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::state::call::ClientId;
use crate::state::records::Dirty;
use crate::state::store::keys::{Entry, range_within};

/// A client, and the number that it gave to its request.
pub type Ticket = (ClientId, u64);

#[derive(Default)]
pub struct Reserved {
    items: BTreeMap<Ticket, (Arc<str>, Entry)>,
    /// It holds no empty set.
    by_queue: BTreeMap<Arc<str>, BTreeSet<Ticket>>,
    pub unsaved: Dirty<Ticket>,
}

impl Reserved {
    /// An item, and its queue.
    pub fn get(&self, ticket: Ticket) -> Option<&(Arc<str>, Entry)> {
        self.items.get(&ticket)
    }

    pub fn insert(&mut self, ticket: Ticket, queue: Arc<str>, item: Entry) {
        self.unsaved.mark(|| ticket);
        self.by_queue
            .entry(queue.clone())
            .or_default()
            .insert(ticket);
        self.items.insert(ticket, (queue, item));
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<(Arc<str>, Entry)> {
        let (queue, item) = self.items.remove(&ticket)?;
        self.unsaved.mark(|| ticket);
        let tickets = self.by_queue.get_mut(&queue)?;
        tickets.remove(&ticket);
        if tickets.is_empty() {
            self.by_queue.remove(&queue);
        }
        Some((queue, item))
    }

    /// In order.
    pub fn tickets_of(&self, client: ClientId) -> Vec<Ticket> {
        let items = self.items.range((client, 0)..=(client, u64::MAX));
        items.map(|(ticket, _)| *ticket).collect()
    }

    /// The clients that have reserved items of a queue.
    pub fn holders(&self, queue: &str) -> impl Iterator<Item = ClientId> {
        self.by_queue
            .get(queue)
            .into_iter()
            .flatten()
            .map(|(client, _)| *client)
    }

    /// Drops the items that `chosen` picks, of the queues at and below a path.
    pub fn drop_within(&mut self, path: &str, chosen: impl Fn(&Entry) -> bool) {
        let tickets = range_within(&self.by_queue, path).flat_map(|(_, tickets)| tickets);
        let dropped = tickets.filter(|ticket| chosen(&self.items[ticket].1));
        for ticket in Vec::from_iter(dropped.copied()) {
            self.remove(ticket);
        }
    }

    pub fn drop_older_than(&mut self, generation: u64) {
        self.drop_within("", |item| item.generation < generation);
    }

    pub fn carry_over(&mut self, generation: u64, chosen: impl Fn(ClientId) -> bool) {
        for (ticket, (_, item)) in &mut self.items {
            if item.carry_over(generation, &chosen) {
                self.unsaved.mark(|| *ticket);
            }
        }
    }

    #[cfg(test)]
    pub fn mark_all(&mut self) {
        self.unsaved.mark_all(self.items.keys().copied());
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }
}

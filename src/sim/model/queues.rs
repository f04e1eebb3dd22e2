//! Queues, and their reserved items.

use std::time::Duration;

use super::calls::Wait;
use super::store::View;
use super::{MayWait, Model, Result};
use crate::error::Code::*;
use crate::sim::outcome::{Outcome, Value};
use crate::state::{CallId, ClientId};

/// A client and its ticket.
type Reserver = (ClientId, u64);

#[derive(Clone)]
pub struct Item {
    pub queue: String,
    pub value: Value,
    pub generation: Option<u64>,
    pub writer: ClientId,
    pub reserved_by: Option<Reserver>,
}

impl Item {
    pub fn can_be_taken(&self, queue: &str, view: View) -> bool {
        self.queue == queue && view.may_take(self.generation) && self.reserved_by.is_none()
    }
}

fn take(
    items: &mut Vec<Item>,
    queue: &str,
    view: View,
    reserver: Option<Reserver>,
) -> Option<Value> {
    let place = items.iter().position(|it| it.can_be_taken(queue, view))?;
    if reserver.is_none() {
        return Some(items.remove(place).value);
    }
    items[place].reserved_by = reserver;
    Some(items[place].value.clone())
}

impl Model {
    pub(super) fn queue_length(&self, queue: &str, view: View) -> Outcome {
        let items = self.store.items.iter();
        Outcome::Number(items.filter(|it| it.can_be_taken(queue, view)).count() as i64)
    }

    fn place_of(&self, reserver: Reserver) -> Option<usize> {
        (self.store.items.iter()).position(|item| item.reserved_by == Some(reserver))
    }

    pub(super) fn pop(
        &mut self,
        call: CallId,
        queue: String,
        ticket: Option<u64>,
        timeout: Option<Duration>,
    ) -> MayWait {
        let reserver = ticket.map(|ticket| (call.client, ticket));
        if let Some(reserver) = reserver {
            let mut waiters = self.waiters.iter();
            let is_awaited = waiters
                .any(|it| matches!(it.wait, Wait::Pop(_, _, other) if other == Some(reserver)));
            if is_awaited || self.place_of(reserver).is_some() {
                return Err(InvalidArgument.into());
            }
        }
        let view = self.view_of(call.client);
        match take(&mut self.store.items, &queue, view, reserver) {
            Some(item) => Ok(Some(Outcome::Done(item))),
            None if ticket.is_some() && timeout.is_none() => {
                let items = self.store.items.iter().filter(|it| it.queue == queue);
                let holders = items
                    .filter_map(|it| it.reserved_by)
                    .filter(|(by, _)| *by != call.client);
                let outlooks = holders.map(|(by, _)| 1 + i64::from(self.sessions[&by].is_cut));
                Ok(Some(Outcome::Number(outlooks.max().unwrap_or(0))))
            }
            None => self.wait_in_store(
                call,
                Wait::Pop(queue, view, reserver),
                timeout.ok_or(NotFound)?,
            ),
        }
    }

    pub(super) fn finish_item(&mut self, reserver: Reserver) -> Result<Outcome> {
        let place = self.place_of(reserver).ok_or(Aborted)?;
        self.store.items.remove(place);
        Ok(Outcome::done())
    }

    pub(super) fn give_back(&mut self, client: ClientId, chosen: impl Fn(u64) -> bool) {
        let mut reservers = Vec::from_iter(self.store.items.iter().filter_map(|it| it.reserved_by));
        reservers.retain(|(by, ticket)| *by == client && chosen(*ticket));
        reservers.sort();
        for reserver in reservers {
            let place = self.place_of(reserver).unwrap();
            let item = self.store.items.remove(place);
            self.store.items.push(Item {
                reserved_by: None,
                ..item
            });
            self.serve_pops(|_| true);
            self.serve_gets();
        }
    }

    pub(super) fn push(&mut self, writer: ClientId, queue: String, item: &[u8]) -> Result<Outcome> {
        let value = self.hold(item, None)?;
        let generation = self.generation_of_write(writer, &queue);
        self.store.items.push(Item {
            queue,
            value,
            generation,
            writer,
            reserved_by: None,
        });
        self.serve_pops(|_| true);
        self.serve_gets();
        Ok(Outcome::done())
    }

    pub(super) fn serve_pops_of(&mut self, client: ClientId) {
        for slot in 0..=self.config.limits.calls_in_flight as u32 {
            self.serve_pops(|call| call == CallId { client, slot });
        }
    }

    /// The longest waiter goes first. One whose control connection has ended gets nothing.
    fn serve_pops(&mut self, chosen: impl Fn(CallId) -> bool) {
        let mut served = Vec::new();
        for waiter in &self.waiters {
            if let Wait::Pop(queue, view, reserver) = &waiter.wait
                && chosen(waiter.call)
                && !self.sessions[&waiter.call.client].is_cut
                && let Some(item) = take(&mut self.store.items, queue, *view, *reserver)
            {
                served.push((waiter.call, item));
            }
        }
        for (call, item) in served {
            self.reply(call, Outcome::Done(item));
        }
    }
}

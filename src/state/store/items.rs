//! The requests that add items to queues, take them, and give them back.

use std::time::Duration;

use super::Store;
use super::keys::ENTRY_OVERHEAD;
use crate::budget::Payload;
use crate::error::{Result, error};
use crate::protocol::QueueOutlook;
use crate::state::answer::Answer;
use crate::state::call::{Caller, ClientId, Outcome, Step, Time, Wait};
use crate::state::sessions::Sessions;
use crate::text::quoted;

impl Store {
    pub(super) fn push(
        &mut self,
        sessions: &Sessions,
        caller: &Caller,
        queue: &str,
        item: Payload,
    ) -> Result<Answer> {
        let item = item.keep(queue.len() + ENTRY_OVERHEAD, 0)?;
        let item = self.entry(caller, queue, item);
        let is_connected = |client| sessions.is_connected(client);
        self.queues
            .push(queue, item, is_connected, &mut self.completed);
        self.serve_gets(queue);
        Ok(Answer::done())
    }

    /// With a ticket it only reserves the item. Without a timeout it does not wait.
    pub(super) fn pop(
        &mut self,
        now: Time,
        caller: &Caller,
        queue: &str,
        ticket: Option<u64>,
        timeout: Option<Duration>,
    ) -> Outcome {
        let Caller { call, access, .. } = *caller;
        if let Some(ticket) = ticket.filter(|it| self.queues.uses_ticket(call.client, *it)) {
            return Err(error!(InvalidArgument, "the ticket {ticket} is in use"));
        }
        if let Some(item) = self.queues.pop(queue, access, (call.client, ticket)) {
            return Ok(Step::Done(Answer::value(item)));
        }
        let Some(timeout) = timeout else {
            return Err(error!(NotFound, "the queue {} is empty", quoted(queue)));
        };
        caller.check_may_wait()?;
        self.queues.wait(call, queue, access, ticket);
        self.deadlines.set(call, now, timeout);
        Ok(Step::Wait(Wait::Store))
    }

    /// The answer to a `Reserve` that may not wait, at an empty queue.
    pub(super) fn outlook(&self, sessions: &Sessions, client: ClientId, queue: &str) -> Answer {
        let outlook = |holder| match sessions.is_connected(holder) {
            true => QueueOutlook::InProgress,
            false => QueueOutlook::ComingBack,
        };
        let others = self
            .queues
            .reserved
            .holders(queue)
            .filter(|it| *it != client);
        Answer::number(others.map(outlook).max().unwrap_or(QueueOutlook::Done) as i64)
    }

    pub(super) fn finish(&mut self, caller: &Caller, ticket: u64) -> Result<Answer> {
        match self.queues.reserved.remove((caller.call.client, ticket)) {
            Some(_) => Ok(Answer::done()),
            None => Err(error!(
                Aborted,
                "the item is no longer reserved: it was given back, or its queue was emptied"
            )),
        }
    }

    /// Puts the items that a client has reserved under the `chosen` tickets at the back of their queues.
    ///
    /// At the front, an item that fails every worker would keep them all from the rest.
    pub fn give_back(
        &mut self,
        sessions: &Sessions,
        client: ClientId,
        chosen: impl Fn(u64) -> bool,
    ) {
        for ticket in self.queues.reserved.tickets_of(client) {
            if chosen(ticket.1)
                && let Some((queue, item)) = self.queues.reserved.remove(ticket)
            {
                let is_connected = |client| sessions.is_connected(client);
                self.queues
                    .push(&queue, item, is_connected, &mut self.completed);
                self.serve_gets(&queue);
            }
        }
    }

    /// Call it when items have come within the reach of waiting gets in any other way than by a push.
    pub fn serve_gets_of_queues(&mut self) {
        for queue in self.queues.names() {
            self.serve_gets(&queue);
        }
    }

    #[cfg(test)]
    pub fn has_reserved_items(&self) -> bool {
        !self.queues.reserved.is_empty()
    }
}

//! Watches of keys and of tasks.

use std::mem::take;

use super::calls::Wait;
use super::store::is_within;
use super::{MayWait, Model};
use crate::error::Code::*;
use crate::sim::outcome::{Change, Outcome};
use crate::state::CallId;

#[derive(Clone)]
pub enum Target {
    Keys(String),
    Tasks,
}

#[derive(Clone)]
pub struct Watcher {
    target: Target,
    oldest_generation: u64,
    backlog: Vec<Change>,
    has_overflowed: bool,
}

impl Watcher {
    fn wants(&self, change: &Change) -> bool {
        match (&self.target, change) {
            (Target::Keys(path), Change::Set(key, _) | Change::Deleted(key)) => {
                is_within(key, path)
            }
            (Target::Tasks, Change::Task(_)) => true,
            _ => false,
        }
    }
}

/// What a change counts towards the watch limit.
fn cost(change: &Change) -> u64 {
    let bytes = match change {
        Change::Set(key, value) => key.len() + value.len(),
        Change::Deleted(key) => key.len(),
        // Its size depends on the wording of an error, so tasks are watched only under a wide limit.
        Change::Task(_) => 0,
    };
    bytes as u64 + 64
}

impl Model {
    pub(super) fn watch(&mut self, call: CallId, target: Target) -> Outcome {
        let present = match &target {
            Target::Keys(path) => self
                .store
                .present(self.view_of(call.client), |key| is_within(key, path)),
            Target::Tasks => {
                let ranks = self.everyone().into_iter();
                ranks.map(|rank| Change::Task(self.status(rank))).collect()
            }
        };
        let watcher = Watcher {
            target,
            oldest_generation: self.view_of(call.client).oldest,
            backlog: Vec::new(),
            has_overflowed: false,
        };
        self.watchers.insert(call, watcher);
        Outcome::Changes(present)
    }

    pub(super) fn next_changes(&mut self, call: CallId) -> MayWait {
        let watcher = self.watchers.get_mut(&call).ok_or(FailedPrecondition)?;
        if watcher.has_overflowed {
            return Err(ResourceExhausted.into());
        }
        if !watcher.backlog.is_empty() {
            return Ok(Some(Outcome::Changes(take(&mut watcher.backlog))));
        }
        self.wait(call, Wait::Changes, None);
        Ok(None)
    }

    pub(super) fn publish(&mut self, change: Change) {
        self.publish_as_seen(|_| Some(change.clone()));
    }

    /// `seen_from` gives the change as it looks to a watcher that sees no generation before one.
    pub(super) fn publish_as_seen(&mut self, seen_from: impl Fn(u64) -> Option<Change>) {
        for watcher in self.watchers.values_mut() {
            if let Some(change) = seen_from(watcher.oldest_generation)
                && watcher.wants(&change)
                && !watcher.has_overflowed
            {
                watcher.backlog.push(change);
            }
        }
    }

    /// At the end of a step, a watcher that waits gets all of its changes.
    pub(super) fn serve_watchers(&mut self) {
        let limits = &self.config.limits;
        let limit = limits.watch_bytes.min(limits.store_bytes / 4);
        let mut batches = Vec::new();
        for (call, watcher) in &mut self.watchers {
            let backlog = &mut watcher.backlog;
            let is_waiting = self.waiters.iter().any(|waiter| waiter.call == *call);
            if is_waiting && !backlog.is_empty() {
                batches.push((*call, take(backlog)));
            }
            // A single change always fits, however large it is.
            if backlog.len() > 1 && backlog.iter().map(cost).sum::<u64>() > limit {
                backlog.clear();
                watcher.has_overflowed = true;
            }
        }
        for (call, changes) in batches {
            self.reply(call, Outcome::Changes(changes));
        }
    }
}

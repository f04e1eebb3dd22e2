//! Watches of keys, of tasks and of the history.
//!
//! A watch belongs to a slot, and each batch of changes is that slot's kept outcome. So a cut
//! connection can neither lose a change nor repeat one.

mod feed;
mod saving;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use self::feed::Feed;
use crate::budget::Budget;
use crate::error::{Error, Result, error};
use crate::state::answer::{Answer, Update};
use crate::state::call::{CallId, ClientId, Completed, Outcome, Step, Wait};
use crate::state::records::{Dirty, Urgency};
use crate::text::show_size;

/// The path of a watch of the tasks. No normalised key looks like this.
pub const TASKS: &str = "/";
/// The same for a watch of the history.
pub const HISTORY: &str = "//";

/// What a watch sees. Watches with the same target share a feed.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub path: Arc<str>,
    /// It sees nothing that belongs to a generation before this one.
    pub oldest_generation: u64,
}

#[derive(Clone)]
enum Watcher {
    Following {
        target: Target,
        /// The number of the next change that it will get.
        cursor: u64,
    },
    /// A change could not be kept. The watch has ended with this error, and so never skips one.
    Ended(Error),
}

pub struct Watches {
    budget: Arc<Budget>,
    /// How far a watcher may fall behind.
    limit: u64,
    by_call: BTreeMap<CallId, Watcher>,
    /// By path, and then by oldest generation. Every feed has a watcher.
    feeds: BTreeMap<Arc<str>, BTreeMap<u64, Feed>>,
    /// The feeds that have had changes since the last flush.
    changed: Vec<Target>,
    unsaved_watchers: Dirty<CallId>,
    /// Each by its feed and its number there.
    unsaved_changes: Dirty<(Target, u64)>,
}

/// Notes that a feed has dropped the changes that all its watchers have fetched.
fn mark_dropped(unsaved: &mut Dirty<(Target, u64)>, target: &Target, numbers: Range<u64>) {
    if unsaved.is_started() {
        for number in numbers {
            unsaved.mark_as(Urgency::Soon, || (target.clone(), number));
        }
    }
}

impl Watches {
    pub fn new(budget: Arc<Budget>, watch_bytes: u64) -> Watches {
        Watches {
            // A feed holds old values alive, so one slow watcher must not fill the store.
            limit: watch_bytes.min(budget.limit() / 4),
            budget,
            by_call: BTreeMap::new(),
            feeds: BTreeMap::new(),
            changed: Vec::new(),
            unsaved_watchers: Dirty::default(),
            unsaved_changes: Dirty::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.by_call.len()
    }

    pub fn is_empty(&self) -> bool {
        self.feeds.is_empty()
    }

    pub fn is_watched(&self, path: &str) -> bool {
        self.feeds.contains_key(path)
    }

    /// The watchers of a path that have no call waiting.
    pub fn not_waiting(&self, path: &str) -> impl Iterator<Item = CallId> {
        let feeds = self.feeds.get(path).into_iter().flat_map(BTreeMap::values);
        feeds.flat_map(Feed::not_waiting)
    }

    fn feed(&mut self, target: &Target) -> Option<&mut Feed> {
        self.feeds
            .get_mut(&target.path)?
            .get_mut(&target.oldest_generation)
    }

    /// The first batch is what is present, taken in the same step, so no change falls between.
    pub fn open(&mut self, call: CallId, target: Target, present: Vec<Update>) -> Result<Answer> {
        let answer = Answer::changes(present, &self.budget)?;
        let feeds = self.feeds.entry(target.path.clone()).or_default();
        let feed = feeds
            .entry(target.oldest_generation)
            .or_insert_with(|| Feed::new(&self.budget));
        let cursor = feed.follow(call);
        self.unsaved_watchers.mark(|| call);
        self.by_call
            .insert(call, Watcher::Following { target, cursor });
        Ok(answer)
    }

    pub fn next_changes(&mut self, call: CallId) -> Outcome {
        let (target, cursor) = match self.by_call.get_mut(&call) {
            Some(Watcher::Following { target, cursor }) => (target, cursor),
            Some(Watcher::Ended(error)) => return Err(error.clone()),
            None => {
                return Err(error!(
                    FailedPrecondition,
                    "this slot is not watching anything"
                ));
            }
        };
        let feeds = self.feeds.get_mut(&target.path);
        let feed = feeds.and_then(|feeds| feeds.get_mut(&target.oldest_generation));
        let batch = feed.and_then(|feed| {
            let first = feed.first();
            let batch = feed.take_batch(call, cursor, &self.budget)?;
            self.unsaved_watchers.mark(|| call);
            mark_dropped(&mut self.unsaved_changes, target, first..feed.first());
            Some(batch)
        });
        match batch {
            None => Ok(Step::Wait(Wait::Watch)),
            Some(Ok(batch)) => Ok(Step::Done(batch)),
            Some(Err(error)) => {
                self.end(call, error.clone());
                Err(error)
            }
        }
    }

    /// The watch goes on, and keeps its changes for the next call.
    pub fn stop_waiting(&mut self, call: CallId) {
        if let Some(Watcher::Following { target, .. }) = self.by_call.get(&call)
            && let Some(feed) = self.feed(&target.clone())
        {
            feed.stop_waiting(call);
        }
    }

    pub fn close(&mut self, call: CallId) {
        let Some(watcher) = self.by_call.remove(&call) else {
            return;
        };
        self.unsaved_watchers.mark_as(Urgency::Soon, || call);
        let Watcher::Following { target, cursor } = watcher else {
            return;
        };
        if let Some(feeds) = self.feeds.get_mut(&target.path)
            && let Some(feed) = feeds.get_mut(&target.oldest_generation)
        {
            let first = feed.first();
            feed.unfollow(call, cursor);
            mark_dropped(&mut self.unsaved_changes, &target, first..feed.first());
            if feed.slowest().is_none() {
                feeds.remove(&target.oldest_generation);
            }
            if feeds.is_empty() {
                self.feeds.remove(&target.path);
            }
        }
    }

    fn end(&mut self, call: CallId, error: Error) {
        self.close(call);
        self.by_call.insert(call, Watcher::Ended(error));
    }

    pub fn close_all_of(&mut self, client: ClientId) {
        let slots = CallId { client, slot: 0 }..=CallId {
            client,
            slot: u32::MAX,
        };
        let calls: Vec<CallId> = self.by_call.range(slots).map(|(call, _)| *call).collect();
        for call in calls {
            self.close(call);
        }
    }

    /// Records a change for the watchers of one path, at a cost that does not grow with their
    /// number. `seen_from` gives the change as it looks from an oldest generation, if it shows.
    pub fn publish(&mut self, path: &str, seen_from: impl Fn(u64) -> Option<Update>) {
        let Some(feeds) = self.feeds.get_mut(path) else {
            return;
        };
        for (&oldest_generation, feed) in feeds {
            let Some(update) = seen_from(oldest_generation) else {
                continue;
            };
            let target = || Target {
                path: path.into(),
                oldest_generation,
            };
            self.unsaved_changes.mark(|| (target(), feed.end()));
            if feed.push(update) {
                self.changed.push(target());
            }
        }
    }

    /// Answers the watchers that wait, and ends those that have fallen too far behind. It runs
    /// once a step, so that all who wait share one batch with the whole of the step's changes.
    pub fn flush(&mut self, completed: &mut Completed) {
        for target in std::mem::take(&mut self.changed) {
            let waiting = self.feed(&target).map(Feed::take_waiting);
            for call in waiting.unwrap_or_default() {
                match self.next_changes(call) {
                    Ok(Step::Done(batch)) => completed.push((call, batch)),
                    Ok(Step::Wait(_)) => {}
                    Err(error) => completed.push((call, error.into())),
                }
            }
            while let Some((call, error)) = self.too_far_behind(&target) {
                self.end(call, error);
            }
        }
    }

    /// The slowest watcher of a target, if what it has yet to fetch cannot be kept.
    fn too_far_behind(&mut self, target: &Target) -> Option<(CallId, Error)> {
        let limit = self.limit;
        let setting = if limit == self.budget.limit() / 4 {
            "a quarter of store_bytes, --max-store"
        } else {
            "watch_bytes, --max-watch"
        };
        let feed = self.feed(target)?;
        let error = if feed.is_longer_than(limit) {
            let limit = show_size(limit);
            error!(
                ResourceExhausted,
                "the watcher fell more than {limit} behind ({setting})"
            )
        } else {
            feed.charge().err()?
        };
        Some((feed.slowest()?, error))
    }

    #[cfg(test)]
    pub fn assert_invariants(&self) {
        assert!(self.changed.is_empty());
        let mut following = 0;
        for feeds in self.feeds.values() {
            assert!(!feeds.is_empty());
            following += feeds.values().map(Feed::assert_invariants).sum::<usize>();
        }
        let is_following = |watcher: &&Watcher| matches!(watcher, Watcher::Following { .. });
        assert_eq!(
            following,
            self.by_call.values().filter(is_following).count()
        );
    }

    #[cfg(test)]
    pub fn waiting_count(&self) -> usize {
        self.feeds
            .values()
            .flat_map(BTreeMap::values)
            .map(Feed::waiting_count)
            .sum()
    }
}

//! The one record of changes that all the watchers of a target share.
//!
//! Changes are numbered, and a watcher is only a cursor among them. The record reaches back to
//! the slowest cursor, and no further.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use crate::budget::{Budget, Charge};
use crate::error::Result;
use crate::state::answer::{Answer, Update};
use crate::state::call::CallId;

/// A batch never crosses a multiple of this. That bounds the work of one call, and brings watchers
/// to the same batches, which they can then share.
const BATCH_CHANGES: u64 = 1024;
/// What a change counts towards the watch limit, beyond its key and value.
const CHANGE_OVERHEAD: usize = 64;

struct Record {
    update: Update,
    /// What all earlier changes have counted towards the watch limit.
    bytes_before: u64,
}

pub struct Feed {
    records: VecDeque<Record>,
    /// The number of the first record.
    first: u64,
    /// What all changes so far have counted towards the watch limit.
    bytes: u64,
    cursors: BTreeSet<(u64, CallId)>,
    /// The watchers whose calls wait for the next change.
    waiting: BTreeSet<CallId>,
    has_unflushed_changes: bool,
    /// The full batches that a slower watcher will ask for too, by their first change.
    full_batches: BTreeMap<u64, Answer>,
    /// The latest other batch, since those who waited together all ask for the same.
    latest_batch: Option<(Range<u64>, Answer)>,
    /// The memory of the records' keys. Their values carry their own charges.
    key_bytes: usize,
    charge: Charge,
}

impl Feed {
    pub fn new(budget: &Arc<Budget>) -> Feed {
        Feed {
            records: VecDeque::new(),
            first: 0,
            bytes: 0,
            cursors: BTreeSet::new(),
            waiting: BTreeSet::new(),
            has_unflushed_changes: false,
            full_batches: BTreeMap::new(),
            latest_batch: None,
            key_bytes: 0,
            charge: budget.open(),
        }
    }

    /// The number of the oldest change that it has.
    pub fn first(&self) -> u64 {
        self.first
    }

    pub fn change(&self, number: u64) -> Option<&Update> {
        let place = usize::try_from(number.checked_sub(self.first)?).ok()?;
        self.records.get(place).map(|record| &record.update)
    }

    /// Puts a watcher back, before any change is.
    pub fn restore_cursor(&mut self, call: CallId, cursor: u64) {
        self.cursors.insert((cursor, call));
        self.first = self.cursors.first().map_or(cursor, |(slowest, _)| *slowest);
    }

    /// The number of the next change.
    pub fn end(&self) -> u64 {
        self.first + self.records.len() as u64
    }

    /// Adds a watcher that gets every later change, and returns its cursor.
    pub fn follow(&mut self, call: CallId) -> u64 {
        self.cursors.insert((self.end(), call));
        self.end()
    }

    pub fn unfollow(&mut self, call: CallId, cursor: u64) {
        self.cursors.remove(&(cursor, call));
        self.trim();
    }

    pub fn slowest(&self) -> Option<CallId> {
        self.cursors.first().map(|(_, call)| *call)
    }

    /// Records a change. Returns whether it is the first since [`Feed::take_waiting`].
    pub fn push(&mut self, update: Update) -> bool {
        let (key, value) = &update;
        let bytes_before = self.bytes;
        let value_bytes = value.as_ref().map_or(0, |value| value.len());
        self.bytes += (key.len() + value_bytes + CHANGE_OVERHEAD) as u64;
        self.key_bytes += key.len();
        self.records.push_back(Record {
            update,
            bytes_before,
        });
        !std::mem::replace(&mut self.has_unflushed_changes, true)
    }

    pub fn take_waiting(&mut self) -> BTreeSet<CallId> {
        self.has_unflushed_changes = false;
        std::mem::take(&mut self.waiting)
    }

    pub fn not_waiting(&self) -> impl Iterator<Item = CallId> {
        let watchers = self.cursors.iter().map(|(_, call)| *call);
        watchers.filter(|call| !self.waiting.contains(call))
    }

    pub fn stop_waiting(&mut self, call: CallId) {
        self.waiting.remove(&call);
    }

    /// Moves a cursor past its next batch. If there is none yet, its call waits.
    pub fn take_batch(
        &mut self,
        call: CallId,
        cursor: &mut u64,
        budget: &Arc<Budget>,
    ) -> Option<Result<Answer>> {
        let changes = *cursor
            ..self
                .end()
                .min((*cursor + 1).next_multiple_of(BATCH_CHANGES));
        if changes.is_empty() {
            self.waiting.insert(call);
            return None;
        }
        let batch = self.batch(changes.clone(), budget);
        self.cursors.insert((changes.end, call));
        self.unfollow(call, changes.start);
        *cursor = changes.end;
        Some(batch)
    }

    fn batch(&mut self, changes: Range<u64>, budget: &Arc<Budget>) -> Result<Answer> {
        if let Some(batch) = self.full_batches.get(&changes.start) {
            return Ok(batch.clone());
        }
        if let Some((latest, batch)) = &self.latest_batch
            && *latest == changes
        {
            return Ok(batch.clone());
        }
        let places = (changes.start - self.first) as usize..(changes.end - self.first) as usize;
        let updates = self
            .records
            .range(places)
            .map(|record| record.update.clone());
        let batch = Answer::changes(updates.collect(), budget)?;
        // Sharing is only worth room that nothing else needs.
        if changes.end - changes.start == BATCH_CHANGES && budget.used() < budget.limit() / 2 {
            self.full_batches.insert(changes.start, batch.clone());
        } else {
            self.latest_batch = Some((changes, batch.clone()));
        }
        Ok(batch)
    }

    /// Drops what every watcher has fetched.
    fn trim(&mut self) {
        let slowest = self
            .cursors
            .first()
            .map_or(self.end(), |(cursor, _)| *cursor);
        if slowest == self.first {
            return;
        }
        for Record {
            update: (key, _), ..
        } in self.records.drain(..(slowest - self.first) as usize)
        {
            self.key_bytes -= key.len();
        }
        self.first = slowest;
        self.full_batches = self.full_batches.split_off(&slowest);
        self.latest_batch
            .take_if(|(changes, _)| changes.start < slowest);
        if self.records.len() < self.records.capacity() / 4 {
            self.records.shrink_to(2 * self.records.len() + 8);
        }
        self.charge.lower_to(self.memory());
    }

    /// Whether the slowest watcher is more than `limit` behind. One change always fits, or a
    /// large value could never be watched.
    pub fn is_longer_than(&self, limit: u64) -> bool {
        self.records.len() > 1 && self.bytes - self.records[0].bytes_before > limit
    }

    /// A key also has a reference count, and the list of records has room to grow.
    fn memory(&self) -> usize {
        self.key_bytes + self.records.len() * (32 + 2 * size_of::<Record>())
    }

    /// Charges the records, and fails if there is no room for them.
    pub fn charge(&mut self) -> Result<()> {
        self.charge.overdraw_to(self.memory())
    }

    /// Returns how many watchers it has.
    #[cfg(test)]
    pub fn assert_invariants(&self) -> usize {
        assert_eq!(
            self.cursors.first().map(|(cursor, _)| *cursor),
            Some(self.first)
        );
        // Nobody waits while there is a change to fetch.
        assert!(
            self.waiting
                .iter()
                .all(|call| self.cursors.contains(&(self.end(), *call)))
        );
        let keys = self.records.iter().map(
            |Record {
                 update: (key, _), ..
             }| key.len(),
        );
        assert_eq!(keys.sum::<usize>(), self.key_bytes);
        self.cursors.len()
    }

    #[cfg(test)]
    pub fn waiting_count(&self) -> usize {
        self.waiting.len()
    }
}

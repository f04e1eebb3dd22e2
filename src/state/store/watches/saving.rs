//! Saving the watchers, and the changes that some of them have yet to fetch.

use std::sync::Arc;

use super::feed::Feed;
use super::{Target, Watcher, Watches};
use crate::error::{Result, error};
use crate::protocol::{choice, record};
use crate::state::call::CallId;
use crate::state::records::{Kind, Marks, Records, Writes};
use crate::state::store::keys::Keys;

record!(Target: path, oldest_generation);
choice!(Watcher, "watcher": 0 => Following { target, cursor }, 1 => Ended(error));

impl Watches {
    #[cfg(test)]
    pub fn mark_all(&mut self) {
        self.unsaved_watchers.mark_all(self.by_call.keys().copied());
        for (path, feeds) in &self.feeds {
            for (&oldest_generation, feed) in feeds {
                let target = Target {
                    path: path.clone(),
                    oldest_generation,
                };
                self.unsaved_changes
                    .mark_all((feed.first()..feed.end()).map(|number| (target.clone(), number)));
            }
        }
    }

    pub fn start_saving(&mut self, marks: &Arc<Marks>) {
        self.unsaved_watchers.start(marks);
        self.unsaved_changes.start(marks);
    }

    pub fn save(&mut self, writes: &mut Writes) {
        for call in self.unsaved_watchers.take() {
            writes.set(Kind::Watcher, &call, self.by_call.get(&call).cloned());
        }
        for place in self.unsaved_changes.take() {
            let (target, number) = &place;
            let update = self.feed(target).and_then(|feed| feed.change(*number));
            let saved = update.map(|(key, value)| {
                (
                    (key.clone(), value.is_some()),
                    Vec::from_iter(value.clone()),
                )
            });
            writes.set_with(Kind::WatchedChange, &place, saved);
        }
    }

    /// A change shares its value with its key, if that still has it.
    pub fn restore(&mut self, records: &mut Records, keys: &Keys) -> Result<()> {
        for (call, watcher, _) in records.take::<CallId, Watcher>(Kind::Watcher)? {
            if let Watcher::Following { target, cursor } = &watcher {
                let feeds = self.feeds.entry(target.path.clone()).or_default();
                let feed = feeds.entry(target.oldest_generation);
                feed.or_insert_with(|| Feed::new(&self.budget))
                    .restore_cursor(call, *cursor);
            }
            self.by_call.insert(call, watcher);
        }
        records.each(Kind::WatchedChange, |place, change, bytes| {
            let (target, number): (Target, u64) = place;
            let (key, is_set): (Arc<str>, bool) = change;
            let value = match keys.entry(&key) {
                _ if !is_set => None,
                Some(entry) if *entry.value == *bytes => Some(entry.value.clone()),
                _ => Some(records.blob(bytes, 0)?),
            };
            let feed = self.feed(&target).filter(|feed| feed.end() == number);
            let feed = feed.ok_or_else(|| error!(DataLoss, "a watch has a gap"))?;
            feed.push((key, value));
            feed.take_waiting();
            Ok(())
        })?;
        for feed in self.feeds.values_mut().flat_map(|feeds| feeds.values_mut()) {
            // A feed that no longer fits loses its slowest watcher at the next change.
            let _ = feed.charge();
        }
        Ok(())
    }
}

//! Saving the keys and the queues' items. Waiting calls are not saved here, but in their slots.

use std::sync::Arc;

use super::Store;
use super::keys::{ENTRY_OVERHEAD, Entry, Keys, Owner};
use crate::budget::Blob;
use crate::error::Result;
use crate::protocol::choice;
use crate::state::records::{Kind, Marks, Records, Writes};

choice!(Owner, "owner": 0 => Nobody, 1 => Claimant(client), 2 => Unjoined(client));

fn saved(entry: &Entry) -> ((u64, Owner), Vec<Blob>) {
    ((entry.generation, entry.owner), vec![entry.value.clone()])
}

impl Store {
    #[cfg(test)]
    pub fn mark_all(&mut self) {
        let present = self.keys.within("", crate::state::call::Access::ALL);
        self.keys
            .unsaved
            .mark_all(present.into_iter().map(|(key, _)| key));
        self.queues.mark_all();
        self.watches.mark_all();
    }

    pub fn start_saving(&mut self, marks: &Arc<Marks>) {
        self.keys.unsaved.start(marks);
        self.unsaved_presets.start(marks);
        self.queues.unsaved.start(marks);
        self.queues.reserved.unsaved.start(marks);
        self.watches.start_saving(marks);
    }

    /// The latest generation, and the latest for which the presets have been restored.
    pub fn generations(&self) -> (u64, u64) {
        (self.generation, self.presets_restored_for)
    }

    pub fn save(&mut self, writes: &mut Writes) {
        for key in self.keys.unsaved.take() {
            writes.set_with(Kind::Key, &key, self.keys.entry(&key).map(saved));
        }
        for key in self.unsaved_presets.take() {
            let value = Vec::from_iter(self.presets.get(&key).cloned());
            writes.set_with(Kind::Preset, &key, Some((!value.is_empty(), value)));
        }
        for place in self.queues.unsaved.take() {
            let (queue, number) = &place;
            writes.set_with(
                Kind::Item,
                &place,
                self.queues.item(queue, *number).map(saved),
            );
        }
        for ticket in self.queues.reserved.unsaved.take() {
            let record = self.queues.reserved.get(ticket).map(|(queue, item)| {
                let (fields, value) = saved(item);
                ((queue.clone(), fields), value)
            });
            writes.set_with(Kind::ReservedItem, &ticket, record);
        }
        self.watches.save(writes);
    }

    /// The saved keys take the place of the presets, which the next generation starts with again.
    pub fn restore(&mut self, records: &mut Records, generations: (u64, u64)) -> Result<()> {
        (self.generation, self.presets_restored_for) = generations;
        self.keys = Keys::default();
        for (key, is_set, bytes) in records.take::<Arc<str>, bool>(Kind::Preset)? {
            if self.presets.remove(&key).is_some() && is_set {
                let value = records.blob(bytes, key.len() + ENTRY_OVERHEAD)?;
                self.presets.insert(key, value);
            }
        }
        records.each(Kind::Key, |key: Arc<str>, (generation, owner), bytes| {
            let value = match self.presets.get(&key) {
                // A preset that nobody has changed is known by its identity.
                Some(preset) if **preset == *bytes => preset.clone(),
                _ => records.blob(bytes, key.len() + ENTRY_OVERHEAD)?,
            };
            let entry = Entry {
                value,
                generation,
                owner,
            };
            self.keys.insert(key, entry);
            Ok(())
        })?;
        records.each(Kind::ReservedItem, |ticket, fields, bytes| {
            let (queue, (generation, owner)): (Arc<str>, _) = fields;
            let value = records.blob(bytes, queue.len() + ENTRY_OVERHEAD)?;
            let item = Entry {
                value,
                generation,
                owner,
            };
            self.queues.reserved.insert(ticket, queue, item);
            Ok(())
        })?;
        self.watches.restore(records, &self.keys)
    }

    pub fn restore_items(&mut self, records: &mut Records) -> Result<()> {
        records.each(Kind::Item, |place, (generation, owner), bytes| {
            let (queue, number): (Arc<str>, u64) = place;
            let entry = Entry {
                value: records.blob(bytes, queue.len() + ENTRY_OVERHEAD)?,
                generation,
                owner,
            };
            self.queues.restore_item(queue, number, entry);
            Ok(())
        })
    }

    /// Leaves this store empty. No call may be waiting in it.
    pub fn take_contents(&mut self) -> Store {
        let mut empty = Store::new(self.limits.clone(), self.budget.clone());
        (empty.generation, empty.presets_restored_for) = self.generations();
        std::mem::replace(self, empty)
    }
}

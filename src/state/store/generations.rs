//! What becomes of the store at the edge between two generations.
//!
//! What a task writes, such as its address, describes its own generation and would mislead the
//! next. Between generations the store holds both: each entry says which it belongs to, and a
//! caller's [`Access`](crate::state::call::Access) says which it may see and change.

use super::Store;
use super::keys::{Entry, Owner};
use crate::budget::Payload;
use crate::error::Result;
use crate::limits::check_value;
use crate::state::call::{ClientId, FOR_EVER, is_kept};

impl Store {
    /// Sets a key from the coordinator's own settings. Every generation starts with it.
    pub fn preset(&mut self, key: &str, value: Vec<u8>) -> Result<()> {
        check_value(value.len(), self.limits.value_bytes)?;
        let key = self.key(key)?;
        let value = self.keys.charge(&key, Payload::new(value, &self.budget))?;
        if !is_kept(&key) {
            self.presets.insert(key.as_str().into(), value.clone());
        }
        let entry = Entry {
            value,
            generation: FOR_EVER,
            owner: Owner::Nobody,
        };
        self.keys.insert(key.into(), entry);
        Ok(())
    }

    /// Puts the presets back for a generation, once, before any task of it looks at the store.
    pub(super) fn restore_presets(&mut self, generation: u64) {
        if generation <= self.presets_restored_for {
            return;
        }
        self.presets_restored_for = generation;
        for (key, value) in self.presets.clone() {
            let old = self.keys.entry(&key);
            if old.is_some_and(|old| old.generation == generation) {
                // A task of this generation has written it already.
                continue;
            }
            let is_untouched = old.is_some_and(|old| old.value.is(&value));
            let entry = Entry {
                value,
                generation,
                owner: Owner::Nobody,
            };
            if is_untouched {
                self.keys.insert(key, entry);
            } else {
                self.commit(&key, entry);
            }
        }
    }

    /// A process can start and write before its predecessor's death is noticed. If it is still
    /// waiting to join when the generation ends, then what it wrote was meant for the next.
    pub fn end_generation(&mut self, may_join_next: impl Fn(ClientId) -> bool) {
        self.keys.carry_over(self.generation + 1, &may_join_next);
        self.queues.carry_over(self.generation + 1, &may_join_next);
        self.serve_gets_of_queues();
    }

    /// Drops what the tasks of earlier generations wrote.
    pub fn begin_generation(&mut self, generation: u64) {
        self.generation = generation;
        self.restore_presets(generation);
        for key in self.keys.older_than(generation) {
            self.remove(key);
        }
        self.queues.drop_older_than(generation);
    }
}

//! The requests that change keys. Each does all that can fail before its first change.

use std::sync::Arc;

use super::Store;
use super::keys::{ENTRY_OVERHEAD, Entry, Owner, absent, range_within};
use crate::budget::{Blob, Payload};
use crate::error::{Result, error};
use crate::limits::check_value;
use crate::protocol::key::ancestors;
use crate::protocol::{WriteMode, split_payload};
use crate::state::answer::Answer;
use crate::state::call::{Caller, FOR_EVER, Role};
use crate::text::quoted;

impl Store {
    /// A key that the caller may write. A member of a failed generation may not write over what a
    /// task of the next has written, which would then be dropped as that generation opens.
    pub(super) fn writable_key(&self, caller: &Caller, path: &str) -> Result<String> {
        let key = self.key(path)?;
        if let Role::Failed(cause) = &caller.role
            && self
                .keys
                .entry(&key)
                .is_some_and(|old| !caller.access.may_take(old.generation))
        {
            let refusal = error!(
                Aborted,
                "the key {} belongs to the next generation",
                quoted(&key)
            );
            return Err(refusal.caused_by(cause));
        }
        Ok(key)
    }

    pub(super) fn write(
        &mut self,
        caller: &Caller,
        mode: WriteMode,
        key: &str,
        value: Payload,
    ) -> Result<Answer> {
        if mode == WriteMode::Claim {
            // A claim is released when its holder stops working, which only a member can do.
            caller.active_rank()?;
        }
        let is_present = self.keys.get(key, caller.access).is_some();
        let value = match mode {
            WriteMode::Insert | WriteMode::Claim if is_present => {
                return Err(error!(
                    AlreadyExists,
                    "the key {} is already present",
                    quoted(key)
                ));
            }
            WriteMode::Update if !is_present => return Err(absent(key)),
            WriteMode::Append if is_present => self.append(key, value)?,
            _ => self.keys.charge(key, value)?,
        };
        let mut entry = self.key_entry(caller, key, value);
        match mode {
            WriteMode::Claim => entry.owner = Owner::Claimant(caller.call.client),
            WriteMode::Append => self.keep_within_generation(key, &mut entry),
            _ => {}
        }
        self.commit(key, entry);
        Ok(Answer::done())
    }

    /// Writes a value that was worked out from the key's present one.
    fn write_derived(&mut self, caller: &Caller, key: &str, value: Payload) -> Result<()> {
        let value = self.keys.charge(key, value)?;
        let mut entry = self.key_entry(caller, key, value);
        self.keep_within_generation(key, &mut entry);
        self.commit(key, entry);
        Ok(())
    }

    /// What builds on a member's value must end with that member's generation, whoever wrote it.
    /// Otherwise the next generation's counter would go on from the last one's.
    fn keep_within_generation(&self, key: &str, entry: &mut Entry) {
        if let Owner::Unjoined(_) = entry.owner
            && let Some(old) = self.keys.entry(key)
            && old.generation == entry.generation
            && old.generation == self.generation
            && !matches!(old.owner, Owner::Unjoined(_))
        {
            entry.owner = Owner::Nobody;
        }
    }

    pub(super) fn commit(&mut self, key: &str, entry: Entry) {
        self.install(key.into(), entry);
        self.serve_gets(key);
    }

    /// Extends a value that is present, and returns it.
    fn append(&mut self, key: &str, suffix: Payload) -> Result<Blob> {
        let limit = self.limits.value_bytes;
        let value = self.keys.value_mut(key).ok_or_else(|| absent(key))?;
        check_value(value.len() + suffix.bytes.len(), limit)?;
        value.extend(&suffix.bytes, key.len() + ENTRY_OVERHEAD)?;
        Ok(value.clone())
    }

    pub(super) fn increment(&mut self, caller: &Caller, key: &str, amount: i64) -> Result<Answer> {
        let old = match self.keys.get(key, caller.access) {
            Some(value) => parse_counter(value).ok_or_else(|| {
                error!(
                    FailedPrecondition,
                    "the value of {} is not a 64-bit number",
                    quoted(key)
                )
            })?,
            None => 0,
        };
        let Some(new) = old.checked_add(amount) else {
            return Err(error!(
                OutOfRange,
                "adding {amount} to {old} in {} overflows",
                quoted(key)
            ));
        };
        let value = Payload::new(new.to_string().into_bytes(), &self.budget);
        self.write_derived(caller, key, value)?;
        Ok(Answer::number(new))
    }

    /// The payload is the expected value, if one is expected, and then the new one. Returns whether
    /// it wrote.
    pub(super) fn compare_and_set(
        &mut self,
        caller: &Caller,
        key: &str,
        expected_length: Option<u32>,
        mut payload: Payload,
    ) -> Result<bool> {
        let split = expected_length.unwrap_or(0) as usize;
        let Some(expected) = payload.bytes.get(..split) else {
            return Err(error!(
                InvalidArgument,
                "the expected value is longer than the payload"
            ));
        };
        let expected = expected_length.map(|_| expected);
        if self.keys.get(key, caller.access).map(|old| &**old) != expected {
            return Ok(false);
        }
        payload.drop_front(split);
        self.write_derived(caller, key, payload)?;
        Ok(true)
    }

    /// A value that was replaced is not sent back. The caller has it, and a reply that was kept
    /// for a resend would hold on to memory that the write has counted as freed.
    pub(super) fn compare_and_swap(
        &mut self,
        caller: &Caller,
        key: &str,
        expected_length: Option<u32>,
        payload: Payload,
    ) -> Result<Answer> {
        if self.compare_and_set(caller, key, expected_length, payload)? {
            return Ok(Answer::done());
        }
        Answer::parts(Vec::from_iter(self.keys.get(key, caller.access).cloned()))
    }

    /// The payload stays charged while its values are copied out, since both are held until then.
    pub(super) fn set_many(
        &mut self,
        caller: &Caller,
        entries: &[(String, u32)],
        payload: Payload,
    ) -> Result<Answer> {
        let values = split_payload(&payload.bytes, entries.iter().map(|(_, length)| *length))?;
        let mut charged = Vec::with_capacity(entries.len());
        for ((key, _), value) in entries.iter().zip(values) {
            let key: Arc<str> = self.writable_key(caller, key)?.into();
            let value = self
                .keys
                .charge(&key, Payload::copy(value, &self.budget)?)?;
            charged.push((key, value));
        }
        for (key, value) in &charged {
            let entry = self.key_entry(caller, key, value.clone());
            self.install(key.clone(), entry);
        }
        // Gets are served only now, so that none sees half of the write.
        for (key, _) in &charged {
            self.serve_gets(key);
        }
        Ok(Answer::done())
    }

    /// Returns how many keys and queues it removed.
    pub(super) fn delete(&mut self, caller: &Caller, path: &str) -> usize {
        if caller.rank.is_none() {
            let presets: Vec<_> = range_within(&self.presets, path)
                .map(|(key, _)| key.clone())
                .collect();
            for key in presets {
                self.presets.remove(&key);
                self.unsaved_presets.mark(|| key);
            }
        }
        let keys = self.keys.deletable(path, caller.access);
        let count = keys.len();
        for key in keys {
            self.remove(key);
        }
        count + self.queues.delete(path, caller.access)
    }

    /// What the caller's value becomes, as a key or as an item of the queue at `path`.
    pub(super) fn entry(&self, caller: &Caller, path: &str, value: Blob) -> Entry {
        let generation = caller.generation_of_write(path);
        let mut owner = Owner::Nobody;
        if generation != FOR_EVER && matches!(caller.role, Role::NonMember) {
            owner = Owner::Unjoined(caller.call.client);
        }
        Entry {
            value,
            generation,
            owner,
        }
    }

    /// A claim lasts through its own holder's writes, and ends with anyone else's.
    fn key_entry(&self, caller: &Caller, key: &str, value: Blob) -> Entry {
        let mut entry = self.entry(caller, key, value);
        let own_claim = Owner::Claimant(caller.call.client);
        if self
            .keys
            .entry(key)
            .is_some_and(|old| old.owner == own_claim)
        {
            entry.owner = own_claim;
        }
        entry
    }

    /// Every change to a key passes through here or `remove`, so no watcher misses one.
    pub(super) fn install(&mut self, key: Arc<str>, entry: Entry) {
        let (value, generation) = (entry.value.clone(), entry.generation);
        // An operator who changes a preset changes it for later generations too.
        if generation == FOR_EVER
            && let Some(preset) = self.presets.get_mut(&key)
        {
            *preset = value.clone();
            self.unsaved_presets.mark(|| key.clone());
        }
        let replaced = self.keys.insert(key.clone(), entry);
        self.publish(&key, replaced, Some((generation, value)));
    }

    pub(super) fn remove(&mut self, key: Arc<str>) {
        let removed = self.keys.remove(&key);
        self.publish(&key, removed, None);
    }

    /// `old` is the generation of what the key held, and `new` is what it holds now.
    fn publish(&mut self, key: &Arc<str>, old: Option<u64>, new: Option<(u64, Blob)>) {
        if self.watches.is_empty() {
            return;
        }
        let seen_from = |oldest: u64| match &new {
            Some((generation, value)) if *generation >= oldest => {
                Some((key.clone(), Some(value.clone())))
            }
            _ => old
                .filter(|generation| *generation >= oldest)
                .map(|_| (key.clone(), None)),
        };
        for path in ancestors(key) {
            self.watches.publish(path, seen_from);
        }
    }
}

fn parse_counter(value: &[u8]) -> Option<i64> {
    str::from_utf8(value).ok()?.trim().parse().ok()
}

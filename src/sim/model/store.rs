//! Keys, claims, and the store's limit.

use std::collections::BTreeMap;
use std::time::Duration;

use super::calls::Wait;
use super::collectives::split;
use super::queues::Item;
use super::sessions::Role;
use super::{MayWait, Model, Phase, Result};
use crate::error::Code::*;
use crate::limits::BULKY_BYTES;
use crate::protocol::WriteMode;
use crate::sim::outcome::{Change, Failure, Outcome, Value};
use crate::state::{CallId, ClientId};

#[derive(Clone)]
struct Entry {
    value: Value,
    /// The last generation in which it lives, if there is one.
    generation: Option<u64>,
    claimant: Option<ClientId>,
    /// Who wrote it, if that was no member.
    writer: Option<ClientId>,
}

/// The generations whose keys a client sees, and the last whose keys it may change.
#[derive(Clone, Copy)]
pub struct View {
    pub oldest: u64,
    newest: u64,
}

impl View {
    fn sees(self, generation: Option<u64>) -> bool {
        generation.is_none_or(|generation| generation >= self.oldest)
    }

    pub fn may_take(self, generation: Option<u64>) -> bool {
        generation.is_none_or(|generation| (self.oldest..=self.newest).contains(&generation))
    }
}

#[derive(Clone, Default)]
pub struct Store {
    entries: BTreeMap<String, Entry>,
    /// The items of all queues, oldest first, reserved ones too.
    pub items: Vec<Item>,
    /// Each large value. It takes room for as long as a key, a queue, a backlog or a kept reply has it too.
    large: Vec<Value>,
    presets: BTreeMap<String, Value>,
    presets_restored_for: u64,
}

/// Whether a key is this path or lies below it. The root is the empty path.
pub fn is_within(key: &str, path: &str) -> bool {
    let rest = key.strip_prefix(path);
    rest.is_some_and(|rest| path.is_empty() || rest.is_empty() || rest.starts_with('/'))
}

impl Store {
    pub fn value(&self, key: &str, view: View) -> Option<Value> {
        let entry = self.entries.get(key)?;
        view.sees(entry.generation).then(|| entry.value.clone())
    }

    pub fn present(&self, view: View, chosen: impl Fn(&str) -> bool) -> Vec<Change> {
        let entries = self
            .entries
            .iter()
            .filter(|(key, entry)| chosen(key) && view.sees(entry.generation));
        entries
            .map(|(key, entry)| Change::Set(key.clone(), entry.value.clone()))
            .collect()
    }

    pub fn list(&self, directory: &str, view: View) -> Outcome {
        Outcome::Changes(self.present(view, |key| key != directory && is_within(key, directory)))
    }

    pub fn list_keys(&self, directory: &str, count_only: bool, view: View) -> Outcome {
        let mut listed = Vec::new();
        for (key, entry) in &self.entries {
            if key != directory && is_within(key, directory) && view.sees(entry.generation) {
                listed.push(Change::Set(key.clone(), Value::default()));
            }
        }
        if count_only {
            return Outcome::Number(listed.len() as i64);
        }
        Outcome::Changes(listed)
    }

    pub fn contains(&self, keys: &[String], view: View) -> bool {
        keys.iter().all(|key| self.value(key, view).is_some())
    }

    /// After a crash, a key that has its preset's value counts as untouched.
    pub fn recognise_presets(&mut self) {
        for (key, preset) in &self.presets {
            if let Some(entry) = self
                .entries
                .get_mut(key)
                .filter(|entry| entry.value == *preset)
            {
                entry.value = preset.clone();
            }
        }
    }

    /// The outcome of a get, if all its keys are present.
    pub fn satisfy(&self, wait: &Wait) -> Option<Outcome> {
        match wait {
            Wait::Key(key, view) => self.value(key, *view).map(Outcome::Done),
            Wait::Keys(keys, view) => {
                let values: Option<_> = keys.iter().map(|key| self.value(key, *view)).collect();
                values.map(Outcome::Parts)
            }
            Wait::KeysOrQueues(keys, view) => {
                let has_item = |queue| self.items.iter().any(|it| it.can_be_taken(queue, *view));
                let values = keys.iter().map(|key| {
                    self.value(key, *view)
                        .or(has_item(key).then(|| Value::new([])))
                });
                values.collect::<Option<_>>().map(Outcome::Parts)
            }
            Wait::Presence(keys, view) => self.contains(keys, *view).then_some(Outcome::Number(1)),
            _ => None,
        }
    }
}

impl Model {
    pub fn key_count(&self) -> usize {
        self.store.entries.len()
    }

    /// The bytes in large values. The model counts no others, and no bookkeeping.
    pub fn large_bytes(&self) -> u64 {
        let held = self.store.large.iter().filter(|value| value.is_shared());
        held.map(|value| value.len() as u64).sum()
    }

    /// Finds room for a value. One that is no longer than the value it replaces always has room.
    pub(super) fn hold(&mut self, bytes: &[u8], replaces: Option<&str>) -> Result<Value> {
        let old = replaces.and_then(|key| self.store.entries.get(key));
        let freed = old.map(|old| old.value.len() as u64);
        let needed = bytes.len() as u64;
        let room = self.config.limits.store_bytes + freed.unwrap_or(0);
        if freed.is_none_or(|freed| needed > freed) && self.large_bytes() + needed > room {
            return Err(ResourceExhausted.into());
        }
        let value = Value::new(bytes);
        if bytes.len() > BULKY_BYTES {
            self.store.large.retain(Value::is_shared);
            self.store.large.push(value.clone());
        }
        Ok(value)
    }

    pub(super) fn path(&self, path: &str) -> Result<String> {
        if path.len() as u64 > self.config.limits.key_bytes {
            return Err(ResourceExhausted.into());
        }
        let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
        Ok(parts.join("/"))
    }

    pub(super) fn key(&self, path: &str) -> Result<String> {
        let key = self.path(path)?;
        if key.is_empty() {
            return Err(InvalidArgument.into());
        }
        Ok(key)
    }

    /// Between generations, a task that has not joined sees only the next, and a member must not harm that.
    pub(super) fn view_of(&self, client: ClientId) -> View {
        let session = &self.sessions[&client];
        let mut view = View {
            oldest: 0,
            newest: u64::MAX,
        };
        if self.phase != Phase::Running && session.rank.is_some() {
            if session.role == Role::Member {
                view.newest = self.generation;
            } else if self.generation > 0 {
                view.oldest = self.generation + 1;
            }
        }
        view
    }

    pub(super) fn writable_key(&self, writer: ClientId, path: &str) -> Result<String> {
        let key = self.key(path)?;
        let generation = self
            .store
            .entries
            .get(&key)
            .and_then(|entry| entry.generation);
        match &self.phase {
            Phase::Failed(cause) if generation > Some(self.view_of(writer).newest) => {
                Err(Failure::from(Aborted).after(cause))
            }
            _ => Ok(key),
        }
    }

    pub fn preset(&mut self, key: &str, value: &[u8]) {
        let value = Value::new(value);
        self.store.presets.insert(key.to_owned(), value.clone());
        self.install(
            key.to_owned(),
            Entry {
                value,
                generation: None,
                claimant: None,
                writer: None,
            },
        );
    }

    pub(super) fn restore_presets(&mut self, generation: u64) {
        if generation <= self.store.presets_restored_for.max(1) {
            return;
        }
        self.store.presets_restored_for = generation;
        for (key, value) in self.store.presets.clone() {
            let generation = Some(generation);
            match self.store.entries.get_mut(&key) {
                Some(entry) if entry.generation == generation => {}
                Some(entry) if entry.value.is(&value) => {
                    entry.generation = generation;
                    (entry.claimant, entry.writer) = (None, None);
                }
                _ => self.install(
                    key,
                    Entry {
                        value,
                        generation,
                        claimant: None,
                        writer: None,
                    },
                ),
            }
            self.serve_gets();
        }
    }

    /// What a task wrote without joining is for the next generation, if the task may yet join that.
    pub(super) fn carry_over_unjoined_writes(&mut self) {
        let present = Some(self.generation);
        let next = Some(self.generation + 1);
        let is_unjoined = |writer: &ClientId| {
            self.sessions
                .get(writer)
                .is_some_and(|session| session.role == Role::NonMember)
        };
        for entry in self.store.entries.values_mut() {
            if entry.generation == present && entry.writer.as_ref().is_some_and(is_unjoined) {
                entry.generation = next;
            }
        }
        for item in &mut self.store.items {
            if item.generation == present && is_unjoined(&item.writer) {
                item.generation = next;
            }
        }
        self.serve_gets();
    }

    /// The last generation in which a write lives. Before it joins, a task writes for the next.
    pub(super) fn generation_of_write(&self, writer: ClientId, key: &str) -> Option<u64> {
        let session = &self.sessions[&writer];
        if session.rank.is_none() || key.starts_with("keep/") {
            return None;
        }
        if session.role == Role::NonMember && self.phase != Phase::Running {
            return Some(self.generation + 1);
        }
        Some(self.generation)
    }

    pub(super) fn drop_earlier_generations(&mut self) {
        let opening = self.generation;
        self.restore_presets(opening);
        let is_over = |generation: Option<u64>| generation.is_some_and(|last| last < opening);
        self.remove_keys(|_, entry| is_over(entry.generation));
        self.store.items.retain(|item| !is_over(item.generation));
    }

    pub(super) fn release_claims(&mut self, client: ClientId) {
        self.remove_keys(|_, entry| entry.claimant == Some(client));
    }

    fn remove_keys(&mut self, chosen: impl Fn(&str, &Entry) -> bool) -> usize {
        let entries = &mut self.store.entries;
        let removed: Vec<_> = entries
            .extract_if(.., |key, entry| chosen(key, entry))
            .collect();
        for (key, entry) in &removed {
            self.publish_as_seen(|oldest| {
                let was_seen = entry
                    .generation
                    .is_none_or(|generation| generation >= oldest);
                was_seen.then(|| Change::Deleted(key.clone()))
            });
        }
        removed.len()
    }

    /// Writes all the values, and only then answers the gets that waited.
    fn commit(&mut self, writer: ClientId, values: Vec<(String, Value)>) {
        for (key, value) in values {
            // A claim outlasts its holder's writes, and nobody else's.
            let claimant = self.store.entries.get(&key).and_then(|old| old.claimant);
            let entry = Entry {
                value: value.clone(),
                generation: self.generation_of_write(writer, &key),
                claimant: claimant.filter(|claimant| *claimant == writer),
                writer: self.member_rank(writer).is_none().then_some(writer),
            };
            if let (None, Some(preset)) = (entry.generation, self.store.presets.get_mut(&key)) {
                *preset = value;
            }
            self.install(key, entry);
        }
        self.serve_gets();
    }

    fn install(&mut self, key: String, entry: Entry) {
        let (value, generation) = (entry.value.clone(), entry.generation);
        let old = self.store.entries.insert(key.clone(), entry);
        self.publish_as_seen(|oldest| {
            let view = View {
                oldest,
                newest: u64::MAX,
            };
            if view.sees(generation) {
                return Some(Change::Set(key.clone(), value.clone()));
            }
            let was_seen = old.as_ref().is_some_and(|old| view.sees(old.generation));
            was_seen.then(|| Change::Deleted(key.clone()))
        });
    }

    pub(super) fn serve_gets(&mut self) {
        let waiters = self.waiters.iter();
        let satisfied: Vec<_> = waiters
            .filter_map(|waiter| Some((waiter.call, self.store.satisfy(&waiter.wait)?)))
            .collect();
        for (call, outcome) in satisfied {
            self.reply(call, outcome);
        }
    }

    fn put(&mut self, writer: ClientId, key: String, bytes: &[u8]) -> Result<()> {
        let value = self.hold(bytes, Some(&key))?;
        self.commit_derived(writer, key, value);
        Ok(())
    }

    /// A value that builds on one of this generation's members' is never carried over to the next.
    fn commit_derived(&mut self, writer: ClientId, key: String, value: Value) {
        let present = Some(self.generation);
        let old = self.store.entries.get(&key);
        let builds_on_members =
            old.is_some_and(|old| old.generation == present && old.writer.is_none());
        self.commit(writer, vec![(key.clone(), value)]);
        let entry = self.store.entries.get_mut(&key).unwrap();
        if builds_on_members && entry.generation == present {
            entry.writer = None;
        }
    }

    pub(super) fn write(
        &mut self,
        writer: ClientId,
        mode: WriteMode,
        key: String,
        bytes: &[u8],
    ) -> Result<Outcome> {
        if mode == WriteMode::Claim {
            self.active_member(writer)?;
        }
        let bytes = match (mode, self.store.value(&key, self.view_of(writer))) {
            (WriteMode::Insert | WriteMode::Claim, Some(_)) => return Err(AlreadyExists.into()),
            (WriteMode::Update, None) => return Err(NotFound.into()),
            (WriteMode::Append, Some(old)) => [&old, bytes].concat(),
            _ => bytes.to_vec(),
        };
        if bytes.len() as u64 > self.config.limits.value_bytes {
            return Err(ResourceExhausted.into());
        }
        // An append copies a value that something else still holds, and then needs room for both.
        // Its own holders are its entry, the list of large values and this look at it.
        let old = self.store.value(&key, self.view_of(writer));
        let must_copy = mode == WriteMode::Append && old.is_some_and(|old| old.holders() > 3);
        let value = self.hold(&bytes, Some(key.as_str()).filter(|_| !must_copy))?;
        if mode == WriteMode::Append {
            self.commit_derived(writer, key.clone(), value);
        } else {
            self.commit(writer, vec![(key.clone(), value)]);
        }
        if mode == WriteMode::Claim {
            self.store.entries.get_mut(&key).unwrap().claimant = Some(writer);
        }
        Ok(Outcome::done())
    }

    pub(super) fn increment(&mut self, writer: ClientId, key: String, by: i64) -> Result<Outcome> {
        let old: i64 = match self.store.value(&key, self.view_of(writer)) {
            Some(value) => {
                let text = str::from_utf8(&value).or(Err(FailedPrecondition))?;
                text.trim().parse().or(Err(FailedPrecondition))?
            }
            None => 0,
        };
        let new = old.checked_add(by).ok_or(OutOfRange)?;
        self.put(writer, key, new.to_string().as_bytes())?;
        Ok(Outcome::Number(new))
    }

    pub(super) fn compare_and_set(
        &mut self,
        writer: ClientId,
        key: String,
        expected_length: Option<u32>,
        payload: &[u8],
    ) -> Result<Outcome> {
        let length = expected_length.unwrap_or(0) as usize;
        let (expected, new) = payload.split_at_checked(length).ok_or(InvalidArgument)?;
        let is_match = match self.store.value(&key, self.view_of(writer)) {
            Some(old) => expected_length.is_some() && *old == *expected,
            None => expected_length.is_none(),
        };
        if is_match {
            self.put(writer, key, new)?;
        }
        Ok(Outcome::Number(is_match.into()))
    }

    pub(super) fn set_many(
        &mut self,
        writer: ClientId,
        entries: &[(String, u32)],
        payload: &[u8],
    ) -> Result<Outcome> {
        let lengths: Vec<u32> = entries.iter().map(|(_, length)| *length).collect();
        let parts = split(payload, &lengths).ok_or(InvalidArgument)?;
        let mut values = Vec::new();
        for ((key, _), bytes) in entries.iter().zip(parts) {
            let key = self.writable_key(writer, key)?;
            let value = self.hold(bytes, Some(&key))?;
            values.push((key, value));
        }
        self.commit(writer, values);
        Ok(Outcome::done())
    }

    pub(super) fn delete(&mut self, client: ClientId, path: &str) -> Outcome {
        let view = self.view_of(client);
        if self.sessions[&client].rank.is_none() {
            self.store.presets.retain(|key, _| !is_within(key, path));
        }
        let keys =
            self.remove_keys(|key, entry| is_within(key, path) && view.may_take(entry.generation));
        let items = &mut self.store.items;
        let removed = items.extract_if(.., |item| {
            is_within(&item.queue, path) && view.may_take(item.generation)
        });
        let mut queues: Vec<_> = removed
            .filter(|item| item.reserved_by.is_none())
            .map(|item| item.queue)
            .collect();
        queues.sort();
        queues.dedup();
        Outcome::Number((keys + queues.len()) as i64)
    }

    /// A member may not begin to wait once the cluster has failed or it is shutting down.
    pub(super) fn wait_in_store(&mut self, call: CallId, wait: Wait, timeout: Duration) -> MayWait {
        if self.member_rank(call.client).is_some() {
            self.active_member(call.client)?;
        }
        self.wait(call, wait, self.deadline_after(timeout));
        Ok(None)
    }

    pub(super) fn get(&mut self, call: CallId, wait: Wait, timeout: Duration) -> MayWait {
        match self.store.satisfy(&wait) {
            Some(outcome) => Ok(Some(outcome)),
            None => self.wait_in_store(call, wait, timeout),
        }
    }
}

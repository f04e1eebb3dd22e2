//! The keys, with the generation that each belongs to and the claims on them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use super::question::KeptAnswers;
use crate::budget::{Blob, Payload};
use crate::error::{Error, Result, error};
use crate::state::answer::Update;
use crate::state::call::{Access, ClientId};
use crate::state::records::Dirty;
use crate::text::quoted;

/// What an entry costs beyond its key and value: the tree's node and three allocations.
pub const ENTRY_OVERHEAD: usize = 192;

/// The client whose fate decides that of a key or an item.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owner {
    Nobody,
    /// The key is deleted when this member ends.
    Claimant(ClientId),
    /// A task wrote it before joining, so it is for whichever generation that task joins.
    Unjoined(ClientId),
}

/// A key's value, or an item of a queue.
pub struct Entry {
    pub value: Blob,
    /// It is dropped when a later generation than this opens.
    pub generation: u64,
    pub owner: Owner,
}

impl Entry {
    /// Returns whether it was chosen.
    pub fn carry_over(&mut self, generation: u64, chosen: impl Fn(ClientId) -> bool) -> bool {
        let is_chosen = matches!(self.owner, Owner::Unjoined(client) if chosen(client));
        if is_chosen {
            self.generation = generation;
        }
        is_chosen
    }
}

pub fn absent(key: &str) -> Error {
    error!(NotFound, "the key {} is absent", quoted(key))
}

#[derive(Default)]
pub struct Keys {
    entries: BTreeMap<Arc<str>, Entry>,
    /// The keys of each claimant. It holds no empty set.
    claims: BTreeMap<ClientId, BTreeSet<Arc<str>>>,
    /// They are here so that no change to an entry can miss them.
    pub answers: KeptAnswers,
    pub unsaved: Dirty<Arc<str>>,
}

/// The entries below a directory, which may be the root.
pub fn range_below<'a, V>(
    map: &'a BTreeMap<Arc<str>, V>,
    directory: &str,
) -> impl Iterator<Item = (&'a Arc<str>, &'a V)> + use<'a, V> {
    let prefix = if directory.is_empty() {
        String::new()
    } else {
        format!("{directory}/")
    };
    let onwards = map.range::<str, _>((Bound::Included(prefix.as_str()), Bound::Unbounded));
    onwards.take_while(move |(key, _)| key.starts_with(&prefix))
}

/// The entry at a path, and those below it.
pub fn range_within<'a, V>(
    map: &'a BTreeMap<Arc<str>, V>,
    path: &str,
) -> impl Iterator<Item = (&'a Arc<str>, &'a V)> + use<'a, V> {
    map.get_key_value(path)
        .into_iter()
        .chain(range_below(map, path))
}

fn visible<'a>(
    entries: impl Iterator<Item = (&'a Arc<str>, &'a Entry)>,
    access: Access,
) -> Vec<Update> {
    let entries = entries.filter(|(_, entry)| access.sees(entry.generation));
    entries
        .map(|(key, entry)| (key.clone(), Some(entry.value.clone())))
        .collect()
}

impl Keys {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// The entry, whoever may see it.
    pub fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries.get(key)
    }

    pub fn get(&self, key: &str, access: Access) -> Option<&Blob> {
        let entry = self.entries.get(key)?;
        access.sees(entry.generation).then_some(&entry.value)
    }

    pub fn require(&self, key: &str, access: Access) -> Result<&Blob> {
        self.get(key, access).ok_or_else(|| absent(key))
    }

    /// For changing a value in place.
    pub fn value_mut(&mut self, key: &str) -> Option<&mut Blob> {
        self.answers.note_change(key);
        self.unsaved.mark(|| key.into());
        self.entries.get_mut(key).map(|entry| &mut entry.value)
    }

    pub fn below(&self, directory: &str, access: Access) -> Vec<Update> {
        visible(range_below(&self.entries, directory), access)
    }

    pub fn names_below<'a>(
        &'a self,
        directory: &str,
        access: Access,
    ) -> impl Iterator<Item = &'a Arc<str>> + use<'a> {
        range_below(&self.entries, directory)
            .filter(move |(_, entry)| access.sees(entry.generation))
            .map(|(key, _)| key)
    }

    pub fn within(&self, path: &str, access: Access) -> Vec<Update> {
        visible(range_within(&self.entries, path), access)
    }

    /// The keys at and below a path that a caller may delete.
    pub fn deletable(&self, path: &str, access: Access) -> Vec<Arc<str>> {
        let entries = range_within(&self.entries, path)
            .filter(|(_, entry)| access.may_take(entry.generation));
        entries.map(|(key, _)| key.clone()).collect()
    }

    /// Charges a value that is about to be written, counting what it will free. A write that does
    /// not grow the store is always allowed, or a full store could never be made smaller.
    pub fn charge(&self, key: &str, value: Payload) -> Result<Blob> {
        let overhead = key.len() + ENTRY_OVERHEAD;
        let freed = self.entry(key).map_or(0, |old| old.value.charged());
        let grows = (value.bytes.len() + overhead) as u64 > freed;
        value.keep(overhead, if grows { freed } else { u64::MAX })
    }

    /// Returns the generation of the entry that it replaces.
    pub fn insert(&mut self, key: Arc<str>, entry: Entry) -> Option<u64> {
        let owner = entry.owner;
        self.answers.note_change(&key);
        self.unsaved.mark(|| key.clone());
        let old = self.entries.insert(key.clone(), entry);
        if let Some(old) = &old {
            self.unclaim(old.owner, &key);
        }
        if let Owner::Claimant(client) = owner {
            self.claims.entry(client).or_default().insert(key);
        }
        old.map(|old| old.generation)
    }

    /// Returns the generation of the entry that it removes.
    pub fn remove(&mut self, key: &str) -> Option<u64> {
        let old = self.entries.remove(key)?;
        self.answers.note_change(key);
        self.unsaved.mark(|| key.into());
        self.unclaim(old.owner, key);
        Some(old.generation)
    }

    fn unclaim(&mut self, owner: Owner, key: &str) {
        if let Owner::Claimant(client) = owner
            && let Some(keys) = self.claims.get_mut(&client)
        {
            keys.remove(key);
            if keys.is_empty() {
                self.claims.remove(&client);
            }
        }
    }

    pub fn claimed_by(&self, client: ClientId) -> Vec<Arc<str>> {
        self.claims
            .get(&client)
            .into_iter()
            .flatten()
            .cloned()
            .collect()
    }

    /// Moves to `generation` what was written by the unjoined tasks that `chosen` picks.
    pub fn carry_over(&mut self, generation: u64, chosen: impl Fn(ClientId) -> bool) {
        for (key, entry) in &mut self.entries {
            if entry.carry_over(generation, &chosen) {
                self.answers.note_change(key);
                self.unsaved.mark(|| key.clone());
            }
        }
    }

    pub fn older_than(&self, generation: u64) -> Vec<Arc<str>> {
        let old = self
            .entries
            .iter()
            .filter(|(_, entry)| entry.generation < generation);
        old.map(|(key, _)| key.clone()).collect()
    }

    #[cfg(test)]
    pub fn assert_invariants(&self) {
        let mut claims = BTreeMap::<_, BTreeSet<_>>::new();
        for (key, entry) in &self.entries {
            if let Owner::Claimant(client) = entry.owner {
                claims.entry(client).or_default().insert(key.clone());
            }
        }
        assert_eq!(claims, self.claims);
    }

    #[cfg(test)]
    pub fn has_claims(&self) -> bool {
        !self.claims.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::budget::Budget;

    #[test]
    fn a_store_past_its_limit_takes_a_write_that_does_not_grow_it() {
        let budget = Budget::new(1000);
        let payload = |bytes| Payload::new(vec![0; bytes], &budget);
        let mut keys = Keys::default();
        let entry = Entry {
            value: keys.charge("key", payload(10)).unwrap(),
            generation: 1,
            owner: Owner::Nobody,
        };
        keys.insert("key".into(), entry);
        let _bookkeeping = budget.overdraw(2000).unwrap();
        assert!(keys.charge("key", payload(10)).is_ok());
        assert!(keys.charge("key", payload(11)).is_err());
    }
}

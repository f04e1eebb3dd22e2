//! Gets that wait for their keys.
//!
//! A get is filed under one absent key, and is looked at again only when that key is written.
//! It cannot be complete before then, so no write costs more than the gets that it moves on.

use std::collections::{BTreeSet, HashMap};

use super::keys::Keys;
use super::queues::Queues;
use crate::budget::{Blob, Charge};
use crate::error::{Error, Result, error};
use crate::state::answer::Answer;
use crate::state::call::{Access, CallId, Completed};
use crate::text::quoted;

/// How many absent keys a timeout names.
const NAMED_KEYS: usize = 8;

/// What a get is answered with, once its keys are present.
#[derive(Clone, Copy)]
pub enum Wants {
    OneValue,
    Values,
    Presence,
}

pub struct Get {
    keys: Vec<String>,
    /// The place of the absent key that it is filed under.
    blocked_on: usize,
    wants: Wants,
    access: Access,
    /// If it is set, a queue that has an item stands in for the key of its name, with this value.
    queues_value: Option<Blob>,
}

/// What a get looks at.
#[derive(Clone, Copy)]
pub struct Contents<'a> {
    pub keys: &'a Keys,
    pub queues: &'a Queues,
}

impl Get {
    pub fn new(keys: Vec<String>, wants: Wants, access: Access) -> Get {
        Get {
            keys,
            blocked_on: 0,
            wants,
            access,
            queues_value: None,
        }
    }

    pub fn or_queues(self, value: Blob) -> Get {
        Get {
            queues_value: Some(value),
            ..self
        }
    }

    fn find<'a>(&'a self, store: Contents<'a>, key: &str) -> Option<&'a Blob> {
        let of_queue = || {
            self.queues_value
                .as_ref()
                .filter(|_| store.queues.has_item(key, self.access))
        };
        store.keys.get(key, self.access).or_else(of_queue)
    }

    /// The memory that it takes while it waits.
    pub fn cost(&self) -> usize {
        self.keys.iter().map(|key| key.len() + 48).sum()
    }

    pub fn absent_key(&self) -> &str {
        &self.keys[self.blocked_on]
    }

    /// The answer, if every key is present at once. Otherwise it moves on to an absent key.
    pub fn advance(&mut self, store: Contents<'_>) -> Option<Result<Answer>> {
        // Starting where it last stopped keeps a wait for many keys linear.
        let mut order = (self.blocked_on..self.keys.len()).chain(0..self.blocked_on);
        if let Some(absent) = order.find(|place| self.find(store, &self.keys[*place]).is_none()) {
            self.blocked_on = absent;
            return None;
        }
        let mut values = self
            .keys
            .iter()
            .filter_map(|key| self.find(store, key).cloned());
        match self.wants {
            Wants::OneValue => values.next().map(|value| Ok(Answer::value(value))),
            Wants::Values => Some(Answer::parts(values.collect())),
            Wants::Presence => Some(Ok(Answer::number(1))),
        }
    }

    pub fn timed_out(&self, store: Contents<'_>, waited: &str) -> Error {
        let absent: Vec<_> = self
            .keys
            .iter()
            .filter(|key| self.find(store, key).is_none())
            .collect();
        let named: Vec<_> = absent
            .iter()
            .take(NAMED_KEYS)
            .map(|key| quoted(key))
            .collect();
        let names = named.join(", ");
        let what = match absent.len() {
            1 => format!("the key {names} was"),
            ..=NAMED_KEYS => format!("the keys {names} were"),
            count => format!("the keys {names} and {} more were", count - NAMED_KEYS),
        };
        error!(DeadlineExceeded, "{what} not set within {waited}")
    }
}

#[derive(Default)]
pub struct WaitingGets {
    by_call: HashMap<CallId, (Get, Charge)>,
    /// It holds no empty set.
    by_key: HashMap<String, BTreeSet<CallId>>,
}

impl WaitingGets {
    pub fn get(&self, call: CallId) -> Option<&Get> {
        self.by_call.get(&call).map(|(get, _)| get)
    }

    pub fn insert(&mut self, call: CallId, get: Get, charge: Charge) {
        self.by_key
            .entry(get.absent_key().to_owned())
            .or_default()
            .insert(call);
        self.by_call.insert(call, (get, charge));
    }

    pub fn remove(&mut self, call: CallId) -> Option<Get> {
        let (get, _) = self.by_call.remove(&call)?;
        if let Some(calls) = self.by_key.get_mut(get.absent_key()) {
            calls.remove(&call);
            if calls.is_empty() {
                self.by_key.remove(get.absent_key());
            }
        }
        Some(get)
    }

    /// Moves on the gets that were filed under a key which has been written.
    pub fn serve(&mut self, key: &str, store: Contents<'_>, completed: &mut Completed) {
        for call in self.by_key.remove(key).unwrap_or_default() {
            let Some((mut get, charge)) = self.by_call.remove(&call) else {
                continue;
            };
            match get.advance(store) {
                Some(answer) => completed.push((call, answer.into())),
                None => self.insert(call, get, charge),
            }
        }
    }

    #[cfg(test)]
    pub fn assert_invariants(&self, store: Contents<'_>) {
        let filed: usize = self.by_key.values().map(BTreeSet::len).sum();
        assert_eq!(filed, self.by_call.len());
        assert!(self.by_key.values().all(|calls| !calls.is_empty()));
        for (call, (get, _)) in &self.by_call {
            assert!(self.by_key[get.absent_key()].contains(call));
            assert!(get.find(store, get.absent_key()).is_none());
        }
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.by_call.len()
    }
}

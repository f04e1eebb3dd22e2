//! Gets that wait for their keys. Calls that ask the same question wait in one get.
//!
//! A get is filed under one absent key, and is looked at again only when that key is written.
//! It cannot be complete before then, so no write costs more than the gets that it moves on.

use std::collections::{BTreeSet, HashMap};

use super::keys::Keys;
use super::question::{Question, Wants};
use super::queues::Queues;
use crate::budget::{Blob, Charge};
use crate::error::{Error, Result, error};
use crate::state::answer::Answer;
use crate::state::call::{CallId, Completed};
use crate::text::quoted;

/// How many absent keys a timeout names.
const NAMED_KEYS: usize = 8;

pub struct Get {
    question: Question,
    /// The question's keys, normalised.
    keys: Vec<String>,
    /// The place of the absent key that it is filed under.
    blocked_on: usize,
    /// The value that a queue has, if queues count.
    queues_value: Option<Blob>,
}

/// What a get looks at.
#[derive(Clone, Copy)]
pub struct Contents<'a> {
    pub keys: &'a Keys,
    pub queues: &'a Queues,
}

impl Get {
    pub fn new(question: Question, keys: Vec<String>, queues_value: Option<Blob>) -> Get {
        Get {
            question,
            keys,
            blocked_on: 0,
            queues_value,
        }
    }

    fn find<'a>(&'a self, store: Contents<'a>, key: &str) -> Option<&'a Blob> {
        let access = self.question.access;
        let of_queue = || {
            self.queues_value
                .as_ref()
                .filter(|_| store.queues.has_item(key, access))
        };
        store.keys.get(key, access).or_else(of_queue)
    }

    /// The memory that it takes while it waits.
    pub fn cost(&self) -> usize {
        2 * self.question.keys.cost()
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
        match self.question.wants {
            Wants::OneValue => values.next().map(|value| Ok(Answer::value(value))),
            Wants::Values => Some(Answer::parts(values.collect())),
            Wants::Presence => Some(Ok(Answer::number(1))),
        }
    }

    /// Keeps its answer for those who ask later, unless a queue had a part in that.
    pub fn leave_answer(self, answer: &Result<Answer>, keys: &mut Keys) {
        let is_key = |key: &String| keys.get(key, self.question.access).is_some();
        if let Ok(answer) = answer
            && self.question.keys.may_be_kept()
            && (!self.question.counts_queues || self.keys.iter().all(is_key))
        {
            keys.answers.keep(self.question, self.keys, answer.clone());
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

/// Rises with each get that begins to wait.
type Serial = u64;

struct Waiting {
    get: Get,
    /// It is never empty.
    calls: BTreeSet<CallId>,
    _charge: Charge,
}

#[derive(Default)]
pub struct WaitingGets {
    waiting: foldhash::HashMap<Serial, Waiting>,
    by_question: HashMap<Question, Serial>,
    by_call: foldhash::HashMap<CallId, Serial>,
    /// It holds no empty set.
    by_key: HashMap<String, BTreeSet<Serial>>,
    last_serial: Serial,
}

impl WaitingGets {
    pub fn get(&self, call: CallId) -> Option<&Get> {
        Some(&self.waiting.get(self.by_call.get(&call)?)?.get)
    }

    /// Whether calls wait with this question, which therefore has no answer yet.
    pub fn is_asked(&self, question: &Question) -> bool {
        self.by_question.contains_key(question)
    }

    /// Files a get whose question is not asked yet. A call must be added to it at once.
    pub fn open(&mut self, get: Get, charge: Charge) {
        self.last_serial += 1;
        let serial = self.last_serial;
        self.by_question.insert(get.question.clone(), serial);
        self.file(get.absent_key().to_owned(), serial);
        let waiting = Waiting {
            get,
            calls: BTreeSet::new(),
            _charge: charge,
        };
        self.waiting.insert(serial, waiting);
    }

    fn file(&mut self, absent_key: String, serial: Serial) {
        self.by_key.entry(absent_key).or_default().insert(serial);
    }

    /// Has a call wait in the get of a question that is asked.
    pub fn add(&mut self, call: CallId, question: &Question) {
        if let Some(serial) = self.by_question.get(question)
            && let Some(waiting) = self.waiting.get_mut(serial)
        {
            waiting.calls.insert(call);
            self.by_call.insert(call, *serial);
        }
    }

    pub fn remove(&mut self, call: CallId) {
        if let Some(serial) = self.by_call.remove(&call)
            && let Some(waiting) = self.waiting.get_mut(&serial)
        {
            waiting.calls.remove(&call);
            if waiting.calls.is_empty() {
                self.close(serial);
            }
        }
    }

    fn close(&mut self, serial: Serial) -> Option<Waiting> {
        let waiting = self.waiting.remove(&serial)?;
        self.by_question.remove(&waiting.get.question);
        let key = waiting.get.absent_key();
        if let Some(filed) = self.by_key.get_mut(key) {
            filed.remove(&serial);
            if filed.is_empty() {
                self.by_key.remove(key);
            }
        }
        Some(waiting)
    }

    /// Moves on the gets that were filed under a key which has been written.
    pub fn serve(
        &mut self,
        key: &str,
        keys: &mut Keys,
        queues: &Queues,
        completed: &mut Completed,
    ) {
        for serial in self.by_key.remove(key).unwrap_or_default() {
            let Some(Waiting { get, .. }) = self.waiting.get_mut(&serial) else {
                continue;
            };
            let Some(answer) = get.advance(Contents { keys, queues }) else {
                let absent_key = get.absent_key().to_owned();
                self.file(absent_key, serial);
                continue;
            };
            if let Some(Waiting { get, calls, .. }) = self.close(serial) {
                get.leave_answer(&answer, keys);
                let answer = Answer::from(answer);
                for call in calls {
                    self.by_call.remove(&call);
                    completed.push((call, answer.clone()));
                }
            }
        }
    }

    #[cfg(test)]
    pub fn assert_invariants(&self, store: Contents<'_>) {
        let filed: usize = self.by_key.values().map(BTreeSet::len).sum();
        assert_eq!([filed, self.by_question.len()], [self.waiting.len(); 2]);
        assert!(self.by_key.values().all(|serials| !serials.is_empty()));
        let mut call_count = 0;
        for (serial, Waiting { get, calls, .. }) in &self.waiting {
            assert!(self.by_key[get.absent_key()].contains(serial));
            assert!(get.find(store, get.absent_key()).is_none());
            assert!(!calls.is_empty() && calls.iter().all(|call| self.by_call[call] == *serial));
            call_count += calls.len();
        }
        assert_eq!(call_count, self.by_call.len());
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.by_call.len()
    }
}

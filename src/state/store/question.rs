//! What a read asks. Callers who ask the same share one wait and one answer.

use std::collections::HashMap;

use foldhash::HashSet;

use crate::protocol::KeyList;
use crate::state::answer::Answer;
use crate::state::call::Access;

/// How much memory the lists of the kept answers may take. Their values are those in the store.
const KEPT_BYTES: usize = 8 << 20;

/// What a get is answered with, once its keys are present.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Wants {
    OneValue,
    Values,
    Presence,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Question {
    /// As they were sent.
    pub keys: KeyList,
    pub wants: Wants,
    pub access: Access,
    /// A queue that has an item stands in for the key of its name, with an empty value.
    pub counts_queues: bool,
}

/// Answers that still hold, since no key that they were made from has changed.
#[derive(Default)]
pub struct KeptAnswers {
    answers: HashMap<Question, Answer>,
    /// The keys of all of them, normalised.
    sources: HashSet<String>,
    bytes: usize,
}

impl KeptAnswers {
    pub fn get(&self, question: &Question) -> Option<&Answer> {
        self.answers.get(question)
    }

    pub fn keep(&mut self, question: Question, sources: Vec<String>, answer: Answer) {
        // The list, its normalised keys, and the answer's parts.
        let cost = 3 * question.keys.cost() + 256;
        if self.bytes + cost > KEPT_BYTES {
            *self = KeptAnswers::default();
        }
        self.bytes += cost;
        self.sources.extend(sources);
        self.answers.insert(question, answer);
    }

    /// A key that many read is seldom written again, so all answers go if any was made from it.
    pub fn note_change(&mut self, key: &str) {
        if self.sources.contains(key) {
            *self = KeptAnswers::default();
        }
    }
}

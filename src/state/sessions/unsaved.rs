//! Which sessions and slots have changed, and the outcomes that saved slots share.

use std::collections::HashMap;

use super::slots::SavedWait;
use crate::protocol::{Reply, choice};
use crate::state::answer::Answer;
use crate::state::call::{CallId, ClientId, Time};
use crate::state::records::{Dirty, Kind, Writes};

pub enum SavedProgress {
    /// Nothing is kept.
    Over,
    Done,
    Number {
        number: i64,
    },
    /// Any other outcome has a record of its own, which all the members of a round share.
    Outcome {
        id: u64,
    },
    Waiting {
        since: Time,
        wait: SavedWait,
    },
}
choice!(SavedProgress, "progress":
    0 => Over, 1 => Done, 2 => Number { number }, 3 => Outcome { id }, 4 => Waiting { since, wait });

/// What has changed, and which saved outcomes the saved slots refer to.
#[derive(Default)]
pub struct Unsaved {
    pub sessions: Dirty<ClientId>,
    pub slots: Dirty<CallId>,
    outcome_of: HashMap<CallId, u64>,
    references: HashMap<u64, usize>,
    pub last_outcome: u64,
}

impl Unsaved {
    pub fn refer(&mut self, call: CallId, id: u64) {
        self.outcome_of.insert(call, id);
        *self.references.entry(id).or_default() += 1;
    }

    pub fn release(&mut self, call: CallId, writes: &mut Writes) {
        if let Some(id) = self.outcome_of.remove(&call)
            && let Some(count) = self.references.get_mut(&id)
        {
            *count -= 1;
            if *count == 0 {
                self.references.remove(&id);
                writes.set(Kind::Outcome, &id, None::<Reply>);
            }
        }
    }

    /// `written` has the ids of the outcomes in these writes, by their identities.
    pub fn save_outcome(
        &mut self,
        call: CallId,
        answer: &Answer,
        written: &mut HashMap<usize, u64>,
        writes: &mut Writes,
    ) -> SavedProgress {
        match (answer.reply(), answer.blobs()) {
            (Reply::Done, parts) if parts.iter().all(|part| part.is_empty()) => {
                return SavedProgress::Done;
            }
            (&Reply::Number(number), []) => return SavedProgress::Number { number },
            _ => {}
        }
        let id = *written.entry(answer.identity()).or_insert_with(|| {
            self.last_outcome += 1;
            let value = (answer.reply().clone(), answer.blobs().to_vec());
            writes.set_with(Kind::Outcome, &self.last_outcome, Some(value));
            self.last_outcome
        });
        self.refer(call, id);
        SavedProgress::Outcome { id }
    }
}

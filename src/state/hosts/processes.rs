//! The latest process of each recoverable task that anything has happened to in this generation.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::error::Error;
use crate::protocol::backoff::Backoff;
use crate::protocol::{choice, record};
use crate::state::call::Time;
use crate::state::records::{Dirty, Kind, Marks, Writes};

/// How far a process has come.
#[derive(Clone, PartialEq)]
pub enum Life {
    /// It has been ordered, and has not joined.
    Starting,
    Joined,
    /// Its task was declared dead. It is ended then, unless it has joined again.
    Lost {
        end_at: Time,
    },
    /// It has been ordered to end, after such a loss.
    Ending,
    /// It has been ordered to end, since the job has finished without it. That is no failure.
    Surplus,
    /// It has exited well. The job may yet turn out to need it.
    Exited {
        how: String,
        has_joined: bool,
    },
    /// It has failed, and the next review says whether it is replaced.
    Dead {
        cause: Error,
    },
    /// Its replacement waits for a pause to end.
    Due {
        at: Time,
        cause: Error,
    },
    /// Only a signal has kept it from being replaced.
    Cancelled {
        cause: Error,
    },
    /// It has ended, and none follows on its host.
    Gone,
}
choice!(Life, "life of a process":
    0 => Starting, 1 => Joined, 2 => Lost { end_at }, 3 => Ending, 4 => Surplus, 5 => Exited { how, has_joined },
    6 => Dead { cause }, 7 => Due { at, cause }, 8 => Cancelled { cause }, 9 => Gone);

impl Life {
    /// Whether its host has yet to report its end.
    pub fn is_alive(&self) -> bool {
        use Life::*;
        matches!(self, Starting | Joined | Lost { .. } | Ending | Surplus)
    }
}

#[derive(Clone)]
pub struct Process {
    pub life: Life,
    /// These three are as in its order.
    pub replacements: u64,
    pub restarts: u64,
    pub replaced_after: Option<Error>,
    /// When and why the job lost the task. That stands until a replacement has joined.
    pub loss: Option<(Time, Error)>,
    pub backoff: Backoff,
}
record!(Process: life, replacements, restarts, replaced_after, loss, backoff);

#[derive(Default)]
pub struct Processes {
    by_rank: BTreeMap<u32, Process>,
    unsaved: Dirty<u32>,
}

impl Processes {
    pub fn get(&self, rank: u32) -> Option<&Process> {
        self.by_rank.get(&rank)
    }

    /// `first` describes the generation's first process, for a task that has no entry yet.
    pub fn entry(&mut self, rank: u32, first: impl FnOnce() -> Process) -> &mut Process {
        self.unsaved.mark(|| rank);
        self.by_rank.entry(rank).or_insert_with(first)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &Process)> {
        self.by_rank.iter().map(|(rank, process)| (*rank, process))
    }

    pub fn is_empty(&self) -> bool {
        self.by_rank.is_empty()
    }

    pub fn clear(&mut self) {
        for rank in std::mem::take(&mut self.by_rank).into_keys() {
            self.unsaved.mark(|| rank);
        }
    }

    /// The ranks that the job is without.
    pub fn lost(&self) -> impl Iterator<Item = u32> {
        let lost = self.iter().filter(|(_, process)| process.loss.is_some());
        lost.map(|(rank, _)| rank)
    }

    /// The cause of the earliest of those losses.
    pub fn first_loss(&self) -> Option<&Error> {
        let losses = self.by_rank.values().filter_map(|it| it.loss.as_ref());
        losses.min_by_key(|(at, _)| *at).map(|(_, cause)| cause)
    }

    pub fn start_saving(&mut self, marks: &Arc<Marks>) {
        self.unsaved.start(marks);
    }

    pub fn mark_all(&mut self) {
        self.unsaved.mark_all(self.by_rank.keys().copied());
    }

    pub fn save(&mut self, writes: &mut Writes) {
        for rank in self.unsaved.take() {
            writes.set(Kind::TaskProcess, &rank, self.get(rank).cloned());
        }
    }

    pub fn restore(&mut self, by_rank: BTreeMap<u32, Process>) {
        self.by_rank = by_rank;
    }
}

//! The tasks' k-th passes through a section, gathered from their heartbeats.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::meeting::Meeting;
use crate::protocol::Span;
use crate::state::call::Time;

/// How many passes may be waiting for more tasks. It bounds tasks whose counts have drifted apart.
const OPEN_PASSES: usize = 256;

struct Visit {
    began: Time,
    length: Duration,
    weight: u32,
}

impl Visit {
    fn ended(&self) -> Time {
        self.began + self.length
    }
}

pub struct Pass {
    pub source: usize,
    index: u64,
    first_heard: Time,
    visits: BTreeMap<u32, Visit>,
}

impl Pass {
    /// A section may hold a task's own work, in which the slow task stays longest. Or it may hold a
    /// collective, in which the slow task stays shortest: it enters last, and all leave together.
    pub fn meeting(&self) -> Option<Meeting> {
        // Entries into a task's own collectives have no length.
        if self.visits.values().all(|visit| visit.length.is_zero()) {
            return Meeting::of(&self.in_order_of(|visit| visit.began));
        }
        let ends = self.in_order_of(Visit::ended);
        let ((_, first_end), (_, last_end)) = (*ends.first()?, *ends.last()?);
        if let Some(by_entry) = Meeting::of(&self.in_order_of(|visit| visit.began))
            && last_end - first_end <= by_entry.shortest_delay() / 2
        {
            return Some(by_entry);
        }
        // One that stayed long and left with the others had only come early.
        let by_length = Meeting::of(&self.in_order_of(|visit| visit.length))?;
        let (_, usual_end) = ends[(ends.len() - 1) / 2];
        let has_left_late = |(rank, delay): &(u32, Option<Duration>)| {
            delay.is_none_or(|delay| self.visits[rank].ended() >= usual_end + delay / 2)
        };
        by_length
            .delays
            .iter()
            .all(has_left_late)
            .then_some(by_length)
    }

    fn in_order_of(&self, time: impl Fn(&Visit) -> Time) -> Vec<(u32, Time)> {
        let times = self.visits.iter().map(|(rank, visit)| (*rank, time(visit)));
        let mut times = Vec::from_iter(times);
        times.sort_by_key(|(_, time)| *time);
        times
    }

    /// A pass is compared only if two tasks have sampled it, so the second densest sample decides.
    pub fn weight(&self) -> u32 {
        let mut weights = Vec::from_iter(self.visits.values().map(|visit| visit.weight));
        weights.sort_unstable();
        weights.get(1).copied().unwrap_or(1)
    }
}

pub struct Passes {
    tasks: usize,
    /// The oldest first.
    open: VecDeque<Pass>,
    complete: Vec<Pass>,
}

impl Passes {
    pub fn new(tasks: usize) -> Passes {
        Passes {
            tasks,
            open: VecDeque::new(),
            complete: Vec::new(),
        }
    }

    pub fn add(&mut self, now: Time, source: usize, rank: u32, span: &Span) {
        let is_same = |pass: &Pass| pass.source == source && pass.index == span.index;
        let place = match self.open.iter().rposition(is_same) {
            Some(place) => place,
            None if self.open.len() == OPEN_PASSES => return,
            None => {
                self.open.push_back(Pass {
                    source,
                    index: span.index,
                    first_heard: now,
                    visits: BTreeMap::new(),
                });
                self.open.len() - 1
            }
        };
        let visit = Visit {
            began: now.saturating_sub(span.age),
            length: span.length.min(span.age).min(now),
            weight: span.weight,
        };
        self.open[place].visits.insert(rank, visit);
        if self.open[place].visits.len() == self.tasks {
            self.complete.extend(self.open.remove(place));
        }
    }

    /// A pass that every task has reported, or that was first heard of by `given_up`.
    pub fn pop_ready(&mut self, given_up: Option<Time>) -> Option<Pass> {
        let is_old = |pass: &mut Pass| Some(pass.first_heard) <= given_up;
        self.complete
            .pop()
            .or_else(|| self.open.pop_front_if(is_old))
    }
}

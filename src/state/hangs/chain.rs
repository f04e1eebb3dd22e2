//! Following waits from group to group, to the tasks that wait for nobody.
//!
//! Only entries are counted. So a task waits in a group if it is ahead of another member there.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use crate::protocol::progress::Position;
use crate::state::call::Time;

/// What a task's latest heartbeat said.
pub struct Track {
    pub positions: Vec<Position>,
    /// When it last entered an operation, and until when it is known to have entered no other.
    pub entered: Time,
    pub heard: Time,
}

/// Why tasks wait.
#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// The culprits have not come, and wait for nobody.
    Late,
    /// They have not come, since they wait for those who wait for them.
    Cycle,
    /// They have entered this operation in the place of the others'.
    /// That need not be a deadlock, since nothing says whether an operation has finished.
    Mismatch { operation: String },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stall {
    pub fault: Fault,
    /// In rank order, and never empty.
    pub culprits: Vec<u32>,
    /// The size of the group in which they are awaited, and the operation with its number.
    pub size: usize,
    pub operation: String,
    pub number: u64,
    /// How many wait there, and how many more behind them.
    pub waiters: usize,
    pub behind: usize,
    /// When the first of them came, and for how long it is known to have waited.
    pub since: Time,
    pub waited: Duration,
}

#[derive(Clone, Copy)]
struct Member<'a> {
    rank: u32,
    count: u64,
    operation: &'a str,
    track: &'a Track,
}

/// A group in which some members wait for others.
struct Wait<'a> {
    size: usize,
    waiters: Vec<Member<'a>>,
    awaited: Vec<Member<'a>>,
    is_mismatch: bool,
}

impl<'a> Wait<'a> {
    fn of(members: Vec<Member<'a>>) -> Option<Wait<'a>> {
        let least = members.iter().map(|it| it.count).min()?;
        let size = members.len();
        let (mut awaited, mut waiters): (Vec<_>, Vec<_>) =
            members.into_iter().partition(|it| it.count == least);
        let mut kinds = BTreeMap::<&str, usize>::new();
        for member in &awaited {
            *kinds.entry(member.operation).or_default() += 1;
        }
        // Of kinds that are as common, the lowest rank's is taken for the right one.
        let usual = awaited
            .iter()
            .rev()
            .max_by_key(|it| kinds[it.operation])?
            .operation;
        let is_mismatch = kinds.len() > 1;
        if is_mismatch {
            waiters.extend(awaited.extract_if(.., |it| it.operation == usual));
        }
        waiters.sort_by_key(|it| (it.count, it.track.entered));
        (!waiters.is_empty()).then_some(Wait {
            size,
            waiters,
            awaited,
            is_mismatch,
        })
    }

    /// How long the first waiter is known to have been without this member. Heartbeats may be far apart.
    fn waited_for(&self, member: &Member<'_>) -> Duration {
        let first = self.waiters[0].track;
        let since = match self.is_mismatch {
            true => first.entered.max(member.track.entered),
            false => first.entered,
        };
        first.heard.min(member.track.heard).saturating_sub(since)
    }

    fn longest(&self) -> Duration {
        self.awaited
            .iter()
            .map(|it| self.waited_for(it))
            .max()
            .unwrap_or_default()
    }

    fn stall(&self, fault: Fault, culprits: &[Member<'_>], behind: usize) -> Stall {
        let first = self.waiters[0];
        let number = culprits[0]
            .count
            .saturating_add(u64::from(!self.is_mismatch));
        Stall {
            fault,
            culprits: culprits.iter().map(|it| it.rank).collect(),
            size: self.size,
            // One that has run further ahead no longer says what it was.
            operation: if first.count == number {
                first.operation
            } else {
                "operation"
            }
            .to_owned(),
            number,
            waiters: self.waiters.len(),
            behind: behind.saturating_sub(self.waiters.len()),
            since: first.track.entered,
            waited: culprits
                .iter()
                .map(|it| self.waited_for(it))
                .min()
                .unwrap_or_default(),
        }
    }
}

/// Who waits for whom, at one moment.
pub struct Waits<'a> {
    by_group: BTreeMap<u64, Wait<'a>>,
    groups_of_waiter: BTreeMap<u32, Vec<u64>>,
}

impl<'a> Waits<'a> {
    pub fn of(tracks: &BTreeMap<u32, &'a Track>) -> Waits<'a> {
        let mut groups = BTreeMap::<u64, Vec<Member<'a>>>::new();
        for (&rank, &track) in tracks {
            for position in &track.positions {
                let (count, operation) = (position.count, &*position.operation);
                let members = groups.entry(position.group).or_default();
                members.push(Member {
                    rank,
                    count,
                    operation,
                    track,
                });
                // A sender names the group only when it first sends, and not at all if it has no room.
                if let Some((&rank, &track)) =
                    position.source.and_then(|it| tracks.get_key_value(&it))
                    && track.positions.len() < Position::MOST
                    && track.positions.iter().all(|it| it.group != position.group)
                {
                    members.push(Member {
                        rank,
                        count: 0,
                        operation: "",
                        track,
                    });
                }
            }
        }
        let waits = groups
            .into_iter()
            .filter_map(|(group, members)| Some((group, Wait::of(members)?)));
        let by_group = BTreeMap::from_iter(waits);
        let mut groups_of_waiter = BTreeMap::<u32, Vec<u64>>::new();
        for (group, wait) in &by_group {
            for waiter in &wait.waiters {
                groups_of_waiter
                    .entry(waiter.rank)
                    .or_default()
                    .push(*group);
            }
        }
        Waits {
            by_group,
            groups_of_waiter,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_group.is_empty()
    }

    /// The first cause of the largest wait that has lasted `at_least` that long. With a `waiter`, it is one of its own.
    pub fn first_cause(&self, waiter: Option<u32>, at_least: Duration) -> Option<Stall> {
        let has_waiter = |wait: &Wait<'_>| {
            waiter.is_none_or(|rank| wait.waiters.iter().any(|it| it.rank == rank))
        };
        let long = self
            .by_group
            .iter()
            .filter(|(_, wait)| has_waiter(wait) && wait.longest() >= at_least);
        // A receive is often posted long before it is needed, so a collective says more.
        let (&start, first) = long.max_by_key(|(_, wait)| {
            (
                wait.waiters[0].operation != Position::TRANSFER,
                wait.waiters.len(),
            )
        })?;

        let (mut queue, mut visited) = (VecDeque::from([start]), BTreeSet::from([start]));
        let mut held_up = BTreeSet::new();
        let mut is_cycle = true;
        while let Some(group) = queue.pop_front() {
            let wait = &self.by_group[&group];
            held_up.extend(wait.waiters.iter().map(|it| it.rank));
            let mut culprits = Vec::new();
            for member in &wait.awaited {
                match self
                    .groups_of_waiter
                    .get(&member.rank)
                    .filter(|_| !wait.is_mismatch)
                {
                    Some(groups) => queue.extend(groups.iter().filter(|it| visited.insert(**it))),
                    None if wait.waited_for(member) >= at_least => culprits.push(*member),
                    // It may have come since its last heartbeat.
                    None => is_cycle = false,
                }
            }
            if let Some(culprit) = culprits.first() {
                let fault = match wait.is_mismatch {
                    false => Fault::Late,
                    true => Fault::Mismatch {
                        operation: culprit.operation.to_owned(),
                    },
                };
                return Some(wait.stall(fault, &culprits, held_up.len()));
            }
        }
        is_cycle.then(|| first.stall(Fault::Cycle, &first.awaited, 0))
    }
}

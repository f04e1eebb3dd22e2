//! Following waits from group to group, to the tasks that wait for nobody.
//!
//! A task waits in a group if it has entered more than another member there. Some libraries also say which
//! collective is unfinished, and some say only that.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use crate::protocol::progress::{Position, Unfinished};
use crate::state::call::Time;

/// What a task's latest heartbeat said.
pub struct Track {
    pub positions: Vec<Position>,
    pub unfinished: Vec<Unfinished>,
    /// The name of its innermost section.
    pub section: Option<String>,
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
    /// It is a deadlock for certain only if every member's is unfinished.
    Mismatch { operation: String, is_certain: bool },
    /// All members have entered, and none has finished. They all count as culprits.
    Unfinished,
    /// The culprits have not joined the generation.
    Unjoined,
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
    /// Whether the first culprit is to blame for certain.
    pub is_conclusive: bool,
    /// How many wait there.
    pub waiters: usize,
    /// Those, and any that wait behind them.
    pub held_up: BTreeSet<u32>,
    /// When the first of them came, and for how long it is known to have waited.
    pub since: Time,
    pub waited: Duration,
}

#[derive(Clone, Copy)]
struct Member<'a> {
    rank: u32,
    count: u64,
    operation: &'a str,
    unfinished: Option<&'a Unfinished>,
    track: &'a Track,
}

impl<'a> Member<'a> {
    fn of(rank: u32, track: &'a Track, position: &'a Position) -> Member<'a> {
        let member = Member {
            rank,
            count: position.count,
            operation: &position.operation,
            unfinished: track
                .unfinished
                .iter()
                .find(|it| it.group == position.group),
            track,
        };
        match position.count {
            0 => member.at_unfinished(),
            _ => member,
        }
    }

    fn at_unfinished(self) -> Member<'a> {
        self.unfinished.map_or(self, |it| Member {
            count: it.number,
            operation: &it.operation,
            ..self
        })
    }
}

/// Whether all have an unfinished collective with one number.
fn are_all_inside(members: &[Member<'_>]) -> bool {
    let number = |member: &Member<'_>| member.unfinished.map(|it| it.number);
    members.len() > 1
        && members
            .iter()
            .all(|it| number(it).is_some() && number(it) == number(&members[0]))
}

fn unfinished_stall(members: &[Member<'_>]) -> Stall {
    let since = members
        .iter()
        .map(|it| it.track.entered)
        .max()
        .unwrap_or_default();
    let heard = members
        .iter()
        .map(|it| it.track.heard)
        .min()
        .unwrap_or_default();
    Stall {
        fault: Fault::Unfinished,
        culprits: members.iter().map(|it| it.rank).collect(),
        size: members.len(),
        operation: members[0].operation.to_owned(),
        number: members[0].count,
        is_conclusive: false,
        waiters: 0,
        held_up: BTreeSet::new(),
        since,
        waited: heard.saturating_sub(since),
    }
}

/// A group in which some members wait for others.
struct Wait<'a> {
    size: usize,
    waiters: Vec<Member<'a>>,
    awaited: Vec<Member<'a>>,
    is_mismatch: bool,
    are_all_inside: bool,
}

impl<'a> Wait<'a> {
    fn of(members: &[Member<'a>]) -> Option<Wait<'a>> {
        let least = members.iter().map(|it| it.count).min()?;
        let (mut awaited, mut waiters): (Vec<Member<'a>>, Vec<Member<'a>>) =
            members.iter().partition(|it| it.count == least);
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
            size: members.len(),
            waiters,
            awaited,
            is_mismatch,
            are_all_inside: are_all_inside(members),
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

    fn stall(&self, fault: Fault, culprits: &[Member<'_>], held_up: BTreeSet<u32>) -> Stall {
        let first = self.waiters[0];
        let (number, operation) = match (culprits[0].count, first.unfinished) {
            // The culprit's entries may not be counted at all.
            (0, Some(it)) => (it.number, &*it.operation),
            (count, _) => match count.saturating_add(u64::from(!self.is_mismatch)) {
                number if number == first.count => (number, first.operation),
                // One that has run further ahead no longer says what it was.
                number => (
                    number,
                    first.unfinished.map_or("operation", |it| &it.operation),
                ),
            },
        };
        Stall {
            fault,
            culprits: culprits.iter().map(|it| it.rank).collect(),
            size: self.size,
            operation: operation.to_owned(),
            number,
            // Where entries are not counted, a member that has finished looks like one that has not come.
            is_conclusive: culprits.len() == 1
                || culprits[0].count > 0
                || first.unfinished.is_none(),
            waiters: self.waiters.len(),
            held_up,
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
    /// The groups whose members are all in one collective.
    unfinished: Vec<Stall>,
}

impl<'a> Waits<'a> {
    pub fn of(tracks: &BTreeMap<u32, &'a Track>) -> Waits<'a> {
        let mut groups = BTreeMap::<u64, Vec<Member<'a>>>::new();
        for (&rank, &track) in tracks {
            for position in &track.positions {
                let members = groups.entry(position.group).or_default();
                members.push(Member::of(rank, track, position));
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
                        unfinished: None,
                        track,
                    });
                }
            }
        }
        let (mut by_group, mut unfinished) = (BTreeMap::new(), Vec::new());
        for (group, mut members) in groups {
            let is_inside = are_all_inside(&members);
            if is_inside {
                // What they have queued behind that does not matter yet.
                members.iter_mut().for_each(|it| *it = it.at_unfinished());
            }
            match Wait::of(&members) {
                Some(wait) => _ = by_group.insert(group, wait),
                None if is_inside => unfinished.push(unfinished_stall(&members)),
                None => {}
            }
        }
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
            unfinished,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_group.is_empty() && self.unfinished.is_empty()
    }

    /// The first cause of the largest wait that has lasted `at_least` that long. With a `waiter`, it is one of its own.
    pub fn first_cause(&self, waiter: Option<u32>, at_least: Duration) -> Option<Stall> {
        let late = self.end_of_chain(waiter, at_least);
        // A device's later collectives wait for its earlier ones, so one that some task has not entered comes first.
        let suspect = late.as_ref().map(|it| it.culprits[0]).or(waiter);
        let holds_it =
            |stall: &&Stall| suspect.is_none_or(|it| stall.culprits.binary_search(&it).is_ok());
        match self
            .unfinished
            .iter()
            .filter(holds_it)
            .max_by_key(|it| it.waited)
        {
            Some(stall) => (stall.waited >= at_least).then(|| stall.clone()),
            None => late,
        }
    }

    fn end_of_chain(&self, waiter: Option<u32>, at_least: Duration) -> Option<Stall> {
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
                        is_certain: wait.are_all_inside,
                    },
                };
                return Some(wait.stall(fault, &culprits, held_up));
            }
        }
        is_cycle.then(|| first.stall(Fault::Cycle, &first.awaited, BTreeSet::new()))
    }
}

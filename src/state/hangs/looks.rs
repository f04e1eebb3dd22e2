//! Looks: the hosts are asked what their tasks are doing, and equal stacks are kept once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::cluster::layout::Layout;
use crate::protocol::progress::{Sighting, Work};
use crate::state::call::{ClientId, Time};
use crate::status::{StackGroup, Stacks};
use crate::text::clip;

/// How long a look waits for a host.
const PATIENCE: Duration = Duration::from_secs(3);
const MOST_STACKS: usize = 128;
const PLACE_BYTES: usize = 200;

pub struct Seen {
    pub work: Work,
    pub bytes: u64,
    pub place: String,
    stack: Arc<str>,
}

pub struct Look {
    pub number: u64,
    pub began: Time,
    awaited: BTreeSet<ClientId>,
    pub seen: BTreeMap<u32, Seen>,
    stacks: BTreeSet<Arc<str>>,
}

impl Look {
    pub fn new(number: u64, began: Time, hosts: &[ClientId]) -> Look {
        Look {
            number,
            began,
            awaited: hosts.iter().copied().collect(),
            seen: BTreeMap::new(),
            stacks: BTreeSet::new(),
        }
    }

    pub fn is_over(&self, now: Time) -> bool {
        self.awaited.is_empty() || now >= self.began + PATIENCE
    }

    pub fn awaits(&self, now: Time, host: ClientId) -> bool {
        !self.is_over(now) && self.awaited.contains(&host)
    }

    /// `tasks` are the host's own.
    pub fn take(&mut self, host: ClientId, tasks: Vec<Sighting>) {
        if !self.awaited.remove(&host) {
            return;
        }
        for task in tasks {
            let mut stack = Arc::from(clip(task.stack, Sighting::STACK_BYTES));
            if self.stacks.len() >= MOST_STACKS && !self.stacks.contains(&stack) {
                stack = "not kept, as too many stacks differ".into();
            }
            let stack = self.stacks.get(&stack).cloned().unwrap_or(stack);
            self.stacks.insert(stack.clone());
            let seen = Seen {
                work: task.work,
                bytes: task.bytes,
                place: clip(task.place, PLACE_BYTES),
                stack,
            };
            self.seen.insert(task.rank as u32, seen);
        }
    }

    /// The smallest groups come first.
    pub fn describe(&self, now: Time, layout: &Layout) -> Stacks {
        let mut ranks = BTreeMap::<_, Vec<u32>>::new();
        for rank in 0..layout.size() {
            let doing = self.seen.get(&rank).map(|it| (it.work.words(), &*it.stack));
            ranks.entry(doing).or_default().push(rank);
        }
        let mut ranks = Vec::from_iter(ranks);
        ranks.sort_by_key(|(_, ranks)| (ranks.len(), ranks[0]));
        let group = |(doing, ranks): (Option<(&str, &str)>, Vec<u32>)| {
            let (doing, stack) = doing.unwrap_or((
                "not seen",
                "it has no process, or its host has not answered",
            ));
            StackGroup::new(layout.names(ranks), doing, stack)
        };
        Stacks {
            age: now.saturating_sub(self.began),
            groups: ranks.into_iter().map(group).collect(),
            look: self.number,
            is_complete: self.is_over(now),
        }
    }
}

//! A task's positions in its groups, which each heartbeat carries.

use std::time::Duration;

use crate::protocol::progress::{Position, Progress, Unfinished};

/// How long it is believed that a collective is unfinished. Whoever said so may have been kept from saying more.
const FRESH: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Positions {
    /// Each with the group that it ends with, which for transfers is not its own.
    held: Vec<(u64, Position)>,
    /// When the latest operation was entered, by the awake clock.
    entered: Duration,
    /// Each with when it was said.
    unfinished: Vec<(Duration, Unfinished)>,
}

impl Positions {
    /// Returns `None` if there is no room for another group.
    pub fn find(&mut self, owner: u64, group: u64) -> Option<&mut Position> {
        let known = self.held.iter().position(|(_, it)| it.group == group);
        let place = known.unwrap_or(self.held.len());
        if known.is_none() && place < Position::MOST {
            let position = Position {
                group,
                count: 0,
                operation: String::new(),
                source: None,
            };
            self.held.push((owner, position));
        }
        Some(&mut self.held.get_mut(place)?.1)
    }

    pub fn enter(
        &mut self,
        owner: u64,
        group: u64,
        operation: &str,
        source: Option<u32>,
        awake: Duration,
    ) {
        self.entered = awake.max(Duration::from_nanos(1));
        if let Some(position) = self.find(owner, group) {
            let end = operation.floor_char_boundary(Position::OPERATION_BYTES);
            position.count += 1;
            position.source = source;
            position.operation.replace_range(.., &operation[..end]);
        }
    }

    pub fn note_unfinished(&mut self, group: u64, number: u64, operation: &str, awake: Duration) {
        self.unfinished
            .retain(|(said, it)| it.group != group && awake < *said + FRESH);
        if self.find(group, group).is_some() {
            let end = operation.floor_char_boundary(Position::OPERATION_BYTES);
            let unfinished = Unfinished {
                group,
                number,
                operation: operation[..end].to_owned(),
            };
            self.unfinished.push((awake, unfinished));
        }
    }

    pub fn unfinished(&self, awake: Duration) -> Vec<Unfinished> {
        let fresh = self
            .unfinished
            .iter()
            .filter(|(said, _)| awake < *said + FRESH);
        fresh.map(|(_, it)| it.clone()).collect()
    }

    pub fn is_unused(&self) -> bool {
        self.entered.is_zero()
    }

    /// Whether this is the earliest of its groups, which is taken to have every task.
    pub fn is_first(&self, group: u64) -> bool {
        self.held.first().is_some_and(|(_, it)| it.group == group)
    }

    pub fn remove(&mut self, owner: u64) {
        self.held.retain(|(own, _)| *own != owner);
    }

    pub fn remove_receives(&mut self, owner: u64) {
        self.held
            .retain(|(own, it)| *own != owner || it.source.is_none());
    }

    pub fn for_heartbeat(&self, awake: Duration) -> Option<Progress> {
        (!self.held.is_empty()).then(|| Progress {
            positions: self.held.iter().map(|(_, it)| it.clone()).collect(),
            age: awake.saturating_sub(self.entered),
        })
    }
}

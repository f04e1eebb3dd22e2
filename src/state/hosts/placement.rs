//! The order of a generation's hosts, which gives their tasks' ranks.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use crate::cluster::layout::Layout;
use crate::error::Result;
use crate::protocol::record;
use crate::state::call::ClientId;

/// One host's place in a generation.
#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub client: ClientId,
    pub name: Arc<str>,
    /// How many tasks it has of each job, in name order.
    pub jobs: Vec<(String, usize)>,
}
record!(Slot: client, name, jobs);

impl Slot {
    fn tasks(&self) -> usize {
        self.jobs.iter().map(|(_, tasks)| tasks).sum()
    }
}

/// The slots of one generation, and the cluster that they make. Each job's tasks follow the slots' order.
#[derive(Default)]
pub struct Slots {
    slots: Vec<Slot>,
    layout: Layout,
    /// For each slot, its runs of ranks.
    ranks: Vec<Vec<Range<u32>>>,
    /// The end of each run with the place of its slot, in rank order.
    owners: Vec<(u32, usize)>,
}

impl Slots {
    pub fn new(slots: Vec<Slot>) -> Result<Slots> {
        if slots.is_empty() {
            return Ok(Slots::default());
        }
        let mut shares = BTreeMap::<&str, Vec<(usize, usize)>>::new();
        for (place, slot) in slots.iter().enumerate() {
            for (job, tasks) in &slot.jobs {
                shares.entry(job).or_default().push((place, *tasks));
            }
        }
        let size = |shares: &[(usize, usize)]| shares.iter().map(|(_, tasks)| tasks).sum();
        let jobs = shares
            .iter()
            .map(|(job, shares)| (job.to_string(), size(shares)));
        let layout = Layout::new(jobs.collect())?;

        let mut ranks = vec![Vec::<Range<u32>>::new(); slots.len()];
        let mut owners = Vec::new();
        let mut start = 0;
        for (place, tasks) in shares.into_values().flatten() {
            let end = start + tasks as u32;
            match ranks[place].last_mut() {
                Some(run) if run.end == start => run.end = end,
                _ => ranks[place].push(start..end),
            }
            owners.push((end, place));
            start = end;
        }
        Ok(Slots {
            slots,
            layout,
            ranks,
            owners,
        })
    }

    pub fn all(&self) -> &[Slot] {
        &self.slots
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The ranks of the slot at this place, ascending.
    pub fn ranks(&self, place: usize) -> impl Iterator<Item = u32> + use<> {
        self.ranks[place].clone().into_iter().flatten()
    }

    /// The first unbroken run of those ranks. With one job, that is all of them.
    pub fn first_run(&self, place: usize) -> Range<u32> {
        self.ranks[place][0].clone()
    }

    /// The place of the slot that has this rank.
    pub fn place_of(&self, rank: u32) -> Option<usize> {
        let run = self.owners.partition_point(|(end, _)| *end <= rank);
        self.owners.get(run).map(|(_, place)| *place)
    }

    pub fn slot_of(&self, rank: u32) -> Option<&Slot> {
        self.place_of(rank).map(|place| &self.slots[place])
    }

    /// Gives a slot, with its ranks, to another host.
    pub fn hand_to(&mut self, place: usize, client: ClientId, name: Arc<str>) {
        let slot = &mut self.slots[place];
        (slot.client, slot.name) = (client, name);
    }
}

/// Sorts names with their numbers in order, so that `n2` comes before `n10`.
pub fn name_order(name: &str) -> Vec<(usize, Vec<u8>)> {
    let parts = name
        .as_bytes()
        .chunk_by(|one, next| one.is_ascii_digit() == next.is_ascii_digit());
    let key = |part: &[u8]| {
        let part = Vec::from_iter(part.iter().copied().skip_while(|byte| *byte == b'0'));
        let digits = part.iter().filter(|byte| byte.is_ascii_digit()).count();
        (digits, part)
    };
    parts.map(key).collect()
}

/// Orders `chosen`, which is in the order that a first generation would have.
///
/// Survivors keep their order. Newcomers fill the gaps that others have left, so that survivors
/// also keep their ranks where the sizes allow it, and the rest go last.
pub fn place(earlier: &[Slot], chosen: Vec<Slot>) -> Vec<Slot> {
    let places: HashMap<&str, usize> = (earlier.iter().enumerate())
        .map(|(place, slot)| (&*slot.name, place))
        .collect();
    let mut occupants = vec![Vec::new(); earlier.len()];
    let mut newcomers = Vec::new();
    for slot in chosen {
        match places.get(&*slot.name) {
            Some(place) => occupants[*place].push(slot),
            None => newcomers.push(slot),
        }
    }
    // Exact fits come first, or a small host could take the gap that only a large one fills.
    for (gap, occupants) in earlier.iter().zip(&mut occupants) {
        if occupants.is_empty()
            && let Some(fit) = newcomers.iter().position(|slot| slot.jobs == gap.jobs)
        {
            occupants.push(newcomers.remove(fit));
        }
    }
    let mut placed = Vec::new();
    let mut room = 0;
    for (gap, occupants) in earlier.iter().zip(occupants) {
        if !occupants.is_empty() {
            room = 0;
            placed.extend(occupants);
            continue;
        }
        room += gap.tasks();
        while let Some(fit) = newcomers.iter().position(|slot| slot.tasks() <= room) {
            room -= newcomers[fit].tasks();
            placed.push(newcomers.remove(fit));
        }
    }
    placed.extend(newcomers);
    placed
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a one-letter name and a number of tasks.
    fn slots(words: &str) -> Vec<Slot> {
        let slot = |word: &str| Slot {
            client: 0,
            name: word[..1].into(),
            jobs: vec![("worker".into(), word[1..].parse().unwrap())],
        };
        words.split(' ').map(slot).collect()
    }

    #[test]
    fn numbers_in_names_are_in_order() {
        let names = ["gpu9", "n1", "n02", "n10", "r2n3", "r2n11", "r10n1"];
        assert!(names.is_sorted_by_key(|name| name_order(name)));
    }

    #[test]
    fn survivors_keep_their_order_and_where_they_can_their_ranks() {
        for (earlier, chosen, expected) in [
            ("a2 b2 c2", "c2 a2 d2", "a0 d2 c4"),
            ("a2 b2 c2", "c2 a2", "a0 c2"),
            ("b2 a2", "a2 b2 c2", "b0 a2 c4"),
            ("a4 b1 c2 d1", "b1 d1 x2 y4", "y0 b4 x5 d7"),
            ("a4 b1", "b1 x2 y2", "x0 y2 b4"),
            ("a4 b1", "b1 x2 y2 z2", "x0 y2 b4 z5"),
            ("a2 b2 c1", "c1 x4", "x0 c4"),
            ("a2 b1", "b1 x3", "b0 x1"),
        ] {
            let placed = Slots::new(place(&slots(earlier), slots(chosen))).unwrap();
            let show = |(place, slot): (_, &Slot)| {
                format!("{}{}", slot.name, placed.first_run(place).start)
            };
            let shown = Vec::from_iter(placed.all().iter().enumerate().map(show));
            assert_eq!(shown.join(" "), expected);
        }
    }
}

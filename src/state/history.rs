//! The history: a bounded record of what has happened, in entries that never change.
//!
//! Each kind has its own room, so a flood of one pushes out no other. Within a burst of one kind,
//! only the first few events get entries of their own, and the rest share one when the burst ends.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::call::Time;
use super::records::{Dirty, Kind, Marks, Records, Urgency, Writes};
use crate::cluster::task::TaskId;
use crate::error::Result;
use crate::status::{HistoryEntry, HistoryKind};
use crate::text::clip;

/// A burst ends after this long without an event, or when it is this old.
const QUIET: Duration = Duration::from_secs(2);
const LONGEST_BURST: Duration = Duration::from_secs(60);
const MESSAGE_BYTES: usize = 4 << 10;

/// How many entries of a kind are kept, and how many events of a burst get their own.
fn room_for(kind: HistoryKind) -> (usize, u64) {
    match kind {
        HistoryKind::Formed | HistoryKind::Finished => (256, u64::MAX),
        HistoryKind::Straggler => (64, 16),
        HistoryKind::Failed | HistoryKind::Lost | HistoryKind::Replaced | HistoryKind::Host => {
            (256, 16)
        }
        HistoryKind::Joined => (64, 0),
        _ => (64, 3),
    }
}

/// Whom an event is about.
#[derive(Clone, Default)]
pub struct Subject {
    pub task: Option<TaskId>,
    pub host: Option<String>,
}

struct Burst {
    began: Time,
    latest: Time,
    events: u64,
    /// Stands for the events that have no entry of their own, and has the words of the first.
    rest: Option<HistoryEntry>,
}

pub struct History {
    started_at: SystemTime,
    generation: u64,
    kept: BTreeMap<HistoryKind, VecDeque<HistoryEntry>>,
    bursts: BTreeMap<HistoryKind, Burst>,
    last_id: u64,
    /// The last id that came from a state directory.
    last_restored_id: u64,
    unsaved: Dirty<(HistoryKind, u64)>,
}

impl History {
    pub fn new(started_at: SystemTime) -> History {
        History {
            started_at,
            generation: 0,
            kept: BTreeMap::new(),
            bursts: BTreeMap::new(),
            last_id: 0,
            last_restored_id: 0,
            unsaved: Dirty::default(),
        }
    }

    /// Later entries belong to this generation.
    pub fn enter_generation(&mut self, generation: u64) {
        if generation != self.generation {
            self.end_all_bursts();
            self.generation = generation;
        }
    }

    /// `now` is real time, here and below.
    pub fn record(&mut self, now: Time, kind: HistoryKind, subject: Subject, message: String) {
        let entry = HistoryEntry {
            id: 0,
            time: self.started_at + now,
            generation: self.generation,
            kind,
            task: subject.task,
            host: subject.host,
            message: clip(message, MESSAGE_BYTES),
            count: 1,
        };
        let (_, own_entries) = room_for(kind);
        // What led up to a generation's start or end comes before it.
        if own_entries == u64::MAX {
            self.end_all_bursts();
            return self.keep(entry);
        }
        // A start can fail once for each of its processes, so failures have bursts too.
        if kind == HistoryKind::Failed && !self.bursts.contains_key(&kind) {
            self.end_all_bursts();
        }
        let burst = self.bursts.entry(kind).or_insert(Burst {
            began: now,
            latest: now,
            events: 0,
            rest: None,
        });
        burst.latest = now;
        burst.events += 1;
        if burst.events <= own_entries {
            return self.keep(entry);
        }
        let Some(rest) = &mut burst.rest else {
            burst.rest = Some(entry);
            return;
        };
        rest.count += 1;
        rest.task
            .take_if(|task| Some(&*task) != entry.task.as_ref());
        rest.host
            .take_if(|host| Some(&*host) != entry.host.as_ref());
    }

    pub fn end_due_bursts(&mut self, now: Time) {
        self.end_bursts(|burst| now - burst.latest >= QUIET || now - burst.began >= LONGEST_BURST);
    }

    pub fn end_all_bursts(&mut self) {
        self.end_bursts(|_| true);
    }

    fn end_bursts(&mut self, is_over: impl Fn(&Burst) -> bool) {
        let ended = self.bursts.extract_if(.., |_, burst| is_over(burst));
        let mut rests: Vec<_> = ended.filter_map(|(_, burst)| burst.rest).collect();
        rests.sort_by_key(|rest| rest.time);
        for mut rest in rests {
            if rest.count > 1 {
                rest.message += &format!("; and {} more like it", rest.count - 1);
            }
            self.keep(rest);
        }
    }

    fn keep(&mut self, mut entry: HistoryEntry) {
        self.last_id += 1;
        entry.id = self.last_id;
        let (room, _) = room_for(entry.kind);
        let kept = self.kept.entry(entry.kind).or_default();
        if kept.len() >= room
            && let Some(oldest) = kept.pop_front()
        {
            self.unsaved
                .mark_as(Urgency::Soon, || (oldest.kind, oldest.id));
        }
        self.unsaved
            .mark_as(Urgency::Soon, || (entry.kind, entry.id));
        kept.push_back(entry);
    }

    pub fn last_id(&self) -> u64 {
        self.last_id
    }

    /// The entries whose ids are above `id`, in order.
    pub fn after(&self, id: u64) -> Vec<HistoryEntry> {
        let mut entries = Vec::new();
        for kept in self.kept.values() {
            let later = kept.iter().rev().take_while(|entry| entry.id > id);
            entries.extend(later.cloned());
        }
        entries.sort_by_key(|entry| entry.id);
        entries
    }
}

/// Saving. An entry is kept as its JSON, in the form that clients read.
impl History {
    #[cfg(test)]
    pub fn mark_all(&mut self) {
        let entries = self.kept.values().flatten();
        self.unsaved
            .mark_all(entries.map(|entry| (entry.kind, entry.id)));
    }

    pub fn start_saving(&mut self, marks: &Arc<Marks>) {
        self.unsaved.start(marks);
    }

    /// The generation that new entries belong to, and the last id.
    pub fn position(&self) -> (u64, u64) {
        (self.generation, self.last_id)
    }

    pub fn last_restored_id(&self) -> u64 {
        self.last_restored_id
    }

    pub fn save(&mut self, writes: &mut Writes) {
        for (kind, id) in self.unsaved.take() {
            let mut kept = self.kept.get(&kind).into_iter().flatten();
            let json = kept
                .rfind(|entry| entry.id == id)
                .map(HistoryEntry::to_json);
            writes.set(Kind::HistoryEntry, &id, json);
        }
    }

    pub fn restore(&mut self, records: &mut Records, position: (u64, u64)) -> Result<()> {
        (self.generation, self.last_id) = position;
        self.last_restored_id = self.last_id;
        for (_, json, _) in records.take::<u64, String>(Kind::HistoryEntry)? {
            let entry = HistoryEntry::from_json(json.as_bytes())?;
            self.kept.entry(entry.kind).or_default().push_back(entry);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn about(index: usize) -> Subject {
        Subject {
            task: Some(TaskId::new("worker", index)),
            host: Some("n01".to_owned()),
        }
    }

    #[test]
    fn ten_thousand_joins_make_one_entry() {
        let mut history = History::new(SystemTime::UNIX_EPOCH);
        for index in 0..10_000 {
            let now = Duration::from_millis(index as u64);
            history.end_due_bursts(now);
            history.record(now, HistoryKind::Joined, about(index), "joined".to_owned());
        }
        history.end_due_bursts(Duration::from_secs(12));
        let [entry] = &history.after(0)[..] else {
            panic!("{:?}", history.after(0));
        };
        assert_eq!(entry.message, "joined; and 9999 more like it");
        assert_eq!((&entry.task, entry.host.as_deref()), (&None, Some("n01")));
    }

    #[test]
    fn a_night_of_floods_is_bounded_and_pushes_no_failure_out() {
        let mut history = History::new(SystemTime::UNIX_EPOCH);
        for kind in [HistoryKind::Lost, HistoryKind::Failed] {
            history.record(Time::ZERO, kind, about(0), "the cause".to_owned());
        }
        for second in 0..40_000 {
            let now = Duration::from_secs(second);
            history.end_due_bursts(now);
            for kind in [HistoryKind::Refused, HistoryKind::Timeout] {
                history.record(now, kind, about(1), String::new());
            }
        }
        let entries = history.after(0);
        assert_eq!(entries.len(), 2 + 2 * 64);
        assert!(
            entries[..2]
                .iter()
                .all(|entry| entry.message == "the cause")
        );
        assert_eq!(history.after(history.last_id() - 5), entries[125..]);
    }

    #[test]
    fn the_first_of_many_losses_keeps_its_own_entry() {
        let mut history = History::new(SystemTime::UNIX_EPOCH);
        for index in 0..1000 {
            history.record(Time::ZERO, HistoryKind::Lost, about(index), String::new());
        }
        history.record(Time::ZERO, HistoryKind::Failed, about(7), String::new());
        let entries = history.after(0);
        assert_eq!(entries[0].task, about(0).task);
        let last_two = entries[16..].iter().map(|entry| (entry.kind, entry.count));
        assert!(last_two.eq([(HistoryKind::Lost, 984), (HistoryKind::Failed, 1)]));
    }
}

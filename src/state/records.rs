//! The words in which the parts save themselves: records, writes, and what has changed since the last.
//!
//! The saved state is a map from a kind and a key to a record. docs/dev/state-format.md describes each kind.

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::budget::{Blob, Budget, Payload};
use crate::error::{Result, error};
use crate::protocol::{Wire, decode, encode};

/// What a record is about. The numbers are stored, and never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Job = 1,
    Counts = 2,
    Session = 3,
    Slot = 4,
    Outcome = 5,
    Generation = 6,
    Task = 7,
    Key = 8,
    Item = 9,
    Watcher = 10,
    WatchedChange = 11,
    OneShot = 12,
    MissedRounds = 13,
    Devices = 14,
    LiveSets = 15,
    Lock = 16,
    HistoryEntry = 17,
    /// Of format 1, where it held all that the kinds from 20 on do.
    AllHosts = 18,
    Preset = 19,
    HostedJob = 20,
    Host = 21,
    HostName = 22,
    HostSlots = 23,
    TaskProcess = 24,
    ReservedItem = 25,
}

const KINDS: RangeInclusive<u8> = Kind::Job as u8..=Kind::ReservedItem as u8;

/// One record, as it was read back.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub kind: u8,
    pub key: Vec<u8>,
    pub fields: Vec<u8>,
    pub payload: Vec<u8>,
}

/// Replaces one record, or without fields deletes it. The payload is shared with the state, and not copied.
#[cfg_attr(not(feature = "state-dir"), allow(dead_code))]
pub struct Write {
    pub kind: Kind,
    pub key: Vec<u8>,
    pub fields: Option<Vec<u8>>,
    pub payload: Vec<Blob>,
}

#[derive(Default)]
pub struct Writes(pub Vec<Write>);

impl Writes {
    pub fn set(&mut self, kind: Kind, key: &impl Wire, fields: Option<impl Wire>) {
        self.set_with(kind, key, fields.map(|fields| (fields, Vec::new())));
    }

    pub fn set_with(&mut self, kind: Kind, key: &impl Wire, value: Option<(impl Wire, Vec<Blob>)>) {
        let (fields, payload) = value.unzip();
        self.0.push(Write {
            kind,
            key: encode(key),
            fields: fields.map(|fields| encode(&fields)),
            payload: payload.unwrap_or_default(),
        });
    }
}

/// A whole saved state, from which each part takes its own.
pub struct Records {
    by_kind: HashMap<u8, Vec<Record>>,
    budget: Arc<Budget>,
}

impl Records {
    pub fn new(records: Vec<Record>, budget: Arc<Budget>) -> Result<Records> {
        let mut by_kind = HashMap::<_, Vec<_>>::new();
        for record in records {
            if !KINDS.contains(&record.kind) {
                return Err(error!(
                    DataLoss,
                    "it has a record of the unknown kind {}", record.kind
                ));
            }
            by_kind.entry(record.kind).or_default().push(record);
        }
        Ok(Records { by_kind, budget })
    }

    /// The keys, fields and payloads of one kind, in the order of their keys.
    pub fn take<K: Wire + Ord, F: Wire>(&mut self, kind: Kind) -> Result<Vec<(K, F, Vec<u8>)>> {
        let mut taken = Vec::new();
        for record in self.by_kind.remove(&(kind as u8)).unwrap_or_default() {
            let read = decode::<K>(&record.key).and_then(|key| Ok((key, decode(&record.fields)?)));
            let (key, fields) = read.map_err(|cause| {
                error!(
                    DataLoss,
                    "a record of the kind {kind:?} cannot be read: {cause}"
                )
            })?;
            taken.push((key, fields, record.payload));
        }
        taken.sort_unstable_by(|(one, ..), (other, ..)| one.cmp(other));
        Ok(taken)
    }

    /// The fields of a kind that has one record, and no key.
    pub fn take_only<F: Wire>(&mut self, kind: Kind) -> Result<F> {
        match self.take::<(), F>(kind)?.pop() {
            Some(((), fields, _)) => Ok(fields),
            None => Err(error!(
                DataLoss,
                "the record of the kind {kind:?} is missing"
            )),
        }
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    /// Charges a payload and its `overhead`, even past a limit that has since been lowered.
    pub fn blob(&self, bytes: Vec<u8>, overhead: usize) -> Result<Blob> {
        Payload::new(bytes, &self.budget).keep(overhead, u64::MAX)
    }
}

/// How soon a change must reach the disk.
#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    /// Before any further reply, which might tell of it.
    BeforeReplies,
    /// Nobody is told of it, and its client would make up for its loss.
    Soon,
    /// Only along with another.
    WithOthers,
}

/// What all parts' changes add up to.
#[derive(Default)]
pub struct Marks {
    /// Rises with each change that replies must wait for.
    version: AtomicU64,
    is_due_soon: AtomicBool,
}

impl Marks {
    pub fn note(&self, urgency: Urgency) {
        match urgency {
            Urgency::BeforeReplies => _ = self.version.fetch_add(1, Relaxed),
            Urgency::Soon => self.is_due_soon.store(true, Relaxed),
            Urgency::WithOthers => {}
        }
    }

    pub fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    pub fn is_due_soon(&self) -> bool {
        self.is_due_soon.load(Relaxed)
    }

    pub fn clear_due_soon(&self) {
        self.is_due_soon.store(false, Relaxed);
    }
}

/// The keys of the records that have changed. Until it is started it keeps none, and costs nothing.
pub struct Dirty<K> {
    marks: Option<Arc<Marks>>,
    keys: BTreeSet<K>,
}

impl<K> Default for Dirty<K> {
    fn default() -> Self {
        Dirty {
            marks: None,
            keys: BTreeSet::new(),
        }
    }
}

impl<K: Ord> Dirty<K> {
    pub fn start(&mut self, marks: &Arc<Marks>) {
        self.marks = Some(marks.clone());
    }

    pub fn is_started(&self) -> bool {
        self.marks.is_some()
    }

    #[inline]
    pub fn mark(&mut self, key: impl FnOnce() -> K) {
        self.mark_as(Urgency::BeforeReplies, key);
    }

    #[inline]
    pub fn mark_as(&mut self, urgency: Urgency, key: impl FnOnce() -> K) {
        if let Some(marks) = &self.marks {
            marks.note(urgency);
            self.keys.insert(key());
        }
    }

    /// Marks records that need not have changed.
    pub fn mark_all(&mut self, keys: impl IntoIterator<Item = K>) {
        self.keys.extend(keys);
    }

    pub fn take(&mut self) -> BTreeSet<K> {
        std::mem::take(&mut self.keys)
    }
}

/// What a state that is being saved knows of that.
#[derive(Default)]
pub struct Saving {
    pub marks: Arc<Marks>,
    /// The version of the latest change that heartbeat responses tell of.
    pub news_version: u64,
    /// What was last written of the kinds that have one record. Those are compared, and not marked.
    pub last_written: HashMap<Kind, Vec<u8>>,
}

//! The words in which the parts save themselves: records, writes, and what has changed since the last.
//!
//! The saved state is a map from a kind and a key to a record. docs/dev/state-format.md describes each kind.

mod kind;
mod reading;
mod writing;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

pub use self::kind::Kind;
pub use self::reading::{Record, Records, Source};
pub use self::writing::Writes;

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
    /// When a commit is next due although nothing has changed, by the awake clock.
    pub next_stamp: std::time::Duration,
    /// What was last written of the kinds that have one record. Those are compared, and not marked.
    pub last_written: HashMap<Kind, Vec<u8>>,
}

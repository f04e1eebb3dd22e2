//! The keys of a read. At a job's start every rank reads the same list, so equal lists are one object.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::codec::{Wire, take_text};
use crate::budget::{Budget, Charge};
use crate::error::Result;

/// What a key takes in memory beyond its text.
const KEY_OVERHEAD: usize = 48;
/// The most memory that a list may take, if it is to be kept for later reads.
const KEPT_BYTES: usize = 512 << 10;

/// Cloning and hashing it cost nothing, and nor does comparing it with a clone.
#[derive(Clone, Default)]
pub struct KeyList(Arc<Listed>);

#[derive(Default)]
struct Listed {
    keys: Packed,
    digest: OnceLock<u64>,
    /// What pays for it while any link keeps it.
    charge: Mutex<Weak<Charge>>,
}

/// All the keys are in one string, since each link's thread would otherwise allocate for every key.
#[derive(Default, PartialEq, Hash)]
struct Packed {
    text: String,
    ends: Vec<usize>,
}

impl KeyList {
    pub fn len(&self) -> usize {
        self.0.keys.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        let Packed { text, ends } = &self.0.keys;
        let starts = [&0].into_iter().chain(ends);
        starts.zip(ends).map(|(start, end)| &text[*start..*end])
    }

    /// The memory that its keys take, once each is a string of its own.
    pub fn cost(&self) -> usize {
        self.0.keys.text.len() + self.len() * KEY_OVERHEAD
    }

    /// About what it takes on the wire, and as it is.
    pub fn bytes(&self) -> usize {
        self.0.keys.text.len() + self.len() * size_of::<usize>()
    }

    /// Charges it once, however many keep it.
    pub fn charge(&self, budget: &Arc<Budget>) -> Result<Arc<Charge>> {
        let mut shared = self.0.charge.lock();
        let charge = match shared.upgrade() {
            Some(charge) => charge,
            None => Arc::new(budget.overdraw(self.bytes())?),
        };
        *shared = Arc::downgrade(&charge);
        Ok(charge)
    }

    /// Whether it is worth keeping for the next reader, and small enough.
    pub fn may_be_kept(&self) -> bool {
        self.len() > 1 && self.cost() <= KEPT_BYTES
    }

    fn digest(&self) -> u64 {
        *self.0.digest.get_or_init(|| {
            let mut hasher = DefaultHasher::new();
            self.0.keys.hash(&mut hasher);
            hasher.finish()
        })
    }
}

impl<K: AsRef<str>> FromIterator<K> for KeyList {
    fn from_iter<I: IntoIterator<Item = K>>(keys: I) -> KeyList {
        let mut listed = Listed::default();
        let Packed { text, ends } = &mut listed.keys;
        for key in keys {
            text.push_str(key.as_ref());
            ends.push(text.len());
        }
        KeyList(Arc::new(listed))
    }
}

impl PartialEq for KeyList {
    fn eq(&self, other: &KeyList) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0.keys == other.0.keys
    }
}

impl Eq for KeyList {}

impl Hash for KeyList {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.digest());
    }
}

impl fmt::Debug for KeyList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

impl Wire for KeyList {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        for key in self.iter() {
            (key.len() as u32).put(out);
            out.extend_from_slice(key.as_bytes());
        }
    }

    fn take(input: &mut &[u8]) -> Result<KeyList> {
        (0..u32::take(input)?).map(|_| take_text(input)).collect()
    }
}

/// The lists that are alive in a process, by digest. It keeps none of them alive.
#[derive(Default)]
pub struct KeyLists(Mutex<HashMap<u64, Weak<Listed>>>);

impl KeyLists {
    /// Replaces a list with its equal, if there is one.
    pub fn intern(&self, list: &mut KeyList) {
        if list.len() < 2 {
            return;
        }
        let digest = list.digest();
        let mut known = self.0.lock();
        if let Some(other) = known.get(&digest).and_then(Weak::upgrade).map(KeyList) {
            drop(known);
            if other == *list {
                *list = other;
            }
            return;
        }
        if known.len() == known.capacity() {
            known.retain(|_, list| list.strong_count() > 0);
            // So that the next sweep is as far away as this one was long.
            let alive = known.len();
            known.reserve(alive);
        }
        known.insert(digest, Arc::downgrade(&list.0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_lists_become_one_and_dead_ones_are_forgotten() {
        let lists = KeyLists::default();
        let interned = |number: usize| {
            let mut list = KeyList::from_iter(["a", &number.to_string()]);
            lists.intern(&mut list);
            list
        };
        let first = interned(0);
        (1..10_000).for_each(|number| assert_ne!(interned(number), first));
        assert!(Arc::ptr_eq(&first.0, &interned(0).0));
        assert!(lists.0.lock().len() < 16);
    }
}

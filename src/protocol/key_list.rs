//! The keys of a read. At a job's start every rank reads the same list, so equal lists are one object.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::{Arc, OnceLock, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::codec::Wire;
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
    keys: Vec<String>,
    text_bytes: usize,
    digest: OnceLock<u64>,
}

impl KeyList {
    /// The memory that it takes.
    pub fn cost(&self) -> usize {
        self.0.text_bytes + self.len() * KEY_OVERHEAD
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

impl From<Vec<String>> for KeyList {
    fn from(keys: Vec<String>) -> KeyList {
        KeyList(Arc::new(Listed {
            text_bytes: keys.iter().map(String::len).sum(),
            keys,
            digest: OnceLock::new(),
        }))
    }
}

impl FromIterator<String> for KeyList {
    fn from_iter<I: IntoIterator<Item = String>>(keys: I) -> KeyList {
        Vec::from_iter(keys).into()
    }
}

impl Deref for KeyList {
    type Target = [String];

    fn deref(&self) -> &[String] {
        &self.0.keys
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
        self.0.keys.fmt(f)
    }
}

impl Wire for KeyList {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.keys.put(out);
    }

    fn take(input: &mut &[u8]) -> Result<KeyList> {
        Vec::take(input).map(KeyList::from)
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
            let mut list = KeyList::from(vec!["a".to_owned(), number.to_string()]);
            lists.intern(&mut list);
            list
        };
        let first = interned(0);
        (1..10_000).for_each(|number| assert_ne!(interned(number), first));
        assert!(Arc::ptr_eq(&first.0, &interned(0).0));
        assert!(lists.0.lock().len() < 16);
    }
}

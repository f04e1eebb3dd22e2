//! TCPStore's calls, on a store whose keys are paths of a limited length. Inside its directory it keeps:
//!
//! | Path | Holds |
//! |---|---|
//! | `keys/kESCAPED` | a value or a queue, under its key without the client's leading `/`, and with `%` and `/` escaped |
//! | `keys/hDIGEST` | the same for a key that is long, or is not such text |
//! | `names/hDIGEST` | that key, for a listing |
//! | `passed/NAME/SIZE` | nothing; it is there once a barrier has had that many callers |

use std::time::Duration;

use sha2::{Digest, Sha256};

use super::wire::Bytes;
use crate::agent::{Store, Watch};
use crate::error::Result;
use crate::text::hex;

/// With every byte escaped, this leaves half of the default key limit to the store's own directory.
const LONGEST_PLAIN_KEY: usize = 680;

#[derive(Clone)]
pub struct Keys {
    values: Store,
    names: Store,
    passed: Store,
}

/// The one path component that stands for a key.
fn name(key: &[u8]) -> String {
    match key.strip_prefix(b"/").map(str::from_utf8) {
        Some(Ok(text)) if text.len() <= LONGEST_PLAIN_KEY => {
            format!("k{}", text.replace('%', "%25").replace('/', "%2F"))
        }
        _ => format!("h{}", hex(&Sha256::digest(key))),
    }
}

fn names(keys: &[Bytes]) -> Vec<String> {
    keys.iter().map(|key| name(key)).collect()
}

impl Keys {
    pub fn new(store: Store) -> Keys {
        Keys {
            values: store.scoped("keys"),
            names: store.scoped("names"),
            passed: store.scoped("passed"),
        }
    }

    fn name_for_writing(&self, key: &[u8]) -> Result<String> {
        let name = name(key);
        if name.starts_with('h') {
            // This outlives the key, since deleting it could race with another client's write.
            self.names.set(&name, key)?;
        }
        Ok(name)
    }

    pub fn set(&self, key: &[u8], value: &[u8]) -> Result<()> {
        self.values.set(self.name_for_writing(key)?, value)
    }

    pub fn set_many(&self, entries: Vec<(Bytes, Bytes)>) -> Result<()> {
        let named = entries
            .into_iter()
            .map(|(key, value)| Ok((self.name_for_writing(&key)?, value)));
        self.values.set_many(named.collect::<Result<Vec<_>>>()?)
    }

    pub fn append(&self, key: &[u8], value: &[u8]) -> Result<()> {
        self.values.append(self.name_for_writing(key)?, value)
    }

    pub fn add(&self, key: &[u8], amount: i64) -> Result<i64> {
        self.values.increment(self.name_for_writing(key)?, amount)
    }

    /// Returns what the key then holds. An empty expectation also matches an absent key, which echoes any other.
    pub fn compare_set(&self, key: &[u8], expected: Bytes, desired: Bytes) -> Result<Bytes> {
        let name = self.name_for_writing(key)?;
        let mut guess = Some(expected.clone()).filter(|it| !it.is_empty());
        // It goes round again only if another client changes whether the key is absent or empty.
        loop {
            let previous = self
                .values
                .compare_and_swap(&name, guess.as_deref(), &desired)?;
            if previous == guess {
                return Ok(desired);
            }
            if previous.as_deref().unwrap_or_default() != expected {
                return Ok(previous.unwrap_or(expected));
            }
            guess = previous;
        }
    }

    /// An absent key gives an empty value.
    pub fn get(&self, keys: &[Bytes]) -> Result<Vec<Bytes>> {
        let value = |key: &Bytes| Ok(self.values.try_get(name(key))?.unwrap_or_default());
        keys.iter().map(value).collect()
    }

    pub fn check(&self, keys: &[Bytes]) -> Result<bool> {
        Ok(keys.is_empty() || self.values.has_keys_or_queues(&names(keys))?)
    }

    /// A direct task's watch would cost the coordinator a thread.
    pub fn watch_if_relayed(&self, key: &[u8]) -> Option<Watch> {
        let is_relayed = self.values.is_relayed().ok()?;
        is_relayed.then(|| self.values.watch(name(key)).ok())?
    }

    /// Returns the values too, since a get usually follows.
    pub fn wait(&self, keys: &[Bytes]) -> Result<Vec<Bytes>> {
        self.values.await_keys_or_queues(&names(keys))
    }

    pub fn count(&self) -> Result<u64> {
        self.values.count("/")
    }

    pub fn delete(&self, key: &[u8]) -> Result<bool> {
        let name = name(key);
        // A queue of that name is to stay.
        if !self.values.contains_all([&name])? {
            return Ok(false);
        }
        self.passed.delete(&name)?;
        Ok(self.values.delete(name)? > 0)
    }

    pub fn list(&self) -> Result<Vec<Bytes>> {
        let key = |name: String| match name.strip_prefix('k') {
            Some(escaped) => {
                Ok(format!("/{}", escaped.replace("%2F", "/").replace("%25", "%")).into_bytes())
            }
            None => self.names.get(name, Duration::ZERO),
        };
        self.values.keys("/")?.into_iter().map(key).collect()
    }

    pub fn push(&self, queue: &[u8], item: &[u8]) -> Result<()> {
        self.values.push(name(queue), item)
    }

    pub fn pop(&self, queue: &[u8]) -> Result<Option<Bytes>> {
        self.values.try_pop(name(queue))
    }

    pub fn queue_len(&self, queue: &[u8]) -> Result<u64> {
        self.values.queue_len(name(queue))
    }

    /// Counts a caller of a barrier, and returns whether that has had `size` of them.
    pub fn arrive(&self, key: &[u8], size: i64) -> Result<bool> {
        let has_passed = self.add(key, 1)? >= size;
        if has_passed {
            self.passed.scoped(name(key)).set(size.to_string(), "")?;
        }
        Ok(has_passed)
    }

    pub fn await_barrier(&self, key: &[u8], size: i64) -> Result<()> {
        self.passed
            .scoped(name(key))
            .wait_for([size.to_string()], Duration::MAX)
    }
}

//! The key-value store's calls.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::item::ItemGuard;
use super::lock::LockGuard;
use super::pending::Pending;
use super::session::SessionManager;
use super::session::{Call, Response, unexpected};
use super::watch::{Watch, WatchEvent, changes};
use crate::error::{Code, Result};
use crate::protocol::key::{normalise, normalise_key};
use crate::protocol::{KeyList, QueueOutlook, Reply, Request, WriteMode, split_payload};
use crate::sys::host_name;

/// The coordinator's keys and queues. Every call is linearizable, and is applied once across cut connections.
///
/// Keys are paths, so `/a//b/` is `a/b`. Clones share one connection pool.
#[derive(Clone)]
pub struct Store {
    pub(super) sessions: Arc<SessionManager>,
    /// Empty, or a directory with its trailing slash.
    scope: Arc<str>,
}

impl Store {
    pub(super) fn new(sessions: Arc<SessionManager>) -> Store {
        Store {
            sessions,
            scope: "".into(),
        }
    }

    /// A store that sees only the directory `prefix`, with keys relative to it.
    pub fn scoped(&self, prefix: impl AsRef<str>) -> Store {
        let directory = self.path(prefix.as_ref());
        let scope = if directory.is_empty() {
            directory
        } else {
            directory + "/"
        };
        Store {
            sessions: self.sessions.clone(),
            scope: scope.into(),
        }
    }

    fn path(&self, path: &str) -> String {
        normalise(&[&*self.scope, path].concat())
    }

    fn key(&self, key: impl AsRef<str>) -> Result<String> {
        let key = normalise_key(key.as_ref())?;
        if self.scope.is_empty() {
            return Ok(key);
        }
        Ok([&*self.scope, &key].concat())
    }

    fn each_key(&self, keys: impl IntoIterator<Item = impl AsRef<str>>) -> Result<KeyList> {
        keys.into_iter().map(|key| self.key(key)).collect()
    }

    fn call(&self, timeout: Duration) -> Result<Call> {
        Call::begin(&self.sessions, timeout)
    }

    pub(crate) fn ask(&self, request: Request, payload: &[&[u8]]) -> Result<Vec<u8>> {
        self.exchange(request, payload)
            .map(|response| response.payload)
    }

    fn exchange(&self, request: Request, payload: &[&[u8]]) -> Result<Response> {
        self.call(self.sessions.request_timeout)?
            .ask(request, payload)
    }

    pub(super) fn write(&self, mode: WriteMode, key: impl AsRef<str>, value: &[u8]) -> Result<()> {
        let key = self.key(key)?;
        self.ask(Request::Write { mode, key }, &[value])?;
        Ok(())
    }

    /// Writes a key that is absent. If it is present: `AlreadyExists`, and the old value stays.
    pub fn insert(&self, key: impl AsRef<str>, value: impl AsRef<[u8]>) -> Result<()> {
        self.write(WriteMode::Insert, key, value.as_ref())
    }

    /// Writes a key, present or not.
    pub fn set(&self, key: impl AsRef<str>, value: impl AsRef<[u8]>) -> Result<()> {
        self.write(WriteMode::Set, key, value.as_ref())
    }

    /// Writes a key that is present. If it is absent: `NotFound`.
    pub fn update(&self, key: impl AsRef<str>, value: impl AsRef<[u8]>) -> Result<()> {
        self.write(WriteMode::Update, key, value.as_ref())
    }

    /// Adds bytes to the end of a value. An absent key starts empty.
    pub fn append(&self, key: impl AsRef<str>, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.write(WriteMode::Append, key, bytes.as_ref())
    }

    /// Waits until the key is present, and returns its value. `Duration::MAX` waits without limit.
    pub fn get(&self, key: impl AsRef<str>, timeout: Duration) -> Result<Vec<u8>> {
        let key = self.key(key)?;
        get(self.call(timeout)?, key, timeout)
    }

    /// Starts a [`get`](Self::get).
    pub fn start_get(&self, key: impl AsRef<str>, timeout: Duration) -> Result<Pending<Vec<u8>>> {
        let key = self.key(key)?;
        Pending::begin(&self.sessions, timeout, move |call| get(call, key, timeout))
    }

    /// The value, or `None` if the key is absent.
    pub fn try_get(&self, key: impl AsRef<str>) -> Result<Option<Vec<u8>>> {
        let key = self.key(key)?;
        if_present(self.ask(Request::TryGet { key }, &[]))
    }

    /// Waits until all the keys are present at once, and returns their values in the same order.
    pub fn get_many(
        &self,
        keys: impl IntoIterator<Item = impl AsRef<str>>,
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>> {
        let keys = self.each_key(keys)?;
        let mut call = self.call(timeout)?;
        let timeout = call.rest_of(timeout);
        parts(call.wait(Request::GetMany { keys, timeout }, &[])?)
    }

    /// As `get_many` with no limit, but a queue that has an item stands in for the key of its name, with an empty value.
    pub(crate) fn await_keys_or_queues(&self, keys: &[String]) -> Result<Vec<Vec<u8>>> {
        let (keys, timeout) = (self.each_key(keys)?, Some(Duration::MAX));
        let mut call = self.call(Duration::MAX)?;
        parts(call.wait(Request::KeysOrQueues { keys, timeout }, &[])?)
    }

    /// Whether it reaches the coordinator through a relay.
    pub(crate) fn is_relayed(&self) -> Result<bool> {
        let session = self.sessions.session(self.sessions.request_timeout)?;
        Ok(session.params().is_relay)
    }

    /// Whether that would need no wait.
    pub(crate) fn has_keys_or_queues(&self, keys: &[String]) -> Result<bool> {
        let (keys, timeout) = (self.each_key(keys)?, None);
        let response = self.exchange(Request::KeysOrQueues { keys, timeout }, &[])?;
        Ok(response.number()? == 1)
    }

    /// Whether all the keys are present at once. It does not wait, and fetches no value.
    pub fn contains_all(&self, keys: impl IntoIterator<Item = impl AsRef<str>>) -> Result<bool> {
        let request = Request::Contains {
            keys: self.each_key(keys)?,
            timeout: None,
        };
        Ok(self.exchange(request, &[])?.number()? == 1)
    }

    /// Waits until all the keys are present at once, and fetches no value. A timeout names the absent ones.
    pub fn wait_for(
        &self,
        keys: impl IntoIterator<Item = impl AsRef<str>>,
        timeout: Duration,
    ) -> Result<()> {
        let keys = self.each_key(keys)?;
        let mut call = self.call(timeout)?;
        let timeout = Some(call.rest_of(timeout));
        call.wait(Request::Contains { keys, timeout }, &[])?;
        Ok(())
    }

    /// Writes all the entries or none. Together, their values must fit the limit on one value.
    pub fn set_many(
        &self,
        entries: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>,
    ) -> Result<()> {
        let given: Vec<_> = entries.into_iter().collect();
        let mut entries = Vec::with_capacity(given.len());
        let mut values = Vec::with_capacity(given.len());
        for (key, value) in &given {
            let value = value.as_ref();
            entries.push((self.key(key)?, value.len() as u32));
            values.push(value);
        }
        self.ask(Request::SetMany { entries }, &values)?;
        Ok(())
    }

    /// Everything below `directory`, at any depth, in key order and with whole keys. `/` lists all.
    pub fn list(&self, directory: impl AsRef<str>) -> Result<Vec<(String, Vec<u8>)>> {
        let directory = self.path(directory.as_ref());
        listing(
            self.call(self.sessions.request_timeout)?,
            directory,
            &self.scope,
        )
    }

    /// Starts a [`list`](Self::list).
    #[expect(
        clippy::type_complexity,
        reason = "an alias would be one more public name"
    )]
    pub fn start_list(
        &self,
        directory: impl AsRef<str>,
    ) -> Result<Pending<Vec<(String, Vec<u8>)>>> {
        let directory = self.path(directory.as_ref());
        let scope = self.scope.clone();
        Pending::begin(&self.sessions, self.sessions.request_timeout, move |call| {
            listing(call, directory, &scope)
        })
    }

    /// The keys that [`list`](Self::list) would give, without their values.
    pub fn keys(&self, directory: impl AsRef<str>) -> Result<Vec<String>> {
        let request = Request::ListKeys {
            directory: self.path(directory.as_ref()),
            count_only: false,
        };
        let entries = changes(self.exchange(request, &[])?)?;
        Ok(entries
            .iter()
            .map(|(key, _)| relative(key, &self.scope))
            .collect())
    }

    /// How many keys lie below `directory`, at any depth. `/` counts all. Queues are not counted.
    pub fn count(&self, directory: impl AsRef<str>) -> Result<u64> {
        let request = Request::ListKeys {
            directory: self.path(directory.as_ref()),
            count_only: true,
        };
        Ok(self.exchange(request, &[])?.number()? as u64)
    }

    /// Removes the key, everything below it, and any queues there. Returns how many keys and queues went.
    pub fn delete(&self, key: impl AsRef<str>) -> Result<u64> {
        let key = self.key(key)?;
        let response = self.exchange(Request::Delete { key }, &[])?;
        Ok(response.number()? as u64)
    }

    /// Watches a key and everything below it; `/` watches all. It takes one of the calls in flight.
    ///
    /// If the coordinator is not found within a second, this returns, and the watch begins when it is.
    pub fn watch(&self, key: impl AsRef<str>) -> Result<Watch> {
        let key = self.path(key.as_ref());
        let scope = self.scope.clone();
        Watch::start(&self.sessions, Request::Watch { key }, move |key, value| {
            let key = relative(key, &scope);
            match value {
                Some(value) => Ok(WatchEvent::Set { key, value }),
                None => Ok(WatchEvent::Deleted { key }),
            }
        })
    }

    /// Adds to a counter that is kept as decimal text, and returns the sum. An absent key starts at 0.
    pub fn increment(&self, key: impl AsRef<str>, amount: i64) -> Result<i64> {
        let key = self.key(key)?;
        let response = self.exchange(Request::Increment { key, amount }, &[])?;
        response.number()
    }

    /// Writes `new` if the value is `expected`, where `None` means absent. Returns whether it did.
    pub fn compare_and_set(
        &self,
        key: impl AsRef<str>,
        expected: Option<&[u8]>,
        new: impl AsRef<[u8]>,
    ) -> Result<bool> {
        let request = Request::CompareAndSet {
            key: self.key(key)?,
            expected: expected.map(|old| old.len() as u32),
        };
        let payload = [expected.unwrap_or_default(), new.as_ref()];
        Ok(self.exchange(request, &payload)?.number()? == 1)
    }

    /// As [`compare_and_set`](Self::compare_and_set), but returns the value that was there before.
    /// So it has written if, and only if, the result equals `expected`.
    pub fn compare_and_swap(
        &self,
        key: impl AsRef<str>,
        expected: Option<&[u8]>,
        new: impl AsRef<[u8]>,
    ) -> Result<Option<Vec<u8>>> {
        let request = Request::CompareAndSwap {
            key: self.key(key)?,
            expected: expected.map(|old| old.len() as u32),
        };
        let response = self.exchange(request, &[expected.unwrap_or_default(), new.as_ref()])?;
        match response.reply {
            Reply::Done => Ok(expected.map(<[u8]>::to_vec)),
            Reply::Parts { lengths } if lengths.is_empty() => Ok(None),
            Reply::Parts { .. } => Ok(Some(response.payload)),
            _ => Err(unexpected()),
        }
    }

    /// Adds an item to the back of a queue. A queue and a key of the same name are separate things.
    pub fn push(&self, queue: impl AsRef<str>, item: impl AsRef<[u8]>) -> Result<()> {
        let queue = self.key(queue)?;
        self.ask(Request::Push { queue }, &[item.as_ref()])?;
        Ok(())
    }

    /// Waits for the item at the front of a queue, and takes it. A timeout or a cancel takes nothing.
    ///
    /// If the coordinator is out of reach during a cancel, an item that it hands out meanwhile is put at the back
    /// once it can be reached.
    pub fn pop(&self, queue: impl AsRef<str>, timeout: Duration) -> Result<Vec<u8>> {
        let queue = self.key(queue)?;
        pop(self.call(timeout)?, queue, timeout)
    }

    /// Starts a [`pop`](Self::pop).
    pub fn start_pop(&self, queue: impl AsRef<str>, timeout: Duration) -> Result<Pending<Vec<u8>>> {
        let queue = self.key(queue)?;
        Pending::begin(&self.sessions, timeout, move |call| {
            pop(call, queue, timeout)
        })
    }

    /// Takes the item at the front of a queue, or returns `None` if it is empty.
    pub fn try_pop(&self, queue: impl AsRef<str>) -> Result<Option<Vec<u8>>> {
        let queue = self.key(queue)?;
        let mut call = self.call(self.sessions.request_timeout)?;
        let request = Request::TryPop {
            queue: queue.clone(),
        };
        let outcome = call.ask(request, &[]);
        give_back_late_item(call, queue);
        if_present(outcome.map(|response| response.payload))
    }

    /// As [`pop`](Self::pop), but the item goes back to the queue unless its guard is finished.
    ///
    /// So a worker that fails or dies loses no item, and an item may be worked on twice.
    pub fn reserve(&self, queue: impl AsRef<str>, timeout: Duration) -> Result<ItemGuard> {
        ItemGuard::reserve(&self.sessions, &self.key(queue)?, timeout)
    }

    /// As [`reserve`](Self::reserve), but returns `None` if the queue is empty.
    ///
    /// It waits only while a worker that has lost its connection holds an item, which is then about to come back.
    pub fn try_reserve(&self, queue: impl AsRef<str>) -> Result<Option<ItemGuard>> {
        ItemGuard::try_reserve(&self.sessions, &self.key(queue)?, QueueOutlook::ComingBack)
    }

    /// The same, but `None` also waits until the other workers have finished their items.
    #[cfg(feature = "cli")]
    pub(crate) fn reserve_until_done(&self, queue: &str) -> Result<Option<ItemGuard>> {
        ItemGuard::try_reserve(&self.sessions, &self.key(queue)?, QueueOutlook::InProgress)
    }

    /// How many items a queue holds, without those that are reserved.
    pub fn queue_len(&self, queue: impl AsRef<str>) -> Result<u64> {
        let queue = self.key(queue)?;
        let response = self.exchange(Request::QueueLength { queue }, &[])?;
        Ok(response.number()? as u64)
    }

    /// Waits until `count` callers, tasks or not, wait under this name, and lets them all pass.
    /// The name can then be used again.
    ///
    /// A caller that has died, timed out or been interrupted does not count. A timeout names those who did
    /// come, by host and pid. If others wait with another count: `InvalidArgument`, and they go on waiting.
    pub fn barrier(&self, name: impl AsRef<str>, count: usize, timeout: Duration) -> Result<()> {
        self.barrier_as(name, count, "", timeout)
    }

    /// As [`barrier`](Self::barrier), but errors call this caller `who`, unless that is blank.
    pub fn barrier_as(
        &self,
        name: impl AsRef<str>,
        count: usize,
        who: impl AsRef<str>,
        timeout: Duration,
    ) -> Result<()> {
        let name = self.key(name)?;
        let who = match who.as_ref().trim() {
            "" => format!("{} (pid {})", host_name(), std::process::id()),
            who => who.to_owned(),
        };
        let mut call = self.call(timeout)?;
        let request = Request::Meet {
            name,
            count,
            who,
            timeout: call.rest_of(timeout),
        };
        call.wait(request, &[])?;
        Ok(())
    }

    /// Waits for a lock, in order of arrival. A timeout is `DeadlineExceeded`, and names the holder.
    ///
    /// A lock and a key of the same name are separate things, so no write or delete touches it. It is not
    /// reentrant: a second call waits for the first guard, as another process would.
    pub fn lock(&self, name: impl AsRef<str>, timeout: Duration) -> Result<LockGuard> {
        LockGuard::acquire(&self.sessions, self.key(name)?, timeout)
    }

    /// The coordinator's limits and timeouts.
    #[cfg(feature = "cli")]
    pub(crate) fn params(&self) -> Result<crate::protocol::SessionParams> {
        let call = self.call(self.sessions.request_timeout)?;
        Ok(call.session().params().clone())
    }

    /// Who holds a lock at this moment, or `None` if it is free.
    #[cfg(feature = "cli")]
    pub(crate) fn lock_holder(&self, name: &str) -> Result<Option<crate::protocol::LockHolder>> {
        let name = self.key(name)?;
        let mut call = Call::begin(&self.sessions, self.sessions.request_timeout)?;
        match call.ask(Request::LockHolder { name }, &[])?.reply {
            Reply::Holder(holder) => Ok(holder),
            _ => Err(unexpected()),
        }
    }
}

fn get(mut call: Call, key: String, timeout: Duration) -> Result<Vec<u8>> {
    let timeout = call.rest_of(timeout);
    Ok(call.wait(Request::Get { key, timeout }, &[])?.payload)
}

fn pop(mut call: Call, queue: String, timeout: Duration) -> Result<Vec<u8>> {
    let timeout = call.rest_of(timeout);
    let request = Request::Pop {
        queue: queue.clone(),
        timeout,
    };
    let outcome = call.wait(request, &[]);
    give_back_late_item(call, queue);
    Ok(outcome?.payload)
}

/// A pop that was given up before the coordinator could say so may have taken an item, which nobody would get.
fn give_back_late_item(call: Call, queue: String) {
    call.settle(|outcome, mut call| {
        if let Ok(item) = outcome
            && let Err(cause) = call.ask(Request::Push { queue }, &[&item.payload])
        {
            crate::logging::error!("an item that a cancelled pop took is lost: {cause}");
        }
    });
}

fn parts(response: Response) -> Result<Vec<Vec<u8>>> {
    let Reply::Parts { lengths } = response.reply else {
        return Err(unexpected());
    };
    let values = split_payload(&response.payload, lengths)?;
    Ok(values.into_iter().map(<[u8]>::to_vec).collect())
}

fn if_present<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.code() == Code::NotFound && error.root_cause().is_none() => Ok(None),
        other => other.map(Some),
    }
}

/// The key that names the scope's own directory becomes the empty string.
fn relative(key: &str, scope: &str) -> String {
    key.strip_prefix(scope).unwrap_or_default().to_owned()
}

fn listing(mut call: Call, directory: String, scope: &str) -> Result<Vec<(String, Vec<u8>)>> {
    let entries = changes(call.ask(Request::List { directory }, &[])?)?;
    Ok(entries
        .into_iter()
        .map(|(key, value)| (relative(&key, scope), value.unwrap_or_default()))
        .collect())
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = self.sessions.target.address.to_string();
        f.debug_struct("Store")
            .field("address", &address)
            .field("scope", &self.scope)
            .finish()
    }
}

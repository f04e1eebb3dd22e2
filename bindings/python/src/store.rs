//! The key-value store.

use coordination_service::{self as service, StoreBuilder};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict};

use crate::arguments::{
    Entries, Many, Options, Seconds, Task, Value, apply_connect_options, or_unlimited,
};
use crate::errors::checked;
use crate::interpreter::{DroppedWithoutGil, blocking};
use crate::item::ItemGuard;
use crate::lock::LockGuard;
use crate::pending::Pending;
use crate::records::{self, Object};
use crate::watch::Watch;

/// The coordinator's keys and queues. Every call is linearizable, and is applied once across cut connections.
///
/// Keys are paths, so `/a//b/` is `a/b`. Values are `bytes`, and a `str` is stored as UTF-8.
/// Any number of threads may use one store.
#[pyclass(frozen, module = "coordination_service")]
pub struct Store(pub DroppedWithoutGil<service::Store>);

impl Store {
    pub fn new(store: service::Store) -> Store {
        Store(DroppedWithoutGil::new(store))
    }

    fn connect_with(mut builder: StoreBuilder, mut options: Options<'_>) -> PyResult<Store> {
        let py = options.py();
        apply_connect_options!(builder, options);
        options.finish()?;
        crate::logger::install(py)?;
        blocking(py, || builder.connect()).map(Store::new)
    }
}

fn bytes(py: Python<'_>, value: Vec<u8>) -> PyResult<Object<'_>> {
    Ok(PyBytes::new(py, &value).into_any())
}

fn listing(py: Python<'_>, entries: Vec<(String, Vec<u8>)>) -> PyResult<Object<'_>> {
    Ok(entries.into_py_dict(py)?.into_any())
}

#[pymethods]
impl Store {
    /// Waits until the coordinator at `host:port` is up, and connects as a client that is no task.
    ///
    /// The settings are `token`, `run_id`, `connect_timeout` (5 min) and `request_timeout`.
    /// `tls`, `tls_ca`, `tls_name`, `tls_cert` and `tls_key` encrypt the traffic.
    /// `with_env` takes those that are not given from the `COORDINATOR_*` variables.
    #[staticmethod]
    #[pyo3(signature = (address, *, with_env=false, **settings))]
    fn connect(
        py: Python<'_>,
        address: &str,
        with_env: bool,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Store> {
        let mut builder = service::Store::builder(address);
        if with_env {
            builder = checked(py, builder.with_env())?;
        }
        Store::connect_with(builder, Options::new(py, settings)?)
    }

    /// As `connect`, with the address and the settings of the `COORDINATOR_*` variables or the launcher.
    #[staticmethod]
    #[pyo3(signature = (**settings))]
    fn connect_from_env(py: Python<'_>, settings: Option<&Bound<'_, PyDict>>) -> PyResult<Store> {
        let builder = checked(py, service::Store::builder_from_env())?;
        Store::connect_with(builder, Options::new(py, settings)?)
    }

    /// A store that sees only the directory `prefix`, with keys relative to it.
    fn scoped(&self, prefix: &str) -> Store {
        Store::new(self.0.scoped(prefix))
    }

    /// Writes a key, present or not.
    fn set(&self, py: Python<'_>, key: &str, value: Value) -> PyResult<()> {
        blocking(py, || self.0.set(key, &value))
    }

    /// Writes a key that is absent, or raises `AlreadyExistsError`.
    fn insert(&self, py: Python<'_>, key: &str, value: Value) -> PyResult<()> {
        blocking(py, || self.0.insert(key, &value))
    }

    /// Writes a key that is present, or raises `NotFoundError`.
    fn update(&self, py: Python<'_>, key: &str, value: Value) -> PyResult<()> {
        blocking(py, || self.0.update(key, &value))
    }

    /// Adds bytes to the end of a value. An absent key starts empty.
    fn append(&self, py: Python<'_>, key: &str, value: Value) -> PyResult<()> {
        blocking(py, || self.0.append(key, &value))
    }

    /// Writes all the entries or none. Together, their values must fit the limit on one value.
    fn set_many(&self, py: Python<'_>, entries: Entries<Value>) -> PyResult<()> {
        let Entries(entries) = &entries;
        let borrowed = entries.iter().map(|(key, value)| (key, value));
        blocking(py, || self.0.set_many(borrowed))
    }

    /// Waits until the key is present, and returns its value.
    #[pyo3(signature = (key, timeout=None))]
    fn get(&self, py: Python<'_>, key: &str, timeout: Option<Seconds>) -> PyResult<Vec<u8>> {
        blocking(py, || self.0.get(key, or_unlimited(timeout)))
    }

    /// Starts a `get`.
    #[pyo3(signature = (key, timeout=None))]
    fn start_get(&self, py: Python<'_>, key: &str, timeout: Option<Seconds>) -> PyResult<Pending> {
        Pending::start(py, || self.0.start_get(key, or_unlimited(timeout)), bytes)
    }

    /// The value, or `None` if the key is absent.
    fn try_get(&self, py: Python<'_>, key: &str) -> PyResult<Option<Vec<u8>>> {
        blocking(py, || self.0.try_get(key))
    }

    /// Waits until all the keys are present at once, and returns their values in the same order.
    #[pyo3(signature = (keys, timeout=None))]
    fn get_many(
        &self,
        py: Python<'_>,
        keys: Many<String>,
        timeout: Option<Seconds>,
    ) -> PyResult<Vec<Vec<u8>>> {
        blocking(py, || self.0.get_many(keys.0, or_unlimited(timeout)))
    }

    /// Whether all the keys are present. It fetches no values.
    fn contains_all(&self, py: Python<'_>, keys: Many<String>) -> PyResult<bool> {
        blocking(py, || self.0.contains_all(keys.0))
    }

    /// Waits until all the keys are present at once. It fetches no values.
    #[pyo3(signature = (keys, timeout=None))]
    fn wait_for(
        &self,
        py: Python<'_>,
        keys: Many<String>,
        timeout: Option<Seconds>,
    ) -> PyResult<()> {
        blocking(py, || self.0.wait_for(keys.0, or_unlimited(timeout)))
    }

    /// How many keys are below a directory, at any depth.
    #[pyo3(signature = (directory="/"))]
    fn count(&self, py: Python<'_>, directory: &str) -> PyResult<u64> {
        blocking(py, || self.0.count(directory))
    }

    /// The keys below a directory, at any depth and in order, without their values.
    #[pyo3(signature = (directory="/"))]
    fn keys(&self, py: Python<'_>, directory: &str) -> PyResult<Vec<String>> {
        blocking(py, || self.0.keys(directory))
    }

    /// Everything below a directory, at any depth, as a dict in key order.
    #[pyo3(signature = (directory="/"))]
    fn list<'py>(&self, py: Python<'py>, directory: &str) -> PyResult<Object<'py>> {
        listing(py, blocking(py, || self.0.list(directory))?)
    }

    /// Starts a `list`.
    #[pyo3(signature = (directory="/"))]
    fn start_list(&self, py: Python<'_>, directory: &str) -> PyResult<Pending> {
        Pending::start(py, || self.0.start_list(directory), listing)
    }

    /// Removes the key, everything below it, and any queues there. Returns how many went.
    fn delete(&self, py: Python<'_>, key: &str) -> PyResult<u64> {
        blocking(py, || self.0.delete(key))
    }

    /// Iterates over what is at or below a key, and then over every change in order, with no gap.
    #[pyo3(signature = (key="/"))]
    fn watch(&self, py: Python<'_>, key: &str) -> PyResult<Watch> {
        let watch = blocking(py, || self.0.watch(key))?;
        Ok(Watch::of(watch, records::watch_event))
    }

    /// Adds to a 64-bit counter that is kept as decimal text, and returns the sum. An absent key starts at 0.
    #[pyo3(signature = (key, amount=1))]
    fn increment(&self, py: Python<'_>, key: &str, amount: i64) -> PyResult<i64> {
        blocking(py, || self.0.increment(key, amount))
    }

    /// Writes `new` if the value is `expected`, where `None` means absent. Returns whether it did.
    fn compare_and_set(
        &self,
        py: Python<'_>,
        key: &str,
        expected: Option<Value>,
        new: Value,
    ) -> PyResult<bool> {
        let expected = expected.as_ref().map(Value::as_ref);
        blocking(py, || self.0.compare_and_set(key, expected, &new))
    }

    /// As `compare_and_set`, but returns the value that was there before, or `None`.
    fn compare_and_swap(
        &self,
        py: Python<'_>,
        key: &str,
        expected: Option<Value>,
        new: Value,
    ) -> PyResult<Option<Vec<u8>>> {
        let expected = expected.as_ref().map(Value::as_ref);
        blocking(py, || self.0.compare_and_swap(key, expected, &new))
    }

    /// Adds an item to the back of a queue. A queue and a key of the same name are separate things.
    fn push(&self, py: Python<'_>, queue: &str, item: Value) -> PyResult<()> {
        blocking(py, || self.0.push(queue, &item))
    }

    /// Waits for the item at the front of a queue, and takes it. A timeout takes nothing.
    #[pyo3(signature = (queue, timeout=None))]
    fn pop(&self, py: Python<'_>, queue: &str, timeout: Option<Seconds>) -> PyResult<Vec<u8>> {
        blocking(py, || self.0.pop(queue, or_unlimited(timeout)))
    }

    /// Starts a `pop`.
    #[pyo3(signature = (queue, timeout=None))]
    fn start_pop(
        &self,
        py: Python<'_>,
        queue: &str,
        timeout: Option<Seconds>,
    ) -> PyResult<Pending> {
        Pending::start(py, || self.0.start_pop(queue, or_unlimited(timeout)), bytes)
    }

    /// Takes the item at the front of a queue, or returns `None` if it is empty.
    fn try_pop(&self, py: Python<'_>, queue: &str) -> PyResult<Option<Vec<u8>>> {
        blocking(py, || self.0.try_pop(queue))
    }

    /// As `pop`, but the item goes back to the queue unless its guard is finished, as a `with` block does.
    #[pyo3(signature = (queue, timeout=None))]
    fn reserve(
        &self,
        py: Python<'_>,
        queue: &str,
        timeout: Option<Seconds>,
    ) -> PyResult<ItemGuard> {
        let guard = blocking(py, || self.0.reserve(queue, or_unlimited(timeout)))?;
        Ok(ItemGuard::new(py, guard))
    }

    /// As `reserve`, but returns `None` if the queue is empty. It waits only for an item whose worker has just died.
    fn try_reserve(&self, py: Python<'_>, queue: &str) -> PyResult<Option<ItemGuard>> {
        let guard = blocking(py, || self.0.try_reserve(queue))?;
        Ok(guard.map(|guard| ItemGuard::new(py, guard)))
    }

    /// How many items a queue holds, without those that are reserved.
    fn queue_len(&self, py: Python<'_>, queue: &str) -> PyResult<u64> {
        blocking(py, || self.0.queue_len(queue))
    }

    /// Waits until `count` callers, tasks or not, wait under this name, which can then be used again.
    ///
    /// A timeout names those who did come, each by its `who`, or else by its host and pid.
    #[pyo3(signature = (name, count, timeout=None, *, who=None))]
    fn barrier(
        &self,
        py: Python<'_>,
        name: &str,
        count: usize,
        timeout: Option<Seconds>,
        who: Option<&str>,
    ) -> PyResult<()> {
        let timeout = or_unlimited(timeout);
        blocking(py, || match who {
            Some(who) => self.0.barrier_as(name, count, who, timeout),
            None => self.0.barrier(name, count, timeout),
        })
    }

    /// Waits for a lock, in order of arrival, and returns its guard for a `with` block. It is not reentrant.
    #[pyo3(signature = (name, timeout=None))]
    fn lock(&self, py: Python<'_>, name: &str, timeout: Option<Seconds>) -> PyResult<LockGuard> {
        blocking(py, || {
            self.0.lock(name, or_unlimited(timeout)).map(LockGuard::new)
        })
    }

    /// What the cluster and each of its tasks are doing.
    fn status<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        records::status(py, &blocking(py, || self.0.status())?)
    }

    /// Iterates over the history so far, and then over each new entry, as the dicts of `coordinator history --json`.
    fn watch_history(&self, py: Python<'_>) -> PyResult<Watch> {
        let watch = blocking(py, || self.0.watch_history())?;
        Ok(Watch::of(watch, records::history_entry))
    }

    /// Fails the cluster, with this message as the root cause.
    fn abort(&self, py: Python<'_>, message: &str) -> PyResult<()> {
        blocking(py, || self.0.abort(message))
    }

    /// Fails one task as if it had died. A recoverable job goes on without it.
    #[pyo3(signature = (task, reason=""))]
    fn evict(&self, py: Python<'_>, task: Task, reason: &str) -> PyResult<()> {
        blocking(py, || self.0.evict(task.0, reason))
    }

    /// Retires a host of a job across hosts, when its tasks next stop. It returns at once.
    fn drain(&self, py: Python<'_>, host: &str) -> PyResult<()> {
        blocking(py, || self.0.drain(host))
    }

    /// Gives a preemption notice; see `Agent.reached_sync_point`.
    fn preempt(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.preempt())
    }

    fn __repr__(&self) -> String {
        format!("<{:?}>", *self.0)
    }
}

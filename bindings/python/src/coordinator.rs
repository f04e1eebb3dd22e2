//! A coordinator inside this process.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use coordination_service::{self as service, Code, CoordinatorBuilder, Limits};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::{Entries, Many, Options, Seconds, Task, Value, or_unlimited};
use crate::ending::{keep_coordinator, release_coordinator};
use crate::errors::{checked, exception};
use crate::interpreter::{blocking, blocking_until};
use crate::records::{self, Object};
use crate::store::Store;

/// Starts a coordinator for a number of workers, or for jobs such as `{"ps": 2, "worker": 6}`.
/// With `store_only=True` it takes no tasks, and serves only clients that are no tasks.
/// It serves until `stop`, the end of its `with` block, or the end of the process.
///
/// The settings are `token`, `run_id`, `no_auth`, `recoverable` (job names), `heartbeat_timeout`,
/// `reconnect_grace`, `shutdown_timeout`, `handshake_timeout`, `wait_for_all`, `keys` (a dict that is
/// set before any task connects), `http` (the address of the status pages) and `limits` (a `Limits`).
/// `tls`, `tls_cert`, `tls_key` and `tls_ca` encrypt the traffic.
/// `relayed=True` says that the tasks come through relays, so that no threads are started for them.
/// With `state_dir`, a coordinator that starts on that directory later carries on, and `standby`, `fsync`
/// and `recovery_timeout` apply. A standby returns only once it has taken over.
/// `with_env` takes those that are not given from the `COORDINATOR_*` variables.
#[pyclass(frozen, module = "coordination_service")]
pub struct Coordinator(Arc<service::Coordinator>);

/// Applies the settings that a coordinator has wherever it runs.
pub fn configure(
    mut builder: CoordinatorBuilder,
    options: &mut Options<'_>,
) -> PyResult<CoordinatorBuilder> {
    if let Some(no_auth) = options.take("no_auth")? {
        builder = builder.no_auth(no_auth);
    }
    if let Some(Many::<String>(jobs)) = options.take("recoverable")? {
        builder = jobs
            .into_iter()
            .fold(builder, CoordinatorBuilder::recoverable);
    }
    if let Some(Seconds(timeout)) = options.take("heartbeat_timeout")? {
        builder = builder.heartbeat_timeout(timeout);
    }
    if let Some(Seconds(grace)) = options.take("reconnect_grace")? {
        builder = builder.reconnect_grace(grace);
    }
    if let Some(Seconds(timeout)) = options.take("shutdown_timeout")? {
        builder = builder.shutdown_timeout(timeout);
    }
    if let Some(Seconds(timeout)) = options.take("handshake_timeout")? {
        builder = builder.handshake_timeout(timeout);
    }
    if let Some(wait_for_all) = options.take("wait_for_all")? {
        builder = builder.wait_for_all(wait_for_all);
    }
    if let Some(Entries::<Value>(keys)) = options.take("keys")? {
        for (key, value) in keys {
            builder = builder.set(key, value);
        }
    }
    if let Some(address) = options.take::<String>("http")? {
        builder = builder.http(address);
    }
    if let Some(limits) = options.take::<Bound<'_, PyDict>>("limits")? {
        builder = builder.limits(read_limits(Options::new(options.py(), Some(&limits))?)?);
    }
    Ok(builder)
}

fn configure_state_dir(
    mut builder: CoordinatorBuilder,
    options: &mut Options<'_>,
) -> PyResult<CoordinatorBuilder> {
    if let Some(path) = options.take::<PathBuf>("state_dir")? {
        builder = builder.state_dir(path);
    }
    if let Some(standby) = options.take("standby")? {
        builder = builder.standby(standby);
    }
    if let Some(fsync) = options.take("fsync")? {
        builder = builder.fsync(fsync);
    }
    if let Some(Seconds(timeout)) = options.take("recovery_timeout")? {
        builder = builder.recovery_timeout(timeout);
    }
    Ok(builder)
}

fn read_limits(mut options: Options<'_>) -> PyResult<Limits> {
    let mut limits = Limits::default();
    for (name, set) in [
        (
            "value_bytes",
            Limits::value_bytes as fn(Limits, u64) -> Limits,
        ),
        ("store_bytes", Limits::store_bytes),
        ("key_bytes", Limits::key_bytes),
        ("watch_bytes", Limits::watch_bytes),
        ("handshake_bytes", Limits::handshake_bytes),
    ] {
        if let Some(bytes) = options.take(name)? {
            limits = set(limits, bytes);
        }
    }
    if let Some(count) = options.take("calls_in_flight")? {
        limits = limits.calls_in_flight(count);
    }
    if let Some(count) = options.take("connections")? {
        limits = limits.connections(count);
    }
    options.finish()?;
    Ok(limits)
}

#[pymethods]
impl Coordinator {
    #[new]
    #[pyo3(signature = (tasks=None, bind="127.0.0.1:0", *, store_only=false, with_env=false, **settings))]
    fn new(
        py: Python<'_>,
        tasks: Option<&Object<'_>>,
        bind: &str,
        store_only: bool,
        with_env: bool,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Coordinator> {
        let mut builder = service::Coordinator::builder().store_only(store_only);
        if with_env {
            builder = checked(py, builder.with_env())?;
        }
        match tasks {
            Some(jobs) if jobs.hasattr("items")? => {
                let Entries(jobs) = jobs.extract()?;
                for (job, count) in jobs {
                    builder = builder.job(job, count);
                }
            }
            Some(count) => builder = builder.tasks(count.extract()?),
            None if store_only => {}
            None => return Err(PyTypeError::new_err("give `tasks`, or `store_only=True`")),
        }
        let mut options = Options::new(py, settings)?;
        if let Some(token) = options.take::<String>("token")? {
            builder = builder.token(token);
        }
        if let Some(run_id) = options.take::<String>("run_id")? {
            builder = builder.run_id(run_id);
        }
        crate::arguments::apply_tls_options!(builder, options);
        if let Some(relayed) = options.take("relayed")? {
            builder = builder.relayed(relayed);
        }
        builder = configure(builder, &mut options)?;
        builder = configure_state_dir(builder, &mut options)?;
        options.finish()?;
        crate::logger::install(py)?;
        let coordinator = Arc::new(blocking(py, || builder.bind(bind))?);
        keep_coordinator(py, coordinator.clone())?;
        Ok(Coordinator(coordinator))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (_kind, _error, _traceback, /))]
    fn __exit__(
        &self,
        py: Python<'_>,
        _kind: Object<'_>,
        _error: Object<'_>,
        _traceback: Object<'_>,
    ) {
        self.stop(py);
    }

    /// The `host:port` that it listens on.
    #[getter]
    fn address(&self) -> String {
        self.0.address().to_string()
    }

    /// The address of the status pages, if `http` asked for them.
    #[getter]
    fn http_address(&self) -> Option<String> {
        self.0.http_address().map(|address| address.to_string())
    }

    /// How many times the cluster has formed.
    #[getter]
    fn generation(&self, py: Python<'_>) -> u64 {
        py.detach(|| self.0.generation())
    }

    /// The result of this generation's device exchange, once there has been one.
    #[getter]
    fn topology<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        let topology = py.detach(|| self.0.topology());
        topology
            .map(|topology| records::global_devices(py, &topology))
            .transpose()
    }

    /// The store, as a client that is no task.
    fn store(&self) -> Store {
        Store::new(self.0.store())
    }

    /// What the cluster and each of its tasks are doing.
    fn status<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        records::status(py, &py.detach(|| self.0.status()))
    }

    /// Waits until the present generation has shut down, or raises its root cause.
    /// It returns `False` if the timeout comes first.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<bool> {
        let deadline = Instant::now().checked_add(or_unlimited(timeout));
        match blocking_until(py, deadline, || self.0.wait())? {
            Err(error) if error.code() == Code::Cancelled && error.root_cause().is_none() => {
                Ok(false)
            }
            outcome => checked(py, outcome).map(|()| true),
        }
    }

    /// Fails the cluster, with this message as the root cause.
    fn abort(&self, py: Python<'_>, message: &str) {
        py.detach(|| self.0.abort(message));
    }

    /// Fails one task as if it had died. A recoverable job goes on without it.
    #[pyo3(signature = (task, reason=""))]
    fn evict(&self, py: Python<'_>, task: Task, reason: &str) -> PyResult<()> {
        blocking(py, || self.0.evict(task.0, reason))
    }

    /// Gives a preemption notice; see `Agent.reached_sync_point`.
    fn preempt(&self, py: Python<'_>) {
        py.detach(|| self.0.preempt());
    }

    /// Reports that a task's process has ended badly, and returns the root cause.
    ///
    /// `since_generation` is what `generation` was just before the processes were started.
    /// `how` follows the task's name, as in `exited with code 3`.
    fn report_exit<'py>(
        &self,
        py: Python<'py>,
        task: Task,
        since_generation: u64,
        how: &str,
    ) -> PyResult<Object<'py>> {
        exception(
            py,
            &blocking(py, || self.0.report_exit(task.0, since_generation, how))?,
        )
    }

    /// Stops serving. Tasks that still run get `UnavailableError` at once, or with `state_dir` wait for the next coordinator.
    fn stop(&self, py: Python<'_>) {
        py.detach(|| self.0.stop());
        release_coordinator(py, &self.0);
    }

    fn __repr__(&self) -> String {
        format!("<Coordinator at {}>", self.0.address())
    }
}

//! The agent.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::thread;

use coordination_service::crossbeam_channel::RecvTimeoutError;
use coordination_service::{self as service, AgentBuilder, AgentState, Error, TaskId, TaskStatus};
use pyo3::exceptions::{PySystemExit, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::{
    Entries, Many, Options, Seconds, Task, Value, apply_connect_options, or_unlimited,
};
use crate::daemon::protect_thread;
use crate::ending::{_is_clean_status, Departure, exit_after, keep_agent, release_agent};
use crate::errors::{as_report, checked, exception};
use crate::group::Group;
use crate::interpreter::{blocking, visit, wait_in_steps};
use crate::pending::{Pending, none};
use crate::records::{self, Object};
use crate::section::Section;
use crate::shared;
use crate::store::Store;
use crate::tracker::Tracker;
use crate::watch::Watch;

/// One task's end of the cluster, not yet connected. Any number of threads may call it at once.
///
/// As a context manager it connects if need be, and at the end shuts down, or reports the exception as the
/// root cause. Otherwise it lives until it is ended or the process exits. Exit status 0 is then a shutdown,
/// and any other status, or an uncaught exception, is the root cause.
///
/// The settings are `token`, `run_id`, `connect_timeout` (5 min), `request_timeout`, `host_name`,
/// `tls`, `tls_ca`, `tls_name`, `tls_cert`, `tls_key`, and:
///
/// - `on_error`: a function that is called with each root cause, on a thread of its own.
/// - `exit_on_failure`: print the root cause, and exit with status 1 half a second after a failure,
///   even if the program is blocked in another library. One that is handling an exception has 30 s.
/// - `on_exit`: `"shutdown"`, or `"leave"` not to wait for the others when the process exits.
/// - `hosted_coordinator`: a dict of `Coordinator`'s settings, for when this task is to host it.
#[pyclass(frozen, module = "coordination_service")]
pub struct Agent(pub Arc<service::Agent>);

impl Agent {
    fn build(mut builder: AgentBuilder, mut options: Options<'_>) -> PyResult<Agent> {
        let py = options.py();
        apply_connect_options!(builder, options);
        if let Some(name) = options.take::<String>("host_name")? {
            builder = builder.host_name(name);
        }
        if let Some(settings) = options.take::<Bound<'_, PyDict>>("hosted_coordinator")? {
            builder = configure_host(builder, &settings)?;
        }
        let departure: Departure = match options.take::<String>("on_exit")?.as_deref() {
            None | Some("shutdown") => service::Agent::shutdown,
            Some("leave") => service::Agent::leave,
            Some(other) => {
                let message = format!("on_exit is {other:?}, and not \"shutdown\" or \"leave\"");
                return Err(PyValueError::new_err(message));
            }
        };
        let callback = options.take::<Py<PyAny>>("on_error")?;
        let exits = options.take("exit_on_failure")?.unwrap_or(false);
        options.finish()?;

        let own_task = Arc::new(OnceLock::new());
        if callback.is_some() || exits {
            let own_task = own_task.clone();
            builder = builder.on_error(move |cause| {
                handle_failure(cause, callback.as_ref(), exits, own_task.get());
            });
        }
        crate::logger::install(py)?;
        let agent = Arc::new(blocking(py, || builder.build())?);
        own_task.get_or_init(|| agent.task().clone());
        keep_agent(py, agent.clone(), departure)?;
        Ok(Agent(agent))
    }

    /// Makes a call that may end the agent.
    fn depart(&self, py: Python<'_>, departure: Departure) -> PyResult<()> {
        if shared::is_in_use(py, &self.0) {
            return Ok(());
        }
        py.detach(crate::tcpstore::drain());
        let outcome = blocking(py, || departure(&self.0));
        if self.0.state() == AgentState::ShutDown {
            release_agent(py, &self.0);
        }
        outcome
    }

    fn connect_unless_shared(&self, py: Python<'_>) -> PyResult<()> {
        if shared::is_in_use(py, &self.0) {
            return checked(py, self.0.check());
        }
        blocking(py, || self.0.connect())
    }

    fn connect_or_end(&self, py: Python<'_>) -> PyResult<()> {
        let outcome = self.connect_unless_shared(py);
        if outcome.is_err() {
            // The first error is the one to raise.
            let _ = self.leave(py);
        }
        outcome
    }
}

fn configure_host(builder: AgentBuilder, settings: &Bound<'_, PyDict>) -> PyResult<AgentBuilder> {
    let configure = |coordinator| {
        let mut options = Options::new(settings.py(), Some(settings))?;
        let coordinator = crate::coordinator::configure(coordinator, &mut options)?;
        options.finish().map(|()| coordinator)
    };
    // Every task checks them, or the others would wait for a leader that has refused them.
    let _ = configure(service::Coordinator::builder())?;
    Ok(builder.hosted_coordinator(|hosted| configure(hosted.clone()).unwrap_or(hosted)))
}

fn handle_failure(cause: &Error, callback: Option<&Py<PyAny>>, exits: bool, task: Option<&TaskId>) {
    thread::scope(|scope| {
        if let Some(callback) = callback {
            let call = || visit(|py| callback.call1(py, (exception(py, cause)?,)).map(drop));
            if !exits {
                return call();
            }
            let _ = thread::Builder::new().spawn_scoped(scope, call);
        }
        exit_after(task.cloned(), cause, false);
    });
}

fn task_status<'py>(py: Python<'py>, status: &TaskStatus) -> PyResult<Object<'py>> {
    let error = status.error.as_ref().map(|error| exception(py, error));
    records::task_status(py, status, error.transpose()?)
}

/// Whether a `with` block was left by a `sys.exit` that is no failure.
fn is_clean_exit(error: &Object<'_>) -> PyResult<bool> {
    if !error.is_instance_of::<PySystemExit>() {
        return Ok(false);
    }
    let code = error.getattr("code")?;
    Ok(code.is_none() || code.extract().is_ok_and(_is_clean_status))
}

/// The Rust call takes an empty list for everyone, which would be a trap beside `None`.
fn barrier_tasks(tasks: Option<Many<Task>>) -> PyResult<Vec<TaskId>> {
    match tasks.map(Many::ids) {
        Some(tasks) if tasks.is_empty() => Err(PyValueError::new_err(
            "the list of tasks is empty; give None for all of them",
        )),
        tasks => Ok(tasks.unwrap_or_default()),
    }
}

#[pymethods]
impl Agent {
    #[new]
    #[pyo3(signature = (address, task, **settings))]
    fn new(
        py: Python<'_>,
        address: &str,
        task: Task,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Agent> {
        let builder = service::Agent::builder(address, task.0);
        Agent::build(builder, Options::new(py, settings)?)
    }

    /// An agent, not yet connected, for the task that the `COORDINATOR_*` variables or the launcher describe.
    ///
    /// With no address set, rank 0 hosts the coordinator. With no variables at all, it is a cluster of one.
    /// If PyTorch or JAX is using this process's agent, that one is returned, and the settings are ignored.
    /// `overrides` maps variables to values that count in place of the environment's, which is not changed.
    #[staticmethod]
    #[pyo3(signature = (*, overrides=None, **settings))]
    fn from_env(
        py: Python<'_>,
        overrides: Option<Entries<String>>,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Agent> {
        if let Some(agent) = shared::in_use(py) {
            return Ok(Agent(agent));
        }
        let overrides = overrides.map_or_else(Vec::new, |Entries(pairs)| pairs);
        let builder = checked(py, service::Agent::builder_from_env_with(overrides))?;
        let agent = Agent::build(builder, Options::new(py, settings)?)?;
        shared::offer(py, &agent.0);
        Ok(agent)
    }

    /// Short for `Agent.from_env(...).connect()`.
    #[staticmethod]
    #[pyo3(signature = (*, overrides=None, **settings))]
    fn connect_from_env(
        py: Python<'_>,
        overrides: Option<Entries<String>>,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Agent> {
        let agent = Agent::from_env(py, overrides, settings)?;
        agent.connect_or_end(py)?;
        Ok(agent)
    }

    fn __enter__(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        let agent = this.get();
        if agent.0.state() != AgentState::Running {
            checked(this.py(), agent.0.check())?;
            agent.connect_or_end(this.py())?;
        }
        Ok(this)
    }

    #[pyo3(signature = (_kind, error, _traceback, /))]
    fn __exit__(
        &self,
        _kind: Object<'_>,
        error: Object<'_>,
        _traceback: Object<'_>,
    ) -> PyResult<()> {
        let py = error.py();
        // This is also how a forked child leaves its parent's block.
        if self.0.state() == AgentState::ShutDown {
            return Ok(());
        }
        if error.is_none() || is_clean_exit(&error)? {
            return self.shutdown(py);
        }
        if shared::is_in_use(py, &self.0) {
            protect_thread();
            let blame = py.import("coordination_service._blame")?;
            blame.call_method1("wait_before_reporting", (&error,))?;
        }
        // Both are refused if another failure came first, and the program's exception goes on.
        let _ = self.report_error(&error);
        let _ = self.leave(py);
        Ok(())
    }

    /// Waits until the coordinator is up and all the other tasks have come, and returns this agent.
    fn connect(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        this.get().connect_unless_shared(this.py())?;
        Ok(this)
    }

    /// Cancels this agent's blocked calls, and waits until every task has shut down or left.
    fn shutdown(&self, py: Python<'_>) -> PyResult<()> {
        if shared::is_in_use(py, &self.0) {
            return blocking(py, || shared::wait_for_others(&self.0));
        }
        self.depart(py, service::Agent::shutdown)
    }

    /// Goes at once, which is no failure. A task that hosts the coordinator still waits for the others.
    fn leave(&self, py: Python<'_>) -> PyResult<()> {
        self.depart(py, service::Agent::leave)
    }

    /// Goes on purpose, so that a new process can take this task's place in a recoverable job.
    fn hand_over(&self, py: Python<'_>) -> PyResult<()> {
        self.depart(py, service::Agent::hand_over)
    }

    /// Has heartbeats carry this task's progress in a group of another library, so that a hang is laid to its task.
    /// Every member gives the same name, which no other group of the generation has. Keep the result.
    fn track(&self, group: &str) -> Tracker {
        Tracker(self.0.track(group))
    }

    /// Takes a place in the order of blame. `stage` is `sockets`, `reopened`, `failing` or `exiting`.
    #[pyo3(signature = (stage, why=""))]
    fn closing(&self, py: Python<'_>, stage: &str, why: &str) -> PyResult<Option<String>> {
        let stage = match stage.trim().to_lowercase().as_str() {
            "sockets" => service::ClosingStage::Sockets,
            "reopened" => service::ClosingStage::Reopened,
            "failing" => service::ClosingStage::Failing,
            "exiting" => service::ClosingStage::Exiting,
            _ => {
                let fault = format!(
                    "the stage is {stage:?}, but must be sockets, reopened, failing or exiting"
                );
                return Err(pyo3::exceptions::PyValueError::new_err(fault));
            }
        };
        blocking(py, || self.0.closing(stage, why))
    }

    /// Fails this task, and with it the cluster, with an exception or a message as the root cause.
    fn report_error(&self, error: &Object<'_>) -> PyResult<()> {
        let report = as_report(error)?;
        blocking(error.py(), || {
            self.0.report_error(report.code(), report.message())
        })
    }

    /// After a failure, makes the agent ready to `connect` to the next generation.
    fn reset(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.reset())
    }

    /// Raises the root cause once the cluster has failed. It does no I/O.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        checked(py, self.0.check())
    }

    /// Returns the root cause as soon as there is one, or `None` at the timeout or when the agent ends.
    #[pyo3(signature = (timeout=None))]
    fn wait_for_failure<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<Seconds>,
    ) -> PyResult<Option<Object<'py>>> {
        let has_news = || self.0.check().is_err() || self.0.state() == AgentState::ShutDown;
        // The agent would keep a channel from `errors` for good, and this may be called in a loop.
        wait_in_steps(py, or_unlimited(timeout), |step| {
            if !has_news() {
                thread::sleep(step);
            }
            has_news().then_some(())
        })?;
        let cause = self.0.check().err();
        cause.map(|cause| exception(py, &cause)).transpose()
    }

    /// Iterates over the root causes, one for each failed generation, until the agent ends. Make only one.
    fn errors(&self) -> Watch {
        let causes = self.0.errors();
        let agent = self.0.clone();
        let receive = move |step| match causes.recv_timeout(step) {
            // In a forked child, nothing would ever disconnect the channel.
            Err(_) if agent.state() == AgentState::ShutDown && causes.is_empty() => {
                Err(RecvTimeoutError::Disconnected)
            }
            outcome => outcome.map(Ok),
        };
        Watch::new(receive, exception)
    }

    /// The store. It works before `connect`, and stops when the agent ends.
    fn store(&self) -> Store {
        Store::new(self.0.store())
    }

    /// One of `disconnected`, `running`, `error` and `shut down`.
    #[getter]
    fn state(&self) -> &'static str {
        match self.0.state() {
            AgentState::Disconnected => "disconnected",
            AgentState::Running => "running",
            AgentState::Error => "error",
            _ => "shut down",
        }
    }

    /// This task's name.
    #[getter]
    fn task<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        records::task_id(py, self.0.task())
    }

    /// This task's place in task order.
    #[getter]
    fn rank(&self) -> usize {
        self.0.rank()
    }

    /// How many tasks the cluster has, or 0 until that is known.
    #[getter]
    fn world_size(&self) -> usize {
        self.0.world_size()
    }

    /// This task's place among those on its host.
    #[getter]
    fn local_rank(&self) -> usize {
        self.0.local_rank()
    }

    /// An address of this host at which the other tasks can reach it. It is loopback until `connect`.
    #[getter]
    fn local_ip(&self) -> String {
        self.0.local_ip().to_string()
    }

    /// The generation that this agent last joined, from 1.
    #[getter]
    fn generation(&self) -> u64 {
        self.0.generation()
    }

    /// The random number that tells this process from its replacement.
    #[getter]
    fn incarnation(&self) -> u64 {
        self.0.incarnation()
    }

    /// The result of `enumerate_devices`, once there is one.
    #[getter]
    fn topology<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        let topology = self.0.topology();
        topology
            .map(|topology| records::global_devices(py, &topology))
            .transpose()
    }

    /// What the coordinator knows of every task, or of these, in task order.
    #[pyo3(signature = (tasks=None))]
    fn task_states<'py>(
        &self,
        py: Python<'py>,
        tasks: Option<Many<Task>>,
    ) -> PyResult<Object<'py>> {
        let states = blocking(py, || match tasks {
            Some(tasks) => self.0.task_states_of(tasks.ids()),
            None => self.0.task_states(),
        })?;
        records::list_of(py, &states, task_status)
    }

    /// Iterates over every task's status, and then a new one whenever a task joins, fails or goes.
    fn watch_tasks(&self, py: Python<'_>) -> PyResult<Watch> {
        Ok(Watch::of(
            blocking(py, || self.0.watch_tasks())?,
            task_status,
        ))
    }

    /// The group of every task.
    fn world(&self) -> Group {
        Group(self.0.world())
    }

    /// The group of these tasks, in task order. This task must be one of them.
    fn group(&self, py: Python<'_>, tasks: Many<Task>) -> PyResult<Group> {
        checked(py, self.0.group(tasks.ids())).map(Group)
    }

    /// The tasks of one job, which must be this task's.
    fn job(&self, py: Python<'_>, name: &str) -> PyResult<Group> {
        checked(py, self.0.job(name)).map(Group)
    }

    /// The tasks on this task's host.
    fn host_group(&self) -> Group {
        Group(self.0.host_group())
    }

    /// Waits until every live task has called this, and gives them all the same group.
    ///
    /// Its rounds raise `InternalError` as soon as a member dies or goes; then ask for a new one.
    #[pyo3(signature = (timeout=None))]
    fn live_group(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Group> {
        blocking(py, || self.0.live_group(or_unlimited(timeout))).map(Group)
    }

    /// Waits until every task, or each of `tasks`, has reached a barrier whose name can be used once.
    #[pyo3(signature = (name, timeout=None, *, tasks=None))]
    fn wait_at_barrier(
        &self,
        py: Python<'_>,
        name: &str,
        timeout: Option<Seconds>,
        tasks: Option<Many<Task>>,
    ) -> PyResult<()> {
        let tasks = barrier_tasks(tasks)?;
        blocking(py, || {
            self.0
                .wait_at_barrier_among(name, tasks, or_unlimited(timeout))
        })
    }

    /// Starts a `wait_at_barrier`. Cancelling it takes back only this task's arrival.
    #[pyo3(signature = (name, timeout=None, *, tasks=None))]
    fn start_wait_at_barrier(
        &self,
        py: Python<'_>,
        name: &str,
        timeout: Option<Seconds>,
        tasks: Option<Many<Task>>,
    ) -> PyResult<Pending> {
        let tasks = barrier_tasks(tasks)?;
        let start = || {
            self.0
                .start_wait_at_barrier_among(name, tasks, or_unlimited(timeout))
        };
        Pending::start(py, start, none)
    }

    /// Fails a barrier of `wait_at_barrier` with `CancelledError`, for present and future callers.
    fn cancel_barrier(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        blocking(py, || self.0.cancel_barrier(name))
    }

    /// Starts a `cancel_barrier`.
    fn start_cancel_barrier(&self, py: Python<'_>, name: &str) -> PyResult<Pending> {
        Pending::start(py, || self.0.start_cancel_barrier(name), none)
    }

    /// Waits for every task's devices, and gives all the same list, indexed by global id.
    #[pyo3(signature = (devices, timeout=None))]
    fn enumerate_devices<'py>(
        &self,
        py: Python<'py>,
        devices: Many<Object<'py>>,
        timeout: Option<Seconds>,
    ) -> PyResult<Object<'py>> {
        let devices = devices.0.iter().map(records::read_device);
        let devices: Vec<_> = devices.collect::<PyResult<_>>()?;
        let topology = blocking(py, || {
            self.0.enumerate_devices(devices, or_unlimited(timeout))
        })?;
        records::global_devices(py, &topology)
    }

    /// Inserts a key that is deleted when this process dies or goes, or raises `AlreadyExistsError`.
    /// A task that was paused may not know that its claim is gone, so for a lock or a leader use `Store.lock`.
    fn claim(&self, py: Python<'_>, key: &str, value: Value) -> PyResult<()> {
        blocking(py, || self.0.claim(key, &value))
    }

    /// A context manager that fails this task if its block takes longer than `limit`. It costs no round trip.
    #[pyo3(signature = (name, limit=None))]
    fn section(&self, name: String, limit: Option<Seconds>) -> Section {
        Section::new(self.0.clone(), name, or_unlimited(limit))
    }

    /// Gives notice that the job is about to be stopped. A signal handler may call it at any time:
    /// it raises nothing, and an agent that is not running keeps the notice until it is.
    fn notify_preemption(&self, py: Python<'_>) {
        if py.detach(|| self.0.notify_preemption()).is_err() {
            self.0.preemption_flag().store(true, SeqCst);
        }
    }

    /// Call this on every step, with the same rising numbers on every task. After a preemption notice it
    /// returns true on all tasks at one and the same step.
    fn reached_sync_point(&self, py: Python<'_>, step: u64) -> PyResult<bool> {
        blocking(py, || self.0.reached_sync_point(step))
    }

    fn __repr__(&self) -> String {
        format!("<Agent {}, {}>", self.0.task(), self.state())
    }
}

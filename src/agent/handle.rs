//! The agent: its life, and what it knows of the cluster.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use parking_lot::ReentrantMutex;

use super::member::{AgentState, Member};
use super::pending::Pending;
use super::session::{Call, unexpected};
use super::store::Store;
use super::watch::{Watch, channel_of};
use crate::cluster::ranks::RankSet;
use crate::cluster::task::{IntoTask, TaskId, TaskStatus};
use crate::error::{Code, Error, Result, error};
use crate::protocol::{Reply, Request, decode};
use crate::transport::deadline::Deadline;
use crate::transport::fork::Owner;
use crate::transport::interrupt;

/// How long `leave` holds its caller up for a coordinator that does not answer.
const LEAVE_PATIENCE: Duration = Duration::from_secs(2);

/// A coordinator inside this process. Dropping it stops it.
pub(crate) trait Host: Send + Sync {
    /// A function that waits, until the time that it is given, for the other tasks to have no more
    /// need of the coordinator. It returns whether that has happened.
    fn end_waiter(&self) -> Box<dyn Fn(Instant) -> bool + '_>;
}

/// One task's end of the cluster. It is `Send + Sync`, so any number of threads may call it at once.
///
/// End it with [`shutdown`](Self::shutdown) or [`leave`](Self::leave), or use [`run`](Self::run).
/// Dropping a running agent fails the cluster.
///
/// In a child of `fork`, it and every handle that came from it refuse calls, and drop silently.
pub struct Agent {
    pub(super) member: Arc<Member>,
    /// The coordinator, if this task hosts it.
    host: ReentrantMutex<RefCell<Option<Box<dyn Host>>>>,
    shutdown_on_drop: bool,
    /// A `leave` that has returned before the coordinator confirmed it. Its thread ends the member.
    unconfirmed_leave: OnceLock<Pending<bool>>,
}

impl Agent {
    pub(super) fn new(
        member: Arc<Member>,
        host: Option<Box<dyn Host>>,
        shutdown_on_drop: bool,
    ) -> Agent {
        Agent {
            member,
            host: ReentrantMutex::new(RefCell::new(host)),
            shutdown_on_drop,
            unconfirmed_leave: OnceLock::new(),
        }
    }

    pub(crate) fn owner(&self) -> Owner {
        self.member.sessions.owner
    }

    /// Waits until the coordinator is up, registers, and waits for all the other tasks.
    ///
    /// If the coordinator stops, dies or is replaced meanwhile, it starts again with the time that is left.
    /// After an error the agent is still `Disconnected`, and may try again.
    pub fn connect(&self) -> Result<()> {
        self.member.connect()
    }

    /// Runs `body`, connecting first if need be, and shuts down if it returns `Ok`.
    /// An error or a panic is reported to the other tasks as the root cause, and then passed on.
    pub fn run<T>(&self, body: impl FnOnce(&Agent) -> Result<T>) -> Result<T> {
        self.run_any(body)
    }

    /// [`run`](Self::run) for a body with any error type that this crate's errors convert into.
    ///
    /// An error of another type is reported as `Unknown`, in its `{:#}` form, which for `anyhow` has
    /// the whole chain of causes.
    ///
    /// ```
    /// # use coordination_service::{Agent, Coordinator};
    /// use anyhow::Context;
    ///
    /// # let coordinator = Coordinator::builder().tasks(1).bind("127.0.0.1:0")?;
    /// # let agent = Agent::builder(coordinator.address(), 0).build()?;
    /// let epochs = agent.run_any(|_| "3".parse::<u32>().context("cannot read the epochs"))?;
    /// # assert_eq!(epochs, 3);
    /// # Ok::<(), anyhow::Error>(())
    /// ```
    pub fn run_any<T, E>(&self, body: impl FnOnce(&Agent) -> Result<T, E>) -> Result<T, E>
    where
        E: From<Error> + fmt::Display + 'static,
    {
        self.owner().check()?;
        if self.state() == AgentState::Disconnected {
            self.connect()?;
        }
        // A report is refused only if a failure came first, and then that is the root cause.
        match catch_unwind(AssertUnwindSafe(|| body(self))) {
            Ok(Ok(value)) => {
                self.shutdown()?;
                Ok(value)
            }
            Ok(Err(error)) => {
                let _ = match (&error as &dyn Any).downcast_ref::<Error>() {
                    Some(own) => self.report_error(own.code(), describe_error(own)),
                    None => self.report_error(Code::Unknown, format!("{error:#}")),
                };
                Err(error)
            }
            Err(panic) => {
                let _ = self.report_error(Code::Aborted, describe_panic(&*panic));
                resume_unwind(panic)
            }
        }
    }

    /// Cancels this agent's blocked calls, and waits until every task has shut down or left.
    ///
    /// Whatever it returns, the agent ends `ShutDown` with its threads stopped.
    pub fn shutdown(&self) -> Result<()> {
        self.depart(Request::Shutdown)?;
        match self.unconfirmed_leave.get() {
            Some(leave) => leave.wait().map(drop),
            None => Ok(()),
        }
    }

    /// Goes at once, which is no failure. Rounds that need this task then fail with `Internal`.
    ///
    /// A task that hosts the coordinator still waits for the others.
    ///
    /// In an outage it returns after 2 s, and a thread tells the coordinator when that is back. A process that exits
    /// before then counts as dead. To wait for the coordinator first, call [`shutdown`](Self::shutdown) afterwards.
    pub fn leave(&self) -> Result<()> {
        self.depart(Request::Leave)
    }

    /// Goes on purpose, so that a new process can take this task's place. It is no failure.
    ///
    /// The others see what they would after a kill: its claims are released, live groups break,
    /// and other rounds wait for the replacement until their deadlines.
    ///
    /// If the task's job is not recoverable, or the task hosts the coordinator, this returns
    /// `FailedPrecondition` and the agent goes on running.
    pub fn hand_over(&self) -> Result<()> {
        self.owner().check()?;
        if self
            .host
            .try_lock()
            .is_some_and(|host| host.borrow().is_some())
        {
            let task = self.task();
            return Err(error!(
                FailedPrecondition,
                "{task} cannot be replaced, because it hosts the coordinator"
            ));
        }
        self.member.hand_over()
    }

    fn depart(&self, request: Request) -> Result<()> {
        self.owner().check()?;
        // The hook of `interruptible` has called from within this thread's own departure.
        if self.host.is_owned_by_current_thread() {
            return Ok(());
        }
        let never = Deadline::NEVER;
        // Held throughout, so that a second caller cannot stop the coordinator under the first.
        let guard = interrupt::wait_until(never, |until| self.host.try_lock_until(until))?;
        if self.unconfirmed_leave.get().is_some() {
            return Ok(());
        }
        let is_host = guard.as_ref().is_some_and(|host| host.borrow().is_some());
        let outcome = match request {
            Request::Leave if !is_host => self.leave_promptly(),
            request => self.member.depart(request),
        };
        let host = guard.as_ref().and_then(|host| host.take());
        let has_departed = outcome?;
        if has_departed && let Some(host) = host {
            let has_ended_by = host.end_waiter();
            interrupt::wait_until(never, |until| has_ended_by(until).then_some(()))?;
        }
        Ok(())
    }

    /// Leaves on another thread, which goes on alone if the coordinator does not answer.
    fn leave_promptly(&self) -> Result<bool> {
        let Ok(membership) = self.member.running() else {
            return self.member.depart(Request::Leave);
        };
        let member = self.member.clone();
        let Ok(leave) = Pending::spawn(move || member.depart(Request::Leave)) else {
            return self.member.depart(Request::Leave);
        };
        let waited = leave.wait_timeout(LEAVE_PATIENCE);
        if leave.is_done() {
            return leave.wait();
        }
        self.unconfirmed_leave.get_or_init(|| leave);
        membership.session.dismiss_calls();
        self.member.notifier.close();
        crate::logging::warn!(
            "the coordinator has yet to confirm that {} has left; if this process exits first, the task counts as dead",
            self.task()
        );
        crate::logging::flush();
        waited.map(|_| false)
    }

    /// Fails this task, and with it the cluster, with this root cause. It is `Ok` even if undelivered.
    pub fn report_error(&self, code: Code, message: impl AsRef<str>) -> Result<()> {
        self.member.report(code, message.as_ref())
    }

    /// Returns from `Error` to `Disconnected` with a new incarnation, ready to join the next generation.
    pub fn reset(&self) -> Result<()> {
        self.member.reset()
    }

    /// Where the agent is in its life.
    pub fn state(&self) -> AgentState {
        match self.unconfirmed_leave.get() {
            Some(_) => AgentState::ShutDown,
            None => self.member.state(),
        }
    }

    /// `Err` with the root cause once the cluster has failed. It does no I/O.
    pub fn check(&self) -> Result<()> {
        self.owner().check()?;
        match self.member.notifier.failure() {
            Some(cause) => Err(cause),
            None => Ok(()),
        }
    }

    /// A channel that gets each root cause, including one that came before this call.
    ///
    /// It disconnects when the agent ends. The agent keeps each channel until then, so make one outside your loop.
    pub fn errors(&self) -> Receiver<Error> {
        if let Err(inherited) = self.owner().check() {
            return channel_of(inherited);
        }
        self.member.notifier.subscribe()
    }

    /// The store. It works before `connect`, and stops when the agent ends.
    pub fn store(&self) -> Store {
        Store::new(self.member.sessions.clone())
    }

    /// This task's name.
    pub fn task(&self) -> &TaskId {
        &self.member.identity.task
    }

    /// This task's place in task order. Until the cluster is known, it is the task's index.
    pub fn rank(&self) -> usize {
        self.member.rank() as usize
    }

    /// How many tasks the cluster has, or 0 until that is known from `connect` or the environment.
    pub fn world_size(&self) -> usize {
        self.member.world_size()
    }

    /// The generation that this agent last joined, from 1; 0 before its first `connect`.
    pub fn generation(&self) -> u64 {
        self.member
            .membership()
            .map_or(0, |membership| membership.joined.generation)
    }

    /// The random number that tells this process from its replacement.
    pub fn incarnation(&self) -> u64 {
        self.member.sessions.incarnation()
    }

    /// This task's place among those on its host: what the launcher says, or else its rank in
    /// [`host_group`](Self::host_group). A process that joins a running generation gets one that no
    /// live task on its host has.
    pub fn local_rank(&self) -> usize {
        if let Some(local_rank) = self.member.identity.local_rank {
            return local_rank;
        }
        let membership = self.member.membership();
        match membership
            .as_ref()
            .and_then(|membership| membership.late.as_ref())
        {
            Some(late) => late.local_rank as usize,
            None => self.host_group().rank(),
        }
    }

    /// An address of this host at which the other tasks can reach it. It is loopback until `connect`.
    pub fn local_ip(&self) -> IpAddr {
        let Some(membership) = self.member.membership() else {
            return Ipv4Addr::LOCALHOST.into();
        };
        let own = membership.session.local_ip();
        match membership.joined.coordinator_ip {
            // This task is on the coordinator's host, which the others reach at that address.
            Some(coordinator_ip) if own.is_loopback() => coordinator_ip,
            _ => own,
        }
    }

    /// What the coordinator knows of every task, in task order.
    pub fn task_states(&self) -> Result<Vec<TaskStatus>> {
        self.states_of(RankSet::default())
    }

    /// What the coordinator knows of these tasks, in task order.
    pub fn task_states_of(
        &self,
        tasks: impl IntoIterator<Item = impl IntoTask>,
    ) -> Result<Vec<TaskStatus>> {
        let membership = match self.member.membership() {
            Some(membership) => membership,
            None => self.member.running()?,
        };
        let ranks = membership.joined.layout.ranks_of(tasks)?;
        if ranks.is_empty() {
            Ok(Vec::new())
        } else {
            self.states_of(ranks)
        }
    }

    fn states_of(&self, ranks: RankSet) -> Result<Vec<TaskStatus>> {
        let sessions = &self.member.sessions;
        let mut call = Call::begin(sessions, sessions.request_timeout)?;
        match call.ask(Request::TaskStates { ranks }, &[])?.reply {
            Reply::Tasks(tasks) => Ok(tasks),
            _ => Err(unexpected()),
        }
    }

    /// Every task's status, and then a new one whenever a task joins, fails or goes.
    pub fn watch_tasks(&self) -> Result<Watch<TaskStatus>> {
        Watch::start(&self.member.sessions, Request::WatchTasks, |_, status| {
            decode(&status.unwrap_or_default())
        })
    }
}

fn describe_error(error: &Error) -> String {
    match error.root_cause() {
        Some(root) if root != error => format!("{}, after {root}", error.message()),
        _ => error.message().to_owned(),
    }
}

fn describe_panic(panic: &(dyn Any + Send)) -> String {
    let text = if let Some(text) = panic.downcast_ref::<&str>() {
        text
    } else if let Some(text) = panic.downcast_ref::<String>() {
        text.as_str()
    } else {
        "no message"
    };
    format!("it panicked: {text}")
}

impl Drop for Agent {
    fn drop(&mut self) {
        if self.owner().is_another() {
            std::mem::forget(self.member.clone());
        } else if self.unconfirmed_leave.get().is_some() {
            // To end the session now would turn the leave into a failure.
        } else if std::thread::panicking() {
            self.member.end("was dropped by a panic");
        } else if self.shutdown_on_drop {
            // A failure has been logged and given to the callback, and there is nobody to return it to.
            let _ = self.shutdown();
        } else {
            self.member
                .end("was dropped without `shutdown`, perhaps by an early return");
        }
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Agent")
            .field("task", self.task())
            .field("state", &self.state())
            .finish_non_exhaustive()
    }
}

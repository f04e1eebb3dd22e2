//! The coordinator: sockets and threads around the rules in `state`.

mod admission;
mod builder;
mod commits;
mod committer;
mod direct;
mod effects;
mod fairness;
mod http;
pub(crate) mod predecessor;
mod relayed;
mod shared;
mod staleness;
mod state_dir;
mod viewers;

#[cfg(test)]
mod tests;

use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use builder::CoordinatorBuilder;
use parking_lot::Mutex;

use self::committer::Committer;
use self::effects::Effects;
use self::shared::{Core, Shared};
use crate::cluster::task::IntoTask;
use crate::cluster::topology::Topology;
use crate::error::{Error, Result, error};
use crate::front::accept::{Acceptor, Incoming};
use crate::front::handshake;
use crate::limits::linger;
use crate::protocol::{Handshake, small_frame};
use crate::settings::Pass;
use crate::state::{Input, Phase, Response, State};
use crate::status::{HistoryEntry, OpenWait, Status};
use crate::transport::deadline::Deadline;
use crate::transport::fork::Owner;
use crate::transport::interrupt;
use crate::transport::net::{SMALL_STACK, deadline_after, spawn};
use crate::transport::tls::ServerTls;

/// A running coordinator. It stops when dropped.
///
/// A child of `fork` cannot steer or stop it, and sees a cluster that has yet to form.
///
/// ```
/// use coordination_service::{Agent, Coordinator};
///
/// let coordinator = Coordinator::builder().tasks(1).bind("127.0.0.1:0")?;
/// Agent::builder(coordinator.address(), 0).connect()?.shutdown()?;
/// coordinator.wait()?;
/// # Ok::<(), coordination_service::Error>(())
/// ```
pub struct Coordinator {
    owner: Owner,
    shared: Arc<Shared>,
    address: SocketAddr,
    http_address: Option<SocketAddr>,
    place: predecessor::Place,
    threads: Mutex<Threads>,
}

/// Empty once the coordinator has stopped.
#[derive(Default)]
struct Threads {
    acceptors: Vec<Acceptor>,
    staleness: Option<JoinHandle<()>>,
}

impl Coordinator {
    /// Starts to describe a coordinator.
    pub fn builder() -> CoordinatorBuilder {
        CoordinatorBuilder::default()
    }

    fn start(
        shared: Shared,
        listener: TcpListener,
        http: Option<TcpListener>,
        committer: Option<Committer>,
    ) -> Result<Coordinator> {
        let shared = Arc::new(shared);
        let mut core = shared.core.lock();
        let mut ending = Effects::default();
        ending.events.extend(core.state.ending());
        if !ending.events.is_empty() {
            ending.exit_status = core.state.hosts_exit_status();
        }
        shared.announce(&mut core, &ending);
        drop(core);
        let http_address = http.as_ref().map(TcpListener::local_addr).transpose()?;
        // If a later step fails, dropping this stops the threads that have started.
        let coordinator = Coordinator {
            owner: Owner::this_process(),
            place: predecessor::Place::default(),
            shared: shared.clone(),
            address: listener.local_addr()?,
            http_address,
            threads: Mutex::default(),
        };
        let mut threads = coordinator.threads.lock();
        let ticking = shared.clone();
        threads.staleness = Some(spawn(
            "coord-staleness",
            Some(4 * SMALL_STACK),
            move || staleness::run(&ticking),
        )?);
        if let Some(committer) = committer {
            let committing = shared.clone();
            spawn("coord-commit", None, move || committer.run(&committing))?;
        }
        let busy = |reason: &str| {
            let refusal = error!(Unavailable, "the coordinator {reason}");
            small_frame(&Handshake::Refusal(refusal))
        };
        let serving = shared.clone();
        let serve = move |incoming: &Incoming| handshake::serve(&*serving, incoming);
        threads.acceptors.push(Acceptor::start(
            listener,
            shared.capacity.limits(),
            busy,
            serve,
        )?);
        if let Some(listener) = http {
            threads.acceptors.push(http::start(shared, listener)?);
        }
        drop(threads);
        Ok(coordinator)
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The address of the status pages, if [`CoordinatorBuilder::http`] asked for them.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http_address
    }

    /// Waits until the present generation has shut down, or returns its root cause.
    ///
    /// Before the cluster first forms, that is generation 1. Between generations, it is the one that ended.
    /// With [hosts](CoordinatorBuilder::hosts), it waits for the whole job, through any restarts.
    pub fn wait(&self) -> Result<()> {
        self.owner.check()?;
        let outcome_by = self.end_waiter();
        loop {
            if let Some(outcome) = interrupt::wait_until(Deadline::NEVER, &outcome_by)? {
                return outcome;
            }
        }
    }

    /// What [`wait`](Self::wait) would return at once, or `None` if it would block.
    pub fn try_wait(&self) -> Option<Result<()>> {
        if let Err(inherited) = self.owner.check() {
            return Some(Err(inherited));
        }
        self.shared.core.lock().outcome.get().cloned()
    }

    /// How many times the cluster has formed. It is 0 until every task has first joined.
    pub fn generation(&self) -> u64 {
        if self.owner.is_another() {
            return 0;
        }
        self.shared.core.lock().state.generation()
    }

    /// What the cluster and each of its tasks are doing. Its cost grows with the number of tasks.
    pub fn status(&self) -> Status {
        if self.owner.is_another() {
            return State::new(self.shared.config.clone()).snapshot(Duration::ZERO);
        }
        self.shared.snapshot()
    }

    /// Those of [`Status::waits`] that have lasted `at_least` this long, the oldest first.
    ///
    /// It describes no others, so it is cheap enough to poll for a progress line.
    pub fn waits(&self, at_least: Duration) -> Vec<OpenWait> {
        if self.owner.is_another() {
            return Vec::new();
        }
        let core = self.shared.core.lock();
        core.state.waits(self.shared.started.elapsed(), at_least)
    }

    /// Those of [`Status::history`] whose ids are above this one. It is cheap enough to poll.
    ///
    /// With a state directory, an entry is given only once it is on the disk or the coordinator has
    /// stopped. So no entry that is given here is undone, and no id is given to two entries.
    pub fn history_after(&self, id: u64) -> Vec<HistoryEntry> {
        if self.owner.is_another() {
            return Vec::new();
        }
        let core = self.shared.core.lock();
        let mut entries = core.state.history_after(id);
        if self.shared.is_saved && !core.stopped {
            entries.retain(|entry| entry.id <= core.commits.last_entry);
        }
        entries
    }

    /// The id of the last entry that an earlier coordinator on the same state directory made, or 0.
    #[cfg(feature = "cli")]
    pub(crate) fn last_inherited_entry(&self) -> u64 {
        self.shared.last_inherited_entry
    }

    /// How long the disk has kept the present commit waiting.
    #[cfg(feature = "cli")]
    pub(crate) fn disk_delay(&self) -> Duration {
        self.shared.core.lock().commits.delay()
    }

    /// What the hosts of the first job to end have exited with.
    #[cfg(feature = "cli")]
    pub(crate) fn first_exit_status(&self) -> Option<u8> {
        self.shared.core.lock().first_exit_status
    }

    /// Without hosts, whether tasks have stopped at a notice. Ask after the stop, which waits for their last words.
    #[cfg(feature = "cli")]
    pub(crate) fn has_stopped_at_notice(&self) -> bool {
        self.shared.core.lock().state.has_stopped_at_notice()
    }

    /// [`Coordinator::wait`] in steps: the function gives the outcome, if there is one by a deadline.
    pub(crate) fn end_waiter(&self) -> impl Fn(Instant) -> Option<Result<()>> + '_ {
        let outcome = self.shared.core.lock().outcome.clone();
        move |deadline| {
            let mut core = self.shared.core.lock();
            let news = &self.shared.news;
            news.wait_while_until(&mut core, |_| outcome.get().is_none(), deadline);
            outcome.get().cloned()
        }
    }

    /// The result of this generation's device exchange, once there has been one.
    pub fn topology(&self) -> Option<Topology> {
        self.owner.check().ok()?;
        self.shared.core.lock().state.topology()
    }

    /// Fails the cluster with `Aborted` and this message as the root cause.
    ///
    /// It ends the present generation, or the present attempt to form one. Tasks that connect later
    /// start afresh.
    pub fn abort(&self, message: &str) {
        if self.owner.is_another() {
            return;
        }
        let message = message.to_owned();
        let input = move || Input::Abort {
            message: message.clone(),
        };
        self.shared.apply_own(self.shared.core.lock(), input);
    }

    /// Fails one task as if it had died; see [`Store::evict`](crate::Store::evict).
    pub fn evict(&self, task: impl IntoTask, reason: &str) -> Result<()> {
        self.owner.check()?;
        let (job, index) = task.job_and_index()?;
        // The cluster may change its size, so the rank holds only under the lock.
        let core = self.shared.core.lock();
        let (rank, reason) = (core.state.config().rank(job, index)?, reason.to_owned());
        let input = move || Input::Evict {
            rank,
            reason: reason.clone(),
        };
        match self.shared.apply_own(core, input) {
            Some(Response::Refusal(refusal)) => Err(refusal),
            _ => Ok(()),
        }
    }

    /// Gives a preemption notice; see [`Agent::reached_sync_point`](crate::Agent::reached_sync_point).
    pub fn preempt(&self) {
        if self.owner.is_another() {
            return;
        }
        self.shared
            .apply_own(self.shared.core.lock(), || Input::Preempt);
    }

    /// Reports that a task's process has ended badly, so that the others learn of it at once.
    ///
    /// `how` follows the task's name in the root cause, as in `exited with code 3`.
    /// For `since_generation`, call [`generation`](Self::generation) just before you start the
    /// processes, and pass that number. Keep it when you replace one task of a recoverable job, and
    /// report the exit before you start the replacement.
    ///
    /// If those processes have yet to form their generation, nothing is recorded and
    /// [`wait`](Self::wait) goes on waiting. Only the tasks that are already in `connect` are
    /// refused, so stop the other processes yourself.
    ///
    /// Returns the root cause, which is an earlier one if the generation or the task had failed.
    /// If the cluster has no such task: `InvalidArgument`.
    ///
    /// ```
    /// let coordinator = coordination_service::Coordinator::builder().tasks(2).bind("127.0.0.1:0")?;
    /// let before_start = coordinator.generation();
    /// // Start the processes here, and wait for one to exit.
    /// let cause = coordinator.report_exit(1, before_start, "exited with code 3")?;
    /// assert_eq!(cause.message(), "worker:1 exited with code 3");
    /// # Ok::<(), coordination_service::Error>(())
    /// ```
    pub fn report_exit(
        &self,
        task: impl IntoTask,
        since_generation: u64,
        how: &str,
    ) -> Result<Error> {
        self.owner.check()?;
        let (job, index) = task.job_and_index()?;
        let (rank, how) = (self.shared.config.rank(job, index)?, how.to_owned());
        let input = move || Input::ProcessExited {
            rank,
            since_generation,
            how: how.clone(),
        };
        match self.shared.apply_own(self.shared.core.lock(), input) {
            Some(Response::RootCause(cause)) => Ok(cause),
            _ => unreachable!("the rules give every exit a root cause"),
        }
    }

    /// Says which process a launcher now runs for a task, or with `None` that it has ended.
    ///
    /// It only lets the status show a process that has not joined. A bad end also needs
    /// [`report_exit`](Self::report_exit). If the cluster has no such task: `InvalidArgument`.
    pub fn report_process(&self, task: impl IntoTask, pid: Option<u32>) -> Result<()> {
        self.owner.check()?;
        let (job, index) = task.job_and_index()?;
        let core = self.shared.core.lock();
        let rank = core.state.config().rank(job, index)?;
        self.shared
            .apply_own(core, move || Input::ShowProcess { rank, pid });
        Ok(())
    }

    /// Stops serving and joins every thread. Tasks that still run get `Unavailable` at once.
    ///
    /// If the generation has ended, the tasks first get a moment to hear how: the reconnect grace,
    /// but no less than 250 ms and no more than 2 s. It starts again whenever one of them goes.
    /// Those whose relay is away get up to the heartbeat timeout, unless the call is
    /// [interrupted](crate::interruptible).
    /// A watcher of the history gets as long to fetch the last entries, and an open status page gets
    /// up to 2 s to hear of the end.
    ///
    /// With a [state directory](CoordinatorBuilder::state_dir), the tasks are told nothing, and wait
    /// for the next coordinator. A disk that stalls is waited for up to 5 s, and then left to its thread.
    pub fn stop(&self) {
        self.end(None);
    }

    /// Does what [`stop`](Self::stop) does, and has open status pages show this as the job's end.
    ///
    /// It is for a launcher, which knows the outcome even of processes that never joined. Clients
    /// are told even if there is a state directory.
    pub fn stop_with(&self, outcome: Result<()>) {
        self.end(Some(&outcome));
    }

    fn end(&self, outcome: Option<&Result<()>>) {
        if self.owner.is_another() {
            return;
        }
        let mut threads = self.threads.lock();
        let Some(staleness) = threads.staleness.take() else {
            return;
        };
        self.linger();
        self.deliver_history();
        if self.http_address.is_some() {
            let last_words = self.shared.snapshot().to_last_page_update(outcome);
            self.shared.viewers.bid_farewell(last_words);
        }
        for acceptor in &threads.acceptors {
            acceptor.close();
        }
        let connections = match outcome {
            None if self.shared.is_saved => self.shared.suspend(),
            _ => self.shared.stop(),
        };
        let deadline = deadline_after(linger(self.shared.config.reconnect_grace));
        // Clients have until then to read the last replies. A thread that has only yet to run is not cut.
        for acceptor in threads.acceptors.drain(..) {
            acceptor.join(deadline, || {
                for connection in &connections {
                    if connection.stream.is_congested() {
                        connection.cut();
                    }
                }
            });
        }
        let _ = staleness.join();
        let trust_left = self.shared.core.lock().state.trust_left();
        self.place.leave(trust_left);
        crate::logging::flush();
    }

    fn linger(&self) {
        let mut core = self.shared.core.lock();
        if !matches!(core.state.phase(), Phase::Failed(_) | Phase::Finished) {
            return;
        }
        core.lingering = true;
        let output = self.shared.step(&mut core, Input::ProbeMembers);
        self.shared.carry_out(core, output);

        let patience = linger(self.shared.config.reconnect_grace);
        let longest = Deadline::after(
            self.shared
                .config
                .heartbeat_timeout
                .saturating_add(patience),
        );
        while !self.await_listeners(patience) {
            let now = self.shared.started.elapsed();
            let is_awaited = self.shared.core.lock().state.end_awaits_a_relay(now);
            let look = interrupt::wait_until(Deadline::after(Duration::ZERO), |_| None::<()>);
            if !is_awaited || longest.has_passed() || look.is_err() {
                return;
            }
        }
    }

    /// Returns whether the tasks know the end. It gives up once none has gone for `patience`.
    fn await_listeners(&self, patience: Duration) -> bool {
        let mut deadline = Deadline::after(patience);
        let mut core = self.shared.core.lock();
        let connections = |core: &Core| core.registry.len() + core.relayed.len();
        let mut fewest_connections = connections(&core);
        while !core.state.tasks_know_the_end() {
            if connections(&core) < fewest_connections {
                fewest_connections = connections(&core);
                deadline = Deadline::after(patience);
            }
            if deadline.has_passed() {
                return false;
            }
            deadline.wait(|until| {
                let outcome = self.shared.news.wait_until(&mut core, until);
                (!outcome.timed_out()).then_some(())
            });
        }
        true
    }

    /// A stop refuses every request, so the watchers of the history must have its last entries first.
    fn deliver_history(&self) {
        self.shared.apply(Input::EndBursts);
        let deadline = deadline_after(linger(self.shared.config.reconnect_grace));
        let mut core = self.shared.core.lock();
        core.lingering = true;
        let news = &self.shared.news;
        news.wait_while_until(
            &mut core,
            |core| !core.state.is_history_delivered(),
            deadline,
        );
    }

    /// The token, TLS and run id with which this process reaches its own coordinator.
    pub(crate) fn own_pass(&self) -> Pass {
        let gate = &self.shared.front.gate;
        Pass {
            token: gate.token.clone(),
            tls: gate.tls.as_ref().map(ServerTls::own_client),
            tls_scope: gate.tls_scope,
            network: Ok(()),
            run_id: self.shared.config.run_id.clone(),
        }
    }
}

impl Drop for Coordinator {
    fn drop(&mut self) {
        if self.owner.is_another() {
            std::mem::forget(std::mem::take(self.threads.get_mut()));
            std::mem::forget(self.shared.clone());
        }
        self.stop();
    }
}

impl fmt::Debug for Coordinator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Coordinator")
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}

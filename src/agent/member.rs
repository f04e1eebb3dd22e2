//! A task's life: joining, failing, resetting and ending. Groups share it without keeping the agent alive.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use super::join::{Identity, Membership, join};
use super::session::{Call, Callback, FailureNotifier, Session, SessionManager};
use crate::cluster::layout::Layout;
use crate::error::{Code, Error, Result, error};
use crate::protocol::Request;
use crate::text::clip;
use crate::transport::lock::Mutex;

/// Where an agent is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AgentState {
    /// Built or reset, and not yet through `connect`.
    Disconnected,
    /// A member of a cluster that has not failed.
    Running,
    /// The cluster or this task has failed. [`Agent::check`](crate::Agent::check) gives the root cause.
    Error,
    /// It has shut down or left, for good. An agent that a forked child has inherited is also in this state.
    ShutDown,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Disconnected,
    Connecting,
    Joined,
    Departing,
    Ended,
}

pub struct Member {
    pub sessions: Arc<SessionManager>,
    pub identity: Identity,
    pub notifier: Arc<FailureNotifier>,
    pub preemption_flag: Arc<AtomicBool>,
    stage: Mutex<Stage>,
    /// It outlives its generation, so that `rank` and the like keep their answers. It is written only
    /// under `stage`, and its readers do not exclude each other, so a forked child can read it too.
    membership: RwLock<Option<Arc<Membership>>>,
}

impl Member {
    pub fn new(
        sessions: Arc<SessionManager>,
        identity: Identity,
        callback: Option<Callback>,
    ) -> Arc<Member> {
        Arc::new(Member {
            sessions,
            identity,
            notifier: Arc::new(FailureNotifier::new(callback)),
            preemption_flag: Arc::default(),
            stage: Mutex::new(Stage::Disconnected),
            membership: RwLock::default(),
        })
    }

    /// The latest membership, even if it has ended.
    pub fn membership(&self) -> Option<Arc<Membership>> {
        match self.membership.try_read() {
            Ok(membership) => membership.clone(),
            // It was forked in the middle of a `connect`, whose thread is gone.
            Err(_) if self.sessions.owner.is_another() => None,
            Err(_) => self.membership.read().ok()?.clone(),
        }
    }

    /// Reads the cluster's layout: the coordinator's, or before `connect` the environment's.
    pub fn with_layout<T>(&self, read: impl FnOnce(&Layout) -> T) -> Option<T> {
        match self.membership() {
            Some(membership) => Some(read(&membership.joined.layout)),
            None => self.identity.stated.as_ref().map(read),
        }
    }

    pub fn rank(&self) -> u32 {
        let task = &self.identity.task;
        match self.with_layout(|layout| layout.rank(task.job(), task.index())) {
            Some(Ok(rank)) => rank,
            _ => task.index() as u32,
        }
    }

    pub fn world_size(&self) -> usize {
        self.with_layout(Layout::size).unwrap_or(0) as usize
    }

    pub fn state(&self) -> AgentState {
        if self.sessions.owner.is_another() {
            return AgentState::ShutDown;
        }
        match *self.stage.lock() {
            Stage::Disconnected | Stage::Connecting => AgentState::Disconnected,
            Stage::Ended => AgentState::ShutDown,
            _ if self.notifier.failure().is_some() => AgentState::Error,
            _ => AgentState::Running,
        }
    }

    /// The error of a call that is not allowed at this stage.
    fn refusal(&self, stage: Stage) -> Error {
        let task = &self.identity.task;
        let failure = self.notifier.failure();
        let refusal = match stage {
            Stage::Disconnected => error!(FailedPrecondition, "{task} is not connected"),
            Stage::Connecting => error!(FailedPrecondition, "{task} is still connecting"),
            Stage::Joined if failure.is_some() => {
                error!(FailedPrecondition, "{task} has stopped after a failure")
            }
            Stage::Joined => error!(FailedPrecondition, "{task} is connected and running"),
            Stage::Departing | Stage::Ended => error!(FailedPrecondition, "{task} has shut down"),
        };
        match failure {
            Some(cause) => refusal.caused_by(&cause),
            None => refusal,
        }
    }

    /// The membership of a task that is running.
    pub fn running(&self) -> Result<Arc<Membership>> {
        self.sessions.owner.check()?;
        let stage = self.stage.lock();
        if *stage == Stage::Joined
            && self.notifier.failure().is_none()
            && let Some(membership) = self.membership()
        {
            return Ok(membership);
        }
        Err(self.refusal(*stage))
    }

    pub fn call(&self, membership: &Membership) -> Result<Call> {
        Call::on(&self.sessions, membership.session.clone())
    }

    /// A call for a task that is running.
    pub fn running_call(&self) -> Result<Call> {
        let membership = self.running()?;
        self.call(&membership)
    }

    pub fn connect(&self) -> Result<()> {
        self.sessions.owner.check()?;
        let mut stage = self.stage.lock();
        if *stage != Stage::Disconnected {
            return Err(self.refusal(*stage));
        }
        *stage = Stage::Connecting;
        drop(stage);

        let joined = join(&self.sessions, &self.identity);

        let mut stage = self.stage.lock();
        if *stage != Stage::Connecting {
            let task = &self.identity.task;
            return Err(error!(Cancelled, "{task} was shut down while it connected"));
        }
        *stage = Stage::Disconnected;
        let membership = Arc::new(joined?);
        *stage = Stage::Joined;
        *self
            .membership
            .write()
            .unwrap_or_else(PoisonError::into_inner) = Some(membership.clone());
        let points_ahead = membership
            .late
            .as_ref()
            .map(|late| late.sync_points.clone());
        let must_propose = membership.session.begin_membership(
            self.notifier.clone(),
            self.preemption_flag.clone(),
            membership.joined.agreement,
            points_ahead.unwrap_or_default(),
        );
        drop(stage);
        if must_propose {
            membership.session.send_heartbeat();
        }
        Ok(())
    }

    pub fn report(&self, code: Code, message: &str) -> Result<()> {
        let session = self.running()?.session.clone();
        let message = clip(message.to_owned(), 6 << 10);
        // Another failure may have come first, and only the coordinator knows which is the root
        // cause. This one counts only if the coordinator does not say in time.
        session.report(code, message.clone());
        let task = &self.identity.task;
        let cause = Error::new(code, format!("{task} reported: {message}"));
        session.fail(&cause.into_root(Some(task.clone()), true), false);
        Ok(())
    }

    pub fn reset(&self) -> Result<()> {
        self.sessions.owner.check()?;
        let mut stage = self.stage.lock();
        if *stage != Stage::Joined || self.notifier.failure().is_none() {
            return Err(self.refusal(*stage));
        }
        // Keeps a `connect` on another thread out until the old session is gone.
        *stage = Stage::Connecting;
        drop(stage);
        if let Some(membership) = self.membership() {
            *membership.topology.lock() = None;
            self.sessions.renew(&membership.session);
        }
        self.notifier.clear();
        let mut stage = self.stage.lock();
        if *stage == Stage::Connecting {
            *stage = Stage::Disconnected;
        }
        Ok(())
    }

    /// Shuts down or leaves, and always ends. Returns whether this call told the coordinator.
    pub fn depart(&self, request: Request) -> Result<bool> {
        let running = self.running();
        let mut stage = self.stage.lock();
        if matches!(*stage, Stage::Departing | Stage::Ended) {
            return Ok(false);
        }
        let has_joined = *stage == Stage::Joined;
        if has_joined {
            *stage = Stage::Departing;
        }
        drop(stage);

        let mut outcome = Ok(());
        if has_joined {
            outcome =
                running.and_then(|membership| self.send_departure(&membership.session, request));
        }
        self.end("went away during its shutdown");
        outcome?;
        Ok(has_joined)
    }

    fn send_departure(&self, session: &Arc<Session>, request: Request) -> Result<()> {
        // A task that waits for one could not come to the shutdown.
        session.give_up_locks();
        session.deliver_notice(Duration::MAX);
        session.finish_steps();
        // The coordinator may stop the moment that it has answered, and that is no failure.
        session.end_membership();
        let outcome = Call::last(&self.sessions, session.clone())
            .and_then(|mut call| call.wait(request, &[]));
        if outcome.is_err() {
            session.replay_failure(&self.notifier);
        }
        outcome.map(drop)
    }

    /// Unlike a departure this can be refused, and the task then goes on running.
    pub fn hand_over(&self) -> Result<()> {
        let session = self.running()?.session.clone();
        session.deliver_notice(Duration::MAX);
        // The coordinator is done with this client as soon as it has answered, and that is no failure.
        session.mute();
        Call::last(&self.sessions, session.clone())
            .and_then(|mut call| call.wait(Request::HandOver, &[]))
            .inspect_err(|_| session.unmute())?;
        self.end("has handed its task over");
        Ok(())
    }

    /// Stops the agent's threads. `how` is the root cause if the task is still a member.
    pub fn end(&self, how: &str) {
        *self.stage.lock() = Stage::Ended;
        self.sessions.close(how, self.refusal(Stage::Ended));
        self.notifier.close();
        crate::logging::flush();
    }
}

//! A client's present session, which is opened on first use and replaced by a reset.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::Duration;

use super::dial::Target;
use super::heartbeat;
use super::search::search;
use super::state::Session;
use crate::error::{Error, Result, error};
use crate::text::show_duration;
use crate::transport::deadline::Deadline;
use crate::transport::fork::{Owner, random};
use crate::transport::interrupt;
use crate::transport::lock::Mutex;
use crate::transport::net::{SMALL_STACK, spawn};

pub struct SessionManager {
    pub owner: Owner,
    pub target: Arc<Target>,
    pub connect_timeout: Duration,
    /// Bounds the calls that do not wait.
    pub request_timeout: Duration,
    /// That of the open session, or of the next. It changes only while `current` is locked.
    incarnation: AtomicU64,
    /// How many connections all searches have tried.
    search_attempts: AtomicU64,
    current: Mutex<Current>,
    /// Announces that a search or a head start is over, or that the manager is closed.
    changed: Condvar,
}

struct Current {
    open: Option<OpenSession>,
    /// The thread that is searching for the coordinator. The others wait for it.
    opener: Option<ThreadId>,
    /// What calls get once the owner has ended.
    closed: Option<Error>,
    /// How many [`HeadStart`]s there are.
    head_starts: usize,
}

/// Holds other calls back until it is dropped, so that a watch that was started before first
/// contact sees the writes that its own program made after that.
pub struct HeadStart {
    sessions: Arc<SessionManager>,
}

impl Drop for HeadStart {
    fn drop(&mut self) {
        self.sessions.current.lock().head_starts -= 1;
        self.sessions.changed.notify_all();
    }
}

struct OpenSession {
    session: Arc<Session>,
    heartbeat_thread: JoinHandle<()>,
    /// Disconnects when that thread is done.
    ended: crossbeam_channel::Receiver<()>,
}

impl OpenSession {
    fn finish(self, how: &str) {
        self.session.say_goodbye(how);
        // In an outage it may be waiting for a resolver or for dead hosts, and then ends by itself.
        let waited = self.ended.recv_timeout(Duration::from_millis(500));
        if waited.is_err_and(|why| why.is_disconnected()) {
            let _ = self.heartbeat_thread.join();
        }
    }
}

impl SessionManager {
    pub fn new(
        target: Target,
        connect_timeout: Duration,
        request_timeout: Duration,
    ) -> Arc<SessionManager> {
        let current = Mutex::new(Current {
            open: None,
            opener: None,
            closed: None,
            head_starts: 0,
        });
        Arc::new(SessionManager {
            owner: Owner::this_process(),
            target: Arc::new(target),
            connect_timeout,
            request_timeout,
            incarnation: AtomicU64::new(random()),
            search_attempts: AtomicU64::new(0),
            current,
            changed: Condvar::new(),
        })
    }

    pub fn incarnation(&self) -> u64 {
        self.incarnation.load(Relaxed)
    }

    pub fn open_session(&self) -> Option<Arc<Session>> {
        let current = self.current.lock();
        Some(current.open.as_ref()?.session.clone())
    }

    /// The session, if a call can use it without waiting. Every call of a store begins here.
    pub fn ready_session(&self) -> Result<Option<Arc<Session>>> {
        self.owner.check()?;
        let mut current = self.current.lock();
        if let Some(refusal) = &current.closed {
            return Err(refusal.clone());
        }
        self.drop_forgotten_session(&mut current);
        let ready = current.open.as_ref().filter(|_| current.head_starts == 0);
        Ok(ready.map(|open| open.session.clone()))
    }

    /// The session. If there is none, it looks for the coordinator for up to `timeout`.
    pub fn session(&self, timeout: Duration) -> Result<Arc<Session>> {
        self.drop_forgotten_session(&mut self.current.lock());
        self.open_or_await(timeout.min(self.connect_timeout))
    }

    /// A store that was paused past the heartbeat timeout can simply start again.
    fn drop_forgotten_session(&self, current: &mut Current) {
        if let Some(open) = &current.open
            && open.session.is_forgotten_non_member()
        {
            current.open = None;
            self.incarnation.store(random(), Relaxed);
        }
    }

    pub fn head_start(self: &Arc<Self>) -> HeadStart {
        self.current.lock().head_starts += 1;
        HeadStart {
            sessions: self.clone(),
        }
    }

    pub fn await_head_starts(&self, timeout: Duration) -> Result<()> {
        let must_wait = |current: &mut Current| current.head_starts > 0;
        interrupt::wait_while(&self.current, &self.changed, timeout, must_wait).map(drop)
    }

    /// Opens a session, unless another thread gets there first.
    fn open_or_await(&self, timeout: Duration) -> Result<Arc<Session>> {
        let this_thread = thread::current().id();
        // The hook of `interruptible` has called, and the search cannot go on until that returns.
        if self.current.lock().opener == Some(this_thread) {
            return Err(error!(
                FailedPrecondition,
                "this call has interrupted one that is still looking for the coordinator at {}",
                self.target.address
            ));
        }
        let deadline = Deadline::after(timeout);
        let mut current =
            interrupt::wait_while(&self.current, &self.changed, timeout, |current| {
                current.opener.is_some()
            })?;
        if current.opener.is_some() {
            let address = &self.target.address;
            let waited = show_duration(timeout);
            return Err(error!(
                DeadlineExceeded,
                "could not reach the coordinator at {address} within {waited}"
            ));
        }
        if let Some(refusal) = &current.closed {
            return Err(refusal.clone());
        }
        if let Some(open) = &current.open {
            return Ok(open.session.clone());
        }
        current.opener = Some(this_thread);
        let incarnation = self.incarnation();
        drop(current);

        let opened = self.open(incarnation, timeout, deadline);

        let mut current = self.current.lock();
        current.opener = None;
        self.changed.notify_all();
        let open = opened?;
        if let Some(refusal) = current.closed.clone() {
            drop(current);
            open.finish("was closed while it connected");
            return Err(refusal);
        }
        let session = open.session.clone();
        current.open = Some(open);
        Ok(session)
    }

    fn open(&self, incarnation: u64, timeout: Duration, deadline: Deadline) -> Result<OpenSession> {
        let contact = search(
            &self.target,
            incarnation,
            &self.search_attempts,
            timeout,
            deadline,
            |pause| self.sleep(pause),
        )?;
        let session = Arc::new(Session::new(self.target.clone(), incarnation, &contact)?);
        let for_thread = session.clone();
        let (running, ended) = crossbeam_channel::bounded(0);
        let heartbeat_thread = spawn("coord-heartbeat", Some(2 * SMALL_STACK), move || {
            let _running = running;
            heartbeat::run(for_thread, contact.connection)
        })?;
        Ok(OpenSession {
            session,
            heartbeat_thread,
            ended,
        })
    }

    /// Sleeps for `pause`, and fails as soon as the manager is closed.
    pub fn sleep(&self, pause: Duration) -> Result<()> {
        let current = interrupt::wait_while(&self.current, &self.changed, pause, |current| {
            current.closed.is_none()
        })?;
        match &current.closed {
            Some(refusal) => Err(refusal.clone()),
            None => Ok(()),
        }
    }

    /// Ends `session`, unless another has replaced it. The next has a new incarnation.
    pub fn renew(&self, session: &Arc<Session>) {
        let mut current = self.current.lock();
        if let Some(open) = current
            .open
            .take_if(|open| Arc::ptr_eq(&open.session, session))
        {
            self.incarnation.store(random(), Relaxed);
            drop(current);
            open.finish("was reset");
        }
    }

    /// Ends the session for good. `how` is the root cause if its task is still a member.
    pub fn close(&self, how: &str, refusal: Error) {
        let mut current = self.current.lock();
        current.closed.get_or_insert(refusal);
        let open = current.open.take();
        drop(current);
        self.changed.notify_all();
        if let Some(open) = open {
            open.finish(how);
        }
    }
}

impl Drop for SessionManager {
    fn drop(&mut self) {
        let open = self.current.get_mut().open.take();
        if self.owner.is_another() {
            std::mem::forget(open);
        } else if let Some(open) = open {
            open.finish("was dropped");
        }
    }
}

//! Locks, and the guard that says whether one can still be trusted.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::session::{Call, Session, SessionManager};
use crate::error::{Error, Result, error};
use crate::protocol::Request;
use crate::sys::host_name;
use crate::text::quoted;

/// A lock that is held; see [`Store::lock`](crate::Store::lock).
///
/// Dropping it releases the lock, and waits for the coordinator to confirm that. In an outage the drop
/// waits for at most 2 s, and the lock is released when the connection is back.
#[must_use = "the lock is released as soon as this is dropped"]
pub struct LockGuard {
    /// Keeps a standalone store's session open.
    sessions: Arc<SessionManager>,
    session: Arc<Session>,
    name: String,
    ticket: u64,
    fence: u64,
    lost: OnceLock<Error>,
}

impl LockGuard {
    pub(super) fn acquire(
        sessions: &Arc<SessionManager>,
        name: String,
        timeout: Duration,
    ) -> Result<LockGuard> {
        let mut call = Call::begin(sessions, timeout)?;
        let session = call.session().clone();
        // It comes first, so that its drop also frees a lock whose grant this call never hears of.
        let mut guard = LockGuard {
            ticket: session.take_ticket()?,
            sessions: sessions.clone(),
            session,
            name: name.clone(),
            fence: 0,
            lost: OnceLock::new(),
        };
        let request = Request::Lock {
            name,
            ticket: guard.ticket,
            host: host_name(),
            pid: std::process::id(),
            timeout: call.rest_of(timeout),
        };
        guard.fence = call.wait(request, &[])?.number()? as u64;
        guard.session.await_lease(guard.ticket)?;
        guard.check()?;
        Ok(guard)
    }

    /// A number that is higher than that of every earlier grant, and below 2^53.
    ///
    /// A process can be paused just after a [`check`](Self::check). So send this with each write, and have
    /// whatever the lock protects refuse a number below the highest that it has seen.
    pub fn fence(&self) -> u64 {
        self.fence
    }

    /// Fails with `Aborted` once the lock can no longer be trusted, which is before anyone else can get it.
    /// It does no I/O. After one failure it always fails, and the guard should be dropped.
    ///
    /// Otherwise it returns how much longer the lock is this process's own, even if nothing more is
    /// heard from the coordinator. Each heartbeat renews that.
    pub fn check(&self) -> Result<Duration> {
        self.sessions.owner.check()?;
        if let Some(lost) = self.lost.get() {
            return Err(lost.clone());
        }
        self.session
            .trust(self.ticket)
            .map_err(|cause| self.lost.get_or_init(|| self.loss(&cause)).clone())
    }

    fn loss(&self, cause: &Error) -> Error {
        let name = quoted(&self.name);
        match cause.root_cause() {
            Some(root) => error!(Aborted, "the lock {name} was lost").caused_by(root),
            None => error!(Aborted, "the lock {name} was lost: {}", cause.message()),
        }
    }
}

impl Drop for LockGuard {
    fn drop(&mut self) {
        if self.sessions.owner.is_another() {
            std::mem::forget(self.session.clone());
        } else {
            self.session.give_up_ticket(self.ticket);
        }
    }
}

impl fmt::Debug for LockGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockGuard")
            .field("name", &self.name)
            .field("fence", &self.fence)
            .finish_non_exhaustive()
    }
}

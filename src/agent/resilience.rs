//! Claims, sections and preemption: the agent's calls for jobs that lose tasks, hang or are evicted.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::handle::Agent;
use super::session::Session;
use crate::error::Result;
use crate::protocol::{ClosingStage, Request, WriteMode};
use crate::text::clip;
use crate::transport::fork::Owner;

/// A stretch of work that must end in time. It ends when dropped; see [`Agent::section`].
#[must_use = "the section ends as soon as this is dropped"]
pub struct Section {
    /// The session and the section's id, unless the agent was not running.
    open: Option<(Arc<Session>, u64)>,
    owner: Owner,
}

impl Agent {
    /// Inserts a key that is deleted when this incarnation dies or goes, such as a mark on a work item.
    ///
    /// If the key is present: `AlreadyExists`. Deleting it gives the claim up. A task that was paused may
    /// not know yet that its claim is gone, so for a lock or a leader use [`Store::lock`](crate::Store::lock).
    pub fn claim(&self, key: impl AsRef<str>, value: impl AsRef<[u8]>) -> Result<()> {
        self.member.running()?;
        self.store().write(WriteMode::Claim, key, value.as_ref())
    }

    /// Keeps a task that fails only because a peer did from being named as the root cause.
    ///
    /// When tasks also talk to each other, a peer's sockets may close before the coordinator knows why. So
    /// call this with [`Sockets`](ClosingStage::Sockets) before you close yours, and with
    /// [`Failing`](ClosingStage::Failing) before you report an error that a peer's end could have caused.
    /// `why` is the error in hand, or empty.
    ///
    /// If the job fails meanwhile, it returns that root cause. Otherwise it returns words for the task that
    /// stopped communicating first, if that is another. A task waits for 15 s at most, or for a silent peer
    /// one and a half heartbeat timeouts.
    pub fn closing(&self, stage: ClosingStage, why: impl AsRef<str>) -> Result<Option<String>> {
        let why = clip(why.as_ref().to_owned(), 4 << 10);
        let first = self
            .member
            .running_call()?
            .wait(Request::Closing { stage, why }, &[])?
            .payload;
        Ok((!first.is_empty()).then(|| String::from_utf8_lossy(&first).into_owned()))
    }

    /// Fails this task with `DeadlineExceeded` if the guard lives longer than `limit`. It costs no round trip.
    ///
    /// Heartbeats carry the open sections, so the status and barrier errors show them.
    /// An agent that is not running opens none.
    pub fn section(&self, name: impl AsRef<str>, limit: Duration) -> Section {
        let owner = self.member.sessions.owner;
        let Ok(membership) = self.member.running() else {
            return Section { open: None, owner };
        };
        let session = membership.session.clone();
        let id = session.open_section(name.as_ref(), limit);
        Section {
            open: Some((session, id)),
            owner,
        }
    }

    /// Gives notice that the job is about to be stopped; see [`reached_sync_point`](Self::reached_sync_point).
    pub fn notify_preemption(&self) -> Result<()> {
        self.member.running()?.session.give_preemption_notice();
        Ok(())
    }

    /// A flag that a signal handler can set to give notice. The agent clears it when it does so,
    /// at the next `reached_sync_point` or heartbeat.
    pub fn preemption_flag(&self) -> Arc<AtomicBool> {
        self.member.preemption_flag.clone()
    }

    /// Call this on every step, with the same rising numbers on every task. After a preemption notice it
    /// returns true on all tasks at one and the same step, which none had passed.
    ///
    /// It costs no round trip until there is a notice, and then waits only for the others' heartbeat threads.
    pub fn reached_sync_point(&self, step: u64) -> Result<bool> {
        let membership = self.member.running()?;
        let is_first_step = !membership.has_taken_a_step.swap(true, Relaxed);
        let is_sync_point = membership.session.pass_step(step)?;
        if is_sync_point && is_first_step && membership.late.is_some() {
            // The others may have stopped for that point at an earlier step, which this task never took.
            let response = self
                .member
                .call(&membership)?
                .ask(Request::IsSyncPoint { step }, &[])?;
            return Ok(response.number()? == 1);
        }
        Ok(is_sync_point)
    }
}

impl Drop for Section {
    fn drop(&mut self) {
        if self.owner.is_another() {
            std::mem::forget(self.open.take());
        } else if let Some((session, id)) = &self.open {
            session.close_section(*id);
        }
    }
}

impl fmt::Debug for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Section").finish_non_exhaustive()
    }
}

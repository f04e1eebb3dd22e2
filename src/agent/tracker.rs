//! Telling the coordinator how far a task has come in its own communication library.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::handle::Agent;
use super::session::Session;
use crate::protocol::progress::Position;
use crate::protocol::{encode, fingerprint};
use crate::transport::fork::Owner;

/// Counts a task's operations in one group of its own; see [`Agent::track`]. Dropping it ends that.
pub struct Tracker {
    /// Unless the agent was not running.
    session: Option<Arc<Session>>,
    group: u64,
    rank: u32,
    counts_receives: AtomicBool,
    owner: Owner,
}

impl Agent {
    /// Has heartbeats carry this task's progress in a group of another library, such as an NCCL communicator.
    /// The coordinator can then name the task that the others wait for. No call costs a round trip.
    ///
    /// An error that this task reports with the words `collective operation timeout` is laid to the task that it waits for.
    ///
    /// Every member gives the same name before its first operation, and no other group of the generation may
    /// have it, not even one that is rebuilt. Begin with the group of all tasks, in which stragglers are looked for.
    /// Up to 64 groups are followed, and each peer of a transfer counts as one.
    ///
    /// ```
    /// # let coordinator = coordination_service::Coordinator::builder().tasks(1).bind("127.0.0.1:0")?;
    /// # let agent = coordination_service::Agent::builder(coordinator.address(), 0).connect()?;
    /// let world = agent.track("world");
    /// world.enter("all-reduce");
    /// // The library's own all-reduce goes here.
    /// # agent.shutdown()?;
    /// # Ok::<(), coordination_service::Error>(())
    /// ```
    pub fn track(&self, group: impl AsRef<str>) -> Tracker {
        let group = fingerprint([group.as_ref().as_bytes()]);
        let session = self.member.running().ok().map(|it| it.session.clone());
        if let Some(session) = &session {
            session.open_group(group);
        }
        Tracker {
            rank: self.member.rank(),
            counts_receives: AtomicBool::new(true),
            session,
            group,
            owner: self.member.sessions.owner,
        }
    }
}

impl Tracker {
    /// Call it before each collective, with a word for its kind that is the same on all members.
    pub fn enter(&self, operation: &str) {
        self.count(self.group, operation, None);
    }

    /// Says that the group's collective with this number, from 1, is the oldest that has not finished. Repeat it
    /// each second while that is so. If all members are in different kinds of collective with one number, the job fails.
    pub fn unfinished(&self, number: u64, operation: &str) {
        if let Some(session) = self.session() {
            session.note_unfinished(self.group, number, operation);
        }
    }

    /// Call it before each send to the task of this rank.
    pub fn send(&self, to: usize) {
        self.count(
            self.transfers(self.rank, to as u32),
            Position::TRANSFER,
            None,
        );
    }

    /// Call it before each receive from the task of this rank.
    pub fn receive(&self, from: usize) {
        let from = from as u32;
        if self.counts_receives.load(Relaxed) {
            self.count(
                self.transfers(from, self.rank),
                Position::TRANSFER,
                Some(from),
            );
        }
    }

    /// Call it before a receive from whichever task sends. Transfers to this task are then no longer followed.
    pub fn receive_from_any(&self) {
        if let Some(session) = self.session()
            && self.counts_receives.swap(false, Relaxed)
        {
            session.forget_receives(self.group);
        }
    }

    /// A forked child has none.
    fn session(&self) -> Option<&Arc<Session>> {
        self.session.as_ref().filter(|_| !self.owner.is_another())
    }

    fn transfers(&self, from: u32, to: u32) -> u64 {
        fingerprint([&*encode(&(self.group, (from, to)))])
    }

    fn count(&self, group: u64, operation: &str, source: Option<u32>) {
        if let Some(session) = self.session() {
            session.enter_operation(self.group, group, operation, source);
        }
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        if self.owner.is_another() {
            std::mem::forget(self.session.take());
        } else if let Some(session) = &self.session {
            session.close_group(self.group);
        }
    }
}

impl fmt::Debug for Tracker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tracker").finish_non_exhaustive()
    }
}

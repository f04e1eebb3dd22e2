//! What an operator asks of a coordinator. Any store can, whether or not it belongs to a task.

use std::thread;
use std::time::Duration;

use super::store::Store;
use super::watch::Watch;
use crate::cluster::task::IntoTask;
use crate::error::Result;
use crate::protocol::Request;
use crate::status::{HistoryEntry, Stacks, Status};

impl Store {
    /// What the cluster and each of its tasks are doing. Its cost grows with the number of tasks.
    pub fn status(&self) -> Result<Status> {
        let json = self.ask(Request::Status { json: true }, &[])?;
        Status::from_json(&String::from_utf8_lossy(&json))
    }

    /// Where each task of a job under `coordinator run` is now. It takes half a second, or 3 s if a host is silent.
    /// For any other job: `FailedPrecondition`.
    pub fn stacks(&self) -> Result<Stacks> {
        let mut is_new = true;
        loop {
            let stacks = Stacks::from_json(&self.ask(Request::Stacks { is_new }, &[])?)?;
            if stacks.is_complete {
                return Ok(stacks);
            }
            is_new = false;
            thread::sleep(Duration::from_millis(100));
        }
    }

    /// The [history](Status::history) so far, and then each entry as it is made.
    pub fn watch_history(&self) -> Result<Watch<HistoryEntry>> {
        Watch::start(&self.sessions, Request::WatchHistory, |_, json| {
            HistoryEntry::from_json(&json.unwrap_or_default())
        })
    }

    /// Fails the cluster with `Aborted` and this message as the root cause.
    pub fn abort(&self, message: impl AsRef<str>) -> Result<()> {
        let message = message.as_ref().to_owned();
        self.ask(Request::Abort { message }, &[])?;
        Ok(())
    }

    /// Fails one task as if it had died, with `Aborted` and a cause that gives `reason`, which may be empty.
    ///
    /// A recoverable job goes on without the task. Otherwise this is the cluster's root cause. The task's
    /// own process is told too. If the cluster has no such task: `InvalidArgument`. If it is not running:
    /// `FailedPrecondition`.
    pub fn evict(&self, task: impl IntoTask, reason: impl AsRef<str>) -> Result<()> {
        let request = Request::Evict {
            task: task.to_task()?,
            reason: reason.as_ref().to_owned(),
        };
        self.ask(request, &[])?;
        Ok(())
    }

    /// Retires a host of a job [across hosts](crate::hosts). The tasks get a preemption notice, and when
    /// they have stopped they start again without it. It returns at once. With no such host: `NotFound`.
    pub fn drain(&self, host: impl AsRef<str>) -> Result<()> {
        let host = host.as_ref().to_owned();
        self.ask(Request::Drain { host }, &[])?;
        Ok(())
    }

    /// Gives a preemption notice; see [`Agent::reached_sync_point`](crate::Agent::reached_sync_point).
    pub fn preempt(&self) -> Result<()> {
        self.ask(Request::Preempt, &[])?;
        Ok(())
    }
}

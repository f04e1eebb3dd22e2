//! The entries of the coordinator's history.

use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::json_text::{as_date, escape};
use crate::cluster::task::TaskId;
use crate::error::{Result, error};
use crate::text::Printable;

/// One thing that has happened. `Display` gives the line that `coordinator history` prints.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HistoryEntry {
    /// Counts from 1, in the order of recording. A gap means that entries have been dropped.
    pub id: u64,
    /// When it happened, or for several events the first, by the coordinator's clock.
    #[serde(with = "as_date")]
    pub time: SystemTime,
    /// The generation that it belongs to, which for a failed start is the one that did not form.
    pub generation: u64,
    /// What sort of thing it was.
    pub kind: HistoryKind,
    /// The task that it is about, if it is about one.
    pub task: Option<TaskId>,
    /// That task's host, or the address of a caller that was refused.
    pub host: Option<String>,
    /// Words for people, not escaped. For a failure it is the root cause.
    pub message: String,
    /// How many events it stands for.
    pub count: u64,
}

/// What a [`HistoryEntry`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum HistoryKind {
    /// The tasks have joined, and a generation has opened.
    Formed,
    /// A generation has shut down.
    Finished,
    /// A generation has failed, or an attempt to form one.
    Failed,
    /// A task of a recoverable job has failed.
    Lost,
    /// A new process has taken a task's place.
    Replaced,
    /// A task has joined a generation that had opened without it.
    Joined,
    /// A task has left, or has handed over.
    Left,
    /// A round, a join or a long wait in the store has timed out, or the lease of a lock's holder.
    Timeout,
    /// A task has replaced its connection.
    Reconnected,
    /// A connection, a join or a request that was past a limit has been refused.
    Refused,
    /// A preemption notice has been given.
    Preempted,
    /// The tasks have agreed on the step at which they stop for it.
    SyncPoint,
    /// A task or a host has been blamed, for the first time, for keeping the others waiting.
    Straggler,
    /// A host has come, gone or been set aside, or a generation has been started on some.
    Host,
    /// A task has held up the others' own collectives for longer than is usual.
    Hang,
    /// A generation has stopped on purpose, so that the job can change its hosts.
    Stopped,
    /// What the task that a failure is laid to had printed, or where it hung.
    Detail,
    /// The job trains again. The message says what the interruption has cost.
    Resumed,
    /// A kind that only a later release knows.
    #[serde(other)]
    Other,
}

/// The name that the JSON has.
impl fmt::Display for HistoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl HistoryEntry {
    /// One line of JSON, escaped as [`Status::to_json`](super::Status::to_json) is.
    pub fn to_json(&self) -> String {
        escape(&serde_json::to_string(self).expect("it holds no map"))
    }

    /// Reads what [`to_json`](Self::to_json) gives, such as a line of a history file.
    pub fn from_json(json: &[u8]) -> Result<HistoryEntry> {
        serde_json::from_slice(json)
            .map_err(|cause| error!(Unknown, "an entry of the history cannot be read: {cause}"))
    }
}

impl fmt::Display for HistoryEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}  generation {}  {:<11}  {}",
            humantime::format_rfc3339_seconds(self.time),
            self.generation,
            self.kind.to_string(),
            Printable(&self.message)
        )
    }
}

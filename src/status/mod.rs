//! A picture of the cluster at one moment, as [`Store::status`] and [`Coordinator::status`] give it.
//!
//! ```
//! use coordination_service::Coordinator;
//! use coordination_service::status::{ClusterPhase, Condition};
//!
//! let coordinator = Coordinator::builder().tasks(2).bind("127.0.0.1:0")?;
//! let status = coordinator.store().status()?;
//! assert_eq!(status.phase, ClusterPhase::Forming);
//! assert_eq!(status.tasks[0].activity.condition, Condition::Absent);
//! println!("{status}");
//! # Ok::<(), coordination_service::Error>(())
//! ```
//!
//! [`Store::status`]: crate::Store::status
//! [`Coordinator::status`]: crate::Coordinator::status

mod account;
mod counters;
mod groups;
mod history;
mod holder;
mod hosts;
mod json;
mod json_text;
mod metrics;
mod page;
mod recent;
mod screen;
mod stacks;
mod stragglers;

use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

pub use self::account::{Account, Interruption, InterruptionKind, LostTime};
pub(crate) use self::counters::{Counters, FailureKind};
pub use self::history::{HistoryEntry, HistoryKind};
pub(crate) use self::holder::Holder;
pub use self::hosts::{HostState, HostStatus};
use self::json_text::as_seconds;
pub use self::stacks::{StackGroup, Stacks};
pub use self::stragglers::{Lateness, Straggler};
use crate::cluster::task::{TaskId, TaskList, TaskStatus};
use crate::error::Error;
use crate::text::Printable;

pub(crate) use self::page::PAGE;

/// A job that is making progress has waits shorter than this all the time.
pub(crate) const BRIEF_WAIT: Duration = Duration::from_secs(2);

/// What the cluster is doing. `Display` gives the text that `coordinator status` prints.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// How many times the cluster has formed.
    pub generation: u64,
    /// How far that generation has come.
    pub phase: ClusterPhase,
    /// The root cause, in the phase `Failed`.
    pub failure: Option<Error>,
    /// Every task, in rank order.
    pub tasks: Vec<TaskReport>,
    /// In a job across hosts: those of the generation in rank order, and then the others.
    pub hosts: Vec<HostStatus>,
    /// The 64 oldest open rounds and any join or shutdown, the oldest first.
    pub waits: Vec<OpenWait>,
    /// What has happened, the oldest first. It keeps the last 64 to 256 entries of each kind.
    pub history: Vec<HistoryEntry>,
    /// Up to 32 tasks that keep the others waiting, or have done, the worst first.
    pub stragglers: Vec<Straggler>,
    /// The same for hosts, in a job that has several.
    pub straggling_hosts: Vec<Straggler>,
    /// The latest look at the tasks, while they hang or after a failure.
    pub stacks: Option<Stacks>,
    /// The time in which the job has not trained.
    pub account: Account,
    /// The hosts that have a standby ready for each task, under `run --warm`.
    pub warm_hosts: Vec<String>,
    /// The number of keys in the store.
    pub keys: usize,
    /// The memory that counts against the store's limit.
    pub store_bytes: u64,
    /// The store's limit, in bytes.
    pub store_limit: u64,
    /// The number of calls that are waiting.
    pub parked_calls: usize,
    /// The number of open watches.
    pub watchers: usize,
    /// The number of connections that are past their handshake.
    pub connections: usize,
    /// The oldest waits for keys, queues and the like, the oldest first.
    pub(crate) store_waits: Vec<StoreWait>,
    /// What has become of this generation's latest preemption notice, in words.
    pub(crate) preemption: Option<String>,
    /// How many hosts the job takes, and how many restarts it has used, if it has hosts.
    pub(crate) hosts_summary: Option<String>,
    /// Set if the coordinator has a state directory.
    pub(crate) holder: Option<Holder>,
    /// The job has ended with its work unfinished.
    pub(crate) is_preempted: bool,
    /// The job is running and no round is held up, so brief waits mean nothing.
    pub(crate) is_steady: bool,
    /// When it was taken, by the clock of the history.
    pub(crate) time: SystemTime,
    /// Only the metrics show these, so they are zero in a status that a client has fetched.
    pub(crate) counters: Counters,
}

/// How far a generation has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ClusterPhase {
    /// The first generation is waiting for its tasks.
    Forming,
    /// The generation has formed, and has not ended. A coordinator with only a store is always here.
    Running,
    /// It has failed, and [`Status::failure`] says why.
    Failed,
    /// Its tasks have shut down or left.
    Finished,
}

impl ClusterPhase {
    fn name(self) -> &'static str {
        match self {
            Self::Forming => "forming",
            Self::Running => "running",
            Self::Failed => "failed",
            Self::Finished => "finished",
        }
    }
}

/// One task in a [`Status`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TaskReport {
    /// Its name, its state and its process.
    pub status: TaskStatus,
    /// What it is doing.
    pub activity: Activity,
    /// A process that a launcher has started for it, and that has not joined.
    pub(crate) started_pid: Option<u32>,
}

/// What a task is doing, as far as the coordinator knows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Activity {
    /// The kind of activity.
    pub condition: Condition,
    /// Words for people, such as `waiting at the barrier "save"`. The wording may change.
    pub text: String,
    /// How long it has gone on, if that is known.
    pub age: Option<Duration>,
}

/// What a task is doing, in broad terms. The most alarming are ordered first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Condition {
    /// It has died, or has reported an error.
    Failed,
    /// Its heartbeat is late, or its connection has closed.
    Silent,
    /// It has not connected.
    Absent,
    /// It is running its own code.
    Running,
    /// It is blocked in a call.
    Waiting,
    /// It has shut down or left.
    Gone,
}

impl Condition {
    const ALL: [Self; 6] = [
        Self::Failed,
        Self::Silent,
        Self::Absent,
        Self::Running,
        Self::Waiting,
        Self::Gone,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Failed => "failed",
            Self::Silent => "silent",
            Self::Absent => "absent",
            Self::Running => "running",
            Self::Waiting => "waiting",
            Self::Gone => "gone",
        }
    }
}

/// An open round, the shutdown barrier, or the forming of a generation.
///
/// `Display` gives a line such as `61 of 64 tasks have joined; waiting for worker:7, 12-13`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OpenWait {
    /// The round's name, not escaped, or else the call that waits, such as `connect` or `shutdown`.
    /// A wait in the tasks' own collectives is named `hang`.
    pub name: String,
    /// How many tasks have arrived.
    pub arrived: usize,
    missing: TaskList,
    /// How long it has been open.
    #[serde(rename = "seconds", with = "as_seconds")]
    pub age: Duration,
    summary: String,
}

impl OpenWait {
    /// The title of the wait for a generation to form.
    pub(crate) const CONNECT: &str = "connect";

    /// `title` is how a sentence names the wait, such as `the barrier "save"`.
    pub(crate) fn new(
        name: &str,
        title: &str,
        arrived: usize,
        missing: TaskList,
        age: Duration,
    ) -> OpenWait {
        let done = match title {
            Self::CONNECT => "joined".to_owned(),
            _ => format!("reached {title}"),
        };
        let total = arrived + missing.len();
        OpenWait {
            name: name.to_owned(),
            arrived,
            age,
            summary: format!("{arrived} of {total} tasks have {done}; waiting for {missing}"),
            missing,
        }
    }

    /// The wait between two generations of a job across hosts.
    pub(crate) fn for_hosts(summary: String, age: Duration) -> OpenWait {
        OpenWait {
            name: "hosts".to_owned(),
            arrived: 0,
            age,
            missing: TaskList::new(Vec::new()),
            summary,
        }
    }

    pub(crate) fn for_hang(summary: String, missing: TaskList, age: Duration) -> OpenWait {
        OpenWait {
            name: "hang".to_owned(),
            arrived: 0,
            age,
            missing,
            summary,
        }
    }

    /// The tasks that it is waiting for, in rank order.
    pub fn missing(&self) -> &[TaskId] {
        self.missing.as_slice()
    }
}

impl fmt::Display for OpenWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Printable(&self.summary).fmt(f)
    }
}

/// The calls that wait for one thing in the store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StoreWait {
    /// Of the oldest call.
    #[serde(rename = "seconds", with = "as_seconds")]
    pub age: Duration,
    /// Such as `worker:2 is waiting for the key "data"`.
    pub summary: String,
}

//! What a client asks on a call connection. Values travel in the frame's payload, not in these fields.

use std::net::IpAddr;
use std::time::Duration;

use super::codec::choice;
use super::hosts::{JobIdentity, Offer, Report};
use super::key_list::KeyList;
use crate::cluster::layout::Layout;
use crate::cluster::ranks::RankSet;
use crate::cluster::task::TaskId;
use crate::error::Code;

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    /// `stated` is the cluster as the task believes it to be.
    Join {
        host: String,
        pid: u32,
        stated: Option<Layout>,
        timeout: Duration,
    },
    Shutdown,
    Leave,
    HandOver,
    /// Takes a place in the order of blame. The reply's payload says who stopped first, if another task did.
    Closing {
        stage: ClosingStage,
        why: String,
    },
    /// Asked by a late joiner about its first step.
    IsSyncPoint {
        step: u64,
    },
    /// No ranks means all.
    TaskStates {
        ranks: RankSet,
    },
    LiveGroup {
        timeout: Duration,
    },
    /// No members means all.
    Round {
        scope: Scope,
        name: String,
        members: RankSet,
        operation: Operation,
        timeout: Duration,
    },
    CancelBarrier {
        name: String,
    },

    Write {
        mode: WriteMode,
        key: String,
    },
    Get {
        key: String,
        timeout: Duration,
    },
    TryGet {
        key: String,
    },
    List {
        directory: String,
    },
    Delete {
        key: String,
    },
    Increment {
        key: String,
        amount: i64,
    },
    /// The payload is the expected value, of this length, and then the new one.
    CompareAndSet {
        key: String,
        expected: Option<u32>,
    },
    GetMany {
        keys: KeyList,
        timeout: Duration,
    },
    SetMany {
        entries: Vec<(String, u32)>,
    },
    Push {
        queue: String,
    },
    Pop {
        queue: String,
        timeout: Duration,
    },
    TryPop {
        queue: String,
    },
    QueueLength {
        queue: String,
    },
    /// A pop whose item goes back to its queue if a heartbeat leaves the ticket out, or the client ends.
    /// Without a timeout it does not wait.
    Reserve {
        queue: String,
        ticket: u64,
        timeout: Option<Duration>,
    },
    /// Drops a reserved item for good.
    Finish {
        ticket: u64,
    },
    /// Whether all the keys are present. With a timeout, it waits until they are.
    Contains {
        keys: KeyList,
        timeout: Option<Duration>,
    },
    /// As `GetMany`, or without a timeout as `Contains`. But a key also counts as present, with an
    /// empty value, while the queue of that name has an item.
    KeysOrQueues {
        keys: KeyList,
        timeout: Option<Duration>,
    },
    ListKeys {
        directory: String,
        count_only: bool,
    },
    /// As `CompareAndSet`, but a refusal carries the value that is there.
    CompareAndSwap {
        key: String,
        expected: Option<u32>,
    },

    Watch {
        key: String,
    },
    WatchTasks,
    WatchHistory,
    NextChanges,
    Unwatch,

    /// A heartbeat that leaves the ticket out releases the lock.
    Lock {
        name: String,
        ticket: u64,
        host: String,
        pid: u32,
        timeout: Duration,
    },
    /// Who holds a lock. It takes no place in the line, and uses no fence.
    LockHolder {
        name: String,
    },
    /// A barrier among any `count` callers. `who` names this one in the others' errors.
    Meet {
        name: String,
        count: usize,
        who: String,
        timeout: Duration,
    },

    Status {
        json: bool,
    },
    Abort {
        message: String,
    },
    Preempt,
    Evict {
        task: TaskId,
        reason: String,
    },
    Drain {
        host: String,
    },

    /// Makes the caller a host, which has this address. The reply's payload is the policy.
    Enlist {
        offer: Offer,
        ip: IpAddr,
    },
    /// The same for a host that says which jobs its tasks are of.
    EnlistJobs {
        offer: Offer,
        ip: IpAddr,
        jobs: Vec<(String, usize)>,
        identity: Option<JobIdentity>,
    },
    /// The reply's payload is the order.
    NextOrder,
    HostReport {
        report: Report,
    },
    /// The reply's payload is the host's `RolePlace`, if it has tasks.
    RolePlace,
    /// What a host has seen in a look.
    Sightings {
        look: u64,
        tasks: Vec<super::progress::Sighting>,
    },
    /// The reply's payload is the latest look so far, as JSON.
    Stacks {
        is_new: bool,
    },
    /// The reply's payload is the account of lost time, as JSON.
    Account,
    /// The process of the host with this incarnation has died, and so have its tasks.
    HostEnded {
        host: u64,
    },

    /// Makes its connection the client's sentinel. It is no business of the rules.
    Sentinel,
}
choice!(Request, "request":
    0x10 => Join { host, pid, stated, timeout },
    0x11 => Shutdown,
    0x12 => Leave,
    0x13 => TaskStates { ranks },
    0x14 => LiveGroup { timeout },
    0x15 => Round { scope, name, members, operation, timeout },
    0x16 => CancelBarrier { name },
    0x17 => HandOver,
    0x18 => IsSyncPoint { step },
    0x19 => Sentinel,
    0x1a => Closing { stage, why },
    0x20 => Write { mode, key },
    0x21 => Get { key, timeout },
    0x22 => TryGet { key },
    0x23 => List { directory },
    0x24 => Delete { key },
    0x25 => Increment { key, amount },
    0x26 => CompareAndSet { key, expected },
    0x27 => GetMany { keys, timeout },
    0x28 => SetMany { entries },
    0x29 => Push { queue },
    0x2a => Pop { queue, timeout },
    0x2b => TryPop { queue },
    0x2c => QueueLength { queue },
    0x2d => Contains { keys, timeout },
    0x2e => ListKeys { directory, count_only },
    0x2f => CompareAndSwap { key, expected },
    0x30 => Watch { key },
    0x31 => WatchTasks,
    0x32 => NextChanges,
    0x33 => Unwatch,
    0x34 => Lock { name, ticket, host, pid, timeout },
    0x35 => LockHolder { name },
    0x36 => Reserve { queue, ticket, timeout },
    0x37 => Finish { ticket },
    0x38 => Meet { name, count, who, timeout },
    0x39 => KeysOrQueues { keys, timeout },
    0x40 => Status { json },
    0x41 => Abort { message },
    0x42 => Preempt,
    0x43 => Evict { task, reason },
    0x44 => WatchHistory,
    0x45 => Drain { host },
    0x46 => Stacks { is_new },
    0x47 => Account,
    0x50 => Enlist { offer, ip },
    0x51 => NextOrder,
    0x52 => HostReport { report },
    0x53 => EnlistJobs { offer, ip, jobs, identity },
    0x54 => HostEnded { host },
    0x55 => RolePlace,
    0x56 => Sightings { look, tasks },
);

impl Request {
    /// The request that makes this offer.
    pub fn enlist(mut offer: Offer, ip: IpAddr) -> Request {
        match std::mem::take(&mut offer.jobs) {
            jobs if jobs.is_empty() => Request::Enlist { offer, ip },
            jobs => Request::EnlistJobs {
                identity: offer.identity.take(),
                offer,
                ip,
                jobs,
            },
        }
    }

    /// The keys of a read that lists several.
    pub fn keys(&self) -> Option<&KeyList> {
        use Request::*;
        match self {
            GetMany { keys, .. } | Contains { keys, .. } | KeysOrQueues { keys, .. } => Some(keys),
            _ => None,
        }
    }

    pub fn keys_mut(&mut self) -> Option<&mut KeyList> {
        use Request::*;
        match self {
            GetMany { keys, .. } | Contains { keys, .. } | KeysOrQueues { keys, .. } => Some(keys),
            _ => None,
        }
    }

    /// Whether its work can grow with the size of the store or the cluster, or with a long list.
    pub fn is_bulk(&self) -> bool {
        use Request::*;
        match self {
            GetMany { keys, .. } | Contains { keys, .. } | KeysOrQueues { keys, .. } => {
                keys.len() > 64
            }
            SetMany { entries } => entries.len() > 64,
            _ => matches!(
                self,
                List { .. }
                    | ListKeys { .. }
                    | Delete { .. }
                    | Watch { .. }
                    | WatchTasks
                    | WatchHistory
                    | TaskStates { .. }
            ),
        }
    }

    /// Whether its answer may come later than at once.
    pub fn may_wait(&self) -> bool {
        use Request::*;
        matches!(
            self,
            Join { .. }
                | Shutdown
                | Closing { .. }
                | LiveGroup { .. }
                | Round { .. }
                | Get { .. }
                | GetMany { .. }
                | Contains { .. }
                | KeysOrQueues { .. }
                | Pop { .. }
                | Reserve { .. }
                | NextChanges
                | Lock { .. }
                | Meet { .. }
                | NextOrder
        )
    }

    /// Whether it can make the store larger.
    pub fn adds_to_store(&self) -> bool {
        use Request::*;
        matches!(
            self,
            Write { .. }
                | Increment { .. }
                | CompareAndSet { .. }
                | CompareAndSwap { .. }
                | SetMany { .. }
                | Push { .. }
        )
    }

    /// Whether an immediate answer need not be kept, since a resend can just run again.
    pub fn only_reads(&self) -> bool {
        use Request::*;
        matches!(
            self,
            TaskStates { .. }
                | IsSyncPoint { .. }
                | Get { .. }
                | TryGet { .. }
                | List { .. }
                | ListKeys { .. }
                | GetMany { .. }
                | Contains { .. }
                | KeysOrQueues { .. }
                | QueueLength { .. }
                | LockHolder { .. }
                | Status { .. }
        )
    }
}

/// What may yet come into an empty queue, of the items that other clients have reserved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QueueOutlook {
    /// They have none.
    Done = 0,
    InProgress = 1,
    /// One of them has lost its connection, and has probably died.
    ComingBack = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteMode {
    Set,
    Insert,
    Update,
    Append,
    Claim,
}
choice!(WriteMode, "write mode": 0 => Set, 1 => Insert, 2 => Update, 3 => Append, 4 => Claim);

/// Which family of rounds a name belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Scope {
    OneShot,
    Reusable,
    /// Reusable, among the incarnations of one live group.
    Live {
        live_set: u64,
    },
    Devices,
}
choice!(Scope, "scope": 0 => OneShot, 1 => Reusable, 2 => Live { live_set }, 3 => Devices);

/// What a round does with its payloads. A root is a place within the members.
#[derive(Clone, Debug, PartialEq)]
pub enum Operation {
    Barrier,
    Broadcast {
        root: usize,
    },
    Gather {
        root: usize,
    },
    /// Only the root gives lengths.
    Scatter {
        root: usize,
        lengths: Vec<u32>,
    },
    AllGather,
    AllReduce {
        element: Element,
        reduction: Reduction,
    },
    /// The caller's arguments are wrong. It still takes its turn, so that the group stays in step.
    Spoil {
        code: Code,
        message: String,
    },
    /// A barrier whose reply counts the tasks outside its members that wait for the live group.
    CountNewcomers,
}
choice!(Operation, "operation":
    0 => Barrier, 1 => Broadcast { root }, 2 => Gather { root }, 3 => Scatter { root, lengths },
    4 => AllGather, 5 => AllReduce { element, reduction }, 6 => Spoil { code, message },
    7 => CountNewcomers);

/// The type of the numbers in an all-reduce.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    I64,
    F64,
}
choice!(Element, "element type": 0 => I64, 1 => F64);

/// How [`Group::all_reduce`](crate::Group::all_reduce) combines numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Adds in rank order. An `i64` sum that overflows is `OutOfRange`.
    Sum,
    /// The least, or NaN if any is NaN.
    Min,
    /// The greatest, or NaN if any is NaN.
    Max,
}
choice!(Reduction, "reduction": 0 => Sum, 1 => Min, 2 => Max);

/// How far a task has come in closing its own connections to its peers; see [`Agent::closing`](crate::Agent::closing).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ClosingStage {
    /// It is about to close them, and may fail or exit later. This does not wait.
    Sockets,
    /// It goes on after all, with new ones. This does not wait.
    Reopened,
    /// It is about to fail. This waits for every task that began to close before it, and for any that is silent.
    Failing,
    /// It is about to exit, perhaps well. This waits only for the earliest task that is still closing.
    Exiting,
}
choice!(ClosingStage, "stage of closing": 0 => Sockets, 1 => Reopened, 2 => Failing, 3 => Exiting);

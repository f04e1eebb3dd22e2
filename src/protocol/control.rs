//! The two messages of a control connection. Each repeats all that its sender has to say, so
//! losing one costs nothing.

use std::time::Duration;

use super::codec::record;
use crate::error::{Code, Error};
use crate::protocol::lease::LockReport;
use crate::protocol::progress::{Progress, Unfinished};
use crate::protocol::sync_point::{Agreement, Proposal};

/// Names one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestId {
    pub slot: u32,
    pub sequence: u64,
}
record!(RequestId: slot, sequence);

#[derive(Clone, Debug, PartialEq)]
pub struct OpenSection {
    pub name: String,
    pub age: Duration,
    pub limit: Duration,
}
record!(OpenSection: name, age, limit);

/// One pass through a section, which the coordinator compares with the other tasks' same pass.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub name: String,
    /// How many sections of this name the task had closed before.
    pub index: u64,
    /// How many passes this sample stands for.
    pub weight: u32,
    /// How long ago it opened.
    pub age: Duration,
    pub length: Duration,
}
record!(Span: name, index, weight, age, length);

impl Span {
    /// How many a heartbeat may carry, and how long their names may be.
    pub const MOST: usize = 32;
    pub const NAME_BYTES: usize = 256;
}

/// The client's heartbeat.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Heartbeat {
    /// The highest probe that the client has seen.
    pub probe: u64,
    /// Calls to take back.
    pub cancels: Vec<RequestId>,
    /// Calls whose kept replies may be dropped.
    pub acks: Vec<RequestId>,
    pub sections: Vec<OpenSection>,
    /// The task's answer to a preemption notice that is not yet settled.
    pub proposal: Option<Proposal>,
    /// An error that the task reports.
    pub report: Option<(Code, String)>,
    /// The client is going, and this says how, should it still be a member.
    pub goodbye: Option<String>,
    /// Some of the sections that have closed since the last heartbeat.
    pub spans: Vec<Span>,
    /// Absent until the client first asks for a lock.
    pub locks: Option<LockReport>,
    /// Absent while the task follows no group of its own.
    pub progress: Option<Progress>,
    /// The client is a host that can look at its tasks.
    pub takes_looks: bool,
    /// For some of the groups of `progress`.
    pub unfinished: Vec<Unfinished>,
}
record!(Heartbeat: probe, cancels, acks, sections, proposal, report, goodbye; optional: spans, locks;
    optional: progress, takes_looks; optional: unfinished);

/// The coordinator's answer to a heartbeat, also sent unasked when it has news.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HeartbeatResponse {
    /// Rises when the coordinator wants proof of life.
    pub probe: u64,
    /// How far the tasks have agreed on a sync point.
    pub agreement: Agreement,
    /// The root cause that has ended this client's membership.
    pub failure: Option<Error>,
    /// Why the coordinator will serve this client no more.
    pub closed: Option<Error>,
    /// That of the heartbeat which this answers, if it has renewed the client's lease. Otherwise 0.
    pub stamp: u64,
    /// The look that a host is to take, if its heartbeat has offered that. Otherwise 0.
    pub look: u64,
}
record!(HeartbeatResponse: probe, agreement, failure, closed; optional: stamp; optional: look);

//! How far a task has come in its own communication, and what a host sees when it looks at a task.

use super::codec::{choice, record};
use std::time::Duration;

/// How many operations a task has entered in one group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    /// The same on every member. The transfers from one task to another are a group of their own.
    pub group: u64,
    pub count: u64,
    /// The kind of the latest.
    pub operation: String,
    /// The rank that sends, if the task receives.
    pub source: Option<u32>,
}
record!(Position: group, count, operation, source);

impl Position {
    /// How many a heartbeat may carry, and how long an operation's name may be.
    pub const MOST: usize = 64;
    pub const OPERATION_BYTES: usize = 32;
    /// The operation of a send or a receive.
    pub const TRANSFER: &str = "transfer";
}

/// What a heartbeat says of a task's groups.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Progress {
    pub positions: Vec<Position>,
    /// How long ago it last entered any operation.
    pub age: Duration,
}
record!(Progress: positions, age);

/// The oldest collective of a group that a task has entered, and that its library says has not finished.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unfinished {
    pub group: u64,
    /// By the library's own count, which need not be that of the position.
    pub number: u64,
    pub operation: String,
}
record!(Unfinished: group, number, operation);

/// What a task's processes are doing. Of several, the last in this order counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Work {
    /// They use next to no processor time.
    Idle,
    /// They use a processor.
    Computing,
    /// A signal has stopped one.
    Stopped,
    /// They read a megabyte a second or more.
    Reading,
    /// They write as much.
    Writing,
    /// A debugger holds one.
    Debugged,
}
choice!(Work, "work": 0 => Idle, 1 => Computing, 2 => Stopped, 3 => Reading, 4 => Writing, 5 => Debugged);

impl Work {
    /// Words to follow `it is`.
    pub(crate) fn words(self) -> &'static str {
        match self {
            Work::Idle => "idle",
            Work::Computing => "computing",
            Work::Stopped => "stopped",
            Work::Reading => "reading",
            Work::Writing => "writing",
            Work::Debugged => "in a debugger",
        }
    }
}

/// What a host has seen of one task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sighting {
    /// That of the task.
    pub rank: usize,
    /// What its processes were doing.
    pub work: Work,
    /// How many bytes they have read and written so far.
    pub bytes: u64,
    /// The innermost frame of the user's own code, such as `load_batch (data.py:88)`, or nothing.
    pub place: String,
    /// Lines for people, with the innermost frame first.
    pub stack: String,
}
record!(Sighting: rank, work, bytes, place, stack);

impl Sighting {
    /// How much is kept of a stack.
    pub(crate) const STACK_BYTES: usize = 4 << 10;
}

//! How a command ends: its last line and its exit status.

use std::io;

use crate::output::console;
use crate::{Code, Error};

/// The exit status for an absent key or an empty queue.
pub const ABSENT: u8 = 3;

pub enum Failure {
    Usage(String),
    Failed(String),
    Absent(String),
    /// Whoever read the output has had enough, as `head` does.
    OutputClosed,
    /// The command has said all that it has to, and ends with this status.
    Said(u8),
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        let is_usage = error.code() == Code::InvalidArgument && error.root_cause().is_none();
        if is_usage {
            Failure::Usage(error.to_string())
        } else {
            Failure::Failed(error.to_string())
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Failure {
        if error.kind() == io::ErrorKind::BrokenPipe {
            Failure::OutputClosed
        } else {
            Failure::Failed(error.to_string())
        }
    }
}

pub fn job_failed(cause: &Error) -> Failure {
    Failure::Failed(format!("the job failed: {cause}"))
}

pub fn exit_status(outcome: Outcome) -> u8 {
    let (status, line) = match outcome {
        Ok(()) | Err(Failure::OutputClosed) => (0, None),
        Err(Failure::Failed(line)) => (1, Some(line)),
        Err(Failure::Usage(line)) => (2, Some(line)),
        Err(Failure::Absent(line)) => (ABSENT, Some(line)),
        Err(Failure::Said(status)) => return status,
    };
    if let Some(line) = line {
        console::say(&line);
    }
    console::flush();
    status
}

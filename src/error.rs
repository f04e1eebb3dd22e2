//! The one error type, and its codes.

use std::sync::Arc;
use std::{fmt, io};

use crate::cluster::task::{TaskId, TaskList};
use crate::text::{Printable, clip};

/// The longest message that an error keeps, so that a failure notice is always a small frame.
const MESSAGE_BYTES: usize = 8 << 10;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kind of an [`Error`]: the canonical gRPC codes, with their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Code {
    /// The call or the barrier was cancelled.
    Cancelled = 1,
    /// The outcome cannot be known, or no other code fits.
    Unknown = 2,
    /// An argument or a setting is wrong in itself.
    InvalidArgument = 3,
    /// A wait ran out of time.
    DeadlineExceeded = 4,
    /// The key is absent.
    NotFound = 5,
    /// The key is present.
    AlreadyExists = 6,
    /// The caller may not do this.
    PermissionDenied = 7,
    /// A limit was reached.
    ResourceExhausted = 8,
    /// The call is not allowed in the present state.
    FailedPrecondition = 9,
    /// A process was dropped, replaced, restarted or told to stop.
    Aborted = 10,
    /// A number overflowed.
    OutOfRange = 11,
    /// The other end does not know this request.
    Unimplemented = 12,
    /// A call was ended by another task's failure or departure.
    Internal = 13,
    /// A task or the coordinator is gone.
    Unavailable = 14,
    /// Data was lost or damaged.
    DataLoss = 15,
    /// The token is wrong or missing.
    Unauthenticated = 16,
}

impl Code {
    pub(crate) fn from_number(number: u8) -> Option<Code> {
        use Code::*;
        #[rustfmt::skip]
        let all = [
            Cancelled, Unknown, InvalidArgument, DeadlineExceeded, NotFound, AlreadyExists, PermissionDenied,
            ResourceExhausted, FailedPrecondition, Aborted, OutOfRange, Unimplemented, Internal, Unavailable,
            DataLoss, Unauthenticated,
        ];
        all.into_iter().find(|code| *code as u8 == number)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// What a client must know about an error beyond its code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Plain = 0,
    /// The caller's membership has failed, so its agent moves to Error.
    Fatal = 1,
    /// The caller arrived after the round had failed, or came to join a service that has closed.
    Late = 2,
    /// The caller's own cancel took its request back.
    Withdrawn = 3,
    UnknownTask = 4,
    /// The coordinator no longer knows this client.
    Forgotten = 5,
    /// Another coordinator now answers at the address.
    Restarted = 6,
    /// The coordinator has said that it was stopped. A client sets this, and it is sent as `Plain`.
    Stopped = 7,
}

/// What went wrong, with the root cause as data when it follows from a failure.
///
/// `Display` and `Debug` both give one readable line, with control characters escaped.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(pub(crate) Arc<Details>);

#[derive(Clone, Eq)]
pub(crate) struct Details {
    pub code: Code,
    pub reason: Reason,
    pub message: String,
    pub missing: TaskList,
    pub lineage: Lineage,
}

/// The reason is left out, since a program cannot see it: errors that look the same are equal.
impl PartialEq for Details {
    fn eq(&self, other: &Details) -> bool {
        self.code == other.code
            && self.message == other.message
            && self.missing == other.missing
            && self.lineage == other.lineage
    }
}

/// How an error relates to a failure.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Lineage {
    Unrelated,
    Root {
        origin: Option<TaskId>,
        reported: bool,
    },
    Follows(Error),
}

impl Error {
    /// An error of your own, to return from [`Agent::run`](crate::Agent::run). The message is cut at 8 KiB.
    pub fn new(code: Code, message: impl Into<String>) -> Error {
        Error(Arc::new(Details {
            code,
            reason: Reason::Plain,
            message: clip(message.into(), MESSAGE_BYTES),
            missing: TaskList::default(),
            lineage: Lineage::Unrelated,
        }))
    }

    /// The kind of error.
    pub fn code(&self) -> Code {
        self.0.code
    }

    /// The text, without the code or the root cause, and not escaped.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The line that `Display` gives, without the code at its start.
    pub fn detail(&self) -> String {
        let message = Printable(&self.0.message);
        match &self.0.lineage {
            Lineage::Follows(cause) => format!("{message}; root cause: {cause}"),
            _ => message.to_string(),
        }
    }

    /// The failure that this error follows from: itself for a root cause, and `None` if nothing failed.
    pub fn root_cause(&self) -> Option<&Error> {
        match &self.0.lineage {
            Lineage::Unrelated => None,
            Lineage::Root { .. } => Some(self),
            Lineage::Follows(cause) => Some(cause),
        }
    }

    /// The task that the root cause blames, if it blames one.
    pub fn origin(&self) -> Option<&TaskId> {
        match &self.root_cause()?.0.lineage {
            Lineage::Root { origin, .. } => origin.as_ref(),
            _ => None,
        }
    }

    /// Whether a task reported the root cause itself, rather than being found dead.
    pub fn is_reported(&self) -> bool {
        self.root_cause()
            .is_some_and(|root| matches!(root.0.lineage, Lineage::Root { reported: true, .. }))
    }

    /// The tasks that a wait which timed out was still waiting for, in task order.
    pub fn missing(&self) -> &[TaskId] {
        self.0.missing.as_slice()
    }

    pub(crate) fn differs_only_in_wording(&self, other: &Error) -> bool {
        self.code() == other.code()
            && self.0.missing == other.0.missing
            && self.0.lineage == other.0.lineage
    }

    pub(crate) fn reason(&self) -> Reason {
        self.0.reason
    }

    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Error {
        change(Arc::make_mut(&mut self.0));
        self
    }

    pub(crate) fn with_code(self, code: Code) -> Error {
        self.edit(|details| details.code = code)
    }

    pub(crate) fn with_message(self, message: String) -> Error {
        self.edit(|details| details.message = clip(message, MESSAGE_BYTES))
    }

    pub(crate) fn with_reason(self, reason: Reason) -> Error {
        self.edit(|details| details.reason = reason)
    }

    pub(crate) fn with_missing(self, missing: TaskList) -> Error {
        self.edit(|details| details.missing = missing)
    }

    pub(crate) fn into_root(self, origin: Option<TaskId>, reported: bool) -> Error {
        self.edit(|details| details.lineage = Lineage::Root { origin, reported })
    }

    /// The root cause, or if there is none, this error made into one.
    pub(crate) fn to_root(&self) -> Error {
        match self.root_cause() {
            Some(root) => root.clone(),
            None => self.clone().into_root(None, false),
        }
    }

    /// Attaches the root of `cause`, so that chains are never longer than two.
    pub(crate) fn caused_by(self, cause: &Error) -> Error {
        let root = cause.to_root();
        self.edit(|details| details.lineage = Lineage::Follows(root))
    }
}

/// Builds an [`Error`] from a code's name and a format string.
macro_rules! error {
    ($code:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::Code::$code, format!($($message)+))
    };
}
pub(crate) use error;

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.0.code, self.detail())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

/// Lets `?` pass I/O errors out of [`Agent::run`](crate::Agent::run).
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Error {
        use io::ErrorKind::*;
        let code = match error.kind() {
            NotFound => Code::NotFound,
            PermissionDenied => Code::PermissionDenied,
            AlreadyExists => Code::AlreadyExists,
            InvalidInput | InvalidData => Code::InvalidArgument,
            TimedOut => Code::DeadlineExceeded,
            StorageFull | OutOfMemory | QuotaExceeded => Code::ResourceExhausted,
            ConnectionRefused | ConnectionReset | ConnectionAborted | BrokenPipe => {
                Code::Unavailable
            }
            _ => Code::Unknown,
        };
        Error::new(code, error.to_string())
    }
}

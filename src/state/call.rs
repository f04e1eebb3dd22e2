//! The words that all parts of the rules share: who is calling, and how a call goes on.

use std::time::Duration;

use super::answer::Answer;
use crate::error::{Error, Reason, Result, error};
use crate::protocol::{link, record};

/// The time since the coordinator started. Within the parts it leaves out the coordinator's own
/// pauses, so no deadline counts those.
pub type Time = Duration;
/// A client's incarnation.
pub type ClientId = u64;

/// The generation of what is never dropped.
pub const FOR_EVER: u64 = u64::MAX;

/// Names a call. A slot holds one call at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CallId {
    pub client: ClientId,
    pub slot: u32,
}

record!(CallId: client, slot);

impl From<link::Caller> for CallId {
    fn from(link::Caller { client, slot, .. }: link::Caller) -> CallId {
        CallId { client, slot }
    }
}

/// What a part makes of a new request.
pub enum Step {
    Done(Answer),
    /// The part has recorded the call, and will list it as completed later.
    Wait(Wait),
}

/// A step, or the error that is the call's answer.
pub type Outcome = Result<Step>;

/// Calls that had been waiting, each with its answer.
pub type Completed = Vec<(CallId, Answer)>;

/// What a call waits for, which also says which part holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Join,
    Shutdown,
    Round,
    /// Keys, or an item of a queue.
    Store,
    Lock,
    /// The peers that may be to blame for the failure that it is about to report.
    Blame,
    /// A host's next order.
    Order,
    /// The next changes of a watch.
    Watch,
}

/// How a caller stands in the cluster.
#[derive(Clone, Debug)]
pub enum Role {
    /// A standalone store, or a task that has not joined.
    NonMember,
    Active,
    ShuttingDown,
    /// A member of a cluster that has failed with this root cause.
    Failed(Error),
}

/// Whether a task's write to this path outlives its generation.
pub fn is_kept(path: &str) -> bool {
    path.starts_with("keep/")
}

/// Which generations' keys and items a caller has to do with. Only between two generations is
/// that anything less than all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    oldest: u64,
    newest: u64,
}

impl Access {
    pub const ALL: Access = Access {
        oldest: 0,
        newest: FOR_EVER,
    };

    /// For a task that will join this generation. It finds the store as that will begin.
    pub fn since(oldest: u64) -> Access {
        Access {
            oldest,
            ..Access::ALL
        }
    }

    /// For a member of this generation, which has failed. It must not harm the next.
    pub fn until(newest: u64) -> Access {
        Access {
            newest,
            ..Access::ALL
        }
    }

    pub fn oldest_generation(self) -> u64 {
        self.oldest
    }

    pub fn sees(self, generation: u64) -> bool {
        generation >= self.oldest
    }

    /// Whether it may pop, delete or overwrite what belongs to a generation.
    pub fn may_take(self, generation: u64) -> bool {
        generation == FOR_EVER || (self.oldest..=self.newest).contains(&generation)
    }
}

/// What a part may know about the sender of a request.
pub struct Caller {
    pub call: CallId,
    /// `None` for a client that is no task.
    pub rank: Option<u32>,
    pub role: Role,
    /// The generation that a task's writes belong to.
    pub generation: Option<u64>,
    pub access: Access,
    /// The call was waiting when the state was saved, and its client has yet to come back.
    pub is_resumed: bool,
}

impl Caller {
    /// The rank of a member of a cluster that has not failed.
    pub fn running_rank(&self) -> Result<u32> {
        match (&self.role, self.rank) {
            (Role::Active | Role::ShuttingDown, Some(rank)) => Ok(rank),
            (Role::Failed(cause), _) => Err(error!(FailedPrecondition, "the cluster has failed")
                .caused_by(cause)
                .with_reason(Reason::Fatal)),
            _ => Err(error!(
                FailedPrecondition,
                "the caller is not a connected task"
            )),
        }
    }

    /// The rank of a running member that is not shutting down.
    pub fn active_rank(&self) -> Result<u32> {
        match self.role {
            Role::ShuttingDown => Err(cancelled_by_shutdown()),
            _ => self.running_rank(),
        }
    }

    /// The generation that a write belongs to. What an operator writes belongs to none.
    pub fn generation_of_write(&self, key: &str) -> u64 {
        match self.generation {
            Some(generation) if !is_kept(key) => generation,
            _ => FOR_EVER,
        }
    }

    /// A failure or a shutdown ends a member's waits only once, so it must not begin another.
    pub fn check_may_wait(&self) -> Result<()> {
        match self.role {
            Role::NonMember => Ok(()),
            _ => self.active_rank().map(drop),
        }
    }
}

pub fn cancelled_by_shutdown() -> Error {
    error!(
        Cancelled,
        "the call was cancelled, because its agent is shutting down"
    )
}

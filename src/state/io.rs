//! What goes into the rules, and what comes out.

use std::net::IpAddr;
use std::time::Duration;

use super::answer::Answer;
use super::call::{CallId, ClientId, Time};
use crate::budget::Payload;
use crate::cluster::task::TaskId;
use crate::error::{Error, Result};
use crate::protocol::link::{Caller, Control};
use crate::protocol::{Heartbeat, HeartbeatResponse, Hello, Request, SessionParams};

/// Everything that can change the state.
pub enum Input {
    /// Time has passed, and the deadlines that are due fire.
    Tick,
    /// A connection has proved its token. The response is a welcome or a refusal.
    Attach {
        hello: Hello,
        /// The address of this host that the caller dialled, if it is a task or a relay on another host.
        reached_at: Option<IpAddr>,
    },
    /// A connection from this address was refused, which only goes into the history.
    Refused { host: String, refusal: Error },
    /// The peer closed a control connection in an orderly way, as a process that dies does.
    ControlClosed { client: ClientId, attempt: u64 },
    /// A control connection was reset or has failed, which says nothing of whether its peer lives.
    ControlBroken { client: ClientId, attempt: u64 },
    /// A relay has gone, and with it these control connections. It was last heard `silence` ago.
    RelayLost {
        host: String,
        silence: Duration,
        controls: Vec<Control>,
    },
    /// A heartbeat came on the control connection with this attempt number.
    Heartbeat {
        client: ClientId,
        attempt: u64,
        heartbeat: Heartbeat,
    },
    /// A link has brought this heartbeat from all of them. The response has one for each.
    Heartbeats {
        senders: Vec<Control>,
        heartbeat: Heartbeat,
    },
    /// A link has brought this request, with no payload, from all of them. A reply to one of their calls is
    /// to the latest request in its slot.
    Requests {
        callers: Vec<Caller>,
        request: Request,
    },
    /// A request, or a resend of one. Its reply is in this output or in a later one.
    Request {
        call: CallId,
        sequence: u64,
        request: Request,
        /// An error if the payload was refused as it arrived.
        payload: Result<Payload>,
    },
    /// A launcher saw a task's process end badly. The response is the root cause.
    ProcessExited {
        rank: u32,
        /// The last generation that had formed when the process was started.
        since_generation: u64,
        /// Follows the task's name in the root cause.
        how: String,
    },
    /// A launcher has started a process for a task, or with no pid has seen it end. It is only for the status.
    ShowProcess { rank: u32, pid: Option<u32> },
    /// An operator ends the generation, or the attempt to form one.
    Abort { message: String },
    /// An operator fails one task. The response is a refusal, if the task is not running.
    Evict { rank: u32, reason: String },
    /// An operator gives a preemption notice.
    Preempt,
    /// Asks every member for a heartbeat, which shows that it has heard the latest news.
    ProbeMembers,
    /// Gives the events of every open burst their entry, so that watchers can have it before a stop.
    EndBursts,
    /// The coordinator is stopping, and refuses all that follows. The response is the root cause.
    Stop,
}

/// What the caller must do after one input, once it has released the lock.
///
/// It sends the `replies`, then the `notices`, and only then closes the connections of the clients
/// in `disconnects`, so that each of those hears why. The `events` come last, because a slow log
/// must delay no client. Outputs of different inputs may be carried out at the same time: a reply
/// belongs to one call, and a notice repeats everything that earlier ones said.
#[derive(Default)]
pub struct Output {
    /// For whoever gave the input, if that kind of input has a response.
    pub response: Option<Response>,
    /// Calls that have an outcome. One that cannot be delivered is kept for a resend.
    pub replies: Vec<(CallId, Answer)>,
    /// News for clients' control connections.
    pub notices: Vec<(ClientId, HeartbeatResponse)>,
    /// Clients that the coordinator no longer expects to hear from.
    pub disconnects: Vec<ClientId>,
    /// Changes to the cluster, in the order in which they happened.
    pub events: Vec<Event>,
    /// When the next [`Input::Tick`] is due, if that has changed. A tick always sets it.
    pub next_tick: Option<Time>,
}

impl Output {
    /// Removes the reply to one call, if there is one.
    pub fn take_reply(&mut self, call: CallId) -> Option<Answer> {
        let place = self.replies.iter().position(|(id, _)| *id == call)?;
        let (_, answer) = self.replies.remove(place);
        Some(answer)
    }
}

/// The direct answer to an input.
pub enum Response {
    Welcome(SessionParams),
    Refusal(Error),
    Heartbeat(HeartbeatResponse),
    Heartbeats(Vec<HeartbeatResponse>),
    RootCause(Error),
}

/// A change to the cluster that an operator should hear about.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A generation has opened.
    Formed { generation: u64 },
    /// The generation has shut down, or has failed with this root cause.
    Ended(Result<()>),
    /// A task of a recoverable job has failed.
    Lost(Error),
    /// A new process has taken a recoverable task's place.
    Replaced { rank: u32, task: TaskId },
    /// A preemption notice has been settled on this step.
    SyncPoint { step: u64 },
    /// Something has happened to the job's hosts, in words.
    Hosts(String),
    /// Some task holds the others up, in words.
    Hang(String),
    /// A job that has hosts is over, and no generation follows.
    JobEnded(Result<()>),
}

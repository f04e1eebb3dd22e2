//! What one step of the rules shows to the outside, as plain values without the wording of messages.

use std::fmt;
use std::net::IpAddr;
use std::ops::Deref;
use std::rc::Rc;
use std::time::Duration;

use crate::cluster::layout::Layout;
use crate::cluster::task::{TaskId, TaskState, TaskStatus};
use crate::error::{Code, Error, Lineage, Reason};
use crate::protocol::sync_point::Agreement;
use crate::protocol::{
    HeartbeatResponse, LateJoin, LockHolder, Reply, SessionParams, decode, split_payload,
};
use crate::state::{self, Answer, CallId, ClientId};

/// Shared bytes, which print briefly.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Value(Rc<Vec<u8>>);

impl Value {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Value {
        Value(Rc::new(bytes.into()))
    }

    pub fn is(&self, other: &Value) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }

    pub fn holders(&self) -> usize {
        Rc::strong_count(&self.0)
    }

    pub fn is_shared(&self) -> bool {
        self.holders() > 1
    }
}

impl Deref for Value {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = &self[..self.len().min(64)];
        write!(f, "\"{}\" ({} B)", start.escape_ascii(), self.len())
    }
}

/// An error without its message. Tasks are given by rank.
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub code: Code,
    pub reason: Reason,
    pub missing: Vec<u32>,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    None,
    Root {
        origin: Option<u32>,
        reported: bool,
        lost_host: Option<Box<LostHost>>,
    },
    Follows(Box<Failure>),
}

/// What a root cause says of a host whose relay has stayed away.
#[derive(Clone, Debug, PartialEq)]
pub struct LostHost {
    pub name: String,
    pub tasks: String,
}

impl LostHost {
    /// Only the message has it.
    fn named_in(message: &str) -> Option<Box<LostHost>> {
        let (host, _) = message.strip_prefix("host ")?.split_once(") was lost")?;
        let (name, tasks) = host.split_once(" (")?;
        let (name, tasks) = (name.into(), tasks.into());
        Some(Box::new(LostHost { name, tasks }))
    }
}

impl From<Code> for Failure {
    fn from(code: Code) -> Failure {
        Failure {
            code,
            reason: Reason::Plain,
            missing: Vec::new(),
            cause: Cause::None,
        }
    }
}

impl Failure {
    /// A root cause that no task has reported.
    pub fn root(code: Code, origin: Option<u32>) -> Failure {
        Failure {
            cause: Cause::Root {
                origin,
                reported: false,
                lost_host: None,
            },
            ..code.into()
        }
    }

    pub fn reason(self, reason: Reason) -> Failure {
        Failure { reason, ..self }
    }

    pub fn missing(self, missing: Vec<u32>) -> Failure {
        Failure { missing, ..self }
    }

    pub fn after(self, root: &Failure) -> Failure {
        let cause = Cause::Follows(Box::new(root.clone()));
        Failure { cause, ..self }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    pub client: ClientId,
    pub host: String,
    pub pid: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Status {
    pub rank: u32,
    pub state: TaskState,
    pub process: Option<Process>,
    pub since_heartbeat: Option<Duration>,
    pub failure: Option<Failure>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Set(String, Value),
    Deleted(String),
    Task(Status),
}

/// A reply with its payload.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Failed(Failure),
    Done(Value),
    Number(i64),
    Parts(Vec<Value>),
    Changes(Vec<Change>),
    Tasks(Vec<Status>),
    Holder(Option<LockHolder>),
    Joined {
        late: Option<LateJoin>,
        generation: u64,
        layout: Layout,
        neighbours: Vec<u32>,
        coordinator_ip: Option<IpAddr>,
        agreement: Agreement,
    },
    LiveSet {
        id: u64,
        members: Vec<u32>,
        incarnations: Vec<ClientId>,
    },
}

impl Outcome {
    pub fn done() -> Outcome {
        Outcome::Done(Value::default())
    }

    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Outcome::Failed(failure) => Some(failure),
            _ => None,
        }
    }

    pub fn code(&self) -> Option<Code> {
        self.failure().map(|failure| failure.code)
    }
}

/// A heartbeat response, asked for or not.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Notice {
    pub probe: u64,
    pub agreement: Agreement,
    pub failure: Option<Failure>,
    pub closed: Option<Failure>,
    pub stamp: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Response {
    Welcome(SessionParams),
    Refusal(Failure),
    Heartbeat(Notice),
    Heartbeats(Vec<Notice>),
    RootCause(Failure),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Formed(u64),
    Finished,
    Failed(Failure),
    Lost(Failure),
    Replaced(u32),
    SyncPoint(u64),
}

/// All that one input leads to. Only the order of the events matters, so the rest is sorted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    pub response: Option<Response>,
    pub replies: Vec<(CallId, Outcome)>,
    pub notices: Vec<(ClientId, Notice)>,
    pub disconnects: Vec<ClientId>,
    pub events: Vec<Event>,
}

impl Step {
    /// A notice that is sent twice says no more, but a second reply to one call is a fault and stays.
    pub fn sorted(mut self) -> Step {
        self.replies.sort_by_key(|(call, _)| *call);
        self.notices.sort_by_key(|(client, _)| *client);
        self.notices.dedup();
        self.disconnects.sort_unstable();
        self
    }
}

/// Reads the rules' outputs as a client would.
pub struct Reader<'a>(pub &'a Layout);

impl Reader<'_> {
    pub fn step(&self, output: state::Output) -> Step {
        let mut step = Step {
            response: output.response.map(|response| self.response(response)),
            disconnects: output.disconnects,
            ..Step::default()
        };
        for (call, answer) in &output.replies {
            step.replies.push((*call, self.outcome(answer)));
        }
        for (client, notice) in &output.notices {
            step.notices.push((*client, self.notice(notice)));
        }
        for event in &output.events {
            step.events.push(self.event(event));
        }
        step.sorted()
    }

    fn rank(&self, task: &TaskId) -> u32 {
        self.0.rank(task.job(), task.index()).unwrap()
    }

    fn failure(&self, error: &Error) -> Failure {
        Failure {
            code: error.code(),
            reason: error.reason(),
            missing: error.missing().iter().map(|task| self.rank(task)).collect(),
            cause: match &error.0.lineage {
                Lineage::Unrelated => Cause::None,
                Lineage::Root { origin, reported } => Cause::Root {
                    origin: origin.as_ref().map(|task| self.rank(task)),
                    reported: *reported,
                    lost_host: LostHost::named_in(error.message()),
                },
                Lineage::Follows(root) => Cause::Follows(Box::new(self.failure(root))),
            },
        }
    }

    fn notice(&self, response: &HeartbeatResponse) -> Notice {
        Notice {
            probe: response.probe,
            stamp: response.stamp,
            agreement: response.agreement,
            failure: response.failure.as_ref().map(|error| self.failure(error)),
            closed: response.closed.as_ref().map(|error| self.failure(error)),
        }
    }

    fn response(&self, response: state::Response) -> Response {
        match response {
            state::Response::Welcome(params) => Response::Welcome(params),
            state::Response::Refusal(error) => Response::Refusal(self.failure(&error)),
            state::Response::Heartbeat(response) => Response::Heartbeat(self.notice(&response)),
            state::Response::Heartbeats(responses) => {
                Response::Heartbeats(responses.iter().map(|it| self.notice(it)).collect())
            }
            state::Response::RootCause(error) => Response::RootCause(self.failure(&error)),
        }
    }

    fn event(&self, event: &state::Event) -> Event {
        match event {
            state::Event::Formed { generation } => Event::Formed(*generation),
            state::Event::Ended(Ok(())) => Event::Finished,
            state::Event::Ended(Err(cause)) => Event::Failed(self.failure(cause)),
            state::Event::Lost(cause) => Event::Lost(self.failure(cause)),
            state::Event::Replaced { rank, .. } => Event::Replaced(*rank),
            state::Event::Hosts(_) | state::Event::JobEnded(_) => unreachable!("it has no hosts"),
            state::Event::Hang(_) => unreachable!("its tasks follow no groups"),
            state::Event::SyncPoint { step } => Event::SyncPoint(*step),
        }
    }

    fn status(&self, status: &TaskStatus) -> Status {
        let process = match (status.incarnation, status.host.clone(), status.pid) {
            (Some(client), Some(host), Some(pid)) => Some(Process { client, host, pid }),
            (None, None, None) => None,
            _ => panic!("a status describes half a process: {status:?}"),
        };
        Status {
            rank: self.rank(&status.task),
            state: status.state,
            process,
            since_heartbeat: status.since_heartbeat,
            failure: status.error.as_ref().map(|error| self.failure(error)),
        }
    }

    /// The workload's keys have no colon, and every task's name has one.
    fn change(&self, key: &str, value: Option<&[u8]>) -> Change {
        match value {
            None => Change::Deleted(key.to_owned()),
            Some(value) if key.contains(':') => {
                let status: TaskStatus = decode(value).unwrap();
                assert_eq!(key, status.task.to_string());
                Change::Task(self.status(&status))
            }
            Some(value) => Change::Set(key.to_owned(), Value::new(value)),
        }
    }

    fn outcome(&self, answer: &Answer) -> Outcome {
        let payload = answer.payload().collect::<Vec<_>>().concat();
        match answer.reply() {
            Reply::Done => Outcome::Done(Value::new(payload)),
            Reply::Parts { lengths } => {
                let parts = split_payload(&payload, lengths.iter().copied()).unwrap();
                Outcome::Parts(parts.into_iter().map(Value::new).collect())
            }
            Reply::Changes(changes) => {
                let lengths = changes.iter().map(|change| change.length.unwrap_or(0));
                let values = split_payload(&payload, lengths).unwrap();
                let mut read = Vec::new();
                for (change, value) in changes.iter().zip(values) {
                    read.push(self.change(&change.key, change.length.map(|_| value)));
                }
                Outcome::Changes(read)
            }
            reply if !payload.is_empty() && !matches!(reply, Reply::Joined(_)) => {
                panic!("{reply:?} has a payload")
            }
            Reply::Waiting => panic!("the rules gave Waiting as an outcome"),
            Reply::Failed(error) => Outcome::Failed(self.failure(error)),
            Reply::Number(number) => Outcome::Number(*number),
            Reply::Tasks(tasks) => {
                Outcome::Tasks(tasks.iter().map(|task| self.status(task)).collect())
            }
            Reply::Joined(joined) => Outcome::Joined {
                late: (!payload.is_empty()).then(|| decode(&payload).unwrap()),
                generation: joined.generation,
                layout: joined.layout.clone(),
                neighbours: joined.neighbours.iter().collect(),
                coordinator_ip: joined.coordinator_ip,
                agreement: joined.agreement,
            },
            Reply::Holder(holder) => Outcome::Holder(holder.clone()),
            Reply::LiveSet(live_set) => Outcome::LiveSet {
                id: live_set.id,
                members: live_set.members.iter().collect(),
                incarnations: live_set.incarnations.clone(),
            },
        }
    }
}

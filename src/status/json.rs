//! The status as JSON, which is both what scripts read and how a client receives it.
//!
//! The structs here are the released format, apart from the public types so that neither changes
//! the other by accident.

use serde::{Deserialize, Serialize};

use super::groups::{TaskGroup, task_list};
use super::history::EntryJson;
use super::json_text::{duration, escape, read_task, read_time, seconds, show_time};
use super::stragglers::StragglerJson;
use super::{
    Activity, ClusterPhase, Condition, Counters, HostStatus, OpenWait, Status, StoreWait,
    TaskReport,
};
use crate::cluster::task::{TaskId, TaskList, TaskState, TaskStatus};
use crate::error::{Code, Error, Result, error};
use crate::text::quoted;

#[derive(Serialize, Deserialize)]
struct StatusJson {
    generation: u64,
    phase: String,
    summary: String,
    failure: Option<ErrorJson>,
    groups: Vec<GroupJson>,
    waits: Vec<WaitJson>,
    store_waits: Vec<StoreWaitJson>,
    preemption: Option<String>,
    steady: bool,
    store: StoreJson,
    connections: usize,
    parked_calls: usize,
    watchers: usize,
    tasks: Vec<TaskJson>,
    time: String,
    history: Vec<EntryJson>,
    stragglers: Vec<StragglerJson>,
    straggling_hosts: Vec<StragglerJson>,
    hosts: Vec<HostStatus>,
    hosts_summary: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct StoreJson {
    keys: usize,
    bytes: u64,
    limit: u64,
    summary: String,
}

impl Status {
    /// One line of JSON, as `coordinator status --json` prints it.
    ///
    /// All but plain ASCII is escaped, and so are `<`, `>` and `&`, which makes it safe on a
    /// terminal and inside markup.
    pub fn to_json(&self) -> String {
        let json = StatusJson {
            generation: self.generation,
            phase: self.phase.name().to_owned(),
            summary: self.headline(),
            failure: self.failure.as_ref().map(ErrorJson::new),
            groups: self.groups().iter().map(GroupJson::new).collect(),
            waits: self.waits.iter().map(WaitJson::new).collect(),
            store_waits: self.store_waits.iter().map(StoreWaitJson::new).collect(),
            preemption: self.preemption.clone(),
            steady: self.is_steady,
            store: StoreJson {
                keys: self.keys,
                bytes: self.store_bytes,
                limit: self.store_limit,
                summary: self.store_line(),
            },
            connections: self.connections,
            parked_calls: self.parked_calls,
            watchers: self.watchers,
            tasks: self.tasks.iter().map(TaskJson::new).collect(),
            hosts: self.hosts.clone(),
            hosts_summary: self.hosts_summary.clone(),
            time: show_time(self.time),
            history: self.history.iter().map(EntryJson::new).collect(),
            stragglers: self.stragglers.iter().map(StragglerJson::new).collect(),
            straggling_hosts: self
                .straggling_hosts
                .iter()
                .map(StragglerJson::new)
                .collect(),
        };
        escape(&serde_json::to_string(&json).expect("these structs hold no map"))
    }

    /// Reads what a coordinator has sent.
    pub(crate) fn from_json(text: &str) -> Result<Status> {
        Status::read(text).map_err(|cause| {
            let cause = cause.message();
            error!(Unknown, "the coordinator's status cannot be read: {cause}")
        })
    }

    fn read(text: &str) -> Result<Status> {
        let json: StatusJson =
            serde_json::from_str(text).map_err(|cause| error!(Unknown, "{cause}"))?;
        let tasks = json.tasks.into_iter().map(TaskJson::read);
        let waits = json.waits.into_iter().map(WaitJson::read);
        let history = json.history.into_iter().map(EntryJson::read);
        let stragglers = json.stragglers.into_iter().map(StragglerJson::read);
        let hosts = json.straggling_hosts.into_iter().map(StragglerJson::read);
        Ok(Status {
            time: read_time(&json.time)?,
            history: history.collect::<Result<_>>()?,
            stragglers: stragglers.collect::<Result<_>>()?,
            straggling_hosts: hosts.collect::<Result<_>>()?,
            hosts: json.hosts,
            hosts_summary: json.hosts_summary,
            generation: json.generation,
            phase: named(&json.phase, ClusterPhase::ALL, ClusterPhase::name)?,
            failure: json.failure.map(ErrorJson::read).transpose()?,
            tasks: tasks.collect::<Result<_>>()?,
            waits: waits.collect::<Result<_>>()?,
            store_waits: json
                .store_waits
                .into_iter()
                .map(StoreWaitJson::read)
                .collect(),
            preemption: json.preemption,
            is_steady: json.steady,
            keys: json.store.keys,
            store_bytes: json.store.bytes,
            store_limit: json.store.limit,
            parked_calls: json.parked_calls,
            watchers: json.watchers,
            connections: json.connections,
            counters: Counters::default(),
        })
    }
}

#[derive(Serialize, Deserialize)]
struct ErrorJson {
    code: String,
    message: String,
    task: Option<String>,
    reported: bool,
    missing: Vec<String>,
}

impl ErrorJson {
    fn new(error: &Error) -> ErrorJson {
        ErrorJson {
            code: error.code().to_string(),
            message: error.message().to_owned(),
            task: error.origin().map(TaskId::to_string),
            reported: error.is_reported(),
            missing: error.missing().iter().map(TaskId::to_string).collect(),
        }
    }

    /// Every error in a status is a root cause.
    fn read(self) -> Result<Error> {
        let mut codes = (1..=u8::MAX).map_while(Code::from_number);
        let code = codes.find(|code| code.to_string() == self.code);
        let origin = self.task.as_deref().map(read_task).transpose()?;
        let error = Error::new(code.unwrap_or(Code::Unknown), self.message);
        let error = error.with_missing(read_tasks(&self.missing)?);
        Ok(error.into_root(origin, self.reported))
    }
}

#[derive(Serialize, Deserialize)]
struct TaskJson {
    task: String,
    state: String,
    condition: String,
    activity: String,
    seconds: Option<f64>,
    host: Option<String>,
    pid: Option<u32>,
    /// Text, since JavaScript's numbers hold only 53 bits.
    incarnation: Option<String>,
    seconds_since_heartbeat: Option<f64>,
    error: Option<ErrorJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    started_pid: Option<u32>,
}

impl TaskJson {
    fn new(report: &TaskReport) -> TaskJson {
        let TaskReport {
            status, activity, ..
        } = report;
        TaskJson {
            task: status.task.to_string(),
            state: state_name(status.state).to_owned(),
            condition: activity.condition.name().to_owned(),
            activity: activity.text.clone(),
            seconds: activity.age.map(seconds),
            host: status.host.clone(),
            pid: status.pid,
            incarnation: status.incarnation.map(|number| number.to_string()),
            seconds_since_heartbeat: status.since_heartbeat.map(seconds),
            error: status.error.as_ref().map(ErrorJson::new),
            started_pid: report.started_pid,
        }
    }

    fn read(self) -> Result<TaskReport> {
        let states = [
            TaskState::Disconnected,
            TaskState::Connected,
            TaskState::Error,
        ];
        let incarnation = self.incarnation.as_deref().map(str::parse).transpose();
        let status = TaskStatus {
            task: read_task(&self.task)?,
            state: named(&self.state, states, state_name)?,
            incarnation: incarnation.map_err(|cause| error!(Unknown, "an incarnation: {cause}"))?,
            host: self.host,
            pid: self.pid,
            since_heartbeat: self.seconds_since_heartbeat.map(duration),
            error: self.error.map(ErrorJson::read).transpose()?,
        };
        let activity = Activity {
            condition: named(&self.condition, Condition::ALL, Condition::name)?,
            text: self.activity,
            age: self.seconds.map(duration),
        };
        Ok(TaskReport {
            status,
            activity,
            started_pid: self.started_pid,
        })
    }
}

#[derive(Serialize, Deserialize)]
struct WaitJson {
    name: String,
    arrived: usize,
    missing: Vec<String>,
    seconds: f64,
    summary: String,
}

impl WaitJson {
    fn new(wait: &OpenWait) -> WaitJson {
        WaitJson {
            name: wait.name.clone(),
            arrived: wait.arrived,
            missing: wait.missing().iter().map(TaskId::to_string).collect(),
            seconds: seconds(wait.age),
            summary: wait.summary.clone(),
        }
    }

    fn read(self) -> Result<OpenWait> {
        Ok(OpenWait {
            name: self.name,
            arrived: self.arrived,
            age: duration(self.seconds),
            missing: read_tasks(&self.missing)?,
            summary: self.summary,
        })
    }
}

#[derive(Serialize, Deserialize)]
struct StoreWaitJson {
    seconds: f64,
    summary: String,
}

impl StoreWaitJson {
    fn new(wait: &StoreWait) -> StoreWaitJson {
        StoreWaitJson {
            seconds: seconds(wait.age),
            summary: wait.summary.clone(),
        }
    }

    fn read(self) -> StoreWait {
        StoreWait {
            age: duration(self.seconds),
            summary: self.summary,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct GroupJson {
    count: usize,
    condition: String,
    activity: String,
    who: String,
}

impl GroupJson {
    fn new(group: &TaskGroup<'_>) -> GroupJson {
        GroupJson {
            count: group.size(),
            condition: group.condition().name().to_owned(),
            activity: group.doing(),
            who: group.who(),
        }
    }
}

fn state_name(state: TaskState) -> &'static str {
    match state {
        TaskState::Disconnected => "Disconnected",
        TaskState::Connected => "Connected",
        TaskState::Error => "Error",
    }
}

/// The one of `choices` that has this name.
fn named<T: Copy>(
    name: &str,
    choices: impl IntoIterator<Item = T>,
    name_of: fn(T) -> &'static str,
) -> Result<T> {
    let found = choices.into_iter().find(|choice| name_of(*choice) == name);
    found.ok_or_else(|| error!(Unknown, "this release does not know {}", quoted(name)))
}

fn read_tasks(names: &[String]) -> Result<TaskList> {
    let tasks = names.iter().map(|name| read_task(name));
    let tasks: Vec<TaskId> = tasks.collect::<Result<_>>()?;
    Ok(task_list(&Vec::from_iter(&tasks)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A failed job, with every field that is not made from the others, and one that is unknown.
    const SENT: &str = r#"{"generation":2,"phase":"failed","summary":"","unknown":[1],
        "failure":{"code":"DataLoss","message":"\u003cb\u003e\u001b","task":"ps:0","reported":true,"missing":["ps:1"]},
        "groups":[],"store":{"keys":1,"bytes":2,"limit":1024,"summary":""},
        "waits":[{"name":"w","arrived":1,"missing":["ps:0","worker:3"],"seconds":1.500,"summary":"\u001b"}],
        "store_waits":[{"seconds":2.25,"summary":"s"}],"preemption":"p","steady":false,
        "connections":3,"parked_calls":4,"watchers":5,"time":"2026-01-02T03:04:05.678Z",
        "history":[{"id":1,"time":"2026-01-02T03:04:05.006Z","generation":2,"kind":"sync_point","task":"ps:0",
        "host":null,"message":"m","count":1}],
        "stragglers":[{"task":"ps:0","host":"h","section":null,"lately":{"times":1,"seconds":0.5,"share":0.25},
        "in_all":{"times":2,"seconds":1.0,"share":0.5},
        "summary":"ps:0 (host h) came last 2 times and kept the others waiting for 1s: 50% of the time in all, and 25% lately"}],
        "straggling_hosts":[],"hosts":[],"hosts_summary":null,
        "tasks":[{"task":"ps:0","state":"Connected","condition":"silent","activity":"silent\u009b",
        "seconds":0.007,"host":"\ud83d\ude00","pid":7,"incarnation":"18446744073709551615",
        "seconds_since_heartbeat":null,"error":null}]}"#;

    #[test]
    fn what_is_read_is_written_again_as_plain_ascii() {
        let status = Status::from_json(SENT).unwrap();
        let written = status.to_json();
        assert!(
            written
                .bytes()
                .all(|byte| matches!(byte, b' '..=b'~') && byte != b'<')
        );
        assert!(!status.to_string().contains(['\u{1b}', '\u{9b}']));

        let [sent, written] =
            [SENT, &written].map(|text| serde_json::from_str::<serde_json::Value>(text).unwrap());
        for (field, value) in written.as_object().unwrap() {
            if !["summary", "groups", "store"].contains(&field.as_str()) {
                assert_eq!(*value, sent[field], "{field}");
            }
        }
    }

    #[test]
    fn a_damaged_status_is_an_error() {
        for (right, wrong) in [
            ("\"failed\"", "\"paused\""),
            ("worker:3", "worker:4294967295"),
            ("18446744073709551615", "-1"),
            ("\"tasks\"", "tasks"),
        ] {
            let error = Status::from_json(&SENT.replace(right, wrong)).unwrap_err();
            assert!(error.message().contains("cannot be read"), "{error}");
        }
    }
}

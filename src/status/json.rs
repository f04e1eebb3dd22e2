//! The status as JSON, which is both what scripts read and how a client receives it.
//!
//! A public type whose shape is that of its JSON derives it. The structs here are for the others.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::groups::{TaskGroup, task_list};
use super::json_text::{as_date, duration, escape, seconds};
use super::{
    Activity, ClusterPhase, Condition, Counters, HistoryEntry, HostStatus, OpenWait, Status,
    StoreWait, Straggler, TaskReport,
};
use crate::cluster::task::{TaskId, TaskState, TaskStatus};
use crate::error::{Code, Error, Result, error};

#[derive(Serialize, Deserialize)]
struct StatusJson {
    generation: u64,
    phase: ClusterPhase,
    summary: String,
    failure: Option<ErrorJson>,
    groups: Vec<GroupJson>,
    waits: Vec<OpenWait>,
    store_waits: Vec<StoreWait>,
    preemption: Option<String>,
    steady: bool,
    store: StoreJson,
    connections: usize,
    parked_calls: usize,
    watchers: usize,
    tasks: Vec<TaskJson>,
    #[serde(with = "as_date")]
    time: SystemTime,
    history: Vec<HistoryEntry>,
    stragglers: Vec<StragglerJson>,
    straggling_hosts: Vec<StragglerJson>,
    hosts: Vec<HostStatus>,
    hosts_summary: Option<String>,
    stacks: Option<super::Stacks>,
    // An earlier coordinator sends none of these.
    #[serde(default)]
    lost_seconds: f64,
    #[serde(default)]
    training_share: f64,
    #[serde(default)]
    account: super::Account,
    #[serde(default)]
    warm_hosts: Vec<String>,
    #[serde(default)]
    preempted: bool,
    coordinator: Option<super::Holder>,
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
            phase: self.phase,
            summary: self.headline(),
            failure: self.failure.as_ref().map(ErrorJson::new),
            groups: self.groups().iter().map(GroupJson::new).collect(),
            waits: self.waits.clone(),
            store_waits: self.store_waits.clone(),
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
            stacks: self.stacks.clone(),
            lost_seconds: seconds(self.account.lost.total()),
            training_share: self.account.training_share(),
            account: self.account.clone(),
            warm_hosts: self.warm_hosts.clone(),
            preempted: self.is_preempted,
            coordinator: self.holder.clone(),
            time: self.time,
            history: self.history.clone(),
            stragglers: StragglerJson::list(&self.stragglers),
            straggling_hosts: StragglerJson::list(&self.straggling_hosts),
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
        Ok(Status {
            time: json.time,
            stacks: json.stacks,
            account: json.account,
            warm_hosts: json.warm_hosts,
            is_preempted: json.preempted,
            holder: json.coordinator,
            history: json.history,
            stragglers: StragglerJson::read(json.stragglers),
            straggling_hosts: StragglerJson::read(json.straggling_hosts),
            hosts: json.hosts,
            hosts_summary: json.hosts_summary,
            generation: json.generation,
            phase: json.phase,
            failure: json.failure.map(ErrorJson::read),
            tasks: tasks.collect::<Result<_>>()?,
            waits: json.waits,
            store_waits: json.store_waits,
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
    task: Option<TaskId>,
    reported: bool,
    missing: Vec<TaskId>,
}

impl ErrorJson {
    fn new(error: &Error) -> ErrorJson {
        ErrorJson {
            code: error.code().to_string(),
            message: error.message().to_owned(),
            task: error.origin().cloned(),
            reported: error.is_reported(),
            missing: error.missing().to_vec(),
        }
    }

    /// Every error in a status is a root cause.
    fn read(self) -> Error {
        let mut codes = (1..=u8::MAX).map_while(Code::from_number);
        let code = codes.find(|code| code.to_string() == self.code);
        let error = Error::new(code.unwrap_or(Code::Unknown), self.message);
        let error = error.with_missing(task_list(&Vec::from_iter(&self.missing)));
        error.into_root(self.task, self.reported)
    }
}

#[derive(Serialize, Deserialize)]
struct TaskJson {
    task: TaskId,
    state: TaskState,
    condition: Condition,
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
            task: status.task.clone(),
            state: status.state,
            condition: activity.condition,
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
        let incarnation = self.incarnation.as_deref().map(str::parse).transpose();
        let status = TaskStatus {
            task: self.task,
            state: self.state,
            incarnation: incarnation.map_err(|cause| error!(Unknown, "an incarnation: {cause}"))?,
            host: self.host,
            pid: self.pid,
            since_heartbeat: self.seconds_since_heartbeat.map(duration),
            error: self.error.map(ErrorJson::read),
        };
        let activity = Activity {
            condition: self.condition,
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
struct StragglerJson {
    #[serde(flatten)]
    straggler: Straggler,
    summary: String,
}

impl StragglerJson {
    fn list(stragglers: &[Straggler]) -> Vec<StragglerJson> {
        let with_summary = |straggler: &Straggler| StragglerJson {
            straggler: straggler.clone(),
            summary: straggler.to_string(),
        };
        stragglers.iter().map(with_summary).collect()
    }

    fn read(list: Vec<StragglerJson>) -> Vec<Straggler> {
        list.into_iter().map(|json| json.straggler).collect()
    }
}

#[derive(Serialize, Deserialize)]
struct GroupJson {
    count: usize,
    condition: Condition,
    activity: String,
    who: String,
}

impl GroupJson {
    fn new(group: &TaskGroup<'_>) -> GroupJson {
        GroupJson {
            count: group.size(),
            condition: group.condition(),
            activity: group.doing(),
            who: group.who(),
        }
    }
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
        "straggling_hosts":[],"hosts":[],"hosts_summary":null,"warm_hosts":["h"],"preempted":true,
        "lost_seconds":2.0,"training_share":0.25,"account":{"elapsed_seconds":4.0,"startup_seconds":1.0,"count":0,
        "lost":{"noticing":2.0,"stopping":0.0,"waiting_for_hosts":0.0,"starting":0.0,"first_collective":0.0,"outage":0.0},
        "interruptions":[]},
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

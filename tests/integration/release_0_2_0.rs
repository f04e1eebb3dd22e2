//! What 0.2.0 showed its users is still there. Its code snippets run as doctests.
//!
//! The lists were taken from that release's binary. With `TESTED_BINARY` naming it, these tests pass on it too.
//! One line was left out: under `run --nodes`, a task that had not joined had a null for its `seconds`.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use coordination_service::{Code, Store, viewer_key};
use serde_json::Value;

use crate::support::process::*;
use crate::support::*;

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/0.2.0");
/// The fields whose values a program may compare.
const FIXED: &[&str] = &[
    "phase",
    "state",
    "condition",
    "code",
    "task",
    "missing[]",
    "name",
    "reported",
    "kind",
    "generation",
];

type Facts = BTreeSet<String>;

/// Checks that every line of a frozen list is among `facts`.
#[track_caller]
fn still_hold(list: &str, facts: &Facts) {
    let path = format!("{SAMPLES}/{list}.txt");
    let frozen = fs::read_to_string(&path).unwrap();
    assert!(!frozen.is_empty());
    let lost = Vec::from_iter(frozen.lines().filter(|line| !facts.contains(*line)));
    assert!(
        lost.is_empty(),
        "lost from {path}: {lost:#?}\nfound: {facts:#?}"
    );
}

/// Adds each path in a JSON value, with its type, or with the value itself if that is of a fixed set.
fn add_fields(facts: &mut Facts, path: &str, value: &Value) {
    let fact = match value {
        Value::Object(fields) => {
            for (name, inner) in fields {
                add_fields(facts, &format!("{path}.{name}"), inner);
            }
            return;
        }
        Value::Array(items) if !items.is_empty() => {
            for item in items {
                add_fields(facts, &format!("{path}[]"), item);
            }
            return;
        }
        _ if FIXED.contains(&path.rsplit('.').next().unwrap()) => value.to_string(),
        Value::String(_) => "text".to_owned(),
        Value::Number(_) => "a number".to_owned(),
        Value::Bool(_) => "true or false".to_owned(),
        Value::Null | Value::Array(_) => value.to_string(),
    };
    facts.insert(format!("{path} is {fact}"));
}

#[test]
fn every_command_keeps_its_flags() {
    let mut facts = Facts::new();
    let help = output(coordinator("--help"), 0);
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    for line in commands.take_while(|line| !line.is_empty()) {
        // The rest of a long description is indented further.
        if line.starts_with("   ") {
            continue;
        }
        let command = line.split_whitespace().next().unwrap();
        facts.insert(command.to_owned());
        for line in output(coordinator(&format!("help {command}")), 0).lines() {
            if line.starts_with("  -") || line.starts_with("      --") {
                let flags = line
                    .split_whitespace()
                    .take_while(|word| word.starts_with('-'));
                facts.extend(flags.map(|flag| format!("{command} {}", flag.trim_end_matches(','))));
            }
        }
    }
    still_hold("flags", &facts);
}

#[test]
fn tasks_keep_their_variables() {
    let varying = [
        "ADDRESS",
        "TOKEN",
        "TOKEN_FILE",
        "MASTER_PORT",
        "PATH",
        "TMPDIR",
    ];
    let mut facts = Facts::new();
    for options in [
        "-n ps=1,worker=2 --preempt-status 75 --tls",
        "-n 2 --torch --max-restarts 3",
        "--nodes 1 -n 2 --preempt-status 75",
        "--nodes 1 -n 2 --torch --max-restarts 3",
    ] {
        let mut run = coordinator(&format!(
            "run {options} --bind 127.0.0.1:0 --run-id one -- env"
        ));
        run.env("COORDINATOR_HOST", "n01");
        for line in output(run, 0).lines() {
            let Some(variable) = line.strip_prefix("[worker:1] ") else {
                continue;
            };
            let (name, _) = variable.split_once('=').unwrap();
            let is_varying = varying.iter().any(|ending| name.ends_with(ending));
            facts.insert(format!(
                "run {options}: {}",
                if is_varying { name } else { variable }
            ));
        }
    }
    still_hold("variables", &facts);
}

/// A job of two tasks with status pages, as one command serves it.
struct Job {
    server: Running,
    address: SocketAddr,
    pages: SocketAddr,
    store: Store,
    scratch: Scratch,
    facts: Facts,
}

/// Both tasks wait for the key `join` before they do so. One then waits for the other, which fails on `fail`.
fn with_task(mut command: Command) -> Command {
    let actor = actor_command("");
    let script = r#""$0" get join --timeout 1m || exit
        export ACTOR_SCRIPT='barrier held'
        [ "$COORDINATOR_TASK" = worker:0 ] || ACTOR_SCRIPT='get fail; report a bad batch; return'
        exec "$@""#;
    command
        .args(["-c", script, &binary()])
        .arg(actor.get_program())
        .args(actor.get_args());
    command
}

impl Job {
    fn start(words: &str) -> Job {
        let scratch = Scratch::new();
        let mut command = coordinator(&format!(
            "{words} -n 2 --bind 127.0.0.1:0 --http 127.0.0.1:0 --heartbeat-timeout 5m \
             --token-file {} --history-file {}",
            scratch.file("token", TOKEN),
            scratch.path("history")
        ));
        if words.starts_with("run") {
            command.args(["--", "sh"]);
            command = with_task(command);
        }
        let (mut server, address) = listening(command);
        let line = server.expect("http://");
        let pages = line.split('/').nth(2).unwrap().parse().unwrap();
        let store = Store::builder(address).token(TOKEN).connect().unwrap();
        let facts = Facts::new();
        Job {
            server,
            address,
            pages,
            store,
            scratch,
            facts,
        }
    }

    fn page(&self, path: &str) -> String {
        let password = as_viewer(TOKEN);
        let response = http(self.pages, &format!("GET {path}"), &password);
        response.split_once("\r\n\r\n").unwrap().1.to_owned()
    }

    /// Notes the status and the metrics, once the status is as `has_settled` wants it.
    fn observe(&mut self, stage: &str, has_settled: impl Fn(&Value) -> bool) {
        let parse = |text: String| serde_json::from_str::<Value>(&text).unwrap();
        eventually(stage, || has_settled(&parse(self.page("/status.json"))));
        let mut command = coordinator(&format!("status --json --address {}", self.address));
        command.env("COORDINATOR_TOKEN", TOKEN);
        let statuses = [parse(output(command, 0)), parse(self.page("/status.json"))];
        let [printed, served] = statuses.map(|mut status| {
            // A task has no such time until its first heartbeat.
            for task in status["tasks"].as_array_mut().unwrap() {
                *task.get_mut("seconds_since_heartbeat").unwrap() = 0.into();
            }
            let mut facts = Facts::new();
            add_fields(&mut facts, &format!("{stage}: status"), &status);
            facts
        });
        self.facts.extend(printed.intersection(&served).cloned());
        for line in self.page("/metrics").lines() {
            let name = line.split(' ').next().unwrap();
            let fixed = [
                "coordinator_failed",
                "coordinator_generation",
                "coordinator_restarts_total",
            ];
            if fixed.contains(&name) {
                self.facts.insert(format!("{stage}: {line}"));
            } else if line.starts_with("# TYPE") {
                self.facts.insert(line.to_owned());
            } else if name != "#" {
                self.facts.insert(name.to_owned());
            }
        }
    }

    fn observe_routes(&mut self) {
        let viewer = format!("Authorization: Bearer {}\r\n", viewer_key(TOKEN).unwrap());
        let wrong = "Authorization: Bearer wrong\r\n";
        for (who, headers) in [("nobody", ""), ("a stranger", wrong), ("a viewer", &viewer)] {
            for request in [
                "GET /",
                "HEAD /",
                "DELETE /",
                "GET /status.json?a",
                "GET /metrics",
                "GET /healthz",
                "GET /absent",
            ] {
                let response = http(self.pages, request, headers);
                let head = Vec::from_iter(response.lines().take(2)).join(", ");
                self.facts.insert(format!("{request} from {who}: {head}"));
            }
        }
    }

    fn observe_until_it_fails(&mut self, is_launched: bool) {
        self.observe("before joining", |status| {
            let tasks = status["tasks"].as_array().unwrap();
            let waits = status["store_waits"].as_array().unwrap();
            let have_started = tasks.len() == 2 && status["parked_calls"].as_u64() >= Some(2);
            have_started && !waits.is_empty() && (is_launched || status["phase"] == "forming")
        });
        self.observe_routes();
        self.store.set("join", "").unwrap();
        self.observe("running", |status| {
            let is_awaited = status["store_waits"][0]["summary"]
                .to_string()
                .contains("fail");
            status["waits"][0]["name"] == "held" && is_awaited
        });
        // The failure may overtake the reply.
        let _ = self.store.set("fail", "");
    }

    fn finish(mut self, list: &str, code: i32) {
        has(
            &self.server.finish(code),
            &[&Code::DataLoss.to_string(), "a bad batch"],
        );
        for line in fs::read_to_string(self.scratch.path("history"))
            .unwrap()
            .lines()
        {
            let entry: Value = serde_json::from_str(line).unwrap();
            add_fields(
                &mut self.facts,
                &format!("history of {}", entry["kind"]),
                &entry,
            );
        }
        still_hold(list, &self.facts);
    }
}

#[test]
fn serve_keeps_its_routes_fields_and_metrics() {
    let mut job = Job::start("serve");
    let _tasks = ["worker:0", "worker:1"].map(|name| {
        let mut task = with_task(command("sh", &[]));
        task.env("COORDINATOR_ADDRESS", job.address.to_string());
        task.envs([("COORDINATOR_TOKEN", TOKEN), ("COORDINATOR_TASK", name)]);
        Running::start(task)
    });
    job.observe_until_it_fails(false);
    job.observe("failed", |status| status["phase"] == "failed");
    job.server.signal(rustix::process::Signal::TERM);
    job.finish("serve", 0);
}

#[test]
fn run_keeps_its_routes_fields_and_metrics() {
    let mut job = Job::start("run");
    job.observe_until_it_fails(true);
    job.finish("run", 1);
}

#[test]
fn run_across_hosts_keeps_its_routes_fields_and_metrics() {
    let mut job = Job::start("run --nodes 1");
    job.observe_until_it_fails(true);
    job.finish("run-nodes", 1);
}

#[test]
fn a_viewer_key_stays_the_same() {
    let key = "2626cbdc8ba1ec45f890dee52dadeee797099305c996d2cd6e0bbb4f3a69196e";
    assert_eq!(viewer_key(TOKEN).unwrap(), key);
}

#[test]
fn a_history_file_is_read_whole() {
    let path = format!("{SAMPLES}/history.jsonl");
    let print = |flag| {
        output(
            coordinator(&format!("history --history-file {path} {flag}")),
            0,
        )
    };
    let entries =
        |text: String| Vec::from_iter(text.lines().map(|line| line.parse::<Value>().unwrap()));
    let stored = entries(fs::read_to_string(&path).unwrap());
    assert_eq!(entries(print("--json")), stored);
    let text = print("");
    assert_eq!(text.lines().count(), stored.len());
    for (line, entry) in text.lines().zip(&stored) {
        has(line, &[entry["kind"].as_str().unwrap()]);
    }
}

#[test]
fn its_examples_still_run() {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let scratch = Scratch(directory.join(format!("examples-{:x}", rand::random::<u64>())));
    fs::create_dir(&scratch.0).unwrap();
    let words = scratch.file("words", "one two\ntwo\n");
    let checkpoints = scratch.path("checkpoints");
    // `work_queue` takes many seconds of CPU, so it is only compiled.
    let cases: [(&str, &str, &[&str], &str); 4] = [
        ("bootstrap", "run -n 4 --", &[], "4 hops"),
        (
            "rejoin",
            "run -n 2 --recoverable worker --",
            &[],
            "the total 1000",
        ),
        (
            "train",
            "run -n 2 --",
            &[&checkpoints, "60", "0"],
            "finished: weights",
        ),
        (
            "word_count",
            "",
            &[&words],
            "3 words in 1 files\n      2 two\n      1 one\n",
        ),
    ];
    parallel(cases.len(), |index| {
        let (name, launcher, arguments, expected) = cases[index];
        let program = scratch.path(name);
        fs::hard_link(example("examples_of_0_2_0"), &program).unwrap();
        let mut start = command(&program, arguments);
        if !launcher.is_empty() {
            start = coordinator(launcher);
            start.arg(program).args(arguments);
        }
        has(&output(start, 0), &[expected]);
    });
}

//! State directories of jobs across hosts, at each stage and in each stored format.
//!
//! Beside each database is the status that its writer gave after opening it again.

use std::fs;
use std::net::SocketAddr;

use rusqlite::Connection;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::process::*;
use crate::support::*;

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples");
const DATABASE: &str = "state.sqlite";
const STAGES: [&str; 5] = ["gathering", "notice", "stopping", "ended", "losses"];
/// Only format 2 can hold a job with named and recoverable jobs.
const REPLACED: &str = "replaced";
/// The one record of format 1's hosts, and the first of the kinds that replace it.
const ALL_HOSTS: u8 = 18;
const FIRST_OF_FORMAT_2: u8 = 20;
const LAST_OF_HOSTS: u8 = 24;

fn serve_in(scratch: &Scratch, name: &str, more: &str) -> (Running, SocketAddr) {
    let job = match name {
        "ended" => "--nodes 1",
        "losses" => "--nodes 1:2 --max-restarts 5 --settle 10m",
        REPLACED => "--nodes 2 --max-restarts 5 --recoverable worker",
        _ => "--nodes 2 --max-restarts 5",
    };
    let waits = "--heartbeat-timeout 10m --preempt-grace 10m --connect-timeout 10m";
    server(&format!(
        "{job} {waits} --state-dir {} {more}",
        scratch.0.display()
    ))
}

fn stop(server: Running) {
    server.signal(Signal::TERM);
    server.finish(0);
}

fn status_at(address: SocketAddr) -> Value {
    let status = coordinator(&format!("status --json --address {address}"));
    output(status, 0).parse().unwrap()
}

/// Opens the directory, and returns all of its status that neither time nor wording changes.
fn open(scratch: &Scratch, name: &str) -> Value {
    // The stop waits for as long as the grace for the hosts, which never come.
    let (server, address) = serve_in(scratch, name, "--reconnect-grace 10ms");
    let status = status_at(address);
    stop(server);
    let each = |list: &str, fields: &[&str]| {
        let pick = |item: &Value| Value::from_iter(fields.iter().map(|&it| (it, item[it].clone())));
        Vec::from_iter(status[list].as_array().unwrap().iter().map(pick))
    };
    let mut history = each(
        "history",
        &[
            "id",
            "time",
            "generation",
            "kind",
            "task",
            "host",
            "message",
        ],
    );
    let is_of_opening = |entry: &Value| {
        entry["message"]
            .to_string()
            .contains("the coordinator is back")
    };
    history.retain(|entry| !is_of_opening(entry));
    let summary = status["hosts_summary"].as_str().unwrap();
    let numbers = summary.split(|c: char| !c.is_ascii_digit());
    json!({
        "generation": status["generation"],
        "phase": status["phase"],
        "failure": status["failure"],
        "has_notice": !status["preemption"].is_null(),
        "hosts": each("hosts", &["host", "state", "ranks", "failures"]),
        "numbers_of_hosts_and_restarts": Vec::from_iter(numbers.filter(|it| !it.is_empty())),
        "tasks": each("tasks", &["task", "state", "host", "pid", "incarnation"]),
        "history": history,
    })
}

fn copy_of(format: u8, name: &str) -> (Scratch, Value) {
    let (scratch, sample) = (Scratch::new(), format!("{SAMPLES}/format-{format}/{name}"));
    fs::copy(format!("{sample}/{DATABASE}"), scratch.path(DATABASE)).unwrap();
    let expected = fs::read_to_string(format!("{sample}/status.json")).unwrap();
    (scratch, expected.parse().unwrap())
}

fn format_of(scratch: &Scratch) -> u8 {
    let database = Connection::open(scratch.path(DATABASE)).unwrap();
    database
        .query_row("PRAGMA user_version", [], |row| row.get(0))
        .unwrap()
}

/// A line for each record of the hosts: its kind, its key and its fields.
fn records_of_hosts(scratch: &Scratch) -> String {
    let database = Connection::open(scratch.path(DATABASE)).unwrap();
    let query = "SELECT kind || ' ' || hex(key) || ' ' || hex(fields) || char(10) FROM records \
                 WHERE kind = ? OR kind BETWEEN ? AND ? ORDER BY kind, key";
    let mut query = database.prepare(query).unwrap();
    let rows = query.query_map([ALL_HOSTS, FIRST_OF_FORMAT_2, LAST_OF_HOSTS], |row| {
        row.get::<_, String>(0)
    });
    rows.unwrap().map(Result::unwrap).collect()
}

#[test]
fn format_1_is_converted_at_every_stage_and_opens_again() {
    parallel(STAGES.len(), |index| {
        let name = STAGES[index];
        let (scratch, expected) = copy_of(1, name);
        assert_eq!(format_of(&scratch), 1, "{name}");
        assert_eq!(open(&scratch, name), expected, "{name}");
        assert_eq!(format_of(&scratch), 2, "{name}");
        // This also holds what is written to its format, where reading alone would miss two swapped fields.
        let converted = fs::read_to_string(format!("{SAMPLES}/format-2/{name}/converted.txt"));
        assert_eq!(records_of_hosts(&scratch), converted.unwrap(), "{name}");
        assert_eq!(open(&scratch, name), expected, "{name}, once converted");
    });
}

#[test]
fn format_2_opens_at_every_stage() {
    let records = parallel(STAGES.len() + 1, |index| {
        let name = STAGES.get(index).unwrap_or(&REPLACED);
        let (scratch, expected) = copy_of(2, name);
        assert_eq!(format_of(&scratch), 2, "{name}");
        let records = records_of_hosts(&scratch);
        assert_eq!(open(&scratch, name), expected, "{name}");
        records
    });
    has(
        &format!("\n{}", records.concat()),
        &["\n20 ", "\n21 ", "\n22 ", "\n23 ", "\n24 "],
    );
}

/// A host whose tasks join, and then wait.
fn host(address: SocketAddr, name: &str, tasks: &str) -> Running {
    let actor = actor_command("");
    let mut run = coordinator(&format!("run --join {address} -n {tasks} --"));
    run.arg(actor.get_program()).args(actor.get_args());
    run.envs([
        ("COORDINATOR_HOST", name),
        ("ACTOR_SCRIPT", "get end; shutdown"),
    ]);
    Running::start(run)
}

/// Waits for the next process of a task to join, and returns its pid.
fn joined(host: &mut Running, task: &str) -> u32 {
    number_after(&host.expect(&format!("[{task}] joined")), "pid ")
}

/// Brings a job to the stage of this name, and returns its hosts.
fn play(name: &str, address: SocketAddr) -> Vec<Running> {
    let await_status =
        |words: &str| eventually(words, || status_at(address).to_string().contains(words));
    let mut first = host(
        address,
        "n01",
        if name == REPLACED {
            "ps=1,worker=1"
        } else {
            "1"
        },
    );
    await_status("n01");
    if name == "gathering" {
        return vec![first];
    }
    let mut second = host(address, "n02", "2");
    await_status("n02");
    let pid = joined(&mut first, "worker:0");
    match name {
        "notice" => {
            second.signal(Signal::TERM);
            await_status("\"preempted\"");
        }
        // A host that is frozen holds the job at its stage.
        "stopping" => {
            second.signal(Signal::STOP);
            signal(pid, Signal::KILL);
            await_status("SIGKILL");
        }
        "ended" => {
            await_status("\"spare\"");
            second.signal(Signal::STOP);
            output(coordinator(&format!("abort enough --address {address}")), 0);
            first.finish(1);
            return vec![second];
        }
        _ => {
            signal(pid, Signal::KILL);
            joined(&mut first, "worker:0");
            if name == "losses" {
                joined(&mut second, "worker:1");
                joined(&mut second, "worker:1");
                second.signal(Signal::KILL);
                let third = host(address, "n03", "2");
                joined(&mut first, "worker:0");
                return vec![first, third];
            }
        }
    }
    vec![first, second]
}

/// Format 1's were written with `TESTED_BINARY` naming the binary of 0.2.0.
#[test]
#[ignore = "not a test: it writes the samples, which must not change once their format is released"]
fn write_the_samples() {
    let probe = Scratch::new();
    stop(serve_in(&probe, "gathering", "").0);
    let format = format_of(&probe);
    for name in STAGES.into_iter().chain((format > 1).then_some(REPLACED)) {
        let (scratch, sample) = (Scratch::new(), format!("{SAMPLES}/format-{format}/{name}"));
        let history = match format {
            1 => format!("--history-file {SAMPLES}/0.2.0/history.jsonl"),
            _ => String::new(),
        };
        let (server, address) = serve_in(&scratch, name, &history);
        let hosts = play(name, address);
        stop(server);
        drop(hosts);
        fs::create_dir_all(&sample).unwrap();
        let database = fs::read(scratch.path(DATABASE)).unwrap();
        fs::write(format!("{sample}/{DATABASE}"), database).unwrap();
        let status = open(&scratch, name);
        fs::write(format!("{sample}/status.json"), format!("{status:#}\n")).unwrap();
        if format > 1 && name != REPLACED {
            let (converted, _) = copy_of(1, name);
            open(&converted, name);
            fs::write(
                format!("{sample}/converted.txt"),
                records_of_hosts(&converted),
            )
            .unwrap();
        }
    }
}

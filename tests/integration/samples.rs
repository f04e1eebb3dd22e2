//! State directories as a release wrote them, which every later one must open.
//!
//! `write_the_samples` in this file of 0.2.0 made these three.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use coordination_service::status::ClusterPhase;
use coordination_service::{Agent, Code, Coordinator, Store};

use crate::support::process::*;
use crate::support::*;

const TASKS: &str = "-n 2 --run-id sample --heartbeat-timeout 10m";
const HOSTS: &str = "--nodes 1 --heartbeat-timeout 10m";
const DATABASE: &str = "state.sqlite";

fn sample(name: &str) -> PathBuf {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/format-1");
    samples.join(name).join(DATABASE)
}

fn serve_in(scratch: &Scratch, options: &str) -> (Running, SocketAddr) {
    server(&format!("{options} --state-dir {}", scratch.0.display()))
}

fn with_presets(scratch: &Scratch) -> Served {
    let builder = Coordinator::builder().tasks(1).state_dir(&scratch.0);
    serve(builder.set("changed", "old").set("deleted", "old"))
}

fn copy_of(name: &str) -> Scratch {
    let scratch = Scratch::new();
    fs::copy(sample(name), scratch.path(DATABASE)).unwrap();
    scratch
}

#[test]
fn the_samples_have_every_kind_of_record() {
    let mut kinds = BTreeSet::new();
    for name in ["tasks", "hosts", "presets"] {
        let scratch = copy_of(name);
        let database = rusqlite::Connection::open(scratch.path(DATABASE)).unwrap();
        let mut query = database.prepare("SELECT kind FROM records").unwrap();
        let rows = query.query_map([], |row| row.get::<_, u8>(0)).unwrap();
        kinds.extend(rows.map(Result::unwrap));
    }
    assert_eq!(kinds, (0..=19).collect());
}

#[test]
fn a_job_of_tasks_carries_on_from_format_1() {
    let scratch = copy_of("tasks");
    let (_server, address) = serve_in(&scratch, TASKS);
    let store = Store::connect(address).unwrap();
    let status = store.status().unwrap();
    assert_eq!(
        (status.phase, status.generation),
        (ClusterPhase::Running, 1)
    );
    assert_eq!(status.parked_calls, 1);
    assert_eq!(store.get("key", LONG).unwrap(), b"value");
    assert_eq!(store.get("leader", LONG).unwrap(), b"0");
    assert_eq!(store.increment("count", 1).unwrap(), 4);
    assert_eq!(store.pop("queue", LONG).unwrap(), b"second");
    fails(
        store.lock("lock", ms(0)),
        Code::DeadlineExceeded,
        &["held by", "worker:1"],
    );
    let history = coordinator(&format!("history --address {address}"));
    has(&output(history, 0), &["missed", "the coordinator is back"]);
}

#[test]
fn a_job_across_hosts_carries_on_from_format_1() {
    let scratch = copy_of("hosts");
    let (_server, address) = serve_in(&scratch, HOSTS);
    let status = coordinator(&format!("status --json --address {address}"));
    let status: serde_json::Value = serde_json::from_str(&output(status, 0)).unwrap();
    assert_eq!(status["hosts"][0]["host"], "n01");
    assert_eq!(status["hosts"][0]["state"], "active");
}

#[test]
fn presets_carry_on_from_format_1() {
    let scratch = copy_of("presets");
    let coordinator = with_presets(&scratch);
    // A generation begins with the presets as they now are.
    let agent = Agent::builder(coordinator.address(), 0).connect().unwrap();
    assert_eq!(agent.store().keys("").unwrap(), ["changed"]);
    assert_eq!(agent.store().get("changed", LONG).unwrap(), b"new");
}

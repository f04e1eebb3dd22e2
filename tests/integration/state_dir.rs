//! The state directory on a disk that is full, failing or slow, and directories that must be refused.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::{fs, thread};

use coordination_service::{Agent, Code, Coordinator, CoordinatorBuilder, Store};
use rustix::process::Signal;

use crate::support::process::*;
use crate::support::*;

const DATABASE: &str = "state.sqlite";
const LOG: &str = "state.sqlite-wal";
const REFUSAL: &[&str] = &["cannot write to its state directory", "nothing was written"];

fn files(directory: impl AsRef<Path>) -> BTreeMap<OsString, Vec<u8>> {
    let files = fs::read_dir(directory).unwrap().map(Result::unwrap);
    files
        .map(|file| (file.file_name(), fs::read(file.path()).unwrap()))
        .collect()
}

fn size(directory: &Path) -> u64 {
    let files = fs::read_dir(directory).unwrap().map(Result::unwrap);
    files.map(|file| file.metadata().unwrap().len()).sum()
}

fn store_in(directory: &Scratch) -> CoordinatorBuilder {
    Coordinator::builder()
        .store_only(true)
        .state_dir(&directory.0)
        .fsync(false)
}

fn serving(scratch: &Scratch) -> String {
    format!(
        "serve --bind 127.0.0.1:0 -n 2 --heartbeat-timeout 2s --state-dir {}",
        scratch.path("state")
    )
}

fn pair(address: SocketAddr) -> Vec<Agent> {
    join(2, |rank| Agent::builder(address, rank))
}

fn meet(agents: &[Agent]) {
    parallel(2, |rank| {
        agents[rank].world().barrier("step", LONG).unwrap()
    });
}

/// Kills the coordinator, and returns the keys that its successor has.
fn keys_after_a_kill(server: Running, scratch: &Scratch) -> Vec<String> {
    drop(server);
    let (_server, address) = listening(coordinator(&serving(scratch)));
    Store::connect(address).unwrap().keys("").unwrap()
}

/// Gives a command's disk the faults that files in `scratch` name.
pub fn with_faults(mut faulty: Command, scratch: &Scratch) -> Command {
    let library = scratch.path("faulty_disk.so");
    if !Path::new(&library).exists() {
        let source = scratch.file("faulty_disk.c", include_str!("faulty_disk.c"));
        output(
            command("cc", &["-shared", "-fPIC", "-o", &library, &source]),
            0,
        );
    }
    faulty.env("LD_PRELOAD", library).env("FAULTS", &scratch.0);
    faulty
}

fn on_faulty_disk(scratch: &Scratch) -> (Running, SocketAddr) {
    listening(with_faults(coordinator(&serving(scratch)), scratch))
}

#[test]
fn a_limit_on_file_size_refuses_writes_until_a_delete_makes_room() {
    let scratch = Scratch::new();
    // In blocks of 512 bytes.
    let (server, address) = listening(limited("-f 4096", &serving(&scratch)));
    let agents = pair(address);
    let (store, value) = (agents[0].store(), vec![7; 20_000]);
    let set = |number: usize| store.set(format!("old/{number}"), &value);
    let (kept, refusal) = (0..200)
        .map(set)
        .enumerate()
        .find(|(_, set)| set.is_err())
        .unwrap();
    has(
        fails(refusal, Code::ResourceExhausted, REFUSAL).message(),
        &["ulimit -f"],
    );
    assert!(kept > 70, "only {kept} fitted");

    meet(&agents);
    assert_eq!(store.get("old/0", LONG).unwrap(), value);
    assert_eq!(
        Store::connect(address)
            .unwrap()
            .status()
            .unwrap()
            .tasks
            .len(),
        2
    );
    assert_eq!(store.delete("old").unwrap(), kept as u64);
    eventually("writes are taken", || store.set("new", &value).is_ok());
    meet(&agents);
    assert_eq!(keys_after_a_kill(server, &scratch), ["new"]);
}

fn rides_out(faults: &[&str]) {
    let scratch = Scratch::new();
    let (server, address) = on_faulty_disk(&scratch);
    let agents = pair(address);
    let store = agents[0].store();
    store.set("before", "kept").unwrap();
    let faults = Vec::from_iter(faults.iter().map(|fault| scratch.file(fault, "")));
    fails(store.set("during", ""), Code::ResourceExhausted, REFUSAL);
    assert_eq!(store.get("before", LONG).unwrap(), b"kept");
    assert_eq!(
        Store::connect(address)
            .unwrap()
            .status()
            .unwrap()
            .tasks
            .len(),
        2
    );
    thread::scope(|scope| {
        let barrier = scope.spawn(|| meet(&agents));
        thread::sleep(ms(3500));
        assert!(
            !barrier.is_finished(),
            "it passed a barrier that was not saved"
        );
        faults
            .iter()
            .for_each(|fault| fs::remove_file(fault).unwrap());
    });
    eventually("writes are taken", || store.set("later", "").is_ok());
    meet(&agents);
    assert_eq!(keys_after_a_kill(server, &scratch), ["before", "later"]);
}

#[test]
fn a_disk_that_fails_to_write_fails_no_task() {
    rides_out(&["write", "sync"]);
}

#[test]
fn a_disk_that_fails_to_sync_fails_no_task() {
    rides_out(&["sync"]);
}

#[test]
fn a_client_whose_arrival_is_the_first_to_fail_gets_the_refusal() {
    let scratch = Scratch::new();
    let (_server, address) = on_faulty_disk(&scratch);
    scratch.file("write", "");
    let store = Store::connect(address).unwrap();
    fails(store.set("key", ""), Code::ResourceExhausted, REFUSAL);
}

#[test]
fn a_stalled_disk_delays_replies_and_fails_no_task() {
    let scratch = Scratch::new();
    let (server, address) = on_faulty_disk(&scratch);
    let agents = pair(address);
    let stall = scratch.file("stall", "");
    thread::scope(|scope| {
        let set = scope.spawn(|| agents[0].store().set("key", "").unwrap());
        thread::sleep(ms(5000));
        assert!(!set.is_finished(), "it acknowledged what was not saved");
        fs::remove_file(stall).unwrap();
    });
    meet(&agents);
    assert_eq!(keys_after_a_kill(server, &scratch), ["key"]);
}

#[test]
fn heartbeats_write_nothing_and_only_the_owner_can_read() {
    let scratch = Scratch::new();
    let state = scratch.0.join("state");
    fs::create_dir(&state).unwrap();
    let (_server, address) = listening(coordinator(&serving(&scratch)));
    let agents = pair(address);
    meet(&agents);
    // What is left of the barrier is saved soon. Then come three heartbeats from each task.
    eventually("the directory rests", || {
        let before = files(&state);
        thread::sleep(ms(1600));
        files(&state) == before
    });
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&state), 0o700);
    for name in files(&state).keys() {
        assert_eq!(mode(&state.join(name)), 0o600, "{name:?}");
    }
}

#[test]
fn the_directory_shrinks_after_deletes_and_does_not_grow_under_churn() {
    let scratch = Scratch::new();
    let coordinator = serve(store_in(&scratch));
    let (store, value) = (coordinator.store(), vec![7; 100_000]);
    for number in 0..300 {
        store.set(format!("old/{number}"), &value).unwrap();
    }
    assert!(size(&scratch.0) > 30_000_000);
    store.delete("old").unwrap();
    eventually("it has shrunk", || size(&scratch.0) < 6 << 20);
    for number in 0..200 {
        store.set(number.to_string(), &value).unwrap();
        store.push("queue", &value).unwrap();
        store.pop("queue", LONG).unwrap();
        store.delete(number.to_string()).unwrap();
        assert!(size(&scratch.0) < 10 << 20);
    }
}

/// A directory with one key, and the bytes of its database.
fn stopped() -> (Scratch, Vec<u8>) {
    let scratch = Scratch::new();
    let coordinator = serve(store_in(&scratch));
    coordinator.store().set("the-key", "the-value").unwrap();
    drop(coordinator);
    let bytes = fs::read(scratch.path(DATABASE)).unwrap();
    (scratch, bytes)
}

#[track_caller]
fn is_refused(scratch: &Scratch, options: &str, words: &str, status: i32) {
    let before = files(&scratch.0);
    let path = scratch.0.to_str().unwrap();
    let serve = coordinator(&format!(
        "serve --bind 127.0.0.1:0 --state-dir {path} {options}"
    ));
    has(
        &output(serve, status),
        &["cannot use the state directory", path, words],
    );
    assert!(files(&scratch.0) == before, "it was changed");
}

#[test]
fn a_damaged_directory_is_refused_and_left_as_it_was() {
    let (scratch, whole) = stopped();
    let mut damaged = vec![
        vec![],
        b"garbage".repeat(1000),
        whole[..50].to_vec(),
        whole[..whole.len() - 4096].to_vec(),
    ];
    // The key is in the table and in its index.
    for text in [
        &b"the-key"[..],
        b"the-value",
        b"SQLite format",
        b"payload BLOB",
    ] {
        for at in (0..whole.len()).filter(|&at| whole[at..].starts_with(text)) {
            damaged.push(whole.clone());
            damaged.last_mut().unwrap()[at + 1] ^= 1;
        }
    }
    assert_eq!(damaged.len(), 9);
    // The version of SQLite's format that a writer must know.
    damaged.push([&whole[..18], &[3], &whole[19..]].concat());
    for bytes in damaged {
        scratch.file(DATABASE, bytes);
        is_refused(&scratch, "--store-only", "it is damaged", 1);
    }
    fs::rename(scratch.path(DATABASE), scratch.path(LOG)).unwrap();
    is_refused(&scratch, "--store-only", "state.sqlite is missing", 1);
}

#[test]
fn a_log_that_has_lost_commits_is_refused_and_left_as_it_was() {
    let scratch = Scratch::new();
    let (server, address) = server(&format!("--store-only --state-dir {}", scratch.0.display()));
    Store::connect(address)
        .unwrap()
        .set("key", "value")
        .unwrap();
    drop(server);
    let whole = fs::read(scratch.path(LOG)).unwrap();
    let mut flipped = whole.clone();
    flipped[100] ^= 1;
    for bytes in [&flipped, &whole[..100], &[]] {
        scratch.file(LOG, bytes);
        is_refused(&scratch, "--store-only", "commits are missing", 1);
    }
    fs::remove_file(scratch.path(LOG)).unwrap();
    is_refused(&scratch, "--store-only", "commits are missing", 1);
}

#[test]
fn a_record_of_an_unknown_kind_is_refused_and_left_as_it_was() {
    let (scratch, _) = stopped();
    let database = rusqlite::Connection::open(scratch.path(DATABASE)).unwrap();
    // The CRC-32 of the byte 255.
    let insert = "INSERT INTO records VALUES (255, x'', 0xFF000000, x'', x'')";
    database.execute(insert, []).unwrap();
    drop(database);
    is_refused(&scratch, "--store-only", "the unknown kind 255", 1);
}

#[test]
fn a_later_format_is_refused_and_left_as_it_was() {
    let (scratch, mut bytes) = stopped();
    // The last byte of SQLite's user_version.
    bytes[63] = 3;
    scratch.file(DATABASE, bytes);
    is_refused(
        &scratch,
        "--store-only",
        "format 3, from a later release",
        1,
    );
}

#[test]
fn another_jobs_directory_is_refused_and_left_as_it_was() {
    // A kill leaves a log, and a stop does not.
    for signal in [Signal::KILL, Signal::TERM] {
        let scratch = Scratch::new();
        let (mut server, _) = server(&format!(
            "-n 2 --run-id a --state-dir {}",
            scratch.0.display()
        ));
        eventually("it has ended", || {
            server.signal(signal);
            server.child.try_wait().unwrap().is_some()
        });
        is_refused(
            &scratch,
            "-n 2 --run-id b",
            "another job's, or a setting has changed: its run id",
            2,
        );
        is_refused(&scratch, "-n 3 --run-id a", "its cluster is worker=2", 2);
    }
}

#[test]
fn a_directory_of_other_files_is_refused_and_left_as_it_was() {
    let scratch = Scratch::new();
    for name in ["thesis.tex", "lock"] {
        scratch.file(name, "mine");
        is_refused(
            &scratch,
            "--store-only",
            "other files, such as \"thesis.tex\"",
            2,
        );
    }
}

//! What must still work when the disk stalls or fails, or memory is short: restarts, the status, signals and exit statuses.

use std::net::SocketAddr;
use std::process::Command;
use std::{fs, thread};

use coordination_service::{Agent, Code, Relay, Store};
use rustix::process::Signal;

use crate::state_dir::with_faults;
use crate::support::process::*;
use crate::support::*;

const STALLS: &[&str] = &["stall"];
const FAILS: &[&str] = &["write", "sync"];
/// In KiB.
const MEMORY: &str = "-d 65536";

fn serving(scratch: &Scratch, options: &str) -> String {
    let state = scratch.path("state");
    format!("serve --bind 127.0.0.1:0 --state-dir {state} {options}")
}

fn break_disk(scratch: &Scratch, faults: &[&str]) {
    faults.iter().for_each(|fault| _ = scratch.file(fault, ""));
}

fn mend_disk(scratch: &Scratch, faults: &[&str]) {
    for fault in faults {
        fs::remove_file(scratch.path(fault)).unwrap();
    }
}

fn short_of_memory(scratch: &Scratch, options: &str) -> Command {
    let serve = serving(scratch, &format!("--store-only --no-fsync {options}"));
    with_faults(limited(MEMORY, &serve), scratch)
}

/// Writes small keys until the store is full, and returns how many there are.
fn fill(store: &Store) -> usize {
    for start in (0..).step_by(2000) {
        let batch = (start..start + 2000).map(|number| (format!("k/{number}"), [7; 20]));
        if let Err(refusal) = store.set_many(batch) {
            assert_eq!(refusal.code(), Code::ResourceExhausted, "{refusal}");
            assert!(start > 100_000, "only {start} fitted: {refusal}");
            return start;
        }
    }
    unreachable!()
}

fn key_count(address: SocketAddr) -> usize {
    let status = Store::connect(address).unwrap().status().unwrap();
    let json: serde_json::Value = serde_json::from_str(&status.to_json()).unwrap();
    json["store"]["keys"].as_u64().unwrap() as usize
}

#[test]
fn a_full_store_is_restarted_taken_over_undone_and_deleted_under_its_memory_limit() {
    let scratch = Scratch::new();
    let (first, address) = listening(short_of_memory(&scratch, ""));
    let count = fill(&Store::connect(address).unwrap());
    first.signal(Signal::TERM);
    first.finish(0);

    let (second, address) = listening(short_of_memory(&scratch, ""));
    assert_eq!(key_count(address), count);
    let mut standby = Running::start(short_of_memory(&scratch, "--standby"));
    standby.expect("standing by");
    drop(second);
    let port = number_after(&standby.expect("listening on"), "127.0.0.1:");
    let address = SocketAddr::from(([127, 0, 0, 1], port as u16));
    assert_eq!(key_count(address), count);

    let store = Store::connect(address).unwrap();
    break_disk(&scratch, FAILS);
    let undone = store.set("k/0", [8; 20]);
    fails(undone, Code::ResourceExhausted, &["nothing was written"]);
    mend_disk(&scratch, FAILS);
    assert_eq!(store.get("k/0", LONG).unwrap(), [7; 20]);
    assert_eq!(store.delete("k").unwrap(), count as u64);
    drop(standby);
    let (_last, address) = listening(short_of_memory(&scratch, ""));
    assert_eq!(key_count(address), 0);
}

#[test]
fn a_value_of_half_the_memory_is_saved_and_loaded() {
    let scratch = Scratch::new();
    let value = Vec::from_iter((0..32 << 20).map(|place: u32| (place % 251) as u8));
    let (server, address) = listening(short_of_memory(&scratch, ""));
    let store = Store::connect(address).unwrap();
    store.set("large", &value).unwrap();
    drop((store, server));
    let (_server, address) = listening(short_of_memory(&scratch, ""));
    assert!(Store::connect(address).unwrap().get("large", LONG).unwrap() == value);
}

#[test]
fn a_disk_that_cannot_be_read_back_holds_replies_until_it_can() {
    let scratch = Scratch::new();
    let serve = coordinator(&serving(&scratch, "--store-only"));
    let (mut server, address) = listening(with_faults(serve, &scratch));
    let store = Store::connect(address).unwrap();
    // It is more than SQLite caches.
    let value = vec![7; 8 << 20];
    store.set("kept", &value).unwrap();
    break_disk(&scratch, &["read", "write"]);
    thread::scope(|scope| {
        scope.spawn(|| store.set("undone", ""));
        server.expect("cannot read its state back");
        assert!(key_count(address) >= 1);
        let read = scope.spawn(|| store.try_get("kept"));
        thread::sleep(ms(500));
        assert!(!read.is_finished(), "it answered without its store");
        mend_disk(&scratch, &["read", "write"]);
        assert!(read.join().unwrap().unwrap() == Some(value));
    });
}

#[test]
fn the_status_answers_while_the_disk_stalls_and_no_other_reply_does() {
    let scratch = Scratch::new();
    let serve = coordinator(&serving(&scratch, "--store-only --http 127.0.0.1:0"));
    let (mut server, address) = listening(with_faults(serve, &scratch));
    let port = number_after(&server.expect("status page"), "127.0.0.1:");
    let pages = SocketAddr::from(([127, 0, 0, 1], port as u16));
    let relay = Relay::builder(Store::builder(address));
    let relay = relay.bind("127.0.0.1:0").unwrap();
    let store = Store::connect(address).unwrap();
    break_disk(&scratch, STALLS);
    thread::scope(|scope| {
        let write = scope.spawn(|| store.set("key", "value").unwrap());
        eventually("the write is applied", || key_count(address) == 1);
        let read = scope.spawn(|| Store::connect(address)?.try_get("key"));
        for at in [address, relay.address()] {
            let status = format!("status --address {at} --connect-timeout 30s");
            has(&output(coordinator(&status), 0), &["1 key"]);
        }
        let metrics = http(pages, "GET /metrics", "");
        has(&metrics, &["coordinator_store_keys 1"]);
        has(&http(pages, "GET /status.json", ""), &["200 OK"]);
        assert!(!write.is_finished() && !read.is_finished());
        mend_disk(&scratch, STALLS);
        assert_eq!(read.join().unwrap(), Ok(Some(b"value".to_vec())));
    });
}

/// A `run` with one task, which says what signals it gets and outlives all but SIGKILL.
fn stubborn_run(options: &str, scratch: &Scratch) -> Command {
    let mut run = coordinator(&format!("run -n 1 {options} --"));
    let traps = "trap 'echo got INT' INT; trap 'echo got QUIT' QUIT; trap 'echo got TERM' TERM";
    let script = format!("{traps}; echo task $$; while :; do sleep 0.1; done");
    run.args(["sh", "-c", &script]).current_dir(&scratch.0);
    run
}

/// Checks that a signal reaches the task and ends it, and that `run` exits with `status`.
fn ends_by(signal: Signal, run: Running, task: u32, status: i32) {
    run.signal(signal);
    let heard = match signal {
        Signal::TERM => "got TERM",
        Signal::QUIT => "got QUIT",
        _ => "got INT",
    };
    has(&run.finish(status), &[heard]);
    assert!(has_ended(task));
}

fn task_of(run: &mut Running) -> u32 {
    number_after(&run.expect("] task "), "] task ")
}

fn holder_obeys_signals(faults: &[&str]) {
    let cases = [(Signal::INT, 1), (Signal::QUIT, 1), (Signal::TERM, 75)];
    parallel(cases.len(), |case| {
        let (scratch, (signal, status)) = (Scratch::new(), cases[case]);
        let options = "--nodes 1 --bind 127.0.0.1:0 --state-dir state --preempt-grace 3s";
        let mut run = Running::start(with_faults(stubborn_run(options, &scratch), &scratch));
        let task = task_of(&mut run);
        break_disk(&scratch, faults);
        ends_by(signal, run, task, status);
    });
}

#[test]
fn a_holder_obeys_signals_while_its_disk_fails() {
    holder_obeys_signals(FAILS);
}

#[test]
fn a_holder_obeys_signals_while_its_disk_stalls() {
    holder_obeys_signals(STALLS);
}

#[test]
fn a_host_obeys_sigterm_while_its_coordinator_is_stalled_or_frozen() {
    parallel(2, |is_frozen| {
        let scratch = Scratch::new();
        let options = "--nodes 1 --preempt-grace 3s --heartbeat-timeout 2s";
        let serve = with_faults(coordinator(&serving(&scratch, options)), &scratch);
        let (server, address) = listening(serve);
        let mut run = Running::start(stubborn_run(&format!("--join {address}"), &scratch));
        let task = task_of(&mut run);
        if is_frozen == 0 {
            break_disk(&scratch, STALLS);
            return ends_by(Signal::TERM, run, task, 75);
        }
        server.signal(Signal::STOP);
        run.expect("tasks are paused");
        run.signal(Signal::TERM);
        let said = run.finish(75);
        assert!(
            !said.contains("got TERM"),
            "a paused task was woken: {said}"
        );
        assert!(has_ended(task));
    });
}

#[test]
fn a_host_that_joins_a_stalled_coordinator_obeys_signals_and_its_timeout() {
    let scratch = Scratch::new();
    let serve = with_faults(coordinator(&serving(&scratch, "--nodes 2")), &scratch);
    let (server, address) = listening(serve);
    break_disk(&scratch, STALLS);
    let join = |name: &str, options: &str| {
        let mut run = coordinator(&format!("run -n 1 --join {address} {options} true"));
        run.env("COORDINATOR_HOST", name);
        Running::start(run)
    };
    let run = join("patient", "");
    eventually("it has asked to join", || {
        let status = Store::connect(address).unwrap().status().unwrap();
        status.to_json().contains("patient")
    });
    run.signal(Signal::TERM);
    run.finish(75);
    has(
        &join("hasty", "--connect-timeout 2s").finish(1),
        &["within 2s"],
    );
    server.signal(Signal::TERM);
    has(&server.finish(0), &["without waiting for its disk"]);
}

#[test]
fn a_start_that_the_disk_stalls_obeys_signals() {
    let run = "run -n 1 --nodes 1 --bind 127.0.0.1:0 --state-dir state true";
    let serve = "serve -n 1 --bind 127.0.0.1:0 --state-dir state --exit-when-done";
    for (arguments, status) in [(run, 75), (serve, 1)] {
        let scratch = Scratch::new();
        let mut command = with_faults(coordinator(arguments), &scratch);
        command.current_dir(&scratch.0);
        break_disk(&scratch, STALLS);
        let mut starting = Running::start(command);
        starting.expect("holds no state yet");
        starting.signal(Signal::TERM);
        starting.finish(status);
    }
}

#[test]
fn serve_that_is_to_exit_when_done_fails_if_a_signal_comes_first() {
    let (server, address) = server("-n 1 --exit-when-done");
    let _agent = Agent::builder(address, 0).connect().unwrap();
    server.signal(Signal::INT);
    has(&server.finish(1), &["before the job had ended"]);
}

#[test]
fn serve_exits_with_75_if_the_tasks_stop_at_a_notice_and_with_0_if_they_go_on() {
    for (further_steps, status) in [(0, 75), (10, 0)] {
        let (server, address) = server("-n 1 --exit-when-done");
        let agent = Agent::builder(address, 0).connect().unwrap();
        Store::connect(address).unwrap().preempt().unwrap();
        let mut steps = (0..).map(|step| agent.reached_sync_point(step).unwrap());
        eventually("the sync point comes", || steps.next().unwrap());
        assert!(!steps.take(further_steps).any(|is_point| is_point));
        agent.shutdown().unwrap();
        drop(agent);
        server.finish(status);
    }
}

#[test]
fn serve_exits_as_its_hosts_do_and_goes_on_after_a_preemption() {
    let scratch = Scratch::new();
    for status in [9, 0] {
        let options = "--nodes 1 --exit-when-done --preempt-status 9 --run-id job";
        let (server, address) = listening(coordinator(&serving(&scratch, options)));
        let mut run = coordinator(&format!("run -n 1 --join {address} --run-id job --"));
        run.args(["sh", "-c", &format!("exit {status}")]);
        output(run, status);
        server.finish(status);
    }
}

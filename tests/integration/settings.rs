//! Each flag and variable has its effect.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::time::Instant;

use coordination_service::status::ClusterPhase;
use coordination_service::{Code, Store, TaskState};
use rustix::process::Signal;

use crate::support::process::*;
use crate::support::*;

/// Runs `body` with a coordinator of two tasks that has the flag, and with one that has the variable.
fn with_flag_and_variable(flag: &str, value: &str, body: impl Fn(Running, SocketAddr) + Sync) {
    let variable = format!("COORDINATOR_{}", flag.to_uppercase().replace('-', "_"));
    parallel(2, |way| {
        let mut serve = coordinator("serve --bind 127.0.0.1:0 -n 2 --exit-when-done");
        if way == 0 {
            // The flag beats the variable.
            serve
                .args([&format!("--{flag}"), value])
                .env(&variable, "never");
        } else {
            serve.env(&variable, value);
        }
        let (server, address) = listening(serve);
        body(server, address);
    });
}

/// Two tasks that have joined.
fn working(address: SocketAddr) -> [Running; 2] {
    let mut tasks = [0, 1].map(|rank| start_actor(address, rank, "get never"));
    for task in &mut tasks {
        task.expect("joined");
    }
    tasks
}

fn with(mut command: Command, variables: &[(&str, &str)]) -> Command {
    command.envs(variables.iter().copied());
    command
}

/// Returns once the coordinator has closed a connection that has sent only these bytes.
fn await_close(address: SocketAddr, bytes: &[u8]) {
    let mut stranger = TcpStream::connect(address).unwrap();
    // This is less than the default handshake timeout.
    stranger.set_read_timeout(Some(ms(8000))).unwrap();
    stranger.write_all(bytes).unwrap();
    stranger.read_to_end(&mut Vec::new()).unwrap();
}

#[test]
fn the_heartbeat_timeout() {
    with_flag_and_variable("heartbeat-timeout", "1500ms", |server, address| {
        let tasks = working(address);
        tasks[1].signal(Signal::STOP);
        has(&server.finish(1), &["worker:1", "no heartbeat for 1.5s"]);
    });
}

#[test]
fn the_reconnect_grace() {
    with_flag_and_variable("reconnect-grace", "1500ms", |server, address| {
        let tasks = working(address);
        let killed = Instant::now();
        tasks[1].signal(Signal::KILL);
        let log = server.finish(1);
        has(&log, &["worker:1"]);
        // It is longer than the default, and it was not the heartbeat timeout that ran out.
        assert!(
            killed.elapsed() > ms(1400) && !log.contains("heartbeat"),
            "{log}"
        );
    });
}

#[test]
fn the_shutdown_timeout() {
    with_flag_and_variable("shutdown-timeout", "123ms", |server, address| {
        let _tasks = [
            start_actor(address, 0, "shutdown"),
            start_actor(address, 1, "get never"),
        ];
        has(&server.finish(1), &["DeadlineExceeded", "123ms"]);
    });
}

#[test]
fn the_handshake_timeout() {
    with_flag_and_variable("handshake-timeout", "50ms", |_server, address| {
        await_close(address, b"")
    });
}

#[test]
fn the_connect_timeout() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let list = format!("list --address {}", silent.local_addr().unwrap());
    for (flag, words) in [("", "200ms"), ("--connect-timeout 100ms", "100ms")] {
        let mut list = coordinator(&format!("{list} {flag}"));
        list.env("COORDINATOR_CONNECT_TIMEOUT", " 200 MS\r");
        has(&output(list, 1), &[words]);
    }
}

#[test]
fn the_request_timeout() {
    let (server, address) = server("-n 1 --heartbeat-timeout 5m");
    let script = "set k; sleep 10;".repeat(1000) + "shutdown";
    let variables = [("COORDINATOR_REQUEST_TIMEOUT", "1500ms")];
    let mut task = start_actor_with(address, 0, &script, &variables);
    task.expect("joined");
    server.signal(Signal::STOP);
    has(&task.expect("DeadlineExceeded"), &["1.5s"]);
}

#[test]
fn the_limits() {
    let limits = "--max-value 2KiB --max-key 8 --max-store 4KiB --max-calls 1";
    let (_server, address) = server(&format!("-n 1 {limits}"));
    let store = Store::connect(address).unwrap();
    let exhausted = Code::ResourceExhausted;
    fails(store.set("k", [0; 2049]), exhausted, &["--max-value"]);
    fails(store.set("ninebytes", ""), exhausted, &["--max-key"]);
    let status = output(coordinator(&format!("status --address {address}")), 0);
    has(&status, &["of 4 KiB"]);
    let _pending = store.start_get("never", LONG).unwrap();
    fails(store.set("k", ""), exhausted, &["calls_in_flight"]);
    let crowded = coordinator("serve --bind 127.0.0.1:0 -n 4 --max-connections 9");
    has(&output(crowded, 1), &["--max-connections"]);
}

#[test]
fn the_limit_on_a_watch() {
    let (_server, address) = server("-n 1 --max-watch 1KiB --set k=first --heartbeat-timeout 5m");
    let mut watch = Running::start(coordinator(&format!("watch / --address {address}")));
    watch.expect("first");
    watch.signal(Signal::STOP);
    let store = Store::connect(address).unwrap();
    for _ in 0..4 {
        store.set("k", [b'v'; 900]).unwrap();
    }
    watch.signal(Signal::CONT);
    has(&watch.finish(1), &["watch_bytes"]);
}

#[test]
fn the_limit_on_a_handshake() {
    let (_server, address) = server("-n 1 --max-handshake 1KiB --handshake-timeout 5m");
    // Under the default limit, the coordinator would wait for the rest of this frame.
    await_close(
        address,
        [2004u32, 2000].map(u32::to_be_bytes).as_flattened(),
    );
}

#[test]
fn the_token_and_the_run_id() {
    let scratch = Scratch::new();
    let file = scratch.file("token", TOKEN);
    let variables = [
        ("COORDINATOR_TOKEN_FILE", &*file),
        ("COORDINATOR_RUN_ID", "one"),
    ];
    let flags = format!("--token-file {file} --run-id one");
    let others = [
        ("COORDINATOR_TOKEN", "another"),
        ("COORDINATOR_RUN_ID", "two"),
    ];
    for (given, environment) in [("", variables), (&*flags, others)] {
        let serve = coordinator(&format!("serve --bind 127.0.0.1:0 -n 1 {given}"));
        let (_server, address) = listening(with(serve, &environment));
        let list = |flags: &str, variables: &[(&str, &str)], code| {
            let list = coordinator(&format!("list --address {address} {flags}"));
            output(with(list, variables), code)
        };
        has(&list("", &[], 1), &["Unauthenticated"]);
        has(&list("", &others, 1), &["came from COORDINATOR_TOKEN"]);
        list("", &variables, 0);
        list(&flags, &others, 0);
        has(&list("--run-id two", &variables, 2), &["two"]);
        has(&list("", &[variables[0], others[1]], 2), &["two"]);
    }
}

#[test]
fn no_auth() {
    let (_server, upstream) = server("--store-only --no-auth");
    let variable = |command, value| with(command, &[("COORDINATOR_NO_AUTH", value)]);
    let relay = coordinator(&format!("relay --address {upstream} --bind 127.0.0.1:0"));
    let (_relay, near) = listening(variable(relay, "1"));
    for address in [upstream, near] {
        let list = |flag| coordinator(&format!("list --address {address} {flag}"));
        has(
            &output(variable(list(""), "Off"), 1),
            &["give the client --no-auth"],
        );
        has(
            &output(variable(list(""), "perhaps"), 2),
            &["COORDINATOR_NO_AUTH"],
        );
        output(variable(list(""), "1"), 0);
        output(list("--no-auth"), 0);
    }
}

#[test]
fn the_variables_of_a_coordinator_in_the_leader() {
    let free = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [address, pages] = free.map(|listener| listener.local_addr().unwrap());
    let variables = [
        ("COORDINATOR_TASKS", "2"),
        ("COORDINATOR_EMBED", "1"),
        ("COORDINATOR_LEADER", "1"),
        ("COORDINATOR_RECOVERABLE", "worker"),
        ("COORDINATOR_HTTP", &pages.to_string()),
        ("COORDINATOR_HOST", "elsewhere"),
    ];
    let _leader = start_actor_with(address, 1, "get never", &variables);
    let store = Store::builder(address)
        .connect_timeout(LONG)
        .connect()
        .unwrap();
    let mut victim = start_actor_with(address, 0, "get never", &variables);
    victim.expect("joined as 0 of 2");
    has(&http(pages, "GET /status.json", ""), &["\"elsewhere\""]);
    victim.signal(Signal::KILL);
    eventually("it is dead", || {
        store.status().unwrap().tasks[0].status.state == TaskState::Error
    });
    assert_eq!(store.status().unwrap().phase, ClusterPhase::Running);
}

#[test]
fn the_log_level() {
    let run = || coordinator("run -n 1 -- true");
    let line = Running::start(run()).expect("listening");
    let (time, rest) = line.split_once(' ').unwrap();
    humantime::parse_rfc3339(&time[1..]).unwrap();
    assert_eq!(time.len(), "[2026-03-02T01:14:07.120Z".len(), "{line}");
    assert!(rest.starts_with("INFO ] listening"), "{line}");
    assert_eq!(output(with(run(), &[("RUST_LOG", "error")]), 0), "");
}

#[test]
fn the_status_repeats() {
    let (_server, address) = server("-n 1");
    let status = coordinator(&format!("status --watch --json --address {address}"));
    let mut status = Running::start(status);
    for _ in 0..2 {
        status.expect("\"generation\"");
    }
}

//! The commands that shell scripts use, and a coordinator that serves only them.

use std::fs::File;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use coordination_service::{Agent, Code, Coordinator};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::process::*;
use crate::support::*;

fn store() -> Served {
    serve(Coordinator::builder().store_only(true))
}

fn client(store: &Coordinator, words: &str) -> Command {
    coordinator(&format!("{words} --address {}", store.address()))
}

#[test]
fn a_store_needs_no_cluster() {
    let (_server, address) = server("--store-only --set k=v");
    let client = |words: &str| coordinator(&format!("{words} --address {address}"));
    assert_eq!(output(client("get k"), 0), "v\n");
    let text = output(client("status"), 0);
    has(&text, &["a store, with no cluster", "1 key"]);
    assert!(!text.contains("task"), "{text}");
    has(&output(client("abort now"), 2), &["only a store"]);
    has(&output(client("preempt"), 2), &["only a store"]);
    has(
        &output(client("status --json"), 0),
        &[r#""phase":"running""#, r#""tasks":[]"#],
    );
    let joined = Agent::builder(address, 0).connect();
    fails(joined, Code::InvalidArgument, &["only a store"]);

    for wrong in [
        "serve",
        "serve --store-only -n 2",
        "serve --store-only --exit-when-done",
        "run --store-only -- true",
    ] {
        has(&output(coordinator(wrong), 2), &["--store-only"]);
    }
}

#[test]
fn a_store_from_the_builder_has_metrics_and_cannot_fail() {
    let coordinator = serve(Coordinator::builder().store_only(true).http("127.0.0.1:0"));
    coordinator.store().set("k", "v").unwrap();
    coordinator.abort("there is no job");
    let metrics = http(coordinator.http_address().unwrap(), "GET /metrics", "");
    has(
        &metrics,
        &["coordinator_failed 0", "coordinator_store_keys 1"],
    );
    let both = tasks(1).store_only(true).bind("127.0.0.1:0");
    fails(both, Code::InvalidArgument, &["only a store"]);
    let neither = Coordinator::builder().bind("127.0.0.1:0");
    fails(neither, Code::InvalidArgument, &["no tasks"]);
}

#[test]
fn several_jobs_fit_in_one_flag() {
    let script = "echo $COORDINATOR_TASK of $COORDINATOR_TASKS";
    let words = ["run", "-n", " ps=1,worker=2, ", "--job", "chief=1"];
    let mut run = command(BINARY, &words);
    run.args(["--", "sh", "-c", script]);
    has(
        &output(run, 0),
        &["ps:0 of chief=1,ps=1,worker=2", "worker:1 of", "chief:0 of"],
    );
    has(&output(coordinator("serve -n ps"), 2), &["not a cluster"]);
}

#[test]
fn counters_and_queues_follow_set_and_get() {
    let (store, scratch) = (store(), Scratch::new());
    let run = |words, code| output(client(&store, words), code);
    assert_eq!(run("increment n", 0), "1\n");
    assert_eq!(run("increment n -3", 0), "-2\n");
    has(&run("increment n 1.5", 2), &["whole number"]);

    has(&run("pop q", 3), &["\"q\" is empty"]);
    has(&run("pop q --timeout 10ms", 3), &["10ms"]);
    let waiting = Running::start(client(&store, "pop q --timeout 1m"));
    await_parked(&store, 1);
    run("push q -1", 0);
    assert_eq!(waiting.finish(0), "-1\n");

    let mut push = client(&store, "push q");
    push.stdin(File::open(scratch.file("item", b"\xff\0\n")).unwrap());
    output(push, 0);
    run("push q second", 0);
    assert_eq!(
        client(&store, "pop q").output().unwrap().stdout,
        b"\xff\0\n"
    );
    assert_eq!(
        run("pop q --json", 0),
        "{\"key\":\"q\",\"value\":\"second\"}\n"
    );
}

#[test]
fn an_item_that_cannot_be_written_goes_back() {
    let store = store();
    store.store().push("q", "work").unwrap();
    // A pipe would not do: another test's child may hold its reader for a moment.
    let (writer, _reader) = UnixStream::pair().unwrap();
    writer.shutdown(Shutdown::Write).unwrap();
    let writer = OwnedFd::from(writer);
    let ended = client(&store, "pop q").stdout(writer).output().unwrap();
    assert_eq!(ended.status.code(), Some(1));
    has(
        &String::from_utf8_lossy(&ended.stderr),
        &["Broken pipe", "back of the queue"],
    );
    assert_eq!(store.store().try_pop("q").unwrap().unwrap(), b"work");
}

#[test]
fn json_keeps_every_byte() {
    let store = store();
    let text = "é\n\u{9b}😀";
    store.store().set("a/bytes", b"\xff\0").unwrap();
    store.store().set("a/text", text).unwrap();
    let read = |line: &str| serde_json::from_str::<Value>(line).unwrap();
    let bytes = json!({"key": "a/bytes", "base64": "/wA="});
    let listing = output(client(&store, "list --json"), 0);
    assert!(listing.is_ascii());
    assert_eq!(
        Vec::from_iter(listing.lines().map(read)),
        [bytes.clone(), json!({"key": "a/text", "value": text})]
    );
    assert_eq!(
        read(&output(client(&store, "get a/bytes --json"), 0)),
        bytes
    );

    let mut watch = Running::start(client(&store, "watch a/text --json"));
    assert_eq!(
        read(&watch.expect("set")),
        json!({"event": "set", "key": "a/text", "value": text})
    );
    store.store().delete("a").unwrap();
    assert_eq!(
        read(&watch.expect("deleted")),
        json!({"event": "deleted", "key": "a/text"})
    );
}

#[test]
fn scripts_meet_again_and_again_and_none_runs_ahead() {
    let store = store();
    let script = r#"for round in 1 2 3; do
        "$0" increment came/$round >/dev/null && "$0" barrier step --count 3 && "$0" get came/$round
    done"#;
    let outputs = parallel(3, |_| {
        let mut shell = command("sh", &["-c", script, BINARY]);
        shell.env("COORDINATOR_ADDRESS", store.address().to_string());
        shell.output().unwrap().stdout
    });
    assert_eq!(outputs, [b"333"; 3]);
}

#[test]
fn a_waiter_that_has_gone_does_not_count_and_a_timeout_says_who_came() {
    let store = store();
    let first = Running::start(client(&store, "barrier b --count 3 --as loader"));
    await_parked(&store, 1);
    has(
        &output(client(&store, "barrier b --count 2"), 2),
        &["count of 2", "loader", "count of 3"],
    );

    let mut victim = Running::start(client(&store, "barrier b --count 3"));
    await_parked(&store, 2);
    victim.signal(Signal::KILL);
    victim.child.wait().unwrap();
    await_parked(&store, 1);
    has(
        &output(
            client(&store, "barrier b --count 3 --as late --timeout 10ms"),
            1,
        ),
        &[
            "2 of 3 waiting: loader, late; came and went",
            &format!("(pid {})", victim.child.id()),
        ],
    );
    parallel(2, |_| store.store().barrier("/b/", 3, LONG).unwrap());
    first.finish(0);
}

#[test]
fn bash_completes_commands_and_flags() {
    let complete = |words: &str| {
        let script = format!(
            r#"source <("$0" completions BASH); COMP_WORDS=(coordinator {words})
            COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _coordinator coordinator "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}""#
        );
        output(command("bash", &["-c", &script, BINARY]), 0)
    };
    assert_eq!(complete("in"), "increment\n");
    has(
        &output(command(BINARY, &["completions", " zsh"]), 0),
        &["#compdef"],
    );
    assert_eq!(complete("barrier --cou"), "--count\n");
}

fn shell(store: &Coordinator, script: &str) -> Command {
    let script = format!("coordinator() {{ \"$0\" \"$@\"; }}\n{script}");
    let mut shell = command("sh", &["-c", &script, BINARY]);
    shell.env("COORDINATOR_ADDRESS", store.address().to_string());
    shell
}

#[test]
fn pop_takes_nothing_for_a_closed_output() {
    let store = store();
    store.store().push("q", "work").unwrap();
    has(
        &output(shell(&store, "coordinator pop q >&-"), 1),
        &["standard output is closed"],
    );
    output(shell(&store, "coordinator pop q >/dev/null"), 0);
    output(shell(&store, "coordinator pop q"), 3);
}

#[test]
fn the_documented_loop_tells_an_empty_queue_from_a_failure() {
    let docs = include_str!("../../docs/reference.md");
    let recipe = &docs[docs.find("while true; do").unwrap()..];
    let recipe = recipe
        .split_once("```")
        .unwrap()
        .0
        .replace("./convert", "echo");
    let store = store();
    store.store().push("work", "shard").unwrap();
    has(&output(shell(&store, &recipe), 0), &["shard\n", "is empty"]);

    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut lost = shell(&store, &recipe);
    lost.env(
        "COORDINATOR_ADDRESS",
        silent.local_addr().unwrap().to_string(),
    );
    lost.env("COORDINATOR_CONNECT_TIMEOUT", "50ms");
    output(lost, 1);
}

#[test]
fn a_wait_at_a_barrier_shows_its_count_and_its_age() {
    let store = serve(Coordinator::builder().store_only(true).http("127.0.0.1:0"));
    let has_no_age = || {
        let metrics = http(store.http_address().unwrap(), "GET /metrics", "");
        metrics.contains("\ncoordinator_store_wait_age_seconds 0\n")
    };
    assert!(has_no_age());
    let _first = Running::start(client(&store, "barrier b --count 3"));
    await_parked(&store, 1);
    has(&store.status().to_string(), &["barrier \"b\" (1 of 3)"]);
    assert!(!has_no_age());

    let blank = shell(
        &store,
        "coordinator barrier c --count 2 --timeout 10ms --as ''",
    );
    has(&output(blank, 1), &["1 of 2 waiting", "(pid "]);
}

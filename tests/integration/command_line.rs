//! `serve` and the client commands.

use std::fs::{self, File};

use coordination_service::{Agent, Code};
use rustix::process::Signal;

use crate::support::process::*;
use crate::support::*;

#[test]
fn keys_go_in_and_out_through_the_commands() {
    let scratch = Scratch::new();
    let (address, token) = (scratch.path("address"), output(coordinator("token"), 0));
    assert!(token.trim().len() == 64 && token != output(coordinator("token"), 0));
    let plain = scratch.file("token", &token);
    let from_windows = scratch.file(
        "token16",
        Vec::from_iter(
            format!("\u{feff} {}\r\n", token.trim())
                .encode_utf16()
                .flat_map(u16::to_le_bytes),
        ),
    );
    let client = |arguments: &str| {
        coordinator(&format!(
            "{arguments} --address-file {address} --token-file {from_windows} --connect-timeout 1m"
        ))
    };
    let mut watch = Running::start(client("watch a"));
    let (server, listening) = server(&format!(
        "--job ps=1 --tasks 2 --address-file {address} --token-file {plain} --set a/seed=x=1"
    ));
    watch.expect("set\ta/seed\tx=1");
    assert_eq!(
        fs::read_to_string(&address).unwrap(),
        format!("{listening}\n")
    );

    let waiting = Running::start(client("get a/n --timeout 1M"));
    output(client("set a/n -5"), 0);
    assert_eq!(waiting.finish(0), "-5\n");
    let mut from_stdin = client("set /a//bytes");
    from_stdin.stdin(File::open(scratch.file("value", b"\xff\x1b[2J\\\n")).unwrap());
    output(from_stdin, 0);
    assert_eq!(
        client("get a/bytes").output().unwrap().stdout,
        b"\xff\x1b[2J\\\n"
    );
    assert_eq!(
        output(client("list"), 0),
        "a/bytes\t\\xff\\u{1b}[2J\\\\\\n\na/n\t-5\na/seed\tx=1\n"
    );
    assert_eq!(output(client("delete a"), 0), "3\n");
    watch.expect("deleted\ta/seed");
    has(&output(client("get a/n"), 3), &["\"a/n\" is absent"]);
    has(&output(client("get a/n --timeout 10ms"), 3), &["10ms"]);
    has(&output(client("set / v"), 2), &["empty"]);
    has(
        &output(coordinator(&format!("list --address {listening}")), 1),
        &["Unauthenticated"],
    );

    server.signal(Signal::TERM);
    assert!(!server.finish(0).contains(token.trim()));
    has(&watch.finish(1), &["stopped"]);
}

#[test]
fn bad_input_names_its_cause() {
    let (_server, taken) = server("--tasks 1");
    let cases = [
        ("serve", 2, "--tasks"),
        ("serve --tasks 0", 2, "zero tasks"),
        ("serve --job ps", 2, "\"ps\" is not a cluster"),
        (
            "serve --tasks 1 --heartbeat-timeout soon",
            2,
            "\"soon\" is not a duration",
        ),
        (
            "serve --tasks 1 --max-store lots",
            2,
            "\"lots\" is not a size",
        ),
        ("serve --tasks 1 --bind nowhere:port", 2, "not an address"),
        ("serve --tasks 1 --tls --no-tls", 2, "cannot be used with"),
        (
            "serve --tasks 1 --token-file /no/such/file",
            2,
            "/no/such/file cannot be read",
        ),
        ("serve --tasks 1 --token-file /dev/null", 2, "is empty"),
        (
            "serve --tasks 1 --bind 127.0.0.1:0 --address-file /no/such/file",
            1,
            "cannot write the address file",
        ),
        (&format!("serve --tasks 1 --bind {taken}"), 1, "in use"),
        ("get k --address [::1", 2, "not an address"),
        (
            "run -n 1 -- /no/such/program",
            2,
            "cannot run /no/such/program",
        ),
    ];
    cases
        .iter()
        .for_each(|(arguments, code, words)| has(&output(coordinator(arguments), *code), &[words]));
    has(
        &output(coordinator("--help"), 0),
        &["serve", "status", "Exit status"],
    );
}

#[test]
fn an_operator_can_preempt_and_abort() {
    let (server, address) = server("--tasks 1");
    let agent = Agent::builder(address, 0).connect().unwrap();
    output(coordinator(&format!("preempt --address {address}")), 0);
    let mut steps = 0..;
    eventually("a sync point comes", || {
        agent.reached_sync_point(steps.next().unwrap()).unwrap()
    });
    output(
        coordinator(&format!("abort wrong config --address {address}")),
        0,
    );
    fails::<()>(Err(root_cause(&agent)), Code::Aborted, &["wrong config"]);
    has(
        &output(coordinator(&format!("status --address {address}")), 0),
        &["failed", "root cause: Aborted", "wrong config"],
    );
    server.signal(Signal::INT);
    has(server.finish(0).lines().last().unwrap(), &["wrong config"]);
}

//! The status, its pages, and progress lines.

use std::os::unix::fs::OpenOptionsExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use coordination_service::{Agent, Code, viewer_key};
use rustix::pty;
use serde_json::{Value, json};

use crate::support::process::*;
use crate::support::*;

const HOSTILE: &str = "<img src=x onerror=alert(1)>\"\\\x1b[2J\n\u{9b}é";

#[test]
fn the_status_puts_the_odd_ones_first() {
    let coordinator = serve(tasks(40));
    let agents = join(40, |rank| {
        Agent::builder(coordinator.address(), rank).host_name(format!("node{rank}"))
    });
    let name = |rank| if rank == 9 { "save-6" } else { "save-5" };
    let _waits = Vec::from_iter(
        (0..40)
            .filter(|rank| *rank != 7)
            .map(|rank| agents[rank].start_wait_at_barrier(name(rank), LONG)),
    );
    await_parked(&coordinator, 39);
    let run = |options| {
        output(
            process::coordinator(&format!(
                "status {options} --address {}",
                coordinator.address()
            )),
            0,
        )
    };
    let screen = run("");
    let lines = Vec::from_iter(screen.lines());
    has(lines[0], &["generation 1, running: 40 of 40"]);
    has(
        lines[2],
        &["running its own code", "worker:7 (host node7, pid"],
    );
    has(lines[3], &["\"save-6\"", "worker:9 (host node9"]);
    has(lines[4], &["38", "\"save-5\"", "worker:0-6, 8, 10-39"]);
    has(
        &screen,
        &[
            "38 of 40 tasks have reached the barrier \"save-5\"; waiting for worker:7, 9",
            "store: 0 keys",
        ],
    );
    let status: Value = serde_json::from_str(&run("--json")).unwrap();
    let wait = status["waits"]
        .as_array()
        .unwrap()
        .iter()
        .find(|wait| wait["name"] == "save-5")
        .unwrap();
    assert_eq!(wait["missing"], json!(["worker:7", "worker:9"]));
    assert_eq!(
        (
            &status["generation"],
            &status["failure"],
            &status["tasks"][7]["host"]
        ),
        (&json!(1), &Value::Null, &json!("node7"))
    );

    // With every task on a key of its own, it is still one screen.
    _waits
        .iter()
        .flatten()
        .for_each(|pending| drop((pending.cancel(), pending.wait())));
    let _gets = Vec::from_iter(
        (1..40).map(|rank| agents[rank].store().start_get(format!("k{rank}"), LONG)),
    );
    await_parked(&coordinator, 39);
    let screen = run("");
    assert!(
        screen.lines().count() < 20 && screen.lines().nth(2).unwrap().contains("worker:0 "),
        "{screen}"
    );
}

#[test]
fn a_hostile_name_stays_text_everywhere() {
    let (mut server, address) =
        server("--tasks 2 --http 127.0.0.1:0 --heartbeat-timeout 1s --exit-when-done");
    let pages = format!(
        "127.0.0.1:{}",
        number_after(&server.expect("status page"), "127.0.0.1:")
    )
    .parse()
    .unwrap();
    let agents = join(2, |rank| Agent::builder(address, rank).host_name(HOSTILE));
    let _wait = agents[0].start_wait_at_barrier(HOSTILE, LONG).unwrap();
    has(
        &server.expect("WARN"),
        &["after", "1 of 2 tasks have reached", "<img"],
    );
    let body = |path: &str| {
        http(pages, &format!("GET {path}"), "")
            .split_once("\r\n\r\n")
            .unwrap()
            .1
            .to_owned()
    };
    let (screen, metrics, json) = (
        output(coordinator(&format!("status --address {address}")), 0),
        body("/metrics"),
        body("/status.json"),
    );
    assert_eq!(
        serde_json::from_str::<Value>(&json).unwrap()["waits"][0]["name"],
        HOSTILE
    );
    has(
        &metrics,
        &[
            r#"coordinator_wait_missing_tasks{name="<img src=x onerror=alert(1)>\"\\\\u{1b}[2J\\n\\u{9b}é"} 1"#,
        ],
    );
    assert!(!json.contains('<') && !body("/").contains("innerHTML"));
    agents[1].report_error(Code::DataLoss, HOSTILE).unwrap();
    for text in [screen, metrics, json, server.finish(1)] {
        assert!(
            text.contains("onerror") && !text.contains(|c: char| c.is_control() && c != '\n'),
            "{text:?}"
        );
        assert!(
            !text.lines().any(|line| line.starts_with("\\u{9b}")),
            "{text}"
        );
    }
}

#[test]
fn the_pages_are_read_only_and_follow_the_token() {
    let coordinator = serve(
        tasks(1)
            .token("secret")
            .http("127.0.0.1:0")
            .set("key", "private value"),
    );
    let get = |request, headers: &str| http(coordinator.http_address().unwrap(), request, headers);
    let viewer = format!(
        "authorization: Bearer {}\r\n",
        viewer_key("secret").unwrap()
    );
    has(&get("GET /healthz", ""), &["200 OK"]);
    for page in ["GET /", "GET /metrics", "GET /status.json?fresh"] {
        has(&get(page, "Accept: */*\r\n"), &["401", "WWW-Authenticate"]);
        has(&get(page, "Authorization: Bearer guess\r\n"), &["401"]);
        has(&get(page, "Authorization: Bearer secret\r\n"), &["401"]);
        let basic = BASE64_STANDARD.encode(format!("any:{}", viewer_key("secret").unwrap()));
        for response in [
            get(page, &viewer),
            get(page, &format!("Authorization: Basic {basic}\r\n")),
        ] {
            assert!(
                response.starts_with("HTTP/1.1 200") && !response.contains("private value"),
                "{response}"
            );
        }
    }
    has(&get("POST /", &viewer), &["405"]);
    has(&get("GET /../etc/passwd", &viewer), &["404"]);
    assert!(get("HEAD /", &viewer).ends_with("\r\n\r\n"));
    let as_token = coordination_service::Store::builder(coordinator.address())
        .token(viewer_key("secret").unwrap());
    fails(as_token.connect(), Code::Unauthenticated, &[]);
}

#[test]
fn progress_rewrites_a_line_on_a_terminal_and_is_plain_in_a_pipe() {
    let terminal =
        pty::openpt(pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY | pty::OpenptFlags::CLOEXEC)
            .unwrap();
    pty::unlockpt(&terminal).unwrap();
    let name = pty::ptsname(&terminal, Vec::new())
        .unwrap()
        .into_string()
        .unwrap();
    let device = std::fs::File::options()
        .write(true)
        .custom_flags(pty::OpenptFlags::NOCTTY.bits() as i32)
        .open(name)
        .unwrap();
    let child = coordinator("serve --tasks 4 --bind 127.0.0.1:0")
        .stderr(device)
        .spawn()
        .unwrap();
    let mut on_terminal = Running::reading(child, std::fs::File::from(terminal));
    let first = format!(
        "127.0.0.1:{}",
        number_after(&on_terminal.expect("listening"), "127.0.0.1:")
    );
    let (mut piped, second) = server("--tasks 4");

    let _waiting = [first.parse().unwrap(), second].map(|address| start_actor(address, 1, "work"));
    let progress = "1 of 4 tasks have joined; waiting for worker:0, 2-3";
    assert_eq!(
        piped.expect("have joined"),
        format!("coordinator: {progress}")
    );
    let age = |status: String| {
        serde_json::from_str::<Value>(&status).unwrap()["waits"][0]["seconds"].as_f64()
    };
    let store = coordination_service::Store::connect(first).unwrap();
    eventually("the terminal has had time to show it", || {
        age(store.status().unwrap().to_json()) > Some(3.0)
    });
    on_terminal.signal(rustix::process::Signal::TERM);
    has(
        &on_terminal.expect("stopped"),
        &[&format!("\r{progress}\x1b[K\r{progress}\x1b[K")],
    );
}

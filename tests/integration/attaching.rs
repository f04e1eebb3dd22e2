//! How a client command finds its coordinator, and its token.

use std::fs::{self, Permissions};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use coordination_service::Coordinator;
use rustix::process::Signal;

use crate::support::process::*;
use crate::support::*;

/// The binary with a temporary directory of its own, so that it sees no other test's runs.
fn within(scratch: &Scratch, words: &str) -> Command {
    let mut command = coordinator(words);
    command.env("TMPDIR", &scratch.0).current_dir(&scratch.0);
    command
}

fn start_run(scratch: &Scratch, options: &str) -> (Running, SocketAddr) {
    let (mut run, address) =
        listening(within(scratch, &format!("run -n 1 {options} -- sleep 600")));
    run.expect("to look in");
    (run, address)
}

fn list_of_runs(scratch: &Scratch) -> PathBuf {
    let user = rustix::process::geteuid().as_raw();
    scratch.0.join(format!("coordinator-{user}"))
}

fn entries(scratch: &Scratch) -> Vec<PathBuf> {
    let files = fs::read_dir(list_of_runs(scratch)).unwrap();
    let files = files.filter(|file| file.as_ref().unwrap().path().is_file());
    files.map(|file| file.unwrap().path()).collect()
}

#[test]
fn with_no_address_a_command_finds_the_only_run_or_else_the_default() {
    let Ok(default_port) = TcpListener::bind("127.0.0.1:7470") else {
        return skip("another program has the default port");
    };
    let scratch = Scratch::new();
    let get = |code| output(within(&scratch, "get k"), code);
    let _default = tasks(1).set("k", "default").listen(default_port).unwrap();
    assert_eq!(get(0), "default\n");
    let (_first, first) = start_run(&scratch, "--set k=first");
    assert_eq!(get(0), "first\n");
    for shared in [
        "lock l -- true",
        "push q item",
        "pop q",
        "barrier b --count 1",
    ] {
        has(
            &output(within(&scratch, shared), 2),
            &["and a coordinator at port 7470"],
        );
    }

    let earlier = entries(&scratch);
    let (run, second) = start_run(&scratch, "--set k=second");
    has(
        &get(2),
        &[
            "2 runs",
            &format!("--address {first}"),
            &format!("--address {second}"),
            "sleep 600",
        ],
    );

    // The reaper clears up after a kill. The copy is what stays if it is killed too.
    let mut entry = entries(&scratch);
    entry.retain(|path| !earlier.contains(path));
    let stale = list_of_runs(&scratch).join("stale.json");
    fs::copy(&entry[0], &stale).unwrap();
    run.signal(Signal::KILL);
    eventually("the entry has gone", || !entry[0].exists());
    assert_eq!(get(0), "first\n");
    assert_eq!(entries(&scratch), earlier);
}

#[test]
fn the_address_of_a_run_is_enough() {
    let scratch = Scratch::new();
    let early = Running::start(within(
        &scratch,
        "get k --address-file address --connect-timeout 1m",
    ));
    let (run, address) = start_run(&scratch, "--set k=v --address-file address");
    assert_eq!(early.finish(0), "v\n");
    for host in ["127.0.0.1", "TCP://LocalHost"] {
        let mut get = within(
            &scratch,
            &format!("get k --address {host}:{}", address.port()),
        );
        get.env("COORDINATOR_TOKEN", "the token of another job");
        assert_eq!(output(get, 0), "v\n");
    }
    scratch.file("token", "a token of the user's own");
    let flagged = within(
        &scratch,
        &format!("get k --address {address} --token-file token"),
    );
    has(
        &output(flagged, 1),
        &["Unauthenticated", "came from --token-file token"],
    );
    let (_other, other) = start_run(&scratch, "--token-file token");
    output(within(&scratch, &format!("list --address {other}")), 0);

    run.signal(Signal::INT);
    run.finish(1);
    assert_eq!(entries(&scratch).len(), 1);
    assert!(!scratch.0.join("address").exists());
}

#[test]
fn a_task_keeps_its_token_when_the_file_is_rewritten_for_another_run() {
    let scratch = Scratch::new();
    scratch.file("token", "the token of the first run");
    let binary = env!("CARGO_BIN_EXE_coordinator");
    let mut run = within(&scratch, "run -n 1 --token-file token -- sh -c");
    run.arg(format!("{binary} token > token && {binary} set k v"));
    output(run, 0);
}

#[test]
fn a_list_of_runs_that_others_could_write_is_not_used() {
    let scratch = Scratch::new();
    let (_run, address) = start_run(&scratch, "");
    let list = |code| output(within(&scratch, &format!("list --address {address}")), code);
    let directory = list_of_runs(&scratch);
    list(0);
    fs::set_permissions(&directory, Permissions::from_mode(0o777)).unwrap();
    has(&list(1), &["Unauthenticated"]);
    has(
        &output(within(&scratch, "run -n 1 -- true"), 0),
        &["only this user"],
    );

    fs::set_permissions(&directory, Permissions::from_mode(0o700)).unwrap();
    fs::rename(&directory, scratch.path("elsewhere")).unwrap();
    symlink(scratch.path("elsewhere"), &directory).unwrap();
    has(&list(1), &["Unauthenticated"]);
}

#[test]
fn a_waiting_client_follows_the_address_file() {
    let scratch = Scratch::new();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    scratch.file("address", silent.local_addr().unwrap().to_string());
    let get = Running::start(within(
        &scratch,
        "get k --address-file address --connect-timeout 10m",
    ));
    let _first_attempt = silent.accept().unwrap();
    let store = serve(Coordinator::builder().store_only(true).set("k", "v"));
    scratch.file("address", store.address().to_string());
    assert_eq!(get.finish(0), "v\n");
}

#[test]
fn a_clean_exit_removes_its_own_address_and_not_a_successors() {
    let scratch = Scratch::new();
    let file = scratch.path("address");
    let start = || {
        let (server, address) = server(&format!("--store-only --address-file {file}"));
        eventually("the address is written", || {
            fs::read_to_string(&file).is_ok_and(|text| text == format!("{address}\n"))
        });
        server
    };
    let (first, second) = (start(), start());
    for (server, is_left) in [(first, true), (second, false)] {
        server.signal(Signal::TERM);
        server.finish(0);
        assert_eq!(Path::new(&file).exists(), is_left);
    }
    assert_eq!(fs::read_dir(&scratch.0).unwrap().count(), 0);
}

#[test]
fn a_command_says_which_run_it_changes_or_that_there_is_none() {
    // In a network namespace, the default port is this test's alone.
    let alone = |script: &str| {
        let script = format!("ip link set lo up || exit; {script}");
        command(
            "unshare",
            &["--map-root-user", "--net", "sh", "-c", &script, BINARY],
        )
    };
    if !alone("true")
        .output()
        .is_ok_and(|ended| ended.status.success())
    {
        return skip("no network namespace can be made");
    }
    let said = output(alone(r#""$0" status --connect-timeout 50ms"#), 1);
    has(&said, &["127.0.0.1:7470", "you have no run on this host"]);

    let script = r#""$0" run -n 1 -- sleep 60 & "$0" status --connect-timeout 1m
        "$0" evict 0; "$0" abort enough; kill $!; wait"#;
    let said = output(alone(script), 0);
    has(&said, &[": sleep 60)"]);
    assert_eq!(
        said.matches("acting on your run at 127.0.0.1:").count(),
        2,
        "{said}"
    );
}

#[test]
fn an_address_file_that_never_appears_is_a_usage_error() {
    let words = "get k --address-file absent --connect-timeout 10ms";
    has(
        &output(within(&Scratch::new(), words), 2),
        &["the address file absent"],
    );
}

#[test]
fn the_pages_of_a_run_open_with_the_viewer_key_of_its_token_file() {
    let mut run = Running::start(coordinator("run -n 1 --http 127.0.0.1:0 -- sleep 600"));
    let port = number_after(&run.expect("http://"), "http://127.0.0.1:");
    let pages = SocketAddr::from(([127, 0, 0, 1], port as u16));
    let line = run.expect("to look in");
    let (_, file) = line.split_once("--token-file ").unwrap();
    let key = output(coordinator(&format!("token --viewer-key {file}")), 0);
    has(&http(pages, "GET /", ""), &["HTTP/1.1 401"]);
    let password = format!("Authorization: Bearer {}\r\n", key.trim());
    has(&http(pages, "GET /", &password), &["HTTP/1.1 200"]);
}

//! `coordinator lock`, with real processes that are signalled, stopped and killed.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;
use std::time::Duration;

use coordination_service::Coordinator;
use rustix::process::Signal;
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};

use crate::support::process::*;
use crate::support::*;

/// It ignores SIGTERM, and so does a child that has left its session.
const STUBBORN: &str =
    "trap '' TERM; setsid sleep 60 & echo guard $PPID shell $$ child $! ready; wait";

fn locked(server: &Coordinator, options: &str, script: &str) -> Command {
    let address = server.address();
    let mut command = coordinator(&format!("lock l --address {address} {options}--"));
    command.args(["sh", "-c", script]);
    command
}

/// Returns the process, and the ids of the guard and of the command's two processes.
fn start_stubborn(server: &Coordinator) -> (Running, [u32; 3]) {
    let mut holder = Running::start(locked(server, "", STUBBORN));
    let said = holder.expect("ready");
    let pids = ["guard ", "shell ", "child "].map(|label| number_after(&said, label));
    (holder, pids)
}

#[test]
fn six_loops_that_rewrite_one_file_lose_nothing_and_see_rising_fences() {
    let server = serve(tasks(1));
    let scratch = Scratch::new();
    let file = scratch.file("fences", "start\n");
    let rewrite = r#"old=$(cat "$0"); printf "%s\n" "$old" $((COORDINATOR_LOCK_FENCE)) > "$0""#;
    let script = format!(
        "for turn in $(seq 25); do {BINARY} lock file --address {} -- sh -c '{rewrite}' {file} || exit; done",
        server.address()
    );
    parallel(6, |_| output(command("sh", &["-c", &script]), 0));
    let text = fs::read_to_string(file).unwrap();
    let lines = text.strip_prefix("start\n").unwrap().lines();
    let fences = Vec::from_iter(lines.map(|line| line.parse::<u64>().unwrap()));
    assert_eq!(fences.len(), 150);
    assert!(fences.is_sorted_by(|earlier, later| earlier < later));
}

#[test]
fn statuses_and_signals_pass_through_and_nothing_outlives_the_lock() {
    let server = serve(tasks(1));
    let said = output(locked(&server, "", "sleep 60 & echo child $!; exit 7"), 7);
    assert!(has_ended(number_after(&said, "child ")));
    has(&said, &["the command left processes running"]);
    assert_eq!(output(locked(&server, "", "true"), 0), "");
    output(locked(&server, "--timeout 0 ", "kill -KILL $$"), 137);
    has(
        &output(coordinator("lock l -- /no/such"), 2),
        &["no such program"],
    );
    let scratch = Scratch::new();
    let unrunnable = coordinator(&format!("lock l -- {}", scratch.file("job.py", "")));
    has(&output(unrunnable, 2), &["it is not an executable file"]);

    let script = "trap 'exit 9' TERM; echo ready; sleep 60 & wait";
    let mut holder = Running::start(locked(&server, "", script));
    holder.expect("ready");
    let said = output(locked(&server, "--timeout 10ms ", "true"), 124);
    has(&said, &["the lock \"l\" (held by a client on host"]);
    holder.signal(Signal::TERM);
    holder.finish(9);
    output(locked(&server, "--timeout 0 ", "true"), 0);
}

#[test]
fn a_lease_with_no_end_lets_the_command_run() {
    let server = serve(tasks(1).heartbeat_timeout(Duration::MAX));
    output(locked(&server, "", "exit 7"), 7);
}

#[test]
fn the_command_is_gone_before_the_next_holder_if_lock_is_stopped_or_killed() {
    parallel(2, |case| {
        let server = serve(
            tasks(1)
                .heartbeat_timeout(ms(3000))
                .reconnect_grace(ms(100)),
        );
        let (holder, [_, shell, child]) = start_stubborn(&server);
        holder.signal([Signal::STOP, Signal::KILL][case]);
        let _next = server.store().lock("l", LONG).unwrap();
        assert!(has_ended(shell) && has_ended(child));
        let [entry] = &server.history_after(0)[..] else {
            panic!("{:?}", server.history_after(0));
        };
        let pid = format!("pid {},", holder.child.id());
        has(
            &entry.to_string(),
            &["timeout", "the lock \"l\" was taken from", &pid],
        );
        assert!(entry.host.is_some());
        if case == 0 {
            holder.signal(Signal::CONT);
            has(&holder.finish(125), &["the command was ended"]);
        }
    });
}

#[test]
fn the_command_ends_with_its_guard_and_with_the_coordinator() {
    let server = serve(tasks(1).heartbeat_timeout(ms(3000)));
    let (holder, [guard, shell, child]) = start_stubborn(&server);
    signal(guard, Signal::KILL);
    holder.finish(137);
    assert!(has_ended(shell) && has_ended(child));

    let (holder, [_, shell, child]) = start_stubborn(&server);
    drop(server);
    has(&holder.finish(125), &["the lock \"l\" was lost", "stopped"]);
    assert!(has_ended(shell) && has_ended(child));
}

#[test]
fn the_command_reads_the_terminal_and_ctrl_c_releases_the_lock() {
    let server = serve(tasks(1));
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut keyboard = File::from(openpt(flags).unwrap());
    grantpt(&keyboard).unwrap();
    unlockpt(&keyboard).unwrap();
    let terminal = ptsname(&keyboard, Vec::new())
        .unwrap()
        .into_string()
        .unwrap();
    let script = "trap 'exit 8' INT; read line; echo got $line; read line";
    let start = format!(
        "exec env --default-signal setsid --ctty {BINARY} lock l --address {} -- sh -c \"$0\" <>{terminal}",
        server.address()
    );
    let mut holder = Running::start(command("sh", &["-c", &start, script]));
    keyboard.write_all(b"hello\n").unwrap();
    holder.expect("got hello");
    keyboard.write_all(b"\x03").unwrap();
    holder.finish(8);
    drop(server.store().lock("l", ms(0)).unwrap());
}

#[test]
fn a_long_wait_names_the_holder() {
    let server = serve(tasks(1));
    let held = server.store().lock("l", LONG).unwrap();
    let mut waiter = Running::start(locked(&server, "", "true"));
    has(
        &waiter.expect("waiting for the lock"),
        &[
            "held by a client on host",
            &format!("pid {} ", std::process::id()),
        ],
    );
    drop(held);
    waiter.finish(0);
}

#[test]
fn only_a_lock_that_an_outer_one_holds_is_refused() {
    let (server, other) = (serve(tasks(1)), serve(tasks(1)));
    let inner = |server: &Coordinator, name: &str| {
        format!("{BINARY} lock {name} --address {} --", server.address())
    };
    let again = format!("{} {} true", inner(&server, "m"), inner(&server, "/l/"));
    has(&output(locked(&server, "", &again), 2), &["not reentrant"]);
    output(
        locked(&server, "", &format!("{} true", inner(&other, "l"))),
        0,
    );

    let _held = server.store().lock("m", LONG).unwrap();
    let anothers = format!("{} true", inner(&server, "m --timeout 10ms"));
    output(locked(&server, "", &anothers), 124);
}

#[test]
fn a_nested_lock_takes_its_lock_only_once() {
    let server = serve(tasks(1));
    let address = server.address();
    let inner = "echo inner $COORDINATOR_LOCK_FENCE";
    let script = format!("{BINARY} lock m --address {address} -- sh -c '{inner}'");
    let before = server.store().lock("m", LONG).unwrap().fence();
    // The outer lock has the fence in between.
    let expected = format!("inner {}\n", before + 2);
    has(&output(locked(&server, "", &script), 0), &[&expected]);
}

//! How `run` ends tasks: who gets a signal, how long they have, and what may be left of them.

use std::fs;

use rustix::process::Signal;

use crate::support::job::*;
use crate::support::process::*;
use crate::support::*;

/// Rank 1 fails once rank 0 has made the file `up`.
const FAILS: &str =
    "[ $COORDINATOR_RANK = 1 ] && { until [ -e up ]; do sleep 0.01; done; exit 9; }";

#[test]
fn a_survivor_has_the_stop_grace_to_save_even_behind_a_shell() {
    let job = Job::of(&format!("{FAILS}; sh save; echo never"));
    job.scratch.file(
        "save",
        "trap 'sleep 4.5; echo saved; exit' TERM; touch up; sleep 60 & wait",
    );
    let log = output(job.host("a", "-n 2 --torch"), 1);
    has(&log, &["] saved", "the tasks are stopping, after"]);
    assert!(!log.contains("never"), "{log}");

    let job = Job::of(&format!("{FAILS}; trap '' TERM; touch up; sleep 600"));
    output(job.host("a", "-n 2 --stop-grace 100ms"), 1);
}

#[test]
fn a_task_that_does_not_handle_sigterm_costs_none_of_the_grace() {
    // Nor does a helper of its own that ignores the signal.
    let job = Job::of(&format!(
        "{FAILS}; (trap '' TERM; touch up; sleep 600) & exec sleep 600"
    ));
    output(job.host("a", "-n 2 --stop-grace 1h"), 1);
}

#[test]
fn a_program_that_handles_sigterm_keeps_its_workers_until_it_has_ended() {
    let job = Job::of("perl program; echo never");
    let program = r#"$| = 1; $worker = fork() or exec("sleep", "600");
        $SIG{TERM} = sub { $is_asked = 1 }; print "worker $worker\n";
        select(undef, undef, undef, 0.01) until $is_asked;
        select(undef, undef, undef, 0.3); print "saved\n" if waitpid($worker, 1) == 0;"#;
    job.scratch.file("program", program);
    let mut run = Running::start(job.host("a", "-n 1 --preempt-grace 1h"));
    let worker = number_after(&run.expect("] worker"), "] worker");
    run.signal(Signal::TERM);
    has(&run.finish(75), &["] saved"]);
    assert!(has_ended(worker));
}

/// Leaves one process in a session of its own, and one in only a group of its own and with no variables.
const STRAYS: &str = r#"setsid sh -c 'echo $$ >>strays; exec sleep 600' &
    env -i perl -e 'setpgrp; system("echo $$ >>strays"); sleep 600' &
    until [ "$(cat strays 2>&- | wc -l)" = 2 ]; do sleep 0.01; done"#;

#[test]
fn nothing_that_a_task_started_outlasts_a_restart() {
    let job = Job::of(&format!(
        "[ $COORDINATOR_RESTART_COUNT = 0 ] && {{ {STRAYS}; kill -KILL $$; }}
        for pid in $(cat strays); do grep -s '^State:.[^Z]' /proc/$pid/status && exit 1; done; exit 0"
    ));
    output(job.host("a", "-n 1 --max-restarts 1"), 0);
}

#[test]
fn nor_does_it_outlast_a_run_that_is_killed() {
    let job = Job::of(&format!("{STRAYS}; echo up; sleep 600"));
    Running::start(job.host("a", "-n 1")).expect("] up");
    for pid in job.read("strays").lines() {
        eventually("it has ended", || has_ended(pid.parse().unwrap()));
    }
}

#[test]
fn a_child_that_run_has_only_inherited_is_left_alone() {
    let scratch = Scratch::new();
    let script = format!(
        "setsid sleep 60 >&- 2>&- & echo $! >{}; exec {BINARY} run -n 1 --max-restarts 1 -- false",
        scratch.path("pid")
    );
    output(command("sh", &["-c", &script]), 1);
    let pid = number_after(&fs::read_to_string(scratch.path("pid")).unwrap(), "");
    assert!(!has_ended(pid));
    signal(pid, Signal::KILL);
}

#[test]
fn a_child_that_a_handler_leaves_behind_costs_none_of_the_grace() {
    let job = Job::of(&format!(
        "{FAILS}; trap 'sleep 600 & exit' TERM; touch up; sleep 600 & wait"
    ));
    output(job.host("a", "-n 2 --torch --stop-grace 1h"), 1);
}

#[test]
fn a_finished_torch_jobs_background_work_goes_on() {
    let job = Job::of(
        "(for _ in $(seq 3000); do [ -e go ] && break; sleep 0.01; done; echo done >upload) >/dev/null 2>&1 &",
    );
    output(job.host("a", "-n 1 --torch"), 0);
    job.scratch.file("go", "");
    eventually("the upload ends", || {
        fs::exists(job.scratch.path("upload")).unwrap()
    });
}

#[test]
fn a_killed_run_spares_the_daemon_of_an_earlier_one_that_had_its_id() {
    let job = Job::of("echo up $$; sleep 600");
    let mut run = Running::start(job.host("a", "-n 1"));
    let task = number_after(&run.expect("] up"), "] up");
    let mut daemon = command("sleep", &["60"]);
    daemon.env("COORDINATOR_PROCESS", format!("{}/5eed/7", run.child.id()));
    let mut daemon = daemon.spawn().unwrap();
    run.signal(Signal::KILL);
    eventually("the task ends", || has_ended(task));
    std::thread::sleep(std::time::Duration::from_millis(300));
    assert!(daemon.try_wait().unwrap().is_none());
    daemon.kill().unwrap();
    daemon.wait().unwrap();
}

//! `coordinator run`.

use std::process::Command;

use rustix::process::Signal;

use crate::support::process::*;
use crate::support::*;

fn run_shell(options: &str, script: &str) -> Command {
    let mut run = coordinator(&format!("run {options} -- sh -c"));
    run.arg(script);
    run
}

/// Runs the scripted task, after a line of shell that may choose its script.
fn run_actors(options: &str, prelude: &str) -> Command {
    let actor = actor_command("");
    let mut run = run_shell(
        options,
        &format!("{prelude}; export ACTOR_SCRIPT; exec \"$0\" \"$@\""),
    );
    run.arg(actor.get_program()).args(actor.get_args());
    run
}

#[test]
fn lines_are_prefixed_and_never_torn() {
    let script = "for i in 1 2 3 4 5 6 7 8; do head -c 9000 /dev/zero | tr '\\0' x; echo; printf a >&2; echo b >&2; done; printf last";
    let log = output(run_shell("--job ps=1 -n 3", script), 0);
    let lines = Vec::from_iter(log.lines().filter(|line| !line.contains(" INFO ")));
    for task in ["ps:0", "worker:0", "worker:1", "worker:2"] {
        let count = |text: &str| {
            lines
                .iter()
                .filter(|line| **line == format!("[{task}] {text}"))
                .count()
        };
        assert_eq!(
            [count(&"x".repeat(9000)), count("ab"), count("last")],
            [8, 8, 1]
        );
    }
    assert_eq!(lines.len(), 4 * 17);
}

#[test]
fn a_bad_exit_before_joining_ends_even_tasks_that_ignore_sigterm() {
    let script = "if [ $COORDINATOR_TASK = worker:1 ]; then echo no such device; exit 7; fi; trap '' TERM; sleep 600 & echo pid $!; wait";
    let log = output(run_shell("-n 2 --stop-grace 100ms", script), 1);
    assert!(log.ends_with("worker:1:\ncoordinator:   no such device\ncoordinator: the job failed: Aborted: worker:1 exited with code 7\n"), "{log}");
    eventually("the task's own child has gone", || {
        has_ended(number_after(&log, "] pid "))
    });
}

#[test]
fn a_cause_that_the_task_gave_beats_its_exit_code() {
    let log = output(
        run_actors(
            "-n 2",
            "ACTOR_SCRIPT=work; [ $COORDINATOR_TASK = worker:0 ] || ACTOR_SCRIPT='report disk full; work'",
        ),
        1,
    );
    has(
        log.lines().last().unwrap(),
        &["DataLoss: worker:1", "disk full"],
    );
}

#[test]
fn nothing_outlives_run_whether_it_is_killed_or_interrupted() {
    for ending in [Signal::KILL, Signal::INT] {
        let mut run = Running::start(run_shell(
            "-n 2 --max-restarts 5",
            "sleep 600 & echo pid $$; echo pid $!; wait",
        ));
        let token_file = run
            .expect("--token-file")
            .rsplit(' ')
            .next()
            .unwrap()
            .to_owned();
        let pids = [(); 4].map(|()| number_after(&run.expect("] pid "), "] pid "));
        run.signal(ending);
        eventually("all have gone", || {
            pids.into_iter().all(has_ended) && !std::path::Path::new(&token_file).exists()
        });
        if ending == Signal::INT {
            has(run.finish(1).lines().last().unwrap(), &["interrupted"]);
        }
    }
}

#[test]
fn tasks_that_ignore_a_preemption_are_stopped_after_the_grace() {
    let mut run = Running::start(run_actors(
        "-n 1 --preempt-grace 100ms --max-restarts 5",
        "ACTOR_SCRIPT=work",
    ));
    run.expect("joined");
    run.signal(Signal::TERM);
    let log = run.finish(1);
    assert!(
        log.lines().last().unwrap().contains("--preempt-grace") && !log.contains("restart 1"),
        "{log}"
    );
}

#[test]
fn in_a_recoverable_job_only_the_dead_task_restarts() {
    let scratch = Scratch::new();
    let first_time = format!(
        "[ $COORDINATOR_TASK = worker:1 ] && mkdir {} 2>/dev/null",
        scratch.path("once")
    );
    let prelude = format!("ACTOR_SCRIPT='barrier b; shutdown'; {first_time} && ACTOR_SCRIPT=panic");
    let log = output(
        run_actors("-n 3 --recoverable worker --max-restarts 1", &prelude),
        0,
    );
    has(&log, &["restart 1 of 1, of worker:1 alone"]);
    assert_eq!(
        (
            log.matches("joined as").count(),
            log.matches("did shutdown").count()
        ),
        (4, 3)
    );
}

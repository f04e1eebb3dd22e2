//! Restarts of all tasks and of one, which are the same with and without `--nodes`.

use rustix::process::Signal;

use crate::support::job::*;
use crate::support::process::*;
use crate::support::*;

/// The flags that make `run` a job of one host in either way.
const MODES: [&str; 2] = ["", "--nodes 1 --bind 127.0.0.1:0"];

#[test]
fn there_is_a_task_for_each_gpu() {
    for (devices, status, words) in [(" 0, 3,GPU-8f2a,-1,5", 0, "2 of 3"), ("", 2, "no GPU")] {
        let mut run = coordinator("run -n GPU -- sh -c");
        run.arg("echo $COORDINATOR_LOCAL_RANK of $COORDINATOR_TASKS");
        run.env("CUDA_VISIBLE_DEVICES", devices);
        has(&output(run, status), &[words]);
    }
}

#[test]
fn restarts_back_off_may_be_unlimited_and_keep_their_logs() {
    let job = Job::of(
        "echo try $COORDINATOR_RESTART_COUNT; date +%s%3N >>starts; [ $COORDINATOR_RESTART_COUNT = 2 ]",
    );
    let options = "-n 1 --max-restarts Unlimited --log-dir logs";
    let log = output(job.host("a", options), 0);
    has(
        &log,
        &["restart 1, after", "waits for 1s", "restart 2, after"],
    );
    assert_eq!(log.matches("waits for").count(), 1, "{log}");
    let starts = job.read("starts");
    let starts = Vec::from_iter(starts.lines().map(|at| at.parse::<u64>().unwrap()));
    assert!(starts[2] - starts[1] >= 1000, "{starts:?}");
    for restarts in 0..3 {
        let kept = job.read(&format!("logs/generation-{}/worker-0.log", restarts + 1));
        assert_eq!(kept, format!("try {restarts}\n"));
    }
}

#[test]
fn a_task_that_is_replaced_alone_backs_off_and_adds_to_its_log() {
    let job = Job::of(&format!(
        "export ACTOR_SCRIPT='barrier b; shutdown'; echo try $COORDINATOR_RESTART_COUNT
        [ $COORDINATOR_RANK = 1 ] && [ $COORDINATOR_RESTART_COUNT != 2 ] && ACTOR_SCRIPT=panic
        exec {}",
        actor_words()
    ));
    let options = "-n 2 --recoverable worker --max-restarts unlimited --log-dir logs";
    let log = output(job.host("a", options), 0);
    has(&log, &["restart 2, of worker:1 alone", "waits for 1s"]);
    assert_eq!(log.matches("did shutdown").count(), 2, "{log}");
    let kept = job.read("logs/generation-1/worker-1.log");
    has(&kept, &["try 0", "try 1", "try 2", "did shutdown"]);
}

#[test]
fn a_signal_during_the_back_off_ends_a_job_with_unlimited_restarts() {
    for options in ["", "--recoverable worker", "--nodes 1 --bind 127.0.0.1:0"] {
        for (signal, status) in [(Signal::TERM, 75), (Signal::INT, 1)] {
            let job = Job::of("echo try $COORDINATOR_RESTART_COUNT; exit 3");
            let options = format!("-n 1 --max-restarts unlimited --preempt-status 75 {options}");
            let mut run = Running::start(job.host("a", &options));
            run.expect("waits for 1s");
            run.signal(signal);
            has(&run.finish(status), &["worker:0", "exited with code 3"]);
        }
    }
}

#[test]
fn a_program_that_is_killed_while_it_saves_behind_a_shell_fails_the_job() {
    for mode in MODES {
        let job = Job::of(
            "sh -c 'trap \"sleep 60\" TERM; echo ready; sleep 60 & wait; wait'; echo after",
        );
        let options = format!("-n 1 --preempt-grace 500ms --preempt-status 75 {mode}");
        let mut run = Running::start(job.host("a", &options));
        run.expect("] ready");
        run.signal(Signal::TERM);
        has(
            run.finish(1).lines().last().unwrap(),
            &["worker:0", "within --preempt-grace"],
        );
    }
}

#[test]
fn every_host_shows_and_warns_of_tasks_that_never_join() {
    let mut job = Job::of(IDLE);
    let a = job.hold("--nodes 2 -n 1 --torch");
    let mut b = job.join("b", "-n 1");
    let pid = number_after(&b.expect("is 1/2"), "pid");
    eventually("the status has the process", || {
        let status = job.status().to_string();
        status.contains("started but not joined") && status.contains(&format!("pid {pid}"))
    });
    job.end();
    for run in [a, b] {
        has(&run.finish(0), &["no task joined"]);
    }
}

#[test]
fn named_jobs_are_numbered_across_hosts() {
    let mut job = Job::of(&format!(
        "echo $COORDINATOR_RANK $COORDINATOR_LOCAL_RANK of $COORDINATOR_TASKS; ACTOR_SCRIPT='barrier b; shutdown' {}",
        actor_words()
    ));
    let a = job.hold("--nodes 2 -n ps=1,worker=1");
    let b = job.join("b", "-n 2 --job ps=1");
    has(
        &a.finish(0),
        &[
            "[ps:0] 0 0 of ps=2,worker=3",
            "[worker:0] 2 1 of",
            "ranks 0, 2 of 5",
        ],
    );
    has(
        &b.finish(0),
        &["[ps:1] 1 0 of", "[worker:1] 3 1 of", "[worker:2] 4 2 of"],
    );
}

#[test]
fn across_hosts_a_recoverable_task_is_replaced_alone_and_a_spare_takes_over_a_lost_hosts() {
    let mut job = Job::of(&format!(
        "echo pid $$ after $COORDINATOR_RESTART_COUNT; ACTOR_SCRIPT='get go; shutdown' exec {}",
        actor_words()
    ));
    let a =
        job.hold("--nodes 2 -n 1 --recoverable worker --max-restarts 2 --reconnect-grace 300ms");
    let mut b = job.join("b", "-n 1");
    let pid = number_after(&b.expect("after 0"), "pid");
    b.expect("joined as");
    let mut spare = job.join("c", "-n 1");
    signal(pid, Signal::KILL);
    b.expect("restart 1 of 2, of worker:1 alone");
    b.expect("joined as");
    b.signal(Signal::KILL);
    has(
        &spare.expect("restart 2 of 2, of worker:1 alone"),
        &["host b (worker:1) was lost"],
    );
    spare.expect("joined as");
    job.store().set("go", "").unwrap();
    let logs = [a, spare].map(|run| run.finish(0));
    assert_eq!(logs[0].matches("joined as").count(), 1, "{}", logs[0]);
    assert!(!logs.concat().contains("finished without"), "{logs:?}");
}

#[test]
fn a_plain_run_takes_no_other_host_and_needs_no_spare_call() {
    let job = Job::of(IDLE);
    let (mut run, address) = listening(job.host("a", "-n 1 --no-auth --max-calls 1"));
    run.expect("is 0/1");
    let store = coordination_service::Store::builder(address).no_auth(true);
    assert!(store.connect().unwrap().status().unwrap().hosts.is_empty());
    has(
        &output(
            job.host("b", &format!("--join {address} -n 1 --no-auth")),
            1,
        ),
        &["without --nodes"],
    );
    job.end();
    run.finish(0);
}

#[test]
fn the_history_names_a_task_that_died_of_sigterm() {
    for mode in MODES {
        let job = Job::of("echo up; exec sleep 60");
        let mut run = Running::start(job.host("a", &format!("-n 1 --history-file h {mode}")));
        run.expect("up");
        run.signal(Signal::TERM);
        run.finish(75);
        has(
            &job.read("h"),
            &[
                r#""kind":"failed""#,
                r#""task":"worker:0""#,
                "was killed by SIGTERM",
            ],
        );
    }
}

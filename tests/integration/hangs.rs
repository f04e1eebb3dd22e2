//! Tasks that hold the others up, their stacks, and the evidence against hosts.

use std::thread;
use std::time::Duration;

use coordination_service::status::HistoryKind;
use coordination_service::{Agent, Code, Coordinator};

use crate::support::job::*;
use crate::support::process::*;
use crate::support::*;

fn three_tasks() -> (Coordinator, Vec<Agent>) {
    let builder = Coordinator::builder()
        .tasks(3)
        .token("secret")
        .http("127.0.0.1:0")
        .heartbeat_timeout(Duration::from_secs(4));
    let coordinator = builder.bind("127.0.0.1:0").unwrap();
    let join = |rank: usize| {
        Agent::builder(coordinator.address(), rank)
            .token("secret")
            .connect()
            .unwrap()
    };
    let agents = thread::scope(|scope| {
        let threads = Vec::from_iter((0..3).map(|rank| scope.spawn(move || join(rank))));
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    });
    (coordinator, agents)
}

#[test]
fn a_late_task_is_named_and_is_blamed_for_a_timeout_but_is_not_ended() {
    let (coordinator, agents) = three_tasks();
    let trackers = Vec::from_iter(agents.iter().map(|it| it.track("world")));
    trackers[0].enter("all-reduce");
    trackers[2].enter("all-reduce");
    eventually("the hang is news", || {
        !coordinator.status().waits.is_empty()
    });
    let status = coordinator.store().status().unwrap();
    let words = "has not entered all-reduce 1 of the group of 3; 2 others have waited";
    has(
        &status.to_string(),
        &[
            "holding the others up: worker:1",
            "waiting in a collective",
            words,
        ],
    );
    assert_eq!(status.history.last().unwrap().kind, HistoryKind::Hang);
    assert!(status.failure.is_none());
    let pages = coordinator.http_address().unwrap();
    has(
        &http(pages, "GET /metrics", &as_viewer("secret")),
        &["coordinator_wait_missing_tasks{name=\"hang\"} 1\n"],
    );

    let _ = agents[0].report_error(Code::Unknown, "collective operation timeout");
    eventually("the job fails", || coordinator.status().failure.is_some());
    let cause = coordinator.status().failure.unwrap();
    assert_eq!(cause.origin(), Some(agents[1].task()));
}

#[test]
fn a_waiters_own_error_stays_its_own() {
    let (coordinator, agents) = three_tasks();
    let trackers = Vec::from_iter(agents.iter().map(|it| it.track("world")));
    trackers[0].enter("all-reduce");
    thread::sleep(Duration::from_secs(3));
    let _ = agents[0].report_error(Code::Unknown, "the DataLoader timed out");
    eventually("the job fails", || coordinator.status().failure.is_some());
    let cause = coordinator.status().failure.unwrap();
    assert_eq!(cause.origin(), Some(agents[0].task()));
}

#[test]
fn different_operations_with_one_number_are_reported() {
    let (coordinator, agents) = three_tasks();
    let trackers = Vec::from_iter(agents.iter().map(|it| it.track("world")));
    for (tracker, operation) in trackers.iter().zip(["barrier", "gather", "gather"]) {
        tracker.enter(operation);
    }
    eventually("the hang is news", || {
        !coordinator.status().waits.is_empty()
    });
    let status = coordinator.status();
    has(
        &status.waits[0].to_string(),
        &["worker:0 (", "has entered barrier in the place of gather 1"],
    );
    assert!(status.failure.is_none());
}

#[test]
fn a_barriers_timeout_blames_the_task_that_did_not_come() {
    let (coordinator, agents) = three_tasks();
    let timeout = agents[0]
        .wait_at_barrier("save", Duration::from_millis(50))
        .unwrap_err();
    let _ = agents[0].report_error(timeout.code(), timeout.message());
    eventually("the job fails", || coordinator.status().failure.is_some());
    let cause = coordinator.status().failure.unwrap();
    assert_eq!(cause.origin(), Some(agents[1].task()));
}

#[test]
fn an_exit_code_may_rule_out_a_restart() {
    let job = Job::of("exit $((2 + COORDINATOR_RESTART_COUNT))");
    let log = output(
        job.host("a", "-n 1 --max-restarts 9 --no-restart-on 3,78"),
        1,
    );
    has(
        &log,
        &[
            "restart 1 of 9",
            "the job failed: Aborted: worker:0 exited with code 3",
        ],
    );
    assert!(!log.contains("restart 2"), "{log}");
}

#[test]
fn a_restart_is_counted_though_no_task_joins() {
    let job = Job::of(&format!(
        "[ $COORDINATOR_RESTART_COUNT = 0 ] && exit 1; {IDLE}"
    ));
    let token = job.scratch.file("token", "secret");
    let mut run = Running::start(job.host(
        "a",
        &format!("-n 1 --max-restarts 1 --http 127.0.0.1:0 --token-file {token}"),
    ));
    let port = number_after(&run.expect("http://"), "http://127.0.0.1:");
    let pages = ([127, 0, 0, 1], port as u16).into();
    run.expect("after 1");
    has(
        &http(pages, "GET /metrics", &as_viewer("secret")),
        &["coordinator_restarts_total 1\n"],
    );
    job.end();
    run.finish(0);
}

#[test]
fn stacks_merge_equal_tasks_and_put_the_odd_one_first() {
    let job = Job::of(
        "echo up $COORDINATOR_RANK; [ $COORDINATOR_RANK = 2 ] && kill -STOP $$; exec sleep 600",
    );
    let mut run = job.host("a", "-n 3 --address-file address --no-auth");
    run.env("COORDINATOR_NO_AUTH", "1");
    let mut run = Running::start(run);
    run.expect("] up");
    let line = format!("stacks --no-auth --address {}", job.read("address").trim());
    eventually("one is stopped and two are idle", || {
        let text = output(coordinator(&line), 0);
        text.starts_with("worker:2: stopped\n") && text.contains("\nworker:0-1: idle\n")
    });
    has(
        &output(coordinator(&format!("{line} worker:3")), 2),
        &["no task worker:3"],
    );
}

#[test]
fn an_error_that_follows_its_rank_clears_the_first_host() {
    let mut job =
        Job::of("[ $COORDINATOR_RANK = 1 ] && { echo KeyError at $$; exit 1; }; exec sleep 600");
    let a = job.hold("--nodes 2 -n 1 --max-restarts 3");
    let others = ["b", "c"].map(|name| job.join(name, "-n 1"));
    let log = a.finish(1);
    has(
        &log,
        &["the same error has followed worker:1 to host", "is cleared"],
    );
    for run in others {
        run.finish(1);
    }
}

#[test]
fn a_flag_that_only_a_joining_host_has_is_said_to_be_ignored() {
    let mut job = Job::of("true");
    let a = job.hold("--nodes 2 -n 1 --no-restart-on 3");
    let b = job.join("b", "-n 1 --hang-timeout 1m --no-restart-on 3");
    let log = a.finish(0);
    has(&log, &["host b has a --hang-timeout that is ignored"]);
    assert!(!log.contains("--no-restart-on"), "{log}");
    b.finish(0);
}

#[test]
fn a_task_that_never_joins_is_a_hang_too() {
    let train = example("train");
    let job = Job::of(&format!(
        "[ $COORDINATOR_RANK = 1 ] && exec sleep 600; exec {} .",
        train.display()
    ));
    let log = output(job.host("a", "-n 2 --hang-timeout 2s"), 1);
    has(
        &log,
        &["failed: DeadlineExceeded: worker:1 has not joined the others"],
    );
}

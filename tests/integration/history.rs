//! The history, the stragglers, and the account with which `run` ends.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{fs, thread};

use coordination_service::status::{HistoryEntry, HistoryKind, HostState};
use coordination_service::{Agent, Code, Coordinator, Store, TaskId};
use rustix::process::Signal;
use serde_json::Value;

use crate::support::job::Job;
use crate::support::process::*;
use crate::support::*;

fn of_kind(coordinator: &Coordinator, kind: HistoryKind) -> Vec<HistoryEntry> {
    let mut entries = coordinator.history_after(0);
    entries.retain(|entry| entry.kind == kind);
    entries
}

fn json_lines(text: &str) -> Vec<Value> {
    let lines = text.lines().filter(|line| line.starts_with('{'));
    lines
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn the_root_cause_outlasts_a_restart_and_a_watch_misses_nothing() {
    let coordinator = serve_directly(tasks(2).token("secret").http("127.0.0.1:0"));
    let watch = coordinator.store().watch_history().unwrap();
    let agents = join(2, |rank| {
        let builder = Agent::builder(coordinator.address(), rank);
        builder.token("secret").host_name(format!("n{rank}"))
    });
    agents[0].wait_at_barrier("save", ms(10)).unwrap_err();
    for _ in 0..50 {
        let builder = Store::builder(coordinator.address());
        builder.token("wrong").connect().unwrap_err();
    }
    coordinator.preempt();
    eventually("the tasks agree", || {
        !of_kind(&coordinator, HistoryKind::SyncPoint).is_empty()
    });
    agents[1]
        .report_error(Code::DataLoss, "bad\x1b disk")
        .unwrap();
    parallel(2, |rank| {
        root_cause(&agents[rank]);
        agents[rank].reset().unwrap();
        agents[rank].connect().unwrap();
        agents[rank].world().barrier("step", LONG).unwrap();
    });

    let status = coordinator.store().status().unwrap();
    let watched = status
        .history
        .iter()
        .map(|_| watch.events().recv_timeout(LONG));
    assert!(
        watched
            .map(|entry| entry.unwrap().unwrap())
            .eq(status.history.clone())
    );
    let mut kinds = Vec::from_iter(status.history.iter().map(|entry| entry.kind.to_string()));
    kinds.retain(|kind| kind != "refused");
    assert_eq!(
        kinds,
        [
            "formed",
            "timeout",
            "preempted",
            "sync_point",
            "failed",
            "formed",
            "resumed"
        ]
    );
    assert_eq!(status.history[0].message, "2 tasks joined on 2 hosts");
    for kind in [HistoryKind::Timeout, HistoryKind::Failed] {
        let entry = &of_kind(&coordinator, kind)[0];
        assert_eq!(
            (entry.generation, &entry.task),
            (1, &Some(TaskId::new("worker", 1)))
        );
        assert_eq!(entry.host.as_deref(), Some("n1"));
        assert!(!entry.to_string().contains('\x1b'));
    }
    let refusals = of_kind(&coordinator, HistoryKind::Refused);
    assert_eq!(refusals.iter().map(|entry| entry.count).sum::<u64>(), 50);
    assert!(refusals.len() < 25, "{refusals:?}");
    has(
        &status.to_string(),
        &[
            "generation 2, running",
            "in generation 1: DataLoss: worker:1",
        ],
    );

    let headers = &as_viewer("secret");
    has(
        &http(coordinator.http_address().unwrap(), "GET /metrics", headers),
        &[
            "coordinator_failures_total{cause=\"reported\"} 1\n",
            "coordinator_restarts_total 1\n",
            "coordinator_round_seconds_count 1\n",
            "coordinator_worst_lateness_ratio 0\n",
        ],
    );
}

#[test]
fn the_command_follows_the_history_and_the_file_gets_the_same() {
    let scratch = Scratch::new();
    let file = scratch.file("history", "{\"kind\":\"earlier\"}\n");
    let (server, address) = server(&format!("-n 1 --history-file {file}"));
    let mut follower = Running::start(coordinator(&format!(
        "history --follow --address {address}"
    )));
    let mut actor = start_actor(address, 0, "work");
    follower.expect("generation 1  formed");
    actor.expect("joined");
    actor.signal(Signal::KILL);
    has(&follower.expect("failed"), &["worker:0", "probably died"]);

    let printed = json_lines(&output(
        coordinator(&format!("history --json --address {address}")),
        0,
    ));
    assert_eq!(printed[1]["task"], "worker:0");
    assert!(
        printed[0]["task"].is_null() && printed[0]["time"].as_str() < printed[1]["time"].as_str()
    );
    server.signal(Signal::TERM);
    server.finish(0);
    let written = json_lines(&fs::read_to_string(file).unwrap());
    assert_eq!(
        (&written[0]["kind"], &written[1..]),
        (&Value::from("earlier"), &printed[..])
    );
}

#[test]
fn run_ends_with_each_restart_and_then_the_root_cause() {
    let scratch = Scratch::new();
    let file = scratch.path("history");
    let said = output(
        coordinator(&format!(
            "run -n 1 --max-restarts 2 --history-file {file} -- false"
        )),
        1,
    );
    let lines = Vec::from_iter(said.lines());
    let [total, first, second, last] = &lines[lines.len() - 4..] else {
        unreachable!()
    };
    has(total, &["2 restarts cost"]);
    has(first, &["  1. ", "worker:0 exited with code 1"]);
    has(second, &["  2. ", "worker:0 exited with code 1"]);
    has(last, &["the job failed"]);
    let written = json_lines(&fs::read_to_string(file).unwrap());
    assert!(written.iter().map(|entry| &entry["kind"]).eq(["failed"; 3]));
}

#[test]
fn a_start_at_which_every_process_dies_pushes_no_failure_out() {
    for (builder, kind) in [
        (tasks(300), HistoryKind::Failed),
        (tasks(300).recoverable("worker"), HistoryKind::Lost),
    ] {
        let coordinator = serve(builder);
        for rank in 0..300 {
            coordinator.report_exit(rank, 0, "crashed").unwrap();
        }
        coordinator.stop();
        let entries = of_kind(&coordinator, kind);
        assert_eq!(entries[0].task, Some(TaskId::new("worker", 0)));
        assert_eq!(entries.iter().map(|entry| entry.count).sum::<u64>(), 300);
    }
}

#[test]
fn a_history_file_at_the_size_limit_does_not_kill_the_coordinator() {
    let scratch = Scratch::new();
    let file = scratch.file("history", [b'\n'; 1024]);
    let binary = env!("CARGO_BIN_EXE_coordinator");
    let script = format!("ulimit -f 1; exec {binary} run -n 1 --history-file {file} -- false");
    has(
        &output(command("sh", &["-c", &script]), 1),
        &["it will lack entries: File too large", "the job failed"],
    );
}

#[test]
fn a_history_file_that_fails_never_touches_the_job() {
    let actor = actor_command("");
    let mut arguments = vec!["run", "-n", "1", "--history-file", "/dev/full", "--"];
    arguments.push(actor.get_program().to_str().unwrap());
    arguments.extend(actor.get_args().map(|argument| argument.to_str().unwrap()));
    let mut run = command(env!("CARGO_BIN_EXE_coordinator"), &arguments);
    run.env("ACTOR_SCRIPT", "barrier one; shutdown");
    let said = output(run, 0);
    assert_eq!(
        said.matches("/dev/full, so it will lack entries: No space")
            .count(),
        1,
        "{said}"
    );

    let said = output(
        coordinator("run -n 1 --history-file /no/such/file -- true"),
        2,
    );
    has(&said, &["cannot open the history file /no/such/file"]);
}

/// Runs steps in which the last of three tasks is slow, until it is named.
fn find_straggler(step: impl Fn(&Agent, &dyn Fn()) + Sync) -> Value {
    let coordinator = serve(tasks(3).heartbeat_timeout(ms(2000)));
    let agents = join(3, |rank| {
        Agent::builder(coordinator.address(), rank).host_name(format!("n{rank}"))
    });
    let is_found = AtomicBool::new(false);
    thread::scope(|scope| {
        for agent in &agents {
            let (step, is_found) = (&step, &is_found);
            scope.spawn(move || {
                while !is_found.load(SeqCst) {
                    step(agent, &|| {
                        thread::sleep(ms(if agent.rank() == 2 { 60 } else { 10 }))
                    });
                }
            });
        }
        let found = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            eventually("somebody is named", || {
                !coordinator.status().stragglers.is_empty()
            });
        }));
        let text = coordinator.status().to_string();
        is_found.store(true, SeqCst);
        coordinator.abort("enough");
        found.unwrap();
        assert!(!text.contains("none stands out"), "{text}");
    });
    has(
        &coordinator.status().to_string(),
        &["slowest task: worker:2 (host n2) came last"],
    );
    let entries = of_kind(&coordinator, HistoryKind::Straggler);
    let of_tasks = Vec::from_iter(entries.iter().filter(|entry| entry.task.is_some()));
    assert_eq!(of_tasks.len(), 1, "{entries:?}");
    has(
        &of_tasks[0].to_string(),
        &["straggler", "worker:2 (host n2) came last"],
    );
    let stragglers = status(&coordinator)["stragglers"].clone();
    assert_eq!(stragglers.as_array().unwrap().len(), 1);
    stragglers[0].clone()
}

#[test]
fn a_slow_task_is_found_by_its_barriers_or_by_its_sections_alone() {
    let by_barriers = find_straggler(|agent, work| {
        work();
        let _ = agent.world().barrier("step", LONG);
    });
    assert!(by_barriers["section"].is_null());

    // The tasks keep step through keys, which stand for a collective that the coordinator cannot see.
    let by_sections = find_straggler(|agent, work| {
        let section = agent.section("gradient", LONG);
        work();
        drop(section);
        let step = agent.store().increment("arrivals", 1).unwrap_or(0);
        let key = format!("step/{}", (step + 2) / 3);
        let _ = if step % 3 == 0 {
            agent.store().set(key, "")
        } else {
            agent.store().wait_for([key], LONG)
        };
    });
    assert_eq!(by_sections["section"], "gradient");
}

#[test]
fn a_long_wait_for_a_lock_is_recorded_with_its_holder() {
    let coordinator = serve(Coordinator::builder().store_only(true));
    let store = coordinator.store();
    let _held = store.lock("log", LONG).unwrap();
    for timeout in [ms(10), ms(5000)] {
        store.lock("log", timeout).unwrap_err();
    }
    let [entry] = &of_kind(&coordinator, HistoryKind::Timeout)[..] else {
        panic!("{:?}", coordinator.history_after(0));
    };
    has(&entry.message, &["the lock \"log\" (held by", "after 5s"]);
}

#[test]
fn a_follower_gets_the_last_entry_and_succeeds_unless_the_coordinator_was_killed() {
    let follow = |address| {
        let mut follower = Running::start(coordinator(&format!("history -f --address {address}")));
        follower.expect("formed");
        follower
    };
    let stopped = serve_directly(tasks(1));
    let _agent = Agent::builder(stopped.address(), 0).connect().unwrap();
    let follower = follow(stopped.address());
    for _ in 0..10 {
        let builder = Store::builder(stopped.address()).run_id("another");
        builder.token("wrong").connect().unwrap_err();
    }
    stopped.stop();
    let last = stopped.history_after(0).pop().unwrap();
    assert!(last.count > 1, "{last}");
    assert!(follower.finish(0).ends_with(&format!("{last}\n")));

    let (killed, address) = server("-n 1 --heartbeat-timeout 2s");
    let _agent = Agent::builder(address, 0).connect().unwrap();
    let follower = follow(address);
    killed.signal(Signal::KILL);
    follower.finish(1);
}

#[test]
fn a_saved_file_is_printed_without_its_torn_lines() {
    let (scratch, (server, _agents)) = (Scratch::new(), cluster::<1>());
    let entry = server.history_after(0).remove(0);
    let json = entry.to_json();
    let print =
        |path: &str, code| output(coordinator(&format!("history --history-file {path}")), code);
    let file = scratch.file("history", format!("{json}\r\n{}\n\n{json}", &json[..20]));
    let warning = format!("coordinator: skipped line 2 of {file}, which is not a whole entry");
    assert_eq!(print(&file, 0), format!("{entry}\n{warning}\n{entry}\n"));
    has(
        &print(&scratch.file("other", b"\xff\n"), 1),
        &["holds no entry"],
    );
    has(&print("/dev/zero", 1), &["too long"]);
    has(&print(&scratch.path("absent"), 2), &["cannot read"]);
}

#[test]
fn a_coordinator_that_carries_on_adds_only_its_own_entries_to_the_file() {
    let scratch = Scratch::new();
    let (file, state) = (scratch.path("history"), scratch.path("state"));
    for _ in 0..3 {
        let (server, address) = server(&format!("-n 1 --state-dir {state} --history-file {file}"));
        // A task that the cluster lacks is refused, which makes an entry.
        let stranger = Agent::builder(address, 5).connect();
        fails(stranger, Code::InvalidArgument, &[]);
        server.signal(Signal::TERM);
        server.finish(0);
    }
    let written = json_lines(&fs::read_to_string(file).unwrap());
    let ids = written.iter().map(|entry| &entry["id"]);
    assert!(ids.eq(1..=5), "{written:?}");
    let kinds = written.iter().map(|entry| &entry["kind"]);
    let expected = [
        "refused",
        "reconnected",
        "refused",
        "reconnected",
        "refused",
    ];
    assert!(kinds.eq(expected), "{written:?}");
}

#[test]
fn a_log_directory_keeps_runs_apart_and_tells_their_story() {
    let job = Job::of(
        "echo pid $$; printf 'Traceback (most recent call last):\\n  File x\\nKeyError: 1\\n' >&2; exit 3",
    );
    let old = job.scratch.path("logs/generation-1");
    fs::create_dir_all(&old).unwrap();
    fs::write(format!("{old}/worker-0.log"), "from an earlier release").unwrap();
    for _ in 0..2 {
        output(job.host("a", "-n 1 --log-dir logs"), 1);
    }
    assert_eq!(
        job.read("logs/generation-1/worker-0.log")
            .matches("pid")
            .count(),
        1
    );
    let names = fs::read_dir(job.scratch.path("logs"))
        .unwrap()
        .map(|it| it.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(names);
    names.sort();
    let [kept, _, runs @ ..] = &names[..] else {
        panic!("{names:?}")
    };
    assert_eq!(
        job.read(&format!("logs/{kept}/generation-1/worker-0.log")),
        "from an earlier release"
    );
    assert_eq!(runs.len(), 2);
    for file in ["launcher-a.log", "generation-1/failure.txt"] {
        has(
            &job.read(&format!("logs/{}/{file}", runs[0])),
            &["exited with code 3, having printed KeyError: 1"],
        );
    }
    let story = output(
        coordinator(&format!("history --log-dir {}", job.scratch.path("logs"))),
        0,
    );
    assert_eq!(
        story.matches("worker:0 had printed KeyError: 1").count(),
        2,
        "{story}"
    );
}

#[test]
fn no_link_leads_into_an_earlier_run() {
    let job = Job::of("echo hello; exit 3");
    output(job.host("a", "-n 1 --log-dir logs --max-restarts 1"), 1);
    let second = job.scratch.path("logs/generation-2/worker-0.log");
    assert!(fs::exists(&second).unwrap());
    output(job.host("a", "-n 1 --log-dir logs"), 1);
    assert!(!fs::exists(&second).unwrap());
}

#[test]
fn a_holder_that_runs_no_tasks_still_writes_each_failure() {
    let mut job = Job::of("until [ -e go ]; do sleep 0.05; done; exit 3");
    let _holder = job.hold("-n 1 --nodes 1 --log-dir logs --max-restarts 3");
    job.await_state("a", |state| state == HostState::Active);
    let _spare = job.join("b", "-n 1");
    job.await_state("b", |state| state == HostState::Spare);
    job.store().drain("a").unwrap();
    job.scratch.file("go", "");
    let mut runs = fs::read_dir(job.scratch.path("logs")).unwrap().flatten();
    let run = runs.find(|it| it.path().join("history.jsonl").exists());
    let file = run.unwrap().path().join("generation-2/failure.txt");
    eventually("the first failure on b is written", || {
        fs::read_to_string(&file).is_ok_and(|text| text.contains("exited with code 3"))
    });
}

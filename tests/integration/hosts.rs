//! One job across hosts, each of which is a `run` on this machine.

use std::fs;
use std::thread;
use std::time::Duration;

use coordination_service::status::HostState;
use rustix::process::Signal;

use crate::support::job::*;
use crate::support::process::*;
use crate::support::proxy::Proxy;
use crate::support::*;

fn is_paused(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") T"))
}

#[test]
fn three_hosts_lose_one_to_sigkill_and_finish_on_two() {
    let mut job = Job::training(300);
    let mut a = job.hold("--nodes 2:3 -n 2 --max-restarts 1 --settle 10m --reconnect-grace 300ms");
    let [b, c] = ["b", "c"].map(|name| job.join(name, "-n 2"));
    a.expect("[worker:0] step 50");
    b.signal(Signal::KILL);
    let logs = [a.finish(0), c.finish(0)];
    has(
        &agreed(&logs, "restart 1 of 1, after "),
        &["host b (worker:2-3) was lost"],
    );
    has(
        &logs[1],
        &[
            "ranks 4 to 5 of 6",
            "ranks 2 to 3 of 4",
            "[worker:3] finished: ",
        ],
    );
    has(&agreed(&logs, "] finished: "), &["weights [1.98"]);
}

#[test]
fn a_spare_takes_the_ranks_of_a_host_that_has_frozen_and_that_ones_tasks_end() {
    let mut job = Job::of(IDLE);
    let a = job.hold("--nodes 3 -n 1 --max-restarts 1 --heartbeat-timeout 2s");
    let (mut b, mut c) = (job.join("b", "-n 2"), job.join("c", "-n 1"));
    let pid = number_after(&b.expect("is 1/4 after 0"), "pid");
    let mut spare = job.join("d", "-n 2");
    spare.expect("waits as a spare");
    has(
        &job.status().to_string(),
        &["is a spare: d", "b (ranks 1-2)"],
    );

    b.signal(Signal::STOP);
    spare.expect("is 1/4 after 1");
    assert!(
        is_paused(pid) || has_ended(pid),
        "two generations run at once"
    );
    eventually("its task has been killed", || has_ended(pid));
    c.expect("is 3/4 after 1");
    b.signal(Signal::CONT);
    job.await_state("b", |state| state == HostState::Spare);
    job.end();
    let logs = [a, c].map(|run| run.finish(0));
    has(
        &agreed(&logs, "restart 1 of 1, after "),
        &["host b", "no heartbeat"],
    );
    has(&b.finish(0), &["tries to join again"]);
    spare.finish(0);
}

#[test]
fn a_host_that_is_cut_off_ends_its_own_tasks_and_the_job_waits_for_hosts() {
    // The tasks end so slowly that there is a line about that wait, just before the one for hosts.
    let mut job = Job::of(&format!("trap 'sleep 0.5; exit' TERM; {IDLE}"));
    let mut a =
        job.hold("--nodes 2 -n 1 --max-restarts 1 --heartbeat-timeout 2s --connect-timeout 3s");
    let proxy = Proxy::to(job.address.unwrap());
    let mut b = job.join_at(proxy.address, "b", "-n 1");
    let pid = number_after(&b.expect("is 1/2"), "pid");
    proxy.silence(true);
    b.expect("has killed its tasks");
    eventually("its task has ended", || has_ended(pid));
    has(
        &a.expect("is waiting for hosts"),
        &["it needs 2, and has 1 (a); b was lost"],
    );
    let log = a.finish(1);
    has(
        log.lines().last().unwrap(),
        &["too few hosts for 3s", "b was lost"],
    );
}

#[test]
fn every_host_prints_the_root_cause_with_the_culprits_output_and_has_the_same_status() {
    let crash = "[ $COORDINATOR_RANK = 2 ] || exec sleep 60
        echo 'out of memory' >&2; for n in $(seq 30); do echo \"frame #$n: f()\" >&2; done; exit 7";
    let mut job = Job::of(crash);
    let a = job.hold("--nodes 2 -n 2 --max-restarts 1 --torch --log-dir logs");
    let b = job.join("b", "-n 1 --log-dir logs");
    let logs = [a, b].map(|run| run.finish(1));
    assert_eq!(
        agreed(&logs, "the job failed: "),
        "Aborted: worker:2 (host b) exited with code 7; it had used up its 1 restart"
    );
    for log in &logs {
        has(
            log,
            &["coordinator:   out of memory\ncoordinator:     [30 lines of stack frames]"],
        );
    }
    for generation in [1, 2] {
        let kept = job
            .scratch
            .path(&format!("logs/generation-{generation}/worker-2.log"));
        assert!(
            fs::read_to_string(kept)
                .unwrap()
                .starts_with("out of memory\nframe #1")
        );
    }
}

#[test]
fn the_job_grows_and_is_drained_at_sync_points_and_uses_no_restart() {
    let mut job = Job::training(1_000_000);
    let mut a = job.hold("--nodes 1:3 -n 1 --settle 100ms --preempt-status 75");
    assert_eq!(job.await_running(1), 1);
    let b = job.join("b", "-n 2");
    let step = number_after(&a.expect("checkpointed at step"), "at step");
    a.expect(&format!("starts at step {step}"));
    assert_eq!(job.await_running(2), 3);
    let c = job.join("c", "-n 1");
    assert_eq!(job.await_running(3), 4);

    let address = job.address.unwrap();
    has(
        &output(coordinator(&format!("drain x --address {address}")), 1),
        &["no host \"x\""],
    );
    output(coordinator(&format!("drain B --address {address}")), 0);
    has(&b.finish(0), &["checkpointed", "has been drained"]);
    assert_eq!(job.await_running(4), 2);
    c.signal(Signal::TERM);
    has(&c.finish(75), &["checkpointed", "has been drained"]);
    assert_eq!(job.await_running(5), 1);

    let d = job.join("d", "-n 1");
    assert_eq!(job.await_running(6), 2);
    a.signal(Signal::TERM);
    let logs = [a, d].map(|run| run.finish(75));
    assert!(!logs[0].contains("restart"), "{}", logs[0]);
    let last_step = |log: &String| {
        log.rsplit_once("at step")
            .unwrap()
            .1
            .lines()
            .next()
            .map(str::to_owned)
    };
    assert_eq!(last_step(&logs[0]), last_step(&logs[1]));
}

#[test]
fn a_program_that_ignores_notices_is_neither_killed_for_a_newcomer_nor_run_again() {
    let mut job = Job::of(&format!(
        "ACTOR_SCRIPT='get go; shutdown' {}",
        actor_words()
    ));
    let mut a = job.hold("--nodes 1:2 -n 2 --settle 0 --preempt-grace 1ms");
    job.await_running(1);
    let b = job.join("b", "-n 1");
    a.expect("before any task had passed a sync point");
    job.store().set("go", "").unwrap();
    assert_eq!(a.finish(0).matches("did shutdown").count(), 2);
    assert!(!b.finish(0).contains("joined as"));
}

#[test]
fn a_host_that_has_been_the_cause_twice_or_fails_its_check_is_set_aside() {
    let script = format!("[ $COORDINATOR_HOST = b ] && exit 1; {IDLE}");
    let mut job = Job::of(&script);
    let a = job.hold("--nodes 2 -n 1 --max-restarts 2 --torch");
    let join = format!("--join {} -n 1 --check", job.address.unwrap());
    let mut unfit = job.command("x", &join);
    unfit.args(["echo no GPU; false", "--", "sh", "-c", &script]);
    let unfit = Running::start(unfit);
    job.await_state("x", |state| state == HostState::Unfit);
    let b = job.join("b", "-n 1");
    let mut c = job.join("c", "-n 1 --check true");
    c.expect("is 1/2 after 2");
    job.await_state("x", |state| state == HostState::Unfit);
    has(
        &job.status().to_string(),
        &[
            "failed its check, which exited with code 1: no GPU: x",
            "is set aside: b (the cause of 2 restarts)",
        ],
    );
    job.end();
    has(&a.finish(0), &["the next waits for 1s"]);
    for run in [b, c, unfit] {
        run.finish(0);
    }
}

#[test]
fn ctrl_c_on_the_coordinators_host_ends_every_host_and_its_death_does_too() {
    for (signal, words) in [
        (Signal::INT, "was interrupted"),
        (Signal::KILL, "refuses connections"),
    ] {
        let mut job = Job::of(IDLE);
        let a = job.hold("--nodes 2 -n 1 --max-restarts unlimited");
        let mut b = job.join("b", "-n 1");
        let pid = number_after(&b.expect("is 1/2"), "pid");
        a.signal(signal);
        has(b.finish(1).lines().last().unwrap(), &[words]);
        eventually("its task has ended", || has_ended(pid));
    }
}

#[test]
fn a_coordinator_of_its_own_serves_one_job_after_another_with_torchruns_variables() {
    let (_server, address) = server("--nodes 2");
    let mut job = Job::of(
        "echo $RANK $LOCAL_RANK $GROUP_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE via $MASTER_ADDR:$MASTER_PORT",
    );
    job.address = Some(address);
    for _ in 0..2 {
        let a = job.join("a", "-n 2 --torch");
        job.await_state("a", |state| state == HostState::Waiting);
        let b = job.join("b", "-n 1 --torch");
        let logs = [a, b].map(|run| run.finish(0));
        has(&logs[0], &["] 0 0 0 3 2 via", "] 1 1 0 3 2 via"]);
        has(&logs[1], &["] 2 0 1 3 1 via"]);
        assert!(agreed(&logs, " via 127.0.0.1:").parse::<u16>().unwrap() > 0);
    }
}

#[test]
fn a_task_that_exits_before_joining_fails_the_tasks_that_wait_for_it() {
    let train = example("train");
    let mut job = Job::of(&format!(
        "[ $COORDINATOR_HOST = b ] || exec {} saved",
        train.display()
    ));
    let a = job.hold("--nodes 2 -n 1");
    let b = job.join("b", "-n 1");
    let logs = [a, b].map(|run| run.finish(1));
    has(
        &agreed(&logs, "the job failed: "),
        &["worker:1 (host b) exited with code 0 before joining"],
    );
}

#[test]
fn another_host_takes_the_coordinator_over_from_one_that_is_killed() {
    let mut job = Job::training(300);
    let flags =
        "--nodes 2:3 -n 1 --max-restarts 1 --settle 10m --heartbeat-timeout 2s --state-dir state";
    let mut a = job.hold(flags);
    let b = job.join("b", flags);
    // With the same flags and no --join, it finds the coordinator through the directory.
    let c = Running::start(job.host("c", &format!("--bind 127.0.0.1:0 {flags}")));
    a.expect("[worker:0] step 50");
    a.signal(Signal::KILL);
    let logs = [b, c].map(|run| run.finish(0));
    has(
        &agreed(&logs, "restart 1 of 1, after "),
        &["host a (worker:0) was lost"],
    );
    has(&agreed(&logs, "] finished: "), &["weights [1.98"]);
    assert_eq!(
        logs.concat()
            .matches("has taken the coordinator over")
            .count(),
        1
    );
}

#[test]
fn hosts_pause_their_tasks_through_a_long_outage_and_use_no_restart() {
    let mut server = crate::outliving::Server::start("--nodes 2 --heartbeat-timeout 2s");
    let mut job = Job::training(300);
    job.address = Some(server.address);
    let [mut a, b] = ["a", "b"].map(|name| job.join(name, "-n 1"));
    let pid = number_after(&a.expect("starts at step 0"), "pid");
    server.kill();
    a.expect("tasks are paused");
    eventually("the task has stopped", || is_paused(pid));
    server.start_again();
    let logs = [a, b].map(|run| run.finish(0));
    has(&agreed(&logs, "] finished: "), &["weights [1.98"]);
    assert!(!logs.concat().contains("generation 2"));
}

#[test]
fn a_host_that_comes_back_after_its_job_has_ended_gets_its_status_and_joins_no_other() {
    let (_server, address) = server("--nodes 1:3 --settle 0 --heartbeat-timeout 1s");
    let mut job = Job::of(IDLE);
    job.address = Some(address);
    let mut a = job.join("a", "-n 1");
    a.expect("is 0/1");
    let [b, c] = ["b", "c"].map(|name| job.join(name, "-n 1"));
    for (name, spare) in [("b", &b), ("c", &c)] {
        job.await_state(name, |state| state == HostState::Spare);
        spare.signal(Signal::STOP);
    }
    for name in ["b", "c"] {
        job.await_state(name, |state| state == HostState::Lost);
    }
    job.end();
    a.finish(0);
    b.signal(Signal::CONT);
    assert!(!b.finish(0).contains("this host runs"));

    let mut next = Job::of(IDLE);
    next.address = Some(address);
    let mut d = next.join("d", "-n 1");
    d.expect("is 0/1");
    c.signal(Signal::CONT);
    assert!(!c.finish(0).contains("this host runs"));
    assert_eq!(next.status().hosts.len(), 1);
    next.end();
    d.finish(0);
}

#[test]
fn a_pause_of_every_process_fails_nothing() {
    let mut job = Job::training(300);
    let mut a = job.hold("--nodes 2 -n 1 --heartbeat-timeout 3s");
    let mut b = job.join("b", "-n 1");
    let mut pids = Vec::new();
    for run in [&mut a, &mut b] {
        run.expect("starts at step 0");
        let id = run.child.id();
        let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
        let ids = format!("{id} {children}");
        pids.extend(ids.split_whitespace().map(|id| id.parse::<u32>().unwrap()));
    }
    assert_eq!(pids.len(), 6, "each host has a run, a reaper and a task");
    let signal_all = |which| pids.iter().for_each(|pid| signal(*pid, which));
    signal_all(Signal::STOP);
    thread::sleep(Duration::from_millis(3500));
    signal_all(Signal::CONT);
    let logs = [a, b].map(|run| run.finish(0));
    has(&agreed(&logs, "] finished: "), &["weights [1.98"]);
}

#[test]
fn a_pause_of_the_coordinators_host_is_named_and_counts_against_no_other() {
    let mut job = Job::of(IDLE);
    let mut a = job.hold("--nodes 2 -n 1 --max-restarts 1 --heartbeat-timeout 1s --torch");
    let mut b = job.join("b", "-n 1");
    b.expect("is 1/2 after 0");
    a.signal(Signal::STOP);
    b.expect("tries to join again");
    a.signal(Signal::CONT);
    has(
        &a.expect("restart 1 of 1"),
        &["the coordinator was paused for"],
    );
    b.expect("is 1/2 after 1");
    assert!(job.status().hosts.iter().all(|host| host.failures == 0));
    job.end();
    for run in [a, b] {
        run.finish(0);
    }
}

#[test]
fn sigterm_to_a_host_and_then_to_the_coordinators_is_one_preemption() {
    // With a minimum of 1, the second signal meets a generation that has yet to form.
    for nodes in ["2", "1:2"] {
        let train = example("train");
        let mut job = Job::of(&format!(
            "[ $COORDINATOR_TASKS = 2 ] || {{ echo loading; exec sleep 60; }}; exec {} saved 1000000 5",
            train.display()
        ));
        let mut a = job.hold(&format!(
            "--nodes {nodes} -n 1 --settle 10m --preempt-grace 2s"
        ));
        let b = job.join("b", "-n 1");
        job.await_running(1);
        b.signal(Signal::TERM);
        has(&b.finish(75), &["checkpointed"]);
        match nodes {
            "2" => assert!(!job.status().to_string().contains("preemption")),
            _ => drop(a.expect("loading")),
        }
        a.signal(Signal::TERM);
        a.finish(75);
    }
}

#[test]
fn sigterm_during_a_back_off_keeps_the_crash_and_gives_the_preempt_status() {
    let mut job = Job::of("exit 3");
    let mut a = job.hold("--nodes 1 -n 1 --max-restarts unlimited --preempt-status 75");
    a.expect("the next waits for 2s");
    eventually("the status shows it", || {
        job.status().to_string().contains("backs off")
    });
    a.signal(Signal::TERM);
    has(
        a.finish(75).lines().last().unwrap(),
        &["was preempted", "exited with code 3"],
    );
}

#[test]
fn a_host_that_is_refused_its_name_is_on_record_and_can_be_preempted() {
    let mut job = Job::of(IDLE);
    let _a = job.hold("--nodes 2 -n 1");
    let options = format!("--join {} -n 1 --preempt-status 75", job.address.unwrap());
    let mut twin = Running::start(job.host("a", &options));
    twin.expect("looking for the coordinator at 127.0.0.1");
    twin.expect("already has a host");
    twin.signal(Signal::TERM);
    has(
        &twin.finish(75),
        &["SIGTERM came while this host was trying to join"],
    );
    let history = output(
        coordinator(&format!("history --address {}", job.address.unwrap())),
        0,
    );
    has(&history, &["already has a host"]);
    let mut b = job.join("b", "-n 1 --max-restarts 0 --settle 1s");
    has(&b.expect("is ignored here"), &["--settle"]);
}

#[test]
fn serve_that_is_to_exit_when_done_fails_if_it_is_stopped_sooner() {
    let (server, _) = server("--nodes 2 --exit-when-done");
    server.signal(Signal::TERM);
    has(&server.finish(1), &["before the job had ended"]);
}

#[test]
fn several_of_a_launchers_processes_on_one_host_are_refused_at_once() {
    let mut run = coordinator("run --nodes 2 -n 1 --bind 127.0.0.1:0 true");
    let variables =
        "JOB_ID=7 STEP_ID=0 PROCID=0 LOCALID=0 NTASKS=4 STEP_NUM_TASKS=4 STEP_NUM_NODES=2";
    for (name, value) in variables.split(' ').filter_map(|it| it.split_once('=')) {
        run.env(format!("SLURM_{name}"), value);
    }
    run.env("SLURM_STEP_NODELIST", "localhost");
    has(&output(run, 2), &["--ntasks-per-node 1"]);
}

#[test]
fn a_host_gives_up_after_the_recovery_timeout_and_says_so() {
    let mut server =
        crate::outliving::Server::start("--nodes 1 --heartbeat-timeout 1s --recovery-timeout 2s");
    let mut job = Job::of(IDLE);
    job.address = Some(server.address);
    let mut a = job.join("a", "-n 1");
    let pid = number_after(&a.expect("is 0/1"), "pid");
    server.kill();
    has(
        a.finish(1).lines().last().unwrap(),
        &["did not come back within 2s"],
    );
    eventually("its task has ended", || has_ended(pid));
}

#[test]
fn mistakes_are_refused_at_once() {
    let (_server, address) = server("-n 1");
    for (arguments, status, words) in [
        ("run --nodes 3:2 -n 1 true", 2, "MIN:MAX"),
        ("run --nodes 2 true", 2, "needs -n"),
        (&format!("run --join {address} true"), 2, "needs -n"),
        ("run --nodes 2 -n ps=1,ps=2 true", 2, "is given twice"),
        ("run -n 1 --check true true", 2, "--check needs --nodes"),
        (
            "serve -n 1 --max-restarts 1",
            2,
            "--max-restarts needs --nodes",
        ),
        ("serve --nodes 2 -n 1", 2, "each host's `run`"),
        (
            &format!("run --join {address} -n 1 true"),
            1,
            "without --nodes",
        ),
    ] {
        has(&output(coordinator(arguments), status), &[words]);
    }
}

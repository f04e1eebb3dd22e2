//! What is right and safe with no setting given.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use coordination_service::Code::*;
use coordination_service::{Coordinator, Store, interruptible};
use rustix::process::Signal;

use crate::support::job::*;
use crate::support::process::*;
use crate::support::proxy::Proxy;
use crate::support::*;

fn at_home(home: &str, mut command: Command) -> Command {
    command.env("HOME", home);
    command
}

fn mode(path: &str) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o777
}

#[test]
fn many_processes_make_one_private_token() {
    let home = Scratch::new();
    let key = || at_home(&home.path(""), coordinator("token --viewer-key"));
    let keys = parallel(8, |_| output(key(), 0));
    assert!(keys.iter().all(|key| *key == keys[0]), "{keys:?}");
    let file = home.path(".coordinator-token");
    assert_eq!(mode(&file), 0o600);
    assert_eq!(fs::read_dir(&home.0).unwrap().count(), 1);
    fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
    has(&output(key(), 2), &[&file, "others can use it"]);
}

#[test]
fn one_host_needs_no_home() {
    let serve = coordinator("serve --store-only --bind 127.0.0.1:0");
    let (server, address) = listening(at_home("/proc/none", serve));
    let set = || format!("set k v --address {address}");
    output(at_home("/proc/none", server.client(&set())), 0);
    has(&output(coordinator(&set()), 1), &["not the coordinator's"]);

    // These two need no temporary directory either.
    let run = coordinator(&format!("run -n 1 -- {BINARY} set k v"));
    for mut alone in [run, actor_command("set k; shutdown")] {
        alone.env("TMPDIR", "/proc/none");
        output(at_home("/proc/none", alone), 0);
    }
}

#[test]
fn a_token_reaches_neither_other_users_nor_a_tasks_environment() {
    let scratch = Scratch::new();
    let file = scratch.file("token", "");
    fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
    let made = coordinator("token")
        .stdout(File::create(&file).unwrap())
        .status();
    assert!(made.unwrap().success());
    assert_eq!(mode(&file), 0o600);

    // The second generation finds the file again, though the first has removed it.
    let job = Job::of(&format!(
        r#"env; {BINARY} set k v && rm "$COORDINATOR_TOKEN_FILE" && [ $COORDINATOR_RESTART_COUNT = 1 ]"#
    ));
    for mode in ["", "--nodes 1 --bind 127.0.0.1:0"] {
        let mut run = job.host("a", &format!("-n 1 --max-restarts 1 {mode}"));
        run.env("COORDINATOR_TOKEN", TOKEN);
        let said = output(run, 0);
        has(&said, &["COORDINATOR_TOKEN=\n"]);
        assert!(!said.contains(TOKEN), "{said}");
    }
}

#[test]
fn a_successor_may_add_protection_but_drop_none() {
    let scratch = Scratch::new();
    let usual = || {
        Coordinator::builder()
            .store_only(true)
            .state_dir(scratch.path("state"))
    };
    drop(serve(usual().no_auth(true).tls(false)));
    drop(serve(usual()));
    let start = |builder: coordination_service::CoordinatorBuilder| builder.bind("127.0.0.1:0");
    fails(
        start(usual().no_auth(true)),
        InvalidArgument,
        &["served with a token"],
    );
    fails(
        start(usual().tls(false)),
        InvalidArgument,
        &["TLS beyond loopback"],
    );
    drop(serve(usual().tls(true)));
    fails(start(usual()), InvalidArgument, &["--tls"]);
}

#[test]
fn a_directory_keeps_to_the_keys_that_it_began_with() {
    let scratch = Scratch::new();
    let usual = || {
        Coordinator::builder()
            .store_only(true)
            .state_dir(scratch.path("state"))
    };
    serve(usual().set("rate", "1"))
        .store()
        .set("rate", "5")
        .unwrap();
    drop(serve(usual()));
    fails(
        usual().set("rate", "2").bind("127.0.0.1:0"),
        InvalidArgument,
        &["--set"],
    );
    assert_eq!(
        serve(usual().set("rate", "1"))
            .store()
            .get("rate", LONG)
            .unwrap(),
        b"5"
    );
}

#[test]
fn writes_to_a_removed_directory_are_refused() {
    let scratch = Scratch::new();
    let coordinator = serve(tasks(1).state_dir(scratch.path("state")));
    let store = coordinator.store();
    store.set("a", "1").unwrap();
    fs::remove_dir_all(scratch.path("state")).unwrap();
    fails(store.set("b", "2"), ResourceExhausted, &["removed"]);
    assert_eq!(store.try_get("b"), Ok(None));
}

#[test]
fn a_successor_writes_the_history_that_a_kill_kept_from_the_file() {
    let scratch = Scratch::new();
    let (state, file) = (scratch.path("state"), scratch.path("history"));
    let options = format!("-n 1 --state-dir {state} --history-file {file}");
    let (first, address) = server(&options);
    start_actor(address, 0, "shutdown").finish(0);
    first.signal(Signal::TERM);
    first.finish(0);
    let whole = fs::read_to_string(&file).unwrap();
    assert_eq!(whole.lines().count(), 2, "{whole}");
    fs::write(&file, whole.split_inclusive('\n').next().unwrap()).unwrap();
    let (second, _) = server(&options);
    second.signal(Signal::TERM);
    second.finish(0);
    assert!(fs::read_to_string(&file).unwrap().starts_with(&whole));
}

#[test]
fn a_job_that_stops_part_way_exits_with_75() {
    for is_by_signal in [true, false] {
        let mut job = Job::training(100_000);
        let mut run = job.hold("--nodes 1 -n 2");
        job.await_running(1);
        run.expect("step ");
        match is_by_signal {
            true => run.signal(Signal::TERM),
            false => job.store().preempt().unwrap(),
        }
        has(&run.finish(75), &["the job was preempted"]);
    }
}

#[test]
fn hosts_of_two_jobs_do_not_form_one() {
    let (mut ours, theirs) = (Job::of("exit 0"), Job::of("exit 0 # another"));
    let join = |job: &Job, address, flags| job.host("b", &format!("--join {address} -n 1 {flags}"));
    let first = ours.hold("--nodes 2 -n 1");
    let address = ours.address.unwrap();
    has(
        &output(join(&theirs, address, ""), 2),
        &["another command", "--run-id"],
    );
    output(join(&ours, address, ""), 0);
    first.finish(0);

    let first = ours.hold("--nodes 2 -n 1 --run-id one");
    let address = ours.address.unwrap();
    has(&output(join(&ours, address, ""), 2), &["run id \"\""]);
    output(join(&theirs, address, "--run-id one"), 0);
    first.finish(0);
}

#[test]
fn a_run_id_or_a_directory_is_one_job() {
    let job = Job::of("echo >> ran");
    let (_server, address) = server("--nodes 1 --run-id one");
    let join = format!("--join {address} --run-id one -n 1");
    let holding = "--nodes 1 -n 1 --bind 127.0.0.1:0 --state-dir state";
    for options in [&join, holding] {
        output(job.host("a", options), 0);
        has(&output(job.host("b", options), 0), &["had finished before"]);
    }
    assert_eq!(job.read("ran"), "\n\n");
    let mut another = job.command("a", holding);
    another.arg("true");
    has(&output(another, 2), &["new directory"]);
}

#[test]
fn a_preempted_job_goes_on_in_its_directory() {
    let job = Job::of("[ -e saved ] || { touch saved; exit 75; }; echo resumed");
    let options = "--nodes 1 -n 1 --bind 127.0.0.1:0 --state-dir state";
    output(job.host("a", options), 75);
    let requeued = job.host("a", &format!("{options} --preempt-status 99"));
    has(&output(requeued, 0), &["resumed"]);
}

#[test]
fn a_pop_that_was_cancelled_out_of_reach_loses_no_item() {
    let coordinator = serve(tasks(1));
    let proxy = Proxy::to(coordinator.address());
    let (consumer, producer) = (Store::connect(proxy.address).unwrap(), coordinator.store());
    let (cancel, cancelled) = crossbeam_channel::bounded(1);
    std::thread::scope(|scope| {
        let is_cancelled = move || cancelled.try_recv().is_ok();
        let pop = scope.spawn(|| interruptible(is_cancelled, || consumer.pop("work", LONG)));
        await_parked(&coordinator, 1);
        proxy.silence(true);
        cancel.send(()).unwrap();
        fails(pop.join().unwrap(), Cancelled, &[]);
    });
    producer.push("work", "item").unwrap();
    proxy.silence(false);
    assert_eq!(producer.pop("work", LONG).unwrap(), b"item");
}

#[test]
fn a_barrier_that_was_interrupted_out_of_reach_can_be_passed() {
    let coordinator = serve(tasks(2));
    let proxy = Proxy::to(coordinator.address());
    let agents = join(2, |rank| {
        coordination_service::Agent::builder(proxy.address, rank)
    });
    let (cancel, cancelled) = crossbeam_channel::bounded(1);
    std::thread::scope(|scope| {
        let is_cancelled = move || cancelled.try_recv().is_ok();
        let wait =
            scope.spawn(|| interruptible(is_cancelled, || agents[0].wait_at_barrier("b", LONG)));
        await_parked(&coordinator, 1);
        proxy.silence(true);
        cancel.send(()).unwrap();
        fails(wait.join().unwrap(), Cancelled, &[]);
    });
    proxy.silence(false);
    await_parked(&coordinator, 0);
    assert_eq!(
        parallel(2, |rank| agents[rank].wait_at_barrier("b", LONG)),
        [Ok(()), Ok(())]
    );
}

#[test]
fn a_refused_hand_over_leaves_the_shutdown_its_slot() {
    let limits = coordination_service::Limits::default().calls_in_flight(2);
    let (coordinator, [agent]) = cluster_with(|builder| builder.limits(limits));
    let wait = || agent.store().start_get("absent", LONG);
    let _waits = [wait().unwrap(), wait().unwrap()];
    await_parked(&coordinator, 2);
    fails(agent.hand_over(), FailedPrecondition, &[]);
    fails(wait(), ResourceExhausted, &[]);
    assert_eq!(agent.shutdown(), Ok(()));
}

#[test]
fn a_task_in_shutdown_does_not_put_the_sync_point_off() {
    let (coordinator, [done, working]) = cluster();
    assert_eq!(done.reached_sync_point(100), Ok(false));
    assert_eq!(working.reached_sync_point(3), Ok(false));
    std::thread::scope(|scope| {
        scope.spawn(|| done.shutdown().unwrap());
        await_parked(&coordinator, 1);
        working.notify_preemption().unwrap();
        assert_eq!(working.reached_sync_point(4), Ok(true));
        working.shutdown().unwrap();
    });
}

#[test]
fn a_failed_round_keeps_the_later_ones_in_step() {
    let (_coordinator, agents) = cluster::<2>();
    let sums = parallel(2, |rank| {
        let world = agents[rank].world();
        let sum = |value: i64| {
            world.all_reduce("sum", &[value], coordination_service::Reduction::Sum, LONG)
        };
        match rank {
            0 => drop(fails(sum(1), InvalidArgument, &["worker:1", "too large"])),
            _ => world.fail_round("sum", "too large"),
        }
        sum(20).unwrap()
    });
    assert_eq!(sums, [[40], [40]]);
}

#[test]
fn a_wait_for_a_pending_call_can_time_out_and_leave_it_running() {
    let (_coordinator, [agent]) = cluster();
    let pending = agent.store().start_get("k", LONG).unwrap();
    assert_eq!(pending.wait_timeout(ms(20)), Ok(None));
    agent.store().set("k", "v").unwrap();
    assert_eq!(pending.wait_timeout(LONG), Ok(Some(b"v".to_vec())));
}

#[test]
fn set_reads_no_further_than_the_limit() {
    let (_server, address) = server("--store-only --max-value 1KiB");
    let mut set = coordinator(&format!("set k --address {address}"));
    set.stdin(File::open("/dev/zero").unwrap());
    has(&output(set, 1), &["standard input", "1 KiB", "--max-value"]);
}

#[test]
fn a_helper_that_dies_is_replaced() {
    let job = Job::of("trap '' USR2; sleep 600 & trap 'echo heard' USR2; echo pid $!; wait; wait");
    let mut run = Running::start(job.host("a", "-n 1"));
    let grandchild = number_after(&run.expect("pid"), "pid ");
    let pid = run.child.id();
    let helper = || {
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        let is_helper = |child: &&str| {
            let words = fs::read_to_string(format!("/proc/{child}/cmdline"));
            words.is_ok_and(|words| words.contains("internal-reaper"))
        };
        let found = children.split_whitespace().find(is_helper);
        found.map(|child| child.parse::<u32>().unwrap())
    };
    let first = helper().unwrap();
    signal(first, Signal::KILL);
    eventually("there is another", || {
        helper().is_some_and(|it| it != first)
    });
    // Once it has passed this on, `run` has finished telling the new helper of the tasks.
    run.signal(Signal::USR2);
    run.expect("heard");
    run.signal(Signal::KILL);
    eventually("the task's child has ended", || has_ended(grandchild));
}

#[test]
fn a_reply_too_large_for_memory_is_refused_by_name() {
    let coordinator = serve(tasks(1));
    coordinator.store().set("k", vec![0; 70 << 20]).unwrap();
    let get = format!("get k --address {}", coordinator.address());
    has(
        &output(limited("-d 60000", &get), 1),
        &["no memory for a reply of 70 MiB"],
    );
}

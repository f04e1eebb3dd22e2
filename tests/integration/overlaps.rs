//! Work that must not run in two places at once, and items that must not be lost.

use coordination_service::{Code, Coordinator, Store};
use rustix::process::Signal;

use crate::support::job::*;
use crate::support::process::*;
use crate::support::proxy::Proxy;
use crate::support::*;

fn is_running(pid: u32) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"));
    stat.is_ok_and(|stat| !stat.contains(") T") && !stat.contains(") Z"))
}

#[test]
fn a_half_closed_hosts_tasks_start_elsewhere_only_after_its_lease() {
    let mut job = Job::of(IDLE);
    let _a =
        job.hold("--nodes 2 -n 1 --max-restarts 1 --heartbeat-timeout 4s --reconnect-grace 100ms");
    let proxy = Proxy::to(job.address.unwrap());
    let mut b = job.join_at(proxy.address, "b", "-n 1");
    let pid = number_after(&b.expect("is 1/2"), "pid");
    let mut spare = job.join("c", "-n 1");
    proxy.half_close();
    spare.expect("is 1/2 after 1");
    assert!(!is_running(pid), "two generations run at once");
}

#[test]
fn a_killed_hosts_reaper_spares_the_job_the_wait_for_its_lease() {
    let mut job = Job::of(IDLE);
    let _a =
        job.hold("--nodes 2 -n 1 --max-restarts 1 --heartbeat-timeout 1h --reconnect-grace 100ms");
    let mut b = job.join("b", "-n 1");
    let pid = number_after(&b.expect("is 1/2"), "pid");
    let mut spare = job.join("c", "-n 1");
    b.signal(Signal::KILL);
    spare.expect("is 1/2 after 1");
    assert!(has_ended(pid));
}

#[test]
fn a_successor_grants_no_lock_that_its_predecessors_client_still_trusts() {
    let builder = Coordinator::builder()
        .store_only(true)
        .heartbeat_timeout(ms(2000));
    let first = serve(builder.clone());
    let (address, proxy) = (first.address(), Proxy::to(first.address()));
    let old = Store::connect(proxy.address)
        .unwrap()
        .lock("l", LONG)
        .unwrap();
    proxy.silence(true);
    drop(first);
    let second = builder.bind(address).unwrap();
    let _new = second.store().lock("l", LONG).unwrap();
    fails(old.check(), Code::Aborted, &["was lost"]);
}

#[test]
fn only_a_successor_holds_its_locks_back_and_says_why() {
    let scratch = Scratch::new();
    let options = format!(
        "--store-only --heartbeat-timeout 1h --address-file {}",
        scratch.path("address")
    );
    let lock = |address| coordinator(&format!("lock l --timeout 0 --address {address} -- true"));
    let (first, address) = server(&options);
    output(lock(address), 0);
    drop(first);
    let (_second, address) = server(&options);
    has(
        &output(lock(address), 124),
        &["a new coordinator grants none for 1h"],
    );
}

#[test]
fn a_host_waits_for_its_name_for_as_long_as_its_predecessor_may_last() {
    let mut job = Job::of(IDLE);
    let _a = job.hold("--nodes 2 -n 1 --max-restarts 1 --heartbeat-timeout 16s");
    let mut frozen = job.join("b", "-n 1");
    frozen.expect("is 1/2");
    frozen.signal(Signal::STOP);
    let mut successor = job.join("b", "-n 1");
    successor.expect("is 1/2 after 1");
}

#[test]
fn a_reserved_item_goes_back_unless_it_is_finished() {
    let (hub, [agent]) = cluster();
    let store = hub.store();
    assert!(store.try_reserve("q").unwrap().is_none());
    fails(
        store.reserve("q", ms(1)),
        Code::DeadlineExceeded,
        &["stayed empty"],
    );
    for item in ["a", "b", "c"] {
        store.push("q", item).unwrap();
    }
    drop(store.reserve("q", LONG).unwrap());
    store.reserve("q", LONG).unwrap().finish().unwrap();
    let kept = agent.store().reserve("q", LONG).unwrap();
    assert_eq!(kept.item(), b"c");
    assert_eq!(store.pop("q", LONG).unwrap(), b"a");
    assert_eq!(store.queue_len("q").unwrap(), 0);
    agent.shutdown().unwrap();
    assert_eq!(store.pop("q", LONG).unwrap(), b"c");
    assert!(kept.finish().is_err());
    assert_eq!(store.queue_len("q").unwrap(), 0);
}

#[test]
fn pop_gives_its_item_back_unless_its_command_succeeds() {
    let (_server, address) = server("--store-only");
    let store = Store::connect(address).unwrap();
    let pop = |script: &str| {
        let mut pop = coordinator(&format!("pop q --timeout 1m --address {address} -- sh -c"));
        pop.arg(script);
        pop
    };
    store.push("q", "shard\n").unwrap();
    has(&output(pop("exit 7"), 7), &["at the back of the queue"]);
    // The status 3 is kept for an empty queue.
    output(pop("exit 3"), 1);
    let mut killed = Running::start(pop("sleep 60 & echo child $!; wait"));
    let child = number_after(&killed.expect("child"), "child");
    killed.signal(Signal::KILL);
    assert_eq!(output(pop("cat"), 0), "shard\n");
    eventually("the command has ended", || has_ended(child));

    store.push("q", vec![0; 1 << 20]).unwrap();
    output(pop("true"), 0);
    output(
        coordinator(&format!("pop q --address {address} -- true")),
        3,
    );
}

#[test]
#[cfg(feature = "state-dir")]
fn a_reserved_item_outlives_its_coordinator() {
    let scratch = Scratch::new();
    let options = format!("--store-only --state-dir {}", scratch.path("state"));
    let (first, address) = server(&options);
    let store = Store::connect(address).unwrap();
    let [done, dropped] = ["done", "dropped"].map(|item| {
        store.push("q", item).unwrap();
        store.reserve("q", LONG).unwrap()
    });
    drop(first);
    let _second = listening(coordinator(&format!("serve --bind {address} {options}")));
    assert_eq!(store.queue_len("q").unwrap(), 0);
    done.finish().unwrap();
    drop(dropped);
    assert_eq!(store.pop("q", LONG).unwrap(), b"dropped");
    assert_eq!(store.queue_len("q").unwrap(), 0);
}

#[test]
fn a_worker_is_told_that_the_queue_is_done_only_when_no_item_can_come_back() {
    let (_server, address) = server("--store-only");
    let store = Store::connect(address).unwrap();
    let pop = |script: &str| {
        let mut pop = coordinator(&format!("pop q --address {address} -- sh -c"));
        pop.arg(script);
        Running::start(pop)
    };
    store.push("q", "shard\n").unwrap();
    let mut first = pop("echo began; exec sleep 60");
    first.expect("began");
    assert!(store.try_reserve("q").unwrap().is_none());
    let mut second = pop("cat; exec sleep 60");
    second.expect("waiting for the other workers");
    drop(first);
    second.expect("shard");
    drop(second);
    // A round trip after the death, the coordinator has yet to give the worker up.
    eventually("the item has come back", || {
        store.try_reserve("q").unwrap().is_some()
    });
    pop(&format!(
        "{BINARY} pop q --address {address} -- true; [ $? = 3 ]"
    ))
    .finish(0);
    pop("true").finish(3);
}

#[test]
#[cfg(feature = "state-dir")]
fn a_signal_ends_a_pop_that_cannot_finish_its_item() {
    let scratch = Scratch::new();
    let (hub, address) = server(&format!(
        "--store-only --state-dir {}",
        scratch.path("state")
    ));
    Store::connect(address).unwrap().push("q", "").unwrap();
    let mut pop = coordinator(&format!("pop q --address {address} -- sh -c"));
    pop.arg(format!("kill -KILL {}; echo pid $PPID", hub.child.id()));
    let mut pop = Running::start(pop);
    let guard = number_after(&pop.expect("pid"), "pid");
    eventually("the command has been reaped", || {
        !std::fs::exists(format!("/proc/{guard}")).unwrap()
    });
    pop.signal(Signal::TERM);
    has(&pop.finish(1), &["another worker may get it too"]);
}

#[test]
fn a_killed_runs_successor_holds_its_locks_back() {
    let scratch = Scratch::new();
    let run = |script: &str| {
        let mut run = coordinator("run -n 1 -- sh -c");
        run.arg(script).env("TMPDIR", &scratch.0);
        Running::start(run)
    };
    let lock = format!("{BINARY} lock l --timeout 0 -- echo granted");
    run(&lock).finish(0);
    let mut killed = run(&format!("{lock}; sleep 60"));
    killed.expect("granted");
    drop(killed);
    let mut entries = std::fs::read_dir(&scratch.0).unwrap().flatten();
    let directory = entries.find(|it| it.path().is_dir()).unwrap().path();
    eventually("its helper has left a mark", || {
        directory.join("served/runs").exists()
    });
    has(&run(&lock).finish(1), &["grants none"]);
}

//! A child of `fork` can do no harm with what it inherits, and can make handles of its own.

#![allow(unsafe_code, reason = "there is no safe way to fork")]

use std::fmt::Debug;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use coordination_service::runtime::{Client, Service};
use coordination_service::{Agent, AgentState, Code, Coordinator, Result, Store};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

const LONG: Duration = Duration::from_secs(20);

unsafe extern "C" {
    fn fork() -> i32;
    fn signal(number: i32, handler: usize) -> usize;
    safe fn _exit(code: i32) -> !;
}

/// Rust's handler for stack overflows takes a lock as each thread starts and ends, and a child can inherit that
/// held. The bindings have no such handler, and a program has none if these signals are ignored before `main`.
#[used]
#[unsafe(link_section = ".init_array")]
static WITHOUT_OVERFLOW_HANDLER: extern "C" fn() = {
    extern "C" fn ignore_faults() {
        const IGNORE: usize = 1;
        for fault in [Signal::SEGV, Signal::BUS] {
            // SAFETY: no handler is installed, and a real fault still ends the process.
            unsafe { signal(fault.as_raw(), IGNORE) };
        }
    }
    ignore_faults
};

/// A child would hold the other tests' sockets open, so they take turns.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives a child its copy of `handles`, and returns the parent's once the child has ended well.
fn in_child<T>(handles: T, body: impl FnOnce(T)) -> T {
    // SAFETY: the child runs only `body`, and never returns into the test harness.
    let Some(child) = Pid::from_raw(unsafe { fork() }) else {
        let Err(panic) = catch_unwind(AssertUnwindSafe(|| body(handles))) else {
            _exit(0);
        };
        let _ = writeln!(std::io::stderr(), "{:?}", panic.downcast_ref::<String>());
        _exit(1);
    };
    let began = Instant::now();
    while began.elapsed() < LONG {
        if let Some((_, status)) = waitpid(Some(child), WaitOptions::NOHANG).unwrap() {
            assert_eq!(status.exit_status(), Some(0), "{status:?}");
            return handles;
        }
        thread::sleep(Duration::from_millis(1));
    }
    kill_process(child, Signal::KILL).unwrap();
    panic!("the child hangs");
}

#[track_caller]
fn refused<T: Debug>(outcome: Result<T>) {
    let error = outcome.unwrap_err();
    assert_eq!(error.code(), Code::FailedPrecondition, "{error}");
    assert!(error.message().contains("fork"), "{error}");
}

fn coordinator() -> Coordinator {
    Coordinator::builder().tasks(1).bind("127.0.0.1:0").unwrap()
}

fn await_parked(coordinator: &Coordinator, count: usize) {
    let began = Instant::now();
    while coordinator.status().parked_calls < count {
        assert!(began.elapsed() < LONG);
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_child_neither_trusts_nor_releases_its_parents_lock() {
    let _turn = take_turn();
    let coordinator = coordinator();
    let store = Store::connect(coordinator.address()).unwrap();
    let guard = in_child(store.lock("l", LONG).unwrap(), |guard| {
        refused(guard.check())
    });
    guard.check().unwrap();
    let held = coordinator.store().lock("l", Duration::ZERO).unwrap_err();
    assert_eq!(held.code(), Code::DeadlineExceeded);
}

#[test]
fn inherited_handles_refuse_calls_and_drop_silently() {
    use_and_drop_inherited_handles(false);
}

#[cfg(feature = "tls")]
#[test]
fn inherited_handles_refuse_calls_and_drop_silently_with_tls() {
    use_and_drop_inherited_handles(true);
}

fn use_and_drop_inherited_handles(tls: bool) {
    let _turn = take_turn();
    let token = "0123456789abcdef".repeat(2);
    let coordinator = Coordinator::builder().tasks(1).token(&token).tls(tls);
    let coordinator = coordinator.bind("127.0.0.1:0").unwrap();
    let agent = Agent::builder(coordinator.address(), 0)
        .token(&token)
        .tls(tls);
    let store = Store::builder(coordinator.address()).token(&token).tls(tls);
    let (agent, store) = (agent.connect().unwrap(), store.connect().unwrap());
    let watch = store.watch("k").unwrap();
    let get = agent.store().start_get("k", LONG).unwrap();
    await_parked(&coordinator, 2);
    let (world, section) = (agent.world(), agent.section("s", LONG));

    let handles = (coordinator, agent, store, watch, get, world, section);
    let handles = in_child(handles, |handles| {
        let (coordinator, agent, store, watch, get, world, _) = &handles;
        refused(store.set("k", "child"));
        refused(store.start_get("k", LONG));
        refused(store.watch("k"));
        refused(agent.store().increment("n", 1));
        refused(world.barrier("b", LONG));
        refused(agent.wait_at_barrier("b", LONG));
        refused(agent.task_states());
        refused(agent.notify_preemption());
        refused(agent.reached_sync_point(0));
        refused(agent.report_error(Code::DataLoss, "child"));
        refused(agent.check());
        refused(Err::<(), _>(agent.errors().recv().unwrap()));
        refused(agent.connect());
        refused(agent.reset());
        refused(agent.leave());
        refused(agent.hand_over());
        refused(agent.run(|_| Ok(())));
        refused(agent.shutdown());
        drop(agent.section("s", Duration::ZERO));
        assert_eq!(agent.state(), AgentState::ShutDown);
        assert_eq!((agent.rank(), world.size(), agent.generation()), (0, 1, 1));

        refused(watch.events().recv().unwrap());
        watch.events().recv().unwrap_err();
        get.cancel();
        assert!(get.is_done());
        refused(get.wait());
        refused(get.receiver().recv().unwrap());

        refused(coordinator.wait());
        refused(coordinator.try_wait().unwrap());
        refused(coordinator.report_exit(0, 0, "exited"));
        coordinator.abort("child");
        coordinator.preempt();
        coordinator.stop();
        assert_eq!(coordinator.status().parked_calls, 0);
        coordinator.store().set("fresh", "child").unwrap();
    });

    let (coordinator, agent, store, watch, get, world, _section) = in_child(handles, drop);
    store.set("k", "parent").unwrap();
    assert_eq!(get.wait().unwrap(), b"parent");
    watch.events().recv_timeout(LONG).unwrap().unwrap();
    assert_eq!(coordinator.store().get("fresh", LONG).unwrap(), b"child");
    world.barrier("b", LONG).unwrap();
    assert_eq!(agent.reached_sync_point(0), Ok(false));
    agent.shutdown().and_then(|()| coordinator.wait()).unwrap();
}

#[test]
fn a_child_leaves_a_node_and_its_service_alone() {
    let _turn = take_turn();
    let service = Service::builder(1).bind("127.0.0.1:0").unwrap();
    let node = Client::builder(service.address(), 0).build().unwrap();
    node.connect().unwrap();
    let (node, service) = in_child((node, service), |(node, _service)| {
        refused(node.key_value_set("k", "v"));
    });
    node.shutdown().and_then(|()| service.wait()).unwrap();
}

#[test]
fn a_child_leaves_a_hosted_coordinator_alone() {
    let _turn = take_turn();
    // With no launcher's variables, this is a cluster of one that hosts its own coordinator.
    let agent = in_child(Agent::connect_from_env().unwrap(), drop);
    agent.world().barrier("b", LONG).unwrap();
    agent.shutdown().unwrap();
}

#[test]
fn the_fresh_stores_of_two_children_are_two_clients() {
    let _turn = take_turn();
    let coordinator = coordinator();
    let store = coordinator.store();
    store.set("n", "0").unwrap();
    for sum in 1..=2 {
        in_child((), |()| {
            let fresh = Store::connect(coordinator.address()).unwrap();
            assert_eq!(fresh.increment("n", 1), Ok(sum));
            // Without a goodbye, the coordinator still knows this client when the next one comes.
            std::mem::forget(fresh);
        });
    }
    assert_eq!(store.get("n", LONG).unwrap(), b"2");
}

/// The parent's other threads hold locks and sleep on condvars, and none of them exists in a child.
#[test]
fn a_child_never_waits_for_the_parents_threads() {
    let _turn = take_turn();
    let coordinator = coordinator();
    let agent = Agent::builder(coordinator.address(), 0).connect().unwrap();
    let gets = [(); 48].map(|()| agent.store().start_get("end", Duration::MAX).unwrap());
    await_parked(&coordinator, gets.len());
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for get in &gets {
            scope.spawn(|| get.wait().unwrap());
        }
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                drop(agent.section("busy", LONG));
                let _ = (agent.state(), agent.rank(), agent.incarnation());
                let _ = coordinator.generation();
            }
        });
        // The waiters have time to fall asleep.
        thread::sleep(Duration::from_millis(300));
        let children = catch_unwind(AssertUnwindSafe(|| {
            for _ in 0..20 {
                in_child((), |()| use_old_and_fresh_handles(&coordinator, &agent));
            }
        }));
        is_over.store(true, SeqCst);
        agent.store().set("end", "").unwrap();
        children.unwrap();
    });
    agent.shutdown().unwrap();
}

fn use_old_and_fresh_handles(coordinator: &Coordinator, agent: &Agent) {
    refused(agent.store().set("k", "v"));
    assert_eq!((agent.world_size(), agent.topology()), (1, None));
    let _ = (format!("{agent:?}"), agent.incarnation());
    let _ = (coordinator.generation(), coordinator.status());
    let fresh = coordinator.store();
    fresh.set("k", "v").unwrap();
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| fresh.start_get("k", LONG).unwrap().wait().unwrap());
        }
    });
}

//! Cancels, departures and drops while the coordinator is down, stopped or out of reach.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use coordination_service::Code::*;
use coordination_service::{Agent, AgentState, Store, TaskState, interruptible_scoped};
use rustix::process::Signal;

use crate::support::process::*;
use crate::support::proxy::Proxy;
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Killed,
    Stopped,
    Silent,
}

/// A coordinator of two tasks behind a proxy. Nothing that it or its clients time runs out within a test.
struct Site {
    server: Option<Running>,
    address: SocketAddr,
    proxy: Proxy,
    options: String,
    fault: Fault,
    _directory: Scratch,
}

impl Site {
    fn new(fault: Fault, has_directory: bool) -> Site {
        let directory = Scratch::new();
        let mut options = "--tasks 2 --heartbeat-timeout 10m".to_owned();
        if has_directory {
            options += &format!(" --no-fsync --state-dir {}", directory.path("state"));
        }
        let (server, address) = server(&options);
        Site {
            server: Some(server),
            address,
            proxy: Proxy::to(address),
            options,
            fault,
            _directory: directory,
        }
    }

    fn agents(&self) -> [Agent; 2] {
        let agents = join(2, |rank| Agent::builder(self.proxy.address, rank));
        agents.try_into().unwrap()
    }

    fn direct_store(&self) -> Store {
        Store::connect(self.address).unwrap()
    }

    fn await_parked(&self, count: usize) {
        let store = self.direct_store();
        eventually("the calls are parked", || {
            store.status().unwrap().parked_calls == count
        });
        // The waits reach the disk with this.
        store.set("saved", "").unwrap();
    }

    fn begin_outage(&mut self) {
        match self.fault {
            Fault::Killed => self.server = None,
            Fault::Stopped => self.server.as_ref().unwrap().signal(Signal::STOP),
            Fault::Silent => self.proxy.silence(true),
        }
    }

    /// Ends the outage, and runs `first` before the proxy's clients are back, where that can be arranged.
    fn end_outage(&mut self, first: impl FnOnce(Store)) {
        if self.fault == Fault::Killed {
            let (server, address) = server(&self.options);
            (self.server, self.address) = (Some(server), address);
        } else {
            self.server.as_ref().unwrap().signal(Signal::CONT);
        }
        first(self.direct_store());
        self.proxy.retarget(self.address);
        self.proxy.silence(false);
    }
}

/// Runs `test` on each kind of outage that a job outlives.
fn in_each_outage(test: impl Fn(Site) + Sync) {
    let outages = [
        (Fault::Killed, true),
        (Fault::Stopped, true),
        (Fault::Stopped, false),
        (Fault::Silent, true),
        (Fault::Silent, false),
    ];
    thread::scope(|scope| {
        for (fault, has_directory) in outages {
            let name = format!("{fault:?}, with a directory: {has_directory}");
            let test = &test;
            let run = move || test(Site::new(fault, has_directory));
            let builder = thread::Builder::new().name(name);
            builder.spawn_scoped(scope, run).unwrap();
        }
    });
}

#[track_caller]
fn promptly<T>(action: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    let value = action();
    assert!(began.elapsed() < LONG / 3, "it took {:?}", began.elapsed());
    value
}

#[test]
fn a_cancel_ends_a_pop_and_a_barrier_and_spends_neither() {
    in_each_outage(|mut site| {
        let agents = site.agents();
        let pop = agents[0].store().start_pop("q", 10 * LONG).unwrap();
        let once = agents[0].start_wait_at_barrier("b", 10 * LONG).unwrap();
        site.await_parked(2);
        site.begin_outage();
        pop.cancel();
        once.cancel();
        fails(pop.wait_timeout(LONG / 3), Cancelled, &[]);
        fails(once.wait_timeout(LONG / 3), Cancelled, &[]);
        // This one waits to hear what became of the first.
        let again = promptly(|| agents[0].start_wait_at_barrier("b", LONG).unwrap());
        again.cancel();
        fails(again.wait_timeout(LONG / 3), Cancelled, &[]);

        site.end_outage(|store| store.push("q", "item").unwrap());
        assert_eq!(agents[1].store().pop("q", LONG).unwrap(), b"item");
        parallel(2, |rank| agents[rank].wait_at_barrier("b", LONG).unwrap());
        parallel(2, |rank| agents[rank].shutdown().unwrap());
    });
}

#[test]
fn barriers_that_pass_before_their_cancels_are_heard_count_for_the_next_calls() {
    let coordinator = serve(tasks(2).heartbeat_timeout(10 * LONG));
    let proxy = Proxy::to(coordinator.address());
    let addresses = [proxy.address, coordinator.address()];
    let agents = join(2, |rank| Agent::builder(addresses[rank], rank));
    let waits = [
        agents[0].world().start_barrier("b", LONG).unwrap(),
        agents[0].start_wait_at_barrier("once", LONG).unwrap(),
    ];
    await_parked(&coordinator, 2);
    proxy.silence(true);
    for wait in waits {
        wait.cancel();
        fails(wait.wait_timeout(LONG / 3), Cancelled, &[]);
    }
    agents[1].world().barrier("b", LONG).unwrap();
    agents[1].wait_at_barrier("once", LONG).unwrap();
    proxy.silence(false);

    agents[0].world().barrier("b", LONG).unwrap();
    agents[0].wait_at_barrier("once", LONG).unwrap();
    let spent = agents[0].wait_at_barrier("once", LONG);
    fails(spent, FailedPrecondition, &["already used"]);
    let alone = agents[0].world().barrier("b", ms(20));
    fails(alone, DeadlineExceeded, &["1/2"]);
}

#[test]
fn a_leave_ends_the_agent_and_its_calls_and_is_delivered_later() {
    in_each_outage(|mut site| {
        let [stays, goes] = site.agents();
        let store = goes.store();
        let errors = goes.errors();
        thread::scope(|scope| {
            let get = scope.spawn(|| store.get("never", 10 * LONG));
            site.await_parked(1);
            site.begin_outage();
            promptly(|| goes.leave()).unwrap();
            fails(promptly(|| get.join().unwrap()), Cancelled, &["has left"]);
        });
        assert_eq!(goes.state(), AgentState::ShutDown);
        assert!(errors.try_recv().unwrap_err().is_disconnected());
        fails(store.set("k", "v"), FailedPrecondition, &[]);
        promptly(|| drop((goes, store)));

        site.end_outage(drop);
        eventually("the task has left", || {
            stays.task_states().unwrap()[1].state != TaskState::Connected
        });
        stays.shutdown().unwrap();
    });
}

#[test]
fn a_shutdown_after_a_leave_waits_until_a_cancelled_pops_item_is_back() {
    let mut site = Site::new(Fault::Killed, true);
    let [stays, goes] = site.agents();
    let pop = goes.store().start_pop("q", 10 * LONG).unwrap();
    site.await_parked(1);
    site.begin_outage();
    promptly(|| goes.leave()).unwrap();
    fails(pop.wait_timeout(LONG / 3), Cancelled, &[]);
    let unheard = interruptible_scoped(|| true, || goes.shutdown());
    fails(unheard, Cancelled, &[]);

    site.end_outage(|store| store.push("q", "item").unwrap());
    goes.shutdown().unwrap();
    assert_eq!(stays.store().try_pop("q").unwrap().unwrap(), b"item");
    stays.shutdown().unwrap();
}

#[test]
fn drops_do_not_wait_for_the_coordinator() {
    in_each_outage(|mut site| {
        let [agent, _other] = site.agents();
        let store = Store::connect(site.proxy.address).unwrap();
        let lock = store.lock("l", LONG).unwrap();
        let watch = store.watch("k").unwrap();
        let get = agent.store().start_get("k", 10 * LONG).unwrap();
        site.await_parked(2);
        site.begin_outage();
        promptly(|| drop((lock, watch, store, agent)));
        fails(get.wait_timeout(LONG / 3), Cancelled, &[]);
    });
}

#[test]
fn a_check_that_borrows_ends_a_wait_in_an_outage() {
    let mut site = Site::new(Fault::Stopped, false);
    let store = site.direct_store();
    let stop = AtomicBool::new(false);
    let get = |timeout| interruptible_scoped(|| stop.load(SeqCst), || store.get("k", timeout));
    fails(get(ms(100)), DeadlineExceeded, &[]);
    thread::scope(|scope| {
        let wait = scope.spawn(|| get(LONG));
        site.await_parked(1);
        site.begin_outage();
        stop.store(true, SeqCst);
        fails(promptly(|| wait.join().unwrap()), Cancelled, &[]);
    });
}

#[test]
fn a_check_that_panics_ends_the_wait() {
    let coordinator = serve(tasks(1));
    let store = coordinator.store();
    let wait = move || interruptible_scoped(|| panic!("a bug"), || store.get("k", LONG));
    assert!(promptly(|| thread::spawn(wait).join()).is_err());
}

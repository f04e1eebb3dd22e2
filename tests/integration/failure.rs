//! How tasks and coordinators fail, and what everyone then sees.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Instant;

use coordination_service::Code::*;
use coordination_service::{Agent, AgentState, Error, Store, TaskState, testing};
use crossbeam_channel::unbounded;

use crate::support::proxy::Proxy;
use crate::support::raw::Raw;
use crate::support::*;

#[test]
fn a_report_reaches_everyone_as_data() {
    let (coordinator, [reporter, getter, waiter]) = cluster();
    let (guest, early) = (
        Store::connect(coordinator.address()).unwrap(),
        getter.errors(),
    );
    let guests_get = guest.start_get("later", LONG).unwrap();
    let (get, barrier) = (
        getter.store().start_get("never", LONG).unwrap(),
        waiter.start_wait_at_barrier("b", LONG).unwrap(),
    );
    await_parked(&coordinator, 3);
    reporter.report_error(DataLoss, "disk\x1b full").unwrap();

    let cause = fails(
        reporter.check(),
        DataLoss,
        &["worker:0", "pid", "disk\\u{1b} full"],
    );
    assert_eq!(
        (cause.origin(), cause.is_reported(), cause.root_cause()),
        (Some(reporter.task()), true, Some(&cause))
    );
    assert_eq!(format!("{cause:?}"), cause.to_string());
    let consequences = [
        fails(get.wait(), Internal, &["\"never\""]),
        fails(barrier.wait(), Internal, &["\"b\""]),
        fails(
            waiter.world().barrier("later", LONG),
            FailedPrecondition,
            &[],
        ),
        fails(
            waiter.world().all_gather("later", "", LONG),
            FailedPrecondition,
            &[],
        ),
        fails(getter.store().get("absent", LONG), FailedPrecondition, &[]),
        fails(
            getter.report_error(Internal, "me too"),
            FailedPrecondition,
            &[],
        ),
        early.recv_timeout(LONG).unwrap(),
        root_cause(&waiter),
        coordinator.wait().unwrap_err(),
    ];
    consequences.iter().for_each(|error| {
        assert_eq!(
            (error.root_cause(), error.origin()),
            (Some(&cause), cause.origin())
        )
    });
    assert_eq!(
        [&reporter, &getter, &waiter].map(Agent::state),
        [AgentState::Error; 3]
    );
    getter.store().set("later", "works").unwrap();
    assert_eq!(
        (
            guests_get.wait().unwrap(),
            getter.store().get("later", LONG).unwrap()
        ),
        (b"works".into(), b"works".into())
    );
    let status = &getter.task_states().unwrap()[0];
    assert_eq!(
        (status.state, status.error.as_ref()),
        (TaskState::Error, Some(&cause))
    );
}

#[test]
fn tasks_that_report_at_once_agree_on_one_cause() {
    for _ in 0..20 {
        let (coordinator, agents) = cluster_with::<4>(|builder| builder.reconnect_grace(LONG));
        let causes = parallel(4, |rank| {
            (
                agents[rank].report_error(DataLoss, "mine"),
                root_cause(&agents[rank]),
            )
                .1
        });
        assert_eq!(causes, vec![coordinator.wait().unwrap_err(); 4]);
    }
}

#[test]
fn an_undelivered_report_still_fails_its_own_agent() {
    let coordinator = serve(tasks(1).reconnect_grace(ms(0)));
    let proxy = Proxy::to(coordinator.address());
    let agent = Agent::builder(proxy.address, 0).connect().unwrap();
    proxy.silence(true);
    agent.report_error(DataLoss, "disk full").unwrap();
    assert!(fails(agent.check(), DataLoss, &["disk full"]).is_reported());
}

#[test]
fn a_callback_runs_once_a_failure_and_may_call_the_agent() {
    let coordinator = serve(tasks(1));
    let (own, (sender, calls)) = (
        Arc::new(OnceLock::<std::sync::Weak<Agent>>::new()),
        unbounded(),
    );
    let shared = own.clone();
    let builder = Agent::builder(coordinator.address(), 0).on_error(move |cause: &Error| {
        let agent = shared.get().unwrap().upgrade().unwrap();
        eventually("the report has returned", || {
            agent.store().try_get("reported").unwrap().is_some()
        });
        let rejoined = agent.reset().and_then(|()| agent.connect());
        drop(agent);
        sender.send((cause.code(), rejoined)).unwrap();
    });
    let agent = Arc::new(builder.connect().unwrap());
    own.set(Arc::downgrade(&agent)).unwrap();
    let errors = agent.errors();
    for code in [DataLoss, OutOfRange] {
        agent
            .report_error(code, "again")
            .and_then(|()| agent.store().set("reported", ""))
            .unwrap();
        assert_eq!(calls.recv_timeout(LONG), Ok((code, Ok(()))));
    }
    agent.shutdown().unwrap();
    assert_eq!(
        (
            Vec::from_iter(errors.iter().map(|cause| cause.code())),
            calls.iter().count()
        ),
        (vec![DataLoss, OutOfRange], 0)
    );
}

#[test]
fn a_drop_fails_the_cluster_and_says_which_kind() {
    for (panics, words) in [(false, "without `shutdown`"), (true, "by a panic")] {
        let coordinator = serve(tasks(2));
        let mut agents = join(2, |rank| {
            Agent::builder(coordinator.address(), rank).shutdown_on_drop(panics && rank == 1)
        });
        let dropped = agents.pop().unwrap();
        let (store, world) = (dropped.store(), dropped.world());
        let _ = thread::spawn(move || assert!(!panics, "{dropped:?}")).join();
        assert!(
            !fails::<()>(Err(root_cause(&agents[0])), Aborted, &["worker:1", words]).is_reported()
        );
        fails(store.set("k", "v"), FailedPrecondition, &[]);
        fails(world.barrier("b", LONG), FailedPrecondition, &[]);
    }
}

#[test]
fn run_reports_an_error_or_a_panic() {
    let (_coordinator, [failing, other]) = cluster();
    fails(
        failing.run(|_| Ok(std::fs::read("/no/such/file")?)),
        NotFound,
        &[],
    );
    assert!(
        fails::<()>(
            Err(root_cause(&other)),
            NotFound,
            &["worker:0", "No such file"]
        )
        .is_reported()
    );
    let (_coordinator, [panicking, other]) = cluster();
    assert!(
        catch_unwind(AssertUnwindSafe(
            || panicking.run::<()>(|_| panic!("index {}", 7))
        ))
        .is_err()
    );
    fails::<()>(Err(root_cause(&other)), Aborted, &["panicked: index 7"]);
}

#[test]
#[should_panic(expected = "the real fault")]
fn a_test_cluster_panics_with_the_first_fault() {
    testing::run(3, |agent| {
        assert!(agent.rank() != 2, "the real fault");
        agent.world().barrier("b", LONG).unwrap();
    });
}

/// A task that joins over raw sockets, so that the test decides how its control connection ends.
fn with_raw_task(grace: u64, heartbeat: u64, scenario: impl FnOnce(Raw, &Agent)) {
    let coordinator = serve(
        tasks(2)
            .reconnect_grace(ms(grace))
            .heartbeat_timeout(ms(heartbeat)),
    );
    let agent = Agent::builder(coordinator.address(), 0).build().unwrap();
    thread::scope(|scope| {
        let joining = scope.spawn(|| agent.connect());
        await_parked(&coordinator, 1);
        let control = Raw::welcomed(coordinator.address(), 7, Some(1), None);

        assert_eq!(
            Raw::welcomed(coordinator.address(), 7, Some(1), Some(0)).request(1, &raw::join(), &[])
                [0],
            0x87
        );
        joining.join().unwrap().unwrap();
        scenario(control, &agent);
    });
}

#[test]
fn a_close_fails_after_the_grace() {
    with_raw_task(300, 600_000, |control, agent| {
        let closed = Instant::now();
        drop(control);
        fails::<()>(
            Err(root_cause(agent)),
            Unavailable,
            &["worker:1", "closed its connection"],
        );
        assert!(closed.elapsed() >= ms(300));
    });
}

#[test]
fn a_reset_connection_fails_only_after_the_heartbeat_timeout() {
    with_raw_task(10, 1000, |control, agent| {
        socket2::SockRef::from(&control.0)
            .set_linger(Some(ms(0)))
            .unwrap();
        drop(control);
        fails::<()>(
            Err(root_cause(agent)),
            Unavailable,
            &["worker:1", "no heartbeat"],
        );
    });
}

#[test]
fn a_report_during_anothers_grace_names_that_task_too() {
    with_raw_task(600_000, 600_000, |control, agent| {
        drop(control);
        let status = || agent.store().status().unwrap().to_string();
        eventually("the close is seen", || status().contains("may have died"));
        agent.report_error(Internal, "all-reduce broke").unwrap();
        fails(
            agent.check(),
            Internal,
            &["worker:0", "all-reduce broke", "worker:1"],
        );
    });
}

#[test]
fn a_stopped_coordinator_answers_every_waiter() {
    let (coordinator, [getter, waiter]) = cluster();
    let watch = getter.store().watch("/").unwrap();
    let (get, barrier) = (
        getter.store().start_get("never", LONG).unwrap(),
        waiter.start_wait_at_barrier("b", LONG).unwrap(),
    );
    await_parked(&coordinator, 3);
    coordinator.stop();
    fails(get.wait(), Unavailable, &["stopped"]);
    fails(barrier.wait(), Unavailable, &["stopped"]);
    fails(coordinator.wait(), Unavailable, &["stopped"]);
    assert_eq!(
        Vec::from_iter(watch.events().iter().map(|event| event.unwrap_err().code())),
        [Unavailable]
    );
    assert_eq!(
        getter.reset().map(|()| getter.state()),
        Ok(AgentState::Disconnected)
    );
}

#[test]
fn a_stop_after_a_failure_does_not_replace_the_root_cause() {
    let (coordinator, [reporter, watcher]) = cluster();
    let watch = watcher.store().watch("/").unwrap();
    await_parked(&coordinator, 1);
    reporter.report_error(DataLoss, "disk full").unwrap();
    coordinator.stop();
    let cause = fails(coordinator.wait(), DataLoss, &["disk full"]);
    for outcome in [
        watch.events().recv().unwrap().map(drop),
        watcher.store().set("late", ""),
    ] {
        assert_eq!(
            fails(outcome, Unavailable, &["stopped"]).root_cause(),
            Some(&cause)
        );
    }
}

#[test]
fn a_silent_coordinator_ends_every_call_and_the_agent_lets_go() {
    let coordinator = serve_directly(tasks(1).heartbeat_timeout(ms(1000)));
    let proxy = Proxy::to(coordinator.address());
    let agent = Agent::builder(proxy.address, 0).connect().unwrap();
    let get = agent
        .store()
        .start_get("never", std::time::Duration::MAX)
        .unwrap();
    await_parked(&coordinator, 1);
    proxy.silence(true);
    let cause = fails(
        agent.store().set("k", vec![0; 32 << 20]),
        Unavailable,
        &["silent for 1s"],
    );
    assert_eq!(
        (get.wait().unwrap_err(), agent.check().unwrap_err()),
        (cause.clone(), cause)
    );
    proxy.silence(false);
    eventually("its connections are closed", || {
        status(&coordinator)["connections"] == 2
    });
}

#[test]
fn a_restarted_coordinator_aborts_its_agents() {
    let (old, new) = (serve(tasks(1)), serve(tasks(1)));
    let proxy = Proxy::to(old.address());
    let agent = Agent::builder(proxy.address, 0).connect().unwrap();
    proxy.retarget(new.address());
    proxy.cut_all();
    fails::<()>(Err(root_cause(&agent)), Aborted, &["restarted"]);
    agent
        .reset()
        .and_then(|()| agent.run(|_| Ok(())))
        .and_then(|()| new.wait())
        .unwrap();
}

#[test]
fn an_outcome_decided_before_a_failure_is_still_delivered() {
    let coordinator = serve(tasks(2));
    let proxy = Proxy::to(coordinator.address());
    let mut agents = join(2, |rank| {
        Agent::builder([proxy.address, coordinator.address()][rank], rank)
    });
    let barrier = agents[0].start_wait_at_barrier("b", LONG).unwrap();
    await_parked(&coordinator, 1);
    proxy.silence(true);
    agents.pop().unwrap().wait_at_barrier("b", LONG).unwrap();
    coordinator.wait().unwrap_err();
    proxy.cut_all();
    proxy.silence(false);
    assert_eq!(
        (barrier.wait(), root_cause(&agents[0]).code()),
        (Ok(()), Aborted)
    );
}

#[test]
fn a_task_that_only_noticed_a_peer_closing_is_not_blamed() {
    use coordination_service::ClosingStage::{Failing, Sockets};

    let (coordinator, [culprit, victim]) = cluster();
    assert_eq!(culprit.closing(Sockets, "bad batch"), Ok(None));
    thread::scope(|scope| {
        let waiting = scope.spawn(|| victim.closing(Failing, "broken pipe"));
        await_parked(&coordinator, 1);
        assert_eq!(culprit.closing(Failing, "bad batch"), Ok(None));
        culprit.report_error(DataLoss, "bad batch").unwrap();
        let error = waiting.join().unwrap().unwrap_err();
        assert_eq!(error.origin(), Some(culprit.task()));
    });
}

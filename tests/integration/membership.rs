//! Joining, duplicates, generations and leaving.

use std::net::TcpListener;
use std::thread;

use coordination_service::Code::*;
use coordination_service::{Agent, AgentState, Coordinator, Device, TaskId, TaskState, WatchEvent};

use crate::support::proxy::Proxy;
use crate::support::raw::{Raw, hello, text};
use crate::support::*;

fn unconnected(coordinator: &Served, rank: usize) -> Agent {
    Agent::builder(coordinator.address(), rank)
        .connect_timeout(LONG)
        .build()
        .unwrap()
}

#[test]
fn ranks_follow_job_names_and_then_numbers() {
    let coordinator = serve(Coordinator::builder().job("worker", 11).job("ps", 2));
    let name = |rank: usize| {
        if rank < 2 {
            TaskId::new("ps", rank)
        } else {
            TaskId::new("worker", rank - 2)
        }
    };
    let agents = join(13, |rank| {
        Agent::builder(coordinator.address(), name(rank)).host_name(["a", "b"][rank % 2])
    });
    for (rank, agent) in agents.iter().enumerate() {
        assert_eq!(
            (agent.rank(), agent.world_size(), agent.generation()),
            (rank, 13, 1)
        );
        assert_eq!(
            (agent.local_rank(), agent.host_group().size()),
            (rank / 2, 7 - rank % 2)
        );
        assert_eq!(
            agent.job(agent.task().job()).unwrap().rank(),
            agent.task().index()
        );
        assert!(agent.local_ip().is_loopback());
    }
    assert_eq!(agents[0].world().tasks(), Vec::from_iter((0..13).map(name)));
    let states = agents[0].task_states_of([&name(12), &name(1)]).unwrap();
    assert_eq!(
        Vec::from_iter(states.iter().map(|status| status.task.to_string())),
        ["ps:1", "worker:10"]
    );
    let status = &states[0];
    assert_eq!(
        (status.state, status.incarnation),
        (TaskState::Connected, Some(agents[1].incarnation()))
    );
    assert_eq!(
        (status.host.as_deref(), status.pid, &status.error),
        (Some("b"), Some(std::process::id()), &None)
    );
    assert!(status.since_heartbeat.unwrap() < LONG);
    fails(agents[0].connect(), FailedPrecondition, &["connected"]);
}

#[test]
fn a_connect_that_timed_out_names_the_missing_and_may_try_again() {
    let coordinator = serve(tasks(4));
    let agent = Agent::builder(coordinator.address(), 1)
        .connect_timeout(ms(1000))
        .build()
        .unwrap();
    let error = fails(
        agent.connect(),
        DeadlineExceeded,
        &["1 of 4", "worker:0, 2-3"],
    );
    assert_eq!(
        error.missing(),
        [0, 2, 3].map(|index| TaskId::new("worker", index))
    );
    assert_eq!(agent.state(), AgentState::Disconnected);
    assert_eq!(
        agent.task_states().unwrap()[1].state,
        TaskState::Disconnected
    );
    parallel(4, |rank| {
        if rank == 1 {
            await_parked(&coordinator, 3);
        }
        let other = (rank != 1).then(|| unconnected(&coordinator, rank));
        other.as_ref().unwrap_or(&agent).run(|_| Ok(())).unwrap();
    });
}

#[test]
fn an_agent_waits_for_its_coordinator_and_names_the_stage_if_it_never_comes() {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket
        .bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into())
        .unwrap();
    let listener = TcpListener::from(socket);
    let address = listener.local_addr().unwrap();
    thread::scope(|scope| {
        let patient = scope.spawn(|| Agent::builder(address, 0).connect()?.shutdown());
        fails(
            Agent::builder(address, 0)
                .connect_timeout(ms(200))
                .connect(),
            DeadlineExceeded,
            &["refused"],
        );
        tasks(1).listen(listener).unwrap().wait().unwrap();
        patient.join().unwrap().unwrap();
    });
}

#[test]
fn without_wait_for_all_a_task_runs_at_once_and_its_death_counts() {
    let coordinator = serve(tasks(3).wait_for_all(false));
    let [first, second] = [0, 1].map(|rank| {
        Agent::builder(coordinator.address(), rank)
            .connect()
            .unwrap()
    });
    fails(
        first.wait_at_barrier("b", ms(20)),
        DeadlineExceeded,
        &["worker:2 is not connected"],
    );
    drop(second);
    assert_eq!(root_cause(&first).origin().unwrap().index(), 1);
}

#[test]
fn strangers_to_the_cluster_are_refused_alone() {
    let coordinator = serve(tasks(1).run_id("ours"));
    let address = coordinator.address();
    let member = Agent::builder(address, 0)
        .run_id(" ours\n")
        .connect()
        .unwrap();
    fails(
        Agent::builder(address, 0).run_id("theirs").connect(),
        InvalidArgument,
        &["\"theirs\"", "\"ours\""],
    );
    fails(
        Agent::builder(address, 0).connect(),
        InvalidArgument,
        &["run id"],
    );
    fails(
        Agent::builder(address, 1).run_id("ours").connect(),
        InvalidArgument,
        &["worker:1", "worker=1"],
    );
    fails(
        Agent::builder(address, TaskId::new("ps", 0))
            .run_id("ours")
            .connect(),
        InvalidArgument,
        &["ps:0"],
    );
    fails(
        Agent::builder(address, -1).connect(),
        InvalidArgument,
        &["-1"],
    );
    has(
        &Raw::send(address, &hello([7, 9], 1, None, None)).until_closed(),
        &["7 to 9", "coordinator version 2", "install the same"],
    );
    member.shutdown().and_then(|()| coordinator.wait()).unwrap();
}

#[test]
fn wrong_settings_are_refused() {
    let bind = |builder: coordination_service::CoordinatorBuilder| builder.bind("127.0.0.1:0");
    fails(bind(Coordinator::builder()), InvalidArgument, &["no tasks"]);
    fails(bind(tasks(0)), InvalidArgument, &["zero tasks"]);
    fails(bind(tasks(usize::MAX)), InvalidArgument, &["limit"]);
    fails(bind(tasks(1).tasks(1)), InvalidArgument, &["twice"]);
    fails(bind(tasks(1).job("a b", 1)), InvalidArgument, &["\"a b\""]);
    fails(
        bind(tasks(1).recoverable("ps")),
        InvalidArgument,
        &["\"ps\""],
    );
    fails(
        bind(tasks(1).heartbeat_timeout(ms(0))),
        InvalidArgument,
        &["heartbeat"],
    );
    fails(bind(tasks(1).set("//", "v")), InvalidArgument, &["empty"]);
}

#[test]
fn no_limit_on_any_timeout_is_allowed() {
    let never = std::time::Duration::MAX;
    let coordinator = serve(
        tasks(1)
            .heartbeat_timeout(never)
            .reconnect_grace(never)
            .shutdown_timeout(never)
            .handshake_timeout(never),
    );
    let agent = Agent::builder(coordinator.address(), 0)
        .connect_timeout(never)
        .connect()
        .unwrap();
    let _section = agent.section("s", never);
    agent
        .world()
        .barrier("b", never)
        .and_then(|()| agent.shutdown())
        .unwrap();
}

#[test]
fn the_same_incarnation_may_register_again_but_not_with_another_size() {
    let coordinator = serve(tasks(1));
    let _control = Raw::welcomed(coordinator.address(), 7, Some(0), None);
    let mut call = Raw::welcomed(coordinator.address(), 7, Some(0), Some(0));
    let join = |stated: &[u8]| [&[0x10], &text("h")[..], &[0; 4], stated, &[0xff; 8]].concat();
    let two_workers = [&[1, 0, 0, 0, 1], &text("worker")[..], &[0, 0, 0, 2]].concat();
    has(
        &String::from_utf8_lossy(&call.request(1, &join(&two_workers), &[])),
        &["worker=2", "worker=1"],
    );
    let first = call.request(2, &join(&[0]), &[]);
    assert_eq!(
        (first[0], &first),
        (0x87, &call.request(3, &join(&[0]), &[]))
    );
}

#[test]
fn while_forming_the_newer_process_takes_the_place_and_a_death_only_withdraws() {
    let coordinator = serve(tasks(2));
    let [older, newer, newest, other] = [0, 0, 0, 1].map(|rank| unconnected(&coordinator, rank));
    thread::scope(|scope| {
        let displaced = scope.spawn(|| older.connect());
        await_parked(&coordinator, 1);
        let withdrawn = scope.spawn(|| newer.connect());
        fails(displaced.join().unwrap(), Aborted, &["duplicate"]);
        fails(older.store().set("k", "v"), Aborted, &["duplicate"]);
        newer.shutdown().unwrap();
        fails(withdrawn.join().unwrap(), Cancelled, &[]);
    });
    parallel(2, |rank| [&newest, &other][rank].run(|_| Ok(())).unwrap());
    assert_eq!(newest.generation(), 1);
}

#[test]
fn a_coordinator_that_stops_while_forming_says_who_never_came() {
    let coordinator = serve(tasks(3));
    thread::scope(|scope| {
        let builder = Agent::builder(coordinator.address(), 1).connect_timeout(ms(3000));
        let waiting = scope.spawn(|| builder.connect());
        await_parked(&coordinator, 1);
        fails(
            Agent::builder(coordinator.address(), 0)
                .connect_timeout(ms(200))
                .connect(),
            DeadlineExceeded,
            &[],
        );
        coordinator.stop();
        fails(
            waiting.join().unwrap(),
            Unavailable,
            &["stopped", "lacked worker:2"],
        );
    });
}

#[test]
fn a_live_holder_keeps_its_place() {
    let (coordinator, [holder]) = cluster();
    fails(
        unconnected(&coordinator, 0).connect(),
        Aborted,
        &["worker:0", "alive", &std::process::id().to_string()],
    );
    holder.shutdown().and_then(|()| coordinator.wait()).unwrap();
}

#[test]
fn a_replaced_process_that_wakes_changes_nothing() {
    let coordinator = serve(tasks(2).heartbeat_timeout(ms(1000)));
    let proxy = Proxy::to(coordinator.address());
    let _control = Raw::welcomed(coordinator.address(), 7, Some(0), None);
    let mut old = Raw::welcomed(coordinator.address(), 7, Some(0), Some(0));
    let (other, newcomer) = (
        Agent::builder(proxy.address, 1).build().unwrap(),
        unconnected(&coordinator, 0),
    );

    let write = [&[0x25], &text("keep/n")[..], &1u64.to_be_bytes()].concat();
    thread::scope(|scope| {
        let joining = scope.spawn(|| other.connect());
        assert_eq!(old.request(1, &raw::join(), &[])[0], 0x87);
        let applied = old.request(2, &write, &[]);
        joining.join().unwrap().unwrap();
        // The old process never beats, so it does not answer the newcomer's probe.
        let waiting = scope.spawn(|| newcomer.connect());
        fails::<()>(Err(root_cause(&other)), Aborted, &["worker:0", "restarted"]);
        other.reset().and_then(|()| other.connect()).unwrap();
        waiting.join().unwrap().unwrap();
        let mut woken = Raw::welcomed(coordinator.address(), 7, Some(0), Some(0));
        assert_eq!(
            woken.request(2, &write, &[]),
            applied,
            "a resend gets its kept outcome"
        );
        let refusal = woken.request(3, &write, &[]);
        assert_eq!(refusal[..2], [0x81, Aborted as u8]);
        has(&String::from_utf8_lossy(&refusal), &["restarted"]);
    });
    assert_eq!(
        (
            newcomer.generation(),
            newcomer.store().increment("keep/n", 0).unwrap()
        ),
        (2, 1)
    );
}

#[test]
fn the_next_generation_starts_clean() {
    let (coordinator, agents) = cluster_with::<2>(|builder| builder.set("preset", "p"));
    let (store, operator) = (agents[0].store(), coordinator.store());
    store
        .set_many([("id", "old"), ("keep/step", "7")])
        .and_then(|()| store.push("queue", "item"))
        .unwrap();
    operator.set("config", "c").unwrap();
    let watch = operator.watch("id").unwrap();
    parallel(2, |rank| {
        agents[rank]
            .wait_at_barrier("once", LONG)
            .and_then(|()| agents[rank].enumerate_devices([Device::new(0)], LONG))
            .unwrap()
    });
    fails(agents[0].reset(), FailedPrecondition, &["running"]);
    agents[1].report_error(DataLoss, "again").unwrap();
    fails(coordinator.wait(), DataLoss, &["again"]);

    parallel(2, |rank| {
        let (agent, incarnation) = (&agents[rank], agents[rank].incarnation());
        root_cause(agent);
        agent.reset().unwrap();
        assert_eq!(
            (agent.state(), agent.topology(), agent.check()),
            (AgentState::Disconnected, None, Ok(()))
        );
        assert_ne!(agent.incarnation(), incarnation);
        agent
            .connect()
            .and_then(|()| agent.wait_at_barrier("once", LONG))
            .unwrap();
    });
    let id = agents[1].store().start_get("id", LONG).unwrap();
    await_parked(&coordinator, 2);
    assert_eq!(
        Vec::from_iter(store.list("/").unwrap().into_iter().map(|(key, _)| key)),
        ["config", "keep/step", "preset"]
    );
    assert_eq!(
        (
            store.queue_len("queue").unwrap(),
            agents[0].generation(),
            coordinator.topology()
        ),
        (0, 2, None)
    );
    store.insert("id", "new").unwrap();
    assert_eq!(id.wait().unwrap(), b"new");
    assert_eq!(
        watch.events().iter().nth(1),
        Some(Ok(WatchEvent::Deleted { key: "id".into() }))
    );
    parallel(2, |rank| agents[rank].shutdown().unwrap());
    coordinator.wait().unwrap();
    assert_eq!(
        join(2, |rank| Agent::builder(coordinator.address(), rank))[0].generation(),
        3
    );
}

#[test]
fn a_task_of_an_ended_generation_is_refused() {
    let (coordinator, [old]) = cluster();
    old.report_error(DataLoss, "disk full").unwrap();
    old.store().set("note", "still allowed").unwrap();
    let _new = Agent::builder(coordinator.address(), 0).connect().unwrap();
    assert_eq!(
        fails(old.store().set("k", "v"), Aborted, &["generation 1"])
            .root_cause()
            .unwrap()
            .code(),
        DataLoss
    );
    assert_eq!(coordinator.store().list("/").unwrap(), []);
}

#[test]
fn shutdown_cancels_its_own_calls_and_fails_only_the_barriers_that_need_it() {
    let (coordinator, [early, late, last]) = cluster();
    let (get, errors, store) = (
        early.store().start_get("never", LONG).unwrap(),
        early.errors(),
        early.store(),
    );
    await_parked(&coordinator, 1);
    thread::scope(|scope| {
        let shutdown = scope.spawn(|| early.shutdown());
        fails(get.wait(), Cancelled, &["shutting down"]);
        fails(
            late.wait_at_barrier_among("b", [0, 1], LONG),
            Internal,
            &["worker:0", "shutting down"],
        );
        parallel(2, |rank| {
            [&late, &last][rank]
                .run(|agent| agent.wait_at_barrier_among("c", [1, 2], LONG))
                .unwrap()
        });
        shutdown.join().unwrap().unwrap();
    });
    assert_eq!(
        (early.state(), early.shutdown(), early.check()),
        (AgentState::ShutDown, Ok(()), Ok(()))
    );
    assert!(errors.recv().is_err());
    fails(store.set("k", "v"), FailedPrecondition, &["shut down"]);
    fails(early.connect(), FailedPrecondition, &["shut down"]);
}

#[test]
fn a_shutdown_that_times_out_fails_the_cluster() {
    let (_coordinator, [early, slow]) = cluster_with(|builder| builder.shutdown_timeout(ms(50)));
    assert_eq!(
        fails(early.shutdown(), DeadlineExceeded, &["worker:1", "`leave`"]).missing(),
        [slow.task().clone()]
    );
    assert_eq!(
        (early.state(), root_cause(&slow).code()),
        (AgentState::ShutDown, DeadlineExceeded)
    );
    fails(slow.shutdown(), FailedPrecondition, &["shutdown timed out"]);
    assert_eq!(slow.state(), AgentState::ShutDown);
}

#[test]
fn a_failure_during_shutdown_is_internal() {
    let (coordinator, [early, dying]) = cluster();
    thread::scope(|scope| {
        let shutdown = scope.spawn(|| early.shutdown());
        await_parked(&coordinator, 1);
        drop(dying);
        fails(
            shutdown.join().unwrap(),
            Internal,
            &["in shutdown", "worker:1"],
        );
    });
}

#[test]
fn leaving_is_no_failure_but_ends_the_rounds_that_need_the_task() {
    let (coordinator, [stays, waits, goes]) =
        cluster_with(|builder| builder.shutdown_timeout(ms(0)));
    let open = waits.world().start_barrier("open", LONG).unwrap();
    await_parked(&coordinator, 1);
    goes.leave().unwrap();
    assert!(
        fails(open.wait(), Internal, &["worker:2", "left"])
            .root_cause()
            .is_none()
    );
    fails(stays.world().barrier("open", LONG), Internal, &["left"]);
    fails(stays.wait_at_barrier("later", LONG), Internal, &["left"]);
    parallel(2, |rank| {
        [&stays, &waits][rank]
            .group([0, 1])
            .unwrap()
            .barrier("b", LONG)
            .unwrap()
    });
    stays
        .shutdown()
        .and_then(|()| waits.shutdown())
        .and_then(|()| coordinator.wait())
        .unwrap();
}

#[test]
fn many_coordinators_start_at_once_and_a_port_in_use_is_named() {
    let clusters = parallel(32, |_| cluster::<1>());
    let taken = clusters[0].0.address();
    fails(
        tasks(1).bind(taken),
        Unavailable,
        &[&taken.to_string(), "in use"],
    );
    clusters.iter().for_each(|(coordinator, [agent])| {
        agent.shutdown().and_then(|()| coordinator.wait()).unwrap()
    });
}

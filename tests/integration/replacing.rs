//! Tasks that go, on purpose or not, and the processes that take their places.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use coordination_service::Code::*;
use coordination_service::runtime::{Client, Service};
use coordination_service::{Agent, Device, TaskState};

use crate::support::*;

fn recoverable<const N: usize>() -> (Served, [Agent; N]) {
    cluster_with(|builder| builder.recoverable("worker"))
}

fn replacement(coordinator: &Served, rank: usize) -> Agent {
    Agent::builder(coordinator.address(), rank)
        .connect()
        .unwrap()
}

#[test]
fn after_a_hand_over_rounds_wait_for_the_replacement() {
    let (coordinator, [stays, goes]) = recoverable();
    goes.claim("leader", "old").unwrap();
    let step = stays.world().start_barrier("step", LONG).unwrap();
    await_parked(&coordinator, 1);
    goes.hand_over().unwrap();

    let status = &stays.task_states().unwrap()[1];
    assert_eq!(
        (status.state, &status.error),
        (TaskState::Disconnected, &None)
    );
    assert_eq!(stays.store().try_get("leader"), Ok(None));
    replacement(&coordinator, 1)
        .world()
        .barrier("step", LONG)
        .unwrap();
    assert_eq!(step.wait(), Ok(()));
    assert_eq!(goes.shutdown(), Ok(()));
}

#[test]
fn a_hand_over_is_no_failure_however_soon_the_coordinator_stops() {
    for _ in 0..20 {
        let (coordinator, [_stays, goes]) = recoverable();
        let errors = goes.errors();
        goes.claim("leader", "old").unwrap();
        let watch = coordinator.store().watch("leader").unwrap();
        watch.events().recv().unwrap().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                watch.events().recv().unwrap().unwrap();
                coordinator.stop();
            });
            goes.hand_over().unwrap();
        });
        assert_eq!(errors.try_recv().ok(), None);
    }
}

#[test]
fn a_task_whose_hand_over_was_refused_still_hears_of_a_failure() {
    let (_coordinator, [agent, other]) = cluster();
    fails(agent.hand_over(), FailedPrecondition, &[]);
    other.report_error(DataLoss, "disk full").unwrap();
    assert_eq!(agent.errors().recv_timeout(LONG).unwrap().code(), DataLoss);
}

#[test]
fn a_task_that_cannot_be_replaced_is_told_so_and_goes_on() {
    let (_coordinator, [agent]) = cluster();
    fails(agent.hand_over(), FailedPrecondition, &["--recoverable"]);
    agent.world().barrier("step", LONG).unwrap();
    agent.shutdown().unwrap();
}

#[test]
fn survivors_learn_at_the_same_round_that_a_newcomer_waits() {
    let (coordinator, [a, b, c]) = recoverable();
    drop(c);
    let survivors = [&a, &b];
    let groups = parallel(2, |rank| survivors[rank].live_group(LONG).unwrap());
    let ask = || parallel(2, |rank| groups[rank].has_newcomers("step", LONG).unwrap());
    let newcomer = replacement(&coordinator, 2);
    assert_eq!(ask(), [false, false]);
    thread::scope(|scope| {
        let waiting = scope.spawn(|| newcomer.live_group(LONG).unwrap().size());
        await_parked(&coordinator, 1);
        assert_eq!(ask(), [true, true]);
        parallel(2, |rank| survivors[rank].live_group(LONG).unwrap());
        assert_eq!(waiting.join().unwrap(), 3);
    });
}

#[test]
fn a_replacement_must_bring_the_same_devices() {
    let (coordinator, agents) = recoverable::<2>();
    let devices = |count| (0..count).map(Device::new);
    let topologies = parallel(2, |rank| {
        agents[rank].enumerate_devices(devices(2), LONG).unwrap()
    });
    let [_stays, goes] = agents;
    drop(goes);
    let new = replacement(&coordinator, 1);
    fails(
        new.enumerate_devices(devices(1), LONG),
        Internal,
        &["worker:1", "other devices"],
    );
    assert_eq!(
        new.enumerate_devices(devices(2), LONG).unwrap(),
        topologies[0]
    );
}

#[test]
fn a_replacement_on_another_host_agrees_with_the_survivors() {
    let coordinator = serve(tasks(4).recoverable("worker"));
    let on = |rank: usize, host: &str| Agent::builder(coordinator.address(), rank).host_name(host);
    let mut agents = join(4, |rank| on(rank, ["east", "west"][rank / 2]));
    drop(agents.remove(1));
    agents.insert(1, on(1, "west").connect().unwrap());
    assert_eq!(
        Vec::from_iter(agents.iter().map(Agent::local_rank)),
        [0, 2, 0, 1]
    );
    parallel(4, |rank| {
        agents[rank].host_group().barrier("loaded", LONG).unwrap()
    });
}

fn first_sync_point(agent: &Agent, mut steps: std::ops::Range<u64>) -> Option<u64> {
    steps.find(|step| agent.reached_sync_point(*step).unwrap())
}

#[test]
fn a_replacement_shares_a_sync_point_only_if_nobody_has_passed_it() {
    let (coordinator, [slow, fast]) = recoverable();
    assert_eq!(first_sync_point(&fast, 0..10), None);
    fast.notify_preemption().unwrap();
    assert_eq!(slow.reached_sync_point(0), Ok(false));
    drop(fast);

    let before = replacement(&coordinator, 1);
    assert_eq!(first_sync_point(&before, 1..20), Some(10));
    assert_eq!(first_sync_point(&slow, 1..20), Some(10));
    drop(before);
    let after = replacement(&coordinator, 1);
    assert_eq!(first_sync_point(&after, 1..20), None);
}

#[test]
fn a_replacements_first_step_is_a_sync_point_only_if_it_is_the_others_too() {
    // The steps are 0, 10, 20 and so on, so the point is agreed as 11, and falls on 20.
    for (first_step, expected) in [(20, true), (30, false)] {
        let (coordinator, [survivor, goes]) = recoverable();
        drop(goes);
        assert_eq!(survivor.reached_sync_point(10), Ok(false));
        survivor.notify_preemption().unwrap();
        let new = replacement(&coordinator, 1);
        assert_eq!(survivor.reached_sync_point(20), Ok(true));
        // Its goodbye follows the heartbeat that says where it stopped.
        drop(survivor);
        assert_eq!(new.reached_sync_point(first_step), Ok(expected));
        assert_eq!(new.reached_sync_point(first_step + 10), Ok(false));
    }
}

#[test]
fn a_hand_over_does_not_finish_the_job() {
    let (coordinator, [done, goes]) = recoverable();
    thread::scope(|scope| {
        let shutdown = scope.spawn(|| done.shutdown());
        await_parked(&coordinator, 1);
        goes.hand_over().unwrap();
        assert_eq!(coordinator.try_wait(), None);
        replacement(&coordinator, 1).shutdown().unwrap();
        shutdown.join().unwrap().unwrap();
    });
}

#[test]
fn a_replacement_that_waits_does_not_hide_the_death_from_watchers() {
    let coordinator = serve(tasks(2).recoverable("worker").heartbeat_timeout(LONG * 10));
    let proxy = proxy::Proxy::to(coordinator.address());
    let agents = join(2, |rank| {
        Agent::builder([coordinator.address(), proxy.address][rank], rank)
    });
    let watch = agents[0].watch_tasks().unwrap();
    proxy.silence(true);
    thread::scope(|scope| {
        let joining = scope.spawn(|| replacement(&coordinator, 1));
        await_parked(&coordinator, 2);
        coordinator.report_exit(1, 0, "was killed").unwrap();
        let _new = joining.join().unwrap();
        let states = watch
            .events()
            .iter()
            .skip(2)
            .take(2)
            .map(|status| status.unwrap().state);
        assert_eq!(
            Vec::from_iter(states),
            [TaskState::Error, TaskState::Connected]
        );
    });
    proxy.silence(false);
}

#[test]
fn a_job_whose_last_workers_crash_waits_for_their_replacements() {
    let (coordinator, [a, b, c]) = recoverable();
    a.leave().unwrap();
    drop((b, c));
    assert_eq!(coordinator.try_wait(), None);
    let new = replacement(&coordinator, 1);
    assert_eq!(new.generation(), 1);
    new.shutdown().unwrap();
    assert_eq!(coordinator.wait(), Ok(()));
}

#[test]
fn a_notice_reaches_the_others_however_its_giver_goes() {
    for round in 0..40 {
        let (_coordinator, [stays, goes]) = recoverable();
        if round % 2 == 0 {
            goes.notify_preemption().unwrap();
        } else {
            goes.preemption_flag().store(true, SeqCst);
        }
        match round / 2 % 4 {
            0 => goes.leave().unwrap(),
            1 => goes.hand_over().unwrap(),
            2 => goes.report_error(Aborted, "evicted").unwrap(),
            _ => drop(goes),
        }
        let mut steps = 0..;
        eventually("the notice arrives", || {
            stays.reached_sync_point(steps.next().unwrap()).unwrap()
        });
    }
}

#[test]
fn nothing_waits_for_a_task_that_is_shutting_down() {
    let (coordinator, agents) = cluster::<2>();
    let groups = parallel(2, |rank| agents[rank].live_group(LONG).unwrap());
    let [works, done] = &agents;
    done.claim("leader", "done").unwrap();
    let open = works.world().start_barrier("step", LONG * 10).unwrap();
    await_parked(&coordinator, 1);
    thread::scope(|scope| {
        let shutdown = scope.spawn(|| done.shutdown());
        fails(open.wait(), Internal, &["worker:1", "shutting down"]);
        fails(
            works.wait_at_barrier("later", LONG * 10),
            Internal,
            &["shutting down"],
        );
        fails(
            groups[0].barrier("live", LONG * 10),
            Internal,
            &["worker:1"],
        );
        works.claim("leader", "works").unwrap();
        works.shutdown().unwrap();
        shutdown.join().unwrap().unwrap();
    });
}

#[test]
fn the_node_id_front_still_calls_that_a_timeout() {
    let service = Service::builder(2).bind("127.0.0.1:0").unwrap();
    parallel(2, |node| {
        let client = Client::builder(service.address(), node).build().unwrap();
        client.connect().unwrap();
        if node == 0 {
            fails(
                client.wait_at_barrier("b", LONG * 10),
                DeadlineExceeded,
                &["worker:1", "shutting down"],
            );
        }
        client.shutdown().unwrap();
    });
}

#[test]
fn each_round_has_one_outcome_however_late_a_member_comes() {
    let (_coordinator, [first, late, leaves]) = cluster();
    let round =
        |agent: &Agent, root, timeout| agent.world().broadcast("x", root, Some(b""), timeout);
    let mut outcomes = vec![round(&first, 7, LONG), round(&first, 0, ms(10))];
    leaves.leave().unwrap();
    outcomes.push(round(&first, 0, LONG));
    let codes = outcomes
        .iter()
        .map(|outcome| outcome.as_ref().unwrap_err().code());
    assert_eq!(
        Vec::from_iter(codes),
        [InvalidArgument, DeadlineExceeded, Internal]
    );
    for outcome in outcomes {
        assert_eq!(round(&late, 0, LONG), outcome);
    }
}

#[test]
fn a_round_keeps_its_outcome_after_its_live_group_breaks() {
    let (_coordinator, agents) = recoverable::<3>();
    let groups = parallel(3, |rank| agents[rank].live_group(LONG).unwrap());
    let timeout = groups[0].barrier("step", ms(10));
    agents[2].leave().unwrap();
    assert_eq!(groups[1].barrier("step", LONG), timeout);
    fails(groups[1].barrier("step", LONG), Internal, &["worker:2"]);
}

#[cfg(feature = "cli")]
mod with_processes {
    use rustix::process::Signal;

    use super::*;
    use crate::support::process::*;

    #[test]
    fn an_item_does_not_go_to_a_killed_task() {
        let coordinator = serve(
            tasks(1)
                .recoverable("worker")
                .reconnect_grace(LONG * 10)
                .heartbeat_timeout(LONG * 10),
        );
        let victim = start_actor(coordinator.address(), 0, "pop work");
        eventually("it waits", || {
            coordinator.status().to_string().contains("on the queue")
        });
        victim.signal(Signal::KILL);
        eventually("its connection closes", || {
            coordinator.status().to_string().contains("may have died")
        });
        coordinator.store().push("work", "item").unwrap();
        assert_eq!(
            coordinator.store().try_pop("work").unwrap().unwrap(),
            b"item"
        );
    }

    #[test]
    fn no_deadline_counts_a_pause_of_the_coordinator() {
        let (server, address) = server("--tasks 2 --heartbeat-timeout 10m");
        let agents = join(2, |rank| Agent::builder(address, rank));
        let barrier = agents[0].start_wait_at_barrier("b", ms(3000)).unwrap();
        let get = agents[0].store().start_get("key", ms(3000)).unwrap();
        eventually("both wait", || {
            agents[1].store().status().unwrap().parked_calls == 2
        });
        server.signal(Signal::STOP);
        thread::sleep(ms(3200));
        server.signal(Signal::CONT);
        // The deadlines would fire at the first tick, which this timeout follows.
        agents[1].store().get("absent", ms(1)).unwrap_err();
        agents[1].store().set("key", "value").unwrap();
        agents[1].wait_at_barrier("b", LONG).unwrap();
        assert_eq!(barrier.wait(), Ok(()));
        assert_eq!(get.wait().unwrap(), b"value");
    }

    #[test]
    fn the_rejoin_example_gives_a_newcomer_the_current_state() {
        let coordinator = serve(
            tasks(3)
                .recoverable("worker")
                .reconnect_grace(ms(100))
                .heartbeat_timeout(LONG),
        );
        let program = example("rejoin");
        let start = |rank: usize| {
            let mut command = command(&program, &[]);
            command.env("COORDINATOR_ADDRESS", coordinator.address().to_string());
            command.env("COORDINATOR_TASK", rank.to_string());
            Running::start(command)
        };
        let [mut a, b, mut victim] = [0, 1, 2].map(start);
        victim.expect("in a group of 3");
        victim.signal(Signal::KILL);
        a.expect("in a group of 2");
        // The survivors must not finish while the replacement starts.
        a.signal(Signal::STOP);
        let mut newcomer = start(2);
        eventually("it waits", || {
            coordinator
                .status()
                .to_string()
                .contains("at the live group")
        });
        a.signal(Signal::CONT);

        let joined = newcomer.expect("in a group of 3");
        assert!(number_after(&joined, "from step ") > 0, "{joined}");
        let totals = [a, b, newcomer].map(|worker| number_after(&worker.finish(0), "the total "));
        assert_eq!(totals, [totals[0]; 3]);
        assert!((1000..1500).contains(&totals[0]), "{totals:?}");
    }
}

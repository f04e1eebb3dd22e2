//! Recoverable jobs, claims, sections and preemption.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Barrier, Mutex};

use coordination_service::Code::*;
use coordination_service::{Agent, Device, Reduction, TaskId, TaskState, testing};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::support::*;

fn recoverable<const N: usize>() -> (Served, [Agent; N]) {
    cluster_with(|builder| builder.recoverable("worker"))
}

#[test]
fn a_replacement_takes_over_the_round_but_not_the_claims() {
    let (coordinator, [survivor, victim, other]) = recoverable();
    let changes = survivor.watch_tasks().unwrap();
    let topology = parallel(3, |rank| {
        [&survivor, &victim, &other][rank]
            .enumerate_devices([Device::new(0)], LONG)
            .unwrap()
    });
    victim
        .claim("lock", "mine")
        .and_then(|()| victim.store().set("lock", "still mine"))
        .unwrap();
    victim
        .claim("taken over", "")
        .and_then(|()| survivor.store().set("taken over", ""))
        .unwrap();
    fails(survivor.claim("lock", ""), AlreadyExists, &[]);
    fails(
        Agent::builder(coordinator.address(), 1).connect(),
        Aborted,
        &["alive"],
    );
    // The victim misses one round, and arrives at another before it dies.
    parallel(2, |place| {
        fails(
            [&survivor, &other][place].world().barrier("step", ms(20)),
            DeadlineExceeded,
            &[],
        )
    });
    let _arrived = victim.world().start_barrier("other", LONG).unwrap();
    let open = [&survivor, &other].map(|agent| agent.world().start_barrier("step", LONG).unwrap());
    await_parked(&coordinator, 4);
    let first = victim.incarnation();
    drop(victim);

    let replacement = Agent::builder(coordinator.address(), 1).connect().unwrap();
    replacement.world().barrier("step", LONG).unwrap();
    assert_eq!(
        (open.map(|pending| pending.wait()), replacement.generation()),
        ([Ok(()), Ok(())], 1)
    );
    assert_eq!(
        replacement
            .enumerate_devices([Device::new(0)], LONG)
            .unwrap(),
        topology[0]
    );
    assert_eq!(
        (
            survivor.claim("lock", ""),
            survivor.store().try_get("taken over")
        ),
        (Ok(()), Ok(Some(vec![])))
    );
    let seen = changes
        .events()
        .iter()
        .skip(3)
        .take(2)
        .map(|status| status.map(|status| (status.state, status.incarnation.unwrap())));
    assert_eq!(
        Vec::from_iter(seen),
        [
            Ok((TaskState::Error, first)),
            Ok((TaskState::Connected, replacement.incarnation()))
        ]
    );

    replacement.report_error(DataLoss, "only mine").unwrap();
    fails(replacement.store().set("k", "v"), Aborted, &["only mine"]);
    parallel(2, |place| [&survivor, &other][place].shutdown().unwrap());
    coordinator.wait().unwrap();
}

#[test]
fn a_task_that_dies_in_shutdown_takes_its_deadline_with_it() {
    let coordinator = serve(
        tasks(2)
            .recoverable("worker")
            .wait_for_all(false)
            .shutdown_timeout(ms(1000))
            .reconnect_grace(ms(0)),
    );
    let working = Agent::builder(coordinator.address(), 0).connect().unwrap();
    let control = raw::Raw::welcomed(coordinator.address(), 7, Some(1), None);
    let mut call = raw::Raw::welcomed(coordinator.address(), 7, Some(1), Some(0));
    call.request(1, &raw::join(), &[]);
    std::io::Write::write_all(
        &mut call.0,
        &raw::frame(&[0, 0, 0, 0, 0, 0, 0, 2, 0x11], &[]),
    )
    .unwrap();
    await_parked(&coordinator, 1);
    drop(control);
    fails(
        working.store().get("never", ms(1200)),
        DeadlineExceeded,
        &["never"],
    );
    working.shutdown().unwrap();
}

#[test]
fn only_the_marked_job_is_recoverable() {
    let coordinator = serve(tasks(1).job("ps", 1).recoverable("worker"));
    let mut agents = join(2, |rank| {
        Agent::builder(
            coordinator.address(),
            TaskId::new(["worker", "ps"][rank], 0),
        )
    });
    agents.pop();
    assert_eq!(root_cause(&agents[0]).origin(), Some(&TaskId::new("ps", 0)));
}

#[test]
fn survivors_of_random_deaths_see_the_same_groups_and_outcomes() {
    for seed in 0..15 {
        let (_coordinator, agents) = recoverable::<6>();
        let mut random = SmallRng::seed_from_u64(seed);
        let mut lifetimes = [0, 1, 2, 3, 4, 5].map(|rank| {
            if rank < 3 {
                random.random_range(0..30)
            } else {
                usize::MAX
            }
        });
        lifetimes.shuffle(&mut random);
        let agents = agents.map(|agent| Mutex::new(Some(agent)));
        let histories = parallel(6, |rank| {
            let (agent, mut history) = (agents[rank].lock().unwrap().take().unwrap(), Vec::new());
            loop {
                let group = agent.live_group(LONG).unwrap();
                history.push(format!(
                    "{:?} {:?}",
                    group.tasks(),
                    group.incarnations().unwrap()
                ));
                loop {
                    if history.len() > lifetimes[rank] {
                        return None;
                    }
                    let sum = group.all_reduce("step", &[1], Reduction::Sum, LONG);
                    history.push(format!("{sum:?}"));
                    match sum {
                        Ok(sum) if sum == [3] => return agent.shutdown().map(|()| history).ok(),
                        Ok(sum) => assert_eq!(sum, [group.size() as i64]),
                        lost => {
                            break assert!(
                                fails(lost, Internal, &["live group"]).origin().is_some()
                            );
                        }
                    }
                }
            }
        });
        let histories: Vec<_> = histories.into_iter().flatten().collect();
        assert_eq!(histories, vec![histories[0].clone(); 3], "seed {seed}");
    }
}

#[test]
fn a_task_that_beats_while_stuck_is_named_with_its_section() {
    let (_coordinator, [stuck, waiting]) =
        cluster_with(|builder| builder.heartbeat_timeout(LONG * 10));
    drop(stuck.section("quick", LONG));
    let _outer = stuck.section("step", LONG);
    let status = || waiting.store().status().unwrap().to_string();
    let barrier = waiting.start_wait_at_barrier("b", LONG).unwrap();
    eventually("the barrier is open", || status().contains("barrier"));
    let _inner = stuck.section("all-reduce", ms(100));
    let cause = fails(
        barrier.wait(),
        Internal,
        &["worker:0", "\"all-reduce\"", "100ms"],
    );
    assert_eq!(
        (cause.root_cause().unwrap().code(), cause.origin()),
        (DeadlineExceeded, Some(stuck.task()))
    );
    assert_eq!(&root_cause(&stuck), cause.root_cause().unwrap());
}

#[test]
fn barrier_errors_show_open_sections() {
    let (coordinator, [busy, waiting]) =
        cluster_with(|builder| builder.heartbeat_timeout(ms(2000)));
    let _section = busy.section("loading", LONG);
    eventually("a beat has carried it", || {
        status(&coordinator).to_string().contains("loading")
    });
    fails(
        waiting.wait_at_barrier("b", ms(10)),
        DeadlineExceeded,
        &["in the section \"loading\""],
    );
}

#[test]
fn tasks_at_different_steps_agree_on_each_sync_point() {
    let notice_given = Barrier::new(4);
    let points = testing::run(4, |agent| {
        let mut steps = 0..;
        for step in steps.by_ref().take(10 * agent.rank()) {
            assert!(!agent.reached_sync_point(step)?);
        }
        let mut points = Vec::new();
        for notice in 0..2 {
            notice_given.wait();
            match (notice, agent.rank()) {
                (0, 1) => agent.notify_preemption()?,
                (1, 2) => agent.preemption_flag().store(true, SeqCst),
                _ => {}
            }
            points.extend(steps.find(|step| agent.reached_sync_point(*step).unwrap()));
        }
        Ok(points)
    });
    assert_eq!(points, vec![points[0].clone(); 4]);
    assert!(
        30 <= points[0][0] && points[0][0] < points[0][1],
        "{points:?}"
    );
}

#[test]
fn a_notice_before_the_cluster_forms_is_kept() {
    let coordinator = serve(tasks(2));
    coordinator.preempt();
    let agents = join(2, |rank| Agent::builder(coordinator.address(), rank));
    assert_eq!(
        parallel(2, |rank| agents[rank].reached_sync_point(500)),
        [Ok(true), Ok(true)]
    );
}

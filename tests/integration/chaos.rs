//! Real TCP through a proxy that cuts, delays and splits bytes, with the recorded history checked.
//! Some tests also kill tasks, and check what the survivors see.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use coordination_service::{Agent, Code, Error, Reduction, Result, TaskId, TaskState, WatchEvent};

use crate::support::proxy::Proxy;
use crate::support::*;

fn under_chaos(count: usize, cut_one_in: u32, tls: bool) -> (Served, Proxy, Vec<Agent>) {
    // The grace allows for a starved test machine; a lost resume would still outlast it.
    let coordinator = serve(tasks(count).token(TOKEN).tls(tls).reconnect_grace(ms(5000)));
    let proxy = Proxy::to(coordinator.address());
    proxy.faults.cut_one_in.store(cut_one_in, SeqCst);
    let agents = join(count, |rank| {
        Agent::builder(proxy.address, rank).token(TOKEN).tls(tls)
    });
    (coordinator, proxy, agents)
}

/// A value that the counter had, and the ticks at which the call began and ended.
struct Observation {
    began: u64,
    ended: u64,
    value: i64,
    is_write: bool,
}

#[derive(Default)]
struct History {
    counter: Vec<Observation>,
    popped: Vec<Vec<u8>>,
    sync_points: Vec<u64>,
    rounds: u64,
}

fn live_through_chaos(
    agent: &Agent,
    clock: &AtomicU64,
    arrivals: &AtomicU64,
    proxy: &Proxy,
) -> Result<History> {
    let (store, world, rank, size) = (
        agent.store(),
        agent.world(),
        agent.rank(),
        agent.world_size(),
    );
    let (live, mut history) = (agent.live_group(LONG)?, History::default());
    assert_eq!(live.size(), size);
    loop {
        let (round, own) = (history.rounds, format!("{rank}/{};", history.rounds));
        let _section = agent.section("round", LONG);
        for is_write in [true, false] {
            let began = clock.fetch_add(1, SeqCst);
            let value = match is_write {
                true => store.increment("counter", 1)?,
                false => String::from_utf8_lossy(&store.get("counter", LONG)?)
                    .parse()
                    .unwrap(),
            };
            history.counter.push(Observation {
                began,
                ended: clock.fetch_add(1, SeqCst),
                value,
                is_write,
            });
        }
        store.append(format!("log/{rank}"), &own)?;
        agent.claim(format!("claims/{own}"), "")?;
        assert!(store.compare_and_set(format!("claims/{own}"), Some(b""), "swapped")?);
        store.set_many([
            (format!("pair/{own}/a"), "a"),
            (format!("pair/{own}/b"), "b"),
        ])?;
        assert_eq!(store.delete(format!("pair/{own}"))?, 2);
        store.push("queue", &own)?;
        history.popped.push(store.pop("queue", LONG)?);

        arrivals.fetch_add(1, SeqCst);
        world.barrier("step", LONG)?;
        assert!(
            arrivals.load(SeqCst) >= (round + 1) * size as u64,
            "the barrier let a task through early"
        );
        let gathered = world.all_gather("gather", &own, LONG)?;
        assert!((0..size).all(|rank| gathered[rank] == *format!("{rank}/{round};").as_bytes()));
        let root = round as usize % size;
        assert_eq!(
            world.broadcast("root", root, Some(own.as_bytes()), LONG)?,
            &gathered[root]
        );
        let parts = world
            .gather("root", root, &own, LONG)?
            .map(|parts| Vec::from_iter(parts.iter().map(Vec::from)));
        assert_eq!(
            world.scatter("root", root, parts.as_deref(), LONG)?,
            own.as_bytes()
        );

        if (round, rank) == (1, 5) {
            agent.notify_preemption()?;
        }
        history
            .sync_points
            .extend(agent.reached_sync_point(round)?.then_some(round));
        history.rounds += 1;
        let is_enough = proxy.cuts() >= 1000 && !history.sync_points.is_empty();
        if live.all_reduce("enough", &[i64::from(is_enough)], Reduction::Min, LONG)? == [1] {
            return Ok(history);
        }
    }
}

#[test]
fn sixty_four_tasks_go_through_a_thousand_cuts() {
    go_through_a_thousand_cuts(false);
}

#[cfg(feature = "tls")]
#[test]
fn sixty_four_tasks_go_through_a_thousand_cuts_with_tls() {
    go_through_a_thousand_cuts(true);
}

fn go_through_a_thousand_cuts(tls: bool) {
    let (coordinator, proxy, agents) = under_chaos(64, 14, tls);
    let (clock, arrivals, watch) = (
        AtomicU64::new(0),
        AtomicU64::new(0),
        agents[0].store().watch("counter").unwrap(),
    );
    let histories = parallel(64, |rank| {
        live_through_chaos(&agents[rank], &clock, &arrivals, &proxy).unwrap()
    });
    let (store, rounds) = (coordinator.store(), histories[0].rounds);
    println!("{} cuts in {rounds} rounds", proxy.cuts());

    let observations: Vec<_> = histories
        .iter()
        .flat_map(|history| &history.counter)
        .collect();
    let mut written: Vec<_> = observations
        .iter()
        .filter(|seen| seen.is_write)
        .map(|seen| seen.value)
        .collect();
    written.sort();
    assert_eq!(
        written,
        Vec::from_iter(1..=64 * rounds as i64),
        "a write was lost or doubled"
    );
    for (earlier, later) in observations
        .iter()
        .flat_map(|one| observations.iter().map(move |other| (one, other)))
    {
        let is_in_order = earlier.value + i64::from(later.is_write) <= later.value;
        assert!(
            earlier.ended > later.began || is_in_order,
            "the counter is not linearizable"
        );
    }
    for count in written {
        assert_eq!(
            watch.events().recv_timeout(LONG).unwrap(),
            Ok(WatchEvent::Set {
                key: "counter".into(),
                value: count.to_string().into()
            })
        );
    }
    for (rank, history) in histories.iter().enumerate() {
        let log: String = (0..rounds)
            .map(|round| format!("{rank}/{round};"))
            .collect();
        assert_eq!(
            store.get(format!("log/{rank}"), LONG).unwrap(),
            log.as_bytes()
        );
        assert_eq!(
            (
                history.rounds,
                history.sync_points.len(),
                &history.sync_points
            ),
            (rounds, 1, &histories[0].sync_points)
        );
    }
    let popped = BTreeSet::from_iter(histories.iter().flat_map(|history| &history.popped));
    assert_eq!(
        (popped.len() as u64, store.queue_len("queue").unwrap()),
        (64 * rounds, 0)
    );
    parallel(64, |rank| agents[rank].shutdown().unwrap());
    assert_eq!(
        (coordinator.wait(), store.list("claims")),
        (Ok(()), Ok(vec![]))
    );
}

#[test]
fn sixteen_thousand_increments_count_once_each() {
    let (coordinator, proxy, agents) = under_chaos(16, 100, false);
    parallel(16, |rank| {
        agents[rank]
            .run(|agent| (0..1000).try_for_each(|_| agent.store().increment("n", 1).map(drop)))
            .unwrap()
    });
    assert!(proxy.cuts() > 100);
    assert_eq!(coordinator.store().get("n", LONG).unwrap(), b"16000");
}

/// The ranks that die, each with the round before which it does. Two go together, and one later.
const DEATHS: [(usize, usize); 3] = [(0, 4), (7, 4), (11, 9)];
const ROUNDS: usize = 14;

/// Counts once in each round, and returns every all-gather's outcome: who took part, or why it failed.
fn work_in_live_groups(agent: &Agent, rounds: usize) -> Result<Vec<Result<Vec<u8>>>> {
    let rank = agent.rank();
    agent.claim(format!("claims/{rank:02}"), "")?;
    let mut group = agent.live_group(LONG)?;
    let mut outcomes = Vec::new();
    for _ in 0..rounds {
        agent.store().increment("n", 1)?;
        loop {
            match group.all_gather("ranks", [rank as u8], LONG) {
                Ok(parts) => {
                    outcomes.push(Ok(parts.iter().flatten().copied().collect()));
                    break;
                }
                Err(error) => outcomes.push(Err(error)),
            }
            group = agent.live_group(LONG)?;
        }
    }
    Ok(outcomes)
}

#[test]
fn survivors_of_kills_among_cuts_see_one_history() {
    let coordinator = serve(tasks(12).recoverable("worker").reconnect_grace(ms(5000)));
    let changes = coordinator.store().watch("claims").unwrap();
    let ends = parallel(12, |rank| {
        let proxy = Proxy::to(coordinator.address());
        proxy.faults.cut_one_in.store(14, SeqCst);
        let agent = Agent::builder(proxy.address, rank).connect_timeout(LONG);
        let agent = agent.connect().unwrap();
        let Some((_, round)) = DEATHS.iter().find(|(victim, _)| *victim == rank) else {
            let outcomes = work_in_live_groups(&agent, ROUNDS).unwrap();
            return Some((agent, proxy, outcomes));
        };
        work_in_live_groups(&agent, *round).unwrap();
        // Its connections close and it never comes back, which is all that a kill shows.
        drop(proxy);
        None
    });
    let survivors = Vec::from_iter(ends.into_iter().flatten());
    let cuts: u64 = survivors.iter().map(|(_, proxy, _)| proxy.cuts()).sum();
    assert!(cuts > 20, "only {cuts} cuts");

    let (sentinel, _, history) = &survivors[0];
    for (_, _, outcomes) in &survivors {
        assert_eq!(outcomes, history);
    }
    let alive_in = |round: usize| {
        let has_died = |rank| {
            DEATHS
                .iter()
                .any(|&(victim, at)| victim == rank && at <= round)
        };
        Vec::from_iter((0..12).filter(|rank| !has_died(usize::from(*rank))))
    };
    let expected: Vec<Vec<u8>> = (0..ROUNDS).map(alive_in).collect();
    assert_eq!(Vec::from_iter(history.iter().flatten().cloned()), expected);

    let statuses = sentinel.task_states().unwrap();
    let dead = statuses
        .iter()
        .filter(|task| task.state == TaskState::Error);
    let victims = DEATHS.map(|(victim, _)| victim);
    assert_eq!(Vec::from_iter(dead.map(|task| task.task.index())), victims);
    // The second of two deaths in one round breaks no group, since the next has yet to form.
    let errors: Vec<&Error> = history
        .iter()
        .filter_map(|seen| seen.as_ref().err())
        .collect();
    let blamed = Vec::from_iter(errors.iter().map(|error| error.origin().unwrap().index()));
    assert!(blamed == [0, 11] || blamed == [7, 11], "{errors:?}");
    for (error, victim) in errors.iter().zip(blamed) {
        assert_eq!(error.code(), Code::Internal);
        assert_eq!(error.root_cause(), statuses[victim].error.as_ref());
    }

    let count: usize = expected.iter().map(Vec::len).sum();
    assert_eq!(sentinel.store().increment("n", 0), Ok(count as i64));
    let mut released = Vec::new();
    for _ in 0..12 + victims.len() {
        if let WatchEvent::Deleted { key } = changes.events().recv_timeout(LONG).unwrap().unwrap() {
            released.push(key);
        }
    }
    released.sort();
    assert_eq!(released, victims.map(|rank| format!("claims/{rank:02}")));
    assert_eq!(
        sentinel.store().list("claims").unwrap().len(),
        survivors.len()
    );
    parallel(survivors.len(), |place| {
        let (agent, ..) = &survivors[place];
        agent.shutdown().unwrap();
    });
    assert_eq!(coordinator.wait(), Ok(()));
}

#[cfg(feature = "cli")]
#[test]
fn a_kill_among_cuts_gives_every_survivor_one_root_cause() {
    kill_among_cuts(false);
}

#[cfg(feature = "tls")]
#[cfg(feature = "cli")]
#[test]
fn a_kill_among_cuts_gives_every_survivor_one_root_cause_with_tls() {
    kill_among_cuts(true);
}

#[cfg(feature = "cli")]
fn kill_among_cuts(tls: bool) {
    let coordinator = serve(tasks(13).token(TOKEN).tls(tls).reconnect_grace(ms(5000)));
    let proxy = Proxy::to(coordinator.address());
    proxy.faults.cut_one_in.store(14, SeqCst);
    let mut victim = process::start_actor_with(
        proxy.address,
        12,
        "barrier start; work",
        &process::access(tls),
    );
    let agents = join(12, |rank| {
        Agent::builder(proxy.address, rank).token(TOKEN).tls(tls)
    });
    parallel(12, |rank| {
        agents[rank].world().barrier("start", LONG).unwrap()
    });
    victim.expect("did barrier start");

    let errors = std::thread::scope(|scope| {
        scope.spawn(|| {
            await_parked(&coordinator, 12);
            victim.signal(rustix::process::Signal::KILL);
            proxy.cut_all();
        });
        parallel(12, |rank| {
            let (world, store) = (agents[rank].world(), agents[rank].store());
            match rank % 4 {
                0 => world.barrier("never", LONG).unwrap_err(),
                1 => world.all_gather("parts", "part", LONG).unwrap_err(),
                2 => store.get("absent", LONG).unwrap_err(),
                _ => store.pop("empty", LONG).unwrap_err(),
            }
        })
    });
    let cause = coordinator.wait().unwrap_err();
    assert_eq!(cause.code(), Code::Unavailable);
    assert_eq!(cause.origin(), Some(&TaskId::new("worker", 12)));
    for (agent, error) in agents.iter().zip(errors) {
        assert_eq!(error.code(), Code::Internal, "{error}");
        assert_eq!(error.root_cause(), Some(&cause));
        assert_eq!(root_cause(agent), cause);
    }
}

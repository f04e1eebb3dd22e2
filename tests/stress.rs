//! 256 agents on std threads. It is alone in its process, so that it can count threads and descriptors.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use coordination_service::{Agent, Coordinator, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const TASKS: usize = 256;
const ROUNDS: usize = 10;
const LONG: Duration = Duration::from_secs(60);
const AGENTS_AT: &str = "STRESS_COORDINATOR";

fn work(agent: &Agent) -> Result<()> {
    let (store, rank) = (agent.store(), agent.rank());
    for round in 0..ROUNDS {
        store.insert(format!("{round}/{rank}"), (rank * round).to_string())?;
        let next = (rank + 1) % TASKS;
        assert_eq!(
            store.get(format!("{round}/{next}"), LONG)?,
            (next * round).to_string().as_bytes()
        );
        store.increment("count", 1)?;
        agent.world().barrier("counted", LONG)?;
        assert_eq!(store.increment("count", 0)?, (TASKS * (round + 1)) as i64);
        agent.wait_at_barrier(format!("checked {round}"), LONG)?;
    }
    Ok(())
}

fn run_agents(address: &str, ranks: std::ops::Range<usize>) {
    thread::scope(|scope| {
        ranks.for_each(|rank| {
            drop(scope.spawn(move || {
                Agent::builder(address, rank)
                    .connect()
                    .unwrap()
                    .run(work)
                    .unwrap()
            }))
        })
    });
}

fn threads_and_descriptors() -> [usize; 2] {
    ["task", "fd"].map(|what| fs::read_dir(format!("/proc/self/{what}")).unwrap().count())
}

#[test]
fn many_agents_leave_nothing_behind() {
    // The common default, set here so that every machine tests it. Both ends of 512 connections would
    // not fit, so half of the agents go to a second process.
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: Some(1024),
            ..getrlimit(Resource::Nofile)
        },
    )
    .unwrap();
    let before = threads_and_descriptors();
    if let Ok(address) = env::var(AGENTS_AT) {
        run_agents(&address, TASKS / 2..TASKS);
    } else {
        let coordinator = Coordinator::builder()
            .tasks(TASKS)
            .bind("127.0.0.1:0")
            .unwrap();
        let address = coordinator.address().to_string();
        let mut second = Command::new(env::current_exe().unwrap())
            .env(AGENTS_AT, &address)
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        run_agents(&address, 0..TASKS / 2);
        assert!(second.wait().unwrap().success());
        coordinator.wait().unwrap();
        let status = coordinator.store().status().unwrap().to_json();
        assert!(
            status.contains("\"parked_calls\":0") && status.contains("\"waits\":[]"),
            "{status}"
        );
        assert_eq!(
            coordinator.store().list("/").unwrap().len(),
            TASKS * ROUNDS + 1
        );
    }
    // The kernel lists a thread for a moment after it has been joined.
    let began = Instant::now();
    while threads_and_descriptors() != before && began.elapsed() < Duration::from_secs(5) {
        thread::sleep(Duration::from_millis(5));
    }
    assert_eq!(threads_and_descriptors(), before);
}

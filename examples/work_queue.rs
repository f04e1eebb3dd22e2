//! A recoverable job: four worker processes share 10,000 items while they are killed and replaced.
//!
//! A worker claims an item before it works on it, and a claim ends with its process. Results are
//! appended rather than set, so that an item done twice would show.

use std::collections::HashSet;
use std::process::{self, Child, Command};
use std::time::Duration;
use std::{env, thread};

use coordination_service::{Agent, Code, Coordinator, Error, Result, Store};

const WORKERS: usize = 4;
const ITEMS: i64 = 10_000;
const TIMEOUT: Duration = Duration::from_secs(120);

fn result_of(item: i64) -> String {
    format!("{};", item * item)
}

/// Does an item, unless another worker is doing it or has done it.
fn attempt(agent: &Agent, item: i64) -> Result<()> {
    let store = agent.store();
    let claim = format!("claims/{item}");
    let result = format!("results/{item}");
    match agent.claim(&claim, agent.task().to_string()) {
        Ok(()) => {}
        Err(error) if error.code() == Code::AlreadyExists => return Ok(()),
        Err(error) => return Err(error),
    }
    if store.try_get(&result)?.is_none() {
        // Stands for real work.
        thread::sleep(Duration::from_micros(300));
        store.append(&result, result_of(item))?;
    }
    store.delete(&claim)?;
    Ok(())
}

fn work(agent: &Agent) -> Result<()> {
    let store = agent.store();
    store.set(format!("joined/{}", process::id()), "")?;
    loop {
        let item = store.increment("next", 1)? - 1;
        if item >= ITEMS {
            break;
        }
        attempt(agent, item)?;
    }

    // What is left was taken by a worker that is still busy, or that died.
    loop {
        let results = store.scoped("results").list("/")?;
        let done: HashSet<String> = results.into_iter().map(|(item, _)| item).collect();
        if done.len() == ITEMS as usize {
            break;
        }
        for item in 0..ITEMS {
            if !done.contains(&item.to_string()) {
                attempt(agent, item)?;
            }
        }
        thread::sleep(Duration::from_millis(50));
    }
    store.get("killing-is-over", TIMEOUT)?;
    Ok(())
}

fn start_worker(coordinator: &Coordinator, rank: usize) -> Result<Child> {
    let worker = Command::new(env::current_exe()?)
        .arg("--worker")
        .env_clear()
        .env("COORDINATOR_ADDRESS", coordinator.address().to_string())
        .env("COORDINATOR_TASK", rank.to_string())
        .spawn()?;
    Ok(worker)
}

fn await_joined(store: &Store, worker: &Child) -> Result<()> {
    store.get(format!("joined/{}", worker.id()), TIMEOUT)?;
    Ok(())
}

/// Kills and replaces a random worker for each fortieth of the items, and returns how often.
fn kill_workers(coordinator: &Coordinator, workers: &mut [Child]) -> Result<i64> {
    let store = coordinator.store();
    let mut kills = 0;
    loop {
        let taken = store.increment("next", 0)?;
        if taken >= ITEMS {
            return Ok(kills);
        }
        if taken < kills * ITEMS / 40 {
            thread::sleep(Duration::from_millis(5));
            continue;
        }
        let rank = rand::random_range(0..WORKERS);
        workers[rank].kill()?;
        workers[rank].wait()?;
        workers[rank] = start_worker(coordinator, rank)?;
        await_joined(&store, &workers[rank])?;
        kills += 1;
        println!("worker:{rank} was killed and replaced at item {taken}");
    }
}

fn count_recorded_once(store: &Store) -> Result<i64> {
    let keys = (0..ITEMS).map(|item| format!("results/{item}"));
    let results = store.get_many(keys, Duration::ZERO)?;
    let mut count = 0;
    for (item, result) in (0..ITEMS).zip(results) {
        if result == result_of(item).as_bytes() {
            count += 1;
        }
    }
    Ok(count)
}

fn lead() -> Result<()> {
    let coordinator = Coordinator::builder()
        .tasks(WORKERS)
        .recoverable("worker")
        .reconnect_grace(Duration::from_millis(100))
        .bind("127.0.0.1:0")?;
    let store = coordinator.store();
    let mut workers = Vec::new();
    for rank in 0..WORKERS {
        workers.push(start_worker(&coordinator, rank)?);
    }
    for worker in &workers {
        await_joined(&store, worker)?;
    }

    let kills = kill_workers(&coordinator, &mut workers)?;
    store.set("killing-is-over", "")?;
    coordinator.wait()?;
    for worker in &mut workers {
        worker.wait()?;
    }

    let once = count_recorded_once(&store)?;
    println!("{once} of {ITEMS} items were recorded exactly once, and {kills} workers were killed");
    if once < ITEMS {
        return Err(Error::new(Code::DataLoss, "some items were recorded twice"));
    }
    Ok(())
}

fn main() -> Result<()> {
    if env::args().nth(1).as_deref() == Some("--worker") {
        Agent::connect_from_env()?.run(work)
    } else {
        lead()
    }
}

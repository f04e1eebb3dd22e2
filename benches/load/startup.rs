//! What PyTorch asks of the store as it starts: every rank waits for and reads the same keys.

use std::thread;
use std::time::Duration;

use coordination_service::{Agent, Result, Store};

use crate::generator::{Generator, TASKS_PER_HOST};
use crate::harness::{TIMEOUT, go, moments, now, processor_time, report};
use crate::relayed::{TASKS_PER_RACK, prepare_behind_relays, start, start_for_generator};

/// One in so many of NCCL's ranks sets an id.
const RANKS_PER_ID: usize = 128;
/// As many as a job of 100,000 has. A smaller job's setters share them out.
const IDS: usize = 782;
const ID: [u8; 128] = [7; 128];
const COMMUNICATORS: usize = 3;
/// The ranks come to each communicator over so long.
const SPREAD: Duration = Duration::from_secs(2);
/// gloo reads so many addresses at once.
const GLOO_BATCH: usize = 128;
/// What our PyTorch store puts before each key.
const PREFIX: &str = "torch/init-1/store/keys/k0%2F%2F";

fn ids(communicator: usize, count: usize) -> Vec<String> {
    Vec::from_iter(
        (0..count).map(|id| format!("{PREFIX}cuda%2F%2FUniqueNCCLID:{communicator}:{id}")),
    )
}

fn read_ids(agent: &Agent) -> Result<()> {
    let (store, rank, size) = (agent.store(), agent.rank(), agent.world_size());
    for communicator in 0..COMMUNICATORS {
        thread::sleep(SPREAD.mul_f64((rank * 7919 % size) as f64 / size as f64));
        let keys = ids(communicator, IDS);
        if rank.is_multiple_of(RANKS_PER_ID) {
            let own = keys.iter().skip(rank / RANKS_PER_ID);
            store.set_many(
                own.step_by(size.div_ceil(RANKS_PER_ID))
                    .map(|key| (key, ID)),
            )?;
        }
        assert_eq!(store.get_many(&keys, TIMEOUT)?, [ID; IDS]);
    }
    Ok(())
}

fn read_addresses(agent: &Agent) -> Result<()> {
    let (store, size) = (agent.store(), agent.world_size());
    let keys = Vec::from_iter((0..size).map(|rank| format!("{PREFIX}cpu%2F%2F0%2F{rank}")));
    store.set(&keys[agent.rank()], vec![7; 154 + 8 * size])?;
    for batch in keys.chunks(GLOO_BATCH) {
        assert_eq!(store.get_many(batch, TIMEOUT)?.len(), batch.len());
    }
    Ok(())
}

/// A task's part. Returns the server's processor time, which includes one barrier.
pub fn play(pattern: &str, agent: &Agent, server: u32) -> Result<Vec<f64>> {
    agent.wait_at_barrier("before", TIMEOUT)?;
    let used = || (agent.rank() == 0).then(|| processor_time(server));
    let before = used();
    match pattern {
        "nccl" => read_ids(agent)?,
        _ => read_addresses(agent)?,
    }
    agent.wait_at_barrier("after", TIMEOUT)?;
    Ok(vec![
        before
            .zip(used())
            .map_or(0.0, |(before, after)| after - before),
    ])
}

fn server_time(pattern: &str, tasks: usize, tasks_per_link: usize) -> f64 {
    let server = start(tasks);
    let role = format!("{pattern} {}", server.process.child.id());
    let (_relays, mut processes) = prepare_behind_relays(&server, &role, tasks, tasks_per_link);
    go(&mut processes);
    moments(&mut processes)[0].last
}

pub fn nccl(tasks: usize) {
    let time = server_time("nccl", tasks, TASKS_PER_RACK) / COMMUNICATORS as f64;
    report("nccl-start", tasks, time, "ms");
}

/// Each host has a relay, as under `coordinator torchrun`.
pub fn gloo(tasks: usize) {
    report(
        "gloo-start",
        tasks,
        server_time("gloo", tasks, TASKS_PER_HOST),
        "ms",
    );
}

/// Every rank waits before the first id is set, which is the most that the coordinator can have to hold.
pub fn generated(tasks: usize) {
    let server = start_for_generator(tasks);
    let mut generator = Generator::new(&server.address, tasks, TASKS_PER_RACK);
    generator.join();
    let store = Store::builder(server.address.as_str()).no_auth(true);
    let store = store.connect().unwrap();
    let (began, cpu) = (now(), server.process.cpu());
    for communicator in 0..COMMUNICATORS {
        let keys = ids(communicator, tasks.div_ceil(RANKS_PER_ID));
        generator.start_reads(&keys);
        // The main lanes could overtake the reads, and so cannot show that those have been taken.
        generator.await_bulk_lanes();
        keys.iter().for_each(|key| store.set(key, ID).unwrap());
        generator.await_replies();
    }
    let each = |total: f64| total / COMMUNICATORS as f64;
    report("generated: start-up", tasks, each(now() - began), "ms");
    report(
        "generated: its server time",
        tasks,
        each(server.process.cpu() - cpu),
        "ms",
    );
}

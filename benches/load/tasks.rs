//! What the tasks' processes do. Each task notes some moments, and its process prints them on one line.

use std::io::stdin;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use coordination_service::{Agent, Code, Reduction, Result};

use crate::fork::count_in_child;
use crate::harness::{TIMEOUT, agent, now, processor_time};
use crate::startup;

/// Long enough for 4,000 tasks to arrive before it ends.
pub const BARRIER_TIMEOUT: Duration = Duration::from_secs(1);

fn rounds(count: usize, mut round: impl FnMut(&str) -> Result<()>) -> Result<Vec<f64>> {
    let mut ends = Vec::new();
    for index in 0..=count {
        round(&format!("round{index}"))?;
        ends.push(now());
    }
    Ok(ends)
}

/// Returns the server's processor time for each barrier, and then the times of all that happened.
fn time_server(agent: &Agent, server: u32, began: f64) -> Result<Vec<f64>> {
    let mut stamps = vec![0.0, began, now()];
    let count = (200_000 / agent.world_size()).clamp(20, 2000);
    let used = || (agent.rank() == 0).then(|| processor_time(server));
    agent.wait_at_barrier("warm", TIMEOUT)?;
    let before = used();
    stamps.extend(rounds(count - 1, |name| {
        agent.wait_at_barrier(name, TIMEOUT)
    })?);
    if let Some((before, after)) = before.zip(used()) {
        stamps[0] = (after - before) / count as f64;
    }
    Ok(stamps)
}

fn await_failure(agent: &Agent) -> Vec<f64> {
    let error = agent.wait_at_barrier("never", TIMEOUT).unwrap_err();
    let learnt = now();
    assert_eq!(
        error.origin().map(|task| task.index()),
        Some(agent.world_size() - 1),
        "{error}"
    );
    vec![learnt]
}

fn churn(agent: &Agent, address: &str) -> Result<()> {
    let store = agent.store();
    let _watch = store.watch("counter")?;
    for step in 0.. {
        let _section = agent.section("step", TIMEOUT);
        store.set(format!("data/{}/{}", agent.rank(), step % 8), [0; 4096])?;
        store.increment("counter", 1)?;
        if (step + agent.rank()).is_multiple_of(8) {
            count_in_child(agent, address, step)?;
        }
        store.push("queue", "item")?;
        store.pop("queue", TIMEOUT)?;
        agent.claim(format!("claims/{}/{step}", agent.rank()), "")?;
        agent.wait_at_barrier(format!("once{step}"), TIMEOUT)?;
        agent
            .world()
            .all_reduce("sum", &[1], Reduction::Sum, TIMEOUT)?;
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

fn play(role: &str, agent: &Agent, address: &str, began: f64) -> Result<Vec<f64>> {
    match role
        .split_once(' ')
        .map(|(work, pid)| (work, pid.parse().unwrap()))
    {
        Some(("server-time", server)) => return time_server(agent, server, began),
        Some((pattern, server)) => return startup::play(pattern, agent, server),
        None => {}
    }
    let joined = now();
    let rank = agent.rank();
    let size = agent.world_size();
    let barriers = (32_768 / size).clamp(8, 2000);
    match role {
        "join" => Ok(vec![began, joined]),
        "barrier" => rounds(barriers, |name| agent.wait_at_barrier(name, TIMEOUT)),
        "subset" => rounds(barriers, |name| {
            agent.wait_at_barrier_among(
                format!("{name}/{}", rank % 2),
                (rank % 2..size).step_by(2),
                TIMEOUT,
            )
        }),
        "allgather" => rounds((1024 / size).clamp(3, 100), |name| {
            agent
                .world()
                .all_gather(name, [0; 256], TIMEOUT)
                .map(|values| assert_eq!(values.len(), size))
        }),
        "timeout" => {
            agent.wait_at_barrier("joined", TIMEOUT)?;
            if rank == 0 {
                return Ok(Vec::new());
            }
            let arrived = now();
            let error = agent.wait_at_barrier("short", BARRIER_TIMEOUT).unwrap_err();
            assert_eq!(
                (error.code(), error.missing().len()),
                (Code::DeadlineExceeded, 1),
                "{error}"
            );
            Ok(vec![arrived, now()])
        }
        "scale" => {
            let passed = rounds(19, |name| agent.wait_at_barrier(name, TIMEOUT))?[19];
            agent.shutdown()?;
            Ok(vec![began, joined, passed, now()])
        }
        "survivor" => Ok(await_failure(agent)),
        "stuck" if rank == 7 => Ok(Vec::new()),
        "stuck" => {
            let name = if rank == 9 { "save-6" } else { "save-5" };
            agent.wait_at_barrier(name, TIMEOUT)?;
            Ok(Vec::new())
        }
        "churn" => match churn(agent, address) {
            Err(error) if error.root_cause().is_some() => Ok(vec![now()]),
            outcome => outcome.map(|()| Vec::new()),
        },
        _ => panic!("there is no role {role}"),
    }
}

pub fn run(arguments: &[String]) {
    let [role, addresses, first, end] = arguments else {
        // Under `coordinator run`.
        let agent = Agent::connect_from_env().unwrap();
        if agent.rank() + 1 == agent.world_size() {
            println!("victim {}", std::process::id());
            return thread::sleep(TIMEOUT);
        }
        return println!("learnt {}", await_failure(&agent)[0]);
    };
    let ranks = first.parse::<usize>().unwrap()..end.parse().unwrap();
    // A task that panicked would leave the others at the gate.
    let show = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        show(panic);
        std::process::abort();
    }));
    let gate = &Barrier::new(ranks.len() + 1);
    let addresses = Vec::from_iter(addresses.split(' '));
    let (first, count) = (ranks.start, ranks.len());
    let task = |rank| {
        let address: &str = addresses[(rank - first) * addresses.len() / count];
        gate.wait();
        gate.wait();
        let began = now();
        let outcome = agent(address, rank)
            .connect()
            .and_then(|agent| Ok((play(role, &agent, address, began)?, agent)));
        let done = outcome.unwrap_or_else(|error| {
            eprintln!("task {rank}: {error}");
            std::process::exit(1)
        });
        // Keeps the ending of threads out of the last round.
        gate.wait();
        done
    };
    let done = thread::scope(|scope| {
        let spawn = |rank| {
            thread::Builder::new()
                .stack_size(256 << 10)
                .spawn_scoped(scope, move || task(rank))
                .unwrap()
        };
        let threads = Vec::from_iter(ranks.map(spawn));
        gate.wait();
        println!("ready");
        stdin().lines().next();
        gate.wait();
        gate.wait();
        // The other processes may still be in their last round.
        thread::sleep(Duration::from_millis(if role == "churn" { 0 } else { 300 }));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
    });
    let line = |stamps: &[f64]| Vec::from_iter(stamps.iter().map(f64::to_string)).join(" ");
    println!(
        "{}",
        Vec::from_iter(done.iter().map(|(stamps, _)| line(stamps))).join(";")
    );
    // The agents stay connected until the parent has gone.
    stdin().lines().next();
    std::process::exit(0);
}

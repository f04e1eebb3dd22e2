//! Data-parallel gradient descent that survives preemption and restarts, bit for bit.
//!
//!     coordinator run -n 4 --max-restarts 2 -- train DIRECTORY [STEPS [MILLISECONDS_A_STEP]]
//!
//! SIGTERM to any one process makes all checkpoint in DIRECTORY at the same step, and exit. The
//! exit status is then 0, or what `TRAIN_PREEMPT_STATUS` says, so that a scheduler brings the job back.

use std::io::ErrorKind;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, fs, process, thread};

use coordination_service::{Agent, Code, Error, Reduction, Result};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use signal_hook::consts::SIGTERM;
use signal_hook::flag;

const TRUE_WEIGHTS: Weights = [2.0, -3.0, 0.5, 1.25];
const SAMPLES: usize = 1024;
const LEARNING_RATE: f64 = 0.05;
const CHECKPOINT_INTERVAL: u64 = 50;
const TIMEOUT: Duration = Duration::from_secs(60);

type Weights = [f64; 4];

fn dot(left: &Weights, right: &Weights) -> f64 {
    left.iter()
        .zip(right)
        .map(|(left, right)| left * right)
        .sum()
}

/// Every task makes the same noisy samples, and keeps its share.
fn shard(rank: usize, size: usize) -> Vec<(Weights, f64)> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(7);
    let mut samples = Vec::new();
    for index in 0..SAMPLES {
        let inputs: Weights = std::array::from_fn(|_| random.random_range(-1.0..1.0));
        let target = dot(&inputs, &TRUE_WEIGHTS) + random.random_range(-0.1..0.1);
        if index % size == rank {
            samples.push((inputs, target));
        }
    }
    samples
}

/// The gradient of the squared error, summed over this task's samples.
fn own_gradient(samples: &[(Weights, f64)], weights: &Weights) -> Weights {
    let mut gradient = [0.0; 4];
    for (inputs, target) in samples {
        let residual = dot(inputs, weights) - target;
        for (sum, input) in gradient.iter_mut().zip(inputs) {
            *sum += residual * input;
        }
    }
    gradient
}

/// The next step and the weights, as eight bytes each. The rename keeps a kill from leaving half of them.
fn save(path: &Path, step: u64, weights: &Weights) -> Result<()> {
    let mut bytes = step.to_be_bytes().to_vec();
    for weight in weights {
        bytes.extend(weight.to_be_bytes());
    }
    let temporary = path.with_extension("new");
    fs::write(&temporary, bytes)?;
    fs::rename(&temporary, path)?;
    Ok(())
}

/// After a crash the tasks' checkpoints may differ in age, so all start from rank 0's.
fn restore(agent: &Agent, path: &Path) -> Result<(u64, Weights)> {
    let own = match fs::read(path) {
        Ok(bytes) => bytes,
        // Step 0, and weights of 0.
        Err(error) if error.kind() == ErrorKind::NotFound => vec![0; 40],
        Err(error) => return Err(error.into()),
    };
    let bytes = agent
        .world()
        .broadcast("checkpoint", 0, Some(&own), TIMEOUT)?;
    let (&[step, a, b, c, d], []) = bytes.as_chunks() else {
        return Err(Error::new(Code::DataLoss, "rank 0's checkpoint is damaged"));
    };
    let weights = [a, b, c, d].map(f64::from_be_bytes);
    Ok((u64::from_be_bytes(step), weights))
}

enum Ending {
    Finished,
    Preempted,
}

fn train(agent: &Agent, directory: &Path, steps: u64, pace: Duration) -> Result<Ending> {
    fs::create_dir_all(directory)?;
    let path = directory.join(format!("rank-{}", agent.rank()));
    let world = agent.world();
    let samples = shard(agent.rank(), agent.world_size());
    let (first_step, mut weights) = restore(agent, &path)?;
    println!("pid {} starts at step {first_step}", process::id());

    for step in first_step..steps {
        if agent.reached_sync_point(step)? {
            save(&path, step, &weights)?;
            println!("preempted: checkpointed at step {step}");
            return Ok(Ending::Preempted);
        }
        if step % CHECKPOINT_INTERVAL == 0 {
            save(&path, step, &weights)?;
            println!("step {step}");
        }
        let section = agent.section("gradient", Duration::from_secs(30) + pace);
        let gradient = own_gradient(&samples, &weights);
        // Stands for the time that a real model would take.
        thread::sleep(pace);
        drop(section);
        let gradient = world.all_reduce("gradient", &gradient, Reduction::Sum, TIMEOUT + pace)?;
        for (weight, sum) in weights.iter_mut().zip(gradient) {
            *weight -= LEARNING_RATE * sum / SAMPLES as f64;
        }
    }
    let bits = weights.map(f64::to_bits);
    println!("finished: weights {weights:.3?}, bits {bits:016x?}");
    Ok(Ending::Finished)
}

fn usage() -> Error {
    let usage = "usage: train DIRECTORY [STEPS [MILLISECONDS_A_STEP]]";
    Error::new(Code::InvalidArgument, usage)
}

fn number_argument(place: usize, default: u64) -> Result<u64> {
    match env::args().nth(place) {
        Some(text) => text.trim().parse().map_err(|_| usage()),
        None => Ok(default),
    }
}

fn preempt_status() -> Result<u8> {
    let Ok(text) = env::var("TRAIN_PREEMPT_STATUS") else {
        return Ok(0);
    };
    let fault = "TRAIN_PREEMPT_STATUS is not a number from 0 to 255";
    text.trim()
        .parse()
        .map_err(|_| Error::new(Code::InvalidArgument, fault))
}

pub fn main() -> Result<ExitCode> {
    env_logger::init();
    let directory = env::args_os().nth(1).ok_or_else(usage)?;
    let steps = number_argument(2, 500)?;
    let pace = Duration::from_millis(number_argument(3, 10)?);
    let preempt_status = preempt_status()?;

    let agent = Agent::builder_from_env()?.build()?;
    flag::register(SIGTERM, agent.preemption_flag())?;
    // Until the job has formed there is nothing to save, and it may never form.
    let may_exit_at_once = Arc::new(AtomicBool::new(preempt_status != 0));
    flag::register_conditional_shutdown(SIGTERM, preempt_status.into(), may_exit_at_once.clone())?;
    agent.connect()?;
    may_exit_at_once.store(false, Ordering::SeqCst);

    match agent.run(|agent| train(agent, directory.as_ref(), steps, pace))? {
        Ending::Finished => Ok(ExitCode::SUCCESS),
        Ending::Preempted => Ok(preempt_status.into()),
    }
}

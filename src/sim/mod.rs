//! The production rules under seeded crashes, restarts, cuts, delays and pauses.
//!
//! The `world` runs simulated processes, whose requests come from the `workload`. The `checker` gives
//! each input to the rules and to the reference `model`, and the two must agree exactly. The `history`
//! checks the promises again from what clients see, which guards against a fault that both share.
//! A third of the seeds have a `disk`, and their coordinator crashes.
//! A quarter have relays, which run the real router.
//! Jobs across `hosts` have a world of their own, and so have `hangs`.
//!
//! `SIMULATION_SEEDS=7..8 cargo test --lib the_promises` replays one run exactly.
//! `SIMULATION_STEP=3` takes every third seed, and those from 2 on all have crashes.
//! Every fourth from 3 on has relays.
//! `SIMULATION_TRACE=1` prints each of its steps.

mod checker;
mod coverage;
mod disk;
mod hangs;
mod history;
mod holder;
mod hosts;
mod model;
mod outcome;
mod process;
mod router;
mod scenarios;
mod sync_points;
mod workload;
mod world;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use self::coverage::Coverage;
use self::world::World;
use crate::cluster::layout::Layout;
use crate::cluster::task::TaskId;
use crate::limits::Limits;
use crate::protocol::Hello;
use crate::state::{ClientId, Config};

type Random = rand::rngs::Xoshiro256PlusPlus;

const DEFAULT_SEEDS: Range<u64> = 0..200;
const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(1600);
const INCARNATION: u64 = 1;
const RUN_ID: &str = "run";

/// The promises of docs/guarantees.md, by their numbers there.
#[derive(Clone, Copy, Debug)]
enum Promise {
    OneOutcome = 1,
    Rounds = 2,
    Store = 3,
    Liveness = 4,
    RootCause = 5,
    Fencing = 6,
    NothingLeft = 7,
    SyncPoints = 8,
    Locks = 9,
    Hosts = 10,
    Recovery = 11,
}

/// Like `assert!`, and names the promise that is broken.
macro_rules! ensure {
    ($promise:expr, $holds:expr, $($message:tt)+) => {
        assert!($holds, "promise {} ({:?}): {}", $promise as u8, $promise, format_args!($($message)+))
    };
}
use ensure;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// How long clients wait for the coordinator in this run. It is zero in a run without a state directory.
fn recovery_timeout(seed: u64) -> Duration {
    match has_disk(seed) {
        true => Duration::from_secs(300),
        false => Duration::ZERO,
    }
}

fn has_disk(seed: u64) -> bool {
    seed % 3 == 2
}

fn has_relays(seed: u64) -> bool {
    seed % 4 == 3
}

fn layout(jobs: &[(&str, usize)]) -> Layout {
    let counts = jobs.iter().map(|(job, tasks)| (job.to_string(), *tasks));
    Layout::new(counts.collect()).unwrap()
}

fn config(layout: Layout) -> Config {
    Config {
        incarnation: INCARNATION,
        layout,
        hosts: None,
        recoverable: Vec::new(),
        run_id: RUN_ID.into(),
        heartbeat_timeout: HEARTBEAT_TIMEOUT,
        reconnect_grace: ms(700),
        shutdown_timeout: ms(1500),
        recovery_timeout: Duration::ZERO,
        wait_for_all: true,
        limits: Limits::default(),
        devices_timeout: None,
        single_generation: false,
        protection: Default::default(),
        presets: None,
        may_have_predecessor: false,
        started_at: std::time::UNIX_EPOCH,
        host: "own".into(),
    }
}

/// The hello of a client's first control connection.
fn hello(client: ClientId, task: Option<TaskId>) -> Hello {
    Hello {
        nonce: [0; 16],
        run_id: RUN_ID.into(),
        client,
        task,
        slot: None,
        attempt: 0,
        resume: None,
    }
}

/// Those that `SIMULATION_SEEDS` and `SIMULATION_STEP` give.
fn chosen_seeds() -> Vec<u64> {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(DEFAULT_SEEDS, |chosen| {
        let (first, end) = chosen
            .split_once("..")
            .expect("write SIMULATION_SEEDS as 0..300");
        first.trim().parse().unwrap()..end.trim().parse().unwrap()
    });
    let step = std::env::var("SIMULATION_STEP").map_or(1, |step| step.trim().parse().unwrap());
    seeds.step_by(step).collect()
}

fn run_seeds(seeds: &[u64], mut run: impl FnMut(u64)) {
    let mut failed = Vec::new();
    for &seed in seeds {
        if catch_unwind(AssertUnwindSafe(|| run(seed))).is_err() {
            println!("That was seed {seed}.");
            failed.push(format!("{seed}..{}", seed + 1));
        }
        if failed.len() == 10 {
            break;
        }
    }
    assert!(
        failed.is_empty(),
        "replay each with SIMULATION_SEEDS set to one of {failed:?}"
    );
}

#[test]
fn the_promises_hold_under_faults() {
    let seeds = chosen_seeds();
    let mut coverage = Coverage::required_of(&seeds);
    run_seeds(&seeds, |seed| _ = World::new(seed, &mut coverage).run());
    let missed = coverage.missed();
    assert!(missed.is_empty(), "the batch never reached {missed:?}");
}

#[test]
fn one_seed_replays_one_run() {
    let digest = |seed| World::new(seed, &mut Coverage::default()).run();
    let digests = [0, 1, 2, 3].map(digest);
    assert_eq!(digests, [0, 1, 2, 3].map(digest));
    assert!(digests.windows(2).all(|pair| pair[0] != pair[1]));
}

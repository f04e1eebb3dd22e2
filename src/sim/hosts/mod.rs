//! Jobs across hosts, under seeded kills, freezes, partitions, drains and signals.
//!
//! The `world` runs each `host` as `coordinator run` behaves, and each `task` as a real session, over
//! the `network`. The `checker` judges what hosts and tasks see, and `replacements` does in a recoverable job.
//! Apart from that, `reference` has a model that predicts every decision, with no network between.
//!
//! `SIMULATION_SEEDS=7..8 cargo test --lib the_hosts_promise` replays one run exactly.

mod checker;
mod client;
mod host;
mod network;
mod nonsense;
mod reference;
mod replacements;
mod task;
mod world;

use std::collections::BTreeSet;
use std::time::Duration;

use self::checker::{CASES, Checker};
use self::network::Network;
use self::task::Program;
use self::world::World;
use super::{DEFAULT_SEEDS, Random, chosen_seeds, config, run_seeds};
use crate::cluster::layout::Layout;
use crate::cluster::task::TaskId;
use crate::protocol::Hello;
use crate::protocol::hosts::Policy;
use crate::state::{ClientId, Config, Time};

/// How often each process acts.
const TURN: Duration = Duration::from_millis(20);

/// What every process can reach.
struct Surroundings {
    now: Time,
    random: Random,
    network: Network,
    checker: Checker,
    program: Program,
    /// Whether the coordinator has a state directory.
    has_disk: bool,
    /// How many steps the job has, and how many of them its checkpoint holds.
    steps: u64,
    saved_steps: u64,
}

fn settings(policy: Policy) -> Config {
    Config {
        hosts: Some(policy),
        shutdown_timeout: Duration::from_secs(60),
        // With one, no second job could follow the first.
        run_id: String::new(),
        ..config(Layout::default())
    }
}

fn hello(client: ClientId, task: Option<TaskId>) -> Hello {
    Hello {
        run_id: String::new(),
        ..super::hello(client, task)
    }
}

#[test]
fn the_hosts_promise_holds_under_faults() {
    let mut reached = BTreeSet::new();
    let seeds = chosen_seeds();
    run_seeds(&seeds, |seed| reached.extend(World::new(seed).run()));
    if seeds.len() >= DEFAULT_SEEDS.count() {
        let missed = Vec::from_iter(CASES.iter().filter(|case| !reached.contains(*case)));
        assert!(missed.is_empty(), "the batch never reached {missed:?}");
    }
}

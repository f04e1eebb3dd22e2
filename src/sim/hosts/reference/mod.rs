//! The hosts' rules beside a reference `model`, in lock step.
//!
//! Each `step` happens to both, with no network between, so the model can say exactly when each generation
//! starts and on which hosts, who is blamed, and with what status each host exits. Faults overlap freely,
//! and a coordinator that no host holds serves one job after another.

mod driver;
mod model;
mod step;

use std::collections::BTreeSet;

use rand::{RngExt, SeedableRng};

use self::driver::Driver;
use self::model::Model;
use self::step::{Step, TICK};
use crate::protocol::hosts::Policy;
use crate::sim::workload::{one_in, pick};
use crate::sim::{DEFAULT_SEEDS, Promise, Random, chosen_seeds, ensure, has_disk, ms, run_seeds};

const STEPS: usize = 120;

fn run(seed: u64) -> BTreeSet<&'static str> {
    let random = &mut Random::seed_from_u64(seed);
    let min_hosts = random.random_range(1..=2);
    let policy = Policy {
        settle: ms(500),
        max_restarts: pick(random, &[0, 2, 6, 6, u64::MAX]),
        connect_timeout: ms(4000),
        preempt_status: one_in(random, 2).then_some(75),
        ..Policy::new(min_hosts, min_hosts + random.random_range(0..=2))
    };
    let workload = step::Workload::new(random);
    let mut model = Model::new(policy.clone());
    let mut driver = Driver::new(policy, has_disk(seed));
    let is_traced = std::env::var_os("SIMULATION_TRACE").is_some();
    for number in 0..STEPS {
        let step = workload.next(random, &model);
        if is_traced {
            println!("{:?} {step:?}", model.now);
        }
        let steps = match step {
            Step::Wait(time) => {
                vec![Step::Wait(TICK); time.div_duration_f32(TICK).round() as usize]
            }
            step => vec![step],
        };
        for step in steps {
            driver.take(&step);
            let mut seen = driver.view();
            model.take(&step, &seen);
            seen.blamed.clear();
            let predicted = model.view();
            ensure!(
                Promise::Hosts,
                seen == predicted,
                "after {step:?}, the rules have\n{seen:?}\nand the model\n{predicted:?}"
            );
        }
        if number % 3 == 0 {
            driver.check_saving();
        }
        if model.is_over() {
            break;
        }
    }
    model.reached
}

#[test]
fn the_rules_decide_as_the_model_does() {
    let mut reached = BTreeSet::new();
    let seeds = chosen_seeds();
    run_seeds(&seeds, |seed| reached.extend(run(seed)));
    if seeds.len() >= DEFAULT_SEEDS.count() {
        let missed = Vec::from_iter(model::CASES.iter().filter(|case| !reached.contains(*case)));
        assert!(missed.is_empty(), "the batch never reached {missed:?}");
    }
}

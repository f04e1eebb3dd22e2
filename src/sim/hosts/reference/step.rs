//! What can happen to a job, and what can be seen of it.

use std::collections::BTreeMap;
use std::time::Duration;

use rand::RngExt;

use super::model::Model;
use crate::protocol::hosts::Offer;
use crate::sim::workload::{one_in, pick};
use crate::sim::{Random, ms};

/// Each deadline that follows from it falls on a tick.
pub const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);
/// Every living client sends a heartbeat this often.
pub const TICK: Duration = Duration::from_millis(100);

/// Hosts answer roll calls and fetch orders at once. They stop their tasks only in a step.
#[derive(Clone, Debug)]
pub enum Step {
    Wait(Duration),
    Come {
        offer: Offer,
        is_fit: bool,
    },
    /// A host that had failed its check passes it.
    Mend(String),
    /// Its connections close, and those of its tasks. Its reaper confirms their end.
    Kill(String),
    /// It falls silent, and so do its tasks.
    Silence(String),
    Drain(String),
    Sigterm(String),
    Abort,
    /// Every task joins.
    Form,
    /// The last task of this host fails.
    Crash(String),
    /// This host has carried out its order to stop.
    Stopped(String),
    /// Every task ends so.
    End(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Finish,
    Checkpoint,
    DieOfSigterm,
}

/// What the model predicts. Hosts that are dying are left out, since they fetch no orders.
#[derive(Debug, Default, PartialEq)]
pub struct View {
    pub hosts: BTreeMap<String, HostView>,
    /// Those of the latest generation in rank order, while it runs or stops.
    pub members: Vec<String>,
    /// The host that its root cause names, while it stops.
    pub culprit: Option<String>,
    /// Whether its tasks have heard a preemption notice.
    pub is_asked: bool,
    /// The latest status that each name was told to exit with.
    pub exits: BTreeMap<String, u8>,
    /// How often each name was blamed, even a lost host's. It is not predicted, and only settles a tie.
    pub blamed: BTreeMap<String, u32>,
}

#[derive(Debug, PartialEq)]
pub struct HostView {
    pub duty: Duty,
    pub failures: u32,
}

/// A host's latest order.
#[derive(Clone, Debug, PartialEq)]
pub enum Duty {
    Wait,
    Run {
        generation: u64,
        restarts: u64,
        tasks: Vec<(String, usize)>,
        has_notice: bool,
    },
    Stop {
        restarts: bool,
    },
}

/// The hosts of one run.
pub struct Workload {
    offers: Vec<Offer>,
}

impl Workload {
    pub fn new(random: &mut Random) -> Workload {
        let (has_holder, has_names) = (one_in(random, 2), one_in(random, 3));
        let offer = |place: usize| {
            let job = |name: &str, tasks| (name.to_owned(), tasks);
            let jobs = match random.random_range(0..4) {
                0 if has_names => vec![job("ps", 1)],
                1 if has_names => vec![job("ps", 1), job("worker", 2)],
                kind => vec![job("worker", 1 + kind % 2)],
            };
            Offer {
                order: one_in(random, 3).then_some(9 - place),
                holds_coordinator: has_holder && place == 0,
                ..Offer::of_jobs(format!("n{place}"), jobs)
            }
        };
        Workload {
            offers: (0..5).map(offer).collect(),
        }
    }

    pub fn next(&self, random: &mut Random, model: &Model) -> Step {
        loop {
            let offer = self.offers[random.random_range(0..self.offers.len())].clone();
            let name = offer.name.clone();
            let step = match random.random_range(0..200) {
                0..=99 if offer.holds_coordinator && model.is_checkpointed => Step::Sigterm(name),
                0..=29 => Step::Wait(ms(pick(random, &[100, 100, 300, 600, 1000]))),
                30..=54 => Step::Come {
                    offer,
                    is_fit: !one_in(random, 6),
                },
                55..=64 => Step::Mend(name),
                65..=69 if !offer.holds_coordinator => Step::Kill(name),
                70..=74 if !offer.holds_coordinator => Step::Silence(name),
                75..=77 => Step::Drain(name),
                78..=82 if !offer.holds_coordinator || one_in(random, 2) => Step::Sigterm(name),
                83 if one_in(random, 2) => Step::Abort,
                84..=103 => Step::Form,
                104..=128 => Step::Crash(name),
                129..=178 => Step::Stopped(name),
                179 => Step::End(Ending::Finish),
                180..=189 => Step::End(Ending::Checkpoint),
                190..=199 => Step::End(Ending::DieOfSigterm),
                _ => continue,
            };
            if model.allows(&step) {
                return step;
            }
        }
    }
}

//! The promises as clients see them. These checks know nothing of the model.

use std::collections::{BTreeMap, BTreeSet};

use super::model::is_read;
use super::outcome::{Change, Failure, Outcome, Value};
use super::process::Call;
use super::workload::COUNTER;
use super::{Promise, ensure};
use crate::error::Code;
use crate::protocol::{Operation, Request, Scope};
use crate::state::CallId;

/// What one watcher has been told so far.
#[derive(Default)]
struct Mirror {
    keys: BTreeSet<String>,
    count: i64,
}

/// The steps that a task has passed.
#[derive(Clone, Debug, Default)]
pub struct Steps {
    pub next: u64,
    pub sync_points: Vec<u64>,
}

/// What a task was told when it joined. Tasks that were told the same have the same sync points.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Membership {
    pub generation: u64,
    pub settled_notices: u64,
    pub points_ahead: Vec<u64>,
}

#[derive(Default)]
pub struct History {
    outcomes: BTreeMap<(CallId, u64), Outcome>,
    popped: BTreeSet<Value>,
    counts: BTreeSet<i64>,
    last_fence: BTreeMap<String, i64>,
    /// The result of the all-gather in which each contribution was seen.
    gathered: BTreeMap<Value, Vec<Value>>,
    mirrors: BTreeMap<CallId, Mirror>,
    root_causes: BTreeMap<u64, Failure>,
    finishers: BTreeMap<Membership, Vec<Steps>>,
}

impl History {
    /// Whether this call has had a reply before.
    pub fn has_replied(&self, call: &Call) -> bool {
        self.outcomes.contains_key(&(call.id, call.sequence))
    }

    /// The coordinator has sent this reply, which may or may not arrive.
    pub fn replied(&mut self, call: &Call, outcome: &Outcome) {
        // A read runs again, and Unknown says that the outcome is no longer kept.
        if is_read(&call.request) || outcome.code() == Some(Code::Unknown) {
            return;
        }
        if let Some(first) = self.outcomes.get(&(call.id, call.sequence)) {
            ensure!(
                Promise::OneOutcome,
                first == outcome,
                "{call:?} got {first:?}, and then {outcome:?}"
            );
            return;
        }
        self.outcomes
            .insert((call.id, call.sequence), outcome.clone());
        match (&call.request, outcome) {
            (Request::Pop { .. } | Request::TryPop { .. }, Outcome::Done(item)) => {
                let is_new = self.popped.insert(item.clone());
                ensure!(Promise::OneOutcome, is_new, "{item:?} was popped twice");
            }
            (Request::Lock { name, .. }, Outcome::Number(fence)) => {
                let last = self
                    .last_fence
                    .insert(name.trim_matches('/').into(), *fence);
                ensure!(
                    Promise::Locks,
                    last < Some(*fence),
                    "the fence {fence} followed {last:?}"
                );
            }
            (Request::Increment { key, .. }, Outcome::Number(count)) if key == COUNTER => {
                let is_next = *count == self.counts.last().unwrap_or(&0) + 1;
                ensure!(Promise::Store, is_next, "the counter jumped to {count}");
                self.counts.insert(*count);
            }
            (
                Request::Round {
                    scope: Scope::Reusable | Scope::Live { .. },
                    operation: Operation::AllGather,
                    ..
                },
                Outcome::Parts(parts),
            ) => self.check_all_gather(call, parts),
            _ => {}
        }
    }

    fn check_all_gather(&mut self, call: &Call, parts: &[Value]) {
        let has_own = parts.contains(&call.payload);
        ensure!(Promise::Rounds, has_own, "{call:?} is not in {parts:?}");
        for part in parts {
            let first = self.gathered.entry(part.clone()).or_insert(parts.to_vec());
            ensure!(
                Promise::Rounds,
                first == parts,
                "one all-gather gave both {first:?} and {parts:?}"
            );
        }
    }

    /// A client has taken this as its call's outcome.
    pub fn received(&mut self, call: &Call, outcome: &Outcome) {
        let Outcome::Changes(changes) = outcome else {
            return;
        };
        let mirror = self.mirrors.entry(call.id).or_default();
        match call.request {
            Request::Watch { .. } => *mirror = Mirror::default(),
            Request::NextChanges => {}
            _ => return,
        }
        for change in changes {
            match change {
                Change::Set(key, value) if key == COUNTER => {
                    let count = str::from_utf8(value).unwrap().parse().unwrap();
                    ensure!(
                        Promise::Store,
                        call.request != Request::NextChanges || count == mirror.count + 1,
                        "a watcher saw the counter go from {} to {count}",
                        mirror.count
                    );
                    mirror.count = count;
                }
                Change::Set(key, _) => _ = mirror.keys.insert(key.clone()),
                Change::Deleted(key) => {
                    let was_present = mirror.keys.remove(key);
                    ensure!(Promise::Store, was_present, "a watcher never saw {key} set");
                }
                Change::Task(_) => {}
            }
        }
    }

    /// A member has heard why its generation failed.
    pub fn heard_root_cause(&mut self, generation: u64, cause: &Failure) {
        let first = self.root_causes.entry(generation).or_insert(cause.clone());
        ensure!(
            Promise::RootCause,
            first == cause,
            "generation {generation} failed with both {first:?} and {cause:?}"
        );
    }

    /// A task has passed the shutdown barrier, so it has had a say in each notice since it joined.
    pub fn finished(&mut self, joined: &Membership, steps: &Steps) {
        let others = self.finishers.entry(joined.clone()).or_default();
        for other in others.iter() {
            let both_passed = |step: &&u64| **step < steps.next.min(other.next);
            let ours = steps.sync_points.iter().filter(both_passed);
            ensure!(
                Promise::SyncPoints,
                ours.eq(other.sync_points.iter().filter(both_passed)),
                "one task had {steps:?}, and another {other:?}"
            );
        }
        others.push(steps.clone());
    }
}

//! The cases that a batch of seeds must reach, so that a workload which stops reaching one is noticed.

use super::outcome::Outcome::{Changes, Done, Holder, Joined, LiveSet, Number, Parts, Tasks};
use super::outcome::{Cause, Change, Event, Outcome, Response, Step};
use super::process::Call;
use super::workload::LARGE;
use super::{DEFAULT_SEEDS, has_disk, has_relays};
use crate::error::Code::{self, *};
use crate::error::Reason;
use crate::protocol::Request::*;
use crate::protocol::{Element, Operation, Request, Scope, WriteMode};

/// A reply that the coordinator has sent.
pub struct Seen<'a> {
    pub call: &'a Call,
    pub outcome: &'a Outcome,
    /// An earlier copy of the request had already reached the coordinator.
    pub is_resend: bool,
    pub is_during_faults: bool,
    /// The coordinator has crashed since the request first reached it.
    pub has_outlasted_crash: bool,
    /// How many relays its client is behind.
    pub relays: usize,
}

impl Seen<'_> {
    fn failed(&self, code: Code) -> bool {
        self.outcome.code() == Some(code)
    }

    fn failed_for(&self, reason: Reason) -> bool {
        let failure = self.outcome.failure();
        failure.is_some_and(|failure| failure.reason == reason)
    }

    fn is_round(&self) -> bool {
        matches!(self.call.request, Round { .. })
    }
}

/// A name, and a test of whether this is the case.
type ReplyCase = (&'static str, fn(&Seen) -> bool);
type StepCase = (&'static str, fn(&Step) -> bool);

/// A case in which a request that matches one pattern gets an outcome that matches another.
macro_rules! gets {
    ($request:pat, $outcome:pat $(if $guard:expr)?) => {
        |seen| matches!((&seen.call.request, seen.outcome), ($request, $outcome) $(if $guard)?)
    };
}

/// A case in which a request that matches a pattern fails with a code.
macro_rules! fails {
    ($request:pat, $code:expr) => {
        |seen| matches!(seen.call.request, $request) && seen.failed($code)
    };
}

#[rustfmt::skip]
const REPLIES: &[ReplyCase] = &[
    ("a second generation", gets!(Join { .. }, Joined { generation: 2, .. })),
    ("several jobs", gets!(Join { .. }, Joined { layout, .. } if layout.jobs().len() > 1)),
    ("a join that times out", fails!(Join { .. }, DeadlineExceeded)),
    ("a refused duplicate", fails!(Join { .. }, Aborted)),
    ("a join of another cluster", fails!(Join { .. }, InvalidArgument)),
    ("a shutdown during faults", |seen| seen.is_during_faults && seen.call.request == Shutdown && !matches!(seen.outcome, Outcome::Failed(_))),
    ("a leave during faults", |seen| seen.is_during_faults && seen.call.request == Leave && !matches!(seen.outcome, Outcome::Failed(_))),
    ("a shutdown that times out", fails!(Shutdown, DeadlineExceeded)),
    ("an interrupted shutdown", fails!(Shutdown, Internal)),
    ("a hand-over", gets!(HandOver, Done(_))),
    ("a late join with a sync point ahead", gets!(Join { .. }, Joined { late: Some(late), .. } if !late.sync_points.is_empty())),
    ("a first step that is a sync point", gets!(IsSyncPoint { .. }, Number(1))),
    ("a count of newcomers", gets!(Round { .. }, Number(_))),
    ("a replacement with other devices", |seen| matches!(seen.call.request, Round { scope: Scope::Devices, .. }) && seen.failed(Internal) && seen.outcome.failure().is_some_and(|failure| failure.reason == Reason::Plain && failure.missing.is_empty())),
    ("a round that needs one who is shutting down", |seen| seen.is_round() && seen.failed(Internal) && seen.outcome.failure().is_some_and(|failure| !failure.missing.is_empty())),
    ("task states", gets!(TaskStates { .. }, Tasks(_))),

    ("a one-shot barrier", gets!(Round { scope: Scope::OneShot, .. }, Done(_))),
    ("a reusable barrier", gets!(Round { scope: Scope::Reusable, operation: Operation::Barrier, .. }, Done(_))),
    ("a subgroup", gets!(Round { scope: Scope::Reusable, members, .. }, Parts(parts) if members.len() > 1 && parts.len() > 1)),
    ("a broadcast", gets!(Round { operation: Operation::Broadcast { root: 1, .. }, .. }, Done(_))),
    ("a gather", gets!(Round { operation: Operation::Gather { root: 1 }, .. }, Parts(_))),
    ("a scatter", gets!(Round { operation: Operation::Scatter { root: 1, .. }, .. }, Done(_))),
    ("an all-gather", gets!(Round { scope: Scope::Reusable, operation: Operation::AllGather, .. }, Parts(parts) if parts.len() > 2)),
    ("an all-reduce of integers", gets!(Round { operation: Operation::AllReduce { element: Element::I64, .. }, .. }, Done(_))),
    ("an all-reduce of floats", gets!(Round { operation: Operation::AllReduce { element: Element::F64, .. }, .. }, Done(_))),
    ("a sum that overflows", fails!(Round { .. }, OutOfRange)),
    ("the device exchange", gets!(Round { scope: Scope::Devices, .. }, Parts(_))),
    ("a live group", gets!(LiveGroup { .. }, LiveSet { id: 2, .. })),
    ("a round in a live group", gets!(Round { scope: Scope::Live { .. }, .. }, Done(_))),
    ("a broken live group", |seen| matches!(seen.call.request, Round { scope: Scope::Live { .. }, .. })
        && seen.failed_for(Reason::Plain) && seen.outcome.failure().is_some_and(|failure| failure.cause != Cause::None)),
    ("a round that times out", fails!(Round { .. }, DeadlineExceeded)),
    ("a late arrival", |seen| seen.failed_for(Reason::Late)),
    ("a spoiled round", fails!(Round { operation: Operation::Barrier | Operation::AllGather, .. }, PermissionDenied)),
    ("a round with wrong arguments", fails!(Round { .. }, InvalidArgument)),
    ("a second arrival of one task", |seen| seen.is_round() && seen.failed(FailedPrecondition) && seen.failed_for(Reason::Plain)),
    ("a cancelled barrier", |seen| seen.is_round() && seen.failed(Cancelled) && seen.failed_for(Reason::Late)),
    ("a barrier that is cancelled too late", fails!(CancelBarrier { .. }, FailedPrecondition)),
    ("a withdrawn arrival", |seen| seen.is_round() && seen.failed_for(Reason::Withdrawn)),
    ("a round that needs one who left", |seen| matches!(seen.call.request, Round { scope: Scope::Reusable, .. }) && seen.failed(Internal) && seen.failed_for(Reason::Plain)),
    ("an interrupted round", |seen| seen.is_round() && seen.failed(Internal) && seen.failed_for(Reason::Fatal)),

    ("a set", gets!(Write { mode: WriteMode::Set, .. }, Done(_))),
    ("an insert", gets!(Write { mode: WriteMode::Insert, .. }, Done(_))),
    ("an update", gets!(Write { mode: WriteMode::Update, .. }, Done(_))),
    ("an append", gets!(Write { mode: WriteMode::Append, .. }, Done(_))),
    ("a claim", gets!(Write { mode: WriteMode::Claim, .. }, Done(_))),
    ("a claim that is taken", fails!(Write { mode: WriteMode::Claim, .. }, AlreadyExists)),
    ("a get", gets!(Get { .. }, Done(_))),
    ("a get that times out", fails!(Get { .. }, DeadlineExceeded)),
    ("a get of many", gets!(GetMany { .. }, Parts(parts) if parts.len() > 1)),
    ("keys that are present", gets!(Contains { keys, timeout: None }, Number(1) if !keys.is_empty())),
    ("keys that are not all present", gets!(Contains { .. }, Number(0))),
    ("a wait for keys", gets!(Contains { keys, timeout: Some(_) }, Number(1) if !keys.is_empty())),
    ("a wait for keys that times out", fails!(Contains { .. }, DeadlineExceeded)),
    ("a list of keys", gets!(ListKeys { .. }, Changes(changes) if changes.len() > 1)),
    ("a count of keys", gets!(ListKeys { .. }, Number(2..))),
    ("a try_get", gets!(TryGet { .. }, Done(_))),
    ("a list", gets!(List { .. }, Changes(changes) if changes.len() > 1)),
    ("a delete of a directory", gets!(Delete { .. }, Number(2..))),
    ("an increment", gets!(Increment { .. }, Number(_))),
    ("an increment that overflows", fails!(Increment { .. }, OutOfRange)),
    ("a compare-and-set", gets!(CompareAndSet { expected: Some(_), .. }, Number(1))),
    ("a compare-and-set that fails", gets!(CompareAndSet { .. }, Number(0))),
    ("a swap", gets!(CompareAndSwap { .. }, Done(_))),
    ("a swap that finds another value", gets!(CompareAndSwap { .. }, Parts(parts) if parts.len() == 1)),
    ("a swap that finds no value", gets!(CompareAndSwap { .. }, Parts(parts) if parts.is_empty())),
    ("a set of many", gets!(SetMany { .. }, Done(_))),
    ("a push", gets!(Push { .. }, Done(_))),
    ("a pop that times out", fails!(Pop { .. }, DeadlineExceeded)),
    ("a wait that a queue ends", gets!(KeysOrQueues { .. }, Parts(_))),
    ("a reserved item", gets!(Reserve { .. }, Done(_))),
    ("a finished item", gets!(Finish { .. }, Done(_))),
    ("a reserved item that was dropped", fails!(Finish { .. }, Aborted)),
    ("a try_pop", gets!(TryPop { .. }, Done(_))),
    ("a queue's length", gets!(QueueLength { .. }, Number(2..))),
    ("a meeting", gets!(Meet { count: 3, .. }, Done(_))),
    ("a meeting that times out", fails!(Meet { .. }, DeadlineExceeded)),
    ("a meeting with another count", |seen| matches!(&seen.call.request, Meet { name, count: 1.., .. } if name == "m") && seen.failed(InvalidArgument)),
    ("a resent meeting", |seen| seen.is_resend && matches!((&seen.call.request, seen.outcome), (Meet { count: 2.., .. }, Done(_)))),
    ("a key watch", gets!(NextChanges, Changes(changes) if matches!(changes[..], [Change::Set(..), Change::Deleted(_), ..]))),
    ("a task watch", gets!(NextChanges, Changes(changes) if matches!(changes[..], [Change::Task(_), ..]))),
    ("an unwatch", gets!(Unwatch, Done(_))),

    ("a lock", gets!(Lock { .. }, Number(_))),
    ("the holder of a lock", gets!(LockHolder { .. }, Holder(Some(_)))),
    ("no holder of a lock", gets!(LockHolder { .. }, Holder(None))),
    ("a wait for a lock that times out", fails!(Lock { .. }, DeadlineExceeded)),
    ("a wait for a lock that a failure ends", fails!(Lock { .. }, Internal)),
    ("a lock for a failed member", fails!(Lock { .. }, FailedPrecondition)),
    ("a withdrawn wait for a lock", |seen| matches!(seen.call.request, Lock { .. }) && seen.failed_for(Reason::Withdrawn)),
    ("a resent grant", |seen| seen.is_resend && matches!((&seen.call.request, seen.outcome), (Lock { .. }, Number(_)))),

    ("the value limit", |seen| seen.failed(ResourceExhausted) && seen.call.payload.len() > LARGE),
    ("the value limit in a round", fails!(Round { .. }, ResourceExhausted)),
    ("the key limit", fails!(TryGet { .. } | Get { .. } | Delete { .. }, ResourceExhausted)),
    ("the watch limit", fails!(NextChanges, ResourceExhausted)),

    ("a resent write", |seen| seen.is_resend && matches!((&seen.call.request, seen.outcome), (Increment { .. }, Number(_)))),
    ("a resent pop", |seen| seen.is_resend && matches!((&seen.call.request, seen.outcome), (Pop { .. }, Done(_)))),
    ("a cancel that overtakes its request", |seen| matches!(seen.call.request, Write { .. }) && seen.failed_for(Reason::Withdrawn)),
    ("an outcome that is no longer kept", |seen| seen.failed(Unknown) && seen.failed_for(Reason::Plain)),
    ("a forgotten client", |seen| seen.failed_for(Reason::Forgotten)),
    ("a write by a dead process", |seen| matches!(seen.call.request, Write { .. }) && seen.failed(Aborted) && seen.failed_for(Reason::Fatal)),
    ("a status", fails!(Request::Status { .. }, Unimplemented)),
    ("an abort by a client", gets!(Abort { .. }, Done(_))),
    ("an eviction", gets!(Evict { .. }, Done(_))),
    ("an eviction of a task that is not running", fails!(Evict { .. }, FailedPrecondition)),
    ("an eviction of an unknown task", fails!(Evict { .. }, InvalidArgument)),
    ("a notice by a client", gets!(Preempt, Done(_))),
    ("a wait that a stop ends", |seen| seen.failed(Unavailable) && seen.failed_for(Reason::Fatal)),
];

fn has_death(step: &Step, code: Code) -> bool {
    step.events.iter().any(|event| match event {
        Event::Failed(cause) | Event::Lost(cause) => cause.code == code && cause.missing.is_empty(),
        _ => false,
    })
}

fn names_host(step: &Step, is_chosen: fn(&str) -> bool) -> bool {
    step.events.iter().any(|event| match event {
        Event::Failed(cause) | Event::Lost(cause) => {
            matches!(&cause.cause, Cause::Root { lost_host: Some(host), .. } if is_chosen(&host.name))
        }
        _ => false,
    })
}

fn has_root_cause(step: &Step) -> bool {
    matches!(step.response, Some(Response::RootCause(_)))
}

#[rustfmt::skip]
const STEPS: &[StepCase] = &[
    ("a task that is found dead", |step| has_death(step, Unavailable)),
    ("a task that has restarted", |step| has_death(step, Aborted) && step.response.is_none() && !step.disconnects.is_empty()),
    ("a report", |step| has_death(step, DataLoss)),
    ("a task that is stuck", |step| has_death(step, DeadlineExceeded)),
    ("an exit that a launcher reports", |step| has_death(step, Aborted) && has_root_cause(step)),
    ("a lost task", |step| matches!(step.events[..], [Event::Lost(_), ..])),
    ("a replacement", |step| matches!(step.events[..], [.., Event::Replaced(_)])),
    ("a sync point", |step| matches!(step.events[..], [Event::SyncPoint(1..)])),
    ("a finished generation", |step| step.events.contains(&Event::Finished)),
    ("a lease that is renewed", |step| matches!(&step.response, Some(Response::Heartbeat(notice)) if notice.stamp > 0)),
    ("a refused hello", |step| matches!(step.response, Some(Response::Refusal(_)))),
];

/// The cases that one kind of run can reach.
struct Group {
    /// Whether a seed's run is of this kind.
    is_its: fn(u64) -> bool,
    replies: &'static [ReplyCase],
    steps: &'static [StepCase],
    /// Those that the world reports by name.
    named: &'static [&'static str],
}

const ANY_RUN: Group = Group {
    is_its: |_| true,
    replies: REPLIES,
    steps: STEPS,
    named: &[],
};

#[rustfmt::skip]
const WITHOUT_DISK: Group = Group {
    is_its: |seed| !has_disk(seed),
    replies: &[
        ("the store limit", |seen| matches!(seen.call.request, Push { .. }) && seen.failed(ResourceExhausted) && seen.call.payload.len() == LARGE),
    ],
    steps: &[],
    named: &[],
};

#[rustfmt::skip]
const WITH_DISK: Group = Group {
    is_its: has_disk,
    replies: &[
        ("a round across a crash", |seen| seen.has_outlasted_crash && matches!((&seen.call.request, seen.outcome), (Round { .. }, Done(_) | Parts(_)))),
        ("a timeout across a crash", |seen| seen.has_outlasted_crash && seen.failed(DeadlineExceeded)),
        ("a write that is resent across a crash", |seen| seen.has_outlasted_crash && matches!((&seen.call.request, seen.outcome), (Increment { .. }, Number(_)))),
        ("a watch across a crash", |seen| seen.has_outlasted_crash && matches!((&seen.call.request, seen.outcome), (NextChanges, Changes(_)))),
        ("a grant across a crash", |seen| seen.has_outlasted_crash && matches!((&seen.call.request, seen.outcome), (Lock { .. }, Number(_)))),
    ],
    steps: &[],
    named: &[
        "a crash that loses changes",
        "a crash that loses nothing",
        "an outage longer than every timeout",
        "a wait that outlasts a crash",
        "a wait that must be sent again",
        "news that a heartbeat response leaves out",
    ],
};

#[rustfmt::skip]
const WITH_RELAYS: Group = Group {
    is_its: has_relays,
    replies: &[
        ("a round through two relays", |seen| seen.relays == 2 && matches!((&seen.call.request, seen.outcome), (Round { .. }, Done(_) | Parts(_)))),
        ("a write that is resent through a relay", |seen| seen.relays > 0 && seen.is_resend && matches!((&seen.call.request, seen.outcome), (Increment { .. }, Number(_)))),
        ("a grant through a relay", |seen| seen.relays > 0 && matches!((&seen.call.request, seen.outcome), (Lock { .. }, Number(_)))),
    ],
    steps: &[
        ("a lost host", |step| names_host(step, |host| host != "rack")),
        ("a lost rack", |step| names_host(step, |host| host == "rack")),
    ],
    named: &[
        "heartbeats that go up together",
        "requests that go up together",
        "a reply that comes down once",
        "clients whose link is closed",
        "clients whose link falls silent",
        "a loss that a rack reports",
        "a client that is back before its old link ends",
        "a stranger on a link",
        "a relay that is back in time",
    ],
};

#[rustfmt::skip]
const WITH_BOTH: Group = Group {
    is_its: |seed| has_disk(seed) && has_relays(seed),
    replies: &[
        ("a call through a relay across a crash", |seen| seen.relays > 0 && seen.has_outlasted_crash),
    ],
    steps: &[],
    named: &[],
};

const GROUPS: [Group; 5] = [ANY_RUN, WITHOUT_DISK, WITH_DISK, WITH_RELAYS, WITH_BOTH];

/// The cases that no seed has reached yet.
#[derive(Default)]
pub struct Coverage {
    replies: Vec<ReplyCase>,
    steps: Vec<StepCase>,
    named: Vec<&'static str>,
}

impl Coverage {
    /// The default seeds reach every case. Others must reach those of each kind of run that they have 200 of.
    pub fn required_of(seeds: &[u64]) -> Coverage {
        let has_default = DEFAULT_SEEDS.into_iter().all(|seed| seeds.contains(&seed));
        let mut coverage = Coverage::default();
        for group in GROUPS {
            let runs = seeds.iter().filter(|seed| (group.is_its)(**seed)).count();
            if has_default || runs >= DEFAULT_SEEDS.count() {
                coverage.replies.extend(group.replies);
                coverage.steps.extend(group.steps);
                coverage.named.extend(group.named);
            }
        }
        coverage
    }

    pub fn note_reply(&mut self, seen: &Seen) {
        self.replies.retain(|(_, is_case)| !is_case(seen));
    }

    pub fn note_step(&mut self, step: &Step) {
        self.steps.retain(|(_, is_case)| !is_case(step));
    }

    pub fn note_if(&mut self, is_reached: bool, case: &str) {
        if is_reached {
            assert!(GROUPS.iter().any(|group| group.named.contains(&case)));
            self.named.retain(|name| *name != case);
        }
    }

    pub fn missed(&self) -> Vec<&'static str> {
        let replies = self.replies.iter().map(|(name, _)| *name);
        replies
            .chain(self.steps.iter().map(|(name, _)| *name))
            .chain(self.named.iter().copied())
            .collect()
    }
}

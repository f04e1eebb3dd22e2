//! Reading the hosts of stored format 1, which kept them all in one record. These layouts never change.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use super::checkpoint::{Checkpoint, Point};
use super::jobs::Jobs;
use super::placement::Slot;
use super::saved::{Saved, SavedJob};
use super::stage::{CutShort, Gathering, Run, Stage, Stopping};
use super::table::{Fitness, Host, Leaving, Part, Record};
use crate::cluster::task::DEFAULT_JOB;
use crate::error::{Error, Result};
use crate::protocol::hosts::{Failure, Notice, Order};
use crate::protocol::{choice, record};
use crate::state::call::{ClientId, Time};
use crate::state::records::{Kind, Records};

/// Declares a struct whose fields are stored in the order in which they are written.
macro_rules! stored {
    ($name:ident { $($field:ident: $type:ty,)+ }) => {
        struct $name { $($field: $type,)+ }
        record!($name: $($field),+);
    };
}

stored!(AllHosts {
    hosts: BTreeMap<ClientId, Host1>,
    names: Vec<Name1>,
    gone: Vec<Arc<str>>,
    arrivals: u64,
    stage: Stage1,
    generation: u64,
    slots: Vec<Slot1>,
    roll_call: u64,
    restarts: u64,
    failure: Option<Failure>,
    latest_arrival: Option<Time>,
    fenced_until: Time,
    jobs: Jobs,
    is_checkpointed: bool,
});

stored!(Host1 {
    name: Arc<str>,
    tasks: usize,
    ip: IpAddr,
    holds_coordinator: bool,
    seniority: (usize, u64),
    fitness: Fitness,
    leaving: Option<Leaving>,
    part: Option<Part>,
    is_dismissed: bool,
    next_order: Option<Order>,
});

stored!(Name1 { name: Arc<str>, client: Option<ClientId>, failures: u32, loss: Option<String>, });
stored!(Slot1 { client: ClientId, name: Arc<str>, first_rank: u32, tasks: usize, });
stored!(Point1 { step: u64, agreed_at: Time, beyond: Option<(u64, u64)>, });

stored!(Run1 {
    first_ip: IpAddr,
    first_port: u16,
    checkpoint: Option<(Vec<Point1>, bool)>,
    has_drained_host: bool,
    notice: Option<Notice>,
    is_preempted: bool,
    has_unfinished_task: bool,
    cut_short: Option<Error>,
    early_exit: Option<(u32, String)>,
    has_lost_host: bool,
    stopping: Option<Stopping>,
});

enum Stage1 {
    Gathering(Gathering),
    Running(Box<Run1>),
    Ended(Order),
}
choice!(Stage1, "stage": 0 => Gathering(gathering), 1 => Running(run), 2 => Ended(exit));

/// Returns `None` unless the records are of format 1.
pub fn take(records: &mut Records) -> Result<Option<Saved>> {
    let Some(((), all, _)) = records.take::<(), AllHosts>(Kind::AllHosts)?.pop() else {
        return Ok(None);
    };
    let departures: BTreeMap<_, _> = all.gone.into_iter().zip(0..).collect();
    let name = |old: Name1| {
        let departure = departures.get(&old.name).copied().unwrap_or(0);
        let Name1 {
            name,
            client,
            failures,
            loss,
        } = old;
        (
            name,
            Record {
                was_drained: false,
                client,
                failures,
                loss,
                departure,
            },
        )
    };
    let slot = |old: Slot1| Slot {
        client: old.client,
        name: old.name,
        jobs: workers(old.tasks),
    };
    let job = SavedJob {
        stage: match all.stage {
            Stage1::Gathering(gathering) => Stage::Gathering(gathering),
            Stage1::Running(old) => Stage::Running(Box::new(run(*old))),
            Stage1::Ended(exit) => Stage::Ended(exit),
        },
        generation: all.generation,
        roll_call: all.roll_call,
        restarts: all.restarts,
        restarted_after: None,
        failure: all.failure,
        arrivals: all.arrivals,
        latest_arrival: all.latest_arrival,
        fenced_until: all.fenced_until,
        jobs: all.jobs,
        command: None,
        // Format 1 does not say how a job ended, and a preemption could end with 0.
        may_resume: true,
        is_checkpointed: all.is_checkpointed,
    };
    Ok(Some(Saved {
        job,
        hosts: all
            .hosts
            .into_iter()
            .map(|(client, old)| (client, host(old)))
            .collect(),
        names: all.names.into_iter().map(name).collect(),
        slots: all.slots.into_iter().map(slot).collect(),
    }))
}

fn workers(tasks: usize) -> Vec<(String, usize)> {
    vec![(DEFAULT_JOB.to_owned(), tasks)]
}

fn host(old: Host1) -> Host {
    Host {
        name: old.name,
        jobs: workers(old.tasks),
        takes_task_orders: false,
        ip: old.ip,
        holds_coordinator: old.holds_coordinator,
        seniority: old.seniority,
        fitness: old.fitness,
        leaving: old.leaving,
        part: old.part,
        is_dismissed: old.is_dismissed,
        next_order: old.next_order,
        waiting_call: None,
        torch_role: None,
    }
}

fn run(old: Run1) -> Run {
    let point = |Point1 { step, beyond, .. }| Point { step, beyond };
    let checkpoint = |(points, has_last_word): (Vec<Point1>, bool)| Checkpoint {
        points: points.into_iter().map(point).collect(),
        has_last_word,
    };
    Run {
        changes_hosts: old.checkpoint.is_some(),
        checkpoint: old.checkpoint.map(checkpoint),
        has_drained_host: old.has_drained_host,
        notice: old.notice,
        is_preempted: old.is_preempted,
        has_unfinished_task: old.has_unfinished_task,
        cut_short: old.cut_short.map(|cause| CutShort {
            cause,
            was_needed: true,
        }),
        early_exit: old.early_exit,
        has_lost_host: old.has_lost_host,
        stopping: old.stopping,
        ..Run::new(Time::ZERO, old.first_ip, old.first_port)
    }
}

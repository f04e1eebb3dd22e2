//! A script's hosts: their words as offers and reports, and their orders as text.

use std::net::Ipv4Addr;

use super::requests::Words;
use crate::cluster::layout::parse_jobs;
use crate::protocol::Request;
use crate::protocol::hosts::{
    Demand, ExitKind, Failure, JobIdentity, Offer, Order, Policy, Report, TaskOrder,
};
use crate::status::Status;

/// That of `cluster hosts=MIN:MAX`, or of `cluster JOBS standalone`.
pub fn policy(jobs: &str, options: &Words<'_>) -> Option<Policy> {
    let is_standalone = options.plain.contains(&"standalone");
    let range = jobs
        .strip_prefix("hosts=")
        .or(is_standalone.then_some("1"))?;
    let (min, max) = range.split_once(':').unwrap_or((range, range));
    let usual = Policy::new(min.parse().unwrap(), max.parse().unwrap());
    Some(Policy {
        max_restarts: options.number("max-restarts").unwrap_or(0),
        preempt_status: options.number("preempt-status").map(|it| it as u8),
        connect_timeout: options
            .duration("connect-timeout")
            .unwrap_or(usual.connect_timeout),
        is_standalone,
        ..usual
    })
}

/// What a host remembers of its orders.
pub struct Host {
    name: String,
    is_slow: bool,
    roll_call: u64,
    generation: u64,
}

impl Host {
    pub fn enlisting(name: &str, jobs: &str, options: &Words<'_>) -> (Host, Request) {
        let has = |word| options.plain.contains(&word);
        let offer = match has("number-only") {
            true => Offer::new(name, jobs.parse().unwrap()),
            false => Offer::of_jobs(name, parse_jobs(jobs).unwrap()),
        };
        let offer = Offer {
            holds_coordinator: has("holder"),
            job: options.number("job"),
            identity: options.number("command").map(|command| JobIdentity {
                run_id: options.option("run-id").unwrap_or_default().to_owned(),
                command,
            }),
            ..offer
        };
        let host = Host {
            name: name.to_owned(),
            is_slow: has("slow"),
            roll_call: 0,
            generation: 0,
        };
        (host, Request::enlist(offer, Ipv4Addr::LOCALHOST.into()))
    }

    /// Returns its answer to a new roll call.
    pub fn obey(&mut self, order: &Order) -> Option<Request> {
        match order {
            Order::Wait { roll_call, .. } if *roll_call != self.roll_call => {
                self.roll_call = *roll_call;
                return self
                    .report(&Words::new(&["ready"]))
                    .filter(|_| !self.is_slow);
            }
            Order::Run { placement, .. } | Order::RunTasks { placement, .. } => {
                self.generation = placement.generation
            }
            _ => {}
        }
        None
    }

    /// Returns `None` if the words are no report.
    pub fn report(&self, words: &Words<'_>) -> Option<Request> {
        let roll_call = words.number("roll-call").unwrap_or(self.roll_call);
        let generation = words.number("generation").unwrap_or(self.generation);
        let report = match words.plain[..] {
            ["ready"] => Report::Ready { roll_call, port: 1 },
            ["unfit"] => Report::Unfit {
                roll_call,
                reason: "failed its check".into(),
            },
            ["backs-off"] => Report::BacksOff {
                pause: words.duration("for").unwrap(),
            },
            ["started", rank] => Report::Started {
                generation,
                pids: vec![(rank.parse().unwrap(), 99)],
            },
            ["exited", rank, kind] => {
                let (kind, how) = exit(kind);
                Report::Exited {
                    generation,
                    rank: rank.parse().unwrap(),
                    how: how.into(),
                    kind,
                }
            }
            ["idle"] => Report::Idle { generation },
            ["stopped"] => Report::Stopped {
                generation,
                output: vec![format!("output of {}", self.name)],
            },
            ["torch"] => Report::Torch {
                role: "default".into(),
                coordinators_ip: None,
            },
            ["sigterm"] => Report::Terminated,
            ["ctrl-c"] => Report::Interrupted,
            ["takes-over"] => Report::HoldsCoordinator,
            _ => return None,
        };
        Some(Request::HostReport { report })
    }
}

fn exit(word: &str) -> (ExitKind, &'static str) {
    match word {
        "clean" => (ExitKind::Clean, "exited with code 0"),
        "preempted" => (ExitKind::Preempted, "exited with code 75"),
        "cut-short" => (ExitKind::CutShort, "was killed by SIGTERM"),
        "failed" => (ExitKind::Failed, "exited with code 3"),
        "killed" => (ExitKind::Killed, "was killed by SIGKILL"),
        "overran" => (ExitKind::Overran, "did not exit within the grace"),
        _ => panic!("{word} is no kind of exit"),
    }
}

pub fn order(order: &Order) -> String {
    let mut parts = Vec::new();
    match order {
        Order::Wait { failure, note, .. } => {
            parts.push("wait".to_owned());
            parts.extend(failure.as_ref().map(self::failure));
            parts.extend(note.clone());
        }
        Order::Run { placement, notice } => {
            parts.push(format!(
                "run generation {} from rank {}",
                placement.generation, placement.first_rank
            ));
            parts.extend(notice.map(|it| format!("notice {it:?}")));
        }
        Order::RunTasks {
            placement,
            tasks,
            has_notice,
            ..
        } => {
            let tasks = Vec::from_iter(tasks.iter().map(task)).join(", ");
            parts.push(format!("run generation {}: {tasks}", placement.generation));
            parts.extend(has_notice.then(|| "notice".to_owned()));
        }
        Order::Stop {
            cause,
            restarts,
            interrupts,
            ..
        } => {
            parts.push(format!(
                "stop{}: {}",
                if *restarts { " and restart" } else { "" },
                cause.message()
            ));
            parts.extend((*interrupts > 0).then(|| format!("interrupts: {interrupts}")));
        }
        Order::Exit {
            status,
            failure,
            note,
        } => {
            parts.push(format!("exit with {status}"));
            parts.extend(failure.as_ref().map(self::failure));
            parts.extend(note.clone());
        }
    }
    parts.join("; ")
}

fn failure(failure: &Failure) -> String {
    format!(
        "{} {:?}, restarts: {}",
        failure.cause.message(),
        failure.output,
        failure.restarts
    )
}

/// Only what differs from a first process that has yet to join.
fn task(order: &TaskOrder) -> String {
    let mut words = vec![order.task.to_string()];
    if order.replacements > 0 {
        let cause = order
            .replaced_after
            .as_ref()
            .map_or("a hand-over", |it| it.message());
        words.push(format!(
            "#{} (restarts: {}, after {cause})",
            order.replacements, order.restarts
        ));
    }
    words.extend(order.has_joined.then(|| "joined".to_owned()));
    words.extend((order.demand != Demand::Run).then(|| format!("{:?}", order.demand)));
    words.join(" ")
}

/// The hosts' part of the status, with the state of each, and what the job waits for.
pub fn statuses(status: &Status) -> Vec<String> {
    let mut lines = Vec::from_iter(status.hosts_summary.clone());
    for host in &status.hosts {
        lines.push(format!(
            "{} ({}, ranks {:?}, failures: {}) {}",
            host.name, host.state, host.ranks, host.failures, host.summary
        ));
    }
    lines.extend(status.waits.iter().map(|wait| wait.to_string()));
    lines
}

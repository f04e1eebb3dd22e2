//! Any offer and any report, from any client and in any order, causes no panic.

use std::net::Ipv4Addr;

use rand::{RngExt, SeedableRng};

use super::hello;
use super::settings;
use crate::budget::Payload;
use crate::cluster::task::TaskId;
use crate::protocol::hosts::{ExitKind, JobIdentity, Offer, Policy, Report};
use crate::protocol::sync_point::Proposal;
use crate::protocol::{ClosingStage, Heartbeat, Request};
use crate::sim::workload::one_in;
use crate::sim::{Random, chosen_seeds, ms, run_seeds};
use crate::state::{CallId, Config, Input, State, Time};

fn any<T: Clone>(random: &mut Random, choices: &[T]) -> T {
    choices[random.random_range(0..choices.len())].clone()
}

fn text(random: &mut Random) -> String {
    let long = "é".repeat(600);
    any(random, &["a", "A", "b", "c", "d", "\x1b\n", "", &long]).to_owned()
}

fn report(random: &mut Random, state: &State) -> Report {
    let latest = state.hosts().unwrap().generation();
    let generation = any(random, &[latest, latest, latest, latest, 0, u64::MAX]);
    let roll_call = latest + random.random_range(0..=1);
    match random.random_range(0..20) {
        0 => Report::Terminated,
        1 => Report::Interrupted,
        2 => Report::Unfit {
            roll_call,
            reason: text(random),
        },
        3..=5 => Report::Idle { generation },
        6..=9 => Report::Stopped {
            generation,
            output: vec![text(random); random.random_range(0..30)],
        },
        10..=12 => Report::Exited {
            generation,
            rank: any(random, &[0, 1, 2, 5, u32::MAX as usize]),
            how: text(random),
            kind: any(
                random,
                &[
                    ExitKind::Clean,
                    ExitKind::Preempted,
                    ExitKind::CutShort,
                    ExitKind::Failed,
                    ExitKind::Killed,
                    ExitKind::Overran,
                ],
            ),
        },
        13 => Report::Started {
            generation,
            pids: vec![(any(random, &[0, 1, 5, usize::MAX]), 7)],
        },
        _ => Report::Ready { roll_call, port: 0 },
    }
}

fn offer(random: &mut Random) -> Offer {
    let tasks = any(random, &[0, 1, 1, 1, 2, u32::MAX as usize]);
    let job = |name: &str| (name.to_owned(), tasks);
    let jobs = [
        vec![],
        vec![job("worker")],
        vec![job("worker")],
        vec![job("ps")],
        vec![job("a b"), job("ps")],
    ];
    Offer {
        identity: one_in(random, 4).then(|| JobIdentity {
            run_id: text(random),
            command: random.random_range(0..2),
        }),
        name: text(random),
        tasks,
        order: any(random, &[None, Some(0), Some(u32::MAX as usize)]),
        ip: None,
        holds_coordinator: one_in(random, 4),
        job: any(random, &[None, None, None, Some(1)]),
        jobs: any(random, &jobs),
    }
}

fn request(random: &mut Random, state: &State, is_task: bool) -> Request {
    match random.random_range(0..24) {
        0 => Request::Drain { host: text(random) },
        1 => any(
            random,
            &[
                Request::Preempt,
                Request::Shutdown,
                Request::Leave,
                Request::HandOver,
                Request::Closing {
                    stage: ClosingStage::Failing,
                    why: "é".repeat(2000),
                },
            ],
        ),
        2..=3 => Request::NextOrder,
        4..=8 => Request::enlist(offer(random), Ipv4Addr::LOCALHOST.into()),
        _ if is_task => Request::Join {
            host: text(random),
            pid: 1,
            stated: None,
            timeout: ms(500),
        },
        _ => Request::HostReport {
            report: report(random, state),
        },
    }
}

#[test]
fn no_offer_or_report_panics() {
    run_seeds(&chosen_seeds(), |seed| {
        let random = &mut Random::seed_from_u64(seed);
        let policy = Policy {
            settle: ms(20),
            max_restarts: 3,
            ..Policy::new(1, 2)
        };
        let mut state = State::new(Config {
            recoverable: Vec::from_iter(one_in(random, 2).then(|| "worker".to_owned())),
            ..settings(policy)
        });
        let mut now = Time::ZERO;
        for sequence in 1..150 {
            now += ms(random.random_range(0..60));
            state.apply(now, Input::Tick);
            let client = random.random_range(0..5);
            let task = (client < 2).then(|| TaskId::new("worker", client as usize));
            state.apply(
                now,
                Input::Attach {
                    hello: hello(client, task),
                    reached_at: None,
                },
            );
            let input = if one_in(random, 8) {
                let (notice, step) = (random.random_range(0..3), any(random, &[0, 1, u64::MAX]));
                let heartbeat = Heartbeat {
                    proposal: Some(Proposal { notice, step }),
                    goodbye: one_in(random, 2).then(String::new),
                    ..Heartbeat::default()
                };
                Input::Heartbeat {
                    client,
                    attempt: 0,
                    heartbeat,
                }
            } else {
                Input::Request {
                    call: CallId {
                        client,
                        slot: random.random_range(0..2),
                    },
                    sequence,
                    request: request(random, &state, client < 2),
                    payload: Ok(Payload::new(Vec::new(), state.budget())),
                }
            };
            state.apply(now, input);
            if sequence % 10 == 0 {
                state.snapshot(now);
            }
        }
    });
}

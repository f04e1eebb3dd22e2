//! Both halves of the preemption protocol under seeded schedules, with tasks at different steps.

use std::collections::VecDeque;

use rand::{RngExt, SeedableRng};

use super::{Random, config, hello, layout};
use crate::budget::Payload;
use crate::cluster::task::TaskId;
use crate::protocol::sync_point::{Agreement, Proposal, SyncPoints};
use crate::protocol::{Heartbeat, Request};
use crate::state::{CallId, ClientId, Input, Response, State, Time};

#[derive(Default)]
struct Task {
    points: SyncPoints,
    step: u64,
    reached: Vec<u64>,
    heartbeats: VecDeque<Option<Proposal>>,
    /// Responses come from several threads, so they may overtake one another.
    responses: Vec<Agreement>,
}

impl Task {
    /// Passes up to `count` steps, and stops where it must wait to know whether one is a sync point.
    fn work(&mut self, count: usize, stride: u64) {
        for _ in 0..count {
            let Some(is_sync_point) = self.points.pass(self.step) else {
                return;
            };
            if is_sync_point {
                self.reached.push(self.step);
            }
            self.step += stride;
        }
    }
}

struct Coordinator {
    state: State,
    /// The latest that it has announced.
    agreement: Agreement,
}

impl Coordinator {
    fn formed(size: usize) -> Coordinator {
        let mut state = State::new(config(layout(&[("worker", size)])));
        for index in 0..size {
            let client = index as ClientId;
            let attach = Input::Attach {
                hello: hello(client, Some(TaskId::new("worker", index))),
                reached_at: None,
            };
            state.apply(Time::ZERO, attach);
            let join = Input::Request {
                call: CallId { client, slot: 0 },
                sequence: 1,
                request: Request::Join {
                    host: String::new(),
                    pid: 0,
                    stated: None,
                    timeout: Time::MAX,
                },
                payload: Ok(Payload::new(Vec::new(), state.budget())),
            };
            state.apply(Time::ZERO, join);
        }
        let agreement = Agreement::default();
        Coordinator { state, agreement }
    }

    fn apply(&mut self, input: Input) -> Option<Response> {
        let output = self.state.apply(Time::ZERO, input);
        if let Some((_, notice)) = output.notices.last() {
            self.agreement = notice.agreement;
        }
        output.response
    }

    fn heartbeat(&mut self, client: ClientId, proposal: Option<Proposal>) -> Agreement {
        let input = Input::Heartbeat {
            client,
            attempt: 0,
            heartbeat: Heartbeat {
                proposal,
                ..Heartbeat::default()
            },
        };
        let Some(Response::Heartbeat(response)) = self.apply(input) else {
            panic!("a heartbeat got no response");
        };
        response.agreement
    }
}

#[test]
fn tasks_at_different_steps_agree_over_a_thousand_schedules() {
    for seed in 0..1000 {
        let mut random = Random::seed_from_u64(seed);
        let size = random.random_range(2..6);
        let stride = [1, 1, 10][seed as usize % 3];
        let mut coordinator = Coordinator::formed(size);
        let mut tasks = Vec::from_iter((0..size).map(|_| Task::default()));
        let notices = [0; 3].map(|_| random.random_range(0..600));
        let mut passed_at_first_notice = None;
        for turn in 0.. {
            let agreement = coordinator.agreement;
            let is_past_every_point = |task: &Task| {
                task.points.proposal().is_none() && task.step > agreement.step + stride
            };
            if turn > 600
                && agreement.notices == agreement.settled
                && tasks.iter().all(is_past_every_point)
            {
                break;
            }
            assert!(turn < 100_000, "seed {seed}: the tasks are stuck");
            let id = random.random_range(0..size);
            if notices.contains(&turn) {
                let furthest = tasks.iter().map(|task| task.step).max().unwrap();
                passed_at_first_notice.get_or_insert(furthest);
                if random.random() {
                    tasks[id].points.give_notice();
                } else {
                    coordinator.apply(Input::Preempt);
                }
            }
            let task = &mut tasks[id];
            match random.random_range(0..5) {
                0 => task.heartbeats.push_back(task.points.proposal()),
                1 => {
                    if let Some(proposal) = task.heartbeats.pop_front() {
                        let response = coordinator.heartbeat(id as ClientId, proposal);
                        task.responses.push(response);
                    }
                }
                2 if !task.responses.is_empty() => {
                    let place = random.random_range(0..task.responses.len());
                    task.points.hear(task.responses.swap_remove(place));
                }
                // Higher ranks are faster.
                _ => task.work(id + 1, stride),
            }
        }
        let reached = Vec::from_iter(tasks.iter().map(|task| &task.reached));
        assert!(
            reached.iter().all(|own| *own == reached[0]),
            "seed {seed}: {reached:?}"
        );
        assert!(
            reached[0].first() >= passed_at_first_notice.as_ref(),
            "seed {seed}: no point beyond the steps passed"
        );
    }
}

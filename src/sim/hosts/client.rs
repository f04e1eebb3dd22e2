//! The session of a host or a task: it sends heartbeats, and resends its calls after a cut.

use std::time::Duration;

use rand::RngExt;

use super::Surroundings;
use super::hello;
use super::network::Delivery;
use crate::cluster::task::TaskId;
use crate::error::{Error, Result};
use crate::protocol::lease::Lease;
use crate::protocol::sync_point::SyncPoints;
use crate::protocol::{Heartbeat, HeartbeatResponse, Hello, Reply, Request};
use crate::sim::{HEARTBEAT_TIMEOUT, INCARNATION, ms};
use crate::state::{Answer, CallId, ClientId, Input, Response, Time};

/// The longest that a message takes, without a partition.
pub const DELAY_MS: u64 = 30;

#[derive(Default)]
pub struct Client {
    id: ClientId,
    task: Option<TaskId>,
    attempt: u64,
    session: Option<u64>,
    is_welcomed: bool,
    sequence: u64,
    calls: [Option<(u64, Request)>; 2],
    heartbeat: Heartbeat,
    next_heartbeat: Time,
    pub lease: Lease,
    pub sync_points: SyncPoints,
    /// Why it can do no more.
    pub failure: Option<Error>,
}

impl Client {
    pub fn connect(around: &mut Surroundings, machine: usize, task: Option<TaskId>) -> Client {
        let id = around.network.open(machine);
        let mut client = Client {
            id,
            task,
            ..Client::default()
        };
        client.dial(around);
        client
    }

    fn send(&self, around: &mut Surroundings, input: Input) {
        let due = around.now + ms(around.random.random_range(0..=DELAY_MS));
        around.network.send(self.id, due, input);
    }

    fn dial(&mut self, around: &mut Surroundings) {
        self.attempt += 1;
        self.is_welcomed = false;
        let hello = Hello {
            attempt: self.attempt,
            resume: self.session.map(|id| (INCARNATION, id)),
            ..hello(self.id, self.task.clone())
        };
        self.send(
            around,
            Input::Attach {
                hello,
                reached_at: None,
            },
        );
    }

    pub fn cut(&mut self, around: &mut Surroundings) {
        around.network.cut(self.id);
        let (client, attempt) = (self.id, self.attempt);
        self.send(around, Input::ControlBroken { client, attempt });
        self.dial(around);
    }

    /// What the kernel does when the process has gone.
    pub fn close(self, around: &mut Surroundings) {
        let (client, attempt) = (self.id, self.attempt);
        self.send(around, Input::ControlClosed { client, attempt });
    }

    /// What the coordinator sees if a proxy closes only its side.
    pub fn half_close(&self) -> Input {
        let (client, attempt) = (self.id, self.attempt);
        Input::ControlClosed { client, attempt }
    }

    /// What a host's reaper does once it has killed the tasks.
    pub fn confirm_end(&self, around: &mut Surroundings, machine: usize) {
        let mut reaper = Client::connect(around, machine, None);
        reaper.is_welcomed = true;
        reaper.call(around, 0, Request::HostEnded { host: self.id });
        reaper.say_goodbye(around);
    }

    pub fn say_goodbye(mut self, around: &mut Surroundings) {
        self.heartbeat.goodbye = Some("has gone".into());
        self.send_heartbeat(around);
        self.close(around);
    }

    pub fn life_left(&self, now: Time) -> Duration {
        self.lease.rest_of(HEARTBEAT_TIMEOUT, now)
    }

    pub fn send_heartbeat(&mut self, around: &mut Surroundings) {
        if !self.is_welcomed {
            return;
        }
        self.next_heartbeat = around.now + HEARTBEAT_TIMEOUT / 4;
        let proposal = self.sync_points.for_heartbeat();
        let locks = self.lease.for_heartbeat(around.now);
        let heartbeat = Heartbeat {
            proposal,
            locks,
            ..self.heartbeat.clone()
        };
        let (client, attempt) = (self.id, self.attempt);
        self.send(
            around,
            Input::Heartbeat {
                client,
                attempt,
                heartbeat,
            },
        );
    }

    pub fn is_free(&self, slot: u32) -> bool {
        self.calls[slot as usize].is_none()
    }

    pub fn call(&mut self, around: &mut Surroundings, slot: u32, request: Request) {
        self.sequence += 1;
        self.calls[slot as usize] = Some((self.sequence, request));
        self.send_call(around, slot);
    }

    fn send_call(&self, around: &mut Surroundings, slot: u32) {
        if let (true, Some((sequence, request))) =
            (self.is_welcomed, self.calls[slot as usize].clone())
        {
            let call = CallId {
                client: self.id,
                slot,
            };
            let payload = Ok(around.network.empty_payload());
            self.send(
                around,
                Input::Request {
                    call,
                    sequence,
                    request,
                    payload,
                },
            );
        }
    }

    /// Takes what has arrived, up to the next call that has ended.
    pub fn poll(&mut self, around: &mut Surroundings) -> Option<(Request, Result<Answer>)> {
        if around.now >= self.next_heartbeat {
            self.send_heartbeat(around);
        }
        while let Some(delivery) = around.network.receive(self.id, around.now) {
            match delivery {
                Delivery::Response(Response::Welcome(params)) => {
                    self.session = Some(params.session_id);
                    self.is_welcomed = true;
                    self.send_heartbeat(around);
                    self.send_call(around, 0);
                    self.send_call(around, 1);
                }
                Delivery::Response(Response::Heartbeat(news)) => self.hear(around, news),
                Delivery::Response(Response::Heartbeats(_)) => unreachable!("there are no links"),
                Delivery::Response(Response::Refusal(error) | Response::RootCause(error)) => {
                    self.failure.get_or_insert(error);
                }
                Delivery::Hangup => self.dial(around),
                Delivery::Reply(sequence, answer) => {
                    let mut calls = self.calls.iter_mut();
                    let Some((_, request)) =
                        calls.find_map(|call| call.take_if(|(it, _)| *it == sequence))
                    else {
                        continue;
                    };
                    return Some(match answer.reply() {
                        Reply::Failed(error) => (request, Err(error.clone())),
                        _ => (request, Ok(answer)),
                    });
                }
            }
        }
        None
    }

    fn hear(&mut self, around: &mut Surroundings, news: HeartbeatResponse) {
        self.lease.hear(news.stamp);
        self.failure = self.failure.take().or(news.failure).or(news.closed);
        let is_probed = news.probe > self.heartbeat.probe;
        self.heartbeat.probe = self.heartbeat.probe.max(news.probe);
        if self.sync_points.hear(news.agreement) || is_probed {
            self.send_heartbeat(around);
        }
    }
}

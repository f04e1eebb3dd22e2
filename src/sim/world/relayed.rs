//! The coordinator's end of the links: the real directory, with what the server does around it.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use super::links::Frame;
use super::{Effect, World};
use crate::budget::Blob;
use crate::error::{Error, Result};
use crate::front::link::{Directory, LinkId};
use crate::protocol::link::{Caller, Control, Down, Up};
use crate::protocol::{Heartbeat, HeartbeatResponse, Hello, Request};
use crate::relay::batch::Upward;
use crate::sim::outcome::{Notice, Response};
use crate::sim::process::Call;
use crate::sim::{Promise, ensure};
use crate::state::{CallId, ClientId, Input};

#[derive(Default)]
pub struct Relayed {
    pub directory: Directory<LinkId>,
    /// Every call that a relay was given, by its slot and sequence number.
    pub calls: BTreeMap<(CallId, u64), Rc<Call>>,
    notices: Vec<Notice>,
}

impl Relayed {
    /// A notice cannot be made a real response again. So one stands for it, by its number.
    pub fn pack(&mut self, client: ClientId, notice: Notice) -> Down {
        self.notices.push(notice);
        let response = HeartbeatResponse {
            stamp: self.notices.len() as u64,
            ..HeartbeatResponse::default()
        };
        let clients = vec![client];
        Down::Responses { clients, response }
    }

    pub fn unpack(&self, response: &HeartbeatResponse) -> Notice {
        match response.stamp as usize {
            0 => Notice::default(),
            number => self.notices[number - 1].clone(),
        }
    }
}

impl World<'_> {
    pub(super) fn serve_link(&mut self, link: LinkId, upward: Upward) {
        let message = match upward {
            Upward::Message(message) => message,
            Upward::Requests {
                callers,
                request,
                payload,
            } => return self.serve_callers(link, callers, request, payload),
        };
        match message {
            Up::Attach { hello } => self.attach_by(link, hello),
            Up::Heartbeats {
                senders, heartbeat, ..
            } => {
                self.coverage
                    .note_if(senders.len() > 1, "heartbeats that go up together");
                self.hear_by(link, senders, heartbeat);
            }
            Up::Ended {
                control: Control { client, attempt },
                was_closed,
            } => {
                self.dismiss_if_stranger(link, client);
                self.apply(match was_closed {
                    true => Input::ControlClosed { client, attempt },
                    false => Input::ControlBroken { client, attempt },
                });
            }
            Up::Lost {
                host,
                silence,
                controls,
            } => {
                self.coverage.note_if(true, "a loss that a rack reports");
                for control in &controls {
                    self.dismiss_if_stranger(link, control.client);
                }
                self.lose_relay(host, silence, controls);
            }
            Up::Name { .. } | Up::Ping | Up::Requests { .. } | Up::Reads { .. } => {}
        }
    }

    fn dismiss_if_stranger(&mut self, link: LinkId, client: ClientId) -> bool {
        let is_stranger = self.relayed.directory.peer_of(client) != Some(link);
        self.coverage.note_if(is_stranger, "a stranger on a link");
        if is_stranger {
            self.post_down(link, Down::Dismiss { client });
        }
        is_stranger
    }

    fn attach_by(&mut self, link: LinkId, hello: Hello) {
        let (connection, client) = (hello.connection(), hello.client);
        let is_new_session = hello.slot.is_none() && hello.resume.is_none();
        let rank = self.config.check_hello(&hello).ok().flatten();
        let reached_at = None;
        let mut step = (self.checker).apply(self.now, Input::Attach { hello, reached_at });
        let mut effects = Vec::new();
        match step.response.take() {
            Some(Response::Welcome(params)) => {
                if let Some(former) = self.relayed.directory.insert(link, connection) {
                    self.coverage
                        .note_if(true, "a client that is back before its old link ends");
                    effects.push(Effect::Post(former, Down::Dismiss { client }.into()));
                }
                let welcome = Frame::from(Down::Welcome {
                    connection,
                    rank,
                    params,
                });
                match &mut self.disk {
                    Some(disk) if is_new_session => {
                        disk.hold_welcome(vec![Effect::Post(link, welcome)]);
                    }
                    _ => self.post_down(link, welcome),
                }
            }
            Some(Response::Refusal(refusal)) => {
                let error = Error::new(refusal.code, "refused");
                self.post_down(link, Down::Refusal { connection, error });
            }
            other => panic!("a hello got {other:?}"),
        }
        self.carry_out(step, effects);
    }

    fn hear_by(&mut self, link: LinkId, mut senders: Vec<Control>, heartbeat: Heartbeat) {
        senders.retain(|sender| !self.dismiss_if_stranger(link, sender.client));
        let input = Input::Heartbeats {
            senders: senders.clone(),
            heartbeat,
        };
        let step = self.checker.apply(self.now, input);
        let Some(Response::Heartbeats(notices)) = step.response.clone() else {
            panic!("heartbeats got {step:?}");
        };
        for (sender, mut notice) in senders.into_iter().zip(notices) {
            self.leave_out_unsaved_news(&mut notice);
            let response = self.relayed.pack(sender.client, notice);
            self.post_down(link, response);
        }
        self.carry_out(step, Vec::new());
    }

    fn serve_callers(
        &mut self,
        link: LinkId,
        callers: Vec<Caller>,
        request: Request,
        payload: Result<Option<Blob>>,
    ) {
        self.coverage
            .note_if(callers.len() > 1, "requests that go up together");
        let mut calls = Vec::new();
        for caller in callers {
            let call = self.relayed.calls[&(caller.into(), caller.sequence)].clone();
            let has_own_payload = match &payload {
                Ok(blob) => blob.as_deref().unwrap_or_default() == &*call.payload,
                Err(_) => call.payload.len() as u64 > self.config.limits.value_bytes,
            };
            ensure!(
                Promise::OneOutcome,
                call.request == request && has_own_payload,
                "{call:?} has come up as {request:?}, or with another payload"
            );
            if !self.dismiss_if_stranger(link, caller.client) {
                calls.push(call);
            }
        }
        match payload {
            Ok(None) => self.serve_bare_calls(link, calls, request),
            _ => calls.into_iter().for_each(|it| self.serve_call(link, it)),
        }
    }

    pub(super) fn end_link(&mut self, link: LinkId, host: String, silence: Duration) {
        let clients = self.relayed.directory.remove_peer(link).into_iter();
        let controls = clients.filter_map(|(_, control)| control).collect();
        self.lose_relay(host, silence, controls);
    }

    fn lose_relay(&mut self, host: String, silence: Duration, controls: Vec<Control>) {
        let case = match silence.is_zero() {
            true => "clients whose link is closed",
            false => "clients whose link falls silent",
        };
        self.coverage.note_if(!controls.is_empty(), case);
        self.apply(Input::RelayLost {
            host,
            silence,
            controls,
        });
    }
}

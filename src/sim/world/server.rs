//! What the server does around the rules: messages become inputs, and each step's effects go out.

use std::net::Ipv4Addr;
use std::rc::Rc;

use super::links::Frame;
use super::{Connection, Effect, FAULTS_END, Route, World};
use crate::budget::Payload;
use crate::error::{Code, Error};
use crate::protocol::Request;
use crate::protocol::link::Caller;
use crate::protocol::link::Down;
use crate::sim::coverage::Seen;
use crate::sim::model::is_read;
use crate::sim::outcome::{self, Notice, Outcome, Response, Step};
use crate::sim::process::{Call, ToClient, ToServer};
use crate::sim::workload::one_in;
use crate::sim::{Promise, ensure};
use crate::state::Input;

impl World<'_> {
    pub(super) fn serve(&mut self, connection: Connection, message: ToServer) {
        let (client, attempt) = connection;
        let is_new_session = matches!(&message, ToServer::Hello(hello) if hello.slot.is_none() && hello.resume.is_none());
        let input = match message {
            ToServer::Hello(hello) => {
                if hello.slot.is_none() {
                    let peer = self.peers.entry(client).or_default();
                    peer.control = peer.control.max(attempt);
                }
                let is_remote = one_in(&mut self.random, 30);
                Input::Attach {
                    hello: *hello,
                    reached_at: is_remote.then(|| Ipv4Addr::from(client as u32).into()),
                }
            }
            ToServer::Heartbeat(heartbeat) => Input::Heartbeat {
                client,
                attempt,
                heartbeat: *heartbeat,
            },
            ToServer::Close => Input::ControlClosed { client, attempt },
            ToServer::Reset => Input::ControlBroken { client, attempt },
            // A connection is closed with its session, so it never reaches a later one.
            ToServer::Call(_, session_id) if session_id != self.peers[&client].session_id => return,
            ToServer::Call(call, _) => return self.serve_call(attempt, call),
        };
        let Some(mut response) = self.apply(input) else {
            return;
        };
        if let Response::Welcome(params) = &response {
            self.peers.entry(client).or_default().session_id = params.session_id;
        }
        match (&mut self.disk, &mut response) {
            (Some(disk), Response::Welcome(_)) if is_new_session => {
                disk.hold_welcome(vec![Effect::Send(connection, ToClient::Response(response))]);
                return self.ask_for_commit();
            }
            (_, Response::Heartbeat(notice)) => self.leave_out_unsaved_news(notice),
            _ => {}
        }
        self.send(connection, ToClient::Response(response));
    }

    pub(super) fn leave_out_unsaved_news(&mut self, notice: &mut Notice) {
        let state = self.checker.state();
        if self
            .disk
            .as_ref()
            .is_some_and(|disk| disk.lacks_news(state))
        {
            notice.agreement = Default::default();
            self.coverage.note_if(
                notice.failure.take().is_some(),
                "news that a heartbeat response leaves out",
            );
        }
    }

    pub(super) fn serve_call(&mut self, connection: u64, call: Rc<Call>) {
        // The server skips a payload that is past the value limit as it arrives.
        let payload = if call.payload.len() as u64 > self.config.limits.value_bytes {
            Err(Error::new(
                Code::ResourceExhausted,
                "the value is too large",
            ))
        } else {
            Ok(Payload::new(call.payload.to_vec(), self.checker.budget()))
        };
        let input = Input::Request {
            call: call.id,
            sequence: call.sequence,
            request: call.request.clone(),
            payload,
        };
        let session_id = self.checker.session_id(call.id.client);
        let mut step = self.checker.apply(self.now, input);
        let own = self.route_call(connection, call, session_id, &mut step);
        self.carry_out(step, Vec::from_iter(own));
    }

    /// Gives the rules one input for calls that a link has brought together.
    pub(super) fn serve_bare_calls(&mut self, link: u64, calls: Vec<Rc<Call>>, request: Request) {
        let as_caller = |call: &Rc<Call>| Caller {
            client: call.id.client,
            slot: call.id.slot,
            sequence: call.sequence,
        };
        let callers = calls.iter().map(as_caller).collect();
        let sessions = Vec::from_iter(calls.iter().map(|it| self.checker.session_id(it.id.client)));
        let mut step = (self.checker).apply(self.now, Input::Requests { callers, request });
        let mut replies = Vec::new();
        // A reply is to the last call in its slot.
        for (call, session_id) in calls.into_iter().zip(sessions).rev() {
            replies.extend(self.route_call(link, call, session_id, &mut step));
        }
        self.carry_out(step, replies);
    }

    /// Notes where the reply to a call goes, and takes that out of the step if it is there.
    fn route_call(
        &mut self,
        connection: u64,
        call: Rc<Call>,
        session_id: Option<u64>,
        step: &mut Step,
    ) -> Option<Effect> {
        let own = step.replies.extract_if(.., |(id, _)| *id == call.id).next();

        let newest = self.routes.get_mut(&call.id);
        let newest = newest.filter(|route| route.call.sequence >= call.sequence);
        let is_resend = newest.is_some();
        match newest {
            Some(route) if route.call.sequence > call.sequence => {}
            Some(route) => {
                if connection > route.connection || self.peers[&call.id.client].relay.is_some() {
                    route.connection = connection;
                }
                route.is_waiting = own.is_none();
            }
            None => {
                let route = Route {
                    call: call.clone(),
                    session_id,
                    connection,
                    is_waiting: own.is_none(),
                    has_outlasted_crash: false,
                };
                self.routes.insert(call.id, route);
            }
        }
        own.map(|(id, outcome)| {
            let route = Route {
                call,
                connection,
                ..self.routes[&id].clone()
            };
            Effect::Reply {
                route,
                outcome,
                is_resend,
            }
        })
    }

    fn reply(&mut self, route: &Route, outcome: Outcome, is_resend: bool) {
        let call = &*route.call;
        if let Some(disk) = &self.disk {
            let changes_nothing = is_read(&call.request) || outcome.code() == Some(Code::Unknown);
            let saved = &disk.memo().checkpoint;
            ensure!(
                Promise::Recovery,
                changes_nothing || saved.has_decided(call.id, call.sequence, route.session_id),
                "{call:?} got {outcome:?}, which a crash would lose"
            );
        }
        if let (Request::Lock { name, .. }, Outcome::Number(_)) = (&call.request, &outcome)
            && !self.history.has_replied(call)
        {
            let trusting = self.trusting(name);
            ensure!(
                Promise::Locks,
                trusting.is_empty(),
                "at {:?}, {call:?} was granted while {trusting:?} still trusted the lock",
                self.now
            );
        }
        self.history.replied(call, &outcome);
        let relays = self.path(self.peers[&call.id.client].relay).count();
        self.coverage.note_reply(&Seen {
            call,
            outcome: &outcome,
            is_resend,
            is_during_faults: self.now < FAULTS_END,
            has_outlasted_crash: route.has_outlasted_crash,
            relays,
        });
        if relays > 0 {
            let reply = Frame::Replies(vec![call.caller()], outcome);
            return self.post_down(route.connection, reply);
        }
        let reply = ToClient::Reply(call.sequence, outcome);
        self.send((call.id.client, route.connection), reply);
    }

    pub(super) fn apply(&mut self, input: Input) -> Option<Response> {
        let step = self.checker.apply(self.now, input);
        self.carry_out(step, Vec::new())
    }

    pub(super) fn carry_out(&mut self, step: Step, mut effects: Vec<Effect>) -> Option<Response> {
        self.coverage.note_step(&step);
        self.check_gentle_step(&step);
        for (id, outcome) in step.replies {
            let route = self.routes.get_mut(&id).unwrap();
            ensure!(
                Promise::OneOutcome,
                route.is_waiting,
                "{:?} ended twice",
                route.call
            );
            route.is_waiting = false;
            effects.push(Effect::Reply {
                route: route.clone(),
                outcome,
                is_resend: false,
            });
        }
        for (client, notice) in step.notices {
            if let Some(link) = self.relayed.directory.peer_of(client) {
                effects.push(Effect::Post(link, self.relayed.pack(client, notice).into()));
            } else if self.peers[&client].relay.is_none() {
                let notice = ToClient::Response(Response::Heartbeat(notice));
                effects.push(Effect::Send((client, self.peers[&client].control), notice));
            }
        }
        for client in step.disconnects {
            if let Some(link) = self.relayed.directory.remove(client) {
                effects.push(Effect::Post(link, Down::Dismiss { client }.into()));
            } else if self.peers[&client].relay.is_none() {
                let control = (client, self.peers[&client].control);
                effects.push(Effect::Send(control, ToClient::Hangup));
            }
        }
        for event in step.events {
            if let outcome::Event::Formed(generation) = event {
                effects.push(Effect::Formed(generation));
            }
        }
        let ready = match &mut self.disk {
            Some(disk) => disk.hold(self.checker.state(), effects),
            None => Some(effects),
        };
        self.perform(ready.unwrap_or_default());
        self.ask_for_commit();
        step.response
    }

    pub(super) fn perform(&mut self, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Reply {
                    route,
                    outcome,
                    is_resend,
                } => self.reply(&route, outcome, is_resend),
                Effect::Send(connection, message) => self.send(connection, message),
                Effect::Post(link, frame) => self.post_down(link, frame),
                Effect::Formed(generation) => self.generation = generation,
            }
        }
    }
}

//! A simulated relay: the real router, with what its threads do around it.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::links::{Frame, Link};
use super::{Connection, Event, World};
use crate::budget::{Budget, Payload};
use crate::error::Result;
use crate::front::link::LinkId;
use crate::limits::{check_value, link_timeout};
use crate::protocol::link::{Caller, ConnectionId, Control, Down, Up};
use crate::relay::batch::Upward;
use crate::relay::router::{Peer, Router};
use crate::sim::outcome::{Outcome, Response};
use crate::sim::process::{Call, ToClient, ToServer};
use crate::sim::{HEARTBEAT_TIMEOUT, ms};
use crate::state::{CallId, ClientId, Time};

pub struct Relay {
    pub host: &'static str,
    /// `None` for the coordinator.
    pub upstream: Option<usize>,
    /// The link that it has open, or is opening.
    pub link: Option<LinkId>,
    pub serving: Option<Serving>,
    /// When it next dials, if it has no link. A relay that is not running is one that does not dial.
    pub next_dial: Time,
    pub budget: Arc<Budget>,
    heard: Time,
    wakeup: Time,
}

/// All that ends with a link.
pub struct Serving {
    pub router: Router,
    /// The attempt number of each client's connection for a slot, or for control.
    connections: BTreeMap<(ClientId, Option<u32>), u64>,
    /// The connections whose hellos have gone up, with what has come on each since.
    dialling: BTreeMap<Connection, Vec<ToServer>>,
    /// The sequence number and the connection of each call that has gone up.
    calls: BTreeMap<CallId, (u64, u64)>,
}

impl Relay {
    pub fn new(host: &'static str, upstream: Option<usize>) -> Relay {
        Relay {
            host,
            upstream,
            link: None,
            serving: None,
            next_dial: Time::ZERO,
            budget: Budget::new(u64::MAX),
            heard: Time::ZERO,
            wakeup: Time::ZERO,
        }
    }

    fn next_due(&self) -> Time {
        let silence_ends = self.heard + link_timeout(HEARTBEAT_TIMEOUT);
        match (&self.serving, self.link) {
            (Some(serving), _) => {
                // Virtual time keeps to whole milliseconds, which the wire does not round.
                let due = serving.router.next_due().as_nanos().div_ceil(1_000_000);
                ms(due as u64).min(silence_ends)
            }
            (None, Some(_)) => silence_ends,
            (None, None) => self.next_dial,
        }
    }
}

impl World<'_> {
    /// Does what is due at a relay. It follows everything else that happens there.
    pub(super) fn tend(&mut self, index: usize) {
        let (now, relay) = (self.now, &mut self.relays[index]);
        match (relay.link, &mut relay.serving) {
            (None, _) if now >= relay.next_dial => self.dial(index),
            (Some(link), _) if now >= relay.heard + link_timeout(HEARTBEAT_TIMEOUT) => {
                self.check_link_timeout(link);
                self.drop_uplink(index);
            }
            (Some(link), Some(serving)) => {
                for upward in serving.router.take_due(now) {
                    self.post_up(link, Frame::Up(upward.into()));
                }
            }
            _ => {}
        }
        let relay = &mut self.relays[index];
        let due = relay.next_due();
        if due < Time::MAX && (due < relay.wakeup || relay.wakeup <= now) {
            relay.wakeup = due;
            self.schedule(due, Event::RelayTimer(index));
        }
    }

    fn dial(&mut self, relay: usize) {
        let id = self.links.all.len() as LinkId;
        let link = Link {
            relay,
            is_silent: false,
            upper_end: None,
        };
        self.links.all.insert(id, link);
        (self.relays[relay].link, self.relays[relay].heard) = (Some(id), self.now);
        self.post_up(id, Frame::Open);
    }

    /// Ends a relay's link, and every connection that it carried.
    pub(super) fn drop_uplink(&mut self, relay: usize) {
        self.relays[relay].next_dial = self.after(10..100);
        if let Some(link) = self.relays[relay].link.take() {
            self.post_up(link, Frame::Close);
        }
        let Some(serving) = self.relays[relay].serving.take() else {
            return;
        };
        let connections = serving.connections.into_iter();
        let connections = connections.map(|((client, _), attempt)| (client, attempt));
        for connection in connections.chain(serving.dialling.into_keys()) {
            self.tell(connection, ToClient::Hangup);
        }
        for link in self.links_into(Some(relay)) {
            self.close_upper_end(link);
        }
    }

    fn serving(&mut self, relay: usize) -> &mut Serving {
        self.relays[relay].serving.as_mut().unwrap()
    }

    fn tell(&mut self, connection: Connection, message: ToClient) {
        self.transmit(connection, Event::ToClient(connection, message.into()));
    }

    /// The delay stands for the client's pause before it dials again.
    fn turn_away(&mut self, connection: Connection) {
        let at = self.after(20..100);
        self.schedule(at, Event::ToClient(connection, ToClient::Hangup.into()));
    }

    pub(super) fn take_from_client(&mut self, connection: Connection, message: ToServer) {
        let (client, attempt) = connection;
        let relay = self.peers[&client].relay.unwrap();
        let Some(serving) = &mut self.relays[relay].serving else {
            if matches!(message, ToServer::Hello(_)) {
                self.turn_away(connection);
            }
            return;
        };
        if let Some(unread) = serving.dialling.get_mut(&connection) {
            return unread.push(message);
        }
        let current = |slot| serving.connections.get(&(client, slot)).copied();
        let control = Control { client, attempt };
        let message = match message {
            ToServer::Hello(hello) if current(hello.slot) >= Some(attempt) => return,
            ToServer::Hello(hello) => {
                serving.dialling.insert(connection, Vec::new());
                Up::Attach { hello: *hello }
            }
            ToServer::Call(call, _) if current(Some(call.id.slot)) == Some(attempt) => {
                serving.calls.insert(call.id, (call.sequence, attempt));
                return self.take_call(relay, call);
            }
            _ if current(None) != Some(attempt) => return,
            ToServer::Heartbeat(heartbeat) => Up::Heartbeats {
                senders: vec![control],
                may_wait: false,
                heartbeat: *heartbeat,
            },
            end => {
                serving.connections.remove(&(client, None));
                Up::Ended {
                    control,
                    was_closed: matches!(end, ToServer::Close),
                }
            }
        };
        serving.router.take_message(self.now, Peer::Own, message);
        self.tend(relay);
    }

    fn take_call(&mut self, relay: usize, call: Rc<Call>) {
        let payload = check_value(call.payload.len(), self.config.limits.value_bytes);
        let payload = self.payload_at(relay, payload.map(|()| call.payload.to_vec()));
        let (now, callers, request) = (self.now, vec![call.caller()], call.request.clone());
        let router = &mut self.serving(relay).router;
        router.take_requests(now, Peer::Own, callers, request, payload);
        self.relayed.calls.insert((call.id, call.sequence), call);
        self.tend(relay);
    }

    fn payload_at(&self, relay: usize, bytes: Result<Vec<u8>>) -> Result<Payload> {
        Ok(Payload::new(bytes?, &self.relays[relay].budget))
    }

    /// Takes what a relay further down has sent.
    pub(super) fn pass_up(&mut self, relay: usize, link: LinkId, upward: Upward) {
        let (now, peer) = (self.now, Peer::Link(link));
        let strangers = match upward {
            Upward::Message(message) => {
                let router = &mut self.serving(relay).router;
                router.take_message(now, peer, message)
            }
            Upward::Requests {
                callers,
                request,
                payload,
            } => {
                let bytes = payload.map(|blob| blob.as_deref().unwrap_or_default().to_vec());
                let payload = self.payload_at(relay, bytes);
                let router = &mut self.serving(relay).router;
                router.take_requests(now, peer, callers, request, payload)
            }
        };
        for client in strangers {
            self.post_down(link, Down::Dismiss { client });
        }
        self.tend(relay);
    }

    pub(super) fn take_from_above(&mut self, link: LinkId, frame: Frame) {
        let relay = self.link(link).relay;
        if self.relays[relay].link != Some(link) {
            return;
        }
        self.relays[relay].heard = self.now;
        match frame {
            Frame::Open => {
                self.relays[relay].serving = Some(Serving {
                    router: Router::new(self.now, HEARTBEAT_TIMEOUT),
                    connections: BTreeMap::new(),
                    dialling: BTreeMap::new(),
                    calls: BTreeMap::new(),
                });
            }
            Frame::Down(message) => {
                for (peer, message) in self.serving(relay).router.route(*message) {
                    match peer {
                        Peer::Own => self.hand_out(relay, message),
                        Peer::Link(below) => self.post_down(below, message),
                    }
                }
            }
            Frame::Replies(callers, outcome) => self.hand_out_reply(relay, callers, outcome),
            _ => self.drop_uplink(relay),
        }
        self.tend(relay);
    }

    fn hand_out_reply(&mut self, relay: usize, callers: Vec<Caller>, outcome: Outcome) {
        self.coverage
            .note_if(callers.len() > 1, "a reply that comes down once");
        let now = self.now;
        for (peer, callers) in self.serving(relay).router.route_replies(now, callers) {
            if let Peer::Link(below) = peer {
                self.post_down(below, Frame::Replies(callers, outcome.clone()));
                continue;
            }
            for caller in callers {
                let calls = &mut self.serving(relay).calls;
                if let Some(&(sequence, attempt)) = calls.get(&caller.into())
                    && sequence == caller.sequence
                {
                    calls.remove(&caller.into());
                    let reply = ToClient::Reply(sequence, outcome.clone());
                    self.tell((caller.client, attempt), reply);
                }
            }
        }
    }

    /// Carries out a message for a relay's own clients.
    fn hand_out(&mut self, relay: usize, message: Down) {
        match message {
            Down::Welcome {
                connection, params, ..
            } => self.welcome(relay, connection, Response::Welcome(params)),
            Down::Refusal { connection, error } => {
                let connection = (connection.client, connection.attempt);
                self.serving(relay).dialling.remove(&connection);
                let refusal = Response::Refusal(error.code().into());
                self.tell(connection, ToClient::Response(refusal));
            }
            Down::Responses {
                mut clients,
                response,
            } => {
                // After a Busy, their order is that of a hash table.
                clients.sort_unstable();
                for client in clients {
                    if let Some(&attempt) = self.serving(relay).connections.get(&(client, None)) {
                        let notice = Response::Heartbeat(self.relayed.unpack(&response));
                        self.tell((client, attempt), ToClient::Response(notice));
                    }
                }
            }
            Down::Dismiss { client } => {
                let connections = &mut self.serving(relay).connections;
                let ended = connections.extract_if(.., |(id, _), _| *id == client);
                for (_, attempt) in Vec::from_iter(ended) {
                    self.tell((client, attempt), ToClient::Hangup);
                }
            }
            other => panic!("the router has routed {other:?}"),
        }
    }

    fn welcome(&mut self, relay: usize, id: ConnectionId, welcome: Response) {
        let connection = (id.client, id.attempt);
        let serving = self.serving(relay);
        let unread = serving.dialling.remove(&connection).unwrap();
        let current = serving.connections.entry((id.client, id.slot)).or_default();
        // Its client has given up on one that a later one has overtaken.
        if *current < id.attempt {
            *current = id.attempt;
            self.tell(connection, ToClient::Response(welcome));
            for message in unread {
                self.take_from_client(connection, message);
            }
        }
    }
}

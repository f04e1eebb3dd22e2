//! A relay's rules for the life of one link upstream, with no clock, thread or socket.
//!
//! They decide nothing for the job: only which peer a message is for, and what goes up together. Sessions
//! stay between each client and the coordinator, so a relay knows nothing that it would be a loss to forget.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::batch::{Batch, Upward};
use super::coalesce::Coalescer;
use crate::budget::Payload;
use crate::error::Result;
use crate::front::link::{Directory, LinkId};
use crate::limits::{BULKY_BYTES, heartbeat_interval};
use crate::protocol::link::{Caller, ConnectionId, Control, Down, Up};
use crate::protocol::sync_point::Proposal;
use crate::protocol::{Heartbeat, Request};
use crate::state::{ClientId, Time};

/// How long a request may wait for its equals. Stragglers are judged by longer gaps than this.
const LONGEST_HOLD: Duration = Duration::from_millis(2);
/// The same for a read of a long list, while its equal is unanswered. That one's answer ends the hold.
const LONGEST_LIST_HOLD: Duration = Duration::from_millis(50);

/// Where a client's connections are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Peer {
    /// At this relay.
    Own,
    /// At a relay further down.
    Link(LinkId),
}

pub struct Router {
    interval: Duration,
    directory: Directory<Peer>,
    /// The hellos that have gone up, and have had no answer.
    dialling: HashMap<ConnectionId, Peer>,
    /// Of the relay's own clients.
    last_heartbeats: HashMap<ClientId, LastHeartbeat>,
    coalescer: Coalescer,
    batch: Batch,
    /// When the routine heartbeats next go up, with a ping.
    next_ping: Time,
}

/// What tells a routine heartbeat from one with news.
struct LastHeartbeat {
    time: Time,
    attempt: u64,
    probe: u64,
    proposal: Option<Proposal>,
}

impl Router {
    pub fn new(now: Time, heartbeat_timeout: Duration) -> Router {
        Router {
            interval: heartbeat_interval(heartbeat_timeout),
            directory: Directory::default(),
            dialling: HashMap::new(),
            last_heartbeats: HashMap::new(),
            coalescer: Coalescer::default(),
            batch: Batch::default(),
            next_ping: now,
        }
    }

    /// When [`Router::take_due`] next has something.
    pub fn next_due(&self) -> Time {
        self.next_ping.min(self.batch.due())
    }

    /// What must go up now. Call it after anything else.
    pub fn take_due(&mut self, now: Time) -> Vec<Upward> {
        if now >= self.next_ping {
            self.next_ping = now + self.interval / 3;
            self.batch.send(now, Up::Ping);
        }
        self.batch.take_due(now)
    }

    /// Leaves out what is about a client that is not this peer's. The clients returned are to be dismissed.
    pub fn take_message(&mut self, now: Time, peer: Peer, message: Up) -> Vec<ClientId> {
        let mut strangers = Vec::new();
        let mut is_known = |control: &Control| {
            let is_known = self.directory.peer_of(control.client) == Some(peer);
            if !is_known {
                strangers.push(control.client);
            }
            is_known
        };
        match message {
            Up::Attach { hello } => {
                self.dialling.insert(hello.connection(), peer);
                self.batch.send(now, Up::Attach { hello });
            }
            Up::Heartbeats {
                mut senders,
                may_wait,
                heartbeat,
            } => {
                senders.retain(&mut is_known);
                self.take_heartbeats(now, peer, senders, may_wait, heartbeat);
            }
            Up::Ended {
                control,
                was_closed,
            } => {
                if is_known(&control) {
                    let ended = Up::Ended {
                        control,
                        was_closed,
                    };
                    self.batch.send(now, ended);
                }
                strangers.clear();
            }
            Up::Lost {
                host,
                silence,
                mut controls,
            } => {
                controls.retain(&mut is_known);
                strangers.clear();
                self.report_loss(now, host, silence, controls);
            }
            Up::Name { .. } | Up::Ping | Up::Requests { .. } | Up::Reads { .. } => {}
        }
        strangers
    }

    fn take_heartbeats(
        &mut self,
        now: Time,
        peer: Peer,
        senders: Vec<Control>,
        may_wait: bool,
        heartbeat: Heartbeat,
    ) {
        let Some(&first) = senders.first() else {
            return;
        };
        // A client takes a heartbeat that is unanswered for an interval as lost. So two relays on its way
        // may hold it, for a third of that each.
        let (due, may_wait_again) = match peer {
            Peer::Own if self.is_routine(now, first, &heartbeat) => (self.next_ping, true),
            Peer::Link(_) if may_wait => (self.next_ping, false),
            _ => (now, false),
        };
        (self.batch).add_heartbeats(now, due, senders, may_wait_again, heartbeat);
    }

    /// Whether a heartbeat was sent only because its time had come, so that nobody waits for its response.
    fn is_routine(&mut self, now: Time, sender: Control, heartbeat: &Heartbeat) -> bool {
        let this = LastHeartbeat {
            time: now,
            attempt: sender.attempt,
            probe: heartbeat.probe,
            proposal: heartbeat.proposal,
        };
        let Some(last) = self.last_heartbeats.insert(sender.client, this) else {
            return false;
        };
        let is_on_time = now - last.time >= self.interval * 7 / 8;
        let is_unchanged = (last.attempt, last.probe, last.proposal)
            == (sender.attempt, heartbeat.probe, heartbeat.proposal);
        let has_overrun = heartbeat.sections.iter().any(|it| it.age >= it.limit);
        let has_request = !heartbeat.cancels.is_empty() || heartbeat.locks.is_some();
        let is_last = heartbeat.report.is_some() || heartbeat.goodbye.is_some();
        is_on_time && is_unchanged && !has_overrun && !has_request && !is_last
    }

    /// Leaves out the callers that are not this peer's, and returns those, which are to be dismissed.
    pub fn take_requests(
        &mut self,
        now: Time,
        peer: Peer,
        mut callers: Vec<Caller>,
        request: Request,
        payload: Result<Payload>,
    ) -> Vec<ClientId> {
        let is_stranger = |caller: &mut Caller| self.directory.peer_of(caller.client) != Some(peer);
        let strangers = callers.extract_if(.., is_stranger);
        let strangers = strangers.map(|caller| caller.client).collect();
        if callers.is_empty() {
            return strangers;
        }
        let payload = payload.map(|it| (!it.bytes.is_empty()).then(|| it.keep_anyway()));
        let is_large = matches!(&payload, Ok(Some(bytes)) if bytes.len() > BULKY_BYTES);
        let may_wait = self.coalescer.add_request(&callers, &request) && !is_large;
        let due = match may_wait {
            true if request.is_bulk() => now + LONGEST_LIST_HOLD,
            true => now + LONGEST_HOLD,
            false => now,
        };
        self.batch.add_requests(now, due, callers, request, payload);
        strangers
    }

    /// A link from below has ended, and was last heard `silence` ago.
    pub fn close_link(&mut self, now: Time, link: LinkId, host: String, silence: Duration) {
        let peer = Peer::Link(link);
        let mut controls = Vec::new();
        for (client, control) in self.directory.remove_peer(peer) {
            self.coalescer.remove_client(client);
            controls.extend(control);
        }
        self.report_loss(now, host, silence, controls);
    }

    fn report_loss(&mut self, now: Time, host: String, silence: Duration, controls: Vec<Control>) {
        if !controls.is_empty() {
            let lost = Up::Lost {
                host,
                silence,
                controls,
            };
            self.batch.send(now, lost);
        }
    }

    /// Divides a message from above among the peers that it is for. Replies have [`Router::route_replies`].
    pub fn route(&mut self, message: Down) -> Vec<(Peer, Down)> {
        let mut routed = Vec::new();
        match message {
            Down::Welcome {
                connection, rank, ..
            } => {
                let Some(peer) = self.dialling.remove(&connection) else {
                    return routed;
                };
                let client = connection.client;
                if let Some(former) = self.directory.insert(peer, connection) {
                    routed.push((former, Down::Dismiss { client }));
                }
                if let Some(rank) = rank {
                    self.coalescer.add_task(client, rank);
                }
                routed.push((peer, message));
            }
            Down::Refusal { connection, .. } => {
                routed.extend(
                    self.dialling
                        .remove(&connection)
                        .map(|peer| (peer, message)),
                );
            }
            Down::Responses { clients, response } => {
                for (peer, clients) in self.by_peer(clients, |client| *client) {
                    let response = response.clone();
                    routed.push((peer, Down::Responses { clients, response }));
                }
            }
            Down::Dismiss { client } => {
                self.coalescer.remove_client(client);
                self.last_heartbeats.remove(&client);
                routed.extend(self.directory.remove(client).map(|peer| (peer, message)));
            }
            Down::Busy => {
                let clients = self.directory.clients().map(|(client, _)| client).collect();
                for (peer, clients) in self.by_peer(clients, |client| *client) {
                    // An empty response undoes nothing that an earlier one said.
                    let response = Default::default();
                    routed.push((peer, Down::Responses { clients, response }));
                }
            }
            Down::Pong | Down::Replies { .. } | Down::ForgetLists => {}
        }
        routed
    }

    /// Divides the callers of one reply among their peers.
    pub fn route_replies(
        &mut self,
        now: Time,
        callers: Vec<Caller>,
    ) -> BTreeMap<Peer, Vec<Caller>> {
        for caller in &callers {
            if self.coalescer.remove_request(*caller) {
                self.batch.hasten(now);
            }
        }
        self.by_peer(callers, |caller| caller.client)
    }

    fn by_peer<T>(&self, items: Vec<T>, client: impl Fn(&T) -> ClientId) -> BTreeMap<Peer, Vec<T>> {
        let mut divided = BTreeMap::<Peer, Vec<T>>::new();
        for item in items {
            if let Some(peer) = self.directory.peer_of(client(&item)) {
                divided.entry(peer).or_default().push(item);
            }
        }
        divided
    }

    /// Whether it holds nothing for any client.
    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        let has_none = self.directory.len() == 0 && self.last_heartbeats.is_empty();
        has_none && self.dialling.is_empty() && self.coalescer.is_empty()
    }
}

//! What the threads of a relay share, and how a batch goes up.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::batch::Upward;
use super::lists::SentLists;
use super::outage::Outage;
use super::router::Router;
use crate::agent::session::Target;
use crate::budget::{Budget, Payload};
use crate::error::Result;
use crate::front::backend::Front;
use crate::front::connection::Connection;
use crate::front::link::{Lane, LinkId};
use crate::front::registry::Registry;
use crate::front::replies::ReplyRoutes;
use crate::limits::BULKY_BYTES;
use crate::protocol::link::{ConnectionId, OwnRequest, Up};
use crate::protocol::{Hello, Request, SessionParams, frame_head};
use crate::state::Time;
use crate::transport::stream::Stream;

/// The bulk lane gets one of so many pings.
const PINGS_PER_BULK_PING: u64 = 3;

pub struct Shared {
    pub core: Mutex<Core>,
    /// Announces a link, a verdict or the stop.
    pub changed: Condvar,
    /// Wakes the thread that sends batches.
    due_sooner: Condvar,
    pub front: Front,
    pub target: Target,
    pub host_name: String,
    started: Instant,
}

pub struct Core {
    /// Its own clients' connections, and the links from below. Without a link upstream, it has only
    /// those that are to hear the verdict.
    pub registry: Registry,
    pub routes: ReplyRoutes,
    pub uplink: Option<Uplink>,
    /// The connections whose hellos have gone up.
    pub dialling: HashMap<ConnectionId, Dialling>,
    pub outage: Outage,
    /// The stream on which a link is being opened, so that a stop can end that.
    pub opening: Weak<Stream>,
    /// The id of that link, by which the relay knows a hello of its own.
    pub opening_id: Option<LinkId>,
    pub stopped: bool,
    /// When the thread that sends batches will next wake.
    next_wakeup: Time,
}

pub struct Dialling {
    pub connection: Arc<Connection>,
    pub hello: Hello,
    pub outcome: Sender<Result<SessionParams>>,
}

pub struct Uplink {
    pub main: Arc<Lane>,
    pub bulk: Arc<Lane>,
    pub params: SessionParams,
    /// This host's address as the upstream sees it, unless that is loopback.
    pub own_ip: Option<IpAddr>,
    /// The address at which the upstream was last told that this host is reached.
    pub told_ip: Option<IpAddr>,
    pub router: Router,
    pub lists: SentLists,
    pub pings: u64,
}

pub fn post_own_request(lane: &Lane, request: OwnRequest) {
    let nobodys = Up::Requests {
        callers: Vec::new(),
        refusal: None,
    };
    lane.post().message(&nobodys).message(&(0u64, request));
}

impl Uplink {
    /// Call it before a hello goes up. An upstream on this host cannot see the address that was dialled,
    /// which the tasks of this host need for their own.
    pub fn note_reached_at(&mut self, ip: Option<IpAddr>) {
        if let (None, Some(ip)) = (self.own_ip, ip)
            && self.told_ip.replace(ip) != Some(ip)
        {
            post_own_request(&self.main, OwnRequest::ReachedAt { ip });
        }
    }

    fn post(&mut self, now: Time, upward: Upward, budget: &Arc<Budget>) {
        match upward {
            Upward::Message(message) => {
                if message == Up::Ping {
                    self.pings += 1;
                    if self.pings.is_multiple_of(PINGS_PER_BULK_PING) {
                        self.bulk.post().message(&message);
                    }
                    if self.lists.expire(now) {
                        post_own_request(&self.bulk, OwnRequest::KeepLists);
                    }
                }
                self.main.post().message(&message);
            }
            Upward::Requests {
                callers,
                mut request,
                payload,
            } => {
                if let Ok(None) = payload
                    && let Some(place) = self.lists.place(now, &mut request)
                {
                    // Only on one lane do both ends see the lists in one order.
                    let head = Payload::new(frame_head(&(0u64, request), 0), budget);
                    let reads = Up::Reads { callers, place };
                    return self.bulk.post().message(&reads).frame(head, None);
                }
                let (refusal, payload) = match payload {
                    Ok(payload) => (None, payload),
                    Err(refusal) => (Some(refusal), None),
                };
                let is_slow = request.is_bulk() || matches!(request, Request::Status { .. });
                let length = payload.as_ref().map_or(0, |it| it.len());
                // The callers have the sequence numbers.
                let head = frame_head(&(0u64, request), length);
                let lane = match head.len() + length > BULKY_BYTES || is_slow {
                    true => &self.bulk,
                    false => &self.main,
                };
                (lane.post().message(&Up::Requests { callers, refusal }))
                    .frame(Payload::new(head, budget), payload);
            }
        }
    }
}

impl Core {
    /// Drops the link upstream, and all that came through it. Returns the connections, which are to be retired.
    pub fn drop_uplink(&mut self) -> (Option<Uplink>, Vec<Arc<Connection>>) {
        self.dialling.clear();
        self.routes = ReplyRoutes::default();
        (self.uplink.take(), self.registry.clear())
    }
}

impl Shared {
    pub fn new(front: Front, target: Target, host_name: String, connections: usize) -> Shared {
        Shared {
            core: Mutex::new(Core {
                registry: Registry::new(0, connections),
                routes: ReplyRoutes::default(),
                uplink: None,
                dialling: HashMap::new(),
                outage: Outage {
                    finding: "it has had no answer yet".to_owned(),
                    ..Outage::default()
                },
                opening: Weak::new(),
                opening_id: None,
                stopped: false,
                next_wakeup: Time::MAX,
            }),
            changed: Condvar::new(),
            due_sooner: Condvar::new(),
            front,
            target,
            host_name,
            started: Instant::now(),
        }
    }

    /// Read it under the lock, so that the router never sees it go back.
    pub fn now(&self) -> Time {
        self.started.elapsed()
    }

    /// Releases the lock, and sends what is due. The caller's own thread does, so a lone call waits for no other.
    pub fn release(&self, mut core: MutexGuard<'_, Core>) {
        let Core {
            uplink: Some(uplink),
            next_wakeup,
            ..
        } = &mut *core
        else {
            return;
        };
        let now = self.now();
        let due = uplink.router.take_due(now);
        let lanes = (!due.is_empty()).then(|| [uplink.main.clone(), uplink.bulk.clone()]);
        for upward in due {
            uplink.post(now, upward, &self.front.budget);
        }
        let is_sooner = uplink.router.next_due() < *next_wakeup;
        *next_wakeup = uplink.router.next_due().min(*next_wakeup);
        drop(core);
        lanes.iter().flatten().for_each(Lane::flush);
        if is_sooner {
            self.due_sooner.notify_one();
        }
    }

    /// Sends each batch that has waited for long enough, until the relay stops.
    pub fn send_when_due(&self) {
        let _log_thread = crate::logging::Reservation::new();
        loop {
            self.release(self.core.lock());
            let mut core = self.core.lock();
            if core.stopped {
                return;
            }
            let due = core.uplink.as_ref().map(|it| it.router.next_due());
            core.next_wakeup = due.unwrap_or(Time::MAX);
            match due {
                Some(due) => _ = self.due_sooner.wait_until(&mut core, self.started + due),
                None => self.due_sooner.wait(&mut core),
            }
        }
    }

    /// Closes the link within `timeout`, and retires every connection, which it returns.
    pub fn stop(&self, timeout: Duration) -> Vec<Arc<Connection>> {
        let mut core = self.core.lock();
        core.stopped = true;
        let (uplink, connections) = core.drop_uplink();
        if let Some(stream) = core.opening.upgrade().filter(|_| uplink.is_none()) {
            stream.shut_down(std::net::Shutdown::Both);
        }
        drop(core);
        self.changed.notify_all();
        self.due_sooner.notify_one();
        if let Some(uplink) = uplink {
            uplink.main.drain(Instant::now() + timeout);
            uplink.main.cut();
            uplink.bulk.cut();
        }
        connections
            .iter()
            .for_each(|connection| connection.retire());
        connections
    }
}

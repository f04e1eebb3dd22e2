//! The relay as the backend of its connection threads: what its clients and lower relays send goes up.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::MutexGuard;

use super::outage::with_patience;
use super::router::Peer;
use super::shared::{Core, Dialling, Shared};
use crate::budget::Payload;
use crate::error::{Error, Result, error};
use crate::front::backend::{Backend, Front};
use crate::front::connection::{Connection, Sentinel};
use crate::front::link::Link;
use crate::front::registry::Registry;
use crate::limits::heartbeat_interval;
use crate::protocol::link::{Caller, ConnectionId, Control, Down, Up};
use crate::protocol::{
    Heartbeat, HeartbeatResponse, Hello, Request, Role, SessionParams, small_frame,
};
use crate::state::{Answer, CallId, ClientId};

/// How long a hello waits for a link. It then gets the reason, and its client tries again.
const WAIT_FOR_LINK: Duration = Duration::from_secs(1);

impl Shared {
    /// Returns the clients that the peer must dismiss.
    fn send_up(&self, mut core: MutexGuard<'_, Core>, peer: Peer, message: Up) -> Vec<ClientId> {
        let Some(uplink) = &mut core.uplink else {
            return Vec::new();
        };
        let strangers = uplink.router.take_message(self.now(), peer, message);
        self.release(core);
        strangers
    }

    fn send_requests_up(
        &self,
        mut core: MutexGuard<'_, Core>,
        peer: Peer,
        callers: Vec<Caller>,
        mut request: Request,
        payload: Result<Payload>,
    ) -> Vec<ClientId> {
        let Some(uplink) = &mut core.uplink else {
            return Vec::new();
        };
        // A host that has reached this relay by loopback is the relay's own.
        if let (Request::Enlist { ip, .. } | Request::EnlistJobs { ip, .. }, Some(own_ip)) =
            (&mut request, uplink.own_ip)
            && ip.is_loopback()
        {
            *ip = own_ip;
        }
        let router = &mut uplink.router;
        let strangers = router.take_requests(self.now(), peer, callers, request, payload);
        self.release(core);
        strangers
    }

    /// Sends a hello up. The thread that reads its welcome registers the connection, so that no notice is missed.
    fn ask_upstream(
        &self,
        mut core: MutexGuard<'_, Core>,
        connection: &Arc<Connection>,
        hello: &Hello,
    ) -> Result<SessionParams> {
        let (sender, outcome) = crossbeam_channel::bounded(1);
        let id = hello.connection();
        if core.dialling.contains_key(&id) {
            return Err(error!(
                Unavailable,
                "another connection has this attempt number"
            ));
        }
        let dialling = Dialling {
            connection: connection.clone(),
            hello: hello.clone(),
            outcome: sender,
        };
        core.dialling.insert(id, dialling);
        if let Some(uplink) = &mut core.uplink {
            uplink.note_reached_at(connection.reached_by_task(hello));
        }
        let hello = hello.clone();
        self.send_up(core, Peer::Own, Up::Attach { hello });
        let answer = outcome
            .recv_timeout(self.front.handshake_timeout)
            .or_else(|_| {
                self.core.lock().dialling.remove(&id);
                outcome.try_recv()
            });
        answer.unwrap_or_else(|_| {
            let upstream = &self.target.address;
            Err(error!(
                Unavailable,
                "its relay has had no answer from the coordinator at {upstream}"
            ))
        })
    }
}

fn dismiss(link: &Link, clients: Vec<ClientId>) {
    for client in clients {
        link.post(&Down::Dismiss { client });
    }
}

impl Backend for Shared {
    fn front(&self) -> &Front {
        &self.front
    }

    fn with_registry<T>(&self, work: impl FnOnce(&mut Registry) -> T) -> T {
        work(&mut self.core.lock().registry)
    }

    fn is_stopped(&self) -> bool {
        self.core.lock().stopped
    }

    /// Those of the coordinator are in its history already, and the others only in this relay's log.
    fn note_refusal(&self, _: String, _: &Error) {}

    fn attach(&self, connection: &Arc<Connection>, hello: &Hello) -> Result<SessionParams> {
        let mut core = self.core.lock();
        if hello.is_for_link() && core.opening_id == Some(hello.client) {
            let fault = "that address leads to this relay itself; give it another (--bind)";
            return Err(error!(InvalidArgument, "{fault}"));
        }
        let must_wait = |core: &mut Core| {
            core.uplink.is_none() && !core.stopped && !core.outage.has_answer_for(hello)
        };
        // A client gives an attempt up after one heartbeat interval.
        let wait = match &core.outage.params {
            Some(params) => WAIT_FOR_LINK.min(heartbeat_interval(params.heartbeat_timeout) / 2),
            None => WAIT_FOR_LINK,
        };
        self.changed.wait_while_for(&mut core, must_wait, wait);
        if core.stopped {
            return Err(error!(Unavailable, "the relay is stopping"));
        }
        let Some(uplink) = &core.uplink else {
            let params = core
                .outage
                .answer(hello, &self.target.address.to_string())?;
            // Its client may never send the heartbeat that ends it, so a stop must be able to.
            core.registry.check_room(hello, None)?;
            core.registry.take_over(hello, connection);
            return Ok(params);
        };
        let mut params = with_patience(uplink.params.clone(), hello);
        if hello.role() == Role::Sentinel {
            // Only the end that sees the connections close has a use for it.
            (_, params.session_id) = hello.resume.unwrap_or_default();
            return Ok(params);
        }
        core.registry.check_room(hello, None)?;
        if !hello.is_for_link() {
            return self.ask_upstream(core, connection, hello);
        }
        core.registry.take_over(hello, connection);
        Ok(params)
    }

    fn heartbeat(
        &self,
        connection: &Arc<Connection>,
        control: Control,
        heartbeat: Heartbeat,
    ) -> Option<Arc<Sentinel>> {
        let core = self.core.lock();
        if core.uplink.is_none() || !core.registry.is_current((control.client, None), connection) {
            if let Some(cause) = core.outage.last_word() {
                let response = HeartbeatResponse {
                    closed: Some(cause),
                    ..HeartbeatResponse::default()
                };
                connection.post(&small_frame(&response));
            }
            connection.retire();
            return None;
        }
        let sentinel = core.registry.sentinel(control.client);
        let message = Up::Heartbeats {
            senders: vec![control],
            may_wait: false,
            heartbeat,
        };
        self.send_up(core, Peer::Own, message);
        sentinel
    }

    fn request(
        &self,
        connection: &Arc<Connection>,
        caller: Caller,
        request: Request,
        payload: Result<Payload>,
    ) -> Option<Answer> {
        let mut core = self.core.lock();
        // If it is not, whoever took it out of the registry is about to retire it.
        if (core.registry).is_current((caller.client, Some(caller.slot)), connection) {
            core.routes.insert(caller, connection.mailbox.clone());
            self.send_requests_up(core, Peer::Own, vec![caller], request, payload);
        }
        None
    }

    fn control_broken(&self, connection: &Arc<Connection>, control: Control) {
        let core = self.core.lock();
        if core.registry.is_current((control.client, None), connection) {
            let was_closed = false;
            self.send_up(
                core,
                Peer::Own,
                Up::Ended {
                    control,
                    was_closed,
                },
            );
        }
    }

    fn detach(&self, connection: &Arc<Connection>, id: ConnectionId, was_closed: bool) {
        let ConnectionId {
            client,
            slot,
            attempt,
        } = id;
        let mut core = self.core.lock();
        let was_current = core.registry.detach((client, slot), connection);
        if let Some(slot) = slot {
            core.routes
                .remove(CallId { client, slot }, &*connection.mailbox);
        } else if was_current && was_closed {
            let control = Control { client, attempt };
            self.send_up(
                core,
                Peer::Own,
                Up::Ended {
                    control,
                    was_closed,
                },
            );
        }
    }

    fn relayed(&self, link: &Arc<Link>, message: Up) {
        let mut core = self.core.lock();
        if core.registry.has_link(link) {
            if let (Up::Attach { .. }, Some(uplink)) = (&message, &mut core.uplink) {
                uplink.note_reached_at(link.reached_at());
            }
            dismiss(link, self.send_up(core, Peer::Link(link.id), message));
        }
    }

    fn relayed_requests(
        &self,
        link: &Arc<Link>,
        callers: Vec<Caller>,
        request: Request,
        payload: Result<Payload>,
    ) {
        let core = self.core.lock();
        if core.registry.has_link(link) {
            let peer = Peer::Link(link.id);
            dismiss(
                link,
                self.send_requests_up(core, peer, callers, request, payload),
            );
        }
    }

    fn close_link(&self, link: &Arc<Link>, silence: Duration) {
        let mut core = self.core.lock();
        if core.registry.remove_link(link)
            && let Some(uplink) = &mut core.uplink
        {
            (uplink.router).close_link(self.now(), link.id, link.host(), silence);
            self.release(core);
        }
    }
}

//! What lies behind the connection threads: the rules in a coordinator, or the way up in a relay.

use std::sync::Arc;
use std::time::Duration;

use super::connection::{Connection, Sentinel};
use super::gate::Gate;
use super::link::Link;
use super::registry::Registry;
use super::throttle::Throttle;
use crate::budget::{Budget, Payload};
use crate::error::{Error, Result};
use crate::protocol::link::{Caller, ConnectionId, Control, Up};
use crate::protocol::{Heartbeat, Hello, KeyLists, Request, SessionParams};
use crate::state::Answer;

/// Who may connect, and what they may send.
pub struct Front {
    pub gate: Gate,
    pub handshake_timeout: Duration,
    pub handshake_bytes: usize,
    pub budget: Arc<Budget>,
    pub lists: KeyLists,
    pub log: Throttle,
}

pub trait Backend {
    fn front(&self) -> &Front;

    /// Runs `work` under the backend's lock.
    fn with_registry<T>(&self, work: impl FnOnce(&mut Registry) -> T) -> T;

    fn is_stopped(&self) -> bool;

    /// A connection from this host was refused, and not in the ordinary course of things.
    fn note_refusal(&self, host: String, refusal: &Error);

    /// Registers a connection that has proved its token, and holds its posts back for the welcome.
    fn attach(&self, connection: &Arc<Connection>, hello: &Hello) -> Result<SessionParams>;

    /// The response is posted to the connection, now or later. Returns the client's sentinel.
    fn heartbeat(
        &self,
        connection: &Arc<Connection>,
        control: Control,
        heartbeat: Heartbeat,
    ) -> Option<Arc<Sentinel>>;

    /// If the request has no answer yet, that will come to the connection's mailbox.
    fn request(
        &self,
        connection: &Arc<Connection>,
        caller: Caller,
        request: Request,
        payload: Result<Payload>,
    ) -> Option<Answer>;

    /// A control connection has ended, but not by an orderly close. It stays registered for now.
    fn control_broken(&self, connection: &Arc<Connection>, control: Control);

    /// A connection's thread is ending. `was_closed` means that its client has probably died.
    fn detach(&self, connection: &Arc<Connection>, id: ConnectionId, was_closed: bool);

    /// A message from a link, about its clients' connections. What is posted back needs no flush.
    fn relayed(&self, link: &Arc<Link>, message: Up);

    /// A request from a link. If it has several callers, its payload is empty.
    fn relayed_requests(
        &self,
        link: &Arc<Link>,
        callers: Vec<Caller>,
        request: Request,
        payload: Result<Payload>,
    );

    /// A link has ended, and was last heard `silence` ago. Each of its lanes says so.
    fn close_link(&self, link: &Arc<Link>, silence: Duration);
}

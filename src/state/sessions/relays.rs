//! Sessions whose relay has gone. They have a heartbeat timeout in which to come back, or else end together.

use std::sync::Arc;
use std::time::Duration;

use super::{LostRelay, Sessions};
use crate::cluster::task::TaskList;
use crate::limits::linger;
use crate::protocol::link::Control;
use crate::state::call::{ClientId, Time};
use crate::text::{Printable, clip, show_duration};

const HOST_BYTES: usize = 255;

impl Sessions {
    /// Breaks the control connections of a relay that was last `heard` then. Returns their clients.
    ///
    /// That counts as a sign of life, since the relay may have held heartbeats that it had yet to send.
    pub fn relay_lost(
        &mut self,
        heard: Time,
        host: String,
        controls: Vec<Control>,
    ) -> Vec<ClientId> {
        let mut clients = Vec::new();
        let mut ranks = Vec::new();
        for Control { client, attempt } in controls {
            // One that had ended already is no concern of the relay's.
            if let Some(session) = self.on_control(client, attempt).filter(|it| !it.is_cut) {
                session.is_cut = true;
                session.heard = session.heard.max(heard);
                clients.push(client);
                ranks.extend(session.rank.filter(|_| session.refusal.is_none()));
            }
        }
        ranks.sort_unstable();
        ranks.dedup();
        let relay = Arc::new(LostRelay {
            host: clip(host, HOST_BYTES),
            clients: clients.clone(),
            ranks,
        });
        for &client in &clients {
            if let Some(session) = self.known.get_mut(&client) {
                session.lost_relay = Some(relay.clone());
            }
            self.schedule_expiry(client);
        }
        clients
    }

    /// The host and the tasks of the relay that a client was lost with, unless one of its clients is back.
    pub fn lost_relay(&self, client: ClientId) -> Option<(&str, TaskList)> {
        let relay = self.get(client)?.lost_relay.as_ref()?;
        let is_back =
            |client: &ClientId| self.get(*client).is_some_and(|it| it.lost_relay.is_none());
        if relay.clients.iter().any(is_back) {
            return None;
        }
        let tasks = self.config.layout.names(relay.ranks.iter().copied());
        Some((&relay.host, tasks))
    }

    /// Whether a client's relay is away and may yet return, or is only just back, so that its calls have
    /// yet to resume.
    pub fn is_delayed_by_relay(&self, now: Time, client: ClientId) -> bool {
        let Some(session) = self.get(client).filter(|it| !it.has_expired) else {
            return false;
        };
        let moment = linger(self.config.reconnect_grace);
        let is_just_back = (session.back_from_relay).is_some_and(|back| now < back + moment);
        session.lost_relay.is_some() || is_just_back
    }

    /// Words for a host that has been silent, which follow "it".
    pub fn describe_silence(&self, client: ClientId, silence: Duration) -> String {
        let silence = show_duration(silence);
        match self.lost_relay(client) {
            Some((host, _)) => format!(
                "came through the relay on {}, from which nothing has come for {silence}",
                Printable(host)
            ),
            None => format!("sent no heartbeat for {silence}"),
        }
    }
}

//! Clients that were lost with a relay, and when its host is to blame.

use std::time::Duration;

use super::Model;
use crate::protocol::link::Control;
use crate::sim::outcome::LostHost;
use crate::state::ClientId;

#[derive(Clone)]
pub struct LostRelay {
    host: LostHost,
    clients: Vec<ClientId>,
}

impl Model {
    pub(super) fn lose_relay(&mut self, host: &str, silence: Duration, controls: &[Control]) {
        let last_heard = self.awake().saturating_sub(silence);
        let mut clients = Vec::new();
        for control in controls {
            let session = self.listening_to(control.client, control.attempt);
            if session.is_some_and(|session| !session.is_cut) {
                clients.push(control.client);
            }
        }
        let mut ranks = self.everyone();
        ranks.retain(|rank| {
            let mut living = clients.iter().filter(|client| !self.has_ended(**client));
            living.any(|client| self.sessions[client].rank == Some(*rank))
        });
        let host = LostHost {
            name: host.into(),
            tasks: self.config.layout.names(ranks).to_string(),
        };
        let relay = LostRelay { host, clients };
        for client in &relay.clients {
            let session = self.session(*client);
            session.is_cut = true;
            session.heard = session.heard.max(last_heard);
            session.lost_with = Some(relay.clone());
        }
    }

    /// A host is not lost if any client of its relay has come back.
    pub(super) fn lost_host_of(&self, client: ClientId) -> Option<LostHost> {
        let relay = self.sessions[&client].lost_with.as_ref()?;
        let mut known = relay.clients.iter().flat_map(|id| self.sessions.get(id));
        let are_all_away = known.all(|session| session.lost_with.is_some());
        are_all_away.then(|| relay.host.clone())
    }
}

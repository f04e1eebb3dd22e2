//! Through which peer each client is reached. All of a client's connections go through one.

use std::hash::Hash;

use foldhash::HashMap;

use crate::protocol::link::{ConnectionId, Control};
use crate::state::ClientId;

pub struct Directory<P> {
    peers: HashMap<ClientId, P>,
    /// Each peer's clients, with the attempt number of the control connection if there has been one.
    clients: HashMap<P, HashMap<ClientId, Option<u64>>>,
}

impl<P> Default for Directory<P> {
    fn default() -> Self {
        Directory {
            peers: HashMap::default(),
            clients: HashMap::default(),
        }
    }
}

impl<P: Copy + Eq + Hash> Directory<P> {
    pub fn len(&self) -> usize {
        self.peers.len()
    }

    pub fn peer_of(&self, client: ClientId) -> Option<P> {
        self.peers.get(&client).copied()
    }

    /// It looks only at that peer's clients, which lie close together in memory.
    pub fn has(&self, peer: P, client: ClientId) -> bool {
        (self.clients.get(&peer)).is_some_and(|clients| clients.contains_key(&client))
    }

    pub fn clients(&self) -> impl Iterator<Item = (ClientId, P)> {
        self.peers.iter().map(|(client, peer)| (*client, *peer))
    }

    /// Records a connection that was welcomed. Returns the other peer that its client had, which must dismiss it.
    pub fn insert(&mut self, peer: P, connection: ConnectionId) -> Option<P> {
        let client = connection.client;
        let mut former = None;
        if self.peer_of(client) != Some(peer) {
            former = self.remove(client);
            self.peers.insert(client, peer);
        }
        let control = self
            .clients
            .entry(peer)
            .or_default()
            .entry(client)
            .or_default();
        if connection.slot.is_none() {
            *control = Some(connection.attempt).max(*control);
        }
        former
    }

    /// Returns the peer that it had.
    pub fn remove(&mut self, client: ClientId) -> Option<P> {
        let peer = self.peers.remove(&client)?;
        self.clients.get_mut(&peer)?.remove(&client);
        Some(peer)
    }

    /// Forgets a peer's clients, and returns them in order, each with its control connection.
    pub fn remove_peer(&mut self, peer: P) -> Vec<(ClientId, Option<Control>)> {
        let mut removed = Vec::new();
        for (client, attempt) in self.clients.remove(&peer).unwrap_or_default() {
            self.peers.remove(&client);
            removed.push((client, attempt.map(|attempt| Control { client, attempt })));
        }
        removed.sort_unstable();
        removed
    }
}

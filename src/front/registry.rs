//! Which connection serves each client's control channel and slots, and who may have another.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::connection::{Connection, Sentinel};
use super::link::{Link, LinkId};
use crate::error::{Result, error};
use crate::protocol::Hello;
use crate::state::ClientId;

/// A client, and a slot or `None` for the control connection.
pub type Channel = (ClientId, Option<u32>);

struct Attached {
    connection: Arc<Connection>,
    attempt: u64,
    /// `None` for a client that is no task.
    rank: Option<u32>,
}

pub struct Registry {
    attached: BTreeMap<Channel, Attached>,
    /// Each task's control and call connections. The first of each kind is reserved for it, unless it has come by a link.
    by_task: Vec<Option<[usize; 2]>>,
    /// The connections in use that are reserved for no task.
    shared_in_use: usize,
    shared_limit: usize,
    /// They only borrow the shared places that nobody else wants.
    sentinels: BTreeMap<ClientId, Arc<Sentinel>>,
    /// Their lanes are attached like any connection.
    links: HashMap<LinkId, Arc<Link>>,
}

impl Registry {
    pub fn new(tasks: usize, shared_limit: usize) -> Registry {
        Registry {
            attached: BTreeMap::new(),
            by_task: vec![Some([0; 2]); tasks],
            shared_in_use: 0,
            shared_limit,
            sentinels: BTreeMap::new(),
            links: HashMap::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.attached.len() + self.sentinels.len()
    }

    pub fn get(&self, channel: Channel) -> Option<&Arc<Connection>> {
        Some(&self.attached.get(&channel)?.connection)
    }

    /// Whether this connection serves the channel, and no newer one has taken it over.
    pub fn is_current(&self, channel: Channel, connection: &Arc<Connection>) -> bool {
        self.get(channel)
            .is_some_and(|current| Arc::ptr_eq(current, connection))
    }

    /// The count of a task's control connections, or with a slot of its call connections.
    fn held(&mut self, rank: Option<u32>, slot: Option<u32>) -> Option<&mut usize> {
        let [control, calls] = self.by_task.get_mut(rank? as usize)?.as_mut()?;
        Some(if slot.is_some() { calls } else { control })
    }

    /// Makes a task's reserved places free for all, and so for further relays.
    pub fn end_reservation(&mut self, rank: Option<u32>) {
        let reserved = rank.and_then(|rank| self.by_task.get_mut(rank as usize)?.take());
        for held in reserved.into_iter().flatten() {
            self.shared_limit += 1;
            self.shared_in_use += usize::from(held > 0);
        }
    }

    pub fn check_room(&mut self, hello: &Hello, rank: Option<u32>) -> Result<()> {
        if let Some(present) = self.attached.get(&(hello.client, hello.slot)) {
            if present.attempt >= hello.attempt {
                return Err(error!(
                    Unavailable,
                    "a newer connection has taken this place"
                ));
            }
            return Ok(());
        }
        let is_reserved = self.held(rank, hello.slot).is_some_and(|held| *held == 0);
        if is_reserved || self.shared_in_use < self.shared_limit {
            return Ok(());
        }
        Err(error!(
            ResourceExhausted,
            "all {} connections that are not reserved for tasks are in use (connections, --max-connections)",
            self.shared_limit
        ))
    }

    /// Returns the connection that this one replaces.
    pub fn insert(
        &mut self,
        hello: &Hello,
        rank: Option<u32>,
        connection: Arc<Connection>,
    ) -> Option<Arc<Connection>> {
        let channel = (hello.client, hello.slot);
        let replaced = self.remove(channel);
        let mut is_reserved = false;
        if let Some(held) = self.held(rank, hello.slot) {
            is_reserved = *held == 0;
            *held += 1;
        }
        if !is_reserved {
            self.shared_in_use += 1;
            if self.shared_in_use + self.sentinels.len() > self.shared_limit {
                self.sentinels.pop_last();
            }
        }
        let attached = Attached {
            connection,
            attempt: hello.attempt,
            rank,
        };
        self.attached.insert(channel, attached);
        replaced
    }

    /// Inserts a connection that no place is reserved for, with its posts held, and cuts the one that it replaces.
    pub fn take_over(&mut self, hello: &Hello, connection: &Arc<Connection>) {
        connection.hold_posts();
        if let Some(replaced) = self.insert(hello, None, connection.clone()) {
            replaced.cut();
        }
    }

    pub fn remove(&mut self, channel: Channel) -> Option<Arc<Connection>> {
        let attached = self.attached.remove(&channel)?;
        let (_, slot) = channel;
        let mut was_reserved = false;
        if let Some(held) = self.held(attached.rank, slot) {
            *held -= 1;
            was_reserved = *held == 0;
        }
        if !was_reserved {
            self.shared_in_use -= 1;
        }
        Some(attached.connection)
    }

    pub fn sentinel(&self, client: ClientId) -> Option<Arc<Sentinel>> {
        self.sentinels.get(&client).cloned()
    }

    /// Returns false if there is no room, or no control connection to bear sentinel to.
    pub fn add_sentinel(&mut self, client: ClientId, sentinel: Sentinel) -> bool {
        self.remove_sentinel(client);
        let has_room = self.shared_in_use + self.sentinels.len() < self.shared_limit;
        if !has_room || self.get((client, None)).is_none() {
            return false;
        }
        self.sentinels.insert(client, Arc::new(sentinel));
        true
    }

    pub fn remove_sentinel(&mut self, client: ClientId) {
        self.sentinels.remove(&client);
    }

    pub fn link(&self, id: LinkId) -> Option<&Arc<Link>> {
        self.links.get(&id)
    }

    /// Whether this link is still served.
    pub fn has_link(&self, link: &Arc<Link>) -> bool {
        self.link(link.id)
            .is_some_and(|known| Arc::ptr_eq(known, link))
    }

    pub fn add_link(&mut self, link: Arc<Link>) {
        self.links.insert(link.id, link);
    }

    /// Returns whether it was there.
    pub fn remove_link(&mut self, link: &Arc<Link>) -> bool {
        self.has_link(link) && self.links.remove(&link.id).is_some()
    }

    /// Removes a connection whose thread is ending. Returns false if it had been removed or replaced.
    pub fn detach(&mut self, channel: Channel, connection: &Arc<Connection>) -> bool {
        if !self.is_current(channel, connection) {
            return false;
        }
        self.remove(channel);
        if let (client, None) = channel {
            self.remove_sentinel(client);
        }
        true
    }

    pub fn remove_client(&mut self, client: ClientId) -> Vec<Arc<Connection>> {
        self.remove_sentinel(client);
        let channels = (client, None)..=(client, Some(u32::MAX));
        let mut removed = Vec::new();
        while let Some((&channel, _)) = self.attached.range(channels.clone()).next() {
            removed.extend(self.remove(channel));
        }
        removed
    }

    /// Removes every connection, and returns them.
    pub fn clear(&mut self) -> Vec<Arc<Connection>> {
        let connections = self.connections();
        *self = Registry::new(self.by_task.len(), self.shared_limit);
        connections
    }

    pub fn connections(&self) -> Vec<Arc<Connection>> {
        self.attached
            .values()
            .map(|attached| attached.connection.clone())
            .collect()
    }
}

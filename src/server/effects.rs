//! What an output of the rules comes to, once each part of it has found its connection.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use crate::front::connection::Connection;
use crate::front::link::{Link, LinkId};
use crate::front::replies::AddressedReplies;
use crate::protocol::link::Down;
use crate::protocol::{HeartbeatResponse, small_frame};
use crate::state::{Config, Event};

#[derive(Default)]
pub struct Effects {
    pub replies: AddressedReplies,
    pub notices: Vec<(Arc<Connection>, HeartbeatResponse)>,
    /// A client that has gone must not keep its sockets open for as long as the disk stalls.
    closing: Vec<Weak<Connection>>,
    /// The notices and dismissals for relays.
    links: BTreeMap<LinkId, (Arc<Link>, Vec<Down>)>,
    pub events: Vec<Event>,
    /// What the hosts exit with, if one of the events is their job's end.
    pub exit_status: Option<u8>,
}

impl Effects {
    pub fn for_link(&mut self, link: &Arc<Link>) -> &mut Vec<Down> {
        let entry = self.links.entry(link.id);
        let (_, messages) = entry.or_insert_with(|| (link.clone(), Vec::new()));
        messages
    }

    /// Has these connections retired.
    pub fn close(&mut self, connections: impl IntoIterator<Item = Arc<Connection>>) {
        let weak = connections.into_iter().map(|it| Arc::downgrade(&it));
        self.closing.extend(weak);
    }

    pub fn is_empty(&self) -> bool {
        self.replies.is_empty()
            && self.notices.is_empty()
            && self.closing.is_empty()
            && self.links.is_empty()
            && self.events.is_empty()
    }

    /// Call it without the state lock.
    pub fn perform(self, config: &Config) {
        self.replies.send();
        for (connection, notice) in self.notices {
            connection.post(&small_frame(&notice));
        }
        for (link, messages) in self.links.into_values() {
            messages.iter().for_each(|message| link.post(message));
            link.flush();
        }
        for connection in self.closing.iter().filter_map(Weak::upgrade) {
            connection.retire();
        }
        for event in &self.events {
            log(event, config);
        }
    }
}

fn log(event: &Event, config: &Config) {
    let layout = &config.layout;
    match event {
        Event::Hosts(words) => crate::logging::info!("{words}"),
        Event::Hang(words) => crate::logging::warn!("{words}"),
        Event::JobEnded(_) => {}
        Event::Formed { generation } if layout.size() == 0 => {
            crate::logging::info!("generation {generation} has formed");
        }
        Event::Formed { generation } => {
            crate::logging::info!("generation {generation} has formed ({layout})");
        }
        Event::Ended(Ok(())) if config.hosts.as_ref().is_some_and(|it| it.is_standalone) => {}
        Event::Ended(Ok(())) if config.hosts.is_some() => {
            crate::logging::info!("the generation is over")
        }
        Event::Ended(Ok(())) => crate::logging::info!("every task has shut down"),
        Event::Ended(Err(_)) if config.hosts.as_ref().is_some_and(|it| it.is_launchers) => {}
        Event::Ended(Err(cause)) => crate::logging::error!("the cluster has failed: {cause}"),
        Event::Lost(cause) => crate::logging::warn!("a recoverable task has failed: {cause}"),
        Event::Replaced { task, .. } => crate::logging::info!("{task} has been replaced"),
        Event::SyncPoint { step: 0 } => {
            crate::logging::info!(
                "a preemption notice came before any task had passed a sync point"
            );
        }
        Event::SyncPoint { step } => {
            crate::logging::info!("after a preemption notice, the sync point is step {step}");
        }
    }
}

//! The thread that passes the first host's notes to the spares, through the store.

use std::sync::Arc;
use std::thread;

use crossbeam_channel::{Receiver, Sender, bounded};

use super::notes::shareable;
use crate::hosts::Host;

const KEY: &str = "coordinator/imports";

enum Errand {
    Publish(String),
    Fetch,
}

/// It never waits. What it has no room for is asked for again later.
pub struct Sharing {
    errands: Sender<Errand>,
    fetched: Receiver<String>,
}

impl Sharing {
    pub fn start(host: Arc<Host>) -> Sharing {
        let ((errands, taken), (sender, fetched)) = (bounded(1), bounded(1));
        // Without it, spares only start cold.
        let _ = thread::Builder::new().spawn(move || {
            let mut published = String::new();
            for errand in taken {
                match errand {
                    Errand::Publish(notes) => {
                        if notes != published && host.store().set(KEY, &notes).is_ok() {
                            published = notes;
                        }
                    }
                    Errand::Fetch => {
                        if let Ok(Some(notes)) = host.store().try_get(KEY) {
                            let _ = sender.try_send(shareable(&String::from_utf8_lossy(&notes)));
                        }
                    }
                }
            }
        });
        Sharing { errands, fetched }
    }

    pub fn publish(&self, notes: &str) {
        let _ = self.errands.try_send(Errand::Publish(shareable(notes)));
    }

    /// Gives what the call before has asked for.
    pub fn fetch(&self) -> Option<String> {
        let _ = self.errands.try_send(Errand::Fetch);
        self.fetched.try_recv().ok()
    }
}

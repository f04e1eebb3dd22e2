//! The key that NCCL's watchdog checks on every rank each second, to hear that another rank has timed out.
//!
//! Behind a relay, a watch of it stands in for those checks. The key is only a signal that is polled, so hearing
//! of another process's write a moment later changes nothing. No other key is treated so.

use crossbeam_channel::TryRecvError;
use parking_lot::Mutex;

use crate::agent::{Store, Watch};
use crate::error::Result;

const POLLED: &str = "exception_dump";

/// The name of a key that was absent, and a watch of it.
#[derive(Default)]
pub struct Poll(Mutex<Option<(String, Watch)>>);

impl Poll {
    pub fn is_for(name: &str) -> bool {
        name.ends_with(POLLED)
    }

    /// Whether the key is present. The store is asked only if it may have become so.
    pub fn check(&self, store: &Store, name: &str) -> Result<bool> {
        let mut absent = self.0.lock();
        if let Some((watched, watch)) = &*absent
            && watched == name
            && matches!(watch.events().try_recv(), Err(TryRecvError::Empty))
        {
            return Ok(false);
        }
        *absent = None;
        if store.has_keys_or_queues(&[name.to_owned()])? {
            return Ok(true);
        }
        // A direct task's watch would cost the coordinator a thread. A new watch reports a key that is present.
        if store.is_relayed()? {
            *absent = store.watch(name).ok().map(|watch| (name.to_owned(), watch));
        }
        Ok(false)
    }

    /// Call it before a write of the key, which the writer's next check must see.
    pub fn forget(&self) {
        *self.0.lock() = None;
    }
}

//! An item of a queue that is reserved while it is worked on.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::session::{Call, Session, SessionManager, unexpected};
use crate::error::{Code, Result};
use crate::protocol::{QueueOutlook, Reply, Request};

/// How often a worker looks whether the others have finished their items.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// An item that nobody else gets meanwhile; see [`Store::reserve`](crate::Store::reserve).
///
/// Unless it is [finished](Self::finish), the item goes to the back of its queue: when this is dropped, when its
/// agent shuts down, or when the coordinator gives this process up.
#[must_use = "the item goes back to its queue as soon as this is dropped"]
pub struct ItemGuard {
    /// Keeps a standalone store's session open.
    sessions: Arc<SessionManager>,
    session: Arc<Session>,
    ticket: u64,
    item: Vec<u8>,
}

impl ItemGuard {
    pub(super) fn reserve(
        sessions: &Arc<SessionManager>,
        queue: &str,
        timeout: Duration,
    ) -> Result<ItemGuard> {
        ItemGuard::ask(sessions, queue, Some(timeout))?.or(Err(unexpected()))
    }

    /// Returns `None` for an empty queue, but waits while its outlook is at least `awaited`.
    pub(super) fn try_reserve(
        sessions: &Arc<SessionManager>,
        queue: &str,
        awaited: QueueOutlook,
    ) -> Result<Option<ItemGuard>> {
        loop {
            match ItemGuard::ask(sessions, queue, None)? {
                Ok(guard) => return Ok(Some(guard)),
                Err(outlook) if outlook < awaited as i64 => return Ok(None),
                Err(_) => {}
            }
            match ItemGuard::reserve(sessions, queue, LOOK_INTERVAL) {
                Err(error)
                    if error.code() == Code::DeadlineExceeded && error.root_cause().is_none() => {}
                outcome => return outcome.map(Some),
            }
        }
    }

    /// Without a timeout, an empty queue gives its outlook.
    fn ask(
        sessions: &Arc<SessionManager>,
        queue: &str,
        timeout: Option<Duration>,
    ) -> Result<Result<ItemGuard, i64>> {
        let mut call = Call::begin(sessions, timeout.unwrap_or(sessions.request_timeout))?;
        let session = call.session().clone();
        // It comes first, so that its drop also gives back an item that this call never hears of.
        let mut guard = ItemGuard {
            ticket: session.take_ticket()?,
            sessions: sessions.clone(),
            session,
            item: Vec::new(),
        };
        let request = Request::Reserve {
            queue: queue.to_owned(),
            ticket: guard.ticket,
            timeout: timeout.map(|timeout| call.rest_of(timeout)),
        };
        let response = match timeout {
            Some(_) => call.wait(request, &[])?,
            None => call.ask(request, &[])?,
        };
        if let Reply::Number(outlook) = response.reply {
            guard.session.forget_ticket(guard.ticket);
            return Ok(Err(outlook));
        }
        guard.item = response.payload;
        Ok(Ok(guard))
    }

    /// The item's bytes.
    pub fn item(&self) -> &[u8] {
        &self.item
    }

    /// Removes the item for good. After an error, another worker may get it too.
    pub fn finish(self) -> Result<()> {
        self.sessions.owner.check()?;
        let request = Request::Finish {
            ticket: self.ticket,
        };
        Call::on(&self.sessions, self.session.clone())?.ask(request, &[])?;
        self.session.forget_ticket(self.ticket);
        Ok(())
    }
}

impl Drop for ItemGuard {
    fn drop(&mut self) {
        if self.sessions.owner.is_another() {
            std::mem::forget(self.session.clone());
        } else {
            self.session.give_up_ticket(self.ticket);
        }
    }
}

impl fmt::Debug for ItemGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ItemGuard")
            .field("bytes", &self.item.len())
            .finish_non_exhaustive()
    }
}

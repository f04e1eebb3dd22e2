//! A blocking call on a thread of its own.

use std::fmt;
use std::sync::{Arc, Condvar};
use std::time::Duration;

use crossbeam_channel::{Receiver, bounded};

use super::session::{Call, SessionManager};
use crate::error::Result;
use crate::transport::fork::Owner;
use crate::transport::interrupt::{self, Interrupt};
use crate::transport::lock::Mutex;
use crate::transport::net::spawn;

/// How long a cancelled call waits for the coordinator to say whether an outcome came first.
const CANCEL_GRACE: Duration = Duration::from_secs(1);

type Listener<T> = Box<dyn FnOnce(Result<T>) + Send>;

/// A call that a `start_*` method has begun. Clones share it, and dropping them does not cancel it.
#[derive(Clone)]
pub struct Pending<T> {
    shared: Arc<Shared<T>>,
}

struct Shared<T> {
    owner: Owner,
    progress: Mutex<Progress<T>>,
    finished: Condvar,
    /// Ends the call on its thread.
    interrupt: Arc<Interrupt>,
}

struct Progress<T> {
    outcome: Option<Result<T>>,
    /// Who wants the outcome, until there is one.
    listeners: Vec<Listener<T>>,
}

impl<T> Shared<T> {
    fn is_done(&self) -> bool {
        self.owner.is_another() || self.progress.lock().outcome.is_some()
    }
}

impl<T: Clone> Shared<T> {
    fn finish(&self, outcome: Result<T>) {
        let mut progress = self.progress.lock();
        progress.outcome = Some(outcome.clone());
        let listeners = std::mem::take(&mut progress.listeners);
        drop(progress);
        self.finished.notify_all();
        for listener in listeners {
            listener(outcome.clone());
        }
    }
}

impl<T: Clone + Send + 'static> Pending<T> {
    pub(super) fn start(
        call: Call,
        body: impl FnOnce(Call) -> Result<T> + Send + 'static,
    ) -> Result<Pending<T>> {
        Pending::spawn(|| body(call))
    }

    /// Before first contact, the call's own thread looks for the coordinator, for up to `timeout`.
    pub(super) fn begin(
        sessions: &Arc<SessionManager>,
        timeout: Duration,
        body: impl FnOnce(Call) -> Result<T> + Send + 'static,
    ) -> Result<Pending<T>> {
        if let Some(session) = sessions.ready_session()? {
            return Pending::start(Call::on(sessions, session)?, body);
        }
        let sessions = sessions.clone();
        Pending::spawn(move || body(Call::begin(&sessions, timeout)?))
    }

    pub(super) fn spawn(body: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Pending<T>> {
        let shared = Arc::new(Shared {
            owner: Owner::this_process(),
            progress: Mutex::new(Progress {
                outcome: None,
                listeners: Vec::new(),
            }),
            finished: Condvar::new(),
            interrupt: Interrupt::new(None, CANCEL_GRACE),
        });
        let for_thread = shared.clone();
        spawn("coord-pending", None, move || {
            let outcome = for_thread.interrupt.scope(body);
            for_thread.finish(outcome);
        })?;
        Ok(Pending { shared })
    }

    /// Waits for the outcome. It may be called again, and from several threads.
    pub fn wait(&self) -> Result<T> {
        loop {
            if let Some(value) = self.wait_timeout(Duration::MAX)? {
                return Ok(value);
            }
        }
    }

    /// As [`wait`](Self::wait), but returns `None` once `timeout` has passed. The call then goes on.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<T>> {
        self.shared.owner.check()?;
        let Shared {
            progress, finished, ..
        } = &*self.shared;
        let is_running = |progress: &mut Progress<T>| progress.outcome.is_none();
        let progress = interrupt::wait_while(progress, finished, timeout, is_running)?;
        progress.outcome.clone().transpose()
    }

    /// Takes the call back, so that it ends with `Cancelled`. An outcome that was already decided wins.
    ///
    /// If the coordinator does not answer in about a second, the call ends anyway, and the cancel is delivered later.
    /// An item that a pop took meanwhile is put back. A barrier that passed meanwhile counts for the next call of it.
    pub fn cancel(&self) {
        if !self.shared.owner.is_another() {
            self.shared.interrupt.raise();
        }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.shared.is_done()
    }

    /// Runs `callback` with the outcome: on the call's thread, or here and now if the call is done.
    pub fn on_done(&self, callback: impl FnOnce(Result<T>) + Send + 'static) {
        self.listen(Box::new(callback), false);
    }

    /// A channel that gets the outcome and then disconnects, for use in `select!`.
    pub fn receiver(&self) -> Receiver<Result<T>> {
        let (sender, receiver) = bounded(1);
        // Ahead of the callbacks, which may block.
        self.listen(Box::new(move |outcome| drop(sender.send(outcome))), true);
        receiver
    }

    fn listen(&self, listener: Listener<T>, goes_first: bool) {
        if let Err(inherited) = self.shared.owner.check() {
            return listener(Err(inherited));
        }
        let mut progress = self.shared.progress.lock();
        match progress.outcome.clone() {
            Some(outcome) => {
                drop(progress);
                listener(outcome);
            }
            None if goes_first => progress.listeners.insert(0, listener),
            None => progress.listeners.push(listener),
        }
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending")
            .field("is_done", &self.shared.is_done())
            .finish()
    }
}

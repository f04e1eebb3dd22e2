//! A relay: a coordinator to the agents of one host or rack, and one link to the real one.
//!
//! Its connection threads are the server's. In place of the rules they have `downstream`, which gives
//! everything to the `router`. `uplink` keeps the link open, and `receive` hands out what comes down it.

pub(crate) mod batch;
mod builder;
mod coalesce;
mod downstream;
mod lists;
mod outage;
mod receive;
mod replies;
pub(crate) mod router;
mod shared;
mod uplink;

use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use self::builder::RelayBuilder;
use self::shared::Shared;
use crate::agent::StoreBuilder;
use crate::error::{Error, Result, error};
use crate::front::accept::{AcceptLimits, Acceptor, Incoming};
use crate::front::handshake;
use crate::protocol::{Handshake, small_frame};
use crate::transport::fork::Owner;
use crate::transport::net::{SMALL_STACK, spawn};

/// How long a relay that is stopping waits for its upstream to take what it has been given.
const LAST_WORDS: Duration = Duration::from_millis(250);

/// A running relay. It stops when dropped.
///
/// Agents connect to it as they would to the coordinator, which then needs no threads for them. The
/// coordinator still decides everything, so a relay can be stopped and started again while a job runs.
///
/// ```
/// use coordination_service::{Agent, Coordinator, Relay, Store};
///
/// let coordinator = Coordinator::builder().tasks(1).bind("127.0.0.1:0")?;
/// let relay = Relay::builder(Store::builder(coordinator.address())).bind("127.0.0.1:0")?;
/// Agent::builder(relay.address(), 0).connect()?.shutdown()?;
/// coordinator.wait()?;
/// # Ok::<(), coordination_service::Error>(())
/// ```
pub struct Relay {
    owner: Owner,
    shared: Arc<Shared>,
    address: SocketAddr,
    threads: Mutex<Threads>,
}

#[derive(Default)]
struct Threads {
    acceptor: Option<Acceptor>,
    others: Vec<JoinHandle<()>>,
}

impl Relay {
    /// Starts to describe a relay that reaches the coordinator, or another relay, as this store would.
    pub fn builder(upstream: StoreBuilder) -> RelayBuilder {
        RelayBuilder::new(upstream)
    }

    fn start(shared: Shared, listener: TcpListener, limits: AcceptLimits) -> Result<Relay> {
        let shared = Arc::new(shared);
        // If a later step fails, dropping this stops the threads that have started.
        let mut relay = Relay {
            owner: Owner::this_process(),
            shared: shared.clone(),
            address: listener.local_addr()?,
            threads: Mutex::default(),
        };
        let threads = relay.threads.get_mut();
        let (linking, timing) = (shared.clone(), shared.clone());
        let stack = Some(4 * SMALL_STACK);
        let uplink = spawn("coord-uplink", stack, move || uplink::run(&linking))?;
        threads.others.push(uplink);
        let timer = spawn("coord-batches", stack, move || timing.send_when_due())?;
        threads.others.push(timer);
        let busy = |reason: &str| {
            let refusal = error!(Unavailable, "the relay {reason}");
            small_frame(&Handshake::Refusal(refusal))
        };
        let serve = move |incoming: &Incoming| handshake::serve(&*shared, incoming);
        threads.acceptor = Some(Acceptor::start(listener, limits, busy, serve)?);
        Ok(relay)
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Why it has never had a link, if waiting will not help: a wrong token, say.
    ///
    /// It goes on trying all the same, and gives this error to the clients that come meanwhile.
    pub fn refusal(&self) -> Option<Error> {
        if let Err(inherited) = self.owner.check() {
            return Some(inherited);
        }
        self.shared.core.lock().outage.first_refusal().cloned()
    }

    /// Stops serving and joins every thread. Its clients are told nothing, and wait for the next relay.
    pub fn stop(&self) {
        if self.owner.is_another() {
            return;
        }
        let mut threads = self.threads.lock();
        if let Some(acceptor) = &threads.acceptor {
            acceptor.close();
        }
        let connections = self.shared.stop(LAST_WORDS);
        if let Some(acceptor) = threads.acceptor.take() {
            let cut_all = || connections.iter().for_each(|connection| connection.cut());
            acceptor.join(Instant::now() + LAST_WORDS, cut_all);
        }
        for thread in threads.others.drain(..) {
            let _ = thread.join();
        }
        crate::logging::flush();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if self.owner.is_another() {
            std::mem::forget(std::mem::take(self.threads.get_mut()));
            std::mem::forget(self.shared.clone());
        }
        self.stop();
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay")
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}

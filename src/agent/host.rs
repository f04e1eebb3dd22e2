//! A host's end of a job across hosts.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::session::{Call, Session, SessionManager};
use super::store::Store;
use crate::error::{Error, Reason, Result, error};
use crate::limits::heartbeat_interval;
use crate::protocol::hosts::{Admission, Offer, Order, Policy, Report};
use crate::protocol::{Request, decode};
use crate::text::show_duration;

/// A process that runs one host's tasks for a coordinator. It leaves the job when dropped.
///
/// Once any call fails with `DeadlineExceeded`, the host has been cut off for too long. It must kill its
/// tasks, and may then enlist again. After any other failure of [`lease`](Self::lease), the coordinator has gone.
pub struct Host {
    sessions: Arc<SessionManager>,
    session: Arc<Session>,
    admission: Admission,
    has_role: AtomicBool,
}

impl Host {
    /// Joins the job, through a store that is no task's and is used for nothing else.
    ///
    /// If the job has a host of that name: `AlreadyExists`. If it takes no hosts: `FailedPrecondition`.
    pub fn enlist(store: Store, offer: Offer) -> Result<Host> {
        let sessions = store.sessions;
        let mut call = Call::begin(&sessions, Duration::MAX)?;
        let session = call.session().clone();
        let ip = offer.ip.unwrap_or(session.local_ip());
        let admission = decode(&call.ask(Request::enlist(offer, ip), &[])?.payload)?;
        // Reports need a second connection, for which the tasks may leave no descriptor.
        Call::on(&sessions, session.clone())?.ask(Request::IsSyncPoint { step: 0 }, &[])?;
        // From its first ticket on, a client's heartbeats are confirmed.
        session.await_lease(session.take_ticket()?)?;
        Ok(Host {
            sessions,
            session,
            admission,
            has_role: AtomicBool::new(false),
        })
    }

    /// The coordinator's.
    pub fn policy(&self) -> &Policy {
        &self.admission.policy
    }

    /// What to put in [`Offer::job`] when it enlists again. If the job has ended by then, its one order is to exit.
    pub fn job(&self) -> u64 {
        self.admission.job
    }

    /// How long after its lease has run out a host waits for a renewal, before it kills its paused tasks.
    /// It is `None` if the coordinator has a state directory: the host then waits as long as its session lasts.
    pub fn longest_pause(&self) -> Option<Duration> {
        let interval = heartbeat_interval(self.session.params().heartbeat_timeout);
        (!self.session.is_recoverable()).then_some(interval)
    }

    /// What the coordinator knows this host by, for [`confirm_end`](Self::confirm_end).
    pub fn id(&self) -> u64 {
        self.session.incarnation
    }

    /// Says, from another process, that the host with this [`id`](Self::id) and all its tasks have died.
    ///
    /// Other hosts can then start its tasks without waiting for its lease to run out.
    pub fn confirm_end(store: &Store, id: u64) -> Result<()> {
        let mut call = Call::begin(&store.sessions, store.sessions.request_timeout)?;
        call.ask(Request::HostEnded { host: id }, &[]).map(drop)
    }

    /// The coordinator's address as it was given, whose names its certificate may be for.
    #[cfg(feature = "cli")]
    pub(crate) fn given_address(&self) -> String {
        self.sessions.target.address.to_string()
    }

    /// Where this host reaches the coordinator, and its tasks can.
    pub fn coordinator_address(&self) -> SocketAddr {
        self.session.peer()
    }

    /// Whether that is a relay's address. The coordinator may then outlive what listens there.
    pub fn is_relayed(&self) -> bool {
        self.session.params().is_relay
    }

    /// The address from which this host reaches it.
    pub fn local_ip(&self) -> IpAddr {
        self.session.local_ip()
    }

    /// Waits for an order that it has not had. One thread at a time may call it.
    pub fn next_order(&self) -> Result<Order> {
        if let Some(exit) = &self.admission.exit {
            return Ok(exit.clone());
        }
        let mut order = decode(&self.call(Request::NextOrder)?)?;
        if let Order::Run { placement, .. } | Order::RunTasks { placement, .. } = &mut order {
            // A host that reaches the coordinator by loopback is the coordinator's own.
            if placement.first_ip.is_loopback() {
                placement.first_ip = self.session.peer().ip().to_canonical();
            }
            if self.has_role.load(SeqCst) {
                placement.role = decode(&self.call(Request::RolePlace)?)?;
            }
        }
        Ok(order)
    }

    /// Waits until the coordinator has the report.
    pub fn report(&self, report: Report) -> Result<()> {
        self.has_role
            .fetch_or(matches!(report, Report::Torch { .. }), SeqCst);
        self.call(Request::HostReport { report }).map(drop)
    }

    /// How much longer this host's tasks may run, even if nothing more is heard. It does no I/O.
    ///
    /// Each heartbeat renews it. Soon after it has run out, other hosts may start the next generation.
    /// While it is zero the tasks must pause. It is renewed if the coordinator has not gone on without them.
    pub fn lease(&self) -> Result<Duration> {
        self.sessions.owner.check()?;
        (self.session.life_left()).map_err(|cause| self.explain(cause))
    }

    /// Leaves the job, and ends any call on another thread. Kill the tasks first.
    pub fn leave(&self) {
        if !self.sessions.owner.is_another() {
            let refusal = error!(Cancelled, "the host has left the job");
            self.sessions.close("has left", refusal);
        }
    }

    fn call(&self, request: Request) -> Result<Vec<u8>> {
        self.sessions.owner.check()?;
        let response = Call::on(&self.sessions, self.session.clone())
            .and_then(|mut call| call.wait(request, &[]));
        Ok(response.map_err(|cause| self.explain(cause))?.payload)
    }

    fn explain(&self, cause: Error) -> Error {
        // A coordinator that may come back has been waited for already, for the recovery timeout.
        let is_cut_off = self.session.is_out_of_touch() && !self.session.is_recoverable();
        if cause.to_root().reason() == Reason::Forgotten || is_cut_off {
            return self.cut_off();
        }
        cause
    }

    fn cut_off(&self) -> Error {
        error!(
            DeadlineExceeded,
            "this host was out of touch with the {} at {} for longer than it may be ({})",
            self.session.params().peer_noun(),
            self.session.peer(),
            show_duration(self.session.params().heartbeat_timeout)
        )
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if self.sessions.owner.is_another() {
            std::mem::forget(self.session.clone());
        }
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host")
            .field("policy", self.policy())
            .finish_non_exhaustive()
    }
}

#[cfg(feature = "cli")]
impl Host {
    /// The number of the latest look that the coordinator has asked for, or 0.
    pub(crate) fn wanted_look(&self) -> u64 {
        self.session.wanted_look()
    }

    pub(crate) fn store(&self) -> Store {
        Store::new(self.sessions.clone())
    }

    pub(crate) fn account(&self) -> Result<crate::status::Account> {
        crate::status::Account::from_json(&self.call(Request::Account)?)
    }

    pub(crate) fn report_sightings(
        &self,
        look: u64,
        tasks: Vec<crate::protocol::progress::Sighting>,
    ) -> Result<()> {
        self.call(Request::Sightings { look, tasks }).map(drop)
    }
}

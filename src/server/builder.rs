//! A coordinator's settings.

use std::collections::BTreeMap;
use std::fmt;
use std::net::TcpListener;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use super::Coordinator;
use super::predecessor::Place;
use super::shared::Shared;
use super::state_dir::{self, StateDir};
use crate::cluster::layout::Layout;
use crate::cluster::task::DEFAULT_JOB;
use crate::error::{Code, Result, error};
use crate::front::capacity::Capacity;
use crate::front::gate::Gate;
use crate::front::listen;
use crate::limits::{self, Limits};
use crate::protocol::fingerprint;
use crate::protocol::hosts::Policy;
use crate::protocol::token::Token;
use crate::settings::{Access, Timeouts};
use crate::state::{Config, Protection, State};
use crate::sys::memory::{self, MemoryGuard};
use crate::text::tidy;
use crate::transport::address::Address;
use crate::transport::fork::random;

/// The settings of a [`Coordinator`]. They are checked by [`bind`](Self::bind) or [`listen`](Self::listen).
#[derive(Clone)]
#[must_use]
pub struct CoordinatorBuilder {
    jobs: Vec<(String, usize)>,
    store_only: bool,
    relayed: bool,
    may_have_predecessor: Option<bool>,
    hosts: Option<Policy>,
    recoverable: Vec<String>,
    wait_for_all: bool,
    limits: Limits,
    presets: Vec<(String, Vec<u8>)>,
    http: Option<String>,
    state_dir: Option<PathBuf>,
    standby: bool,
    host: Option<String>,
    fsync: bool,
    /// Where the command will write the address.
    pub(crate) address_file: Option<PathBuf>,
    pub(crate) access: Access,
    pub(crate) timeouts: Timeouts,
    pub(crate) devices_timeout: Option<Duration>,
    pub(crate) single_generation: bool,
    /// A task hosts it, so a launcher sends the others straight to it.
    pub(crate) is_leaders: bool,
}

impl Default for CoordinatorBuilder {
    fn default() -> CoordinatorBuilder {
        CoordinatorBuilder {
            jobs: Vec::new(),
            store_only: false,
            relayed: false,
            may_have_predecessor: None,
            hosts: None,
            recoverable: Vec::new(),
            wait_for_all: true,
            limits: Limits::default(),
            presets: Vec::new(),
            http: None,
            state_dir: None,
            standby: false,
            host: None,
            fsync: true,
            address_file: None,
            access: Access::default(),
            timeouts: Timeouts::default(),
            devices_timeout: None,
            single_generation: false,
            is_leaders: false,
        }
    }
}

impl CoordinatorBuilder {
    /// Short for `job("worker", count)`.
    pub fn tasks(self, count: usize) -> Self {
        self.job(DEFAULT_JOB, count)
    }

    /// Adds a job. Its name has up to 64 letters, digits, `_`, `-` and `.`.
    pub fn job(mut self, name: impl Into<String>, tasks: usize) -> Self {
        self.jobs.push((name.into(), tasks));
        self
    }

    /// Serves only clients that are no tasks, and so needs no job. A task that connects is refused.
    pub fn store_only(self, store_only: bool) -> Self {
        Self { store_only, ..self }
    }

    /// Has [hosts](crate::hosts) start the tasks, and so needs no job. The cluster's size is then
    /// the sum of what they offer, and may change between generations.
    pub fn hosts(self, policy: Policy) -> Self {
        Self {
            hosts: Some(policy),
            ..self
        }
    }

    /// Says that the tasks come through [relays](crate::Relay), so that no threads are started for them.
    /// Otherwise those threads end when the first relay comes.
    pub fn relayed(self, relayed: bool) -> Self {
        Self { relayed, ..self }
    }

    /// Says whether clients may have found another coordinator where they find this one. If so, no lock is
    /// granted for one heartbeat timeout, in which that one's leases run out, unless a state directory has its locks.
    ///
    /// By default that is assumed for a fixed port, unless it is on loopback and shows no sign of one.
    pub fn may_have_predecessor(mut self, may_have_predecessor: bool) -> Self {
        self.may_have_predecessor = Some(may_have_predecessor);
        self
    }

    /// Lets this job lose tasks, and take replacements, without failing the cluster.
    pub fn recoverable(mut self, job: impl Into<String>) -> Self {
        self.recoverable.push(job.into());
        self
    }

    /// How long a task, or the coordinator, may be silent before it counts as dead. 10 s by default.
    pub fn heartbeat_timeout(mut self, heartbeat_timeout: Duration) -> Self {
        self.timeouts.heartbeat = Some(heartbeat_timeout);
        self
    }

    /// How long a task whose connection has closed has to come back. 1 s by default.
    pub fn reconnect_grace(mut self, reconnect_grace: Duration) -> Self {
        self.timeouts.reconnect_grace = Some(reconnect_grace);
        self
    }

    /// How long the first `shutdown` waits for the last. 5 min by default; zero makes `shutdown` a `leave`.
    pub fn shutdown_timeout(mut self, shutdown_timeout: Duration) -> Self {
        self.timeouts.shutdown = Some(shutdown_timeout);
        self
    }

    /// How long a new connection has to finish its handshake. 10 s by default.
    pub fn handshake_timeout(mut self, handshake_timeout: Duration) -> Self {
        self.timeouts.handshake = Some(handshake_timeout);
        self
    }

    /// Whether `connect` waits until every task has registered, as it does by default.
    pub fn wait_for_all(self, wait_for_all: bool) -> Self {
        Self {
            wait_for_all,
            ..self
        }
    }

    /// Admits only tasks that give this run id, of up to 256 bytes.
    pub fn run_id(mut self, run_id: impl AsRef<str>) -> Self {
        self.access.run_id = Some(tidy(run_id.as_ref()).to_owned());
        self
    }

    /// Admits only clients that prove this secret, in place of the one in `~/.coordinator-token`.
    /// Surrounding white space is ignored.
    pub fn token(mut self, token: impl AsRef<str>) -> Self {
        self.access.token = Some(Token::new(token.as_ref()));
        self
    }

    /// Whether every connection is encrypted, or none. By default those beyond loopback are, which needs the
    /// feature `tls`.
    ///
    /// Without a certificate it needs a token of at least 32 characters. `false` also forgets the files.
    pub fn tls(mut self, tls: bool) -> Self {
        self.access.tls.turn(tls);
        self
    }

    /// Turns TLS on, also for the status pages, with the certificate and its chain in this PEM file.
    /// New connections use a renewed file.
    pub fn tls_cert(mut self, path: impl Into<PathBuf>) -> Self {
        self.access.tls.cert = Some(path.into());
        self
    }

    /// The PEM file with the key of [`tls_cert`](Self::tls_cert).
    pub fn tls_key(mut self, path: impl Into<PathBuf>) -> Self {
        self.access.tls.key = Some(path.into());
        self
    }

    /// Turns TLS on, and admits only clients with a certificate from an authority in this PEM file.
    pub fn tls_ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.access.tls.ca = Some(path.into());
        self
    }

    /// Without a [`token`](Self::token), admits anyone, and not only those who have this user's default token.
    /// Its clients need the same setting.
    pub fn no_auth(mut self, no_auth: bool) -> Self {
        self.access.no_auth = no_auth;
        self
    }

    /// Replaces the default limits.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Sets a key before any task connects. It lasts through every generation.
    pub fn set(mut self, key: impl Into<String>, value: impl AsRef<[u8]>) -> Self {
        self.presets.push((key.into(), value.as_ref().to_vec()));
        self
    }

    /// Also serves the read-only status page, `/status.json`, `/metrics` and `/healthz` at this address.
    pub fn http(self, address: impl ToString) -> Self {
        Self {
            http: Some(address.to_string()),
            ..self
        }
    }

    /// Keeps the state in this directory, so that a coordinator which starts on it later carries on,
    /// and clients notice only a pause. It needs the feature `state-dir`.
    ///
    /// If another coordinator has the directory, starting fails with `AlreadyExists`. It also fails, and
    /// changes nothing, if the directory is damaged, or is of another job or a later release.
    pub fn state_dir(self, path: impl Into<PathBuf>) -> Self {
        Self {
            state_dir: Some(path.into()),
            ..self
        }
    }

    /// Whether starting waits for as long as another coordinator has the state directory.
    pub fn standby(self, standby: bool) -> Self {
        Self { standby, ..self }
    }

    /// The name by which the job knows the coordinator's host.
    #[cfg(feature = "cli")]
    pub(crate) fn on_host(self, name: String) -> Self {
        Self {
            host: Some(name),
            ..self
        }
    }

    /// Whether the state directory survives a loss of power, as it does by default, and not only a kill.
    pub fn fsync(self, fsync: bool) -> Self {
        Self { fsync, ..self }
    }

    /// With a state directory, how long clients wait for a coordinator that has gone. 5 min by default.
    pub fn recovery_timeout(mut self, recovery_timeout: Duration) -> Self {
        self.timeouts.recovery = Some(recovery_timeout);
        self
    }

    /// Starts to serve at `host:port`. Port 0 picks a free one, and `[::]` takes both IPv4 and IPv6.
    pub fn bind(self, address: impl ToString) -> Result<Coordinator> {
        let address = Address::parse(&address.to_string())?;
        let is_run = self.hosts.as_ref().is_some_and(|it| it.is_standalone);
        let place = Place::look_at(&address, self.address_file.as_deref(), is_run);
        let is_saved = self.state_dir.is_some();
        self.start(place, |network| bind(&address, network, is_saved))
    }

    /// Starts to serve on a socket that is already bound. Its port counts as fixed; see
    /// [`may_have_predecessor`](Self::may_have_predecessor).
    pub fn listen(self, listener: TcpListener) -> Result<Coordinator> {
        let address = Address::parse(&listener.local_addr()?.to_string())?;
        let place = Place::look_at(&address, None, false);
        self.start(place, |network| listen::adopt(listener, network))
    }

    fn start(
        self,
        place: Place,
        open: impl FnOnce(&Result<()>) -> Result<TcpListener>,
    ) -> Result<Coordinator> {
        let mut config = self.config()?;
        config.may_have_predecessor = self
            .may_have_predecessor
            .unwrap_or(place.may_have_predecessor);
        let handshake_timeout = checked(
            "handshake",
            self.timeouts.handshake,
            limits::HANDSHAKE_TIMEOUT,
        )?;
        let guard = MemoryGuard::of_this_process();
        if let Some(guard) = &guard
            && !config.limits.is_store_set
        {
            config.limits.store_bytes = config.limits.store_bytes.min(guard.fitting_store());
        }
        memory::warn_of_arenas();
        let gate = Gate::new(&self.access)?;
        config.protection = gate.protection();
        let tasks = if self.relayed {
            0
        } else {
            config.layout.size() as usize
        };
        let state_dir = self.state_dir.map(|path| StateDir {
            path,
            is_standby: self.standby,
        });
        let directory = state_dir.as_ref().map(StateDir::lock).transpose()?;
        let listener = open(&gate.check_for_network())?;
        gate.warn_if_open(listener.local_addr()?);
        let encrypts = gate.may_encrypt(listener.local_addr()?);
        let mut capacity = match self.is_leaders || config.hosts.is_some() {
            true => Capacity::of_this_process(&config.limits, tasks, encrypts)?,
            false => Capacity::with_relays_if_need_be(&config.limits, tasks, encrypts)?,
        };
        if config.hosts.as_ref().is_some_and(|it| !it.is_standalone) || self.relayed {
            capacity.expect_any_number();
        }
        let http = match self.http {
            Some(address) => Some(bind(
                &Address::parse(&address)?,
                &gate.check_pages_for_network(),
                directory.is_some(),
            )?),
            None => None,
        };

        // A standby may have waited for days.
        config.started_at = SystemTime::now();
        let (committer, state) = match directory {
            Some(directory) => {
                let (committer, state) =
                    state_dir::open(directory, self.fsync, config.clone(), self.presets)?;
                (Some(committer), state)
            }
            None => {
                let mut state = State::new(config.clone());
                for (key, value) in self.presets {
                    state.preset(&key, value)?;
                }
                (None, state)
            }
        };
        if let Some(guard) = guard {
            state.budget().set_guard(Box::new(guard));
        }
        let shared = Shared::new(state, config, gate, capacity, handshake_timeout);
        place.take(listener.local_addr()?.port());
        let mut coordinator = Coordinator::start(shared, listener, http, committer)?;
        coordinator.place = place;
        Ok(coordinator)
    }

    /// Zero without a state directory.
    fn checked_recovery_timeout(&self, heartbeat_timeout: Duration) -> Result<Duration> {
        let timeout = self.timeouts.recovery.unwrap_or(limits::RECOVERY_TIMEOUT);
        match self.state_dir {
            None if self.standby => {
                Err(error!(InvalidArgument, "a standby needs a state directory"))
            }
            None => Ok(Duration::ZERO),
            Some(_) if !cfg!(feature = "state-dir") => Err(error!(
                InvalidArgument,
                "this program was built without the feature state-dir"
            )),
            // Clients wait for so long in any case.
            Some(_) => Ok(timeout.max(heartbeat_timeout)),
        }
    }

    fn layout(&self) -> Result<Layout> {
        if let Some(policy) = &self.hosts {
            if policy.min_hosts == 0 || policy.min_hosts > policy.max_hosts {
                return Err(error!(
                    InvalidArgument,
                    "a job cannot have {} to {} hosts", policy.min_hosts, policy.max_hosts
                ));
            }
            if policy.is_standalone {
                return Layout::new(self.jobs.clone());
            }
            if self.store_only || !self.jobs.is_empty() {
                return Err(error!(
                    InvalidArgument,
                    "a job across hosts has the tasks that its hosts offer"
                ));
            }
            return Ok(Layout::default());
        }
        if !self.store_only {
            return Layout::new(self.jobs.clone());
        }
        if !self.jobs.is_empty() || !self.recoverable.is_empty() {
            return Err(error!(
                InvalidArgument,
                "a coordinator that serves only a store can have no tasks or jobs"
            ));
        }
        Ok(Layout::default())
    }

    fn fingerprint_of_presets(&self) -> Option<u64> {
        let sorted = BTreeMap::from_iter(self.presets.iter().map(|(key, value)| (key, value)));
        let parts = sorted
            .iter()
            .flat_map(|(key, value)| [key.as_bytes(), value]);
        (!sorted.is_empty()).then(|| fingerprint(parts))
    }

    fn config(&self) -> Result<Config> {
        let layout = self.layout()?;
        // Hosts have yet to say which jobs there are.
        for job in self.recoverable.iter().filter(|_| layout.size() > 0) {
            layout.job(job)?;
        }
        self.limits.validate()?;
        let mut limits = self.limits.clone();
        if self.hosts.is_some() {
            // A host reports while it waits for an order.
            limits.calls_in_flight = limits.calls_in_flight.max(2);
        }
        limits::check_run_id(self.access.run_id())?;
        let timeouts = self.timeouts;
        let heartbeat_timeout =
            checked("heartbeat", timeouts.heartbeat, limits::HEARTBEAT_TIMEOUT)?;
        Ok(Config {
            incarnation: random(),
            started_at: SystemTime::now(),
            host: self.host.clone().unwrap_or_else(crate::sys::host_name),
            layout,
            hosts: self.hosts.clone(),
            recoverable: self.recoverable.clone(),
            run_id: self.access.run_id().to_owned(),
            heartbeat_timeout,
            reconnect_grace: timeouts.reconnect_grace.unwrap_or(limits::RECONNECT_GRACE),
            shutdown_timeout: timeouts.shutdown.unwrap_or(limits::SHUTDOWN_TIMEOUT),
            recovery_timeout: self.checked_recovery_timeout(heartbeat_timeout)?,
            wait_for_all: self.wait_for_all,
            limits,
            devices_timeout: self.devices_timeout,
            single_generation: self.single_generation,
            may_have_predecessor: false,
            protection: Protection::default(),
            presets: self.fingerprint_of_presets(),
        })
    }
}

/// Refuses a timeout that no peer could meet.
fn checked(name: &str, given: Option<Duration>, default: Duration) -> Result<Duration> {
    let timeout = given.unwrap_or(default);
    if timeout < Duration::from_millis(10) {
        return Err(error!(
            InvalidArgument,
            "the {name} timeout is {timeout:?}; it must be at least 10ms"
        ));
    }
    Ok(timeout)
}

/// A predecessor that was killed may let go of the state directory a moment before it does of its port.
fn bind(
    address: &Address,
    network: &Result<()>,
    may_have_predecessor: bool,
) -> Result<TcpListener> {
    let began = Instant::now();
    loop {
        match listen::bind(address, network) {
            Err(busy)
                if busy.code() == Code::Unavailable
                    && may_have_predecessor
                    && began.elapsed().as_secs() < 3 =>
            {
                thread::sleep(Duration::from_millis(10));
            }
            outcome => return outcome,
        }
    }
}

impl fmt::Debug for CoordinatorBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CoordinatorBuilder")
            .field("jobs", &self.jobs)
            .field("run_id", &self.access.run_id())
            .finish_non_exhaustive()
    }
}

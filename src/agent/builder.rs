//! The settings of an agent and of a standalone store.

use std::any::Any;
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::handle::{Agent, Host};
use super::join::Identity;
use super::member::Member;
use super::session::Callback;
use super::session::SessionManager;
use super::session::{Resolver, Target};
use super::store::Store;
use crate::cluster::layout::Layout;
use crate::cluster::task::{IntoTask, TaskId, is_job_name};
use crate::error::{Error, Result, error};
use crate::limits::CONNECT_TIMEOUT;
use crate::protocol::token::Token;
use crate::settings::{Access, Pass, Timeouts};
use crate::text::{quoted, tidy};
use crate::transport::address::Address;

/// A coordinator that starts when the agent is built, since only then are its token and run id final.
pub(crate) trait HostPlan: Any + Send {
    fn start(self: Box<Self>, options: &ConnectOptions) -> Result<Hosted>;
}

/// A coordinator that has started inside this process.
pub(crate) struct Hosted {
    pub host: Box<dyn Host>,
    pub address: SocketAddr,
    pub pass: Pass,
    /// What may keep other tasks from joining it.
    pub obstacle: Option<String>,
}

/// How to reach the coordinator.
pub(crate) struct ConnectOptions {
    pub address: String,
    pub resolver: Resolver,
    pub address_file: Option<PathBuf>,
    pub access: Access,
    pub timeouts: Timeouts,
}

impl ConnectOptions {
    fn new(address: String) -> ConnectOptions {
        ConnectOptions {
            address,
            resolver: Arc::new(Address::resolve),
            address_file: None,
            access: Access::default(),
            timeouts: Timeouts::default(),
        }
    }

    /// `own_pass` is for a coordinator in this process, and replaces the settings.
    fn into_manager(
        self,
        task: Option<TaskId>,
        own_pass: Option<Pass>,
    ) -> Result<Arc<SessionManager>> {
        let connect_timeout = self.timeouts.connect.unwrap_or(CONNECT_TIMEOUT);
        let request_timeout = self.timeouts.request.unwrap_or(Duration::MAX);
        let target = self.into_target(task, own_pass)?;
        Ok(SessionManager::new(
            target,
            connect_timeout,
            request_timeout,
        ))
    }

    pub fn into_target(self, task: Option<TaskId>, own_pass: Option<Pass>) -> Result<Target> {
        let address = Address::parse(&self.address)?;
        if address.port == 0 {
            return Err(error!(
                InvalidArgument,
                "the address {address} has port 0; give the port that the coordinator chose"
            ));
        }
        let pass = own_pass.map_or_else(|| Pass::new(&self.access, &address), Ok)?;
        Ok(Target {
            address,
            resolver: self.resolver,
            address_file: self.address_file,
            pass,
            task,
        })
    }
}

/// The settings that both builders have.
macro_rules! connect_settings {
    () => {
        /// How long `connect` may take in all. 5 min by default.
        pub fn connect_timeout(mut self, timeout: Duration) -> Self {
            self.options.timeouts.connect = Some(timeout);
            self
        }

        /// Bounds each call that does not wait, such as `set`. By default only the heartbeat timeout does.
        pub fn request_timeout(mut self, timeout: Duration) -> Self {
            self.options.timeouts.request = Some(timeout);
            self
        }

        /// The run that the coordinator must belong to.
        pub fn run_id(mut self, run_id: impl AsRef<str>) -> Self {
            self.options.access.run_id = Some(tidy(run_id.as_ref()).to_owned());
            self
        }

        /// The secret that both ends prove, in place of the one in `~/.coordinator-token`. It is never sent.
        /// Surrounding white space is ignored.
        pub fn token(mut self, token: impl AsRef<str>) -> Self {
            self.options.access.token = Some(Token::new(token.as_ref()));
            self
        }

        /// Without a [`token`](Self::token), proves none, for a coordinator that has the same setting.
        pub fn no_auth(mut self, no_auth: bool) -> Self {
            self.options.access.no_auth = no_auth;
            self
        }

        /// Whether every connection is encrypted, or none. By default those beyond loopback are, which needs
        /// the feature `tls`.
        ///
        /// Without an authority it needs a token of at least 32 characters. `false` also forgets the files.
        pub fn tls(mut self, tls: bool) -> Self {
            self.options.access.tls.turn(tls);
            self
        }

        /// Turns TLS on, and trusts only a coordinator with a certificate from an authority in this PEM file.
        pub fn tls_ca(mut self, path: impl Into<PathBuf>) -> Self {
            self.options.access.tls.ca = Some(path.into());
            self
        }

        /// The name that the coordinator's certificate must be for. By default it is the address's host.
        pub fn tls_name(mut self, name: impl AsRef<str>) -> Self {
            self.options.access.tls.name = Some(tidy(name.as_ref()).to_owned());
            self
        }

        /// Turns TLS on, and shows the certificate in this PEM file to a coordinator that asks for one.
        /// New connections use a renewed file.
        pub fn tls_cert(mut self, path: impl Into<PathBuf>) -> Self {
            self.options.access.tls.cert = Some(path.into());
            self
        }

        /// The PEM file with the key of [`tls_cert`](Self::tls_cert).
        pub fn tls_key(mut self, path: impl Into<PathBuf>) -> Self {
            self.options.access.tls.key = Some(path.into());
            self
        }
    };
}

/// The settings of an [`Agent`].
#[must_use]
pub struct AgentBuilder {
    pub(crate) options: ConnectOptions,
    pub(crate) task: Result<TaskId>,
    /// The cluster as the environment describes it.
    pub(crate) stated: Option<Layout>,
    pub(crate) host_name: Option<String>,
    pub(crate) local_rank: Option<usize>,
    /// Set if this task is to host the coordinator.
    pub(crate) host_plan: Option<Box<dyn HostPlan>>,
    pub(crate) callback: Option<Callback>,
    shutdown_on_drop: bool,
}

impl Agent {
    /// Starts to describe the agent of `task`, whose coordinator is at `address`.
    pub fn builder(address: impl ToString, task: impl IntoTask) -> AgentBuilder {
        AgentBuilder::new(address.to_string(), task.to_task())
    }
}

impl AgentBuilder {
    fn new(address: String, task: Result<TaskId>) -> AgentBuilder {
        let options = ConnectOptions::new(address);
        AgentBuilder {
            options,
            task,
            stated: None,
            host_name: None,
            local_rank: None,
            host_plan: None,
            callback: None,
            shutdown_on_drop: false,
        }
    }

    connect_settings!();

    /// Runs `callback` once for each failure, with the root cause, on a thread of its own.
    /// It may block, and may call the agent.
    pub fn on_error(mut self, callback: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        self.callback = Some(Arc::new(move |cause, _| callback(cause)));
        self
    }

    /// Makes dropping the agent a `shutdown`, unless the thread is panicking. By default it fails the cluster,
    /// because an early `?` looks just like success.
    pub fn shutdown_on_drop(self, shutdown_on_drop: bool) -> Self {
        Self {
            shutdown_on_drop,
            ..self
        }
    }

    /// The host name to report, which decides [`Agent::host_group`] and [`Agent::local_rank`].
    pub fn host_name(self, name: impl AsRef<str>) -> Self {
        Self {
            host_name: Some(tidy(name.as_ref()).to_owned()),
            local_rank: None,
            ..self
        }
    }

    /// Makes an agent that is not yet connected. A leader's coordinator starts here.
    pub fn build(mut self) -> Result<Agent> {
        let task = self.task?;
        if !is_job_name(task.job()) {
            return Err(error!(
                InvalidArgument,
                "{} cannot be the name of a job",
                quoted(task.job())
            ));
        }
        let mut host = None;
        let mut obstacle = None;
        let mut own_pass = None;
        if let Some(plan) = self.host_plan {
            let hosted = plan.start(&self.options)?;
            host = Some(hosted.host);
            obstacle = hosted.obstacle;
            own_pass = Some(hosted.pass);
            self.options.address = hosted.address.to_string();
        }
        let sessions = self.options.into_manager(Some(task.clone()), own_pass)?;
        let host_name = self.host_name.unwrap_or_else(crate::sys::host_name);
        let identity = Identity {
            task,
            host_name,
            local_rank: self.local_rank,
            stated: self.stated,
            obstacle,
        };
        let member = Member::new(sessions, identity, self.callback);
        Ok(Agent::new(member, host, self.shutdown_on_drop))
    }

    /// Builds the agent and [connects](Agent::connect) it.
    pub fn connect(self) -> Result<Agent> {
        let agent = self.build()?;
        agent.connect()?;
        Ok(agent)
    }
}

/// The settings of a [`Store`] for a program that is no task.
#[must_use]
pub struct StoreBuilder {
    pub(crate) options: ConnectOptions,
}

impl StoreBuilder {
    fn new(address: String) -> StoreBuilder {
        StoreBuilder {
            options: ConnectOptions::new(address),
        }
    }

    connect_settings!();

    /// Also looks for the coordinator at the address in this file, which is read anew each time.
    /// So the store follows a coordinator with a state directory to wherever it starts again.
    pub fn address_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.options.address_file = Some(path.into());
        self
    }

    /// Overrides what `access` gives, and keeps the rest.
    #[cfg(feature = "cli")]
    pub(crate) fn access(mut self, access: Access) -> Self {
        self.options.access = access.or(self.options.access);
        self
    }

    /// Waits until the coordinator is up, and connects.
    pub fn connect(self) -> Result<Store> {
        let sessions = self.options.into_manager(None, None)?;
        sessions.session(Duration::MAX)?;
        Ok(Store::new(sessions))
    }
}

impl Store {
    /// Connects as a client that is no task, with the default settings.
    pub fn connect(address: impl ToString) -> Result<Store> {
        Store::builder(address).connect()
    }

    /// Starts to describe a client that is no task.
    pub fn builder(address: impl ToString) -> StoreBuilder {
        StoreBuilder::new(address.to_string())
    }

    /// A store that connects on its first call, to a coordinator in this process.
    pub(crate) fn of_own_coordinator(address: SocketAddr, pass: Pass) -> Store {
        let address = Address::new(address.ip().to_string(), address.port());
        let target = Target {
            address,
            resolver: Arc::new(Address::resolve),
            address_file: None,
            pass,
            task: None,
        };
        // It is up already, so a long search could only mean that it has stopped.
        Store::new(SessionManager::new(
            target,
            Duration::from_secs(5),
            Duration::MAX,
        ))
    }
}

impl fmt::Debug for AgentBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AgentBuilder")
            .field("address", &self.options.address)
            .field("task", &self.task)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for StoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreBuilder")
            .field("address", &self.options.address)
            .finish_non_exhaustive()
    }
}

//! A node's end: an agent, with its errors given XLA's codes.

use std::sync::Arc;
use std::time::Duration;

use crate::agent::{Agent, AgentBuilder, AgentState};
use crate::cluster::task::IntoTask;
use crate::cluster::topology::{Device, Topology};
use crate::error::{Code, Error, Reason, Result, error};

/// One node's connection to a [`Service`](super::Service).
#[derive(Debug)]
pub struct Client {
    agent: Agent,
}

/// The options of a [`Client`].
#[derive(Debug)]
#[must_use]
pub struct ClientBuilder {
    agent: AgentBuilder,
}

impl ClientBuilder {
    /// How long `connect` may take in all. 5 min by default. Zero means an hour, as in XLA.
    pub fn init_timeout(self, mut timeout: Duration) -> Self {
        if timeout.is_zero() {
            timeout = Duration::from_hours(1);
        }
        Self {
            agent: self.agent.connect_timeout(timeout),
        }
    }

    /// Bounds `key_value_set`, the one call that does not wait. By default only the heartbeat timeout does.
    pub fn rpc_timeout(self, timeout: Duration) -> Self {
        Self {
            agent: self.agent.request_timeout(timeout),
        }
    }

    /// Whether dropping the client is a `shutdown`, as it is by default, or a failure.
    pub fn shutdown_on_destruction(self, shutdown: bool) -> Self {
        Self {
            agent: self.agent.shutdown_on_drop(shutdown),
        }
    }

    /// Runs once on a failure, on a thread of its own. The flag says whether the service sent the failure.
    pub fn missed_heartbeat_callback(
        mut self,
        callback: impl Fn(&Error, bool) + Send + Sync + 'static,
    ) -> Self {
        self.agent.callback = Some(Arc::new(callback));
        self
    }

    /// See [`AgentBuilder::run_id`].
    pub fn run_id(self, run_id: impl AsRef<str>) -> Self {
        Self {
            agent: self.agent.run_id(run_id),
        }
    }

    /// See [`AgentBuilder::token`].
    pub fn token(self, token: impl AsRef<str>) -> Self {
        Self {
            agent: self.agent.token(token),
        }
    }

    /// See [`AgentBuilder::no_auth`].
    pub fn no_auth(self, no_auth: bool) -> Self {
        Self {
            agent: self.agent.no_auth(no_auth),
        }
    }

    /// See [`AgentBuilder::tls`].
    pub fn tls(self, tls: bool) -> Self {
        Self {
            agent: self.agent.tls(tls),
        }
    }

    /// Makes a client that is not yet connected.
    pub fn build(self) -> Result<Client> {
        Ok(Client {
            agent: self.agent.build()?,
        })
    }
}

impl Client {
    /// Starts to describe the client of `node_id`.
    pub fn builder(address: impl ToString, node_id: impl IntoTask) -> ClientBuilder {
        ClientBuilder {
            agent: Agent::builder(address, node_id).shutdown_on_drop(true),
        }
    }

    /// Waits until the service is up and every node has connected.
    pub fn connect(&self) -> Result<()> {
        self.agent.connect().map_err(translate)
    }

    /// Waits for every node's devices, for as long as the service allows.
    pub fn enumerate_devices(&self, devices: impl IntoIterator<Item = Device>) -> Result<Topology> {
        self.when_connected(|agent| agent.enumerate_devices(devices, Duration::MAX))
    }

    /// Writes a key, present or not.
    pub fn key_value_set(&self, key: impl AsRef<str>, value: impl AsRef<[u8]>) -> Result<()> {
        self.when_connected(|agent| agent.store().set(key, value))
    }

    /// Waits until the key is present, and returns its value.
    pub fn blocking_key_value_get(
        &self,
        key: impl AsRef<str>,
        timeout: Duration,
    ) -> Result<Vec<u8>> {
        self.when_connected(|agent| agent.store().get(key, timeout))
    }

    /// Waits until every node has reached the barrier `id`, which can be used once.
    pub fn wait_at_barrier(&self, id: impl AsRef<str>, timeout: Duration) -> Result<()> {
        self.when_connected(|agent| agent.wait_at_barrier(id, timeout))
    }

    /// Waits until every node has called this.
    pub fn shutdown(&self) -> Result<()> {
        self.check_connected()?;
        self.agent
            .shutdown()
            .map_err(|error| match error.root_cause() {
                Some(root) if root.origin().is_none() && root.code() == Code::Unavailable => {
                    error!(
                        DeadlineExceeded,
                        "the shutdown cannot complete, because the service is gone"
                    )
                    .caused_by(root)
                }
                _ => translate(error),
            })
    }

    fn check_connected(&self) -> Result<()> {
        self.agent.owner().check()?;
        if matches!(
            self.agent.state(),
            AgentState::Disconnected | AgentState::ShutDown
        ) {
            let node = self.agent.task().index();
            return Err(error!(FailedPrecondition, "node {node} is not connected"));
        }
        Ok(())
    }

    fn when_connected<T>(&self, call: impl FnOnce(&Agent) -> Result<T>) -> Result<T> {
        self.check_connected()?;
        if let Err(cause) = self.agent.check() {
            return Err(translate(
                error!(Internal, "the job has failed").caused_by(&cause),
            ));
        }
        call(&self.agent).map_err(translate)
    }
}

/// Gives an error the code that XLA's client gives in the same situation.
fn translate(error: Error) -> Error {
    let code = match error.root_cause() {
        Some(root) if root.reason() == Reason::Restarted => Code::FailedPrecondition,
        Some(root) if *root == error => error.code(),
        Some(root) if root.origin().is_some() => Code::Aborted,
        Some(root) => root.code(),
        // XLA lets a round wait for a node that is shutting down, and so it times out.
        None if error.code() == Code::Internal && !error.missing().is_empty() => {
            Code::DeadlineExceeded
        }
        None if error.reason() == Reason::UnknownTask => Code::FailedPrecondition,
        None if error.reason() == Reason::Late && error.code() == Code::DeadlineExceeded => {
            Code::FailedPrecondition
        }
        None => error.code(),
    };
    error.with_code(code)
}

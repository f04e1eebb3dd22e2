//! A coordinator's settings, as the rules see them.

use std::time::{Duration, SystemTime};

use super::protection::Protection;
use crate::cluster::layout::Layout;
use crate::error::{Reason, Result, error};
use crate::limits::{Limits, too_many_calls};
use crate::protocol::hosts::Policy;
use crate::protocol::{Hello, SessionParams, VERSION};
use crate::text::quoted;

#[derive(Clone, Debug)]
pub struct Config {
    /// Tells this coordinator from any other that has had its address.
    pub incarnation: u64,
    /// The name of its own host.
    pub host: String,
    /// The date at which the time of the rules was zero.
    pub started_at: SystemTime,
    /// With hosts, it is that of the latest generation, and is empty before the first.
    pub layout: Layout,
    /// Set if hosts start the tasks.
    pub hosts: Option<Policy>,
    /// The jobs that may lose tasks without failing the cluster.
    pub recoverable: Vec<String>,
    pub run_id: String,
    pub heartbeat_timeout: Duration,
    pub reconnect_grace: Duration,
    pub shutdown_timeout: Duration,
    /// How long clients wait for a coordinator that has gone. It is zero without a state directory.
    pub recovery_timeout: Duration,
    /// Whether a generation opens only once every task has asked to join.
    pub wait_for_all: bool,
    pub limits: Limits,
    /// Overrides the callers' timeouts for the device exchange.
    pub devices_timeout: Option<Duration>,
    /// Refuses to form a second time.
    pub single_generation: bool,
    /// Whether its clients may have come to another coordinator before, of which it has no state.
    pub may_have_predecessor: bool,
    pub protection: Protection,
    /// A fingerprint of the keys that are set at the start, if there are any.
    pub presets: Option<u64>,
}

impl Config {
    /// Refuses a hello that is meant for another coordinator. Returns the rank of a task.
    pub fn check_hello(&self, hello: &Hello) -> Result<Option<u32>> {
        if let Some((incarnation, _)) = hello.resume
            && incarnation != self.incarnation
        {
            let restarted = error!(Aborted, "the coordinator has restarted");
            return Err(restarted.with_reason(Reason::Restarted));
        }
        self.check_run(hello)?;
        // One slot beyond the limit is spare, for a shutdown.
        if hello
            .slot
            .is_some_and(|slot| slot as usize > self.limits.calls_in_flight)
        {
            return Err(too_many_calls(self.limits.calls_in_flight));
        }
        match &hello.task {
            Some(task) => self.rank(task.job(), task.index()).map(Some),
            None => Ok(None),
        }
    }

    pub fn check_run(&self, hello: &Hello) -> Result<()> {
        // An operator's command need not know the run id, but a task of another run must not join.
        let states_run = hello.task.is_some() || !hello.run_id.is_empty();
        if states_run && hello.run_id != self.run_id {
            return Err(error!(
                InvalidArgument,
                "the caller has the run id {}, but this coordinator has {} (--run-id)",
                quoted(&hello.run_id),
                quoted(&self.run_id)
            ));
        }
        Ok(())
    }

    /// Refuses what needs a job, on a coordinator that serves only a store.
    pub fn require_job(&self) -> Result<()> {
        match self.hosts {
            Some(_) => Ok(()),
            None => self.layout.require_tasks(),
        }
    }

    pub fn rank(&self, job: &str, index: usize) -> Result<u32> {
        if self.hosts.is_some() && self.layout.size() == 0 {
            return Err(error!(
                InvalidArgument,
                "the job has no tasks yet; its hosts start them (coordinator run --join)"
            )
            .with_reason(Reason::UnknownTask));
        }
        self.layout.rank(job, index)
    }

    /// What a welcome tells the client.
    pub fn session_params(&self, session_id: u64) -> SessionParams {
        SessionParams {
            version: VERSION,
            is_relay: false,
            recovery_timeout: self.recovery_timeout,
            incarnation: self.incarnation,
            session_id,
            heartbeat_timeout: self.heartbeat_timeout,
            reconnect_grace: self.reconnect_grace,
            value_bytes: self.limits.value_bytes,
            key_bytes: self.limits.key_bytes,
            calls_in_flight: self.limits.calls_in_flight,
        }
    }

    /// For how long a predecessor's leases may last. Endless ones cannot be waited out.
    pub fn predecessors_lease(&self) -> Duration {
        match self.heartbeat_timeout {
            Duration::MAX => crate::limits::HEARTBEAT_TIMEOUT,
            timeout => timeout,
        }
    }

    /// The longest time between two ticks. A pause of the coordinator is seen only when a tick is
    /// late, so ticks must be close together beside the timeouts that decide a death.
    pub fn tick_interval(&self) -> Duration {
        let shortest = self.reconnect_grace.min(self.heartbeat_timeout);
        (shortest / 4).clamp(Duration::from_millis(5), Duration::from_millis(250))
    }
}

#[cfg(test)]
impl Config {
    /// The default settings, for one job.
    pub fn for_test(tasks: usize) -> Config {
        Config {
            incarnation: 1,
            started_at: SystemTime::UNIX_EPOCH,
            host: "own".into(),
            layout: Layout::new(vec![("worker".to_owned(), tasks)]).unwrap(),
            hosts: None,
            recoverable: Vec::new(),
            run_id: String::new(),
            heartbeat_timeout: crate::limits::HEARTBEAT_TIMEOUT,
            reconnect_grace: crate::limits::RECONNECT_GRACE,
            shutdown_timeout: crate::limits::SHUTDOWN_TIMEOUT,
            recovery_timeout: Duration::ZERO,
            wait_for_all: true,
            limits: Limits::default(),
            devices_timeout: None,
            single_generation: false,
            may_have_predecessor: false,
            protection: Protection::default(),
            presets: None,
        }
    }
}

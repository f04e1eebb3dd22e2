//! The options that `serve` and `run` share, and starting a coordinator from them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;

use super::gpus;
use super::tls::TlsFlags;
use crate::cli::exit::{Failure, Outcome};
use crate::cluster::layout::parse_jobs;
use crate::hosts::Policy;
use crate::output::address_file::AddressFile;
use crate::protocol::token::Token;
use crate::settings::{Access, Timeouts};
use crate::text::{counted, parse_duration, parse_job_sizes, parse_size, read_line_file, tidy};
use crate::{Coordinator, CoordinatorBuilder, Error, Limits, TaskId};

/// A host alone stands for the default port.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1";
pub const DEFAULT_PORT: u16 = 7470;

/// Shows clap the library's message without its code.
fn plain<T>(parsed: Result<T, Error>) -> Result<T, String> {
    parsed.map_err(|error| error.message().to_owned())
}

pub fn duration(text: &str) -> Result<Duration, String> {
    plain(parse_duration(text))
}

pub fn task(text: &str) -> Result<TaskId, String> {
    plain(text.parse())
}

fn size(text: &str) -> Result<u64, String> {
    plain(parse_size(text))
}

pub fn count(text: &str) -> Result<usize, String> {
    text.trim()
        .parse()
        .map_err(|_| "it is not a whole number".to_owned())
}

fn job_sizes(text: &str) -> Result<String, String> {
    if tidy(text).eq_ignore_ascii_case("gpu") {
        return Ok(gpus::count()?.to_string());
    }
    plain(parse_job_sizes(text))?;
    let text = tidy(text).trim_end_matches(',');
    Ok(count(text).map_or_else(|_| text.to_owned(), |count| count.to_string()))
}

fn assignment(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.to_owned()))
}

#[derive(Args)]
#[group(required = true, multiple = true)]
struct Cluster {
    /// The number of tasks, or `gpu` for one a GPU
    ///
    /// They are of a job named worker. Write several jobs as ps=2,worker=6.
    #[arg(short = 'n', long, value_name = "N", value_parser = job_sizes)]
    tasks: Option<String>,
    /// A job and its number of tasks; may be repeated
    #[arg(long, value_name = "NAME=N")]
    job: Vec<String>,
}

#[derive(Args)]
pub struct Settings {
    #[command(flatten)]
    cluster: Cluster,
    /// Let this job lose tasks and take replacements; may be repeated
    #[arg(long, value_name = "JOB")]
    recoverable: Vec<String>,
    /// Where to listen; port 0 picks a free one [default: 127.0.0.1:7470; a free port for `run` on one host; `[::]:7470` for `run --nodes`]
    #[arg(long, value_name = "ADDR")]
    pub bind: Option<String>,
    /// Write HOST:PORT to this file, atomically, once listening, and remove it at the end
    #[arg(long, value_name = "PATH")]
    pub address_file: Option<PathBuf>,
    /// Serve a status page, /status.json, /metrics and /healthz here
    #[arg(long, value_name = "ADDR")]
    http: Option<String>,
    /// Set a key at the start; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,

    /// Keep the state here, so that a coordinator which starts on it later carries on; `run` needs --nodes for it
    #[arg(long, value_name = "DIR", help_heading = "State")]
    pub state_dir: Option<PathBuf>,
    /// How long clients wait for a coordinator that has gone [default: 5m]
    #[arg(long, value_name = "D", value_parser = duration, requires = "state_dir", help_heading = "State")]
    recovery_timeout: Option<Duration>,
    /// Do not wait for the disk. The state then survives a kill, but not a loss of power
    #[arg(long, requires = "state_dir", help_heading = "State")]
    no_fsync: bool,
    /// Set by `serve --standby`.
    #[arg(skip)]
    pub is_standby: bool,
    /// Set by `serve --relayed`.
    #[arg(skip)]
    pub is_relayed: bool,

    /// Admit only tasks with this run id
    #[arg(long, value_name = "ID", help_heading = "Access")]
    pub run_id: Option<String>,
    /// Admit only clients that prove the token in this file [default: $COORDINATOR_TOKEN_FILE, or ~/.coordinator-token]
    #[arg(long, value_name = "PATH", help_heading = "Access")]
    pub token_file: Option<PathBuf>,
    /// Have no token, and admit anyone. Clients must have this flag too
    #[arg(long, conflicts_with = "token_file", help_heading = "Access")]
    pub no_auth: bool,
    #[command(flatten)]
    pub tls: TlsFlags,

    /// A task that is silent for this long is dead [default: 10s]
    #[arg(long, value_name = "D", value_parser = duration, help_heading = "Timeouts")]
    heartbeat_timeout: Option<Duration>,
    /// A task whose connection has closed has this long to come back [default: 1s]
    #[arg(long, value_name = "D", value_parser = duration, help_heading = "Timeouts")]
    reconnect_grace: Option<Duration>,
    /// How long the first task to shut down waits for the last [default: 5m]
    #[arg(long, value_name = "D", value_parser = duration, help_heading = "Timeouts")]
    shutdown_timeout: Option<Duration>,
    /// How long a new connection has for its handshake [default: 10s]
    #[arg(long, value_name = "D", value_parser = duration, help_heading = "Timeouts")]
    handshake_timeout: Option<Duration>,

    /// The largest value [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Limits")]
    max_value: Option<u64>,
    /// The store, round payloads and kept replies together [default: 4GiB, or 5/8 of the memory limit]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Limits")]
    max_store: Option<u64>,
    /// The longest key or name [default: 4KiB]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Limits")]
    max_key: Option<u64>,
    /// How far a watcher may fall behind [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Limits")]
    max_watch: Option<u64>,
    /// The largest frame of a handshake [default: 4KiB]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Limits")]
    max_handshake: Option<u64>,
    /// Calls in flight on one agent [default: 256]
    #[arg(long, value_name = "N", value_parser = count, help_heading = "Limits")]
    max_calls: Option<usize>,
    /// Open connections [default: what the system's limits allow]
    #[arg(long, value_name = "N", value_parser = count, help_heading = "Limits")]
    max_connections: Option<usize>,
}

impl Settings {
    /// In the form of COORDINATOR_TASKS.
    pub fn cluster(&self) -> String {
        let mut jobs = self.cluster.job.clone();
        if let Some(tasks) = &self.cluster.tasks {
            jobs.insert(0, tasks.clone());
        }
        jobs.join(",")
    }

    /// Only `serve --store-only` may leave the cluster out.
    fn is_store_only(&self) -> bool {
        self.cluster.tasks.is_none() && self.cluster.job.is_empty()
    }

    /// The tasks that a `run` starts on its host.
    pub fn jobs(&self) -> Outcome<Vec<(String, usize)>> {
        if self.is_store_only() {
            let fault = "`run` needs -n, with this host's number of tasks or `gpu`";
            return Err(Failure::Usage(fault.to_owned()));
        }
        Ok(parse_jobs(&self.cluster())?)
    }

    /// What the flags say. The token's file is read once, since it may be a pipe.
    pub fn access(&self) -> Outcome<Access> {
        let token_file = self.token_file.as_deref();
        access_of(token_file, self.no_auth, self.run_id.as_deref(), &self.tls)
    }

    /// Starts a coordinator for tasks that something else starts, and says where it is.
    pub fn start(&self, access: Access) -> Outcome<Coordinator> {
        let bind = self.bind.as_deref().unwrap_or(DEFAULT_ADDRESS);
        let (builder, purpose) = match self.is_store_only() {
            true => (
                self.builder(access)?.store_only(true),
                "with only a store".to_owned(),
            ),
            false => self.with_jobs(self.builder(access)?)?,
        };
        Ok(listen(builder, bind, &purpose)?)
    }

    /// Adds the cluster, and returns words for it.
    fn with_jobs(&self, mut builder: CoordinatorBuilder) -> Outcome<(CoordinatorBuilder, String)> {
        let cluster = self.cluster();
        for (job, tasks) in self.jobs()? {
            builder = builder.job(job, tasks);
        }
        let noun = if count(&cluster).is_ok() {
            " tasks"
        } else {
            ""
        };
        Ok((builder, format!("for {cluster}{noun}")))
    }

    /// The same for a job that hosts run, as a function of where it listens and whether it is a standby.
    pub fn for_hosts(
        &self,
        access: Access,
        policy: Policy,
    ) -> Outcome<impl Fn(&str, bool) -> Result<Coordinator, Error> + Send + use<>> {
        let mut purpose = format!("for {}", counted(policy.max_hosts, "host"));
        if policy.min_hosts < policy.max_hosts {
            purpose = format!("for {} to {} hosts", policy.min_hosts, policy.max_hosts);
        }
        let mut builder = self.builder(access)?;
        if policy.is_standalone {
            (builder, purpose) = self.with_jobs(builder)?;
        }
        builder = builder.hosts(policy);
        Ok(move |bind: &str, is_standby| {
            listen(builder.clone().standby(is_standby), bind, &purpose)
        })
    }

    /// Writes the address file, if one was asked for. It lasts until the result is dropped.
    pub fn write_address_file(&self, coordinator: &Coordinator) -> Outcome<Option<AddressFile>> {
        let write = |path| AddressFile::write(path, coordinator.address());
        Ok(self.address_file.as_deref().map(write).transpose()?)
    }

    /// Flags beat the environment's variables.
    fn builder(&self, access: Access) -> Outcome<CoordinatorBuilder> {
        let mut builder = Coordinator::builder()
            .with_env()?
            .limits(self.limits())
            .relayed(self.is_relayed);
        for job in &self.recoverable {
            builder = builder.recoverable(job.trim());
        }
        for (key, value) in &self.set {
            builder = builder.set(key, value);
        }
        builder.address_file = self.address_file.clone();
        if let Some(address) = &self.http {
            builder = builder.http(address);
        }
        if let Some(path) = &self.state_dir {
            builder = builder
                .state_dir(path)
                .on_host(crate::environment::Vars::of_this_process().host_name())
                .standby(self.is_standby)
                .fsync(!self.no_fsync);
        }
        builder.access = access.or(builder.access);
        builder.timeouts = self.timeouts().or(builder.timeouts);
        Ok(builder)
    }

    fn timeouts(&self) -> Timeouts {
        Timeouts {
            heartbeat: self.heartbeat_timeout,
            reconnect_grace: self.reconnect_grace,
            shutdown: self.shutdown_timeout,
            handshake: self.handshake_timeout,
            recovery: self.recovery_timeout,
            ..Timeouts::default()
        }
    }

    fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        if let Some(bytes) = self.max_value {
            limits = limits.value_bytes(bytes);
        }
        if let Some(bytes) = self.max_store {
            limits = limits.store_bytes(bytes);
        }
        if let Some(bytes) = self.max_key {
            limits = limits.key_bytes(bytes);
        }
        if let Some(bytes) = self.max_watch {
            limits = limits.watch_bytes(bytes);
        }
        if let Some(bytes) = self.max_handshake {
            limits = limits.handshake_bytes(bytes);
        }
        if let Some(count) = self.max_calls {
            limits = limits.calls_in_flight(count);
        }
        if let Some(count) = self.max_connections {
            limits = limits.connections(count);
        }
        limits
    }
}

/// What the flags of any command say of access.
pub fn access_of(
    token_file: Option<&Path>,
    no_auth: bool,
    run_id: Option<&str>,
    tls: &TlsFlags,
) -> Outcome<Access> {
    let read_token = |path| read_line_file(path, "token");
    let token = token_file.map(read_token).transpose()?;
    Ok(Access {
        token: token.as_deref().map(Token::new),
        no_auth,
        run_id: run_id.map(|run_id| tidy(run_id).to_owned()),
        tls: tls.given(),
    })
}

fn listen(builder: CoordinatorBuilder, bind: &str, purpose: &str) -> Result<Coordinator, Error> {
    let tls = &builder.access.tls;
    let manner = if tls.is_on() { ", over TLS" } else { "" };
    // The status page is encrypted only with a certificate.
    let scheme = if tls.cert.is_some() { "https" } else { "http" };
    let coordinator = builder.bind(bind)?;
    log::info!("listening on {} {purpose}{manner}", coordinator.address());
    if let Some(address) = coordinator.http_address() {
        log::info!("the status page is at {scheme}://{address}/");
    }
    Ok(coordinator)
}

//! The control plane of a multi-process job. Tasks find each other, exchange keys and device lists, meet at
//! barriers, and learn at once, with the root cause, when one of them dies. Every call blocks, and every
//! call ends; there is no async runtime.
//!
//! ```
//! use std::time::Duration;
//! use coordination_service::{Agent, Result};
//!
//! fn main() -> Result<()> {
//!     let timeout = Duration::from_secs(60);
//!     // Alone, under `coordinator run`, or under Slurm, MPI, torchrun or Kubernetes.
//!     Agent::connect_from_env()?.run(|agent| {
//!         agent.store().set(format!("ready/{}", agent.rank()), "yes")?;
//!         agent.world().barrier("loaded", timeout)?;
//!         assert_eq!(agent.store().list("ready")?.len(), agent.world_size());
//!         Ok(())
//!     })
//! }
//! ```
//!
//! # Where to look
//!
//! | To | Use |
//! |---|---|
//! | be a task | [`Agent`] |
//! | share keys, counters and queues | [`Store`], [`Watch`] |
//! | let one process at a time do something, or lead | [`Store::lock`] |
//! | meet, broadcast, gather and reduce | [`Group`] |
//! | wait in the background, or cancel a wait | [`Pending`], [`interruptible`], [`interruptible_scoped`] |
//! | learn why the job failed | [`Error::root_cause`], [`Agent::check`], [`Agent::errors`] |
//! | keep the blame off a task that only noticed a peer's end | [`Agent::closing`] |
//! | survive lost tasks, hangs and eviction | [`Agent::live_group`], [`Agent::section`], [`Agent::reached_sync_point`] |
//! | run the coordinator inside a program | [`Coordinator`] |
//! | look in on a job, or stop it | [`Store::status`], [`Store::abort`], [`Store::preempt`] |
//! | supervise the tasks' processes | [`Coordinator::report_exit`], [`Coordinator::try_wait`] |
//! | write a launcher for a job across hosts | [`hosts`] |
//! | carry a host's tasks over one link, in a large job | [`Relay`] |
//! | test a program | [`testing::run`] |
//! | port code from XLA | [`runtime`] |
//!
//! # What holds everywhere
//!
//! - A cut connection is resumed unseen, and each request is applied once.
//! - The first failure is the root cause, and every task gets the same one.
//! - Timeouts are [`Duration`](std::time::Duration)s, and `Duration::MAX` means no limit.
//! - The library logs through `log`. Outside `cli`, it never exits the process, and installs no
//!   signal handler.
//!
//! # Features
//!
//! `cli` builds the `coordinator` command, as a binary and as the module `cli`. `tf-config` reads
//! `TF_CONFIG`. `state-dir` builds SQLite, for [`CoordinatorBuilder::state_dir`]. `tls` builds rustls and ring, for
//! [`CoordinatorBuilder::tls`]. All are on by default.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod agent;
mod budget;
mod clock;
mod cluster;
mod environment;
mod error;
mod front;
#[cfg(feature = "cli")]
mod launcher;
mod limits;
mod logging;
#[cfg(feature = "cli")]
mod output;
mod protocol;
mod relay;
mod server;
mod settings;
#[cfg(test)]
mod sim;
mod state;
mod storage;
mod sys;
mod text;
mod traceback;
mod transport;

#[cfg(feature = "cli")]
pub mod cli;
pub mod hosts;
#[doc(hidden)]
pub mod internal;
pub mod runtime;
pub mod status;
pub mod tcpstore;
pub mod testing;

pub use agent::{
    Agent, AgentBuilder, AgentState, Gathered, Group, ItemGuard, LockGuard, Number, Pending,
    Section, Store, StoreBuilder, Tracker, Watch, WatchEvent,
};
pub use cluster::task::{IntoTask, TaskId, TaskState, TaskStatus};
pub use cluster::topology::{Device, GlobalDevice, Topology};
pub use crossbeam_channel;
pub use error::{Code, Error, Result};
pub use limits::Limits;
pub use protocol::token::viewer_key;
pub use protocol::{ClosingStage, Reduction};
pub use relay::{Relay, RelayBuilder};
pub use server::{Coordinator, CoordinatorBuilder};
pub use transport::fork::take_inherited_sockets;
pub use transport::interrupt::{interruptible, interruptible_scoped};

/// Runs the guide's code as tests.
#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
struct Guide;

/// Runs the code that 0.2.0 showed as tests.
#[cfg(doctest)]
#[doc = include_str!("../tests/samples/0.2.0/rust.md")]
struct Release020;

//! The launcher behind `coordinator run`: one host of a job, which may be the only one.
//!
//! It decides nothing for the job. The rules in `state::hosts` do, and the launcher carries out their
//! orders, keeps the deadlines of its own processes, and reports what those do.
//!
//! | File | Job |
//! |---|---|
//! | `supervisor` | the main loop: orders, signals, the lease, and the last lines |
//! | `tasks`, `worker` | this host's tasks in one generation, and one task's process |
//! | `exit` | what kind of end a process has had |
//! | `role`, `enlister`, `connection`, `relay` | holding or reaching the coordinator |
//! | `process`, `guard` | starting processes, so that none outlives `run` |
//! | `looks` | what the tasks are doing, and their stacks |
//! | `warm` | standby interpreters |
//! | `streams` | the tasks' output |
//! | `torch`, `torchrun` | what a task gets under `--torch`, and from torchrun's own flags |

mod clock;
mod connection;
mod enlister;
mod exit;
pub mod guard;
pub mod limits;
mod looks;
mod process;
mod ready_check;
mod relay;
mod role;
mod setup;
mod streams;
mod summary;
mod supervisor;
mod tasks;
mod token_file;
mod torch;
pub mod torchrun;
pub mod warm;
mod worker;

pub use self::enlister::{Enlister, unless_signalled};
pub use self::process::{Spawner, Variables, can_be_found};
pub use self::role::{Holder, Role, Standby};
pub use self::setup::{Setup, take_over_process};
pub use self::supervisor::supervise;
pub use self::token_file::TokenFile;

//! What the launcher is given.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Receiver;
use rustix::process::Signal;

use super::enlister::Enlister;
use super::process::Spawner;
use super::role::Role;
use super::torchrun::Torchrun;
use super::warm::Standbys;
use crate::hosts::Policy;
use crate::output::console;
use crate::sys::signals::{self, Signals};

const CAUGHT: [Signal; 7] = [
    Signal::CHILD,
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
];

/// What is this host's own. The rest comes from the coordinator, as its policy.
pub struct Setup {
    pub role: Role,
    /// The job has no other host.
    pub is_standalone: bool,
    pub enlister: Enlister,
    pub spawner: Spawner,
    /// Set under `--warm`.
    pub standbys: Option<Standbys>,
    pub signals: Receiver<Signal>,
    /// The shell command of `--check`.
    pub check: Option<String>,
    /// The time between SIGTERM and SIGKILL after a failure.
    pub stop_grace: Duration,
    pub torch: bool,
    /// Set under `coordinator torchrun`.
    pub torchrun: Option<Arc<Torchrun>>,
    /// What a script that was written for torchrun is told.
    pub torch_run_id: String,
    /// What the tasks prove to this host's relay, if that is not the job's token.
    pub relay_token: Option<String>,
    /// By this host's flags. It counts only until this host has the coordinator's.
    pub own_policy: Policy,
}

/// Catches the signals that the launcher acts on. Call it before any thread starts.
pub fn take_over_process() -> io::Result<Signals> {
    let signals = Signals::catch(&CAUGHT)?;
    signals::block_stops()?;
    console::write_in_background();
    Ok(signals)
}

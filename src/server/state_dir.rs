//! Taking a state directory, and loading what it holds.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::committer::Committer;
use crate::budget::Budget;
use crate::error::{Error, Result, error};
use crate::logging;
use crate::state::{Config, State};
use crate::storage::{Database, Directory};
use crate::transport::deadline::Deadline;
use crate::transport::interrupt;
use crate::transport::net::{SMALL_STACK, spawn};

/// A coordinator's settings for its state directory.
#[derive(Clone)]
pub struct StateDir {
    pub path: PathBuf,
    pub is_standby: bool,
}

impl StateDir {
    /// Takes the directory. A standby waits for it.
    pub fn lock(&self) -> Result<Directory> {
        Directory::lock(&self.path, self.is_standby).map_err(|cause| cannot_use(&self.path, &cause))
    }
}

fn cannot_use(path: &Path, cause: &Error) -> Error {
    let message = format!(
        "cannot use the state directory {}: {}",
        path.display(),
        cause.message()
    );
    Error::new(cause.code(), message)
}

/// Returns the directory's committer with the saved state, or with a new one if there is none.
///
/// Another thread does the work, so that an interrupt ends the wait even if the disk stalls.
pub fn open(
    directory: Directory,
    fsync: bool,
    config: Config,
    presets: Vec<(String, Vec<u8>)>,
) -> Result<(Committer, State)> {
    let path = directory.path().to_owned();
    let open = move || {
        let (mut database, state) = load(&directory, config, &presets)?;
        directory.make_private();
        database.accept(&directory, fsync)?;
        directory.take_reserve();
        Ok((Committer::new(database, directory, presets), state))
    };
    let (sender, opened) = crossbeam_channel::bounded(1);
    let loader = spawn("coord-load", Some(8 * SMALL_STACK), move || {
        drop(sender.send(open()));
    })?;
    let outcome =
        interrupt::wait_until(Deadline::NEVER, |until| match opened.recv_deadline(until) {
            Err(cause) if cause.is_timeout() => None,
            outcome => outcome
                .ok()
                .or(Some(Err(error!(Internal, "loading it has panicked")))),
        })?;
    let _ = loader.join();
    let outcome = outcome.expect("the wait has no deadline");
    outcome.map_err(|cause| cannot_use(&path, &cause))
}

fn load(
    directory: &Directory,
    config: Config,
    presets: &[(String, Vec<u8>)],
) -> Result<(Database, State)> {
    if let Some(database) = Database::open(directory)? {
        let budget = Budget::new(config.limits.store_bytes);
        let state = State::restore(config, budget, presets, &database, Duration::ZERO)?;
        logging::info!(
            "carrying on from the state in {}",
            directory.path().display()
        );
        // Hosts are told by the rules, which know whether the job goes on.
        if state.ending().is_some() && state.config().hosts.is_none() {
            logging::warn!(
                "the job there has ended, but its store stays; for a new job, use a new directory"
            );
        }
        return Ok((database, state));
    }
    logging::info!(
        "{} holds no state yet, so this is a new job",
        directory.path().display()
    );
    let mut state = State::new(config);
    state.start_saving();
    for (key, value) in presets {
        state.preset(key, value.clone())?;
    }
    Ok((Database::create(directory, &state.take_writes())?, state))
}

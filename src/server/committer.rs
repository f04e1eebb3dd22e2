//! The thread that writes to the state directory.
//!
//! While one commit is on its way to the disk, the next gathers all that happens meanwhile. The lock
//! is held only to collect the writes, so a slow disk delays replies, and no heartbeat.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::shared::{Core, Shared};
use crate::error::{Code, Error, Result};
use crate::logging;
use crate::state::records::Writes;
use crate::state::{Input, State};
use crate::storage::{Database, Directory};

/// How long changes may wait that no reply waits for, and how often a failing disk is tried.
const INTERVAL: Duration = Duration::from_millis(250);
/// How often it looks whether a standby waits.
const STANDBY_INTERVAL: Duration = Duration::from_secs(1);
/// After a failure, writes are refused for at least this long, so that those which it has undone
/// are refused when they are sent again.
const SHORTEST_REFUSAL: Duration = Duration::from_secs(3);

pub struct Committer {
    // The database must close before the directory is unlocked.
    database: Database,
    directory: Directory,
    presets: Vec<(String, Vec<u8>)>,
    /// Since when writes have been refused.
    failed_at: Option<Instant>,
}

/// What has become of a commit.
#[derive(PartialEq)]
enum Fate {
    Saved,
    /// The state has gone back to what the disk has.
    Undone,
    /// The coordinator has stopped first. A later commit would be saved without this one, so there is none.
    GivenUp,
}

impl Committer {
    /// `presets` are for going back to the saved state.
    pub fn new(
        database: Database,
        directory: Directory,
        presets: Vec<(String, Vec<u8>)>,
    ) -> Committer {
        Committer {
            database,
            directory,
            presets,
            failed_at: None,
        }
    }

    /// Returns after the first commit that follows the coordinator's stop.
    pub fn run(mut self, shared: &Shared) {
        let (mut is_last, mut looked) = (false, Instant::now());
        while !is_last {
            let mut core = shared.core.lock();
            core.commits.busy_since = None;
            if !core.stopped
                && !core.is_ahead_of_disk()
                && core.commits.wanted <= core.commits.begun
            {
                shared.commit_wanted.wait_for(&mut core, INTERVAL);
            }
            core.commits.busy_since = Some(Instant::now());
            is_last = core.stopped;
            let is_wanted = core.commits.wanted > core.commits.begun;
            if is_last || is_wanted || core.is_ahead_of_disk() || core.state.has_writes_due_soon() {
                if self.commit(shared, core) == Fate::GivenUp {
                    break;
                }
            } else {
                drop(core);
            }
            if self.failed_at.is_none() {
                self.database.trim();
            }
            self.end_refusal_if_mended(shared);
            if looked.elapsed() >= STANDBY_INTERVAL {
                looked = Instant::now();
                let has_standby = self.directory.has_standby();
                shared.core.lock().commits.has_standby = has_standby;
            }
        }
        let core = shared.core.lock();
        if core.commits.is_suspended {
            // Once the directory is free another may serve, and an answer from here could be stale.
            for connection in core.registry.connections() {
                connection.cut();
            }
        }
        drop(core);
        drop(self);
        shared.core.lock().commits.has_ended = true;
        shared.committed.notify_all();
    }

    fn commit(&mut self, shared: &Shared, mut core: MutexGuard<'_, Core>) -> Fate {
        let (version, writes) = (core.state.version(), core.state.take_writes());
        let last_entry = core.state.last_entry();
        core.commits.begun += 1;
        drop(core);
        let fate = self.write(shared, writes);
        if fate != Fate::Saved {
            return fate;
        }

        let mut core = shared.core.lock();
        core.commits.version = version;
        core.commits.last_entry = last_entry;
        core.commits.finished = core.commits.begun;
        core.commits
            .own_inputs
            .retain(|(needs, _)| *needs > version);
        let mut released = Vec::new();
        while let Some((_, effects)) = core
            .commits
            .held
            .pop_front_if(|(needs, _)| *needs <= version)
        {
            shared.announce(&mut core, &effects);
            released.push(effects);
        }
        released.extend(core.commits.take_welcomes());
        drop(core);
        shared.committed.notify_all();
        for effects in released {
            effects.perform(&shared.config);
        }
        Fate::Saved
    }

    /// A first failure may be the writes' own fault, as that of a value too large for the disk, so they
    /// are undone. What fails after that adds nothing to the store, and is tried until it succeeds.
    fn write(&mut self, shared: &Shared, writes: Writes) -> Fate {
        while let Err(cause) = self.try_write(shared, &writes) {
            self.directory.give_up_reserve();
            self.database.shrink();
            if self.failed_at.replace(Instant::now()).is_none() {
                drop(writes);
                return self.go_back(shared, self.report(&cause));
            }
            if !pause(shared) {
                return Fate::GivenUp;
            }
        }
        Fate::Saved
    }

    /// The log may be all that has filled the disk, so it is emptied for a second try.
    fn try_write(&mut self, _shared: &Shared, writes: &Writes) -> Result<()> {
        #[cfg(test)]
        _shared.disk_fault.lock().take().map_or(Ok(()), Err)?;
        let is_refusing = self.failed_at.is_some();
        // Once writes to the store are refused, the rest may go on, or the job would hang.
        if !is_refusing {
            self.directory.check_is_present()?;
        }
        self.database.commit(writes, is_refusing).or_else(|_| {
            self.database.shrink();
            self.database.commit(writes, is_refusing)
        })
    }

    /// Logs a failure, and returns what writes get for it.
    fn report(&self, cause: &Error) -> Error {
        let path = self.directory.path().display();
        let message = format!(
            "the coordinator cannot write to its state directory {path}: {}",
            cause.message()
        );
        logging::error!("{message}; writes to the store are refused until it can");
        Error::new(
            Code::ResourceExhausted,
            format!("{message}; nothing was written"),
        )
    }

    /// Reads the saved state, and keeps trying until the coordinator stops.
    fn read_back(&self, shared: &Shared, refusal: &Error) -> Option<State> {
        let message = format!(
            "{}, and it has gone back to what it had saved",
            refusal.message()
        );
        let mut has_complained = false;
        loop {
            let (config, budget) = (shared.config.clone(), shared.front.budget.clone());
            let (now, entry) = (shared.started.elapsed(), Some(message.clone()));
            match State::restore_noting(config, budget, &self.presets, &self.database, now, entry) {
                Ok(state) => return Some(state),
                Err(_) if has_complained => {}
                Err(cause) => logging::error!(
                    "the coordinator cannot read its state back, and replies wait until it can: {}",
                    cause.message()
                ),
            }
            has_complained = true;
            if !pause(shared) {
                return None;
            }
        }
    }

    /// Returns to the saved state, as a restart would. Nobody has heard of anything since.
    fn go_back(&mut self, shared: &Shared, refusal: Error) -> Fate {
        // There may be no memory for two stores.
        let status = shared.snapshot();
        let mut core = shared.core.lock();
        core.commits.last_status = Some(status);
        let undone = (core.state.abandon(), std::mem::take(&mut core.commits.held));
        drop(core);
        drop(undone);
        let Some(state) = self.read_back(shared, &refusal) else {
            return Fate::GivenUp;
        };

        let mut core = shared.core.lock();
        let undone = std::mem::replace(&mut core.state, state);
        core.commits.version = 0;
        core.commits.last_status = None;
        // Only now, or a new client would be welcomed to a session that is then undone.
        core.commits.refusal = Some(refusal);
        core.commits.held.clear();
        core.commits.welcomes.clear();
        core.routes = Default::default();
        core.relayed = Default::default();
        core.next_tick = Duration::ZERO;
        // A connection belongs to what the state knew of it, so each client must connect again.
        let connections = core.registry.clear();
        let own_inputs = std::mem::take(&mut core.commits.own_inputs);
        drop(core);
        for (_, input) in own_inputs {
            let core = shared.core.lock();
            // With hosts, the saved cluster may be smaller.
            let size = core.state.config().layout.size();
            if !matches!(input(), Input::Evict { rank, .. } if rank >= size) {
                shared.apply_own(core, input);
            }
        }
        shared.tick_sooner.notify_one();
        for connection in connections {
            connection.cut();
        }
        shared.committed.notify_all();
        drop(undone);
        self.failed_at = Some(Instant::now());
        Fate::Undone
    }

    fn end_refusal_if_mended(&mut self, shared: &Shared) {
        if self
            .failed_at
            .is_none_or(|at| at.elapsed() < SHORTEST_REFUSAL)
        {
            return;
        }
        self.database.shrink();
        if self.directory.check_is_present().is_ok() && self.directory.take_reserve() {
            self.failed_at = None;
            shared.core.lock().commits.refusal = None;
            logging::warn!("the state directory has room again, so writes are taken");
        } else {
            self.failed_at = Some(Instant::now());
        }
    }
}

/// Waits before another try. Returns false if the coordinator has stopped.
fn pause(shared: &Shared) -> bool {
    let mut core = shared.core.lock();
    let wanted = &shared.commit_wanted;
    wanted.wait_while_for(&mut core, |core| !core.stopped, INTERVAL);
    !core.stopped
}

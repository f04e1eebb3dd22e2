//! The thread that writes to the state directory, and the replies that wait for it.
//!
//! While one commit is on its way to the disk, the next gathers all that happens meanwhile. The lock
//! is held only to collect the writes, so a slow disk delays replies, and no heartbeat.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::effects::Effects;
use super::shared::{Core, Shared};
use crate::budget::Budget;
use crate::error::{Code, Error, Result};
use crate::logging;
use crate::state::records::Write;
use crate::state::{Config, Input, Response, State};
use crate::status::HistoryKind;
use crate::storage::{Database, Directory};

/// How long changes may wait that no reply waits for, and how often a failing disk is tried.
const INTERVAL: Duration = Duration::from_millis(250);
/// After a failure, writes are refused for at least this long, so that those which it has undone
/// are refused when they are sent again.
const SHORTEST_REFUSAL: Duration = Duration::from_secs(3);

/// A coordinator's settings for its state directory.
#[derive(Clone)]
pub struct StateDir {
    pub path: PathBuf,
    pub is_standby: bool,
}

type OwnInput = Box<dyn Fn() -> Input + Send>;

/// How far the disk is behind the state. The state lock guards it.
#[derive(Default)]
pub struct Commits {
    /// The state's version as of the last commit.
    pub version: u64,
    /// The id of the history's last entry as of that commit. A failed commit gives later ids out again.
    pub last_entry: u64,
    /// What may be done once the disk has each version.
    pub held: VecDeque<(u64, Effects)>,
    /// The welcomes of relayed clients, each with how many commits must have succeeded.
    welcomes: VecDeque<(u64, Effects)>,
    /// The hosting program's inputs since that commit, with their versions. Nobody would send them again.
    own_inputs: VecDeque<(u64, OwnInput)>,
    /// What writes to the store get while the disk is full or failing.
    pub refusal: Option<Error>,
    /// How many commits have begun, how many have succeeded, and how many somebody waits for.
    begun: u64,
    finished: u64,
    wanted: u64,
    has_ended: bool,
    /// The coordinator is stopping, and leaves its clients to the next.
    pub is_suspended: bool,
}

impl Commits {
    /// For a disk that has the history up to this entry.
    pub fn after(last_entry: u64) -> Commits {
        Commits {
            last_entry,
            ..Commits::default()
        }
    }
}

pub struct Committer {
    // The database must close before the directory is unlocked.
    database: Database,
    directory: Directory,
    presets: Vec<(String, Vec<u8>)>,
    /// Since when writes have been refused.
    failed_at: Option<Instant>,
}

fn cannot_use(path: &Path, cause: &Error) -> Error {
    let message = format!(
        "cannot use the state directory {}: {}",
        path.display(),
        cause.message()
    );
    Error::new(cause.code(), message)
}

impl StateDir {
    pub fn lock(&self) -> Result<Directory> {
        Directory::lock(&self.path, self.is_standby).map_err(|cause| cannot_use(&self.path, &cause))
    }
}

impl Committer {
    /// Returns it with the saved state, or with a new one if there is none.
    pub fn open(
        directory: Directory,
        fsync: bool,
        config: Config,
        presets: Vec<(String, Vec<u8>)>,
    ) -> Result<(Committer, State)> {
        let open = || {
            let (mut database, state) = load(&directory, config, &presets)?;
            directory.make_private();
            database.accept(&directory, fsync)?;
            directory.take_reserve();
            Ok((database, state))
        };
        let (database, state) = open().map_err(|cause| cannot_use(directory.path(), &cause))?;
        let committer = Committer {
            database,
            directory,
            presets,
            failed_at: None,
        };
        Ok((committer, state))
    }

    /// Returns after the first commit that follows the coordinator's stop.
    pub fn run(mut self, shared: &Shared) {
        let mut is_last = false;
        while !is_last {
            let mut core = shared.core.lock();
            if !core.stopped
                && !core.is_ahead_of_disk()
                && core.commits.wanted <= core.commits.begun
            {
                shared.commit_wanted.wait_for(&mut core, INTERVAL);
            }
            is_last = core.stopped;
            let is_wanted = core.commits.wanted > core.commits.begun;
            if is_last || is_wanted || core.is_ahead_of_disk() || core.state.has_writes_due_soon() {
                self.commit(shared, core);
            } else {
                drop(core);
            }
            if self.failed_at.is_none() {
                self.database.trim();
            }
            self.end_refusal_if_mended(shared);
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

    fn commit(&mut self, shared: &Shared, mut core: MutexGuard<'_, Core>) {
        let (version, writes) = (core.state.version(), core.state.take_writes());
        let last_entry = core.state.last_entry();
        core.commits.begun += 1;
        drop(core);
        if !self.write(shared, &writes) {
            return;
        }
        drop(writes);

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
            shared.announce(&mut core, &effects.events);
            released.push(effects);
        }
        let finished = core.commits.finished;
        while let Some((_, welcome)) =
            (core.commits.welcomes).pop_front_if(|(needs, _)| *needs <= finished)
        {
            released.push(welcome);
        }
        drop(core);
        shared.committed.notify_all();
        for effects in released {
            effects.perform(&shared.config);
        }
    }

    /// Returns false if the writes were given up.
    ///
    /// A first failure may be the writes' own fault, as that of a value too large for the disk, so they
    /// are undone. What fails after that adds nothing to the store, and is tried until it succeeds.
    fn write(&mut self, shared: &Shared, writes: &[Write]) -> bool {
        while let Err(cause) = self.try_write(shared, writes) {
            self.directory.give_up_reserve();
            self.database.shrink();
            let is_first = self.failed_at.replace(Instant::now()).is_none();
            if is_first {
                let refusal = self.report(&cause);
                let has_gone_back = self.go_back(shared, &refusal).is_ok();
                // Only now, or a new client would be welcomed to a session that is then undone.
                shared.core.lock().commits.refusal = Some(refusal);
                shared.committed.notify_all();
                if has_gone_back {
                    return false;
                }
            }
            let mut core = shared.core.lock();
            let retry = Instant::now() + INTERVAL;
            shared
                .commit_wanted
                .wait_while_until(&mut core, |core| !core.stopped, retry);
            if core.stopped {
                return false;
            }
        }
        true
    }

    /// The log may be all that has filled the disk, so it is emptied for a second try.
    fn try_write(&mut self, _shared: &Shared, writes: &[Write]) -> Result<()> {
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

    /// Returns to the saved state, as a restart would. Nobody has heard of anything since.
    fn go_back(&mut self, shared: &Shared, refusal: &Error) -> Result<()> {
        let records = self.database.read()?;
        let (config, budget) = (shared.config.clone(), shared.front.budget.clone());
        let restored_at = shared.started.elapsed();
        let message = format!(
            "{}, and it has gone back to what it had saved",
            refusal.message()
        );
        let entry = (HistoryKind::Refused, message);
        let state =
            State::restore_noting(config, budget, &self.presets, records, restored_at, entry)?;
        let mut core = shared.core.lock();
        let undone = std::mem::replace(&mut core.state, state);
        core.commits.version = 0;
        core.commits.refusal = Some(refusal.clone());
        core.commits.held.clear();
        core.commits.welcomes.clear();
        core.routes = Default::default();
        core.relayed = Default::default();
        core.next_tick = restored_at;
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
        drop(undone);
        self.failed_at = Some(Instant::now());
        Ok(())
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

fn load(
    directory: &Directory,
    config: Config,
    presets: &[(String, Vec<u8>)],
) -> Result<(Database, State)> {
    if let Some(database) = Database::open(directory)? {
        let budget = Budget::new(config.limits.store_bytes);
        let state = State::restore(config, budget, presets, database.read()?, Duration::ZERO)?;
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

impl Shared {
    /// Applies an input from the program that hosts the coordinator, and again if a failed commit undoes it.
    pub fn apply_own(
        &self,
        mut core: MutexGuard<'_, Core>,
        input: impl Fn() -> Input + Send + 'static,
    ) -> Option<Response> {
        let output = self.step(&mut core, input());
        if core.is_ahead_of_disk() {
            let version = core.state.version();
            core.commits
                .own_inputs
                .push_back((version, Box::new(input)));
        }
        self.carry_out(core, output)
    }

    /// Waits until the disk has all that has happened so far, unless it is failing. Returns false if
    /// that takes longer than `timeout`, or the coordinator stops.
    pub fn await_commit(&self, timeout: Duration) -> bool {
        let mut core = self.core.lock();
        let needed = core.commits.begun + 1;
        core.commits.wanted = needed;
        self.commit_wanted.notify_one();
        let is_over =
            |core: &Core| core.commits.finished >= needed || core.commits.refusal.is_some();
        let must_wait = |core: &mut Core| !is_over(core) && !core.commits.has_ended;
        self.committed.wait_while_for(&mut core, must_wait, timeout);
        is_over(&core)
    }

    /// Has a welcome go out after the next commit, for a thread that must not wait for the disk.
    pub fn welcome_after_commit(&self, core: &mut Core, welcome: Effects) {
        let needed = core.commits.begun + 1;
        core.commits.wanted = needed;
        core.commits.welcomes.push_back((needed, welcome));
        self.commit_wanted.notify_one();
    }

    /// Waits for the last commit of a coordinator that has stopped, and for its directory to be free.
    pub fn await_last_commit(&self, timeout: Duration) {
        let mut core = self.core.lock();
        self.commit_wanted.notify_one();
        self.committed
            .wait_while_for(&mut core, |core| !core.commits.has_ended, timeout);
    }
}

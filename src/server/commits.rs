//! How far the disk is behind the state, and what waits for it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::effects::Effects;
use super::shared::{Core, Shared};
use crate::error::Error;
use crate::limits::heartbeat_interval;
use crate::protocol::Hello;
use crate::state::{Input, Response};
use crate::status::Status;

/// How long a client that is no task waits for its session to be saved. It may only want the status.
const WELCOME_PATIENCE: Duration = Duration::from_millis(500);
/// How long a stop waits for a disk that is stuck, at most and at least. It acknowledges nothing that it leaves unsaved.
const STOP_PATIENCE: Duration = Duration::from_secs(5);
const LEAST_STOP_PATIENCE: Duration = Duration::from_millis(500);

type OwnInput = Box<dyn Fn() -> Input + Send>;

/// The welcome of a relayed client.
pub struct HeldWelcome {
    /// How many commits must have succeeded.
    needs: u64,
    /// When it goes out without that.
    due: Option<Instant>,
    effects: Effects,
}

/// The state lock guards it.
#[derive(Default)]
pub struct Commits {
    /// The state's version as of the last commit.
    pub version: u64,
    /// The id of the history's last entry as of that commit. A failed commit gives later ids out again.
    pub last_entry: u64,
    /// What may be done once the disk has each version.
    pub held: VecDeque<(u64, Effects)>,
    /// The oldest first.
    pub welcomes: Vec<HeldWelcome>,
    /// The hosting program's inputs since that commit, with their versions. Nobody would send them again.
    pub own_inputs: VecDeque<(u64, OwnInput)>,
    /// What writes to the store get while the disk is full or failing.
    pub refusal: Option<Error>,
    /// Stands in for the state's own while the saved state is read back.
    pub last_status: Option<Status>,
    /// How many commits have begun.
    pub begun: u64,
    /// How many have succeeded.
    pub finished: u64,
    /// How many somebody waits for.
    pub wanted: u64,
    /// Since when the committer has been at its present piece of work.
    pub busy_since: Option<Instant>,
    /// Another coordinator waits for the directory.
    pub has_standby: bool,
    /// The committer has let go of the directory.
    pub has_ended: bool,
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

    /// How long the disk has kept the committer waiting.
    pub fn delay(&self) -> Duration {
        self.busy_since
            .map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// The welcomes that are saved, or have waited long enough.
    pub fn take_welcomes(&mut self) -> Vec<Effects> {
        let (finished, now) = (self.finished, Instant::now());
        let is_ready =
            |it: &mut HeldWelcome| it.needs <= finished || it.due.is_some_and(|due| due <= now);
        let ready = self.welcomes.extract_if(.., is_ready);
        ready.map(|welcome| welcome.effects).collect()
    }

    /// When the next will have waited long enough.
    pub fn next_welcome(&self) -> Option<Instant> {
        self.welcomes.iter().find_map(|welcome| welcome.due)
    }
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

    /// A client whose session a crash had lost could not know what had become of its first call.
    pub fn must_commit_first(&self, hello: &Hello) -> bool {
        self.is_saved && hello.slot.is_none() && hello.resume.is_none()
    }

    /// After how long a new client takes that risk. A task never does, since it could not join anyway.
    fn welcome_patience(&self, hello: &Hello) -> Option<Duration> {
        let interval = heartbeat_interval(self.config.heartbeat_timeout);
        hello
            .task
            .is_none()
            .then_some(WELCOME_PATIENCE.min(interval))
    }

    /// Waits until the disk has a new client's session, unless it is failing. Returns whether to welcome the client.
    pub fn await_saved_session(&self, hello: &Hello) -> bool {
        let mut core = self.core.lock();
        let needed = core.commits.begun + 1;
        core.commits.wanted = needed;
        self.commit_wanted.notify_one();
        let is_over =
            |core: &Core| core.commits.finished >= needed || core.commits.refusal.is_some();
        let must_wait = |core: &mut Core| !is_over(core) && !core.commits.has_ended;
        let patience = self.welcome_patience(hello);
        let timeout = patience.unwrap_or(self.front.handshake_timeout);
        self.committed.wait_while_for(&mut core, must_wait, timeout);
        is_over(&core) || (patience.is_some() && !core.stopped)
    }

    /// The same for a thread that must not wait for the disk: the welcome goes out later.
    pub fn welcome_after_commit(&self, core: &mut Core, hello: &Hello, effects: Effects) {
        let needs = core.commits.begun + 1;
        let due = self.welcome_patience(hello).map(|it| Instant::now() + it);
        core.commits.wanted = needs;
        core.commits.welcomes.push(HeldWelcome {
            needs,
            due,
            effects,
        });
        self.commit_wanted.notify_one();
        if due.is_some() {
            self.tick_sooner.notify_one();
        }
    }

    /// Sends the welcomes that have waited long enough.
    pub fn release_welcomes(&self) {
        let welcomes = self.core.lock().commits.take_welcomes();
        for welcome in welcomes {
            welcome.perform(&self.config);
        }
    }

    /// Waits for the last commit of a coordinator that has stopped, and for its directory to be free.
    pub fn await_last_commit(&self) {
        let mut core = self.core.lock();
        self.commit_wanted.notify_one();
        let patience = STOP_PATIENCE.saturating_sub(core.commits.delay());
        let timeout = patience.max(LEAST_STOP_PATIENCE);
        self.committed
            .wait_while_for(&mut core, |core| !core.commits.has_ended, timeout);
        if !core.commits.has_ended {
            crate::logging::warn!(
                "the coordinator stops without waiting for its disk, which has all that was acknowledged"
            );
        }
    }
}

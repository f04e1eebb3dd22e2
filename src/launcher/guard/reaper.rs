//! The reaper: a helper that kills every task, and all that it has started, when its pipe from `run` closes.
//!
//! When a host's lease runs out, it pauses them, and kills them if no renewal follows. It does that
//! even while `run` is stopped. If `run` dies, it tells the coordinator once the tasks have, so that the
//! job need not wait out the lease.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process_group};

use super::{Message, Variables, helper};
use crate::Store;
use crate::clock::since_boot;
use crate::hosts::Host;
use crate::launcher::clock::{Clock, POLL_INTERVAL};
use crate::limits::HEARTBEAT_TIMEOUT;
use crate::server::predecessor::mark_end_of_run;
use crate::sys::family::{MARK, Processes, marked_leader};
use crate::sys::{descendants, signals};

/// For each step of telling the coordinator that the tasks have ended.
const PATIENCE: Duration = Duration::from_secs(5);

fn group_of(leader: u32) -> Option<Pid> {
    // Group 1 would mean every process.
    Pid::from_raw(i32::try_from(leader).ok().filter(|leader| *leader > 1)?)
}

/// Returns whether the group has any process.
pub fn signal_group(leader: u32, signal: Signal) -> bool {
    group_of(leader).is_some_and(|group| kill_process_group(group, signal).is_ok())
}

/// The same for a leader that has not been reaped, and may have yet to make its group.
pub fn signal_running(leader: u32, signal: Signal) {
    if !signal_group(leader, signal) {
        descendants::signal(leader, signal);
    }
}

fn signal_groups(leaders: &BTreeSet<u32>, signal: Signal) {
    for leader in leaders {
        signal_running(*leader, signal);
    }
}

/// The reaper's view of the tasks.
struct Families {
    /// The mark of the `run` that started them.
    launcher: String,
    leaders: BTreeSet<u32>,
}

impl Families {
    /// Reaches also the processes that have left their groups. Returns whether there was any at all.
    fn signal(&self, signal: Signal) -> bool {
        // These come first, since finding the others takes a while.
        signal_groups(&self.leaders, signal);
        let found = Processes::read().below(|pid, stat| {
            self.leaders.contains(&stat.session) || marked_leader(pid, &self.launcher).is_some()
        });
        found
            .iter()
            .for_each(|pid| descendants::signal(*pid, signal));
        !found.is_empty()
    }

    /// Returns false if a process outlives SIGKILL.
    fn kill(&self) -> bool {
        let began = Instant::now();
        while self.signal(Signal::KILL) {
            if began.elapsed() > PATIENCE {
                return false;
            }
            thread::sleep(Duration::from_millis(5));
        }
        true
    }
}

/// The end that `run` holds.
pub struct Reaper {
    process: Child,
    own_command: Vec<OsString>,
    leftovers: Vec<PathBuf>,
    access: Variables,
    /// What it has been told, for a successor.
    enlisted: Option<Message>,
    groups: BTreeSet<u32>,
    deadline: Duration,
    longest_pause: Duration,
    /// A predecessor may have paused the tasks.
    must_resume: bool,
}

fn spawn(own_command: &[OsString], leftovers: &[PathBuf], access: &Variables) -> io::Result<Child> {
    helper(own_command, "internal-reaper")?
        .args(leftovers)
        .envs(access.clone())
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
}

impl Reaper {
    /// It also removes `leftovers`. `access` lets it into the coordinator.
    pub fn start(
        own_command: &[OsString],
        leftovers: &[&Path],
        access: Variables,
    ) -> io::Result<Reaper> {
        let leftovers = Vec::from_iter(leftovers.iter().map(|path| path.to_path_buf()));
        Ok(Reaper {
            process: spawn(own_command, &leftovers, &access)?,
            own_command: own_command.to_vec(),
            leftovers,
            access,
            enlisted: None,
            groups: BTreeSet::new(),
            deadline: Duration::ZERO,
            longest_pause: Duration::MAX,
            must_resume: false,
        })
    }

    /// Without a reaper, nothing would keep the tasks to the lease.
    fn replace_process(&mut self) -> io::Result<()> {
        self.process = spawn(&self.own_command, &self.leftovers, &self.access)?;
        let (end, longest_pause) = (self.deadline, self.longest_pause);
        for group in self.groups.clone() {
            self.send(Message::Add(group));
        }
        if let Some(enlisted) = self.enlisted.take() {
            self.send(enlisted);
        }
        if !end.is_zero() {
            self.send(Message::RunUntil { end, longest_pause });
            self.must_resume = end <= since_boot();
        }
        Ok(())
    }

    /// Has every group paused after this long, until it is called again.
    /// The reaper kills them once it has itself been awake for `longest_pause` more.
    pub fn allow_tasks_for(&mut self, time_left: Duration, longest_pause: Option<Duration>) {
        let end = since_boot().saturating_add(time_left);
        // It moves with each heartbeat. Anything less is the jitter between two clocks.
        if !time_left.is_zero() && end > self.deadline.saturating_add(Duration::from_millis(2)) {
            self.deadline = end;
            let longest_pause = longest_pause.unwrap_or(Duration::MAX);
            self.longest_pause = longest_pause;
            self.send(Message::RunUntil { end, longest_pause });
            if std::mem::take(&mut self.must_resume) {
                self.send(Message::Signal(Signal::CONT));
            }
        }
    }

    /// Whether it has killed any group for that since the last call. It says so before it does.
    ///
    /// A reaper that has died is replaced. If that fails, the tasks are killed here.
    pub fn has_killed_tasks(&mut self) -> bool {
        let pipe = self.process.stdout.as_mut();
        let Some(pipe) = pipe.filter(|pipe| is_readable(pipe, Duration::ZERO)) else {
            return false;
        };
        match pipe.read(&mut [0; 64]) {
            Ok(0) => {}
            said => return said.is_ok(),
        }
        let is_unguarded = self.replace_process().is_err() && !self.groups.is_empty();
        if is_unguarded {
            signal_groups(&self.groups, Signal::KILL);
        }
        is_unguarded
    }

    /// Whether a process leads a group that has yet to be cleared up.
    pub fn watches(&self, leader: u32) -> bool {
        self.groups.contains(&leader)
    }

    /// Gives it an order.
    pub fn send(&mut self, message: Message) {
        match message {
            Message::Add(group) => _ = self.groups.insert(group),
            Message::Remove(group) => _ = self.groups.remove(&group),
            Message::Enlisted { .. } => self.enlisted = Some(message.clone()),
            _ => {}
        }
        if let Some(pipe) = &mut self.process.stdin {
            message.send(pipe);
        }
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        self.send(Message::Leaving);
        // This closes the pipe first.
        let _ = self.process.wait();
    }
}

/// What the reaper's process does.
pub fn serve(leftovers: Vec<PathBuf>) -> crate::Result<()> {
    // A scheduler may send SIGTERM to every process of the job, long before SIGKILL.
    signals::block_all()?;
    let (launcher, leaders) = (env::var(MARK).unwrap_or_default(), BTreeSet::new());
    let mut tasks = Families { launcher, leaders };
    let mut lease = Lease::Endless;
    let (mut enlisted, mut has_died) = (None, true);
    let mut input = BufReader::new(File::from(io::stdin().as_fd().try_clone_to_owned()?));
    loop {
        if input.buffer().is_empty() {
            lease.keep_until_readable(input.get_ref(), &tasks);
        }
        let has_lapsed = matches!(lease, Lease::Lapsed { .. });
        match Message::receive(&mut input) {
            Message::Add(group) => {
                tasks.leaders.insert(group);
                if has_lapsed {
                    signal_running(group, Signal::STOP);
                }
            }
            Message::Remove(group) => _ = tasks.leaders.remove(&group),
            // A renewal that was long in the pipe is none.
            Message::RunUntil { end, .. } if has_lapsed && end <= since_boot() => {}
            Message::RunUntil { end, longest_pause } => {
                if has_lapsed {
                    tasks.signal(Signal::CONT);
                }
                lease = Lease::Valid { end, longest_pause };
            }
            Message::Signal(signal) => _ = tasks.signal(signal),
            Message::Enlisted { host, address } => enlisted = Some((host, address)),
            Message::Leaving => has_died = false,
            Message::End => break,
        }
    }
    signal_groups(&tasks.leaders, Signal::KILL);
    // A host that has given no address held the coordinator.
    if has_died && enlisted.is_none() {
        mark_end_of_run(HEARTBEAT_TIMEOUT);
    }
    for path in leftovers {
        let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
    }
    if has_died
        && tasks.kill()
        && let Some((host, address)) = enlisted
    {
        let builder = Store::builder(address).with_env()?;
        let builder = builder.connect_timeout(PATIENCE).request_timeout(PATIENCE);
        Host::confirm_end(&builder.connect()?, host)?;
    }
    Ok(())
}

/// How long the reaper lets the tasks run.
enum Lease {
    Endless,
    /// `end` is by [`since_boot`].
    Valid {
        end: Duration,
        longest_pause: Duration,
    },
    /// The tasks are paused. The clock leaves out any pause of the reaper, in which no renewal could come.
    Lapsed {
        clock: Clock,
        kill_at: Duration,
    },
}

impl Lease {
    /// A poll does not count a suspend of the host, so each is kept short.
    fn keep_until_readable(&mut self, input: &File, tasks: &Families) {
        loop {
            let time_left = match self {
                Lease::Endless => return,
                Lease::Valid { end, .. } => end.saturating_sub(since_boot()),
                Lease::Lapsed { clock, kill_at } => kill_at.saturating_sub(clock.read()),
            };
            if is_readable(input, time_left.min(POLL_INTERVAL)) {
                return;
            }
            if time_left.is_zero() {
                self.expire(tasks);
            }
        }
    }

    fn expire(&mut self, tasks: &Families) {
        match self {
            Lease::Valid { longest_pause, .. } => {
                tasks.signal(Signal::STOP);
                let (clock, kill_at) = (Clock::start(), *longest_pause);
                *self = Lease::Lapsed { clock, kill_at };
            }
            Lease::Lapsed { kill_at, .. } => {
                *kill_at = Duration::MAX;
                if !tasks.leaders.is_empty() {
                    let _ = io::stdout().write_all(b"killed\n");
                    tasks.signal(Signal::KILL);
                }
            }
            Lease::Endless => {}
        }
    }
}

fn is_readable(pipe: &impl AsFd, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).ok();
    poll(&mut [PollFd::new(pipe, PollFlags::IN)], timeout.as_ref()) == Ok(1)
}

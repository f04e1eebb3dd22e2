//! What keeps any task from outliving `run`, even if `run` is killed.
//!
//! Each task starts as a copy of this command that asks the kernel to kill it with its parent, and
//! then becomes the program. That does not reach the program's own children, so a reaper process
//! also kills every task's process group when its pipe from `run` closes. When a host's lease runs out,
//! the reaper pauses them, and kills them if no renewal follows. It does that even while `run` is stopped.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::time::Duration;

use clap::Args;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};

use super::clock::{Clock, POLL_INTERVAL};
use crate::cli::exit::{Failure, Outcome};
use crate::clock;
use crate::sys::signals;

fn group_of(leader: u32) -> Option<Pid> {
    // Group 1 would mean every process.
    Pid::from_raw(i32::try_from(leader).ok().filter(|leader| *leader > 1)?)
}

pub fn signal_group(leader: u32, signal: Signal) {
    if let Some(group) = group_of(leader) {
        let _ = kill_process_group(group, signal);
    }
}

fn signal_groups(leaders: &BTreeSet<u32>, signal: Signal) {
    for leader in leaders {
        signal_group(*leader, signal);
    }
}

pub fn group_is_empty(leader: u32) -> bool {
    group_of(leader).is_none_or(|group| test_kill_process_group(group) == Err(Errno::SRCH))
}

/// The end that `run` holds: it starts the reaper, and tells it of each task.
pub struct OrphanGuard {
    /// Never empty.
    own_command: Vec<OsString>,
    reaper: process::Child,
    /// The latest that the reaper has been told.
    deadline: Duration,
}

impl OrphanGuard {
    /// The reaper also removes `leftovers`.
    pub fn start(own_command: &[OsString], leftovers: &[&Path]) -> io::Result<OrphanGuard> {
        if own_command.is_empty() {
            return Err(io::Error::other(
                "`run` was not told how to start its helpers",
            ));
        }
        let reaper = in_own_group(own_command)
            .arg("internal-reaper")
            .args(leftovers)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        Ok(OrphanGuard {
            own_command: own_command.to_vec(),
            reaper,
            deadline: Duration::ZERO,
        })
    }

    /// Spawn it on the main thread, since the kernel ties it to the thread that does.
    pub fn command(&self, program: &[OsString]) -> Command {
        let mut command = in_own_group(&self.own_command);
        command.args(["internal-child", &process::id().to_string(), "--"]);
        command.args(program);
        command
    }

    /// Adds a process group to those that the reaper kills, or takes it out again.
    pub fn toggle(&mut self, group: u32) {
        self.send(&format!("{group}\n"));
    }

    /// Has the reaper pause every group after this long, until it is called again.
    /// It kills them once it has itself been awake for `longest_pause` more.
    pub fn set_deadline(&mut self, time_left: Duration, longest_pause: Option<Duration>) {
        let deadline = clock::since_boot().saturating_add(time_left);
        // It moves with each heartbeat. Anything less is the jitter between two clocks.
        if !time_left.is_zero() && deadline > self.deadline.saturating_add(Duration::from_millis(2))
        {
            self.deadline = deadline;
            let pause = longest_pause.unwrap_or(Duration::MAX);
            self.send(&format!("{} {}\n", deadline.as_millis(), pause.as_millis()));
        }
    }

    /// Whether the reaper has killed any group since the last call. It says so before it does.
    pub fn has_killed(&mut self) -> bool {
        self.reaper.stdout.as_mut().is_some_and(|pipe| {
            is_readable(pipe, Duration::ZERO)
                && pipe.read(&mut [0; 64]).is_ok_and(|count| count > 0)
        })
    }

    fn send(&mut self, line: &str) {
        if let Some(pipe) = &mut self.reaper.stdin {
            let _ = pipe.write_all(line.as_bytes());
        }
    }
}

impl Drop for OrphanGuard {
    fn drop(&mut self) {
        // This closes the pipe first.
        let _ = self.reaper.wait();
    }
}

fn in_own_group(words: &[OsString]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).process_group(0);
    command
}

#[derive(Args)]
pub struct Child {
    parent: u32,
    #[arg(last = true, required = true)]
    program: Vec<OsString>,
}

impl Child {
    pub fn run(self) -> Outcome {
        #[cfg(target_os = "linux")]
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
            .map_err(io::Error::from)?;
        if parent_id() != self.parent {
            return Err(Failure::Failed(
                "the process that started it has already gone".into(),
            ));
        }
        signals::unblock_all()?;
        let cause = Command::new(&self.program[0])
            .args(&self.program[1..])
            .exec();
        Err(Failure::Failed(format!(
            "cannot run {}: {cause}",
            self.program[0].display()
        )))
    }
}

#[derive(Args)]
pub struct Reaper {
    leftovers: Vec<PathBuf>,
}

impl Reaper {
    pub fn run(self) -> Outcome {
        // A scheduler may send SIGTERM to every process of the job, long before SIGKILL.
        signals::block_all()?;
        let mut groups = BTreeSet::new();
        let mut lease = Lease::Endless;
        let mut input = BufReader::new(File::from(io::stdin().as_fd().try_clone_to_owned()?));
        let mut line = String::new();
        loop {
            if input.buffer().is_empty() {
                lease.keep_until_readable(input.get_ref(), &groups);
            }
            line.clear();
            if input.read_line(&mut line).is_err() {
                break;
            }
            if let Some((end, longest_pause)) = line.trim_end().split_once(' ') {
                let time =
                    |millis: &str| millis.parse().map_or(Duration::MAX, Duration::from_millis);
                let (end, longest_pause) = (time(end), time(longest_pause));
                // A renewal that was long in the pipe is none.
                if matches!(lease, Lease::Lapsed { .. }) {
                    if end <= clock::since_boot() {
                        continue;
                    }
                    signal_groups(&groups, Signal::CONT);
                }
                lease = Lease::Valid { end, longest_pause };
                continue;
            }
            let Ok(group) = line.trim_end().parse() else {
                break;
            };
            if !groups.remove(&group) {
                groups.insert(group);
                if matches!(lease, Lease::Lapsed { .. }) {
                    signal_group(group, Signal::STOP);
                }
            }
        }
        signal_groups(&groups, Signal::KILL);
        for path in self.leftovers {
            let _ = fs::remove_file(path);
        }
        Ok(())
    }
}

/// How long the reaper lets the tasks run.
enum Lease {
    Endless,
    /// `end` is by [`clock::since_boot`].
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
    fn keep_until_readable(&mut self, input: &File, groups: &BTreeSet<u32>) {
        loop {
            let time_left = match self {
                Lease::Endless => return,
                Lease::Valid { end, .. } => end.saturating_sub(clock::since_boot()),
                Lease::Lapsed { clock, kill_at } => kill_at.saturating_sub(clock.read()),
            };
            if is_readable(input, time_left.min(POLL_INTERVAL)) {
                return;
            }
            if time_left.is_zero() {
                self.expire(groups);
            }
        }
    }

    fn expire(&mut self, groups: &BTreeSet<u32>) {
        match self {
            Lease::Valid { longest_pause, .. } => {
                signal_groups(groups, Signal::STOP);
                let (clock, kill_at) = (Clock::start(), *longest_pause);
                *self = Lease::Lapsed { clock, kill_at };
            }
            Lease::Lapsed { kill_at, .. } => {
                *kill_at = Duration::MAX;
                if !groups.is_empty() {
                    let _ = io::stdout().write_all(b"killed\n");
                    signal_groups(groups, Signal::KILL);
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

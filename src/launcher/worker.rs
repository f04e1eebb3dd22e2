//! One task's latest process, and the signals that it is due. Times are by the supervisor's clock.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::time::Duration;

use rustix::process::Signal;

use super::guard::reaper::signal_running;
use super::process::{Output, Process, Spawner};
use crate::hosts::TaskOrder;
use crate::output::console::say;
use crate::sys::descendants;
use crate::sys::family::{self, Processes};

/// The host's processes, which are read at most once for all its tasks.
pub type Census = LazyCell<Processes>;

/// The time that a task has to handle the error before SIGTERM, and the time between two SIGKILLs.
pub const KILL_GRACE: Duration = Duration::from_secs(2);
/// A process that has outlived so many, in a minute, is stuck in the kernel.
const MOST_KILLS: u32 = 30;

enum Life {
    Running(Process),
    /// It has ended after SIGTERM, and others of its session may still be saving, as behind a shell.
    Remains {
        group: Process,
        has_exited_well: bool,
    },
    Ended {
        at: Duration,
    },
}

/// The SIGTERM that stands in for a preemption notice.
#[derive(Clone, Copy, PartialEq)]
enum Preemption {
    None,
    Due(Duration),
    Sent,
}

pub struct Worker {
    /// The latest.
    pub order: TaskOrder,
    pub output: Option<Output>,
    life: Life,
    preemption: Preemption,
    /// The next signal that it gets unless it exits, and when.
    deadline: Option<(Duration, Signal)>,
    kills: u32,
    has_had_sigterm: bool,
    /// The processes that were asked to end. The others get SIGTERM once their parents have ended.
    asked: BTreeSet<u32>,
}

impl Worker {
    /// `process` is `None` if the task has none on this host.
    pub fn new(order: TaskOrder, process: Option<Process>, now: Duration) -> Worker {
        Worker {
            order,
            output: process.as_ref().map(|process| process.output.clone()),
            life: process.map_or(Life::Ended { at: now }, Life::Running),
            preemption: Preemption::None,
            deadline: None,
            kills: 0,
            has_had_sigterm: false,
            asked: BTreeSet::new(),
        }
    }

    pub fn pid(&self) -> Option<u32> {
        match &self.life {
            Life::Running(process) => Some(process.pid),
            _ => None,
        }
    }

    /// When nothing was left of it.
    pub fn ended_at(&self) -> Option<Duration> {
        match self.life {
            Life::Ended { at } => Some(at),
            _ => None,
        }
    }

    pub fn was_sent_sigterm(&self) -> bool {
        self.preemption == Preemption::Sent
    }

    pub fn outlives_sigkill(&self) -> bool {
        self.pid().is_some() && self.kills > MOST_KILLS
    }

    /// Whether it has yet to finish saving. What a task leaves behind after a good exit need not be.
    pub fn is_at_work(&self, census: &Census) -> bool {
        match &self.life {
            Life::Running(_) => true,
            Life::Remains {
                group,
                has_exited_well,
            } => !has_exited_well && census.of_session(group.pid).next().is_some(),
            Life::Ended { .. } => false,
        }
    }

    pub fn note_exit(&mut self, now: Duration, has_exited_well: bool, spawner: &mut Spawner) {
        if !self.has_had_sigterm {
            return self.kill(now, spawner);
        }
        if let Life::Running(group) = std::mem::replace(&mut self.life, Life::Ended { at: now }) {
            self.life = Life::Remains {
                group,
                has_exited_well,
            };
        }
    }

    /// Takes the end of a process whose background work, such as an upload, may outlive a job that finishes.
    pub fn note_exit_and_let_go(&mut self, now: Duration, spawner: &mut Spawner) {
        if self.has_had_sigterm {
            return self.note_exit(now, false, spawner);
        }
        if let Life::Running(group) = std::mem::replace(&mut self.life, Life::Ended { at: now }) {
            spawner.let_go(group);
        }
    }

    /// Kills whatever is left of its group.
    pub fn kill(&mut self, now: Duration, spawner: &mut Spawner) {
        let at = self.ended_at().unwrap_or(now);
        if let Life::Running(group) | Life::Remains { group, .. } =
            std::mem::replace(&mut self.life, Life::Ended { at })
        {
            spawner.clear_up(group);
        }
    }

    fn leader(&self) -> Option<u32> {
        match &self.life {
            Life::Running(group) | Life::Remains { group, .. } => Some(group.pid),
            Life::Ended { .. } => None,
        }
    }

    /// Sends a signal to the processes that it is meant for, and returns them if they can handle it.
    pub fn signal(&self, signal: Signal, census: &Census) -> Vec<u32> {
        let Some(leader) = self.leader() else {
            return Vec::new();
        };
        if [Signal::STOP, Signal::CONT, Signal::KILL].contains(&signal) {
            signal_running(leader, signal);
            census
                .of_session(leader)
                .for_each(|pid| descendants::signal(pid, signal));
            return Vec::new();
        }
        // Python catches SIGINT in any case, so only a handler of SIGTERM shows a program that ends in order.
        let is_from_keyboard = [Signal::INT, Signal::QUIT].contains(&signal);
        let telling = if is_from_keyboard {
            Signal::TERM
        } else {
            signal
        };
        let chosen = census.addressees(leader, telling);
        chosen
            .iter()
            .for_each(|pid| descendants::signal(*pid, signal));
        chosen
    }

    /// Sends a signal that asks it to end, which a stopped process could not act on.
    pub fn ask_to_end(&mut self, signal: Signal, census: &Census) {
        self.asked = BTreeSet::from_iter(self.signal(signal, census));
        self.has_had_sigterm |= signal == Signal::TERM;
        self.signal(Signal::CONT, census);
    }

    /// Whether any process of its session may still be saving.
    fn has_savers(&self, leader: u32, census: &Census) -> bool {
        let may_save = |pid| self.was_sent_sigterm() || !family::ignores(pid, Signal::TERM);
        census.of_session(leader).any(may_save)
    }

    /// Sets a deadline for SIGTERM, unless the process has a deadline already.
    pub fn terminate_at(&mut self, at: Duration) {
        self.deadline.get_or_insert((at, Signal::TERM));
    }

    pub fn kill_at(&mut self, at: Duration) {
        self.deadline = Some((at, Signal::KILL));
    }

    pub fn preempt_at(&mut self, at: Duration) {
        self.preemption = Preemption::Due(at);
    }

    /// Sends the signals that are due. SIGKILL follows SIGTERM after `stop_grace`.
    /// With `is_hurried`, the rest of an ended process's session is not waited for.
    pub fn poll(
        &mut self,
        now: Duration,
        stop_grace: Duration,
        is_hurried: bool,
        census: &Census,
        spawner: &mut Spawner,
    ) {
        if matches!(self.preemption, Preemption::Due(at) if at <= now) && self.pid().is_some() {
            self.ask_to_end(Signal::TERM, census);
            self.preemption = Preemption::Sent;
        }
        if let Life::Remains { group, .. } = &self.life {
            let leader = group.pid;
            let mut orphans = BTreeSet::from_iter(census.tops_of_session(leader));
            orphans.retain(|pid| !self.asked.contains(pid));
            for pid in census.below(|pid, _| orphans.contains(&pid)) {
                if self.asked.insert(pid) {
                    descendants::signal(pid, Signal::TERM);
                }
            }
            if !self.has_savers(leader, census) {
                self.kill(now, spawner);
            } else if is_hurried {
                say(&format!("what is left of {} is killed", self.order.task));
                self.kill(now, spawner);
            }
        }
        if let Some((_, signal)) = self.deadline.filter(|(at, _)| *at <= now) {
            self.ask_to_end(signal, census);
            let is_kill = signal == Signal::KILL;
            self.kills = self.kills.saturating_add(u32::from(is_kill));
            self.kill_at(now.saturating_add(if is_kill { KILL_GRACE } else { stop_grace }));
        }
    }
}

//! One task's latest process, and the signals that it is due. Times are by the supervisor's clock.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::process::Signal;

use super::process::{Output, Process, Spawner};
use crate::hosts::TaskOrder;
use crate::output::console::say;

/// The time that a task has to handle the error before SIGTERM, and again before SIGKILL.
pub const KILL_GRACE: Duration = Duration::from_secs(2);
/// A process that has outlived so many, in a minute, is stuck in the kernel.
const MOST_KILLS: u32 = 30;

enum Life {
    Running(Process),
    /// It has ended after SIGTERM, and others of its group may still be saving, as behind a shell.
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
    pub fn is_at_work(&self) -> bool {
        match &self.life {
            Life::Running(_) => true,
            Life::Remains {
                group,
                has_exited_well,
            } => !has_exited_well && !group.group_is_empty(),
            Life::Ended { .. } => false,
        }
    }

    /// Its process has stopped, and not ended.
    pub fn note_stop(&self, status: ExitStatus) {
        let signal = status.stopped_signal().and_then(Signal::from_named_raw);
        if matches!(signal, Some(Signal::TTIN | Signal::TTOU)) {
            let task = &self.order.task;
            say(&format!(
                "{task} has stopped, because it tried to use the terminal"
            ));
        }
    }

    pub fn note_exit(&mut self, now: Duration, has_exited_well: bool, spawner: &mut Spawner) {
        if !self.was_sent_sigterm() {
            return self.kill(now, spawner);
        }
        if let Life::Running(group) = std::mem::replace(&mut self.life, Life::Ended { at: now }) {
            self.life = Life::Remains {
                group,
                has_exited_well,
            };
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

    pub fn signal(&self, signal: Signal) {
        if let Life::Running(group) | Life::Remains { group, .. } = &self.life {
            group.signal(signal);
        }
    }

    /// Sends a signal that asks it to end, which a stopped process could not act on.
    pub fn ask_to_end(&self, signal: Signal) {
        self.signal(signal);
        self.signal(Signal::CONT);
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

    /// Sends the signals that are due. With `is_hurried`, the rest of an ended process's group is not waited for.
    pub fn poll(&mut self, now: Duration, is_hurried: bool, spawner: &mut Spawner) {
        if matches!(self.preemption, Preemption::Due(at) if at <= now) && self.pid().is_some() {
            self.ask_to_end(Signal::TERM);
            self.preemption = Preemption::Sent;
        }
        if let Life::Remains { group, .. } = &self.life {
            if group.group_is_empty() {
                self.kill(now, spawner);
            } else if is_hurried {
                say(&format!("what is left of {} is killed", self.order.task));
                self.kill(now, spawner);
            }
        }
        if let Some((_, signal)) = self.deadline.filter(|(at, _)| *at <= now) {
            self.ask_to_end(signal);
            self.kills = self.kills.saturating_add(u32::from(signal == Signal::KILL));
            self.kill_at(now + KILL_GRACE);
        }
    }
}

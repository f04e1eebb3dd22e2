//! What `run` knows of one task and its latest process. Times are by the supervisor's clock.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::process::Signal;

use super::process::{Launcher, Output, Process};
use crate::output::console::say;
use crate::{Error, TaskId, TaskState, TaskStatus};

/// The time that a task has to handle the error before SIGTERM, and again before SIGKILL.
pub const KILL_GRACE: Duration = Duration::from_secs(2);

/// How long a task whose agent has ended gets to exit by itself, before it is sent SIGTERM.
pub const TIME_TO_EXIT: Duration = Duration::from_secs(1);
/// A process that has outlived so many, in a minute, is stuck in the kernel.
const MOST_KILLS: u32 = 30;

/// The next signal that a process gets unless it exits, and when.
#[derive(Clone, Copy)]
struct KillDeadline {
    at: Duration,
    signal: Signal,
}

/// Why a process was started.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    WithTheOthers,
    /// It takes the place of another process, which had this incarnation if it ever registered.
    Replacing(Option<u64>),
}

/// The failure of a recoverable task.
pub struct Loss {
    pub cause: Error,
    pub noticed: Duration,
}

pub struct Worker {
    pub task: TaskId,
    pub is_recoverable: bool,
    pub process: Option<Process>,
    /// A process that has ended after SIGTERM, while others of its group may still be saving.
    pub remains: Option<Process>,
    /// Of its latest process.
    pub output: Option<Output>,
    /// How its process ended, if that was no failure in itself. The job may yet turn out to need it.
    pub clean_exit: Option<ExitStatus>,
    /// Of its latest process.
    pub loss: Option<Loss>,
    /// Of a process before that. It stands until a replacement has joined.
    earlier_loss: Option<Loss>,
    /// It came too late to join, so its end is no failure.
    pub is_surplus: bool,
    /// It could not hear a preemption notice, and was sent SIGTERM instead.
    pub was_preempted_by_signal: bool,
    /// When it is to be sent that SIGTERM.
    preempt_at: Option<Duration>,
    start: Start,
    kill_deadline: Option<KillDeadline>,
    kills: u32,
}

impl Worker {
    pub fn new(task: TaskId, is_recoverable: bool) -> Worker {
        Worker {
            task,
            is_recoverable,
            process: None,
            remains: None,
            output: None,
            clean_exit: None,
            loss: None,
            earlier_loss: None,
            preempt_at: None,
            is_surplus: false,
            was_preempted_by_signal: false,
            start: Start::WithTheOthers,
            kill_deadline: None,
            kills: 0,
        }
    }

    /// Takes a new process, and returns the output of the one before it.
    pub fn adopt(&mut self, process: Process, start: Start) -> Option<Output> {
        let earlier = self.output.take();
        let loss = self.earlier_loss.take().or(self.loss.take());
        *self = Worker {
            earlier_loss: loss.filter(|_| start != Start::WithTheOthers),
            output: Some(process.output.clone()),
            process: Some(process),
            start,
            ..Worker::new(self.task.clone(), self.is_recoverable)
        };
        earlier
    }

    pub fn has_pid(&self, pid: u32) -> bool {
        self.process
            .as_ref()
            .is_some_and(|process| process.pid == pid)
    }

    /// Its process has stopped, and not ended.
    pub fn note_stop(&self, status: ExitStatus) {
        let signal = status.stopped_signal().and_then(Signal::from_named_raw);
        if matches!(signal, Some(Signal::TTIN | Signal::TTOU)) {
            let task = &self.task;
            say(&format!(
                "{task} has stopped, because it tried to use the terminal"
            ));
        }
    }

    /// Its process has ended.
    pub fn let_go(&mut self, launcher: &mut Launcher) {
        match self.process.take() {
            // A shell dies of SIGTERM at once, while the program that it started saves.
            Some(process) if self.was_preempted_by_signal => self.remains = Some(process),
            Some(process) => launcher.clear_up(process),
            None => {}
        }
    }

    pub fn outlives_sigkill(&self) -> bool {
        self.process.is_some() && self.kills > MOST_KILLS
    }

    /// Whether its latest process has joined a generation that has formed. Until a replacement
    /// does, the status is that of the process before it.
    pub fn has_joined(&self, status: &TaskStatus) -> bool {
        self.start != Start::Replacing(status.incarnation)
    }

    /// Why the job is without this task, if it is.
    pub fn standing_loss(&self) -> Option<&Loss> {
        self.earlier_loss.as_ref().or(self.loss.as_ref())
    }

    /// Its process, or what is left of that one's group.
    pub fn group(&self) -> Option<&Process> {
        self.process.as_ref().or(self.remains.as_ref())
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(process) = self.group() {
            process.signal(signal);
        }
    }

    /// Sends a signal that asks it to end, which a stopped process could not act on.
    pub fn ask_to_end(&self, signal: Signal) {
        self.signal(signal);
        self.signal(Signal::CONT);
    }

    /// Sets a deadline for SIGTERM, unless the process has a deadline already.
    pub fn terminate_at(&mut self, at: Duration) {
        if self.kill_deadline.is_none() {
            self.signal_at(at, Signal::TERM);
        }
    }

    pub fn signal_at(&mut self, at: Duration, signal: Signal) {
        self.kill_deadline = Some(KillDeadline { at, signal });
    }

    /// Has it sent SIGTERM in place of a notice. It keeps the whole grace, whatever the others do.
    pub fn preempt_by_signal(&mut self, at: Duration, grace_end: Duration) {
        self.preempt_at = Some(at);
        self.terminate_at(grace_end);
    }

    /// Sends the signal that is due, if one is. SIGKILL follows that of a kill deadline.
    pub fn enforce_deadline(&mut self, now: Duration) {
        if self.preempt_at.take_if(|at| *at <= now).is_some() && self.process.is_some() {
            self.ask_to_end(Signal::TERM);
            self.was_preempted_by_signal = true;
        }
        if let Some(deadline) = self.kill_deadline
            && deadline.at <= now
        {
            self.ask_to_end(deadline.signal);
            self.kills = self
                .kills
                .saturating_add(u32::from(deadline.signal == Signal::KILL));
            self.signal_at(now + KILL_GRACE, Signal::KILL);
        }
    }

    /// The first cause stands.
    pub fn lose(&mut self, cause: Error, noticed: Duration) {
        self.loss.get_or_insert(Loss { cause, noticed });
    }

    /// Takes in the status of a recoverable task, and stops a process that the job has no use for.
    pub fn observe(&mut self, status: &TaskStatus, job_has_finished: bool, now: Duration) {
        if status.state == TaskState::Connected {
            // A process that was counted dead may join again by itself.
            self.loss = None;
            self.is_surplus |= job_has_finished && self.start != Start::WithTheOthers;
        }
        if self.has_joined(status) && !self.is_surplus {
            self.earlier_loss = None;
        }
        if let Some(cause) = &status.error
            && self.has_joined(status)
        {
            self.lose(cause.clone(), now);
        }
        let lost_at = self.loss.as_ref().map(|loss| loss.noticed);
        if self.is_surplus || lost_at.is_some_and(|at| at + KILL_GRACE <= now) {
            self.terminate_at(now);
        }
    }
}

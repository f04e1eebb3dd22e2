//! The main loop of `run`: it starts the tasks, fails and restarts them, and keeps their deadlines.

mod ending;
mod exits;
mod limits;
mod preemption;
mod signals;

use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use crossbeam_channel::Receiver;
use rustix::process::Signal;

use self::limits::LimitWatch;
use super::account::Account;
use super::backoff::Backoff;
use super::capacity::TightLimit;
use super::clock::{Clock, POLL_INTERVAL};
use super::place::Place;
use super::process::{Launcher, OUTPUT_LINGER, Output};
use super::summary;
use super::torch::Torch;
use super::worker::{KILL_GRACE, Start, Worker};
use crate::cli::exit::{Failure, Outcome};
use crate::cli::options::job::restart_count;
use crate::output::console::{Progress, say};
use crate::output::history_file::HistoryFile;
use crate::{Code, Coordinator, Error};

pub struct Policy {
    pub max_restarts: u64,
    pub preempt_grace: Duration,
    pub preempt_status: Option<u8>,
    pub tight_limits: Vec<TightLimit>,
}

/// A task's next process, which waits for a pause to end.
struct Replacement {
    rank: usize,
    due: Duration,
    cause: Error,
}

pub struct Supervisor<'a> {
    policy: Policy,
    coordinator: &'a Coordinator,
    launcher: Launcher,
    torch: Option<Torch>,
    workers: Vec<Worker>,
    signals: Receiver<Signal>,
    clock: Clock,
    /// The output of earlier processes that is still being passed on.
    draining: Vec<Output>,
    place: Place,
    restarts: u64,
    /// For restarts of all tasks, and for each task that is replaced alone.
    backoff: Backoff,
    task_backoffs: Vec<Backoff>,
    replacements: Vec<Replacement>,
    latest_restart_cause: Option<Error>,
    /// The generation before the one that the present processes form.
    since_generation: u64,
    failure: Option<Error>,
    /// The failure is only that a task ended on the SIGTERM that was passed on to it.
    failure_is_preemption: bool,
    /// The first task that SIGTERM ended after its agent had gone. It fails no other task.
    cut_short: Option<Error>,
    /// The failure came before SIGTERM, and only that signal keeps the job from restarting.
    restart_was_preempted: bool,
    /// When the grace after SIGTERM ends.
    preempt_deadline: Option<Duration>,
    is_interrupted: bool,
    /// SIGTERM came when no task was left.
    is_hurried: bool,
    limit_watch: LimitWatch,
    history: Option<HistoryFile>,
    account: Account,
    /// When the present attempt was found to have failed.
    failed_at: Option<Duration>,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        policy: Policy,
        coordinator: &'a Coordinator,
        launcher: Launcher,
        torch: Option<Torch>,
        workers: Vec<Worker>,
        signals: Receiver<Signal>,
        history: Option<HistoryFile>,
    ) -> Supervisor<'a> {
        Supervisor {
            place: Place {
                generation: 0,
                restarts: 0,
                host_rank: 0,
                hosts: 1,
                first_rank: 0,
                local_size: workers.len(),
                world_size: workers.len(),
                master: (Ipv4Addr::LOCALHOST, 0).into(),
            },
            backoff: Backoff::default(),
            task_backoffs: vec![Backoff::default(); workers.len()],
            replacements: Vec::new(),
            policy,
            coordinator,
            launcher,
            torch,
            workers,
            signals,
            clock: Clock::start(),
            draining: Vec::new(),
            restarts: 0,
            latest_restart_cause: None,
            since_generation: 0,
            failure: None,
            failure_is_preemption: false,
            cut_short: None,
            restart_was_preempted: false,
            preempt_deadline: None,
            is_interrupted: false,
            is_hurried: false,
            limit_watch: LimitWatch::default(),
            history,
            account: Account::default(),
            failed_at: None,
        }
    }

    pub fn supervise(mut self) -> Outcome {
        loop {
            self.attempt()?;
            if self.failure.is_none() && self.outcome() != Some(Ok(())) {
                self.failure = summary::losses(&self.workers).first().copied().cloned();
            }
            if self.failure.is_none() {
                self.failure = self.cut_short.take();
                self.failure_is_preemption = self.failure.is_some();
            }
            self.wait_until(Self::output_has_ended, |_| Some(OUTPUT_LINGER))?;
            let Some(cause) = self.failure.clone() else {
                return self.finish();
            };
            // A root cause that blames no task is an operator's decision.
            if cause.origin().is_none() || !self.may_restart() {
                return self.finish();
            }
            let pause = self
                .backoff
                .pause(self.failed_at.unwrap_or(self.clock.last()));
            self.wait_until(Self::is_stopping, |_| Some(pause))?;
            if !self.take_restart(&cause, None) {
                return self.finish();
            }
            let exception = self.unreported_exception(&cause);
            say(&format!(
                "{}, after {cause}{exception}",
                self.restart_count()
            ));
            self.failure = None;
            self.since_generation = self.coordinator.generation();
        }
    }

    /// Starts every task, and returns when none is left.
    fn attempt(&mut self) -> Outcome {
        self.place.generation += 1;
        if self.torch.is_some() {
            // What the last attempt left behind may still hold its port.
            let probe = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?;
            self.place.master.set_port(probe.local_addr()?.port());
        }
        self.backoff.note_start(self.clock.read());
        for rank in 0..self.workers.len() {
            self.start(rank, Start::WithTheOthers)?;
        }
        let mut progress = Progress::default();
        while self.has_processes() || !self.replacements.is_empty() {
            if let Ok(signal) = self.signals.recv_timeout(POLL_INTERVAL) {
                self.handle_signal(signal)?;
            }
            self.poll()?;
            progress.show_oldest_wait(self.coordinator);
        }
        Ok(())
    }

    fn has_processes(&self) -> bool {
        self.workers.iter().any(|worker| worker.group().is_some())
    }

    fn start(&mut self, rank: usize, start: Start) -> Outcome {
        self.place.restarts = self.restarts;
        self.task_backoffs[rank].note_start(self.clock.read());
        let task = &self.workers[rank].task;
        let variables = match &self.torch {
            Some(torch) => torch.variables(&self.place, rank),
            None => Vec::new(),
        };
        let process = self
            .launcher
            .start(task, &self.place, rank, variables)
            .map_err(|cause| {
                let line = format!("cannot start {task}: {cause}");
                Failure::Failed(format!("{line}{}", self.advice_on_limits(&line)))
            })?;
        self.coordinator.report_process(task, Some(process.pid))?;
        if let Some(earlier) = self.workers[rank].adopt(process, start) {
            self.draining.push(earlier);
        }
        self.draining.retain(|output| !output.has_ended());
        Ok(())
    }

    fn replace(&mut self, rank: usize) -> Outcome {
        let gone = self.coordinator.status().tasks[rank].status.incarnation;
        self.start(rank, Start::Replacing(gone))
    }

    fn replace_after_pause(&mut self, rank: usize, cause: Error, now: Duration) -> Outcome {
        let pause = self.task_backoffs[rank].pause(now);
        if pause.is_zero() {
            return self.replace(rank);
        }
        let due = now + pause;
        self.replacements.push(Replacement { rank, due, cause });
        Ok(())
    }

    fn start_due_replacements(&mut self, now: Duration) -> Outcome {
        if self.failure.is_some() || self.is_stopping() || self.outcome().is_some() {
            let cancelled = std::mem::take(&mut self.replacements);
            // A cluster cannot form without the task, and has no loss on record to fail for.
            if let Some(first) = cancelled.into_iter().next()
                && !self.has_formed()
            {
                self.fail(first.cause);
            }
        }
        let due = Vec::from_iter(self.replacements.extract_if(.., |it| it.due <= now));
        for replacement in due {
            self.replace(replacement.rank)?;
        }
        Ok(())
    }

    /// A signal has come, so nothing more is started.
    fn is_stopping(&self) -> bool {
        self.is_interrupted || self.is_hurried || self.preempt_deadline.is_some()
    }

    fn may_restart(&self) -> bool {
        !self.is_stopping() && self.restarts < self.policy.max_restarts
    }

    /// Uses up one restart, if one is allowed. `rank` is the task that is to be replaced alone.
    fn take_restart(&mut self, cause: &Error, rank: Option<usize>) -> bool {
        if !self.may_restart() {
            return false;
        }
        self.restarts += 1;
        self.latest_restart_cause = Some(cause.clone());
        let now = self.clock.read();
        let loss = rank.and_then(|rank| self.workers[rank].loss.as_ref());
        let failed_at = loss.map(|loss| loss.noticed).or(self.failed_at.take());
        let words = format!("{cause}{}", self.unreported_exception(cause));
        self.account.add(words, rank, failed_at.unwrap_or(now), now);
        true
    }

    fn restart_count(&self) -> String {
        restart_count(self.restarts, self.policy.max_restarts)
    }

    /// Words to follow a root cause that lacks the Python exception behind it.
    fn unreported_exception(&self, cause: &Error) -> String {
        match self.torch {
            Some(_) => summary::unreported_exception(&self.workers, cause),
            None => String::new(),
        }
    }

    /// How the present processes' generation has ended, if it has.
    fn outcome(&self) -> Option<Result<(), Error>> {
        // Until they form theirs, the coordinator's outcome is that of the attempt before.
        let generation = self.coordinator.generation();
        if generation > 0 && generation <= self.since_generation {
            return None;
        }
        self.coordinator.try_wait()
    }

    fn has_formed(&self) -> bool {
        self.coordinator.generation() > self.since_generation
    }

    /// Ends the attempt. The first cause stands.
    fn fail(&mut self, cause: Error) {
        self.failure.get_or_insert(cause);
        self.failed_at.get_or_insert(self.clock.read());
        let deadline = self.clock.after(KILL_GRACE);
        for worker in &mut self.workers {
            worker.terminate_at(deadline);
        }
    }

    /// Fails the job, and has the next poll signal its processes.
    fn abort(&mut self, reason: &str, signal: Signal) {
        self.coordinator.abort(reason);
        match self.outcome() {
            Some(Err(root_cause)) => self.fail(root_cause),
            _ => self.fail(Error::new(Code::Aborted, reason)),
        }
        for worker in &mut self.workers {
            worker.signal_at(Duration::ZERO, signal);
        }
    }

    /// Acts on what no signal announces: what the coordinator has found, and deadlines.
    fn poll(&mut self) -> Outcome {
        self.review_tasks()?;
        if let Some(Err(cause)) = self.outcome() {
            self.fail(cause);
        }
        let now = self.clock.read();
        if !self.has_formed()
            && let Some(torch) = &mut self.torch
        {
            torch.look_for_tcp_store(now, &self.place);
        }
        let has_formed = self.has_formed();
        self.account.review(now, |rank| {
            has_formed && rank.is_none_or(|rank| self.workers[rank].standing_loss().is_none())
        });
        if let Some(file) = &mut self.history {
            file.update(self.coordinator);
        }
        self.start_due_replacements(now)?;
        self.watch_limits(now);
        self.enforce_grace(now);
        for worker in &mut self.workers {
            worker.enforce_deadline(now);
        }
        Ok(())
    }
}

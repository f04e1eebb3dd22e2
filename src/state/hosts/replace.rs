//! Recoverable tasks: a process that dies or hands over is replaced alone, and the others go on.

use std::time::Duration;

use super::processes::{Life, Process};
use super::stage::CutShort;
use super::table::Progress;
use super::{Context, Decision, Hosts};
use crate::error::Error;
use crate::protocol::backoff::{Backoff, describe_pause};
use crate::protocol::hosts::ExitKind;
use crate::state::call::Time;
use crate::state::membership::{Phase, TaskPhase};

/// How long a process whose task was declared dead has to handle that, or to join again.
const TIME_TO_REJOIN: Duration = Duration::from_secs(2);

impl Hosts {
    pub(super) fn process(&mut self, context: Context<'_>, rank: u32) -> &mut Process {
        let life = match self.has_formed(context) {
            true => Life::Joined,
            false => Life::Starting,
        };
        let mut backoff = Backoff::default();
        backoff.note_start(self.run().map_or(Time::ZERO, |run| run.started_at));
        let restarts = self.restarts;
        self.processes.entry(rank, || Process {
            life,
            replacements: 0,
            restarts,
            replaced_after: None,
            loss: None,
            backoff,
        })
    }

    fn has_finished(&self, context: Context<'_>) -> bool {
        self.has_formed(context) && *context.membership.phase() == Phase::Finished
    }

    /// A generation has formed.
    pub fn take_formation(&mut self, context: Context<'_>) {
        self.needs_review = true;
        let starting = self
            .processes
            .iter()
            .filter(|(_, it)| it.life == Life::Starting);
        for rank in Vec::from_iter(starting.map(|(rank, _)| rank)) {
            self.process(context, rank).life = Life::Joined;
        }
        self.update_task_orders(context, 0..self.slots.all().len());
    }

    /// The membership has lost a recoverable task.
    pub fn take_loss(&mut self, context: Context<'_>, rank: u32, cause: &Error) {
        if !self.is_running() {
            return;
        }
        self.needs_review = true;
        let process = self.process(context, rank);
        process.loss.get_or_insert((context.now, cause.clone()));
        if process.life == Life::Joined {
            let end_at = context.now + TIME_TO_REJOIN;
            process.life = Life::Lost { end_at };
        }
    }

    /// A process has taken a recoverable task's place. It may be the one that was lost.
    pub fn take_replacement(&mut self, context: Context<'_>, rank: u32) {
        if !self.is_running() {
            return;
        }
        let process = self.process(context, rank);
        process.loss = None;
        if matches!(process.life, Life::Starting | Life::Lost { .. }) {
            process.life = Life::Joined;
        }
        self.update_task_orders(context, self.slots.place_of(rank));
    }

    /// Returns false if the exit counts as that of any other task.
    pub(super) fn take_recoverable_exit(
        &mut self,
        context: Context<'_>,
        rank: u32,
        how: &str,
        kind: ExitKind,
    ) -> bool {
        let has_finished = self.has_finished(context);
        let will_be_replaced = match context.membership.task(rank).phase {
            TaskPhase::HandedOver => true,
            TaskPhase::Active | TaskPhase::Dead(_) => self.may_replace(),
            _ => false,
        };
        let has_formed = self.has_formed(context);
        let process = self.process(context, rank);
        let was_lost = process.loss.is_some();
        let life = std::mem::replace(&mut process.life, Life::Gone);
        let has_joined = life != Life::Starting;
        match kind {
            ExitKind::Overran => return false,
            _ if life == Life::Surplus => {}
            // A replacement that had not joined had nothing to save.
            ExitKind::CutShort if has_formed && !has_joined => {
                if let Some(cause) = process.replaced_after.clone() {
                    process.life = Life::Cancelled { cause };
                }
                if let Some(run) = self.run_mut() {
                    run.has_unfinished_task = true;
                }
            }
            ExitKind::CutShort => return false,
            ExitKind::Clean | ExitKind::Preempted => {
                let how = how.to_owned();
                process.life = Life::Exited { how, has_joined };
                return kind == ExitKind::Clean || (has_joined && will_be_replaced);
            }
            _ if has_finished && was_lost => {}
            // The job survives the loss of a process, but not a program's word that its last step failed.
            ExitKind::Failed if has_finished => return false,
            _ if has_finished => {
                let cause = self.blame_task(context, rank, how, true);
                self.note_of_job(format!("{}, after the job had finished", cause.message()));
            }
            _ => self.bury(context, rank, how, has_joined),
        }
        true
    }

    /// Takes the end of a process as its task's failure.
    fn bury(&mut self, context: Context<'_>, rank: u32, how: &str, has_joined: bool) {
        let cause = match &context.membership.task(rank).phase {
            // What the coordinator had found came before the exit, and may be its cause.
            TaskPhase::Dead(cause) if has_joined => cause.clone(),
            _ => self.blame_task(context, rank, how, has_joined),
        };
        self.lose_task(context, rank, &cause);
        self.process(context, rank).life = Life::Dead { cause };
    }

    pub(super) fn lose_task(&mut self, context: Context<'_>, rank: u32, cause: &Error) {
        if self.has_formed(context) {
            let loss = &mut self.process(context, rank).loss;
            loss.get_or_insert((context.now, cause.clone()));
        }
        self.needs_review = true;
        let cause = cause.clone();
        self.decisions.push(Decision::Lose { rank, cause });
    }

    /// Stops at a decision, whose effects the next review must see.
    pub(super) fn review_processes(&mut self, context: Context<'_>) {
        let is_open = |life: &Life| !matches!(life, Life::Joined | Life::Gone);
        let open = self.processes.iter().filter(|(_, it)| is_open(&it.life));
        for (rank, life) in Vec::from_iter(open.map(|(rank, it)| (rank, it.life.clone()))) {
            self.review_process(context, rank, life);
            if !self.decisions.is_empty() {
                self.needs_review = true;
                return;
            }
        }
    }

    fn review_process(&mut self, context: Context<'_>, rank: u32, life: Life) {
        let has_finished = self.has_finished(context);
        if has_finished && context.membership.task(rank).phase == TaskPhase::HandedOver {
            let how = "had handed over, and its replacement came too late";
            let loss = (context.now, self.blame_task(context, rank, how, false));
            self.process(context, rank).loss.get_or_insert(loss);
        }
        match life {
            Life::Starting if has_finished => self.order_end(context, rank, Life::Surplus),
            Life::Lost { end_at } if context.now < end_at => self.review_at(end_at),
            Life::Lost { .. } => self.order_end(context, rank, Life::Ending),
            Life::Exited { .. } | Life::Dead { .. } | Life::Due { .. } if has_finished => {
                self.process(context, rank).life = Life::Gone;
            }
            Life::Exited { how, has_joined } => {
                self.review_clean_exit(context, rank, &how, has_joined)
            }
            Life::Dead { cause } => self.review_death(context, rank, cause),
            Life::Due { cause, .. } if self.has_notice() => {
                self.cancel_replacement(context, rank, cause)
            }
            Life::Due { at, .. } if context.now < at => self.review_at(at),
            Life::Due { cause, .. } => self.replace(context, rank, Some(cause)),
            _ => {}
        }
    }

    fn review_clean_exit(&mut self, context: Context<'_>, rank: u32, how: &str, has_joined: bool) {
        if !has_joined {
            if self.has_formed(context) || context.membership.has_candidates() {
                self.bury(context, rank, &format!("{how} before joining"), false);
            }
            return;
        }
        match context.membership.task(rank).phase {
            TaskPhase::Dead(_) => self.bury(context, rank, how, true),
            TaskPhase::HandedOver if !self.has_notice() => self.replace(context, rank, None),
            TaskPhase::HandedOver => {
                self.process(context, rank).life = Life::Gone;
                if let Some(run) = self.run_mut() {
                    run.has_unfinished_task = true;
                }
            }
            // It has not shut down, so the membership is about to lose it.
            TaskPhase::Active | TaskPhase::ShuttingDown => {}
            TaskPhase::Left | TaskPhase::Vacant => self.process(context, rank).life = Life::Gone,
        }
    }

    fn review_death(&mut self, context: Context<'_>, rank: u32, cause: Error) {
        if !self.may_replace() {
            self.process(context, rank).life = Life::Gone;
            if !self.has_formed(context) {
                self.decisions.push(Decision::Fail { cause, rank: None });
            }
            return;
        }
        if self.restarts_after_pause(context, &cause) {
            self.process(context, rank).life = Life::Gone;
            return self.decisions.push(Decision::Fail { cause, rank: None });
        }
        self.use_restart(&cause);
        let pause = self.process(context, rank).backoff.pause(context.now);
        if pause.is_zero() {
            return self.replace(context, rank, Some(cause));
        }
        self.note_of_job(format!("{}; {}", cause.message(), describe_pause(pause)));
        let at = context.now + pause;
        self.process(context, rank).life = Life::Due { at, cause };
    }

    /// After a long pause of the coordinator every host has given up, and one restart of all is the cheapest.
    pub(super) fn restarts_after_pause(&self, context: Context<'_>, cause: &Error) -> bool {
        self.may_replace() && self.pauses.explain(context.now, cause).is_some()
    }

    /// Whether one of a slot's tasks waits out a back-off.
    pub(super) fn has_due_replacement(&self, place: usize) -> bool {
        let mut processes = self
            .slots
            .ranks(place)
            .filter_map(|rank| self.processes.get(rank));
        processes.any(|process| matches!(process.life, Life::Due { .. }))
    }

    pub(super) fn may_replace(&self) -> bool {
        !self.has_notice() && self.restarts < self.policy.max_restarts
    }

    fn cancel_replacement(&mut self, context: Context<'_>, rank: u32, cause: Error) {
        self.process(context, rank).life = Life::Cancelled {
            cause: cause.clone(),
        };
        // The cluster cannot form without the task.
        if !self.has_formed(context) {
            self.fail_of_sigterm(cause);
        }
    }

    /// Fails the generation in a way that counts as a preemption.
    pub(super) fn fail_of_sigterm(&mut self, cause: Error) {
        if let Some(run) = self.run_mut() {
            run.cut_short = Some(CutShort {
                cause: cause.clone(),
                was_needed: true,
            });
            self.decisions.push(Decision::Fail { cause, rank: None });
        }
    }

    fn order_end(&mut self, context: Context<'_>, rank: u32, life: Life) {
        self.process(context, rank).life = life;
        self.update_task_orders(context, self.slots.place_of(rank));
    }

    /// `cause` is `None` after a hand-over.
    fn replace(&mut self, context: Context<'_>, rank: u32, cause: Option<Error>) {
        let slot = self.slots.slot_of(rank);
        let host = slot.and_then(|slot| self.table.enlisted(slot.client).ok());
        let Some(part) = host.and_then(|host| host.part.as_mut()) else {
            // Its host has gone since, so only a spare can replace it.
            self.process(context, rank).life = Life::Gone;
            return;
        };
        part.progress = Progress::Running;
        self.begin_process(context, rank, cause);
        self.update_task_orders(context, self.slots.place_of(rank));
    }

    pub(super) fn begin_process(&mut self, context: Context<'_>, rank: u32, cause: Option<Error>) {
        let restarts = self.restarts;
        let process = self.process(context, rank);
        process.life = Life::Starting;
        process.replacements += 1;
        process.restarts = restarts;
        process.replaced_after = cause;
        process.backoff.note_start(context.now);
    }

    /// Whether one of a slot's tasks has a replacement whose end has not been reported.
    pub(super) fn has_live_replacement(&self, place: usize) -> bool {
        let mut processes = self
            .slots
            .ranks(place)
            .filter_map(|rank| self.processes.get(rank));
        processes.any(|process| process.life.is_alive() && process.replacements > 0)
    }

    /// Fails a generation that has no process left, if it never finished because it lost a task.
    pub(super) fn fail_for_loss(&mut self, context: Context<'_>) -> bool {
        let Some(cause) = self.processes.first_loss().cloned() else {
            return false;
        };
        let is_cut_short = self.run().is_some_and(|run| run.cut_short.is_some());
        if is_cut_short || self.has_finished(context) {
            return false;
        }
        let cancelled = self
            .processes
            .iter()
            .find_map(|(_, process)| match &process.life {
                Life::Cancelled { cause } => Some(cause.clone()),
                _ => None,
            });
        match cancelled {
            Some(cause) => self.fail_of_sigterm(cause),
            None => self.decisions.push(Decision::Fail { cause, rank: None }),
        }
        true
    }
}

//! How a generation ends, and whether the job then goes on.

use std::sync::Arc;

use super::describe::list;
use super::stage::{Run, Stage, Stopping};
use super::table::{Leaving, Progress};
use super::{Context, Decision, Hosts, WORDS_BYTES};
use crate::error::{Error, error};
use crate::protocol::hosts::{Failure, Order};
use crate::state::call::{ClientId, Time};
use crate::text::{clip, counted};

/// How many lines are kept of the culprit's output.
const OUTPUT_LINES: usize = 20;

/// How a job has ended.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Finished,
    Preempted,
    Failed,
}

impl Hosts {
    /// The cluster has failed, whoever found that.
    pub fn take_failure(&mut self, now: Time, cause: &Error) {
        let pause = self.pauses.explain(now, cause);
        let Some(run) = self.run_mut().filter(|run| run.stopping.is_none()) else {
            return;
        };
        let is_aborted = cause.origin().is_none();
        // The others' connections to a task that died of SIGTERM have broken, which is no news.
        let earlier = run
            .cut_short
            .clone()
            .filter(|it| it.was_needed && !is_aborted);
        let earlier = earlier.map(|it| it.cause);
        let pause = pause.filter(|_| !is_aborted && earlier.is_none());
        let follows_pause = pause.is_some();
        run.stopping = Some(Stopping {
            cause: earlier.or(pause.clone()).unwrap_or(cause.clone()),
            failed_at: now,
            output: Vec::new(),
            is_final: run.has_lost_host || follows_pause,
            follows_notice: run.notice.is_some(),
            follows_pause,
            is_aborted,
            interrupts: 0,
        });
        if let Some(pause) = pause {
            self.note_of_job(format!("the root cause was that {}", pause.message()));
        }
        self.order_members_to_stop();
    }

    /// A hang is about to fail the cluster. It counts against a host only if it is the fault of the task that it names.
    pub fn take_hang(&mut self, cause: &Error, is_its_fault: bool) {
        self.evidence.note_hang(cause, is_its_fault);
    }

    fn order_members_to_stop(&mut self) {
        let Some(run) = self.run() else { return };
        let Some(stopping) = &run.stopping else {
            return;
        };
        let stop = Order::Stop {
            generation: self.generation,
            cause: stopping.cause.clone(),
            restarts: self.may_go_on(run, stopping) && !run.is_preempted,
            interrupts: stopping.interrupts,
        };
        for client in self.table.clients(|host| host.part.is_some()) {
            self.order(client, stop.clone());
            self.decisions.push(Decision::Probe(client));
        }
        self.needs_review = true;
    }

    /// A failure while a host is being taken away costs no restart, since the tasks had to stop anyway.
    fn may_go_on(&self, run: &Run, stopping: &Stopping) -> bool {
        let is_free = stopping.follows_notice && !run.is_preempted;
        !stopping.is_aborted && (is_free || self.restarts < self.policy.max_restarts)
    }

    /// A host was lost while the others were stopping. If it has not been heard since before the failure,
    /// then the task that was blamed had only noticed its loss.
    pub(super) fn reconsider_cause(&mut self, loss: Error, last_heard: Time) {
        let Some(stopping) = self.run_mut().and_then(|run| run.stopping.as_mut()) else {
            return;
        };
        if stopping.is_final || stopping.is_aborted || last_heard >= stopping.failed_at {
            return;
        }
        stopping.is_final = true;
        stopping.output.clear();
        stopping.cause = loss.clone();
        self.note_of_job(format!("the root cause was that {}", loss.message()));
    }

    pub(super) fn take_stopped(&mut self, client: ClientId, mut output: Vec<String>) {
        let culprit = self.culprit().map(|(client, _)| client);
        let Stage::Running(run) = &mut self.stage else {
            return;
        };
        let host = self.table.enlisted(client).ok();
        let (Some(stopping), Some(part)) =
            (&mut run.stopping, host.and_then(|it| it.part.as_mut()))
        else {
            return;
        };
        part.progress = Progress::Stopped;
        if culprit == Some(client) {
            let last = output.drain(output.len().saturating_sub(OUTPUT_LINES)..);
            stopping.output = last.map(|line| clip(line, WORDS_BYTES)).collect();
        }
    }

    /// The host that the root cause lies with.
    pub(super) fn culprit(&self) -> Option<(ClientId, Arc<str>)> {
        let task = self.run()?.stopping.as_ref()?.cause.origin()?;
        let rank = self.slots.layout().rank(task.job(), task.index()).ok()?;
        let slot = self.slots.slot_of(rank)?;
        Some((slot.client, slot.name.clone()))
    }

    pub(super) fn review_stopping(&mut self, context: Context<'_>) {
        if self.table.iter().any(|(_, host)| host.has_yet_to_stop()) {
            return;
        }
        let Some(run) = self.run() else { return };
        let Some(stopping) = &run.stopping else {
            return;
        };
        let may_go_on = self.may_go_on(run, stopping);
        let is_cut_short = run.has_failed_of_sigterm();
        let (is_preempted, follows_notice) = (run.is_preempted, stopping.follows_notice);
        let culprit = self.culprit().filter(|_| !stopping.follows_pause);
        let mut failure = Failure {
            cause: stopping.cause.clone(),
            output: stopping.output.clone(),
            restarts: self.restarts,
        };
        self.decisions.push(Decision::Close(Some(failure.clone())));
        if is_preempted && is_cut_short && self.has_nothing_to_lose(context) {
            return self.end_preempted(None);
        }
        self.is_checkpointed = false;
        if is_preempted && is_cut_short {
            return self.end_preempted(Some(failure));
        }
        if is_preempted && may_go_on && !follows_notice {
            self.note_of_job(
                "SIGTERM came after a failure, so the job is not restarted".to_owned(),
            );
            return self.end_preempted(Some(failure));
        }
        if is_preempted || !may_go_on {
            return self.end_failed(failure);
        }
        if !follows_notice {
            if let Some((_, name)) = culprit
                && let Some(acquittal) = self.evidence.charge(&mut self.table, name, &failure)
            {
                self.note_of_job(acquittal);
            }
            self.use_restart(&failure.cause);
            failure.restarts = self.restarts;
            self.failure = Some(failure);
        }
        self.gather(context.now);
    }

    pub(super) fn use_restart(&mut self, cause: &Error) {
        self.restarts += 1;
        self.restarted_after = Some(cause.clone());
    }

    /// No task is left, and none has failed.
    pub(super) fn conclude(&mut self, context: Context<'_>) {
        let Some(run) = self.run() else { return };
        let is_harmless = self.has_nothing_to_lose(context);
        let cut_short = run.cut_short.clone().filter(|_| !is_harmless);
        let cut_short = cut_short.map(|it| Failure {
            cause: it.cause,
            output: Vec::new(),
            restarts: self.restarts,
        });
        let was_asked = run.checkpoint.as_ref();
        let has_stopped = was_asked.is_some_and(|it| it.has_stopped_them());
        let is_unfinished = run.has_unfinished_task || has_stopped;
        let goes_on = is_unfinished && run.changes_hosts;
        let is_preempted = run.is_preempted;
        if let Some(Failure { cause, .. }) = &cut_short {
            self.decisions.push(Decision::NoteCutShort(cause.clone()));
        }
        self.decisions.push(Decision::Close(None));
        if is_preempted || (is_unfinished && !goes_on) {
            self.end_preempted(cut_short);
        } else if goes_on {
            self.is_checkpointed = cut_short.is_none();
            self.note_of_job("the tasks have stopped, so that the job can change hosts".to_owned());
            self.gather(context.now);
        } else {
            self.end(Fate::Finished, 0, None, self.losses_of_finished_job());
        }
    }

    /// Whether the generation has yet to form, after one that checkpointed.
    fn has_nothing_to_lose(&self, context: Context<'_>) -> bool {
        self.is_checkpointed && !self.has_formed(context)
    }

    /// The coordinator's host got SIGTERM.
    pub(super) fn preempt_job(&mut self, context: Context<'_>) {
        if let Some(run) = self.run_mut() {
            run.is_preempted = true;
            return self.start_grace(context);
        }
        if self.is_checkpointed && self.is_gathering() {
            return self.end_preempted(None);
        }
        let cause = error!(
            Aborted,
            "SIGTERM came while the job was waiting to start its tasks"
        );
        let status = self.policy.preempt_status;
        self.fail_between_generations(cause.into_root(None, false), status);
    }

    /// The coordinator's host got Ctrl-C.
    pub(super) fn interrupt_job(&mut self, now: Time) {
        let cause = error!(
            Aborted,
            "the job was aborted: `coordinator run` was interrupted"
        );
        self.abort(now, cause.into_root(None, false), 1);
    }

    /// An operator ends the job, with so many further presses of Ctrl-C.
    pub fn abort(&mut self, now: Time, cause: Error, interrupts: u8) {
        let Some(run) = self.run_mut() else {
            return self.fail_between_generations(cause, None);
        };
        let is_first = run.stopping.is_none();
        let stopping = run.stopping.get_or_insert(Stopping {
            cause: cause.clone(),
            failed_at: now,
            output: Vec::new(),
            is_final: true,
            follows_notice: false,
            follows_pause: false,
            is_aborted: true,
            interrupts: 0,
        });
        stopping.is_aborted = true;
        stopping.interrupts = stopping.interrupts.saturating_add(interrupts);
        if is_first {
            self.decisions.push(Decision::Fail { cause, rank: None });
        }
        self.order_members_to_stop();
    }

    /// With a `preempt_status`, the hosts exit with that.
    pub(super) fn fail_between_generations(
        &mut self,
        mut cause: Error,
        preempt_status: Option<u8>,
    ) {
        if self.has_ended() {
            return;
        }
        if let Some(failure) = &self.failure {
            let (words, crash) = (cause.message(), &failure.cause);
            let message = format!("{words}; it was to restart after {crash}");
            cause = cause.with_message(message);
        }
        self.decisions.push(Decision::Fail {
            cause: cause.clone(),
            rank: None,
        });
        let failure = Failure {
            cause,
            output: Vec::new(),
            restarts: self.restarts,
        };
        match preempt_status {
            Some(_) => self.end_preempted(Some(failure)),
            None => self.end(Fate::Failed, 1, Some(failure), None),
        }
    }

    /// The recoverable tasks that the job is without, and the cause of the first loss.
    fn losses(&self) -> Option<(String, &Error)> {
        let name = |rank| self.slots.layout().task(rank).to_string();
        let first = self.processes.first_loss()?;
        Some((list(self.processes.lost().map(name), ", "), first))
    }

    fn losses_of_finished_job(&self) -> Option<String> {
        let (tasks, first) = self.losses()?;
        Some(format!(
            "the job finished without {tasks}; the first loss was {first}"
        ))
    }

    fn end_failed(&mut self, failure: Failure) {
        let mut notes = Vec::new();
        if let Some((tasks, first)) = self.losses() {
            notes.push(match *first == failure.cause {
                true => format!("it had lost {tasks}"),
                false => format!("it had lost {tasks}, first by {first}"),
            });
        }
        let is_used_up = self.restarts == self.policy.max_restarts && self.restarts > 0;
        if is_used_up && failure.cause.origin().is_some() {
            let restarts = counted(self.restarts as usize, "restart");
            notes.push(match &self.restarted_after {
                Some(last) if *last != failure.cause => {
                    format!("it had used up its {restarts}, the last after {last}")
                }
                _ => format!("it had used up its {restarts}"),
            });
        }
        let note = (!notes.is_empty()).then(|| notes.join("; "));
        self.end(Fate::Failed, 1, Some(failure), note);
    }

    /// Without a preempt status to say so, a job that was cut short has failed.
    fn end_preempted(&mut self, failure: Option<Failure>) {
        let Some(status) = self.policy.preempt_status else {
            let note = self.losses_of_finished_job().filter(|_| failure.is_none());
            return self.end(Fate::Preempted, u8::from(failure.is_some()), failure, note);
        };
        let mut note = format!("the job was preempted, so the exit status is {status}");
        if let Some(failure) = &failure {
            note += &format!(": {}", failure.cause.message());
        } else if let Some((tasks, first)) = self.losses() {
            note += &format!("; it had lost {tasks}, first by {first}");
        }
        self.end(Fate::Preempted, status, failure, Some(note));
    }

    /// `note` is for the hosts' last line.
    fn end(&mut self, fate: Fate, status: u8, failure: Option<Failure>, note: Option<String>) {
        let words = match (fate, &note) {
            (Fate::Finished, _) => "the job has finished".to_owned(),
            (Fate::Preempted, _) => "the job was preempted".to_owned(),
            (Fate::Failed, Some(note)) => format!("the job has failed; {note}"),
            (Fate::Failed, None) => "the job has failed".to_owned(),
        };
        self.decisions.push(Decision::End {
            outcome: failure.as_ref().map_or(Ok(()), |it| Err(it.cause.clone())),
            has_finished: fate == Fate::Finished,
            words,
        });
        self.failure = failure.clone();
        self.may_resume = fate == Fate::Preempted;
        let exit = Order::Exit {
            status,
            failure,
            note,
        };
        for client in self.table.clients(|host| !host.is_dismissed) {
            if let Ok(host) = self.table.enlisted(client) {
                host.part = None;
            }
            self.order(client, exit.clone());
        }
        self.stage = Stage::Ended(exit);
        self.next_review = Time::MAX;
    }

    /// Lets a host go that is leaving, and has no tasks. One that holds the coordinator must stay.
    pub(super) fn dismiss(&mut self, client: ClientId) {
        let Ok(host) = self.table.enlisted(client) else {
            return;
        };
        host.part = None;
        if host.holds_coordinator {
            let note = "this host has been drained, and stays only to hold the coordinator";
            return self.order(client, self.wait_order(Some(note.to_owned())));
        }
        let is_preempted = host.leaving == Some(Leaving::Preempted);
        let status = self.policy.preempt_status.filter(|_| is_preempted);
        self.note(client, "has been drained");
        let note = match status {
            Some(status) => {
                format!("this host has been drained after a signal, so the exit status is {status}")
            }
            None => "this host has been drained".to_owned(),
        };
        let exit = Order::Exit {
            status: status.unwrap_or(0),
            failure: None,
            note: Some(note),
        };
        self.order(client, exit);
    }
}

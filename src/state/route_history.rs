//! Putting what the parts have decided into the history, the counters and the stragglers' tallies.
//! Nothing that is recorded here has any effect on the rules.

use std::time::Duration;

use super::State;
use super::answer::Answer;
use super::call::{CallId, ClientId, Wait};
use super::history::Subject;
use super::membership::Change;
use crate::cluster::task::{TaskId, TaskState};
use crate::error::{Code, Error};
use crate::protocol::Reply;
use crate::status::{FailureKind, HistoryKind};
use crate::text::counted;

/// Programs poll the store with short timeouts, which are no news.
const NOTABLE_WAIT: Duration = Duration::from_secs(5);

impl State {
    pub(super) fn record_change(&mut self, change: &Change) {
        match change {
            Change::Formed {
                generation,
                hosts,
                tasks,
            } => {
                self.history.enter_generation(*generation);
                self.stragglers.begin_generation();
                self.count_restart(*generation);
                let (tasks, hosts) = (counted(*tasks, "task"), counted(*hosts, "host"));
                let message = format!("{tasks} joined on {hosts}");
                self.record(HistoryKind::Formed, Subject::default(), message);
            }
            // With hosts, another generation may follow, and they say when the job has finished.
            Change::Finished if self.hosts.is_none() => {
                let message = "every task has shut down".to_owned();
                self.record(HistoryKind::Finished, Subject::default(), message);
            }
            // By the time of the failure, its place may be another process's.
            Change::Task(status) if status.state == TaskState::Error => {
                self.latest_dead = Subject {
                    task: Some(status.task.clone()),
                    host: status.host.clone(),
                };
            }
            Change::Failed { cause, .. } => {
                // A generation's root cause always has an entry of its own.
                self.history.end_all_bursts();
                self.record_failure(HistoryKind::Failed, cause);
            }
            Change::Lost { cause, .. } => self.record_failure(HistoryKind::Lost, cause),
            Change::ExitedUnformed { cause, recoverable } => {
                self.history
                    .enter_generation(self.membership.generation() + 1);
                let kind = if *recoverable {
                    HistoryKind::Lost
                } else {
                    HistoryKind::Failed
                };
                self.record_failure(kind, cause);
            }
            Change::Replaced { rank } => {
                self.counters.restarts += 1;
                self.record_of(HistoryKind::Replaced, *rank, "is a new process");
            }
            Change::JoinedLate { rank } => self.record_of(HistoryKind::Joined, *rank, "joined"),
            Change::Left { rank, name, .. } => {
                self.record(
                    HistoryKind::Left,
                    self.subject(*rank),
                    format!("{name} left"),
                );
            }
            Change::HandedOver { rank, name, .. } => {
                self.record(
                    HistoryKind::Left,
                    self.subject(*rank),
                    format!("{name} handed over"),
                );
            }
            Change::Notice { .. } => {
                let message = "the tasks were given notice".to_owned();
                self.record(HistoryKind::Preempted, Subject::default(), message);
            }
            Change::SyncPoint { step, .. } => {
                let message = match step {
                    0 => "no task had passed a sync point, so they stop at their first, if they have one".to_owned(),
                    _ => format!("the tasks stop at step {step}"),
                };
                self.record(HistoryKind::SyncPoint, Subject::default(), message);
            }
            _ => {}
        }
    }

    pub(super) fn record(&mut self, kind: HistoryKind, subject: Subject, message: String) {
        self.history.record(self.real_now, kind, subject, message);
    }

    /// `what` follows the task's name.
    fn record_of(&mut self, kind: HistoryKind, rank: u32, what: &str) {
        let message = format!("{} {what}", self.membership.holder_name(rank));
        self.record(kind, self.subject(rank), message);
    }

    pub(super) fn subject(&self, rank: u32) -> Subject {
        let process = self.membership.task(rank).latest();
        let placed = || self.hosts.as_ref()?.host_of(rank);
        let host = process.map(|process| &*process.host).or_else(placed);
        Subject {
            task: Some(self.config.layout.task(rank)),
            host: host.map(str::to_owned),
        }
    }

    pub(super) fn subject_named(&self, task: Option<&TaskId>) -> Subject {
        let rank = task.and_then(|task| self.config.layout.rank(task.job(), task.index()).ok());
        rank.map(|rank| self.subject(rank)).unwrap_or_default()
    }

    /// A generation counts once, when its hosts start it or when it forms. Its tasks may never join.
    pub(super) fn count_restart(&mut self, generation: u64) {
        self.counters.restarts += u64::from(generation > self.counted_generation);
        self.counted_generation = self.counted_generation.max(generation);
    }

    fn subject_of(&self, client: ClientId) -> Subject {
        let rank = self.sessions.get(client).and_then(|session| session.rank());
        rank.map(|rank| self.subject(rank)).unwrap_or_default()
    }

    pub(super) fn record_failure(&mut self, kind: HistoryKind, cause: &Error) {
        self.counters.failures[FailureKind::of(cause) as usize] += 1;
        let mut subject = std::mem::take(&mut self.latest_dead);
        if subject.task.as_ref() != cause.origin() {
            subject = self.subject_named(cause.origin());
        }
        self.record(
            kind,
            subject,
            format!("{}: {}", cause.code(), cause.message()),
        );
    }

    /// A timeout is about the task that it lacked, if that was one alone.
    pub(super) fn record_timeout(&mut self, error: &Error) {
        let only_missing = error
            .missing()
            .first()
            .filter(|_| error.missing().len() == 1);
        let subject = self.subject_named(only_missing);
        self.record(HistoryKind::Timeout, subject, error.message().to_owned());
    }

    pub(super) fn record_reconnection(&mut self, client: ClientId) {
        if let Some(rank) = self.membership.member_rank(&self.sessions, client) {
            self.record_of(HistoryKind::Reconnected, rank, "replaced its connection");
        }
    }

    pub(super) fn record_refused_connection(&mut self, host: String, refusal: &Error) {
        let message = format!("a connection from {host}: {}", refusal.message());
        let subject = Subject {
            task: None,
            host: Some(host),
        };
        self.record(HistoryKind::Refused, subject, message);
    }

    pub(super) fn record_refused_request(&mut self, client: ClientId, refusal: &Error) {
        let subject = self.subject_of(client);
        let message = match &subject.task {
            Some(task) => format!("{task}: {}", refusal.message()),
            None => refusal.message().to_owned(),
        };
        self.record(HistoryKind::Refused, subject, message);
    }

    /// Looks at the answer to a call that is still waiting. A round's timeout is recorded once, elsewhere.
    pub(super) fn record_answer(&mut self, call: CallId, answer: &Answer) {
        let Reply::Failed(error) = answer.reply() else {
            return;
        };
        // One that follows from a failure would only repeat that.
        if error.root_cause().is_some() || error.code() == Code::Cancelled {
            return;
        }
        let calls = self.sessions.waiting_calls(call.client);
        let Some(waiting) = calls.iter().find(|waiting| waiting.call == call) else {
            return;
        };
        let is_timeout = error.code() == Code::DeadlineExceeded;
        match waiting.wait {
            // The list of the missing is in its words, and may be long to expand for each task.
            Wait::Join if is_timeout => {
                let message = error.message().to_owned();
                self.record(HistoryKind::Timeout, self.subject_of(call.client), message);
            }
            Wait::Join => self.record_refused_request(call.client, error),
            Wait::Store | Wait::Lock
                if is_timeout && self.now.saturating_sub(waiting.since) >= NOTABLE_WAIT =>
            {
                let message = error.message().to_owned();
                self.record(HistoryKind::Timeout, self.subject_of(call.client), message);
            }
            _ => {}
        }
    }

    /// Whether every connected watcher of the history has had all of it, and has asked for more.
    pub fn is_history_delivered(&self) -> bool {
        let mut busy = self.store.busy_history_watchers();
        !busy.any(|call| self.sessions.is_connected(call.client))
    }

    /// Takes in the rounds that have passed and the locks that were lost, and gives the new entries to those who watch the history.
    pub(super) fn finish_recording(&mut self, known_entries: u64) {
        for round in self.rounds.take_passed() {
            self.latest_sign_of_work = self.now;
            self.counters
                .round_times
                .add(self.now.saturating_sub(round.since));
            self.stragglers
                .take_round(self.now, &self.membership, &round.arrivals);
        }
        for straggler in self.stragglers.take_newly_blamed(self.now) {
            let message = straggler.to_string();
            let subject = Subject {
                task: straggler.task,
                host: Some(straggler.host),
            };
            self.record(HistoryKind::Straggler, subject, message);
        }
        for (holder, message) in self.locks.take_lapsed() {
            self.record(HistoryKind::Timeout, holder, message);
        }
        if self.history.last_id() > known_entries {
            self.store
                .publish_history(&self.history.after(known_entries));
        }
    }
}

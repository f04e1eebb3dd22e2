//! Telling the ledger what has happened, and noticing that the coordinator has been away.

use std::time::{Duration, UNIX_EPOCH};

use super::State;
use super::call::Time;
use super::history::Subject;
use super::hosts::Hosts;
use super::ledger::{Cause, Date, Stage};
use super::membership::Change;
use super::records::Urgency;
use crate::error::Error;
use crate::protocol::Heartbeat;
use crate::protocol::hosts::Failure;
use crate::status::{Account, HistoryKind, Holder, InterruptionKind};
use crate::text::{Printable, show_duration};
use crate::traceback;

/// A longer gap between two inputs is a pause of the coordinator.
const PAUSE: Duration = Duration::from_secs(5);
/// How often a state directory is told that the coordinator still serves.
const STAMP_INTERVAL: Duration = Duration::from_secs(2);

impl State {
    pub(super) fn date_at(&self, real_now: Time) -> Date {
        self.config
            .started_at
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            + real_now
    }

    fn date(&self) -> Date {
        self.date_at(self.real_now)
    }

    pub(super) fn account(&self, real_now: Time) -> Account {
        self.ledger.account(self.date_at(real_now))
    }

    /// `since` is by the awake clock.
    fn cause(
        &self,
        kind: InterruptionKind,
        since: Time,
        words: String,
        host: Option<String>,
    ) -> Cause {
        Cause {
            kind,
            since: self.date().saturating_sub(self.now.saturating_sub(since)),
            generation: self.history.position().0,
            words,
            host,
        }
    }

    fn failure(&mut self, cause: &Error) -> Cause {
        let rank = cause
            .origin()
            .and_then(|it| self.config.layout.rank(it.job(), it.index()).ok());
        let client = rank.and_then(|rank| Some(self.membership.task(rank).latest()?.client));
        let silent = client.filter(|it| self.sessions.is_silent(self.now, *it));
        let last_heard = silent
            .and_then(|it| self.sessions.get(it))
            .filter(|it| !it.is_closed())
            .map(|it| it.last_heard());
        let (kind, since) = match (self.hung_since.take(), last_heard) {
            (Some(since), _) => (InterruptionKind::Hang, since),
            // The others may have gone on for a while after its last heartbeat.
            (None, Some(heard)) => (InterruptionKind::Failure, heard.max(self.latest_progress())),
            (None, None) => (InterruptionKind::Failure, self.now),
        };
        let host = rank.and_then(|rank| self.subject(rank).host);
        self.cause(kind, since, cause.to_string(), host)
    }

    /// It looks at every task.
    fn latest_progress(&self) -> Time {
        self.hangs.latest_entry().max(self.latest_sign_of_work)
    }

    pub(super) fn account_for_change(&mut self, change: &Change) {
        match change {
            Change::Formed { generation, .. } => {
                self.account_for_start(Stage::FirstCollective, *generation)
            }
            Change::Failed { cause, .. }
            | Change::ExitedUnformed {
                cause,
                recoverable: false,
            } => {
                let stage = if self.hosts.is_some() {
                    Stage::Stopping
                } else {
                    Stage::Starting
                };
                let cause = self.failure(cause);
                self.ledger.interrupt(self.date(), cause, stage);
            }
            Change::Lost { rank, cause, .. } => {
                let cause = self.failure(cause);
                self.ledger.note_loss(*rank, cause);
            }
            Change::Replaced { rank } => self.ledger.note_replacement(self.date(), *rank),
            Change::Notice { .. } => self.latest_sign_of_work = self.now,
            Change::Finished if self.hosts.is_none() => {
                self.ledger
                    .end(self.date(), self.membership.agreement().settled > 0);
            }
            _ => {}
        }
    }

    pub(super) fn account_for_start(&mut self, stage: Stage, generation: u64) {
        self.ledger.begin(self.date(), stage, generation);
        self.advance(stage);
    }

    pub(super) fn account_for_heartbeat(&mut self, rank: u32, heartbeat: &Heartbeat) {
        let mut positions = heartbeat.progress.iter().flat_map(|it| &it.positions);
        if positions.any(|it| it.count > 0)
            && self.ledger.note_collective(rank, self.config.layout.size())
        {
            self.advance(Stage::Training);
        }
    }

    fn advance(&mut self, stage: Stage) {
        let Some(ended) = self.ledger.advance(self.date(), stage) else {
            return;
        };
        let words = format!(
            "after {} ({})",
            show_duration(ended.lost.total()),
            ended.lost
        );
        let subject = Subject {
            task: None,
            host: ended.host.clone(),
        };
        let message = format!("{words}; {}", self.account(self.real_now));
        self.record(HistoryKind::Resumed, subject, message);
    }

    /// The generation's processes are all gone, after this failure or none.
    pub(super) fn account_for_stop(&mut self, failure: Option<Failure>) {
        if let Some(Failure { cause, output, .. }) = failure {
            let subject = self.subject_named(cause.origin());
            let words = traceback::with_exception(&cause, &output);
            self.ledger.correct_cause(words, subject.host.clone());
            if let Some((task, detail)) = cause.origin().zip(traceback::detail(&cause, &output)) {
                self.record(HistoryKind::Detail, subject, format!("{task} {detail}"));
            }
        } else if !self.ledger.is_stopping() && self.hosts.as_ref().is_some_and(Hosts::is_gathering)
        {
            let host = self
                .hosts
                .as_ref()
                .and_then(Hosts::leaver)
                .map(str::to_owned);
            let words = match &host {
                Some(host) => format!(
                    "the tasks stopped so that host {} could be drained",
                    Printable(host)
                ),
                None => "the tasks stopped so that more hosts could enter".to_owned(),
            };
            let cause = self.cause(
                InterruptionKind::Drain,
                self.latest_progress(),
                words.clone(),
                host.clone(),
            );
            self.ledger.interrupt(self.date(), cause, Stage::Stopping);
            self.record(HistoryKind::Stopped, Subject { task: None, host }, words);
        }
        self.advance(Stage::WaitingForHosts);
    }

    pub(super) fn account_for_end(&mut self) {
        let goes_on = self.hosts.as_ref().is_some_and(Hosts::awaits_requeue);
        self.ledger.end(self.date(), goes_on);
    }

    /// Call it before each input, with the real time of the one before.
    pub(super) fn notice_pause(&mut self, before: Time) {
        if self.real_now - before >= PAUSE {
            self.account_for_outage(
                self.date_at(before),
                "the coordinator was paused".to_owned(),
            );
        }
    }

    /// Has a successor know when this coordinator last served, to within the interval.
    pub(super) fn stamp(&mut self) {
        if let Some(saving) = self
            .saving
            .as_mut()
            .filter(|it| self.ledger.is_open() && self.now >= it.next_stamp)
        {
            saving.next_stamp = self.now + STAMP_INTERVAL;
            saving.marks.note(Urgency::Soon);
        }
    }

    /// Takes over from the coordinator that served on `host` until then. Returns words for that.
    pub(super) fn succeed(&mut self, host: String, until: Date) -> String {
        self.predecessor = Some((host.clone(), self.date().saturating_sub(until)));
        let arrival = self.holder().arrival().unwrap_or_default();
        let words = format!(
            "the coordinator on host {} {arrival}",
            Printable(&self.config.host)
        );
        self.account_for_outage(until, words.clone());
        words
    }

    fn account_for_outage(&mut self, since: Date, words: String) {
        let host = self
            .predecessor
            .as_ref()
            .map_or(&self.config.host, |(host, _)| host);
        let cause = self.cause(
            InterruptionKind::Outage,
            self.now,
            words,
            Some(host.clone()),
        );
        self.ledger
            .note_outage(self.date(), Cause { since, ..cause });
    }

    pub(super) fn holder(&self) -> Holder {
        let (predecessor, away) = self.predecessor.clone().unzip();
        Holder {
            host: self.config.host.clone(),
            since: self.config.started_at,
            predecessor,
            away: away.unwrap_or_default(),
            has_standby: false,
        }
    }
}

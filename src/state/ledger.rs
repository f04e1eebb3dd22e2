//! The account of lost time. It decides nothing.
//!
//! Its times are dates, as durations since 1970, so that pauses and outages of the coordinator count.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, UNIX_EPOCH};

use super::records::{Kind, Records, Writes};
use crate::error::Result;
use crate::protocol::{choice, record};
use crate::status::{Account, Interruption, InterruptionKind, LostTime};
use crate::text::clip;

pub type Date = Duration;

const KEPT: usize = 64;
const CAUSE_BYTES: usize = 1 << 10;

/// What a job goes through on its way back to work, in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Stopping,
    #[default]
    WaitingForHosts,
    Starting,
    FirstCollective,
    Training,
}
choice!(Stage, "stage": 0 => Stopping, 1 => WaitingForHosts, 2 => Starting, 3 => FirstCollective, 4 => Training);

/// Why progress has stopped, and when.
pub struct Cause {
    pub kind: InterruptionKind,
    pub since: Date,
    pub generation: u64,
    pub words: String,
    pub host: Option<String>,
}

/// How far the books have been kept.
#[derive(Clone, Default)]
struct Position {
    began: Option<Date>,
    /// With whether the job is to go on, as after a preemption.
    ended: Option<(Date, bool)>,
    /// Time up to this has been entered, or was training.
    booked: Date,
    stage: Stage,
    /// The last stage that the job has ever completed. Some programs never join, and some have no collectives,
    /// so a later one counts only once it is complete.
    usual: Stage,
}
record!(Position: began, ended, booked, stage, usual);

#[derive(Default)]
pub struct Ledger {
    account: Account,
    at: Position,
    /// The tasks that have entered a collective, while the others are waited for.
    entered: BTreeSet<u32>,
    /// Recoverable tasks that have yet to be replaced. These are not saved.
    losses: BTreeMap<u32, Cause>,
    /// What attempts took in which no task ever joined. It was start-up if one does after all, and is not saved.
    before_first_join: Duration,
    is_unsaved: bool,
}

impl Stage {
    fn part_of(self, lost: &mut LostTime) -> &mut Duration {
        match self {
            Stage::Stopping => &mut lost.stopping,
            Stage::WaitingForHosts => &mut lost.waiting_for_hosts,
            Stage::Starting => &mut lost.starting,
            Stage::FirstCollective | Stage::Training => &mut lost.first_collective,
        }
    }
}

/// Adds to the latest interruption, or before the first to the start-up.
fn add(account: &mut Account, length: Duration, part_of: impl Fn(&mut LostTime) -> &mut Duration) {
    let Some(latest) = account.interruptions.last_mut() else {
        account.startup += length;
        return;
    };
    *part_of(&mut latest.lost) += length;
    *part_of(&mut account.lost) += length;
}

impl Ledger {
    /// Whether a job has begun, and has not ended.
    pub fn is_open(&self) -> bool {
        self.at.began.is_some() && self.at.ended.is_none()
    }

    /// Whether the job is known not to be training.
    fn is_losing(&self) -> bool {
        self.is_open() && self.at.stage <= self.at.usual
    }

    fn book(&mut self, now: Date, part_of: impl Fn(&mut LostTime) -> &mut Duration) {
        add(
            &mut self.account,
            now.saturating_sub(self.at.booked),
            part_of,
        );
        self.at.booked = self.at.booked.max(now);
        self.is_unsaved = true;
    }

    fn book_stage(&mut self, now: Date) {
        let stage = self.at.stage;
        if self.is_losing() {
            self.book(now, |lost| stage.part_of(lost));
        }
    }

    /// No time is entered twice, so it begins no sooner than the one before has ended.
    fn open_entry(&mut self, cause: Cause) {
        self.book_stage(cause.since);
        if self.at.stage == Stage::Starting {
            self.before_first_join += cause.since.saturating_sub(self.at.booked);
        }
        self.at.booked = self.at.booked.max(cause.since);
        if self.account.interruptions.len() == KEPT {
            self.account.interruptions.remove(0);
        }
        self.account.count += 1;
        self.account.interruptions.push(Interruption {
            kind: cause.kind,
            time: UNIX_EPOCH + self.at.booked,
            generation: cause.generation,
            cause: clip(cause.words, CAUSE_BYTES),
            host: cause.host,
            lost: LostTime::default(),
            is_last: false,
        });
    }

    /// The generation has stopped working, and the job goes on at `stage`.
    pub fn interrupt(&mut self, now: Date, cause: Cause, stage: Stage) {
        if !self.is_open() || self.at.stage <= stage.max(Stage::WaitingForHosts) {
            return;
        }
        let is_planned = cause.kind == InterruptionKind::Drain;
        self.open_entry(cause);
        match is_planned {
            true => self.book(now, |lost| &mut lost.stopping),
            false => self.book(now, |lost| &mut lost.noticing),
        }
        self.at.stage = stage;
        self.losses.clear();
    }

    /// The hosts have agreed on a better root cause.
    pub fn correct_cause(&mut self, words: String, host: Option<String>) {
        if let Some(latest) = self
            .account
            .interruptions
            .last_mut()
            .filter(|_| self.at.stage == Stage::Stopping)
        {
            (latest.cause, latest.host) = (clip(words, CAUSE_BYTES), host);
            self.is_unsaved = true;
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.is_open() && self.at.stage == Stage::Stopping
    }

    /// New tasks have been started, or have joined. After the job's end, that is another job unless it was preempted.
    pub fn begin(&mut self, now: Date, stage: Stage, generation: u64) {
        if let Some((since, true)) = self.at.ended {
            let (kind, words) = (
                InterruptionKind::Preemption,
                "the job was preempted".to_owned(),
            );
            self.open_entry(Cause {
                kind,
                since,
                generation: generation.saturating_sub(1),
                words,
                host: None,
            });
            (self.at.ended, self.at.stage) = (None, Stage::WaitingForHosts);
        } else if !self.is_open() {
            let at = Position {
                began: Some(now),
                booked: now,
                stage,
                ..Position::default()
            };
            *self = Ledger {
                at,
                is_unsaved: true,
                ..Ledger::default()
            };
        }
    }

    /// The job has come as far as `stage`. Returns the interruption, if that has ended it.
    pub fn advance(&mut self, now: Date, stage: Stage) -> Option<&Interruption> {
        if !self.is_open() || stage <= self.at.stage {
            return None;
        }
        self.at.usual = self.at.usual.max(self.at.stage);
        self.book_stage(now);
        if self.at.usual >= Stage::Starting {
            self.account.startup += std::mem::take(&mut self.before_first_join);
        }
        self.at.stage = stage;
        self.entered.clear();
        let has_resumed = !self.is_losing() && stage > Stage::Starting;
        self.account.interruptions.last().filter(|_| has_resumed)
    }

    /// Returns whether this is the last of `tasks` to have entered a collective.
    pub fn note_collective(&mut self, rank: u32, tasks: u32) -> bool {
        self.at.stage == Stage::FirstCollective
            && self.entered.insert(rank)
            && self.entered.len() >= tasks as usize
    }

    pub fn note_loss(&mut self, rank: u32, cause: Cause) {
        self.losses.entry(rank).or_insert(cause);
    }

    /// A loss counts only now, since a job may go on without the task for good.
    pub fn note_replacement(&mut self, now: Date, rank: u32) {
        if let Some(cause) = self
            .losses
            .remove(&rank)
            .filter(|_| self.is_open() && !self.is_losing())
        {
            self.open_entry(cause);
            self.book(now, |lost| &mut lost.starting);
            self.at.stage = Stage::Training;
        }
    }

    /// An outage within another interruption is a part of that.
    pub fn note_outage(&mut self, now: Date, cause: Cause) {
        if self.is_losing() {
            self.book_stage(cause.since);
        } else if self.is_open() {
            self.open_entry(cause);
            if self.at.stage > Stage::Starting {
                self.at.stage = Stage::Training;
            }
        } else {
            return;
        }
        self.book(now, |lost| &mut lost.outage);
    }

    pub fn end(&mut self, now: Date, goes_on: bool) {
        if !self.is_open() {
            return;
        }
        self.book_stage(now);
        if self.at.stage < Stage::Starting
            && let Some(latest) = self.account.interruptions.last_mut()
        {
            latest.is_last = true;
            self.account.count -= 1;
        }
        (self.at.ended, self.at.stage) = (Some((now, goes_on)), Stage::Training);
        self.is_unsaved = true;
    }

    pub fn account(&self, now: Date) -> Account {
        let mut account = self.account.clone();
        let end = self.at.ended.map_or(now, |(end, _)| end);
        account.elapsed = end.saturating_sub(self.at.began.unwrap_or(end));
        if self.is_losing() {
            add(&mut account, now.saturating_sub(self.at.booked), |lost| {
                self.at.stage.part_of(lost)
            });
        }
        account
    }

    #[cfg(test)]
    pub fn mark_all(&mut self) {
        self.is_unsaved = true;
    }

    pub fn save(&mut self, writes: &mut Writes) {
        if std::mem::take(&mut self.is_unsaved) && self.at.began.is_some() {
            writes.set(
                Kind::Account,
                &(),
                Some((self.at.clone(), self.account.to_json())),
            );
        }
    }

    pub fn restore(&mut self, records: &mut Records) -> Result<()> {
        if let Some(((), (at, json), _)) =
            records.take::<(), (Position, String)>(Kind::Account)?.pop()
        {
            (self.at, self.account) = (at, Account::from_json(json.as_bytes())?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Date {
        Duration::from_secs(seconds)
    }

    fn cause(kind: InterruptionKind, since: u64) -> Cause {
        Cause {
            kind,
            since: at(since),
            generation: 1,
            words: String::new(),
            host: None,
        }
    }

    /// It has taken 5 s to reach its first collective.
    fn training() -> Ledger {
        let mut ledger = Ledger::default();
        ledger.begin(at(0), Stage::Starting, 1);
        ledger.advance(at(4), Stage::FirstCollective);
        ledger.advance(at(5), Stage::Training);
        ledger
    }

    /// A failure that is noticed at once.
    fn fail(ledger: &mut Ledger, now: u64) {
        let failure = cause(InterruptionKind::Failure, now);
        ledger.interrupt(at(now), failure, Stage::Stopping);
    }

    fn parts(ledger: &Ledger, now: u64) -> String {
        ledger.account(at(now)).lost.to_string()
    }

    #[test]
    fn a_hang_counts_from_when_progress_stopped_until_the_first_collective() {
        let mut ledger = training();
        ledger.interrupt(at(50), cause(InterruptionKind::Hang, 20), Stage::Stopping);
        ledger.advance(at(51), Stage::WaitingForHosts);
        ledger.note_outage(at(60), cause(InterruptionKind::Outage, 53));
        ledger.advance(at(60), Stage::Starting);
        assert!(ledger.advance(at(63), Stage::FirstCollective).is_none());
        assert!(ledger.advance(at(67), Stage::Training).is_some());
        let all = "30s to notice, 1s to stop, 2s for hosts, 3s to start, 4s to the first collective, 7s with no coordinator";
        assert_eq!(parts(&ledger, 104), all);
        let account = ledger.account(at(104));
        assert_eq!((account.count, account.training_share()), (1, 0.5));
    }

    #[test]
    fn a_restart_that_fails_is_not_counted_twice() {
        let mut ledger = training();
        fail(&mut ledger, 10);
        ledger.advance(at(11), Stage::Starting);
        ledger.interrupt(at(20), cause(InterruptionKind::Failure, 3), Stage::Stopping);
        assert_eq!(ledger.account(at(25)).lost.total(), at(15));
    }

    #[test]
    fn the_failure_that_ends_a_job_is_not_charged_to_its_restarts() {
        let mut ledger = training();
        fail(&mut ledger, 10);
        ledger.advance(at(12), Stage::Training);
        ledger.interrupt(at(40), cause(InterruptionKind::Hang, 20), Stage::Stopping);
        ledger.end(at(40), false);
        let words = ledger.account(at(40)).to_string();
        assert!(words.starts_with("1 restart cost 2s in all"), "{words}");
    }

    #[test]
    fn a_program_that_never_joins_works_from_its_start() {
        let mut ledger = Ledger::default();
        ledger.begin(at(0), Stage::Starting, 1);
        fail(&mut ledger, 10);
        ledger.advance(at(11), Stage::Starting);
        assert_eq!(parts(&ledger, 100), "1s to stop");
    }

    #[test]
    fn the_time_before_a_first_join_is_not_training_whatever_interrupts_it() {
        let mut ledger = Ledger::default();
        ledger.begin(at(0), Stage::Starting, 1);
        fail(&mut ledger, 10);
        ledger.advance(at(10), Stage::Starting);
        ledger.note_outage(at(25), cause(InterruptionKind::Outage, 20));
        ledger.advance(at(30), Stage::FirstCollective);
        assert_eq!(ledger.account(at(40)).training_share(), 0.25);
    }

    #[test]
    fn only_a_preempted_job_goes_on_with_its_account() {
        for (goes_on, lost) in [(true, "90s for hosts"), (false, "")] {
            let mut ledger = training();
            ledger.end(at(10), goes_on);
            ledger.begin(at(100), Stage::Starting, 2);
            ledger.advance(at(100), Stage::Starting);
            assert_eq!(parts(&ledger, 100), lost);
        }
    }
}

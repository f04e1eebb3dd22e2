//! The account of the time in which the job did not train.

use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::json_text::{as_date, as_seconds, escape};
use crate::error::{Result, error};
use crate::text::{Printable, counted, show_duration};

/// How much of a job's time was lost, and to what. Work since the last checkpoint is not in it.
///
/// `Display` gives a line such as `2 restarts cost 11s in all, and the job trained for 97% of 8m20s`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Account {
    /// Since the job's first tasks were started.
    #[serde(rename = "elapsed_seconds", with = "as_seconds")]
    pub elapsed: Duration,
    /// How long those took to begin their work, which does not count as lost.
    #[serde(rename = "startup_seconds", with = "as_seconds")]
    pub startup: Duration,
    /// What all interruptions have cost.
    pub lost: LostTime,
    /// How many there have been, without one that has ended the job.
    pub count: u64,
    /// The latest 64, the oldest first.
    pub interruptions: Vec<Interruption>,
}

/// Lost time, by what it was spent on. `Display` lists the parts that are not zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LostTime {
    /// From when progress stopped until the job knew.
    #[serde(with = "as_seconds")]
    pub noticing: Duration,
    /// Until the old tasks had ended.
    #[serde(with = "as_seconds")]
    pub stopping: Duration,
    /// Until enough hosts were ready.
    #[serde(with = "as_seconds")]
    pub waiting_for_hosts: Duration,
    /// Until the new tasks had joined.
    #[serde(with = "as_seconds")]
    pub starting: Duration,
    /// Until each had entered a collective of its own.
    #[serde(with = "as_seconds")]
    pub first_collective: Duration,
    /// While no coordinator served.
    #[serde(with = "as_seconds")]
    pub outage: Duration,
}

/// One stretch in which the job did not train.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Interruption {
    /// What sort it was.
    pub kind: InterruptionKind,
    /// When progress stopped.
    #[serde(with = "as_date")]
    pub time: SystemTime,
    /// The generation that it interrupted.
    pub generation: u64,
    /// Words for people, not escaped.
    pub cause: String,
    /// The host that it lay with, if any.
    pub host: Option<String>,
    /// What it has cost.
    pub lost: LostTime,
    /// The job has ended with it.
    pub is_last: bool,
}

/// What an [`Interruption`] was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum InterruptionKind {
    /// A task or a host has failed.
    Failure,
    /// The tasks have hung.
    Hang,
    /// They have stopped so that the job could change its hosts.
    Drain,
    /// The job was preempted, and has been started again.
    Preemption,
    /// The coordinator was away.
    Outage,
    /// A kind that only a later release knows.
    #[serde(other)]
    Other,
}

impl LostTime {
    /// Each with its name in the JSON, and words that follow its length.
    pub(super) fn parts(&self) -> [(&'static str, &'static str, Duration); 6] {
        [
            ("noticing", "to notice", self.noticing),
            ("stopping", "to stop", self.stopping),
            ("waiting_for_hosts", "for hosts", self.waiting_for_hosts),
            ("starting", "to start", self.starting),
            (
                "first_collective",
                "to the first collective",
                self.first_collective,
            ),
            ("outage", "with no coordinator", self.outage),
        ]
    }

    /// The sum of its parts.
    pub fn total(&self) -> Duration {
        self.parts()
            .iter()
            .map(|(.., length)| *length)
            .fold(Duration::ZERO, Duration::saturating_add)
    }
}

impl fmt::Display for LostTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self
            .parts()
            .into_iter()
            .filter(|(.., length)| length.as_millis() > 0);
        let words = parts.map(|(_, words, length)| format!("{} {words}", show_duration(length)));
        f.write_str(&Vec::from_iter(words).join(", "))
    }
}

impl Account {
    /// The share of the job's time that was neither its start-up nor lost.
    pub fn training_share(&self) -> f64 {
        let idle = self.startup.saturating_add(self.lost.total());
        let share = self
            .elapsed
            .saturating_sub(idle)
            .div_duration_f64(self.elapsed);
        if share.is_nan() { 0.0 } else { share }
    }

    pub(crate) fn to_json(&self) -> String {
        escape(&serde_json::to_string(self).expect("it holds no map"))
    }

    pub(crate) fn from_json(json: &[u8]) -> Result<Account> {
        serde_json::from_slice(json)
            .map_err(|cause| error!(Unknown, "the account cannot be read: {cause}"))
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_restart = |it: &Interruption| {
            matches!(it.kind, InterruptionKind::Failure | InterruptionKind::Hang)
        };
        let noun = if self.interruptions.iter().all(is_restart) {
            "restart"
        } else {
            "interruption"
        };
        // The failure that has ended the job is not among those that are counted.
        let last = self.interruptions.last().filter(|it| it.is_last);
        let last = last.map_or(Duration::ZERO, |it| it.lost.total());
        write!(
            f,
            "{} cost {} in all, and the job trained for {:.0}% of {}",
            counted(self.count as usize, noun),
            show_duration(self.lost.total().saturating_sub(last)),
            (100.0 * self.training_share()).floor(),
            show_duration(self.elapsed),
        )
    }
}

impl fmt::Display for Interruption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (total, time) = (
            show_duration(self.lost.total()),
            humantime::format_rfc3339_seconds(self.time),
        );
        write!(
            f,
            "{total} from {time} ({}): {}",
            self.lost,
            Printable(&self.cause)
        )
    }
}

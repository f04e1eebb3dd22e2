//! One wait, from when it was first found: when the hosts look at it, and whether its tasks are at work.

use std::collections::BTreeMap;
use std::time::Duration;

use super::chain::{Fault, Stall, Track, Waits};
use super::looks::Look;
use crate::protocol::progress::Work;
use crate::state::call::Time;

/// So many bytes between two looks, for each second, are work in earnest.
const EARNEST_BYTES: u64 = 1 << 20;

/// The wait that the tracks show at one moment.
pub struct Finding {
    /// `None` if nobody waits for another, and nobody enters anything.
    pub stall: Option<Stall>,
    pub since: Time,
    pub waited: Duration,
}

impl Finding {
    pub fn of(tracks: &BTreeMap<u32, &Track>, at_least: Duration) -> Option<Finding> {
        let waits = Waits::of(tracks);
        if !waits.is_empty() {
            let stall = waits.first_cause(None, at_least)?;
            let (since, waited, stall) = (stall.since, stall.waited, Some(stall));
            return Some(Finding {
                stall,
                since,
                waited,
            })
            .filter(|_| waited >= at_least);
        }
        let since = tracks.values().map(|it| it.entered).max()?;
        let waited = tracks.values().map(|it| it.heard - it.entered).min()?;
        let has_begun = tracks
            .values()
            .flat_map(|it| &it.positions)
            .any(|it| it.count > 0);
        (has_begun && waited >= at_least).then_some(Finding {
            stall: None,
            since,
            waited,
        })
    }

    /// `absent` have kept `waiters` from forming a generation.
    pub fn of_join(absent: Vec<u32>, waiters: usize, since: Time, now: Time) -> Option<Finding> {
        let waited = now.saturating_sub(since);
        let stall = Stall {
            fault: Fault::Unjoined,
            size: absent.len() + waiters,
            culprits: Some(absent).filter(|it| !it.is_empty())?,
            operation: String::new(),
            number: 0,
            is_conclusive: true,
            waiters,
            held_up: Default::default(),
            since,
            waited,
        };
        Some(Finding {
            stall: Some(stall),
            since,
            waited,
        })
    }

    pub fn is_certain_deadlock(&self) -> bool {
        let fault = self.stall.as_ref().map(|it| &it.fault);
        matches!(
            fault,
            Some(Fault::Mismatch {
                is_certain: true,
                ..
            })
        )
    }

    fn concerns(&self, rank: u32) -> bool {
        let stall = self.stall.as_ref();
        stall.is_none_or(|it| it.culprits.binary_search(&rank).is_ok())
    }
}

pub struct Episode {
    pub latest: Finding,
    pub found: Time,
    pub is_reported: bool,
    /// It has been said that the timeout is put off.
    pub is_reprieved: bool,
    /// How long the wait must be for the next look. Set once it has had one.
    pub next_look: Option<Duration>,
    /// The latest look has yet to be judged.
    pub is_looking: bool,
    /// When the look before began, and how many bytes the culprits had moved by then.
    moved: Option<(Time, u64)>,
}

impl Episode {
    pub fn new(now: Time, latest: Finding) -> Episode {
        Episode {
            latest,
            found: now,
            is_reported: false,
            is_reprieved: false,
            next_look: None,
            is_looking: false,
            moved: None,
        }
    }

    /// One hang may show in several groups, so any wait that had begun by this one's finding is the same.
    pub fn goes_on_in(&self, finding: &Finding, at_least: Duration) -> bool {
        finding.stall.is_some() == self.latest.stall.is_some()
            && finding.since + at_least / 2 <= self.found
    }

    /// Whether a culprit reads, writes or is being debugged. Call it once for each look.
    pub fn is_busy(&mut self, look: &Look) -> bool {
        let (mut is_busy, mut bytes) = (false, 0u64);
        for (_, seen) in look
            .seen
            .iter()
            .filter(|(rank, _)| self.latest.concerns(**rank))
        {
            is_busy |= seen.work >= Work::Reading;
            bytes = bytes.saturating_add(seen.bytes);
        }
        // A checkpoint writes in bursts, which one look may miss.
        let has_moved = |(then, earlier): (Time, u64)| {
            bytes.saturating_sub(earlier) / EARNEST_BYTES > (look.began - then).as_secs()
        };
        self.moved
            .replace((look.began, bytes))
            .is_some_and(has_moved)
            || is_busy
    }
}

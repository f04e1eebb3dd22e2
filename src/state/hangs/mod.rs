//! Hangs: who holds up the tasks' own collectives, when that is news, and when it ends the generation.
//!
//! A heartbeat only replaces its task's track. Once a second, if some task has stood still, `chain` finds the
//! first cause, and the hosts take a look at their tasks (`looks`). Nothing here is saved: the next
//! heartbeats tell a successor all that it needs.

mod chain;
mod episode;
mod looks;
mod words;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use self::chain::{Fault, Track, Waits};
use self::episode::{Episode, Finding};
use self::looks::Look;
use self::words::Scene;
use super::call::{ClientId, Time};
use super::membership::{Membership, Phase, TaskPhase};
use super::sessions::Sessions;
use crate::cluster::layout::Layout;
use crate::error::{Code, Error};
use crate::protocol::progress::{Position, Sighting, Unfinished, Work};
use crate::protocol::{Heartbeat, Span};
use crate::status::Stacks;
use crate::text::{clip, show_duration};

const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// How long nothing is looked for after a wait has ended.
const SETTLING: Duration = Duration::from_secs(3);
/// A shorter wait is never news.
const NEWS: Duration = Duration::from_secs(8);
/// The least wait that explains a timeout.
const TIMEOUT: Duration = Duration::from_secs(1);
/// What gloo and NCCL say when an operation times out.
const LIBRARIES_TIMEOUTS: [&str; 3] = [
    "ms for recv operation to complete",
    "ms for send operation to complete",
    "collective operation timeout",
];
/// How much is repeated of such an error.
const FAILURE_BYTES: usize = 300;
/// How many earlier waits are remembered.
const REMEMBERED: usize = 16;

/// What the other parts must do.
pub enum Decision {
    /// Ask the hosts for a look.
    Look,
    /// Tell the log and the history.
    Report {
        rank: u32,
        words: String,
    },
    Fail(Verdict),
}

/// The root cause that a hang makes.
pub struct Verdict {
    pub rank: u32,
    pub cause: Error,
    /// False if nothing sets that task apart from the others.
    pub is_its_fault: bool,
    /// When progress stopped.
    pub since: Time,
}

/// A hang that has been reported, and goes on.
pub struct Present {
    pub culprits: Vec<u32>,
    pub held_up: Vec<u32>,
    pub words: String,
    pub waited: Duration,
}

/// A hang in words, and the task to look at first.
struct Description {
    rank: u32,
    words: String,
    is_its_fault: bool,
    since: Time,
}

impl Description {
    fn into_verdict(self, membership: &Membership, remark: &str) -> Verdict {
        let task = membership.layout().task(self.rank);
        Verdict {
            rank: self.rank,
            cause: Error::new(Code::DeadlineExceeded, self.words + remark)
                .into_root(Some(task), false),
            is_its_fault: self.is_its_fault,
            since: self.since,
        }
    }
}

pub struct Hangs {
    /// `Duration::MAX` if there is none.
    timeout: Duration,
    tracks: BTreeMap<u32, Track>,
    next_review: Time,
    episode: Option<Episode>,
    /// The lengths of earlier stalls, which ended by themselves.
    earlier: VecDeque<Duration>,
    look: Option<Look>,
    /// The task that the latest round to time out lacked, that error's words, and when the round opened.
    overdue: Option<(u32, String, Time)>,
}

fn is_at_work(membership: &Membership, rank: u32) -> bool {
    matches!(
        membership.task(rank).phase,
        TaskPhase::Active | TaskPhase::ShuttingDown
    )
}

fn is_deadlock(finding: &Finding) -> bool {
    finding.is_certain_deadlock() && finding.waited >= NEWS
}

impl Hangs {
    pub fn new(timeout: Option<Duration>) -> Hangs {
        Hangs {
            timeout: timeout.unwrap_or(Duration::MAX),
            tracks: BTreeMap::new(),
            next_review: Time::ZERO,
            episode: None,
            earlier: VecDeque::new(),
            look: None,
            overdue: None,
        }
    }

    /// What the job has often had stays known.
    pub fn begin_generation(&mut self) {
        self.tracks.clear();
        (self.episode, self.overdue) = (None, None);
    }

    /// The ranks are about to change.
    pub fn forget_ranks(&mut self) {
        self.begin_generation();
        self.look = None;
    }

    /// A new process has taken a task's place.
    pub fn forget_task(&mut self, rank: u32) {
        self.tracks.remove(&rank);
    }

    /// Takes a member's heartbeat.
    pub fn hear(&mut self, now: Time, rank: u32, heartbeat: &Heartbeat) {
        let Some(progress) = &heartbeat.progress else {
            return self.forget_task(rank);
        };
        let unfinished = heartbeat
            .unfinished
            .iter()
            .take(Position::MOST)
            .map(|it| Unfinished {
                operation: clip(it.operation.clone(), Position::OPERATION_BYTES),
                ..*it
            });
        let section = heartbeat.sections.last();
        let bounded = |position: &Position| Position {
            operation: clip(position.operation.clone(), Position::OPERATION_BYTES),
            ..*position
        };
        let track = Track {
            positions: progress
                .positions
                .iter()
                .take(Position::MOST)
                .map(bounded)
                .collect(),
            unfinished: unfinished.collect(),
            section: section.map(|it| clip(it.name.clone(), Span::NAME_BYTES)),
            entered: now.saturating_sub(progress.age),
            heard: now,
        };
        self.tracks.insert(rank, track);
    }

    /// The tasks whose libraries say that they wait, each with how long.
    pub fn waiters(&self) -> impl Iterator<Item = (u32, Duration)> {
        let waiting = self
            .tracks
            .iter()
            .filter(|(_, it)| !it.unfinished.is_empty());
        waiting.map(|(rank, it)| (*rank, it.heard - it.entered))
    }

    /// When any task last entered an operation.
    pub fn latest_entry(&self) -> Time {
        self.tracks
            .values()
            .map(|it| it.entered)
            .max()
            .unwrap_or_default()
    }

    fn tracks_at_work(&self, membership: &Membership) -> BTreeMap<u32, &Track> {
        let tracks = self.tracks.iter().map(|(rank, track)| (*rank, track));
        tracks
            .filter(|(rank, _)| is_at_work(membership, *rank))
            .collect()
    }

    /// `has_hosts` says that somebody can take a look.
    pub fn review(
        &mut self,
        now: Time,
        membership: &Membership,
        sessions: &Sessions,
        has_hosts: bool,
    ) -> Option<Decision> {
        let has_looked = self.look.as_ref().is_none_or(|look| look.is_over(now));
        let is_looking = self.episode.as_ref().is_some_and(|it| it.is_looking);
        if now < self.next_review && !(is_looking && has_looked) {
            return None;
        }
        self.next_review = now + REVIEW_INTERVAL;
        self.follow(
            now,
            self.find(now, membership, sessions),
            *membership.phase() == Phase::Running,
        );
        let (news, limit) = (self.news(), self.timeout);
        let episode = self.episode.as_mut()?;
        if !episode.is_looking {
            let due = episode.next_look.unwrap_or(news.min(limit));
            if episode.latest.waited < due && !is_deadlock(&episode.latest) {
                return None;
            }
            episode.is_looking = true;
            if has_hosts {
                return Some(Decision::Look);
            }
        }
        has_looked.then(|| self.judge(membership))?
    }

    fn find(&self, now: Time, membership: &Membership, sessions: &Sessions) -> Option<Finding> {
        // A slow start is in the status already, so it is no news before the timeout.
        if let Some(since) = membership
            .forming_since()
            .filter(|it| now.saturating_sub(*it) >= self.timeout)
        {
            let absent = membership.absent_ranks(sessions);
            let waiters = membership.layout().size() as usize - absent.len();
            return Finding::of_join(absent, waiters, since, now);
        }
        let at_least = NEWS.min(self.timeout);
        let is_still = |track: &Track| track.heard - track.entered >= at_least;
        if *membership.phase() != Phase::Running || !self.tracks.values().any(is_still) {
            return None;
        }
        Finding::of(&self.tracks_at_work(membership), at_least)
    }

    /// Takes the present wait, and ends the episode of any other.
    fn follow(&mut self, now: Time, finding: Option<Finding>, is_running: bool) {
        let at_least = NEWS.min(self.timeout);
        let goes_on = |episode: &Episode| {
            finding
                .as_ref()
                .is_some_and(|it| episode.goes_on_in(it, at_least))
        };
        if let Some(ended) = self.episode.take_if(|it| !goes_on(it))
            && (ended.latest.stall.is_some() || ended.is_reported)
        {
            // One that has ended its generation is not usual.
            if is_running {
                self.earlier.push_front(ended.latest.waited);
                self.earlier.truncate(REMEMBERED);
            }
            // Until each of its waiters is heard again, that waiter looks late for what follows.
            self.next_review = now + SETTLING;
            return;
        }
        match (&mut self.episode, finding) {
            (Some(episode), Some(finding)) => episode.latest = finding,
            (_, finding) => self.episode = finding.map(|it| Episode::new(now, it)),
        }
    }

    /// How long a wait must be to be news: well beyond any that the job has had twice.
    fn news(&self) -> Duration {
        let mut earlier = Vec::from(self.earlier.clone());
        earlier.sort();
        earlier
            .iter()
            .rev()
            .nth(1)
            .map_or(NEWS, |usual| usual.saturating_add(*usual / 2))
    }

    /// Decides what the look that was taken for the present wait means.
    fn judge(&mut self, membership: &Membership) -> Option<Decision> {
        let (news, limit, described) = (self.news(), self.timeout, self.describe(membership));
        let episode = self.episode.as_mut()?;
        episode.is_looking = false;
        let waited = episode.latest.waited;
        let is_busy = self.look.as_ref().is_some_and(|it| episode.is_busy(it));
        episode.next_look = Some(match described {
            Some(_) if !episode.is_reported && waited < news.min(limit) => news.min(limit),
            Some(_) if waited < limit => limit,
            // It gets as long again. A job that all compute is looked at ever more rarely.
            _ => waited.saturating_add(limit.min(waited)),
        });
        let described = described?;
        if is_deadlock(&episode.latest) {
            return Some(Decision::Fail(
                described.into_verdict(membership, " (a deadlock)"),
            ));
        }
        if waited >= limit && !is_busy {
            let remark = format!(" (--hang-timeout is {})", show_duration(limit));
            return Some(Decision::Fail(described.into_verdict(membership, &remark)));
        }
        let mut is_news = !std::mem::replace(&mut episode.is_reported, true);
        let Description {
            rank, mut words, ..
        } = described;
        if waited >= limit && !std::mem::replace(&mut episode.is_reprieved, true) {
            words += ". --hang-timeout is put off for as long as it reads, writes or is debugged";
            is_news = true;
        }
        is_news.then_some(Decision::Report { rank, words })
    }

    /// It has the latest look, if that was taken `since` then.
    fn scene<'a>(&'a self, membership: &'a Membership, since: Time) -> Scene<'a> {
        Scene {
            membership,
            tracks: &self.tracks,
            look: self.look.as_ref().filter(|look| look.began >= since),
        }
    }

    /// Tasks that are all level are a hang only if they are all idle too.
    fn describe(&self, membership: &Membership) -> Option<Description> {
        let episode = self.episode.as_ref()?;
        let (scene, waited) = (self.scene(membership, episode.found), episode.latest.waited);
        if let Some(stall) = &episode.latest.stall {
            return Some(Description {
                rank: stall.culprits[0],
                words: scene.of_stall(stall, waited),
                is_its_fault: stall.is_conclusive,
                since: stall.since,
            });
        }
        let seen = &scene.look?.seen;
        let is_idle = |rank: &u32| seen.get(rank).is_some_and(|it| it.work == Work::Idle);
        let tracks = self.tracks_at_work(membership);
        if !tracks.keys().all(is_idle) {
            return None;
        }
        let mut sharers = BTreeMap::<&str, usize>::new();
        for rank in tracks.keys() {
            *sharers.entry(&seen[rank].place).or_default() += 1;
        }
        let sharers_of = |rank: &u32| sharers[&*seen[rank].place];
        let odd_one = *tracks.keys().min_by_key(|rank| sharers_of(rank))?;
        Some(Description {
            rank: odd_one,
            since: episode.latest.since,
            words: scene.of_quiet(odd_one, waited),
            is_its_fault: sharers.values().any(|it| *it > sharers_of(&odd_one)),
        })
    }

    pub fn present(&self, membership: &Membership) -> Option<Present> {
        let episode = self.episode.as_ref();
        let episode =
            episode.filter(|it| it.is_reported && *membership.phase() == Phase::Running)?;
        let Description { rank, words, .. } = self.describe(membership)?;
        let (culprits, held_up) = match &episode.latest.stall {
            Some(stall) if stall.fault == Fault::Unfinished => (Vec::new(), stall.culprits.clone()),
            Some(stall) => (
                stall.culprits.clone(),
                Vec::from_iter(stall.held_up.clone()),
            ),
            None => (vec![rank], Vec::new()),
        };
        let waited = episode.latest.waited;
        Some(Present {
            culprits,
            held_up,
            words,
            waited,
        })
    }

    /// One of our own rounds has timed out without this task.
    pub fn note_overdue(&mut self, missing: Option<u32>, timeout: &Error, since: Time) {
        self.overdue = missing.map(|rank| (rank, timeout.message().to_owned(), since));
    }

    /// The root cause to put in the place of a task's own failure, if that only says that it gave up waiting.
    pub fn explain(&self, membership: &Membership, rank: u32, failure: &str) -> Option<Verdict> {
        if *membership.phase() != Phase::Running {
            return None;
        }
        let waiter = membership.layout().task(rank);
        if let Some((late, timeout, since)) = &self.overdue
            && failure.contains(timeout)
            && *late != rank
            && is_at_work(membership, *late)
        {
            let words = format!(
                "{} did not come, and {waiter} gave up: {timeout}",
                membership.holder_name(*late)
            );
            let described = Description {
                rank: *late,
                words,
                is_its_fault: true,
                since: *since,
            };
            return Some(described.into_verdict(membership, ""));
        }
        // NCCL's watchdog aborts the process. A task with an operation under way may also have a timeout of its own.
        let at_least = match LIBRARIES_TIMEOUTS
            .iter()
            .any(|words| failure.contains(words))
        {
            true => TIMEOUT,
            false if failure.ends_with("was killed by SIGABRT (signal 6)") => NEWS,
            false => return None,
        };
        let tracks = self.tracks_at_work(membership);
        let stall = Waits::of(&tracks).first_cause(Some(rank), at_least)?;
        let is_its_fault = stall.is_conclusive;
        let late = *stall
            .culprits
            .iter()
            .find(|it| **it != rank || stall.fault == Fault::Unfinished)?;
        let waited = tracks.get(&rank)?.heard.saturating_sub(stall.since);
        let scene = self.scene(membership, stall.since);
        let words = scene.of_stall(&stall, waited.max(stall.waited));
        let remark = format!(
            " ({waiter} gave up: {})",
            clip(failure.to_owned(), FAILURE_BYTES)
        );
        let described = Description {
            rank: late,
            words,
            is_its_fault,
            since: stall.since,
        };
        Some(described.into_verdict(membership, &remark))
    }

    /// Begins a look, unless one is under way.
    pub fn begin_look(&mut self, now: Time, hosts: &[ClientId]) {
        let found = self.episode.as_ref().map_or(Time::ZERO, |it| it.found);
        self.look
            .take_if(|look| look.is_over(now) || look.began < found);
        // No earlier look of this coordinator's can have had the number.
        let number = now.as_micros() as u64 + 1;
        self.look
            .get_or_insert_with(|| Look::new(number, now, hosts));
    }

    /// The number of the look that a host has yet to answer, or 0.
    pub fn look_for(&self, now: Time, host: ClientId) -> u64 {
        let look = self.look.as_ref().filter(|look| look.awaits(now, host));
        look.map_or(0, |look| look.number)
    }

    pub fn take_sightings(&mut self, host: ClientId, number: u64, tasks: Vec<Sighting>) {
        if let Some(look) = self.look.as_mut().filter(|look| look.number == number) {
            look.take(host, tasks);
        }
    }

    pub fn stacks(&self, now: Time, layout: &Layout) -> Option<Stacks> {
        Some(self.look.as_ref()?.describe(now, layout))
    }
}

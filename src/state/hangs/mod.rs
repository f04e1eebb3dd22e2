//! Hangs: who holds up the tasks' own collectives, when that is news, and when it ends the generation.
//!
//! A heartbeat only replaces its task's track. Once a second, if some task has stood still, `chain` finds the
//! first cause, and the hosts take a look at their tasks (`looks`). Nothing here is saved: the next
//! heartbeats tell a successor all that it needs.

mod chain;
mod looks;
mod words;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use self::chain::{Stall, Track, Waits};
use self::looks::Look;
use super::call::{ClientId, Time};
use super::membership::{Membership, Phase, TaskPhase};
use crate::cluster::layout::Layout;
use crate::error::{Code, Error};
use crate::protocol::progress::{Position, Progress, Sighting, Work};
use crate::status::Stacks;
use crate::text::{clip, show_duration};

const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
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
/// So many bytes between two looks, for each second, are work in earnest.
const EARNEST_BYTES: u64 = 1 << 20;

/// What the other parts must do.
pub enum Decision {
    /// Ask the hosts for a look.
    Look,
    /// Tell the log and the history.
    Report {
        rank: u32,
        words: String,
    },
    Fail {
        rank: u32,
        cause: Error,
    },
}

/// One wait, from when it was first found.
struct Episode {
    /// `None` if nobody is behind.
    stall: Option<Stall>,
    waited: Duration,
    found: Time,
    is_reported: bool,
    /// How long the wait must be for the next look. Set once it has had one.
    next_look: Option<Duration>,
    /// The latest look has yet to be judged.
    is_looking: bool,
    /// When the look before began, and how many bytes the culprits had moved by then.
    moved: Option<(Time, u64)>,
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
    /// The task that the latest round to time out lacked, and that error's words.
    overdue: Option<(u32, String)>,
}

fn is_at_work(membership: &Membership, rank: u32) -> bool {
    matches!(
        membership.task(rank).phase,
        TaskPhase::Active | TaskPhase::ShuttingDown
    )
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

    /// Takes a member's heartbeat.
    pub fn hear(&mut self, now: Time, rank: u32, progress: Option<&Progress>) {
        let Some(progress) = progress else {
            self.tracks.remove(&rank);
            return;
        };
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
            entered: now.saturating_sub(progress.age),
            heard: now,
        };
        self.tracks.insert(rank, track);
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
        has_hosts: bool,
    ) -> Option<Decision> {
        let has_looked = self.look.as_ref().is_none_or(|look| look.is_over(now));
        let is_looking = self.episode.as_ref().is_some_and(|it| it.is_looking);
        if now < self.next_review && !(is_looking && has_looked) {
            return None;
        }
        self.next_review = now + REVIEW_INTERVAL;
        if *membership.phase() != Phase::Running {
            self.episode = None;
            return None;
        }
        self.follow(now, membership);
        let (news, limit) = (self.news(), self.timeout);
        let episode = self.episode.as_mut()?;
        if !episode.is_looking {
            if episode.waited < episode.next_look.unwrap_or(news.min(limit)) {
                return None;
            }
            episode.is_looking = true;
            if has_hosts {
                return Some(Decision::Look);
            }
        }
        has_looked.then(|| self.judge(membership))?
    }

    /// Finds the present wait, and ends the episode of any other.
    fn follow(&mut self, now: Time, membership: &Membership) {
        let at_least = NEWS.min(self.timeout);
        let stillness = |track: &Track| track.heard - track.entered;
        // Each kind of wait, with its start and its length.
        let mut found = None;
        if self
            .tracks
            .values()
            .any(|track| stillness(track) >= at_least)
        {
            let tracks = self.tracks_at_work(membership);
            let waits = Waits::of(&tracks);
            let has_begun = |track: &&Track| track.positions.iter().any(|it| it.count > 0);
            if waits.is_empty() && tracks.values().any(has_begun) {
                let since = tracks.values().map(|it| it.entered).max().unwrap_or(now);
                found = tracks
                    .values()
                    .map(|it| stillness(it))
                    .min()
                    .map(|waited| (None, since, waited));
            } else if let Some(stall) = waits.first_cause(None, at_least) {
                let (since, waited) = (stall.since, stall.waited);
                found = Some((Some(stall), since, waited));
            }
        }
        let found = found.filter(|(.., waited)| *waited >= at_least);
        // One hang may show in several groups, so any wait that had begun by then is the same.
        let is_over = |episode: &mut Episode| {
            (found.as_ref()).is_none_or(|(stall, since, _)| {
                stall.is_some() != episode.stall.is_some() || *since + at_least / 2 > episode.found
            })
        };
        if let Some(ended) = self
            .episode
            .take_if(is_over)
            .filter(|it| it.stall.is_some() || it.is_reported)
        {
            self.earlier.push_front(ended.waited);
            self.earlier.truncate(REMEMBERED);
        }
        if let Some((stall, _, waited)) = found {
            let episode = self.episode.get_or_insert(Episode {
                stall: None,
                waited,
                found: now,
                is_reported: false,
                next_look: None,
                is_looking: false,
                moved: None,
            });
            (episode.stall, episode.waited) = (stall, waited);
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
        let look = self.look.as_ref();
        let episode = self.episode.as_mut()?;
        episode.is_looking = false;
        let waited = episode.waited;
        let is_culprit = |rank: &u32| {
            (episode.stall.as_ref()).is_none_or(|it| it.culprits.binary_search(rank).is_ok())
        };
        let (mut is_busy, mut bytes) = (false, 0u64);
        for (_, seen) in look
            .iter()
            .flat_map(|it| &it.seen)
            .filter(|(rank, _)| is_culprit(rank))
        {
            is_busy |= seen.work >= Work::Reading;
            bytes = bytes.saturating_add(seen.bytes);
        }
        // A checkpoint writes in bursts, which one look may miss.
        if let Some(look) = look
            && let Some((then, earlier)) = episode.moved.replace((look.began, bytes))
        {
            is_busy |=
                bytes.saturating_sub(earlier) / EARNEST_BYTES > (look.began - then).as_secs();
        }
        episode.next_look = Some(match described {
            Some(_) if !episode.is_reported && waited < news.min(limit) => news.min(limit),
            Some(_) if waited < limit => limit,
            // It gets as long again. A job that all compute is looked at ever more rarely.
            _ => waited.saturating_add(limit.min(waited)),
        });
        let (rank, words) = described?;
        if waited >= limit && !is_busy {
            let words = format!("{words} (--hang-timeout is {})", show_duration(limit));
            let cause = root_cause(membership, rank, words);
            return Some(Decision::Fail { rank, cause });
        }
        let is_news = !std::mem::replace(&mut episode.is_reported, true);
        is_news.then_some(Decision::Report { rank, words })
    }

    /// The latest look, if it was taken during the present wait.
    fn look_at_episode(&self) -> Option<&Look> {
        let found = self.episode.as_ref()?.found;
        self.look.as_ref().filter(|look| look.began >= found)
    }

    /// The task to blame, and words. Tasks that are all level are a hang only if they are all idle too.
    fn describe(&self, membership: &Membership) -> Option<(u32, String)> {
        let (episode, look) = (self.episode.as_ref()?, self.look_at_episode());
        if let Some(stall) = &episode.stall {
            return Some((
                stall.culprits[0],
                words::of_stall(stall, episode.waited, look, membership),
            ));
        }
        let seen = &look?.seen;
        let is_idle = |rank: &u32| seen.get(rank).is_some_and(|it| it.work == Work::Idle);
        let ranks = Vec::from_iter(self.tracks_at_work(membership).into_keys());
        if !ranks.iter().all(is_idle) {
            return None;
        }
        let mut sharers = BTreeMap::<&str, usize>::new();
        ranks
            .iter()
            .for_each(|rank| *sharers.entry(&seen[rank].place).or_default() += 1);
        let odd_one = *ranks
            .iter()
            .min_by_key(|rank| sharers[&*seen[rank].place])?;
        Some((
            odd_one,
            words::of_quiet(odd_one, episode.waited, look, membership),
        ))
    }

    /// The hang that has been reported and goes on: its culprits, words, and length.
    pub fn present(&self, membership: &Membership) -> Option<(Vec<u32>, String, Duration)> {
        let episode = self
            .episode
            .as_ref()
            .filter(|it| it.is_reported && *membership.phase() == Phase::Running)?;
        let (rank, words) = self.describe(membership)?;
        let culprits = episode
            .stall
            .as_ref()
            .map_or(vec![rank], |it| it.culprits.clone());
        Some((culprits, words, episode.waited))
    }

    /// One of our own rounds has timed out without this task.
    pub fn note_overdue(&mut self, missing: Option<u32>, timeout: &Error) {
        self.overdue = missing.map(|rank| (rank, timeout.message().to_owned()));
    }

    /// The root cause to put in the place of a task's own failure, if that only says that it gave up waiting.
    pub fn explain(
        &self,
        membership: &Membership,
        rank: u32,
        failure: &str,
    ) -> Option<(u32, Error)> {
        if *membership.phase() != Phase::Running {
            return None;
        }
        let waiter = membership.layout().task(rank);
        if let Some((late, timeout)) = &self.overdue
            && failure.contains(timeout)
            && *late != rank
            && is_at_work(membership, *late)
        {
            let words = format!(
                "{} did not come, and {waiter} gave up: {timeout}",
                membership.holder_name(*late)
            );
            return Some((*late, root_cause(membership, *late, words)));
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
        let late = *stall.culprits.iter().find(|late| **late != rank)?;
        let look = self.look.as_ref().filter(|look| look.began >= stall.since);
        let waited = tracks
            .get(&rank)?
            .heard
            .saturating_sub(stall.since)
            .max(stall.waited);
        let words = words::of_stall(&stall, waited, look, membership);
        Some((
            late,
            root_cause(
                membership,
                late,
                format!(
                    "{words} ({waiter} gave up: {})",
                    clip(failure.to_owned(), FAILURE_BYTES)
                ),
            ),
        ))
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

fn root_cause(membership: &Membership, rank: u32, words: String) -> Error {
    Error::new(Code::DeadlineExceeded, words).into_root(Some(membership.layout().task(rank)), false)
}

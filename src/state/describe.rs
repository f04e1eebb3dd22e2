//! What each task is doing, for errors and for the status. It reads every part, and changes none.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::call::{Time, Wait};
use super::config::Config;
use super::hosts::Hosts;
use super::locks::Locks;
use super::membership::{Context, Membership, Phase, TaskPhase};
use super::rounds::Rounds;
use super::sessions::{Session, WaitingCall};
use super::store::Store;
use crate::cluster::task::TaskStatus;
use crate::error::Error;
use crate::status::{
    Activity, BRIEF_WAIT, ClusterPhase, Condition, Counters, OpenWait, Status, StoreWait,
    TaskReport,
};
use crate::text::{Printable, counted, quoted, show_duration};

/// How many open rounds a status lists. Each costs time in proportion to the cluster.
const LISTED_ROUNDS: usize = 64;
/// How many missing tasks a timeout looks at, and how many kinds of activity it describes.
const EXAMINED_TASKS: usize = 64;
const DESCRIBED_ACTIVITIES: usize = 6;
/// This many missing tasks on one host make the host a suspect.
const SUSPECT_HOST_TASKS: usize = 4;
const LISTED_STORE_WAITS: usize = 64;
/// Until a round has passed, or this long has, nothing shows that a job gets past its waits.
const SETTLING_TIME: Duration = Duration::from_secs(30);

/// Those who wait for one thing in the store.
struct Waiters {
    since: Time,
    ranks: Vec<u32>,
    /// How many are no task.
    clients: usize,
}

/// The parts at one moment.
pub struct View<'a> {
    pub config: &'a Config,
    pub context: Context<'a>,
    pub membership: &'a Membership,
    pub rounds: &'a Rounds,
    pub store: &'a Store,
    pub locks: &'a Locks,
    pub hosts: Option<&'a Hosts>,
}

impl View<'_> {
    pub fn task_status(&self, rank: u32) -> TaskStatus {
        self.membership.task_status(self.context, rank)
    }

    /// What follows "waiting". A watch has nothing, since it blocks no work.
    pub fn describe_wait(&self, waiting: &WaitingCall) -> Option<String> {
        match waiting.wait {
            Wait::Join => Some("to join".to_owned()),
            Wait::Shutdown => Some("in shutdown".to_owned()),
            Wait::Round => Some(format!("at {}", self.rounds.describe(waiting.call)?)),
            Wait::Store => self.store.describe(waiting.call),
            Wait::Lock => self.locks.describe(waiting.call),
            Wait::Blame => Some("to see whether a peer has failed first".to_owned()),
            Wait::Watch | Wait::Order => None,
        }
    }

    fn activity(&self, rank: u32) -> Activity {
        let activity = |condition, text: &str, age| Activity {
            condition,
            text: text.to_owned(),
            age,
        };
        let sessions = self.context.sessions;
        let entry = self.membership.task(rank);
        let process = entry
            .latest()
            .filter(|_| entry.is_held() || entry.candidate.is_some());
        let present =
            process.and_then(|process| Some((process.client, sessions.get(process.client)?)));
        let Some((client, session)) = present else {
            return match entry.phase {
                TaskPhase::Dead(_) => activity(Condition::Failed, "failed", None),
                TaskPhase::HandedOver => {
                    activity(Condition::Absent, "waiting to be replaced", None)
                }
                TaskPhase::Left => activity(Condition::Gone, "gone", None),
                _ => activity(Condition::Absent, "not connected", None),
            };
        };
        if session.is_closed() {
            return activity(Condition::Silent, "disconnected, and may have died", None);
        }
        let silence = self.context.now.saturating_sub(session.last_heard());
        if let Some(host) = session.host_of_lost_relay() {
            let text = format!("cut off with the relay on {}", Printable(host));
            return activity(Condition::Silent, &text, Some(silence));
        }
        if sessions.is_silent(self.context.now, client) {
            return activity(Condition::Silent, "silent", Some(silence));
        }
        let calls = sessions.waiting_calls(client);
        let described = calls
            .iter()
            .filter_map(|call| Some((self.describe_wait(call)?, call.since)));
        let longest = described.min_by_key(|(_, since)| *since);
        match (longest, session.innermost_section()) {
            (Some((what, since)), section) => {
                let mut text = format!("waiting {what}");
                // A heartbeat from before the wait may name a section that has closed since.
                if let Some(section) = section.filter(|_| session.last_heard() >= since) {
                    text += &format!(" in the section {}", quoted(&section.name));
                }
                activity(Condition::Waiting, &text, Some(self.age_of(since)))
            }
            (None, Some(section)) => {
                let text = format!("last seen in the section {}", quoted(&section.name));
                activity(Condition::Running, &text, Some(section.age))
            }
            (None, None) => activity(Condition::Running, "running its own code", None),
        }
    }

    fn age_of(&self, since: Time) -> Duration {
        self.context.now.saturating_sub(since)
    }

    /// `missing worker:3-4: worker:3 is alive and waiting at ...`, of bounded length.
    pub fn whereabouts(&self, missing: &[u32]) -> String {
        let mut groups: Vec<(Activity, Vec<u32>)> = Vec::new();
        for &rank in missing.iter().take(EXAMINED_TASKS) {
            let activity = self.activity(rank);
            match groups
                .iter_mut()
                .find(|(known, _)| known.text == activity.text)
            {
                Some((_, ranks)) => ranks.push(rank),
                None => groups.push((activity, vec![rank])),
            }
        }
        groups.truncate(DESCRIBED_ACTIVITIES);
        let clauses: Vec<_> = groups
            .iter()
            .map(|(activity, ranks)| self.clause(activity, ranks))
            .collect();
        let names = self.config.layout.names(missing.iter().copied());
        format!("missing {names}: {}", clauses.join("; "))
    }

    /// `worker:3 (host n02, pid 811) is alive and running its own code`.
    fn clause(&self, activity: &Activity, ranks: &[u32]) -> String {
        let mut clause = self.config.layout.names(ranks.iter().copied()).to_string();
        if let [rank] = ranks {
            if let Some(process) = self.membership.task(*rank).latest() {
                clause += &format!(" ({process})");
            }
            clause += " is ";
        } else {
            if let Some(host) = self.suspect_host(ranks) {
                clause += &format!(" (all on host {})", Printable(host));
            }
            clause += " are ";
        }
        if matches!(activity.condition, Condition::Running | Condition::Waiting) {
            clause += "alive and ";
        }
        clause += &activity.text;
        if let Some(age) = activity.age {
            clause += &format!(" ({})", show_duration(age));
        }
        clause
    }

    fn suspect_host(&self, ranks: &[u32]) -> Option<&str> {
        let host_of = |rank: &u32| Some(&*self.membership.task(*rank).latest()?.host);
        let host = host_of(ranks.first()?)?;
        let has_all = ranks.iter().all(|rank| host_of(rank) == Some(host));
        (has_all && ranks.len() >= SUSPECT_HOST_TASKS).then_some(host)
    }

    /// The waits of tasks and other clients alike, oldest first.
    fn store_waits(&self) -> Vec<StoreWait> {
        let sessions = self.context.sessions;
        let mut by_object: BTreeMap<String, Waiters> = BTreeMap::new();
        for client in sessions.clients() {
            for waiting in sessions.waiting_calls(client) {
                if !matches!(waiting.wait, Wait::Store | Wait::Lock) {
                    continue;
                }
                let Some(object) = self.describe_wait(&waiting) else {
                    continue;
                };
                let waiters = by_object.entry(object).or_insert(Waiters {
                    since: waiting.since,
                    ranks: Vec::new(),
                    clients: 0,
                });
                waiters.since = waiters.since.min(waiting.since);
                match sessions.get(client).and_then(Session::rank) {
                    Some(rank) => waiters.ranks.push(rank),
                    None => waiters.clients += 1,
                }
            }
        }
        let mut oldest = Vec::from_iter(by_object);
        oldest.sort_by_key(|(_, waiters)| waiters.since);
        oldest.truncate(LISTED_STORE_WAITS);
        let waits = oldest.into_iter();
        waits
            .map(|(object, waiters)| self.store_wait(&object, waiters))
            .collect()
    }

    fn store_wait(&self, object: &str, waiters: Waiters) -> StoreWait {
        let Waiters {
            since,
            mut ranks,
            clients,
        } = waiters;
        ranks.sort_unstable();
        ranks.dedup();
        let verb = if ranks.len() + clients == 1 {
            "is"
        } else {
            "are"
        };
        let mut who = Vec::new();
        if !ranks.is_empty() {
            who.push(self.config.layout.names(ranks).to_string());
        }
        if clients > 0 {
            who.push(counted(clients, "store client"));
        }
        StoreWait {
            age: self.age_of(since),
            summary: format!("{} {verb} waiting {object}", who.join(" and ")),
        }
    }

    fn preemption(&self) -> Option<String> {
        // That notice was for a generation that has gone.
        if self.hosts.is_some_and(Hosts::is_gathering) {
            return None;
        }
        if self.membership.has_deferred_notice() {
            return Some("a notice has come while no generation is running".to_owned());
        }
        let agreement = self.membership.agreement();
        if agreement.notices > agreement.settled {
            let awaited = self.config.layout.names(self.membership.yet_to_propose());
            return Some(format!(
                "a notice has come; waiting for an answer from {awaited}"
            ));
        }
        (agreement.settled > 0).then(|| match agreement.step {
            0 => "a notice came before any task had passed a sync point, so the program may ignore it".to_owned(),
            step => format!("a notice came, and the sync point is step {step}"),
        })
    }

    fn is_steady(&self, waits: &[OpenWait], store_waits: &[StoreWait]) -> bool {
        if *self.membership.phase() != Phase::Running {
            return false;
        }
        if self.rounds.passed() == 0 && self.context.now < SETTLING_TIME {
            return waits.is_empty() && store_waits.is_empty();
        }
        waits.iter().all(|wait| wait.age < BRIEF_WAIT)
    }

    /// What the cluster has been waiting for, for `at_least` that long, oldest first.
    pub fn waits(&self, at_least: Duration) -> Vec<OpenWait> {
        let Some(begun_by) = self.context.now.checked_sub(at_least) else {
            return Vec::new();
        };
        let mut waits = Vec::new();
        let mut add = |name: &str, title: &str, arrived: usize, missing: Vec<u32>, since: Time| {
            let missing = self.config.layout.names(missing);
            waits.push(OpenWait::new(
                name,
                title,
                arrived,
                missing,
                self.age_of(since),
            ));
        };
        for round in self.rounds.oldest(self.membership, begun_by, LISTED_ROUNDS) {
            add(
                &round.name,
                &round.title,
                round.arrived,
                round.missing,
                round.since,
            );
        }
        if let Some(since) = self
            .membership
            .shutdown_began()
            .filter(|since| *since <= begun_by)
        {
            let missing = self.membership.not_shutting_down();
            add(
                "shutdown",
                "shutdown",
                self.membership.done_count(),
                missing,
                since,
            );
        }
        if let Some(since) = self
            .membership
            .forming_since()
            .filter(|since| *since <= begun_by)
        {
            let missing = self.membership.absent_ranks(self.context.sessions);
            let arrived = self.config.layout.size() as usize - missing.len();
            add("connect", OpenWait::CONNECT, arrived, missing, since);
        }
        waits.extend(
            self.hosts
                .and_then(|hosts| hosts.wait(self.context.now, at_least)),
        );
        waits.sort_by_key(|wait| Reverse(wait.age));
        waits
    }

    fn phase(&self) -> (ClusterPhase, Option<Error>) {
        if let Some(hosts) = self.hosts {
            // They may have found a better root cause than the one that the tasks were told.
            if let Some(cause) = hosts.failure() {
                return (ClusterPhase::Failed, Some(cause.clone()));
            }
            if hosts.is_gathering() {
                return (ClusterPhase::Forming, None);
            }
        }
        match self.membership.phase() {
            // A coordinator that serves only a store waits for nobody.
            Phase::Forming if self.config.layout.size() == 0 => (ClusterPhase::Running, None),
            Phase::Forming => (ClusterPhase::Forming, None),
            Phase::Running => (ClusterPhase::Running, None),
            Phase::Failed(cause) => (ClusterPhase::Failed, Some(cause.clone())),
            Phase::Finished => (ClusterPhase::Finished, None),
        }
    }

    /// What the parts know. `counters` has those that they do not keep.
    pub fn snapshot(&self, counters: Counters) -> Status {
        let (phase, failure) = self.phase();
        let hosts = self.hosts.filter(|hosts| !hosts.is_standalone());
        let opened = hosts.map_or(0, Hosts::generation);
        let task = |rank| TaskReport {
            status: self.task_status(rank),
            activity: self.activity(rank),
            started_pid: None,
        };
        let waits = self.waits(Duration::ZERO);
        let store_waits = self.store_waits();
        Status {
            generation: self.membership.generation().max(opened),
            hosts: hosts.map(Hosts::statuses).unwrap_or_default(),
            hosts_summary: hosts.map(Hosts::summary),
            phase,
            failure,
            stacks: None,
            account: Default::default(),
            warm_hosts: self.hosts.map(Hosts::warm_hosts).unwrap_or_default(),
            holder: None,
            is_preempted: false,
            tasks: (0..self.config.layout.size()).map(task).collect(),
            is_steady: self.is_steady(&waits, &store_waits),
            waits,
            store_waits,
            preemption: self.preemption(),
            keys: self.store.key_count(),
            store_bytes: self.context.budget.used(),
            store_limit: self.context.budget.limit(),
            parked_calls: self.context.sessions.count_waiting_calls(|_| true),
            watchers: self.store.watch_count(),
            connections: 0,
            time: self.config.started_at,
            history: Vec::new(),
            stragglers: Vec::new(),
            straggling_hosts: Vec::new(),
            counters: Counters {
                rounds_passed: self.rounds.passed(),
                rounds_failed: self.rounds.failed(),
                resumes: self.context.sessions.resumes(),
                task_failures: self.membership.task_failures(),
                ..counters
            },
        }
    }
}

//! The hosts in words, for the status and for errors.

use std::time::{Duration, SystemTime};

use super::Hosts;
use super::stage::Stage;
use super::table::{Fitness, Host, Record, SUSPECT_FAILURES};
use crate::error::Error;
use crate::state::call::{ClientId, Time};
use crate::status::{HostState, HostStatus, OpenWait};
use crate::text::{Printable, counted, show_duration};

/// How many hosts a sentence names.
const NAMED: usize = 8;

/// The tasks of a generation that has failed have a few seconds to end in, so a shorter wait is no news.
const USUAL_STOP: Duration = Duration::from_secs(5);

/// Such as `n01, n02 and 14 more`.
pub fn names<'a>(hosts: impl Iterator<Item = &'a str>) -> String {
    list(hosts.map(|name| Printable(name).to_string()), ", ")
}

pub fn list(mut items: impl Iterator<Item = String>, separator: &str) -> String {
    let first = Vec::from_iter(items.by_ref().take(NAMED)).join(separator);
    match items.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

impl Hosts {
    /// How the latest generation failed, once its hosts have all had their say.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref().map(|failure| &failure.cause)
    }

    /// Those of the latest generation come first, in rank order.
    pub fn statuses(&self) -> Vec<HostStatus> {
        let mut statuses = Vec::new();
        for (name, record) in self.table.records() {
            let host = record.client.and_then(|client| self.table.get(client));
            let (state, summary) = match host {
                Some(host) => self.describe(host, record),
                None => match &record.loss {
                    Some(loss) => (HostState::Lost, loss.clone()),
                    None if record.was_drained => (HostState::Left, "was drained".to_owned()),
                    None => (HostState::Left, "has left".to_owned()),
                },
            };
            let ranks = host
                .and_then(|host| host.part)
                .map(|it| self.slots.first_run(it.host_rank));
            statuses.push(HostStatus {
                name: name.to_string(),
                state,
                since: self.states.since(name, state),
                ranks: ranks.map_or(0..0, |it| it.start as usize..it.end as usize),
                failures: record.failures,
                summary,
            });
        }
        statuses.sort_by_key(|host| (host.ranks.is_empty(), host.ranks.start));
        statuses
    }

    /// Call it at each tick.
    pub fn note_states(&mut self, now: Time, date: SystemTime) {
        if self.states.is_due(now) {
            self.states.look(now, date, self.statuses());
        }
    }

    pub fn warm_hosts(&self) -> Vec<String> {
        let hosts = self
            .states
            .warm()
            .filter_map(|client| self.table.get(client));
        let mut names = Vec::from_iter(hosts.map(|host| host.name.to_string()));
        names.sort();
        names
    }

    fn describe(&self, host: &Host, record: &Record) -> (HostState, String) {
        let is_stopping = self.run().is_some_and(|run| run.stopping.is_some());
        let (state, words) = match &host.fitness {
            _ if host.is_dismissed => (HostState::Left, "is leaving"),
            _ if host.has_tasks() && is_stopping => (HostState::Active, "is ending its tasks"),
            _ if host.leaving.is_some() && host.part.is_some() => {
                (HostState::Draining, "is to leave when the tasks next stop")
            }
            _ if host.leaving.is_some() => (HostState::Draining, "only holds the coordinator"),
            _ if host.has_tasks() => (HostState::Active, "is running its tasks"),
            _ if host.part.is_some() => (HostState::Active, "has no tasks left"),
            Fitness::Unfit(reason) => return (HostState::Unfit, reason.clone()),
            Fitness::Unknown => (HostState::Waiting, "is getting ready"),
            _ if self.is_gathering() => (HostState::Waiting, "is ready"),
            _ if record.failures >= SUSPECT_FAILURES => (HostState::SetAside, "is set aside"),
            _ if self.slots.all().len() >= self.policy.max_hosts => {
                (HostState::Spare, "is a spare")
            }
            _ => (HostState::Spare, "is to enter when the tasks next stop"),
        };
        (state, words.to_owned())
    }

    /// Such as `the job takes 2 to 3, and has used 1 of 5 restarts`.
    pub fn summary(&self) -> String {
        let (min, max) = (self.policy.min_hosts, self.policy.max_hosts);
        let mut summary = format!("the job takes {min}");
        if max > min {
            summary += &format!(" to {max}");
        }
        match self.policy.max_restarts {
            0 => summary,
            u64::MAX => format!(
                "{summary}, and has had {}",
                counted(self.restarts as usize, "restart")
            ),
            most => {
                let most = counted(most as usize, "restart");
                format!("{summary}, and has used {} of {most}", self.restarts)
            }
        }
    }

    /// Which hosts the job has, and what has become of the others.
    pub(super) fn shortage(&self) -> String {
        let present = self.best_hosts();
        let mut text = format!(
            "it needs {}, and has {}",
            self.policy.min_hosts,
            present.len()
        );
        if !present.is_empty() {
            text += &format!(" ({})", self.names_of(&present));
        }
        if let Some(job) = self.missing_job(&present).filter(|_| !present.is_empty()) {
            text += &format!(", but none with the job {job}");
        }
        let mut absent = self.statuses();
        absent.retain(|host| host.state != HostState::Waiting);
        if !absent.is_empty() {
            let fate = |host: &HostStatus| {
                Printable(&format!("{} {}", host.name, host.summary)).to_string()
            };
            text += &format!("; {}", list(absent.iter().map(fate), "; "));
        }
        text
    }

    fn names_of(&self, clients: &[ClientId]) -> String {
        let hosts = clients.iter().filter_map(|client| self.table.get(*client));
        names(hosts.map(|host| &*host.name))
    }

    /// What keeps the next generation from starting, if that has lasted `at_least` so long.
    pub fn wait(&self, now: Time, mut at_least: Duration) -> Option<OpenWait> {
        // A status asks for every wait, and a progress line for the long ones.
        if self.run().is_some() && !at_least.is_zero() {
            at_least = at_least.max(USUAL_STOP);
        }
        let since = match &self.stage {
            Stage::Gathering(gathering) if at_least.is_zero() => gathering.since?,
            // Each host has said how long it backs off.
            Stage::Gathering(gathering) => gathering.since?.max(gathering.backs_off_until),
            Stage::Running(run) => run.stopping.as_ref()?.failed_at,
            Stage::Ended(_) => return None,
        };
        let age = now.checked_sub(since).filter(|age| *age >= at_least)?;
        Some(OpenWait::for_hosts(self.obstacle(now), age))
    }

    fn obstacle(&self, now: Time) -> String {
        if self.run().is_some() && self.is_standalone() {
            return "the job is waiting for its tasks to end".to_owned();
        }
        if self.run().is_some() {
            let awaited = self.names_of(&self.table.clients(Host::has_yet_to_stop));
            return format!("the job is waiting for the tasks on {awaited} to end");
        }
        let mut best = self.best_hosts();
        if self.are_too_few(&best) {
            return format!("the job is waiting for hosts: {}", self.shortage());
        }
        if matches!(&self.stage, Stage::Gathering(it) if now < it.backs_off_until) {
            return "the job backs off, since its last restart failed at once".to_owned();
        }
        if now < self.settled_at(best.len()) {
            let (hosts, settle) = (
                counted(best.len(), "host"),
                show_duration(self.policy.settle),
            );
            return format!("the job has {hosts}, and starts when no other has come for {settle}");
        }
        best.retain(|client| !self.has_answered(*client));
        if best.is_empty() {
            return "the job is waiting to be sure that a host is lost".to_owned();
        }
        format!(
            "the job is waiting for {} to get ready",
            self.names_of(&best)
        )
    }
}

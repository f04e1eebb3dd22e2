//! What the manual says of hosts, written as plainly as can be. It shares no code with the rules.
//!
//! Where the manual leaves a choice, the model checks that the rules' is allowed, and then adopts it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::step::{Duty, Ending, HEARTBEAT_TIMEOUT, HostView, Step, View};
use crate::protocol::hosts::{Offer, Policy};
use crate::sim::{Promise, ensure};
use crate::state::Time;

/// What a batch of runs must reach.
pub const CASES: [&str; 12] = [
    "a second job",
    "a suspect gives way",
    "a survivor keeps its place beside a senior spare",
    "a job keeps its only host",
    "a task's failure is laid on a dying host",
    "the cause changes while the tasks stop",
    "a failure after a notice is free",
    "a checkpoint changes the hosts",
    "a signal drains a host",
    "SIGTERM prevents a restart",
    "SIGTERM finds the job checkpointed",
    "too few hosts",
];

const RECONNECT_GRACE: Duration = Duration::from_millis(700);

#[derive(Clone, Copy, PartialEq)]
enum Health {
    Alive,
    Closed(Time),
    Silent(Time),
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Leaving {
    No,
    Drained,
    Signalled,
}

struct Host {
    offer: Offer,
    arrival: u64,
    is_fit: bool,
    has_answered: bool,
    health: Health,
    leaving: Leaving,
    /// It has a part in the generation, and whether it has stopped its tasks.
    part: Option<bool>,
}

impl Host {
    fn lost_at(&self) -> Time {
        match self.health {
            Health::Alive => Time::MAX,
            Health::Closed(at) => at + RECONNECT_GRACE,
            Health::Silent(at) => at + HEARTBEAT_TIMEOUT,
        }
    }

    fn has_job(&self, job: &str) -> bool {
        self.offer.jobs.iter().any(|(name, _)| name == job)
    }
}

#[derive(Default)]
struct Run {
    has_formed: bool,
    has_notice: bool,
    is_asked: bool,
    is_preempted: bool,
    failure: Option<Failure>,
}

struct Failure {
    at: Time,
    /// `None` after an abort.
    culprit: Option<String>,
    is_final: bool,
    is_aborted: bool,
    follows_notice: bool,
    /// What the latest order to stop has said.
    restarts: bool,
}

enum Stage {
    Gathering { short_since: Option<Time> },
    Running(Run),
    Ended,
}

pub struct Model {
    policy: Policy,
    pub now: Time,
    pub reached: BTreeSet<&'static str>,
    hosts: BTreeMap<String, Host>,
    failures: BTreeMap<String, u32>,
    exits: BTreeMap<String, u8>,
    stage: Stage,
    is_held: bool,
    /// The latest generation's hosts, in rank order.
    members: Vec<Offer>,
    generation: u64,
    restarts: u64,
    arrivals: u64,
    latest_arrival: Option<Time>,
    fenced_until: Time,
    pub is_checkpointed: bool,
    had_formed: bool,
}

impl Model {
    pub fn new(policy: Policy) -> Model {
        Model {
            policy,
            now: Time::ZERO,
            reached: BTreeSet::new(),
            hosts: BTreeMap::new(),
            failures: BTreeMap::new(),
            exits: BTreeMap::new(),
            stage: Stage::Gathering { short_since: None },
            is_held: false,
            members: Vec::new(),
            generation: 0,
            restarts: 0,
            arrivals: 0,
            latest_arrival: None,
            fenced_until: Time::ZERO,
            is_checkpointed: false,
            had_formed: true,
        }
    }

    fn reach_if(&mut self, is_reached: bool, case: &'static str) {
        assert!(CASES.contains(&case));
        self.reached.extend(is_reached.then_some(case));
    }

    pub fn is_over(&self) -> bool {
        self.is_held && matches!(self.stage, Stage::Ended)
    }

    fn run(&mut self) -> Option<&mut Run> {
        match &mut self.stage {
            Stage::Running(run) => Some(run),
            _ => None,
        }
    }

    fn names(&self, chosen: impl Fn(&Host) -> bool) -> Vec<String> {
        let hosts = self.hosts.iter().filter(|(_, host)| chosen(host));
        hosts.map(|(name, _)| name.clone()).collect()
    }

    /// Whether real hosts and tasks could do this now.
    pub fn allows(&self, step: &Step) -> bool {
        let alive = |name: &String| self.hosts.get(name).filter(|it| it.health == Health::Alive);
        let (run, is_stopping) = match &self.stage {
            Stage::Running(run) => (
                Some(run).filter(|it| it.failure.is_none()),
                run.failure.is_some(),
            ),
            _ => (None, false),
        };
        let whole = run.filter(|_| self.members.iter().all(|it| alive(&it.name).is_some()));
        match step {
            Step::Wait(_) | Step::Abort => true,
            Step::Come { offer, .. } => !self.hosts.contains_key(&offer.name),
            Step::Mend(name) => alive(name).is_some_and(|it| !it.is_fit && it.part.is_none()),
            Step::Kill(name) | Step::Silence(name) | Step::Drain(name) | Step::Sigterm(name) => {
                alive(name).is_some()
            }
            Step::Form => whole.is_some_and(|it| !it.has_formed),
            Step::Crash(name) => run.is_some() && alive(name).is_some_and(|it| it.part.is_some()),
            Step::Stopped(name) => {
                is_stopping && alive(name).is_some_and(|it| it.part == Some(false))
            }
            Step::End(Ending::Finish) => whole.is_some(),
            Step::End(Ending::Checkpoint) => whole.is_some_and(|it| it.has_formed && it.is_asked),
            Step::End(Ending::DieOfSigterm) => {
                whole.is_some_and(|it| !it.has_formed && it.has_notice)
            }
        }
    }

    /// `seen` is what the rules have made of the step.
    pub fn take(&mut self, step: &Step, seen: &View) {
        let now = self.now;
        match step {
            Step::Wait(time) => {
                self.now += *time;
                self.lose_hosts(seen);
            }
            Step::Come { offer, is_fit } => self.come(offer, *is_fit),
            Step::Mend(name) => self.host(name).is_fit = true,
            Step::Kill(name) => self.host(name).health = Health::Closed(now),
            Step::Silence(name) => self.host(name).health = Health::Silent(now),
            Step::Drain(name) => self.retire(name, Leaving::Drained),
            Step::Sigterm(name) if self.hosts[name].offer.holds_coordinator => self.preempt(),
            Step::Sigterm(name) => self.retire(name, Leaving::Signalled),
            Step::Abort => self.abort(),
            Step::Form => self.run().unwrap().has_formed = true,
            Step::Crash(name) => {
                let closed =
                    self.names(|it| it.part.is_some() && matches!(it.health, Health::Closed(_)));
                self.reach_if(
                    !closed.is_empty(),
                    "a task's failure is laid on a dying host",
                );
                match closed.is_empty() {
                    true => self.fail(Some(name.clone()), false),
                    false => self.fail(one_of(&closed, seen, &self.failures), true),
                }
            }
            Step::Stopped(name) => self.host(name).part = Some(true),
            Step::End(ending) => self.conclude(*ending),
        }
        self.finish_stopping();
        self.try_to_open(seen);
        self.ask_for_room();
    }

    fn host(&mut self, name: &str) -> &mut Host {
        self.hosts.get_mut(name).unwrap()
    }

    fn come(&mut self, offer: &Offer, is_fit: bool) {
        if let Stage::Ended = self.stage {
            self.reach_if(true, "a second job");
            self.stage = Stage::Gathering { short_since: None };
            (self.restarts, self.is_checkpointed) = (0, false);
            self.members.clear();
            self.failures.clear();
        }
        self.is_held |= offer.holds_coordinator;
        self.arrivals += 1;
        self.latest_arrival = Some(self.now);
        let host = Host {
            offer: offer.clone(),
            arrival: self.arrivals,
            is_fit,
            has_answered: true,
            health: Health::Alive,
            leaving: Leaving::No,
            part: None,
        };
        self.hosts.insert(offer.name.clone(), host);
    }

    fn lose_hosts(&mut self, seen: &View) {
        let now = self.now;
        let lost = self.names(|it| it.lost_at() <= now && it.part == Some(false));
        let dying = self.names(|it| it.health != Health::Alive && it.part == Some(false));
        let is_silent = |name: &String| matches!(self.hosts[name].health, Health::Silent(_));
        if lost.iter().any(is_silent) {
            self.fenced_until = now + HEARTBEAT_TIMEOUT / 10;
        }
        let failure = self.run().map(|run| run.failure.as_ref());
        match failure.map(|it| it.map(|it| (it.at, it.is_final || it.is_aborted))) {
            Some(None) if !lost.is_empty() => self.fail(one_of(&dying, seen, &self.failures), true),
            // The task that was blamed had only noticed a host that was gone already.
            Some(Some((failed_at, false))) => {
                let was_gone = |name: &&String| matches!(self.hosts[*name].health, Health::Silent(at) | Health::Closed(at) if at < failed_at);
                let earlier = Vec::from_iter(lost.iter().filter(was_gone).cloned());
                if !earlier.is_empty() {
                    self.reach_if(true, "the cause changes while the tasks stop");
                    let culprit = one_of(&earlier, seen, &self.failures);
                    let failure = self.run().unwrap().failure.as_mut().unwrap();
                    (failure.culprit, failure.is_final) = (culprit, true);
                }
            }
            _ => {}
        }
        self.hosts.retain(|_, host| host.lost_at() > now);
    }

    fn may_go_on(&self, run: &Run, failure: &Failure) -> bool {
        let is_free = failure.follows_notice && !run.is_preempted;
        !failure.is_aborted && (is_free || self.restarts < self.policy.max_restarts)
    }

    fn fail(&mut self, culprit: Option<String>, is_final: bool) {
        let Stage::Running(run) = &self.stage else {
            return;
        };
        let mut failure = Failure {
            at: self.now,
            is_aborted: culprit.is_none(),
            culprit,
            is_final,
            follows_notice: run.has_notice,
            restarts: false,
        };
        failure.restarts = self.may_go_on(run, &failure) && !run.is_preempted;
        self.run().unwrap().failure = Some(failure);
    }

    fn abort(&mut self) {
        match &mut self.stage {
            Stage::Running(Run {
                failure: Some(failure),
                ..
            }) => (failure.is_aborted, failure.restarts) = (true, false),
            Stage::Running(_) => self.fail(None, true),
            Stage::Gathering { .. } => self.end(1),
            Stage::Ended => {}
        }
    }

    fn give_notice(&mut self) {
        if let Some(run) = self.run().filter(|run| run.failure.is_none()) {
            (run.has_notice, run.is_asked) = (true, true);
        }
    }

    fn preempt(&mut self) {
        let status = self.policy.preempt_status;
        if let Some(run) = self.run() {
            run.is_preempted = true;
            return self.give_notice();
        }
        self.reach_if(self.is_checkpointed, "SIGTERM finds the job checkpointed");
        self.end(status.unwrap_or(u8::from(!self.is_checkpointed)));
    }

    fn retire(&mut self, name: &str, leaving: Leaving) {
        let host = self.host(name);
        if host.leaving >= leaving {
            return;
        }
        host.leaving = leaving;
        match (host.part, leaving) {
            (None, _) | (Some(true), Leaving::Signalled) => self.dismiss(name),
            (Some(_), Leaving::Signalled) => self.give_notice(),
            _ => {}
        }
    }

    fn dismiss(&mut self, name: &str) {
        let host = self.host(name);
        host.part = None;
        if !host.offer.holds_coordinator {
            let is_signalled = host.leaving == Leaving::Signalled;
            self.reach_if(is_signalled, "a signal drains a host");
            self.exit(
                name,
                self.policy
                    .preempt_status
                    .filter(|_| is_signalled)
                    .unwrap_or(0),
            );
        }
    }

    /// A host that is dying never hears, and stays until it is lost.
    fn exit(&mut self, name: &str, status: u8) {
        let host = self.host(name);
        (host.part, host.leaving) = (None, Leaving::Signalled);
        if host.health == Health::Alive {
            self.hosts.remove(name);
            self.exits.insert(name.to_owned(), status);
        }
    }

    fn end(&mut self, status: u8) {
        if let Stage::Running(run) = &self.stage {
            self.had_formed = run.has_formed;
        }
        self.stage = Stage::Ended;
        for name in self.names(|_| true) {
            self.exit(&name, status);
        }
    }

    fn gather(&mut self) {
        self.had_formed = self.run().unwrap().has_formed;
        self.stage = Stage::Gathering { short_since: None };
        for host in self.hosts.values_mut() {
            (host.part, host.has_answered) = (None, host.health == Health::Alive);
        }
        for name in self.names(|it| it.leaving != Leaving::No) {
            self.dismiss(&name);
        }
    }

    fn conclude(&mut self, ending: Ending) {
        let is_preempted = self.run().unwrap().is_preempted;
        // Tasks that had yet to join had done nothing since the checkpoint.
        let has_lost_work = ending == Ending::DieOfSigterm && !self.is_checkpointed;
        if is_preempted {
            self.end(
                self.policy
                    .preempt_status
                    .unwrap_or(u8::from(has_lost_work)),
            );
        } else if ending == Ending::Finish {
            self.end(0);
        } else {
            self.reach_if(
                ending == Ending::Checkpoint,
                "a checkpoint changes the hosts",
            );
            self.is_checkpointed = !has_lost_work;
            self.gather();
        }
    }

    fn finish_stopping(&mut self) {
        let Stage::Running(
            run @ Run {
                failure: Some(failure),
                ..
            },
        ) = &self.stage
        else {
            return;
        };
        if self.hosts.values().any(|it| it.part == Some(false)) {
            return;
        }
        let (may_go_on, is_preempted) = (self.may_go_on(run, failure), run.is_preempted);
        let (follows_notice, culprit) = (failure.follows_notice, failure.culprit.clone());
        self.is_checkpointed = false;
        if is_preempted && may_go_on && !follows_notice {
            self.reach_if(true, "SIGTERM prevents a restart");
            return self.end(self.policy.preempt_status.unwrap_or(1));
        }
        if is_preempted || !may_go_on {
            return self.end(1);
        }
        self.reach_if(follows_notice, "a failure after a notice is free");
        if !follows_notice {
            self.restarts += 1;
            *self.failures.entry(culprit.unwrap()).or_default() += 1;
        }
        self.gather();
    }

    fn is_candidate(host: &Host) -> bool {
        host.leaving == Leaving::No && (host.is_fit || !host.has_answered)
    }

    fn seniority(&self, name: &str) -> (usize, u64) {
        let host = &self.hosts[name];
        (host.offer.order.unwrap_or(usize::MAX), host.arrival)
    }

    /// Sound hosts before suspects, survivors before newcomers, and then by seniority. If that loses a job, those that bring the most jobs come first.
    fn choose(&self) -> Option<Vec<String>> {
        let mut ranking = self.names(Model::is_candidate);
        ranking.sort_by_key(|name| {
            let failures = self.failures.get(name).copied().unwrap_or(0);
            let is_new = self.members.iter().all(|it| it.name != *name);
            (failures.max(1), is_new, self.seniority(name))
        });
        let jobs = BTreeSet::from_iter(
            self.members
                .iter()
                .flat_map(|it| &it.jobs)
                .map(|(job, _)| job),
        );
        let jobs_of = |hosts: &[String]| {
            let is_there = |job: &&&String| hosts.iter().any(|it| self.hosts[it].has_job(job));
            jobs.iter().filter(is_there).count()
        };
        let size = ranking.len().min(self.policy.max_hosts);
        let mut chosen = ranking[..size].to_vec();
        if jobs_of(&chosen) < jobs.len() {
            chosen.clear();
            for _ in 0..size {
                let gain = |name: &&String| jobs_of(&[&chosen[..], &[name.to_string()]].concat());
                let next = ranking
                    .iter()
                    .rev()
                    .filter(|it| !chosen.contains(it))
                    .max_by_key(gain);
                chosen.push(next?.clone());
            }
        }
        (size >= self.policy.min_hosts && jobs_of(&chosen) == jobs.len()).then_some(chosen)
    }

    fn has_settled(&self, hosts: usize) -> bool {
        hosts >= self.policy.max_hosts
            || self
                .latest_arrival
                .is_none_or(|at| at + self.policy.settle <= self.now)
    }

    fn try_to_open(&mut self, seen: &View) {
        let chosen = self.choose();
        let Stage::Gathering { short_since } = &mut self.stage else {
            return;
        };
        if self.hosts.is_empty() && self.members.is_empty() {
            *short_since = None;
            return;
        }
        let Some(mut chosen) = chosen else {
            if *short_since.get_or_insert(self.now) + self.policy.connect_timeout <= self.now {
                self.reach_if(true, "too few hosts");
                self.end(1);
            }
            return;
        };
        let is_ready = |name: &String| match self.hosts[name].health {
            Health::Alive => true,
            Health::Closed(_) => false,
            Health::Silent(at) => {
                self.hosts[name].has_answered && self.now - at <= HEARTBEAT_TIMEOUT * 3 / 4
            }
        };
        if !self.has_settled(chosen.len())
            || self.now < self.fenced_until
            || !chosen.iter().all(is_ready)
        {
            return;
        }
        chosen.sort_by_key(|name| (self.seniority(name).0, name.len(), name.clone()));
        self.note_choice(&chosen);
        self.members = self.place(chosen, seen);
        for member in self.members.clone() {
            self.host(&member.name).part = Some(false);
        }
        self.is_checkpointed &= self.had_formed;
        self.generation += 1;
        self.latest_arrival = None;
        self.stage = Stage::Running(Run::default());
    }

    fn note_choice(&mut self, chosen: &[String]) {
        let is_member = |name: &String| self.members.iter().any(|it| it.name == *name);
        let left_out = self.names(|it| Model::is_candidate(it) && !chosen.contains(&it.offer.name));
        let is_senior = |spare: &String| {
            chosen
                .iter()
                .any(|it| is_member(it) && self.seniority(spare) < self.seniority(it))
        };
        let is_suspect = |name: &String| self.failures.get(name).is_some_and(|it| *it >= 2);
        let cases = [
            (left_out.iter().any(is_suspect), "a suspect gives way"),
            (
                left_out.iter().any(is_senior),
                "a survivor keeps its place beside a senior spare",
            ),
            (
                chosen.iter().any(is_suspect) && !left_out.iter().all(is_suspect),
                "a job keeps its only host",
            ),
        ];
        cases
            .into_iter()
            .for_each(|(is_reached, case)| self.reach_if(is_reached, case));
    }

    /// The first generation is in the launcher's order, and else by name. Later, survivors keep their order.
    fn place(&self, chosen: Vec<String>, seen: &View) -> Vec<Offer> {
        let survivors = |order: &[String]| {
            let is_survivor = |name: &&String| {
                chosen.contains(name) && self.members.iter().any(|it| it.name == **name)
            };
            Vec::from_iter(order.iter().filter(is_survivor).cloned())
        };
        let before = Vec::from_iter(self.members.iter().map(|it| it.name.clone()));
        let is_allowed = !before.is_empty()
            && BTreeSet::from_iter(&seen.members) == BTreeSet::from_iter(&chosen)
            && survivors(&seen.members) == survivors(&before);
        let order = if is_allowed { &seen.members } else { &chosen };
        order
            .iter()
            .map(|name| self.hosts[name].offer.clone())
            .collect()
    }

    /// A formed generation is asked to checkpoint for a drained host, or for newcomers that there is room for.
    fn ask_for_room(&mut self) {
        let has_drained = self
            .hosts
            .values()
            .any(|it| it.part.is_some() && it.leaving != Leaving::No);
        let newcomers = self
            .names(|it| it.part.is_none() && Model::is_candidate(it))
            .len();
        let size = self.policy.max_hosts.min(self.members.len() + newcomers);
        let may_grow = size > self.members.len() && self.has_settled(size);
        if let Some(run) = self
            .run()
            .filter(|run| run.has_formed && run.failure.is_none())
        {
            run.is_asked |= has_drained || may_grow;
        }
    }

    /// Each job's tasks are numbered in the hosts' order, and the jobs follow each other by name.
    fn tasks_of(&self, name: &str) -> Vec<(String, usize)> {
        let mut all = Vec::new();
        for (place, member) in self.members.iter().enumerate() {
            for (job, tasks) in &member.jobs {
                all.extend(std::iter::repeat_n((job, place), *tasks));
            }
        }
        all.sort();
        let own = (0..all.len()).filter(|rank| self.members[all[*rank].1].name == name);
        let index = |rank: usize| all[..rank].iter().filter(|it| it.0 == all[rank].0).count();
        own.map(|rank| (format!("{}:{}", all[rank].0, index(rank)), rank))
            .collect()
    }

    pub fn view(&self) -> View {
        let run = match &self.stage {
            Stage::Running(run) => Some(run),
            _ => None,
        };
        let mut view = View {
            exits: self.exits.clone(),
            ..View::default()
        };
        for (name, host) in self
            .hosts
            .iter()
            .filter(|(_, it)| it.health == Health::Alive)
        {
            let duty = match run.filter(|_| host.part.is_some()) {
                None => Duty::Wait,
                Some(Run {
                    failure: Some(failure),
                    ..
                }) => Duty::Stop {
                    restarts: failure.restarts,
                },
                Some(run) => {
                    view.is_asked = run.has_formed && run.is_asked;
                    Duty::Run {
                        generation: self.generation,
                        restarts: self.restarts,
                        tasks: self.tasks_of(name),
                        has_notice: run.has_notice,
                    }
                }
            };
            let failures = self.failures.get(name).copied().unwrap_or(0);
            view.hosts.insert(name.clone(), HostView { duty, failures });
        }
        if let Some(run) = run {
            view.members = self.members.iter().map(|it| it.name.clone()).collect();
            view.culprit = run.failure.as_ref().and_then(|it| it.culprit.clone());
        }
        view
    }
}

/// Any of several dying hosts may be named.
fn one_of(hosts: &[String], seen: &View, failures: &BTreeMap<String, u32>) -> Option<String> {
    ensure!(Promise::Hosts, !hosts.is_empty(), "nobody could be blamed");
    let named = seen.culprit.clone().filter(|it| hosts.contains(it));
    // If the generation has stopped in the same step, only the counts show which it was.
    let has_risen = |name: &&String| seen.blamed.get(*name) > failures.get(*name).or(Some(&0));
    named.or(hosts.iter().find(has_risen).or(hosts.first()).cloned())
}

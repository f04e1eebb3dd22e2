//! Between two generations: the roll call, choosing hosts, and opening the next.

use std::collections::HashSet;

use super::describe::names;
use super::placement::{Slot, Slots, name_order, place};
use super::stage::{Gathering, Run, Stage};
use super::table::{Fitness, Host, Part, Progress, SUSPECT_FAILURES};
use super::{Context, Decision, Hosts};
use crate::error::error;
use crate::limits::heartbeat_interval;
use crate::protocol::hosts::Order;
use crate::state::call::{ClientId, Time};
use crate::text::{counted, quoted, show_duration};

impl Hosts {
    /// Calls the roll for another generation. Even a spare answers again, since it may have waited for hours.
    pub(super) fn gather(&mut self, now: Time) {
        self.roll_call += 1;
        self.needs_review = true;
        self.stage = Stage::Gathering(Gathering {
            since: Some(now),
            ..Gathering::default()
        });
        for client in self.table.clients(|host| !host.is_dismissed) {
            let Ok(host) = self.table.enlisted(client) else {
                continue;
            };
            host.fitness = Fitness::Unknown;
            let had_part = host.part.take().is_some();
            if host.leaving.is_some() {
                self.dismiss(client);
                continue;
            }
            let wait = Order::Wait {
                roll_call: self.roll_call,
                failure: self.failure.clone().filter(|_| had_part),
                note: None,
            };
            self.order(client, wait);
        }
    }

    pub(super) fn take_fitness(&mut self, client: ClientId, fitness: Fitness) {
        let Ok(host) = self.table.enlisted(client) else {
            return;
        };
        if host.part.is_some() {
            return;
        }
        let before = std::mem::replace(&mut host.fitness, fitness.clone());
        match (before, fitness) {
            (Fitness::Unfit(_), Fitness::Ready { .. }) => self.note(client, "is fit again"),
            (Fitness::Unfit(_), _) => {}
            (_, Fitness::Unfit(reason)) => self.note(client, &format!("is left out: it {reason}")),
            _ => {}
        }
    }

    /// Zero for a host that has not been the root cause often enough to be set aside.
    pub(super) fn suspicion(&self, host: &Host) -> u32 {
        (self.table.failures_of(&host.name)).saturating_sub(SUSPECT_FAILURES - 1)
    }

    /// The hosts that the next generation would have, the most wanted first.
    pub(super) fn best_hosts(&self) -> Vec<ClientId> {
        let earlier: HashSet<&str> = self.slots.all().iter().map(|slot| &*slot.name).collect();
        let mut ranking = Vec::from_iter(self.table.iter().filter(|(_, host)| host.is_candidate()));
        ranking.sort_by_cached_key(|(_, host)| {
            (
                self.suspicion(host),
                !earlier.contains(&*host.name),
                host.seniority,
            )
        });
        let most = self.policy.max_hosts;
        let mut best = Vec::from_iter(ranking.iter().take(most).map(|(client, _)| *client));
        if self.missing_job(&best).is_none() {
            return best;
        }
        // Each job of the last generation keeps a host, however many others there are.
        best.clear();
        let mut missing = self.slots.layout().jobs().to_vec();
        while best.len() < most && !ranking.is_empty() {
            let lacks = |host: &Host| {
                missing
                    .iter()
                    .filter(|job| !host.has_job(&job.name))
                    .count()
            };
            let places = 0..if missing.is_empty() { 1 } else { ranking.len() };
            let place = places
                .min_by_key(|place| lacks(ranking[*place].1))
                .unwrap_or(0);
            let (client, host) = ranking.remove(place);
            missing.retain(|job| !host.has_job(&job.name));
            best.push(client);
        }
        best
    }

    /// A job of the last generation that none of these hosts has.
    pub(super) fn missing_job(&self, hosts: &[ClientId]) -> Option<&str> {
        let mut jobs = self.slots.layout().jobs().iter().map(|job| &*job.name);
        jobs.find(|job| {
            !hosts
                .iter()
                .filter_map(|it| self.table.get(*it))
                .any(|it| it.has_job(job))
        })
    }

    pub(super) fn are_too_few(&self, hosts: &[ClientId]) -> bool {
        hosts.len() < self.policy.min_hosts || self.missing_job(hosts).is_some()
    }

    pub(super) fn has_answered(&self, client: ClientId) -> bool {
        let host = self.table.get(client);
        host.is_some_and(|host| host.fitness != Fitness::Unknown)
    }

    /// When a job of so many hosts has waited long enough for more.
    pub(super) fn settled_at(&self, hosts: usize) -> Time {
        match self.latest_arrival {
            Some(at) if hosts < self.policy.max_hosts => at.saturating_add(self.policy.settle),
            _ => Time::ZERO,
        }
    }

    pub(super) fn review_gathering(&mut self, context: Context<'_>) {
        let best = self.best_hosts();
        let Stage::Gathering(gathering) = &mut self.stage else {
            return;
        };
        if self.table.is_empty() && self.slots.all().is_empty() {
            // Nothing has run, and nobody waits.
            *gathering = Gathering::default();
            return;
        }
        gathering.since.get_or_insert(context.now);
        if self.are_too_few(&best) {
            return self.wait_for_hosts(context.now);
        }
        let due = self.settled_at(best.len()).max(self.fences.end());
        if context.now < due {
            return self.review_at(due);
        }
        // One whose connection has ended has probably died, and would fail the generation at once.
        let is_ready = |client| self.has_answered(client) && context.sessions.is_connected(client);
        if !best.iter().copied().all(is_ready) {
            return;
        }
        // So has one that has fallen silent since it answered, as when a whole rack is cut off.
        let interval = heartbeat_interval(self.heartbeat_timeout);
        let mut sessions = best.iter().filter_map(|it| context.sessions.get(*it));
        if sessions.any(|it| context.now.saturating_sub(it.last_heard()) > 3 * interval) {
            return self.review_at(context.now + interval / 4);
        }
        if let Some(job) = self.mistyped_job(&best) {
            let cause = error!(
                InvalidArgument,
                "the job {job} is to be recoverable, but no host has tasks of that name"
            );
            return self.fail_between_generations(cause.into_root(None, false), None);
        }
        self.open(context, best);
    }

    /// A recoverable job that a first generation lacks, although it has room for no further host.
    fn mistyped_job(&self, chosen: &[ClientId]) -> Option<String> {
        if self.generation > 0 || chosen.len() < self.policy.max_hosts {
            return None;
        }
        let is_offered = |job: &str| self.table.iter().any(|(_, host)| host.has_job(job));
        let job = self.recoverable.iter().find(|job| !is_offered(job))?;
        Some(quoted(job))
    }

    /// The job has too few hosts.
    fn wait_for_hosts(&mut self, now: Time) {
        let timeout = self.policy.connect_timeout;
        let shown = show_duration(timeout);
        let best = self.best_hosts();
        let needed = match self.missing_job(&best) {
            Some(job) if best.len() >= self.policy.min_hosts => format!("hosts with the job {job}"),
            _ => counted(self.policy.min_hosts, "host"),
        };
        let Stage::Gathering(gathering) = &mut self.stage else {
            return;
        };
        let is_news = gathering.short_since.is_none();
        let deadline = gathering
            .short_since
            .get_or_insert(now)
            .saturating_add(timeout);
        if now >= deadline {
            let cause = error!(
                DeadlineExceeded,
                "the job had too few hosts for {shown}: {}",
                self.shortage()
            );
            return self.fail_between_generations(cause.into_root(None, false), None);
        }
        if is_news {
            let note = format!("the job needs {needed}, and waits for up to {shown}");
            gathering.note = Some(note.clone());
            for client in self.table.clients(|host| !host.is_dismissed) {
                self.order(client, self.wait_order(Some(note.clone())));
            }
        }
        self.review_at(deadline);
    }

    fn open(&mut self, context: Context<'_>, mut chosen: Vec<ClientId>) {
        // Not by arrival, so that a host has the same ranks each time, and finds its shards on its own disk.
        let order = |host: &Host| (host.seniority.0, name_order(&host.name), host.name.clone());
        chosen.sort_by_cached_key(|client| self.table.get(*client).map(order));
        let slot = |client| {
            let host = self.table.get(client)?;
            Some(Slot {
                client,
                name: host.name.clone(),
                jobs: host.jobs.clone(),
            })
        };
        let slots = place(
            self.slots.all(),
            chosen.into_iter().filter_map(slot).collect(),
        );
        let slots =
            Slots::new(slots).expect("the table has checked each job, and the number of tasks");
        let earlier = std::mem::replace(&mut self.slots, slots);
        let (earlier, slots) = (earlier.all(), self.slots.all());
        let shape = |slot: &Slot| (slot.name.clone(), slot.jobs.clone());
        let is_placed_as_before = earlier.iter().map(shape).eq(slots.iter().map(shape));
        self.unsaved.slots = true;
        self.processes.clear();
        // Tasks without agents never form a generation, so nothing says when their work begins.
        self.is_checkpointed &= self.has_formed(context);
        // Tasks may have formed more than one generation by themselves.
        self.generation = self.generation.max(context.membership.generation()) + 1;
        self.failure = None;
        self.latest_arrival = None;
        self.decisions.push(Decision::Open {
            generation: self.generation,
            layout: self.slots.layout().clone(),
            is_placed_as_before,
        });
        self.note_start();

        let mut first = None;
        for (host_rank, slot) in self.slots.all().iter().enumerate() {
            let Ok(host) = self.table.enlisted(slot.client) else {
                continue;
            };
            let progress = Progress::Running;
            host.part = Some(Part {
                host_rank,
                progress,
            });
            if let Fitness::Ready { port } = host.fitness {
                // The coordinator's own host cannot tell from its connection where the others reach it.
                if let Some(ip) = self.own_ip.filter(|_| host.ip.is_loopback()) {
                    host.ip = ip;
                }
                first.get_or_insert((host.ip, port));
            }
        }
        let Some((first_ip, first_port)) = first else {
            unreachable!("a generation has at least one host, and all are ready");
        };
        self.stage = Stage::Running(Box::new(Run::new(context.now, first_ip, first_port)));
        self.order_members_to_run(context);
        self.tell_those_left_out(earlier);
    }

    fn note_start(&mut self) {
        if self.is_standalone() {
            return;
        }
        let layout = self.slots.layout().clone();
        self.note_of_job(format!(
            "generation {} starts {} on {}",
            self.generation,
            counted(layout.size() as usize, "task"),
            names(self.slots.all().iter().map(|slot| &*slot.name))
        ));
        for job in self.recoverable.clone() {
            if layout.job(&job).is_err() {
                self.note_of_job(format!(
                    "the job {} is to be recoverable, but the cluster is {layout}",
                    quoted(&job)
                ));
            }
        }
    }

    fn tell_those_left_out(&mut self, earlier: &[Slot]) {
        let earlier: HashSet<&str> = earlier.iter().map(|slot| &*slot.name).collect();
        for client in (self.table).clients(|host| host.part.is_none() && host.is_candidate()) {
            let Some(host) = self.table.get(client) else {
                continue;
            };
            let failures = self.table.failures_of(&host.name);
            let mut note = self.why_a_newcomer_waits();
            if failures >= SUSPECT_FAILURES {
                let words = format!("is set aside, having been the root cause {failures} times");
                note = format!("this host {words}");
                if earlier.contains(&*host.name) {
                    self.note(client, &words);
                }
            }
            self.order(client, self.wait_order(Some(note)));
        }
    }

    pub(super) fn why_a_newcomer_waits(&self) -> String {
        let hosts = counted(self.slots.all().len(), "host");
        if self.slots.all().len() >= self.policy.max_hosts {
            return format!("the job has its {hosts}, so this one waits as a spare");
        }
        format!("the job is running on {hosts}, and takes this one in when its tasks next stop")
    }
}

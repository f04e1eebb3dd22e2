//! When a host prepares its standbys: once its tasks are under way, or while it waits as a spare.

use std::net::Ipv4Addr;
use std::time::Duration;

use super::Supervisor;
use crate::TaskId;
use crate::hosts::{Demand, Order, Placement, Report, TaskOrder};
use crate::launcher::process::Plan;
use crate::launcher::warm::Sharing;

const INTERVAL: Duration = Duration::from_secs(1);
/// How long tasks must have been joined, or a host must have waited.
const UNDER_WAY: Duration = Duration::from_secs(2);
/// The same for tasks that may never join.
const UNDER_WAY_UNJOINED: Duration = Duration::from_secs(60);
/// A coordinator does not save which hosts are warm.
const REPORT_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Warming {
    next_review: Duration,
    sharing: Option<Sharing>,
    /// Since when the tasks have been joined, or else since when the host has had none.
    joined_since: Option<Duration>,
    waits_since: Option<Duration>,
    /// When the coordinator was last told that the host is warm, unless it has been told otherwise since.
    reported_at: Option<Duration>,
}

impl Warming {
    pub fn note_order(&mut self, now: Duration, order: &Order) {
        let has_joined =
            matches!(order, Order::RunTasks { tasks, .. } if tasks.iter().all(|it| it.has_joined));
        self.joined_since = has_joined.then(|| self.joined_since.unwrap_or(now));
        self.waits_since =
            matches!(order, Order::Wait { .. }).then(|| self.waits_since.unwrap_or(now));
    }
}

impl Supervisor {
    pub(super) fn keep_warm(&mut self, now: Duration) {
        let Some(standbys) = &mut self.setup.standbys else {
            return;
        };
        if now >= self.warming.next_review {
            self.warming.next_review = now + INTERVAL;
            standbys.review(now, &mut self.setup.spawner);
            self.prepare_standbys(now);
        }
        let is_warm = self
            .setup
            .standbys
            .as_ref()
            .is_some_and(|it| it.are_ready());
        let is_news = match self.warming.reported_at {
            Some(at) => !is_warm || now >= at + REPORT_INTERVAL,
            None => is_warm,
        };
        if is_news {
            self.warming.reported_at = is_warm.then_some(now);
            self.connection.report(Report::Warm { is_warm });
        }
    }

    fn prepare_standbys(&mut self, now: Duration) {
        let plans = match self
            .warming
            .waits_since
            .is_some_and(|since| now >= since + UNDER_WAY)
        {
            true => self.plans_of_spare(),
            false => self.plans_of_tasks(now),
        };
        if let Some(standbys) = &mut self.setup.standbys {
            for (local_rank, plan) in plans {
                standbys.prepare(now, local_rank, plan, &mut self.setup.spawner);
            }
        }
    }

    fn sharing(&mut self) -> &Sharing {
        let start = || Sharing::start(self.connection.host.clone());
        self.warming.sharing.get_or_insert_with(start)
    }

    fn plans_of_tasks(&mut self, now: Duration) -> Vec<(usize, Plan)> {
        let tasks = self.tasks.as_ref().filter(|it| it.are_undisturbed());
        let Some((tasks, standbys)) = tasks.zip(self.setup.standbys.as_ref()) else {
            return Vec::new();
        };
        let have_joined = self
            .warming
            .joined_since
            .is_some_and(|since| now >= since + UNDER_WAY);
        let plan = |local_rank| {
            let worker = tasks.worker(local_rank).filter(|it| it.pid().is_some())?;
            let is_due = have_joined || standbys.age_of_task(now, local_rank) >= UNDER_WAY_UNJOINED;
            is_due.then(|| {
                (
                    local_rank,
                    tasks.plan(local_rank, &worker.order, &self.setup.spawner),
                )
            })
        };
        let plans = Vec::from_iter((0..self.setup.enlister.offer.tasks).filter_map(plan));
        if tasks.is_first_host() && !plans.is_empty() && !self.setup.is_standalone {
            let notes = standbys.own_notes();
            self.sharing().publish(&notes);
        }
        plans
    }

    /// A spare cannot know its ranks. If an import reads one, the task starts cold.
    fn plans_of_spare(&mut self) -> Vec<(usize, Plan)> {
        let fetched = self.sharing().fetch();
        if !self
            .setup
            .standbys
            .as_mut()
            .is_some_and(|it| it.borrow_notes(fetched))
        {
            return Vec::new();
        }
        let offer = &self.setup.enlister.offer;
        let placement = Placement {
            generation: 0,
            restarts: 0,
            host_rank: 0,
            hosts: self.policy().max_hosts,
            first_rank: 0,
            world_size: offer.tasks.saturating_mul(self.policy().max_hosts),
            first_ip: Ipv4Addr::LOCALHOST.into(),
            first_port: 0,
            role: None,
        };
        let tasks = self.new_tasks(placement, &offer.jobs, offer.tasks, None);
        let plan = |rank| {
            let order = TaskOrder {
                task: TaskId::new("worker", rank),
                rank,
                replacements: 0,
                restarts: 0,
                replaced_after: None,
                has_joined: false,
                demand: Demand::Run,
            };
            (rank, tasks.plan(rank, &order, &self.setup.spawner))
        };
        (0..offer.tasks).map(plan).collect()
    }

    /// Call it when a task's process has failed, or its generation has.
    pub(super) fn distrust_warm_start(&mut self, now: Duration, local_rank: usize) {
        if let Some(standbys) = &mut self.setup.standbys {
            standbys.note_failure(now, local_rank, &mut self.setup.spawner);
        }
    }

    pub(super) fn end_standbys(&mut self) {
        self.warming = Warming::default();
        if let Some(standbys) = &mut self.setup.standbys {
            standbys.end(&mut self.setup.spawner);
        }
    }
}

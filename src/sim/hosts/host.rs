//! One `coordinator run`: it carries out orders, reports on its tasks, and keeps to its lease.

use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;
use std::time::Duration;

use rand::RngExt;

use super::client::Client;
use super::task::{Exit, Task};
use super::{Surroundings, TURN};
use crate::cluster::task::TaskId;
use crate::error::Code;
use crate::protocol::hosts::{
    Admission, Demand, ExitKind, Notice, Offer, Order, Placement, Policy, Report, TaskOrder,
};
use crate::protocol::{Request, decode};
use crate::sim::ms;
use crate::sim::workload::{one_in, pick};
use crate::state::Time;

const ORDERS: u32 = 0;
const REPORTS: u32 = 1;
/// In milliseconds. The longer one outlasts the wait before a restart.
const KILL_GRACES: [u64; 3] = [400, 400, 4000];
const TIME_TO_EXIT: Duration = Duration::from_millis(300);
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Its tasks in one generation.
#[derive(Default)]
struct Tasks {
    generation: u64,
    running: Vec<Task>,
    /// By rank, the number of the latest process that was ordered.
    ordered: BTreeMap<usize, u64>,
    grace_end: Option<Time>,
    has_overrun: bool,
    /// By rank, when a task gets SIGTERM in place of a notice.
    preempt_at: BTreeMap<usize, Time>,
    kill_at: Option<Time>,
    were_paused: bool,
    is_idle: bool,
    must_report_stop: bool,
}

pub struct Host {
    machine: usize,
    offer: Offer,
    pub client: Client,
    /// Set once it has enlisted.
    policy: Option<Policy>,
    has_had_lease: bool,
    retry_at: Option<Time>,
    reports: VecDeque<Report>,
    roll_call: u64,
    answer_at: Option<Time>,
    /// That of its latest order to run or to stop.
    generation: u64,
    tasks: Option<Tasks>,
    got_signal: bool,
    pub has_exited: bool,
    /// Until then, only its tasks and its reaper run.
    pub stopped_until: Time,
    pub unfit_until: Time,
}

impl Host {
    pub fn start(around: &mut Surroundings, machine: usize, offer: Offer) -> Host {
        let mut client = Client::connect(around, machine, None);
        client.lease.take_ticket();
        let mut host = Host {
            machine,
            offer,
            client,
            policy: None,
            has_had_lease: false,
            retry_at: None,
            reports: VecDeque::new(),
            roll_call: 0,
            answer_at: None,
            generation: 0,
            tasks: None,
            got_signal: false,
            has_exited: false,
            stopped_until: Time::ZERO,
            unfit_until: Time::ZERO,
        };
        host.enlist(around);
        host
    }

    fn enlist(&mut self, around: &mut Surroundings) {
        let ip = Ipv4Addr::new(127, 0, 0, self.machine as u8 + 1).into();
        let offer = self.offer.clone();
        self.client.call(around, ORDERS, Request::enlist(offer, ip));
    }

    fn running(&mut self) -> &mut [Task] {
        self.tasks
            .as_mut()
            .map_or(&mut [], |tasks| &mut tasks.running)
    }

    pub fn cut_connections(&mut self, around: &mut Surroundings) {
        self.client.cut(around);
        for client in self
            .running()
            .iter_mut()
            .filter_map(|task| task.client.as_mut())
        {
            client.cut(around);
        }
    }

    pub fn crash_a_task(&mut self, around: &mut Surroundings) {
        let Some(task) = self.running().last_mut() else {
            return;
        };
        // Nothing notices a hang before a process joins, or after it has shut down.
        if around.program.is_recoverable && task.is_at_work && one_in(&mut around.random, 2) {
            task.is_hung = true;
        } else {
            task.kill(around, Exit::Failed);
        }
    }

    /// SIGTERM or Ctrl-C. A host that has yet to get in gives up.
    pub fn signal(&mut self, around: &mut Surroundings, report: Report) {
        self.got_signal = true;
        self.reports.push_back(report);
        if self.policy.is_none() {
            self.leave(around);
        }
    }

    pub fn kill(&mut self, around: &mut Surroundings) {
        self.kill_tasks(around);
        // The reaper may be killed too.
        if one_in(&mut around.random, 2) {
            self.client.confirm_end(around, self.machine);
        }
        std::mem::take(&mut self.client).close(around);
        self.has_exited = true;
    }

    fn leave(&mut self, around: &mut Surroundings) {
        self.kill_tasks(around);
        std::mem::take(&mut self.client).say_goodbye(around);
        self.has_exited = true;
    }

    fn kill_tasks(&mut self, around: &mut Surroundings) {
        for mut task in self.tasks.take().unwrap_or_default().running {
            task.kill(around, Exit::Failed);
        }
    }

    fn has_lease(&self, now: Time) -> bool {
        self.offer.holds_coordinator || !self.client.life_left(now).is_zero()
    }

    pub fn act(&mut self, around: &mut Surroundings) {
        let has_lapsed = self.has_had_lease && !self.has_lease(around.now);
        let is_cut_off = has_lapsed && !around.has_disk;
        if is_cut_off {
            self.kill_tasks(around);
        } else if has_lapsed {
            self.keep_tasks_paused();
        } else {
            self.run_tasks(around);
        }
        if around.now < self.stopped_until {
            return;
        }
        if !is_cut_off {
            self.take_replies(around);
        }
        if self.has_exited {
            return;
        }
        if is_cut_off || self.client.failure.is_some() {
            return self.lose_touch(around);
        }
        if self.retry_at.take_if(|at| *at <= around.now).is_some() {
            self.enlist(around);
        }
        self.has_had_lease |= self.policy.is_some() && self.has_lease(around.now);
        if !self.has_had_lease {
            return;
        }
        self.answer_roll_call(around);
        self.keep_deadlines(around);
        if self.client.is_free(ORDERS) {
            self.client.call(around, ORDERS, Request::NextOrder);
        }
        if self.client.is_free(REPORTS)
            && let Some(report) = self.reports.pop_front()
        {
            self.client
                .call(around, REPORTS, Request::HostReport { report });
        }
    }

    /// The coordinator may only be away, so the tasks wait for the lease to be renewed, and so does their grace.
    fn keep_tasks_paused(&mut self) {
        if let Some(tasks) = &mut self.tasks {
            tasks.were_paused = true;
            tasks.grace_end = tasks.grace_end.map(|end| end + TURN);
        }
    }

    fn lose_touch(&mut self, around: &mut Surroundings) {
        self.leave(around);
        if !self.got_signal && !around.checker.has_job_ended() {
            around.checker.reach("a host that is cut off comes again");
            *self = Host::start(around, self.machine, self.offer.clone());
        }
    }

    fn take_replies(&mut self, around: &mut Surroundings) {
        while !self.has_exited
            && let Some((request, outcome)) = self.client.poll(around)
        {
            match (request, outcome) {
                (_, Err(error)) if error.code() == Code::AlreadyExists => {
                    around.checker.reach("a host waits for its name");
                    self.retry_at = Some(around.now + ms(250));
                }
                (request, Err(error)) => {
                    around.checker.host_refused(&request, &error);
                    self.client.failure = Some(error);
                }
                (Request::Enlist { .. } | Request::EnlistJobs { .. }, Ok(answer)) => {
                    let admission: Admission = decode(answer.payload().next().unwrap()).unwrap();
                    self.policy = Some(admission.policy);
                    around.checker.host_enlisted(self.machine, around.now);
                }
                (Request::NextOrder, Ok(answer)) => {
                    let order = decode(answer.payload().next().unwrap()).unwrap();
                    around
                        .checker
                        .host_ordered(around.now, self.machine, self.generation, &order);
                    self.obey(around, order);
                }
                _ => {}
            }
        }
    }

    fn obey(&mut self, around: &mut Surroundings, order: Order) {
        let now = around.now;
        match order {
            Order::Wait { roll_call, .. } => {
                if std::mem::replace(&mut self.roll_call, roll_call) != roll_call {
                    self.answer_at = Some(now + ms(around.random.random_range(0..150)));
                }
            }
            Order::Run { placement, notice } => {
                let order = |rank| TaskOrder {
                    task: TaskId::new("worker", rank),
                    rank,
                    replacements: 0,
                    restarts: placement.restarts,
                    replaced_after: None,
                    has_joined: false,
                    demand: match notice {
                        Some(Notice::BySignal) => Demand::PreemptSoon,
                        _ => Demand::Run,
                    },
                };
                let ranks = placement.first_rank..placement.first_rank + self.offer.tasks;
                self.run(
                    around,
                    &placement,
                    ranks.map(order).collect(),
                    notice.is_some(),
                );
            }
            Order::RunTasks {
                placement,
                tasks,
                has_notice,
                ..
            } => self.run(around, &placement, tasks, has_notice),
            Order::Stop { generation, .. } => {
                self.generation = generation;
                match self
                    .tasks
                    .as_mut()
                    .filter(|tasks| tasks.generation == generation)
                {
                    Some(tasks) => {
                        tasks.must_report_stop = true;
                        let grace = ms(pick(&mut around.random, &KILL_GRACES));
                        tasks.kill_at.get_or_insert(now + grace);
                    }
                    None => self.reports.push_back(self.stopped(generation)),
                }
            }
            Order::Exit { .. } => self.leave(around),
        }
    }

    fn stopped(&self, generation: u64) -> Report {
        let output = vec![self.offer.name.clone()];
        Report::Stopped { generation, output }
    }

    fn run(
        &mut self,
        around: &mut Surroundings,
        placement: &Placement,
        orders: Vec<TaskOrder>,
        has_notice: bool,
    ) {
        let generation = placement.generation;
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.answer_at = None;
            self.kill_tasks(around);
            self.tasks = Some(Tasks {
                generation,
                ..Tasks::default()
            });
        }
        let (Some(tasks), Some(policy)) = (&mut self.tasks, &self.policy) else {
            return;
        };
        let is_new_notice = has_notice && tasks.grace_end.is_none();
        if is_new_notice {
            tasks.grace_end = Some(around.now + policy.preempt_grace);
        }
        for TaskOrder {
            rank,
            replacements,
            demand,
            ..
        } in orders
        {
            if tasks.ordered.insert(rank, replacements) != Some(replacements)
                && demand != Demand::Nothing
            {
                tasks.running.push(Task::start(
                    around,
                    self.machine,
                    (rank, replacements),
                    placement,
                ));
                tasks.is_idle = false;
            }
            match demand {
                Demand::Preempt if is_new_notice => _ = tasks.preempt_at.insert(rank, around.now),
                Demand::PreemptSoon if is_new_notice => {
                    _ = tasks.preempt_at.insert(rank, around.now + TIME_TO_EXIT)
                }
                Demand::End => (tasks.running.iter_mut().filter(|it| it.rank == rank))
                    .for_each(|it| it.terminate(around)),
                _ => {}
            }
        }
    }

    fn answer_roll_call(&mut self, around: &mut Surroundings) {
        if self.answer_at.take_if(|at| *at <= around.now).is_none() {
            return;
        }
        let roll_call = self.roll_call;
        if around.now < self.unfit_until {
            around.checker.reach("a failed check");
            self.answer_at = Some(around.now + RECHECK_INTERVAL);
            let reason = "failed its check".into();
            self.reports.push_back(Report::Unfit { roll_call, reason });
        } else {
            self.reports.push_back(Report::Ready { roll_call, port: 1 });
        }
    }

    fn run_tasks(&mut self, around: &mut Surroundings) {
        let Some(tasks) = &mut self.tasks else { return };
        let generation = tasks.generation;
        let has_status = self
            .policy
            .as_ref()
            .is_some_and(|it| it.preempt_status.is_some());
        tasks.running.retain_mut(|task| {
            let Some(exit) = task.act(around) else {
                return true;
            };
            around.checker.task_exited(generation, task.rank, exit);
            if tasks.were_paused && exit == Exit::Finished {
                around.checker.reach("tasks that were paused finish");
            }
            let was_preempted = tasks
                .preempt_at
                .get(&task.rank)
                .is_some_and(|at| *at <= around.now);
            let kind = match exit {
                Exit::Checkpointed if has_status => ExitKind::Preempted,
                Exit::Terminated if was_preempted => ExitKind::CutShort,
                Exit::Terminated => ExitKind::Killed,
                Exit::Failed => ExitKind::Failed,
                _ if was_preempted => ExitKind::Preempted,
                _ => ExitKind::Clean,
            };
            let (rank, how) = (task.rank, "exited".into());
            self.reports.push_back(Report::Exited {
                generation,
                rank,
                how,
                kind,
            });
            false
        });
    }

    fn keep_deadlines(&mut self, around: &mut Surroundings) {
        let Some(tasks) = &mut self.tasks else { return };
        let (now, generation) = (around.now, tasks.generation);
        let is_over = tasks.grace_end.is_some_and(|end| end <= now);
        if let Some(late) = tasks
            .running
            .first()
            .filter(|_| is_over && !tasks.has_overrun)
        {
            tasks.has_overrun = true;
            around.checker.reach("tasks outlast the grace");
            let (rank, how, kind) = (late.rank, "was late".into(), ExitKind::Overran);
            self.reports.push_back(Report::Exited {
                generation,
                rank,
                how,
                kind,
            });
        }
        let are_all_due = is_over || tasks.kill_at.is_some_and(|at| at <= now);
        for task in &mut tasks.running {
            if are_all_due
                || tasks
                    .preempt_at
                    .get(&task.rank)
                    .is_some_and(|at| *at <= now)
            {
                task.terminate(around);
            }
        }
        if !tasks.running.is_empty() {
            return;
        }
        if !std::mem::replace(&mut tasks.is_idle, true) {
            self.reports.push_back(Report::Idle { generation });
        }
        if std::mem::take(&mut tasks.must_report_stop) {
            self.reports.push_back(self.stopped(generation));
        }
    }
}

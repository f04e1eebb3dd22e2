//! The hosts' promise, checked from what hosts, tasks and the status show, and from the faults that were caused.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::replacements::Replacements;
use super::task::{Exit, Program};
use crate::error::{Code, Error};
use crate::protocol::hosts::{Failure, Order, Placement, Policy};
use crate::protocol::{Joined, Reply, Request};
use crate::sim::{HEARTBEAT_TIMEOUT, Promise, ensure};
use crate::state::Time;
use crate::status::{HostState, HostStatus};

/// What a batch of runs must reach.
pub const CASES: [&str; 26] = [
    "a failed check",
    "a host that is cut off comes again",
    "a host waits for its name",
    "tasks outlast the grace",
    "a restart",
    "growth",
    "fewer hosts",
    "a spare takes a place",
    "a host is set aside",
    "a drained host",
    "a killed host is named",
    "a silent host is named",
    "a finished job",
    "a job finishes despite a notice",
    "a task is replaced alone",
    "a task hands over",
    "a spare takes over tasks",
    "a lost process is ended",
    "a job finishes without a task",
    "a preempted job",
    "an aborted job",
    "the restarts are used up",
    "too few hosts",
    "a crash that loses changes",
    "an outage longer than a lease",
    "tasks that were paused finish",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill,
    /// Of the whole machine.
    Freeze,
    /// Of `run` alone, so that its tasks go on.
    Stop,
    Partition,
    Cut,
    /// Of one task.
    Crash,
    Unfit,
    Drain,
    Sigterm,
    CtrlC,
    /// Of the coordinator.
    Pause,
    Abort,
    /// SIGTERM to the host that holds the coordinator.
    Preempt,
}

impl Fault {
    pub const ALL: [Fault; 12] = {
        use Fault::*;
        [
            Kill, Freeze, Stop, Partition, Cut, Crash, Unfit, Drain, Sigterm, CtrlC, Pause, Abort,
        ]
    };

    fn silences(self) -> bool {
        matches!(
            self,
            Fault::Freeze | Fault::Stop | Fault::Partition | Fault::Pause
        )
    }

    fn costs_a_restart(self) -> bool {
        self.silences() || matches!(self, Fault::Kill | Fault::Crash)
    }

    fn is_signal(self) -> bool {
        matches!(
            self,
            Fault::Sigterm | Fault::CtrlC | Fault::Abort | Fault::Preempt
        )
    }
}

struct Caused {
    fault: Fault,
    machine: usize,
    span: Range<Time>,
    /// The coordinator may hear of it for a heartbeat timeout after this.
    felt_until: Time,
}

#[derive(Default)]
struct Generation {
    began: Time,
    /// Each machine with its ranks, in rank order.
    hosts: Vec<(usize, Range<usize>)>,
    restarts: Option<u64>,
    first_step: Option<u64>,
    first_death: Option<Time>,
    finished_tasks: usize,
    has_sync_point: bool,
    has_saved_last_step: bool,
    /// A crash of the coordinator loses the heartbeats that say how far the tasks have come.
    has_crash_after_sync_point: bool,
    has_failed: bool,
    /// That also loses the time at which each host was last heard.
    has_crash_after_failure: bool,
    failure: Option<Failure>,
}

impl Generation {
    fn size(&self) -> usize {
        self.hosts.last().map_or(0, |(_, ranks)| ranks.end)
    }

    fn ranks_of(&self, machine: usize) -> Option<&Range<usize>> {
        self.hosts
            .iter()
            .find(|(it, _)| *it == machine)
            .map(|(_, ranks)| ranks)
    }

    /// Its hosts that the other has too, or else those that the other lacks.
    fn compared(&self, other: &Generation, is_shared: bool) -> Vec<(usize, Range<usize>)> {
        let is_chosen = |(machine, ranks): &&(usize, Range<usize>)| {
            other
                .ranks_of(*machine)
                .is_some_and(|it| it.len() == ranks.len())
                == is_shared
        };
        self.hosts.iter().filter(is_chosen).cloned().collect()
    }
}

pub struct Checker {
    policy: Policy,
    program: Program,
    faults: Vec<Caused>,
    /// The first is a placeholder, so that each is at its number.
    generations: Vec<Generation>,
    enlisted: BTreeMap<usize, Time>,
    blames: BTreeMap<usize, u32>,
    exit: Option<Order>,
    has_ended: bool,
    /// When the coordinator last came back from a crash.
    back_at: Time,
    replacements: Replacements,
    /// The fences that the tasks' lock has had, and the numbers that each generation's tasks have drawn.
    fences: BTreeSet<i64>,
    numbers: BTreeSet<(u64, i64)>,
    reached: BTreeSet<&'static str>,
}

impl Checker {
    pub fn new(policy: Policy, program: Program) -> Checker {
        Checker {
            policy,
            program,
            faults: Vec::new(),
            generations: vec![Generation::default()],
            enlisted: BTreeMap::new(),
            blames: BTreeMap::new(),
            exit: None,
            has_ended: false,
            back_at: Time::ZERO,
            replacements: Replacements::default(),
            fences: BTreeSet::new(),
            numbers: BTreeSet::new(),
            reached: BTreeSet::new(),
        }
    }

    pub fn reach(&mut self, case: &'static str) {
        self.reach_if(true, case);
    }

    pub fn reach_if(&mut self, is_reached: bool, case: &'static str) {
        assert!(CASES.contains(&case));
        self.reached.extend(is_reached.then_some(case));
    }

    pub fn finish(self) -> BTreeSet<&'static str> {
        self.reached
    }

    pub fn has_job_begun(&self) -> bool {
        self.generations.len() > 1
    }

    pub fn has_job_ended(&self) -> bool {
        self.has_ended
    }

    pub fn job_ended(&mut self) {
        ensure!(Promise::Hosts, !self.has_ended, "the job has ended twice");
        self.has_ended = true;
    }

    pub fn fault_caused(&mut self, fault: Fault, machine: usize, mut span: Range<Time>) {
        if !fault.silences() {
            span.end = span.start;
        }
        self.faults.push(Caused {
            fault,
            machine,
            felt_until: span.end,
            span,
        });
    }

    /// The coordinator is down. That excuses no failure, but it puts off the news of other faults.
    pub fn coordinator_delayed(&mut self, span: Range<Time>) {
        self.back_at = span.end;
        let last = self.generations.last_mut().unwrap();
        last.has_crash_after_sync_point |= last.has_sync_point;
        last.has_crash_after_failure |= last.has_failed;
        for fault in &mut self.faults {
            if fault.felt_until + 2 * HEARTBEAT_TIMEOUT >= span.start {
                fault.felt_until = fault.felt_until.max(span.end);
            }
        }
    }

    fn has_had(&self, fault: Fault) -> bool {
        self.faults.iter().any(|it| it.fault == fault)
    }

    /// The faults that may have touched a generation. Those of spares and newcomers are not among them.
    fn faults_of(&self, generation: &Generation) -> Vec<&Caused> {
        let touches = |it: &&Caused| {
            let is_for_all = matches!(it.fault, Fault::Pause | Fault::Abort | Fault::Preempt);
            // A signal waits in its host for as long as that is out of touch.
            let is_recent =
                it.fault.is_signal() || it.felt_until + HEARTBEAT_TIMEOUT >= generation.began;
            is_recent && (is_for_all || generation.ranks_of(it.machine).is_some())
        };
        self.faults.iter().filter(touches).collect()
    }

    pub fn generation_failed(&mut self) {
        self.generations.last_mut().unwrap().has_failed = true;
    }

    pub fn sync_point_agreed(&mut self) {
        self.generations.last_mut().unwrap().has_sync_point = true;
    }

    /// The tasks of a generation all load one checkpoint.
    pub fn first_step(&mut self, generation: u64, saved_steps: u64) -> u64 {
        *self.generations[generation as usize]
            .first_step
            .get_or_insert(saved_steps)
    }

    pub fn first_death(&self, generation: u64) -> Option<Time> {
        self.generations[generation as usize].first_death
    }

    pub fn task_died(&mut self, now: Time, generation: u64) {
        self.generations[generation as usize]
            .first_death
            .get_or_insert(now);
    }

    pub fn task_saved(&mut self, generation: u64, is_last_step: bool) {
        self.generations[generation as usize].has_saved_last_step |= is_last_step;
    }

    pub fn task_exited(&mut self, generation: u64, rank: usize, exit: Exit) {
        self.replacements.task_exited(generation, rank, exit);
        self.generations[generation as usize].finished_tasks += usize::from(exit == Exit::Finished);
    }

    pub fn task_runs(&mut self, generation: u64, rank: usize, replacements: u64) {
        self.replacements.task_runs(generation, rank, replacements);
        let latest = self.generations.len() as u64 - 1;
        ensure!(
            Promise::Hosts,
            generation == latest,
            "a task of generation {generation} runs during {latest}"
        );
    }

    pub fn task_joined(&self, placement: &Placement, joined: &Joined) {
        let seen = (joined.generation, joined.layout.size() as usize);
        let is_right = seen == (placement.generation, placement.world_size);
        ensure!(
            Promise::Hosts,
            is_right,
            "a task of {placement:?} has {joined:?}"
        );
    }

    pub fn lock_granted(&mut self, reply: &Reply) {
        let is_new = matches!(reply, Reply::Number(fence) if self.fences.insert(*fence));
        ensure!(
            Promise::Locks,
            is_new,
            "a task's lock is granted with {reply:?}"
        );
    }

    pub fn start_counted(&mut self, placement: &Placement, reply: &Reply) {
        let is_new = matches!(reply, Reply::Number(sum) if self.numbers.insert((placement.generation, *sum)));
        ensure!(
            Promise::Store,
            is_new,
            "a task of {placement:?} draws {reply:?}"
        );
    }

    pub fn host_enlisted(&mut self, machine: usize, now: Time) {
        self.enlisted.insert(machine, now);
    }

    /// Only a host that has been given up on is refused.
    pub fn host_refused(&self, request: &Request, error: &Error) {
        let is_given_up = matches!(error.code(), Code::Aborted | Code::Unknown);
        ensure!(Promise::Hosts, is_given_up, "{request:?} got {error}");
    }

    pub fn status_shown(&mut self, now: Time, number: u64, statuses: &[HostStatus]) {
        let is_set_aside = |host: &HostStatus| host.state == HostState::SetAside;
        self.reach_if(statuses.iter().any(is_set_aside), "a host is set aside");
        if (number as usize) < self.generations.len() {
            return;
        }
        let hosts = statuses.iter().filter(|host| !host.ranks.is_empty());
        let hosts = hosts.map(|host| (host.name[1..].parse().unwrap(), host.ranks.clone()));
        let next = Generation {
            began: now,
            hosts: hosts.collect(),
            ..Generation::default()
        };
        ensure!(
            Promise::Hosts,
            !self.has_ended,
            "a generation follows the end"
        );
        // In a recoverable job, a generation's hosts change while it runs.
        if !self.program.is_recoverable {
            self.check_ranks(&next);
            self.check_choice(&next);
            self.check_need();
        }
        self.generations.push(next);
    }

    fn check_ranks(&mut self, next: &Generation) {
        let count = next.hosts.len();
        let is_allowed = (self.policy.min_hosts..=self.policy.max_hosts).contains(&count);
        ensure!(Promise::Hosts, is_allowed, "a generation has {count} hosts");
        let ranks = next.hosts.iter().flat_map(|(_, ranks)| ranks.clone());
        ensure!(
            Promise::Hosts,
            ranks.eq(0..next.size()),
            "the ranks are {:?}",
            next.hosts
        );

        let last = self.generations.last().unwrap();
        let (before, after) = (last.compared(next, true), next.compared(last, true));
        let is_in_order = before.iter().map(|it| it.0).eq(after.iter().map(|it| it.0));
        let sizes = |hosts: Vec<(usize, Range<usize>)>| {
            let mut sizes = Vec::from_iter(hosts.iter().map(|(_, ranks)| ranks.len()));
            sizes.sort_unstable();
            sizes
        };
        let (gone, come) = (
            sizes(last.compared(next, false)),
            sizes(next.compared(last, false)),
        );
        let is_kept = is_in_order && (gone != come || before == after);
        ensure!(
            Promise::Hosts,
            is_kept,
            "the ranks {:?} became {:?}",
            last.hosts,
            next.hosts
        );

        let earlier = last.hosts.len();
        self.reach_if(earlier > 0 && count > earlier, "growth");
        self.reach_if(count < earlier, "fewer hosts");
        self.reach_if(!gone.is_empty() && gone == come, "a spare takes a place");
    }

    /// No host that was blamed twice is chosen while a sound one waits.
    fn check_choice(&self, next: &Generation) {
        let is_suspect =
            |machine: &usize| self.blames.get(machine).is_some_and(|count| *count >= 2);
        let is_sound = |machine: &usize| {
            let touches = |it: &Caused| it.machine == *machine || it.fault == Fault::Pause;
            !self.faults.iter().any(touches) && !self.blames.contains_key(machine)
        };
        let mut waiting = self
            .enlisted
            .keys()
            .filter(|it| next.ranks_of(**it).is_none());
        let has_suspect = next.hosts.iter().any(|(machine, _)| is_suspect(machine));
        ensure!(
            Promise::Hosts,
            !(has_suspect && waiting.any(is_sound)),
            "{:?} run, with the blames {:?}",
            next.hosts,
            self.blames
        );
    }

    /// A finished job is not run again, unless the coordinator could not know that it had finished.
    fn check_need(&mut self) {
        let last = self.generations.last().unwrap();
        let faults = self.faults_of(last);
        let is_disturbed = faults
            .iter()
            .any(|it| it.fault.costs_a_restart() || it.fault.is_signal());
        let has_lost_heartbeats = faults.iter().any(|it| it.fault == Fault::Cut);
        let is_in_doubt = last.has_saved_last_step
            || last.has_crash_after_sync_point
            || has_lost_heartbeats && last.has_sync_point;
        let has_finished = last.size() > 0 && last.finished_tasks == last.size();
        ensure!(
            Promise::Hosts,
            !has_finished || is_disturbed || is_in_doubt,
            "a finished job is run again"
        );
    }

    /// `generation` is that of the host's latest order to run or to stop.
    pub fn host_ordered(&mut self, now: Time, machine: usize, generation: u64, order: &Order) {
        if self.program.is_recoverable {
            let harms = |it: &Caused| it.fault.costs_a_restart() || it.fault.is_signal();
            let is_harmed = self.faults.iter().any(harms);
            let cases = self
                .replacements
                .host_ordered(&self.policy, is_harmed, machine, order);
            return cases.into_iter().for_each(|case| self.reach(case));
        }
        match order {
            Order::Run { placement, .. } | Order::RunTasks { placement, .. } => {
                self.check_placement(machine, placement)
            }
            Order::Stop {
                generation, cause, ..
            } => {
                let faults = self.faults_of(&self.generations[*generation as usize]);
                let has_reason = faults
                    .iter()
                    .any(|it| it.fault.costs_a_restart() || it.fault.is_signal());
                ensure!(
                    Promise::Hosts,
                    has_reason,
                    "nothing has harmed its hosts, but {cause}"
                );
            }
            Order::Wait {
                failure: Some(failure),
                ..
            } => {
                self.reach("a restart");
                self.check_failure(now, generation as usize, failure);
            }
            Order::Wait { .. } => {}
            Order::Exit {
                note: Some(note), ..
            } if note.contains("drained") => {
                self.reach("a drained host");
                let asks = |it: &Caused| {
                    it.machine == machine && (it.fault == Fault::Drain || it.fault.is_signal())
                };
                ensure!(
                    Promise::Hosts,
                    self.faults.iter().any(asks),
                    "n{machine} is sent away unasked"
                );
            }
            Order::Exit {
                status, failure, ..
            } => {
                let first = self.exit.get_or_insert(order.clone());
                ensure!(
                    Promise::Hosts,
                    first == order,
                    "hosts got {first:?} and {order:?}"
                );
                self.check_end(now, *status, failure.as_ref());
            }
        }
    }

    fn check_placement(&mut self, machine: usize, placement: &Placement) {
        let number = placement.generation as usize;
        let generation = &mut self.generations[number];
        let restarts = *generation.restarts.get_or_insert(placement.restarts);
        let (host, ranks) = &generation.hosts[placement.host_rank];
        let shown = (
            *host,
            ranks.start,
            generation.hosts.len(),
            generation.size(),
            restarts,
        );
        let given = (
            machine,
            placement.first_rank,
            placement.hosts,
            placement.world_size,
            placement.restarts,
        );
        ensure!(
            Promise::Hosts,
            shown == given,
            "the status has {shown:?}, but the order {given:?}"
        );

        let before = &self.generations[number - 1];
        let may_cost = self
            .faults_of(before)
            .iter()
            .any(|it| it.fault.costs_a_restart());
        let allowed = before
            .restarts
            .map_or(0..=u64::MAX, |used| used..=used + u64::from(may_cost));
        let is_allowed = allowed.contains(&restarts) && restarts <= self.policy.max_restarts;
        ensure!(
            Promise::Hosts,
            is_allowed,
            "generation {number} has used {restarts} restarts"
        );
    }

    fn check_failure(&mut self, now: Time, number: usize, failure: &Failure) {
        let generation = &mut self.generations[number];
        if let Some(first) = &generation.failure {
            return ensure!(
                Promise::Hosts,
                first == failure,
                "hosts got {first:?} and {failure:?}"
            );
        }
        generation.failure = Some(failure.clone());
        let generation = &self.generations[number];
        let rank = failure.cause.origin().unwrap().index();
        let (culprit, _) = generation
            .hosts
            .iter()
            .find(|(_, ranks)| ranks.contains(&rank))
            .unwrap();
        *self.blames.entry(*culprit).or_default() += 1;
        let is_culprits = failure
            .output
            .iter()
            .all(|line| *line == format!("n{culprit}"));
        ensure!(
            Promise::Hosts,
            is_culprits,
            "{failure:?} has another host's output"
        );

        let mut faults = self.faults_of(generation);
        faults.retain(|it| !matches!(it.fault, Fault::Unfit | Fault::Drain));
        let [only] = faults[..] else { return };
        if generation.has_crash_after_failure {
            return;
        }
        // Silence counts only from the coordinator's return.
        let is_lasting = only.fault.silences()
            && only.span.end > only.span.start.max(self.back_at) + 2 * HEARTBEAT_TIMEOUT;
        let is_killed = only.fault == Fault::Kill;
        if is_killed || is_lasting && only.fault != Fault::Pause {
            let is_named = failure
                .cause
                .message()
                .starts_with(&format!("host n{} (", only.machine));
            ensure!(
                Promise::Hosts,
                is_named,
                "at {now:?}, n{} is lost, but {}",
                only.machine,
                failure.cause
            );
            self.reach_if(is_killed, "a killed host is named");
            self.reach_if(!is_killed, "a silent host is named");
        }
    }

    fn check_end(&mut self, now: Time, status: u8, failure: Option<&Failure>) {
        let number = self.generations.len() - 1;
        let last = &self.generations[number];
        let has_finished = last.size() > 0 && last.finished_tasks == last.size();
        let has_sync_point = last.has_sync_point;
        let (is_preempted, is_aborted) = (self.has_had(Fault::Preempt), self.has_had(Fault::Abort));
        let Some(failure) = failure else {
            ensure!(
                Promise::Hosts,
                is_preempted || (has_finished && status == 0),
                "an unfinished job ends with {status}"
            );
            self.reach_if(has_finished, "a finished job");
            self.reach_if(
                has_finished && has_sync_point,
                "a job finishes despite a notice",
            );
            return self.reach_if(!has_finished, "a preempted job");
        };
        ensure!(Promise::Hosts, status != 0, "{failure:?} ends with 0");
        if failure.cause.message().contains("too few hosts") {
            return self.reach("too few hosts");
        }
        if is_preempted || is_aborted {
            self.reach_if(
                self.policy.preempt_status == Some(status),
                "a preempted job",
            );
            return self.reach_if(is_aborted, "an aborted job");
        }
        let is_used_up = failure.restarts == self.policy.max_restarts;
        ensure!(
            Promise::Hosts,
            is_used_up,
            "the job has restarts left, but ends with {failure:?}"
        );
        self.reach_if(failure.restarts > 0, "the restarts are used up");
        self.check_failure(now, number, failure);
    }
}

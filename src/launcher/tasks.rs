//! This host's tasks in one generation. Times are by the supervisor's clock.

use std::path::Path;
use std::process::ExitStatus;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::process::Signal;

use super::exit::{self, Sigterm};
use super::looks;
use super::process::{OUTPUT_LINGER, Output, Plan, Spawner, Variables};
use super::torch::Torch;
use super::warm::Standbys;
use super::worker::{Census, KILL_GRACE, Worker};
use crate::hosts::{Demand, ExitKind, Placement, Policy, Report, TaskOrder};
use crate::output::console::say;
use crate::sys::family::Processes;
use crate::text::show_duration;
use crate::{Code, Error, TaskId, traceback};

/// How long a task whose agent has ended gets to exit by itself, before it is sent SIGTERM.
const TIME_TO_EXIT: Duration = Duration::from_secs(1);
/// The failure reaches a task when it reaches its host, and SIGTERM would cut off the task's line about it.
const TIME_TO_SAY_WHY: Duration = Duration::from_millis(100);

/// The time that the tasks have after a preemption notice.
#[derive(Clone, Copy, PartialEq)]
enum Grace {
    None,
    Until(Duration),
    Over,
}

/// What the coordinator has been told of the tasks as a whole.
#[derive(Clone, Copy, PartialEq)]
enum Reported {
    Running,
    Idle { since: Duration },
}

/// An order to stop that has yet to be answered.
struct Stop {
    since: Duration,
    /// The task that it blames, if that is one of these.
    culprit: Option<usize>,
    /// Gives its stack, if it hangs.
    stack: Option<JoinHandle<Vec<String>>>,
}

impl Stop {
    fn is_reading_stack(&self) -> bool {
        self.stack.as_ref().is_some_and(|it| !it.is_finished())
    }
}

pub struct Tasks {
    placement: Placement,
    policy: Policy,
    stop_grace: Duration,
    pub torch: Option<Torch>,
    variables: Variables,
    /// By local rank.
    workers: Vec<Worker>,
    local_size: usize,
    /// The output of processes that were replaced.
    earlier_output: Vec<Output>,
    grace: Grace,
    stop: Option<Stop>,
    /// How often the coordinator's host has had Ctrl-C.
    interrupts: u8,
    reported: Reported,
    /// What the coordinator has yet to be told.
    started: Vec<(usize, u32)>,
    exits: Vec<Report>,
}

impl Tasks {
    /// `variables` are for each of `local_size` tasks.
    pub fn new(
        placement: Placement,
        policy: Policy,
        stop_grace: Duration,
        torch: Option<Torch>,
        variables: Variables,
        local_size: usize,
    ) -> Tasks {
        Tasks {
            placement,
            policy,
            stop_grace,
            torch,
            variables,
            workers: Vec::new(),
            local_size,
            earlier_output: Vec::new(),
            grace: Grace::None,
            stop: None,
            interrupts: 0,
            reported: Reported::Running,
            started: Vec::new(),
            exits: Vec::new(),
        }
    }

    pub fn generation(&self) -> u64 {
        self.placement.generation
    }

    pub fn worker(&self, local_rank: usize) -> Option<&Worker> {
        self.workers.get(local_rank)
    }

    /// The rank and the pid of each task that runs.
    pub fn pids(&self) -> Vec<(usize, u32)> {
        self.workers
            .iter()
            .filter_map(|it| Some((it.order.rank, it.pid()?)))
            .collect()
    }

    pub fn has_processes(&self) -> bool {
        self.workers.iter().any(|it| it.ended_at().is_none())
    }

    pub fn have_joined(&self) -> bool {
        self.workers.iter().any(|it| it.order.has_joined)
    }

    pub fn is_first_host(&self) -> bool {
        self.placement.host_rank == 0
    }

    /// Whether they have been neither told to stop nor given notice.
    pub fn are_undisturbed(&self) -> bool {
        self.stop.is_none() && self.grace == Grace::None && self.has_processes()
    }

    /// Whether a restart waits for something that takes a moment, and that no signal announces.
    pub fn is_about_to_stop(&self, now: Duration) -> bool {
        let is_recent =
            |stop: &Stop| now < stop.since + TIME_TO_EXIT || self.reported != Reported::Running;
        self.stop.as_ref().is_some_and(is_recent)
    }

    /// Whether a task ran here, and its output is on the console.
    pub fn has_shown(&self, task: &TaskId) -> bool {
        let worker = self.workers.iter().find(|it| it.order.task == *task);
        worker
            .and_then(|it| it.output.as_ref())
            .is_some_and(|it| it.is_shown)
    }

    pub fn unkillable(&self) -> Option<&TaskId> {
        let worker = self.workers.iter().find(|it| it.outlives_sigkill())?;
        Some(&worker.order.task)
    }

    pub fn grace_left(&self, now: Duration) -> Duration {
        match self.grace {
            Grace::Until(end) => end.saturating_sub(now),
            _ => Duration::ZERO,
        }
    }

    /// Carries out the order for one task. Call it for each in turn.
    pub fn obey(
        &mut self,
        now: Duration,
        local_rank: usize,
        order: TaskOrder,
        spawner: &mut Spawner,
        standbys: Option<&mut Standbys>,
    ) {
        match self.workers.get_mut(local_rank) {
            Some(worker) if worker.order.replacements == order.replacements => worker.order = order,
            Some(worker) => {
                worker.kill(now, spawner);
                spawner.kill_strays(Duration::from_millis(500));
                self.earlier_output.retain(|output| !output.has_ended());
                self.earlier_output.extend(worker.output.take());
                self.workers[local_rank] = self.start(now, local_rank, order, spawner, standbys);
            }
            None => {
                let worker = self.start(now, local_rank, order, spawner, standbys);
                self.workers.push(worker);
            }
        }
        let worker = &mut self.workers[local_rank];
        if worker.order.demand == Demand::End {
            worker.terminate_at(now);
        }
    }

    fn start(
        &mut self,
        now: Duration,
        local_rank: usize,
        order: TaskOrder,
        spawner: &mut Spawner,
        standbys: Option<&mut Standbys>,
    ) -> Worker {
        if order.demand == Demand::Nothing {
            return Worker::new(order, None, now);
        }
        let plan = self.plan(local_rank, &order, spawner);
        if let Some(logs) = &spawner.log_dir {
            logs.link_task(self.generation(), &order.task);
        }
        self.reported = Reported::Running;
        let process = match standbys {
            Some(standbys) => standbys.start(now, local_rank, plan, spawner),
            None => spawner.start(plan),
        };
        match &process {
            Ok(process) => self.started.push((order.rank, process.pid)),
            Err(cause) => self.report_exit(
                order.rank,
                format!("could not be started: {cause}"),
                ExitKind::Failed,
            ),
        }
        Worker::new(order, process.ok(), now)
    }

    pub fn plan(&self, local_rank: usize, order: &TaskOrder, spawner: &Spawner) -> Plan {
        let mut plan = spawner.plan(&order.task, self.generation());
        plan.variables = self.variables.clone();
        plan.variables.extend([
            ("COORDINATOR_TASK", order.task.to_string()),
            ("COORDINATOR_RANK", order.rank.to_string()),
            ("COORDINATOR_LOCAL_RANK", local_rank.to_string()),
            ("COORDINATOR_RESTART_COUNT", order.restarts.to_string()),
        ]);
        if let Some(torch) = &self.torch {
            torch.adapt(
                &mut plan,
                &self.placement,
                order,
                local_rank,
                self.local_size,
            );
        }
        plan
    }

    fn report_exit(&mut self, rank: usize, how: String, kind: ExitKind) {
        let generation = self.generation();
        self.exits.push(Report::Exited {
            generation,
            rank,
            how,
            kind,
        });
    }

    /// Takes the end of any child. `sigterm` is for a task that this host has sent none.
    pub fn take_exit(
        &mut self,
        now: Duration,
        pid: u32,
        exit: ExitStatus,
        mut sigterm: Sigterm,
        spawner: &mut Spawner,
    ) {
        let Some(worker) = self.workers.iter_mut().find(|it| it.pid() == Some(pid)) else {
            return;
        };
        if worker.was_sent_sigterm() {
            sigterm = Sigterm::Sent;
        }
        let kind = exit::classify(exit, sigterm, self.policy.preempt_status);
        match kind {
            ExitKind::Clean if self.torch.is_some() => worker.note_exit_and_let_go(now, spawner),
            _ => worker.note_exit(now, kind == ExitKind::Preempted, spawner),
        }
        let rank = worker.order.rank;
        self.report_exit(rank, exit::describe(exit), kind);
    }

    pub fn signal_all(&self, signal: Signal) {
        let census = Census::new(Processes::read);
        for worker in &self.workers {
            worker.signal(signal, &census);
        }
    }

    pub fn start_grace(&mut self, now: Duration) {
        if self.grace != Grace::None {
            return;
        }
        let grace = self.policy.preempt_grace;
        let end = now.saturating_add(grace);
        self.grace = Grace::Until(end);
        let shown = show_duration(grace);
        say(&format!(
            "SIGTERM has preempted the tasks, which have {shown} to checkpoint and exit"
        ));
        for worker in &mut self.workers {
            // Each keeps the whole grace, whatever the others do.
            worker.terminate_at(end);
            match worker.order.demand {
                // A script that was written for torchrun listens for the signal, and for no notice.
                _ if self.torch.is_some() => worker.preempt_at(now),
                Demand::Preempt => worker.preempt_at(now),
                Demand::PreemptSoon => worker.preempt_at(now + TIME_TO_EXIT.min(grace / 4)),
                _ => {}
            }
        }
    }

    /// `restarts` says that another generation waits for these tasks to end.
    pub fn stop(&mut self, now: Duration, cause: &Error, restarts: bool, own_program: &Path) {
        let is_blamed = |worker: &Worker| cause.origin() == Some(&worker.order.task);
        let culprit = self.workers.iter().position(is_blamed);
        let hangs = cause.code() == Code::DeadlineExceeded && !cause.is_reported();
        let hanging = culprit
            .filter(|_| hangs)
            .and_then(|it| self.workers[it].pid());
        let own_program = own_program.to_owned();
        let read = |pid| {
            thread::Builder::new()
                .spawn(move || looks::stack_of(&own_program, pid))
                .ok()
        };
        // The order comes again after Ctrl-C.
        let earlier = self.stop.take().and_then(|it| it.stack);
        let stack = earlier.or_else(|| hanging.and_then(read));
        self.stop = Some(Stop {
            since: now,
            culprit,
            stack,
        });
        for worker in &mut self.workers {
            // Neither a torchrun script nor a task without an agent handles any error of ours.
            let is_deaf = self.torch.is_some() || (restarts && !worker.order.has_joined);
            let grace = match is_deaf {
                // The culprit has a traceback to print. So has, at the end of a job, the task that a hang timed out.
                _ if is_blamed(worker) && cause.is_reported() || hangs && !restarts => KILL_GRACE,
                false => KILL_GRACE,
                // Under `--torch`, the tasks leave the root cause to `run`.
                true if restarts && self.torch.is_some() && !hangs => Duration::ZERO,
                true => TIME_TO_SAY_WHY,
            };
            worker.terminate_at(now + grace);
        }
    }

    /// Passes on the first Ctrl-C as `signal`. Another kills the tasks.
    pub fn interrupt(&mut self, now: Duration, interrupts: u8, signal: Signal) {
        if interrupts <= self.interrupts {
            return;
        }
        self.interrupts = interrupts;
        let grace = match interrupts {
            // Under torchrun, a script has time to save after Ctrl-C.
            1 if self.torch.is_some() && signal == Signal::INT => self.stop_grace,
            1 => KILL_GRACE,
            _ => Duration::ZERO,
        };
        let census = Census::new(Processes::read);
        for worker in &mut self.workers {
            if interrupts == 1 {
                worker.ask_to_end(signal, &census);
            }
            worker.kill_at(now.saturating_add(grace));
        }
    }

    /// Keeps the deadlines, and returns what there is to report.
    pub fn poll(&mut self, now: Duration, spawner: &mut Spawner) -> Vec<Report> {
        let census = Census::new(Processes::read);
        if matches!(self.grace, Grace::Until(end) if end <= now) {
            self.grace = Grace::Over;
            if let Some(late) = self.workers.iter().find(|it| it.is_at_work(&census)) {
                let how = "did not exit within --preempt-grace of SIGTERM".to_owned();
                self.report_exit(late.order.rank, how, ExitKind::Overran);
            }
        }
        let is_hurried = self.grace == Grace::Over || self.interrupts > 0;
        // After a notice, the tasks have had their time.
        let stop_grace = match self.grace {
            Grace::None => self.stop_grace,
            _ => KILL_GRACE,
        };
        // A signal would end a task whose stack is being read.
        let being_read = self
            .stop
            .as_ref()
            .filter(|it| it.is_reading_stack())
            .and_then(|it| it.culprit);
        for (local_rank, worker) in self.workers.iter_mut().enumerate() {
            if being_read != Some(local_rank) {
                worker.poll(now, stop_grace, is_hurried, &census, spawner);
            }
        }
        let may_have_store =
            self.placement.host_rank == 0 && !self.have_joined() && self.has_processes();
        if let Some(torch) = self.torch.as_mut().filter(|_| may_have_store) {
            torch.look_for_tcp_store(now, &self.placement);
        }

        let mut reports = Vec::new();
        if !self.started.is_empty() {
            let (generation, pids) = (self.generation(), std::mem::take(&mut self.started));
            reports.push(Report::Started { generation, pids });
        }
        reports.append(&mut self.exits);
        if !self.has_processes() {
            reports.extend(self.report_the_end(now));
        }
        reports
    }

    fn report_the_end(&mut self, now: Duration) -> Option<Report> {
        let generation = self.generation();
        let Reported::Idle { since } = self.reported else {
            self.reported = Reported::Idle { since: now };
            return Some(Report::Idle { generation });
        };
        let culprit = self.stop.as_ref()?.culprit;
        let output = culprit.and_then(|culprit| self.workers[culprit].output.as_ref());
        if !output.is_none_or(Output::has_ended) && now < since + OUTPUT_LINGER {
            return None;
        }
        let mut output = output.map(|it| it.tail.lines()).unwrap_or_default();
        let reader = self.stop.take()?.stack.filter(JoinHandle::is_finished);
        if let Some(stack) = reader
            .and_then(|it| it.join().ok())
            .filter(|it| !it.is_empty())
        {
            // Only twenty lines are kept.
            output.drain(..output.len().saturating_sub(3));
            output.push(traceback::STACK_HEADING.to_owned());
            output.extend(stack.into_iter().take(16));
        }
        Some(Report::Stopped { generation, output })
    }

    /// Call it if the job has succeeded.
    pub fn warn_if_none_joined(&self) {
        if let Some(torch) = &self.torch
            && !self.have_joined()
            && self.grace == Grace::None
        {
            torch.warn_that_none_joined();
        }
    }

    /// Returns their output, which may not have ended.
    pub fn kill(mut self, spawner: &mut Spawner) -> Vec<Output> {
        for mut worker in self.workers {
            worker.kill(Duration::ZERO, spawner);
            self.earlier_output.extend(worker.output);
        }
        self.earlier_output
    }
}

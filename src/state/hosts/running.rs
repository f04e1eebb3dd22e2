//! While a generation runs: its tasks' exits, and the notices that end it on purpose.

use super::processes::Life;
use super::stage::{CutShort, Run, Stage};
use super::table::{Fitness, Host, Leaving, Progress};
use super::{Context, Decision, Hosts};
use crate::error::{Code, Error, Result, error};
use crate::protocol::Heartbeat;
use crate::protocol::hosts::{ExitKind, Notice, Order};
use crate::state::call::ClientId;
use crate::state::membership::{Phase, TaskPhase};
use crate::text::{Printable, counted};

impl Hosts {
    pub(super) fn run(&self) -> Option<&Run> {
        match &self.stage {
            Stage::Running(run) => Some(run),
            _ => None,
        }
    }

    pub(super) fn run_mut(&mut self) -> Option<&mut Run> {
        self.unsaved.job = true;
        match &mut self.stage {
            Stage::Running(run) => Some(run),
            _ => None,
        }
    }

    /// Whether a generation has been opened, and has neither failed nor ended.
    pub(super) fn is_running(&self) -> bool {
        self.run().is_some_and(|run| run.stopping.is_none())
    }

    pub(super) fn has_formed(&self, context: Context<'_>) -> bool {
        context.membership.generation() >= self.generation
    }

    /// Whether the tasks have only the grace left, because a host got a signal.
    pub(super) fn has_notice(&self) -> bool {
        self.run().is_some_and(|run| run.notice.is_some())
    }

    /// The name of the host that has this rank in the latest generation.
    pub fn host_of(&self, rank: u32) -> Option<&str> {
        self.slots.slot_of(rank).map(|slot| &*slot.name)
    }

    /// Refuses a task of no running generation, such as one that has woken on a host that was lost.
    pub fn admit(&mut self, rank: u32, host: &str) -> Result<()> {
        if !self.is_running() {
            let refusal = error!(Aborted, "no generation is running");
            let stopping = self.run().and_then(|run| run.stopping.as_ref());
            return Err(match stopping {
                Some(stopping) => refusal.caused_by(&stopping.cause),
                None => refusal,
            });
        }
        // A program may give any other name as its host's.
        if let Some(placed) = self.host_of(rank)
            && placed != host
            && self.table.records().contains_key(host)
        {
            let (placed, generation) = (Printable(placed), self.generation);
            return Err(error!(
                Aborted,
                "this process is of an earlier generation: in {generation}, host {placed} has its rank"
            ));
        }
        if self
            .slots
            .place_of(rank)
            .is_some_and(|it| self.is_vacant(it))
        {
            return Err(error!(
                Aborted,
                "the host of this process is no longer in the job"
            ));
        }
        let has_early_exit = self.run().is_some_and(|run| run.early_exit.is_some());
        self.needs_review |= has_early_exit || !self.processes.is_empty();
        Ok(())
    }

    /// A generation has finished, or a host has lost or regained its connection.
    pub fn look_again(&mut self) {
        self.needs_review = true;
    }

    pub fn is_host(&self, client: ClientId) -> bool {
        self.table.get(client).is_some()
    }

    /// The tasks have a notice, perhaps from an operator or from one of themselves.
    pub fn take_notice(&mut self) {
        if let Some(run) = self.run_mut() {
            run.checkpoint.get_or_insert_default();
        }
    }

    /// The tasks have agreed on a sync point.
    pub fn take_sync_point(&mut self, step: u64) {
        if let Some(checkpoint) = self.run_mut().and_then(|run| run.checkpoint.as_mut()) {
            checkpoint.settle(step);
        }
    }

    /// Takes the heartbeat of a task, which may have shut down.
    pub fn hear_task(&mut self, heartbeat: &Heartbeat) {
        if heartbeat.proposal.is_some()
            && let Some(checkpoint) = self.run_mut().and_then(|run| run.checkpoint.as_mut())
        {
            checkpoint.hear(heartbeat);
        }
    }

    /// Refuses a rank that is not the host's.
    pub fn own_rank(&self, client: ClientId, rank: usize) -> Result<u32> {
        let rank = u32::try_from(rank).unwrap_or(u32::MAX);
        match self.slots.slot_of(rank) {
            Some(slot) if slot.client == client => Ok(rank),
            _ => Err(error!(InvalidArgument, "rank {rank} is not on this host")),
        }
    }

    pub(super) fn take_starts(&mut self, client: ClientId, pids: Vec<(usize, u32)>) -> Result<()> {
        for (rank, pid) in pids {
            let (rank, pid) = (self.own_rank(client, rank)?, Some(pid));
            self.decisions.push(Decision::ShowProcess { rank, pid });
        }
        Ok(())
    }

    /// Decides what the end of a task's process means for the job.
    pub(super) fn take_exit(
        &mut self,
        context: Context<'_>,
        client: ClientId,
        rank: usize,
        how: &str,
        kind: ExitKind,
    ) -> Result<()> {
        let mut rank = self.own_rank(client, rank)?;
        self.decisions
            .push(Decision::ShowProcess { rank, pid: None });
        if kind == ExitKind::Overran {
            rank = holding_up(context, rank);
        }
        if kind == ExitKind::Failed && self.is_incurable(rank, how) {
            let cause = self.blame_task(context, rank, how, true);
            self.note_of_job(format!(
                "{}, so --no-restart-on ends the job",
                cause.message()
            ));
            self.abort(context.now, cause, 0);
            return Ok(());
        }
        let task = context.membership.task(rank);
        if task.recoverable
            && self.is_running()
            && self.take_recoverable_exit(context, rank, how, kind)
        {
            return Ok(());
        }
        let cause = self.blame_task(context, rank, how, true);
        let has_formed = self.has_formed(context);
        if matches!(kind, ExitKind::Clean | ExitKind::Preempted) && self.runs_torch(client) {
            self.decisions.push(Decision::Leave { rank });
        }
        let Some(run) = self.run_mut() else {
            return Ok(());
        };
        if kind == ExitKind::Overran {
            // A death of SIGTERM excuses the errors of its peers, but not their staying on.
            if run.has_failed_of_sigterm()
                && let Some(stopping) = &mut run.stopping
            {
                stopping.cause = cause.clone();
            }
            run.cut_short = None;
        }
        if run.stopping.is_some() {
            return Ok(());
        }
        match kind {
            ExitKind::Clean => {}
            ExitKind::Preempted => run.has_unfinished_task = true,
            // The others may still be saving, and nobody needs to hurry them.
            ExitKind::CutShort => {
                run.has_unfinished_task = true;
                let was_needed = task.is_member && !task.recoverable;
                if run
                    .cut_short
                    .as_ref()
                    .is_none_or(|first| was_needed && !first.was_needed)
                {
                    run.cut_short = Some(CutShort { cause, was_needed });
                }
            }
            ExitKind::Failed | ExitKind::Killed | ExitKind::Overran => {
                self.fail_task(context, rank, cause);
                return Ok(());
            }
        }
        if !has_formed && (!task.recoverable || kind == ExitKind::CutShort) {
            run.early_exit.get_or_insert((rank, how.to_owned()));
        }
        Ok(())
    }

    /// Whether no restart can cure this exit. That of a task which only follows another's failure says nothing.
    fn is_incurable(&self, rank: u32, how: &str) -> bool {
        let code = how
            .strip_prefix("exited with code ")
            .and_then(|code| code.parse().ok());
        let stopping = self.run().and_then(|run| run.stopping.as_ref());
        code.is_some_and(|code| self.policy.no_restart_on.contains(&code))
            && stopping.is_none_or(|it| it.cause.origin() == Some(&self.slots.layout().task(rank)))
    }

    /// `is_latest` says that the process is the latest that has asked to join as the task, if any has.
    pub(super) fn blame_task(
        &self,
        context: Context<'_>,
        rank: u32,
        how: &str,
        is_latest: bool,
    ) -> Error {
        let task = self.slots.layout().task(rank);
        let message = match context.membership.task(rank).latest().filter(|_| is_latest) {
            Some(process) => format!("{task} ({process}) {how}"),
            None if self.policy.is_standalone => format!("{task} {how}"),
            None => {
                let host = Printable(self.host_of(rank).unwrap_or_default());
                format!("{task} (host {host}) {how}")
            }
        };
        Error::new(Code::Aborted, message).into_root(Some(task), false)
    }

    fn fail_task(&mut self, context: Context<'_>, rank: u32, cause: Error) {
        if !self.blame_dying_host(context, None) {
            // The membership would go on without a recoverable task.
            let rank = Some(rank).filter(|_| !context.membership.task(rank).recoverable);
            self.decisions.push(Decision::Fail { cause, rank });
        }
    }

    /// A host that has a replacement to start says so again when that has ended.
    pub(super) fn take_idle(&mut self, client: ClientId) {
        let Some(part) = self.table.get(client).and_then(|host| host.part) else {
            return;
        };
        if !self.has_live_replacement(part.host_rank)
            && let Ok(Host {
                part: Some(part), ..
            }) = self.table.enlisted(client)
        {
            part.progress = part.progress.max(Progress::Idle);
        }
    }

    /// Has a host leave the job, after its tasks if it has any.
    pub(super) fn retire(&mut self, context: Context<'_>, client: ClientId, leaving: Leaving) {
        let Ok(host) = self.table.enlisted(client) else {
            return;
        };
        if host.is_dismissed || host.leaving >= Some(leaving) {
            return;
        }
        host.leaving = Some(leaving);
        let (part, has_tasks) = (host.part, host.has_tasks());
        let has_part = part.is_some();
        let is_at_work = has_tasks || part.is_some_and(|it| self.has_due_replacement(it.host_rank));
        self.needs_review = true;
        match leaving {
            Leaving::Drained => self.note(client, "is being drained"),
            Leaving::Preempted => self.note(client, "got a signal, and is being drained"),
        }
        if !has_part {
            return self.dismiss(client);
        }
        match leaving {
            Leaving::Preempted if is_at_work => self.start_grace(context),
            // It cannot wait for the other hosts' tasks, and they need nothing from it.
            Leaving::Preempted => self.dismiss(client),
            Leaving::Drained => {
                if let Some(run) = self.run_mut() {
                    run.has_drained_host |= is_at_work;
                }
            }
        }
    }

    /// Gives the tasks the preempt grace to stop in. Their hosts keep the time.
    pub(super) fn start_grace(&mut self, context: Context<'_>) {
        let is_connected = *context.membership.phase() == Phase::Running;
        if self.has_notice() || !self.is_running() {
            return;
        }
        let (mut unjoined, mut departed) = (Vec::new(), Vec::new());
        for rank in 0..self.slots.layout().size() {
            let task = context.membership.task(rank);
            let is_starting = self
                .processes
                .get(rank)
                .is_some_and(|it| it.life == Life::Starting);
            if task.is_held() || task.candidate.is_some() {
                continue;
            } else if task.phase == TaskPhase::Vacant || is_starting {
                unjoined.push(rank);
            } else {
                departed.push(rank);
            }
        }
        let Some(run) = self.run_mut() else { return };
        run.unjoined = unjoined.into_iter().collect();
        run.departed = departed.into_iter().collect();
        run.notice = Some(match is_connected {
            true => Notice::Given,
            false => Notice::BySignal,
        });
        self.ask_for_checkpoint();
        self.order_members_to_run(context);
    }

    fn ask_for_checkpoint(&mut self) {
        if let Some(run) = self.run_mut() {
            run.checkpoint.get_or_insert_default();
            run.changes_hosts = true;
            run.has_drained_host = false;
            self.decisions.push(Decision::Notice);
        }
    }

    pub(super) fn review_run(&mut self, context: Context<'_>) {
        if !self.is_running() {
            return self.review_stopping(context);
        }
        self.review_processes(context);
        if !self.decisions.is_empty() {
            return;
        }
        self.fill_vacancies(context);
        if !self.table.iter().any(|(_, host)| host.has_tasks()) {
            return self.review_idle(context);
        }
        let Some(run) = self.run() else { return };
        // A job may have no agents at all. But once one waits to join, it needs every task.
        if let Some((rank, how)) = run.early_exit.clone()
            && !self.has_formed(context)
            && context.membership.has_candidates()
        {
            if let Some(cut_short) = run.cut_short.clone() {
                return self.fail_of_sigterm(cut_short.cause);
            }
            let cause = self.blame_task(context, rank, &format!("{how} before joining"), true);
            return self.fail_task(context, rank, cause);
        }
        let can_be_asked = match self.needs_signal_to_stop() {
            // Once some tasks have finished, a signal to the rest would only have all run again.
            true => {
                run.early_exit.is_none()
                    && !(self.has_formed(context) && context.membership.has_any_left())
            }
            false => *context.membership.phase() == Phase::Running,
        };
        if can_be_asked && run.notice.is_none() {
            self.review_size(context);
        }
    }

    /// No host has a process.
    fn review_idle(&mut self, context: Context<'_>) {
        let is_due = self
            .processes
            .iter()
            .any(|(_, it)| matches!(it.life, Life::Due { .. }));
        // The last order about its tasks tells a host whether they ever joined.
        let is_behind = |host: &Host| matches!(host.next_order, Some(Order::RunTasks { .. }));
        if !is_due
            && !self.table.iter().any(|(_, host)| is_behind(host))
            && !self.fail_for_loss(context)
        {
            self.conclude(context);
        }
    }

    /// Asks the tasks to stop if the job should have other hosts. It asks once, since they may ignore it.
    fn review_size(&mut self, context: Context<'_>) {
        let Some(run) = self.run() else { return };
        if run.has_drained_host {
            return self.ask_to_change_hosts(context);
        }
        let room = self.policy.max_hosts.saturating_sub(self.slots.all().len());
        let is_waiting = |host: &Host| {
            host.part.is_none() && host.is_candidate() && host.fitness != Fitness::Unknown
        };
        let newcomers = self.table.clients(is_waiting).len().min(room);
        if run.changes_hosts || newcomers == 0 {
            return;
        }
        let due = self.settled_at(self.slots.all().len() + newcomers);
        if context.now < due {
            return self.review_at(due);
        }
        let newcomers = counted(newcomers, "more host");
        self.note_of_job(format!(
            "there is room for {newcomers}, so the tasks are asked to checkpoint"
        ));
        self.ask_to_change_hosts(context);
    }

    fn ask_to_change_hosts(&mut self, context: Context<'_>) {
        if !self.needs_signal_to_stop() {
            return self.ask_for_checkpoint();
        }
        self.start_grace(context);
    }
}

/// The task that keeps `rank` from exiting. One that waits for the others, as in `shutdown`, is not late itself.
fn holding_up(context: Context<'_>, rank: u32) -> u32 {
    let waits = |rank: u32| {
        let member = context.membership.task(rank).member();
        member.map(|client| !context.sessions.waiting_calls(client).is_empty())
    };
    if waits(rank) != Some(true) {
        return rank;
    }
    let members = context.membership.members().into_iter();
    let mut ranks = members.filter_map(|client| context.sessions.get(client)?.rank());
    let is_active = |rank: u32| context.membership.task(rank).phase == TaskPhase::Active;
    let at_work = ranks.clone().find(|rank| waits(*rank) == Some(false));
    at_work
        .or(ranks.find(|rank| is_active(*rank)))
        .unwrap_or(rank)
}

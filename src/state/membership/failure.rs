//! How a task fails, and when that fails the cluster.
//!
//! Only a running cluster can fail, and it then stops running. So the first failure is the only
//! one, and every task gets the same root cause.

use super::change::Change;
use super::tasks::TaskPhase;
use super::{Context, Membership, Phase};
use crate::error::{Code, Error, Reason, Result, error};
use crate::protocol::Heartbeat;
use crate::protocol::sync_point::Proposal;
use crate::state::answer::Answer;
use crate::state::call::ClientId;
use crate::text::{Printable, clip, quoted, show_duration};

/// How much of a report is kept, which leaves room in the message for what is said around it.
const REPORT_BYTES: usize = 6 << 10;

impl Membership {
    /// Acts on what a member's heartbeat says of the member itself.
    pub fn hear(&mut self, context: Context<'_>, client: ClientId, heartbeat: &Heartbeat) {
        let Some(rank) = self.member_rank(context.sessions, client) else {
            return;
        };
        if self.phase != Phase::Running {
            return;
        }
        // This comes first, so that a notice is not lost with the task that gives it.
        let is_answering = self.take_proposal(context, rank, heartbeat.proposal);
        let overrun = heartbeat
            .sections
            .iter()
            .find(|section| section.age >= section.limit);
        // At most one of these acts: after the first, the place may belong to a replacement.
        if let Some((code, message)) = &heartbeat.report {
            self.take_report(context, rank, *code, message);
        } else if let Some(section) = overrun {
            let how = format!(
                "is stuck in the section {}, past its limit of {}",
                quoted(&section.name),
                show_duration(section.limit)
            );
            self.blame(context, rank, Code::DeadlineExceeded, &how);
        } else if let Some(how) = &heartbeat.goodbye {
            self.blame(context, rank, Code::Aborted, how);
        } else if is_answering {
            self.refuse_duplicate(context.sessions, rank);
        } else {
            let how = "does not answer a preemption notice";
            self.blame(context, rank, Code::DeadlineExceeded, how);
        }
    }

    /// Returns false if the task has owed a proposal for too long. The others are blocked on it,
    /// so a client that ignores notices must not be kept alive by its heartbeats for ever.
    fn take_proposal(
        &mut self,
        context: Context<'_>,
        rank: u32,
        proposal: Option<Proposal>,
    ) -> bool {
        if let Some(proposal) = proposal {
            self.preemption.note_progress(proposal);
            if self.preemption.is_new_notice(proposal) {
                self.preempt(context);
            }
        }
        let Some(since) = self.preemption.awaited_since(rank) else {
            return true;
        };
        if proposal.is_some_and(|proposal| self.preemption.propose(proposal)) {
            self.excuse_from_proposing(rank);
            return true;
        }
        context.now - since <= self.config.heartbeat_timeout.saturating_mul(3)
    }

    /// A task whose peer has died often reports a broken connection before the peer's grace is
    /// over. So the root cause also names the tasks that are in their grace.
    fn take_report(&mut self, context: Context<'_>, rank: u32, code: Code, message: &str) {
        let message = clip(message.to_owned(), REPORT_BYTES);
        let mut text = format!("{} reported: {message}", self.holder_name(rank));
        let in_grace = self.tasks.ranks(|entry| {
            entry
                .member()
                .is_some_and(|client| !context.sessions.is_connected(client))
        });
        if !in_grace.is_empty() {
            let suspects = self.config.layout.names(in_grace);
            text += &format!(
                " (just after the connection of {suspects} closed, which may be the real cause)"
            );
        }
        let task = self.config.layout.task(rank);
        self.fail_task(
            context,
            rank,
            Error::new(code, text).into_root(Some(task), true),
        );
    }

    /// A member's session has expired, after a close or after silence.
    pub fn declare_dead(&mut self, context: Context<'_>, rank: u32, was_closed: bool) {
        let entry = &self.tasks[rank];
        let silence = show_duration(self.config.heartbeat_timeout);
        if entry.candidate.is_none()
            && let Some((host, tasks)) = entry
                .member()
                .and_then(|it| context.sessions.lost_relay(it))
        {
            let host = Printable(host);
            let cause = error!(
                Unavailable,
                "host {host} ({tasks}) was lost: nothing has come from its relay for {silence}"
            );
            let task = self.config.layout.task(rank);
            return self.fail_task(context, rank, cause.into_root(Some(task), false));
        }
        let (code, how) = match &entry.candidate {
            Some(newcomer) if !entry.recoverable => {
                let how = format!("has restarted as a new process ({})", newcomer.process);
                (Code::Aborted, how)
            }
            _ if was_closed => {
                let how =
                    "closed its connection and did not come back; its process has probably died";
                (Code::Unavailable, how.to_owned())
            }
            _ => (
                Code::Unavailable,
                format!("sent no heartbeat for {silence}"),
            ),
        };
        self.blame(context, rank, code, &how);
    }

    /// A launcher saw a task's process end badly. Returns the root cause that stands for that.
    pub fn take_exit(
        &mut self,
        context: Context<'_>,
        rank: u32,
        since_generation: u64,
        how: &str,
    ) -> Error {
        let task = self.config.layout.task(rank);
        let own = error!(Aborted, "{task} {how}").into_root(Some(task), false);
        let recoverable = self.tasks[rank].recoverable;
        if self.generation == since_generation && self.phase != Phase::Running {
            // Its generation never formed, so the others are told where they wait to join.
            let cause = own.clone();
            self.changes
                .push(Change::ExitedUnformed { cause, recoverable });
            if !recoverable {
                self.refuse_candidates(error!(Aborted, "the cluster cannot form").caused_by(&own));
            }
            return own;
        }
        let generation = self.generation;
        self.blame(context, rank, Code::Aborted, how);
        if self.generation != generation {
            // Its failure let the next generation form at once, and that one must not fail too.
            return own;
        }
        match (&self.phase, &self.tasks[rank].phase) {
            (Phase::Failed(cause), _) | (_, TaskPhase::Dead(cause)) => cause.clone(),
            // It had left, or had yet to join. A bad exit fails the job all the same.
            (Phase::Running, _) if !recoverable => {
                self.fail_cluster(context, own.clone());
                own
            }
            _ => own,
        }
    }

    /// An operator ends the generation, or the attempt to form one.
    pub fn abort(&mut self, context: Context<'_>, cause: Error) {
        // With only a store there is no job, and no later generation would clear the failure.
        if self.config.layout.size() == 0 {
            return;
        }
        self.refuse_candidates(cause.clone());
        if matches!(self.phase, Phase::Running | Phase::Forming) {
            self.fail_cluster(context, cause);
        }
    }

    /// The hosts fail the generation, formed or not. `rank` is the task whose own process has ended.
    pub fn fail(&mut self, context: Context<'_>, cause: Error, rank: Option<u32>) {
        match rank {
            Some(rank) if self.phase == Phase::Running && self.tasks[rank].is_member => {
                self.fail_task(context, rank, cause);
            }
            _ => self.fail_cluster(context, cause),
        }
    }

    /// The hosts say that a recoverable task's process has ended, whether or not it had joined.
    pub fn lose(&mut self, context: Context<'_>, rank: u32, cause: Error) {
        if self.phase == Phase::Forming {
            let recoverable = true;
            self.changes
                .push(Change::ExitedUnformed { cause, recoverable });
        } else if self.phase == Phase::Running && self.tasks[rank].phase == TaskPhase::HandedOver {
            // Its replacement has died before joining, so no shutdown may wait for one any more.
            self.task_failures += 1;
            self.set_task_phase(context, rank, TaskPhase::Dead(cause));
            self.go_on_without(context, rank);
        } else {
            self.fail_task(context, rank, cause);
        }
    }

    /// An operator fails a task that is running, as if it had died.
    pub fn evict(&mut self, context: Context<'_>, rank: u32, reason: &str) -> Result<()> {
        let obstacle = match (&self.phase, &self.tasks[rank].phase) {
            (Phase::Forming, _) => "the cluster has not formed yet",
            (Phase::Failed(_), _) => "the job has already failed",
            (Phase::Finished, _) => "the job has finished",
            (_, TaskPhase::Vacant) => "it has not joined",
            (_, TaskPhase::Left) => "it has left",
            (_, TaskPhase::HandedOver) => "it waits to be replaced",
            (_, TaskPhase::Dead(_)) => "it has already failed",
            (_, TaskPhase::Active | TaskPhase::ShuttingDown) => {
                let how = match reason.trim() {
                    "" => "was evicted".to_owned(),
                    reason => clip(format!("was evicted: {reason}"), REPORT_BYTES),
                };
                self.blame(context, rank, Code::Aborted, &how);
                return Ok(());
            }
        };
        let task = self.config.layout.task(rank);
        Err(error!(
            FailedPrecondition,
            "{task} is not running, and cannot be evicted: {obstacle}"
        ))
    }

    /// `whereabouts` says what the tasks that are not shutting down are doing.
    pub fn time_out_shutdown(&mut self, context: Context<'_>, whereabouts: &str) {
        let layout = &self.config.layout;
        let missing = self.not_shutting_down();
        let origin = missing.first().map(|rank| layout.task(*rank));
        let cause = error!(
            DeadlineExceeded,
            "shutdown timed out after {}; {whereabouts}. A task that ends long before the others \
             should call `leave`",
            show_duration(self.config.shutdown_timeout)
        );
        let cause = cause
            .with_missing(layout.names(missing))
            .into_root(origin, false);
        let answer = Answer::from(cause.clone().with_reason(Reason::Fatal));
        for client in self.members() {
            self.changes.push(Change::ShutdownEnded {
                client,
                answer: answer.clone(),
            });
        }
        self.fail_cluster(context, cause);
    }

    /// Fails a task. `how` follows its name in the root cause.
    fn blame(&mut self, context: Context<'_>, rank: u32, code: Code, how: &str) {
        let cause = Error::new(code, format!("{} {how}", self.holder_name(rank)));
        let task = self.config.layout.task(rank);
        self.fail_task(context, rank, cause.into_root(Some(task), false));
    }

    fn fail_task(&mut self, context: Context<'_>, rank: u32, cause: Error) {
        let entry = &self.tasks[rank];
        let (Phase::Running, Some(client)) = (&self.phase, entry.member()) else {
            return;
        };
        let recoverable = entry.recoverable;
        self.task_failures += 1;
        self.set_task_phase(context, rank, TaskPhase::Dead(cause.clone()));
        if !recoverable {
            return self.fail_cluster(context, cause);
        }
        self.changes.push(Change::Lost {
            rank,
            client,
            cause,
        });
        self.release(context, rank);
        if self.tasks.counts().shutting_down == 0 {
            // Nobody waits in shutdown any more, and a replacement may have hours of work to do.
            self.shutdown_began = None;
        }
        self.go_on_without(context, rank);
    }

    /// The members stay members, so that they can still read the store and be told why.
    fn fail_cluster(&mut self, context: Context<'_>, cause: Error) {
        self.phase = Phase::Failed(cause.clone());
        self.shutdown_began = None;
        let members = self.members();
        self.changes.push(Change::Failed { cause, members });
        self.try_to_form(context);
    }
}

//! The shutdown barrier, and leaving without it.

use super::change::Change;
use super::tasks::TaskPhase;
use super::{Context, Membership, Phase};
use crate::error::error;
use crate::state::answer::Answer;
use crate::state::call::{Caller, ClientId, Outcome, Step, Time, Wait};

impl Membership {
    /// The caller stays a member until all have shut down, so that it still hears of a failure.
    /// It will do no more work, so no round waits for it. Its heartbeats still answer a preemption
    /// notice, or the others could agree on a step that it has passed.
    pub fn shut_down(&mut self, context: Context<'_>, caller: &Caller) -> Outcome {
        if self.config.shutdown_timeout.is_zero() {
            return self.leave(context, caller);
        }
        let rank = caller.running_rank()?;
        // Its status still says that it is connected, so watchers have nothing to hear.
        self.tasks.set_phase(rank, TaskPhase::ShuttingDown);
        let name = self.holder_name(rank);
        self.changes.push(Change::ShuttingDown {
            rank,
            client: caller.call.client,
            name,
        });
        self.shutdown_began.get_or_insert(context.now);
        self.try_to_finish(context);
        Ok(Step::Wait(Wait::Shutdown))
    }

    pub fn leave(&mut self, context: Context<'_>, caller: &Caller) -> Outcome {
        self.let_leave(context, caller.running_rank()?);
        Ok(Step::Done(Answer::done()))
    }

    /// It does nothing unless the task is a member of a running cluster.
    pub fn let_leave(&mut self, context: Context<'_>, rank: u32) {
        let (Phase::Running, Some(client)) = (&self.phase, self.tasks[rank].member()) else {
            return;
        };
        let name = self.holder_name(rank);
        self.changes.push(Change::Left { rank, client, name });
        self.release(context, rank);
        self.go_on_without(context, rank);
    }

    /// Whether some task has ended its work in this generation.
    pub fn has_any_left(&self) -> bool {
        (0..self.config.layout.size()).any(|rank| self.tasks[rank].phase == TaskPhase::Left)
    }

    /// The caller goes as a task that dies does, but that is no failure.
    pub fn hand_over(&mut self, context: Context<'_>, caller: &Caller) -> Outcome {
        let rank = caller.active_rank()?;
        if !self.tasks[rank].recoverable {
            let task = self.config.layout.task(rank);
            return Err(error!(
                FailedPrecondition,
                "{task} cannot be replaced, because its job is not recoverable (recoverable, --recoverable)"
            ));
        }
        let name = self.holder_name(rank);
        self.changes.push(Change::HandedOver {
            rank,
            client: caller.call.client,
            name,
        });
        self.set_task_phase(context, rank, TaskPhase::HandedOver);
        self.release(context, rank);
        self.go_on_without(context, rank);
        Ok(Step::Done(Answer::done()))
    }

    /// Gives a free place to its candidate, or else completes whatever needed only that task.
    pub(super) fn go_on_without(&mut self, context: Context<'_>, rank: u32) {
        self.try_to_admit(context, rank);
        if !self.tasks[rank].is_held() {
            self.excuse_from_proposing(rank);
        }
        // The work of a task that hands over is not done. Nor is that of one that dies, but those who
        // wait in shutdown are not kept for a replacement that may never come.
        let may_finish = match self.tasks[rank].phase {
            TaskPhase::Left => true,
            TaskPhase::Dead(_) => self.tasks.counts().shutting_down > 0,
            _ => false,
        };
        if may_finish {
            self.try_to_finish(context);
        }
    }

    /// A generation finishes when no task is at work or has yet to come. The lost are not waited for.
    fn try_to_finish(&mut self, context: Context<'_>) {
        let counts = self.tasks.counts();
        if counts.active + counts.vacant > 0 {
            return;
        }
        self.phase = Phase::Finished;
        self.shutdown_began = None;
        let done = Answer::done();
        let refusal = error!(Aborted, "generation {} has shut down", self.generation);
        for (client, rank) in self.ranked_members() {
            self.changes.push(Change::ShutdownEnded {
                client,
                answer: done.clone(),
            });
            self.changes.push(Change::Dismissed {
                client,
                refusal: refusal.clone(),
            });
            self.release(context, rank);
        }
        self.changes.push(Change::Finished);
        self.try_to_form(context);
    }

    /// The clients that are owed the generation's outcome, whether or not they are still members.
    pub fn clients_to_tell(&self) -> impl Iterator<Item = ClientId> {
        let living = (self.tasks.iter()).filter(|entry| !matches!(entry.phase, TaskPhase::Dead(_)));
        living.filter_map(|entry| Some(entry.process.as_ref()?.client))
    }

    pub fn shutdown_began(&self) -> Option<Time> {
        self.shutdown_began
    }

    pub fn shutdown_deadline(&self) -> Time {
        match self.shutdown_began {
            Some(began) => began.saturating_add(self.config.shutdown_timeout),
            None => Time::MAX,
        }
    }

    /// How many tasks are shutting down or have left.
    pub fn done_count(&self) -> usize {
        let counts = self.tasks.counts();
        counts.shutting_down + counts.left
    }

    /// The tasks that the shutdown is waiting for.
    pub fn not_shutting_down(&self) -> Vec<u32> {
        let working = self
            .tasks
            .ranks(|entry| matches!(entry.phase, TaskPhase::Active | TaskPhase::Vacant));
        if working.is_empty() {
            return self
                .tasks
                .ranks(|entry| entry.phase == TaskPhase::HandedOver);
        }
        working
    }
}

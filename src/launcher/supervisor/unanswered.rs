//! What a host does about a signal when no order follows, because the coordinator or its disk is stuck.
//!
//! It does to its own tasks what the order would have said, so a late order changes nothing.

use std::time::Duration;

use super::{Asked, End, Lease, Supervisor};
use crate::hosts::{Demand, Failure};
use crate::launcher::worker::KILL_GRACE;
use crate::{Code, Error};

/// How long the coordinator has to give an order. Tasks that ended before it knew why would be blamed.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long other hosts' tasks may take to stop, and the coordinator to say so.
const TIME_TO_STOP: Duration = KILL_GRACE.saturating_mul(2).saturating_add(PATIENCE);

/// A signal that has been reported to the coordinator.
#[derive(Clone, Copy)]
pub(super) struct Asking {
    since: Duration,
    /// How often this host has had Ctrl-C as the holder. Without any, its tasks have the grace.
    interrupts: u8,
    has_had_order: bool,
}

impl Asking {
    fn new(since: Duration) -> Asking {
        Asking {
            since,
            interrupts: 0,
            has_had_order: false,
        }
    }
}

impl Supervisor {
    /// Notes a signal after which the tasks may checkpoint.
    pub(super) fn ask_to_drain(&mut self) {
        let now = self.clock.read();
        // Tasks that are stopping already need no further order.
        let has_grace = (self.tasks.as_ref()).is_some_and(|it| !it.grace_left(now).is_zero());
        self.asking.get_or_insert(Asking {
            has_had_order: has_grace || self.failed_at.is_some(),
            ..Asking::new(now)
        });
    }

    /// Notes a signal that fails the job.
    pub(super) fn ask_to_abort(&mut self) {
        let earlier = self.asking.filter(|it| it.interrupts > 0);
        let mut asking = earlier.unwrap_or(Asking::new(self.clock.read()));
        asking.interrupts = asking.interrupts.saturating_add(1);
        self.asking = Some(asking);
    }

    /// Notes that an order has come.
    pub(super) fn note_answer(&mut self) {
        if let Some(asking) = &mut self.asking {
            asking.has_had_order = true;
        }
    }

    /// Ends the tasks, and then this host's part in the job, if the coordinator does not.
    pub(super) fn act_unanswered(&mut self) -> Option<End> {
        let asking = self.asking?;
        let now = self.clock.read();
        let waited = now.saturating_sub(asking.since);
        let grace = self.policy().preempt_grace;
        // Any signal but SIGKILL would wake paused tasks, beside which a later generation may run.
        if self.lease != Lease::Valid && (waited >= grace || asking.interrupts > 0) {
            return Some(self.unanswered_end(asking));
        }
        if waited < PATIENCE {
            return None;
        }
        if self.has_processes() {
            self.end_tasks_unordered(now, asking);
            return None;
        }
        let is_over = match self.setup.role.holder() {
            // Other hosts' tasks keep their grace, in case the disk comes back.
            Some(holder) => {
                let is_due = asking.interrupts > 0 || self.setup.is_standalone || waited >= grace;
                is_due && holder.coordinator.disk_delay() >= PATIENCE
            }
            None if asking.has_had_order => waited >= grace.saturating_add(TIME_TO_STOP),
            None => waited >= TIME_TO_STOP,
        };
        is_over.then(|| self.unanswered_end(asking))
    }

    fn end_tasks_unordered(&mut self, now: Duration, asking: Asking) {
        let Some(tasks) = self.tasks.as_mut().filter(|_| self.lease == Lease::Valid) else {
            return;
        };
        if let (Asked::Interruption(signal), 1..) = (self.asked, asking.interrupts) {
            return tasks.interrupt(now, asking.interrupts, signal);
        }
        // Tasks that were ordered to stop have deadlines already.
        if self.failed_at.is_some() {
            return;
        }
        let orders = (0..).map_while(|rank| Some(tasks.worker(rank)?.order.clone()));
        for (local_rank, mut order) in Vec::from_iter(orders).into_iter().enumerate() {
            if order.demand == Demand::Run && !order.has_joined {
                order.demand = Demand::Preempt;
                tasks.obey(now, local_rank, order, &mut self.setup.spawner, None);
            }
        }
        tasks.start_grace(asking.since);
    }

    fn unanswered_end(&self, asking: Asking) -> End {
        let obstacle = match self.is_holder() {
            true => "the coordinator cannot save its state",
            false => "the coordinator has not answered",
        };
        let (status, words) = match asking.interrupts {
            0 => {
                let status = self.policy().preempt_status.unwrap_or(1);
                (
                    status,
                    format!("a signal came, and {obstacle}, so the exit status is {status}"),
                )
            }
            _ => (
                1,
                format!("`coordinator run` was interrupted, and {obstacle}"),
            ),
        };
        let failure = Failure {
            cause: Error::new(Code::Aborted, words.clone()),
            output: Vec::new(),
            restarts: 0,
        };
        End {
            status,
            failure: Some(failure),
            note: (status != 1).then_some(words),
        }
    }
}

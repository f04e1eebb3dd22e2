//! What `run` does when the job reaches one of the system's limits.

use std::time::Duration;

use rustix::process::Signal;

use super::Supervisor;
use crate::status::Condition;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A shortage that is found this many times in a row is not a passing one.
const CHECKS: u32 = 5;

#[derive(Default)]
pub struct LimitWatch {
    next_check: Duration,
    shortages: u32,
}

impl Supervisor<'_> {
    /// Fails a job whose tasks wait for others that the coordinator has no room to let in.
    pub(super) fn watch_limits(&mut self, now: Duration) {
        let limits = &self.policy.tight_limits;
        let watch = &mut self.limit_watch;
        if limits.is_empty() || self.failure.is_some() || now < watch.next_check {
            return;
        }
        watch.next_check = now + CHECK_INTERVAL;
        let tasks = self.coordinator.status().tasks;
        let any_waits = tasks
            .iter()
            .any(|task| task.activity.condition == Condition::Waiting);
        let Some(limit) = limits.iter().find(|limit| any_waits && limit.is_reached()) else {
            watch.shortages = 0;
            return;
        };
        watch.shortages += 1;
        if watch.shortages >= CHECKS {
            let reason = format!("a limit was reached: {}", limit.advice);
            self.abort(&reason, Signal::TERM);
        }
    }

    /// Words to end a failure's line with, if a limit may be its cause.
    pub(super) fn advice_on_limits(&self, cause: &str) -> String {
        let mut words = String::new();
        for limit in &self.policy.tight_limits {
            if !cause.contains(&limit.advice) {
                words += &format!("; a limit may be the cause: {}", limit.advice);
            }
        }
        words
    }
}

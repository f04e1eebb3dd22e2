//! The list with which `run` ends: each restart, its cause, and the time that it cost.

use std::collections::VecDeque;
use std::time::Duration;

use crate::output::console::say;
use crate::text::{counted, show_duration};

/// How many restarts are listed. The total counts them all.
const LISTED: usize = 20;

struct Restart {
    /// Among the job's restarts, of which this host may not have seen all.
    number: u64,
    cause: String,
    /// The one task that was replaced, if it was not all.
    rank: Option<usize>,
    failed_at: Duration,
    /// Until the new processes had joined, or else until they had been started.
    cost: Duration,
    is_open: bool,
}

/// Times are by the supervisor's clock.
#[derive(Default)]
pub struct RestartLog {
    latest: VecDeque<Restart>,
    count: usize,
    cost_of_unlisted: Duration,
}

impl RestartLog {
    pub fn last_number(&self) -> u64 {
        self.latest.back().map_or(0, |restart| restart.number)
    }

    /// `rank` is the task that is replaced, if it is not all.
    pub fn add(
        &mut self,
        number: u64,
        cause: String,
        rank: Option<usize>,
        failed_at: Duration,
        now: Duration,
    ) {
        for earlier in &mut self.latest {
            // Its processes have failed too, so the job has made no progress since.
            if earlier.is_open && (rank.is_none() || earlier.rank == rank) {
                earlier.cost = earlier
                    .cost
                    .max(failed_at.saturating_sub(earlier.failed_at));
                earlier.is_open = false;
            }
        }
        if self.latest.len() == LISTED
            && let Some(oldest) = self.latest.pop_front()
        {
            self.cost_of_unlisted += oldest.cost;
        }
        self.count += 1;
        self.latest.push_back(Restart {
            number,
            cause,
            rank,
            failed_at,
            cost: now.saturating_sub(failed_at),
            is_open: true,
        });
    }

    /// The new processes have been started, and perhaps have joined. `rank` is as in [`RestartLog::add`].
    pub fn note_progress(&mut self, rank: Option<usize>, now: Duration, have_joined: bool) {
        for restart in self
            .latest
            .iter_mut()
            .filter(|it| it.is_open && it.rank == rank)
        {
            restart.cost = now.saturating_sub(restart.failed_at);
            restart.is_open = !have_joined;
        }
    }

    pub fn say(&self) {
        if self.count == 0 {
            return;
        }
        let costs = self.latest.iter().map(|restart| restart.cost);
        let total = show_duration(costs.sum::<Duration>() + self.cost_of_unlisted);
        say(&format!(
            "{} cost {total} in all:",
            counted(self.count, "restart")
        ));
        for restart in &self.latest {
            let (at, cost) = (
                show_duration(restart.failed_at),
                show_duration(restart.cost),
            );
            say(&format!(
                "  {}. {cost}, at {at} into the run: {}",
                restart.number, restart.cause
            ));
        }
    }
}

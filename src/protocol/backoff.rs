//! How long a restart waits, so that a fault which needs a minute to clear does not use them all up.

use std::time::Duration;

use super::codec::record;
use crate::text::show_duration;

/// Tasks that fail sooner than this have failed at once.
pub const AT_ONCE: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// A host keeps one for restarts of all tasks, and the rules one for each task that is replaced alone.
#[derive(Clone, Default, PartialEq)]
pub struct Backoff {
    started_at: Duration,
    next_pause: Duration,
}
record!(Backoff: started_at, next_pause);

impl Backoff {
    pub fn note_start(&mut self, now: Duration) {
        self.started_at = now;
    }

    /// The pause before the restart. One quick failure may be chance, and costs none.
    pub fn pause(&mut self, failed_at: Duration) -> Duration {
        if failed_at.saturating_sub(self.started_at) >= AT_ONCE {
            self.next_pause = Duration::ZERO;
            return Duration::ZERO;
        }
        let pause = self.next_pause;
        self.next_pause = (2 * pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        pause
    }
}

/// Words for a pause that is not zero.
pub fn describe_pause(pause: Duration) -> String {
    let pause = show_duration(pause);
    format!("the last restart failed at once, so the next waits for {pause}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quick_failures_double_the_pause_and_a_good_run_ends_it() {
        let mut backoff = Backoff::default();
        let lifetimes = [1, 1, 9, 1, 1, 1, 1, 1, 1, 10, 1, 1].map(Duration::from_secs);
        let pauses = lifetimes.map(|lifetime| backoff.pause(lifetime).as_secs());
        assert_eq!(pauses, [0, 1, 2, 4, 8, 16, 32, 60, 60, 0, 0, 1]);
    }
}

//! How long a restart waits, so that a fault which needs a minute to clear does not use them all up.

use std::time::Duration;

use crate::output::console::say;
use crate::text::show_duration;

/// Tasks that fail sooner than this have failed at once.
const AT_ONCE: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Times are by the supervisor's clock.
#[derive(Clone, Default)]
pub struct Backoff {
    started_at: Duration,
    next_pause: Duration,
}

impl Backoff {
    pub fn note_start(&mut self, now: Duration) {
        self.started_at = now;
    }

    /// The pause before the restart, which it also announces. One quick failure may be chance, and costs none.
    pub fn pause(&mut self, failed_at: Duration) -> Duration {
        if failed_at.saturating_sub(self.started_at) >= AT_ONCE {
            self.next_pause = Duration::ZERO;
            return Duration::ZERO;
        }
        let pause = self.next_pause;
        self.next_pause = (2 * pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        if !pause.is_zero() {
            let pause = show_duration(pause);
            say(&format!(
                "the last restart failed at once, so the next waits for {pause}"
            ));
        }
        pause
    }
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

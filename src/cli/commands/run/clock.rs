//! The supervisor's time, which leaves out that for which the job was stopped or frozen.

use std::time::{Duration, Instant};

/// The supervisor looks at the job, and at its clock, at least this often.
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Clock {
    awake: Duration,
    last_read: Instant,
}

impl Clock {
    pub fn start() -> Clock {
        Clock {
            awake: Duration::ZERO,
            last_read: Instant::now(),
        }
    }

    /// The time since the start. A long gap since the last reading was a pause.
    pub fn read(&mut self) -> Duration {
        let now = Instant::now();
        self.awake += (now - self.last_read).min(2 * POLL_INTERVAL);
        self.last_read = now;
        self.awake
    }

    /// What it read last.
    pub fn last(&self) -> Duration {
        self.awake
    }

    pub fn after(&mut self, delay: Duration) -> Duration {
        self.read().saturating_add(delay)
    }
}

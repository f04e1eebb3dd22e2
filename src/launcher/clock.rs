//! The supervisor's time, which leaves out that for which the job was stopped or frozen.

use std::time::{Duration, Instant};

use crate::clock::AwakeClock;

/// The supervisor looks at the job, and at its clock, at least this often.
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Clock {
    started: Instant,
    awake: AwakeClock,
}

impl Clock {
    pub fn start() -> Clock {
        Clock {
            started: Instant::now(),
            awake: AwakeClock::default(),
        }
    }

    /// The time since the start. A long gap since the last reading was a pause.
    pub fn read(&mut self) -> Duration {
        let now = self.started.elapsed();
        self.awake.promise(now, 2 * POLL_INTERVAL);
        self.awake.read(now)
    }
}

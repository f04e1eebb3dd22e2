//! The staleness thread: it fires deadlines when they are due, and logs waits that drag on.

use std::time::{Duration, Instant};

use super::shared::Shared;
use crate::logging;
use crate::state::Input;

pub fn run(shared: &Shared) {
    let _log_thread = logging::Reservation::new();
    let long_wait = shared
        .config
        .heartbeat_timeout
        .saturating_mul(3)
        .clamp(Duration::from_secs(1), Duration::from_secs(60));
    let mut next_look = Instant::now() + long_wait;
    loop {
        shared.apply(Input::Tick);
        shared.release_welcomes();
        if Instant::now() >= next_look {
            next_look = Instant::now() + long_wait / 4;
            let now = shared.started.elapsed();
            let has_long_wait = shared.core.lock().state.has_long_wait(now, long_wait);
            if has_long_wait && let Some(line) = shared.snapshot().longest_wait(long_wait) {
                logging::warn!("{line}");
                next_look = Instant::now() + long_wait;
            }
        }
        let mut core = shared.core.lock();
        if !core.stopped {
            let next_tick = shared.started + core.next_tick;
            let next_welcome = core.commits.next_welcome().unwrap_or(next_tick);
            shared
                .tick_sooner
                .wait_until(&mut core, next_tick.min(next_welcome));
        }
        if core.stopped {
            return;
        }
    }
}

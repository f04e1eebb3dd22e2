//! A bound on the log lines that unidentified peers can cause.

use std::fmt::Arguments;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::logging;

const WINDOW: Duration = Duration::from_secs(10);
const LINES_PER_WINDOW: u64 = 5;

#[derive(Default)]
pub struct Throttle {
    window: Mutex<Option<Window>>,
}

struct Window {
    began: Instant,
    /// The lines that were logged or left out since then.
    offered: u64,
}

impl Throttle {
    pub fn warn(&self, line: Arguments<'_>) {
        match self.admit() {
            None => {}
            Some(0) => logging::warn!("{line}"),
            Some(skipped) => logging::warn!("{line} ({skipped} such lines were left out)"),
        }
    }

    /// If one more line may be logged, returns how many were left out just before it.
    fn admit(&self) -> Option<u64> {
        let mut window = self.window.lock();
        let mut skipped = 0;
        if let Some(ended) = window.take_if(|window| window.began.elapsed() > WINDOW) {
            skipped = ended.offered.saturating_sub(LINES_PER_WINDOW);
        }
        let window = window.get_or_insert_with(|| Window {
            began: Instant::now(),
            offered: 0,
        });
        window.offered += 1;
        (window.offered <= LINES_PER_WINDOW).then_some(skipped)
    }
}

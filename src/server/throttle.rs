//! A bound on the log lines that strangers can cause.

use std::fmt::Arguments;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const WINDOW: Duration = Duration::from_secs(10);
const LINES_PER_WINDOW: u64 = 5;

/// When the window began, and how many lines have been offered in it.
#[derive(Default)]
pub struct Throttle(Mutex<Option<(Instant, u64)>>);

impl Throttle {
    pub fn warn(&self, line: Arguments<'_>) {
        let mut window = self.0.lock();
        let ended = window.take_if(|(began, _)| began.elapsed() > WINDOW);
        let (_, offered) = window.get_or_insert_with(|| (Instant::now(), 0));
        *offered += 1;
        let offered = *offered;
        drop(window);
        match ended.map_or(0, |(_, offered)| offered.saturating_sub(LINES_PER_WINDOW)) {
            0 if offered > LINES_PER_WINDOW => {}
            0 => log::warn!("{line}"),
            skipped => log::warn!("{line} ({skipped} such lines were left out)"),
        }
    }
}

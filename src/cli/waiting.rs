//! A progress line for a client command that waits.

use std::thread;
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, TryRecvError};

use crate::output::console::{LONG_WAIT, Progress};
use crate::text::show_duration;

/// Runs `wait`, and says so if that takes long. `what` follows the word "waiting".
pub fn with_progress<T>(what: &str, timeout: Duration, wait: impl FnOnce() -> T) -> T {
    with_late_progress(|| what.to_owned(), timeout, wait)
}

/// The same, for words that are worth finding out only once the wait is long.
pub fn with_late_progress<T>(
    what: impl FnOnce() -> String + Send,
    timeout: Duration,
    wait: impl FnOnce() -> T,
) -> T {
    if timeout <= LONG_WAIT {
        return wait();
    }
    let (is_waiting, end) = crossbeam_channel::bounded::<()>(0);
    thread::scope(|scope| {
        // With no thread to be had, only the line is lost.
        let _ = thread::Builder::new().spawn_scoped(scope, || {
            if end.recv_timeout(LONG_WAIT) == Err(RecvTimeoutError::Timeout) {
                let mut progress = Progress::default();
                let (what, timeout) = (what(), show_duration(timeout));
                // The wait may have ended meanwhile.
                if end.try_recv() == Err(TryRecvError::Empty) {
                    progress.show(format!("waiting {what} (timeout: {timeout})"));
                }
                let _ = end.recv();
            }
        });
        let outcome = wait();
        drop(is_waiting);
        outcome
    })
}

//! Lines for the user that need no GIL, and so can be said while it is held.

use std::env;
use std::io::{self, Write};

pub fn say(line: &str) {
    let _ = io::stderr().write_all(format!("coordination_service: {line}\n").as_bytes());
}

/// If so, `run` says the root cause, once for all its tasks.
pub fn is_under_run() -> bool {
    env::var_os("COORDINATOR_STOP_GRACE").is_some()
}

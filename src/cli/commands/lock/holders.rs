//! Who holds a lock, and whether that is a `lock` that this one runs under.
//!
//! Asking the coordinator for the holder, and not comparing names, is right however a lock or an
//! address is spelled, and for a variable that has outlived its `lock`.

use std::{env, process};

use crate::Store;
use crate::protocol::LockHolder;
use crate::sys::host_name;

/// Lists each `lock` that a command runs under, as `host n01, pid 811;`.
pub const VARIABLE: &str = "COORDINATOR_LOCK_HOLDERS";

/// The variable's value for this process's command.
pub fn with_this_process() -> String {
    let outer = env::var(VARIABLE).unwrap_or_default();
    format!("{outer}{};", entry(&host_name(), process::id()))
}

fn entry(host: &str, pid: u32) -> String {
    format!("host {host}, pid {pid}")
}

/// A failure gives `None`. The wait for the lock meets the same failure, and reports it.
pub fn holder_of(store: &Store, name: &str) -> Option<LockHolder> {
    store.lock_holder(name).ok().flatten()
}

/// Whether a wait for this lock would be a wait for this process's own end.
pub fn is_held_by_outer_lock(store: &Store, name: &str) -> bool {
    let Ok(outer) = env::var(VARIABLE) else {
        return false;
    };
    let holder = holder_of(store, name).filter(|holder| !holder.is_lapsing);
    let held_by = holder.and_then(|holder| Some(entry(&holder.host, holder.pid?)));
    held_by.is_some_and(|held_by| outer.split_terminator(';').any(|lock| lock == held_by))
}

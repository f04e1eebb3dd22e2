//! Who holds a lock, and whether that is a `lock` that this one runs under.
//!
//! The coordinator names the holder when a wait times out. Asking it, and not comparing names, is right
//! however a lock or an address is spelled, and for a variable that has outlived its `lock`.

use std::time::Duration;
use std::{env, process};

use crate::Store;
use crate::sys::host_name;

/// Lists each `lock` that a command runs under, as `host n01, pid 811;`.
pub const VARIABLE: &str = "COORDINATOR_LOCK_HOLDERS";

/// The variable's value for this process's command.
pub fn with_this_process() -> String {
    let outer = env::var(VARIABLE).unwrap_or_default();
    format!("{outer}host {}, pid {};", host_name(), process::id())
}

/// Such as `a client on host n01, pid 811`. It does not wait, and keeps no lock.
pub fn holder_of(store: &Store, name: &str) -> Option<String> {
    let refusal = store.lock(name, Duration::ZERO).err()?;
    let (_, rest) = refusal.message().rsplit_once(" (held by ")?;
    Some(rest.rsplit_once(')')?.0.to_owned())
}

pub fn is_held_by_outer_lock(store: &Store, name: &str) -> bool {
    let Ok(outer) = env::var(VARIABLE) else {
        return false;
    };
    holder_of(store, name).is_some_and(|holder| {
        let mut outer = outer.split_terminator(';');
        outer.any(|process| holder.ends_with(&format!(" on {process}")))
    })
}

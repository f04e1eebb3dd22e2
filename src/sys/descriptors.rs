//! This process's descriptors.

use std::fs;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub fn limit() -> Option<u64> {
    getrlimit(Resource::Nofile).current
}

pub fn in_use() -> u64 {
    fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64
}

pub fn raise_limit() {
    let limit = getrlimit(Resource::Nofile);
    // Programs under `run` inherit it, and some walk every possible descriptor.
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(1 << 20);
    if limit.current.is_none_or(|current| current >= wanted) {
        return;
    }
    let raised = Rlimit {
        current: Some(wanted),
        ..limit
    };
    if let Err(error) = setrlimit(Resource::Nofile, raised) {
        crate::logging::warn!("cannot raise the descriptor limit to {wanted}: {error}");
    }
}

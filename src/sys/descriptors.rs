//! This process's descriptors, and the host's listening sockets.

use std::fs;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// How `/proc/net/tcp` writes the state of a listening socket.
const LISTENING: &str = "0A";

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

/// Whether any process listens on a TCP port. Binding it to find out could take it from one that is about to.
pub fn has_listener(port: u16) -> bool {
    let suffix = format!(":{port:04X}");
    let is_listener = |socket: &str| {
        let fields: Vec<_> = socket.split_whitespace().take(4).collect();
        matches!(fields[..], [_, local, _, LISTENING] if local.ends_with(&suffix))
    };
    ["/proc/net/tcp", "/proc/net/tcp6"]
        .iter()
        .any(|path| fs::read_to_string(path).is_ok_and(|table| table.lines().any(is_listener)))
}

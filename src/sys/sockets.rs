//! The TCP sockets of this network namespace.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};

use rustix::process::geteuid;

/// How `/proc/net/tcp` writes states.
const ESTABLISHED: &str = "01";
const CONNECTING: &str = "02";
const LISTENING: &str = "0A";
/// It writes 127.0.0.1 as this number, at the end of an address.
const LOOPBACK: u32 = u32::from_ne_bytes([127, 0, 0, 1]);

/// `is_meant` gets each socket's columns.
fn any(is_meant: impl Fn(&[&str]) -> bool) -> bool {
    let has_one = |table: String| {
        table
            .lines()
            .any(|line| is_meant(&Vec::from_iter(line.split_whitespace())))
    };
    ["/proc/net/tcp6", "/proc/net/tcp"]
        .iter()
        .any(|path| fs::read_to_string(path).is_ok_and(has_one))
}

/// Whether any process listens on a port. Binding it to find out could take it from one that is about to.
#[cfg(feature = "cli")]
pub fn has_listener(port: u16) -> bool {
    let suffix = format!(":{port:04X}");
    any(|socket| matches!(socket, [_, local, _, LISTENING, ..] if local.ends_with(&suffix)))
}

/// The same for a process of this user.
#[cfg(feature = "cli")]
pub fn has_own_listener(port: u16) -> bool {
    let (suffix, user) = (
        format!(":{port:04X}"),
        rustix::process::geteuid().as_raw().to_string(),
    );
    any(
        |socket| matches!(socket, [_, local, _, LISTENING, _, _, _, owner, ..] if local.ends_with(&suffix) && *owner == user),
    )
}

/// Whether a connection to a port is open, or has ended within about a minute.
pub fn has_had_clients(port: u16) -> bool {
    let suffix = format!(":{port:04X}");
    any(|socket| match socket {
        [_, _, _, CONNECTING | LISTENING, ..] => false,
        [_, local, remote, ..] => local.ends_with(&suffix) || remote.ends_with(&suffix),
        _ => false,
    })
}

/// Whether this user has the socket that is connected from one port of 127.0.0.1 to another.
pub fn is_own(from: SocketAddr, to: u16) -> bool {
    let [from_end, to_end] = [from.port(), to].map(|port| format!("{LOOPBACK:08X}:{port:04X}"));
    let user = geteuid().as_raw().to_string();
    // A socket that its process has closed shows root as its owner, and no inode.
    let is_meant = |socket: &[&str]| {
        matches!(socket, [_, local, remote, ESTABLISHED, _, _, _, owner, _, inode, ..]
            if local.ends_with(&from_end) && remote.ends_with(&to_end) && *owner == user && *inode != "0")
    };
    // The kernel may skip a line while other sockets come and go.
    from.ip() == Ipv4Addr::LOCALHOST && (0..3).any(|_| any(is_meant))
}

//! Whether the hosts that a launcher names lead to the leader.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use super::launchers::NamedHost;
use crate::agent::ConnectOptions;
use crate::error::{Result, error};
use crate::transport::address::Address;
use crate::transport::net::spawn;

/// How long the leader spends on looking for itself. Without an answer by then, it carries on.
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);

/// Makes a client look for the coordinator on each of these hosts in turn.
pub fn try_each(options: &mut ConnectOptions, hosts: Vec<NamedHost>) {
    if hosts.len() > 1 {
        options.resolver = Arc::new(move |address| resolve_all(&hosts, address.port));
    }
}

/// Fails only if no name resolves.
fn resolve_all(hosts: &[NamedHost], port: u16) -> io::Result<Vec<SocketAddr>> {
    let mut peers = Vec::new();
    let mut failure = None;
    for NamedHost { host, .. } in hosts {
        match Address::new(host, port).resolve() {
            Ok(found) => peers.extend(found),
            Err(cause) => failure = failure.or(Some(cause)),
        }
    }
    match failure {
        Some(cause) if peers.is_empty() => Err(cause),
        _ => Ok(peers),
    }
}

/// Fails if the other tasks, which look for the leader at these hosts, are sure not to find it.
/// It must be listening on `port` already.
pub fn check_leader(hosts: &[NamedHost], port: u16) -> Result<()> {
    let Some(NamedHost { variable, host }) = hosts.first() else {
        return Ok(());
    };
    // The system's resolver has no timeout, so it runs on a thread that can be left behind.
    let (sender, verdict) = crossbeam_channel::bounded(1);
    let hosts = hosts.to_vec();
    spawn("coord-resolve", None, move || {
        let _ = sender.send(all_lead_elsewhere(&hosts, port));
    })?;
    match verdict.recv_timeout(CHECK_TIMEOUT) {
        Ok(false) => Ok(()),
        Ok(true) => Err(error!(
            InvalidArgument,
            "{variable} sends the other tasks to {host}, but this task, which hosts the coordinator, is on {}. \
             Name that host there, or in COORDINATOR_ADDRESS together with COORDINATOR_EMBED=1",
            crate::sys::host_name()
        )),
        Err(_) => {
            crate::logging::warn!(
                "{variable} sends the other tasks to {host}, which does not seem to be this host"
            );
            Ok(())
        }
    }
}

fn all_lead_elsewhere(hosts: &[NamedHost], port: u16) -> bool {
    // A new pod's name may take a while to resolve.
    let Ok(peers) = resolve_all(hosts, port) else {
        return false;
    };
    let is_own = |peer: &SocketAddr| UdpSocket::bind((peer.ip(), 0)).is_ok();
    // An address of another host may still be forwarded to this one, which only a call can show.
    let is_dead_end = |peer| match TcpStream::connect_timeout(peer, 2 * CHECK_TIMEOUT) {
        Ok(_) => false,
        Err(error) => error.kind() != ErrorKind::TimedOut,
    };
    !peers.iter().any(is_own) && peers.iter().all(is_dead_end)
}

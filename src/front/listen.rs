//! Opening a port. In each function, `network` fails if the port must stay on loopback.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use socket2::{Domain, SockRef, Socket, Type};

use crate::error::{Result, error};
use crate::sys::host_name;
use crate::transport::address::Address;

/// The kernel cuts this to `net.core.somaxconn`. With std's 128, a burst of joins waits for retransmits.
const BACKLOG: i32 = 65_535;

fn check_access(address: SocketAddr, network: &Result<()>) -> Result<()> {
    match network {
        Err(obstacle) if !address.ip().to_canonical().is_loopback() => Err(error!(
            InvalidArgument,
            "refusing to listen on {address}: {}",
            obstacle.message()
        )),
        _ => Ok(()),
    }
}

fn open(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM, None) {
        Err(_) if address.is_ipv6() && address.ip().is_unspecified() => {
            return open((Ipv4Addr::UNSPECIFIED, address.port()).into());
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

pub fn bind(address: &Address, network: &Result<()>) -> Result<TcpListener> {
    if !address.others.is_empty() {
        return Err(error!(
            InvalidArgument,
            "cannot listen on {address}, which is a list"
        ));
    }
    let mut cause = io::Error::other("the name has no address");
    let candidates = address
        .resolve()
        .map_err(|cause| error!(InvalidArgument, "cannot resolve {address}: {cause}"))?;
    let is_loopback = |candidate: &SocketAddr| candidate.ip().is_loopback();
    if !address.is_loopback() && candidates.first().is_some_and(is_loopback) {
        let meaning = format!(
            "{} stands for {} on this host",
            address.host,
            candidates[0].ip()
        );
        // Debian maps a host's own name to 127.0.1.1, while the other hosts know it by its real address.
        if network.is_ok() && is_own_name(&address.host) {
            crate::logging::warn!(
                "{meaning}, which no other host can reach; listening on every interface"
            );
            return bind(&Address::every_interface(address.port), network);
        }
        crate::logging::warn!(
            "{meaning}, which is loopback, so no other host can connect; for that, bind [::]:{}",
            address.port
        );
    }
    for candidate in candidates {
        check_access(candidate, network)?;
        match open(candidate) {
            Ok(listener) => return Ok(listener),
            Err(error) => cause = error,
        }
        // Clients try every address of a name, so they would meet whoever holds this one.
        if cause.kind() == io::ErrorKind::AddrInUse {
            break;
        }
    }
    Err(error!(Unavailable, "cannot listen on {address}: {cause}"))
}

/// With or without a domain.
fn is_own_name(host: &str) -> bool {
    let short = |name: &str| name.split('.').next().map(str::to_ascii_lowercase);
    short(host) == short(&host_name())
}

pub fn adopt(listener: TcpListener, network: &Result<()>) -> Result<TcpListener> {
    check_access(listener.local_addr()?, network)?;
    SockRef::from(&listener).listen(BACKLOG)?;
    Ok(listener)
}

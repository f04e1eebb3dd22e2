//! The list of this user's `run` commands on this host, by which a client finds one and its token.
//!
//! Each has a file in a private directory, and holds a lock on it. The kernel releases that lock
//! however the process ends, so a file that is not locked is stale.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::path::{Path, PathBuf};
use std::process;

use serde::{Deserialize, Serialize};

use crate::cli::options::settings::DEFAULT_PORT;
use crate::protocol::token::generate_token;
use crate::sys::{host_name, private};
use crate::text::{clip, read_line_file, tidy};
use crate::transport::tls::TlsSettings;

const EXTENSION: &str = "json";

/// What a `run` says of itself.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    /// Hosts may share a temporary directory.
    host: String,
    bound_to: SocketAddr,
    pub pid: u32,
    /// The start of the tasks' command line.
    pub program: String,
    token_file: Option<PathBuf>,
    #[serde(default)]
    pub no_auth: bool,
    #[serde(default)]
    pub tls: TlsSettings,
}

impl Entry {
    /// Describes this process.
    pub fn new(
        bound_to: SocketAddr,
        program: String,
        token_file: Option<&Path>,
        no_auth: bool,
        tls: TlsSettings,
    ) -> Entry {
        Entry {
            no_auth,
            host: host_name(),
            bound_to,
            pid: process::id(),
            program: clip(program, 60),
            token_file: token_file.and_then(|path| fs::canonicalize(path).ok()),
            tls,
        }
    }

    pub fn token(&self) -> Option<String> {
        // A run of 0.2.0 may name a pipe, and reading that again would wait for ever.
        let path = self.token_file.as_deref().filter(|path| path.is_file())?;
        read_line_file(path, "token").ok()
    }

    /// Where a client on this host reaches it.
    pub fn address(&self) -> SocketAddr {
        local_address(self.bound_to)
    }

    /// Whether an address, as a user gave it, leads to this run.
    pub fn is_at(&self, address: &str) -> bool {
        let address = tidy(address).to_lowercase();
        let address = address.trim_start_matches("tcp://").trim_end_matches('/');
        let (host, port) = match address.rsplit_once(':') {
            Some((host, port)) if !port.ends_with(']') => (host, port.trim().parse().ok()),
            _ => (address, Some(DEFAULT_PORT)),
        };
        // The port comes first, so that no name is looked up for nothing.
        if port != Some(self.bound_to.port()) {
            return false;
        }
        let peers = (host.trim_matches(['[', ']']), 0).to_socket_addrs();
        peers.is_ok_and(|mut peers| peers.any(|peer| self.listens_on(peer.ip())))
    }

    fn listens_on(&self, ip: IpAddr) -> bool {
        let own = self.bound_to.ip();
        // Only an address of this host can be bound.
        ip == own || (own.is_unspecified() && UdpSocket::bind((ip, 0)).is_ok())
    }
}

/// Where this host reaches a listener of its own.
pub fn local_address(mut bound_to: SocketAddr) -> SocketAddr {
    if bound_to.ip().is_unspecified() {
        // A wildcard IPv6 listener also takes IPv4, and containers often lack ::1.
        bound_to.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    bound_to
}

/// Keeps a `run` on the list until it is dropped.
pub struct Listing {
    pub path: PathBuf,
    _lock: File,
}

impl Listing {
    pub fn add(entry: &Entry) -> io::Result<Listing> {
        let directory = private::make_directory()?;
        let json = serde_json::to_vec(entry)?;
        // It gets its name only when it is whole and locked.
        let draft = directory.join(&generate_token()[..12]);
        let path = draft.with_extension(EXTENSION);
        let mut file = File::create_new(&draft)?;
        let added = file
            .lock()
            .and_then(|()| file.write_all(&json))
            .and_then(|()| fs::rename(&draft, &path));
        if added.is_err() {
            let _ = fs::remove_file(&draft);
        }
        added.map(|()| Listing { path, _lock: file })
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// The runs that are alive, by pid. It removes the entries of those that were killed.
pub fn running() -> Vec<Entry> {
    let directory = private::directory();
    let Ok(files) = private::check_directory(&directory).and_then(|()| fs::read_dir(&directory))
    else {
        return Vec::new();
    };
    let paths = files.flatten().map(|file| file.path());
    let mut entries: Vec<_> = paths.filter_map(|path| read_if_alive(&path)).collect();
    entries.sort_by_key(|entry| entry.pid);
    entries
}

fn read_if_alive(path: &Path) -> Option<Entry> {
    if path.extension()? != EXTENSION {
        return None;
    }
    let file = File::open(path).ok()?;
    let entry: Entry = serde_json::from_reader(io::BufReader::new(&file)).ok()?;
    if entry.host != host_name() {
        return None;
    }
    match file.try_lock_shared() {
        Err(TryLockError::WouldBlock) => Some(entry),
        Err(TryLockError::Error(_)) => None,
        Ok(()) => {
            let _ = fs::remove_file(path);
            None
        }
    }
}

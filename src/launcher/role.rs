//! Whether this host holds the coordinator, or stands by to take it over through a shared state directory.

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::thread;

use crossbeam_channel::{Receiver, bounded, never};

use crate::output::address_file::AddressFile;
use crate::output::console::say;
use crate::output::history_file::HistoryFile;
use crate::{Coordinator, Result};

/// What this host is to the coordinator.
pub enum Role {
    Holder(Holder),
    Standby(Standby),
    Member,
}

/// The host in whose process the coordinator lives.
pub struct Holder {
    pub coordinator: Coordinator,
    pub history: Option<HistoryFile>,
    _address_files: Vec<AddressFile>,
}

impl Holder {
    /// The address files last as long as it does.
    pub fn new(
        coordinator: Coordinator,
        mut history: Option<HistoryFile>,
        address_files: Vec<AddressFile>,
    ) -> Holder {
        if let Some(file) = &mut history {
            file.skip_restored(&coordinator);
        }
        Holder {
            coordinator,
            history,
            _address_files: address_files,
        }
    }
}

/// Waits for the directory, and starts a coordinator on it, if it can at the port that it is given.
type Start = Box<dyn FnOnce(u16) -> Result<Coordinator> + Send>;

/// A host that takes the coordinator over if the holder is lost.
pub struct Standby {
    start: Option<Start>,
    started: Receiver<Result<Coordinator>>,
    history: Option<HistoryFile>,
    /// Where it is then to write its address.
    address_paths: Vec<PathBuf>,
}

impl Standby {
    /// It waits for nothing until this host has joined the job.
    pub fn new(start: Start, history: Option<HistoryFile>, address_paths: Vec<PathBuf>) -> Standby {
        Standby {
            start: Some(start),
            started: never(),
            history,
            address_paths,
        }
    }

    /// Where the holder tells the others its address.
    pub fn address_path(directory: &Path) -> PathBuf {
        directory.join("address")
    }

    fn take_over(&mut self, coordinator: Coordinator, own_ip: IpAddr) -> Result<Holder> {
        let mut address = coordinator.address();
        if address.ip().is_unspecified() {
            address.set_ip(own_ip);
        }
        // If some could not find it, it leaves the directory to another.
        let files = self
            .address_paths
            .iter()
            .map(|path| AddressFile::write(path, address));
        let files = files.collect::<Result<_>>()?;
        say(&format!(
            "this host has taken the coordinator over, at {address}"
        ));
        Ok(Holder::new(coordinator, self.history.take(), files))
    }
}

impl Role {
    pub(super) fn holder(&self) -> Option<&Holder> {
        match self {
            Role::Holder(holder) => Some(holder),
            _ => None,
        }
    }

    /// Has a standby wait for the directory. `port` is the present coordinator's, which a firewall is likely to let through.
    pub(super) fn stand_by(&mut self, port: u16) -> io::Result<()> {
        if let Role::Standby(standby) = self
            && let Some(start) = standby.start.take()
        {
            let (sender, started) = bounded(1);
            thread::Builder::new().spawn(move || drop(sender.send(start(port))))?;
            standby.started = started;
        }
        Ok(())
    }

    /// Returns true if a standby has just become the holder.
    pub(super) fn take_over_if_due(&mut self, own_ip: IpAddr) -> bool {
        let Role::Standby(standby) = self else {
            return false;
        };
        let Ok(started) = standby.started.try_recv() else {
            return false;
        };
        match started.and_then(|coordinator| standby.take_over(coordinator, own_ip)) {
            Ok(holder) => *self = Role::Holder(holder),
            Err(cause) => say(&format!(
                "this host cannot take the coordinator over: {cause}"
            )),
        }
        self.holder().is_some()
    }
}

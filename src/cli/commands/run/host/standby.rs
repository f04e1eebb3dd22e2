//! A host that takes the coordinator over, through the state directory that all hosts share.

use std::io;
use std::path::{Path, PathBuf};
use std::thread;

use crossbeam_channel::{Receiver, bounded, never};

use super::HostSupervisor;
use crate::hosts::Report;
use crate::output::address_file::AddressFile;
use crate::output::console::say;
use crate::{Coordinator, Result};

type Start = Box<dyn FnOnce(u16) -> Result<Coordinator> + Send>;

pub struct Standby {
    /// Waits for the directory, and starts a coordinator on it, if it can at the port that it is given.
    start: Option<Start>,
    started: Receiver<Result<Coordinator>>,
    /// Where it is then to write its address.
    address_paths: Vec<PathBuf>,
    address_files: Vec<AddressFile>,
}

impl Standby {
    pub fn new(address_paths: Vec<PathBuf>, start: Start) -> Standby {
        Standby {
            start: Some(start),
            started: never(),
            address_paths,
            address_files: Vec::new(),
        }
    }

    /// Where the host that holds the coordinator tells the others its address.
    pub fn address_path(directory: &Path) -> PathBuf {
        directory.join("address")
    }

    /// `port` is the present coordinator's, which a firewall is likely to let through.
    pub fn begin(&mut self, port: u16) -> io::Result<()> {
        if let Some(start) = self.start.take() {
            let (sender, started) = bounded(1);
            thread::Builder::new().spawn(move || drop(sender.send(start(port))))?;
            self.started = started;
        }
        Ok(())
    }
}

impl HostSupervisor {
    pub(super) fn take_over_if_due(&mut self) {
        let Some(standby) = &mut self.setup.standby else {
            return;
        };
        let coordinator = match standby.started.try_recv() {
            Ok(Ok(coordinator)) => coordinator,
            Ok(Err(cause)) => {
                return say(&format!(
                    "this host cannot take the coordinator over: {cause}"
                ));
            }
            Err(_) => return,
        };
        let mut address = coordinator.address();
        if address.ip().is_unspecified() {
            address.set_ip(self.link.local_ip());
        }
        for path in &standby.address_paths {
            match AddressFile::write(path, address) {
                Ok(file) => standby.address_files.push(file),
                // Some could not find it, so it leaves the directory to another.
                Err(fault) => return say(fault.message()),
            }
        }
        say(&format!(
            "this host has taken the coordinator over, at {address}"
        ));
        if let Some(file) = &mut self.setup.history {
            file.skip_restored(&coordinator);
        }
        self.setup.coordinator = Some(coordinator);
        self.link.report(Report::HoldsCoordinator);
    }
}

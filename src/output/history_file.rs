//! The file that `--history-file` keeps.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};
use rustix::fs::OFlags;

use super::console::{PATIENCE, say};
use crate::Coordinator;
use crate::error::{Result, error};
use crate::status::HistoryEntry;

/// How many entries may wait for the disk.
const BACKLOG: usize = 1024;

/// Appends the history to a file on a thread of its own, so that the disk holds up nothing else.
pub struct HistoryFile {
    entries: Option<Sender<HistoryEntry>>,
    /// Disconnects when the thread has written all that it was given.
    ended: Receiver<()>,
    path: PathBuf,
    last_id: u64,
    has_warned: bool,
}

impl HistoryFile {
    pub fn open(path: &Path) -> Result<HistoryFile> {
        let mut options = File::options();
        // A named pipe that nobody reads is then an error, and not a hang.
        options.custom_flags(OFlags::NONBLOCK.bits().cast_signed());
        let file = options
            .append(true)
            .create(true)
            .open(path)
            .map_err(|cause| {
                let path = path.display();
                error!(
                    InvalidArgument,
                    "cannot open the history file {path}: {cause}"
                )
            })?;
        let (sender, entries) = bounded(BACKLOG);
        let (open, ended) = bounded(0);
        let for_thread = path.to_owned();
        thread::Builder::new().spawn(move || {
            append(file, &for_thread, entries);
            drop(open);
        })?;
        Ok(HistoryFile {
            entries: Some(sender),
            ended,
            path: path.to_owned(),
            last_id: 0,
            has_warned: false,
        })
    }

    /// Leaves out what an earlier coordinator on the same state directory has written.
    pub fn skip_restored(&mut self, coordinator: &Coordinator) {
        self.last_id = coordinator.last_inherited_entry();
    }

    /// Passes on the entries that are new. It never waits.
    pub fn update(&mut self, coordinator: &Coordinator) {
        let Some(entries) = &self.entries else { return };
        for entry in coordinator.history_after(self.last_id) {
            let has_gap = entry.id > self.last_id + 1;
            self.last_id = entry.id;
            let is_dropped = entries.try_send(entry).is_err();
            if (has_gap || is_dropped) && !std::mem::replace(&mut self.has_warned, true) {
                let path = self.path.display();
                say(&format!(
                    "the history file {path} is not keeping up, so it will lack entries"
                ));
            }
        }
    }

    /// Writes the last entries of a coordinator that has stopped, unless the disk takes too long.
    pub fn close(&mut self, coordinator: &Coordinator) {
        self.update(coordinator);
        self.entries = None;
        if self
            .ended
            .recv_timeout(PATIENCE)
            .is_err_and(|error| error.is_timeout())
        {
            let path = self.path.display();
            say(&format!(
                "the history file {path} is slow, so it may lack the last entries"
            ));
        }
    }
}

fn append(mut file: File, path: &Path, entries: Receiver<HistoryEntry>) {
    let path = path.display();
    let mut lost = 0;
    let mut is_torn = false;
    for entry in entries {
        // A line that a full disk has cut short must not spoil the next.
        let line = format!("{}{}\n", if is_torn { "\n" } else { "" }, entry.to_json());
        let mut rest = line.as_bytes();
        let outcome = write_all(&mut file, &mut rest);
        if let Some(last) = line.as_bytes()[..line.len() - rest.len()].last() {
            is_torn = *last != b'\n';
        }
        if let Err(cause) = outcome {
            if lost == 0 {
                say(&format!(
                    "cannot write the history file {path}, so it will lack entries: {cause}"
                ));
            }
            lost += 1;
        } else if lost > 0 {
            say(&format!(
                "the history file {path} works again; entries lost: {lost}"
            ));
            lost = 0;
        }
    }
}

/// Leaves in `rest` what it could not write.
fn write_all(file: &mut File, rest: &mut &[u8]) -> io::Result<()> {
    while !rest.is_empty() {
        match file.write(rest) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(count) => *rest = &rest[count..],
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                thread::sleep(Duration::from_millis(50));
            }
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}

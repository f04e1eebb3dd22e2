//! The file that `--history-file` keeps.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};
use rustix::fs::OFlags;

use super::console::{PATIENCE, say};
use crate::Coordinator;
use crate::error::{Result, error};
use crate::status::HistoryEntry;

/// Its name in a log directory, or in one of its runs.
pub const IN_LOG_DIR: &str = "history.jsonl";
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

    /// Leaves out what an earlier coordinator on the same state directory has written. One that was killed may
    /// have saved entries that it never wrote.
    pub fn skip_restored(&mut self, coordinator: &Coordinator) {
        self.last_id = coordinator.last_inherited_entry();
        let mut inherited = coordinator.history_after(0);
        inherited.retain(|entry| entry.id <= self.last_id);
        let (Some(first), Some(tail)) = (inherited.first(), read_tail(&self.path)) else {
            return;
        };
        let written = tail.lines().rev().find_map(stamp);
        let is_written = |entry: &&HistoryEntry| stamp(&entry.to_json()) == written;
        self.last_id = inherited
            .iter()
            .rev()
            .find(is_written)
            .map_or(first.id - 1, |it| it.id);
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

/// The id and the time of an entry's line. Its count may rise after it is written.
fn stamp(line: &str) -> Option<(u64, String)> {
    let entry: serde_json::Value = serde_json::from_str(line).ok()?;
    Some((entry["id"].as_u64()?, entry["time"].as_str()?.to_owned()))
}

/// Enough of a file's end for a whole line. Returns `None` for a pipe or a device.
fn read_tail(path: &Path) -> Option<String> {
    let length = path.metadata().ok().filter(|found| found.is_file())?.len();
    let mut tail = vec![0; length.min(128 << 10) as usize];
    let start = length - tail.len() as u64;
    File::open(path)
        .ok()?
        .read_exact_at(&mut tail, start)
        .ok()?;
    Some(String::from_utf8_lossy(&tail).into_owned())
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

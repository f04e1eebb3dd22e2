//! `--log-dir`: a file of output for each task and generation.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{Access, access};

use crate::TaskId;
use crate::error::{Result, error};
use crate::output::console::say;

/// A full disk fails every task's file at once.
static HAS_WARNED: AtomicBool = AtomicBool::new(false);

pub struct LogDir {
    path: PathBuf,
}

impl LogDir {
    pub fn create(path: &Path) -> Result<LogDir> {
        let check = || Ok(access(path, Access::WRITE_OK)?);
        fs::create_dir_all(path)
            .and_then(|()| check())
            .map_err(|cause: io::Error| {
                let path = path.display();
                error!(
                    InvalidArgument,
                    "cannot write to the log directory {path}: {cause}"
                )
            })?;
        let path = path.to_owned();
        Ok(LogDir { path })
    }

    pub fn file_of(&self, generation: u64, task: &TaskId) -> PathBuf {
        let name = format!("{}-{}.log", task.job(), task.index());
        self.path
            .join(format!("generation-{generation}"))
            .join(name)
    }
}

/// One stream's way into a task's file. A fault of the disk costs lines, and nothing else.
pub struct LogFile {
    path: PathBuf,
    file: Option<File>,
}

impl LogFile {
    /// Call it on the thread that writes, since a disk may hang.
    pub fn open(path: PathBuf) -> LogFile {
        let opened = fs::create_dir_all(path.parent().unwrap_or(&path))
            .and_then(|()| File::options().append(true).create(true).open(&path));
        let file = opened.inspect_err(|cause| warn(&path, cause)).ok();
        LogFile { path, file }
    }

    pub fn write(&mut self, line: &[u8]) {
        if let Some(file) = &mut self.file
            && let Err(cause) = file.write_all(line)
        {
            warn(&self.path, &cause);
        }
    }
}

fn warn(path: &Path, cause: &io::Error) {
    if !HAS_WARNED.swap(true, Relaxed) {
        let path = path.display();
        say(&format!(
            "cannot write {path}, so the logs will lack lines: {cause}"
        ));
    }
}

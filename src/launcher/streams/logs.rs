//! `--log-dir`: a directory for each run, with its tasks' output, its launchers' logs and its failures.
//!
//! The paths without a run's directory are links into the latest run.

use std::fs::{self, DirEntry, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use crossbeam_channel::{Receiver, Sender, bounded, select};
use rustix::fs::{Access, access};

use crate::TaskId;
use crate::error::{Result, error};
use crate::output::console::{self, PATIENCE, say};

/// A full disk fails every task's file at once.
static HAS_WARNED: AtomicBool = AtomicBool::new(false);

/// How many errands may wait for the disk.
const BACKLOG: usize = 4096;

/// Paths are within a run's directory.
enum Errand {
    Write(PathBuf, String),
    Link(PathBuf),
}

pub struct LogDir {
    path: PathBuf,
    /// The name of this run's directory.
    run: String,
    /// A thread does them, since a disk may hang. The receiver disconnects when it has ended.
    errands: Option<(Sender<Errand>, Receiver<()>)>,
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
        Ok(LogDir {
            path,
            run: String::new(),
            errands: None,
        })
    }

    /// Call it once the host has joined the job with this number, which all its hosts share.
    pub fn open(&mut self, job: u64, host: &str) {
        self.run = format!("run-{:08x}", job as u32);
        let (path, run) = (self.path.clone(), self.run.clone());
        let own_log = self
            .own_directory()
            .join(format!("launcher-{}.log", host.replace('/', "_")));
        let ((sender, errands), (open, ended)) = (bounded(BACKLOG), bounded(0));
        let _ = thread::Builder::new().spawn(move || {
            let (mut log, lines) = (LogFile::open(own_log), console::keep_copy());
            unlink_other_runs(&path, &run);
            loop {
                select! {
                    recv(lines) -> line => log.write(&line.unwrap_or_default()),
                    recv(errands) -> errand => match errand {
                        Ok(Errand::Write(file, text)) => LogFile::open(path.join(&run).join(file)).write(text.as_bytes()),
                        Ok(Errand::Link(file)) => link(&path, &run, &file).unwrap_or_else(|cause| warn(&path.join(file), &cause)),
                        Err(_) => break,
                    },
                }
            }
            lines.try_iter().for_each(|line| log.write(&line));
            drop::<Sender<()>>(open);
        });
        self.errands = Some((sender, ended));
    }

    pub fn own_directory(&self) -> PathBuf {
        self.path.join(&self.run)
    }

    pub fn file_of(&self, generation: u64, task: &TaskId) -> PathBuf {
        self.own_directory().join(task_file(generation, task))
    }

    pub fn link_task(&self, generation: u64, task: &TaskId) {
        self.send(Errand::Link(task_file(generation, task)));
    }

    pub fn write_failure(&self, generation: u64, text: String) {
        self.send(Errand::Write(
            format!("generation-{generation}/failure.txt").into(),
            text,
        ));
    }

    fn send(&self, errand: Errand) {
        if let Some((errands, _)) = &self.errands {
            let _ = errands.try_send(errand);
        }
    }

    /// Gives the disk a moment to take what is left.
    pub fn close(&mut self) {
        if let Some((errands, ended)) = self.errands.take() {
            drop(errands);
            let _ = ended.recv_timeout(PATIENCE);
        }
    }
}

fn task_file(generation: u64, task: &TaskId) -> PathBuf {
    format!(
        "generation-{generation}/{}-{}.log",
        task.job(),
        task.index()
    )
    .into()
}

/// Otherwise a later generation of an earlier run would pass for this run's last.
fn unlink_other_runs(directory: &Path, run: &str) {
    let entries = |path: &Path| fs::read_dir(path).into_iter().flatten().flatten();
    let is_generation = |it: &DirEntry| it.file_name().to_string_lossy().starts_with("generation-");
    for generation in entries(directory).filter(is_generation) {
        for file in entries(&generation.path()) {
            let target = fs::read_link(file.path()).unwrap_or_default();
            if target.to_string_lossy().starts_with("../run-")
                && !target.starts_with(format!("../{run}"))
            {
                let _ = fs::remove_file(file.path());
            }
        }
    }
}

fn link(directory: &Path, run: &str, file: &Path) -> io::Result<()> {
    let path = directory.join(file);
    let make_parent = |path: &Path| fs::create_dir_all(path.parent().unwrap_or(path));
    make_parent(&path)?;
    match path.symlink_metadata() {
        Ok(found) if found.is_symlink() => fs::remove_file(&path)?,
        // An earlier release has written its logs there.
        Ok(_) => {
            let kept = directory.join(format!("before-{run}")).join(file);
            make_parent(&kept).and_then(|()| fs::rename(&path, kept))?;
        }
        Err(_) => {}
    }
    symlink(Path::new("..").join(run).join(file), path)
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

//! One task's process: starting it, signalling it, and hearing that it has ended.

use std::ffi::{OsStr, OsString};
use std::io::{self, PipeReader, PipeWriter};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use crossbeam_channel::{Receiver, Sender, TryRecvError};
use rustix::process::{Signal, WaitOptions, wait};

use super::forward::{Source, Stream, forward};
use super::logs::{LogDir, LogFile};
use super::place::Place;
use super::tail::Tail;
use super::task_guard::{OrphanGuard, group_is_empty, signal_group};
use crate::TaskId;

/// How long the tasks' output may go on after they have all ended, as through a filter of theirs.
pub const OUTPUT_LINGER: Duration = Duration::from_millis(500);

pub type Variables = Vec<(&'static str, String)>;

pub struct Launcher {
    program: Vec<OsString>,
    variables: Variables,
    log_dir: Option<LogDir>,
    guard: OrphanGuard,
    /// The ends of a pipe whose closing tells the output threads that the job is over.
    job_reader: Arc<PipeReader>,
    job_writer: Option<PipeWriter>,
}

impl Launcher {
    pub fn new(
        program: Vec<OsString>,
        variables: Variables,
        log_dir: Option<LogDir>,
        guard: OrphanGuard,
    ) -> io::Result<Launcher> {
        // An orphan stays in its group until it is reaped, which a container's init may never do.
        #[cfg(target_os = "linux")]
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let (reader, writer) = io::pipe()?;
        Ok(Launcher {
            program,
            variables,
            log_dir,
            guard,
            job_reader: Arc::new(reader),
            job_writer: Some(writer),
        })
    }

    /// `own_variables` are added to those that every process gets.
    pub fn start(
        &mut self,
        task: &TaskId,
        place: &Place,
        local_rank: usize,
        mut own_variables: Variables,
    ) -> io::Result<Process> {
        own_variables.extend(place.variables(local_rank));
        own_variables.push(("COORDINATOR_TASK", task.to_string()));
        let log = self
            .log_dir
            .as_ref()
            .map(|it| it.file_of(place.generation, task));
        self.spawn(&self.program.clone(), &task.to_string(), own_variables, log)
    }

    pub fn start_check(&mut self, command: &str) -> io::Result<Process> {
        self.spawn(
            &["sh", "-c", command].map(Into::into),
            "check",
            Vec::new(),
            None,
        )
    }

    fn spawn(
        &mut self,
        program: &[OsString],
        label: &str,
        own_variables: Variables,
        log: Option<PathBuf>,
    ) -> io::Result<Process> {
        let (open, ended) = crossbeam_channel::bounded(0);
        let tail = Tail::default();
        let stdout = self.forward(label, Stream::Stdout, &tail, log.clone(), open.clone())?;
        let stderr = self.forward(label, Stream::Stderr, &tail, log, open)?;
        let child = self
            .guard
            .command(program)
            .envs(self.variables.clone())
            .envs(own_variables)
            .stdin(Stdio::null())
            .stdout(stdout)
            .stderr(stderr)
            .spawn()?;
        self.guard.toggle(child.id());
        Ok(Process {
            pid: child.id(),
            output: Output { tail, ended },
        })
    }

    /// Starts a thread that passes on what is written to the returned pipe, and then drops `open`.
    fn forward(
        &self,
        label: &str,
        stream: Stream,
        tail: &Tail,
        log: Option<PathBuf>,
        open: Sender<()>,
    ) -> io::Result<PipeWriter> {
        let (reader, writer) = io::pipe()?;
        let source = Source::new(reader, self.job_reader.clone());
        let prefix = format!("[{label}] ");
        let tail = tail.writer();
        thread::Builder::new()
            .stack_size(128 << 10)
            .spawn(move || {
                forward(source, &prefix, stream, tail, log.map(LogFile::open));
                drop(open);
            })?;
        Ok(writer)
    }

    /// Kills what is left of an ended process's group, whose id is not reused while any of it is.
    pub fn clear_up(&mut self, process: Process) {
        process.signal(Signal::KILL);
        self.guard.toggle(process.pid);
    }

    /// Has every process paused after this long, until it is called again, and killed after `longest_pause`.
    pub fn allow_tasks_for(&mut self, time: Duration, longest_pause: Option<Duration>) {
        self.guard.set_deadline(time, longest_pause);
    }

    /// Whether they have been killed for that since the last call.
    pub fn has_killed_tasks(&mut self) -> bool {
        self.guard.has_killed()
    }

    /// Has the output threads pass on what they have been sent so far, and no more.
    pub fn end_output(&mut self) {
        self.job_writer = None;
    }
}

/// The id and the status of a child that has ended or stopped. It may be an orphan, and no task.
pub fn reap() -> Option<(u32, ExitStatus)> {
    let (pid, status) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED).ok()??;
    let pid = pid.as_raw_pid().cast_unsigned();
    Some((pid, ExitStatus::from_raw(status.as_raw())))
}

pub fn describe_exit(status: ExitStatus) -> String {
    if let Some(signal) = status.signal() {
        let name = signal_hook::low_level::signal_name(signal).unwrap_or("a signal");
        return format!("was killed by {name} (signal {signal})");
    }
    format!("exited with code {}", status.code().unwrap_or(-1))
}

/// It exited cleanly, or died of the signal, or is a shell whose command did.
pub fn is_answer_to_sigterm(exit: ExitStatus) -> bool {
    let sigterm = Signal::TERM.as_raw();
    exit.success() || exit.signal() == Some(sigterm) || exit.code() == Some(128 + sigterm)
}

pub struct Process {
    pub pid: u32,
    pub output: Output,
}

impl Process {
    /// Signals it and whatever it has started.
    pub fn signal(&self, signal: Signal) {
        signal_group(self.pid, signal);
    }

    pub fn group_is_empty(&self) -> bool {
        group_is_empty(self.pid)
    }
}

/// The threads that pass on a process's output, which may outlive the process.
#[derive(Clone)]
pub struct Output {
    pub tail: Tail,
    /// Disconnects when both streams have ended.
    ended: Receiver<()>,
}

impl Output {
    pub fn has_ended(&self) -> bool {
        self.ended.try_recv() == Err(TryRecvError::Disconnected)
    }
}

pub fn can_be_found(program: &OsStr) -> bool {
    if program.as_encoded_bytes().contains(&b'/') {
        return is_executable(program.as_ref());
    }
    let Some(path) = env::var_os("PATH") else {
        // The system has a search path of its own.
        return true;
    };
    env::split_paths(&path).any(|directory| is_executable(&directory.join(program)))
}

fn is_executable(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

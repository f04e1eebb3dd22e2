//! One task's process: starting it, signalling it, and hearing that it has ended.

use std::ffi::{OsStr, OsString};
use std::io::{self, PipeReader, PipeWriter};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use crossbeam_channel::{Receiver, Sender, TryRecvError};
use rustix::process::{Signal, WaitOptions, wait};

use super::forward::{Source, Stream, forward};
pub use super::guard::Variables;
use super::guard::reaper::{Reaper, group_is_empty, signal_group};
use super::guard::{Message, tied_child};
use super::logs::{LogDir, LogFile};
use super::tail::Tail;
use super::token_file::TokenFile;
use crate::sys::descendants::adopt_orphans;
use crate::{Result, TaskId};

/// How long the tasks' output may go on after they have all ended, as through a filter of theirs.
pub const OUTPUT_LINGER: Duration = Duration::from_millis(500);

/// Starts this host's processes, each in a group of its own that the reaper knows.
pub struct Spawner {
    own_command: Vec<OsString>,
    program: Vec<OsString>,
    variables: Variables,
    token_file: Option<TokenFile>,
    log_dir: Option<LogDir>,
    pub reaper: Reaper,
    /// The ends of a pipe whose closing tells the output threads that the job is over.
    job_reader: Arc<PipeReader>,
    job_writer: Option<PipeWriter>,
}

impl Spawner {
    /// `variables` are for every process, and `leftovers` are removed even if `run` is killed.
    /// `job_token` is for the reaper, which cannot go through this host's relay as the tasks may.
    pub fn new(
        own_command: &[OsString],
        program: &[OsString],
        variables: Variables,
        token_file: Option<TokenFile>,
        job_token: Option<&str>,
        log_dir: Option<&Path>,
        leftovers: &[&Path],
    ) -> Result<Spawner> {
        // An orphan stays in its group until it is reaped, which a container's init may never do.
        adopt_orphans()?;
        let (reader, writer) = io::pipe()?;
        let mut leftovers = leftovers.to_vec();
        leftovers.extend(token_file.iter().filter_map(|it| it.path.as_deref()));
        let mut access = variables.clone();
        access.push((
            "COORDINATOR_TOKEN",
            job_token.unwrap_or_default().to_owned(),
        ));
        access.push(("COORDINATOR_TOKEN_FILE", String::new()));
        Ok(Spawner {
            own_command: own_command.to_vec(),
            program: program.to_vec(),
            variables,
            log_dir: log_dir.map(LogDir::create).transpose()?,
            reaper: Reaper::start(own_command, &leftovers, access)?,
            token_file,
            job_reader: Arc::new(reader),
            job_writer: Some(writer),
        })
    }

    /// `own_variables` are added to those that every process gets.
    pub fn start(
        &mut self,
        task: &TaskId,
        generation: u64,
        own_variables: Variables,
    ) -> io::Result<Process> {
        let log = self.log_dir.as_ref().map(|it| it.file_of(generation, task));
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
        let child = tied_child(&self.own_command, program)?
            .process_group(0)
            .envs(self.variables.clone())
            .envs(self.token_file.iter().flat_map(TokenFile::variables))
            .envs(own_variables)
            .stdin(Stdio::null())
            .stdout(stdout)
            .stderr(stderr)
            .spawn()?;
        self.reaper.send(Message::Add(child.id()));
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
        self.reaper.send(Message::Remove(process.pid));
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

/// Whether a program of this name could be started.
pub fn can_be_found(program: &OsStr) -> bool {
    // Without PATH, the system has a search path of its own.
    let is_left_to_system =
        env::var_os("PATH").is_none() && !program.as_encoded_bytes().contains(&b'/');
    is_left_to_system || which::which(program).is_ok()
}

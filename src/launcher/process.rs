//! One task's process: starting it, signalling it, and hearing that it has ended.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io::{self, PipeReader, PipeWriter};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{self, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use crossbeam_channel::{Receiver, TryRecvError};
use rustix::process::{Signal, WaitOptions, wait};

pub use super::guard::Variables;
use super::guard::reaper::{Reaper, signal_group};
use super::guard::{Message, Separation, tied_child};
use super::streams::logs::LogDir;
use super::streams::tail::Tail;
use super::streams::{Reader, Route};
use super::token_file::TokenFile;
use crate::sys::descendants::{self, adopt_orphans};
use crate::sys::family::{MARK, Processes, launchers_mark, marked_leader};
use crate::sys::processes;
use crate::{Result, TaskId};

/// How long the tasks' output may go on after they have all ended, as through a filter of theirs.
pub const OUTPUT_LINGER: Duration = Duration::from_millis(500);

/// All that a process is started with.
pub struct Plan {
    pub program: Vec<OsString>,
    /// That of a task.
    pub generation: u64,
    /// They are added to those that every process gets.
    pub variables: Variables,
    pub routes: [Route; 2],
    pub shares_stdin: bool,
    /// The only processors that it may use, unless there are none.
    pub cpus: Vec<usize>,
}

impl Plan {
    fn new(program: Vec<OsString>, routes: [Route; 2]) -> Plan {
        Plan {
            program,
            generation: 0,
            variables: Vec::new(),
            routes,
            shares_stdin: false,
            cpus: Vec::new(),
        }
    }
}

/// Starts this host's processes, each in a session of its own that the reaper knows.
pub struct Spawner {
    own_command: Vec<OsString>,
    program: Vec<OsString>,
    variables: Variables,
    token_file: Option<TokenFile>,
    pub log_dir: Option<LogDir>,
    pub reaper: Reaper,
    mark: String,
    /// The sessions of the tasks that may have left strays.
    sessions: BTreeSet<u32>,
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
        mut variables: Variables,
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
        let mark = launchers_mark();
        variables.push((MARK, mark.clone()));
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
            mark,
            sessions: BTreeSet::new(),
            token_file,
            job_reader: Arc::new(reader),
            job_writer: Some(writer),
        })
    }

    /// The program that this process was started as.
    pub fn own_program(&self) -> &Path {
        self.own_command.first().map_or(Path::new(""), Path::new)
    }

    /// What a task is started with, before its own variables are added.
    pub fn plan(&self, task: &TaskId, generation: u64) -> Plan {
        let log = self.log_dir.as_ref().map(|it| it.file_of(generation, task));
        Plan {
            generation,
            ..Plan::new(self.program.clone(), Route::both(&task.to_string(), log))
        }
    }

    pub fn start(&mut self, plan: Plan) -> io::Result<Process> {
        let process = self.start_unread(&plan)?;
        self.adopt(process, plan.routes)
    }

    /// Makes a task of a process.
    pub fn adopt(&mut self, process: Unread, routes: [Route; 2]) -> io::Result<Process> {
        self.sessions.insert(process.pid);
        self.follow(process, routes)
    }

    pub fn start_check(&mut self, command: &str) -> io::Result<Process> {
        let program = ["sh", "-c", command].map(Into::into);
        let plan = Plan::new(program.into(), Route::both("check", None));
        let process = self.start_unread(&plan)?;
        self.follow(process, plan.routes)
    }

    pub fn start_unread(&mut self, plan: &Plan) -> io::Result<Unread> {
        let [first, second] = &plan.routes;
        let (reader, stdout) = first.pipe()?;
        let mut readers = vec![reader];
        let stderr = if first.can_carry(second) {
            stdout.try_clone()?
        } else {
            let (reader, stderr) = second.pipe()?;
            readers.push(reader);
            stderr
        };
        let separation = Separation {
            has_session: true,
            cpus: plan.cpus.clone(),
        };
        let child = tied_child(&self.own_command, &plan.program, &separation)?
            .envs(self.variables.clone())
            .envs(self.token_file.iter().flat_map(TokenFile::variables))
            .envs(plan.variables.clone())
            .stdin(if plan.shares_stdin {
                Stdio::inherit()
            } else {
                Stdio::null()
            })
            .stdout(stdout)
            .stderr(stderr)
            .spawn()?;
        self.reaper.send(Message::Add(child.id()));
        Ok(Unread {
            pid: child.id(),
            readers,
        })
    }

    fn follow(
        &mut self,
        Unread { pid, readers }: Unread,
        routes: [Route; 2],
    ) -> io::Result<Process> {
        let (open, ended) = crossbeam_channel::bounded(0);
        let tail = Tail::default();
        let is_shown = routes.iter().all(|route| route.prefix.is_some());
        for (route, reader) in routes.into_iter().zip(readers) {
            let followed =
                route.follow(reader, self.job_reader.clone(), tail.writer(), open.clone());
            followed.inspect_err(|_| self.end_group(pid))?;
        }
        Ok(Process {
            pid,
            output: Output {
                tail,
                is_shown,
                ended,
            },
        })
    }

    /// Kills what is left of a process's group.
    pub fn clear_up(&mut self, process: Process) {
        self.end_group(process.pid);
    }

    /// A group's id is not reused while any of it is left.
    pub fn end_group(&mut self, leader: u32) {
        let is_starting = || processes::stat(leader).is_some_and(|it| it.parent == process::id());
        if !signal_group(leader, Signal::KILL) && is_starting() {
            descendants::signal(leader, Signal::KILL);
        }
        self.reaper.send(Message::Remove(leader));
    }

    /// Lets the rest of an ended process's group run on, as strays.
    pub fn let_go(&mut self, process: Process) {
        self.reaper.send(Message::Remove(process.pid));
    }

    /// Kills all that is left of the tasks which have ended, in whatever group, since it may hold their devices.
    /// Returns whether it has all gone, for which it waits no longer than `patience`.
    pub fn kill_strays(&mut self, patience: Duration) -> bool {
        let (own, began) = (process::id(), Instant::now());
        let has_ended = |leader| self.sessions.contains(&leader) && !self.reaper.watches(leader);
        while self.sessions.iter().any(|leader| has_ended(*leader)) {
            // Orphans become this process's children. So may strangers, as under `exec` or in a container.
            let strays = Processes::read().below(|pid, stat| {
                stat.parent == own
                    && (has_ended(stat.session)
                        || marked_leader(pid, &self.mark).is_some_and(has_ended))
            });
            if strays.is_empty() {
                break;
            }
            strays
                .into_iter()
                .for_each(|pid| descendants::signal(pid, Signal::KILL));
            if began.elapsed() >= patience {
                return false;
            }
            thread::sleep(Duration::from_millis(1));
        }
        self.sessions.retain(|leader| self.reaper.watches(*leader));
        true
    }

    /// Has the output threads pass on what they have been sent so far, and no more.
    pub fn end_output(&mut self) {
        self.job_writer = None;
    }
}

/// The id and the status of a child that has ended. It may be an orphan, and no task.
pub fn reap() -> Option<(u32, ExitStatus)> {
    let (pid, status) = wait(WaitOptions::NOHANG).ok()??;
    let pid = pid.as_raw_pid().cast_unsigned();
    Some((pid, ExitStatus::from_raw(status.as_raw())))
}

/// A process whose output waits in its pipes.
pub struct Unread {
    pub pid: u32,
    readers: Vec<Reader>,
}

pub struct Process {
    pub pid: u32,
    pub output: Output,
}

/// The threads that pass on a process's output, which may outlive the process.
#[derive(Clone)]
pub struct Output {
    pub tail: Tail,
    /// Whether both streams reach the console.
    pub is_shown: bool,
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

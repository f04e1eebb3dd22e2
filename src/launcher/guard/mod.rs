//! The helper processes that keep a program from outliving `run` or `lock`, even if that is killed.
//!
//! Each program starts as a copy of this command, which asks the kernel to kill it with its parent and
//! then becomes the program. That does not reach the program's own children, so `run` also has a
//! [`reaper`], and `lock` a guard. Both take their orders as [`Message`]s.

mod message;
pub mod reaper;

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{self, Command};
use std::{env, io};

use rustix::process::{Signal, setsid};
use rustix::thread::{CpuSet, sched_setaffinity};

pub use self::message::Message;
use crate::error::{Result, error};
use crate::sys::family::MARK;
use crate::sys::signals;

/// Environment variables, each with its value.
pub type Variables = Vec<(&'static str, String)>;

/// A further copy of this command. `own_command` is as in [`cli::main`](crate::cli::main).
pub fn helper(own_command: &[OsString], subcommand: &str) -> io::Result<Command> {
    let Some((program, arguments)) = own_command.split_first() else {
        return Err(io::Error::other(
            "the command was not told how to start its helpers",
        ));
    };
    let mut command = Command::new(program);
    command.args(arguments).arg(subcommand);
    Ok(command)
}

/// How a program is set apart from the process that starts it.
#[derive(Default)]
pub struct Separation {
    /// It leads a session, so that it can read the terminal but gets no signal from it.
    pub has_session: bool,
    /// The only processors that it may use, unless there are none.
    pub cpus: Vec<usize>,
}

/// A program that dies with this process. Spawn it on the main thread, since the kernel ties it to the thread that does.
pub fn tied_child(
    own_command: &[OsString],
    program: &[OsString],
    separation: &Separation,
) -> io::Result<Command> {
    let mut command = helper(own_command, "internal-child")?;
    command
        .args(separation.has_session.then_some("--session"))
        .args(separation.cpus.iter().map(|cpu| format!("--cpu={cpu}")))
        .args([&process::id().to_string(), "--"])
        .args(program);
    Ok(command)
}

/// What the helper of [`tied_child`] does. It returns only if it fails.
pub fn become_program(parent: u32, program: &[OsString], separation: &Separation) -> Result<()> {
    let mut command = Command::new(&program[0]);
    if separation.has_session {
        setsid().map_err(io::Error::from)?;
        let launcher = env::var(MARK).unwrap_or_default();
        command.env(MARK, format!("{launcher}/{}", process::id()));
    }
    if !separation.cpus.is_empty() {
        let mut cpus = CpuSet::new();
        let known = separation.cpus.iter().filter(|cpu| **cpu < CpuSet::MAX_CPU);
        known.for_each(|cpu| cpus.set(*cpu));
        sched_setaffinity(None, &cpus).map_err(io::Error::from)?;
    }
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
        .map_err(io::Error::from)?;
    // Under Yama, this lets the launcher's py-spy read the stack. Without Yama it fails, and is not needed.
    #[cfg(target_os = "linux")]
    if let Some(parent) =
        rustix::process::Pid::from_raw(parent.cast_signed()).filter(|_| separation.has_session)
    {
        let _ = rustix::process::set_ptracer(rustix::process::PTracer::ProcessID(parent));
    }
    if parent_id() != parent {
        return Err(error!(
            Aborted,
            "the process that started it has already gone"
        ));
    }
    signals::unblock_all()?;
    let cause = command.args(&program[1..]).exec();
    Err(error!(
        Unavailable,
        "cannot run {}: {cause}",
        program[0].display()
    ))
}

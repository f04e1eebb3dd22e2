//! The `coordinator` command, for a program or a package that wants to carry it.

mod commands;
mod discovery;
mod exit;
mod guarded;
mod options;
mod values;
mod waiting;

use std::ffi::OsString;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::commands::{
    barrier, completions, helpers, history, keys, lock, operate, queues, relay, run, serve, token,
    torchrun,
};
use crate::output::console;

const EPILOGUE: &str = "\
Durations are written as 500ms, 10s, 5m or bare seconds, and sizes as 64MiB.
Results go to standard output, and logs to standard error (RUST_LOG=debug shows more).
Exit status: 0 success, 1 a failure, 2 a usage error, 3 an absent key or an empty queue.

Examples:
  coordinator torchrun --nproc-per-node 4 train.py
  coordinator run -n 4 -- ./train          four copies of a program on this host
  coordinator serve --tasks 64             a coordinator on 127.0.0.1:7470
  coordinator status                       why is that job stuck?";

/// The control plane of a multi-process job: membership, keys, barriers and failure detection.
#[derive(Parser)]
#[command(name = "coordinator", version, after_help = EPILOGUE)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a coordinator for tasks that something else starts
    Serve(Box<serve::Serve>),
    /// Run copies of a program on this host, as a whole job or as one host of several
    Run(Box<run::Run>),
    /// Take torchrun's command line, and run its job
    Torchrun(torchrun::Line),
    /// Carry the tasks of one host or rack to the coordinator over one link, for a large job
    Relay(relay::Relay),
    /// Show what every task is doing, the odd ones out first
    Status(operate::Status),
    /// Print what has happened: generations, failures, timeouts and more
    History(history::History),
    /// Write a key
    Set(keys::Set),
    /// Print a key's value, byte for byte
    Get(keys::Get),
    /// Print the keys below a directory, each with a tab and its escaped value
    List(keys::List),
    /// Remove a key and everything below it, and print how many went
    Delete(keys::Delete),
    /// Print the keys at or below KEY, and then each change as it happens
    Watch(keys::Watch),
    /// Add to a counter, and print the sum
    Increment(keys::Increment),
    /// Add an item to the back of a queue
    Push(queues::Push),
    /// Take the item at the front of a queue, and print it or run a command on it
    Pop(queues::Pop),
    /// Wait until so many callers wait under one name
    Barrier(barrier::Barrier),
    /// Hold a lock while a command runs
    Lock(lock::Lock),
    /// Show where each task of a `run` is, the odd ones first
    Stacks(operate::Stacks),
    /// Fail one task as if it had died; a recoverable job goes on without it
    Evict(operate::Evict),
    /// Retire one host of a job across hosts, when the tasks next checkpoint
    Drain(operate::Drain),
    /// Fail the job, with MESSAGE as its root cause
    Abort(operate::Abort),
    /// Give notice of preemption, so that all tasks checkpoint at one step
    Preempt(operate::Preempt),
    /// Print a fresh random token
    Token(token::Token),
    /// Print a script that completes this command in a shell
    Completions(completions::Completions),
    #[command(hide = true)]
    InternalChild(helpers::Child),
    #[command(hide = true)]
    InternalReaper(helpers::Reaper),
    #[command(hide = true)]
    InternalLockGuard(guarded::guard::Guard),
}

fn grammar() -> clap::Command {
    Arguments::command().mut_subcommand("run", run::shorten_help)
}

/// Runs the command with `arguments`, which do not include its name, and returns its exit status.
///
/// `run`, `lock` and `pop` start helpers that are further copies of the command. `own_command` is the
/// program and any first arguments that lead back to this function, such as `python -m package`.
///
/// Call it once, on the main thread, and exit when it returns. Unlike the rest of the library,
/// it takes over the process: it installs a logger and signal handlers, sets the signal mask,
/// reaps every child, and raises the descriptor limit.
///
/// The `coordinator` binary also keeps malloc to one arena, which saves memory. To have that, set
/// `MALLOC_ARENA_MAX=1` or call `mallopt` first.
pub fn main(own_command: &[OsString], arguments: impl IntoIterator<Item = OsString>) -> u8 {
    console::fill_closed_descriptors();
    crate::sys::memory::leave_arenas_to_caller();
    let name = OsString::from("coordinator");
    let arguments = Vec::from_iter(arguments);
    let matches = grammar().try_get_matches_from(std::iter::once(&name).chain(&arguments));
    let command = match matches.and_then(|matches| Arguments::from_arg_matches(&matches)) {
        Ok(arguments) => arguments.command,
        // The help and the version also come this way.
        Err(message) => {
            let _ = message.print();
            return message.exit_code() as u8;
        }
    };
    console::install_logger(match command {
        Command::Serve(_) | Command::Run(_) | Command::Torchrun(_) | Command::Relay(_) => "info",
        _ => "warn",
    });
    exit::exit_status(match command {
        Command::Serve(command) => command.run(),
        Command::Run(command) => command.run(own_command),
        Command::Torchrun(_) => torchrun::run(own_command, &arguments[1..], &grammar()),
        Command::Relay(command) => command.run(),
        Command::Status(command) => command.run(),
        Command::History(command) => command.run(),
        Command::Set(command) => command.run(),
        Command::Get(command) => command.run(),
        Command::List(command) => command.run(),
        Command::Delete(command) => command.run(),
        Command::Watch(command) => command.run(),
        Command::Increment(command) => command.run(),
        Command::Push(command) => command.run(),
        Command::Pop(command) => command.run(own_command),
        Command::Barrier(command) => command.run(),
        Command::Evict(command) => command.run(),
        Command::Stacks(command) => command.run(),
        Command::Drain(command) => command.run(),
        Command::Lock(command) => command.run(own_command),
        Command::Abort(command) => command.run(),
        Command::Preempt(command) => command.run(),
        Command::Token(command) => command.run(),
        Command::Completions(command) => command.run(&grammar()),
        Command::InternalChild(command) => command.run(),
        Command::InternalReaper(command) => command.run(),
        Command::InternalLockGuard(command) => command.run(own_command),
    })
}

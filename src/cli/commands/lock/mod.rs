//! `coordinator lock`: holds a lock while a command runs.
//!
//! The command stays in this process's group, so the terminal treats the two as one job. Between
//! them stands the `guard`, which ends the command unless this process keeps renewing its time.

pub mod guard;
mod holders;
mod stdin;

use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use clap::Args;
use rustix::process::Signal;

use crate::cli::discovery::client::Client;
use crate::cli::exit::{Failure, Outcome};
use crate::cli::options::settings::duration;
use crate::cli::waiting::with_late_progress;
use crate::clock::since_boot as now;
use crate::launcher::can_be_found;
use crate::launcher::guard::{Message, helper};
use crate::output::console;
use crate::sys::descendants;
use crate::sys::signals::Signals;
use crate::{Code, LockGuard};

/// The exit statuses of its own, which are ones that commands seldom use.
const TIMED_OUT: u8 = 124;
const LOST: u8 = 125;

/// The longest time between two looks at the lock.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

const PASSED_ON: [Signal; 6] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
];

#[derive(Args)]
#[command(after_help = "\
The command gets COORDINATOR_LOCK_FENCE, a number that is higher at each grant. Nothing that it
starts outlives the lock.
Exit status: the command's, or 124 if the wait timed out, or 125 if the lock was lost.")]
pub struct Lock {
    /// A path such as jobs/backup
    name: String,
    /// Wait at most this long for the lock; 0 does not wait
    #[arg(long, value_name = "D", value_parser = duration, default_value = "never")]
    timeout: Duration,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    client: Client,
}

impl Lock {
    pub fn run(self, own_command: &[OsString]) -> Outcome {
        check_program(&self.command[0])?;
        let store = self.client.connect()?;
        let name = &self.name;
        if holders::is_held_by_outer_lock(&store, name) {
            return Err(Failure::Usage(format!(
                "the lock {name:?} is held by a `lock` that this one runs under, and locks are not reentrant"
            )));
        }
        let what = || match holders::holder_of(&store, name) {
            Some(holder) => format!("for the lock {name:?}, held by {holder}"),
            None => format!("for the lock {name:?}"),
        };
        let wait = || store.lock(&self.name, self.timeout);
        let guard = match with_late_progress(what, self.timeout, wait) {
            Err(error) if error.code() == Code::DeadlineExceeded => {
                console::say(error.message());
                console::flush();
                return Err(Failure::Said(TIMED_OUT));
            }
            outcome => outcome?,
        };
        let (status, was_interrupted) = self.run_under(&guard, own_command)?;
        if status == LOST
            && let Err(error) = guard.check()
        {
            console::say(&error.to_string());
        }
        drop((guard, store));
        console::flush();
        if was_interrupted && status == 128 + Signal::INT.as_raw() as u8 {
            // A shell leaves its loop on Ctrl-C only if the program has died of it.
            signal_hook::low_level::emulate_default_handler(Signal::INT.as_raw())?;
        }
        Err(Failure::Said(status))
    }

    /// Returns the exit status, and whether SIGINT came. Nothing of the command is left by then.
    fn run_under(&self, guard: &LockGuard, own_command: &[OsString]) -> Outcome<(u8, bool)> {
        let signals = Signals::overhear(&PASSED_ON)?;
        descendants::adopt_orphans()?;
        let (mut socket, guards_end) = UnixStream::pair()?;
        stdin::send(&socket)?;
        let mut guard_process = helper(own_command, "internal-lock-guard")?
            .arg("--")
            .args(&self.command)
            .env("COORDINATOR_LOCK_FENCE", guard.fence().to_string())
            .env(holders::VARIABLE, holders::with_this_process())
            .stdin(OwnedFd::from(guards_end))
            .spawn()?;

        let mut was_interrupted = false;
        loop {
            // The clock is read first, so that a pause here cannot lengthen the time.
            let began = now();
            let mut pause = LOOK_INTERVAL;
            match guard.check() {
                Ok(time_left) => {
                    let (end, longest_pause) = (began.saturating_add(time_left), Duration::ZERO);
                    Message::RunUntil { end, longest_pause }.send(&mut socket);
                    pause = pause.min(time_left / 8);
                }
                Err(_) => Message::End.send(&mut socket),
            }
            if let Ok(heard) = signals.recv_timeout(pause) {
                was_interrupted |= heard.signal == Signal::INT;
                if PASSED_ON.contains(&heard.signal) && !heard.is_from_keyboard {
                    Message::Signal(heard.signal).send(&mut socket);
                }
            }
            if let Ok(Some(status)) = guard_process.try_wait() {
                if status.code().is_none() {
                    // The guard was killed, and could not clear up.
                    descendants::kill_all();
                }
                return Ok((descendants::shell_status(status), was_interrupted));
            }
        }
    }
}

fn check_program(program: &OsStr) -> Outcome {
    if can_be_found(program) {
        return Ok(());
    }
    let is_path = program.as_encoded_bytes().contains(&b'/');
    let fault = if is_path && Path::new(program).exists() {
        "it is not an executable file"
    } else {
        "there is no such program"
    };
    Err(Failure::Usage(format!(
        "cannot run {}: {fault}",
        program.display()
    )))
}

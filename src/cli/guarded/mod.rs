//! Running a command that must not outlive what it runs under: a lock, or a reserved item.
//!
//! The command stays in this process's group, so the terminal treats the two as one job. Between
//! them stands the `guard`, which ends the command unless this process keeps renewing its time.

pub mod guard;
mod stdin;

use std::ffi::{OsStr, OsString};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use crossbeam_channel::Receiver;
use rustix::process::Signal;

use crate::cli::exit::{Failure, Outcome};
use crate::clock::since_boot as now;
use crate::interruptible;
use crate::launcher::guard::{Message, helper};
use crate::launcher::{Variables, can_be_found};
use crate::output::console;
use crate::sys::descendants;
use crate::sys::signals::{Heard, Signals};

/// The exit status if the command's time has run out. It is one that commands seldom use.
pub const LOST: u8 = 125;

/// The longest time between two looks at the time left.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

const PASSED_ON: [Signal; 6] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
];

pub struct Guarded<'a> {
    own_command: &'a [OsString],
    command: &'a [OsString],
    /// What it runs under, for messages.
    noun: &'static str,
}

/// How a command has ended.
pub struct End {
    pub status: u8,
    was_interrupted: bool,
    signals: Receiver<Heard>,
}

impl End {
    /// Makes a call that a signal ends, as it would have ended the command.
    pub fn unless_signalled<T>(self, call: impl FnOnce() -> T) -> T {
        let asks_to_end = |heard: Heard| PASSED_ON.contains(&heard.signal);
        interruptible(move || self.signals.try_iter().any(asks_to_end), call)
    }

    /// Ends this process as the command ended.
    pub fn pass_on(self) -> Outcome {
        console::flush();
        if self.was_interrupted && self.status == 128 + Signal::INT.as_raw() as u8 {
            // A shell leaves its loop on Ctrl-C only if the program has died of it.
            signal_hook::low_level::emulate_default_handler(Signal::INT.as_raw())?;
        }
        Err(Failure::Said(self.status))
    }
}

impl<'a> Guarded<'a> {
    /// Refuses a program that cannot be found.
    pub fn new(
        own_command: &'a [OsString],
        command: &'a [OsString],
        noun: &'static str,
    ) -> Outcome<Guarded<'a>> {
        check_program(&command[0])?;
        Ok(Guarded {
            own_command,
            command,
            noun,
        })
    }

    /// Runs it for as long as `time_left` allows. Nothing of it is left when this returns.
    pub fn run(
        &self,
        input: BorrowedFd<'_>,
        variables: Variables,
        time_left: impl Fn() -> Option<Duration>,
    ) -> Outcome<End> {
        let signals = Signals::overhear(&PASSED_ON)?;
        descendants::adopt_orphans()?;
        let (mut socket, guards_end) = UnixStream::pair()?;
        stdin::send(&socket, input)?;
        let mut guard_process = helper(self.own_command, "internal-lock-guard")?
            .args([self.noun, "--"])
            .args(self.command)
            .envs(variables)
            .stdin(OwnedFd::from(guards_end))
            .spawn()?;

        let mut was_interrupted = false;
        loop {
            // The clock is read first, so that a pause here cannot lengthen the time.
            let began = now();
            let mut pause = LOOK_INTERVAL;
            match time_left() {
                Some(time_left) => {
                    let (end, longest_pause) = (began.saturating_add(time_left), Duration::ZERO);
                    Message::RunUntil { end, longest_pause }.send(&mut socket);
                    pause = pause.min(time_left / 8);
                }
                None => Message::End.send(&mut socket),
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
                let status = descendants::shell_status(status);
                return Ok(End {
                    status,
                    was_interrupted,
                    signals,
                });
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

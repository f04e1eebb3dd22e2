//! The parent of a guarded command. It ends the command, and all that it has started, when its time
//! runs out or `lock` or `pop` is killed. So it does that before anyone else can get a lock.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;
use std::{io, thread};

use clap::Args;
use crossbeam_channel::{Receiver, bounded, select_biased};
use rustix::process::{Signal, WaitOptions, setsid, wait};

use super::{LOOK_INTERVAL, LOST, stdin};
use crate::cli::exit::{Failure, Outcome};
use crate::clock::since_boot as now;
use crate::launcher::guard::{Message, Separation, tied_child};
use crate::output::console;
use crate::sys::descendants;
use crate::sys::signals;

/// The most time between SIGTERM and SIGKILL.
const LONGEST_GRACE: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Guard {
    /// What the command runs under.
    noun: String,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// How long the command may run.
#[derive(Default)]
struct Term {
    end: Duration,
    /// How long it then has to stop in.
    grace: Duration,
}

impl Term {
    fn extend(&mut self, end: Duration) {
        self.end = end;
        // Trust lasts for at most three quarters of the heartbeat timeout, and the lock stays its
        // holder's for the last quarter. This is at most half of that.
        let grace = end.saturating_sub(now()) / 6;
        self.grace = self.grace.max(grace).min(LONGEST_GRACE);
    }

    fn time_left(&self) -> Duration {
        self.end.saturating_sub(now())
    }
}

impl Guard {
    pub fn run(self, own_command: &[OsString]) -> Outcome {
        let noun = &self.noun;
        signals::block_all()?;
        descendants::adopt_orphans()?;
        let stdin = stdin::receive()?;
        let mut term = Term::default();
        if let Message::RunUntil { end, .. } = Message::receive(&mut io::stdin().lock()) {
            term.extend(end);
        }
        let mut status = None;
        if !term.time_left().is_zero() {
            let command = tied_child(own_command, &self.command, &Separation::default())?
                .stdin(stdin)
                .spawn()?;
            // What stops or kills the whole job must not reach this process.
            setsid().map_err(io::Error::from)?;
            status = watch(command.id(), &mut term)?;
            let has_leftovers = status.is_some() && descendants::any_left();
            end_all(now().min(term.end) + term.grace);
            // Only now, since a write can block.
            if has_leftovers {
                console::say(&format!(
                    "the command left processes running, and they were ended with its {noun}"
                ));
            }
        }
        let Some(status) = status else {
            console::say(&format!(
                "the command was ended, because its {noun} could no longer be trusted"
            ));
            console::flush();
            return Err(Failure::Said(LOST));
        };
        Err(Failure::Said(descendants::shell_status(status)))
    }
}

/// Returns the command's status, unless its time ran out first.
fn watch(command: u32, term: &mut Term) -> io::Result<Option<ExitStatus>> {
    let (sender, messages) = bounded(16);
    thread::Builder::new().spawn(move || {
        while sender
            .send(Message::receive(&mut io::stdin().lock()))
            .is_ok()
        {}
    })?;
    let exit = await_exit(command)?;
    loop {
        select_biased! {
            recv(messages) -> message => match message {
                Ok(Message::RunUntil { end, .. }) => term.extend(end),
                Ok(Message::Signal(signal)) => descendants::signal(command, signal),
                _ => return Ok(None),
            },
            recv(exit) -> status => return Ok(status.ok().filter(|_| !term.time_left().is_zero())),
            // A sleep does not count a suspend of the host, so it is kept short.
            default(term.time_left().min(LOOK_INTERVAL)) => {
                if term.time_left().is_zero() {
                    return Ok(None);
                }
            }
        }
    }
}

/// Reaps the orphans that end meanwhile, too.
fn await_exit(command: u32) -> io::Result<Receiver<ExitStatus>> {
    let (sender, exit) = bounded(1);
    thread::Builder::new().spawn(move || {
        while let Ok(Some((pid, status))) = wait(WaitOptions::empty()) {
            if pid.as_raw_pid().cast_unsigned() == command {
                let _ = sender.send(ExitStatus::from_raw(status.as_raw()));
                return;
            }
        }
    })?;
    Ok(exit)
}

/// Asks whatever still runs to end, and kills what has not by `deadline`.
fn end_all(deadline: Duration) {
    if descendants::any_left() && now() < deadline {
        descendants::signal_all(Signal::TERM);
    }
    while descendants::any_left() && now() < deadline {
        thread::sleep(Duration::from_millis(2));
    }
    descendants::kill_all();
}

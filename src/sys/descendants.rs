//! Everything that this process has started, at any depth and in whatever process group.

use std::os::unix::process::ExitStatusExt;
use std::process::{self, ExitStatus};
use std::time::Duration;
use std::{io, thread};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};

use super::family::Processes;

/// Keeps a process among the descendants when its parent ends.
pub fn adopt_orphans() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    Ok(())
}

pub fn signal(pid: u32, signal: Signal) {
    if let Some(pid) = Pid::from_raw(pid.cast_signed()) {
        let _ = kill_process(pid, signal);
    }
}

/// Parents get it before their children, so that a shell does not go on to its next line.
pub fn signal_all(which: Signal) {
    let own = process::id();
    for pid in Processes::read().below(|_, stat| stat.parent == own) {
        signal(pid, which);
    }
}

/// Reaps those that have ended, and says whether any is left.
pub fn any_left() -> bool {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => return true,
            Err(_) => return false,
        }
    }
}

/// Returns when none is left. One that may not be killed, as under `sudo`, is waited for.
pub fn kill_all() {
    let mut pause = Duration::from_millis(1);
    while any_left() {
        signal_all(Signal::KILL);
        thread::sleep(pause);
        pause = (2 * pause).min(Duration::from_secs(1));
    }
}

/// The exit status as a shell gives it.
pub fn shell_status(status: ExitStatus) -> u8 {
    let killed = status.signal().map(|signal| 128 + signal);
    status.code().or(killed).unwrap_or(1) as u8
}

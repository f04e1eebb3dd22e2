//! Classifying the end of a task's process. What each kind means for the job is for the rules to say.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::process::Signal;

use crate::hosts::ExitKind;

/// A shell exits with this plus the number of the signal that killed its command.
const SHELL_SIGNAL_BASE: i32 = 128;

/// Whether a process may have had SIGTERM.
#[derive(Clone, Copy, PartialEq)]
pub enum Sigterm {
    No,
    /// `run` has had one, and a scheduler may have sent it to every process.
    Perhaps,
    /// `run` has sent it, in place of a preemption notice.
    Sent,
}

pub fn classify(exit: ExitStatus, sigterm: Sigterm, preempt_status: Option<u8>) -> ExitKind {
    let signal = match exit.code() {
        Some(0) if sigterm == Sigterm::Sent => return ExitKind::Preempted,
        Some(0) => return ExitKind::Clean,
        Some(code) if Some(code) == preempt_status.map(i32::from) => return ExitKind::Preempted,
        Some(..SHELL_SIGNAL_BASE) => return ExitKind::Failed,
        Some(code) => Some(code - SHELL_SIGNAL_BASE),
        None => exit.signal(),
    };
    match signal == Some(Signal::TERM.as_raw()) && sigterm != Sigterm::No {
        true => ExitKind::CutShort,
        false => ExitKind::Killed,
    }
}

/// Words that follow the name of a task or a check.
pub fn describe(exit: ExitStatus) -> String {
    if let Some(signal) = exit.signal() {
        let name = signal_hook::low_level::signal_name(signal).unwrap_or("a signal");
        return format!("was killed by {name} (signal {signal})");
    }
    format!("exited with code {}", exit.code().unwrap_or(-1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exit_is_classified_by_its_status_and_by_whether_sigterm_came() {
        use ExitKind::*;
        let code = |code: i32| ExitStatus::from_raw(code << 8);
        for (exit, expected) in [
            (code(0), [Clean, Clean, Preempted]),
            (code(75), [Preempted; 3]),
            (code(127), [Failed; 3]),
            (code(137), [Killed; 3]),
            (code(143), [Killed, CutShort, CutShort]),
            (ExitStatus::from_raw(9), [Killed; 3]),
            (ExitStatus::from_raw(15), [Killed, CutShort, CutShort]),
        ] {
            let cases = [Sigterm::No, Sigterm::Perhaps, Sigterm::Sent];
            assert_eq!(
                cases.map(|it| classify(exit, it, Some(75))),
                expected,
                "{exit}"
            );
        }
    }
}

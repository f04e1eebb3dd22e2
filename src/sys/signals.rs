//! Taking signals, whichever of them the process was started with ignored or blocked.

use std::sync::Arc;
use std::{io, thread};

use crossbeam_channel::Receiver;
use nix::sys::signal::{self as mask, SigSet};
use nix::unistd::{getppid, getsid};
use parking_lot::Mutex;
use rustix::process::Signal;
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::processes;

/// If these were ignored at the start, as under `nohup`, they stay so, and tasks inherit that.
const LEFT_IGNORED: [Signal; 3] = [Signal::HUP, Signal::USR1, Signal::USR2];
/// A script starts a background job with these ignored, so that the keyboard cannot end it. The
/// script itself may still send them.
const KEYBOARD: [Signal; 2] = [Signal::INT, Signal::QUIT];

pub struct Signals {
    caught: SignalsInfo<WithRawSiginfo>,
    /// Those that count only when a process sends them.
    muted_keys: Vec<Signal>,
}

/// A signal that has come.
pub struct Heard {
    pub signal: Signal,
    /// If so, the terminal has sent it to the whole process group.
    pub is_from_keyboard: bool,
}

impl Signals {
    /// Call it before any thread starts, since each inherits the signal mask.
    pub fn catch(wanted: &[Signal]) -> io::Result<Signals> {
        let ignored = ignored_signals();
        let was_ignored = |signal: &Signal| ignored >> (signal.as_raw() - 1) & 1 == 1;
        let caught = wanted
            .iter()
            .filter(|signal| !(LEFT_IGNORED.contains(signal) && was_ignored(signal)));
        let caught = SignalsInfo::new(caught.map(|signal| signal.as_raw()))?;
        if !was_ignored(&Signal::XFSZ) {
            // A write past `ulimit -f` then only fails. Ignoring it instead would reach the tasks too.
            signal_hook::flag::register(Signal::XFSZ.as_raw(), Arc::default())?;
        }
        unblock_all()?;
        Ok(Signals {
            caught,
            muted_keys: KEYBOARD.into_iter().filter(was_ignored).collect(),
        })
    }

    /// Delivers SIGCHLD, and those of `wanted` that are not ignored. A child inherits the ignoring.
    pub fn overhear(wanted: &[Signal]) -> io::Result<Receiver<Heard>> {
        let ignored = ignored_signals();
        let numbers = wanted.iter().map(|signal| signal.as_raw());
        let heeded = numbers.filter(|number| ignored >> (number - 1) & 1 == 0);
        let mut caught =
            SignalsInfo::<WithRawSiginfo>::new(heeded.chain([Signal::CHILD.as_raw()]))?;
        unblock_all()?;
        let (sender, receiver) = crossbeam_channel::bounded(0);
        thread::Builder::new().spawn(move || {
            for info in caught.forever() {
                if let Some(signal) = Signal::from_named_raw(info.si_signo) {
                    let is_from_keyboard = heed(&KEYBOARD, &info).is_none();
                    let _ = sender.send(Heard {
                        signal,
                        is_from_keyboard,
                    });
                }
            }
        })?;
        Ok(receiver)
    }

    pub fn has_arrived(&mut self) -> bool {
        let mut arrived = self.caught.pending();
        arrived.any(|info| heed(&self.muted_keys, &info).is_some())
    }

    /// Delivers the caught signals, and the requests to stop that [`block_stops`] holds back.
    pub fn into_channel(mut self) -> io::Result<Receiver<Signal>> {
        let (sender, receiver) = crossbeam_channel::bounded(0);
        let stop_sender = sender.clone();
        thread::Builder::new().spawn(move || {
            for info in self.caught.forever() {
                if let Some(signal) = heed(&self.muted_keys, &info) {
                    let _ = sender.send(signal);
                }
            }
        })?;
        thread::Builder::new().spawn(move || {
            while stops().wait().is_ok() {
                let _ = stop_sender.send(Signal::TSTP);
            }
        })?;
        Ok(receiver)
    }
}

fn heed(muted_keys: &[Signal], info: &nix::libc::siginfo_t) -> Option<Signal> {
    let signal = Signal::from_named_raw(info.si_signo)?;
    let is_from_kernel = info.si_code > 0;
    if is_from_kernel && muted_keys.contains(&signal) {
        return None;
    }
    Some(signal)
}

/// A bit for each, from signal 1 up. Asking `sigaction` would take unsafe code.
fn ignored_signals() -> u128 {
    let status = processes::own_status();
    let digits = processes::field(&status, "SigIgn:");
    let bits = digits.and_then(|digits| u128::from_str_radix(digits, 16).ok());
    bits.unwrap_or(0)
}

fn stops() -> SigSet {
    mask::SIGTSTP | mask::SIGTTIN | mask::SIGTTOU
}

/// Holds back the signals that stop a process. Catching them would lose their default action,
/// which [`stop_self`] needs. Call it before any thread starts.
pub fn block_stops() -> io::Result<()> {
    Ok(stops().thread_block()?)
}

/// Whether a shell could continue this process. That needs a parent in its own session.
pub fn can_be_stopped() -> bool {
    let parent = getppid();
    parent.as_raw() != 0 && getsid(Some(parent)) == getsid(None)
}

/// Stops this process as Ctrl-Z does, and returns when it is continued. It returns at once where
/// the kernel sees that no shell could continue it.
pub fn stop_self() -> io::Result<()> {
    mask::raise(mask::SIGTSTP)?;
    stops().thread_unblock()?;
    block_stops()
}

pub fn block_all() -> io::Result<()> {
    Ok(SigSet::all().thread_set_mask()?)
}

pub fn unblock_all() -> io::Result<()> {
    Ok(SigSet::empty().thread_set_mask()?)
}

/// Returns a function that says whether SIGINT or SIGTERM has come.
pub fn stop_signal() -> io::Result<impl Fn() -> bool + Clone + Send + Sync + 'static> {
    let shared = Arc::new(Mutex::new((
        Signals::catch(&[Signal::INT, Signal::TERM])?,
        false,
    )));
    Ok(move || {
        let (signals, has_come) = &mut *shared.lock();
        *has_come |= signals.has_arrived();
        *has_come
    })
}

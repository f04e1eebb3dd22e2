//! Keeps a DataLoader's worker alive when a scheduler sends SIGTERM to every process, so that its task can save.

use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::{mem, ptr};

use pyo3::prelude::*;

static HEEDED: [AtomicI32; 2] = [const { AtomicI32::new(0) }; 2];

/// From now on SIGTERM ends this process only if `task` or `launcher` has sent it.
#[pyfunction]
pub fn _heed_sigterm_only_from(task: i32, launcher: i32) {
    extern "C" fn handler(_: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        // SAFETY: the kernel passes a valid `info`, and `_exit` is safe in a handler.
        unsafe {
            if HEEDED
                .iter()
                .any(|pid| pid.load(SeqCst) == (*info).si_pid())
            {
                libc::_exit(0);
            }
        }
    }
    HEEDED[0].store(task, SeqCst);
    HEEDED[1].store(launcher, SeqCst);
    // SAFETY: zeroes are a valid action, and the handler has the signature that SA_SIGINFO asks for.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = handler as *const () as libc::sighandler_t;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        libc::sigaction(libc::SIGTERM, &action, ptr::null_mut());
    }
}

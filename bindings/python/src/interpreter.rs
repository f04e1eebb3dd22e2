//! Leaving the interpreter to wait, and entering it from the library's own threads.

use std::cell::RefCell;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use coordination_service::{Result, interruptible};
use pyo3::prelude::*;

use crate::daemon::protect_thread;
use crate::errors::checked;

/// How often a wait looks for a signal.
const STEP: Duration = Duration::from_millis(20);

/// The one thread on which Python runs signal handlers.
static MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// How many of the library's threads are in the interpreter, or are waiting to enter.
static VISITORS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// What a signal handler raised during this thread's wait.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

pub fn initialize(py: Python<'_>) -> PyResult<()> {
    extern "C" fn after_fork() {
        MAIN_THREAD.store(this_thread(), SeqCst);
        VISITORS.store(0, SeqCst);
    }
    let main_thread = py.import("threading")?.call_method0("main_thread")?;
    MAIN_THREAD.store(main_thread.getattr("ident")?.extract()?, SeqCst);
    // SAFETY: the handler only stores two numbers.
    unsafe { libc::pthread_atfork(None, None, Some(after_fork)) };
    Ok(())
}

fn this_thread() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

fn is_main_thread() -> bool {
    MAIN_THREAD.load(SeqCst) == this_thread()
}

/// Interrupts the main thread's system call, so that Python runs the handlers of signals that other threads took.
///
/// It takes over SIGURG, which is otherwise ignored, so it is only for a process that is about to end.
pub fn wake_main_thread() {
    extern "C" fn do_nothing(_: i32) {}
    let handler = do_nothing as *const () as libc::sighandler_t;
    // SAFETY: zeroes are a valid action, the handler is safe anywhere, and the main thread outlives the interpreter.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGURG, ptr::null(), &mut action);
        if ![libc::SIG_DFL, handler].contains(&action.sa_sigaction) {
            return;
        }
        action.sa_sigaction = handler;
        libc::sigaction(libc::SIGURG, &action, ptr::null_mut());
        libc::pthread_kill(MAIN_THREAD.load(SeqCst) as libc::pthread_t, libc::SIGURG);
    }
}

/// Runs Python's signal handlers, and returns whether one raised an exception.
fn handler_has_raised() -> bool {
    let Some(Err(exception)) = Python::try_attach(|py| py.check_signals()) else {
        return false;
    };
    RAISED.set(Some(exception));
    true
}

/// Makes a call without the GIL. A signal handler that raises an exception ends it with that.
pub fn blocking<T: Send>(py: Python<'_>, call: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    checked(py, blocking_until(py, None, call)?)
}

/// As [`blocking`], but the deadline also interrupts the call, whose own outcome is kept apart.
pub fn blocking_until<T: Send>(
    py: Python<'_>,
    deadline: Option<Instant>,
    call: impl FnOnce() -> T + Send,
) -> PyResult<T> {
    let is_main = is_main_thread();
    if !is_main && deadline.is_none() {
        return Ok(py.detach(call));
    }
    let should_stop = move || {
        (is_main && handler_has_raised()) || deadline.is_some_and(|at| at <= Instant::now())
    };
    let outcome = py.detach(|| interruptible(should_stop, call));
    match RAISED.take() {
        Some(exception) => Err(exception),
        None => Ok(outcome),
    }
}

/// Repeats `attempt`, which blocks for the time that it is given, until it has a value or time is up.
pub fn wait_in_steps<T: Send>(
    py: Python<'_>,
    timeout: Duration,
    attempt: impl Fn(Duration) -> Option<T> + Sync,
) -> PyResult<Option<T>> {
    let began = Instant::now();
    let value = py.detach(|| {
        loop {
            let left = timeout.saturating_sub(began.elapsed());
            let value = attempt(left.min(STEP));
            if value.is_some() || left <= STEP || (is_main_thread() && handler_has_raised()) {
                return value;
            }
        }
    });
    match RAISED.take() {
        Some(exception) => Err(exception),
        None => Ok(value),
    }
}

/// Whether this module's exit handler has run.
pub fn is_exiting() -> bool {
    IS_EXITING.load(SeqCst)
}

/// Runs Python code on one of the library's threads, unless the program is exiting.
pub fn visit(body: impl FnOnce(Python<'_>) -> PyResult<()>) {
    protect_thread();
    VISITORS.fetch_add(1, SeqCst);
    if !is_exiting() {
        Python::try_attach(|py| {
            if let Err(exception) = body(py) {
                exception.write_unraisable(py, None);
            }
        });
    }
    // A child that the body has forked counts from zero.
    let _ = VISITORS.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
}

/// Keeps the library's threads out from now on, since one that enters a dying interpreter can crash it.
pub fn close_to_visitors(py: Python<'_>) {
    IS_EXITING.store(true, SeqCst);
    let began = Instant::now();
    py.detach(|| {
        while VISITORS.load(SeqCst) > 0 && began.elapsed() < Duration::from_secs(1) {
            thread::sleep(Duration::from_millis(1));
        }
    });
}

/// A handle whose drop may wait, as for a goodbye, and so lets go of the GIL. Only Python objects hold one.
pub struct DroppedWithoutGil<T: Send>(Option<T>);

impl<T: Send> DroppedWithoutGil<T> {
    pub fn new(handle: T) -> Self {
        Self(Some(handle))
    }

    pub fn into_inner(mut self) -> T {
        self.0
            .take()
            .expect("only the end of this takes the handle")
    }
}

impl<T: Send> Deref for DroppedWithoutGil<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes the handle")
    }
}

impl<T: Send> Drop for DroppedWithoutGil<T> {
    fn drop(&mut self) {
        let handle = self.0.take();
        Python::try_attach(|py| py.detach(|| drop(handle)));
    }
}

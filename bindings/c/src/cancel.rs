//! Ending a thread's blocked calls from elsewhere.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use coordination_service::interruptible;

/// Ends the waits of the threads that have bound it. Once raised, it stays raised.
#[derive(Default)]
pub struct coord_cancel {
    is_raised: Arc<AtomicBool>,
}

thread_local! {
    static BOUND: RefCell<Option<Arc<AtomicBool>>> = const { RefCell::new(None) };
}

fn bound() -> Option<Arc<AtomicBool>> {
    // An exit handler may call after the thread-local has gone.
    BOUND.try_with(|bound| bound.borrow().clone()).ok()?
}

pub fn is_cancelled() -> bool {
    bound().is_some_and(|is_raised| is_raised.load(SeqCst))
}

/// Runs `body`, whose waits this thread's cancel can end.
pub fn cancellable<T>(body: impl FnOnce() -> T) -> T {
    match bound() {
        Some(is_raised) => interruptible(move || is_raised.load(SeqCst), body),
        None => body(),
    }
}

/// Makes a cancel that is not raised. It never returns NULL.
#[unsafe(no_mangle)]
pub extern "C" fn coord_cancel_new() -> Box<coord_cancel> {
    Box::default()
}

/// From now on `cancel` can end this thread's calls, connecting too. It replaces any that was bound, and NULL
/// binds none.
#[unsafe(no_mangle)]
pub extern "C" fn coord_cancel_bind(cancel: Option<&coord_cancel>) {
    let is_raised = cancel.map(|cancel| cancel.is_raised.clone());
    let _ = BOUND.try_with(|bound| bound.replace(is_raised));
}

/// Ends the present and later waits of the threads that have bound `cancel` with COORD_CANCELLED, whatever the
/// coordinator is doing. A call that need not wait may still succeed. A cancelled pop takes no item, but if the
/// coordinator does not answer within 40 ms, a write or a collective may yet take effect. Any thread or signal
/// handler may call this.
#[unsafe(no_mangle)]
pub extern "C" fn coord_cancel_raise(cancel: Option<&coord_cancel>) {
    if let Some(cancel) = cancel {
        cancel.is_raised.store(true, SeqCst);
    }
}

/// Frees a cancel. Threads may still have it bound, and it then stays raised or not, as it was.
#[unsafe(no_mangle)]
pub extern "C" fn coord_cancel_free(cancel: Option<Box<coord_cancel>>) {
    drop(cancel);
}

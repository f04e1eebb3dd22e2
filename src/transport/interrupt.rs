//! Interrupting a thread's waits, from another thread or from a hook on the waiting thread itself.
//!
//! Every wait of a caller goes through one of the `wait_*` functions here. Outside an
//! [`Interrupt::scope`] these simply block. Inside one they wake now and then to look.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Condvar, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, bounded};

use crate::error::{Error, Result, error};
use crate::transport::deadline::Deadline;
use crate::transport::lock::Mutex;
use crate::transport::net::{deadline_after, time_left};

/// How often a wait looks for an interrupt, and the least between two runs of a hook.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The same where a wait need only notice that its cancel has got no reply. Thousands may be waiting.
const SLOW_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Returns true to interrupt. It runs on the waiting thread, which then holds no lock of a session.
pub type Hook = Box<dyn Fn() -> bool + Send + Sync>;

thread_local! {
    static CURRENT: RefCell<Option<Arc<Interrupt>>> = const { RefCell::new(None) };
}

/// How long [`interruptible`] waits for the coordinator to confirm that a request was taken back.
/// It is just under two poll intervals, so that the second look ends the wait.
const GRACE: Duration = Duration::from_millis(35);

/// Runs `body`, and ends this thread's waits in it with `Cancelled` once `should_stop` returns true.
///
/// While a call waits, it runs `should_stop` on this thread every 20 ms, so this is the place to look
/// for a signal. It works on every wait, `connect` and `shutdown` too, and costs no thread.
/// For a `should_stop` that borrows, see [`interruptible_scoped`].
///
/// An interrupted request is taken back, as by [`Pending::cancel`](crate::Pending::cancel). If the
/// coordinator does not confirm that within 40 ms, the call ends anyway, and may yet take effect.
///
/// ```
/// # use std::time::{Duration, Instant};
/// # use coordination_service::{Code, Coordinator, interruptible};
/// let coordinator = Coordinator::builder().tasks(1).bind("127.0.0.1:0")?;
/// let began = Instant::now();
/// let outcome = interruptible(
///     move || began.elapsed() > Duration::from_millis(50),
///     || coordinator.store().get("never", Duration::MAX),
/// );
/// assert_eq!(outcome.unwrap_err().code(), Code::Cancelled);
/// # Ok::<(), coordination_service::Error>(())
/// ```
pub fn interruptible<T>(
    should_stop: impl Fn() -> bool + Send + Sync + 'static,
    body: impl FnOnce() -> T,
) -> T {
    Interrupt::new(Some(Box::new(should_stop)), GRACE).scope(body)
}

/// As [`interruptible`], but `should_stop` may borrow. It runs every 20 ms on a thread of its own, until it
/// returns true or `body` ends. `body` runs on this thread, unless that other one cannot be started.
///
/// ```
/// # use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
/// # use std::time::Duration;
/// # use coordination_service::{Code, Coordinator, interruptible_scoped};
/// # let coordinator = Coordinator::builder().tasks(1).bind("127.0.0.1:0")?;
/// # let store = coordinator.store();
/// let stop = AtomicBool::new(true);
/// let outcome = interruptible_scoped(|| stop.load(SeqCst), || store.get("never", Duration::MAX));
/// assert_eq!(outcome.unwrap_err().code(), Code::Cancelled);
/// # Ok::<(), coordination_service::Error>(())
/// ```
pub fn interruptible_scoped<T>(
    mut should_stop: impl FnMut() -> bool + Send,
    body: impl FnOnce() -> Result<T>,
) -> Result<T> {
    // Waits find their hook in a thread-local, where safe code can put no borrow. Hence the thread.
    struct RaiseOnDrop<'a>(&'a Interrupt);
    impl Drop for RaiseOnDrop<'_> {
        fn drop(&mut self) {
            self.0.raise();
        }
    }
    let interrupt = Interrupt::new(None, GRACE);
    let (running, ended) = bounded::<()>(0);
    let look = || {
        // A panic must end the wait too, or it would never be passed on.
        let _raise = RaiseOnDrop(&interrupt);
        while ended.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            if should_stop() {
                break;
            }
        }
    };
    thread::scope(|scope| {
        let _until_the_body_ends = running;
        let builder = thread::Builder::new().name("coord-interrupt".into());
        builder
            .spawn_scoped(scope, look)
            .map_err(|cause| error!(ResourceExhausted, "cannot start a thread: {cause}"))?;
        interrupt.scope(body)
    })
}

/// Ends the waits of one thread with `Cancelled`. Once raised, it stays raised.
///
/// A request that is in flight is taken back through the coordinator, whose reply says whether the
/// cancel or an outcome came first. So nothing is lost: an interrupted pop has taken no item.
pub struct Interrupt {
    hook: Option<Hook>,
    /// How long a request waits for that reply, before it is abandoned with its outcome unknown.
    grace: Duration,
    state: Mutex<State>,
}

struct State {
    raised_at: Option<Instant>,
    hook_due: Instant,
    /// Cancels the request that is in flight, if there is one.
    cancel: Option<Box<dyn Fn() + Send>>,
}

impl Interrupt {
    /// A wait ends within `grace` and two poll intervals of the hook's first wish to end it.
    pub fn new(hook: Option<Hook>, grace: Duration) -> Arc<Interrupt> {
        let state = Mutex::new(State {
            raised_at: None,
            hook_due: deadline_after(POLL_INTERVAL),
            cancel: None,
        });
        Arc::new(Interrupt { hook, grace, state })
    }

    /// An interrupt whose requests always wait for the coordinator's reply, and so never poll.
    pub fn without_hook() -> Arc<Interrupt> {
        Interrupt::new(None, Duration::MAX)
    }

    /// The interrupt whose scope this thread is in.
    pub fn current() -> Option<Arc<Interrupt>> {
        // An agent in another thread-local may be dropped after this one has gone.
        CURRENT.try_with(|current| current.borrow().clone()).ok()?
    }

    /// Runs `body`, whose waits this interrupt can end.
    pub fn scope<T>(self: &Arc<Self>, body: impl FnOnce() -> T) -> T {
        struct Restore(Option<Arc<Interrupt>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0.take());
            }
        }
        let _outer = Restore(CURRENT.replace(Some(self.clone())));
        body()
    }

    /// Interrupts, from any thread and without blocking.
    pub fn raise(&self) {
        let mut state = self.state.lock();
        state.raised_at.get_or_insert_with(Instant::now);
        if let Some(cancel) = &state.cancel {
            cancel();
        }
    }

    /// Records how to cancel a request that is about to be sent. Returns false if it is too late.
    pub fn begin_request(&self, cancel: impl Fn() + Send + 'static) -> bool {
        let mut state = self.state.lock();
        if state.raised_at.is_some() {
            return false;
        }
        state.cancel = Some(Box::new(cancel));
        true
    }

    pub fn end_request(&self) {
        self.state.lock().cancel = None;
    }

    /// How often a waiting thread must wake to look, or `None` if the coordinator's reply will wake it.
    pub fn poll_interval(&self) -> Option<Duration> {
        if self.hook.is_some() || self.state.lock().cancel.is_none() {
            return Some(POLL_INTERVAL);
        }
        (self.grace != Duration::MAX)
            .then(|| (self.grace / 4).clamp(POLL_INTERVAL, SLOW_POLL_INTERVAL))
    }

    /// Runs the hook if it is due, and fails if the present wait must end.
    fn check(&self) -> Result<()> {
        if let Some(hook) = &self.hook
            && self.take_hook_turn()
            && hook()
        {
            self.raise();
        }
        let state = self.state.lock();
        match state.raised_at {
            None => Ok(()),
            Some(raised_at) if state.cancel.is_some() && raised_at.elapsed() < self.grace => Ok(()),
            Some(_) => Err(interrupted()),
        }
    }

    fn take_hook_turn(&self) -> bool {
        let mut state = self.state.lock();
        let now = Instant::now();
        if state.raised_at.is_some() || now < state.hook_due {
            return false;
        }
        state.hook_due = now + POLL_INTERVAL;
        true
    }
}

/// This thread's interrupt and its poll interval, if a wait must wake to look at it.
fn polled() -> Option<(Arc<Interrupt>, Duration)> {
    let interrupt = Interrupt::current()?;
    let interval = interrupt.poll_interval()?;
    Some((interrupt, interval))
}

fn interrupted() -> Error {
    error!(Cancelled, "the wait was interrupted")
}

/// Runs `attempt` until it gives a value, or returns `None` at the deadline. It fails if interrupted.
///
/// `attempt` blocks until the time that it is given. It runs at least once, so that a value which
/// is ready wins over an interrupt.
pub fn wait_until<T>(
    deadline: Deadline,
    mut attempt: impl FnMut(Instant) -> Option<T>,
) -> Result<Option<T>> {
    let polled = polled();
    loop {
        let mut until = deadline;
        if let Some((interrupt, interval)) = &polled {
            if let Err(interrupted) = interrupt.check() {
                return attempt(Instant::now()).map(Some).ok_or(interrupted);
            }
            until = deadline.min(Deadline::after(*interval));
        }
        if let Some(value) = until.wait(&mut attempt) {
            return Ok(Some(value));
        }
        if deadline.has_passed() {
            return Ok(None);
        }
    }
}

/// Waits on `changed` while `must_wait` holds, for at most `timeout`. It fails if interrupted.
pub fn wait_while<'a, T>(
    mutex: &'a Mutex<T>,
    changed: &Condvar,
    timeout: Duration,
    mut must_wait: impl FnMut(&mut T) -> bool,
) -> Result<MutexGuard<'a, T>> {
    let guard = wait_until(Deadline::after(timeout), |until| {
        let (guard, outcome) = changed
            .wait_timeout_while(mutex.lock(), time_left(until), &mut must_wait)
            .unwrap_or_else(PoisonError::into_inner);
        (!outcome.timed_out()).then_some(guard)
    })?;
    Ok(guard.unwrap_or_else(|| mutex.lock()))
}

/// [`wait_until`] for an operation on a stream, which fails with `TimedOut` when its time is up.
///
/// An interrupt fails it even while bytes flow, and is left for the caller's next wait to report.
pub fn wait_for_io<T>(
    deadline: Deadline,
    mut operation: impl FnMut(Deadline) -> io::Result<T>,
) -> io::Result<T> {
    let Some((interrupt, interval)) = polled() else {
        return operation(deadline);
    };
    loop {
        interrupt.check().map_err(io::Error::other)?;
        match operation(deadline.min(Deadline::after(interval))) {
            Err(error) if error.kind() == ErrorKind::TimedOut && !deadline.has_passed() => {}
            outcome => return outcome,
        }
    }
}

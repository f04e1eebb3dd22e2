//! Where log lines go: to standard error, or to the program's callback.

use std::ffi::{c_char, c_void};
use std::io::Write;
use std::mem::{self, MaybeUninit};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant, SystemTime};
use std::{ptr, thread};

use coordination_service::{Code, Error, Result};
use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::arguments::invalid;
use crate::boundary::attempt;
use crate::error::coord_error;
use crate::values::c_text;

/// How grave a log line is: one of the constants from COORD_LOG_ERROR to COORD_LOG_DEBUG.
pub type coord_log_level = i32;

/// Something has failed.
pub const COORD_LOG_ERROR: coord_log_level = 1;
/// Something may fail.
pub const COORD_LOG_WARN: coord_log_level = 2;
/// A step in the job's life.
pub const COORD_LOG_INFO: coord_log_level = 3;
/// Detail for finding a fault.
pub const COORD_LOG_DEBUG: coord_log_level = 4;

/// Gets one log line, with no newline at its end. `message` lasts until it returns. It must not throw an exception.
pub type coord_log_callback = Option<
    unsafe extern "C" fn(level: coord_log_level, message: *const c_char, context: *mut c_void),
>;

/// How long a callback that is being replaced is waited for.
const PATIENCE: Duration = Duration::from_secs(5);

struct Sink {
    level: Level,
    write: Box<dyn Fn(&Record<'_>) + Send + Sync>,
}

/// It is not locked while the callback runs, which may block.
static SINK: Mutex<Option<Arc<Sink>>> = Mutex::new(None);

fn sink() -> MutexGuard<'static, Option<Arc<Sink>>> {
    SINK.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Logger {
    stderr: env_logger::Logger,
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        match &*sink() {
            Some(sink) => metadata.level() <= sink.level,
            None => self.stderr.enabled(metadata),
        }
    }

    fn log(&self, record: &Record<'_>) {
        let sink = sink().clone();
        match sink {
            Some(sink) if record.level() <= sink.level => (sink.write)(record),
            Some(_) => {}
            None => self.stderr.log(record),
        }
    }

    fn flush(&self) {}
}

/// Installs the logger at the first call, and returns the level of standard error.
///
/// A program that is partly Rust may share a logger with the static library. It keeps that, and this gives `None`.
pub fn install() -> Option<LevelFilter> {
    static STDERR_LEVEL: OnceLock<Option<LevelFilter>> = OnceLock::new();
    *STDERR_LEVEL.get_or_init(|| {
        let stderr = stderr_logger();
        let level = stderr.filter();
        log::set_boxed_logger(Box::new(Logger { stderr })).ok()?;
        log::set_max_level(level);
        Some(level)
    })
}

fn stderr_logger() -> env_logger::Logger {
    let variables = env_logger::Env::default().default_filter_or("warn");
    env_logger::Builder::from_env(variables)
        .format(|line, record| {
            block_sigpipe();
            let time = humantime::format_rfc3339_millis(SystemTime::now());
            let level = record.level();
            writeln!(
                line,
                "[{time} {level} coordination-service] {}",
                record.args()
            )
        })
        .build()
}

/// A log line must not kill a program whose standard error is a closed pipe. Lines are written by a
/// thread of the library's own, so the program's signal masks stay as they are.
fn block_sigpipe() {
    let mut signals = MaybeUninit::uninit();
    // SAFETY: the first call initialises the set.
    unsafe {
        libc::sigemptyset(signals.as_mut_ptr());
        libc::sigaddset(signals.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), ptr::null_mut());
    }
}

fn level_of(level: coord_log_level) -> Result<Level> {
    match level {
        COORD_LOG_ERROR => Ok(Level::Error),
        COORD_LOG_WARN => Ok(Level::Warn),
        COORD_LOG_INFO => Ok(Level::Info),
        COORD_LOG_DEBUG => Ok(Level::Debug),
        _ => Err(invalid("level", &format!("is {level}, which is no level"))),
    }
}

/// Waits for the former callback, so that the program may then free its context.
fn replace_sink(new: Option<Sink>) -> Result<()> {
    let stderr_level = install()
        .ok_or_else(|| Error::new(Code::FailedPrecondition, "the program has a Rust logger"))?;
    let mut sink = sink();
    log::set_max_level((new.as_ref()).map_or(stderr_level, |new| new.level.to_level_filter()));
    let former = mem::replace(&mut *sink, new.map(Arc::new));
    drop(sink);
    let Some(mut former) = former else {
        return Ok(());
    };
    let began = Instant::now();
    while Arc::get_mut(&mut former).is_none() {
        if began.elapsed() > PATIENCE {
            let message = "the log callback was replaced, but is still running";
            return Err(Error::new(Code::DeadlineExceeded, message));
        }
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// Sends the process's log lines of `level` or graver to `callback`, in place of standard error. A NULL callback
/// restores that. It runs on a thread of the library's own, one line at a time, and delays no heartbeat.
///
/// `context` is passed to it, may be NULL, and must stay valid until a later call of this function has succeeded.
/// That call waits up to 5 seconds for a callback that is running, so do not make it from the callback.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_set_log_callback(
    callback: coord_log_callback,
    level: coord_log_level,
    context: *mut c_void,
) -> Option<Box<coord_error>> {
    attempt(|| {
        let Some(callback) = callback else {
            return replace_sink(None);
        };
        // A pointer cannot be sent to a thread, but its address can.
        let context = context.expose_provenance();
        let write = move |record: &Record<'_>| {
            let level = record.level() as coord_log_level;
            let message = c_text(record.args());
            let context = ptr::with_exposed_provenance_mut(context);
            unsafe { callback(level, message.as_ptr(), context) };
        };
        replace_sink(Some(Sink {
            level: level_of(level)?,
            write: Box::new(write),
        }))
    })
}

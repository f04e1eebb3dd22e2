//! What the library sets up once in a process that has no Rust `main`.

use std::io::Write;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Once;
use std::time::SystemTime;

/// Called before each connection is made.
pub fn prepare() {
    static LOGGER: Once = Once::new();
    LOGGER.call_once(install_logger);
    crate::fork::close_sockets_in_children();
}

fn install_logger() {
    let variables = env_logger::Env::default().default_filter_or("warn");
    // A program that is partly Rust may share a logger with the static library, and keeps it.
    let _ = env_logger::Builder::from_env(variables)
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
        .try_init();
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

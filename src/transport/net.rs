//! What both ends need from the system: deadlines, threads, and waits on a socket.

use std::io;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::error::{Result, error};

/// The stack of a thread that runs only this crate's code and the logger.
pub const SMALL_STACK: usize = 128 << 10;

/// Stands for "no limit", since `Instant + Duration::MAX` panics.
pub(super) const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

pub fn deadline_after(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(CENTURY)
}

pub fn time_left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

/// Starts a named thread, and never panics. `stack` is `None` for one that runs users' code.
pub fn spawn<T: Send + 'static>(
    name: &str,
    stack: Option<usize>,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let mut builder = thread::Builder::new().name(name.to_owned());
    if let Some(size) = stack {
        builder = builder.stack_size(size);
    }
    builder
        .spawn(body)
        .map_err(|cause| error!(ResourceExhausted, "cannot start the thread {name}: {cause}"))
}

/// Waits until an accept would not block. Returns false at the deadline.
pub fn acceptable_by(listener: &TcpListener, deadline: Instant) -> io::Result<bool> {
    ready_by(listener, PollFlags::IN, deadline)
}

/// Waits for one of `events`, whatever signals arrive. Returns false at the deadline.
pub(super) fn ready_by(
    socket: impl AsFd,
    events: PollFlags,
    deadline: Instant,
) -> io::Result<bool> {
    loop {
        let timeout = Timespec::try_from(time_left(deadline)).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&socket, events)], Some(&timeout)) {
            Err(rustix::io::Errno::INTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}

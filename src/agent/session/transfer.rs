//! The reads and writes of one attempt to deliver a request.

use std::io::{self, IoSlice, Read, Write};
use std::time::Duration;

use crate::transport::deadline::Deadline;
use crate::transport::interrupt;
use crate::transport::stream::Stream;

/// Reads and writes that each end after `timeout` without progress, or at an interrupt.
/// One that does not have to wait takes a single system call.
pub struct Transfer<'a> {
    stream: &'a Stream,
    timeout: Duration,
    /// How often to wake and look for an interrupt.
    poll: Option<Duration>,
    /// Until then a write may only be filling buffers, and says nothing of the peer.
    buffers_are_full: Deadline,
    has_progressed: bool,
}

impl Transfer<'_> {
    /// `interval` is the heartbeat interval.
    pub fn new(
        stream: &Stream,
        timeout: Duration,
        interval: Duration,
        poll: Option<Duration>,
    ) -> io::Result<Transfer<'_>> {
        let longest_block = timeout.min(poll.unwrap_or(timeout));
        stream.set_read_timeout(longest_block)?;
        stream.set_write_timeout(longest_block)?;
        Ok(Transfer {
            stream,
            timeout,
            poll,
            buffers_are_full: Deadline::after(interval),
            has_progressed: false,
        })
    }

    /// Whether the coordinator has sent bytes, or has kept taking them.
    pub fn has_progressed(&self) -> bool {
        self.has_progressed
    }

    pub fn forget_progress(&mut self) {
        self.has_progressed = false;
    }

    /// Makes the next read give up at the deadline, if it would wait for longer.
    pub fn end_by(&mut self, deadline: Deadline) -> io::Result<()> {
        let left = deadline.time_left();
        if left.is_zero() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        if left < self.timeout {
            self.timeout = left;
            self.stream
                .set_read_timeout(left.min(self.poll.unwrap_or(left)))?;
        }
        Ok(())
    }

    fn run<T>(&self, mut operation: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        if self.poll.is_none() {
            return operation();
        }
        interrupt::wait_for_io(Deadline::after(self.timeout), |_| operation())
    }

    fn send(&mut self, operation: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
        let is_telling = self.buffers_are_full.has_passed();
        let count = self.run(operation)?;
        self.has_progressed |= is_telling;
        Ok(count)
    }
}

impl Read for Transfer<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let step = self.run(|| self.stream.reader().read_step(buffer))?;
            self.has_progressed |= step != Some(0);
            if let Some(count) = step {
                return Ok(count);
            }
        }
    }
}

impl Write for Transfer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut writer = self.stream.writer();
        self.send(|| writer.write(bytes))
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut writer = self.stream.writer();
        self.send(|| writer.write_vectored(parts))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.writer().flush()
    }
}

//! A task's output: whole lines with its name in front.

use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{ioctl_fionread, retry_on_intr};

use super::logs::LogFile;
use super::tail::TailWriter;
use crate::output::console;

/// A longer line is passed on in pieces of this size.
const LINE_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// The pipe from a task. A daemon that has left the task's process group can hold it open for ever,
/// so it also ends with what it holds when the job is over.
pub struct Source {
    pipe: PipeReader,
    /// Closes when the job is over.
    job: Arc<PipeReader>,
    /// How many bytes are left to read, once it is.
    left: Option<u64>,
}

impl Source {
    pub fn new(pipe: PipeReader, job: Arc<PipeReader>) -> Source {
        Source {
            pipe,
            job,
            left: None,
        }
    }
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left.is_none() {
            let mut waits = [&*self.job, &self.pipe].map(|pipe| PollFd::new(pipe, PollFlags::IN));
            retry_on_intr(|| poll(&mut waits, None))?;
            if !waits[0].revents().is_empty() {
                self.left = Some(ioctl_fionread(&self.pipe)?);
            }
        }
        let Some(left) = &mut self.left else {
            return self.pipe.read(buffer);
        };
        let count = (&self.pipe).take(*left).read(buffer)?;
        *left -= count as u64;
        Ok(count)
    }
}

/// Copies lines to this process's own stream until the source ends.
pub fn forward(
    source: Source,
    prefix: &str,
    stream: Stream,
    mut tail: TailWriter,
    mut log: Option<LogFile>,
) {
    let mut source = BufReader::new(source);
    let mut line = prefix.as_bytes().to_vec();
    while let Ok(1..) = source
        .by_ref()
        .take(LINE_BYTES)
        .read_until(b'\n', &mut line)
    {
        tail.keep(&line[prefix.len()..]);
        if !line.ends_with(b"\n") {
            line.push(b'\n');
        }
        if let Some(log) = &mut log {
            log.write(&line[prefix.len()..]);
        }
        match stream {
            Stream::Stdout => console::write_stdout(&line),
            Stream::Stderr => console::write_stderr(&line),
        }
        line.truncate(prefix.len());
    }
}

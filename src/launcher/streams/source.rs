//! What a task writes to: a pipe, or a terminal of its own if this process has one.

use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{ioctl_fionbio, ioctl_fionread, retry_on_intr};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{
    OptionalActions, OutputModes, Winsize, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize,
};

/// More than a terminal can hold. It owns up only to the first 4 KiB.
const TERMINAL_BYTES: u64 = 128 << 10;

/// This process's terminal, of which a task's lines get all but the width of their prefix.
pub struct Screen {
    pub real: BorrowedFd<'static>,
    pub prefix_width: usize,
}

impl Screen {
    /// Returns the ends to read and to write of a terminal like it.
    ///
    /// A program that writes to that keeps its colours, and fits its progress bars to the screen.
    pub fn imitate(&self) -> io::Result<(OwnedFd, OwnedFd)> {
        let size = self.size()?;
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let reader = openpt(flags)?;
        unlockpt(&reader)?;
        let writer = ioctl_tiocgptpeer(&reader, flags)?;
        // The real terminal adds the carriage returns.
        let mut modes = tcgetattr(&writer)?;
        modes.output_modes -= OutputModes::OPOST;
        tcsetattr(&writer, OptionalActions::Now, &modes)?;
        tcsetwinsize(&writer, size)?;
        Ok((reader, writer))
    }

    fn size(&self) -> io::Result<Winsize> {
        let mut size = tcgetwinsize(self.real)?;
        size.ws_col -= (size.ws_col / 2).min(self.prefix_width.try_into().unwrap_or(u16::MAX));
        Ok(size)
    }
}

/// The pipe from a task. A daemon that has left the task's process group can hold it open for ever,
/// so it also ends with what it holds when the job is over.
pub struct Source {
    pipe: File,
    /// What it imitates, if it is a terminal.
    screen: Option<Screen>,
    /// Closes when the job is over.
    job: Arc<PipeReader>,
    /// How many bytes are left to read, once it is.
    left: Option<u64>,
}

impl Source {
    pub fn new(pipe: OwnedFd, screen: Option<Screen>, job: Arc<PipeReader>) -> Source {
        Source {
            pipe: pipe.into(),
            screen,
            job,
            left: None,
        }
    }

    /// Waits until a read would not, and returns false if that takes longer than `timeout`.
    pub fn is_ready(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        if self.left.is_some() {
            return Ok(true);
        }
        let timeout = timeout.and_then(|it| Timespec::try_from(it).ok());
        let mut waits = [
            PollFd::new(&*self.job, PollFlags::IN),
            PollFd::new(&self.pipe, PollFlags::IN),
        ];
        let ready = retry_on_intr(|| poll(&mut waits, timeout.as_ref()))?;
        if !waits[0].revents().is_empty() {
            ioctl_fionbio(&self.pipe, true)?;
            self.left = Some(match self.screen {
                Some(_) => TERMINAL_BYTES,
                None => ioctl_fionread(&self.pipe)?,
            });
        }
        // The window may have been resized.
        if let Some(Ok(size)) = self.screen.as_ref().map(Screen::size) {
            let _ = tcsetwinsize(&self.pipe, size);
        }
        Ok(ready > 0)
    }
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(left) = &mut self.left else {
            return self.pipe.read(buffer);
        };
        let count = (&self.pipe).take(*left).read(buffer)?;
        *left -= count as u64;
        Ok(count)
    }
}

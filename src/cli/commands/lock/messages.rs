//! What `lock` tells its guard, over a socket that is the guard's standard input.

use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::Signal;

pub enum Message {
    /// The lock is safe until this time of `clock::since_boot`.
    RunUntil(Duration),
    /// Pass this on to the command.
    Signal(Signal),
    /// The lock is lost.
    End,
}

impl Message {
    /// A guard that has gone needs no messages, so a failure is ignored.
    pub fn send(&self, socket: &mut UnixStream) {
        let line = match self {
            Message::RunUntil(time) => {
                let micros = u64::try_from(time.as_micros()).unwrap_or(u64::MAX);
                format!("until {micros}\n")
            }
            Message::Signal(signal) => format!("signal {}\n", signal.as_raw()),
            Message::End => "end\n".to_owned(),
        };
        let _ = socket.write_all(line.as_bytes());
    }

    /// Waits for the next one. The end of the input, as when `lock` was killed, is [`Message::End`].
    pub fn receive() -> Message {
        let mut line = String::new();
        let _ = io::stdin().read_line(&mut line);
        let message = match line.trim_end().split_once(' ') {
            Some(("until", micros)) => {
                let time = micros.parse().map(Duration::from_micros);
                time.ok().map(Message::RunUntil)
            }
            Some(("signal", number)) => {
                let signal = number.parse().ok().and_then(Signal::from_named_raw);
                signal.map(Message::Signal)
            }
            _ => None,
        };
        message.unwrap_or(Message::End)
    }
}

/// Sends this process's standard input, for the command to have. It comes before any message.
pub fn send_stdin(socket: &UnixStream) -> io::Result<()> {
    let stdin = io::stdin();
    let descriptors = [stdin.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    let byte = [IoSlice::new(&[0])];
    sendmsg(socket, &byte, &mut control, SendFlags::empty())?;
    Ok(())
}

pub fn receive_stdin() -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut byte = [0];
    let mut buffers = [IoSliceMut::new(&mut byte)];
    recvmsg(io::stdin(), &mut buffers, &mut control, RecvFlags::empty())?;
    if let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next()
        && let Some(stdin) = descriptors.next()
    {
        fcntl_setfd(&stdin, FdFlags::CLOEXEC)?;
        return Ok(stdin);
    }
    Err(io::Error::other("only `lock` may start a guard"))
}

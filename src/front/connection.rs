//! One accepted stream, as other threads see it: they can post frames to it, or end it.

use std::net::IpAddr;
use std::net::{Shutdown, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;

use super::replies::Mailbox;
use crate::protocol::Hello;
use crate::transport::stream::Stream;

/// A client that leaves this much unread on its control connection is cut, and may resume.
const OUTBOX_BYTES: usize = 1 << 20;

pub struct Connection {
    pub stream: Arc<Stream>,
    pub peer: SocketAddr,
    /// Where its thread parks while a call waits.
    pub mailbox: Arc<Mailbox>,
    outbox: Mutex<Outbox>,
}

/// Frames that have been posted, and not yet sent.
#[derive(Default)]
struct Outbox {
    bytes: Vec<u8>,
    /// Nothing is sent until [`Connection::post_first`].
    is_held: bool,
}

impl Connection {
    /// The address of this host that was dialled, if the hello is from a task on another host.
    pub fn reached_by_task(&self, hello: &Hello) -> Option<IpAddr> {
        let is_remote = hello.task.is_some() && !self.peer.ip().to_canonical().is_loopback();
        is_remote.then(|| self.stream.reached_at())?
    }

    pub fn new(stream: Stream, peer: SocketAddr) -> Connection {
        let stream = Arc::new(stream);
        Connection {
            mailbox: Arc::new(Mailbox::new(stream.clone())),
            stream,
            peer,
            outbox: Mutex::default(),
        }
    }

    /// Sends a frame without blocking. What does not fit goes out with the next.
    pub fn post(&self, frame: &[u8]) {
        let mut outbox = self.outbox.lock();
        outbox.bytes.extend_from_slice(frame);
        if !outbox.is_held {
            self.send_outbox(&mut outbox.bytes);
        }
    }

    /// Keeps posts back until [`Connection::post_first`].
    pub fn hold_posts(&self) {
        self.outbox.lock().is_held = true;
    }

    /// Sends a frame, and then those that were kept back.
    pub fn post_first(&self, frame: &[u8]) {
        let mut outbox = self.outbox.lock();
        outbox.bytes = [frame, &outbox.bytes].concat();
        outbox.is_held = false;
        self.send_outbox(&mut outbox.bytes);
    }

    fn send_outbox(&self, outbox: &mut Vec<u8>) {
        match self.stream.writer().send_now(outbox) {
            Ok(sent) if outbox.len() - sent <= OUTBOX_BYTES => {
                outbox.drain(..sent);
            }
            // The peer has closed the stream, and a cut would hide that from the reading thread.
            Err(_) if !self.stream.is_broken() => outbox.clear(),
            _ => {
                outbox.clear();
                self.cut();
            }
        }
    }

    /// Whether its thread has been told to end.
    pub fn is_retired(&self) -> bool {
        self.mailbox.is_closed()
    }

    /// Ends its thread, once that has written any answer that it has.
    pub fn retire(&self) {
        // In this order, or its thread could take the end of the stream for the peer's doing.
        self.mailbox.close();
        self.stream.shut_down(Shutdown::Read);
    }

    /// Ends its thread at once.
    pub fn cut(&self) {
        self.stream.shut_down(Shutdown::Both);
        self.mailbox.close();
    }
}

/// A declared sentinel. It has no thread; that of its client's control connection looks at it.
pub struct Sentinel {
    stream: Arc<Stream>,
    closed: OnceLock<Instant>,
}

impl Sentinel {
    pub fn new(stream: Arc<Stream>) -> Sentinel {
        Sentinel {
            stream,
            closed: OnceLock::new(),
        }
    }

    /// When it was first found closed in an orderly way, if it has been.
    pub fn look(&self) -> Option<Instant> {
        if self.closed.get().is_none() && self.stream.is_closed_by_peer() {
            self.closed.get_or_init(Instant::now);
        }
        self.closed.get().copied()
    }
}

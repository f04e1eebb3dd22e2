//! One accepted socket, as other threads see it: they can wake its thread, post to it, or end it.

use std::io::ErrorKind;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::net::send_now;
use crate::state::Answer;

/// A client that leaves this much unread on its control connection is cut, and may resume.
const OUTBOX_BYTES: usize = 1 << 20;

pub struct Connection {
    pub stream: TcpStream,
    pub peer: SocketAddr,
    /// Set once its end is not the peer's own orderly close.
    retired: AtomicBool,
    mailbox: Mutex<Option<Answer>>,
    woken: Condvar,
    outbox: Mutex<Outbox>,
}

#[derive(Default)]
struct Outbox {
    bytes: Vec<u8>,
    held: bool,
}

impl Connection {
    pub fn new(stream: TcpStream, peer: SocketAddr) -> Connection {
        let retired = AtomicBool::new(false);
        Connection {
            stream,
            peer,
            retired,
            mailbox: Mutex::new(None),
            woken: Condvar::new(),
            outbox: Mutex::default(),
        }
    }

    pub fn wake(&self, answer: Answer) {
        *self.mailbox.lock() = Some(answer);
        self.woken.notify_one();
    }

    /// Parks until woken or retired, or for `longest`.
    pub fn park(&self, longest: Duration) -> Option<Answer> {
        let mut mailbox = self.mailbox.lock();
        if mailbox.is_none() && !self.retired.load(SeqCst) {
            self.woken.wait_for(&mut mailbox, longest);
        }
        mailbox.take()
    }

    /// Sends a frame without blocking. What does not fit goes out with the next.
    pub fn post(&self, frame: &[u8]) {
        let mut outbox = self.outbox.lock();
        outbox.bytes.extend_from_slice(frame);
        if !outbox.held {
            self.flush(&mut outbox.bytes);
        }
    }

    /// Keeps posts back until [`Connection::post_first`].
    pub fn hold_posts(&self) {
        self.outbox.lock().held = true;
    }

    pub fn post_first(&self, frame: &[u8]) {
        let mut outbox = self.outbox.lock();
        *outbox = Outbox { bytes: [frame, &outbox.bytes].concat(), held: false };
        self.flush(&mut outbox.bytes);
    }

    fn flush(&self, outbox: &mut Vec<u8>) {
        match send_now(&self.stream, outbox) {
            Ok(sent) if outbox.len() - sent <= OUTBOX_BYTES => drop(outbox.drain(..sent)),
            // The peer had closed in an orderly way, and the reading thread is about to see that.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => outbox.clear(),
            // A send consumes a reset, after which the reader would take it for a close.
            _ => {
                outbox.clear();
                self.cut();
            }
        }
    }

    /// Whether the end of input was the peer's own doing.
    pub fn was_closed_by_peer(&self) -> bool {
        let _no_send_is_half_done = self.outbox.lock();
        !self.is_retired()
    }

    pub fn is_retired(&self) -> bool {
        self.retired.load(SeqCst)
    }

    /// Ends its thread, once that has written any answer that it has.
    pub fn retire(&self) {
        self.end(Shutdown::Read);
    }

    /// Ends its thread at once.
    pub fn cut(&self) {
        self.end(Shutdown::Both);
    }

    fn end(&self, how: Shutdown) {
        self.retired.store(true, SeqCst);
        let _ = self.stream.shutdown(how);
        let _not_about_to_park = self.mailbox.lock();
        self.woken.notify_one();
    }
}

//! One connection of a link: any thread posts frames to it, and one thread reads it.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use crate::budget::{Blob, Payload};
use crate::limits::BULKY_BYTES;
use crate::protocol::{Wire, append_frame, write_frame};
use crate::state::Answer;
use crate::transport::net::{SMALL_STACK, spawn};
use crate::transport::stream::Stream;

/// Up to this much is copied into one buffer, so that it takes one send and no thread.
const GATHERED_BYTES: usize = 128 << 10;
/// A peer that leaves this much unread, beside the values that others pay for, is cut.
const BACKLOG_BYTES: usize = 64 << 20;
/// What the buffer of an idle lane may keep.
const IDLE_BYTES: usize = 1 << 10;

pub struct Lane {
    stream: Arc<Stream>,
    outbox: Mutex<Outbox>,
    drained: Condvar,
}

#[derive(Default)]
struct Outbox {
    /// Each is some bytes, and something too large to copy that follows them.
    bulky: VecDeque<(Vec<u8>, Bulk)>,
    /// What follows all of those.
    tail: Vec<u8>,
    /// The bytes that stand before each bulk, together.
    backlog: usize,
    /// A thread is writing, and goes on until the outbox is empty.
    has_writer: bool,
}

enum Bulk {
    Reply(Answer),
    Bytes(Blob),
}

impl Outbox {
    fn has_room_for(&self, bytes: usize) -> bool {
        self.backlog + self.tail.len() + bytes <= GATHERED_BYTES
    }

    fn push(&mut self, bulk: Bulk) {
        let before = std::mem::take(&mut self.tail);
        self.backlog += before.len();
        self.bulky.push_back((before, bulk));
    }

    fn is_empty(&self) -> bool {
        self.bulky.is_empty() && self.tail.is_empty()
    }
}

/// Adds frames to a lane, with none from another thread between them. [`Lane::flush`] sends them.
pub struct Posting<'a>(parking_lot::MutexGuard<'a, Outbox>);

impl Posting<'_> {
    pub fn message(&mut self, message: &impl Wire) -> &mut Self {
        append_frame(&mut self.0.tail, message, 0);
        self
    }

    /// Adds a frame. A large head is charged as a payload is, and so is no part of the backlog.
    pub fn frame(&mut self, head: Payload, payload: Option<Blob>) {
        if head.bytes.len() > BULKY_BYTES {
            self.charged(head.keep_anyway());
        } else {
            self.0.tail.extend_from_slice(&head.bytes);
        }
        if let Some(payload) = payload {
            self.charged(payload);
        }
    }

    fn charged(&mut self, bytes: Blob) {
        match self.0.has_room_for(bytes.len()) {
            true => self.0.tail.extend_from_slice(&bytes),
            false => self.0.push(Bulk::Bytes(bytes)),
        }
    }

    pub fn reply(&mut self, answer: &Answer) {
        if !self.0.has_room_for(answer.frame_length()) {
            return self.0.push(Bulk::Reply(answer.clone()));
        }
        let (head, rest) = answer.frame();
        self.0.tail.extend_from_slice(head);
        for part in rest {
            self.0.tail.extend_from_slice(part);
        }
    }
}

impl Lane {
    pub fn new(stream: Arc<Stream>) -> Arc<Lane> {
        Arc::new(Lane {
            stream,
            outbox: Mutex::default(),
            drained: Condvar::new(),
        })
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub fn post(&self) -> Posting<'_> {
        Posting(self.outbox.lock())
    }

    /// Sends what has been posted, without blocking. A thread is started for whatever does not fit.
    pub fn flush(self: &Arc<Self>) {
        let mut outbox = self.outbox.lock();
        if outbox.backlog + outbox.tail.len() > BACKLOG_BYTES {
            return self.give_up(&mut outbox);
        }
        if outbox.has_writer || outbox.is_empty() {
            return;
        }
        if outbox.bulky.is_empty() {
            let Ok(sent) = self.stream.writer().send_now(&outbox.tail) else {
                return self.give_up(&mut outbox);
            };
            outbox.tail.drain(..sent);
            if outbox.tail.is_empty() {
                return outbox.tail.shrink_to(IDLE_BYTES);
            }
        }
        let lane = self.clone();
        match spawn("coord-lane", Some(SMALL_STACK), move || lane.write_all()) {
            Ok(_) => outbox.has_writer = true,
            Err(_) => self.give_up(&mut outbox),
        }
    }

    fn write_all(&self) {
        let mut outbox = self.outbox.lock();
        while !outbox.is_empty() {
            let (bytes, bulk) = match outbox.bulky.pop_front() {
                Some((bytes, bulk)) => {
                    outbox.backlog -= bytes.len();
                    (bytes, Some(bulk))
                }
                None => (std::mem::take(&mut outbox.tail), None),
            };
            drop(outbox);
            let written = self.write(&bytes, bulk);
            outbox = self.outbox.lock();
            if written.is_err() {
                self.give_up(&mut outbox);
            }
        }
        outbox.has_writer = false;
        self.drained.notify_all();
    }

    fn write(&self, bytes: &[u8], bulk: Option<Bulk>) -> io::Result<()> {
        let mut writer = self.stream.writer();
        match bulk {
            None => writer.write_all(bytes),
            Some(Bulk::Bytes(rest)) => write_frame(&mut writer, bytes, [&*rest]),
            Some(Bulk::Reply(answer)) => {
                let (head, rest) = answer.frame();
                let parts = rest.iter().map(|part| &**part);
                write_frame(&mut writer, bytes, [head].into_iter().chain(parts))
            }
        }
    }

    fn give_up(&self, outbox: &mut Outbox) {
        *outbox = Outbox {
            has_writer: outbox.has_writer,
            ..Outbox::default()
        };
        self.cut();
    }

    /// Sends what has been posted, and waits until it has gone or until `deadline`.
    pub fn drain(self: &Arc<Self>, deadline: Instant) {
        self.flush();
        let mut outbox = self.outbox.lock();
        self.drained
            .wait_while_until(&mut outbox, |outbox| outbox.has_writer, deadline);
    }

    /// Ends its reader and its writer.
    pub fn cut(&self) {
        self.stream.shut_down(Shutdown::Both);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;
    use crate::budget::Budget;
    use crate::limits::FIELD_BYTES;
    use crate::transport::stream::tests::pair;

    #[test]
    fn large_fields_queue_against_the_budget_and_do_not_cut_the_lane() {
        let (stream, mut peer) = pair();
        let (lane, budget) = (Lane::new(Arc::new(stream)), Budget::new(u64::MAX));
        for _ in 0..2 * BACKLOG_BYTES / FIELD_BYTES {
            let head = Payload::new(vec![0; FIELD_BYTES], &budget);
            lane.post().frame(head, None);
            lane.flush();
        }
        assert_eq!(budget.used(), 2 * BACKLOG_BYTES as u64);
        assert!(!lane.stream().is_broken());
        peer.read_exact(&mut [0; 1000]).unwrap();
    }
}

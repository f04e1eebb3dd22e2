//! Where the reply to each waiting call goes, and the mailbox at which a parked thread gets it.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::{Condvar, Mutex};

use crate::protocol::link::Caller;
use crate::protocol::write_frame;
use crate::state::{Answer, CallId};
use crate::transport::stream::Stream;

/// Takes the replies to calls that had to wait. No method may block.
pub trait ReplySink: Send + Sync {
    /// Says, under the state lock, that a delivery will follow.
    fn expect(&self);

    /// Hands a reply over. It may be held back until [`ReplySink::flush`].
    fn deliver(&self, caller: Caller, answer: Answer);

    /// Sends on what has been delivered. It follows all the deliveries of one output.
    fn flush(&self);
}

struct Route {
    sink: Arc<dyn ReplySink>,
    /// That of the request.
    sequence: u64,
    /// Rises with each call that begins to wait.
    serial: u64,
}

/// The sink of each waiting call.
#[derive(Default)]
pub struct ReplyRoutes {
    routes: HashMap<CallId, Route>,
    last_serial: u64,
}

impl ReplyRoutes {
    /// Sends the call's reply to `sink`, and no longer to any earlier one.
    pub fn insert(&mut self, caller: Caller, sink: Arc<dyn ReplySink>) {
        self.last_serial += 1;
        let route = Route {
            sink,
            sequence: caller.sequence,
            serial: self.last_serial,
        };
        self.routes.insert(caller.into(), route);
    }

    /// The sequence number of the request whose reply is awaited in a slot.
    pub fn awaited(&self, call: CallId) -> Option<u64> {
        Some(self.routes.get(&call)?.sequence)
    }

    /// Forgets the call's route, if it still leads to `sink`.
    pub fn remove(&mut self, call: CallId, sink: &dyn ReplySink) {
        if let Some(route) = self.routes.get(&call)
            && std::ptr::addr_eq(Arc::as_ptr(&route.sink), sink)
        {
            self.routes.remove(&call);
        }
    }

    /// Pairs replies with their sinks. A reply without one stays in its slot for a resend.
    pub fn address(
        &mut self,
        replies: impl IntoIterator<Item = (CallId, Answer)>,
        into: &mut AddressedReplies,
    ) {
        for (call, answer) in replies {
            if let Some(route) = self.routes.remove(&call) {
                route.sink.expect();
                into.addressed.push((route, call, answer));
            }
        }
    }
}

/// Replies that can be sent without the state lock.
#[derive(Default)]
pub struct AddressedReplies {
    addressed: Vec<(Route, CallId, Answer)>,
}

impl AddressedReplies {
    pub fn is_empty(&self) -> bool {
        self.addressed.is_empty()
    }

    pub fn send(mut self) {
        // The kernel searches its sleeping threads from the oldest, so any other order is quadratic.
        self.addressed
            .sort_unstable_by_key(|(route, ..)| route.serial);
        // All are answered before any thread is woken, so that it often finds its next request.
        for (route, call, answer) in &self.addressed {
            let caller = Caller {
                client: call.client,
                slot: call.slot,
                sequence: route.sequence,
            };
            route.sink.deliver(caller, answer.clone());
        }
        for (route, ..) in &self.addressed {
            route.sink.flush();
        }
    }
}

/// The sink of a call connection. Its thread parks here until the reply comes.
pub struct Mailbox {
    stream: Arc<Stream>,
    contents: Mutex<Contents>,
    woken: Condvar,
    is_closed: AtomicBool,
    /// An answer has been decided, and not yet taken. Whoever closes the mailbox may overtake it.
    is_expecting: AtomicBool,
}

#[derive(Default)]
struct Contents {
    delivery: Option<Delivery>,
    /// The connection's thread is on the condvar, and so is not writing.
    is_parked: bool,
}

/// An answer on its way to the client.
pub struct Delivery {
    pub answer: Answer,
    /// How many bytes of its frame have gone already.
    pub sent: usize,
}

impl Delivery {
    /// Writes the rest of the frame.
    pub fn finish(self, sink: &mut impl Write) -> io::Result<()> {
        let (head, rest) = self.answer.frame();
        write_frame(sink, &head[self.sent..], rest.iter().map(|part| &**part))
    }
}

impl Mailbox {
    pub fn new(stream: Arc<Stream>) -> Mailbox {
        Mailbox {
            stream,
            contents: Mutex::default(),
            woken: Condvar::new(),
            is_closed: AtomicBool::new(false),
            is_expecting: AtomicBool::new(false),
        }
    }

    /// Parks until there is a delivery or none will come, or for `longest`.
    pub fn park(&self, longest: Duration) -> Option<Delivery> {
        let mut contents = self.contents.lock();
        if contents.delivery.is_none() && !self.is_abandoned() {
            contents.is_parked = true;
            self.woken.wait_for(&mut contents, longest);
            contents.is_parked = false;
        }
        let delivery = contents.delivery.take()?;
        self.is_expecting.store(false, SeqCst);
        Some(delivery)
    }

    /// Whether it is closed, with no answer on its way.
    pub fn is_abandoned(&self) -> bool {
        self.is_closed() && !self.is_expecting.load(SeqCst)
    }

    /// Whether an answer has been decided that has not come.
    pub fn is_expecting(&self) -> bool {
        self.is_expecting.load(SeqCst) && self.contents.lock().delivery.is_none()
    }

    /// Wakes the thread, and lets it park only for an answer that is on its way.
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        let _not_about_to_park = self.contents.lock();
        self.woken.notify_one();
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }
}

impl ReplySink for Mailbox {
    fn expect(&self) {
        self.is_expecting.store(true, SeqCst);
    }

    /// Leaves the answer for the connection's thread. A small one is sent from here, so that the
    /// client need not wait for that thread to run.
    fn deliver(&self, _: Caller, answer: Answer) {
        let mut contents = self.contents.lock();
        let (head, rest) = answer.frame();
        let mut sent = 0;
        if contents.is_parked && rest.is_empty() {
            sent = self.stream.writer().send_now(head).unwrap_or(0);
        }
        contents.delivery = Some(Delivery { answer, sent });
    }

    fn flush(&self) {
        self.woken.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::Shutdown;
    use std::thread;

    use super::*;
    use crate::protocol::{Reply, small_frame};
    use crate::transport::stream::tests::pair;

    #[test]
    fn a_parked_thread_sends_what_its_waker_could_not() {
        let (stream, mut client) = pair();
        let mailbox = Mailbox::new(Arc::new(stream));
        let reply = Reply::Parts {
            lengths: (0..250_000).collect(),
        };
        let frame = small_frame(&reply);
        let mut received = Vec::new();
        let sent = thread::scope(|scope| {
            let parked = scope.spawn(|| {
                let delivery = mailbox.park(Duration::from_secs(60)).unwrap();
                let sent = delivery.sent;
                let finished = delivery.finish(&mut mailbox.stream.writer());
                mailbox.stream.shut_down(Shutdown::Both);
                finished.unwrap();
                sent
            });
            while !mailbox.contents.lock().is_parked {
                thread::yield_now();
            }
            mailbox.deliver(
                Caller {
                    client: 1,
                    slot: 0,
                    sequence: 1,
                },
                reply.into(),
            );
            mailbox.flush();
            client.read_to_end(&mut received).unwrap();
            parked.join().unwrap()
        });
        assert!(
            (1..frame.len()).contains(&sent),
            "{sent} bytes were sent directly"
        );
        assert!(received == frame);
    }
}

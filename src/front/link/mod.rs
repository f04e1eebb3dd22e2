//! The upper end of a link, by which a relay carries many clients.
//!
//! A link has two lanes. The main one carries heartbeats and small calls, and the bulk lane all that
//! could delay those. A link is like a bundle of connections: it is never resumed, but its clients are.

mod directory;
mod gather;
mod lane;
mod places;
pub mod reader;

use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

pub use self::directory::Directory;
pub use self::lane::Lane;
use self::places::KeptReplies;
use super::replies::ReplySink;
use crate::limits::{BULKY_BYTES, heartbeat_interval, linger};
use crate::protocol::SessionParams;
use crate::protocol::link::{Caller, Down, Source};
use crate::state::Answer;

/// The relay chooses it at random.
pub type LinkId = u64;

/// How long the rest of a link that is ending may take to arrive. Its clients cannot resume meanwhile.
pub fn time_to_finish(params: &SessionParams) -> Duration {
    linger(params.reconnect_grace).min(heartbeat_interval(params.heartbeat_timeout) / 2)
}

pub struct Link {
    pub id: LinkId,
    reached_at: Mutex<Option<IpAddr>>,
    main: Arc<Lane>,
    /// A relay may do without.
    bulk: OnceLock<Arc<Lane>>,
    /// The relay's host: its address, until it has given its name.
    host: Mutex<String>,
    /// Replies that have been delivered, and not yet flushed.
    replies: Mutex<Vec<(Caller, Answer)>>,
    /// Replies that have been decided, and not yet delivered. Whoever ends the link may overtake them.
    expected: AtomicUsize,
    all_delivered: Condvar,
    /// It is locked while the bulk lane is posted to, so that both ends see the same order.
    places: Mutex<KeptReplies>,
}

impl Link {
    pub fn new(id: LinkId, main: Arc<Lane>, host: String) -> Link {
        Link {
            id,
            reached_at: Mutex::new(main.stream().reached_at()),
            main,
            bulk: OnceLock::new(),
            host: Mutex::new(host),
            replies: Mutex::default(),
            expected: AtomicUsize::new(0),
            all_delivered: Condvar::new(),
            places: Mutex::default(),
        }
    }

    pub fn host(&self) -> String {
        self.host.lock().clone()
    }

    /// Where other hosts reach this one: the address that the relay has dialled, or if it has come by
    /// loopback, that at which it was dialled itself.
    pub fn reached_at(&self) -> Option<IpAddr> {
        *self.reached_at.lock()
    }

    fn lanes(&self) -> impl Iterator<Item = &Arc<Lane>> {
        [&self.main].into_iter().chain(self.bulk.get())
    }

    /// Adds a message to the main lane. It goes out with the next flush.
    pub fn post(&self, message: &Down) {
        self.main.post().message(message);
    }

    /// Adds a sign of life to one of its lanes.
    fn post_pong(&self, lane: &Arc<Lane>) {
        let mut places = self.places.lock();
        if !Arc::ptr_eq(lane, &self.main) {
            places.forget_values();
        }
        lane.post().message(&Down::Pong);
    }

    /// Has the relay start afresh with lists and their answers.
    fn post_forget_lists(&self) {
        if let Some(bulk) = self.bulk.get() {
            let mut places = self.places.lock();
            places.restart_answers();
            bulk.post().message(&Down::ForgetLists);
        }
    }

    /// Tells the relay and its clients that the coordinator is alive, while it cannot serve them.
    pub fn keep_alive(&self) {
        self.post(&Down::Busy);
        self.keep_bulk_alive();
    }

    /// Keeps the lane of a bulk request alive. It says nothing to the clients, so that they still
    /// notice a coordinator that is wedged.
    pub fn keep_bulk_alive(&self) {
        self.post_pong(self.bulk.get().unwrap_or(&self.main));
        self.flush();
    }

    /// Adds one reply for all these callers.
    pub fn post_reply(&self, callers: Vec<Caller>, answer: &Answer) {
        let Some(bulk) = self
            .bulk
            .get()
            .filter(|_| answer.frame_length() > BULKY_BYTES)
        else {
            let source = Source::NextFrame;
            let mut posting = self.main.post();
            return posting
                .message(&Down::Replies { callers, source })
                .reply(answer);
        };
        let mut places = self.places.lock();
        let source = places.source_of(answer);
        let mut posting = bulk.post();
        posting.message(&Down::Replies { callers, source });
        if !matches!(source, Source::Kept { .. }) {
            posting.reply(answer);
        }
    }

    pub fn flush(&self) {
        self.lanes().for_each(Lane::flush);
    }

    /// Sends every reply that has been decided, and waits until all has gone or until `deadline`.
    fn drain(&self, deadline: Instant) {
        let is_expecting = |_: &mut _| self.expected.load(SeqCst) > 0;
        (self.all_delivered).wait_while_until(&mut self.replies.lock(), is_expecting, deadline);
        ReplySink::flush(self);
        self.lanes().for_each(|lane| lane.drain(deadline));
    }

    pub fn cut(&self) {
        self.lanes().for_each(|lane| lane.cut());
    }
}

impl ReplySink for Link {
    fn expect(&self) {
        self.expected.fetch_add(1, SeqCst);
    }

    fn deliver(&self, caller: Caller, answer: Answer) {
        let mut delivered = self.replies.lock();
        delivered.push((caller, answer));
        if self.expected.fetch_sub(1, SeqCst) == 1 {
            self.all_delivered.notify_all();
        }
    }

    fn flush(&self) {
        // The lock is kept, so that a thread which finds nothing left knows that it has been posted.
        let mut delivered = self.replies.lock();
        let replies = std::mem::take(&mut *delivered);
        if replies.is_empty() {
            return;
        }
        for same in replies.chunk_by(|(_, one), (_, other)| one.is_same_as(other)) {
            let callers = same.iter().map(|(caller, _)| *caller).collect();
            self.post_reply(callers, &same[0].1);
        }
        drop(delivered);
        Link::flush(self);
    }
}

//! The sentinel: an idle connection whose close tells the coordinator that this process has died.
//!
//! A process that dies with a response unread resets its control connection, just as a firewall
//! might. With frequent heartbeats that is the usual case, so a task that sends many opens a
//! sentinel. No call uses it, and while the session lasts it is only ever ended by a reset.

use std::sync::Arc;
use std::time::Instant;

use super::Session;
use crate::agent::session::dial::{Connection, Patience, dial};
use crate::limits::HANDSHAKE_TIMEOUT;
use crate::protocol::{Reply, Request, SENTINEL_ATTEMPT, small_frame};
use crate::transport::deadline::Deadline;
use crate::transport::net::{SMALL_STACK, spawn};
use crate::transport::stream::Stream;

const REPLY_BYTES: usize = 4 << 10;

#[derive(Default)]
pub enum Sentinel {
    #[default]
    Absent,
    /// It is being opened, or it could not be, and the session does without.
    Tried,
    Open(Arc<Stream>),
}

impl Session {
    /// Starts to open a sentinel on a thread of its own, if this is a task that has none.
    pub fn want_sentinel(self: &Arc<Self>) {
        self.start_sentinel(|_| ());
    }

    /// Sends a heartbeat at a moment when tasks often die, and so first opens a sentinel. It does not block.
    pub fn send_heartbeat_behind_sentinel(self: &Arc<Self>) {
        if !self.start_sentinel(Session::send_heartbeat) {
            self.send_heartbeat();
        }
    }

    /// Returns whether a thread has been started, which calls `afterwards` however that goes.
    fn start_sentinel(self: &Arc<Self>, afterwards: fn(&Session)) -> bool {
        let mut state = self.state.lock();
        if self.target.task.is_none() || !matches!(state.sentinel, Sentinel::Absent) {
            return false;
        }
        state.sentinel = Sentinel::Tried;
        drop(state);
        let session = self.clone();
        let open = move || {
            if let Some(stream) = session.open_sentinel() {
                let mut state = session.state.lock();
                if state.ended.is_none() {
                    state.sentinel = Sentinel::Open(stream);
                }
            }
            afterwards(&session);
        };
        spawn("coord-sentinel", Some(SMALL_STACK), open)
            .inspect_err(|error| crate::logging::debug!("doing without a sentinel: {error}"))
            .is_ok()
    }

    fn open_sentinel(&self) -> Option<Arc<Stream>> {
        let slot = Some(self.params.calls_in_flight as u32);
        let resume = Some((self.params.incarnation, self.params.session_id));
        let hello = self
            .target
            .hello(self.incarnation, slot, SENTINEL_ATTEMPT, resume);
        let deadline = Deadline::after(HANDSHAKE_TIMEOUT);
        let patience = Patience {
            connect: HANDSHAKE_TIMEOUT,
            answer: HANDSHAKE_TIMEOUT,
            deadline,
            on_progress: &|| (),
        };
        let track = |stream: &Arc<Stream>| self.track(stream);
        let (connection, _) = dial(self.peer(), &hello, &self.target, &patience, track).ok()?;
        let Connection { stream, mut frames } = connection;
        // If this fails, so does the read.
        let _ = stream
            .writer()
            .send_now(&small_frame(&(1u64, Request::Sentinel)));
        let reply = frames.message(&mut stream.reader_until(deadline), REPLY_BYTES);
        if matches!(reply, Ok(Reply::Done)) {
            return Some(stream);
        }
        // The coordinator may have taken the request all the same.
        stream.reset_on_drop();
        None
    }

    /// Lets go of a sentinel that the other end has cut, so that another can be opened.
    pub fn check_sentinel(&self) {
        let mut state = self.state.lock();
        if let Sentinel::Open(stream) = &state.sentinel
            && stream.is_readable_by(Instant::now()).unwrap_or(false)
        {
            stream.reset_on_drop();
            state.sentinel = Sentinel::Absent;
        }
    }

    /// Frees the sentinel's descriptor for a call. Returns whether there was one.
    pub fn give_up_sentinel(&self) -> bool {
        let mut state = self.state.lock();
        let Sentinel::Open(stream) = &state.sentinel else {
            return false;
        };
        stream.reset_on_drop();
        state.sentinel = Sentinel::Tried;
        true
    }
}

//! The heartbeat thread. It sends heartbeats, reads the responses, replaces the control connection,
//! and decides when the coordinator is lost.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::dial::{Backoff, Connection, DialError};
use super::search::{resolve, take_first_to_answer};
use super::state::{Session, Wakeup};
use crate::error::{Error, Reason, error};
use crate::protocol::HeartbeatResponse;
use crate::text::show_duration;
use crate::transport::deadline::Deadline;
use crate::transport::fork::random;
use crate::transport::net::deadline_after;

/// An error with a long list of missing tasks is the largest thing that a response carries.
const RESPONSE_BYTES: usize = 16 << 20;

/// A task that gets more responses than this in one interval opens a sentinel.
const QUIET_RESPONSES: u32 = 4;

const LONGEST_OUTAGE_PAUSE: Duration = Duration::from_millis(400);

/// All times are by the session's awake clock.
struct HeartbeatLoop {
    session: Arc<Session>,
    /// Even when broken it stays open until it is replaced, since a close would start the
    /// reconnect grace.
    connection: Connection,
    is_broken: bool,
    /// When the coordinator last gave a sign of life.
    last_heard: Duration,
    next_heartbeat: Duration,
    /// When the oldest heartbeat without a response was due.
    unanswered_since: Option<Duration>,
    /// The earliest time for the next attempt to reconnect.
    next_dial: Duration,
    /// Since when every such attempt has been refused.
    refused_since: Option<Duration>,
    /// What has kept it out since the last sign of life: a fault of TLS, or a relay that has no link.
    obstacle: Option<String>,
    backoff: Backoff,
    /// How many have come in this interval.
    responses: u32,
    /// During an outage, the addresses that have yet to be tried in this round.
    untried: Vec<SocketAddr>,
}

pub fn run(session: Arc<Session>, connection: Connection) {
    // Tasks that start together should not send their heartbeats together.
    let phase = 0.5 + (session.incarnation() % 512) as f64 / 1024.0;
    let mut heartbeats = HeartbeatLoop {
        next_heartbeat: session.interval().mul_f64(phase),
        backoff: session.backoff(),
        session: session.clone(),
        connection,
        is_broken: false,
        last_heard: Duration::ZERO,
        unanswered_since: None,
        next_dial: Duration::ZERO,
        refused_since: None,
        obstacle: None,
        responses: 0,
        untried: Vec::new(),
    };
    while let Some(wakeup) = session.wake_up() {
        if let Some(cause) = heartbeats.reason_to_give_up(wakeup.now) {
            return session.lose(cause);
        }
        heartbeats.step(&wakeup);
    }
}

impl HeartbeatLoop {
    /// Sends a heartbeat if one is needed, and then reconnects or waits until something is due.
    fn step(&mut self, wakeup: &Wakeup) {
        let now = wakeup.now;
        let is_due = now >= self.next_heartbeat;
        if is_due {
            self.next_heartbeat = now + self.session.interval();
            self.unanswered_since.get_or_insert(now);
            self.session.age_spare_connections();
            self.session.check_sentinel();
            self.responses = 0;
        }
        let must_dial = now >= self.dial_time();
        let sleep = self.plan(wakeup, must_dial);
        if is_due || wakeup.has_news {
            self.session.send_heartbeat();
        }
        if must_dial {
            self.reconnect(sleep, Deadline::after(self.silence_deadline() - now));
        } else if self.is_broken {
            // The next wakeup sees whether the session has ended.
            let _ = self.session.sleep(sleep);
        } else {
            self.listen(sleep);
        }
    }

    /// Decides how long this step may block, and tells the awake clock.
    fn plan(&self, wakeup: &Wakeup, must_dial: bool) -> Duration {
        if must_dial {
            let timeout = (self.silence_deadline() - wakeup.now).min(self.session.interval());
            self.session.promise_return(wakeup, timeout);
            return timeout;
        }
        let give_up_time = self.silence_deadline().min(self.refusal_deadline());
        let next_event = self.next_heartbeat.min(self.dial_time()).min(give_up_time);
        self.session.plan_sleep(wakeup, next_event - wakeup.now)
    }

    fn silence_deadline(&self) -> Duration {
        self.last_heard.saturating_add(self.longest_silence())
    }

    fn longest_silence(&self) -> Duration {
        let params = self.session.params();
        params.heartbeat_timeout.max(params.recovery_timeout)
    }

    fn refusal_deadline(&self) -> Duration {
        match self.refused_since {
            Some(since) => since.saturating_add(self.session.params().reconnect_grace),
            None => Duration::MAX,
        }
    }

    /// When to replace the connection. One that leaves a heartbeat unanswered for an interval may be dead.
    fn dial_time(&self) -> Duration {
        if self.is_broken {
            return self.next_dial;
        }
        match self.unanswered_since {
            Some(since) => self.next_dial.max(since + self.session.interval()),
            None => Duration::MAX,
        }
    }

    fn reason_to_give_up(&self, now: Duration) -> Option<Error> {
        let address = &self.session.target().address;
        let peer = self.session.params().peer_noun();
        if now >= self.refusal_deadline() {
            return Some(error!(
                Unavailable,
                "the {peer} at {address} refuses connections; its process has probably died"
            ));
        }
        if now >= self.silence_deadline() {
            let silence = show_duration(self.longest_silence());
            if let Some(fault) = &self.obstacle {
                return Some(error!(
                    Unavailable,
                    "could not return to the {peer} at {address} within {silence}: {fault}"
                ));
            }
            let what = match self.session.is_recoverable() {
                true => "did not come back within",
                false => "was silent for",
            };
            return Some(error!(
                Unavailable,
                "the {peer} at {address} {what} {silence}"
            ));
        }
        None
    }

    fn listen(&mut self, timeout: Duration) {
        match self.read_response(timeout) {
            Ok(None) => {}
            Ok(Some(response)) => {
                self.note_life();
                self.backoff = self.session.backoff();
                self.session.handle_response(response);
                self.responses = self.responses.saturating_add(1);
                if self.responses > QUIET_RESPONSES {
                    self.session.want_sentinel();
                }
            }
            Err(error) => {
                crate::logging::debug!("the control connection has broken: {error}");
                self.is_broken = true;
            }
        }
    }

    /// Returns `None` if no frame begins within `timeout`.
    fn read_response(&mut self, timeout: Duration) -> io::Result<Option<HeartbeatResponse>> {
        let Connection { stream, frames } = &mut self.connection;
        // In real time, since a heartbeat is overdue after a pause.
        if frames.unread().is_empty() && !stream.is_readable_by(deadline_after(timeout))? {
            return Ok(None);
        }
        let mut rest = stream.reader_until(Deadline::after(self.session.interval()));
        frames.message(&mut rest, RESPONSE_BYTES).map(Some)
    }

    fn note_life(&mut self) {
        if self.session.is_recoverable() {
            self.session.end_outage(self.last_heard);
        }
        self.last_heard = self.session.awake();
        self.unanswered_since = None;
        self.refused_since = None;
        self.obstacle = None;
    }

    fn reconnect(&mut self, timeout: Duration, deadline: Deadline) {
        let dialled = self.session.redial(None, timeout, deadline);
        if let Err(fault @ DialError::Untrusted(_)) = &dialled {
            let fault = fault.to_string();
            if self.obstacle.as_ref() != Some(&fault) {
                crate::logging::warn!("cannot return to {}: {fault}", self.session.peer());
            }
            self.obstacle = Some(fault);
        }
        if self.session.params().is_relay {
            match &dialled {
                Err(fault @ DialError::Rejected(_)) => self.obstacle = Some(fault.to_string()),
                Err(DialError::Refused) => self.obstacle = None,
                _ => {}
            }
        }
        match dialled {
            Ok(connection) => {
                self.session.set_control_stream(connection.stream.clone());
                self.connection = connection;
                self.is_broken = false;
                self.note_life();
                self.next_heartbeat = Duration::ZERO;
            }
            Err(DialError::Rejected(refusal)) if refusal.reason() == Reason::Forgotten => {
                self.session.lose(refusal);
            }
            Err(_) if self.session.is_recoverable() => {
                self.session.begin_outage();
                self.look_elsewhere(Deadline::after(timeout));
                self.next_dial = self.session.awake() + self.pause_in_outage();
                return;
            }
            Err(DialError::Refused) => {
                self.refused_since.get_or_insert(self.session.awake());
            }
            Err(error) => {
                crate::logging::debug!("cannot reconnect yet: {error}");
                self.refused_since = None;
            }
        }
        self.next_dial = self.session.awake() + self.backoff.pause();
    }

    /// Every client is dialling, and there is a whole heartbeat timeout in which to come back.
    fn pause_in_outage(&self) -> Duration {
        let longest = (self.session.interval() / 4).min(LONGEST_OUTAGE_PAUSE);
        let jitter = f64::from(random::<u8>()) / 256.0;
        longest.mul_f64(0.25 + 0.75 * jitter)
    }

    /// The coordinator may come back at any address of a list, or where its name then leads.
    fn look_elsewhere(&mut self, deadline: Deadline) {
        if self.untried.is_empty() {
            let tried = self.session.peer();
            self.untried = resolve(self.session.target(), deadline).unwrap_or_default();
            self.untried.retain(|peer| *peer != tried);
        }
        if let Some(peer) = take_first_to_answer(&mut self.untried, deadline, || false) {
            self.session.move_to(peer);
        }
    }
}

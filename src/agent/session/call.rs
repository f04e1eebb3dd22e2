//! One call: it takes a slot, sends, reads its own reply, and resends across any cut.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::dial::{Backoff, Connection, DialError};
use super::manager::SessionManager;
use super::slots::Slot;
use super::state::Session;
use super::transfer::Transfer;
use crate::error::{Code, Error, Reason, Result, error};
use crate::limits::{BULKY_BYTES, FIELD_BYTES, FRAME_BYTES, check_value};
use crate::protocol::{FrameReader, Reply, Request, RequestId, frame_head, write_frame};
use crate::text::{show_duration, show_size};
use crate::transport::deadline::Deadline;
use crate::transport::interrupt::Interrupt;
use crate::transport::net::spawn;

/// A path that cuts every large transfer gives signs of life each time, so those attempts are counted.
const LARGE_BYTES: usize = 1 << 20;
const LARGE_ATTEMPTS: u32 = 32;

/// For so many heartbeat timeouts, a busy coordinator answers heartbeats but no handshakes.
const BUSY_TIMEOUTS: u32 = 6;

/// A search that is over so soon has found the coordinator up, and is not taken from a timeout.
const PROMPT_SEARCH: Duration = Duration::from_millis(100);

/// A successful reply and its payload.
pub struct Response {
    pub reply: Reply,
    pub payload: Vec<u8>,
}

impl Response {
    pub fn number(self) -> Result<i64> {
        if let Reply::Number(number) = self.reply {
            Ok(number)
        } else {
            Err(unexpected())
        }
    }
}

pub fn unexpected() -> Error {
    error!(Internal, "the coordinator's reply does not fit the request")
}

/// A slot on loan. Dropping it gives the slot back.
pub struct Call {
    /// Keeps a standalone store's session open while its calls and watches last.
    sessions: Arc<SessionManager>,
    session: Arc<Session>,
    slot: Slot,
    /// How much of the first request's timeout went into finding the coordinator.
    searched: Duration,
    /// The latest request with its head, if it was given up when it may have been applied.
    unsettled: Option<(RequestId, Vec<u8>)>,
    role: Role,
}

#[derive(PartialEq)]
enum Role {
    Ordinary,
    /// It learns the outcome of a request that was given up.
    Settling,
    Departure,
}

/// One request, and how its delivery has gone so far.
struct Delivery<'a> {
    head: Vec<u8>,
    payload: &'a [&'a [u8]],
    /// Set by the request timeout, for a request that does not wait.
    deadline: Deadline,
    /// How often reads and writes must wake to look for an interrupt.
    poll: Option<Duration>,
    /// How many connections it has been written to, in whole or in part.
    sends: u32,
    max_sends: u32,
    /// A handshake got no answer, as happens while a slow request keeps the coordinator busy.
    has_stalled: bool,
    /// How often a transfer that was cut has ended an outage. A path may cut every one.
    renewals: u32,
    /// Set from the first failed attempt until the coordinator says "still waiting" or bytes flow.
    outage: Option<Outage>,
}

struct Outage {
    /// By the awake clock.
    since: Duration,
    backoff: Backoff,
}

impl<'a> Delivery<'a> {
    fn new(head: Vec<u8>, payload: &'a [&'a [u8]], deadline: Deadline) -> Delivery<'a> {
        let length: usize = payload.iter().map(|part| part.len()).sum();
        Delivery {
            head,
            payload,
            deadline,
            poll: None,
            sends: 0,
            max_sends: if length > LARGE_BYTES {
                LARGE_ATTEMPTS
            } else {
                u32::MAX
            },
            has_stalled: false,
            renewals: 0,
            outage: None,
        }
    }

    fn fate(&self) -> &'static str {
        if self.sends == 0 {
            "was not sent"
        } else {
            "may or may not have been applied"
        }
    }

    fn interrupted(&self) -> Error {
        if self.sends == 0 {
            return error!(Cancelled, "the call was cancelled").with_reason(Reason::Withdrawn);
        }
        error!(Cancelled, "the call was interrupted, and {}", self.fate())
    }
}

/// How one attempt to deliver a request ended, if another may follow.
enum Attempt {
    Replied(Response),
    Broken,
    NotConnected(DialError),
}

impl Call {
    /// `timeout` bounds the search for the coordinator, if there is no session yet.
    pub fn begin(sessions: &Arc<SessionManager>, timeout: Duration) -> Result<Call> {
        if let Some(session) = sessions.ready_session()? {
            return Call::on(sessions, session);
        }
        let timeout = timeout.min(sessions.connect_timeout);
        let deadline = Deadline::after(timeout);
        let session = sessions.session(timeout)?;
        sessions.await_head_starts(deadline.time_left())?;
        let mut call = Call::on(sessions, session)?;
        let searched = timeout - deadline.time_left();
        if searched > PROMPT_SEARCH {
            call.searched = searched;
        }
        Ok(call)
    }

    /// What the search for the coordinator has left of `timeout`.
    pub fn rest_of(&mut self, timeout: Duration) -> Duration {
        let searched = std::mem::take(&mut self.searched);
        if timeout == Duration::MAX {
            return timeout;
        }
        timeout.saturating_sub(searched)
    }

    pub fn on(sessions: &Arc<SessionManager>, session: Arc<Session>) -> Result<Call> {
        Ok(Call {
            slot: session.take_slot()?,
            sessions: sessions.clone(),
            session,
            searched: Duration::ZERO,
            unsettled: None,
            role: Role::Ordinary,
        })
    }

    /// A call for the shutdown, which must go through even when every slot is taken.
    pub fn last(sessions: &Arc<SessionManager>, session: Arc<Session>) -> Result<Call> {
        let slot = match session.take_slot() {
            Err(error) if error.code() == Code::ResourceExhausted => {
                session.take_slot_beyond_limit()
            }
            slot => slot?,
        };
        session.set_departing(slot.next_request.slot);
        Ok(Call {
            sessions: sessions.clone(),
            session,
            slot,
            searched: Duration::ZERO,
            unsettled: None,
            role: Role::Departure,
        })
    }

    pub fn session(&self) -> &Arc<Session> {
        &self.session
    }

    /// A request that waits on the coordinator, which also times it out.
    pub fn wait(&mut self, request: Request, payload: &[&[u8]]) -> Result<Response> {
        self.exchange(request, payload, Deadline::NEVER)
    }

    /// A request that is answered at once.
    pub fn ask(&mut self, request: Request, payload: &[&[u8]]) -> Result<Response> {
        let deadline = Deadline::after(self.rest_of(self.sessions.request_timeout));
        self.exchange(request, payload, deadline)
    }

    fn exchange(
        &mut self,
        request: Request,
        payload: &[&[u8]],
        deadline: Deadline,
    ) -> Result<Response> {
        let id = self.slot.next_request;
        let mut delivery = self.prepare(request, payload, deadline)?;

        let interrupt = Interrupt::current();
        if let Some(interrupt) = &interrupt {
            let session = self.session.clone();
            if !interrupt.begin_request(move || session.cancel(id)) {
                return Err(delivery.interrupted());
            }
            delivery.poll = interrupt.poll_interval();
        }
        let outcome = self.deliver(&mut delivery);
        if let Some(interrupt) = &interrupt {
            interrupt.end_request();
        }

        // A request that is given up may still be waiting on the coordinator.
        if outcome.is_err() {
            self.session.cancel(id);
        }
        self.unsettled = (outcome.is_err() && delivery.sends > 0).then_some((id, delivery.head));
        self.take_response(id, outcome?)
    }

    /// Whether the latest request was given up with its outcome unknown.
    pub fn is_unsettled(&self) -> bool {
        self.unsettled.is_some()
    }

    /// If the latest request was given up with its outcome unknown, learns that on another thread, and gives it to
    /// `on_outcome`. The request must have had no payload.
    pub fn settle(mut self, on_outcome: impl FnOnce(Result<Response>, Call) + Send + 'static) {
        let Some((id, head)) = self.unsettled.take() else {
            return;
        };
        self.role = Role::Settling;
        self.session.set_settling(id.slot, true);
        let resend = move || {
            let mut delivery = Delivery::new(head, &[], Deadline::NEVER);
            delivery.sends = 1;
            let outcome = self.deliver(&mut delivery);
            on_outcome(outcome.and_then(|it| self.take_response(id, it)), self);
        };
        if let Err(cause) = spawn("coord-settle", None, resend) {
            crate::logging::warn!("a call that was given up may yet take effect: {cause}");
        }
    }

    fn take_response(&self, id: RequestId, response: Response) -> Result<Response> {
        let is_bulky =
            response.payload.len() > BULKY_BYTES || matches!(response.reply, Reply::Changes(_));
        self.session.note_reply(id, is_bulky);
        match response.reply {
            Reply::Failed(error) if error.reason() == Reason::Fatal => {
                self.session.fail(&error, true);
                Err(self.session.mark_if_stop(error.with_reason(Reason::Plain)))
            }
            Reply::Failed(error) => Err(self.session.mark_if_stop(error)),
            _ => Ok(response),
        }
    }

    /// Gives a request the slot's next sequence number, encodes it, and checks its size.
    fn prepare<'a>(
        &mut self,
        request: Request,
        payload: &'a [&'a [u8]],
        deadline: Deadline,
    ) -> Result<Delivery<'a>> {
        let sequence = self.slot.next_request.sequence;
        self.slot.next_request.sequence += 1;
        let length = payload.iter().map(|part| part.len()).sum();
        check_value(length, self.session.params().value_bytes)?;
        let head = frame_head(&(sequence, request), length);
        if head.len() > FIELD_BYTES {
            let limit = show_size(FIELD_BYTES as u64);
            return Err(error!(
                ResourceExhausted,
                "the keys and names of one call are past the limit of {limit}"
            ));
        }
        Ok(Delivery::new(head, payload, deadline))
    }

    /// Sends until there is a reply, the session ends, or only this call's connections keep failing.
    fn deliver(&mut self, delivery: &mut Delivery<'_>) -> Result<Response> {
        let slot = Some(self.slot.next_request.slot);
        loop {
            self.await_turn(delivery)?;
            let dial_error = match self.attempt(delivery)? {
                Attempt::Replied(response) => return Ok(response),
                Attempt::Broken => None,
                Attempt::NotConnected(error) => Some(error),
            };
            let was_away = self.session.sit_out_outage(slot);
            if was_away.map_err(|_| delivery.interrupted())? {
                self.excuse_outage(delivery);
            }
            let outage_length = self.back_off(delivery)?;
            self.check_limits(delivery, outage_length, dial_error)?;
        }
    }

    /// Fails if the task has left. A departure goes last, since nothing can be put back after it.
    fn await_turn(&self, delivery: &Delivery<'_>) -> Result<()> {
        if self.role == Role::Departure {
            let settled = self.session.await_settling();
            return settled.map_err(|_| delivery.interrupted());
        }
        if !self.session.is_dismissed(self.slot.next_request.slot) {
            return Ok(());
        }
        let code = match delivery.sends {
            0 => Code::FailedPrecondition,
            _ => Code::Cancelled,
        };
        let message = format!("the task has left, and the call {}", delivery.fate());
        Err(Error::new(code, message))
    }

    /// Sends the request once, on the slot's connection or a new one, and reads the reply.
    fn attempt(&mut self, delivery: &mut Delivery<'_>) -> Result<Attempt> {
        // Two missed "still waiting" frames mean that the connection is dead.
        let interval = self.session.interval();
        let timeout = (2 * interval).min(delivery.deadline.time_left());
        let slot = Some(self.slot.next_request.slot);
        let mut connection = match self.slot.connection.take() {
            Some(connection) => connection,
            None => match self.session.redial(slot, timeout, delivery.deadline) {
                Ok(connection) => connection,
                Err(error) => return self.judge_dial_error(error, delivery),
            },
        };
        delivery.sends += 1;
        let Ok(response) = send_and_receive(&mut connection, delivery, timeout, interval) else {
            return Ok(Attempt::Broken);
        };
        // A reply that could not be taken may be partly unread.
        self.slot.connection = response.is_ok().then_some(connection);
        response.map(Attempt::Replied)
    }

    /// Fails unless it is worth dialling again. A request that may have been applied always is.
    fn judge_dial_error(&self, error: DialError, delivery: &mut Delivery<'_>) -> Result<Attempt> {
        let was_sent = delivery.sends > 0;
        match error {
            DialError::Rejected(refusal) if refusal.reason() == Reason::Forgotten => {
                self.session.lose(refusal.clone().with_code(Code::Aborted));
                return Err(refusal);
            }
            DialError::Rejected(refusal)
                if !was_sent && refusal.code() == Code::ResourceExhausted =>
            {
                return Err(refusal);
            }
            DialError::NoSocket(_) => {
                let has_made_room = self.session.give_up_sentinel();
                if !was_sent && !has_made_room {
                    return Err(error!(ResourceExhausted, "{error}"));
                }
            }
            DialError::Silent => delivery.has_stalled = true,
            _ => {}
        }
        Ok(Attempt::NotConnected(error))
    }

    /// Starts the call's limits again. The heartbeat thread decides how long the coordinator is waited for.
    fn excuse_outage(&self, delivery: &mut Delivery<'_>) {
        if delivery.deadline.time_left() < self.sessions.request_timeout {
            delivery.deadline = Deadline::after(self.sessions.request_timeout);
        }
        delivery.outage = None;
        delivery.sends = delivery.sends.min(1);
    }

    /// Pauses before the next attempt, unless the outage is new. Returns how long that has lasted.
    fn back_off(&self, delivery: &mut Delivery<'_>) -> Result<Duration> {
        let now = self.session.awake();
        let (since, pause) = match &mut delivery.outage {
            Some(outage) => (outage.since, outage.backoff.pause()),
            None => {
                let backoff = self.session.backoff();
                delivery.outage = Some(Outage {
                    since: now,
                    backoff,
                });
                (now, Duration::ZERO)
            }
        };
        match self.session.sleep(pause) {
            Ok(None) => Ok(now.saturating_sub(since)),
            Ok(Some(why_it_ended)) => Err(why_it_ended),
            Err(_) => Err(delivery.interrupted()),
        }
    }

    /// Fails if the request has used up its time or its attempts.
    fn check_limits(
        &self,
        delivery: &Delivery<'_>,
        outage_length: Duration,
        dial_error: Option<DialError>,
    ) -> Result<()> {
        let fate = delivery.fate();
        if delivery.deadline.has_passed() {
            let waited = show_duration(self.sessions.request_timeout);
            return Err(error!(
                DeadlineExceeded,
                "the coordinator did not answer within {waited}; the call {fate}"
            ));
        }
        // Later than the heartbeat thread gives up, so that a lost coordinator is reported as that.
        let heartbeat_timeout = self.session.params().heartbeat_timeout;
        let timeouts = if delivery.has_stalled {
            BUSY_TIMEOUTS
        } else {
            1
        };
        let longest = heartbeat_timeout
            .saturating_mul(timeouts)
            .saturating_add(2 * self.session.interval());
        if delivery.sends < delivery.max_sends && outage_length <= longest {
            return Ok(());
        }
        let code = if delivery.sends == 0 {
            Code::Unavailable
        } else {
            Code::Unknown
        };
        let cause = match dial_error {
            Some(error) => error.to_string(),
            None => "its connection keeps failing".to_owned(),
        };
        Err(Error::new(code, format!("the call {fate}: {cause}")))
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.role == Role::Settling {
            self.session
                .set_settling(self.slot.next_request.slot, false);
        }
        self.session.give_back_slot(Slot {
            next_request: self.slot.next_request,
            connection: self.slot.connection.take(),
        });
    }
}

/// The outer error is the connection's, and worth a resend. The inner one is not.
fn send_and_receive(
    connection: &mut Connection,
    delivery: &mut Delivery<'_>,
    timeout: Duration,
    interval: Duration,
) -> io::Result<Result<Response>> {
    let Connection { stream, frames } = connection;
    let mut transfer = Transfer::new(stream, timeout, interval, delivery.poll)?;
    let outcome = write_frame(
        &mut transfer,
        &delivery.head,
        delivery.payload.iter().copied(),
    )
    .and_then(|()| receive(frames, &mut transfer, delivery));
    if transfer.has_progressed() && delivery.renewals < LARGE_ATTEMPTS {
        delivery.renewals += 1;
        delivery.outage = None;
    }
    outcome
}

fn receive(
    frames: &mut FrameReader,
    transfer: &mut Transfer<'_>,
    delivery: &mut Delivery<'_>,
) -> io::Result<Result<Response>> {
    loop {
        let (fields, length) = frames.header(transfer, FRAME_BYTES)?;
        let reply = frames.decode(transfer, fields, |_| true)?;
        let Some(payload) = frames.body(transfer, length, |_| true)? else {
            let size = show_size(length as u64);
            return Ok(Err(error!(
                ResourceExhausted,
                "this process has no memory for a reply of {size}"
            )));
        };
        match reply {
            Ok(Reply::Waiting) => {
                delivery.outage = None;
                transfer.forget_progress();
                transfer.end_by(delivery.deadline)?;
            }
            Ok(reply) => return Ok(Ok(Response { reply, payload })),
            Err(undecodable) => return Ok(Err(undecodable)),
        }
    }
}

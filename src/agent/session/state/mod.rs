//! A session: what one incarnation has with one coordinator, whatever happens to its connections.

mod leftovers;
mod locks;
mod outage;
mod sentinel;
mod steps;

use std::net::{IpAddr, Shutdown, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, MutexGuard, Weak};
use std::time::{Duration, Instant};

use self::sentinel::Sentinel;
use super::dial::{Backoff, Connection, DialError, Patience, Target, dial};
use super::notifier::FailureNotifier;
use super::positions::Positions;
use super::search::Contact;
use super::sections::Sections;
use super::slots::{Slot, Slots};
use crate::clock::{AwakeClock, since_boot};
use crate::error::{Code, Error, Reason, Result, error};
use crate::limits::{heartbeat_interval, linger, too_many_calls};
use crate::protocol::lease::Lease;
use crate::protocol::sync_point::{Agreement, SyncPoints};
use crate::protocol::{Heartbeat, HeartbeatResponse, RequestId, SessionParams, small_frame};
use crate::transport::deadline::Deadline;
use crate::transport::interrupt;
use crate::transport::lock::Mutex;
use crate::transport::stream::Stream;

pub struct Session {
    pub incarnation: u64,
    params: SessionParams,
    /// The time between two heartbeats.
    interval: Duration,
    local_ip: IpAddr,
    target: Arc<Target>,
    /// Only a coordinator with a state directory moves, so no other makes reconnecting wait for a resolver.
    peer: Mutex<SocketAddr>,
    /// The attempt number of the next connection.
    next_attempt: AtomicU64,
    /// The origin of the awake clock.
    started: Instant,
    /// Where heartbeats are written, or `None` if that is broken. Lock it before `state`.
    control: Mutex<Option<Arc<Stream>>>,
    state: Mutex<SessionState>,
    /// Announces a failure, the end, a settled sync point, and a renewed lease.
    changed: Condvar,
}

/// What the threads of a session share.
#[derive(Default)]
struct SessionState {
    clock: AwakeClock,
    slots: Slots,
    sentinel: Sentinel,
    sections: Sections,
    positions: Positions,
    /// For a host that takes looks: the latest that it was asked for, or 0.
    look: Option<u64>,
    /// A heartbeat is on its way whose response will make the heartbeat thread plan its sleep again.
    is_replanning: bool,
    sync_points: SyncPoints,
    lease: Lease,
    /// The coordinator is away, and is expected back.
    is_in_outage: bool,
    /// The highest probe that the coordinator has sent.
    probe: u64,
    /// The error that this task has reported.
    report: Option<(Code, String)>,
    /// How this client is going, once it is.
    goodbye: Option<String>,
    /// The root cause that ended the membership.
    failure: Option<Failure>,
    /// Why no more calls can be made.
    ended: Option<Error>,
    /// Set while the session belongs to a task that has joined.
    member: Option<MemberSignals>,
    /// A failure is kept, but the program is not told of it.
    is_muted: bool,
    /// Every connection, so that all can be shut down when the coordinator is lost.
    streams: Vec<Weak<Stream>>,
}

#[derive(Clone)]
struct Failure {
    cause: Error,
    from_coordinator: bool,
}

/// How the session of a member and its program reach each other.
struct MemberSignals {
    notifier: Arc<FailureNotifier>,
    preemption_flag: Arc<AtomicBool>,
}

impl SessionState {
    /// Turns a raised preemption flag into a notice. Returns whether there is a new proposal.
    fn take_preemption_flag(&mut self) -> bool {
        let Some(member) = &self.member else {
            return false;
        };
        member.preemption_flag.swap(false, Relaxed) && self.sync_points.give_notice()
    }

    fn is_healthy(&self) -> bool {
        self.failure.is_none() && self.ended.is_none()
    }
}

/// What the heartbeat thread finds when it wakes.
pub struct Wakeup {
    /// By the awake clock.
    pub now: Duration,
    /// A section has overrun, or the preemption flag was raised.
    pub has_news: bool,
    /// The real time since the session began.
    elapsed: Duration,
}

/// What a session is, and its connections.
impl Session {
    pub(super) fn new(target: Arc<Target>, incarnation: u64, contact: &Contact) -> Result<Session> {
        let stream = &contact.connection.stream;
        let interval = heartbeat_interval(contact.params.heartbeat_timeout);
        Ok(Session {
            incarnation,
            params: contact.params.clone(),
            interval: interval.max(Duration::from_millis(1)),
            local_ip: stream.local_addr()?.ip().to_canonical(),
            target,
            peer: Mutex::new(contact.peer),
            next_attempt: AtomicU64::new(contact.attempt + 1),
            started: Instant::now(),
            control: Mutex::new(Some(stream.clone())),
            state: Mutex::new(SessionState {
                streams: vec![Arc::downgrade(stream)],
                ..SessionState::default()
            }),
            changed: Condvar::new(),
        })
    }

    pub fn params(&self) -> &SessionParams {
        &self.params
    }

    pub fn peer(&self) -> SocketAddr {
        *self.peer.lock()
    }

    pub fn local_ip(&self) -> IpAddr {
        self.local_ip
    }

    pub(super) fn incarnation(&self) -> u64 {
        self.incarnation
    }

    pub(super) fn interval(&self) -> Duration {
        self.interval
    }

    pub(super) fn target(&self) -> &Target {
        &self.target
    }

    /// The time since the session began, without this process's own pauses.
    pub(super) fn awake(&self) -> Duration {
        self.state.lock().clock.read(self.started.elapsed())
    }

    /// Quick enough for several attempts within the reconnect grace.
    pub(super) fn backoff(&self) -> Backoff {
        let longest = (self.params.reconnect_grace / 8).min(self.interval / 2);
        Backoff::up_to(longest.min(Duration::from_millis(200)))
    }

    /// Opens another connection to the same coordinator. If it finds another, the session is lost.
    ///
    /// Each round trip may take `timeout`, and all of them must end by `deadline`.
    pub(super) fn redial(
        &self,
        slot: Option<u32>,
        timeout: Duration,
        deadline: Deadline,
    ) -> Result<Connection, DialError> {
        let resume = Some((self.params.incarnation, self.params.session_id));
        let attempt = self.next_attempt.fetch_add(1, Relaxed);
        let hello = self.target.hello(self.incarnation, slot, attempt, resume);
        // The control connection is dialled by the heartbeat thread, which keeps the awake clock.
        let promise_return = || {
            if slot.is_none() {
                let mut state = self.state.lock();
                state.clock.promise(self.started.elapsed(), timeout);
            }
        };
        let patience = Patience {
            connect: timeout,
            answer: timeout,
            deadline,
            on_progress: &promise_return,
        };
        let dialled = dial(self.peer(), &hello, &self.target, &patience, |stream| {
            self.track(stream);
            if let Some(slot) = slot {
                self.state.lock().slots.track(slot, stream);
            }
        });
        if let Err(DialError::Rejected(refusal)) = &dialled
            && (refusal.reason() == Reason::Restarted || refusal.code() == Code::Unauthenticated)
        {
            let address = &self.target.address;
            let cause = error!(Aborted, "the coordinator at {address} has restarted");
            self.lose(cause.with_reason(Reason::Restarted));
        }
        let (connection, _) = dialled?;
        Ok(connection)
    }

    fn track(&self, stream: &Arc<Stream>) {
        let mut state = self.state.lock();
        state.streams.retain(|stream| stream.strong_count() > 0);
        state.streams.push(Arc::downgrade(stream));
    }

    fn wait_while(
        &self,
        timeout: Duration,
        must_wait: impl FnMut(&mut SessionState) -> bool,
    ) -> Result<MutexGuard<'_, SessionState>> {
        interrupt::wait_while(&self.state, &self.changed, timeout, must_wait)
    }

    /// Sleeps for `pause`, or until the session ends. Returns why it ended, if it has.
    pub(super) fn sleep(&self, pause: Duration) -> Result<Option<Error>> {
        let state = self.wait_while(pause, |state| state.ended.is_none())?;
        Ok(state.ended.clone())
    }
}

/// Slots.
impl Session {
    pub(super) fn take_slot(&self) -> Result<Slot> {
        let limit = self.params.calls_in_flight;
        let mut state = self.state.lock();
        if let Some(cause) = &state.ended {
            return Err(cause.clone());
        }
        state.slots.take(limit).ok_or_else(|| too_many_calls(limit))
    }

    pub(super) fn take_slot_beyond_limit(&self) -> Slot {
        self.state
            .lock()
            .slots
            .take_beyond(self.params.calls_in_flight)
    }

    pub(super) fn give_back_slot(&self, slot: Slot) {
        let mut state = self.state.lock();
        if state.ended.is_none() {
            state.slots.give_back(slot);
        }
    }

    pub(super) fn age_spare_connections(&self) {
        self.state.lock().slots.age_spares();
    }

    pub(super) fn note_reply(&self, request: RequestId, needs_ack: bool) {
        self.state.lock().slots.note_reply(request, needs_ack);
    }

    pub(super) fn cancel(&self, request: RequestId) {
        self.state.lock().slots.cancel(request);
        self.send_heartbeat();
    }
}

/// Heartbeats.
impl Session {
    /// The heartbeat thread is running. Returns `None` once the session has ended.
    pub(super) fn wake_up(&self) -> Option<Wakeup> {
        let mut state = self.state.lock();
        if state.ended.is_some() {
            return None;
        }
        let elapsed = self.started.elapsed();
        let now = state.clock.read(elapsed);
        let has_overrun = state.sections.find_overrun(now);
        let has_proposal = state.take_preemption_flag();
        Some(Wakeup {
            now,
            has_news: has_overrun || has_proposal,
            elapsed,
        })
    }

    /// Tells the awake clock that the heartbeat thread will be busy for at most `longest`.
    pub(super) fn promise_return(&self, wakeup: &Wakeup, longest: Duration) {
        self.state.lock().clock.promise(wakeup.elapsed, longest);
    }

    /// Shortens the heartbeat thread's sleep to what the open sections need, and promises that.
    pub(super) fn plan_sleep(&self, wakeup: &Wakeup, longest: Duration) -> Duration {
        let mut state = self.state.lock();
        let sleep = longest.min(state.sections.until_next_look(wakeup.now));
        state.clock.promise(wakeup.elapsed, sleep);
        sleep
    }

    /// No heartbeat is sent while the result lives.
    #[cfg(test)]
    pub fn hold_heartbeats(&self) -> impl Sized + '_ {
        self.control.lock()
    }

    pub(super) fn set_control_stream(&self, stream: Arc<Stream>) {
        *self.control.lock() = Some(stream);
    }

    /// Sends a heartbeat from any thread, without blocking. If it is lost, the next says the same.
    pub fn send_heartbeat(&self) {
        let mut control = self.control.lock();
        let Some(stream) = &*control else { return };
        let frame = small_frame(&self.next_heartbeat());
        if stream.writer().send_now(&frame).ok() != Some(frame.len()) {
            // Nothing may follow half a frame. The heartbeat thread will miss the response, and
            // reconnect.
            *control = None;
        }
    }

    fn next_heartbeat(&self) -> Heartbeat {
        let mut state = self.state.lock();
        let now = state.clock.read(self.started.elapsed());
        Heartbeat {
            probe: state.probe,
            cancels: state.slots.cancels(),
            acks: state.slots.take_acks(),
            sections: state.sections.for_heartbeat(now),
            proposal: state.sync_points.for_heartbeat(),
            report: state.report.clone(),
            goodbye: state.goodbye.clone(),
            locks: state.lease.for_heartbeat(since_boot()),
            spans: state.sections.take_spans(now, self.interval()),
            progress: state.positions.for_heartbeat(now),
            unfinished: state.positions.unfinished(now),
            takes_looks: state.look.is_some(),
        }
    }

    pub(super) fn handle_response(&self, response: HeartbeatResponse) {
        let mut state = self.state.lock();
        let was_probed = response.probe > state.probe;
        state.probe = state.probe.max(response.probe);
        state.is_replanning = false;
        state.lease.hear(response.stamp);
        if response.look != 0 {
            state.look = state.look.and(Some(response.look));
        }
        let must_propose = state.sync_points.hear(response.agreement);
        drop(state);
        self.changed.notify_all();

        if let Some(cause) = &response.failure {
            self.fail(cause, true);
        }
        if let Some(cause) = response.closed {
            // Calls in flight are not cut, since each is about to get its own reply.
            self.end(self.mark_if_stop(cause), true);
        } else if was_probed || must_propose {
            self.send_heartbeat();
        }
    }

    /// Gives the reason `Stopped` to an error from the peer that tells of an orderly stop.
    ///
    /// A client that is no task has no part in a job's failures, so the stop is the only root cause
    /// that it is sent. A relay's word that the coordinator has gone is no root cause.
    pub fn mark_if_stop(&self, error: Error) -> Error {
        let is_root = error.root_cause() == Some(&error);
        match self.target.task.is_none() && is_root && error.code() == Code::Unavailable {
            true => error.with_reason(Reason::Stopped),
            false => error,
        }
    }
}

/// Membership, failure and the end.
impl Session {
    /// Failures go to `notifier` from now on. Returns whether a proposal is waiting for a heartbeat.
    pub fn begin_membership(
        &self,
        notifier: Arc<FailureNotifier>,
        preemption_flag: Arc<AtomicBool>,
        agreement: Agreement,
        points_ahead: Vec<u64>,
    ) -> bool {
        let mut state = self.state.lock();
        // The notice of a failure can overtake the reply, and the join has passed all the same.
        if let Some(failure) = &state.failure {
            notifier.raise(&failure.cause, failure.from_coordinator);
        }
        state.member = Some(MemberSignals {
            notifier,
            preemption_flag,
        });
        state.sync_points.inherit(points_ahead);
        state.sync_points.hear(agreement)
    }

    /// The program is no longer told of a failure.
    pub fn end_membership(&self) {
        self.state.lock().member = None;
    }

    /// Keeps any failure from the program until [`Session::unmute`].
    pub fn mute(&self) {
        self.state.lock().is_muted = true;
    }

    /// Tells the program of failures again, and of one that came in the meantime.
    pub fn unmute(&self) {
        let mut state = self.state.lock();
        state.is_muted = false;
        if let (Some(member), Some(failure)) = (&state.member, &state.failure) {
            member
                .notifier
                .raise(&failure.cause, failure.from_coordinator);
        }
    }

    pub fn has_failed(&self) -> bool {
        self.state.lock().failure.is_some()
    }

    /// Gives `notifier` the failure, if there has been one.
    pub fn replay_failure(&self, notifier: &FailureNotifier) {
        let failure = self.state.lock().failure.clone();
        if let Some(failure) = failure {
            notifier.raise(&failure.cause, failure.from_coordinator);
        }
    }

    /// Whether the coordinator forgot this client while it was no member, and so held nothing.
    pub(super) fn is_forgotten_non_member(&self) -> bool {
        let state = self.state.lock();
        let Some(cause) = &state.ended else {
            return false;
        };
        state.member.is_none() && cause.reason() == Reason::Forgotten
    }

    /// Reports this task's own error, and gives the coordinator a moment to name the root cause.
    pub fn report(&self, code: Code, message: String) {
        self.notice_preemption_flag();
        self.state.lock().report.get_or_insert((code, message));
        self.send_heartbeat();
        let timeout = 2 * linger(self.params.reconnect_grace);
        // An interrupt only shortens the moment.
        drop(self.wait_while(timeout, |state| state.is_healthy()));
    }

    /// Keeps the first root cause, and tells the program if this is a task that has joined.
    pub fn fail(&self, cause: &Error, from_coordinator: bool) {
        let mut root = cause.to_root();
        if root.reason() == Reason::Fatal {
            root = root.with_reason(Reason::Plain);
        }
        let mut state = self.state.lock();
        if state.failure.is_some() {
            return;
        }
        state.failure = Some(Failure {
            cause: root.clone(),
            from_coordinator,
        });
        // Under the lock, so that whoever sees the failure here also finds the agent in Error.
        let listener = state.member.as_ref().filter(|_| !state.is_muted);
        if let Some(member) = listener {
            member.notifier.raise(&root, from_coordinator);
        }
        let is_told = listener.is_some();
        drop(state);
        self.changed.notify_all();
        if is_told && let Some(task) = &self.target.task {
            crate::logging::error!("{task}: {root}");
        }
    }

    /// Refuses all further calls.
    fn end(&self, cause: Error, from_coordinator: bool) {
        let mut refusal = cause.into_root(None, false);
        let is_leaving = self.state.lock().goodbye.is_some();
        if !is_leaving {
            self.fail(&refusal, from_coordinator);
        }
        let mut state = self.state.lock();
        if is_leaving {
            refusal = error!(
                Cancelled,
                "the call was cancelled, because its client was closed"
            );
        } else if let Some(failure) = &state.failure
            && failure.cause.message() != refusal.message()
        {
            refusal = refusal.caused_by(&failure.cause);
        }
        state.ended.get_or_insert(refusal);
        state.slots.close_idle();
        state.sentinel = Sentinel::Tried;
        drop(state);
        *self.control.lock() = None;
        self.changed.notify_all();
    }

    /// Gives up on the coordinator, and ends every call by shutting its connection down.
    pub(super) fn lose(&self, cause: Error) {
        self.end(cause, false);
        let streams = std::mem::take(&mut self.state.lock().streams);
        for stream in streams.iter().filter_map(Weak::upgrade) {
            stream.shut_down(Shutdown::Both);
        }
    }

    /// Tells the coordinator that this client is going. `how` is the root cause if it is a member.
    pub(super) fn say_goodbye(&self, how: &str) {
        self.notice_preemption_flag();
        let mut state = self.state.lock();
        state.member = None;
        state.goodbye = Some(how.to_owned());
        drop(state);
        self.send_heartbeat();
        // The session ends here whether the coordinator answers, or time runs out, or an interrupt comes.
        let _ = self.sleep(linger(self.params.reconnect_grace));
        self.lose(error!(Cancelled, "the client was closed"));
    }
}

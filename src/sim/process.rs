//! A simulated client: it sends heartbeats, resends across cuts, and runs its workload.

use std::rc::Rc;

use rand::SeedableRng;

use super::history::{History, Membership, Steps};
use super::holder::Holder;
use super::outcome::{Cause, Notice, Outcome, Response, Value};
use super::workload::{Work, Workload, one_in, turn_at};
use super::{HEARTBEAT_TIMEOUT, INCARNATION, Random, hello, ms};
use crate::cluster::task::TaskId;
use crate::error::{Code, Reason};
use crate::protocol::link::Caller;
use crate::protocol::sync_point::SyncPoints;
use crate::protocol::{Heartbeat, Hello, OpenSection, Request, RequestId};
use crate::state::{CallId, ClientId, Config, Time};

/// For joining, and then for rounds.
const MAIN_SLOT: u32 = 0;
const STORE_SLOT: u32 = 1;
const WATCH_SLOT: u32 = 2;
const SIDE_SLOT: u32 = 3;
/// For shutting down or leaving.
pub const SPARE_SLOT: u32 = 4;

#[derive(Debug)]
pub struct Call {
    pub id: CallId,
    pub sequence: u64,
    pub request: Request,
    pub payload: Value,
}

impl Call {
    pub fn caller(&self) -> Caller {
        Caller {
            client: self.id.client,
            slot: self.id.slot,
            sequence: self.sequence,
        }
    }
}

pub enum ToServer {
    Hello(Box<Hello>),
    Heartbeat(Box<Heartbeat>),
    Close,
    Reset,
    /// A request, and the session for which its connection was opened.
    Call(Rc<Call>, u64),
}

pub enum ToClient {
    Response(Response),
    Reply(u64, Outcome),
    Hangup,
}

#[derive(Default)]
struct Slot {
    sequence: u64,
    /// The attempt number of its connection.
    connection: Option<u64>,
    in_flight: Option<Rc<Call>>,
}

pub struct Process {
    id: ClientId,
    /// `None` for a client that is no task.
    pub rank: Option<u32>,
    task: Option<TaskId>,
    is_recoverable: bool,
    has_shutdown_barrier: bool,
    random: Random,
    workload: Workload,

    pub paused_until: Time,
    pub has_exited: bool,
    /// Messages to send, each with the attempt number of its connection.
    pub outbox: Vec<(u64, ToServer)>,
    attempts: u64,
    control: u64,
    is_welcomed: bool,
    session_id: Option<u64>,
    heartbeat: Heartbeat,
    next_heartbeat: Time,
    slots: [Slot; SPARE_SLOT as usize + 1],

    membership: Option<Membership>,
    /// The shutdown or leave that it will send next.
    last_request: Option<Request>,
    next_turn: u64,
    is_watching: bool,
    steps: Steps,
    sync_points: SyncPoints,
    ignores_notices: bool,
    holder: Holder,
    /// The real time, whenever it runs.
    pub now: Time,
}

impl Process {
    pub fn new(config: &Config, script: u64, id: ClientId, rank: Option<u32>) -> Process {
        let task = rank.map(|rank| config.layout.task(rank));
        let job = task.as_ref().map(|task| task.job().to_owned());
        let mut process = Process {
            id,
            rank,
            task,
            is_recoverable: job.is_some_and(|job| config.recoverable.contains(&job)),
            has_shutdown_barrier: !config.shutdown_timeout.is_zero(),
            random: Random::seed_from_u64(!script ^ id),
            workload: Workload::new(config, script, id, rank),
            paused_until: Time::ZERO,
            has_exited: false,
            outbox: Vec::new(),
            attempts: 0,
            control: 0,
            is_welcomed: false,
            session_id: None,
            heartbeat: Heartbeat::default(),
            next_heartbeat: Time::ZERO,
            slots: Default::default(),
            membership: None,
            last_request: None,
            next_turn: 0,
            is_watching: false,
            steps: Steps::default(),
            sync_points: SyncPoints::default(),
            ignores_notices: false,
            holder: Holder::default(),
            now: Time::ZERO,
        };
        process.cut_control(false);
        process
    }

    fn one_in(&mut self, count: u32) -> bool {
        one_in(&mut self.random, count)
    }

    /// Opens a connection, and returns its attempt number.
    fn dial(&mut self, slot: Option<u32>) -> u64 {
        self.attempts += 1;
        let hello = Hello {
            slot,
            attempt: self.attempts,
            resume: self.session_id.map(|id| (INCARNATION, id)),
            ..hello(self.id, self.task.clone())
        };
        self.outbox
            .push((self.attempts, ToServer::Hello(hello.into())));
        self.attempts
    }

    pub fn cut_control(&mut self, is_orderly: bool) {
        if is_orderly {
            self.outbox.push((self.control, ToServer::Close));
        } else if self.one_in(2) {
            self.outbox.push((self.control, ToServer::Reset));
        }
        self.control = self.dial(None);
        self.is_welcomed = false;
    }

    /// The attempt number of its latest connection.
    pub fn attempts(&self) -> u64 {
        self.attempts
    }

    /// The coordinator is back, and none of the old connections leads to it.
    pub fn reconnect(&mut self) {
        self.cut_control(false);
        for slot in 0..=SPARE_SLOT {
            self.cut_call(slot);
        }
    }

    /// What is already on the old connection may still arrive, even after the resend.
    pub fn cut_call(&mut self, slot: u32) {
        self.slots[slot as usize].connection = None;
        self.send_call(slot);
    }

    pub fn crash(&mut self, is_orderly: bool) {
        if is_orderly {
            self.outbox.push((self.control, ToServer::Close));
        } else if self.one_in(2) {
            self.outbox.push((self.control, ToServer::Reset));
        }
        self.has_exited = true;
    }

    pub fn report_error(&mut self) {
        self.heartbeat.report = Some((Code::DataLoss, "the disk is full".into()));
        if self.one_in(3) {
            self.say_goodbye();
        }
    }

    /// Opens a section that is at its limit, or just short of it.
    pub fn open_section(&mut self, is_overdue: bool) {
        self.heartbeat.sections.push(OpenSection {
            name: "section".into(),
            age: ms(if is_overdue { 50 } else { 49 }),
            limit: ms(50),
        });
    }

    pub fn give_notice(&mut self) {
        if self.membership.is_some() && self.sync_points.give_notice() {
            self.send_heartbeat();
        }
    }

    pub fn ignore_notices(&mut self) {
        self.ignores_notices = true;
    }

    /// Cancels a slot's call, or else the next one, whose request the cancel then overtakes.
    pub fn cancel(&mut self, slot: u32) {
        let state = &self.slots[slot as usize];
        let sequence = state.sequence + u64::from(state.in_flight.is_none());
        self.heartbeat.cancels.push(RequestId { slot, sequence });
        self.send_heartbeat();
    }

    /// Gives up on a slot's call without telling the coordinator.
    pub fn abandon(&mut self, slot: u32) {
        if slot != SPARE_SLOT {
            if let Some(call) = self.slots[slot as usize].in_flight.take()
                && let Request::Lock { ticket, .. }
                | Request::Reserve { ticket, .. }
                | Request::Finish { ticket } = call.request
            {
                self.holder.lease.give_up(ticket);
            }
            self.slots[slot as usize].connection = None;
            self.is_watching &= slot != WATCH_SLOT;
        }
    }

    /// A member goes by this request, which is a shutdown or a leave. Anyone else just says goodbye.
    pub fn finish(&mut self, request: Request) {
        if self.membership.is_some() {
            self.last_request.get_or_insert(request);
        } else {
            self.say_goodbye();
        }
    }

    pub fn say_goodbye(&mut self) {
        self.heartbeat.goodbye = Some("has gone".into());
    }

    pub fn is_going(&self) -> bool {
        self.heartbeat.goodbye.is_some()
    }

    /// The agent also stops when it hears of a failure, but safety must not rest on that.
    pub fn trusts(&self, lock: &str, now: Time) -> bool {
        self.heartbeat.goodbye.is_none() && self.holder.trusts(lock, now)
    }

    fn send_heartbeat(&mut self) {
        if !self.is_welcomed {
            return;
        }
        let heartbeat = Heartbeat {
            proposal: self
                .sync_points
                .for_heartbeat()
                .filter(|_| !self.ignores_notices),
            locks: self.holder.lease.for_heartbeat(self.now),
            ..self.heartbeat.clone()
        };
        self.heartbeat.acks.clear();
        self.outbox
            .push((self.control, ToServer::Heartbeat(heartbeat.into())));
    }

    fn send_call(&mut self, slot: u32) {
        let state = &self.slots[slot as usize];
        let (Some(call), Some(session_id)) = (state.in_flight.clone(), self.session_id) else {
            return;
        };
        let connection = state.connection.unwrap_or_else(|| self.dial(Some(slot)));
        self.slots[slot as usize].connection = Some(connection);
        self.outbox
            .push((connection, ToServer::Call(call, session_id)));
    }

    pub fn act(&mut self, now: Time) {
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + HEARTBEAT_TIMEOUT / 4;
            self.send_heartbeat();
        }
        if self.workload.is_resting(now) {
            return;
        }
        if self.one_in(5) && self.holder.release_oldest() {
            self.send_heartbeat();
        }
        if self.membership.is_some()
            && let Some(is_sync_point) = self.sync_points.pass(self.steps.next)
        {
            if is_sync_point {
                self.steps.sync_points.push(self.steps.next);
            }
            self.steps.next += 1;
        }
        if self.session_id.is_none() || self.heartbeat.goodbye.is_some() {
            return;
        }
        for slot in 0..=SPARE_SLOT {
            if self.slots[slot as usize].in_flight.is_none()
                && let Some(work) = self.next_work(now, slot)
            {
                self.start_call(slot, work);
            }
        }
    }

    fn next_work(&mut self, now: Time, slot: u32) -> Option<Work> {
        let is_member = self.membership.is_some();
        let request = match slot {
            MAIN_SLOT if is_member => {
                let turn = turn_at(now);
                if turn < self.next_turn {
                    return None;
                }
                self.next_turn = turn + 1;
                return self.workload.round(turn);
            }
            MAIN_SLOT if self.rank.is_some() => self.workload.join(),
            STORE_SLOT | SIDE_SLOT if self.workload.wants_lock() => {
                self.workload.lock(self.holder.lease.take_ticket()?)
            }
            STORE_SLOT | SIDE_SLOT if self.workload.wants_item() => {
                match self.holder.reserved.pop() {
                    None => self.workload.reserve(self.holder.lease.take_ticket()?),
                    Some(ticket) if self.one_in(2) => Request::Finish { ticket },
                    Some(ticket) => {
                        self.holder.lease.give_up(ticket);
                        return None;
                    }
                }
            }
            STORE_SLOT if is_member || self.one_in(3) => return Some(self.workload.store_call()),
            // A watcher is often slow, so that changes pile up.
            WATCH_SLOT if !self.one_in(3) => return None,
            WATCH_SLOT if !self.is_watching => self.workload.watch(),
            WATCH_SLOT if self.one_in(15) => Request::Unwatch,
            WATCH_SLOT => Request::NextChanges,
            SIDE_SLOT if self.one_in(5) => return Some(self.workload.side_call(now, is_member)),
            SPARE_SLOT => self.last_request.clone()?,
            _ => return None,
        };
        Some((request, Vec::new()))
    }

    fn start_call(&mut self, slot: u32, (request, payload): Work) {
        let client = self.id;
        let state = &mut self.slots[slot as usize];
        state.sequence += 1;
        state.in_flight = Some(Rc::new(Call {
            id: CallId { client, slot },
            sequence: state.sequence,
            request,
            payload: Value::new(payload),
        }));
        self.send_call(slot);
        if self.one_in(16) {
            self.cut_call(slot);
        }
    }

    pub fn receive(&mut self, connection: u64, message: ToClient, history: &mut History) {
        let is_control = connection == self.control;
        match message {
            ToClient::Response(Response::Welcome(params)) if is_control => {
                self.session_id = Some(params.session_id);
                self.is_welcomed = true;
                self.send_heartbeat();
            }
            ToClient::Response(Response::Refusal(_)) => self.crash(true),
            ToClient::Response(Response::Heartbeat(notice)) if is_control => {
                self.take_notice(&notice, history);
            }
            ToClient::Hangup if is_control => self.cut_control(false),
            ToClient::Hangup => {
                let is_its = |slot: &Slot| slot.connection == Some(connection);
                if let Some(slot) = self.slots.iter().position(is_its) {
                    self.cut_call(slot as u32);
                }
            }
            ToClient::Reply(sequence, outcome) => {
                let is_awaited = |slot: &&mut Slot| {
                    slot.connection == Some(connection) && slot.sequence == sequence
                };
                if let Some(slot) = self.slots.iter_mut().find(is_awaited)
                    && let Some(call) = slot.in_flight.take()
                {
                    self.take_outcome(&call, outcome, history);
                }
            }
            _ => {}
        }
    }

    fn take_notice(&mut self, notice: &Notice, history: &mut History) {
        self.holder.lease.hear(notice.stamp);
        let mut has_news = notice.probe > self.heartbeat.probe;
        self.heartbeat.probe = self.heartbeat.probe.max(notice.probe);
        if let Some(membership) = &self.membership {
            has_news |= self.sync_points.hear(notice.agreement);
            if let Some(cause) = &notice.failure {
                // A recoverable task's own failure is not its generation's.
                let is_own =
                    matches!(cause.cause, Cause::Root { origin, .. } if origin == self.rank);
                if !(is_own && self.is_recoverable) {
                    history.heard_root_cause(membership.generation, cause);
                }
            }
        }
        // It lingers now and then, so that a dead process goes on writing.
        if notice.failure.is_some() && self.heartbeat.goodbye.is_none() && !self.one_in(3) {
            self.say_goodbye();
            has_news = true;
        }
        if has_news {
            self.send_heartbeat();
        }
        if notice.closed.is_some() {
            self.crash(true);
        }
    }

    fn take_outcome(&mut self, call: &Call, outcome: Outcome, history: &mut History) {
        history.received(call, &outcome);
        let (slot, sequence) = (call.id.slot, call.sequence);
        self.heartbeat.cancels.retain(|cancel| cancel.slot != slot);
        if self.one_in(4) {
            self.heartbeat.acks.push(RequestId { slot, sequence });
        }
        if let Request::Lock { name, ticket, .. } = &call.request {
            match outcome {
                Outcome::Number(_) => self.holder.note_grant(*ticket, name),
                _ => _ = self.holder.lease.give_up(*ticket),
            }
        }
        match (&call.request, &outcome) {
            (Request::Reserve { ticket, .. }, Outcome::Done(_)) => {
                self.holder.reserved.push(*ticket)
            }
            (Request::Reserve { ticket, .. } | Request::Finish { ticket }, _) => {
                _ = self.holder.lease.give_up(*ticket)
            }
            _ => {}
        }
        let reason = outcome.failure().map(|failure| failure.reason);
        if reason == Some(Reason::Withdrawn) {
            return;
        }
        match (slot, outcome) {
            (
                _,
                Outcome::Joined {
                    generation,
                    agreement,
                    late,
                    ..
                },
            ) if self.membership.is_none() => {
                let points_ahead = late.map(|late| late.sync_points).unwrap_or_default();
                self.sync_points.inherit(points_ahead.clone());
                self.sync_points.hear(agreement);
                self.membership = Some(Membership {
                    generation,
                    settled_notices: agreement.settled,
                    points_ahead,
                });
            }
            (_, Outcome::LiveSet { id, members, .. }) => {
                self.workload.live_set = Some((id, members))
            }
            // That was a round which it had missed, so it tries again to catch up.
            (MAIN_SLOT, _) if reason == Some(Reason::Late) && !self.one_in(4) => self.next_turn = 0,
            (MAIN_SLOT, Outcome::Failed(failure))
                if failure.code == Code::Aborted && self.one_in(2) =>
            {
                self.say_goodbye();
            }
            (WATCH_SLOT, outcome) => self.is_watching = matches!(outcome, Outcome::Changes(_)),
            (SPARE_SLOT, outcome) => {
                let waited_for_all = self.has_shutdown_barrier && call.request == Request::Shutdown;
                if let (Some(joined), Outcome::Done(_)) = (&self.membership, outcome)
                    && waited_for_all
                {
                    history.finished(joined, &self.steps);
                }
                self.say_goodbye();
            }
            _ => {}
        }
    }
}

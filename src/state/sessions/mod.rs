//! Sessions: which clients are known, when each was last heard, and what its calls have come to.
//!
//! A client is known by its incarnation and not by its connections, so a cut changes nothing here.

mod expiries;
mod relays;
mod saving;
mod slots;
mod unsaved;

use std::collections::{BTreeSet, VecDeque};
use std::hint::black_box;
use std::sync::Arc;

use foldhash::HashMap;

pub use self::slots::{Admission, SavedWait, withdrawn};
use self::slots::{Progress, Slot};
use self::unsaved::Unsaved;
use super::answer::Answer;
use super::call::{CallId, ClientId, Time, Wait};
use super::config::Config;
use super::records::Urgency;
use crate::error::{Error, Reason, Result, error};
use crate::protocol::{Heartbeat, Hello, OpenSection, RequestId};
use crate::text::clip;

/// How many open sections are kept for each client, and how much of each name.
const SECTIONS: usize = 16;
const SECTION_NAME_BYTES: usize = 256;

/// What is known of one client.
#[derive(Default)]
pub struct Session {
    /// Tells this record from any earlier one of the same client, which was forgotten.
    id: u64,
    /// `None` for a client that is no task.
    rank: Option<u32>,
    /// Set once it is dead, replaced or of an ended generation. Every new request gets this.
    refusal: Option<Error>,
    /// The root cause that has ended its membership.
    failure: Option<Error>,
    slots: Vec<Slot>,
    /// As of its last heartbeat.
    sections: Vec<OpenSection>,
    probes_sent: u64,
    probes_answered: u64,
    heard: Time,
    /// When it expires, if that is so soon that it is in `expiries`.
    due: Option<Time>,
    /// When its newest control connection was closed.
    closed: Option<Time>,
    /// Its newest control connection has ended, by a close or in any other way.
    is_cut: bool,
    /// Set if that connection has ended with the relay that it came through.
    lost_relay: Option<Arc<LostRelay>>,
    /// When it last came back from such a loss.
    back_from_relay: Option<Time>,
    /// It is no longer expected, and is only remembered.
    has_expired: bool,
    /// The attempt number of its newest control connection.
    control_attempt: u64,
    /// A client abandons attempts that time out, so their closing says nothing until they are used.
    close_means_death: bool,
    /// It has not been heard since it was restored, so it may know of probes that this process does not.
    is_restored: bool,
}

impl Session {
    pub fn rank(&self) -> Option<u32> {
        self.rank
    }

    pub fn refusal(&self) -> Option<&Error> {
        self.refusal.as_ref()
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    pub fn last_heard(&self) -> Time {
        self.heard
    }

    /// Whether it has closed its control connection and opened no other, so it has probably died.
    pub fn is_closed(&self) -> bool {
        self.closed.is_some()
    }

    /// The host of the relay that it came through, from that relay's loss until it is back.
    pub fn host_of_lost_relay(&self) -> Option<&str> {
        Some(&self.lost_relay.as_ref()?.host)
    }

    pub fn has_expired(&self) -> bool {
        self.has_expired
    }

    pub fn innermost_section(&self) -> Option<&OpenSection> {
        self.sections.last()
    }

    pub fn probes_sent(&self) -> u64 {
        self.probes_sent
    }

    pub fn probes_answered(&self) -> u64 {
        self.probes_answered
    }
}

/// A relay whose link has ended, and the clients that came through it.
struct LostRelay {
    host: String,
    clients: Vec<ClientId>,
    /// In order.
    ranks: Vec<u32>,
}

/// A call that is waiting.
pub struct WaitingCall {
    pub call: CallId,
    pub wait: Wait,
    pub since: Time,
}

pub struct Sessions {
    config: Arc<Config>,
    /// Its order differs from run to run, so nothing may depend on that.
    known: HashMap<ClientId, Session>,
    /// The sessions that expire by `horizon`, in order. A healthy one is never here, so its heartbeats cost little.
    expiries: BTreeSet<(Time, ClientId)>,
    horizon: Time,
    /// Expired clients, oldest first, which are kept so that they can be told why if they wake.
    remembered: VecDeque<ClientId>,
    last_id: u64,
    /// How many control connections have replaced one that was cut.
    resumes: u64,
    unsaved: Unsaved,
}

/// What a client hears once its session is gone.
pub fn forgotten() -> Error {
    error!(Aborted, "the coordinator has given up on this client").with_reason(Reason::Forgotten)
}

/// The same for a call, which may have been applied before the session went.
fn forgotten_call() -> Error {
    error!(
        Unknown,
        "the coordinator has given up on this client, so the call's outcome is unknown"
    )
    .with_reason(Reason::Forgotten)
}

impl Sessions {
    pub fn new(config: Arc<Config>) -> Sessions {
        Sessions {
            config,
            known: HashMap::default(),
            expiries: BTreeSet::new(),
            horizon: Time::ZERO,
            remembered: VecDeque::new(),
            last_id: 0,
            resumes: 0,
            unsaved: Unsaved::default(),
        }
    }

    /// The cluster has changed its size.
    pub fn reconfigure(&mut self, config: Arc<Config>) {
        self.config = config;
    }

    pub fn get(&self, client: ClientId) -> Option<&Session> {
        self.known.get(&client)
    }

    /// Brings what heartbeats touch into the processor's cache. In so short a loop the misses overlap, and
    /// among 100,000 sessions they are much of what a heartbeat costs.
    pub fn prefetch_for_heartbeats(&self, clients: impl Iterator<Item = ClientId>) {
        for it in clients.filter_map(|client| self.get(client)) {
            black_box((it.heard, it.due, it.rank, it.is_restored, it.sections.len()));
        }
    }

    /// The same for requests.
    pub fn prefetch_for_requests(&self, clients: impl Iterator<Item = ClientId>) {
        for it in clients.filter_map(|client| self.get(client)) {
            let slot = it.slots.first().map(|slot| slot.sequence);
            black_box((it.heard, it.rank, it.refusal.is_some(), slot));
        }
    }

    /// In order.
    pub fn clients(&self) -> Vec<ClientId> {
        let mut clients = Vec::from_iter(self.known.keys().copied());
        clients.sort_unstable();
        clients
    }

    /// Whether a client may have died: its connection or its relay has gone, or a heartbeat is overdue.
    pub fn is_silent(&self, now: Time, client: ClientId) -> bool {
        // Two relays may each hold a heartbeat for a third of an interval.
        let overdue = crate::limits::heartbeat_interval(self.config.heartbeat_timeout) * 5 / 3;
        self.get(client).is_some_and(|session| {
            let is_cut_off = session.is_closed() || session.host_of_lost_relay().is_some();
            is_cut_off || now.saturating_sub(session.last_heard()) > overdue
        })
    }

    /// Whether the client is known, and still has its control connection.
    pub fn is_connected(&self, client: ClientId) -> bool {
        self.get(client).is_some_and(|session| !session.is_cut)
    }

    /// Whether the client's heartbeats still renew its trust in its locks. Once false, it stays so.
    pub fn has_lease(&self, client: ClientId) -> bool {
        self.get(client)
            .is_some_and(|session| session.refusal.is_none() && session.failure.is_none())
    }

    pub fn resumes(&self) -> u64 {
        self.resumes
    }

    /// Admits a connection, and returns the id of its session.
    ///
    /// Only a first control connection opens a session. If a resumed one did, its empty slots
    /// would take a resend for a new request, and apply it a second time.
    pub fn attach(&mut self, now: Time, hello: &Hello) -> Result<u64> {
        let rank = self.config.check_hello(hello)?;
        let is_control = hello.slot.is_none();
        let lost = if is_control {
            forgotten
        } else {
            forgotten_call
        };
        if is_control && hello.resume.is_none() && !self.known.contains_key(&hello.client) {
            self.last_id += 1;
            let session = Session {
                id: self.last_id,
                rank,
                ..Session::default()
            };
            self.known.insert(hello.client, session);
            self.unsaved
                .sessions
                .mark_as(Urgency::Soon, || hello.client);
        }
        let session = self.known.get_mut(&hello.client).ok_or_else(lost)?;
        if session.rank != rank {
            return Err(error!(
                InvalidArgument,
                "this incarnation is already known as another caller"
            ));
        }
        if hello.resume.is_some_and(|(_, id)| id != session.id) {
            return Err(lost());
        }
        // A connection that was delayed on its way must not displace its successor.
        if is_control && hello.attempt >= session.control_attempt {
            self.resumes += u64::from(hello.resume.is_some());
            session.close_means_death = hello.resume.is_none();
            session.control_attempt = hello.attempt;
            session.closed = None;
            session.is_cut = false;
            if session.lost_relay.take().is_some() {
                session.back_from_relay = Some(now);
            }
        }
        let has_woken = std::mem::take(&mut session.has_expired);
        let id = session.id;
        if has_woken {
            self.unsaved
                .sessions
                .mark_as(Urgency::Soon, || hello.client);
            self.remembered.retain(|client| *client != hello.client);
        }
        if has_woken || is_control {
            session.heard = now;
            self.schedule_expiry(hello.client);
        }
        Ok(id)
    }

    /// The session, if this attempt is its newest control connection and it has not expired.
    fn on_control(&mut self, client: ClientId, attempt: u64) -> Option<&mut Session> {
        let session = self.known.get_mut(&client)?;
        (session.control_attempt == attempt && !session.has_expired).then_some(session)
    }

    /// Starts the reconnect grace. The kernel closes the sockets of a process that dies, so a
    /// close that no new connection follows is a far quicker sign of death than silence.
    pub fn control_closed(&mut self, now: Time, client: ClientId, attempt: u64) {
        self.control_broken(client, attempt);
        if let Some(session) = self.on_control(client, attempt)
            && session.close_means_death
        {
            session.closed.get_or_insert(now);
            self.schedule_expiry(client);
        }
    }

    /// Starts no grace, since a proxy or a firewall may have done it. But until the client is back,
    /// it is given nothing that would be lost with it.
    pub fn control_broken(&mut self, client: ClientId, attempt: u64) {
        if let Some(session) = self.on_control(client, attempt) {
            session.is_cut = true;
        }
    }

    /// Records a sign of life. Returns false for a heartbeat that is stale, and must be ignored.
    pub fn hear(
        &mut self,
        now: Time,
        client: ClientId,
        attempt: u64,
        heartbeat: &Heartbeat,
    ) -> bool {
        let Some(session) = self.on_control(client, attempt) else {
            return false;
        };
        session.heard = now;
        session.close_means_death = true;
        if std::mem::take(&mut session.is_restored) {
            // The limit leaves room to count on from any number that a client may claim.
            session.probes_sent = session.probes_sent.max(heartbeat.probe.min(u64::MAX / 2));
        }
        // A client cannot answer a probe that has not been sent.
        let answered = heartbeat.probe.min(session.probes_sent);
        session.probes_answered = session.probes_answered.max(answered);
        session.sections.clear();
        for section in heartbeat.sections.iter().take(SECTIONS) {
            let name = clip(section.name.clone(), SECTION_NAME_BYTES);
            session.sections.push(OpenSection { name, ..*section });
        }
        if session.due.is_some() {
            self.schedule_expiry(client);
        }
        true
    }

    /// Asks a client for a heartbeat.
    pub fn probe(&mut self, client: ClientId) {
        if let Some(session) = self.known.get_mut(&client) {
            session.probes_sent += 1;
        }
    }

    /// Records the root cause that every later heartbeat response will carry.
    pub fn fail(&mut self, client: ClientId, cause: &Error) {
        if let Some(session) = self.known.get_mut(&client) {
            session.failure = Some(cause.clone());
            self.unsaved.sessions.mark(|| client);
        }
    }

    /// Gives an error the root cause that a client already has, if it has one.
    pub fn with_failure_of(&self, client: ClientId, error: Error) -> Error {
        match self.get(client).and_then(Session::failure) {
            Some(cause) => error.caused_by(cause),
            None => error,
        }
    }

    /// Refuses a client's future requests. Returns the refusal, unless it had one already.
    pub fn end(&mut self, client: ClientId, mut refusal: Error) -> Option<Error> {
        let session = self.known.get_mut(&client)?;
        if session.refusal.is_some() {
            return None;
        }
        if let Some(cause) = &session.failure {
            refusal = refusal.caused_by(cause).with_reason(Reason::Fatal);
        }
        // A task's end is news for the others, which the membership marks as such.
        self.unsaved.sessions.mark_as(Urgency::Soon, || client);
        Some(session.refusal.insert(refusal).clone())
    }

    /// Stops expecting a client, but keeps its small outcomes and its failure in case it wakes.
    pub fn remember(&mut self, client: ClientId) {
        let Some(session) = self.known.get_mut(&client) else {
            return;
        };
        session.has_expired = true;
        session.sections.clear();
        session.slots.iter_mut().for_each(Slot::drop_bulky_outcome);
        self.schedule_expiry(client);
        self.remembered.push_back(client);
        self.mark_whole(client);
        // That is room for every task to have died twice.
        if self.remembered.len() > 2 * self.config.layout.size() as usize + 16
            && let Some(oldest) = self.remembered.pop_front()
        {
            self.forget(oldest);
        }
    }

    pub fn forget(&mut self, client: ClientId) {
        self.mark_whole(client);
        let Some(session) = self.known.remove(&client) else {
            return;
        };
        if let Some(due) = session.due {
            self.expiries.remove(&(due, client));
        }
        if session.has_expired {
            self.remembered.retain(|remembered| *remembered != client);
        }
    }

    fn mark_whole(&mut self, client: ClientId) {
        self.unsaved.sessions.mark_as(Urgency::Soon, || client);
        let slots = self
            .known
            .get(&client)
            .map_or(0, |session| session.slots.len());
        for slot in 0..slots as u32 {
            self.unsaved
                .slots
                .mark_as(Urgency::Soon, || CallId { client, slot });
        }
    }

    /// Whether a request is later than any that its slot has had.
    pub fn is_new(&self, call: CallId, sequence: u64) -> bool {
        let slot = self
            .get(call.client)
            .and_then(|it| it.slots.get(call.slot as usize));
        slot.is_none_or(|slot| slot.sequence < sequence)
    }

    /// The slot of a call, which is made on first use if it is within the limit.
    fn slot(&mut self, call: CallId) -> Option<&mut Slot> {
        let slots = &mut self.known.get_mut(&call.client)?.slots;
        let index = call.slot as usize;
        if (slots.len()..=self.config.limits.calls_in_flight).contains(&index) {
            slots.reserve_exact(index + 1 - slots.len());
            slots.resize_with(index + 1, Slot::default);
        }
        slots.get_mut(index)
    }

    /// Tells a new request from a resend.
    pub fn admit(&mut self, call: CallId, sequence: u64, only_reads: bool) -> Admission {
        let Some(slot) = self.slot(call) else {
            return Admission::Reply(forgotten_call().into());
        };
        let had_outcome = matches!(slot.progress, Progress::Kept(_));
        let admission = slot.admit(sequence, only_reads);
        match admission {
            // A wait that came back after a crash could take an item that nobody would hear of.
            Admission::Run {
                abandoned: Some(_), ..
            } => self.unsaved.slots.mark(|| call),
            Admission::Run { .. } if had_outcome => {
                self.unsaved.slots.mark_as(Urgency::WithOthers, || call)
            }
            _ => {}
        }
        admission
    }

    /// Records that an admitted call waits.
    pub fn wait(&mut self, call: CallId, wait: Wait, since: Time, saved: Option<SavedWait>) {
        if let Some(slot) = self.slot(call) {
            slot.wait(wait, since, saved);
            self.unsaved.slots.mark_as(Urgency::Soon, || call);
        }
    }

    /// Keeps a call's outcome for a resend.
    pub fn keep(&mut self, call: CallId, answer: Answer) {
        if let Some(slot) = self.slot(call) {
            slot.keep(answer);
            self.unsaved.slots.mark(|| call);
        }
    }

    /// Takes a cancel, and returns the wait that it ends, if any.
    pub fn cancel(&mut self, client: ClientId, request: RequestId) -> Option<Wait> {
        self.slot(CallId {
            client,
            slot: request.slot,
        })?
        .cancel(request.sequence)
    }

    pub fn waiting_calls(&self, client: ClientId) -> Vec<WaitingCall> {
        let mut calls = Vec::new();
        if let Some(session) = self.get(client) {
            for (slot, state) in (0..).zip(&session.slots) {
                if let Some((wait, since)) = state.waiting() {
                    calls.push(WaitingCall {
                        call: CallId { client, slot },
                        wait,
                        since,
                    });
                }
            }
        }
        calls
    }

    /// Drops the kept outcomes that the client says it has.
    pub fn acknowledge(&mut self, client: ClientId, acks: &[RequestId]) {
        for ack in acks {
            let call = CallId {
                client,
                slot: ack.slot,
            };
            if let Some(slot) = self.slot(call) {
                slot.acknowledge(ack.sequence);
                self.unsaved.slots.mark_as(Urgency::WithOthers, || call);
            }
        }
    }

    /// What each waiting call waits for and since when, in no order.
    pub fn waits(&self) -> impl Iterator<Item = (Wait, Time)> {
        let slots = self.known.values().flat_map(|session| &session.slots);
        slots.filter_map(Slot::waiting)
    }

    pub fn count_waiting_calls(&self, chosen: impl Fn(Wait) -> bool) -> usize {
        self.waits().filter(|(wait, _)| chosen(*wait)).count()
    }

    #[cfg(test)]
    pub fn assert_invariants(&self) {
        // Every client is either expected by some time or remembered, so none is kept for ever.
        let expired = self.known.values().filter(|it| it.has_expired);
        assert_eq!(expired.count(), self.remembered.len());
        self.assert_expiries_are_exact();
        for session in self.known.values() {
            assert!(session.probes_answered <= session.probes_sent);
            assert!(!session.has_expired || session.refusal.is_some());
            // Nothing would ever end the wait of a client that has ended.
            let is_waiting = session.slots.iter().any(|slot| slot.waiting().is_some());
            assert!(!is_waiting || session.refusal.is_none());
        }
    }
}

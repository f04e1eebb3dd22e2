//! Who is known, and when silence becomes death.

use std::net::IpAddr;

use super::relays::LostRelay;
use super::{Model, Result};
use crate::error::Code::{self, *};
use crate::error::Reason;
use crate::protocol::{Heartbeat, Hello, SessionParams};
use crate::sim::outcome::{Cause, Failure, Notice};
use crate::state::{ClientId, Time};

#[derive(Clone, Default, PartialEq)]
pub enum Role {
    #[default]
    NonMember,
    Member,
    /// Every new request gets this.
    Ended(Failure),
}

#[derive(Clone, Default)]
pub struct Session {
    id: u64,
    pub rank: Option<u32>,
    pub role: Role,
    pub failure: Option<Failure>,
    /// By the awake clock, as `closed` is.
    pub heard: Time,
    pub closed: Option<Time>,
    /// Its newest control connection has ended, in whatever way.
    pub is_cut: bool,
    /// The relay with which that connection has ended.
    pub lost_with: Option<LostRelay>,
    pub probe_answered: u64,
    probe_sent: u64,
    control_attempt: u64,
    /// The control connection has resumed and has carried no heartbeat, so its close means nothing.
    is_unproven: bool,
    has_expired: bool,
    /// It has sent no heartbeat since a crash, which has lost the count of its probes.
    is_recovered: bool,
}

fn forgotten(code: Code) -> Failure {
    Failure::from(code).reason(Reason::Forgotten)
}

impl Model {
    pub fn has_ended(&self, client: ClientId) -> bool {
        let session = self.sessions.get(&client);
        session.is_some_and(|session| matches!(session.role, Role::Ended(_)))
    }

    pub fn session_id(&self, client: ClientId) -> Option<u64> {
        self.sessions.get(&client).map(|session| session.id)
    }

    pub(super) fn session(&mut self, client: ClientId) -> &mut Session {
        self.sessions.get_mut(&client).unwrap()
    }

    pub(super) fn member_rank(&self, client: ClientId) -> Option<u32> {
        let session = self.sessions.get(&client)?;
        session.rank.filter(|_| session.role == Role::Member)
    }

    pub(super) fn members(&self) -> Vec<ClientId> {
        let clients = self.sessions.keys().copied();
        clients
            .filter(|client| self.member_rank(*client).is_some())
            .collect()
    }

    /// After a crash, every client is cut off, and has a whole heartbeat timeout to come back.
    pub(super) fn recover_sessions(&mut self) {
        let heard = self.awake();
        for session in self.sessions.values_mut() {
            *session = Session {
                heard,
                closed: None,
                is_cut: true,
                lost_with: None,
                probe_answered: 0,
                probe_sent: 0,
                control_attempt: 0,
                is_unproven: true,
                is_recovered: true,
                ..session.clone()
            };
        }
        self.expired.sort_by_key(|client| self.sessions[client].id);
    }

    fn check_hello(&self, hello: &Hello) -> Result<Option<u32>> {
        let config = &self.config;
        if matches!(hello.resume, Some((incarnation, _)) if incarnation != config.incarnation) {
            return Err(Failure::from(Aborted).reason(Reason::Restarted));
        }
        let needs_no_run_id = hello.task.is_none() && hello.run_id.is_empty();
        if hello.run_id != config.run_id && !needs_no_run_id {
            return Err(InvalidArgument.into());
        }
        if hello.slot > Some(config.limits.calls_in_flight as u32) {
            return Err(ResourceExhausted.into());
        }
        let Some(name) = &hello.task else {
            return Ok(None);
        };
        match self.tasks.iter().position(|task| task.name == *name) {
            Some(rank) => Ok(Some(rank as u32)),
            None => Err(Failure::from(InvalidArgument).reason(Reason::UnknownTask)),
        }
    }

    pub(super) fn attach(
        &mut self,
        hello: &Hello,
        reached_at: Option<IpAddr>,
    ) -> Result<SessionParams> {
        let rank = self.check_hello(hello)?;
        let is_control = hello.slot.is_none();
        if is_control && hello.resume.is_none() && !self.sessions.contains_key(&hello.client) {
            self.last_session_id += 1;
            let session = Session {
                id: self.last_session_id,
                rank,
                ..Session::default()
            };
            self.sessions.insert(hello.client, session);
        }
        let unknown = forgotten(if is_control { Aborted } else { Unknown });
        let awake = self.awake();
        let Some(session) = self.sessions.get_mut(&hello.client) else {
            return Err(unknown);
        };
        let session_id = session.id;
        if session.rank != rank {
            return Err(InvalidArgument.into());
        }
        if matches!(hello.resume, Some((_, id)) if id != session_id) {
            return Err(unknown);
        }
        self.coordinator_ip = reached_at.or(self.coordinator_ip);
        if is_control && hello.attempt >= session.control_attempt {
            session.control_attempt = hello.attempt;
            session.is_unproven = hello.resume.is_some();
            session.closed = None;
            session.is_cut = false;
            session.lost_with = None;
        }
        if is_control || session.has_expired {
            session.heard = awake;
            session.has_expired = false;
            self.expired.retain(|client| *client != hello.client);
        }
        if is_control {
            self.pass_barriers();
            self.serve_pops_of(hello.client);
            self.offer_locks_to(hello.client);
            self.try_to_form();
        }
        Ok(SessionParams {
            recovery_timeout: self.config.recovery_timeout,
            version: 2,
            is_relay: false,
            incarnation: self.config.incarnation,
            session_id,
            heartbeat_timeout: self.config.heartbeat_timeout,
            reconnect_grace: self.config.reconnect_grace,
            value_bytes: self.config.limits.value_bytes,
            key_bytes: self.config.limits.key_bytes,
            calls_in_flight: self.config.limits.calls_in_flight,
        })
    }

    /// The session whose newest control connection this is.
    pub(super) fn listening_to(&mut self, client: ClientId, attempt: u64) -> Option<&mut Session> {
        let session = self.sessions.get_mut(&client);
        session.filter(|session| session.control_attempt == attempt && !session.has_expired)
    }

    pub(super) fn control_broken(&mut self, client: ClientId, attempt: u64) {
        if let Some(session) = self.listening_to(client, attempt) {
            session.is_cut = true;
        }
    }

    pub(super) fn control_closed(&mut self, client: ClientId, attempt: u64) {
        self.control_broken(client, attempt);
        let awake = self.awake();
        if let Some(session) = self.listening_to(client, attempt)
            && !session.is_unproven
        {
            session.closed.get_or_insert(awake);
        }
    }

    pub(super) fn heartbeat(&mut self, client: ClientId, attempt: u64, sent: &Heartbeat) -> Notice {
        let awake = self.awake();
        let Some(session) = self.listening_to(client, attempt) else {
            return self.notice(client);
        };
        session.heard = awake;
        session.is_unproven = false;
        if std::mem::take(&mut session.is_recovered) {
            session.probe_sent = session.probe_sent.max(sent.probe);
        }
        let answered = sent.probe.min(session.probe_sent);
        session.probe_answered = session.probe_answered.max(answered);
        for request in &sent.cancels {
            self.cancel(client, *request);
        }
        for request in &sent.acks {
            self.acknowledge(client, *request);
        }
        if let Some(rank) = self.member_rank(client) {
            let silence = self.take_proposal(client, sent.proposal);
            if let Some(cause) = own_failure(rank, sent).or(silence) {
                self.fail_task(rank, cause);
            } else {
                self.refuse_duplicate(rank);
            }
        }
        let mut notice = self.notice(client);
        if let Some(locks) = &sent.locks
            && sent.goodbye.is_none()
        {
            let is_given_up =
                |ticket| ticket <= locks.last_ticket && !locks.tickets.contains(&ticket);
            self.unlock(client, is_given_up);
            self.give_back(client, is_given_up);
            if !self.has_ended(client) && notice.failure.is_none() {
                notice.stamp = locks.stamp;
            }
        }
        if sent.goodbye.is_some() {
            self.disconnect(client);
            self.unlock(client, |_| true);
            self.forget(client);
            notice.closed = Some(Cancelled.into());
        }
        notice
    }

    pub(super) fn notice(&self, client: ClientId) -> Notice {
        let mut notice = Notice::default();
        let Some(session) = self.sessions.get(&client) else {
            notice.closed = Some(forgotten(Aborted));
            return notice;
        };
        notice.probe = session.probe_sent;
        notice.failure = session.failure.clone();
        notice.closed = self.stopped.clone();
        if session.role == Role::Member {
            notice.agreement = self.preemption.agreement;
        }
        notice
    }

    /// Returns the number that an answer will carry.
    pub(super) fn probe(&mut self, client: ClientId) -> u64 {
        self.notified.push(client);
        let session = self.session(client);
        session.probe_sent += 1;
        session.probe_sent
    }

    /// Who is given up on next, and when by the awake clock.
    pub(super) fn next_expiry(&self) -> Option<(Time, ClientId)> {
        let mut next = None;
        for (client, session) in &self.sessions {
            let mut due = session.heard + self.config.heartbeat_timeout;
            if let Some(closed) = session.closed {
                due = due.min(closed + self.config.reconnect_grace);
            }
            if !session.has_expired && next.is_none_or(|(earliest, _)| due < earliest) {
                next = Some((due, *client));
            }
        }
        next
    }

    pub(super) fn expire(&mut self, client: ClientId) {
        let is_remembered = self.sessions[&client].role != Role::NonMember;
        if let Some(rank) = self.member_rank(client) {
            let has_restarted = self.candidate(rank).is_some() && !self.task(rank).is_recoverable;
            let code = if has_restarted { Aborted } else { Unavailable };
            // A new process of the task says more than the loss of the old one's host.
            let lost_host = self
                .lost_host_of(client)
                .filter(|_| self.candidate(rank).is_none());
            let cause = Cause::Root {
                origin: Some(rank),
                reported: false,
                lost_host: lost_host.map(Box::new),
            };
            self.fail_task(
                rank,
                Failure {
                    cause,
                    ..code.into()
                },
            );
        }
        self.disconnect(client);
        self.notified.push(client);
        if !is_remembered {
            return self.forget(client);
        }
        self.expired.push(client);
        if self.expired.len() > 2 * self.tasks.len() + 16 {
            let oldest = self.expired.remove(0);
            self.forget(oldest);
        }
    }

    fn disconnect(&mut self, client: ClientId) {
        self.end_session(client, forgotten(Aborted));
        self.drop_bulky_outcomes(client);
        self.session(client).has_expired = true;
        self.step.disconnects.push(client);
    }

    fn forget(&mut self, client: ClientId) {
        self.sessions.remove(&client);
        self.slots.retain(|call, _| call.client != client);
    }

    /// Takes away all that a client holds, and refuses its present and future requests.
    pub(super) fn end_session(&mut self, client: ClientId, mut refusal: Failure) {
        if self.has_ended(client) {
            return;
        }
        let rank = self.member_rank(client);
        let session = self.session(client);
        if let Some(cause) = &session.failure {
            refusal = refusal.after(cause).reason(Reason::Fatal);
        }
        session.role = Role::Ended(refusal.clone());
        self.fail_waiters(&refusal, |waiter| waiter.call.client == client);
        self.watchers.retain(|call, _| call.client != client);
        self.give_back(client, |_| true);
        self.release_claims(client);
        self.stop_renewing(client);
        if let Some(rank) = rank {
            self.vacate(rank);
        }
    }
}

/// The weightiest reason that a heartbeat gives for failing its sender.
fn own_failure(rank: u32, sent: &Heartbeat) -> Option<Failure> {
    let origin = Some(rank);
    if let Some((code, _)) = sent.report {
        return Some(Failure {
            cause: Cause::Root {
                origin,
                reported: true,
                lost_host: None,
            },
            ..code.into()
        });
    }
    if sent.sections.iter().any(|open| open.age >= open.limit) {
        return Some(Failure::root(DeadlineExceeded, origin));
    }
    sent.goodbye
        .is_some()
        .then(|| Failure::root(Aborted, origin))
}

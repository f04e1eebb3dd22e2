//! A reference model of the rules, which predicts each step from the inputs alone.
//!
//! It shares no code with the rules, and keeps no index, counter or timer queue. One list holds the
//! calls that wait, and an open round, a queue's poppers or the next deadline is found by searching it.

mod calls;
mod collectives;
mod counted_barriers;
mod endings;
mod joining;
mod locks;
mod preemption;
mod queues;
mod recovery;
mod relays;
mod rounds;
mod sessions;
mod store;
mod watches;

use std::collections::BTreeMap;
use std::mem::take;
use std::net::IpAddr;
use std::time::Duration;

pub use self::calls::is_read;
use self::calls::{Slot, Waiter};
use self::joining::Task;
use self::locks::Hold;
use self::preemption::Preemption;
use self::rounds::PastRounds;
use self::sessions::Session;
use self::store::Store;
use self::watches::Watcher;
use super::outcome::{Failure, Outcome, Response, Step};
use crate::protocol::link::Control;
use crate::state::{CallId, ClientId, Config, Input, Time};

type Result<T> = std::result::Result<T, Failure>;
/// A call's outcome, or `None` if it has begun to wait.
type MayWait = Result<Option<Outcome>>;

#[derive(Clone, Debug, PartialEq)]
enum Phase {
    Forming,
    Running,
    Failed(Failure),
    Finished,
}

#[derive(Clone)]
pub struct Model {
    config: Config,
    now: Time,
    /// When the last tick asked for the next. Any time past that is the coordinator's own pause.
    tick_due: Time,
    paused: Duration,

    sessions: BTreeMap<ClientId, Session>,
    last_session_id: u64,
    /// Former members that have expired, oldest first.
    expired: Vec<ClientId>,
    slots: BTreeMap<CallId, Slot>,
    /// In the order in which they began to wait.
    waiters: Vec<Waiter>,

    phase: Phase,
    generation: u64,
    stopped: Option<Failure>,
    tasks: Vec<Task>,
    coordinator_ip: Option<IpAddr>,
    shutdown_deadline: Option<Time>,
    preemption: Preemption,
    past: PastRounds,
    last_live_set: u64,
    store: Store,
    watchers: BTreeMap<CallId, Watcher>,
    holds: Vec<Hold>,
    grants: i64,
    /// When the locks are no longer held back for a predecessor's sake.
    first_grant: Option<Time>,

    /// What the present input has led to so far.
    step: Step,
    /// Who gets a notice, which says how things stand at the end of the step.
    notified: Vec<ClientId>,
}

impl Model {
    pub fn new(config: Config) -> Model {
        let first_grant = config
            .may_have_predecessor
            .then_some(config.heartbeat_timeout);
        Model {
            now: Time::ZERO,
            tick_due: Time::ZERO,
            paused: Duration::ZERO,
            sessions: BTreeMap::new(),
            last_session_id: 0,
            expired: Vec::new(),
            slots: BTreeMap::new(),
            waiters: Vec::new(),
            phase: Phase::Forming,
            generation: 0,
            stopped: None,
            tasks: Task::all(&config),
            coordinator_ip: None,
            shutdown_deadline: None,
            preemption: Preemption::default(),
            past: PastRounds::default(),
            last_live_set: 0,
            store: Store::default(),
            watchers: BTreeMap::new(),
            holds: Vec::new(),
            grants: 0,
            first_grant,
            step: Step::default(),
            notified: Vec::new(),
            config,
        }
    }

    pub fn predict(&mut self, now: Time, input: &Input) -> Step {
        self.now = now;
        match input {
            Input::Tick => self.tick(),
            Input::Attach { hello, reached_at } => {
                self.step.response = Some(match self.attach(hello, *reached_at) {
                    Ok(params) => Response::Welcome(params),
                    Err(refusal) => Response::Refusal(refusal),
                });
            }
            Input::ControlClosed { client, attempt } => self.control_closed(*client, *attempt),
            Input::ControlBroken { client, attempt } => self.control_broken(*client, *attempt),
            Input::Heartbeat {
                client,
                attempt,
                heartbeat,
            } => {
                let notice = self.heartbeat(*client, *attempt, heartbeat);
                self.step.response = Some(Response::Heartbeat(notice));
            }
            Input::Heartbeats { senders, heartbeat } => {
                let hear = |it: &Control| self.heartbeat(it.client, it.attempt, heartbeat);
                let notices = senders.iter().map(hear).collect();
                self.step.response = Some(Response::Heartbeats(notices));
            }
            Input::Requests { callers, request } => {
                for caller in callers {
                    let call = CallId::from(*caller);
                    self.step.replies.retain(|(other, _)| *other != call);
                    self.request(call, caller.sequence, request, Ok(&[]));
                }
            }
            Input::Request {
                call,
                sequence,
                request,
                payload,
            } => {
                let payload = match payload {
                    Ok(payload) => Ok(&payload.bytes[..]),
                    Err(refusal) => Err(refusal.code().into()),
                };
                self.request(*call, *sequence, request, payload);
            }
            Input::ProcessExited {
                rank,
                since_generation,
                ..
            } => {
                let cause = self.process_exited(*rank, *since_generation);
                self.step.response = Some(Response::RootCause(cause));
            }
            Input::Abort { .. } => self.abort(),
            Input::Evict { rank, .. } => {
                self.step.response = self.evict(*rank).err().map(Response::Refusal);
            }
            Input::Preempt => self.preempt(),
            Input::Refused { .. } | Input::ShowProcess { .. } => {}
            Input::ProbeMembers => {
                for member in self.members() {
                    self.probe(member);
                }
            }
            // It changes only the history, which the model does not keep.
            Input::EndBursts => {}
            Input::RelayLost {
                host,
                silence,
                controls,
            } => self.lose_relay(host, *silence, controls),
            Input::Stop => self.step.response = Some(Response::RootCause(self.stop())),
        }
        self.serve_watchers();
        for client in take(&mut self.notified) {
            self.step.notices.push((client, self.notice(client)));
        }
        take(&mut self.step).sorted()
    }

    /// The time of the latest input.
    pub fn now(&self) -> Time {
        self.now
    }

    /// When the last tick should have asked for the next.
    pub fn tick_due(&self) -> Time {
        self.tick_due
    }

    /// The real time at which something next times out, if the coordinator does not pause.
    pub fn next_deadline(&self) -> Option<Time> {
        let expiry = self.next_expiry().map(|(due, _)| due);
        let timeout = self.next_timeout().map(|(due, _)| due);
        let lapse = self.first_grant.or(self.next_lapse().map(|(due, _)| due));
        let deadlines = [expiry, timeout, lapse, self.shutdown_deadline];
        Some(deadlines.into_iter().flatten().min()? + self.paused)
    }

    /// The clock of heartbeats and timeouts, which leaves out the coordinator's own pauses.
    fn awake(&self) -> Time {
        self.now.min(self.tick_due) - self.paused
    }

    fn deadline_after(&self, timeout: Duration) -> Option<Time> {
        (timeout != Duration::MAX).then(|| self.awake() + timeout)
    }

    fn tick(&mut self) {
        self.paused += self.now.saturating_sub(self.tick_due);
        self.tick_due = self.now;

        // Timeouts fire in the order of their deadlines, and the shutdown's is last among equals.
        let now = self.awake();
        loop {
            let shutdown = self.shutdown_deadline.filter(|due| *due <= now);
            match self.next_timeout() {
                Some((due, call)) if due <= shutdown.unwrap_or(now) => self.time_out(call),
                _ if shutdown.is_some() => self.time_out_shutdown(),
                _ => break,
            }
        }
        while let Some((due, client)) = self.next_expiry()
            && due <= self.awake()
        {
            self.expire(client);
        }
        self.begin_to_grant_if_due();
        while let Some((due, client)) = self.next_lapse()
            && due <= self.awake()
        {
            self.unlock(client, |_| true);
        }

        let config = &self.config;
        let sleep = config.reconnect_grace.min(config.heartbeat_timeout) / 4;
        let latest = self.now + sleep.clamp(Duration::from_millis(5), Duration::from_millis(250));
        self.tick_due = self.next_deadline().unwrap_or(latest).min(latest);
    }
}

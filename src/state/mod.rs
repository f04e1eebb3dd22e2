//! The coordinator's rules, with no clock, thread, lock, socket or random number.
//!
//! [`State::apply`] is the one way in, and its [`Output`] the one way out. The rules themselves
//! are in eight parts, each of which keeps its fields private:
//!
//! | Part | Decides | Reads |
//! |---|---|---|
//! | `sessions` | whether a client is alive, and whether a request is new | |
//! | `membership` | who each task is, and when a generation forms, fails or finishes | `sessions` |
//! | `rounds` | barriers, collectives and live groups | `membership` |
//! | `store` | keys, queues and watches | `sessions` |
//! | `locks` | who holds each lock, and when a lost holder's is free | `sessions` |
//! | `blame` | when a task that is about to fail may go ahead | `sessions`, `membership` |
//! | `hangs` | who holds up the tasks' own collectives, and when that ends the generation | `membership` |
//! | `hosts` | which hosts run the tasks, and when the job restarts or ends | `sessions`, `membership` |
//!
//! No part changes another. This file and `requests` give each input to its part, `tick` fires their
//! deadlines, and `route` passes on what they have decided. `route_history` puts that into the `history`, and
//! gives arrivals to `stragglers`. `route_account` keeps the `ledger` of lost time. None of those decides anything.
//! `saving` serves a state directory.

mod answer;
mod blame;
mod call;
mod config;
mod deadlines;
mod describe;
mod hangs;
mod history;
mod hosts;
mod io;
mod launched;
mod ledger;
mod locks;
mod membership;
mod protection;
pub mod records;
mod requests;
mod rounds;
mod route;
mod route_account;
mod route_hangs;
mod route_history;
mod route_hosts;
mod saving;
mod sessions;
mod store;
mod stragglers;
mod tick;

use std::sync::Arc;
use std::time::Duration;

pub use self::answer::{Answer, WeakAnswer};
use self::blame::BlameOrder;
use self::call::Wait;
pub use self::call::{CallId, ClientId, Time};
pub use self::config::Config;
use self::describe::View;
use self::hangs::Hangs;
use self::history::{History, Subject};
use self::hosts::{Checkpoint, Hosts};
pub use self::io::{Event, Input, Output, Response};
use self::launched::Launched;
use self::ledger::Ledger;
use self::locks::Locks;
pub use self::membership::Phase;
use self::membership::{Context, Membership};
pub use self::protection::Protection;
use self::records::Saving;
use self::rounds::Rounds;
pub use self::sessions::forgotten;
use self::sessions::{Sessions, withdrawn};
use self::store::Store;
use self::stragglers::Stragglers;
use crate::budget::Budget;
use crate::clock::AwakeClock;
use crate::cluster::topology::Topology;
use crate::error::{Error, Reason, Result, error};
use crate::protocol::{Heartbeat, HeartbeatResponse};
use crate::status::{Counters, HistoryEntry, OpenWait, Status};

pub struct State {
    config: Arc<Config>,
    budget: Arc<Budget>,
    sessions: Sessions,
    membership: Membership,
    rounds: Rounds,
    store: Store,
    locks: Locks,
    blame: BlameOrder,
    hangs: Hangs,
    /// Only in a job whose tasks are started by hosts.
    hosts: Option<Hosts>,
    /// How far tasks have come since a notice. Hosts keep their own.
    checkpoint: Checkpoint,
    /// Leaves out the coordinator's own pauses, during which no client could have been heard.
    clock: AwakeClock,
    /// Set once the coordinator is stopping. Every new request then gets it.
    stopped: Option<Error>,
    history: History,
    /// The task that has just died, until its failure is in the history.
    latest_dead: Subject,
    ledger: Ledger,
    /// Since when the tasks had hung, until that failure is in the ledger.
    hung_since: Option<Time>,
    /// When a round last passed, or the tasks last had a notice.
    latest_sign_of_work: Time,
    /// The host of the coordinator before on the state directory, and how long neither served.
    predecessor: Option<(String, Duration)>,
    stragglers: Stragglers,
    launched: Launched,
    /// Set if changes are kept track of, for a state directory.
    saving: Option<Saving>,
    /// Those that no part keeps.
    counters: Counters,
    /// The latest generation that `counters` has had.
    counted_generation: u64,
    /// The time of the input that is being applied: as given, and by the awake clock.
    real_now: Time,
    now: Time,
    /// Its output so far.
    output: Output,
    /// The clients that have news. Their notices are written last, so that each has all of it.
    notify: Vec<ClientId>,
}

impl State {
    pub fn new(config: Config) -> State {
        let budget = Budget::new(config.limits.store_bytes);
        State::with_budget(config, budget)
    }

    pub fn with_budget(config: Config, budget: Arc<Budget>) -> State {
        let config = Arc::new(config);
        let hosts = |policy| Hosts::new(policy, &config, budget.clone());
        State {
            hosts: config.hosts.clone().map(hosts),
            sessions: Sessions::new(config.clone()),
            membership: Membership::new(config.clone()),
            rounds: Rounds::new(config.clone(), budget.clone()),
            store: Store::new(config.limits.clone(), budget.clone()),
            locks: Locks::new(config.clone(), budget.clone()),
            blame: BlameOrder::new(config.heartbeat_timeout),
            hangs: Hangs::new(config.hosts.as_ref().and_then(|it| it.hang_timeout)),
            history: History::new(config.started_at),
            latest_dead: Subject::default(),
            ledger: Ledger::default(),
            hung_since: None,
            latest_sign_of_work: Time::ZERO,
            predecessor: None,
            stragglers: Stragglers::new(config.clone()),
            launched: Launched::default(),
            config,
            budget,
            checkpoint: Checkpoint::default(),
            clock: AwakeClock::default(),
            stopped: None,
            saving: None,
            counters: Counters::default(),
            counted_generation: 1,
            real_now: Time::ZERO,
            now: Time::ZERO,
            output: Output::default(),
            notify: Vec::new(),
        }
    }

    /// Sets a key from the coordinator's own settings, before any input.
    pub fn preset(&mut self, key: &str, value: Vec<u8>) -> Result<()> {
        self.store.preset(key, value)
    }

    /// Applies one input. `now` never goes back.
    pub fn apply(&mut self, now: Time, input: Input) -> Output {
        debug_assert!(now >= self.real_now);
        let before = std::mem::replace(&mut self.real_now, now);
        self.now = self.clock.read(now);
        self.notice_pause(before);
        if let Some(hosts) = &mut self.hosts {
            hosts.compare_clocks(self.now, now);
        }
        let known_entries = self.history.last_id();
        self.output.response = self.handle(input);
        self.route();
        self.route_hosts();
        self.finish_recording(known_entries);
        self.store.flush_watches();
        self.route();
        for client in std::mem::take(&mut self.notify) {
            let notice = self.heartbeat_response(client);
            self.output.notices.push((client, notice));
        }
        if self.clock.real_time_at(self.next_deadline()) < self.clock.promised() {
            self.output.next_tick = Some(now);
        }
        #[cfg(test)]
        self.assert_invariants();
        std::mem::take(&mut self.output)
    }

    fn handle(&mut self, input: Input) -> Option<Response> {
        match input {
            Input::Tick => self.tick(),
            Input::Request {
                call,
                sequence,
                request,
                payload,
            } => {
                self.request(call, sequence, request, payload);
            }
            Input::Heartbeat {
                client,
                attempt,
                heartbeat,
            } => {
                let response = self.heartbeat(client, attempt, &heartbeat);
                return Some(Response::Heartbeat(response));
            }
            Input::Heartbeats { senders, heartbeat } => {
                self.sessions
                    .prefetch_for_heartbeats(senders.iter().map(|it| it.client));
                let mut responses = Vec::with_capacity(senders.len());
                for sender in senders {
                    responses.push(self.heartbeat(sender.client, sender.attempt, &heartbeat));
                    self.route();
                }
                return Some(Response::Heartbeats(responses));
            }
            Input::Requests { callers, request } => self.requests(callers, &request),
            Input::Attach { hello, reached_at } => {
                let session_id = match self.sessions.attach(self.now, &hello) {
                    Ok(session_id) => session_id,
                    Err(refusal) => return Some(Response::Refusal(refusal)),
                };
                if let Some(ip) = reached_at {
                    self.membership.note_reachable_at(ip);
                    if let (Some(hosts), None) = (&mut self.hosts, &hello.task) {
                        hosts.note_reachable_at(ip);
                    }
                }
                if hello.slot.is_none() {
                    if hello.resume.is_some() {
                        self.record_reconnection(hello.client);
                    }
                    // A hello that a later one has overtaken does not show that the client is back.
                    if self.sessions.is_connected(hello.client) {
                        self.store.reconnected(&self.sessions, hello.client);
                        self.locks.reconnected(&self.sessions, hello.client);
                    }
                    self.decide(|membership, context| {
                        membership.reconnected(context, hello.client)
                    });
                    self.host_connection_changed(hello.client);
                }
                return Some(Response::Welcome(self.config.session_params(session_id)));
            }
            Input::Refused { host, refusal } => self.record_refused_connection(host, &refusal),
            Input::ControlClosed { client, attempt } => {
                self.sessions.control_closed(self.now, client, attempt);
                self.membership.connection_changed(&self.sessions, client);
            }
            Input::ControlBroken { client, attempt } => {
                self.sessions.control_broken(client, attempt);
                self.membership.connection_changed(&self.sessions, client);
            }
            Input::RelayLost {
                host,
                silence,
                controls,
            } => {
                let heard = self.now.saturating_sub(silence);
                for client in self.sessions.relay_lost(heard, host, controls) {
                    self.membership.connection_changed(&self.sessions, client);
                }
            }
            Input::ProcessExited {
                rank,
                since_generation,
                how,
            } => {
                let cause = self.decide(|membership, context| {
                    membership.take_exit(context, rank, since_generation, &how)
                });
                return Some(Response::RootCause(cause));
            }
            Input::ShowProcess { rank, pid } => self.show_process(rank, pid),
            Input::Abort { message } => self.abort(&message),
            Input::Evict { rank, reason } => {
                let outcome =
                    self.decide(|membership, context| membership.evict(context, rank, &reason));
                return outcome.err().map(Response::Refusal);
            }
            Input::Preempt => {
                self.note_news();
                self.preempt();
            }
            Input::ProbeMembers => {
                for client in self.membership.members() {
                    self.probe(client);
                }
            }
            Input::EndBursts => self.history.end_all_bursts(),
            Input::Stop => return Some(Response::RootCause(self.stop())),
        }
        None
    }

    fn show_process(&mut self, rank: u32, pid: Option<u32>) {
        match pid {
            Some(pid) => {
                let task = self.view(self.now).task_status(rank);
                self.launched.note_start(self.now, rank, pid, &task);
            }
            None => self.launched.note_exit(rank),
        }
    }

    /// An operator's notice.
    fn preempt(&mut self) {
        self.decide(Membership::preempt);
        self.ask_hosts(Hosts::preempt_torch);
    }

    fn abort(&mut self, message: &str) {
        let cause = error!(Aborted, "the job was aborted: {message}").into_root(None, false);
        match &mut self.hosts {
            Some(hosts) => hosts.abort(self.now, cause, 0),
            None => self.decide(|membership, context| membership.abort(context, cause)),
        }
    }

    /// Lets the membership decide something. Its changes wait for the next `route`.
    fn decide<T>(&mut self, decide: impl FnOnce(&mut Membership, Context<'_>) -> T) -> T {
        let context = Context {
            now: self.now,

            sessions: &self.sessions,
            budget: &self.budget,
        };
        decide(&mut self.membership, context)
    }

    /// The same for the order of blame.
    fn ask_blame<T>(
        &mut self,
        ask: impl FnOnce(&mut BlameOrder, Context<'_>, &Membership) -> T,
    ) -> T {
        let context = Context {
            now: self.now,
            sessions: &self.sessions,
            budget: &self.budget,
        };
        ask(&mut self.blame, context, &self.membership)
    }

    fn heartbeat(
        &mut self,
        client: ClientId,
        attempt: u64,
        heartbeat: &Heartbeat,
    ) -> HeartbeatResponse {
        if !self.sessions.hear(self.now, client, attempt, heartbeat) {
            return self.heartbeat_response(client);
        }
        for request in &heartbeat.cancels {
            if let Some(wait) = self.sessions.cancel(client, *request) {
                let call = CallId {
                    client,
                    slot: request.slot,
                };
                self.end_wait(call, wait, withdrawn().into());
            }
        }
        self.sessions.acknowledge(client, &heartbeat.acks);
        let rank = self.membership.member_rank(&self.sessions, client);
        if let Some(rank) = rank {
            self.hangs.hear(self.now, rank, heartbeat);
            self.account_for_heartbeat(rank, heartbeat);
            if !heartbeat.spans.is_empty() {
                self.stragglers
                    .take_spans(self.now, &self.membership, rank, &heartbeat.spans);
            }
        }
        self.checkpoint.hear(heartbeat);
        if let Some(hosts) = &mut self.hosts {
            hosts.hear_task(heartbeat);
            let is_failing = heartbeat.report.is_some() || heartbeat.goodbye.is_some();
            if is_failing && rank.is_some() {
                self.blame_dying_host(None);
            }
        }
        if let Some((rank, (_, report))) = rank.zip(heartbeat.report.as_ref()) {
            self.blame_late_task(rank, report);
        }
        self.decide(|membership, context| membership.hear(context, client, heartbeat));
        self.route();
        let mut response = self.heartbeat_response(client);
        if heartbeat.takes_looks {
            response.look = self.hangs.look_for(self.now, client);
        }
        if let Some(report) = &heartbeat.locks
            && heartbeat.goodbye.is_none()
        {
            let given_up = report.given_up();
            self.locks.release_chosen(&self.sessions, client, &given_up);
            self.store.give_back(&self.sessions, client, &given_up);
            self.route();
            if self.sessions.has_lease(client) {
                response.stamp = report.stamp;
            }
        }
        if heartbeat.goodbye.is_some() {
            self.host_gone(client, None);
            self.disconnect(client);
            self.locks.release_chosen(&self.sessions, client, |_| true);
            self.sessions.forget(client);
            response.closed = Some(error!(Cancelled, "the client has said goodbye"));
        }
        response
    }

    /// Everything that a client must know, so that a lost response costs nothing.
    fn heartbeat_response(&self, client: ClientId) -> HeartbeatResponse {
        let mut response = HeartbeatResponse::default();
        let Some(session) = self.sessions.get(client) else {
            response.closed = Some(forgotten());
            return response;
        };
        response.probe = session.probes_sent();
        response.failure = session.failure().cloned();
        response.closed = self.stopped.clone();
        if self
            .membership
            .member_rank(&self.sessions, client)
            .is_some()
        {
            response.agreement = self.membership.agreement();
        }
        response
    }

    /// Answers every waiting call, and refuses all that follow. Returns the root cause.
    fn stop(&mut self) -> Error {
        let mut cause = error!(Unavailable, "the coordinator was stopped");
        // A leader stops its coordinator when its own connect times out, and the others need to
        // hear why.
        if self.membership.forming_since().is_some() {
            let missing = self.decide(|membership, context| membership.never_came(context));
            cause = error!(
                Unavailable,
                "{} while the cluster still lacked {missing}",
                cause.message()
            )
            .with_missing(missing);
        }
        let cause = cause.into_root(None, false);
        self.stopped = Some(cause.clone());
        self.history.end_all_bursts();
        for client in self.sessions.clients() {
            let error = self.sessions.with_failure_of(client, cause.clone());
            self.end_waits(client, &error.with_reason(Reason::Fatal).into(), |_| true);
            self.notify.push(client);
        }
        cause
    }

    fn view(&self, now: Time) -> View<'_> {
        View {
            config: &self.config,
            context: Context {
                now,

                sessions: &self.sessions,
                budget: &self.budget,
            },
            membership: &self.membership,
            rounds: &self.rounds,
            store: &self.store,
            locks: &self.locks,
            hosts: self.hosts.as_ref(),
        }
    }

    /// Its layout changes between the generations of a job that has hosts.
    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    pub fn phase(&self) -> &Phase {
        self.membership.phase()
    }

    pub fn generation(&self) -> u64 {
        self.membership.generation()
    }

    /// The result of this generation's device exchange.
    pub fn topology(&self) -> Option<Topology> {
        self.rounds.topology()
    }

    /// For how much longer a client could trust a lock, of this coordinator or of its predecessor, if this stopped now.
    pub fn trust_left(&self) -> Duration {
        let lease = self.config.predecessors_lease();
        match self.locks.are_held_back() {
            true => lease.saturating_sub(self.now),
            false if self.locks.is_empty() => Duration::ZERO,
            false => lease,
        }
    }

    /// Whether no task still needs this coordinator to learn how the generation ended.
    pub fn tasks_know_the_end(&self) -> bool {
        let has_hosts_to_tell = |hosts: &Hosts| hosts.has_ended() && !hosts.is_empty();
        self.membership.tasks_know_the_end(&self.sessions)
            && !self.hosts.as_ref().is_some_and(has_hosts_to_tell)
    }

    /// Whether the loss of a relay keeps someone from hearing the end, who may still come to hear it.
    pub fn end_awaits_a_relay(&self, now: Time) -> bool {
        let now = self.clock.read(now);
        let is_delayed = |client| self.sessions.is_delayed_by_relay(now, client);
        match &self.hosts {
            // Their tasks have exited by the job's end.
            Some(hosts) => hosts.has_ended() && hosts.clients().any(is_delayed),
            None => self.membership.clients_to_tell().any(is_delayed),
        }
    }

    /// What the cluster has been waiting for, for `at_least` that long, oldest first.
    pub fn waits(&self, now: Time, at_least: Duration) -> Vec<OpenWait> {
        self.view(self.clock.read(now)).waits(at_least)
    }

    /// Whether anything has been waited for that long. It costs far less than a snapshot.
    pub fn has_long_wait(&self, now: Time, at_least: Duration) -> bool {
        let awake = self.clock.read(now);
        let is_long = |(wait, since): (Wait, Time)| {
            !matches!(wait, Wait::Watch | Wait::Order) && awake.saturating_sub(since) >= at_least
        };
        self.sessions.waits().any(is_long) || !self.waits(now, at_least).is_empty()
    }

    pub fn snapshot(&self, now: Time) -> Status {
        let awake = self.clock.read(now);
        let mut status = Status {
            time: self.config.started_at + now,
            history: self.history.after(0),
            account: self.account(now),
            holder: self.is_saving().then(|| self.holder()),
            is_preempted: match &self.hosts {
                Some(hosts) => hosts.was_preempted(),
                None => *self.phase() == Phase::Finished && self.checkpoint.has_stopped_them(),
            },
            stragglers: self.stragglers.tasks(awake),
            straggling_hosts: self.stragglers.hosts(awake),
            ..self.view(awake).snapshot(self.counters)
        };
        self.launched.describe(awake, &mut status);
        self.describe_hang(awake, &mut status);
        status
    }

    /// The entries of the history whose ids are above this one.
    pub fn history_after(&self, id: u64) -> Vec<HistoryEntry> {
        self.history.after(id)
    }
}

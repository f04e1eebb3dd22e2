//! The state lock: each input is applied under it, and the output is carried out after it.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::commits::Commits;
use super::effects::Effects;
use super::fairness::{BulkGate, lock_patiently};
use super::viewers::Viewers;
use crate::budget::Payload;
use crate::error::{Result, error};
use crate::front::backend::Front;
use crate::front::capacity::Capacity;
use crate::front::connection::Connection;
use crate::front::gate::Gate;
use crate::front::link::{Directory, LinkId};
use crate::front::registry::Registry;
use crate::front::replies::ReplyRoutes;
use crate::front::throttle::Throttle;
use crate::protocol::link::{Caller, Control, Down, add_response};
use crate::protocol::{Heartbeat, HeartbeatResponse, Request};
use crate::state::{Answer, ClientId, Config, Event, Input, Output, Response, State, Time};
use crate::status::Status;

/// What the lock guards.
pub struct Core {
    pub state: State,
    pub registry: Registry,
    /// The link of each client that comes through a relay.
    pub relayed: Directory<LinkId>,
    pub routes: ReplyRoutes,
    /// How the present generation ended. A waiter keeps the cell of the generation that it asked about.
    pub outcome: Arc<OnceLock<Result<()>>>,
    /// What the hosts of the first job to end have exited with.
    pub first_exit_status: Option<u8>,
    /// The coordinator is waiting for tasks to hear the end, and wants every change announced.
    pub lingering: bool,
    pub stopped: bool,
    /// When the staleness thread must tick next.
    pub next_tick: Time,
    pub commits: Commits,
}

impl Core {
    /// Whether a reply could now tell of something that a crash would lose. Never without a state directory.
    pub fn is_ahead_of_disk(&self) -> bool {
        self.state.version() > self.commits.version
    }

    /// A slow disk must not silence the coordinator, so a heartbeat is answered, and the news follows as a notice.
    pub fn without_unsaved_news(
        &self,
        mut response: HeartbeatResponse,
        is_to_goodbye: bool,
    ) -> HeartbeatResponse {
        if self.state.news_version() > self.commits.version {
            response.agreement = Default::default();
            response.failure = None;
            // Without the failure, the end would pass for the root cause.
            response.closed.take_if(|_| !is_to_goodbye);
        }
        response
    }

    /// Refuses a hello that comes after the stop.
    pub fn check_running(&self) -> Result<()> {
        match self.stopped {
            true => Err(error!(Unavailable, "the coordinator is stopping")),
            false => Ok(()),
        }
    }

    /// Tells the link that has carried a client, if one has, to end the client's connections.
    pub fn dismiss(&self, client: ClientId, link: Option<LinkId>, effects: &mut Effects) {
        if let Some(link) = link.and_then(|id| self.registry.link(id)) {
            effects.for_link(link).push(Down::Dismiss { client });
        }
    }

    /// What a request gets in place of being applied, while the disk is full or failing.
    pub fn refusal_by_disk(&self, caller: Caller, request: &Request) -> Option<Answer> {
        let refusal = self.commits.refusal.as_ref()?;
        let is_new = self.state.is_new_request(caller.into(), caller.sequence);
        (request.adds_to_store() && is_new).then(|| refusal.clone().into())
    }
}

/// What every thread of a coordinator shares.
pub struct Shared {
    pub core: Mutex<Core>,
    /// Wakes the staleness thread.
    pub tick_sooner: Condvar,
    /// Wakes those who wait for a generation to end.
    pub news: Condvar,
    /// Wakes the thread that writes to the state directory, and those who wait for it.
    pub commit_wanted: Condvar,
    pub committed: Condvar,
    pub started: Instant,
    pub config: Config,
    /// Whether the coordinator has a state directory.
    pub is_saved: bool,
    /// The id of the last entry of the history that an earlier coordinator made, or 0.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    pub last_inherited_entry: u64,
    pub front: Front,
    pub capacity: Capacity,
    pub viewers: Viewers,
    pub bulk_gate: BulkGate,
    /// The next commit fails with it, and waits while it is locked.
    #[cfg(test)]
    pub disk_fault: Mutex<Option<crate::Error>>,
}

impl Shared {
    pub fn new(
        state: State,
        config: Config,
        gate: Gate,
        capacity: Capacity,
        handshake_timeout: Duration,
    ) -> Shared {
        let registry = Registry::new(capacity.tasks(), capacity.shared());
        let last_inherited_entry = state.last_restored_entry();
        Shared {
            is_saved: state.is_saving(),
            last_inherited_entry,
            front: Front {
                gate,
                handshake_timeout,
                handshake_bytes: config.limits.handshake_bytes as usize,
                budget: state.budget().clone(),
                lists: Default::default(),
                log: Throttle::default(),
            },
            core: Mutex::new(Core {
                state,
                registry,
                relayed: Directory::default(),
                routes: ReplyRoutes::default(),
                outcome: Arc::default(),
                first_exit_status: None,
                lingering: false,
                stopped: false,
                next_tick: Time::ZERO,
                commits: Commits::after(last_inherited_entry),
            }),
            tick_sooner: Condvar::new(),
            news: Condvar::new(),
            commit_wanted: Condvar::new(),
            committed: Condvar::new(),
            started: Instant::now(),
            config,
            capacity,
            viewers: Viewers::default(),
            bulk_gate: BulkGate::default(),
            #[cfg(test)]
            disk_fault: Mutex::default(),
        }
    }

    /// Gives the rules one input, carries out their output, and returns their response.
    pub fn apply(&self, input: Input) -> Option<Response> {
        let mut core = self.core.lock();
        let output = self.step(&mut core, input);
        self.carry_out(core, output)
    }

    /// Takes the lock for a client, which `keep_alive` tells now and then that it must wait.
    pub fn lock_for_client(&self, keep_alive: impl Fn()) -> MutexGuard<'_, Core> {
        let timeout = self.config.heartbeat_timeout;
        lock_patiently(&self.core, timeout, || {
            keep_alive();
            self.bulk_gate.keep_running_request_alive(timeout);
        })
    }

    /// The first half of [`Shared::apply`], for a caller with more to do under the lock.
    pub fn step(&self, core: &mut Core, input: Input) -> Output {
        // The time is read under the lock, so that the rules never see it go back.
        core.state.apply(self.started.elapsed(), input)
    }

    /// The second half: it releases the lock, and does what the output says, in the order it says.
    /// With a state directory, that waits until the disk has what it could tell of.
    pub fn carry_out(&self, mut core: MutexGuard<'_, Core>, output: Output) -> Option<Response> {
        let mut effects = Effects::default();
        let response = self.address(&mut core, output, &mut effects);
        self.release(core, effects);
        response
    }

    /// Finds the connection for each part of an output, before another input can change that.
    pub fn address(
        &self,
        core: &mut Core,
        output: Output,
        effects: &mut Effects,
    ) -> Option<Response> {
        core.routes.address(output.replies, &mut effects.replies);
        for (client, notice) in output.notices {
            if let Some(connection) = core.registry.get((client, None)) {
                effects.notices.push((connection.clone(), notice));
            } else if let Some(link) = core
                .relayed
                .peer_of(client)
                .and_then(|id| core.registry.link(id))
            {
                add_response(effects.for_link(link), client, notice);
            }
        }
        for client in output.disconnects {
            effects.close(core.registry.remove_client(client));
            let link = core.relayed.remove(client);
            core.dismiss(client, link, effects);
        }
        if let Some(next_tick) = output.next_tick {
            core.next_tick = next_tick;
            self.tick_sooner.notify_one();
        }
        if (output.events.iter()).any(|event| matches!(event, Event::JobEnded(_))) {
            effects.exit_status = core.state.hosts_exit_status();
        }
        effects.events.extend(output.events);
        output.response
    }

    /// Releases the lock, and performs the effects of the inputs that were applied under it.
    pub fn release(&self, mut core: MutexGuard<'_, Core>, effects: Effects) {
        if core.is_ahead_of_disk() {
            if !effects.is_empty() {
                let version = core.state.version();
                core.commits.held.push_back((version, effects));
            }
            drop(core);
            self.commit_wanted.notify_one();
        } else {
            self.announce(&mut core, &effects);
            drop(core);
            effects.perform(&self.config);
        }
    }

    /// Applies a heartbeat, and returns its response.
    pub fn hear(
        &self,
        core: &mut Core,
        Control { client, attempt }: Control,
        heartbeat: Heartbeat,
        effects: &mut Effects,
    ) -> HeartbeatResponse {
        let is_goodbye = heartbeat.goodbye.is_some();
        let input = Input::Heartbeat {
            client,
            attempt,
            heartbeat,
        };
        let output = self.step(core, input);
        let Some(Response::Heartbeat(response)) = self.address(core, output, effects) else {
            unreachable!("the rules answer every heartbeat");
        };
        core.without_unsaved_news(response, is_goodbye)
    }

    pub fn ask(
        &self,
        core: &mut Core,
        caller: Caller,
        request: Request,
        payload: Result<Payload>,
    ) -> Output {
        let input = Input::Request {
            call: caller.into(),
            sequence: caller.sequence,
            request,
            payload,
        };
        self.step(core, input)
    }

    /// The answer to a request that is no business of the rules.
    pub fn answer_without_rules(&self, request: &Request) -> Option<Answer> {
        let text = match request {
            Request::Status { json: true } => self.snapshot().to_json() + "\n",
            Request::Status { json: false } => format!("{}\n", self.snapshot()),
            Request::Sentinel => {
                let fault = "a sentinel needs the spare slot and attempt 0";
                return Some(error!(InvalidArgument, "{fault}").into());
            }
            _ => return None,
        };
        let text = Payload::new(text.into_bytes(), &self.front.budget);
        Some(Answer::value(text.keep_anyway()))
    }

    /// Tells those who wait for a generation to end.
    pub fn announce(&self, core: &mut Core, effects: &Effects) {
        core.first_exit_status = core.first_exit_status.or(effects.exit_status);
        let events = &effects.events;
        for event in events {
            match event {
                // Hosts decide whether another generation follows.
                Event::Ended(_) if self.config.hosts.is_some() => {}
                Event::Ended(outcome) | Event::JobEnded(outcome) => {
                    core.outcome.get_or_init(|| outcome.clone());
                }
                Event::Formed { .. } if core.outcome.get().is_some() => {
                    core.outcome = Arc::default();
                }
                _ => {}
            }
        }
        if core.lingering || !events.is_empty() {
            self.news.notify_all();
        }
    }

    pub fn snapshot(&self) -> Status {
        let core = self.core.lock();
        if let Some(status) = &core.commits.last_status {
            return status.clone();
        }
        let mut status = core.state.snapshot(self.started.elapsed());
        status.connections = core.registry.len();
        if let Some(holder) = &mut status.holder {
            holder.has_standby = core.commits.has_standby;
        }
        status
    }

    /// Answers every waiter and retires every connection, which it returns.
    pub fn stop(&self) -> Vec<Arc<Connection>> {
        let mut core = self.core.lock();
        let output = self.step(&mut core, Input::Stop);
        if let Some(Response::RootCause(cause)) = &output.response {
            core.outcome.get_or_init(|| Err(cause.clone()));
        }
        core.stopped = true;
        let connections = core.registry.connections();
        self.carry_out(core, output);
        self.tick_sooner.notify_one();
        self.news.notify_all();
        if self.is_saved {
            self.await_last_commit();
        }
        for connection in &connections {
            if connection.mailbox.is_expecting() && self.is_saved {
                // Its answer never reached the disk.
                connection.cut();
            }
            connection.retire();
        }
        connections
    }

    /// Saves the state and cuts every connection. It tells nobody, so that all wait for the next coordinator.
    pub fn suspend(&self) -> Vec<Arc<Connection>> {
        let mut core = self.core.lock();
        (core.stopped, core.commits.is_suspended) = (true, true);
        drop(core);
        self.tick_sooner.notify_one();
        self.await_last_commit();
        let core = self.core.lock();
        core.outcome
            .get_or_init(|| Err(error!(Unavailable, "the coordinator was stopped")));
        let connections = core.registry.connections();
        drop(core);
        self.news.notify_all();
        for connection in &connections {
            connection.cut();
        }
        connections
    }
}

//! Passing on what the hosts' part has decided, in a job that has hosts.

use std::sync::Arc;

use super::State;
use super::call::ClientId;
use super::config::Config;
use super::history::Subject;
use super::hosts::{Context, Decision, Hosts, takes_no_hosts};
use super::io::Event;
use super::ledger::Stage;
use super::membership::{Membership, Phase};
use crate::cluster::layout::Layout;
use crate::error::{Result, error};
use crate::status::HistoryKind;

impl State {
    /// Lets the hosts' part decide something. Its decisions wait for the next `route_hosts`.
    pub(super) fn ask_hosts<T>(
        &mut self,
        decide: impl FnOnce(&mut Hosts, Context<'_>) -> T,
    ) -> Option<T> {
        let context = Context {
            now: self.now,
            sessions: &self.sessions,
            membership: &self.membership,
        };
        Some(decide(self.hosts.as_mut()?, context))
    }

    /// The same for a request, which a coordinator without hosts refuses.
    pub(super) fn serve_host<T>(
        &mut self,
        decide: impl FnOnce(&mut Hosts, Context<'_>) -> Result<T>,
    ) -> Result<T> {
        self.ask_hosts(decide)
            .unwrap_or_else(|| Err(takes_no_hosts()))
    }

    /// Goes on until nothing is left to decide, since a failure leads to a stop, and that to a start.
    ///
    /// What has been decided is carried out before each review, which must see its effects.
    pub(super) fn route_hosts(&mut self) {
        while let Some(hosts) = &mut self.hosts {
            let mut decisions = hosts.take_decisions();
            if decisions.is_empty() {
                self.ask_hosts(Hosts::review);
                decisions = self
                    .ask_hosts(|hosts, _| hosts.take_decisions())
                    .unwrap_or_default();
            }
            let is_done = decisions.is_empty();
            for decision in decisions {
                self.carry_out(decision);
                self.route();
            }
            if is_done {
                return self.route();
            }
        }
    }

    fn carry_out(&mut self, decision: Decision) {
        if !matches!(decision, Decision::ShowProcess { .. }) {
            self.note_news();
        }
        match decision {
            Decision::Open {
                generation,
                layout,
                is_placed_as_before,
            } => {
                self.resize(generation, layout, is_placed_as_before);
                self.account_for_start(Stage::Starting, generation);
                self.count_restart(generation);
            }
            Decision::Notice => self.decide(Membership::preempt),
            Decision::Fail { cause, rank } => {
                if let Some(rank) = rank {
                    self.blame_late_task(rank, cause.message());
                }
                self.decide(|membership, context| membership.fail(context, cause, rank));
            }
            Decision::Lose { rank, cause } => {
                self.decide(|membership, context| membership.lose(context, rank, cause));
            }
            Decision::Leave { rank } => {
                self.decide(|membership, context| membership.let_leave(context, rank));
            }
            Decision::ShowProcess { rank, pid } => self.show_process(rank, pid),
            Decision::Probe(client) => self.probe(client),
            Decision::Close(failure) => {
                self.account_for_stop(failure);
                let ended = error!(Aborted, "the generation's processes have ended");
                self.rounds.interrupt(|_| ended.clone().into());
                self.route();
                self.forget_tasks();
                self.membership.conclude();
            }
            Decision::End {
                outcome,
                has_finished,
                words,
            } => {
                self.account_for_end();
                let kind = match has_finished {
                    true => HistoryKind::Finished,
                    false => HistoryKind::Host,
                };
                // The history of a job on one host ends with the root cause.
                if outcome.is_ok() || !self.hosts.as_ref().is_some_and(Hosts::is_standalone) {
                    self.record(kind, Subject::default(), words);
                }
                self.output.events.push(Event::JobEnded(outcome));
            }
            Decision::NoteCutShort(cause) => self.record_failure(HistoryKind::Failed, &cause),
            Decision::Note { host, message } => {
                let host = host.map(|name| name.to_string());
                self.output.events.push(Event::Hosts(message.clone()));
                self.record(HistoryKind::Host, Subject { task: None, host }, message);
            }
        }
    }

    /// Call it before the membership hears of a task's failure, so that a lost host gets the blame.
    /// `silent` is the rank of a task whose session has expired.
    pub(super) fn blame_dying_host(&mut self, silent: Option<u32>) {
        if *self.membership.phase() == Phase::Running
            && self.ask_hosts(|hosts, context| hosts.blame_dying_host(context, silent))
                == Some(true)
        {
            self.route_hosts();
        }
    }

    /// A client's session is ending. `how` follows a host's name, and is `None` after a goodbye.
    pub(super) fn host_gone(&mut self, client: ClientId, how: Option<String>) {
        if self
            .hosts
            .as_ref()
            .is_some_and(|hosts| hosts.is_host(client))
        {
            self.disconnect(client);
            self.ask_hosts(|hosts, context| hosts.client_gone(context, client, how));
            self.route_hosts();
        }
    }

    /// A host's connection has ended, or has been replaced.
    pub(super) fn host_connection_changed(&mut self, client: ClientId) {
        if let Some(hosts) = self.hosts.as_mut().filter(|hosts| hosts.is_host(client)) {
            hosts.look_again();
        }
    }

    /// No session may keep a rank while the ranks change.
    fn forget_tasks(&mut self) {
        for client in self.sessions.clients() {
            if self
                .sessions
                .get(client)
                .is_some_and(|it| it.rank().is_some())
            {
                self.disconnect(client);
                self.notify.push(client);
                self.sessions.forget(client);
            }
        }
    }

    fn resize(&mut self, generation: u64, layout: Layout, is_placed_as_before: bool) {
        self.forget_tasks();
        self.launched = Default::default();
        self.hangs.forget_ranks();
        let config = Arc::new(Config {
            layout,
            ..Config::clone(&self.config)
        });
        self.sessions.reconfigure(config.clone());
        self.membership.prepare(config.clone(), generation);
        self.rounds.reconfigure(config.clone());
        self.locks.reconfigure(config.clone());
        self.stragglers
            .reconfigure(config.clone(), is_placed_as_before);
        self.history.enter_generation(generation);
        self.config = config;
    }
}

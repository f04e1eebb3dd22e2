//! Passing on what one part has decided: to the other parts, and to the output.

use super::State;
use super::answer::Answer;
use super::call::{CallId, ClientId, Wait, cancelled_by_shutdown};
use super::hosts::Hosts;
use super::io::Event;
use super::membership::Change;
use super::rounds::Departure;
use super::sessions::forgotten;
use crate::error::{Error, Reason, error};

impl State {
    /// Passes on everything that the parts have decided. Nothing here makes the membership decide
    /// more, so one pass is enough.
    pub(super) fn route(&mut self) {
        self.reply_to_completed();
        let changes = self.membership.take_changes();
        if changes.is_empty() {
            return;
        }
        self.note_news();
        for change in changes {
            self.route_change(change);
            // A later change could otherwise end a wait whose outcome is already decided.
            self.reply_to_completed();
        }
        // Those who ask for the live group may have waited only for a task that is gone now.
        self.rounds.try_to_form_live_group(&self.membership);
        self.reply_to_completed();
    }

    fn route_change(&mut self, change: Change) {
        self.record_change(&change);
        self.account_for_change(&change);
        match change {
            Change::JoinEnded { call, answer } => self.reply(call, answer),
            Change::ShutdownEnded { client, answer } => {
                self.end_waits(client, &answer, |wait| wait == Wait::Shutdown);
            }
            Change::Challenged { client } => self.probe(client),
            Change::Task(status) => self.store.publish_task(&status),
            Change::ShuttingDown { rank, client, name } => {
                let answer = cancelled_by_shutdown().into();
                self.end_waits(client, &answer, |wait| wait != Wait::Shutdown);
                self.store.release_claims(client);
                self.blame.remove(self.now, client);
                self.rounds
                    .task_done(&self.membership, rank, &name, Departure::ShuttingDown);
            }
            Change::HandedOver { rank, client, name } => {
                self.end_waits(client, &cancelled_by_shutdown().into(), |_| true);
                self.end_session(
                    client,
                    error!(Aborted, "this process has handed its task over"),
                );
                let broken = error!(Internal, "{name} has left the live group, to be replaced");
                self.rounds
                    .break_live_groups(&self.membership, rank, &broken);
            }
            Change::Left { rank, client, name } => {
                self.end_waits(client, &cancelled_by_shutdown().into(), |_| true);
                self.end_session(client, error!(Aborted, "this process has left the cluster"));
                self.rounds
                    .task_done(&self.membership, rank, &name, Departure::Left);
            }
            Change::Lost {
                rank,
                client,
                cause,
            } => {
                let broken =
                    error!(Internal, "a member of the live group has failed").caused_by(&cause);
                self.rounds
                    .break_live_groups(&self.membership, rank, &broken);
                self.reply_to_completed();
                self.sessions.fail(client, &cause);
                self.notify.push(client);
                self.end_session(client, error!(Aborted, "this process was declared dead"));
                self.ask_hosts(|hosts, context| hosts.take_loss(context, rank, &cause));
                self.output.events.push(Event::Lost(cause));
            }
            Change::Replaced { rank } => {
                self.rounds.task_replaced(rank);
                self.hangs.forget_task(rank);
                self.ask_hosts(|hosts, context| hosts.take_replacement(context, rank));
                let task = self.config.layout.task(rank);
                self.blame.forget_ended();
                self.output.events.push(Event::Replaced { rank, task });
            }
            Change::Dismissed { client, refusal } => self.end_session(client, refusal),
            Change::JoinedLate { .. } | Change::ExitedUnformed { .. } => {}
            Change::Formed { generation, .. } => {
                self.rounds.begin_generation();
                self.hangs.begin_generation();
                self.blame.forget_ended();
                self.store.begin_generation(generation);
                self.ask_hosts(Hosts::take_formation);
                self.output.events.push(Event::Formed { generation });
            }
            Change::Failed { cause, members } => {
                self.interrupt(&members, &cause);
                self.end_generation(&members);
                self.ask_hosts(|hosts, context| hosts.take_failure(context.now, &cause));
                self.output.events.push(Event::Ended(Err(cause)));
            }
            Change::Finished => {
                self.end_generation(&[]);
                self.ask_hosts(|hosts, _| hosts.look_again());
                self.output.events.push(Event::Ended(Ok(())));
            }
            Change::Notice { members } => {
                self.notify.extend(members);
                self.ask_hosts(|hosts, _| hosts.take_notice());
            }
            Change::SyncPoint { step, members } => {
                self.notify.extend(members);
                self.checkpoint.settle(step);
                self.ask_hosts(|hosts, _| hosts.take_sync_point(step));
                self.output.events.push(Event::SyncPoint { step });
            }
        }
    }

    /// Tells the members of a failed cluster, and ends their waits, which no peer will complete.
    /// Their watches go on, so that they can still see who failed.
    fn interrupt(&mut self, members: &[ClientId], cause: &Error) {
        let interrupted = |what: &str| {
            let error = error!(Internal, "{what} was interrupted").caused_by(cause);
            Answer::from(error.with_reason(Reason::Fatal))
        };
        self.rounds.interrupt(interrupted);
        self.reply_to_completed();
        for &client in members {
            self.sessions.fail(client, cause);
            self.locks.let_lapse(&self.sessions, client);
            self.notify.push(client);
            for waiting in self.sessions.waiting_calls(client) {
                if let Some(what) = self.view(self.now).describe_wait(&waiting) {
                    let answer = interrupted(&format!("the wait {what}"));
                    self.end_wait(waiting.call, waiting.wait, answer);
                }
            }
        }
    }

    /// Tells the store which clients may yet join the next generation. `members` is in order.
    fn end_generation(&mut self, members: &[ClientId]) {
        self.store.end_generation(|client| {
            let is_served = self
                .sessions
                .get(client)
                .is_some_and(|session| session.refusal().is_none());
            is_served && members.binary_search(&client).is_err()
        });
    }

    fn reply_to_completed(&mut self) {
        for (call, answer) in self.rounds.take_completed() {
            self.reply(call, answer);
        }
        for (call, answer) in self.locks.take_completed() {
            self.reply(call, answer);
        }
        for (call, answer) in self.blame.take_completed() {
            self.reply(call, answer);
        }
        for (call, answer) in self.store.take_completed() {
            self.reply(call, answer);
        }
        if let Some(hosts) = &mut self.hosts {
            for (call, answer) in hosts.take_completed() {
                self.reply(call, answer);
            }
        }
    }

    /// Answers a call that waited. The answer is kept first, so a resend always finds it.
    fn reply(&mut self, call: CallId, answer: Answer) {
        self.record_answer(call, &answer);
        self.sessions.keep(call, answer.clone());
        self.output.replies.push((call, answer));
    }

    /// Takes a call out of the part that it waits in.
    pub(super) fn withdraw(&mut self, call: CallId, wait: Wait) {
        match wait {
            Wait::Join => {
                if let Some(rank) = self
                    .sessions
                    .get(call.client)
                    .and_then(|session| session.rank())
                {
                    self.membership.withdraw_join(call, rank);
                }
            }
            // A task that has begun to shut down does not go back to work.
            Wait::Shutdown => {}
            Wait::Round => self.rounds.withdraw(call),
            Wait::Store | Wait::Watch => self.store.withdraw(call),
            Wait::Lock => self.locks.withdraw(call),
            Wait::Blame => self.blame.withdraw(call),
            Wait::Order => _ = self.ask_hosts(|hosts, _| hosts.withdraw(call)),
        }
    }

    /// Ends a wait with an answer that does not come from its own part.
    pub(super) fn end_wait(&mut self, call: CallId, wait: Wait, answer: Answer) {
        self.withdraw(call, wait);
        self.reply(call, answer);
    }

    /// Gives one answer to those of a client's waiting calls that `chosen` picks.
    pub(super) fn end_waits(
        &mut self,
        client: ClientId,
        answer: &Answer,
        chosen: impl Fn(Wait) -> bool,
    ) {
        for waiting in self.sessions.waiting_calls(client) {
            if chosen(waiting.wait) {
                self.end_wait(waiting.call, waiting.wait, answer.clone());
            }
        }
    }

    /// Refuses a client's present and future requests, and ends all that it holds.
    fn end_session(&mut self, client: ClientId, refusal: Error) {
        if let Some(refusal) = self.sessions.end(client, refusal) {
            self.end_waits(client, &refusal.into(), |_| true);
            self.store.release(&self.sessions, client);
            self.blame.remove(self.now, client);
            self.locks.let_lapse(&self.sessions, client);
        }
    }

    /// Ends the session and the membership of a client that will not be heard from again.
    pub(super) fn disconnect(&mut self, client: ClientId) {
        self.end_session(client, forgotten());
        if let Some(rank) = self.membership.member_rank(&self.sessions, client) {
            self.decide(|membership, context| membership.release(context, rank));
        }
        self.route();
        self.output.disconnects.push(client);
    }

    pub(super) fn probe(&mut self, client: ClientId) {
        self.sessions.probe(client);
        self.notify.push(client);
    }
}

#[cfg(test)]
impl State {
    pub fn sessions(&self) -> &super::Sessions {
        &self.sessions
    }

    pub fn hosts(&self) -> Option<&Hosts> {
        self.hosts.as_ref()
    }

    /// Checks each part, and that they agree. It looks at everything, so only tests run it.
    pub fn assert_invariants(&self) {
        self.sessions.assert_invariants();
        self.membership.assert_invariants(&self.sessions);
        self.rounds.assert_invariants(&self.membership);
        self.store.assert_invariants(&self.sessions);
        self.locks.assert_invariants(&self.sessions);
        if let Some(hosts) = &self.hosts {
            hosts.assert_invariants(&self.sessions);
        }
        // Every call that waits is held by exactly one part, which will answer it.
        let held = self.membership.candidate_count()
            + self.rounds.waiting_count()
            + self.store.waiting_count()
            + self.locks.waiting_count()
            + self.blame.waiting_count()
            + self.hosts.as_ref().map_or(0, |hosts| hosts.waiting_count());
        assert_eq!(
            held,
            self.sessions
                .count_waiting_calls(|wait| wait != Wait::Shutdown)
        );
    }

    /// The kinds of thing that are still held for some client.
    pub fn leftovers(&self) -> Vec<&'static str> {
        let kinds = [
            (
                "a waiting call",
                self.sessions.count_waiting_calls(|_| true) > 0,
            ),
            ("a timer", self.next_timeout() != super::Time::MAX),
            ("a watcher", self.store.watch_count() > 0),
            ("a claim", self.store.has_claims()),
            ("a reserved item", self.store.has_reserved_items()),
            ("a lock", !self.locks.is_empty()),
            ("a place in the order of blame", !self.blame.is_empty()),
        ];
        kinds
            .into_iter()
            .filter(|(_, is_held)| *is_held)
            .map(|(kind, _)| kind)
            .collect()
    }
}

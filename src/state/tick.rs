//! Ticks: firing the parts' deadlines in order, and saying when the next one is.

use std::time::Duration;

use super::State;
use super::blame::BlameOrder;
use super::call::{ClientId, Time};
use super::hosts::Hosts;
use super::membership::Membership;
use super::sessions::Session;

impl State {
    pub(super) fn tick(&mut self) {
        self.clock.promise(self.real_now, Duration::ZERO);
        self.history.end_due_bursts(self.real_now);
        (self.sessions).review_expiries(self.now + self.config.tick_interval());
        while self.fire_earliest_deadline() {
            self.route();
        }
        while let Some(client) = self.sessions.pop_expired(self.now) {
            let was_closed = self.sessions.get(client).is_some_and(Session::is_closed);
            self.give_up_on(client, was_closed);
        }
        self.locks.release_lapsed(self.now, &self.sessions);
        self.review_hangs();
        self.stamp();
        if let Some(hosts) = &mut self.hosts {
            hosts.note_states(self.now, self.config.started_at + self.real_now);
        }
        self.route_hosts();
        self.ask_blame(BlameOrder::review);
        let until_deadline = self.next_deadline().saturating_sub(self.now);
        self.clock.promise(
            self.real_now,
            until_deadline.min(self.config.tick_interval()),
        );
        self.output.next_tick = Some(self.clock.promised());
    }

    /// When the next wait times out.
    pub(super) fn next_timeout(&self) -> Time {
        let calls = self
            .store
            .next_deadline()
            .min(self.locks.next_deadline())
            .min(self.membership.next_join_deadline());
        calls
            .min(self.rounds.next_deadline())
            .min(self.membership.shutdown_deadline())
    }

    /// When the next wait times out, or the next session or lease expires.
    pub fn next_deadline(&self) -> Time {
        self.next_timeout()
            .min(self.sessions.next_expiry())
            .min(self.locks.next_lapse())
            .min(self.blame.next_deadline())
            .min(self.hosts.as_ref().map_or(Time::MAX, Hosts::next_deadline))
    }

    /// Deadlines fire in their own order, so that a late tick decides what a punctual one would.
    fn fire_earliest_deadline(&mut self) -> bool {
        let due = self.next_timeout();
        if due > self.now {
            return false;
        }
        if due == self.store.next_deadline() {
            self.store.time_out(&self.sessions);
        } else if due == self.locks.next_deadline() {
            self.locks.time_out();
        } else if due == self.membership.next_join_deadline() {
            self.decide(Membership::time_out_join);
        } else if due == self.rounds.next_deadline() {
            if let Some(overdue) = self.rounds.pop_overdue(&self.membership) {
                let whereabouts = self.view(self.now).whereabouts(&overdue.progress.missing);
                let (missing, since) = (
                    overdue.progress.missing.first().copied(),
                    overdue.progress.since,
                );
                let error = self
                    .rounds
                    .time_out(&self.membership, overdue, &whereabouts);
                self.hangs.note_overdue(missing, &error, since);
                self.record_timeout(&error);
            }
        } else {
            let missing = self.membership.not_shutting_down();
            let whereabouts = self.view(self.now).whereabouts(&missing);
            self.decide(|membership, context| membership.time_out_shutdown(context, &whereabouts));
        }
        true
    }

    /// Gives up on a client that has been silent or closed for too long.
    pub(super) fn give_up_on(&mut self, client: ClientId, was_closed: bool) {
        let rank = self.membership.member_rank(&self.sessions, client);
        let had_ended = self
            .sessions
            .get(client)
            .is_some_and(|session| session.refusal().is_some());
        if self.hosts.is_some() {
            let silence = self.config.heartbeat_timeout;
            let how = match was_closed {
                true => "closed its connection; its `run` has probably died".to_owned(),
                false => self.sessions.describe_silence(client, silence),
            };
            self.host_gone(client, Some(how));
        }
        if let Some(rank) = rank {
            self.blame_dying_host(Some(rank));
            self.decide(|membership, context| membership.declare_dead(context, rank, was_closed));
            self.route();
        }
        self.disconnect(client);
        self.notify.push(client);
        // Any other client has no failure to be told of, and can simply start again.
        if rank.is_some() || had_ended {
            self.sessions.remember(client);
        } else {
            self.sessions.forget(client);
        }
    }
}

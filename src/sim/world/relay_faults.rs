//! In a run with relays: where they stand, what befalls them, and what must hold all the same.

use rand::RngExt;

use super::links::Frame;
use super::relays::Relay;
use super::{Event, World};
use crate::error::Code;
use crate::front::link::LinkId;
use crate::protocol::link::Down;
use crate::sim::outcome::{self, Cause, Step};
use crate::sim::workload::{one_in, pick};
use crate::sim::{HEARTBEAT_TIMEOUT, Promise, Random, ensure};
use crate::state::{ClientId, Time};

/// In milliseconds. The rest of the heartbeat timeout is for the last ping, and for dialling at each level.
const HARMLESS_ABSENCE: u64 = 1100;

/// The state of a run in which only relays have faults, one at a time. So the cause of each death is known.
#[derive(Default)]
pub struct Gentle {
    /// By then, everyone is back from the last fault.
    recovered_at: Time,
    /// The last fault was that a relay was killed for a harmless while.
    has_restarted: bool,
    lost_host: Option<&'static str>,
}

pub fn random_relays(random: &mut Random) -> Vec<Relay> {
    let shapes: [&[_]; 4] = [
        &[("h0", None)],
        &[("h0", None), ("h1", None)],
        &[("rack", None), ("h1", Some(0))],
        &[("rack", None), ("h1", Some(0)), ("h2", Some(0))],
    ];
    let shape = pick(random, &shapes).iter();
    (shape.map(|(host, upstream)| Relay::new(host, *upstream))).collect()
}

impl World<'_> {
    /// From a relay up to the coordinator.
    pub(super) fn path(&self, from: Option<usize>) -> impl Iterator<Item = usize> {
        std::iter::successors(from, |relay| self.relays[*relay].upstream)
    }

    fn is_cut_off_for_good(&self, relay: Option<usize>) -> bool {
        let mut path = self.path(relay);
        path.any(|relay| self.relays[relay].next_dial == Time::MAX)
    }

    /// Where a new process connects. Some go straight to the coordinator.
    pub(super) fn choose_relay(&mut self) -> Option<usize> {
        if self.relays.is_empty() || one_in(&mut self.random, 6) {
            return None;
        }
        let relay = Some(self.random.random_range(0..self.relays.len()));
        relay.filter(|_| !self.is_cut_off_for_good(relay))
    }

    pub(super) fn inject_relay_fault(&mut self) {
        let is_time = match &self.gentle {
            Some(gentle) => self.now >= gentle.recovered_at && gentle.lost_host.is_none(),
            None => !self.relays.is_empty() && one_in(&mut self.random, 4),
        };
        if !is_time {
            return;
        }
        let relay = self.random.random_range(0..self.relays.len());
        let Some(link) = self.relays[relay].link else {
            return;
        };
        let is_silent = self.random.random();
        let choice = self.random.random_range(0..12);
        match choice {
            0..2 => {
                self.post_down(link, Frame::Close);
                self.post_up(link, Frame::Close);
            }
            2..4 => self.link(link).is_silent = true,
            // Only the relay sees the cut.
            4..6 => {
                self.link(link).is_silent = true;
                self.drop_uplink(relay);
            }
            6 if self.relays[relay].serving.is_some() => self.post_down(link, Down::Busy),
            6..10 => {
                let longest = self.gentle.as_ref().map_or(2600, |_| HARMLESS_ABSENCE);
                let back_at = self.after(longest / 8..longest);
                self.kill(relay, is_silent, back_at);
            }
            _ => {
                self.kill(relay, is_silent, Time::MAX);
                self.schedule(self.now + HEARTBEAT_TIMEOUT * 3 / 2, Event::GiveUp(relay));
            }
        }
        self.tend(relay);
        if let Some(gentle) = &mut self.gentle {
            *gentle = Gentle {
                recovered_at: self.now + HEARTBEAT_TIMEOUT,
                has_restarted: (7..10).contains(&choice),
                lost_host: (choice >= 10).then_some(self.relays[relay].host),
            };
        }
    }

    fn kill(&mut self, relay: usize, is_silent: bool, back_at: Time) {
        let mut links = self.links_into(Some(relay));
        links.extend(self.relays[relay].link);
        for link in links {
            self.link(link).is_silent |= is_silent;
        }
        self.drop_uplink(relay);
        self.relays[relay].next_dial = back_at;
    }

    /// The clients of a relay that stays away exit.
    pub(super) fn give_up_on(&mut self, relay: usize) {
        let mut clients = Vec::from_iter(self.processes.keys().copied());
        clients.retain(|id| self.path(self.peers[id].relay).any(|it| it == relay));
        for id in clients {
            self.processes.get_mut(&id).unwrap().crash(true);
            self.flush(id);
        }
    }

    /// The coordinator has crashed. Its relays may or may not be told by its kernel.
    pub(super) fn lose_all_links(&mut self) {
        self.relayed.directory = Default::default();
        for link in self.links_into(None) {
            self.link(link).is_silent |= one_in(&mut self.random, 4);
            self.close_upper_end(link);
        }
    }

    /// Only a relay that stays away fails anyone, and the root cause then names its host.
    pub(super) fn check_gentle_step(&mut self, step: &Step) {
        let Some(gentle) = &self.gentle else { return };
        let is_staying = |id: &ClientId| self.processes.get(id).is_some_and(|it| !it.is_going());
        for client in step.disconnects.iter().filter(|id| is_staying(id)) {
            ensure!(
                Promise::Liveness,
                self.is_cut_off_for_good(self.peers[client].relay),
                "at {:?} client {client} was given up on, though its relay was back in time",
                self.now
            );
        }
        for event in &step.events {
            if let outcome::Event::Failed(cause) | outcome::Event::Lost(cause) = event
                && cause.code == Code::Unavailable
                && let Cause::Root { lost_host, .. } = &cause.cause
            {
                let named = lost_host.as_ref().map(|lost| lost.name.as_str());
                ensure!(
                    Promise::RootCause,
                    named.is_some() && named == gentle.lost_host,
                    "the root cause was {cause:?}, with the host {:?} lost",
                    gentle.lost_host
                );
            }
        }
        self.coverage.note_if(
            gentle.has_restarted && self.now >= gentle.recovered_at && self.generation > 0,
            "a relay that is back in time",
        );
    }

    /// A link that nothing has harmed never falls silent.
    pub(super) fn check_link_timeout(&self, link: LinkId) {
        let Some(gentle) = &self.gentle else { return };
        let has_reason = self.links.all[&link].is_silent
            || self.now < gentle.recovered_at
            || gentle.lost_host.is_some();
        ensure!(Promise::Liveness, has_reason, "a sound link has timed out");
    }

    /// Whether every relay that is serving has heard all that was said to it.
    pub(super) fn are_relays_up_to_date(&self) -> bool {
        let serving = self.relays.iter().filter(|relay| relay.serving.is_some());
        let mut links = serving.map(|relay| &self.links.all[&relay.link.unwrap()]);
        links.all(|link| !link.is_silent && link.upper_end.is_some())
    }

    /// Checks for leaks, once every client has gone.
    pub(super) fn finish_relays(&self) {
        for relay in &self.relays {
            let is_empty = relay.serving.iter().all(|it| it.router.is_empty());
            ensure!(
                Promise::NothingLeft,
                is_empty && relay.budget.used() == 0,
                "the relay on {} still holds something for a client",
                relay.host
            );
        }
        let known = self.relayed.directory.len();
        ensure!(
            Promise::NothingLeft,
            known == 0,
            "the coordinator still knows the links of {known} clients"
        );
    }
}

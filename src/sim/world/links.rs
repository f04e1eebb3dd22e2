//! The links of relays: their lanes, and what both kinds of upper end do alike.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::{Event, World};
use crate::front::link::LinkId;
use crate::limits::{BULKY_BYTES, heartbeat_interval, link_timeout};
use crate::protocol::link::{Caller, Down};
use crate::relay::batch::Upward;
use crate::sim::HEARTBEAT_TIMEOUT;
use crate::sim::outcome::Outcome;
use crate::sim::workload::one_in;
use crate::state::Time;

pub enum Frame {
    /// The handshake, in either direction.
    Open,
    Close,
    Up(Box<Upward>),
    Down(Box<Down>),
    Replies(Vec<Caller>, Outcome),
}

impl Frame {
    fn is_bulk(&self) -> bool {
        match self {
            Frame::Up(upward) => match &**upward {
                Upward::Requests {
                    request, payload, ..
                } => request.is_bulk() || matches!(payload, Ok(Some(it)) if it.len() > BULKY_BYTES),
                Upward::Message(_) => false,
            },
            Frame::Replies(_, Outcome::Done(value)) => value.len() > BULKY_BYTES,
            _ => false,
        }
    }
}

impl From<Down> for Frame {
    fn from(message: Down) -> Frame {
        Frame::Down(message.into())
    }
}

/// One direction of a lane. It keeps its order, but may overtake the link's other lane.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    pub link: LinkId,
    pub is_upward: bool,
    is_bulk: bool,
}

pub struct Link {
    /// The one at its lower end.
    pub relay: usize,
    /// It loses everything, even a close.
    pub is_silent: bool,
    /// `None` unless the upper end has it open.
    pub upper_end: Option<UpperEnd>,
}

pub struct UpperEnd {
    heard: Time,
    last_pong: Time,
}

#[derive(Default)]
pub struct Links {
    pub all: BTreeMap<LinkId, Link>,
    /// What is on its way, with the time at which it arrives.
    lanes: BTreeMap<Lane, VecDeque<(Time, Frame)>>,
}

impl World<'_> {
    pub(super) fn link(&mut self, link: LinkId) -> &mut Link {
        self.links.all.get_mut(&link).unwrap()
    }

    /// The relay at a link's upper end, or `None` for the coordinator.
    pub(super) fn upstream_of(&self, link: LinkId) -> Option<usize> {
        self.relays[self.links.all[&link].relay].upstream
    }

    /// The links that a relay, or the coordinator, has open from below.
    pub(super) fn links_into(&self, upstream: Option<usize>) -> Vec<LinkId> {
        let open = self.links.all.iter();
        let open = open
            .filter(|(id, link)| link.upper_end.is_some() && self.upstream_of(**id) == upstream);
        open.map(|(id, _)| *id).collect()
    }

    pub(super) fn post_up(&mut self, link: LinkId, frame: Frame) {
        self.post(link, true, frame);
    }

    pub(super) fn post_down(&mut self, link: LinkId, frame: impl Into<Frame>) {
        if self.link(link).upper_end.is_some() {
            self.post(link, false, frame.into());
        }
    }

    fn post(&mut self, link: LinkId, is_upward: bool, mut frame: Frame) {
        let lane = Lane {
            link,
            is_upward,
            is_bulk: frame.is_bulk(),
        };
        let odds = if lane.is_bulk { 10 } else { 400 };
        let is_delayed = self.has_faults() && one_in(&mut self.random, odds);
        let arrival = self.after(if is_delayed { 20..600 } else { 1..4 });
        let queue = self.links.lanes.entry(lane).or_default();
        if let (Some((_, Frame::Replies(earlier, theirs))), Frame::Replies(callers, outcome)) =
            (queue.back_mut(), &mut frame)
            && theirs == outcome
        {
            return earlier.append(callers);
        }
        let arrival = queue.back().map_or(arrival, |(last, _)| arrival.max(*last));
        queue.push_back((arrival, frame));
        self.schedule(arrival, Event::Frame(lane));
    }

    /// Delivers the oldest frame of a lane.
    pub(super) fn deliver(&mut self, lane: Lane) {
        let queue = self.links.lanes.get_mut(&lane).unwrap();
        let (_, frame) = queue.pop_front().unwrap();
        match self.link(lane.link).is_silent {
            true => {}
            false if lane.is_upward => self.take_from_below(lane.link, frame),
            false => self.take_from_above(lane.link, frame),
        }
    }

    fn take_from_below(&mut self, link: LinkId, frame: Frame) {
        let upward = match frame {
            Frame::Open => return self.open_upper_end(link),
            Frame::Up(upward) => *upward,
            _ => return self.lose_link(link, Duration::ZERO),
        };
        let now = self.now;
        let Some(end) = &mut self.link(link).upper_end else {
            return;
        };
        end.heard = now;
        if now - end.last_pong >= heartbeat_interval(HEARTBEAT_TIMEOUT) / 2 {
            end.last_pong = now;
            self.post_down(link, Down::Pong);
        }
        match self.upstream_of(link) {
            Some(relay) => self.pass_up(relay, link, upward),
            None => self.serve_link(link, upward),
        }
    }

    fn open_upper_end(&mut self, link: LinkId) {
        let is_serving = match self.upstream_of(link) {
            Some(relay) => self.relays[relay].serving.is_some(),
            None => !self.is_down,
        };
        if !is_serving {
            return self.post(link, false, Frame::Close);
        }
        let (heard, last_pong) = (self.now, self.now);
        self.link(link).upper_end = Some(UpperEnd { heard, last_pong });
        self.post_down(link, Frame::Open);
        self.check_silence(link);
    }

    /// The read timeout of the upper end.
    pub(super) fn check_silence(&mut self, link: LinkId) {
        let timeout = link_timeout(HEARTBEAT_TIMEOUT);
        let Some(end) = &self.links.all[&link].upper_end else {
            return;
        };
        match end.heard + timeout {
            due if due <= self.now => self.lose_link(link, timeout),
            due => self.schedule(due, Event::LinkTimer(link)),
        }
    }

    /// Returns whether it was open.
    pub(super) fn close_upper_end(&mut self, link: LinkId) -> bool {
        self.post_down(link, Frame::Close);
        self.link(link).upper_end.take().is_some()
    }

    /// The upper end has found that the link is over.
    fn lose_link(&mut self, link: LinkId, silence: Duration) {
        if !self.close_upper_end(link) {
            return;
        }
        let host = self.relays[self.links.all[&link].relay].host.into();
        let Some(relay) = self.upstream_of(link) else {
            return self.end_link(link, host, silence);
        };
        let serving = self.relays[relay].serving.as_mut().unwrap();
        serving.router.close_link(self.now, link, host, silence);
        self.tend(relay);
    }
}

//! What a relay has yet to send up, with equal messages merged.

use std::time::Duration;

use crate::budget::Blob;
use crate::error::Result;
use crate::protocol::link::{Caller, Control, MOST_CLIENTS, Up};
use crate::protocol::{Heartbeat, Request};
use crate::state::Time;

/// How far back an equal message is looked for.
const MERGE_WINDOW: usize = 4;

/// A message, or a request with the message that announces it.
pub enum Upward {
    Message(Up),
    Requests {
        callers: Vec<Caller>,
        request: Request,
        /// `None` if it is empty.
        payload: Result<Option<Blob>>,
    },
}

/// Everything leaves together and in order, when the first of it is due.
pub struct Batch {
    /// Each with the time at which it came.
    held: Vec<(Time, Upward)>,
    due: Time,
}

impl Default for Batch {
    fn default() -> Batch {
        Batch {
            held: Vec::new(),
            due: Time::MAX,
        }
    }
}

impl Batch {
    /// `Time::MAX` if it is empty.
    pub fn due(&self) -> Time {
        self.due
    }

    /// Has whatever is held leave by this time.
    pub fn hasten(&mut self, due: Time) {
        if !self.held.is_empty() {
            self.due = self.due.min(due);
        }
    }

    /// Adds a message that leaves at once.
    pub fn send(&mut self, now: Time, message: Up) {
        self.held.push((now, Upward::Message(message)));
        self.hasten(now);
    }

    fn recent(&mut self) -> impl Iterator<Item = &mut Upward> {
        let newest_first = self.held.iter_mut().rev();
        newest_first.take(MERGE_WINDOW).map(|(_, upward)| upward)
    }

    pub fn add_heartbeats(
        &mut self,
        now: Time,
        due: Time,
        mut senders: Vec<Control>,
        may_wait: bool,
        heartbeat: Heartbeat,
    ) {
        // One with news is not merged, since that would put it before older ones of its sender.
        let equal = self.recent().find_map(|upward| match upward {
            Upward::Message(Up::Heartbeats {
                senders: others,
                may_wait: they_may_wait,
                heartbeat: theirs,
            }) if due > now && *they_may_wait == may_wait && *theirs == heartbeat => Some(others),
            _ => None,
        });
        match equal.filter(|others| others.len() + senders.len() <= MOST_CLIENTS) {
            Some(others) => others.append(&mut senders),
            None => {
                let message = Up::Heartbeats {
                    senders,
                    may_wait,
                    heartbeat,
                };
                self.held.push((now, Upward::Message(message)));
            }
        }
        self.hasten(due);
    }

    pub fn add_requests(
        &mut self,
        now: Time,
        due: Time,
        mut callers: Vec<Caller>,
        request: Request,
        payload: Result<Option<Blob>>,
    ) {
        let is_bare = matches!(payload, Ok(None));
        let equal = self.recent().find_map(|upward| match upward {
            Upward::Requests {
                callers: others,
                request: theirs,
                payload: Ok(None),
            } if is_bare && *theirs == request => Some(others),
            _ => None,
        });
        match equal.filter(|others| others.len() + callers.len() <= MOST_CLIENTS) {
            Some(others) => others.append(&mut callers),
            None => {
                let requests = Upward::Requests {
                    callers,
                    request,
                    payload,
                };
                self.held.push((now, requests));
            }
        }
        self.hasten(due);
    }

    /// Empties it, if it is due.
    pub fn take_due(&mut self, now: Time) -> Vec<Upward> {
        if now < self.due {
            return Vec::new();
        }
        let held = std::mem::take(self).held.into_iter();
        held.map(|(since, upward)| aged(upward, now - since))
            .collect()
    }
}

/// The coordinator dates a span by its age on arrival.
fn aged(mut upward: Upward, held: Duration) -> Upward {
    if let Upward::Message(Up::Heartbeats { heartbeat, .. }) = &mut upward {
        for span in &mut heartbeat.spans {
            span.age = span.age.saturating_add(held);
        }
    }
    upward
}

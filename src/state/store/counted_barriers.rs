//! Barriers among any so many clients, tasks or not. Their names are paths, apart from the keys.
//!
//! A waiter counts only while its client has a control connection. One that has lost it has
//! probably died, and must not let the others pass. If it comes back, it counts again.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::budget::{Budget, Charge};
use crate::error::{Error, Result, error};
use crate::state::answer::Answer;
use crate::state::call::{CallId, ClientId, Completed};
use crate::state::sessions::Sessions;
use crate::text::{Printable, clip, quoted};

/// How many of those who wait a timeout names, and how many of those who have gone.
const NAMED: usize = 24;
const WHO_BYTES: usize = 128;
/// What a waiter costs beyond its names.
const WAITER_OVERHEAD: usize = 256;

/// A barrier's name, and how many it waits for.
type MeetingId = (Arc<str>, usize);

struct Waiter {
    call: CallId,
    who: String,
    _charge: Charge,
}

/// It exists only while somebody waits at it.
#[derive(Default)]
struct Meeting {
    /// By the number of each one's arrival.
    waiters: BTreeMap<u64, Waiter>,
    /// The latest who gave up or died. Callers time out one by one, and the last must hear of all.
    gone: VecDeque<String>,
    gone_unnamed: usize,
}

impl Meeting {
    /// The waiters that count, oldest first.
    fn present<'a>(&'a self, sessions: &'a Sessions) -> impl Iterator<Item = &'a Waiter> {
        let waiters = self.waiters.values();
        waiters.filter(|waiter| sessions.is_connected(waiter.call.client))
    }

    fn note_gone(&mut self, who: String) {
        self.gone.push_back(who);
        if self.gone.len() > NAMED {
            self.gone.pop_front();
            self.gone_unnamed += 1;
        }
    }
}

#[derive(Default)]
pub struct CountedBarriers {
    open: BTreeMap<MeetingId, Meeting>,
    /// Where each call waits, and the number of its arrival.
    places: BTreeMap<CallId, (MeetingId, u64)>,
    arrivals: u64,
}

impl CountedBarriers {
    /// Refuses a count that could never be met, or that differs from that of those who wait.
    pub fn check_count(&self, sessions: &Sessions, name: &Arc<str>, count: usize) -> Result<()> {
        if count == 0 {
            return Err(error!(
                InvalidArgument,
                "the barrier {} needs a count of at least 1",
                quoted(name)
            ));
        }
        let namesakes = (name.clone(), 0)..=(name.clone(), usize::MAX);
        for ((_, theirs), meeting) in self.open.range(namesakes) {
            if *theirs != count
                && let Some(waiter) = meeting.present(sessions).next()
            {
                return Err(error!(
                    InvalidArgument,
                    "the barrier {} was given a count of {count}, but {} waits there with a count of {theirs}",
                    quoted(name),
                    waiter.who
                ));
            }
        }
        Ok(())
    }

    /// Records a waiter. [`CountedBarriers::pass`] must follow.
    pub fn arrive(
        &mut self,
        call: CallId,
        id: MeetingId,
        who: String,
        budget: &Arc<Budget>,
    ) -> Result<()> {
        let (name, _) = &id;
        let who = clip(Printable(&clip(who, WHO_BYTES)).to_string(), WHO_BYTES);
        let waiter = Waiter {
            call,
            _charge: budget.overdraw(name.len() + who.len() + WAITER_OVERHEAD)?,
            who,
        };
        self.arrivals += 1;
        let meeting = self.open.entry(id.clone()).or_default();
        meeting.waiters.insert(self.arrivals, waiter);
        self.places.insert(call, (id, self.arrivals));
        Ok(())
    }

    /// Passes each barrier that a client's arrival or return has filled.
    pub fn pass(&mut self, sessions: &Sessions, client: ClientId, completed: &mut Completed) {
        let slots = CallId { client, slot: 0 }..=CallId {
            client,
            slot: u32::MAX,
        };
        let places = self.places.range(slots);
        let ids: Vec<_> = places.map(|(_, (id, _))| id.clone()).collect();
        for id in ids {
            for call in self.take_if_full(sessions, &id) {
                completed.push((call, Answer::done()));
            }
        }
    }

    /// Removes and returns as many of the oldest waiters as the barrier needs, or else none.
    fn take_if_full(&mut self, sessions: &Sessions, id: &MeetingId) -> Vec<CallId> {
        let &(_, count) = id;
        // The length comes first, so that only the last arrival looks at every waiter.
        let meeting = self.open.get_mut(id);
        let Some(meeting) = meeting.filter(|meeting| meeting.waiters.len() >= count) else {
            return Vec::new();
        };
        let present = meeting.present(sessions).take(count);
        let calls: Vec<_> = present.map(|waiter| waiter.call).collect();
        if calls.len() < count {
            return Vec::new();
        }
        meeting.gone.clear();
        meeting.gone_unnamed = 0;
        for call in &calls {
            self.remove(*call);
        }
        calls
    }

    fn remove(&mut self, call: CallId) -> Option<(MeetingId, Waiter)> {
        let (id, arrival) = self.places.remove(&call)?;
        let meeting = self.open.get_mut(&id)?;
        let waiter = meeting.waiters.remove(&arrival)?;
        if meeting.waiters.is_empty() {
            self.open.remove(&id);
        }
        Some((id, waiter))
    }

    /// Forgets a call that has stopped waiting.
    pub fn withdraw(&mut self, call: CallId) {
        if let Some((id, waiter)) = self.remove(call)
            && let Some(meeting) = self.open.get_mut(&id)
        {
            meeting.note_gone(waiter.who);
        }
    }

    /// Ends a call's wait, if it waits here, and says who did come.
    pub fn time_out(&mut self, sessions: &Sessions, call: CallId, waited: &str) -> Option<Error> {
        let (id @ (name, count), _) = self.places.get(&call)?;
        let meeting = self.open.get(id)?;
        let mut present = Vec::new();
        let mut gone: Vec<_> = meeting.gone.iter().map(String::as_str).collect();
        for waiter in meeting.waiters.values().take(NAMED) {
            if sessions.is_connected(waiter.call.client) {
                present.push(waiter.who.as_str());
            } else {
                gone.push(&waiter.who);
            }
        }
        let unnamed = meeting.waiters.len().saturating_sub(NAMED);
        let mut message = format!(
            "the barrier {} timed out after {waited} with {} of {count} waiting: {}",
            quoted(name),
            present.len() + unnamed,
            listed(&present, unnamed)
        );
        if !gone.is_empty() {
            message += &format!("; came and went: {}", listed(&gone, meeting.gone_unnamed));
        }
        self.withdraw(call);
        Some(error!(DeadlineExceeded, "{message}"))
    }

    /// Such as `"loaded" (1 of 3)`. It is asked for each waiter, so it looks at no other.
    pub fn describe(&self, call: CallId) -> Option<String> {
        let (id @ (name, count), _) = self.places.get(&call)?;
        // A barrier that seems full has a waiter that has lost its connection.
        let arrived = self.open.get(id)?.waiters.len().min(count - 1);
        Some(format!("{} ({arrived} of {count})", quoted(name)))
    }

    #[cfg(test)]
    pub fn assert_invariants(&self, sessions: &Sessions) {
        let waiters = self.open.values().map(|meeting| meeting.waiters.len());
        assert_eq!(waiters.sum::<usize>(), self.places.len());
        for ((_, count), meeting) in &self.open {
            assert!(!meeting.waiters.is_empty());
            assert!(meeting.present(sessions).count() < *count);
        }
    }

    #[cfg(test)]
    pub fn waiting_count(&self) -> usize {
        self.places.len()
    }
}

fn listed(names: &[&str], unnamed: usize) -> String {
    match (names, unnamed) {
        ([], 0) => "nobody".to_owned(),
        (_, 0) => names.join(", "),
        _ => format!("{} and {unnamed} more", names.join(", ")),
    }
}

//! The order of blame, which keeps a task that fails only because a peer did from being the root cause.
//!
//! A peer's sockets may close before the coordinator knows why: it was killed, or it is cleaning up with an
//! error in hand. So each task says when it begins to close its own, and one that is about to fail first
//! waits for those before it, and for any that has fallen silent. A restart of the coordinator keeps only
//! the places of the tasks that wait.

use std::collections::BTreeMap;
use std::time::Duration;

use super::answer::Answer;
use super::call::{CallId, Caller, ClientId, Completed, Outcome, Step, Time, Wait};
use super::membership::{Context, Membership};
use crate::budget::Payload;
use crate::protocol::ClosingStage;
use crate::text::clip;

/// How often those who wait are looked at. It is also the time that a killed task's close may take to arrive.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// How long a task waits for a peer's clean-up.
const PATIENCE: Duration = Duration::from_secs(15);
const WHY_BYTES: usize = 2 << 10;

struct Closer {
    place: u64,
    /// When it first waited. All its waits share one patience.
    waits_since: Option<Time>,
}

#[derive(Clone, Copy)]
struct Waiter {
    /// It waits for the closers whose places are below this one.
    behind: u64,
    minds_silence: bool,
    not_before: Time,
    gives_up_at: Time,
}

pub struct BlameOrder {
    heartbeat_timeout: Duration,
    /// The members that are closing and still at work, both ways round.
    closers: BTreeMap<ClientId, Closer>,
    places: BTreeMap<u64, ClientId>,
    next_place: u64,
    /// The first closer, even if it has ended, with words for the others' errors.
    first: Option<(ClientId, String)>,
    waiters: BTreeMap<CallId, Waiter>,
    /// Until when it holds that some member is silent, or that none is. Finding out looks at every task.
    silence: (Time, bool),
    next_look: Time,
    completed: Completed,
}

impl BlameOrder {
    pub fn new(heartbeat_timeout: Duration) -> BlameOrder {
        BlameOrder {
            heartbeat_timeout,
            closers: BTreeMap::new(),
            places: BTreeMap::new(),
            next_place: 0,
            first: None,
            waiters: BTreeMap::new(),
            silence: (Time::ZERO, false),
            next_look: Time::MAX,
            completed: Completed::new(),
        }
    }

    pub fn handle(
        &mut self,
        context: Context<'_>,
        membership: &Membership,
        caller: &Caller,
        stage: ClosingStage,
        why: &str,
    ) -> Outcome {
        let (rank, client, now) = (caller.active_rank()?, caller.call.client, context.now);
        if stage == ClosingStage::Reopened {
            self.first.take_if(|(first, _)| *first == client);
            self.remove(now, client);
            return Ok(Step::Done(Answer::done()));
        }
        self.first.get_or_insert_with(|| {
            let task = membership.task_status(context, rank).task;
            let words = match why.trim() {
                "" => format!("{task} had stopped communicating first"),
                why => format!("{task} had stopped communicating first, with {why}"),
            };
            (client, clip(words, WHY_BYTES))
        });
        let closer = self.closers.entry(client).or_insert_with(|| {
            self.next_place += 1;
            self.places.insert(self.next_place, client);
            Closer {
                place: self.next_place,
                waits_since: None,
            }
        });
        if stage == ClosingStage::Sockets {
            return Ok(Step::Done(Answer::done()));
        }

        let since = *closer.waits_since.get_or_insert(now);
        let earliest = self
            .places
            .keys()
            .next()
            .map_or(closer.place, |place| *place);
        let is_failing = stage == ClosingStage::Failing;
        let waiter = Waiter {
            // Most exits are clean, and would otherwise go one at a time.
            behind: if is_failing {
                closer.place
            } else {
                closer.place.min(earliest + 1)
            },
            minds_silence: is_failing || earliest == closer.place,
            not_before: if is_failing {
                since + LOOK_INTERVAL
            } else {
                since
            },
            gives_up_at: since.saturating_add(PATIENCE),
        };
        if self.may_go(context, membership, waiter) {
            return Ok(Step::Done(self.answer(context, client)));
        }
        self.waiters.insert(caller.call, waiter);
        self.next_look = self.next_look.min(now + LOOK_INTERVAL);
        Ok(Step::Wait(Wait::Blame))
    }

    fn may_go(&mut self, context: Context<'_>, membership: &Membership, waiter: Waiter) -> bool {
        if let Some(overdue) = context.now.checked_sub(waiter.gives_up_at) {
            // A silent peer is declared dead within the heartbeat timeout.
            let longest = (self.heartbeat_timeout / 2).saturating_mul(3);
            return overdue + PATIENCE >= longest || !self.is_any_silent(context, membership);
        }
        let is_behind = self.places.range(..waiter.behind).next().is_some();
        let must_wait = context.now < waiter.not_before || is_behind;
        !(must_wait || waiter.minds_silence && self.is_any_silent(context, membership))
    }

    fn is_any_silent(&mut self, context: Context<'_>, membership: &Membership) -> bool {
        if context.now >= self.silence.0 {
            let sessions = context.sessions;
            // A process that dies with a response unread resets its connection, and does not close it.
            let is_silent =
                |client| sessions.is_silent(context.now, client) || !sessions.is_connected(client);
            self.silence = (
                context.now + LOOK_INTERVAL / 4,
                membership.members().into_iter().any(is_silent),
            );
        }
        self.silence.1
    }

    fn answer(&self, context: Context<'_>, client: ClientId) -> Answer {
        match &self.first {
            Some((first, words)) if *first != client => Answer::value(
                Payload::new(words.clone().into_bytes(), context.budget).keep_anyway(),
            ),
            _ => Answer::done(),
        }
    }

    /// Lets those go whose turn has come, if it is time to look.
    pub fn review(&mut self, context: Context<'_>, membership: &Membership) {
        if context.now < self.next_look {
            return;
        }
        for (call, waiter) in std::mem::take(&mut self.waiters) {
            if self.may_go(context, membership, waiter) {
                self.completed
                    .push((call, self.answer(context, call.client)));
            } else {
                self.waiters.insert(call, waiter);
            }
        }
        self.next_look = context.now + LOOK_INTERVAL;
    }

    pub fn next_deadline(&self) -> Time {
        if self.waiters.is_empty() {
            Time::MAX
        } else {
            self.next_look
        }
    }

    /// A member will not fail any more: it has failed already, or has shut down or gone.
    pub fn remove(&mut self, now: Time, client: ClientId) {
        if let Some(closer) = self.closers.remove(&client) {
            self.places.remove(&closer.place);
            if self.places.range(..closer.place).next().is_none() {
                self.next_look = self.next_look.min(now);
            }
        }
    }

    /// New processes have joined, so what an ended one did explains no later error.
    pub fn forget_ended(&mut self) {
        self.first
            .take_if(|(first, _)| !self.closers.contains_key(first));
    }

    /// Forgets a call that has stopped waiting.
    pub fn withdraw(&mut self, call: CallId) {
        self.waiters.remove(&call);
    }

    /// The calls that have been answered since this was last called.
    pub fn take_completed(&mut self) -> Completed {
        std::mem::take(&mut self.completed)
    }

    #[cfg(test)]
    pub fn waiting_count(&self) -> usize {
        self.waiters.len()
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.closers.is_empty() && self.places.is_empty()
    }
}

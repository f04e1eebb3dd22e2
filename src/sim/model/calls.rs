//! Requests, resends, cancels and the calls that wait.

use super::joining::Candidate;
use super::locks::Bid;
use super::rounds::Arrival;
use super::sessions::Role;
use super::store::View;
use super::watches::Target;
use super::{MayWait, Model, Result};
use crate::error::Code::*;
use crate::error::Reason;
use crate::limits::BULKY_BYTES;
use crate::protocol::{Request, RequestId};
use crate::sim::outcome::{Failure, Outcome, Process};
use crate::state::{CallId, ClientId, Time};

#[derive(Clone, Default)]
pub struct Slot {
    sequence: u64,
    /// The highest sequence number that was cancelled before its request came.
    cancelled: u64,
    latest: Latest,
}

/// What became of a slot's latest request.
#[derive(Clone, Default)]
enum Latest {
    #[default]
    Dropped,
    /// It only read, and needed no wait.
    Read,
    Waiting,
    Kept(Outcome),
}

#[derive(Clone)]
pub struct Waiter {
    pub call: CallId,
    pub deadline: Option<Time>,
    pub wait: Wait,
}

#[derive(Clone)]
pub enum Wait {
    Join(Candidate),
    Shutdown,
    Round(Arrival),
    Key(String, View),
    Keys(Vec<String>, View),
    Presence(Vec<String>, View),
    KeysOrQueues(Vec<String>, View),
    /// With the client and the ticket, if it only reserves.
    Pop(String, View, Option<(ClientId, u64)>),
    /// A barrier's name and count.
    Meet(String, usize),
    Lock(Bid),
    Changes,
}

/// Whether a resend of this request runs again, if it needed no wait.
pub fn is_read(request: &Request) -> bool {
    use Request::*;
    matches!(
        request,
        Get { .. }
            | GetMany { .. }
            | TryGet { .. }
            | Contains { .. }
            | KeysOrQueues { .. }
            | List { .. }
            | ListKeys { .. }
            | QueueLength { .. }
            | TaskStates { .. }
            | IsSyncPoint { .. }
            | LockHolder { .. }
            | Status { .. }
    )
}

fn is_for_store(request: &Request) -> bool {
    use Request::*;
    let is_membership = matches!(
        request,
        Join { .. }
            | Shutdown
            | Leave
            | HandOver
            | TaskStates { .. }
            | IsSyncPoint { .. }
            | WatchTasks
            | Abort { .. }
            | Evict { .. }
            | Preempt
    );
    !is_membership
        && !matches!(
            request,
            Round { .. }
                | LiveGroup { .. }
                | CancelBarrier { .. }
                | Lock { .. }
                | LockHolder { .. }
        )
}

fn withdrawn() -> Failure {
    Failure::from(Cancelled).reason(Reason::Withdrawn)
}

impl Model {
    fn slot(&mut self, call: CallId) -> &mut Slot {
        self.slots.entry(call).or_default()
    }

    pub(super) fn request(
        &mut self,
        call: CallId,
        sequence: u64,
        request: &Request,
        payload: Result<&[u8]>,
    ) {
        if !self.sessions.contains_key(&call.client) {
            let refusal = Failure::from(Unknown).reason(Reason::Forgotten);
            return self.step.replies.push((call, Outcome::Failed(refusal)));
        }
        let slot = self.slots.entry(call).or_default();
        if sequence <= slot.sequence {
            let lost = Outcome::Failed(Unknown.into());
            match &slot.latest {
                _ if sequence < slot.sequence => return self.step.replies.push((call, lost)),
                Latest::Dropped => return self.step.replies.push((call, lost)),
                Latest::Kept(outcome) => return self.step.replies.push((call, outcome.clone())),
                Latest::Waiting => return,
                Latest::Read => {}
            }
        }
        slot.sequence = sequence;
        slot.latest = Latest::Waiting;
        // A client that sends a newer request has given up on the one before, which gets no reply.
        self.waiters.retain(|waiter| waiter.call != call);

        let result = if slot.cancelled == sequence {
            Err(withdrawn())
        } else {
            self.run(call, request, payload)
        };
        let outcome = match result {
            Ok(None) => return,
            Ok(Some(outcome)) => outcome,
            Err(failure) => Outcome::Failed(failure),
        };
        self.reply(call, outcome);
        if is_read(request) {
            self.slot(call).latest = Latest::Read;
        }
    }

    fn run(&mut self, call: CallId, request: &Request, payload: Result<&[u8]>) -> MayWait {
        let client = call.client;
        if self.stopped.is_some() {
            return Err(self.stop_as_seen_by(client));
        }
        if let Role::Ended(refusal) = &self.sessions[&client].role {
            return Err(refusal.clone());
        }
        if *request != Request::NextChanges {
            self.watchers.remove(&call);
        }
        let view = self.view_of(client);
        if is_for_store(request) {
            self.restore_presets(view.oldest);
        }
        let outcome = match request {
            Request::Join {
                host,
                pid,
                stated,
                timeout,
            } => {
                let (host, pid) = (host.clone(), *pid);
                let process = Process { client, host, pid };
                return self.join(call, process, stated.as_ref(), *timeout);
            }
            Request::Shutdown => return self.shut_down(call),
            Request::Leave => self.leave(client)?,
            Request::IsSyncPoint { step } => {
                Outcome::Number(self.preemption.is_sync_point(*step).into())
            }
            Request::HandOver => self.hand_over(client)?,
            Request::TaskStates { ranks } => self.task_states(ranks)?,
            Request::LiveGroup { timeout } => return self.ask_for_live_group(call, *timeout),
            Request::Round {
                scope,
                name,
                members,
                operation,
                timeout,
            } => {
                let arrival = self.arrival(client, *scope, name, members, operation)?;
                return self.arrive(call, arrival, payload, *timeout);
            }
            Request::CancelBarrier { name } => self.cancel_barrier(client, name)?,

            Request::Write { mode, key } => {
                self.write(client, *mode, self.writable_key(client, key)?, payload?)?
            }
            Request::Get { key, timeout } => {
                return self.get(call, Wait::Key(self.key(key)?, view), *timeout);
            }
            Request::GetMany { keys, timeout } => {
                let keys: Result<_> = keys.iter().map(|key| self.key(key)).collect();
                return self.get(call, Wait::Keys(keys?, view), *timeout);
            }
            Request::Contains { keys, timeout } => {
                let keys: Result<Vec<_>> = keys.iter().map(|key| self.key(key)).collect();
                match timeout {
                    Some(timeout) => return self.get(call, Wait::Presence(keys?, view), *timeout),
                    None => Outcome::Number(self.store.contains(&keys?, view).into()),
                }
            }
            Request::KeysOrQueues { keys, timeout } => {
                let keys: Result<Vec<_>> = keys.iter().map(|key| self.key(key)).collect();
                let wait = Wait::KeysOrQueues(keys?, view);
                match timeout {
                    Some(timeout) => return self.get(call, wait, *timeout),
                    None => Outcome::Number(self.store.satisfy(&wait).is_some().into()),
                }
            }
            Request::TryGet { key } => {
                Outcome::Done(self.store.value(&self.key(key)?, view).ok_or(NotFound)?)
            }
            Request::List { directory } => self.store.list(&self.path(directory)?, view),
            Request::ListKeys {
                directory,
                count_only,
            } => self
                .store
                .list_keys(&self.path(directory)?, *count_only, view),
            Request::Delete { key } => self.delete(client, &self.key(key)?),
            Request::Increment { key, amount } => {
                self.increment(client, self.writable_key(client, key)?, *amount)?
            }
            Request::CompareAndSet { key, expected } => {
                self.compare_and_set(client, self.writable_key(client, key)?, *expected, payload?)?
            }
            Request::CompareAndSwap { key, expected } => {
                let key = self.writable_key(client, key)?;
                let before = self.store.value(&key, view);
                match self.compare_and_set(client, key, *expected, payload?)? {
                    Outcome::Number(1) => Outcome::done(),
                    _ => Outcome::Parts(Vec::from_iter(before)),
                }
            }
            Request::SetMany { entries } => self.set_many(client, entries, payload?)?,
            Request::Push { queue } => self.push(client, self.key(queue)?, payload?)?,
            Request::Pop { queue, timeout } => {
                return self.pop(call, self.key(queue)?, None, Some(*timeout));
            }
            Request::TryPop { queue } => return self.pop(call, self.key(queue)?, None, None),
            Request::Reserve {
                queue,
                ticket,
                timeout,
            } => return self.pop(call, self.key(queue)?, Some(*ticket), *timeout),
            Request::Finish { ticket } => self.finish_item((client, *ticket))?,
            Request::QueueLength { queue } => self.queue_length(&self.key(queue)?, view),

            Request::Meet {
                name,
                count,
                timeout,
                ..
            } => return self.meet(call, self.key(name)?, *count, *timeout),

            Request::Watch { key } => self.watch(call, Target::Keys(self.path(key)?)),
            Request::WatchTasks => self.watch(call, Target::Tasks),
            Request::NextChanges => return self.next_changes(call),
            Request::Unwatch => Outcome::done(),

            Request::Lock {
                name,
                ticket,
                host,
                pid,
                timeout,
            } => {
                let bid = Bid {
                    name: self.key(name)?,
                    ticket: *ticket,
                    host: host.clone(),
                    pid: *pid,
                };
                return self.lock(call, bid, *timeout);
            }
            Request::LockHolder { name } => self.lock_holder(&self.key(name)?),

            // The server answers these, and never asks the rules.
            Request::Status { .. } | Request::Sentinel => return Err(Unimplemented.into()),
            Request::Abort { .. } => {
                self.abort();
                Outcome::done()
            }
            Request::Evict { task, .. } => {
                let rank = self.tasks.iter().position(|known| known.name == *task);
                let unknown = Failure::from(InvalidArgument).reason(Reason::UnknownTask);
                self.evict(rank.ok_or(unknown)? as u32)?;
                Outcome::done()
            }
            Request::Drain { .. }
            | Request::Closing { .. }
            | Request::Enlist { .. }
            | Request::EnlistJobs { .. }
            | Request::NextOrder
            | Request::HostReport { .. }
            | Request::RolePlace
            | Request::Sightings { .. }
            | Request::Stacks { .. }
            | Request::Account
            | Request::HostEnded { .. } => unreachable!("hosts have a simulation of their own"),
            Request::WatchHistory => unreachable!("the model does not predict the history's words"),
            Request::Preempt => {
                self.preempt();
                Outcome::done()
            }
        };
        Ok(Some(outcome))
    }

    pub(super) fn wait(&mut self, call: CallId, wait: Wait, deadline: Option<Time>) {
        self.waiters.push(Waiter {
            call,
            deadline,
            wait,
        });
    }

    /// Whether a request has had its outcome, or the session in which it came has been forgotten.
    pub fn has_decided(&self, call: CallId, sequence: u64, session_id: Option<u64>) -> bool {
        match self.slots.get(&call) {
            Some(slot) if slot.sequence == sequence => !matches!(slot.latest, Latest::Waiting),
            Some(slot) => slot.sequence > sequence,
            // A first hello that was delayed past the goodbye gives the client a later session.
            None => (self.session_id(call.client)).is_none_or(|current| Some(current) > session_id),
        }
    }

    /// After a crash, it is as if a read, a lost wait or an early cancel had never come.
    pub(super) fn recover_slots(&mut self) {
        for (call, slot) in &mut self.slots {
            slot.cancelled = 0;
            let is_waiting = self.waiters.iter().any(|waiter| waiter.call == *call);
            if matches!(slot.latest, Latest::Read | Latest::Waiting) && !is_waiting {
                slot.sequence -= 1;
                slot.latest = Latest::Dropped;
            }
        }
    }

    pub fn is_waiting(&self, call: CallId) -> bool {
        self.waiter(call).is_some()
    }

    fn waiter(&self, call: CallId) -> Option<&Waiter> {
        self.waiters.iter().find(|waiter| waiter.call == call)
    }

    /// Ends a call, and keeps its outcome for a resend.
    pub(super) fn reply(&mut self, call: CallId, outcome: Outcome) {
        self.waiters.retain(|waiter| waiter.call != call);
        self.slot(call).latest = Latest::Kept(outcome.clone());
        self.step.replies.push((call, outcome));
    }

    pub(super) fn answer_waiters(&mut self, outcome: &Outcome, chosen: impl Fn(&Waiter) -> bool) {
        while let Some(waiter) = self.waiters.iter().find(|waiter| chosen(waiter)) {
            self.reply(waiter.call, outcome.clone());
        }
    }

    pub(super) fn fail_waiters(&mut self, failure: &Failure, chosen: impl Fn(&Waiter) -> bool) {
        self.answer_waiters(&Outcome::Failed(failure.clone()), chosen);
    }

    pub(super) fn cancel(&mut self, client: ClientId, RequestId { slot, sequence }: RequestId) {
        let call = CallId { client, slot };
        let slot = self.slot(call);
        if sequence > slot.sequence {
            slot.cancelled = slot.cancelled.max(sequence);
        } else if sequence == slot.sequence {
            self.fail_waiters(&withdrawn(), |waiter| {
                waiter.call == call && !matches!(waiter.wait, Wait::Shutdown)
            });
        }
    }

    pub(super) fn acknowledge(
        &mut self,
        client: ClientId,
        RequestId { slot, sequence }: RequestId,
    ) {
        let slot = self.slot(CallId { client, slot });
        if sequence == slot.sequence && matches!(slot.latest, Latest::Kept(_)) {
            slot.latest = Latest::Dropped;
        }
    }

    pub(super) fn drop_bulky_outcomes(&mut self, client: ClientId) {
        for (call, slot) in &mut self.slots {
            let is_bulky = match &slot.latest {
                Latest::Kept(Outcome::Changes(_)) => true,
                Latest::Kept(Outcome::Done(value)) => value.len() > BULKY_BYTES,
                Latest::Kept(Outcome::Parts(parts)) => {
                    parts.iter().map(|part| part.len()).sum::<usize>() > BULKY_BYTES
                }
                _ => false,
            };
            if call.client == client && is_bulky {
                slot.latest = Latest::Dropped;
            }
        }
    }

    /// Which call times out next, and when by the awake clock.
    pub(super) fn next_timeout(&self) -> Option<(Time, CallId)> {
        let waiters = self.waiters.iter();
        waiters
            .filter_map(|waiter| Some((waiter.deadline?, waiter.call)))
            .min()
    }

    pub(super) fn time_out(&mut self, call: CallId) {
        match &self.waiter(call).unwrap().wait {
            Wait::Join(candidate) => self.time_out_join(call, candidate.rank),
            Wait::Round(arrival) => {
                let series = arrival.series.clone();
                self.time_out_round(&series);
            }
            _ => self.reply(call, Outcome::Failed(DeadlineExceeded.into())),
        }
    }
}

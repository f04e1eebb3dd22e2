//! The store: keys, queues and watches, and the calls that wait on them.
//!
//! Each request is applied whole, in one step, which is what makes the store linearizable.

mod counted_barriers;
mod generations;
mod gets;
mod items;
mod keys;
mod question;
mod queues;
mod reads;
mod saving;
mod watches;
mod writes;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::counted_barriers::CountedBarriers;
use self::gets::WaitingGets;
use self::keys::Keys;
use self::question::{Question, Wants};
use self::queues::Queues;
use self::watches::{HISTORY, TASKS, Target, Watches};
use super::answer::{Answer, Update};
use super::call::{CallId, Caller, ClientId, Completed, Outcome, Step, Time, Wait};
use super::deadlines::Deadlines;
use super::records::Dirty;
use super::sessions::Sessions;
use crate::budget::{Blob, Budget, Payload};
use crate::cluster::task::TaskStatus;
use crate::error::{Code, Result, error};
use crate::limits::{Limits, check_name};
use crate::protocol::key::{normalise, normalise_key};
use crate::protocol::{KeyList, Request, encode};
use crate::status::HistoryEntry;
use crate::text::{quoted, show_duration};

pub struct Store {
    limits: Limits,
    budget: Arc<Budget>,
    keys: Keys,
    gets: WaitingGets,
    queues: Queues,
    barriers: CountedBarriers,
    watches: Watches,
    /// Of the calls that wait.
    deadlines: Deadlines<CallId>,
    /// The latest generation that has opened.
    generation: u64,
    /// The keys that every generation starts with.
    presets: BTreeMap<Arc<str>, Blob>,
    presets_restored_for: u64,
    /// Those that an operator has changed or deleted.
    unsaved_presets: Dirty<Arc<str>>,

    completed: Completed,
}

impl Store {
    pub fn new(limits: Limits, budget: Arc<Budget>) -> Store {
        Store {
            watches: Watches::new(budget.clone(), limits.watch_bytes),
            limits,
            budget,
            keys: Keys::default(),
            gets: WaitingGets::default(),
            queues: Queues::default(),
            barriers: CountedBarriers::default(),
            deadlines: Deadlines::default(),
            generation: 0,
            presets: BTreeMap::new(),
            presets_restored_for: 1,
            unsaved_presets: Dirty::default(),

            completed: Completed::new(),
        }
    }

    /// The calls that have been answered since this was last called.
    pub fn take_completed(&mut self) -> Completed {
        for (call, _) in &self.completed {
            self.deadlines.clear(call);
        }
        std::mem::take(&mut self.completed)
    }

    /// Takes any request that no other part does. A new store request needs only an arm here.
    pub fn handle(
        &mut self,
        now: Time,
        sessions: &Sessions,
        caller: &Caller,
        request: Request,
        payload: Result<Payload>,
    ) -> Outcome {
        let access = caller.access;
        self.restore_presets(access.oldest_generation());
        let asking = |keys, wants| Question {
            keys,
            wants,
            access,
            counts_queues: false,
        };
        let answer = match request {
            // Only valid, normalised keys are stored, so a hit needs no checks.
            Request::Get { key, timeout } => match self.keys.get(&key, access) {
                Some(value) => Answer::value(value.clone()),
                None => {
                    let question = asking(KeyList::from_iter([key]), Wants::OneValue);
                    return self.read(now, caller, question, Some(timeout));
                }
            },
            Request::GetMany { keys, timeout } => {
                return self.read(now, caller, asking(keys, Wants::Values), Some(timeout));
            }
            Request::Contains { keys, timeout } => {
                return self.read(now, caller, asking(keys, Wants::Presence), timeout);
            }
            Request::KeysOrQueues { keys, timeout } => {
                let question = Question {
                    counts_queues: true,
                    ..asking(keys, timeout.map_or(Wants::Presence, |_| Wants::Values))
                };
                return self.read(now, caller, question, timeout);
            }
            Request::TryGet { key } => {
                Answer::value(self.keys.require(&self.key(&key)?, access)?.clone())
            }
            Request::List { directory } => {
                let present = self.keys.below(&self.path(&directory)?, access);
                Answer::changes(present, &self.budget)?
            }
            Request::ListKeys {
                directory,
                count_only,
            } => {
                let names = self.keys.names_below(&self.path(&directory)?, access);
                if count_only {
                    Answer::number(names.count())
                } else {
                    Answer::names(names, &self.budget)?
                }
            }

            Request::Write { mode, key } => {
                self.write(caller, mode, &self.writable_key(caller, &key)?, payload?)?
            }
            Request::Increment { key, amount } => {
                self.increment(caller, &self.writable_key(caller, &key)?, amount)?
            }
            Request::CompareAndSet { key, expected } => {
                let key = self.writable_key(caller, &key)?;
                Answer::number(self.compare_and_set(caller, &key, expected, payload?)?)
            }
            Request::CompareAndSwap { key, expected } => {
                let key = self.writable_key(caller, &key)?;
                self.compare_and_swap(caller, &key, expected, payload?)?
            }
            Request::SetMany { entries } => self.set_many(caller, &entries, payload?)?,
            Request::Delete { key } => Answer::number(self.delete(caller, &self.key(&key)?)),

            Request::Push { queue } => self.push(sessions, caller, &self.key(&queue)?, payload?)?,
            Request::Pop { queue, timeout } => {
                return self.pop(now, caller, &self.key(&queue)?, None, Some(timeout));
            }
            Request::TryPop { queue } => {
                return self.pop(now, caller, &self.key(&queue)?, None, None);
            }
            Request::Reserve {
                queue,
                ticket,
                timeout,
            } => {
                let queue = self.key(&queue)?;
                match self.pop(now, caller, &queue, Some(ticket), timeout) {
                    Err(error) if error.code() == Code::NotFound => {
                        self.outlook(sessions, caller.call.client, &queue)
                    }
                    outcome => return outcome,
                }
            }
            Request::Finish { ticket } => self.finish(caller, ticket)?,
            Request::QueueLength { queue } => {
                Answer::number(self.queues.length(&self.key(&queue)?, access))
            }

            Request::Meet {
                name,
                count,
                who,
                timeout,
            } => {
                let name = self.key(&name)?.into();
                self.barriers.check_count(sessions, &name, count)?;
                caller.check_may_wait()?;
                let call = caller.call;
                self.barriers
                    .arrive(call, (name, count), who, &self.budget)?;
                self.deadlines.set(call, now, timeout);
                self.barriers
                    .pass(sessions, call.client, &mut self.completed);
                return Ok(Step::Wait(Wait::Store));
            }

            Request::Watch { key } => {
                let path = self.path(&key)?;
                let present = self.keys.within(&path, access);
                let target = Target {
                    path: path.into(),
                    oldest_generation: access.oldest_generation(),
                };
                self.watches.open(caller.call, target, present)?
            }
            Request::NextChanges => return self.watches.next_changes(caller.call),
            // Like any other request in its slot, it has ended the watch already.
            Request::Unwatch => Answer::done(),

            _ => {
                return Err(error!(
                    Unimplemented,
                    "the rules do not answer this request"
                ));
            }
        };
        Ok(Step::Done(answer))
    }

    fn key(&self, path: &str) -> Result<String> {
        check_name(path, self.limits.key_bytes)?;
        normalise_key(path)
    }

    /// Like a key, but it may be the root.
    fn path(&self, path: &str) -> Result<String> {
        check_name(path, self.limits.key_bytes)?;
        Ok(normalise(path))
    }

    /// Opens a watch of the tasks, whose statuses are `present`.
    pub fn watch_tasks(&mut self, call: CallId, present: &[TaskStatus]) -> Outcome {
        let present = present
            .iter()
            .map(|status| self.task_update(status))
            .collect();
        let target = Target {
            path: TASKS.into(),
            oldest_generation: 0,
        };
        self.watches.open(call, target, present).map(Step::Done)
    }

    pub fn publish_task(&mut self, status: &TaskStatus) {
        if self.watches.is_watched(TASKS) {
            let update = self.task_update(status);
            self.watches.publish(TASKS, |_| Some(update.clone()));
        }
    }

    pub fn watch_history(&mut self, call: CallId, present: &[HistoryEntry]) -> Outcome {
        let present = present
            .iter()
            .map(|entry| self.history_update(entry))
            .collect();
        let target = Target {
            path: HISTORY.into(),
            oldest_generation: 0,
        };
        self.watches.open(call, target, present).map(Step::Done)
    }

    pub fn publish_history(&mut self, entries: &[HistoryEntry]) {
        if self.watches.is_watched(HISTORY) {
            for entry in entries {
                let update = self.history_update(entry);
                self.watches.publish(HISTORY, |_| Some(update.clone()));
            }
        }
    }

    /// The watchers of the history that are not waiting for its next entry.
    pub fn busy_history_watchers(&self) -> impl Iterator<Item = CallId> {
        self.watches.not_waiting(HISTORY)
    }

    fn history_update(&self, entry: &HistoryEntry) -> Update {
        let value = Payload::new(entry.to_json().into_bytes(), &self.budget).keep_anyway();
        (entry.id.to_string().into(), Some(value))
    }

    fn task_update(&self, status: &TaskStatus) -> Update {
        let value = Payload::new(encode(status), &self.budget).keep_anyway();
        (status.task.to_string().into(), Some(value))
    }

    pub fn unwatch(&mut self, call: CallId) {
        self.watches.close(call);
    }

    /// Forgets a call that has stopped waiting.
    pub fn withdraw(&mut self, call: CallId) {
        self.deadlines.clear(&call);
        self.gets.remove(call);
        self.queues.stop_waiting(call);
        self.barriers.withdraw(call);
        self.watches.stop_waiting(call);
    }

    /// Ends the watches, the claims and the reservations of a client that has ended.
    pub fn release(&mut self, sessions: &Sessions, client: ClientId) {
        self.give_back(sessions, client, |_| true);
        self.watches.close_all_of(client);
        self.release_claims(client);
    }

    pub fn release_claims(&mut self, client: ClientId) {
        for key in self.keys.claimed_by(client) {
            self.remove(key);
        }
    }

    /// A client has a control connection again, so its pops can be given items, and it counts at barriers.
    pub fn reconnected(&mut self, sessions: &Sessions, client: ClientId) {
        self.barriers.pass(sessions, client, &mut self.completed);
        self.queues.serve(client, &mut self.completed);
    }

    /// Answers the watchers that wait. It must follow the last change of a step.
    pub fn flush_watches(&mut self) {
        self.watches.flush(&mut self.completed);
    }

    pub fn next_deadline(&self) -> Time {
        self.deadlines.next()
    }

    /// Ends the wait whose deadline is the earliest.
    pub fn time_out(&mut self, sessions: &Sessions) {
        let Some((call, timeout)) = self.deadlines.pop() else {
            return;
        };
        let waited = show_duration(timeout);
        if let Some(get) = self.gets.get(call) {
            let error = get.timed_out(self.contents(), &waited);
            self.gets.remove(call);
            self.completed.push((call, error.into()));
        } else if let Some(error) = self.barriers.time_out(sessions, call, &waited) {
            self.completed.push((call, error.into()));
        } else if let Some(queue) = self.queues.stop_waiting(call) {
            let error = error!(
                DeadlineExceeded,
                "the queue {} stayed empty for {waited}",
                quoted(&queue)
            );
            self.completed.push((call, error.into()));
        }
    }

    /// What a call waits for, such as `for the key "id"`.
    pub fn describe(&self, call: CallId) -> Option<String> {
        if let Some(barrier) = self.barriers.describe(call) {
            return Some(format!("at the store's barrier {barrier}"));
        }
        match self.gets.get(call) {
            Some(get) => Some(format!("for the key {}", quoted(get.absent_key()))),
            None => Some(format!(
                "on the queue {}",
                quoted(self.queues.awaited_by(call)?)
            )),
        }
    }

    pub fn key_count(&self) -> usize {
        self.keys.len()
    }

    pub fn watch_count(&self) -> usize {
        self.watches.len()
    }

    #[cfg(test)]
    pub fn assert_invariants(&self, sessions: &Sessions) {
        self.keys.assert_invariants();
        self.gets.assert_invariants(self.contents());
        self.queues
            .assert_invariants(|client| sessions.is_connected(client));
        self.barriers.assert_invariants(sessions);
        self.watches.assert_invariants();
        assert!(self.completed.is_empty());
        for call in self.deadlines.keys() {
            assert!(self.describe(*call).is_some());
        }
    }

    #[cfg(test)]
    pub fn waiting_count(&self) -> usize {
        self.gets.len()
            + self.barriers.waiting_count()
            + self.queues.waiting_count()
            + self.watches.waiting_count()
    }

    #[cfg(test)]
    pub fn has_claims(&self) -> bool {
        self.keys.has_claims()
    }
}

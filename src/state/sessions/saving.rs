//! Saving the sessions, and the outcomes that their slots keep.

use std::collections::HashMap;
use std::sync::Arc;

use super::slots::{Progress, SavedWait, Slot};
use super::unsaved::SavedProgress;
use super::{Session, Sessions};
use crate::error::{Error, Result, error};
use crate::protocol::{Reply, record};
use crate::state::answer::Answer;
use crate::state::call::{CallId, ClientId, Time};
use crate::state::records::{Kind, Marks, Records, Writes};

struct SavedSession {
    id: u64,
    rank: Option<u32>,
    refusal: Option<Error>,
    failure: Option<Error>,
    has_expired: bool,
}
record!(SavedSession: id, rank, refusal, failure, has_expired);

/// A call that was waiting, with its sequence number and since when.
pub type Interrupted = (CallId, u64, Time, SavedWait);

impl Sessions {
    pub fn start_saving(&mut self, marks: &Arc<Marks>) {
        self.unsaved.sessions.start(marks);
        self.unsaved.slots.start(marks);
    }

    pub fn last_id(&self) -> u64 {
        self.last_id
    }

    pub fn save(&mut self, writes: &mut Writes) {
        for client in self.unsaved.sessions.take() {
            let saved = self.known.get(&client).map(|session| SavedSession {
                id: session.id,
                rank: session.rank,
                refusal: session.refusal.clone(),
                failure: session.failure.clone(),
                has_expired: session.has_expired,
            });
            writes.set(Kind::Session, &client, saved);
        }
        let mut written = HashMap::new();
        for call in self.unsaved.slots.take() {
            self.unsaved.release(call, writes);
            let session = self.known.get(&call.client);
            let Some(slot) = session.and_then(|session| session.slots.get(call.slot as usize))
            else {
                writes.set(Kind::Slot, &call, None::<()>);
                continue;
            };
            let mut sequence = slot.sequence;
            let progress = match &slot.progress {
                // It has only read or waited, so its resend runs as if it had never come.
                Progress::Unkept | Progress::Waiting { saved: None, .. } => {
                    sequence = sequence.saturating_sub(1);
                    SavedProgress::Over
                }
                Progress::Released => SavedProgress::Over,
                Progress::Kept(answer) => {
                    self.unsaved
                        .save_outcome(call, answer, &mut written, writes)
                }
                Progress::Waiting {
                    since,
                    saved: Some(wait),
                    ..
                } => SavedProgress::Waiting {
                    since: *since,
                    wait: SavedWait::clone(wait),
                },
            };
            writes.set(Kind::Slot, &call, Some((sequence, progress)));
        }
    }

    /// Saves as if to an empty directory, and leaves the real one's outcomes their ids.
    #[cfg(test)]
    pub fn save_everything(&mut self, writes: &mut Writes) {
        let real = std::mem::take(&mut self.unsaved);
        for client in self.clients() {
            self.unsaved.sessions.mark_all([client]);
            let slots = 0..self.known[&client].slots.len() as u32;
            self.unsaved
                .slots
                .mark_all(slots.map(|slot| CallId { client, slot }));
        }
        self.save(writes);
        self.unsaved = real;
    }

    /// Frees the memory of the kept outcomes, in a state that is abandoned.
    pub fn drop_bulky_outcomes(&mut self) {
        let slots = self.known.values_mut().flat_map(|it| &mut it.slots);
        slots.for_each(Slot::drop_bulky_outcome);
    }

    /// Every client counts as cut off, and as heard just now. Returns the waiting calls in their order.
    pub fn restore(
        &mut self,
        records: &mut Records,
        now: Time,
        last_id: u64,
    ) -> Result<Vec<Interrupted>> {
        self.last_id = last_id;
        let mut sessions = records.take::<ClientId, SavedSession>(Kind::Session)?;
        sessions.sort_by_key(|(_, saved, _)| saved.id);
        for (client, saved, _) in sessions {
            let session = Session {
                id: saved.id,
                rank: saved.rank,
                refusal: saved.refusal,
                failure: saved.failure,
                has_expired: saved.has_expired,
                heard: now,
                is_cut: true,
                is_restored: true,
                ..Session::default()
            };
            self.known.insert(client, session);
            if saved.has_expired {
                self.remembered.push_back(client);
            } else {
                self.schedule_expiry(client);
            }
        }
        self.restore_slots(records)
    }

    fn restore_slots(&mut self, records: &mut Records) -> Result<Vec<Interrupted>> {
        let mut outcomes = HashMap::new();
        records.each(Kind::Outcome, |id: u64, reply: Reply, payload| {
            let mut blobs = Vec::new();
            if !payload.is_empty() {
                blobs.push(records.blob(payload, 0)?);
            }
            outcomes.insert(id, Answer::restored(reply, blobs, records.budget()));
            self.unsaved.last_outcome = id;
            Ok(())
        })?;
        let mut waits = Vec::new();
        for (call, (mut sequence, saved), _) in
            records.take::<CallId, (u64, SavedProgress)>(Kind::Slot)?
        {
            let progress = match saved {
                SavedProgress::Over => Progress::Released,
                SavedProgress::Done => Progress::Kept(Answer::done()),
                SavedProgress::Number { number } => Progress::Kept(Reply::Number(number).into()),
                SavedProgress::Outcome { id } => {
                    self.unsaved.refer(call, id);
                    let answer = outcomes.get(&id).cloned();
                    Progress::Kept(answer.ok_or_else(|| error!(DataLoss, "an outcome is missing"))?)
                }
                // It has had no effect but to wait, so it runs again as if it had never come.
                SavedProgress::Waiting { since, wait } => {
                    waits.push((call, sequence, since, wait));
                    sequence = sequence.saturating_sub(1);
                    Progress::Released
                }
            };
            let slot = self
                .slot(call)
                .ok_or_else(|| error!(DataLoss, "a session is missing"))?;
            *slot = Slot::restored(sequence, progress);
        }
        waits.sort_by_key(|(.., wait)| wait.order);
        Ok(waits)
    }
}

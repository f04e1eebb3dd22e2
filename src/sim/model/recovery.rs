//! What a crash changes in the state that was committed. All else is as it was.

use super::calls::{Wait, Waiter};
use super::joining::TaskPhase;
use super::{Model, Phase};
use crate::error::Code::Aborted;
use crate::error::Reason;
use crate::sim::outcome::{Failure, Outcome, Step};
use crate::state::Time;

/// An arrival with a larger payload is lost, and its client sends it again.
const SAVED_PAYLOAD_BYTES: usize = 4096;

impl Model {
    pub fn recover(&mut self, now: Time) {
        let awake = self.awake();
        (self.now, self.tick_due, self.paused) = (now, now, now - awake);
        self.recover_sessions();
        self.renew_lapses();
        self.reopen_notice();
        self.store.recognise_presets();
        for task in &mut self.tasks {
            task.join_timed_out = None;
        }
        self.waiters.retain(|waiter| {
            !matches!(&waiter.wait, Wait::Round(arrival) if arrival.payload.len() > SAVED_PAYLOAD_BYTES)
        });
        self.recover_slots();
        for waiter in self.waiters.clone() {
            self.resume(waiter);
        }
        self.serve_gets();
        self.serve_watchers();
        // Nobody is connected.
        self.notified.clear();
        self.step = Step::default();
    }

    /// A call keeps its place and its deadline, but sees the job as a call that came now would.
    fn resume(&mut self, mut waiter: Waiter) {
        let present = self.view_of(waiter.call.client);
        match &mut waiter.wait {
            Wait::Join(candidate) => {
                let task = self.task(candidate.rank);
                if self.config.single_generation && task.phase == TaskPhase::Left {
                    let refusal = Failure::from(Aborted).reason(Reason::Late);
                    return self.reply(waiter.call, Outcome::Failed(refusal));
                }
                let holder = task.holder().filter(|_| self.phase == Phase::Running);
                candidate.probe = holder.map(|holder| self.probe(holder));
            }
            Wait::Key(_, view)
            | Wait::Keys(_, view)
            | Wait::Presence(_, view)
            | Wait::KeysOrQueues(_, view)
            | Wait::Pop(_, view, _) => {
                *view = present;
                self.restore_presets(present.oldest);
            }
            Wait::Meet(..) | Wait::Changes => self.restore_presets(present.oldest),
            Wait::Shutdown | Wait::Round(_) | Wait::Lock(..) => {}
        }
        if let Some(old) = self.waiters.iter_mut().find(|old| old.call == waiter.call) {
            *old = waiter;
        }
    }
}

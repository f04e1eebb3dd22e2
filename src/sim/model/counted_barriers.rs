//! Barriers among any so many clients.

use std::time::Duration;

use super::calls::Wait;
use super::{MayWait, Model};
use crate::error::Code::InvalidArgument;
use crate::sim::outcome::Outcome;
use crate::state::CallId;

impl Model {
    pub(super) fn meet(
        &mut self,
        call: CallId,
        name: String,
        count: usize,
        timeout: Duration,
    ) -> MayWait {
        let present = self.present_at_barriers();
        let disagrees = present
            .iter()
            .any(|(_, at, theirs)| *at == name && *theirs != count);
        if count == 0 || disagrees {
            return Err(InvalidArgument.into());
        }
        self.wait_in_store(call, Wait::Meet(name, count), timeout)?;
        self.pass_barriers();
        Ok(None)
    }

    /// Each waiter whose control connection is up, with its barrier's name and count, oldest first.
    fn present_at_barriers(&self) -> Vec<(CallId, String, usize)> {
        let mut present = Vec::new();
        for waiter in &self.waiters {
            if let Wait::Meet(name, count) = &waiter.wait
                && !self.sessions[&waiter.call.client].is_cut
            {
                present.push((waiter.call, name.clone(), *count));
            }
        }
        present
    }

    pub(super) fn pass_barriers(&mut self) {
        for (_, name, count) in self.present_at_barriers() {
            let mut party = self.present_at_barriers();
            party.retain(|(_, at, theirs)| *at == name && *theirs == count);
            for (call, ..) in party.get(..count).unwrap_or_default() {
                self.reply(*call, Outcome::done());
            }
        }
    }
}

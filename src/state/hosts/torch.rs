//! What differs for tasks that were written for torchrun, and so know nothing of the coordinator.

use super::{Context, Hosts};
use crate::protocol::hosts::RolePlace;
use crate::state::call::{ClientId, Step};

impl Hosts {
    pub(super) fn runs_torch(&self, client: ClientId) -> bool {
        self.table
            .get(client)
            .is_some_and(|host| host.torch_role.is_some())
    }

    /// Whether some task of the generation stops for SIGTERM, and for no notice.
    pub(super) fn needs_signal_to_stop(&self) -> bool {
        self.slots
            .all()
            .iter()
            .any(|slot| self.runs_torch(slot.client))
    }

    /// Such tasks would never hear of an operator's notice, so it counts as SIGTERM to the job.
    pub fn preempt_torch(&mut self, context: Context<'_>) {
        if self.table.iter().any(|(_, host)| host.torch_role.is_some()) {
            self.needs_review = true;
            self.preempt_job(context);
        }
    }

    /// Answers with a host's place in its role, if it has tasks.
    pub fn role_place(&self, client: ClientId) -> Step {
        let place = self.table.get(client).and_then(|own| {
            let tasks_of_role = |slots: usize| {
                let hosts = self
                    .slots
                    .all()
                    .iter()
                    .take(slots)
                    .filter_map(|it| self.table.get(it.client));
                hosts
                    .filter(|host| host.torch_role == own.torch_role)
                    .map(|host| host.tasks())
                    .sum()
            };
            Some(RolePlace {
                first_rank: tasks_of_role(own.part?.host_rank),
                size: tasks_of_role(usize::MAX),
            })
        });
        Step::Done(self.answer(&place))
    }
}

//! Which job a host has come for, and whether another may follow one that has ended.

use super::Hosts;
use crate::error::{Result, error};
use crate::protocol::hosts::{JobIdentity, Order};
use crate::text::quoted;

impl Hosts {
    /// A run id, or a state directory, is one job. That goes on after a preemption, as when it is requeued.
    pub(super) fn may_begin_again(&self) -> bool {
        self.has_ended() && !self.is_held && (!self.serves_one_job || self.may_resume)
    }

    /// Whether the next host says what the job's command is.
    pub(super) fn is_open_to_any_command(&self) -> bool {
        let is_untouched = self.is_gathering() && self.slots.all().is_empty() && self.is_empty();
        self.command.is_none() || (!self.serves_one_job && self.may_begin_again()) || is_untouched
    }

    pub(super) fn check_identity(&self, identity: &JobIdentity) -> Result<()> {
        if identity.run_id != self.run_id {
            return Err(error!(
                InvalidArgument,
                "the host has the run id {}, but this coordinator has {} (--run-id)",
                quoted(&identity.run_id),
                quoted(&self.run_id)
            ));
        }
        let is_same = self.command == Some(identity.command);
        if is_same || !self.run_id.is_empty() || self.is_open_to_any_command() {
            return Ok(());
        }
        if self.has_ended() && self.serves_one_job {
            return Err(error!(
                InvalidArgument,
                "the state directory is that of a job with another command, which has ended; give a new job a new directory"
            ));
        }
        Err(error!(
            InvalidArgument,
            "this coordinator's job has another command than this host's, and so is taken for another job; \
             for one job whose hosts run different commands, give the coordinator and every host one --run-id"
        ))
    }

    /// The order that ended the job, for a host that would otherwise exit without a word, and without having run.
    pub(super) fn for_latecomer(mut exit: Order) -> Order {
        if let Order::Exit {
            failure: None,
            note: note @ None,
            ..
        } = &mut exit
        {
            *note = Some(
                "the job had finished before this host came, so nothing was run here".to_owned(),
            );
        }
        exit
    }
}

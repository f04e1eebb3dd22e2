//! Which round an arrival is for, and whether it is fit to take part.

use std::time::Duration;

use super::combine::{Contribution, check_agreement};
use super::series::Series;
use super::{Rounds, Target};
use crate::budget::Payload;
use crate::cluster::ranks::RankSet;
use crate::error::{Error, Result, error};
use crate::limits::check_name;
use crate::protocol::{Operation, Scope};
use crate::state::answer::Answer;
use crate::state::call::CallId;

impl Rounds {
    pub(super) fn target(
        &self,
        scope: Scope,
        name: String,
        listed: RankSet,
        timeout: Duration,
    ) -> Result<Target> {
        let members = match scope {
            Scope::Live { live_set } => self.live_sets.members(live_set)?,
            _ if scope == Scope::Devices || listed.is_empty() => self.config.layout.everyone(),
            _ => listed,
        };
        let (name, timeout) = if scope == Scope::Devices {
            (
                String::new(),
                self.config.devices_timeout.unwrap_or(timeout),
            )
        } else {
            self.check_round_name(&name)?;
            (name, timeout)
        };
        Ok(Target {
            series: Series::new(scope, name, &members),
            members,
            timeout,
        })
    }

    pub(super) fn check_round_name(&self, name: &str) -> Result<()> {
        if name.is_empty() {
            return Err(error!(
                InvalidArgument,
                "the name of a barrier or collective is empty"
            ));
        }
        check_name(name, self.config.limits.key_bytes)
    }

    pub(super) fn check_is_listed(&self, rank: u32, members: &RankSet) -> Result<()> {
        self.config.layout.check(members)?;
        if !members.contains(rank) {
            let task = self.config.layout.task(rank);
            return Err(error!(
                InvalidArgument,
                "{task} is not among the tasks that it listed"
            ));
        }
        Ok(())
    }

    /// The others go on using the topology that they have, so a replacement must fit into it.
    pub(super) fn check_same_devices(
        &self,
        exchanged: &Answer,
        rank: u32,
        devices: &[u8],
    ) -> Result<()> {
        if exchanged.part(rank as usize) != Some(devices) {
            let task = self.config.layout.task(rank);
            return Err(error!(
                Internal,
                "{task} has other devices than it had in this generation's device exchange"
            ));
        }
        Ok(())
    }

    /// Checks an arrival in itself, and against one that is there. All of those agree already.
    pub(super) fn check_arrival(
        &self,
        target: &Target,
        rank: u32,
        call: CallId,
        operation: Operation,
        payload: Result<Payload>,
    ) -> Result<Contribution> {
        let layout = &self.config.layout;
        let Target {
            series, members, ..
        } = target;
        if let Operation::Spoil { code, message } = operation {
            return Err(Error::new(
                code,
                format!("{}: {message}", layout.task(rank)),
            ));
        }
        self.check_is_listed(rank, members)?;
        let open = self.open.get(series);
        if let Some(round) = open
            && round.members != *members
        {
            return Err(error!(
                InvalidArgument,
                "{} listed the tasks {}, but others listed {}",
                layout.task(rank),
                layout.names(members.iter()),
                layout.names(round.members.iter())
            ));
        }
        let contribution =
            Contribution::new(series.scope(), members, rank, call, operation, payload?)?;
        if let Some((other_rank, other)) = open.and_then(|round| round.arrivals.first_key_value()) {
            check_agreement(layout, (*other_rank, other), (rank, &contribution))?;
        }
        Ok(contribution)
    }
}

//! One-shot barriers and the device exchange.

use std::sync::Arc;
use std::time::Duration;

use super::arrivals::arrive;
use super::group::spoil;
use super::handle::Agent;
use super::join::Membership;
use super::pending::Pending;
use super::session::{Call, unexpected};
use crate::cluster::ranks::RankSet;
use crate::cluster::task::IntoTask;
use crate::cluster::topology::{Device, Topology};
use crate::error::{Result, error};
use crate::limits::check_name;
use crate::protocol::{Operation, Reply, Request, Scope, decode_topology, encode, split_payload};
use crate::text::quoted;

const EVERYONE: [usize; 0] = [];

/// An arrival that is ready to be sent.
struct Arrival {
    membership: Arc<Membership>,
    id: String,
    request: Request,
}

impl Arrival {
    fn send(self, call: Call) -> Result<()> {
        let passage = arrive(&self.membership, call, self.request);
        if !passage.has_taken_turn {
            self.membership.used_barriers.lock().remove(&self.id);
        }
        passage.outcome
    }
}

impl Agent {
    fn prepare(
        &self,
        id: &str,
        tasks: impl IntoIterator<Item = impl IntoTask>,
        timeout: Duration,
    ) -> Result<(Call, Arrival)> {
        let membership = self.member.running()?;
        check_name(id, membership.session.params().key_bytes)?;
        let call = self.member.call(&membership)?;
        if !membership.used_barriers.lock().insert(id.to_owned()) {
            return Err(error!(
                FailedPrecondition,
                "{} has already used the barrier {}; for one that can be used again, see Group::barrier",
                self.task(),
                quoted(id)
            ));
        }
        let (members, operation) = match membership.joined.layout.ranks_of(tasks) {
            Ok(members) => (members, Operation::Barrier),
            Err(fault) => (RankSet::default(), spoil(&fault)),
        };
        let request = Request::Round {
            scope: Scope::OneShot,
            name: id.to_owned(),
            members,
            operation,
            timeout,
        };
        let arrival = Arrival {
            membership,
            id: id.to_owned(),
            request,
        };
        Ok((call, arrival))
    }

    /// Waits until every task has reached the barrier `id`, which can be used once.
    ///
    /// The first caller sets the deadline, and all get the same outcome. A timeout does not fail the cluster;
    /// its error has the [missing](crate::Error::missing) tasks, and says where they are instead.
    pub fn wait_at_barrier(&self, id: impl AsRef<str>, timeout: Duration) -> Result<()> {
        self.wait_at_barrier_among(id, EVERYONE, timeout)
    }

    /// Like [`wait_at_barrier`](Self::wait_at_barrier), among `tasks` only. An empty list means all.
    pub fn wait_at_barrier_among(
        &self,
        id: impl AsRef<str>,
        tasks: impl IntoIterator<Item = impl IntoTask>,
        timeout: Duration,
    ) -> Result<()> {
        let (call, arrival) = self.prepare(id.as_ref(), tasks, timeout)?;
        arrival.send(call)
    }

    /// Starts a [`wait_at_barrier`](Self::wait_at_barrier). Cancelling it takes back only this task's arrival.
    pub fn start_wait_at_barrier(
        &self,
        id: impl AsRef<str>,
        timeout: Duration,
    ) -> Result<Pending<()>> {
        self.start_wait_at_barrier_among(id, EVERYONE, timeout)
    }

    /// Starts a [`wait_at_barrier_among`](Self::wait_at_barrier_among).
    pub fn start_wait_at_barrier_among(
        &self,
        id: impl AsRef<str>,
        tasks: impl IntoIterator<Item = impl IntoTask>,
        timeout: Duration,
    ) -> Result<Pending<()>> {
        let (call, arrival) = self.prepare(id.as_ref(), tasks, timeout)?;
        Pending::start(call, |call| arrival.send(call))
    }

    /// Fails the barrier `id` with `Cancelled` for present and future callers.
    pub fn cancel_barrier(&self, id: impl AsRef<str>) -> Result<()> {
        let request = Request::CancelBarrier {
            name: id.as_ref().to_owned(),
        };
        self.member.running_call()?.ask(request, &[])?;
        Ok(())
    }

    /// Starts a [`cancel_barrier`](Self::cancel_barrier).
    pub fn start_cancel_barrier(&self, id: impl AsRef<str>) -> Result<Pending<()>> {
        let request = Request::CancelBarrier {
            name: id.as_ref().to_owned(),
        };
        Pending::start(self.member.running_call()?, |mut call| {
            call.ask(request, &[]).map(drop)
        })
    }

    /// Waits for every task's devices, and gives all the same topology. A second call returns it again.
    pub fn enumerate_devices(
        &self,
        devices: impl IntoIterator<Item = Device>,
        timeout: Duration,
    ) -> Result<Topology> {
        let membership = self.member.running()?;
        if let Some(topology) = self.topology() {
            return Ok(topology);
        }
        let request = Request::Round {
            scope: Scope::Devices,
            name: String::new(),
            members: RankSet::default(),
            operation: Operation::AllGather,
            timeout,
        };
        let payload = encode(&Vec::from_iter(devices));
        let response = self.member.call(&membership)?.wait(request, &[&payload])?;
        let Reply::Parts { lengths } = response.reply else {
            return Err(unexpected());
        };
        let parts = split_payload(&response.payload, lengths)?;
        let topology = decode_topology(&membership.joined.layout, parts.into_iter())?;
        *membership.topology.lock() = Some(topology.clone());
        Ok(topology)
    }

    /// The result of [`enumerate_devices`](Self::enumerate_devices), until a `reset`.
    pub fn topology(&self) -> Option<Topology> {
        self.member.sessions.owner.check().ok()?;
        self.member.membership()?.topology.lock().clone()
    }
}

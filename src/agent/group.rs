//! Groups of tasks, and their reusable barrier.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::arrivals::arrive;
use super::handle::Agent;
use super::member::Member;
use super::pending::Pending;
use super::session::{Response, unexpected};
use crate::cluster::ranks::RankSet;
use crate::cluster::task::{IntoTask, TaskId};
use crate::error::{Code, Error, Result, error};
use crate::limits::check_value;
use crate::protocol::{Operation, Reply, Request, Scope};
use crate::text::clip;

/// Some tasks, this one among them, that meet in rounds. A rank here is a place within the group.
///
/// A series of rounds is known by its name and its members, and each task's k-th call belongs to round k.
/// The first caller sets a round's deadline. A round that fails does so for all, and the group stays usable.
#[derive(Clone)]
pub struct Group {
    member: Arc<Member>,
    /// Empty for the whole cluster.
    members: RankSet,
    /// Set for a live group.
    live_set: Option<LiveMembers>,
}

#[derive(Clone)]
struct LiveMembers {
    /// The coordinator's id for this live set.
    id: u64,
    /// By rank.
    incarnations: Arc<[u64]>,
}

/// Fails the round for everyone, so that nobody waits for a task whose arguments are wrong.
pub(super) fn spoil(fault: &Error) -> Operation {
    Operation::Spoil {
        code: fault.code(),
        message: fault.message().to_owned(),
    }
}

impl Agent {
    /// Every task.
    pub fn world(&self) -> Group {
        Group {
            member: self.member.clone(),
            members: RankSet::default(),
            live_set: None,
        }
    }

    /// These tasks, in task order. This task must be one of them. It does no I/O.
    pub fn group(&self, tasks: impl IntoIterator<Item = impl IntoTask>) -> Result<Group> {
        self.own_group(self.member.running()?.joined.layout.ranks_of(tasks)?)
    }

    /// The tasks of one job, which must be this task's. It does no I/O.
    pub fn job(&self, name: impl AsRef<str>) -> Result<Group> {
        let membership = self.member.running()?;
        let job = membership.joined.layout.job(name.as_ref())?;
        self.own_group(RankSet::range(job.first_rank, job.tasks))
    }

    fn own_group(&self, members: RankSet) -> Result<Group> {
        if !members.contains(self.member.rank()) {
            return Err(error!(
                InvalidArgument,
                "{} is not in the group that it asked for",
                self.task()
            ));
        }
        Ok(Group {
            members,
            ..self.world()
        })
    }

    /// The tasks that had reported the same host name when this one joined. Until then, only this one.
    ///
    /// A replacement takes over its predecessor's group, even on another host, since the survivors
    /// keep theirs.
    pub fn host_group(&self) -> Group {
        let members = match self.member.membership() {
            Some(membership) => membership.joined.neighbours.clone(),
            None => RankSet::range(self.member.rank(), 1),
        };
        Group {
            members,
            ..self.world()
        }
    }

    /// Waits until every live task has called this, and gives them all the same group.
    ///
    /// Its rounds fail with `Internal` as soon as a member dies, leaves or shuts down; then ask for a new one.
    pub fn live_group(&self, timeout: Duration) -> Result<Group> {
        let membership = self.member.running()?;
        let response = self
            .member
            .call(&membership)?
            .wait(Request::LiveGroup { timeout }, &[])?;
        let Reply::LiveSet(live_set) = response.reply else {
            return Err(unexpected());
        };
        membership.joined.layout.check(&live_set.members)?;
        Ok(Group {
            live_set: Some(LiveMembers {
                id: live_set.id,
                incarnations: live_set.incarnations.into(),
            }),
            ..self.own_group(live_set.members)?
        })
    }
}

impl Group {
    /// How many tasks it has.
    pub fn size(&self) -> usize {
        if self.members.is_empty() {
            self.member.world_size()
        } else {
            self.members.len()
        }
    }

    /// This task's place within it.
    pub fn rank(&self) -> usize {
        let rank = self.member.rank();
        self.members.position(rank).unwrap_or(rank as usize)
    }

    /// Its tasks, by rank.
    pub fn tasks(&self) -> Vec<TaskId> {
        let names = self.member.with_layout(|layout| {
            if self.members.is_empty() {
                layout.names(0..layout.size())
            } else {
                layout.names(self.members.iter())
            }
        });
        names.unwrap_or_default().as_slice().to_vec()
    }

    /// The incarnations of a [live group](Agent::live_group)'s tasks, by rank. Other groups have none.
    pub fn incarnations(&self) -> Option<&[u64]> {
        let live_set = self.live_set.as_ref()?;
        Some(&live_set.incarnations)
    }

    /// Waits until every member has called this as often as this task has, under this name.
    pub fn barrier(&self, name: impl AsRef<str>, timeout: Duration) -> Result<()> {
        let request = self.request(name.as_ref(), Operation::Barrier, timeout);
        let membership = self.member.running()?;
        arrive(&membership, self.member.call(&membership)?, request).outcome
    }

    /// A barrier that also tells every member the same thing: whether a task outside this group is
    /// waiting in [`Agent::live_group`]. If so, all should ask for a new live group to let it in.
    pub fn has_newcomers(&self, name: impl AsRef<str>, timeout: Duration) -> Result<bool> {
        let response = self.round(name.as_ref(), Ok(Operation::CountNewcomers), &[], timeout)?;
        Ok(response.number()? > 0)
    }

    /// Takes this task's turn under this name, and fails that round for every member with `InvalidArgument`.
    ///
    /// Call it in place of a collective whose arguments cannot be made. A task that skipped its turn would meet
    /// the others' earlier round with its next call.
    pub fn fail_round(&self, name: impl AsRef<str>, why: impl AsRef<str>) {
        let why = clip(why.as_ref().to_owned(), 4 << 10);
        let fault = Err(Error::new(Code::InvalidArgument, why));
        // Any other failure shows in the next call.
        drop(self.round(name.as_ref(), fault, &[], Duration::MAX));
    }

    /// Starts a [`barrier`](Self::barrier). Cancelling it takes back this task's arrival.
    pub fn start_barrier(&self, name: impl AsRef<str>, timeout: Duration) -> Result<Pending<()>> {
        let request = self.request(name.as_ref(), Operation::Barrier, timeout);
        let membership = self.member.running()?;
        Pending::start(self.member.call(&membership)?, move |call| {
            arrive(&membership, call, request).outcome
        })
    }

    fn request(&self, name: &str, operation: Operation, timeout: Duration) -> Request {
        let scope = match &self.live_set {
            Some(live_set) => Scope::Live {
                live_set: live_set.id,
            },
            None => Scope::Reusable,
        };
        Request::Round {
            scope,
            name: name.to_owned(),
            members: self.members.clone(),
            operation,
            timeout,
        }
    }

    /// Takes this task's turn in a round. With wrong arguments it spoils the round instead.
    pub(super) fn round(
        &self,
        name: &str,
        operation: Result<Operation>,
        payload: &[&[u8]],
        timeout: Duration,
    ) -> Result<Response> {
        let mut call = self.member.running_call()?;
        let length = payload.iter().map(|part| part.len()).sum();
        let fits = check_value(length, call.session().params().value_bytes);
        match fits.and(operation) {
            Ok(operation) => call.wait(self.request(name, operation, timeout), payload),
            Err(fault) => call.wait(self.request(name, spoil(&fault), timeout), &[]),
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("size", &self.size())
            .field("rank", &self.rank())
            .finish_non_exhaustive()
    }
}

//! What the coordinator answers on a call connection. Lengths say how the frame's payload divides.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use super::codec::{choice, malformed, record};
use crate::cluster::layout::Layout;
use crate::cluster::ranks::RankSet;
use crate::cluster::task::{TaskId, TaskStatus};
use crate::error::{Error, Result};
use crate::protocol::sync_point::Agreement;

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    /// Not yet an outcome: the call is alive.
    Waiting,
    Failed(Error),
    /// Success, with the value, if there is one, as the payload.
    Done,
    Number(i64),
    Parts {
        lengths: Vec<u32>,
    },
    Changes(Vec<Change>),
    Tasks(Vec<TaskStatus>),
    Joined(Joined),
    LiveSet(LiveSet),
    /// `None` for a lock that is free.
    Holder(Option<LockHolder>),
}
choice!(Reply, "reply":
    0x80 => Waiting, 0x81 => Failed(error), 0x82 => Done, 0x83 => Number(number), 0x84 => Parts { lengths },
    0x85 => Changes(changes), 0x86 => Tasks(tasks), 0x87 => Joined(joined), 0x88 => LiveSet(live_set),
    0x89 => Holder(holder));

/// A key and the length of its value, or no length if it was deleted.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub key: Arc<str>,
    pub length: Option<u32>,
}
record!(Change: key, length);

#[derive(Clone, Debug, PartialEq)]
pub struct Joined {
    pub generation: u64,
    pub layout: Layout,
    /// The tasks that gave the same host name, this one included.
    pub neighbours: RankSet,
    /// Where tasks on other hosts reach the coordinator's host.
    pub coordinator_ip: Option<IpAddr>,
    pub agreement: Agreement,
}
record!(Joined: generation, layout, neighbours, coordinator_ip, agreement);

/// The payload of a `Joined`, for a process that joins a generation which is already running.
#[derive(Clone, Debug, PartialEq)]
pub struct LateJoin {
    /// Its place among the members on its host.
    pub local_rank: u32,
    /// The agreed steps that no member is known to have passed.
    pub sync_points: Vec<u64>,
}
record!(LateJoin: local_rank, sync_points);

/// A live group.
#[derive(Clone, Debug, PartialEq)]
pub struct LiveSet {
    pub id: u64,
    pub members: RankSet,
    pub incarnations: Vec<u64>,
}
record!(LiveSet: id, members, incarnations);

/// The process that holds a lock. `Display` gives words such as `worker:1 on host n02, pid 811`.
#[derive(Clone, Debug, PartialEq)]
pub struct LockHolder {
    /// `None` for a client that is no task.
    pub task: Option<TaskId>,
    pub host: String,
    /// `None` if the lock was restored from a record that has no pid.
    pub pid: Option<u32>,
    /// The holder has failed or ended, and keeps the lock only until its lease runs out.
    pub is_lapsing: bool,
}
record!(LockHolder: task, host, pid, is_lapsing);

impl fmt::Display for LockHolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.task {
            Some(task) => write!(f, "{task} on host {}", self.host)?,
            None => write!(f, "a client on host {}", self.host)?,
        }
        if let Some(pid) = self.pid {
            write!(f, ", pid {pid}")?;
        }
        if self.is_lapsing {
            f.write_str(", until its lease runs out")?;
        }
        Ok(())
    }
}

/// Divides a payload by lengths, which must add up to it.
pub fn split_payload(
    mut payload: &[u8],
    lengths: impl IntoIterator<Item = u32>,
) -> Result<Vec<&[u8]>> {
    let mismatch = || malformed("its lengths do not add up to its payload");
    let mut parts = Vec::new();
    for length in lengths {
        parts.push(payload.split_off(..length as usize).ok_or_else(mismatch)?);
    }
    if !payload.is_empty() {
        return Err(mismatch());
    }
    Ok(parts)
}

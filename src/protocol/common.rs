//! The encodings of the types that many messages share.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use super::codec::{Wire, choice, decode, malformed, record};
use crate::cluster::layout::Layout;
use crate::cluster::ranks::{MAX_TASKS, RankSet, Run};
use crate::cluster::task::{TaskId, TaskList, TaskState, TaskStatus};
use crate::cluster::topology::{Device, Topology};
use crate::error::{Code, Details, Error, Lineage, Reason, Result, error};
use crate::protocol::sync_point::{Agreement, Proposal};

record!(Run: first, count, step);
record!(TaskId: job, index);
record!(TaskStatus: task, state, incarnation, host, pid, since_heartbeat, error);
record!(Device: ordinal, name, vendor, kind, attributes);
record!(Proposal: notice, step);
record!(Agreement: notices, settled, step);
choice!(TaskState, "task state": 0 => Disconnected, 1 => Connected, 2 => Error);

impl Wire for Reason {
    fn put(&self, out: &mut Vec<u8>) {
        // A peer cannot decode an error whose reason it does not know.
        let sent = match self {
            Reason::Stopped => Reason::Plain,
            _ => *self,
        };
        out.push(sent as u8);
    }

    fn take(input: &mut &[u8]) -> Result<Reason> {
        use Reason::*;
        let tag = u8::take(input)?;
        let mut sent = [
            Plain,
            Fatal,
            Late,
            Withdrawn,
            UnknownTask,
            Forgotten,
            Restarted,
        ]
        .into_iter();
        sent.find(|reason| *reason as u8 == tag)
            .ok_or_else(|| error!(Unimplemented, "unknown reason {tag:#04x}"))
    }
}

/// Indices and counts take 32 bits. A larger one saturates, and is then refused as unknown.
impl Wire for usize {
    fn put(&self, out: &mut Vec<u8>) {
        u32::try_from(*self).unwrap_or(u32::MAX).put(out);
    }

    fn take(input: &mut &[u8]) -> Result<usize> {
        Ok(u32::take(input)? as usize)
    }
}

impl Wire for Code {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(*self as u8);
    }

    fn take(input: &mut &[u8]) -> Result<Code> {
        Code::from_number(u8::take(input)?)
            .ok_or_else(|| malformed("an error code is not from 1 to 16"))
    }
}

impl Wire for RankSet {
    fn put(&self, out: &mut Vec<u8>) {
        self.runs().to_vec().put(out);
    }

    fn take(input: &mut &[u8]) -> Result<RankSet> {
        RankSet::from_runs(&Vec::take(input)?)
            .ok_or_else(|| malformed("ranks do not ascend, or are too large"))
    }
}

impl Wire for Layout {
    fn put(&self, out: &mut Vec<u8>) {
        self.counts().put(out);
    }

    fn take(input: &mut &[u8]) -> Result<Layout> {
        Layout::new(Vec::take(input)?)
    }
}

impl Wire for IpAddr {
    fn put(&self, out: &mut Vec<u8>) {
        match self {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets().put(out),
            IpAddr::V6(ip) => ip.octets().put(out),
        }
    }

    fn take(input: &mut &[u8]) -> Result<IpAddr> {
        Ok(Ipv6Addr::from(<[u8; 16]>::take(input)?).to_canonical())
    }
}

impl Wire for BTreeMap<String, String> {
    fn put(&self, out: &mut Vec<u8>) {
        Vec::from_iter(self.clone()).put(out);
    }

    fn take(input: &mut &[u8]) -> Result<Self> {
        Ok(Vec::take(input)?.into_iter().collect())
    }
}

impl Wire for Error {
    fn put(&self, out: &mut Vec<u8>) {
        let Details {
            code,
            reason,
            message,
            missing,
            lineage,
        } = &*self.0;
        code.put(out);
        reason.put(out);
        message.put(out);
        missing.jobs.put(out);
        match lineage {
            Lineage::Unrelated => out.push(0),
            Lineage::Root { origin, reported } => {
                out.push(1);
                origin.put(out);
                reported.put(out);
            }
            Lineage::Follows(cause) => {
                out.push(2);
                cause.put(out);
            }
        }
    }

    fn take(input: &mut &[u8]) -> Result<Error> {
        take_error(input, false)
    }
}

fn take_error(input: &mut &[u8], is_cause: bool) -> Result<Error> {
    let code = Wire::take(input)?;
    let reason = Wire::take(input)?;
    let message = Wire::take(input)?;
    let missing = TaskList::new(Vec::take(input)?);
    if missing.len() > MAX_TASKS as usize {
        return Err(malformed("an error lists too many tasks"));
    }
    let lineage = match (u8::take(input)?, is_cause) {
        (0, false) => Lineage::Unrelated,
        (1, _) => Lineage::Root {
            origin: Wire::take(input)?,
            reported: Wire::take(input)?,
        },
        (2, false) => Lineage::Follows(take_error(input, true)?),
        _ => return Err(malformed("an error's cause is not a root cause")),
    };
    Ok(Error(Arc::new(Details {
        code,
        reason,
        message,
        missing,
        lineage,
    })))
}

/// The topology that the parts of a device exchange describe, one part for each rank.
pub fn decode_topology<'a>(
    layout: &Layout,
    parts: impl Iterator<Item = &'a [u8]>,
) -> Result<Topology> {
    let mut lists = Vec::new();
    for (rank, part) in (0..layout.size()).zip(parts) {
        lists.push((layout.task(rank), decode(part)?));
    }
    Ok(Topology::new(lists))
}

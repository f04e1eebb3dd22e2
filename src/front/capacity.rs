//! How many connections this process can hold without running out of anything.

use rustix::process::{Resource, getrlimit};

use super::accept::AcceptLimits;
use crate::error::{Result, error};
use crate::limits::Limits;
use crate::sys::threads;
use crate::text::show_size;
use crate::transport::net::SMALL_STACK;
use crate::transport::tls;

/// Descriptors left for the listeners, the logs and the rest of the program.
const OTHER_DESCRIPTORS: u64 = 32;
/// A thread has a stack, a signal stack and a guard for each. Past the limit, std aborts the process.
const MAPPINGS_PER_THREAD: u64 = 4;
const OTHER_MAPPINGS: u64 = 4096;
const THREAD_BYTES: u64 = SMALL_STACK as u64 + (96 << 10);
/// Beyond the tasks' own: the least room for operators' commands, and for handshakes.
const SPARE: usize = 4;
/// If so few tasks do not fit, a limit is at fault, and relays are not the cure.
const FEW_TASKS: usize = 256;

#[derive(Clone, Debug)]
pub struct Capacity {
    /// How many connections fit in all.
    total: usize,
    /// One control and one call connection for each task.
    reserved: usize,
    /// How many handshakes may come at once, as when a generation starts.
    burst: usize,
    /// Why the tasks do not all fit without relays, if they do not.
    pub shortage: Option<String>,
}

/// A bound on the number of connections, and how to lift it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Ceiling {
    connections: u64,
    advice: String,
}

impl Ceiling {
    fn of_settings(limits: &Limits) -> Option<Ceiling> {
        let limit = limits.connections?;
        Some(Ceiling {
            connections: limit as u64,
            advice: format!(
                "the connection limit is {limit}; raise it (connections, --max-connections)"
            ),
        })
    }

    fn of_descriptors(need: u64) -> Option<Ceiling> {
        let limit = getrlimit(Resource::Nofile).current?;
        let enough = need + OTHER_DESCRIPTORS;
        Some(Ceiling {
            connections: limit.saturating_sub(OTHER_DESCRIPTORS),
            advice: format!("the descriptor limit is {limit}; raise `ulimit -n` to {enough}"),
        })
    }

    fn of_mappings(need: u64) -> Option<Ceiling> {
        let limit = threads::most_mappings()?;
        let enough = need * MAPPINGS_PER_THREAD + OTHER_MAPPINGS;
        Some(Ceiling {
            connections: limit.saturating_sub(OTHER_MAPPINGS) / MAPPINGS_PER_THREAD,
            advice: format!("vm.max_map_count is {limit}; raise it to {enough}"),
        })
    }

    fn of_memory(limits: &Limits, has_tls: bool) -> Option<Ceiling> {
        let set = [Resource::Data, Resource::As].map(|kind| getrlimit(kind).current);
        let limit = set.into_iter().flatten().min()?;
        let shown = show_size(limit);
        if limits.store_bytes >= limit {
            crate::logging::warn!(
                "the memory limit of {shown} is below the store's; lower store_bytes (--max-store)"
            );
        }
        let for_threads = (limit.saturating_sub(limits.store_bytes) / 3).max(limit / 16);
        let tls_bytes = if has_tls { tls::CONNECTION_BYTES } else { 0 };
        Some(Ceiling {
            connections: for_threads / (THREAD_BYTES + tls_bytes),
            advice: format!("the memory limit is {shown}; raise it, or lower --max-store"),
        })
    }
}

impl Capacity {
    pub fn of_this_process(limits: &Limits, tasks: usize, has_tls: bool) -> Result<Capacity> {
        let need = 2 * tasks + 2 * SPARE;
        let ceilings = [
            Ceiling::of_settings(limits),
            Ceiling::of_descriptors(need as u64),
            Ceiling::of_mappings(need as u64),
            Ceiling::of_memory(limits, has_tls),
        ];
        let (total, advice) = match ceilings.into_iter().flatten().min() {
            Some(lowest) => (lowest.connections, lowest.advice),
            None => (1 << 16, "no more are allowed".to_owned()),
        };
        if total < need as u64 {
            return Err(error!(
                ResourceExhausted,
                "{tasks} tasks need {need} connections, but only {total} fit: {advice}"
            ));
        }
        threads::check(tasks)?;
        Ok(Capacity {
            total: usize::try_from(total).unwrap_or(usize::MAX),
            reserved: 2 * tasks,
            burst: 2 * tasks,
            shortage: None,
        })
    }

    /// Sets nothing aside for a large job that does not fit, whose tasks may yet come through relays.
    pub fn with_relays_if_need_be(
        limits: &Limits,
        tasks: usize,
        has_tls: bool,
    ) -> Result<Capacity> {
        match Capacity::of_this_process(limits, tasks, has_tls) {
            Err(shortage) if tasks > FEW_TASKS => {
                let mut capacity = Capacity::of_this_process(limits, 0, has_tls)?;
                capacity.expect_any_number();
                let shortage = format!("{}; or have them come through relays", shortage.message());
                crate::logging::info!("{shortage}");
                capacity.shortage = Some(shortage);
                Ok(capacity)
            }
            capacity => capacity,
        }
    }

    /// Hosts and relays may bring as many tasks as fit, and those all connect together.
    pub fn expect_any_number(&mut self) {
        self.burst = self.total / 2;
    }

    /// How many tasks have connections set aside for them.
    pub fn tasks(&self) -> usize {
        self.reserved / 2
    }

    /// What stores, watches and further calls in flight may take. The rest is kept for handshakes.
    pub fn shared(&self) -> usize {
        let unreserved = self.total - self.reserved;
        unreserved - (unreserved / 8).clamp(SPARE, 256)
    }

    pub fn limits(&self) -> AcceptLimits {
        AcceptLimits {
            connections: self.total,
            unidentified: self.burst + 256,
            expected: self.reserved,
        }
    }
}

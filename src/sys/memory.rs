//! The system's limits on this process's memory, and a guard that keeps the store clear of them.
//!
//! The budget counts what the store holds. The allocator can hold far more, in gaps that it cannot
//! give back, and the rest of the program takes its share. An allocation that fails aborts the
//! process, and a cgroup kills it. So the guard asks the kernel what is in use, and refuses while
//! there is still a reserve for all that is not charged.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use super::cgroup::{self, number_in};
use crate::budget::{Guard, Purpose};
use crate::error::{Error, Result, error};
use crate::text::show_size;

const MIB: u64 = 1 << 20;
/// The first version of cgroups writes "no limit" as a number above this.
const UNLIMITED: u64 = 1 << 60;
/// A coordinator that holds no more than this is not what fills the memory, and refusing would not help.
const MODEST_STORE: u64 = 4 * MIB;
/// What must be left for even that, or for one more thread.
const LAST_RESERVE: u64 = 2 * MIB;
const SMALL_VALUE: u64 = 4096;
/// The most that may be granted between two readings, and the least that one grant counts as.
const MOST_UNREAD: u64 = 16 * MIB;
const LEAST_GRANT: u64 = 16 << 10;

/// How much more this host and its control groups can hold, with a tenth of each left over.
#[cfg(feature = "cli")]
pub fn headroom() -> u64 {
    let text = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let bytes = |label| {
        super::processes::field(&text, label)
            .and_then(|it| it.parse::<u64>().ok())
            .unwrap_or(0)
            << 10
    };
    let groups = super::cgroup::directories("memory");
    let limits = groups.iter().filter_map(|it| MemoryLimit::of_group(it));
    let of_host = bytes("MemAvailable:").saturating_sub(bytes("MemTotal:") / 10);
    limits
        .map(|it| (it.bytes - it.bytes / 10).saturating_sub(it.used()))
        .fold(of_host, u64::min)
}

#[derive(Debug)]
struct MemoryLimit {
    name: String,
    bytes: u64,
    /// Whether an allocation fails at the limit. A cgroup first reclaims and swaps.
    is_hard: bool,
    /// It stays open, since descriptors may have run out when it is needed.
    usage: File,
    /// The lines of that file whose numbers add up to what is in use, and the bytes in their unit.
    labels: &'static [&'static str],
    unit: u64,
}

impl MemoryLimit {
    fn of_process() -> Vec<MemoryLimit> {
        let read = |resource, name: &str, labels| {
            Some(MemoryLimit {
                name: name.to_owned(),
                bytes: getrlimit(resource).current?,
                is_hard: true,
                usage: File::open("/proc/self/status").ok()?,
                labels,
                unit: 1024,
            })
        };
        let mut limits = Vec::from_iter(read(Resource::Data, "`ulimit -d`", &["VmData:"]));
        limits.extend(read(Resource::As, "`ulimit -v`", &["VmSize:"]));
        limits
    }

    /// Cached files are not counted, since the kernel drops them first.
    fn of_group(directory: &Path) -> Option<MemoryLimit> {
        let read = |file, labels| {
            let path = directory.join(file);
            Some(MemoryLimit {
                name: path.display().to_string(),
                bytes: number_in(&path).filter(|bytes| *bytes < UNLIMITED)?,
                is_hard: false,
                usage: File::open(directory.join("memory.stat")).ok()?,
                labels,
                unit: 1,
            })
        };
        read(
            "memory.max",
            &["anon", "shmem", "sock", "kernel_stack", "pagetables"],
        )
        .or_else(|| read("memory.limit_in_bytes", &["total_rss", "total_shmem"]))
    }

    fn used(&self) -> u64 {
        let mut buffer = [0; 4096];
        let length = self.usage.read_at(&mut buffer, 0).unwrap_or(0);
        let mut used = 0;
        for line in String::from_utf8_lossy(&buffer[..length]).lines() {
            let mut words = line.split_whitespace();
            if words
                .next()
                .is_some_and(|label| self.labels.contains(&label))
                && let Some(Ok(number)) = words.next().map(str::parse::<u64>)
            {
                used += number * self.unit;
            }
        }
        used
    }

    fn reserve(&self) -> u64 {
        (self.bytes / 8).clamp(8 * MIB, 128 * MIB)
    }

    fn describe(&self, used: u64) -> String {
        let (used, limit) = (show_size(used), show_size(self.bytes));
        format!("{used} is in use, and {} is {limit}", self.name)
    }
}

/// How much was charged when the memory in use last grew. What has been freed since lies in the
/// allocator's hands, and can be used again without growth.
#[derive(Clone, Copy, Debug, Default)]
struct HighWater {
    used: u64,
    charged: u64,
}

impl HighWater {
    fn record(&mut self, used: u64, charged: u64) {
        if used > self.used + MIB {
            *self = HighWater { used, charged };
        }
        self.used = self.used.min(used);
    }
}

#[derive(Debug)]
pub struct MemoryGuard {
    limits: Vec<MemoryLimit>,
    /// One for each limit.
    marks: Mutex<Vec<HighWater>>,
    /// What may still be granted before the kernel is asked again.
    allowance: AtomicU64,
    is_relays: bool,
}

impl MemoryGuard {
    /// `None` if the process has no limit.
    pub fn of_this_process() -> Option<MemoryGuard> {
        let mut limits = MemoryLimit::of_process();
        for directory in cgroup::directories("memory") {
            limits.extend(MemoryLimit::of_group(&directory));
        }
        (!limits.is_empty()).then(|| MemoryGuard::new(limits))
    }

    fn new(limits: Vec<MemoryLimit>) -> MemoryGuard {
        MemoryGuard {
            marks: Mutex::new(vec![HighWater::default(); limits.len()]),
            limits,
            allowance: AtomicU64::new(0),
            is_relays: false,
        }
    }

    /// Has its refusals name a relay, and not the coordinator.
    pub fn in_relay(mut self) -> MemoryGuard {
        self.is_relays = true;
        self
    }

    fn out_of_memory(&self, wanted: u64, charged: u64, state: &str) -> Error {
        let fault = format!("memory has run out, with no room for {wanted} more bytes: {state}");
        if self.is_relays {
            return error!(ResourceExhausted, "the relay's {fault}");
        }
        let charged = show_size(charged);
        error!(
            ResourceExhausted,
            "the coordinator's {fault}. The store holds {charged} of that"
        )
    }

    /// The largest store that leaves room for the threads, for copies and for the reserve.
    pub fn fitting_store(&self) -> u64 {
        let lowest = self.limits.iter().map(|limit| limit.bytes).min();
        lowest.unwrap_or(u64::MAX) / 8 * 5
    }
}

impl Guard for MemoryGuard {
    fn admit(&self, more: u64, charged: u64, purpose: Purpose) -> Result<()> {
        let spend = |left: u64| left.checked_sub(more.max(LEAST_GRANT));
        if self.allowance.fetch_update(Relaxed, Relaxed, spend).is_ok() {
            return Ok(());
        }
        let mut marks = self.marks.lock();
        self.allowance.store(0, Relaxed);
        let mut allowance = MOST_UNREAD;
        for (limit, mark) in self.limits.iter().zip(marks.iter_mut()) {
            let used = limit.used();
            mark.record(used, charged);
            let reserve = limit.reserve();
            let is_modest = charged + more <= MODEST_STORE;
            // Large values stop first, so that a job's small writes and barriers can go on.
            let must_stay_free = match purpose {
                _ if is_modest && !limit.is_hard => 0,
                _ if is_modest => LAST_RESERVE,
                Purpose::Bookkeeping => reserve / 4,
                Purpose::Arriving => reserve / 2,
                Purpose::Value if charged + more <= mark.charged => reserve / 2,
                Purpose::Value if more <= SMALL_VALUE => reserve / 4 * 3,
                Purpose::Value => reserve,
            };
            let left = limit.bytes.saturating_sub(used + more);
            if left < must_stay_free {
                return Err(self.out_of_memory(more, charged, &limit.describe(used)));
            }
            allowance = allowance.min(left.saturating_sub(reserve) / 4);
        }
        self.allowance.store(allowance, Relaxed);
        Ok(())
    }

    fn ran_out(&self, wanted: u64, charged: u64) -> Error {
        let room =
            |limit: &&MemoryLimit| (!limit.is_hard, limit.bytes.saturating_sub(limit.used()));
        let tightest = self.limits.iter().min_by_key(room);
        let state = tightest.map(|limit| limit.describe(limit.used()));
        self.out_of_memory(wanted, charged, &state.unwrap_or_default())
    }
}

/// The limit that leaves no room for another thread. One that starts without room aborts the process.
pub fn shortage() -> Option<String> {
    for limit in MemoryLimit::of_process() {
        let used = limit.used();
        if used + LAST_RESERVE > limit.bytes {
            return Some(format!("its memory has run out: {}", limit.describe(used)));
        }
    }
    None
}

static CALLER_SEES_TO_ARENAS: AtomicBool = AtomicBool::new(false);

/// Turns the warning off. The command's limit on arenas cannot be read back.
#[cfg(feature = "cli")]
pub fn leave_arenas_to_caller() {
    CALLER_SEES_TO_ARENAS.store(true, Relaxed);
}

/// Only the program itself can keep glibc from taking 64 MiB of addresses for each thread.
pub fn warn_of_arenas() {
    if cfg!(target_env = "gnu")
        && !CALLER_SEES_TO_ARENAS.load(Relaxed)
        && getrlimit(Resource::As).current.is_some()
        && std::env::var_os("MALLOC_ARENA_MAX").is_none()
    {
        crate::logging::warn!(
            "under `ulimit -v`, the allocator's arenas can take the store's room; set MALLOC_ARENA_MAX=1"
        );
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_group_of_either_version_bounds_the_store() {
        for (file, no_limit, label) in [
            ("memory.max", "max", "anon"),
            ("memory.limit_in_bytes", "9223372036854771712", "total_rss"),
        ] {
            let group = std::env::temp_dir().join(format!("memory-{:x}", rand::random::<u64>()));
            fs::create_dir(&group).unwrap();
            let set_used = |mib: u64| {
                let stat = format!(
                    "file {0}\ntotal_cache {0}\n{label} {1}\n",
                    900 * MIB,
                    mib * MIB
                );
                fs::write(group.join("memory.stat"), stat).unwrap();
            };
            set_used(0);
            fs::write(group.join(file), no_limit).unwrap();
            assert!(MemoryLimit::of_group(&group).is_none());
            fs::write(group.join(file), "1073741824\n").unwrap();
            let guard = MemoryGuard::new(vec![MemoryLimit::of_group(&group).unwrap()]);
            assert_eq!(guard.fitting_store(), 640 * MIB);
            let admits = |more, charged, purpose| guard.admit(more, charged * MIB, purpose).is_ok();

            set_used(500);
            assert!(admits(300 * MIB, 500, Purpose::Value));
            set_used(900);
            let refusal = guard
                .admit(20 * MIB, 500 * MIB, Purpose::Value)
                .unwrap_err();
            assert!(
                refusal.message().contains(&format!("{file} is 1 GiB")),
                "{refusal}"
            );
            assert!(admits(100, 500, Purpose::Value));
            // What was deleted can be written again, unless that takes new memory.
            assert!(admits(MIB, 100, Purpose::Value));
            set_used(905);
            assert!(!admits(MIB, 105, Purpose::Value));

            set_used(970);
            assert!(!admits(100, 105, Purpose::Value) && !admits(MIB, 105, Purpose::Arriving));
            assert!(admits(100, 105, Purpose::Bookkeeping));
            set_used(1024);
            assert!(!admits(100, 105, Purpose::Bookkeeping));
            assert!(admits(100, 1, Purpose::Value));
            fs::remove_dir_all(&group).unwrap();
        }
    }
}

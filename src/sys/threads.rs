//! The system's limits on threads. Other processes count against them too, so the room comes and goes.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit, getuid};

use super::cgroup::{self, number_in};
use super::processes::{self, field};
use crate::error::{Result, error};

/// The accept loop, the staleness thread and the log's writer.
const OWN_THREADS: u64 = 3;
/// CAP_SYS_ADMIN and CAP_SYS_RESOURCE, either of which lifts `ulimit -u`.
const EXEMPTING_CAPABILITIES: u64 = 1 << 21 | 1 << 24;

pub struct ThreadLimit {
    /// What the user would raise.
    pub name: String,
    pub limit: u64,
    pub used: u64,
}

impl ThreadLimit {
    fn room(&self) -> u64 {
        self.limit.saturating_sub(self.used)
    }

    fn of_group(directory: &Path) -> Option<ThreadLimit> {
        let path = directory.join("pids.max");
        Some(ThreadLimit {
            name: path.display().to_string(),
            limit: number_in(&path)?,
            used: number_in(directory.join("pids.current"))?,
        })
    }

    fn of_kernel(name: &str, all_threads: u64) -> Option<ThreadLimit> {
        Some(ThreadLimit {
            name: format!("kernel.{name}"),
            limit: number_in(format!("/proc/sys/kernel/{name}"))?,
            used: all_threads,
        })
    }

    /// Counting the user's threads is slow, so it is left out if `need` fits beside everyone's.
    fn of_user(need: u64, all_threads: u64) -> Option<ThreadLimit> {
        let limit = getrlimit(Resource::Nproc).current?;
        if all_threads + need <= limit || is_exempt() {
            return None;
        }
        let user = getuid().as_raw().to_string();
        let mut used = 0;
        for pid in processes::all() {
            if let Some(status) = processes::read(pid, "status")
                && field(&status, "Uid:") == Some(&user)
            {
                used += field(&status, "Threads:")?.parse::<u64>().ok()?;
            }
        }
        let name = "`ulimit -u`".to_owned();
        Some(ThreadLimit { name, limit, used })
    }
}

fn is_exempt() -> bool {
    let status = processes::own_status();
    let held = field(&status, "CapEff:").and_then(|mask| u64::from_str_radix(mask, 16).ok());
    getuid().is_root() || held.is_some_and(|held| held & EXEMPTING_CAPABILITIES != 0)
}

/// The threads of the whole system, from a line such as `0.1 0.2 0.3 RUNNING/ALL PID`.
fn all_threads() -> Option<u64> {
    let load = fs::read_to_string("/proc/loadavg").ok()?;
    load.split([' ', '/']).nth(4)?.parse().ok()
}

/// Every limit that could leave no room for `need` more threads.
pub fn limits(need: u64) -> Vec<ThreadLimit> {
    let mut limits = Vec::new();
    for directory in cgroup::directories("pids") {
        limits.extend(ThreadLimit::of_group(&directory));
    }
    if let Some(all_threads) = all_threads() {
        limits.extend(ThreadLimit::of_user(need, all_threads));
        limits.extend(ThreadLimit::of_kernel("threads-max", all_threads));
        limits.extend(ThreadLimit::of_kernel("pid_max", all_threads));
    }
    limits
}

/// The tightest limit that leaves no such room, and what it would have to be.
pub fn shortage(need: u64) -> Option<String> {
    describe_shortage(limits(need), need)
}

fn describe_shortage(mut limits: Vec<ThreadLimit>, need: u64) -> Option<String> {
    limits.retain(|limit| limit.room() < need);
    let ThreadLimit { name, limit, used } = limits.into_iter().min_by_key(ThreadLimit::room)?;
    let enough = used + need;
    Some(format!(
        "{name} is {limit}, with {used} in use; raise it to at least {enough}"
    ))
}

/// How many memory mappings a process may have. Each thread takes some.
pub fn most_mappings() -> Option<u64> {
    number_in("/proc/sys/vm/max_map_count")
}

/// Fails unless every task can have its two connections.
pub fn check(tasks: usize) -> Result<()> {
    let need = 2 * tasks as u64 + OWN_THREADS;
    match shortage(need) {
        Some(advice) => Err(error!(
            ResourceExhausted,
            "{tasks} tasks need {need} threads, but {advice}"
        )),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_groups_limit_is_named_when_it_is_too_low() {
        let group = std::env::temp_dir().join(format!("pids-{:x}", rand::random::<u64>()));
        fs::create_dir(&group).unwrap();
        fs::write(group.join("pids.current"), "5\n").unwrap();
        let advice = [("max\n", 99), ("20\n", 15), ("20\n", 16)].map(|(limit, need)| {
            fs::write(group.join("pids.max"), limit).unwrap();
            describe_shortage(Vec::from_iter(ThreadLimit::of_group(&group)), need)
        });
        fs::remove_dir_all(&group).unwrap();
        let named = format!(
            "{}/pids.max is 20, with 5 in use; raise it to at least 21",
            group.display()
        );
        assert_eq!(advice, [None, None, Some(named)]);
    }
}

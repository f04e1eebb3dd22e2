//! Whether the system's limits leave room for the tasks. How much they take depends on whether
//! they are agents, which is not known before they run.

use std::path::Path;
use std::{fs, thread};

use rustix::process::{Resource, getrlimit, getuid};

use crate::cli::exit::{Failure, Outcome};
use crate::text::counted;

#[derive(Clone, Copy)]
enum Kind {
    Descriptors,
    Threads,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Kind::Descriptors => "descriptors",
            Kind::Threads => "threads and processes",
        }
    }

    /// The spare ones are for the coordinator, `run`'s helpers, starting a process, and an operator.
    fn need_of_agents(self, tasks: u64) -> u64 {
        match self {
            // Two pipes and two connections.
            Kind::Descriptors => 4 * tasks + 20,
            // One for each of those, and the task's own main and heartbeat threads.
            Kind::Threads => 6 * tasks + 12,
        }
    }

    fn has_run_out(self) -> bool {
        match self {
            Kind::Descriptors => fs::File::open("/dev/null").is_err(),
            Kind::Threads => {
                let probe = thread::Builder::new().spawn(|| ());
                probe.map(thread::JoinHandle::join).is_err()
            }
        }
    }
}

/// A limit that the job may reach.
pub struct TightLimit {
    kind: Kind,
    pub advice: String,
}

impl TightLimit {
    pub fn is_reached(&self) -> bool {
        self.kind.has_run_out()
    }
}

struct Limit {
    kind: Kind,
    /// What the user would raise.
    name: String,
    allowed: u64,
    in_use: u64,
}

/// Fails if a limit is too low for any program, and returns those that are too low for agents.
pub fn check(tasks: usize) -> Outcome<Vec<TightLimit>> {
    // No cluster is this large, and the coordinator says so.
    let count = tasks.min(1 << 30) as u64;
    // Each task has two pipes, and two threads that the coordinator starts ahead of need.
    let certain_need = 2 * count + 4;
    let mut limits = Vec::from_iter(descriptor_limit());
    limits.extend(cgroup_limits());
    limits.extend(user_limit());

    let mut tight = Vec::new();
    for Limit {
        kind,
        name,
        allowed,
        in_use,
    } in limits
    {
        let need = kind.need_of_agents(count);
        let enough = in_use + need;
        if enough <= allowed {
            continue;
        }
        let advice = format!(
            "running {} takes up to {need} more {}, but the limit is {allowed} with {in_use} in use; \
             raise {name} to {enough} or more",
            counted(tasks, "task"),
            kind.name()
        );
        if in_use + certain_need > allowed {
            return Err(Failure::Failed(advice));
        }
        tight.push(TightLimit { kind, advice });
    }
    Ok(tight)
}

fn descriptor_limit() -> Option<Limit> {
    Some(Limit {
        kind: Kind::Descriptors,
        name: "`ulimit -n`".to_owned(),
        allowed: getrlimit(Resource::Nofile).current?,
        in_use: fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64,
    })
}

/// It counts every thread of the user's, in any process. It does not bind the host's root.
fn user_limit() -> Option<Limit> {
    let allowed = getrlimit(Resource::Nproc).current?;
    if getuid().is_root() {
        return None;
    }
    let user = u64::from(getuid().as_raw());
    let mut in_use = 0;
    for process in fs::read_dir("/proc").ok()?.flatten() {
        if !process.file_name().as_encoded_bytes()[0].is_ascii_digit() {
            continue;
        }
        let status = fs::read_to_string(process.path().join("status")).unwrap_or_default();
        if first_number(&status, "Uid:") == Some(user) {
            in_use += first_number(&status, "Threads:").unwrap_or(0);
        }
    }
    Some(Limit {
        kind: Kind::Threads,
        name: "`ulimit -u`".to_owned(),
        allowed,
        in_use,
    })
}

fn first_number(status: &str, field: &str) -> Option<u64> {
    let values = status.lines().find_map(|line| line.strip_prefix(field))?;
    values.split_whitespace().next()?.parse().ok()
}

/// Those of this process's cgroup and of each above it, as containers and systemd set them.
fn cgroup_limits() -> Vec<Limit> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let Some(own) = groups.lines().find_map(|line| line.strip_prefix("0::/")) else {
        return Vec::new();
    };
    let limit_of = |group: &Path| {
        let group = Path::new("/sys/fs/cgroup").join(group);
        let read = |file| first_number(&fs::read_to_string(group.join(file)).ok()?, "");
        Some(Limit {
            kind: Kind::Threads,
            name: group.join("pids.max").display().to_string(),
            allowed: read("pids.max")?,
            in_use: read("pids.current")?,
        })
    };
    Path::new(own).ancestors().filter_map(limit_of).collect()
}

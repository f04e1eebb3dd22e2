//! Whether the system's limits leave room for the tasks. How much they take depends on whether
//! they are agents, which is not known before they run.

use std::time::Duration;
use std::{fs, thread};

use crate::Coordinator;
use crate::error::{Result, error};
use crate::status::Condition;
use crate::sys::{descriptors, threads};
use crate::text::counted;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A shortage that is found this many times in a row is not a passing one.
const CHECKS: u32 = 5;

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
            Kind::Descriptors => 4 * tasks + 28,
            // One for each of those, and the task's own main and heartbeat threads.
            Kind::Threads => 6 * tasks + 20,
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
    advice: String,
}

/// Fails if a limit is too low for any program. It warns of those that are too low for agents, and returns them.
pub fn check(tasks: usize) -> Result<Vec<TightLimit>> {
    let count = tasks as u64;
    // Each task has two pipes, and two threads that the coordinator starts ahead of need.
    let certain_need = 2 * count + 4;
    let own = |limit| {
        (
            Kind::Descriptors,
            "`ulimit -n`".to_owned(),
            limit,
            descriptors::in_use(),
        )
    };
    let mut limits = Vec::from_iter(descriptors::limit().map(own));
    for it in threads::limits(Kind::Threads.need_of_agents(count)) {
        limits.push((Kind::Threads, it.name, it.limit, it.used));
    }

    let mut tight = Vec::new();
    for (kind, name, allowed, in_use) in limits {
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
            return Err(error!(ResourceExhausted, "{advice}"));
        }
        log::warn!("{advice}");
        tight.push(TightLimit { kind, advice });
    }
    Ok(tight)
}

/// Notices that the job has reached a limit.
pub struct LimitWatch {
    /// Those that no root cause has named yet.
    limits: Vec<TightLimit>,
    next_check: Duration,
    shortages: u32,
}

impl LimitWatch {
    pub fn new(limits: Vec<TightLimit>) -> LimitWatch {
        LimitWatch {
            limits,
            next_check: Duration::ZERO,
            shortages: 0,
        }
    }

    /// Fails a job whose tasks wait for others that the coordinator has no room to let in.
    pub fn poll(&mut self, now: Duration, coordinator: &Coordinator) {
        if self.limits.is_empty() || now < self.next_check {
            return;
        }
        self.next_check = now + CHECK_INTERVAL;
        let tasks = coordinator.status().tasks;
        let any_waits = tasks
            .iter()
            .any(|it| it.activity.condition == Condition::Waiting);
        let Some(reached) = self
            .limits
            .iter()
            .position(|it| any_waits && it.kind.has_run_out())
        else {
            self.shortages = 0;
            return;
        };
        self.shortages += 1;
        if self.shortages >= CHECKS {
            let limit = self.limits.remove(reached);
            coordinator.abort(&format!("a limit was reached: {}", limit.advice));
        }
    }

    /// Words to end a failure's line with.
    pub fn advice(&self) -> String {
        let words = |limit: &TightLimit| format!("; a limit may be the cause: {}", limit.advice);
        self.limits.iter().map(words).collect()
    }
}

//! Whether the system's limits leave room for the tasks, so that a job which cannot fit starts none.

use crate::error::{Result, error};
use crate::sys::{descriptors, threads};
use crate::text::counted;

/// Every task is taken for an agent, since that is not known before it runs.
pub fn check(tasks: usize) -> Result<()> {
    // A task has two pipes and two connections, a thread for each, and its own main and heartbeat threads.
    // The rest is for the coordinator, `run`'s helpers, starting a process, and an operator.
    let (descriptor_need, thread_need) = (4 * tasks as u64 + 28, 6 * tasks as u64 + 20);
    let fit = |need: u64, noun: &str, name: &str, limit: u64, in_use: u64| {
        let enough = in_use + need;
        if enough <= limit {
            return Ok(());
        }
        Err(error!(
            ResourceExhausted,
            "running {} takes up to {need} more {noun}, but the limit is {limit} with {in_use} in use; \
             raise {name} to {enough} or more",
            counted(tasks, "task")
        ))
    };
    if let Some(limit) = descriptors::limit() {
        fit(
            descriptor_need,
            "descriptors",
            "`ulimit -n`",
            limit,
            descriptors::in_use(),
        )?;
    }
    for it in threads::limits(thread_need) {
        fit(
            thread_need,
            "threads and processes",
            &it.name,
            it.limit,
            it.used,
        )?;
    }
    Ok(())
}

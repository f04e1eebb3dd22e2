//! The agent that a framework and the program share. A process is one task, so it can have only one.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use coordination_service::{Agent, AgentState, Result};
use pyo3::prelude::*;

use crate::ending::{exit_after, keep_agent, release_agent};

struct Slot {
    /// The latest that was made from the environment.
    agent: Weak<Agent>,
    is_shared: bool,
}

/// It is locked only under the GIL, so a forked child finds it unlocked.
static SLOT: Mutex<Slot> = Mutex::new(Slot {
    agent: Weak::new(),
    is_shared: false,
});

fn slot(_: Python<'_>) -> MutexGuard<'static, Slot> {
    SLOT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lets a framework find an agent that was made from the environment.
pub fn offer(py: Python<'_>, agent: &Arc<Agent>) {
    *slot(py) = Slot {
        agent: Arc::downgrade(agent),
        is_shared: false,
    };
}

/// The agent that a framework is using, if there is one.
pub fn in_use(py: Python<'_>) -> Option<Arc<Agent>> {
    let slot = slot(py);
    let agent = slot.agent.upgrade()?;
    // This is also the state that a forked child sees.
    (slot.is_shared && agent.state() != AgentState::ShutDown).then_some(agent)
}

pub fn is_in_use(py: Python<'_>, agent: &Arc<Agent>) -> bool {
    in_use(py).is_some_and(|shared| Arc::ptr_eq(&shared, agent))
}

/// Stands in for `shutdown`: it waits for the others, but leaves the agent running.
pub fn wait_for_others(agent: &Agent) -> Result<()> {
    // A task that has left fails the barrier, but would not fail a shutdown.
    let _ = agent.world().barrier("shared-shutdown", Duration::MAX);
    agent.check()
}

/// Returns the process's running agent, if it has one. From then on it lasts until the process exits,
/// when it leaves, and a failure of the job ends the process.
#[pyfunction]
pub fn _share_agent(py: Python<'_>) -> PyResult<Option<crate::agent::Agent>> {
    if let Some(agent) = in_use(py) {
        return Ok(Some(crate::agent::Agent(agent)));
    }
    let offered = slot(py).agent.upgrade();
    let has_joined =
        |agent: &Arc<Agent>| matches!(agent.state(), AgentState::Running | AgentState::Error);
    let Some(agent) = offered.filter(has_joined) else {
        return Ok(None);
    };
    let (errors, task) = (agent.errors(), agent.task().clone());
    thread::Builder::new().spawn(move || {
        if let Ok(cause) = errors.recv() {
            exit_after(Some(task), &cause, true);
        }
    })?;
    release_agent(py, &agent);
    keep_agent(py, agent.clone(), Agent::leave)?;
    slot(py).is_shared = true;
    Ok(Some(crate::agent::Agent(agent)))
}

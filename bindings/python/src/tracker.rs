//! Trackers, and the hook that feeds one from a PyTorch process group.

use std::sync::OnceLock;

use coordination_service as service;
use pyo3::intern;
use pyo3::prelude::*;

/// Counts a task's operations in one group of its own; see `Agent.track`.
#[pyclass(frozen, module = "coordination_service")]
pub struct Tracker(pub service::Tracker);

#[pymethods]
impl Tracker {
    /// Call it before each collective, with a word for its kind that is the same on all members.
    fn enter(&self, operation: &str) {
        self.0.enter(operation);
    }

    /// Says that the group's collective with this number, from 1, is the oldest that has not finished. Repeat it
    /// each second while that is so. If all members are in different kinds of collective with one number, the job fails.
    fn unfinished(&self, number: u64, operation: &str) {
        self.0.unfinished(number, operation);
    }

    /// Call it before each send to the task of this rank.
    fn send(&self, to: usize) {
        self.0.send(to);
    }

    /// Call it before each receive from the task of this rank.
    fn receive(&self, source: usize) {
        self.0.receive(source);
    }

    /// Call it before a receive from whichever task sends. Transfers to this task are then no longer followed.
    fn receive_from_any(&self) {
        self.0.receive_from_any();
    }
}

/// A group's pre-hook. It is native so that `torch.compile` finds no frame of it to trace.
#[pyclass(frozen, module = "coordination_service")]
pub struct _TorchHook {
    tracker: Py<Tracker>,
    /// By torch's number for the operation. An empty word is one that is not counted.
    operations: Vec<String>,
    /// Gives the tasks' ranks by their ranks in the group, which torch knows only after it has made the group.
    list_ranks: Py<PyAny>,
    ranks: OnceLock<Vec<usize>>,
}

impl _TorchHook {
    fn count(&self, arguments: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, tracker) = (arguments.py(), &self.tracker.get().0);
        let number: usize = arguments.getattr(intern!(py, "name"))?.extract()?;
        let count_transfer = match self.operations.get(number).map_or("", String::as_str) {
            "" => return Ok(()),
            "send" => service::Tracker::send,
            "receive" => service::Tracker::receive,
            operation => {
                tracker.enter(operation);
                return Ok(());
            }
        };
        if self.ranks.get().is_none() {
            let _ = self.ranks.set(self.list_ranks.call0(py)?.extract(py)?);
        }
        let peer: i64 = arguments.getattr(intern!(py, "root"))?.extract()?;
        let Ok(peer) = usize::try_from(peer) else {
            tracker.receive_from_any();
            return Ok(());
        };
        if let Some(rank) = self.ranks.get().and_then(|ranks| ranks.get(peer)) {
            count_transfer(tracker, *rank);
        }
        Ok(())
    }
}

#[pymethods]
impl _TorchHook {
    #[new]
    fn new(tracker: Py<Tracker>, operations: Vec<String>, list_ranks: Py<PyAny>) -> _TorchHook {
        _TorchHook {
            tracker,
            operations,
            list_ranks,
            ranks: OnceLock::new(),
        }
    }

    fn __call__(&self, arguments: &Bound<'_, PyAny>) {
        // An error here would stop the operation.
        let _ = self.count(arguments);
    }
}

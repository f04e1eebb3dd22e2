//! A reserved item's guard, as a context manager.

use std::sync::{Mutex, PoisonError};

use coordination_service::{self as service, Code, Error};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::interpreter::{DroppedWithoutGil, blocking};
use crate::records::Object;

type Held = Option<DroppedWithoutGil<service::ItemGuard>>;

/// An item of a queue that is reserved; see `Store.reserve`.
///
/// A `with` block gives the item, and finishes it at its end. An exception gives it back, as garbage collection does.
#[pyclass(frozen, module = "coordination_service")]
pub struct ItemGuard {
    /// The item's bytes.
    #[pyo3(get)]
    item: Py<PyBytes>,
    /// It is locked only under the GIL, so a forked child finds it unlocked.
    held: Mutex<Held>,
}

impl ItemGuard {
    pub fn new(py: Python<'_>, guard: service::ItemGuard) -> ItemGuard {
        ItemGuard {
            item: PyBytes::new(py, guard.item()).unbind(),
            held: Mutex::new(Some(DroppedWithoutGil::new(guard))),
        }
    }

    fn take(&self) -> Held {
        let mut held = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        held.take()
    }
}

#[pymethods]
impl ItemGuard {
    /// Removes the item for good. After an error, another worker may get it too.
    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        let guard = self.take().map(DroppedWithoutGil::into_inner);
        blocking(py, || match guard {
            Some(guard) => guard.finish(),
            None => Err(Error::new(Code::Aborted, "the item is no longer reserved")),
        })
    }

    /// Puts the item at the back of its queue, unless it was finished or given back before.
    fn give_back(&self) {
        drop(self.take());
    }

    fn __enter__(&self, py: Python<'_>) -> Py<PyBytes> {
        self.item.clone_ref(py)
    }

    #[pyo3(signature = (_kind, error, _traceback, /))]
    fn __exit__(
        &self,
        _kind: Object<'_>,
        error: Object<'_>,
        _traceback: Object<'_>,
    ) -> PyResult<()> {
        match self.take() {
            Some(guard) if error.is_none() => blocking(error.py(), || guard.into_inner().finish()),
            _ => Ok(()),
        }
    }
}

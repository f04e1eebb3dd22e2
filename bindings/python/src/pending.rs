//! A call that runs in the background.

use std::time::Duration;

use coordination_service::{self as service, Result};
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use pyo3::types::{PyGenericAlias, PyType};

use crate::arguments::{Seconds, or_unlimited};
use crate::interpreter::{blocking, visit};
use crate::records::Object;

/// A [`service::Pending`] of any type.
trait Call: Send + Sync {
    fn wait<'py>(&self, py: Python<'py>, timeout: Duration) -> PyResult<Object<'py>>;
    fn cancel(&self);
    fn is_done(&self) -> bool;
    fn on_done(&self, callback: Box<dyn FnOnce() + Send>);
}

type Convert<T> = for<'py> fn(Python<'py>, T) -> PyResult<Object<'py>>;

struct Typed<T> {
    pending: service::Pending<T>,
    convert: Convert<T>,
}

impl<T: Clone + Send + 'static> Call for Typed<T> {
    fn wait<'py>(&self, py: Python<'py>, timeout: Duration) -> PyResult<Object<'py>> {
        match blocking(py, || self.pending.wait_timeout(timeout))? {
            Some(value) => (self.convert)(py, value),
            None => Err(PyTimeoutError::new_err(
                "the call is not done yet, and goes on",
            )),
        }
    }

    fn cancel(&self) {
        self.pending.cancel();
    }

    fn is_done(&self) -> bool {
        self.pending.is_done()
    }

    fn on_done(&self, callback: Box<dyn FnOnce() + Send>) {
        self.pending.on_done(|_| callback());
    }
}

/// A call that a `start_*` method has begun, on a thread of its own. Dropping it does not cancel it.
#[pyclass(frozen, module = "coordination_service")]
pub struct Pending(Box<dyn Call>);

impl Pending {
    pub fn start<T: Clone + Send + 'static>(
        py: Python<'_>,
        start: impl FnOnce() -> Result<service::Pending<T>> + Send,
        convert: Convert<T>,
    ) -> PyResult<Pending> {
        let pending = blocking(py, start)?;
        Ok(Pending(Box::new(Typed { pending, convert })))
    }
}

/// The result of a call that has none.
pub fn none(py: Python<'_>, _: ()) -> PyResult<Object<'_>> {
    Ok(py.None().into_bound(py))
}

#[pymethods]
impl Pending {
    #[classmethod]
    #[pyo3(signature = (item, /))]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        item: &Object<'py>,
    ) -> PyResult<Bound<'py, PyGenericAlias>> {
        PyGenericAlias::new(class.py(), class, item)
    }

    /// Waits for the call, and returns its result or raises its error. It may be called again.
    /// After `timeout` it raises `TimeoutError`, and the call goes on.
    #[pyo3(signature = (timeout=None))]
    fn wait<'py>(&self, py: Python<'py>, timeout: Option<Seconds>) -> PyResult<Object<'py>> {
        self.0.wait(py, or_unlimited(timeout))
    }

    /// Takes the call back, so that it ends with `CancelledError`. An outcome that was already decided wins.
    /// If the coordinator does not answer in about a second, the call ends anyway.
    fn cancel(&self) {
        self.0.cancel();
    }

    /// Whether `wait` would return at once.
    fn is_done(&self) -> bool {
        self.0.is_done()
    }

    /// Calls `callback` with this object when it is done: on the call's thread, or now if it is done already.
    fn on_done(this: &Bound<'_, Self>, callback: Py<PyAny>) {
        let argument = this.clone().unbind();
        let run = move || visit(|py| callback.call1(py, (argument,)).map(drop));
        this.get().0.on_done(Box::new(run));
    }
}

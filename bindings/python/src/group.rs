//! Groups, with their barriers and collectives.

use std::time::Duration;

use coordination_service::{self as service, Gathered, Reduction};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arguments::{Many, Seconds, Value, or_unlimited};
use crate::interpreter::blocking;
use crate::pending::{Pending, none};
use crate::records::{Object, task_ids};

/// Some tasks, this one among them, that meet in rounds. A rank here is a place within the group.
///
/// Each task's k-th call under a name belongs to the k-th round of that name. The first caller sets a
/// round's deadline, and all get the same outcome. Use collectives for control data, not for tensors.
#[pyclass(frozen, module = "coordination_service")]
pub struct Group(pub service::Group);

fn values<'py>(py: Python<'py>, gathered: &Gathered) -> Vec<Bound<'py, PyBytes>> {
    let values = gathered.iter();
    values.map(|value| PyBytes::new(py, value)).collect()
}

enum Numbers {
    Whole(Vec<i64>),
    Float(Vec<f64>),
}

fn numbers_of(values: &Object<'_>) -> PyResult<Numbers> {
    let py = values.py();
    let Many::<Object<'_>>(values) = values.extract()?;
    let integer = py.import("numbers")?.getattr("Integral")?;
    let is_integer = |value: &Object<'_>| value.is_instance(&integer).unwrap_or(false);
    if values.iter().all(is_integer) {
        return Ok(Numbers::Whole(values.into_pyobject(py)?.extract()?));
    }
    Ok(Numbers::Float(values.into_pyobject(py)?.extract()?))
}

fn reduction_of(name: &str) -> PyResult<Reduction> {
    match name.trim().to_lowercase().as_str() {
        "sum" => Ok(Reduction::Sum),
        "min" => Ok(Reduction::Min),
        "max" => Ok(Reduction::Max),
        _ => Err(PyValueError::new_err(format!(
            "the reduction {name:?} is not sum, min or max"
        ))),
    }
}

fn timeout_of(timeout: Option<Object<'_>>) -> PyResult<Duration> {
    let seconds = timeout.map(|it| it.extract::<Seconds>()).transpose()?;
    Ok(or_unlimited(seconds))
}

impl Group {
    /// Converts a round's arguments. If that fails, so does the round, or this task would skip its turn.
    fn checked<T>(
        &self,
        py: Python<'_>,
        name: &str,
        convert: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        convert().or_else(|fault| {
            let why = fault.to_string();
            blocking(py, || {
                self.0.fail_round(name, why);
                Ok(())
            })?;
            Err(fault)
        })
    }
}

#[pymethods]
impl Group {
    /// How many tasks it has.
    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    /// This task's place within it.
    #[getter]
    fn rank(&self) -> usize {
        self.0.rank()
    }

    /// Its tasks, by rank.
    #[getter]
    fn tasks<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        task_ids(py, &self.0.tasks())
    }

    /// The incarnations of a live group's tasks, by rank. Other groups have `None`.
    #[getter]
    fn incarnations(&self) -> Option<&[u64]> {
        self.0.incarnations()
    }

    /// Waits until every member has called this as often as this task has, under this name.
    #[pyo3(signature = (name, timeout=None))]
    fn barrier<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        timeout: Option<Object<'py>>,
    ) -> PyResult<()> {
        let timeout = self.checked(py, name, || timeout_of(timeout))?;
        blocking(py, || self.0.barrier(name, timeout))
    }

    /// Starts a `barrier`. Cancelling it takes back this task's arrival.
    #[pyo3(signature = (name, timeout=None))]
    fn start_barrier<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        timeout: Option<Object<'py>>,
    ) -> PyResult<Pending> {
        let timeout = self.checked(py, name, || timeout_of(timeout))?;
        Pending::start(py, || self.0.start_barrier(name, timeout), none)
    }

    /// A barrier that also tells every member whether a task outside the group waits in `Agent.live_group`.
    #[pyo3(signature = (name, timeout=None))]
    fn has_newcomers<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        timeout: Option<Object<'py>>,
    ) -> PyResult<bool> {
        let timeout = self.checked(py, name, || timeout_of(timeout))?;
        blocking(py, || self.0.has_newcomers(name, timeout))
    }

    /// Gives the root's value to all. What the others pass is ignored.
    #[pyo3(signature = (name, root, value=None, timeout=None))]
    fn broadcast<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        root: Object<'py>,
        value: Option<Object<'py>>,
        timeout: Option<Object<'py>>,
    ) -> PyResult<Vec<u8>> {
        let (root, value, timeout) = self.checked(py, name, || {
            let value = value.map(|value| value.extract::<Value>()).transpose()?;
            Ok((root.extract()?, value, timeout_of(timeout)?))
        })?;
        let value = value.as_ref().map(Value::as_ref);
        blocking(py, || self.0.broadcast(name, root, value, timeout))
    }

    /// Gives every member's value to the root, by rank, and `None` to the others.
    #[pyo3(signature = (name, root, value, timeout=None))]
    fn gather<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        root: Object<'py>,
        value: Object<'py>,
        timeout: Option<Object<'py>>,
    ) -> PyResult<Option<Vec<Bound<'py, PyBytes>>>> {
        let (root, value, timeout) = self.checked(py, name, || {
            Ok((
                root.extract()?,
                value.extract::<Value>()?,
                timeout_of(timeout)?,
            ))
        })?;
        let gathered = blocking(py, || self.0.gather(name, root, &value, timeout))?;
        Ok(gathered.map(|gathered| values(py, &gathered)))
    }

    /// Gives each member its own of the root's values. The root passes one for each rank.
    #[pyo3(signature = (name, root, values=None, timeout=None))]
    fn scatter<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        root: Object<'py>,
        values: Option<Object<'py>>,
        timeout: Option<Object<'py>>,
    ) -> PyResult<Vec<u8>> {
        let (root, values, timeout) = self.checked(py, name, || {
            let values = values
                .map(|values| values.extract::<Many<Value>>())
                .transpose()?;
            Ok((root.extract()?, values, timeout_of(timeout)?))
        })?;
        let values: Option<Vec<_>> =
            values.map(|Many(values)| values.iter().map(|value| value.as_ref().to_vec()).collect());
        blocking(py, || {
            self.0.scatter(name, root, values.as_deref(), timeout)
        })
    }

    /// Gives every member's value to all, by rank.
    #[pyo3(signature = (name, value, timeout=None))]
    fn all_gather<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        value: Object<'py>,
        timeout: Option<Object<'py>>,
    ) -> PyResult<Vec<Bound<'py, PyBytes>>> {
        let (value, timeout) = self.checked(py, name, || {
            Ok((value.extract::<Value>()?, timeout_of(timeout)?))
        })?;
        let gathered = blocking(py, || self.0.all_gather(name, &value, timeout))?;
        Ok(values(py, &gathered))
    }

    /// Combines the members' lists element by element, by `sum`, `min` or `max`, in rank order.
    ///
    /// A list of whole numbers is reduced as 64-bit integers, and any other as floats. All the members
    /// must give the same kind, so write `0.0` and not `0` where the others may have a fraction.
    #[pyo3(signature = (name, values, reduction="sum", timeout=None))]
    fn all_reduce<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        values: Object<'py>,
        reduction: &str,
        timeout: Option<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let (values, reduction, timeout) = self.checked(py, name, || {
            Ok((
                numbers_of(&values)?,
                reduction_of(reduction)?,
                timeout_of(timeout)?,
            ))
        })?;
        match values {
            Numbers::Whole(values) => {
                blocking(py, || self.0.all_reduce(name, &values, reduction, timeout))?
                    .into_bound_py_any(py)
            }
            Numbers::Float(values) => {
                blocking(py, || self.0.all_reduce(name, &values, reduction, timeout))?
                    .into_bound_py_any(py)
            }
        }
    }

    fn __repr__(&self) -> String {
        format!("<Group of {}, rank {}>", self.0.size(), self.0.rank())
    }
}

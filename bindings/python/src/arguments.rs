//! Arguments as Python programs give them.

use std::time::Duration;

use coordination_service::TaskId;
use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::{PyBytes, PyDelta, PyDict, PyMapping, PyMemoryView, PyString};

use crate::daemon::protect_thread;
use crate::errors::checked;

fn wrong_type(expected: &str, given: &Bound<'_, PyAny>) -> PyErr {
    match given.get_type().name() {
        Ok(name) => PyTypeError::new_err(format!("expected {expected}, not {name}")),
        Err(error) => error,
    }
}

/// A number of seconds, or a `timedelta`.
pub struct Seconds(pub Duration);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, '_, PyAny>) -> PyResult<Seconds> {
        protect_thread();
        let seconds: f64 = if given.is_instance_of::<PyDelta>() {
            given.call_method0("total_seconds")?.extract()?
        } else {
            let number = given.extract();
            number.map_err(|_| wrong_type("seconds or a timedelta", &given))?
        };
        if seconds.is_nan() || seconds < 0.0 {
            return Err(PyValueError::new_err(format!(
                "a time cannot be {seconds} seconds; give 0 not to wait, or None for no limit"
            )));
        }
        let duration = Duration::try_from_secs_f64(seconds);
        Ok(Seconds(duration.unwrap_or(Duration::MAX)))
    }
}

/// `None` is no limit.
pub fn or_unlimited(timeout: Option<Seconds>) -> Duration {
    timeout.map_or(Duration::MAX, |Seconds(duration)| duration)
}

/// Bytes, or text as UTF-8. It can be read without the GIL.
pub enum Value {
    Bytes(PyBackedBytes),
    Text(PyBackedStr),
}

impl FromPyObject<'_, '_> for Value {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, '_, PyAny>) -> PyResult<Value> {
        if given.is_instance_of::<PyString>() {
            return Ok(Value::Text(given.extract()?));
        }
        if given.is_instance_of::<PyMemoryView>() {
            return Ok(Value::Bytes(given.call_method0("tobytes")?.extract()?));
        }
        let bytes = given.extract().map(Value::Bytes);
        bytes.map_err(|_| wrong_type("bytes or str", &given))
    }
}

impl AsRef<[u8]> for Value {
    fn as_ref(&self) -> &[u8] {
        match self {
            Value::Bytes(bytes) => bytes,
            Value::Text(text) => text.as_bytes(),
        }
    }
}

/// A `TaskId`, an index, or a name such as `worker:3`.
pub struct Task(pub TaskId);

impl FromPyObject<'_, '_> for Task {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, '_, PyAny>) -> PyResult<Task> {
        protect_thread();
        if let Ok(job) = given.getattr("job") {
            let job: String = job.extract()?;
            return Ok(Task(TaskId::new(job, given.getattr("index")?.extract()?)));
        }
        let name = if let Ok(index) = given.extract::<i64>() {
            index.to_string()
        } else {
            let name = given.extract::<String>();
            name.map_err(|_| wrong_type("a TaskId, a number or a name", &given))?
        };
        checked(given.py(), name.parse()).map(Task)
    }
}

/// Any iterable but a lone string, whose letters nobody means.
pub struct Many<T>(pub Vec<T>);

impl<'py, T: FromPyObjectOwned<'py>> FromPyObject<'_, 'py> for Many<T> {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, 'py, PyAny>) -> PyResult<Many<T>> {
        protect_thread();
        if given.is_instance_of::<PyString>() || given.is_instance_of::<PyBytes>() {
            return Err(wrong_type("a list", &given));
        }
        let mut items = Vec::new();
        for item in given.try_iter()? {
            items.push(item?.extract().map_err(Into::into)?);
        }
        Ok(Many(items))
    }
}

impl Many<Task> {
    pub fn ids(self) -> Vec<TaskId> {
        self.0.into_iter().map(|Task(task)| task).collect()
    }
}

/// A mapping from text, or its pairs.
pub struct Entries<T>(pub Vec<(String, T)>);

impl<'py, T: FromPyObjectOwned<'py>> FromPyObject<'_, 'py> for Entries<T> {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, 'py, PyAny>) -> PyResult<Entries<T>> {
        protect_thread();
        let Many(pairs) = match given.cast::<PyMapping>() {
            Ok(mapping) => mapping.items()?.extract()?,
            Err(_) => given.extract()?,
        };
        Ok(Entries(pairs))
    }
}

/// Keyword arguments that several calls share. `None` leaves a setting as it is.
pub struct Options<'py> {
    unread: Bound<'py, PyDict>,
    known: Vec<&'static str>,
}

impl<'py> Options<'py> {
    pub fn new(py: Python<'py>, given: Option<&Bound<'py, PyDict>>) -> PyResult<Options<'py>> {
        protect_thread();
        let unread = match given {
            Some(given) => given.copy()?,
            None => PyDict::new(py),
        };
        let known = Vec::new();
        Ok(Options { unread, known })
    }

    pub fn py(&self) -> Python<'py> {
        self.unread.py()
    }

    pub fn take<T: FromPyObjectOwned<'py>>(&mut self, name: &'static str) -> PyResult<Option<T>> {
        self.known.push(name);
        let Some(value) = self.unread.get_item(name)? else {
            return Ok(None);
        };
        self.unread.del_item(name)?;
        let py = self.py();
        value.extract::<Option<T>>().map_err(|error| {
            let error: PyErr = error.into();
            let note = format!("in the setting {name}");
            let _ = error.value(py).call_method1("add_note", (note,));
            error
        })
    }

    /// Fails if a setting has been left unread.
    pub fn finish(self) -> PyResult<()> {
        let Some((name, _)) = self.unread.iter().next() else {
            return Ok(());
        };
        Err(PyTypeError::new_err(format!(
            "there is no setting {name:?}; there are {}",
            self.known.join(", ")
        )))
    }
}

/// Applies the TLS settings that every builder has. `tls` comes last, so that `False` turns all off.
macro_rules! apply_tls_options {
    ($builder:ident, $options:ident) => {
        if let Some(path) = $options.take::<std::path::PathBuf>("tls_cert")? {
            $builder = $builder.tls_cert(path);
        }
        if let Some(path) = $options.take::<std::path::PathBuf>("tls_key")? {
            $builder = $builder.tls_key(path);
        }
        if let Some(path) = $options.take::<std::path::PathBuf>("tls_ca")? {
            $builder = $builder.tls_ca(path);
        }
        if let Some(tls) = $options.take("tls")? {
            $builder = $builder.tls(tls);
        }
    };
}
pub(crate) use apply_tls_options;

/// Applies the settings that the builders of an agent and of a store both have.
macro_rules! apply_connect_options {
    ($builder:ident, $options:ident) => {
        if let Some(token) = $options.take::<String>("token")? {
            $builder = $builder.token(token);
        }
        if let Some(no_auth) = $options.take("no_auth")? {
            $builder = $builder.no_auth(no_auth);
        }
        if let Some(run_id) = $options.take::<String>("run_id")? {
            $builder = $builder.run_id(run_id);
        }
        if let Some(name) = $options.take::<String>("tls_name")? {
            $builder = $builder.tls_name(name);
        }
        $crate::arguments::apply_tls_options!($builder, $options);
        if let Some(Seconds(timeout)) = $options.take("connect_timeout")? {
            $builder = $builder.connect_timeout(timeout);
        }
        if let Some(Seconds(timeout)) = $options.take("request_timeout")? {
            $builder = $builder.request_timeout(timeout);
        }
    };
}
pub(crate) use apply_connect_options;

//! Errors as Python exceptions, and exceptions as root causes.

use coordination_service::{Code, Error, Result};
use pyo3::prelude::*;

use crate::daemon::protect_thread;
use crate::records::{task_id, task_ids};

const MODULE: &str = "coordination_service._errors";

const CODES: [Code; 16] = [
    Code::Cancelled,
    Code::Unknown,
    Code::InvalidArgument,
    Code::DeadlineExceeded,
    Code::NotFound,
    Code::AlreadyExists,
    Code::PermissionDenied,
    Code::ResourceExhausted,
    Code::FailedPrecondition,
    Code::Aborted,
    Code::OutOfRange,
    Code::Unimplemented,
    Code::Internal,
    Code::Unavailable,
    Code::DataLoss,
    Code::Unauthenticated,
];

/// Raises the error, if there is one.
pub fn checked<T>(py: Python<'_>, outcome: Result<T>) -> PyResult<T> {
    match outcome {
        Ok(value) => Ok(value),
        Err(error) => Err(PyErr::from_value(exception(py, &error)?)),
    }
}

pub fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    protect_thread();
    let is_root = error.root_cause() == Some(error);
    let cause = error.root_cause().filter(|_| !is_root);
    let arguments = (
        error.code().to_string(),
        error.message(),
        error.detail(),
        task_ids(py, error.missing())?,
        is_root,
        cause.map(|cause| exception(py, cause)).transpose()?,
        error.origin().map(|task| task_id(py, task)).transpose()?,
        error.is_reported(),
    );
    py.import(MODULE)?.call_method1("from_parts", arguments)
}

/// What the other tasks are told of an exception, or of a bare message.
pub fn as_report(error: &Bound<'_, PyAny>) -> PyResult<Error> {
    protect_thread();
    let described = error
        .py()
        .import(MODULE)?
        .call_method1("describe", (error,))?;
    let (name, message): (String, String) = described.extract()?;
    let code = CODES.into_iter().find(|code| code.to_string() == name);
    Ok(Error::new(code.unwrap_or(Code::Unknown), message))
}

//! What stands between an exported function and its caller, so that no panic crosses over.

use std::panic::{AssertUnwindSafe, catch_unwind};

use coordination_service::{Code, Error, Result};

use crate::cancel::cancellable;
use crate::error::coord_error;

/// Runs the body of a function that returns an error. The thread's cancel can end its waits.
pub fn attempt(body: impl FnOnce() -> Result<()>) -> Option<Box<coord_error>> {
    let error = match catch_unwind(AssertUnwindSafe(|| cancellable(body))) {
        Ok(outcome) => outcome.err()?,
        Err(panic) => {
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            let text = formatted.or(panic.downcast_ref::<&str>().copied());
            let text = text.unwrap_or("no message");
            Error::new(Code::Unknown, format!("the library panicked: {text}"))
        }
    };
    Some(Box::new(coord_error::new(&error)))
}

/// Runs the body of a function that has no way to return an error.
pub fn contain<T>(body: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(body)).ok()
}

/// A rank or a number of tasks, or -1 if there is no handle.
pub fn number_of<T>(handle: Option<&T>, read: impl FnOnce(&T) -> usize) -> i32 {
    let number = contain(|| i32::try_from(read(handle?)).ok());
    number.flatten().unwrap_or(-1)
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;
    use crate::error::coord_error_message;

    #[test]
    fn a_panic_becomes_an_error() {
        let error = attempt(|| panic!("a bug"));
        // SAFETY: the error is alive.
        let message = unsafe { CStr::from_ptr(coord_error_message(error.as_deref())) };
        assert_eq!(message, c"the library panicked: a bug");
        assert_eq!(number_of(Some(&()), |_| panic!("a bug")), -1);
    }
}

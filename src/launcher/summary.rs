//! What `run` says of a failure: its root cause, and what that task last wrote.

use super::streams::traceback;
use crate::hosts::Failure;
use crate::output::console::say;

/// The line of a failure's output after which comes the stack of a task that hung.
pub const STACK_HEADING: &str = "[its stack]";

/// Says the last output of the task that is blamed, and returns the root cause in words.
pub fn introduce(failure: &Failure, has_shown_culprit: bool) -> String {
    let Failure { cause, output, .. } = failure;
    let heading = output.iter().rposition(|line| line == STACK_HEADING);
    let (output, stack) = output.split_at(heading.unwrap_or(output.len()));
    let exception = traceback::last_exception(output);
    // The traceback is on the console already, and the root cause names its exception.
    let is_known = exception.is_some() && has_shown_culprit;
    if let Some(task) = cause.origin().filter(|_| !output.is_empty() && !is_known) {
        say(&format!("the last output of {task}:"));
        output.iter().for_each(|line| say(&format!("  {line}")));
    }
    if let (Some(task), [_, frames @ ..]) = (cause.origin(), stack) {
        say(&format!("the stack of {task}, the innermost call first:"));
        frames.iter().for_each(|line| say(&format!("  {line}")));
    }
    match exception {
        // A task that has reported its exception has named it in the root cause.
        Some(exception) if !cause.message().contains(traceback::class_of(exception)) => {
            format!("{cause}, having printed {exception}")
        }
        _ => cause.to_string(),
    }
}

/// Such as `restart 2 of 5`.
pub fn restart_count(restarts: u64, max_restarts: u64) -> String {
    match max_restarts {
        u64::MAX => format!("restart {restarts}"),
        _ => format!("restart {restarts} of {max_restarts}"),
    }
}

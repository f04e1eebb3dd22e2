//! What `run` says of a failure: its root cause, and what that task last wrote.

use crate::hosts::Failure;
use crate::output::console::say;
use crate::status::Account;
use crate::traceback;

/// How many interruptions the last lines list.
const LISTED: usize = 20;

/// Says the last output of the task that is blamed, and returns the root cause in words.
pub fn introduce(failure: &Failure, has_shown_culprit: bool) -> String {
    let Failure { cause, output, .. } = failure;
    let (output, frames) = traceback::split(output);
    let exception = traceback::last_exception(output);
    // The traceback is on the console already, and the root cause names its exception.
    let is_known = exception.is_some() && has_shown_culprit;
    if let Some(task) = cause.origin().filter(|_| !output.is_empty() && !is_known) {
        say(&format!("the last output of {task}:"));
        output.iter().for_each(|line| say(&format!("  {line}")));
    }
    if let Some(task) = cause.origin().filter(|_| !frames.is_empty()) {
        say(&format!("the stack of {task}, the innermost call first:"));
        frames.iter().for_each(|line| say(&format!("  {line}")));
    }
    traceback::with_exception(cause, output)
}

/// Says what the job's interruptions have cost, if it has had any.
pub fn say_account(account: &Account) {
    if account.count == 0 {
        return;
    }
    say(&format!(
        "{account}; work since each checkpoint is not counted:"
    ));
    let survived = Vec::from_iter(account.interruptions.iter().filter(|it| !it.is_last));
    let listed = &survived[survived.len().saturating_sub(LISTED)..];
    let first = account.count.saturating_sub(listed.len() as u64) + 1;
    for (number, interruption) in (first..).zip(listed) {
        say(&format!("  {number}. {interruption}"));
    }
}

/// Such as `restart 2 of 5`.
pub fn restart_count(restarts: u64, max_restarts: u64) -> String {
    match max_restarts {
        u64::MAX => format!("restart {restarts}"),
        _ => format!("restart {restarts} of {max_restarts}"),
    }
}

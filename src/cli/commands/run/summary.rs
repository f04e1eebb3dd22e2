//! The last lines of `run`: what went wrong first, what that task last wrote, and what was lost.

use super::traceback;
use super::worker::Worker;
use crate::output::console::say;
use crate::text::counted;
use crate::{Code, Coordinator, Error};

/// How many lost tasks are named.
const NAMED: usize = 16;

/// The causes for which recoverable tasks were lost and not replaced, the earliest first.
pub fn losses(workers: &[Worker]) -> Vec<&Error> {
    let mut losses: Vec<_> = workers.iter().filter_map(Worker::standing_loss).collect();
    // Of those noticed together, a task that gave up or went is likely to have followed one that hung.
    losses.sort_by_key(|loss| {
        let has_given_up = loss.cause.is_reported() || loss.cause.code() == Code::Aborted;
        (loss.noticed, has_given_up)
    });
    losses.into_iter().map(|loss| &loss.cause).collect()
}

/// `restarts` has the cause of the latest, and how many there were, if no more are allowed.
pub fn say_failed(
    workers: &[Worker],
    cause: &Error,
    exception: &str,
    restarts: Option<(&Error, u64)>,
    advice: &str,
) {
    let mut line = format!("the job failed: {cause}{exception}");
    let first_loss = losses(workers).first().copied();
    if let Some(loss) = first_loss {
        line += &format!("; it had lost {}", lost_tasks(workers));
        if loss != cause {
            line += &format!(", first by {loss}");
        }
    }
    if let Some((latest, count)) = restarts {
        line += &format!(
            "; it had used up its {}",
            counted(count as usize, "restart")
        );
        if latest != cause {
            line += &format!(", the last after {latest}");
        }
    }
    if let Some(loss) = first_loss.filter(|loss| loss.origin() != cause.origin()) {
        say_last_output(workers, loss);
    }
    say_last_output(workers, cause);
    say(&(line + advice));
}

/// For a job that has not failed.
pub fn say_losses(workers: &[Worker]) {
    if let Some(first) = losses(workers).first() {
        let names = lost_tasks(workers);
        say(&format!(
            "the job finished without {names}; the first loss was {first}"
        ));
    }
}

fn lost_tasks(workers: &[Worker]) -> String {
    let lost = workers
        .iter()
        .filter(|worker| worker.standing_loss().is_some());
    let mut names: Vec<_> = lost.map(|worker| worker.task.to_string()).collect();
    if names.len() > NAMED {
        let others = names.split_off(NAMED).len();
        names.push(format!("and {others} more"));
    }
    names.join(", ")
}

/// Names the exception in the culprit's last output, if the root cause does not.
pub fn unreported_exception(workers: &[Worker], cause: &Error) -> String {
    exception_in(&last_output(workers, cause), cause)
}

/// The same, given that output.
pub fn exception_in(output: &[String], cause: &Error) -> String {
    match traceback::last_exception(output) {
        Some(exception) if !cause.message().contains(traceback::class_of(exception)) => {
            format!(", having printed {exception}")
        }
        _ => String::new(),
    }
}

/// Of the task that `cause` blames.
fn last_output(workers: &[Worker], cause: &Error) -> Vec<String> {
    let is_blamed = |worker: &&Worker| Some(&worker.task) == cause.origin();
    let worker = workers.iter().find(is_blamed);
    match worker.and_then(|worker| worker.output.as_ref()) {
        Some(output) => output.tail.lines(),
        None => Vec::new(),
    }
}

fn say_last_output(workers: &[Worker], cause: &Error) {
    say_output(cause, &last_output(workers, cause));
}

pub fn say_straggler(coordinator: &Coordinator) {
    if let Some(straggler) = coordinator.status().stragglers.first() {
        say(&straggler.to_string());
    }
}

/// `lines` are those of the task that `cause` blames.
pub fn say_output(cause: &Error, lines: &[String]) {
    let Some(task) = cause.origin() else { return };
    if !lines.is_empty() {
        say(&format!("the last output of {task}:"));
    }
    for line in lines {
        say(&format!("  {line}"));
    }
}

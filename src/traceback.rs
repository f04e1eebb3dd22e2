//! Finds the exception in the output of a Python program that could not report it, as before it joins.

use crate::error::{Code, Error};

/// The line of a failure's output after which comes the stack of a task that hung.
pub const STACK_HEADING: &str = "[its stack]";

/// A failure's output, as what the task printed and its stack.
pub fn split(output: &[String]) -> (&[String], &[String]) {
    match output.iter().rposition(|line| line == STACK_HEADING) {
        Some(heading) => (&output[..heading], &output[heading + 1..]),
        None => (output, &[]),
    }
}

/// A task that has reported its exception has named it in the root cause. One that hung may have raised only when it was ended.
fn unnamed_exception<'a>(cause: &Error, output: &'a [String]) -> Option<&'a str> {
    let has_hung = cause.code() == Code::DeadlineExceeded && !cause.is_reported();
    last_exception(split(output).0)
        .filter(|it| !has_hung && !cause.message().contains(class_of(it)))
}

/// The root cause in words.
pub fn with_exception(cause: &Error, output: &[String]) -> String {
    match unnamed_exception(cause, output) {
        Some(exception) => format!("{cause}, having printed {exception}"),
        None => cause.to_string(),
    }
}

/// What the output adds to the root cause, in words that follow the task's name.
pub fn detail(cause: &Error, output: &[String]) -> Option<String> {
    let frames = Vec::from_iter(split(output).1.iter().map(|line| line.trim()));
    match unnamed_exception(cause, output) {
        _ if !frames.is_empty() => Some(format!("hung in {}", frames.join("; "))),
        exception => Some(format!("had printed {}", exception?)),
    }
}

/// The line after the frames of the last traceback, such as `ValueError: bad batch`.
pub fn last_exception(lines: &[String]) -> Option<&str> {
    lines.windows(2).rev().find_map(|pair| {
        let line = without_rank(&pair[1]);
        let follows_frames = without_rank(&pair[0]).starts_with("  ");
        (follows_frames && is_class_name(class_of(line))).then_some(line)
    })
}

/// The exception's class, without its module.
fn class_of(exception: &str) -> &str {
    let path = exception.split(':').next().unwrap_or_default();
    match path.rsplit_once('.') {
        Some((module, class)) if !module.contains(' ') => class,
        _ => path,
    }
}

fn is_class_name(word: &str) -> bool {
    word.trim_start_matches('_').starts_with(char::is_uppercase)
        && word.chars().all(|c| c.is_alphanumeric() || c == '_')
}

/// PyTorch puts `[rank1]: ` before each line of a traceback.
pub fn without_rank(line: &str) -> &str {
    match line.split_once("]: ") {
        Some((prefix, rest)) if prefix.starts_with("[rank") => rest,
        _ => line,
    }
}

//! Whether a failure is evidence against its host. An error that follows a task to another host is the program's.

use std::sync::Arc;

use super::table::HostTable;
use crate::cluster::task::TaskId;
use crate::error::{Code, Error};
use crate::protocol::hosts::Failure;
use crate::text::Printable;

/// It is not saved, so a successor clears nobody of an earlier charge.
#[derive(Default)]
pub struct Evidence {
    latest: Option<Charge>,
    /// The latest root cause that was a hang, and whether that was its task's fault.
    hang: Option<(Error, bool)>,
}

/// An error, and the host that has been charged with it.
struct Charge {
    task: TaskId,
    error: String,
    host: Arc<str>,
    /// How many of the host's failures it accounts for, or `None` once it is known to be the program's.
    failures: Option<u32>,
}

/// What tells one error from another, without hosts, pids, steps and times. A bare exit or loss has nothing.
fn signature(failure: &Failure, host: &str, is_hang: bool) -> Option<String> {
    let cause = &failure.cause;
    let words = match failure.output.last() {
        _ if is_hang || cause.is_reported() => cause.message(),
        Some(line) if cause.code() == Code::Aborted => &format!("{} {line}", cause.message()),
        _ => return None,
    };
    let words = words.replace(&format!("host {}", Printable(host)), "");
    Some(words.replace(|c: char| c.is_ascii_digit(), ""))
}

impl Evidence {
    pub fn note_hang(&mut self, cause: &Error, is_its_fault: bool) {
        self.hang = Some((cause.clone(), is_its_fault));
    }

    /// Counts a failure against a host, unless the same task has had it elsewhere. Returns words if that clears a host.
    pub fn charge(
        &mut self,
        table: &mut HostTable,
        host: Arc<str>,
        failure: &Failure,
    ) -> Option<String> {
        let hang = self
            .hang
            .take()
            .filter(|(cause, _)| *cause == failure.cause);
        if hang.as_ref().is_some_and(|(_, is_its_fault)| !is_its_fault) {
            return None;
        }
        let Some((task, error)) =
            failure
                .cause
                .origin()
                .cloned()
                .zip(signature(failure, &host, hang.is_some()))
        else {
            table.count_failure(&host);
            return None;
        };
        self.latest
            .take_if(|it| it.task != task || it.error != error);
        let charge = self.latest.get_or_insert(Charge {
            task,
            error,
            host: host.clone(),
            failures: Some(0),
        });
        let failures = charge.failures.take()?;
        if charge.host == host {
            charge.failures = Some(failures.saturating_add(1));
            table.count_failure(&host);
            return None;
        }
        table.forgive(&charge.host, failures);
        let (task, first, next) = (&charge.task, Printable(&charge.host), Printable(&host));
        Some(format!(
            "the same error has followed {task} to host {next}, so host {first} is cleared"
        ))
    }
}

//! Whether a failure is evidence against its host. An error that follows a task to another host is the program's.

use std::sync::Arc;

use super::Hosts;
use crate::cluster::task::TaskId;
use crate::error::Code;
use crate::protocol::hosts::Failure;
use crate::text::Printable;

/// The latest error, and the host that has been charged with it. A successor does not know it, and clears nobody.
pub struct Charge {
    task: TaskId,
    error: String,
    host: Arc<str>,
    /// How many of the host's failures it accounts for, or `None` once it is known to be the program's.
    failures: Option<u32>,
}

/// What tells one error from another, without hosts, pids, steps and times. A bare exit or loss has nothing.
fn signature(failure: &Failure, host: &str) -> Option<String> {
    let cause = &failure.cause;
    let words = match failure.output.last() {
        _ if cause.is_reported() => cause.message(),
        Some(line) if cause.code() == Code::Aborted => &format!("{} {line}", cause.message()),
        _ if cause.message().contains(" of the group of ") => cause.message(),
        _ => return None,
    };
    let words = words.replace(&format!("host {}", Printable(host)), "");
    Some(words.replace(|c: char| c.is_ascii_digit(), ""))
}

impl Hosts {
    /// Counts a failure against a host, unless the same task has had it elsewhere.
    pub(super) fn charge(&mut self, host: Arc<str>, failure: &Failure) {
        let Some((task, error)) = failure
            .cause
            .origin()
            .cloned()
            .zip(signature(failure, &host))
        else {
            return self.table.count_failure(&host);
        };
        self.charge
            .take_if(|it| it.task != task || it.error != error);
        let charge = self.charge.get_or_insert(Charge {
            task,
            error,
            host: host.clone(),
            failures: Some(0),
        });
        let Some(failures) = charge.failures else {
            return;
        };
        if charge.host == host {
            charge.failures = Some(failures + 1);
            return self.table.count_failure(&host);
        }
        charge.failures = None;
        self.table.forgive(&charge.host, failures);
        let (task, first, next) = (&charge.task, Printable(&charge.host), Printable(&host));
        let note = format!(
            "the same error has followed {task} to host {next}, so host {first} is cleared"
        );
        self.note_of_job(note);
    }
}

//! Where the tasks are, as their hosts have seen them.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::groups::task_list;
use super::json_text::{as_seconds, escape};
use crate::cluster::task::{TaskId, TaskList};
use crate::error::{Result, error};
use crate::text::Printable;

/// One look at every task. `Display` gives the text that `coordinator stacks` prints.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stacks {
    /// How long ago it was taken.
    #[serde(rename = "seconds", with = "as_seconds")]
    pub age: Duration,
    /// The smallest first.
    pub groups: Vec<StackGroup>,
    pub(crate) look: u64,
    /// Every host has answered, or has had the time to.
    #[serde(rename = "complete")]
    pub(crate) is_complete: bool,
}

/// Tasks that are at the same place.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StackGroup {
    tasks: TaskList,
    /// Such as `idle`, `computing` or `writing`.
    pub doing: String,
    /// Lines for people, not escaped, with the innermost frame first. They hold no values of variables.
    pub stack: String,
}

impl StackGroup {
    pub(crate) fn new(tasks: TaskList, doing: &str, stack: &str) -> StackGroup {
        StackGroup {
            tasks,
            doing: doing.to_owned(),
            stack: stack.to_owned(),
        }
    }

    /// In rank order.
    pub fn tasks(&self) -> &[TaskId] {
        self.tasks.as_slice()
    }
}

impl Stacks {
    /// Leaves out the tasks that are not `chosen`.
    pub fn retain(&mut self, chosen: impl Fn(&TaskId) -> bool) {
        for group in &mut self.groups {
            group.tasks = task_list(&Vec::from_iter(
                group.tasks().iter().filter(|task| chosen(task)),
            ));
        }
        self.groups.retain(|group| group.tasks.len() > 0);
    }

    /// One line of JSON, escaped as [`Status::to_json`](super::Status::to_json) is.
    pub fn to_json(&self) -> String {
        escape(&serde_json::to_string(self).expect("it holds no map"))
    }

    pub(crate) fn from_json(json: &[u8]) -> Result<Stacks> {
        serde_json::from_slice(json)
            .map_err(|cause| error!(Unknown, "the stacks cannot be read: {cause}"))
    }
}

impl fmt::Display for Stacks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for group in &self.groups {
            writeln!(f, "{}: {}", group.tasks, Printable(&group.doing))?;
            for line in group.stack.lines() {
                writeln!(f, "    {}", Printable(line))?;
            }
        }
        Ok(())
    }
}

//! The processes that a launcher has started, so that the status shows them before they join.

use std::collections::BTreeMap;

use super::call::Time;
use crate::cluster::task::{TaskState, TaskStatus};
use crate::status::{Condition, Status};

struct Process {
    pid: u32,
    started: Time,
    has_exited: bool,
    /// The task's incarnation when this one started. While that stands, this one has not joined.
    predecessor: Option<u64>,
}

/// The latest process of each rank.
#[derive(Default)]
pub struct Launched {
    processes: BTreeMap<u32, Process>,
}

impl Launched {
    pub fn note_start(&mut self, now: Time, rank: u32, pid: u32, task: &TaskStatus) {
        // A quick process may have joined already.
        let is_earlier = task.state != TaskState::Connected;
        let process = Process {
            pid,
            started: now,
            has_exited: false,
            predecessor: task.incarnation.filter(|_| is_earlier),
        };
        self.processes.insert(rank, process);
    }

    pub fn note_exit(&mut self, rank: u32) {
        if let Some(process) = self.processes.get_mut(&rank) {
            process.has_exited = true;
        }
    }

    /// Rewords the tasks whose processes have not joined. Their conditions stay as they are.
    pub fn describe(&self, now: Time, status: &mut Status) {
        for (rank, process) in &self.processes {
            let Some(task) = status.tasks.get_mut(*rank as usize) else {
                break;
            };
            let incarnation = task.status.incarnation;
            if incarnation.is_some() && incarnation != process.predecessor {
                continue;
            }
            let is_absent = task.activity.condition == Condition::Absent;
            let text = match (process.has_exited, is_absent) {
                (true, true) => "exited without joining",
                (true, false) => continue,
                (false, true) => "started but not joined",
                (false, false) => "started again but not joined",
            };
            task.activity.text = text.to_owned();
            task.activity.age = (!process.has_exited).then(|| now.saturating_sub(process.started));
            task.started_pid = Some(process.pid);
        }
    }
}

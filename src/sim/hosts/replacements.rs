//! The promises of a recoverable job, checked from the hosts' orders and from what the processes do.

use std::collections::BTreeMap;

use super::task::Exit;
use crate::protocol::hosts::{Demand, Order, Policy, TaskOrder};
use crate::sim::{Promise, ensure};

/// The latest process that was ordered for a task.
struct Process {
    machine: usize,
    replacements: u64,
    exit: Option<Exit>,
}

#[derive(Default)]
pub struct Replacements {
    /// By generation and rank.
    latest: BTreeMap<(u64, usize), Process>,
}

impl Replacements {
    pub fn task_runs(&self, generation: u64, rank: usize, replacements: u64) {
        let latest = self.latest.get(&(generation, rank));
        ensure!(
            Promise::Hosts,
            latest.is_none_or(|it| it.replacements <= replacements),
            "process {replacements} of rank {rank} runs beside its replacement"
        );
    }

    pub fn task_exited(&mut self, generation: u64, rank: usize, exit: Exit) {
        if let Some(process) = self.latest.get_mut(&(generation, rank)) {
            process.exit = Some(exit);
        }
    }

    /// `is_harmed` says that a fault has come which may end a process. Returns the cases that the order shows.
    pub fn host_ordered(
        &mut self,
        policy: &Policy,
        is_harmed: bool,
        machine: usize,
        order: &Order,
    ) -> Vec<&'static str> {
        let mut cases = Vec::new();
        match order {
            Order::RunTasks {
                placement, tasks, ..
            } => {
                let most = if is_harmed { policy.max_restarts } else { 0 };
                ensure!(
                    Promise::Hosts,
                    placement.restarts <= most,
                    "too many restarts in {order:?}"
                );
                for task in tasks {
                    cases.extend(self.task_ordered(placement.generation, machine, task));
                    if task.demand == Demand::End && !task.has_joined {
                        continue;
                    }
                    ensure!(
                        Promise::Hosts,
                        is_harmed || task.demand != Demand::End,
                        "{task:?} is ended unharmed"
                    );
                    cases.extend((task.demand == Demand::End).then_some("a lost process is ended"));
                }
            }
            Order::Stop { cause, .. } => ensure!(
                Promise::Hosts,
                is_harmed,
                "nothing has harmed the job, but {cause}"
            ),
            Order::Exit {
                status: 0,
                note: Some(note),
                ..
            } if note.contains("finished without") => {
                ensure!(
                    Promise::Hosts,
                    is_harmed || note.contains("had handed over"),
                    "nothing has harmed the job, but {note}"
                );
                cases.push("a job finishes without a task");
            }
            Order::Exit {
                status: 0,
                note: None,
                ..
            } if !is_harmed => {
                let last = self
                    .latest
                    .keys()
                    .next_back()
                    .map(|(generation, _)| *generation);
                for ((generation, rank), process) in &self.latest {
                    let is_done = Some(*generation) != last || process.exit == Some(Exit::Finished);
                    ensure!(
                        Promise::Hosts,
                        is_done,
                        "the job finishes, but rank {rank} had {:?}",
                        process.exit
                    );
                }
            }
            _ => {}
        }
        cases
    }

    fn task_ordered(
        &mut self,
        generation: u64,
        machine: usize,
        task: &TaskOrder,
    ) -> Option<&'static str> {
        let replacements = task.replacements;
        let earlier = self.latest.get(&(generation, task.rank));
        if task.demand == Demand::Nothing
            || earlier.is_some_and(|it| it.replacements >= replacements)
        {
            return None;
        }
        let process = Process {
            machine,
            replacements,
            exit: None,
        };
        let earlier = self.latest.insert((generation, task.rank), process)?;
        if earlier.machine != machine {
            return Some("a spare takes over tasks");
        }
        if task.replaced_after.is_some() {
            return Some("a task is replaced alone");
        }
        ensure!(
            Promise::Hosts,
            earlier.exit == Some(Exit::HandedOver),
            "{task:?} follows {:?}",
            earlier.exit
        );
        Some("a task hands over")
    }
}

//! The jobs of a cluster, and the mapping between task names and ranks.

use std::fmt;
use std::sync::Arc;

use crate::cluster::ranks::{MAX_TASKS, RankSet};
use crate::cluster::task::{DEFAULT_JOB, IntoTask, TaskId, TaskList, is_job_name};
use crate::error::{Reason, Result, error};
use crate::text::{parse_job_sizes, quoted};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub name: Arc<str>,
    pub first_rank: u32,
    pub tasks: u32,
}

/// Jobs in name order, each with at least one task. Only the default has none: it is the layout
/// of a coordinator that serves nothing but its store.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    jobs: Vec<Job>,
}

impl Layout {
    pub fn new(mut counts: Vec<(String, usize)>) -> Result<Layout> {
        counts.sort();
        if counts.is_empty() {
            return Err(error!(
                InvalidArgument,
                "the cluster has no tasks; give a task count or a job"
            ));
        }
        let mut jobs: Vec<Job> = Vec::new();
        let mut first_rank = 0;
        for (name, tasks) in counts {
            let wrong =
                |fault: &str| Err(error!(InvalidArgument, "the job {} {fault}", quoted(&name)));
            if !is_job_name(&name) {
                return wrong("needs a name of 1 to 64 letters, digits, '_', '-' or '.'");
            }
            if jobs.last().is_some_and(|job| *job.name == name) {
                return wrong("is given twice");
            }
            if tasks == 0 {
                return wrong("has zero tasks; it needs at least one");
            }
            if tasks > (MAX_TASKS - first_rank) as usize {
                return wrong(&format!(
                    "takes the cluster past the limit of {MAX_TASKS} tasks"
                ));
            }
            let tasks = tasks as u32;
            jobs.push(Job {
                name: name.into(),
                first_rank,
                tasks,
            });
            first_rank += tasks;
        }
        Ok(Layout { jobs })
    }

    /// Refuses what needs a cluster, if there is none.
    pub fn require_tasks(&self) -> Result<()> {
        if self.jobs.is_empty() {
            return Err(error!(
                InvalidArgument,
                "the coordinator serves only a store, and has no tasks (store_only, --store-only)"
            )
            .with_reason(Reason::UnknownTask));
        }
        Ok(())
    }

    pub fn jobs(&self) -> &[Job] {
        &self.jobs
    }

    pub fn counts(&self) -> Vec<(String, usize)> {
        self.jobs
            .iter()
            .map(|job| (job.name.to_string(), job.tasks as usize))
            .collect()
    }

    pub fn size(&self) -> u32 {
        self.jobs.last().map_or(0, |job| job.first_rank + job.tasks)
    }

    pub fn everyone(&self) -> RankSet {
        RankSet::range(0, self.size())
    }

    #[inline]
    pub fn job(&self, name: &str) -> Result<&Job> {
        self.jobs
            .iter()
            .find(|job| *job.name == *name)
            .ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "there is no job {} in the cluster ({self})",
                    quoted(name)
                )
                .with_reason(Reason::UnknownTask)
            })
    }

    #[inline]
    pub fn rank(&self, job: &str, index: usize) -> Result<u32> {
        self.require_tasks()?;
        match self.job(job) {
            Ok(job) if index < job.tasks as usize => Ok(job.first_rank + index as u32),
            _ => Err(error!(
                InvalidArgument,
                "there is no task {} in the cluster ({self})",
                TaskId::new(job, index)
            )
            .with_reason(Reason::UnknownTask)),
        }
    }

    pub fn ranks_of(&self, tasks: impl IntoIterator<Item = impl IntoTask>) -> Result<RankSet> {
        let ranks = tasks.into_iter().map(|task| {
            let (job, index) = task.job_and_index()?;
            self.rank(job, index)
        });
        ranks.collect()
    }

    /// The task at a rank below [`Layout::size`].
    pub fn task(&self, rank: u32) -> TaskId {
        let job = &self.jobs[self.jobs.partition_point(|job| job.first_rank <= rank) - 1];
        TaskId {
            job: job.name.clone(),
            index: (rank - job.first_rank) as usize,
        }
    }

    /// The names of ascending ranks.
    pub fn names(&self, ranks: impl IntoIterator<Item = u32>) -> TaskList {
        let mut ranks = ranks.into_iter().peekable();
        let mut jobs = Vec::new();
        for job in &self.jobs {
            let end = job.first_rank + job.tasks;
            let within = std::iter::from_fn(|| ranks.next_if(|rank| *rank < end));
            let indices: RankSet = within.map(|rank| rank - job.first_rank).collect();
            if !indices.is_empty() {
                jobs.push((job.name.clone(), indices));
            }
        }
        TaskList::new(jobs)
    }

    /// Refuses a set that reaches past the cluster.
    pub fn check(&self, ranks: &RankSet) -> Result<()> {
        match ranks.last() {
            Some(last) if last >= self.size() => Err(error!(
                InvalidArgument,
                "there is no rank {last} in the cluster ({self})"
            )),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let jobs: Vec<_> = self
            .jobs
            .iter()
            .map(|job| format!("{}={}", job.name, job.tasks))
            .collect();
        f.write_str(&jobs.join(","))
    }
}

/// The text that [`parse_jobs`] reads.
#[cfg(feature = "cli")]
pub fn show_jobs(jobs: &[(String, usize)]) -> String {
    match jobs {
        [(job, tasks)] if job == DEFAULT_JOB => tasks.to_string(),
        _ => Vec::from_iter(jobs.iter().map(|(job, tasks)| format!("{job}={tasks}"))).join(","),
    }
}

/// Reads `8` or `ps=2,worker=8`.
pub fn parse_jobs(text: &str) -> Result<Vec<(String, usize)>> {
    let mut jobs = Vec::new();
    for (name, tasks) in parse_job_sizes(text)? {
        jobs.push((name.unwrap_or(DEFAULT_JOB).to_owned(), tasks));
    }
    Ok(Layout::new(jobs)?.counts())
}

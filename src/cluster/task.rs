//! The names of tasks, and what the coordinator knows of each.

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::cluster::ranks::RankSet;
use crate::error::{Error, Result, error};
use crate::text::{Printable, quoted, tidy};

/// The job of a task that is named by a bare number.
pub(crate) const DEFAULT_JOB: &str = "worker";

/// One task of one job, shown as `worker:0`. Tasks order by job name, then by index.
///
/// It parses from `3`, `worker:3` and `/job:worker/replica:0/task:3`.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TaskId {
    pub(crate) job: Arc<str>,
    pub(crate) index: usize,
}

impl TaskId {
    /// Task `index` of the job `job`.
    pub fn new(job: impl AsRef<str>, index: usize) -> TaskId {
        TaskId {
            job: job.as_ref().into(),
            index,
        }
    }

    /// The job's name.
    pub fn job(&self) -> &str {
        &self.job
    }

    /// The place within the job, from 0.
    pub fn index(&self) -> usize {
        self.index
    }
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}:{}", Printable(&self.job), self.index))
    }
}

impl fmt::Debug for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for TaskId {
    type Err = Error;

    fn from_str(text: &str) -> Result<TaskId> {
        parse_task(tidy(text)).ok_or_else(|| {
            error!(
                InvalidArgument,
                "{} is not a task; write it as 3 or worker:3",
                quoted(text)
            )
        })
    }
}

fn parse_task(name: &str) -> Option<TaskId> {
    let (job, index) = match name.strip_prefix("/job:") {
        Some(path) => {
            let (job, index) = path.split_once("/task:")?;
            (job.trim_end_matches("/replica:0"), index)
        }
        None => name.split_once(':').unwrap_or((DEFAULT_JOB, name)),
    };
    let job = job.trim();
    let index = index.trim().parse().ok()?;
    is_job_name(job).then(|| TaskId::new(job, index))
}

pub(crate) fn is_job_name(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || b"_-.".contains(&b))
}

/// Whatever names a task: a [`TaskId`], or a bare number for a task of the job `worker`.
pub trait IntoTask: sealed::NamesTask {}

pub(crate) mod sealed {
    pub trait NamesTask {
        /// Borrowed, so that a long list of numbers costs no allocation.
        fn job_and_index(&self) -> crate::Result<(&str, usize)>;

        fn to_task(&self) -> crate::Result<crate::TaskId> {
            self.job_and_index()
                .map(|(job, index)| crate::TaskId::new(job, index))
        }
    }
}

impl IntoTask for TaskId {}
impl sealed::NamesTask for TaskId {
    fn job_and_index(&self) -> Result<(&str, usize)> {
        Ok((&self.job, self.index))
    }
}

impl<T: IntoTask> IntoTask for &T {}
impl<T: IntoTask> sealed::NamesTask for &T {
    fn job_and_index(&self) -> Result<(&str, usize)> {
        T::job_and_index(self)
    }
}

macro_rules! numbers_name_tasks {
    ($($number:ty),+) => {$(
        impl IntoTask for $number {}
        impl sealed::NamesTask for $number {
            #[inline]
            fn job_and_index(&self) -> Result<(&str, usize)> {
                let index = usize::try_from(*self);
                Ok((DEFAULT_JOB, index.map_err(|_| error!(InvalidArgument, "{self} is not a task index"))?))
            }
        }
    )+};
}
numbers_name_tasks!(i32, u32, usize);

/// Tasks as indices per job. It expands only on demand, since every waiter of a barrier gets one.
#[derive(Clone, Debug, Default)]
pub(crate) struct TaskList {
    pub jobs: Vec<(Arc<str>, RankSet)>,
    expanded: OnceLock<Vec<TaskId>>,
}

impl TaskList {
    pub fn new(jobs: Vec<(Arc<str>, RankSet)>) -> TaskList {
        TaskList {
            jobs,
            expanded: OnceLock::new(),
        }
    }

    pub fn as_slice(&self) -> &[TaskId] {
        self.expanded.get_or_init(|| {
            let mut tasks = Vec::with_capacity(self.len());
            for (job, indices) in &self.jobs {
                for index in indices.iter() {
                    tasks.push(TaskId {
                        job: job.clone(),
                        index: index as usize,
                    });
                }
            }
            tasks
        })
    }

    pub fn len(&self) -> usize {
        self.jobs.iter().map(|(_, indices)| indices.len()).sum()
    }
}

impl PartialEq for TaskList {
    fn eq(&self, other: &TaskList) -> bool {
        self.jobs == other.jobs
    }
}

impl Eq for TaskList {}

/// Shows `worker:7, 12-13`, and only counts what lies past eight ranges.
impl fmt::Display for TaskList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut ranges = 0;
        let mut shown = 0;
        for (job, indices) in &self.jobs {
            let mut indices = indices.iter().peekable();
            let mut prefix = format!("{}:", Printable(job));
            while let Some(first) = indices.next() {
                if ranges == 8 {
                    return write!(f, " and {} more", self.len() - shown);
                }
                let mut last = first;
                while indices.next_if_eq(&(last + 1)).is_some() {
                    last += 1;
                }
                if ranges > 0 {
                    f.write_str(", ")?;
                }
                write!(f, "{prefix}{first}")?;
                prefix.clear();
                if last > first {
                    write!(f, "-{last}")?;
                }
                ranges += 1;
                shown += (last - first + 1) as usize;
            }
        }
        Ok(())
    }
}

/// How the coordinator sees a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum TaskState {
    /// It has not registered, or it has left or shut down.
    Disconnected,
    /// It has registered, and has not been found at fault.
    Connected,
    /// It failed; [`TaskStatus::error`] says how.
    Error,
}

/// What the coordinator knows of one task.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TaskStatus {
    /// The task.
    pub task: TaskId,
    /// Its state.
    pub state: TaskState,
    /// The incarnation of its latest process, if one has registered.
    pub incarnation: Option<u64>,
    /// The host name that this process gave.
    pub host: Option<String>,
    /// The process id that it gave.
    pub pid: Option<u32>,
    /// The time since the coordinator last heard from it.
    pub since_heartbeat: Option<Duration>,
    /// Why it failed, in the state `Error`.
    pub error: Option<Error>,
}

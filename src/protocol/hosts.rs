//! What passes between a coordinator and the hosts that run its tasks.

use std::net::IpAddr;
use std::time::Duration;

use super::codec::{choice, record};
use crate::cluster::task::TaskId;
use crate::error::Error;
use crate::limits::CONNECT_TIMEOUT;

/// The rules of a job that hosts run. Those of the coordinator count for every host.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Policy {
    /// The fewest hosts that the job runs on.
    pub min_hosts: usize,
    /// The most. Any further ones are spares.
    pub max_hosts: usize,
    /// With room for more hosts, how long after the latest the job waits for another. 5 s by default.
    pub settle: Duration,
    /// How many failures the job is restarted after. `u64::MAX` is no limit, and the default is 0.
    pub max_restarts: u64,
    /// How long the job waits while it has too few hosts. 5 min by default.
    pub connect_timeout: Duration,
    /// How long tasks have to checkpoint and exit after SIGTERM. 30 s by default.
    pub preempt_grace: Duration,
    /// The exit status of a task or a host that was preempted. 75 by default, and `None` stands for 0.
    pub preempt_status: Option<u8>,
    /// Whether the tasks were written for torchrun.
    pub torch: bool,
    /// How long tasks may wait for one of them before the generation fails. Hosts are not told it.
    pub hang_timeout: Option<Duration>,
    /// The exit codes after which the job is not restarted. Hosts are not told them.
    pub no_restart_on: Vec<u8>,
    /// The job has only the host that holds the coordinator, so nothing is said of hosts.
    pub(crate) is_standalone: bool,
    /// A launcher in the coordinator's process says each root cause, so the log need not.
    pub(crate) is_launchers: bool,
}
record!(Policy: min_hosts, max_hosts, settle, max_restarts, connect_timeout, preempt_grace, preempt_status, torch;
    left out: hang_timeout, no_restart_on, is_standalone, is_launchers);

impl Policy {
    /// The defaults, for a job on so many hosts.
    pub fn new(min_hosts: usize, max_hosts: usize) -> Policy {
        Policy {
            min_hosts,
            max_hosts,
            settle: Duration::from_secs(5),
            max_restarts: 0,
            connect_timeout: CONNECT_TIMEOUT,
            preempt_grace: Duration::from_secs(30),
            preempt_status: Some(75),
            torch: false,
            hang_timeout: None,
            no_restart_on: Vec::new(),
            is_standalone: false,
            is_launchers: false,
        }
    }
}

/// What a host brings to the job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// No other host of the job may have it.
    pub name: String,
    /// How many tasks it runs.
    pub tasks: usize,
    /// Its rank in a launcher. Hosts that enter the job together are ordered by it, and then by name.
    pub order: Option<usize>,
    /// Whether the coordinator lives in its process, so that its signals are for the whole job.
    pub holds_coordinator: bool,
    /// The job that it was cut off from, if it comes again. It then enters no other.
    pub job: Option<u64>,
    /// Where the other hosts reach it, if not at the address from which it reaches the coordinator.
    pub ip: Option<IpAddr>,
    /// Its tasks by job, if it has said. They travel beside the offer.
    pub(crate) jobs: Vec<(String, usize)>,
    /// Which job it means to join, if it has said. This travels with them.
    pub(crate) identity: Option<JobIdentity>,
}
record!(Offer: name, tasks, order, holds_coordinator, job; left out: ip, jobs, identity);

/// What tells one job from another, on a coordinator whose token both have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobIdentity {
    pub run_id: String,
    /// A fingerprint of the tasks' command, which counts if the run id is empty.
    pub command: u64,
}
record!(JobIdentity: run_id, command);

impl Offer {
    /// That of a host with no launcher and no coordinator, whose tasks are all of the job `worker`.
    /// It gets [`Order::Run`], and so cannot serve a job that is recoverable or has other names.
    pub fn new(name: impl Into<String>, tasks: usize) -> Offer {
        Offer {
            name: name.into(),
            tasks,
            order: None,
            holds_coordinator: false,
            job: None,
            ip: None,
            jobs: Vec::new(),
            identity: None,
        }
    }

    /// The same for a host with so many tasks of each job. It gets [`Order::RunTasks`].
    pub fn of_jobs(name: impl Into<String>, jobs: Vec<(String, usize)>) -> Offer {
        let tasks = jobs
            .iter()
            .fold(0, |sum, (_, tasks)| tasks.saturating_add(sum));
        Offer {
            jobs,
            ..Offer::new(name, tasks)
        }
    }
}

/// The answer to an offer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Admission {
    pub policy: Policy,
    /// Tells the job from any other, of this coordinator or another.
    pub job: u64,
    /// Set if the job that the host came back to has ended. It is then not enlisted.
    pub exit: Option<Order>,
}
record!(Admission: policy, job, exit);

/// What a host tells the coordinator.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Report {
    /// It has no tasks, and could start some.
    Ready {
        /// Of the [`Order::Wait`] that it answers.
        roll_call: u64,
        /// A free port, for tasks that need one on rank 0's host.
        port: u16,
    },
    /// It cannot run tasks. It may be `Ready` later.
    Unfit {
        /// Of the [`Order::Wait`] that it answers.
        roll_call: u64,
        /// Follows the host's name, as in `failed its check`.
        reason: String,
    },
    /// One of its tasks' processes has ended.
    Exited {
        /// That of the process.
        generation: u64,
        /// That of the task.
        rank: usize,
        /// Follows the task's name, as in `exited with code 3`.
        how: String,
        /// What that means for the job.
        kind: ExitKind,
    },
    /// No process of this generation is left.
    Idle {
        /// That of its latest tasks.
        generation: u64,
    },
    /// It has carried out an [`Order::Stop`].
    Stopped {
        /// That of the order.
        generation: u64,
        /// The last lines of the task that the order blames, if that ran here.
        output: Vec<String>,
    },
    /// It got SIGTERM.
    Terminated,
    /// It got Ctrl-C.
    Interrupted,
    /// It has taken the coordinator over, so its signals are now for the whole job.
    HoldsCoordinator,
    /// It answers the roll call only after a pause, since its tasks have failed at once.
    BacksOff {
        /// How long that is.
        pause: Duration,
    },
    /// It has started some processes, which the status then shows before they join.
    Started {
        /// That of the processes.
        generation: u64,
        /// The rank and the pid of each.
        pids: Vec<(usize, u32)>,
    },
    /// Its tasks were written for torchrun. They heed no notice but SIGTERM, and have left the job when they exit with 0.
    Torch {
        /// torchrun's name for what they do, within which they have ranks too.
        role: String,
        /// The address at which it reaches the coordinator's host, unless through loopback or a relay.
        coordinators_ip: Option<IpAddr>,
    },
    /// It was given these parts of the [`Policy`], which it is not told. The coordinator says if its own differ.
    Expects {
        /// Unless it was given none.
        hang_timeout: Option<Duration>,
        /// Empty if it was given none.
        no_restart_on: Vec<u8>,
    },
    /// Whether it has a standby ready for each of its tasks, which the status shows.
    Warm {
        /// It is false until it is reported.
        is_warm: bool,
    },
}
choice!(Report, "report":
    0 => Ready { roll_call, port }, 1 => Unfit { roll_call, reason },
    2 => Exited { generation, rank, how, kind }, 3 => Idle { generation },
    4 => Stopped { generation, output }, 5 => Terminated, 6 => Interrupted, 7 => HoldsCoordinator,
    8 => BacksOff { pause }, 9 => Started { generation, pids }, 10 => Torch { role, coordinators_ip },
    11 => Expects { hang_timeout, no_restart_on }, 12 => Warm { is_warm });

/// What the end of a task's process means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExitKind {
    /// It exited with 0.
    Clean,
    /// It exited with the preempt status, or with 0 after its host had sent it SIGTERM.
    Preempted,
    /// It died of the SIGTERM that its host had sent it.
    CutShort,
    /// It exited with an error code, or could not be started.
    Failed,
    /// Another signal killed it. Unlike an error code, that is not the program's own word.
    Killed,
    /// It, or a process that it started, was still running when the preempt grace ended.
    Overran,
}
choice!(ExitKind, "kind of exit":
    0 => Clean, 1 => Preempted, 2 => CutShort, 3 => Failed, 4 => Killed, 5 => Overran);

/// What a host is to do. Each replaces the one before, which the host may never have seen.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// Run nothing, and answer the roll call with `Ready` or `Unfit`.
    Wait {
        /// Rises before each generation.
        roll_call: u64,
        /// The failure after which the job restarts, if the host had a part in that generation.
        failure: Option<Failure>,
        /// Why the wait may be long, in words.
        note: Option<String>,
    },
    /// Start this generation's tasks, unless that has been done.
    Run {
        /// Which tasks they are.
        placement: Placement,
        /// Set once they have the preempt grace to end in.
        notice: Option<Notice>,
    },
    /// The same for a host that has offered jobs. It comes again whenever a task's order changes.
    RunTasks {
        /// The host's place.
        placement: Placement,
        /// The cluster: each job with its number of tasks.
        jobs: Vec<(String, usize)>,
        /// The host's tasks, in rank order.
        tasks: Vec<TaskOrder>,
        /// Set once they have the preempt grace to end in.
        has_notice: bool,
    },
    /// End this generation's tasks, and report `Stopped`.
    Stop {
        /// The one that has failed.
        generation: u64,
        /// Its root cause.
        cause: Error,
        /// Whether another generation is to follow.
        restarts: bool,
        /// How often the coordinator's host has had Ctrl-C.
        interrupts: u8,
    },
    /// The job has no more use for the host.
    Exit {
        /// What its process is to exit with.
        status: u8,
        /// Set if the job has failed.
        failure: Option<Failure>,
        /// What else there is to say, in words.
        note: Option<String>,
    },
}
choice!(Order, "order":
    0 => Wait { roll_call, failure, note }, 1 => Run { placement, notice },
    2 => Stop { generation, cause, restarts, interrupts }, 3 => Exit { status, failure, note },
    4 => RunTasks { placement, jobs, tasks, has_notice });

/// What a host is to do about one task.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TaskOrder {
    /// Its name.
    pub task: TaskId,
    /// Its rank.
    pub rank: usize,
    /// How often it has been replaced in this generation. The host starts one process for each number.
    pub replacements: u64,
    /// How many restarts the job had used when that process was ordered.
    pub restarts: u64,
    /// The failure of the process before, unless that one handed over.
    pub replaced_after: Option<Error>,
    /// Whether the process has joined.
    pub has_joined: bool,
    /// What is to become of the process.
    pub demand: Demand,
}
record!(TaskOrder: task, rank, replacements, restarts, replaced_after, has_joined, demand);

/// What is to become of a task's latest process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Demand {
    /// It runs.
    Run,
    /// It cannot hear the preemption notice, and gets SIGTERM in its place.
    Preempt,
    /// The same, but its agent has ended, so it first gets a moment to exit by itself.
    PreemptSoon,
    /// The job has no use for it, and it is ended.
    End,
    /// It has ended, perhaps on another host. None is started.
    Nothing,
}
choice!(Demand, "demand": 0 => Run, 1 => Preempt, 2 => PreemptSoon, 3 => End, 4 => Nothing);

/// A host's part in one generation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// The generation that its tasks will form.
    pub generation: u64,
    /// How many restarts the job has used.
    pub restarts: u64,
    /// Its place among the hosts, from 0.
    pub host_rank: usize,
    /// How many hosts there are.
    pub hosts: usize,
    /// The rank of its first task. The others follow, if they are all of one job.
    pub first_rank: usize,
    /// How many tasks there are on all hosts.
    pub world_size: usize,
    /// The address of rank 0's host.
    pub first_ip: IpAddr,
    /// The free port that rank 0's host has reported.
    pub first_port: u16,
    /// Set for a host that has reported [`Report::Torch`].
    pub role: Option<RolePlace>,
}
record!(Placement: generation, restarts, host_rank, hosts, first_rank, world_size, first_ip, first_port;
    left out: role);

/// A host's place among the tasks of its role.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RolePlace {
    /// How many of them are on the hosts before it.
    pub first_rank: usize,
    /// How many there are on all hosts.
    pub size: usize,
}
record!(RolePlace: first_rank, size);

/// How tasks learn that they must checkpoint and exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// They are connected, and the coordinator has given them a preemption notice.
    Given,
    /// They are not, so their host must send them SIGTERM.
    BySignal,
}
choice!(Notice, "notice": 0 => Given, 1 => BySignal);

/// How a generation failed. Every host gets the same.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// The root cause.
    pub cause: Error,
    /// The last lines of the task that it blames.
    pub output: Vec<String>,
    /// How many restarts the job has used, with any that follows this failure.
    pub restarts: u64,
}
record!(Failure: cause, output, restarts);

//! What is kept about the stage that the job is in.

use std::net::IpAddr;

use super::checkpoint::Checkpoint;
use crate::cluster::ranks::RankSet;
use crate::error::Error;
use crate::protocol::hosts::{Notice, Order};
use crate::protocol::{choice, record};
use crate::state::call::Time;

#[derive(Clone)]
pub enum Stage {
    Gathering(Gathering),
    /// With a failure, it is stopping.
    Running(Box<Run>),
    /// With the order that every host gets.
    Ended(Order),
}
choice!(Stage, "stage": 0 => Gathering(gathering), 1 => Running(run), 2 => Ended(exit));

impl Stage {
    /// The order that has ended the job, if one has.
    pub fn exit(&self) -> Option<&Order> {
        match self {
            Stage::Ended(exit) => Some(exit),
            _ => None,
        }
    }
}

#[derive(Clone, Default)]
pub struct Gathering {
    /// When it began, or for the first generation when its first host came.
    pub since: Option<Time>,
    /// Since when there have been too few hosts, and what they were told of it.
    pub short_since: Option<Time>,
    pub note: Option<String>,
    /// Until then, some host puts off its answer to the roll call.
    pub backs_off_until: Time,
}
record!(Gathering: since, short_since, note, backs_off_until);

#[derive(Clone)]
pub struct Run {
    pub started_at: Time,
    pub first_ip: IpAddr,
    pub first_port: u16,
    /// Set once the tasks have had a notice, from anyone.
    pub checkpoint: Option<Checkpoint>,
    /// They have had one so that the job can change its hosts, and go on.
    pub changes_hosts: bool,
    /// A host has been drained since they were last asked.
    pub has_drained_host: bool,
    /// Set once they have only the grace to stop in, because a host got a signal.
    pub notice: Option<Notice>,
    /// The tasks that get SIGTERM in place of that notice: at once, or after a moment if their agent has ended.
    pub unjoined: RankSet,
    pub departed: RankSet,
    /// That host holds the coordinator, so the job ends with this generation.
    pub is_preempted: bool,
    /// A task has exited in a way that says that its work is not done.
    pub has_unfinished_task: bool,
    /// The first task that died of the SIGTERM which stood in for a notice.
    pub cut_short: Option<CutShort>,
    /// The first task that exited well although its generation had not formed.
    pub early_exit: Option<(u32, String)>,
    /// The failure that has been decided is a host's loss.
    pub has_lost_host: bool,
    /// Set once the generation has failed.
    pub stopping: Option<Stopping>,
}
record!(Run: started_at, first_ip, first_port, checkpoint, changes_hosts, has_drained_host, notice, unjoined, departed,
    is_preempted, has_unfinished_task, cut_short, early_exit, has_lost_host, stopping);

#[derive(Clone)]
pub struct CutShort {
    pub cause: Error,
    /// Other tasks depended on it, so it is the root cause if they fail.
    pub was_needed: bool,
}
record!(CutShort: cause, was_needed);

impl Run {
    pub fn new(started_at: Time, first_ip: IpAddr, first_port: u16) -> Run {
        Run {
            started_at,
            first_ip,
            first_port,
            checkpoint: None,
            changes_hosts: false,
            has_drained_host: false,
            notice: None,
            unjoined: RankSet::default(),
            departed: RankSet::default(),
            is_preempted: false,
            has_unfinished_task: false,
            cut_short: None,
            early_exit: None,
            has_lost_host: false,
            stopping: None,
        }
    }

    /// Whether the generation has failed only because SIGTERM ended a task.
    pub fn has_failed_of_sigterm(&self) -> bool {
        let causes = self.cut_short.as_ref().zip(self.stopping.as_ref());
        causes.is_some_and(|(cut_short, stopping)| cut_short.cause == stopping.cause)
    }
}

/// A generation that has failed, while its hosts end their tasks.
#[derive(Clone)]
pub struct Stopping {
    pub cause: Error,
    pub failed_at: Time,
    pub output: Vec<String>,
    /// The cause is a host's loss, which no later one replaces.
    pub is_final: bool,
    /// A signal to some host had come before the failure.
    pub follows_notice: bool,
    /// The coordinator had been paused before the failure, so no host is to blame.
    pub follows_pause: bool,
    /// An operator has ended the job.
    pub is_aborted: bool,
    pub interrupts: u8,
}
record!(Stopping: cause, failed_at, output, is_final, follows_notice, follows_pause, is_aborted, interrupts);

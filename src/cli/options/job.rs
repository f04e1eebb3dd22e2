//! The options that say when a job starts, restarts and stops.

use std::time::Duration;

use clap::Args;

use super::settings::{count, duration};
use crate::cli::exit::{Failure, Outcome};
use crate::environment::Vars;
use crate::hosts::Policy;

#[derive(Args, Clone)]
pub struct JobSettings {
    /// Restart after up to K failures, or `unlimited` [default: 0]
    ///
    /// All tasks start again, or in a recoverable job only the dead one.
    #[arg(long, value_name = "K", value_parser = restarts)]
    max_restarts: Option<u64>,
    /// Do not restart after a task exits with one of these codes, such as 2,78
    #[arg(long, value_name = "CODES", value_parser = exit_code, value_delimiter = ',')]
    no_restart_on: Vec<u8>,
    /// Fail the tasks when they have waited this long for one of them, or have all been idle that long
    ///
    /// It is put off while that task reads or writes in earnest, or is in a debugger.
    #[arg(long, value_name = "D", value_parser = hang_timeout)]
    hang_timeout: Option<Duration>,
    /// After SIGTERM, how long the tasks have to checkpoint and exit [default: 30s]
    #[arg(long, value_name = "D", value_parser = duration)]
    preempt_grace: Option<Duration>,
    /// The exit status of a job that is unfinished: after a preemption, or if a task exits with CODE [default: 75]
    #[arg(long, value_name = "CODE", value_parser = exit_code)]
    preempt_status: Option<u8>,

    /// Run one job on N hosts, or on MIN:MAX of them
    #[arg(long, value_name = "N", value_parser = host_range, group = "Cluster", help_heading = "Hosts")]
    pub nodes: Option<(usize, usize)>,
    /// With room for more hosts, wait this long after the latest for another [default: 5s]
    #[arg(long, value_name = "D", value_parser = duration, help_heading = "Hosts")]
    settle: Option<Duration>,
    /// How long to wait for too few hosts, for the coordinator, or for a check [default: 5m]
    #[arg(long, value_name = "D", value_parser = duration, help_heading = "Hosts")]
    connect_timeout: Option<Duration>,
}

fn restarts(text: &str) -> Result<u64, String> {
    if text.trim().eq_ignore_ascii_case("unlimited") {
        return Ok(u64::MAX);
    }
    let restarts = count(text).map_err(|fault| format!("{fault}, nor `unlimited`"))?;
    Ok(restarts as u64)
}

fn hang_timeout(text: &str) -> Result<Duration, String> {
    let timeout = duration(text)?;
    match timeout >= Duration::from_secs(1) {
        true => Ok(timeout),
        false => Err("it must be at least 1s; for no limit, leave it out".to_owned()),
    }
}

fn exit_code(text: &str) -> Result<u8, String> {
    match text.trim().parse() {
        Ok(code @ 1..) => Ok(code),
        _ => Err("it is not a number from 1 to 255".to_owned()),
    }
}

pub fn host_range(text: &str) -> Result<(usize, usize), String> {
    let (min, max) = text.split_once(':').unwrap_or((text, text));
    match (count(min), count(max)) {
        (Ok(min @ 1..), Ok(max)) if min <= max => Ok((min, max)),
        _ => Err("write it as N or MIN:MAX, such as 4 or 2:8, with at least one host".to_owned()),
    }
}

impl JobSettings {
    pub fn policy(&self) -> Outcome<Policy> {
        let (min_hosts, max_hosts) = self.nodes.unwrap_or((1, 1));
        let usual = Policy::new(min_hosts, max_hosts);
        let connect_timeout = self
            .connect_timeout
            .or(Vars::of_this_process().timeouts()?.connect);
        Ok(Policy {
            settle: self.settle.unwrap_or(usual.settle),
            max_restarts: self.max_restarts.unwrap_or(usual.max_restarts),
            connect_timeout: connect_timeout.unwrap_or(usual.connect_timeout),
            preempt_grace: self.preempt_grace.unwrap_or(usual.preempt_grace),
            preempt_status: self.preempt_status.or(usual.preempt_status),
            hang_timeout: self.hang_timeout,
            no_restart_on: self.no_restart_on.clone(),
            ..usual
        })
    }

    /// The flags that were given here, and for which the coordinator has other values.
    pub fn overruled_by(&self, policy: &Policy) -> impl Iterator<Item = &'static str> + use<> {
        fn differs<T: PartialEq>(own: Option<T>, theirs: T) -> bool {
            own.is_some_and(|own| own != theirs)
        }
        let flags = [
            (
                "--nodes",
                differs(self.nodes, (policy.min_hosts, policy.max_hosts)),
            ),
            ("--settle", differs(self.settle, policy.settle)),
            (
                "--max-restarts",
                differs(self.max_restarts, policy.max_restarts),
            ),
            (
                "--preempt-grace",
                differs(self.preempt_grace, policy.preempt_grace),
            ),
            (
                "--preempt-status",
                differs(self.preempt_status.map(Some), policy.preempt_status),
            ),
        ];
        flags
            .into_iter()
            .filter_map(|(flag, differs)| differs.then_some(flag))
    }

    /// Refuses the flags that mean nothing on one host.
    pub fn check_no_hosts(&self) -> Outcome {
        needs_nodes("--settle", self.settle.is_some())?;
        needs_nodes("--connect-timeout", self.connect_timeout.is_some())
    }

    /// Refuses the flags that mean nothing where something else starts the tasks.
    pub fn check_no_launcher(&self) -> Outcome {
        needs_nodes("--max-restarts", self.max_restarts.is_some())?;
        needs_nodes("--no-restart-on", !self.no_restart_on.is_empty())?;
        needs_nodes("--hang-timeout", self.hang_timeout.is_some())?;
        needs_nodes("--preempt-grace", self.preempt_grace.is_some())?;
        needs_nodes("--preempt-status", self.preempt_status.is_some())?;
        self.check_no_hosts()
    }
}

pub fn needs_nodes(flag: &str, is_given: bool) -> Outcome {
    if is_given {
        return Err(Failure::Usage(format!("{flag} needs --nodes")));
    }
    Ok(())
}

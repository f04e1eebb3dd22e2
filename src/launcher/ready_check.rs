//! Answering a roll call: the pause after a quick failure, the end of what the last tasks left, and then this host's check.

use std::net::{Ipv4Addr, TcpListener};
use std::process::ExitStatus;
use std::time::Duration;

use super::clock::POLL_INTERVAL;
use super::exit;
use super::process::{Output, Process, Spawner};
use crate::hosts::Report;
use crate::output::console::say;
use crate::text::show_duration;

/// How long after a check has failed it is tried again.
const RECHECK_INTERVAL: Duration = Duration::from_secs(10);

/// A killed process may take many seconds to give back a GPU's memory.
const STRAYS_PATIENCE: Duration = Duration::from_secs(60);

/// Times are by the supervisor's clock.
enum Stage {
    Due(Duration),
    Checking {
        process: Process,
        deadline: Duration,
    },
    Passed,
    /// Its last line may be on its way still.
    Failed {
        how: String,
        output: Output,
        at: Duration,
    },
    Answered,
}

pub struct ReadyCheck {
    roll_call: u64,
    check: Option<String>,
    limit: Duration,
    stage: Stage,
    has_failed: bool,
}

impl ReadyCheck {
    /// The check, if there is one, may take as long as `limit`.
    pub fn new(
        roll_call: u64,
        not_before: Duration,
        check: Option<String>,
        limit: Duration,
    ) -> Self {
        ReadyCheck {
            roll_call,
            check,
            limit,
            stage: Stage::Due(not_before),
            has_failed: false,
        }
    }

    pub fn roll_call(&self) -> u64 {
        self.roll_call
    }

    pub fn cancel(mut self, spawner: &mut Spawner) {
        self.end_check(spawner);
    }

    fn end_check(&mut self, spawner: &mut Spawner) -> Option<Output> {
        let Stage::Checking { process, .. } = std::mem::replace(&mut self.stage, Stage::Answered)
        else {
            return None;
        };
        let output = process.output.clone();
        spawner.clear_up(process);
        Some(output)
    }

    fn fail(&mut self, now: Duration, how: String, spawner: &mut Spawner) {
        if let Some(output) = self.end_check(spawner) {
            self.stage = Stage::Failed {
                how,
                output,
                at: now,
            };
        }
    }

    /// Takes the end of any child.
    pub fn take_exit(&mut self, now: Duration, pid: u32, exit: ExitStatus, spawner: &mut Spawner) {
        let is_check = matches!(&self.stage, Stage::Checking { process, .. } if process.pid == pid);
        if !is_check {
            return;
        }
        if exit.success() {
            self.end_check(spawner);
            self.stage = Stage::Passed;
        } else {
            self.fail(now, exit::describe(exit), spawner);
        }
    }

    /// Returns the answer, when there is a new one.
    pub fn poll(&mut self, now: Duration, spawner: &mut Spawner) -> Option<Report> {
        match &self.stage {
            Stage::Due(at) if *at <= now => {
                if !spawner.kill_strays(Duration::from_millis(20)) {
                    if now < *at + STRAYS_PATIENCE {
                        return None;
                    }
                    say(
                        "a process that an earlier task started outlives SIGKILL, and may still hold its device",
                    );
                }
                self.begin(now, spawner)
            }
            Stage::Checking { deadline, .. } if *deadline <= now => {
                let how = format!("did not end within {}", show_duration(self.limit));
                self.fail(now, how, spawner);
                None
            }
            Stage::Passed => Some(self.ready(now)),
            Stage::Failed { how, output, at }
                if output.has_ended() || *at + POLL_INTERVAL <= now =>
            {
                let mut reason = format!("failed its check, which {how}");
                if let Some(line) = output.tail.lines().iter().rfind(|line| !line.is_empty()) {
                    reason += &format!(": {line}");
                }
                Some(self.unfit(now, reason))
            }
            _ => None,
        }
    }

    fn begin(&mut self, now: Duration, spawner: &mut Spawner) -> Option<Report> {
        let Some(command) = &self.check else {
            return Some(self.ready(now));
        };
        match spawner.start_check(command) {
            Ok(process) => {
                let deadline = now.saturating_add(self.limit);
                self.stage = Stage::Checking { process, deadline };
                None
            }
            Err(cause) => Some(self.unfit(now, format!("cannot start its check: {cause}"))),
        }
    }

    fn ready(&mut self, now: Duration) -> Report {
        self.stage = Stage::Answered;
        match TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)).and_then(|probe| probe.local_addr()) {
            Ok(address) => Report::Ready {
                roll_call: self.roll_call,
                port: address.port(),
            },
            Err(cause) => self.unfit(now, format!("has no free port: {cause}")),
        }
    }

    fn unfit(&mut self, now: Duration, reason: String) -> Report {
        if !std::mem::replace(&mut self.has_failed, true) {
            let interval = show_duration(RECHECK_INTERVAL);
            say(&format!(
                "this host {reason}; it is left out, and tries again every {interval}"
            ));
        }
        self.stage = Stage::Due(now + RECHECK_INTERVAL);
        Report::Unfit {
            roll_call: self.roll_call,
            reason,
        }
    }
}

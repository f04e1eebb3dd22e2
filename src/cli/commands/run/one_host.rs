//! How `run` begins on one host: with a coordinator of its own, behind a fresh token.

use std::ffi::OsString;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use super::supervisor::{Policy, Supervisor};
use super::torch::Torch;
use super::worker::Worker;
use super::{Run, capacity};
use crate::cli::commands::token::generate_token;
use crate::cli::discovery::runs::{local_address, temp_dir};
use crate::cli::exit::{Failure, Outcome};
use crate::cli::options::job::needs_nodes;

impl Run {
    pub(super) fn run_on_one_host(&self, own_command: &[OsString]) -> Outcome {
        let settings = &self.settings;
        self.job.check_no_hosts()?;
        needs_nodes("--check", self.check.is_some())?;
        needs_nodes("--state-dir", settings.state_dir.is_some())?;
        settings.tls.check_for_own_coordinator()?;
        let job = self.job.one_host_policy();
        // This is measured first, because the coordinator starts its tasks' threads ahead of need.
        let room = capacity::check(settings.task_count()?);
        for limit in room.iter().flatten() {
            log::warn!("{}", limit.advice);
        }
        let signals = super::take_over_process()?;

        let history = self.history.open()?;
        let mut token = settings.token()?;
        if token.is_none() && !settings.no_auth {
            token = Some(generate_token());
        }
        let started = settings.start("127.0.0.1:0", token.as_deref());
        let (coordinator, tight_limits) = match (started, room) {
            (Err(usage @ Failure::Usage(_)), _) => return Err(usage),
            (_, Err(too_little)) => return Err(too_little),
            (started, Ok(tight_limits)) => (started?, tight_limits),
        };
        let address = local_address(coordinator.address());

        // The job runs even if this file cannot be written, since the tasks do not need it.
        let fresh_file = match (&token, &settings.token_file) {
            (Some(token), None) => TokenFile::create(token).ok(),
            _ => None,
        };
        let fresh_path = fresh_file.as_ref().map(|file| file.path.as_path());
        let token_file = fresh_path.or(settings.token_file.as_deref());
        let notices = self.announce(&coordinator, token_file)?;
        let leftovers: Vec<_> = [fresh_path, notices.listed_at()]
            .into_iter()
            .flatten()
            .collect();

        let signals = signals.into_channel()?;
        let mut variables = super::access_variables(token, settings.run_id.as_deref());
        variables.extend(settings.tls.variables_of_tasks());
        variables.push(("COORDINATOR_ADDRESS", address.to_string()));
        variables.push(("COORDINATOR_TASKS", settings.cluster()));
        if let Some(status) = job.preempt_status {
            variables.push(("COORDINATOR_PREEMPT_STATUS", status.to_string()));
        }
        let launcher = self.launcher(own_command, variables, &leftovers)?;
        let policy = Policy {
            max_restarts: job.max_restarts,
            preempt_grace: job.preempt_grace,
            preempt_status: job.preempt_status,
            tight_limits,
        };
        let workers = coordinator.status().tasks.into_iter().map(|report| {
            let task = report.status.task;
            let is_recoverable = settings.is_recoverable(&task);
            Worker::new(task, is_recoverable)
        });
        let workers: Vec<_> = workers.collect();
        let torch = self.torch.then(|| {
            let run_id = settings.run_id.clone();
            let run_id = run_id.unwrap_or_else(|| generate_token()[..16].to_owned());
            Torch::new(job.max_restarts, run_id)
        });
        Supervisor::new(
            policy,
            &coordinator,
            launcher,
            torch,
            workers,
            signals,
            history,
        )
        .supervise()
    }
}

/// The fresh token, where only this user's `coordinator status` can read it.
struct TokenFile {
    path: PathBuf,
}

impl TokenFile {
    fn create(token: &str) -> io::Result<TokenFile> {
        let name = format!("coordinator-{}.token", &generate_token()[..12]);
        let path = temp_dir().join(name);
        let mut file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)?;
        writeln!(file, "{token}")?;
        Ok(TokenFile { path })
    }
}

impl Drop for TokenFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

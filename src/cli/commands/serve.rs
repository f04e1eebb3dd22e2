//! `coordinator serve`.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use clap::Args;
use crossbeam_channel::Receiver;

use crate::cli::exit::{Failure, Outcome, job_failed};
use crate::cli::options::history::HistorySettings;
use crate::cli::options::job::JobSettings;
use crate::cli::options::settings::{DEFAULT_ADDRESS, Settings};
use crate::output::console::{self, Progress, say};
use crate::settings::Access;
use crate::sys::descriptors;
use crate::sys::signals::stop_signal;
use crate::{Coordinator, Result, interruptible};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Serve {
    /// Exit when the first generation ends, or with --nodes the job: 0 if it finished, 75 if it was preempted, else 1
    #[arg(long)]
    exit_when_done: bool,
    /// Serve keys, queues and the like to scripts, with no cluster of tasks
    #[arg(long, group = "Cluster", conflicts_with_all = ["tasks", "job", "recoverable", "exit_when_done", "nodes"])]
    store_only: bool,
    /// The tasks come through relays, so start no threads for them
    #[arg(long)]
    relayed: bool,
    /// Wait while another coordinator has the state directory, and then take over
    #[arg(long, requires = "state_dir", help_heading = "State")]
    standby: bool,
    #[command(flatten)]
    job: JobSettings,
    #[command(flatten)]
    history: HistorySettings,
    #[command(flatten)]
    settings: Settings,
}

impl Serve {
    fn start(&self, access: Access) -> Outcome<Coordinator> {
        if self.job.nodes.is_none() {
            self.job.check_no_launcher()?;
            return self.settings.start(access);
        }
        if !self.settings.cluster().is_empty() {
            let fault =
                "with --nodes, each host's `run` says how many tasks it has, and `serve` does not";
            return Err(Failure::Usage(fault.to_owned()));
        }
        let bind = self.settings.bind.as_deref().unwrap_or(DEFAULT_ADDRESS);
        let start = self.settings.for_hosts(access, self.job.policy()?)?;
        Ok(start(bind, self.standby)?)
    }

    pub fn run(mut self) -> Outcome {
        self.settings.is_standby = self.standby;
        self.settings.is_relayed = self.relayed;
        let is_stopped = stop_signal()?;
        console::write_in_background();
        descriptors::raise_limit();
        let access = self.settings.access()?;
        let mut history = self.history.open()?;
        let coordinator = match interruptible(is_stopped.clone(), || self.start(access)) {
            Err(_) if is_stopped() && self.exit_when_done => return Err(stopped_early()),
            Err(_) if is_stopped() => return Ok(()),
            started => Arc::new(started?),
        };
        if let Some(file) = &mut history {
            file.skip_restored(&coordinator);
        }
        let _address_file = self.settings.write_address_file(&coordinator)?;
        let first_outcome = if self.exit_when_done {
            await_outcome(coordinator.clone())?
        } else {
            crossbeam_channel::never()
        };

        let mut progress = Progress::default();
        let mut ended = None;
        while ended.is_none() && !is_stopped() {
            progress.show_oldest_wait(&coordinator);
            if let Some(file) = &mut history {
                file.update(&coordinator);
            }
            ended = first_outcome.recv_timeout(POLL_INTERVAL).ok();
        }

        let outcome = coordinator.try_wait();
        interruptible(is_stopped, || match &ended {
            Some(first_outcome) => coordinator.stop_with(first_outcome.clone()),
            None => coordinator.stop(),
        });
        if let Some(file) = &mut history {
            file.close(&coordinator);
        }
        if self.exit_when_done {
            let outcome = ended.or(outcome).ok_or_else(stopped_early)?;
            return self.judge(&coordinator, outcome);
        }
        match outcome {
            None if self.settings.state_dir.is_some() => {
                log::info!("stopped; the job waits for the next coordinator")
            }
            Some(Err(cause)) => say(&format!("stopped; the last generation had failed: {cause}")),
            _ => log::info!("stopped"),
        }
        Ok(())
    }

    /// How to exit after a job that has ended. Tasks that stop at a notice end as well as those that finish.
    fn judge(&self, coordinator: &Coordinator, outcome: Result<()>) -> Outcome {
        let status = match coordinator.first_exit_status() {
            Some(status) => status,
            None if outcome.is_ok() && coordinator.has_stopped_at_notice() => {
                self.job.policy()?.preempt_status.unwrap_or(1)
            }
            None => u8::from(outcome.is_err()),
        };
        match outcome {
            Err(cause) if status <= 1 => Err(job_failed(&cause)),
            _ if status == 0 => Ok(()),
            _ => {
                say(&format!(
                    "the job was preempted, so the exit status is {status}"
                ));
                console::flush();
                Err(Failure::Said(status))
            }
        }
    }
}

fn stopped_early() -> Failure {
    Failure::Failed("stopped before the job had ended".to_owned())
}

/// Waits on a thread, since polling could miss a generation that fails and is at once replaced.
fn await_outcome(coordinator: Arc<Coordinator>) -> io::Result<Receiver<Result<()>>> {
    let (sender, outcome) = crossbeam_channel::bounded(1);
    thread::Builder::new().spawn(move || sender.send(coordinator.wait()))?;
    Ok(outcome)
}

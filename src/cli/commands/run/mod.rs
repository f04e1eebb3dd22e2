//! `coordinator run`: starting a job's tasks on this host, alone or as one of several.

mod account;
mod across_hosts;
mod backoff;
mod capacity;
mod clock;
mod forward;
mod host;
mod logs;
mod one_host;
mod place;
pub mod process;
mod summary;
mod supervisor;
mod tail;
pub mod task_guard;
mod torch;
mod traceback;
mod worker;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::Args;
use rustix::process::Signal;

use self::logs::LogDir;
use self::process::{Launcher, Variables};
use self::task_guard::OrphanGuard;
use crate::Coordinator;
use crate::cli::discovery::runs::{Entry, Listing, local_address};
use crate::cli::exit::{Failure, Outcome};
use crate::cli::options::history::HistorySettings;
use crate::cli::options::job::JobSettings;
use crate::cli::options::settings::{Settings, raise_descriptor_limit};
use crate::output::address_file::AddressFile;
use crate::output::console;
use crate::sys::signals::{self, Signals};

const CAUGHT: [Signal; 7] = [
    Signal::CHILD,
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
];

#[derive(Args)]
#[command(after_help = "SIGTERM is passed on as a preemption notice. Ctrl-C stops everything.")]
pub struct Run {
    /// Run a script that was written for torchrun: set torchrun's variables, and move `env://` to our store
    #[arg(long, conflicts_with = "recoverable")]
    torch: bool,
    /// Also keep each task's output in DIR/generation-G/JOB-INDEX.log
    #[arg(long, value_name = "DIR")]
    log_dir: Option<PathBuf>,
    /// Accepted as `serve` does; `run` always exits when its tasks have
    #[arg(long, hide = true)]
    exit_when_done: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
    #[command(flatten)]
    job: JobSettings,
    /// Be one more host of the job whose coordinator is at this address
    #[arg(long, value_name = "ADDR", group = "Cluster", help_heading = "Hosts")]
    join: Option<String>,
    /// Run this shell command before each generation, and stay out of the job while it fails
    #[arg(long, value_name = "COMMAND", help_heading = "Hosts")]
    check: Option<String>,
    #[command(flatten)]
    history: HistorySettings,
    #[command(flatten)]
    settings: Settings,
}

/// What tells others where this run's coordinator is, until it is dropped.
struct Notices {
    listing: Option<Listing>,
    _address_file: Option<AddressFile>,
}

impl Notices {
    fn listed_at(&self) -> Option<&Path> {
        self.listing.as_ref().map(|listing| listing.path.as_path())
    }
}

impl Run {
    pub fn run(self, own_command: &[OsString]) -> Outcome {
        if !process::can_be_found(&self.program[0]) {
            let program = self.program[0].display().to_string();
            let mut advice = String::new();
            if program.ends_with(".py") {
                advice = format!("; to run a script, write `python {program}`");
            }
            return Err(Failure::Usage(format!(
                "cannot run {program}: no such executable file{advice}"
            )));
        }
        raise_descriptor_limit();
        if self.job.nodes.is_some() || self.join.is_some() {
            self.run_across_hosts(own_command)
        } else {
            self.run_on_one_host(own_command)
        }
    }

    /// Lets this user's client commands find the job, which runs all the same if they cannot.
    fn announce(&self, coordinator: &Coordinator, token_file: Option<&Path>) -> Outcome<Notices> {
        let program = self.program.join(" ".as_ref()).display().to_string();
        let tls = self.settings.tls.with_variables();
        let listing = Listing::add(&Entry::new(coordinator.address(), program, token_file, tls));
        let listing = listing.inspect_err(|cause| {
            log::warn!("commands will not find this run by themselves: {cause}");
        });
        // It comes after the listing, so that whoever reads the address can find the token.
        let address_file = self.settings.write_address_file(coordinator)?;

        let address = local_address(coordinator.address());
        let mut command = format!("coordinator status --address {address}");
        if let Some(path) = token_file.map(Path::display) {
            command += &format!(" --token-file {path}");
            if coordinator.http_address().is_some() {
                log::info!("for the page's password: coordinator token --viewer-key {path}");
            }
        }
        log::info!("to look in: {command}{}", self.settings.tls.as_arguments());
        Ok(Notices {
            listing: listing.ok(),
            _address_file: address_file,
        })
    }

    /// `variables` are for every task, and `leftovers` are removed even if this process is killed.
    fn launcher(
        &self,
        own_command: &[OsString],
        variables: Variables,
        leftovers: &[&Path],
    ) -> Outcome<Launcher> {
        let log_dir = self.log_dir.as_deref().map(LogDir::create).transpose()?;
        let guard = OrphanGuard::start(own_command, leftovers)?;
        Ok(Launcher::new(
            self.program.clone(),
            variables,
            log_dir,
            guard,
        )?)
    }
}

/// Call it before any thread starts.
fn take_over_process() -> Outcome<Signals> {
    let signals = Signals::catch(&CAUGHT)?;
    signals::block_stops()?;
    console::write_in_background();
    Ok(signals)
}

/// What lets a task into this run's coordinator.
fn access_variables(token: Option<String>, run_id: Option<&str>) -> Variables {
    let mut variables = vec![("COORDINATOR_EMBED", "0".to_owned())];
    if let Some(token) = token {
        variables.push(("COORDINATOR_TOKEN", token));
        // An inherited file would contradict it.
        variables.push(("COORDINATOR_TOKEN_FILE", String::new()));
    }
    if let Some(run_id) = run_id {
        variables.push(("COORDINATOR_RUN_ID", run_id.to_owned()));
    }
    variables
}

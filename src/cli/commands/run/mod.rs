//! `coordinator run`: its flags, and what they make of the launcher.

mod advertisement;
mod site;

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use clap::Args;
use rustix::io::Errno;

use self::advertisement::Advertisement;
use self::site::Site;
use crate::cli::exit::{Failure, Outcome};
use crate::cli::options::history::HistorySettings;
use crate::cli::options::job::JobSettings;
use crate::cli::options::settings::{DEFAULT_ADDRESS, Settings, duration};
use crate::cli::options::tls;
use crate::environment::{CERTIFICATE_VARIABLES, Vars};
use crate::hosts::{Offer, Policy};
use crate::launcher::torchrun::Torchrun;
use crate::launcher::warm::{self, Standbys};
use crate::launcher::{
    self, Enlister, Holder, Role, Setup, Spawner, Standby, TokenFile, Variables,
};
use crate::output::address_file::AddressFile;
use crate::output::console;
use crate::protocol::fingerprint;
use crate::protocol::hosts::JobIdentity;
use crate::protocol::token::{Token, generate_token};
use crate::sys::descriptors;
use crate::text::{Printable, read_line_file, show_duration};
use crate::{Code, Error, Store};

/// How long the coordinator that has a state directory may take to load it.
const LONGEST_LOAD: Duration = Duration::from_secs(15);

#[derive(Args)]
#[command(
    after_help = "SIGTERM is a preemption notice, and Ctrl-C stops everything. --help shows all options."
)]
pub struct Run {
    /// Run a script that was written for torchrun
    ///
    /// It gets torchrun's variables and standard input, and its `env://` moves to our store.
    #[arg(long, conflicts_with = "recoverable")]
    torch: bool,
    /// Keep a standby Python for each task, which has done its imports, so that a restart takes a moment
    #[arg(long)]
    warm: bool,
    /// Also keep the tasks' output, the history and each failure's root cause in DIR
    #[arg(long, value_name = "DIR")]
    log_dir: Option<PathBuf>,
    /// After a failure, how long a task that handles SIGTERM has before SIGKILL
    #[arg(long, value_name = "D", value_parser = duration, default_value = "30s")]
    stop_grace: Duration,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
    #[command(flatten)]
    job: JobSettings,
    /// Join the job whose coordinator is at this address
    #[arg(long, value_name = "ADDR", group = "Cluster", help_heading = "Hosts")]
    join: Option<String>,
    /// Run this shell command before each generation, and stay out of the job while it fails
    #[arg(long, value_name = "COMMAND", help_heading = "Hosts")]
    check: Option<String>,
    /// Be a job of its own, though a launcher has started this command on several hosts
    #[arg(long, conflicts_with_all = ["nodes", "join"], help_heading = "Hosts")]
    standalone: bool,
    #[arg(skip)]
    pub translated: Translated,
    #[command(flatten)]
    history: HistorySettings,
    #[command(flatten)]
    settings: Settings,
}

/// What `coordinator torchrun` asks for that no flag can say.
#[derive(Default)]
pub struct Translated {
    pub torchrun: Option<Arc<Torchrun>>,
    pub script: Option<PathBuf>,
    /// Its `--settle` is only torchrun's default, and not the user's.
    pub has_default_settle: bool,
    /// This host holds the coordinator whatever a launcher says, and the others look for it at this address.
    pub endpoint: Option<String>,
    /// If the port is taken, it joins there. With fixed ranks, whoever has the port is another job.
    pub may_share_endpoint: bool,
    /// What to add to its name unless it holds the coordinator, which may be another `run` on this machine.
    pub name_suffix: String,
    pub host_rank: Option<usize>,
    pub ip: Option<IpAddr>,
}

/// The options that `run -h` shows.
const EVERYDAY: [&str; 8] = [
    "program",
    "warm",
    "tasks",
    "torch",
    "max_restarts",
    "log_dir",
    "nodes",
    "join",
];

/// Leaves all but the everyday options to `--help`, so that `-h` fits on a screen.
pub fn shorten_help(command: clap::Command) -> clap::Command {
    command.mut_args(
        |option| match EVERYDAY.contains(&option.get_id().as_str()) {
            true => option,
            false => option.hide_short_help(true),
        },
    )
}

impl Run {
    pub fn run(self, own_command: &[OsString]) -> Outcome {
        self.check_program()?;
        if self.warm {
            warm::check_program(&self.program).map_err(Failure::Usage)?;
        }
        if self.log_dir.is_some() {
            console::keep_copy();
        }
        descriptors::raise_limit();
        let mut policy = self.job.policy()?;
        policy.torch = self.torch;
        policy.is_launchers = true;
        policy.is_standalone = self.job.nodes.is_none() && self.join.is_none();
        let vars = Vars::of_this_process();
        let mut offer = Offer::of_jobs(vars.host_name(), self.settings.jobs()?);
        let mut site = self.site(&policy, &vars)?;
        offer.identity = Some(JobIdentity {
            run_id: site.access.run_id().to_owned(),
            command: self.command_fingerprint(),
        });
        // This is measured first, because a coordinator starts its tasks' threads ahead of need.
        launcher::limits::check(offer.tasks)?;
        let signals = launcher::take_over_process()?.into_channel()?;

        let start = || self.role(&policy, &mut site);
        let role = launcher::unless_signalled(&signals, policy.preempt_status, start)
            .map_err(Failure::Said)??;
        // This host's relay has no certificate for the coordinator's name, so a token of its own takes that place.
        let has_certificates = site.access.tls.ca.is_some() || site.access.tls.cert.is_some();
        let relay_token =
            (has_certificates && !matches!(role, Role::Holder(_))).then(generate_token);
        let tasks_token = relay_token.as_deref().or(site.token().map(Token::secret));
        let token_file = tasks_token.map(TokenFile::new);
        let mut advertisement = Advertisement::default();
        let launchers_rank = site.meeting_point.as_ref().map(|point| point.rank);
        offer.order = self
            .translated
            .host_rank
            .or(launchers_rank)
            .or(vars.host_rank());
        offer.ip = self.translated.ip;
        if let Role::Holder(holder) = &role {
            let token_path = token_file.as_ref().and_then(|file| file.path.as_deref());
            advertisement = self.advertise(&holder.coordinator, &site, token_path)?;
            offer.holds_coordinator = true;
        } else {
            if vars.get("COORDINATOR_HOST").is_none() {
                offer.name += &self.translated.name_suffix;
            }
            let place = site
                .address
                .as_deref()
                .unwrap_or("the address that the launcher gives");
            let (place, timeout) = (Printable(place), show_duration(policy.connect_timeout));
            log::info!("looking for the coordinator at {place}, for up to {timeout}");
        }
        let variables = self.variables_of_tasks(&site, &offer);
        let standbys = self.warm.then(|| Standbys::new(offer.tasks)).transpose()?;
        let (log_dir, mut leftovers) = (self.log_dir.as_deref(), advertisement.files());
        leftovers.extend(standbys.as_ref().map(Standbys::directory));
        let setup = Setup {
            role,
            is_standalone: policy.is_standalone,
            spawner: Spawner::new(
                own_command,
                &self.program,
                variables,
                token_file,
                site.token().map(Token::secret),
                log_dir,
                &leftovers,
            )?,
            standbys,
            signals,
            check: self.check.clone(),
            stop_grace: self.stop_grace,
            torch: self.torch,
            torchrun: self.translated.torchrun.clone(),
            torch_run_id: site.torch_run_id(&policy),
            relay_token,
            enlister: self.enlister(site, offer, &policy),
            own_policy: policy,
        };
        let status = launcher::supervise(setup, |policy| {
            let is_users = |flag: &&str| *flag != "--settle" || !self.translated.has_default_settle;
            for flag in self.job.overruled_by(policy).filter(is_users) {
                log::warn!("{flag} is ignored here, as the coordinator's counts");
            }
        })?;
        match status {
            0 => Ok(()),
            _ => Err(Failure::Said(status)),
        }
    }

    /// What tells jobs without a run id apart. Under torchrun, hosts' arguments and directories may differ.
    fn command_fingerprint(&self) -> u64 {
        match self.translated.script.as_deref().and_then(Path::file_name) {
            Some(script) => fingerprint([script.as_encoded_bytes()]),
            None => fingerprint(self.program.iter().map(|word| word.as_encoded_bytes())),
        }
    }

    fn check_program(&self) -> Outcome {
        if launcher::can_be_found(&self.program[0]) {
            return Ok(());
        }
        let program = self.program[0].display().to_string();
        let mut fault = format!("cannot run {program}: no such executable file");
        if program.ends_with(".py") {
            fault += &format!("; to run a script, write `python {program}`");
        }
        Err(Failure::Usage(fault))
    }

    /// Starts the coordinator, if this host is to hold it.
    fn role(&self, policy: &Policy, site: &mut Site) -> Outcome<Role> {
        let settings = &self.settings;
        let start = settings.for_hosts(site.access.clone(), policy.clone())?;
        let address_path = settings.state_dir.as_deref().map(Standby::address_path);
        if let Some(bind) = &site.bind {
            let history = self.history.open()?;
            match (start(bind, false), &address_path) {
                // Another host was quicker, or has taken over from an earlier process of this one.
                (Err(taken), Some(path)) if taken.code() == Code::AlreadyExists => {
                    site.address = Some(await_address(path)?);
                }
                (Err(taken), _)
                    if is_address_in_use(&taken) && self.translated.may_share_endpoint =>
                {
                    log::warn!(
                        "{}, so this host joins whatever listens there",
                        taken.message()
                    );
                    site.address = self.translated.endpoint.clone();
                }
                (started, _) => {
                    let coordinator = started?;
                    let file =
                        address_path.map(|path| AddressFile::write(&path, coordinator.address()));
                    let files = Vec::from_iter(file.transpose()?);
                    return Ok(Role::Holder(Holder::new(coordinator, history, files)));
                }
            }
        }
        let Some(address_path) = address_path else {
            return Ok(Role::Member);
        };
        let given = settings.bind.clone();
        // Any free port will do, since the others read the address from the directory.
        let take_over = move |port| match given {
            Some(bind) => start(&bind, true),
            None => start(&format!("[::]:{port}"), true).or_else(|_| start("[::]:0", true)),
        };
        let mut paths = vec![address_path];
        paths.extend(settings.address_file.clone());
        Ok(Role::Standby(Standby::new(
            Box::new(take_over),
            self.history.open()?,
            paths,
        )))
    }

    fn enlister(&self, site: Site, offer: Offer, policy: &Policy) -> Enlister {
        let address_path = self
            .settings
            .state_dir
            .as_deref()
            .map(Standby::address_path);
        let builder = move || {
            let mut builder = match (&site.address, &site.meeting_point) {
                (None, Some(point)) => point.store_builder(),
                (address, _) => Store::builder(address.as_deref().unwrap_or(DEFAULT_ADDRESS)),
            };
            if let Some(path) = &address_path {
                builder = builder.address_file(path);
            }
            Ok(builder.with_env()?.access(site.access.clone()))
        };
        Enlister::new(Box::new(builder), offer, policy.connect_timeout)
    }

    /// What lets a task into this run's coordinator.
    fn variables_of_tasks(&self, site: &Site, offer: &Offer) -> Variables {
        let mut variables = vec![
            ("COORDINATOR_EMBED", "0".to_owned()),
            ("COORDINATOR_RUN_ID", site.access.run_id().to_owned()),
            ("COORDINATOR_HOST", offer.name.clone()),
        ];
        if site.token().is_none() {
            variables.push(("COORDINATOR_NO_AUTH", "1".to_owned()));
        }
        if site.access.tls.is_refused {
            // Inherited ones would turn it on.
            variables.extend(CERTIFICATE_VARIABLES.map(|name| (name, String::new())));
        }
        variables.extend(tls::as_variables(&site.access.tls));
        variables
    }
}

fn is_address_in_use(error: &Error) -> bool {
    let words = io::Error::from(Errno::ADDRINUSE).to_string();
    error.message().ends_with(&words)
}

/// The coordinator that has the directory writes its address there once it has loaded the state.
fn await_address(path: &Path) -> Outcome<String> {
    let began = Instant::now();
    loop {
        match read_line_file(path, "address") {
            Err(_) if began.elapsed() < LONGEST_LOAD => thread::sleep(Duration::from_millis(20)),
            outcome => return Ok(outcome?),
        }
    }
}

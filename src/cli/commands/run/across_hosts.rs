//! How `run --nodes` and `run --join` begin: who holds the coordinator, and how the others find it.

use std::ffi::OsString;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use super::host::{Door, HostSupervisor, Setup, Standby};
use super::{Run, capacity};
use crate::cli::discovery::runs::local_address;
use crate::cli::exit::{Failure, Outcome};
use crate::cli::options::job::needs_nodes;
use crate::cli::options::settings::{DEFAULT_ADDRESS, DEFAULT_PORT, own_name, variable};
use crate::hosts::{MeetingPoint, Offer};
use crate::output::address_file::AddressFile;
use crate::text::{Printable, read_line_file, show_duration};
use crate::{Code, Store, StoreBuilder};

const LONGEST_LOAD: Duration = Duration::from_secs(15);
const NEEDS_TOKEN: &str = "a job across hosts needs a token: write `coordinator token` to a file that \
    every host can read, and name that in COORDINATOR_TOKEN_FILE or --token-file; or give --no-auth";

impl Run {
    pub(super) fn run_across_hosts(&self, own_command: &[OsString]) -> Outcome {
        let settings = &self.settings;
        let mut policy = self.job.policy()?;
        policy.torch = self.torch;
        let mut offer = Offer::new(own_name(), settings.tasks_of_one_host()?);
        let meeting_point = match self.join {
            Some(_) => None,
            None => MeetingPoint::from_env(settings.bind.as_deref())?,
        };
        let bind = self.bind_of_coordinator(meeting_point.as_ref())?;
        needs_nodes(
            "--state-dir",
            settings.state_dir.is_some() && self.job.nodes.is_none(),
        )?;
        let run_id = (settings.run_id.clone())
            .or(meeting_point.as_ref().map(|point| point.run_id.clone()))
            .or(variable("COORDINATOR_RUN_ID"))
            .unwrap_or_default();
        let token = settings.token()?;
        if bind.is_some() || settings.state_dir.is_some() {
            settings.tls.check_for_own_coordinator()?;
        }
        for limit in capacity::check(offer.tasks)? {
            log::warn!("{}", limit.advice);
        }
        let signals = super::take_over_process()?;

        let start = settings.for_hosts(token.as_deref(), policy.clone(), &run_id)?;
        let state_dir = settings.state_dir.as_deref();
        let mut address = self.join.clone();
        let coordinator = match (bind.map(|bind| start(&bind, false)), state_dir) {
            // Another host was quicker, or has taken over from an earlier process of this one.
            (Some(Err(taken)), Some(directory)) if taken.code() == Code::AlreadyExists => {
                address = Some(await_address(directory)?);
                None
            }
            (started, _) => started.transpose()?,
        };
        offer.holds_coordinator = coordinator.is_some();
        offer.order = match &meeting_point {
            Some(point) => Some(point.rank),
            None => offer.holds_coordinator.then_some(0),
        };

        let mut history = None;
        let mut notices = None;
        let mut standby = None;
        let mut address_path = state_dir.map(Standby::address_path);
        let mut _address_file = None;
        if let Some(coordinator) = &coordinator {
            history = self.history.open()?;
            if let Some(file) = &mut history {
                file.skip_restored(coordinator);
            }
            if let Some(path) = address_path.take() {
                _address_file = Some(AddressFile::write(&path, coordinator.address())?);
            }
            let named_file = variable("COORDINATOR_TOKEN_FILE").map(Into::into);
            let token_file = settings.token_file.clone().or(named_file);
            notices = Some(self.announce(coordinator, token_file.as_deref())?);
            address = Some(local_address(coordinator.address()).to_string());
        } else if let Some(directory) = state_dir {
            history = self.history.open()?;
            let mut paths = vec![Standby::address_path(directory)];
            paths.extend(settings.address_file.clone());
            let given = settings.bind.clone();
            let ip = if settings.may_leave_loopback() {
                "[::]"
            } else {
                DEFAULT_ADDRESS
            };
            // Any free port will do, since the others read the address from the directory.
            let take_over = move |port| match given {
                Some(bind) => start(&bind, true),
                None => start(&format!("{ip}:{port}"), true)
                    .or_else(|_| start(&format!("{ip}:0"), true)),
            };
            standby = Some(Standby::new(paths, Box::new(take_over)));
        }

        let mut variables = super::access_variables(token.clone(), Some(&run_id));
        variables.extend(settings.tls.variables_of_tasks());
        variables.push(("COORDINATOR_HOST", offer.name.clone()));
        let leftovers = notices.as_ref().and_then(|notices| notices.listed_at());
        let launcher = self.launcher(own_command, variables, leftovers.as_slice())?;
        if coordinator.is_none() {
            let place = address
                .as_deref()
                .unwrap_or("the address that the launcher gives");
            let timeout = show_duration(policy.connect_timeout);
            log::info!(
                "looking for the coordinator at {}, for up to {timeout}",
                Printable(place)
            );
        }
        let own_run_id = run_id.clone();
        let tls = settings.tls.clone();
        let builder = move || {
            let mut builder = store_builder(address.as_deref(), meeting_point.as_ref());
            if let Some(path) = &address_path {
                builder = builder.address_file(path);
            }
            let builder = tls.for_client(builder.with_env()?.run_id(&own_run_id));
            Ok(match &token {
                Some(token) => builder.token(token),
                None => builder,
            })
        };
        let setup = Setup {
            door: Door {
                builder: Box::new(builder),
                offer,
                timeout: policy.connect_timeout,
                ending_signal: Default::default(),
            },
            launcher,
            signals: signals.into_channel()?,
            check: self.check.clone(),
            torch: self.torch,
            has_certificates: settings.tls.has_certificates(),
            job: self.job.clone(),
            run_id,
            coordinator,
            history,
            standby,
        };
        HostSupervisor::start(setup)?.supervise()
    }

    /// Where this host is to hold the coordinator, if it is the one.
    fn bind_of_coordinator(&self, meeting_point: Option<&MeetingPoint>) -> Outcome<Option<String>> {
        let has_access = self.settings.may_leave_loopback();
        match meeting_point {
            _ if self.join.is_some() => Ok(None),
            // Every host says so, since the others would wait for minutes for one that cannot start.
            Some(point) if point.leaves_loopback && !has_access => {
                Err(Failure::Usage(NEEDS_TOKEN.into()))
            }
            Some(point) => Ok(point.bind.clone()),
            None if self.settings.bind.is_some() => Ok(self.settings.bind.clone()),
            None if has_access => Ok(Some(format!("[::]:{DEFAULT_PORT}"))),
            None => {
                log::warn!("only this machine can join, since {NEEDS_TOKEN}");
                Ok(Some(DEFAULT_ADDRESS.to_owned()))
            }
        }
    }
}

/// The coordinator that has the directory writes its address there once it has loaded the state.
fn await_address(directory: &Path) -> Outcome<String> {
    let began = Instant::now();
    loop {
        match read_line_file(&Standby::address_path(directory), "address") {
            Err(_) if began.elapsed() < LONGEST_LOAD => thread::sleep(Duration::from_millis(20)),
            outcome => return Ok(outcome?),
        }
    }
}

fn store_builder(address: Option<&str>, meeting_point: Option<&MeetingPoint>) -> StoreBuilder {
    match (address, meeting_point) {
        (None, Some(point)) => point.store_builder(),
        _ => Store::builder(address.unwrap_or(DEFAULT_ADDRESS)),
    }
}

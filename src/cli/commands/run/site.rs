//! Where a run's coordinator is, and what lets its hosts in.

use std::path::PathBuf;

use super::Run;
use crate::cli::exit::{Failure, Outcome};
use crate::cli::options::job::needs_nodes;
use crate::cli::options::settings::{DEFAULT_ADDRESS, DEFAULT_PORT};
use crate::cli::options::tls::check_for_own_coordinator;
use crate::environment::Vars;
use crate::hosts::{MeetingPoint, Policy};
use crate::protocol::token::generate_token;
use crate::transport::tls::TlsSettings;

const NEEDS_TOKEN: &str = "a job across hosts needs a token: write `coordinator token` to a file that \
    every host can read, and name that in COORDINATOR_TOKEN_FILE or --token-file; or give --no-auth";

pub struct Site {
    /// Set if this host is to hold the coordinator.
    pub bind: Option<String>,
    /// Where another host holds it, if no launcher says.
    pub address: Option<String>,
    pub meeting_point: Option<MeetingPoint>,
    pub run_id: String,
    /// Unless the variables give it.
    pub token: Option<String>,
    /// Where the user keeps the token. A fresh one is in no file.
    pub token_file: Option<PathBuf>,
    pub tls: TlsSettings,
    pub may_leave_loopback: bool,
}

impl Site {
    pub fn torch_run_id(&self, policy: &Policy) -> String {
        match &*self.run_id {
            "" if policy.is_standalone => generate_token()[..16].to_owned(),
            // This is torchrun's own word for a job without an id.
            "" => "none".to_owned(),
            run_id => run_id.to_owned(),
        }
    }
}

impl Run {
    pub(super) fn site(&self, policy: &Policy, vars: &Vars) -> Outcome<Site> {
        let settings = &self.settings;
        needs_nodes(
            "--state-dir",
            settings.state_dir.is_some() && self.job.nodes.is_none(),
        )?;
        let mut site = Site {
            bind: None,
            address: self.join.clone(),
            meeting_point: None,
            run_id: String::new(),
            token: settings.token()?,
            token_file: settings.token_file.clone(),
            tls: settings.tls.or(vars)?,
            may_leave_loopback: settings.may_leave_loopback(vars)?,
        };
        if policy.is_standalone {
            self.job.check_no_hosts()?;
            needs_nodes("--check", self.check.is_some())?;
            site.bind = Some(
                settings
                    .bind
                    .clone()
                    .unwrap_or(format!("{DEFAULT_ADDRESS}:0")),
            );
            if !settings.no_auth {
                site.token.get_or_insert_with(generate_token);
            }
        } else if self.join.is_none() {
            site.meeting_point = MeetingPoint::from_env(settings.bind.as_deref())?;
            site.bind = self.bind_across_hosts(&site)?;
        }
        if site.token.is_none() {
            site.token_file = vars.token_file().map(Into::into);
        }
        site.run_id = (settings.run_id.clone())
            .or(site
                .meeting_point
                .as_ref()
                .map(|point| point.run_id.clone()))
            .or(vars.run_id().map(str::to_owned))
            .unwrap_or_default();
        if site.bind.is_some() || settings.state_dir.is_some() {
            check_for_own_coordinator(&site.tls)?;
        }
        Ok(site)
    }

    fn bind_across_hosts(&self, site: &Site) -> Outcome<Option<String>> {
        let has_access = site.may_leave_loopback;
        match &site.meeting_point {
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

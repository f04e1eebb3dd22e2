//! Where a run's coordinator is, and what lets its hosts in.

use super::Run;
use crate::cli::exit::{Failure, Outcome};
use crate::cli::options::job::needs_nodes;
use crate::cli::options::settings::{DEFAULT_ADDRESS, DEFAULT_PORT};
use crate::cli::options::tls::check_for_own_coordinator;
use crate::environment::Vars;
use crate::hosts::{MeetingPoint, Policy};
use crate::protocol::token::{Token, generate_token};
use crate::settings::Access;

pub struct Site {
    /// Set if this host is to hold the coordinator.
    pub bind: Option<String>,
    /// Where another host holds it, if no launcher says.
    pub address: Option<String>,
    pub meeting_point: Option<MeetingPoint>,
    /// It is complete: no variable or default adds to it.
    pub access: Access,
}

impl Site {
    pub fn token(&self) -> Option<&Token> {
        self.access.token.as_ref()?.as_ref().ok()
    }

    pub fn torch_run_id(&self, policy: &Policy) -> String {
        match self.access.run_id() {
            "" if policy.is_standalone => generate_token()[..16].to_owned(),
            // This is torchrun's own word for a job without an id.
            "" => "none".to_owned(),
            run_id => run_id.to_owned(),
        }
    }
}

/// Others may yet come by hand, so neither is an error.
fn warn_of_a_vain_wait(point: &MeetingPoint, policy: &Policy) {
    if let Some(diversion) = &point.diversion {
        log::warn!(
            "{diversion}, so no host starts a coordinator, and all wait for one there; if that is stale, unset it"
        );
    }
    if let Some((size, variable)) = point.size.filter(|(size, _)| *size < policy.min_hosts) {
        log::warn!(
            "--nodes asks for {} hosts, but {variable} is {size}, so the job waits for others to --join",
            policy.min_hosts
        );
    }
}

impl Run {
    pub(super) fn site(&self, policy: &Policy, vars: &Vars) -> Outcome<Site> {
        let settings = &self.settings;
        needs_nodes(
            "--state-dir",
            settings.state_dir.is_some() && self.job.nodes.is_none(),
        )?;
        let (mut bind, mut meeting_point) = (None, None);
        let mut access = settings.access()?;
        if policy.is_standalone {
            self.job.check_no_hosts()?;
            if let Some(sign) = vars.sign_of_several_hosts().filter(|_| !self.standalone) {
                return Err(Failure::Usage(format!(
                    "{sign}, so a launcher has started this command on several hosts, and each would be a job of its own. \
                     For one job, give the number of hosts (--nodes, or torchrun's --nnodes); for several, give --standalone"
                )));
            }
            needs_nodes("--check", self.check.is_some())?;
            bind = Some((settings.bind.clone()).unwrap_or(format!("{DEFAULT_ADDRESS}:0")));
            if !access.no_auth {
                access.token.get_or_insert(Token::new(&generate_token()));
            }
        } else if self.translated.endpoint.is_some() {
            bind = settings.bind.clone();
        } else if self.join.is_none() {
            meeting_point = MeetingPoint::from_env(settings.bind.as_deref())?;
            meeting_point
                .iter()
                .for_each(|point| warn_of_a_vain_wait(point, policy));
            bind = match &meeting_point {
                Some(point) => point.bind.clone(),
                None => Some((settings.bind.clone()).unwrap_or(format!("[::]:{DEFAULT_PORT}"))),
            };
        }
        let usual_run_id = match self.translated.torchrun {
            // It keeps its id from one of a launcher's steps to the next. An empty one overrides the launcher's.
            Some(_) => Some(vars.run_id().unwrap_or_default().to_owned()),
            None => meeting_point.as_ref().map(|point| point.run_id.clone()),
        };
        access.run_id = access.run_id.or(usual_run_id);
        access = access.or(vars.access_or(Access::default())?);
        access.token = access.token()?.map(Ok);
        access.tls = settings.tls.or(vars)?;
        // Every host says so, since the others would wait for minutes for one that cannot start.
        if meeting_point.as_ref().is_some_and(|it| it.leaves_loopback) {
            access.check_for_network()?;
        }
        if bind.is_some() || settings.state_dir.is_some() {
            check_for_own_coordinator(&access.tls)?;
        }
        Ok(Site {
            bind,
            address: self.join.clone(),
            meeting_point,
            access,
        })
    }
}

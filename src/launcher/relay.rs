//! The relay through which a host's tasks reach the coordinator.

use super::process::Variables;
use super::setup::Setup;
use crate::environment::CERTIFICATE_VARIABLES;
use crate::{Relay, Result};

pub struct HostRelay {
    _relay: Relay,
    /// What leads the tasks to it.
    pub variables: Variables,
}

impl HostRelay {
    /// Returns `None` on the host that holds the coordinator, whose tasks need none.
    pub fn start(setup: &Setup) -> Result<Option<HostRelay>> {
        if setup.role.holder().is_some() {
            return Ok(None);
        }
        let upstream = (setup.enlister.builder)()?;
        let mut builder = Relay::builder(upstream).host_name(&setup.enlister.offer.name);
        let mut variables = Variables::new();
        if let Some(token) = &setup.relay_token {
            builder = builder.token(token);
            variables.extend(CERTIFICATE_VARIABLES.map(|name| (name, String::new())));
        }
        let relay = builder.bind("127.0.0.1:0")?;
        variables.push(("COORDINATOR_ADDRESS", relay.address().to_string()));
        Ok(Some(HostRelay {
            _relay: relay,
            variables,
        }))
    }
}

//! The relay through which a host's tasks reach the coordinator.

use super::Setup;
use crate::Relay;
use crate::cli::commands::run::process::Variables;
use crate::cli::commands::token::generate_token;
use crate::cli::exit::Outcome;

pub struct HostRelay {
    _relay: Relay,
    /// What leads the tasks to it.
    pub variables: Variables,
}

impl HostRelay {
    /// Returns `None` on the host that holds the coordinator, whose tasks need none.
    pub fn start(setup: &Setup) -> Outcome<Option<HostRelay>> {
        if setup.coordinator.is_some() {
            return Ok(None);
        }
        let upstream = (setup.door.builder)()?;
        let mut builder = Relay::builder(upstream).host_name(&setup.door.offer.name);
        let mut variables = Variables::new();
        // The relay has no certificate for the coordinator's name, so a token of their own takes its place.
        if setup.has_certificates {
            let token = generate_token();
            builder = builder.token(&token);
            variables.push(("COORDINATOR_TOKEN", token));
            let replaced = [
                "COORDINATOR_TOKEN_FILE",
                "COORDINATOR_TLS_CA",
                "COORDINATOR_TLS_NAME",
                "COORDINATOR_TLS_CERT",
                "COORDINATOR_TLS_KEY",
            ];
            variables.extend(replaced.map(|name| (name, String::new())));
        }
        let relay = builder.bind("127.0.0.1:0")?;
        variables.push(("COORDINATOR_ADDRESS", relay.address().to_string()));
        Ok(Some(HostRelay {
            _relay: relay,
            variables,
        }))
    }
}

//! The places where one process holds both ends.

use std::any::Any;
use std::time::Instant;

use super::launchers::NamedHost;
use super::reach;
use crate::agent::{AgentBuilder, ConnectOptions, Host, HostPlan, Hosted, Store};
use crate::error::{Error, Result};
use crate::protocol::token::generate_token;
use crate::server::{Coordinator, CoordinatorBuilder};
use crate::settings::Access;
use crate::transport::address::{Address, dialable};

pub struct Hosting {
    pub coordinator: CoordinatorBuilder,
    pub bind: Address,
    /// Where the launcher's variables send the other tasks, if some may be on other hosts.
    pub sought_at: Vec<NamedHost>,
    /// Whether one of those is known to be this host.
    pub is_named: bool,
}

impl HostPlan for Hosting {
    fn start(self: Box<Self>, options: &ConnectOptions) -> Result<Hosted> {
        let mut builder = self.coordinator;
        builder.is_leaders = true;
        builder.access = Access {
            tls: builder.access.tls.or(options.access.tls.clone()),
            no_auth: builder.access.no_auth || options.access.no_auth,
            ..options.access.clone()
        };
        let mut bind = self.bind;
        // A program that runs alone needs no token that others can find.
        if bind.port == 0 && builder.access.token.is_none() && builder.access.token().is_err() {
            builder = builder.token(generate_token());
        }
        let mut obstacle = None;
        // Kubeflow tells rank 0 `localhost`, and the other hosts its real name.
        if let Some(NamedHost { variable, host }) = self.sought_at.first()
            && bind.is_loopback()
        {
            match builder.access.check_for_network() {
                Ok(()) => bind = Address::every_interface(bind.port),
                Err(fault) => {
                    let fault = fault.message();
                    obstacle = Some(format!(
                        "{variable} is {host}, and only tasks on this host can join: {fault}"
                    ));
                }
            }
        }
        let coordinator = builder.bind(&bind).map_err(|error| {
            let advice = "COORDINATOR_ADDRESS with COORDINATOR_EMBED=1 chooses its address";
            Error::new(
                error.code(),
                format!(
                    "the leader cannot host the coordinator ({advice}): {}",
                    error.message()
                ),
            )
        })?;
        let address = coordinator.address();
        if !self.is_named {
            reach::check_leader(&self.sought_at, address.port())?;
        }
        crate::logging::info!("hosting the coordinator at {address}");
        Ok(Hosted {
            pass: coordinator.own_pass(),
            host: Box::new(coordinator),
            address: dialable(address),
            obstacle,
        })
    }
}

impl Host for Coordinator {
    fn end_waiter(&self) -> Box<dyn Fn(Instant) -> bool + '_> {
        // A failure after the host has left is the other tasks' to report.
        let outcome_by = Coordinator::end_waiter(self);
        Box::new(move |deadline| outcome_by(deadline).is_some())
    }
}

impl AgentBuilder {
    /// Changes the coordinator's settings, if the environment makes this task its host. Otherwise it does nothing.
    ///
    /// The coordinator takes its token and run id from this builder, and each TLS setting that it is not given.
    pub fn hosted_coordinator(
        mut self,
        configure: impl FnOnce(CoordinatorBuilder) -> CoordinatorBuilder,
    ) -> Self {
        if let Some(plan) = self.host_plan.as_deref_mut()
            && let Some(hosting) = (plan as &mut dyn Any).downcast_mut::<Hosting>()
        {
            hosting.coordinator = configure(std::mem::take(&mut hosting.coordinator));
        }
        self
    }
}

impl Coordinator {
    /// The store, for the program that runs the coordinator. It is a client like any other, and no task.
    pub fn store(&self) -> Store {
        Store::of_own_coordinator(dialable(self.address()), self.own_pass())
    }
}

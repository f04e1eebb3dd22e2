//! Configuration from the environment, and hosting the coordinator inside the leader.

mod host_launch;
mod hosting;
mod launchers;
mod meeting_point;
mod others;
mod plan;
mod reach;
mod slurm;
#[cfg(feature = "tf-config")]
mod tf_config;
mod vars;

#[cfg(test)]
mod tests;

use self::hosting::Hosting;
pub use self::meeting_point::MeetingPoint;
use self::plan::Plan;
#[cfg(feature = "cli")]
pub(crate) use self::vars::CERTIFICATE_VARIABLES;
pub(crate) use self::vars::Vars;
use crate::agent::{Agent, AgentBuilder, ConnectOptions, Store, StoreBuilder};
use crate::cluster::layout::Layout;
use crate::error::{Result, error};
use crate::server::{Coordinator, CoordinatorBuilder};

impl Agent {
    /// Short for `Agent::builder_from_env()?.connect()`.
    pub fn connect_from_env() -> Result<Agent> {
        Agent::builder_from_env()?.connect()
    }

    /// Takes the task, the cluster and the address from the `COORDINATOR_*` variables, or else from the
    /// launcher: Slurm, an MPI, torchrun, Flux, PALS, jsrun, a Kubernetes indexed Job or `TF_CONFIG`.
    ///
    /// With no address set, the leader hosts the coordinator. With no variables at all, the program is a
    /// cluster of one. A partial or contradictory environment is an error that names the variables.
    pub fn builder_from_env() -> Result<AgentBuilder> {
        Agent::builder_from_env_with::<&str>([])
    }

    /// The same, as though the environment also had these variables. An empty value unsets one.
    pub fn builder_from_env_with<S: Into<String>>(
        overrides: impl IntoIterator<Item = (S, S)>,
    ) -> Result<AgentBuilder> {
        let overrides = overrides.into_iter();
        let overrides = overrides.map(|(name, value)| (name.into(), value.into()));
        let vars = Vars::of_this_process().overridden(overrides);
        let plan = Plan::read(&vars)?;
        let mut builder = Agent::builder(&plan.address, &plan.task).run_id(&plan.run_id);
        read_connect_options(&vars, &mut builder.options)?;
        builder.local_rank = plan.local_rank;
        builder.host_name = plan.host_name.clone();
        if let (Some(bind), Some(layout)) = (plan.bind, &plan.layout) {
            let coordinator = hosted_coordinator(&vars, layout)?;
            // A launcher's name for this node needs no look-up, and may have no route.
            let is_named = plan
                .leaders_hosts
                .iter()
                .any(|it| Some(&it.host) == plan.host_name.as_ref());
            builder.host_plan = Some(Box::new(Hosting {
                coordinator,
                bind,
                sought_at: plan.leaders_hosts,
                is_named,
            }));
        } else {
            reach::try_each(&mut builder.options, plan.leaders_hosts);
        }
        builder.stated = plan.layout;
        Ok(builder)
    }
}

impl Store {
    /// Short for `Store::builder_from_env()?.connect()`.
    pub fn connect_from_env() -> Result<Store> {
        Store::builder_from_env()?.connect()
    }

    /// Takes the address and the access settings from the `COORDINATOR_*` variables, or else from the launcher.
    pub fn builder_from_env() -> Result<StoreBuilder> {
        let vars = Vars::of_this_process();
        if let Some(address) = vars.address()? {
            return Store::builder(address).with_env();
        }
        let plan = Plan::read(&vars)?;
        if plan.address.port == 0 {
            return Err(error!(
                InvalidArgument,
                "there is no coordinator to connect to; set COORDINATOR_ADDRESS"
            ));
        }
        let mut builder = Store::builder(plan.address).run_id(plan.run_id);
        reach::try_each(&mut builder.options, plan.leaders_hosts);
        builder.with_env()
    }
}

impl StoreBuilder {
    /// Takes the token, the run id, TLS, `no_auth` and the timeouts from those `COORDINATOR_*` variables that are set.
    ///
    /// The address stays as it was given. Later calls override the variables.
    pub fn with_env(mut self) -> Result<Self> {
        read_connect_options(&Vars::of_this_process(), &mut self.options)?;
        Ok(self)
    }
}

impl CoordinatorBuilder {
    /// Takes the token, the run id, TLS, `no_auth` and the timeouts from those `COORDINATOR_*` variables
    /// that are set.
    ///
    /// The jobs and the addresses stay as they were given. Later calls override the variables.
    pub fn with_env(self) -> Result<Self> {
        let vars = Vars::of_this_process();
        let mut builder = read_coordinator_options(&vars, self)?;
        builder.access = vars.access_or(builder.access)?;
        Ok(builder)
    }
}

fn read_connect_options(vars: &Vars, options: &mut ConnectOptions) -> Result<()> {
    options.access = vars.access_or(options.access.clone())?;
    options.timeouts = vars.timeouts()?.or(options.timeouts);
    Ok(())
}

fn read_coordinator_options(
    vars: &Vars,
    mut builder: CoordinatorBuilder,
) -> Result<CoordinatorBuilder> {
    builder.timeouts = vars.timeouts()?.or(builder.timeouts);
    Ok(builder)
}

/// The coordinator inside the leader, which gets its token and run id later, from the agent.
fn hosted_coordinator(vars: &Vars, layout: &Layout) -> Result<CoordinatorBuilder> {
    let mut builder = read_coordinator_options(vars, Coordinator::builder())?;
    for (job, tasks) in layout.counts() {
        builder = builder.job(job, tasks);
    }
    for job in vars.list("COORDINATOR_RECOVERABLE") {
        builder = builder.recoverable(job);
    }
    if let Some(address) = vars.get("COORDINATOR_HTTP") {
        builder = builder.http(address);
    }
    Ok(builder)
}

/// Reads text as a node list, and as an environment of `NAME=value` lines, for the fuzzer.
pub(crate) fn exercise(text: &str) {
    let _ = slurm::first_nodes(text, 4);
    let pairs = text
        .lines()
        .filter_map(|line| line.split_once('='))
        .filter(|(name, _)| !name.ends_with("_FILE"))
        .map(|(name, value)| (name.into(), value.into()));
    if let Ok(plan) = Plan::read(&Vars::new(pairs))
        && let Some(layout) = plan.layout
    {
        assert!(layout.rank(plan.task.job(), plan.task.index()).is_ok());
    }
}

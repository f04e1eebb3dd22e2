//! Where the hosts of a job meet, when a launcher has started one process on each.

use super::host_launch::host_launch;
use super::launchers::{Launch, NamedHost, Site};
use super::plan::{bind_address, on_loopback, port_of, usable_hosts};
use super::reach;
use super::vars::Vars;
use crate::agent::{Store, StoreBuilder};
use crate::error::{Result, error};
use crate::text::clip;
use crate::transport::address::Address;

/// What a launcher says to one of the processes that it has started, each of which is a host.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[cfg_attr(not(feature = "cli"), allow(dead_code))]
pub struct MeetingPoint {
    /// This process's rank among them.
    pub rank: usize,
    /// Where this process is to hold the coordinator, if it is the one.
    pub bind: Option<String>,
    /// Tells this job from others.
    pub run_id: String,
    /// Whether the coordinator is to listen beyond loopback.
    pub leaves_loopback: bool,
    /// What makes this process look elsewhere than at rank 0, if anything does.
    pub(crate) diversion: Option<String>,
    /// How many processes the launcher has started, and the variable that says so.
    pub(crate) size: Option<(usize, &'static str)>,
    address: Address,
    hosts: Vec<NamedHost>,
}

impl MeetingPoint {
    /// Returns `None` unless a launcher has started several processes.
    ///
    /// Rank 0 holds the coordinator, at `bind` if that is given. But as for tasks, `COORDINATOR_ADDRESS` names
    /// one that runs by itself, unless `COORDINATOR_EMBED` is 1.
    pub fn from_env(bind: Option<&str>) -> Result<Option<MeetingPoint>> {
        let vars = Vars::of_this_process();
        let launch = match host_launch(&vars) {
            Ok(Some(launch)) if launch.size != Some(1) => launch,
            // A batch script may hold the coordinator, and start the other hosts by itself.
            Err(fault) if bind.is_none() => return Err(fault),
            _ => return Ok(None),
        };
        if vars.get("COORDINATOR_HOST").is_none() && shares_hosts(&launch, &vars)? {
            return Err(error!(
                InvalidArgument,
                "the launcher has started several processes on one host, but each `run` is a whole host. \
                 Start one on each, as with `srun --ntasks-per-node 1`, or give each its own COORDINATOR_HOST"
            ));
        }
        let bind = bind.map(Address::parse).transpose()?;
        let given = vars.address()?;
        let is_hosted = vars.flag("COORDINATOR_EMBED")?.unwrap_or(given.is_none());
        let is_specific =
            |bind: &Address| bind.literal().is_none_or(|it| !it.ip().is_unspecified());

        let mut hosts = Vec::new();
        let address = match given.or(bind.clone().filter(is_specific)) {
            Some(address) => address,
            None if launch.site == Site::Unknown || !is_hosted => {
                return Err(error!(
                    InvalidArgument,
                    "{} is set, but nothing says where the coordinator is. Set MASTER_ADDR to rank 0's \
                     host, or COORDINATOR_ADDRESS to that together with COORDINATOR_EMBED=1",
                    launch.rank_variable
                ));
            }
            None => {
                hosts = usable_hosts(&launch.site)?;
                let port = bind
                    .as_ref()
                    .map_or(port_of(&launch, &vars), |bind| bind.port);
                let mut address = on_loopback(port);
                if let Some(first) = hosts.first() {
                    address.host = first.host.clone();
                }
                address
            }
        };
        if address.port == 0 {
            return Err(error!(
                InvalidArgument,
                "the coordinator is to have port 0, where no other host could find it"
            ));
        }
        let bind = bind.unwrap_or(bind_address(&address));
        let run_id = match (vars.run_id(), launch.run) {
            (Some(run_id), _) => run_id.to_owned(),
            (None, Some(run)) if is_hosted => clip(run, 256),
            _ => String::new(),
        };
        Ok(Some(MeetingPoint {
            rank: launch.rank,
            leaves_loopback: is_hosted && !bind.is_loopback(),
            bind: (is_hosted && launch.rank == 0).then(|| bind.to_string()),
            run_id,
            diversion: (!is_hosted).then(|| format!("COORDINATOR_ADDRESS is {address}")),
            size: launch.size.map(|size| (size, launch.size_variable)),
            address,
            hosts,
        }))
    }

    /// A client that looks for the coordinator wherever the launcher says that rank 0 may be.
    pub fn store_builder(&self) -> StoreBuilder {
        let mut builder = Store::builder(&self.address).run_id(&self.run_id);
        reach::try_each(&mut builder.options, self.hosts.clone());
        builder
    }
}

/// Whether some host has several of the launcher's processes. Under Slurm every process can tell.
fn shares_hosts(launch: &Launch, vars: &Vars) -> Result<bool> {
    let nodes = match launch.rank_variable {
        "SLURM_PROCID" => vars.number("SLURM_STEP_NUM_NODES")?,
        _ => None,
    };
    Ok(launch.site == Site::Here
        || launch.local_rank.is_some_and(|rank| rank > 0)
        || nodes
            .zip(launch.size)
            .is_some_and(|(nodes, size)| size > nodes))
}

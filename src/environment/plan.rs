//! Joins our own variables with the launcher's: who this task is, where it connects, and whether it hosts.

use sha2::{Digest, Sha256};

use super::launchers::{Launch, NamedHost, Site, detect};
use super::vars::Vars;
use crate::cluster::layout::{Layout, parse_jobs};
use crate::cluster::task::{DEFAULT_JOB, TaskId};
use crate::error::{Result, error};
use crate::text::clip;
use crate::transport::address::{Address, DEFAULT_PORT};

/// Below torchrun's defaults, Kubernetes' node ports and the ephemeral range.
const DERIVED_PORTS: std::ops::Range<u16> = 15_000..29_000;

#[derive(Debug)]
pub struct Plan {
    pub task: TaskId,
    pub layout: Option<Layout>,
    /// Its port is 0 for a cluster of one.
    pub address: Address,
    /// Every host at which the launcher says that the leader may be. The first is that of `address`.
    /// It is empty if all tasks share this host, or a variable of ours gives the address.
    pub leaders_hosts: Vec<NamedHost>,
    /// Where this task hosts the coordinator, if it does.
    pub bind: Option<Address>,
    pub run_id: String,
    pub local_rank: Option<usize>,
    pub host_name: Option<String>,
}

impl Plan {
    pub fn read(vars: &Vars) -> Result<Plan> {
        let own_task = vars.parsed("COORDINATOR_TASK", str::parse::<TaskId>)?;
        let stated = vars.parsed("COORDINATOR_TASKS", |text| Layout::new(parse_jobs(text)?))?;
        let given_address = vars.address()?;
        let is_hosted = vars
            .flag("COORDINATOR_EMBED")?
            .unwrap_or(given_address.is_none());

        // When our own variables say enough, a launcher's cannot contradict them.
        let is_alone = stated.as_ref().is_some_and(|layout| layout.size() == 1);
        let is_complete = own_task.is_some() && (given_address.is_some() || is_alone);
        let launch = if is_complete { None } else { detect(vars)? };

        let (task, layout) = match (own_task, &launch) {
            (Some(task), Some(launch)) if stated.is_none() => (task, launchers_layout(launch)?),
            (Some(task), _) => (task, stated),
            (None, Some(launch)) => launchers_task(launch, stated)?,
            (None, None) => {
                let layout = cluster_of_one(vars, stated)?;
                (layout.task(0), Some(layout))
            }
        };
        if let Some(layout) = &layout
            && let Err(fault) = layout.rank(task.job(), task.index())
        {
            return Err(error!(
                InvalidArgument,
                "COORDINATOR_TASK does not fit COORDINATOR_TASKS: {}",
                fault.message()
            ));
        }

        let size = layout.as_ref().map(Layout::size);
        let mut leaders_hosts = Vec::new();
        let address = match given_address {
            Some(address) if address.port == 0 && size != Some(1) => {
                return Err(error!(
                    InvalidArgument,
                    "COORDINATOR_ADDRESS has port 0, where no other task could find it"
                ));
            }
            Some(address) => address,
            None if is_hosted && size == Some(1) => on_loopback(0),
            None if is_hosted => {
                let launch = sited(launch.as_ref(), size)?;
                leaders_hosts = usable_hosts(&launch.site)?;
                let mut address = on_loopback(port_of(launch, vars));
                if let Some(first) = leaders_hosts.first() {
                    address.host = first.host.clone();
                }
                address
            }
            None => {
                return Err(error!(
                    InvalidArgument,
                    "COORDINATOR_EMBED is 0, but COORDINATOR_ADDRESS is not set"
                ));
            }
        };
        let leads = is_hosted && leader(vars, layout.as_ref(), launch.as_ref())? == task;
        let bind = leads.then(|| bind_address(&address));

        let launch = launch.unwrap_or_default();
        let run_id = match (vars.run_id(), launch.run) {
            (Some(run_id), _) => run_id.to_owned(),
            // A coordinator that runs by itself cannot know the launcher's job.
            (None, Some(run)) if is_hosted => clip(run, 256),
            _ => String::new(),
        };
        let (host_name, local_rank) = match vars.get("COORDINATOR_HOST") {
            Some(name) => (
                Some(name.to_owned()),
                vars.number("COORDINATOR_LOCAL_RANK")?,
            ),
            None => (launch.host_name, launch.local_rank),
        };
        Ok(Plan {
            task,
            layout,
            address,
            leaders_hosts,
            bind,
            run_id,
            local_rank,
            host_name,
        })
    }
}

/// With no rank from anywhere, the program runs alone, unless a variable shows that it was not meant to.
fn cluster_of_one(vars: &Vars, stated: Option<Layout>) -> Result<Layout> {
    if let Some(layout) = stated
        && layout.size() == 1
    {
        return Ok(layout);
    }
    let mut hint = vars.any_of(&[
        "COORDINATOR_ADDRESS",
        "COORDINATOR_TASKS",
        "COORDINATOR_LEADER",
    ]);
    if hint.is_none() && vars.flag("COORDINATOR_EMBED")? == Some(true) {
        hint = Some("COORDINATOR_EMBED");
    }
    match hint {
        Some(name) => Err(error!(
            InvalidArgument,
            "{name} is set, but COORDINATOR_TASK is not, and no launcher gives a rank"
        )),
        None => workers(1),
    }
}

pub fn on_loopback(port: u16) -> Address {
    Address::new("127.0.0.1", port)
}

/// The launcher, if it says where the leader is. It must, when no variable of ours does.
fn sited(launch: Option<&Launch>, size: Option<u32>) -> Result<&Launch> {
    let mut source = "COORDINATOR_TASK";
    let mut also = String::new();
    let mut easiest = "";
    if let Some(launch) = launch {
        if launch.site != Site::Unknown {
            return Ok(launch);
        }
        source = launch.rank_variable;
        if source != "JOB_COMPLETION_INDEX" {
            easiest = "MASTER_ADDR to rank 0's host, or ";
        }
        if size.is_none() {
            also = format!(", and {} is not set", launch.size_variable);
        }
    }
    Err(error!(
        InvalidArgument,
        "{source} is set, but nothing says where the coordinator is{also}. Set {easiest}COORDINATOR_ADDRESS \
         to a running coordinator, or to the leader's host together with COORDINATOR_EMBED=1"
    ))
}

/// Each host once. Only the first must be well formed, since the job may not need the others.
pub fn usable_hosts(site: &Site) -> Result<Vec<NamedHost>> {
    let mut usable: Vec<NamedHost> = Vec::new();
    let Site::OneOf(hosts) = site else {
        return Ok(usable);
    };
    for NamedHost { variable, host } in hosts {
        match Address::parse(host) {
            Ok(address) if usable.iter().all(|known| known.host != address.host) => {
                usable.push(NamedHost::new(variable, &address.host));
            }
            Err(fault) if usable.is_empty() => {
                return Err(error!(InvalidArgument, "{variable}: {}", fault.message()));
            }
            _ => {}
        }
    }
    Ok(usable)
}

/// A host's own name often resolves to loopback there, so the leader listens on every interface.
pub fn bind_address(address: &Address) -> Address {
    if address.is_loopback() {
        return address.clone();
    }
    Address::every_interface(address.port)
}

fn workers(count: usize) -> Result<Layout> {
    Layout::new(vec![(DEFAULT_JOB.to_owned(), count)])
}

fn launchers_layout(launch: &Launch) -> Result<Option<Layout>> {
    if let Some(layout) = &launch.layout {
        return Ok(Some(layout.clone()));
    }
    let Some(size) = launch.size else {
        return Ok(None);
    };
    let name = launch.size_variable;
    let layout =
        workers(size).map_err(|fault| error!(InvalidArgument, "{name}: {}", fault.message()))?;
    Ok(Some(layout))
}

/// COORDINATOR_TASKS may divide the launcher's ranks into jobs, but not change their number.
fn launchers_task(launch: &Launch, stated: Option<Layout>) -> Result<(TaskId, Option<Layout>)> {
    let own = launchers_layout(launch)?;
    let size_variable = match own {
        Some(_) => launch.size_variable,
        None => "COORDINATOR_TASKS",
    };
    if let (Some(stated), Some(own)) = (&stated, &own) {
        let names_other_jobs = launch.layout.is_some() && stated != own;
        if stated.size() != own.size() || names_other_jobs {
            return Err(error!(
                InvalidArgument,
                "COORDINATOR_TASKS gives the cluster {stated}, but {size_variable} gives {own}"
            ));
        }
    }
    let rank = launch.rank;
    let Some(layout) = stated.or(own) else {
        return Ok((TaskId::new(DEFAULT_JOB, rank), None));
    };
    if rank >= layout.size() as usize {
        return Err(error!(
            InvalidArgument,
            "{} is {rank}, but {size_variable} gives only {} tasks",
            launch.rank_variable,
            layout.size()
        ));
    }
    Ok((layout.task(rank as u32), Some(layout)))
}

/// The task that hosts the coordinator.
fn leader(vars: &Vars, layout: Option<&Layout>, launch: Option<&Launch>) -> Result<TaskId> {
    let Some(layout) = layout else {
        let also = match launch.map(|launch| launch.size_variable) {
            None | Some("COORDINATOR_TASKS") => String::new(),
            Some(name) => format!(", nor is {name}"),
        };
        return Err(error!(
            InvalidArgument,
            "the leader is to host the coordinator, but COORDINATOR_TASKS is not set{also}"
        ));
    };
    let is_on_rank_0s_host = vars.get("COORDINATOR_ADDRESS").is_none()
        && launch
            .is_some_and(|launch| matches!(launch.site, Site::OneOf(_)) && launch.leader.is_none());
    let named = vars.parsed("COORDINATOR_LEADER", |text| {
        let task: TaskId = text.parse()?;
        if layout.rank(task.job(), task.index())? != 0 && is_on_rank_0s_host {
            return Err(error!(
                InvalidArgument,
                "the launcher gives only rank 0's host; set COORDINATOR_ADDRESS and COORDINATOR_EMBED=1"
            ));
        }
        Ok(task)
    })?;
    let launchers = launch.and_then(|launch| launch.leader.clone());
    Ok(named.or(launchers).unwrap_or_else(|| layout.task(0)))
}

/// Tasks built with different releases must agree on this, so the formula is fixed.
pub fn port_of(launch: &Launch, vars: &Vars) -> u16 {
    if let Some(port) = launch.port {
        return port;
    }
    let Some(run) = launch.run.as_deref().or(vars.run_id()) else {
        return DEFAULT_PORT;
    };
    let digest = Sha256::digest(run);
    let hash = u32::from_be_bytes([digest[0], digest[1], digest[2], digest[3]]);
    let port = DERIVED_PORTS.start + (hash % DERIVED_PORTS.len() as u32) as u16;
    if vars.get("MASTER_PORT") == Some(&port.to_string()) {
        return port + 1;
    }
    port
}

//! What a launcher says to a process that is a whole host, such as `coordinator run`.

use super::launchers::{Launch, NamedHost, Site, detect};
use super::vars::Vars;
use crate::error::Result;

/// People export these for their tasks, so in a host's process they are the same on every host.
const OF_TASKS: [&str; 7] = [
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "TORCHELASTIC_RUN_ID",
    "TF_CONFIG",
    "MASTER_PORT",
];

/// A launcher that numbers its processes itself is believed before any variable that may be stale.
pub fn host_launch(vars: &Vars) -> Result<Option<Launch>> {
    match true_launch(vars)? {
        Some(launch) => Ok(Some(launch)),
        None => detect(vars),
    }
}

/// `None` unless it has started several processes.
fn true_launch(vars: &Vars) -> Result<Option<Launch>> {
    let unset = OF_TASKS.map(|name| (name.to_owned(), String::new()));
    let launch = detect(&vars.clone().overridden(unset.into_iter()))
        .ok()
        .flatten();
    match launch.filter(|it| it.size.is_some_and(|size| size > 1)) {
        Some(launch) => Ok(Some(launch)),
        None => kubeflow(vars),
    }
}

/// Kubeflow sets torchrun's flags as variables.
fn kubeflow(vars: &Vars) -> Result<Option<Launch>> {
    let (Some(size @ 2..), Some(rank)) = (most_pet_nodes(vars), vars.number("PET_NODE_RANK")?)
    else {
        return Ok(None);
    };
    let master = vars
        .get("PET_MASTER_ADDR")
        .map(|host| NamedHost::new("PET_MASTER_ADDR", host));
    Ok(Some(Launch {
        rank_variable: "PET_NODE_RANK",
        size_variable: "PET_NNODES",
        rank,
        size: Some(size),
        site: master.map_or(Site::Unknown, |master| Site::OneOf(vec![master])),
        port: vars
            .get("PET_MASTER_PORT")
            .and_then(|port| port.parse().ok()),
        ..Launch::default()
    }))
}

fn most_pet_nodes(vars: &Vars) -> Option<usize> {
    vars.get("PET_NNODES")?
        .rsplit(':')
        .next()?
        .trim()
        .parse()
        .ok()
}

#[cfg(feature = "cli")]
impl Vars {
    /// This host's rank among those that a launcher has started.
    pub fn launchers_rank(&self) -> Option<usize> {
        Some(true_launch(self).ok()??.rank)
    }

    /// The same, or else the rank that a script has given it.
    pub fn host_rank(&self) -> Option<usize> {
        let names = ["PET_NODE_RANK", "NODE_RANK", "JOB_COMPLETION_INDEX"];
        self.launchers_rank()
            .or_else(|| names.iter().find_map(|name| self.get(name)?.parse().ok()))
    }

    /// Words for the variable that shows a launcher to have started this process on several hosts.
    pub fn sign_of_several_hosts(&self) -> Option<String> {
        // A task's own children inherit its launcher's variables.
        if self
            .any_of(&["COORDINATOR_PROCESS", "TORCHELASTIC_USE_AGENT_STORE"])
            .is_some()
        {
            return None;
        }
        let number = |name| self.number(name).ok().flatten();
        let exceeds = |size, local| {
            number(size)
                .zip(number(local))
                .is_some_and(|(size, local)| size > local)
        };
        let is_slurms = || {
            true_launch(self)
                .is_ok_and(|it| it.is_some_and(|it| it.rank_variable == "SLURM_PROCID"))
        };
        let signs = [
            ("PET_NNODES", most_pet_nodes(self) > Some(1)),
            (
                "OMPI_COMM_WORLD_SIZE",
                exceeds("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
            ),
            ("PMI_SIZE", exceeds("PMI_SIZE", "MPI_LOCALNRANKS")),
            (
                "SLURM_STEP_NUM_NODES",
                number("SLURM_STEP_NUM_NODES") > Some(1) && is_slurms(),
            ),
        ];
        let (name, _) = signs.into_iter().find(|(_, is_shown)| *is_shown)?;
        Some(format!("{name} is {}", self.get(name)?))
    }
}

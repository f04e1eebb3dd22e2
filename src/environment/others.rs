//! The launchers that differ only in the names of their variables.

use super::launchers::{Launch, NamedHost, Site, ranked};
use super::vars::Vars;
use crate::error::Result;

/// Stands for a variable that a launcher does not have.
const NONE: &str = "";

struct Launcher {
    name: &'static str,
    /// The variable that shows that it started this process.
    marker: &'static str,
    /// The rank, the size, and the same two within the host.
    ranks: [&'static str; 4],
    hosts: &'static str,
    job: &'static str,
}

const PMIX_RANKS: [&str; 4] = ["PMIX_RANK", "COORDINATOR_TASKS", NONE, NONE];

/// These can start their tasks inside a Slurm job, whose variables the tasks then inherit.
const INSIDE_SLURM: [Launcher; 4] = [
    Launcher {
        name: "prte",
        marker: "PRTE_LAUNCHED",
        ranks: PMIX_RANKS,
        hosts: NONE,
        job: "PMIX_NAMESPACE",
    },
    Launcher {
        name: "mvapich",
        marker: "MV2_COMM_WORLD_RANK",
        ranks: [
            "MV2_COMM_WORLD_RANK",
            "MV2_COMM_WORLD_SIZE",
            "MV2_COMM_WORLD_LOCAL_RANK",
            "MV2_COMM_WORLD_LOCAL_SIZE",
        ],
        hosts: NONE,
        job: "MPIRUN_ID",
    },
    Launcher {
        name: "mvapich",
        marker: "MVP_COMM_WORLD_RANK",
        ranks: [
            "MVP_COMM_WORLD_RANK",
            "MVP_COMM_WORLD_SIZE",
            "MVP_COMM_WORLD_LOCAL_RANK",
            "MVP_COMM_WORLD_LOCAL_SIZE",
        ],
        hosts: NONE,
        job: "MPIRUN_ID",
    },
    Launcher {
        name: "flux",
        marker: "FLUX_TASK_RANK",
        ranks: [
            "FLUX_TASK_RANK",
            "FLUX_JOB_SIZE",
            "FLUX_TASK_LOCAL_ID",
            NONE,
        ],
        hosts: "FLUX_JOB_NNODES",
        job: "FLUX_JOB_ID",
    },
];

/// These count only where Slurm says nothing, since its MPI plugins set some of the same variables.
const WITHOUT_SLURM: [Launcher; 4] = [
    Launcher {
        name: "jsrun",
        marker: "JSM_NAMESPACE_RANK",
        ranks: [
            "JSM_NAMESPACE_RANK",
            "JSM_NAMESPACE_SIZE",
            "JSM_NAMESPACE_LOCAL_RANK",
            "JSM_NAMESPACE_LOCAL_SIZE",
        ],
        hosts: NONE,
        job: "PMIX_NAMESPACE",
    },
    Launcher {
        name: "pals",
        marker: "PALS_RANKID",
        ranks: [
            "PALS_RANKID",
            "PMI_SIZE",
            "PALS_LOCAL_RANKID",
            "PALS_LOCAL_SIZE",
        ],
        hosts: NONE,
        job: "PALS_APID",
    },
    Launcher {
        name: "alps",
        marker: "ALPS_APP_PE",
        ranks: ["ALPS_APP_PE", "COORDINATOR_TASKS", NONE, NONE],
        hosts: NONE,
        job: "ALPS_APP_ID",
    },
    Launcher {
        name: "pmix",
        marker: "PMIX_RANK",
        ranks: PMIX_RANKS,
        hosts: NONE,
        job: "PMIX_NAMESPACE",
    },
];

pub fn inside_slurm(vars: &Vars) -> Result<Option<Launch>> {
    let Some(launch) = read(vars, &INSIDE_SLURM)? else {
        return Ok(None);
    };
    // A step of the same size describes the same tasks, and also says where rank 0 is.
    if launch.size.is_some() && launch.size == vars.number("SLURM_STEP_NUM_TASKS")? {
        return Ok(None);
    }
    Ok(Some(launch))
}

pub fn without_slurm(vars: &Vars) -> Result<Option<Launch>> {
    // Open MPI gives a PMIx rank to a process that was started alone.
    if vars.get("OMPI_MCA_ess") == Some("singleton") {
        return Ok(None);
    }
    read(vars, &WITHOUT_SLURM)
}

fn read(vars: &Vars, launchers: &[Launcher]) -> Result<Option<Launch>> {
    let Some(launcher) = launchers.iter().find(|it| vars.get(it.marker).is_some()) else {
        return Ok(None);
    };
    let mut launch = ranked(vars, launcher.marker, launcher.ranks)?;
    // Where PMI and an address are enough, the address and the run id are plain PMI's, as in every release.
    let has_address = vars.any_of(&["MASTER_ADDR", "COORDINATOR_ADDRESS"]);
    if vars.get("PMI_RANK").is_some() && has_address.is_some() {
        if let Some(master) = NamedHost::of_master(vars)
            && launch.size != Some(1)
        {
            launch.site = Site::OneOf(vec![master]);
        }
        return Ok(Some(launch));
    }
    if vars.number(launcher.hosts)? == Some(1) {
        launch.site = Site::Here;
    }
    let job = vars.get(launcher.job);
    launch.run = job.map(|job| format!("{}-{job}", launcher.name));
    Ok(Some(launch))
}

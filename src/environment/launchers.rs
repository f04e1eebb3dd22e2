//! Which launcher started this process, and what it says. The innermost is asked first.

use super::vars::Vars;
use super::{others, slurm};
use crate::cluster::layout::Layout;
use crate::cluster::task::TaskId;
use crate::error::{Result, error};

/// Where the leader runs.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Site {
    /// All tasks share this host.
    Here,
    /// It is on one of these hosts, the likeliest first. They are checked only if they are used.
    OneOf(Vec<NamedHost>),
    #[default]
    Unknown,
}

/// A host, and the variable that names it.
#[derive(Clone, Debug, PartialEq)]
pub struct NamedHost {
    pub variable: &'static str,
    pub host: String,
}

impl NamedHost {
    pub fn new(variable: &'static str, host: &str) -> NamedHost {
        NamedHost {
            variable,
            host: host.to_owned(),
        }
    }

    pub fn of_master(vars: &Vars) -> Option<NamedHost> {
        Some(NamedHost::new("MASTER_ADDR", vars.get("MASTER_ADDR")?))
    }
}

#[derive(Debug, Default)]
pub struct Launch {
    /// The variables that gave the rank and the size, for messages.
    pub rank_variable: &'static str,
    pub size_variable: &'static str,
    pub rank: usize,
    pub size: Option<usize>,
    pub local_rank: Option<usize>,
    pub host_name: Option<String>,
    pub site: Site,
    /// Tells this run from others, and is the same on all its tasks.
    pub run: Option<String>,
    /// A port that is set aside for the coordinator.
    pub port: Option<u16>,
    /// The jobs and the leader, where the launcher has named jobs.
    pub layout: Option<Layout>,
    pub leader: Option<TaskId>,
}

type Reader = fn(&Vars) -> Result<Option<Launch>>;

/// Slurm's variables survive inside the others, and claim rank 0 of 1 there.
const BELOW_MPI: [Reader; 6] = [
    tf_config,
    others::inside_slurm,
    slurm::read,
    others::without_slurm,
    plain_pmi,
    kubernetes,
];

pub fn detect(vars: &Vars) -> Result<Option<Launch>> {
    for readers in [&[torchrun, open_mpi, mpich][..], &BELOW_MPI] {
        if let Some(launch) = first_of(vars, readers)? {
            return Ok(Some(launch));
        }
    }
    // People export these for torchrun themselves, so they prove nothing beside another launcher.
    for (set, when_alone, unset) in [
        ("WORLD_SIZE", &["1"][..], "RANK"),
        ("LOCAL_RANK", &["0", "-1"], "RANK"),
        ("PMI_SIZE", &["1"], "PMI_RANK"),
    ] {
        if vars
            .get(set)
            .is_some_and(|value| !when_alone.contains(&value))
        {
            return Err(error!(InvalidArgument, "{set} is set, but {unset} is not"));
        }
    }
    Ok(None)
}

fn first_of(vars: &Vars, readers: &[Reader]) -> Result<Option<Launch>> {
    for read in readers {
        if let Some(launch) = read(vars)? {
            return Ok(Some(launch));
        }
    }
    Ok(None)
}

/// A launcher that gives a rank and a size, and the same two within the host.
///
/// `marker` is the variable that showed which launcher it is.
pub fn ranked(
    vars: &Vars,
    marker: &str,
    [rank, size, local_rank, local_size]: [&'static str; 4],
) -> Result<Launch> {
    let mut launch = Launch {
        rank_variable: rank,
        size_variable: size,
        rank: vars.required_number(rank, marker)?,
        local_rank: vars.number(local_rank)?,
        ..Launch::default()
    };
    // Our own variable may name jobs, and is read with the others of ours.
    if size != "COORDINATOR_TASKS" {
        launch.size = vars.number(size)?;
    }
    if let Some(master) = NamedHost::of_master(vars) {
        launch.site = Site::OneOf(vec![master]);
    }
    if let Some(size) = launch.size
        && (size == 1 || vars.number(local_size)? == Some(size))
    {
        launch.site = Site::Here;
    }
    Ok(launch)
}

fn torchrun(vars: &Vars) -> Result<Option<Launch>> {
    let Some(marker) = vars.any_of(&["TORCHELASTIC_RUN_ID", "RANK"]) else {
        return Ok(None);
    };
    let mut launch = ranked(
        vars,
        marker,
        ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"],
    )?;
    if marker == "RANK" {
        check_bare_rank(vars, &mut launch)?;
    }
    // The run id is often the word "none". torchrun holds MASTER_PORT, which makes that unique on its host.
    let id = vars.get("TORCHELASTIC_RUN_ID").unwrap_or("none");
    let port = vars.get("MASTER_PORT").unwrap_or("none");
    Ok(Some(Launch {
        run: Some(format!("torch-{id}-{port}")),
        ..launch
    }))
}

/// A RANK that torchrun did not set may have been exported outside another launcher, and is then the
/// same on every task.
fn check_bare_rank(vars: &Vars, launch: &mut Launch) -> Result<()> {
    let contradiction = |rank: usize, name: &str, other: usize| {
        error!(
            InvalidArgument,
            "RANK is {rank}, but {name} is {other}; unset one, or set COORDINATOR_TASK"
        )
    };
    let is_under_mpirun = vars.any_of(&["OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID"]);
    // A sweep does this on purpose, so it cannot be refused.
    if launch.size == Some(1)
        && let Ok(Some(Launch {
            size_variable,
            size: Some(size @ 2..),
            ..
        })) = first_of(vars, &BELOW_MPI)
    {
        crate::logging::warn!(
            "WORLD_SIZE is 1, so this task runs alone, although {size_variable} is {size}"
        );
    }
    // With another size, the other launcher's tasks have started processes of their own.
    if is_under_mpirun.is_none()
        && let Ok(Some(other)) = first_of(vars, &BELOW_MPI)
        && other.layout.is_none()
        && other.size.is_some_and(|size| size > 1)
        && (launch.size.is_none() || launch.size == other.size)
    {
        let name = other.rank_variable;
        if other.rank == 0 && launch.rank != 0 && launch.size.is_some() {
            return Err(contradiction(launch.rank, name, 0));
        }
        // The true rank 0 sees nothing wrong, and would wait for any task that refused.
        if launch.rank == 0 && other.rank != 0 {
            crate::logging::warn!(
                "RANK is 0, but {name} is {}, which is taken as the rank",
                other.rank
            );
            launch.rank_variable = name;
            launch.rank = other.rank;
            launch.local_rank = other.local_rank;
        }
    }
    for name in ["OMPI_COMM_WORLD_RANK", "PMI_RANK"] {
        if let Some(other) = vars.number(name)?
            && other != launch.rank
        {
            return Err(contradiction(launch.rank, name, other));
        }
    }
    Ok(())
}

fn open_mpi(vars: &Vars) -> Result<Option<Launch>> {
    let names = [
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ];
    let Some(marker) = vars.any_of(&names) else {
        return Ok(None);
    };
    let job = vars
        .get("PMIX_NAMESPACE")
        .or(vars.get("OMPI_MCA_ess_base_jobid"));
    Ok(Some(Launch {
        run: job.map(|job| format!("ompi-{job}")),
        ..ranked(vars, marker, names)?
    }))
}

fn mpich(vars: &Vars) -> Result<Option<Launch>> {
    // PMI_RANK proves nothing, since `srun --mpi=pmi2` sets it too.
    let Some(marker) = vars.any_of(&["MPI_LOCALRANKID", "MPI_LOCALNRANKS"]) else {
        return Ok(None);
    };
    let rank = vars.any_of(&["PMI_RANK", "PMI_ID"]).unwrap_or("PMI_RANK");
    let launch = ranked(
        vars,
        marker,
        [rank, "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    )?;
    // There is no job id, but the tasks on one host descend from one proxy.
    let run = (launch.site == Site::Here).then(|| format!("mpich-{}", hydra_proxy(vars)));
    Ok(Some(Launch { run, ..launch }))
}

/// The pid of the nearest Hydra proxy above this process, which may be behind wrapper scripts.
fn hydra_proxy(vars: &Vars) -> u32 {
    let ancestors = (vars.ancestors)();
    match ancestors.iter().find(|it| it.name == "hydra_pmi_proxy") {
        Some(proxy) => proxy.pid,
        None => std::os::unix::process::parent_id(),
    }
}

fn plain_pmi(vars: &Vars) -> Result<Option<Launch>> {
    if vars.get("PMI_RANK").is_none() {
        return Ok(None);
    }
    let names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"];
    Ok(Some(ranked(vars, "PMI_RANK", names)?))
}

fn kubernetes(vars: &Vars) -> Result<Option<Launch>> {
    let Some(rank) = vars.number("JOB_COMPLETION_INDEX")? else {
        return Ok(None);
    };
    Ok(Some(Launch {
        rank_variable: "JOB_COMPLETION_INDEX",
        size_variable: "COORDINATOR_TASKS",
        rank,
        ..Launch::default()
    }))
}

#[cfg(feature = "tf-config")]
use super::tf_config::read as tf_config;

#[cfg(not(feature = "tf-config"))]
fn tf_config(vars: &Vars) -> Result<Option<Launch>> {
    vars.parsed("TF_CONFIG", |_| {
        Err(error!(
            InvalidArgument,
            "this program was built without the feature tf-config"
        ))
    })
}

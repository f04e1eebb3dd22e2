//! Environments that real launchers set, each for its rank 1 unless it says otherwise.

use super::plan::Plan;
use super::slurm::first_nodes;
use super::vars::Vars;
use crate::error::{Code, Result};
use crate::sys::ancestors::Ancestor;

const SRUN: &str = "SLURM_PROCID=1 SLURM_LOCALID=1 SLURM_NTASKS=4 SLURM_NODEID=0 SLURM_JOB_ID=1 SLURM_NODELIST=n01 \
    SLURMD_NODENAME=n01 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=n01 SLURM_LAUNCH_NODE_IPADDR=127.0.0.1";
const BATCH_SCRIPT: &str = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4 SLURM_NODEID=0 SLURM_JOB_ID=8 SLURM_NODELIST=n01";
/// What is left of Slurm inside another launcher.
const OUTER_STEP: &str = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=1 SLURM_JOB_ID=8 SLURM_STEP_ID=0 \
    SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NODELIST=n01";
const OPEN_MPI_4: &str = "OMPI_COMM_WORLD_RANK=1 PMIX_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4 \
    OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_UNIVERSE_SIZE=2 PMIX_NAMESPACE=3179282433 OMPI_MCA_ess_base_jobid=3179282433";
const OPEN_MPI_5: &str = "OMPI_COMM_WORLD_RANK=1 PMIX_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4 \
    OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_UNIVERSE_SIZE=2 PMIX_NAMESPACE=prterun-localhost-27945@1 PRTE_LAUNCHED=1";
const MPICH: &str = "MPI_LOCALNRANKS=4 PMI_SIZE=4 MPI_LOCALRANKID=1 HYDI_CONTROL_FD=7 PMI_FD=11 PMI_HOSTNAME=localhost PMI_RANK=1";
const MPICH_PMI_PORT: &str =
    "MPI_LOCALNRANKS=4 MPI_LOCALRANKID=1 HYDI_CONTROL_FD=7 PMI_ID=1 PMI_PORT=localhost:43485";
const TORCHRUN: &str = "RANK=1 LOCAL_RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 GROUP_RANK=0 MASTER_ADDR=127.0.0.1 \
    MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RESTART_COUNT=0";

/// A later setting replaces an earlier one, and an empty value unsets.
fn vars(parts: &[&str]) -> Vars {
    let pairs = parts
        .iter()
        .flat_map(|part| part.split_whitespace())
        .map(|pair| pair.split_once('=').unwrap());
    let pairs = std::collections::BTreeMap::from_iter(pairs);
    Vars::new(
        pairs
            .into_iter()
            .map(|(name, value)| (name.into(), format!(" {value}\r\n"))),
    )
}

fn plan(parts: &[&str]) -> Result<Plan> {
    Plan::read(&vars(parts))
}

/// The task, the cluster, the coordinator's host, and the host that this task binds if it leads.
#[track_caller]
fn reads(parts: &[&str], expected: &str) -> Plan {
    let plan = plan(parts).unwrap();
    let cluster = plan.layout.as_ref().map_or("?".into(), ToString::to_string);
    let bind = plan
        .bind
        .as_ref()
        .map(|bind| format!(" binds {}", bind.host))
        .unwrap_or_default();
    assert_eq!(
        format!("{} of {cluster} at {}{bind}", plan.task, plan.address.host),
        expected
    );
    plan
}

#[track_caller]
fn refuses(parts: &[&str], names: &[&str]) {
    let error = plan(parts).unwrap_err();
    assert!(
        error.code() == Code::InvalidArgument
            && names.iter().all(|name| error.message().contains(name)),
        "{error}"
    );
}

#[test]
fn with_nothing_set_it_is_a_cluster_of_one() {
    let salloc = "SLURM_NTASKS=4 SLURM_JOB_ID=9 SLURM_NODELIST=n01";
    let alone: [&[&str]; 4] = [
        &[],
        &[salloc],
        &[BATCH_SCRIPT, "SLURM_NTASKS=1"],
        &[BATCH_SCRIPT, "COORDINATOR_TASK=0 COORDINATOR_TASKS=1"],
    ];
    for parts in alone {
        assert_eq!(
            reads(parts, "worker:0 of worker=1 at 127.0.0.1 binds 127.0.0.1")
                .address
                .port,
            0
        );
    }
}

#[test]
fn our_own_variables_beat_a_launchers() {
    let own = "COORDINATOR_ADDRESS=tcp://head COORDINATOR_TASK=/job:ps/replica:0/task:1";
    assert_eq!(reads(&[SRUN, own], "ps:1 of ? at head").address.port, 7470);
    let embedded = "COORDINATOR_EMBED=TRUE COORDINATOR_TASKS=worker=8,ps=2";
    reads(&[own, embedded], "ps:1 of ps=2,worker=8 at head");
    reads(
        &[own, embedded, "COORDINATOR_LEADER=ps:1"],
        "ps:1 of ps=2,worker=8 at head binds ::",
    );
    reads(
        &[SRUN, "COORDINATOR_TASKS=ps=1,worker=3"],
        "worker:0 of ps=1,worker=3 at 127.0.0.1",
    );
    assert_eq!(
        reads(
            &[SRUN, "COORDINATOR_ADDRESS=head:9"],
            "worker:1 of worker=4 at head"
        )
        .run_id,
        ""
    );
    let named = plan(&[SRUN, "COORDINATOR_HOST=rack7 COORDINATOR_RUN_ID=mine"]).unwrap();
    assert_eq!(
        (named.host_name.as_deref(), named.local_rank, &*named.run_id),
        (Some("rack7"), None, "mine")
    );
    let under_run = plan(&[SRUN, "COORDINATOR_HOST=rack7 COORDINATOR_LOCAL_RANK=3"]).unwrap();
    assert_eq!(under_run.local_rank, Some(3));
}

#[test]
fn a_batch_script_that_a_step_of_one_has_sent_is_refused() {
    let left_over = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NUM_NODES=1 SLURM_GTIDS=0";
    let refusal = plan(&[BATCH_SCRIPT, left_over]).err().unwrap();
    assert!(
        refusal.message().contains("this is the batch script"),
        "{refusal}"
    );
    assert!(plan(&[BATCH_SCRIPT, left_over, "SLURM_NTASKS=1"]).is_ok());
}

#[test]
fn each_launcher_is_read_even_inside_slurm() {
    for (launcher, local_rank) in [(OPEN_MPI_4, 1), (OPEN_MPI_5, 2), (MPICH, 1), (TORCHRUN, 1)] {
        for outer in ["", OUTER_STEP, BATCH_SCRIPT] {
            assert_eq!(
                reads(&[outer, launcher], "worker:1 of worker=4 at 127.0.0.1").local_rank,
                Some(local_rank)
            );
        }
    }
    for extra in [
        "",
        "PMI_RANK=1 PMI_SIZE=4 PMI_JOBID=11.0",
        "WORLD_SIZE=4 MASTER_ADDR=n01",
    ] {
        assert_eq!(
            reads(&[SRUN, extra], "worker:1 of worker=4 at 127.0.0.1").run_id,
            "slurm-1.0"
        );
    }
    let job = "JOB_COMPLETION_INDEX=1 COORDINATOR_ADDRESS=coordinator COORDINATOR_TASKS=4";
    reads(&[job], "worker:1 of worker=4 at coordinator");
    reads(
        &[job, "JOB_COMPLETION_INDEX=", MPICH_PMI_PORT],
        "worker:1 of worker=4 at coordinator",
    );
}

#[test]
fn across_hosts_the_leader_listens_everywhere() {
    reads(
        &[
            SRUN,
            "SLURM_PROCID=0 SLURM_NODELIST=n[01-03] SLURM_STEP_NODELIST=n[02-03]",
        ],
        "worker:0 of worker=4 at n02 binds ::",
    );
    reads(
        &[SRUN, "SLURM_PROCID=0 SLURM_NODELIST=n[01-03]"],
        "worker:0 of worker=4 at 127.0.0.1 binds 127.0.0.1",
    );
    reads(
        &[TORCHRUN, "RANK=0 WORLD_SIZE=8 MASTER_ADDR=head"],
        "worker:0 of worker=8 at head binds ::",
    );
    reads(
        &[OPEN_MPI_5, "OMPI_COMM_WORLD_SIZE=8 MASTER_ADDR=head"],
        "worker:1 of worker=8 at head",
    );
}

#[test]
fn each_run_has_its_own_port_and_id() {
    let runs: [&[&str]; 7] = [
        &[SRUN],
        &[SRUN, "SLURM_STEP_ID=1"],
        &[SRUN, "SLURM_JOB_ID=2"],
        &[OPEN_MPI_4],
        &[OPEN_MPI_5],
        &[TORCHRUN],
        &[
            TORCHRUN,
            "MASTER_PORT=42609 TORCHELASTIC_RUN_ID=job1 MASTER_ADDR=localhost",
        ],
    ];
    // Tasks of different releases must meet, so these never change.
    assert_eq!(
        runs.map(|parts| plan(parts).unwrap().address.port),
        [26704, 26223, 18893, 21081, 28831, 19882, 26943]
    );
    assert_eq!(
        std::collections::BTreeSet::from_iter(runs.map(|parts| plan(parts).unwrap().run_id)).len(),
        7
    );
}

#[test]
fn a_partial_or_contradictory_environment_names_its_variables() {
    refuses(&[BATCH_SCRIPT], &["SLURM_PROCID", "SLURM_STEP_ID", "srun"]);
    refuses(
        &[SRUN, "SLURM_STEP_NUM_TASKS="],
        &["SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"],
    );
    refuses(
        &[SRUN, "SLURM_PROCID=4"],
        &["SLURM_PROCID is 4", "SLURM_STEP_NUM_TASKS"],
    );
    refuses(
        &[SRUN, "SLURM_STEP_NODELIST=n[3-1]"],
        &["SLURM_STEP_NODELIST"],
    );
    refuses(
        &[SRUN, "COORDINATOR_TASKS=5"],
        &["COORDINATOR_TASKS", "SLURM_STEP_NUM_TASKS"],
    );
    refuses(
        &[SRUN, "COORDINATOR_EMBED=0"],
        &["COORDINATOR_EMBED", "COORDINATOR_ADDRESS"],
    );
    refuses(
        &[SRUN, "SLURM_STEP_NODELIST=a,b COORDINATOR_LEADER=2"],
        &["COORDINATOR_LEADER", "COORDINATOR_ADDRESS"],
    );
    refuses(
        &[OPEN_MPI_4, "OMPI_COMM_WORLD_SIZE=8"],
        &["OMPI_COMM_WORLD_RANK", "COORDINATOR_ADDRESS"],
    );
    refuses(
        &[OPEN_MPI_4, "RANK=0"],
        &["RANK is 0", "OMPI_COMM_WORLD_RANK is 1"],
    );
    refuses(
        &["OMPI_COMM_WORLD_SIZE=4"],
        &["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"],
    );
    refuses(&[MPICH_PMI_PORT], &["PMI_ID", "PMI_SIZE"]);
    refuses(&["RANK=0"], &["RANK", "WORLD_SIZE"]);
    refuses(&["WORLD_SIZE=4"], &["RANK", "WORLD_SIZE"]);
    refuses(&[TORCHRUN, "RANK=first"], &["RANK", "\"first\""]);
    refuses(
        &["JOB_COMPLETION_INDEX=0"],
        &["JOB_COMPLETION_INDEX", "COORDINATOR_ADDRESS"],
    );
    refuses(
        &["COORDINATOR_ADDRESS=head"],
        &["COORDINATOR_ADDRESS", "COORDINATOR_TASK "],
    );
    refuses(
        &["COORDINATOR_TASKS=4"],
        &["COORDINATOR_TASKS", "COORDINATOR_TASK "],
    );
    refuses(
        &["COORDINATOR_TASK=0"],
        &["COORDINATOR_TASK", "COORDINATOR_ADDRESS"],
    );
    let own = "COORDINATOR_TASK=2 COORDINATOR_ADDRESS=head";
    refuses(&[own, "COORDINATOR_EMBED=1"], &["COORDINATOR_TASKS"]);
    refuses(
        &[own, "COORDINATOR_EMBED=perhaps"],
        &["COORDINATOR_EMBED", "\"perhaps\""],
    );
    refuses(
        &[own, "COORDINATOR_TASKS=2"],
        &["COORDINATOR_TASK ", "COORDINATOR_TASKS"],
    );
    refuses(
        &[own, "COORDINATOR_TASKS=0"],
        &["COORDINATOR_TASKS", "zero"],
    );
    refuses(
        &[own, "COORDINATOR_ADDRESS=a:b"],
        &["COORDINATOR_ADDRESS", "not an address"],
    );
}

#[test]
fn variables_that_can_only_mean_one_task_give_a_cluster_of_one() {
    for alone in [
        "WORLD_SIZE=1",
        "LOCAL_RANK=0",
        "LOCAL_RANK=-1 WORLD_SIZE=1",
        "PMI_SIZE=1",
        "PMIX_RANK=0 OMPI_MCA_ess=singleton",
    ] {
        reads(
            &[alone],
            "worker:0 of worker=1 at 127.0.0.1 binds 127.0.0.1",
        );
    }
    refuses(&["LOCAL_RANK=1"], &["LOCAL_RANK", "RANK is not"]);
    refuses(&["LOCAL_RANK=0 WORLD_SIZE=2"], &["WORLD_SIZE"]);
}

#[test]
fn no_launchers_task_takes_itself_for_a_cluster_of_one() {
    let flux =
        "FLUX_TASK_RANK=1 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_NNODES=1 FLUX_JOB_ID=f2Lk";
    let mvapich = "MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1 \
        MV2_COMM_WORLD_LOCAL_SIZE=4 MPIRUN_ID=77";
    let jsrun = "JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=4 JSM_NAMESPACE_LOCAL_RANK=1 \
        JSM_NAMESPACE_LOCAL_SIZE=4 PMIX_RANK=1 PMIX_NAMESPACE=5";
    let pals = "PALS_RANKID=1 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4 PALS_APID=9c1f PMIX_RANK=1";
    let prterun = "PMIX_RANK=1 PMIX_NAMESPACE=prterun-localhost-27945@1 PRTE_LAUNCHED=1";
    let whole: [&[&str]; 6] = [
        &[flux],
        &[flux, OUTER_STEP],
        &[mvapich, BATCH_SCRIPT],
        &[&mvapich.replace("MV2", "MVP")],
        &[jsrun],
        &[pals, "PMI_SIZE=4"],
    ];
    for parts in whole {
        let plan = reads(parts, "worker:1 of worker=4 at 127.0.0.1");
        assert!(plan.local_rank == Some(1) && plan.address.port != 7470);
    }
    refuses(&[flux, "FLUX_JOB_NNODES=2"], &["FLUX_TASK_RANK"]);
    for (sizeless, name) in [
        (pals, "PALS_RANKID"),
        (prterun, "PMIX_RANK"),
        (&format!("{prterun} {OUTER_STEP}"), "PMIX_RANK"),
        ("PMIX_RANK=1", "PMIX_RANK"),
        ("ALPS_APP_PE=1", "ALPS_APP_PE"),
    ] {
        refuses(&[sizeless], &[name]);
        refuses(&[sizeless, "MASTER_ADDR=head"], &["COORDINATOR_TASKS"]);
        let rest = "MASTER_ADDR=head COORDINATOR_TASKS=worker=4";
        reads(&[sizeless, rest], "worker:1 of worker=4 at head");
    }

    // These formed before their launchers were known by name, and keep their ports.
    let pmi = "PMI_RANK=1 PMI_SIZE=4 MASTER_ADDR=head";
    for launcher in [flux, pals, mvapich] {
        let plan = reads(&[launcher, pmi], "worker:1 of worker=4 at head");
        assert_eq!((plan.address.port, &*plan.run_id), (7470, ""));
    }
    for plugin in [pals, "PMIX_RANK=1", mvapich] {
        assert_eq!(plan(&[SRUN, plugin]).unwrap().address.port, 26704);
    }
}

#[test]
fn a_host_name_matters_only_where_it_is_used() {
    for name in [
        "MASTER_ADDR=583920174650",
        "MASTER_ADDR=42",
        "MASTER_ADDR=$HEAD",
    ] {
        reads(&[TORCHRUN, name], "worker:1 of worker=4 at 127.0.0.1");
        let elsewhere = "WORLD_SIZE=8 COORDINATOR_ADDRESS=head";
        reads(&[TORCHRUN, name, elsewhere], "worker:1 of worker=8 at head");
        reads(
            &[SRUN, name, "SLURM_STEP_NODELIST=a,b"],
            "worker:1 of worker=4 at a",
        );
    }
    reads(
        &[TORCHRUN, "WORLD_SIZE=8 MASTER_ADDR=583920174650"],
        "worker:1 of worker=8 at 583920174650",
    );
    refuses(
        &[TORCHRUN, "WORLD_SIZE=8 MASTER_ADDR=$HEAD"],
        &["MASTER_ADDR"],
    );
}

#[test]
fn slurms_tasks_try_every_host_that_rank_0_may_be_on() {
    for (extra, expected) in [
        ("", "n01"),
        ("MASTER_ADDR=10.0.0.1", "n01 10.0.0.1"),
        ("SLURM_STEP_NODELIST=n[01-02]", "n01 n02"),
        ("SLURM_DISTRIBUTION=arbitrary", "n01 n02 n03"),
        ("SLURM_NODEID=1", "n01 n02 n03"),
        (
            "SLURM_HET_SIZE=2 SLURM_JOB_NODELIST_HET_GROUP_0=n03",
            "n03 n01 n02",
        ),
    ] {
        let plan = plan(&[SRUN, "SLURM_STEP_NODELIST=n[01-20]", extra]).unwrap();
        let hosts = Vec::from_iter(plan.leaders_hosts.iter().take(3).map(|it| it.host.as_str()));
        assert_eq!((&*hosts.join(" "), plan.address.port), (expected, 26704));
    }
}

#[test]
fn a_rank_that_was_exported_outside_the_launcher_is_not_believed() {
    let exported = "RANK=0 LOCAL_RANK=0 WORLD_SIZE=4 MASTER_ADDR=head";
    let leader = reads(
        &[SRUN, exported, "SLURM_PROCID=0"],
        "worker:0 of worker=4 at head binds ::",
    );
    for plugin in ["", "PMI_RANK=1"] {
        let other = reads(&[SRUN, exported, plugin], "worker:1 of worker=4 at head");
        assert_eq!(
            (&other.address, other.local_rank),
            (&leader.address, Some(1))
        );
    }
    refuses(
        &[SRUN, exported, "SLURM_PROCID=0 RANK=2"],
        &["RANK is 2", "SLURM_PROCID is 0"],
    );
    // A wrapper may order the ranks in its own way, or start several processes.
    reads(&[SRUN, exported, "RANK=2"], "worker:2 of worker=4 at head");
    reads(
        &[SRUN, exported, "RANK=9 WORLD_SIZE=32"],
        "worker:9 of worker=32 at head",
    );
}

/// Processes by their command lines, the nearest first, with pids from 1.
fn lineage(lines: &[&[&str]]) -> Vec<Ancestor> {
    let ancestor = |(pid, words): (u32, &&[&str])| Ancestor {
        pid,
        name: words[0].to_owned(),
        words: words.iter().map(ToString::to_string).collect(),
    };
    (1..).zip(lines).map(ancestor).collect()
}

#[test]
fn a_step_whose_other_tasks_will_never_come_is_not_waited_for() {
    let size_below = |ancestors: fn() -> Vec<Ancestor>, extra: &str| {
        let mut vars = vars(&[SRUN, "SLURM_PROCID=0", extra]);
        vars.ancestors = ancestors;
        Plan::read(&vars).map(|plan| plan.layout.unwrap().size())
    };
    let shell = || lineage(&[&["make"], &["bash", "-l"], &["slurmstepd: [1.0]"]]);
    let script = || {
        lineage(&[
            &["make"],
            &["bash", "job.sh"],
            &["slurmstepd: [1.0]"],
            &["sh"],
        ])
    };
    let batch = || lineage(&[&["sh", "script"], &["slurmstepd: [2.batch]"]]);
    let pty = "SLURM_PTY_PORT=39461 SLURM_TASK_PID=2";

    assert!(
        size_below(shell, pty)
            .unwrap_err()
            .message()
            .contains("SLURM_PTY_PORT")
    );
    refuses(
        &[SRUN, "SLURM_PROCID=0 SLURM_PTY_PORT=39461"],
        &["SLURM_PTY_PORT"],
    );
    assert_eq!(
        size_below(shell, &format!("{pty} SLURM_STEP_NUM_TASKS=1")).unwrap(),
        1
    );
    assert_eq!(size_below(script, pty).unwrap(), 4);

    assert!(
        size_below(batch, "")
            .unwrap_err()
            .message()
            .contains("SLURM_STEP_ID is left over")
    );
    assert_eq!(size_below(batch, "SLURM_NTASKS=1").unwrap(), 1);
    assert_eq!(size_below(Vec::new, "SLURM_NTASKS=1").unwrap(), 1);
    // `srun --preserve-env` leaves the job's number of tasks in place.
    assert_eq!(size_below(script, "SLURM_NTASKS=1").unwrap(), 4);
}

#[test]
fn node_lists_give_their_first_names() {
    let lists = [
        ("n01", "n01"),
        ("node[7],", "node7"),
        ("a,b[001,003],c", "a b001 b003"),
        ("b[001,003],c", "b001 b003 c"),
        ("n[08-11]", "n08 n09 n10"),
        ("n[9-99999999999]", "n9 n10 n11"),
        ("n[3,1]", "n3 n1"),
        ("gpu-a-[3-5]", "gpu-a-3 gpu-a-4 gpu-a-5"),
        ("r[1-2]n[01-02]", "r1n01 r1n02 r2n01"),
        ("r[1]n[04]-ib", "r1n04-ib"),
    ];
    for (list, names) in lists {
        assert_eq!(first_nodes(list, 3).unwrap().join(" "), names);
    }
    for list in [
        "", ",", "n[", "n]", "n[]", "n[a]", "n[3-1]", "n[1-]", "n[[1]]", "a,b[+1]",
    ] {
        assert!(first_nodes(list, 3).is_err(), "{list}");
    }
}

#[cfg(feature = "tf-config")]
#[test]
fn tf_config_gives_jobs_and_a_leader() {
    let config = |task: &str| {
        let cluster = r#"{"worker":{"1":"b:2","0":"a:2"},"ps":["p:3"],"chief":["c:4"],"idle":[]}"#;
        format!(r#"TF_CONFIG={{"cluster":{cluster},"task":{task}}}"#)
    };
    let (chief, worker) = (
        config(r#"{"type":"chief","index":0.0}"#),
        config(r#"{"type":"worker","index":"1"}"#),
    );
    assert_eq!(
        reads(&[&chief], "chief:0 of chief=1,ps=1,worker=2 at c binds ::")
            .address
            .port,
        4
    );
    reads(&[&worker, SRUN], "worker:1 of chief=1,ps=1,worker=2 at c");
    reads(
        &[&worker, "COORDINATOR_JOBS=worker,ps"],
        "worker:1 of ps=1,worker=2 at p",
    );
    reads(
        &[&worker, "COORDINATOR_LEADER=worker:1"],
        "worker:1 of chief=1,ps=1,worker=2 at b binds ::",
    );
    let chiefless = r#"TF_CONFIG={"cluster":{"evaluator":["e:1"],"worker":["w:2"]},"task":{"type":"evaluator","index":0}}"#;
    reads(&[chiefless], "evaluator:0 of evaluator=1,worker=1 at w");
    reads(
        &[chiefless, "COORDINATOR_JOBS=evaluator"],
        "evaluator:0 of evaluator=1 at 127.0.0.1 binds 127.0.0.1",
    );
    let one_host =
        r#"TF_CONFIG={"cluster":{"worker":["h:1","h:2"]},"task":{"type":"worker","index":0}}"#;
    reads(
        &[one_host],
        "worker:0 of worker=2 at 127.0.0.1 binds 127.0.0.1",
    );
    refuses(
        &[&chief, "COORDINATOR_JOBS=worker"],
        &["TF_CONFIG", "chief:0", "COORDINATOR_JOBS"],
    );
    refuses(
        &[&chief, "COORDINATOR_JOBS=nobody"],
        &["TF_CONFIG", "\"nobody\""],
    );
    refuses(
        &[&config(r#"{"type":"worker","index":2}"#)],
        &["TF_CONFIG", "worker:2"],
    );
    refuses(
        &[&config(r#"{"type":"worker","index":0.5}"#)],
        &["TF_CONFIG", "whole-number"],
    );
    refuses(&[&config("{}")], &["TF_CONFIG", "\"task\""]);
    refuses(&["TF_CONFIG={'cluster'}"], &["TF_CONFIG", "not JSON"]);
}

#[test]
fn overrides_set_replace_and_unset_variables() {
    let owned = |pairs: [(&str, &str); 3]| {
        pairs
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .into_iter()
    };
    let vars = Vars::new(owned([("KEPT", "1"), ("REPLACED", "2"), ("UNSET", "3")]));
    let vars = vars.overridden(owned([("REPLACED", " 4 "), ("UNSET", ""), ("NEW", "5")]));
    let values = ["KEPT", "REPLACED", "UNSET", "NEW"].map(|name| vars.get(name));
    assert_eq!(values, [Some("1"), Some("4"), None, Some("5")]);
}

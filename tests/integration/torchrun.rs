//! `coordinator torchrun`, with shell scripts for tasks. The Python package's tests compare it with torchrun itself.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use crate::support::job::*;
use crate::support::process::*;
use crate::support::*;

const WHO: &str = "echo $RANK of $WORLD_SIZE, $ROLE_NAME $ROLE_RANK of $ROLE_WORLD_SIZE";

fn torchrun(options: &str, script: &str) -> Command {
    let mut line = coordinator(&format!("torchrun {options} --no-python sh -c"));
    line.arg(script);
    line
}

fn free_port() -> u16 {
    let probe = TcpListener::bind("127.0.0.1:0").unwrap();
    probe.local_addr().unwrap().port()
}

/// The lines that the tasks wrote to standard output, in order.
fn printed(mut command: Command) -> Vec<String> {
    let ended = command.output().unwrap();
    assert!(ended.status.success(), "{ended:?}");
    let text = String::from_utf8(ended.stdout).unwrap();
    let mut lines = Vec::from_iter(text.lines().map(str::to_owned));
    lines.sort();
    lines
}

#[test]
fn a_flag_has_every_spelling_that_argparse_takes() {
    for options in [
        "--nproc_per_node=2",
        "--nproc 2 --nnode=1:1 --monitor_interval 5",
        "--standalone -n2 --heartbeat-timeout=5s",
        "--nproc-per-node 3 --nproc-per-node 2 -r0",
    ] {
        assert_eq!(
            printed(torchrun(options, "echo $RANK ${local_rank}")),
            ["0 0", "1 1"]
        );
    }
    let mut line = torchrun("--role given", WHO);
    line.envs([("PET_NPROC_PER_NODE", " 2\r"), ("PET_ROLE", "unused")]);
    assert_eq!(
        printed(line),
        ["0 of 2, given 0 of 2", "1 of 2, given 1 of 2"]
    );
}

#[test]
fn a_script_gets_its_python_and_all_the_words_after_its_name() {
    for (words, expected) in [
        ("a.py --nnodes 9 -- -m", "-u a.py --nnodes 9 -- -m"),
        ("-m pkg.main -h", "-u -m pkg.main -h"),
    ] {
        let mut line = coordinator(&format!("torchrun {words}"));
        line.env("PYTHON_EXEC", "echo");
        assert_eq!(printed(line), [expected]);
    }
}

#[test]
fn a_wrong_line_is_refused_by_name() {
    for (options, words) in [
        ("--lr 3", "--lr is a flag of neither"),
        ("--rdzv 1", "could be --rdzv-backend or"),
        ("--nproc-per-node=", "--nproc-per-node is empty"),
        ("--nnodes 0", "--nnodes is \"0\""),
        ("--nnodes 2 --node-rank 2", "--node-rank is 2"),
        ("--nnodes 2 --rdzv-backend etcd", "\"etcd\" is a plug-in"),
        ("--logs-specs mine", "--logs-specs mine is a Python plug-in"),
        ("--tee 4", "--tee is \"4\""),
        ("-m", "cannot both"),
    ] {
        has(&output(torchrun(options, "true"), 2), &[words]);
    }
}

#[test]
fn static_hosts_have_their_node_ranks_and_roles_whatever_their_commands() {
    let place = format!("--nnodes 3 --master-port {}", free_port());
    let hosts = [(2, "b", 1), (0, "b", 2), (1, "a", 1)];
    let seen = parallel(3, |host| {
        let (rank, role, tasks) = hosts[host];
        let options = format!("{place} --node-rank {rank} --role {role} --nproc-per-node {tasks}");
        printed(torchrun(&options, &format!("{WHO} # {rank}"))).join("; ")
    });
    assert_eq!(
        seen,
        [
            "3 of 4, b 2 of 3",
            "0 of 4, b 0 of 3; 1 of 4, b 1 of 3",
            "2 of 4, a 0 of 1"
        ]
    );
}

#[test]
fn one_c10d_line_forms_one_job_even_on_one_machine() {
    let options = format!(
        "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost:{} --rdzv-id 7",
        free_port()
    );
    let mut seen = parallel(2, |_| {
        printed(torchrun(
            &options,
            "echo $RANK $WORLD_SIZE $TORCHELASTIC_RUN_ID",
        ))
    })
    .concat();
    seen.sort();
    assert_eq!(seen, ["0 2 7", "1 2 7"]);
}

#[test]
fn streams_are_kept_shown_and_filtered_as_asked() {
    let scratch = Scratch::new();
    let options = format!(
        "--nproc-per-node 4 --log-dir {} --rdzv-id job -r 1:1 -t 2:1,3:3 --local-ranks-filter 0,1,2 --duplicate-stdout-filters a,,b",
        scratch.path("")
    );
    let shown = printed(torchrun(
        &options,
        "echo out $RANK; echo a,b $RANK; echo err >&2",
    ));
    assert_eq!(
        shown,
        ["[default2]:a,b 2", "[default2]:out 2", "a,b 0", "out 0"]
    );
    let mut entries = fs::read_dir(&scratch.0).unwrap().flatten();
    let run = entries.find(|it| it.file_name().to_string_lossy().starts_with("job_"));
    let attempt = run.unwrap().path().join("attempt_0");
    let kept = |name: &str| fs::read_to_string(attempt.join(name)).ok();
    assert_eq!(kept("0/stdout.log"), None);
    assert_eq!(kept("1/stdout.log").unwrap(), "out 1\na,b 1\n");
    assert_eq!(kept("3/stderr.log").unwrap(), "err\n");
    assert_eq!(kept("filtered_stdout.log").unwrap(), "[default2]:a,b 2\n");
}

#[test]
fn a_task_gets_its_own_gpu_and_the_processors_that_pytorch_names() {
    let scratch = Scratch::new();
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..).find(|cpu| allowed.is_set(*cpu)).unwrap();
    let python = scratch.file("python", format!("#!/bin/sh\necho '[[{cpu}], [{cpu}]]'"));
    fs::set_permissions(&python, fs::Permissions::from_mode(0o755)).unwrap();
    let script =
        "echo $LOCAL_RANK $CUDA_VISIBLE_DEVICES $(grep Cpus_allowed_list /proc/self/status)";
    let mut line = torchrun(
        "--nproc-per-node 2 --virtual-local-rank --numa-binding node",
        script,
    );
    line.envs([("CUDA_VISIBLE_DEVICES", "5, 7"), ("PYTHON_EXEC", &python)]);
    assert_eq!(
        printed(line),
        [5, 7].map(|gpu| format!("0 {gpu} Cpus_allowed_list: {cpu}"))
    );
}

const UNDER_SRUN: [(&str, &str); 5] = [
    ("SLURM_JOB_ID", "7"),
    ("SLURM_STEP_ID", "0"),
    ("SLURM_STEP_NUM_TASKS", "2"),
    ("SLURM_STEP_NUM_NODES", "2"),
    ("SLURM_STEP_NODELIST", "localhost"),
];

#[test]
fn a_run_on_each_of_a_launchers_hosts_is_not_quietly_several_jobs() {
    let under_srun = [&UNDER_SRUN[..], &[("SLURM_PROCID", "1")]].concat();
    for (variables, name) in [
        (under_srun, "SLURM_STEP_NUM_NODES is 2"),
        (vec![("PET_NNODES", "1:2")], "PET_NNODES is 1:2"),
    ] {
        let run = |options: &str| {
            let mut run = coordinator(&format!("run -n 1 {options} -- true"));
            run.envs(variables.clone());
            run
        };
        has(&output(run(""), 2), &[name, "--nodes", "--standalone"]);
        output(run("--standalone"), 0);
    }
}

#[test]
fn stale_variables_of_tasks_do_not_hide_the_launcher() {
    let job = Job::of("echo is $COORDINATOR_RANK");
    let options = format!("--nodes 2 -n 1 --bind 127.0.0.1:{}", free_port());
    parallel(2, |rank| {
        let mut run = job.host(&format!("n{}", 9 - rank), &options);
        run.envs(UNDER_SRUN).env("SLURM_PROCID", rank.to_string());
        run.envs([
            ("RANK", "0"),
            ("WORLD_SIZE", "1"),
            ("TORCHELASTIC_RUN_ID", "old"),
        ]);
        has(&output(run, 0), &[&format!("is {rank}")]);
    });
}

#[test]
fn ranks_follow_names_and_not_arrival() {
    let mut job = Job::of("echo is $COORDINATOR_RANK");
    let holder = job.hold("--nodes 3 -n 1");
    let ten = job.join("N10", "-n 1");
    let options = format!("--join {} -n 1", job.address.unwrap());
    has(&output(job.host("N9", &options), 0), &["is 0"]);
    has(&ten.finish(0), &["is 1"]);
    has(&holder.finish(0), &["is 2"]);
}

#[test]
fn a_torch_job_grows_and_is_drained_and_preempted_by_sigterm_and_uses_no_restart() {
    let mut job = Job::of(&format!("trap 'echo saved; exit' TERM; {IDLE}"));
    let mut a = job.hold("--torch --nodes 1:2 --settle 10ms -n 1");
    a.expect("is 0/1 after 0");
    let b = job.join("b", "-n 1");
    a.expect("saved");
    a.expect("is 0/2 after 0");
    job.store().drain("b").unwrap();
    b.finish(0);
    a.expect("is 0/1 after 0");
    job.store().preempt().unwrap();
    a.expect("saved");
    a.finish(75);
}

#[test]
fn the_short_help_fits_on_a_screen() {
    let short = output(coordinator("run -h"), 0);
    assert!(short.lines().count() <= 24, "{short}");
    has(
        &output(coordinator("run --help"), 0),
        &["--stop-grace", "--state-dir"],
    );
    has(
        &output(coordinator("torchrun -h"), 0),
        &["--nproc-per-node"],
    );
}

#[test]
fn a_static_job_whose_port_is_taken_does_not_join_whoever_has_it() {
    let taken = TcpListener::bind("[::]:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let options = format!("--nnodes 2 --master-addr 127.0.0.1 --master-port {port}");
    has(&output(torchrun(&options, "true"), 1), &["in use"]);
}

/// A host with its own directory and arguments, whose script is the shell under another name.
fn host_with_script(scratch: &Scratch, name: &str, options: &str, script: &str) -> Command {
    let path = scratch.path(&format!("{name}/{script}"));
    fs::create_dir_all(scratch.path(name)).unwrap();
    if fs::read_link(&path).is_err() {
        symlink("/bin/sh", &path).unwrap();
    }
    let mut host = coordinator(&format!("torchrun {options} --no-python {path} -c"));
    host.arg(format!(
        "echo {name} of $WORLD_SIZE in $TORCHELASTIC_RUN_ID; until [ -e done ]; do sleep 0.02; done"
    ));
    host.env("COORDINATOR_HOST", name).current_dir(&scratch.0);
    host
}

#[test]
fn without_an_id_the_scripts_name_tells_jobs_apart() {
    let scratch = Scratch::new();
    let (server, address) = server("--nodes 2 --exit-when-done");
    let host =
        |name, script| host_with_script(&scratch, name, &format!("--join {address}"), script);
    let mut members = ["a", "b"].map(|name| Running::start(host(name, "train")));
    for member in &mut members {
        member.expect("of 2 in none");
    }
    has(
        &output(host("c", "evaluate"), 2),
        &["is taken for another job"],
    );
    let mut spare = Running::start(host("d", "train"));
    spare.expect("waits as a spare");
    scratch.file("done", "");
    for log in members.map(|member| member.finish(0)) {
        assert!(
            !log.contains("is ignored here") && !log.contains("was a spare"),
            "{log}"
        );
    }
    has(&spare.finish(0), &["this one was a spare"]);
    server.finish(0);
}

#[test]
fn a_state_directory_is_one_scripts_whatever_the_launchers_step() {
    let scratch = Scratch::new();
    scratch.file("done", "");
    let step = |number: &str, script| {
        let mut host = host_with_script(
            &scratch,
            "a",
            "--nodes 1 --state-dir state --bind 127.0.0.1:0",
            script,
        );
        host.envs([
            ("SLURM_JOB_ID", "77"),
            ("SLURM_STEP_ID", number),
            ("SLURM_PROCID", "0"),
            ("SLURM_STEP_NUM_TASKS", "1"),
            ("SLURM_STEP_NODELIST", "localhost"),
        ]);
        host
    };
    has(&output(step("0", "train"), 0), &["a of 1 in none"]);
    has(&output(step("1", "train"), 0), &["nothing was run here"]);
    has(
        &output(step("2", "evaluate"), 2),
        &["give a new job a new directory"],
    );
}

#[test]
fn a_launchers_hosts_agree_on_having_no_run_id() {
    let job = free_port().to_string();
    let seen = parallel(2, |rank| {
        let mut host = torchrun(
            "--nnodes 2 --connect-timeout 30s",
            "echo $RANK $TORCHELASTIC_RUN_ID",
        );
        host.envs([
            ("SLURM_JOB_ID", job.as_str()),
            ("SLURM_STEP_ID", "0"),
            ("SLURM_STEP_NUM_TASKS", "2"),
            ("SLURM_STEP_NODELIST", "localhost"),
        ]);
        host.env("SLURM_PROCID", rank.to_string())
            .env("COORDINATOR_HOST", format!("n{rank}"));
        printed(host).concat()
    });
    assert_eq!(seen, ["0 none", "1 none"]);
}
